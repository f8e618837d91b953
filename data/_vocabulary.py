"""The tokenizer of a shard folder: finding one, training one, and the record that tells the trainer which it was."""

import hashlib
import json
import os
import re
from collections.abc import Iterable
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
from huggingface_hub import hf_hub_download

from train_gpt import GPT2_VOCAB, UsageError, load_tokenizer, require

RECORD_FILE = "vocabulary.json"
TOKENIZER_FILE = "tokenizer.json"
MOST_IDS = 1 << 16  # a shard's tokens are uint16
FEWEST_TRAINED_IDS = 257  # the bytes, and the document start
END_OF_TEXT = "<|endoftext|>"
GPT2_TOKENS_SHA256 = "855ec41a9d90094ebb1189ee8082e915505cf2dfe0691a4f39da9c020f9476b2"  # see _is_gpt2_vocab

# What tokenizers call the token between two documents, best first, with all but letters and "/" left out.
START_NAMES = (
    {"endoftext"},
    {"eos", "/s", "endofsentence"},
    {"bos", "s", "beginoftext", "startoftext"},
    {"sep"},
)


@dataclass(frozen=True)
class Vocabulary:
    """GPT-2's by default. Its files are loaded at the first text, so that ready-made tokens need none."""

    size: int = GPT2_VOCAB
    start: int = GPT2_VOCAB - 1  # the id that starts a document
    is_gpt2: bool = True
    gpt2_folder: str | None = None
    tokenizer: Any = None  # a tokenizers.Tokenizer, to encode with in place of tiktoken

    def load(self) -> None:
        if self.tokenizer is None:
            load_tokenizer(self.gpt2_folder)

    def encode(self, text: str) -> np.ndarray:
        """The ids of `text` alone, in which the name of a special token is ordinary text."""
        if self.tokenizer is None:
            return np.array(load_tokenizer(self.gpt2_folder).encode_ordinary(text), np.uint16)
        try:
            # Unlike encode(), the batch call lets other threads run.
            ids = self.tokenizer.encode_batch_fast([text], add_special_tokens=False)[0].ids
        except Exception as error:  # the library raises no narrower class
            raise UsageError(f"the tokenizer cannot encode the text {text[:40]!r} ({error})") from error
        if self.start in ids:
            # A Unigram model, such as T5's, has "</s>" among its own pieces. Cut in two, the name matches no more.
            name = self.tokenizer.id_to_token(self.start)
            pieces = re.split(f"(?<={re.escape(name[:1])})(?={re.escape(name[1:])})", text)
            if len(name) > 1 and len(pieces) > 1:
                return np.concatenate([self.encode(piece) for piece in pieces])
        return np.array(ids, np.uint16)

    def record(self) -> dict[str, Any]:
        name = "gpt2" if self.is_gpt2 else TOKENIZER_FILE
        return {"tokenizer": name, "vocab_size": self.size, "document_start": self.start}

    def save(self, folder: Path) -> None:
        (folder / RECORD_FILE).write_text(json.dumps(self.record()) + "\n", encoding="utf-8")
        if not self.is_gpt2:
            (folder / TOKENIZER_FILE).write_text(self.tokenizer.to_str(), encoding="utf-8")

    def is_recorded_in(self, folder: Path) -> bool:
        if read_record(folder) != self.record():
            return False
        return self.is_gpt2 or _read_tokenizer(folder / TOKENIZER_FILE).to_str() == self.tokenizer.to_str()


def _read_json(path: Path) -> dict[str, Any]:
    """The object in a JSON file, or an empty one if there is none."""
    try:
        found = json.loads(path.read_bytes())
    except (OSError, ValueError):
        return {}
    return found if isinstance(found, dict) else {}


def read_record(folder: Path) -> dict[str, Any] | None:
    """None if the folder has no record, or another program's file of that name."""
    record = _read_json(folder / RECORD_FILE)
    return record if set(record) == set(Vocabulary().record()) else None


def tokenizers_library() -> Any:
    try:
        import tokenizers
    except ImportError as error:
        raise UsageError("a tokenizer other than GPT-2's needs tokenizers; run: pip install tokenizers") from error
    return tokenizers


def _is_gpt2_vocab(vocab: dict[str, Any]) -> bool:
    """By its tokens and their ids, so that the layout of the file does not matter."""
    return hashlib.sha256(json.dumps(vocab, sort_keys=True).encode()).hexdigest() == GPT2_TOKENS_SHA256


def _is_gpt2(tokenizer: Any) -> bool:
    """Does it give every text the ids that GPT-2's does?"""
    if not _is_gpt2_vocab(tokenizer.get_vocab()):
        return False
    saved = json.loads(tokenizer.to_str())
    words = saved["pre_tokenizer"] or {}
    same_words = words.get("type") == "ByteLevel" and words["use_regex"] and not words["add_prefix_space"]
    merged = [tokenizer.token_to_id("".join(pair)) for pair in saved["model"].get("merges", [])]
    return same_words and not saved["normalizer"] and merged == list(range(256, GPT2_VOCAB - 1))


def _read_tokenizer(path: Path) -> Any:
    library = tokenizers_library()
    try:
        tokenizer = library.Tokenizer.from_str(path.read_text("utf-8-sig"))
    except Exception as error:  # the library raises no narrower class
        raise UsageError(f"{path} is not a Hugging Face tokenizer.json ({error})") from error
    tokenizer.no_truncation()
    tokenizer.no_padding()
    tokenizer.encode_special_tokens = True  # that is: as text
    if getattr(tokenizer.model, "dropout", None):
        tokenizer.model.dropout = None  # or equal documents would get different tokens
    return tokenizer


def _fetch_tokenizer(name: str) -> Path:
    require(not name.endswith(".json") and not name.startswith(("/", ".", "~")), f"--tokenizer {name} does not exist")
    try:
        return Path(hf_hub_download(name, TOKENIZER_FILE))
    except Exception as error:  # the client's errors share no base class
        cause = str(error).strip().partition("\n")[0]
        raise UsageError(
            f"--tokenizer {name} is no file or folder, and the hub gave no {TOKENIZER_FILE} for that name ({cause})"
        ) from error


def _own_start(tokenizer: Any, name: str) -> int:
    special = {token.content: id for id, token in sorted(tokenizer.get_added_tokens_decoder().items()) if token.special}
    advice = "choose one with --document-start TOKEN"
    for names in START_NAMES:
        found = [token for token in special if re.sub("[^a-z/]", "", token.lower()) in names]
        require(len(found) < 2, f"--tokenizer {name}: any of {found} could start a document; {advice}")
        if found:
            return special[found[0]]
    raise UsageError(f"--tokenizer {name} has no end-of-text token among its special {list(special)[:10]}; {advice}")


def _given_start(tokenizer: Any, given: str) -> int:
    """`given` is an id, or else a token's text."""
    start = int(given) if given.isdecimal() else tokenizer.token_to_id(given)
    known = start is not None and start < MOST_IDS and tokenizer.id_to_token(start) is not None
    require(known, f"--document-start {given}: the tokenizer has no such token")
    return start


def _holds_gpt2_files(folder: Path) -> bool:
    """Or nothing better, in which case the loader of GPT-2's files says what is wrong with them."""
    vocab = _read_json(folder / "vocab.json")
    if (folder / TOKENIZER_FILE).exists():
        return _is_gpt2_vocab(vocab) and (folder / "merges.txt").exists()
    require(
        vocab or (folder / "vocab.json").exists(), f"{folder} holds neither {TOKENIZER_FILE} nor GPT-2's vocab.json"
    )
    require(
        not vocab or _is_gpt2_vocab(vocab),
        f"{folder}/vocab.json is not GPT-2's; another tokenizer is read from its {TOKENIZER_FILE}",
    )
    return True


def find_vocabulary(name: str | None, start: str | None = None) -> Vocabulary:
    """What --tokenizer and --document-start name."""
    if not name or (os.path.isdir(name) and _holds_gpt2_files(Path(name))):
        usual = start in (None, END_OF_TEXT, str(GPT2_VOCAB - 1))
        require(usual, f"--document-start {start}: GPT-2's documents start with {END_OF_TEXT}")
        return Vocabulary(gpt2_folder=name or None)

    path = Path(name) if os.path.exists(name) else _fetch_tokenizer(name)
    if path.is_dir():
        path /= TOKENIZER_FILE
    tokenizer = _read_tokenizer(path)
    size = max(tokenizer.get_vocab().values(), default=0) + 1  # not their count: ids may have gaps
    require(size <= MOST_IDS, f"--tokenizer {name} has {size:,} ids, and a shard's 16-bit tokens hold {MOST_IDS:,}")

    record = read_record(path.parent)
    if start is None and record and record["tokenizer"] == path.name:  # a shard folder's: keep its choice
        start = str(record["document_start"])
    start_id = _own_start(tokenizer, name) if start is None else _given_start(tokenizer, start)
    return Vocabulary(size, start_id, _is_gpt2(tokenizer), tokenizer=tokenizer)


def train_vocabulary(texts: Iterable[str], size: int) -> Vocabulary:
    """A byte-level BPE like GPT-2's: its word boundaries, and <|endoftext|> as the last id."""
    library = tokenizers_library()
    byte_level = library.pre_tokenizers.ByteLevel
    tokenizer = library.Tokenizer(library.models.BPE())
    tokenizer.pre_tokenizer = byte_level(add_prefix_space=False)
    tokenizer.decoder = library.decoders.ByteLevel()
    trainer = library.trainers.BpeTrainer(
        vocab_size=size - 1,
        initial_alphabet=byte_level.alphabet(),  # all 256 bytes, so that any text can be encoded
        show_progress=False,
    )
    tokenizer.train_from_iterator(texts, trainer)
    tokenizer.add_special_tokens([END_OF_TEXT])
    tokenizer.encode_special_tokens = True
    return Vocabulary(tokenizer.get_vocab_size(), tokenizer.token_to_id(END_OF_TEXT), False, tokenizer=tokenizer)

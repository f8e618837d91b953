"""The tokenizer of a shard folder: finding one, using it, and the record that tells the trainer which it was."""

import json
import os
import re
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
from huggingface_hub import hf_hub_download

from looped_nanogpt.run.data import token_dtype
from looped_nanogpt.run.tokenizers import are_gpt2_merges, is_gpt2_tokenizer, same_tokenizer
from train_gpt import GPT2_VOCAB, UsageError, are_gpt2_tokens, load_tokenizer, require

from . import limits
from .json_files import json_object, read_bounded

RECORD_FILE = "vocabulary.json"
TOKENIZER_FILE = "tokenizer.json"
END_OF_TEXT = "<|endoftext|>"

# What tokenizers call the token between two documents, best first, with all but letters and "/" left out.
START_NAMES = (
    {"endoftext"},
    {"eos", "/s", "endofsentence"},
    {"bos", "s", "beginoftext", "startoftext"},
    {"sep"},
)


def encoding_of(tokenizer: Any, text: str, with_offsets: bool) -> Any:
    # Unlike encode(), the batch calls let other threads run.
    encode = tokenizer.encode_batch if with_offsets else tokenizer.encode_batch_fast
    try:
        return encode([text], add_special_tokens=False)[0]
    except Exception as error:  # the library raises no narrower class
        raise UsageError(f"the tokenizer cannot encode the text {text[:40]!r} ({error})") from error


def _token_sizes(text: str, offsets: list[tuple[int, int]]) -> np.ndarray:
    """The UTF-8 bytes of `text`, shared out among its tokens. A character counts for the token that completes it, and
    what the tokenizer drops for the next token, or else the last."""
    if not offsets:
        return np.empty(0, int)
    raw = np.frombuffer(text.encode(), np.uint8)
    byte_at = np.append(np.flatnonzero(raw & 0xC0 != 0x80), len(raw))  # where each character starts
    starts, ends = np.array(offsets).T
    complete = np.append(np.minimum(ends[:-1], starts[1:]), len(text))
    return np.diff(byte_at[np.maximum.accumulate(complete)], prepend=0)


@dataclass(frozen=True)
class Vocabulary:
    """GPT-2's by default. Its files are loaded at the first text, so that ready-made tokens need none."""

    size: int = GPT2_VOCAB
    start: int = GPT2_VOCAB - 1  # the id that starts a document
    gpt2_files: str | None = None
    tokenizer: Any = None  # a tokenizers.Tokenizer, for any other than GPT-2's
    encoding: Any = None  # one that was trained here, in tiktoken's form, which gives the same ids six times as fast

    @property
    def is_gpt2(self) -> bool:
        return self.tokenizer is None

    @property
    def dtype(self) -> np.dtype:
        return token_dtype(self.size)

    def load(self) -> None:
        if self.is_gpt2:
            load_tokenizer(self.gpt2_files)

    def encode(self, text: str, with_sizes: bool = False) -> np.ndarray:
        """The ids of `text` alone, in which the name of a special token is ordinary text.
        `with_sizes` gives rows of (id, bytes of the text). GPT-2's needs none: each of its tokens is certain bytes."""
        if self.is_gpt2:
            return np.array(load_tokenizer(self.gpt2_files).encode_ordinary(text), self.dtype)
        if self.encoding and not with_sizes:
            return np.array(self.encoding.encode_ordinary(text), self.dtype)
        encoding = encoding_of(self.tokenizer, text, with_sizes)
        ids = encoding.ids
        if self.start in ids:
            # A Unigram model, such as T5's, has "</s>" among its own pieces. Cut in two, the name matches no more.
            name = self.tokenizer.id_to_token(self.start)
            pieces = re.split(f"(?<={re.escape(name[:1])})(?={re.escape(name[1:])})", text)
            if len(name) > 1 and len(pieces) > 1:
                return np.concatenate([self.encode(piece, with_sizes) for piece in pieces])
        if with_sizes:
            return np.column_stack([ids, _token_sizes(text, encoding.offsets)]).astype(np.uint32)
        return np.array(ids, self.dtype)

    def decode(self, tokens: np.ndarray) -> str:
        return (self.tokenizer or load_tokenizer(self.gpt2_files)).decode(tokens[tokens != self.start].tolist())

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
        if self.is_gpt2:
            return True
        path = folder / TOKENIZER_FILE
        return same_tokenizer(_parse_tokenizer(_tokenizer_text(path), path).to_str(), self.tokenizer.to_str())


def read_record(folder: Path) -> dict[str, Any] | None:
    """None if the folder has no record, or a damaged one, or another program's file of that name."""
    path = folder / RECORD_FILE
    if not path.is_file() or path.stat().st_size > limits.RECORD_BYTES:
        return None
    record = json_object(path.read_bytes())
    kinds = {key: type(value) for key, value in Vocabulary().record().items()}
    return record if {key: type(value) for key, value in record.items()} == kinds else None


def sound_record(folder: Path) -> dict[str, Any] | None:
    """For a folder of shards, where a file of that name can be nothing else."""
    record = read_record(folder)
    require(
        record or not (folder / RECORD_FILE).exists(),
        f"{folder / RECORD_FILE} is damaged: it is no small JSON object of tokenizer, vocab_size and document_start",
    )
    return record


def tokenizers_library() -> Any:
    try:
        import tokenizers
    except ImportError as error:
        raise UsageError("a tokenizer other than GPT-2's needs tokenizers; run: pip install tokenizers") from error
    return tokenizers


def _tokenizer_text(path: Path) -> str:
    try:
        return read_bounded(path, limits.TOKENIZER_BYTES).decode("utf-8-sig")
    except UnicodeError as error:
        raise UsageError(f"{path} is not UTF-8 text, as a Hugging Face {TOKENIZER_FILE} and its like are") from error


def _is_gpt2(text: str) -> bool:
    try:
        return is_gpt2_tokenizer(text)
    except (ValueError, LookupError, TypeError, AttributeError, RecursionError):
        return False  # the library says what is wrong with it


def _parse_tokenizer(text: str, path: Path) -> Any:
    library = tokenizers_library()
    try:
        tokenizer = library.Tokenizer.from_str(text)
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
    start = int(given) if re.fullmatch("[0-9]{1,9}", given) else tokenizer.token_to_id(given)
    known = start is not None and start < limits.IDS and tokenizer.id_to_token(start) is not None
    require(known, f"--document-start {given}: the tokenizer has no such token")
    return start


def _require_gpt2_files(folder: Path) -> None:
    """For a folder with no tokenizer.json. Whatever else in it sets a rule must agree with GPT-2's."""

    def text_of(name: str) -> str:
        return _tokenizer_text(folder / name) if (folder / name).exists() else ""

    def object_of(name: str) -> dict[str, Any]:
        if not (folder / name).exists():
            return {}
        text = text_of(name)
        found = json_object(text)
        require(found or "".join(text.split()) == "{}", f"{folder / name} is damaged: it is no JSON object")
        return found

    require((folder / "vocab.json").exists(), f"{folder} holds neither {TOKENIZER_FILE} nor GPT-2's vocab.json")
    merges = [line for line in text_of("merges.txt").splitlines() if line and not line.startswith("#version")]
    agrees = {
        "vocab.json": are_gpt2_tokens(json_object(text_of("vocab.json"))),
        "merges.txt": are_gpt2_merges(merges) or not (folder / "merges.txt").exists(),
        "added_tokens.json": object_of("added_tokens.json").keys() <= {END_OF_TEXT},
        "tokenizer_config.json": not object_of("tokenizer_config.json").get("add_prefix_space"),
    }
    for name, holds in agrees.items():
        require(holds, f"{folder / name} is not GPT-2's, or is damaged; another tokenizer needs its {TOKENIZER_FILE}")


def _gpt2(files: str | None, start: str | None) -> Vocabulary:
    usual = start in (None, END_OF_TEXT, str(GPT2_VOCAB - 1))
    require(usual, f"--document-start {start}: GPT-2's documents start with {END_OF_TEXT}")
    return Vocabulary(gpt2_files=files)


def find_vocabulary(name: str | None, start: str | None = None) -> Vocabulary:
    """What --tokenizer and --document-start name."""
    if not name:
        return _gpt2(None, start)
    path = Path(name) if os.path.exists(name) else _fetch_tokenizer(name)
    if path.is_dir():
        path /= TOKENIZER_FILE
        if not path.exists():
            _require_gpt2_files(path.parent)
            return _gpt2(name, start)
    text = _tokenizer_text(path)
    if _is_gpt2(text):
        return _gpt2(str(path), start)

    tokenizer = _parse_tokenizer(text, path)
    size = max(tokenizer.get_vocab().values(), default=0) + 1  # not their count: ids may have gaps
    require(size <= limits.IDS, f"--tokenizer {name} has {size:,} ids, and the limit is {limits.IDS:,}")

    if start is None:
        has_shards = any(path.parent.glob("val_*.bin"))
        record = sound_record(path.parent) if has_shards else read_record(path.parent)
        if record and record["tokenizer"] == path.name:  # a shard folder's: keep its choice
            start = str(record["document_start"])
    start_id = _own_start(tokenizer, name) if start is None else _given_start(tokenizer, start)
    return Vocabulary(size, start_id, tokenizer=tokenizer)

"""Between text and token ids, with GPT-2's tokenizer or with the one that a checkpoint holds."""

from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path
from typing import Any

import numpy as np
import tiktoken
from huggingface_hub import hf_hub_download

import train_gpt as tg
from looped_nanogpt.run.text_bytes import gpt2_bytes, recorded_bytes
from looped_nanogpt.run.tokenizers import other_than_gpt2, same_tokenizer

from ..common import cli

_MOST_WAITING = 16  # tokens. A character has at most four bytes, so by then it will never be whole


def need_packages(*packages: str) -> None:
    try:
        cli.need(*packages)
    except cli.UsageError as error:
        raise tg.UsageError(str(error)) from error


def parse_tokenizer(text: str | bytes, origin: object) -> Any:
    """A tokenizers.Tokenizer from the contents of a tokenizer.json, set to take texts of any length as they are."""
    need_packages("tokenizers")
    from tokenizers import Tokenizer

    try:
        tokenizer = Tokenizer.from_str(text if isinstance(text, str) else text.decode("utf-8-sig"))
    except Exception as error:  # the library raises nothing narrower
        raise tg.UsageError(f"{origin} is not a Hugging Face tokenizer.json ({error})") from error
    tokenizer.no_padding()
    tokenizer.no_truncation()
    return tokenizer


def is_same_tokenizer(text: str, path: Path) -> bool:
    """Whether a file gives every text the same ids as this tokenizer.json."""
    return same_tokenizer(text, parse_tokenizer(path.read_bytes(), path).to_str())


def check_tokenizer_flag(given: str, own: str | None) -> None:
    """`own` is the checkpoint's tokenizer.json, if it has one."""
    remedy = "leave the flag out, since the checkpoint holds its tokenizer" if own else "that is GPT-2's"
    path = Path(given, "tokenizer.json") if Path(given).is_dir() else Path(given)
    if not Path(given).exists():
        try:
            path = Path(hf_hub_download(given, "tokenizer.json"))
        except Exception as error:  # the hub's client has many
            raise tg.UsageError(f"--tokenizer {given} is no file, nor was it found on the hub; {remedy}") from error
    if own:
        matches = path.is_file() and is_same_tokenizer(own, path)
    else:
        tg.load_tokenizer(given)  # takes only GPT-2's tokens
        matches = not (path.is_file() and other_than_gpt2(path.read_text("utf-8-sig")))
    tg.require(matches, f"--tokenizer {given} is not the one that this checkpoint was trained with; {remedy}")


class OwnTokenizer:
    """A tokenizer.json, behind those methods of tiktoken.Encoding that the tools use."""

    def __init__(self, text: str) -> None:
        self.tokenizer = parse_tokenizer(text, "the checkpoint's tokenizer")
        self.tokenizer.encode_special_tokens = True  # their names, in a text, are ordinary text
        self.n_vocab = max(self.tokenizer.get_vocab().values()) + 1

    def encode_ordinary(self, text: str) -> list[int]:
        text = text.encode("utf-16", "surrogatepass").decode("utf-16", "replace")  # as tiktoken mends lone surrogates
        return self.tokenizer.encode(text, add_special_tokens=False).ids

    def decode(self, tokens: Sequence[int]) -> str:
        return self.tokenizer.decode(tokens, skip_special_tokens=True)


Tokenizer = tiktoken.Encoding | OwnTokenizer


def target_bytes(tokenizer: Tokenizer, shard: Path, count: int, config: tg.Config) -> int | None:
    """The UTF-8 bytes of the text that a shard's first `count` targets stand for. A document start has none.
    None if the tokens do not tell."""
    if isinstance(tokenizer, tiktoken.Encoding):
        return gpt2_bytes(tokenizer, shard, count)
    if (recorded := recorded_bytes(shard, count)) is not None:
        return recorded

    # With no record, the tokens must decode to their text. Their bytes may depend on their neighbours in a document.
    probe = "It's a  Test, 42."
    if tokenizer.decode(tokenizer.encode_ordinary(probe)) != probe:
        return None

    def size(tokens: np.ndarray) -> int:
        documents = np.split(tokens, np.flatnonzero(tokens == config.start_token))
        return sum(len(tokenizer.decode(ids[ids != config.start_token].tolist()).encode()) for ids in documents)

    scored = tg.open_shard(shard)[: count + 1]
    return size(scored) - size(scored[:1])


def stream_text(tokenizer: Tokenizer, prompt: Sequence[int], tokens: Iterable[int]) -> Iterator[str]:
    """The text that the tokens add to the prompt, piece by piece."""
    shown = list(prompt)  # the last piece: whether a space comes next can depend on it
    waiting: list[int] = []

    def added() -> str:
        return tokenizer.decode(shown + waiting)[len(tokenizer.decode(shown)) :]

    for token in tokens:
        waiting.append(token)
        piece = added()
        is_whole = piece and not piece.endswith("\N{REPLACEMENT CHARACTER}")  # a character may span several tokens
        if is_whole or len(waiting) == _MOST_WAITING:
            yield piece
            shown = waiting
            waiting = []
    yield added()

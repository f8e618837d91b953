"""Writing token shards in the llm.c format, which train_gpt.py defines and reads."""

import contextlib
import os
import zlib
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import BinaryIO

import numpy as np

from looped_nanogpt.run.data import shard_header, token_dtype
from train_gpt import GPT2_VOCAB, SHARD_FORMATS, require

from . import limits

SIZES_FILE = "val_000000.sizes"
MAGIC_BYTES = [magic.to_bytes(4, "little") for magic, _ in SHARD_FORMATS.values()]


def has_shard_header(path: Path) -> bool:
    with path.open("rb") as file:
        return file.read(4) in MAGIC_BYTES


class ShardWriter:
    """Streams tokens into `folder/<kind>_000000.bin` and on, starting a new shard at each `limit` tokens."""

    def __init__(self, folder: Path, kind: str, limit: int, vocab_size: int = GPT2_VOCAB) -> None:
        self.folder, self.kind, self.limit = folder, kind, limit
        self.vocab_size = vocab_size
        self.total = self.count = 0
        self.file: BinaryIO | None = None
        self.paths: list[Path] = []

    @contextlib.contextmanager
    def _naming_the_file(self) -> Iterator[None]:
        """The error of a failed write, as to a full disk, has no file name of its own."""
        try:
            yield
        except OSError as error:
            error.filename = str(self.paths[-1])
            raise

    def write(self, tokens: np.ndarray) -> None:
        """Keep these tokens in one shard, if one can hold them."""
        if self.count + len(tokens) > self.limit:
            self.close()
        for start in range(0, len(tokens), self.limit):
            if start:
                self.close()
            if self.file is None:
                too_many = f"the limit is {limits.SHARDS:,} shards; raise --shard-tokens"
                require(len(self.paths) < limits.SHARDS, too_many)
                self.paths.append(self.folder / f"{self.kind}_{len(self.paths):06d}.bin")
                self.file = self.paths[-1].open("wb")
                self.file.write(shard_header(0, self.vocab_size))
            part = tokens[start : start + self.limit]
            with self._naming_the_file():
                self.file.write(part.astype(token_dtype(self.vocab_size)).tobytes())
            self.count += len(part)
        self.total += len(tokens)

    def close(self) -> None:
        if self.file is not None:
            with self._naming_the_file(), self.file as file:
                file.seek(0)
                file.write(shard_header(self.count, self.vocab_size))
                file.flush()
                os.fsync(file.fileno())
        self.file, self.count = None, 0


def with_sizes_recorded(documents: Iterable[np.ndarray], folder: Path, dtype: np.dtype) -> Iterator[np.ndarray]:
    """Takes rows of (id, bytes of text), and passes the ids on. Bits per byte are counted from the file that it writes:
    a little-endian uint32 for each token of the validation shard, and then the CRC-32 of those tokens."""
    crc = 0
    with (folder / SIZES_FILE).open("wb") as file:
        for rows in documents:
            tokens = rows[:, 0].astype(dtype)
            crc = zlib.crc32(tokens.data, crc)
            file.write(rows[:, 1].astype("<u4").tobytes())
            yield tokens
        file.write(crc.to_bytes(4, "little"))

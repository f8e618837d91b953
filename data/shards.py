"""Writing token shards in the llm.c format, which train_gpt.py defines and reads."""

import contextlib
import os
from collections.abc import Iterator
from pathlib import Path
from typing import BinaryIO

import numpy as np

from train_gpt import shard_header


class ShardWriter:
    """Streams tokens into `folder/<kind>_000000.bin` and on, starting a new shard at each `limit` tokens."""

    def __init__(self, folder: Path, kind: str, limit: int) -> None:
        self.folder, self.kind, self.limit = folder, kind, limit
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
                self.paths.append(self.folder / f"{self.kind}_{len(self.paths):06d}.bin")
                self.file = self.paths[-1].open("wb")
                self.file.write(shard_header(0))
            part = tokens[start : start + self.limit]
            with self._naming_the_file():
                self.file.write(part.astype("<u2").tobytes())
            self.count += len(part)
        self.total += len(tokens)

    def close(self) -> None:
        if self.file is not None:
            with self._naming_the_file(), self.file as file:
                file.seek(0)
                file.write(shard_header(self.count))
                file.flush()
                os.fsync(file.fileno())
        self.file, self.count = None, 0

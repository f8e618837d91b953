"""An input as a stream of bytes or lines: opened once, so that a pipe works, and decompressed."""

import bz2
import codecs
import contextlib
import functools
import gzip
import io
import lzma
import re
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import IO, Any

from train_gpt import UsageError, require

OPENERS: dict[str, Callable[..., Any]] = {".gz": gzip.open, ".xz": lzma.open, ".bz2": bz2.open}  # need no install
COMPRESSED = {*OPENERS, ".zst", ".zstd"}
HEAD_BYTES = 1 << 16
UNDECODED = re.compile("[\0\udc80-\udcff]")  # a NUL, or what "surrogateescape" makes of a byte that is not UTF-8
CONTROL_BYTE = re.compile(b"[\0-\x08\x0e-\x19\x1c-\x1f]")


def too_long(limit: int) -> str:
    return f"a document is longer than the limit of {limit:,} characters; cut it into several"


def _is_text(raw: bytes) -> bool:
    """In some encoding, so that "save it as UTF-8" is sound advice."""
    if raw.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE, codecs.BOM_UTF32_BE)):
        return True
    # UTF-16 with no byte-order mark has a NUL beside each Latin letter.
    for letters, beside in ((raw[::2], raw[1::2]), (raw[1::2], raw[::2])):
        if beside.count(0) > 0.9 * len(beside) and not CONTROL_BYTE.search(letters):
            return True
    return not CONTROL_BYTE.search(raw)


@dataclass(frozen=True)
class Source:
    path: Path
    stream: IO[bytes]
    head: bytes  # the stream's first bytes, to tell its format by
    is_plain_file: bool  # neither compressed nor a pipe, so it can be opened again
    limit: int  # characters in a document

    def text(self) -> IO[str]:
        return io.TextIOWrapper(self.stream, encoding="utf-8-sig", errors="surrogateescape")

    def require_decoded(self, text: str, first_line: int) -> None:
        if found := UNDECODED.search(text):
            line = first_line + text.count("\n", 0, found.start())
            where = f"{self.path}, line {line}"
            is_text = _is_text(self.head) and (found[0] != "\0" or b"\0" in self.head)
            cause = "a NUL byte, so binary data" if found[0] == "\0" else "binary data"
            require(is_text, f"{where}: {cause}, not text; if it holds tokens, pass --format uint16 or uint32")
            raise UsageError(f"{where}: not UTF-8 text, or a NUL in it; save it as UTF-8")

    def lines(self) -> Iterator[tuple[int, str]]:
        next_line = functools.partial(self.text().readline, self.limit + 1)
        for number, line in enumerate(iter(next_line, ""), 1):
            self.require_decoded(line, number)
            if len(line) > self.limit:
                raise UsageError(f"{self.path}, line {number}: {too_long(self.limit)}")
            yield number, line


class _Rewound(io.RawIOBase):
    """A stream whose head has been read, from its start again: a pipe cannot seek."""

    def __init__(self, path: Path, stream: IO[bytes], is_compressed: bool) -> None:
        self.path = path
        self.stream = stream
        self.trouble = "the compressed file is damaged" if is_compressed else "cannot be read"
        self.head = self._read(HEAD_BYTES)
        self.unread = io.BytesIO(self.head)

    def _read(self, size: int) -> bytes:
        try:
            return self.stream.read(size)
        except Exception as error:  # each decompressor has its own
            raise UsageError(f"{self.path}: {self.trouble} ({error})") from error

    def readable(self) -> bool:
        return True

    def readinto(self, buffer: Any) -> int:
        data = self.unread.read(len(buffer)) or self._read(len(buffer))
        buffer[: len(data)] = data
        return len(data)


def _decompressed(file: IO[bytes], ending: str) -> IO[bytes]:
    if ending in OPENERS:
        return OPENERS[ending](file)
    if ending == ".bin":  # a first token could be taken for gzip's two-byte signature
        return file
    try:
        from xopen import xopen
    except ImportError:
        return file  # if it is compressed, its signature leads to a line on what to install
    return xopen(file, "rb", threads=0)


@contextlib.contextmanager
def open_source(path: Path, limit: int) -> Iterator[Source]:
    with path.open("rb") as file, _decompressed(file, path.suffix.lower()) as stream:
        is_compressed = stream is not file
        rewound = _Rewound(path, stream, is_compressed)
        is_plain_file = path.is_file() and not is_compressed
        yield Source(path, io.BufferedReader(rewound, HEAD_BYTES), rewound.head, is_plain_file, limit)

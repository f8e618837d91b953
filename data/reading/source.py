"""An input as a stream of bytes or text: opened once, so that a pipe works, and decompressed."""

import bz2
import contextlib
import gzip
import io
import lzma
import re
from collections.abc import Callable, Iterator
from typing import IO, Any

from train_gpt import UsageError

from ..common import limits
from .hub import Place

OPENERS: dict[str, Callable[..., Any]] = {".gz": gzip.open, ".xz": lzma.open, ".bz2": bz2.open}  # need no install
COMPRESSED = {*OPENERS, ".zst", ".zstd"}
HEAD_BYTES = 1 << 16
BOM = "\ufeff"
UNDECODED = re.compile("[\0\ud800-\udfff]")  # a NUL, or what "surrogateescape" makes of a byte that does not decode


class Source:
    """Read either `stream` or the text, not both."""

    def __init__(self, path: Place, stream: IO[bytes], head: bytes, is_plain_file: bool, encoding: str) -> None:
        self.path = path
        self.stream = stream
        self.head = head  # the stream's first bytes, to tell its format by
        self.is_plain_file = is_plain_file  # neither compressed nor a pipe, so it can be opened again
        self.encoding = encoding
        self.line = 1  # at which the next text starts
        self._text = io.TextIOWrapper(stream, encoding, "surrogateescape")

    def _undecodable(self, line: int, detail: str = "") -> UsageError:
        return UsageError(
            f"{self.path}, line {line}: not {self.encoding} text{detail}; name its encoding with --encoding, "
            "such as cp1252 or utf-16, or if it holds tokens pass --format uint16 or uint32"
        )

    def _checked(self, read: Callable[[int], str], size: int) -> str:
        try:
            text = read(size)
        except UnicodeError as error:
            raise self._undecodable(self.line) from error
        if found := UNDECODED.search(text):
            line = self.line + text.count("\n", 0, found.start())
            raise self._undecodable(line, " (it has a NUL byte)" if found[0] == "\0" else "")
        self.line += text.count("\n")
        return text

    def read(self, size: int) -> str:
        return self._checked(self._text.read, size)

    def lines(self) -> Iterator[tuple[int, str]]:
        """Each line and its number. Any may start with a byte-order mark, since joined files keep theirs."""
        blanks = limits.Blanks(self.path, "blank lines")
        while True:
            number = self.line
            line = self._checked(self._text.readline, limits.DOCUMENT_CHARACTERS + 1)
            if not line:
                return
            if len(line) > limits.DOCUMENT_CHARACTERS:
                raise UsageError(f"{self.path}, line {number}: {limits.too_long()}")
            line = line.lstrip(BOM)
            blanks.count(not line or line.isspace())
            yield number, line


class _Rewound(io.RawIOBase):
    """A stream whose head has been read, from its start again: a pipe cannot seek."""

    def __init__(self, path: Place, stream: IO[bytes], is_compressed: bool) -> None:
        self.path = path
        self.stream = stream
        self.trouble = "the compressed file is damaged" if is_compressed else "cannot be read"
        self.head = self._read(HEAD_BYTES)
        self.unread = io.BytesIO(self.head)

    def _read(self, size: int) -> bytes:
        try:
            return self.stream.read(size)
        except UsageError:  # from the hub
            raise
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
def open_source(path: Place, encoding: str) -> Iterator[Source]:
    with path.open("rb") as file, _decompressed(file, path.suffix.lower()) as stream:
        is_compressed = stream is not file
        rewound = _Rewound(path, stream, is_compressed)
        is_plain_file = path.is_file() and not is_compressed
        yield Source(path, io.BufferedReader(rewound, HEAD_BYTES), rewound.head, is_plain_file, encoding)

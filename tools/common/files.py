"""Reading text of any size or compression in bounded memory, and writing a file whole or not at all."""

import codecs
import io
import os
import shutil
from collections.abc import Iterator
from pathlib import Path
from typing import cast

from . import archive
from .cli import UsageError, cause_of, need

_COMPRESSIONS = (".gz", ".bz2", ".xz", ".zst")
_LONGEST_LINE = 1 << 20  # characters; a longer line comes in pieces
_LONGEST_TEXT = 1 << 28  # the log of about three million steps
LINE_COST = 32  # a line takes memory and time even when it is empty


def plain_name(path: Path) -> Path:
    """The path without the suffix of a compression."""
    return path.with_suffix("") if path.suffix.lower() in _COMPRESSIONS else path


def stored_file(path: Path) -> Path | None:
    """The file, or the one that it was compressed to. It may be in an archive."""
    candidates = [path.with_name(path.name + suffix) for suffix in ("", *_COMPRESSIONS)]
    return next(filter(Path.is_file, candidates), None) or next(filter(archive.is_file, candidates), None)


def _decoded_lines(path: Path) -> Iterator[str]:
    need("xopen")
    from xopen import xopen

    try:
        with xopen(archive.packed_file(path) or path, "rb", threads=0) as raw:
            stream = io.BufferedReader(cast(io.RawIOBase, raw))
            if stream.peek(2).startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE)):  # as PowerShell's > writes
                raise UsageError(f"{path} is UTF-16 text; save it as UTF-8")
            with io.TextIOWrapper(stream, "utf-8-sig", "replace") as file:
                while line := file.readline(_LONGEST_LINE):
                    yield line
    except UsageError:
        raise
    except Exception as error:  # each decompressor has exceptions of its own
        cause = getattr(error, "strerror", None) or f"its compression is damaged or cut short ({error})"
        raise UsageError(f"cannot read {path}: {cause}") from error


def read_lines(path: Path) -> Iterator[str]:
    size = 0
    for line in _decoded_lines(path):
        size += len(line) + LINE_COST
        if size > _LONGEST_TEXT:
            limit = f"the limit is {_LONGEST_TEXT:,} characters, with {LINE_COST} added for each line"
            raise UsageError(f"{path} is too long to read ({limit}); thin it out, as with grep val_loss")
        yield line


def write_whole(path: Path, content: bytes) -> None:
    """Write beside the file and then rename, so that a full disk or a kill leaves the old one as it was."""
    target = Path(os.path.realpath(path))
    partial = target.with_name(f".{os.getpid()}.partial")
    try:
        if path.exists() and not path.is_file():  # a device or a pipe must not be replaced
            path.write_bytes(content)
            return
        try:
            partial.write_bytes(content)
            if target.exists():
                shutil.copymode(target, partial)
            partial.replace(target)
        finally:
            partial.unlink(missing_ok=True)
    except OSError as error:
        raise UsageError(f"cannot write {path}: {cause_of(error)}") from error

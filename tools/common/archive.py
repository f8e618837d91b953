"""Seeing the files in a .tar.xz as if they were unpacked. They are read into memory, and never written out.

DIR/logs.tar.xz adds its files to DIR, where a file on the disk takes the place of a packed one of the same name.
Any .tar.xz is also a folder by its own path.
"""

import fnmatch
import functools
import io
import lzma
import os
import tarfile
from collections import defaultdict
from pathlib import Path
from typing import NamedTuple

from .cli import UsageError

_NAME = "logs.tar.xz"
_LARGEST = 1 << 28  # bytes, unpacked: some 400 logs
_REACH = 4  # folders above a file, as in RECORD/SWEEP/VARIANT/seed1/metrics.jsonl


class _Contents(NamedTuple):
    files: dict[Path, bytes]
    folders: dict[Path, set[str]]  # the names in each


def _unpack(archive: Path) -> dict[Path, bytes]:
    too_large = f"it unpacks to more than the limit of {_LARGEST:,} bytes; unpack it, and remove the archive"
    with lzma.open(archive) as stream:
        whole = stream.read(_LARGEST + 1)  # to its end, where the checksum is
    if len(whole) > _LARGEST:
        raise UsageError(f"cannot read {archive}: {too_large}")

    with tarfile.open(fileobj=io.BytesIO(whole), mode="r:") as tar:
        members = [member for member in tar if not member.isdir()]
        if sum(member.size for member in members) > _LARGEST:  # a sparse file is larger than it is stored
            raise UsageError(f"cannot read {archive}: {too_large}")
        files = {}
        for member in members:
            name = Path(member.name)
            is_inside = not name.is_absolute() and ".." not in name.parts
            content = tar.extractfile(member) if member.isfile() and is_inside else None
            if content is None:
                raise UsageError(f"cannot read {archive}: {member.name} is not a plain file inside it")
            files[name] = content.read()
    return files


@functools.lru_cache(maxsize=2)
def _contents(archive: Path, version: tuple[int, int]) -> _Contents:
    """`version` keeps the cache from answering for a file that has since been replaced."""
    try:
        files = _unpack(archive)
    except (lzma.LZMAError, tarfile.TarError, EOFError, ValueError, RecursionError) as error:
        raise UsageError(f"cannot read {archive}: it is damaged or cut short ({error})") from error
    folders = defaultdict(set)
    for file in files:
        for path in (file, *file.parents[:-1]):
            folders[path.parent].add(path.name)
    return _Contents(files, dict(folders))


def _is_archive(path: Path) -> bool:
    return path.name.endswith(".tar.xz") and path.is_file()


def _is_packed(folder: Path) -> bool:
    """Beside a folder named logs, the archive is a backup of that."""
    return (folder / _NAME).is_file() and not (folder / "logs").is_dir()


def _look_up(path: Path) -> tuple[_Contents, Path]:
    """The nearest archive that may hold the path, and the name that it would have there."""
    path = Path(os.path.realpath(path))
    for height, top in enumerate([path, *path.parents]):
        if _is_archive(top):
            archive = top
        elif height <= _REACH and _is_packed(top):
            archive = top / _NAME
        else:
            continue
        status = archive.stat()
        return _contents(archive, (status.st_mtime_ns, status.st_size)), path.relative_to(top)
    return _Contents({}, {}), path


def packed_file(path: Path) -> io.BytesIO | None:
    """The file, if only an archive has it."""
    if path.exists():
        return None
    contents, name = _look_up(path)
    return io.BytesIO(contents.files[name]) if name in contents.files else None


def is_file(path: Path) -> bool:
    return (path.is_file() and not _is_archive(path)) or packed_file(path) is not None


def is_dir(path: Path) -> bool:
    if path.exists():
        return path.is_dir() or _is_archive(path)
    contents, name = _look_up(path)
    return name in contents.folders


def exists(path: Path) -> bool:
    return path.exists() or is_file(path) or is_dir(path)


def entries(folder: Path, pattern: str = "*") -> list[Path]:
    """In name order, with the archive's files in place of the archive."""
    contents, name = _look_up(folder)
    names = set(os.listdir(folder) if folder.is_dir() else [])
    if _is_packed(folder):
        names.remove(_NAME)
    names |= contents.folders.get(name, set())
    return [folder / name for name in sorted(fnmatch.filter(names, pattern))]

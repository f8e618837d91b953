"""Which files the inputs stand for."""

import os
from collections.abc import Callable, Iterator
from pathlib import Path

from train_gpt import require

from ._formats import ENDINGS, READABLE, format_of
from ._output import OWN_SHARD_NAME, has_shard_header, record_files

UNKNOWN_TYPE = "unknown file type; give it by name to read it as text"

Skipped = Callable[[Path, str], None]  # is told each path that is left out, and why


def _walk(folder: Path, skipped: Skipped, above: tuple[Path, ...] = ()) -> Iterator[Path]:
    """The files below `folder` that are not hidden, in name order, through links too."""
    above = (*above, folder.resolve())
    for path in sorted(folder.iterdir()):
        if path.name.startswith("."):
            continue
        if path.is_file():
            yield path
        elif not path.is_dir():
            skipped(path, "not a regular file" if path.exists() else "a link to nothing")
        elif any(parent.is_relative_to(path.resolve()) for parent in above):
            skipped(path, "a link back to a folder that holds it")
        else:
            yield from _walk(path, skipped, above)


def _is_wanted(path: Path, format: str | None) -> bool:
    """With --format, the files whose names say that format or none. Otherwise, the known endings."""
    named = ENDINGS.get(format_of(path))
    if format is None:
        return named is not None
    kin = {"json": "jsonl", "unquoted-tsv": "tsv", "shard": "uint16", "uint32": "uint16", "uint64": "uint16"}
    return named in (None, kin.get(format, format))


def _files_in(folder: Path, skipped: Skipped, format: str | None) -> list[Path]:
    files = []
    for path in _walk(folder, skipped):
        if path.suffix == ".json" and path in record_files(path.parent):
            continue
        if _is_wanted(path, format):
            files.append(path)
        else:
            skipped(path, f"its ending is not that of --format {format}" if format else UNKNOWN_TYPE)
    require(files, f"{folder} holds no file that ends in {', '.join(sorted(READABLE))}; --format reads any other")

    # Beside other input, our own shards are an earlier result: reading them would double the corpus.
    earlier = {path for path in files if OWN_SHARD_NAME.fullmatch(path.name) and has_shard_header(path)}
    if len(earlier) == len(files):
        return files
    for path in sorted(earlier):
        skipped(path, "one of the shards of an earlier run; give it by name to read it")
    return [path for path in files if path not in earlier]


def find_files(inputs: list[Path], skipped: Skipped, format: str | None = None) -> list[Path]:
    """Each file once. One that is given by name may have any ending."""
    files = []
    for given in inputs:
        require(given.exists(), f"{given} does not exist")
        files += _files_in(given, skipped, format) if given.is_dir() else [given]
    return list({os.path.realpath(path): path for path in files}.values())

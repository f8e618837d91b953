"""Which files the inputs stand for."""

import os
import re
from collections import Counter
from collections.abc import Callable, Container, Iterable, Iterator
from pathlib import Path
from typing import TypeVar

from train_gpt import UsageError, require

from ..common import limits
from ..common.output import OWN_SHARD_NAME, RECORD_NAMES, record_files
from ..common.shards import has_shard_header
from .configurations import one_configuration
from .formats import CODE, ENDINGS, format_of
from .hub import HubPath, Place, files_of

UNKNOWN_TYPE = "unknown file type; give it by name to read it as text"
MOST_NAMED = 10  # of the files that are skipped for one reason
ABOUT_THE_DATA = re.compile(r"(readme|licen[cs]e)(\.\w+)?", re.IGNORECASE)

Skipped = Callable[[Place, str], None]  # is told each path that is left out, and why
_Kind = TypeVar("_Kind", Path, HubPath)


def _walk(top: Path, skipped: Skipped) -> Iterator[Path]:
    """The files below `top` that are not hidden, in name order, through links too. Each folder is entered once."""
    entered = set()
    entries = 0

    def below(folder: Path, above: tuple[Path, ...]) -> Iterator[Path]:
        nonlocal entries
        require(len(above) <= limits.FOLDER_DEPTH, f"{top} is deeper than the limit of {limits.FOLDER_DEPTH} folders")
        above = (*above, folder.resolve())
        entered.add(above[-1])
        names = os.listdir(folder)
        entries += len(names)
        if entries > limits.FILES:
            raise UsageError(f"{top} holds more than the limit of {limits.FILES:,} files; join them as JSON Lines")
        for path in (folder / name for name in sorted(names) if not name.startswith(".")):
            if path.is_file():
                yield path
            elif not path.is_dir():
                skipped(path, "not a regular file" if path.exists() else "a link to nothing")
            elif path.is_symlink() and any(parent.is_relative_to(path.resolve()) for parent in above):
                skipped(path, "a link back to a folder that holds it")
            elif path.resolve() not in entered:
                yield from below(path, above)

    return below(top, ())


def _is_wanted(path: Place, format: str | None) -> bool:
    """With --format, the files whose names say that format or none. Otherwise, the known endings."""
    named = ENDINGS.get(format_of(path))
    if format is None:
        return named is not None
    kin = {"json": "jsonl", "quoted-tsv": "tsv", "unquoted-tsv": "tsv"}
    kin |= dict.fromkeys(["shard", "uint32", "uint64"], "uint16")
    return named in (None, kin.get(format, format))


def _wanted(found: Iterable[_Kind], folder: Place, skipped: Skipped, format: str | None) -> list[_Kind]:
    files = []
    for path in found:
        if _is_wanted(path, format):
            files.append(path)
        else:
            skipped(path, f"its ending is not that of --format {format}" if format else UNKNOWN_TYPE)
    known = ", ".join(sorted(ENDINGS.keys() - CODE))
    require(files, f"{folder} holds no source code, and no file that ends in {known}; --format reads any other")
    return files if format else _without_scripts(files, skipped)


def _without_scripts(files: list[_Kind], skipped: Skipped) -> list[_Kind]:
    """Source code is text, unless it has only come along with larger tables or token files."""

    def size(paths: Iterable[Place]) -> int:
        return sum(path.size if isinstance(path, HubPath) else path.stat().st_size for path in paths)

    code = {path for path in files if format_of(path) in CODE}
    if not code or size(code) >= size(path for path in files if ENDINGS[format_of(path)] != "text"):
        return files
    return _without(files, code, "it is a script beside the data", skipped)


def _files_in(folder: Path, skipped: Skipped, format: str | None) -> list[Path]:
    found = _walk(folder, skipped)
    found = (path for path in found if not (path.name in RECORD_NAMES and path in record_files(path.parent)))
    files = _wanted(found, folder, skipped, format)

    # Beside other input, our own shards are an earlier result: reading them would double the corpus.
    earlier = {path for path in files if OWN_SHARD_NAME.fullmatch(path.name) and has_shard_header(path)}
    if len(earlier) < len(files):
        files = _without(files, earlier, "one of the shards of an earlier run", skipped)
    if any(ENDINGS.get(format_of(path), "text") != "text" for path in files):
        cards = {path for path in files if ABOUT_THE_DATA.fullmatch(path.name)}
        files = _without(files, cards, "it describes the data set", skipped) if len(cards) < len(files) else files
    return files


def _files_on_hub(given: HubPath, note: Callable[[str], None], skipped: Skipped, format: str | None) -> list[HubPath]:
    """As in a folder, but there a README is always the data set's card."""
    files, card = files_of(given)
    if files == [given]:
        return files
    with_shards = {file.path.parent for file in files if OWN_SHARD_NAME.fullmatch(file.name)}
    files = [file for file in files if not (file.name in RECORD_NAMES and file.path.parent in with_shards)]
    cards = {file for file in files if ABOUT_THE_DATA.fullmatch(file.name)}
    files = _without(files, cards, "it describes the data set", skipped)
    return _wanted(one_configuration(given, files, card, note), given, skipped, format)


def _without(files: list[_Kind], unwanted: set[_Kind], why: str, skipped: Skipped) -> list[_Kind]:
    for path in sorted(unwanted):
        skipped(path, f"{why}; give it by name to read it")
    return [path for path in files if path not in unwanted]


def identity(path: Place) -> Place:
    """The same for all the names of one file."""
    return path if isinstance(path, HubPath) else Path(os.path.realpath(path))


def input_of(path: Place, inputs: Container[Place]) -> Place:
    """The one through which the file was found."""
    if isinstance(path, HubPath):
        return path.given or path
    return next((place for place in (path, *path.parents) if place in inputs), path)


def find_files(inputs: list[Place], note: Callable[[str], None], format: str | None = None) -> list[Place]:
    """Each file once. One that is given by name may have any ending."""

    counts: Counter[str] = Counter()

    def skipped(path: Place, why: str) -> None:
        counts[why] += 1
        if counts[why] <= MOST_NAMED:
            note(f"skipping {path}: {why}")

    files: list[Place] = []
    for given in inputs:
        if isinstance(given, HubPath):
            found = _files_on_hub(given, note, skipped, format)
            size = sum(file.size for file in found)
            note(f"{given}: {len(found)} file(s), {size / 1e6:,.1f} MB, at revision {found[0].commit}")
            files += found
        else:
            require(given.exists(), f"{given} does not exist")
            files += _files_in(given, skipped, format) if given.is_dir() else [given]
    for why, count in counts.items():
        if count > MOST_NAMED:
            note(f"skipping {count - MOST_NAMED} more file(s): {why}")
    return list({identity(path): path for path in files}.values())

"""Which configuration of a data set on the hub is read. Several often hold the same text."""

import dataclasses
import shlex
from collections import defaultdict
from collections.abc import Callable, Iterator
from pathlib import PurePosixPath
from typing import Any

from train_gpt import UsageError, require

from .hub import WILDCARD, HubPath, matches
from .splits_by_name import split_named

CONVERTED = "refs/convert/parquet"  # the hub's own copy, which has no card, and a folder for each configuration
MOST_LISTED = 20

_Files = dict[str, list[HubPath]]  # by configuration


def _patterns(data_files: Any) -> Iterator[str]:
    """A card gives one pattern, a list of them, or either of those for each split."""
    if isinstance(data_files, str):
        yield data_files
    elif isinstance(data_files, dict):
        yield from _patterns(data_files.get("path") or list(data_files.values()))
    elif isinstance(data_files, list):
        for item in data_files:
            yield from _patterns(item)


def _declared_files(declared: dict[str, Any], paths: dict[str, HubPath]) -> list[HubPath]:
    found: set[HubPath] = set()
    for text in _patterns(declared.get("data_files") or "**"):
        pattern = PurePosixPath(str(declared.get("data_dir") or ""), text)
        start = WILDCARD.split(str(pattern))[0]  # a quick first test: there may be thousands of both
        near = (file for path, file in paths.items() if path.startswith(start))
        found.update(file for file in near if matches(file.path.parts, pattern.parts))
    return sorted(found)


def _by_card(files: list[HubPath], card: dict[str, Any]) -> tuple[_Files, str]:
    """The configurations that have any of these files, and the name of the default."""
    paths = {str(file.path): file for file in files}
    listed = card.get("configs")
    found = {}
    default = "default"
    for declared in listed if isinstance(listed, list) else []:
        if not isinstance(declared, dict):  # an old card has only names
            continue
        name = str(declared.get("config_name", "default"))
        if declared.get("default"):
            default = name
        if own := _declared_files(declared, paths):
            found[name] = own
    return found, default


def _has_own_splits(files: list[HubPath]) -> bool:
    splits = {split_named(part) for file in files for part in file.path.parts[1:]}
    return "train" in splits and not splits.isdisjoint(["val", "test"])


def _by_folder(files: list[HubPath]) -> _Files:
    """With no card to say so, folders at the top are configurations if several have their own held-out text."""
    folders = defaultdict(list)
    for file in files:
        if len(file.path.parts) > 1:
            folders[file.path.parts[0]].append(file)
    is_converted = any(file.revision == CONVERTED for file in files)
    return dict(folders) if is_converted or sum(map(_has_own_splits, folders.values())) > 1 else {}


def _listed(found: _Files) -> str:
    names = list(found)
    more = f" and {len(names) - MOST_LISTED} more" if len(names) > MOST_LISTED else ""
    return ", ".join(names[:MOST_LISTED]) + more


def one_configuration(
    given: HubPath, files: list[HubPath], card: dict[str, Any], note: Callable[[str], None]
) -> list[HubPath]:
    """Of the `files` that `given` stands for, those to read."""
    if not given.configuration and given.fixed != given.path:  # a pattern says just what is wanted
        return files
    found, default = _by_card(files, card)
    found = found or _by_folder(files)
    if given.configuration:
        cause = f"no such configuration is there; there are {_listed(found) or 'none'}"
        require(given.configuration in found, f"{given}: {cause}")
        return found[given.configuration]
    if not found:
        return files
    if given.path.parts and len(set().union(*found.values())) in map(len, found.values()):
        return files  # a folder within one configuration

    if len(found) > 1 and default not in found:
        example = shlex.quote(str(dataclasses.replace(given, configuration=next(iter(found)))))
        everything = shlex.quote(f"{given}/*")
        raise UsageError(
            f"{given} has {len(found)} configurations and no default: {_listed(found)}; "
            f"choose one, as in {example}, or take every file with {everything}"
        )
    name = default if default in found else next(iter(found))
    if len(found[name]) < len(files):
        note(f"{given}: reading the configuration {name}, which has {len(found[name])} of its {len(files)} files")
    return found[name]

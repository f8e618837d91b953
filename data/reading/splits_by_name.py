"""A data set's own splits, as the names of its files and folders give them."""

import os
import re
from collections import defaultdict
from collections.abc import Callable, Iterable, Sequence
from pathlib import Path
from typing import NamedTuple

from .formats import CODE, ENDINGS, format_of
from .hub import HubPath, Place
from .source import COMPRESSED

SPLIT_WORDS = {
    **dict.fromkeys(["train", "training"], "train"),
    **dict.fromkeys(["val", "valid", "validation", "dev", "devel", "development", "eval", "evaluation"], "val"),
    **dict.fromkeys(["test", "testing", "holdout", "heldout"], "test"),
}
FILLERS = {"of", "part", "shard", "chunk", "set", "split", "data", "dataset", "raw", "tokens"}
FILLERS |= {ending[1:] for ending in (*ENDINGS, *COMPRESSED) if ending not in CODE}
JOINED = re.compile(rf"\b({'|'.join(SPLIT_WORDS)})(set|data|\d+)\b")  # as in testset and dev2


class Splits(NamedTuple):
    train: list[Place]
    val: list[Place]
    test: list[Place]


class _Name(NamedTuple):
    split: str | None  # that one of its words stands for
    rest: tuple[str, ...]  # its other words, without numbers and fillers


def _parse(name: str) -> _Name:
    spaced = re.sub(r"[\W_]+|(?<=[a-z])(?=[A-Z])", " ", name).lower()
    words = JOINED.sub(r"\1", spaced).split()
    splits = {SPLIT_WORDS[word] for word in words if word in SPLIT_WORDS}
    rest = tuple(word for word in words if word.isalpha() and word not in SPLIT_WORDS and word not in FILLERS)
    if "train" in splits:
        return _Name("train" if len(splits) == 1 else None, rest)  # train_test_split is neither
    return _Name("test" if "test" in splits else "val" if splits else None, rest)


def split_named(name: str) -> str | None:
    """The split that a word of the name stands for: train, val or test."""
    return _parse(name).split


def _labels(siblings: Iterable[Path], is_near: Callable[[Path], bool]) -> dict[Path, str]:
    """A word such as "test" may be just a word. It names a split if it is all that the name says, if "train" stands
    beside it, or if another name differs in nothing else: ptb.test.txt and ptb.train.txt."""
    names = {path: _parse(path.name) for path in siblings}
    has_train = _Name("train", ()) in names.values()
    splits_of = defaultdict(set)
    for name in names.values():
        splits_of[name.rest].add(name.split)

    labels = {}
    for path, name in names.items():
        if name.split and path != Path("/dev"):
            says_only_that = not name.rest and is_near(path)
            if says_only_that or has_train or len(splits_of[name.rest]) > 1:
                labels[path] = name.split
    return labels


def _absolute(path: Place) -> Path:
    if isinstance(path, HubPath):
        return Path("/hf:", path.repository, path.fixed)
    return Path(os.path.abspath(path))  # not resolved: the hub's cache links names to hashes


def own_splits(files: Sequence[Place], inputs: Sequence[Place]) -> Splits:
    """`files` are those found in `inputs`. Only the part of their paths in which they differ counts."""
    if any(format_of(path) in CODE for path in files):  # there train.py, eval.py and test/ are parts of a program
        return _splits_of_a_program(files, inputs)
    places = [_absolute(path) for path in files]
    given = {_absolute(path) for path in inputs}
    holding_given_files = {place.parent for place in places if place in given}

    def is_near(path: Path) -> bool:
        """Far above the inputs, as in ~/dev/corpus/, a name alone says too little."""
        return path in holding_given_files or not given.isdisjoint([path, *path.parents])

    common = Path(os.path.commonpath(places or [Path("/")]))
    children: dict[Path, set[Path]] = defaultdict(set)
    for place in places:
        while place != common and place not in children[place.parent]:
            children[place.parent].add(place)
            place = place.parent
    labels = {path: split for siblings in children.values() for path, split in _labels(siblings, is_near).items()}
    if not labels:
        return Splits(list(files), [], [])

    splits = Splits([], [], [])
    for path, place in zip(files, places, strict=True):
        named = {labels.get(step) for step in (place, *place.parents)}
        (splits.test if "test" in named else splits.val if "val" in named else splits.train).append(path)
    # The parts of one split, as in test/0.txt and test/1.txt or test-0.txt and test-1.txt, are what was asked for.
    return Splits(list(files), [], []) if len(files) in map(len, splits) else splits


def _splits_of_a_program(files: Sequence[Place], inputs: Sequence[Place]) -> Splits:
    """Only the other files can be held out by their names."""
    others = own_splits([path for path in files if format_of(path) not in CODE], inputs)
    held = {*others.val, *others.test}
    return Splits([path for path in files if path not in held], others.val, others.test)

"""From the inputs to the sources that are mixed: the files of each to train on, and those to hold out."""

import dataclasses
from argparse import Namespace
from collections.abc import Callable, Sequence

from train_gpt import require

from ..common import limits
from ..reading.folders import find_files, identity, input_of
from ..reading.formats import ENDINGS, format_of
from ..reading.hub import HubPath, Place
from ..reading.source import COMPRESSED
from ..reading.splits_by_name import Splits, own_splits
from .mix import spread

MANY_INPUTS = 20
SMALL_FILE_BYTES = 100_000
PACKING = 3  # about how many times its own size a compressed file holds
MARGIN = 2  # for a share that is known only from the sizes of files, or in tokens and not in characters


@dataclasses.dataclass
class Input:
    """One source: a file, a folder, or a data set on the hub."""

    name: str
    files: list[Place]
    weight: float | None = None  # all sources' add up to 1
    val: list[Place] = dataclasses.field(default_factory=list)  # its own validation split


@dataclasses.dataclass
class Plan:
    sources: list[Input]
    val: list[Input]  # validation text that is given for all the sources together
    splits: Splits

    def rooms(self) -> list[float]:
        """Each source's part of the most that is held out, which must be known before the later ones are read."""
        sizes = [source.weight or sum(map(_text_size, source.files)) for source in self.sources]
        total = sum(sizes)
        return [min(1, MARGIN * size / total) if size else 1 for size in sizes]


def some_of(places: Sequence[object]) -> str:
    more = f" and {len(places) - 3} more" if len(places) > 3 else ""
    return ", ".join(map(str, places[:3])) + more


def _text_size(path: Place) -> int:
    """Roughly, and 0 for a pipe."""
    if not path.is_file():
        return 0
    size = path.size if isinstance(path, HubPath) else path.stat().st_size
    is_packed = path.suffix.lower() in COMPRESSED or ENDINGS.get(format_of(path)) == "parquet"
    return size * PACKING if is_packed else size


def _find_splits(args: Namespace, note: Callable[[str], None]) -> Splits:
    """The files to train on, to validate on, and only to keep from training."""
    files = find_files(args.inputs, note, args.format)
    train, val, test = Splits(files, [], []) if args.ignore_splits else own_splits(files, args.inputs)
    advice = "--ignore-splits takes them as any other file"
    require(train or not files, f"by their names, {some_of(files)} hold no training text; {advice}")
    if args.val:
        val, test = find_files(args.val, note, args.format), val + test
        held = set(map(identity, val))
        train, test = ([path for path in paths if identity(path) not in held] for paths in (train, test))
    elif val:
        note(f"note: the validation text is {some_of(val)}, as the names say; {advice}")
    if test:
        note(f"note: keeping {some_of(test)} out of training, as the names say; {advice}")
    return Splits(train, val, test)


def _by_input(files: Sequence[Place], inputs: Sequence[Place]) -> dict[Place, list[Place]]:
    """In the order of the inputs, which is that of the weights."""
    groups: dict[Place, list[Place]] = {given: [] for given in inputs}
    for path in files:
        groups[input_of(path, groups)].append(path)
    return {given: paths for given, paths in groups.items() if paths}


def _with_small_files_joined(sources: list[Input]) -> list[Input]:
    """Of a shell's glob of stories, some should be held out whole, as from a folder, and not the end of each."""

    def is_small(source: Input) -> bool:
        if not source.files:  # the demo corpus
            return False
        path = source.files[0]
        return source.name == str(path) and path.is_file() and _text_size(path) < SMALL_FILE_BYTES

    small = [source.files[0] for source in sources if is_small(source)]
    if len(small) <= MANY_INPUTS:
        return sources
    order = sorted(range(len(small)), key=spread)
    joined = Input(f"{len(small)} small files", [small[index] for index in order])
    return [*(source for source in sources if not is_small(source)), joined]


def _weigh(sources: Sequence[Input], weights: Sequence[float]) -> None:
    for source, weight in zip(sources, weights, strict=True):
        source.weight = weight / sum(weights)


def check_weights(weights: Sequence[float]) -> None:
    least, most = limits.WEIGHTS
    for weight in weights:
        require(least <= weight <= most, f"--weights {weight:g}: each must be from {least:g} to {most:g}")


def make_plan(args: Namespace, note: Callable[[str], None]) -> Plan:
    splits = _find_splits(args, note)
    train = _by_input(splits.train, args.inputs)
    val = _by_input(splits.val, args.val or args.inputs)
    are_own = not args.val and val.keys() <= train.keys()
    sources = [Input(str(given), files, val=val.get(given, []) if are_own else []) for given, files in train.items()]
    if args.demo:
        sources = [Input("the demo corpus", [])]
    require(sources, f"too little text in {some_of(args.inputs)} for a train shard")
    given_val = [] if are_own else [Input(str(given), files) for given, files in val.items()]

    if args.weights:
        names = some_of([source.name for source in sources])
        require(
            len(args.weights) == len(sources),
            f"--weights has {len(args.weights)} number(s) for {len(sources)} source(s) of training text: {names}; "
            "a folder is one source, and so is each file of a shell's pattern",
        )
        _weigh(sources, args.weights)
        if len(given_val) == len(sources):
            _weigh(given_val, args.weights)
        return Plan(sources, given_val, splits)

    is_remote = any(isinstance(given, HubPath) for given in train)
    require(
        not (is_remote and args.max_tokens and len(sources) > 1),
        "--max-tokens needs --weights to mix a data set on the hub, whose size is unknown until all of it is fetched",
    )
    return Plan(_with_small_files_joined(sources), given_val, splits)

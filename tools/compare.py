"""Compare groups of runs: tables, tests, a plot, a diff of settings and source."""

import argparse
import difflib
import importlib
import json
import shlex
import sys
from collections.abc import Iterator, Sequence
from dataclasses import replace
from pathlib import Path

if __spec__ is None:  # started by path
    sys.path[0] = str(Path(__file__).resolve().parents[1])
    sys.exit(importlib.import_module("tools.compare").main())

from .common.cli import UsageError, guarded, need, note
from .common.sources import SCRIPT, split_source, write_source
from .runs import report, scaling
from .runs.groups import Group, kept_apart, like_with_like, read_group
from .runs.likeness import changed_settings
from .runs.logs import Run
from .runs.metrics import gather_metrics
from .runs.plot import plot, plot_metrics, plot_scaling


def diff(base: Group, other: Group) -> Iterator[str]:
    """Each group's first run stands for it."""
    if not (base.runs and other.runs):
        yield f"{base.name} and {other.name}: a published result has no settings or source to compare\n"
        return
    a, b = base.runs[0], other.runs[0]
    yield f"settings of {a.file} -> {b.file}\n"
    if a.settings and b.settings:
        changes = [f"{name}: {before} -> {after}" for name, (before, after) in changed_settings(a, b).items()]
        yield from (f"  {change}\n" for change in changes or ["the same"])
    else:
        yield "  not in both logs\n"
    if not (a.source and b.source):
        yield f"no source in {b.file if a.source else a.file}\n"
    elif a.source == b.source:
        yield "the sources are the same\n"
    else:
        yield from _source_diff(a, b)


def _source_diff(a: Run, b: Run) -> Iterator[str]:
    """The script first, and then the package's files."""
    before, after = (split_source(run.source or "") for run in (a, b))
    only_one_has_the_package = (len(before) == 1) != (len(after) == 1)
    for name in [SCRIPT] if only_one_has_the_package else before | after:
        old, new = (files.get(name, "").splitlines(keepends=True) for files in (before, after))
        within = "" if name == SCRIPT else f": {name}"
        yield from difflib.unified_diff(old, new, a.file + within, b.file + within)
    if only_one_has_the_package:
        yield f"only {b.file if len(before) == 1 else a.file} has the package\n"


def extract(groups: Sequence[Group], folder: Path) -> None:
    sources = {run.source for group in groups for run in group.runs}
    if len(sources) != 1 or None in sources:
        cause = "several different sources" if len(sources - {None}) > 1 else "a run with no source"
        raise UsageError(f"--extract takes logs of one source, and found {cause if sources else 'no log'}")
    run = next(run for group in groups for run in group.runs)
    assert run.source is not None
    print(f"wrote {write_source(split_source(run.source), folder)}")
    if command := run.header_line("Command"):
        try:
            print(f"It was run as: {report.printable(shlex.join(shlex.split(command)))}")
        except ValueError as error:
            note(f"the logged command is damaged: {error}")


def run(argv: Sequence[str]) -> None:
    parser = argparse.ArgumentParser(description=__doc__, allow_abbrev=False)
    parser.add_argument("groups", nargs="+", metavar="GROUP", help="a log, a folder or .tar.xz, or a published result")
    parser.add_argument("--target", type=float, default=3.28, help="the loss to get below (3.28)")
    parser.add_argument("--plot", type=Path, metavar="FILE", help="draw the curves to a .png, .svg or .pdf")
    parser.add_argument(
        "--metric", action="append", metavar="NAME", help="plot this of metrics.jsonl instead; repeat it, or use a *"
    )
    parser.add_argument("--split", action="store_true", help="also keep runs of different sources apart")
    parser.add_argument("--best", action="store_true", help="take each run at its lowest validation, not its last")
    parser.add_argument("--scaling", action="store_true", help="fit loss against FLOPs, with a group for each size")
    output = parser.add_mutually_exclusive_group()
    output.add_argument("--json", action="store_true", help="print one object")
    output.add_argument("--markdown", action="store_true", help="print tables for a pull request")
    output.add_argument("--diff", action="store_true", help="print how settings and source differ from the first group")
    output.add_argument("--extract", type=Path, metavar="DIR", help="write out the logged script, and its package")
    args = parser.parse_args(argv)
    if not 0 < args.target < float("inf"):
        raise UsageError(f"--target {args.target}: must be a positive number")
    if args.metric and not args.plot:
        raise UsageError("--metric chooses what is plotted; add --plot FILE")
    tables = not (args.extract or args.diff)
    if args.scaling and (args.metric or not tables):
        raise UsageError(
            "--scaling goes with --plot, --json and --markdown, and not with --metric, --diff or --extract"
        )
    need(*["scipy"] * tables, *["matplotlib"] * bool(args.plot))

    groups = [part for name in args.groups for part in kept_apart(read_group(name, note), by_source=args.split)]
    if args.best:
        groups = [replace(group, runs=[run.stopped_at_its_best() for run in group.runs]) for group in groups]
    if args.scaling:
        curve = scaling.analyse(scaling.sizes_of(groups))
        print(json.dumps(curve, indent=1) if args.json else scaling.render(curve, args.markdown))
        if args.plot:
            plot_scaling(curve, args.plot)
        return
    if args.diff and len(groups) < 2:
        raise UsageError("--diff needs two groups")
    metrics = gather_metrics(groups, args.metric, note) if args.metric else None
    if args.extract:
        extract(groups, args.extract)
    elif args.diff:
        for line in (line for group in groups[1:] for line in diff(groups[0], group)):
            # A terminal code in somebody's source could wipe a changed line from the screen.
            print("\t".join(map(report.printable, line.removesuffix("\n").split("\t"))))
    else:
        result = report.compare(groups, args.target)
        print(json.dumps(result, indent=1) if args.json else report.render(result, args.markdown))
    if metrics:
        plot_metrics([group.name for group in groups], metrics, args.plot)
    elif args.plot:
        plot(like_with_like(groups), args.target, args.plot)


def main() -> int:
    return guarded(run)


if __name__ == "__main__":
    sys.exit(main())

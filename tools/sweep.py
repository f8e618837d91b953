"""Run named variants over several seeds, and leave a folder fit for records/.

    python tools/sweep.py --out DIR --seeds 1 2 3 --variant base= --variant "no-smear=--no-smear" -- --preset tiny
    python tools/sweep.py --out DIR --variant base= --variant "idea=fork.py --my-flag" -- --preset tiny
    python tools/sweep.py --out DIR --grid muon-lr=0.01,0.02 cooldown-frac=0.4,0.6 -- --preset tiny

Flags after -- go to every run. Start it again to go on after an interruption.
"""

import argparse
import importlib
import shlex
import signal
import sys
from collections.abc import Sequence
from pathlib import Path

if __spec__ is None:  # started by path
    sys.path[0] = str(Path(__file__).resolve().parents[1])
    sys.exit(importlib.import_module("tools.common.scripts").start("tools.sweep", takes_script=False))

import train_gpt as tg
from looped_nanogpt.run.checkpoints import list_checkpoints

from .common.cli import UsageError, guarded, need, note
from .runs import report, scaling, stats
from .runs.groups import Group, kept_apart, like_with_like
from .runs.plot import plot, plot_grid, plot_scaling
from .sweeping.fit import common_fit
from .sweeping.processes import locked, run_all
from .sweeping.readme import check_readme, update_readme
from .sweeping.variants import (
    Fork,
    GridPoint,
    Stock,
    cross_with_grid,
    is_done,
    last_run,
    parse_grid,
    parse_variants,
    trainer_of,
)

_MOST_SEEDS = 1000


def _draw_grid(groups: Sequence[Group], points: dict[str, GridPoint], path: Path) -> str | None:
    """Returns a line on the best point, or None if no run has finished."""
    losses = {group.name: loss for group in groups if group.name in points and (loss := stats.finals(group, "loss"))}
    if not losses:
        return None
    settings = next(iter(points.values()))
    grid = {setting: list(dict.fromkeys(point[setting] for point in points.values())) for setting in settings}
    plot_grid(grid, [(points[name], loss) for name, loss in losses.items()], path)
    best = min(losses, key=lambda name: losses[name].mean)
    return f"Lowest mean loss: {best}. The best of many is partly lucky, so confirm it on other seeds."


def write_record(
    folder: Path,
    logs: dict[str, list[Path]],
    target: float,
    argv: Sequence[str],
    points: dict[str, GridPoint] | None = None,
    fit_scaling: bool = False,
) -> str:
    """Write the README and the plots, and return the tables for the console. `points` are the variants' on a grid."""
    runs = {log: last_run(log) for paths in logs.values() for log in paths}
    groups = [Group(name, [run for log in paths if (run := runs[log])]) for name, paths in logs.items()]
    groups = [part for group in groups if group.runs for part in kept_apart(group)]
    missing = [f"{name}/{log.stem}" for name, paths in logs.items() for log in paths if not runs[log]]

    command = shlex.join(["python", "tools/sweep.py", *argv])
    paragraphs = ["\n".join("    " + line for line in command.splitlines())]
    shown = "no run wrote a log"
    if groups:
        result = report.compare(groups, target)
        shown = report.render(result, curves=False)
        groups = like_with_like(groups)
        plot(groups, target, folder / "loss.png")
        paragraphs.append(report.render(result, markdown=True, curves=False))
        paragraphs.append("![Validation loss by step and by time](loss.png)")
    if points and (best := _draw_grid(groups, points, folder / "grid.png")):
        shown += f"\n\n{best}"
        paragraphs += [report.escape_markdown(best), "![Final loss against each setting](grid.png)"]
    if fit_scaling:
        try:
            curve = scaling.analyse(scaling.sizes_of([group for group in groups if group.finished]))
            plot_scaling(curve, folder / "scaling.png")
            shown += f"\n\n{scaling.render(curve, markdown=False)}"
            paragraphs += [scaling.render(curve, markdown=True), "![Final loss against FLOPs](scaling.png)"]
        except UsageError as error:  # the rest of the record is still worth having
            note(f"warning: {error}")
    if missing:
        paragraphs.append(f"Failed before writing a log: {report.escape_markdown(', '.join(missing))}.")
    update_readme(folder / "README.md", report.escape_markdown(folder.resolve().name), "\n\n".join(paragraphs))
    return shown


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter, allow_abbrev=False
    )
    parser.add_argument("--out", type=Path, required=True, metavar="DIR", help="the sweep's folder")
    parser.add_argument(
        "--variant", action="append", metavar="NAME=FLAGS", help="the first is the base; a script may precede the flags"
    )
    parser.add_argument(
        "--grid", nargs="+", action="extend", metavar="SETTING=A,B", help="run each variant at every combination"
    )
    parser.add_argument("--script", metavar="FILE", help="the fork for variants that name none (train_gpt.py)")
    parser.add_argument("--seeds", nargs="+", type=int, default=[1, 2, 3], metavar="N", help="(1 2 3)")
    parser.add_argument("--nproc", type=int, default=1, metavar="N", help="ranks per run, under torchrun (1)")
    parser.add_argument("--jobs", type=int, default=1, metavar="N", help="CPU runs at a time, sharing the cores (1)")
    parser.add_argument("--target", type=float, default=3.28, help="the loss to get below (3.28)")
    parser.add_argument("--scaling", action="store_true", help="the variants are sizes: also fit loss against FLOPs")
    return parser


def _work_left(
    trainers: dict[str, Stock | Fork], logs: dict[str, list[Path]], seeds: Sequence[int]
) -> tuple[list[tuple[str, int, Path]], set[Path]]:
    """The runs still to do, in order, and the logs of those that can go on from a checkpoint."""
    names = list(trainers)
    queue = []
    resumable = set()
    for index, seed in enumerate(seeds):
        first = index % len(names)  # each seed starts one variant later, so that drift hits all alike
        for name in names[first:] + names[:first]:
            log = logs[name][index]
            earlier = last_run(log)
            if is_done(log, earlier, trainers[name]):
                continue
            queue.append((name, seed, log))
            has_checkpoint = log.exists() and list_checkpoints(log.with_suffix(""))
            if earlier and has_checkpoint and trainers[name].can_resume(earlier):
                resumable.add(log)
    return queue, resumable


def run(argv: Sequence[str]) -> int:
    cut = argv.index("--") if "--" in argv else len(argv)
    args = _parser().parse_args(argv[:cut])
    if not (args.variant or args.grid):
        raise UsageError("give at least one --variant, or a --grid (see --help)")
    if min(args.nproc, args.jobs) < 1 or min(args.seeds) < 0 or len(set(args.seeds)) < len(args.seeds):
        raise UsageError("--nproc and --jobs must be at least 1, and --seeds distinct and at least 0")
    if len(args.seeds) > _MOST_SEEDS:
        raise UsageError(f"--seeds: the limit is {_MOST_SEEDS} of them")
    if not 0 < args.target < float("inf"):
        raise UsageError(f"--target {args.target}: must be a positive number")
    need("scipy", "matplotlib", "xopen")

    variants = parse_variants(args.variant or ["base="], argv[cut + 1 :], args.script)
    points = None
    if args.grid:
        variants, points = cross_with_grid(variants, parse_grid(args.grid), named=bool(args.variant))
    trainers = {name: trainer_of(name, words) for name, words in variants.items()}
    if args.jobs > 1 and any(tg.wants_gpu(trainer.device) for trainer in trainers.values()):
        raise UsageError("--jobs is for CPU runs: these would all take the same GPUs")
    logs = {name: [args.out / name / f"seed{seed}.txt" for seed in args.seeds] for name in variants}
    check_readme(args.out / "README.md")

    args.out.mkdir(parents=True, exist_ok=True)
    with locked(args.out) as lock:
        for name, trainer in trainers.items():
            trainer.check_folder(args.out / name)
        queue, resumable = _work_left(trainers, logs, args.seeds)
        waiting = list(dict.fromkeys(name for name, _, _ in queue))
        for name in waiting:
            trainers[name].prepare(args.out / name, args.nproc)
        repeated = {log for _, _, log in queue} - resumable
        kept = [(name, last_run(log)) for name in logs for log in logs[name] if log not in repeated]
        fit = common_fit(trainers, waiting, [(name, run) for name, run in kept if run], args.nproc) if queue else ""
        if fit:
            note(f"Fitted to the memory, for all the variants: {fit}")
        if stop := run_all(queue, variants, args, resumable, lock, fit):
            note(f"stopped by {signal.Signals(stop).name}; the same command goes on from here")
            return 128 + stop
        print(write_record(args.out, logs, args.target, argv, points, args.scaling))
    runs = [last_run(log) for paths in logs.values() for log in paths]
    return 0 if all(run and run.status == "finished" for run in runs) else 1


def main() -> int:
    return guarded(run)


if __name__ == "__main__":
    sys.exit(main())

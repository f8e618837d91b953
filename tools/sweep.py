"""Run named variants over several seeds, and leave a folder fit for records/.

    python tools/sweep.py --out DIR --seeds 1 2 3 --variant base= --variant "no-smear=--no-smear" -- --preset tiny

Flags after -- go to every run. Start it again to go on after an interruption.
"""

import argparse
import contextlib
import fcntl
import importlib
import os
import re
import shlex
import signal
import subprocess
import sys
import tempfile
import time
from collections.abc import Sequence
from dataclasses import asdict
from pathlib import Path
from typing import IO

import torch

if __spec__ is None:  # started by path
    sys.path[0] = str(Path(__file__).resolve().parents[1])
    sys.exit(importlib.import_module("tools.sweep").main())

import train_gpt as tg

from . import report
from .cli import UsageError, guarded, need, note
from .logs import Group, read_log
from .plot import plot

OWN_FLAGS = {"seed", "out", "run_id"}


def variant_config(name: str, flags: Sequence[str]) -> tg.Config:
    """A variant's settings. A bad flag stops the sweep now, rather than hours in."""
    try:
        given = vars(tg.settings_parser(name).parse_args(flags))
        tg.require(not OWN_FLAGS & set(given), "the sweep sets --seed, --out and --run-id itself")
        config = tg.make_config(given)
        tg.wants_gpu(config.device)  # refuses a device that is not there
        return config
    except tg.UsageError as error:
        raise UsageError(f"variant {name}: {error}") from error


def parse_variants(texts: Sequence[str], common: Sequence[str]) -> dict[str, list[str]]:
    variants = {}
    for text in texts:
        name, _, flags = text.partition("=")
        if not re.fullmatch(r"\w[\w+-]*", name) or name in variants:
            raise UsageError(f"--variant {text}: give NAME=FLAGS, with a new name of letters, digits, _, + and -")
        try:
            variants[name] = ["--no-checkpoint-at-end", *common, *shlex.split(flags)]
        except ValueError as error:
            raise UsageError(f"--variant {text}: {error}") from error
    return variants


def is_done(log: Path, config: tg.Config) -> bool:
    """A diverged run is done too: it is a result, and would only diverge again."""
    runs = read_log(log) if log.exists() else []
    if not runs or runs[-1].status == "unfinished":
        return False
    saved = tg._completed_settings(runs[-1].settings)
    wanted = {name: value for name, value in asdict(config).items() if name not in OWN_FLAGS}
    if changed := [name for name in wanted if not tg._same_setting(name, saved[name], wanted[name])]:
        raise UsageError(f"{log} was run with another {tg.flag(changed[0])}; rename the variant or change --out")
    if runs[-1].source != tg.own_source():
        note(f"warning: {log} was run with another train_gpt.py")
    return True


def launch(
    log: Path, seed: int, flags: Sequence[str], args: argparse.Namespace, errors: IO[str]
) -> subprocess.Popen[str]:
    for old in (log, log.with_suffix("")):  # an unfinished run and its checkpoints are set aside, not destroyed
        if old.exists():
            aside = log.parent / ".unfinished"
            aside.mkdir(exist_ok=True)
            old.rename(aside / f"{time.time_ns()}-{old.name}")
    torchrun = ["-m", "torch.distributed.run", "--standalone", f"--nproc-per-node={args.nproc}"] * (args.nproc > 1)
    own = ["--seed", str(seed), "--out", str(log.parent), "--run-id", log.stem]
    threads = max(1, torch.get_num_threads() // (args.jobs * args.nproc))
    env = {"OMP_NUM_THREADS": str(threads), **os.environ} if args.jobs > 1 else None
    command = [sys.executable, *torchrun, tg.__file__, *flags, *own]
    return subprocess.Popen(command, stdout=subprocess.DEVNULL, stderr=errors, text=True, env=env)


def run_all(queue: Sequence[tuple[str, int, Path]], variants: dict[str, list[str]], args: argparse.Namespace) -> None:
    running: dict[subprocess.Popen[str], tuple[Path, IO[str]]] = {}

    def wait_until_at_most(count: int) -> None:
        while len(running) > count:
            time.sleep(0.1)
            for child in [child for child in running if child.poll() is not None]:
                log, errors = running.pop(child)
                errors.seek(0)
                lines = errors.read().splitlines()
                if child.returncode:
                    cause = next((line for line in lines if line.startswith("error: ")), "\n".join(lines[-20:]))
                    note(f"{log} failed with status {child.returncode}: {cause}")

    with contextlib.ExitStack() as cleanup:
        for number, (name, seed, log) in enumerate(queue, 1):
            wait_until_at_most(args.jobs - 1)
            note(f"[{number}/{len(queue)}] {name}, seed {seed}: {log}")
            errors = cleanup.enter_context(tempfile.TemporaryFile("w+", errors="replace"))
            child = cleanup.enter_context(launch(log, seed, variants[name], args, errors))
            cleanup.callback(child.terminate)
            running[child] = log, errors
        wait_until_at_most(0)


def write_record(folder: Path, logs: dict[str, list[Path]], target: float, argv: Sequence[str]) -> str:
    groups = [
        Group(name, [run for log in paths if log.exists() for run in read_log(log)]) for name, paths in logs.items()
    ]
    missing = [f"{name}/{log.stem}" for name, paths in logs.items() for log in paths if not log.exists()]
    result = report.compare([group for group in groups if group.runs], target) if any(g.runs for g in groups) else None
    command = shlex.join(["python", "tools/sweep.py", *argv])
    text = [f"# {report.escape_markdown(folder.resolve().name)}", "\n".join("    " + x for x in command.splitlines())]
    if result:
        plot([group for group in groups if group.runs], target, folder / "loss.png")
        text += [report.render(result, markdown=True, curves=False), "![Validation loss by step and by time](loss.png)"]
    if missing:
        text.append(f"Failed before writing a log: {report.escape_markdown(', '.join(missing))}.")
    (folder / "README.md").write_text("\n\n".join(text) + "\n", encoding="utf-8")
    return report.render(result, curves=False) if result else "no run wrote a log"


def run(argv: Sequence[str]) -> int:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter, allow_abbrev=False
    )
    parser.add_argument("--out", type=Path, required=True, metavar="DIR", help="the sweep's folder")
    parser.add_argument("--variant", action="append", required=True, metavar="NAME=FLAGS", help="the first is the base")
    parser.add_argument("--seeds", nargs="+", type=int, default=[1, 2, 3], metavar="N", help="(1 2 3)")
    parser.add_argument("--nproc", type=int, default=1, metavar="N", help="ranks per run, under torchrun (1)")
    parser.add_argument("--jobs", type=int, default=1, metavar="N", help="CPU runs at a time, sharing the cores (1)")
    parser.add_argument("--target", type=float, default=3.28, help="the loss to get below (3.28)")
    cut = argv.index("--") if "--" in argv else len(argv)
    args = parser.parse_args(argv[:cut])
    if min(args.nproc, args.jobs) < 1 or min(args.seeds) < 0 or len(set(args.seeds)) < len(args.seeds):
        raise UsageError("--nproc and --jobs must be at least 1, and --seeds distinct and at least 0")
    need("scipy", "matplotlib")
    variants = parse_variants(args.variant, argv[cut + 1 :])
    configs = {name: variant_config(name, flags) for name, flags in variants.items()}
    if args.jobs > 1 and any(tg.wants_gpu(config.device) for config in configs.values()):
        raise UsageError("--jobs is for CPU runs: these would all take the same GPUs")
    logs = {name: [args.out / name / f"seed{seed}.txt" for seed in args.seeds] for name in variants}
    readme = args.out / "README.md"
    if readme.exists() and "    python tools/sweep.py " not in readme.read_text("utf-8", "replace"):
        raise UsageError(f"{readme} is not a sweep's, and would be overwritten; change --out")
    names, queue = list(variants), []
    for index, seed in enumerate(args.seeds):  # each seed starts one variant later, so that drift hits all alike
        order = names[index % len(names) :] + names[: index % len(names)]
        queue += [(name, seed, logs[name][index]) for name in order if not is_done(logs[name][index], configs[name])]
    args.out.mkdir(parents=True, exist_ok=True)
    try:
        fcntl.flock(os.open(args.out, os.O_RDONLY), fcntl.LOCK_EX | fcntl.LOCK_NB)
    except BlockingIOError as error:
        raise UsageError(f"another sweep is running in {args.out}") from error
    signal.signal(signal.SIGTERM, signal.default_int_handler)  # so that the run under way is stopped too
    run_all(queue, variants, args)
    print(write_record(args.out, logs, args.target, argv))
    runs = [read_log(log) if log.exists() else [] for paths in logs.values() for log in paths]
    return 0 if all(found and found[-1].status == "finished" for found in runs) else 1


def main() -> int:
    return guarded(run)


if __name__ == "__main__":
    sys.exit(main())

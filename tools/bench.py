"""Time each stage of the schedule on random tokens. Takes the trainer's flags, and needs no data or network."""

import argparse
import contextlib
import importlib.util
import json
import sys
import tempfile
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path

if __spec__ is None:  # started by path
    sys.path[0] = str(Path(__file__).resolve().parents[1])
    sys.exit(importlib.import_module("tools.common.scripts").start("tools.bench"))

import train_gpt as tg  # before torch, since it sets how torch's threads wait
from looped_nanogpt.run.memory import fitted_to_world, free_to_fit
from looped_nanogpt.run.settings import make_config

from .common import scripts
from .node.benchmark import measure, render, save, write_random_data


def run(argv: Sequence[str]) -> None:
    parser = tg.settings_parser(str(__doc__))
    own = [
        parser.add_argument("--json", action="store_true", default=False, help="print one object"),
        parser.add_argument("--baseline", action="store_true", default=False, help="also time transformers' GPT-2"),
        parser.add_argument(
            "--profile", action="store_true", default=False, help="name the top kernels, write a trace"
        ),
        parser.add_argument("--trace", type=Path, default=Path("trace.json"), help="where the trace goes"),
        parser.add_argument("--save", type=Path, default=None, metavar="FILE", help="write the object as it grows"),
        parser.add_argument("--pairs", type=int, default=3, metavar="N", help="timed pairs of steps per stage (3)"),
        scripts.add_script_flag(parser, "time this fork of train_gpt.py"),
    ]
    given = vars(parser.parse_args(argv))
    args = argparse.Namespace(**{action.dest: given.pop(action.dest) for action in own})
    config = make_config(given)
    tg.require(1 <= args.pairs <= 1000, f"--pairs {args.pairs}: must be at least 1, and at most 1000")
    if args.baseline:
        tg.require(
            importlib.util.find_spec("transformers"), "--baseline needs transformers; run: pip install transformers"
        )
    with tg.join_world(config) as world, tempfile.TemporaryDirectory() as folder:
        tg.require(world.size == 1 or not args.baseline, "--baseline runs on one rank; launch it without torchrun")
        config, fit_lines = fitted_to_world(config, world, free_to_fit(config, given))
        for line in fit_lines if world.rank == 0 else ():
            print(line, file=sys.stderr, flush=True)
        write_random_data(config, Path(folder))
        with contextlib.redirect_stdout(sys.stderr):
            result = measure(replace(config, data=folder, repeat_data=True), world, args)
        result["settings"] = tg.config_data(config)
        save(args, world, result)
        if world.rank == 0:
            print(json.dumps(result, indent=1) if args.json else render(result))


def main() -> int:
    return scripts.guarded(__spec__.name, run)


if __name__ == "__main__":
    sys.exit(main())

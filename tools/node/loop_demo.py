"""Train a looped and an unlooped model on pointer chasing, and compare them. It needs no network, and no GPU."""

import argparse
import importlib
import os
import shlex
import subprocess
import sys
import time
from collections.abc import Sequence
from pathlib import Path

if __spec__ is None:  # started by path
    sys.path[0] = str(Path(__file__).resolve().parents[2])
    sys.exit(importlib.import_module("tools.node.loop_demo").main())

import train_gpt as tg

from ..common import cli
from ..inference import accuracy
from ..inference.trained import Trained
from ..runs.logs import read_log

_SMALL_MODEL = (
    "--preset tiny --preset record88 --device cpu --no-compile --depth 2 --no-bigram --mlp-dim 32 "
    "--rope-base 8 --attention-scale 0.3 --step-tokens 256 --micro-batches 1 --cooldown-frac 0.8 "
    "--lr-mul attention=1.5 head=4 --val-tokens 2048 --val-every 200"
)
# The looped model sees only 7 tokens back in each pass, so it has to go hop by hop. Such windows would keep the
# unlooped one from ever reaching a root, so it gets the usual ones. It also gets more steps, to make up the time.
_MODELS = {
    "looped": "--preset recurrent --loop-layers 0 --windows 14 1 --steps 800",
    "unlooped": "--loop-passes 1 --loop-gate none --steps 1500",
}
_TRAINED_HOPS = range(1, 6)
_TESTED_HOPS = range(1, 11)
_TESTED_PASSES = {"looped": [1, 2, 3, 4, 5, 6, 8, 10, 12, 16], "unlooped": [1]}


def _train_both(common: Sequence[str], extra: Sequence[str]) -> None:
    """Side by side, with one thread each: so small a model gains nothing from more."""
    children = []
    try:
        for name, flags in _MODELS.items():
            arguments = [*common, *flags.split(), "--run-id", name, *extra]
            cli.note(f"Training: python train_gpt.py {shlex.join(arguments)}")
            command = [sys.executable, tg.__file__, *arguments]
            children.append(
                subprocess.Popen(command, stdout=subprocess.DEVNULL, env=os.environ | {"OMP_NUM_THREADS": "1"})
            )
        tg.require(not any([child.wait() for child in children]), "training failed, for the reason above")
    finally:
        for child in children:
            child.terminate()


def run(argv: Sequence[str]) -> None:
    parser = tg.Parser(description=__doc__, epilog="Flags after -- go to both runs.", allow_abbrev=False)
    parser.add_argument("--out", type=Path, metavar="DIR", help="a new folder; unset: one under logs/")
    parser.add_argument("--instances", type=int, default=200, metavar="N", help="fresh ones behind each figure (200)")
    cut = argv.index("--") if "--" in argv else len(argv)
    args = parser.parse_args(argv[:cut])
    tg.require(args.instances >= 1, f"--instances {args.instances}: must be at least 1")
    out = args.out or Path("logs", f"loop-demo-{time.strftime('%Y%m%d-%H%M%S')}")
    tg.require(not (out.exists() and any(out.iterdir())), f"{out} is not empty; change --out")
    try:
        cli.need("matplotlib")
    except cli.UsageError as error:
        raise tg.UsageError(str(error)) from error

    task = accuracy.tasks.TASKS["pointers"]
    accuracy.tasks.write_task(task, _TRAINED_HOPS, out / "data", tokens=1_000_000, seed=0)
    places = ["--data", str(out / "data"), "--repeat-data", "--out", str(out)]
    _train_both([*_SMALL_MODEL.split(), *task.trainer_flags, *places], argv[cut + 1 :])

    results = {}
    for name, passes in _TESTED_PASSES.items():
        trained = Trained(argparse.Namespace(checkpoint=out / name, device="cpu", precision=None, tokenizer=None))
        final = read_log(out / f"{name}.txt")[0].final
        title = f"{name}, trained for {final.seconds:.0f} s" if final else name
        results[title] = accuracy.measure(
            trained, task, _TESTED_HOPS, passes, instances=args.instances, trained_on=_TRAINED_HOPS
        )
        print(f"\n{title}\n{results[title].table()}", flush=True)
    accuracy.plot_accuracy(results, out / "accuracy.png")
    print(f"\nThe heat map is {out / 'accuracy.png'}")


def main() -> int:
    return tg.guarded(run)


if __name__ == "__main__":
    sys.exit(main())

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
    sys.exit(importlib.import_module("tools.common.scripts").start("tools.node.loop_demo", takes_script=False))

import train_gpt as tg

from ..common import cli
from ..inference import accuracy
from ..inference.trained import Trained
from ..runs.logs import read_log

_SMALL_MODEL = (
    "--preset tiny --preset record88 --device cpu --no-compile --layers single --no-bigram --heads 4 --mlp-dim 128 "
    "--rope-base 8 --step-tokens 512 --micro-batches 1 --lr-scale 1 --lr-mul attention=1.5 --warmup-frac 0.1 "
    "--cooldown-frac 0.8 --final-lr-frac 0 --val-tokens 2048 --val-every 0"
)
# The looped model sees only 7 tokens back in each pass, so it has to go hop by hop. Sharp attention and a slow LM head
# keep a value from blurring on its way. Such windows would keep the unlooped model from ever reaching a root, so it
# gets the usual ones, with settings that suit it, and more steps, to make up the time.
_MODELS = {
    "looped": "--preset recurrent --windows 7 7 --steps 1200 --attention-scale 3.5 --lr-mul head=0.35 "
    "--no-smear --set layers.0.key_shift=false",
    "unlooped": "--steps 2600 --attention-scale 0.3 --lr-mul head=4 --extension-steps 0",
}
_TRAINED_HOPS = range(1, 6)
_TESTED_HOPS = [1, 2, 3, 4, 5, 7, 10, 20, 30, 50]
_TESTED_PASSES = {"looped": [1, 2, 3, 4, 6, 8, 12, 24, 36, 56], "unlooped": [1]}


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
    parser.add_argument("--instances", type=int, default=100, metavar="N", help="fresh ones behind each figure (100)")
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
    accuracy.tasks.write_task(task, _TRAINED_HOPS, out / "data", tokens=2_000_000, seed=0)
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

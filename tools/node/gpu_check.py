"""Check and time the CUDA path on one GPU, with no network, and write a folder for records/.

The parts run in the order of their worth, so that a deadline cuts the least. Flags after -- go to the trainer.
Without a GPU it rehearses the same steps on the CPU, at a small size.
"""

import argparse
import contextlib
import ctypes
import gzip
import importlib
import json
import math
import os
import re
import shlex
import shutil
import signal
import subprocess
import sys
import tempfile
import textwrap
import threading
import time
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

import torch

if __spec__ is None:  # started by path
    sys.path[0] = str(Path(__file__).resolve().parents[2])
    sys.exit(importlib.import_module("tools.common.scripts").start("tools.node.gpu_check", takes_script=False))

import train_gpt as tg
from looped_nanogpt.run.settings import make_config

from ..common.cli import unwind_on_signals
from ..common.files import write_whole
from . import benchmark
from .nvidia import require_usable_gpu

ROOT = Path(__file__).resolve().parents[2]
PART_SECONDS = 530
_UNCOMPILED_SECONDS = 90  # kept back from a first attempt, so that an uncompiled one can follow it
SMALL = (
    "--preset tiny --depth 3 --vocab-size 1000 --sign-rows 256 "
    "--step-tokens 384 --micro-batches 2 --fuse 1 --window-unit 8 --val-micro-tokens 256"
)
_EIGHTH_OF_THE_TABLE = tg.preset_config("full", "pr393").ngram_rows // 8
# What torchrun would set. Its own ranks would outlive a kill of this command.
_ONE_RANK: dict[str, Any] = dict(RANK="0", LOCAL_RANK="0", WORLD_SIZE="1", MASTER_ADDR="127.0.0.1", MASTER_PORT="0")
# A part that fails is tried again with less that can go wrong, so that it still yields figures.
_UNCOMPILED = ["--no-compile"]
_SAFEST = ["--no-compile", "--no-cuda-graphs", "--precision", "bf16"]


class _PassedOver(tg.UsageError):
    """The part has its figures, but not from the path that it should check. Trying again would add nothing."""


class Check:
    """Its public methods named in PARTS each check one thing, and return a summary or raise a UsageError."""

    def __init__(self, args: argparse.Namespace) -> None:
        self.out = args.out
        self.gpu = torch.cuda.is_available()
        self.small = args.small or not self.gpu
        self.size = SMALL.split() if self.small else ["--preset", "full"]
        self.size += [] if self.gpu else ["--no-compile"]
        self.flags: list[str] = list(args.flags)  # the user's, then those of a retry
        self.attempt = 1  # of the part that is running
        self.deadline = 0.0

    def _recipe(self, rows: int, name: str | None = "pr393") -> list[str]:
        """A recipe's flags, with a table of this many rows at full size. None is the default: pr393 with the loop."""
        sizes = "--ngram-rows 8192 --candidates 384 512 768" if self.small else f"--ngram-rows {rows}"
        return [*(["--preset", name] if name else ["--no-fit-memory"]), *sizes.split()]

    def _say(self, text: str) -> None:
        print(text, end="", flush=True)
        with (self.out / "output.txt").open("a", encoding="utf-8") as file:
            file.write(text)

    def python(self, *args: object, before_line: Callable[[], None] = lambda: None, **env: str) -> str:
        """Run a command within the part's time, and return all that it printed. That is kept line by line."""
        command = [sys.executable, *map(str, args)]
        self._say(f"$ python {shlex.join(os.path.relpath(x) if x.startswith(str(ROOT)) else x for x in command[1:])}\n")
        with subprocess.Popen(
            command, stdout=subprocess.PIPE, stderr=subprocess.STDOUT, text=True, errors="replace",
            env=os.environ | env | {"PYTHONUNBUFFERED": "1"}, start_new_session=True, preexec_fn=_die_with_parent,
        ) as child:  # fmt: skip
            timer = threading.Timer(self.deadline - time.monotonic(), _end, [child])
            timer.start()
            lines = []
            try:
                for line in child.stdout or ():
                    before_line()
                    lines.append(line)
                    self._say(line)
                child.wait()
            finally:
                timer.cancel()
                _end(child)
        if child.returncode:
            reason = "ran out of time" if time.monotonic() > self.deadline else f"ended with status {child.returncode}"
            raise tg.UsageError(f"{''.join(lines[-40:])}It {reason}; output.txt has all that it printed.")
        return "".join(lines)

    def _device_checks(self, *args: str) -> str:
        return self.python(Path(__file__).with_name("device_checks.py"), *["--small"] * self.small, *args)

    def trials(self) -> str:
        """The trials that begin every run: does each fast kernel launch, and agree with the plain one?"""
        return self._device_checks("trials")

    def kernels(self) -> str:
        """Each fast kernel against the plain one, in value and in time, and the reference files in bfloat16."""
        in_bfloat16 = ROOT / "tests" / "parity" / "in_bfloat16.py"
        return self._device_checks("kernels") + self.python(in_bfloat16, HF_HUB_OFFLINE="1")

    def gradients(self) -> str:
        """One step's gradients of the default, by value: fast against plain, compiled, and replayed."""
        return self._device_checks("gradients", *self.size, *self._recipe(200_000, None), *self.flags)

    def mask(self) -> str:
        """A few uncompiled steps beside the pair mask's child process, and the masked validation that ends a run."""
        script = Path(__file__).with_name("mask_check.py")
        return self.python(script, *self.size, *self._recipe(200_000), *self.flags, **_ONE_RANK)

    def _figures(self) -> dict[str, Any]:
        """Those of every benchmark so far, by name. They share a file, so that the folder has few to carry home."""
        path = self.out / "figures.json"
        return json.loads(path.read_text()) if path.exists() else {}

    def _timed(self, name: str, *flags: str, profile: bool = False) -> tuple[dict[str, Any], str]:
        """The benchmark. Its figures are kept after each stage, so that a cut loses none that were timed."""
        key = name if self.attempt == 1 else f"{name}, attempt {self.attempt}"  # a retry times a slower path
        with tempfile.TemporaryDirectory() as folder:
            saved, trace = Path(folder, "saved.json"), Path(folder, "trace.json")

            def keep_figures() -> None:
                if saved.exists():
                    figures = self._figures() | {key: json.loads(saved.read_text())}
                    figures[key].pop("trace", None)
                    write_whole(self.out / "figures.json", json.dumps(figures, indent=1).encode() + b"\n")

            own = ["--save", saved, *(["--profile", "--trace", trace] if profile else [])]
            own += ["--pairs", "1"] if self.small else []
            try:
                self.python(
                    ROOT / "tools" / "bench.py", *own, *self.size, *flags, *self.flags, before_line=keep_figures
                )
            finally:
                keep_figures()
            if profile:
                (self.out / f"{name}_trace.json.gz").write_bytes(gzip.compress(trace.read_bytes()))
        result = self._figures()[key]
        summary = benchmark.render(result)
        if "; not " in result["kernels"]:
            raise _PassedOver(f"{summary}\nA fast path was passed over.")
        return result, summary

    def pr393(self) -> str:
        """The benchmark of pr393, with as much of its n-gram table as each of 8 GPUs holds, and its top kernels."""
        return self._timed("pr393", *self._recipe(_EIGHTH_OF_THE_TABLE), profile=True)[1]

    def share(self) -> str:
        """One rank's part of pr393's step on 8 GPUs, with CUDA graphs and without. It updates all the weights."""
        flags = self._recipe(_EIGHTH_OF_THE_TABLE)
        flags += ["--step-tokens", "256" if self.small else "16384", "--micro-batches", "1"]
        with_graphs = self._timed("share", *flags)[1]
        return f"{with_graphs}\n\n{self._timed('share_no_graphs', *flags, '--no-cuda-graphs')[1]}"

    def loop(self) -> str:
        """The benchmark of the default: pr393 with the loop."""
        result, summary = self._timed("loop", *self._recipe(_EIGHTH_OF_THE_TABLE, None))
        base_seconds = self._figures().get("pr393", {}).get("projected_s")
        if base_seconds and self.attempt == 1:
            summary += f"\nstep time against pr393: {result['projected_s'] / base_seconds:.2f}"
        return summary

    def record92(self) -> str:
        """The benchmark of record92, with the same share of its table."""
        return self._timed("record92", *self._recipe(_EIGHTH_OF_THE_TABLE, "record92"), profile=True)[1]

    def bench(self) -> str:
        """The benchmark of record88, with its top kernels."""
        table = ["--bigram-rows", "4096"] if self.small else []
        return self._timed("bench", "--preset", "record88", *table, profile=True)[1]

    def train(self) -> str:
        """A short run of the default, over NCCL, whose loss must fall; and its end again, resumed."""
        steps, middle = (10, 7) if self.small else (30, 17)  # an odd step, so that the tables have gradients waiting
        without_tokenizer = "--no-prefix-loss", "--set", "token_classes=false", "pair_mask=false"
        with tempfile.TemporaryDirectory() as folder:
            flags = [*self.size, *self._recipe(200_000, None), "--steps", str(steps), "--val-every", "10"]
            flags += [*without_tokenizer, *self.flags]
            benchmark.write_random_data(_config(flags), Path(folder))
            flags += ["--data", folder, "--repeat-data", "--out", folder, "--no-checkpoint-at-end"]
            try:
                printed = self.python(
                    tg.__file__, *flags, "--run-id", "train", "--checkpoint-every", middle, **_ONE_RANK
                )
            finally:
                with contextlib.suppress(FileNotFoundError):
                    shutil.copy(Path(folder, "train.txt"), self.out / "train.txt")
            again = "--resume", Path(folder, "train"), "--run-id", "resumed", "--checkpoint-every", 0
            printed += self.python(tg.__file__, *again, **_ONE_RANK)
            whole, resumed = (_val_losses(Path(folder, f"{name}.txt")) for name in ("train", "resumed"))

        summary = f"validation loss: {' -> '.join(map(str, whole))}; resumed from step {middle}: {resumed[-1]}"
        tg.require(all(map(math.isfinite, whole + resumed)), f"{summary}\nA loss is not finite.")
        tg.require(whole[-1] < whole[0] - 0.1, f"{summary}\nThe loss did not fall.")
        tg.require(abs(resumed[-1] - whole[-1]) < 0.02, f"{summary}\nThe resumed run ended elsewhere.")
        if re.search("not (using|compiling) ", printed):
            raise _PassedOver(f"{summary}\nA fast path was passed over.")
        return summary


# The most valuable first. The part share finds pr393 compiled already, and train the default. Each later one compiles
# a model of its own, which takes minutes.
PARTS: dict[str, Callable[[Check], str]] = {
    part.__name__: part
    for part in (
        Check.trials, Check.pr393, Check.share, Check.kernels, Check.mask,
        Check.loop, Check.train, Check.gradients, Check.record92, Check.bench,
    )
}  # fmt: skip


def _config(flags: Sequence[str]) -> tg.Config:
    return make_config(vars(tg.settings_parser("").parse_args(flags)))


def _val_losses(log: Path) -> list[float]:
    """Without the log reader, whose library a GPU machine with no network may lack."""
    return [float(loss) for loss in re.findall(r"^step:\d+/\d+ val_loss:(\S+)", log.read_text("utf-8"), re.MULTILINE)]


def _die_with_parent() -> None:
    """A child that outlived a SIGKILL would keep the GPU's memory, and spoil the next timings."""
    if sys.platform == "linux":
        ctypes.CDLL(None).prctl(1, signal.SIGKILL)  # PR_SET_PDEATHSIG


def _end(child: subprocess.Popen[str]) -> None:
    """Stop a command and its compilers. Not gently: a run would first write a checkpoint."""
    with contextlib.suppress(ProcessLookupError):
        os.killpg(child.pid, signal.SIGKILL)


def _attempt(check: Check, name: str, final_deadline: float) -> tuple[bool, str]:
    """Run a part, and its retries if it fails. It has passed only if the first attempt did."""
    own_flags = check.flags
    is_benchmark = name not in ("trials", "kernels", "mask", "gradients")  # those tell nothing with less switched on
    reports = []
    for attempt, retry in enumerate([[], _UNCOMPILED, _SAFEST] if is_benchmark else [[]], 1):
        left = final_deadline - time.monotonic()
        if left <= 0:
            reports.append(f"Not {'tried again' if retry else 'run'}: the deadline has passed.")
            break
        if retry:
            reports.append(f"Again with {shlex.join(retry)}:")
        elif is_benchmark:
            left -= min(_UNCOMPILED_SECONDS, left / 4)
        check.flags = [*own_flags, *retry]
        check.attempt = attempt
        check.deadline = time.monotonic() + min(PART_SECONDS, left)
        try:
            reports.append(PARTS[name](check))
        except tg.UsageError as error:
            reports.append(str(error))
            if isinstance(error, _PassedOver):
                break
        else:
            return not retry, "\n\n".join(reports)
        finally:
            check.flags = own_flags
    return False, "\n\n".join(reports)


def write_readme(out: Path, results: dict[str, dict[str, Any]]) -> None:
    text = ["# Check of the CUDA path"]
    for name, result in results.items():
        command = shlex.join(
            ["./run.sh", "gpu-check", name, *(["--", *result["flags"]] if result.get("flags") else [])]
        )
        text += [
            f"## {name}: {'passed' if result['passed'] else 'FAILED'}",
            f"{PARTS[name].__doc__} It took {result['seconds']:.0f} s on {result['hardware']}.",
            textwrap.indent(f"$ {command}\n{result['output'].rstrip()}", "    "),
        ]
    write_whole(out / "README.md", "\n\n".join(text).encode() + b"\n")


def _parse(argv: Sequence[str]) -> argparse.Namespace:
    parser = tg.Parser(description=__doc__, allow_abbrev=False)
    parser.add_argument("parts", nargs="*", metavar="PART", help=f"any of {', '.join(PARTS)}; unset: all")
    parser.add_argument("--out", type=Path, default=Path(f"gpu-check-{time.strftime('%Y-%m-%d')}"), metavar="DIR")
    parser.add_argument("--deadline", type=float, default=math.inf, metavar="SECONDS", help="for all parts together")
    parser.add_argument("--small", action="store_true", help="a tiny model, as for the emulator; so without a GPU")
    cut = argv.index("--") if "--" in argv else len(argv)
    args = parser.parse_args(argv[:cut])
    args.flags = list(argv[cut + 1 :])
    tg.require(set(args.parts) <= set(PARTS), f"unknown part in {shlex.join(args.parts)}; there are {', '.join(PARTS)}")
    tg.require(args.deadline > 0, f"--deadline {args.deadline}: must be above 0")
    return args


def run(argv: Sequence[str]) -> int:
    args = _parse(argv)
    final_deadline = time.monotonic() + args.deadline
    require_usable_gpu()
    check = Check(args)
    tg.settings_parser("").parse_args(check.flags)  # an unknown flag stops it now
    index = args.out / "parts.json"
    foreign = (args.out / "README.md").exists() and not index.exists()
    tg.require(not foreign, f"{args.out} holds another record; change --out")
    args.out.mkdir(parents=True, exist_ok=True)

    hardware = torch.cuda.get_device_name() if check.gpu else "a CPU: a rehearsal, which says nothing about a GPU"
    results = json.loads(index.read_text()) if index.exists() else {}
    parts = args.parts or list(PARTS)

    def record(name: str, passed: bool, seconds: float, output: str) -> None:
        results[name] = dict(passed=passed, seconds=seconds, hardware=hardware, flags=args.flags, output=output)
        write_whole(index, json.dumps(results, indent=1).encode() + b"\n")
        write_readme(args.out, results)

    for name in parts:
        check._say(f"== {name}, on {hardware}\n")
        record(name, False, 0, "Stopped before its end; output.txt has how far it came.")  # in case of a kill
        started = time.monotonic()
        passed, output = _attempt(check, name, final_deadline)
        seconds = time.monotonic() - started
        record(name, passed, seconds, output)
        check._say(f"== {name} {'passed' if passed else 'FAILED: ' + output.splitlines()[-1]} ({seconds:.0f} s)\n")
    print(f"The results are in {args.out}")
    return int(not all(results[name]["passed"] for name in parts))


def main() -> int:
    unwind_on_signals()  # so that the command that is running is ended too
    return tg.guarded(run)


if __name__ == "__main__":
    sys.exit(main())

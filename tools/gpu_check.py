"""Check and time the CUDA path on one GPU, with no network, and write a folder for records/.

Flags after -- go to the trainer. Without a GPU it rehearses the same steps on the CPU, at a small size.
"""

import argparse
import contextlib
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
    sys.path[0] = str(Path(__file__).resolve().parents[1])
    sys.exit(importlib.import_module("tools.gpu_check").main())

import train_gpt as tg

from . import bench
from .nvidia import _require_usable_gpu

ROOT = Path(__file__).resolve().parents[1]
PART_SECONDS = 530
REHEARSAL = "--preset tiny --no-compile --step-tokens 128 --depth 3 --head-dim 8 --val-micro-tokens 128"
_REHEARSAL_VOCAB = "--vocab-size 1024 --candidates 128 256 512"
# A part that fails is tried again with less that can go wrong, so that it still yields figures.
_RETRIES = (["--precision", "bf16"], ["--precision", "bf16", "--no-compile"])
_RECORD88 = "--preset", "record88"


class Check:
    """Its public methods named in PARTS each check one thing, and return a summary or raise a UsageError."""

    def __init__(self, args: argparse.Namespace) -> None:
        self.out = args.out
        self.gpu = torch.cuda.is_available()
        self.tokenizer = ["--tokenizer", str(Path(args.tokenizer).resolve())] if args.tokenizer else []
        self.size = ["--preset", "full"] if self.gpu else f"{REHEARSAL} {_REHEARSAL_VOCAB}".split()
        self.flags: list[str] = list(getattr(args, "flags", []))  # the user's, then those of a retry
        self.deadline = 0.0

    def _say(self, text: str) -> None:
        print(text, end="", flush=True)
        with (self.out / "output.txt").open("a", encoding="utf-8") as file:
            file.write(text)

    def python(self, *args: object, **env: str) -> str:
        """Run a command within the part's time, and return all that it printed. That is kept line by line."""
        command = [sys.executable, *map(str, args)]
        self._say(f"$ python {shlex.join(os.path.relpath(x) if x.startswith(str(ROOT)) else x for x in command[1:])}\n")
        with subprocess.Popen(
            command, stdout=subprocess.PIPE, stderr=subprocess.STDOUT, text=True, errors="replace",
            env=os.environ | env | {"PYTHONUNBUFFERED": "1"}, start_new_session=True,
        ) as child:  # fmt: skip
            timer = threading.Timer(self.deadline - time.monotonic(), _end, [child])
            timer.start()
            lines = []
            try:
                for line in child.stdout or ():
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
        path = os.pathsep.join([str(ROOT), str(ROOT / "tests"), *filter(None, [os.environ.get("PYTHONPATH")])])
        return self.python(ROOT / "tests" / "gpu" / "device_checks.py", *args, PYTHONPATH=path)

    def kernels(self) -> str:
        """Each fast kernel against the plain one, in value and in time, and the reference files in bfloat16."""
        return self._device_checks("kernels")

    def gradients(self) -> str:
        """One step's gradients: compiled against eager, and replayed against not."""
        return self._device_checks("gradients", *self.size, *_RECORD88, *self.flags)

    def benchmark(self, name: str, *flags: str) -> dict[str, Any]:
        """Its figures go to the file `name`, if that is not empty."""
        pairs = [] if self.gpu else ["--pairs", "1"]
        with tempfile.TemporaryDirectory() as folder:
            trace = Path(folder, "trace.json")
            figures = self.out / name if name else Path(folder, "figures.json")
            own = ["--trace", trace, "--save", figures]
            try:
                self.python(ROOT / "tools" / "bench.py", *own, *self.size, *self.flags, *flags, *pairs)
            finally:
                if trace.exists():
                    (self.out / "trace.json.gz").write_bytes(gzip.compress(trace.read_bytes()))
            return json.loads(figures.read_text())

    def _timed(self, name: str, *flags: str) -> tuple[dict[str, Any], str]:
        result = self.benchmark(name, *flags)
        result.pop("trace", None)
        summary = bench.render(result)
        if "; not " in result["kernels"]:
            raise _PassedOver(f"{summary}\nA fast path was passed over.")
        return result, summary

    def bench(self) -> str:
        """The benchmark of record88, with its top kernels."""
        return self._timed("bench.json", *_RECORD88, "--profile")[1]

    def share(self) -> str:
        """One rank's part of a step on 8 GPUs, with CUDA graphs and without. It updates all the weights, though."""
        one_rank = "--step-tokens", "16384" if self.gpu else "128", "--micro-batches", "1"
        return "\n\n".join(self._timed("", *_RECORD88, *one_rank, *more)[1] for more in ([], ["--no-cuda-graphs"]))

    def loop(self) -> str:
        """The benchmark with the default loop."""
        result, summary = self._timed("bench_loop.json")
        base = self.out / "bench.json"
        base_seconds = json.loads(base.read_text()).get("projected_s") if base.exists() else None
        if base_seconds:
            summary += f"\nstep time against record88: {result['projected_s'] / base_seconds:.2f}"
        return summary

    def fast(self) -> str:
        """The benchmark of the fast preset."""
        return self._timed("bench_fast.json", "--preset", "fast")[1]

    def record92(self) -> str:
        """The benchmark of record92, with as much of its n-gram table as each of 8 GPUs holds, and its top kernels."""
        rows = tg.RECIPES["record92"].by_size["full"]["ngram_rows"] // 8 if self.gpu else 10_000
        with tempfile.TemporaryDirectory() as folder:  # the profile that is kept is record88's
            own = "--profile", "--trace", str(Path(folder, "trace.json"))
            return self._timed("", "--preset", "record92", "--ngram-rows", str(rows), *own)[1]

    def train(self) -> str:
        """A short run under torchrun, and so over NCCL, whose loss must fall; and its second half again, resumed."""
        steps, middle = (30, 17) if self.gpu else (10, 7)  # an odd step, so that Adam has gradients waiting
        torchrun = [ROOT / "tools" / "torchrun.py", "--standalone", "--local-addr=127.0.0.1", "--nproc-per-node=1"]
        with tempfile.TemporaryDirectory() as folder:
            flags = [
                *self.size,
                *_RECORD88,
                "--steps",
                str(steps),
                "--val-every",
                "10",
                "--no-prefix-loss",
                *self.flags,
            ]
            bench.write_random_data(_config(flags), Path(folder))
            flags += ["--data", folder, "--repeat-data", "--out", folder, "--no-checkpoint-at-end"]
            try:
                self.python(*torchrun, tg.__file__, *flags, "--run-id", "train", "--checkpoint-every", middle)
            finally:
                with contextlib.suppress(FileNotFoundError):
                    shutil.copy(Path(folder, "train.txt"), self.out / "train.txt")
            self.python(tg.__file__, "--resume", Path(folder, "train"), "--run-id", "resumed", "--checkpoint-every", 0)
            whole, resumed = (_val_losses(Path(folder, f"{name}.txt")) for name in ("train", "resumed"))

        summary = f"validation loss: {' -> '.join(map(str, whole))}; resumed from step {middle}: {resumed[-1]}"
        tg.require(all(map(math.isfinite, whole + resumed)), f"{summary}\nA loss is not finite.")
        tg.require(whole[-1] < whole[0] - 0.1, f"{summary}\nThe loss did not fall.")
        tg.require(abs(resumed[-1] - whole[-1]) < 0.02, f"{summary}\nThe resumed run ended elsewhere.")
        return summary


PARTS: dict[str, Callable[[Check], str]] = {  # the most telling first, in case time runs out
    part.__name__: part
    for part in (
        Check.kernels, Check.bench, Check.record92, Check.gradients, Check.share, Check.train, Check.loop, Check.fast
    )
}  # fmt: skip


class _PassedOver(tg.UsageError):
    """The part has its figures, but not from the path that it should check. Trying again would add nothing."""


def _config(flags: Sequence[str]) -> tg.Config:
    return tg.make_config(vars(tg.settings_parser("").parse_args(flags)))


def _val_losses(log: Path) -> list[float]:
    """Without the log reader, whose library a GPU machine with no network may lack."""
    return [float(loss) for loss in re.findall(r"^step:\d+/\d+ val_loss:(\S+)", log.read_text("utf-8"), re.MULTILINE)]


def _end(child: subprocess.Popen[str]) -> None:
    """Stop a command and all that it started. Gently at first, so that torchrun can pass that on to its ranks."""
    for number in (signal.SIGTERM, signal.SIGKILL):
        with contextlib.suppress(ProcessLookupError, subprocess.TimeoutExpired):
            os.killpg(child.pid, number)
            child.wait(5)


def _attempt(check: Check, name: str, final_deadline: float) -> tuple[bool, str]:
    """Run a part, and its retries if it fails. It has passed only if the first attempt did."""
    own_flags = check.flags
    retries: list[list[str]] = [[]] if name == "kernels" else [[], *_RETRIES]  # the kernels take no flags
    reports = []
    for retry in retries:
        if time.monotonic() >= final_deadline:
            reports.append(
                "Not tried again: the deadline has passed." if retry else "Not run: the deadline has passed."
            )
            break
        if retry:
            reports.append(f"Again with {shlex.join(retry)}:")
        check.flags = [*own_flags, *retry]
        check.deadline = min(time.monotonic() + PART_SECONDS, final_deadline)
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
    (out / "README.md").write_text("\n\n".join(text) + "\n", encoding="utf-8")


def _parse(argv: Sequence[str]) -> argparse.Namespace:
    parser = tg.Parser(description=__doc__, allow_abbrev=False)
    parser.add_argument("parts", nargs="*", metavar="PART", help=f"any of {', '.join(PARTS)}; unset: all")
    parser.add_argument("--out", type=Path, default=Path(f"gpu-check-{time.strftime('%Y-%m-%d')}"), metavar="DIR")
    parser.add_argument("--deadline", type=float, default=math.inf, metavar="SECONDS", help="for all parts together")
    parser.add_argument("--tokenizer", metavar="DIR", help="accepted, but no part needs one")
    cut = argv.index("--") if "--" in argv else len(argv)
    args = parser.parse_args(argv[:cut])
    args.flags = list(argv[cut + 1 :])
    tg.require(set(args.parts) <= set(PARTS), f"unknown part in {shlex.join(args.parts)}; there are {', '.join(PARTS)}")
    tg.require(args.deadline > 0, f"--deadline {args.deadline}: must be above 0")
    return args


def run(argv: Sequence[str]) -> int:
    args = _parse(argv)
    final_deadline = time.monotonic() + args.deadline
    _require_usable_gpu()
    check = Check(args)
    _config([*check.size, *check.flags])  # a bad flag stops it now
    index = args.out / "parts.json"
    foreign = (args.out / "README.md").exists() and not index.exists()
    tg.require(not foreign, f"{args.out} holds another record; change --out")
    args.out.mkdir(parents=True, exist_ok=True)

    hardware = torch.cuda.get_device_name() if check.gpu else "a CPU: a rehearsal, which says nothing about a GPU"
    results = json.loads(index.read_text()) if index.exists() else {}
    parts = args.parts or list(PARTS)
    for name in parts:
        check._say(f"== {name}, on {hardware}\n")
        started = time.monotonic()
        passed, output = _attempt(check, name, final_deadline)
        seconds = time.monotonic() - started
        results[name] = dict(passed=passed, seconds=seconds, hardware=hardware, flags=args.flags, output=output)
        check._say(f"== {name} {'passed' if passed else 'FAILED: ' + output.splitlines()[-1]} ({seconds:.0f} s)\n")
        index.write_text(json.dumps(results, indent=1) + "\n")
        write_readme(args.out, results)
    print(f"The results are in {args.out}")
    return int(not all(results[name]["passed"] for name in parts))


def main() -> int:
    return tg.guarded(run)


if __name__ == "__main__":
    sys.exit(main())

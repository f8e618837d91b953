"""Check and time the CUDA path on one GPU, with no network, and write a folder for records/.

Without a GPU it rehearses the same steps on the CPU, at a small size.
"""

import argparse
import contextlib
import json
import os
import shlex
import shutil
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

if not __package__:  # run as a script from a checkout
    sys.path.insert(0, str(Path(__file__).resolve().parents[1]))
    __package__ = "tools"

import train_gpt as tg

from . import bench
from .logs import read_log

ROOT = Path(__file__).resolve().parents[1]
PART_SECONDS = 530
REHEARSAL = "--preset tiny --no-compile --step-tokens 128 --depth 3 --head-dim 8 --val-micro-tokens 128"


class Check:
    def __init__(self, args: argparse.Namespace) -> None:
        self.out, self.gpu = args.out, torch.cuda.is_available()
        self.tokenizer = ["--tokenizer", str(Path(args.tokenizer).resolve())] if args.tokenizer else []
        self.size = ["--preset", "full"] if self.gpu else REHEARSAL.split()
        self.deadline = 0.0

    def python(self, *args: object, **env: str) -> str:
        """Run a command within the part's time, showing its output as it comes, and return that output."""
        command = [sys.executable, *map(str, args)]
        with subprocess.Popen(command, stdout=subprocess.PIPE, text=True, env=os.environ | env) as child:
            timer = threading.Timer(self.deadline - time.monotonic(), child.terminate)
            timer.start()
            assert child.stdout is not None
            lines = []
            for line in child.stdout:
                lines.append(line)
                if "--json" not in command:
                    print(line, end="", flush=True)
            timer.cancel()
        late = " after running out of time" * (time.monotonic() > self.deadline)
        tg.require(child.returncode == 0, f"{Path(command[1]).name} ended with status {child.returncode}{late}")
        return "".join(lines)

    def kernels(self) -> str:
        """Each fast kernel against the plain one, and the reference files in bfloat16."""
        path = os.pathsep.join([str(ROOT), *filter(None, [os.environ.get("PYTHONPATH")])])
        return self.python(ROOT / "tests" / "device_checks.py", *self.tokenizer[1:], PYTHONPATH=path)

    def benchmark(self, name: str, *flags: str) -> dict[str, Any]:
        pairs = [] if self.gpu else ["--pairs", "1"]
        with tempfile.TemporaryDirectory() as folder:
            trace = ["--trace", Path(folder, "trace.json")]
            result = json.loads(self.python(ROOT / "tools" / "bench.py", *self.size, *flags, *pairs, *trace, "--json"))
        result.pop("trace", None)
        (self.out / name).write_text(json.dumps(result, indent=1) + "\n")
        print(bench.render(result), flush=True)
        tg.require("not using" not in result["kernels"], f"a fast kernel was passed over: {result['kernels']}")
        return result

    def bench(self) -> str:
        """The benchmark of record88, with its top kernels."""
        return bench.render(self.benchmark("bench.json", "--preset", "record88", "--profile"))

    def loop(self) -> str:
        """The benchmark with the default loop."""
        result, base = self.benchmark("bench_loop.json"), self.out / "bench.json"
        ratio = result["projected_s"] / json.loads(base.read_text())["projected_s"] if base.exists() else None
        return bench.render(result) + (f"\nstep time against record88: {ratio:.2f}" if ratio else "")

    def fast(self) -> str:
        """The benchmark of the fast preset."""
        return bench.render(self.benchmark("bench_fast.json", "--preset", "fast"))

    def train(self) -> str:
        """A short run on the demo corpus under torchrun, and so over NCCL, whose loss must fall."""
        with tempfile.TemporaryDirectory() as folder:
            self.python(ROOT / "data" / "prepare.py", "--demo", "--out", folder, *self.tokenizer)
            length = ["--steps", 30, "--val-every", 10] if self.gpu else ["--steps", 10, "--val-tokens", 512]
            torchrun = ["-m", "torch.distributed.run", "--standalone", "--local-addr=127.0.0.1", "--nproc-per-node=1"]
            flags = ["--data", folder, "--repeat-data", "--no-checkpoint-at-end", "--out", folder, "--run-id", "train"]
            try:
                self.python(*torchrun, tg.__file__, *self.size, *length, *flags, *self.tokenizer)
            finally:
                with contextlib.suppress(FileNotFoundError):
                    shutil.copy(Path(folder, "train.txt"), self.out / "train.txt")
        losses = [point.loss for point in read_log(self.out / "train.txt")[0].validations.values()]
        tg.require(losses[-1] < losses[0] - 0.1, f"the validation loss did not fall: {losses}")
        return f"validation loss: {' -> '.join(map(str, losses))}"


PARTS: dict[str, Callable[[Check], str]] = {
    part.__name__: part for part in (Check.kernels, Check.bench, Check.train, Check.loop, Check.fast)
}


def write_readme(out: Path, results: dict[str, dict[str, Any]]) -> None:
    text = ["# Check of the CUDA path"]
    for name, result in results.items():
        text += [
            f"## {name}: {'passed' if result['passed'] else 'FAILED'}",
            f"{PARTS[name].__doc__} `./run.sh gpu-check {name}`, {result['seconds']:.0f} s on {result['hardware']}.",
            textwrap.indent(result["output"].rstrip(), "    "),
        ]
    (out / "README.md").write_text("\n\n".join(text) + "\n", encoding="utf-8")


def run(argv: Sequence[str]) -> int:
    parser = tg.Parser(description=__doc__, allow_abbrev=False)
    parser.add_argument("parts", nargs="*", metavar="PART", help=f"any of {', '.join(PARTS)}; unset: all")
    parser.add_argument("--tokenizer", metavar="DIR", help="folder with GPT-2's merges.txt and vocab.json")
    parser.add_argument("--out", type=Path, default=Path(f"gpu-check-{time.strftime('%Y-%m-%d')}"), metavar="DIR")
    args = parser.parse_args(argv)
    tg.require(set(args.parts) <= set(PARTS), f"unknown part in {shlex.join(args.parts)}; there are {', '.join(PARTS)}")
    parts, check, index = args.parts or list(PARTS), Check(args), args.out / "parts.json"
    tg.require(
        index.exists() or not (args.out / "README.md").exists(), f"{args.out} holds another record; change --out"
    )
    if {"kernels", "train"} & set(parts):
        tg.load_tokenizer(args.tokenizer)
    args.out.mkdir(parents=True, exist_ok=True)
    hardware = torch.cuda.get_device_name() if check.gpu else "a CPU: a rehearsal, which says nothing about a GPU"
    results = json.loads(index.read_text()) if index.exists() else {}
    for name in parts:
        print(f"== {name}, on {hardware}", flush=True)
        started = time.monotonic()
        check.deadline = started + PART_SECONDS
        try:
            passed, output = True, PARTS[name](check)
        except tg.UsageError as error:
            passed, output = False, str(error)
        results[name] = {
            "passed": passed,
            "seconds": time.monotonic() - started,
            "hardware": hardware,
            "output": output,
        }
        print(f"== {name} {'passed' if passed else f'FAILED: {output}'} ({results[name]['seconds']:.0f} s)", flush=True)
        index.write_text(json.dumps(results, indent=1) + "\n")
        write_readme(args.out, results)
    print(f"The results are in {args.out}")
    return int(not all(results[name]["passed"] for name in parts))


if __name__ == "__main__":
    sys.exit(tg.guarded(run))

"""Train with the same flags on the CPU path and on the emulated H100, and hold the two runs against each other.

python check.py CHECKOUT [--ranks N] [--exact] [--reference OTHER_CHECKOUT] -- [trainer flags]

With --exact both runs are emulated, and must give the very same figures: the reference checkout against this one or,
if none is named, this one without CUDA graphs against itself with them.

The exit status is 0 if they agree, 1 if they differ or a fast path has fallen back, and 2 if a run has failed.
"""

import argparse
import array
import hashlib
import json
import math
import os
import random
import re
import shutil
import subprocess
import sys
import tempfile
from pathlib import Path

from emulate import Machine, alone_in

Run = dict[str, dict[int, float]]  # each figure of metrics.jsonl, by step

PROJECT = Path(__file__).resolve().parents[2]
VOCAB = 1000
# Each of these is passed, unless the flags name it, or the trainer's error does.
SMALL = {
    "--vocab-size": VOCAB, "--sign-rows": 256,
    "--steps": 12, "--step-tokens": 384, "--micro-batches": 2, "--fuse": 1, "--window-unit": 8,
    "--muon-lr": 0.006, "--adam-lr": 0.002,  # at the recipes' rates, rounding alone soon drives two runs apart
    "--val-tokens": 512, "--val-micro-tokens": 256, "--val-every": 6, "--metrics-every": 1,
}  # fmt: skip
SMALL_BIGRAM_TABLE = {"--bigram-rows": 4096}
SMALL_NGRAM_TABLE = {"--ngram-rows": 8192, "--candidates": "384 512 768"}
# For what `difference` gives. README.md has what they were measured from.
TOLERANCES = {"train_loss": 0.005, "val_loss": 0.005, "grad_norm": 0.3, "update_norm": 0.2}
FLOAT32_SCALE = 0.01  # of those, with --precision fp32
FALLBACK = re.compile(r"not (?:using|compiling) [^(;\n]*\([^;\n]*")


def write_data(folder: Path) -> None:
    """Documents of about 60 tokens, with something for each part of the model: word counts, bigrams and repeats."""
    folder.mkdir(exist_ok=True)
    rng = random.Random(0)
    for name, count in (("train_000000.bin", 400_000), ("val_000000.bin", 20_000)):
        tokens = array.array("H")
        while len(tokens) < count:
            document = [VOCAB - 1]
            for _ in range(1 + int(rng.lognormvariate(3.6, 1))):
                choices = int((VOCAB - 1) ** rng.random()) - 1, document[-1] * 7 + 3, rng.choice(document)
                document.append(rng.choice(choices) % (VOCAB - 1))
            tokens.extend(document)
        header = array.array("i", [20240520, 1, len(tokens)]).tobytes().ljust(1024, b"\0")
        (folder / name).write_bytes(header + tokens.tobytes())


def with_small_defaults(flags: list[str], machine: Machine, script: Path) -> list[str]:
    work = machine.work
    small_settings = SMALL | (SMALL_BIGRAM_TABLE if "record88" in flags else SMALL_NGRAM_TABLE)
    defaults: dict[str, object] = {flag: value for flag, value in small_settings.items() if flag not in flags}
    if "--data" in flags:
        defaults.pop("--vocab-size", None)
    else:
        with alone_in(work):
            if not (work / "data/val_000000.bin").exists():
                write_data(work / "data")
        flags = [*flags, "--data", str(work / "data")]
    while True:
        small = [word for flag, value in defaults.items() for word in (flag, *str(value).split())]
        whole = ["--preset", "tiny", "--no-checkpoint-at-end", *small, *flags]
        command = [str(machine.python), str(script), *whole, "--device", "cpu", "--dry-run"]
        tried = subprocess.run(command, capture_output=True, text=True)
        refused = [flag for flag in re.findall(r"--[\w-]+", tried.stderr) if flag in defaults]
        if not (tried.returncode and refused):
            return whole
        print(f"leaving out {refused[0]}: {tried.stderr.strip().splitlines()[-1]}")
        del defaults[refused[0]]


def in_float32(flags: list[str]) -> bool:
    return "fp32" in flags or "--precision=fp32" in flags


def read_run(folder: Path) -> Run:
    run: Run = {}
    for line in (folder / "run/metrics.jsonl").read_text().splitlines():
        row = json.loads(line)
        for name, value in row.items():
            run.setdefault(name, {})[row["step"]] = math.nan if value is None else value
    return run


def require_success(status: int, output: Path, what: str) -> None:
    if status:
        print(*output.read_text().splitlines()[-30:], f"FAILED: {what} ended with status {status}", sep="\n")
        sys.exit(2)


def all_source(script: Path) -> bytes:
    """The script, and the package that it will find: the one beside it, or else this project's."""
    folder = script.parent if (script.parent / "looped_nanogpt").is_dir() else PROJECT
    return b"".join(path.read_bytes() for path in (script, *sorted(folder.glob("looped_nanogpt/**/*.py"))))


def run_on_cpu(machine: Machine, script: Path, flags: list[str]) -> Run:
    """Uncompiled, without FP8 and in one process, so that it shares little with the other run but how weights round."""
    precision = "fp32" if in_float32(flags) else "bf16"
    flags = [*flags, "--device", "cpu", "--precision", precision, "--no-compile", "--run-id", "run"]
    shards = sorted(Path(flags[flags.index("--data") + 1]).iterdir())
    facts = flags, [(path, path.stat().st_mtime_ns) for path in shards], machine.python
    folder = machine.work / f"cpu-{hashlib.sha256(all_source(script) + repr(facts).encode()).hexdigest()[:12]}"
    with alone_in(folder):
        if not (folder / "complete").exists():
            shutil.rmtree(folder / "run", ignore_errors=True)
            (folder / "run.txt").unlink(missing_ok=True)
            with (folder / "output.txt").open("w") as output:
                command = [str(machine.python), str(script), *flags, "--out", str(folder)]
                environment = os.environ | {"OMP_NUM_THREADS": "1"}
                status = subprocess.call(command, stdout=output, stderr=output, env=environment)
            require_success(status, folder / "output.txt", "the CPU path")
            (folder / "complete").touch()
    return read_run(folder)


def run_on_emulator(machine: Machine, script: Path, flags: list[str], folder: Path) -> tuple[Run, str]:
    folder.mkdir(parents=True)
    with (folder / "output.txt").open("w") as output:
        status = machine.run([str(script), *flags, "--device", "cuda", "--run-id", "run", "--out", str(folder)], output)
    require_success(status, folder / "output.txt", "the CUDA path")
    return read_run(folder), (folder / "output.txt").read_text()


def difference(expected: dict[int, float], got: dict[int, float]) -> float:
    """The errors' size against the figure's, over all the steps. A gradient that passes near zero is mostly rounding
    at that step, so a step's error is not held against that step alone.
    """
    if expected.keys() != got.keys():
        return math.inf
    errors = [got[step] - x for step, x in expected.items()]
    return math.hypot(*errors) / (math.hypot(*expected.values()) + 1e-12)


def compare(reference: Run, got: Run, scale: float) -> list[str]:
    """Print both runs. Returns the ways in which they differ too much."""
    print(f"\n{'step':>4}{'train: reference':>19}{'emulated':>10}{'val: reference':>19}{'emulated':>10}")
    for step in reference["train_loss"]:
        losses = [run[name].get(step) for name in ("train_loss", "val_loss") for run in (reference, got)]
        print("{:4}{:>19}{:>10}{:>19}{:>10}".format(step, *("" if x is None else f"{x:.4f}" for x in losses)).rstrip())

    print(f"\n{'':12}{'tolerance':>10}   largest differences")
    failures = []
    for kind, tolerance in TOLERANCES.items():
        names = [name for name in reference | got if name.partition("/")[0] == kind]
        errors = sorted(((difference(reference.get(x, {}), got.get(x, {})), x) for x in names), reverse=True)
        largest = ", ".join(f"{100 * error:.3g}% {name.partition('/')[2]}".strip() for error, name in errors[:4])
        print(f"{kind:12}{100 * scale * tolerance:9.3g}%   {largest}")
        failures += [f"{x} differs by {100 * error:.3g}%" for error, x in errors if not error <= scale * tolerance]
        failures += [f"metrics.jsonl has no {kind}"] * (not names)
    return failures


def main() -> int:
    split = sys.argv.index("--") if "--" in sys.argv else len(sys.argv)
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    add = parser.add_argument
    add("checkout", type=Path)
    add("--script", default="train_gpt.py", help="the trainer, within the checkout")
    add("--reference", type=Path, metavar="CHECKOUT", help="take the reference run from this one, such as a release")
    add("--exact", action="store_true", help="emulate the reference run too, and allow no difference")
    add("--scale", type=float, default=1, help="multiplies the tolerances")
    add("--keep", type=Path, metavar="DIR", help="a new folder for the emulated run's output")
    Machine.add_options(parser)
    args = parser.parse_args(sys.argv[1:split])
    scripts = [checkout / args.script for checkout in (args.reference or args.checkout, args.checkout)]
    if missing := [script for script in scripts if not script.is_file()]:
        parser.error(f"there is no {missing[0]}")
    if args.keep and args.keep.exists():
        parser.error(f"{args.keep} exists already")
    os.environ["PYTHONPATH"] = str(PROJECT)  # so that a fork in a folder of its own does not run alone
    machine = Machine.from_options(args)
    flags = with_small_defaults(sys.argv[split + 1 :], machine, scripts[1])

    with tempfile.TemporaryDirectory(dir=machine.work) as scratch:
        if args.exact:
            its_flags = flags if args.reference else [*flags, "--no-cuda-graphs"]
            reference, _ = run_on_emulator(machine, scripts[0], its_flags, Path(scratch, "reference"))
        else:
            reference = run_on_cpu(machine, scripts[0], flags)
        got, output = run_on_emulator(machine, scripts[1], flags, args.keep or Path(scratch, "emulated"))
    print(*re.findall(r"^(?:Hardware:|Kernels:|emulator:|warning:).*", output, re.MULTILINE), sep="\n")
    scale = 0 if args.exact else args.scale * (FLOAT32_SCALE if in_float32(flags) else 1)
    failures = FALLBACK.findall(output) + compare(reference, got, scale)
    print("", *([f"FAILED: {failure}" for failure in failures] or ["passed"]), sep="\n")
    return 1 if failures else 0


if __name__ == "__main__":
    sys.exit(main())

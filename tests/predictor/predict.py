"""Predict a run's time and memory on H100s, on a machine with no GPU. README.md says how, and how far to trust it.

./run.sh predict [--script FORK.py] [--ranks 8] [the trainer's flags]
"""

import argparse
import collections
import hashlib
import importlib
import json
import os
import re
import shutil
import subprocess
import sys
import tempfile
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

HERE = Path(__file__).resolve().parent
ROOT = HERE.parents[1]
sys.path[1:1] = [str(ROOT), str(HERE.parent / "emulator")]

import costs  # noqa: E402
from emulate import CACHE, TORCH, alone_in, install, stubs  # noqa: E402

import train_gpt as tg  # noqa: E402
from tools.common.cli import note  # noqa: E402
from tools.common.scripts import bound_to  # noqa: E402

PARTS = 7  # of the short run that stands for the real one. They meet every kind of step that the recipes have
SHORT_RUN = PARTS * costs.STAGE_STEPS + 1
WEAK_IN_C = "__attribute__((weak))"
TRUST = """\
This is a prediction: no GPU ran it, and it says nothing about the loss. For code like the records', expect the time
within 5%. A hand-written kernel may be 30% off, and a difference of under 0.3 ms a step means nothing. The clock of a
real run also counts some work at both ends."""


def steps_by_part(trainer: Any, config: Any) -> list[int]:
    """How many of the real run's steps each part of the short run stands for. `trainer` is the script."""

    def kind(config: Any, step: int) -> tuple[Any, ...]:
        plan = trainer.plan_step(config, step)
        return plan.stage, plan.candidates, plan.loop_passes > 1

    short = replace(config, steps=SHORT_RUN)
    middle = costs.LOGGED[len(costs.LOGGED) // 2]  # of the steps that are priced in each part
    parts_by_kind = collections.defaultdict(list)
    for part in range(PARTS):
        parts_by_kind[kind(short, part * costs.STAGE_STEPS + middle)].append(part)

    counts = [0] * PARTS
    for step in range(config.steps):
        # A kind that no part has met, such as the extension, is priced as the part at its place in the run.
        parts = parts_by_kind.get(kind(config, step), [step * PARTS // config.steps])
        counts[min(parts, key=counts.__getitem__)] += 1
    return counts


def schedule_of(script: Path, flags: Sequence[str]) -> list[int]:
    """From the script's own plan, for the settings that these flags give on a GPU."""
    with bound_to(script):
        trainer = importlib.import_module("train_gpt")
        try:
            given = vars(trainer.training_parser().parse_args(["--preset", "full", *flags]))
            given.pop("alone", None)
            for name in ("data", "init_from", "resume", "dry_run", "out", "device"):
                trainer.require(name not in given, f"{trainer.flag(name)}: a prediction makes up its own data and GPU")
            config = trainer.with_flags(trainer.with_presets(given), given)
            if "train_tokens" in given:
                steps = importlib.import_module("looped_nanogpt.run.settings").steps_for(config, given["train_tokens"])
                config = replace(config, steps=steps)
            importlib.import_module("looped_nanogpt.run.checks").check_config(config)
        except (trainer.UsageError, ImportError) as error:
            raise tg.UsageError(str(error)) from None
        return steps_by_part(trainer, config)


def build(work: Path, site: Path) -> Path:
    """A folder with the device that computes nothing, built for this copy of torch."""
    sources = [HERE / "null_gpu.c", HERE / "operators.cpp"]
    torch, cuda = site / "torch", site / "nvidia/cu13/include"
    key = b"".join(path.read_bytes() for path in (*sources, torch / "version.py")) + bytes(site)
    folder = work / f"device-{hashlib.sha256(key).hexdigest()[:12]}"
    if (folder / "complete").exists():
        return folder
    note("building the device")
    folder.mkdir(exist_ok=True)
    includes = [f"-I{cuda}", f"-I{site}/triton/backends/nvidia/include"]
    (folder / "stubs.c").write_text(stubs(work, site).read_text().replace('extern "C" [[gnu::weak]]', WEAK_IN_C))
    device = ["gcc", sources[0], "stubs.c", *includes, "-ldl", "-Wl,-soname,libcuda.so.1", "-o", "libcuda.so.1"]
    libraries = [f"-I{torch}/include", f"-L{torch}/lib", "-ltorch_cpu", "-lc10"]
    operators = ["g++", sources[1], "-std=c++20", "-DNDEBUG", *libraries, "-o", "operators.so"]
    for command in (device, operators):
        subprocess.run([*command, "-O1", "-w", "-shared", "-fPIC"], cwd=folder, check=True)
    (folder / "libcuda.so").unlink(missing_ok=True)
    (folder / "libcuda.so").symlink_to("libcuda.so.1")
    (folder / "complete").touch()
    return folder


def run_trainer(args: argparse.Namespace, flags: Sequence[str], python: Path, device: Path, run: Path) -> None:
    """The short run. It leaves the device's logs, its readings and its own log in `run`."""
    cache = args.work / "compiled"
    cold = not cache.exists()
    environment = os.environ | dict(
        LD_PRELOAD=str(device / "libcuda.so.1"), TRITON_LIBCUDA_PATH=str(device), NULL_GPU_RUN=str(run),
        NULL_GPU_OPERATORS=str(device / "operators.so"), NULL_GPU_DATA=str(args.work / "data"),
        NULL_GPU_MIB=str(args.mib), WORLD_SIZE=str(args.ranks), LOCAL_WORLD_SIZE=str(min(args.ranks, 8)),
        RANK="0", LOCAL_RANK="0", OMP_NUM_THREADS="1", TORCH_NCCL_ENABLE_MONITORING="0",
        TORCHINDUCTOR_CACHE_DIR=str(cache), TRITON_CACHE_DIR=str(cache / "triton"), TORCHINDUCTOR_COMPILE_THREADS="1",
        PYTHONPYCACHEPREFIX=str(args.work / "bytecode"), PYTHONPATH=str(ROOT),  # so that a fork finds the package
        TORCH_CUDA_EXPANDABLE_SEGMENTS_IPC="0",  # it would ask NVML, which is not there
    )  # fmt: skip
    for name in ("PYTHONDONTWRITEBYTECODE", "CUDA_VISIBLE_DEVICES"):
        environment.pop(name, None)
    first = ["--val-tokens", "2097152", "--long-documents", "cut"]  # as on FineWeb
    last = ["--data", args.work / "data", "--steps", str(SHORT_RUN), "--out", run, "--run-id", "log"]
    command = [python, HERE / "probe.py", run, str(PARTS), args.script.resolve(), *first, *flags, *last]
    note("compiling the model, and running a few steps of each kind; at full size that takes about five minutes")
    output = dict(stdout=subprocess.PIPE, stderr=subprocess.STDOUT, errors="replace")
    done = subprocess.run([*command, "--no-checkpoint-at-end"], env=environment, **output)
    if done.returncode:
        note(done.stdout[-5000:])
        raise tg.UsageError(f"the trainer ended with status {done.returncode}, for the reason above")
    readings = json.loads((run / "readings.json").read_text()) | dict(cold=cold, ranks=args.ranks, flags=list(flags))
    (run / "readings.json").write_text(json.dumps(readings))


def lost_paths(log: Path) -> list[str]:
    """The faster ways that have stepped aside, each with its reason."""
    _, header, steps = log.read_text(encoding="utf-8").rsplit(f"\n{tg.LOG_RULE}\n", 2)
    kernels = re.findall(r"^Kernels: .*", header, re.MULTILINE)
    lines = [*re.split(r"; (?=not using|using)", kernels[0]), *steps.splitlines()]
    return [line for line in lines if line.startswith(("not using", "not compiling"))]


def seconds_by(report: dict[str, Any], key: str) -> collections.Counter[str]:
    seconds: collections.Counter[str] = collections.Counter()
    for steps, stage in zip(report["schedule"], report["stages"], strict=True):
        seconds.update({name: steps * ms / 1000 for name, ms in stage[key].items()})
    return seconds


def show(report: dict[str, Any], top: int) -> None:
    time = f"{report['seconds']:.1f} s for {sum(report['schedule'])} steps"
    if report["unpriced"]:
        time = f"no whole time, since {' and '.join(report['unpriced'])} cannot be priced. All the rest takes {time}"
    print(f"Predicted on {report['ranks']} x H100: {time}")
    print(f"Peak memory: {report['peak_allocated_mib']} MiB allocated, {report['peak_reserved_mib']} MiB reserved\n")
    rows = {"Steps, in each part of the run": report["schedule"]}
    for title, key in (("ms a step", "step_ms"), ("  of which waiting for other GPUs", "exposed_wire_ms")):
        rows[title] = [f"{stage[key]:.1f}" for stage in report["stages"]]
    rows["  bound by"] = [stage["bound"] for stage in report["stages"]]
    for title, values in rows.items():
        print(f"{title:36}" + "".join(f"{value:>8}" for value in values))

    for title, key, most in (("kind of kernel", "classes", None), ("kernel, for the costliest", "by_kernel", top)):
        print(f"\nSeconds by {title}:")
        for name, seconds in seconds_by(report, key).most_common(most):
            print(f"{seconds:8.2f}  {name}")
    print("\nFast paths that this run has lost:" + " none" * (not report["lost"]))
    for line in report["lost"]:
        print(f"  {line}")
    for warning in report["warnings"]:
        print(f"warning: {warning}")
    print(f"\n{TRUST}")


def run(argv: Sequence[str]) -> int:
    parser = tg.Parser(prog="./run.sh predict", description=__doc__.splitlines()[0], allow_abbrev=False)
    parser.epilog = "All other flags are the trainer's."
    add = parser.add_argument
    add("--script", type=Path, default=ROOT / "train_gpt.py", metavar="FORK.py", help="a fork of train_gpt.py")
    add("--ranks", type=int, default=8, metavar="N", help="GPUs (8)")
    add("--mib", type=int, default=81559, metavar="N", help="the memory that each reports (81559); it never runs out")
    add("--attention", choices=costs.ATTENTION, default="FA3", help="which FlashAttention to price (FA3)")
    add("--top", type=int, default=10, metavar="N", help="how many of the costliest kernels to list (10)")
    add("--json", action="store_true", help="print every figure, as one object")
    add("--torch", default=TORCH, metavar="VERSION", help=f"which to install and run ({TORCH})")
    add("--work", type=Path, default=CACHE / "predictor", metavar="DIR", help="for builds and compiled code")
    args, flags = parser.parse_known_args(argv)
    tg.require(1 <= args.ranks <= 4096 and args.mib >= 1, "--ranks must be from 1 to 4096, and --mib at least 1")
    missing = [tool for tool in ("gcc", "g++", "nm") if not shutil.which(tool)]
    tg.require(not missing, f"a prediction needs {' and '.join(missing)}; install that first")
    schedule = schedule_of(args.script, flags)
    length = argparse.ArgumentParser(add_help=False, allow_abbrev=False)
    length.add_argument("--train-tokens")  # the schedule has it, and the short run has a length of its own
    flags = length.parse_known_args(flags)[1]

    python = install(args.torch)
    where = "import sysconfig; print(sysconfig.get_paths()['purelib'])"
    site = Path(subprocess.check_output([python, "-c", where], text=True).strip())
    args.work = args.work.resolve()
    with alone_in(args.work):
        device = build(args.work, site)
    with tempfile.TemporaryDirectory(dir=args.work) as folder:
        run_trainer(args, flags, python, device, Path(folder))
        prices = costs.Prices(site / "triton/backends/nvidia/bin/nvdisasm", args.attention, {})
        report = costs.report(Path(folder), schedule, prices)
        report |= {"lost": lost_paths(Path(folder, "log.txt")), "unpriced": sorted(prices.unpriced)}
    if args.json:
        print(json.dumps(report, indent=1))
    else:
        show(report, args.top)
    return 1 if report["illegal_in_capture"] else 0


if __name__ == "__main__":
    sys.exit(tg.guarded(run))

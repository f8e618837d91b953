"""What ./run.sh does once Python is set up: get the data, and train, under torchrun if there are several GPUs."""

import argparse
import contextlib
import importlib
import io
import os
import shlex
import subprocess
import sys
from collections.abc import Sequence
from pathlib import Path

if __spec__ is None:  # started by path
    sys.path[0] = str(Path(__file__).resolve().parents[2])
    sys.exit(importlib.import_module("tools.common.scripts").start("tools.node.launch", takes_script=False))

import torch  # only now: the script first sets how its threads wait

import train_gpt as tg
from looped_nanogpt.run.data import scheduled_tokens
from looped_nanogpt.run.settings import resolve
from looped_nanogpt.run.start import full_run

from .. import sample
from .nvidia import require_usable_gpu, try_flash_attention_3

ROOT = Path(__file__).resolve().parents[2]
SAMPLED_SIZES = "laptop", "tiny"  # their runs end with a sample
TOKENS_PER_SHARD = 60_000_000  # of a FineWeb shard's 100M, a safe figure for what cut documents leave


def fetch_data(config: tg.Config, gpu: bool) -> list[str]:
    """FineWeb with GPUs, and the demo corpus without. Returns the flags that name it."""
    folder = os.path.relpath(ROOT / "data" / ("fineweb10B" if gpu else "demo"))
    if gpu:
        command = ["cached_fineweb10B.py", str(min(103, -(-scheduled_tokens(config) // TOKENS_PER_SHARD)))]
    else:
        command = [
            "prepare.py",
            "--demo",
            "--overwrite",
            *(["--tokenizer", config.tokenizer] if config.tokenizer else []),
        ]
    if gpu or not any(Path(folder).glob("*val*.bin")):
        done = subprocess.run([sys.executable, ROOT / "data" / command[0], *command[1:], "--out", folder])
        if done.returncode:
            sys.exit(done.returncode)
    return ["--data", folder] + ["--repeat-data"] * (not gpu)


def _five_times_as_long(argv: Sequence[str], config: tg.Config) -> str:
    """The same command, without what names this run or sets its length."""
    parser = argparse.ArgumentParser(add_help=False, allow_abbrev=False)
    for name in ("--steps", "--train-tokens", "--run-id", "--resume"):
        parser.add_argument(name)
    return shlex.join(["./run.sh", *parser.parse_known_args(argv)[1], "--steps", str(5 * config.steps)])


def _train_here(argv: Sequence[str], config: tg.Config, has_tokenizer: bool) -> int:
    """One rank needs no torchrun, and no second start of Python. A small model's run ends with a sample."""
    run_id = config.run_id or tg.new_run_id()
    if status := full_run(argv if config.run_id else [*argv, "--run-id", run_id]):
        return status
    if config.size in SAMPLED_SIZES and config.checkpoint_at_end and has_tokenizer:
        print("\nA sample:", flush=True)
        try:
            sample.run([os.path.join(config.out, run_id), "--prompt", "The", "--tokens", "60"])
        except tg.UsageError as error:  # the run has succeeded anyway
            print(f"there is none: {error}")
    return 0


def run(argv: Sequence[str]) -> int:
    parser = tg.training_parser()
    parser.prog = "./run.sh"
    parser.description = "Set up, get data and train. Its other commands are test, predict, loop-demo and gpu-check."
    given = vars(parser.parse_args(argv))
    resume = given.pop("resume", None)
    dry_run = given.pop("dry_run", False)
    tg.require(not given.get("alone"), "--alone: this command needs the package; start train_gpt.py yourself")
    if given.get("device") != "cpu":
        require_usable_gpu()
    config, checkpoint, tokenizer = resolve(given, resume)
    gpu = tg.wants_gpu(config.device)
    typed = argv
    if "data" not in given and not checkpoint and not config.init_from:
        argv = [*fetch_data(config, gpu), *argv]
    if dry_run:
        return full_run(argv)
    if gpu and config.flash_attention:
        try_flash_attention_3()

    ranks = min(torch.cuda.device_count(), config.micro_batches) if gpu else 1
    if gpu and ranks == 1 and config.size not in SAMPLED_SIZES:  # afresh: this process has already set CUDA up
        os.execv(sys.executable, [sys.executable, tg.__file__, *argv])
    if ranks == 1:
        status = _train_here(argv, config, has_tokenizer=bool(config.gpt2_vocab or tokenizer))
        if not (status or checkpoint) and config.size == "laptop":
            print(f"\nTo train five times as long: {_five_times_as_long(typed, config)}")
        return status

    with contextlib.redirect_stdout(io.StringIO()):  # refusals come now, and once, rather than from every rank
        full_run([*argv, "--dry-run"])
    torchrun = [sys.executable, str(ROOT / "tools" / "torchrun.py"), "--standalone", "--local-addr=127.0.0.1"]
    os.environ.setdefault("TORCH_ELASTIC_SHUTDOWN_TIMEOUT", str(tg.patience(config)))  # time for a last checkpoint
    os.execv(sys.executable, [*torchrun, f"--nproc-per-node={ranks}", tg.__file__, *argv])


def main() -> int:
    return tg.guarded(run)


if __name__ == "__main__":
    sys.exit(main())

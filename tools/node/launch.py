"""What ./run.sh does once Python is set up: get the data, check the run, and hand over to torchrun."""

import contextlib
import importlib
import os
import subprocess
import sys
from collections.abc import Sequence
from pathlib import Path

import torch

if __spec__ is None:  # started by path
    sys.path[0] = str(Path(__file__).resolve().parents[2])
    sys.exit(importlib.import_module("tools.common.scripts").start("tools.node.launch", takes_script=False))

import train_gpt as tg
from looped_nanogpt.run.data import scheduled_tokens
from looped_nanogpt.run.settings import resolve
from looped_nanogpt.run.start import full_run

from .nvidia import require_usable_gpu, try_flash_attention_3

ROOT = Path(__file__).resolve().parents[2]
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


def run(argv: Sequence[str]) -> None:
    parser = tg.training_parser()
    parser.prog = "./run.sh"
    parser.description = "Set up, get data and train. Its other commands are test, loop-demo and gpu-check."
    given = vars(parser.parse_args(argv))
    resume, _ = given.pop("resume", None), given.pop("dry_run", False)
    tg.require(not given.get("alone"), "--alone: this command needs the package; start train_gpt.py yourself")
    if given.get("device") != "cpu":
        require_usable_gpu()
    config, checkpoint, tokenizer = resolve(given, resume)
    gpu = tg.wants_gpu(config.device)
    if "data" not in given and not checkpoint and not config.init_from:
        argv = [*fetch_data(config, gpu), *argv]
    # Refusals come now, and once, rather than from every rank.
    with contextlib.redirect_stdout(None if "--dry-run" not in argv else sys.stdout):
        full_run([*argv, "--dry-run"])
    if "--dry-run" not in argv:
        if gpu and config.flash_attention:
            try_flash_attention_3()
        ranks = min(torch.cuda.device_count(), config.micro_batches) if gpu else 1
        ends_with_sample = config.size == "tiny" and config.checkpoint_at_end and (config.gpt2_vocab or tokenizer)
        if gpu and ranks == 1 and not ends_with_sample:  # NCCL would only take memory and time
            os.execv(sys.executable, [sys.executable, tg.__file__, *argv])
        launcher = [str(ROOT / "tools" / "torchrun.py")]
        if ends_with_sample:
            run_id = config.run_id or tg.new_run_id()
            argv = argv if config.run_id else [*argv, "--run-id", run_id]
            launcher = [str(Path(__file__).with_name("train_and_sample.py")), os.path.join(config.out, run_id)]
        torchrun = [sys.executable, *launcher, "--standalone", "--local-addr=127.0.0.1"]
        os.environ.setdefault("TORCH_ELASTIC_SHUTDOWN_TIMEOUT", str(tg.patience(config)))  # time for a last checkpoint
        os.execv(sys.executable, [*torchrun, f"--nproc-per-node={ranks}", tg.__file__, *argv])


def main() -> int:
    return tg.guarded(run)


if __name__ == "__main__":
    sys.exit(main())

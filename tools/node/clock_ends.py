"""Times the host's work at both ends of the clock, as rank 0 of 8 does it for the default at full size.

    clock_ends.py

It needs GPT-2's tokenizer, but no GPU and no data. Each figure is the median of five tries.
"""

import importlib
import statistics
import sys
import tempfile
import time
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path

import torch

if __spec__ is None:  # started by path
    sys.path[0] = str(Path(__file__).resolve().parents[2])
    sys.exit(importlib.import_module("tools.common.scripts").start("tools.node.clock_ends", takes_script=False))

import train_gpt as tg
from looped_nanogpt.run.loader import RunLoader
from looped_nanogpt.run.pair_mask import PairMaskBuilder

from .benchmark import write_random_data

WORLD = tg.World(torch.device("cpu"), rank=0, size=8)
SHARD_TOKENS = 100_000_000  # as FineWeb's have


def one_try(config: tg.Config) -> dict[str, float]:
    """Seconds, by part."""
    loader = RunLoader(config, WORLD, padded=True)
    loader.classes = tg.token_classes(config)  # the records make these before the clock starts
    loader._rounds_at_once = 8  # as on a GPU
    builder = PairMaskBuilder(config, WORLD, notes=[])
    plans = [tg.plan_step(config, step) for step in range(2)]  # the first cycle
    last = tg.validation_plan(config, config.steps)
    seconds = {}

    started = time.perf_counter()
    builder.start()
    loader.prefixes = tg.prefix_table(config)
    next(loader.training(plans, tg.Position()))
    seconds["before the first step: the mask's child, the prefixes and the first batch"] = time.perf_counter() - started

    builder.received.result()
    seconds["beside the steps: the pair mask"] = time.perf_counter() - started

    started = time.perf_counter()
    loader.prepare_validation(last).result()
    seconds["beside the steps: the last validation's batches"] = time.perf_counter() - started

    started = time.perf_counter()
    builder.finish()
    list(loader.validation_work(last))
    seconds["after the last step: collecting both"] = time.perf_counter() - started
    return seconds


def run(argv: Sequence[str]) -> None:
    tg.Parser(description=__doc__).parse_args(argv)
    torch.set_num_threads(1)  # as under torchrun
    with tempfile.TemporaryDirectory() as folder:
        config = replace(tg.preset_config("full", None), data=folder)
        sizes = replace(config, step_tokens=SHARD_TOKENS // 40, val_micro_tokens=config.val_tokens)
        write_random_data(sizes, Path(folder))
        tries = [one_try(config) for _ in range(5)]
    print(tg.describe_hardware(replace(WORLD, size=1)))
    for part in tries[0]:
        print(f"{1000 * statistics.median(one[part] for one in tries):6.0f} ms  {part}")


def main() -> int:
    return tg.guarded(run)


if __name__ == "__main__":
    sys.exit(main())

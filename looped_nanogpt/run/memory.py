"""Estimates a run's memory, and fits its settings to the devices."""

from __future__ import annotations

import bisect
import contextlib
import math
import os
import re
from collections.abc import Iterator, Sequence
from dataclasses import replace
from typing import Any, NamedTuple

import torch
import torch.distributed as dist

from looped_nanogpt.common import on_each
from looped_nanogpt.kernels.loss import gpu_chunk_rows
from looped_nanogpt.run.stored import FITTED_SETTINGS
from looped_nanogpt.speed.banks import most_rows_in_use
from looped_nanogpt.speed.choice import chosen_precision
from train_gpt import (
    Config,
    Kernels,
    UsageError,
    World,
    flag,
    is_out_of_memory,
    layer_table,
    loop_span,
    micro_batch_lengths,
    require,
    wants_gpu,
)

FIT_VARIABLE = "LOOPED_NANOGPT_FIT"  # a sweep sets it to flags: what --fit-memory has chosen for all its variants


def _memory(world: World) -> int:
    """Bytes for this rank."""
    if world.device.type == "cuda":
        return torch.cuda.mem_get_info(world.device)[1]
    return os.sysconf("SC_PAGE_SIZE") * os.sysconf("SC_PHYS_PAGES") // int(os.environ.get("LOCAL_WORLD_SIZE", 1))


def _layer_weights(config: Config) -> int:
    """About how many the layers' matrices have."""
    rows = 0
    for layer in layer_table(config):
        first_mlp = config.recipe.experts * config.expert_hidden_dim if layer.experts else layer.mlp * config.hidden_dim
        rows += 2 * (first_mlp + layer.second_mlp * config.hidden_dim) + 3 * layer.attention * config.dim
    return rows * config.dim


class Footprint(NamedTuple):
    """Bytes that a rank reserves. They are estimates, fitted at full size."""

    weights: int  # with their gradients and the optimizer's state
    table: int  # the n-gram table, and the copies of its rows in use
    training: int  # a forward and backward pass
    validation: int


def footprint(config: Config, ranks: int, size: int) -> Footprint:
    """At `size` bytes a weight."""
    layers = layer_table(config)
    vocab, vector = config.padded_vocab, config.dim * size
    tables = (2 + sum(layer.value_embed for layer in layers)) * vocab * config.dim
    tables += (config.bigram and not config.ngram) * config.bigram_rows * config.table_dim
    weights = tables * (2 * size + 14 // ranks) + _layer_weights(config) * (2 * size + 28 // ranks)

    table = 0
    if config.ngram:
        row = config.table_dim * size
        table = config.ngram_rows // ranks * (row + 8) + 4 * most_rows_in_use(config, ranks) * row

    def logits(tokens: int) -> int:
        return min(tokens, gpu_chunk_rows(vocab)) * vocab * size

    micro_tokens = max(max(micro_batch_lengths(config, stage)) for stage in config.recipe.stages)
    tokens = micro_tokens * min(config.fuse, config.micro_batches)
    depth = len(layers) + len(loop_span(config)) * (min(config.loop_passes, config.loop_backprop or math.inf) - 1)
    training = 16 * int(depth) * tokens * vector + 2 * logits(tokens)

    val_tokens = min(config.val_micro_tokens, config.val_tokens)
    return Footprint(weights, table, training, validation=20 * val_tokens * vector + logits(val_tokens))


_USABLE = 0.9  # of the memory: CUDA and NCCL take some, and so does a CPU's system


_FEWEST_ROWS = 2**14  # before the table gets smaller than this, the passes do


_FEWEST_TOKENS = 1024  # of a pass, below which it saves little


def fitted(config: Config, ranks: int, size: int, memory: float, free: Sequence[str] = FITTED_SETTINGS) -> Config:
    """With the `free` settings changed so that the run takes at most `memory`, or as little as they can make it.

    The passes get a share of the memory, and the table gets what is left. The tokens of a step stay the same.
    """

    def need(config: Config) -> Footprint:
        return footprint(config, ranks, size)

    def overflows(rows: int) -> bool:
        return sum(need(replace(config, ngram_rows=rows))) > memory

    if not overflows(config.ngram_rows):
        return config
    least_rows = min(config.ngram_rows, _FEWEST_ROWS) if "ngram_rows" in free else config.ngram_rows
    for share in (0.3, 0.15, 0.08, 0.04, 0.02):
        while "micro_batches" in free and need(config).training > share * memory:
            if config.step_tokens // config.micro_batches <= _FEWEST_TOKENS:
                break
            config = replace(config, micro_batches=2 * config.micro_batches)
        while "val_micro_tokens" in free and need(config).validation > share * memory / 2:
            if config.val_micro_tokens <= _FEWEST_TOKENS:
                break
            config = replace(config, val_micro_tokens=config.val_micro_tokens // 2)
        if not overflows(least_rows):
            break
    if not (config.ngram and overflows(config.ngram_rows)):
        return config
    choices = range(least_rows, config.ngram_rows + 1, 2)
    return replace(config, ngram_rows=choices[max(0, bisect.bisect(choices, False, key=overflows) - 1)])


def _flags_between(config: Config, smaller: Config) -> str:
    changed = [name for name in FITTED_SETTINGS if getattr(smaller, name) != getattr(config, name)]
    return " ".join(f"{flag(name)} {getattr(smaller, name)}" for name in changed)


_SMALLER_MODEL = "a smaller model: lower --heads, --head-dim, --depth, --fuse or a table's rows"


def _flags_that_fit(
    config: Config, ranks: int, size: int, memory: float, free: Sequence[str] = FITTED_SETTINGS
) -> str | None:
    smaller = fitted(config, ranks, size, memory, free)
    return _flags_between(config, smaller) if sum(footprint(smaller, ranks, size)) <= memory else None


def _weight_bytes(config: Config, world: World) -> int:
    capability = torch.cuda.get_device_capability(world.device) if world.device.type == "cuda" else None
    return 4 if chosen_precision(config, capability) == "fp32" else 2


_COST_OF_A_SMALLER_TABLE = (
    "By record 92's own runs, 21150720 rows in place of its 84602880 cost about 0.005 of loss, and 377280 rows "
    "0.036, so that either misses 3.28"
)


def free_to_fit(config: Config, given: dict[str, Any]) -> list[str]:
    """The settings that --fit-memory may choose for a new run. A trained table cannot shrink."""
    fixed = {*given, "ngram_rows"} if config.init_from else given
    return [name for name in FITTED_SETTINGS if config.fit_memory and name not in fixed]


def fit_in(text: str) -> dict[str, int]:
    """The fitted settings in some flags, or in a log's line on them."""
    found = {name: re.search(rf"{flag(name)} (\d{{1,18}})", text) for name in FITTED_SETTINGS}
    return {name: int(match[1]) for name, match in found.items() if match}


def tightest(*fits: dict[str, int]) -> dict[str, int]:
    """Of each setting, the value that takes the least memory."""
    values = {name: [fit[name] for fit in fits if name in fit] for name in FITTED_SETTINGS}
    return {name: max(found) if name == "micro_batches" else min(found) for name, found in values.items() if found}


def within(config: Config, fit: dict[str, int], free: Sequence[str]) -> Config:
    """With its `free` settings at least as tight as these."""
    free = [name for name in free if name != "ngram_rows" or config.ngram]
    own = {name: getattr(config, name) for name in free}
    changes: dict[str, Any] = tightest(own, {name: fit[name] for name in free if name in fit})
    return replace(config, **changes)


def own_fit(config: Config, ranks: int, free: Sequence[str]) -> dict[str, int]:
    """What --fit-memory would change, on so many ranks of this machine. It takes no memory on a GPU."""
    if wants_gpu(config.device):
        gpus = range(min(ranks, torch.cuda.device_count()))
        memory = min(torch.cuda.get_device_properties(gpu).total_memory for gpu in gpus)
        world = World(torch.device("cuda", 0))
    else:
        world = World(torch.device("cpu"))
        memory = _memory(world) // ranks
    smaller = fitted(config, ranks, _weight_bytes(config, world), _USABLE * memory, free) if free else config
    return fit_in(_flags_between(config, smaller))


def fitted_to_world(config: Config, world: World, free: Sequence[str]) -> tuple[Config, list[str]]:
    """--fit-memory: settings that all ranks have room for, and lines for the log."""
    if not free:
        return config, []
    size = on_each(world, lambda: _weight_bytes(config, world))
    memory = _memory(world)
    if world.size > 1:  # the rank with the least memory decides
        lack = torch.tensor(2**62 - memory, device=world.device)
        dist.all_reduce(lack, dist.ReduceOp.MAX)
        memory = min(memory, 2**62 - int(lack))
    as_the_sweep = within(config, fit_in(os.environ.get(FIT_VARIABLE, "")), free)
    smaller = fitted(as_the_sweep, world.size, size, _USABLE * memory, free)
    if smaller == config:
        return config, []
    lines = [f"Fitted to {memory / 2**30:.0f} GiB: {_flags_between(config, smaller)}, with the same tokens in a step"]
    if smaller.ngram_rows < config.ngram_rows:
        lines.append(
            f"N-gram table: {smaller.ngram_rows} rows, in place of {config.ngram_rows}. {_COST_OF_A_SMALLER_TABLE}"
        )
    return smaller, lines


def require_room(config: Config, world: World, kernels: Kernels, trained: bool = False) -> None:
    """Before the model is allocated. A table that has been `trained` cannot shrink, and so is given every chance."""
    if world.device.type not in ("cpu", "cuda"):
        return
    memory, size = _memory(world), kernels.dtype.itemsize
    bigram_weights = (config.bigram and not config.ngram) * config.bigram_rows * config.table_dim
    least = 2 * size * (_layer_weights(config) + bigram_weights)
    require(
        least <= memory,  # or the system would kill the run without a word
        f"out of memory: the weights and their gradients take over {least / 2**30:.0f} GiB, and there are "
        f"{memory / 2**30:.0f}; lower --heads, --head-dim, --mlp-ratio, --depth or --bigram-rows",
    )
    need = footprint(config, world.size, size)
    usable = memory if trained else _USABLE * memory
    if sum(need) <= usable or need.table < memory / 4:  # so small a table is not to blame, and the rest is a guess
        return
    advice = "lower --fuse or --loop-backprop" if trained else _SMALLER_MODEL
    if not trained and (flags := _flags_that_fit(config, world.size, size, usable)):
        advice = f"pass {flags}, which --fit-memory chooses. {_COST_OF_A_SMALLER_TABLE}"
    raise UsageError(
        f"with its n-gram table this run takes about {sum(need) / 2**30:.1f} GiB on each of {world.size} device(s), "
        f"which have room for {usable / 2**30:.1f}; use more GPUs, or {advice}"
    )


@contextlib.contextmanager
def advising_on_memory(config: Config, world: World, resumed: bool) -> Iterator[None]:
    """If the memory runs out, give flags that fit. The estimate was too low, so they leave a wide margin."""
    try:
        yield
    except (RuntimeError, MemoryError) as error:
        if not is_out_of_memory(error):
            raise
        memory: float = _memory(world)
        if world.device.type == "cuda":  # another program may hold some of it
            memory = torch.cuda.mem_get_info(world.device)[0] + torch.cuda.memory_reserved(world.device)
        size = _weight_bytes(config, world)
        memory = 0.75 * min(memory, sum(footprint(config, world.size, size)))
        free = [name for name in FITTED_SETTINGS if name != "ngram_rows" or not (resumed or config.init_from)]
        flags = _flags_that_fit(config, world.size, size, memory, free)
        how = "start a new run from the checkpoint, with --init-from and" if resumed else "pass"
        advice = f"{how} {flags}" if flags else f"use more devices, or {_SMALLER_MODEL}"
        raise UsageError(f"out of memory: {advice}") from error

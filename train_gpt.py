"""Train a GPT with a bigram hash, a smear gate and tanh-gated recurrent attention.

    torchrun --standalone --nproc-per-node 8 train_gpt.py      # 8 GPUs, FineWeb
    python train_gpt.py --preset tiny --data DIR               # one process, a laptop
    python train_gpt.py --help                                 # every setting

This one file is everything a run executes, and each log starts with a copy of it. Top to bottom:

    1. Configuration   the settings, and four tables: layers, stages, optimizer groups, presets
    2. Schedule        a pure function from a step to its plan
    3. Model           all the ideas are here
    4. Kernels         attention and the loss for each device, FP8, compilation
    5. Optimizers      Muon and Adam, sharded over the ranks
    6. Data            shards, packing, prefetch
    7. Log and checkpoint
    8. Training
    9. Command line

Shapes: T tokens in a forward pass (one flat run of documents), d model width, H heads, D head width,
V padded vocabulary, K loss targets per position, N hashes per position.
"""

from __future__ import annotations

import argparse
import contextlib
import functools
import gc
import importlib.util
import itertools
import json
import math
import os
import platform
import re
import resource
import shlex
import shutil
import signal
import sys
import time
import typing
import uuid
import zlib
from collections import deque
from collections.abc import Callable, Iterable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import asdict, dataclass, field, fields, replace
from pathlib import Path
from typing import Any, Literal, NamedTuple, NoReturn, TypeVar

import numpy as np
import tiktoken
import tiktoken.load
import torch
import torch.distributed as dist
import torch.nn.functional as F
from huggingface_hub import hf_hub_download
from tiktoken_ext.openai_public import r50k_pat_str
from torch import Tensor, nn
from tqdm import tqdm

with contextlib.suppress(ImportError):  # only CUDA builds of torch install Triton, and only they need it
    import triton
    import triton.language as tl

# ----------------------------------------------------------------------------------------------------------------------
# 1. Configuration

GPT2_VOCAB = 50257


class UsageError(Exception):
    """Something the user can put right. It is shown as one line, with no traceback."""


def require(holds: object, message: str) -> None:
    if not holds:
        raise UsageError(message)


def round_up(value: int, multiple: int) -> int:
    return -(-value // multiple) * multiple


def flag(name: str) -> str:
    return "--" + name.replace("_", "-")


def setting(default: Any, doc: str, *, least: float | None = None, free: bool = False) -> Any:
    """A field of Config and its flag. A `free` setting may change when a run is resumed."""
    return field(default=default, metadata={"doc": doc, "least": least, "free": free})


@dataclass(frozen=True)
class Config:
    """Every setting. The defaults are the `full` preset."""

    # Model
    heads: int = setting(6, "attention heads, an even number; the width is heads x head-dim", least=2)
    head_dim: int = setting(128, "channels per head, a multiple of 8", least=8)
    layers: str = setting("record88", "the layer table: record88, or lean (one layer and two attentions fewer)")
    depth: int | None = setting(None, "stretch or shrink the layer table to this many layers", least=2)
    vocab_size: int = setting(GPT2_VOCAB, "token ids in the data; the model pads this to a multiple of 128", least=2)
    document_start: int | None = setting(None, "the token that starts a document; unset: 50256 or the last id", least=0)
    smear: bool = setting(True, "blend each embedding with the one before")
    bigram: bool = setting(True, "add a vector chosen by a hash of the last two tokens")
    bigram_rows: int = setting(754_560, "rows of the bigram table", least=2)
    bigram_dim: int = setting(192, "channels of the bigram or n-gram table", least=1)
    sign_rows: int = setting(8192, "rows of random signs, which tell colliding hashes apart", least=1)
    ngram: bool = setting(False, "hash trigrams too, into a table that is split over the ranks and updated by row")
    ngram_rows: int = setting(21_000_000, "rows of that table, which replaces the bigram table", least=2)
    # The loop
    loop_layers: str | None = setting(None, "the looped span, both ends included; unset: 4-5, scaled to the depth")
    loop_passes: int = setting(2, "times the span runs", least=1)
    loop_gate: Literal["add", "blend", "token", "none"] = setting("add", "how attention reads the previous pass")
    loop_carry: Literal["continue", "restart"] = setting("continue", "where each later pass starts from")
    loop_start: float = setting(0.0, "share of the steps before the extra passes begin", least=0)
    # Schedule and loss
    steps: int = setting(1375, "training steps in all; the schedule scales with it", least=4)
    extension_steps: int | None = setting(None, "steps in the last stage; unset: 10 in 1375", least=0)
    momentum_warmup: int | None = setting(None, "steps of rising Muon momentum; unset: 300 in 1375", least=1)
    momentum_cooldown: int | None = setting(None, "steps of falling Muon momentum; unset: 50 in 1375", least=1)
    step_tokens: int = setting(131_072, "tokens per step in the first stage, a multiple of 128", least=128)
    micro_batches: int = setting(8, "parts a step is cut into; raise it for less memory or more ranks", least=1)
    window_unit: int = setting(128, "tokens per unit of attention window and document length", least=1)
    lr_mul: tuple[str, ...] = setting((), "GROUP=X replaces the lr_mul of an optimizer group; may be repeated")
    prefix_loss: bool | None = setting(None, "also predict the next token's prefix; unset: on with GPT-2's vocabulary")
    sampled_softmax: bool = setting(False, "train on a sample of the vocabulary until late in the run")
    candidates: tuple[int, ...] = setting((10_240, 14_336, 24_576), "that sample's sizes, multiples of 16", least=16)
    candidates_until: tuple[float, ...] = setting((0.57, 0.8, 0.92), "share of the steps where each size ends", least=0)
    average_weights: bool = setting(False, "move the final weights toward their average over the last quarter")
    seed: int = setting(0, "seed of the initial weights and of the order of split documents", least=0)
    # Data and validation
    data: str = setting("data/fineweb10B", "folder of *train*.bin and *val*.bin shards", free=True)
    long_documents: Literal["cut", "split"] = setting("cut", "drop the rest of a long document, or train on all of it")
    repeat_data: bool = setting(False, "start the shards again when they run out")
    tokenizer: str | None = setting(None, "folder with GPT-2's merges.txt and vocab.json; unset: the hub", free=True)
    val_every: int = setting(250, "steps between validations; 0: only first and last", least=0, free=True)
    val_tokens: int = setting(10_485_760, "validation targets", least=1)
    val_micro_tokens: int = setting(262_144, "validation tokens per forward pass", least=16)
    # Hardware
    device: Literal["auto", "cpu", "cuda"] = setting("auto", "auto: a GPU if there is one", free=True)
    precision: Literal["auto", "fp32", "bf16", "fp8"] = setting("auto", "auto: the device's fastest", free=True)
    compile: bool = setting(True, "use torch.compile", free=True)
    fuse: int = setting(1, "micro-batches that share a forward pass: less overhead, more memory", least=1, free=True)
    # Output
    out: str = setting("logs", "folder for the log and the checkpoints", free=True)
    run_id: str | None = setting(None, "name of the log and the checkpoint folder; unset: a new one", free=True)
    checkpoint_every: int = setting(0, "steps between checkpoints; 0: none", least=0, free=True)
    checkpoint_at_end: bool = setting(False, "write a checkpoint after the last step", free=True)
    keep_checkpoints: int = setting(3, "newest checkpoints to keep", least=1, free=True)

    @property
    def dim(self) -> int:
        return self.heads * self.head_dim

    @property
    def padded_vocab(self) -> int:
        return round_up(self.vocab_size, 128)

    @property
    def start_token(self) -> int:
        return min(self.vocab_size, GPT2_VOCAB) - 1 if self.document_start is None else self.document_start

    @property
    def gpt2_vocab(self) -> bool:
        return self.vocab_size >= GPT2_VOCAB and self.padded_vocab == round_up(GPT2_VOCAB, 128)

    @property
    def table_rows(self) -> int:
        return self.ngram_rows if self.ngram else self.bigram_rows


@dataclass(frozen=True)
class Layer:
    attention: bool = True
    window: Literal["short", "long"] = "short"
    paired: bool = False  # two heads share one sequence of twice the length, and see each other's keys
    key_shift: bool = False  # half of each key comes from the token before, which makes induction a one-layer job
    value_embed: bool = False  # a per-token vector joins the values
    xsa: bool = False  # the output loses its part along the token's own value
    bigram: bool = True  # the hash vector is added to the stream again
    reads: str | None = None  # attention reads this saved output in place of the stream
    skip_from: str | None = None  # with no attention: this saved output is added through a gate
    save_as: tuple[str, ...] = ()  # the last layer and the output read "early", "middle" and "late"


LAYERS = {
    "record88": (
        Layer(paired=True, bigram=False),
        Layer(value_embed=True, xsa=True),
        Layer(paired=True, value_embed=True),
        Layer(window="long", key_shift=True, xsa=True, save_as=("early",)),
        Layer(xsa=True),
        Layer(paired=True),
        Layer(attention=False, skip_from="early"),
        Layer(xsa=True, save_as=("middle",)),
        Layer(value_embed=True, xsa=True, reads="middle"),
        Layer(paired=True, value_embed=True, reads="middle", save_as=("late",)),
        Layer(window="long", key_shift=True, value_embed=True, xsa=True, reads="middle"),
    ),
    "lean": (  # without layer 7, and without the attention of layers 4 and 9
        Layer(paired=True, bigram=False),
        Layer(value_embed=True, xsa=True),
        Layer(paired=True, value_embed=True),
        Layer(window="long", key_shift=True, xsa=True, save_as=("early",)),
        Layer(attention=False),
        Layer(paired=True),
        Layer(attention=False, skip_from="early", save_as=("middle",)),
        Layer(value_embed=True, xsa=True, reads="middle"),
        Layer(attention=False, save_as=("late",)),
        Layer(window="long", key_shift=True, value_embed=True, xsa=True, reads="middle"),
    ),
}


class Stage(NamedTuple):
    """Lengths are in window units. A pair of weights runs from the first to the second over the stage."""

    batch: float  # times --step-tokens
    longest_document: float
    short_window: int
    long_window: int
    lr: float
    future_weights: tuple[tuple[float, float], ...]  # of the next token, the one after it, ...
    prefix_weight: tuple[float, float]


STAGES = (  # the last is the extension, and the others share the remaining steps evenly
    Stage(1, 7, 1, 3, 1.0, ((1, 1), (0.5, 0.5), (0.25, 0)), (0.25, 0.25)),
    Stage(2, 16, 3, 7, 1.52, ((1, 1), (0.5, 0)), (0.25, 0)),
    Stage(3, 16, 5, 11, 1.73, ((1, 1),), (0, 0)),
    Stage(3, 16, 6, 13, 1.0, ((1, 1),), (0, 0)),
)
FINAL_LONG_WINDOW = 20  # of the last validation alone


class Group(NamedTuple):
    """Every parameter matches exactly one group, by the end of its name."""

    members: str
    optimizer: Literal["muon", "adam", "rows"]
    betas: tuple[float, float]  # Muon's first comes from the schedule; "rows" has no momentum
    lr_mul: float = 1
    wd_mul: float = 0
    float32: bool = False  # keeps its full precision in a bfloat16 run


GROUPS = {
    "attention": Group("q k v o", "muon", (0, 0.9), wd_mul=1),
    "up": Group("up", "muon", (0, 0.9), wd_mul=1),
    "down": Group("down", "muon", (0, 0.9), lr_mul=2, wd_mul=1),
    "head": Group("head embed", "adam", (0.5, 0.95), wd_mul=150),
    "value_embed": Group("value_embed", "adam", (0.75, 0.95), lr_mul=75, wd_mul=5),
    "bigram": Group("bigram.table", "adam", (0.75, 0.95), lr_mul=75, wd_mul=5),
    "ngram": Group("ngram.table", "rows", (0, 0.95), lr_mul=75, wd_mul=5),
    "smear_gate": Group("smear.gate", "adam", (0.9, 0.99), lr_mul=0.01),
    "skip_gate": Group("skip.gate", "adam", (0.9, 0.99), lr_mul=0.05),
    "scales": Group("smear.scale skip.scale qkv_scale o_scale", "adam", (0.9, 0.99), lr_mul=5, float32=True),
    "gates": Group("head_gate value_gate", "adam", (0.9, 0.99), wd_mul=1),
    "keep": Group("attn_keep mlp_keep", "adam", (0.9, 0.95), lr_mul=5, float32=True),
    "add": Group("attn_add mlp_add x0_add bigram_add bigram.scale ngram.scale xsa", "adam", (0.9, 0.95), float32=True),
    "mixer": Group("w1 w2", "adam", (0.9, 0.99), lr_mul=0.25, wd_mul=1),
    "mixer_bias": Group("b", "adam", (0.9, 0.99), lr_mul=0.25),
    "loop_gate": Group("loop.gate loop.token_gate", "adam", (0.9, 0.95), float32=True),
    "loop_norm": Group("loop.norm_weight loop.norm_bias", "adam", (0.9, 0.95), float32=True),
}
MUON_LR, MUON_DECAY, ADAM_LR, ADAM_DECAY = 0.023, 1.2, 0.008, 0.005
GRAD_SCALE = 1 / 8  # a step's gradient is that of the summed loss over the recipe's 8 micro-batches, however it is cut

SIZES: dict[str, dict[str, Any]] = {
    "full": {},
    "small": dict(
        heads=4, head_dim=96, bigram_rows=377_280, bigram_dim=96, ngram_rows=4_000_000, step_tokens=32_768,
        window_unit=64, candidates=(5120, 7168, 12_288), long_documents="split", val_tokens=1_048_576,
        val_micro_tokens=16_384, checkpoint_at_end=True,
    ),
    "tiny": dict(
        heads=2, head_dim=16, bigram_rows=65_536, bigram_dim=16, ngram_rows=1_000_000, step_tokens=1024,
        window_unit=16, candidates=(1024, 2048, 4096), long_documents="split", val_tokens=32_768,
        val_micro_tokens=2048, checkpoint_at_end=True, steps=200, val_every=50, fuse=8, lr_mul=("head=8",),
    ),
}  # fmt: skip
FULL = {name: getattr(Config, name) for overrides in SIZES.values() for name in overrides}
PRESETS: dict[str, dict[str, Any]] = {
    **{size: FULL | overrides for size, overrides in SIZES.items()},  # so that each size undoes the others
    "record88": dict(loop_passes=1, loop_gate="none"),
    "fast": dict(loop_passes=1, loop_gate="none", layers="lean", sampled_softmax=True),
}
FAST_BY_SIZE: dict[str, dict[str, Any]] = {  # what else earns its place in `fast` depends on the length of the run
    "full": dict(ngram=True, average_weights=True),
    "small": dict(ngram=True, average_weights=True),
    "tiny": dict(steps=230),
}


def layer_table(config: Config) -> list[Layer]:
    """Layer i of n copies row i * (rows - 1) // (n - 1). An output is saved by the last layer at or before its row."""
    table = LAYERS[config.layers]
    depth = config.depth or len(table)
    rows = [i * (len(table) - 1) // (depth - 1) for i in range(depth)]
    return [
        replace(table[row], save_as=tuple(name for layer in table[row:following] for name in layer.save_as))
        for row, following in zip(rows, [*rows[1:], len(table)], strict=True)
    ]


def loop_span(config: Config) -> range:
    layers = layer_table(config)
    last = len(layers) - 1
    text = config.loop_layers or f"{4 * last // 10}-{5 * last // 10}"
    ends = re.fullmatch(r"(\d+)(?:-(\d+))?", text)
    span = range(int(ends[1]), int(ends[2] or ends[1]) + 1) if ends else range(0)
    valid = span.stop <= last and any(layers[i].attention for i in span)
    require(valid, f"--loop-layers {text}: give FIRST-LAST within 0-{last - 1}, with an attention layer among them")
    return span


def optimizer_groups(config: Config) -> dict[str, Group]:
    groups = dict(GROUPS)
    for override in config.lr_mul:
        name, _, value = override.partition("=")
        valid = name in groups and re.fullmatch(r"(\d+\.?\d*|\.\d+)([eE][-+]?\d+)?", value)
        require(valid, f"--lr-mul {override}: give GROUP=X, with X at least 0 and GROUP one of {', '.join(groups)}")
        groups[name] = groups[name]._replace(lr_mul=float(value))
    return groups


def check_config(config: Config) -> None:
    for item in fields(config):
        value, least = getattr(config, item.name), item.metadata["least"]
        for number in value if isinstance(value, tuple) else [value]:
            valid = least is None or number is None or least <= number < 2**63
            require(valid, f"{flag(item.name)} {number}: must be a number of at least {least}")
    c = config
    sizes, ends = list(c.candidates), list(c.candidates_until)
    rules = {
        "heads": (c.heads % 2 == 0, "must be even, since heads are paired"),
        "head_dim": (c.head_dim % 8 == 0 and c.head_dim <= 256, "must be a multiple of 8, at most 256"),
        "layers": (c.layers in LAYERS, f"must be one of {', '.join(LAYERS)}"),
        "vocab_size": (c.vocab_size <= 2**16, "must be at most 65536, since shards hold 16-bit tokens"),
        "document_start": (c.start_token < c.vocab_size, f"must be below --vocab-size {c.vocab_size}"),
        "bigram_dim": (not c.bigram or c.bigram_dim <= c.dim, f"must be at most the width, {c.dim}"),
        "ngram": (c.bigram or not c.ngram, "extends the bigram hash; drop --no-bigram or add --no-ngram"),
        "loop_start": (c.loop_start <= 1, "must be from 0 to 1"),
        "loop_carry": (
            (c.loop_carry, c.loop_gate) != ("restart", "none") or c.loop_passes == 1,
            "with --loop-gate none every pass repeats the same work; use --loop-carry continue or another gate",
        ),
        "extension_steps": ((c.extension_steps or 0) <= c.steps - 3, f"must be at most {c.steps - 3}"),
        "step_tokens": (c.step_tokens % 128 == 0, "must be a multiple of 128"),
        "micro_batches": (16 * c.micro_batches <= c.step_tokens, f"must be at most {c.step_tokens // 16}"),
        "prefix_loss": (c.gpt2_vocab or not c.prefix_loss, f"needs GPT-2's vocabulary, --vocab-size {GPT2_VOCAB}"),
        "candidates": (sizes == sorted(sizes) and not any(n % 16 for n in sizes), "must be rising multiples of 16"),
        "candidates_until": (
            len(ends) == len(sizes) and ends == sorted(ends) and ends[-1] <= 1,
            f"must be {len(sizes)} rising numbers up to 1, one for each of --candidates",
        ),
        "run_id": (
            c.run_id is None or re.fullmatch(r"\w[\w.=+,@ -]{0,199}", c.run_id),
            "must be a file name of letters, digits and . = + , @ - _",
        ),
    }
    for name, (holds, rule) in rules.items():
        require(holds, f"{flag(name)} {getattr(config, name)}: {rule}")
    loop_span(config)
    optimizer_groups(config)


# ----------------------------------------------------------------------------------------------------------------------
# 2. Schedule


class Plan(NamedTuple):
    """All that varies from step to step. It depends on the step alone, so resuming needs no replay."""

    step: int
    stage: int
    micro_tokens: tuple[int, ...]
    longest_document: int
    window_tokens: dict[str, int]
    attention_scale: float
    frequencies: np.ndarray
    future_weights: tuple[float, ...]
    prefix_weight: float
    candidates: int  # tokens in the softmax
    loop_passes: int
    tied: bool  # the head is the embedding too
    lr: float
    momentum: float
    average_rate: float  # this step's share in the moving average of the weights


def scaled_steps(config: Config, of_1375: int) -> int:
    return max(1, round(of_1375 * config.steps / 1375))


def stage_starts(config: Config) -> list[int]:
    extension = scaled_steps(config, 10) if config.extension_steps is None else config.extension_steps
    return [round((config.steps - extension) * i / (len(STAGES) - 1)) for i in range(len(STAGES))]


def untie_step(config: Config) -> int:
    """The last update that the embedding shares with the head. It is odd, since Adam steps only then."""
    return stage_starts(config)[-2] | 1


def rotary_state(head_dim: int, long_windows: Sequence[int]) -> tuple[np.ndarray, float]:
    """The frequencies and the attention scale after one YaRN step for each change of the long window."""
    frequencies, scale = 1024.0 ** -np.linspace(0, 1, head_dim // 4), 0.1
    for old, new in itertools.pairwise(long_windows):
        kept = np.clip((old * frequencies / (2 * math.pi) - 1) / 31, 0, 1)  # fast channels stay, slow ones stretch
        frequencies = frequencies * (old / new + kept * (1 - old / new))
        scale *= 1 + 0.2 * math.log(new / old)
    return frequencies, scale


def muon_momentum(config: Config, step: int) -> float:
    warmup = config.momentum_warmup or scaled_steps(config, 300)
    cooldown = config.momentum_cooldown or scaled_steps(config, 50)
    if step < warmup:
        return 0.85 + 0.1 * step / warmup
    return 0.95 - 0.1 * max(0, step - (config.steps - cooldown)) / cooldown


def softmax_sizes(config: Config) -> list[int]:
    sampled = config.candidates if config.sampled_softmax else ()
    return [min(size, config.padded_vocab) for size in (*sampled, config.padded_vocab)]


def plan_step(config: Config, step: int) -> Plan:
    """The plan for an update and the validation before it. Step `config.steps` is the final validation."""
    starts, unit = stage_starts(config), config.window_unit
    index = sum(start <= step for start in starts) - 1
    stage, scheduled = STAGES[index], starts[-1]
    progress = (step - starts[index]) / max(1, [*starts, config.steps][index + 1] - starts[index])
    *future_weights, prefix_weight = (a + (b - a) * progress for a, b in (*stage.future_weights, stage.prefix_weight))
    cooling_from = int(scheduled * (1 - 0.6))
    cooled = min(max((step - cooling_from) / (scheduled - cooling_from), 0), 1)
    tokens = round(stage.batch * config.step_tokens)
    grain = math.gcd(16, tokens // 8)  # FP8 products need multiples of 16 tokens, however the step is cut
    cuts = [tokens // grain * i // config.micro_batches * grain for i in range(config.micro_batches + 1)]
    frequencies, scale = rotary_state(config.head_dim, [past.long_window * unit for past in STAGES[: index + 1]])
    long_window = FINAL_LONG_WINDOW if step == config.steps else stage.long_window
    sizes_done = sum(step >= int(end * config.steps) for end in config.candidates_until)
    averaged = step + 1 - (config.steps - config.steps // 4) if config.average_weights else 0
    return Plan(
        step=step,
        stage=index,
        micro_tokens=tuple(b - a for a, b in itertools.pairwise(cuts)),
        longest_document=round(stage.longest_document * unit),
        window_tokens={"short": stage.short_window * unit, "long": long_window * unit},
        attention_scale=scale,
        frequencies=frequencies,
        future_weights=tuple(future_weights),
        prefix_weight=prefix_weight,
        candidates=softmax_sizes(config)[sizes_done if config.sampled_softmax else -1],
        loop_passes=config.loop_passes if step >= int(config.loop_start * config.steps) else 1,
        tied=step <= untie_step(config),
        lr=(1 - cooled) * stage.lr + 0.15 * cooled,
        momentum=muon_momentum(config, step),
        average_rate=1 / min(averaged, max(1, config.steps // 8)) if averaged > 0 else 0,
    )


def scheduled_tokens(config: Config) -> int:
    stages = itertools.pairwise([*stage_starts(config), config.steps])
    return sum((end - start) * sum(plan_step(config, start).micro_tokens) for start, end in stages)


# ----------------------------------------------------------------------------------------------------------------------
# 3. Model

GATE_CHANNELS = 12  # enough to tell what class of token this is, so a gate costs next to nothing
CAP, CAP_SHIFT, CAP_WIDTH = 23.0, 5.0, 7.5

Attend = Callable[[Tensor, Tensor, Tensor], Tensor]
Function = TypeVar("Function", bound=Callable[..., Any])


class Rows(NamedTuple):
    """Indices into a table, as `distinct[inverse]`."""

    distinct: Tensor
    inverse: Tensor


class Targets(NamedTuple):
    """What a run of positions should predict: the loss is the weighted sum of K cross-entropies."""

    ids: Tensor  # (T, K), into the candidates
    weights: Tensor  # (T, K), zero where there is no target
    candidates: Tensor | None  # the tokens of a sampled softmax


class Batch(NamedTuple):
    """The input of one forward pass: one micro-batch, or several end to end that do not see each other."""

    tokens: Rows
    position: Tensor  # (T,), within the micro-batch
    documents: Tensor  # int32: where each document starts, then T
    longest: int
    hash_rows: Rows  # (T, N)
    hash_signs: Tensor  # (T, N)
    frequencies: Tensor
    targets: list[Targets]


class Context(NamedTuple):
    """What all the layers of one forward pass share."""

    embed: Callable[[Tensor], Tensor]  # each token's row of a table, looked up once
    first: Tensor  # (T, 1): nothing comes before this token
    x0: Tensor
    hashed: Tensor | None
    turns: dict[bool, Tensor]  # rotary cosines and sines, for unpaired and paired heads
    attend: dict[tuple[str, bool], Attend]  # by window and pairing
    saved: dict[str, Tensor]


def region(method: Function) -> Function:
    """Compile this method as one graph. Layers that take the same branches share it, at any number of tokens.
    A CPU takes longer to compile a graph than it wins back, unless several layers train with it."""

    @functools.wraps(method)
    def call(self: Any, *args: Any) -> Any:
        pays = self.kernels.device.type != "cpu" or (getattr(self, "common", False) and torch.is_grad_enabled())
        return self.kernels.run(method, self, *args) if pays else method(self, *args)

    return typing.cast(Function, call)


def constant(value: float, *shape: int) -> nn.Parameter:
    return nn.Parameter(torch.full(shape, float(value)))


def uniform(rows: int, columns: int, bound: float) -> nn.Parameter:
    return nn.Parameter(torch.empty(rows, columns).uniform_(-bound, bound))


def normal(rows: int, columns: int, std: float) -> nn.Parameter:
    return nn.Parameter(torch.empty(rows, columns).normal_(std=std))


def rms(x: Tensor) -> Tensor:
    return F.rms_norm(x, x.shape[-1:], eps=2**-23)


def gate(x: Tensor, weight: Tensor) -> Tensor:
    """sigmoid(weight . x[:12]), a column per row of weights. So thin a product is cheaper fused than as a matmul."""
    return (x[:, None, :GATE_CHANNELS] * weight).sum(-1).sigmoid().to(x.dtype)


def plus(x: Tensor, narrow: Tensor) -> Tensor:
    """Add to the first channels of x."""
    return x + F.pad(narrow, (0, x.shape[-1] - narrow.shape[-1]))


def squash(logits: Tensor) -> Tensor:
    """The softmax sees CAP * squash(logits)."""
    return torch.sigmoid(logits.float() * (1 / CAP_WIDTH) + CAP_SHIFT / CAP_WIDTH)


class TakeRows(torch.autograd.Function):
    """table[rows], whose gradient goes straight into table.grad: autograd would build one of the table's size."""

    @staticmethod
    def forward(ctx: Any, table: Tensor, rows: Tensor) -> Tensor:
        ctx.table, ctx.rows = table, rows
        return table.index_select(0, rows)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[None, None]:
        ctx.table.grad.index_add_(0, ctx.rows, grad)
        return None, None


def lookup(table: Tensor, rows: Rows) -> Tensor:
    return F.embedding(rows.inverse, TakeRows.apply(table, rows.distinct))


class Smear(nn.Module):
    """The continuous look-back: each embedding takes in a gated share of the one before."""

    def __init__(self) -> None:
        super().__init__()
        self.gate, self.scale = constant(0, GATE_CHANNELS), constant(0)

    def forward(self, e: Tensor, first: Tensor) -> Tensor:
        return e + self.scale * gate(e, self.gate) * e.roll(1, 0).masked_fill(first, 0)


def hash_tokens(config: Config, tokens: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """The (T, N) table rows and sign rows of a micro-batch's bigrams and, with --ngram, its trigrams."""
    last, before = np.roll(tokens, 1), np.roll(tokens, 2)
    keys, signs = [36313 * tokens ^ 27191 * last], [tokens ^ last]
    if config.ngram:
        keys.append(2654435761 * tokens ^ 805459861 * last ^ 3674653429 * before)
        signs.append(tokens ^ 3 * last ^ 5 * before)
    rows, sign_rows = np.stack(keys, 1) % (config.table_rows - 1), np.stack(signs, 1) % config.sign_rows
    for n in range(len(keys)):  # the last row stands for "too few tokens so far"
        rows[: n + 1, n], sign_rows[: n + 1, n] = config.table_rows - 1, 0
    return rows, sign_rows


class HashTable(nn.Module):
    """The discrete look-back: the last few ids choose a stored vector. Random signs keep collisions apart."""

    signs: Tensor

    def __init__(self, config: Config, kernels: Kernels, rows: int) -> None:
        super().__init__()
        self.table = nn.Parameter(torch.zeros(rows, config.bigram_dim, dtype=kernels.dtype, device=kernels.device))
        self.scale = constant(0.05)
        signs = np.random.RandomState(0).randint(2, size=(config.sign_rows, config.bigram_dim)) * 2 - 1
        self.register_buffer("signs", torch.tensor(signs, dtype=kernels.dtype))

    def forward(self, vectors: Tensor, sign_rows: Tensor) -> Tensor:
        return (vectors * self.signs[sign_rows]).sum(1)


class LoopGate(nn.Module):
    """Tells each attention in the looped span, channel by channel, what the previous pass concluded."""

    def __init__(self, config: Config, kernels: Kernels) -> None:
        super().__init__()
        self.kernels, self.blend = kernels, config.loop_gate == "blend"
        self.gate = constant(0, config.dim)  # tanh(0) is closed, yet has full slope
        self.norm_weight, self.norm_bias = constant(1, config.dim), constant(0, config.dim)
        self.token_gate = constant(0, config.dim, GATE_CHANNELS) if config.loop_gate == "token" else None

    @region
    def candidate(self, state: Tensor) -> Tensor:
        """LayerNorm rather than rms, because the stream's mean can drift from pass to pass."""
        return F.layer_norm(state.float(), state.shape[-1:], self.norm_weight, self.norm_bias).to(state.dtype)

    def forward(self, q: Tensor, candidate: Tensor) -> Tensor:
        theta: Tensor = self.gate
        if self.token_gate is not None:
            theta = theta + F.linear(q[:, :GATE_CHANNELS].float(), self.token_gate)
        # No norm after the sum: it would remix the channels that the gate keeps apart.
        return (q + theta.tanh() * (candidate - q if self.blend else candidate)).to(q.dtype)


class Recall(NamedTuple):
    gate: LoopGate
    candidate: Tensor


def rotary_turns(position: Tensor, frequencies: Tensor, paired: bool) -> Tensor:
    """(T, 2, 1, 2, D/4): the cosines and sines of the even and the odd heads."""
    positions = torch.stack((2 * position, 2 * position + 1) if paired else (position, position), 1)
    angles = positions[:, None, :, None] * frequencies
    return torch.stack((angles.cos(), angles.sin()), 1)


def rotate(x: Tensor, turns: Tensor, first: Tensor | None = None) -> Tensor:
    """Turn each head's first quarter against its second. Given `first`, its other half comes from the token before."""
    quarter = x.shape[-1] // 4
    u, w, still = x.unflatten(1, (-1, 2)).split([quarter, quarter, 2 * quarter], -1)
    cos, sin = turns.unbind(1)
    if first is not None:
        still = torch.where(first[:, None, None], still, still.roll(1, 0))
    return torch.cat(((u * cos + w * sin).to(x.dtype), (w * cos - u * sin).to(x.dtype), still), -1).flatten(1, 2)


class Attention(nn.Module):
    """The work before the attention kernel, and after it. The kernel runs between two graphs, so that its window
    and its documents never force a new one."""

    def __init__(self, config: Config, kernels: Kernels, layer: Layer, gates_values: bool) -> None:
        super().__init__()
        self.kernels, self.layer, self.heads, self.common = kernels, layer, config.heads, not layer.key_shift
        self.q, self.k, self.v, self.o = (uniform(config.dim, config.dim, (0.75 / config.dim) ** 0.5) for _ in range(4))
        self.qkv_scale, self.o_scale = constant(0.5), constant(1)
        self.head_gate = constant(0, config.heads, GATE_CHANNELS)
        self.xsa = constant(0, config.heads) if layer.xsa else None
        self.value_embed = normal(config.padded_vocab, config.dim, 0.01) if layer.value_embed else None
        self.value_gate = constant(0, config.heads, GATE_CHANNELS) if layer.value_embed and gates_values else None

    def embed_values(self, context: Context) -> Tensor | None:
        return None if self.value_embed is None else context.embed(self.value_embed)

    def forward(self, x: Tensor, extra: Tensor | None, context: Context, recall: Recall | None) -> tuple[Tensor, ...]:
        layer = self.layer
        read = context.saved[layer.reads] if layer.reads else x
        q, k, v, opened = self.project(read, extra, context.turns[layer.paired], context.first, recall)
        shape = (-1, self.heads // 2, q.shape[-1]) if layer.paired else q.shape
        y = context.attend[layer.window, layer.paired](q.view(shape), k.view(shape), v.view(shape))
        return y.reshape(q.shape), v, opened

    @region
    def project(
        self, read: Tensor, extra: Tensor | None, turns: Tensor, first: Tensor, recall: Recall | None
    ) -> tuple[Tensor, ...]:
        a = recall.gate(rms(read), recall.candidate) if recall else rms(read)
        qkv = F.linear(a, self.qkv_scale * torch.cat((self.q, self.k, self.v)))
        q, k, v = qkv.unflatten(1, (3, self.heads, -1)).unbind(1)
        if extra is not None:
            values = extra.view_as(v)
            if self.value_gate is not None:
                seen = torch.cat((a[:, : GATE_CHANNELS // 2], extra[:, : GATE_CHANNELS // 2]), 1)
                values = 2 * gate(seen, self.value_gate)[..., None] * values
            v = v + values
        k = rotate(rms(k), turns, first if self.layer.key_shift else None)
        return rotate(rms(q), turns), k, v.contiguous(), gate(a, self.head_gate)

    def finish(self, y: Tensor, v: Tensor, opened: Tensor) -> Tensor:
        if self.xsa is not None:
            along = (y.float() * v).sum(-1, keepdim=True) / v.float().square().sum(-1, keepdim=True).clamp(min=1e-8)
            y = y - (self.xsa.tanh()[:, None] * along).to(y.dtype) * v
        return F.linear((y * opened[..., None]).flatten(1), self.o_scale * self.o)


class MLP(nn.Module):
    def __init__(self, dim: int, kernels: Kernels) -> None:
        super().__init__()
        self.kernels = kernels
        self.up, self.down = uniform(4 * dim, dim, (0.75 / dim) ** 0.5), constant(0, 4 * dim, dim)

    def forward(self, x: Tensor) -> Tensor:
        return self.kernels.linear(rms(x), self.up).relu().square() @ self.down


class Skip(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.gate, self.scale = constant(0, GATE_CHANNELS), constant(-1.5)

    def forward(self, saved: Tensor, x0: Tensor) -> Tensor:
        return self.scale.sigmoid() * 2 * gate(x0, self.gate) * saved


class Mixer(nn.Module):
    """Per-token coefficients, each a (T, 1) column, that start at the given values."""

    def __init__(self, dim: int, start: Sequence[float]) -> None:
        super().__init__()
        self.w1, self.w2 = uniform(64, dim, dim**-0.5), constant(0, len(start), 64)
        self.b = nn.Parameter(10 * torch.tensor(start))

    def forward(self, x: Tensor) -> tuple[Tensor, ...]:
        hidden = F.gelu(F.linear(x, self.w1.to(x.dtype)))
        return (0.1 * F.linear(hidden, self.w2.to(x.dtype), self.b.to(x.dtype))).split(1, 1)


MIX_START = dict(attn_keep=1.1**0.5, attn_add=1, x0_add=0, bigram_add=0.05, mlp_keep=1.1**0.5, mlp_add=1)


class Block(nn.Module):
    """One layer. Its coefficients are learned scalars; those of the last layer come from a mixer, token by token."""

    def __init__(self, config: Config, kernels: Kernels, layer: Layer, last: bool) -> None:
        super().__init__()
        self.kernels, self.layer, self.common = kernels, layer, layer.attention and layer.bigram and not last
        self.attention = Attention(config, kernels, layer, gates_values=not last) if layer.attention else None
        self.skip = Skip() if layer.skip_from else None
        self.mlp = MLP(config.dim, kernels)
        names = [] if last else [name for name in MIX_START if layer.attention or name.startswith("mlp")]
        names = [name for name in names if name != "bigram_add" or (config.bigram and layer.bigram)]
        self.mix = nn.ParameterDict({name: constant(MIX_START[name]) for name in names})

    def forward(self, x: Tensor, context: Context, recall: Recall | None) -> Tensor:
        if self.attention is None:
            return self.bypass(x, context.saved.get(self.layer.skip_from or ""), context.x0)
        attended = self.attention(x, self.attention.embed_values(context), context, recall)
        return self.update(x, attended, context.x0, context.hashed, dict(self.mix))

    @region
    def update(
        self, x: Tensor, attended: tuple[Tensor, ...], x0: Tensor, hashed: Tensor | None, mix: dict[str, Tensor]
    ) -> Tensor:
        assert self.attention is not None
        x = mix["attn_keep"] * x + mix["attn_add"] * self.attention.finish(*attended) + mix["x0_add"] * x0
        if hashed is not None and "bigram_add" in mix:
            x = plus(x, mix["bigram_add"] * hashed)
        return mix["mlp_keep"] * x + mix["mlp_add"] * self.mlp(x)

    @region
    def bypass(self, x: Tensor, saved: Tensor | None, x0: Tensor) -> Tensor:
        if self.skip is not None:
            x = x + self.skip(saved, x0)
        return self.mix["mlp_keep"] * x + self.mix["mlp_add"] * self.mlp(x)


class GPT(nn.Module):
    """What can be switched off starts at a constant, so under one seed all other weights stay the same."""

    def __init__(self, config: Config, kernels: Kernels, ranks: int = 1) -> None:
        super().__init__()
        torch.manual_seed(config.seed)
        self.kernels, self.span, self.restart = kernels, loop_span(config), config.loop_carry == "restart"
        self.layers = layers = layer_table(config)
        self.head = normal(config.padded_vocab, config.dim, 0.005)
        self.embed = nn.Parameter(self.head.detach().clone())  # unused while the two are tied
        self.smear = Smear() if config.smear else None
        self.bigram = HashTable(config, kernels, config.bigram_rows) if config.bigram and not config.ngram else None
        self.ngram = HashTable(config, kernels, -(-config.ngram_rows // ranks)) if config.ngram else None
        self.loop = LoopGate(config, kernels) if config.loop_gate != "none" else None
        self.blocks: Any = nn.ModuleList(Block(config, kernels, x, i == len(layers) - 1) for i, x in enumerate(layers))
        self.last_mix = Mixer(config.dim, [0, 0, 0, 0, 0, 0, 2, 2, *MIX_START.values()])
        self.out_mix = Mixer(config.dim, [0, -0.5, 0, 0, 0])
        self.to(kernels.device)
        for name, parameter in self.named_parameters():
            if is_large(name):
                parameter.data = parameter.data.to(kernels.dtype)

    def forward(self, batch: Batch, plan: Plan, fetched: Tensor | None = None) -> Tensor:
        """The (T, d) states that the head reads. `fetched` stands in for a table that is split over the ranks."""
        context = self.prepare(batch, plan, fetched)
        x = boundary = self.visit(context.x0, range(self.span.start), context)
        for _ in range(plan.loop_passes):
            recall = Recall(self.loop, self.loop.candidate(x)) if self.loop else None
            x = self.visit(boundary if self.restart else x, self.span, context, recall)
        self.visit(x, range(self.span.stop, len(self.layers) - 1), context)
        early, middle, late = (context.saved[name] for name in ("early", "middle", "late"))
        last = self.blocks[-1]
        x, extra, mix = self.enter_last(context.x0, middle, late, last.attention.embed_values(context))
        x = last.update(x, last.attention(x, extra, context, None), context.x0, context.hashed, mix)
        first_values = next(b for b in self.blocks if b.layer.value_embed).attention.embed_values(context)
        return self.leave(x, (context.x0, middle, late, first_values, early))

    def prepare(self, batch: Batch, plan: Plan, fetched: Tensor | None) -> Context:
        first, hashes = (batch.position == 0)[:, None], self.bigram or self.ngram
        vectors = lookup(hashes.table if fetched is None else fetched, batch.hash_rows) if hashes else None
        embed = functools.cache(functools.partial(lookup, rows=batch.tokens))
        e = embed(self.head if plan.tied else self.embed)
        x0, hashed = self.enter(e, first, vectors, batch.hash_signs)
        attend: dict[tuple[str, bool], Attend] = {}
        for window, paired in {(layer.window, layer.paired) for layer in self.layers if layer.attention}:
            slots = 2 if paired else 1  # documents double, but the window counts slots
            attend[window, paired] = self.kernels.attention(
                batch.documents * slots, len(e) * slots, batch.longest * slots, plan.window_tokens[window],
                plan.attention_scale,
            )  # fmt: skip
        turns = {paired: rotary_turns(batch.position, batch.frequencies, paired) for paired in (False, True)}
        return Context(embed, first, x0, hashed, turns, attend, {})

    def visit(self, x: Tensor, layers: range, context: Context, recall: Recall | None = None) -> Tensor:
        for i in layers:
            x = self.blocks[i](x, context, recall)
            context.saved.update(dict.fromkeys(self.layers[i].save_as, x))
        return x

    @region
    def enter(self, e: Tensor, first: Tensor, vectors: Tensor | None, signs: Tensor) -> tuple[Tensor, Tensor | None]:
        x0, hashes = rms(self.smear(e, first) if self.smear else e), self.bigram or self.ngram
        if hashes is None:
            return x0, None
        hashed = hashes(vectors, signs)
        return plus(x0, hashes.scale * hashed), hashed

    @region
    def enter_last(
        self, x0: Tensor, middle: Tensor, late: Tensor, ve: Tensor
    ) -> tuple[Tensor, Tensor, dict[str, Tensor]]:
        x0_value, middle_value, late_value, x0_in, middle_in, late_in, low_heads, high_heads, *mix = self.last_mix(late)
        low, high = ve.chunk(2, 1)
        extra = torch.cat((low_heads * low, high_heads * high), 1)
        extra = extra + x0_value * x0 + middle_value * middle + late_value * late
        x = (1 + late_in) * late + x0_in * x0 + middle_in * middle
        return x, extra, {name: column.contiguous() for name, column in zip(MIX_START, mix, strict=True)}

    @region
    def leave(self, x: Tensor, sources: tuple[Tensor, ...]) -> Tensor:
        return rms(sum((share * source for share, source in zip(self.out_mix(x), sources, strict=True)), x))

    def logits(self, states: Tensor) -> Tensor:
        return CAP * squash(F.linear(states, self.head))

    def losses(self, batch: Batch, plan: Plan, fetched: Tensor | None = None) -> Tensor:
        """The loss at each position. With gradients enabled this is the backward pass too: the head finds loss and
        gradient together, a few rows at a time, so that no T x V tensor ever exists."""
        states = self(batch, plan, fetched)
        parts = states.detach().split([len(targets.ids) for targets in batch.targets])
        if not torch.is_grad_enabled():
            return torch.cat([self.kernels.score(x, self.head, t) for x, t in zip(parts, batch.targets, strict=True)])
        results = [self.kernels.learn(x, self.head, t) for x, t in zip(parts, batch.targets, strict=True)]
        losses, grads = zip(*itertools.chain(*results), strict=True)
        states.backward(torch.cat(grads))
        return torch.cat(losses)


def is_large(name: str) -> bool:
    """Matrices and tables are stored in the run's dtype, and everything else in float32."""
    return name.rpartition(".")[2] in ("q", "k", "v", "o", "up", "down", "head", "embed", "value_embed", "table")


# ----------------------------------------------------------------------------------------------------------------------
# 4. Kernels

FP8_STATE_SCALE, FP8_HEAD_SCALE, FP8_GRAD_SCALE = 100 / 448, 1.6 / 448, 0.75 / 448
LOSS_LAUNCH = {"BLOCK": 4096, "num_warps": 16}


def blocked_attention(documents: Tensor, length: int, longest: int, window: int, scale: float) -> Attend:
    """Sliding-window attention for any device and dtype: each block of queries meets only the keys in its reach."""
    block = 32 if documents.is_cpu else 512  # keys are copied for each block that reaches them
    reach, padding = round_up(min(window, longest - 1), 16), -length % block
    query = torch.arange(length + padding, device=documents.device)
    start = documents[torch.bucketize(query, documents, right=True) - 1]
    query, earliest = query.view(-1, 1, block, 1), torch.maximum(start, query - window).view(-1, 1, block, 1)
    key = query[:, :, :1] + torch.arange(-reach, block, device=documents.device)
    visible = (earliest <= key) & (key <= query)

    def blocks(x: Tensor, back: int) -> Tensor:
        return F.pad(x, (0, 0, 0, 0, back, padding)).unfold(0, back + block, block).mT.contiguous()

    def attend(q: Tensor, k: Tensor, v: Tensor) -> Tensor:
        y = F.scaled_dot_product_attention(blocks(q, 0), blocks(k, reach), blocks(v, reach), visible, scale=scale)
        return y.transpose(1, 2).flatten(0, 1)[:length]

    return attend


def flash_attention(documents: Tensor, length: int, longest: int, window: int, scale: float) -> Attend:
    from torch.nn.attention.varlen import varlen_attn  # not at the top: it would double every command's start-up

    assert documents.dtype == torch.int32  # the kernel would misread anything else

    def attend(q: Tensor, k: Tensor, v: Tensor) -> Tensor:
        y = varlen_attn(q, k, v, documents, documents, longest, longest, scale=scale, window_size=(window, 0))
        return typing.cast(Tensor, y)

    return attend


def to_fp8(x: Tensor, scale: Tensor | float, dtype: torch.dtype = torch.float8_e4m3fn) -> Tensor:
    limit = torch.finfo(dtype).max  # clamped, because some versions of torch overflow to NaN
    return (x.float() / scale).clamp(-limit, limit).to(dtype)


def fp8_matmul(a: Tensor, b: Tensor, a_scale: Tensor | float, b_scale: Tensor | float, fast: bool = False) -> Tensor:
    """a @ b.T in bfloat16. The card wants both operands contiguous along the axis that is summed."""
    scales = [s if isinstance(s, Tensor) else torch.full((), s, device=a.device) for s in (a_scale, b_scale)]
    a, b = a.contiguous(), b.contiguous()
    return torch._scaled_mm(a, b.T, scales[0], scales[1], out_dtype=torch.bfloat16, use_fast_accum=fast)


class Fp8Linear(torch.autograd.Function):
    """The forward product in FP8, scaled by each operand's largest value; the backward ones in bfloat16."""

    @staticmethod
    def forward(ctx: Any, x: Tensor, weight: Tensor) -> Tensor:
        ctx.save_for_backward(x, weight)
        x_scale, weight_scale = (t.abs().amax().float().clamp(min=1e-12) / 448 for t in (x, weight))
        return fp8_matmul(to_fp8(x, x_scale), to_fp8(weight, weight_scale), x_scale, weight_scale, fast=True)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, Tensor]:
        x, weight = ctx.saved_tensors
        return grad @ weight, grad.T @ x


def fp8_head_forward(x: Tensor, head: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    x, head = to_fp8(x, FP8_STATE_SCALE), to_fp8(head, FP8_HEAD_SCALE)
    return fp8_matmul(x, head, FP8_STATE_SCALE, FP8_HEAD_SCALE, fast=True), x, head


def fp8_head_backward(grad: Tensor, x: Tensor, head: Tensor) -> tuple[Tensor, Tensor]:
    x_grad = fp8_matmul(grad, head.T, FP8_GRAD_SCALE, FP8_HEAD_SCALE)
    return x_grad, fp8_matmul(grad.T, x.T, FP8_GRAD_SCALE, FP8_STATE_SCALE)


def capped_odds(logits: Tensor) -> tuple[Tensor, Tensor]:
    """squash(logits), and the softmax's numerator. The cap bounds it, so no maximum needs to be found first."""
    if not (logits.is_cpu and torch.compiler.is_compiling()):
        squashed = squash(logits)
        return squashed, (squashed - 0.5).mul_(CAP).exp_()

    def exp_16(x: Tensor) -> Tensor:  # exp(16 x) for |x| <= 1: inlined, this takes half the time of the library's exp
        xx = x * x
        y = 1 + x + xx * (1 / 2 + x * (1 / 6)) + xx * xx * (1 / 24 + x * (1 / 120) + xx * (1 / 720 + x * (1 / 5040)))
        return y.square().square().square().square()

    squashed = 1 / (1 + exp_16(((logits.float() + CAP_SHIFT) * (-1 / 16 / CAP_WIDTH)).clamp(-1, 1)))
    return squashed, exp_16((squashed - 0.5) * (CAP / 16))


def cross_entropy(total: Tensor, hits: Tensor, weights: Tensor) -> Tensor:
    return (weights * (total.log() - CAP * (squash(hits) - 0.5))).sum(1)


def validation_loss(logits: Tensor, ids: Tensor, weights: Tensor) -> Tensor:
    return cross_entropy(capped_odds(logits)[1].sum(1, keepdim=True), logits.gather(1, ids), weights)


def softmax_slopes(logits: Tensor, weight: Tensor) -> Tensor:
    squashed, odds = capped_odds(logits)
    total = odds.sum(1, keepdim=True)
    logits.copy_(odds * squashed * (1 - squashed) * weight)
    return total


def plain_loss(logits: Tensor, ids: Tensor, weights: Tensor, kernels: Kernels) -> tuple[Tensor, Tensor]:
    """Each row's loss, and a factor. The logits become the gradient over that factor: in place, and in one sweep,
    because the softmax's denominator can be applied later, to the narrow side of each product."""
    hits = logits.gather(1, ids)
    total, hit = kernels.run(softmax_slopes, logits, weights.sum(1, keepdim=True)), squash(hits)
    logits.scatter_add_(1, ids, (-weights * total * hit * (1 - hit)).to(logits.dtype))
    return cross_entropy(total, hits, weights), CAP / CAP_WIDTH / total


def loss_kernel(
    logits: tl.tensor, ids: tl.tensor, weights: tl.tensor, losses: tl.tensor, grad: tl.tensor, V: tl.constexpr,
    K: tl.constexpr, CAP: tl.constexpr, SHIFT: tl.constexpr, WIDTH: tl.constexpr, SCALE: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:  # fmt: skip
    """Each row's loss, and its gradient over SCALE. The second sweep finds the row still in the cache."""
    row = tl.program_id(0).to(tl.int64)
    logits, grad, ids, weights = logits + row * V, grad + row * V, ids + row * K, weights + row * K
    totals = tl.zeros([BLOCK], tl.float32)
    for start in range(0, V, BLOCK):
        columns = start + tl.arange(0, BLOCK)
        squashed = tl.sigmoid((tl.load(logits + columns, columns < V, 0.0).to(tl.float32) + SHIFT) * (1 / WIDTH))
        totals += tl.where(columns < V, tl.exp(CAP * squashed), 0.0)
    total, loss, weight = tl.sum(totals), 0.0, 0.0
    for k in tl.static_range(K):
        hit = tl.sigmoid((tl.load(logits + tl.load(ids + k)).to(tl.float32) + SHIFT) * (1 / WIDTH))
        loss += tl.load(weights + k) * (tl.log(total) - CAP * hit)
        weight += tl.load(weights + k)
    tl.store(losses + row, loss)
    for start in range(0, V, BLOCK):
        columns = start + tl.arange(0, BLOCK)
        squashed = tl.sigmoid((tl.load(logits + columns, columns < V, 0.0).to(tl.float32) + SHIFT) * (1 / WIDTH))
        error = tl.exp(CAP * squashed) * (weight / total)
        for k in tl.static_range(K):
            error -= tl.where(columns == tl.load(ids + k).to(tl.int32), tl.load(weights + k), 0.0)
        slope = squashed * (1 - squashed) * (CAP / WIDTH / SCALE)
        tl.store(grad + columns, (error * slope).to(grad.dtype.element_ty), columns < V)


@functools.cache
def jitted_loss_kernel() -> Any:
    return triton.jit(loss_kernel)


def triton_loss(
    logits: Tensor, ids: Tensor, weights: Tensor, dtype: torch.dtype, scale: float
) -> tuple[Tensor, Tensor]:
    losses, grad = weights.new_empty(len(logits)), torch.empty_like(logits, dtype=dtype)
    if not logits.is_meta:
        constants = logits.shape[1], ids.shape[1], CAP, CAP_SHIFT, CAP_WIDTH, scale
        jitted_loss_kernel()[(len(logits),)](logits, ids, weights, losses, grad, *constants, **LOSS_LAUNCH)
    return losses, grad


@functools.cache
def compiled(function: Callable[..., Any], backend: str) -> Callable[..., Any]:
    return torch.compile(function, backend=backend, fullgraph=True, dynamic=False)


@dataclass
class Kernels:
    """How this run computes: chosen once, at start-up."""

    device: torch.device
    dtype: torch.dtype = torch.float32
    backend: str | None = None  # of torch.compile
    attention: Callable[..., Attend] = blocked_attention
    fp8: bool = False
    triton: bool = False
    notes: list[str] = field(default_factory=list)  # what was tried, and why it was passed over
    room: Tensor | None = field(default=None, init=False)

    def summary(self) -> str:
        chosen = (
            f"precision={'fp8' if self.fp8 else str(self.dtype).removeprefix('torch.')} "
            f"attention={self.attention.__name__.removesuffix('_attention')} "
            f"loss={'triton' if self.triton else 'plain'} compile={self.backend or 'off'}"
        )
        return "; ".join([chosen, *self.notes])

    def fused(self, function: Callable[..., Any]) -> Callable[..., Any]:
        """The function, compiled for fixed shapes."""
        return compiled(function, self.backend) if self.backend else function

    def run(self, function: Callable[..., Any], *args: Any) -> Any:
        """Call the function, compiled for any length of its arguments' first axis."""
        if self.backend:
            for leaf in torch.utils._pytree.tree_leaves(args):
                if isinstance(leaf, Tensor) and leaf.ndim:
                    torch._dynamo.maybe_mark_dynamic(leaf, 0)
        return self.fused(function)(*args)

    def linear(self, x: Tensor, weight: Tensor) -> Tensor:
        return Fp8Linear.apply(x, weight) if self.fp8 and torch.is_grad_enabled() else F.linear(x, weight)

    def chunks(self, x: Tensor, vocab: int, targets: Targets) -> Iterator[tuple[Tensor, ...]]:
        """States, ids, weights and room for logits. A CPU keeps that room: mapping it anew costs more than using it."""
        on_cpu = 256 if self.backend else 32 * max(1, 50_304 // vocab)  # uncompiled, each step makes a temporary
        rows = min(len(x), on_cpu if x.is_cpu else 16_384 if self.triton else 2048)
        needed = 0 if self.fp8 and torch.is_grad_enabled() else rows * vocab  # FP8 products bring their own
        room = self.room if self.room is not None and len(self.room) >= needed else x.new_empty(needed)
        self.room = room if x.is_cpu else None
        for part in zip(x.split(rows), targets.ids.split(rows), targets.weights.split(rows), strict=True):
            yield *part, room[: min(needed, len(part[0]) * vocab)].view(-1, vocab).detach()

    def score(self, x: Tensor, head: Tensor, targets: Targets) -> Tensor:
        chunks = self.chunks(x, len(head), targets)
        return torch.cat([self.run(validation_loss, torch.mm(x, head.T, out=room), *y) for x, *y, room in chunks])

    def learn(self, x: Tensor, head: Tensor, targets: Targets) -> list[tuple[Tensor, Tensor]]:
        """Add to head.grad, and return the losses and the gradient of x, chunk by chunk."""
        assert head.grad is not None
        sampled, learn_chunk = targets.candidates, self.learn_in_fp8 if self.fp8 else self.learn_chunk
        weight = head.detach() if sampled is None else head.detach().index_select(0, sampled)
        weight_grad = head.grad if sampled is None else torch.zeros_like(weight)
        results = [learn_chunk(weight, weight_grad, *chunk) for chunk in self.chunks(x, len(weight), targets)]
        if sampled is not None:
            head.grad.index_add_(0, sampled, weight_grad)
        return results

    def learn_chunk(self, head: Tensor, head_grad: Tensor, *chunk: Tensor) -> tuple[Tensor, Tensor]:
        x, ids, weights, room = chunk
        logits = torch.mm(x, head.T, out=room)
        if self.triton:
            losses, grad = triton_loss(logits, ids, weights, self.dtype, 1.0)
            head_grad.addmm_(grad.T, x)
            return losses, grad @ head
        losses, factor = plain_loss(logits, ids, weights, self)
        head_grad.addmm_(logits.T, (x * factor).to(x.dtype))
        return losses, (logits @ head * factor).to(x.dtype)

    def learn_in_fp8(self, head: Tensor, head_grad: Tensor, *chunk: Tensor) -> tuple[Tensor, Tensor]:
        x, ids, weights, _ = chunk
        logits, *operands = self.fused(fp8_head_forward)(x, head)
        if self.triton:
            losses, grad = triton_loss(logits, ids, weights, torch.float8_e5m2, FP8_GRAD_SCALE)
        else:
            losses, factor = plain_loss(logits, ids, weights, self)
            grad = self.fused(to_fp8)(logits, FP8_GRAD_SCALE / factor, torch.float8_e5m2)
        x_grad, more = self.fused(fp8_head_backward)(grad, *operands)
        head_grad += more
        return losses, x_grad


def exercise_attention(kernels: Kernels, head_dim: int) -> Sequence[Tensor]:
    q, k, v, grad = torch.randn(4, 200, 2, head_dim).to(kernels.device, kernels.dtype)
    documents = torch.tensor([0, 1, 70, 200], dtype=torch.int32, device=kernels.device)
    y = kernels.attention(documents, 200, 130, 5, 0.1)(q.requires_grad_(), k.requires_grad_(), v.requires_grad_())
    return y, *torch.autograd.grad(y, (q, k, v), grad)


def exercise_head(kernels: Kernels) -> Sequence[Tensor]:
    x, head = (torch.randn(rows, 64).to(kernels.device, kernels.dtype) for rows in (64, 4224))
    head.mul_(0.2).grad = grad = torch.zeros_like(head)
    targets = Targets(torch.randint(4224, (64, 4)).to(kernels.device), torch.rand(64, 4).to(kernels.device), None)
    return *kernels.learn(x, head, targets)[0], grad


def exercise_fp8(kernels: Kernels) -> Sequence[Tensor]:
    x, weight = torch.randn(2, 64, 64).to(kernels.device, kernels.dtype)
    return kernels.fused(Kernels.linear)(kernels, x, weight), *exercise_head(kernels)


def adopt(
    kernels: Kernels, name: str, exercise: Callable[..., Sequence[Tensor]], tolerance: float, **fast: Any
) -> bool:
    """Switch to an optional kernel if it launches, and agrees with the current one on a small input."""
    try:
        results = []
        for changes in ({}, fast):
            torch.manual_seed(0)
            results.append(exercise(replace(replace(kernels, backend=None), **changes)))
        errors = [(b.float() - a).norm() / a.float().norm() for a, b in zip(*results, strict=True)]
        error = torch.stack(errors).max().item()
        failure = None if error <= tolerance else f"it differs from the plain kernel by {error:.2g}"
    except Exception as problem:  # whatever a driver or a compiler raises; it is reported below
        failure = f"{type(problem).__name__}: {' '.join(str(problem).split())[:200]}"
    if failure:
        kernels.notes.append(f"not using {name} ({failure})")
    else:
        vars(kernels).update(fast)
    return not failure


def adopt_flash_attention(kernels: Kernels, head_dim: int, hopper: bool) -> None:
    exercise = functools.partial(exercise_attention, head_dim=head_dim)

    def exercise_version_3(trial: Kernels) -> Sequence[Tensor]:
        if trial.attention is flash_attention:
            torch.nn.attention.activate_flash_attention_impl("FA3")
        return exercise(trial)

    if hopper and importlib.util.find_spec("flash_attn_interface"):
        if adopt(kernels, "FlashAttention-3", exercise_version_3, 0.03, attention=flash_attention):
            kernels.notes.append("using FlashAttention-3")
            return
        torch.nn.attention.restore_flash_attention_impl()
    adopt(kernels, "torch's flash attention", exercise, 0.03, attention=flash_attention)


def select_kernels(config: Config, device: torch.device) -> Kernels:
    gpu = device.type == "cuda"
    capability = torch.cuda.get_device_capability(device) if gpu else (0, 0)
    if gpu:
        offered = ["fp32"] + ["bf16"] * (capability >= (8, 0)) + ["fp8"] * (capability >= (8, 9))
        precision = offered[-1] if config.precision == "auto" else config.precision
        require(precision in offered, f"--precision {precision}: this card offers {', '.join(offered)}")
    else:
        native = "bf16" if torch.cpu.get_capabilities().get("avx512_bf16") else "fp32"
        precision = native if config.precision == "auto" else config.precision
    compilers = [os.environ.get("CC", "gcc"), "clang"] if gpu else [os.environ.get("CXX", "g++")]
    found = any(map(shutil.which, compilers))
    require(found or not config.compile, f"torch.compile needs {compilers[0]}; install it, or pass --no-compile")
    kernels = Kernels(device, torch.float32 if precision == "fp32" else torch.bfloat16)
    if gpu and capability < (7, 0):
        kernels.notes.append("this card is too old for Triton, and so for torch.compile")
        return kernels
    if config.compile:
        kernels.backend = "inductor"
        torch._dynamo.config.recompile_limit = 64  # one region has a graph for each kind of layer
    if gpu:
        adopt(kernels, "the Triton loss", exercise_head, 0.02, triton=True)
        if precision != "fp32":
            adopt_flash_attention(kernels, config.head_dim, hopper=capability[0] == 9)
    if precision == "fp8":
        adopt(kernels, "FP8", exercise_fp8, 0.15, fp8=True, backend=kernels.backend)
    return kernels


# ----------------------------------------------------------------------------------------------------------------------
# 5. Optimizers

POLAR_EXPRESS = (
    (8.156554524902461, -22.48329292557795, 15.878769915207462),
    (4.042929935166739, -2.808917465908714, 0.5000178451051316),
    (3.8916678022926607, -2.772484153217685, 0.5060648178503393),
    (3.285753657755655, -2.3681294933425376, 0.46449024233003106),
    (2.3465413258596377, -1.7097828382687081, 0.42323551169305323),
)
AVERAGE_PULL = 0.55  # how far the final weights move toward their average


@dataclass(frozen=True)
class World:
    """This process among the others. With nobody to talk to, every collective is skipped."""

    device: torch.device
    rank: int = 0
    size: int = 1
    connected: bool = False

    def sum(self, x: Tensor) -> Tensor:
        if self.connected:
            dist.all_reduce(x)
        return x

    def exchange(self, rows: Tensor, sent: list[int], received: list[int]) -> Tensor:
        if not self.connected:
            return rows
        result = rows.new_empty(sum(received), rows.shape[1])
        dist.all_to_all_single(result, rows, received, sent)
        return result

    def collect(self, item: Any) -> list[Any]:
        """Every rank's item on rank 0, and nothing elsewhere."""
        if self.size == 1:
            return [item]
        items = [None] * self.size if self.rank == 0 else None
        dist.gather_object(item, items)
        return items or []

    def join(self, share: Tensor) -> Tensor:
        """The ranks' equal shares end to end, in rank 0's host memory."""
        if self.size == 1:
            return share.cpu()
        whole = share.new_empty(self.size * len(share) if self.rank == 0 else 0, *share.shape[1:])
        dist.gather(share, list(whole.chunk(self.size)) if self.rank == 0 else None)
        return whole.cpu()

    def on_first(self, action: Callable[[], Any]) -> Any:
        """Do something on rank 0 alone. All ranks get its result, or its refusal."""
        outcome: list[Any] = [None]
        if self.rank == 0:
            try:
                outcome = [action()]
            except (UsageError, OSError) as error:
                outcome = [UsageError(str(error))]
        if self.size > 1:
            dist.broadcast_object_list(outcome)
        if isinstance(outcome[0], UsageError):
            raise outcome[0]
        return outcome[0]

    def synchronize(self) -> None:
        if self.device.type == "cuda":
            torch.cuda.synchronize(self.device)


def muon_update(
    weight: Tensor, master: Tensor, grad: Tensor, momentum: Tensor, variance: Tensor, beta1: Tensor, beta2: Tensor,
    lr: Tensor, decay: Tensor,
) -> None:  # fmt: skip
    """NorMuon on a stack of matrices: orthogonalise the momentum, then even out its rows."""
    grad = grad.float() * GRAD_SCALE
    momentum.lerp_(grad, 1 - beta1)
    x = grad.lerp(momentum, beta1)
    x = (x / (1.02 * x.norm(dim=(1, 2), keepdim=True) + 1e-6)).to(weight.dtype)
    tall = x.shape[1] >= x.shape[2]
    for a, b, c in POLAR_EXPRESS:
        gram = x.mT @ x if tall else x @ x.mT
        polynomial = torch.baddbmm(gram, gram, gram, beta=b, alpha=c)
        x = torch.baddbmm(x, x, polynomial, beta=a) if tall else torch.baddbmm(x, polynomial, x, beta=a)
    power = x.float().square().mean(2 if tall else 1, keepdim=True)
    variance.lerp_(power, 1 - beta2)
    evened = variance.clamp(min=1e-10).rsqrt()
    before, after = ((p.sum((1, 2), keepdim=True) * min(x.shape[1:])).sqrt() for p in (power, power * evened**2))
    update = x * (evened * before / after.clamp(min=1e-10))
    master -= lr * (update + decay * master * (update * master >= 0))
    weight.copy_(master)


def adam_update(
    weight: Tensor, grad: Tensor, mean: Tensor, variance: Tensor, beta1: Tensor, beta2: Tensor, lr: Tensor,
    decay: Tensor,
) -> None:  # fmt: skip
    grad = grad.float() * GRAD_SCALE
    mean.lerp_(grad, 1 - beta1)
    variance.lerp_(grad.square(), 1 - beta2)
    update = lr * mean / (variance.sqrt() + 1e-10)
    weight.copy_(weight - update - decay * weight * (update * weight > 0))  # decay only where the update agrees


class Bank:
    """Parameters laid end to end as equal units (matrices, or rows), so that one collective and one kernel serve
    them all. Each rank updates its own share of the units, and holds optimizer state for that share alone."""

    every = 1  # steps between updates; gradients add up in between

    def __init__(
        self, members: dict[str, tuple[Tensor, Group]], unit: Sequence[int], kernels: Kernels, world: World,
        sharded: bool = True,
    ) -> None:  # fmt: skip
        self.kernels, self.world, self.sharded, self.unit = kernels, world, sharded, tuple(unit)
        self.parameters = {name: parameter for name, (parameter, _) in members.items()}
        self.shapes = {name: tuple(parameter.shape) for name, parameter in self.parameters.items()}
        self.groups = [group for _, group in members.values()]
        self.counts = [-(-parameter.numel() // math.prod(unit)) for parameter in self.parameters.values()]
        self.offsets = dict(zip(members, itertools.accumulate([0, *self.counts]), strict=False))
        self.allocate()
        self.beta1, self.beta2 = (self.column([group.betas[i] for group in self.groups]) for i in range(2))
        self.lr_mul = self.column([group.lr_mul for group in self.groups])
        self.wd_mul = self.column([group.wd_mul for group in self.groups])
        self.state = self.new_state()

    def allocate(self) -> None:
        ranks, rank = (self.world.size, self.world.rank) if self.sharded else (1, 0)
        share = -(-sum(self.counts) // ranks)
        self.own = slice(rank * share, (rank + 1) * share)
        self.weights = next(iter(self.parameters.values())).new_zeros(ranks * share, *self.unit)
        self.grads = torch.zeros_like(self.weights)
        for name, parameter in self.parameters.items():
            weight, grad = (t[self.offsets[name] :].flatten()[: parameter.numel()] for t in (self.weights, self.grads))
            parameter.data = weight.view_as(parameter).copy_(parameter.detach())
            parameter.grad = grad.view_as(parameter)
        self.weight, self.grad = self.weights[self.own].detach(), self.grads[self.own].detach()

    def column(self, values: Sequence[float]) -> Tensor:
        """One value per member, spread over this rank's units."""
        spread = values if len(values) == 1 else np.pad(np.repeat(values, self.counts), (0, self.own.stop))[self.own]
        return torch.tensor(spread, dtype=torch.float32, device=self.world.device).view(-1, *[1] * len(self.unit))

    def zeros(self, *unit: int) -> Tensor:
        return self.weight.new_zeros(len(self.weight), *unit, dtype=torch.float32)

    def new_state(self) -> dict[str, Tensor]:
        raise NotImplementedError

    def update(self, plan: Plan) -> None:
        raise NotImplementedError

    @property
    def master(self) -> Tensor:
        """This rank's weights, at the best precision that is kept."""
        return self.weight

    def reduce(self) -> Any:
        if not self.world.connected:
            return None
        if not self.sharded:
            return dist.all_reduce(self.grads, async_op=True)
        scatter = getattr(dist, "reduce_scatter_single", None) or dist.reduce_scatter_tensor
        return scatter(self.grad, self.grads, async_op=True)

    def gather(self) -> Any:
        if not (self.world.connected and self.sharded):
            return None
        gather = getattr(dist, "all_gather_single", None) or dist.all_gather_into_tensor
        return gather(self.weights, self.weight, async_op=True)


class MuonBank(Bank):
    def new_state(self) -> dict[str, Tensor]:
        rows, columns = self.unit
        self.float_weight = self.weight.to(torch.float32, copy=True)
        return {
            "momentum": self.zeros(rows, columns),
            "variance": self.zeros(*(rows, 1) if rows >= columns else (1, columns)),
        }

    @property
    def master(self) -> Tensor:
        return self.float_weight

    def update(self, plan: Plan) -> None:
        lr = MUON_LR * plan.lr
        self.kernels.fused(muon_update)(
            self.weight, self.master, self.grad, self.state["momentum"], self.state["variance"],
            torch.full((), plan.momentum, device=self.world.device), self.beta2,
            lr * max(1, self.unit[0] / self.unit[1]) ** 0.5 * self.lr_mul, lr * MUON_DECAY * self.wd_mul,
        )  # fmt: skip


class AdamBank(Bank):
    every = 2

    def new_state(self) -> dict[str, Tensor]:
        self.narrow = self.column([not group.float32 for group in self.groups]).bool()
        self.round_narrow()
        return {"mean": self.zeros(*self.unit), "variance": self.zeros(*self.unit)}

    def update(self, plan: Plan) -> None:
        updates, lr = (plan.step + 1) // self.every, ADAM_LR * plan.lr * self.lr_mul
        self.kernels.fused(adam_update)(
            self.weight, self.grad, self.state["mean"], self.state["variance"], self.beta1, self.beta2,
            lr * (1 - self.beta2**updates).sqrt() / (1 - self.beta1**updates), lr * lr * ADAM_DECAY * self.wd_mul,
        )  # fmt: skip
        self.round_narrow()

    def round_narrow(self) -> None:
        """The recipe keeps gates and mixers in bfloat16. Here they share a float32 bank, and are rounded to match."""
        if self.weight.dtype != self.kernels.dtype:
            self.weight.copy_(torch.where(self.narrow, self.weight.to(self.kernels.dtype), self.weight))


class Route(NamedTuple):
    """How one step's rows of a split table travel. Every rank works it out from the data, so no counts are sent."""

    served: Rows  # the rows of this rank's share that the ranks want, rank by rank
    sent: list[int]
    received: list[int]


class RowBank(Bank):
    """A table of which each rank stores only its share. A step fetches the rows it needs and updates just those,
    with one number of state per row, so its cost does not depend on the table's size."""

    def allocate(self) -> None:
        (table,) = self.parameters.values()
        self.weight, self.own = table.detach(), slice(self.world.rank * len(table), (self.world.rank + 1) * len(table))

    def new_state(self) -> dict[str, Tensor]:
        return {"variance": self.zeros(1)}

    def fetch(self, route: Route) -> Tensor:
        rows = self.weight.index_select(0, route.served.distinct[route.served.inverse])
        self.route, self.fetched = route, self.world.exchange(rows, route.sent, route.received).requires_grad_()
        self.fetched.grad = torch.zeros_like(self.fetched)
        return self.fetched

    def reduce(self) -> None:
        assert self.fetched.grad is not None
        self.grads = self.world.exchange(self.fetched.grad, self.route.received, self.route.sent)

    def update(self, plan: Plan) -> None:
        rows, inverse = self.route.served
        grad = self.grads.new_zeros(len(rows), *self.unit, dtype=torch.float32)
        grad.index_add_(0, inverse, self.grads.float(), alpha=GRAD_SCALE)
        variance = self.state["variance"][rows].lerp(grad.square().mean(1, keepdim=True), 1 - self.beta2)
        lr, weight = ADAM_LR * plan.lr * self.lr_mul, self.weight[rows]
        update = lr * grad / (variance.sqrt() + 1e-10)
        decay = lr * lr * ADAM_DECAY * self.wd_mul * weight * (update * weight > 0)
        self.state["variance"].index_copy_(0, rows, variance)
        self.weight.index_copy_(0, rows, (weight - update - decay).to(weight.dtype))

    def gather(self) -> None:
        pass


def group_of(name: str, groups: dict[str, Group]) -> Group:
    found = [group for group in groups.values() if any(f".{name}".endswith(f".{end}") for end in group.members.split())]
    require(len(found) == 1, f"the parameter {name} matches {len(found)} rows of GROUPS, and must match one")
    return found[0]


def wait(transfers: Iterable[Any]) -> None:
    for transfer in transfers:
        if transfer is not None:
            transfer.wait()


class Optimizer:
    def __init__(self, config: Config, model: GPT, world: World) -> None:
        self.config, groups = config, optimizer_groups(config)
        layouts: dict[tuple[Any, ...], dict[str, tuple[Tensor, Group]]] = {}
        for name, parameter in model.named_parameters():
            group, shape = group_of(name, groups), tuple(parameter.shape)
            key: tuple[Any, ...] = (AdamBank, (4,), None)  # all the small tensors share one all-reduce
            if group.optimizer == "muon":
                require(len(shape) == 2, f"GROUPS gives {name} to Muon, which takes only matrices")
                by_head_pair = name.endswith((".q", ".k"))
                key = (MuonBank, (2 * config.head_dim, shape[1]) if by_head_pair else shape, parameter.dtype)
            elif is_large(name):
                key = (RowBank if group.optimizer == "rows" else AdamBank, shape[1:], name)
            layouts.setdefault(key, {})[name] = parameter, group
        banks = [
            kind(members, unit, model.kernels, world, tag is not None) for (kind, unit, tag), members in layouts.items()
        ]
        # Muon goes first: its arithmetic then hides the tables' long transfers.
        self.banks: list[Bank] = sorted(banks, key=lambda bank: bank.every)
        self.head, self.embed = (next(b for b in banks if name in b.parameters) for name in ("head", "embed"))
        self.rows = next((bank for bank in banks if isinstance(bank, RowBank)), None)
        if self.rows:
            self.rows.shapes = dict.fromkeys(self.rows.shapes, (config.ngram_rows, config.bigram_dim))
        self.averaged = [b for b in banks if config.average_weights and (isinstance(b, MuonBank) or b is self.head)]
        for bank in self.averaged:
            bank.state["average"] = bank.zeros(*bank.unit)

    @torch.no_grad()
    def step(self, plan: Plan) -> None:
        due = [b for b in self.banks if (plan.step + 1) % b.every == 0 and not (plan.tied and b is self.embed)]
        reductions, gathers = [bank.reduce() for bank in due], []
        for bank, reduction in zip(due, reductions, strict=True):
            wait([reduction])
            bank.update(plan)
            gathers.append(bank.gather())
            bank.grads.zero_()
        for bank in self.averaged if plan.average_rate else ():
            bank.state["average"].lerp_(bank.master.float(), plan.average_rate)
        wait(gathers)
        if plan.step == untie_step(self.config):
            self.copy_head_to_embed()
        if plan.average_rate and plan.step == self.config.steps - 1:
            self.move_to_average()

    @torch.no_grad()
    def rehearse(self, plan: Plan) -> None:
        """Run every collective and kernel of a step, and leave no trace."""
        for bank in self.banks:
            wait([bank.reduce()])
            bank.update(plan._replace(step=1, lr=0.0))
            wait([bank.gather()])
            for tensor in (bank.grads, *bank.state.values()):
                tensor.zero_()

    def copy_head_to_embed(self) -> None:
        self.embed.weights.copy_(self.head.weights)
        for key, state in self.embed.state.items():
            state.copy_(self.head.state[key])

    def move_to_average(self) -> None:
        """Averaging shrinks a matrix, and the rest of the model was fitted to its size: so the norm is restored."""
        for bank in self.averaged:
            norms = [parameter.float().norm() for parameter in bank.parameters.values()]
            bank.weight.copy_(bank.master.float().lerp(bank.state["average"], AVERAGE_PULL))
            wait([bank.gather()])
            for parameter, norm in zip(bank.parameters.values(), norms, strict=True):
                parameter.mul_(norm / parameter.float().norm().clamp(min=1e-10))
            bank.master.copy_(bank.weight)


# ----------------------------------------------------------------------------------------------------------------------
# 6. Data

SHARD_MAGIC, SHARD_VERSION, SHARD_HEADER_BYTES = 20240520, 1, 1024
GPT2_FILES = {
    "merges.txt": "1ce1664773c50f3e0cc8842619a93edc4624525b728b188a9e0be33b7726adc5",
    "vocab.json": "196139668be63f3b5d6574427317ae82f612a97c5d1cdaf36ed2256dbf636783",
}


@functools.cache
def load_tokenizer(folder: str | None = None) -> tiktoken.Encoding:
    try:
        merges, vocab = (
            str(Path(folder, name).resolve(strict=True)) if folder else hf_hub_download("openai-community/gpt2", name)
            for name in GPT2_FILES
        )
        ranks = tiktoken.load.data_gym_to_mergeable_bpe_ranks(
            merges, vocab, GPT2_FILES["merges.txt"], GPT2_FILES["vocab.json"]
        )
    except Exception as error:  # the hub client, the file system and the hash check each have their own
        raise UsageError(
            f"cannot load GPT-2's tokenizer from {folder or 'the hub'} ({error}); "
            "--tokenizer DIR takes a folder with merges.txt and vocab.json of openai-community/gpt2"
        ) from error
    special = {"<|endoftext|>": GPT2_VOCAB - 1}
    return tiktoken.Encoding("gpt2", pat_str=r50k_pat_str, mergeable_ranks=ranks, special_tokens=special)


def prefix_table(config: Config) -> np.ndarray:
    """For each token, the one whose bytes are the longest proper prefix of its own, or -1."""
    table = np.full(config.padded_vocab, -1)
    if config.gpt2_vocab and config.prefix_loss is not False:
        tokenizer = load_tokenizer(config.tokenizer)
        ids = {tokenizer.decode_single_token_bytes(token): token for token in range(GPT2_VOCAB - 1)}
        for text, token in ids.items():
            table[token] = next((ids[text[:n]] for n in range(len(text) - 1, 0, -1) if text[:n] in ids), -1)
    return table


def shard_header(count: int) -> bytes:
    """What precedes a shard's `count` little-endian uint16 tokens: the llm.c format."""
    return np.array([SHARD_MAGIC, SHARD_VERSION, count], "<i4").tobytes().ljust(SHARD_HEADER_BYTES, b"\0")


def open_shard(path: Path) -> np.ndarray:
    """A shard's tokens, memory-mapped, once its header has been held against its size."""
    size = path.stat().st_size
    require(size, f"{path} is empty")
    magic, version, count = np.pad(np.fromfile(path, "<i4", 3), (0, 3))[:3].tolist()
    require(
        magic == SHARD_MAGIC,
        f"{path} has the wrong magic number ({magic}, not {SHARD_MAGIC}); if it is a headerless nanoGPT file, "
        f"convert it: python data/prepare.py {shlex.quote(str(path))} --out DIR",
    )
    require(version == SHARD_VERSION, f"{path} has shard version {version}; only version {SHARD_VERSION} is read")
    expected = SHARD_HEADER_BYTES + 2 * count
    state = "truncated" if size < expected else "too long"
    require(size == expected, f"{path} is {state}: {size} bytes, where its header's {count} tokens take {expected}")
    require(count > 0, f"{path} is empty: it holds no tokens")
    return np.asarray(np.memmap(path, "<u2", "r", SHARD_HEADER_BYTES))


def find_shards(config: Config, kind: str) -> list[Path]:
    paths = sorted(path for path in Path(config.data).glob(f"*{kind}*.bin") if not path.name.startswith("."))
    require(paths, f"no shards match {config.data}/*{kind}*.bin; run data/cached_fineweb10B.py or data/prepare.py")
    for path in paths:
        require("train" not in path.name or "val" not in path.name, f"{path} is named both train and val; rename it")
    return paths


def scan_shard(config: Config, path: Path) -> list[int]:
    """Refuse a token outside the vocabulary, and return the shard's fingerprint: its length and its CRC-32."""
    count, crc, piece = len(open_shard(path)), 0, 1 << 22
    for start in range(0, count, piece):
        tokens = np.fromfile(path, "<u2", piece, offset=SHARD_HEADER_BYTES + 2 * start)
        if tokens.max() >= config.vocab_size:
            at = int(np.argmax(tokens >= config.vocab_size))
            raise UsageError(
                f"{path} has token {tokens[at]} at offset {start + at}, outside the vocabulary of {config.vocab_size}"
            )
        crc = zlib.crc32(tokens.data, crc)
    return [count, crc]


class MicroBatch(NamedTuple):
    inputs: np.ndarray
    targets: np.ndarray
    starts: np.ndarray  # of its documents
    candidates: np.ndarray | None = None


def unpacked(config: Config, tokens: np.ndarray) -> MicroBatch:
    """T + 1 consecutive tokens as they stand. Whatever precedes the first document start counts as a document."""
    tokens = tokens.astype(np.int64)
    return MicroBatch(tokens[:-1], tokens[1:], np.union1d([0], np.flatnonzero(tokens[:-1] == config.start_token)))


@dataclass
class Position:
    """How far the loader has come. It is the same on every rank."""

    shard: int = 0  # counts on through the epochs
    piece: int = 0
    used: int = 0  # tokens of that piece
    filler: int = 0  # of the sampled softmax


class OutOfData(Exception):
    pass


class Packer:
    """Fills micro-batches with pieces of the shards.

    cut: a piece is a document. They come in order, and what does not fit is dropped, as in the record.
    split: a long document is several pieces, and nothing is dropped. A shard's pieces come in a seeded random order,
    or else a book would fill step after step.
    """

    def __init__(self, config: Config, paths: Sequence[Path], position: Position) -> None:
        self.config, self.paths, self.at = config, paths, replace(position)
        self.split = config.long_documents == "split"
        self.fillers = np.random.RandomState(0).permutation(config.padded_vocab)
        self.passed = 0  # tokens taken or dropped
        self.open()

    def open(self) -> None:
        config = self.config
        if self.at.shard >= len(self.paths) and not config.repeat_data:
            raise OutOfData
        self.tokens = tokens = open_shard(self.paths[self.at.shard % len(self.paths)])
        spans = range(0, len(tokens), 1 << 22)
        starts = np.concatenate([i + np.flatnonzero(tokens[i : i + spans.step] == config.start_token) for i in spans])
        if self.split:
            longest = round(max(stage.longest_document for stage in STAGES) * config.window_unit)
            edges = np.union1d(starts, [0, len(tokens) - 1]).tolist()  # the last token is a target only
            starts = np.array([i for a, b in itertools.pairwise(edges) for i in range(a, b, longest)], dtype=np.int64)
        self.pieces = np.stack((starts, np.append(starts, len(tokens) - self.split)[1:]), 1)
        if self.split:
            np.random.RandomState([*divmod(config.seed, 2**32), self.at.shard]).shuffle(self.pieces)

    def take(self, count: int, longest: int) -> list[np.ndarray]:
        """The spans of one micro-batch: with `split`, each ends on the target of its last input."""
        at, first_shard, spans = self.at, self.at.shard, list[np.ndarray]()
        missing = wanted = count if self.split else count + 1
        while missing:
            if at.piece == len(self.pieces):
                if at.shard - first_shard >= len(self.paths) and (missing == wanted or not self.split):
                    raise OutOfData  # a whole epoch could not fill it
                self.passed += len(self.tokens) - self.split - int(np.diff(self.pieces).sum())
                at.shard, at.piece = at.shard + 1, 0
                self.open()
                if not self.split:
                    spans, missing = [], wanted
                continue
            start, end = self.pieces[at.piece].tolist()
            start += at.used
            length = min(end - start, longest, missing)
            spans.append(self.tokens[start : start + length + self.split])
            missing -= length
            self.passed += length if self.split else end - start
            unfinished = self.split and start + length < end
            at.piece, at.used = (at.piece, at.used + length) if unfinished else (at.piece + 1, 0)
        return spans

    def micro_batch(self, count: int, plan: Plan) -> MicroBatch:
        spans = self.take(count, plan.longest_document)
        if self.split:
            inputs = np.concatenate([span[:-1] for span in spans], dtype=np.int64)
            targets = np.concatenate([span[1:] for span in spans], dtype=np.int64)
            micro = MicroBatch(inputs, targets, np.cumsum([0, *(len(span) - 1 for span in spans[:-1])]))
        else:
            micro = unpacked(self.config, np.concatenate(spans))
        return micro._replace(candidates=self.candidates(micro.targets, plan.candidates))

    def candidates(self, targets: np.ndarray, size: int) -> np.ndarray | None:
        """All the targets, filled up from an endless walk through the vocabulary. None means the full softmax."""
        vocab = self.config.padded_vocab
        if size == vocab:
            return None
        chosen = np.zeros(vocab, bool)
        chosen[targets] = True
        distinct = int(chosen.sum())
        size = next(fits for fits in softmax_sizes(self.config) if fits >= max(size, distinct))
        if size == vocab:
            return None
        walk = self.fillers.take(np.arange(self.at.filler, self.at.filler + size), mode="wrap")
        taken = np.flatnonzero(~chosen[walk])[: size - distinct]
        chosen[walk[taken]] = True
        self.at.filler = (self.at.filler + int(taken.max(initial=-1)) + 1) % vocab
        return np.flatnonzero(chosen)


def check_data(config: Config) -> tuple[dict[str, list[int]], list[str]]:
    """Pack the whole run in advance, so that bad or scarce data stops it now. Returns fingerprints and log lines."""
    paths, val_path = find_shards(config, "train"), find_shards(config, "val")[0]
    prints = {val_path.name: scan_shard(config, val_path)}
    scored = validation_tokens(config)
    packer, packed, needed = Packer(config, paths, Position()), 0, scheduled_tokens(config)
    with contextlib.suppress(OutOfData):
        for plan in (plan_step(config, step) for step in range(config.steps)):
            for count in plan.micro_tokens:
                packer.take(count, plan.longest_document)
                packed += count
    for path in paths[: packer.at.shard + 1]:
        prints[path.name] = scan_shard(config, path)
        require(
            packer.split or len(Packer(config, [path], Position()).pieces),
            f"{path} has no document starts (token {config.start_token}); train on it with --long-documents split",
        )
    missing = needed - (packer.passed if packer.split else packed)
    remedies = "add shards, lower --steps" + " or pass --repeat-data" * (not config.repeat_data)
    require(
        packed == needed,
        f"too little data in {config.data}: the schedule needs {needed} tokens and {missing} are missing; "
        + remedies + ("" if packer.split else "; --long-documents split would drop nothing"),
    )  # fmt: skip
    epochs = packer.passed / sum(len(open_shard(path)) for path in paths)
    asked = f" (the whole shard; --val-tokens asks for {config.val_tokens})" * (scored < config.val_tokens)
    crc = zlib.crc32(open_shard(val_path)[: scored + 1].data)
    return prints, [
        f"Training data: {needed} tokens, {epochs:.2f} epochs, {1 - needed / packer.passed:.1%} of the tokens read "
        f"are dropped (--long-documents {config.long_documents})",
        f"Validation data: {scored} tokens, crc32 {crc:08x}, from {val_path.name}{asked}",
    ]


def validation_tokens(config: Config) -> int:
    path = find_shards(config, "val")[0]
    available = len(open_shard(path)) - 1
    require(available, f"{path} holds one token, so there is nothing to predict")
    return min(config.val_tokens, available)


class Work(NamedTuple):
    """One rank's part of a step, on its device."""

    batches: list[Batch]
    route: Route | None


class Loader:
    """Turns micro-batches into tensors. Every rank sees all of a step's, and takes every `world.size`-th."""

    def __init__(self, config: Config, world: World, prefixes: np.ndarray | None = None) -> None:
        self.config, self.world, self.prefixes = config, world, prefixes

    def upload(self, array: np.ndarray) -> Tensor:
        tensor, device = torch.from_numpy(np.ascontiguousarray(array)), self.world.device
        return (tensor.pin_memory() if device.type == "cuda" else tensor).to(device, non_blocking=True)

    def rows(self, indices: np.ndarray) -> Rows:
        distinct, inverse = np.unique(indices, return_inverse=True)
        return Rows(self.upload(distinct), self.upload(inverse.reshape(indices.shape)))

    def targets(self, micros: Sequence[MicroBatch], plan: Plan | None) -> Targets:
        """With a plan, the training targets: the next few tokens and the next one's prefix."""
        ids, weights = np.concatenate([micro.targets for micro in micros])[:, None], [1.0]
        if plan is not None:
            assert self.prefixes is not None
            ahead = range(max(len(stage.future_weights) for stage in STAGES))  # one width, so one kernel
            future = [np.concatenate([np.append(m.targets, [-1] * k)[k:] for m in micros]) for k in ahead]
            ids = np.stack([*future, self.prefixes[ids[:, 0]]], 1).astype(np.int64)
            weights = [*(*plan.future_weights, *[0.0] * len(ahead))[: len(ahead)], plan.prefix_weight]
        candidates = micros[0].candidates
        if candidates is not None:
            slots = np.full(self.config.padded_vocab + 1, -1)  # the extra slot maps -1 to itself
            slots[candidates] = np.arange(len(candidates))
            ids = slots[ids]
        kept = self.upload((ids >= 0) * np.array(weights, np.float32))
        return Targets(self.upload(ids.clip(0)), kept, None if candidates is None else self.upload(candidates))

    def route(self, micros: Sequence[MicroBatch]) -> tuple[Route, np.ndarray]:
        """The traffic of the split table, and where each of this rank's hashes lands among the fetched rows."""
        ranks, rank = self.world.size, self.world.rank
        share = -(-self.config.ngram_rows // ranks)
        hashes = [hash_tokens(self.config, micro.inputs)[0].ravel() for micro in micros]
        wanted = [np.concatenate([np.zeros(0, np.int64), *hashes[other::ranks]]) for other in range(ranks)]
        served = [rows[rows // share == rank] - rank * share for rows in wanted]
        owners = (wanted[rank] // share).astype(np.int16)
        slots = np.empty(len(owners), np.int64)
        slots[np.argsort(owners, kind="stable")] = np.arange(len(owners))
        sent, received = [len(rows) for rows in served], np.bincount(owners, minlength=ranks).tolist()
        return Route(self.rows(np.concatenate(served)), sent, received), slots.reshape(-1, 2)

    def work(self, micros: Sequence[MicroBatch], plan: Plan, training: bool = False) -> Work:
        route, slots = self.route(micros) if self.config.ngram else (None, None)
        mine, fuse, batches = micros[self.world.rank :: self.world.size], self.config.fuse, []
        for group in (mine[i : i + fuse] for i in range(0, len(mine), fuse)):
            offsets = np.cumsum([0, *(len(micro.inputs) for micro in group)])
            documents = np.concatenate([*(m.starts + at for m, at in zip(group, offsets, strict=False)), offsets[-1:]])
            rows, signs = map(np.concatenate, zip(*(hash_tokens(self.config, m.inputs) for m in group), strict=True))
            if slots is not None:
                rows, slots = slots[: len(rows)], slots[len(rows) :]
            sampled = any(micro.candidates is not None for micro in group)
            softmaxes = [[micro] for micro in group] if sampled else [list(group)]
            batch = Batch(
                tokens=self.rows(np.concatenate([micro.inputs for micro in group])),
                position=self.upload(np.concatenate([np.arange(len(micro.inputs)) for micro in group])),
                documents=self.upload(documents.astype(np.int32)),
                longest=int(np.diff(documents).max()),
                hash_rows=self.rows(rows),
                hash_signs=self.upload(signs),
                frequencies=self.upload(plan.frequencies.astype(np.float32)),
                targets=[self.targets(sharing, plan if training else None) for sharing in softmaxes],
            )
            batches.append(batch)
        return Work(batches, route)

    def training(self, plans: Iterable[Plan], position: Position) -> Iterator[tuple[Plan, Work, Position]]:
        """Each plan with its work and the position after it, prepared a few steps ahead by another thread."""
        packer = Packer(self.config, find_shards(self.config, "train"), position)

        def prepare(plan: Plan) -> tuple[Plan, Work, Position]:
            micros = [packer.micro_batch(count, plan) for count in plan.micro_tokens]
            device = self.world.device
            with torch.cuda.device(device) if device.type == "cuda" else contextlib.nullcontext():
                return plan, self.work(micros, plan, training=True), replace(packer.at)

        with ThreadPoolExecutor(1) as thread:
            futures = (thread.submit(prepare, plan) for plan in plans)
            ahead = deque(itertools.islice(futures, 4))
            while ahead:
                ahead.extend(itertools.islice(futures, 1))
                yield ahead.popleft().result()

    def validation(self, tokens: np.ndarray) -> list[list[np.ndarray]]:
        """Consecutive runs of the tokens, in rounds of one run per rank."""
        length, ranks = self.config.val_micro_tokens, self.world.size
        runs = [tokens[start : start + length + 1] for start in range(0, len(tokens) - 1, length)]
        return [runs[i : i + ranks] for i in range(0, len(runs), ranks)]


# ----------------------------------------------------------------------------------------------------------------------
# 7. Log and checkpoint

LOG_RULE = "=" * 100
CHECKPOINT_VERSION = 1


@functools.cache
def own_source() -> str:
    return Path(__file__).read_text(encoding="utf-8")


def describe_hardware(world: World) -> str:
    if world.device.type == "cuda":
        return f"{world.size} x {torch.cuda.get_device_name(world.device)}"
    name = torch.cpu.get_capabilities().get("cpu_name") or platform.machine()
    return f"{world.size} x CPU ({name}, {torch.get_num_threads()} threads)"


def describe_run(config: Config, world: World, kernels: Kernels, argv: Sequence[str]) -> list[str]:
    here = int(os.environ.get("LOCAL_WORLD_SIZE", world.size))
    nodes = "--standalone" if here == world.size else f"--nnodes {world.size // here}"
    launcher = f"torchrun {nodes} --nproc-per-node {here}" if dist.is_initialized() else "python"
    return [
        f"Running Python {platform.python_version()}",
        f"Running PyTorch {torch.__version__} compiled for CUDA {torch.version.cuda}",
        f"Hardware: {describe_hardware(world)}",
        f"Command: {launcher} {Path(__file__).name} {shlex.join(argv)}".rstrip().replace("\n", "\\n"),
        f"Settings: {json.dumps(asdict(config))}",
        f"Kernels: {kernels.summary()}",
    ]


def peak_memory_mib(device: torch.device) -> tuple[int, int]:
    """Allocated and reserved. On a CPU both are the process's largest resident size."""
    if device.type == "cuda":
        return torch.cuda.max_memory_allocated(device) >> 20, torch.cuda.max_memory_reserved(device) >> 20
    resident = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss >> (20 if sys.platform == "darwin" else 10)
    return resident, resident


def restore_settings(saved: dict[str, Any]) -> dict[str, Any]:
    return {name: tuple(value) if isinstance(value, list) else value for name, value in saved.items()}


def check_same_run(saved: dict[str, Any], wanted: dict[str, Any], origin: Path) -> None:
    for item in fields(Config):
        was = saved.get(item.name, item.default)
        same = item.metadata["free"] or wanted.get(item.name, was) == was
        require(same, f"{flag(item.name)} {wanted.get(item.name)} conflicts with {origin}, which has {was}")


def run_folder(config: Config) -> Path:
    return Path(config.out, config.run_id or "")


class Log:
    """Rank 0's log file and console. A terminal gets a progress bar in place of the line for each step."""

    def __init__(self, config: Config, world: World) -> None:
        self.config, self.active = config, world.rank == 0
        self.path = Path(config.out, f"{config.run_id}.txt")
        self.bar: Any = None

    def check(self, resuming: bool) -> None:
        """Only a run that is resumed may write where one has been, and only if it is the same run."""
        older = list_checkpoints(run_folder(self.config))
        if not resuming:
            taken = self.path if self.path.exists() else next(iter(older), None)
            require(not taken, f"{taken} belongs to an earlier run; choose another --run-id, or --resume that run")
        elif self.path.exists():
            settings = re.search(r"^Settings: (\{.*\})$", self.path.read_text("utf-8", "replace"), re.MULTILINE)
            if settings is None:
                raise UsageError(f"{self.path} is not this trainer's log; choose another --run-id")
            check_same_run(restore_settings(json.loads(settings[1])), asdict(self.config), self.path)
        elif older:
            check_same_run(saved_settings(older[-1]), asdict(self.config), older[-1])

    def open(self, header: Sequence[str], step: int, resuming: bool) -> None:
        self.path.parent.mkdir(parents=True, exist_ok=True)
        self.file = self.path.open("a" if resuming else "x", encoding="utf-8", errors="backslashreplace", buffering=1)
        print(f"Log: {self.path}", *(line for line in header if not line.startswith("Settings")), sep="\n", flush=True)
        fresh = self.file.tell() == 0
        opening = [own_source().removesuffix("\n"), LOG_RULE, *header, LOG_RULE] if fresh else [""]
        self.file.write("\n".join([*opening, ""]))  # resumed, it starts a new line: a kill may have cut the last short
        if step or not fresh:
            self.line("; ".join([f"resumed from step {step}", *(x for x in header if x.startswith(("Hard", "Kern")))]))

    def line(self, text: str, routine: bool = False) -> None:
        if self.active:
            self.file.write(text + "\n")
            if not (routine and self.bar):
                tqdm.write(text)
                sys.stdout.flush()

    def step(self, step: int, seconds: float, val_loss: float | None = None) -> None:
        loss, ms = "" if val_loss is None else f" val_loss:{val_loss:.4f}", 1000 * seconds
        text = f"step:{step}/{self.config.steps}{loss} train_time:{ms:.0f}ms step_avg:{ms / max(step, 1):.2f}ms"
        self.line(text, routine=val_loss is None)

    @contextlib.contextmanager
    def progress(self, plans: Sequence[Plan]) -> Iterator[Callable[[Plan], Any]]:
        total, shown = sum(sum(plan.micro_tokens) for plan in plans), self.active and sys.stdout.isatty()
        with tqdm(total=total, unit=" tokens", unit_scale=True, leave=False, file=sys.stdout, disable=not shown) as bar:
            self.bar = bar if shown and total else None
            yield lambda plan: bar.update(sum(plan.micro_tokens))


def list_checkpoints(folder: Path) -> list[Path]:
    """Oldest first."""
    found = [path for path in folder.glob("step_*.pt") if path.stem[5:].isdigit()]
    return sorted(found, key=lambda path: int(path.stem[5:]))


def find_checkpoint(path: Path) -> Path:
    found = list_checkpoints(path) if path.is_dir() else [path] if path.exists() else []
    require(found, f"no checkpoint at {path}; give a step_*.pt file or its folder")
    return found[-1]


def read_checkpoint(path: Path) -> dict[str, Any]:
    """Memory-mapped, so reading one costs nothing until a tensor is used."""
    try:
        checkpoint = torch.load(path, map_location="cpu", weights_only=True, mmap=True)
        version = checkpoint["version"]
    except Exception as error:  # a damaged archive can raise nearly anything
        raise UsageError(f"{path} is damaged, or is not this trainer's checkpoint ({type(error).__name__})") from error
    require(
        version == CHECKPOINT_VERSION, f"{path} has format version {version}; this trainer reads {CHECKPOINT_VERSION}"
    )
    return checkpoint


def saved_settings(path: Path) -> dict[str, Any]:
    saved = restore_settings(read_checkpoint(path)["settings"])
    unknown = sorted(set(saved) - {item.name for item in fields(Config)})
    require(
        not unknown, f"{path} has settings that this source lacks ({', '.join(unknown)}); use the source in its log"
    )
    return saved


def write_checkpoint(checkpoint: dict[str, Any], path: Path, keep: int) -> None:
    """The file gets its name only once it is whole and on the disk. Older ones go only after that."""
    finite = all(weight.isfinite().all() for weight in checkpoint["weights"].values())
    require(finite, f"the weights are not finite after step {checkpoint['progress']['step']}; nothing was saved")
    partial = path.with_name("partial.tmp")
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        with partial.open("wb") as file:
            torch.save(checkpoint, file)
            file.flush()
            os.fsync(file.fileno())
        partial.replace(path)
    except (OSError, RuntimeError) as error:
        partial.unlink(missing_ok=True)
        cause = error.__context__ or error
        raise UsageError(f"cannot write {path} ({cause}); earlier checkpoints are untouched") from error
    for old in list_checkpoints(path.parent)[:-keep]:
        if old != path:
            old.unlink()


def export_state(optimizer: Optimizer, world: World) -> dict[str, Any]:
    """Weights and optimizer state by parameter name, whole and without padding, on rank 0."""
    weights, state, pending = {}, dict[str, dict[str, Tensor]](), {}
    for bank in optimizer.banks:
        for key, own in {"weight": bank.master, **bank.state}.items():
            whole = world.join(own) if bank.sharded else own.cpu()
            if world.rank == 0:
                for name, shape in bank.shapes.items():
                    units = whole[bank.offsets[name] :][: -(-math.prod(shape) // math.prod(bank.unit))]
                    if key == "weight":
                        weights[name] = units.flatten()[: math.prod(shape)].view(shape)
                    else:
                        state.setdefault(name, {})[key] = units
        # Adam's gradients wait a step, unreduced. Each rank's are kept apart: summing them now would round otherwise.
        for name, parameter in bank.parameters.items() if bank.every > 1 else ():
            grad = torch.atleast_2d(parameter.grad)
            rows = grad.any(1).nonzero()[:, 0]
            if len(rows):
                pending[name] = rows.cpu(), grad[rows].cpu()
    return {"weights": weights, "optimizer": state, "pending": world.collect(pending)}


@torch.no_grad()
def import_state(optimizer: Optimizer, world: World, path: Path) -> None:
    for bank in optimizer.banks:
        checkpoint = read_checkpoint(path)  # mapped afresh, so that no more than one bank of it is ever resident
        for name, parameter in bank.parameters.items():
            tensors = {"weight": checkpoint["weights"][name], **checkpoint["optimizer"][name]}
            for key, own in {"weight": bank.master, **bank.state}.items():
                saved, at = tensors[key].flatten(), (bank.offsets[name] - bank.own.start) * own[0].numel()
                target = own.view(-1)[max(at, 0) : max(at + len(saved), 0)]
                target.copy_(saved[max(-at, 0) :][: len(target)])
            for pending in checkpoint["pending"][world.rank :: world.size]:
                if name in pending:
                    grad, (rows, values) = torch.atleast_2d(parameter.grad), pending[name]
                    grad.index_add_(0, rows.to(grad.device), values.to(grad))
        bank.weight.copy_(bank.master)
        wait([bank.gather()])


def check_weights(model: GPT, path: Path) -> None:
    """A checkpoint fits only the layer table and parameters of the source that wrote it."""
    saved = set(read_checkpoint(path)["weights"])
    odd = sorted(saved ^ {name for name, _ in model.named_parameters()})
    require(not odd, f"{path} is from another model ({', '.join(odd[:3])}); use the source in its log")


# ----------------------------------------------------------------------------------------------------------------------
# 8. Training


@dataclass
class Progress:
    step: int = 0  # updates done
    seconds: float = 0.0
    train_loss: float = math.nan  # of the latest step


class Trainer:
    def __init__(self, config: Config, world: World, kernels: Kernels, prefixes: np.ndarray) -> None:
        self.config, self.world = config, world
        self.model = GPT(config, kernels, world.size)
        self.optimizer = Optimizer(config, self.model, world)
        self.loader = Loader(config, world, prefixes)

    def loss(self, work: Work, plan: Plan) -> Tensor:
        """This rank's summed loss. With gradients enabled, they are added up too."""
        fetched = self.optimizer.rows.fetch(work.route) if self.optimizer.rows and work.route else None
        total = torch.zeros((), device=self.world.device)
        return sum((self.model.losses(batch, plan, fetched).sum() for batch in work.batches), total)

    def step(self, work: Work, plan: Plan) -> Tensor:
        """One update. Returns this rank's part of the mean loss, without waiting for the device."""
        loss = self.loss(work, plan)
        self.optimizer.step(plan)
        return loss / sum(plan.micro_tokens)

    @torch.no_grad()
    def validate(self, plan: Plan, rehearsal: bool = False) -> float:
        config, count = self.config, validation_tokens(self.config)
        rounds = self.loader.validation(open_shard(find_shards(config, "val")[0])[: count + 1])
        total = torch.zeros((), dtype=torch.float64, device=self.world.device)
        for runs in rounds[:1] + rounds[1:][-1:] if rehearsal else rounds:
            total += self.loss(self.loader.work([unpacked(config, run) for run in runs], plan), plan)
        return self.world.sum(total).item() / count

    def warm_up(self) -> float:
        """Run every shape of the schedule, changing nothing. Returns the training loss of the first step's batch."""
        config, shapes = self.config, dict[Any, Plan]()
        for plan in (plan_step(config, step) for step in range(config.steps)):
            for size in softmax_sizes(config):  # a micro-batch with many distinct targets moves up a size
                if size >= plan.candidates:
                    shapes.setdefault((plan.micro_tokens, plan.loop_passes, size), plan._replace(candidates=size))
        losses = []
        for plan in shapes.values():
            ((_, work, _),) = self.loader.training([plan], Position())
            losses.append(self.loss(work, plan) / sum(plan.micro_tokens))
            self.optimizer.rehearse(plan)
        self.validate(plan_step(config, 0), rehearsal=True)
        self.validate(plan_step(config, config.steps), rehearsal=True)
        return self.world.sum(losses[0]).item()

    @torch.no_grad()
    def gauges(self) -> str:
        opened = self.model.loop.gate.tanh().abs() if self.model.loop else torch.zeros(1)
        smear = self.model.smear.scale.item() if self.model.smear else 0.0
        return f"gate_mean:{opened.mean().item():.4f} gate_max:{opened.max().item():.4f} smear:{smear:.4f}"

    def save(self, progress: Progress, position: Position, shards: dict[str, list[int]]) -> Path:
        config, folders = self.config, {"data": self.config.data, "tokenizer": self.config.tokenizer}
        if plan_step(config, progress.step).tied:
            self.optimizer.copy_head_to_embed()
        checkpoint = {
            "version": CHECKPOINT_VERSION,
            "settings": asdict(config) | {name: path and os.path.abspath(path) for name, path in folders.items()},
            "source": own_source(),
            "progress": asdict(progress),
            "position": asdict(position),
            "shards": shards,
            **export_state(self.optimizer, self.world),
        }
        path = run_folder(config) / f"step_{progress.step:06d}.pt"
        self.world.on_first(lambda: write_checkpoint(checkpoint, path, config.keep_checkpoints))
        return path


class Monitor:
    """Shares each step's loss, and any wish to stop, among the ranks. A report is read one step late, when it has long
    arrived, so the device never waits for the host; and all ranks read it at the same step, so all stop together."""

    def __init__(self, world: World, log: Log, progress: Progress) -> None:
        self.world, self.log, self.progress = world, log, progress
        self.reports: deque[tuple[int, Tensor, Any]] = deque()
        self.caught = self.stop_signal = 0  # by this rank; agreed by all

    @contextlib.contextmanager
    def catching_signals(self) -> Iterator[None]:
        def catch(number: int, frame: Any) -> None:
            self.caught = number

        handlers = {number: signal.signal(number, catch) for number in (signal.SIGINT, signal.SIGTERM)}
        try:
            yield
        finally:
            for number, handler in handlers.items():
                signal.signal(number, handler)

    def post(self, step: int, loss: Tensor) -> None:
        wishes = [torch.full_like(loss, self.caught == number) for number in (signal.SIGINT, signal.SIGTERM)]
        report = self.world.sum(torch.stack((loss, *wishes))).to("cpu", non_blocking=True)
        self.reports.append((step, report, torch.cuda.current_stream().record_event() if loss.is_cuda else None))

    def read(self, leave: int) -> None:
        while len(self.reports) > leave:
            step, report, arrival = self.reports.popleft()
            if arrival:
                arrival.synchronize()
            self.progress.train_loss, interrupted, terminated = report.tolist()
            self.check("training", self.progress.train_loss, step)
            self.stop_signal = signal.SIGTERM if terminated else signal.SIGINT if interrupted else self.stop_signal

    def check(self, kind: str, loss: float, step: int) -> None:
        if not math.isfinite(loss):
            self.log.line(f"diverged at step {step}")
            self.world.on_first(lambda: None)  # no rank leaves, and gets the others killed, before that line is written
            raise UsageError(f"non-finite {kind} loss ({loss}) at step {step}; no checkpoint was overwritten")


def train(trainer: Trainer, log: Log, progress: Progress, position: Position, shards: dict[str, list[int]]) -> int:
    """Train to the end, or to a signal; returns the exit status. The clock runs for data and updates alone."""
    config, world, monitor = trainer.config, trainer.world, Monitor(trainer.world, log, progress)

    def due(every: int) -> bool:
        return every > 0 and progress.step % every == 0

    def validate() -> None:
        loss = trainer.validate(plan_step(config, progress.step))
        log.step(progress.step, progress.seconds, loss)
        log.line(f"  train_loss:{progress.train_loss:.4f} {trainer.gauges()}")
        monitor.check("validation", loss, progress.step)

    plans, saved = [plan_step(config, step) for step in range(progress.step, config.steps)], None
    with monitor.catching_signals(), log.progress(plans) as advance, contextlib.ExitStack() as afterwards:
        if progress.step == 0 or not plans:
            validate()
        gc.freeze()  # compilation leaves millions of objects, and one rank's pause to sweep them would stall all
        afterwards.callback(gc.unfreeze)
        world.synchronize()
        started = time.perf_counter() - progress.seconds
        for plan, work, reached in trainer.loader.training(plans, position):
            progress.step = plan.step + 1
            monitor.post(progress.step, trainer.step(work, plan))
            log.step(progress.step, time.perf_counter() - started)
            advance(plan)
            monitor.read(leave=1)
            last = progress.step == config.steps
            if last or monitor.stop_signal or due(config.val_every) or due(config.checkpoint_every):
                world.synchronize()
                progress.seconds = time.perf_counter() - started
                monitor.read(leave=0)
                if last or due(config.val_every):
                    validate()
                if monitor.stop_signal or due(config.checkpoint_every) or (last and config.checkpoint_at_end):
                    saved = trainer.save(progress, reached, shards)
                    log.line(f"checkpoint: {saved}")
                if monitor.stop_signal and not last:
                    log.line(f"stopped by a signal; continue with --resume {shlex.quote(str(run_folder(config)))}")
                    return 128 + monitor.stop_signal
                started = time.perf_counter() - progress.seconds
    log.line("peak memory allocated: {} MiB reserved: {} MiB".format(*peak_memory_mib(world.device)))
    if saved and progress.step == config.steps and world.rank == 0 and config.gpt2_vocab:
        print(f"Sample from it: {sample_command(config, saved)}")
    return 0


def sample_command(config: Config, checkpoint: Path) -> str:
    script = Path(__file__).with_name("tools") / "sample.py"
    python = os.path.relpath(sys.executable) if Path(sys.executable).is_relative_to(Path.cwd()) else sys.executable
    words = [python, os.path.relpath(script)] if script.exists() else ["gpt-sample"]
    tokenizer = ["--tokenizer", config.tokenizer] if config.tokenizer else []
    return shlex.join([*words, str(checkpoint), *tokenizer, "--prompt", "The"])


# ----------------------------------------------------------------------------------------------------------------------
# 9. Command line


class Parser(argparse.ArgumentParser):
    def error(self, message: str) -> NoReturn:
        raise UsageError(f"{message} (see --help)")


def settings_parser(description: str) -> Parser:
    """A flag for each field of Config. Only the flags that were given appear in the result."""
    parser = Parser(description=description, argument_default=argparse.SUPPRESS, allow_abbrev=False)
    parser.add_argument("--preset", action="append", choices=PRESETS, help="presets stack left to right, flags last")
    hints = typing.get_type_hints(Config)
    for item in fields(Config):
        origin, arguments = typing.get_origin(hints[item.name]), typing.get_args(hints[item.name])
        kind = arguments[0] if arguments else hints[item.name]
        options: dict[str, Any] = {"type": kind, "metavar": {int: "N", float: "X"}.get(kind, "TEXT")}
        if kind is bool:
            options = {"action": argparse.BooleanOptionalAction}
        elif origin is Literal:
            options = {"choices": arguments}
        elif origin is tuple:
            options |= {"action": "extend", "nargs": "+"}
        default = "" if item.default in (None, ()) else f" (full: {item.default})"
        parser.add_argument(flag(item.name), help=item.metadata["doc"] + default, **options)
    return parser


def training_parser() -> Parser:
    parser = settings_parser("Train a GPT with a bigram hash, a smear gate and tanh-gated recurrent attention.")
    parser.add_argument("--resume", metavar="PATH", help="a checkpoint or its folder; auto: this --run-id's, if any")
    parser.add_argument("--dry-run", action="store_true", help="check the settings and the data, and stop")
    return parser


def wants_gpu(device: str) -> bool:
    require(device != "cuda" or torch.cuda.is_available(), "--device cuda: torch finds no GPU; use --device cpu")
    return device != "cpu" and torch.cuda.is_available()


def make_config(given: dict[str, Any], saved: dict[str, Any] | None = None) -> Config:
    """The presets and flags, over a checkpoint's settings or else over the size that suits the device."""
    flags = restore_settings(given)
    presets = flags.pop("preset", ())
    size = next((name for name in reversed(presets) if name in SIZES), None)
    size = size or ("full" if wants_gpu(flags.get("device", "auto")) else "tiny")
    settings = dict(PRESETS[size] if saved is None else saved)
    for name in presets:
        settings |= PRESETS[name] | (FAST_BY_SIZE[size] if name == "fast" else {})
    overrides = {text.partition("=")[0]: text for text in (*settings["lr_mul"], *flags.get("lr_mul", ()))}
    flags["lr_mul"] = tuple(sorted(overrides.values()))  # the groups that no flag names keep their values
    config = Config(**settings | flags)
    check_config(config)
    return config


def resolve_run(given: dict[str, Any], resume: str | None) -> tuple[Config, Path | None]:
    """The settings, and the checkpoint to go on from."""
    if resume == "auto":
        require("run_id" in given, "--resume auto needs a fixed --run-id")
        folder = Path(given.get("out", Config.out), given["run_id"])
        resume = str(folder) if list_checkpoints(folder) else None
    if resume is None:
        return make_config(given), None
    path = find_checkpoint(Path(resume))
    saved = saved_settings(path)
    if path.resolve().parent.name == saved["run_id"]:  # the run follows its folder, wherever that is now
        saved["out"] = os.path.relpath(path.resolve().parents[1])
    config = make_config(given, saved)
    check_same_run(saved, asdict(config), path)
    return config, path


def resume_point(path: Path, shards: dict[str, list[int]], config: Config) -> tuple[Progress, Position]:
    saved = read_checkpoint(path)
    changed = sorted(name for name in saved["shards"] | shards if saved["shards"].get(name) != shards.get(name))
    require(not changed, f"the data in {config.data} has changed since {path} was written: {', '.join(changed[:3])}")
    return Progress(**saved["progress"]), Position(**saved["position"])


@contextlib.contextmanager
def join_world(config: Config) -> Iterator[World]:
    size, local_rank = int(os.environ.get("WORLD_SIZE", 1)), int(os.environ.get("LOCAL_RANK", 0))
    require(
        size <= config.micro_batches, f"{size} ranks need --micro-batches {size} or more, not {config.micro_batches}"
    )
    gpu = wants_gpu(config.device)
    device = torch.device("cuda", local_rank) if gpu else torch.device("cpu")
    if gpu:
        os.environ.setdefault("PYTORCH_ALLOC_CONF", "expandable_segments:True")  # or each stage's blocks lie idle later
        found = torch.cuda.device_count()
        require(local_rank < found, f"this node has {found} GPUs; lower torchrun's --nproc-per-node")
        torch.cuda.set_device(device)
    if "RANK" not in os.environ:
        yield World(device)
        return
    # torchrun's store outlives a restart, so each attempt takes keys of its own.
    store, rank, _ = next(dist.rendezvous("env://"))
    store = dist.PrefixStore(f"attempt{os.environ.get('TORCHELASTIC_RESTART_COUNT', 0)}", store)
    dist.init_process_group(
        "nccl" if gpu else "gloo", store=store, rank=rank, world_size=size, device_id=device if gpu else None
    )
    yield World(device, rank, size, connected=gpu or size > 1)
    dist.destroy_process_group()  # not after an error: it would wait for ranks that may never come


def run(argv: Sequence[str]) -> int:
    given = vars(training_parser().parse_args(argv))
    resume, dry_run = given.pop("resume", None), given.pop("dry_run", False)
    config, checkpoint = resolve_run(given, resume)
    own_source()  # read now: the file may be edited while the run goes on
    with join_world(config) as world:
        run_id = config.run_id or world.on_first(lambda: f"{time.strftime('%Y%m%d-%H%M%S')}-{uuid.uuid4().hex[:6]}")
        config = replace(config, run_id=run_id)
        log = Log(config, world)
        world.on_first(lambda: log.check(resuming=resume is not None))
        shards, data_lines = check_data(config)
        progress, position = resume_point(checkpoint, shards, config) if checkpoint else (Progress(), Position())
        prefixes = prefix_table(config)
        if dry_run:
            print(*data_lines, sep="\n")
            return 0
        kernels = select_kernels(config, world.device)
        trainer = Trainer(config, world, kernels, prefixes)
        if checkpoint:
            check_weights(trainer.model, checkpoint)
        header = describe_run(config, world, kernels, argv) + data_lines
        world.on_first(lambda: log.open(header, progress.step, resuming=resume is not None))
        if checkpoint and read_checkpoint(checkpoint)["source"] != own_source():
            log.line("warning: the source has changed since the checkpoint was written")
        log.line("warming up, off the clock" + "; a first compilation takes a minute or two" * config.compile)
        started, first_loss = time.perf_counter(), trainer.warm_up()
        log.line(f"warm-up took {time.perf_counter() - started:.1f} s")
        if checkpoint:
            import_state(trainer.optimizer, world, checkpoint)
        else:
            progress.train_loss = first_loss
        return train(trainer, log, progress, position, shards)


def guarded(command: Callable[[Sequence[str]], int | None]) -> int:
    """Run a command on the process's arguments. What the user can put right ends in one line, not a traceback."""
    try:
        status = command(sys.argv[1:]) or 0
        sys.stdout.flush()
        return status
    except KeyboardInterrupt:
        return 128 + signal.SIGINT
    except BrokenPipeError:  # the reader has seen enough, as `head` does
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        return 128 + signal.SIGPIPE
    except (UsageError, OSError) as error:
        message = str(error)
    except (RuntimeError, MemoryError) as error:
        if not isinstance(error, torch.OutOfMemoryError | MemoryError) and "can't allocate memory" not in str(error):
            raise
        message = (
            "out of memory: raise --micro-batches, lower --val-micro-tokens or --ngram-rows, or use a smaller --preset"
        )
    print("error:", *message.splitlines(), file=sys.stderr, flush=True)
    return 1


def main() -> int:
    return guarded(run)


if __name__ == "__main__":
    sys.exit(main())

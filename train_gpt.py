"""Train a GPT with a bigram hash, a smear gate and tanh-gated recurrent attention.

The default run follows pull request 393 of the NanoGPT speedrun, and so also has experts, a copy pointer and an n-gram
table of 130 GB. "The loop" is our addition: it runs a layer again, with a gated look at its own first result.

    torchrun --standalone --nproc-per-node 8 train_gpt.py      # 8 GPUs, FineWeb
    python train_gpt.py --data DIR                             # on a CPU: one layer, trained in a minute
    python train_gpt.py --preset tiny --data DIR               # on a CPU: the whole recipe, at width 32
    python train_gpt.py --help                                 # --preset pr393 is the same without the loop

This file trains by itself, and each log starts with a copy of it. A package beside it, if it is at hand, makes a run
faster (FP8, Triton kernels, CUDA graphs) and safer (checks, metrics, resuming), and follows whatever you edit here.

    Sections 1-3.   What to train: settings, recipes and the schedule.
    Sections 4-6.   The model, its loss and the update rules. If you know nanoGPT, start at `class GPT`.
    Section 7.      The training loop. You can stop reading at its end.
    Sections 8-13.  What it runs on: helpers, torch.compile, the sharded optimizer, the data, the log and the flags.

    To change                       edit
    a hyperparameter                its line in Config, or nothing: it is a flag. A new field becomes one too
    which layers there are          LAYERS_393, or nothing: --set reaches any cell, as in --set layers.4.mlp=false
    the schedule                    steps and cooldown_frac in Config; each stage's length, batch and rate in STAGES_393
    how a parameter is trained      GROUPS_393 for matrices and tables, and GROUPS for the rest. A new one needs a row
    what a layer computes           Attention.forward and .qkv, MLP.forward, Kernels.experts, Block.forward
    attention's softmax             Attention.score_mod and .with_log_z, which keep the model compiled
    a new kind of layer             a field of Layer; a module, made and called in Block (as Skip is); a row; a Group
    the loss on the logits          lm_loss, softcap, mixture
    any other loss term             GPT.loss
    the optimizer                   add to UPDATE_RULES, and name it in a group

There is no batch axis: a micro-batch is one flat run of T tokens that holds several documents. Other shapes:
d model width, H heads, D head width, V padded vocabulary, K loss targets per position, N hashes per position,
E experts.
"""

from __future__ import annotations

import argparse
import contextlib
import copy
import datetime
import errno
import fnmatch
import functools
import gc
import hashlib
import importlib.metadata
import importlib.util
import itertools
import json
import math
import os
import platform
import re
import resource
import shlex
import signal
import struct
import sys
import time
import types
import typing
import unicodedata
import uuid
import zipfile
import zlib
from collections import deque
from collections.abc import Callable, Iterable, Iterator, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from dataclasses import MISSING, Field, asdict, dataclass, field, fields, is_dataclass, replace
from pathlib import Path
from typing import Any, Literal, NamedTuple, NoReturn


def _cores_are_busy() -> bool:
    """Do other programs hold half of them, for a tenth of a second? Only Linux says how many threads are running."""
    load = Path("/proc/loadavg")
    for _ in range(10):
        if not load.exists():
            return False
        running = int(load.read_text().split()[3].partition("/")[0])
        if running <= max(1, (os.cpu_count() or 1) // 2):
            return False
        time.sleep(0.01)
    return True


# OpenMP's idle threads spin. That is quickest on a quiet machine, but several times slower on a busy one. The choice
# has to be made before torch is imported.
if _cores_are_busy():
    os.environ.setdefault("OMP_WAIT_POLICY", "passive")

import numpy as np
import tiktoken
import torch
import torch.distributed as dist
import torch.nn.functional as F
from huggingface_hub import hf_hub_download
from tiktoken_ext.openai_public import r50k_pat_str
from torch import Tensor, nn

# ----------------------------------------------------------------------------------------------------------------------
# 1. Settings
#
# Two helpers from section 8 come up throughout: require(ok, message) stops with a one-line error, and seeded(n) seeds
# torch for the length of a block.

GPT2_VOCAB = 50257


def setting(default: Any, doc: str, *, least: float | None = None, free: bool = False, was: Any = MISSING) -> Any:
    """A field of Config, which is also a flag, a part of the log and a part of each checkpoint.

    least: the smallest value allowed.
    free:  it may change when a run is resumed.
    was:   its value in checkpoints that were written before the setting existed, if that is not its default.
    """
    metadata = {"doc": doc, "least": least, "free": free, "was": default if was is MISSING else was}
    return field(default=default, metadata=metadata)


@dataclass(frozen=True, kw_only=True)
class Config:
    """Every setting, with its value in the default run: pull request 393 with our loop, on 8 H100s.

    Edit a value here and that run changes. So do the smaller sizes, such as a CPU's, and the older recipes, but for the
    values that each lists as its own: see SIZES, and the recipes' `by_size` and `settings`, in section 2.

    Skim these at first: section 2 defines stages and groups, 3 the schedule, 4 the model, and 6 Muon and its variant
    ANVIL. A record is an entry of the NanoGPT speedrun. A rank is one process, with one GPU.
    """

    # --preset chooses these two, and --set changes any cell of the recipe: --set stages.1.lr=1.6
    recipe: Recipe = field(default_factory=lambda: PR_393)
    size: str = "full"  # only a label: the settings below already hold what it means
    own_tokenizer: bool = False  # the data's tokenizer is not GPT-2's

    # Model
    heads: int = setting(6, "attention heads, an even number; the width is heads x head-dim", least=2)
    head_dim: int = setting(128, "channels per head, a multiple of 8", least=8)
    mlp_dim: int | None = setting(None, "hidden units of each MLP; unset: as --mlp-ratio says", least=1)
    mlp_ratio: float = setting(11 / 3, "hidden units over the width, rounded up to a multiple of 16", least=0.1)
    expert_dim: int | None = setting(None, "hidden units of each expert; unset: 4/3 of the width", least=1)
    pointer_dim: int | None = setting(None, "channels of the copy pointer; unset: as a head's", least=1)
    depth: int | None = setting(None, "stretch or shrink the layer table to this many layers", least=2)
    rope_base: float = setting(1024.0, "RoPE's slowest frequency is 1 over this", least=1)
    attention_scale: float = setting(0.085, "multiplies q . k before the softmax, until YaRN raises it", least=0)
    narrow_attention_scale: float = setting(0.13, "the same in layers whose q and k are narrow", least=0)
    windows: tuple[int, ...] = setting((), "SHORT LONG: fix the attention windows, in tokens", least=0)
    earlier_windows: tuple[int, ...] = setting((), "SHORT LONG ...: with those, what YaRN has followed", least=1)
    val_window: int | None = setting(None, "the long window of validations, in tokens", least=0)
    untied: bool = setting(False, "the embedding and the LM head are apart from the start")
    softcap: float = setting(23.0, "the logits lie between 0 and this", least=1)
    vocab_size: int = setting(GPT2_VOCAB, "token ids in the data; the model pads this to a multiple of 128", least=2)
    document_start: int | None = setting(None, "the token that starts a document; unset: 50256 or the last id", least=0)
    smear: bool = setting(True, "blend each embedding with the one before")
    # The hashed embedding is called "bigram" throughout, even where its table is the n-gram one, with trigrams too.
    bigram: bool = setting(True, "add a vector chosen by hashes of the last tokens")
    bigram_rows: int = setting(754_560, "rows of the table of those vectors, if it is a bigram table", least=2)
    ngram_rows: int = setting(84_602_880, "the same if it is an n-gram table, which is split over the ranks", least=2)
    bigram_dim: int = setting(0, "channels of either table; 0: the model's width", least=0)
    sign_rows: int = setting(8192, "rows of random signs, which tell colliding hashes apart", least=1)
    wide_output: bool = setting(True, "the output mixer reads more sources, and weighs groups of channels")
    mix_groups: int | None = setting(None, "those groups; unset: the width's largest divisor to 12", least=1)

    # The loop: a span of layers that runs several times, with the same weights. By default layer 5 runs once without
    # gradients, and then again, reading that result through a gate. While the gate is closed, that changes nothing.
    loop_layers: str | None = setting(None, "the span, as FIRST-LAST; unset: 4-5 by depth, or 5 with no recipe named")
    loop_passes: int = setting(2, "times the span runs", least=1)
    loop_min_passes: int | None = setting(None, "draw each step's passes from this number up", least=1)
    loop_backprop: int | None = setting(1, "backpropagate through only this many last passes", least=1)
    loop_gate: Literal["add", "blend", "token", "gru", "none"] = setting("add", "how attention reads the last pass")
    loop_gate_init: float = setting(0.0, "the gate's first value, before its tanh; 0 is closed", least=-10)
    loop_gate_rank: int = setting(8, "rank of the gru gate's matrix", least=1)
    loop_norm: Literal["layer", "rms"] = setting("layer", "how the last pass is normalised")
    loop_carry: Literal["continue", "restart"] = setting("restart", "where each later pass starts from")
    loop_start: float = setting(0.0, "fraction of the steps before the extra passes begin", least=0)

    # Schedule. It has stages, and the last, after the cooldown, is called the extension. At a CPU's sizes a run takes
    # only SHARE_OF_STEPS of these steps.
    steps: int = setting(1053, "training steps in all; the schedule scales with it", least=4)
    extension_steps: int | None = setting(None, "steps in the last stage; unset: the recipe's, scaled", least=0)
    warmup_frac: float = setting(0.0, "fraction of the steps over which the rate rises from zero", least=0)
    cooldown_frac: float = setting(0.8, "the rate falls over this last part, before the extension", least=0)
    cooldown_shape: Literal["linear", "cosine", "sqrt"] = setting("linear", "how it falls")
    final_lr_frac: float = setting(0.3, "the fraction of the base rate that it falls to", least=0)
    momentum_warmup: int | None = setting(None, "steps of rising Muon momentum; unset: the recipe's, scaled", least=1)
    momentum_cooldown: int | None = setting(None, "steps of falling Muon momentum; unset: likewise", least=1)
    slow_average_from: int | None = setting(None, "the step where ANVIL's slow average joins in", least=0)
    slow_tables_from: int | None = setting(None, "the step where the tables' updates thin out", least=0)
    step_tokens: int = setting(131_072, "tokens per step in the first stage, a multiple of 128", least=128)
    micro_batches: int = setting(8, "parts a step is cut into; raise it for less memory or more ranks", least=1)
    fit_memory: bool = setting(
        True, "shrink the passes and the table to fit; off if a recipe is named", free=True, was=False
    )
    window_unit: int = setting(128, "tokens per unit of attention window and document length", least=1)

    # Optimizers
    muon_lr: float = setting(0.023, "base learning rate of the layers' matrices", least=0)
    adam_lr: float = setting(0.008, "base learning rate of everything else", least=0)
    lr_scale: float = setting(1.0, "multiplies both; unset: lower for a longer run than the preset's", least=0)
    head_lr_scale: float = setting(1.0, "multiplies the LM head's rate; unset: lower for a wider model", least=0)
    grad_clip: float | None = setting(None, "the largest global norm of the mean loss's gradient", least=1e-12)
    muon_weight_decay: float = setting(2.25, "Muon's base weight decay", least=0)
    adam_weight_decay: float = setting(0.005, "Adam's base weight decay", least=0)
    momentum: float = setting(0.93, "Muon's momentum, between its warm-up and its cooldown", least=0)
    momentum_floor: float = setting(0.85, "Muon's momentum at the start and at the end", least=0)
    anvil_fast_beta: float = setting(0.85, "of ANVIL's fast average, once the slow one has joined in", least=0)
    anvil_slow_beta: float = setting(0.98, "of its slow average", least=0)
    anvil_fast_share: float = setting(0.4385, "the fast one's part in their blend", least=0)

    # Loss
    mtp: bool = setting(True, "multi-token prediction: early on, also predict the tokens after the next")
    loss_below: int | None = setting(None, "score only targets below this id: a task's answers", least=1)
    prefix_loss: bool | None = setting(None, "also predict the next token's prefix; unset: on with GPT-2's vocabulary")
    sampled_softmax: bool = setting(True, "train on a sample of the vocabulary, in the stages that say so")
    candidates: tuple[int, ...] = setting((10_240, 14_336, 24_576), "that sample's sizes, multiples of 16", least=16)
    weighted_negatives: bool = setting(False, "sample common tokens more often, and correct for what is left out")
    average_weights: bool = setting(True, "blend the final weights with their averages, as the recipe says")
    long_average_steps: int | None = setting(None, "steps that the long averages cover", least=4)
    short_average_steps: int | None = setting(None, "steps that the short averages cover", least=4)
    short_average_rate: float | None = setting(None, "their rate; unset: 4/53 at 250 steps", least=0)

    # Data and validation
    seed: int = setting(0, "seed of the initial weights and of the order of split documents", least=0)
    init_from: str | None = setting(None, "a checkpoint whose weights start a new schedule", free=True)
    data: str = setting("data/fineweb10B", "folder of *train*.bin and *val*.bin shards", free=True)
    long_documents: Literal["cut", "split"] = setting("cut", "cut drops a long one's rest; unset: cut only FineWeb's")
    whole_steps: bool = setting(True, "with cut, a step never spans two shards")
    attention_cut: float | None = setting(20, "window units at which training splits a document", least=0)
    repeat_data: bool = setting(False, "start the data again when it runs out")
    tokenizer: str | None = setting(None, "a tokenizer's file, folder or hub name; unset: the shards' own", free=True)
    val_every: int = setting(250, "steps between validations; 0: only first and last", least=0, free=True)
    val_tokens: int = setting(10_485_760, "validation targets", least=1)
    val_micro_tokens: int = setting(262_144, "validation tokens per forward pass", least=16)

    # Hardware. These change the speed and the rounding, and nothing else.
    device: Literal["auto", "cpu", "cuda"] = setting("auto", "auto: a GPU if there is one", free=True)
    precision: Literal["auto", "fp32", "bf16", "fp8"] = setting("auto", "auto: the device's fastest", free=True)
    fp8_layers: bool = setting(True, "with FP8, use it for q k v and the whole MLP, both ways", free=True)
    fp8_logits: bool = setting(True, "with FP8 in the layers, store the logits in it too", free=True)
    fp8_gather: bool = setting(True, "with FP8 in the layers, the GPUs share the MLPs' weights in FP8", free=True)
    compile: bool = setting(True, "use torch.compile", free=True)
    c_kernels: bool = setting(True, "on a CPU, compile the loss, Adam, attention and the pointer from C", free=True)
    fuse: int = setting(1, "micro-batches that share a forward pass: less overhead, more memory", least=1, free=True)
    cuda_graphs: bool = setting(True, "on a GPU, replay the passes and Muon as CUDA graphs", free=True)
    flash_attention: bool = setting(True, "on a GPU, use FlashAttention", free=True)
    triton_loss: bool = setting(True, "on a GPU, find the loss and its gradient together", free=True)
    triton_mlp: bool = setting(True, "on an H100, fuse relu squared into the MLP's products", free=True)
    triton_transpose: bool = setting(True, "with FP8, transpose operands by tiles", free=True)
    triton_qkv: bool = setting(True, "with FP8 in the layers, do QK-norm and RoPE in one kernel each way", free=True)
    triton_experts: bool = setting(True, "on a GPU, run all of a layer's experts in each launch", free=True)
    triton_pointer: bool = setting(True, "on a GPU, never store the copy pointer's scores", free=True)
    triton_rows: bool = setting(True, "on a GPU, update the n-gram table's rows in place, in one kernel", free=True)

    # Output
    out: str = setting("logs", "folder for the log and the checkpoints", free=True)
    run_id: str | None = setting(None, "name of the log and the checkpoint folder; unset: a new one", free=True)
    checkpoint_every: int = setting(0, "steps between checkpoints; 0: none", least=0, free=True)
    checkpoint_at_end: bool = setting(True, "write a checkpoint after the last step", free=True)
    keep_checkpoints: int = setting(3, "newest checkpoints to keep", least=1, free=True)
    metrics_every: int = setting(20, "steps between rows of metrics.jsonl, or 0", least=0, free=True)
    tensorboard: bool = setting(False, "send those figures to TensorBoard too", free=True)
    wandb: bool = setting(False, "and to Weights & Biases", free=True)

    @property
    def dim(self) -> int:
        """The model's width, d: nanoGPT's n_embd."""
        return self.heads * self.head_dim

    @property
    def hidden_dim(self) -> int:
        return self.mlp_dim or round_up(round(self.mlp_ratio * self.dim), 16)

    @property
    def expert_hidden_dim(self) -> int:
        return self.expert_dim or round_up(math.ceil(4 * self.dim / 3), 16)

    @property
    def padded_vocab(self) -> int:
        """V. The padding takes part in the softmax, and its first id is the copy pointer's gate."""
        return round_up(self.vocab_size + self.recipe.pointer, 128)

    @property
    def start_token(self) -> int:
        if self.document_start is not None:
            return self.document_start
        return min(self.vocab_size, GPT2_VOCAB) - 1

    @property
    def gpt2_vocab(self) -> bool:
        return GPT2_VOCAB <= self.vocab_size <= round_up(GPT2_VOCAB, 128) and not self.own_tokenizer

    @property
    def ngram(self) -> bool:
        """Does the model have an n-gram table?"""
        return self.bigram and self.recipe.table == "ngram"

    @property
    def table_rows(self) -> int:
        return self.ngram_rows if self.ngram else self.bigram_rows

    @property
    def table_dim(self) -> int:
        return self.bigram_dim or self.dim


def round_up(value: int, multiple: int) -> int:
    return (value + multiple - 1) // multiple * multiple


# ----------------------------------------------------------------------------------------------------------------------
# 2. Recipes
#
# A recipe is a few tables, and is named after the record or the pull request of the NanoGPT speedrun that it follows.
# First comes what a row of each table means, then the default recipe, and then the older ones as changes to it. Logs
# and checkpoints store the one that ran. The techniques that the tables name are defined in sections 3 to 6.


@dataclass(frozen=True)
class Layer:
    """A row of a layer table. Layer() is an ordinary transformer block, with a sliding window."""

    attention: bool = True
    window: Literal["short", "long"] = "short"  # each stage says how many tokens these are
    paired: bool = False  # paired heads: two heads see each other's keys
    key_shift: bool = False  # partial key offset: half of each key comes from the token before
    narrow_qk: bool = False  # the heads of q and k have D/2 channels, and a RoPE of their own
    narrow_v: bool = False  # so have those of v
    value_embed: bool = False  # value embeddings: a learned vector for each token id is added to V
    xsa: bool = False  # exclusive self-attention: the output loses its part along the token's own V
    head_gate: bool = True  # gated attention: each head's output is scaled by a gate
    reads: str | None = None  # attention reads this saved output, in place of the residual stream
    x0: bool = True  # before the MLP, the first layer's input is added again. It needs attention, or `mixed`
    bigram: bool = True  # and so is the bigram embedding
    mlp: bool = True
    experts: bool = False  # a mixture of experts takes that MLP's place
    second_mlp: bool = False  # two MLPs read the same input, and their outputs are summed
    skip_from: str | None = None  # U-Net skip: first of all, this saved output is added through a gate
    save_as: tuple[str, ...] = ()  # names for this layer's output. The model itself reads "early", "middle" and "late"
    # A layer's gates and residual coefficients are its own parameters, unless a small MLP gives each token its own:
    mixed: bool = False  # a LayerMixer gives the gates, and the amounts of x0 and bigram, even without attention
    mudd: bool = False  # Mudd gives the residual coefficients, and rewires the input. At most one layer has it


@dataclass(frozen=True)
class Stage:
    """A stretch of the run. Lengths count --window-unit tokens. Each loss weight is (at its start, at its end).

    The last stage is the extension. It follows the cooldown, lasts --extension-steps, and scales the final rate.
    """

    batch: float  # tokens per step, as a multiple of --step-tokens
    longest_document: float  # longer ones are cut
    short_window: float
    long_window: float
    lr: float  # multiplies the base learning rates
    # Multi-token prediction (MTP): the weights of the losses on token t + 1, t + 2, ...
    future_weights: tuple[tuple[float, float], ...] = ((1, 1),)
    # The prefix loss: its target is the longest shorter token that begins token t + 1, " the" for " theory".
    prefix_weight: tuple[float, float] = (0, 0)
    prefix_stairs: int = 0  # if set, that weight takes this many values, in place of a straight line
    duration: float = 1  # a share of the steps before the extension, not a number of them
    # The sampled softmax: indices into --candidates, each for an equal part of the stage. Empty: the full softmax.
    candidates: tuple[int, ...] = ()
    sampled_head_grad: bool = False  # most of the LM head's gradient is estimated from a quarter of the positions


@dataclass(frozen=True)
class Hash:
    """A hash of the last tokens: token t times the first factor, xor token t - 1 times the second, and so on."""

    row_factors: tuple[int, ...]  # this hash picks a row of the table
    sign_factors: tuple[int, ...]  # and this one a row of random signs
    region: tuple[float, float] = (0, 1)  # the part of the table that it uses
    wraps: bool = False  # the row's hash overflows as a 32-bit integer would


@dataclass(frozen=True)
class Group:
    """Parameters that are trained alike. Each parameter must match exactly one group."""

    members: str  # how their names end, with spaces between; * stands for anything
    optimizer: str  # a key of UPDATE_RULES
    betas: tuple[float, float]  # Muon and ANVIL take their first from --momentum, and row_adam has none
    lr_mul: float = 1  # multiplies the rule's base rate: --muon-lr for Muon and ANVIL, --adam-lr for the Adams
    wd_mul: float = 0  # multiplies --muon-weight-decay or --adam-weight-decay
    float32: bool = False  # stored in float32 even when the rest is in bfloat16
    slows: bool = False  # from --slow-tables-from on: half as many updates, with squared betas and twice the decay
    sparse: bool = False  # the model reads only the input's tokens' rows, so the package sends only those between GPUs
    blend: str | None = None  # how their final weights are averaged: a key of the recipe's blends


@dataclass(frozen=True)
class Average:
    """An exponential moving average (EMA) of some weights, over the last steps of the run."""

    span: Literal["long", "short"]  # --long-average-steps or --short-average-steps
    every: int | None  # steps between its looks at the weights. None: after each update of the groups that slow

    def length(self, config: Config) -> int:
        """In steps."""
        return max(4, step_count(config, f"{self.span}_average_steps"))

    def first_step(self, config: Config) -> int:
        return max(0, config.steps - self.length(config))

    def rate(self, config: Config) -> float:
        if self.span == "long":  # the usual rate of an average over so many looks
            looks = self.length(config) // (self.every or 4)
            return 2 / (looks + 1)
        rate_at_250_steps = 4 / 53
        return config.short_average_rate or min(1, rate_at_250_steps * 250 / self.length(config))

    def looks(self, config: Config, step: int) -> bool:
        """Does it take in the weights after this step? The phases are record 92's."""
        if self.every is None:
            return (step + 1) % (2 * _slowdown(config, step)) == 0
        steps_left = config.steps - 1 - step
        if self.span == "long":  # counted from step 1, and at the last two steps too
            return (step - 1) % self.every == 0 or steps_left <= 1
        return steps_left % self.every == 0


@dataclass(frozen=True)
class Blend:
    """After the last step, some groups' weights become a blend of themselves and their averages."""

    shares: dict[str, float]  # by key of the recipe's averages. The last weights make up the rest
    # Averaging shrinks a matrix, and the rest of the model was fitted to its size. So the Frobenius norm is restored:
    # that of each parameter, or that of all of them together.
    norm: Literal["each", "joint"] | None


@dataclass(frozen=True)
class Fp8Head:
    """How the LM head is trained in FP8, whose largest value is 448."""

    limit: float  # the weight that is stored as 448
    grad_scale: float  # the logits' gradient is stored over this
    clip: bool = True  # larger weights count as the limit, as in the records. If not, the limit grows with them


@dataclass(frozen=True)
class Recipe:
    """How to train, at any size. `--preset NAME` selects one."""

    name: str
    layers: tuple[Layer, ...]
    stages: tuple[Stage, ...]
    hashes: tuple[Hash, ...]
    # What the hashes index. A bigram table is an ordinary parameter. An n-gram table may be too large for one GPU: it
    # is split over the ranks, which fetch the rows that they need.
    table: Literal["bigram", "ngram"]
    groups: dict[str, Group]
    step_counts: dict[str, int]  # settings that count steps. Any that is unset is this number, scaled to --steps
    untie_stage: int  # the embedding parts from the LM head at the start of this stage
    fp8_head: Fp8Head
    final_long_window: float = 20  # the last validation alone sees this far
    averages: dict[str, Average] = field(default_factory=dict)
    blends: dict[str, Blend] = field(default_factory=dict)
    anvil_rounds: int = 6  # a key of ANVIL_STEPS
    experts: int = 8  # E, in each layer that has them. With 0, those layers have an ordinary MLP
    balance_weight: float = 0.01  # of the loss that keeps the experts evenly used
    pointer: bool = False  # the copy pointer: predict a token by pointing at an earlier one
    pointer_block: float = 16  # it sees its own block of this many --window-unit tokens, and the one before
    val_pointer_block: float = 64  # the same outside training
    # These two need GPT-2's tokenizer, and do nothing with another.
    token_classes: bool = False  # to the hashes, "The", " the" and " THE" are one token
    pair_mask: bool = False  # the last validation rules out pairs that the tokenizer never writes, as " t" then "he"

    # These two override Config when the recipe is chosen. "set" holds changes to the cells above, as --set takes them.
    settings: dict[str, Any] = field(default_factory=dict, compare=False)
    by_size: dict[str, dict[str, Any]] = field(default_factory=dict, compare=False)  # by key of SIZES
    edits: tuple[str, ...] = field(default=(), compare=False)  # the changes that have been made so far


# Pull request 393 is the default. Its other settings are those that Config shows.

# A MixedLayer has attention and an MLP unless its row says not, and x0, bigram and head_gate only if it says so.
MixedLayer = functools.partial(Layer, mixed=True, x0=False, bigram=False, head_gate=False)

LAYERS_393 = (
    MixedLayer(narrow_qk=True, paired=True, x0=True),
    MixedLayer(narrow_qk=True, narrow_v=True, value_embed=True, xsa=True, x0=True, bigram=True, experts=True),
    MixedLayer(narrow_qk=True, paired=True, value_embed=True, x0=True),
    MixedLayer(window="long", key_shift=True, xsa=True, experts=True, save_as=("early",)),
    MixedLayer(attention=False, x0=True, bigram=True),
    MixedLayer(narrow_qk=True, paired=True, x0=True, bigram=True, experts=True),
    MixedLayer(attention=False, skip_from="early", experts=True),
    MixedLayer(attention=False, mlp=False, x0=True, save_as=("middle",)),
    MixedLayer(narrow_qk=True, narrow_v=True, value_embed=True, reads="middle", experts=True, second_mlp=True),
    MixedLayer(attention=False, mlp=False, bigram=True, save_as=("late",)),
    MixedLayer(window="long", key_shift=True, value_embed=True, reads="middle", x0=True, bigram=True, mudd=True),
)

STAGES_393 = (
    Stage(
        duration=280, batch=1, lr=1, longest_document=7, short_window=1, long_window=3,
        future_weights=((1, 1), (0.5, 0.5), (0.25, 0)), prefix_weight=(0.25, 0.25),
        candidates=(0,),
    ),
    Stage(
        duration=315, batch=2, lr=1.52, longest_document=16, short_window=3, long_window=7,
        future_weights=((1, 1), (0.5, 0)), prefix_weight=(0.2, 0.05), prefix_stairs=4,
        candidates=(0,), sampled_head_grad=True,
    ),
    Stage(
        duration=379, batch=3, lr=1.73, longest_document=24, short_window=5, long_window=11,
        candidates=(1, 1, 2), sampled_head_grad=True,
    ),
    Stage(duration=59, batch=2.5, lr=1.73 * (2.5 / 3) ** 0.5, longest_document=24, short_window=5, long_window=11),
    Stage(batch=1, lr=1, longest_document=24, short_window=6, long_window=13),  # the extension
)  # fmt: skip

HASHES_393 = (  # bigrams in one half of the table, and trigrams in the other
    Hash(row_factors=(36313, 27191), sign_factors=(48271, 30011), region=(0, 0.5)),
    Hash(row_factors=(17351, 60961, 45259), sign_factors=(58699, 39779, 26801), region=(0.5, 1), wraps=True),
)

GROUPS_393 = {
    # The layers' matrices
    "qk": Group("attention.q attention.k", "anvil_qk", betas=(0, 0.9), wd_mul=1, blend="qk"),
    "vo": Group("attention.v attention.o", "anvil_vo", betas=(0, 0.9), wd_mul=1, blend="vo"),
    "up": Group("mlp.up", "anvil_mlp", betas=(0, 0.9), wd_mul=1, blend="mlp"),
    "down": Group("mlp.down", "anvil_mlp", betas=(0, 0.9), lr_mul=2, wd_mul=1, blend="mlp"),
    "expert_up": Group("experts.up", "anvil_experts", betas=(0, 0.9), wd_mul=1, blend="experts"),
    "expert_down": Group("experts.down", "anvil_experts", betas=(0, 0.9), lr_mul=2, wd_mul=1, blend="experts"),
    # Tables. The last is for a model that has one: with --set table=bigram, or from --init-from
    "head": Group("head embed", "adam", betas=(0.5, 0.95), wd_mul=150, blend="head"),
    "value_embed": Group(
        "attention.value_embed",
        "adam",
        betas=(0.75, 0.95),
        lr_mul=70,
        wd_mul=5,
        slows=True,
        sparse=True,
        blend="values",
    ),
    "ngram": Group("ngram.table", "row_adam", betas=(0, 0.95), lr_mul=70, wd_mul=5, slows=True),
    "bigram": Group("bigram.table", "adam", betas=(0.75, 0.95), lr_mul=75, wd_mul=5),
}

# The small parameters, which all recipes train alike. A mixer is a small MLP that gives each token coefficients:
# out_mix, last_mix and the layer_mixers. mix.* are a Block's own scalars.
GROUPS = {
    # Gates and mixers
    "smear_gate": Group("smear.gate", "adam", betas=(0.9, 0.99), lr_mul=0.01),
    "skip_gate": Group("skip.gate", "adam", betas=(0.9, 0.99), lr_mul=0.05),
    "gates": Group("attention.head_gate attention.value_gate", "adam", betas=(0.9, 0.99), wd_mul=1),
    "mixer": Group("*_mix.w1 *_mix.w2 *_mix.w2_group", "adam", betas=(0.9, 0.99), lr_mul=0.25, wd_mul=1),
    "mixer_bias": Group("*_mix.b", "adam", betas=(0.9, 0.99), lr_mul=0.25),
    "layer_mixer": Group("layer_mixers.*.w1 layer_mixers.*.w2", "adam", betas=(0.9, 0.99), lr_mul=0.1, wd_mul=1),
    "layer_mixer_bias": Group("layer_mixers.*.b", "adam", betas=(0.9, 0.99), lr_mul=0.1),
    "mix_gain": Group("mix_gain", "adam", betas=(0.9, 0.99), lr_mul=0.1, float32=True),
    "router": Group("experts.router", "adam", betas=(0.9, 0.99), float32=True),
    # Scalars
    "scales": Group("smear.scale skip.scale qkv_scale o_scale", "adam", betas=(0.9, 0.99), lr_mul=5, float32=True),
    "keep": Group("mix.attn_keep mix.mlp_keep", "adam", betas=(0.9, 0.95), lr_mul=5, float32=True),
    "add": Group("mix.*_add bigram.scale ngram.scale attention.xsa", "adam", betas=(0.9, 0.95), float32=True),
    # The copy pointer
    "pointer": Group("pointer.q pointer.k", "adam", betas=(0.9, 0.99), wd_mul=1),
    "pointer_sink": Group("pointer.sink pointer.gain", "adam", betas=(0.9, 0.99), float32=True),
    # The loop
    "loop_gate": Group("loop.gate loop.token_gate loop.gru_*", "adam", betas=(0.9, 0.95), float32=True),
    "loop_norm": Group("loop.norm_weight loop.norm_bias", "adam", betas=(0.9, 0.95), float32=True),
}

PR_393: Recipe = Recipe(
    name="pr393",
    layers=LAYERS_393,
    stages=STAGES_393,
    hashes=HASHES_393,
    table="ngram",
    groups=dict(**GROUPS_393, **GROUPS),
    step_counts=dict(
        steps=1053,  # leave this, and edit Config.steps: the counts below are scaled by that, over this
        extension_steps=20,
        momentum_warmup=240,
        momentum_cooldown=50,
        slow_average_from=514,
        slow_tables_from=336,
        long_average_steps=298,
        short_average_steps=250,
    ),
    untie_stage=-1,
    fp8_head=Fp8Head(limit=2, grad_scale=0.75 / (8 * 448)),
    averages={
        "long": Average("long", every=1),
        "long_fourths": Average("long", every=4),
        "short_fourths": Average("short", every=4),
        "short_updates": Average("short", every=None),
    },
    blends={
        "head": Blend({"long": 0.65}, norm="each"),
        "qk": Blend({"long_fourths": 0.55}, norm="joint"),
        "vo": Blend({"long_fourths": 0.3493, "short_fourths": 0.6507}, norm="joint"),
        "mlp": Blend({"long_fourths": 0.3493, "short_fourths": 0.6507}, norm="joint"),
        "experts": Blend({"long_fourths": 0.3493, "short_fourths": 0.6507}, norm="joint"),
        "values": Blend({"short_updates": 1}, norm=None),
    },
    anvil_rounds=4,
    pointer=True,
    token_classes=True,
    pair_mask=True,
    by_size={
        "small": dict(set=("fp8_head.clip=false",)),  # a narrower LM head needs larger weights
        # So short a run is still falling fast at its end, and so has little cooldown, momentum or averaging.
        "tiny": dict(
            ngram_rows=110_000,  # a row for every four tokens of the run
            candidates=(2560, 3584, 6144),
            final_lr_frac=0.8,
            momentum=0.5,
            momentum_floor=0.5,
            long_average_steps=8,
            short_average_steps=8,
            set=(
                "fp8_head.clip=false",
                "groups.head.lr_mul=5",
                "groups.head.betas.0=0.2",
                "groups.ngram.lr_mul=150",
                "groups.value_embed.lr_mul=150",
                "groups.value_embed.betas.0=0.3",
            ),
        ),
    },
)

# The older recipes follow, each as its changes to the one before. Skip to the presets if you run the default.


def earlier_stages(*durations: int) -> tuple[Stage, ...]:
    """The default's, with other durations, and with the LM head's whole gradient."""
    *stages, extension = STAGES_393
    pairs = zip(stages, durations, strict=False)  # a stage that a fork has added is the default's alone
    return *(replace(stage, duration=steps, sampled_head_grad=False) for stage, steps in pairs), extension


# Pull request 391 has no experts. It has an MLP in layer 9, two head gates, and six rounds of ANVIL.

LAYERS_92 = (
    MixedLayer(narrow_qk=True, paired=True, x0=True),
    MixedLayer(narrow_qk=True, narrow_v=True, value_embed=True, xsa=True, x0=True, bigram=True),
    MixedLayer(narrow_qk=True, paired=True, value_embed=True, x0=True),
    MixedLayer(window="long", key_shift=True, xsa=True, head_gate=True, save_as=("early",)),
    MixedLayer(attention=False, x0=True, bigram=True),
    MixedLayer(narrow_qk=True, paired=True, x0=True, bigram=True),
    MixedLayer(attention=False, skip_from="early"),
    MixedLayer(attention=False, mlp=False, x0=True, save_as=("middle",)),
    MixedLayer(narrow_qk=True, narrow_v=True, value_embed=True, reads="middle", second_mlp=True),
    MixedLayer(attention=False, bigram=True, save_as=("late",)),
    Layer(mixed=True, window="long", key_shift=True, value_embed=True, reads="middle", mudd=True),
)

PR_391 = replace(
    PR_393,
    name="pr391",
    layers=LAYERS_92,
    stages=earlier_stages(273, 306, 371, 57),
    step_counts=PR_393.step_counts | dict(steps=1027),
    anvil_rounds=6,
    settings=dict(steps=1027),
)

# Record 92 cannot copy, and so needs more steps.

RECORD_92 = replace(
    PR_391,
    name="record92",
    stages=earlier_stages(320, 361, 426, 67),
    step_counts=PR_393.step_counts | dict(steps=1194),
    pointer=False,
    token_classes=False,
    pair_mask=False,
    settings=dict(steps=1194),
)

# Record 88 takes twice the time, and shares little but GROUPS: it has more and wider layers, Muon in place of ANVIL,
# a small bigram table, the full softmax throughout, and no averaged weights.

LAYERS_88 = (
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
    Layer(window="long", key_shift=True, value_embed=True, xsa=True, reads="middle", mudd=True),
)

STAGES_88 = (
    Stage(
        batch=1, longest_document=7, short_window=1, long_window=3, lr=1.0,
        future_weights=((1, 1), (0.5, 0.5), (0.25, 0)), prefix_weight=(0.25, 0.25),
    ),
    Stage(
        batch=2, longest_document=16, short_window=3, long_window=7, lr=1.52,
        future_weights=((1, 1), (0.5, 0)), prefix_weight=(0.25, 0),
    ),
    Stage(batch=3, longest_document=16, short_window=5, long_window=11, lr=1.73),
    Stage(batch=3, longest_document=16, short_window=6, long_window=13, lr=1.0),
)  # fmt: skip

GROUPS_88 = {
    # The layers' matrices
    "attention": Group("attention.q attention.k attention.v attention.o", "muon", betas=(0, 0.9), wd_mul=1),
    "up": Group("mlp.up", "muon", betas=(0, 0.9), wd_mul=1),
    "down": Group("mlp.down", "muon", betas=(0, 0.9), lr_mul=2, wd_mul=1),
    "expert_up": Group("experts.up", "muon", betas=(0, 0.9), wd_mul=1),  # for a model that has experts
    "expert_down": Group("experts.down", "muon", betas=(0, 0.9), lr_mul=2, wd_mul=1),
    # Tables. The last is for a model that has one: with --set table=ngram, or from --init-from
    "head": Group("head embed", "adam", betas=(0.5, 0.95), wd_mul=150),
    "value_embed": Group("attention.value_embed", "adam", betas=(0.75, 0.95), lr_mul=75, wd_mul=5),
    "bigram": Group("bigram.table", "adam", betas=(0.75, 0.95), lr_mul=75, wd_mul=5),
    "ngram": Group("ngram.table", "row_adam", betas=(0, 0.95), lr_mul=75, wd_mul=5),
}

RECORD_88 = Recipe(
    name="record88",
    layers=LAYERS_88,
    stages=STAGES_88,
    hashes=(Hash(row_factors=(36313, 27191), sign_factors=(1, 1)),),
    table="bigram",
    groups=dict(**GROUPS_88, **GROUPS),
    step_counts=dict(steps=1375, extension_steps=10, momentum_warmup=300, momentum_cooldown=50),
    untie_stage=-2,
    fp8_head=Fp8Head(limit=1.6, grad_scale=0.75 / 448),
    settings=dict(
        mlp_ratio=4.0,
        attention_scale=0.1,
        bigram_dim=192,
        wide_output=False,
        steps=1375,
        cooldown_frac=0.6,
        final_lr_frac=0.15,
        momentum=0.95,
        muon_weight_decay=1.2,
        sampled_softmax=False,
        average_weights=False,
        whole_steps=False,
        attention_cut=None,
        fp8_layers=False,
    ),
    by_size={  # a narrower LM head needs larger weights, and the narrowest a higher rate too
        "full": dict(ngram_rows=21_000_000),  # for --set table=ngram
        "small": dict(bigram_dim=96, set=("fp8_head.clip=false",)),
        "tiny": dict(bigram_dim=16, set=("fp8_head.clip=false", "groups.head.lr_mul=8")),
    },
)

# The best model that a minute on a CPU can buy, for the size `laptop`: one wide layer, which is looped, with the smear
# gate, a bigram hash and the copy pointer. Its other settings are in SIZES.

LAYERS_LAPTOP = (
    Layer(key_shift=True, head_gate=False, x0=False, bigram=False, save_as=("early", "middle", "late")),
    Layer(attention=False, mlp=False),  # the loop leaves out the last row. --depth N repeats the first N - 1 times
)

_LAPTOP_STAGE = Stage(batch=1, lr=1, longest_document=16, short_window=3, long_window=3, candidates=(0,))

LAPTOP = replace(
    PR_393,
    name="laptop",
    layers=LAYERS_LAPTOP,
    stages=(_LAPTOP_STAGE, _LAPTOP_STAGE),
    hashes=(Hash(row_factors=(36313, 27191), sign_factors=(48271, 30011)),),
    groups=PR_393.groups
    | {
        "head": replace(PR_393.groups["head"], lr_mul=1.4, betas=(0, 0.99)),
        "ngram": replace(PR_393.groups["ngram"], lr_mul=150, slows=False),
    },
    step_counts=dict(steps=1053, extension_steps=4, long_average_steps=210, short_average_steps=210),
    final_long_window=3,
    fp8_head=replace(PR_393.fp8_head, clip=False),
    pair_mask=False,
    by_size={},
)

# Presets. Settings resolve in one order: Config, the size, the recipe, its values for that size, any add-on, the flags.

RECIPES = {recipe.name: recipe for recipe in (PR_393, PR_391, RECORD_92, RECORD_88)}

# Naming a recipe switches the loop off, so that it runs as published. If --loop-passes switches it on again, it is a
# loop that adds depth, with all its passes trained.
PLAIN_LOOP: dict[str, Any] = dict(loop_carry="continue", loop_backprop=None)

# Each size says how it differs from Config.
SIZES: dict[str, dict[str, Any]] = {
    "full": {},
    "small": dict(  # for a 16 GB GPU
        heads=4, head_dim=96, bigram_rows=377_280, ngram_rows=4_000_000,
        step_tokens=32_768, window_unit=64, long_documents="split", candidates=(5120, 7168, 12_288),
        val_tokens=1_048_576, val_micro_tokens=16_384,
    ),
    "tiny": dict(  # the whole recipe, on a CPU
        heads=2, head_dim=16, bigram_rows=65_536, ngram_rows=1_000_000,
        step_tokens=1024, window_unit=16, long_documents="split", fuse=8, candidates=(1024, 2048, 4096),
        val_every=50, val_tokens=32_768, val_micro_tokens=2048,
    ),
    "laptop": dict(  # a CPU's default. It has a recipe of its own, LAPTOP
        heads=2, head_dim=64, mlp_ratio=2.0, ngram_rows=500_000, wide_output=False, attention_scale=0.17, softcap=40.0,
        step_tokens=2048, window_unit=16, long_documents="split", fuse=8, compile=False,
        muon_lr=0.016, momentum=0.8, momentum_floor=0.8,
        candidates=(768,), weighted_negatives=True, prefix_loss=False,
        val_every=200, val_tokens=16_384, val_micro_tokens=2048,
    ),
}  # fmt: skip
SHARE_OF_STEPS = {"tiny": 0.1457, "laptop": 0.38}  # these sizes take only so much of the recipe's steps

ADD_ONS: dict[str, dict[str, Any]] = {
    "recurrent": dict(
        loop_gate="add", loop_carry="restart", set=("groups.loop_gate.lr_mul=5",),
        loop_passes=8, loop_min_passes=6, loop_backprop=2, loop_start=0.1,
    ),
}  # fmt: skip

# --layers NAME gives any recipe one of these tables.
LAYERS = {
    **{name: recipe.layers for name, recipe in RECIPES.items()},
    "uniform": (  # --depth N repeats the first row: what a loop over it would be, if the passes did not share weights
        Layer(paired=True, bigram=False, save_as=("early", "middle", "late")),
        Layer(window="long", key_shift=True, value_embed=True, xsa=True, reads="middle", mudd=True),
    ),
    "single": (  # one block, which --depth N repeats N - 1 times. The loop leaves out the last row, so that is empty
        Layer(window="long", key_shift=True, bigram=False, save_as=("early", "middle", "late")),
        Layer(attention=False, mlp=False),
    ),
}


def table_rows_in_use(config: Config) -> list[int]:
    """For each layer, its row of the recipe's table. With --depth, rows are repeated or left out, evenly."""
    rows = len(config.recipe.layers)
    depth = config.depth or rows
    return [i * (rows - 1) // (depth - 1) for i in range(depth)]


def layer_table(config: Config) -> list[Layer]:
    """The model's layers."""
    table = config.recipe.layers
    layers = []
    for row, next_row in itertools.pairwise([*table_rows_in_use(config), len(table)]):
        # A layer also saves what the rows left out after it would have saved.
        save_as = tuple(name for layer in table[row:next_row] for name in layer.save_as)
        mudd = table[row].mudd and next_row > row  # of a repeated row, only the last copy keeps it
        experts = table[row].experts and config.recipe.experts > 0
        layers.append(replace(table[row], save_as=save_as, mudd=mudd, experts=experts))
    return layers


def loop_span(config: Config) -> range:
    """The indices of the looped layers."""
    layers = layer_table(config)
    last = len(layers) - 1
    first, end = 4 * last // 10, 5 * last // 10
    while first and not any(layer.attention for layer in layers[first : end + 1]):  # the gate needs some attention
        first -= 1
    text = config.loop_layers or f"{first}-{end}"
    ends = re.fullmatch(r"(\d+)(?:-(\d+))?", text)
    span = range(int(ends[1]), int(ends[2] or ends[1]) + 1) if ends else range(0)
    valid = span.stop <= last and any(layers[i].attention for i in span)
    unused = config.loop_layers is None and config.loop_passes == 1 and config.loop_gate == "none"
    require(
        valid or unused,
        f"--loop-layers {text}: give FIRST-LAST within 0-{last - 1}, with an attention layer among them",
    )
    return span


# ----------------------------------------------------------------------------------------------------------------------
# 3. Schedule


class Plan(NamedTuple):
    """All that varies from step to step. It depends on the step alone, so a resumed run has nothing to replay.

    If the model needs something new that varies, such as a weight that is annealed, make it a float field here.
    """

    step: int
    stage: int

    # The batch
    micro_tokens: tuple[int, ...]  # the length of each micro-batch
    longest_document: int  # in tokens

    # The model
    window_tokens: dict[str, int]  # for "short" and "long"
    attention_scale: float
    frequencies: np.ndarray  # (D/4,), of RoPE
    narrow_attention_scale: float  # the same two for narrow heads, which follow the short window
    narrow_frequencies: np.ndarray
    loop_passes: int
    tied: bool  # weight tying: the LM head is the embedding too

    # The loss
    future_weights: tuple[float, ...]
    prefix_weight: float
    candidates: int  # tokens in the softmax: V, or fewer with --sampled-softmax
    sampled_head_grad: bool

    # The optimizers
    lr: float  # multiplies the base learning rates
    momentum: float  # Muon's and ANVIL's
    fast_beta: float  # of ANVIL's fast average
    fast_share: float  # that average's part in the momentum; the slow one makes up the rest
    slowdown: float  # 2 once the groups that slow are updated half as often; until then 1


def _lerp(start: float, end: float, progress: float) -> float:
    return float(start + (end - start) * progress)


def step_count(config: Config, name: str, multiple: int = 1) -> int:
    """A setting that counts steps. If it is unset: the recipe's number, scaled to this run, or else the whole run."""
    if getattr(config, name) is not None:
        return getattr(config, name)
    counts = config.recipe.step_counts
    if name not in counts:
        return config.steps
    return multiple * max(1, round(counts[name] * config.steps / counts["steps"] / multiple))


def stage_starts(config: Config) -> list[int]:
    """The first step of each stage. The last entry is where the cooldown ends and the extension begins."""
    extension = step_count(config, "extension_steps")
    durations = [stage.duration for stage in config.recipe.stages[:-1]]
    elapsed = itertools.accumulate(durations, initial=0.0)
    return [round((config.steps - extension) * time / sum(durations)) for time in elapsed]


def untie_step(config: Config) -> int:
    """The last update that the embedding shares with the LM head: the first odd step of a late stage."""
    if config.untied:
        return -1
    start = stage_starts(config)[config.recipe.untie_stage]
    return start | 1  # rounded up to an odd step: Adam updates only on those (see UPDATE_RULES)


def rate_scales(config: Config, preset: Config) -> dict[str, float]:
    """The rule that carries a preset's tuned rates to another width and length. It fills in these two settings.

    Muon's update has the same spectral norm at any width, and the tables' rows are read one at a time, so neither
    needs a new rate. But each logit sums the LM head's update over all channels. And a longer run wants less noise.
    """

    def rounded(factor: float) -> float:
        """To a quarter of an octave, so that a run near the preset keeps its rates exactly."""
        return 2 ** (round(4 * math.log2(factor)) / 4)

    tuned_steps = round(preset.recipe.step_counts["steps"] * SHARE_OF_STEPS.get(preset.size, 1))
    return dict(
        lr_scale=rounded(max(1, config.steps / tuned_steps) ** -0.25),
        head_lr_scale=rounded((config.dim / preset.dim) ** -0.5),
    )


def scaled_lr_mul(config: Config, group: Group) -> float:
    return group.lr_mul * (config.head_lr_scale if "head" in group.members.split() else 1)


# How far the rate has fallen, from 0 to 1, at a fraction of the cooldown.
COOLDOWNS: dict[str, Callable[[float], float]] = {
    "linear": lambda progress: progress,
    "cosine": lambda progress: (1 - math.cos(math.pi * progress)) / 2,
    "sqrt": math.sqrt,
}


def _scheduled_lr(config: Config, stage: Stage, step: int) -> float:
    """The cooldown blends the current stage's own factor toward the final one, so a new stage can raise the rate."""
    end = stage_starts(config)[-1]
    start = int(end * (1 - config.cooldown_frac))
    if step >= end:  # the extension
        return stage.lr * config.final_lr_frac
    cooldown_progress = (step - start) / (end - start) if step > start else 0
    return _lerp(stage.lr, config.final_lr_frac, COOLDOWNS[config.cooldown_shape](cooldown_progress))


def _warmup(config: Config, step: int) -> float:
    """A linear rise to 1. The records have none."""
    return min(1, (step + 1) / max(1, config.warmup_frac * config.steps))


def muon_momentum(config: Config, step: int) -> float:
    """A linear rise, a plateau and a linear fall. Where the two ramps overlap, the lower one holds."""
    warmup = step_count(config, "momentum_warmup")
    cooldown = step_count(config, "momentum_cooldown")
    height = min(step / warmup, 1, (config.steps - step) / cooldown)
    floor = min(config.momentum_floor, config.momentum)
    return _lerp(floor, config.momentum, height)


def yarn_schedule(head_dim: int, windows: Sequence[int], base: float, scale: float) -> tuple[np.ndarray, float]:
    """RoPE's frequencies and the attention scale, after one YaRN step for each change of the window.

    When the window grows, slow channels are slowed to cover it, and attention is sharpened to make up for more keys.
    """
    frequencies = base ** -np.linspace(0, 1, head_dim // 4)
    for old, new in itertools.pairwise(windows):
        rotations = old * frequencies / (2 * math.pi)  # within the old window
        kept = np.clip((rotations - 1) / 31, 0, 1)  # 32 rotations or more: unchanged. 1 or fewer: slowed in full
        frequencies = frequencies * (old / new + kept * (1 - old / new))
        scale *= 1 + 0.2 * math.log(new / old)
    return frequencies, scale


def window_history(config: Config, stage_index: int) -> tuple[Sequence[int], Sequence[int]]:
    """The short windows and the long windows that training has gone through, in tokens."""
    if config.windows:
        return config.earlier_windows[0::2], config.earlier_windows[1::2]
    stages = config.recipe.stages[: stage_index + 1]
    shorts = [round(stage.short_window * config.window_unit) for stage in stages]
    longs = [round(stage.long_window * config.window_unit) for stage in stages]
    return shorts, longs


def softmax_sizes(config: Config) -> list[int]:
    """The sizes that the training softmax goes through. The last is the whole vocabulary."""
    sampled = config.candidates if config.sampled_softmax else ()
    return [min(size, config.padded_vocab) for size in (*sampled, config.padded_vocab)]


def micro_batch_lengths(config: Config, stage: Stage) -> tuple[int, ...]:
    """A step's tokens, cut into nearly equal parts for gradient accumulation."""
    tokens = round(stage.batch * config.step_tokens)
    grain = math.gcd(16, tokens // 8, tokens)  # FP8 needs multiples of 16 tokens
    grains = tokens // grain
    cuts = [grain * (grains * i // config.micro_batches) for i in range(config.micro_batches + 1)]
    return tuple(end - start for start, end in itertools.pairwise(cuts))


def _slowdown(config: Config, step: int) -> int:
    return 2 if step >= step_count(config, "slow_tables_from", multiple=4) else 1


def average_rate(config: Config, average: Average, step: int) -> float:
    """The rate in: average += rate * (the weights after this step - average). The first look copies them."""
    steps_that_look = (later for later in itertools.count(average.first_step(config)) if average.looks(config, later))
    first_look = next(steps_that_look)
    if not (first_look <= step < config.steps and average.looks(config, step)):
        return 0.0
    return 1.0 if step == first_look else average.rate(config)


def _loop_passes(config: Config, step: int) -> int:
    """A model that never knows how many passes it will get learns to settle, and so can later be given more."""
    if step < int(config.loop_start * config.steps):
        return 1
    if config.loop_min_passes is None or step == config.steps:
        return config.loop_passes
    fewest = min(config.loop_min_passes, config.loop_passes)
    random = np.random.default_rng([config.seed, step])  # the same on every rank, and after a resume
    return int(random.integers(fewest, config.loop_passes + 1))


def plan_step(config: Config, step: int) -> Plan:
    """The plan for an update. Step `config.steps` is the final validation."""
    edges = [*stage_starts(config), config.steps]
    index = sum(start <= step for start in edges[:-1]) - 1
    stage = config.recipe.stages[index]
    elapsed = step - edges[index]
    length = max(1, edges[index + 1] - edges[index])
    progress = elapsed / length  # through the stage

    def stair(stairs: int) -> int:
        """Which of so many equal parts of the stage this step is in."""
        return min(stairs * elapsed // length, stairs - 1)

    # Attention
    unit = config.window_unit
    long_window = config.recipe.final_long_window if step == config.steps else stage.long_window
    short, long = config.windows or (round(stage.short_window * unit), round(long_window * unit))
    shorts, longs = window_history(config, index)
    frequencies, scale = yarn_schedule(config.head_dim, longs, config.rope_base, config.attention_scale)
    narrow = yarn_schedule(config.head_dim, shorts, config.rope_base, config.narrow_attention_scale)

    # The loss
    future_weights = stage.future_weights if config.mtp else stage.future_weights[:1]
    prefix_progress = progress
    if stage.prefix_stairs > 1:
        prefix_progress = stair(stage.prefix_stairs) / (stage.prefix_stairs - 1)
    softmax = -1  # the last of the sizes, which is the whole vocabulary
    if config.sampled_softmax and stage.candidates:
        softmax = stage.candidates[stair(len(stage.candidates))]

    # The optimizers
    momentum = muon_momentum(config, step)
    two_averages = step >= step_count(config, "slow_average_from")

    return Plan(
        step=step,
        stage=index,
        micro_tokens=micro_batch_lengths(config, stage),
        longest_document=round(stage.longest_document * unit),
        window_tokens={"short": short, "long": long},
        attention_scale=scale,
        frequencies=frequencies,
        narrow_attention_scale=narrow[1],
        narrow_frequencies=narrow[0],
        loop_passes=_loop_passes(config, step),
        tied=step <= untie_step(config),
        future_weights=tuple(_lerp(start, end, progress) for start, end in future_weights),
        prefix_weight=_lerp(*stage.prefix_weight, prefix_progress),
        candidates=softmax_sizes(config)[softmax],
        sampled_head_grad=stage.sampled_head_grad,
        lr=config.lr_scale * _warmup(config, step) * _scheduled_lr(config, stage, step),
        momentum=momentum,
        fast_beta=float(config.anvil_fast_beta) if two_averages else momentum,
        fast_share=float(config.anvil_fast_share) if two_averages else 1.0,
        slowdown=float(_slowdown(config, step)),
    )


def validation_plan(config: Config, step: int) -> Plan:
    """The plan for the validation before a step: always with the most passes."""
    plan = plan_step(replace(config, loop_min_passes=None), step)
    if config.val_window is None:
        return plan
    return plan._replace(window_tokens=plan.window_tokens | {"long": config.val_window})


# ----------------------------------------------------------------------------------------------------------------------
# 4. Model
#
# GPT, Block, Attention and MLP come first, as in nanoGPT. Their parts follow, in the order in which a token meets them.
# Last come the Batch that the model reads, and the Kernels: the few operations that may be computed in other ways.


class GPT(nn.Module):
    """Embed the tokens, run the layers (some of them several times), mix the output, and predict."""

    def __init__(self, config: Config, kernels: Kernels | None = None, ranks: int = 1) -> None:
        """Without `kernels` it runs in float32 on the CPU. `ranks` processes share an n-gram table."""
        super().__init__()
        self.kernels = kernels = kernels or Kernels()
        self.config = config
        self.layers = layer_table(config)
        self.span = loop_span(config)  # the indices of the looped layers
        self.early = max(i for i, layer in enumerate(self.layers) if "early" in layer.save_as)

        # Whatever can be switched off starts at a constant, so under one seed all other weights stay the same.
        # A new random matrix shifts every later draw, unless it is made under a seed of its own, as in LoopGate.
        with seeded(config.seed):
            self.head = normal(config.padded_vocab, config.dim, std=0.005)  # the LM head
            self.embed = nn.Parameter(self.head.detach().clone())  # unused while the two are tied
            self.smear = Smear() if config.smear else None

            # The hashed embedding has one of two tables. Each rank holds only its part of an n-gram table.
            self.bigram: HashTable | None = None
            self.ngram: HashTable | None = None
            if config.ngram:
                self.ngram = HashTable(config, kernels, rows=math.ceil(config.ngram_rows / ranks))
            elif config.bigram:
                self.bigram = HashTable(config, kernels, rows=config.bigram_rows)

            self.loop = LoopGate(config) if config.loop_gate != "none" else None
            self.blocks: Any = nn.ModuleList(Block(config, layer) for layer in self.layers)

            # The mixers: small MLPs that give each token its own coefficients.
            if any(layer.mudd for layer in self.layers):
                self.last_mix = Mudd(config.dim)
            self.out_mix = output_mixer(config, self.layers)
            self.layer_mixers: Any = layer_mixers(config, self.layers, self.early)
            self.mix_gain = constant(0.1) if self.layer_mixers else None

            self.pointer = Pointer(config) if config.recipe.pointer else None
        move_and_cast(self)  # to the kernels' device and dtype

    def forward(
        self, batch: Batch, plan: Plan, tables: Tables | None = None, routing: dict[Experts, Tensor] | None = None
    ) -> Tensor:
        """The final hidden states, (T, d). The routers leave their probabilities in `routing`."""
        if tables is None:
            tables = self.tables(plan)
        if routing is None:
            routing = {}
        before_loop = range(self.span.start)
        after_loop = range(self.span.stop, len(self.blocks))

        context = self.embed_input(batch, plan, tables, routing)
        x = self.run_layers(context.x0, before_loop, context)
        x = self.run_loop(x, plan.loop_passes, context)
        x = self.run_layers(x, after_loop, context)
        return rms(self.mix_output(x, context))

    def embed_input(self, batch: Batch, plan: Plan, tables: Tables, routing: dict[Experts, Tensor]) -> Context:
        """x0 = rms(smear(token embedding)) + scale * hashed embedding, and whatever else the layers share."""
        kernels = self.kernels
        looked_up: dict[Tensor, Tensor] = {}

        def embed(table: Tensor) -> Tensor:
            if not torch.is_grad_enabled():
                return kernels.lookup(table, batch.tokens)
            if table not in looked_up:  # a table may be read several times, and then needs only one backward pass
                looked_up[table] = kernels.lookup(table, batch.tokens)
            return looked_up[table]

        first = (batch.position == 0)[:, None]
        e = embed(tables.embedding)  # (T, d)
        if self.smear:
            e = self.smear(e, first, kernels)
        x0 = bare_x0 = rms(e)

        mixes = {}
        if "pre" in self.layer_mixers:
            mixes = self.layer_mixers["pre"].by_layer(x0, self.mix_gain)

        bigram = None
        hash_table = self.bigram or self.ngram
        if hash_table and tables.hashed is not None:
            vectors = kernels.lookup(tables.hashed, batch.hash_rows)  # (T, N, bigram_dim)
            bigram = hash_table(vectors, batch.hash_signs)
            scale = hash_table.scale
            if scale is None:  # then each token has its own
                scale = mixes[0]["bigram_input"]
            x0 = add_to_leading_channels(x0, scale * bigram)

        return Context(
            kernels=kernels,
            embed=embed,
            first=first,
            attention_inputs=self.attention_inputs(batch, plan),
            x0=x0,
            bare_x0=bare_x0,
            bigram=bigram,
            saved={},
            mixes=mixes,
            routing=routing,
        )

    def run_layers(self, x: Tensor, indices: range, context: Context, loop_state: LoopState | None = None) -> Tensor:
        """Run some of the layers, and keep the outputs that later ones read."""
        for i in indices:
            block = self.blocks[i]
            per_token = context.mixes.get(i, {})
            if block.layer.mudd:
                x, from_mudd = self.last_mix.rewire(x, block.attention, context)
                per_token = per_token | from_mudd

            x = block(x, context, per_token, loop_state)

            for name in block.layer.save_as:
                context.saved[name] = x
            if i == self.early and "mid" in self.layer_mixers:  # inside the looped span, that is on every pass
                later_mixes = self.layer_mixers["mid"].by_layer(x, self.mix_gain)
                context.mixes.update(later_mixes)
        return x

    def run_loop(self, span_input: Tensor, passes: int, context: Context) -> Tensor:
        """Run the looped span. Without the loop that is one pass, with no gate."""
        restart = self.config.loop_carry == "restart"

        def one_pass(x: Tensor) -> Tensor:
            """x is the previous pass's output or, on the first pass, the span's input."""
            loop_state = None
            if self.loop:
                loop_state = LoopState(self.loop, self.loop.candidate(x))
            if restart:  # every pass starts from the same input, so the gate is the only link between passes
                x = span_input
            return self.run_layers(x, self.span, context, loop_state)

        # Truncated backpropagation: with --loop-backprop, the early passes keep no activations.
        early_passes = 0
        if self.config.loop_backprop and torch.is_grad_enabled():
            early_passes = max(0, passes - self.config.loop_backprop)

        x = span_input
        if early_passes:
            # No gradient flows through these. When compiled, grad mode stays on all the same, since most fast kernels
            # serve only then; detach() makes the compiler drop the activations.
            with torch.set_grad_enabled(torch.compiler.is_compiling()):
                x = self.kernels.loop(one_pass, x, early_passes, context).detach()
            if not restart:
                x = x + (span_input - span_input.detach())  # adds zero, and lets the gradient on to the layers before
        return self.kernels.loop(one_pass, x, passes - early_passes, context)

    def mix_output(self, x: Tensor, context: Context) -> Tensor:
        """The output mixer: each token adds its own blend of earlier states, each (T, d)."""
        saved = context.saved
        value_tables = [block.attention.value_embed for block in self.blocks if block.layer.value_embed]
        first_values = context.embed(value_tables[0]) if value_tables else torch.zeros_like(x)

        by_name = saved | {"x0": context.x0, "first_values": first_values}
        sources = [by_name[name] for name in OUTPUT_MIX_START]
        if self.config.wide_output:
            sources += [context.embed(table) for table in value_tables[1:]]
            sources.append(rms(saved["mlp_input"]))  # what the last MLP has read
            sources.append(rms(saved["middle"]))  # and the last attention

        for coefficient, source in zip(self.out_mix(x), sources, strict=True):
            groups = coefficient.shape[1]  # of channels, each with a coefficient of its own
            weighted = coefficient.view(-1, groups, 1) * source.unflatten(1, (groups, -1))
            x = x + weighted.flatten(1)
        return x

    def features(self, batch: Batch, plan: Plan, tables: Tables) -> Features:
        """The forward pass, and what the loss needs beside its states."""
        routing: dict[Experts, Tensor] = {}
        states = self(batch, plan, tables, routing)

        copy_mass = None
        if self.pointer and batch.copy_inputs:
            copy_mass = self.pointer(states, batch.copy_inputs, self.kernels)
        if not routing:
            return Features(states, copy_mass, routing=None)
        return Features(states, copy_mass, routing=torch.stack(list(routing.values()), 1))

    def logits(self, states: Tensor, targets: Targets | None = None) -> Tensor:
        """The LM head and the logit softcap: (T, d) -> (T, V), or one column for each of the targets' candidates."""
        head: Tensor = self.head
        if targets is not None and targets.candidates is not None:
            head = head[targets.candidates]
        if targets is not None and targets.head_grad_mask is not None:
            raw_logits = SampledHeadGrad.apply(states, head, targets.head_grad_mask, targets.gate)
        else:
            raw_logits = F.linear(states, head)
        logits = softcap(raw_logits, self.config.softcap)
        if targets is not None and targets.stands_for is not None:
            logits = logits + targets.stands_for.log()
        return logits

    def train_losses(self, states: Tensor, targets: Targets) -> Tensor:
        """The training loss at each position, (T,). Each must depend on its own position alone."""
        logits = self.logits(states, targets)
        losses = lm_loss(logits, targets.ids, targets.weights)
        if targets.copy_mass is None:
            return losses

        # The pointer helps with the next token alone: that term goes from -log(softmax) to -log(mixture).
        log_softmax, probability = next_token_with_pointer(logits, targets)
        log_mixture = (probability + 1e-9).log()
        return losses + targets.weights[:, 0] * (log_softmax - log_mixture)

    def val_losses(self, states: Tensor, targets: Targets) -> Tensor:
        """The validation loss at each position, (T,): of the next token alone, under any copy pointer and pair mask."""
        logits = self.logits(states)
        if targets.pair_mask is not None:
            logits = logits.masked_fill(unpack_bits(targets.pair_mask), -60)
        if targets.copy_mass is None:
            cross_entropies = F.cross_entropy(logits, targets.ids[:, 0], reduction="none")
        else:
            _, probability = next_token_with_pointer(logits, targets)
            cross_entropies = -probability.clamp(min=1e-30).log()
        return targets.weights[:, 0] * cross_entropies  # the weights are 1, but for what --loss-below leaves out

    def loss(self, batch: Batch, plan: Plan, ngram_rows: Tensor | None = None) -> Tensor:
        """What training minimises: a sum over positions, not a mean. An auxiliary loss goes here."""
        tables = self.tables(plan, ngram_rows)
        states, copy_mass, routing = self.kernels.features(self, batch, plan, tables)  # self.features, compiled
        loss = states.new_zeros((), dtype=torch.float32)

        # There is one set of targets, unless --fuse has joined micro-batches that each have a sampled softmax.
        lengths = [len(targets.ids) for targets in batch.targets]
        parts = states.split(lengths) if len(lengths) > 1 else [states]  # a split's backward pass makes a copy
        masses = [None] * len(lengths) if copy_mass is None else copy_mass.split(lengths)
        for its_states, its_mass, targets in zip(parts, masses, batch.targets, strict=True):
            targets = targets._replace(copy_mass=its_mass)
            losses = self.kernels.train_losses(self, its_states, targets)  # self.train_losses, in chunks
            loss = loss + losses.sum()

        if routing is not None:  # each micro-batch is balanced by itself, and every position bears the cost
            for part in routing.split(batch.lengths):
                imbalance = self.kernels.fused(balance_loss, part).sum()
                loss = loss + len(part) * self.config.recipe.balance_weight * imbalance
        return loss

    def tables(self, plan: Plan, ngram_rows: Tensor | None = None) -> Tables:
        """`ngram_rows` is no count, but stands in for the n-gram table: its rows in use, from Optimizer.fetch_rows."""
        require(ngram_rows is not None or not self.ngram, "a model with an n-gram table needs the rows in use")
        embedding = self.head if plan.tied else self.embed
        hashed = self.bigram.table if self.bigram else ngram_rows
        return Tables(embedding, hashed)

    def attention_inputs(self, batch: Batch, plan: Plan) -> dict[tuple[str, bool, bool], AttentionInputs]:
        """RoPE's angles and the attention function, for each kind of layer that attends."""
        by_kind: dict[tuple[str, bool, bool], AttentionInputs] = {}
        changes_softmax = any(block.attention.changes_softmax for block in self.blocks if block.layer.attention)
        for layer in self.layers:
            kind = layer.window, layer.paired, layer.narrow_qk
            if not layer.attention or kind in by_kind:
                continue

            # Paired heads double the sequence but not the window, which so reaches half as many tokens.
            stretch = 2 if layer.paired else 1
            layout: dict[str, Any] = dict(
                cu_seqlens=batch.cu_seqlens * stretch,
                length=len(batch.position) * stretch,
                max_seqlen=batch.max_seqlen * stretch,
                window=plan.window_tokens[layer.window],
            )
            attend = self.kernels.attention(**layout)
            flex_attend = self.kernels.flex_attention(**layout) if changes_softmax else None
            if layer.narrow_qk:
                frequencies, scale = batch.narrow_frequencies, plan.narrow_attention_scale
            else:
                frequencies, scale = batch.frequencies, plan.attention_scale
            cos_sin = rotary_cos_sin(batch.position, frequencies, layer.paired)
            by_kind[kind] = AttentionInputs(cos_sin, scale * cos_sin.new_ones(()), attend, flex_attend)
        return by_kind

    def with_kernels(self, kernels: Kernels) -> GPT:
        """The same model, with the same weights, computed by other kernels."""
        twin = copy.copy(self)
        twin.kernels = kernels
        return twin


class Tables(NamedTuple):
    """The two tables that a forward pass is handed, because they are not always the same tensors."""

    embedding: Tensor  # (V, d)
    hashed: Tensor | None  # what Batch.hash_rows indexes


class Context(NamedTuple):
    """What all the layers of one forward pass share. GPT.embed_input builds it."""

    kernels: Kernels
    embed: Callable[[Tensor], Tensor]  # a (V, d) table -> each token's row of it, (T, d)
    first: Tensor  # (T, 1), true at a micro-batch's first token. Not at a document's: only attention stops at those
    attention_inputs: dict[tuple[str, bool, bool], AttentionInputs]  # by a Layer's window, paired and narrow_qk
    x0: Tensor  # (T, d), the input to the first layer
    bare_x0: Tensor  # the same without the bigram embedding
    bigram: Tensor | None  # (T, bigram_dim), that embedding, from the bigram table or the n-gram table
    saved: dict[str, Tensor]  # outputs of earlier layers, by Layer.save_as
    mixes: dict[int, Coefficients]  # what the LayerMixers have given so far, by layer
    routing: dict[Experts, Tensor]  # (T, E), each router's probabilities; of a looped one, those of its last pass


class Features(NamedTuple):
    """All that the loss needs of a forward pass."""

    states: Tensor  # (T, d), what the LM head reads
    copy_mass: Tensor | None  # (T, 2), from Pointer.forward
    routing: Tensor | None  # (T, layers that have experts, E), the routers' probabilities


Coefficients = dict[str, Tensor]  # a layer's gates and residual coefficients, by name. Each broadcasts over the tokens

# The coefficients of Block's residual equations, with their initial values.
MIX_START = dict(attn_keep=1.1**0.5, attn_add=1, x0_add=0, bigram_add=0.05, mlp_keep=1.1**0.5, mlp_add=1)


class Block(nn.Module):
    """One layer. Where nanoGPT has x + f(x), this has keep * x + add * f(x), with learned coefficients."""

    def __init__(self, config: Config, layer: Layer) -> None:
        super().__init__()
        self.layer = layer
        self.attention = Attention(config, layer) if layer.attention else None
        self.skip = Skip(layer) if layer.skip_from else None

        self.mlp: Any = None
        self.experts: Experts | None = None
        if layer.experts:
            self.experts = Experts(config)
        elif layer.mlp:
            self.mlp = MLP(config)
        self.second: Any = None
        if layer.second_mlp:
            self.second = nn.ModuleDict({"mlp": MLP(config)})  # under that name it joins the first one's groups

        # The coefficients that are this layer's own scalars.
        has_scalar = dict(
            attn_keep=layer.attention or (layer.mixed and (layer.x0 or layer.bigram)),
            attn_add=layer.attention,
            x0_add=layer.attention and layer.x0 and not layer.mixed,
            bigram_add=layer.attention and layer.bigram and config.bigram and not layer.mixed,
            mlp_keep=layer.mlp or layer.mixed,
            mlp_add=layer.mlp,
        )
        names = [name for name in has_scalar if has_scalar[name] and not layer.mudd]
        self.mix = nn.ParameterDict({name: constant(MIX_START[name]) for name in names})

    def forward(self, x: Tensor, context: Context, per_token: Coefficients, loop_state: LoopState | None) -> Tensor:
        """x is the residual stream: (T, d). A term counts if the layer has a coefficient for it, from anywhere."""
        kernels = context.kernels
        mix = dict(self.mix.items()) | per_token
        if self.skip is not None and self.layer.skip_from:
            earlier = context.saved[self.layer.skip_from]
            x = x + self.skip(earlier, context.x0, mix)

        if self.attention is not None:
            x = mix["attn_keep"] * x + self.attention(x, context, mix, loop_state)  # which applies attn_add itself
        elif "attn_keep" in mix:
            x = mix["attn_keep"] * x

        # The embeddings are added again.
        if "x0_add" in mix:
            x = x + mix["x0_add"] * context.x0
        if "bare_x0_add" in mix:
            x = x + mix["bare_x0_add"] * context.bare_x0
        if "bigram_add" in mix and context.bigram is not None:
            x = add_to_leading_channels(x, mix["bigram_add"] * context.bigram)

        context.saved["mlp_input"] = x  # with --wide-output, the last layer's is read again
        if self.experts is not None:
            computed = self.experts(x, context)
        elif self.mlp is not None:
            computed = kernels.mlp(self.mlp, x)  # MLP.forward, or a faster way to the same
        elif "mlp_keep" in mix:
            return mix["mlp_keep"] * x
        else:
            return x
        if self.second is not None:
            computed = computed + kernels.mlp(self.second["mlp"], x)
        return mix["mlp_keep"] * x + mix["mlp_add"] * computed


class Attention(nn.Module):
    """Causal self-attention, within a document and a sliding window."""

    # The two places to change the softmax: write a method in place of either line. On a GPU it runs in FlexAttention.
    # The first works on single elements: the score of a head's query for the key that lies `distance` tokens back.
    score_mod: Any = None  # (self, score, head, distance) -> score. For a cap, ALiBi or a temperature
    # In the second, y is the heads' output, (T, H, D), and log_z the log-sum-exp of their scores, (T, H).
    with_log_z: Any = None  # (self, y, log_z) -> y. For a sink

    def __init__(self, config: Config, layer: Layer) -> None:
        super().__init__()
        self.layer = layer
        self.heads = config.heads
        self.qk_dim = config.head_dim // 2 if layer.narrow_qk else config.head_dim
        self.v_dim = config.head_dim // 2 if layer.narrow_v else config.head_dim
        self.q = matrix(config.heads * self.qk_dim, config.dim)
        self.k = matrix(config.heads * self.qk_dim, config.dim)
        self.v = matrix(config.heads * self.v_dim, config.dim)
        self.o = uniform(config.dim, config.heads * self.v_dim, bound=(0.75 / config.dim) ** 0.5)  # as the others
        self.qkv_scale = constant(0.5)
        self.o_scale = constant(1)

        # A layer has gates of its own only where no LayerMixer or Mudd gives them.
        self.head_gate: nn.Parameter | None = None
        if layer.head_gate and not layer.mixed:
            self.head_gate = constant(0, config.heads, GATE_CHANNELS)
        self.xsa: nn.Parameter | None = None
        if layer.xsa and not layer.mixed:
            self.xsa = constant(0, config.heads)

        self.value_embed: nn.Parameter | None = None
        self.value_gate: nn.Parameter | None = None
        if layer.value_embed:
            self.value_embed = normal(config.padded_vocab, config.dim, std=0.01)
            if not layer.mudd:
                self.value_gate = constant(0, config.heads, GATE_CHANNELS)

    def forward(self, x: Tensor, context: Context, mix: Coefficients, loop_state: LoopState | None) -> Tensor:
        """x: (T, d) -> what the layer adds to it, (T, d). Only the looped layers get a `loop_state`."""
        layer = self.layer
        kernels = context.kernels
        if layer.reads:
            x = context.saved[layer.reads]
        attn_input = rms(x)
        if loop_state is not None:
            attn_input = loop_state.gate(attn_input, loop_state.candidate)

        inputs = context.attention_inputs[layer.window, layer.paired, layer.narrow_qk]
        # This is self.qkv. Change q and k there: here, on a GPU, narrow ones may have been padded with zeros.
        q, k, v = kernels.qkv(self, attn_input, inputs, context.first)

        # The value residual: value embeddings, through a gate for each head that sees both them and the input.
        if self.value_embed is not None and self.value_gate is not None:
            values = context.embed(self.value_embed)  # (T, d)
            value_residual = self.as_values(values)
            half = GATE_CHANNELS // 2
            gate_input = torch.cat((attn_input[:, :half], values[:, :half]), 1)
            opening = 2 * gate(gate_input, self.value_gate)[..., None]  # (T, H, 1)
            v = v + opening * value_residual
        if layer.mudd:
            v = v + self.as_values(mix["value_residual"])

        # Paired heads: as (2T, H/2, D), heads h and h + H/2 alternate in one sequence, and so see each other's keys.
        # As in the record, RoPE chose 2t or 2t + 1 by a head's parity, which need not be its place here.
        heads = self.heads // 2 if layer.paired else self.heads
        sequences = [part.reshape(-1, heads, part.shape[-1]) for part in (q, k, v)]
        if self.changes_softmax:
            y = self.attend_with_changes(sequences, inputs).reshape(v.shape)
        else:
            y = inputs.attend(*sequences)  # from Kernels.attention
            y = y.reshape(v.shape)

        if layer.xsa:
            strength = mix["xsa"] if self.xsa is None else self.xsa
            y = kernels.fused(exclude_own_value, y, v, strength.tanh())

        # Gated attention: a head can stay silent, and so needs no attention sink.
        if self.head_gate is not None:
            y = y * gate(attn_input, self.head_gate)[..., None]
        elif layer.head_gate:
            y = y * mix["head_gate"][..., None]

        # The output projection, times attn_add. To scale the matrix is cheaper than to scale the result.
        y = y.flatten(1)  # (T, H D)
        if mix["attn_add"].ndim == 0:
            return F.linear(y, mix["attn_add"] * self.o_scale * self.o)
        return mix["attn_add"] * F.linear(y, self.o_scale * self.o)  # with MUDD, each token has its own

    def qkv(self, attn_input: Tensor, inputs: AttentionInputs, first: Tensor, kernels: Kernels) -> Sequence[Tensor]:
        """Queries and keys that are ready for attention, and values."""
        q, k, v = self.project(attn_input, kernels)  # each (T, H, D), or D/2 if narrow
        q, k = kernels.fused(qk_norm_and_rope, q, k, inputs.cos_sin, inputs.scale)
        if self.layer.key_shift:
            k = shift_keys(k, first, kernels)
        return q, k, v

    def project(self, x: Tensor, kernels: Kernels) -> Sequence[Tensor]:
        """q, k and v, from one product."""
        weight = self.qkv_scale * torch.cat((self.q, self.k, self.v))
        qkv = kernels.linear_qkv(x, weight)
        widths = [len(self.q), len(self.k), len(self.v)]
        if len(set(widths)) == 1 and self.qk_dim == self.v_dim:
            return qkv.unflatten(1, (3, self.heads, -1)).unbind(1)  # as below, but with a faster backward pass
        q, k, v = qkv.split(widths, 1)
        q = q.unflatten(1, (-1, self.qk_dim))
        k = k.unflatten(1, (-1, self.qk_dim))
        v = v.unflatten(1, (-1, self.v_dim))
        return q, k, v

    @property
    def changes_softmax(self) -> bool:
        return self.score_mod is not None or self.with_log_z is not None

    def attend_with_changes(self, sequences: Sequence[Tensor], inputs: AttentionInputs) -> Tensor:
        stretch = 2 if self.layer.paired else 1  # the places that a token takes in its sequence

        def score_mod(score: Tensor, head: Tensor, query: Tensor, key: Tensor) -> Tensor:
            if self.score_mod is None:
                return score
            own_head = head + query % stretch * (self.heads // stretch)
            return self.score_mod(score, own_head, query // stretch - key // stretch)

        y, log_z = inputs.flex_attend(*sequences, score_mod)
        if self.with_log_z is None:
            return y
        return self.with_log_z(y.reshape(-1, self.heads, y.shape[-1]), log_z.reshape(-1, self.heads)).to(y.dtype)

    def as_values(self, x: Tensor) -> Tensor:
        """(T, d) -> the shape of v. A narrow head takes the first half of its channels."""
        by_head = x.unflatten(1, (self.heads, -1))
        return by_head[..., : self.v_dim]


Attend = Callable[[Tensor, Tensor, Tensor], Tensor]  # q, k, v -> y, each (T, H, D); q and k may be narrower


class AttentionInputs(NamedTuple):
    """How one kind of attention layer sees the batch."""

    cos_sin: Tensor  # from rotary_cos_sin
    scale: Tensor  # (), the attention scale
    attend: Attend
    flex_attend: Any = None  # from Kernels.flex_attention, if a fork changes the softmax


class MLP(nn.Module):
    """RMSNorm, then a ReLU-squared MLP."""

    def __init__(self, config: Config) -> None:
        super().__init__()
        dim, hidden_dim = config.dim, config.hidden_dim
        self.up = matrix(hidden_dim, dim)
        self.down = constant(0, hidden_dim, dim)  # starts at zero. Stored (in, out), to have the shape of `up`

    def forward(self, x: Tensor, kernels: Kernels) -> Tensor:
        hidden = kernels.linear(rms(x), self.up)  # (T, hidden_dim)
        hidden = F.relu(hidden).square()
        return hidden @ self.down


class Experts(nn.Module):
    """A top-1 mixture of experts: RMSNorm, then a router sends each token to one of E small ReLU-squared MLPs."""

    def __init__(self, config: Config) -> None:
        super().__init__()
        count, width, dim = config.recipe.experts, config.expert_hidden_dim, config.dim
        self.router = normal(count, dim, std=0.01)
        self.up = nn.Parameter(matrix(count * width, dim).detach().view(count, width, dim))
        self.down = constant(0, count, width, dim)

    def forward(self, x: Tensor, context: Context) -> Tensor:
        x = rms(x)
        routing = context.kernels.linear_router(x, self.router.to(x.dtype)).float().softmax(1)  # (T, E)
        context.routing[self] = routing  # for balance_loss
        choice = self.choose(routing)

        # The choice has no gradient, so the router learns through this factor.
        probability = routing.gather(1, choice[:, None]).to(x.dtype)
        return probability * context.kernels.experts(self, x, choice)

    def choose(self, routing: Tensor) -> Tensor:
        """With no capacity, so that no token depends on another. balance_loss and the log assume this argmax too."""
        return routing.argmax(1)


# Small pieces that all of the model uses.

GATE_CHANNELS = 12  # a gate reads only these first channels: enough to tell what class of token this is


def constant(value: float, *shape: int) -> nn.Parameter:
    return nn.Parameter(torch.full(shape, float(value)))


def uniform(rows: int, columns: int, bound: float) -> nn.Parameter:
    return nn.Parameter(torch.empty(rows, columns).uniform_(-bound, bound))


def normal(rows: int, columns: int, std: float) -> nn.Parameter:
    return nn.Parameter(torch.empty(rows, columns).normal_(std=std))


def matrix(rows: int, columns: int) -> nn.Parameter:
    """The weight of a linear layer, (out, in), uniform with std 0.5 / sqrt(in)."""
    return uniform(rows, columns, bound=(0.75 / columns) ** 0.5)


def rms(x: Tensor) -> Tensor:
    """RMSNorm over the last axis, with no gain."""
    return F.rms_norm(x, x.shape[-1:], eps=2**-23)


def gate(x: Tensor, weight: Tensor) -> Tensor:
    """sigmoid(F.linear(x[:, :12], weight)): (T, d) and (n, 12) -> (T, n)."""
    channels = x[:, :GATE_CHANNELS].float()
    weight = weight.float().view(-1, GATE_CHANNELS)
    # On a GPU so thin a product is quicker as a sum.
    logits = F.linear(channels, weight) if x.is_cpu else (channels[:, None] * weight).sum(-1)
    return logits.sigmoid().to(x.dtype)


def add_to_leading_channels(x: Tensor, narrow: Tensor) -> Tensor:
    """x: (T, d) plus narrow: (T, n), for n <= d."""
    missing = x.shape[-1] - narrow.shape[-1]
    return x + (F.pad(narrow, (0, missing)) if missing else narrow)


# The input: the smear gate and the bigram hash.


class Smear(nn.Module):
    """The smear gate: each embedding takes in some of the one before. e[t] + scale * gate(e[t]) * e[t - 1]."""

    def __init__(self) -> None:
        super().__init__()
        self.gate = constant(0, GATE_CHANNELS)
        self.scale = constant(0)

    def forward(self, e: Tensor, first: Tensor, kernels: Kernels) -> Tensor:
        previous = kernels.previous(e).masked_fill(first, 0)
        return e + self.scale * gate(e, self.gate) * previous


def hash_tokens(config: Config, tokens: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """The bigram hash. For each of the recipe's N hashes, each position gets a row of HashTable's table and a row of
    its signs: (T,) -> (T, N) twice. The data loader calls this ahead of the model, on the tokens or their classes.
    """

    def key(factors: Sequence[int]) -> np.ndarray:
        terms = [np.roll(tokens, back) * factor for back, factor in enumerate(factors)]
        return functools.reduce(np.bitwise_xor, terms)

    rows, sign_rows = [], []
    for hash_ in config.recipe.hashes:
        start, end = (int(fraction * config.table_rows) for fraction in hash_.region)
        row_key = key(hash_.row_factors).astype(np.int32) if hash_.wraps else key(hash_.row_factors)
        row = start + row_key.astype(np.int64) % (end - 1 - start)
        sign_row = key(hash_.sign_factors) % config.sign_rows

        # The region's last row stands for "too few tokens so far".
        too_few = max(len(hash_.row_factors), len(hash_.sign_factors)) - 1
        row[:too_few] = end - 1
        sign_row[:too_few] = 0
        rows.append(row)
        sign_rows.append(sign_row)
    return np.stack(rows, 1), np.stack(sign_rows, 1)


class HashTable(nn.Module):
    """The bigram embedding: a hash of the last tokens picks a learned vector.

    A second hash picks fixed random signs for it, so that bigrams that collide in the table still look different.
    """

    signs: Tensor

    def __init__(self, config: Config, kernels: Kernels, rows: int) -> None:
        super().__init__()
        # It may be huge, so it is made where it will stay.
        self.table = nn.Parameter(torch.zeros(rows, config.table_dim, dtype=kernels.dtype, device=kernels.device))
        # Its part in the first layer's input, unless a LayerMixer gives that.
        self.scale = None if config.recipe.layers[0].mixed else constant(0.05)
        bits = np.random.RandomState(0).randint(2, size=(config.sign_rows, config.table_dim))
        self.register_buffer("signs", torch.tensor(2 * bits - 1, dtype=kernels.dtype))

    def forward(self, vectors: Tensor, sign_rows: Tensor) -> Tensor:
        """Rows of the table, (T, N, bigram_dim) -> their signed sum, (T, bigram_dim)."""
        return (vectors * self.signs[sign_rows]).sum(1)


# Attention's parts.


def rotary_cos_sin(position: Tensor, frequencies: Tensor, paired: bool) -> Tensor:
    """RoPE's cosines and sines, (T, 2, 1, 2, D/4). Axis 1 is cos or sin, and axis 3 is an even or an odd head."""
    # Paired heads share a sequence of twice the length.
    even, odd = (2 * position, 2 * position + 1) if paired else (position, position)
    angles = torch.stack((even, odd), 1)[:, None, :, None] * frequencies
    return torch.stack((angles.cos(), angles.sin()), 1)


def apply_rotary(x: Tensor, cos_sin: Tensor) -> Tensor:
    """Half-truncated RoPE on x: (T, H, D). Channels [0, D/2) are rotated; [D/2, D) carry no position.

    A narrow head has only the rotated half.
    """
    quarter = cos_sin.shape[-1]
    x = x.unflatten(1, (-1, 2))  # (T, H/2, 2, D), since cos_sin has an entry for even heads and one for odd ones
    x1, x2, unrotated = x.split([quarter, quarter, x.shape[-1] - 2 * quarter], -1)
    cos, sin = cos_sin.unbind(1)
    y1 = (x1 * cos + x2 * sin).to(x.dtype)
    y2 = (x2 * cos - x1 * sin).to(x.dtype)
    return torch.cat((y1, y2, unrotated), -1).flatten(1, 2)


def qk_norm_and_rope(q: Tensor, k: Tensor, cos_sin: Tensor, scale: Tensor) -> tuple[Tensor, Tensor]:
    """QK-norm bounds the attention logits; RoPE then gives them position. q and k are (T, H, D)."""
    return scale * apply_rotary(rms(q), cos_sin), apply_rotary(rms(k), cos_sin)


def shift_keys(k: Tensor, first: Tensor, kernels: Kernels) -> Tensor:
    """The partial key offset: the unrotated half of each key comes from token t - 1, so one layer can do induction."""
    rotated, unrotated = k.chunk(2, -1)
    shifted = torch.where(first[:, None], unrotated, kernels.previous(unrotated))
    return torch.cat((rotated, shifted), -1)


def exclude_own_value(y: Tensor, v: Tensor, strength: Tensor) -> Tensor:
    """Exclusive self-attention (XSA): y - strength * (y's projection on the token's own v). strength: ([T,] H)."""
    dot = (y * v).sum(-1, keepdim=True, dtype=torch.float32)
    squared_norm = (v * v).sum(-1, keepdim=True, dtype=torch.float32).clamp(min=1e-8)
    return y - (strength[..., None] * (dot / squared_norm)).to(y.dtype) * v


def widened(x: Tensor, width: int) -> Tensor:
    """Attention kernels want q, k and v equally wide. Channels of zeros change no score."""
    return F.pad(x, (0, width - x.shape[-1])) if x.shape[-1] < width else x


def softmax_attention(
    q: Tensor, k: Tensor, v: Tensor, score_mod: Any, query: Tensor, key: Tensor, visible: Tensor
) -> Any:
    """Attention written out, on (..., H, positions, D): y and log_z. `query` and `key` number those positions."""
    head = torch.arange(q.shape[-3], device=q.device)[:, None, None]
    scores = score_mod(q.float() @ k.float().mT, head, query[:, None], key)
    scores = scores.masked_fill(~visible, -math.inf)
    return scores.softmax(-1).to(v.dtype) @ v, scores.logsumexp(-1)


def attention_spans(config: Config, documents: np.ndarray) -> np.ndarray:
    """--attention-cut: in training, attention takes a long document for several. From starts, then T, to the same."""
    if not config.attention_cut:
        return documents
    starts: list[int] = []
    for start, end in itertools.pairwise(documents.tolist()):
        starts += range(start, end, longest_span(config))
    return np.array([*starts, documents[-1]])


def longest_span(config: Config) -> int:
    """In tokens."""
    if not config.attention_cut:
        return sys.maxsize
    return max(1, round(config.attention_cut * config.window_unit))


# The loop.


class LoopGate(nn.Module):
    """Tanh-gated recurrent attention: tells attention, channel by channel, what the loop's previous pass concluded.

        attention's input = q + tanh(theta) * LayerNorm(the residual stream after the previous pass)

    q is what attention would read without the loop: its whole normalised input, not its query projection.
    """

    def __init__(self, config: Config) -> None:
        super().__init__()
        self.blend = config.loop_gate == "blend"
        self.centred = config.loop_norm == "layer"
        self.gate = constant(config.loop_gate_init, config.dim)  # theta: tanh(0) is closed, yet has full slope
        self.norm_weight = constant(1, config.dim)
        self.norm_bias = constant(0, config.dim)
        self.token_gate = constant(0, config.dim, GATE_CHANNELS) if config.loop_gate == "token" else None
        self.gru = config.loop_gate == "gru"
        if self.gru:
            # A low-rank W = gru_up @ gru_down that starts at zero. With both factors zero, neither would learn.
            self.gru_up = constant(0, config.dim, config.loop_gate_rank)
            with seeded(config.seed + 1):  # the other weights stay as they are with any other gate
                self.gru_down = matrix(config.loop_gate_rank, 2 * config.dim)

    def candidate(self, state: Tensor) -> Tensor:
        """LayerNorm rather than RMSNorm, because the stream's mean can drift from pass to pass."""
        if self.centred:
            normed = F.layer_norm(state.float(), state.shape[-1:], self.norm_weight, self.norm_bias)
        else:
            normed = rms(state.float()) * self.norm_weight + self.norm_bias
        return normed.to(state.dtype)

    def opening(self, q: Tensor, candidate: Tensor) -> Tensor:
        """The gate, between -1 and 1: (d,), or (T, d) if it depends on the token."""
        theta: Tensor = self.gate
        if self.token_gate is not None:
            theta = theta + F.linear(q[:, :GATE_CHANNELS].float(), self.token_gate)
        if self.gru:  # as in a GRU, it sees both what it has and what it is offered: theta + W [q; c]
            low_rank = F.linear(torch.cat((q, candidate), 1), self.gru_down.to(q.dtype))
            theta = theta + F.linear(low_rank, self.gru_up.to(q.dtype))
        return theta.tanh()

    def forward(self, q: Tensor, candidate: Tensor) -> Tensor:
        change = candidate - q if self.blend else candidate
        # No norm after the sum: it would remix the channels that the gate keeps apart.
        return (q + self.opening(q, candidate) * change).to(q.dtype)


class LoopState(NamedTuple):
    """What the attentions of the looped span are given on one pass."""

    gate: LoopGate
    candidate: Tensor  # (T, d)


# Other ways from one layer to a later one: the skip, and the mixers.


class Skip(nn.Module):
    """A U-Net skip connection: an earlier layer's output, through a gate that reads the token's embedding."""

    def __init__(self, layer: Layer) -> None:
        super().__init__()
        self.gate = None if layer.mixed else constant(0, GATE_CHANNELS)
        self.scale = constant(-1.5)

    def forward(self, source: Tensor, x0: Tensor, mix: Coefficients) -> Tensor:
        if self.gate is None:
            return self.scale.sigmoid() * mix["skip"] * source
        return self.scale.sigmoid() * 2 * gate(x0, self.gate) * source


class Mixer(nn.Module):
    """A small MLP that gives each token its own coefficients. It starts by giving every token those in `start`."""

    def __init__(self, dim: int, start: Sequence[float]) -> None:
        super().__init__()
        self.w1 = uniform(64, dim, bound=dim**-0.5)
        self.w2 = constant(0, len(start), 64)
        self.b = nn.Parameter(10 * torch.tensor(start))  # the output is scaled by 0.1, to make it learn slowly

    def forward(self, x: Tensor) -> tuple[Tensor, ...]:
        """x: (T, d) -> one (T, 1) column for each coefficient."""
        return (0.1 * self.unscaled(x, self.w2, self.b)).split(1, 1)

    def unscaled(self, x: Tensor, w2: Tensor, b: Tensor) -> Tensor:
        hidden = F.gelu(F.linear(x, self.w1.to(x.dtype)))
        return F.linear(hidden, w2.to(x.dtype), b.to(x.dtype))


class GroupedMixer(Mixer):
    """With --wide-output: each of J groups of adjacent channels gets its own version of every coefficient."""

    def __init__(self, dim: int, start: Sequence[float], groups: int | None) -> None:
        super().__init__(dim, start)
        self.groups = groups or max(j for j in range(1, 13) if dim % j == 0)
        self.w2_group = constant(0, len(start), self.groups, 64)  # added to w2, and kept apart so that Adam moves both

    def forward(self, x: Tensor) -> tuple[Tensor, ...]:
        """x: (T, d) -> one (T, J, 1) tensor for each coefficient."""
        w2 = (self.w2[:, None] + self.w2_group).flatten(0, 1)
        coefficients = 0.1 * self.unscaled(x, w2, self.b.repeat_interleave(self.groups))
        return coefficients[..., None].split(self.groups, 1)


# What the output mixer adds to the last layer's output, with each coefficient's initial value.
OUTPUT_MIX_START = dict(x0=0, middle=-0.5, late=0, first_values=0, early=0)


def output_mixer(config: Config, layers: Sequence[Layer]) -> Mixer:
    """It has a coefficient for each of the sources in GPT.mix_output."""
    start = list(OUTPUT_MIX_START.values())
    if not config.wide_output:
        return Mixer(config.dim, start)
    value_tables = sum(layer.value_embed for layer in layers)
    start += [0] * max(0, value_tables - 1)  # the later value embeddings
    start += [0, 0]  # the inputs of the last MLP and of the last attention
    return GroupedMixer(config.dim, start, config.mix_groups)


class LayerMixer(Mixer):
    """From one state, the gates and coefficients of the mixed layers after it."""

    def __init__(self, config: Config, layers: dict[int, Layer]) -> None:
        # Each output's initial values, by (layer, name). The order is the record's.
        per_head, per_token, skips = {}, {}, {}
        for i, layer in layers.items():
            if layer.attention and layer.xsa:
                per_head[i, "xsa"] = [0.0] * config.heads
            if layer.attention and layer.head_gate:
                per_head[i, "head_gate"] = [0.25] * config.heads
            if layer.x0 and not layer.mudd:
                per_token[i, "bare_x0_add"] = [0.0]
            if config.bigram and i == 0:
                per_token[i, "bigram_input"] = [0.05]
            if config.bigram and layer.bigram and not layer.mudd:
                per_token[i, "bigram_add"] = [0.05]
            if layer.skip_from:
                skips[i, "skip"] = [0.5]
        outputs = per_head | per_token | skips
        super().__init__(config.dim, start=[value for values in outputs.values() for value in values])
        self.widths = {key: len(values) for key, values in outputs.items()}

    def by_layer(self, x: Tensor, gain: Tensor) -> dict[int, Coefficients]:
        """x: (T, d) -> for each layer, (T, H) or (T, 1) coefficients by name. A learned gain replaces the fixed 0.1."""
        columns = (gain * self.unscaled(x, self.w2, self.b)).split(list(self.widths.values()), 1)
        mixes: dict[int, Coefficients] = {}
        for (i, name), column in zip(self.widths, columns, strict=True):
            mixes.setdefault(i, {})[name] = column
        return mixes


def layer_mixers(config: Config, layers: Sequence[Layer], early: int) -> nn.ModuleDict:
    """The mixer "pre" reads the embedding, and serves the layers up to `early`. "mid" reads that one's output."""
    served: dict[str, dict[int, Layer]] = {}
    for i, layer in enumerate(layers):
        if layer.mixed:
            name = "pre" if i <= early else "mid"
            served.setdefault(name, {})[i] = layer

    mixers = nn.ModuleDict()
    for name, its_layers in served.items():
        mixer = LayerMixer(config, its_layers)
        if mixer.widths:  # its layers may need nothing of it
            mixers[name] = mixer
    return mixers


# Mudd's own coefficients, with their initial values. Those of MIX_START follow them.
MUDD_START = dict(
    x0_value=0, middle_value=0, own_value=0,  # of three states, into attention's values
    x0_input=0, middle_input=0, own_input=0,  # of the same three, into the layer's input
    low_heads_gate=2, high_heads_gate=2,  # of the value embedding, for each half of the heads
)  # fmt: skip


class Mudd(Mixer):
    """MUDD, multiway dynamic dense connections: each token chooses how much a layer takes from earlier ones."""

    def __init__(self, dim: int) -> None:
        super().__init__(dim, start=[*MUDD_START.values(), *MIX_START.values()])

    def rewire(self, x: Tensor, attention: Attention, context: Context) -> tuple[Tensor, Coefficients]:
        """x: (T, d) -> the layer's input, and its coefficients with its value residual."""
        mix = dict(zip([*MUDD_START, *MIX_START], self(x), strict=True))
        if not attention.layer.x0:
            del mix["x0_add"]
        if not attention.layer.bigram:
            del mix["bigram_add"]
        x0 = context.x0
        middle = context.saved["middle"]

        values: Tensor | float = 0
        if attention.value_embed is not None:
            low_heads, high_heads = context.embed(attention.value_embed).chunk(2, 1)
            low_heads = mix["low_heads_gate"] * low_heads
            high_heads = mix["high_heads_gate"] * high_heads
            values = torch.cat((low_heads, high_heads), 1)
        values = values + mix["x0_value"] * x0
        values = values + mix["middle_value"] * middle
        mix["value_residual"] = values + mix["own_value"] * x

        x = (1 + mix["own_input"]) * x
        x = x + mix["x0_input"] * x0
        x = x + mix["middle_input"] * middle
        return x, mix


# The copy pointer.


class Pointer(nn.Module):
    """The copy pointer: one attention head, with no values and no RoPE, that points at earlier tokens.

    A position with nothing worth copying points at a sink. `mixture` blends the result with the softmax.
    """

    def __init__(self, config: Config) -> None:
        super().__init__()
        width = config.pointer_dim or config.head_dim
        self.q = uniform(width, config.dim, bound=(3 / config.dim) ** 0.5)
        self.k = uniform(width, config.dim, bound=(3 / config.dim) ** 0.5)
        self.sink = nn.Parameter(torch.randn(width) * width**-0.5)  # the sink's key
        self.gain = constant(1)

    def project(self, states: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        """(T, d) -> queries, keys, and the sink's scores, (T,). Without the two norms, some seeds diverge."""
        q, k = F.linear(states, torch.cat((self.q, self.k))).float().chunk(2, 1)
        q = (self.gain * rms(q)).to(states.dtype)
        k = rms(k).to(states.dtype)
        return q, k, (q * self.sink).sum(1) * len(self.sink) ** -0.5

    def forward(self, states: Tensor, copy_inputs: CopyInputs, kernels: Kernels) -> Tensor:
        """(T, 2): its weight on the next token, and on the sink. That token only selects which weights are summed."""
        return kernels.copy_mass(*self.project(states), copy_inputs)


class CopyInputs(NamedTuple):
    """What the copy pointer may copy. Each is (T,)."""

    tokens: Tensor
    next_tokens: Tensor
    earliest: Tensor  # position t sees those from here to t - 1, as pointer_lookback and the documents allow


def pointer_lookback(config: Config, position: Any, training: bool) -> Any:
    """How many tokens back a position may copy from, within its document: to the start of the block before its own."""
    units = config.recipe.pointer_block if training else config.recipe.val_pointer_block
    block = round(units * config.window_unit)
    return position % block + block


def pointer_weights(q: Tensor, k: Tensor, sink_scores: Tensor, visible: Tensor) -> tuple[Tensor, Tensor]:
    """One softmax over the visible keys and the sink: the keys' weights, (queries, keys), and the sink's."""
    scores = q.to(sink_scores) @ k.to(sink_scores).T * q.shape[1] ** -0.5  # in float32
    scores = scores.masked_fill(~visible, -math.inf)
    weights = torch.cat((scores, sink_scores[:, None]), 1).softmax(1)
    return weights[:, :-1], weights[:, -1]


# What the model is handed.


class Batch(NamedTuple):
    """The input of one forward pass: one micro-batch or, with --fuse, several end to end that do not see each other."""

    tokens: Rows  # (T,)
    lengths: tuple[int, ...]  # of the micro-batches
    position: Tensor  # (T,), within the micro-batch
    cu_seqlens: Tensor  # where each document starts, then T
    max_seqlen: int  # no document has more tokens
    hash_rows: Rows  # (T, N), from hash_tokens
    hash_signs: Tensor  # (T, N), from hash_tokens
    frequencies: Tensor  # the plan's, on the device
    narrow_frequencies: Tensor
    copy_inputs: CopyInputs | None  # with a copy pointer
    targets: list[Targets]  # one entry, unless fused micro-batches each have candidates of their own


class Rows(NamedTuple):
    """Indices into an embedding table, as torch.unique gives them.

    They are stored so that a frequent token's gradients can be summed before they are rounded into the table's.
    """

    distinct: Tensor
    inverse: Tensor  # the indices are distinct[inverse]


class Kernels:
    """The operations that may be computed in other ways. These are their definitions.

    Training uses a subclass that compiles them or, with the package, has faster ways; sampling, one with a KV cache.
    If you change a definition, its faster way steps aside, and the log says so. Your code may call these, or torch.
    """

    flash_attention = False  # it needs a GPU and bfloat16

    def __init__(self, device: torch.device | str = "cpu", dtype: torch.dtype = torch.float32) -> None:
        self.device = torch.device(device)
        self.dtype = dtype

    def lookup(self, table: Tensor, rows: Rows) -> Tensor:
        return F.embedding(rows.distinct[rows.inverse], table)

    def linear(self, x: Tensor, weight: Tensor) -> Tensor:
        """The faster way has its forward product in FP8."""
        return F.linear(x, weight)

    def linear_qkv(self, x: Tensor, weight: Tensor) -> Tensor:
        """For a normalised x. The faster way has all its products in FP8, with --fp8-layers."""
        return F.linear(x, weight)

    def linear_router(self, x: Tensor, weight: Tensor) -> Tensor:
        """For a weight of a few rows. The faster way never stores the gradient of x."""
        return F.linear(x, weight)

    def attention(self, cu_seqlens: Tensor, length: int, max_seqlen: int, window: int) -> Attend:
        """Softmax attention, in which position i sees j when 0 <= i - j <= window and both are in one document.

        The scores are q . k, since q has the attention scale in it. As in nanoGPT, it is written twice: for
        FlashAttention, and for any other device. Change both, or change `plain` and pass --no-flash-attention.
        """

        def flash(q: Tensor, k: Tensor, v: Tensor) -> Tensor:
            from torch.nn.attention.varlen import varlen_attn  # not at the top: it would double the start-up

            v_dim = v.shape[-1]
            width = round_up(max(q.shape[-1], v_dim), 8)
            q, k, v = (widened(x, width) for x in (q, k, v))
            documents = cu_seqlens, cu_seqlens, max_seqlen, max_seqlen  # those of the queries, and of the keys
            y: Any = varlen_attn(q, k, v, *documents, window_size=(window, 0), scale=1.0)
            return y[..., :v_dim]

        def within_document(q: Tensor, k: Tensor, v: Tensor) -> Tensor:
            visible = torch.ones(len(q), len(q), dtype=torch.bool, device=q.device).tril().triu(-window)
            q, k, v = (x.transpose(0, 1) for x in (q, k, v))  # (H, tokens, D)
            return F.scaled_dot_product_attention(q, k, v, visible, scale=1.0).transpose(0, 1)

        def plain(q: Tensor, k: Tensor, v: Tensor) -> Tensor:
            outputs = []
            for start, end in itertools.pairwise(cu_seqlens.tolist()):
                if start < end:  # a batch may be padded with empty documents
                    outputs.append(within_document(q[start:end], k[start:end], v[start:end]))
            return torch.cat(outputs)

        return flash if self.flash_attention else plain

    def flex_attention(self, cu_seqlens: Tensor, length: int, max_seqlen: int, window: int) -> Callable[..., Any]:
        """As `attention`, for a fork that changes the softmax: q, k, v and a score_mod -> y and log_z, (T, H)."""
        block = 128
        position = torch.arange(round_up(length, block), device=cu_seqlens.device, dtype=torch.int32)
        document_start = cu_seqlens[torch.bucketize(position, cu_seqlens, right=True) - 1]
        earliest = torch.maximum(document_start, position - window)  # the first key that each query sees

        def is_visible(batch: Any, head: Any, query: Tensor, key: Tensor) -> Tensor:
            return (earliest[query] <= key) & (key <= query)

        def plain(q: Tensor, k: Tensor, v: Tensor, score_mod: Any) -> tuple[Tensor, Tensor]:
            q, k, v = (x.transpose(0, 1) for x in (q, k, v))  # (H, T, D)
            parts = []
            for start, first in zip(range(0, length, block), earliest[::block].tolist(), strict=True):
                end = min(length, start + block)
                query, key = position[start:end], position[first:end]
                visible = is_visible(None, None, query[:, None], key)
                in_reach = q[:, start:end], k[:, first:end], v[:, first:end]
                parts.append(softmax_attention(*in_reach, score_mod, query, key, visible))
            y, log_z = (torch.cat(its_parts, 1).transpose(0, 1) for its_parts in zip(*parts, strict=True))
            return y, log_z

        if not torch.compiler.is_compiling():  # uncompiled, FlexAttention would store all T x T scores
            return plain
        from torch.nn.attention.flex_attention import AuxRequest, BlockMask, flex_attention

        # Each block of queries meets the blocks of keys from its first query's earliest to itself.
        blocks = position[::block] // block
        first_block = earliest[::block] // block
        key_blocks = (first_block[:, None] + blocks) % blocks.shape[0]
        tables = (blocks + 1 - first_block)[None, None], key_blocks[None, None].int()
        mask = BlockMask.from_kv_blocks(*tables, BLOCK_SIZE=block, mask_mod=is_visible, seq_lengths=(length, length))

        def flex(q: Tensor, k: Tensor, v: Tensor, score_mod: Any) -> tuple[Tensor, Tensor]:
            def with_batch_axis(score: Tensor, batch: Tensor, head: Tensor, query: Tensor, key: Tensor) -> Tensor:
                return score_mod(score, head, query, key)

            v_dim = v.shape[-1]
            q, k, v = (widened(x, 16).transpose(0, 1)[None] for x in (q, k, v))  # (1, H, T, D)
            result: Any = flex_attention(q, k, v, with_batch_axis, mask, scale=1.0, return_aux=AuxRequest(lse=True))
            y, more = result
            return y[0].transpose(0, 1)[..., :v_dim], more.lse[0].T

        return flex

    def previous(self, x: Tensor) -> Tensor:
        """Row t - 1 at row t; at Context.first it means nothing. Look back through this, and the KV cache will work."""
        return x.roll(1, 0)

    def qkv(self, attention: Attention, x: Tensor, inputs: AttentionInputs, first: Tensor) -> Sequence[Tensor]:
        return attention.qkv(x, inputs, first, self)

    def mlp(self, mlp: MLP, x: Tensor) -> Tensor:
        return mlp(x, self)

    def experts(self, experts: Experts, x: Tensor, choice: Tensor) -> Tensor:
        """A ReLU-squared MLP whose weights are each token's choice, (T,), among the experts'."""
        weights = list(zip(experts.up, experts.down, strict=True))

        def expert(x: Tensor, up: Tensor, down: Tensor) -> Tensor:
            return F.relu(F.linear(x, up)).square() @ down

        # To give each expert only its own tokens, the host must count them. A GPU should not wait for that.
        if not x.is_cpu:
            chosen = [(choice == i)[:, None] for i in range(len(weights))]  # each (T, 1)
            outputs = (mask * expert(x, *pair) for mask, pair in zip(chosen, weights, strict=True))
            return functools.reduce(torch.add, outputs)

        order = choice.argsort(stable=True)
        counts = choice.bincount(minlength=len(weights)).tolist()
        groups = x.index_select(0, order).split(counts)
        by_expert = [expert(tokens, *pair) for tokens, pair in zip(groups, weights, strict=True)]
        return torch.cat(by_expert).index_select(0, order.argsort())

    def copy_mass(self, q: Tensor, k: Tensor, sink_scores: Tensor, copy_inputs: CopyInputs) -> Tensor:
        """(T, 2): the pointer's weight on the positions that hold the next token, and its weight on the sink."""
        masses = []
        for start, first in zip(range(0, len(q), 256), copy_inputs.earliest[::256].tolist(), strict=True):
            queries = slice(start, start + 256)  # a few at a time, against only the keys in their reach
            keys = slice(first, start + 256)
            index = torch.arange(first, min(len(q), keys.stop), device=q.device)
            visible = (copy_inputs.earliest[queries, None] <= index) & (index < index[start - first :, None])
            weights, sink = pointer_weights(q[queries], k[keys], sink_scores[queries], visible)
            right = copy_inputs.tokens[keys] == copy_inputs.next_tokens[queries, None]
            masses.append(torch.stack(((weights * right).sum(1), sink), 1))
        return torch.cat(masses)

    def loop(self, one_pass: Callable[[Tensor], Tensor], x: Tensor, passes: int, context: Context) -> Tensor:
        for _ in range(passes):
            x = one_pass(x)
        return x

    def fused(self, function: Callable[..., Any], *args: Any) -> Any:
        """A piece that many layers share, and so is worth compiling even where the whole model is not."""
        return function(*args)

    def features(self, model: GPT, batch: Batch, plan: Plan, tables: Tables) -> Features:
        """The forward pass of training. The faster way is one compiled graph."""
        return model.features(batch, plan, tables)

    def train_losses(self, model: GPT, states: Tensor, targets: Targets) -> Tensor:
        """The faster way takes a few positions at a time, so that (T, V) logits never exist all at once."""
        return model.train_losses(states, targets)

    def val_losses(self, model: GPT, states: Tensor, targets: Targets) -> Tensor:
        return model.val_losses(states, targets)


# ----------------------------------------------------------------------------------------------------------------------
# 5. Loss

CAP_SHIFT = 5.0
CAP_WIDTH = 7.5


def softcap(logits: Tensor, cap: float) -> Tensor:
    """cap * sigmoid((z + 5) / 7.5). Bounded logits keep a high learning rate stable."""
    logits = logits.to(torch.promote_types(logits.dtype, torch.float32))  # bfloat16 is too coarse from here on
    return cap * torch.sigmoid((logits + CAP_SHIFT) / CAP_WIDTH)


def lm_loss(logits: Tensor, ids: Tensor, weights: Tensor) -> Tensor:
    """A weighted sum of K cross-entropies at each position. logits: (T, V); ids and weights: (T, K) -> (T,)."""
    log_z = logits.logsumexp(1, keepdim=True)
    cross_entropies = log_z - logits.gather(1, ids)
    return (weights * cross_entropies).sum(1)


def next_token_with_pointer(logits: Tensor, targets: Targets) -> tuple[Tensor, Tensor]:
    """The next token's log-probability under the softmax, and its probability under the mixture. Each is (T,)."""
    assert targets.copy_mass is not None
    log_probabilities = logits.log_softmax(1)
    log_softmax = log_probabilities.gather(1, targets.ids[:, :1])[:, 0]
    log_alpha = log_probabilities[:, targets.gate]
    copied, sink = targets.copy_mass.unbind(1)
    return log_softmax, mixture(log_softmax.exp(), log_alpha.exp(), copied, sink)


def mixture(softmax: Tensor, alpha: Tensor, copied: Tensor, sink: Tensor) -> Tensor:
    """A token's probability under the copy pointer, from the softmax's for it and the pointer's weight on it.

    The softmax gives `alpha` to the gate, an id that is no token. The pointer hands that out, and what it leaves on its
    sink goes back to the softmax's other ids.
    """
    return softmax * (1 + alpha * sink / (1 - alpha).clamp(min=1e-6)) + alpha * copied


def balance_loss(routing: Tensor) -> Tensor:
    """As in Switch Transformers: (T, layers, E) -> a term for each layer, which is 1 if its experts are used evenly."""
    experts = torch.arange(routing.shape[2], device=routing.device)
    share_of_tokens = (routing.argmax(2, keepdim=True) == experts).float().mean(0)
    return len(experts) * (share_of_tokens * routing.mean(0)).sum(1)


class Targets(NamedTuple):
    """What T positions should predict. Training has up to K = 4 targets: the next three tokens, and the first's prefix.

    Those run on across the ends of documents, but not past that of the micro-batch.
    """

    ids: Tensor  # (T, K): token ids or, if there are candidates, indices into those
    weights: Tensor  # (T, K): the plan's, and zero where there is no target
    # The token ids of a sampled softmax: every next token, plus negatives that walk evenly through the vocabulary.
    candidates: Tensor | None  # None for the whole vocabulary, as in every validation
    gate: int | None = None  # with a copy pointer, its gate's place among the logits
    copy_mass: Tensor | None = None  # (T, 2), from Pointer.forward
    head_grad_mask: Tensor | None = None  # (T,), from head_grad_positions
    stands_for: Tensor | None = None  # for each candidate, from weighted_candidates
    pair_mask: Tensor | None = None  # (T, V / 8), a bit for each token that cannot come next


def training_targets(next_tokens: np.ndarray, plan: Plan, prefixes: Prefixes) -> tuple[np.ndarray, list[float]]:
    """From a micro-batch's next tokens, (T,): each position's targets, (T, K), with -1 for none; and their weights."""
    columns = []
    for ahead in range(len(plan.future_weights)):  # multi-token prediction
        padded = np.append(next_tokens, np.full(ahead, -1))
        columns.append(padded[ahead:])
    weights = list(plan.future_weights)
    if plan.prefix_weight:
        columns.append(prefixes[next_tokens])
        weights.append(plan.prefix_weight)
    return np.stack(columns, 1), weights


def needed_candidates(config: Config, targets: np.ndarray, size: int) -> tuple[np.ndarray, int]:
    """(V,), true for what a sampled softmax must hold: every target, and any gate. Then a size that has room for it."""
    chosen = np.zeros(config.padded_vocab, bool)
    chosen[targets] = True
    if config.recipe.pointer:
        chosen[config.vocab_size] = True
    least = max(size, int(chosen.sum()))
    return chosen, next(larger for larger in softmax_sizes(config) if larger >= least)


def sampled_candidates(config: Config, targets: np.ndarray, size: int, cursor: int) -> tuple[np.ndarray | None, int]:
    """The tokens of a sampled softmax: the needed ones, and negatives. None means the full softmax.

    Negatives are taken in order from one fixed permutation of the vocabulary, so all are sampled about equally.
    `cursor` is the place in it. Returns the next one too, which is further on than it needs to be, as in the record.
    """
    vocab = config.padded_vocab
    chosen, size = needed_candidates(config, targets, size)
    if size == vocab:
        return None, cursor

    upcoming = 20_011 * np.arange(cursor, cursor + size) % vocab  # a permutation, since that number is a prime
    negatives = upcoming[~chosen[upcoming]][: size - int(chosen.sum())]
    chosen[negatives] = True
    if len(negatives):
        stride = min(vocab, int(1.7 * len(negatives)) + 256)
        cursor = (cursor + stride) % vocab
    return np.flatnonzero(chosen), cursor


def weighted_candidates(config: Config, targets: np.ndarray, size: int, commonest: np.ndarray, draw: int) -> Any:
    """--weighted-negatives: the candidates in rising order, and how many tokens each stands for. Or None twice.

    The ids that are not needed are cut into runs, and one negative is drawn from each. It counts for its whole run, so
    the softmax's sum is unbiased, and training need not end on the full softmax. The first runs are the shortest, and
    `commonest` has all the ids in the order of their frequency.
    """
    chosen, size = needed_candidates(config, targets, size)
    if size == config.padded_vocab:
        return None, None
    others = commonest[~chosen[commonest]]
    count = size - int(chosen.sum())
    run = np.arange(count + 1)
    edges = run + np.round((len(others) - count) * (run / max(1, count)) ** 3).astype(np.int64)
    negatives = others[np.random.default_rng([config.seed, draw]).integers(edges[:-1], edges[1:])]

    stands_for = chosen.astype(np.float32)
    stands_for[negatives] = np.diff(edges)
    candidates = np.flatnonzero(stands_for)
    return candidates, stands_for[candidates]


def head_grad_positions(length: int, draw: int) -> np.ndarray:
    """(T,), true at one position of every four. A hash picks them, so a resumed run has no generator to restore."""
    groups = np.arange(length // 4, dtype=np.uint32)
    z = groups ^ np.uint32((draw + 72821) * 0x9E3779B9 % 2**32)
    z = (z ^ z >> 16) * np.uint32(0x85EBCA6B)
    z = (z ^ z >> 13) * np.uint32(0xC2B2AE35)
    return (((z ^ z >> 16) % 4)[:, None] == np.arange(4)).ravel()


class SampledHeadGrad(torch.autograd.Function):
    """F.linear(states, head), with an unbiased estimate of the head's gradient, for a quarter of the products.

    The logits' gradient is negative only at a few targets, and that part stays exact, as does the gate's. The positive
    part is dense and smooth, so one drawn position stands for four.
    """

    @staticmethod
    def forward(ctx: Any, states: Tensor, head: Tensor, drawn: Tensor, gate: int | None) -> Tensor:
        ctx.save_for_backward(states, head, drawn)
        ctx.gate = gate
        return F.linear(states, head)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, Tensor, None, None]:
        states, head, drawn = ctx.saved_tensors
        estimate = 4 * drawn[:, None] * grad.clamp(min=0) + grad.clamp(max=0)
        if ctx.gate is not None:
            estimate[:, ctx.gate] = grad[:, ctx.gate]
        return grad @ head, estimate.T @ states, None, None


def unpack_bits(packed: Tensor) -> Tensor:
    """(T, n) bytes -> (T, 8 n) booleans, the lowest bit first."""
    every_byte = torch.arange(256, device=packed.device)[:, None]
    bits = (every_byte >> torch.arange(8, device=packed.device) & 1).bool()
    return bits.view(torch.int64)[packed.flatten().int(), 0].view(torch.bool).view(len(packed), -1)


# ----------------------------------------------------------------------------------------------------------------------
# 6. Update rules
#
# A rule is a function that changes some weights and their optimizer state in place. It knows nothing of other GPUs.
# A recipe's groups say which parameters get which rule, by its name in UPDATE_RULES, at the end of this section.
# A rule does everything itself: GRAD_SCALE, the rate (a base rate of Config, times now.lr, times p.lr_mul), and the
# decay. The matrices' groups have a beta1 of 0, since Muon takes now.momentum. To write one, copy adam_step.

GRAD_SCALE = 1 / 8  # the record averages the summed losses of 8 GPUs; we divide by 8 on any number of them

# Polar Express: (a, b, c) for five Newton-Schulz steps, X <- a X + (b A + c A^2) X with A = X X^T.
POLAR_EXPRESS = (
    (8.156554524902461, -22.48329292557795, 15.878769915207462),
    (4.042929935166739, -2.808917465908714, 0.5000178451051316),
    (3.8916678022926607, -2.772484153217685, 0.5060648178503393),
    (3.285753657755655, -2.3681294933425376, 0.46449024233003106),
    (2.3465413258596377, -1.7097828382687081, 0.42323551169305323),
)
# ANVIL takes six such steps, or four: Recipe.anvil_rounds.
ANVIL_STEPS = {
    6: (
        (3.923798038567, -6.095026865488, 3.905234618423),
        (3.278126713798, -3.328923386476, 0.989127286973),
        (3.505298394150, -5.137358782410, 1.968325560615),
        (2.815058591845, -3.685181239622, 1.417196497642),
        (2.245503932403, -2.443826979899, 0.963091710461),
        (2.256537145403, -2.166840097229, 0.929501253245),
    ),
    4: (
        (8.057967458384, -22.052383339291, 15.540875280932),
        (3.929245019706, -2.754491513849, 0.497237282013),
        (3.477283617853, -2.503541192905, 0.479259394356),
        (2.507712624527, -1.782373685650, 0.401358534767),
    ),
}
# The six steps diverge from a singular value of 0.9525. An update of rank one starts at 0.9524, and bfloat16 rounds it
# over that edge. So they are given none above this. The four steps have room up to 1.02.
SIX_STEPS_LIMIT = 0.92


class Parameters(NamedTuple):
    """Parameters that share a rule, perhaps of different groups. UpdateRule.takes says how they are laid out."""

    weight: Tensor  # what the model reads. A rule for matrices changes `master`, and ends by copying that here
    master: Tensor  # for matrices, a float32 copy, since bfloat16 would lose small updates; otherwise `weight` itself
    grad: Tensor  # of the summed loss, over all ranks and since the last update
    state: dict[str, Tensor]
    # From each parameter's Group. Each broadcasts against `weight`.
    beta1: Tensor
    beta2: Tensor
    lr_mul: Tensor
    wd_mul: Tensor
    # 1 - beta^n at the n-th update, this one included: Adam's bias corrections.
    bias1: Tensor
    bias2: Tensor


class StepScalars(NamedTuple):
    """The schedule at this update. These are tensors of shape (): use them in arithmetic, not in an `if`."""

    lr: Tensor  # Plan.lr
    momentum: Tensor  # Plan.momentum
    fast_beta: Tensor  # Plan.fast_beta
    fast_share: Tensor  # Plan.fast_share
    slowdown: Tensor  # Plan.slowdown, for a group that slows; otherwise 1
    age: Tensor  # the sum of that over the group's updates, this one included


def orthogonalise(x: Tensor, steps: Sequence[tuple[float, float, float]], limit: float | None = None) -> Tensor:
    """Newton-Schulz, on each of (n, rows, columns) matrices of norm at most 1: push its singular values toward 1.

    A matrix that may have one above `limit` is first scaled down. That takes nearly all of its norm in one direction.
    """
    tall = x.shape[1] >= x.shape[2]  # then use A = X^T X, the smaller of the two, and multiply from the right
    for step, (a, b, c) in enumerate(steps):
        gram = x.mT @ x if tall else x @ x.mT
        if step == 0 and limit is not None:
            largest = gram.float().norm(dim=(1, 2), keepdim=True).sqrt()  # (n, 1, 1); no singular value is larger
            shrink = (limit / largest).clamp(max=1)
            x = (shrink * x).to(x.dtype)
            gram = (shrink.square() * gram).to(x.dtype)
        polynomial = torch.baddbmm(gram, gram, gram, beta=b, alpha=c)
        x = torch.baddbmm(x, x, polynomial, beta=a) if tall else torch.baddbmm(x, polynomial, x, beta=a)
    return x


def normalise_neurons(x: Tensor, variance: Tensor, beta2: Tensor) -> Tensor:
    """NorMuon: even out the neurons, with a second moment for each. `variance` is (n, rows, 1) or (n, 1, columns)."""
    axis = 2 if variance.shape[2] == 1 else 1
    mean_square = x.float().square().mean(axis, keepdim=True)
    variance.lerp_(mean_square, 1 - beta2)
    evening = variance.clamp(min=1e-10).rsqrt()

    # Then give each matrix its Frobenius norm back.
    norm_before = (mean_square.sum((1, 2), keepdim=True) * x.shape[axis]).sqrt()
    norm_after = ((mean_square * evening**2).sum((1, 2), keepdim=True) * x.shape[axis]).sqrt()
    return x * (evening * norm_before / norm_after.clamp(min=1e-10))


def muon_step(p: Parameters, config: Config, now: StepScalars) -> None:
    """Muon, in its NorMuon form, on (n, rows, columns) matrices."""
    # Nesterov momentum.
    grad = p.grad.float() * GRAD_SCALE
    momentum = p.state["momentum"].lerp_(grad, 1 - now.momentum)
    x = grad.lerp(momentum, now.momentum)

    x = x / (1.02 * x.norm(dim=(1, 2), keepdim=True) + 1e-6)
    update = normalise_neurons(orthogonalise(x.to(p.weight.dtype), POLAR_EXPRESS), p.state["variance"], p.beta2)

    # The decay is multiplied by the learning rate twice, so it fades faster in the cooldown.
    rows, columns = p.weight.shape[1:]
    base_lr = config.muon_lr * now.lr
    lr = base_lr * max(1, rows / columns) ** 0.5 * p.lr_mul
    decay = base_lr * config.muon_weight_decay * p.wd_mul

    # Cautious weight decay: only where the update shrinks the weight too.
    shrinking = update * p.master >= 0
    p.master.sub_(lr * (update + decay * p.master * shrinking))
    p.weight.copy_(p.master)


def muon_state(zeros: Tensor) -> dict[str, Tensor]:
    """The neurons are the rows, or the columns if there are more of those."""
    rows, columns = zeros.shape[1:]
    return {"momentum": zeros, "variance": zeros.sum(2 if rows >= columns else 1, keepdim=True)}


def truncate(weight: Tensor, master: Tensor) -> None:
    """With ANVIL, a bfloat16 weight is the upper half of its float32 master's bits: cut off, not rounded."""
    if weight.dtype == torch.bfloat16:
        master = (master.view(torch.int32) & -(2**16)).view(torch.float32)
    weight.copy_(master)


def anvil_step(p: Parameters, config: Config, now: StepScalars, rate_by_shape: bool, experts: bool) -> None:
    """ANVIL is Muon with a momentum that blends a fast and a slow average. The slow one also gates the decay."""
    grad = p.grad.float() * GRAD_SCALE
    fast = p.state["fast"].lerp_(grad, 1 - now.fast_beta)
    slow = p.state["slow"].lerp_(grad, 1 - config.anvil_slow_beta)
    x = grad.lerp(slow.lerp(fast, now.fast_share), now.momentum)

    # An expert that saw one token has an update of rank one, whose singular value is all of its norm: leave more room.
    x = x / ((1.1 if experts else 1.05) * x.norm(dim=(1, 2), keepdim=True) + 1e-6)

    rounds = config.recipe.anvil_rounds
    x = orthogonalise(x.to(p.weight.dtype), ANVIL_STEPS[rounds], limit=SIX_STEPS_LIMIT if rounds == 6 else None)
    update = normalise_neurons(x, p.state["variance"], p.beta2)

    rows, columns = p.weight.shape[1:]
    base_lr = config.muon_lr * now.lr
    lr = base_lr * p.lr_mul * ((rows / columns) ** 0.5 if rate_by_shape else 1)
    decay = base_lr * config.muon_weight_decay * p.wd_mul
    shrinking = slow * p.master >= 0
    p.master.sub_(lr * (update + decay * p.master * shrinking))
    truncate(p.weight, p.master)


def anvil_rule(neurons: Literal["rows", "columns"], rate_by_shape: bool = False, experts: bool = False) -> UpdateRule:
    """`neurons` is the axis that keeps second moments, and `rate_by_shape` scales the rate by sqrt(rows / columns).

    Unlike Muon's, these go by what a matrix is for: a narrow v or o would mislead by its shape. Give a new matrix
    anvil_mlp.
    """

    def state(zeros: Tensor) -> dict[str, Tensor]:
        variance = zeros.sum(2 if neurons == "rows" else 1, keepdim=True)
        return {"fast": zeros, "slow": zeros.clone(), "variance": variance}

    step = functools.partial(anvil_step, rate_by_shape=rate_by_shape, experts=experts)
    return UpdateRule(step, state, takes="matrices", store=truncate)


def adam_step(p: Parameters, config: Config, now: StepScalars) -> None:
    """Adam, with cautious weight decay."""
    grad = p.grad.float() * GRAD_SCALE
    mean = p.state["mean"].lerp_(grad, 1 - p.beta1)
    variance = p.state["variance"].lerp_(grad.square(), 1 - p.beta2)

    lr = config.adam_lr * now.lr * p.lr_mul
    update = lr * p.bias2.sqrt() / p.bias1 * mean / (variance.sqrt() + 1e-10)
    decay = lr * lr * config.adam_weight_decay * p.wd_mul
    shrinking = update * p.weight > 0
    p.weight.copy_(p.weight - update - decay * p.weight * shrinking)


def adam_state(zeros: Tensor) -> dict[str, Tensor]:
    return {"mean": zeros, "variance": zeros.clone()}


def row_adam_step(p: Parameters, config: Config, now: StepScalars) -> None:
    """Adam with no momentum and one second moment per row, for a table that is too large for more.

    It sees only the rows that were read. So each keeps its `age`, and makes up for the decay of its second moment over
    the updates that it has missed.
    """
    missed = (now.age - p.state["age"]) / now.slowdown - 1
    variance = p.state["variance"].mul_(p.beta2**missed)
    p.state["age"].copy_(now.age)

    grad = p.grad.float() * GRAD_SCALE
    variance.lerp_(grad.square().mean(1, keepdim=True), 1 - p.beta2)
    lr = config.adam_lr * now.lr * p.lr_mul
    update = lr * p.bias2.sqrt() * grad / (variance.sqrt() + 1e-10)
    decay = lr * lr * config.adam_weight_decay * p.wd_mul
    shrinking = update * p.weight > 0
    p.weight.copy_(p.weight - update - decay * p.weight * shrinking)


def row_adam_state(zeros: Tensor) -> dict[str, Tensor]:
    return {"variance": zeros.sum(1, keepdim=True), "age": zeros.sum(1, keepdim=True)}


def clip_factor(squared_norm: Tensor, limit: float) -> Tensor:
    """--grad-clip: what multiplies all the gradients that a step applies, given their squared norm together."""
    return (limit / squared_norm.sqrt()).clamp(max=1)


class UpdateRule(NamedTuple):
    step: Callable[[Parameters, Config, StepScalars], None]
    # From float32 zeros of the weights' shape to the rule's state, which starts at zero and keeps the first axis.
    state: Callable[[Tensor], dict[str, Tensor]]
    # "matrices": (n, rows, columns), where each expert, and each pair of heads in q and k, is a matrix of its own.
    # "elements": parameters of any shape and group, flattened, padded and cut into rows. Treat each element alone: a
    # norm or a mean would mix parameters, so for those take "matrices".
    # "rows": those rows of the n-gram table that were read since its last update.
    takes: Literal["matrices", "elements", "rows"] = "elements"
    every: int = 1  # steps between updates; gradients add up in between
    store: Callable[[Tensor, Tensor], Any] = Tensor.copy_  # (weight, master): that copy, for loading a checkpoint


UPDATE_RULES = {
    "muon": UpdateRule(muon_step, muon_state, takes="matrices"),
    "anvil_qk": anvil_rule(neurons="columns"),
    "anvil_vo": anvil_rule(neurons="rows"),
    "anvil_mlp": anvil_rule(neurons="rows", rate_by_shape=True),
    "anvil_experts": anvil_rule(neurons="rows", rate_by_shape=True, experts=True),
    "adam": UpdateRule(adam_step, adam_state, every=2),  # its big tables then travel between GPUs half as often
    "row_adam": UpdateRule(row_adam_step, row_adam_state, takes="rows", every=2),
}


# ----------------------------------------------------------------------------------------------------------------------
# 7. Training
#
# Training is data-parallel, as with nanoGPT's DDP. `world` is this process among the others: its rank and their number.
# One step goes like this:
#
#     plan_step             gives the lengths, windows and rates
#     Loader.training       packs documents into micro-batches, and turns each into a Batch, hashes and targets included
#     Optimizer.fetch_rows  brings in the rows of the n-gram table that those read
#     forward_backward      runs GPT.loss and its backward pass on each
#     Optimizer.step        sums the ranks' gradients, and applies the rules that are due: ANVIL's at every step, and
#                           Adam's at every second. It also unties the embedding, keeps the averages at average_rate,
#                           and blends them in after the last step


def train(trainer: Trainer, log: Log, progress: Progress, position: Position, hooks: Hooks) -> int:
    """The training loop: from `progress`, and from `position` in the data, to the end. Returns the exit status.

    As in the speedrun, the clock stops for validations and checkpoints.
    """
    config = trainer.config
    clock = Clock(trainer.world, progress)

    def validate(pair_mask: Tensor | None) -> None:
        plan = validation_plan(config, progress.step)
        pair_mask = mask_if_it_holds(pair_mask, trainer.loader.validation_tokens(), trainer.notes)
        timed = progress.step == config.steps and config.ngram  # record 92's clock counts loading its last validation
        losses = trainer.validate(plan, clock=clock if timed else None, pair_mask=pair_mask)
        log.step(progress.step, progress.seconds, losses["val_loss"])
        log.line(f"  train_loss:{progress.train_loss:.4f} {trainer.diagnostics()}")
        hooks.validated(plan, losses)

    with hooks.running(), without_gc_pauses():
        if progress.step < config.steps and hooks.owes_validation():
            validate(pair_mask=None)
            hooks.end_pause(position)

        clock.start()
        hooks.started()
        if progress.step == 0:  # the records build this table on the clock, so do not keep the one from warm-up
            trainer.loader.prefixes = prefix_table(config)
        if progress.step == config.steps:  # the run was resumed from its last checkpoint
            validate(hooks.pair_mask())
            hooks.end_pause(position)

        plans = (plan_step(config, step) for step in range(progress.step, config.steps))
        for plan, work, next_position in trainer.loader.training(plans, position):
            loss = trainer.step(work, plan)
            progress.step += 1
            log.step(progress.step, clock.read())
            wants_pause = hooks.stepped(plan, loss, clock.read())

            validating = validates_after(config, progress.step)
            if not (validating or wants_pause):
                continue

            pair_mask = hooks.pair_mask() if progress.step == config.steps else None
            hooks.catch_up()
            clock.stop()
            hooks.save(next_position)  # first, so that a validation that runs out of memory cannot lose the run
            if validating:
                validate(pair_mask)
            if exit_status := hooks.end_pause(next_position):
                return exit_status
            clock.start()

    allocated, reserved = peak_memory_mib(trainer.world.device)
    log.line(f"peak memory allocated: {allocated} MiB reserved: {reserved} MiB")
    return 0


def validates_after(config: Config, step: int) -> bool:
    return step in (0, config.steps) or (config.val_every > 0 and step % config.val_every == 0)


@dataclass
class Progress:
    step: int = 0  # updates done
    seconds: float = 0.0  # on the clock
    train_loss: float = math.nan  # of the latest step


class Trainer:
    """The model, its optimizer and its data."""

    def __init__(self, config: Config, world: World, kernels: CompiledKernels, loader: Loader) -> None:
        self.config = config
        self.world = world
        self.kernels = kernels
        self.loader = loader
        self.notes: list[str] = []  # warnings and fallbacks that have yet to be logged
        self.model = GPT(config, kernels, world.size)
        self.optimizer = self.new_optimizer()  # applies UPDATE_RULES, as the groups say

    def new_optimizer(self) -> Optimizer:
        return Optimizer(self.config, self.model, self.world, self.kernels)

    def step(self, work: LocalBatches, plan: Plan) -> Tensor:
        """One training step. Returns this rank's part of the mean loss, and does not wait for the GPU."""
        ngram_rows = self.optimizer.fetch_rows(work)
        loss = self.accumulate(work, plan, ngram_rows)
        # Each .grad is still this rank's alone here, and Adam's add up over two steps. So to clip, use --grad-clip.
        self.optimizer.step(plan)  # also zeroes the gradients that it has used
        return loss / sum(plan.micro_tokens)

    def accumulate(self, work: LocalBatches, plan: Plan, ngram_rows: Tensor | None) -> Tensor:
        """Gradient accumulation over this rank's micro-batches. Returns their summed loss."""
        loss = torch.zeros((), device=self.world.device)
        for batch in work.batches:
            loss += self.forward_backward(batch, plan, ngram_rows)
        return loss

    def forward_backward(self, batch: Batch, plan: Plan, ngram_rows: Tensor | None) -> Tensor:
        loss = self.model.loss(batch, plan, ngram_rows)
        loss.backward()
        return loss.detach()

    @torch.no_grad()
    def validate(
        self, plan: Plan, warmup: bool = False, clock: Clock | None = None, pair_mask: Tensor | None = None
    ) -> dict[str, float]:
        """The mean "val_loss" over all ranks and, with a `pair_mask`, the "unmasked_val_loss" too.

        With `warmup` it scores only a few micro-batches. A `clock` is charged with loading the batches and fetching
        their rows, but not with the forward passes.
        """
        masks = {"val_loss": pair_mask}
        if pair_mask is not None:
            masks["unmasked_val_loss"] = None
        totals = torch.zeros(len(masks), dtype=torch.float64, device=self.world.device)

        inputs: Iterator[tuple[LocalBatches, Tensor | None]]
        inputs = ((work, self.optimizer.fetch_rows(work)) for work in self.loader.validation_work(plan, warmup))
        if clock:
            inputs = clock.timing(inputs)

        model = self.model.eval()
        for work, ngram_rows in inputs:
            for batch in work.batches:
                states, copy_mass, _ = model.features(batch, plan, model.tables(plan, ngram_rows))
                for total, mask in zip(totals, masks.values(), strict=True):
                    targets = batch.targets[0]._replace(copy_mass=copy_mass)
                    if mask is not None:  # each position takes its own token's row
                        tokens = batch.tokens.distinct[batch.tokens.inverse]
                        targets = targets._replace(pair_mask=mask[tokens])
                    total += self.kernels.val_losses(model, states, targets).sum()
        model.train()

        scored = len(self.loader.validation_tokens()) - 1
        means = self.world.all_reduce(totals) / scored
        return dict(zip(masks, means.tolist(), strict=True))

    @functools.cached_property
    def warm_up_plans(self) -> list[Plan]:
        plans = kinds_of_step(self.config)
        if self.world.device.type == "cpu" and not (self.kernels.backend or self.kernels.cuda_graphs):
            return [plans[0], plans[-1]]  # there is nothing to prepare, but a lack of memory should show now
        return plans

    def warm_up(self) -> float:
        """Run each kind of step once, off the clock, and change nothing. Returns the first batch's training loss."""
        config = self.config
        device = self.world.device
        losses = []
        with keeping_buffers(self.model):
            for plan in self.warm_up_plans:
                ((_, work, _),) = self.loader.training([plan], Position())
                loss = self.accumulate(work, plan, self.optimizer.fetch_rows(work))
                losses.append(loss / sum(plan.micro_tokens))
                self.optimizer.warm_up(plan)

            self.validate(validation_plan(config, 0), warmup=True)
            mask = None
            if has_pair_mask(config) and device.type == "cuda":  # it will need room there
                mask = torch.zeros(config.padded_vocab, config.padded_vocab // 8, dtype=torch.uint8, device=device)
            self.validate(validation_plan(config, config.steps), warmup=True, pair_mask=mask)
        return self.world.all_reduce(losses[0]).item()

    @torch.no_grad()
    def diagnostics(self) -> str:
        """For the log: how far the loop's gate and the smear gate have opened."""
        model = self.model
        loop_gate = model.loop.gate.tanh().abs() if model.loop else torch.zeros(1)
        smear = model.smear.scale.item() if model.smear else 0.0
        return f"gate_mean:{loop_gate.mean().item():.4f} gate_max:{loop_gate.max().item():.4f} smear:{smear:.4f}"


@dataclass
class Hooks:
    """What the loop tells and asks, in its order. These do the least: the package's add metrics and resuming."""

    trainer: Trainer
    log: Log
    progress: Progress

    def running(self) -> contextlib.AbstractContextManager[None]:
        """This is entered around the whole loop."""
        return contextlib.nullcontext()

    def owes_validation(self) -> bool:
        """Does the loop begin with one?"""
        return self.progress.step == 0

    def started(self) -> None:
        """The clock has begun to run."""

    def stepped(self, plan: Plan, loss: Tensor, seconds: float) -> bool:
        """This is on the clock, so it must not wait for the GPU. Returns whether it wants a pause."""
        self.loss = loss
        return False

    def pair_mask(self) -> Tensor | None:
        """For the last validation. The clock counts this, as it does in the records."""
        if not has_pair_mask(self.trainer.config):
            return None
        return pair_mask(self.trainer.config, self.trainer.world.device)

    def catch_up(self) -> None:
        """The clock is about to stop, so this may wait."""
        self.progress.train_loss = self.trainer.world.all_reduce(self.loss).item()

    def save(self, position: Position) -> None:
        config = self.trainer.config
        if self.progress.step == config.steps and config.checkpoint_at_end:
            obstacle = "it was trained without the package; --init-from starts a new run from its weights"
            save_checkpoint(self.trainer, self.log, self.progress, position, not_resumable=obstacle)

    def validated(self, plan: Plan, losses: dict[str, float]) -> None:
        if "unmasked_val_loss" in losses:
            self.log.line(f"  unmasked_val_loss:{losses['unmasked_val_loss']:.4f}")
        while self.trainer.notes:
            self.log.line(self.trainer.notes.pop(0))
        require(math.isfinite(losses["val_loss"]), f"non-finite validation loss at step {plan.step}")

    def end_pause(self, position: Position) -> int:
        """Returns an exit status, or 0 to go on."""
        return 0


# ----------------------------------------------------------------------------------------------------------------------
# 8. Errors and small helpers


class UsageError(Exception):
    """Something the user can put right. It is shown as one line, with no traceback."""


def require(holds: object, message: str) -> None:
    if not holds:
        raise UsageError(message)


def flag(name: str) -> str:
    return "--" + name.replace("_", "-")


def one_line(problem: BaseException) -> str:
    return f"{type(problem).__name__}: {' '.join(str(problem).split())[:200]}"


@contextlib.contextmanager
def seeded(seed: int) -> Iterator[None]:
    """Seed the CPU's random generator for a block, and then leave it as it was."""
    with torch.random.fork_rng(devices=[]):
        torch.default_generator.manual_seed(seed)
        yield


def to_device(array: np.ndarray, device: torch.device) -> Tensor:
    """Copy to the device, without waiting for it."""
    tensor = torch.from_numpy(np.ascontiguousarray(array))
    if device.type == "cuda":
        tensor = tensor.pin_memory()
    return tensor.to(device, non_blocking=True)


@contextlib.contextmanager
def naming_errors_of(path: Path, comfort: str = "") -> Iterator[None]:
    """Name the file in any error that writing it brings."""
    try:
        yield
    except (OSError, RuntimeError) as error:
        cause: BaseException = error
        while not isinstance(cause, OSError) and cause.__context__:  # torch.save buries the reason
            cause = cause.__context__
        full = "the disk is full: " if getattr(cause, "errno", 0) in (errno.ENOSPC, errno.EDQUOT) else ""
        raise UsageError(f"{full}cannot write {path} ({cause}){comfort}") from error


@contextlib.contextmanager
def keeping_buffers(model: GPT) -> Iterator[None]:
    """Undo what a block does to a fork's buffers, such as a bias that follows the experts' load."""
    before = {name: buffer.clone() for name, buffer in trained_buffers(model).items()}
    yield
    for name, buffer in trained_buffers(model).items():
        if name in before:
            buffer.detach().copy_(before[name])


def trained_buffers(model: GPT) -> dict[str, Tensor]:
    """Those that a fork has added with register_buffer, and that belong in a state_dict. The signs never change."""
    kept = model.state_dict(keep_vars=True).keys() - {"bigram.signs", "ngram.signs"}
    return {name: buffer for name, buffer in model.named_buffers() if name in kept}


# ----------------------------------------------------------------------------------------------------------------------
# 9. torch.compile


@dataclass(eq=False)
class CompiledKernels(Kernels):
    """Kernels, with torch.compile and a loss that fits the memory. It computes nothing in a way of its own."""

    device: torch.device
    dtype: torch.dtype = torch.float32
    backend: str | None = None  # of torch.compile
    flash_attention: bool = False
    cuda_graphs: bool = False  # only the package replays any. The batches' shapes and addresses then stay fixed

    def summary(self) -> str:
        precision = str(self.dtype).removeprefix("torch.")
        attention = "flash" if self.flash_attention else "plain"
        return f"precision={precision} attention={attention} loss=plain compile={self.backend or 'off'}"

    @property
    def whole_graph(self) -> bool:
        """Is the model one compiled graph? Plain attention's shapes follow the documents, so with that it cannot be."""
        return bool(self.backend) and self.flash_attention

    @property
    def compiles_pointer(self) -> bool:
        """Kernels.copy_mass reads its bounds from the device, which would break that graph. So it runs afterwards."""
        return False

    def compiled(self, function: Callable[..., Any]) -> Callable[..., Any]:
        """The function, compiled for fixed shapes."""
        return _compiled(function, self.backend) if self.backend else function

    def run(self, function: Callable[..., Any], *args: Any) -> Any:
        """Call the function, compiled for any length of its arguments' first axis."""
        if self.backend:
            mark_lengths_dynamic(args)
        return self.compiled(function)(*args)

    def fused(self, function: Callable[..., Any], *args: Any) -> Any:
        """Only such pieces: a CPU takes longer to compile any other than it wins back."""
        if torch.compiler.is_compiling() or not torch.is_grad_enabled():
            return function(*args)
        return self.run(function, *args)

    def features(self, model: GPT, batch: Batch, plan: Plan, tables: Tables) -> Features:
        """One graph serves every stage, and both sides of the untying."""
        if not self.whole_graph:
            return super().features(model, batch, plan, tables)

        # Whatever varies must not be compiled in. So numbers become tensors or shapes, and lengths are marked.
        sizes = torch.empty(0, batch.max_seqlen, *plan.window_tokens.values(), device=self.device)
        for axis in range(1, sizes.ndim):
            torch._dynamo.maybe_mark_dynamic(sizes, axis)
        floats = {name: x for name, x in plan._asdict().items() if isinstance(x, float)}
        tensors: dict[str, Any] = {name: torch.full((), x, device=self.device) for name, x in floats.items()}
        plan = plan._replace(**tensors)
        mark_lengths_dynamic([part for name, part in batch._asdict().items() if not name.endswith("frequencies")])
        if model.ngram:
            mark_lengths_dynamic(tables.hashed)

        graph = self.compiled(_traced_features)
        if not model.pointer or self.compiles_pointer:
            return graph(model, batch, plan, tables, sizes)
        features = graph(model, batch._replace(copy_inputs=None), plan, tables, sizes)
        return features._replace(copy_mass=model.pointer(features.states, batch.copy_inputs, self))

    def train_losses(self, model: GPT, states: Tensor, targets: Targets) -> Tensor:
        """The backward pass computes each chunk's logits again, so that (T, V) of them never exist at once."""
        from torch.utils.checkpoint import checkpoint

        losses = functools.partial(self.run, Kernels.train_losses, self, model)
        return torch.cat([checkpoint(losses, *chunk, use_reentrant=False) for chunk in in_chunks(states, targets)])

    def val_losses(self, model: GPT, states: Tensor, targets: Targets) -> Tensor:
        return torch.cat([Kernels.val_losses(self, model, *chunk) for chunk in in_chunks(states, targets)])


def in_chunks(states: Tensor, targets: Targets) -> Iterator[tuple[Tensor, Targets]]:
    rows = 128 if states.is_cpu else 2048
    for start in range(0, len(states), rows):
        positions = slice(start, start + rows)
        yield states[positions], targets_at(targets, positions)


def choose_kernels(config: Config, device: torch.device) -> CompiledKernels:
    ampere_or_later = device.type == "cuda" and torch.cuda.get_device_capability(device) >= (8, 0)
    bfloat16 = config.precision == "bf16" or (config.precision == "auto" and ampere_or_later)
    return CompiledKernels(
        device,
        dtype=torch.bfloat16 if bfloat16 else torch.float32,
        backend="inductor" if config.compile else None,
        flash_attention=ampere_or_later and bfloat16 and config.flash_attention,
    )


@functools.cache
def _compiled(function: Callable[..., Any], backend: str) -> Callable[..., Any]:
    limits: Any = importlib.import_module("torch._dynamo").config
    limits.recompile_limit = max(limits.recompile_limit, 64)  # one function has a graph for each kind of argument
    return torch.compile(function, backend=backend, dynamic=False)  # the speedrun's rules allow no further options


def mark_lengths_dynamic(arguments: Any) -> None:
    """Have torch.compile build one graph for any length of these tensors' first axis."""
    dynamo = importlib.import_module("torch._dynamo")
    for leaf in torch.utils._pytree.tree_leaves(arguments):
        if isinstance(leaf, Tensor) and leaf.ndim:
            dynamo.maybe_mark_dynamic(leaf, 0)


def _traced_features(model: GPT, batch: Batch, plan: Plan, tables: Tables, sizes: Tensor) -> Features:
    """Kernels.features, as the compiler sees it. A number would be compiled in, so a stage's arrive as a shape."""
    _, max_seqlen, *windows = sizes.shape
    plan = plan._replace(window_tokens=dict(zip(plan.window_tokens, windows, strict=True)))
    return Kernels.features(model.kernels, model, batch._replace(max_seqlen=max_seqlen), plan, tables)


def targets_at(targets: Targets, positions: Any) -> Targets:
    """Those of some of the positions."""
    tensors = {name: x for name, x in targets._asdict().items() if isinstance(x, Tensor)}
    picked: Any = {name: x[positions] for name, x in tensors.items() if name not in ("candidates", "stands_for")}
    return targets._replace(**picked)


_SCALES = ("attention_scale", "narrow_attention_scale")  # of Plan: fixed for a stage


def per_step_scalars(plan: Plan) -> dict[str, float]:
    """The fields of a plan that change within a stage. A graph reads them from a tensor, or they would go stale."""
    floats = {name: x for name, x in plan._asdict().items() if isinstance(x, float) and name not in _SCALES}
    return {"step": plan.step} | floats


def work_key(plan: Plan) -> tuple[Any, ...]:
    """Plans with equal keys do the same work: they share a warm-up, a CUDA graph and a row of the benchmark."""
    changing = {*per_step_scalars(plan), "future_weights"}
    values = [value for name, value in plan._asdict().items() if name not in changing]
    values.append(bool(plan.prefix_weight))  # with a weight of zero, the loader leaves that target out
    return tuple(value.tobytes() if isinstance(value, np.ndarray) else repr(value) for value in values)


def kinds_of_step(config: Config) -> list[Plan]:
    """The first plan of each kind of work in the run."""
    kinds: dict[Any, Plan] = {}
    for step in range(config.steps):
        plan = plan_step(config, step)
        for size in softmax_sizes(config):
            if size >= plan.candidates:  # a micro-batch with many distinct targets moves up a size
                variant = plan._replace(candidates=size)
                kinds.setdefault(work_key(variant), variant)
    return list(kinds.values())


# ----------------------------------------------------------------------------------------------------------------------
# 10. Sharding the optimizer, as in ZeRO: each rank updates a part of the weights, and keeps state for that part alone


@dataclass(frozen=True)
class World:
    """This process among the others. With nobody to talk to, every collective is skipped."""

    device: torch.device
    rank: int = 0
    size: int = 1
    connected: bool = False

    def all_reduce(self, x: Tensor) -> Tensor:
        """The sum over the ranks, in place."""
        if self.connected:
            dist.all_reduce(x)
        return x

    def start_exchange(
        self, rows: Tensor, sent: list[int], received: list[int], out: Tensor | None = None
    ) -> tuple[Tensor, Any]:
        """All-to-all: `sent[r]` of the rows go to rank r, and `received[r]` come from it.

        Returns where they will arrive, and something to wait for.
        """
        if not self.connected:
            return rows if out is None else out.copy_(rows), None
        out = rows.new_empty(sum(received), rows.shape[1]) if out is None else out
        return out, dist.all_to_all_single(out, rows, received, sent, async_op=True)

    def start_gather(self, whole: Tensor, share: Tensor) -> Any:
        """All-gather: every rank gets the ranks' equal shards, end to end. Returns something to wait for."""
        all_gather = getattr(dist, "all_gather_single", None) or dist.all_gather_into_tensor
        return all_gather(whole, share, async_op=True)

    def collect(self, item: Any) -> list[Any]:
        """Every rank's item on rank 0, and nothing elsewhere."""
        if self.size == 1:
            return [item]
        items = [None] * self.size if self.rank == 0 else None
        dist.gather_object(item, items)
        return items or []

    def join(self, share: Tensor) -> Tensor:
        """The ranks' equal shards end to end, in rank 0's host memory."""
        if self.size == 1:
            return share.cpu()
        whole = share.new_empty(self.size * len(share) if self.rank == 0 else 0, *share.shape[1:])
        dist.gather(share, list(whole.chunk(self.size)) if self.rank == 0 else None)
        return whole.cpu()

    def join_in_turn(self, share: Tensor) -> Tensor:
        """The same where a shard is every `size`-th row of a table. The result is in the table's order."""
        shares = self.join(share).unflatten(0, (self.size, len(share) if self.rank == 0 else 0))
        return shares.transpose(0, 1).flatten(0, 1).contiguous()

    def on_first(self, action: Callable[[], Any]) -> Any:
        """Do something on rank 0 alone. All ranks get its result, or its error."""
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

    def barrier(self) -> None:
        """Wait until every rank is here, and its device has caught up."""
        self.all_reduce(torch.zeros(1, device=self.device))
        self.synchronize()


def wait(transfers: Iterable[Any]) -> None:
    for transfer in transfers:
        if transfer is not None:
            transfer.wait()


def cycle_steps(group: Group, plan: Plan) -> float:
    """The steps from one of the group's updates to the next."""
    return UPDATE_RULES[group.optimizer].every * (plan.slowdown if group.slows else 1)


def is_due(group: Group, plan: Plan) -> bool:
    """Does this step update the group?"""
    return (plan.step + 1) % cycle_steps(group, plan) == 0


class Bank:
    """Parameters laid end to end as equal units (matrices, or rows), so that one collective and one kernel serve all.

    `weights` and `grads` hold every unit, and the parameters are views of them. `weight`, `grad` and `state` hold
    this rank's shard. An update is: reduce-scatter the gradients, apply the rule to the shard, all-gather the weights.
    """

    def __init__(
        self, members: dict[str, tuple[Tensor, Group]], unit: Sequence[int], sharded: bool,
        config: Config, kernels: CompiledKernels, world: World,
    ) -> None:  # fmt: skip
        self.kernels = kernels
        self.world = world
        self.config = config
        self.sharded = sharded  # if not, every rank updates all of it
        self.unit = tuple(unit)
        self.parameters = {name: parameter for name, (parameter, _) in members.items()}
        self.groups = [group for _, group in members.values()]
        self.rule = UPDATE_RULES[self.groups[0].optimizer]
        self.every = self.rule.every  # steps between updates
        self.slows = self.groups[0].slows

        self.shapes = {name: tuple(parameter.shape) for name, parameter in self.parameters.items()}
        self.counts = [math.ceil(math.prod(shape) / math.prod(unit)) for shape in self.shapes.values()]  # in units
        self.offsets = dict(zip(members, itertools.accumulate(self.counts, initial=0), strict=False))
        self._grad_views: list[tuple[Tensor, Tensor]] = []
        self.allocate()

        self.beta1 = self.column([group.betas[0] for group in self.groups])
        self.beta2 = self.column([group.betas[1] for group in self.groups])
        self.lr_mul = self.column([scaled_lr_mul(config, group) for group in self.groups])
        self.wd_mul = self.column([group.wd_mul for group in self.groups])
        self._slowed = self.beta1**2, self.beta2**2, self.lr_mul, 2 * self.wd_mul  # so each step counts as it did
        self._host_betas = np.stack([self._spread([group.betas[i] for group in self.groups]) for i in range(2)])
        self.state = self.new_state()

    def allocate(self) -> None:
        ranks, rank = (self.world.size, self.world.rank) if self.sharded else (1, 0)
        shard = math.ceil(sum(self.counts) / ranks)
        self.own = slice(rank * shard, (rank + 1) * shard)
        self.weights = next(iter(self.parameters.values())).new_zeros(ranks * shard, *self.unit)
        self.grads = torch.zeros_like(self.weights)
        for name, parameter in self.parameters.items():
            weight, grad = (t[self.offsets[name] :].flatten()[: parameter.numel()] for t in (self.weights, self.grads))
            parameter.data = weight.view_as(parameter).copy_(parameter.detach())
            parameter.grad = grad.view_as(parameter)
            self._grad_views.append((parameter, parameter.grad))
        self.weight = self.weights[self.own].detach()
        self.grad = self.grads[self.own].detach()

    def reclaim_grads(self) -> None:
        """After model.zero_grad(), autograd gives the parameters gradients of their own. Move those back here."""
        for parameter, view in self._grad_views:
            if parameter.grad is None:
                parameter.grad = view.zero_()
            elif parameter.grad is not view:
                parameter.grad = view.copy_(parameter.grad)

    def run(self, function: Callable[..., Any], *args: Any) -> Any:
        """For work on some rows: compiled for any number of them, on a GPU."""
        return function(*args) if self.weight.is_cpu else self.kernels.run(function, *args)

    def _spread(self, values: Sequence[float]) -> np.ndarray:
        """One value for each member, spread over this rank's units."""
        spread = values if len(values) == 1 else np.pad(np.repeat(values, self.counts), (0, self.own.stop))[self.own]
        return np.array(spread, np.float32)

    def column(self, values: Sequence[float]) -> Tensor:
        """The same on the device, in a shape that broadcasts against the weights."""
        return torch.tensor(self._spread(values), device=self.world.device).view(-1, *[1] * len(self.unit))

    def zeros(self, *unit: int) -> Tensor:
        return self.weight.new_zeros(len(self.weight), *unit, dtype=torch.float32)

    def new_state(self) -> dict[str, Tensor]:
        return self.rule.state(self.zeros(*self.unit))

    @property
    def master(self) -> Tensor:
        """This rank's weights, at the best precision that is kept."""
        return self.weight

    def slowdown(self, plan: Plan) -> int:
        return int(plan.slowdown) if self.slows else 1

    def numbers(self, plan: Plan) -> Tensor:
        """All that changes from update to update, in one copy: StepScalars and the biases, aligned to 16 bytes."""
        units = len(self.beta1)
        slowdown = self.slowdown(plan)
        early, late = self._updates(plan.step)
        now = plan.lr, plan.momentum, plan.fast_beta, plan.fast_share, slowdown, max(slowdown, early + 2 * late)
        numbers = np.zeros(4 * len(now) + 2 * round_up(units, 4), np.float32)
        numbers[: 4 * len(now) : 4] = now
        # The bias correction raises the beta that is now in force to the number of all updates.
        numbers[4 * len(now) :].reshape(2, -1)[:, :units] = 1 - self._host_betas ** (slowdown * max(1, early + late))
        return to_device(numbers, self.world.device)

    def _rule_arguments(
        self, plan: Plan, numbers: Tensor, weight: Tensor, master: Tensor, grad: Tensor, state: dict[str, Tensor]
    ) -> tuple[Parameters, Config, StepScalars]:
        now, biases = numbers.tensor_split([4 * len(StepScalars._fields)])
        bias1, bias2 = (row[: len(self.beta1)].view_as(self.beta1) for row in biases.view(2, -1))
        rates = self._slowed if self.slowdown(plan) > 1 else (self.beta1, self.beta2, self.lr_mul, self.wd_mul)
        parameters = Parameters(weight, master, grad, state, *rates, bias1, bias2)
        return parameters, self.config, StepScalars(*now[::4].unbind())

    def _updates(self, step: int) -> tuple[int, int]:
        """How many there have been, up to and including this step's: at the first pace, and slowed."""
        steps = step + 1
        early_steps = min(steps, step_count(self.config, "slow_tables_from", multiple=4)) if self.slows else steps
        period = 2 * self.every
        return early_steps // self.every, steps // period - early_steps // period

    def clear_grads(self) -> None:
        self.grads.zero_()

    def update(self, plan: Plan, numbers: Tensor) -> None:
        """Apply the rule, with that plan's `numbers`."""
        # For a few small matrices, a CPU would take longer to compile the rule than it could ever win back.
        too_small = self.weight.is_cpu and self.rule.takes == "matrices" and self.weight.numel() < 2**18
        step = self.rule.step if too_small else self.kernels.compiled(self.rule.step)
        step(*self._rule_arguments(plan, numbers, self.weight, self.master, self.grad, self.state))

    @contextlib.contextmanager
    def restoring(self, weights: bool = True) -> Iterator[None]:
        """Undo whatever a block does to this rank's weights and optimizer state."""
        tensors = [self.weight, self.master] if weights else []
        before = [(tensor, tensor.clone()) for tensor in (*tensors, *self.state.values())]
        try:
            yield
        finally:
            for tensor, values in before:
                tensor.copy_(values)

    def reduce(self) -> Any:
        """Start to sum the ranks' gradients. Returns something to wait for."""
        if not self.world.connected:
            return None
        if not self.sharded:
            return dist.all_reduce(self.grads, async_op=True)
        reduce_scatter = getattr(dist, "reduce_scatter_single", None) or dist.reduce_scatter_tensor
        return reduce_scatter(self.grad, self.grads, async_op=True)

    def squared_grad_norm(self) -> Tensor:
        """Once the sum has arrived: this rank's part of its squared norm."""
        copies = 1 if self.sharded else self.world.size
        return torch.linalg.vector_norm(self.grad, dim=-1, dtype=torch.float32).square().sum() / copies

    def scale_grad(self, factor: Tensor) -> None:
        self.grad.mul_(factor)

    def gather(self) -> Any:
        """Start to give every rank the new weights. Returns something to wait for."""
        if not (self.world.connected and self.sharded):
            return None
        return self.world.start_gather(self.weights, self.weight)

    def join(self, own: Tensor) -> Tensor:
        """From this rank's weights or state to all ranks', in rank 0's host memory."""
        return self.world.join(own) if self.sharded else own.cpu()


class MatrixBank(Bank):
    """For any rule that takes matrices. Their updates are too small for bfloat16, so a float32 copy is kept."""

    def new_state(self) -> dict[str, Tensor]:
        self.float_weight = self.weight.to(torch.float32, copy=True)
        return super().new_state()

    @property
    def master(self) -> Tensor:
        return self.float_weight


class Route(NamedTuple):
    """How one cycle's rows of a sharded table travel. Every rank works it out from the data, so no counts are sent."""

    served: Rows  # the rows of this rank's shard that the ranks want, rank by rank. No rank wants one twice
    sent: list[int]
    received: list[int]
    wanted: Any = None  # the distinct rows that this rank reads, by owner: their places in the shards, end to end
    tokens: Any = None  # the package adds a Route for the groups that are `sparse`


def row_sources(rows: Tensor, count: int, sent: list[int]) -> Tensor:
    """(count, ranks): where each rank's gradient for each row has arrived, or -1. `rows` are those of the arrivals."""
    sources = torch.full((count * len(sent),), -1, dtype=torch.int32, device=rows.device)
    places = torch.arange(len(rows), dtype=torch.int32, device=rows.device)
    senders = torch.bucketize(places, to_device(np.cumsum(sent, dtype=np.int32), rows.device), right=True)
    return sources.scatter_(0, torch.add(senders, rows, alpha=len(sent)), places).view(count, len(sent))


def sum_rows(arrived: Tensor, sources: Tensor) -> Tensor:
    """Each row gathers its own terms. That takes no atomic additions, and so no zeros to add to."""
    terms = (torch.where(place >= 0, arrived[place[:, 0].clamp(min=0)].float(), 0) for place in sources.split(1, 1))
    return functools.reduce(torch.add, terms)


def _squared_row_norms(arrived: Tensor, sources: Tensor) -> Tensor:
    return sum_rows(arrived, sources).square().sum(1)


def _updated_rows(
    step: Callable[..., None], table: Tensor, rows: Tensor, arrived: Tensor, sources: Tensor, arguments: Sequence[Any]
) -> Tensor:
    """New values for some rows of a table. `arguments` are the rule's, but for the weights and their gradient."""
    p, config, now = arguments
    weight = table[rows]
    step(p._replace(weight=weight, master=weight, grad=sum_rows(arrived, sources)), config, now)
    return weight


def interleaved_row(rows: Any, ranks: int, shard: int) -> Any:
    """Where rows of the n-gram table lie, with the ranks' shards end to end. To undo it, swap `ranks` and `shard`.

    They go to the ranks in turn. In blocks, some ranks would get all the trigrams, of which far more are distinct.
    """
    return rows % ranks * shard + rows // ranks


class RowBank(Bank):
    """A table of which each rank stores only its shard: every `world.size`-th row.

    It changes only at its updates. So a rank fetches the rows of a whole cycle at once, sums their gradients where
    they are, and sends those back for the update. Nothing costs in proportion to the table's size.
    """

    route: Route  # of this cycle
    rows_in_use: Tensor

    def allocate(self) -> None:
        (table,) = self.parameters.values()
        self.weight = table.detach()
        self.own = slice(0, len(table))
        self.mid_cycle = False  # there are gradients that wait for the next update

    def new_state(self) -> dict[str, Tensor]:
        shapes = self.rule.state(torch.zeros(1, *self.unit))  # zeros of the whole table's shape might not fit
        return {key: self.zeros(*state.shape[1:]) for key, state in shapes.items()}

    def fetch(self, route: Route) -> tuple[Tensor, Any]:
        """Start to fetch the rows that this rank's micro-batches read. Returns them, and something to wait for."""
        if not torch.is_grad_enabled():  # a validation may come in the middle of a cycle, and leaves that as it is
            return self.exchange_rows(route)
        if self.mid_cycle:
            require(route is self.route, "the steps of a cycle of the n-gram table must come from one Loader.training")
            return self.rows_in_use, None
        self.route = route
        self.rows_in_use, transfer = self.begin_cycle(route)
        return self.rows_in_use, transfer

    def exchange_rows(self, route: Route, out: Tensor | None = None) -> tuple[Tensor, Any]:
        served = self.weight.index_select(0, route.served.distinct[route.served.inverse])
        return self.world.start_exchange(served, route.sent, route.received, out)

    def begin_cycle(self, route: Route) -> tuple[Tensor, Any]:
        """exchange_rows, as a leaf in which the cycle's gradients add up."""
        rows, transfer = self.exchange_rows(route)
        leaf = rows.detach().requires_grad_()
        leaf.grad = torch.zeros_like(rows)
        return leaf, transfer

    def rows_grad(self) -> Any:
        return self.rows_in_use.grad

    def clear_grads(self) -> None:
        self.mid_cycle = False
        self.grads = self.weight[:0]

    def reduce(self) -> Any:
        self.grads, transfer = self.world.start_exchange(self.rows_grad(), self.route.received, self.route.sent)
        return transfer

    def squared_grad_norm(self) -> Tensor:
        rows, inverse = self.route.served
        return self.run(_squared_row_norms, self.grads, row_sources(inverse, len(rows), self.route.sent)).sum()

    def scale_grad(self, factor: Tensor) -> None:
        self.grads.mul_(factor)

    def update(self, plan: Plan, numbers: Tensor) -> None:
        rows, inverse = self.route.served
        sources = row_sources(inverse, len(rows), self.route.sent)
        state = {key: tensor.index_select(0, rows) for key, tensor in self.state.items()}
        unused: Any = None
        arguments = self._rule_arguments(plan, numbers, unused, unused, unused, state)
        weight = self.run(_updated_rows, self.rule.step, self.weight, rows, self.grads, sources, arguments)

        # Not compiled: to tune a kernel that changes a tensor, Inductor first copies all of it.
        self.weight.index_copy_(0, rows, weight)
        for key, tensor in self.state.items():
            tensor.index_copy_(0, rows, state[key])

    def gather(self) -> None:
        pass

    def join(self, own: Tensor) -> Tensor:
        return self.world.join_in_turn(own)


def is_table(name: str, parameter: Tensor) -> bool:
    return name.rpartition(".")[2] in ("head", "embed", "value_embed", "table") and parameter.ndim == 2


def is_among(name: str, members: str) -> bool:
    return any(fnmatch.fnmatchcase(f".{name}", f"*.{member}") for member in members.split())


def matching_groups(name: str, groups: dict[str, Group]) -> list[str]:
    return [key for key, group in groups.items() if is_among(name, group.members)]


def group_or_none(name: str, groups: dict[str, Group]) -> Group | None:
    return next((groups[key] for key in matching_groups(name, groups)), None)


def group_of(name: str, groups: dict[str, Group]) -> Group:
    found = matching_groups(name, groups)
    require(found, f"the parameter {name} has no optimizer group; add a Group for it to the recipe's")
    require(len(found) == 1, f"the parameter {name} matches {len(found)} groups, and must match one: {found}")
    return groups[found[0]]


def move_and_cast(model: GPT) -> None:
    """Store each parameter as its group says. One that has no group yet takes the run's dtype."""
    model.to(model.kernels.device)
    if model.kernels.dtype != torch.float32:
        groups = model.config.recipe.groups
        for name, parameter in model.named_parameters():
            group = group_or_none(name, groups)
            if group is None or not group.float32:
                parameter.data = parameter.data.to(model.kernels.dtype)


def _layout(model: GPT, name: str, parameter: Tensor, group: Group) -> tuple[type[Bank], tuple[int, ...], Any]:
    """A parameter's kind of bank, its unit, and a tag that keeps it from others. The tag None is for unsharded ones."""
    takes = UPDATE_RULES[group.optimizer].takes
    shape = tuple(parameter.shape)
    require(
        (takes == "rows") == (name == "ngram.table"),
        f'the recipe gives {name} to "{group.optimizer}"; the n-gram table, and it alone, needs a rule that takes rows',
    )
    if takes == "rows":
        return RowBank, shape[1:], name
    if takes == "matrices":
        if len(shape) == 3 and isinstance(model.get_submodule(name.rpartition(".")[0]), Experts):
            return MatrixBank, shape[1:], "shared"
        require(
            len(shape) == 2, f'the recipe gives {name} to "{group.optimizer}", which takes only matrices; use "adam"'
        )
        head_dim = getattr(model.get_submodule(name.rpartition(".")[0]), "qk_dim", model.config.head_dim)
        if name.endswith((".q", ".k")) and shape[0] % (2 * head_dim) == 0:
            shape = 2 * head_dim, shape[1]
        return MatrixBank, shape, name if is_table(name, parameter) else "shared"
    if group.sparse or is_table(name, parameter) or (len(shape) == 2 and parameter.numel() >= 2**18):
        return Bank, shape[1:], name
    return Bank, (8,), None  # the small ones share an all-reduce. 8 elements keep each aligned to 16 bytes


class Optimizer:
    """Sorts the model's parameters into banks, and applies each bank's update rule."""

    def __init__(self, config: Config, model: GPT, world: World, kernels: CompiledKernels) -> None:
        self.config = config
        self.world = world
        layouts: dict[tuple[Any, ...], dict[str, tuple[Tensor, Group]]] = {}
        for name, parameter in model.named_parameters():
            group = group_of(name, config.recipe.groups)
            blend = group.blend if config.average_weights else None
            key = *_layout(model, name, parameter, group), group.optimizer, group.slows, parameter.dtype, blend
            layouts.setdefault(key, {})[name] = parameter, group
        banks = [
            self.bank_type(kind, members)(members, unit, tag is not None, config, kernels, world)
            for (kind, unit, tag, *_), members in layouts.items()
        ]
        # Muon goes first: its arithmetic then hides the tables' long transfers. Nothing hides the first transfer or the
        # last, so its banks rise in size and then fall again.
        by_size = sorted((bank for bank in banks if bank.every == 1), key=lambda bank: bank.weight.numel())
        others = sorted((bank for bank in banks if bank.every > 1), key=lambda bank: bank.every)
        self.banks: list[Bank] = [*by_size[0::2], *reversed(by_size[1::2]), *others]
        self.head = next(bank for bank in banks if "head" in bank.parameters)
        self.embed = next(bank for bank in banks if "embed" in bank.parameters)
        require(self.head.rule == self.embed.rule, "head and embed start tied, so their groups need one optimizer")
        self.rows = next((bank for bank in banks if isinstance(bank, RowBank)), None)
        if self.rows:
            self.rows.shapes = dict.fromkeys(self.rows.shapes, (config.ngram_rows, config.table_dim))

        self.blend_of: dict[Bank, str] = {bank: key[-1] for bank, key in zip(banks, layouts, strict=True) if key[-1]}
        for bank, blend in self.blend_of.items():
            require(bank is not self.rows, "the n-gram table is too large to average; drop its group's blend")
            bank.state |= {average: bank.zeros(*bank.unit) for average in config.recipe.blends[blend].shares}

    def bank_type(self, kind: type[Bank], members: dict[str, tuple[Tensor, Group]]) -> type[Bank]:
        """The package has faster subclasses."""
        return kind

    def fetch_rows(self, work: LocalBatches) -> Tensor | None:
        """Get ready for the forward passes of some work. Returns the rows of the n-gram table that they read."""
        for bank in self.banks:
            bank.reclaim_grads()
        if not (self.rows and work.route):
            return None
        ngram_rows, transfer = self.rows.fetch(work.route)
        wait([transfer])
        return ngram_rows

    @torch.no_grad()
    def step(self, plan: Plan) -> None:
        """Update the banks that are due."""
        for bank in self.banks:
            bank.reclaim_grads()
        due = [bank for bank in self.banks if is_due(bank.groups[0], plan)]
        last = plan.step == self.config.steps - 1
        if plan.tied and self.embed in due:
            due.remove(self.embed)

        # All transfers are asynchronous, so one bank's arithmetic overlaps the next one's transfer.
        reductions = [bank.reduce() for bank in due]
        if self.config.grad_clip:  # but no update can start until the norm of all is known
            wait(reductions)
            reductions = [None] * len(due)
            self._clip(due, plan, self.config.grad_clip)
        gathers = []
        for bank, reduction in zip(due, reductions, strict=True):
            wait([reduction])
            gathers.append(self.update(bank, plan))
            bank.clear_grads()
        if self.rows:
            self.rows.mid_cycle = self.rows not in due and not last
        self._update_averages(plan)
        wait(gathers)

        if plan.step == untie_step(self.config) or (last and plan.tied):
            self.copy_head_to_embed()
        if last:
            self.move_to_average()

    def update(self, bank: Bank, plan: Plan) -> Any:
        """Apply a bank's rule, and start to give every rank the new weights. Returns something to wait for."""
        bank.update(plan, bank.numbers(plan))
        return bank.gather()

    def squared_grad_norm(self, banks: Sequence[Bank], plan: Plan) -> Tensor:
        """Of the mean loss's gradient, as in nanoGPT. A bank's own is that of a sum over its cycle."""
        squared_norm = torch.zeros((), device=self.world.device)
        for bank in banks:
            tokens = sum(plan.micro_tokens) * cycle_steps(bank.groups[0], plan)
            squared_norm += bank.squared_grad_norm() / tokens**2
        return self.world.all_reduce(squared_norm)

    def _clip(self, banks: Sequence[Bank], plan: Plan, limit: float) -> None:
        factor = clip_factor(self.squared_grad_norm(banks, plan), limit)
        for bank in banks:
            bank.scale_grad(factor)

    def _update_averages(self, plan: Plan) -> None:
        for name, average in self.config.recipe.averages.items():
            banks = [bank for bank in self.blend_of if name in bank.state]
            if banks and (rate := average_rate(self.config, average, plan.step)):
                for bank in banks:
                    bank.state[name].lerp_(bank.master.float(), rate)

    @torch.no_grad()
    def warm_up(self, plan: Plan) -> None:
        """Run every collective and kernel of a step, and leave no trace."""
        for bank in self.banks:
            # A sharded table is too large to copy, and relies on the rate of zero.
            with bank.restoring(weights=not isinstance(bank, RowBank)):
                wait([bank.reduce()])
                if self.config.grad_clip:
                    self._clip([bank], plan, self.config.grad_clip)
                wait([self.update(bank, plan._replace(step=bank.every - 1, lr=0.0))])
            wait([bank.gather()])
            bank.clear_grads()

    def copy_head_to_embed(self) -> None:
        self.embed.weights.copy_(self.head.weights)
        self.embed.master.copy_(self.head.master)
        for key, state in self.embed.state.items():
            state.copy_(self.head.state[key])

    def move_to_average(self) -> None:
        """Apply the recipe's blends."""
        for name, blend in self.config.recipe.blends.items():
            banks = [bank for bank in self.blend_of if self.blend_of[bank] == name]
            parameters = [parameter for bank in banks for parameter in bank.parameters.values()]
            families = {"each": [[p] for p in parameters], "joint": [parameters], None: []}[blend.norm] if banks else []
            norms = [_joint_norm(family) for family in families]
            for bank in banks:
                last = bank.master.float()
                bank.weight.copy_(sum((share * (bank.state[key] - last) for key, share in blend.shares.items()), last))
                wait([bank.gather()])
            for family, norm in zip(families, norms, strict=True):
                factor = norm / _joint_norm(family).clamp(min=1e-10)
                for parameter in family:
                    parameter.copy_(parameter.float() * factor)  # in bfloat16 so small a factor would round to 1
            for bank in banks:
                bank.master.copy_(bank.weight)


def _joint_norm(tensors: Sequence[Tensor]) -> Tensor:
    return torch.stack([tensor.float().square().sum() for tensor in tensors]).sum().sqrt()


# ----------------------------------------------------------------------------------------------------------------------
# 11. Data: the tokenizer's tables, shards, packing, and the loader


# The two formats of llm.c: how a token is stored -> the magic number and the version that start the header.
SHARD_FORMATS: dict[np.dtype, tuple[int, int]] = {np.dtype("<u2"): (20240520, 1), np.dtype("<u4"): (20240801, 7)}
SHARD_HEADER_BYTES = 1024
TOKENIZER_BYTES = 100_000_000  # the most that a tokenizer's file may have
# The SHA-256 of GPT-2's tokens with their ids, and of its merges, however a file lays them out.
_GPT2_VOCABULARY = "855ec41a9d90094ebb1189ee8082e915505cf2dfe0691a4f39da9c020f9476b2"
SCAN_TOKENS = 1 << 22  # a shard is read this many at a time, so that memory does not grow with it


def tokenizer_text(source: str) -> str:
    """The tokenizer.json, or GPT-2's vocab.json, that a file, a folder or a name on the hub stands for."""
    path = Path(source)
    if path.is_dir():
        path /= "tokenizer.json" if (path / "tokenizer.json").exists() else "vocab.json"
    elif not path.exists():
        path = Path(hf_hub_download(source, "tokenizer.json"))
    require(path.stat().st_size <= TOKENIZER_BYTES, f"it is larger than the limit of {TOKENIZER_BYTES:,} bytes")
    return path.read_text("utf-8-sig")


def vocabulary_of(text: str) -> dict[str, int]:
    """Token -> id, from the text of either file."""
    content = json.loads(text)
    if not isinstance(content.get("model"), dict):
        return content
    vocab = content["model"]["vocab"]  # a Unigram model lists (token, score)
    ids = vocab if isinstance(vocab, dict) else {token: i for i, (token, _) in enumerate(vocab)}
    return ids | {token["content"]: token["id"] for token in content.get("added_tokens", ())}


def json_sha256(value: object) -> str:
    return hashlib.sha256(json.dumps(value, sort_keys=True).encode()).hexdigest()


def are_gpt2_tokens(vocabulary: dict[str, int]) -> bool:
    return json_sha256(vocabulary) == _GPT2_VOCABULARY


@contextlib.contextmanager
def reading_tokenizer(what: str) -> Iterator[None]:
    try:
        yield
    except Exception as error:  # the hub client, the file system and JSON each have their own
        raise UsageError(
            f"cannot load {what} ({one_line(error)}); --tokenizer takes a tokenizer.json, a name on the hub, or a "
            "folder with merges.txt and vocab.json of openai-community/gpt2; a new run needs none with "
            "--no-prefix-loss --set token_classes=false pair_mask=false"
        ) from error


@functools.cache
def load_tokenizer(folder: str | None = None) -> tiktoken.Encoding:
    """GPT-2's."""
    version = importlib.metadata.version("tiktoken")
    recent = [int(number) for number in re.findall(r"\d+", version)[:2]] >= [0, 12]
    require(recent, f"tiktoken {version} cannot load GPT-2's tokenizer; run: pip install 'tiktoken>=0.12'")
    with reading_tokenizer(f"GPT-2's tokenizer from {folder or 'the hub'}"):
        vocabulary = vocabulary_of(tokenizer_text(folder or hf_hub_download("openai-community/gpt2", "vocab.json")))
        require(are_gpt2_tokens(vocabulary), "its vocabulary is another")
    return tiktoken_encoding(vocabulary)


def tiktoken_encoding(vocabulary: dict[str, int]) -> tiktoken.Encoding:
    """Of a BPE like GPT-2's. Its ids are in the order of its merges, so the vocabulary alone defines it."""
    # The file writes a printable byte as itself, and the others as the characters from 256 up.
    printable = [byte for byte in range(256) if chr(byte).isprintable() and byte != ord(" ")]
    others = [byte for byte in range(256) if byte not in printable]
    to_byte = {256 + i: byte for i, byte in enumerate(others)}
    special = {"<|endoftext|>": vocabulary.pop("<|endoftext|>")}
    ranks = {token.translate(to_byte).encode("latin-1"): rank for token, rank in vocabulary.items()}
    return tiktoken.Encoding("gpt2", pat_str=r50k_pat_str, mergeable_ranks=ranks, special_tokens=special)


@functools.cache
def gpt2_tokens(folder: str | None) -> list[bytes]:
    """The bytes of each, but for the document start."""
    return load_tokenizer(folder).decode_tokens_bytes(range(GPT2_VOCAB - 1))


class PrefixTable:
    """table[tokens] gives, for each token, the one whose bytes are the longest proper prefix of its own, or -1.

    An entry is found when it is first read, so the first step does not wait for the whole vocabulary's.
    """

    UNKNOWN = -2

    def __init__(self, config: Config) -> None:
        self.entries = np.full(config.padded_vocab, -1)
        if config.gpt2_vocab and config.prefix_loss is not False:
            self.tokenizer = load_tokenizer(config.tokenizer)
            self.entries[: GPT2_VOCAB - 1] = self.UNKNOWN

    def __getitem__(self, tokens: np.ndarray) -> np.ndarray:
        for token in np.unique(tokens[self.entries[tokens] == self.UNKNOWN]).tolist():
            ids = self.tokenizer._mergeable_ranks  # by their bytes
            prefix = self.tokenizer.decode_single_token_bytes(token)[:-1]
            while prefix and prefix not in ids:
                prefix = prefix[:-1]
            self.entries[token] = ids.get(prefix, -1)
        return self.entries[tokens]


Prefixes = PrefixTable | np.ndarray  # or all V entries


def prefix_table(config: Config) -> PrefixTable:
    return PrefixTable(config)


# As Unicode has it, which is without four separators that Python counts.
_WHITE_SPACE = "".join(filter(str.isspace, map(chr, range(0x3001)))).replace("\x1c\x1d\x1e\x1f", "")


def _plain_spelling(token: bytes) -> str:
    """Without case, accents or the spaces around it. Empty if the bytes are no text."""
    try:
        text = unicodedata.normalize("NFD", unicodedata.normalize("NFKC", token.decode()))
    except UnicodeDecodeError:
        return ""
    text = "".join(character.lower() for character in text if unicodedata.category(character) != "Mn")
    text = re.sub(r"[ \t\r\n]+", " ", text)
    return text if text == " " else text.strip(_WHITE_SPACE)


@functools.cache
def _gpt2_classes(folder: str | None) -> list[int]:
    first: dict[str, int] = {}  # by spelling
    spellings = map(_plain_spelling, gpt2_tokens(folder))
    return [first.setdefault(spelling, token) if spelling else token for token, spelling in enumerate(spellings)]


def token_classes(config: Config) -> np.ndarray:
    """(V,), what the hashes read for each token: itself or, if the recipe says so, the first that is spelt alike."""
    classes = np.arange(config.padded_vocab)
    if config.recipe.token_classes and config.bigram and config.gpt2_vocab:
        classes[: GPT2_VOCAB - 1] = _gpt2_classes(config.tokenizer)
    return classes


def _halves(token: bytes, ids: dict[bytes, int]) -> tuple[int, int]:
    """The two tokens that BPE joins last to make this one."""
    pieces = [token[i : i + 1] for i in range(len(token))]
    while len(pieces) > 2:
        joins = [ids.get(left + right, math.inf) for left, right in itertools.pairwise(pieces)]
        at = joins.index(min(joins))
        pieces[at : at + 2] = [pieces[at] + pieces[at + 1]]
    return ids[pieces[0]], ids[pieces[1]]


def _kind_of_character(runs: Iterable[bytes]) -> str:
    """Of the first of these runs of bytes that decodes: " ", a "L"etter, a "N"umber, "O"ther, or "" if none does."""
    for run in runs:
        with contextlib.suppress(UnicodeDecodeError):
            character = run.decode()[0]
            category = unicodedata.category(character)[0]
            return " " if character in _WHITE_SPACE else category if category in "LN" else "O"
    return ""


def _ends_in_contraction(token: bytes) -> bool:
    with contextlib.suppress(UnicodeDecodeError):
        return b"'" in token and bool(re.search(r"(^|[^\W_])'(s|t|re|ve|m|ll|d)\Z", token.decode()))
    return False


def fill_pair_mask(mask: np.ndarray, tokens: Sequence[bytes]) -> None:
    """In zeros of shape (V, V / 8), set bit v of row p if GPT-2's tokenizer, with these tokens, never writes v after p.

    BPE makes the tokens in the order of their ids. So v cannot follow p if, when some token is made, its left half
    still ends p and its right half still begins v: the two would have been joined across the seam.
    """
    ids = {token: i for i, token in enumerate(tokens)}
    merges = [(i, *_halves(token, ids)) for i, token in enumerate(tokens) if len(token) > 1]

    def packed(chosen: Any) -> np.ndarray:
        bits = np.zeros(len(mask), bool)
        bits[chosen] = True
        return np.packbits(bits, bitorder="little")

    # Backwards in time: the tokens that each piece still begins. Those of one time are the start of its list.
    begun_by = [[i] for i in range(len(tokens))]
    count_at = {}
    for made, left, right in reversed(merges):
        begun_by[left] += begun_by[made]
        count_at[made] = len(begun_by[right])
    begun = [np.array(members) for members in begun_by]

    # Forwards: until it is made, a token ends in its right half, and so takes over that one's row so far.
    for made, left, right in merges:
        mask[made] = mask[right]
        mask[left] |= packed(begun[right][: count_at[made]])

    # The tokenizer first cuts the text into words. Where that may have cut the seam, any pair can occur.
    first = np.array([_kind_of_character(token[:n] for n in range(1, 5)) for token in tokens])
    exempt = {" ": ("", " "), "O": ("", "L")}  # by the kind of p's last character: kinds of v's first
    kept = {last: packed(np.flatnonzero(~np.isin(first, exempt.get(last, "")))) for last in (" ", "L", "N", "O", "")}
    for row, token in zip(mask, tokens, strict=False):
        row &= 0 if _ends_in_contraction(token) else kept[_kind_of_character(token[-n:] for n in range(1, 5))]


def has_pair_mask(config: Config) -> bool:
    return config.recipe.pair_mask and config.gpt2_vocab


def build_pair_mask(vocab: int, tokens: Sequence[bytes]) -> Tensor:
    mask = np.zeros((vocab, vocab // 8), np.uint8)
    fill_pair_mask(mask, tokens)
    return torch.from_numpy(mask)


def pair_mask(config: Config, device: torch.device) -> Tensor:
    """It takes some seconds."""
    return build_pair_mask(config.padded_vocab, gpt2_tokens(config.tokenizer)).to(device)


def mask_if_it_holds(mask: Tensor | None, tokens: np.ndarray, notes: list[str]) -> Tensor | None:
    """Text that was encoded in pieces, or by another tokenizer, has pairs that the mask rules out. It then goes."""
    if mask is None:
        return None
    broken = 0
    for start in range(0, len(tokens) - 1, SCAN_TOKENS):
        run = torch.from_numpy(tokens[start : start + SCAN_TOKENS + 1].astype(np.int64)).to(mask.device)
        broken += int((mask[run[:-1], run[1:] // 8] >> run[1:] % 8 & 1).sum())
    if broken:
        notes.append(f"pair mask: left off, since GPT-2's tokenizer would not write {broken} of the validation's pairs")
        return None
    notes.append("pair mask: applied to the last val_loss; it rules out none of the validation's pairs")
    return mask


def read_shard_header(header: bytes, path: object) -> tuple[np.dtype, int]:
    """How the shard stores its tokens, and their number."""
    magic, version, count = struct.unpack("<3i", header[:12].ljust(12, b"\0"))
    known = {its_magic: (dtype, its_version) for dtype, (its_magic, its_version) in SHARD_FORMATS.items()}
    require(
        magic in known,
        f"{path} has the wrong magic number ({magic}, not {' or '.join(map(str, known))}); if it is a headerless "
        f"nanoGPT file, convert it: python data/prepare.py {shlex.quote(str(path))} --out DIR",
    )
    dtype, expected = known[magic]
    require(version == expected, f"{path} has shard version {version}; with its magic number only {expected} is read")
    return dtype, count


def open_shard(path: Path) -> np.ndarray:
    """A shard's tokens, memory-mapped, once its header has been held against its size."""
    size = path.stat().st_size
    require(size, f"{path} is empty")
    with path.open("rb") as file:
        dtype, count = read_shard_header(file.read(SHARD_HEADER_BYTES), path)
    expected = SHARD_HEADER_BYTES + dtype.itemsize * count
    state = "truncated" if size < expected else "too long"
    require(size == expected, f"{path} is {state}: {size} bytes, where its header's {count} tokens take {expected}")
    require(count > 0, f"{path} is empty: it holds no tokens")
    return np.asarray(np.memmap(path, dtype, "r", SHARD_HEADER_BYTES))


def find_shards(config: Config, kind: str) -> list[Path]:
    """`kind` is "train" or "val"."""
    paths = sorted(path for path in Path(config.data).glob(f"*{kind}*.bin") if not path.name.startswith("."))
    require(paths, f"no shards match {config.data}/*{kind}*.bin; run data/cached_fineweb10B.py or data/prepare.py")
    for path in paths:
        require("train" not in path.name or "val" not in path.name, f"{path} is named both train and val; rename it")
    return paths


class MicroBatch(NamedTuple):
    inputs: np.ndarray  # (T,)
    targets: np.ndarray  # (T,): the token after each input
    starts: np.ndarray  # of its documents
    candidates: np.ndarray | None = None  # of a sampled softmax, in rising order
    stands_for: np.ndarray | None = None  # for each of those, with --weighted-negatives
    head_grad_mask: np.ndarray | None = None  # for a sampled gradient of the LM head


def unpacked(config: Config, tokens: np.ndarray) -> MicroBatch:
    """T + 1 consecutive tokens as they stand. Whatever precedes the first document start counts as a document."""
    tokens = tokens.astype(np.int64)
    starts = np.union1d([0], np.flatnonzero(tokens[:-1] == config.start_token))
    return MicroBatch(tokens[:-1], tokens[1:], starts)


@dataclass
class Position:
    """How far the loader has come. It is the same on every rank."""

    shard: int = 0  # counts on through the epochs
    piece: int = 0  # of that shard
    used: int = 0  # tokens of that piece
    cursors: tuple[int, ...] = ()  # for each micro-batch of a step, where the sampled softmax takes its next negatives


class OutOfData(UsageError):
    def __str__(self) -> str:
        return "the training data has run out; add shards, lower --steps or pass --repeat-data"


class Packer:
    """Fills micro-batches with pieces of the shards, as --long-documents says.

    cut:   a piece is a document. They come in order, and what does not fit is dropped, as in the record.
    split: a long document is several pieces, and nothing is dropped. A shard's pieces come in a seeded random order,
           or else a book would fill step after step.
    """

    def __init__(self, config: Config, paths: Sequence[Path], position: Position) -> None:
        self.config = config
        self.paths = paths
        self.at = replace(position)
        self.split = config.long_documents == "split"
        vocab = config.padded_vocab
        if not self.at.cursors:
            self.at.cursors = tuple(i * vocab // config.micro_batches for i in range(config.micro_batches))
        self.passed = 0  # tokens taken or dropped
        self._lookahead = 1 if self.split else 0  # a split piece carries the target of its last input
        self.open()

    def open(self) -> None:
        """Open the current shard, and find its pieces, (start, end) pairs: as far as they are needed."""
        config = self.config
        if self.at.shard >= len(self.paths) and not config.repeat_data:
            raise OutOfData
        self.tokens = open_shard(self.paths[self.at.shard % len(self.paths)])
        if config.weighted_negatives:
            counts = np.bincount(self.tokens[:SCAN_TOKENS], minlength=config.padded_vocab)
            self.commonest = np.argsort(-counts, kind="stable")
        self.scanned = 0  # tokens
        self.starts = np.zeros(0, np.int64)  # of the documents among those
        self.pieces = np.zeros((0, 2), np.int64)
        if not self.split:
            self._has_piece()
            return

        while self.scanned < len(self.tokens):  # to be shuffled, all must be known
            self._scan()
        end = len(self.tokens) - self._lookahead
        longest = round(max(stage.longest_document for stage in config.recipe.stages) * config.window_unit)
        documents = itertools.pairwise(np.union1d(self.starts, [0, end]).tolist())
        starts = np.array([i for first, last in documents for i in range(first, last, longest)], dtype=np.int64)
        self.pieces = np.stack((starts, np.append(starts, end)[1:]), 1)
        np.random.RandomState([*divmod(config.seed, 2**32), self.at.shard]).shuffle(self.pieces)

    def _scan(self) -> None:
        """Find the document starts among the next tokens."""
        tokens = self.tokens[self.scanned : self.scanned + SCAN_TOKENS]
        self.starts = np.append(self.starts, self.scanned + np.flatnonzero(tokens == self.config.start_token))
        self.scanned += len(tokens)

    def _has_piece(self) -> bool:
        """Is there one at the current position? The shard is read on only that far, so no step waits for all of it."""
        while self.at.piece >= len(self.pieces) and self.scanned < len(self.tokens):
            self._scan()
            at_end = self.scanned == len(self.tokens)  # until then, the last document's end is unknown
            edges = np.append(self.starts, self.scanned) if at_end else self.starts
            self.pieces = np.stack((edges[:-1], edges[1:]), 1)
        return self.at.piece < len(self.pieces)

    def _next_shard(self) -> None:
        in_pieces = int(np.diff(self.pieces).sum())
        self.passed += len(self.tokens) - self._lookahead - in_pieces
        self.at.shard += 1
        self.at.piece = 0
        self.open()

    def take(self, count: int, longest: int) -> list[np.ndarray]:
        """The runs of tokens that make a micro-batch of `count` inputs."""
        at = self.at
        first_shard = at.shard
        wanted = count if self.split else count + 1
        missing = wanted
        spans: list[np.ndarray] = []
        while missing:
            if not self._has_piece():
                if at.shard - first_shard >= len(self.paths) and (missing == wanted or not self.split):
                    raise OutOfData  # a whole epoch could not fill it
                self._next_shard()
                if not self.split:  # a cut micro-batch never spans two shards
                    spans, missing = [], wanted
                continue
            start, end = self.pieces[at.piece].tolist()
            start += at.used
            length = min(end - start, longest, missing)
            spans.append(self.tokens[start : start + length + self._lookahead])
            missing -= length
            self.passed += length if self.split else end - start
            if self.split and start + length < end:
                at.used += length
            else:
                at.piece += 1
                at.used = 0
        return spans

    def take_step(self, plan: Plan) -> list[list[np.ndarray]]:
        """`take` for each micro-batch. With --whole-steps, a step that runs into the next shard starts again there."""
        first_shard = self.at.shard
        taken: list[list[np.ndarray]] = []
        while len(taken) < len(plan.micro_tokens):
            shard = self.at.shard
            taken.append(self.take(plan.micro_tokens[len(taken)], plan.longest_document))
            if self.config.whole_steps and not self.split and self.at.shard > shard and len(taken) > 1:
                if self.at.shard - first_shard > len(self.paths):
                    raise OutOfData  # no shard can fill a step
                self.passed -= int(np.diff(self.pieces[: self.at.piece]).sum())
                self.at.piece = 0
                taken = []
        return taken

    def step(self, plan: Plan) -> list[MicroBatch]:
        return [self._joined(spans, plan, index) for index, spans in enumerate(self.take_step(plan))]

    def _joined(self, spans: list[np.ndarray], plan: Plan, index: int) -> MicroBatch:
        """The micro-batch number `index` of a step."""
        if self.split:
            inputs = np.concatenate([span[:-1] for span in spans], dtype=np.int64)
            targets = np.concatenate([span[1:] for span in spans], dtype=np.int64)
            micro = MicroBatch(inputs, targets, starts=np.cumsum([0, *(len(span) - 1 for span in spans[:-1])]))
        else:
            micro = unpacked(self.config, np.concatenate(spans))
        draw = len(plan.micro_tokens) * plan.step + index
        if plan.sampled_head_grad and not any(length % 4 for length in plan.micro_tokens):
            micro = micro._replace(head_grad_mask=head_grad_positions(len(micro.inputs), draw))
        if self.config.weighted_negatives:
            candidates, stands_for = weighted_candidates(
                self.config, micro.targets, plan.candidates, self.commonest, draw
            )
            return micro._replace(candidates=candidates, stands_for=stands_for)

        cursors = list(self.at.cursors)  # each micro-batch of a step has its own
        candidates, cursors[index] = sampled_candidates(self.config, micro.targets, plan.candidates, cursors[index])
        self.at.cursors = tuple(cursors)
        return micro._replace(candidates=candidates)


class LocalBatches(NamedTuple):
    """One rank's part of a step, on its device."""

    batches: list[Batch]
    route: Route | None  # with an n-gram table


def _capacity(needed: int, usual: int) -> int:
    """The length to pad to. Nearly every batch fits the usual one, and so shares a CUDA graph."""
    while usual < needed:
        usual *= 2
    return usual


def distinct_below(values: np.ndarray, limit: int) -> np.ndarray:
    """np.unique for values below a small limit, without a sort."""
    present = np.zeros(limit, bool)
    present[values] = True
    return np.flatnonzero(present)


def _distinct_and_inverse(values: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """np.unique(return_inverse=True), several times faster: it would be half of the loader's work."""
    limit = int(values.max(initial=0)) + 1
    if limit <= 16 * values.size:
        distinct = distinct_below(values, limit)
        places = np.empty(limit, np.int64)
        places[distinct] = np.arange(len(distinct))
        return distinct, places[values]
    flat = torch.from_numpy(values.astype(np.int32 if limit < 2**31 else np.int64).ravel())
    ordered, order = (x.numpy() for x in flat.sort())  # torch has a radix sort
    new = np.diff(ordered, prepend=-1) > 0
    inverse = np.empty(values.size, np.int64)
    inverse[order] = np.cumsum(new) - 1
    return ordered[new].astype(np.int64), inverse.reshape(values.shape)


class Loader:
    """Turns micro-batches into tensors. Every rank sees all of a step's, and takes every `world.size`-th.

    `padded` is here for the package's sake, which would otherwise need a second loader. It makes the shapes of training
    batches depend on the plan alone, as CUDA graphs need.
    """

    def __init__(self, config: Config, world: World, prefixes: Prefixes | None = None, padded: bool = False) -> None:
        self.config = config
        self.world = world
        self.prefixes = prefixes
        self.padded = padded
        self._uploaded: dict[Any, Tensor] = {}
        self._val: np.ndarray | None = None
        self._rounds_at_once = 1 if world.device.type == "cpu" else 8  # of a validation
        self.table_group = group_of("ngram.table", config.recipe.groups) if config.ngram else None

    @functools.cached_property
    def classes(self) -> np.ndarray:
        """Whoever has stored them sets this, and then needs no tokenizer."""
        return token_classes(self.config)

    def _upload_once(self, key: Any, array: np.ndarray, padded: bool) -> Tensor:
        """For what the training batches of a stage have in common."""
        if not padded:
            return self.upload(array)
        if key not in self._uploaded:
            self._uploaded[key] = self.upload(array)
        return self._uploaded[key]

    def upload(self, array: np.ndarray) -> Tensor:
        return to_device(array, self.world.device)

    def rows(self, indices: np.ndarray, usual: int | None = None) -> Rows:
        """Given their usual number, the distinct rows are padded with ones that no position reads."""
        distinct, inverse = _distinct_and_inverse(indices)
        if usual:
            distinct = np.resize(distinct, _capacity(len(distinct), usual))
        return Rows(self.upload(distinct.astype(np.int32)), self.upload(inverse.astype(np.int32)))

    def targets(self, micros: Sequence[MicroBatch], plan: Plan | None) -> Targets:
        """The next token or, given a plan, the training targets: the next few tokens and the next one's prefix."""
        next_tokens = np.concatenate([micro.targets for micro in micros])
        if plan is None:
            ids, weights = next_tokens[:, None].astype(np.int64), [1.0]
        else:
            assert self.prefixes is not None
            by_micro_batch = [training_targets(micro.targets, plan, self.prefixes) for micro in micros]
            ids = np.concatenate([its_ids for its_ids, _ in by_micro_batch], dtype=np.int64)
            _, weights = by_micro_batch[0]
        if self.config.loss_below is not None:
            ids[ids >= self.config.loss_below] = -1

        gate = self.config.vocab_size if self.config.recipe.pointer else None
        candidates = micros[0].candidates
        stands_for = micros[0].stands_for
        if candidates is not None:
            if gate is not None:  # it goes last, since a CUDA graph would not follow it from place to place
                order = np.argsort(candidates == gate, kind="stable")
                candidates = candidates[order]
                stands_for = None if stands_for is None else stands_for[order]
                gate = -1
            slots = np.full(self.config.padded_vocab + 1, -1)  # the extra slot maps -1 to itself
            slots[candidates] = np.arange(len(candidates))
            ids = slots[ids]
        drawn = [micro.head_grad_mask for micro in micros if micro.head_grad_mask is not None]
        return Targets(
            ids=self.upload(np.where(ids >= 0, ids, ids[:, :1].clip(0))),  # one id for all gaps would crowd its row
            weights=self.upload(np.where(ids >= 0, np.array(weights, np.float32), np.float32(0))),
            candidates=None if candidates is None else self.upload(candidates),
            stands_for=None if stands_for is None else self.upload(stands_for),
            gate=gate,
            head_grad_mask=self.upload(np.concatenate(drawn)) if drawn else None,
        )

    def route_rows(self, by_rank: Sequence[Sequence[np.ndarray]], table_rows: int) -> tuple[Route, np.ndarray]:
        """From the rows that each rank reads: their traffic, and where this rank's land among those that it fetches."""
        shard = math.ceil(table_rows / self.world.size)
        first = self.world.rank * shard
        none = np.zeros(0, np.int64)
        wanted, slots = _distinct_and_inverse(np.concatenate([none, *by_rank[self.world.rank]], axis=None))

        def ours(rows: np.ndarray) -> np.ndarray:
            return rows.compress((first <= rows) & (rows < first + shard)) - first

        reads = [np.concatenate([none, *(ours(rows.ravel()) for rows in arrays)]) for arrays in by_rank]
        distinct, inverse = _distinct_and_inverse(np.concatenate(reads))
        ends = np.cumsum([len(rows) for rows in reads])
        by_sender = np.split(inverse, ends[:-1])
        served = [distinct_below(part, len(distinct)) for part in by_sender]  # indices into `distinct`
        route = Route(
            served=Rows(self.upload(distinct), self.upload(np.concatenate(served, dtype=np.int32))),
            sent=[len(rows) for rows in served],
            received=np.diff(np.searchsorted(wanted, shard * np.arange(self.world.size + 1))).tolist(),
            wanted=self.upload(wanted),
        )
        return route, slots

    def inputs_by_rank(self, steps: Sequence[Sequence[MicroBatch]]) -> list[list[np.ndarray]]:
        ranks = self.world.size
        return [[micro.inputs for micros in steps for micro in micros[rank::ranks]] for rank in range(ranks)]

    def ngram_rows_read(self, steps: Sequence[Sequence[MicroBatch]]) -> list[list[np.ndarray]]:
        """For each rank, those of each of its micro-batches: (T, N)."""
        inputs = self.inputs_by_rank(steps)
        return [[hash_tokens(self.config, self.classes[tokens])[0] for tokens in runs] for runs in inputs]

    def route_ngram_rows(self, by_rank: list[list[np.ndarray]]) -> tuple[Route, np.ndarray]:
        ranks = self.world.size
        shard = math.ceil(self.config.ngram_rows / ranks)
        places = [[interleaved_row(rows, ranks, shard) for rows in arrays] for arrays in by_rank]
        return self.route_rows(places, self.config.ngram_rows)

    def route_cycle(
        self, steps: Sequence[Sequence[MicroBatch]], first: Plan, training: bool
    ) -> tuple[Route, np.ndarray]:
        return self.route_ngram_rows(self.ngram_rows_read(steps))

    def _batch(self, micros: Sequence[MicroBatch], slots: np.ndarray | None, plan: Plan, training: bool) -> Batch:
        """Micro-batches end to end, as one forward pass."""
        padded = self.padded and training
        tokens = np.concatenate([micro.inputs for micro in micros])
        length = len(tokens)

        lengths = tuple(len(micro.inputs) for micro in micros)
        offsets = itertools.accumulate(lengths, initial=0)
        documents = np.concatenate([*(m.starts + offset for m, offset in zip(micros, offsets, strict=False)), [length]])
        if training:
            documents = attention_spans(self.config, documents)
        longest = int(np.diff(documents).max())
        position = np.concatenate([np.arange(count) for count in lengths])

        copy_inputs = None
        if self.config.recipe.pointer:
            next_tokens = np.concatenate([micro.targets for micro in micros])
            document_start = np.repeat(documents[:-1], np.diff(documents))
            earliest = np.maximum(document_start, np.arange(length) - pointer_lookback(self.config, position, training))
            copy_inputs = CopyInputs(*(self.upload(x.astype(np.int32)) for x in (tokens, next_tokens, earliest)))

        if padded:
            # With empty documents, each of which costs FlashAttention as many blocks as the longest. So there is room
            # for no more than the records have: 64, 96 and 128 in their three sizes of micro-batch.
            longest = max(longest, min(plan.longest_document, longest_span(self.config)))
            usual = round_up(32 * len(micros) + length // min(512, longest), 32)
            documents = np.pad(documents, (0, _capacity(len(documents), usual) - len(documents)), "edge")

        hashes = [hash_tokens(self.config, self.classes[micro.inputs]) for micro in micros]
        slots = np.concatenate([rows for rows, _ in hashes]) if slots is None else slots

        def frequencies(values: Any, heads: str) -> Tensor:  # one tensor for both kinds would be compiled in as such
            return self._upload_once((heads, values.tobytes()), values.astype(np.float32), padded)

        # Long text repeats its tokens more. The records' sampled softmaxes hold all of a batch's in as many places.
        usually_distinct = length // 4 + 2048 if length >= 8192 else length
        sampled = any(micro.candidates is not None for micro in micros)
        softmaxes = [[micro] for micro in micros] if sampled else [list(micros)]
        return Batch(
            tokens=self.rows(tokens, min(usually_distinct, self.config.padded_vocab) if padded else None),
            lengths=lengths,
            position=self._upload_once(lengths, position, padded),
            cu_seqlens=self.upload(documents.astype(np.int32)),
            max_seqlen=longest,
            hash_rows=self.rows(slots, slots.size if padded else None),
            hash_signs=self.upload(np.concatenate([sign_rows for _, sign_rows in hashes], dtype=np.int32)),
            frequencies=frequencies(plan.frequencies, "wide"),
            targets=[self.targets(sharing, plan if training else None) for sharing in softmaxes],
            narrow_frequencies=frequencies(plan.narrow_frequencies, "narrow"),
            copy_inputs=copy_inputs,
        )

    def work(self, micros: Sequence[MicroBatch], plan: Plan, training: bool = False) -> LocalBatches:
        """This rank's part of a step's micro-batches."""
        return self._cycle_work([micros], [plan], training)[0]

    def _cycle_work(
        self, steps: Sequence[Sequence[MicroBatch]], plans: Sequence[Plan], training: bool
    ) -> list[LocalBatches]:
        """The same for the steps of one cycle, which share a route."""
        route, slots = self.route_cycle(steps, plans[0], training) if self.config.ngram else (None, None)
        hashes = len(self.config.recipe.hashes)
        works = []
        done = 0  # slots
        for micros, plan in zip(steps, plans, strict=True):
            mine = micros[self.world.rank :: self.world.size]
            batches = []
            for first in range(0, len(mine), self.config.fuse):
                fused = mine[first : first + self.config.fuse]
                count = hashes * sum(len(micro.inputs) for micro in fused)
                its_slots = None if slots is None else slots[done : done + count].reshape(-1, hashes)
                batches.append(self._batch(fused, its_slots, plan, training))
                done += count
            works.append(LocalBatches(batches, route))
        return works

    def shard_paths(self, kind: str) -> list[Path]:
        return find_shards(self.config, kind)

    def validation_tokens(self) -> np.ndarray:
        """A run keeps them in memory, so that all its validations score the same."""
        if self._val is None:
            self._val = open_shard(self.shard_paths("val")[0])[: self.config.val_tokens + 1].copy()
        return self._val

    def pack(self, packer: Packer, cycle: list[Plan]) -> list[tuple[list[MicroBatch], Position]]:
        """Each step's micro-batches, and the position after them."""
        return [(packer.step(plan), replace(packer.at)) for plan in cycle]

    def _cycles(self, plans: Iterable[Plan]) -> Iterator[list[Plan]]:
        """The plans, cut after each update of the n-gram table. Without that table, each is a cycle."""
        cycle = []
        for plan in plans:
            cycle.append(plan)
            if self.table_group is None or is_due(self.table_group, plan):
                yield cycle
                cycle = []
        if cycle:
            yield cycle

    def training(self, plans: Iterable[Plan], position: Position) -> Iterator[tuple[Plan, LocalBatches, Position]]:
        """Each plan with its work and the position after it, prepared several cycles ahead.

        Packing goes in order, on one thread. The rest is numpy, which lets several threads run at once.
        """
        packer = Packer(self.config, self.shard_paths("train"), position)

        def prepare(cycle: list[Plan], packed: Future[Any]) -> list[tuple[Plan, LocalBatches, Position]]:
            steps, reached = zip(*packed.result(), strict=True)
            return list(zip(cycle, self._cycle_work(steps, cycle, training=True), reached, strict=True))

        def submit(cycle: list[Plan]) -> Future[list[tuple[Plan, LocalBatches, Position]]]:
            return preparing.submit(prepare, cycle, packing.submit(self.pack, packer, cycle))

        threads = 1 if self.world.device.type == "cpu" else 4  # a CPU's cores are busy training
        with ThreadPoolExecutor(1) as packing, thread_pool(self.world, threads) as preparing:
            futures = map(submit, self._cycles(plans))
            ahead = deque(itertools.islice(futures, threads + 1))
            while ahead:
                ahead.extend(itertools.islice(futures, 1))
                yield from ahead.popleft().result()

    def validation(self, tokens: np.ndarray) -> list[list[np.ndarray]]:
        """Consecutive runs of the tokens, in rounds of one run per rank."""
        length, ranks = self.config.val_micro_tokens, self.world.size
        runs = [tokens[start : start + length + 1] for start in range(0, len(tokens) - 1, length)]
        return [runs[i : i + ranks] for i in range(0, len(runs), ranks)]

    def _validation_round(self, runs: list[np.ndarray], plan: Plan) -> LocalBatches:
        return self.work([unpacked(self.config, run) for run in runs], plan)

    def validation_work(self, plan: Plan, warmup: bool = False) -> Iterator[LocalBatches]:
        rounds = self.validation(self.validation_tokens())
        if warmup and len(rounds) > 2:
            rounds = [rounds[0], rounds[-1]]  # the full shape, and the short last one
        return self._prepared_rounds(rounds, plan)

    def _prepared_rounds(self, rounds: list[list[np.ndarray]], plan: Plan) -> Iterator[LocalBatches]:
        # Several at once, but none while one is being scored: the clock may have to count all of this.
        with thread_pool(self.world, self._rounds_at_once) as pool:
            for first in range(0, len(rounds), self._rounds_at_once):
                some = rounds[first : first + self._rounds_at_once]
                yield from list(pool.map(self._validation_round, some, itertools.repeat(plan)))


def thread_pool(world: World, threads: int) -> ThreadPoolExecutor:
    """A new thread would start on GPU 0, whichever is this rank's."""
    if world.device.type != "cuda":
        return ThreadPoolExecutor(threads)
    return ThreadPoolExecutor(threads, initializer=torch.cuda.set_device, initargs=(torch.cuda.current_device(),))


# ----------------------------------------------------------------------------------------------------------------------
# 12. The log, the clock and the checkpoint


LOG_RULE = "=" * 100


@functools.cache
def own_source() -> str:
    return Path(__file__).read_text(encoding="utf-8")


def describe_hardware(world: World) -> str:
    if world.device.type == "cuda":
        return f"{world.size} x {torch.cuda.get_device_name(world.device)}"
    name = torch.cpu.get_capabilities().get("cpu_name") or platform.machine()
    return f"{world.size} x CPU ({name}, {torch.get_num_threads()} threads)"


def describe_run(trainer: Trainer, argv: Sequence[str]) -> list[str]:
    config, world, kernels = trainer.config, trainer.world, trainer.kernels
    ranks_here = int(os.environ.get("LOCAL_WORLD_SIZE", world.size))
    nodes = "--standalone" if ranks_here == world.size else f"--nnodes {world.size // ranks_here}"
    launcher = f"torchrun {nodes} --nproc-per-node {ranks_here}" if dist.is_initialized() else "python"
    return [
        f"Running Python {platform.python_version()}",
        f"Running PyTorch {torch.__version__} compiled for CUDA {torch.version.cuda}",
        f"Hardware: {describe_hardware(world)}",
        f"Command: {launcher} {Path(__file__).name} {shlex.join(argv)}".rstrip().replace("\n", "\\n"),
        f"Settings: {json.dumps(config_data(config))}",
        f"Kernels: {kernels.summary()}",
    ]


def peak_memory_mib(device: torch.device) -> tuple[int, int]:
    """Allocated and reserved. On a CPU both are the process's largest resident size."""
    if device.type == "cuda":
        return torch.cuda.max_memory_allocated(device) >> 20, torch.cuda.max_memory_reserved(device) >> 20
    resident = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss >> (20 if sys.platform == "darwin" else 10)
    return resident, resident


def new_run_id() -> str:
    return f"{time.strftime('%Y%m%d-%H%M%S')}-{uuid.uuid4().hex[:6]}"


def run_folder(config: Config) -> Path:
    return Path(config.out, config.run_id or "")


class Log:
    """Rank 0's log file and console."""

    def __init__(self, config: Config, world: World) -> None:
        self.config = config
        self.active = world.rank == 0
        self.path = Path(config.out, f"{config.run_id}.txt")

    def begin(self, header: Sequence[str]) -> None:
        for taken in (self.path, run_folder(self.config)):
            require(not taken.exists(), f"{taken} belongs to an earlier run; choose another --run-id")
        with naming_errors_of(self.path):
            self.path.parent.mkdir(parents=True, exist_ok=True)
            self.file = self.path.open("x", encoding="utf-8", errors="backslashreplace", buffering=1)
        self._write("\n".join([own_source().removesuffix("\n"), LOG_RULE, *header, LOG_RULE]))
        print(f"Log: {self.path}", *(line for line in header if not line.startswith("Settings")), sep="\n")

    def line(self, text: str) -> None:
        if self.active:
            self._write(text)
            print(text, flush=True)

    def _write(self, text: str) -> None:
        with naming_errors_of(self.path):
            self.file.write(text + "\n")

    def step(self, step: int, seconds: float, val_loss: float | None = None) -> None:
        loss = "" if val_loss is None else f" val_loss:{val_loss:.4f}"
        ms = 1000 * seconds
        self.line(f"step:{step}/{self.config.steps}{loss} train_time:{ms:.0f}ms step_avg:{ms / max(step, 1):.2f}ms")


class Clock:
    """Counts the training time in `progress.seconds`. It starts and stops only when the device has caught up."""

    def __init__(self, world: World, progress: Progress) -> None:
        self.world = world
        self.progress = progress

    def start(self) -> None:
        self.world.barrier()  # so that no rank has a head start, and none is charged for another's validation
        self.origin = time.perf_counter() - self.progress.seconds

    def read(self) -> float:
        return time.perf_counter() - self.origin

    def stop(self) -> None:
        self.world.synchronize()
        self.progress.seconds = self.read()

    def timing(self, items: Iterator[Any]) -> Iterator[Any]:
        """The items. The clock runs while each is made, and stands while it is used."""
        self.start()
        for item in items:
            self.stop()
            yield item
            self.start()


@contextlib.contextmanager
def without_gc_pauses() -> Iterator[None]:
    """Compilation leaves millions of objects, and one rank's pause to sweep them would stall all ranks."""
    gc.freeze()
    try:
        yield
    finally:
        gc.unfreeze()


CHECKPOINT_VERSION = 3  # tools/upgrade.py knows the earlier ones
PIECE_BYTES = 1 << 26
PARTIAL_NAME = "partial.tmp"  # a checkpoint's name until it is whole


def _table_pieces(bank: RowBank) -> Iterator[tuple[str, Tensor]]:
    """The table and its state, a piece at a time on rank 0, so that no rank ever holds it. All ranks must run this."""
    world = bank.world
    for key, own in {"weight": bank.weight, **bank.state}.items():
        missing = bank.shapes["ngram.table"][0]
        for share in own.split(max(1, PIECE_BYTES // world.size // own[0].nbytes)):
            piece = bank.join(share)
            if world.rank == 0:
                yield key, piece[:missing]  # some shards end in padding
                missing -= len(piece)


def _append_table(path: Path, pieces: Iterable[tuple[str, Tensor]]) -> None:
    with zipfile.ZipFile(path, "a") as archive:
        root = archive.namelist()[0].partition("/")[0]
        for key, its_pieces in itertools.groupby(pieces, lambda piece: piece[0]):
            entry = zipfile.ZipInfo(f"{root}/table/{key}")
            headers = archive.start_dir + 30 + len(entry.filename) + 4 + 20  # with this padding's and zip64's
            padding = -headers % 64  # so that the bytes can be mapped as a tensor
            entry.extra = struct.pack("<2H", 0x4246, padding) + bytes(padding)
            with archive.open(entry, "w", force_zip64=True) as file:
                for _, piece in its_pieces:
                    file.write(piece.view(torch.uint8).numpy().data.cast("B"))


def without_places(config: Config) -> dict[str, str | None]:
    """A checkpoint gets shared, so it keeps a path only if that is within the working directory, and else its name."""

    def relative(place: str) -> str:
        path = Path(os.path.abspath(place))
        return str(path.relative_to(Path.cwd())) if path.is_relative_to(Path.cwd()) else path.name

    places = {name: getattr(config, name) for name in ("data", "tokenizer", "out", "init_from")}
    return {name: place and relative(place) for name, place in places.items()}


def write_checkpoint(
    checkpoint: dict[str, Any], path: Path, partial: Path, table: Iterable[tuple[str, Tensor]] | None = None
) -> None:
    """The file is written as `partial`, and gets its name only once it is whole and on the disk."""
    with naming_errors_of(path, "; earlier checkpoints are untouched"):
        path.parent.mkdir(parents=True, exist_ok=True)
        try:
            with partial.open("wb") as file:
                torch.save(checkpoint, file)
                file.flush()
                if table is not None:
                    _append_table(partial, table)
                os.fsync(file.fileno())
            partial.replace(path)
        finally:
            partial.unlink(missing_ok=True)


def export_state(optimizer: Optimizer, world: World, with_table: bool = True) -> dict[str, Any]:
    """Weights and optimizer state by parameter name, whole and without the shards' padding, on rank 0."""
    weights = {}
    state: dict[str, dict[str, Tensor]] = {name: {} for bank in optimizer.banks for name in bank.shapes}
    for bank in optimizer.banks:
        if bank is optimizer.rows and not with_table:
            continue
        for key, own in {"weight": bank.master, **bank.state}.items():
            whole = bank.join(own)
            if world.rank != 0:
                continue
            for name, shape in bank.shapes.items():
                units = whole[bank.offsets[name] :][: math.ceil(math.prod(shape) / math.prod(bank.unit))]
                if key == "weight":
                    weights[name] = units.flatten()[: math.prod(shape)].view(shape)
                else:
                    state[name][key] = units
    return {"weights": weights, "optimizer": state}


def _require_finite(optimizer: Optimizer, world: World, step: int) -> None:
    """Each rank looks at its own shards, on its device: rank 0's CPU would take minutes over an n-gram table."""
    extremes = torch.stack([x.float() for bank in optimizer.banks for x in bank.master.aminmax()])  # NaN if any is
    faults = world.all_reduce((~extremes.isfinite()).sum())
    require(faults.item() == 0, f"the weights are not finite after step {step}; nothing was saved")


def miniature(config: Config) -> GPT | None:
    """This run's model with narrow heads and small tables, on the CPU. None if a fork's cannot be built so small."""
    small: dict[str, Any] = dict(
        head_dim=8, mlp_dim=None, expert_dim=None, pointer_dim=None, mix_groups=None,
        vocab_size=128, document_start=None, bigram_rows=512, ngram_rows=512, bigram_dim=8, sign_rows=16, window_unit=2,
    )  # fmt: skip
    try:
        with torch.device("cpu"):
            return GPT(replace(config, **small)).eval()
    except Exception:
        return None


@torch.no_grad()
def model_signature(config: Config) -> list[float] | None:
    """Some logits of the miniature, with fixed weights and tokens: what this source's model computes, in short.

    Weights mean something only to the model that they were trained in. A checkpoint keeps this, to know it again.
    """
    if (model := miniature(config)) is None:
        return None
    for name, parameter in model.named_parameters():
        noise = np.random.RandomState(zlib.crc32(name.encode())).standard_normal(tuple(parameter.shape))
        parameter.copy_(torch.tensor(0.2 * noise if parameter.ndim == 2 else 0.8 + 0.2 * noise))
    small = model.config
    plan = validation_plan(small, small.steps)._replace(tied=False, loop_passes=min(2, small.loop_passes))
    tokens = np.random.RandomState(0).randint(small.vocab_size - 1, size=81)
    tokens[[0, 20]] = small.start_token
    try:
        (batch,), route = Loader(small, World(torch.device("cpu"))).work([unpacked(small, tokens)], plan)
        ngram_rows = model.ngram.table[route.wanted] if model.ngram and route else None
        states, copy_mass, _ = model.features(batch, plan, model.tables(plan, ngram_rows))
        logits = model.logits(states)
        pointed = []
        if copy_mass is not None:
            pointed = [copy_mass, model.val_losses(states, batch.targets[0]._replace(copy_mass=copy_mass))]
    except Exception:
        return None
    return torch.cat([(logits - logits.mean())[3::4, :4].flatten(), *(x[3::4].flatten() for x in pointed)]).tolist()


def _buffers_by_rank(model: GPT, log: Log, world: World) -> list[dict[str, Tensor]]:
    """On rank 0, each rank's buffers. Nothing keeps those alike, unless the fork that has added them does."""
    own = {name: buffer.detach().cpu() for name, buffer in trained_buffers(model).items()}
    if not own:
        return []
    by_rank = world.collect(own)
    for name, buffer in own.items():
        if not all(torch.equal(other[name], buffer) for other in by_rank):
            fate = "resuming on as many ranks gives each its own, and all else takes rank 0's"
            log.line(f"warning: the buffer {name} differs between the ranks; {fate}")
    return by_rank


def save_checkpoint(
    trainer: Trainer, log: Log, progress: Progress, position: Position, name: str = "", **more: Any
) -> Path:
    """All ranks must call this. `more` adds entries, or replaces them."""
    config = trainer.config
    world = trainer.world
    _require_finite(trainer.optimizer, world, progress.step)
    if plan_step(config, progress.step).tied:
        trainer.optimizer.copy_head_to_embed()
    checkpoint = {
        "version": CHECKPOINT_VERSION,
        "settings": config_data(config) | without_places(config),
        "source": own_source(),
        "progress": asdict(progress),
        "position": asdict(position),
        "shards": {},  # this and the next are for resuming, and the package fills them in
        "pending": [],
        "token_classes": torch.from_numpy(trainer.loader.classes).int(),  # so that no tool needs the tokenizer for them
        "buffers": _buffers_by_rank(trainer.model, log, world),
        **export_state(trainer.optimizer, world, with_table=False),
        **more,
    }
    pieces: Iterator[tuple[str, Tensor]] = iter(())
    if bank := trainer.optimizer.rows:
        tensors = {"weight": bank.weight, **bank.state}
        checkpoint["streamed"] = {key: (x.dtype, (config.ngram_rows, *x.shape[1:])) for key, x in tensors.items()}
        pieces = _table_pieces(bank)
    path = run_folder(config) / (name or f"step_{progress.step:06d}.pt")

    def write() -> None:
        try:
            checkpoint["signature"] = model_signature(config)
            write_checkpoint(checkpoint, path, path.with_name(PARTIAL_NAME), pieces if bank else None)
        finally:
            deque(pieces, maxlen=0)  # even after an error, the other ranks wait to send theirs

    if world.rank:
        deque(pieces, maxlen=0)
    world.on_first(write)
    log.line(f"checkpoint: {path}")
    return path


# ----------------------------------------------------------------------------------------------------------------------
# 13. The command line


LONGEST_HASH = 16  # tokens


# The most that each setting may be: far above any use, and low enough that a slip of the finger is refused at once.
LIMITS: dict[str, float] = dict(
    heads=256, mlp_dim=2**18, mlp_ratio=64, expert_dim=2**16, pointer_dim=256, depth=256, rope_base=1e12, softcap=1e6,
    attention_scale=1e3, narrow_attention_scale=1e3, windows=2**24, earlier_windows=2**24, val_window=2**24,
    bigram_rows=2**28, sign_rows=2**20, loop_passes=256, loop_min_passes=256, loop_backprop=256, loop_gate_rank=4096,
    steps=1_000_000, step_tokens=2**26, micro_batches=4096, window_unit=2**14, attention_cut=2**16,
    vocab_size=2**20, candidates=2**20, val_tokens=2**32, val_micro_tokens=2**22, lr_scale=1e6, head_lr_scale=1e6,
)  # fmt: skip


def check_limits(config: Config) -> None:
    for item in fields(config):
        value, least = getattr(config, item.name), item.metadata.get("least")
        for number in value if isinstance(value, tuple) else [value]:
            valid = least is None or number is None or least <= number < 2**63
            require(valid, f"{flag(item.name)} {number}: must be a number of at least {least}")
            most = LIMITS.get(item.name)
            require(
                most is None or number is None or number <= most, f"{flag(item.name)} {number}: the limit is {most}"
            )


_NOT_CELLS = ("settings", "by_size")  # of Recipe: these are in Config by the time that it is stored


def recipe_data(recipe: Recipe) -> dict[str, Any]:
    try:
        data = json.loads(json.dumps(asdict(recipe)))
    except TypeError as error:
        raise UsageError(
            f"a recipe is stored in logs, so it may hold only numbers, text and tuples ({error})"
        ) from None
    return {name: value for name, value in data.items() if name not in _NOT_CELLS}


def config_data(config: Config) -> dict[str, Any]:
    """The settings, as JSON has them."""
    return json.loads(json.dumps(vars(config) | {"recipe": recipe_data(config.recipe)}))


_type_hints: Callable[[Any], dict[str, Any]] = functools.cache(typing.get_type_hints)


def from_data(hint: Any, value: Any, path: str) -> Any:
    """JSON's form of a value of this type -> the value. `path` is its place in the recipe."""
    origin, arguments = typing.get_origin(hint), typing.get_args(hint)

    def expect(holds: object, kind: str) -> None:
        require(holds, f"the recipe's {path[1:]} must be {kind}, not {json.dumps(value)[:60]}")

    if origin in (typing.Union, types.UnionType):
        optional = value is None and types.NoneType in arguments
        return None if optional else from_data(arguments[0], value, path)
    if is_dataclass(hint):
        hints = _type_hints(hint)
        expect(isinstance(value, dict) and set(value) <= set(hints), f"an object with some of {', '.join(hints)}")
        needed = [item.name for item in fields(hint) if item.default is MISSING and item.default_factory is MISSING]
        expect(set(needed) <= set(value), f"an object with {', '.join(needed)}")
        cells = {name: from_data(hints[name], cell, f"{path}.{name}") for name, cell in value.items()}
        return typing.cast(Any, hint)(**cells)
    if origin is dict:
        expect(isinstance(value, dict), "an object")
        return {key: from_data(arguments[1], cell, f"{path}.{key}") for key, cell in value.items()}
    if origin is tuple:
        expect(isinstance(value, list), "a list")
        kinds = arguments[:1] * len(value) if arguments[-1] is ... else arguments
        expect(len(kinds) == len(value), f"a list of {len(kinds)}")
        return tuple(from_data(kind, value[i], f"{path}.{i}") for i, kind in enumerate(kinds))
    if origin is Literal:
        expect(value in arguments, f"one of {', '.join(arguments)}")
    elif hint is float:
        expect(type(value) in (int, float) and abs(value) < math.inf, "a number")
        expect(abs(value) < 1e15, "a number below 1e15")
    elif hint in (bool, int, str):
        expect(type(value) is hint, {bool: "true or false", int: "a whole number", str: "text"}[hint])
    return value


def _with_tuples(settings: dict[str, Any]) -> dict[str, Any]:
    """JSON and argparse give lists where Config has tuples."""
    return {name: tuple(value) if isinstance(value, list) else value for name, value in settings.items()}


def config_from_data(data: dict[str, Any], origin: object) -> Config:
    """The reverse of config_data. A setting that did not exist yet takes the value it had then."""
    unknown = sorted(set(data) - {item.name for item in fields(Config)})
    advice = "use the source in its log"
    require(not unknown, f"{origin} has settings that this source lacks ({', '.join(unknown)}); {advice}")
    try:
        recipe = from_data(Recipe, data["recipe"], "")
    except UsageError as error:
        raise UsageError(f"{origin} has a recipe that this source cannot read ({error}); {advice}") from None
    earlier = {item.name: item.metadata["was"] for item in fields(Config) if "was" in item.metadata}
    return Config(**earlier | _with_tuples(data) | {"recipe": recipe})


def _parsed(text: str) -> Any:
    """What follows the = of --set: JSON, a number or a word."""
    for parse in (json.loads, float):
        with contextlib.suppress(ValueError, RecursionError):
            return parse({"True": "true", "False": "false", "None": "null"}.get(text, text))
    return text


def edited(recipe: Recipe, edit: str) -> Recipe:
    """The recipe with one cell changed: "stages.1.lr=1.6". An object may also go one past a table's last row."""
    path, equals, text = edit.partition("=")
    require(equals, "give PATH=VALUE, as in stages.1.lr=1.6")
    value = _parsed(text)
    if path == "layers" and isinstance(value, str):
        require(value in LAYERS, f"the layer tables are {', '.join(LAYERS)}")
        value = recipe_data(replace(recipe, layers=LAYERS[value]))["layers"]

    data = recipe_data(recipe)
    cells = {name: cell for name, cell in data.items() if name not in ("name", "edits")}  # shares its tables
    holder: Any = cells
    *steps, last = path.split(".")
    for depth, step in enumerate([*steps, last]):
        keys = range(len(holder)) if isinstance(holder, list) else holder if isinstance(holder, dict) else ()
        key = int(step) if isinstance(holder, list) and re.fullmatch(r"\d{1,6}", step) else step
        at_end = depth == len(steps)
        new_row = at_end and depth == 1 and isinstance(value, dict) and (isinstance(holder, dict) or key == len(keys))
        place = ".".join(steps[:depth]) or "the recipe"
        require(key in keys or new_row, f"{place} has no {step}; it has {', '.join(map(str, keys)) or 'no parts'}")
        if not at_end:
            holder = holder[key]
        elif isinstance(holder, list):
            holder[int(key) : int(key) + 1] = [value]
        else:
            holder[key] = value

    if edit in recipe.edits and data | cells == recipe_data(recipe):  # made before, and nothing has undone it
        return recipe
    changed = from_data(Recipe, data | cells | {"edits": [*recipe.edits, edit]}, "")
    return replace(changed, settings=recipe.settings, by_size=recipe.by_size)


# Flags that change the recipe. All but --set are short for a form of it. Each gives its cell, and its help.
EDIT_FLAGS = {
    "layers": ("layers", f"the layer table: {', '.join(LAYERS)}"),
    "lr_mul": ("groups.{}.lr_mul", "GROUP=X replaces the lr_mul of an optimizer group"),
    "wd_mul": ("groups.{}.wd_mul", "GROUP=X replaces its wd_mul"),
    "beta1": ("groups.{}.betas.0", "GROUP=X replaces an Adam group's first beta"),
    "beta2": ("groups.{}.betas.1", "GROUP=X replaces a group's second beta"),
    "set": ("{}", "PATH=VALUE replaces any cell of the recipe: stages.1.lr=1.6"),
}

# --help shows these. --help-all adds the others in Config's order, under a title that starts at the field named here.
_EVERYDAY = "heads depth loop_passes steps seed init_from data repeat_data run_id checkpoint_every set"
_TITLES = {
    "heads": "model",
    "loop_layers": "the loop",
    "steps": "schedule",
    "muon_lr": "optimizers",
    "mtp": "loss",
    "seed": "data and validation",
    "device": "hardware",
    "out": "output",
}


def settings_by_title() -> dict[str, list[Field[Any]]]:
    sections: dict[str, list[Field[Any]]] = {}
    title = "model"
    for item in fields(Config):
        title = _TITLES.get(item.name, title)
        if item.name not in ("recipe", "size", "own_tokenizer"):
            sections.setdefault(title, []).append(item)
    return sections


class Parser(argparse.ArgumentParser):
    def error(self, message: str) -> NoReturn:
        raise UsageError(f"{message} (see --help)")


class _SettingsParser(Parser):
    """--help fits one screen: it leaves out the flags in `rare`, which --help-all shows."""

    rare: list[argparse.Action]

    def format_help(self) -> str:
        formatter = argparse.HelpFormatter(self.prog, max_help_position=26, width=118)
        formatter.add_text(f"usage: {self.prog} [--preset NAME] [flags]")
        formatter.add_text(self.description)
        formatter.add_arguments([action for action in self._actions if action not in self.rare])
        return formatter.format_help()


class _HelpAll(argparse.Action):
    def __call__(self, parser: argparse.ArgumentParser, *_: Any, **__: Any) -> None:
        print(argparse.ArgumentParser.format_help(parser), end="")
        parser.exit()


class _OneFolder(argparse.Action):
    """Of any other flag the last counts. But whoever names two folders of data means both."""

    def __call__(self, parser: argparse.ArgumentParser, namespace: argparse.Namespace, folder: Any, *_: Any) -> None:
        earlier = getattr(namespace, "data", folder)
        mix = shlex.join(["python", "data/prepare.py", earlier, folder, "--out", "DIR"])
        require(Path(earlier) == Path(folder), f"--data takes one folder; to train on two, mix them first: {mix}")
        namespace.data = folder


def _flag_options(hint: Any) -> dict[str, Any]:
    """How argparse reads a field with this type."""
    origin, arguments = typing.get_origin(hint), typing.get_args(hint)
    kind = arguments[0] if arguments else hint
    if kind is bool:
        return {"action": argparse.BooleanOptionalAction}
    if origin is Literal:
        return {"choices": arguments}
    options = {"type": kind, "metavar": {int: "N", float: "X"}.get(kind, "TEXT")}
    if origin is tuple:
        options["nargs"] = "+"
    return options


def settings_parser(description: str) -> Parser:
    """A flag for each field of Config. Only the flags that were given appear in the result."""
    parser = _SettingsParser(
        description=description,
        usage="%(prog)s [--preset NAME] [flags]",
        argument_default=argparse.SUPPRESS,
        allow_abbrev=False,
    )
    parser.add_argument("--help-all", action=_HelpAll, nargs=0, help="show every flag")
    kinds = f"a size ({', '.join(SIZES)}), a recipe ({', '.join(RECIPES)}) or {', '.join(ADD_ONS)}; may be repeated"
    parser.add_argument("--preset", action="append", choices=[*SIZES, *RECIPES, *ADD_ONS], metavar="NAME", help=kinds)

    actions = []
    group = parser.add_argument_group("the recipe")
    for name, (_, text) in EDIT_FLAGS.items():
        how: dict[str, Any] = {"metavar": "NAME"} if name == "layers" else _flag_options(tuple[str, ...])
        if name not in ("layers", "set"):  # all in one list, each with its flag, so that the last typed counts
            how |= {"dest": "set", "type": f"{flag(name)} {{}}".format}
        if name != "layers":  # edits add up, where a setting given again replaces its values
            how["action"] = "extend"
        actions.append(group.add_argument(flag(name), help=text, **how))
    bare = preset_config("full", None)
    for title, items in settings_by_title().items():
        group = parser.add_argument_group(title)
        for item in items:
            default = "" if getattr(bare, item.name) in (None, ()) else f" (full: {getattr(bare, item.name)})"
            text = (item.metadata.get("doc", "") + default).replace("%", "%%")
            how = _flag_options(_type_hints(Config)[item.name]) | (
                {"action": _OneFolder} if item.name == "data" else {}
            )
            actions.append(group.add_argument(flag(item.name), help=text, **how))
            if item.name == "steps":
                group.add_argument("--train-tokens", type=float, metavar="N", help="set those from a budget, as in 2e9")
    parser.rare = [action for action in actions if action.option_strings[0] not in map(flag, _EVERYDAY.split())]
    return parser


def training_parser() -> Parser:
    parser = settings_parser("Train a GPT with a bigram hash, a smear gate and tanh-gated recurrent attention.")
    parser.add_argument("--resume", metavar="PATH", help="a checkpoint or its folder; auto: this --run-id's, if any")
    parser.add_argument("--alone", action="store_true", help="run this file by itself, without the package")
    parser.add_argument("--dry-run", action="store_true", help="check the settings and the data, and stop")
    return parser


def wants_gpu(device: str) -> bool:
    require(device != "cuda" or torch.cuda.is_available(), "--device cuda: torch finds no GPU; use --device cpu")
    return device != "cpu" and torch.cuda.is_available()


def recipe_edits(settings: dict[str, Any]) -> list[tuple[str, str]]:
    """The changes to the recipe among some flags, or in a preset, in order: as typed, and as `edited` takes them."""
    edits = [(f"--layers {settings['layers']}", f"layers={settings['layers']}")] if "layers" in settings else []
    for name in (name for name in settings if name in EDIT_FLAGS and name != "layers"):
        for text in settings[name]:
            typed = text if text.startswith("--") else f"{flag(name)} {text}"  # see settings_parser
            option, _, text = typed.partition(" ")
            key, equals, value = text.partition("=")
            cells = {flag(name): cell for name, (cell, _) in EDIT_FLAGS.items()}
            require(equals and option in cells, f"{typed}: give {'PATH=VALUE' if option == '--set' else 'GROUP=X'}")
            edits.append((typed, f"{cells[option].format(key)}={value}"))
    return edits


def laid_over(config: Config, changes: dict[str, Any]) -> Config:
    """With the settings of a preset, or with flags."""
    recipe = config.recipe
    for typed, edit in recipe_edits(changes):
        try:
            recipe = edited(recipe, edit)
        except UsageError as error:
            raise UsageError(f"{typed}: {error}") from None
    settings = {name: value for name, value in changes.items() if name not in EDIT_FLAGS}
    return replace(config, recipe=recipe, **settings)


def preset_config(size: str, name: str | None) -> Config:
    """A size, and the recipe of that name or else the default one."""
    config = Config(size=size)
    if size == "laptop":
        require(not name, f"the laptop size has a recipe of its own; for {name} on a CPU, pass --preset tiny")
        config = replace(config, recipe=LAPTOP)
    if name:
        config = replace(config, recipe=RECIPES[name], fit_memory=False, **PLAIN_LOOP)
    recipe = config.recipe
    config = laid_over(config, SIZES[size])
    config = laid_over(config, recipe.settings)
    config = replace(config, steps=round(config.steps * SHARE_OF_STEPS.get(size, 1)))
    return laid_over(config, recipe.by_size.get(size, {}))


def named_presets(given: dict[str, Any]) -> tuple[str | None, str | None]:
    """The last size and the last recipe that --preset names. `given` is the flags, as the parser gives them."""
    presets = given.get("preset", ())
    size = next((name for name in reversed(presets) if name in SIZES), None)
    recipe = next((name for name in reversed(presets) if name in RECIPES), None)
    return size, recipe


def setting_flags(given: dict[str, Any]) -> dict[str, Any]:
    """Those that are a setting, or an edit of the recipe."""
    return {name: value for name, value in _with_tuples(given).items() if name not in ("preset", "train_tokens")}


def _has_default_loop(given: dict[str, Any]) -> bool:
    """The gate is all that links that loop's passes. So with no gate, a run gets the plain loop."""
    only_sizes = set(given.get("preset", ())) <= set(SIZES)
    return only_sizes and given.get("loop_gate") != "none"


def _default_size(given: dict[str, Any]) -> str:
    if wants_gpu(given.get("device", "auto")):
        return "full"
    return "tiny" if given.get("preset") else "laptop"  # whoever names a recipe or an add-on wants the whole of it


def with_presets(given: dict[str, Any], base: Config | None = None, keep_loop: bool = False) -> Config:
    """The size and the recipe, unless a checkpoint's `base` stands for them; and then any add-on."""
    size, name = named_presets(given)
    config = base
    if config is None:
        size = size or _default_size(given)
        config = preset_config(size, name)
        if not _has_default_loop(given):
            config = replace(config, **PLAIN_LOOP)
    if name and not keep_loop:
        config = replace(config, loop_passes=1, loop_gate="none")

    for preset in given.get("preset", ()):
        config = laid_over(config, ADD_ONS.get(preset, {}))
    if (config.loop_passes, config.loop_gate) == (1, "none") and given.get("loop_passes", 1) > 1:
        config = replace(config, loop_gate="add")  # passes bring the gate, unless a flag says otherwise
    return config


def with_flags(config: Config, given: dict[str, Any], keep_cut: bool = False) -> Config:
    config = laid_over(config, setting_flags(given))
    if "long_documents" not in given and not keep_cut and not _is_fineweb(config.data):
        config = replace(config, long_documents="split")
    check_limits(config)
    return config


def with_what_follows(config: Config, given: dict[str, Any]) -> Config:
    """What a new run takes from its other settings: the default loop's layer, and the rates."""
    if _has_default_loop(given) and config.loop_layers is None:
        layers = layer_table(config)
        attending = [i for i in loop_span(config) if layers[i].attention]
        if attending:
            config = replace(config, loop_layers=str(attending[-1]))

    start_is_known = config.document_start is not None or config.vocab_size <= round_up(GPT2_VOCAB, 128)
    require(start_is_known, f"--vocab-size {config.vocab_size} is not GPT-2's, so it needs a --document-start")

    _, recipe = named_presets(given)
    scales = rate_scales(config, preset_config(config.size, recipe))
    rates = {name: scale * getattr(config, name) for name, scale in scales.items()}

    # `tiny` has little cooldown because it is so short. With twice the steps the rate ends half as high, and so on,
    # until it ends as low as the recipe's own.
    lowered = round(config.final_lr_frac * scales["lr_scale"] ** 4, 4)
    rates["final_lr_frac"] = min(config.final_lr_frac, max(lowered, preset_config("full", recipe).final_lr_frac))
    return laid_over(config, {name: rate for name, rate in rates.items() if name not in given})


def _is_fineweb(folder: str) -> bool:
    """Dropping the rest of a long document is the records' rule for their own data. It would lose most of a book."""
    shards = [path for path in Path(folder).glob("*train*.bin") if not path.name.startswith(".")]
    return all(re.fullmatch(r"fineweb_train_\d{6}\.bin", path.name) for path in shards)


_SLOWEST_DISK = 25e6  # bytes per second


def patience(config: Config) -> int:
    """Seconds that a rank waits for the others: half an hour, and the time to write or read the n-gram table."""
    table_bytes = 2 * config.ngram_rows * config.table_dim if config.ngram else 0
    return 1800 + round(table_bytes / _SLOWEST_DISK)


def _launcher_number(name: str, default: int) -> int:
    value = os.environ.get(name, str(default))
    require(value.isdecimal(), f"the environment has {name}={value}, where torchrun would put a number; unset it")
    return int(value)


def require_enough_micro_batches(config: Config) -> None:
    size = _launcher_number("WORLD_SIZE", 1)
    require(
        size <= config.micro_batches or config.sampled_softmax,  # there, more micro-batches change the loss
        f"{size} ranks need --micro-batches {size} or more, not {config.micro_batches}",
    )


@contextlib.contextmanager
def join_world(config: Config) -> Iterator[World]:
    """Choose this process's device and, under torchrun, call init_process_group."""
    require_enough_micro_batches(config)
    size = _launcher_number("WORLD_SIZE", 1)
    launched = "RANK" in os.environ and (size > 1 or {"MASTER_ADDR", "MASTER_PORT", "WORLD_SIZE"} <= set(os.environ))
    local_rank = _launcher_number("LOCAL_RANK", 0)
    gpu = wants_gpu(config.device)
    device = torch.device("cuda", local_rank) if gpu else torch.device("cpu")
    if gpu:
        # Without this, each stage's blocks lie idle later. But under WSL2 it fails on some cards (pytorch#192330).
        if "microsoft" not in platform.release().lower():
            os.environ.setdefault("PYTORCH_ALLOC_CONF", "expandable_segments:True")
        found = torch.cuda.device_count()
        require(local_rank < found, f"this node has {found} GPUs; lower torchrun's --nproc-per-node")
        torch.cuda.set_device(device)
    if not launched:
        yield World(device)
        return
    timeout = datetime.timedelta(seconds=patience(config))
    try:
        store, rank, _ = next(dist.rendezvous("env://", timeout=timeout))
    except ValueError as error:
        raise UsageError(f"RANK and WORLD_SIZE are set, but not by torchrun ({error}); unset them") from error
    # torchrun's store outlives a restart, so each attempt takes keys of its own.
    store = dist.PrefixStore(f"attempt{os.environ.get('TORCHELASTIC_RESTART_COUNT', 0)}", store)
    backend, device_id = ("nccl", device) if gpu else ("gloo", None)
    dist.init_process_group(backend, store=store, rank=rank, world_size=size, timeout=timeout, device_id=device_id)
    yield World(device, rank, size, connected=gpu or size > 1)
    dist.destroy_process_group()  # not after an error: it would wait for ranks that may never come


def is_out_of_memory(error: BaseException) -> bool:
    return isinstance(error, torch.OutOfMemoryError | MemoryError) or "can't allocate memory" in str(error)


def _explained(error: BaseException) -> str | None:
    """One line for an error of torch's that the user can put right."""
    text = str(error)
    if is_out_of_memory(error):
        return "out of memory: raise --micro-batches, lower --val-micro-tokens or a table's rows, or shrink the model"
    if type(error).__name__ in ("InductorError", "BackendCompilerFailed"):
        cause = next((line for line in text.splitlines() if "error:" in line and "Error:" not in line), text)
        return f"torch.compile has failed ({' '.join(cause.split())[:200]}); mend the compiler, or pass --no-compile"
    if isinstance(error, dist.DistError) or re.search(r"gloo.*(Connection|Timed out|Broken pipe|error)", text):
        return f"lost touch with another rank, which may have said why it stopped ({one_line(error)})"
    return None


def guarded(command: Callable[[Sequence[str]], int | None]) -> int:
    """Run a command on the process's arguments. What the user can put right ends in one line, not a traceback."""
    if hasattr(sys.stdout, "reconfigure"):
        sys.stdout.reconfigure(errors="replace")  # the terminal's encoding may lack a character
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
        if not (message := _explained(error) or ""):
            raise
    print("error:", *message.splitlines(), file=sys.stderr, flush=True)
    if report := os.environ.get("TORCHELASTIC_ERROR_FILE"):  # torchrun ends on this, in place of a hint on tracebacks
        with contextlib.suppress(OSError):
            details = {"py_callstack": f"error: {message}", "timestamp": str(int(time.time()))}
            Path(report).write_text(json.dumps({"message": {"message": message, "extraInfo": details}}))
    return 1


INTERFACE = 1  # the package demands this number. It rises whenever something that the package uses changes its meaning

_ALONE = (
    "Alone, without the package: no FP8, Triton kernels, CUDA graphs, checks, fitting to memory, metrics or resuming, "
    "and only the last model is kept"
)
_NEEDS_PACKAGE = """
    resume init_from dry_run train_tokens fit_memory checkpoint_every keep_checkpoints metrics_every tensorboard wandb
    fp8_* c_kernels cuda_graphs triton_*
"""


def _refuse_what_needs_the_package(given: dict[str, Any], config: Config) -> None:
    """Such a setting may come from a flag, or from an edit of Config that switches it on."""
    remedy = "needs the package beside this file; train in a checkout, or go without it"
    asked = {name: getattr(config, name) for name in ("init_from", "checkpoint_every", "tensorboard", "wandb")} | given
    for name, value in asked.items():
        require(not (value and is_among(name, _NEEDS_PACKAGE)), f"{flag(name)} {remedy}")
    require(config.precision != "fp8", f"--precision fp8 {remedy}")
    require(not Path(config.data, "tokenizer.json").exists(), f"the tokenizer of {config.data} {remedy}")


def run(argv: Sequence[str]) -> int:
    """A whole run by this file alone, from its flags to its exit status."""
    given = vars(training_parser().parse_args(argv))
    given.pop("alone", None)
    own_source()  # read now: the file may be edited while the run goes on

    settings = {name: value for name, value in given.items() if name not in ("resume", "dry_run")}
    config = with_presets(settings)
    config = with_flags(config, settings)
    config = with_what_follows(config, settings)
    _refuse_what_needs_the_package(given, config)
    if config.tokenizer:
        load_tokenizer(config.tokenizer)  # it must be GPT-2's

    with join_world(config) as world:
        run_id = world.on_first(lambda: config.run_id or new_run_id())
        config = replace(config, run_id=run_id, fit_memory=False)
        torch.manual_seed(config.seed)  # the stock model draws nothing as it trains, but a fork's dropout would
        loader = Loader(config, world, prefix_table(config))
        trainer = Trainer(config, world, choose_kernels(config, world.device), loader)
        loader.validation_tokens()  # so that missing data shows before a log is begun

        log = Log(config, world)
        world.on_first(lambda: log.begin([*describe_run(trainer, argv), _ALONE]))
        log.line("warming up, off the clock")
        progress = Progress(train_loss=trainer.warm_up())
        return train(trainer, log, progress, Position(), Hooks(trainer, log, progress))


def run_with_package(argv: Sequence[str]) -> int:
    """The package's run takes the place of the one above, if it is at hand. Both end in `train`."""
    sys.path.append(os.getcwd())  # it may be beside this file, installed or, for a fork in another folder, here
    package = importlib.util.find_spec("looped_nanogpt")
    if "--alone" in argv or package is None or package.origin is None:
        return run(argv)

    if "looped_nanogpt" in sys.modules:
        bound = sys.modules["train_gpt"]
        remedy = "import it only inside a function of this file"
        require(bound is sys.modules[__name__], f"the package is already built on {bound.__file__}; {remedy}")
    sys.modules["train_gpt"] = sys.modules[__name__]  # so that it builds on this file, whatever its name
    try:
        from looped_nanogpt.run.start import full_run
    except ImportError as error:
        raise UsageError(f"the package cannot build on this script ({error}); undo that, or pass --alone") from None
    return full_run(argv)


def main() -> int:
    return guarded(run_with_package)


if __name__ == "__main__":
    sys.exit(main())

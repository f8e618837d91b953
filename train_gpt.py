"""Train a GPT with a bigram hash, a smear gate and tanh-gated recurrent attention.

    torchrun --standalone --nproc-per-node 8 train_gpt.py      # 8 GPUs, FineWeb
    python train_gpt.py --preset tiny --data DIR               # one process, a laptop
    python train_gpt.py --help                                 # --preset pr393 is the same without the loop

This one file is everything a run executes, and each log starts with a copy of it.

    Part I.   The experiment: settings, recipes, schedule, model, loss, update rules and training loop.
              It is plain PyTorch, and you can stop reading at its end.
    Part II.  Speed: faster ways to compute Part I; several GPUs; the data loader.
    Part III. Operation: checks, the log, checkpoints and the command line.

    To change                       edit
    a hyperparameter                nothing: it is a flag. A new field of Config becomes one too
    a cell of a recipe's tables     nothing: --set stages.1.lr=1.6
    which layers there are          LAYERS_393, LAYERS_92 or LAYERS_88: a recipe is a few tables
    batch sizes and windows         STAGES_92, which the later recipes shorten, or STAGES_88
    how a parameter is trained      GROUPS_92, which they share, or GROUPS_88; GROUPS for all. A new one needs a row
    what a layer computes           Attention.forward and .qkv, MLP.forward, Kernels.experts, Block.forward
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
import bisect
import contextlib
import copy
import datetime
import errno
import fcntl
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
import pickle
import platform
import re
import resource
import shlex
import shutil
import signal
import struct
import subprocess
import sys
import sysconfig
import tempfile
import time
import types
import typing
import unicodedata
import uuid
import warnings
import zipfile
import zlib
from collections import deque
from collections.abc import Callable, Iterable, Iterator, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from dataclasses import MISSING, Field, asdict, dataclass, field, fields, is_dataclass, replace
from pathlib import Path
from typing import Any, Literal, NamedTuple, NoReturn

# OpenMP's idle threads spin. That is quickest on a quiet machine, but several times slower when other programs keep
# the cores busy. The choice has to be made before torch is imported.
with contextlib.suppress(OSError):  # only Linux says how many threads are running
    for _ in range(10):
        if int(Path("/proc/loadavg").read_text().split()[3].partition("/")[0]) <= max(1, (os.cpu_count() or 1) // 2):
            break
        time.sleep(0.01)
    else:
        os.environ.setdefault("OMP_WAIT_POLICY", "passive")

import numpy as np
import tiktoken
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

########################################################################################################################
# PART I. THE EXPERIMENT
#
# It borrows two helpers from further down: require(ok, message) stops with a one-line error, and seeded(n) seeds torch
# for the length of a block.
########################################################################################################################

# ----------------------------------------------------------------------------------------------------------------------
# 1. Settings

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
    """Every setting, for 8 H100s and GPT-2 small's width. The values here are record 88's, with the loop on.

    Each recipe's `settings` override them. A run that names no recipe gets those of pr393.

    Skim these at first: section 2 defines stages and groups, 3 the schedule, 4 the model, and 6 Muon and its variant
    ANVIL. A record is an entry of the NanoGPT speedrun. A rank is one process, with one GPU.
    """

    # --preset chooses these two, and --set changes any cell of the recipe: --set stages.1.lr=1.6
    recipe: Recipe = field(default_factory=lambda: RECORD_88)
    size: str = "full"  # only a label: the settings below already hold what it means
    own_tokenizer: bool = False  # the data's tokenizer is not GPT-2's

    # Model
    heads: int = setting(6, "attention heads, an even number; the width is heads x head-dim", least=2)
    head_dim: int = setting(128, "channels per head, a multiple of 8", least=8)
    mlp_dim: int | None = setting(None, "hidden units of each MLP; unset: as --mlp-ratio says", least=1)
    mlp_ratio: float = setting(4.0, "hidden units over the width, rounded up to a multiple of 16", least=0.1)
    expert_dim: int | None = setting(None, "hidden units of each expert; unset: 4/3 of the width", least=1)
    pointer_dim: int | None = setting(None, "channels of the copy pointer; unset: as a head's", least=1)
    depth: int | None = setting(None, "stretch or shrink the layer table to this many layers", least=2)
    rope_base: float = setting(1024.0, "RoPE's slowest frequency is 1 over this", least=1)
    attention_scale: float = setting(0.1, "multiplies q . k before the softmax, until YaRN raises it", least=0)
    narrow_attention_scale: float = setting(0.13, "the same in layers whose q and k are narrow", least=0)
    windows: tuple[int, ...] = setting((), "SHORT LONG: fix the attention windows, in tokens", least=0)
    earlier_windows: tuple[int, ...] = setting((), "SHORT LONG ...: with those, what YaRN has followed", least=1)
    val_window: int | None = setting(None, "the long window of validations, in tokens", least=0)
    untied: bool = setting(False, "the embedding and the LM head are apart from the start")
    softcap: float = setting(23.0, "the logits lie between 0 and this", least=1)
    vocab_size: int = setting(GPT2_VOCAB, "token ids in the data; the model pads this to a multiple of 128", least=2)
    document_start: int | None = setting(None, "the token that starts a document; unset: 50256 or the last id", least=0)
    smear: bool = setting(True, "blend each embedding with the one before")
    bigram: bool = setting(True, "add a vector chosen by hashes of the last tokens")
    bigram_rows: int = setting(754_560, "rows of the table of those vectors, if it is a bigram table", least=2)
    ngram_rows: int = setting(21_000_000, "the same if it is an n-gram table, which is split over the ranks", least=2)
    bigram_dim: int = setting(192, "channels of either table; 0: the model's width", least=0)
    sign_rows: int = setting(8192, "rows of random signs, which tell colliding hashes apart", least=1)
    wide_output: bool = setting(False, "the output mixer reads more sources, and weighs groups of channels")
    mix_groups: int | None = setting(None, "those groups; unset: the width's largest divisor to 12", least=1)

    # The loop: a span of layers that runs several times, with the same weights
    loop_layers: str | None = setting(None, "the span, as FIRST-LAST; unset: 4-5 by depth, or 5 with no recipe named")
    loop_passes: int = setting(2, "times the span runs", least=1)
    loop_min_passes: int | None = setting(None, "draw each step's passes from this number up", least=1)
    loop_backprop: int | None = setting(None, "backpropagate through only this many last passes", least=1)
    loop_gate: Literal["add", "blend", "token", "gru", "none"] = setting("add", "how attention reads the last pass")
    loop_gate_init: float = setting(0.0, "the gate's first value, before its tanh; 0 is closed", least=-10)
    loop_gate_rank: int = setting(8, "rank of the gru gate's matrix", least=1)
    loop_norm: Literal["layer", "rms"] = setting("layer", "how the last pass is normalised")
    loop_carry: Literal["continue", "restart"] = setting("continue", "where each later pass starts from")
    loop_start: float = setting(0.0, "fraction of the steps before the extra passes begin", least=0)

    # Schedule
    steps: int = setting(1375, "training steps in all; the schedule scales with it", least=4)
    extension_steps: int | None = setting(None, "steps in the last stage; unset: the recipe's, scaled", least=0)
    warmup_frac: float = setting(0.0, "fraction of the steps over which the rate rises from zero", least=0)
    cooldown_frac: float = setting(0.6, "fraction of the schedule over which the rate falls", least=0)
    cooldown_shape: Literal["linear", "cosine", "sqrt"] = setting("linear", "how it falls")
    final_lr_frac: float = setting(0.15, "the fraction of the base rate that it falls to", least=0)
    momentum_warmup: int | None = setting(None, "steps of rising Muon momentum; unset: the recipe's, scaled", least=1)
    momentum_cooldown: int | None = setting(None, "steps of falling Muon momentum; unset: likewise", least=1)
    slow_average_from: int | None = setting(None, "the step where ANVIL's slow average joins in", least=0)
    slow_tables_from: int | None = setting(None, "the step where the tables' updates thin out", least=0)
    step_tokens: int = setting(131_072, "tokens per step in the first stage, a multiple of 128", least=128)
    micro_batches: int = setting(8, "parts a step is cut into; raise it for less memory or more ranks", least=1)
    fit_memory: bool = setting(False, "choose that, and the table, by the memory; on if no recipe is named", free=True)
    window_unit: int = setting(128, "tokens per unit of attention window and document length", least=1)

    # Optimizers
    muon_lr: float = setting(0.023, "base learning rate of the layers' matrices", least=0)
    adam_lr: float = setting(0.008, "base learning rate of everything else", least=0)
    lr_scale: float = setting(1.0, "multiplies both; unset: lower for a longer run than the preset's", least=0)
    head_lr_scale: float = setting(1.0, "multiplies the LM head's rate; unset: lower for a wider model", least=0)
    grad_clip: float | None = setting(None, "the largest global norm of the mean loss's gradient", least=1e-12)
    muon_weight_decay: float = setting(1.2, "Muon's base weight decay", least=0)
    adam_weight_decay: float = setting(0.005, "Adam's base weight decay", least=0)
    momentum: float = setting(0.95, "Muon's momentum, between its warm-up and its cooldown", least=0)
    momentum_floor: float = setting(0.85, "Muon's momentum at the start and at the end", least=0)

    # Loss
    mtp: bool = setting(True, "multi-token prediction: early on, also predict the tokens after the next")
    loss_below: int | None = setting(None, "score only targets below this id: a task's answers", least=1)
    prefix_loss: bool | None = setting(None, "also predict the next token's prefix; unset: on with GPT-2's vocabulary")
    sampled_softmax: bool = setting(False, "train on a sample of the vocabulary, in the stages that say so")
    candidates: tuple[int, ...] = setting((10_240, 14_336, 24_576), "that sample's sizes, multiples of 16", least=16)
    average_weights: bool = setting(False, "blend the final weights with their averages, as the recipe says")
    long_average_steps: int | None = setting(None, "steps that the long averages cover", least=4)
    short_average_steps: int | None = setting(None, "steps that the short averages cover", least=4)
    short_average_rate: float | None = setting(None, "their rate; unset: 4/53 at 250 steps", least=0)

    # Data and validation
    seed: int = setting(0, "seed of the initial weights and of the order of split documents", least=0)
    init_from: str | None = setting(None, "a checkpoint whose weights start a new schedule", free=True)
    data: str = setting("data/fineweb10B", "folder of *train*.bin and *val*.bin shards", free=True)
    long_documents: Literal["cut", "split"] = setting("cut", "cut drops a long one's rest; unset: cut only FineWeb's")
    whole_steps: bool = setting(False, "with cut, a step never spans two shards")
    attention_cut: float | None = setting(None, "in training, attention splits documents this often", least=0)
    repeat_data: bool = setting(False, "start the data again when it runs out")
    tokenizer: str | None = setting(None, "a tokenizer's file, folder or hub name; unset: the shards' own", free=True)
    val_every: int = setting(250, "steps between validations; 0: only first and last", least=0, free=True)
    val_tokens: int = setting(10_485_760, "validation targets", least=1)
    val_micro_tokens: int = setting(262_144, "validation tokens per forward pass", least=16)

    # Hardware. These change the speed and the rounding, and nothing else.
    device: Literal["auto", "cpu", "cuda"] = setting("auto", "auto: a GPU if there is one", free=True)
    precision: Literal["auto", "fp32", "bf16", "fp8"] = setting("auto", "auto: the device's fastest", free=True)
    fp8_layers: bool = setting(False, "with FP8, use it for q k v and the whole MLP, both ways", free=True)
    compile: bool = setting(True, "use torch.compile", free=True)
    fuse: int = setting(1, "micro-batches that share a forward pass: less overhead, more memory", least=1, free=True)
    cuda_graphs: bool = setting(True, "on a GPU, replay the passes and Muon as CUDA graphs", free=True)
    flash_attention: bool = setting(True, "on a GPU, use FlashAttention", free=True)
    triton_loss: bool = setting(True, "on a GPU, find the loss and its gradient together", free=True)
    triton_mlp: bool = setting(True, "on an H100, fuse relu squared into the MLP's products", free=True)
    triton_transpose: bool = setting(True, "with FP8, transpose operands by tiles", free=True)
    triton_qkv: bool = setting(True, "with FP8 in the layers, do QK-norm and RoPE in one kernel each way", free=True)
    triton_experts: bool = setting(True, "on a GPU, run all of a layer's experts in each launch", free=True)
    triton_pointer: bool = setting(True, "on a GPU, never store the copy pointer's scores", free=True)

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
# Records 88 and 92 share only GROUPS, and the later two are changes to 92. Logs and checkpoints store the one that ran.
# The techniques that the tables name are defined in sections 3 to 6.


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
    x0: bool = True  # before the MLP, the first layer's input is added again. It takes attention, or `mixed`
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
    duration: float = 1  # relative to the other stages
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
    sparse: bool = False  # the model reads only the rows of the input's tokens, so only those travel between GPUs
    blend: str | None = None  # how their final weights are averaged: a key of the recipe's blends


@dataclass(frozen=True)
class Average:
    """An exponential moving average (EMA) of some weights, over the last steps of the run."""

    span: Literal["long", "short"]  # --long-average-steps or --short-average-steps
    every: int | None  # steps between its looks at the weights. None: after each update of the groups that slow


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

    # These two go into Config when the recipe is chosen. "set" holds changes to the cells above, as --set takes them.
    settings: dict[str, Any] = field(default_factory=dict, compare=False)
    by_size: dict[str, dict[str, Any]] = field(default_factory=dict, compare=False)  # by key of SIZES
    edits: tuple[str, ...] = field(default=(), compare=False)  # the changes that have been made so far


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

# Record 88: Muon, a bigram table, and a batch that grows in three stages.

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

RECORD_88: Recipe = Recipe(
    name="record88",
    layers=LAYERS_88,
    stages=STAGES_88,
    hashes=(Hash(row_factors=(36313, 27191), sign_factors=(1, 1)),),
    table="bigram",
    groups=dict(**GROUPS_88, **GROUPS),
    step_counts=dict(steps=1375, extension_steps=10, momentum_warmup=300, momentum_cooldown=50),
    untie_stage=-2,
    fp8_head=Fp8Head(limit=1.6, grad_scale=0.75 / 448),
    by_size={  # a narrower LM head needs larger weights, and the narrowest a higher rate too
        "small": dict(set=("fp8_head.clip=false",)),
        "tiny": dict(set=("fp8_head.clip=false", "groups.head.lr_mul=8")),
    },
)

# Record 92 reaches the same loss in half the time: fewer and narrower layers, a huge n-gram table, a sampled softmax,
# ANVIL in place of Muon, and averaged weights.

# A MixedLayer has attention and an MLP unless its row says not, and x0, bigram and head_gate only if it says so.
MixedLayer = functools.partial(Layer, mixed=True, x0=False, bigram=False, head_gate=False)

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

STAGES_92 = (
    Stage(
        batch=1, longest_document=7, short_window=1, long_window=3, lr=1, duration=320, candidates=(0,),
        future_weights=((1, 1), (0.5, 0.5), (0.25, 0)), prefix_weight=(0.25, 0.25),
    ),
    Stage(
        batch=2, longest_document=16, short_window=3, long_window=7, lr=1.52, duration=361, candidates=(0,),
        future_weights=((1, 1), (0.5, 0)), prefix_weight=(0.2, 0.05), prefix_stairs=4,
    ),
    Stage(batch=3, longest_document=24, short_window=5, long_window=11, lr=1.73, duration=426, candidates=(1, 1, 2)),
    Stage(batch=2.5, longest_document=24, short_window=5, long_window=11, lr=1.73 * (2.5 / 3) ** 0.5, duration=67),
    Stage(batch=1, longest_document=24, short_window=6, long_window=13, lr=1),
)  # fmt: skip

HASHES_92 = (  # bigrams in one half of the table, and trigrams in the other
    Hash(row_factors=(36313, 27191), sign_factors=(48271, 30011), region=(0, 0.5)),
    Hash(row_factors=(17351, 60961, 45259), sign_factors=(58699, 39779, 26801), region=(0.5, 1), wraps=True),
)

GROUPS_92 = {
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

RECORD_92 = Recipe(
    name="record92",
    layers=LAYERS_92,
    stages=STAGES_92,
    hashes=HASHES_92,
    table="ngram",
    groups=dict(**GROUPS_92, **GROUPS),
    step_counts=dict(
        steps=1194, extension_steps=20, momentum_warmup=240, momentum_cooldown=50,
        slow_average_from=514, slow_tables_from=336, long_average_steps=298, short_average_steps=250,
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
    settings=dict(
        mlp_ratio=11 / 3, attention_scale=0.085, wide_output=True, bigram_dim=0,
        steps=1194, cooldown_frac=0.8, final_lr_frac=0.3, momentum=0.93, muon_weight_decay=2.25,
        sampled_softmax=True, average_weights=True, whole_steps=True, attention_cut=20, fp8_layers=True,
    ),
    by_size={  # the table has a row for every four tokens of the run, or what memory allows
        "full": dict(ngram_rows=84_602_880),
        "small": dict(set=("fp8_head.clip=false",)),
        "tiny": dict(  # so short a run is still falling fast at its end: little cooldown, momentum or averaging
            steps=174, ngram_rows=110_000, candidates=(2560, 3584, 6144),
            final_lr_frac=0.8, momentum=0.5, momentum_floor=0.5, long_average_steps=8, short_average_steps=8,
            set=(
                "fp8_head.clip=false", "groups.head.lr_mul=5", "groups.head.betas.0=0.2", "groups.ngram.lr_mul=150",
                "groups.value_embed.lr_mul=150", "groups.value_embed.betas.0=0.3",
            ),
        ),
    },
)  # fmt: skip


def shortened(recipe: Recipe, durations: Sequence[int], tiny_steps: int) -> Recipe:
    """With so many steps in each stage. Its other counts of steps stay, which they would not under a lower --steps."""
    stages = [replace(stage, duration=steps) for stage, steps in zip(recipe.stages[:-1], durations, strict=True)]
    steps = sum(durations) + recipe.step_counts["extension_steps"]
    tiny = recipe.by_size["tiny"] | dict(steps=tiny_steps)
    return replace(
        recipe,
        stages=(*stages, recipe.stages[-1]),
        step_counts=recipe.step_counts | dict(steps=steps),
        settings=recipe.settings | dict(steps=steps),
        by_size=recipe.by_size | dict(tiny=tiny),
    )


# Pull request 391 lets the model copy, and so needs fewer steps.

PR_391 = replace(RECORD_92, name="pr391", pointer=True, token_classes=True, pair_mask=True)
PR_391 = shortened(PR_391, durations=(273, 306, 371, 57), tiny_steps=150)

# Pull request 393 makes a step cheaper. Five MLPs become experts, and layer 9's MLP and the head gates go.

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

STAGES_393 = tuple(replace(stage, sampled_head_grad=i in (1, 2)) for i, stage in enumerate(STAGES_92))

PR_393 = replace(PR_391, name="pr393", layers=LAYERS_393, stages=STAGES_393, anvil_rounds=4)
PR_393 = shortened(PR_393, durations=(280, 315, 379, 59), tiny_steps=153)

# Presets. Settings resolve in one order: the size, the recipe, its values for that size, any add-on, and the flags.

# A run that names no recipe takes the first, with the loop. Naming one switches the loop off: it is then as published.
RECIPES = {recipe.name: recipe for recipe in (PR_393, PR_391, RECORD_92, RECORD_88)}

# The loop of a run that names no recipe: layer 5 runs once without gradients, and then again, reading that first result
# through the gate. While the gate is closed, as it is at the start, that is exactly the recipe's own model.
DEFAULT_LOOP: dict[str, Any] = dict(loop_carry="restart", loop_backprop=1)

# Each size says how it differs from Config's defaults.
SIZES: dict[str, dict[str, Any]] = {
    "full": {},
    "small": dict(  # for a 16 GB GPU
        heads=4, head_dim=96, bigram_rows=377_280, bigram_dim=96, ngram_rows=4_000_000,
        step_tokens=32_768, window_unit=64, long_documents="split", candidates=(5120, 7168, 12_288),
        val_tokens=1_048_576, val_micro_tokens=16_384,
    ),
    "tiny": dict(  # for a CPU
        heads=2, head_dim=16, bigram_rows=65_536, bigram_dim=16, ngram_rows=1_000_000,
        steps=200, step_tokens=1024, window_unit=16, long_documents="split", fuse=8, candidates=(1024, 2048, 4096),
        val_every=50, val_tokens=32_768, val_micro_tokens=2048,
    ),
}  # fmt: skip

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

    return dict(
        lr_scale=rounded(max(1, config.steps / preset.steps) ** -0.25),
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
    """The stage's own factor, then the cooldown."""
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
    span = max(4, step_count(config, f"{average.span}_average_steps"))
    if average.span == "long":
        rate = 2 / (span // (average.every or 4) + 1)
    else:
        rate = config.short_average_rate or min(1, 4 / 53 * 250 / span)

    def looks(step: int) -> bool:
        if average.every is None:
            return (step + 1) % (2 * _slowdown(config, step)) == 0
        if average.span == "long":
            return (step - 1) % average.every == 0 or step >= config.steps - 2
        return (config.steps - 1 - step) % average.every == 0

    first = next(filter(looks, itertools.count(max(0, config.steps - span))))
    if not (first <= step < config.steps and looks(step)):
        return 0.0
    return 1.0 if step == first else rate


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
    prefix_progress = stair(stage.prefix_stairs) / (stage.prefix_stairs - 1) if stage.prefix_stairs > 1 else progress
    softmax = stage.candidates[stair(len(stage.candidates))] if config.sampled_softmax and stage.candidates else -1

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
        fast_beta=0.85 if two_averages else momentum,
        fast_share=0.4385 if two_averages else 1.0,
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
# To follow a batch through, start at GPT.forward, near the end of this section.

GATE_CHANNELS = 12  # a gate reads only these first channels: enough to tell what class of token this is

Attend = Callable[[Tensor, Tensor, Tensor], Tensor]  # q, k, v -> y, each (T, H, D); q and k may be narrower
Coefficients = dict[str, Tensor]  # a layer's gates and residual coefficients, by name. Each broadcasts over the tokens


class Rows(NamedTuple):
    """Indices into an embedding table, as torch.unique gives them.

    They are stored so that a frequent token's gradients can be summed before they are rounded into the table's.
    """

    distinct: Tensor
    inverse: Tensor  # the indices are distinct[inverse]


class Targets(NamedTuple):
    """What T positions should predict. Training has up to K = 4 targets: the next three tokens, and the first's prefix.

    Those run on across the ends of documents, but not past that of the micro-batch.
    """

    ids: Tensor  # (T, K): token ids or, if there are candidates, indices into those
    weights: Tensor  # (T, K): the plan's, and zero where there is no target
    # The token ids of a sampled softmax: every next token, plus negatives that walk evenly through the vocabulary.
    candidates: Tensor | None  # None for the whole vocabulary, as in every validation
    gate: int | None = None  # with a copy pointer, its gate's place among the logits
    copy: Tensor | None = None  # (T, 2), from Pointer.forward
    drawn: Tensor | None = None  # (T,), from head_grad_positions
    banned: Tensor | None = None  # (T, V / 8), the pair mask: a bit for each token that cannot come next


class Reach(NamedTuple):
    """What the copy pointer may copy. Each is (T,)."""

    tokens: Tensor
    next_tokens: Tensor
    earliest: Tensor  # position t sees those from here to t - 1, as pointer_lookback and the documents allow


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
    reach: Reach | None  # with a copy pointer
    targets: list[Targets]  # one entry, unless fused micro-batches each have candidates of their own


class Tables(NamedTuple):
    """The two tables that a forward pass is handed, because they are not always the same tensors."""

    embedding: Tensor  # (V, d)
    hashed: Tensor | None  # what Batch.hash_rows indexes


class Features(NamedTuple):
    """All that the loss needs of a forward pass."""

    states: Tensor  # (T, d), what the LM head reads
    copy: Tensor | None  # (T, 2), from Pointer.forward
    routing: Tensor | None  # (T, layers that have experts, E), the routers' probabilities


class Kernels:
    """The operations that may be computed in other ways. These are their definitions.

    Training uses FastKernels, of Part II, and sampling a subclass that keeps a KV cache. If you change a definition,
    the faster way steps aside, and the log says so. Your own code may call these, or torch itself.
    """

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

    def attention(self, cu_seqlens: Tensor, length: int, max_seqlen: int, window: int) -> Attend:
        """Softmax attention, in which position i sees j when 0 <= i - j <= window and both are in one document.

        The scores are q . k, since q has the attention scale in it.
        """

        def within_document(q: Tensor, k: Tensor, v: Tensor) -> Tensor:
            visible = torch.ones(len(q), len(q), dtype=torch.bool, device=q.device).tril().triu(-window)
            q, k, v = (x.transpose(0, 1) for x in (q, k, v))  # (H, tokens, D)
            return F.scaled_dot_product_attention(q, k, v, visible, scale=1.0).transpose(0, 1)

        def attend(q: Tensor, k: Tensor, v: Tensor) -> Tensor:
            documents = [slice(start, end) for start, end in itertools.pairwise(cu_seqlens.tolist()) if start < end]
            return torch.cat([within_document(q[rows], k[rows], v[rows]) for rows in documents])

        return attend

    def previous(self, x: Tensor) -> Tensor:
        """Row t - 1 at row t; at Context.first it means nothing. Look back through this, and the KV cache will work."""
        return x.roll(1, 0)

    def qkv(self, attention: Attention, x: Tensor, view: View, first: Tensor) -> Sequence[Tensor]:
        return attention.qkv(x, view, first, self)

    def mlp(self, mlp: MLP, x: Tensor) -> Tensor:
        return mlp(x, self)

    def experts(self, experts: Experts, x: Tensor, choice: Tensor) -> Tensor:
        """A ReLU-squared MLP whose weights are each token's choice, (T,), among the experts'."""
        count, width, _ = experts.up.shape
        hidden = F.relu(F.linear(x, experts.up.flatten(0, 1))).square()  # of all of them; the faster ways skip the rest
        owner = torch.arange(count * width, device=x.device) // width
        return (hidden * (owner == choice[:, None])) @ experts.down.flatten(0, 1)

    def copy_mass(self, q: Tensor, k: Tensor, sink_scores: Tensor, reach: Reach) -> Tensor:
        """(T, 2): the pointer's weight on the positions that hold the next token, and its weight on the sink."""
        masses = []
        for start, first in zip(range(0, len(q), 256), reach.earliest[::256].tolist(), strict=True):
            queries = slice(start, start + 256)  # a few at a time, against only the keys in their reach
            keys = slice(first, start + 256)
            index = torch.arange(first, min(len(q), keys.stop), device=q.device)
            visible = (reach.earliest[queries, None] <= index) & (index < index[start - first :, None])
            weights, sink = pointer_weights(q[queries], k[keys], sink_scores[queries], visible)
            right = reach.tokens[keys] == reach.next_tokens[queries, None]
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


class View(NamedTuple):
    """How one kind of attention layer sees the batch."""

    cos_sin: Tensor  # from rotary_cos_sin
    scale: Tensor  # (), the attention scale
    attend: Attend


class Context(NamedTuple):
    """What all the layers of one forward pass share. GPT.embed_input builds it."""

    kernels: Kernels
    embed: Callable[[Tensor], Tensor]  # a (V, d) table -> each token's row of it, (T, d)
    first: Tensor  # (T, 1), true at a micro-batch's first token. Not at a document's: only attention stops at those
    views: dict[tuple[str, bool, bool], View]  # by Layer.window, Layer.paired and Layer.narrow_qk
    x0: Tensor  # (T, d), the input to the first layer
    bare_x0: Tensor  # the same without the bigram embedding
    bigram: Tensor | None  # (T, bigram_dim), that embedding, from the bigram table or the n-gram table
    saved: dict[str, Tensor]  # outputs of earlier layers, by Layer.save_as
    mixes: dict[int, Coefficients]  # what the LayerMixers have given so far, by layer
    routing: dict[Experts, Tensor]  # (T, E), each router's probabilities; of a looped one, those of its last pass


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


class Recall(NamedTuple):
    """What the attentions of the looped span are given on one pass."""

    gate: LoopGate
    candidate: Tensor  # (T, d)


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


class Attention(nn.Module):
    """Causal self-attention, within a document and a sliding window."""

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
        # The gates that a LayerMixer or Mudd does not give.
        self.head_gate = constant(0, config.heads, GATE_CHANNELS) if layer.head_gate and not layer.mixed else None
        self.xsa = constant(0, config.heads) if layer.xsa and not layer.mixed else None
        self.value_embed = normal(config.padded_vocab, config.dim, std=0.01) if layer.value_embed else None
        self.value_gate = constant(0, config.heads, GATE_CHANNELS) if layer.value_embed and not layer.mudd else None

    def forward(self, x: Tensor, context: Context, mix: Coefficients, recall: Recall | None) -> Tensor:
        """x: (T, d) -> what the layer adds to it, (T, d). `recall` comes from the loop, in the layers of its span."""
        layer, kernels = self.layer, context.kernels
        attn_input = rms(context.saved[layer.reads] if layer.reads else x)
        if recall is not None:
            attn_input = recall.gate(attn_input, recall.candidate)

        view = context.views[layer.window, layer.paired, layer.narrow_qk]
        # This is self.qkv. Change q and k there: here, on a GPU, narrow ones may have been padded with zeros.
        q, k, v = kernels.qkv(self, attn_input, view, context.first)

        # The value residual: value embeddings, through a gate for each head that sees both them and the input.
        if self.value_embed is not None and self.value_gate is not None:
            values = context.embed(self.value_embed)  # (T, d)
            value_residual = self.as_values(values)
            gate_input = torch.cat((attn_input[:, : GATE_CHANNELS // 2], values[:, : GATE_CHANNELS // 2]), 1)
            v = v + 2 * gate(gate_input, self.value_gate)[..., None] * value_residual
        if layer.mudd:
            v = v + self.as_values(mix["value_residual"])

        # Paired heads: as (2T, H/2, D), heads h and h + H/2 alternate in one sequence, and so see each other's keys.
        # As in the record, RoPE chose 2t or 2t + 1 by a head's parity, which need not be its place here.
        heads = self.heads // 2 if layer.paired else self.heads
        y = view.attend(*(part.reshape(-1, heads, part.shape[-1]) for part in (q, k, v))).reshape(v.shape)

        if layer.xsa:
            strength = mix["xsa"] if self.xsa is None else self.xsa
            y = kernels.fused(exclude_own_value, y, v, strength.tanh())

        # Gated attention: a head can stay silent, and so needs no attention sink.
        if layer.head_gate:
            opening = mix["head_gate"] if self.head_gate is None else gate(attn_input, self.head_gate)  # (T, H)
            y = y * opening[..., None]

        # The output projection, times attn_add. To scale the matrix is cheaper than to scale the result.
        y = y.flatten(1)  # (T, H D)
        if mix["attn_add"].ndim == 0:
            return F.linear(y, mix["attn_add"] * self.o_scale * self.o)
        return mix["attn_add"] * F.linear(y, self.o_scale * self.o)  # with MUDD, each token has its own

    def qkv(self, attn_input: Tensor, view: View, first: Tensor, kernels: Kernels) -> Sequence[Tensor]:
        """Queries and keys that are ready for attention, and values."""
        q, k, v = self.project(attn_input, kernels)  # each (T, H, D), or D/2 if narrow
        q, k = kernels.fused(qk_norm_and_rope, q, k, view.cos_sin, view.scale)
        if self.layer.key_shift:
            k = shift_keys(k, first, kernels)
        return q, k, v

    def project(self, x: Tensor, kernels: Kernels) -> Sequence[Tensor]:
        """q, k and v, from one product."""
        qkv = kernels.linear_qkv(x, self.qkv_scale * torch.cat((self.q, self.k, self.v)))
        if len(self.q) == len(self.k) == len(self.v) and self.qk_dim == self.v_dim:
            return qkv.unflatten(1, (3, self.heads, -1)).unbind(1)  # as below, but with a faster backward pass
        q, k, v = qkv.split([len(self.q), len(self.k), len(self.v)], 1)
        return q.unflatten(1, (-1, self.qk_dim)), k.unflatten(1, (-1, self.qk_dim)), v.unflatten(1, (-1, self.v_dim))

    def as_values(self, x: Tensor) -> Tensor:
        """(T, d) -> the shape of v. A narrow head takes the first half of its channels."""
        return x.unflatten(1, (self.heads, -1))[..., : self.v_dim]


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
        routing = F.linear(x, self.router.to(x.dtype)).float().softmax(1)  # (T, E)
        context.routing[self] = routing  # for balance_loss
        choice = self.choose(routing)

        # The choice has no gradient, so the router learns through this factor.
        probability = routing.gather(1, choice[:, None]).to(x.dtype)
        return probability * context.kernels.experts(self, x, choice)

    def choose(self, routing: Tensor) -> Tensor:
        """With no capacity, so that no token depends on another. balance_loss and the log assume this argmax too."""
        return routing.argmax(1)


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


# The coefficients of Block's residual equations, with their initial values.
MIX_START = dict(attn_keep=1.1**0.5, attn_add=1, x0_add=0, bigram_add=0.05, mlp_keep=1.1**0.5, mlp_add=1)


class Block(nn.Module):
    """One layer. Where nanoGPT has x + f(x), this has keep * x + add * f(x), with learned coefficients."""

    def __init__(self, config: Config, layer: Layer) -> None:
        super().__init__()
        self.layer = layer
        self.attention = Attention(config, layer) if layer.attention else None
        self.skip = Skip(layer) if layer.skip_from else None
        self.mlp: Any = MLP(config) if layer.mlp and not layer.experts else None
        self.experts = Experts(config) if layer.experts else None
        self.second: Any = nn.ModuleDict({"mlp": MLP(config)}) if layer.second_mlp else None  # so it joins mlp's groups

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

    def forward(self, x: Tensor, context: Context, per_token: Coefficients, recall: Recall | None) -> Tensor:
        """x is the residual stream: (T, d). A term counts if the layer has a coefficient for it, from anywhere."""
        kernels = context.kernels
        mix = dict(self.mix.items()) | per_token
        if self.skip is not None and self.layer.skip_from:
            x = x + self.skip(context.saved[self.layer.skip_from], context.x0, mix)

        if self.attention is not None:
            x = mix["attn_keep"] * x + self.attention(x, context, mix, recall)  # which applies attn_add itself
        elif "attn_keep" in mix:
            x = mix["attn_keep"] * x

        if "x0_add" in mix:
            x = x + mix["x0_add"] * context.x0
        if "bare_x0_add" in mix:
            x = x + mix["bare_x0_add"] * context.bare_x0
        if "bigram_add" in mix and context.bigram is not None:
            x = add_to_leading_channels(x, mix["bigram_add"] * context.bigram)

        context.saved["mlp_input"] = x  # with --wide-output, the last layer's is read again
        if self.mlp is not None or self.experts is not None:
            computed = self.experts(x, context) if self.experts else kernels.mlp(self.mlp, x)
            if self.second is not None:
                computed = computed + kernels.mlp(self.second["mlp"], x)
            x = mix["mlp_keep"] * x + mix["mlp_add"] * computed
        elif "mlp_keep" in mix:
            x = mix["mlp_keep"] * x
        return x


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


class Mudd(Mixer):
    """MUDD, multiway dynamic dense connections: each token chooses how much a layer takes from earlier ones."""

    def __init__(self, dim: int) -> None:
        to_values, to_input, value_gates = [0, 0, 0], [0, 0, 0], [2, 2]  # as `rewire` unpacks them
        super().__init__(dim, start=[*to_values, *to_input, *value_gates, *MIX_START.values()])

    def rewire(self, x: Tensor, attention: Attention, context: Context) -> tuple[Tensor, Coefficients]:
        """x: (T, d) -> the layer's input, and its coefficients with its value residual."""
        coefficients = self(x)
        x0_value, middle_value, own_value = coefficients[0:3]
        x0_input, middle_input, own_input = coefficients[3:6]
        low_heads_gate, high_heads_gate = coefficients[6:8]
        mix = dict(zip(MIX_START, coefficients[8:], strict=True))
        if not attention.layer.x0:
            del mix["x0_add"]
        if not attention.layer.bigram:
            del mix["bigram_add"]

        x0, middle = context.x0, context.saved["middle"]
        gated_values: Tensor | float = 0
        if attention.value_embed is not None:
            low_heads, high_heads = context.embed(attention.value_embed).chunk(2, 1)
            gated_values = torch.cat((low_heads_gate * low_heads, high_heads_gate * high_heads), 1)
        mix["value_residual"] = gated_values + x0_value * x0 + middle_value * middle + own_value * x
        return (1 + own_input) * x + x0_input * x0 + middle_input * middle, mix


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

    def forward(self, states: Tensor, reach: Reach, kernels: Kernels) -> Tensor:
        """(T, 2): its weight on the next token, and on the sink. That token only selects which weights are summed."""
        return kernels.copy_mass(*self.project(states), reach)


class GPT(nn.Module):
    """Embed the tokens, run the layers (some of them several times), mix the output, and predict."""

    def __init__(self, config: Config, kernels: Kernels | None = None, ranks: int = 1) -> None:
        """Without `kernels` it runs in float32 on the CPU. `ranks` processes share an n-gram table."""
        super().__init__()
        self.kernels = kernels = kernels or Kernels()
        self.config = config
        self.layers = layer_table(config)
        self.span = loop_span(config)

        # Whatever can be switched off starts at a constant, so under one seed all other weights stay the same.
        # A new random matrix shifts every later draw, unless it is made under a seed of its own, as in LoopGate.
        with seeded(config.seed):
            self.head = normal(config.padded_vocab, config.dim, std=0.005)  # the LM head
            self.embed = nn.Parameter(self.head.detach().clone())  # unused while the two are tied
            self.smear = Smear() if config.smear else None
            self.bigram = HashTable(config, kernels, config.bigram_rows) if config.bigram and not config.ngram else None
            self.ngram = HashTable(config, kernels, math.ceil(config.ngram_rows / ranks)) if config.ngram else None
            self.loop = LoopGate(config) if config.loop_gate != "none" else None
            self.blocks: Any = nn.ModuleList(Block(config, layer) for layer in self.layers)
            if any(layer.mudd for layer in self.layers):
                self.last_mix = Mudd(config.dim)

            start = [0, -0.5, 0, 0, 0]  # one for each source of mix_output
            if config.wide_output:
                later_values = max(0, sum(layer.value_embed for layer in self.layers) - 1)
                self.out_mix: Mixer = GroupedMixer(config.dim, start + [0] * (later_values + 2), config.mix_groups)
            else:
                self.out_mix = Mixer(config.dim, start)

            # "pre" reads the embedding, and serves the mixed layers up to the one that saves "early".
            # "mid" reads that layer's output, and serves the rest.
            self.early = max(i for i, layer in enumerate(self.layers) if "early" in layer.save_as)
            served: dict[str, dict[int, Layer]] = {}
            for i, layer in enumerate(self.layers):
                if layer.mixed:
                    served.setdefault("pre" if i <= self.early else "mid", {})[i] = layer
            mixers = {name: LayerMixer(config, served[name]) for name in served}
            self.layer_mixers: Any = nn.ModuleDict({name: mixer for name, mixer in mixers.items() if mixer.widths})
            self.mix_gain = constant(0.1) if self.layer_mixers else None
            self.pointer = Pointer(config) if config.recipe.pointer else None
        move_and_cast(self)  # to the kernels' device and dtype

    def forward(
        self, batch: Batch, plan: Plan, tables: Tables | None = None, routing: dict[Experts, Tensor] | None = None
    ) -> Tensor:
        """The final hidden states, (T, d). The routers leave their probabilities in `routing`."""
        context = self.embed_input(batch, plan, tables or self.tables(plan), {} if routing is None else routing)
        x = self.run_layers(context.x0, range(self.span.start), context)
        x = self.run_loop(x, plan.loop_passes, context)
        x = self.run_layers(x, range(self.span.stop, len(self.blocks)), context)
        return rms(self.mix_output(x, context))

    def features(self, batch: Batch, plan: Plan, tables: Tables) -> Features:
        routing: dict[Experts, Tensor] = {}
        states = self(batch, plan, tables, routing)
        copy = self.pointer(states, batch.reach, self.kernels) if self.pointer else None
        return Features(states, copy, routing=torch.stack(list(routing.values()), 1) if routing else None)

    def tables(self, plan: Plan, ngram_rows: Tensor | None = None) -> Tables:
        """`ngram_rows` stands in for the n-gram table: a copy of the rows in use, from Optimizer.fetch_rows."""
        require(ngram_rows is not None or not self.ngram, "a model with an n-gram table needs the rows in use")
        embedding = self.head if plan.tied else self.embed
        return Tables(embedding, hashed=self.bigram.table if self.bigram else ngram_rows)

    def embed_input(self, batch: Batch, plan: Plan, tables: Tables, routing: dict[Experts, Tensor]) -> Context:
        """x0 = rms(smear(token embedding)) + scale * bigram embedding, and whatever else the layers share."""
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
        mixes = self.layer_mixers["pre"].by_layer(x0, self.mix_gain) if "pre" in self.layer_mixers else {}

        bigram = None
        hash_table = self.bigram or self.ngram
        if hash_table and tables.hashed is not None:
            bigram = hash_table(kernels.lookup(tables.hashed, batch.hash_rows), batch.hash_signs)
            scale = mixes[0]["bigram_input"] if hash_table.scale is None else hash_table.scale
            x0 = add_to_leading_channels(x0, scale * bigram)

        return Context(
            kernels=kernels, embed=embed, first=first, views=self.views(batch, plan),
            x0=x0, bare_x0=bare_x0, bigram=bigram, saved={}, mixes=mixes, routing=routing,
        )  # fmt: skip

    def views(self, batch: Batch, plan: Plan) -> dict[tuple[str, bool, bool], View]:
        """RoPE's angles and the attention function, for each kind of layer that attends."""
        views: dict[tuple[str, bool, bool], View] = {}
        for layer in self.layers:
            kind = layer.window, layer.paired, layer.narrow_qk
            if layer.attention and kind not in views:
                frequencies = batch.narrow_frequencies if layer.narrow_qk else batch.frequencies
                # Paired heads double the sequence but not the window, which so reaches half as many tokens.
                stretch = 2 if layer.paired else 1
                attend = self.kernels.attention(
                    cu_seqlens=batch.cu_seqlens * stretch,
                    length=len(batch.position) * stretch,
                    max_seqlen=batch.max_seqlen * stretch,
                    window=plan.window_tokens[layer.window],
                )
                scale = plan.narrow_attention_scale if layer.narrow_qk else plan.attention_scale
                cos_sin = rotary_cos_sin(batch.position, frequencies, layer.paired)
                views[kind] = View(cos_sin, scale * cos_sin.new_ones(()), attend)
        return views

    def run_layers(self, x: Tensor, indices: range, context: Context, recall: Recall | None = None) -> Tensor:
        """Run some of the layers, and keep the outputs that later ones read."""
        for i in indices:
            block = self.blocks[i]
            per_token = context.mixes.get(i, {})
            if block.layer.mudd:
                x, from_mudd = self.last_mix.rewire(x, block.attention, context)
                per_token = per_token | from_mudd
            x = block(x, context, per_token, recall)
            for name in block.layer.save_as:
                context.saved[name] = x
            if i == self.early and "mid" in self.layer_mixers:  # inside the looped span, that is on every pass
                context.mixes.update(self.layer_mixers["mid"].by_layer(x, self.mix_gain))
        return x

    def run_loop(self, span_input: Tensor, passes: int, context: Context) -> Tensor:
        """Run the looped span. Without the loop that is one pass, with no gate."""
        restart = self.config.loop_carry == "restart"

        def one_pass(x: Tensor) -> Tensor:
            """x is the previous pass's output or, on the first pass, the span's input."""
            recall = Recall(self.loop, self.loop.candidate(x)) if self.loop else None
            # With "restart" every pass starts from the same input, so the gate is the only link between passes.
            return self.run_layers(span_input if restart else x, self.span, context, recall)

        # Truncated backpropagation: with --loop-backprop, the early passes keep no activations.
        x = span_input
        early_passes = max(0, passes - (self.config.loop_backprop or passes)) if torch.is_grad_enabled() else 0
        if early_passes:
            # Most fast kernels serve only where gradients are on, and the compiler keeps nothing of what is detached.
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
        sources = [context.x0, saved["middle"], saved["late"], first_values, saved["early"]]
        if self.config.wide_output:
            sources += [context.embed(table) for table in value_tables[1:]]
            sources += [rms(saved["mlp_input"]), rms(saved["middle"])]  # what the last MLP and attention have read

        for coefficient, source in zip(self.out_mix(x), sources, strict=True):
            groups = coefficient.shape[1]
            x = x + (coefficient.view(-1, groups, 1) * source.unflatten(1, (groups, -1))).flatten(1)
        return x

    def logits(self, states: Tensor, targets: Targets | None = None) -> Tensor:
        """The LM head and the logit softcap: (T, d) -> (T, V), or one column for each of the targets' candidates."""
        head = self.head if targets is None or targets.candidates is None else self.head[targets.candidates]
        if targets is not None and targets.drawn is not None:
            return softcap(SampledHeadGrad.apply(states, head, targets.drawn, targets.gate), self.config.softcap)
        return softcap(F.linear(states, head), self.config.softcap)

    def train_losses(self, states: Tensor, targets: Targets) -> Tensor:
        """The training loss at each position, (T,). Each must depend on its own position alone."""
        logits = self.logits(states, targets)
        losses = lm_loss(logits, targets.ids, targets.weights)
        if targets.copy is None:
            return losses

        # The pointer helps with the next token alone: that term goes from -log(softmax) to -log(mixture).
        log_softmax, log_alpha = next_token_and_gate(logits, targets)
        probability = mixture(log_softmax.exp(), log_alpha.exp(), *targets.copy.unbind(1))
        return losses + targets.weights[:, 0] * (log_softmax - (probability + 1e-9).log())

    def val_losses(self, states: Tensor, targets: Targets) -> Tensor:
        """The validation loss at each position, (T,): of the next token alone, under any copy pointer and pair mask."""
        logits = self.logits(states)
        if targets.banned is not None:
            logits = logits.masked_fill(unpack_bits(targets.banned), -60)
        if targets.copy is None:
            cross_entropies = F.cross_entropy(logits, targets.ids[:, 0], reduction="none")
        else:
            log_softmax, log_alpha = next_token_and_gate(logits, targets)
            probability = mixture(log_softmax.exp(), log_alpha.exp(), *targets.copy.unbind(1))
            cross_entropies = -probability.clamp(min=1e-30).log()
        return targets.weights[:, 0] * cross_entropies  # the weights are 1, but for what --loss-below leaves out

    def loss(self, batch: Batch, plan: Plan, ngram_rows: Tensor | None = None) -> Tensor:
        """What training minimises: a sum over positions, not a mean. An auxiliary loss goes here."""
        states, copy, routing = self.kernels.features(self, batch, plan, self.tables(plan, ngram_rows))
        loss = states.new_zeros((), dtype=torch.float32)

        lengths = [len(targets.ids) for targets in batch.targets]
        copies = [None] * len(lengths) if copy is None else copy.split(lengths)
        for part, its_copy, targets in zip(states.split(lengths), copies, batch.targets, strict=True):
            loss = loss + self.kernels.train_losses(self, part, targets._replace(copy=its_copy)).sum()

        if routing is not None:  # each micro-batch is balanced by itself, and every position bears the cost
            for part in routing.split(batch.lengths):
                imbalance = self.kernels.fused(balance_loss, part).sum()
                loss = loss + len(part) * self.config.recipe.balance_weight * imbalance
        return loss

    def with_kernels(self, kernels: Kernels) -> GPT:
        """The same model, with the same weights, computed by other kernels."""
        twin = copy.copy(self)
        twin.kernels = kernels
        return twin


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


def next_token_and_gate(logits: Tensor, targets: Targets) -> tuple[Tensor, Tensor]:
    """The softmax's log-probabilities of those two, each (T,)."""
    log_softmax = logits.log_softmax(1)
    return log_softmax.gather(1, targets.ids[:, :1])[:, 0], log_softmax[:, targets.gate]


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
# decay. The matrices' groups have a beta1 of 0, since Muon takes now.momentum. The shortest model is adam_step.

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


class Now(NamedTuple):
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


def muon_step(p: Parameters, config: Config, now: Now) -> None:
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


def anvil_step(p: Parameters, config: Config, now: Now, rate_by_shape: bool, experts: bool) -> None:
    """ANVIL is Muon with a momentum that blends a fast and a slow average. The slow one also gates the decay."""
    grad = p.grad.float() * GRAD_SCALE
    fast = p.state["fast"].lerp_(grad, 1 - now.fast_beta)
    slow = p.state["slow"].lerp_(grad, 1 - 0.98)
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


def adam_step(p: Parameters, config: Config, now: Now) -> None:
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


def row_adam_step(p: Parameters, config: Config, now: Now) -> None:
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
    step: Callable[[Parameters, Config, Now], None]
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
#     Optimizer.step        sums the ranks' gradients, and applies each group's rule. It also unties the embedding,
#                           keeps the averages at average_rate, and blends them in after the last step


@dataclass
class Progress:
    step: int = 0  # updates done
    seconds: float = 0.0  # on the clock
    train_loss: float = math.nan  # of the latest step


class Trainer:
    """The model, its optimizer and its data.

    A `Work` holds this rank's micro-batches of one step. A `Position` is how far the loader has read in the data files,
    which are called shards. `prefixes` gives each token's prefix target, or -1.
    """

    tokenizer: str | None = None  # the text of the data's tokenizer.json, if it has one; checkpoints keep it
    origin: dict[str, str] = {}  # what tells this run from others of its name, for the log and the checkpoints

    def __init__(self, config: Config, world: World, kernels: FastKernels, prefixes: Prefixes) -> None:
        self.config = config
        self.world = world
        self.kernels = kernels
        self.notes: list[str] = []  # warnings and fallbacks that have yet to be logged
        self.model = GPT(config, kernels, world.size)
        self.optimizer = Optimizer(config, self.model, world, kernels)  # applies UPDATE_RULES, as the groups say
        self.loader = Loader(config, world, prefixes, padded=kernels.cuda_graphs)
        kernels.adapt_to(self.model)  # sees which of its faster ways still compute what this model does
        self.graphed_forward_backward = GraphedPass(self)  # forward_backward, replayed as a CUDA graph on a GPU

    def forward_backward(self, batch: Batch, plan: Plan, ngram_rows: Tensor | None) -> Tensor:
        loss = self.model.loss(batch, plan, ngram_rows)
        loss.backward()
        return loss.detach()

    def step(self, work: Work, plan: Plan, measure: bool = False) -> tuple[Tensor, dict[str, Tensor]]:
        """One training step. Returns this rank's part of the mean loss and, with `measure`, of the squared norms of
        the gradients and updates. It does not wait for the GPU.
        """
        ngram_rows = self.optimizer.fetch_rows(work)
        loss = torch.zeros((), device=self.world.device)
        for batch in work.batches:
            loss += self.graphed_forward_backward(batch, plan, ngram_rows)
        # Each .grad is still this rank's alone here, and Adam's add up over two steps. So to clip, use --grad-clip.
        squared_norms = self.optimizer.step(plan, measure)  # also zeroes the gradients that it has used
        self.kernels.end_step(self.world)
        return loss / sum(plan.micro_tokens), squared_norms

    @torch.no_grad()
    def validate(
        self, plan: Plan, warmup: bool = False, clock: Clock | None = None, pair_mask: Tensor | None = None
    ) -> dict[str, float]:
        """The mean "val_loss" over all ranks and, with a `pair_mask`, the "unmasked_val_loss" too.

        With `warmup` it scores only a few micro-batches. A `clock` is charged with loading the batches and fetching
        their rows, but not with the forward passes.
        """
        model = self.model.eval()
        masks = {"val_loss": pair_mask} | ({} if pair_mask is None else {"unmasked_val_loss": None})
        totals = torch.zeros(len(masks), dtype=torch.float64, device=self.world.device)
        inputs = ((work, self.optimizer.fetch_rows(work)) for work in self.loader.validation_work(plan, warmup))
        for work, ngram_rows in clock.timing(inputs) if clock else inputs:
            for batch in work.batches:
                states, copy, _ = model.features(batch, plan, model.tables(plan, ngram_rows))
                for total, mask in zip(totals, masks.values(), strict=True):
                    banned = None if mask is None else mask[batch.tokens.distinct[batch.tokens.inverse]]
                    targets = batch.targets[0]._replace(copy=copy, banned=banned)
                    total += self.kernels.val_losses(model, states, targets).sum()
        model.train()
        means = self.world.all_reduce(totals) / (len(self.loader.validation_tokens()) - 1)
        return dict(zip(masks, means.tolist(), strict=True))

    @torch.no_grad()
    def gauges(self) -> str:
        """Metrics for the log: how far the loop's gate and the smear gate have opened."""
        loop_gate = self.model.loop.gate.tanh().abs() if self.model.loop else torch.zeros(1)
        smear = self.model.smear.scale.item() if self.model.smear else 0.0
        return f"gate_mean:{loop_gate.mean().item():.4f} gate_max:{loop_gate.max().item():.4f} smear:{smear:.4f}"


def train(trainer: Trainer, log: Log, progress: Progress, position: Position, shards: dict[str, list[int]]) -> int:
    """The training loop: from `progress` to the end, or to a signal. Returns the exit status."""
    config = trainer.config
    monitor = Monitor(trainer.world, log, progress)  # watches for a loss that is not finite, and for signals
    clock = Clock(trainer.world, progress)
    metrics = Metrics(trainer, log, progress)  # writes metrics.jsonl
    pauses = Pauses(trainer, log, progress, monitor, clock, metrics)  # validations and checkpoints
    plans = (plan_step(config, step) for step in range(progress.step, config.steps))

    with monitor.catching_signals(), log.progress(progress) as advance_bar, _without_gc_pauses(), metrics, pauses:
        pauses.start_clock()
        for plan, work, data_position in trainer.loader.training(plans, position):
            loss, squared_norms = trainer.step(work, plan, measure=metrics.due(plan))
            progress.step = plan.step + 1
            metrics.post(plan, loss, squared_norms, clock.read())
            monitor.post(progress.step, loss)
            log.step(progress.step, clock.read())
            advance_bar(plan)
            monitor.read(leave=1)  # the step before, so that the GPU is never left idle
            pauses.after_step(data_position, shards)
            if monitor.stop_signal and progress.step < config.steps:
                log.line(f"stopped by a signal; continue with --resume {shlex.quote(str(run_folder(config)))}")
                return 128 + monitor.stop_signal

    log.line("peak memory allocated: {} MiB reserved: {} MiB".format(*peak_memory_mib(trainer.world.device)))
    if pauses.checkpoint and log.active and (config.gpt2_vocab or trainer.tokenizer):
        log.show(f"Sample from it: {sample_command(config, pauses.checkpoint)}")
    return 0


@dataclass
class Pauses:
    """What comes between the steps. As in the speedrun, the clock stops for validations and checkpoints."""

    trainer: Trainer
    log: Log
    progress: Progress
    monitor: Monitor
    clock: Clock
    metrics: Metrics
    checkpoint: Path | None = None  # the latest one
    mask_builder: PairMaskBuilder | None = None
    last_batches: Future[Any] | None = None  # of the last validation

    def __enter__(self) -> None:
        if has_pair_mask(self.trainer.config):
            self.mask_builder = PairMaskBuilder(self.trainer.config, self.trainer.world, self.trainer.notes)

    def __exit__(self, *error: Any) -> None:
        if self.mask_builder:
            self.mask_builder.stop()

    def start_clock(self) -> None:
        """After the first validation, and before the tables that the records build on the clock."""
        config = self.trainer.config
        if self.progress.step == 0:
            self.validate()
        self.clock.start()
        if self.mask_builder:
            self.mask_builder.start()
        if self.progress.step == config.steps:  # resumed from its last checkpoint
            self.validate(pair_mask=self.mask_builder.finish() if self.mask_builder else None)
        if self.progress.step == 0:  # what warm-up has found of it does not count
            self.trainer.loader.prefixes = prefix_table(config)

    def after_step(self, position: Position, shards: dict[str, list[int]]) -> None:
        """Validate and save, if either is due."""
        config, step = self.trainer.config, self.progress.step
        last = step == config.steps

        def due(every: int) -> bool:
            return every > 0 and step % every == 0

        # With an n-gram table the clock counts loading the last validation, as record 92's does. So that begins early.
        if config.ngram and self.last_batches is None and step >= 0.75 * config.steps:
            self.last_batches = self.trainer.loader.prepare_validation(validation_plan(config, config.steps))

        validating = last or due(config.val_every)
        saving = due(config.checkpoint_every) or (last and config.checkpoint_at_end)
        if not (validating or saving or self.monitor.stop_signal):
            return

        pair_mask = self.mask_builder.finish() if last and self.mask_builder else None
        if self.last_batches:
            self.last_batches.result()  # none of that work may go on while the clock stands
        self.clock.stop()
        self.monitor.read(leave=0)
        if validating:
            self.validate(timed=last and config.ngram, pair_mask=pair_mask)
        self.metrics.write()
        if saving or self.monitor.stop_signal:
            self.log.announce_checkpoint(self.trainer.optimizer)
            self.checkpoint = save_checkpoint(self.trainer, self.progress, position, shards)
            self.log.line(f"checkpoint: {self.checkpoint}")
        if last or not self.monitor.stop_signal:
            self.clock.start()

    def validate(self, timed: bool = False, pair_mask: Tensor | None = None) -> None:
        trainer, progress = self.trainer, self.progress
        plan = validation_plan(trainer.config, progress.step)
        pair_mask = mask_if_it_holds(pair_mask, trainer.loader.validation_tokens(), trainer.notes)
        losses = trainer.validate(plan, clock=self.clock if timed else None, pair_mask=pair_mask)
        figures = losses | vital_signs(trainer, plan)
        self.metrics.validated(progress, figures)
        log_validation(self.log, trainer, progress, plan, figures)
        self.monitor.check("validation", losses["val_loss"], progress.step)


########################################################################################################################
# PART II. SPEED
#
# Nothing here changes what Part I computes, beyond rounding. Each faster way is first checked
# against it, so an edit there takes effect: the faster way is dropped, and the log says why.
########################################################################################################################

# ----------------------------------------------------------------------------------------------------------------------
# 8. Kernels: lookups, attention, FP8, the MLP, the experts, the copy pointer and the LM head


def _as_operator(function: Any, arguments: str, results: str = "Tensor") -> Callable[..., Any]:
    """An autograd.Function's `apply`, as an operator of torch.

    AOTAutograd caches no graph in which Dynamo has met an autograd.Function, so each start would trace it all anew.
    Dynamo does not look into the operator, but Inductor does. The cache sees only its name, which follows the source.
    """
    name = f"{function.__name__.lstrip('_')}_{zlib.crc32(Path(__file__).read_bytes()):x}"
    if not hasattr(torch.ops.looped_nanogpt, name):
        torch.library.define(f"looped_nanogpt::{name}", f"({arguments}) -> {results}")
        torch.library.impl(f"looped_nanogpt::{name}", "CompositeImplicitAutograd", function.apply)
    return getattr(torch.ops.looped_nanogpt, name).default


def grad_sums(table: Tensor) -> Any:
    """Where the gradients of a table's rows add up: table.grad, unless RowBank has given it `float16_sums`.

    Those are an attribute of their own because torch.compile refuses a .grad of another dtype.
    """
    return table.float16_sums if hasattr(table, "float16_sums") else table.grad


class TakeRows(torch.autograd.Function):
    """table[rows], whose gradient goes straight into grad_sums(table): autograd would build one of the table's size."""

    @staticmethod
    def forward(ctx: Any, table: Tensor, rows: Tensor) -> Tensor:
        ctx.table = table
        ctx.rows = rows
        return table.index_select(0, rows)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[None, None]:
        if grad_sums(ctx.table) is None:  # zero_grad() came between forward and backward
            ctx.table.grad = torch.zeros_like(ctx.table)
        # Through .data, because the compiled model may have saved this gradient, to add to it too: the tied LM head's.
        sums = grad_sums(ctx.table).data
        sums.index_add_(0, ctx.rows, grad.to(sums.dtype))
        return None, None


class _TracedTakeRows(torch.autograd.Function):
    """TakeRows for torch.compile, which can change table.grad only if that is an input of the graph."""

    @staticmethod
    def forward(ctx: Any, table: Tensor, table_grad: Tensor, rows: Tensor) -> Tensor:
        ctx.save_for_backward(table_grad, rows)
        return table.index_select(0, rows)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[None, None, None]:
        table_grad, rows = ctx.saved_tensors
        # index_add_ would be compiled to a copy of it all.
        table_grad.index_put_((rows,), grad.to(table_grad.dtype), accumulate=True)
        return None, None, None


_traced_take_rows = _as_operator(_TracedTakeRows, "Tensor table, Tensor table_grad, Tensor rows")


def _take_rows(table: Tensor, rows: Tensor) -> Tensor:
    if not table.is_leaf or grad_sums(table) is None:
        return table.index_select(0, rows)
    if torch.compiler.is_compiling():
        return _traced_take_rows(table, grad_sums(table), rows)
    return TakeRows.apply(table, rows)


def _stored_once(x: Tensor) -> Tensor:
    """x. Inductor would write a copy for each kernel that it did not generate, unless it has to fix the strides."""
    x = x.contiguous()
    return x.as_strided(x.shape, x.stride())


class _StoredOnce(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor) -> Tensor:
        return _stored_once(x)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> Tensor:
        return grad


_stored_once_op = _as_operator(_StoredOnce, "Tensor x")


def _widened(x: Tensor, width: int) -> Tensor:
    """Attention kernels want q, k and v equally wide. Channels of zeros change no score."""
    return F.pad(x, (0, width - x.shape[-1])) if x.shape[-1] < width else x


def blocked_attention(cu_seqlens: Tensor, length: int, max_seqlen: int, window: int) -> Attend:
    """Kernels.attention for any device and dtype: each block of queries meets only the keys in its reach."""
    block = 32 if cu_seqlens.is_cpu else 512  # keys are copied for each block that reaches them
    reach = round_up(min(window, max_seqlen - 1), 16)
    padding = -length % block

    query = torch.arange(length + padding, device=cu_seqlens.device)
    document_start = cu_seqlens[torch.bucketize(query, cu_seqlens, right=True) - 1]
    earliest = torch.maximum(document_start, query - window).view(-1, 1, block, 1)
    query = query.view(-1, 1, block, 1)
    key = query[:, :, :1] + torch.arange(-reach, block, device=cu_seqlens.device)
    visible = (earliest <= key) & (key <= query)  # (blocks, 1, block, reach + block)
    bias = torch.where(visible, 0.0, -math.inf)
    sources = key.flatten().clamp(0, length - 1)  # the position that each key of each block is copied from

    def keys(x: Tensor) -> Tensor:
        """(T, H, D) -> (blocks, H, reach + block, D)."""
        return x.flatten(1).index_select(0, sources).view(len(key), -1, *x.shape[1:]).transpose(1, 2)

    def attend(q: Tensor, k: Tensor, v: Tensor) -> Tensor:
        v_dim = v.shape[-1]
        q, k, v = (_widened(x, max(q.shape[-1], v_dim)) for x in (q, k, v))
        q = (F.pad(q, (0, 0, 0, 0, 0, padding)) if padding else q).unflatten(0, (-1, block)).transpose(1, 2)
        y = F.scaled_dot_product_attention(q, keys(k), keys(v), bias.to(q.dtype), scale=1.0)
        return y.transpose(1, 2).flatten(0, 1)[:length, :, :v_dim]

    return attend


def flash_attention(cu_seqlens: Tensor, max_seqlen: int, window: int, version: int) -> Attend:
    """The same through variable-length FlashAttention, which needs a GPU and bfloat16."""
    from torch.nn.attention.varlen import varlen_attn  # not at the top: it would double every command's start-up

    assert cu_seqlens.dtype == torch.int32  # the kernel would misread anything else

    # Left to itself, version 3 takes a batch for one long sequence, and splits its keys: an extra kernel for nothing.
    kernel: Any = varlen_attn
    options: dict[str, Any] = {"num_splits": 1} if version == 3 else {}
    if version == 3 and not _VARLEN_TAKES_SPLITS:
        from flash_attn_interface import flash_attn_varlen_func

        kernel = flash_attn_varlen_func
    options["scale" if kernel is varlen_attn else "softmax_scale"] = 1.0

    def attend(q: Tensor, k: Tensor, v: Tensor) -> Tensor:
        v_dim = v.shape[-1]
        q, k, v = (_widened(x, round_up(max(q.shape[-1], v_dim), 8)) for x in (q, k, v))
        v = _stored_once_op(v) if v.is_contiguous() else v
        y = kernel(q, k, v, cu_seqlens, cu_seqlens, max_seqlen, max_seqlen, window_size=(window, 0), **options)
        return y[..., :v_dim]

    return attend


_VARLEN_TAKES_SPLITS = torch.__version__ >= "2.13"


# A scale s means that x / s is what FP8 stores.
FP8_STATE_SCALE = 100 / 448  # of the LM head's input


def to_fp8(x: Tensor, scale: Tensor | float, dtype: torch.dtype = torch.float8_e4m3fn) -> Tensor:
    limit = torch.finfo(dtype).max  # clamped, because some versions of torch overflow to NaN
    return (x.float() / scale).clamp(-limit, limit).to(dtype)


def _amax_scale(x: Tensor, least: float = 1e-12) -> Tensor:
    """The FP8 scale at which a matrix just fits, or one for each of a stack."""
    return (x.abs().amax((-2, -1)).float() / 448).clamp(min=least)


def fp8_matmul(a: Tensor, b: Tensor, a_scale: Tensor | float, b_scale: Tensor | float, fast: bool = False) -> Tensor:
    """a @ b.T in bfloat16. The GPU wants both operands contiguous along the axis that is summed."""
    scales = [s if isinstance(s, Tensor) else torch.full((), s, device=a.device) for s in (a_scale, b_scale)]
    return torch._scaled_mm(
        a.contiguous(), b.contiguous().T, scales[0], scales[1], out_dtype=torch.bfloat16, use_fast_accum=fast
    )


class Fp8Linear(torch.autograd.Function):
    """F.linear with its forward product in FP8, and its backward ones in bfloat16."""

    @staticmethod
    def forward(ctx: Any, x: Tensor, weight: Tensor) -> Tensor:
        ctx.save_for_backward(x, weight)
        x_scale = _amax_scale(x)
        weight_scale = _amax_scale(weight)
        return fp8_matmul(to_fp8(x, x_scale), to_fp8(weight, weight_scale), x_scale, weight_scale, fast=True)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, Tensor]:
        x, weight = ctx.saved_tensors
        return grad @ weight, grad.T @ x


_fp8_linear_op = _as_operator(Fp8Linear, "Tensor x, Tensor weight")


def _triton_jit(function: Callable[..., Any]) -> Any:
    return triton.jit(function) if "triton" in globals() else function


# Tiles this small let two programs share a multiprocessor, so that one's epilogue overlaps the other's products.
_MLP_TILE = 128
_MLP_LAUNCH = {"num_warps": 4, "num_stages": 3}


@_triton_jit
def _relu_squared_kernel(
    a: tl.tensor, b: tl.tensor, out: tl.tensor, scale: tl.tensor, hidden: tl.tensor, N: tl.constexpr, K: tl.constexpr
) -> None:
    """One tile of a @ b.T, with a: (T, K) and b: (N, K), finished while it is still in registers.

    Forward, given `scale`:    out = relu(scale * a @ b.T)^2
    Backward, given `hidden`:  out = (a @ b.T) * 2 relu, where relu = sqrt(hidden), so that it need not be stored
    """
    TILE: tl.constexpr = out.block_shape[0]
    row = tl.program_id(0) // tl.cdiv(N, TILE) * TILE
    column = tl.program_id(0) % tl.cdiv(N, TILE) * TILE
    product = tl.zeros((TILE, TILE), tl.float32)
    for k in range(0, K, a.block_shape[1]):
        product = tl.dot(a.load([row, k]), b.load([column, k]).T, product)
    if hidden is None:
        relu = tl.maximum(product * tl.load(scale), 0.0)
        result = relu * relu
    else:
        result = product * 2 * tl.sqrt(hidden.load([row, column]).to(tl.float32))
    out.store([row, column], result.to(out.dtype))


def _tiles(x: Tensor, width: int = _MLP_TILE) -> Any:
    """A kernel's operand that goes through Hopper's TMA, which also masks the edges."""
    from triton.tools.tensor_descriptor import TensorDescriptor

    return TensorDescriptor.from_tensor(x.contiguous(), [_MLP_TILE, width])


def _relu_squared(a: Tensor, b: Tensor, scale: Tensor | None, hidden: Tensor | None) -> Tensor:
    """Launch _relu_squared_kernel."""
    out = _relu_squared_output(a, b, scale, hidden)
    depth = 128 // a.element_size()
    programs = math.ceil(len(a) / _MLP_TILE) * math.ceil(len(b) / _MLP_TILE)
    _relu_squared_kernel[(programs,)](
        _tiles(a, depth), _tiles(b, depth), _tiles(out),
        scale, None if hidden is None else _tiles(hidden),
        N=b.shape[0], K=b.shape[1], **_MLP_LAUNCH,
    )  # fmt: skip
    return out


def _relu_squared_output(a: Tensor, b: Tensor, scale: Tensor | None, hidden: Tensor | None) -> Tensor:
    return a.new_empty(a.shape[0], b.shape[0], dtype=_product_dtype(a))


@functools.cache
def _register_operators() -> None:
    """As an operator of torch, a kernel can sit inside a compiled graph."""
    operators: list[tuple[str, Any, Any]] = [
        ("relu_squared", _relu_squared, _relu_squared_output),
        ("fp8_hidden", _triton_fp8_hidden, _fp8_hidden_outputs),
        ("transpose", _triton_transpose, _transpose_output),
        ("rope", _triton_rope, _rope_outputs),
        ("rope_backward", _triton_rope_backward, _rope_backward_outputs),
        ("by_expert", _by_expert, lambda choice: choice.new_empty(choice.shape)),
        ("experts_hidden", _experts_hidden, _experts_hidden_outputs),
        ("experts_out", _experts_out, _experts_out_output),
        ("experts_weight_grad", _experts_weight_grad, _experts_weight_grad_output),
        ("pointer", _triton_pointer, _pointer_outputs),
        ("pointer_backward", _triton_pointer_backward, _pointer_backward_outputs),
    ]
    for name, launch, outputs in operators:
        torch.library.custom_op(f"looped_nanogpt::{name}", launch, mutates_args=()).register_fake(outputs)


class _FusedMLP(torch.autograd.Function):
    """relu(x @ up.T)^2 @ down. The (T, hidden) activations are written once forward and once backward."""

    @staticmethod
    def forward(ctx: Any, x: Tensor, up: Tensor, down: Tensor, fp8: bool) -> Tensor:
        if fp8:
            x_scale = _amax_scale(x)
            up_scale = _amax_scale(up)
            operands = to_fp8(x, x_scale), to_fp8(up, up_scale), x_scale * up_scale
        else:
            operands = x, up, torch.ones((), device=x.device)
        hidden = torch.ops.looped_nanogpt.relu_squared(*operands, None)
        ctx.save_for_backward(x, up, down, hidden)
        return hidden @ down

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, Tensor, Tensor, None]:
        x, up, down, hidden = ctx.saved_tensors
        pre_activation_grad = torch.ops.looped_nanogpt.relu_squared(grad, down, None, hidden)
        return pre_activation_grad @ up, pre_activation_grad.T @ x, hidden.T @ grad, None


_fused_mlp_op = _as_operator(_FusedMLP, "Tensor x, Tensor up, Tensor down, bool fp8")


# --fp8-layers: FP8 for q k v and the whole MLP, forward and backward. The tensor cores want both operands
# contiguous along the axis that is summed, so most tensors are cast in two layouts.

_E4M3 = torch.float8_e4m3fn
_E5M2 = torch.float8_e5m2  # two bits of mantissa, and the range that gradients need
_QKV_INPUT_SCALE = 8 / 448  # so the input is clipped at 8
_QKV_GRAD_SCALE = 1 / 448  # so the gradient is clipped at 1
_MLP_INPUT_SCALE = 2**-4
_MLP_GRAD_SCALE = 2**-6


def _transposed(x: Tensor, tiled: bool) -> Tensor:
    """x.T.contiguous(). Inductor would fuse that into the norm before it, which then writes single bytes, T apart."""
    return torch.ops.looped_nanogpt.transpose(x, None) if tiled else x.T.contiguous()


def _both_layouts(x: Tensor, scale: Tensor | float, tiled: bool, dtype: torch.dtype = _E4M3) -> tuple[Tensor, Tensor]:
    x = _stored_once(to_fp8(x, scale, dtype))
    return x, _transposed(x, tiled)


def _fp8_qkv(x: Tensor, weight: Tensor, tiled: bool) -> tuple[Tensor, Sequence[Tensor]]:
    """F.linear in FP8, and what its backward pass needs."""
    weight_scale = _amax_scale(weight)
    x, x_transposed = _both_layouts(x, _QKV_INPUT_SCALE, tiled)
    weight, weight_transposed = _both_layouts(weight, weight_scale, tiled)
    qkv = fp8_matmul(x, weight, _QKV_INPUT_SCALE, weight_scale, fast=True)
    return qkv, (x_transposed, weight_transposed, weight_scale)


def _fp8_qkv_grads(grad: Tensor, grad_transposed: Tensor, saved: Sequence[Tensor]) -> tuple[Tensor, Tensor]:
    x_transposed, weight_transposed, weight_scale = saved
    x_grad = fp8_matmul(grad, weight_transposed, _QKV_GRAD_SCALE, weight_scale)
    return x_grad, fp8_matmul(grad_transposed, x_transposed, _QKV_GRAD_SCALE, _QKV_INPUT_SCALE)


class _Fp8QKV(torch.autograd.Function):
    """F.linear, with all three products in FP8."""

    @staticmethod
    def forward(ctx: Any, x: Tensor, weight: Tensor, tiled: bool) -> Tensor:
        qkv, saved = _fp8_qkv(x, weight, tiled)
        ctx.tiled = tiled
        ctx.save_for_backward(*saved)
        return qkv

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, Tensor, None]:
        return *_fp8_qkv_grads(*_both_layouts(grad, _QKV_GRAD_SCALE, ctx.tiled), ctx.saved_tensors), None


_fp8_qkv_op = _as_operator(_Fp8QKV, "Tensor x, Tensor weight, bool tiled")


# The rest of Attention.qkv in one kernel each way, where Inductor takes up to five. A program has some tokens of one
# head, in pieces of Q channels: the two that RoPE turns against each other, and a wide head's other two.

_ROPE_LAUNCH = {"TILE": 64, "num_warps": 8}


@_triton_jit
def _load_piece(rows: tl.tensor, mask: tl.tensor, WIDTH: tl.constexpr) -> tl.tensor:
    """WIDTH channels from each of these addresses, (TILE, 1), in float32."""
    channels = tl.arange(0, triton.next_power_of_2(WIDTH))[None, :]
    return tl.load(rows + channels, mask & (channels < WIDTH), 0.0).to(tl.float32)


@_triton_jit
def _store_piece(rows: tl.tensor, value: tl.tensor, mask: tl.tensor, WIDTH: tl.constexpr, stride: tl.tensor) -> None:
    channels = tl.arange(0, triton.next_power_of_2(WIDTH))[None, :]
    tl.store(rows + channels * stride, value.to(rows.dtype.element_ty), mask & (channels < WIDTH))


@_triton_jit
def _inverse_rms(head: tl.tensor, inside: tl.tensor, Q: tl.constexpr, WIDTH: tl.constexpr) -> tl.tensor:
    """(TILE, 1). The pieces are read again later, and are then in the cache."""
    squares = 0.0
    for offset in tl.static_range(0, WIDTH, Q):
        piece = _load_piece(head + offset, inside, Q)
        squares += piece * piece
    return tl.rsqrt(tl.sum(squares, 1) / WIDTH + 2.0**-23)[:, None]


@_triton_jit
def _is_first(first: tl.tensor, start: tl.tensor, T: tl.tensor, TILE: tl.constexpr) -> tl.tensor:
    """(TILE, 1): 1 where a micro-batch starts, and past the end."""
    token = start + tl.arange(0, TILE)
    return tl.load(first + token, token < T, 1).to(tl.int32)[:, None]


@_triton_jit
def _rope_tile(cos_sin: tl.tensor, T: tl.tensor, H: tl.constexpr, Q: tl.constexpr, TILE: tl.constexpr) -> tl.tensor:
    """This program's head, its first token, its tokens, (TILE, 1), which of those exist, and their angles."""
    head = tl.program_id(0) % H
    start = tl.program_id(0).to(tl.int64) // H * TILE
    token = start + tl.arange(0, TILE)[:, None]
    cos = _load_piece(cos_sin + (4 * token + head % 2) * Q, token < T, Q)
    sin = _load_piece(cos_sin + (4 * token + 2 + head % 2) * Q, token < T, Q)
    return head, start, token, token < T, cos, sin


@_triton_jit
def _rope_kernel(
    qk: tl.tensor, cos_sin: tl.tensor, scale: tl.tensor, first: tl.tensor, q_out: tl.tensor, k_out: tl.tensor,
    T: tl.tensor, ROW: tl.constexpr, H: tl.constexpr, Q: tl.constexpr, D: tl.constexpr, OUT: tl.constexpr,
    TILE: tl.constexpr,
) -> None:  # fmt: skip
    """qk: (T, 2 H D) in rows of ROW -> q and k, (T, H, OUT), where D is 2 Q if they are narrow.

    Given `first`, the keys are shifted.
    """
    head, start, token, inside, cos, sin = _rope_tile(cos_sin, T, H, Q, TILE)
    for is_key in tl.static_range(2):
        x = qk + token * ROW + (is_key * H + head) * D
        out = (k_out if is_key else q_out) + (token * H + head) * OUT
        factor = _inverse_rms(x, inside, Q, D) * (1.0 if is_key else tl.load(scale))
        x1 = factor * _load_piece(x, inside, Q)
        x2 = factor * _load_piece(x + Q, inside, Q)
        _store_piece(out, x1 * cos + x2 * sin, inside, Q, 1)
        _store_piece(out + Q, x2 * cos - x1 * sin, inside, Q, 1)
        if is_key and first is not None:
            x -= (1 - _is_first(first, start, T, TILE)) * ROW
            factor = _inverse_rms(x, inside, Q, D)
        for offset in tl.static_range(2 * Q, OUT, Q):  # a narrow head gets zeros, to be as wide as v
            _store_piece(out + offset, factor * _load_piece(x + offset, inside & (offset < D), Q), inside, Q, 1)


@_triton_jit
def _store_fp8_piece(
    out: tl.tensor, out_transposed: tl.tensor, value: tl.tensor, token: tl.tensor, column: tl.tensor,
    T: tl.tensor, ROW: tl.constexpr, WIDTH: tl.constexpr,
) -> None:  # fmt: skip
    _store_piece(out + token * ROW + column, value, token < T, WIDTH, 1)  # on the GPU the cast saturates
    _store_piece(out_transposed + column.to(tl.int64) * T + token, value, token < T, WIDTH, T)


@_triton_jit
def _rope_backward_kernel(
    qk: tl.tensor, cos_sin: tl.tensor, scale: tl.tensor, first: tl.tensor,
    q_grad: tl.tensor, k_grad: tl.tensor, v_grad: tl.tensor, out: tl.tensor, out_transposed: tl.tensor,
    T: tl.tensor, ROW: tl.constexpr, H: tl.constexpr, Q: tl.constexpr, D: tl.constexpr, OUT: tl.constexpr,
    GRAD_SCALE: tl.constexpr, TILE: tl.constexpr,
) -> None:  # fmt: skip
    """The gradient of the whole product, (T, ROW), over GRAD_SCALE and in both layouts."""
    head, start, token, inside, cos, sin = _rope_tile(cos_sin, T, H, Q, TILE)
    for is_key in tl.static_range(2):
        grad = (k_grad if is_key else q_grad) + (token * H + head) * OUT
        y1 = _load_piece(grad, inside, Q)
        y2 = _load_piece(grad + Q, inside, Q)
        g1 = y1 * cos - y2 * sin
        g2 = y2 * cos + y1 * sin
        column = (is_key * H + head) * D
        x = qk + token * ROW + column
        along = g1 * _load_piece(x, inside, Q) + g2 * _load_piece(x + Q, inside, Q)
        grads = g1, g2
        for offset in tl.static_range(2 * Q, D, Q):
            g = _load_piece(grad + offset, inside, Q)
            if is_key and first is not None:  # from this token's key if it is the first, and from the next one's if not
                g *= _is_first(first, start, T, TILE)
                g += _load_piece(grad + offset + H * OUT, token + 1 < T, Q) * (1 - _is_first(first, start + 1, T, TILE))
            along += g * _load_piece(x + offset, inside, Q)
            grads += (g,)  # type: ignore[assignment]

        # Back through RMSNorm: take out the part along the head itself.
        factor = _inverse_rms(x, inside, Q, D)
        along = tl.sum(along, 1)[:, None] * factor * factor / D
        factor *= (1.0 if is_key else tl.load(scale)) / GRAD_SCALE
        for i in tl.static_range(D // Q):
            piece = factor * (grads[i] - along * _load_piece(x + i * Q, inside, Q))
            _store_fp8_piece(out, out_transposed, piece, token, column + i * Q, T, ROW, Q)

    V: tl.constexpr = ROW // H - 2 * D
    values = _load_piece(v_grad + (token * H + head) * V, inside, V)
    _store_fp8_piece(out, out_transposed, values * (1 / GRAD_SCALE), token, 2 * H * D + head * V, T, ROW, V)


def _launch_rope(kernel: Any, qkv: Tensor, sizes: list[int], *tensors: Any, **constants: float) -> None:
    """`sizes` are H, the width of q's heads, and that of v's. The first of the tensors is cos_sin."""
    heads, qk_dim, v_dim = sizes
    programs = math.ceil(len(qkv) / _ROPE_LAUNCH["TILE"]) * heads
    kernel[(programs,)](
        qkv.contiguous()[:, : 2 * heads * qk_dim], *tensors, len(qkv), ROW=qkv.shape[1], H=heads,
        Q=tensors[0].shape[-1], D=qk_dim, OUT=max(qk_dim, v_dim), **constants, **_ROPE_LAUNCH,
    )  # fmt: skip


def _triton_rope(
    qkv: Tensor, cos_sin: Tensor, scale: Tensor, first: Tensor | None, sizes: list[int]
) -> tuple[Tensor, Tensor]:
    q, k = _rope_outputs(qkv, cos_sin, scale, first, sizes)
    _launch_rope(_rope_kernel, qkv, sizes, cos_sin.contiguous(), scale, first, q, k)
    return q, k


def _rope_outputs(
    qkv: Tensor, cos_sin: Tensor, scale: Tensor, first: Tensor | None, sizes: list[int]
) -> tuple[Tensor, Tensor]:
    shape = qkv.shape[0], sizes[0], max(sizes[1:])
    return qkv.new_empty(shape), qkv.new_empty(shape)


def _triton_rope_backward(
    qkv: Tensor, cos_sin: Tensor, scale: Tensor, first: Tensor | None, sizes: list[int], grads: list[Tensor]
) -> tuple[Tensor, Tensor]:
    outputs = _rope_backward_outputs(qkv)
    q_grad, k_grad, v_grad = (grad.contiguous() for grad in grads)
    tensors = cos_sin.contiguous(), scale, first, q_grad[..., : sizes[1]], k_grad[..., : sizes[1]], v_grad, *outputs
    _launch_rope(_rope_backward_kernel, qkv, sizes, *tensors, GRAD_SCALE=_QKV_GRAD_SCALE)
    return outputs


def _rope_backward_outputs(qkv: Tensor, *_: Any) -> tuple[Tensor, Tensor]:
    return qkv.new_empty(qkv.shape, dtype=_E4M3), qkv.new_empty(qkv.shape[::-1], dtype=_E4M3)


class _Fp8QKVWithRope(torch.autograd.Function):
    """All of Attention.qkv. Narrow queries and keys come out as wide as v, as FlashAttention wants them."""

    @staticmethod
    def forward(
        ctx: Any, x: Tensor, weight: Tensor, cos_sin: Tensor, scale: Tensor, first: Tensor | None,
        sizes: list[int], tiled: bool,
    ) -> tuple[Tensor, Tensor, Tensor]:  # fmt: skip
        heads, qk_dim, v_dim = ctx.sizes = sizes
        qkv, saved = _fp8_qkv(x, weight, tiled)
        ctx.save_for_backward(qkv, cos_sin, scale, first, *saved)
        q, k = torch.ops.looped_nanogpt.rope(qkv, cos_sin, scale, first, sizes)
        return q, k, qkv[:, 2 * heads * qk_dim :].unflatten(1, (heads, v_dim))

    @staticmethod
    def backward(ctx: Any, *grads: Tensor) -> tuple[Tensor | None, ...]:
        qkv, cos_sin, scale, first, *saved = ctx.saved_tensors
        contiguous = [grad.contiguous() for grad in grads]
        grad, transposed = torch.ops.looped_nanogpt.rope_backward(qkv, cos_sin, scale, first, ctx.sizes, contiguous)
        return *_fp8_qkv_grads(grad, transposed, saved), None, None, None, None, None


_fp8_qkv_with_rope_op = _as_operator(
    _Fp8QKVWithRope,
    "Tensor x, Tensor weight, Tensor cos_sin, Tensor scale, Tensor? first, int[] sizes, bool tiled",
    results="(Tensor, Tensor, Tensor)",
)


def _fp8_hidden(
    a: Tensor, b: Tensor, factors: Tensor, hidden: Tensor | None, tiled: bool = False
) -> tuple[Tensor, Tensor, Tensor]:
    """The MLP's (T, hidden) activations or, given those, their gradient: in FP8 in both layouts, and the amax.

    Forward:   relu(factors[0] * a @ b.T)^2
    Backward:  factors[0] * a @ b.T * sqrt(hidden)

    factors[1] is the scale of the result.
    """
    # Scaled afterwards: Inductor fails on a matmul whose scale is one element of a computed tensor.
    product = fp8_matmul(a, b, 1.0, 1.0, fast=hidden is None).float() * factors[0]
    result = product.relu().square() if hidden is None else product * hidden.float().sqrt()
    dtype = _E4M3 if hidden is None else _E5M2
    return *_both_layouts(result, factors[1], tiled, dtype), result.abs().amax()


@_triton_jit
def _fp8_hidden_kernel(
    a: tl.tensor, b: tl.tensor, out: tl.tensor, out_transposed: tl.tensor, amax: tl.tensor,
    factors: tl.tensor, hidden: tl.tensor, N: tl.constexpr, K: tl.constexpr,
) -> None:  # fmt: skip
    """One tile of _fp8_hidden, and that tile's amax.

    As in pull request 393, the tensor cores accumulate in their own precision, backward too. A second sum in float32
    would take so many registers that only one program fitted on a multiprocessor.
    """
    TILE: tl.constexpr = out.block_shape[0]
    row = tl.program_id(0) // tl.cdiv(N, TILE) * TILE
    column = tl.program_id(0) % tl.cdiv(N, TILE) * TILE
    product = tl.zeros((TILE, TILE), tl.float32)
    for k in range(0, K, a.block_shape[1]):
        product = tl.dot(a.load([row, k]), b.load([column, k]).T, product)
    product *= tl.load(factors)
    if hidden is None:
        relu = tl.maximum(product, 0.0)
        result = relu * relu
    else:
        result = product * tl.sqrt(hidden.load([row, column]).to(tl.float32))
    tl.store(amax + tl.program_id(0), tl.max(tl.abs(result)))
    result = (result * (1 / tl.load(factors + 1))).to(out.dtype)  # on the GPU this cast saturates
    out.store([row, column], result)
    out_transposed.store([column, row], result.T)


_FP8_MLP_LAUNCH = {"num_warps": 8, "num_stages": 3}


def _triton_fp8_hidden(a: Tensor, b: Tensor, factors: Tensor, hidden: Tensor | None) -> tuple[Tensor, Tensor, Tensor]:
    """Launch _fp8_hidden_kernel. The amax comes tile by tile."""
    out, out_transposed, amax = _fp8_hidden_outputs(a, b, factors, hidden)
    _fp8_hidden_kernel[(len(amax),)](
        _tiles(a), _tiles(b), _tiles(out), _tiles(out_transposed), amax,
        factors, None if hidden is None else _tiles(hidden),
        N=b.shape[0], K=b.shape[1], **_FP8_MLP_LAUNCH,
    )  # fmt: skip
    return out, out_transposed, amax


def _fp8_hidden_outputs(a: Tensor, b: Tensor, factors: Tensor, hidden: Tensor | None) -> tuple[Tensor, Tensor, Tensor]:
    rows, columns = a.shape[0], b.shape[0]
    tiles = round_up(rows, _MLP_TILE) // _MLP_TILE * (round_up(columns, _MLP_TILE) // _MLP_TILE)
    return a.new_empty(rows, columns), a.new_empty(columns, rows), factors.new_empty(tiles)


class _Fp8MLP(torch.autograd.Function):
    """relu(x @ up.T)^2 @ down, with all six products in FP8.

    The two scales are those of the hidden activations, and of the gradient before the relu. In place of a gradient
    each is given its amax of this pass, so that no state changes inside a compiled graph: see DelayedScales.
    """

    @staticmethod
    def forward(
        ctx: Any, x: Tensor, up: Tensor, down: Tensor, hidden_scale: Tensor, pre_scale: Tensor, fused: bool, tiled: bool
    ) -> Tensor:
        up_scale = _amax_scale(up)
        down_scale = _amax_scale(down)
        x, x_transposed = _both_layouts(x, _MLP_INPUT_SCALE, tiled)
        up, up_transposed = _both_layouts(up, up_scale, tiled)
        down, down_transposed = _both_layouts(down, down_scale, tiled)

        hidden_of = torch.ops.looped_nanogpt.fp8_hidden if fused else functools.partial(_fp8_hidden, tiled=tiled)
        factors = torch.stack((_MLP_INPUT_SCALE * up_scale, hidden_scale))
        hidden, hidden_transposed, amax = hidden_of(x, up, factors, None)
        ctx.fused = fused
        ctx.tiled = tiled
        scales = up_scale, down_scale, hidden_scale, pre_scale
        ctx.save_for_backward(x_transposed, up_transposed, down, hidden, hidden_transposed, amax, *scales)
        return fp8_matmul(hidden, down_transposed, hidden_scale, down_scale, fast=True)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        x_transposed, up_transposed, down, hidden, hidden_transposed, amax, *scales = ctx.saved_tensors
        up_scale, down_scale, hidden_scale, pre_scale = scales
        grad, grad_transposed = _both_layouts(grad, _MLP_GRAD_SCALE, ctx.tiled, _E5M2)
        down_grad = fp8_matmul(hidden_transposed, grad_transposed, hidden_scale, _MLP_GRAD_SCALE)

        # The slope of relu^2 is 2 relu, and relu is the square root of the stored activation.
        factor = 2 * hidden_scale.sqrt() * _MLP_GRAD_SCALE * down_scale
        hidden_of = (
            torch.ops.looped_nanogpt.fp8_hidden if ctx.fused else functools.partial(_fp8_hidden, tiled=ctx.tiled)
        )
        pre, pre_transposed, pre_amax = hidden_of(grad, down, torch.stack((factor, pre_scale)), hidden)
        x_grad = fp8_matmul(pre, up_transposed, pre_scale, up_scale)
        up_grad = fp8_matmul(pre_transposed, x_transposed, pre_scale, _MLP_INPUT_SCALE)
        return x_grad, up_grad, down_grad, amax.amax(), pre_amax.amax(), None, None


_fp8_mlp_op = _as_operator(
    _Fp8MLP, "Tensor x, Tensor up, Tensor down, Tensor hidden_scale, Tensor pre_scale, bool fused, bool tiled"
)


def sorted_experts(x: Tensor, choice: Tensor, up: Tensor, down: Tensor) -> Tensor:
    """Kernels.experts in plain torch: each expert takes its own tokens. The host has to read their numbers."""
    order = choice.argsort(stable=True)
    groups = x.index_select(0, order).split(choice.bincount(minlength=len(up)).tolist())
    outputs = [F.relu(F.linear(rows, u)).square() @ d for rows, u, d in zip(groups, up, down, strict=True)]
    return torch.cat(outputs).index_select(0, order.argsort())


# The experts on a GPU. The tokens are sorted by expert into R rows, and each expert's are padded to whole tiles. So a
# tile needs one expert's weights, and one launch serves all. R is the worst case's: the host never learns the counts.

_EXPERT_TILE = 128
_EXPERT_LAUNCH = {"num_warps": 8, "num_stages": 3}


def _by_expert(choice: Tensor) -> Tensor:
    """An operator of its own: around a sort that it can see, Inductor compiles the model again at 32,767 tokens."""
    return choice.to(torch.uint8).argsort(stable=True)


def _expert_rows(choice: Tensor, count: int) -> tuple[Tensor, Tensor, Tensor]:
    """Each row's token or -1, (R,); each tile's expert; and the row where each begins, then where the last ends."""
    tile, length = _EXPERT_TILE, choice.shape[0]  # len() would be compiled in as a number
    experts = torch.arange(count + 1, device=choice.device)
    tokens = (choice == experts[:, None]).sum(1)
    earlier = experts < experts[:, None]
    token_starts = (earlier * tokens).sum(1)
    row_starts = (earlier * ((tokens + tile - 1) // tile * tile)).sum(1)

    rows = torch.arange(((length + tile - 1) // tile + count) * tile, device=choice.device)
    owner = (row_starts[1:-1] <= rows[:, None]).sum(1)
    place = rows - row_starts[owner]
    order = torch.ops.looped_nanogpt.by_expert(choice)
    source = torch.where(place < tokens[owner], order[(token_starts[owner] + place).clamp(max=length - 1)], -1)
    return source.int(), owner[::tile].int(), row_starts.int()


@_triton_jit
def _product_of_tiles(
    a_rows: tl.tensor, a_inside: tl.tensor, b_rows: tl.tensor, b_inside: tl.tensor,
    start: tl.tensor, end: tl.tensor, TILE: tl.constexpr,
) -> tl.tensor:  # fmt: skip
    """a @ b.T over the columns from `start` to `end`, given the addresses of their rows, (TILE, 1)."""
    DEPTH: tl.constexpr = 1024 // a_rows.dtype.element_ty.primitive_bitwidth
    product = tl.zeros((TILE, TILE), tl.float32)
    for k in range(start, end, DEPTH):
        columns = k + tl.arange(0, DEPTH)[None, :]
        a = tl.load(a_rows + columns, a_inside & (columns < end), 0.0)
        b = tl.load(b_rows + columns, b_inside & (columns < end), 0.0)
        product = tl.dot(a, b.T, product, input_precision="ieee")
    return product


@_triton_jit
def _experts_kernel(
    a: tl.tensor, b: tl.tensor, out: tl.tensor, factors: tl.tensor, source: tl.tensor, owner: tl.tensor,
    out_transposed: tl.tensor, out_scale: tl.tensor, amax: tl.tensor, hidden: tl.tensor, R: tl.tensor,
    N: tl.constexpr, K: tl.constexpr, B_EXPERT: tl.constexpr, B_ROW: tl.constexpr, TILE: tl.constexpr,
) -> None:  # fmt: skip
    """One tile of factors[e] * a @ b[e].T, with b: (E, N, K).

    Given `out_transposed`, a is by token and the result is by row, finished as in _fp8_hidden_kernel. Otherwise a is by
    row, and the result goes back to its tokens.
    """
    tile = tl.program_id(0) // tl.cdiv(N, TILE)
    expert = tl.load(owner + tile)
    row = tile.to(tl.int64) * TILE + tl.arange(0, TILE)[:, None]
    token = tl.load(source + row).to(tl.int64)
    column = tl.program_id(0) % tl.cdiv(N, TILE) * TILE + tl.arange(0, TILE)
    a_rows = a + (row if out_transposed is None else token) * K
    b_rows = b + expert * B_EXPERT + column[:, None] * B_ROW
    product = _product_of_tiles(a_rows, token >= 0, b_rows, column[:, None] < N, 0, K, TILE)
    product *= tl.load(factors + expert)

    column = column[None, :]
    if out_transposed is None:
        tl.store(out + token * N + column, product.to(out.dtype.element_ty), (token >= 0) & (column < N))
    else:
        if hidden is None:
            relu = tl.maximum(product, 0.0)
            result = relu * relu
        else:
            result = product * tl.sqrt(tl.load(hidden + row * N + column, column < N, 0.0).to(tl.float32))
        tl.store(amax + tl.program_id(0), tl.max(tl.abs(result)))
        result = (result * (1 / tl.load(out_scale))).to(out.dtype.element_ty)
        tl.store(out + row * N + column, result, column < N)
        tl.store(out_transposed + column.to(tl.int64) * R + row, result, column < N)


@_triton_jit
def _experts_weight_grad_kernel(
    a: tl.tensor,
    b: tl.tensor,
    out: tl.tensor,
    factor: tl.tensor,
    row_starts: tl.tensor,
    R: tl.tensor,
    M: tl.constexpr,
    N: tl.constexpr,
    TILE: tl.constexpr,
) -> None:
    """One tile of out[e] = factor * a @ b.T, summed over expert e's rows, with a: (M, R) and b: (N, R)."""
    expert = tl.program_id(2)
    row = tl.program_id(1).to(tl.int64) * TILE + tl.arange(0, TILE)[:, None]
    column = tl.program_id(0).to(tl.int64) * TILE + tl.arange(0, TILE)
    start = tl.load(row_starts + expert) // TILE * TILE  # so the compiler knows that the loads are aligned
    end = tl.load(row_starts + expert + 1) // TILE * TILE
    product = _product_of_tiles(a + row * R, row < M, b + column[:, None] * R, column[:, None] < N, start, end, TILE)
    result = (product * tl.load(factor)).to(out.dtype.element_ty)
    tl.store(out + (expert * M + row) * N + column[None, :], result, (row < M) & (column[None, :] < N))


def _launch_experts(a: Tensor, b: Tensor, out: Tensor, tensors: Sequence[Any]) -> None:
    """The tensors are the kernel's, from `factors` to `hidden`."""
    assert b.stride(2) == 1
    source, owner = tensors[1:3]
    _experts_kernel[(len(owner) * math.ceil(b.shape[1] / _EXPERT_TILE),)](
        a.contiguous(), b, out, *tensors, len(source), N=b.shape[1], K=b.shape[2], B_EXPERT=b.stride(0),
        B_ROW=b.stride(1), TILE=_EXPERT_TILE, **_EXPERT_LAUNCH,
    )  # fmt: skip


def _experts_hidden(
    a: Tensor, b: Tensor, factors: Tensor, source: Tensor, owner: Tensor, out_scale: Tensor, hidden: Tensor | None
) -> tuple[Tensor, Tensor, Tensor]:
    """As _fp8_hidden, from tokens to rows."""
    out, transposed, amax = _experts_hidden_outputs(a, b, factors, source, owner)
    _launch_experts(a, b, out, (factors, source, owner, transposed, out_scale, amax, hidden))
    return out, transposed, amax


def _experts_hidden_outputs(
    a: Tensor, b: Tensor, factors: Tensor, source: Tensor, owner: Tensor, *_: Any
) -> tuple[Tensor, Tensor, Tensor]:
    rows, columns = source.shape[0], b.shape[1]
    tiles = owner.shape[0] * (round_up(columns, _EXPERT_TILE) // _EXPERT_TILE)
    return a.new_empty(rows, columns), a.new_empty(columns, rows), factors.new_empty(tiles)


def _experts_out(a: Tensor, b: Tensor, factors: Tensor, source: Tensor, owner: Tensor, tokens: int) -> Tensor:
    """A plain product, from rows to so many tokens."""
    out = _experts_out_output(a, b, factors, source, owner, tokens)
    _launch_experts(a, b, out, (factors, source, owner, None, None, None, None))
    return out


def _experts_out_output(a: Tensor, b: Tensor, factors: Tensor, source: Tensor, owner: Tensor, tokens: int) -> Tensor:
    return a.new_empty(tokens, b.shape[1], dtype=_product_dtype(a))


def _product_dtype(operand: Tensor) -> torch.dtype:
    return torch.bfloat16 if operand.element_size() == 1 else operand.dtype


def _experts_weight_grad(a: Tensor, b: Tensor, factor: Tensor, row_starts: Tensor) -> Tensor:
    out = _experts_weight_grad_output(a, b, factor, row_starts)
    grid = math.ceil(len(b) / _EXPERT_TILE), math.ceil(len(a) / _EXPERT_TILE), len(out)
    _experts_weight_grad_kernel[grid](
        a, b, out, factor, row_starts, a.shape[1], M=len(a), N=len(b), TILE=_EXPERT_TILE, **_EXPERT_LAUNCH
    )
    return out


def _experts_weight_grad_output(a: Tensor, b: Tensor, factor: Tensor, row_starts: Tensor) -> Tensor:
    return a.new_empty(row_starts.shape[0] - 1, a.shape[0], b.shape[0], dtype=_product_dtype(a))


def _expert_weights(weight: Tensor, dtype: torch.dtype) -> tuple[Tensor, Tensor, Tensor]:
    """(E, hidden, d) in that dtype, then as (E, d, hidden), and each expert's scale."""
    scales = _amax_scale(weight) if dtype == _E4M3 else torch.ones(weight.shape[0], device=weight.device)
    weight = _stored_once(to_fp8(weight, scales[:, None, None], dtype))
    transposed = _transposed(weight.flatten(0, 1), tiled=True)  # (d, E hidden)
    return weight, transposed.unflatten(1, weight.shape[:2]).transpose(0, 1), scales


class _GroupedExperts(torch.autograd.Function):
    """Kernels.experts, with the six products of _Fp8MLP. Without `fp8` their operands keep the dtype of x."""

    @staticmethod
    def forward(
        ctx: Any, x: Tensor, choice: Tensor, up: Tensor, down: Tensor, hidden_scale: Tensor, pre_scale: Tensor,
        fp8: bool,
    ) -> Tensor:  # fmt: skip
        operators = torch.ops.looped_nanogpt
        dtype, ctx.grad_dtype = (_E4M3, _E5M2) if fp8 else (x.dtype, x.dtype)
        source, owner, row_starts = _expert_rows(choice, up.shape[0])
        up, up_transposed, up_scales = _expert_weights(up, dtype)
        down, down_transposed, down_scales = _expert_weights(down, dtype)
        x = _stored_once(to_fp8(x, _MLP_INPUT_SCALE, dtype))

        factors = _MLP_INPUT_SCALE * up_scales
        hidden, hidden_transposed, amax = operators.experts_hidden(x, up, factors, source, owner, hidden_scale, None)
        ctx.save_for_backward(
            operators.transpose(x, source), up_transposed, down, hidden, hidden_transposed, amax,
            source, owner, row_starts, up_scales, down_scales, hidden_scale, pre_scale,
        )  # fmt: skip
        factors = hidden_scale * down_scales
        return operators.experts_out(hidden, down_transposed, factors, source, owner, x.shape[0])

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        operators = torch.ops.looped_nanogpt
        x_transposed, up_transposed, down, hidden, hidden_transposed, amax, *rest = ctx.saved_tensors
        source, owner, row_starts, up_scales, down_scales, hidden_scale, pre_scale = rest
        grad = _stored_once(to_fp8(grad, _MLP_GRAD_SCALE, ctx.grad_dtype))
        grad_transposed = operators.transpose(grad, source)
        factor = hidden_scale * _MLP_GRAD_SCALE
        down_grad = operators.experts_weight_grad(hidden_transposed, grad_transposed, factor, row_starts)

        factors = 2 * hidden_scale.sqrt() * _MLP_GRAD_SCALE * down_scales
        pre, pre_transposed, pre_amax = operators.experts_hidden(grad, down, factors, source, owner, pre_scale, hidden)
        x_grad = operators.experts_out(pre, up_transposed, pre_scale * up_scales, source, owner, grad.shape[0])
        up_grad = operators.experts_weight_grad(pre_transposed, x_transposed, pre_scale * _MLP_INPUT_SCALE, row_starts)
        return x_grad, None, up_grad, down_grad, amax.amax(), pre_amax.amax(), None


_grouped_experts_op = _as_operator(
    _GroupedExperts, "Tensor x, Tensor choice, Tensor up, Tensor down, Tensor hidden_scale, Tensor pre_scale, bool fp8"
)


class DelayedScales:
    """FP8 delayed scaling: each MLP's hidden activations and their gradient are scaled by the last step's amaxes.

    A kernel can then cast each tile as it finishes it. The ranks share their amaxes, so no scale depends on how many
    there are. An MLP that runs several times in one pass reports the sum of its amaxes, which only wastes some range.
    """

    def __init__(self, names: Sequence[str], device: torch.device) -> None:
        self.names = list(names)
        # (MLPs, 2), spaced out because cuBLAS wants each scale aligned to 16 bytes.
        self.scales = torch.zeros(len(names), 2, 4, device=device)[..., 0]
        self.scales[:] = torch.tensor([1, _MLP_GRAD_SCALE], device=device)
        self.margins = torch.tensor([1.03 / 448, 1.25 / 57_344], device=device)
        self.reported = self.scales.new_zeros(len(names), 2)  # by the latest pass
        self.amaxes = torch.zeros_like(self.reported)  # of this step
        self.leaves = [scale.detach().requires_grad_() for row in self.scales for scale in row]
        for leaf, amax in zip(self.leaves, self.reported.flatten(), strict=True):
            leaf.grad = amax

    def end_pass(self) -> None:
        torch.maximum(self.amaxes, self.reported, out=self.amaxes)
        self.reported.zero_()

    def end_step(self, world: World) -> None:
        if world.connected:
            dist.all_reduce(self.amaxes, dist.ReduceOp.MAX)
        # While `down` is still zero, so is the gradient: that says nothing of its next size.
        self.scales.copy_(torch.where(self.amaxes > 0, self.margins * self.amaxes, self.scales))
        self.amaxes.zero_()


# The copy pointer, in the manner of FlashAttention: tiles of scores that are never stored, and only those within reach.

_POINTER_LAUNCH = {"TILE": 64, "num_warps": 4, "num_stages": 2}


@_triton_jit
def _pointer_tile(x: tl.tensor, index: tl.tensor, T: tl.tensor, D: tl.constexpr) -> tl.tensor:
    return tl.load(x + index[:, None].to(tl.int64) * D + tl.arange(0, D)[None, :], index[:, None] < T, 0.0)


@_triton_jit
def _pointer_scores(
    q: tl.tensor, k: tl.tensor, queries: tl.tensor, keys: tl.tensor,
    tokens: tl.tensor, next_tokens: tl.tensor, earliest: tl.tensor, T: tl.tensor, SCALE: tl.constexpr,
) -> tl.tensor:  # fmt: skip
    """A tile of scores, with -inf where a key is not visible, and whether each key holds the query's next token."""
    visible = (tl.load(earliest + queries, queries < T, T)[:, None] <= keys[None, :]) & (
        keys[None, :] < queries[:, None]
    )
    scores = tl.where(visible & (queries < T)[:, None], tl.dot(q, k.T, input_precision="ieee") * SCALE, float("-inf"))
    return scores, tl.load(next_tokens + queries, queries < T)[:, None] == tl.load(tokens + keys, keys < T)[None, :]


@_triton_jit
def _pointer_kernel(
    q: tl.tensor, k: tl.tensor, tokens: tl.tensor, next_tokens: tl.tensor, earliest: tl.tensor,
    sink_scores: tl.tensor, out: tl.tensor, log_totals: tl.tensor,
    T: tl.tensor, D: tl.constexpr, SCALE: tl.constexpr, TILE: tl.constexpr,
) -> None:  # fmt: skip
    """An online softmax for one tile of queries, which starts with the sink."""
    first = tl.program_id(0) * TILE
    queries = first + tl.arange(0, TILE)
    q = _pointer_tile(q, queries, T, D)
    sink_score = tl.load(sink_scores + queries, queries < T, 0.0)
    top = sink_score
    total = tl.full((TILE,), 1.0, tl.float32)
    copied = tl.zeros((TILE,), tl.float32)
    for start in range(tl.load(earliest + first) // TILE * TILE, first + TILE, TILE):
        keys = start + tl.arange(0, TILE)
        scores, right = _pointer_scores(
            q, _pointer_tile(k, keys, T, D), queries, keys, tokens, next_tokens, earliest, T, SCALE
        )
        new_top = tl.maximum(top, tl.max(scores, 1))
        odds = tl.exp(scores - new_top[:, None])
        shrink = tl.exp(top - new_top)
        total = total * shrink + tl.sum(odds, 1)
        copied = copied * shrink + tl.sum(tl.where(right, odds, 0.0), 1)
        top = new_top
    tl.store(out + 2 * queries, copied / total, queries < T)
    tl.store(out + 2 * queries + 1, tl.exp(sink_score - top) / total, queries < T)
    tl.store(log_totals + queries, top + tl.log(total), queries < T)


@_triton_jit
def _pointer_backward_kernel(
    q: tl.tensor, k: tl.tensor, tokens: tl.tensor, next_tokens: tl.tensor, earliest: tl.tensor,
    log_totals: tl.tensor, copied_grad: tl.tensor, delta: tl.tensor, seen_until: tl.tensor,
    q_grad: tl.tensor, k_grad: tl.tensor, T: tl.tensor, D: tl.constexpr, SCALE: tl.constexpr, TILE: tl.constexpr,
) -> None:  # fmt: skip
    """One tile of positions: first as queries, against the keys that they see, and then the other way round."""
    first = tl.program_id(0) * TILE
    own = first + tl.arange(0, TILE)
    for as_keys in tl.static_range(2):
        own_vectors = _pointer_tile(k if as_keys else q, own, T, D)
        begin = first if as_keys else tl.load(earliest + first) // TILE * TILE
        end = tl.load(seen_until + tl.program_id(0)) if as_keys else first + TILE
        total = tl.zeros((TILE, D), tl.float32)
        for start in range(begin, end, TILE):
            others = start + tl.arange(0, TILE)
            vectors = _pointer_tile(q if as_keys else k, others, T, D)
            queries = others if as_keys else own
            scores, right = _pointer_scores(
                vectors if as_keys else own_vectors, own_vectors if as_keys else vectors,
                queries, own if as_keys else others, tokens, next_tokens, earliest, T, SCALE,
            )  # fmt: skip
            weights = tl.exp(scores - tl.load(log_totals + queries, queries < T, 0.0)[:, None])
            if_right = tl.where(right, tl.load(copied_grad + queries, queries < T, 0.0)[:, None], 0.0)
            grad = (weights * (if_right - tl.load(delta + queries, queries < T, 0.0)[:, None])).to(vectors.dtype)
            total = tl.dot(grad.T if as_keys else grad, vectors, total, input_precision="ieee")
        out = (k_grad if as_keys else q_grad) + own[:, None].to(tl.int64) * D + tl.arange(0, D)[None, :]
        tl.store(out, (total * SCALE).to(q.dtype.element_ty), own[:, None] < T)


def _launch_pointer(kernel: Any, scale: float, *tensors: Tensor) -> None:
    length, width = tensors[0].shape
    programs = math.ceil(length / _POINTER_LAUNCH["TILE"])
    kernel[(programs,)](*(x.contiguous() for x in tensors), length, D=width, SCALE=scale, **_POINTER_LAUNCH)


def _triton_pointer(
    q: Tensor, k: Tensor, reach: list[Tensor], sink_scores: Tensor, scale: float
) -> tuple[Tensor, Tensor]:
    outputs = _pointer_outputs(q)
    _launch_pointer(_pointer_kernel, scale, q, k, *reach, sink_scores, *outputs)
    return outputs


def _pointer_outputs(q: Tensor, *_: Any) -> tuple[Tensor, Tensor]:
    return q.new_empty(q.shape[0], 2, dtype=torch.float32), q.new_empty(q.shape[0], dtype=torch.float32)


def _triton_pointer_backward(
    q: Tensor, k: Tensor, reach: list[Tensor], by_query: list[Tensor], scale: float
) -> tuple[Tensor, Tensor]:
    tile, earliest = _POINTER_LAUNCH["TILE"], reach[2]
    tile_ends = torch.arange(tile, len(q) + tile, tile, dtype=earliest.dtype, device=q.device)
    seen_until = torch.searchsorted(earliest, tile_ends, out_int32=True)  # the first query that is past each tile
    outputs = _pointer_backward_outputs(q, k)
    _launch_pointer(_pointer_backward_kernel, scale, q, k, *reach, *by_query, seen_until, *outputs)
    return outputs


def _pointer_backward_outputs(q: Tensor, k: Tensor, *_: Any) -> tuple[Tensor, Tensor]:
    return q.new_empty(q.shape), k.new_empty(k.shape)


class _TiledPointer(torch.autograd.Function):
    """Kernels.copy_mass. The width of q and k is a power of 2, and at least 16."""

    @staticmethod
    def forward(ctx: Any, q: Tensor, k: Tensor, sink_scores: Tensor, scale: float, *reach: Tensor) -> Tensor:
        masses, log_totals = torch.ops.looped_nanogpt.pointer(q, k, reach, sink_scores, scale)
        ctx.scale = scale
        ctx.save_for_backward(q, k, masses, log_totals, *reach)
        return masses

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        q, k, masses, log_totals, *reach = ctx.saved_tensors
        delta = (masses * grad).sum(1)  # what a softmax's backward pass takes off every score
        by_query = [log_totals, grad[:, 0].contiguous(), delta]
        q_grad, k_grad = torch.ops.looped_nanogpt.pointer_backward(q, k, reach, by_query, ctx.scale)
        return q_grad, k_grad, masses[:, 1] * (grad[:, 1] - delta), None, None, None, None


_tiled_pointer_op = _as_operator(
    _TiledPointer, "Tensor q, Tensor k, Tensor sink_scores, float scale, Tensor tokens, Tensor next, Tensor earliest"
)


# The LM head and its loss, fused. With s = sigmoid((logits + 5) / 7.5) and W the sum of a position's target weights:
#
#     odds   = exp(cap * (s - 1/2))     bounded by the cap, so no maximum has to be found first
#     loss   = sum over k of weights[k] * log(sum(odds) / odds[ids[k]])
#     dloss  = (W * odds / sum(odds) - weights at ids) * s * (1 - s) * cap / 7.5
#
# The copy pointer changes the next token's weight in dloss, and adds its gate as one more target.
#
# None of this calls `softcap`, `lm_loss` or `mixture`: _change_of_loss holds the two against each other.

_LARGEST_FUSED_SOFTCAP = 100  # beyond it, the odds would come near float32's limit


def _sigmoid(logits: Tensor) -> Tensor:
    logits = logits.to(torch.promote_types(logits.dtype, torch.float32))
    return torch.sigmoid(logits * (1 / CAP_WIDTH) + CAP_SHIFT / CAP_WIDTH)


def _exp_16(x: Tensor) -> Tensor:
    """exp(16 x) for |x| <= 1. Inlined by the compiler, this takes half the time of the library's exp on a CPU."""
    xx = x * x
    y = 1 + x + xx * (1 / 2 + x * (1 / 6)) + xx * xx * (1 / 24 + x * (1 / 120) + xx * (1 / 720 + x * (1 / 5040)))
    return y.square().square().square().square()


def capped_odds(logits: Tensor, cap: float) -> tuple[Tensor, Tensor]:
    """s and the odds."""
    if logits.is_cpu and torch.compiler.is_compiling() and cap <= 24:  # the polynomial's error grows with the cap
        exponent = (logits.float() + CAP_SHIFT) * (-1 / 16 / CAP_WIDTH)
        s = 1 / (1 + _exp_16(exponent.clamp(-1, 1)))
        return s, _exp_16((s - 0.5) * (cap / 16))
    s = _sigmoid(logits)
    return s, (s - 0.5).mul_(cap).exp_()


def total_odds(logits: Tensor, cap: float) -> Tensor:
    return capped_odds(logits, cap)[1].sum(1, keepdim=True)


def softmax_slopes(logits: Tensor, cap: float) -> Tensor:
    """Overwrite `logits` with odds * s * (1 - s), and return the sum of the odds, in one sweep."""
    s, odds = capped_odds(logits, cap)
    total = odds.sum(1, keepdim=True)
    logits.copy_(odds * s * (1 - s))
    return total


def _ids_and_gate(targets: Targets, columns: int) -> Tensor:
    """The logits that the loss reads one by one: (T, K), or (T, K + 1) with a copy pointer."""
    return targets.ids if targets.copy is None else F.pad(targets.ids, (0, 1), value=(targets.gate or 0) % columns)


def _pointer_terms(cross_entropies: Tensor, copy: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    """From the cross-entropies of the next token, first, and of the gate, last: the mixture's probability, its slopes
    by those two log-probabilities, and its slopes by `copy`. Both of the latter are (T, 2).
    """
    softmax, alpha = (-cross_entropies[:, 0]).exp(), (-cross_entropies[:, -1]).exp()
    copied, sink = copy.unbind(1)
    inverse = 1 / (1 - alpha).clamp(min=1e-6)
    from_softmax = softmax * (1 + alpha * sink * inverse)
    by_alpha = softmax * sink * inverse * torch.where(1 - alpha < 1e-6, 1, inverse) + copied
    by_logs = torch.stack((from_softmax, alpha * by_alpha), 1)
    return from_softmax + alpha * copied, by_logs, torch.stack((alpha, softmax * alpha * inverse), 1)


def validation_loss(logits: Tensor, targets: Targets, kernels: FastKernels, cap: float) -> Tensor:
    hits = _sigmoid(logits.gather(1, _ids_and_gate(targets, logits.shape[1])))
    cross_entropies = kernels.run(total_odds, logits, cap).log() - cap * (hits - 0.5)
    if targets.copy is None:
        return (targets.weights * cross_entropies).sum(1)
    probability, _, _ = _pointer_terms(cross_entropies, targets.copy)
    return -targets.weights[:, 0] * probability.clamp(min=1e-30).log()


def plain_loss(logits: Tensor, targets: Targets, kernels: FastKernels, cap: float) -> tuple[Tensor, Tensor, Any]:
    """Return the loss, a factor and the gradient of targets.copy, and overwrite `logits` with dloss/dlogits / factor.

    The factor holds W / sum(odds): applying it to the (T, d) products saves a second pass over (T, V).
    """
    ids, weights = _ids_and_gate(targets, logits.shape[1]), targets.weights
    s = _sigmoid(logits.gather(1, ids))
    total = kernels.run(softmax_slopes, logits, cap)
    cross_entropies = total.log() - cap * (s - 0.5)
    if targets.copy is None:
        losses, copy_grad = (weights * cross_entropies).sum(1), None
    else:
        probability, by_logs, by_copy = _pointer_terms(cross_entropies, targets.copy)
        probability += 1e-9
        losses = (weights[:, 1:] * cross_entropies[:, 1:-1]).sum(1) - weights[:, 0] * probability.log()
        share = weights[:, :1] / probability[:, None]
        copy_grad = -share * by_copy
        weights = torch.cat((share * by_logs[:, :1], weights[:, 1:], share * by_logs[:, 1:]), 1)

    all_weights = weights.sum(1, keepdim=True)
    target_slopes = (-weights / all_weights.clamp(min=1e-30) * total * s * (1 - s)).to(logits.dtype)
    if logits.is_cpu:  # there, scatter_add_ copies all of a bfloat16 tensor
        logits.index_put_((torch.arange(len(ids), device=ids.device)[:, None], ids), target_slopes, accumulate=True)
    else:
        logits.scatter_add_(1, ids, target_slopes)
    return losses, cap / CAP_WIDTH * all_weights / total, copy_grad


def _split_head_grad(grad: Tensor, x: Tensor, targets: Targets) -> tuple[Tensor, Tensor]:
    """SampledHeadGrad's estimate is 4 grad[drawn].T @ x[drawn] + rest. Returns drawn, as indices, and rest."""
    assert targets.drawn is not None
    ids, columns = targets.ids, grad.shape[1]
    wide = torch.promote_types(x.dtype, torch.float32)
    offsets = (targets.drawn.view(-1, 4) * torch.arange(4, device=x.device)).sum(1)
    drawn = offsets + 4 * torch.arange(len(offsets), device=x.device)

    # Only a target's gradient can be negative. A token that is several of the targets counts once.
    repeated = (ids[:, :, None] == ids[:, None]).tril(-1).any(2)
    negative = (
        grad[torch.arange(len(ids), device=x.device)[:, None], ids].to(wide).clamp(max=0).masked_fill(repeated, 0)
    )

    # That part and the gate's count once at every position, but the product has counted them 4 times or not at all.
    x = x.to(wide)
    missing = 1 - 4 * targets.drawn[:, None].to(wide)  # (T, 1)
    rest = x.new_zeros(columns, x.shape[1])
    rest.index_put_((ids,), (missing * negative)[:, :, None] * x[:, None], accumulate=True)
    if targets.gate is not None:
        is_gate = torch.arange(columns, device=x.device) == targets.gate % columns
        gate_rest = (missing * grad[:, targets.gate, None].to(wide) * x).sum(0)
        rest = torch.where(is_gate[:, None], gate_rest, rest)
    return drawn, rest


def _split_head_grad_in_fp8(grad: Tensor, x: Tensor, targets: Targets, grad_scale: float, tiled: bool) -> Tensor:
    """The whole estimate, (V, d). Both grad and x are in FP8."""
    drawn, rest = _split_head_grad(grad, x.float(), targets)
    drawn = F.pad(drawn, (0, -len(drawn) % 16), value=-1)  # FP8 sums over multiples of 16; -1 stands for zeros

    def drawn_rows_transposed(matrix: Tensor) -> Tensor:
        if tiled:
            return torch.ops.looped_nanogpt.transpose(matrix, drawn)
        return (matrix[drawn].float() * (drawn >= 0)[:, None]).to(matrix.dtype).T

    product = fp8_matmul(drawn_rows_transposed(grad), drawn_rows_transposed(x), 4 * grad_scale, FP8_STATE_SCALE)
    return (product + grad_scale * FP8_STATE_SCALE * rest).bfloat16()


def loss_launch(vocab: int) -> dict[str, int]:
    """Every thread repeats the work on the targets. But a long row needs many, or rows would crowd the cache."""
    return {"BLOCK": 2048, "num_warps": 8} if vocab <= 16_384 else {"BLOCK": 4096, "num_warps": 16}


@_triton_jit
def _centred_sigmoid(
    logits: tl.tensor, SHIFT: tl.constexpr, WIDTH: tl.constexpr, APPROXIMATE: tl.constexpr
) -> tl.tensor:
    """t = 2 s - 1, which is a tanh. The GPU has one instruction for that, with a relative error of 2^-11."""
    half = logits.to(tl.float32) * (0.5 / WIDTH) + 0.5 * SHIFT / WIDTH
    if APPROXIMATE:
        return tl.inline_asm_elementwise("tanh.approx.f32 $0, $1;", "=f,f", [half], tl.float32, True, 1)
    else:
        return 2 * tl.sigmoid(2 * half) - 1


@_triton_jit
def _pointer_mixture(
    softmax: tl.tensor, alpha: tl.tensor, weight: tl.tensor, copy: tl.tensor, copy_grad: tl.tensor
) -> tuple[tl.tensor, tl.tensor, tl.tensor]:
    """As _pointer_terms and plain_loss, for one position. `softmax` is the next token's share, and `alpha` the gate's.

    Stores the gradient of `copy`. Returns the mixture's cross-entropy, and the weights that give its gradient as that
    of two plain cross-entropies: the next token's and the gate's.
    """
    copied = tl.load(copy)
    sink = tl.load(copy + 1)
    inverse = 1 / tl.maximum(1 - alpha, 1e-6)
    from_softmax = softmax * (1 + alpha * sink * inverse)
    by_alpha = softmax * sink * inverse * tl.where(1 - alpha < 1e-6, 1.0, inverse) + copied
    probability = from_softmax + alpha * copied + 1e-9
    share = tl.load(weight) / probability
    tl.store(copy_grad, -share * alpha)
    tl.store(copy_grad + 1, -share * softmax * alpha * inverse)
    return -tl.log(probability), share * from_softmax, share * alpha * by_alpha


@_triton_jit
def loss_kernel(
    logits: tl.tensor, ids: tl.tensor, weights: tl.tensor, losses: tl.tensor, grad: tl.tensor,
    copy: tl.tensor, copy_grad: tl.tensor, V: tl.constexpr, K: tl.constexpr, GATE: tl.constexpr,
    CAP: tl.constexpr, SHIFT: tl.constexpr, WIDTH: tl.constexpr, SCALE: tl.constexpr, BLOCK: tl.constexpr,
) -> None:  # fmt: skip
    """One position's loss, and its gradient over SCALE. In terms of t, odds = exp(CAP t / 2) and 4 s (1 - s) = 1 - t^2.

    The two sweeps over V know nothing of the targets, whose K entries are written again at the end.
    """
    APPROXIMATE: tl.constexpr = grad.dtype.element_ty != tl.float32  # a narrow gradient is coarser than the tanh
    EXPONENT: tl.constexpr = CAP / 2 / 0.6931471805599453  # for exp2
    SLOPE: tl.constexpr = CAP / WIDTH / 4 / SCALE
    row = tl.program_id(0).to(tl.int64)
    logits += row * V
    grad += row * V
    ids += row * K
    weights += row * K

    partial_sums = tl.zeros([BLOCK], tl.float32)
    for start in range(0, V, BLOCK):
        columns = start + tl.arange(0, BLOCK)
        t = _centred_sigmoid(tl.load(logits + columns, columns < V, 0.0), SHIFT, WIDTH, APPROXIMATE)
        partial_sums += tl.where(columns < V, tl.exp2(EXPONENT * t), 0.0)
    total = tl.sum(partial_sums)

    k = tl.arange(0, triton.next_power_of_2(K + 1))
    target_ids = tl.load(ids + k, k < K, GATE)
    target_weights = tl.load(weights + k, k < K, 0.0)
    target_t = _centred_sigmoid(tl.load(logits + target_ids), SHIFT, WIDTH, APPROXIMATE)
    target_odds = tl.exp2(EXPONENT * target_t)
    cross_entropies = tl.log(total) - CAP / 2 * target_t
    slope_weights = target_weights
    if copy is not None:  # the gate is target K
        softmax = tl.sum(tl.where(k == 0, target_odds, 0.0)) / total
        alpha = tl.sum(tl.where(k == K, target_odds, 0.0)) / total
        mixed, on_token, on_gate = _pointer_mixture(softmax, alpha, weights, copy + 2 * row, copy_grad + 2 * row)
        cross_entropies = tl.where(k == 0, mixed, cross_entropies)
        slope_weights = tl.where(k == 0, on_token, tl.where(k == K, on_gate, target_weights))
    tl.store(losses + row, tl.sum(target_weights * cross_entropies))
    odds_factor = tl.sum(slope_weights) / total * SLOPE

    for start in range(0, V, BLOCK):  # this finds the row still in the cache
        columns = start + tl.arange(0, BLOCK)
        t = _centred_sigmoid(tl.load(logits + columns, columns < V, 0.0), SHIFT, WIDTH, APPROXIMATE)
        slopes = tl.exp2(EXPONENT * t) * odds_factor * (1 - t * t)
        tl.store(grad + columns, slopes.to(grad.dtype.element_ty), columns < V)

    # A token may be several of the targets.
    token_weights = tl.sum(tl.where(target_ids[:, None] == target_ids[None, :], slope_weights[None, :], 0.0), 1)
    target_slopes = (target_odds * odds_factor - token_weights * SLOPE) * (1 - target_t * target_t)
    tl.debug_barrier()  # the sweep's stores must land first
    tl.store(grad + target_ids, target_slopes.to(grad.dtype.element_ty), k <= K)


def triton_loss(
    logits: Tensor, targets: Targets, dtype: torch.dtype, scale: float, cap: float
) -> tuple[Tensor, Tensor, Any]:
    """Each position's loss; dloss/dlogits over `scale`, in `dtype`; and the gradient of targets.copy."""
    rows, vocab = logits.shape
    losses = targets.weights.new_empty(rows)
    grad = torch.empty_like(logits, dtype=dtype)
    copy = None if targets.copy is None else targets.copy.contiguous()
    copy_grad = None if copy is None else torch.empty_like(copy)
    if not logits.is_meta:
        tensors = logits, targets.ids, targets.weights, losses, grad, copy, copy_grad
        constants = vocab, targets.ids.shape[1], (targets.gate or 0) % vocab, cap, CAP_SHIFT, CAP_WIDTH, scale
        loss_kernel[(rows,)](*tensors, *constants, **loss_launch(vocab))
    return losses, grad, copy_grad


_TRANSPOSE_LAUNCH = {"TILE": 128, "num_warps": 8}


@_triton_jit
def _transpose_kernel(
    x: tl.tensor, out: tl.tensor, source: tl.tensor, height: tl.tensor, width: tl.tensor, TILE: tl.constexpr
) -> None:
    """One tile of out = x.T, so that both the reads and the writes are whole cache lines."""
    rows = tl.program_id(0).to(tl.int64) * TILE + tl.arange(0, TILE)[:, None]
    columns = tl.program_id(1).to(tl.int64) * TILE + tl.arange(0, TILE)[None, :]
    inside = (rows < height) & (columns < width)
    x_rows = rows if source is None else tl.load(source + rows, rows < height, -1).to(tl.int64)
    tl.store(out + columns * height + rows, tl.load(x + x_rows * width + columns, inside & (x_rows >= 0), 0), inside)


def _triton_transpose(x: Tensor, source: Tensor | None) -> Tensor:
    """x.T.contiguous() or, given indices, x[source].T with zeros for -1."""
    out = _transpose_output(x, source)
    sizes = out.shape[::-1]
    grid = tuple(math.ceil(size / _TRANSPOSE_LAUNCH["TILE"]) for size in sizes)
    words = torch.uint8 if x.element_size() == 1 else x.dtype
    _transpose_kernel[grid](x.contiguous().view(words), out.view(words), source, *sizes, **_TRANSPOSE_LAUNCH)
    return out


def _transpose_output(x: Tensor, source: Tensor | None) -> Tensor:
    return x.new_empty(x.shape[1], (x if source is None else source).shape[0])


def _head_to_fp8(head: Tensor, how: Fp8Head, tiled: bool) -> tuple[Tensor, Tensor, Tensor]:
    """The LM head in FP8, in both layouts, and its scale."""
    least = how.limit / 448
    scale = torch.full((), least, device=head.device) if how.clip else _amax_scale(head, least)
    return *_both_layouts(head, scale, tiled), scale


@functools.cache
def _compiled(function: Callable[..., Any], backend: str) -> Callable[..., Any]:
    limits: Any = importlib.import_module("torch._dynamo").config
    limits.recompile_limit = max(limits.recompile_limit, 64)  # one function has a graph for each kind of argument
    return torch.compile(function, backend=backend, dynamic=False)  # the speedrun's rules allow no further options


def _mark_lengths_dynamic(arguments: Any) -> None:
    """Have torch.compile build one graph for any length of these tensors' first axis."""
    dynamo = importlib.import_module("torch._dynamo")
    for leaf in torch.utils._pytree.tree_leaves(arguments):
        if isinstance(leaf, Tensor) and leaf.ndim:
            dynamo.maybe_mark_dynamic(leaf, 0)


def _gpu_chunk_rows(vocab: int) -> int:
    """Positions whose logits take about what 16,384 do with GPT-2's vocabulary."""
    return 16_384 * (50_304 // vocab) or round_up(16_384 * 50_304 // vocab, 128)


def _traced_features(model: GPT, batch: Batch, plan: Plan, tables: Tables, sizes: Tensor) -> Features:
    """Kernels.features, as the compiler sees it. A number would be compiled in, so a stage's arrive as a shape."""
    _, max_seqlen, *windows = sizes.shape
    plan = plan._replace(window_tokens=dict(zip(plan.window_tokens, windows, strict=True)))
    return Kernels.features(model.kernels, model, batch._replace(max_seqlen=max_seqlen), plan, tables)


@dataclass(eq=False)
class FastKernels(Kernels):
    """How this run computes. `select_kernels` chooses once, at start-up; the defaults work on any device."""

    device: torch.device
    dtype: torch.dtype = torch.float32
    backend: str | None = None  # of torch.compile
    fp8_head: Fp8Head = replace(RECORD_88.fp8_head, clip=False)
    assembler: str | None = None  # on a GPU, the version of ptxas that turns every Triton kernel into machine code
    notes: list[str] = field(default_factory=list)  # what was tried, and why it was passed over

    # Each of these is on only once it has passed its trial.
    triton_loss: bool = False
    flash_attention: bool = False
    flash_attention_3: bool = False
    fp8: bool = False
    fp8_layers: bool = False
    triton_transpose: bool = False
    triton_mlp: bool = False
    triton_qkv: bool = False
    triton_experts: bool = False
    fp8_experts: bool = False
    triton_pointer: bool = False
    cuda_graphs: bool = False

    def __post_init__(self) -> None:
        # What adapt_to finds.
        self.changed: set[str] = set()  # the methods of Kernels that a fork has changed
        self.fast_mlps: dict[nn.Module, Sequence[Tensor]] = {}  # stock MLPs and experts, with any delayed scales
        self.delayed_scales: DelayedScales | None = None
        self.fused_train_loss = False
        self.fused_val_loss = False

        self.whole_graph_failed = False
        self.logits_buffer: Tensor | None = None

    def summary(self) -> str:
        attention = "plain" if "attention" in self.changed else "flash" if self.uses_flash else "blocked"
        chosen = (
            f"precision={'fp8' if self.fp8 else str(self.dtype).removeprefix('torch.')} attention={attention} "
            f"loss={'triton' if self.triton_loss else 'plain'} compile={self.backend or 'off'}"
        )
        if self.assembler:
            chosen += f"; assembled by ptxas {self.assembler}"
        options = [option for option in OPTION_NAMES if option not in ("triton_loss", "flash_attention", "fp8")]
        using = [f"using {OPTION_NAMES[option]}" for option in options if getattr(self, option)]
        if self.fp8 and self.fp8_head.clip:
            using.append(f"the FP8 head is clipped at {self.fp8_head.limit} in training")
        return "; ".join([chosen, *using, *self.notes])

    @property
    def uses_flash(self) -> bool:
        return self.flash_attention or self.flash_attention_3

    @property
    def whole_graph(self) -> bool:
        """Is the model one compiled graph? Blocked attention's shapes follow the window, so with that it cannot be."""
        return bool(self.backend) and self.uses_flash and not self.whole_graph_failed

    def compiled(self, function: Callable[..., Any]) -> Callable[..., Any]:
        """The function, compiled for fixed shapes."""
        return _compiled(function, self.backend) if self.backend else function

    def run(self, function: Callable[..., Any], *args: Any) -> Any:
        """Call the function, compiled for any length of its arguments' first axis."""
        if self.backend:
            _mark_lengths_dynamic(args)
        return self.compiled(function)(*args)

    # Following a fork

    def adapt_to(self, model: GPT) -> None:
        """Hold each faster way against its definition, and drop those that compute something else."""
        self.changed = _changed_definitions()
        self.notes += [f"not using a faster {name} (Kernels.{name} has changed)" for name in sorted(self.changed)]
        if "attention" in self.changed:
            self.flash_attention = self.flash_attention_3 = False
        self.triton_experts &= "experts" not in self.changed
        self.fp8_experts &= self.triton_experts
        self.triton_pointer &= "copy_mass" not in self.changed
        if self.triton_qkv and not _is_stock_qkv(model.config):
            _drop(self, "triton_qkv", "Attention.qkv has changed")
        if self.triton_mlp or self.fp8_layers:
            self._choose_mlps(model)

        train_change, val_change = (_change_of_loss(model, error_of) for error_of in (_train_error, _val_error))
        self.fused_train_loss = train_change is None
        self.fused_val_loss = val_change is None
        for kind, change in (("training", train_change), ("validation", val_change)):
            if change:
                self.notes.append(f"not using the fused {kind} loss ({change})")

    def _choose_mlps(self, model: GPT) -> None:
        _register_operators()
        mlps = {name: module for name, module in model.named_modules() if isinstance(module, MLP)}
        stock = {name: mlp for name, mlp in mlps.items() if _is_stock_mlp(mlp) and len(mlp.up) % 16 == 0}
        experts = {name: x for name, x in model.named_modules() if isinstance(x, Experts) and self.fp8_experts}
        fast: dict[str, nn.Module] = {**stock, **experts}
        self.fast_mlps = dict.fromkeys(fast.values(), ())
        if fast and self.fp8_layers:
            self.delayed_scales = DelayedScales(list(fast), self.device)
            self.fast_mlps = {mlp: self.delayed_scales.leaves[2 * i : 2 * i + 2] for i, mlp in enumerate(fast.values())}
        self.triton_mlp &= bool(stock)
        if len(stock) < len(mlps):
            self.notes.append(
                f"not using the {'FP8' if self.fp8_layers else 'Triton'} MLP in {len(mlps) - len(stock)} of "
                f"{len(mlps)} layers (it needs the stock MLP.forward, and a width that is a multiple of 16)"
            )

    def end_step(self, world: World) -> None:
        if self.delayed_scales:
            self.delayed_scales.end_step(world)

    # The operations of Kernels. Validation is off the clock and in bfloat16, so most are faster only with gradients on.

    def lookup(self, table: Tensor, rows: Rows) -> Tensor:
        """Gradients are summed for each distinct row first, so a frequent token loses none to rounding."""
        if "lookup" in self.changed:
            return super().lookup(table, rows)
        if hasattr(table, "float16_sums"):  # fine enough to take each position's gradient by itself
            return _take_rows(table, rows.distinct[rows.inverse.flatten()]).unflatten(0, rows.inverse.shape)
        distinct = _take_rows(table, rows.distinct)
        if torch.compiler.is_compiling():  # each kernel that needs them then reads the table, and no copy is stored
            return distinct.float()[rows.inverse].to(table.dtype)
        return F.embedding(rows.inverse, distinct)

    def _suits_fp8(self, name: str, weight: Tensor) -> bool:
        sizes_suit = weight.shape[0] % 16 == 0 and weight.shape[1] % 16 == 0
        return sizes_suit and torch.is_grad_enabled() and name not in self.changed

    def linear(self, x: Tensor, weight: Tensor) -> Tensor:
        if self.fp8 and self._suits_fp8("linear", weight):
            return _fp8_linear_op(x, weight)
        return super().linear(x, weight)

    def linear_qkv(self, x: Tensor, weight: Tensor) -> Tensor:
        if self.fp8_layers and self._suits_fp8("linear_qkv", weight):
            return _fp8_qkv_op(x, weight, self.triton_transpose)
        return super().linear_qkv(x, weight)

    def attention(self, cu_seqlens: Tensor, length: int, max_seqlen: int, window: int) -> Attend:
        if "attention" in self.changed:
            return super().attention(cu_seqlens, length, max_seqlen, window)
        if self.uses_flash:
            return flash_attention(cu_seqlens, max_seqlen, window, version=3 if self.flash_attention_3 else 2)
        return blocked_attention(cu_seqlens, length, max_seqlen, window)

    def qkv(self, attention: Attention, x: Tensor, view: View, first: Tensor) -> Sequence[Tensor]:
        weight_rows = len(attention.q) + len(attention.k) + len(attention.v)
        sizes_suit = weight_rows % 16 == 0 and x.shape[1] % 16 == 0
        if not (self.triton_qkv and sizes_suit and torch.is_grad_enabled() and "linear_qkv" not in self.changed):
            return super().qkv(attention, x, view, first)
        weight = attention.qkv_scale * torch.cat((attention.q, attention.k, attention.v))
        sizes = [attention.heads, attention.qk_dim, attention.v_dim]
        shift = first if attention.layer.key_shift else None
        return _fp8_qkv_with_rope_op(x, weight, view.cos_sin, view.scale, shift, sizes, self.triton_transpose)

    def experts(self, experts: Experts, x: Tensor, choice: Tensor) -> Tensor:
        if self.triton_experts:
            delayed_scales = self.fast_mlps.get(experts, ()) if torch.is_grad_enabled() else ()
            scales = delayed_scales or [torch.ones((), device=x.device) for _ in range(2)]
            fp8 = len(delayed_scales) > 0  # torch 2.11 cannot trace bool() of a list
            return _grouped_experts_op(x, choice, experts.up, experts.down, *scales, fp8)
        may_wait = x.is_cpu or not experts.training
        if may_wait and "experts" not in self.changed:
            return sorted_experts(x, choice, experts.up, experts.down)
        return super().experts(experts, x, choice)

    def copy_mass(self, q: Tensor, k: Tensor, sink_scores: Tensor, reach: Reach) -> Tensor:
        if not self.triton_pointer:
            return super().copy_mass(q, k, sink_scores, reach)
        width = max(16, 1 << (q.shape[1] - 1).bit_length())
        return _tiled_pointer_op(_widened(q, width), _widened(k, width), sink_scores, q.shape[1] ** -0.5, *reach)

    def mlp(self, mlp: MLP, x: Tensor) -> Tensor:
        if mlp in self.fast_mlps and torch.is_grad_enabled():
            return self.stock_mlp(rms(x), mlp.up, mlp.down, self.fast_mlps[mlp])
        return self.fused(Kernels.mlp, self, mlp, x)

    def stock_mlp(self, x: Tensor, up: Tensor, down: Tensor, delayed_scales: Sequence[Tensor]) -> Tensor:
        """relu(x @ up.T)^2 @ down."""
        if self.fp8_layers:
            return _fp8_mlp_op(x, up, down, *delayed_scales, self.triton_mlp, self.triton_transpose)
        if self.triton_mlp:
            return _fused_mlp_op(x, up, down, self.fp8)
        return F.relu(self.linear(x, up)).square() @ down

    def fused(self, function: Callable[..., Any], *args: Any) -> Any:
        """Only such pieces: a CPU takes longer to compile any other than it wins back."""
        if torch.compiler.is_compiling() or not torch.is_grad_enabled():
            return function(*args)
        return self.run(function, *args)

    def features(self, model: GPT, batch: Batch, plan: Plan, tables: Tables) -> Features:
        """One graph serves every stage, and both sides of the untying."""
        if not self.whole_graph:
            return super().features(model, batch, plan, tables)
        sizes = torch.empty(0, batch.max_seqlen, *plan.window_tokens.values(), device=self.device)
        for axis in range(1, sizes.ndim):
            torch._dynamo.maybe_mark_dynamic(sizes, axis)
        fixed = batch.frequencies, batch.narrow_frequencies
        varying = [part for part in batch if not any(part is other for other in fixed)]
        ngram_rows = [tables.hashed, grad_sums(tables.hashed)] if model.ngram and tables.hashed is not None else []
        _mark_lengths_dynamic((varying, ngram_rows))
        scales: dict[str, Any] = {name: torch.full((), getattr(plan, name), device=self.device) for name in _SCALES}
        return self.compiled(_traced_features)(model, batch, plan._replace(**scales), tables, sizes)

    def train_losses(self, model: GPT, states: Tensor, targets: Targets) -> Tensor:
        if not self.fused_train_loss:
            return _HeadLoss.apply(model, targets, states, targets.copy, *_loss_parameters(model))
        # With a sampled softmax only the candidates' rows have a gradient. One of the head's size would cost more.
        head = model.head if targets.candidates is None else _take_rows(model.head, targets.candidates)
        return _HeadLoss.apply(model, targets, states, targets.copy, head)

    @torch.no_grad()
    def val_losses(self, model: GPT, states: Tensor, targets: Targets) -> Tensor:
        if self.fused_val_loss and targets.banned is None:
            return self.score(states, model.head, targets, model.config.softcap)
        plain = functools.partial(self.run, Kernels.val_losses) if targets.banned is None else Kernels.val_losses
        parts = self.chunks(targets, len(model.head), fused=False)
        return torch.cat([plain(self, model, states[part], its_targets) for part, its_targets in parts])

    # The LM head and its loss, a chunk of positions at a time

    def _chunk_rows(self, vocab: int, fused: bool) -> int:
        """Positions whose logits exist at one time."""
        if self.device.type != "cpu":
            return _gpu_chunk_rows(vocab) if self.triton_loss and fused else 2048
        if self.backend and fused:
            return 512 * max(1, 4096 // vocab)
        return 32 * max(1, 50_304 // vocab)  # each operation makes a temporary, which should stay in the cache

    def chunks(self, targets: Targets, vocab: int, fused: bool = True) -> Iterator[tuple[slice, Targets]]:
        """Some positions, and their targets."""
        rows = self._chunk_rows(vocab, fused)
        for start in range(0, len(targets.ids), rows):
            yield slice(start, start + rows), targets_at(targets, slice(start, start + rows))

    def _raw_logits(self, x: Tensor, head: Tensor) -> Tensor:
        """A CPU keeps one buffer for them: mapping it costs more than using it."""
        if not x.is_cpu:
            return x @ head.T
        size = len(x) * len(head)
        if self.logits_buffer is None or len(self.logits_buffer) < size:
            self.logits_buffer = x.new_empty(size)
        return torch.mm(x, head.T, out=self.logits_buffer[:size].view(len(x), -1).detach())

    def score(self, x: Tensor, head: Tensor, targets: Targets, cap: float) -> Tensor:
        """The fused loss at each position, with no gradient."""
        parts = self.chunks(targets, len(head))
        return torch.cat([validation_loss(self._raw_logits(x[part], head), its, self, cap) for part, its in parts])

    @torch.no_grad()
    def learn(self, x: Tensor, head: Tensor, targets: Targets, cap: float) -> list[Any]:
        """The fused loss at each position, then the gradients of its sum: those of x, targets.copy and the head.

        With a sampled softmax, `head` is the candidates' rows.
        """
        x, head = x.detach(), head.detach()
        targets = targets._replace(candidates=None, copy=None if targets.copy is None else targets.copy.detach())
        head_grad = torch.zeros_like(head)
        weights: Any = self.compiled(_head_to_fp8)(head, self.fp8_head, self.triton_transpose) if self.fp8 else head
        learn_chunk = self._learn_in_fp8 if self.fp8 else self._learn
        results = [learn_chunk(weights, head_grad, x[part], its, cap) for part, its in self.chunks(targets, len(head))]
        return [*map(_joined, zip(*results, strict=True)), head_grad]

    def _learn(self, head: Tensor, head_grad: Tensor, x: Tensor, targets: Targets, cap: float) -> Sequence[Any]:
        grad = logits = self._raw_logits(x, head)
        if self.triton_loss:
            losses, grad, copy_grad = triton_loss(logits, targets, self.dtype, 1.0, cap)
            x_grad = grad @ head
        else:
            losses, factor, copy_grad = plain_loss(logits, targets, self, cap)
            x_grad = (grad @ head * factor).to(x.dtype)
            x = (x * factor).to(x.dtype)
        if targets.drawn is None:
            head_grad.addmm_(grad.T, x)
        else:
            drawn, rest = _split_head_grad(grad, x, targets)
            head_grad.addmm_(grad[drawn].T, x[drawn], alpha=4).add_(rest)
        return losses, x_grad, copy_grad

    def _learn_in_fp8(
        self, fp8_head: Sequence[Tensor], head_grad: Tensor, x: Tensor, targets: Targets, cap: float
    ) -> Sequence[Any]:
        head, head_transposed, head_scale = fp8_head
        grad_scale, tiled = self.fp8_head.grad_scale, self.triton_transpose
        fp8_x = self.run(to_fp8, x, FP8_STATE_SCALE)  # of rms 1, so this scale holds them up to a width of 10,000
        logits = fp8_matmul(fp8_x, head, FP8_STATE_SCALE, head_scale, fast=True)
        if self.triton_loss:
            losses, grad, copy_grad = triton_loss(logits, targets, _E5M2, grad_scale, cap)
        else:
            losses, factor, copy_grad = plain_loss(logits, targets, self, cap)
            grad = self.run(to_fp8, logits, grad_scale / factor, _E5M2)
        del logits  # the transposed gradient takes its memory

        if targets.drawn is None:
            operands = [_transposed(t, True) if tiled else self.run(_transposed, t, False) for t in (grad, fp8_x)]
            head_grad += fp8_matmul(operands[0], operands[1], grad_scale, FP8_STATE_SCALE)
        else:
            head_grad += self.compiled(_split_head_grad_in_fp8)(grad, fp8_x, targets, grad_scale, tiled)
        return losses, fp8_matmul(grad, head_transposed, grad_scale, head_scale), copy_grad


def targets_at(targets: Targets, positions: Any) -> Targets:
    """Those of some of the positions."""
    by_position = {name: x for name, x in targets._asdict().items() if isinstance(x, Tensor) and name != "candidates"}
    picked: dict[str, Any] = {name: x[positions] for name, x in by_position.items()}
    return targets._replace(**picked)


def _joined(chunks: Sequence[Any]) -> Any:
    return chunks[0] if len(chunks) == 1 or chunks[0] is None else torch.cat(list(chunks))


def _leaves(output: Tensor) -> set[Tensor]:
    """The tensors that `output.backward()` would give a gradient to."""
    leaves, seen = set(), set()
    pending = [output.grad_fn]
    while pending:
        node: Any = pending.pop()
        if node is not None and node not in seen:
            seen.add(node)
            pending += [parent for parent, _ in node.next_functions]
            if hasattr(node, "variable"):
                leaves.add(node.variable)
    return leaves


def _loss_parameters(model: GPT) -> list[Tensor]:
    """Those that Part I's training loss reads itself: the LM head, and any that a fork has added."""
    head = model.head
    targets = Targets(head.new_zeros(16, 4, dtype=torch.long), head.new_ones(16, 4, dtype=torch.float32), None)
    with torch.enable_grad():
        used = _leaves(Kernels.train_losses(model.kernels, model, head.new_ones(16, head.shape[1]), targets))
    return [parameter for parameter in model.parameters() if parameter in used]


@torch.enable_grad()
def _learn_by_autograd(model: Any, states: Tensor, targets: Targets, upstream: Tensor | None = None) -> list[Any]:
    """As FastKernels.learn, but from Part I's own loss, with each position's weighted by `upstream`."""
    kernels, parameters = model.kernels, _loss_parameters(model)
    results = []
    totals = [torch.zeros_like(parameter) for parameter in parameters]
    for part, its_targets in kernels.chunks(targets, len(model.head), fused=False):
        x = states[part].detach().requires_grad_()
        copies = [] if its_targets.copy is None else [its_targets.copy.detach().requires_grad_()]
        its_targets = its_targets._replace(copy=copies[0] if copies else None)
        loss = kernels.run(Kernels.train_losses, kernels, model, x, its_targets)
        total = loss.sum() if upstream is None else (loss * upstream[part]).sum()
        x_grad, *grads = torch.autograd.grad(total, [x, *parameters, *copies], materialize_grads=True)
        torch._foreach_add_(totals, grads[: len(totals)])
        results.append((loss.detach(), x_grad, grads[-1] if copies else None))
    return [*map(_joined, zip(*results, strict=True)), *totals]


class _HeadLoss(torch.autograd.Function):
    """Finds the gradients already in the forward pass, while each chunk's logits are at hand."""

    @staticmethod
    def forward(ctx: Any, model: Any, targets: Targets, states: Tensor, copy: Any, *parameters: Tensor) -> Tensor:
        if model.kernels.fused_train_loss:  # then the one parameter is the LM head, or its candidates' rows
            losses, *grads = model.kernels.learn(states, *parameters, targets, model.config.softcap)
        else:
            losses, *grads = _learn_by_autograd(model, states, targets)
        ctx.model = model
        ctx.targets = targets
        ctx.save_for_backward(states, *grads)
        return losses

    @staticmethod
    def backward(ctx: Any, upstream: Tensor) -> tuple[Tensor | None, ...]:
        states, *grads = ctx.saved_tensors
        if upstream.stride(0) == 0:  # the losses were summed, so all share one factor
            factor = upstream[0].to(states.dtype)
            return None, None, *(None if grad is None else grad * factor for grad in grads)
        _, *grads = _learn_by_autograd(ctx.model, states, ctx.targets, upstream)
        if ctx.model.kernels.fused_train_loss and ctx.targets.candidates is not None:
            grads[2] = grads[2][ctx.targets.candidates]
        return None, None, *grads


# ----------------------------------------------------------------------------------------------------------------------
# 9. Choosing kernels: does each still compute what Part I defines, and does it work on this device?


@contextlib.contextmanager
def seeded(seed: int) -> Iterator[None]:
    """Seed the CPU's random generator for a block, and then leave it as it was."""
    with torch.random.fork_rng(devices=[]):
        torch.default_generator.manual_seed(seed)
        yield


def relative_error(got: Sequence[Tensor], expected: Sequence[Tensor]) -> float:
    """The largest over several tensors. It is NaN if any is."""
    errors = []
    for a, b in zip(got, expected, strict=True):
        b = b.detach().to(a.device, torch.promote_types(b.dtype, torch.float32))
        errors.append((a.detach().to(b.dtype) - b).norm() / b.norm())
    return torch.stack(errors).max().item()


def one_line(problem: BaseException) -> str:
    return f"{type(problem).__name__}: {' '.join(str(problem).split())[:200]}"


class _CallRecorder(torch.overrides.TorchFunctionMode):
    """Lists the calls to torch that a block makes, with each tensor named by its first appearance."""

    def __init__(self, known: Iterable[Tensor]) -> None:
        super().__init__()
        self.names = {tensor: number for number, tensor in enumerate(known)}
        self.calls: list[Any] = []

    def __torch_function__(self, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result = function(*args, **(kwargs or {}))
        if isinstance(result, Tensor):
            self.calls.append((function, self.named((args, kwargs, result))))
        return result

    def named(self, tree: Any) -> Any:
        return torch.utils._pytree.tree_map_only(Tensor, lambda t: self.names.setdefault(t, len(self.names)), tree)


def _same_calls(definition: Callable[[], Tensor], stock: Callable[[], Tensor], inputs: Sequence[Tensor]) -> bool:
    """Compares calls rather than values, in which a far clamp or a rare dropout would not show."""
    recordings = []
    for function in (definition, stock):
        try:
            with torch.enable_grad(), _CallRecorder(inputs) as recorder:
                result = function()
        except Exception:  # a fork's may need other inputs
            return False
        recordings.append((recorder.calls, recorder.named(result)))
    return recordings[0] == recordings[1]


def _is_stock_mlp(mlp: MLP) -> bool:
    if [name for name, _ in mlp.named_parameters()] != ["up", "down"] or mlp.up.shape != mlp.down.shape:
        return False
    x = mlp.up.new_zeros(16, mlp.up.shape[1])
    plain = Kernels(x.device, x.dtype)
    inputs = x, mlp.up, mlp.down
    return _same_calls(lambda: plain.mlp(mlp, x), lambda: F.relu(F.linear(rms(x), mlp.up)).square() @ mlp.down, inputs)


@torch.inference_mode(False)
@torch.enable_grad()
def _changed_definitions() -> set[str]:
    """The methods of Kernels that are no longer what their faster ways compute."""
    plain = Kernels("cpu", torch.float64)
    with torch.device("cpu"):
        x, weight = torch.zeros(16, 16), torch.zeros(16, 16)
        rows = Rows(torch.arange(16), torch.arange(16))
        known = x, weight, *rows
        stock = {
            "lookup": _same_calls(lambda: plain.lookup(x, rows), lambda: F.embedding(rows[0][rows[1]], x), known),
            "linear": _same_calls(lambda: plain.linear(x, weight), lambda: F.linear(x, weight), known),
            "linear_qkv": _same_calls(lambda: plain.linear_qkv(x, weight), lambda: F.linear(x, weight), known),
        }
        faster = _PlainWays(plain.device, plain.dtype)
        by_value = dict(attention=_exercise_attention, experts=_exercise_experts, copy_mass=_exercise_pointer)
        for name, exercise in by_value.items():
            try:
                stock[name] = _same_values(exercise, faster, plain)
            except Exception:  # a fork's may need other inputs
                stock[name] = False
    return {name for name in stock if not stock[name]}


def _same_values(exercise: Callable[..., Sequence[Tensor]], one: Kernels, other: Kernels) -> bool:
    """In float64, where a faint change shows, and again on inputs so large that a clamp does."""
    sized = [functools.partial(exercise, size=size) for size in (1, 300)]
    return all(relative_error(_outputs(job, one), _outputs(job, other)) < 1e-9 for job in sized)


class _PlainWays(FastKernels):
    """In plain torch, what the Triton kernels compute that have no other faster way to stand for them."""

    def copy_mass(self, q: Tensor, k: Tensor, sink_scores: Tensor, reach: Reach) -> Tensor:
        index = torch.arange(len(q))
        visible = (reach.earliest[:, None] <= index) & (index < index[:, None])
        scores = torch.where(visible, q @ k.T / math.sqrt(q.shape[1]), -math.inf)
        log_totals = torch.cat((scores, sink_scores[:, None]), 1).logsumexp(1)
        copied = ((scores - log_totals[:, None]).exp() * (reach.next_tokens[:, None] == reach.tokens)).sum(1)
        return torch.stack((copied, (sink_scores - log_totals).exp()), 1)

    def qkv(self, attention: Attention, x: Tensor, view: View, first: Tensor) -> Sequence[Tensor]:
        weights = attention.q, attention.k, attention.v
        q, k, v = ((attention.qkv_scale * x @ weight.T).unflatten(1, (attention.heads, -1)) for weight in weights)
        cos, sin = view.cos_sin[:, :, 0].repeat(1, 1, attention.heads // 2, 1).unbind(1)
        heads = torch.stack((q, k))
        heads = heads * (heads.square().mean(-1, keepdim=True) + 2**-23).rsqrt()
        x1, x2, unrotated = heads.tensor_split([cos.shape[-1], 2 * cos.shape[-1]], -1)
        q, k = torch.cat((x1 * cos + x2 * sin, x2 * cos - x1 * sin, unrotated), -1)
        if attention.layer.key_shift:
            half = k.shape[-1] // 2
            k = torch.cat((k[..., :half], k[torch.arange(len(k)) - 1 + first[:, 0].long(), :, half:]), -1)
        return view.scale * q, k, v


def _is_stock_qkv(config: Config) -> bool:
    """Tried with all gradients, so that a new parameter shows too."""
    with torch.device("cpu"):
        ways = _PlainWays(torch.device("cpu"), torch.float64), Kernels("cpu", torch.float64)
        try:
            return _same_values(functools.partial(_exercise_qkv, head_dim=8, config=config), *ways)
        except Exception:  # a fork's may need other inputs
            return False


def _change_of_loss(model: GPT, error_of: Callable[[Any, Tensor, Targets], float]) -> str | None:
    """Why the fused loss is not Part I's, if it is not.

    It tries a narrow head in float64, where even a faint extra term shows, with logits far into the cap.
    """
    config = model.config
    narrow = model.with_kernels(FastKernels(torch.device("cpu"), torch.float64))
    narrow._parameters = dict(model._parameters)  # or the head below would be the model's too
    try:
        require(config.softcap <= _LARGEST_FUSED_SOFTCAP, f"it takes a softcap up to {_LARGEST_FUSED_SOFTCAP}")
        with seeded(0), torch.device("cpu"), torch.inference_mode(False):
            narrow.head = nn.Parameter(10 * torch.randn(len(model.head), 4, dtype=torch.float64))
            states = torch.randn(8, 4, dtype=torch.float64)
            targets = Targets(torch.randint(config.vocab_size, (8, 4)), torch.rand_like(states), None)
            targets.ids[:3] = torch.tensor([[0], [config.start_token], [config.vocab_size - 1]])  # likely to be special
            if config.recipe.pointer:
                narrow.head.data[config.vocab_size] = 20 * states[0]  # so that alpha goes from near 1 to near 0
                targets = targets._replace(gate=config.vocab_size, copy=torch.rand(8, 2, dtype=torch.float64) / 2)
            error = error_of(narrow, states, targets)
        require(error < 1e-9, f"it differs from the loss in Part I by {error:.2g}")
    except UsageError as difference:
        return str(difference)
    except Exception as problem:  # a fork's loss may need more than this narrow head
        return f"the loss in Part I has changed: {one_line(problem)}"
    return None


@torch.enable_grad()
def _train_error(model: Any, states: Tensor, targets: Targets) -> float:
    errors = []
    gates = [] if targets.gate is None else [targets.gate]
    candidates, among_candidates = targets.ids.unique(return_inverse=True)
    candidates = torch.cat((candidates, candidates.new_tensor(gates)))
    sampled = targets._replace(ids=among_candidates, candidates=candidates, gate=-1 if gates else None)
    if any(stage.sampled_head_grad for stage in model.config.recipe.stages):
        sampled = sampled._replace(drawn=torch.arange(len(states)) % 4 == 1)
    for its_targets, rows in ((targets, slice(None)), (sampled, candidates)):
        inputs = [x.requires_grad_() for x in (states, targets.copy, model.head) if x is not None]
        losses = Kernels.train_losses(model.kernels, model, states, its_targets)
        require(_leaves(losses) == set(inputs), "the loss in Part I has parameters beside the LM head")
        expected = losses, *torch.autograd.grad(losses.sum(), inputs)
        *fused, head_grad = model.kernels.learn(states, model.head[rows], its_targets, model.config.softcap)
        head_grad = torch.zeros_like(model.head).index_copy(0, torch.arange(len(model.head))[rows], head_grad)
        errors.append(relative_error([x for x in (*fused, head_grad) if x is not None], expected))
    return max(errors)


@torch.no_grad()
def _val_error(model: Any, states: Tensor, targets: Targets) -> float:
    targets = targets._replace(ids=targets.ids[:, :1], weights=targets.weights[:, :1])
    fused = model.kernels.score(states, model.head, targets, model.config.softcap)
    return relative_error([fused], [Kernels.val_losses(model.kernels, model, states, targets)])


def _random(kernels: Kernels, *shape: int) -> Tensor:
    return torch.randn(shape).to(kernels.device, kernels.dtype)


def _exercise_attention(kernels: Kernels, head_dim: int = 8, size: float = 1) -> Sequence[Tensor]:
    """Each `_exercise_` function runs one kernel on a small input, and returns its outputs and gradients."""
    if getattr(kernels, "flash_attention_3", False):
        torch.nn.attention.activate_flash_attention_impl("FA3")
    q, k, v, grad = _random(kernels, 4, 200, 2, head_dim)
    cu_seqlens = torch.tensor([0, 1, 70, 200, 200], dtype=torch.int32, device=kernels.device)  # the last is padding
    y = kernels.attention(cu_seqlens, 200, 130, 5)(
        0.1 * size * q.requires_grad_(), k.requires_grad_(), v.requires_grad_()
    )
    return y, *torch.autograd.grad(y, (q, k, v), grad)


def _exercise_head(kernels: FastKernels, head_dim: int) -> Sequence[Tensor]:
    x = _random(kernels, 64, 64)
    head = 0.2 * _random(kernels, 4224, 64)
    targets = Targets(torch.randint(4223, (64, 4)).to(kernels.device), torch.rand(64, 4).to(kernels.device), None)
    drawn = torch.arange(64, device=kernels.device) % 4 == 1
    pointing = targets._replace(gate=-1, copy=torch.rand(64, 2).to(kernels.device) / 2, drawn=drawn)
    return [y for its in (targets, pointing) for y in kernels.learn(x, head, its, cap=23.0) if y is not None]


def _exercise_fp8(kernels: FastKernels, head_dim: int) -> Sequence[Tensor]:
    x, weight = _random(kernels, 2, 64, 64)
    return kernels.linear(x, weight), *_exercise_head(kernels, head_dim)


def _exercise_mlp(kernels: FastKernels, head_dim: int) -> Sequence[Tensor]:
    up, down = (0.1 * _random(kernels, 400, 272) for _ in range(2))
    x, grad = _random(kernels, 2, 208, 272)
    scales = [torch.full((), scale, device=kernels.device) for scale in (0.5, 2**-6)] if kernels.fp8_layers else []
    inputs = [tensor.requires_grad_() for tensor in (x, up, down, *scales)]
    y = kernels.stock_mlp(rms(x), up, down, scales)
    return y, *torch.autograd.grad(y, inputs, grad)


def _exercise_layers(kernels: FastKernels, head_dim: int) -> Sequence[Tensor]:
    x, weight, grad = _random(kernels, 3, 64, 64)
    y = kernels.linear_qkv(x.requires_grad_(), weight.requires_grad_())
    return y, *torch.autograd.grad(y, (x, weight), 0.1 * grad), *_exercise_mlp(kernels, head_dim)[:4]


def _exercise_qkv(kernels: Kernels, head_dim: int, config: Config | None = None, size: float = 1) -> Sequence[Tensor]:
    """With a run's `config`, each of its kinds of layer."""
    layers = [Layer(key_shift=True), Layer(narrow_qk=True), Layer(narrow_qk=True, narrow_v=True)]
    if config:
        layers = [layer for layer in dict.fromkeys(config.recipe.layers) if layer.attention]
    config = replace(config or Config(heads=2), head_dim=head_dim, vocab_size=2)
    position = torch.arange(80, device=kernels.device) % 48
    frequencies = torch.rand(head_dim // 4).to(kernels.device, torch.promote_types(kernels.dtype, torch.float32))
    cos_sin = rotary_cos_sin(position, frequencies, paired=True)
    view = View(cos_sin, 0.3 * cos_sin.new_ones(()), attend=lambda q, k, v: v)
    results = []
    for layer in layers:
        attention = Attention(config, layer).to(kernels.device, kernels.dtype)
        x = (size * _random(kernels, 80, config.dim)).requires_grad_()
        q, k, v = kernels.qkv(attention, x, view, (position == 0)[:, None])
        y = torch.cat((q[..., : attention.qk_dim], k[..., : attention.qk_dim], v), -1)
        inputs = [x, *attention.parameters()]
        grads = torch.autograd.grad(y, inputs, 0.02 * _random(kernels, *y.shape), allow_unused=True)
        results += [y, *(grad for grad in grads if grad is not None and (grad.ndim or kernels.dtype == torch.float64))]
    return results


def _exercise_experts(kernels: Kernels, head_dim: int = 8, size: float = 1) -> Sequence[Tensor]:
    experts: Any = nn.Module()
    experts.up, experts.down = (0.1 * _random(kernels, 3, 144, 160) for _ in range(2))
    x, grad = size * _random(kernels, 2, 208, 160)
    choice = 2 * (torch.rand(208) < 0.8).to(kernels.device)  # one expert has two tiles, and one has no token
    if isinstance(kernels, FastKernels) and kernels.fp8_experts:
        kernels.fast_mlps = {experts: [torch.full((), scale, device=kernels.device) for scale in (0.25, 2**-6)]}
    inputs = [tensor.requires_grad_() for tensor in (x, experts.up, experts.down)]
    y = kernels.experts(experts, x, choice)
    return y, *torch.autograd.grad(y, inputs, grad)


def _exercise_pointer(kernels: Kernels, head_dim: int = 8, size: float = 1) -> Sequence[Tensor]:
    q, k = size**0.5 * _random(kernels, 2, 300, head_dim)
    sink_scores, *grad = _random(kernels, 3, 300).to(torch.promote_types(kernels.dtype, torch.float32))
    tokens, index = torch.randint(5, (301,)), torch.arange(300)
    earliest = torch.maximum(index // 100 * 100 - 100, torch.where(index < 270, 0, 270))
    reach = Reach(*(x.to(kernels.device, torch.int32) for x in (tokens[:-1], tokens[1:], earliest)))
    inputs = [tensor.requires_grad_() for tensor in (q, k, sink_scores)]
    masses = kernels.copy_mass(q, k, sink_scores, reach)
    return masses, *torch.autograd.grad(masses, inputs, torch.stack(grad, 1))


def _outputs(exercise: Callable[..., Sequence[Tensor]], *args: Any) -> Sequence[Tensor]:
    with seeded(0), torch.inference_mode(False), torch.enable_grad():  # a trial runs the backward pass too
        return exercise(*args)


class Trial(NamedTuple):
    name: str  # in the log
    exercise: Callable[[Any, int], Sequence[Tensor]]
    tolerance: float  # of the relative error, against the same without it
    tolerance_with_fp8_layers: float | None = None


# By field of FastKernels, in the order in which they are tried.
TRIALS = {
    "triton_loss": Trial("the Triton loss", _exercise_head, 0.02),
    "flash_attention": Trial("torch's flash attention", _exercise_attention, 0.03),
    "flash_attention_3": Trial("FlashAttention-3", _exercise_attention, 0.03),
    "fp8": Trial("FP8", _exercise_fp8, 0.15),
    "fp8_layers": Trial("FP8 in the layers", _exercise_layers, 0.15),
    "triton_transpose": Trial("the Triton transpose", _exercise_head, 0.01),
    "triton_mlp": Trial("the Triton MLP", _exercise_mlp, 0.03, tolerance_with_fp8_layers=0.05),
    "triton_qkv": Trial("the Triton QK-norm and RoPE", _exercise_qkv, 0.05),
    "triton_experts": Trial("the Triton experts", _exercise_experts, 0.03),
    "fp8_experts": Trial("FP8 in the experts", _exercise_experts, 0.15),
    "triton_pointer": Trial("the Triton pointer", _exercise_pointer, 0.03),
}
OPTION_NAMES = {option: trial.name for option, trial in TRIALS.items()} | {"cuda_graphs": "CUDA graphs"}


def adopt(kernels: FastKernels, option: str, head_dim: int = 128) -> bool:
    """Switch an option on, if the kernels then launch, and agree with the current ones on a small input."""
    _register_operators()
    name, exercise, tolerance, tolerance_with_fp8_layers = TRIALS[option]
    if kernels.fp8_layers:
        tolerance = tolerance_with_fp8_layers or tolerance
    current = replace(kernels, backend=None)
    broken = None
    try:
        expected = _outputs(exercise, current, head_dim)
    except Exception as problem:  # whatever a driver or a compiler raises
        broken = f"the plain way fails on this device ({one_line(problem)})"
    try:
        if broken:  # the fast kernel is then the only hope, and the CPU is its judge
            expected = _outputs(exercise, FastKernels(torch.device("cpu")), head_dim)
        switch: dict[str, Any] = {option: True}
        error = relative_error(_outputs(exercise, replace(current, **switch), head_dim), expected)
        failure = None if error <= tolerance else f"it differs from the plain kernel by {error:.2g}"
    except Exception as problem:
        failure = one_line(problem)

    require(not (broken and failure), f"{broken}, and so does {name} ({failure})")
    if failure:
        _drop(kernels, option, failure)
        return False
    if broken:
        kernels.notes.append(f"{name} was checked against the CPU, because {broken}")
    setattr(kernels, option, True)
    return True


def _drop(kernels: FastKernels, option: str, reason: str) -> None:
    setattr(kernels, option, False)
    kernels.notes.append(f"not using {OPTION_NAMES[option]} ({reason})")
    if option == "flash_attention_3":
        torch.nn.attention.restore_flash_attention_impl()


def _precision(config: Config, capability: tuple[int, int] | None) -> str:
    """`capability` is the GPU's, if there is one."""
    if capability is None:  # even with AVX-512 bfloat16, attention and the loss lose what the products gain
        return "fp32" if config.precision == "auto" else config.precision
    offered = [name for name, needs in (("fp32", (0, 0)), ("bf16", (8, 0)), ("fp8", (8, 9))) if capability >= needs]
    precision = offered[-1] if config.precision == "auto" else config.precision
    require(precision in offered, f"--precision {precision}: this GPU offers {', '.join(offered)}")
    return precision


def _require_compiler(gpu: bool) -> None:
    compilers = [os.environ.get("CC", "gcc"), "clang"] if gpu else [os.environ.get("CXX", "g++")]
    require(any(map(shutil.which, compilers)), f"torch.compile needs {compilers[0]}; install it, or pass --no-compile")
    require(
        Path(sysconfig.get_path("include"), "Python.h").exists(),
        "torch.compile needs Python's headers; install them (apt install python3-dev), or pass --no-compile",
    )


def choose_assembler(capability: tuple[int, int], cuda: str | None = torch.version.cuda) -> str | None:
    """Point Triton, and so Inductor, at a ptxas of CUDA 13 if one is installed. Returns the version that they will use.

    Triton's own choice is CUDA 12's, which loses some of the values of a kernel that stores FP8 in two layouts
    (triton-lang/triton#11111; #11581 is another of its faults). `cuda` is the version that torch was built for.
    """
    if "triton" not in globals():
        return None
    tools = triton.knobs.nvidia
    knob = "ptxas_blackwell" if capability[0] >= 10 else "ptxas"
    variable = vars(type(tools))[knob].key  # Inductor's compiling processes inherit it
    if _is_cuda_13(cuda) and variable not in os.environ:  # under an older torch, the driver may not load such code
        # torch 2.11 brings one. Later versions do not, but their Triton does, for newer GPUs.
        places = getattr(tools, knob).path, Path(torch.__file__).with_name("bin") / "ptxas", tools.ptxas_blackwell.path
        for tool in filter(None, (triton.knobs.NvidiaTool.from_path(str(place)) for place in places)):
            if _is_cuda_13(tool.version):
                os.environ[variable] = tool.path
                break
    return getattr(tools, knob).version


def _is_cuda_13(version: str | None) -> bool:
    """Or later."""
    return version is not None and int(version.partition(".")[0]) >= 13


def select_kernels(config: Config, device: torch.device) -> FastKernels:
    """The fastest kernels that the settings allow and that pass their trial."""
    capability = torch.cuda.get_device_capability(device) if device.type == "cuda" else None
    precision = _precision(config, capability)
    dtype = torch.float32 if precision == "fp32" else torch.bfloat16
    kernels = FastKernels(device, dtype, fp8_head=config.recipe.fp8_head)
    if capability:
        built_for = [int(number) for number in re.findall(r"sm_(\d+)", " ".join(torch.cuda.get_arch_list()))]
        require(
            10 * capability[0] + capability[1] >= min(built_for, default=0),
            f"torch {torch.__version__} has no code for a GPU of compute capability {capability[0]}.{capability[1]}; "
            "install a build for an older CUDA, or pass --device cpu",
        )
    if capability and capability < (7, 0):
        kernels.notes.append("this GPU is too old for Triton, and so for torch.compile")
        return kernels

    gpu = capability is not None
    if capability:
        kernels.assembler = choose_assembler(capability)
    if config.compile:
        _require_compiler(gpu)
        kernels.backend = "inductor"
    lengths = [length for stage in config.recipe.stages for length in micro_batch_lengths(config, stage)]
    fp8 = precision == "fp8"
    if fp8 and gpu and any(length % 16 for length in lengths):
        _drop(kernels, "fp8", "it needs micro-batches of a multiple of 16 tokens; raise --step-tokens")
        fp8 = False

    gpu_in_bf16 = gpu and precision != "fp32"
    hopper = gpu_in_bf16 and capability is not None and capability[0] == 9
    wanted = {
        "triton_loss": gpu and config.triton_loss,
        "flash_attention": gpu_in_bf16 and config.flash_attention,
        "flash_attention_3": hopper and config.flash_attention and importlib.util.find_spec("flash_attn_interface"),
        "fp8": fp8,
        "fp8_layers": config.fp8_layers,
        "triton_transpose": gpu and config.triton_transpose,
        "triton_mlp": hopper and config.triton_mlp,
        "triton_qkv": gpu and config.triton_qkv,
        "triton_experts": gpu and config.triton_experts and any(layer.experts for layer in layer_table(config)),
        "fp8_experts": True,
        "triton_pointer": gpu and config.triton_pointer and config.recipe.pointer,
    }
    builds_on = {
        "fp8_layers": ["fp8"],
        "triton_transpose": ["fp8"],
        "triton_qkv": ["fp8_layers"],
        "fp8_experts": ["fp8_layers", "triton_experts"],
    }
    # No trial can vouch for what CUDA 12's assembler makes of FP8 in two layouts: its fault depends on the widths.
    unsound = kernels.assembler is not None and not _is_cuda_13(kernels.assembler)
    remedy = "install torch for CUDA 13, or set TRITON_PTXAS_PATH to that version's ptxas"
    for option in TRIALS:
        if not (wanted[option] and all(getattr(kernels, other) for other in builds_on.get(option, ()))):
            continue
        if unsound and option in ("triton_qkv", "fp8_experts"):
            _drop(kernels, option, f"ptxas {kernels.assembler} miscompiles that kernel; {remedy}")
        else:
            adopt(kernels, option, (option == "triton_pointer" and config.pointer_dim) or config.head_dim)
    if unsound and kernels.fp8 and not kernels.triton_transpose:  # Inductor may then write both layouts in one kernel
        kernels.fp8_layers = False
        _drop(kernels, "fp8", f"with ptxas {kernels.assembler} it needs the Triton transpose; {remedy}")
    kernels.cuda_graphs = gpu and config.cuda_graphs  # tried in warm-up, on the whole model
    return kernels


def agree_on_kernels(kernels: FastKernels, world: World) -> None:
    """Each rank has made its own trials. Keep what passed on all of them, so that rank 0's log holds for all."""
    lacks = torch.zeros(world.size, len(OPTION_NAMES) + 1)
    unused = [not getattr(kernels, option) for option in OPTION_NAMES]
    lacks[world.rank] = torch.tensor([kernels.dtype == torch.float32, *unused])
    in_float32, *lacking = world.all_reduce(lacks.to(world.device)).cpu().T

    require(in_float32.all() or not in_float32.any(), "some GPUs of this run lack bfloat16; pass --precision fp32")
    for option, ranks in zip(OPTION_NAMES, lacking, strict=True):
        if ranks.any() and getattr(kernels, option):
            _drop(kernels, option, f"rank {int(ranks.argmax())} cannot, and says why")
        elif world.rank and ranks.any() and not ranks.all():
            print(f"rank {world.rank} lacks {OPTION_NAMES[option]}: {kernels.summary()}", file=sys.stderr, flush=True)


# ----------------------------------------------------------------------------------------------------------------------
# 10. CUDA graphs and warm-up

_SCALES = ("attention_scale", "narrow_attention_scale")  # of Plan: fixed for a stage


def _per_step_scalars(plan: Plan) -> dict[str, float]:
    """The fields of a plan that change within a stage. A graph reads them from a tensor, or they would go stale."""
    floats = {name: x for name, x in plan._asdict().items() if isinstance(x, float) and name not in _SCALES}
    return {"step": plan.step} | floats


def work_key(plan: Plan) -> tuple[Any, ...]:
    """Plans with equal keys do the same work: they share a warm-up, a CUDA graph and a row of the benchmark."""
    changing = {*_per_step_scalars(plan), "future_weights"}
    values = [value for name, value in plan._asdict().items() if name not in changing]
    values.append(bool(plan.prefix_weight))  # with a weight of zero, the loader leaves that target out
    return tuple(value.tobytes() if isinstance(value, np.ndarray) else repr(value) for value in values)


def _upload(array: np.ndarray, device: torch.device) -> Tensor:
    """Copy to the device, without waiting for it."""
    tensor = torch.from_numpy(np.ascontiguousarray(array))
    if device.type == "cuda":
        tensor = tensor.pin_memory()
    return tensor.to(device, non_blocking=True)


def _for_each(operation: Callable[..., Any], pairs: Sequence[tuple[Any, Any]]) -> None:
    """Apply one of torch's _foreach operations to (target, source) pairs: one launch for each dtype."""
    for dtype in dict.fromkeys(target.dtype for target, _ in pairs):
        targets, sources = zip(*(pair for pair in pairs if pair[0].dtype == dtype), strict=True)
        operation(targets, sources)


@contextlib.contextmanager
def _grouped_accumulation(parameters: Sequence[Tensor]) -> Iterator[None]:
    """Add a backward pass's gradients to the earlier ones in a few launches, where autograd takes one for each."""
    totals = [parameter.grad for parameter in parameters]
    for parameter in parameters:
        parameter.grad = None
    try:
        yield
        pairs = [(total, p.grad) for total, p in zip(totals, parameters, strict=True) if p.grad is not None]
        _for_each(torch._foreach_add_, pairs)
    finally:
        for parameter, total in zip(parameters, totals, strict=True):
            parameter.grad = total


class Replays:
    """Runs a function as a CUDA graph: one launch in place of hundreds.

    A graph holds addresses and numbers as they were at its capture. So inputs are copied into buffers that stay, and
    each `key` and each set of shapes gets a graph of its own. The first call of each runs without one: it may compile
    or tune a kernel, which a capture forbids.
    """

    def __init__(self, give_up: Callable[[str], None]) -> None:
        self.give_up = give_up  # is told why a capture has failed
        self.capturing = False  # until warm-up has compiled what it can
        self.buffers: dict[Any, list[Any]] = {}
        self.graphs: dict[Any, tuple[Callable[[], None], Tensor]] = {}
        self.pool: Any = None  # the graphs never overlap, so they share their memory

    def capture(self, work: Callable[[], Tensor]) -> tuple[Callable[[], None], Tensor]:
        graph = torch.cuda.CUDAGraph()
        restore_stream = torch.cuda.stream(torch.cuda.current_stream())  # a failed capture does not
        with (
            restore_stream,
            torch.cuda.graph(graph, self.pool, capture_error_mode="thread_local"),
        ):  # the loader goes on
            result = work()
        self.pool = graph.pool()
        return graph.replay, result

    def run(self, key: Any, function: Callable[..., Tensor], *inputs: Any) -> Tensor:
        """The result is the graph's own tensor, which the next replay may overwrite."""
        leaves, layout = torch.utils._pytree.tree_flatten(inputs)
        key = key, *(leaf.shape if isinstance(leaf, Tensor) else leaf for leaf in leaves)
        met_before = key in self.buffers
        if not met_before:
            self.buffers[key] = [torch.empty_like(leaf) if isinstance(leaf, Tensor) else leaf for leaf in leaves]
        kept = self.buffers[key]
        _for_each(
            torch._foreach_copy_, [pair for pair in zip(kept, leaves, strict=True) if isinstance(pair[0], Tensor)]
        )

        def work() -> Tensor:
            return function(*torch.utils._pytree.tree_unflatten(kept, layout))

        if self.capturing and met_before and key not in self.graphs:
            try:
                self.graphs[key] = self.capture(work)
            except Exception as problem:  # whatever the driver raises, or a fork's code. None of the work has run
                # On older versions of torch, a capture that fails may leave the allocator unsound.
                self.give_up(f"{one_line(problem)}; if the run then fails, restart it with --no-cuda-graphs")
        if key not in self.graphs:
            return work()
        replay, result = self.graphs[key]
        replay()
        return result


def _python_state(model: GPT) -> list[Any]:
    """The modules' plain attributes. A CUDA graph holds them as they were at its capture."""
    return [value for module in model.modules() for value in vars(module).values() if type(value) in (bool, int, float)]


def _why_not_compiled(problem: Exception) -> str:
    """An error within Dynamo often follows from a graph break, which says more than the error does."""
    breaks = [" ".join(reason.split())[:200] for reason in torch._dynamo.utils.counters["graph_break"]]
    if breaks:
        return f"after a graph break, {breaks[0]}: {one_line(problem)}"
    return one_line(problem)


class GraphedPass:
    """Calls Trainer.forward_backward: on a GPU as a CUDA graph, once warm-up has captured one."""

    def __init__(self, trainer: Trainer) -> None:
        self.trainer = trainer
        self.model = model = trainer.model
        self.kernels = kernels = trainer.kernels
        self.replays = Replays(self._stop_replaying) if kernels.cuda_graphs else None
        self.captured_state: list[Any] = []
        self.upload_scalars = functools.lru_cache(1)(lambda *x: _upload(np.array(x, np.float32), kernels.device))
        self.not_tables: list[Tensor] = [p for name, p in model.named_parameters() if not _is_table(name, p)]
        if kernels.delayed_scales:
            self.not_tables += kernels.delayed_scales.leaves

    def __call__(self, batch: Batch, plan: Plan, ngram_rows: Tensor | None) -> Tensor:
        if self.kernels.device.type == "cpu" and not self.kernels.cuda_graphs:
            loss = self.trainer.forward_backward(batch, plan, ngram_rows)
        else:
            loss = self._on_device(batch, plan, ngram_rows)
        if self.kernels.delayed_scales:
            self.kernels.delayed_scales.end_pass()
        return loss

    def _on_device(self, batch: Batch, plan: Plan, ngram_rows: Tensor | None) -> Tensor:
        numbers = _per_step_scalars(plan)
        scalars = self.upload_scalars(*numbers.values(), *plan.future_weights)

        def forward_backward(batch: Batch, scalars: Tensor) -> Tensor:
            tensors: Any = scalars.unbind()
            its_plan = plan._replace(
                **dict(zip(numbers, tensors, strict=False)), future_weights=tensors[len(numbers) :]
            )
            with _grouped_accumulation(self.not_tables):
                return self.trainer.forward_backward(batch, its_plan, ngram_rows)

        if self.replays and self.replays.capturing and _python_state(self.model) != self.captured_state:
            self._stop_replaying("an attribute of the model changes as it trains; make that a float field of Plan")
        if self.replays is None:
            return forward_backward(batch, scalars)
        # The batch's shapes tell the size of the softmax, which may be larger than planned.
        key = work_key(plan._replace(candidates=0)), None if ngram_rows is None else ngram_rows.data_ptr()
        return self.replays.run(key, forward_backward, batch, scalars)

    def warm_up(self, work: Work, plan: Plan, ngram_rows: Tensor | None) -> Tensor:
        """Run each of the micro-batches, which compiles whatever they need. Returns their summed loss."""
        total = torch.zeros((), device=self.kernels.device)
        try:
            return sum((self(batch, plan, ngram_rows) for batch in work.batches), total)
        except Exception as problem:
            if not (self.kernels.whole_graph and isinstance(problem, torch._dynamo.exc.TorchDynamoException)):
                raise
            self.trainer.notes.append(f"not compiling the model ({_why_not_compiled(problem)})")
            self.kernels.whole_graph_failed = True
            if self.replays:
                self.replays.buffers.clear()  # what has run so far ran other kernels
        return self.warm_up(work, plan, ngram_rows)

    def _fingerprint(self, batch: Batch, plan: Plan, ngram_rows: Tensor | None) -> Tensor:
        """One pass's loss, and the norms of its gradients. The small ones count as one: each is too noisy."""
        tensors = *self.model.parameters(), ngram_rows
        grads = [grad_sums(x) for x in tensors if x is not None and grad_sums(x) is not None]
        torch._foreach_zero_(grads)
        loss = self(batch, plan, ngram_rows).clone()
        large = [grad for grad in grads if grad.numel() >= 1000]
        small = torch.cat([grad.flatten().float() for grad in grads if grad.numel() < 1000])
        norms = [grad.norm(dtype=torch.float32) for grad in (*large, small)]
        torch._foreach_zero_(grads)
        return torch.stack([loss, *norms])

    def capture(self, jobs: Sequence[tuple[Work, Plan, Tensor | None]]) -> None:
        """Capture a graph for each job, and hold the first one's replay against a pass without."""
        assert self.replays is not None
        work, plan, ngram_rows = jobs[0]
        try:
            _require_room_for_graphs(self.kernels.device)
            # Waiting for the GPU is what spoils most captures, and it is easier to recover from outside one.
            with _forbidding_syncs(self.kernels.device):
                expected = self._fingerprint(work.batches[0], plan, ngram_rows)
        except (MemoryError, RuntimeError) as problem:
            self._stop_replaying(one_line(problem))
            return

        self.replays.capturing = True
        self.captured_state = _python_state(self.model)
        largest_first = sorted(jobs, key=lambda job: (-job[1].micro_tokens[0], -job[1].loop_passes))
        for its_work, its_plan, its_rows in largest_first:  # so that the later ones fit into its memory
            for batch in its_work.batches:
                self(batch, its_plan, its_rows)
        replayed = self._fingerprint(work.batches[0], plan, ngram_rows)
        error = ((replayed - expected).abs() / expected.abs().clamp(min=1e-20)).max().item()
        if self.replays and not error <= 0.05:
            self._stop_replaying(f"a replay differs from a plain pass by {error:.2g}")

    def _stop_replaying(self, reason: str) -> None:
        self.replays = None
        self.kernels.cuda_graphs = False
        self.trainer.notes.append(f"not using CUDA graphs ({reason})")


def _require_room_for_graphs(device: torch.device) -> None:
    """Graphs keep their memory to themselves, so validation may need as much again."""
    if device.type == "cuda":
        lasting = torch.cuda.memory_allocated(device)
        if 2 * (torch.cuda.max_memory_allocated(device) - lasting) > torch.cuda.mem_get_info(device)[1] - lasting:
            raise MemoryError("a step takes more than half of the GPU's free memory")


@contextlib.contextmanager
def _forbidding_syncs(device: torch.device) -> Iterator[None]:
    if device.type != "cuda":
        yield
        return
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")  # torch calls this mode a prototype
        torch.cuda.set_sync_debug_mode("error")
    try:
        yield
    finally:
        torch.cuda.set_sync_debug_mode("default")


def _kinds_of_step(config: Config) -> list[Plan]:
    """The first plan of each kind of work in the run."""
    kinds: dict[Any, Plan] = {}
    for step in range(config.steps):
        plan = plan_step(config, step)
        for size in softmax_sizes(config):
            if size >= plan.candidates:  # a micro-batch with many distinct targets moves up a size
                variant = plan._replace(candidates=size)
                kinds.setdefault(work_key(variant), variant)
    return list(kinds.values())


def _cut_off_parameters(trainer: Trainer) -> list[str]:
    """Those that the loss does not depend on. It follows autograd's graph, since many gradients start at zero."""
    config, kernels = trainer.config, trainer.kernels
    plan = plan_step(config, config.steps - 1)._replace(tied=False)
    micro_batches = [unpacked(config, np.zeros(17, np.int64))] * trainer.world.size
    work = trainer.loader.work(micro_batches, plan, training=True)
    ngram_rows = trainer.optimizer.fetch_rows(work)

    # A compiled graph would seem to reach all its inputs, so this is uncompiled.
    uncompiled = type(kernels)(kernels.device, kernels.dtype)
    uncompiled.changed, uncompiled.triton_pointer = kernels.changed, kernels.triton_pointer
    uncompiled.flash_attention, uncompiled.flash_attention_3 = kernels.flash_attention, kernels.flash_attention_3
    reached = _leaves(trainer.model.with_kernels(uncompiled).loss(work.batches[0], plan, ngram_rows))
    if trainer.model.ngram and ngram_rows in reached:
        reached.add(trainer.model.ngram.table)
    return [name for name, p in trainer.model.named_parameters() if p.requires_grad and p not in reached]


def warm_up(trainer: Trainer) -> float:
    """Run each kind of step once, off the clock, and change nothing. Returns the first batch's training loss."""
    config, optimizer, kernels = trainer.config, trainer.optimizer, trainer.kernels
    if cut_off := _cut_off_parameters(trainer):
        trainer.notes.append(f"warning: these are cut off from the loss, and will not learn: {', '.join(cut_off)}")

    plans = _kinds_of_step(config)
    if kernels.device.type == "cpu" and not (kernels.backend or kernels.cuda_graphs):
        plans = [plans[0], plans[-1]]  # there is nothing to prepare, but a lack of memory should show now
    jobs, losses = [], []
    for plan in plans:
        ((_, work, _),) = trainer.loader.training([plan], Position())
        ngram_rows = optimizer.fetch_rows(work)
        losses.append(trainer.graphed_forward_backward.warm_up(work, plan, ngram_rows) / sum(plan.micro_tokens))
        optimizer.warm_up(plan)
        jobs.append((work, plan, ngram_rows if kernels.cuda_graphs else None))
    trainer.validate(validation_plan(config, 0), warmup=True)
    has_mask = has_pair_mask(config) and kernels.device.type == "cuda"  # it needs room there
    mask_shape = config.padded_vocab, config.padded_vocab // 8
    mask = torch.zeros(mask_shape, dtype=torch.uint8, device=kernels.device) if has_mask else None
    if mask is not None and trainer.world.connected:
        dist.broadcast(mask, 0)  # NCCL takes long over the first collective of a kind
    trainer.validate(validation_plan(config, config.steps), warmup=True, pair_mask=mask)

    if kernels.cuda_graphs and jobs[0][0].batches:  # a rank beyond the micro-batches has none
        trainer.graphed_forward_backward.capture(jobs)
        if kernels.cuda_graphs:
            optimizer.capture(plans[0], trainer.notes)
        for bank in optimizer.banks:
            bank.clear_grads()
    if kernels.delayed_scales:
        kernels.delayed_scales.amaxes.zero_()
    return trainer.world.all_reduce(losses[0]).item()


# ----------------------------------------------------------------------------------------------------------------------
# 11. Sharding the optimizer, as in ZeRO: each rank updates a part of the weights, and keeps state for that part alone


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

    def on_each(self, action: Callable[[], Any]) -> Any:
        """Do something on every rank. If it fails on any, it fails on all, so that none is left waiting."""
        result, problem = None, ""
        try:
            result = action()
        except (UsageError, OSError) as error:
            if self.size == 1:
                raise
            problem = str(error)
        if self.size > 1:
            table = np.zeros((self.size, 1024), np.uint8)
            text = np.frombuffer(problem.encode(errors="replace")[:1024], np.uint8)
            table[self.rank, : len(text)] = text
            rows = self.all_reduce(torch.tensor(table, device=self.device)).cpu().numpy()
            problems = [row.tobytes().rstrip(b"\0").decode(errors="replace") for row in rows]
            for rank, problem in enumerate(problems):
                require(not problem, problem if len(set(problems)) == 1 else f"rank {rank}: {problem}")
        return result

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

    replays: Replays | None = None  # if its update is a CUDA graph

    def __init__(
        self, members: dict[str, tuple[Tensor, Group]], unit: Sequence[int], sharded: bool,
        config: Config, kernels: FastKernels, world: World,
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

    def _numbers(self, plan: Plan) -> Tensor:
        """All that changes from update to update, in one copy: Now's fields and the biases, aligned to 16 bytes."""
        units = len(self.beta1)
        slowdown = self.slowdown(plan)
        early, late = self._updates(plan.step)
        now = plan.lr, plan.momentum, plan.fast_beta, plan.fast_share, slowdown, max(slowdown, early + 2 * late)
        numbers = np.zeros(4 * len(now) + 2 * round_up(units, 4), np.float32)
        numbers[: 4 * len(now) : 4] = now
        # The bias correction raises the beta that is now in force to the number of all updates.
        numbers[4 * len(now) :].reshape(2, -1)[:, :units] = 1 - self._host_betas ** (slowdown * max(1, early + late))
        return _upload(numbers, self.world.device)

    def _rule_arguments(
        self, plan: Plan, numbers: Tensor, weight: Tensor, master: Tensor, grad: Tensor, state: dict[str, Tensor]
    ) -> tuple[Parameters, Config, Now]:
        now, biases = numbers.tensor_split([4 * len(Now._fields)])
        bias1, bias2 = (row[: len(self.beta1)].view_as(self.beta1) for row in biases.view(2, -1))
        rates = self._slowed if self.slowdown(plan) > 1 else (self.beta1, self.beta2, self.lr_mul, self.wd_mul)
        parameters = Parameters(weight, master, grad, state, *rates, bias1, bias2)
        return parameters, self.config, Now(*now[::4].unbind())

    def _updates(self, step: int) -> tuple[int, int]:
        """How many there have been, up to and including this step's: at the first pace, and slowed."""
        steps = step + 1
        early_steps = min(steps, step_count(self.config, "slow_tables_from", multiple=4)) if self.slows else steps
        period = 2 * self.every
        return early_steps // self.every, steps // period - early_steps // period

    def clear_grads(self) -> None:
        self.grads.zero_()

    def update(self, plan: Plan, measure: bool = False) -> Sequence[Tensor]:
        """Apply the rule. With `measure`, returns the gradient that it was given and the change that it made."""
        # For a few small matrices, a CPU would take longer to compile the rule than it could ever win back.
        too_small = self.weight.is_cpu and self.rule.takes == "matrices" and self.weight.numel() < 2**18
        step = self.rule.step if too_small else self.kernels.compiled(self.rule.step)

        def apply(numbers: Tensor) -> Tensor:
            step(*self._rule_arguments(plan, numbers, self.weight, self.master, self.grad, self.state))
            return self.weight

        before = self.master.clone() if measure else None
        if self.replays is None:
            apply(self._numbers(plan))
        else:
            self.replays.run((self, self.slowdown(plan)), apply, self._numbers(plan))
        return () if before is None else (self.grad, before.sub_(self.master))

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
        all_gather = getattr(dist, "all_gather_single", None) or dist.all_gather_into_tensor
        return all_gather(self.weights, self.weight, async_op=True)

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
    tokens: Any = None  # a Route for the tables that have a row for each token id


def _sources(rows: Tensor, count: int, sent: list[int]) -> Tensor:
    """(count, ranks): where each rank's gradient for each row has arrived, or -1. `rows` are those of the arrivals."""
    sources = torch.full((count * len(sent),), -1, dtype=torch.int32, device=rows.device)
    places = torch.arange(len(rows), dtype=torch.int32, device=rows.device)
    senders = torch.bucketize(places, _upload(np.cumsum(sent, dtype=np.int32), rows.device), right=True)
    return sources.scatter_(0, torch.add(senders, rows, alpha=len(sent)), places).view(count, len(sent))


def _sum_rows(arrived: Tensor, sources: Tensor) -> Tensor:
    """Each row gathers its own terms. That takes no atomic additions, and so no zeros to add to."""
    terms = (torch.where(place >= 0, arrived[place[:, 0].clamp(min=0)].float(), 0) for place in sources.split(1, 1))
    return functools.reduce(torch.add, terms)


def _sum_rows_into(out: Tensor, arrived: Tensor, sources: Tensor) -> None:
    out.copy_(_sum_rows(arrived, sources) if len(arrived) else torch.zeros_like(out))


def _squared_row_norms(arrived: Tensor, sources: Tensor) -> Tensor:
    return _sum_rows(arrived, sources).square().sum(1)


def _updated_rows(
    step: Callable[..., None], table: Tensor, rows: Tensor, arrived: Tensor, sources: Tensor, arguments: Sequence[Any]
) -> Tensor:
    """New values for some rows of a table. `arguments` are the rule's, but for the weights and their gradient."""
    p, config, now = arguments
    weight = table[rows]
    step(p._replace(weight=weight, master=weight, grad=_sum_rows(arrived, sources)), config, now)
    return weight


def _measured_rows(table: Tensor, rows: Tensor, arrived: Tensor, sources: Tensor, new: Tensor) -> Sequence[Tensor]:
    """For each row, the norm of its gradient and that of its change."""
    return [x.float().norm(dim=1, keepdim=True) for x in (_sum_rows(arrived, sources), table[rows] - new)]


class _SparseBank(Bank):
    """A table with a row for each token id, of which only the rows in use travel, in both directions.

    Every rank has a whole copy. But the rows of other ranks' shards are up to date only once they have been fetched.
    """

    route: Route | None = None  # of this cycle. Without one, the table travels whole
    arrived: Tensor | None = None  # the ranks' gradients for this rank's rows, until they are summed
    stale = False

    def fetch(self, route: Route | None) -> Any:
        """Start to bring this cycle's rows up to date or, without a route, all rows. Returns what finishes that."""
        if route is None and self.stale:
            wait([self.gather()])
        if not torch.is_grad_enabled() or route is self.route:
            return None
        self.route = route
        if route is None or not self.stale:
            return None
        served = self.weight.index_select(0, route.served.distinct[route.served.inverse])
        rows, transfer = self.world.start_exchange(served, route.sent, route.received)

        def finish() -> None:
            wait([transfer])
            self.weights.data.index_copy_(0, route.wanted, rows)

        return finish

    def reduce(self) -> Any:
        if self.route is None:
            return super().reduce()
        used = self.grads.index_select(0, self.route.wanted)
        self.arrived, transfer = self.world.start_exchange(used, self.route.received, self.route.sent)
        return transfer

    def _sum_arrivals(self) -> None:
        if self.route is not None and self.arrived is not None:
            rows = self.route.served.distinct[self.route.served.inverse]
            self.run(_sum_rows_into, self.grad, self.arrived, _sources(rows, len(self.grad), self.route.sent))
            self.arrived = None

    def squared_grad_norm(self) -> Tensor:
        self._sum_arrivals()
        return super().squared_grad_norm()

    def update(self, plan: Plan, measure: bool = False) -> Sequence[Tensor]:
        self._sum_arrivals()
        self.stale = True
        return super().update(plan, measure)

    def gather(self) -> Any:
        self.stale = False
        return super().gather()


def dealt(rows: Any, ranks: int, shard: int) -> Any:
    """Where rows of the n-gram table lie, with the ranks' shards end to end. dealt(that, shard, ranks) undoes it.

    They are dealt out like cards. In blocks, some ranks would get all the trigrams, of which far more are distinct.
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
        self._buffer = self.weight[:0]  # for the fetched rows
        self.mid_cycle = False  # there are gradients that wait for the next update
        self.carried: list[tuple[Tensor, Tensor]] = []  # such gradients from a checkpoint, as (rows, values)

    def new_state(self) -> dict[str, Tensor]:
        shapes = self.rule.state(torch.zeros(1, *self.unit))  # zeros of the whole table's shape might not fit
        return {key: self.zeros(*state.shape[1:]) for key, state in shapes.items()}

    def _buffer_for(self, rows: int) -> Tensor:
        """A CUDA graph needs the fetched rows at the same address each time, so one buffer serves every cycle."""
        if len(self._buffer) < rows or not self._buffer.requires_grad:
            length = max(rows, _most_rows_in_use(self.config, self.world.size))
            self._buffer = self._trainable(self.weight.new_zeros(length, *self.unit))
        return self._buffer

    def _trainable(self, rows: Tensor) -> Tensor:
        """The fetched rows, with zeros for their gradients to add up in.

        On a GPU those are float16, as in record 92. A common n-gram has a thousand terms in a cycle, which bfloat16
        could take only after a pass that sums them in float32.
        """
        leaf: Any = rows.detach().requires_grad_()
        if rows.is_cuda and rows.dtype == torch.bfloat16:
            leaf.float16_sums = torch.zeros_like(rows, dtype=torch.float16)
        else:
            leaf.grad = torch.zeros_like(rows)
        return leaf

    def fetch(self, route: Route) -> tuple[Tensor, Any]:
        """Start to fetch the rows that this rank's micro-batches read. Returns them, and something to wait for.

        Their gradients add up in that tensor's grad_sums.
        """
        training = torch.is_grad_enabled()
        if training and self.mid_cycle:
            require(
                route is self.route, "the steps of one cycle of the n-gram table must come from one Loader.training"
            )
            return self.rows_in_use, None

        count = sum(route.received)
        kept = self._buffer_for(count) if training and self.kernels.cuda_graphs else None
        served = self.weight.index_select(0, route.served.distinct[route.served.inverse])
        out = None if kept is None else kept.data[:count]
        rows, transfer = self.world.start_exchange(served, route.sent, route.received, out)
        if not training:  # a validation may come in the middle of a cycle, and leaves that as it is
            return rows, transfer
        self._begin_cycle(route, self._trainable(rows) if kept is None else kept)
        return self.rows_in_use, transfer

    def _begin_cycle(self, route: Route, rows: Tensor) -> None:
        self.route = route
        self.rows_in_use = rows
        if rows is self._buffer:  # it still has the last cycle's
            self.rows_grad().zero_()
        while self.carried:
            carried, values = self.carried.pop(0)
            slots = torch.searchsorted(route.wanted, dealt(carried.to(rows.device), self.world.size, len(self.weight)))
            self.rows_grad().index_add_(0, slots, values.to(self.rows_grad()))

    def rows_grad(self) -> Tensor:
        sums, others = grad_sums(self.rows_in_use), self.rows_in_use.grad
        if others is not None and others is not sums:  # a fork has read the rows by another way than Kernels.lookup
            sums += others
            others.zero_()
        return sums[: sum(self.route.received)]

    def clear_grads(self) -> None:
        self.mid_cycle = False
        self.grads = self.weight[:0]

    def reduce(self) -> Any:
        self.grads, transfer = self.world.start_exchange(self.rows_grad(), self.route.received, self.route.sent)
        return transfer

    def squared_grad_norm(self) -> Tensor:
        rows, inverse = self.route.served
        return self.run(_squared_row_norms, self.grads, _sources(inverse, len(rows), self.route.sent)).sum()

    def scale_grad(self, factor: Tensor) -> None:
        self.grads.mul_(factor)

    def update(self, plan: Plan, measure: bool = False) -> Sequence[Tensor]:
        rows, inverse = self.route.served
        sources = _sources(inverse, len(rows), self.route.sent)
        state = {key: tensor.index_select(0, rows) for key, tensor in self.state.items()}
        unused: Any = None
        arguments = self._rule_arguments(plan, self._numbers(plan), unused, unused, unused, state)
        weight = self.run(_updated_rows, self.rule.step, self.weight, rows, self.grads, sources, arguments)
        measured = self.run(_measured_rows, self.weight, rows, self.grads, sources, weight) if measure else ()
        # Not compiled: to tune a kernel that changes a tensor, Inductor first copies all of it, if need be to the host.
        self.weight.index_copy_(0, rows, weight)
        for key, tensor in self.state.items():
            tensor.index_copy_(0, rows, state[key])
        return measured

    def gather(self) -> None:
        pass

    def join(self, own: Tensor) -> Tensor:
        shares = self.world.join(own).unflatten(0, (self.world.size, len(own) if self.world.rank == 0 else 0))
        return shares.transpose(0, 1).flatten(0, 1).contiguous()  # in the table's order


def _most_rows_in_use(config: Config, ranks: int) -> int:
    """Rows of the n-gram table that one rank may need in one cycle: one for each hash of each token."""
    group = group_of("ngram.table", config.recipe.groups)
    steps = UPDATE_RULES[group.optimizer].every * (2 if group.slows else 1)
    longest = max(max(micro_batch_lengths(config, stage)) for stage in config.recipe.stages)
    return min(config.ngram_rows, len(config.recipe.hashes) * steps * longest * math.ceil(config.micro_batches / ranks))


def _is_table(name: str, parameter: Tensor) -> bool:
    return name.rpartition(".")[2] in ("head", "embed", "value_embed", "table") and parameter.ndim == 2


def _is_among(name: str, members: str) -> bool:
    return any(fnmatch.fnmatchcase(f".{name}", f"*.{member}") for member in members.split())


def matching_groups(name: str, groups: dict[str, Group]) -> list[str]:
    return [key for key, group in groups.items() if _is_among(name, group.members)]


def _group_or_none(name: str, groups: dict[str, Group]) -> Group | None:
    return next((groups[key] for key in matching_groups(name, groups)), None)


def group_of(name: str, groups: dict[str, Group]) -> Group:
    found = matching_groups(name, groups)
    require(len(found) == 1, f"the parameter {name} matches {len(found)} groups, and must match one: {found}")
    return groups[found[0]]


def move_and_cast(model: GPT) -> None:
    """Store each parameter as its group says. One that has no group yet takes the run's dtype."""
    model.to(model.kernels.device)
    if model.kernels.dtype != torch.float32:
        groups = model.config.recipe.groups
        for name, parameter in model.named_parameters():
            group = _group_or_none(name, groups)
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
        return MatrixBank, shape, name if _is_table(name, parameter) else "shared"
    if group.sparse:
        require(
            shape[:1] == (model.config.padded_vocab,), f"the recipe calls {name} sparse, but it has no row per token"
        )
        return _SparseBank, shape[1:], name
    if _is_table(name, parameter) or (len(shape) == 2 and parameter.numel() >= 2**18):
        return Bank, shape[1:], name
    return Bank, (8,), None  # the small ones share an all-reduce. 8 elements keep each aligned to 16 bytes


class Optimizer:
    """Sorts the model's parameters into banks, and applies each bank's update rule."""

    def __init__(self, config: Config, model: GPT, world: World, kernels: FastKernels) -> None:
        self.config = config
        self.world = world
        _require_a_group_for_each(model)
        layouts: dict[tuple[Any, ...], dict[str, tuple[Tensor, Group]]] = {}
        for name, parameter in model.named_parameters():
            group = group_of(name, config.recipe.groups)
            blend = group.blend if config.average_weights else None
            key = *_layout(model, name, parameter, group), group.optimizer, group.slows, parameter.dtype, blend
            layouts.setdefault(key, {})[name] = parameter, group
        banks = [
            kind(members, unit, tag is not None, config, kernels, world)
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
        self.sparse = [bank for bank in banks if isinstance(bank, _SparseBank)]

        self.blend_of: dict[Bank, str] = {bank: key[-1] for bank, key in zip(banks, layouts, strict=True) if key[-1]}
        for bank, blend in self.blend_of.items():
            require(bank is not self.rows, "the n-gram table is too large to average; drop its group's blend")
            bank.state |= {average: bank.zeros(*bank.unit) for average in config.recipe.blends[blend].shares}

        # For the norms: the groups that have parameters, and each unit's place among them.
        groups = config.recipe.groups
        self.group_names = {bank: [matching_groups(name, groups)[0] for name in bank.parameters] for bank in banks}
        self.groups = [name for name in groups if any(name in names for names in self.group_names.values())]
        self.slots = {
            bank: bank.column([self.groups.index(name) for name in names]).flatten().long()
            for bank, names in self.group_names.items()
        }

    def fetch_rows(self, work: Work) -> Tensor | None:
        """Get ready for the forward passes of some work. Returns the rows of the n-gram table that they read."""
        for bank in self.banks:
            bank.reclaim_grads()
        arrivals = [bank.fetch(work.route and work.route.tokens) for bank in self.sparse]
        ngram_rows, transfer = self.rows.fetch(work.route) if self.rows and work.route else (None, None)
        for finish in filter(None, arrivals):  # while the n-gram rows are on their way
            finish()
        wait([transfer])
        return ngram_rows

    @torch.no_grad()
    def step(self, plan: Plan, measure: bool = False) -> dict[str, Tensor]:
        """With `measure`, returns this rank's part of the squared norms of the groups that it has updated."""
        squares = torch.zeros(2, len(self.groups), device=self.world.device) if measure else None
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
            measured = bank.update(plan, measure)
            if squares is not None and (bank.sharded or self.world.rank == 0):
                for total, x in zip(squares, measured, strict=True):
                    by_unit = torch.linalg.vector_norm(x.flatten(1), dim=1, dtype=torch.float32).square()
                    total.index_add_(0, self.slots[bank].expand(len(x)), by_unit)
            if bank not in self.sparse:
                gathers.append(bank.gather())
            bank.clear_grads()
        if self.rows:
            self.rows.mid_cycle = self.rows not in due and not last
        self._update_averages(plan)
        wait(gathers)

        if plan.step == untie_step(self.config) or (last and plan.tied):
            self.copy_head_to_embed()
        if last:
            wait([bank.gather() for bank in self.sparse])
            self.move_to_average()

        if squares is None:
            return {}
        updated = {name for bank in due for name in self.group_names[bank]}
        return {
            f"{kind}_norm/{name}": squares[i, j]
            for i, kind in enumerate(("grad", "update"))
            for j, name in enumerate(self.groups)
            if name in updated
        }

    def _clip(self, banks: Sequence[Bank], plan: Plan, limit: float) -> None:
        """The norm is that of the mean loss's gradient, as in nanoGPT, and a bank's is a sum over its cycle."""
        squared_norm = torch.zeros((), device=self.world.device)
        for bank in banks:
            tokens = sum(plan.micro_tokens) * cycle_steps(bank.groups[0], plan)
            squared_norm += bank.squared_grad_norm() / tokens**2
        factor = clip_factor(self.world.all_reduce(squared_norm), limit)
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
                bank.update(plan._replace(step=bank.every - 1, lr=0.0), measure=True)
            wait([bank.gather()])
            bank.clear_grads()
        for bank in self.sparse:
            bank.stale = True  # so that the next fetch is warmed up too

    @torch.no_grad()
    def capture(self, plan: Plan, notes: list[str]) -> None:
        """Make a CUDA graph of each update of matrices, which is dozens of small kernels, or note why not."""
        banks = [bank for bank in self.banks if isinstance(bank, MatrixBank)]

        def change(bank: Bank) -> Tensor:
            with bank.restoring():
                bank.grad.copy_(
                    torch.arange(bank.grad.numel(), device=bank.grad.device).square().sin().view_as(bank.grad)
                )
                before = bank.master.clone()
                bank.update(plan)
                return bank.master - before

        def give_up(reason: str) -> None:
            notes.append(f"not using CUDA graphs for the optimizer ({reason})")
            for bank in banks:
                bank.replays = None

        replays = Replays(give_up)
        replays.capturing = True
        for bank in banks:
            bank.replays = replays
        for bank in banks:
            try:
                with _forbidding_syncs(bank.world.device):
                    expected = change(bank)  # the first call runs without a graph
            except RuntimeError as problem:  # a fork's rule waits for the GPU
                return give_up(one_line(problem))
            error = ((change(bank) - expected).norm() / expected.norm().clamp(min=1e-20)).item()
            if bank.replays is None:
                return None
            if not error <= 0.05:
                return give_up(f"a replay differs from a plain update by {error:.2g}")
        return None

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
# 12. Data: shards of tokens, packing, and the loader

# The two formats of llm.c: how a token is stored -> the magic number and the version that start the header.
SHARD_FORMATS: dict[np.dtype, tuple[int, int]] = {np.dtype("<u2"): (20240520, 1), np.dtype("<u4"): (20240801, 7)}
SHARD_HEADER_BYTES = 1024
TOKENIZER_BYTES = 100_000_000  # the most that a tokenizer's file may have
# The SHA-256 of GPT-2's tokens with their ids, and of its merges, however a file lays them out.
_GPT2_VOCABULARY = "855ec41a9d90094ebb1189ee8082e915505cf2dfe0691a4f39da9c020f9476b2"
_GPT2_MERGES = "fd2c195f0d665139b043363895bc13aa4dc3efa28065b217b6c1de6936484e52"
_SCAN_TOKENS = 1 << 22  # a shard is read this many at a time, so that memory does not grow with it


def _tokenizer_text(source: str) -> str:
    """The tokenizer.json, or GPT-2's vocab.json, that a file, a folder or a name on the hub stands for."""
    path = Path(source)
    if path.is_dir():
        path /= "tokenizer.json" if (path / "tokenizer.json").exists() else "vocab.json"
    elif not path.exists():
        path = Path(hf_hub_download(source, "tokenizer.json"))
    require(path.stat().st_size <= TOKENIZER_BYTES, f"it is larger than the limit of {TOKENIZER_BYTES:,} bytes")
    return path.read_text("utf-8-sig")


def _vocabulary(text: str) -> dict[str, int]:
    """Token -> id, from the text of either file."""
    content = json.loads(text)
    if not isinstance(content.get("model"), dict):
        return content
    vocab = content["model"]["vocab"]  # a Unigram model lists (token, score)
    ids = vocab if isinstance(vocab, dict) else {token: i for i, (token, _) in enumerate(vocab)}
    return ids | {token["content"]: token["id"] for token in content.get("added_tokens", ())}


def _sha256(value: object) -> str:
    return hashlib.sha256(json.dumps(value, sort_keys=True).encode()).hexdigest()


def are_gpt2_tokens(vocabulary: dict[str, int]) -> bool:
    return _sha256(vocabulary) == _GPT2_VOCABULARY


def are_gpt2_merges(merges: Sequence[str | list[str]]) -> bool:
    return _sha256([pair if isinstance(pair, str) else " ".join(pair) for pair in merges]) == _GPT2_MERGES


def _tokenizer_rules(text: str) -> dict[str, Any]:
    """All in a tokenizer.json that decides which ids a text gets.

    Padding, truncation, dropout and added marks are never applied, and a special token's name is ordinary text.
    """
    content = json.loads(text, parse_float=np.float32)  # a Unigram model's scores lose their last digit when saved
    added = content.get("added_tokens") or []
    return {
        "normalizer": content.get("normalizer"),
        "pre_tokenizer": content.get("pre_tokenizer"),
        "model": content["model"] | {"dropout": None},
        "special": {token["content"]: token["id"] for token in added if token.get("special")},
        "added": [token for token in added if not token.get("special")],
    }


def is_gpt2_tokenizer(text: str) -> bool:
    """Does this tokenizer.json give every text the ids that GPT-2's does? Its tokens alone do not settle that."""
    rules = _tokenizer_rules(text)
    model = rules["model"]
    words = rules["pre_tokenizer"] or {}
    affixes = model.get("continuing_subword_prefix") or model.get("end_of_word_suffix")
    return (
        not (rules["normalizer"] or rules["added"] or affixes)
        and (words.get("type"), words.get("use_regex", True), words.get("add_prefix_space"))
        == ("ByteLevel", True, False)
        and are_gpt2_merges(model.get("merges", []))
        and are_gpt2_tokens(model["vocab"] | rules["special"])
    )


def same_tokenizer(one: str, other: str) -> bool:
    """Do two tokenizer.json give every text the same ids? The library first brings them to one layout."""
    if one == other:
        return True
    require(importlib.util.find_spec("tokenizers"), "comparing two tokenizers needs a package: pip install tokenizers")
    from tokenizers import Tokenizer

    first, second = (_tokenizer_rules(Tokenizer.from_str(text).to_str()) for text in (one, other))
    return first == second


@contextlib.contextmanager
def _reading_tokenizer(what: str) -> Iterator[None]:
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
    """GPT-2's. Its ids are in the order of its merges, so the vocabulary alone defines it."""
    version = importlib.metadata.version("tiktoken")
    recent = [int(number) for number in re.findall(r"\d+", version)[:2]] >= [0, 12]
    require(recent, f"tiktoken {version} cannot load GPT-2's tokenizer; run: pip install 'tiktoken>=0.12'")
    with _reading_tokenizer(f"GPT-2's tokenizer from {folder or 'the hub'}"):
        vocabulary = _vocabulary(_tokenizer_text(folder or hf_hub_download("openai-community/gpt2", "vocab.json")))
        require(are_gpt2_tokens(vocabulary), "its vocabulary is another")

    # The file writes a printable byte as itself, and the others as the characters from 256 up.
    printable = [byte for byte in range(256) if chr(byte).isprintable() and byte != ord(" ")]
    others = [byte for byte in range(256) if byte not in printable]
    to_byte = {256 + i: byte for i, byte in enumerate(others)}
    special = {"<|endoftext|>": vocabulary.pop("<|endoftext|>")}
    ranks = {token.translate(to_byte).encode("latin-1"): rank for token, rank in vocabulary.items()}
    return tiktoken.Encoding("gpt2", pat_str=r50k_pat_str, mergeable_ranks=ranks, special_tokens=special)


@functools.cache
def _gpt2_tokens(folder: str | None) -> list[bytes]:
    """The bytes of each, but for the document start."""
    return load_tokenizer(folder).decode_tokens_bytes(range(GPT2_VOCAB - 1))


def other_than_gpt2(text: str) -> str | None:
    """The text of a tokenizer's file, or None if it is GPT-2's tokenizer.json or vocab.json."""
    content = json.loads(text)
    if isinstance(content.get("model"), dict):
        return None if is_gpt2_tokenizer(text) else text
    require(are_gpt2_tokens(content), "it is neither GPT-2's vocab.json nor a tokenizer.json")
    return None


def _find_tokenizer(data: str, named: str | None, checkpoint: Path | None) -> tuple[str | None, dict[str, Any]]:
    """The run's tokenizer.json, or None for GPT-2's, and the settings that follow from it.

    The shards' folder, --tokenizer and a checkpoint may each name one. Those that do must agree.
    """
    texts: dict[str, str | None] = {}  # by who names it
    settings: dict[str, Any] = {}
    if (record_path := Path(data, "vocabulary.json")).exists():
        with _reading_tokenizer(str(record_path)):
            record = json.loads(record_path.read_bytes())
            own = record["tokenizer"] != "gpt2"
            settings = {name: int(record[name]) for name in ("vocab_size", "document_start") if own}
        own_path = Path(data, "tokenizer.json")
        with _reading_tokenizer(str(own_path)):
            require(own_path.is_file() or not own, "there is no such file")
            texts[f"the shards in {data}"] = _tokenizer_text(str(own_path)) if own else None
    if checkpoint:
        text = read_checkpoint(checkpoint).get("tokenizer")
        if text or saved_config(checkpoint).gpt2_vocab:  # otherwise its tokenizer is not known
            texts[str(checkpoint)] = text
    if named:
        with _reading_tokenizer(f"the tokenizer {named}"):
            texts[f"--tokenizer {named}"] = _tokenizer_text(named)

    for origin, text in texts.items():
        with _reading_tokenizer(f"the tokenizer of {origin}"):
            texts[origin] = None if text is None else other_than_gpt2(text)
    for (one, its), (other, others) in itertools.pairwise(texts.items()):
        with _reading_tokenizer(f"the tokenizers of {one} and {other}"):
            same = same_tokenizer(its, others) if its and others else its == others
        require(same, f"{one} and {other} have different tokenizers; prepare the data with the same one")
    text = next(iter(texts.values()), None)
    if not text:
        return None, {}
    if not settings and not checkpoint:
        settings["vocab_size"] = max(_vocabulary(text).values()) + 1
        special = [token["id"] for token in json.loads(text).get("added_tokens", ()) if token.get("special")]
        settings["document_start"] = special[0] if len(special) == 1 else None
    return text, settings | {"own_tokenizer": True, "prefix_loss": False}  # the prefixes are those of GPT-2's tokens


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


_WHITE_SPACE = "".join(filter(str.isspace, map(chr, range(0x3001)))).replace(
    "\x1c\x1d\x1e\x1f", ""
)  # as Unicode has it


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
    spellings = map(_plain_spelling, _gpt2_tokens(folder))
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
    return build_pair_mask(config.padded_vocab, _gpt2_tokens(config.tokenizer)).to(device)


_AS_MASK_CHILD = "--pair-mask-child"  # in place of a run's flags; the number of a pipe to write to follows it
_MASK_PATIENCE = 60  # seconds that the last validation waits for that child


def _be_mask_child(pipe: int) -> int:
    mask = build_pair_mask(*pickle.load(sys.stdin.buffer))
    with open(pipe, "wb") as out:
        out.write(mask.numpy().data)
    return 0


class PairMaskBuilder:
    """Builds the pair mask beside the steps: once, on rank 0, which also uploads it as soon as it is done.

    That takes a child process, since in a thread so much pure Python would hold up the steps. The child is started
    afresh, because a fork of so large a process would hold them up too.
    """

    def __init__(self, config: Config, world: World, notes: list[str]) -> None:
        """It only takes memory here. The work lies between `start` and `finish`, and so on the clock."""
        self.config = config
        self.world = world
        self.notes = notes
        self.child: subprocess.Popen[bytes] | None = None
        shape = config.padded_vocab, config.padded_vocab // 8
        self.mask = self.on_host = torch.empty(shape, dtype=torch.uint8, device=world.device)
        self.stream = None
        if world.rank == 0 and world.device.type == "cuda":
            self.on_host = torch.empty(shape, dtype=torch.uint8, pin_memory=True)
            self.stream = torch.cuda.Stream()  # so that the upload overlaps the steps
            self.stream.wait_stream(torch.cuda.current_stream())

    def start(self) -> None:
        if self.world.rank == 0:
            self.received = in_background(self.world, self._receive)

    def _receive(self) -> None:
        from_child, to_parent = os.pipe()
        with tempfile.TemporaryDirectory() as folder, open(from_child, "rb") as pipe:
            try:
                script = Path(folder, "pair_mask_child.py")  # the run's own file may have been edited since its start
                script.write_text(own_source(), "utf-8")
                self.child = subprocess.Popen(
                    [sys.executable, script, _AS_MASK_CHILD, str(to_parent)],
                    stdin=subprocess.PIPE,
                    stdout=subprocess.DEVNULL,
                    stderr=subprocess.DEVNULL,
                    pass_fds=[to_parent],
                    env=os.environ | {"PYTHONPATH": os.pathsep.join(sys.path)},  # for whatever a fork imports
                )
            finally:
                os.close(to_parent)
            with self.child, typing.cast(Any, self.child.stdin) as to_child:
                pickle.dump((self.config.padded_vocab, _gpt2_tokens(self.config.tokenizer)), to_child)
                to_child.flush()
                size = pipe.readinto(self.on_host.numpy().data)
        require(size == self.on_host.nbytes, f"it ended with status {self.child.returncode}")
        if self.stream is not None:
            with torch.cuda.stream(self.stream):
                self.mask.copy_(self.on_host, non_blocking=True)

    def finish(self) -> Tensor:
        """The mask, on every rank's device."""
        if self.world.rank == 0:
            try:
                self.received.result(_MASK_PATIENCE)
            except Exception as problem:  # then build it here, where an error shows
                self.stop()
                self.notes.append(f"not using a child process for the pair mask ({one_line(problem)})")
                self.mask = pair_mask(self.config, self.world.device)
            if self.stream is not None:
                torch.cuda.current_stream().wait_stream(self.stream)
        if self.world.connected:
            dist.broadcast(self.mask, 0)
        return self.mask

    def stop(self) -> None:
        """A run that ends early leaves no process behind."""
        if self.child is not None:
            self.child.kill()


def mask_if_it_holds(mask: Tensor | None, tokens: np.ndarray, notes: list[str]) -> Tensor | None:
    """Text that was encoded in pieces, or by another tokenizer, has pairs that the mask would charge 69 for."""
    if mask is None:
        return None
    broken = 0
    for start in range(0, len(tokens) - 1, _SCAN_TOKENS):
        run = torch.from_numpy(tokens[start : start + _SCAN_TOKENS + 1].astype(np.int64)).to(mask.device)
        broken += int((mask[run[:-1], run[1:] // 8] >> run[1:] % 8 & 1).sum())
    if broken:
        notes.append(f"pair mask: left off, since GPT-2's tokenizer would not write {broken} of the validation's pairs")
        return None
    notes.append("pair mask: applied to the last val_loss; it rules out none of the validation's pairs")
    return mask


def token_dtype(vocab_size: int) -> np.dtype:
    """The narrowest in which a shard can hold such a vocabulary."""
    return np.dtype("<u2" if vocab_size <= 2**16 else "<u4")


def shard_header(count: int, vocab_size: int = GPT2_VOCAB) -> bytes:
    """What precedes a shard's `count` tokens."""
    words = [*SHARD_FORMATS[token_dtype(vocab_size)], count]
    return np.array(words, "<i4").tobytes().ljust(SHARD_HEADER_BYTES, b"\0")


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


def validation_tokens(config: Config) -> int:
    path = find_shards(config, "val")[0]
    available = len(open_shard(path)) - 1
    require(available, f"{path} holds one token, so there is nothing to predict")
    return min(config.val_tokens, available)


class MicroBatch(NamedTuple):
    inputs: np.ndarray  # (T,)
    targets: np.ndarray  # (T,): the token after each input
    starts: np.ndarray  # of its documents
    candidates: np.ndarray | None = None  # of a sampled softmax, in rising order
    drawn: np.ndarray | None = None  # for a sampled gradient of the LM head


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


class OutOfData(Exception):
    pass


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
        self.negatives = 20_011 * np.arange(vocab) % vocab  # a permutation, since that number is a prime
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
        tokens = self.tokens[self.scanned : self.scanned + _SCAN_TOKENS]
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
        if plan.sampled_head_grad and not any(length % 4 for length in plan.micro_tokens):
            draw = len(plan.micro_tokens) * plan.step + index
            micro = micro._replace(drawn=head_grad_positions(len(micro.inputs), draw))
        return micro._replace(candidates=self.candidates(micro.targets, plan.candidates, index))

    def candidates(self, targets: np.ndarray, size: int, index: int = 0) -> np.ndarray | None:
        """The tokens of a sampled softmax: every target, any gate, and negatives. None means the full softmax.

        Negatives are taken in order from one fixed permutation of the vocabulary, so all are sampled about equally.
        Micro-batch number `index` has its own cursor in it, which moves further than it needs to, as in the record.
        """
        vocab = self.config.padded_vocab
        if size == vocab:
            return None
        chosen = np.zeros(vocab, bool)
        chosen[targets] = True
        if self.config.recipe.pointer:
            chosen[self.config.vocab_size] = True
        distinct = int(chosen.sum())
        size = next(larger for larger in softmax_sizes(self.config) if larger >= max(size, distinct))
        if size == vocab:
            return None
        cursor = self.at.cursors[index]
        upcoming = self.negatives.take(np.arange(cursor, cursor + size), mode="wrap")
        taken = np.flatnonzero(~chosen[upcoming])[: size - distinct]
        chosen[upcoming[taken]] = True
        if len(taken):
            cursor = (cursor + min(vocab, int(1.7 * len(taken)) + 256)) % vocab
            self.at.cursors = (*self.at.cursors[:index], cursor, *self.at.cursors[index + 1 :])
        return np.flatnonzero(chosen)


class Work(NamedTuple):
    """One rank's part of a step, on its device."""

    batches: list[Batch]
    route: Route | None  # with an n-gram table


def _capacity(needed: int, usual: int) -> int:
    """The length to pad to. Nearly every batch fits the usual one, and so shares a CUDA graph."""
    while usual < needed:
        usual *= 2
    return usual


def _distinct(values: np.ndarray, limit: int) -> np.ndarray:
    """np.unique for values below a small limit, without a sort."""
    present = np.zeros(limit, bool)
    present[values] = True
    return np.flatnonzero(present)


def _distinct_and_inverse(values: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """np.unique(return_inverse=True), several times faster: it would be half of the loader's work."""
    limit = int(values.max(initial=0)) + 1
    if limit <= 16 * values.size:
        distinct = _distinct(values, limit)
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

    `padded` makes the shapes of training batches depend on the plan alone, as CUDA graphs need.
    """

    def __init__(self, config: Config, world: World, prefixes: Prefixes | None = None, padded: bool = False) -> None:
        self.config = config
        self.world = world
        self.prefixes = prefixes
        self.padded = padded
        self._uploaded: dict[Any, Tensor] = {}
        self.shards: dict[str, list[int]] | None = None  # the fingerprints that the run began with, if it has any
        self._val: np.ndarray | None = None
        self._rounds_at_once = 1 if world.device.type == "cpu" else 8  # of a validation
        self._prepared: dict[int, Future[list[Work]]] = {}  # a validation's first rounds, by its step
        # After a resume in the middle of a cycle: for each rank, the rows whose gradients wait, by kind of table.
        self.carried: dict[str, list[np.ndarray]] = {}

        groups = config.recipe.groups
        self._table_group = group_of("ngram.table", groups) if config.ngram else None
        paces = {
            (UPDATE_RULES[group.optimizer].every, group.slows)
            for group in groups.values()
            if group.sparse or group == self._table_group
        }
        # Sparse tables share the n-gram table's cycles, or else travel whole.
        self._routes_tokens = world.connected and len(paces) == 1 and any(group.sparse for group in groups.values())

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
        return _upload(array, self.world.device)

    def rows(self, indices: np.ndarray, usual: int | None = None) -> Rows:
        """Given their usual number, the distinct rows are padded with ones that no position reads."""
        distinct, inverse = _distinct_and_inverse(indices)
        if usual:
            distinct = np.resize(distinct, _capacity(len(distinct), usual))
        return Rows(self.upload(distinct.astype(np.int32)), self.upload(inverse.astype(np.int32)))

    def targets(self, micros: Sequence[MicroBatch], plan: Plan | None) -> Targets:
        """The next token or, given a plan, the training targets: the next few tokens and the next one's prefix."""
        next_tokens = np.concatenate([micro.targets for micro in micros])
        columns, weights = [next_tokens], [1.0]  # -1 stands for no target
        if plan is not None:
            assert self.prefixes is not None
            for k in range(1, len(plan.future_weights)):
                columns.append(np.concatenate([np.append(micro.targets, [-1] * k)[k:] for micro in micros]))
            weights = list(plan.future_weights)
            if plan.prefix_weight:
                columns.append(self.prefixes[next_tokens])
                weights.append(plan.prefix_weight)
        ids = np.stack(columns, 1).astype(np.int64)
        if self.config.loss_below is not None:
            ids[ids >= self.config.loss_below] = -1

        gate = self.config.vocab_size if self.config.recipe.pointer else None
        candidates = micros[0].candidates
        if candidates is not None:
            if gate is not None:  # it goes last, since a CUDA graph would not follow it from place to place
                candidates = np.append(candidates[candidates != gate], gate)
                gate = -1
            slots = np.full(self.config.padded_vocab + 1, -1)  # the extra slot maps -1 to itself
            slots[candidates] = np.arange(len(candidates))
            ids = slots[ids]
        drawn = [micro.drawn for micro in micros if micro.drawn is not None]
        return Targets(
            ids=self.upload(np.where(ids >= 0, ids, ids[:, :1].clip(0))),  # one id for all gaps would crowd its row
            weights=self.upload(np.where(ids >= 0, np.array(weights, np.float32), np.float32(0))),
            candidates=None if candidates is None else self.upload(candidates),
            gate=gate,
            drawn=self.upload(np.concatenate(drawn)) if drawn else None,
        )

    def _route_rows(self, by_rank: Sequence[Sequence[np.ndarray]], table_rows: int) -> tuple[Route, np.ndarray]:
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
        served = [_distinct(part, len(distinct)) for part in np.split(inverse, ends[:-1])]  # indices into `distinct`
        route = Route(
            served=Rows(self.upload(distinct), self.upload(np.concatenate(served, dtype=np.int32))),
            sent=[len(rows) for rows in served],
            received=np.diff(np.searchsorted(wanted, shard * np.arange(self.world.size + 1))).tolist(),
            wanted=self.upload(wanted),
        )
        return route, slots

    def _route_cycle(
        self, steps: Sequence[Sequence[MicroBatch]], training: bool, carried: dict[str, list[np.ndarray]]
    ) -> tuple[Route, np.ndarray]:
        ranks = self.world.size
        inputs = [[micro.inputs for micros in steps for micro in micros[rank::ranks]] for rank in range(ranks)]

        def with_carried(by_rank: list[list[np.ndarray]], kind: str) -> list[list[np.ndarray]]:
            return [[*rows, *carried.get(kind, [])[rank : rank + 1]] for rank, rows in enumerate(by_rank)]

        hashes = [[hash_tokens(self.config, self.classes[tokens])[0] for tokens in runs] for runs in inputs]
        shard = math.ceil(self.config.ngram_rows / ranks)
        places = [[dealt(rows, ranks, shard) for rows in arrays] for arrays in with_carried(hashes, "ngram")]
        route, slots = self._route_rows(places, self.config.ngram_rows)
        if training and self._routes_tokens:
            ids = [[_distinct(tokens, self.config.padded_vocab) for tokens in runs] for runs in inputs]
            route = route._replace(tokens=self._route_rows(with_carried(ids, "tokens"), self.config.padded_vocab)[0])
        return route, slots[: sum(rows.size for rows in hashes[self.world.rank])].reshape(
            -1, len(self.config.recipe.hashes)
        )

    def _batch(self, micros: Sequence[MicroBatch], slots: np.ndarray | None, plan: Plan, training: bool) -> Batch:
        """Micro-batches end to end, as one forward pass."""
        padded = self.padded and training
        tokens = np.concatenate([micro.inputs for micro in micros])
        length = len(tokens)

        lengths = tuple(len(micro.inputs) for micro in micros)
        offsets = itertools.accumulate(lengths, initial=0)
        documents = np.concatenate([*(m.starts + offset for m, offset in zip(micros, offsets, strict=False)), [length]])
        limit = plan.longest_document  # of what attention meets
        if training and self.config.attention_cut:
            cut = max(1, round(self.config.attention_cut * self.config.window_unit))
            limit = min(limit, cut)
            pieces = (range(start, end, cut) for start, end in itertools.pairwise(documents.tolist()))
            documents = np.array([*itertools.chain(*pieces), length])
        longest = int(np.diff(documents).max())
        position = np.concatenate([np.arange(count) for count in lengths])

        reach = None
        if self.config.recipe.pointer:
            next_tokens = np.concatenate([micro.targets for micro in micros])
            document_start = np.repeat(documents[:-1], np.diff(documents))
            earliest = np.maximum(document_start, np.arange(length) - pointer_lookback(self.config, position, training))
            reach = Reach(*(self.upload(x.astype(np.int32)) for x in (tokens, next_tokens, earliest)))

        if padded:
            # With empty documents, each of which costs FlashAttention as many blocks as the longest. So there is room
            # for no more than the records have: 64, 96 and 128 in their three sizes of micro-batch.
            longest = max(longest, limit)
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
            reach=reach,
        )

    def work(self, micros: Sequence[MicroBatch], plan: Plan, training: bool = False) -> Work:
        """This rank's part of a step's micro-batches."""
        return self._cycle_work([micros], [plan], training, carried={})[0]

    def _cycle_work(
        self, steps: Sequence[Sequence[MicroBatch]], plans: Sequence[Plan], training: bool,
        carried: dict[str, list[np.ndarray]],
    ) -> list[Work]:  # fmt: skip
        """The same for the steps of one cycle, which share a route."""
        route, slots = self._route_cycle(steps, training, carried) if self.config.ngram else (None, None)
        works = []
        done = 0  # tokens
        for micros, plan in zip(steps, plans, strict=True):
            mine = micros[self.world.rank :: self.world.size]
            batches = []
            for first in range(0, len(mine), self.config.fuse):
                fused = mine[first : first + self.config.fuse]
                length = sum(len(micro.inputs) for micro in fused)
                its_slots = None if slots is None else slots[done : done + length]
                batches.append(self._batch(fused, its_slots, plan, training))
                done += length
            works.append(Work(batches, route))
        return works

    def _paths(self, kind: str) -> list[Path]:
        if self.shards is None:
            return find_shards(self.config, kind)
        return sorted(Path(self.config.data, name) for name in self.shards if kind in name)

    def _require_unchanged(self, path: Path) -> None:
        same = self.shards is None or _still_is(self.config, path, self.shards[path.name])
        require(same, f"{path} has changed since the run began; put it back, and resume")

    def validation_tokens(self) -> np.ndarray:
        """A run keeps them in memory, so that all its validations score the same."""
        if self._val is None or self.shards is None:
            path = self._paths("val")[0]
            self._val = open_shard(path)[: self.config.val_tokens + 1].copy()
            self._require_unchanged(path)
        return self._val

    def _cycles(self, plans: Iterable[Plan]) -> Iterator[list[Plan]]:
        """The plans, cut after each update of the n-gram table. Without that table, each is a cycle."""
        cycle = []
        for plan in plans:
            cycle.append(plan)
            if self._table_group is None or is_due(self._table_group, plan):
                yield cycle
                cycle = []
        if cycle:
            yield cycle

    def training(self, plans: Iterable[Plan], position: Position) -> Iterator[tuple[Plan, Work, Position]]:
        """Each plan with its work and the position after it, prepared several cycles ahead.

        Packing goes in order, on one thread. The rest is numpy, which lets several threads run at once.
        """
        paths = self._paths("train")
        packer = Packer(self.config, paths, position)

        def pack(cycle: list[Plan]) -> list[tuple[list[MicroBatch], Position]]:
            first = packer.at.shard
            self._require_unchanged(paths[first % len(paths)])  # before too: to read a map that was cut short is fatal
            try:
                return [(packer.step(plan), replace(packer.at)) for plan in cycle]
            finally:
                for shard in range(first, packer.at.shard + 1):
                    self._require_unchanged(paths[shard % len(paths)])

        def prepare(cycle: list[Plan], packed: Future[Any], carried: Any) -> list[tuple[Plan, Work, Position]]:
            steps, reached = zip(*packed.result(), strict=True)
            return list(zip(cycle, self._cycle_work(steps, cycle, True, carried), reached, strict=True))

        def submit(cycle: list[Plan]) -> Future[list[tuple[Plan, Work, Position]]]:
            carried, self.carried = self.carried, {}
            return preparing.submit(prepare, cycle, packing.submit(pack, cycle), carried)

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

    def _validation_round(self, runs: list[np.ndarray], plan: Plan) -> Work:
        return self.work([unpacked(self.config, run) for run in runs], plan)

    def prepare_validation(self, plan: Plan) -> Future[list[Work]]:
        """Start on a validation's first rounds, in the background. On 8 GPUs those are all of the records' one."""
        rounds = self.validation(self.validation_tokens())[: self._rounds_at_once]
        prepared = in_background(self.world, lambda: [self._validation_round(runs, plan) for runs in rounds])
        self._prepared[plan.step] = prepared
        return prepared

    def validation_work(self, plan: Plan, warmup: bool = False) -> Iterator[Work]:
        rounds = self.validation(self.validation_tokens())
        if warmup and len(rounds) > 2:
            rounds = [rounds[0], rounds[-1]]  # the full shape, and the short last one
        elif plan.step in self._prepared:
            prepared = self._prepared.pop(plan.step).result()
            rounds = rounds[len(prepared) :]
            while prepared:
                yield prepared.pop(0)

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


def in_background(world: World, job: Callable[[], Any]) -> Future[Any]:
    """Start a job on a thread of its own."""
    pool = thread_pool(world, 1)
    result = pool.submit(job)
    pool.shutdown(wait=False)
    return result


########################################################################################################################
# PART III. OPERATION
########################################################################################################################

# ----------------------------------------------------------------------------------------------------------------------
# 13. Checks


class UsageError(Exception):
    """Something the user can put right. It is shown as one line, with no traceback."""


def require(holds: object, message: str) -> None:
    if not holds:
        raise UsageError(message)


def flag(name: str) -> str:
    return "--" + name.replace("_", "-")


LONGEST_HASH = 16  # tokens


def _check_layers(table: Sequence[Layer]) -> None:
    """Every field that is set must take effect."""
    require(len(table) >= 2, "the recipe needs at least two layers")
    saved: set[str] = set()
    for index, layer in enumerate(table):
        where = f"the recipe's layers.{index}"
        require(layer.mlp or not layer.second_mlp, f"{where} has a second MLP but no first")
        require(layer.mlp or not layer.experts, f"{where} has experts, but no MLP whose place they could take")
        require(not (layer.narrow_qk and layer.key_shift), f"{where}: a narrow key has no unrotated half to shift")
        require(not (layer.mudd and layer.skip_from), f"{where} has MUDD, which takes the place of its skip")
        if not layer.attention:
            for name in (
                "window",
                "paired",
                "key_shift",
                "value_embed",
                "xsa",
                "reads",
                "narrow_qk",
                "narrow_v",
                "mudd",
            ):
                unset = getattr(layer, name) == getattr(Layer, name)
                require(unset, f"{where} sets {name}, which needs attention; drop that, or attention=False")
        for source in (layer.reads, layer.skip_from, "middle" if layer.mudd else None):
            require(
                not source or source in saved, f'{where} reads "{source}"; add that to the save_as of an earlier row'
            )
        saved.update(layer.save_as)

    for source in ("early", "middle", "late"):
        require(source in saved, f'the output reads "{source}"; add that to the save_as of one of the recipe\'s layers')
    with_mudd = sum(layer.mudd for layer in table)
    require(with_mudd <= 1, f"the recipe has MUDD in {with_mudd} layers; at most one may have it")


def _check_stages(config: Config) -> None:
    stages = config.recipe.stages
    require(len(stages) >= 2, "the recipe needs at least two stages, since the last is the extension")
    require(stages[-1].duration == 1, "the last stage lasts --extension-steps; set that, and drop its duration")
    require(-len(stages) <= config.recipe.untie_stage < len(stages), "the recipe's untie_stage is none of its stages")
    final_window = config.recipe.final_long_window * config.window_unit
    require(1 <= final_window <= LIMITS["windows"], f"final_long_window must be from 1 to {LIMITS['windows']} tokens")
    require(min(config.recipe.step_counts.values()) > 0, "the recipe's step_counts must be above 0")
    for index, stage in enumerate(stages):
        where = f"the recipe's stages.{index}"
        for name in ("longest_document", "short_window", "long_window"):
            tokens = round(getattr(stage, name) * config.window_unit)
            require(0 < tokens <= LIMITS["windows"], f"{where}.{name} must be from 1 to {LIMITS['windows']} tokens")
        require(stage.batch <= 64, f"{where}.batch must be at most 64")
        require(stage.duration > 0, f"{where}.duration must be above 0")
        weights = itertools.chain(*stage.future_weights, stage.prefix_weight)
        require(min(weights) >= 0, f"{where}: its future_weights and prefix_weight must be at least 0")
        require(stage.lr >= 0, f"{where}.lr must be at least 0")
        require(0 < len(stage.future_weights) < 16, f"{where}.future_weights must be for 1 to 15 tokens")
        require(
            stage.batch > 0 and min(micro_batch_lengths(config, stage)), f"{where}.batch leaves a micro-batch empty"
        )
        require(min(stage.candidates, default=0) >= 0, f"{where}.candidates must be indices into --candidates")
    if config.sampled_softmax:
        sizes = 1 + max((index for stage in stages for index in stage.candidates), default=-1)
        require(sizes, "--sampled-softmax: no stage of this recipe samples; use --preset record92")
        require(len(config.candidates) == sizes, f"--candidates: give {sizes} sizes")


def _check_hashes(config: Config) -> None:
    require(config.recipe.hashes, "the recipe has no hashes; pass --no-bigram to go without")
    for index, hash_ in enumerate(config.recipe.hashes):
        where = f"the recipe's hashes.{index}"
        for factors in (hash_.row_factors, hash_.sign_factors):
            valid = 0 < len(factors) <= LONGEST_HASH and all(0 < factor < 2**40 for factor in factors)
            require(valid, f"{where} needs 1 to {LONGEST_HASH} factors of each kind, above 0 and below 2^40")
        require(0 <= hash_.region[0] < hash_.region[1] <= 1, f"{where}.region must be two rising numbers from 0 to 1")
        start, end = (int(fraction * config.table_rows) for fraction in hash_.region)
        require(end - start >= 2, f"{where} gets fewer than 2 rows; raise --{config.recipe.table}-rows")


def _check_mechanisms(config: Config) -> None:
    recipe = config.recipe
    rounds = " or ".join(map(str, ANVIL_STEPS))
    require(recipe.anvil_rounds in ANVIL_STEPS, f"the recipe's anvil_rounds must be {rounds}")
    require(0 <= recipe.experts <= MOST_EXPERTS, f"the recipe's experts must be from 0 to {MOST_EXPERTS}")
    require(recipe.balance_weight >= 0, "the recipe's balance_weight must be at least 0")
    for name in ("pointer_block", "val_pointer_block"):
        tokens = round(getattr(recipe, name) * config.window_unit)
        require(0 < tokens <= LIMITS["windows"], f"the recipe's {name} must be from 1 to {LIMITS['windows']} tokens")


def _leaves_master_behind(rule: UpdateRule, config: Config) -> bool:
    """The model reads the weight, and checkpoints keep the master, so a rule for matrices must move both."""
    with torch.device("cpu"):
        weight, master, grad = torch.ones(3, 1, 16, 16)
        half = torch.full((1, 1, 1), 0.5)
        parameters = Parameters(weight, master, grad.tril(), rule.state(torch.zeros(1, 16, 16)), *[half] * 6)
        with contextlib.suppress(Exception):  # a fork's rule may need a GPU
            rule.step(parameters, config, Now(*torch.full((len(Now._fields),), 0.5)))
    return not torch.allclose(weight, master, equal_nan=True)


def _check_groups(config: Config) -> None:
    recipe = config.recipe
    for name, group in recipe.groups.items():
        where = f"the recipe's groups.{name}"
        known = group.optimizer in UPDATE_RULES
        require(known, f'{where} names the optimizer "{group.optimizer}"; UPDATE_RULES has {", ".join(UPDATE_RULES)}')
        require(all(0 <= beta < 1 for beta in group.betas), f"{where}.betas must be at least 0 and below 1")
        for cell in ("lr_mul", "wd_mul"):
            require(0 <= getattr(group, cell) <= 1e6, f"{where}.{cell} must be at least 0 and at most 1e6")
        require(group.blend in (None, *recipe.blends), f'{where} names the blend "{group.blend}", which it lacks')
    for name in {group.optimizer for group in recipe.groups.values()}:
        behind = UPDATE_RULES[name].takes == "matrices" and _leaves_master_behind(UPDATE_RULES[name], config)
        require(not behind, f'the rule "{name}" must change p.master, and end with p.weight.copy_(p.master)')
    for name, blend in recipe.blends.items():
        unknown = set(blend.shares) - set(recipe.averages)
        require(not unknown, f"the recipe's blends.{name} names averages that it lacks: {', '.join(unknown)}")
    for name, average in recipe.averages.items():
        require(average.every is None or average.every > 0, f"the recipe's averages.{name}.every must be above 0")
    blended = any(group.blend for group in recipe.groups.values())
    require(
        blended or not config.average_weights, "--average-weights: this recipe has no blends; use --preset record92"
    )


def _require_a_group_for_each(model: GPT) -> None:
    """For parameters that have no group, say which rows would give them one."""
    recipe = model.config.recipe
    matrices: dict[str, bool] = {}
    others: dict[str, bool] = {}
    for name, parameter in model.named_parameters():
        if not matching_groups(name, recipe.groups):
            hidden_matrix = parameter.ndim == 2 and min(parameter.shape) > GATE_CHANNELS and "embed" not in name
            (matrices if hidden_matrix else others)[re.sub(r"^blocks\.\d+\.", "", name)] = True
    rows = []
    if matrices:
        like = _group_or_none("mlp.up", recipe.groups) or Group("", "muon", (0, 0.9))
        blend = f', blend="{like.blend}"' if like.blend else ""
        rows.append(
            f'"new_matrices": Group("{" ".join(matrices)}", "{like.optimizer}", betas=(0, 0.9), wd_mul=1{blend}),'
        )
    if others:
        rows.append(f'"new_others": Group("{" ".join(others)}", "adam", betas=(0.9, 0.95)),')
    require(not rows, f"some parameters have no optimizer group; add to the groups of {recipe.name}: {' '.join(rows)}")


def _setting_rules(c: Config) -> dict[str, tuple[object, str]]:
    """Setting -> whether it is possible, and the rule."""
    sizes = list(c.candidates)
    repeats_itself = c.loop_carry == "restart" and c.loop_gate == "none" and c.loop_passes > 1
    return {
        "heads": (c.heads % 2 == 0, "must be even, since heads are paired"),
        "head_dim": (c.head_dim % 8 == 0 and c.head_dim <= 256, "must be a multiple of 8, at most 256"),
        "windows": (len(c.windows) in (0, 2), "must be two numbers, the short window and the long one"),
        "earlier_windows": (
            not c.earlier_windows or (c.windows and len(c.earlier_windows) % 2 == 0),
            "must be pairs of a short window and a long one, and needs --windows",
        ),
        "loop_gate_init": (c.loop_gate_init <= 10, "must be from -10 to 10"),
        "attention_scale": (c.attention_scale > 0, "must be above 0"),
        "narrow_attention_scale": (c.narrow_attention_scale > 0, "must be above 0"),
        "mix_groups": (c.dim % (c.mix_groups or 1) == 0, f"must divide the width, {c.dim}"),
        "short_average_rate": (c.short_average_rate is None or 0 < c.short_average_rate <= 1, "must be in (0, 1]"),
        "document_start": (c.start_token < c.vocab_size, f"must be below --vocab-size {c.vocab_size}"),
        "bigram_dim": (not c.bigram or c.bigram_dim <= c.dim, f"must be at most the width, {c.dim}"),
        "loop_start": (c.loop_start <= 1, "must be from 0 to 1"),
        "loop_carry": (
            not repeats_itself,
            "with --loop-gate none every pass repeats the same work; use --loop-carry continue or another gate",
        ),
        "extension_steps": ((c.extension_steps or 0) <= c.steps - 3, f"must be at most {c.steps - 3}"),
        "warmup_frac": (c.warmup_frac <= 1, "must be from 0 to 1"),
        "cooldown_frac": (c.cooldown_frac <= 1, "must be from 0 to 1"),
        "momentum": (c.momentum < 1, "must be below 1"),
        "momentum_floor": (c.momentum_floor < 1, "must be below 1"),
        "step_tokens": (c.step_tokens % 128 == 0, "must be a multiple of 128"),
        "micro_batches": (16 * c.micro_batches <= c.step_tokens, f"must be at most {c.step_tokens // 16}"),
        "prefix_loss": (c.gpt2_vocab or not c.prefix_loss, f"needs GPT-2's vocabulary, --vocab-size {GPT2_VOCAB}"),
        "candidates": (sizes == sorted(sizes) and not any(n % 16 for n in sizes), "must be rising multiples of 16"),
        "run_id": (
            c.run_id is None or re.fullmatch(r"\w[\w.=+,@ -]{0,199}", c.run_id),
            "must be a file name of letters, digits and . = + , @ - _",
        ),
    }


# The most that each setting may be: far above any use, and low enough that a slip of the finger is refused at once.
LIMITS: dict[str, float] = dict(
    heads=256, mlp_dim=2**18, mlp_ratio=64, expert_dim=2**16, pointer_dim=256, depth=256, rope_base=1e12, softcap=1e6,
    attention_scale=1e3, narrow_attention_scale=1e3, windows=2**24, earlier_windows=2**24, val_window=2**24,
    bigram_rows=2**28, sign_rows=2**20, loop_passes=256, loop_min_passes=256, loop_backprop=256, loop_gate_rank=4096,
    steps=1_000_000, step_tokens=2**26, micro_batches=4096, window_unit=2**14, attention_cut=2**16,
    vocab_size=2**20, candidates=2**20, val_tokens=2**32, val_micro_tokens=2**22, lr_scale=1e6, head_lr_scale=1e6,
)  # fmt: skip
MOST_ROWS = dict(layers=256, stages=64, hashes=8, groups=256, averages=16, blends=64)  # of a recipe's tables
MOST_EXPERTS = 256  # their tokens are sorted by one byte


def check_config(config: Config) -> None:
    for item in fields(config):
        value, least = getattr(config, item.name), item.metadata.get("least")
        for number in value if isinstance(value, tuple) else [value]:
            valid = least is None or number is None or least <= number < 2**63
            require(valid, f"{flag(item.name)} {number}: must be a number of at least {least}")
            most = LIMITS.get(item.name)
            require(
                most is None or number is None or number <= most, f"{flag(item.name)} {number}: the limit is {most}"
            )
    for table, most in MOST_ROWS.items():
        require(len(getattr(config.recipe, table)) <= most, f"the recipe may have at most {most} {table}")
    for name, (holds, rule) in _setting_rules(config).items():
        require(holds, f"{flag(name)} {getattr(config, name)}: {rule}")
    _from_data(Recipe, _recipe_data(config.recipe), "")  # a fork's tables must have the types that they promise
    _check_layers(config.recipe.layers)
    _check_stages(config)
    _check_hashes(config)
    _check_groups(config)
    _check_mechanisms(config)
    loop_span(config)


def idle_settings(c: Config) -> dict[str, str]:
    """The settings that change nothing in this run, each with what it would need."""
    attending = [layer for layer in layer_table(c) if layer.attention]
    groups = c.recipe.groups.values()
    has_slow_average = any("slow" in UPDATE_RULES[group.optimizer].state(torch.zeros(1, 1, 1)) for group in groups)
    gated, looped = c.loop_gate != "none", c.loop_passes > 1
    needs = {
        "mlp_ratio": (c.mlp_dim is None, "--mlp-dim unset"),
        "expert_dim triton_experts": (any(layer.experts for layer in layer_table(c)), "a layer with experts"),
        "pointer_dim triton_pointer": (c.recipe.pointer, "the copy pointer"),
        "attention_scale": (any(not layer.narrow_qk for layer in attending), "a layer with wide q and k"),
        "narrow_attention_scale": (any(layer.narrow_qk for layer in attending), "a layer with narrow q and k"),
        "bigram_rows": (c.bigram and not c.ngram, "a bigram table; an n-gram table has --ngram-rows"),
        "ngram_rows": (c.ngram, "an n-gram table; a bigram table has --bigram-rows"),
        "bigram_dim sign_rows": (c.bigram, "the bigram hash"),
        "mix_groups": (c.wide_output, "--wide-output"),
        "loop_layers": (gated or looped, "the loop"),
        "loop_min_passes loop_backprop loop_carry loop_start": (looped, "--loop-passes 2 or more"),
        "loop_gate_init loop_norm": (gated, "a --loop-gate"),
        "loop_gate_rank": (c.loop_gate == "gru", "--loop-gate gru"),
        "warmup_frac": (not 0 < c.warmup_frac * c.steps <= 1, "more than one step of warm-up"),
        "cooldown_shape": (c.cooldown_frac > 0, "a --cooldown-frac above 0"),
        "momentum_warmup momentum_cooldown": (c.momentum_floor != c.momentum, "a --momentum other than its floor"),
        "slow_average_from": (has_slow_average, "ANVIL"),
        "slow_tables_from": (any(group.slows for group in groups), "a group that slows"),
        "candidates": (c.sampled_softmax, "a sampled softmax"),
        "long_average_steps short_average_steps short_average_rate": (c.average_weights, "averaged weights"),
        "whole_steps": (c.long_documents == "cut", "--long-documents cut"),
    }
    return {name: need for names, (holds, need) in needs.items() if not holds for name in names.split()}


def _asks_for_fp8(config: Config) -> bool:
    return config.precision == "fp8" or (config.precision == "auto" and wants_gpu(config.device))


def _what_a_cell_needs(config: Config, path: str) -> str | None:
    """The same for a cell of the recipe, such as groups.ngram.lr_mul."""
    table, key, cell, *_ = *path.split("."), "", ""
    if table == "layers" and key and int(key) not in table_rows_in_use(config):
        return f"that row, which --depth {config.depth} leaves out"
    if table == "layers" and cell in ("x0", "bigram", "head_gate"):
        layer = config.recipe.layers[int(key)]
        if not (layer.attention or (layer.mixed and cell != "head_gate")):
            return "attention in that layer"
    if table in ("hashes", "table", "token_classes") and not config.bigram:
        return "the bigram hash"
    if table in ("token_classes", "pair_mask") and getattr(config.recipe, table) and not config.gpt2_vocab:
        return "GPT-2's tokenizer"
    if table.endswith("pointer_block") and not config.recipe.pointer:
        return "the copy pointer"
    if table == "layers" and cell == "experts" and not config.recipe.experts:
        return "the recipe's experts above 0"
    if table == "experts" and not any(config.recipe.layers[row].experts for row in table_rows_in_use(config)):
        return "a layer with experts"
    if table == "balance_weight" and not any(layer.experts for layer in layer_table(config)):
        return "a layer with experts"
    if table == "anvil_rounds" and not any("anvil" in group.optimizer for group in config.recipe.groups.values()):
        return "ANVIL"
    if (table in ("averages", "blends") or cell == "blend") and not config.average_weights:
        return "averaged weights"
    if table == "step_counts" and key not in ("", "steps") and getattr(config, key) is not None:
        return f"{flag(key)} unset"
    if table == "stages" and cell == "candidates" and not config.sampled_softmax:
        return "--sampled-softmax"
    if table == "stages" and cell.startswith("prefix") and (config.prefix_loss is False or not config.gpt2_vocab):
        return "the prefix loss"
    if (table == "final_long_window" or cell.endswith("_window")) and config.windows:
        return "--windows unset"
    if table == "final_long_window" and config.val_window is not None:
        return "--val-window unset"
    if re.match(r"stages\.\d+\.future_weights\.[1-9]", path) and not config.mtp:
        return "multi-token prediction"
    if table == "fp8_head" and not _asks_for_fp8(config):
        return "FP8"
    if table == "untie_stage" and config.untied:
        return "tied weights"
    if table == "groups" and key:
        group = config.recipe.groups[key]
        if path.endswith("betas.0") and group.optimizer.startswith(("muon", "anvil", "row_adam")):
            return "an optimizer with a first beta; Muon's is --momentum"
        if (model := miniature(config)) and not any(_is_among(name, group.members) for name in model.state_dict()):
            return "a parameter in that group"
    return None


_SWITCHES = ("bigram", "smear", "loop_passes", "loop_gate", "sampled_softmax", "average_weights", "wide_output")


def _require_effect(config: Config, flags: dict[str, Any], without_flags: Config) -> None:
    """A flag that changed nothing would have a sweep report "no difference" for a change that was never made.

    But a later flag may switch off what an earlier one has tuned, as an ablation does after a sweep's common flags.
    """

    def needs(config: Config, name: str) -> dict[str, str | None]:
        if name in EDIT_FLAGS:
            edits = _edits({name: flags[name]})
            return {typed: _what_a_cell_needs(config, edit.partition("=")[0]) for typed, edit in edits}
        if name == "fp8_layers":
            return {flag(name): None if _asks_for_fp8(config) else "FP8"}
        return {flag(name): idle_settings(config).get(name)}

    names = list(flags)
    for i, name in enumerate(names):
        for typed, need in needs(config, name).items() if flags[name] is not False else ():
            if need:
                undone = {later: getattr(without_flags, later) for later in names[i + 1 :] if later in _SWITCHES}
                require(
                    not needs(replace(config, **undone), name)[typed], f"{typed} has no effect here: it needs {need}"
                )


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
        states, copy, _ = model.features(batch, plan, model.tables(plan, ngram_rows))
        logits = model.logits(states)
        pointed = [] if copy is None else [copy, model.val_losses(states, batch.targets[0]._replace(copy=copy))]
    except Exception:
        return None
    return torch.cat([(logits - logits.mean())[3::4, :4].flatten(), *(x[3::4].flatten() for x in pointed)]).tolist()


def is_own_model(checkpoint: dict[str, Any], config: Config) -> bool:
    """Does this source compute what the one that wrote the checkpoint did, given that run's settings?"""
    if checkpoint["source"] == own_source():
        return True
    saved, own = checkpoint["signature"], model_signature(config)
    comparable = bool(saved and own and len(saved) == len(own))
    return comparable and relative_error([torch.tensor(own)], [torch.tensor(saved)]) < 3e-4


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
        table = config.ngram_rows // ranks * (row + 8) + 4 * _most_rows_in_use(config, ranks) * row

    def logits(tokens: int) -> int:
        return min(tokens, _gpu_chunk_rows(vocab)) * vocab * size

    micro_tokens = max(max(micro_batch_lengths(config, stage)) for stage in config.recipe.stages)
    tokens = micro_tokens * min(config.fuse, config.micro_batches)
    depth = len(layers) + len(loop_span(config)) * (min(config.loop_passes, config.loop_backprop or math.inf) - 1)
    training = 16 * int(depth) * tokens * vector + 2 * logits(tokens)

    val_tokens = min(config.val_micro_tokens, config.val_tokens)
    return Footprint(weights, table, training, validation=20 * val_tokens * vector + logits(val_tokens))


_USABLE = 0.9  # of the memory: CUDA and NCCL take some, and so does a CPU's system
_FITTED = ("ngram_rows", "micro_batches", "val_micro_tokens")  # what --fit-memory chooses, if no flag gives it
_FEWEST_ROWS = 2**14  # before the table gets smaller than this, the passes do
_FEWEST_TOKENS = 1024  # of a pass, below which it saves little


def fitted(config: Config, ranks: int, size: int, memory: float, free: Sequence[str] = _FITTED) -> Config:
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
    changed = [name for name in _FITTED if getattr(smaller, name) != getattr(config, name)]
    return " ".join(f"{flag(name)} {getattr(smaller, name)}" for name in changed)


_SMALLER_MODEL = "a smaller model: lower --heads, --head-dim, --depth, --fuse or a table's rows"


def _flags_that_fit(config: Config, ranks: int, size: int, memory: float, free: Sequence[str] = _FITTED) -> str | None:
    smaller = fitted(config, ranks, size, memory, free)
    return _flags_between(config, smaller) if sum(footprint(smaller, ranks, size)) <= memory else None


def _weight_bytes(config: Config, world: World) -> int:
    capability = torch.cuda.get_device_capability(world.device) if world.device.type == "cuda" else None
    return 4 if _precision(config, capability) == "fp32" else 2


_COST_OF_A_SMALLER_TABLE = (
    "By record 92's own runs, 21150720 rows in place of its 84602880 cost about 0.005 of loss, and 377280 rows "
    "0.036, so that either misses 3.28"
)


def free_to_fit(config: Config, given: dict[str, Any]) -> list[str]:
    """The settings that --fit-memory may choose for a new run. A trained table cannot shrink."""
    fixed = {*given, "ngram_rows"} if config.init_from else given
    return [name for name in _FITTED if config.fit_memory and name not in fixed]


def fitted_to_world(config: Config, world: World, free: Sequence[str]) -> tuple[Config, list[str]]:
    """--fit-memory: settings that all ranks have room for, and lines for the log."""
    if not free:
        return config, []
    size = world.on_each(lambda: _weight_bytes(config, world))
    memory = _memory(world)
    if world.size > 1:  # the rank with the least memory decides
        lack = torch.tensor(2**62 - memory, device=world.device)
        dist.all_reduce(lack, dist.ReduceOp.MAX)
        memory = min(memory, 2**62 - int(lack))
    smaller = fitted(config, world.size, size, _USABLE * memory, free)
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


def _is_out_of_memory(error: BaseException) -> bool:
    return isinstance(error, torch.OutOfMemoryError | MemoryError) or "can't allocate memory" in str(error)


@contextlib.contextmanager
def advising_on_memory(config: Config, world: World, resumed: bool) -> Iterator[None]:
    """If the memory runs out, give flags that fit. The estimate was too low, so they leave a wide margin."""
    try:
        yield
    except (RuntimeError, MemoryError) as error:
        if not _is_out_of_memory(error):
            raise
        memory: float = _memory(world)
        if world.device.type == "cuda":  # another program may hold some of it
            memory = torch.cuda.mem_get_info(world.device)[0] + torch.cuda.memory_reserved(world.device)
        size = _weight_bytes(config, world)
        memory = 0.75 * min(memory, sum(footprint(config, world.size, size)))
        free = [name for name in _FITTED if name != "ngram_rows" or not (resumed or config.init_from)]
        flags = _flags_that_fit(config, world.size, size, memory, free)
        how = "start a new run from the checkpoint, with --init-from and" if resumed else "pass"
        advice = f"{how} {flags}" if flags else f"use more devices, or {_SMALLER_MODEL}"
        raise UsageError(f"out of memory: {advice}") from error


def _checkpoint_bytes(optimizer: Optimizer) -> int:
    size = 0
    for bank in optimizer.banks:
        copies = bank.world.size if bank.sharded else 1
        size += copies * sum(tensor.nbytes for tensor in (bank.master, *bank.state.values()))
    return size


def _require_room_for_checkpoints(trainer: Trainer, step: int) -> None:
    """A new checkpoint is written before the oldest is removed."""
    config, folder = trainer.config, run_folder(trainer.config)
    planned = (
        config.steps // config.checkpoint_every - step // config.checkpoint_every if config.checkpoint_every else 0
    )
    planned += config.checkpoint_at_end and not (
        config.checkpoint_every and config.steps % config.checkpoint_every == 0
    )
    size = _checkpoint_bytes(trainer.optimizer)
    more = min(planned, max(1, config.keep_checkpoints + 1 - len(list_checkpoints(folder))))
    free = shutil.disk_usage(folder).free
    require(
        more * size <= free,
        f"the disk of {folder} has {free / 2**30:.1f} GiB free, too little for {more} more checkpoint(s) of "
        f"{size / 2**30:.1f} GiB; change --out, lower --keep-checkpoints or --ngram-rows, or, if you need no model, "
        "pass --no-checkpoint-at-end",
    )


def scheduled_tokens(config: Config, first_step: int = 0) -> int:
    stages = itertools.pairwise(max(step, first_step) for step in (*stage_starts(config), config.steps))
    return sum((end - start) * sum(plan_step(config, start).micro_tokens) for start, end in stages)


def scan_shard(config: Config, path: Path) -> list[int]:
    """Refuse a token outside the vocabulary, and return the shard's fingerprint: its length and its CRC-32."""
    return list(_scanned(path, _identity(path), config.vocab_size))


def _still_is(config: Config, path: Path, fingerprint: list[int]) -> bool:
    try:
        return scan_shard(config, path) == fingerprint
    except (UsageError, FileNotFoundError):
        return False


@functools.cache
def _scanned(path: Path, identity: tuple[int, ...], vocab_size: int) -> tuple[int, int]:
    """A file is read again only once it has been touched."""
    shard = open_shard(path)  # not read through this map, whose pages would count as the run's memory
    crc = 0
    for start in range(0, len(shard), _SCAN_TOKENS):
        tokens = np.fromfile(path, shard.dtype, _SCAN_TOKENS, offset=SHARD_HEADER_BYTES + shard.itemsize * start)
        if tokens.max(initial=0) >= vocab_size:
            at = int(np.argmax(tokens >= vocab_size))
            raise UsageError(
                f"{path} has token {tokens[at]} at offset {start + at}, outside the vocabulary of {vocab_size}; "
                "name the shards' tokenizer with --tokenizer, or give --vocab-size and --document-start"
            )
        crc = zlib.crc32(tokens.data, crc)
    return len(shard), crc


def check_data(config: Config) -> tuple[dict[str, list[int]], list[str]]:
    """Pack the whole run in advance, so that bad or scarce data stops it now. Returns fingerprints and log lines."""
    paths = find_shards(config, "train")
    val_path = find_shards(config, "val")[0]
    fingerprints = {val_path.name: scan_shard(config, val_path)}
    scored = validation_tokens(config)

    packer = Packer(config, paths, Position())
    packed = 0
    with contextlib.suppress(OutOfData):
        for step in tqdm(range(config.steps), "checking the data", unit=" steps", delay=3, leave=False, disable=None):
            plan = plan_step(config, step)
            if config.whole_steps:
                packer.take_step(plan)
                packed += sum(plan.micro_tokens)
                continue
            for count in plan.micro_tokens:
                packer.take(count, plan.longest_document)
                packed += count
    for path in paths[: packer.at.shard + 1]:
        fingerprints[path.name] = scan_shard(config, path)
        require(
            packer.split or len(Packer(config, [path], Position()).pieces),
            f"{path} has no document starts (token {config.start_token}); train on it with --long-documents split",
        )

    needed = scheduled_tokens(config)
    if packed < needed:
        missing = needed - (packer.passed if packer.split else packed)
        remedies = "add shards, lower --steps"
        if not config.repeat_data:
            remedies += " or pass --repeat-data"
        if not packer.split:
            remedies += "; --long-documents split would drop nothing"
        raise UsageError(
            f"too little data in {config.data}: "
            f"the schedule needs {needed} tokens and {missing} are missing; {remedies}"
        )

    epochs = packer.passed / sum(len(open_shard(path)) for path in paths)
    shortfall = f" (the whole shard; --val-tokens asks for {config.val_tokens})" if scored < config.val_tokens else ""
    training_crc = zlib.crc32(repr([fingerprints[path.name] for path in paths[: packer.at.shard + 1]]).encode())
    crc = zlib.crc32(open_shard(val_path)[: scored + 1].data)
    return fingerprints, [
        f"Training data: {needed} tokens, {epochs:.2f} epochs, {1 - needed / packer.passed:.1%} of the tokens read "
        f"are dropped (--long-documents {config.long_documents}), crc32 {training_crc:08x}",
        f"Validation data: {scored} tokens, crc32 {crc:08x}, from {val_path.name}{shortfall}",
    ]


# ----------------------------------------------------------------------------------------------------------------------
# 14. The log, the clock and signals

LOG_RULE = "=" * 100


@functools.cache
def own_source() -> str:
    return Path(__file__).read_text(encoding="utf-8")


def describe_hardware(world: World) -> str:
    if world.device.type == "cuda":
        return f"{world.size} x {torch.cuda.get_device_name(world.device)}"
    name = torch.cpu.get_capabilities().get("cpu_name") or platform.machine()
    return f"{world.size} x CPU ({name}, {torch.get_num_threads()} threads)"


def _new_origin(config: Config) -> dict[str, str]:
    """Lines of the log's header, by their titles. A run's name may be used again, so it also gets a random one."""
    origin = {"Run": uuid.uuid4().hex}
    if config.init_from:
        start = Path(config.init_from)
        origin["Initial weights"] = f"checksum {_verified_crc(start, _identity(start)):x}"
    return origin


def _identity_of_run(checkpoint: Path) -> str | None:
    return read_checkpoint(checkpoint).get("origin", {}).get("Run")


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
        *(f"{title}: {text}" for title, text in trainer.origin.items()),
    ]


TYPICAL_DOCUMENT = 700  # tokens, in FineWeb


def flops_counter(model: GPT) -> Callable[[Plan], float]:
    """A function from a plan to the FLOPs of the products for one token, forward and backward.

    A weight costs 6, if the token meets it. Attention counts as if each window were full, up to a typical document.
    """
    config = model.config

    def weights(module: nn.Module) -> int:
        count = 0
        for name, p in module.named_parameters():
            if _is_among(name, "experts.up experts.down"):
                count += p.numel() // len(p)
            elif p.ndim > 1 and not _is_table(name, p):
                count += p.numel()
        return count

    by_block = [weights(block) for block in model.blocks]
    others = weights(model) - sum(by_block)

    def flops(plan: Plan) -> float:
        total = 6 * others + (4.5 if plan.sampled_head_grad else 6) * config.dim * plan.candidates
        backward_passes = min(plan.loop_passes, config.loop_backprop or plan.loop_passes)
        for i, (layer, count) in enumerate(zip(model.layers, by_block, strict=True)):
            keys = min(plan.window_tokens[layer.window], plan.longest_document, TYPICAL_DOCUMENT)
            widths = config.dim * (2 - (layer.narrow_qk + layer.narrow_v) / 2)  # of q and of v, together
            forward = 2 * (count + layer.attention * keys * widths)
            total += forward * (plan.loop_passes + 2 * backward_passes if i in model.span else 3)
        return total

    return flops


def _outline(config: Config) -> GPT:
    """The model, for its shapes alone."""
    try:
        with torch.device("meta"):
            return GPT(config, Kernels("meta"))
    except (RuntimeError, TypeError):  # a fork's may need values as it is built
        return GPT(config, ranks=config.ngram_rows)


def describe_size(model: GPT) -> list[str]:
    """Lines for the log: what a scaling law needs, and any rates that have followed the size."""
    config = model.config
    sizes = {name: p.numel() for name, p in model.named_parameters()}
    if model.ngram:  # this rank has only a part of it
        sizes["ngram.table"] = config.ngram_rows * config.table_dim
    in_tables = sum(sizes[name] for name, p in model.named_parameters() if _is_table(name, p))

    per_token = flops_counter(model)
    plans = [plan_step(config, step) for step in range(0, config.steps, math.ceil(config.steps / 2000))]
    flops = config.steps * sum(per_token(plan) * sum(plan.micro_tokens) for plan in plans) / len(plans)
    lines = [
        f"Size: {sum(sizes.values()) - in_tables} parameters, and {in_tables} in tables; {flops:.3e} FLOPs "
        f"in {config.steps} steps"
    ]
    if (config.lr_scale, config.head_lr_scale) != (1, 1):
        lines.append(f"Rates: --lr-scale {config.lr_scale:.3g} --head-lr-scale {config.head_lr_scale:.3g}")
    return lines


def peak_memory_mib(device: torch.device) -> tuple[int, int]:
    """Allocated and reserved. On a CPU both are the process's largest resident size."""
    if device.type == "cuda":
        return torch.cuda.max_memory_allocated(device) >> 20, torch.cuda.max_memory_reserved(device) >> 20
    resident = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss >> (20 if sys.platform == "darwin" else 10)
    return resident, resident


def tool_command(name: str) -> list[str]:
    """How to start one of the tools, from a checkout or once installed."""
    script = Path(__file__).with_name("tools") / f"{name}.py"
    python = os.path.relpath(sys.executable) if Path(sys.executable).is_relative_to(Path.cwd()) else sys.executable
    return [python, os.path.relpath(script)] if script.exists() else [f"gpt-{name}"]


def sample_command(config: Config, checkpoint: Path) -> str:
    words = tool_command("sample")
    words.append(str(checkpoint))
    if config.tokenizer and config.gpt2_vocab:
        words += ["--tokenizer", config.tokenizer]
    if Path(__file__).name != "train_gpt.py":
        words += ["--script", os.path.relpath(__file__)]
    return shlex.join([*words, "--prompt", "The"])


def new_run_id() -> str:
    return f"{time.strftime('%Y%m%d-%H%M%S')}-{uuid.uuid4().hex[:6]}"


def run_folder(config: Config) -> Path:
    return Path(config.out, config.run_id or "")


class Log:
    """Rank 0's log file and console. A terminal gets a progress bar in place of the line for each step."""

    def __init__(self, config: Config, world: World) -> None:
        self.config = config
        self.active = world.rank == 0
        self.path = Path(config.out, f"{config.run_id}.txt")
        self.bar: Any = None
        self.reader_left = False  # the console is a pipe that has been closed

    def _text(self) -> str:
        return self.path.read_text("utf-8", "replace") if self.path.exists() else ""

    def _never_began(self) -> bool:
        """Is the log all that a run has left, and did that run die before its first step?"""
        text = self._text()
        ours = own_source().startswith(text[: len(own_source())]) or f"\n{LOG_RULE}\nRunning Python" in text
        has_steps = re.search(r"^step:[1-9]", text, re.MULTILINE)
        return self.path.exists() and ours and not has_steps and not list_checkpoints(run_folder(self.config))

    def finished(self) -> bool:
        return bool(re.search(r"\npeak memory allocated: \d+ MiB reserved: \d+ MiB\s*\Z", self._text()[-200:]))

    def check(self, resuming: bool, checkpoint: Path | None) -> None:
        """Only a run that is resumed may write where one has been, and only if it is the same run."""
        older = list_checkpoints(run_folder(self.config))
        if self._never_began() or not (older or self.path.exists()):
            return
        taken = self.path if self.path.exists() else older[0]
        require(resuming, f"{taken} belongs to an earlier run; choose another --run-id, or --resume that run")
        if self.path.exists():
            header = dict(
                re.findall(r"^(Settings|Run): (.*)$", self._text().rpartition(f"{LOG_RULE}\nRunning")[2], re.M)
            )
            try:
                settings, identity = {**json.loads(header["Settings"])}, header.get("Run")
            except (KeyError, TypeError, ValueError, RecursionError):
                raise UsageError(
                    f"{self.path} is not this trainer's log, or not UTF-8; choose another --run-id"
                ) from None
        else:
            taken = _newest_good(run_folder(self.config), warn=False)
            settings, identity = read_checkpoint(taken)["settings"], _identity_of_run(taken)
        require_same_run(settings, self.config, taken, in_both=True)
        same_run = checkpoint is None or _identity_of_run(checkpoint) == identity
        require(same_run, f"{taken} belongs to another run than {checkpoint}; choose another --run-id")

    def open(self, header: Sequence[str], checkpoint: Path | None, step: int) -> None:
        """A run that starts again with no checkpoint may have other data or another source, so it gets a new log."""
        aside = run_folder(self.config) / f"restarted-{uuid.uuid4().hex[:6]}.txt"
        with _writing(self.path):
            if self._never_began():
                self.path.unlink()
            elif self.path.exists() and not checkpoint:
                self.path.rename(aside)
            self.file = self.path.open("a", encoding="utf-8", errors="backslashreplace", buffering=1)
        shown = [line for line in header if not line.startswith(("Settings", "Run:"))]
        self.show("\n".join([f"Log: {self.path}", *shown]))

        if self.file.tell() == 0:
            self._write("\n".join([own_source().removesuffix("\n"), LOG_RULE, *header, LOG_RULE]))
        else:
            self._write("")  # a kill may have cut the last line short
        if aside.exists():
            self.line(f"warning: this run starts again, with no checkpoint; its earlier log is now {aside}")
        if checkpoint:
            may_have_changed = [line for line in header if line.startswith(("Hardware", "Kernels"))]
            self.line("; ".join([f"resumed from step {step}", *may_have_changed]))

    def line(self, text: str, routine: bool = False) -> None:
        """A `routine` line is left off a terminal that shows the progress bar."""
        if self.active:
            self._write(text)
            if not (routine and self.bar):
                self.show(text)

    def _write(self, text: str) -> None:
        with _writing(self.path):
            self.file.write(text + "\n")

    def show(self, text: str) -> None:
        """A console that has gone is no reason to lose the run. If it was a pipe, the run saves itself and stops."""
        try:
            tqdm.write(text)
            sys.stdout.flush()
        except OSError as error:
            self.reader_left = isinstance(error, BrokenPipeError)
            os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())

    def step(self, step: int, seconds: float, val_loss: float | None = None) -> None:
        loss = "" if val_loss is None else f" val_loss:{val_loss:.4f}"
        ms = 1000 * seconds
        text = f"step:{step}/{self.config.steps}{loss} train_time:{ms:.0f}ms step_avg:{ms / max(step, 1):.2f}ms"
        self.line(text, routine=val_loss is None)

    def announce_checkpoint(self, optimizer: Optimizer) -> None:
        """A long silence would look like a hang, and invite a kill."""
        size = _checkpoint_bytes(optimizer)
        if size > 10e9:
            self.line(f"writing {size / 2**30:.0f} GiB, which takes {size / 200e6 / 60:.0f} minutes at 200 MB/s")

    @contextlib.contextmanager
    def progress(self, progress: Progress) -> Iterator[Callable[[Plan], None]]:
        """Show a progress bar, with the training loss. Yields a function that moves it on by one plan."""

        def advance(plan: Plan) -> None:
            bar.set_postfix_str(f"loss {progress.train_loss:.3f}", refresh=False)
            bar.update(sum(plan.micro_tokens))

        total = scheduled_tokens(self.config, progress.step)
        shown = self.active and sys.stdout.isatty()
        with tqdm(total=total, unit=" tokens", unit_scale=True, leave=False, file=sys.stdout, disable=not shown) as bar:
            self.bar = bar if shown and total else None
            yield advance


def log_validation(log: Log, trainer: Trainer, progress: Progress, plan: Plan, figures: dict[str, float]) -> None:
    log.step(progress.step, progress.seconds, figures["val_loss"])
    log.line(f"  train_loss:{progress.train_loss:.4f} {trainer.gauges()}")
    by_title: dict[str, list[str]] = {}  # "balance/1" and "balance/3" share one title
    for name, value in figures.items():
        if name != "val_loss":
            by_title.setdefault(name.partition("/")[0], []).append(f"{value:.4f}")
    if by_title:
        log.line("  " + " ".join(f"{title}:{','.join(values)}" for title, values in by_title.items()))
    if trainer.config.loop_passes > 1 or trainer.model.loop:
        log.line(f"  {_loop_diagnostics(trainer, plan)}")
    _log_notes(trainer, log)
    how = trainer.kernels.fp8_head
    if trainer.kernels.fp8 and how.clip:
        clipped = (trainer.model.head.detach().abs() > how.limit).float().mean().item()
        if clipped:
            remedy = "--set fp8_head.clip=false lets them grow"
            log.line(f"warning: FP8 clips {100 * clipped:.2g}% of the LM head's weights at {how.limit}; {remedy}")


@torch.no_grad()
def vital_signs(trainer: Trainer, plan: Plan) -> dict[str, float]:
    """Means over the first validation micro-batch, in which a dead pointer or expert shows.

    pointer_alpha:   the softmax's mass on the gate. Near 0, the pointer is not used
    pointer_sink:    the pointer's weight on its sink. Near 1, it points at nothing
    balance/L:       layer L's balance_loss, from 1 if its experts are used evenly up to E
    rarest_expert/L: the share of the tokens that its least used expert gets
    """
    model = trainer.model
    layers = [i for i, layer in enumerate(model.layers) if layer.experts]
    if not (model.pointer or layers):
        return {}
    work = next(trainer.loader.validation_work(plan, warmup=True))
    tables = model.tables(plan, trainer.optimizer.fetch_rows(work))
    figures = {}
    for batch in work.batches:  # a rank may have none
        states, copy, routing = model.eval().features(batch, plan, tables)
        model.train()
        if copy is not None:
            gate_ids = torch.full_like(batch.targets[0].ids, trainer.config.vocab_size)
            gates = Targets(gate_ids, torch.ones_like(batch.targets[0].weights), None)
            figures["pointer_alpha"] = (-trainer.kernels.val_losses(model, states, gates)).exp().mean()
            figures["pointer_sink"] = copy[:, 1].mean()
        if routing is not None:
            shares = F.one_hot(routing.argmax(2), routing.shape[2]).float().mean(0)
            figures |= {f"balance/{i}": x for i, x in zip(layers, balance_loss(routing), strict=True)}
            figures |= {f"rarest_expert/{i}": x for i, x in zip(layers, shares.amin(1), strict=True)}
    return {name: value.item() for name, value in figures.items()}


@torch.no_grad()
def _loop_diagnostics(trainer: Trainer, plan: Plan) -> str:
    """What the loop does on the first validation micro-batch. Each figure is a mean over its positions.

    loop_moves:  for each pass, how far the state moves, over the rms of where it arrives
    loop_means:  for each pass, the size of the state's mean over its channels, over its rms
    gate_spread: the gate's standard deviation, over channels and tokens
    """
    model = trainer.model
    figures: dict[str, list[Tensor]] = {"loop_moves": [], "loop_means": []}
    spreads = []
    states: list[Tensor] = []  # the span's input, and then each pass's output

    def watch_input(block: Block, inputs: tuple[Any, ...]) -> None:
        if not states:
            states.append(inputs[0])

    def watch_pass(block: Block, inputs: tuple[Any, ...], output: Tensor) -> None:
        state = output.float()
        size = state.square().mean(1).sqrt()
        figures["loop_moves"].append(((state - states.pop()).square().mean(1).sqrt() / size).mean())
        figures["loop_means"].append((state.mean(1).abs() / size).mean())
        states.append(output)

    def watch_gate(loop: LoopGate, inputs: tuple[Tensor, ...], output: Tensor) -> None:
        spreads.append(loop.opening(*inputs).std(correction=0))

    work = next(trainer.loader.validation_work(plan))
    tables = model.tables(plan, trainer.optimizer.fetch_rows(work))
    with contextlib.ExitStack() as hooks:
        hooks.enter_context(model.blocks[model.span[0]].register_forward_pre_hook(watch_input))
        hooks.enter_context(model.blocks[model.span[-1]].register_forward_hook(watch_pass))
        if model.loop:
            hooks.enter_context(model.loop.register_forward_hook(watch_gate))
        model.eval()
        for batch in work.batches:
            model(batch, plan, tables)
        model.train()
    figures["gate_spread"] = spreads[-1:] or [torch.zeros(())]
    return " ".join(f"{name}:{','.join(f'{x.item():.3f}' for x in values)}" for name, values in figures.items())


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
def _without_gc_pauses() -> Iterator[None]:
    """Compilation leaves millions of objects, and one rank's pause to sweep them would stall all ranks."""
    gc.freeze()
    try:
        yield
    finally:
        gc.unfreeze()


# Each of these makes a run save a checkpoint and stop. Schedulers warn with the last three.
_STOP_SIGNALS = (signal.SIGTERM, signal.SIGINT, signal.SIGHUP, signal.SIGUSR1, signal.SIGUSR2, signal.SIGXCPU)


def _to_host(x: Tensor) -> Callable[[], list[float]]:
    """Start a copy. Returns a function that gives its values, and waits only if they have not arrived yet."""
    copy = x.to("cpu", non_blocking=True)
    arrival = torch.cuda.current_stream().record_event() if x.is_cuda else None

    def values() -> list[float]:
        if arrival:
            arrival.synchronize()
        return copy.tolist()

    return values


class Monitor:
    """Shares each step's loss, and any signal to stop, among the ranks.

    A report is read one step late, when it has long arrived, so the device never waits for the host.
    All ranks read it at the same step, so all stop together.
    """

    def __init__(self, world: World, log: Log, progress: Progress) -> None:
        self.world = world
        self.log = log
        self.progress = progress
        self.reports: deque[tuple[int, Callable[[], list[float]]]] = deque()
        self.caught = 0  # the signal that this rank has had
        self.stop_signal = 0  # the one that all ranks have agreed on

    @contextlib.contextmanager
    def catching_signals(self) -> Iterator[None]:
        def catch(number: int, frame: Any) -> None:
            self.caught = number

        under_nohup = signal.getsignal(signal.SIGHUP) == signal.SIG_IGN
        caught = [number for number in _STOP_SIGNALS if not (number == signal.SIGHUP and under_nohup)]
        handlers = {number: signal.signal(number, catch) for number in caught}
        try:
            yield
        finally:
            for number, handler in handlers.items():
                signal.signal(number, handler)

    def post(self, step: int, loss: Tensor) -> None:
        report = F.pad(loss[None], (0, 32))  # the loss, then a flag at each signal's number
        if number := self.caught or (signal.SIGPIPE if self.log.reader_left else 0):
            report[number].fill_(1)
        self.reports.append((step, _to_host(self.world.all_reduce(report))))

    def read(self, leave: int) -> None:
        """Read all reports but the newest `leave`."""
        while len(self.reports) > leave:
            step, arrive = self.reports.popleft()
            report = arrive()
            self.progress.train_loss = report[0]
            self.check("training", self.progress.train_loss, step)
            self.stop_signal = next((number for number in (*_STOP_SIGNALS, signal.SIGPIPE) if report[number]), 0)

    def check(self, kind: str, loss: float, step: int) -> None:
        if not math.isfinite(loss):
            self.log.line(f"diverged at step {step}")
            self.world.on_first(lambda: None)  # no rank leaves, and gets the others killed, before that line is written
            raise UsageError(f"non-finite {kind} loss ({loss}) at step {step}; no checkpoint was overwritten")


class Metrics:
    """Writes metrics.jsonl and feeds TensorBoard and W&B. Like Monitor's, a step's figures are read one step late."""

    def __init__(self, trainer: Trainer, log: Log, progress: Progress) -> None:
        self.trainer = trainer
        self.log = log
        self.config = config = trainer.config
        self.world = trainer.world
        self.first_step = progress.step
        self.path = run_folder(config) / "metrics.jsonl"
        self.sinks: list[Callable[[dict[str, Any]], Any]] = []
        self.exits = contextlib.ExitStack()
        self.waiting: tuple[dict[str, Any], list[str], Callable[[], list[float]]] | None = None
        self.tokens = 0  # since the last row
        self.last_seconds = progress.seconds

    def __enter__(self) -> None:
        if self.config.run_id:  # a script may train without one
            self.world.on_first(self.open)

    def __exit__(self, *error: Any) -> None:
        with self.exits:
            self.write()

    def open(self) -> None:
        """Rows from beyond the checkpoint that the run goes on from are dropped, since they will come again."""
        folder = self.path.parent
        last_kept = self.first_step - (self.first_step in (0, self.config.steps))  # those two are validated again

        def comes_again(row: bytes) -> bool:
            step = re.match(rb'\W*step": ?(\d{1,15})\b', row)
            return bool(step and int(step[1]) > last_kept)

        # Any other row stays, even a damaged one. Only a last one that a kill has cut short goes.
        rows = self.path.read_bytes().splitlines() if self.path.is_file() and self.first_step else []
        require(not rows or rows[0][:2] not in (b"\xff\xfe", b"\xfe\xff"), f"{self.path} is UTF-16; save it as UTF-8")
        if rows and not rows[-1].rstrip().endswith(b"}"):
            rows.pop()
        if self.path.is_file():
            _replace_file(self.path, b"".join(row + b"\n" for row in rows if not comes_again(row)))
        with _writing(self.path):
            folder.mkdir(parents=True, exist_ok=True)
            file = self.exits.enter_context(self.path.open("ab", buffering=0))

        def to_file(row: dict[str, Any]) -> None:
            with _writing(self.path):
                file.write(
                    json.dumps({name: x if math.isfinite(x) else None for name, x in row.items()}).encode() + b"\n"
                )

        self.sinks.append(to_file)
        if self.config.tensorboard:
            from torch.utils.tensorboard import SummaryWriter

            writer = SummaryWriter(folder / "tensorboard", purge_step=last_kept + 1)

            def to_tensorboard(row: dict[str, Any]) -> None:
                for name in row.keys() - {"step"}:
                    writer.add_scalar(name, row[name], row["step"])

            self._add_viewer("TensorBoard", to_tensorboard, writer.close)
        if self.config.wandb:
            wandb = importlib.import_module("wandb")
            id_file = folder / "wandb_id"
            if not (self.first_step and id_file.exists()):
                id_file.write_text(uuid.uuid4().hex[:16])
            try:
                wandb_run = wandb.init(
                    project=os.environ.get("WANDB_PROJECT", "looped-nanogpt"), name=self.config.run_id, dir=folder,
                    id=id_file.read_text(), resume="allow", config=config_data(self.config),
                    settings={"console": "off"},
                )  # fmt: skip
            except wandb.Error as error:
                raise UsageError(f"--wandb: {error}; run `wandb login`, or set WANDB_MODE=offline") from error
            wandb_run.define_metric("*", step_metric="step")  # W&B's own step could not go back on a resume

            @self.exits.callback
            def end_its_process() -> None:
                with contextlib.suppress(Exception):  # if that has died, this would else be a traceback at exit
                    wandb.teardown()

            self._add_viewer("W&B", wandb_run.log, wandb_run.finish)

    def _add_viewer(self, name: str, send: Callable[[dict[str, Any]], Any], close: Callable[[], Any]) -> None:
        """A viewer that fails is dropped: that is no reason to lose the run, and metrics.jsonl has its figures."""
        failed = False

        def guarded(action: Callable[..., Any], *args: Any) -> None:
            nonlocal failed
            try:
                if not failed:
                    action(*args)
            except Exception as problem:  # whatever its process, its disk or its network does
                failed = True
                self.log.line(f"warning: {name} has failed, and the run goes on without it ({one_line(problem)})")

        self.sinks.append(functools.partial(guarded, send))
        self.exits.callback(guarded, close)

    def due(self, plan: Plan) -> bool:
        """Does this step get a row?"""
        config, step = self.config, plan.step + 1
        return step == config.steps or any(n and step % n == 0 for n in (config.metrics_every, config.val_every))

    def post(self, plan: Plan, loss: Tensor, squared_norms: dict[str, Tensor], seconds: float) -> None:
        """After each step, with what Trainer.step has returned."""
        config = self.config
        self.write()
        self.tokens += sum(plan.micro_tokens)
        if not self.due(plan):
            return

        rate = self.tokens / (seconds - self.last_seconds)
        row = {"step": plan.step + 1, "train_time": seconds, "tokens_per_second": rate}
        row |= {"memory_mib": peak_memory_mib(self.world.device)[0], "momentum": plan.momentum}
        for name in self.trainer.optimizer.groups:
            group = config.recipe.groups[name]
            base = config.muon_lr if UPDATE_RULES[group.optimizer].takes == "matrices" else config.adam_lr
            row[f"lr/{name}"] = base * plan.lr * scaled_lr_mul(config, group)
        self.tokens, self.last_seconds = 0, seconds

        summed = self.world.all_reduce(torch.stack([loss, *squared_norms.values()]))
        grad_norms, update_norms = summed[1:].sqrt().view(2, -1)
        gates = self.gates()
        values = torch.cat((summed[:1], GRAD_SCALE * grad_norms, update_norms, *gates.values()))
        self.waiting = row, ["train_loss", *squared_norms, *gates], _to_host(values)

    @torch.no_grad()
    def gates(self) -> dict[str, Tensor]:
        model = self.trainer.model
        gates: dict[str, Tensor] = {}
        if model.loop:
            opening = model.loop.gate.tanh().abs()
            gates |= {"gate/loop_mean": opening.mean(), "gate/loop_max": opening.max()}
        if model.smear:
            gates["gate/smear"] = model.smear.scale
        for i, block in enumerate(model.blocks):
            if block.skip is not None:
                gates[f"gate/skip_{i}"] = block.skip.scale.sigmoid()
        return {name: value.float().reshape(1) for name, value in gates.items()}

    def write(self, **more: float) -> None:
        """Write the row that waits, if there is one."""
        if self.waiting:
            (row, names, arrive), self.waiting = self.waiting, None
            row |= dict(zip(names, arrive(), strict=True)) | more
            for sink in self.sinks:
                sink(row)

    def validated(self, progress: Progress, figures: dict[str, float]) -> None:
        if not self.waiting:  # no step has come before it
            gates = self.gates()
            row = {"step": progress.step, "train_time": progress.seconds, "train_loss": progress.train_loss}
            self.waiting = row, list(gates), lambda: [value.item() for value in gates.values()]
        self.write(**figures, train_time=progress.seconds)


# ----------------------------------------------------------------------------------------------------------------------
# 15. Checkpoints

CHECKPOINT_VERSION = 3  # tools/upgrade.py knows the earlier ones
_PIECE_BYTES = 1 << 26
_PARTIAL = "partial.tmp"  # a checkpoint's name until it is whole
_PLACES = "places.json"  # beside the checkpoints: where the data and the tokenizer are on this machine
_SLOWEST_DISK = 25e6  # bytes per second


def patience(config: Config) -> int:
    """Seconds that a rank waits for the others: half an hour, and the time to write or read the n-gram table."""
    table_bytes = 2 * config.ngram_rows * config.table_dim if config.ngram else 0
    return 1800 + round(table_bytes / _SLOWEST_DISK)


def list_checkpoints(folder: Path) -> list[Path]:
    """Oldest first."""
    found = [path for path in folder.glob("step_*.pt") if re.fullmatch(r"step_\d+(\.v\d+)?", path.stem)]
    return sorted(found, key=lambda path: (_step_of(path), path.suffixes[:-1]))  # a converted one follows its original


def _step_of(checkpoint: Path) -> int:
    return int(checkpoint.name[5:].partition(".")[0])


def find_checkpoint(path: Path) -> Path:
    """A checkpoint, or the newest in a folder."""
    found = list_checkpoints(path) if path.is_dir() else [path]
    require(found and path.exists(), f"no checkpoint at {path}; give a step_*.pt file or its folder")
    return found[-1]


def _newest_good(path: Path, warn: bool = True) -> Path:
    """find_checkpoint, but in a folder it passes over those that are damaged."""
    for found in reversed(list_checkpoints(path) if path.is_dir() else []):
        try:
            read_checkpoint(found)
            return found
        except _Damaged as damage:
            if warn:
                print(f"warning: {damage}; trying an older one", file=sys.stderr, flush=True)
    return find_checkpoint(path)


def _set_aside_later(folder: Path, step: int) -> list[str]:
    """Checkpoints beyond the one that a run goes on from are damaged, or abandoned. They must not count as newest."""
    lines = []
    for path in list_checkpoints(folder):
        if _step_of(path) > step:
            aside = path.rename(path.with_name(f"{path.stem}.set-aside-{uuid.uuid4().hex[:6]}.pt"))
            lines.append(f"warning: {path.name} is later than where this run goes on, and is now {aside}")
    return lines


class _Damaged(UsageError):
    """A checkpoint's bytes are not those that were written."""


def _identity(path: Path) -> tuple[int, ...]:
    """Changes whenever the file is written or replaced."""
    status = path.stat()
    return status.st_dev, status.st_ino, status.st_size, status.st_mtime_ns, status.st_ctime_ns


@functools.lru_cache(16)
def _verified_crc(path: Path, identity: tuple[int, ...]) -> int:
    """A checkpoint is a zip archive. Hold each entry against its CRC, which torch.load does not, and sum them up."""
    with zipfile.ZipFile(path) as archive:
        if any(entry.compress_type for entry in archive.infolist()) or archive.testzip():
            raise zipfile.BadZipFile("a checksum is wrong")
        return sum(entry.CRC for entry in archive.infolist())


def read_checkpoint(path: Path) -> dict[str, Any]:
    """Checked once, and then memory-mapped, so reading one takes no memory until a tensor is used."""
    path = Path(path)
    try:
        _verified_crc(path, _identity(path))
        checkpoint = torch.load(path, map_location="cpu", weights_only=True, mmap=True)
        version = {**checkpoint}["version"]
        if "streamed" in checkpoint:
            _map_table(checkpoint, path)
    except (PermissionError, FileNotFoundError):
        raise
    except Exception as error:  # a damaged archive can raise nearly anything
        raise _Damaged(f"{path} is damaged, or is not this trainer's checkpoint ({one_line(error)[:80]})") from error
    known = version in range(1, CHECKPOINT_VERSION + 1)
    require(known, f"{path} has format version {version}; this trainer reads up to {CHECKPOINT_VERSION}")
    parts = "settings", "source", "progress", "position", "shards", "weights", "optimizer", "pending"
    require(all(part in checkpoint for part in parts), f"{path} is not this trainer's checkpoint")
    return checkpoint


def _map_table(checkpoint: dict[str, Any], path: Path) -> None:
    """The n-gram table and its state are entries of their own in the archive: put them with the other tensors."""
    with zipfile.ZipFile(path) as archive, path.open("rb") as file:
        root = archive.namelist()[0].partition("/")[0]
        for key, (dtype, shape) in checkpoint["streamed"].items():
            entry = archive.getinfo(f"{root}/table/{key}")
            file.seek(entry.header_offset + 26)  # the lengths of the entry's name and padding, which precede its bytes
            start = entry.header_offset + 30 + sum(struct.unpack("<2H", file.read(4)))
            # A map that could be written would count as memory, of which there may be less. torch warns of the others.
            with warnings.catch_warnings():
                warnings.simplefilter("ignore")
                raw = torch.from_numpy(np.memmap(path, np.uint8, "r", start, (entry.file_size,)))
            holder = checkpoint["weights"] if key == "weight" else checkpoint["optimizer"]["ngram.table"]
            holder["ngram.table" if key == "weight" else key] = raw.view(dtype).view(shape)


def _table_pieces(bank: RowBank) -> Iterator[tuple[str, Tensor]]:
    """The table and its state, a piece at a time on rank 0, so that no rank ever holds it. All ranks must run this."""
    world = bank.world
    for key, own in {"weight": bank.weight, **bank.state}.items():
        missing = bank.shapes["ngram.table"][0]
        for share in own.split(max(1, _PIECE_BYTES // world.size // own[0].nbytes)):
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


def unfinished(checkpoint: dict[str, Any], path: Path) -> str | None:
    """A warning, if these are not the run's final weights."""
    step, steps = checkpoint["progress"]["step"], checkpoint["settings"]["steps"]
    return f"warning: {path} is of step {step} of {steps}, so it is not the final model" if step < steps else None


def _without_places(config: Config) -> dict[str, str | None]:
    """A checkpoint gets shared, so it keeps a path only if that is within the working directory, and else its name."""

    def relative(place: str) -> str:
        path = Path(os.path.abspath(place))
        return str(path.relative_to(Path.cwd())) if path.is_relative_to(Path.cwd()) else path.name

    places = {name: getattr(config, name) for name in ("data", "tokenizer", "out", "init_from")}
    return {name: place and relative(place) for name, place in places.items()}


def with_places(settings: dict[str, Any], checkpoint: Path) -> dict[str, Any]:
    """A checkpoint's settings, with the whole paths that its run's folder has kept, if it is still there."""
    with contextlib.suppress(OSError, ValueError, KeyError, TypeError, RecursionError):
        places = json.loads(checkpoint.with_name(_PLACES).read_bytes())
        return settings | {name: str(places[name]) for name in ("data", "tokenizer") if name in places}
    return settings


def saved_config(path: Path) -> Config:
    checkpoint = read_checkpoint(path)
    if checkpoint["version"] < CHECKPOINT_VERSION:
        converted = path.with_name(f"{path.stem}.v{CHECKPOINT_VERSION}.pt")
        command = shlex.join([*tool_command("upgrade"), str(path), str(converted)])
        raise UsageError(f"{path} is in an earlier format; convert it, and use the new file or its folder: {command}")
    return config_from_data(with_places(checkpoint["settings"], path), path)


@contextlib.contextmanager
def _writing(path: Path, comfort: str = "") -> Iterator[None]:
    """Name the file in any error that writing it brings."""
    try:
        yield
    except (OSError, RuntimeError) as error:
        cause: BaseException = error
        while not isinstance(cause, OSError) and cause.__context__:  # torch.save buries the reason
            cause = cause.__context__
        full = "the disk is full: " if getattr(cause, "errno", 0) in (errno.ENOSPC, errno.EDQUOT) else ""
        raise UsageError(f"{full}cannot write {path} ({cause}){comfort}") from error


def _replace_file(path: Path, content: bytes) -> None:
    """Whole or not at all."""
    with _writing(path):
        path.parent.mkdir(parents=True, exist_ok=True)
        partial = path.with_name(f".{path.name}.partial")
        partial.write_bytes(content)
        partial.replace(path)


def _write_places(config: Config) -> None:
    given = {"data": config.data, "tokenizer": config.tokenizer}
    places = {name: os.path.abspath(x) if os.path.exists(x) else x for name, x in given.items() if x}  # or a hub name
    _replace_file(run_folder(config) / _PLACES, json.dumps(places).encode())


def write_checkpoint(
    checkpoint: dict[str, Any], path: Path, partial: Path, table: Iterable[tuple[str, Tensor]] | None = None
) -> None:
    """The file is written as `partial`, and gets its name only once it is whole and on the disk."""
    with _writing(path, "; earlier checkpoints are untouched"):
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


def _pending_grads(optimizer: Optimizer) -> dict[str, tuple[Tensor, Tensor]]:
    """This rank's gradients that wait for their next update, as (rows, values).

    Each rank's are saved apart: summing them now would round otherwise than an unbroken run does.
    """
    pending = {}
    for bank in optimizer.banks:
        bank.reclaim_grads()
        if isinstance(bank, RowBank):
            if bank.mid_cycle:
                read = bank.rows_grad().any(1)
                rows = dealt(bank.route.wanted[read], len(bank.weight), bank.world.size)
                pending["ngram.table"] = rows.cpu(), bank.rows_grad()[read].cpu()
        elif bank.every > 1 or bank.slows:
            for name, parameter in bank.parameters.items():
                grad = torch.atleast_2d(parameter.grad)
                rows = grad.flatten(1).any(1).nonzero()[:, 0]
                if len(rows):
                    pending[name] = rows.cpu(), grad[rows].cpu()
    return pending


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
    return {"weights": weights, "optimizer": state, "pending": world.collect(_pending_grads(optimizer))}


def _copy_share(bank: Bank, name: str, own: Tensor, saved: Tensor) -> None:
    """Copy this rank's part of a parameter, or of its optimizer state, into the bank's tensor `own`."""
    if isinstance(bank, RowBank):
        share = saved[bank.world.rank :: bank.world.size]
        count = max(1, _PIECE_BYTES // own[0].nbytes)  # on their way to a GPU, they are first made contiguous
        for target, piece in zip(own[: len(share)].split(count), share.split(count), strict=True):
            target.copy_(piece)
        return
    saved = saved.flatten()
    start = (bank.offsets[name] - bank.own.start) * own[0].numel()
    target = own.view(-1)[max(start, 0) : max(start + len(saved), 0)]
    target.copy_(saved[max(-start, 0) :][: len(target)])


@torch.no_grad()
def import_state(optimizer: Optimizer, world: World, path: Path, only_weights: bool = False) -> None:
    """The reverse of export_state, at any world size."""
    for bank in optimizer.banks:
        checkpoint = read_checkpoint(path)  # mapped afresh, so that no more than one bank of it is ever resident
        for name, parameter in bank.parameters.items():
            if only_weights:
                if name in checkpoint["weights"]:  # the loop's may be new
                    _copy_share(bank, name, bank.master, checkpoint["weights"][name])
                continue
            saved = {"weight": checkpoint["weights"][name], **checkpoint["optimizer"][name]}
            for key, own in {"weight": bank.master, **bank.state}.items():
                require(key in saved, f"{path} trained {name} with another optimizer; use the source in its log")
                _copy_share(bank, name, own, saved[key])
            for pending in checkpoint["pending"][world.rank :: world.size]:
                if name in pending and isinstance(bank, RowBank):
                    bank.carried.append(pending[name])
                elif name in pending:
                    rows, values = pending[name]
                    grad = torch.atleast_2d(parameter.grad)
                    grad.index_add_(0, rows.to(grad.device), values.to(grad))
        if bank.master is not bank.weight:
            bank.rule.store(bank.weight, bank.master)
        wait([bank.gather()])


def _restore(trainer: Trainer, path: Path, only_weights: bool = False) -> None:
    """import_state, and the state that the optimizer does not hold."""
    import_state(trainer.optimizer, trainer.world, path, only_weights)
    checkpoint = read_checkpoint(path)
    if scales := trainer.kernels.delayed_scales:
        for name, row in zip(scales.names, scales.scales, strict=True):
            row.copy_(checkpoint.get("fp8_scales", {}).get(name, row))
    if only_weights:
        return

    # The first cycle's routes must bring home the gradients that were waiting.
    sparse = [name for bank in trainer.optimizer.sparse for name in bank.parameters]
    for kind, names in (("ngram", ["ngram.table"]), ("tokens", sparse)):
        by_rank = [checkpoint["pending"][rank :: trainer.world.size] for rank in range(trainer.world.size)]
        rows = [[one[name][0].numpy() for one in pending for name in names if name in one] for pending in by_rank]
        trainer.loader.carried[kind] = [np.concatenate([np.zeros(0, np.int64), *arrays]) for arrays in rows]


def check_weights(model: GPT, path: Path, may_add_loop: bool = False) -> None:
    """A checkpoint fits only the parameters of the source that wrote it."""
    saved = read_checkpoint(path)["weights"]
    own = {name: p for name, p in model.named_parameters() if name in saved or not (may_add_loop and "loop." in name)}
    odd = sorted(set(saved) ^ set(own))
    shapes = {name: parameter.shape for name, parameter in own.items()}
    if model.ngram:  # each rank has only a part of that table
        shapes["ngram.table"] = torch.Size((model.config.ngram_rows, model.config.table_dim))
    odd += [name for name in own if name in saved and saved[name].shape != shapes[name]]
    require(not odd, f"{path} is from another model ({', '.join(odd[:3])}); use the source in its log")


def _require_finite(optimizer: Optimizer, world: World, step: int) -> None:
    """Each rank looks at its own shards, on its device: rank 0's CPU would take minutes over an n-gram table."""
    extremes = torch.stack([x.float() for bank in optimizer.banks for x in bank.master.aminmax()])  # NaN if any is
    faults = world.all_reduce((~extremes.isfinite()).sum())
    require(faults.item() == 0, f"the weights are not finite after step {step}; nothing was saved")


def save_checkpoint(trainer: Trainer, progress: Progress, position: Position, shards: dict[str, list[int]]) -> Path:
    """`position` and `shards` say where the loader is, and in which files."""
    config = trainer.config
    _require_finite(trainer.optimizer, trainer.world, progress.step)
    if plan_step(config, progress.step).tied:
        trainer.optimizer.copy_head_to_embed()
    if trainer.tokenizer:  # one other than GPT-2's is kept whole, so its place no longer matters
        config = replace(config, tokenizer=None)
    checkpoint = {
        "version": CHECKPOINT_VERSION,
        "settings": config_data(config) | _without_places(config),
        "origin": trainer.origin,
        "source": own_source(),
        "progress": asdict(progress),
        "position": asdict(position),
        "shards": shards,
        "tokenizer": trainer.tokenizer,
        "token_classes": torch.from_numpy(trainer.loader.classes).int(),  # so that no tool needs the tokenizer for them
        **export_state(trainer.optimizer, trainer.world, with_table=False),
    }
    if scales := trainer.kernels.delayed_scales:
        checkpoint["fp8_scales"] = dict(zip(scales.names, scales.scales.cpu(), strict=True))
    pieces: Iterator[tuple[str, Tensor]] = iter(())
    if bank := trainer.optimizer.rows:
        tensors = {"weight": bank.weight, **bank.state}
        checkpoint["streamed"] = {key: (x.dtype, (config.ngram_rows, *x.shape[1:])) for key, x in tensors.items()}
        pieces = _table_pieces(bank)
    path = run_folder(config) / f"step_{progress.step:06d}.pt"

    def write() -> None:
        try:
            _write_places(config)
            checkpoint["signature"] = model_signature(config)
            write_checkpoint(checkpoint, path, path.with_name(_PARTIAL), pieces if bank else None)
        finally:
            deque(pieces, maxlen=0)  # even after an error, the other ranks wait to send theirs
        for old in list_checkpoints(path.parent)[: -config.keep_checkpoints]:
            if old != path:
                old.unlink()

    if trainer.world.rank:
        deque(pieces, maxlen=0)
    trainer.world.on_first(write)
    return path


def resume_point(path: Path, shards: dict[str, list[int]], config: Config) -> tuple[Progress, Position]:
    saved = read_checkpoint(path)
    changed = sorted(name for name in saved["shards"] | shards if saved["shards"].get(name) != shards.get(name))
    _require_same_data(changed, config, path)
    return Progress(**saved["progress"]), Position(**saved["position"])


def _require_same_data(changed: Sequence[str], config: Config, path: Path) -> None:
    require(
        not changed,
        f"--resume needs the same data, and --init-from takes any; the data in {config.data} has changed since {path} "
        f"was written: {', '.join(changed[:3])}",
    )


# ----------------------------------------------------------------------------------------------------------------------
# 16. Settings as data: in logs and checkpoints, and under --set

_NOT_CELLS = ("settings", "by_size")  # of Recipe: these are in Config by the time that it is stored


def _recipe_data(recipe: Recipe) -> dict[str, Any]:
    try:
        data = json.loads(json.dumps(asdict(recipe)))
    except TypeError as error:
        raise UsageError(
            f"a recipe is stored in logs, so it may hold only numbers, text and tuples ({error})"
        ) from None
    return {name: value for name, value in data.items() if name not in _NOT_CELLS}


def config_data(config: Config) -> dict[str, Any]:
    """The settings, as JSON has them."""
    return json.loads(json.dumps(vars(config) | {"recipe": _recipe_data(config.recipe)}))


_type_hints: Callable[[Any], dict[str, Any]] = functools.cache(typing.get_type_hints)


def _from_data(hint: Any, value: Any, path: str) -> Any:
    """JSON's form of a value of this type -> the value. `path` is its place in the recipe."""
    origin, arguments = typing.get_origin(hint), typing.get_args(hint)

    def expect(holds: object, kind: str) -> None:
        require(holds, f"the recipe's {path[1:]} must be {kind}, not {json.dumps(value)[:60]}")

    if origin in (typing.Union, types.UnionType):
        optional = value is None and types.NoneType in arguments
        return None if optional else _from_data(arguments[0], value, path)
    if is_dataclass(hint):
        hints = _type_hints(hint)
        expect(isinstance(value, dict) and set(value) <= set(hints), f"an object with some of {', '.join(hints)}")
        needed = [item.name for item in fields(hint) if item.default is MISSING and item.default_factory is MISSING]
        expect(set(needed) <= set(value), f"an object with {', '.join(needed)}")
        cells = {name: _from_data(hints[name], cell, f"{path}.{name}") for name, cell in value.items()}
        return typing.cast(Any, hint)(**cells)
    if origin is dict:
        expect(isinstance(value, dict), "an object")
        return {key: _from_data(arguments[1], cell, f"{path}.{key}") for key, cell in value.items()}
    if origin is tuple:
        expect(isinstance(value, list), "a list")
        kinds = arguments[:1] * len(value) if arguments[-1] is ... else arguments
        expect(len(kinds) == len(value), f"a list of {len(kinds)}")
        return tuple(_from_data(kind, value[i], f"{path}.{i}") for i, kind in enumerate(kinds))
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
        recipe = _from_data(Recipe, data["recipe"], "")
    except UsageError as error:
        raise UsageError(f"{origin} has a recipe that this source cannot read ({error}); {advice}") from None
    earlier = {item.name: item.metadata["was"] for item in fields(Config) if "was" in item.metadata}
    return Config(**earlier | _with_tuples(data) | {"recipe": recipe})


def _cells(data: Any, path: str = "") -> dict[str, Any]:
    """Nested tables as one: "recipe.stages.1.lr" -> its value."""
    if isinstance(data, list) and data and isinstance(data[0], dict):
        data = dict(enumerate(data))
    if not isinstance(data, dict):
        return {path[1:]: data}
    return {name: cell for key, value in data.items() for name, cell in _cells(value, f"{path}.{key}").items()}


def differences(data: dict[str, Any], config: Config) -> dict[str, tuple[Any, Any]]:
    """Where stored settings and these are not the same run's: the flag or cell -> the stored value, and this one."""
    stored, own = _cells(data), _cells(config_data(config))
    incidental = {"size", "own_tokenizer", "recipe.edits", *idle_settings(config)}
    return {
        f"the recipe's {name[7:]}" if name.startswith("recipe.") else flag(name): (stored.get(name), own.get(name))
        for name in own | stored
        if name not in incidental and stored.get(name) != own.get(name)
    }


def require_same_run(data: dict[str, Any], config: Config, origin: Path, in_both: bool = False) -> None:
    """With `in_both`, a setting that one side lacks is no conflict: a log's header may be older than this source."""
    free = {flag(item.name) for item in fields(Config) if item.metadata.get("free")}
    if in_both and config.fit_memory:  # the log may be of a start on other devices
        free.update(map(flag, _FITTED))
    for name, (was, now) in differences(data, config).items():
        require(
            name in free or (in_both and None in (was, now)),
            f"{name} {now} conflicts with {origin}, which has {was}; "
            "--init-from starts a new run from a checkpoint's weights",
        )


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
        value = _recipe_data(replace(recipe, layers=LAYERS[value]))["layers"]

    data = _recipe_data(recipe)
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

    if edit in recipe.edits and data | cells == _recipe_data(recipe):  # made before, and nothing has undone it
        return recipe
    changed = _from_data(Recipe, data | cells | {"edits": [*recipe.edits, edit]}, "")
    return replace(changed, settings=recipe.settings, by_size=recipe.by_size)


# ----------------------------------------------------------------------------------------------------------------------
# 17. Command line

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
_EVERYDAY = ("data", "repeat_data", "steps", "seed", "run_id", "checkpoint_every", "init_from", "loop_passes")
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
    parser.rare = [action for action in actions if action.option_strings[0] not in map(flag, (*_EVERYDAY, "set"))]
    return parser


def training_parser() -> Parser:
    parser = settings_parser("Train a GPT with a bigram hash, a smear gate and tanh-gated recurrent attention.")
    parser.add_argument("--resume", metavar="PATH", help="a checkpoint or its folder; auto: this --run-id's, if any")
    parser.add_argument("--dry-run", action="store_true", help="check the settings and the data, and stop")
    return parser


def wants_gpu(device: str) -> bool:
    require(device != "cuda" or torch.cuda.is_available(), "--device cuda: torch finds no GPU; use --device cpu")
    return device != "cpu" and torch.cuda.is_available()


def _edits(settings: dict[str, Any]) -> list[tuple[str, str]]:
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


def _laid_over(config: Config, changes: dict[str, Any]) -> Config:
    """With the settings of a preset, or with flags."""
    recipe = config.recipe
    for typed, edit in _edits(changes):
        try:
            recipe = edited(recipe, edit)
        except UsageError as error:
            raise UsageError(f"{typed}: {error}") from None
    settings = {name: value for name, value in changes.items() if name not in EDIT_FLAGS}
    return replace(config, recipe=recipe, **settings)


def preset_config(size: str, name: str | None) -> Config:
    """A size and a recipe, or the default one with its loop."""
    if name is None:
        return replace(preset_config(size, next(iter(RECIPES))), fit_memory=True, **DEFAULT_LOOP)
    recipe = RECIPES[name]
    config = Config(recipe=recipe, size=size)
    return functools.reduce(_laid_over, [SIZES[size], recipe.settings, recipe.by_size.get(size, {})], config)


def _defaults(*presets: dict[str, Any]) -> dict[str, Any]:
    """What undoes these presets."""
    return {name: getattr(Config, name) for preset in presets for name in preset if name not in EDIT_FLAGS}


def _in_this_source(stored: Recipe) -> Recipe:
    """The recipe of that name as this file has it, with the same changes by --set."""
    return functools.reduce(edited, stored.edits, RECIPES[stored.name]) if stored.name in RECIPES else stored


# Of Recipe. With the settings under "model", these are what the weights fix.
_MODEL_CELLS = ("layers", "hashes", "table", "token_classes", "experts", "pointer", "val_pointer_block")


def _over_a_checkpoint(saved: Config, size: str | None, name: str | None) -> Config:
    """A checkpoint's settings, with a size and a recipe on top if either is named."""
    if not (size or name):
        return saved
    old = _in_this_source(saved.recipe)
    config = replace(saved, recipe=old, size=size or saved.size)
    presets = []
    if name and name != old.name:  # it undoes the old one
        config = replace(config, recipe=RECIPES[name])
        undone = _defaults(old.settings, *old.by_size.values())
        presets.append({key: SIZES.get(config.size, {}).get(key, value) for key, value in undone.items()})
        if saved.init_from:  # the model stays
            stored = _recipe_data(saved.recipe)
            presets.append({"set": [f"{cell}={json.dumps(stored[cell])}" for cell in _MODEL_CELLS]})
    if size:
        presets.append(_defaults(*SIZES.values()) | SIZES[size])
    if size or name != old.name:  # otherwise the checkpoint has these already, and perhaps flags on top
        presets += [config.recipe.settings, config.recipe.by_size.get(config.size, {})]
    config = functools.reduce(_laid_over, presets, config)

    if saved.init_from:  # the weights have fixed the model, whatever a preset says
        config = replace(config, **{item.name: getattr(saved, item.name) for item in settings_by_title()["model"]})
    return config


def _is_fineweb(folder: str) -> bool:
    """Dropping the rest of a long document is the records' rule for their own data. It would lose most of a book."""
    shards = [path for path in Path(folder).glob("*train*.bin") if not path.name.startswith(".")]
    return all(re.fullmatch(r"fineweb_train_\d{6}\.bin", path.name) for path in shards)


def _steps_for(config: Config, tokens: float) -> int:
    """--train-tokens: the most steps whose tokens are within that budget."""
    choices = range(max(4, (config.extension_steps or 0) + 3), int(LIMITS["steps"]) + 1)
    check_config(replace(config, steps=int(LIMITS["steps"])))

    def tokens_of(steps: int) -> int:
        return scheduled_tokens(replace(config, steps=steps))

    least, most = tokens_of(choices[0]), tokens_of(choices[-1])
    require(
        least <= tokens <= most,
        f"--train-tokens {tokens:g}: must be from {least} to {most}, or else change --step-tokens",
    )
    return choices[bisect.bisect(choices, tokens, key=tokens_of) - 1]


def make_config(given: dict[str, Any], saved: Config | None = None, new_run: bool = False) -> Config:
    """The settings of a run, from its flags and a checkpoint's, which it resumes or, as a `new_run`, fine-tunes."""
    flags = _with_tuples(given)
    presets = flags.pop("preset", ())
    train_tokens = flags.pop("train_tokens", None)
    size = next((name for name in reversed(presets) if name in SIZES), None)
    name = next((name for name in reversed(presets) if name in RECIPES), None)

    if saved is None:
        config = preset_config(size or ("full" if wants_gpu(flags.get("device", "auto")) else "tiny"), name)
    else:
        config = _over_a_checkpoint(saved, size, name)
    if name and not (saved and saved.init_from):  # fine-tuning keeps the loop that the weights were trained with
        config = replace(config, loop_passes=1, loop_gate="none")

    add_ons = [ADD_ONS[name] for name in presets if name in ADD_ONS]
    default_loop = saved is None and name is None and not add_ons
    if default_loop and flags.get("loop_gate") == "none":  # the gate is all that links its passes, so loop plainly
        default_loop = False
        config = replace(config, **_defaults(DEFAULT_LOOP))

    config = functools.reduce(_laid_over, add_ons, config)
    if saved and saved.init_from and saved.loop_passes > 1 and saved.loop_start == 0:  # that loop has begun
        config = replace(config, loop_start=0.0)
    if (config.loop_passes, config.loop_gate) == (1, "none") and flags.get("loop_passes", 1) > 1:
        config = replace(config, loop_gate="add")  # passes bring the gate, unless a flag says otherwise
    without_flags, config = config, _laid_over(config, flags)
    if saved and saved.fit_memory:  # it was fitted once, and the same flags must give it again
        kept = [name for name in _FITTED if name not in flags and (name == "ngram_rows" or not new_run)]
        config = replace(config, **{name: getattr(saved, name) for name in kept})
    for cell in ("hashes", "token_classes") if saved and new_run and config.bigram else ():  # no shape would show it
        same = saved and getattr(config.recipe, cell) == getattr(saved.recipe, cell)
        require(same, f"--init-from: the table's rows were trained with other {cell}; drop that --set")
    resumed_with_cut = saved and saved.long_documents == "cut" and not new_run
    if "long_documents" not in flags and not resumed_with_cut and not _is_fineweb(config.data):
        config = replace(config, long_documents="split")
    if train_tokens is not None:
        require("steps" not in flags, "--train-tokens sets the steps; drop it, or --steps")
        config = replace(config, steps=_steps_for(config, train_tokens))
    check_config(config)
    if default_loop and config.loop_layers is None:  # of the usual span, only the last layer that attends
        layers = layer_table(config)
        config = replace(config, loop_layers=str(max(i for i in loop_span(config) if layers[i].attention)))
    if saved is None:  # a checkpoint's rates stay its own
        scales = rate_scales(config, preset_config(config.size, name))
        config = _laid_over(config, {name: scale for name, scale in scales.items() if name not in flags})
    _require_effect(config, flags, without_flags)
    return config


def _inherited_config(path: Path) -> Config:
    """--init-from: a checkpoint's settings, with the state that its schedule had reached frozen into them."""
    checkpoint, old = read_checkpoint(path), saved_config(path)
    advice = "fine-tune it with the source in its log"
    require(is_own_model(checkpoint, old), f"the model that wrote {path} is not this file's; {advice}")
    recipe = _in_this_source(old.recipe)  # the schedule and the optimizers are this file's, so an edit of them counts
    for cell in _MODEL_CELLS:
        same = getattr(recipe, cell) == getattr(old.recipe, cell)
        require(same, f"the {cell} of {path} and of this file's {recipe.name} differ; {advice}")

    step = checkpoint["progress"]["step"]
    validated = validation_plan(old, step)
    trained = plan_step(old, min(step, old.steps - 1))
    history = zip(*window_history(old, validated.stage), strict=True)
    # What counts the old run's steps, or names its output and its hardware, starts afresh.
    afresh = {name for recipe in RECIPES.values() for name in recipe.step_counts if name != "steps"}
    afresh |= {"out", "run_id", "device", "tensorboard", "wandb", "checkpoint_at_end"}
    return replace(
        old,
        recipe=recipe,
        init_from=str(path),
        windows=tuple(trained.window_tokens.values()),
        earlier_windows=tuple(itertools.chain(*history)),
        val_window=validated.window_tokens["long"],
        untied=not validated.tied,
        loop_start=0.0 if validated.loop_passes > 1 else old.loop_start,
        **{name: getattr(Config, name) for name in afresh},
    )


def resolve(given: dict[str, Any], resume: str | None = None) -> tuple[Config, Path | None, str | None]:
    """A command's settings, the checkpoint to go on from, and the text of the tokenizer."""
    if resume == "auto":
        require("run_id" in given, "--resume auto needs a fixed --run-id")
        folder = Path(given.get("out", Config.out), given["run_id"])
        resume = str(folder) if list_checkpoints(folder) else None
    path = _newest_good(Path(resume)) if resume else None
    saved = None
    if path:
        if obstacle := read_checkpoint(path).get("not_resumable"):
            raise UsageError(f"{path} cannot be resumed: {obstacle}")
        saved = saved_config(path)
        folder = path.resolve().parent
        if folder.name == saved.run_id or (folder / "metrics.jsonl").exists():  # the run follows it, moved or renamed
            saved = replace(saved, out=os.path.relpath(folder.parent), run_id=folder.name)
    elif given.get("init_from"):
        given = given | {"init_from": str(_newest_good(Path(given["init_from"])))}
        saved = _inherited_config(Path(given["init_from"]))

    data = given.get("data", saved.data if saved else Config.data)
    weights = path or (Path(given["init_from"]) if given.get("init_from") else None)
    tokenizer, follows = _find_tokenizer(data, given.get("tokenizer"), weights)
    for name, value in follows.items():
        require(value is not None or name in given, f"{flag(name)} is needed: the tokenizer has no one special token")
        agrees = value is None or given.get(name, value) == value
        require(agrees, f"{flag(name)} {given.get(name)} does not suit the data's tokenizer; drop that flag")
    config = make_config(follows | given, saved, new_run=path is None)
    if path and saved:
        require_same_run(config_data(saved), config, path)
    return config, path, tokenizer


def _launcher_number(name: str, default: int) -> int:
    value = os.environ.get(name, str(default))
    require(value.isdecimal(), f"the environment has {name}={value}, where torchrun would put a number; unset it")
    return int(value)


def _require_enough_micro_batches(config: Config) -> None:
    size = _launcher_number("WORLD_SIZE", 1)
    require(
        size <= config.micro_batches or config.sampled_softmax,  # there, more micro-batches change the loss
        f"{size} ranks need --micro-batches {size} or more, not {config.micro_batches}",
    )


@contextlib.contextmanager
def join_world(config: Config) -> Iterator[World]:
    """Choose this process's device and, under torchrun, call init_process_group."""
    _require_enough_micro_batches(config)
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


def _require_agreement(world: World, facts: dict[str, Any], advice: str) -> None:
    """Every rank must have the facts that rank 0 has."""
    first = world.on_first(lambda: facts)

    def compare() -> None:
        for name in first | facts:
            ours, theirs = facts.get(name), first.get(name)
            require(ours == theirs, f"{name} differs from rank 0's ({ours} against {theirs}); {advice}")

    world.on_each(compare)


def _require_same_start(world: World, config: Config, checkpoint: Path | None) -> None:
    weights = checkpoint or (Path(config.init_from) if config.init_from else None)
    found = weights and f"{weights.name}, checksum {_verified_crc(weights, _identity(weights)):x}"
    _require_agreement(world, {"the checkpoint": found}, "every node must be able to read the one that is resumed")
    may_differ = "data", "tokenizer", "init_from", "out", "run_id", "device", "fuse"
    settings = {flag(name): value for name, value in _cells(config_data(config)).items() if name not in may_differ}
    code = {"the CRC-32 of the source": zlib.crc32(own_source().encode()), "torch's version": str(torch.__version__)}
    _require_agreement(world, code | settings, "start every node alike")


def _lock_run(config: Config, locks: contextlib.ExitStack) -> None:
    """Make the run's folder, and keep a second copy of the run out of it. The lock ends with the process."""
    folder = run_folder(config)
    with _writing(folder):
        folder.mkdir(parents=True, exist_ok=True)
        file = locks.enter_context((folder / ".lock").open("a"))
    try:
        fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
    except OSError as error:  # a file system may have no locks at all
        require(not isinstance(error, BlockingIOError), f"another copy of this run is still running in {folder}")


def _is_left_alone(log: Log, resume: str | None, checkpoint: Path | None) -> bool:
    """Rank 0's checks of the run's output. True if the run has already finished."""
    for name in ("tensorboard", "wandb"):
        installed = not getattr(log.config, name) or getattr(importlib.util.find_spec(name), "origin", None)
        require(installed, f"--{name} needs that package; run: pip install {name}")
    if run_folder(log.config).exists():
        with contextlib.ExitStack() as briefly:
            _lock_run(log.config, briefly)
    log.check(resume is not None, checkpoint)
    if resume == "auto" and log.finished():
        log.show(f"{log.path} is of a run that has finished; there is nothing to do")
        return True
    return False


def _log_notes(trainer: Trainer, log: Log) -> None:
    while trainer.notes:
        note = trainer.notes.pop(0)
        log.line(note)
        if not log.active and not note.startswith("warning"):  # a fallback that rank 0 may not share
            print(f"rank {trainer.world.rank}: {note}", file=sys.stderr, flush=True)


def _logged_warm_up(trainer: Trainer, log: Log) -> float:
    patience = "; a first compilation takes a few minutes" if trainer.config.compile else ""
    log.line(f"warming up, off the clock{patience}")
    started = time.perf_counter()
    first_loss = warm_up(trainer)
    _log_notes(trainer, log)
    log.line(f"warm-up took {time.perf_counter() - started:.1f} s")
    return first_loss


def _checked_start(
    config: Config, checkpoint: Path | None
) -> tuple[dict[str, list[int]], list[str], Progress, Position, Prefixes]:
    """The shards' fingerprints, the log's lines on them, where the run begins, and the prefix targets."""
    if checkpoint:  # first, or else other data would get advice that a resumed run cannot follow
        find_shards(config, "train")
        saved = read_checkpoint(checkpoint)["shards"]
        changed = [name for name in sorted(saved) if not _still_is(config, Path(config.data, name), saved[name])]
        _require_same_data(changed, config, checkpoint)
    shards, data_lines = check_data(config)
    if config.gpt2_vocab and (config.recipe.pair_mask or (config.recipe.token_classes and config.bigram)):
        load_tokenizer(config.tokenizer)  # so that its absence shows now
    progress, position = resume_point(checkpoint, shards, config) if checkpoint else (Progress(), Position())
    return shards, data_lines, progress, position, prefix_table(config)


def _resolve_or_tell_all(given: dict[str, Any], resume: str | None) -> tuple[Config, Path | None, str | None]:
    """As `resolve`, but an error reaches every node."""
    try:
        config, checkpoint, tokenizer = resolve(given, resume)
        _require_enough_micro_batches(config)
    except (UsageError, OSError) as error:
        # Other nodes may see other files, and would wait for this one. So it joins them, to tell them.
        with join_world(Config(device=given.get("device", "auto"), micro_batches=2**20)) as world:
            world.on_each(functools.partial(require, False, str(error)))
        raise
    return config, checkpoint, tokenizer


def _build_trainer(config: Config, world: World, prefixes: Prefixes, checkpoint: Path | None) -> Trainer:
    """A fine-tuning run gets its weights here. A resumed run's are only checked: they are loaded after warm-up."""
    torch.manual_seed(config.seed)  # the stock model draws nothing as it trains, but a fork's dropout would
    kernels = world.on_each(lambda: select_kernels(config, world.device))
    agree_on_kernels(kernels, world)
    world.on_each(lambda: require_room(config, world, kernels, bool(checkpoint or config.init_from)))
    trainer = Trainer(config, world, kernels, prefixes)
    if checkpoint:
        check_weights(trainer.model, checkpoint)
        same = is_own_model(read_checkpoint(checkpoint), saved_config(checkpoint))
        require(same, f"the model that wrote {checkpoint} is not this file's; resume it with the source in its log")
    elif config.init_from:
        check_weights(trainer.model, Path(config.init_from), may_add_loop=True)
        _restore(trainer, Path(config.init_from), only_weights=True)
    return trainer


def _open_output(
    trainer: Trainer, log: Log, header: list[str], resume: str | None, checkpoint: Path | None, step: int
) -> None:
    """On rank 0, once it has the lock: begin the run's log, or continue it at this step."""
    config = trainer.config
    log.check(resume is not None, checkpoint)  # again, now that no other run can come between
    if (partial := run_folder(config) / _PARTIAL).is_file():  # of a write that was killed, and perhaps huge
        partial.unlink()
    _require_room_for_checkpoints(trainer, step)
    log.open(header, checkpoint, step)
    for line in _set_aside_later(run_folder(config), step):
        log.line(line)


def _log_warnings(trainer: Trainer, log: Log, checkpoint: Path | None) -> None:
    config, world = trainer.config, trainer.world
    if checkpoint and read_checkpoint(checkpoint)["source"] != own_source():
        kept = run_folder(config) / f"source_from_step_{read_checkpoint(checkpoint)['progress']['step']}.py"
        world.on_first(lambda: _replace_file(kept, own_source().encode()))
        log.line(f"warning: the source has changed since the checkpoint was written, and is kept as {kept}")
        log.line("warning: the recipe is the checkpoint's, whatever this source's tables say")
    if config.init_from and not checkpoint:
        start = Path(config.init_from)
        if warning := unfinished(read_checkpoint(start), start):
            log.line(warning)
    if config.recipe.pair_mask and not config.gpt2_vocab:
        log.line("pair mask: left off, since the tokenizer is not GPT-2's")
    if world.size > config.micro_batches:
        log.line(f"warning: {world.size - config.micro_batches} ranks get no micro-batch, and only share the weights")
    if config.sampled_softmax and config.micro_batches != Config.micro_batches:
        log.line("warning: each micro-batch has its own sampled softmax, so the loss differs from that with 8 of them")


def run(argv: Sequence[str]) -> int:
    """A whole run, from its flags to its exit status."""
    given = vars(training_parser().parse_args(argv))
    resume = given.pop("resume", None)
    dry_run = given.pop("dry_run", False)
    own_source()  # read now: the file may be edited while the run goes on
    config, checkpoint, tokenizer = _resolve_or_tell_all(given, resume)

    with join_world(config) as world, contextlib.ExitStack() as exits:
        world.on_each(lambda: None)  # hears of any such error
        _require_same_start(world, config, checkpoint)
        config, fit_lines = fitted_to_world(config, world, [] if checkpoint else free_to_fit(config, given))
        run_id = world.on_first(lambda: config.run_id or new_run_id())
        config = replace(config, run_id=run_id)
        log = Log(config, world)
        if world.on_first(lambda: _is_left_alone(log, resume, checkpoint)):
            return 0
        shards, data_lines, progress, position, prefixes = world.on_each(lambda: _checked_start(config, checkpoint))
        _require_agreement(world, {f"the shard {name}": x for name, x in shards.items()}, "give all the same data")
        if dry_run:
            print(*fit_lines, *describe_size(_outline(config)), *data_lines, sep="\n")
            return 0

        exits.enter_context(advising_on_memory(config, world, resumed=bool(checkpoint)))
        trainer = _build_trainer(config, world, prefixes, checkpoint)
        trainer.tokenizer = tokenizer
        trainer.loader.shards = shards

        trainer.origin = read_checkpoint(checkpoint).get("origin", {}) if checkpoint else _new_origin(config)
        header = describe_run(trainer, argv) + fit_lines + describe_size(trainer.model) + data_lines
        world.on_first(lambda: _lock_run(config, exits))
        world.on_first(lambda: _open_output(trainer, log, header, resume, checkpoint, progress.step))
        _log_warnings(trainer, log, checkpoint)

        first_loss = _logged_warm_up(trainer, log)
        if checkpoint:
            _restore(trainer, checkpoint)
        else:
            progress.train_loss = first_loss
        return train(trainer, log, progress, position, shards)


def _explained(error: BaseException) -> str | None:
    """One line for an error of torch's that the user can put right."""
    text = str(error)
    if _is_out_of_memory(error):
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


def main() -> int:
    if sys.argv[1:2] == [_AS_MASK_CHILD]:
        return _be_mask_child(int(sys.argv[2]))
    return guarded(run)


if __name__ == "__main__":
    sys.exit(main())

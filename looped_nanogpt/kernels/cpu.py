"""A CPU's kernels: the loss's sweep, Adam, attention and the copy pointer. A C compiler builds them in a second."""

from __future__ import annotations

import ctypes
import functools
import hashlib
import os
import shlex
import subprocess
import sys
import tempfile
from pathlib import Path
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from looped_nanogpt.kernels.cpu_source import SOURCE
from train_gpt import (
    CAP_SHIFT,
    CAP_WIDTH,
    GRAD_SCALE,
    Attend,
    Config,
    CopyInputs,
    Parameters,
    StepScalars,
    round_up,
    widened,
)

_FLAGS = ["-O3", "-shared", "-fPIC", "-fno-math-errno", "-fno-trapping-math", "-ffp-contract=fast"]
_FLAGS += ["-fopenmp" if sys.platform == "linux" else "-fopenmp-simd"]  # on Linux it shares torch's threads
_FLAGS += ["-march=native", "-mprefer-vector-width=512"] if os.uname().machine == "x86_64" else []


@functools.cache
def library(dtype: torch.dtype) -> ctypes.CDLL:
    """The kernels for logits and weights of this dtype, built once for each source, compiler and processor."""
    command = [*shlex.split(os.environ.get("CC", "cc")), *_FLAGS, f"-DBFLOAT16={int(dtype == torch.bfloat16)}"]
    key = hashlib.sha256(repr((SOURCE, command, torch.cpu.get_capabilities())).encode()).hexdigest()[:16]
    cache = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache", "looped-nanogpt")
    path = cache / f"kernels-{key}.so"
    if not path.exists():
        cache.mkdir(parents=True, exist_ok=True)
        with tempfile.TemporaryDirectory(dir=cache) as folder:  # other runs may be building it too
            built = Path(folder, path.name)
            done = subprocess.run(
                [*command, "-o", built, "-x", "c", "-", "-lm"], input=SOURCE, capture_output=True, text=True
            )
            if done.returncode:
                raise RuntimeError(f"{command[0]} has failed: {done.stderr}")
            built.replace(path)
    return ctypes.CDLL(str(path))


def _call(name: str, dtype: torch.dtype, *arguments: Tensor | int | float | None) -> None:
    def in_c(argument: Any) -> Any:
        if isinstance(argument, Tensor):
            assert argument.is_contiguous() and argument.is_cpu
            return ctypes.c_void_p(argument.data_ptr())
        if isinstance(argument, float):
            return ctypes.c_double(argument)
        return None if argument is None else ctypes.c_long(argument)

    getattr(library(dtype), name)(*map(in_c, arguments))


def sweep_logits(logits: Tensor, cap: float, stands_for: Tensor | None = None, overwrite: bool = True) -> Tensor:
    """loss.py's softmax_slopes or, without `overwrite`, its total_odds."""
    rows, columns = logits.shape
    assert columns % 16 == 0
    stands_for = torch.ones(columns) if stands_for is None else stands_for
    totals = torch.empty(rows, 1)
    constants = float(cap), float(CAP_SHIFT), float(CAP_WIDTH)
    _call("softmax_slopes", logits.dtype, logits, stands_for, totals, rows, columns, overwrite, *constants)
    return totals


def adam_step_in_c(p: Parameters, config: Config, now: StepScalars) -> None:
    """The script's adam_step, in one pass over the memory."""
    rows, width = p.weight.flatten(1).shape
    lr = config.adam_lr * now.lr * p.lr_mul
    decay = lr * lr * config.adam_weight_decay * p.wd_mul
    by_row = p.beta1, p.beta2, lr * p.bias2.sqrt() / p.bias1, decay, torch.tensor(GRAD_SCALE)
    numbers = torch.stack([x.flatten().expand(rows) for x in by_row])
    weight = p.weight.contiguous()  # a SparseBank's shard is not
    _call("adam", weight.dtype, weight, p.grad, p.state["mean"], p.state["variance"], numbers, rows, width)
    if weight is not p.weight:
        p.weight.copy_(weight)


def _columns(x: Tensor) -> Tensor:
    """(..., T, width) -> (..., width, T + 64)."""
    return F.pad(x.mT, (0, 64)).contiguous()


class _Attention(torch.autograd.Function):
    """q, k and v are (H, T, width), in float32. The backward pass computes the weights again."""

    @staticmethod
    def forward(ctx: Any, q: Tensor, k: Tensor, v: Tensor, cu_seqlens: Tensor, window: int, dtype: torch.dtype) -> Any:
        k_columns = _columns(k)
        y = torch.empty_like(q)
        ctx.sizes = len(cu_seqlens) - 1, *q.shape, window
        ctx.dtype = dtype
        _call("attention", dtype, q, k, v, k_columns, None, y, None, None, None, None, cu_seqlens, *ctx.sizes)
        ctx.save_for_backward(q, k, v, k_columns, y, cu_seqlens)
        return y

    @staticmethod
    def backward(ctx: Any, y_grad: Tensor) -> Any:
        q, k, v, k_columns, y, cu_seqlens = ctx.saved_tensors
        grads = torch.empty_like(q), torch.zeros_like(k), torch.zeros_like(v)
        inputs = q, k, v, k_columns, _columns(v), y, y_grad.contiguous()
        _call("attention", ctx.dtype, *inputs, *grads, cu_seqlens, *ctx.sizes)
        return *grads, None, None, None


def _in_float32(x: Tensor, width: int) -> Tensor:
    return widened(x, width).to(torch.float32, memory_format=torch.contiguous_format).contiguous()


def attention_in_c(cu_seqlens: Tensor, window: int) -> Attend:
    def attend(q: Tensor, k: Tensor, v: Tensor) -> Tensor:
        assert q.shape[:2] == k.shape[:2] == v.shape[:2] and len(q) == cu_seqlens[-1]  # C would read past their ends
        width = round_up(max(q.shape[-1], v.shape[-1]), 16)
        by_head = [_in_float32(x.transpose(0, 1), width) for x in (q, k, v)]
        y = _Attention.apply(*by_head, cu_seqlens.int(), int(window), v.dtype)
        return y.transpose(0, 1)[..., : v.shape[-1]].to(v.dtype, memory_format=torch.contiguous_format)

    return attend


class _Pointer(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, q: Tensor, k: Tensor, sink_scores: Tensor, copy_inputs: CopyInputs, dtype: Any) -> Tensor:
        # Where a position sees no earlier one, no later position does either. So threads can part the work there.
        starts = (copy_inputs.earliest == torch.arange(len(q))).nonzero()[:, 0]
        cu_seqlens = F.pad(starts, (0, 1), value=len(q)).int()
        mass = torch.empty(len(q), 2)
        inputs = q, k, _columns(k), sink_scores, *(x.int().contiguous() for x in copy_inputs), mass
        ctx.rest = cu_seqlens, len(starts), *q.shape
        ctx.dtype = dtype
        _call("pointer", dtype, *inputs, None, None, None, None, *ctx.rest)
        ctx.save_for_backward(*inputs)
        return mass

    @staticmethod
    def backward(ctx: Any, mass_grad: Tensor) -> Any:
        q, k, _, sink_scores, *_ = inputs = ctx.saved_tensors
        grads = torch.empty_like(q), torch.zeros_like(k), torch.empty_like(sink_scores)
        _call("pointer", ctx.dtype, *inputs, mass_grad.contiguous(), *grads, *ctx.rest)
        return *grads, None, None


def copy_mass_in_c(q: Tensor, k: Tensor, sink_scores: Tensor, copy_inputs: CopyInputs) -> Tensor:
    width = round_up(q.shape[1], 16)
    scaled_q = _in_float32(q, width) * q.shape[1] ** -0.5
    return _Pointer.apply(scaled_q, _in_float32(k, width), sink_scores.float().contiguous(), copy_inputs, q.dtype)

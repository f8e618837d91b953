"""The ReLU-squared MLP, with its activation inside the products: in bfloat16, and in FP8."""

from __future__ import annotations

import contextlib
import functools
import math
from typing import Any

import torch
from torch import Tensor

from looped_nanogpt.kernels.fp8 import (
    E4M3,
    E5M2,
    MLP_GRAD_SCALE,
    MLP_INPUT_SCALE,
    amax_scale,
    both_layouts,
    cast_weight,
    fp8_matmul,
    to_fp8,
    transposed_copy,
)
from looped_nanogpt.kernels.operators import as_operator, product_dtype, triton_jit
from train_gpt import round_up

with contextlib.suppress(ImportError):  # only CUDA builds of torch install Triton, and only they need it
    import triton.language as tl


# Tiles this small let two programs share a multiprocessor, so that one's epilogue overlaps the other's products.
_MLP_TILE = 128


_MLP_LAUNCH = {"num_warps": 4, "num_stages": 3}


@triton_jit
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


def launch_relu_squared(a: Tensor, b: Tensor, scale: Tensor | None, hidden: Tensor | None) -> Tensor:
    """Launch _relu_squared_kernel."""
    out = relu_squared_output(a, b, scale, hidden)
    depth = 128 // a.element_size()
    programs = math.ceil(len(a) / _MLP_TILE) * math.ceil(len(b) / _MLP_TILE)
    _relu_squared_kernel[(programs,)](
        _tiles(a, depth), _tiles(b, depth), _tiles(out),
        scale, None if hidden is None else _tiles(hidden),
        N=b.shape[0], K=b.shape[1], **_MLP_LAUNCH,
    )  # fmt: skip
    return out


def relu_squared_output(a: Tensor, b: Tensor, scale: Tensor | None, hidden: Tensor | None) -> Tensor:
    return a.new_empty(a.shape[0], b.shape[0], dtype=product_dtype(a))


class _FusedMLP(torch.autograd.Function):
    """relu(x @ up.T)^2 @ down. The (T, hidden) activations are written once forward and once backward."""

    @staticmethod
    def forward(ctx: Any, x: Tensor, up: Tensor, down: Tensor, fp8: bool) -> Tensor:
        if fp8:
            x_scale = amax_scale(x)
            up_scale = amax_scale(up)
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


fused_mlp_op = as_operator(_FusedMLP, "Tensor x, Tensor up, Tensor down, bool fp8")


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
    dtype = E4M3 if hidden is None else E5M2
    return *both_layouts(result, factors[1], tiled, dtype), result.abs().amax()


@triton_jit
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


def launch_fp8_hidden(a: Tensor, b: Tensor, factors: Tensor, hidden: Tensor | None) -> tuple[Tensor, Tensor, Tensor]:
    """Launch _fp8_hidden_kernel. The amax comes tile by tile."""
    out, out_transposed, amax = fp8_hidden_outputs(a, b, factors, hidden)
    _fp8_hidden_kernel[(len(amax),)](
        _tiles(a), _tiles(b), _tiles(out), _tiles(out_transposed), amax,
        factors, None if hidden is None else _tiles(hidden),
        N=b.shape[0], K=b.shape[1], **_FP8_MLP_LAUNCH,
    )  # fmt: skip
    return out, out_transposed, amax


def fp8_hidden_outputs(a: Tensor, b: Tensor, factors: Tensor, hidden: Tensor | None) -> tuple[Tensor, Tensor, Tensor]:
    rows, columns = a.shape[0], b.shape[0]
    tiles = round_up(rows, _MLP_TILE) // _MLP_TILE * (round_up(columns, _MLP_TILE) // _MLP_TILE)
    return a.new_empty(rows, columns), a.new_empty(columns, rows), factors.new_empty(tiles)


class _Fp8MLP(torch.autograd.Function):
    """relu(x @ up.T)^2 @ down, with all six products in FP8.

    The two scales are those of the hidden activations, and of the gradient before the relu. In place of a gradient
    each is given its amax of this pass, so that no state changes inside a compiled graph: see DelayedScales.

    `cast` is what cast_weight gives for `up` and then for `down`, if that is at hand. They are then not read.
    """

    @staticmethod
    def forward(
        ctx: Any, x: Tensor, up: Tensor, down: Tensor, hidden_scale: Tensor, pre_scale: Tensor,
        cast: list[Tensor], fused: bool, tiled: bool,
    ) -> Tensor:  # fmt: skip
        up, up_scale, down, down_scale = cast or (*cast_weight(up), *cast_weight(down))
        up_transposed = transposed_copy(up, tiled)
        down_transposed = transposed_copy(down, tiled)
        x, x_transposed = both_layouts(x, MLP_INPUT_SCALE, tiled)

        hidden_of = torch.ops.looped_nanogpt.fp8_hidden if fused else functools.partial(_fp8_hidden, tiled=tiled)
        factors = torch.stack((MLP_INPUT_SCALE * up_scale, hidden_scale))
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
        grad, grad_transposed = both_layouts(grad, MLP_GRAD_SCALE, ctx.tiled, E5M2)
        down_grad = fp8_matmul(hidden_transposed, grad_transposed, hidden_scale, MLP_GRAD_SCALE)

        # The slope of relu^2 is 2 relu, and relu is the square root of the stored activation.
        factor = 2 * hidden_scale.sqrt() * MLP_GRAD_SCALE * down_scale
        hidden_of = (
            torch.ops.looped_nanogpt.fp8_hidden if ctx.fused else functools.partial(_fp8_hidden, tiled=ctx.tiled)
        )
        pre, pre_transposed, pre_amax = hidden_of(grad, down, torch.stack((factor, pre_scale)), hidden)
        x_grad = fp8_matmul(pre, up_transposed, pre_scale, up_scale)
        up_grad = fp8_matmul(pre_transposed, x_transposed, pre_scale, MLP_INPUT_SCALE)
        return x_grad, up_grad, down_grad, amax.amax(), pre_amax.amax(), None, None, None


fp8_mlp_op = as_operator(
    _Fp8MLP,
    "Tensor x, Tensor up, Tensor down, Tensor hidden_scale, Tensor pre_scale, Tensor[] cast, bool fused, bool tiled",
)

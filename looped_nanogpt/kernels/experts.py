"""A layer's experts, with one launch for each product."""

from __future__ import annotations

import contextlib
import functools
import math
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from looped_nanogpt.kernels.fp8 import E4M3, E5M2, MLP_GRAD_SCALE, MLP_INPUT_SCALE, cast_weight, to_fp8, transposed_copy
from looped_nanogpt.kernels.operators import as_operator, product_dtype, stored_once, triton_jit
from train_gpt import round_up

with contextlib.suppress(ImportError):  # only CUDA builds of torch install Triton, and only they need it
    import triton.language as tl


# The experts on a GPU. The tokens are sorted by expert into R rows, and each expert's are padded to whole tiles. So a
# tile needs one expert's weights, and one launch serves all. R is the worst case's: the host never learns the counts.

_EXPERT_TILE = 128


_EXPERT_LAUNCH = {"num_warps": 8, "num_stages": 3}


def order_by_expert(choice: Tensor) -> Tensor:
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


@triton_jit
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


@triton_jit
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


@triton_jit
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


def launch_experts_hidden(
    a: Tensor, b: Tensor, factors: Tensor, source: Tensor, owner: Tensor, out_scale: Tensor, hidden: Tensor | None
) -> tuple[Tensor, Tensor, Tensor]:
    """As _fp8_hidden, from tokens to rows."""
    out, transposed, amax = experts_hidden_outputs(a, b, factors, source, owner)
    _launch_experts(a, b, out, (factors, source, owner, transposed, out_scale, amax, hidden))
    return out, transposed, amax


def experts_hidden_outputs(
    a: Tensor, b: Tensor, factors: Tensor, source: Tensor, owner: Tensor, *_: Any
) -> tuple[Tensor, Tensor, Tensor]:
    rows, columns = source.shape[0], b.shape[1]
    tiles = owner.shape[0] * (round_up(columns, _EXPERT_TILE) // _EXPERT_TILE)
    return a.new_empty(rows, columns), a.new_empty(columns, rows), factors.new_empty(tiles)


def launch_experts_out(a: Tensor, b: Tensor, factors: Tensor, source: Tensor, owner: Tensor, tokens: int) -> Tensor:
    """A plain product, from rows to so many tokens."""
    out = experts_out_output(a, b, factors, source, owner, tokens)
    _launch_experts(a, b, out, (factors, source, owner, None, None, None, None))
    return out


def experts_out_output(a: Tensor, b: Tensor, factors: Tensor, source: Tensor, owner: Tensor, tokens: int) -> Tensor:
    return a.new_empty(tokens, b.shape[1], dtype=product_dtype(a))


def launch_experts_weight_grad(a: Tensor, b: Tensor, factor: Tensor, row_starts: Tensor) -> Tensor:
    out = experts_weight_grad_output(a, b, factor, row_starts)
    grid = math.ceil(len(b) / _EXPERT_TILE), math.ceil(len(a) / _EXPERT_TILE), len(out)
    _experts_weight_grad_kernel[grid](
        a, b, out, factor, row_starts, a.shape[1], M=len(a), N=len(b), TILE=_EXPERT_TILE, **_EXPERT_LAUNCH
    )
    return out


def experts_weight_grad_output(a: Tensor, b: Tensor, factor: Tensor, row_starts: Tensor) -> Tensor:
    return a.new_empty(row_starts.shape[0] - 1, a.shape[0], b.shape[0], dtype=product_dtype(a))


def _transposed_experts(weight: Tensor) -> Tensor:
    """(E, hidden, d) -> (E, d, hidden), contiguous along the last axis."""
    transposed = transposed_copy(weight.flatten(0, 1), tiled=True)  # (d, E hidden)
    return transposed.unflatten(1, weight.shape[:2]).transpose(0, 1)


def _unscaled(weight: Tensor, dtype: torch.dtype) -> tuple[Tensor, Tensor]:
    """As cast_weight, for a dtype that needs no scale."""
    return stored_once(weight.to(dtype)), torch.ones(weight.shape[0], device=weight.device)


class _GroupedExperts(torch.autograd.Function):
    """Kernels.experts, with the six products of _Fp8MLP. Without `fp8` their operands keep the dtype of x."""

    @staticmethod
    def forward(
        ctx: Any, x: Tensor, choice: Tensor, up: Tensor, down: Tensor, hidden_scale: Tensor, pre_scale: Tensor,
        cast: list[Tensor], fp8: bool,
    ) -> Tensor:  # fmt: skip
        operators = torch.ops.looped_nanogpt
        dtype, ctx.grad_dtype = (E4M3, E5M2) if fp8 else (x.dtype, x.dtype)
        source, owner, row_starts = _expert_rows(choice, up.shape[0])
        operand = cast_weight if fp8 else functools.partial(_unscaled, dtype=dtype)
        up, up_scales, down, down_scales = cast or (*operand(up), *operand(down))
        up_transposed = _transposed_experts(up)
        down_transposed = _transposed_experts(down)
        x = stored_once(to_fp8(x, MLP_INPUT_SCALE, dtype))

        factors = MLP_INPUT_SCALE * up_scales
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
        grad = stored_once(to_fp8(grad, MLP_GRAD_SCALE, ctx.grad_dtype))
        grad_transposed = operators.transpose(grad, source)
        factor = hidden_scale * MLP_GRAD_SCALE
        down_grad = operators.experts_weight_grad(hidden_transposed, grad_transposed, factor, row_starts)

        factors = 2 * hidden_scale.sqrt() * MLP_GRAD_SCALE * down_scales
        pre, pre_transposed, pre_amax = operators.experts_hidden(grad, down, factors, source, owner, pre_scale, hidden)
        x_grad = operators.experts_out(pre, up_transposed, pre_scale * up_scales, source, owner, grad.shape[0])
        up_grad = operators.experts_weight_grad(pre_transposed, x_transposed, pre_scale * MLP_INPUT_SCALE, row_starts)
        return x_grad, None, up_grad, down_grad, amax.amax(), pre_amax.amax(), None, None


grouped_experts_op = as_operator(
    _GroupedExperts,
    "Tensor x, Tensor choice, Tensor up, Tensor down, Tensor hidden_scale, Tensor pre_scale, Tensor[] cast, bool fp8",
)

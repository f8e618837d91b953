"""Attention.qkv in FP8, with QK-norm and RoPE in one Triton kernel each way."""

from __future__ import annotations

import contextlib
import math
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from looped_nanogpt.kernels.fp8 import E4M3, QKV_GRAD_SCALE, QKV_INPUT_SCALE, amax_scale, both_layouts, fp8_matmul
from looped_nanogpt.kernels.operators import as_operator, triton_jit

with contextlib.suppress(ImportError):  # only CUDA builds of torch install Triton, and only they need it
    import triton
    import triton.language as tl


def _fp8_qkv(x: Tensor, weight: Tensor, tiled: bool, cuts: Sequence[int] = ()) -> tuple[list[Tensor], Sequence[Tensor]]:
    """F.linear in FP8, with its columns cut into contiguous tensors; and what its backward pass needs."""
    weight_scale = amax_scale(weight)
    x, x_transposed = both_layouts(x, QKV_INPUT_SCALE, tiled)
    weight, weight_transposed = both_layouts(weight, weight_scale, tiled)
    parts = [fp8_matmul(x, rows, QKV_INPUT_SCALE, weight_scale, fast=True) for rows in weight.tensor_split(cuts)]
    return parts, (x_transposed, weight_transposed, weight_scale)


def _fp8_qkv_grads(grad: Tensor, grad_transposed: Tensor, saved: Sequence[Tensor]) -> tuple[Tensor, Tensor]:
    x_transposed, weight_transposed, weight_scale = saved
    x_grad = fp8_matmul(grad, weight_transposed, QKV_GRAD_SCALE, weight_scale)
    return x_grad, fp8_matmul(grad_transposed, x_transposed, QKV_GRAD_SCALE, QKV_INPUT_SCALE)


class _Fp8QKV(torch.autograd.Function):
    """F.linear, with all three products in FP8."""

    @staticmethod
    def forward(ctx: Any, x: Tensor, weight: Tensor, tiled: bool) -> Tensor:
        (qkv,), saved = _fp8_qkv(x, weight, tiled)
        ctx.tiled = tiled
        ctx.save_for_backward(*saved)
        return qkv

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, Tensor, None]:
        return *_fp8_qkv_grads(*both_layouts(grad, QKV_GRAD_SCALE, ctx.tiled), ctx.saved_tensors), None


fp8_qkv_op = as_operator(_Fp8QKV, "Tensor x, Tensor weight, bool tiled")


# The rest of Attention.qkv in one kernel each way, where Inductor takes up to five. A program has some tokens of one
# head, in pieces of Q channels: the two that RoPE turns against each other, and a wide head's other two.

_ROPE_LAUNCH = {"TILE": 64, "num_warps": 8}


@triton_jit
def _load_piece(rows: tl.tensor, mask: tl.tensor, WIDTH: tl.constexpr) -> tl.tensor:
    """WIDTH channels from each of these addresses, (TILE, 1), in float32."""
    channels = tl.arange(0, triton.next_power_of_2(WIDTH))[None, :]
    return tl.load(rows + channels, mask & (channels < WIDTH), 0.0).to(tl.float32)


@triton_jit
def _store_piece(rows: tl.tensor, value: tl.tensor, mask: tl.tensor, WIDTH: tl.constexpr, stride: tl.tensor) -> None:
    channels = tl.arange(0, triton.next_power_of_2(WIDTH))[None, :]
    tl.store(rows + channels * stride, value.to(rows.dtype.element_ty), mask & (channels < WIDTH))


@triton_jit
def _inverse_rms(head: tl.tensor, inside: tl.tensor, Q: tl.constexpr, WIDTH: tl.constexpr) -> tl.tensor:
    """(TILE, 1). The pieces are read again later, and are then in the cache."""
    squares = 0.0
    for offset in tl.static_range(0, WIDTH, Q):
        piece = _load_piece(head + offset, inside, Q)
        squares += piece * piece
    return tl.rsqrt(tl.sum(squares, 1) / WIDTH + 2.0**-23)[:, None]


@triton_jit
def _is_first(first: tl.tensor, start: tl.tensor, T: tl.tensor, TILE: tl.constexpr) -> tl.tensor:
    """(TILE, 1): 1 where a micro-batch starts, and past the end."""
    token = start + tl.arange(0, TILE)
    return tl.load(first + token, token < T, 1).to(tl.int32)[:, None]


@triton_jit
def _rope_tile(cos_sin: tl.tensor, T: tl.tensor, H: tl.constexpr, Q: tl.constexpr, TILE: tl.constexpr) -> tl.tensor:
    """This program's head, its first token, its tokens, (TILE, 1), which of those exist, and their angles."""
    head = tl.program_id(0) % H
    start = tl.program_id(0).to(tl.int64) // H * TILE
    token = start + tl.arange(0, TILE)[:, None]
    cos = _load_piece(cos_sin + (4 * token + head % 2) * Q, token < T, Q)
    sin = _load_piece(cos_sin + (4 * token + 2 + head % 2) * Q, token < T, Q)
    return head, start, token, token < T, cos, sin


@triton_jit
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


@triton_jit
def _store_fp8_piece(
    out: tl.tensor, out_transposed: tl.tensor, value: tl.tensor, token: tl.tensor, column: tl.tensor,
    T: tl.tensor, ROW: tl.constexpr, WIDTH: tl.constexpr,
) -> None:  # fmt: skip
    _store_piece(out + token * ROW + column, value, token < T, WIDTH, 1)  # on the GPU the cast saturates
    _store_piece(out_transposed + column.to(tl.int64) * T + token, value, token < T, WIDTH, T)


@triton_jit
def _rope_backward_kernel(
    qk: tl.tensor, cos_sin: tl.tensor, scale: tl.tensor, first: tl.tensor,
    q_grad: tl.tensor, k_grad: tl.tensor, v_grad: tl.tensor, out: tl.tensor, out_transposed: tl.tensor,
    T: tl.tensor, ROW: tl.constexpr, H: tl.constexpr, Q: tl.constexpr, D: tl.constexpr, OUT: tl.constexpr,
    V: tl.constexpr, GRAD_SCALE: tl.constexpr, TILE: tl.constexpr,
) -> None:  # fmt: skip
    """The gradient of the whole product, (T, ALL), over GRAD_SCALE and in both layouts. V is the width of v's heads."""
    ALL: tl.constexpr = H * (2 * D + V)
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
            _store_fp8_piece(out, out_transposed, piece, token, column + i * Q, T, ALL, Q)

    values = _load_piece(v_grad + (token * H + head) * V, inside, V)
    _store_fp8_piece(out, out_transposed, values * (1 / GRAD_SCALE), token, 2 * H * D + head * V, T, ALL, V)


def _launch_rope(kernel: Any, qkv: Tensor, sizes: list[int], *tensors: Any, **constants: float) -> None:
    """`sizes` are H, the width of q's heads, and that of v's. The first of the tensors is cos_sin.

    The kernels do not read v, so `qkv` may lack its columns.
    """
    heads, qk_dim, v_dim = sizes
    programs = math.ceil(len(qkv) / _ROPE_LAUNCH["TILE"]) * heads
    kernel[(programs,)](
        qkv.contiguous()[:, : 2 * heads * qk_dim], *tensors, len(qkv), ROW=qkv.shape[1], H=heads,
        Q=tensors[0].shape[-1], D=qk_dim, OUT=max(qk_dim, v_dim), **constants, **_ROPE_LAUNCH,
    )  # fmt: skip


def launch_rope_forward(
    qkv: Tensor, cos_sin: Tensor, scale: Tensor, first: Tensor | None, sizes: list[int]
) -> tuple[Tensor, Tensor]:
    q, k = rope_outputs(qkv, cos_sin, scale, first, sizes)
    _launch_rope(_rope_kernel, qkv, sizes, cos_sin.contiguous(), scale, first, q, k)
    return q, k


def rope_outputs(
    qkv: Tensor, cos_sin: Tensor, scale: Tensor, first: Tensor | None, sizes: list[int]
) -> tuple[Tensor, Tensor]:
    shape = qkv.shape[0], sizes[0], max(sizes[1:])
    return qkv.new_empty(shape), qkv.new_empty(shape)


def launch_rope_backward(
    qkv: Tensor, cos_sin: Tensor, scale: Tensor, first: Tensor | None, sizes: list[int], grads: list[Tensor]
) -> tuple[Tensor, Tensor]:
    outputs = rope_backward_outputs(qkv, cos_sin, scale, first, sizes)
    q_grad, k_grad, v_grad = (grad.contiguous() for grad in grads)
    tensors = cos_sin.contiguous(), scale, first, q_grad[..., : sizes[1]], k_grad[..., : sizes[1]], v_grad, *outputs
    _launch_rope(_rope_backward_kernel, qkv, sizes, *tensors, V=sizes[2], GRAD_SCALE=QKV_GRAD_SCALE)
    return outputs


def rope_backward_outputs(
    qkv: Tensor, cos_sin: Tensor, scale: Tensor, first: Tensor | None, sizes: list[int], *_: Any
) -> tuple[Tensor, Tensor]:
    heads, qk_dim, v_dim = sizes
    shape = qkv.shape[0], heads * (2 * qk_dim + v_dim)
    return qkv.new_empty(shape, dtype=E4M3), qkv.new_empty(shape[::-1], dtype=E4M3)


class _Fp8QKVWithRope(torch.autograd.Function):
    """All of Attention.qkv. Narrow queries and keys come out as wide as v, as FlashAttention wants them.

    With `v_apart`, v has a product of its own, and so is contiguous. Paired heads would otherwise need a copy of it.
    """

    @staticmethod
    def forward(
        ctx: Any, x: Tensor, weight: Tensor, cos_sin: Tensor, scale: Tensor, first: Tensor | None,
        sizes: list[int], tiled: bool, v_apart: bool,
    ) -> tuple[Tensor, Tensor, Tensor]:  # fmt: skip
        heads, qk_dim, v_dim = ctx.sizes = sizes
        parts, saved = _fp8_qkv(x, weight, tiled, cuts=[2 * heads * qk_dim] if v_apart else [])
        qkv = parts[0]
        v = parts[-1][:, -heads * v_dim :]
        ctx.save_for_backward(qkv, cos_sin, scale, first, *saved)
        q, k = torch.ops.looped_nanogpt.rope(qkv, cos_sin, scale, first, sizes)
        return q, k, v.unflatten(1, (heads, v_dim))

    @staticmethod
    def backward(ctx: Any, *grads: Tensor) -> tuple[Tensor | None, ...]:
        qkv, cos_sin, scale, first, *saved = ctx.saved_tensors
        contiguous = [grad.contiguous() for grad in grads]
        grad, transposed = torch.ops.looped_nanogpt.rope_backward(qkv, cos_sin, scale, first, ctx.sizes, contiguous)
        return *_fp8_qkv_grads(grad, transposed, saved), None, None, None, None, None, None


fp8_qkv_with_rope_op = as_operator(
    _Fp8QKVWithRope,
    "Tensor x, Tensor weight, Tensor cos_sin, Tensor scale, Tensor? first, int[] sizes, bool tiled, bool v_apart",
    results="(Tensor, Tensor, Tensor)",
)

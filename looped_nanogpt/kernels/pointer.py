"""The copy pointer, with scores that are never stored."""

from __future__ import annotations

import contextlib
import math
from typing import Any

import torch
from torch import Tensor

from looped_nanogpt.kernels.operators import as_operator, triton_jit

with contextlib.suppress(ImportError):  # only CUDA builds of torch install Triton, and only they need it
    import triton.language as tl


# The copy pointer, in the manner of FlashAttention: tiles of scores that are never stored, and only those within reach.

_POINTER_LAUNCH = {"TILE": 64, "num_warps": 4, "num_stages": 2}


@triton_jit
def _pointer_tile(x: tl.tensor, index: tl.tensor, T: tl.tensor, D: tl.constexpr) -> tl.tensor:
    return tl.load(x + index[:, None].to(tl.int64) * D + tl.arange(0, D)[None, :], index[:, None] < T, 0.0)


@triton_jit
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


@triton_jit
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


@triton_jit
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


def launch_pointer_forward(
    q: Tensor, k: Tensor, reach: list[Tensor], sink_scores: Tensor, scale: float
) -> tuple[Tensor, Tensor]:
    outputs = pointer_outputs(q)
    _launch_pointer(_pointer_kernel, scale, q, k, *reach, sink_scores, *outputs)
    return outputs


def pointer_outputs(q: Tensor, *_: Any) -> tuple[Tensor, Tensor]:
    return q.new_empty(q.shape[0], 2, dtype=torch.float32), q.new_empty(q.shape[0], dtype=torch.float32)


def launch_pointer_backward(
    q: Tensor, k: Tensor, reach: list[Tensor], by_query: list[Tensor], scale: float
) -> tuple[Tensor, Tensor]:
    tile, earliest = _POINTER_LAUNCH["TILE"], reach[2]
    tile_ends = torch.arange(tile, len(q) + tile, tile, dtype=earliest.dtype, device=q.device)
    seen_until = torch.searchsorted(earliest, tile_ends, out_int32=True)  # the first query that is past each tile
    outputs = pointer_backward_outputs(q, k)
    _launch_pointer(_pointer_backward_kernel, scale, q, k, *reach, *by_query, seen_until, *outputs)
    return outputs


def pointer_backward_outputs(q: Tensor, k: Tensor, *_: Any) -> tuple[Tensor, Tensor]:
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


tiled_pointer_op = as_operator(
    _TiledPointer, "Tensor q, Tensor k, Tensor sink_scores, float scale, Tensor tokens, Tensor next, Tensor earliest"
)

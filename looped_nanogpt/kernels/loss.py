"""The LM head's loss and its gradient, found together."""

from __future__ import annotations

import contextlib
import functools
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from looped_nanogpt.kernels.cpu import sweep_logits
from looped_nanogpt.kernels.fp8 import E4M3, FP8_STATE_SCALE, fp8_matmul
from looped_nanogpt.kernels.operators import triton_jit
from train_gpt import CAP_SHIFT, CAP_WIDTH, Targets, round_up

with contextlib.suppress(ImportError):  # only CUDA builds of torch install Triton, and only they need it
    import triton
    import triton.language as tl


# The LM head and its loss, fused. With s = sigmoid((logits + 5) / 7.5) and W the sum of a position's target weights:
#
#     odds   = exp(cap * (s - 1/2))     bounded by the cap, so no maximum has to be found first
#     loss   = sum over k of weights[k] * log(sum(odds) / odds[ids[k]])
#     dloss  = (W * odds / sum(odds) - weights at ids) * s * (1 - s) * cap / 7.5
#
# The copy pointer changes the next token's weight in dloss, and adds its gate as one more target.
#
# None of this calls `softcap`, `lm_loss` or `mixture`. If a fork changes one of those, none of this runs.

LARGEST_FUSED_SOFTCAP = 100  # beyond it, the odds would come near float32's limit


def _sigmoid(logits: Tensor) -> Tensor:
    logits = logits.to(torch.promote_types(logits.dtype, torch.float32))
    return torch.sigmoid(logits * (1 / CAP_WIDTH) + CAP_SHIFT / CAP_WIDTH)


def capped_odds(logits: Tensor, cap: float) -> tuple[Tensor, Tensor]:
    """s and the odds."""
    s = _sigmoid(logits)
    return s, (s - 0.5).mul_(cap).exp_()


def total_odds(logits: Tensor, cap: float) -> Tensor:
    return capped_odds(logits, cap)[1].sum(1, keepdim=True)


def softmax_slopes(logits: Tensor, cap: float, stands_for: Tensor | None) -> Tensor:
    """Overwrite `logits` with odds * s * (1 - s), and return the sum of the odds, in one sweep."""
    s, odds = capped_odds(logits, cap)
    if stands_for is not None:
        odds = odds.mul_(stands_for)
    total = odds.sum(1, keepdim=True)
    logits.copy_(odds * s * (1 - s))
    return total


def _ids_and_gate(targets: Targets, columns: int) -> Tensor:
    """The logits that the loss reads one by one: (T, K), or (T, K + 1) with a copy pointer."""
    return targets.ids if targets.copy_mass is None else F.pad(targets.ids, (0, 1), value=(targets.gate or 0) % columns)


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


def validation_loss(logits: Tensor, targets: Targets, kernels: Any, cap: float) -> Tensor:
    hits = _sigmoid(logits.gather(1, _ids_and_gate(targets, logits.shape[1])))
    total = sweep_logits(logits, cap, overwrite=False) if kernels.c_kernels else kernels.run(total_odds, logits, cap)
    cross_entropies = total.log() - cap * (hits - 0.5)
    if targets.copy_mass is None:
        return (targets.weights * cross_entropies).sum(1)
    probability, _, _ = _pointer_terms(cross_entropies, targets.copy_mass)
    return -targets.weights[:, 0] * probability.clamp(min=1e-30).log()


def plain_loss(logits: Tensor, targets: Targets, kernels: Any, cap: float) -> tuple[Tensor, Tensor, Any]:
    """Return the loss, a factor and targets.copy_mass's gradient, and overwrite `logits` with dloss/dlogits / factor.

    The factor holds W / sum(odds): applying it to the (T, d) products saves a second pass over (T, V).
    """
    ids, weights = _ids_and_gate(targets, logits.shape[1]), targets.weights
    s = _sigmoid(logits.gather(1, ids))
    sweep = sweep_logits if kernels.c_kernels else functools.partial(kernels.run, softmax_slopes)
    total = sweep(logits, cap, targets.stands_for)
    cross_entropies = total.log() - cap * (s - 0.5)
    if targets.stands_for is not None:
        cross_entropies = cross_entropies - targets.stands_for[ids].log()
    if targets.copy_mass is None:
        losses, copy_grad = (weights * cross_entropies).sum(1), None
    else:
        probability, by_logs, by_copy = _pointer_terms(cross_entropies, targets.copy_mass)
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


def split_head_grad(grad: Tensor, x: Tensor, targets: Targets) -> tuple[Tensor, Tensor]:
    """SampledHeadGrad's estimate is 4 grad[drawn].T @ x[drawn] + rest. Returns drawn, as indices, and rest."""
    assert targets.head_grad_mask is not None
    ids, columns = targets.ids, grad.shape[1]
    wide = torch.promote_types(x.dtype, torch.float32)
    offsets = (targets.head_grad_mask.view(-1, 4) * torch.arange(4, device=x.device)).sum(1)
    drawn = offsets + 4 * torch.arange(len(offsets), device=x.device)

    # Only a target's gradient can be negative. A token that is several of the targets counts once.
    repeated = (ids[:, :, None] == ids[:, None]).tril(-1).any(2)
    negative = (
        grad[torch.arange(len(ids), device=x.device)[:, None], ids].to(wide).clamp(max=0).masked_fill(repeated, 0)
    )

    # That part and the gate's count once at every position, but the product has counted them 4 times or not at all.
    x = x.to(wide)
    missing = 1 - 4 * targets.head_grad_mask[:, None].to(wide)  # (T, 1)
    rest = x.new_zeros(columns, x.shape[1])
    rest.index_put_((ids,), (missing * negative)[:, :, None] * x[:, None], accumulate=True)
    if targets.gate is not None:
        is_gate = torch.arange(columns, device=x.device) == targets.gate % columns
        gate_rest = (missing * grad[:, targets.gate, None].to(wide) * x).sum(0)
        rest = torch.where(is_gate[:, None], gate_rest, rest)
    return drawn, rest


def split_head_grad_in_fp8(grad: Tensor, x: Tensor, targets: Targets, grad_scale: float, tiled: bool) -> Tensor:
    """The whole estimate, (V, d). Both grad and x are in FP8."""
    drawn, rest = split_head_grad(grad, x.float(), targets)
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


@triton_jit
def _centred_sigmoid(
    logits: tl.tensor, SHIFT: tl.constexpr, WIDTH: tl.constexpr, APPROXIMATE: tl.constexpr
) -> tl.tensor:
    """t = 2 s - 1, which is a tanh. The GPU has one instruction for that, with a relative error of 2^-11."""
    half = logits.to(tl.float32) * (0.5 / WIDTH) + 0.5 * SHIFT / WIDTH
    if APPROXIMATE:
        return tl.inline_asm_elementwise("tanh.approx.f32 $0, $1;", "=f,f", [half], tl.float32, True, 1)
    else:
        return 2 * tl.sigmoid(2 * half) - 1


@functools.cache
def _e4m3_table(cap: float, device: torch.device) -> Tensor:
    """(2, 256): for each byte that an e4m3 logit can be, its odds, and those times 4 s (1 - s)."""
    s, odds = capped_odds(torch.arange(256, dtype=torch.uint8).view(E4M3).double(), cap)
    return torch.stack((odds, odds * 4 * s * (1 - s))).to(device, torch.float32)


@triton_jit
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


@triton_jit
def loss_kernel(
    logits: tl.tensor, ids: tl.tensor, weights: tl.tensor, losses: tl.tensor, grad: tl.tensor,
    copy: tl.tensor, copy_grad: tl.tensor, table: tl.tensor, V: tl.constexpr, K: tl.constexpr, GATE: tl.constexpr,
    CAP: tl.constexpr, SHIFT: tl.constexpr, WIDTH: tl.constexpr, SCALE: tl.constexpr, BLOCK: tl.constexpr,
) -> None:  # fmt: skip
    """One position's loss, and its gradient over SCALE. In terms of t, odds = exp(CAP t / 2) and 4 s (1 - s) = 1 - t^2.

    The two sweeps over V know nothing of the targets, whose K entries are written again at the end. With logits in
    e4m3 they look each term up in `table`: a tanh and an exponential for each would take longer than the memory does.
    """
    # A narrow gradient is coarser than the GPU's tanh. But the targets' odds must agree with the table's.
    APPROXIMATE: tl.constexpr = grad.dtype.element_ty != tl.float32 and table is None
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
        block = tl.load(logits + columns, columns < V, 0.0)
        if table is None:
            odds = tl.exp2(EXPONENT * _centred_sigmoid(block, SHIFT, WIDTH, APPROXIMATE))
        else:
            odds = tl.load(table + block.to(tl.uint8, bitcast=True).to(tl.int32))
        partial_sums += tl.where(columns < V, odds, 0.0)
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
        block = tl.load(logits + columns, columns < V, 0.0)
        if table is None:
            t = _centred_sigmoid(block, SHIFT, WIDTH, APPROXIMATE)
            slopes = tl.exp2(EXPONENT * t) * odds_factor * (1 - t * t)
        else:
            slopes = tl.load(table + 256 + block.to(tl.uint8, bitcast=True).to(tl.int32)) * odds_factor
        tl.store(grad + columns, slopes.to(grad.dtype.element_ty), columns < V)

    # A token may be several of the targets.
    token_weights = tl.sum(tl.where(target_ids[:, None] == target_ids[None, :], slope_weights[None, :], 0.0), 1)
    target_slopes = (target_odds * odds_factor - token_weights * SLOPE) * (1 - target_t * target_t)
    tl.debug_barrier()  # the sweep's stores must land first
    tl.store(grad + target_ids, target_slopes.to(grad.dtype.element_ty), k <= K)


def triton_loss(
    logits: Tensor, targets: Targets, dtype: torch.dtype, scale: float, cap: float
) -> tuple[Tensor, Tensor, Any]:
    """Each position's loss; dloss/dlogits over `scale`, in `dtype`; and the gradient of targets.copy_mass."""
    rows, vocab = logits.shape
    losses = targets.weights.new_empty(rows)
    grad = torch.empty_like(logits, dtype=dtype)
    copy = None if targets.copy_mass is None else targets.copy_mass.contiguous()
    copy_grad = None if copy is None else torch.empty_like(copy)
    if not logits.is_meta:
        table = _e4m3_table(cap, logits.device) if logits.dtype == E4M3 else None
        tensors = logits, targets.ids, targets.weights, losses, grad, copy, copy_grad, table
        constants = vocab, targets.ids.shape[1], (targets.gate or 0) % vocab, cap, CAP_SHIFT, CAP_WIDTH, scale
        loss_kernel[(rows,)](*tensors, *constants, **loss_launch(vocab))
    return losses, grad, copy_grad


def gpu_chunk_rows(vocab: int) -> int:
    """Positions whose logits take about what 16,384 do with GPT-2's vocabulary."""
    return 16_384 * (50_304 // vocab) or round_up(16_384 * 50_304 // vocab, 128)

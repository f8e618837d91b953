"""CPU kernels for the CUDA operators that have none, or whose own would round otherwise than the GPU's does."""

import functools
import importlib.machinery
import itertools
import math
import sys
from collections.abc import Callable, Iterator
from types import ModuleType
from typing import Any

import torch
from launches import enqueue, on_host, ran
from torch import Tensor
from torch._decomp import decomposition_table

aten = torch.library.Library("aten", "IMPL")


def scaled_mm(
    a: Tensor, b: Tensor, a_scale: Tensor, b_scale: Tensor, bias: Tensor | None = None, out_scale: Tensor | None = None,
    out_dtype: torch.dtype | None = None, use_fast_accum: bool = False, *, out: Tensor | None = None,
) -> Tensor:  # fmt: skip
    """torch's own CUDA code has checked the shapes, layouts and dtypes. These further rules are cuBLASLt's."""
    ran["_scaled_mm"] += 1
    assert bias is None and out_scale is None, "a bias or an output scale is not emulated"
    for name, x in dict(a=a, b=b, a_scale=a_scale, b_scale=b_scale, out=out).items():
        assert x is None or x.data_ptr() % 16 == 0, f"cuBLASLt needs {name} aligned to 16 bytes"
    assert a.stride(0) % 16 == b.stride(1) % 16 == 0, "cuBLASLt needs leading dimensions that are multiples of 16 bytes"
    result = (a.float() @ b.float() * a_scale * b_scale).to(out_dtype or a.dtype)
    return result if out is None else out.copy_(result)


def embedding_backward(grad: Tensor, indices: Tensor, rows: int, padding: int, by_frequency: bool) -> Tensor:
    """The GPU sums each row in float32."""
    assert padding < 0 and not by_frequency, "a padding row or scaling by frequency is not emulated"
    total = torch.zeros(rows, grad.shape[-1])
    return total.index_add_(0, indices.flatten(), grad.reshape(-1, grad.shape[-1]).float()).to(grad.dtype)


def exp(x: Tensor) -> Tensor:
    return x.mul(math.log2(math.e)).exp2_()  # torch's exp is many times slower on -inf


def attend(q: Tensor, k: Tensor, v: Tensor, bias: Tensor, scale: float) -> tuple[Tensor, Tensor]:
    """On (..., T, D). As in the GPU's kernels, the weights are rounded to the inputs' dtype before they meet v."""
    scores = q.float() @ k.float().mT * scale + bias
    top = scores.amax(-1, keepdim=True)
    weights = exp(scores - top)
    total = weights.sum(-1, keepdim=True)
    return (weights.to(v.dtype).float() @ v.float() / total).to(v.dtype), (top + total.log())[..., 0]


def attend_backward(
    grad: Tensor, q: Tensor, k: Tensor, v: Tensor, out: Tensor, log_total: Tensor, bias: Tensor, scale: float
) -> list[Tensor]:
    dtype = q.dtype
    grad, q, k, v, out = (x.float() for x in (grad, q, k, v, out))
    weights = exp(q @ k.mT * scale + bias - log_total[..., None])
    slopes = (weights * (grad @ v.mT - (grad * out).sum(-1, keepdim=True))).to(dtype).float() * scale
    return [x.to(dtype) for x in (slopes @ k, slopes.mT @ q, weights.to(dtype).float().mT @ grad)]


@functools.lru_cache(16)
def window_bias(length: int, left: int, right: int) -> Tensor:
    """Position i sees i - left to i + right. -1 stands for no limit."""
    hidden = torch.full((length, length), -math.inf)
    return hidden.tril(-1 - left if left >= 0 else -length) + hidden.triu(1 + right if right >= 0 else length)


def sequences(starts: Tensor, key_starts: Tensor, longest: int, *window: int) -> Iterator[tuple[slice, Tensor]]:
    """Each sequence that is not empty, with its bias."""
    assert torch.equal(starts, key_starts), "only self-attention is emulated"
    for start, end in itertools.pairwise(starts.tolist()):
        length = end - start
        assert 0 <= length <= longest, f"a sequence has {length} tokens, and max_seqlen is {longest}"
        if length:
            yield slice(start, end), window_bias(1 << length.bit_length(), *window)[:length, :length]


def varlen(q: Tensor, k: Tensor, v: Tensor, scale: float | None, *layout: Any) -> tuple[Tensor, Tensor]:
    """FlashAttention on (T, H, D). Rows that no sequence covers come out as NaN."""
    assert all(x.data_ptr() % 16 == x.stride(0) % 8 == x.stride(1) % 8 == 0 for x in (q, k, v)), "misaligned heads"
    q, k, v = (x.transpose(0, 1) for x in (q, k, v))
    scale = scale or q.shape[-1] ** -0.5
    out, log_total = torch.full_like(v, math.nan), torch.full(q.shape[:2], math.nan)
    for rows, bias in sequences(*layout):
        out[:, rows], log_total[:, rows] = attend(q[:, rows], k[:, rows], v[:, rows], bias, scale)
    return out.transpose(0, 1), log_total


def varlen_backward(saved: list[Tensor], log_total: Tensor, scale: float | None, *layout: Any) -> list[Tensor]:
    """`saved` is the output's gradient, q, k, v and the output."""
    grads = [torch.full_like(x, math.nan) for x in saved[1:4]]
    for rows, bias in sequences(*layout):
        grad, q, k, v, out = (x[rows].transpose(0, 1) for x in saved)
        parts = attend_backward(grad, q, k, v, out, log_total[:, rows], bias, scale or q.shape[-1] ** -0.5)
        for whole, part in zip(grads, parts, strict=True):
            whole[rows] = part.transpose(0, 1)
    return grads


def flash_options(causal: bool, dropout: float, options: dict[str, Any]) -> tuple[float | None, int, int]:
    scale, left, right = (options.pop(name, None) for name in ("scale", "window_size_left", "window_size_right"))
    assert not dropout and all(x is None for x in options.values()), "this option of FlashAttention is not emulated"
    return scale, -1 if left is None else left, 0 if causal else -1 if right is None else right


def flash_forward(*args: Any, **options: Any) -> tuple[Tensor | None, ...]:
    q, k, v, starts, key_starts, max_q, max_k, dropout, causal, _ = args
    ran["FlashAttention-2"] += 1
    scale, *window = flash_options(causal, dropout, options)
    return *varlen(q, k, v, scale, starts, key_starts, min(max_q, max_k), *window), None, None, None


def flash_backward(*args: Any, **options: Any) -> tuple[Tensor, ...]:
    *saved, log_total, starts, key_starts, max_q, max_k, dropout, causal, _, _ = args
    scale, *window = flash_options(causal, dropout, options)
    return tuple(varlen_backward(saved, log_total, scale, starts, key_starts, min(max_q, max_k), *window))


def efficient_bias(q: Tensor, bias: Tensor | None, dropout: float, causal: bool) -> Tensor:
    assert not dropout, "dropout is not emulated"
    mask = window_bias(q.shape[2], -1, 0) if causal else torch.zeros(())
    return mask if bias is None else bias + mask


def efficient_forward(
    q: Tensor, k: Tensor, v: Tensor, bias: Tensor | None, keeps: bool, dropout: float = 0, causal: bool = False,
    *, scale: float | None = None,
) -> tuple[Tensor | None, ...]:  # fmt: skip
    out, log_total = attend(q, k, v, efficient_bias(q, bias, dropout, causal), scale or q.shape[-1] ** -0.5)
    return out, torch.nn.functional.pad(log_total, (0, -q.shape[2] % 32)) if keeps else None, None, None


def efficient_backward(*args: Any, scale: float | None = None) -> tuple[Tensor | None, ...]:
    grad, q, k, v, bias, out, log_total, _, _, dropout, _, *causal = args
    bias = efficient_bias(q, bias, dropout, any(causal))
    return *attend_backward(grad, q, k, v, out, log_total[..., : q.shape[2]], bias, scale or q.shape[-1] ** -0.5), None


def fa3_check(*tensors: Tensor, starts: Tensor) -> None:
    q = tensors[0]
    if not all(x.shape == q.shape and x.stride(-1) == 1 for x in tensors) or q.shape[-1] % 8 or q.shape[-1] > 256:
        raise RuntimeError("FlashAttention-3 needs equal shapes, and contiguous heads of a multiple of 8, up to 256")
    if not (starts.is_cuda and starts.dtype == torch.int32 and starts.is_contiguous()):
        raise RuntimeError("FlashAttention-3 needs contiguous int32 cu_seqlens, on the GPU")


def fa3_forward(q: Tensor, k: Tensor, v: Tensor, *rest: Any) -> tuple[Tensor | None, ...]:
    """torch.ops.flash_attn_3.fwd, as torch.nn.attention calls it."""
    (starts, key_starts), longest, (scale, causal, left, right) = rest[4:6], min(rest[9:11]), rest[20:24]
    if rest[-3] != 1:  # num_splits
        ran["FlashAttention-3 with split keys"] += 1
    return fa3_launch(q, k, v, starts, key_starts, longest, scale, causal, left, right)


def fa3_launch(q: Tensor, k: Tensor, v: Tensor, *rest: Any) -> tuple[Tensor | None, ...]:
    starts, key_starts, longest, scale, causal, left, right = rest
    fa3_check(q, k, v, starts=starts)
    outputs = q.new_empty(q.shape), q.new_empty(q.shape[1], q.shape[0], dtype=torch.float32)
    q, k, v, starts, key_starts, *targets = map(on_host, (q, k, v, starts, key_starts, *outputs))
    layout = starts, key_starts, longest, left, 0 if causal else right
    enqueue("FlashAttention-3", lambda: torch._foreach_copy_(targets, varlen(q, k, v, scale, *layout)))
    return *outputs, None, None


def fa3_backward(*args: Any) -> None:
    fa3_check(*args[:5], *args[6:9], starts=args[9])
    *saved, log_total, dq, dk, dv, starts, key_starts = map(on_host, args[:11])
    max_q, max_k, scale, causal, left, right = args[13:19]
    layout = starts, key_starts, min(max_q, max_k), left, 0 if causal else right
    inputs = saved, log_total, scale, *layout
    enqueue("FlashAttention-3", lambda: torch._foreach_copy_([dq, dk, dv], varlen_backward(*inputs)))


def fa3_varlen_func() -> Callable[..., Tensor]:
    """flash_attn_interface.flash_attn_varlen_func. As there, it is a pair of operators, and never splits the keys."""

    @torch.library.custom_op("emulated_fa3::forward", mutates_args=())
    def forward(
        q: Tensor, k: Tensor, v: Tensor, starts: Tensor, longest: int, scale: float, left: int, right: int
    ) -> tuple[Tensor, Tensor]:
        return fa3_launch(q, k, v, starts, starts, longest, scale, False, left, right)[:2]

    @torch.library.custom_op("emulated_fa3::backward", mutates_args=())
    def backward(
        saved: list[Tensor], starts: Tensor, longest: int, scale: float, left: int, right: int
    ) -> list[Tensor]:
        grads = [x.new_empty(x.shape) for x in saved[1:4]]
        saved = [saved[0].contiguous(), *saved[1:]]
        fa3_backward(*saved, *grads, starts, starts, None, None, longest, longest, scale, False, left, right)
        return grads

    def keep(ctx: Any, inputs: tuple[Any, ...], output: tuple[Tensor, Tensor]) -> None:
        ctx.save_for_backward(*inputs[:3], *output, inputs[3])
        ctx.numbers = inputs[4:]

    def differentiate(ctx: Any, grad: Tensor, _: Tensor) -> tuple[Tensor | None, ...]:
        *saved, starts = ctx.saved_tensors
        return *backward([grad, *saved], starts, *ctx.numbers), *[None] * 5

    forward.register_fake(lambda q, *_: (q.new_empty(q.shape), q.new_empty(q.shape[1::-1], dtype=torch.float32)))
    backward.register_fake(lambda saved, *_: [x.new_empty(x.shape) for x in saved[1:4]])
    forward.register_autograd(differentiate, setup_context=keep)

    def flash_attn_varlen_func(
        q: Tensor, k: Tensor, v: Tensor, starts: Tensor, key_starts: Tensor, max_q: int, max_k: int,
        *, softmax_scale: float, window_size: tuple[int, int],
    ) -> Tensor:  # fmt: skip
        return forward(q, k, v, starts, max_q, softmax_scale, *window_size)[0]

    return flash_attn_varlen_func


def install(fa3: bool) -> None:
    kernels: dict[str, Any] = {
        "_scaled_mm": scaled_mm,
        "_scaled_mm.out": scaled_mm,
        "embedding_dense_backward": embedding_backward,
        "_flash_attention_forward": flash_forward,
        "_flash_attention_backward": flash_backward,
        "_scaled_dot_product_efficient_attention": efficient_forward,
        "_scaled_dot_product_efficient_attention_backward": efficient_backward,
        "_fused_rms_norm_backward": decomposition_table[torch.ops.aten._fused_rms_norm_backward.default],
    }
    for name, kernel in kernels.items():
        aten.impl(name, kernel, "CPU")
    if fa3:
        module = sys.modules["flash_attn_interface"] = ModuleType("flash_attn_interface")
        module.__spec__ = importlib.machinery.ModuleSpec(module.__name__, None)
        vars(module).update(flash_attn_varlen_func=fa3_varlen_func())
        vars(torch.ops.flash_attn_3).update(fwd=fa3_forward, bwd=fa3_backward)

"""Attention in blocks, for any device, and through FlashAttention."""

from __future__ import annotations

import math
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from looped_nanogpt.kernels.operators import stored_once_op
from train_gpt import Attend, round_up, widened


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
        q, k, v = (widened(x, max(q.shape[-1], v_dim)) for x in (q, k, v))
        q = (F.pad(q, (0, 0, 0, 0, 0, padding)) if padding else q).unflatten(0, (-1, block)).transpose(1, 2)
        y = F.scaled_dot_product_attention(q, keys(k), keys(v), bias.to(q.dtype), scale=1.0)
        return y.transpose(1, 2).flatten(0, 1)[:length, :, :v_dim]

    return attend


def tuned_flash_attention(cu_seqlens: Tensor, max_seqlen: int, window: int, version: int) -> Attend:
    """Kernels.attention's flash branch, with fewer copies, and through FlashAttention-3 too."""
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
        q, k, v = (widened(x, round_up(max(q.shape[-1], v_dim), 8)) for x in (q, k, v))
        v = stored_once_op(v) if v.is_contiguous() else v
        y = kernel(q, k, v, cu_seqlens, cu_seqlens, max_seqlen, max_seqlen, window_size=(window, 0), **options)
        return y[..., :v_dim]

    return attend


_VARLEN_TAKES_SPLITS = torch.__version__ >= "2.13"

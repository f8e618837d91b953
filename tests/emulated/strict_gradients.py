"""One step's gradients in float32, each held against the CPU's by value:  strict_gradients.py [trainer flags]

FlashAttention has no float32, so the whole model is compiled around attention in plain PyTorch.
"""

import sys
from pathlib import Path

import torch

sys.path.insert(0, str(Path(__file__).parents[2]))
import train_gpt as tg
from looped_nanogpt.run.settings import make_config
from looped_nanogpt.speed.choice import select_kernels
from looped_nanogpt.speed.fast import FastKernels
from tools.node.device_checks import compare_gradients


class Traceable(FastKernels):
    def attention(self, cu_seqlens, length, max_seqlen, window):
        """It can be traced for any length and window, as FlashAttention can."""
        position = torch.arange(length, device=cu_seqlens.device)
        document = (position[:, None] >= cu_seqlens).sum(1)
        distance = position[:, None] - position
        visible = (distance >= 0) & (distance <= window) & (document[:, None] == document)

        def attend(q, k, v):
            scores = torch.einsum("thd,shd->hts", q, k)
            return torch.einsum("hts,shd->thd", scores.masked_fill(~visible, -torch.inf).softmax(-1), v)

        return attend


def select(config, device):
    chosen = select_kernels(config, device)
    fast = ("triton_loss", "triton_experts", "triton_pointer", "flash_attention", "cuda_graphs")
    return Traceable(device, backend=chosen.backend, **dict.fromkeys(fast, True))


config = make_config(vars(tg.settings_parser("").parse_args([*sys.argv[1:], "--precision", "fp32"])))
print(compare_gradients(config, plain_on_cpu=True, select=select))

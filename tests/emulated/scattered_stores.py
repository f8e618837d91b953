"""Counts the stores of Inductor's reductions that put channels T apart: with the Triton transpose, and without.

The emulator computes them rightly and the cost model prices them by their bytes, but a GPU writes a sector for each.
"""

import re
import sys
from pathlib import Path

import torch
from torch._inductor.utils import run_and_get_code

sys.path.insert(0, str(Path(__file__).parents[2]))
import train_gpt as tg
from looped_nanogpt.kernels.fp8 import DelayedScales
from looped_nanogpt.speed.choice import select_kernels

for tiled in (True, False):
    config = tg.Config(recipe=tg.RECORD_88, triton_transpose=tiled, triton_loss=False, flash_attention=False)
    kernels = select_kernels(config, torch.device("cuda"))
    x, up, down = (torch.randn(rows, 768).to("cuda", torch.bfloat16).requires_grad_() for rows in (192, 128, 128))
    torch._dynamo.mark_dynamic(x, 0, hint_override=16_384)  # compiled as for a real micro-batch
    weights = up, down, DelayedScales(["mlp"], kernels.device).leaves

    def two_layers(x, kernels=kernels, weights=weights):
        for _ in range(2):
            x = x + kernels.stock_mlp(tg.rms(x), *weights)
        return x

    _, sources = run_and_get_code(lambda compiled, x: compiled(x).sum().backward(), kernels.compiled(two_layers), x)
    reductions = re.findall(r"def triton_(?:per|red)_.*?'''", "".join(sources), re.DOTALL)
    assert reductions
    print("scattered stores:", len(re.findall(r"tl\.store\(\w+ \+ \(x\d \+ ks\d\*r\d", "".join(reductions))))

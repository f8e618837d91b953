"""FP8: casts, products, their scales, and the transposes that the tensor cores need."""

from __future__ import annotations

import contextlib
import math
from collections.abc import Sequence
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

from looped_nanogpt.kernels.operators import as_operator, stored_once, triton_jit
from train_gpt import Fp8Head, World

with contextlib.suppress(ImportError):  # only CUDA builds of torch install Triton, and only they need it
    import triton.language as tl


# A scale s means that x / s is what FP8 stores.
FP8_STATE_SCALE = 100 / 448  # of the LM head's input


def to_fp8(x: Tensor, scale: Tensor | float, dtype: torch.dtype = torch.float8_e4m3fn) -> Tensor:
    limit = torch.finfo(dtype).max  # clamped, because some versions of torch overflow to NaN
    return (x.float() / scale).clamp(-limit, limit).to(dtype)


def amax_scale(x: Tensor, least: float = 1e-12) -> Tensor:
    """The FP8 scale at which a matrix just fits, or one for each of a stack."""
    return (x.abs().amax((-2, -1)).float() / 448).clamp(min=least)


def cast_weight(weight: Tensor) -> tuple[Tensor, Tensor]:
    """A matrix, or each of a stack, in e4m3 at the scale at which it just fits; and that scale."""
    scale = amax_scale(weight)
    return stored_once(to_fp8(weight, scale[..., None, None])), scale


def fp8_matmul(
    a: Tensor, b: Tensor, a_scale: Tensor | float, b_scale: Tensor | float,
    fast: bool = False, dtype: torch.dtype = torch.bfloat16,
) -> Tensor:  # fmt: skip
    """a @ b.T in `dtype`. The GPU wants both operands contiguous along the axis that is summed."""
    scales = [s if isinstance(s, Tensor) else torch.full((), s, device=a.device) for s in (a_scale, b_scale)]
    return torch._scaled_mm(
        a.contiguous(), b.contiguous().T, scales[0], scales[1], out_dtype=dtype, use_fast_accum=fast
    )


class Fp8Linear(torch.autograd.Function):
    """F.linear with its forward product in FP8, and its backward ones in bfloat16."""

    @staticmethod
    def forward(ctx: Any, x: Tensor, weight: Tensor) -> Tensor:
        ctx.save_for_backward(x, weight)
        x_scale = amax_scale(x)
        weight_scale = amax_scale(weight)
        return fp8_matmul(to_fp8(x, x_scale), to_fp8(weight, weight_scale), x_scale, weight_scale, fast=True)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, Tensor]:
        x, weight = ctx.saved_tensors
        return grad @ weight, grad.T @ x


fp8_linear_op = as_operator(Fp8Linear, "Tensor x, Tensor weight")


# --fp8-layers: FP8 for q k v and the whole MLP, forward and backward. The tensor cores want both operands
# contiguous along the axis that is summed, so most tensors are cast in two layouts.

E4M3 = torch.float8_e4m3fn


E5M2 = torch.float8_e5m2  # two bits of mantissa, and the range that gradients need


QKV_INPUT_SCALE = 8 / 448  # so the input is clipped at 8


QKV_GRAD_SCALE = 1 / 448  # so the gradient is clipped at 1


MLP_INPUT_SCALE = 2**-4


MLP_GRAD_SCALE = 2**-6


def transposed_copy(x: Tensor, tiled: bool) -> Tensor:
    """x.T.contiguous(). Inductor would fuse that into the norm before it, which then writes single bytes, T apart."""
    return torch.ops.looped_nanogpt.transpose(x, None) if tiled else x.T.contiguous()


def both_layouts(x: Tensor, scale: Tensor | float, tiled: bool, dtype: torch.dtype = E4M3) -> tuple[Tensor, Tensor]:
    x = stored_once(to_fp8(x, scale, dtype))
    return x, transposed_copy(x, tiled)


class DelayedScales:
    """FP8 delayed scaling: each MLP's hidden activations and their gradient are scaled by the last step's amaxes.

    A kernel can then cast each tile as it finishes it. The ranks share their amaxes, so no scale depends on how many
    there are. An MLP that runs several times in one pass reports the sum of its amaxes, which only wastes some range.
    """

    def __init__(self, names: Sequence[str], device: torch.device) -> None:
        self.names = list(names)
        # (MLPs, 2), spaced out because cuBLAS wants each scale aligned to 16 bytes.
        self.scales = torch.zeros(len(names), 2, 4, device=device)[..., 0]
        self.scales[:] = torch.tensor([1, MLP_GRAD_SCALE], device=device)
        self.margins = torch.tensor([1.03 / 448, 1.25 / 57_344], device=device)
        self.reported = self.scales.new_zeros(len(names), 2)  # by the latest pass
        self.amaxes = torch.zeros_like(self.reported)  # of this step
        self.leaves = [scale.detach().requires_grad_() for row in self.scales for scale in row]
        for leaf, amax in zip(self.leaves, self.reported.flatten(), strict=True):
            leaf.grad = amax

    def end_pass(self) -> None:
        torch.maximum(self.amaxes, self.reported, out=self.amaxes)
        self.reported.zero_()

    def end_step(self, world: World) -> None:
        if world.connected:
            dist.all_reduce(self.amaxes, dist.ReduceOp.MAX)
        # While `down` is still zero, so is the gradient: that says nothing of its next size.
        self.scales.copy_(torch.where(self.amaxes > 0, self.margins * self.amaxes, self.scales))
        self.amaxes.zero_()


_TRANSPOSE_LAUNCH = {"TILE": 128, "num_warps": 8}


@triton_jit
def _transpose_kernel(
    x: tl.tensor, out: tl.tensor, source: tl.tensor, height: tl.tensor, width: tl.tensor, TILE: tl.constexpr
) -> None:
    """One tile of out = x.T, so that both the reads and the writes are whole cache lines."""
    rows = tl.program_id(0).to(tl.int64) * TILE + tl.arange(0, TILE)[:, None]
    columns = tl.program_id(1).to(tl.int64) * TILE + tl.arange(0, TILE)[None, :]
    inside = (rows < height) & (columns < width)
    x_rows = rows if source is None else tl.load(source + rows, rows < height, -1).to(tl.int64)
    tl.store(out + columns * height + rows, tl.load(x + x_rows * width + columns, inside & (x_rows >= 0), 0), inside)


def launch_transpose(x: Tensor, source: Tensor | None) -> Tensor:
    """x.T.contiguous() or, given indices, x[source].T with zeros for -1."""
    out = transpose_output(x, source)
    sizes = out.shape[::-1]
    grid = tuple(math.ceil(size / _TRANSPOSE_LAUNCH["TILE"]) for size in sizes)
    words = torch.uint8 if x.element_size() == 1 else x.dtype
    _transpose_kernel[grid](x.contiguous().view(words), out.view(words), source, *sizes, **_TRANSPOSE_LAUNCH)
    return out


def transpose_output(x: Tensor, source: Tensor | None) -> Tensor:
    return x.new_empty(x.shape[1], (x if source is None else source).shape[0])


def head_to_fp8(head: Tensor, how: Fp8Head, tiled: bool) -> tuple[Tensor, Tensor, Tensor]:
    """The LM head in FP8, in both layouts, and its scale."""
    least = how.limit / 448
    scale = torch.full((), least, device=head.device) if how.clip else amax_scale(head, least)
    return *both_layouts(head, scale, tiled), scale

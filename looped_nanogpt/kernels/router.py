"""The router's product, with a backward pass that Inductor can fuse into its neighbour."""

from __future__ import annotations

import functools
from typing import Any

import torch
from torch import Tensor

from looped_nanogpt.kernels.operators import as_operator, stored_once

MOST_FUSED_EXPERTS = 8  # each adds a term to the neighbour's kernel, which must still be bound by its memory


class _RouterLinear(torch.autograd.Function):
    """F.linear, with x: (T, d) and weight: (E, d).

    As a product, the gradient of x would be written whole, only to be read again and added to the experts' own.
    As E terms, it is worked out inside the kernel that adds it.
    """

    @staticmethod
    def forward(ctx: Any, x: Tensor, weight: Tensor) -> Tensor:
        ctx.save_for_backward(x, weight)
        return x @ weight.T

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, Tensor]:
        x, weight = ctx.saved_tensors

        # Each in a tensor of its own: with strided reads, that kernel would sweep its row twice, and store the sum.
        columns = [stored_once(column.float()) for column in grad.unbind(1)]  # E of (T,)
        terms = (column[:, None] * row.float() for column, row in zip(columns, weight.unbind(0), strict=True))
        return functools.reduce(torch.add, terms).to(x.dtype), grad.T @ x


router_linear_op = as_operator(_RouterLinear, "Tensor x, Tensor weight")

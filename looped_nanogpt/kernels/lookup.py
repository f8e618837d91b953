"""Reading a table's rows, with a gradient that is added in place."""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor

from looped_nanogpt.kernels.operators import as_operator


def grad_sums(table: Tensor) -> Any:
    """Where the gradients of a table's rows add up: table.grad, unless FastRowBank has given it `float16_sums`.

    Those are an attribute of their own because torch.compile refuses a .grad of another dtype.
    """
    return table.float16_sums if hasattr(table, "float16_sums") else table.grad


class TakeRows(torch.autograd.Function):
    """table[rows], whose gradient goes straight into grad_sums(table): autograd would build one of the table's size."""

    @staticmethod
    def forward(ctx: Any, table: Tensor, rows: Tensor) -> Tensor:
        ctx.table = table
        ctx.rows = rows
        return table.index_select(0, rows)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[None, None]:
        if grad_sums(ctx.table) is None:  # zero_grad() came between forward and backward
            ctx.table.grad = torch.zeros_like(ctx.table)
        # Through .data, because the compiled model may have saved this gradient, to add to it too: the tied LM head's.
        sums = grad_sums(ctx.table).data
        sums.index_add_(0, ctx.rows, grad.to(sums.dtype))
        return None, None


class _TracedTakeRows(torch.autograd.Function):
    """TakeRows for torch.compile, which can change table.grad only if that is an input of the graph."""

    @staticmethod
    def forward(ctx: Any, table: Tensor, table_grad: Tensor, rows: Tensor) -> Tensor:
        ctx.save_for_backward(table_grad, rows)
        return table.index_select(0, rows)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[None, None, None]:
        table_grad, rows = ctx.saved_tensors
        # index_add_ would be compiled to a copy of it all.
        table_grad.index_put_((rows,), grad.to(table_grad.dtype), accumulate=True)
        return None, None, None


_traced_take_rows = as_operator(_TracedTakeRows, "Tensor table, Tensor table_grad, Tensor rows")


def take_rows(table: Tensor, rows: Tensor) -> Tensor:
    if not table.is_leaf or grad_sums(table) is None:
        return table.index_select(0, rows)
    if torch.compiler.is_compiling():
        return _traced_take_rows(table, grad_sums(table), rows)
    return TakeRows.apply(table, rows)

"""What lets a hand-written kernel sit inside a compiled graph."""

from __future__ import annotations

import contextlib
import zlib
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from looped_nanogpt.source import full_source

with contextlib.suppress(ImportError):  # only CUDA builds of torch install Triton, and only they need it
    import triton


def as_operator(function: Any, arguments: str, results: str = "Tensor") -> Callable[..., Any]:
    """An autograd.Function's `apply`, as an operator of torch.

    AOTAutograd caches no graph in which Dynamo has met an autograd.Function, so each start would trace it all anew.
    Dynamo does not look into the operator, but Inductor does. The cache sees only its name, which follows the source
    of the script and of the package.
    """
    name = f"{function.__name__.lstrip('_')}_{zlib.crc32(full_source().encode()):x}"
    if not hasattr(torch.ops.looped_nanogpt, name):
        torch.library.define(f"looped_nanogpt::{name}", f"({arguments}) -> {results}")
        torch.library.impl(f"looped_nanogpt::{name}", "CompositeImplicitAutograd", function.apply)
    return getattr(torch.ops.looped_nanogpt, name).default


def stored_once(x: Tensor) -> Tensor:
    """x. Inductor would write a copy for each kernel that it did not generate, unless it has to fix the strides."""
    x = x.contiguous()
    return x.as_strided(x.shape, x.stride())


class _StoredOnce(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor) -> Tensor:
        return stored_once(x)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> Tensor:
        return grad


stored_once_op = as_operator(_StoredOnce, "Tensor x")


def triton_jit(function: Callable[..., Any]) -> Any:
    return triton.jit(function) if "triton" in globals() else function


def product_dtype(operand: Tensor) -> torch.dtype:
    return torch.bfloat16 if operand.element_size() == 1 else operand.dtype

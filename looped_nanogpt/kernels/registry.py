"""Registers each Triton kernel as an operator of torch."""

from __future__ import annotations

import functools
from typing import Any

import torch

from looped_nanogpt.kernels.experts import (
    experts_hidden_outputs,
    experts_out_output,
    experts_weight_grad_output,
    launch_experts_hidden,
    launch_experts_out,
    launch_experts_weight_grad,
    order_by_expert,
)
from looped_nanogpt.kernels.fp8 import launch_transpose, transpose_output
from looped_nanogpt.kernels.mlp import fp8_hidden_outputs, launch_fp8_hidden, launch_relu_squared, relu_squared_output
from looped_nanogpt.kernels.pointer import (
    launch_pointer_backward,
    launch_pointer_forward,
    pointer_backward_outputs,
    pointer_outputs,
)
from looped_nanogpt.kernels.qkv import launch_rope_backward, launch_rope_forward, rope_backward_outputs, rope_outputs


@functools.cache
def register_operators() -> None:
    """As an operator of torch, a kernel can sit inside a compiled graph."""
    operators: list[tuple[str, Any, Any]] = [
        ("relu_squared", launch_relu_squared, relu_squared_output),
        ("fp8_hidden", launch_fp8_hidden, fp8_hidden_outputs),
        ("transpose", launch_transpose, transpose_output),
        ("rope", launch_rope_forward, rope_outputs),
        ("rope_backward", launch_rope_backward, rope_backward_outputs),
        ("by_expert", order_by_expert, lambda choice: choice.new_empty(choice.shape)),
        ("experts_hidden", launch_experts_hidden, experts_hidden_outputs),
        ("experts_out", launch_experts_out, experts_out_output),
        ("experts_weight_grad", launch_experts_weight_grad, experts_weight_grad_output),
        ("pointer", launch_pointer_forward, pointer_outputs),
        ("pointer_backward", launch_pointer_backward, pointer_backward_outputs),
    ]
    for name, launch, outputs in operators:
        torch.library.custom_op(f"looped_nanogpt::{name}", launch, mutates_args=()).register_fake(outputs)

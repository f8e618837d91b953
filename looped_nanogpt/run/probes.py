"""Learns what a model's loss depends on, from uncompiled passes over a few tokens."""

from __future__ import annotations

import contextlib
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from looped_nanogpt.common import autograd_leaves
from looped_nanogpt.speed.fast import FastKernels
from train_gpt import Plan, Trainer, keeping_buffers, plan_step, unpacked


def _plain_kernels(kernels: Any) -> FastKernels:
    """A compiled graph would seem to use all its inputs. These keep only what a GPU cannot do well without."""
    plain = type(kernels)(kernels.device, kernels.dtype)
    plain.changed, plain.triton_pointer = kernels.changed, kernels.triton_pointer
    plain.flash_attention, plain.flash_attention_3 = kernels.flash_attention, kernels.flash_attention_3
    return plain


def _small_loss(
    trainer: Trainer, kernels: FastKernels, plan: Plan, watching: Any = None
) -> tuple[Tensor, Tensor | None]:
    """The training loss of 16 tokens, and the rows of the n-gram table that it has read."""
    micro_batches = [unpacked(trainer.config, np.zeros(17, np.int64))] * trainer.world.size
    work = trainer.loader.work(micro_batches, plan, training=True)
    ngram_rows = trainer.optimizer.fetch_rows(work)
    model = trainer.model.with_kernels(kernels)
    with keeping_buffers(model), watching or contextlib.nullcontext():
        return model.loss(work.batches[0], plan, ngram_rows), ngram_rows


def cut_off_parameters(trainer: Trainer) -> list[str]:
    """Those that the loss does not depend on. It follows autograd's graph, since many gradients start at zero."""
    plan = plan_step(trainer.config, trainer.config.steps - 1)._replace(tied=False)
    loss, ngram_rows = _small_loss(trainer, _plain_kernels(trainer.kernels), plan)
    reached = autograd_leaves(loss)
    if trainer.model.ngram and ngram_rows in reached:
        reached.add(trainer.model.ngram.table)
    return [name for name, p in trainer.model.named_parameters() if p.requires_grad and p not in reached]


class _Reads(torch.overrides.TorchFunctionMode):
    """Notes each parameter that any function of torch is given."""

    def __init__(self) -> None:
        super().__init__()
        self.parameters: set[Tensor] = set()

    def __torch_function__(self, function: Callable[..., Any], types: Any, args: Any = (), kwargs: Any = None) -> Any:
        leaves = torch.utils._pytree.tree_leaves((args, kwargs))
        self.parameters.update(leaf for leaf in leaves if isinstance(leaf, nn.Parameter))
        return function(*args, **(kwargs or {}))


def read_outside(trainer: Trainer, mlps: Sequence[nn.Module]) -> set[Tensor]:
    """The parameters that any kind of step still reads when these MLPs and experts are skipped."""
    kernels: Any = _plain_kernels(trainer.kernels)
    run_mlp, run_experts = kernels.mlp, kernels.experts
    kernels.mlp = lambda mlp, x: x if mlp in mlps else run_mlp(mlp, x)
    kernels.experts = lambda experts, x, choice: x if experts in mlps else run_experts(experts, x, choice)

    reads = _Reads()
    for plan in trainer.warm_up_plans:
        _small_loss(trainer, kernels, plan, reads)
    return reads.parameters

"""The script's Trainer, with the fast kernels, CUDA graphs and a loader that watches its shards."""

from __future__ import annotations

import numpy as np
from torch import Tensor

from looped_nanogpt.common import autograd_leaves
from looped_nanogpt.run.loader import RunLoader
from looped_nanogpt.run.terminal import phase
from looped_nanogpt.speed.fast import FastKernels
from looped_nanogpt.speed.graphs import GraphedPass, capture_updates
from looped_nanogpt.speed.optimizer import FastOptimizer
from train_gpt import (
    Batch,
    Config,
    LocalBatches,
    Plan,
    Prefixes,
    Trainer,
    World,
    keeping_buffers,
    plan_step,
    unpacked,
)


def _cut_off_parameters(trainer: FastTrainer) -> list[str]:
    """Those that the loss does not depend on. It follows autograd's graph, since many gradients start at zero."""
    config, kernels = trainer.config, trainer.kernels
    plan = plan_step(config, config.steps - 1)._replace(tied=False)
    micro_batches = [unpacked(config, np.zeros(17, np.int64))] * trainer.world.size
    work = trainer.loader.work(micro_batches, plan, training=True)
    ngram_rows = trainer.optimizer.fetch_rows(work)

    # A compiled graph would seem to reach all its inputs, so this is uncompiled.
    uncompiled = type(kernels)(kernels.device, kernels.dtype)
    uncompiled.changed, uncompiled.triton_pointer = kernels.changed, kernels.triton_pointer
    uncompiled.flash_attention, uncompiled.flash_attention_3 = kernels.flash_attention, kernels.flash_attention_3
    with keeping_buffers(trainer.model):
        reached = autograd_leaves(trainer.model.with_kernels(uncompiled).loss(work.batches[0], plan, ngram_rows))
    if trainer.model.ngram and ngram_rows in reached:
        reached.add(trainer.model.ngram.table)
    return [name for name, p in trainer.model.named_parameters() if p.requires_grad and p not in reached]


class FastTrainer(Trainer):
    """A Trainer whose passes and matrix updates are replayed as CUDA graphs, once warm-up has captured them."""

    kernels: FastKernels
    loader: RunLoader
    optimizer: FastOptimizer
    tokenizer: str | None = None  # the text of the data's tokenizer.json, if it has one; checkpoints keep it
    origin: dict[str, str] = {}  # what tells this run from others of its name, for the log and the checkpoints

    def __init__(self, config: Config, world: World, kernels: FastKernels, prefixes: Prefixes) -> None:
        super().__init__(config, world, kernels, RunLoader(config, world, prefixes, padded=kernels.cuda_graphs))
        kernels.adapt_to(self.model)  # sees which of its faster ways still compute what this model does
        self.graphed_forward_backward = GraphedPass(self, kernels)
        self._warmed: list[tuple[LocalBatches, Plan, Tensor | None]] | None = None  # during warm-up, what it has run

    def new_optimizer(self) -> FastOptimizer:
        return FastOptimizer(self.config, self.model, self.world, self.kernels)

    def step(self, work: LocalBatches, plan: Plan) -> Tensor:
        loss = super().step(work, plan)
        self.kernels.end_step(self.world)
        return loss

    def accumulate(self, work: LocalBatches, plan: Plan, ngram_rows: Tensor | None) -> Tensor:
        if self._warmed is None:
            return super().accumulate(work, plan, ngram_rows)
        self._warmed.append((work, plan, ngram_rows if self.kernels.cuda_graphs else None))
        loss = self.graphed_forward_backward.warm_up(super().accumulate, work, plan, ngram_rows)
        self._warm_up_bar.update()
        return loss

    def forward_backward(self, batch: Batch, plan: Plan, ngram_rows: Tensor | None) -> Tensor:
        return self.graphed_forward_backward(batch, plan, ngram_rows)

    def warm_up(self) -> float:
        with phase(self.world, "warming up", len(self.warm_up_plans) + 1) as self._warm_up_bar:  # and the validation
            return self._warm_up()

    def _warm_up(self) -> float:
        if cut_off := _cut_off_parameters(self):
            self.notes.append(f"warning: these are cut off from the loss, and will not learn: {', '.join(cut_off)}")
        jobs = self._warmed = []
        first_loss = super().warm_up()
        self._warmed = None

        first_work, first_plan, _ = jobs[0]
        if self.kernels.cuda_graphs and first_work.batches:  # a rank beyond the micro-batches has none
            self.graphed_forward_backward.capture(jobs)
            if self.kernels.cuda_graphs:
                capture_updates(self.optimizer, first_plan, self.notes)
            for bank in self.optimizer.banks:
                bank.clear_grads()
        if self.kernels.delayed_scales:
            self.kernels.delayed_scales.amaxes.zero_()
        return first_loss

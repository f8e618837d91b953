"""The script's Trainer, with the fast kernels, CUDA graphs and a loader that watches its shards."""

from __future__ import annotations

from typing import Any

from torch import Tensor

from looped_nanogpt.run.loader import RunLoader
from looped_nanogpt.run.probes import cut_off_parameters, read_outside
from looped_nanogpt.run.terminal import phase
from looped_nanogpt.speed.banks import FastMatrixBank
from looped_nanogpt.speed.fast import FastKernels
from looped_nanogpt.speed.forks import refuse_replaced_edits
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
)


class FastTrainer(Trainer):
    """A Trainer whose passes and matrix updates are replayed as CUDA graphs, once warm-up has captured them."""

    kernels: FastKernels
    loader: RunLoader
    optimizer: FastOptimizer
    tokenizer: str | None = None  # the text of the data's tokenizer.json, if it has one; checkpoints keep it
    origin: dict[str, str] = {}  # what tells this run from others of its name, for the log and the checkpoints

    def __init__(self, config: Config, world: World, kernels: FastKernels, prefixes: Prefixes) -> None:
        refuse_replaced_edits("RunHooks", "RunLog", "RunLoader", "FastTrainer", "FastKernels")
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
        if cut_off := cut_off_parameters(self):
            self.notes.append(f"warning: these are cut off from the loss, and will not learn: {', '.join(cut_off)}")
        if self.config.fp8_gather and self.kernels.delayed_scales and self.kernels.device.type == "cuda":
            self._keep_mlps_in_fp8()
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

    def _keep_mlps_in_fp8(self) -> None:
        """Let the optimizer cast the MLPs' and the experts' weights, in the banks that training reads no other way."""
        if not self.graphed_forward_backward.is_stock:
            self.notes.append("not using the FP8 gather (the training step has changed)")
            return
        mlps: list[Any] = list(self.kernels.fast_mlps)
        matrices = {matrix for mlp in mlps for matrix in (mlp.up, mlp.down)}
        banks = [bank for bank in self.optimizer.banks if isinstance(bank, FastMatrixBank)]
        banks = [bank for bank in banks if matrices.issuperset(bank.parameters.values())]

        # An MLP takes both its matrices in FP8, or neither.
        kept = {parameter for bank in banks for parameter in bank.parameters.values()}
        split = any((mlp.up in kept) != (mlp.down in kept) for mlp in mlps)
        mlps = [mlp for mlp in mlps if mlp.up in kept]
        if split or kept & read_outside(self, mlps):
            self.notes.append("not using the FP8 gather (training needs some of those weights in bfloat16 too)")
            return
        cast = {parameter: views for bank in banks for parameter, views in bank.keep_in_fp8().items()}
        self.kernels.cast_weights = {mlp: [*cast[mlp.up], *cast[mlp.down]] for mlp in mlps}

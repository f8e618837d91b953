"""The script's banks, in forms that send less between the GPUs and that suit CUDA graphs."""

from __future__ import annotations

import math
from types import SimpleNamespace
from typing import Any

import torch
from torch import Tensor

from looped_nanogpt.kernels.fp8 import E4M3, cast_weight
from looped_nanogpt.kernels.lookup import grad_sums
from looped_nanogpt.kernels.rows import row_adam_in_place
from looped_nanogpt.speed.fast import FastKernels
from train_gpt import (
    UPDATE_RULES,
    Bank,
    Config,
    MatrixBank,
    Plan,
    Route,
    RowBank,
    World,
    group_of,
    interleaved_row,
    micro_batch_lengths,
    row_adam_step,
    row_sources,
    sum_rows,
    wait,
)


def _sum_rows_into(out: Tensor, arrived: Tensor, sources: Tensor) -> None:
    out.copy_(sum_rows(arrived, sources) if len(arrived) else torch.zeros_like(out))


def routes_tokens(config: Config, world: World) -> bool:
    """Do the groups that are `sparse` travel by row? They share the n-gram table's cycles, or else travel whole."""
    sparse = [group for group in config.recipe.groups.values() if group.sparse]
    if not (world.connected and config.ngram and sparse):
        return False
    routed = *sparse, group_of("ngram.table", config.recipe.groups)
    return len({(UPDATE_RULES[group.optimizer].every, group.slows) for group in routed}) == 1


class SparseBank(Bank):
    """A table with a row for each token id, of which only the rows in use travel, in both directions.

    Every rank has a whole copy. But the rows of other ranks' shards are up to date only once they have been fetched.
    A shard is every `world.size`-th row. In blocks, rank 0 would own the commonest tokens, and all would wait for it.
    """

    route: Route | None = None  # of this cycle. Without one, the table travels whole
    arrived: Tensor | None = None  # the ranks' gradients for this rank's rows, until they are summed
    stale = False

    def allocate(self) -> None:
        super().allocate()
        self.own = slice(self.world.rank, len(self.weights), self.world.size)
        self.weight = self.weights[self.own].detach()  # `grad` stays a block of `grads`, which their sums overwrite

    def _by_shard(self, table: Tensor) -> Tensor:
        """A view, (ranks, rows of a shard, d)."""
        return table.unflatten(0, (-1, self.world.size)).transpose(0, 1)

    def fetch(self, route: Route | None) -> Any:
        """Start to bring this cycle's rows up to date or, without a route, all rows. Returns what finishes that."""
        if route is None and self.stale:
            self.gather()
        if not torch.is_grad_enabled() or route is self.route:
            return None
        self.route = route
        if route is None or not self.stale:
            return None
        served = self.weight.index_select(0, route.served.distinct[route.served.inverse])
        rows, transfer = self.world.start_exchange(served, route.sent, route.received)

        def finish() -> None:
            wait([transfer])
            self.weights.data.index_copy_(0, route.wanted, rows)

        return finish

    def reduce(self) -> Any:
        if self.route is None:
            self.grads.copy_(self._by_shard(self.grads).flatten(0, 1))
            return super().reduce()
        used = self.grads.index_select(0, self.route.wanted)
        self.arrived, transfer = self.world.start_exchange(used, self.route.received, self.route.sent)
        return transfer

    def _sum_arrivals(self) -> None:
        if self.route is not None and self.arrived is not None:
            rows = self.route.served.distinct[self.route.served.inverse]
            self.run(_sum_rows_into, self.grad, self.arrived, row_sources(rows, len(self.grad), self.route.sent))
            self.arrived = None

    def squared_grad_norm(self) -> Tensor:
        self._sum_arrivals()
        return super().squared_grad_norm()

    def update(self, plan: Plan, numbers: Tensor) -> None:
        self._sum_arrivals()
        self.stale = True
        super().update(plan, numbers)

    def gather(self) -> None:
        self.stale = False
        shards = torch.empty_like(self.weights)
        wait([self.world.start_gather(shards, self.weight.contiguous())])
        self._by_shard(self.weights.data).copy_(shards.unflatten(0, (self.world.size, -1)))

    def join(self, own: Tensor) -> Tensor:
        return self.world.join_in_turn(own.contiguous())


def most_rows_in_use(config: Config, ranks: int) -> int:
    """Rows of the n-gram table that one rank may need in one cycle: one for each hash of each token."""
    group = group_of("ngram.table", config.recipe.groups)
    steps = UPDATE_RULES[group.optimizer].every * (2 if group.slows else 1)
    longest = max(max(micro_batch_lengths(config, stage)) for stage in config.recipe.stages)
    return min(config.ngram_rows, len(config.recipe.hashes) * steps * longest * math.ceil(config.micro_batches / ranks))


def _gradient_norms(arrived: Tensor, sources: Tensor) -> Tensor:
    return sum_rows(arrived, sources).norm(dim=1, keepdim=True)


def _change_norms(table: Tensor, rows: Tensor, before: Tensor) -> Tensor:
    return (before - table[rows]).float().norm(dim=1, keepdim=True)


class FastRowBank(RowBank):
    """The n-gram table, with its fetched rows at a fixed address, and their gradients in float16 on a GPU."""

    kernels: FastKernels

    def allocate(self) -> None:
        super().allocate()
        self._buffer = self.weight[:0]  # CUDA graphs need the fetched rows at the same address in every cycle
        self.carried: list[tuple[Tensor, Tensor]] = []  # a checkpoint's gradients that wait, as (rows, values)

    def _trainable(self, rows: Tensor) -> Tensor:
        """The fetched rows, with zeros for their gradients to add up in.

        FastKernels.lookup on a GPU takes float16, as in record 92. A common n-gram has a thousand terms in a cycle,
        which bfloat16 could take only after a pass that sums them in float32.
        """
        leaf: Any = rows.detach().requires_grad_()
        if rows.is_cuda and self.kernels.dtype == torch.bfloat16:
            leaf.float16_sums = torch.zeros_like(rows, dtype=torch.float16)
        else:
            leaf.grad = torch.zeros_like(rows)
        return leaf

    def begin_cycle(self, route: Route) -> tuple[Tensor, Any]:
        count = sum(route.received)
        if self.kernels.cuda_graphs:
            if len(self._buffer) < count or not self._buffer.requires_grad:
                length = max(count, most_rows_in_use(self.config, self.world.size))
                self._buffer = self._trainable(self.weight.new_zeros(length, *self.unit))
            _, transfer = self.exchange_rows(route, out=self._buffer.data[:count])
            self.rows_in_use = self._buffer
            self.rows_grad().zero_()  # it still has the last cycle's
        else:
            rows, transfer = self.exchange_rows(route)
            self.rows_in_use = self._trainable(rows)

        while self.carried:
            carried, values = self.carried.pop(0)
            places = interleaved_row(carried.to(self.world.device), self.world.size, len(self.weight))
            slots = torch.searchsorted(route.wanted, places)
            self.rows_grad().index_add_(0, slots, values.to(self.rows_grad()))
        return self.rows_in_use, transfer

    def rows_grad(self) -> Tensor:
        sums, others = grad_sums(self.rows_in_use), self.rows_in_use.grad
        if others is not None and others is not sums:  # a fork has read the rows by another way than Kernels.lookup
            sums += others
            others.zero_()
        return sums[: sum(self.route.received)]

    def update(self, plan: Plan, numbers: Tensor) -> None:
        if not (self.kernels.triton_rows and self.rule.step is row_adam_step):
            return super().update(plan, numbers)
        rows, inverse = self.route.served
        unused: Any = None
        arguments = self._rule_arguments(plan, numbers, self.weight, self.weight, unused, self.state)
        return row_adam_in_place(*arguments, rows, self.grads, row_sources(inverse, len(rows), self.route.sent))

    def measured_update(self, plan: Plan) -> tuple[Tensor, Tensor]:
        """Update. For each row in use, returns the norm of its gradient and that of its change."""
        rows, inverse = self.route.served
        gradients = self.run(_gradient_norms, self.grads, row_sources(inverse, len(rows), self.route.sent))
        before = self.weight.index_select(0, rows)
        self.update(plan, self.numbers(plan))
        return gradients, self.run(_change_norms, self.weight, rows, before)


def _cast_shard(weight: Tensor) -> tuple[Tensor, Tensor]:
    """cast_weight. Each scale is there four times, because cuBLAS wants it aligned to 16 bytes."""
    fp8, scales = cast_weight(weight)
    return fp8, scales[:, None].repeat(1, 4)


class FastMatrixBank(MatrixBank):
    """Matrices, with two savings that FastTrainer switches on where they are safe.

    `overwritten`: each update has a single backward pass, which overwrites the gradients, so none has to be zeroed.
    `keep_in_fp8`: training reads only an FP8 copy. Each rank casts its own shard, and sends half the bytes.
    """

    overwritten = False
    in_fp8: tuple[Tensor, Tensor] | None = None  # the copy of `weights`, and its scales
    stale = False  # of other ranks' shards, only that copy is up to date

    def clear_grads(self) -> None:
        if not self.overwritten:
            super().clear_grads()

    def keep_in_fp8(self) -> dict[Tensor, tuple[Tensor, Tensor]]:
        """Returns what cast_weight would give for each parameter, as views that every gather brings up to date."""
        fp8 = torch.empty_like(self.weights, dtype=E4M3)
        scales = self.weights.new_empty(len(fp8), 4, dtype=torch.float32)
        self.in_fp8 = fp8, scales
        wait([self.gather_in_fp8(alone=False)])
        views = {}
        for (name, parameter), count in zip(self.parameters.items(), self.counts, strict=True):
            units = slice(self.offsets[name], self.offsets[name] + count)
            views[parameter] = fp8[units].view(parameter.shape), scales[units, 0].view(parameter.shape[:-2])
        return views

    @torch.no_grad()
    def gather_in_fp8(self, alone: bool = True) -> Any:
        """Start to bring the copy up to date, `alone` or beside the weights. Returns something to wait for."""
        assert self.in_fp8 is not None
        shares = self.kernels.compiled(_cast_shard)(self.weight)
        pairs = [
            (whole.view(torch.uint8), own.view(torch.uint8)) for whole, own in zip(self.in_fp8, shares, strict=True)
        ]
        if not self.world.connected:
            for whole, own in pairs:
                whole.copy_(own)
            return None
        if alone and not self.stale:  # whoever reads them all the same gets no old weights in silence
            self.weights[: self.own.start] = math.nan
            self.weights[self.own.stop :] = math.nan
        self.stale = alone
        transfers = [self.world.start_gather(whole, own) for whole, own in pairs]
        return SimpleNamespace(wait=lambda: wait(transfers))

    def gather(self) -> Any:
        if self.in_fp8:
            wait([self.gather_in_fp8(alone=False)])
        return super().gather()

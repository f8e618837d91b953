"""Two of the script's banks, in forms that send less between the GPUs and that suit CUDA graphs."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from looped_nanogpt.kernels.lookup import grad_sums
from train_gpt import (
    UPDATE_RULES,
    Bank,
    Config,
    Plan,
    Route,
    RowBank,
    group_of,
    interleaved_row,
    micro_batch_lengths,
    require,
    row_sources,
    sum_rows,
    wait,
)


def _sum_rows_into(out: Tensor, arrived: Tensor, sources: Tensor) -> None:
    out.copy_(sum_rows(arrived, sources) if len(arrived) else torch.zeros_like(out))


class SparseBank(Bank):
    """A table with a row for each token id, of which only the rows in use travel, in both directions.

    Every rank has a whole copy. But the rows of other ranks' shards are up to date only once they have been fetched.
    """

    route: Route | None = None  # of this cycle. Without one, the table travels whole
    arrived: Tensor | None = None  # the ranks' gradients for this rank's rows, until they are summed
    stale = False

    def allocate(self) -> None:
        for name, shape in self.shapes.items():
            has_token_rows = shape[:1] == (self.config.padded_vocab,)
            require(has_token_rows, f"the recipe calls {name} sparse, but it has no row per token")
        super().allocate()

    def fetch(self, route: Route | None) -> Any:
        """Start to bring this cycle's rows up to date or, without a route, all rows. Returns what finishes that."""
        if route is None and self.stale:
            wait([self.gather()])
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

    def gather(self) -> Any:
        self.stale = False
        return super().gather()


def most_rows_in_use(config: Config, ranks: int) -> int:
    """Rows of the n-gram table that one rank may need in one cycle: one for each hash of each token."""
    group = group_of("ngram.table", config.recipe.groups)
    steps = UPDATE_RULES[group.optimizer].every * (2 if group.slows else 1)
    longest = max(max(micro_batch_lengths(config, stage)) for stage in config.recipe.stages)
    return min(config.ngram_rows, len(config.recipe.hashes) * steps * longest * math.ceil(config.micro_batches / ranks))


def _measured_rows(table: Tensor, rows: Tensor, arrived: Tensor, sources: Tensor, new: Tensor) -> Sequence[Tensor]:
    """For each row, the norm of its gradient and that of its change."""
    return [x.float().norm(dim=1, keepdim=True) for x in (sum_rows(arrived, sources), table[rows] - new)]


class FastRowBank(RowBank):
    """The n-gram table, with its fetched rows at a fixed address, and their gradients in float16 on a GPU."""

    measuring = False  # whether an update leaves its rows' norms in `measured`
    measured: Sequence[Tensor] = ()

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

    def store(self, rows: Tensor, sources: Tensor, weight: Tensor, state: dict[str, Tensor]) -> None:
        if self.measuring:
            self.measured = self.run(_measured_rows, self.weight, rows, self.grads, sources, weight)
        super().store(rows, sources, weight, state)

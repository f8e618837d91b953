"""The script's Optimizer, with the faster banks, with CUDA graphs, and open to a watcher."""

from __future__ import annotations

import re
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from looped_nanogpt.speed.banks import FastMatrixBank, FastRowBank, SparseBank, routes_tokens
from looped_nanogpt.speed.forks import refuse_replaced_edits
from train_gpt import (
    GATE_CHANNELS,
    GPT,
    Bank,
    CompiledKernels,
    Config,
    Group,
    LocalBatches,
    MatrixBank,
    Optimizer,
    Plan,
    RowBank,
    World,
    group_or_none,
    matching_groups,
    require,
    wait,
)

Watcher = Callable[[Bank, Tensor, Tensor], None]  # is given a bank, the gradient that it applied, and its change


def _require_a_group_for_each(model: GPT) -> None:
    """For parameters that have no group, say which rows would give them one."""
    recipe = model.config.recipe
    matrices: dict[str, bool] = {}
    others: dict[str, bool] = {}
    for name, parameter in model.named_parameters():
        if not matching_groups(name, recipe.groups):
            hidden_matrix = parameter.ndim == 2 and min(parameter.shape) > GATE_CHANNELS and "embed" not in name
            (matrices if hidden_matrix else others)[re.sub(r"^blocks\.\d+\.", "", name)] = True
    rows = []
    if matrices:
        like = group_or_none("mlp.up", recipe.groups) or Group("", "muon", (0, 0.9))
        blend = f', blend="{like.blend}"' if like.blend else ""
        rows.append(
            f'"new_matrices": Group("{" ".join(matrices)}", "{like.optimizer}", betas=(0, 0.9), wd_mul=1{blend}),'
        )
    if others:
        rows.append(f'"new_others": Group("{" ".join(others)}", "adam", betas=(0.9, 0.95)),')
    require(not rows, f"some parameters have no optimizer group; add to the groups of {recipe.name}: {' '.join(rows)}")


class FastOptimizer(Optimizer):
    replays: Any = None  # once the matrices' updates have been captured as CUDA graphs
    unclipped: Tensor | None = None  # with --grad-clip: the latest squared norm, before it was clipped
    watcher: Watcher | None = None  # whoever wants to see the next step's gradients and updates

    def __init__(self, config: Config, model: GPT, world: World, kernels: CompiledKernels) -> None:
        refuse_replaced_edits("FastOptimizer")
        _require_a_group_for_each(model)
        super().__init__(config, model, world, kernels)
        self.sparse = [bank for bank in self.banks if isinstance(bank, SparseBank)]

    def bank_type(self, kind: type[Bank], members: dict[str, tuple[Tensor, Group]]) -> type[Bank]:
        if kind is RowBank:
            refuse_replaced_edits("FastRowBank")
            return FastRowBank
        if kind is MatrixBank:
            return FastMatrixBank
        if kind is Bank and all(group.sparse for _, group in members.values()):
            for name, (parameter, _) in members.items():
                has_token_rows = parameter.shape[:1] == (self.config.padded_vocab,)
                require(has_token_rows, f"the recipe calls {name} sparse, but it has no row per token")
            if routes_tokens(self.config, self.world):
                refuse_replaced_edits("SparseBank")
                return SparseBank
        return kind

    def fetch_rows(self, work: LocalBatches) -> Tensor | None:
        for bank in self.banks:
            bank.reclaim_grads()
        if not torch.is_grad_enabled():  # validation is in bfloat16
            self._gather_stale_matrices()
        arrivals = [bank.fetch(work.route and work.route.tokens) for bank in self.sparse]
        ngram_rows, transfer = self.rows.fetch(work.route) if self.rows and work.route else (None, None)
        for finish in filter(None, arrivals):  # while the n-gram rows are on their way
            finish()
        wait([transfer])
        return ngram_rows

    def _gather_stale_matrices(self) -> None:
        wait([bank.gather() for bank in self.banks if isinstance(bank, FastMatrixBank) and bank.stale])

    def squared_grad_norm(self, banks: Sequence[Bank], plan: Plan) -> Tensor:
        self.unclipped = super().squared_grad_norm(banks, plan)
        return self.unclipped

    def update(self, bank: Bank, plan: Plan) -> Any:
        if self.watcher:
            self.watcher(bank, *self._measured_update(bank, plan))
        else:
            self.apply_rule(bank, plan)
        if isinstance(bank, FastMatrixBank) and bank.in_fp8:
            return bank.gather_in_fp8()
        return None if bank in self.sparse else bank.gather()  # those are fetched as they are needed

    def apply_rule(self, bank: Bank, plan: Plan) -> None:
        def apply(numbers: Tensor) -> Tensor:
            bank.update(plan, numbers)
            return bank.weight

        if self.replays and isinstance(bank, MatrixBank):
            self.replays.run((bank, bank.slowdown(plan)), apply, bank.numbers(plan))
        else:
            apply(bank.numbers(plan))

    def _measured_update(self, bank: Bank, plan: Plan) -> Sequence[Tensor]:
        """Returns the gradient that the rule was given, and the change that it made."""
        if isinstance(bank, FastRowBank):  # it is too large to copy
            return bank.measured_update(plan)
        before = bank.master.clone()
        self.apply_rule(bank, plan)
        return bank.grad, before.sub_(bank.master)

    def warm_up(self, plan: Plan) -> None:
        watcher, self.watcher = self.watcher, lambda *_: None  # so that measuring is compiled too
        super().warm_up(plan)
        self.watcher = watcher
        for bank in self.sparse:
            bank.stale = True  # and the next fetch is warmed up

    def copy_head_to_embed(self) -> None:
        if self.head.own == self.embed.own:
            return super().copy_head_to_embed()
        # One of the two is sparse, so its shard has other rows.
        wait([self.head.gather()])
        self.embed.weights.copy_(self.head.weights)
        for key, state in self.embed.state.items():
            whole = state.new_zeros(len(self.head.weights), *state.shape[1:])
            whole[self.head.own] = self.head.state[key]
            state.copy_(self.world.all_reduce(whole)[self.embed.own])
        return None

    def move_to_average(self) -> None:
        for bank in self.sparse:
            bank.gather()
        self._gather_stale_matrices()
        super().move_to_average()

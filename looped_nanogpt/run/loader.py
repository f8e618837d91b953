"""The script's Loader, watching its shards, routing the sparse tables, and preparing the last validation early."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from concurrent.futures import Future
from pathlib import Path

import numpy as np

from looped_nanogpt.common import in_background
from looped_nanogpt.run.data import still_is
from looped_nanogpt.run.terminal import phase
from train_gpt import (
    UPDATE_RULES,
    Config,
    Loader,
    LocalBatches,
    MicroBatch,
    Packer,
    Plan,
    Position,
    Prefixes,
    Route,
    World,
    distinct_below,
    require,
)


class RunLoader(Loader):
    def __init__(self, config: Config, world: World, prefixes: Prefixes | None = None, padded: bool = False) -> None:
        super().__init__(config, world, prefixes, padded)
        self.shards: dict[str, list[int]] | None = None  # the fingerprints that the run began with, if it has any
        self._prepared: dict[int, Future[list[LocalBatches]]] = {}  # a validation's first rounds, by its step
        # By the step at which a run is resumed, and then by kind of table: each rank's rows whose gradients wait.
        self.carried: dict[int, dict[str, list[np.ndarray]]] = {}

        # Sparse tables share the n-gram table's cycles, or else travel whole.
        groups = config.recipe.groups.values()
        routed = [group for group in groups if group.sparse or group == self.table_group]
        paces = {(UPDATE_RULES[group.optimizer].every, group.slows) for group in routed}
        self._routes_tokens = world.connected and len(paces) == 1 and any(group.sparse for group in groups)

    def shard_paths(self, kind: str) -> list[Path]:
        """Only those that the run began with."""
        if self.shards is None:
            return super().shard_paths(kind)
        return sorted(Path(self.config.data, name) for name in self.shards if kind in name)

    def _require_unchanged(self, path: Path) -> None:
        same = self.shards is None or still_is(self.config, path, self.shards[path.name])
        require(same, f"{path} has changed since the run began; put it back, and resume")

    def validation_tokens(self) -> np.ndarray:
        first_read = self._val is None
        tokens = super().validation_tokens()
        if first_read:
            self._require_unchanged(self.shard_paths("val")[0])
        return tokens

    def pack(self, packer: Packer, cycle: list[Plan]) -> list[tuple[list[MicroBatch], Position]]:
        paths = packer.paths
        first = packer.at.shard
        self._require_unchanged(paths[first % len(paths)])  # before too: to read a map that was cut short is fatal
        try:
            return super().pack(packer, cycle)
        finally:
            for shard in range(first, packer.at.shard + 1):
                self._require_unchanged(paths[shard % len(paths)])

    def route_cycle(
        self, steps: Sequence[Sequence[MicroBatch]], first: Plan, training: bool
    ) -> tuple[Route, np.ndarray]:
        carried = self.carried.pop(first.step, {}) if training else {}

        def with_carried(by_rank: list[list[np.ndarray]], kind: str) -> list[list[np.ndarray]]:
            return [[*rows, *carried.get(kind, [])[rank : rank + 1]] for rank, rows in enumerate(by_rank)]

        route, slots = self.route_ngram_rows(with_carried(self.ngram_rows_read(steps), "ngram"))
        if training and self._routes_tokens:
            vocab = self.config.padded_vocab
            ids = [[distinct_below(tokens, vocab) for tokens in runs] for runs in self.inputs_by_rank(steps)]
            token_route, _ = self.route_rows(with_carried(ids, "tokens"), vocab)
            route = route._replace(tokens=token_route)
        return route, slots

    def prepare_validation(self, plan: Plan) -> Future[list[LocalBatches]]:
        """Start on a validation's first rounds, in the background. On 8 GPUs those are all of the records' one."""
        rounds = self.validation(self.validation_tokens())[: self._rounds_at_once]
        prepared = in_background(self.world, lambda: [self._validation_round(runs, plan) for runs in rounds])
        self._prepared[plan.step] = prepared
        return prepared

    def validation_work(self, plan: Plan, warmup: bool = False) -> Iterator[LocalBatches]:
        if warmup:
            yield from super().validation_work(plan, warmup)
            return
        rounds = self.validation(self.validation_tokens())
        prepared = self._prepared.pop(plan.step).result() if plan.step in self._prepared else []
        rest = rounds[len(prepared) :]
        with phase(self.world, "validating", len(rounds)) as bar:
            while prepared:
                yield prepared.pop(0)
                bar.update()
            for work in self._prepared_rounds(rest, plan):
                yield work
                bar.update()

"""The script's Loader, watching its shards, routing the sparse tables, and preparing the last validation early."""

from __future__ import annotations

import functools
import math
from collections.abc import Iterator, Sequence
from concurrent.futures import Future
from pathlib import Path

import numpy as np
import torch
from torch import Tensor

from looped_nanogpt.common import in_background
from looped_nanogpt.run.data import still_is
from looped_nanogpt.run.terminal import phase
from looped_nanogpt.speed.banks import routes_tokens
from train_gpt import (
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
    interleaved_row,
    require,
)


@functools.cache
def _upload_stream(device: torch.device) -> torch.cuda.Stream:
    return torch.cuda.Stream(device)


class RunLoader(Loader):
    def __init__(self, config: Config, world: World, prefixes: Prefixes | None = None, padded: bool = False) -> None:
        super().__init__(config, world, prefixes, padded)
        self.shards: dict[str, list[int]] | None = None  # the fingerprints that the run began with, if it has any
        self._prepared: dict[int, Future[list[LocalBatches]]] = {}  # a validation's first rounds, by its step
        # By the step at which a run is resumed, and then by kind of table: each rank's rows whose gradients wait.
        self.carried: dict[int, dict[str, list[np.ndarray]]] = {}

    def upload(self, array: np.ndarray) -> Tensor:
        """On a stream of its own, so that the copy runs beside the kernels of an earlier step, not between them."""
        device = self.world.device
        if device.type != "cuda":
            return super().upload(array)
        computing, uploading = torch.cuda.current_stream(device), _upload_stream(device)
        with torch.cuda.stream(uploading):
            tensor = super().upload(array)
        computing.wait_stream(uploading)
        tensor.record_stream(computing)  # or a later upload could take its memory while a kernel has yet to read it
        return tensor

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
        if training and routes_tokens(self.config, self.world):
            vocab, ranks = self.config.padded_vocab, self.world.size
            shard = math.ceil(vocab / ranks)
            ids = [[distinct_below(tokens, vocab) for tokens in runs] for runs in self.inputs_by_rank(steps)]
            places = [[interleaved_row(x, ranks, shard) for x in arrays] for arrays in with_carried(ids, "tokens")]
            by_token, _ = self.route_rows(places, vocab)
            wanted = interleaved_row(by_token.wanted, shard, ranks)  # token ids again: each rank has the whole table
            route = route._replace(tokens=by_token._replace(wanted=wanted))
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

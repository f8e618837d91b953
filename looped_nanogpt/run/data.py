"""Checks the shards before a run, and watches them during it."""

from __future__ import annotations

import contextlib
import functools
import itertools
import zlib
from collections.abc import Iterator
from concurrent.futures import Future
from pathlib import Path

import numpy as np
from tqdm import tqdm

from looped_nanogpt.common import file_identity, in_background
from train_gpt import (
    GPT2_VOCAB,
    SCAN_TOKENS,
    SHARD_FORMATS,
    SHARD_HEADER_BYTES,
    Config,
    Loader,
    LocalBatches,
    OutOfData,
    Packer,
    Plan,
    Position,
    Prefixes,
    UsageError,
    World,
    find_shards,
    open_shard,
    plan_step,
    require,
    stage_starts,
)


class RunLoader(Loader):
    """It reads only the shards that the run began with, if they are unchanged. It can prepare a validation early."""

    def __init__(self, config: Config, world: World, prefixes: Prefixes | None = None, padded: bool = False) -> None:
        super().__init__(config, world, prefixes, padded)
        self.shards: dict[str, list[int]] | None = None  # the fingerprints that the run began with, if it has any
        self._prepared: dict[int, Future[list[LocalBatches]]] = {}  # a validation's first rounds, by its step

    def _paths(self, kind: str) -> list[Path]:
        if self.shards is None:
            return find_shards(self.config, kind)
        return sorted(Path(self.config.data, name) for name in self.shards if kind in name)

    def _require_unchanged(self, path: Path) -> None:
        same = self.shards is None or still_is(self.config, path, self.shards[path.name])
        require(same, f"{path} has changed since the run began; put it back, and resume")

    def prepare_validation(self, plan: Plan) -> Future[list[LocalBatches]]:
        """Start on a validation's first rounds, in the background. On 8 GPUs those are all of the records' one."""
        rounds = self.validation(self.validation_tokens())[: self._rounds_at_once]
        prepared = in_background(self.world, lambda: [self._validation_round(runs, plan) for runs in rounds])
        self._prepared[plan.step] = prepared
        return prepared

    def validation_work(self, plan: Plan, warmup: bool = False) -> Iterator[LocalBatches]:
        if warmup or plan.step not in self._prepared:
            yield from super().validation_work(plan, warmup)
            return
        prepared = self._prepared.pop(plan.step).result()
        rest = self.validation(self.validation_tokens())[len(prepared) :]
        while prepared:
            yield prepared.pop(0)
        yield from self._prepared_rounds(rest, plan)


def token_dtype(vocab_size: int) -> np.dtype:
    """The narrowest in which a shard can hold such a vocabulary."""
    return np.dtype("<u2" if vocab_size <= 2**16 else "<u4")


def shard_header(count: int, vocab_size: int = GPT2_VOCAB) -> bytes:
    """What precedes a shard's `count` tokens."""
    words = [*SHARD_FORMATS[token_dtype(vocab_size)], count]
    return np.array(words, "<i4").tobytes().ljust(SHARD_HEADER_BYTES, b"\0")


def validation_tokens(config: Config) -> int:
    path = find_shards(config, "val")[0]
    available = len(open_shard(path)) - 1
    require(available, f"{path} holds one token, so there is nothing to predict")
    return min(config.val_tokens, available)


def scheduled_tokens(config: Config, first_step: int = 0) -> int:
    stages = itertools.pairwise(max(step, first_step) for step in (*stage_starts(config), config.steps))
    return sum((end - start) * sum(plan_step(config, start).micro_tokens) for start, end in stages)


def scan_shard(config: Config, path: Path) -> list[int]:
    """Refuse a token outside the vocabulary, and return the shard's fingerprint: its length and its CRC-32."""
    return list(_scanned(path, file_identity(path), config.vocab_size))


def still_is(config: Config, path: Path, fingerprint: list[int]) -> bool:
    try:
        return scan_shard(config, path) == fingerprint
    except (UsageError, FileNotFoundError):
        return False


@functools.cache
def _scanned(path: Path, identity: tuple[int, ...], vocab_size: int) -> tuple[int, int]:
    """A file is read again only once it has been touched."""
    shard = open_shard(path)  # not read through this map, whose pages would count as the run's memory
    crc = 0
    for start in range(0, len(shard), SCAN_TOKENS):
        tokens = np.fromfile(path, shard.dtype, SCAN_TOKENS, offset=SHARD_HEADER_BYTES + shard.itemsize * start)
        if tokens.max(initial=0) >= vocab_size:
            at = int(np.argmax(tokens >= vocab_size))
            raise UsageError(
                f"{path} has token {tokens[at]} at offset {start + at}, outside the vocabulary of {vocab_size}; "
                "name the shards' tokenizer with --tokenizer, or give --vocab-size and --document-start"
            )
        crc = zlib.crc32(tokens.data, crc)
    return len(shard), crc


def check_data(config: Config) -> tuple[dict[str, list[int]], list[str]]:
    """Pack the whole run in advance, so that bad or scarce data stops it now. Returns fingerprints and log lines."""
    paths = find_shards(config, "train")
    val_path = find_shards(config, "val")[0]
    fingerprints = {val_path.name: scan_shard(config, val_path)}
    scored = validation_tokens(config)

    packer = Packer(config, paths, Position())
    packed = 0
    with contextlib.suppress(OutOfData):
        for step in tqdm(range(config.steps), "checking the data", unit=" steps", delay=3, leave=False, disable=None):
            plan = plan_step(config, step)
            if config.whole_steps:
                packer.take_step(plan)
                packed += sum(plan.micro_tokens)
                continue
            for count in plan.micro_tokens:
                packer.take(count, plan.longest_document)
                packed += count
    for path in paths[: packer.at.shard + 1]:
        fingerprints[path.name] = scan_shard(config, path)
        require(
            packer.split or len(Packer(config, [path], Position()).pieces),
            f"{path} has no document starts (token {config.start_token}); train on it with --long-documents split",
        )

    needed = scheduled_tokens(config)
    if packed < needed:
        missing = needed - (packer.passed if packer.split else packed)
        remedies = "add shards, lower --steps"
        if not config.repeat_data:
            remedies += " or pass --repeat-data"
        if not packer.split:
            remedies += "; --long-documents split would drop nothing"
        raise UsageError(
            f"too little data in {config.data}: "
            f"the schedule needs {needed} tokens and {missing} are missing; {remedies}"
        )

    epochs = packer.passed / sum(len(open_shard(path)) for path in paths)
    shortfall = f" (the whole shard; --val-tokens asks for {config.val_tokens})" if scored < config.val_tokens else ""
    training_crc = zlib.crc32(repr([fingerprints[path.name] for path in paths[: packer.at.shard + 1]]).encode())
    crc = zlib.crc32(open_shard(val_path)[: scored + 1].data)
    return fingerprints, [
        f"Training data: {needed} tokens, {epochs:.2f} epochs, {1 - needed / packer.passed:.1%} of the tokens read "
        f"are dropped (--long-documents {config.long_documents}), crc32 {training_crc:08x}",
        f"Validation data: {scored} tokens, crc32 {crc:08x}, from {val_path.name}{shortfall}",
    ]

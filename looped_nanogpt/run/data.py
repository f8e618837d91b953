"""Checks the shards before a run, and takes their fingerprints."""

from __future__ import annotations

import bisect
import contextlib
import functools
import itertools
import zlib
from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple

import numpy as np
from tqdm import tqdm

from looped_nanogpt.common import file_identity
from train_gpt import (
    GPT2_VOCAB,
    SCAN_TOKENS,
    SHARD_FORMATS,
    SHARD_HEADER_BYTES,
    Config,
    OutOfData,
    Packer,
    Position,
    UsageError,
    find_shards,
    open_shard,
    plan_step,
    require,
    stage_starts,
)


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


class CheckedData(NamedTuple):
    shards: dict[str, list[int]]  # the fingerprints of those that the run opens, by name
    lines: list[str]  # for the log
    epochs: float


class _Reading(NamedTuple):
    """How far a run reads the training shards."""

    packed: int  # tokens that it trains on
    passed: int  # with those that it drops
    shards: int


def _reading_when_split(config: Config, paths: Sequence[Path]) -> _Reading:
    """Nothing is dropped, so the shards' lengths tell. A shard's last token is only a target."""
    ends = list(itertools.accumulate(len(open_shard(path)) - 1 for path in paths))
    needed = scheduled_tokens(config)
    packed = needed if config.repeat_data and ends[-1] else min(needed, ends[-1])
    return _Reading(packed, packed, shards=1 + bisect.bisect_left(ends, needed))


def _reading_when_cut(config: Config, paths: Sequence[Path]) -> _Reading:
    """What is dropped depends on where each micro-batch ends, so the whole run is packed."""
    packer = Packer(config, paths, Position())
    packed = 0
    with contextlib.suppress(OutOfData):
        for step in tqdm(range(config.steps), "checking the data", unit=" steps", delay=3, leave=False):
            plan = plan_step(config, step)
            if config.whole_steps:
                packer.take_step(plan)
                packed += sum(plan.micro_tokens)
                continue
            for count in plan.micro_tokens:
                packer.take(count, plan.longest_document)
                packed += count
    return _Reading(packed, packer.passed, shards=packer.at.shard + 1)


def require_own_ids(config: Config) -> None:
    """GPT-2's ids are all within a larger vocabulary, so no scan would refuse them. A record says whose they are."""
    if config.start_token == GPT2_VOCAB - 1 or Path(config.data, "vocabulary.json").exists():
        return
    path = find_shards(config, "train")[0]
    tokens = open_shard(path)[:SCAN_TOKENS]
    ends_as_gpt2s = tokens.max() == GPT2_VOCAB - 1 and config.vocab_size > GPT2_VOCAB
    within_gpt2s = tokens.max() < GPT2_VOCAB <= 0.9 * config.vocab_size and config.start_token not in tokens
    require(
        not (config.own_tokenizer and (ends_as_gpt2s or within_gpt2s)),
        f"{path} seems to hold GPT-2's ids, and this run's tokenizer has {config.vocab_size}; "
        "prepare the text again with that tokenizer",
    )


def check_data(config: Config) -> CheckedData:
    """Go through the whole run's data in advance, so that bad or scarce data stops it now."""
    paths = find_shards(config, "train")
    val_path = find_shards(config, "val")[0]
    fingerprints = {val_path.name: scan_shard(config, val_path)}
    scored = validation_tokens(config)

    split = config.long_documents == "split"
    reading = _reading_when_split(config, paths) if split else _reading_when_cut(config, paths)
    opened = paths[: reading.shards]
    for path in opened:
        fingerprints[path.name] = scan_shard(config, path)
        require(
            split or len(Packer(config, [path], Position()).pieces),
            f"{path} has no document starts (token {config.start_token}); train on it with --long-documents split",
        )

    needed = scheduled_tokens(config)
    if reading.packed < needed:
        remedies = "add shards, lower --steps"
        if not config.repeat_data:
            remedies += " or pass --repeat-data"
        if not split:
            remedies += "; --long-documents split would drop nothing"
        raise UsageError(
            f"too little data in {config.data}: "
            f"the schedule needs {needed} tokens and {needed - reading.packed} are missing; {remedies}"
        )

    epochs = reading.passed / sum(len(open_shard(path)) for path in paths)
    dropped = 1 - needed / reading.passed
    shortfall = f" (the whole shard; --val-tokens asks for {config.val_tokens})" if scored < config.val_tokens else ""
    training_crc = zlib.crc32(repr([fingerprints[path.name] for path in opened]).encode())
    crc = zlib.crc32(open_shard(val_path)[: scored + 1].data)
    lines = [
        f"Training data: {needed} tokens, {epochs:.2f} epochs, {dropped:.1%} of the tokens read "
        f"are dropped (--long-documents {config.long_documents}), crc32 {training_crc:08x}",
        f"Validation data: {scored} tokens, crc32 {crc:08x}, from {val_path.name}{shortfall}",
    ]
    return CheckedData(fingerprints, lines, epochs)

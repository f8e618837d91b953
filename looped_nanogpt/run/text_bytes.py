"""The bytes of text that a shard's tokens stand for, which bits per byte need."""

from __future__ import annotations

import zlib
from pathlib import Path

import numpy as np
import tiktoken

from train_gpt import GPT2_VOCAB, open_shard, round_up


def gpt2_bytes(tokenizer: tiktoken.Encoding, shard: Path, count: int) -> int | None:
    """Of the first `count` targets. A document start has none. None if these are hardly GPT-2's ids."""
    tokens = open_shard(shard)
    has_record = shard.with_name("vocabulary.json").exists()
    if not has_record and len(tokens) >= 1000 and tokens.max() < 40_000:  # no text of GPT-2's is without such ids
        return None
    sizes = np.zeros(round_up(GPT2_VOCAB, 128), np.uint8)
    sizes[: GPT2_VOCAB - 1] = list(map(len, tokenizer.decode_tokens_bytes(range(GPT2_VOCAB - 1))))
    return int(sizes[tokens[1 : count + 1]].sum())


def recorded_bytes(shard: Path, count: int) -> int | None:
    """The same for another tokenizer, if data/prepare.py has recorded the sizes for this very shard."""
    path = shard.with_suffix(".sizes")
    tokens = open_shard(shard)
    if not path.is_file() or path.stat().st_size != 4 * (len(tokens) + 1):
        return None
    numbers = np.memmap(path, "<u4", "r")
    return int(numbers[:-1][1 : count + 1].sum()) if numbers[-1] == zlib.crc32(tokens.data) else None

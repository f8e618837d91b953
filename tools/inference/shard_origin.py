"""Are these shards what a checkpoint can be scored on: made with its tokenizer, and unchanged since its run?"""

import json
from pathlib import Path

import train_gpt as tg
from looped_nanogpt.run.data import scan_shard

from .text import is_same_tokenizer
from .trained import Trained


def check_vocabulary(trained: Trained, shard: Path) -> None:
    """Ids from another tokenizer would give a loss too, and one that means nothing."""
    record = shard.with_name("vocabulary.json")
    mismatch = f"{shard} was not made with the tokenizer that this checkpoint was trained with"
    remedy = "prepare the text again with that one"
    own = trained.own_tokenizer

    def is_the_runs() -> bool:
        return scan_shard(trained.config, shard) in trained.shards.values()

    if not record.exists():
        tg.require(not own or is_the_runs(), f"{mismatch} (it has no vocabulary.json beside it); {remedy}")
        return
    try:
        vocabulary = json.loads(record.read_bytes())
        kind = vocabulary["tokenizer"]
        start = vocabulary["document_start"]
    except (ValueError, KeyError, TypeError, RecursionError) as error:
        raise tg.UsageError(f"{record} is damaged: it is no JSON object with tokenizer and document_start") from error

    if kind == "tokenizer.json":
        tg.require(own and is_same_tokenizer(own, shard.with_name(kind)), f"{mismatch}; {remedy}")
    else:
        tg.require(not own, f"{mismatch}; {remedy}")
    tg.require(
        start == trained.config.start_token or is_the_runs(),  # the run may have been given --document-start
        f"{mismatch}: its documents start with token {start}, and the model's with {trained.config.start_token}",
    )


def was_replaced(trained: Trained, shard: Path) -> bool:
    """Whether a shard of the run's own folder is another than the run read."""
    return bool(trained.shards) and trained.shards.get(shard.name) != scan_shard(trained.config, shard)

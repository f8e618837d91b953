"""What a run shows on a terminal, in place of its log's lines on each step and its gauges."""

from __future__ import annotations

import contextlib
import math
import sys
import threading
from collections.abc import Iterator
from typing import Any

from tqdm import tqdm

from looped_nanogpt.run.text_bytes import gpt2_bytes, recorded_bytes
from train_gpt import Config, Loader, Progress, UsageError, World, load_tokenizer


def is_watched(world: World) -> bool:
    return world.rank == 0 and sys.stdout.isatty()


@contextlib.contextmanager
def phase(world: World, title: str, total: int) -> Iterator[Any]:
    """A progress bar, if the phase takes over a second. Its clock runs on even while one item compiles for minutes."""
    layout = "{desc} {bar} {n}/{total} [{elapsed}]"
    hidden = not is_watched(world)
    ended = threading.Event()
    with tqdm(
        desc=title, total=total, bar_format=layout, delay=1, miniters=0, leave=False, file=sys.stdout, disable=hidden
    ) as bar:

        def tick() -> None:
            while not (hidden or ended.wait(0.5)):
                bar.update(0)

        ticker = threading.Thread(target=tick, daemon=True)
        ticker.start()
        try:
            yield bar
        finally:
            ended.set()
            ticker.join()


def bytes_per_token(config: Config, loader: Loader) -> float | None:
    """Of the validation's targets, if that is known."""
    shard = loader.shard_paths("val")[0]
    count = len(loader.validation_tokens()) - 1
    total = recorded_bytes(shard, count)
    if config.gpt2_vocab:
        with contextlib.suppress(UsageError):  # some runs need no tokenizer, and have none
            total = gpt2_bytes(load_tokenizer(config.tokenizer), shard, count)
    return total / count if total else None


def validation_line(config: Config, progress: Progress, losses: dict[str, float], token_bytes: float | None) -> str:
    line = f"step {progress.step:>{len(str(config.steps))}} of {config.steps}, {progress.seconds:5.1f} s: "
    line += f"validation loss {losses['val_loss']:.4f}"
    if token_bytes:
        nats = losses.get("unmasked_val_loss", losses["val_loss"])
        line += f", {nats / math.log(2) / token_bytes:.3f} bits per byte"
    return line

"""Keeps the model with the lowest validation loss. Once a run has learnt its data by heart, the last one is worse."""

from __future__ import annotations

import contextlib
import math
from collections.abc import Callable
from pathlib import Path

from looped_nanogpt.run.checkpoints import BEST_NAME, read_checkpoint
from train_gpt import Config, UsageError, World, run_folder


def keeps_best(config: Config, epochs: float) -> bool:
    """A fine-tuning run may overfit, or forget, even within one epoch."""
    return config.checkpoint_at_end and (epochs > 1 or bool(config.init_from))


class BestModel:
    def __init__(self, config: Config, world: World) -> None:
        self.config = config
        self.world = world
        self.path = run_folder(config) / BEST_NAME
        self.loss: float = world.on_first(self._stored_loss)

    def _stored_loss(self) -> float:
        """That of a resumed run. A damaged file is replaced at the next validation."""
        with contextlib.suppress(FileNotFoundError, UsageError, KeyError):
            return read_checkpoint(self.path)["best_val_loss"]
        return math.inf

    def consider(self, step: int, loss: float, save: Callable[..., Path]) -> None:
        """All ranks call this after each validation. `save` writes a checkpoint."""
        untrained = step == 0 and not self.config.init_from
        if untrained or loss > self.loss:
            return
        self.loss = loss
        if step == self.config.steps:  # the last checkpoint is the best
            self.world.on_first(lambda: self.path.unlink(missing_ok=True))
        else:
            save(name=BEST_NAME, best_val_loss=loss)

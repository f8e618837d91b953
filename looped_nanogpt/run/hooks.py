"""What the package does between the steps of the script's training loop."""

from __future__ import annotations

import contextlib
import functools
import shlex
from collections.abc import Iterator
from concurrent.futures import Future
from dataclasses import replace
from pathlib import Path
from typing import Any

from torch import Tensor

from looped_nanogpt.run.best import BestModel
from looped_nanogpt.run.checkpoints import list_checkpoints, write_places
from looped_nanogpt.run.diagnostics import log_validation, pointer_and_expert_diagnostics
from looped_nanogpt.run.log import RunLog
from looped_nanogpt.run.metrics import Metrics
from looped_nanogpt.run.monitor import Monitor
from looped_nanogpt.run.pair_mask import PairMaskBuilder
from looped_nanogpt.run.resume import pending_grads
from looped_nanogpt.run.terminal import bytes_per_token, validation_line
from looped_nanogpt.run.trainer import FastTrainer
from looped_nanogpt.source import package_source
from train_gpt import (
    Hooks,
    Plan,
    Position,
    Progress,
    config_data,
    has_pair_mask,
    run_folder,
    save_checkpoint,
    validates_after,
    validation_plan,
    without_places,
)


def save_resumable(trainer: FastTrainer, log: RunLog, progress: Progress, position: Position, **more: Any) -> Path:
    """The script's checkpoint, with what resuming needs beside."""
    config = trainer.config
    if trainer.tokenizer:  # one other than GPT-2's is kept whole, so its place no longer matters
        config = replace(config, tokenizer=None)
    more |= {
        "settings": config_data(config) | without_places(config),
        "origin": trainer.origin,
        "package": package_source(),
        "shards": trainer.loader.shards or {},
        "pending": trainer.world.collect(pending_grads(trainer.optimizer)),
        "tokenizer": trainer.tokenizer,
    }
    if scales := trainer.kernels.delayed_scales:
        more["fp8_scales"] = dict(zip(scales.names, scales.scales.cpu(), strict=True))
    trainer.world.on_first(lambda: write_places(config))
    return save_checkpoint(trainer, log, progress, position, **more)


class RunHooks(Hooks):
    """Metrics, diagnostics, signals and checkpoints; and the work that is done beside the steps."""

    trainer: FastTrainer
    log: RunLog

    def __init__(self, trainer: FastTrainer, log: RunLog, progress: Progress, keeps_best: bool = False) -> None:
        super().__init__(trainer, log, progress)
        self.config = trainer.config
        self.monitor = Monitor(trainer.world, log, progress)  # watches for a loss that is not finite, and for signals
        self.metrics = Metrics(trainer, log, progress)  # writes metrics.jsonl
        self.checkpoint: Path | None = None  # the latest one
        self.best = BestModel(self.config, trainer.world) if keeps_best else None
        self.val_loss: float | None = None  # without the pair mask, if this pause has had a validation
        self.last_batches: Future[Any] | None = None  # of the last validation
        self.token_bytes = bytes_per_token(self.config, trainer.loader) if log.watched else None
        self.mask_builder = None
        if has_pair_mask(self.config):
            self.mask_builder = PairMaskBuilder(self.config, trainer.world, trainer.notes)

    @contextlib.contextmanager
    def running(self) -> Iterator[None]:
        with self.monitor.catching_signals(), self.log.progress(self.progress) as self.advance_bar, self.metrics:
            try:
                yield
            finally:
                if self.mask_builder:
                    self.mask_builder.stop()

    def owes_validation(self) -> bool:
        """A run may have been killed between a checkpoint and the validation that follows it."""
        step = self.progress.step
        if step == 0:
            return True
        return validates_after(self.config, step) and self.trainer.world.on_first(
            lambda: self.log.lacks_validation(step)
        )

    def started(self) -> None:
        if self.mask_builder:
            self.mask_builder.start()
        self._watch_next_step()

    def _watch_next_step(self) -> None:
        due = self.metrics.due(self.progress.step + 1)
        self.trainer.optimizer.watcher = self.metrics.norms if due else None

    def stepped(self, plan: Plan, loss: Tensor, seconds: float) -> bool:
        config = self.config
        self.metrics.post(plan, loss, seconds)
        self._watch_next_step()
        self.monitor.post(self.progress.step, loss)
        self.advance_bar(plan)
        self.monitor.read(leave=1)  # the step before, so that the GPU is never left idle

        # With an n-gram table the clock counts loading the last validation, so that begins early.
        if config.ngram and self.last_batches is None and self.progress.step >= 0.75 * config.steps:
            self.last_batches = self.trainer.loader.prepare_validation(validation_plan(config, config.steps))
        return self._wants_to_save()

    def _wants_to_save(self) -> bool:
        config, step = self.config, self.progress.step
        due = config.checkpoint_every > 0 and step % config.checkpoint_every == 0
        return due or (step == config.steps and config.checkpoint_at_end) or bool(self.monitor.stop_signal)

    def pair_mask(self) -> Tensor | None:
        return self.mask_builder.finish() if self.mask_builder else None

    def catch_up(self) -> None:
        if self.last_batches:
            self.last_batches.result()  # none of that work may go on while the clock stands
        self.monitor.read(leave=0)

    def save(self, position: Position) -> None:
        if self._wants_to_save():
            self.checkpoint = self._write(position)

    def _write(self, position: Position, **more: Any) -> Path:
        self.log.announce_checkpoint(self.trainer.optimizer)
        return save_resumable(self.trainer, self.log, self.progress, position, **more)

    def validated(self, plan: Plan, losses: dict[str, float]) -> None:
        figures = losses | pointer_and_expert_diagnostics(self.trainer, plan)
        self.metrics.validated(self.progress, figures)
        if self.log.watched:
            self.log.show(validation_line(self.config, self.progress, losses, self.token_bytes))
        log_validation(self.log, self.trainer, plan, figures)
        self.monitor.check("validation", losses["val_loss"], self.progress.step)
        self.val_loss = losses.get("unmasked_val_loss", losses["val_loss"])

    def _remove_older_checkpoints(self) -> None:
        for old in list_checkpoints(run_folder(self.config))[: -self.config.keep_checkpoints]:
            if old != self.checkpoint:
                old.unlink()

    def end_pause(self, position: Position) -> int:
        self.metrics.write()
        if self.checkpoint:  # only now: a validation may show that the newest has diverged
            self.trainer.world.on_first(self._remove_older_checkpoints)
        if self.best and self.val_loss is not None:
            self.best.consider(self.progress.step, self.val_loss, functools.partial(self._write, position))
        self.val_loss = None
        if self.monitor.stop_signal and self.progress.step < self.config.steps:
            self.log.line(f"stopped by a signal; continue with --resume {shlex.quote(str(run_folder(self.config)))}")
            return 128 + self.monitor.stop_signal
        return 0

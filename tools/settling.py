"""--loop-until: at inference, let each position stop looping once its state has settled."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

import train_gpt as tg


def _hold_stopped(now: dict[str, Tensor], before: dict[str, Tensor], running: Tensor) -> None:
    """Undo what a pass has done to the rows of these (T, n) tensors that are not running."""
    for name, old in before.items():
        if now[name] is not old:
            now[name] = torch.where(running[:, None], now[name], old)


class _Settling:
    """Stands in for GPT.run_loop, on one batch.

    A position stops when a pass has moved it, and every earlier position of its document, by less than the tolerance.
    So no position waits for a later one, and the model stays causal. The loop ends when all have stopped.

    With a KV cache, `known` holds the passes that the batch's first positions used when they were new.
    Every pass then runs, since later tokens may need its keys.
    """

    def __init__(
        self, loop_pass: Callable[..., Tensor], batch: tg.Batch, tolerance: float, known: Tensor | None = None
    ) -> None:
        self.loop_pass = loop_pass
        self.tolerance = tolerance
        self.known = known
        lengths = batch.documents.diff().long()
        self.document_start = batch.documents[:-1].long().repeat_interleave(lengths)  # (T,)
        self.passes_used = torch.zeros_like(self.document_start)
        self.unsettled = False  # whether a position was still moving after the last pass

    def __call__(self, span_input: Tensor, most_passes: int, context: Any) -> Tensor:
        x = span_input
        running = torch.ones_like(self.document_start, dtype=torch.bool)
        # A stopped position keeps all that the span hands on: saved outputs, and a LayerMixer's coefficients.
        mixed_by_layer = getattr(context, "mixed_by_layer", {})  # older forks lack it
        for done in range(1, most_passes + 1):
            saved_before = dict(context.saved)
            mixed_before = dict(mixed_by_layer)
            new_x = self.loop_pass(x, span_input, context)
            _hold_stopped(context.saved, saved_before, running)
            for layer, before in mixed_before.items():
                _hold_stopped(mixed_by_layer[layer], before, running)

            move = (new_x.float() - x).norm(dim=1) / new_x.float().norm(dim=1)
            x = torch.where(running[:, None], new_x, x)
            self.passes_used += running
            moving = running & (move >= self.tolerance)
            if self.known is not None:
                moving[: len(self.known)] = self.known > done
            running = self._here_or_earlier(moving)
            self.unsettled = bool(running.any())
            if not self.unsettled and self.known is None:
                break
        return x

    def _here_or_earlier(self, flags: Tensor) -> Tensor:
        """Whether each position, or an earlier one of its document, has its flag set."""
        positions = torch.arange(len(flags), device=flags.device)
        latest_flagged = torch.where(flags, positions, -1).cummax(0).values
        return latest_flagged >= self.document_start

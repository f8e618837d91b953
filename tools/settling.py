"""--loop-until: at inference, let each position stop looping once its state has settled."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

import train_gpt as tg


class _Settling:
    """Stands in for GPT.run_loop, on one batch.

    A position stops when a pass has moved it, and every earlier position of its document, by less than the tolerance.
    So no position waits for a later one, and the model stays causal. The loop ends when all have stopped.
    """

    def __init__(self, loop_pass: Callable[..., Tensor], batch: tg.Batch, tolerance: float) -> None:
        self.loop_pass = loop_pass
        self.tolerance = tolerance
        lengths = batch.documents.diff().long()
        self.document_start = batch.documents[:-1].long().repeat_interleave(lengths)  # (T,)
        self.passes_used = torch.zeros_like(self.document_start)

    def __call__(self, span_input: Tensor, most_passes: int, context: Any) -> Tensor:
        x = span_input
        running = torch.ones_like(self.document_start, dtype=torch.bool)
        for _ in range(most_passes):
            saved_before = dict(context.saved)
            new_x = self.loop_pass(x, span_input, context)
            for name, before in saved_before.items():
                context.saved[name] = torch.where(running[:, None], context.saved[name], before)
            move = (new_x.float() - x).norm(dim=1) / new_x.float().norm(dim=1)
            x = torch.where(running[:, None], new_x, x)
            self.passes_used += running
            running = self._here_or_earlier(running & (move >= self.tolerance))
            if not running.any():
                break
        return x

    def _here_or_earlier(self, flags: Tensor) -> Tensor:
        """Whether each position, or an earlier one of its document, has its flag set."""
        positions = torch.arange(len(flags), device=flags.device)
        latest_flagged = torch.where(flags, positions, -1).cummax(0).values
        return latest_flagged >= self.document_start

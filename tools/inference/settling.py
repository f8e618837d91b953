"""--loop-until: at inference, let each position stop looping once its state has settled."""

from collections.abc import Callable
from dataclasses import dataclass

import torch
from torch import Tensor

import train_gpt as tg

from .subclassing import KernelsMixin, with_mixin


@dataclass
class Settling:
    """The rule for one batch, and what came of it.

    A position stops when a pass has moved it, and every earlier position of its document, by less than the tolerance.
    So no position waits for a later one, and the model stays causal. The loop ends when all have stopped.

    With a KV cache the batch is one token, and `earlier_passes` is what the token before it in its document used.
    Every pass then runs, since later tokens may need its keys.
    """

    tolerance: float
    document_start: Tensor  # (T,)
    earlier_passes: int | None

    def __post_init__(self) -> None:
        self.passes_used = torch.zeros_like(self.document_start)
        self.unsettled = False  # whether a position was still moving after the last pass


def _hold_stopped(now: dict[str, Tensor], before: dict[str, Tensor], running: Tensor) -> None:
    """Undo what a pass has done to the rows of these (T, n) tensors that are not running."""
    for name, old in before.items():
        if now[name] is not old:
            now[name] = torch.where(running[:, None], now[name], old)


def _here_or_earlier(flags: Tensor, document_start: Tensor) -> Tensor:
    """Whether each position, or an earlier one of its document, has its flag set."""
    positions = torch.arange(len(flags), device=flags.device)
    latest_flagged = torch.where(flags, positions, -1).cummax(0).values
    return latest_flagged >= document_start


class _SettlingKernels(KernelsMixin):
    settling: Settling

    def loop(self, one_pass: Callable[[Tensor], Tensor], x: Tensor, passes: int, context: tg.Context) -> Tensor:
        settling = self.settling
        running = torch.ones_like(settling.document_start, dtype=torch.bool)
        for done in range(1, passes + 1):
            # A stopped position keeps all that the span hands on: saved outputs, and a LayerMixer's coefficients.
            saved_before = dict(context.saved)
            mixes_before = dict(context.mixes)
            new_x = one_pass(x)
            _hold_stopped(context.saved, saved_before, running)
            for layer, before in mixes_before.items():
                _hold_stopped(context.mixes[layer], before, running)

            move = (new_x.float() - x).norm(dim=1) / new_x.float().norm(dim=1)
            x = torch.where(running[:, None], new_x, x)
            settling.passes_used += running
            moving = running & (move >= settling.tolerance)
            running = _here_or_earlier(moving, settling.document_start) | (done < (settling.earlier_passes or 0))
            settling.unsettled = bool(running.any())
            if not settling.unsettled and settling.earlier_passes is None:
                break
        return x


def settling_model(
    model: tg.GPT, batch: tg.Batch, tolerance: float, earlier_passes: int | None = None
) -> tuple[tg.GPT, Settling]:
    """The model, for one forward pass on this batch. The plan's passes are the most that it takes."""
    starts = batch.cu_seqlens.long()
    settling = Settling(tolerance, starts[:-1].repeat_interleave(starts.diff()), earlier_passes)
    return with_mixin(model, _SettlingKernels, settling=settling), settling

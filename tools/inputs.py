"""From runs of token ids to the arguments of GPT.forward, outside training. An exported model has a copy of this."""

from collections.abc import Sequence
from typing import Any

import numpy as np
from torch import Tensor

import train_gpt as tg

_Runs = Sequence[Sequence[int] | np.ndarray]
_Inputs = tuple[tg.Batch, tg.Plan, Tensor | None]


def _model_inputs(trainer: Any, loader: tg.Loader, model: tg.GPT, plan: tg.Plan, runs: _Runs) -> _Inputs:
    """The runs do not see each other, and a run's last token is only a target. `trainer` is train_gpt or a fork."""
    micro_batches = [trainer.unpacked(loader.config, np.asarray(run)) for run in runs]
    (batch,), route = loader.work(micro_batches, plan)
    if not (model.ngram and route):
        return batch, plan, None

    # The table may be far larger than the GPU's memory, so only the rows in use are moved and converted.
    table = model.ngram.table
    rows = route.served.distinct[route.served.inverse]
    return batch, plan, table[rows.to(table.device)].to(model.head)

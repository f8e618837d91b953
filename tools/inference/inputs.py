"""From runs of token ids to the arguments of GPT.forward, outside training. An exported model has a copy of this."""

from collections.abc import Sequence

import numpy as np

import train_gpt as tg

Runs = Sequence[Sequence[int] | np.ndarray]
Inputs = tuple[tg.Batch, tg.Plan, tg.Tables]


def model_inputs(loader: tg.Loader, model: tg.GPT, plan: tg.Plan, runs: Runs, whole: bool = False) -> Inputs:
    """The runs do not see each other, and a run's last token is only a target.

    In training, attention stops at a document start. With `whole` it does not, and each run is one document.
    """
    micro_batches = [tg.unpacked(loader.config, np.asarray(run)) for run in runs]
    if whole:
        micro_batches = [micro._replace(starts=micro.starts[:1]) for micro in micro_batches]
    (batch,), route = loader.work(micro_batches, plan)
    ngram_rows = None
    if model.ngram and route:  # the table may be far larger than the GPU's memory, so only the rows in use are moved
        table = model.ngram.table
        ngram_rows = table[route.wanted.to(table.device)].to(model.head)
    return batch, plan, model.tables(plan, ngram_rows)

"""The relative error of one row's gradient, when a thousand positions of a cycle read that row."""

import json
import sys
from pathlib import Path

import numpy as np
import torch

sys.path.insert(0, str(Path(__file__).parents[2]))
import train_gpt as tg
from looped_nanogpt.common import relative_error
from looped_nanogpt.run.settings import make_config
from looped_nanogpt.run.trainer import FastTrainer
from looped_nanogpt.speed.fast import FastKernels

TERMS, WIDTH = 1000, 32
world = tg.World(torch.device("cuda"))
config = make_config(dict(preset=["tiny", "record92"], depth=2, vocab_size=128, ngram_rows=1000))
kernels = FastKernels(world.device, torch.bfloat16, backend="inductor")
trainer = FastTrainer(config, world, kernels, np.zeros(128, np.int64))
work = trainer.loader.work([tg.unpacked(config, np.zeros(17))], tg.plan_step(config, 0), training=True)
table, bank = trainer.optimizer.fetch_rows(work), trainer.optimizer.rows

torch.manual_seed(0)
terms = (1e-3 * torch.randn(TERMS, 1, WIDTH)).bfloat16()
exact = terms.double().sum((0, 1))
first_row = tg.Rows(torch.zeros(1, dtype=torch.int32).cuda(), torch.zeros(TERMS // 4, 1, dtype=torch.int32).cuda())
for step_terms in terms.cuda().chunk(4):
    kernels.compiled(FastKernels.lookup)(kernels, table, first_row).backward(step_terms)
errors = {"ours": relative_error([bank.rows_grad()[0].float().cpu()], [exact])}

for name in ("float16", "bfloat16"):
    total = sum(terms[:, 0].to(getattr(torch, name)))
    errors[name] = relative_error([total], [exact])

table[1].sum().backward()  # not through Kernels.lookup
errors["a fork's"] = relative_error([bank.rows_grad()[1].float().cpu()], [torch.ones(WIDTH)])
print(json.dumps(errors))

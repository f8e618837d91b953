"""A user's script, written against release d7d8e98. It prints figures that every later release must repeat.

Usage: d7d8e98_script.py DATA_FOLDER, with train_gpt.py on the path.
"""

import json
import sys

import numpy as np
import torch

import train_gpt as tg


class HalvedMLP(tg.MLP):
    def __init__(self, dim, kernels):
        super().__init__(dim, kernels)

    @tg.region
    def forward(self, x):
        return 0.5 * super().forward(x)


tg.MLP = HalvedMLP
tg.MUON_LR = 0.04
tg.STAGES = (tg.Stage(1, 7, 1, 3, 1.2, ((1, 1), (0.5, 0)), (0, 0)), *tg.STAGES[2:])
tg.GROUPS = tg.GROUPS | {"up": tg.Group("up", "muon", (0, 0.8), 1.5, 1)}
tg.LAYERS = {
    "mine": (
        tg.Layer(paired=True, save_as=("early",)),
        tg.Layer(xsa=True, value_embed=True, save_as=("middle",)),
        tg.Layer(attention=False, skip_from="early", save_as=("late",)),
        tg.Layer(window="long", key_shift=True, value_embed=True, reads="middle"),
    )
}

flags = "--preset tiny --layers mine --vocab-size 128 --head-dim 8 --bigram-dim 8 --bigram-rows 251 --steps 8"
flags += " --step-tokens 256 --window-unit 2 --val-tokens 512 --no-compile --precision fp32 --device cpu"
config = tg.make_config(vars(tg.training_parser().parse_args([*flags.split(), "--data", sys.argv[1]])))
world = tg.World(torch.device("cpu"))
trainer = tg.Trainer(config, world, tg.select_kernels(config, world.device), tg.prefix_table(config))
figures = {"first": trainer.warm_up()}
plans = [tg.plan_step(config, step) for step in range(config.steps)]
for plan, work, _ in trainer.loader.training(plans, tg.Position()):
    if plan.step == 4:
        tg.ADAM_LR = 0.02
    figures[f"step {plan.step}"] = trainer.step(work, plan).item()
figures["validation"] = trainer.validate(tg.plan_step(config, config.steps))

# The model, taken apart.
model, plan = trainer.model, plans[-1]
(batch,), _ = trainer.loader.work([tg.unpacked(config, np.arange(33))], plan, training=True)
figures["losses"] = model.losses(batch, plan).mean().item()
figures["gradient"] = model.blocks[1].attention.q.grad.norm().item()
context = model.prepare(batch, plan, None)
block = model.blocks[1]
values = block.attention.embed_values(context)
q, k, v, opened = block.attention.project(context.x0, values, context.turns[False], context.first, None)
y = context.attend["short", False](q, k, v)
x = block.update(context.x0, (y, v, opened), context.x0, context.hashed, dict(block.mix))
x = model.blocks[2].bypass(x, context.x0, context.x0)
figures["by hand"] = (tg.CAP * tg.squash(tg.plus(x, context.hashed))).mean().item()
frequencies, figures["scale"] = tg.rotary_state(8, [6, 22])
turns = tg.rotary_turns(batch.position, torch.tensor(frequencies).float(), paired=True)
figures["rotated"] = tg.rotate(q, turns=turns, first=context.first)[5].sum().item()
print(json.dumps(figures))

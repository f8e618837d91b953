"""The inputs of the files in tests/reference/, and a trainer built from one."""

import re
import zlib
from dataclasses import replace
from pathlib import Path

import numpy as np
import torch

import train_gpt as tg
from looped_nanogpt.run.settings import make_config
from looped_nanogpt.run.trainer import FastTrainer
from looped_nanogpt.speed.fast import FastKernels

FILES = sorted((Path(__file__).parents[1] / "reference").glob("*.json"))
CPU = torch.device("cpu")


def rng(seed, name):
    return np.random.RandomState(zlib.crc32(f"{seed}:{name}".encode()))


def draw(seed, name, shape):
    return rng(seed, name).standard_normal(shape)


def probe(seed, name, a):
    return np.array([np.sqrt((a * a).sum()), (a * draw(seed, "probe:" + name, a.shape)).sum()])


def stream(seed, name, n, mean_doc):
    u = rng(seed, name).random_sample((3, n))
    t = np.floor(50256 ** u[0]).astype(np.int64) - 1
    for i in np.flatnonzero(u[1] < 0.5):
        if i:
            t[i] = (7 * t[i - 1] + 300) % 2000
    t[u[2] < 1 / mean_doc] = 50256
    return t


def echoed_stream(spec):
    """With repeats, so that there is something to copy."""
    tokens = stream(spec["seed"], "batch", spec["tokens"] + 1, spec["mean_doc"])
    chance = rng(spec["seed"], "echo").random_sample((2, len(tokens)))
    for i in np.flatnonzero(chance[0] < 0.5):
        j = max(0, i - int(spec["echo"] ** chance[1, i]))
        if 50256 not in (tokens[i], tokens[j]):
            tokens[i] = tokens[j]
    return tokens


def reference_name(name):
    name = re.sub(r"^blocks\.\d+\.skip", "skip", name)
    name = re.sub(r"^layer_mixers\.(\w+)", r"\1_mix", name)
    name = re.sub(r"experts\.(up|down)", r"experts.expert_\1", name)
    name = re.sub(r"second\.mlp\.(\w+)", r"mlp.\g<1>2", name)
    return re.sub(r"^blocks\.(\d+)\.\w+\.", r"layer\1.", name)


def settings_88(spec):
    loop = spec.get("loop", {"layers": [4, 5], "passes": 1, "gate": "none", "carry": "continue"})
    settings = {f"loop_{key}": value for key, value in loop.items()}
    settings["loop_layers"] = "{}-{}".format(*loop["layers"])
    if "scheduled_steps" in spec:
        settings["steps"] = spec["scheduled_steps"] + spec["extension_steps"]
    return vars(tg.preset_config("full", "record88")) | settings | spec["model"]


def settings_92(spec):
    """The preset at full size, and then whatever the file sets in other terms than Config's."""
    model = dict(spec.get("model", {}))
    cells = [f"experts={model.pop('experts')}"] if "experts" in model else []
    cells += [f"{key}={spec[key] / 128}" for key in ("pointer_block", "val_pointer_block") if key in spec]
    settings = vars(make_config({"preset": ["full", spec["recipe"]], "set": cells})) | model
    if "vocab" in settings:  # the files give V, which has room for a pointer's gate
        settings["vocab_size"] = min(settings.pop("vocab") - settings["recipe"].pointer, tg.GPT2_VOCAB)
    if "stage_ends" in spec:
        *_, scheduled, total = spec["stage_ends"]
        settings |= dict(steps=total, extension_steps=total - scheduled)
    return settings


def config_of(spec, stages=None, **settings):
    given = (settings_92 if "recipe" in spec else settings_88)(spec)
    given |= {key: spec[key] for key in spec if key in tg.Config.__dataclass_fields__ and key != "recipe"}
    if "attention_cut" in spec:  # the files give it in tokens
        given["attention_cut"] /= given["window_unit"]
    if "candidates" in spec:
        given["candidates"] = tuple(np.broadcast_to(spec["candidates"], 3).tolist())
    config = tg.Config(**given | settings)
    return replace(config, recipe=replace(config.recipe, stages=tuple(stages or config.recipe.stages)))


def forward_plan(case):
    """The trainer's own plan, at the end of stages that have the file's windows."""
    spec, unit = case.spec, case.config.window_unit
    stages = [
        replace(tg.RECORD_92.stages[0], short_window=short / unit, long_window=long / unit, duration=1)
        for short, long in spec["window_history"] + spec["window_history"][-1:]
    ]
    plan = tg.plan_step(config_of(spec, stages), case.config.steps - 1)
    windows = {name: round(tokens) for name, tokens in plan.window_tokens.items()}
    weights = {name: spec[name] for name in ("future_weights", "prefix_weight")}
    return plan._replace(window_tokens=windows, tied=False, **weights)


class Case:
    """A trainer with a file's sizes and weights. Arrays go in and come out in the file's names and layout."""

    def __init__(self, spec, kernels=None, **settings):
        self.spec, self.seed = spec, spec["seed"]
        self.config = config = config_of(spec, **settings)
        kernels = kernels or FastKernels(CPU)
        self.trainer = FastTrainer(config, tg.World(kernels.device), kernels, tg.prefix_table(config))
        self.model = self.trainer.model
        self.parameters = {reference_name(name): p for name, p in self.model.named_parameters()}
        assert {n: list(p.shape) for n, p in self.parameters.items()} == {
            name: entry["shape"] for name, entry in spec["weights"].items()
        }
        for name, entry in spec["weights"].items():
            noise = draw(self.seed, entry.get("same_as", name), entry["shape"])
            self.parameters[name].data.copy_(self.stored(name, np.array(entry["mean"]) + entry["std"] * noise))
        for bank in self.trainer.optimizer.banks:
            bank.master.copy_(bank.weight)
        table = "ngram" if config.ngram else "bigram"
        signs = np.sign(draw(self.seed, f"{table}.signs", (config.sign_rows, config.table_dim)))
        getattr(self.model, table).signs.copy_(torch.tensor(signs))

    def order(self, name, array):
        """The file's rows in the trainer's order, where the two differ."""
        if name.endswith((".q", ".k")) and name.startswith("layer"):
            # The files turn channel 2j against 2j + 1; the trainer stores the same pairs as j and j + head_dim / 4.
            half, width = self.config.head_dim // 2, len(array) // self.config.heads
            return (np.arange(self.config.heads)[:, None] * width + np.r_[0:half:2, 1:half:2, half:width]).ravel()
        if self.config.wide_output and name in ("out_mix.w2", "out_mix.b", "out_mix.w2_group"):
            return np.array([0, 1, 2, 3, 4, 5, 7, 6, 8, 9])  # the trainer has the value embeddings in the layers' order
        return None

    def stored(self, name, array):
        order = self.order(name, array)
        return torch.tensor(array if order is None else array[order], dtype=torch.float32)

    def array(self, name, tensor):
        array = tensor.detach().cpu().double().numpy()
        order = self.order(name, array)
        return array if order is None else array[np.argsort(order)]

    def weights(self):
        return {name: self.array(name, parameter) for name, parameter in self.parameters.items()}

    def tolerance(self, kind, array):
        return self.spec["tolerance"][kind + "_small" if array.size < 1000 else kind]

    def assert_probe(self, name, array, expected):
        error = np.abs(probe(self.seed, name, array) - expected).max()
        assert error <= self.tolerance("probe", array) * expected[0], name

    def losses(self, batch, plan):
        """The loss at each position. With gradients enabled it is the training loss, and the backward pass too."""
        model, kernels = self.model, self.model.kernels
        if not torch.is_grad_enabled():
            return kernels.val_losses(model, model(batch, plan), batch.targets[0])
        losses = kernels.train_losses(model, model(batch, plan), batch.targets[0])
        losses.sum().backward()
        return losses.detach()

    def forward_inputs(self):
        spec, config = self.spec, self.config
        frequencies, scale = tg.yarn_schedule(config.head_dim, spec["long_window_history"], 1024, 0.1)
        plan = tg.plan_step(config, 0)._replace(
            window_tokens={"short": spec["short_window"], "long": spec["long_window_history"][-1]},
            frequencies=frequencies,
            attention_scale=scale,
            future_weights=spec["future_weights"],
            prefix_weight=spec["prefix_weight"],
            tied=False,
        )
        micro = tg.unpacked(config, stream(self.seed, "batch", spec["tokens"] + 1, spec["mean_doc"]))
        val, train = (self.trainer.loader.work([micro], plan, training).batches[0] for training in (False, True))
        return plan, micro, val, train

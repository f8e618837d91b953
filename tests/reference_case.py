"""The inputs of the files in tests/reference/, and a trainer built from one."""

import re
import zlib
from pathlib import Path

import numpy as np
import torch

import train_gpt as tg

FILES = sorted((Path(__file__).parent / "reference").glob("*.json"))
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


def reference_name(name):
    name = re.sub(r"^blocks\.\d+\.skip", "skip", name)
    return re.sub(r"^blocks\.(\d+)\.\w+\.", r"layer\1.", name)


class Case:
    """A trainer with a file's sizes and weights. Arrays go in and come out in the file's names and layout."""

    def __init__(self, spec, kernels=None, **settings):
        self.spec, self.seed = spec, spec["seed"]
        loop = spec.get("loop", {"layers": [4, 5], "passes": 1, "gate": "none", "carry": "continue"})
        settings |= {f"loop_{key}": value for key, value in loop.items()}
        settings["loop_layers"] = "{}-{}".format(*loop["layers"])
        settings |= {key: spec[key] for key in spec if key in tg.Config.__dataclass_fields__}
        if "scheduled_steps" in spec:
            settings["steps"] = spec["scheduled_steps"] + spec["extension_steps"]
        self.config = config = tg.Config(**spec["model"], **settings)
        kernels = kernels or tg.Kernels(CPU)
        self.trainer = tg.Trainer(config, tg.World(kernels.device), kernels, tg.prefix_table(config))
        self.model = self.trainer.model
        self.parameters = {reference_name(name): p for name, p in self.model.named_parameters()}
        assert {n: list(p.shape) for n, p in self.parameters.items()} == {
            name: entry["shape"] for name, entry in spec["weights"].items()
        }
        # The files turn channel 2j against 2j + 1; the trainer stores the same pairs as j and j + head_dim / 4.
        half = config.head_dim // 2
        in_head = np.r_[0:half:2, 1:half:2, half : config.head_dim]
        self.order = (np.arange(config.heads)[:, None] * config.head_dim + in_head).ravel()
        for name, entry in spec["weights"].items():
            noise = draw(self.seed, entry.get("same_as", name), entry["shape"])
            self.parameters[name].data.copy_(self.stored(name, np.array(entry["mean"]) + entry["std"] * noise))
        for bank in self.trainer.optimizer.banks:
            bank.master.copy_(bank.weight)
        signs = np.sign(draw(self.seed, "bigram.signs", (config.sign_rows, config.bigram_dim)))
        self.model.bigram.signs.copy_(torch.tensor(signs))

    def stored(self, name, array):
        return torch.tensor(array[self.order] if name.endswith((".q", ".k")) else array, dtype=torch.float32)

    def array(self, name, tensor):
        array = tensor.detach().cpu().double().numpy()
        return array[np.argsort(self.order)] if name.endswith((".q", ".k")) else array

    def weights(self):
        return {name: self.array(name, parameter) for name, parameter in self.parameters.items()}

    def tolerance(self, kind, array):
        return self.spec["tolerance"][kind + "_small" if array.size < 1000 else kind]

    def assert_probe(self, name, array, expected):
        error = np.abs(probe(self.seed, name, array) - expected).max()
        assert error <= self.tolerance("probe", array) * expected[0], name

    def forward_inputs(self):
        spec, config = self.spec, self.config
        frequencies, scale = tg.rotary_state(config.head_dim, spec["long_window_history"])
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

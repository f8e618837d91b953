"""Every file in tests/reference/ against the trainer's own model, optimizers, schedule and loader."""

import json
import re
import zlib
from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest
import torch
from support import write_shard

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


def check_forward(spec, monkeypatch, tmp_path):
    case, expect = Case(spec), spec["expect"]
    plan, micro, val, train = case.forward_inputs()
    assert micro.inputs[: len(expect["first_tokens"])].tolist() == expect["first_tokens"]
    rows = val.hash_rows.distinct[val.hash_rows.inverse][:, 0]
    assert rows[: len(expect["first_bigram_rows"])].tolist() == expect["first_bigram_rows"]
    assert case.trainer.loader.prefixes[micro.targets].tolist() == expect["prefix_targets"]

    streams = []
    for block in case.model.blocks[:-1]:
        block.register_forward_hook(lambda module, args, output: streams.append(output))
    leave = case.model.leave
    monkeypatch.setattr(case.model, "leave", lambda x, sources: streams.append(x) or leave(x, sources))
    with torch.no_grad():
        losses = case.model.losses(val, plan)
    for i, (x, expected) in enumerate(zip(streams, expect["stream_after_layer"], strict=True)):
        case.assert_probe(f"x{i}", x.double().numpy(), expected)
    assert losses.tolist() == pytest.approx(expect["val_loss"], abs=spec["tolerance"]["loss"])

    assert case.model.losses(train, plan).tolist() == pytest.approx(expect["train_loss"], abs=spec["tolerance"]["loss"])
    for name, expected in expect["grad"].items():
        case.assert_probe(name, case.array(name, case.parameters[name].grad), expected)


def check_optimizer(spec, monkeypatch, tmp_path):
    case, expect = Case(spec), spec["expect"]
    assert tg.untie_step(case.config) == expect["untie_after_step"]
    groups = {reference_name(name): tg.group_of(name, tg.GROUPS) for name, _ in case.model.named_parameters()}
    adam = {name: [*g.betas, g.lr_mul, g.wd_mul] for name, g in groups.items() if g.optimizer == "adam"}
    assert adam == expect["adam"]
    before = case.weights()
    for step in range(case.config.steps):
        plan = tg.plan_step(case.config, step)
        for name, parameter in case.parameters.items():
            receiver = case.parameters["head"] if name == "embed" and plan.tied else parameter
            grad = case.stored(name, draw(case.seed, f"grad{step}:{name}", parameter.shape))
            receiver.grad += grad / tg.GRAD_SCALE  # the trainer hands over the sum of the micro-batches, not the mean
        case.trainer.optimizer.step(plan)
    after = case.weights()
    for name, expected in expect["change"].items():
        case.assert_probe(name, after[name] - before[name], expected)


def assert_attention(plan, expected):
    assert list(plan.window_tokens.values()) == expected["windows"]
    assert plan.attention_scale == pytest.approx(expected["scale"], rel=1e-5)
    assert plan.frequencies.tolist() == pytest.approx(expected["frequencies"], rel=1e-5)


def check_train(spec, monkeypatch, tmp_path):
    for name, count in spec["shards"].items():
        write_shard(tmp_path / f"{name}.bin", stream(spec["seed"], name, count, spec["mean_doc"]))
    first = spec["stages"][0]["micro_tokens"]
    stages = [
        stage._replace(batch=given["micro_tokens"] / first, longest_document=given["max_doc"] / spec["window_unit"])
        for stage, given in zip(tg.STAGES, spec["stages"], strict=True)
    ]
    monkeypatch.setattr(tg, "STAGES", stages)
    case, expect = Case(spec, data=str(tmp_path), step_tokens=8 * first), spec["expect"]
    config, trainer, before, val_losses = case.config, case.trainer, case.weights(), {}
    assert tg.untie_step(config) == expect["untie_after_step"]
    trainer.warm_up()

    def validate(step):
        val_losses[str(step)] = trainer.validate(tg.plan_step(config, step))
        assert_attention(tg.plan_step(config, step), expect["val_attention"][str(step)])

    feed = trainer.loader.training([tg.plan_step(config, step) for step in range(config.steps)], tg.Position())
    for (plan, work, _), expected in zip(feed, expect["steps"], strict=True):
        if plan.step % config.val_every == 0:
            validate(plan.step)
        inputs = torch.cat([batch.tokens.distinct[batch.tokens.inverse] for batch in work.batches])
        assert zlib.crc32(inputs.numpy().astype("<u2").tobytes()) == expected["input_crc32"]
        assert [plan.lr, plan.momentum] == pytest.approx([expected["lr"], expected["momentum"]], rel=1e-5)
        assert_attention(plan, expected)
        assert trainer.step(work, plan).item() == pytest.approx(expected["train_loss"], abs=spec["tolerance"]["loss"])
    validate(config.steps)
    assert val_losses == pytest.approx(expect["val_loss"], abs=spec["tolerance"]["loss"])
    after = case.weights()
    for name, expected in expect["distance_moved"].items():
        moved = after[name] - before[name]
        assert np.linalg.norm(moved.ravel()) == pytest.approx(expected, rel=case.tolerance("distance", moved)), name


@pytest.mark.parametrize("path", FILES, ids=lambda path: path.stem)
def test_reference(path, monkeypatch, tmp_path):
    spec = json.loads(path.read_text())
    checks = {"forward": check_forward, "optimizer": check_optimizer, "train": check_train}
    checks[spec["kind"]](spec, monkeypatch, tmp_path)


def test_full_size_figures_of_the_recipe():
    config = replace(tg.Config(), **tg.PRESETS["record88"])
    plans = [tg.plan_step(config, step) for step in range(config.steps)]
    assert [plans[step].lr for step in (700, 910, 1364)] == pytest.approx([1.262393, 1.027778, 0.151929], rel=1e-5)
    assert plans[1364].momentum == pytest.approx(0.872)
    assert sum(sum(plan.micro_tokens) for plan in plans) == 361_758_720
    scales = [plans[step].attention_scale for step in (455, 910, 1365)]
    assert scales == pytest.approx([0.116946, 0.127518, 0.131778], rel=1e-5)
    assert plans[-1].frequencies[16] == pytest.approx(0.00676914, rel=1e-5)
    assert tg.untie_step(config) == 911
    rows, _ = tg.hash_tokens(config, np.array([50256, 464, 3290, 50256, 50255, 0]))
    assert rows[:, 0].tolist() == [754559, 518492, 726312, 320433, 124963, 731915]
    prefixes = tg.prefix_table(config)
    assert (prefixes >= 0).sum() == 50_000
    assert zlib.crc32(prefixes.astype("<i4").tobytes()) == 2837427954

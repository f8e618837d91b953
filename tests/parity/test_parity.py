"""Every file in tests/reference/ against the trainer's own model, optimizers, schedule and loader."""

import json
import zlib
from dataclasses import replace

import numpy as np
import parity92
import parity393
import pytest
import torch
from reference_case import CPU, FILES, Case, draw, reference_name, stream
from support import write_shard

import train_gpt as tg
from looped_nanogpt.run.data import scheduled_tokens
from looped_nanogpt.run.settings import make_config


def check_forward(spec, monkeypatch, tmp_path, plain=False):
    case, expect = Case(spec), spec["expect"]
    if plain:
        case.model = case.model.with_kernels(tg.Kernels(CPU))
    plan, micro, val, train = case.forward_inputs()
    assert micro.inputs[: len(expect["first_tokens"])].tolist() == expect["first_tokens"]
    rows = val.hash_rows.distinct[val.hash_rows.inverse][:, 0]
    assert rows[: len(expect["first_bigram_rows"])].tolist() == expect["first_bigram_rows"]
    assert case.trainer.loader.prefixes[micro.targets].tolist() == expect["prefix_targets"]

    streams = []
    for block in case.model.blocks:
        block.register_forward_hook(lambda module, args, output: streams.append(output))
    with torch.no_grad():
        losses = case.losses(val, plan)
    for i, (x, expected) in enumerate(zip(streams, expect["stream_after_layer"], strict=True)):
        case.assert_probe(f"x{i}", x.double().numpy(), expected)
    assert losses.tolist() == pytest.approx(expect["val_loss"], abs=spec["tolerance"]["loss"])

    assert case.losses(train, plan).tolist() == pytest.approx(expect["train_loss"], abs=spec["tolerance"]["loss"])
    for name, expected in expect["grad"].items():
        case.assert_probe(name, case.array(name, case.parameters[name].grad), expected)


def check_optimizer(spec, monkeypatch, tmp_path):
    case, expect = Case(spec), spec["expect"]
    assert tg.untie_step(case.config) == expect["untie_after_step"]
    groups = {
        reference_name(name): tg.group_of(name, case.config.recipe.groups) for name, _ in case.model.named_parameters()
    }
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
        replace(stage, batch=given["micro_tokens"] / first, longest_document=given["max_doc"] / spec["window_unit"])
        for stage, given in zip(tg.STAGES_88, spec["stages"], strict=True)
    ]
    case, expect = Case(spec, stages=stages, data=str(tmp_path), step_tokens=8 * first), spec["expect"]
    config, trainer, before, val_losses = case.config, case.trainer, case.weights(), {}
    assert tg.untie_step(config) == expect["untie_after_step"]
    trainer.warm_up()

    def validate(step):
        val_losses[str(step)] = trainer.validate(tg.plan_step(config, step))["val_loss"]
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


def checks_for(spec):
    if "recipe" not in spec:
        return {"forward": check_forward, "optimizer": check_optimizer, "train": check_train}
    return (parity92 if spec["recipe"] == "record92" else parity393).CHECKS


@pytest.mark.parametrize("path", FILES, ids=lambda path: path.stem)
def test_reference(path, monkeypatch, tmp_path):
    spec = json.loads(path.read_text())
    checks_for(spec)[spec["kind"]](spec, monkeypatch, tmp_path)


@pytest.mark.parametrize("name", ["forward_a", "loop_b", "forward92_c", "forward_next_a"])
def test_the_definitions_in_part_one_give_the_reference_too(name, monkeypatch, tmp_path):
    spec = json.loads(next(path for path in FILES if path.stem == name).read_text())
    checks_for(spec)["forward"](spec, monkeypatch, tmp_path, plain=True)


@pytest.mark.parametrize(("recipe", "weights"), [("pr391", 292_171_476), ("pr393", 329_163_719)])
def test_the_number_of_weights_outside_the_ngram_table(recipe, weights):
    with torch.device("meta"):
        model = tg.GPT(make_config({"preset": ["full", recipe]}), tg.Kernels("meta"))
    assert sum(p.numel() for name, p in model.named_parameters() if name != "ngram.table") == weights


def test_full_size_figures_of_the_recipe():
    config = make_config({"preset": ["full", "record88"]})
    plans = [tg.plan_step(config, step) for step in range(config.steps)]
    assert [plans[step].lr for step in (700, 910, 1364)] == pytest.approx([1.262393, 1.027778, 0.151929], rel=1e-5)
    assert plans[1364].momentum == pytest.approx(0.872)
    assert sum(sum(plan.micro_tokens) for plan in plans) == scheduled_tokens(config) == 361_758_720
    scales = [plans[step].attention_scale for step in (455, 910, 1365)]
    assert scales == pytest.approx([0.116946, 0.127518, 0.131778], rel=1e-5)
    assert plans[-1].frequencies[16] == pytest.approx(0.00676914, rel=1e-5)
    assert tg.untie_step(config) == 911
    rows, _ = tg.hash_tokens(config, np.array([50256, 464, 3290, 50256, 50255, 0]))
    assert rows[:, 0].tolist() == [754559, 518492, 726312, 320433, 124963, 731915]
    prefixes = tg.prefix_table(config)[np.arange(config.padded_vocab)]
    assert (prefixes >= 0).sum() == 50_000
    assert zlib.crc32(prefixes.astype("<i4").tobytes()) == 2837427954

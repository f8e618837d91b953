"""The checks of test_parity.py for record 92's files."""

import re
import zlib
from dataclasses import replace

import numpy as np
import pytest
import torch
from reference_case import CPU, Case, config_of, draw, forward_plan, reference_name, rng, stream
from support import write_shard

import train_gpt as tg
from looped_nanogpt.run.data import scheduled_tokens

FAMILIES = {
    "embed": ("embed",), "head": ("head",), "qk": (".q", ".k"), "vo": (".v", ".o"),
    "mlp": (".up", ".down", ".up2", ".down2"), "experts": (".expert_up", ".expert_down"),
}  # fmt: skip


def close(expected):
    return pytest.approx(expected, rel=1e-5)


def crc(*arrays):
    return zlib.crc32(np.concatenate(arrays).astype("<u2").tobytes())


def stages_of(spec):
    """The recipe's, with a file's stage ends, and its batch sizes if it has any."""
    durations = [*np.diff([0, *spec["stage_ends"][:-1]]).tolist(), 1]
    stages = [replace(stage, duration=steps) for stage, steps in zip(tg.RECORD_92.stages, durations, strict=True)]
    for i, given in enumerate(spec.get("stages", ())):
        batch = given["micro_tokens"] / spec["stages"][0]["micro_tokens"]
        stages[i] = replace(stages[i], batch=batch, longest_document=given["max_doc"] / spec["window_unit"])
    return stages


def assert_attention(plan, expected):
    assert list(plan.window_tokens.values()) == expected["windows"]
    assert plan.attention_scale == close(expected["wide"]["scale"])
    assert plan.frequencies.tolist() == close(expected["wide"]["frequencies"])
    assert plan.narrow_attention_scale == close(expected["narrow"]["scale"])
    assert plan.narrow_frequencies.tolist() == close(expected["narrow"]["frequencies"])


def assert_hashes(config, tokens, expect):
    rows, sign_rows = tg.hash_tokens(config, tg.token_classes(config)[tokens])
    assert rows.T.tolist() == [expect["bigram_rows"], expect["trigram_rows"]]
    assert sign_rows.T.tolist() == [expect["bigram_sign_rows"], expect["trigram_sign_rows"]]


def table_steps(config, name):
    group = tg.group_of(name, config.recipe.groups)
    return [step for step in range(config.steps) if tg.is_due(group, tg.plan_step(config, step))]


def check_forward(spec, monkeypatch, tmp_path, plain=False):
    case, expect = Case(spec), spec["expect"]
    config, trainer, model = case.config, case.trainer, case.model
    if plain:
        model = model.with_kernels(tg.Kernels(CPU))
    plan = forward_plan(case)
    assert_attention(plan, expect["attention"])
    tokens = stream(case.seed, "batch", spec["tokens"] + 1, spec["mean_doc"])
    micro = tg.unpacked(config, tokens)
    assert micro.inputs[: len(expect["first_tokens"])].tolist() == expect["first_tokens"]
    assert_hashes(config, micro.inputs, expect)

    packer = tg.Packer(config, [write_shard(tmp_path / "train.bin", tokens)], tg.Position())
    cursor = packer.at.cursors[spec["micro_batch"]]
    candidates, cursor = tg.sampled_candidates(config, micro.targets, spec["candidates"], cursor)
    assert crc(candidates) == expect["candidates_crc32"]
    assert cursor == expect["cursor_after"]

    def losses(micro, training):
        work = trainer.loader.work([micro], plan, training)
        (batch,), (targets,) = work.batches, work.batches[0].targets
        states = model(batch, plan, model.tables(plan, trainer.optimizer.fetch_rows(work)))
        kernels = model.kernels
        return (kernels.train_losses if training else kernels.val_losses)(model, states, targets), states, targets

    def as_expected(name):
        return pytest.approx(expect[name], abs=spec["tolerance"]["loss"])

    assert losses(micro, True)[0].tolist() == as_expected("full_train_loss")
    with torch.no_grad():
        assert losses(micro, False)[0].tolist() == as_expected("val_loss")

    streams = []
    for block in model.blocks:
        block.register_forward_hook(lambda module, args, output: streams.append(output))
    sampled, states, targets = losses(micro._replace(candidates=candidates), True)
    for i, (x, expected) in enumerate(zip(streams, expect["stream_after_layer"], strict=True)):
        case.assert_probe(f"x{i}", case.array("", x), expected)
    case.assert_probe("final", case.array("", states), expect["final_state"])
    assert sampled.tolist() == as_expected("train_loss")
    (with_prefix,) = (
        trainer.loader.work([micro._replace(candidates=candidates)], plan._replace(prefix_weight=1.0), True)
        .batches[0]
        .targets
    )
    prefixes = torch.where(with_prefix.weights[:, -1] > 0, targets.candidates[targets.ids[:, -1]], -1)
    assert prefixes.tolist() == expect["prefix_targets"]

    sampled.sum().backward()
    assert_gradients(case, expect["grad"])


def assert_gradients(case, probes):
    grads = {name: parameter.grad for name, parameter in case.parameters.items()}
    rows = case.trainer.optimizer.rows
    grads["ngram.table"] = torch.zeros_like(rows.weight).index_copy(0, rows.route.wanted, rows.rows_in_use.grad)
    for name, expected in probes.items():
        case.assert_probe(name, case.array(name, grads[name]), expected)


def watch_averaging(case, monkeypatch, before=lambda: None):
    """Returns a dictionary that will hold the last weights, and the factors that restored the families' norms."""
    optimizer, seen = case.trainer.optimizer, {}
    move_to_average = optimizer.move_to_average

    def family_norms():
        weights = {name: array for name, array in case.weights().items() if not name.startswith("pointer")}
        members = {family: [name for name in weights if name.endswith(ends)] for family, ends in FAMILIES.items()}
        members["embed"] = ["embed"]
        return {
            key: np.sqrt(sum((weights[name] ** 2).sum() for name in names)) for key, names in members.items() if names
        }

    def watched():
        seen["weights"], seen["before"] = case.weights(), before()
        masters = [bank.master.clone() for bank in optimizer.banks]
        with monkeypatch.context() as patch:  # once without the rescaling, to see what that does
            patch.setattr(tg, "_joint_norm", lambda tensors: torch.ones(()))
            move_to_average()
        blended = family_norms()
        for bank, master in zip(optimizer.banks, masters, strict=True):
            bank.weight.copy_(bank.master.copy_(master))
        move_to_average()
        seen["scales"] = {family: norm / blended[family] for family, norm in family_norms().items()}

    monkeypatch.setattr(optimizer, "move_to_average", watched)
    return seen


def check_optimizer(spec, monkeypatch, tmp_path):
    case, expect = Case(spec, stages=stages_of(spec)), spec["expect"]
    config, optimizer = case.config, case.trainer.optimizer
    assert tg.untie_step(config) == expect["untie_after_step"]
    later_recipe = spec["recipe"] != "record92"  # its file lists only what is new
    if not later_recipe:
        assert (
            table_steps(config, "ngram.table") == table_steps(config, "attention.value_embed") == expect["table_steps"]
        )
    groups = {
        reference_name(name): tg.group_of(name, config.recipe.groups) for name, _ in case.model.named_parameters()
    }
    adam = {name: [*g.betas, g.lr_mul, g.wd_mul] for name, g in groups.items() if "adam" in g.optimizer}
    assert {name: x for name, x in adam.items() if not later_recipe or re.search("pointer|router", name)} == expect[
        "adam"
    ]

    def rows_read(step, name):
        share = 0.75 if "expert" in name else 0.15
        return rng(case.seed, f"rows{step}:{name}").random_sample(len(case.parameters[name])) < share

    before, averaging = case.weights(), watch_averaging(case, monkeypatch)
    for cycle in case.trainer.loader._cycles(tg.plan_step(config, step) for step in range(config.steps)):
        reads = [np.flatnonzero(rows_read(plan.step, "ngram.table")) for plan in cycle]
        route, _ = case.trainer.loader.route_rows([reads], config.ngram_rows)
        for plan in cycle:
            fetched = optimizer.fetch_rows(tg.LocalBatches([], route))
            for name, parameter in case.parameters.items():
                # The trainer hands over the sum of the micro-batches, not the mean.
                grad = case.stored(name, draw(case.seed, f"grad{plan.step}:{name}", parameter.shape)) / tg.GRAD_SCALE
                if name.endswith(("table", "value_embed", "expert_up", "expert_down")):
                    grad[~rows_read(plan.step, name)] = 0
                if name == "ngram.table":
                    fetched.grad += grad[route.wanted]
                else:
                    (case.parameters["head"] if name == "embed" and plan.tied else parameter).grad += grad
            optimizer.step(plan)

    for key, after in (("change", averaging["weights"]), ("change_after_averaging", case.weights())):
        for name, expected in expect[key].items():
            case.assert_probe(name, after[name] - before[name], expected)
    assert averaging["scales"] == pytest.approx(expect["family_scales"], rel=spec["tolerance"]["family_scale"])


def check_train(spec, monkeypatch, tmp_path):
    for name, count in spec["shards"].items():
        write_shard(tmp_path / f"{name}.bin", stream(spec["seed"], name, count, spec["mean_doc"]))
    case, expect = (
        Case(spec, stages=stages_of(spec), data=str(tmp_path), step_tokens=8 * spec["stages"][0]["micro_tokens"]),
        spec["expect"],
    )
    config, trainer, before, val_losses = case.config, case.trainer, case.weights(), {}
    tolerance, final_plan = spec["tolerance"], tg.plan_step(config, config.steps)
    assert tg.untie_step(config) == expect["untie_after_step"]
    assert_attention(final_plan, expect["final_attention"])
    trainer.warm_up()
    averaging = watch_averaging(case, monkeypatch, before=lambda: trainer.validate(final_plan)["val_loss"])

    feed = trainer.loader.training([tg.plan_step(config, step) for step in range(config.steps)], tg.Position())
    for (plan, work, _), expected in zip(feed, expect["steps"], strict=True):
        if plan.step % config.val_every == 0:
            val_losses[str(plan.step)] = trainer.validate(plan)["val_loss"]
        assert crc(*(batch.tokens.distinct[batch.tokens.inverse] for batch in work.batches)) == expected["input_crc32"]
        assert sum(len(batch.cu_seqlens) - 1 for batch in work.batches) == expected["documents"]
        sets = [batch.targets[0].candidates for batch in work.batches]
        assert (None if sets[0] is None else crc(*sets)) == expected["candidates_crc32"]
        for name in ("candidates", "lr", "momentum", "prefix_weight"):
            assert getattr(plan, name) == close(expected[name]), name
        assert_attention(plan, expect["stage_attention"][plan.stage])
        assert trainer.step(work, plan).item() == pytest.approx(expected["train_loss"], abs=tolerance["loss"])
    val_losses[str(config.steps)] = trainer.validate(final_plan)["val_loss"]

    assert val_losses == pytest.approx(expect["val_loss"], abs=tolerance["loss"])
    assert averaging["before"] == pytest.approx(expect["val_loss_before_averaging"], abs=tolerance["loss"])
    assert averaging["scales"] == pytest.approx(expect["family_scales"], rel=tolerance["family_scale"])
    after = case.weights()
    for name, expected in expect["distance_moved"].items():
        moved = after[name] - before[name]
        assert np.linalg.norm(moved.ravel()) == pytest.approx(expected, rel=case.tolerance("distance", moved)), name


def check_schedule(spec, monkeypatch, tmp_path):
    config, expect = config_of(spec), spec["expect"]
    assert_schedule(config, expect)
    for start, expected in zip(tg.stage_starts(config), expect["stages"], strict=True):
        plan = tg.plan_step(config, start)
        assert plan.micro_tokens == (expected["micro_tokens"],) * 8
        assert plan.longest_document == expected["max_doc"]
        assert_attention(plan, expected)
    assert table_steps(config, "ngram.table") == table_steps(config, "attention.value_embed") == expect["table_steps"]
    assert_hashes(config, stream(spec["seed"], "batch", spec["tokens"], spec["mean_doc"]), expect)


def assert_schedule(config, expect):
    starts, plans = tg.stage_starts(config), [tg.plan_step(config, step) for step in range(config.steps)]
    assert [*starts[1:], config.steps] == expect["stage_ends"]
    assert tg.untie_step(config) == expect["untie_after_step"]
    assert scheduled_tokens(config) == expect["total_tokens"]
    for step, expected in expect["steps"].items():
        plan = plans[int(step)]
        figures = plan._asdict() | {"phi_omega": (plan.fast_beta, plan.fast_share)}
        for name, value in expected.items():
            assert figures[name] == close(value), (step, name)

    names = {"A1": "long", "A2": "short_fourths", "A3": "short_updates", "A4": "long_fourths"}
    for name, expected in expect["averages"].items():
        average = config.recipe.averages[names[name]]
        rates = {plan.step: rate for plan in plans if (rate := tg.average_rate(config, average, plan.step))}
        assert list(rates) == (expected.get("steps") or list(range(expected["first_step"], config.steps)))
        assert list(rates.values()) == close([1] + [expected["rate"]] * (len(rates) - 1))


CHECKS = {"forward": check_forward, "optimizer": check_optimizer, "train": check_train, "schedule": check_schedule}

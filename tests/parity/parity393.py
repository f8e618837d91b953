"""The checks of test_parity.py for the files of pull requests 391 and 393."""

import zlib

import numpy as np
import parity92
import pytest
import torch
from reference_case import CPU, Case, config_of, echoed_stream, forward_plan, stream
from support import write_shard

import train_gpt as tg


def check_forward(spec, monkeypatch, tmp_path, plain=False):
    case, expect = Case(spec), spec["expect"]
    config, trainer, model = case.config, case.trainer, case.model
    model.head.data[50257] *= spec["gate_row_scale"]
    if plain:
        model = model.with_kernels(tg.Kernels(CPU))
    plan = forward_plan(case)
    tokens = echoed_stream(spec)
    micro = tg.unpacked(config, tokens)
    assert micro.inputs[: len(expect["first_tokens"])].tolist() == expect["first_tokens"]
    parity92.assert_hashes(config, micro.inputs[: len(expect["bigram_rows"])], expect)

    packer = tg.Packer(config, [write_shard(tmp_path / "train.bin", tokens)], tg.Position())
    cursor = packer.at.cursors[spec["micro_batch"]]
    candidates, cursor = tg.sampled_candidates(config, micro.targets, spec["candidates"], cursor)
    assert parity92.crc(candidates) == expect["candidates_crc32"]
    assert cursor == expect["cursor_after"]
    sampled = micro._replace(candidates=candidates)

    def inputs(micro, training=True):
        work = trainer.loader.work([micro], plan, training)
        return work.batches[0], trainer.optimizer.fetch_rows(work)

    def forward(micro, training=True):
        batch, ngram_rows = inputs(micro, training)
        features = model.features(batch, plan, model.tables(plan, ngram_rows))
        return features, batch.targets[0]._replace(copy_mass=features.copy_mass)

    def train_losses(features, targets):
        balance = config.recipe.balance_weight * tg.balance_loss(features.routing).sum()
        return (model.kernels.train_losses(model, features.states, targets) + balance).tolist()

    def as_expected(name):
        return pytest.approx(expect[name], abs=spec["tolerance"]["loss"])

    assert train_losses(*forward(micro)) == as_expected("full_train_loss")
    with torch.no_grad():
        features, targets = forward(micro, training=False)
        masked = targets._replace(pair_mask=tg.pair_mask(config, CPU)[micro.inputs])
        assert model.kernels.val_losses(model, features.states, targets).tolist() == as_expected("unmasked_val_loss")
        assert model.kernels.val_losses(model, features.states, masked).tolist() == as_expected("val_loss")

    streams = []
    for block in model.blocks:
        block.register_forward_hook(lambda module, args, output: streams.append(output))
    features, targets = forward(sampled)
    for i, (x, expected) in enumerate(zip(streams, expect["stream_after_layer"], strict=True)):
        case.assert_probe(f"x{i}", case.array("", x), expected)
    case.assert_probe("final", case.array("", features.states), expect["final_state"])
    assert features.copy_mass[:, 0].tolist() == as_expected("copy_mass")
    assert features.copy_mass[:, 1].tolist() == as_expected("sink_mass")
    assert train_losses(features, targets) == as_expected("train_loss")

    layers = [str(i) for i, layer in enumerate(model.layers) if layer.experts]
    choices = ["".join(map(str, row)) for row in features.routing.argmax(2).T.tolist()]
    assert dict(zip(layers, choices, strict=True)) == expect["experts"]
    assert dict(zip(layers, tg.balance_loss(features.routing).tolist(), strict=True)) == as_expected("balance_loss")

    drawn = tg.head_grad_positions(len(micro.inputs), spec["head_draw"])
    for key, its_micro in (("grad", sampled), ("sampled_grad", sampled._replace(head_grad_mask=drawn))):
        case.model.zero_grad()
        batch, ngram_rows = inputs(its_micro)
        model.loss(batch, plan, ngram_rows).backward()
        parity92.assert_gradients(case, expect["grad"] | expect[key])


def check_schedule(spec, monkeypatch, tmp_path):
    expect = spec["expect"]
    for name in ("pr391", "pr393"):
        config = config_of(spec | {"recipe": name})
        parity92.assert_schedule(config, expect[name])
        assert len(parity92.table_steps(config, "ngram.table")) == expect[name]["table_updates"]
        parity92.assert_hashes(config, stream(spec["seed"], "batch", spec["tokens"], spec["mean_doc"]), expect)

    classes, expected = tg.token_classes(config), expect["token_classes"]
    assert zlib.crc32(classes.astype("<i4").tobytes()) == expected["crc32"]
    assert len(set(classes[:50257])) == expected["classes"]
    assert {token: classes[int(token)] for token in expected["of"]} == expected["of"]

    mask, expected = tg.pair_mask(config, CPU).numpy(), expect["pair_mask"]
    pairs = [int.from_bytes(row, "little").bit_count() for row in mask]
    assert (sum(pairs), zlib.crc32(mask)) == (expected["pairs"], expected["crc32"])
    assert {row: [pairs[int(row)], zlib.crc32(mask[int(row)])] for row in expected["rows"]} == expected["rows"]

    for draw, positions in expect["head_positions"].items():
        assert np.flatnonzero(tg.head_grad_positions(4 * len(positions), int(draw))).tolist() == positions


CHECKS = {"forward": check_forward, "optimizer": parity92.check_optimizer, "schedule": check_schedule}

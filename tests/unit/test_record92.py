"""Record 92's recipe, beyond what the reference files hold."""

import shutil
from dataclasses import replace

import numpy as np
import pytest
import torch
from support import (
    CPU,
    VOCAB,
    final_states,
    learnable_tokens,
    opened_trainer,
    refusal,
    toy_config,
    toy_flags,
    write_shard,
)

import train_gpt as tg
from looped_nanogpt.common import relative_error
from looped_nanogpt.kernels.fp8 import DelayedScales
from looped_nanogpt.run.checkpoints import find_checkpoint, read_checkpoint
from looped_nanogpt.run.memory import require_room
from looped_nanogpt.run.settings import make_config
from looped_nanogpt.run.start import full_run
from looped_nanogpt.speed.fast import FastKernels
from looped_nanogpt.speed.trials import _exercise_layers, _outputs, adopt

TOY = dict(preset=["record92"], candidates=(32, 48, 96))


@torch.no_grad()
def states(config):
    trainer = opened_trainer(config)
    if trainer.model.loop:
        trainer.model.loop.gate.zero_()
    return final_states(trainer, learnable_tokens(0, 65))


@pytest.mark.parametrize("span", [None, "2-8"], ids=["default span", "mid_mix inside the span"])
def test_a_restarting_loop_with_a_closed_gate_is_record_92(span):
    looped = toy_config(**TOY, loop_passes=3, loop_gate="add", loop_carry="restart", loop_layers=span)
    assert torch.equal(states(looped), states(toy_config(**TOY)))
    assert not torch.allclose(states(replace(looped, loop_carry="continue")), states(looped), atol=0.01)


def test_the_full_size_has_the_records_weights():
    config = make_config({"preset": ["full", "record92"]})
    with torch.device("meta"):
        model = tg.GPT(replace(config, ngram_rows=1000), tg.Kernels("meta"))
    sizes = {name: parameter.numel() for name, parameter in model.named_parameters()}
    assert sizes.pop("ngram.table") // 1000 * config.ngram_rows == 64_975_011_840
    assert sum(sizes.values()) == 291_974_739
    assert tg.loop_span(config) == range(4, 6)


def test_the_initial_values_are_the_records():
    model = tg.GPT(toy_config(**TOY, head_dim=32))
    narrow = model.blocks[1].attention
    for matrix in (narrow.q, narrow.v, narrow.o):
        assert matrix.std().item() == pytest.approx(0.5 / 8, rel=0.05)
    assert model.layer_mixers["pre"].b.tolist() == [0, 0, 0, 0, 2.5, 2.5, 0, 0.5, 0, 0.5, 0]
    assert model.layer_mixers["mid"].b.tolist() == [2.5, 2.5, 0, 0.5, 0, 0.5, 0, 0.5, 5]
    assert model.out_mix.b.tolist() == [0, -5, 0, 0, 0, 0, 0, 0, 0, 0]


@pytest.mark.parametrize(("size", "mlp", "groups"), [("small", 1408, 12), ("tiny", 128, 8)])
def test_smaller_models_follow_the_rules_in_either_order(size, mlp, groups):
    config = make_config({"preset": [size, "record92"]})
    assert config == make_config({"preset": ["record92", size]})
    assert (config.hidden_dim, config.table_dim) == (mlp, config.dim)
    assert tg.GroupedMixer(config.dim, [0.0], config.mix_groups).groups == groups
    assert [7 * config.candidates[0], 12 * config.candidates[0]] == [5 * size for size in config.candidates[1:]]
    first_stages = [tg.plan_step(config, start) for start in tg.stage_starts(config)]
    assert [2 * plan.micro_tokens[0] / first_stages[0].micro_tokens[0] for plan in first_stages] == [2, 4, 6, 5, 2]


def test_step_numbers_scale_with_the_run():
    config = make_config({"preset": ["small", "record92"], "steps": 597})
    assert tg.stage_starts(config) == [0, 160, 340, 554, 587]
    plans = [tg.plan_step(config, step) for step in range(597)]
    assert next(plan.step for plan in plans if plan.slowdown == 2) == 168
    assert next(plan.step for plan in plans if plan.fast_share < 1) == 257
    averages = config.recipe.averages
    assert [tg.average_rate(config, averages["long"], step) for step in (447, 448, 449)] == [0, 1, 2 / 150]
    assert tg.average_rate(config, averages["short_fourths"], 596) == pytest.approx(8 / 53)


@pytest.mark.parametrize("steps", [4, 5, 6])
def test_a_run_too_short_to_untie_keeps_embed_and_head_equal(steps, data, tmp_path):
    flags = toy_flags(data=data, out=tmp_path, run_id="x", steps=steps, depth=2, **TOY | {"preset": "record92"})
    assert full_run(flags) == 0
    weights = read_checkpoint(find_checkpoint(tmp_path / "x"))["weights"]
    assert torch.equal(weights["embed"], weights["head"]) and weights["head"].std() > 0.005


def test_a_step_never_spans_two_shards(tmp_path):
    paths = [write_shard(tmp_path / f"train{i}.bin", [VOCAB - 1, i, i, i] * n) for i, n in enumerate((120, 30, 150))]
    config = toy_config(**TOY, data=str(tmp_path), long_documents="cut")
    packer, plan = tg.Packer(config, paths, tg.Position()), tg.plan_step(config, 0)
    shards = [{int(micro.inputs[1]) for micro in packer.step(plan)} for _ in range(3)]  # each takes 72 documents
    assert shards == [{0}, {2}, {2}]
    assert packer.passed == 4 * (120 + 30 + 144)
    with pytest.raises(tg.OutOfData):  # rather than going round for ever
        tg.Packer(replace(config, repeat_data=True), paths[1:2], tg.Position()).step(plan)


def test_a_cycle_is_fetched_once_and_cannot_be_dropped(data, monkeypatch):
    trainer = opened_trainer(toy_config(**TOY, data=str(data), depth=2, slow_tables_from=4))
    exchanges = []
    start = tg.World.start_exchange
    monkeypatch.setattr(tg.World, "start_exchange", lambda *args: exchanges.append(step) or start(*args))
    plans = [tg.plan_step(trainer.config, step) for step in range(10)]
    for plan, work, _ in trainer.loader.training(plans[:9], tg.Position()):
        step = plan.step
        trainer.step(work, plan)
    assert exchanges == [0, 1, 2, 3, 4, 7, 8]  # out at a cycle's first step, and back at its last
    ((plan, work, _),) = trainer.loader.training(plans[9:], tg.Position())
    with pytest.raises(tg.UsageError, match="steps of a cycle"):
        trainer.step(work, plan)


def test_fp8_layers_are_close_to_bfloat16_and_report_their_amaxes():
    plain, kernels = FastKernels(CPU, torch.bfloat16), FastKernels(CPU, torch.bfloat16)
    assert adopt(kernels, "fp8_layers")
    assert 0.01 < relative_error(*(_outputs(_exercise_layers, k, 16) for k in (kernels, plain))) < 0.12

    torch.manual_seed(0)
    mlp = tg.MLP(toy_config(head_dim=16)).to(torch.bfloat16)
    mlp.down.data.normal_(std=0.1)
    x, scales = torch.randn(64, 32).bfloat16(), DelayedScales(["mlp"], CPU)
    for upstream in (0.1, 1.0, 0.3):  # three micro-batches
        (upstream * kernels.stock_mlp(tg.rms(x), mlp.up, mlp.down, scales.leaves)).sum().backward()
        scales.end_pass()
    assert scales.scales.tolist() == [[1, 2**-6]]
    scales.end_step(tg.World(CPU))
    relu = (tg.rms(x) @ mlp.up.T).relu().float()
    amaxes = [relu.square().max().item(), (2 * relu * mlp.down.float().sum(1)).abs().max().item()]
    assert scales.scales[0].tolist() == pytest.approx([1.03 * amaxes[0] / 448, 1.25 * amaxes[1] / 57344], rel=0.1)


def test_fp8_layers_work_with_record_88(data, tmp_path):
    flags = toy_flags(data=data, out=tmp_path, run_id="x", depth=2, steps=4, precision="fp8", preset="record88")
    assert full_run([*flags, "--fp8-layers"]) == 0
    assert "; using FP8 in the layers" in (tmp_path / "x.txt").read_text().partition("\nKernels: ")[2]
    scales = read_checkpoint(find_checkpoint(tmp_path / "x"))["fp8_scales"]
    assert list(scales) == ["blocks.0.mlp", "blocks.1.mlp"] and all(0 < scale[0] < 0.1 for scale in scales.values())


def test_a_bfloat16_weight_is_its_master_cut_off():
    weight = torch.zeros(2, dtype=torch.bfloat16)
    tg.truncate(weight, torch.tensor([1.0078, -1.0078]))  # the next bfloat16 is 1.0078125
    assert weight.tolist() == [1, -1]


@pytest.mark.parametrize(("ranks", "fits"), [(8, True), (4, True), (2, False), (1, False)])
def test_the_table_is_refused_where_the_recipe_says_it_does_not_fit(ranks, fits, monkeypatch):
    monkeypatch.setattr(torch.cuda, "mem_get_info", lambda device: (0, 81_000 << 20))
    config, gpu = make_config({"preset": ["full", "record92"]}), torch.device("cuda")
    arguments = tg.World(gpu, size=ranks), tg.Kernels(gpu, torch.bfloat16)
    if fits:
        return require_room(config, *arguments)
    with pytest.raises(tg.UsageError, match=r"n-gram table.*pass --ngram-rows \d+.*0\.005") as error:
        require_room(config, *arguments)
    advice = str(error.value).partition("pass ")[2].partition(",")[0]
    advised = make_config({"preset": ["full", "record92"]} | vars(tg.training_parser().parse_args(advice.split())))
    assert advised.ngram_rows >= 16_000_000 * ranks
    require_room(advised, *arguments)
    with pytest.raises(tg.UsageError):
        require_room(replace(advised, ngram_rows=advised.ngram_rows + 2 * ranks), *arguments)


def test_checkpoints_that_would_not_fit_on_the_disk_are_refused_at_the_start(data, tmp_path, monkeypatch, capsys):
    usage = shutil.disk_usage(tmp_path)._replace(free=10**7)
    monkeypatch.setattr(shutil, "disk_usage", lambda path: usage)
    flags = toy_flags(data=data, out=tmp_path, run_id="x", depth=2, steps=8, preset="record92", ngram_rows=90_000)
    assert "too little for 4 more checkpoint(s)" in refusal(
        tg.main, monkeypatch, capsys, *flags, "--checkpoint-every=1"
    )
    assert not (tmp_path / "x.txt").exists()
    assert full_run([*flags, "--checkpoint-every=4"]) == 0
    assert sum(path.stat().st_size for path in (tmp_path / "x").iterdir()) < usage.free


def test_distinct_rows_are_those_of_numpy():
    for values in (
        dense := np.random.RandomState(0).randint(700, size=(500, 2)),
        dense * 10**3,
        dense * 10**7,
        dense[:0],
    ):
        distinct, inverse = tg._distinct_and_inverse(values)
        assert distinct.tolist() == np.unique(values).tolist()
        assert np.array_equal(distinct[inverse], values)


def anvil_update(grad, rounds, dtype=torch.bfloat16):
    """The first, over the learning rate."""
    rule = tg.anvil_rule("rows")
    one, master = torch.ones(()), torch.zeros_like(grad)
    state = rule.state(torch.zeros_like(grad))
    parameters = tg.Parameters(master.to(dtype, copy=True), master, grad, state, 0 * one, 0.9 * one, one, one, one, one)
    config = toy_config(**TOY, set=[f"anvil_rounds={rounds}"])
    rule.step(parameters, config, tg.StepScalars(one, 0.9 * one, 0.9 * one, one, one, one))
    return master / config.muon_lr


@pytest.mark.parametrize("rounds", [4, 6])
@pytest.mark.parametrize(("count", "rows", "columns"), [(200, 16, 32), (24, 128, 768), (6, 768, 384)])
def test_anvil_survives_an_update_of_rank_one_in_bfloat16(count, rows, columns, rounds):
    """Without their limit, the six steps take a third of these beyond 1e7."""
    torch.manual_seed(0)
    grad = torch.randn(count, rows, 1).relu() ** 4 @ torch.randn(count, 1, columns) ** 3
    orthogonal = min(rows, columns) ** 0.5  # the norm if every singular value is 1
    norms = anvil_update(grad, rounds).norm(dim=(1, 2))
    assert norms.min() > 0.5 and norms.max() < 1.3 * orthogonal


@pytest.mark.parametrize("top", [0, 0.5, 0.9])
def test_the_limit_leaves_a_healthy_update_as_it_is(top, monkeypatch):
    """`top` is the share of its squared norm that lies in one direction."""
    torch.manual_seed(0)
    noise, spike = torch.randn(4, 128, 768), torch.randn(4, 128, 1) @ torch.randn(4, 1, 768)
    grad = sum(w**0.5 * x / x.norm(dim=(1, 2), keepdim=True) for w, x in ((1 - top, noise), (top, spike)))
    limited = anvil_update(grad, 6)
    monkeypatch.setattr(tg, "SIX_STEPS_LIMIT", None)
    assert torch.equal(limited, anvil_update(grad, 6))

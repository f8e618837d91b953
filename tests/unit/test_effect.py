"""What is set takes effect, or is an error."""

import functools
import json
from dataclasses import fields

import numpy as np
import pytest
import torch
from support import CPU, TOY, config_of, refusal, take_steps, toy_config, toy_flags, trainer_of

import train_gpt as tg
from looped_nanogpt.run.diagnostics import log_validation
from looped_nanogpt.run.log import RunLog
from looped_nanogpt.run.settings import make_config
from looped_nanogpt.speed.choice import select_kernels
from looped_nanogpt.speed.fast import FastKernels

LOOP_FLAGS = [
    "--loop-layers 2-3", "--loop-min-passes 1", "--loop-backprop 1", "--loop-gate-init 0.5", "--loop-gate-rank 2",
    "--loop-norm rms", "--loop-carry restart", "--loop-start 0.5",
]  # fmt: skip
ANVIL_FLAGS = ["--anvil-fast-beta 0.5", "--anvil-slow-beta 0.9", "--anvil-fast-share 0.8"]
IGNORED = {
    "record88": [
        "--narrow-attention-scale 0.2", "--ngram-rows 500", "--mix-groups 2", "--slow-average-from 2",
        "--slow-tables-from 2", "--sampled-softmax", "--candidates 48 64 80", "--average-weights",
        "--long-average-steps 5", "--short-average-steps 40", "--short-average-rate 0.5", *LOOP_FLAGS,
        "--expert-dim 8", "--pointer-dim 4", "--weighted-negatives", *ANVIL_FLAGS,
    ],
    "record92": ["--bigram-rows 500", "--expert-dim 8", "--pointer-dim 4", *LOOP_FLAGS],
    "pr391": ["--expert-dim 8"],
}  # fmt: skip


@pytest.mark.parametrize(("recipe", "flags"), [(recipe, flags) for recipe in IGNORED for flags in IGNORED[recipe]])
def test_a_flag_that_the_recipe_ignores_is_one_line(recipe, flags, monkeypatch, capsys):
    message = refusal(tg.main, monkeypatch, capsys, "--preset", "full", "--preset", recipe, *flags.split())
    assert message.startswith(f"error: {flags.split()[0]}")
    assert "has no effect here: it needs " in message or "use --preset record92" in message


# With IGNORED, another value for each setting that a run may not change as it goes.
OTHER_FLAGS = [
    "--heads 4", "--head-dim 16", "--mlp-dim 24", "--mlp-ratio 2", "--depth 3", "--rope-base 2",
    "--attention-scale 0.5", "--windows 1 2", "--earlier-windows 1 2 3 4", "--val-window 1", "--untied", "--softcap 10",
    "--vocab-size 256", "--document-start 3", "--no-smear", "--no-bigram", "--bigram-dim 4", "--sign-rows 5",
    "--loop-passes 2", "--loop-gate add", "--steps 9", "--extension-steps 3", "--cooldown-frac 0.2",
    "--final-lr-frac 0.5", "--momentum-warmup 6", "--momentum-cooldown 4", "--step-tokens 384", "--micro-batches 4",
    "--window-unit 1", "--muon-lr 0.01", "--adam-lr 0.01", "--muon-weight-decay 0", "--adam-weight-decay 1",
    "--momentum 0.9", "--momentum-floor 0.1", "--no-mtp", "--loss-below 50", "--prefix-loss", "--seed 1",
    "--long-documents cut", "--whole-steps", "--attention-cut 1", "--val-tokens 100", "--val-micro-tokens 64",
    "--wide-output", "--warmup-frac 0.5", "--cooldown-shape sqrt", "--lr-scale 0.5", "--head-lr-scale 0.5",
    "--grad-clip 0.001",
]  # fmt: skip


@functools.cache
def outcome(data, recipe, flags=""):
    """The losses of a short run's steps, and of its last validation."""
    common = toy_flags(preset=recipe, data=data, depth=5, steps=8, val_tokens=256)
    common += ["--candidates", "32", "64", "96", "--long-average-steps", "8"] if recipe != "record88" else []
    given = vars(tg.training_parser().parse_args(common)) | vars(tg.training_parser().parse_args(flags.split()))
    trainer = trainer_of(make_config(given))
    losses = take_steps(trainer, range(trainer.config.steps))
    return [*map(float, losses), trainer.validate(tg.validation_plan(trainer.config, trainer.config.steps))]


@pytest.mark.parametrize("flags", ANVIL_FLAGS)
def test_each_of_anvils_numbers_changes_the_losses_once_the_slow_average_has_joined_in(flags, data):
    common = "--depth 2 --slow-average-from 3"
    stock, changed = outcome(data, "pr393", common), outcome(data, "pr393", f"{common} {flags}")
    if "slow" not in flags:  # the slow average has no part in the update before, but it does gate the decay
        assert changed[:4] == stock[:4]
    assert abs(changed[7] - stock[7]) > 1e-5


@pytest.mark.slow
@pytest.mark.parametrize("recipe", ["record88", "pr393"])  # the two between them have no setting of their own
def test_every_setting_changes_the_losses_or_is_refused(recipe, data):
    tried = list(dict.fromkeys([*IGNORED["record88"], *IGNORED["record92"], *OTHER_FLAGS]))
    fixed = {item.name for item in fields(tg.Config) if not item.metadata.get("free", True)}
    assert set(vars(tg.training_parser().parse_args(" ".join(tried).split()))) == fixed - {"repeat_data"}

    stock, silent = outcome(data, recipe), []
    for flags in tried:
        if recipe != "record88" and flags in ("--sampled-softmax", "--average-weights", "--wide-output"):
            flags = flags.replace("--", "--no-")
        try:
            if outcome(data, recipe, flags) == stock:
                silent.append(flags)
        except tg.UsageError as error:
            assert flags.split()[0] in str(error)
    assert silent == []


@pytest.mark.parametrize(
    ("earlier", "flags", "need"),
    [
        ("--preset record88", "--lr-mul ngram=3", "a parameter in that group"),
        ("--preset record88", "--lr-mul layer_mixer=3", "a parameter in that group"),
        ("--preset record88", "--lr-mul loop_gate=3", "a parameter in that group"),
        ("--preset record88", "--set groups.ngram.wd_mul=3", "a parameter in that group"),
        ("--preset record88", "--set stages.0.candidates=[0]", "--sampled-softmax"),
        ("--preset record92", "--lr-mul bigram=3", "a parameter in that group"),
        ("--preset record92", "--lr-mul skip_gate=3", "a parameter in that group"),
        ("--preset record92", "--beta1 ngram=0.5", "an optimizer with a first beta"),
        ("--preset record92", "--set groups.qk.betas.0=0.5", "an optimizer with a first beta"),
        ("--preset record92 --no-average-weights", "--set blends.head.norm=joint", "averaged weights"),
        ("--preset record92 --no-average-weights", "--set groups.up.blend=null", "averaged weights"),
        ("--no-smear", "--wd-mul smear_gate=1", "a parameter in that group"),
        ("--no-bigram", "--set table=bigram", "the bigram hash"),
        ("--no-bigram", "--set hashes.0.wraps=true", "the bigram hash"),
        ("--depth 2", "--set layers.4.xsa=false", "that row, which --depth 2 leaves out"),
        ("--preset record88", "--set layers.6.x0=false", "attention in that layer"),
        ("--slow-tables-from 4", "--set step_counts.slow_tables_from=9", "--slow-tables-from unset"),
        ("--no-prefix-loss", "--set stages.0.prefix_weight=[1,1]", "the prefix loss"),
        ("--no-mtp", "--set stages.0.future_weights.1=[1,1]", "multi-token prediction"),
        ("--windows 8 64", "--set stages.0.long_window=9", "--windows unset"),
        ("--windows 8 64", "--set final_long_window=9", "--windows unset"),
        ("--val-window 64", "--set final_long_window=9", "--val-window unset"),
        ("--untied", "--set untie_stage=1", "tied weights"),
        ("--mlp-dim 64", "--mlp-ratio 2", "--mlp-dim unset"),
        ("--long-documents split", "--whole-steps", "--long-documents cut"),
        ("--preset record92", "--set experts=4", "a layer with experts"),
        ("--preset pr391", "--set balance_weight=1", "a layer with experts"),
        ("--set experts=0", "--expert-dim 8", "a layer with experts"),
        ("--set experts=0", "--set layers.0.experts=true", "the recipe's experts above 0"),
        ("--set pointer=false", "--set pointer_block=4", "the copy pointer"),
        ("--set pointer=false", "--set val_pointer_block=4", "the copy pointer"),
        ("--set pointer=false", "--lr-mul pointer=3", "a parameter in that group"),
        ("--preset record88", "--set anvil_rounds=4", "ANVIL"),
        ("--steps 100", "--warmup-frac 0.01", "more than one step"),
        ("--cooldown-frac 0", "--cooldown-shape sqrt", "a --cooldown-frac above 0"),
        ("--no-bigram", "--set token_classes=false", "the bigram hash"),
        ("--preset record92 --vocab-size 128", "--set token_classes=true", "GPT-2's tokenizer"),
        ("--preset record92 --vocab-size 128", "--set pair_mask=true", "GPT-2's tokenizer"),
        ("--precision bf16", "--fp8-layers", "FP8"),
        ("--precision bf16", "--set fp8_head.limit=3", "FP8"),
    ],
)
def test_an_edit_with_no_effect_says_what_it_needs(earlier, flags, need):
    with pytest.raises(tg.UsageError) as error:
        config_of(f"{earlier} {flags}")
    assert str(error.value).startswith(flags.split()[0]) and f"has no effect here: it needs {need}" in str(error.value)


@pytest.mark.parametrize(
    ("recipe", "tuning", "switch"),
    [
        ("--preset record88", "--bigram-rows 500", "--no-bigram"),
        ("", "--ngram-rows 500", "--no-bigram"),
        ("--preset record88", "--lr-mul bigram=3", "--no-bigram"),
        ("", "--lr-mul smear_gate=3", "--no-smear"),
        ("", "--loop-start 0.5", "--loop-passes 1"),
        ("", "--loop-gate-init 0.5", "--loop-gate none"),
        ("--preset record92", "--candidates 48 64 80", "--no-sampled-softmax"),
        ("--preset record92", "--long-average-steps 5", "--no-average-weights"),
        ("--preset record92", "--mix-groups 2", "--no-wide-output"),
    ],
)
def test_only_a_later_flag_may_switch_a_tuned_mechanism_off(recipe, tuning, switch):
    assert config_of(f"{recipe} {tuning} {switch}") != config_of(f"{recipe} {tuning}")
    with pytest.raises(tg.UsageError, match="has no effect here"):
        config_of(f"{recipe} {switch} {tuning}")


def test_a_later_switch_does_not_excuse_a_flag_that_had_no_effect_anyway():
    with pytest.raises(tg.UsageError, match="--ngram-rows has no effect here"):
        config_of("--preset record88 --ngram-rows 500 --no-bigram")


@pytest.mark.parametrize("flags", ["--adam-lr 0.0081", "--steps 1195"])
@pytest.mark.parametrize(("recipe", "limit"), [("record88", 1.6), ("record92", 2)])
def test_other_flags_keep_the_fp8_heads_clip(recipe, limit, flags):
    config = config_of(f"--preset full --preset {recipe} --precision fp8 --no-fp8-layers --no-compile {flags}")
    assert f"the FP8 head is clipped at {limit} in training" in select_kernels(config, CPU).summary()


@pytest.mark.parametrize(
    ("fp8", "clip", "weight", "warned"),
    [(True, True, -1.7, True), (True, True, 1.5, False), (True, False, 1.7, False), (False, True, 1.7, False)],
)
def test_weights_that_reach_the_clip_get_a_warning(fp8, clip, weight, warned):
    config = toy_config(preset=["record88"], depth=2)
    trainer = trainer_of(config, FastKernels(CPU, fp8=fp8, fp8_head=tg.Fp8Head(1.6, 1.0, clip)))
    trainer.model.head.data[:32] = weight
    log, lines = RunLog(config, trainer.world), []
    log.line = lambda text, routine=False: lines.append(text)
    log_validation(log, trainer, tg.validation_plan(config, 0), {"val_loss": 1.0})
    warning = "warning: FP8 clips 25% of the LM head's weights at 1.6; --set fp8_head.clip=false lets them grow"
    assert [line for line in lines if "warning" in line] == [warning] * warned


@pytest.mark.parametrize(
    ("flags", "gate"),
    [
        ("", "none"),
        ("--loop-passes 1", "none"),
        ("--loop-passes 2", "add"),
        ("--loop-passes 2 --loop-gate none", "none"),
        ("--loop-gate none --loop-passes 2", "none"),
        ("--loop-gate gru --loop-passes 2", "gru"),
    ],
)
@pytest.mark.parametrize("recipe", tg.RECIPES)
def test_passes_bring_the_gate_unless_a_flag_says_otherwise(recipe, flags, gate):
    config = config_of(f"--preset {recipe} {flags}")
    assert config.loop_gate == gate
    assert (tg.miniature(config).loop is None) == (gate == "none")


def hashed_config(data, recipe, table, hashes):
    rows = {f"{table}_rows": 100_000}
    given = dict(preset=[recipe], set=[f"table={table}", f"hashes={json.dumps(hashes)}"], data=str(data), depth=2)
    return make_config(TOY | rows | given)


HASHES = [
    {"row_factors": [36313, 27191], "sign_factors": [3, 5], "region": [0, 0.5]},
    {"row_factors": [17351, 60961, 45259], "sign_factors": [7, 9, 11], "region": [0.5, 1]},
]
MORE_HASHES = {
    "a fourth factor": [HASHES[0], HASHES[1] | {"row_factors": [17351, 60961, 45259, 28657]}],
    "a third hash": [*HASHES, {"row_factors": [15073, 52361, 40459, 28657], "sign_factors": [13], "region": [0.5, 1]}],
}


@pytest.mark.parametrize("more", MORE_HASHES)
@pytest.mark.parametrize("table", ["bigram", "ngram"])
@pytest.mark.parametrize("recipe", ["record88", "pr393"])
def test_longer_and_further_hashes_pick_other_rows_and_train_them(recipe, table, more, data):
    before, config = (hashed_config(data, recipe, table, hashes) for hashes in (HASHES, MORE_HASHES[more]))
    tokens = np.arange(10, 20)
    rows, other = (tg.hash_tokens(config, t)[0] for t in (tokens, np.where(tokens == 13, 99, tokens)))
    assert rows.shape[1] == len(MORE_HASHES[more])
    assert np.flatnonzero(rows[:, -1] != other[:, -1]).tolist() == [3, 4, 5, 6]  # it reads four tokens

    trainers = trainer_of(before), trainer_of(config)
    losses = [
        take_steps(trainer, range(3))[-1] for trainer in trainers
    ]  # the table's first update is the second step's
    assert torch.isfinite(losses[1]) and losses[0] != losses[1]
    trained = [getattr(trainer.model, table).table.any(1) for trainer in trainers]
    assert torch.equal(trained[0][:50_000], trained[1][:50_000]) and trained[0][:50_000].any()
    assert (trained[1] & ~trained[0]).sum() > 100

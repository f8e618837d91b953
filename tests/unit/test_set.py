"""--set, its short forms, and a recipe as data."""

import json
from dataclasses import replace

import pytest
from support import config_of, refusal

import train_gpt as tg
from looped_nanogpt.run.settings import make_config
from looped_nanogpt.run.stored import differences, require_same_run

RECORD_88, RECORD_92 = "--preset full --preset record88", "--preset full --preset record92"


def changed_cells(line, base=RECORD_92):
    """Cell -> its value, wherever these flags have changed one."""
    found = differences(tg.config_data(config_of(base)), config_of(f"{base} {line}"))
    return {name.removeprefix("the recipe's "): value for name, (_, value) in found.items()}


@pytest.mark.parametrize(
    ("edit", "expected"),
    [
        ("stages.1.lr=1.6", {"stages.1.lr": 1.6}),
        ("stages.1.lr=.5", {"stages.1.lr": 0.5}),  # a number, though not JSON's
        ("stages.1.lr=2e-1", {"stages.1.lr": 0.2}),
        ("stages.1.future_weights.1.0=0.75", {"stages.1.future_weights": [[1, 1], [0.75, 0]]}),
        ("stages.2.future_weights=[[1,1],[0.1,0]]", {"stages.2.future_weights": [[1, 1], [0.1, 0]]}),
        ("layers.1.window=long", {"layers.1.window": "long"}),
        ('layers.1.window="long"', {"layers.1.window": "long"}),
        ("layers.1.xsa=false", {"layers.1.xsa": False}),
        ("layers.1.xsa=False", {"layers.1.xsa": False}),
        ("layers.8.reads=null", {"layers.8.reads": None}),
        ("layers.8.reads=None", {"layers.8.reads": None}),
        ("groups.head.betas.1=0.9", {"groups.head.betas": [0.5, 0.9]}),
        ("groups.up.optimizer=muon", {"groups.up.optimizer": "muon"}),
        ("blends.vo.shares.long_fourths=0.2", {"blends.vo.shares.long_fourths": 0.2}),
        ("step_counts.momentum_warmup=7", {"step_counts.momentum_warmup": 7}),
        ("untie_stage=-2", {"untie_stage": -2}),
    ],
)
def test_set_changes_its_cell_and_no_other(edit, expected):
    assert changed_cells(f"--set '{edit}'") == expected


def test_an_edit_gives_the_recipe_that_one_would_write_and_leaves_the_stock_one():
    stages = list(tg.STAGES_88)
    stages[1] = replace(stages[1], lr=1.6, prefix_weight=(0.5, 0))
    config = config_of(f"{RECORD_88} --set stages.1.lr=1.6 stages.1.prefix_weight=[0.5,0]")
    assert config.recipe == replace(tg.RECORD_88, stages=tuple(stages))
    assert tg.plan_step(config, tg.stage_starts(config)[1]).lr == 1.6
    assert config_of(RECORD_88).recipe.stages[1].lr == 1.52


def test_an_object_replaces_a_row_or_follows_the_last():
    rows = """'layers.4={"paired": true}' 'layers.11={}' 'layers.12={"mlp": false}' layers.12.xsa=true"""
    expected = [*tg.LAYERS_88, tg.Layer(), tg.Layer(mlp=False, xsa=True)]
    expected[4] = tg.Layer(paired=True)
    assert tg.layer_table(config_of(f"{RECORD_88} --set {rows}")) == expected


def test_a_new_key_adds_a_group():
    row = json.dumps({"members": "attention.o", "optimizer": "adam", "betas": [0.9, 0.95]})
    rest = "groups.attention.members=attention.q attention.k attention.v"
    groups = config_of(f"--preset record88 --set 'groups.o={row}' '{rest}'").recipe.groups
    assert tg.group_of("blocks.0.attention.o", groups) == tg.Group("attention.o", "adam", betas=(0.9, 0.95))


@pytest.mark.parametrize(
    ("short", "cell"),
    [
        ("--lr-mul head=3", "groups.head.lr_mul=3"),
        ("--wd-mul up=0.5", "groups.up.wd_mul=0.5"),
        ("--beta1 head=0.1", "groups.head.betas.0=0.1"),
        ("--beta2 up=0.8", "groups.up.betas.1=0.8"),
        ("--layers uniform", "layers=uniform"),
    ],
)
@pytest.mark.parametrize("recipe", tg.RECIPES)
def test_a_short_form_is_its_set(recipe, short, cell):
    with_short, with_set = (config_of(f"--preset {recipe} {flags}") for flags in (short, f"--set {cell}"))
    assert tg.config_data(with_short) == tg.config_data(with_set)
    assert with_set.recipe != config_of(f"--preset {recipe}").recipe


@pytest.mark.parametrize(
    ("presets", "group", "theirs"),
    [("--preset record88", "head", 8), ("--preset record92", "ngram", 150), ("--preset recurrent", "loop_gate", 5)],
)
def test_a_flag_wins_over_a_presets_edit_wherever_it_stands(presets, group, theirs):
    assert config_of(presets).recipe.groups[group].lr_mul == theirs
    for flag in (f"--set groups.{group}.lr_mul=3", f"--lr-mul {group}=3"):
        for line in (f"{presets} {flag}", f"{flag} {presets}"):
            assert config_of(line).recipe.groups[group].lr_mul == 3


@pytest.mark.parametrize(
    "line",
    [
        "--lr-mul head=2 --lr-mul head=3",
        "--set groups.head.lr_mul=2 groups.head.lr_mul=3",
        "--lr-mul head=2 --set groups.head.lr_mul=3",
        "--set groups.head.lr_mul=2 --lr-mul head=3",
        "--lr-mul head=3 --lr-mul head=2 --lr-mul head=3",
        "--lr-mul head=1 --set groups.head.lr_mul=2 --lr-mul head=3",
    ],
)
def test_the_last_edit_of_a_cell_holds(line):
    """A sweep puts a variant's flags after the common ones."""
    assert config_of(line).recipe.groups["head"].lr_mul == 3


@pytest.mark.parametrize(
    ("edit", "words"),
    [
        ("stages.1.lr", "give PATH=VALUE"),
        ("=1", "the recipe has no ; it has layers, stages"),
        ("stage.1.lr=1", "the recipe has no stage; it has layers, stages"),
        ("name=mine", "the recipe has no name"),
        ("settings.steps=5", "the recipe has no settings"),
        ("stages.4.lr=1", "stages has no 4; it has 0, 1, 2, 3"),
        ("stages.-1.lr=1", "stages has no -1"),
        ("stages.first.lr=1", "stages has no first"),
        ("stages.1.rate=1", "stages.1 has no rate; it has batch,"),
        ("stages.1.lr.0=1", "stages.1.lr has no 0; it has no parts"),
        ("groups.haed.lr_mul=1", "groups has no haed; it has attention,"),
        ("groups.head.betas.2=0.5", "groups.head.betas has no 2"),
        ("layers.12={}", "layers has no 12"),
        ("layers=record99", "the layer tables are pr393, pr391, record92, record88, uniform"),
        # Types
        ("stages.1.lr=fast", 'stages.1.lr must be a number, not "fast"'),
        ("stages.1.lr=", 'stages.1.lr must be a number, not ""'),
        ("stages.1.lr=true", "must be a number, not true"),
        ("stages.1.lr=null", "must be a number, not null"),
        ("stages.1.lr=nan", "must be a number, not NaN"),
        ("stages.1.lr=1e999", "must be a number, not Infinity"),
        ("untie_stage=1.5", "untie_stage must be a whole number"),
        ("layers.1.xsa=1", "layers.1.xsa must be true or false"),
        ("layers.1.window=wide", "must be one of short, long"),
        ("layers.1.reads=3", "layers.1.reads must be text"),
        ("layers.1.save_as=early", "layers.1.save_as must be a list"),
        ("groups.head.betas=[0.9]", "groups.head.betas must be a list of 2"),
        ("groups.head.betas=[0.9,", "groups.head.betas must be a list"),
        ("groups=[]", "groups must be an object"),
        ('layers.11={"conv": true}', "layers.11 must be an object with some of attention,"),
        ('hashes.1={"row_factors": [3]}', "hashes.1 must be an object with row_factors, sign_factors"),
        # Values
        ("stages.1.lr=-1", "stages.1.lr must be at least 0"),
        ("stages.1.batch=0", "stages.1.batch leaves a micro-batch empty"),
        ("stages.3.duration=2", "the last stage lasts --extension-steps"),
        ("stages=[]", "at least two stages"),
        ("untie_stage=4", "none of its stages"),
        ("layers.6.xsa=true", "layers.6 sets xsa, which needs attention"),
        ("layers.1.reads=middle", 'layers.1 reads "middle"'),
        ("hashes.0.row_factors=[]", "hashes.0 needs 1 to 16 factors"),
        ("hashes.0.region=[0.5,0.5]", "two rising numbers"),
        ("anvil_rounds=5", "anvil_rounds must be 6 or 4"),
        ("experts=257", "experts must be from 0 to 256"),
        ("balance_weight=-1", "balance_weight must be at least 0"),
        ("pointer_block=0", "pointer_block must be from 1 to"),
        ("val_pointer_block=1e9", "val_pointer_block must be from 1 to"),
        ('layers.11={"mlp": false, "experts": true}', "layers.11 has experts, but no MLP"),
        ("groups.up.optimizer=lion", "UPDATE_RULES has muon,"),
        ("groups.up.blend=mlp", 'names the blend "mlp"'),
    ],
)
def test_a_bad_edit_is_one_line(edit, words, monkeypatch, capsys):
    assert words in refusal(tg.main, monkeypatch, capsys, "--preset", "record88", "--set", edit)


@pytest.mark.parametrize(
    "line",
    [
        "",
        RECORD_88,
        RECORD_92,
        "--preset record92 --preset recurrent --windows 8 64 --lr-mul head=3",
        "--set 'layers.11={}' hashes.0.row_factors=[3,5,7] stages.0.future_weights.1=[0.1,0] table=bigram",
    ],
)
def test_settings_survive_json(line):
    config = config_of(line)
    again = tg.config_from_data(json.loads(json.dumps(tg.config_data(config))), "a log")
    assert again == config and again.recipe.edits == config.recipe.edits
    assert tg.config_data(again) == tg.config_data(config)


def test_stored_settings_that_this_source_cannot_read_are_named():
    data = tg.config_data(config_of(""))
    with pytest.raises(tg.UsageError, match=r"a log has settings that this source lacks \(dropout\)"):
        tg.config_from_data(data | {"dropout": 0.1}, "a log")
    data["recipe"]["layers"][2]["conv"] = True
    with pytest.raises(tg.UsageError, match="a log has a recipe that this source cannot read .*layers.2"):
        tg.config_from_data(data, "a log")


def test_a_resumed_run_may_repeat_its_edits_and_not_change_them():
    given = {"preset": ["tiny", "record92"], "set": ["stages.1.lr=1.6", "layers.11={}"], "device": "cpu"}
    stored = tg.config_data(make_config(given))
    saved = tg.config_from_data(stored, "a checkpoint")
    assert differences(stored, make_config(given, saved)) == {}
    with pytest.raises(tg.UsageError, match="stages.1.lr 1.7 conflicts with a checkpoint, which has 1.6"):
        require_same_run(stored, make_config({"set": ["stages.1.lr=1.7"]}, saved), "a checkpoint")

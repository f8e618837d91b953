"""Presets, flags and their refusals."""

import functools
import itertools
import re
import subprocess
import sys
from dataclasses import fields, replace

import pytest
import torch
from support import (
    LOOPED_88,
    ROOT,
    batch_of,
    config_88,
    config_of,
    learnable_tokens,
    opened_trainer,
    refusal,
    toy_flags,
)

import train_gpt as tg
from docs import flag_table
from looped_nanogpt.run.settings import make_config
from looped_nanogpt.run.start import full_run
from looped_nanogpt.speed.choice import chosen_precision, select_kernels

SETTINGS = [item.name for item in fields(tg.Config) if item.name not in ("recipe", "size", "own_tokenizer")]
LOOPED = tg.preset_config("full", "record88")  # record 88, with the plain loop


def test_the_last_size_holds_and_flags_come_last():
    tiny = config_of("")
    assert tiny == config_of("--preset tiny") == config_of("--preset small --preset tiny")
    assert config_of("--preset tiny --preset full --preset record88 --loop-passes 2") == replace(LOOPED, device="cpu")
    assert config_of("--preset tiny --preset full") == tg.Config(device="cpu", loop_layers="5")
    no_loop = dict(loop_passes=1, loop_gate="none", loop_layers=None, loop_carry="continue", loop_backprop=None)
    expected = replace(tiny, **no_loop, fit_memory=False, steps=77)
    assert config_of("--steps 77 --preset tiny --preset pr393") == expected


@pytest.mark.parametrize(
    ("line", "name", "values"),
    [
        ("--windows 14 1 --windows 7 7", "windows", (7, 7)),
        ("--windows 7 7 --earlier-windows 1 2 --earlier-windows 3 4", "earlier_windows", (3, 4)),
        ("--candidates 16 32 48 --candidates 32 64 96", "candidates", (32, 64, 96)),
    ],
)
def test_a_setting_of_several_values_given_again_is_replaced(line, name, values):
    assert getattr(config_of(line), name) == values


RECIPE_SIZES = [size for size in tg.SIZES if size != "laptop"]  # that one has a recipe of its own


@pytest.mark.parametrize("size", RECIPE_SIZES)
def test_a_size_alone_is_pr393_with_the_loop(size):
    loop = "--loop-passes 2 --loop-layers 5 --loop-carry restart --loop-backprop 1"
    assert config_of(f"--preset {size}") == config_of(f"--preset {size} --preset pr393 {loop} --fit-memory")
    assert (config_of(f"--preset {size}").recipe.name, config_of(f"--preset {size}").loop_gate) == ("pr393", "add")


@pytest.mark.parametrize("size", RECIPE_SIZES)
@pytest.mark.parametrize("recipe", tg.RECIPES)
def test_the_order_of_presets_never_matters(size, recipe):
    for names in ((size, recipe), (size, recipe, "recurrent"), (size, "recurrent")):
        configs = [make_config({"preset": order, "device": "cpu"}) for order in itertools.permutations(names)]
        assert all(tg.config_data(config) == tg.config_data(configs[0]) for config in configs)


def test_a_recipes_values_for_a_size_win_over_the_sizes_own():
    config = config_of("--preset record92 --preset tiny")
    assert (tg.SIZES["tiny"]["ngram_rows"], config.ngram_rows) == (1_000_000, 110_000)


def test_the_tiny_size_takes_a_share_of_each_recipes_steps():
    steps = {recipe: config_of(f"--preset {recipe} --preset tiny").steps for recipe in tg.RECIPES}
    assert steps == dict(pr393=153, pr391=150, record92=174, record88=200)


@pytest.mark.parametrize("size", [None, *RECIPE_SIZES])
@pytest.mark.parametrize("recipe", tg.RECIPES)
def test_the_same_presets_give_a_resumed_run_the_same_settings(size, recipe):
    given = {"device": "cpu", "preset": [name for name in (size, recipe, "recurrent") if name]}
    config = make_config(given)
    assert make_config(given, saved=config) == config


@pytest.mark.parametrize("size", RECIPE_SIZES)
@pytest.mark.parametrize(
    ("extra", "stages"),
    [("", [0, 1, 1, 2, 2, 4]), ("--preset record88", [0, 0, 1, 2, 2, 3]), ("--preset record92", [0, 1, 1, 2, 2, 4])],
)
def test_every_preset_accepts_a_run_of_six_steps(size, extra, stages):
    config = config_of(f"--preset {size} {extra} --steps 6 --val-tokens 4096")
    plans = [tg.plan_step(config, step) for step in range(6)]
    assert [plan.stage for plan in plans] == stages
    assert all(len(plan.micro_tokens) == 8 for plan in plans)


@pytest.mark.parametrize("size", RECIPE_SIZES)
def test_a_later_recipe_undoes_an_earlier_one(size):
    for first, second in itertools.permutations(tg.RECIPES, 2):
        both = config_of(f"--preset {size} --preset {first} --preset {second}")
        assert both == config_of(f"--preset {size} --preset {second}")


def test_a_resumed_run_keeps_what_its_size_chose():
    config = config_of("--preset small --preset record92 --steps 99")
    assert make_config({"preset": ["record92"]}, config) == config


def test_the_momentum_never_jumps():
    config = config_of("--preset record88 --steps 100 --momentum-warmup 95 --momentum-cooldown 20 --momentum 0.97")
    momenta = [tg.muon_momentum(config, step) for step in range(101)]
    assert momenta[0] == momenta[-1] == 0.85 and momenta[19] == pytest.approx(0.85 + 0.12 * 19 / 95)
    assert max(abs(a - b) for a, b in itertools.pairwise(momenta)) < 0.12 / 20 + 1e-9


@pytest.mark.parametrize(
    ("frac", "rates"), [(0, [1.52, 1.73, 0.3]), (0.5, [1.52, 1.015, 0.3]), (1, [0.91, 0.6575, 0.3])]
)
def test_the_cooldown(frac, rates):
    config = config_of(f"--preset record88 --steps 130 --extension-steps 10 --cooldown-frac {frac} --final-lr-frac 0.3")
    assert [tg.plan_step(config, step).lr for step in (60, 90, 120)] == pytest.approx(rates)


@functools.cache
def weights_after_two_updates(**settings):
    trainer = opened_trainer(config_88(depth=2, steps=400, **settings))
    for bank in trainer.optimizer.banks:
        bank.master.copy_(bank.weight)
    for step in (51, 53):
        plan = tg.plan_step(trainer.config, step)
        trainer.step(tg.LocalBatches([batch_of(trainer, learnable_tokens(step, 33), plan, training=True)], None), plan)
    return trainer.model.state_dict()


@pytest.mark.parametrize(
    ("name", "value", "moved"),
    [
        ("muon_lr", 0.01, "blocks.0.mlp.up"), ("muon_weight_decay", 0.0, "blocks.0.mlp.up"), ("adam_lr", 0.1, "head"),
        ("adam_weight_decay", 0.5, "head"), ("momentum", 0.9, "blocks.0.mlp.up"),
        ("momentum_floor", 0.1, "blocks.0.mlp.up"),
        ("rope_base", 2.0, "head"), ("attention_scale", 1.0, "head"), ("softcap", 10.0, "head"),
        ("wd_mul", ("head=0",), "head"), ("beta1", ("head=0.1",), "head"), ("beta2", ("up=0.1",), "blocks.0.mlp.up"),
    ],
)  # fmt: skip
def test_each_hyperparameter_reaches_the_weights(name, value, moved):
    assert not torch.allclose(weights_after_two_updates(**{name: value})[moved], weights_after_two_updates()[moved])


def test_mlp_dim():
    assert weights_after_two_updates(mlp_dim=10)["blocks.1.mlp.down"].shape == (10, 16)


def help_text(flag, capsys):
    with pytest.raises(SystemExit) as stop:
        full_run([flag])
    assert stop.value.code == 0
    return capsys.readouterr().out


@pytest.mark.parametrize("columns", ["40", "200"])
def test_help_fits_one_screen(columns, monkeypatch, capsys):
    monkeypatch.setenv("COLUMNS", columns)
    text = help_text("--help", capsys)
    assert len(text.splitlines()) <= 24 and max(map(len, text.splitlines())) <= 120
    assert all(f"\n{flag} " in text for flag in ("--help-all", "--preset", "--set", "--data", "--steps", "--resume"))


def test_help_all_shows_every_flag_in_groups(capsys):
    text = help_text("--help-all", capsys)
    names = [*SETTINGS, *tg.EDIT_FLAGS, "preset", "resume", "dry_run"]
    assert [name for name in names if not re.search(f"^  {tg.flag(name)}[ ,\n]", text, re.MULTILINE)] == []
    places = [text.index(word) for word in ("\nmodel:", "  --heads ", "\noptimizers:", "  --muon-lr ", "\noutput:")]
    assert places == sorted(places)


def test_lr_mul_replaces_one_groups_value():
    groups = config_of("--preset record88 --lr-mul bigram=10 --lr-mul smear_gate=1e-1").recipe.groups
    assert {name: group.lr_mul for name, group in groups.items() if group != tg.RECORD_88.groups[name]} == {
        "head": 8,  # the preset's
        "bigram": 10,
        "smear_gate": 0.1,
    }


@pytest.mark.parametrize(
    ("flags", "words"),
    [
        ("--stpes 5", "--stpes"),
        ("--preset huge", "'tiny'"),
        ("--steps 0", "--steps 0: must be a number of at least 4"),
        ("--heads 3", "--heads 3: must be even"),
        ("--head-dim 12", "multiple of 8"),
        ("--depth 1", "at least 2"),
        ("--loop-layers 9-10", "within 0-9"),
        ("--loop-layers 6-6", "with an attention"),
        ("--loop-layers 5-4", "FIRST-LAST"),
        ("--loop-start nan", "--loop-start nan"),
        ("--loop-start 1.5", "from 0 to 1"),
        ("--loop-carry restart --loop-gate none", "repeats the same work"),
        ("--lr-mul bigarm=2", "bigram"),
        ("--lr-mul bigram=-1", "at least 0"),
        ("--lr-mul keep=1e7", "at most 1e6"),
        ("--lr-mul keep=1e99", "lr_mul must be a number"),
        ("--wd-mul up=1e999", "wd_mul must be a number"),
        ("--preset record92 --ngram-rows 3", "fewer than 2 rows; raise --ngram-rows"),
        ("--preset record92 --candidates 32 64", "give 3 sizes"),
        ("--preset record92 --mix-groups 5", "must divide the width"),
        ("--preset record92 --ngram-rows 100000000000000", "--fit-memory chooses. By record 92's own runs"),
        ("--earlier-windows 2 6", "needs --windows"),
        ("--wd-mul up", "GROUP=X"),
        ("--beta2 up=1", "below 1"),
        ("--beta1 up=0.5", "--momentum"),
        ("--set table=ngram --lr-mul bigram=3", "--lr-mul bigram=3 has no effect"),
        ("--momentum 1", "below 1"),
        ("--muon-lr -1", "at least 0"),
        ("--adam-lr nan", "--adam-lr nan"),
        ("--cooldown-frac 1.5", "from 0 to 1"),
        ("--softcap 0", "at least 1"),
        ("--micro-batches 1000", "at most 16"),
        ("--document-start 128", "below --vocab-size 128"),
        ("--prefix-loss", "GPT-2's vocabulary"),
        ("--no-bigram --lr-mul bigram=3", "it needs a parameter in that group"),
        ("--candidates 64 32 16", "rising"),
        ("--candidates 64", "it needs a sampled softmax"),
        ("--run-id ../up", "file name"),
        ("--resume auto", "--run-id"),
        ("--resume nowhere", "no checkpoint at nowhere"),
        ("--vocab-size 50257 --tokenizer nowhere", "merges.txt and vocab.json"),
    ],
)
def test_an_impossible_setting_stops_before_any_work(flags, words, data, tmp_path, monkeypatch, capsys):
    kind = {"preset": "record92"} if "record92" in flags else LOOPED_88
    kind = kind | ({"set": "table=ngram"} if "table=ngram" in flags else {})
    message = refusal(tg.main, monkeypatch, capsys, *toy_flags(data=data, out=tmp_path, **kind), *flags.split())
    assert words.strip("'") in message
    assert not list(tmp_path.iterdir())


def test_more_ranks_than_micro_batches_is_refused(monkeypatch, capsys):
    monkeypatch.setenv("WORLD_SIZE", "16")
    assert "16 ranks need --micro-batches 16" in refusal(tg.main, monkeypatch, capsys, *toy_flags(preset="record88"))


def test_running_out_of_memory_names_the_flag(data, tmp_path, monkeypatch, capsys):
    monkeypatch.setattr(tg.GPT, "loss", lambda *args: torch.empty(2**60, dtype=torch.uint8))
    message = refusal(tg.main, monkeypatch, capsys, *toy_flags(data=data, out=tmp_path))
    assert "out of memory: use more devices, or a smaller model: lower --heads" in message


@pytest.mark.parametrize(
    ("capability", "asked"),
    [
        ((9, 0), {"triton_loss", "flash_attention", "fp8", "triton_transpose", "triton_mlp"}),
        ((8, 0), {"triton_loss", "flash_attention"}),
        ((7, 5), {"triton_loss"}),
        ((6, 1), set()),
    ],
)
def test_each_gpu_is_offered_only_what_it_has(capability, asked, monkeypatch):
    tried = set()

    def adopt(kernels, option, head_dim):
        tried.add(option)
        setattr(kernels, option, True)

    monkeypatch.setattr(torch.cuda, "get_device_capability", lambda device: capability)
    monkeypatch.setattr("looped_nanogpt.speed.choice.adopt", adopt)
    monkeypatch.setattr(tg.importlib.util, "find_spec", lambda name: None)  # no FlashAttention-3
    kernels = select_kernels(replace(LOOPED, compile=False), torch.device("cuda"))
    assert tried == asked
    assert kernels.dtype == (torch.bfloat16 if "flash_attention" in asked else torch.float32)

    tried.clear()
    off = dict.fromkeys(("triton_loss", "triton_mlp", "triton_transpose", "flash_attention", "cuda_graphs"), False)
    assert not select_kernels(replace(LOOPED, compile=False, **off), torch.device("cuda")).cuda_graphs
    assert tried == asked & {"fp8"}


def test_a_gpu_that_torch_was_not_built_for_is_named(monkeypatch):
    monkeypatch.setattr(torch.cuda, "get_device_capability", lambda device: (7, 0))
    monkeypatch.setattr(torch.cuda, "get_arch_list", lambda: ["sm_75", "sm_90", "sm_120", "compute_120"])
    with pytest.raises(tg.UsageError, match="no code for a GPU of compute capability 7.0"):
        select_kernels(tg.Config(compile=False), torch.device("cuda"))


@pytest.mark.parametrize(
    ("instructions", "size", "precision"),
    [
        ({"avx512_bf16": True}, "laptop", "bf16"),
        ({"avx512_bf16": True}, "tiny", "fp32"),
        ({"avx2": True}, "laptop", "fp32"),
    ],
)
def test_a_cpu_trains_in_bfloat16_only_where_that_is_faster(instructions, size, precision, monkeypatch):
    monkeypatch.setattr(torch.cpu, "get_capabilities", lambda: instructions)
    config = config_of(f"--preset {size}")
    assert chosen_precision(config, capability=None) == precision


def test_an_old_tiktoken_is_named(monkeypatch):
    monkeypatch.setattr(tg.importlib.metadata, "version", lambda name: "0.9.0")
    with pytest.raises(tg.UsageError, match="tiktoken>=0.12"):
        tg.load_tokenizer("any folder")


@pytest.mark.parametrize(
    ("running", "given", "policy"),
    [(1, {}, None), (2, {}, "passive"), (2, {"OMP_WAIT_POLICY": "active"}, "active")],
)
def test_idle_threads_sleep_if_the_machine_is_busy(running, given, policy, tmp_path, monkeypatch):
    (tmp_path / "loadavg").write_text(f"0.10 0.20 0.30 {running}/200 1234\n")
    before_torch = (ROOT / "train_gpt.py").read_text().partition("import numpy")[0]
    monkeypatch.setattr(tg.os, "environ", dict(given))
    monkeypatch.setattr(tg.os, "cpu_count", lambda: 2)
    exec(before_torch.replace("/proc/loadavg", str(tmp_path / "loadavg")), {})
    assert tg.os.environ.get("OMP_WAIT_POLICY") == policy


@pytest.mark.slow
def test_importing_does_nothing():
    code = (
        "import torch, train_gpt as tg; assert not (torch.cuda.is_initialized() or tg._compiled.cache_info().currsize)"
    )
    assert subprocess.run([sys.executable, "-c", code], cwd=ROOT, capture_output=True, check=True).stdout == b""


def test_the_docs_list_every_setting_and_group():
    page = (ROOT / "docs" / "settings.md").read_text()
    assert page == flag_table.updated_page(), "run: python docs/flag_table.py"
    assert [name for name in (*SETTINGS, *tg.EDIT_FLAGS) if f"`{tg.flag(name)}" not in page] == []
    assert [name for name in tg.RECORD_88.groups | tg.RECORD_92.groups if f"`{name}`" not in page] == []

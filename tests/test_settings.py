"""Presets, flags and their refusals."""

import subprocess
import sys
from dataclasses import fields, replace

import pytest
import torch
from support import ROOT, refusal, toy_flags

import train_gpt as tg


def config_of(line):
    return tg.make_config(vars(tg.training_parser().parse_args(["--device", "cpu", *line.split()])))


def test_presets_stack_left_to_right_and_flags_come_last():
    tiny = config_of("")
    assert tiny == config_of("--preset tiny") == config_of("--preset small --preset tiny")
    assert config_of("--preset tiny --preset full") == tg.Config(device="cpu")
    expected = replace(tiny, loop_passes=1, loop_gate="none", steps=77)
    assert config_of("--steps 77 --preset tiny --preset record88") == expected
    fast = config_of("--preset tiny --preset fast")
    assert fast.steps != tiny.steps
    assert config_of("--preset fast --preset tiny") == replace(fast, steps=tiny.steps)  # the later preset wins


@pytest.mark.parametrize("size", tg.SIZES)
@pytest.mark.parametrize("extra", ["", "--preset record88", "--preset fast"])
def test_every_preset_accepts_a_run_of_six_steps(size, extra):
    config = config_of(f"--preset {size} {extra} --steps 6 --val-tokens 4096")
    plans = [tg.plan_step(config, step) for step in range(6)]
    assert [plan.stage for plan in plans] == [0, 0, 1, 2, 2, 3]
    assert all(len(plan.micro_tokens) == 8 for plan in plans)


def test_lr_mul_replaces_one_groups_value():
    groups = tg.optimizer_groups(config_of("--lr-mul bigram=10 --lr-mul smear_gate=1e-1"))
    assert {name: group.lr_mul for name, group in groups.items() if group != tg.GROUPS[name]} == {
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
        ("--micro-batches 1000", "at most 16"),
        ("--document-start 128", "below --vocab-size 128"),
        ("--prefix-loss", "GPT-2's vocabulary"),
        ("--ngram --no-bigram", "--no-ngram"),
        ("--candidates 64 32 16", "rising"),
        ("--candidates 64", "--candidates-until"),
        ("--run-id ../up", "file name"),
        ("--resume auto", "--run-id"),
        ("--resume nowhere", "no checkpoint at nowhere"),
        ("--vocab-size 50257 --tokenizer nowhere", "merges.txt and vocab.json"),
    ],
)
def test_an_impossible_setting_stops_before_any_work(flags, words, data, tmp_path, monkeypatch, capsys):
    message = refusal(tg.main, monkeypatch, capsys, *toy_flags(data=data, out=tmp_path), *flags.split())
    assert words.strip("'") in message
    assert not list(tmp_path.iterdir())


def test_more_ranks_than_micro_batches_is_refused(monkeypatch, capsys):
    monkeypatch.setenv("WORLD_SIZE", "16")
    assert "16 ranks need --micro-batches 16" in refusal(tg.main, monkeypatch, capsys, *toy_flags())


def test_running_out_of_memory_names_the_flag(data, tmp_path, monkeypatch, capsys):
    monkeypatch.setattr(tg.Trainer, "loss", lambda *args: torch.empty(2**60, dtype=torch.uint8))
    message = refusal(tg.main, monkeypatch, capsys, *toy_flags(data=data, out=tmp_path))
    assert "out of memory: raise --micro-batches" in message


@pytest.mark.parametrize(
    ("capability", "asked"),
    [
        ((9, 0), {"triton", "attention", "fp8"}),
        ((8, 0), {"triton", "attention"}),
        ((7, 5), {"triton"}),
        ((6, 1), set()),
    ],
)
def test_each_card_is_offered_only_what_it_has(capability, asked, monkeypatch):
    tried = set()
    monkeypatch.setattr(torch.cuda, "get_device_capability", lambda device: capability)
    monkeypatch.setattr(tg, "adopt", lambda *args, **fast: tried.update(set(fast) - {"backend"}))
    kernels = tg.select_kernels(tg.Config(compile=False), torch.device("cuda"))
    assert tried == asked
    assert kernels.dtype == (torch.bfloat16 if "attention" in asked else torch.float32)


def test_importing_does_nothing():
    code = (
        "import torch, train_gpt as tg; assert not (torch.cuda.is_initialized() or tg.compiled.cache_info().currsize)"
    )
    assert subprocess.run([sys.executable, "-c", code], cwd=ROOT, capture_output=True, check=True).stdout == b""


def test_the_docs_list_every_setting_and_group():
    page = (ROOT / "docs" / "settings.md").read_text()
    assert [item.name for item in fields(tg.Config) if f"`{tg.flag(item.name)}" not in page] == []
    assert [name for name in tg.GROUPS if f"`{name}`" not in page] == []

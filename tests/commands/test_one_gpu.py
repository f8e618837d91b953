"""A run chooses its table and its micro-batches by the memory, and says what would fit if that still runs out."""

import re
from dataclasses import replace

import pytest
import torch
from support import ROOT, config_of, refusal, toy_flags

import train_gpt as tg
from looped_nanogpt.run.checks import check_config
from looped_nanogpt.run.memory import advising_on_memory, fitted_to_world, footprint, free_to_fit, require_room
from looped_nanogpt.run.start import full_run
from looped_nanogpt.run.trainer import FastTrainer

GPU = tg.World(torch.device("cuda"))


@pytest.fixture
def fitted_to(monkeypatch):
    """A function from a card's MiB, and flags, to the settings that a run would have on it."""

    def fit(mib, flags="", capability=(9, 0)):
        monkeypatch.setattr(torch.cuda, "mem_get_info", lambda device: (0, mib << 20))
        monkeypatch.setattr(torch.cuda, "get_device_capability", lambda device: capability)
        config = config_of(f"--preset full {flags}")
        given = vars(tg.training_parser().parse_args(flags.split()))
        return config, *fitted_to_world(config, GPU, free_to_fit(config, given))

    return fit


def test_the_manuals_table_is_what_a_run_chooses(fitted_to):
    page = (ROOT / "docs" / "performance.md").read_text().replace(",", "")
    rows = re.findall(r"^\| \d+ GB \| (\d+) \| (\d+) \| (\d+) \| (\d+) \|", page, re.MULTILINE)
    assert len(rows) == 4
    for mib, *chosen in (map(int, row) for row in rows):
        _, config, lines = fitted_to(mib)
        assert [config.ngram_rows, config.micro_batches, config.val_micro_tokens] == chosen
        assert f"--ngram-rows {config.ngram_rows}" in lines[0]


@pytest.mark.parametrize("flags", ["", *(f"--preset {recipe} --fit-memory" for recipe in tg.RECIPES)])
@pytest.mark.parametrize("mib", [15_360, 24_564, 40_960, 81_559])
def test_every_recipe_fits_every_card_with_the_same_tokens_in_a_step(mib, flags, fitted_to):
    asked, config, _ = fitted_to(mib, flags, capability=(8, 0))
    check_config(config)
    require_room(config, GPU, tg.Kernels(GPU.device, torch.bfloat16))
    assert sum(footprint(config, 1, 2)) <= 0.9 * (mib << 20)
    for step in range(0, config.steps, 50):
        assert sum(tg.plan_step(config, step).micro_tokens) == sum(tg.plan_step(asked, step).micro_tokens)


def test_what_a_flag_gives_is_kept(fitted_to):
    _, free, _ = fitted_to(40_960)
    _, config, _ = fitted_to(40_960, "--micro-batches 64")
    assert config.micro_batches == 64 and config.ngram_rows > free.ngram_rows
    asked, config, lines = fitted_to(40_960, "--no-fit-memory")
    assert config == asked and lines == []


def test_when_memory_runs_out_one_line_gives_flags_that_fit(data, tmp_path, monkeypatch, capsys):
    flags = toy_flags(data=data, out=tmp_path, depth=2, steps=4, step_tokens=8192, micro_batches=1, fuse=1)
    flags.append("--repeat-data")
    step, needs = FastTrainer.step, []

    def short_of_memory(trainer, *args, **options):
        needs.append(sum(footprint(trainer.config, 1, 4)))
        if needs[-1] > 0.8 * needs[0]:
            raise torch.OutOfMemoryError("CUDA out of memory.")
        return step(trainer, *args, **options)

    monkeypatch.setattr(FastTrainer, "step", short_of_memory)
    advice = refusal(tg.main, monkeypatch, capsys, *flags).removeprefix("error: out of memory: pass ")
    assert "--micro-batches" in advice and full_run([*flags, *advice.split()]) == 0


def test_a_model_that_no_flag_can_fit_is_told_so():
    config = replace(config_of("--preset record88 --heads 32"), step_tokens=128, val_micro_tokens=128)
    advising = advising_on_memory(config, tg.World(torch.device("cpu")), resumed=False)
    with pytest.raises(tg.UsageError, match="out of memory: use more devices, or a smaller model"), advising:
        raise MemoryError

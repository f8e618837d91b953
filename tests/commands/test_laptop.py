"""A CPU's default size, and what its run shows."""

import contextlib
import os
import pty
import re
import shlex
import subprocess
from pathlib import Path

import pytest
import torch
from forks import write_fork
from support import ENV, command, refusal, run, val_losses

import train_gpt as tg
from data import prepare
from looped_nanogpt.run.checkpoints import read_checkpoint
from looped_nanogpt.run.settings import make_config
from looped_nanogpt.run.start import full_run

SHORT = "--device cpu --steps 8 --step-tokens 512 --ngram-rows 2000 --val-tokens 300 --val-every 4 --repeat-data"


@pytest.fixture(scope="module")
def text(tmp_path_factory):
    folder = tmp_path_factory.mktemp("text")
    (folder / "a.txt").write_text(" ".join(f"The {i}th lamp is by the river." for i in range(2000)))
    prepare.run([str(folder / "a.txt"), "--out", str(folder / "d")])
    return folder / "d"


@pytest.mark.parametrize(
    ("presets", "size"),
    [([], "laptop"), (["pr393"], "tiny"), (["recurrent"], "tiny"), (["laptop", "recurrent"], "laptop")],
)
def test_a_cpu_takes_the_laptop_size_unless_a_preset_is_named(presets, size):
    config = make_config(dict(device="cpu", preset=presets))
    assert config.size == size and (config.recipe.name == "laptop") == (size == "laptop")


def test_it_keeps_the_four_mechanisms_and_takes_no_other_recipe():
    model = tg.GPT(make_config(dict(device="cpu", ngram_rows=100)))
    assert model.smear and model.ngram and model.pointer and model.loop and model.config.loop_passes == 2
    with pytest.raises(tg.UsageError, match="--preset tiny"):
        make_config(dict(device="cpu", preset=["laptop", "record88"]))


def test_an_edit_that_it_would_not_read_is_refused(text, tmp_path):
    fork = write_fork(tmp_path, [("duration=280", "duration=28")])
    flags = *SHORT.split(), "--data", text, "--dry-run"
    assert "does not read your STAGES_393; pass --preset tiny" in run(fork, *flags, status=1).stderr
    run(fork, *flags, "--preset", "laptop")


def test_it_resumes_bit_for_bit_and_trains_alike_alone_and_on_two_ranks(text, tmp_path):
    flags = [*SHORT.split(), "--data", str(text), "--out", str(tmp_path), "--precision", "fp32"]
    assert full_run([*flags, "--run-id", "whole", "--checkpoint-every", "3"]) == 0
    assert full_run(["--resume", str(tmp_path / "whole/step_000003.pt"), "--run-id", "again"]) == 0
    weights = [read_checkpoint(tmp_path / name / "step_000008.pt")["weights"] for name in ("whole", "again")]
    torch.testing.assert_close(*weights, atol=0, rtol=0)

    run("train_gpt.py", *flags, "--run-id", "alone", "--alone", ranks=2)
    losses = val_losses(tmp_path / "whole.txt")
    assert val_losses(tmp_path / "alone.txt") == pytest.approx(losses, abs=2e-3) and losses[8] < losses[0] - 1


def test_a_terminal_gets_a_line_for_each_validation_a_sample_and_the_longer_command(text, tmp_path):
    reader, writer = pty.openpty()
    subprocess.run(["stty", "cols", "120", "rows", "30"], stdin=writer, check=True)
    flags = [*SHORT.split(), "--data", str(text), "--out", str(tmp_path)]
    child = subprocess.Popen(command("tools/node/launch.py", *flags, "--run-id", "x"), stdout=writer, env=ENV)
    os.close(writer)
    shown = b""
    with contextlib.suppress(OSError):  # how Linux says that the other end has closed
        while more := os.read(reader, 4096):
            shown += more
    assert child.wait() == 0
    shown = shown.decode()

    found = re.findall(r"step (\d) of 8, .* s: validation loss (\S+), (\S+) bits per byte", shown)
    assert {int(step): float(loss) for step, loss, _ in found} == val_losses(tmp_path / "x.txt")
    size = len(tg.load_tokenizer().decode_bytes(tg.open_shard(text / "val_000000.bin")[1:301].tolist()))
    assert float(found[-1][2]) == pytest.approx(float(found[-1][1]) * 300 / size / 0.693147, abs=1e-3)
    assert "tokens/s" in shown and "gate_mean" not in shown and "\n  train_loss:" in Path(tmp_path, "x.txt").read_text()

    assert "A sample:\r\nThe" in shown
    _, *longer = shlex.split(shown.partition("To train five times as long: ")[2])
    assert longer == [word for word in flags if word not in ("--steps", "8")] + ["--steps", "40"]


@pytest.mark.parametrize(
    ("flags", "hinted"), [("--set layers.5.window=long", True), ("--candidates 32 48 64", True), ("--heads 3", False)]
)
def test_flags_for_the_whole_recipe_are_told_of_the_tiny_size(flags, hinted, monkeypatch, capsys):
    message = refusal(tg.main, monkeypatch, capsys, "--device", "cpu", *flags.split())
    assert message.endswith("these flags suit --preset tiny)") == hinted

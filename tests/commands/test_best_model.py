"""A run that repeats its data keeps its best model, and no validation can lose a run."""

import json
import shutil
import sys

import numpy as np
import pytest
from support import VOCAB, refusal, run, toy_flags, val_losses, write_shard

import train_gpt as tg
from looped_nanogpt.run.checkpoints import list_checkpoints, read_checkpoint
from looped_nanogpt.run.start import full_run
from tools import evaluate


@pytest.fixture(scope="module")
def little(tmp_path_factory):
    """Text in which only the tokens' frequencies carry over to the validation."""
    folder = tmp_path_factory.mktemp("little")
    for seed, name in enumerate(("train_0.bin", "val_0.bin")):
        tokens = ((VOCAB - 2) ** np.random.RandomState(seed).rand(1500)).astype(int)
        tokens[::40] = VOCAB - 1
        write_shard(folder / name, tokens)
    return folder


def flags(data, out, **more):
    return toy_flags(**dict(data=data, out=out, run_id="x", depth=2, steps=40, val_every=5, repeat_data=True) | more)


@pytest.fixture(scope="module")
def overfitted(little, tmp_path_factory):
    out = tmp_path_factory.mktemp("overfitted")
    printed = run("train_gpt.py", *flags(little, out, checkpoint_every=30), ranks=2).stdout
    losses = val_losses(out / "x.txt")
    best = min(losses, key=losses.get)
    assert 0 < best < 30 and losses[40] > losses[best] + 0.3
    return out, printed, best, losses


def scored(capsys, path):
    capsys.readouterr()
    evaluate.run([str(path), "--json"])
    printed = capsys.readouterr()
    return json.loads(printed.out)[0]["val_loss"], printed.err


def test_the_tools_take_the_best_model_and_say_so(overfitted, capsys):
    out, printed, best, losses = overfitted
    assert f"best.pt, of step {best} of 40" in printed.splitlines()[-1]
    loss, notes = scored(capsys, out / "x")
    assert loss == pytest.approx(losses[best], abs=1e-3) and f"best.pt, of step {best} of 40" in notes
    assert scored(capsys, out / "x" / "step_000040.pt") == (pytest.approx(losses[40], abs=1e-3), "")


def test_a_resumed_run_still_knows_its_best(overfitted, tmp_path):
    out, _, best, _ = overfitted
    shutil.copytree(out, tmp_path / "logs")
    assert full_run(["--resume", str(tmp_path / "logs/x/step_000030.pt")]) == 0
    assert read_checkpoint(tmp_path / "logs/x/best.pt")["progress"]["step"] == best


def test_fine_tuning_starts_from_the_best_and_keeps_it_if_it_only_does_harm(overfitted, tmp_path):
    out, _, best, losses = overfitted
    tuning = ["--init-from", out / "x", "--out", tmp_path, "--run-id", "y", "--val-every", 0]
    assert full_run([*map(str, tuning)]) == 0
    assert val_losses(tmp_path / "y.txt")[0] == pytest.approx(losses[best], abs=1e-3)
    assert read_checkpoint(tmp_path / "y/best.pt")["progress"]["step"] == 0


@pytest.mark.parametrize("more", [dict(steps=16), dict(steps=16, checkpoint_at_end=False)])
def test_no_other_model_stays_if_the_last_is_the_best_or_none_is_wanted(more, data, tmp_path):
    write_shard(tmp_path / "train_0.bin", tg.open_shard(data / "toy_train_1.bin"))
    shutil.copy(data / "toy_val_0.bin", tmp_path)
    assert full_run(flags(tmp_path, tmp_path, **more)) == 0
    assert ("best.pt" in (tmp_path / "x.txt").read_text().rpartition(tg.LOG_RULE)[2]) == (len(more) == 1)
    assert not (tmp_path / "x" / "best.pt").exists()


@pytest.mark.parametrize(("step", "more"), [(8, ["--alone"]), (8, []), (4, ["--checkpoint-every", "4"])])
def test_a_validation_that_runs_out_of_memory_leaves_its_steps_checkpoint(
    step, more, data, tmp_path, monkeypatch, capsys
):
    validate = tg.Trainer.validate

    def failing(trainer, plan, warmup=False, **options):
        if plan.step == step and not warmup:
            raise MemoryError
        return validate(trainer, plan, warmup, **options)

    with monkeypatch.context() as patch:
        patch.setattr(tg.Trainer, "validate", failing)
        patch.setattr(sys, "path", list(sys.path))
        command = toy_flags(data=data, out=tmp_path, run_id="x", depth=2, steps=8)
        assert "out of memory" in refusal(tg.main, patch, capsys, *command, *more)
    assert [path.name for path in list_checkpoints(tmp_path / "x")] == [f"step_{step:06d}.pt"]
    if "--alone" not in more:
        assert full_run(["--resume", str(tmp_path / "x")]) == 0
        assert list(val_losses(tmp_path / "x.txt")) == [0, 4, 8]

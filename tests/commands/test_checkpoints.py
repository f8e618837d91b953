"""Saving, resuming and failing."""

import resource
import shlex
import shutil

import pytest
import torch
from support import LOOPED_88, learnable_tokens, refusal, run, toy_flags, val_losses, write_shard

import train_gpt as tg
from looped_nanogpt.run.checkpoints import find_checkpoint, read_checkpoint, saved_config
from looped_nanogpt.run.start import full_run
from tools.runs.logs import read_log

RECORD92 = dict(preset="record92", candidates=(32, 48, 96), depth=3)


def weights_of(path):
    return read_checkpoint(find_checkpoint(path))["weights"]


RECURRENT = dict(
    preset=["record88", "recurrent"], depth=2, loop_min_passes=2, loop_gate="gru", wd_mul="up=3", muon_lr=0.05
)


@pytest.mark.parametrize(
    "settings",
    [
        pytest.param(RECURRENT, id="recurrent"),
        pytest.param(dict(candidates=(32, 48, 96), depth=3, loop_start=0.5), id="the default"),
        pytest.param(dict(long_documents="cut", depth=3, precision="bf16"), id="bfloat16", marks=pytest.mark.slow),
        pytest.param(LOOPED_88 | dict(set="table=ngram", depth=2), id="Muon and n-grams", marks=pytest.mark.slow),
        pytest.param(RECORD92 | dict(precision="fp8", long_documents="cut"), id="FP8", marks=pytest.mark.slow),
    ],
)
def test_resuming_is_exact_from_every_step(settings, data, tmp_path):
    flags = toy_flags(data=data, out=tmp_path, run_id="x", steps=8, checkpoint_every=1, keep_checkpoints=8, **settings)
    assert full_run([*flags, "--val-tokens", "200"]) == 0
    for step in range(1, 9):
        saved = tmp_path / "x" / f"step_{step:06d}.pt"
        assert full_run(["--resume", str(saved), "--run-id", f"from{step}"]) == 0
        (resumed,) = read_log(tmp_path / f"from{step}.txt")
        assert resumed.final.loss == val_losses(tmp_path / "x.txt")[8]
        assert resumed.final.seconds >= read_checkpoint(saved)["progress"]["seconds"] - 1e-3  # the clock goes on
        if step < 8:
            torch.testing.assert_close(weights_of(tmp_path / f"from{step}"), weights_of(tmp_path / "x"), atol=0, rtol=0)


NEW_HASH = """'hashes.2={"row_factors": [3, 5, 7], "sign_factors": [1, 3, 5]}'"""


@pytest.mark.parametrize(
    "line",
    [
        "--preset tiny --preset record92 --set stages.1.lr=1.6 groups.head.lr_mul=3 --beta1 head=0.4",
        "--preset record92 --preset recurrent --loop-passes 3 --loop-min-passes 2",
        "--preset recurrent --preset tiny --preset record88 --lr-mul loop_gate=2 --loop-passes 3",
        f"--preset tiny --layers uniform --set layers.0.xsa=true layers.0.paired=false {NEW_HASH}",
        "--lr-mul head=2 --set groups.head.lr_mul=3 stages.0.lr=2 stages.0.lr=0.5",
    ],
    ids=["record92", "record92 recurrent", "record88 recurrent", "new rows", "a cell set twice"],
)
def test_the_same_command_resumes(line, data, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    recipe = {"preset": [name for name in tg.RECIPES if name in line]}
    flags = toy_flags(data=data, out=".", run_id="x", depth=3, steps=4, checkpoint_every=2, val_tokens=200, **recipe)
    flags += shlex.split(line)
    assert full_run(flags) == 0
    last = tmp_path / "x" / "step_000004.pt"
    unbroken = last.rename("unbroken.pt")
    log = tmp_path / "x.txt"
    log.write_text(log.read_text().rpartition("\nstep:4/4 train")[0])  # as a kill would leave it

    assert full_run([*flags, "--resume", "x", "--dry-run"]) == 0
    assert full_run([*flags, "--resume", "auto"]) == 0
    assert "\nresumed from step 2;" in log.read_text()
    assert saved_config(last).recipe == saved_config(unbroken).recipe
    torch.testing.assert_close(weights_of(last), weights_of(unbroken), atol=0, rtol=0)


@pytest.fixture
def stopped(data, tmp_path):
    """A run on its own copy of the data, with checkpoints at steps 3, 6 and 9, and nothing after."""
    shutil.copytree(data, tmp_path / "data")
    flags = toy_flags(data=tmp_path / "data", out=tmp_path, run_id="x", depth=2, steps=11, checkpoint_every=3)
    assert full_run([*flags, "--no-checkpoint-at-end"]) == 0
    return tmp_path / "x"


def test_only_the_last_few_are_kept(stopped):
    assert full_run(["--resume", str(stopped), "--checkpoint-every", "1"]) == 0
    assert sorted(path.name for path in stopped.glob("*.pt")) == ["step_000009.pt", "step_000010.pt", "step_000011.pt"]


def test_conflicts_and_damage_are_named(stopped, tmp_path, monkeypatch, capsys):
    def refused(*flags):
        return refusal(tg.main, monkeypatch, capsys, "--resume", stopped, *flags)

    assert "--steps 20 conflicts with" in refused("--steps", 20)
    assert "--loop-passes 1 conflicts with" in refused("--preset", "pr393")
    assert "the recipe's stages.1.lr 1.6 conflicts with" in refused("--set", "stages.1.lr=1.6")
    write_shard(tmp_path / "data" / "toy_train_1.bin", learnable_tokens(9, 6000))
    assert "has changed since" in refused() and refused().endswith("toy_train_1.bin")
    newest = stopped / "step_000009.pt"
    assert "--init-from" in refused()
    torch.save({"version": 4}, newest)
    assert "format version 4" in refused()
    newest.write_bytes(newest.read_bytes()[:200])
    assert f"{newest} is damaged" in refusal(tg.main, monkeypatch, capsys, "--resume", newest)


def test_a_full_disk_leaves_the_last_checkpoint_good(stopped):
    def checkpoints():
        return {path.name: path.read_bytes() for path in stopped.iterdir() if path.suffix in (".pt", ".tmp")}

    before = checkpoints()
    limit = len(before["step_000009.pt"]) * 3 // 4
    assert stopped.with_suffix(".txt").stat().st_size < limit
    errors = run(
        "train_gpt.py", "--resume", stopped, "--checkpoint-every", 1, status=1,
        preexec_fn=lambda: resource.setrlimit(resource.RLIMIT_FSIZE, (limit, limit)),
    ).stderr  # fmt: skip
    assert "Traceback" not in errors and "cannot write" in errors.splitlines()[-1] and "File too large" in errors
    assert checkpoints() == before


def test_non_finite_weights_are_never_saved(data, tmp_path, monkeypatch, capsys):
    flags = toy_flags(data=data, out=tmp_path, run_id="x", depth=2, checkpoint_every=1, val_every=0)
    overflowing = tg.UPDATE_RULES["adam"]._replace(step=lambda p, config, now: p.weight.add_(now.lr * torch.inf))
    monkeypatch.setitem(tg.UPDATE_RULES, "adam", overflowing)
    assert "the weights are not finite after step 2" in refusal(tg.main, monkeypatch, capsys, *flags)
    assert find_checkpoint(tmp_path / "x").name == "step_000001.pt"

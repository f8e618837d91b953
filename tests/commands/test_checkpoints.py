"""Killing, resuming and failing, with real processes."""

import os
import resource
import shutil
import signal
import subprocess
import time

import pytest
import torch
from support import ENV, ROOT, command, learnable_tokens, refusal, run, toy_flags, val_losses, write_shard
from tools.logs import read_log

import train_gpt as tg

EVERYTHING = dict(
    preset="fast", ngram=True, average_weights=True, candidates=(32, 48, 96), loop_passes=2, loop_gate="add",
    loop_start=0.5, depth=4, repeat_data=True,
)  # fmt: skip
LONG = EVERYTHING | dict(steps=60, val_every=0)


def weights_of(path):
    return tg.read_checkpoint(tg.find_checkpoint(path))["weights"]


def start(argv, log, line):
    """Start a run, and return once its log has a line that begins so."""
    child = subprocess.Popen(argv, env=ENV, stdout=subprocess.DEVNULL, stderr=subprocess.PIPE, text=True)
    while not (log.exists() and f"\n{line}" in log.read_text()):
        assert child.poll() is None, child.stderr.read()
        time.sleep(0.01)
    return child


def workers(launcher):
    return [int(pid) for pid in subprocess.check_output(["pgrep", "-P", str(launcher.pid)]).split()]


@pytest.fixture(scope="module")
def unbroken(data, tmp_path_factory):
    out = tmp_path_factory.mktemp("unbroken")

    def finished(ranks):
        if not (out / str(ranks)).exists():
            run("train_gpt.py", *toy_flags(data=data, out=out, run_id=ranks, **LONG), ranks=ranks)
        return out / str(ranks)

    return finished


@pytest.mark.parametrize(
    ("number", "ranks", "resumed_ranks"),
    [
        (signal.SIGHUP, None, None),
        (signal.SIGINT, None, 2),
        (signal.SIGTERM, 2, 2),
        (signal.SIGKILL, 2, 3),
    ],
)
def test_a_killed_run_resumes_to_the_same_end(number, ranks, resumed_ranks, data, unbroken, tmp_path):
    every, log = 7 if number == signal.SIGKILL else 0, tmp_path / "x.txt"
    flags = toy_flags(data=data, out=tmp_path, run_id="x", checkpoint_every=every, **LONG)
    child = start(command("train_gpt.py", *flags, ranks=ranks), log, "step:9/")
    os.kill(workers(child)[-1] if ranks else child.pid, number)  # one rank alone: the others must follow
    child.communicate(timeout=120)
    assert child.returncode == (1 if ranks else -number if every else 128 + number)
    assert 60 not in val_losses(log)
    run("train_gpt.py", "--resume", tmp_path / "x", ranks=resumed_ranks)
    (whole,) = read_log(log)
    assert whole.final.loss == pytest.approx(val_losses(unbroken(ranks).with_suffix(".txt"))[60], abs=1e-3)
    if ranks == resumed_ranks:
        torch.testing.assert_close(weights_of(tmp_path / "x"), weights_of(unbroken(ranks)), atol=0, rtol=0)


@pytest.mark.parametrize(("number", "victim"), [(signal.SIGUSR1, "launcher"), (signal.SIGKILL, "rank")])
def test_run_sh_ends_with_the_status_of_the_signal_and_no_traceback(number, victim, data, tmp_path):
    flags = toy_flags(data=data, out=tmp_path, run_id="x", depth=2, steps=2000, repeat_data=True)
    child = start([ROOT / "run.sh", *flags], tmp_path / "x.txt", "step:1/")
    os.kill(child.pid if victim == "launcher" else workers(child)[0], number)
    errors = child.communicate(timeout=120)[1]
    assert child.returncode == 128 + number and "Traceback" not in errors
    if victim == "launcher":
        assert tg.read_checkpoint(tg.find_checkpoint(tmp_path / "x"))["weights"]
    else:
        assert errors.splitlines()[-1] == "error: rank 0 was ended by SIGKILL"


def test_torchrun_restarts_carry_on_by_themselves(data, unbroken, tmp_path):
    flags = toy_flags(data=data, out=tmp_path, run_id="x", checkpoint_every=7, resume="auto", lr_mul="up=1", **LONG)
    child = start(
        command("train_gpt.py", *flags, ranks=2, torchrun=["--max-restarts=1"]), tmp_path / "x.txt", "step:9/"
    )
    os.kill(workers(child)[0], signal.SIGKILL)
    errors = child.communicate(timeout=240)[1]
    assert child.returncode == 0, errors
    assert "\nresumed from step " in (tmp_path / "x.txt").read_text()
    torch.testing.assert_close(weights_of(tmp_path / "x"), weights_of(unbroken(2)), atol=0, rtol=0)


@pytest.mark.parametrize(
    "settings",
    [
        {"long_documents": "cut", "depth": 3, "precision": "bf16"},
        EVERYTHING,
        {
            "preset": "recurrent",
            "depth": 2,
            "loop_min_passes": 2,
            "loop_gate": "gru",
            "wd_mul": "up=3",
            "muon_lr": 0.05,
        },
        {"preset": "record92", "depth": 3, "precision": "fp8", "candidates": (32, 48, 96), "long_documents": "cut"},
    ],
    ids=["recipe", "fast", "recurrent", "record92"],
)
def test_resuming_is_exact_from_every_step(settings, data, tmp_path):
    flags = toy_flags(data=data, out=tmp_path, run_id="x", steps=8, checkpoint_every=1, keep_checkpoints=8, **settings)
    assert tg.run(flags) == 0
    for step in range(1, 9):
        saved = tmp_path / "x" / f"step_{step:06d}.pt"
        assert tg.run(["--resume", str(saved), "--run-id", f"from{step}"]) == 0
        (resumed,) = read_log(tmp_path / f"from{step}.txt")
        assert resumed.final.loss == val_losses(tmp_path / "x.txt")[8]
        assert resumed.final.seconds >= tg.read_checkpoint(saved)["progress"]["seconds"] - 1e-3  # the clock goes on
        if step < 8:
            torch.testing.assert_close(weights_of(tmp_path / f"from{step}"), weights_of(tmp_path / "x"), atol=0, rtol=0)


@pytest.fixture
def stopped(data, tmp_path):
    """A run on its own copy of the data, with checkpoints at steps 3, 6 and 9, and nothing after."""
    shutil.copytree(data, tmp_path / "data")
    flags = toy_flags(data=tmp_path / "data", out=tmp_path, run_id="x", depth=2, steps=11, checkpoint_every=3)
    assert tg.run([*flags, "--no-checkpoint-at-end"]) == 0
    return tmp_path / "x"


def test_only_the_last_few_are_kept(stopped):
    assert tg.run(["--resume", str(stopped), "--checkpoint-every", "1"]) == 0
    assert sorted(path.name for path in stopped.glob("*.pt")) == ["step_000009.pt", "step_000010.pt", "step_000011.pt"]


def test_conflicts_and_damage_are_named(stopped, tmp_path, monkeypatch, capsys):
    def refused(*flags):
        return refusal(tg.main, monkeypatch, capsys, "--resume", stopped, *flags)

    assert "--steps 20 conflicts with" in refused("--steps", 20)
    assert "--loop-passes 1 conflicts with" in refused("--preset", "record88")
    write_shard(tmp_path / "data" / "toy_train_1.bin", learnable_tokens(9, 6000))
    assert "has changed since" in refused() and refused().endswith("toy_train_1.bin")
    newest = stopped / "step_000009.pt"
    assert "--init-from" in refused()
    torch.save({"version": 3}, newest)
    assert "format version 3" in refused()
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


FAULTY = """
import sys, train_gpt as tg
step = tg.Trainer.step
def faulty(self, work, plan):
    return step(self, work, plan) * (float("inf") if (plan.step, self.world.rank + 1) == (4, self.world.size) else 1)
tg.Trainer.step = faulty
sys.exit(tg.main())
"""


@pytest.mark.parametrize("ranks", [None, 2])
def test_a_non_finite_loss_on_one_rank_stops_all_and_spares_the_checkpoints(ranks, data, tmp_path):
    (tmp_path / "faulty.py").write_text(FAULTY)
    flags = toy_flags(data=data, out=tmp_path, run_id="x", depth=2, checkpoint_every=3, val_every=0)
    errors = run(tmp_path / "faulty.py", *flags, ranks=ranks, status=1, env={"PYTHONPATH": str(ROOT)}).stderr
    assert "error: non-finite training loss (inf) at step 5" in errors
    assert [(found.status, found.last_step) for found in read_log(tmp_path / "x.txt")] == [("diverged", 6)]
    assert [path.name for path in (tmp_path / "x").glob("*.pt")] == ["step_000003.pt"]


def test_non_finite_weights_are_never_saved(data, tmp_path, monkeypatch, capsys):
    flags = toy_flags(data=data, out=tmp_path, run_id="x", depth=2, checkpoint_every=1, val_every=0)
    overflowing = tg.UPDATE_RULES["adam"]._replace(step=lambda p, config, now: p.weight.add_(now.lr * torch.inf))
    monkeypatch.setitem(tg.UPDATE_RULES, "adam", overflowing)
    assert "the weights are not finite after step 2" in refusal(tg.main, monkeypatch, capsys, *flags)
    assert tg.find_checkpoint(tmp_path / "x").name == "step_000001.pt"

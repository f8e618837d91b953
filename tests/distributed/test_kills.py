"""Real processes that are signalled or killed, and go on to the same end."""

import os
import random
import signal
import subprocess
import sys

import pytest
import torch
from process_support import EVERYTHING, start, weights_of, workers
from support import ENV, ROOT, command, run, toy_flags, val_losses

from looped_nanogpt.run.checkpoints import find_checkpoint, read_checkpoint
from looped_nanogpt.run.start import full_run
from tools.runs.logs import read_log

LONG = EVERYTHING | dict(steps=60, val_every=0)


@pytest.fixture(scope="module")
def unbroken(data, tmp_path_factory):
    out = tmp_path_factory.mktemp("unbroken")

    def finished(ranks):
        folder, flags = out / str(ranks), toy_flags(data=data, out=out, run_id=ranks, **LONG)
        if folder.exists():
            return folder
        if ranks:
            run("train_gpt.py", *flags, ranks=ranks)
        else:
            assert full_run(flags) == 0
        return folder

    return finished


@pytest.mark.parametrize(
    ("number", "ranks", "resumed_ranks"),
    [
        (signal.SIGHUP, None, None),
        pytest.param(signal.SIGINT, None, 2, marks=pytest.mark.slow),
        pytest.param(signal.SIGTERM, 2, 2, marks=pytest.mark.slow),
        pytest.param(signal.SIGKILL, 2, 3, marks=pytest.mark.slow),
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
    if resumed_ranks:
        run("train_gpt.py", "--resume", tmp_path / "x", ranks=resumed_ranks)
    else:
        assert full_run(["--resume", str(tmp_path / "x")]) == 0
    (whole,) = read_log(log)
    assert whole.final.loss == pytest.approx(val_losses(unbroken(ranks).with_suffix(".txt"))[60], abs=1e-3)
    if ranks == resumed_ranks:
        torch.testing.assert_close(weights_of(tmp_path / "x"), weights_of(unbroken(ranks)), atol=0, rtol=0)


@pytest.mark.slow
@pytest.mark.parametrize(("number", "victim"), [(signal.SIGUSR1, "launcher"), (signal.SIGKILL, "rank")])
def test_run_sh_ends_with_the_status_of_the_signal_and_no_traceback(number, victim, data, tmp_path):
    flags = toy_flags(data=data, out=tmp_path, run_id="x", depth=2, steps=2000, repeat_data=True)
    as_on_several_gpus = [sys.executable, ROOT / "tools/torchrun.py", "--standalone", "--local-addr=127.0.0.1"]
    launcher = [ROOT / "run.sh"] if victim == "launcher" else [*as_on_several_gpus, ROOT / "train_gpt.py"]
    child = start([*launcher, *flags], tmp_path / "x.txt", "step:1/")
    os.kill(child.pid if victim == "launcher" else workers(child)[0], number)
    errors = child.communicate(timeout=120)[1]
    assert child.returncode == 128 + number and "Traceback" not in errors
    if victim == "launcher":
        assert read_checkpoint(find_checkpoint(tmp_path / "x"))["weights"]
    else:
        assert errors.splitlines()[-1] == "error: rank 0 was ended by SIGKILL"


@pytest.mark.slow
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


SHORT = dict(candidates=(32, 48, 96), depth=3, steps=16, checkpoint_every=3, repeat_data=True)

# The trainer, which is killed at the n-th call of one function: the first line of `kills` says which.
KILLED = """
import os, pathlib, signal, sys, train_gpt as tg
from looped_nanogpt.run import start
from looped_nanogpt.speed.fast import FastKernels
kills = pathlib.Path(sys.argv.pop(1))
for line in kills.read_text().splitlines()[:1]:
    owner, name, calls, rank = line.split()
    owner, left = eval(owner), iter(range(int(calls)))
    function = getattr(owner, name)
    def deadly(*args, **named):
        if (name == "warm_up" or training) and next(left, None) is None:
            os.kill(os.getpid(), signal.SIGKILL)
        return function(*args, **named)
    if os.environ.get("RANK", "0") == rank:
        setattr(owner, name, deadly)
training = []
start.train = lambda *args: training.append(True) or tg.train(*args)
sys.exit(tg.main())
"""
MOMENTS = {  # and how many calls may pass first
    "warm-up": ("tg.Optimizer warm_up", 0, 1),
    "a step": ("tg.Bank numbers", 0, 50),
    "a validation": ("FastKernels val_losses", 0, 1),
    "a checkpoint's write": ("tg _append_table", 0, 1),
}


@pytest.mark.slow
@pytest.mark.parametrize("ranks", [None, 2])
def test_a_run_that_is_killed_anywhere_ends_as_an_undisturbed_one(ranks, data, tmp_path):
    """For more than CI has time for: KILL_SEED=N pytest ..."""
    chance = random.Random(f"{ranks} {os.environ.get('KILL_SEED', 0)}")
    script, kills = tmp_path / "killed.py", tmp_path / "kills"
    script.write_text(KILLED)

    def attempt(run_id, kill=""):
        kills.write_text(kill)
        flags = toy_flags(data=data, out=tmp_path, run_id=run_id, resume="auto", val_tokens=512, **SHORT)
        line = command(script, kills, *flags, ranks=ranks)
        return subprocess.run(line, env=ENV, capture_output=True, text=True, timeout=300)

    assert attempt("calm").returncode == 0
    for moment in chance.sample(list(MOMENTS), len(MOMENTS)):
        place, fewest, most = MOMENTS[moment]
        rank = chance.randrange(ranks) if ranks and moment != "a checkpoint's write" else 0
        assert attempt("x", f"{place} {chance.randint(fewest, most)} {rank}").returncode, moment
    done = attempt("x")
    assert done.returncode == 0, done.stderr
    assert val_losses(tmp_path / "x.txt") == val_losses(tmp_path / "calm.txt")
    weights = [read_checkpoint(tmp_path / name / "step_000016.pt")["weights"] for name in ("x", "calm")]
    torch.testing.assert_close(*weights, atol=0, rtol=0)

"""A sweep's processes: under torchrun, stopped by signals, killed, and started again."""

import os
import signal
import threading
import time
from pathlib import Path

import pytest
from process_support import start
from support import command, refusal, run, toy_flags, val_losses
from sweep_support import QUICK, enter_scratch

from looped_nanogpt.run.start import full_run
from tools import sweep
from tools.sweeping import processes
from tools.sweeping.processes import launch

# Starts in no time. Its loss is its number of ranks. With --signal it sends that to its sweep, and waits to be stopped.
STAND_IN = """
import argparse, os, pathlib, signal, sys
parser = argparse.ArgumentParser()
parser.add_argument("--signal", type=int)
parser.add_argument("--out"), parser.add_argument("--run-id"), parser.add_argument("--dry-run", action="store_true")
args, _ = parser.parse_known_args()
if args.dry_run or os.environ.get("RANK", "0") != "0":
    sys.exit()
log = pathlib.Path(args.out, args.run_id + ".txt")
if args.signal:
    signal.pthread_sigmask(signal.SIG_BLOCK, [signal.SIGTERM])
    os.kill(os.getppid(), args.signal)
    signal.alarm(60)
    signal.sigwait([signal.SIGTERM])
    log.with_suffix(".saved").touch()
    sys.exit(143)
log.write_text(f"step:9/9 val_loss:{os.environ.get('WORLD_SIZE', 1)}.0 train_time:1ms step_avg:1ms\\n")
"""


@pytest.fixture(autouse=True)
def in_scratch(tmp_path, monkeypatch):
    enter_scratch(tmp_path, monkeypatch, STAND_IN)


def test_nproc_gives_each_run_its_ranks():
    assert sweep.run([*QUICK, "--variant", "a=", "--nproc", "2"]) == 0
    assert val_losses(Path("s/a/seed1.txt")) == {9: 2}


@pytest.mark.parametrize("number", processes._STOP_SIGNALS, ids=lambda number: number.name)
def test_a_signal_reaches_the_run_and_starts_no_other(number, request):
    before = signal.signal(number, lambda *_: None)  # the tests may have been started with it ignored
    request.addfinalizer(lambda: signal.signal(number, before))
    assert sweep.run([*QUICK, "--variant", f"a=--signal {int(number)}", "--variant", "b="]) == 128 + number
    assert [str(path) for path in Path().rglob("seed*")] == ["s/a/seed1.saved"]


def test_a_stopped_run_goes_on_from_its_checkpoint(data):
    flags = toy_flags(data=data, depth=2, steps=40, val_every=0, repeat_data=True)
    args = ["--out", "s", "--seeds", "1", "--variant", "a=", "--", *flags]
    log, over = Path("s/a/seed1.txt"), threading.Event()

    def warn_as_a_scheduler_does():
        while not over.is_set():
            if log.exists() and "\nstep:2/" in log.read_text():
                return os.kill(os.getpid(), signal.SIGUSR1)
            time.sleep(0.005)

    threading.Thread(target=warn_as_a_scheduler_does).start()
    try:
        assert sweep.run(args) == 128 + signal.SIGUSR1
    finally:
        over.set()
    assert sweep.run(args) == 0
    assert "\nresumed from step" in log.read_text() and not Path("s/a/.unfinished").exists()
    full_run([*flags, "--seed", "1", "--out", ".", "--run-id", "unbroken"])
    assert val_losses(log)[40] == val_losses(Path("unbroken.txt"))[40]


def test_a_run_keeps_the_folder_locked_after_its_sweep_is_gone(capsys, monkeypatch):
    Path("s").mkdir()
    script = Path("waits.py")
    script.write_text("import time; time.sleep(60)")
    with processes.locked(Path("s")) as lock:
        options = sweep._parser().parse_args(["--out", "s"])
        orphan = launch(Path("s/a/seed1.txt"), 1, [str(script)], options, None, lock=lock)
    try:
        assert "another sweep is running" in refusal(sweep.main, monkeypatch, capsys, *QUICK, "--variant", "a=")
    finally:
        orphan.kill()
        orphan.wait()


@pytest.mark.slow
def test_a_killed_sweep_goes_on_to_the_same_losses(data, tmp_path, monkeypatch, capsys):
    out, common = tmp_path / "sweep", toy_flags(data=data, depth=2, steps=120, val_every=0, repeat_data=True)
    variants = ["--variant", "base=", "--variant", "plain=--no-smear", "--variant", f"broken=--data {tmp_path}"]
    args = ["--out", out, "--seeds", 1, 2, *variants, "--", *common]
    second = out / "plain" / "seed1.txt"
    child = start(command("tools/sweep.py", *args), second, "step:2/", start_new_session=True)
    os.killpg(child.pid, signal.SIGKILL)
    child.communicate()
    first = (out / "base" / "seed1.txt").read_bytes()

    done = run("tools/sweep.py", "--jobs", 2, *args, status=1)
    order = [line.split("] ")[1].split(":")[0] for line in done.stderr.splitlines() if line.startswith("[")]
    assert order == ["plain, seed 1", "broken, seed 1", "plain, seed 2", "broken, seed 2", "base, seed 2"]
    assert "no shards match" in done.stderr
    assert (out / "base" / "seed1.txt").read_bytes() == first
    full_run([*common, "--no-smear", "--seed", "1", "--out", str(tmp_path), "--run-id", "unbroken"])
    assert val_losses(second) == val_losses(tmp_path / "unbroken.txt")
    readme = (out / "README.md").read_text()
    assert all(
        text in readme
        for text in ("tools/sweep.py --jobs 2 --out", "1 x CPU", "| plain | 2 |", "paired", "broken/seed2")
    )
    assert (out / "loss.png").exists()
    assert "was run with another value of --steps" in refusal(sweep.main, monkeypatch, capsys, *args, "--steps", 20)

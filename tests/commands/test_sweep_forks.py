"""Sweeps of forks and grids, stopped by signals and started again."""

import os
import shutil
import signal
import threading
import time
from pathlib import Path

import pytest
from experiment_support import example, put
from support import ENV, ROOT, refusal, toy_flags, val_losses

import train_gpt as tg
from tools import plot, score_sweep, sweep, sweep_readme, sweep_runs, sweep_variants

# Starts in no time. Its loss shows which flags it got, and with --signal it sends that to its sweep.
STAND_IN = """
import argparse, os, pathlib, signal, sys
parser = argparse.ArgumentParser()
for name in ("--seed", "--muon-lr", "--cooldown-frac", "--signal"):
    parser.add_argument(name, type=float, default=0)
parser.add_argument("--out"), parser.add_argument("--run-id"), parser.add_argument("--dry-run", action="store_true")
args, others = parser.parse_known_args()
if args.dry_run:
    sys.exit("error: no such flag" if "--bad" in others else 0)
log = pathlib.Path(args.out, args.run_id + ".txt")
if "--fail" in others:
    sys.stderr.buffer.write(b"error: caf\\xe9 \\x1b[2J\\n")
    sys.exit(1)
if args.signal:
    signal.pthread_sigmask(signal.SIG_BLOCK, [signal.SIGTERM])
    os.kill(os.getppid(), int(args.signal))
    signal.alarm(60)
    signal.sigwait([signal.SIGTERM])
    log.with_suffix(".saved").touch()
    sys.exit(143)
loss = 3 + 10 * args.muon_lr + args.cooldown_frac + args.seed / 100
log.write_text(f"step:9/9 val_loss:{loss:.4f} train_time:{args.seed:.0f}ms step_avg:1ms\\n")
"""
QUICK = ["--out", "s", "--seeds", "1", "--script", "stand_in.py"]


@pytest.fixture(autouse=True)
def in_scratch(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(os, "environ", dict(ENV))
    monkeypatch.setattr(sweep, "plot", lambda *_: None)  # test_sweep.py draws it
    put(tmp_path / "stand_in.py", STAND_IN)


def test_the_manuals_fork_runs_with_a_flag_of_its_own(data, capsys):
    field = "    smear: bool = setting("
    source = tg.own_source().replace(field, '    z_loss: float = setting(0.0, "an idea", least=0)\n' + field)
    put(Path("fork.py"), source)
    args = ["--seeds", "1", *example("fork.py"), *toy_flags(data=data, depth=2, steps=4, candidates=(32, 48, 96))]
    assert sweep.run(args) == 0
    (base,), (fork,) = (sweep_variants.read_log(Path(f"sweeps/fork/{name}/seed1.txt")) for name in ("base", "z0.1"))
    assert (base.source, fork.source, fork.settings["z_loss"]) == (tg.own_source(), source, 0.1)
    capsys.readouterr()
    assert sweep.run(args) == 0 and capsys.readouterr().err == ""  # nothing is left to run


def test_the_manuals_grid_runs_every_combination(capsys, monkeypatch):
    figures, save = [], plot._save
    monkeypatch.setattr(plot, "_save", lambda figure, path: figures.append(figure) or save(figure, path))
    assert sweep.run(["--script", "stand_in.py", "--seeds", "1", "3", *example("--grid")]) == 0
    assert val_losses(Path("sweeps/grid/muon-lr=0.02,cooldown-frac=0.4/seed3.txt")) == {9: 3.63}
    drawn = {
        panel.get_xlabel(): [line.lines[0].get_xydata().round(4).tolist() for line in panel.containers]
        for panel in figures[0].axes
    }
    assert drawn == {
        "muon-lr": [[[0.01, 3.52], [0.02, 3.62]], [[0.01, 3.72], [0.02, 3.82]]],
        "cooldown-frac": [[[0.4, 3.52], [0.6, 3.72]], [[0.4, 3.62], [0.6, 3.82]]],
    }
    readme = Path("sweeps/grid/README.md").read_text()
    assert "corrected for 3 comparisons" in readme and "Lowest mean loss: muon-lr=0.01,cooldown-frac=0.4." in readme
    assert "(grid.png)" in readme and Path("sweeps/grid/grid.png").exists()


def test_a_grid_takes_every_kind_of_flag():
    grid = sweep_variants._parse_grid(["smear=on,off", "lr_mul=head=4", "windows=64 128", "data=../$(x)"])
    variants, _ = sweep_variants._crossed({"a": [], "lr0.5": ["--muon-lr", "0.5"]}, grid, named=True)
    name = "lr0.5,smear=off,lr-mul=head=4,windows=64_128,data=..___x_"
    config = sweep.variant_config(name, variants[name])
    assert len(variants) == 4 and (config.muon_lr, config.smear, config.windows) == (0.5, False, (64, 128))
    assert "head=4" in config.lr_mul and config.data == "../$(x)"


@pytest.mark.parametrize(
    ("args", "words"),
    [
        ([], "at least one --variant"),
        (["--grid", "muon-lr=0.01,", "0.02"], "no space between"),
        (["--grid", "muon-lr=0.01,1e-2"], "once"),
        (["--grid", "moun-lr=1,2"], "--moun-lr"),
        (["--grid", "seed=1,2"], "sets --seed"),
        (["--grid", *(f"x{i}=1,2" for i in range(40))], "give fewer values"),
        (["--variant", "README.md="], "NAME=FLAGS"),
        (["--variant", "..="], "NAME=FLAGS"),
        (["--variant", "a=gone.py"], "no script"),
        (["--variant", "a=stand_in.py --seed=0"], "sets --seed"),
        (["--variant", "a=stand_in.py", "--variant", "b=stand_in.py --bad"], "b: stand_in.py --dry-run: no such flag"),
    ],
)
def test_a_mistake_is_refused_before_any_run(args, words, capsys, monkeypatch):
    assert words in refusal(sweep.main, monkeypatch, capsys, "--out", "s", *args)
    assert not list(Path().rglob("seed*"))


def test_a_forks_name_is_not_reused_for_something_else(capsys, monkeypatch):
    assert sweep.run([*QUICK, "--variant", "a=", "--variant", "b=--fail"]) == 1
    assert "failed with status 1: error: caf\ufffd \\x1b[2J\n" in capsys.readouterr().err
    assert "other flags" in refusal(sweep.main, monkeypatch, capsys, *QUICK, "--variant", "a=--muon-lr 1")
    assert "another script" in refusal(sweep.main, monkeypatch, capsys, "--out", "s", "--variant", "a=--device cpu")
    put(Path("stand_in.py"), STAND_IN + "# edited\n")
    assert sweep.run([*QUICK, "--variant", "a="]) == 0
    assert "may have been run with another stand_in.py" in capsys.readouterr().err


@pytest.mark.parametrize("number", sweep_runs._STOP_SIGNALS, ids=lambda number: number.name)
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
    tg.run([*flags, "--seed", "1", "--out", ".", "--run-id", "unbroken"])
    assert val_losses(log)[40] == val_losses(Path("unbroken.txt"))[40]


def test_a_run_keeps_the_folder_locked_after_its_sweep_is_gone(capsys, monkeypatch):
    Path("s").mkdir()
    script = put(Path("waits.py"), "import time; time.sleep(60)")
    with sweep_runs._locked(Path("s")) as lock:
        options = sweep._parser().parse_args(["--out", "s"])
        orphan = sweep.launch(Path("s/a/seed1.txt"), 1, [str(script)], options, None, lock=lock)
    try:
        assert "another sweep is running" in refusal(sweep.main, monkeypatch, capsys, *QUICK, "--variant", "a=")
    finally:
        orphan.kill()
        orphan.wait()


def test_what_a_person_wrote_in_the_readme_stays():
    readme = Path("s/README.md")
    assert sweep.run([*QUICK, "--variant", "a="]) == 0
    first = readme.read_bytes()
    assert sweep.run([*QUICK, "--variant", "a="]) == 0 and readme.read_bytes() == first

    notes = [b"# My title", b"Above.", b"Between, caf\xe9.", b"| 1 (mine) |", b"Below.\r\n\r\n\r\n    code"]
    edited = first.replace(b"# s", notes[0] + b"\n\n" + notes[1]).replace(b"| group", notes[2] + b"\n\n| group")
    put(readme, edited.replace(b"| 1 |", notes[3]).replace(b"\n", b"\r\n") + notes[4])
    for _ in range(2):
        assert sweep.run([*QUICK, "--variant", "a=", "--variant", "b="]) == 0
        text = readme.read_bytes()
        assert [text.count(note) for note in notes] == [1] * 5
        assert [text.count(own) for own in (b"tools/sweep.py", b"| against a", b"(loss.png)", b"<!--")] == [1] * 4


def test_a_released_sweeps_folder_goes_on(capsys, monkeypatch):
    """It has every log, so nothing runs. Its README has no checksums."""
    monkeypatch.setattr(sweep_runs, "launch", None)
    shutil.copytree(ROOT / "tests" / "compat" / "d7d8e98_sweep_variant", "s/record88")
    old = (
        "# s\n\n    python tools/sweep.py --out s --variant record88=\n\nA remark.\n\n"
        "| group | runs | steps | final loss | p < 7.0 | time, s | ms/step | MiB | hardware |\n" + "| --- " * 9 + "|\n"
        "| record88 | 2 | 200 | 9.78363 ± 0.01752 | 0.0011 | 90.63 ± 2.34 | 453.16 | 989 | 1 x CPU (X, 2 threads) |\n\n"
        "![Validation loss by step and by time](loss.png)\n"
    )
    put(Path("s/README.md"), old)
    settings = sweep_variants._last_run(Path("s/record88/seed1.txt")).settings
    config = tg.Config(**tg._completed_settings(settings))
    monkeypatch.setattr(sweep_variants, "variant_config", lambda *_: config)
    assert sweep.run(["--out", "s", "--variant", "record88="]) == 0
    text = Path("s/README.md").read_text()
    assert "| record88 | 3 | 200 | 6.78363 ± 0.01752 |" in text and "A remark." in text and "9.78363" not in text
    assert [path.read_text() for path in Path("s").glob(".README-*.md")] == [old]
    assert "lucky" in sweep_readme._merged(old.replace("| 2 |", "| 2, lucky |"), "new")


def test_a_sweep_is_not_scored_at_the_checkpoint_where_it_was_stopped(capsys, monkeypatch):
    put(Path("s/a/seed1.txt"), "step:9/9 val_loss:1.0 train_time:1ms step_avg:1ms\n")
    put(Path("s/a/seed1/step_000004.pt"), "")
    assert "not of the run's last step" in refusal(score_sweep.main, monkeypatch, capsys, "s", "--base", "a")

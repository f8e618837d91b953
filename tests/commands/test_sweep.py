"""Sweeps of variants, forks and grids, and the folder that they leave."""

import json
import shutil
from pathlib import Path

import pytest
from checkpoint_support import random_checkpoint, small_tokenizer, text_checkpoint
from experiment_support import example, log_text, pack, put
from support import ROOT, refusal, toy_flags, val_losses
from sweep_support import QUICK, enter_scratch

import train_gpt as tg
from looped_nanogpt.source import full_source, package_source
from tools import score_sweep, sweep
from tools.common.cli import UsageError
from tools.runs import plot
from tools.runs.logs import read_log
from tools.sweeping import processes
from tools.sweeping.readme import _merged
from tools.sweeping.variants import Stock, cross_with_grid, parse_grid, variant_config

# Starts in no time. Its loss shows which flags it got.
STAND_IN = """
import argparse, pathlib, sys
parser = argparse.ArgumentParser()
for name in ("--seed", "--muon-lr", "--cooldown-frac"):
    parser.add_argument(name, type=float, default=0)
parser.add_argument("--out"), parser.add_argument("--run-id"), parser.add_argument("--dry-run", action="store_true")
args, others = parser.parse_known_args()
if args.dry_run:
    sys.exit("error: no such flag" if "--bad" in others else 0)
log = pathlib.Path(args.out, args.run_id + ".txt")
if "--fail" in others:
    sys.stderr.buffer.write(b"error: caf\\xe9 \\x1b[2J\\n")
    sys.exit(1)
loss = 3 + 10 * args.muon_lr + args.cooldown_frac + args.seed / 100
log.write_text(f"step:9/9 val_loss:{loss:.4f} train_time:{args.seed:.0f}ms step_avg:1ms\\n")
"""


@pytest.fixture(autouse=True)
def in_scratch(tmp_path, monkeypatch):
    enter_scratch(tmp_path, monkeypatch, STAND_IN)


@pytest.mark.slow
def test_the_manuals_fork_runs_with_a_flag_of_its_own(data, capsys):
    field = "    smear: bool = setting("
    source = tg.own_source().replace(field, '    z_loss: float = setting(0.0, "an idea", least=0)\n' + field)
    put(Path("fork.py"), source)
    Path("data").mkdir()
    Path("data/demo").symlink_to(data)
    args = ["--seeds", "1", *example("fork.py"), *toy_flags(depth=2, steps=4)]
    assert sweep.run(args) == 0
    (base,), (fork,) = (read_log(Path(f"sweeps/fork/{name}/seed1.txt")) for name in ("base", "z0.1"))
    assert (base.source, fork.source, fork.settings["z_loss"]) == (full_source(), source + package_source(), 0.1)
    capsys.readouterr()
    assert sweep.run(args) == 0 and capsys.readouterr().err == ""  # nothing is left to run


@pytest.mark.parametrize("fine_tuned", [False, True])
@pytest.mark.slow
def test_a_sweep_with_its_datas_own_tokenizer_goes_on(fine_tuned, tmp_path, capsys):
    path = text_checkpoint(tmp_path / "base", small_tokenizer())
    data = tmp_path / "base" / "data"
    shutil.copy(data / "val_0.bin", data / "train_0.bin")
    flags = ["--init-from", str(path.parent)] if fine_tuned else toy_flags(depth=2)[2:]  # without --vocab-size
    args = ["--out", "s", "--seeds", "1", "--variant", "a=", "--", *flags, "--data", str(data), "--repeat-data"]
    assert sweep.run([*args, "--steps", "4"]) == 0
    capsys.readouterr()
    assert sweep.run([*args, "--steps", "4"]) == 0 and capsys.readouterr().err == ""  # nothing is left to run
    with pytest.raises(UsageError, match="another value of --steps"):
        sweep.run([*args, "--steps", "5"])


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


@pytest.mark.slow
def test_a_grid_reaches_the_cells_of_the_recipe(data, capsys, monkeypatch):
    monkeypatch.setattr(sweep, "plot", plot.plot)
    flags = toy_flags(data=data, depth=2, preset="record88")
    args = ["--out", "s", "--seeds", "1", "--grid", "stages.1.lr=1.52,0.1", "--", *flags]
    assert sweep.run(args) == 0
    runs = [read_log(Path(f"s/stages.1.lr={lr}/seed1.txt"))[0] for lr in (1.52, 0.1)]
    assert [run.settings["recipe"]["stages"][1]["lr"] for run in runs] == [1.52, 0.1]
    assert runs[0].validations[4].loss == runs[1].validations[4].loss  # where that stage begins
    assert runs[0].final.loss != runs[1].final.loss
    assert "Lowest mean loss: stages.1.lr=" in Path("s/README.md").read_text()
    assert Path("s/loss.png").exists() and Path("s/grid.png").exists()

    capsys.readouterr()
    assert sweep.run(args) == 0 and capsys.readouterr().err == ""  # nothing is left to run
    message = refusal(sweep.main, monkeypatch, capsys, *args, "--set", "stages.0.lr=2")
    assert "was run with another value of the recipe's stages.0.lr" in message


def test_a_grid_takes_every_kind_of_flag():
    grid = parse_grid(["smear=on,off", "lr_mul=head=4", "windows=64 128", "data=../$(x)"])
    variants, _ = cross_with_grid({"a": [], "lr0.5": ["--muon-lr", "0.5"]}, grid, named=True)
    name = "lr0.5,smear=off,lr-mul=head=4,windows=64_128,data=..___x_"
    config = variant_config(name, variants[name])
    assert len(variants) == 4 and (config.muon_lr, config.smear, config.windows) == (0.5, False, (64, 128))
    assert config.recipe.groups["head"].lr_mul == 4 and config.data == "../$(x)"


@pytest.mark.parametrize(
    ("args", "words"),
    [
        ([], "at least one --variant"),
        (["--grid", "muon-lr=0.01,", "0.02"], "no space between"),
        (["--grid", "muon-lr=0.01,1e-2"], "once"),
        (["--grid", "moun-lr=1,2"], "--moun-lr"),
        (["--grid", "seed=1,2"], "sets --seed"),
        (["--grid", "stages.9.lr=1,2"], "stages has no 9"),
        (["--grid", "groups.bigram.lr_mul=1,2"], "has no effect here"),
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


def test_a_bad_variant_is_refused_before_any_run(monkeypatch, capsys):
    monkeypatch.setattr("torch.cuda.is_available", lambda: False)
    for variant, words in (
        ("b=--preset tiny --device cuda", "variant b: --device cuda"),
        ("b=--heads 3", "variant b: --heads 3"),
        ("b=--seed 1", "sets --seed"),
        ("../b=", "NAME=FLAGS"),
    ):
        assert words in refusal(sweep.main, monkeypatch, capsys, "--out", "s", "--variant", "a=", "--variant", variant)
    assert not Path("s").exists()


def test_a_forks_name_is_not_reused_for_something_else(capsys, monkeypatch):
    assert sweep.run([*QUICK, "--variant", "a=", "--variant", "b=--fail"]) == 1
    assert "failed with status 1: error: caf\ufffd \\x1b[2J\n" in capsys.readouterr().err
    assert "other flags" in refusal(sweep.main, monkeypatch, capsys, *QUICK, "--variant", "a=--muon-lr 1")
    assert "another script" in refusal(sweep.main, monkeypatch, capsys, "--out", "s", "--variant", "a=--device cpu")
    put(Path("stand_in.py"), STAND_IN + "# edited\n")
    assert sweep.run([*QUICK, "--variant", "a="]) == 0
    assert "may have been run with another stand_in.py" in capsys.readouterr().err


def test_a_forks_key_covers_the_package_that_it_will_find(capsys):
    def warns():
        package_source.cache_clear()  # each sweep is a new process
        assert sweep.run([*QUICK, "--variant", "a="]) == 0
        return "may have been run with another stand_in.py or package" in capsys.readouterr().err

    assert not warns()
    shutil.copytree(ROOT / "looped_nanogpt", "looped_nanogpt")
    put(Path("looped_nanogpt/.ipynb_checkpoints/common-checkpoint.py"), "# an editor's\n")
    assert not warns()
    put(Path("looped_nanogpt/common.py"), "# edited\n")
    assert warns()

    key = json.loads(Path("s/a/.fork.json").read_text())
    del key["package"]  # as in a sweep from before there was one
    put(Path("s/a/.fork.json"), json.dumps(key))
    assert not warns()


def test_a_run_resumes_only_with_the_same_script_and_package():
    variant = Stock("a", toy_flags())

    def resumes(source):
        (run,) = read_log(put(Path("log.txt"), log_text(3.3, source=source, **tg.config_data(variant.config))))
        return variant.can_resume(run)

    assert resumes(full_source())
    assert not resumes(full_source() + "# an edit of the package's last file\n")
    assert not resumes(tg.own_source())


def test_a_packed_sweep_goes_on(capsys, monkeypatch):
    assert sweep.run([*QUICK, "--variant", "a="]) == 0
    pack(Path("s"))
    assert "other flags" in refusal(sweep.main, monkeypatch, capsys, *QUICK, "--variant", "a=--muon-lr 1")
    assert sweep.run([*QUICK, "--variant", "a=", "--seeds", "1", "2"]) == 0
    assert [log.name for log in Path("s/a").glob("*.txt")] == ["seed2.txt"]
    assert "| a | 2 |" in Path("s/README.md").read_text("utf-8")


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
    monkeypatch.setattr(processes, "launch", None)
    shutil.copytree(ROOT / "tests" / "stored" / "d7d8e98_sweep_variant", "s/record88")
    old = (
        "# s\n\n    python tools/sweep.py --out s --variant record88=\n\nA remark.\n\n"
        "| group | runs | steps | final loss | p < 7.0 | time, s | ms/step | MiB | hardware |\n" + "| --- " * 9 + "|\n"
        "| record88 | 2 | 200 | 9.78363 ± 0.01752 | 0.0011 | 90.63 ± 2.34 | 453.16 | 989 | 1 x CPU (X, 2 threads) |\n\n"
        "![Validation loss by step and by time](loss.png)\n"
    )
    put(Path("s/README.md"), old)
    flags = ["--preset", "tiny", "--data", "data/corpus", "--val-every", "25", "--preset", "record88"]
    assert sweep.run(["--out", "s", "--variant", "record88=", "--", *flags]) == 0
    text = Path("s/README.md").read_text()
    assert "| record88 | 3 | 200 | 6.78363 ± 0.01752 |" in text and "A remark." in text and "9.78363" not in text
    assert [path.read_text() for path in Path("s").glob(".README-*.md")] == [old]
    assert "lucky" in _merged(old.replace("| 2 |", "| 2, lucky |"), "new")


def test_a_sweep_is_not_scored_at_the_checkpoint_where_it_was_stopped(capsys, monkeypatch):
    put(Path("s/a/seed1.txt"), "step:9/9 val_loss:1.0 train_time:1ms step_avg:1ms\n")
    path, _ = random_checkpoint(Path("s/a"), depth=2, steps=4)
    path.parent.rename("s/a/seed1")
    Path("s/a/seed1/step_000004.pt").rename("s/a/seed1/step_000004.v3.pt")  # as upgrade.py names it
    assert "not of the run's last step" in refusal(score_sweep.main, monkeypatch, capsys, "s", "--base", "a")

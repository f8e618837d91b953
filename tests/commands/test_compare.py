"""Reading logs of every dialect, and comparing them."""

import json
import shlex
import subprocess
import sys
from pathlib import Path

import pytest
from scipy import stats
from support import ENV, ROOT, SHARED, needs_shared, refusal, run, toy_flags, val_losses

from looped_nanogpt.run.start import full_run
from tools import compare, upgrade
from tools.runs.logs import read_log

RULE = "=" * 100
SOURCE = f'import os\n"""\nstep:10/10 val_loss:1.0000 train_time:1ms step_avg:1.00ms\n{RULE}\n"""\n# {"-" * 100}\n'


def log(loss, seconds=2.0, seed=None, hardware="1 x CPU", source=SOURCE, validation="1 tokens, crc32 0, from v"):
    return (
        f"{source}{RULE}\nRunning Python 3.12\nHardware: {hardware}\nSettings: {json.dumps({'seed': seed})}\n"
        f"Validation data: {validation}\n{RULE}\n"
        "step:0/10 val_loss:10.8000 train_time:0ms step_avg:nanms\n"
        "step:5/10 val_loss:5.0000 train_time:900ms step_avg:180.00ms\n"
        "step:6/10 train_time:1000ms step_avg:166.67ms\n"
        f"step:10/10 val_loss:{loss:.4f} train_time:{1000 * seconds:.0f}ms step_avg:200.00ms\n"
    )


CLEAN = log(3.25)
LAST = CLEAN.splitlines(keepends=True)[-1]
DONE = ("finished", 3.25, 2.0)
UNDER_WAY = ("unfinished", None, None)
DIALECTS = {
    "clean": (CLEAN, [DONE]),
    "crlf and a byte-order mark": ("\ufeff" + CLEAN.replace("\n", "\r\n"), [DONE]),
    "spaces at the ends of lines": (CLEAN.replace("\n", " \n"), [DONE]),
    "no-break spaces": (CLEAN.replace("ms step_avg", "ms\xa0step_avg").replace("/10 ", "/10\xa0"), [DONE]),
    "seconds": (CLEAN.replace("2000ms", "2.000s"), [DONE]),
    "extra fields": (CLEAN.replace(" train_time", " ema_val_loss:1.0 lr:0.1 train_time"), [DONE]),
    "no source": (CLEAN[CLEAN.index("step:0") :], [DONE]),
    "no step 0": (CLEAN[CLEAN.index("step:5") :], [DONE]),
    "no final newline": (CLEAN.rstrip(), [DONE]),
    "repeated last line": (CLEAN + LAST, [DONE]),
    "several runs": (CLEAN + CLEAN[CLEAN.index("step:0") :].replace("3.25", "3.5"), [DONE, ("finished", 3.5, 2.0)]),
    "several whole logs": (CLEAN + CLEAN, [DONE, DONE]),
    "cut in a number": (CLEAN[: CLEAN.index("3.25") + 3], [UNDER_WAY]),
    "cut in the time": (CLEAN[: CLEAN.index("2000ms") + 2], [UNDER_WAY]),
    "still compiling": (CLEAN[: CLEAN.index("step:0")], [UNDER_WAY]),
    "resumed": (CLEAN.replace(LAST, "step:7/1\nresumed from step 5\nstep:6/10 train_time:1ms\n" + LAST), [DONE]),
    "resumed after a cut": (CLEAN.replace(LAST, "step:7/10 tra\nresumed from step 5\n" + LAST), [DONE]),
    "nan": (CLEAN.replace("3.2500", "nan"), [("diverged", None, None)]),
    "llm.c": ("s:0 tel:10.9\ns:0 trl:10.9\ns:8 trl:3.4\ns:9 tel:3.25\n", [("finished", 3.25, None)]),
    "llm.c with a last score": ("s:0 tel:10.9\ns:9 tel:3.25\ns:9 eval:0.3\n", [("finished", 3.25, None)]),
    "blown up": (log(7.5), [("diverged", None, None)]),
    "no header, twice": (2 * f"import os\n{RULE}\n{CLEAN[CLEAN.index('step:0') :]}{RULE}\n", [DONE, DONE]),
    "llm.c under way": ("s:0 tel:10.9\ns:0 trl:10.9\ns:8 tel:3.4\ns:8 trl:3.4\n", [UNDER_WAY]),
    "not a log": ("# Notes\nstep: by step\n", []),
}


@pytest.mark.parametrize("name", DIALECTS)
def test_dialects(name, tmp_path):
    text, expected = DIALECTS[name]
    (tmp_path / "log.txt").write_bytes(text.encode())
    assert [(r.status, *(r.final or (None, None))[:2]) for r in read_log(tmp_path / "log.txt")] == expected


def group(folder, logs):
    folder.mkdir()
    for index, text in enumerate(logs):
        (folder / f"{index}.txt").write_text(text)
    return folder


def printed(capsys, *args):
    compare.run(list(map(str, args)))
    return capsys.readouterr().out


@pytest.mark.parametrize("seeds", [(3, 1, 2), (4, 5, 6)], ids=["paired", "Welch"])
def test_statistics_match_scipy(seeds, tmp_path, capsys):
    a, b = [3.27, 3.29, 3.25], [3.262, 3.283, 3.24]
    first = group(tmp_path / "a", [log(x, seed=s) for x, s in zip(a, (3, 1, 2), strict=True)])
    second = group(tmp_path / "b", reversed([log(x, seed=s) for x, s in zip(b, seeds, strict=True)]))
    result = json.loads(printed(capsys, first, second, "--json"))
    paired = seeds == (3, 1, 2)
    expected, gap = (
        stats.ttest_rel(b, a) if paired else stats.ttest_ind(b, a, equal_var=False),
        result["comparisons"][0],
    )
    assert [gap["loss"][key] for key in ("p", "low", "high")] == pytest.approx(
        [expected.pvalue, *expected.confidence_interval()]
    )
    assert gap["verdict"].startswith("lower loss (p < 0.05, short of 0.01)" if paired else "no measurable difference")
    assert result["groups"][0]["p_below_target"] == pytest.approx(stats.ttest_1samp(a, 3.28, alternative="less").pvalue)


def test_bad_runs_are_counted_and_one_run_proves_nothing(tmp_path, capsys):
    base = group(tmp_path / "a", [log(3.3), log(3.4)])
    mixed = group(tmp_path / "b", [log(1.0), log(float("nan")), CLEAN.removesuffix(LAST), "notes"])
    done = run("tools/compare.py", base, mixed)
    assert "1 + 1 diverged + 1 unfinished" in done.stdout and " 1.00000 " in done.stdout
    assert "too few distinct runs to judge loss" in done.stdout and "warning" not in done.stdout
    assert f"skipped {mixed / '3.txt'}" in done.stderr
    assert "5.0000 (+0.0000)" in printed(capsys, base, mixed / "2.txt")  # a run under way, against the curve


def test_other_hardware_or_data_brings_a_warning(tmp_path, capsys):
    a, b = group(tmp_path / "a", [CLEAN]), group(tmp_path / "b", [log(3, hardware="8 x H100", validation="2 tokens")])
    for other in (b, "record88-8xh100"):
        text = printed(capsys, a, other)
        assert "the hardware differs" in text and "the validation data differs" in text
    assert "3.27848 ± 0.00150  0.0054" in text and "KellerJordan" in text


def test_names_stay_text_in_tables_and_plots(tmp_path, capsys, monkeypatch):
    monkeypatch.chdir(tmp_path)
    name = group(tmp_path / "_a|$\\frac$<b>*", [CLEAN]).name
    assert "| \\_a\\|\\$\\\\frac\\$\\<b>\\* |" in printed(capsys, name, "--markdown", "--plot", "plot.svg")
    assert "_a|$\\frac$&lt;b&gt;*" in (tmp_path / "plot.svg").read_text()


def test_diff_shows_settings_then_source(tmp_path, capsys):
    a, b = group(tmp_path / "a", [log(3, seed=1)]), group(tmp_path / "b", [log(3, seed=2, source=SOURCE + "x = 1\n")])
    text = printed(capsys, a, b, "--diff")
    assert text.index("seed: 1 -> 2") < text.index("\n+x = 1\n")


PACKAGE = "# ==== looped_nanogpt/common.py\nx = 1\n"


def test_diff_shows_the_script_and_then_the_packages_files(tmp_path, capsys):
    sources = {"a": SOURCE + PACKAGE, "b": f"{SOURCE}y = 1\n{PACKAGE}z = 1\n", "lone": SOURCE}
    a, b, lone = (group(tmp_path / name, [log(3, source=source)]) for name, source in sources.items())
    text = printed(capsys, a, b, "--diff")
    assert text.index("\n+y = 1\n") < text.index(": looped_nanogpt/common.py\n") < text.index("\n+z = 1\n")
    text = printed(capsys, lone, b, "--diff")
    assert "\n+y = 1\n" in text and "z = 1" not in text
    assert text.splitlines()[-1].startswith(f"only {b}") and text.endswith(" has the package\n")


def package_files(folder):
    return {path.relative_to(folder): path.read_bytes() for path in (folder / "looped_nanogpt").rglob("*.py")}


def test_an_extracted_log_runs_again_to_the_same_losses(data, tmp_path, capsys):
    assert full_run(toy_flags(data=data, out=tmp_path, run_id="x", depth=2, steps=6, set="stages.1.lr=1")) == 0
    original = tmp_path / "x.txt"
    _, script, *flags = shlex.split(printed(capsys, original, "--extract", tmp_path).split("It was run as: ")[1])
    assert (tmp_path / script).read_bytes() == (ROOT / "train_gpt.py").read_bytes()
    assert package_files(tmp_path) == package_files(ROOT)

    upgrade.run([str(tmp_path / "x"), "--source", str(tmp_path / "from_checkpoint")])
    assert (tmp_path / "from_checkpoint" / script).read_bytes() == (ROOT / "train_gpt.py").read_bytes()
    assert package_files(tmp_path / "from_checkpoint") == package_files(ROOT)

    # From the checkout, whose package is in reach too. The mark shows which one ran, and lacks its newline.
    with (tmp_path / "looped_nanogpt" / "common.py").open("a") as file:
        file.write("# the extracted one")
    again = tmp_path / "again" / "x.txt"
    subprocess.run([sys.executable, tmp_path / script, *flags, "--out", again.parent], cwd=ROOT, env=ENV, check=True)
    assert val_losses(again) == val_losses(original)
    assert "\n# the extracted one\n# ==== looped_nanogpt/" in again.read_text()


@pytest.mark.parametrize(
    "name",
    ["../x.py", "run/../../x.py", "/x.py", "x.pth", ".x.py", "a b.py", "a\\b.py", "a/" * 9 + "x.py", "common.py"],
)
def test_a_log_chooses_no_path_but_a_module_of_the_package(name, tmp_path, monkeypatch, capsys):
    folder = group(tmp_path / "a", [log(3, source=f"{SOURCE}{PACKAGE}# ==== looped_nanogpt/{name}\ny = 2\n")])
    assert f"looped_nanogpt/{name}" in refusal(compare.main, monkeypatch, capsys, folder, "--extract", tmp_path / "out")
    assert [path.name for path in tmp_path.iterdir()] == ["a"]


def test_extract_keeps_other_comments_and_leaves_another_package_alone(tmp_path, monkeypatch, capsys):
    script = SOURCE + "# ==== ../model.py\n"
    folder = group(tmp_path / "a", [log(3, source=script + PACKAGE)])
    printed(capsys, folder, "--extract", tmp_path / "out")
    assert (tmp_path / "out" / "train_gpt.py").read_text() == script
    assert package_files(tmp_path / "out") == {Path("looped_nanogpt/common.py"): b"x = 1\n"}

    (tmp_path / "linked").mkdir()
    (tmp_path / "linked" / "looped_nanogpt").symlink_to(folder)
    assert "a link" in refusal(compare.main, monkeypatch, capsys, folder, "--extract", tmp_path / "linked")

    (tmp_path / "out" / "train_gpt.py").unlink()
    (tmp_path / "out" / "looped_nanogpt" / "common.py").write_text("mine")
    assert "common.py exists" in refusal(compare.main, monkeypatch, capsys, folder, "--extract", tmp_path / "out")
    assert not (tmp_path / "out" / "train_gpt.py").exists()


def test_extract_overwrites_nothing(tmp_path, monkeypatch, capsys):
    folder = group(tmp_path / "a", [CLEAN])
    (tmp_path / "train_gpt.py").symlink_to(tmp_path / "elsewhere")
    assert "exists and is not this source" in refusal(compare.main, monkeypatch, capsys, folder, "--extract", tmp_path)
    assert not (tmp_path / "elsewhere").exists()
    assert "record88-1xh100" in refusal(compare.main, monkeypatch, capsys, "record89")


@needs_shared
def test_the_public_logs(capsys, monkeypatch):
    monkeypatch.chdir(SHARED / "logs")
    row = printed(capsys, "record88_8xh100").splitlines()[1].split()
    assert row[1:8] == ["10", "1375", "3.27848", "±", "0.00150", "0.0054", "78.49"]
    gap = json.loads(printed(capsys, "record88_no_prefix_1xh100", "record88_1xh100", "--json"))["comparisons"][0][
        "loss"
    ]
    assert (round(gap["mean"], 5), round(gap["p"], 4), gap["test"]) == (-0.00309, 0.0041, "Welch")
    found = {
        path.stem: [r.final and r.final[:2] for r in read_log(path)] for path in (SHARED / "logs" / "other").iterdir()
    }
    assert len(found["seconds_several_runs"]) == 10 and found["seconds_several_runs"][-1] == (3.2763, 485.043)
    assert [found[name] for name in ("llmc_style", "nan_step_avg", "unfinished")] == [
        [(3.275959, None)],
        [(3.2783, 301.825)],
        [None],
    ]

"""compare.py on what a cluster leaves behind, and the claims that it may and may not make."""

import csv
import gzip
import io
import math
import os
import sys
import tracemalloc
from pathlib import Path

import pytest
from experiment_support import compared, example, log_text, put
from scipy import stats
from support import SHARED, needs_shared, refusal
from xopen import xopen

from tools import compare
from tools.common import files
from tools.runs import groups, logs, plot
from tools.runs.logs import read_log

LOG = log_text(3.25, seed=1, source="import os\nx = {\n    0: 'a',\n}\n")
CONSOLE = LOG[LOG.index("step:0") :]


@pytest.fixture(autouse=True)
def in_scratch(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def group(name, losses, times=(2.0, 2.01, 2.03), **options):
    for seed, (loss, seconds) in enumerate(zip(losses, times, strict=False)):
        put(Path(name, f"{seed}.txt"), log_text(loss, seconds, seed=seed, **options))
    return name


def prefixed(prefix, text):
    return "".join(prefix + line for line in text.splitlines(keepends=True))


def test_record_92_is_published(capsys):
    result, _ = compared(capsys, *example("record92-8xh100"))
    record = result["groups"][1]
    assert record["loss"] == {"n": 18, "mean": 3.27731, "sd": 0.00099}
    assert "record 92, KellerJordan" in record["credit"]
    assert result["comparisons"][0]["verdict"].endswith("faster (p < 0.01)")


@needs_shared
def test_record_92_has_its_runs_figures(capsys):
    rows = list(csv.DictReader((SHARED / "logs" / "record92_final.csv").read_text().splitlines()))
    record = compared(capsys, "record92-8xh100")[0]["groups"][0]
    for key, column, scale, digits in (("loss", "val_loss", 1, 5), ("time_s", "train_time_ms", 1000, 2)):
        values = [float(row[column]) / scale for row in rows]
        assert list(record[key].values()) == [18, round(stats.tmean(values), digits), round(stats.tstd(values), digits)]


def test_a_run_counts_once_however_many_copies_there_are(capsys):
    losses = [3.276, 3.2775, 3.279]
    for seed, loss in enumerate(losses):
        text = log_text(loss, seed=seed, run_id=f"r{seed}")
        steps = text[text.index("step:0") :].splitlines(keepends=True)
        put(Path(f"g/r{seed}.txt"), text)
        put(Path(f"g/r{seed}.txt.gz"), gzip.compress(text.encode()))
        put(Path(f"g/a{seed}.out"), prefixed("0: ", "".join(steps)))
        put(Path(f"g/before-requeue{seed}.out"), f"Log: logs/r{seed}.txt\n" + "".join(steps[:2]))
        put(Path(f"g/after-requeue{seed}.out"), "".join(steps[2:]))
    result, err = compared(capsys, "g")
    assert [run["file"] for run in result["groups"][0]["runs"]] == ["g/r0.txt", "g/r1.txt", "g/r2.txt"]
    expected = stats.ttest_1samp(losses, 3.28, alternative="less").pvalue
    assert result["groups"][0]["p_below_target"] == pytest.approx(expected)
    assert "skipped g/a1.out: a copy of the run in g/r1.txt" in err
    assert "hold copies of the same run" in compared(capsys, "g", "g/a0.out")[0]["warnings"][-1]


def test_runs_that_only_end_alike_are_no_copies(capsys):
    put(Path("g/a.txt"), log_text(3.25, seed=1))
    put(Path("g/other-seed.txt"), log_text(3.25, seed=2))
    put(Path("g/other-curve.txt"), log_text(3.25).replace("3.7500", "3.7501"))
    put(Path("g/other-time.txt"), log_text(3.25, 2.5, seed=1))
    result, _ = compared(capsys, "g")
    assert result["groups"][0]["loss"]["n"] == 4
    assert result["warnings"] == ["g repeats a seed with the same loss, which makes the loss look surer than it is"]


def test_only_real_differences_of_settings_are_reported_and_split(capsys):
    incidental = ("run_id", "out", "data", "tokenizer", "init_from", "wandb_project", "metrics_every", "val_every")
    put(Path("logs/a.txt"), log_text(3.2, seed=1, lr=1.0, **dict.fromkeys(incidental, "a")))
    put(Path("logs/b.txt"), log_text(3.3, seed=2, lr=1, newer=5, **dict.fromkeys(incidental, "b")))
    assert compared(capsys, "logs")[0]["warnings"] == []
    put(Path("logs/c.txt"), log_text(3.9, seed=3, lr=2))
    result, _ = compared(capsys, "logs")
    assert result["warnings"] == ["logs holds runs of different settings or data (lr 1 or 2); they are kept apart"]
    assert [(g["name"], g["loss"]["mean"]) for g in result["groups"]] == [("logs lr=1", 3.25), ("logs lr=2", 3.9)]
    put(Path("logs/c.txt"), log_text(3.9, source="import sys\n"))
    assert compared(capsys, "logs")[0]["warnings"][0].startswith("logs mixes runs of different sources")
    assert [g["loss"]["mean"] for g in compared(capsys, *example("--split"))[0]["groups"]] == [3.25, 3.9]


@pytest.mark.parametrize(
    ("cause", "one", "other"),
    [
        (
            "training_data",
            {"more": "Training data: crc32 01\n"},
            {"more": "Training data: crc32 02\n"},
        ),
        ("initial_weights", {"more": "Initial weights: checksum 1\n"}, {"more": "Initial weights: checksum 2\n"}),
        ("validation_data", {}, {"validation": "2 tokens"}),
        ("data", {"more": "Training data: 9\n", "data": "a"}, {"more": "Training data: 9\n", "data": "b"}),
    ],
)
def test_runs_on_other_data_or_from_other_weights_are_kept_apart(cause, one, other, capsys):
    for seed, (loss, options) in enumerate([(3.2, one), (3.3, one), (3.9, other)]):
        put(Path(f"logs/{seed}.txt"), log_text(loss, seed=seed, **options))
    result, _ = compared(capsys, "logs")
    assert [group["loss"]["mean"] for group in result["groups"]] == [3.25, 3.9]
    assert f"different settings or data ({cause} " in result["warnings"][-1]


def test_a_run_that_was_resumed_on_other_hardware_has_no_comparable_time(capsys):
    group("a", [3.2, 3.21, 3.22]), group("b", [4.2, 4.211, 4.222], (1.0, 1.011, 1.032))
    log = Path("b/0.txt")
    put(log, log.read_text().replace("step:10/", "resumed from step 5; Hardware: 8 x H100; Kernels: any\nstep:10/"))
    result, _ = compared(capsys, "a", "b")
    assert result["groups"][1]["runs"][0]["hardware"] == "1 x CPU and 8 x H100"
    assert result["comparisons"][0]["verdict"].endswith("time not comparable")


def test_a_change_without_effect_is_called_that(capsys):
    names = group("a", [3.2, 3.21, 3.22]), group("b", [3.2, 3.21, 3.22], (2.1, 1.9, 2.04))
    assert compared(capsys, *names)[0]["comparisons"][0]["verdict"].startswith("identical loss; ")


def test_rows_fit_a_terminal_however_long_the_names_and_many_the_groups(capsys):
    names = [group(f"{'a-long-way-down/' * 9}{i}", [3.2, 3.3 + i / 100, 3.4], hardware=f"{i} x CPU") for i in range(12)]
    compare.run(names)
    tables, _, notes = capsys.readouterr().out.rpartition("\n\n")
    assert max(map(len, tables.splitlines())) <= 200
    assert all(f"[{i}] ..." in tables and f"[{i}] is {name}\n" in notes for i, name in enumerate(names, 1))


def test_a_diff_writes_terminal_codes_out(capsys):
    put(Path("a.txt"), log_text(3.2)), put(Path("b.txt"), log_text(3.3, source="import os\n\tx = 2  # \x1b[2K\n"))
    compare.run(["a.txt", "b.txt", "--diff"])
    assert "+\tx = 2  # \\x1b[2K\n" in capsys.readouterr().out


def test_two_points_are_not_drawn_as_a_curve(monkeypatch):
    drawn = []
    monkeypatch.setattr(plot, "_save", lambda figure, path: drawn.extend(figure.axes[0].lines))
    (
        put(Path("two.txt"), LOG),
        put(Path("three.txt"), LOG.replace("step:5/", "step:2/10 val_loss:5 train_time:1ms\nstep:5/")),
    )
    plot.plot([groups.read_group(name, print) for name in ("two.txt", "three.txt")], 9, Path("a.png"))
    assert [(len(line.get_xdata()), line.get_linestyle()) for line in drawn] == [(2, "None"), (3, "-")]


@pytest.mark.parametrize(
    ("runs", "options", "verdict"),
    [
        (3, {}, "higher loss (p < 0.01); faster (p < 0.01)"),
        (3, {"hardware": "8 x H100"}, "higher loss (p < 0.01); time not comparable"),
        (3, {"validation": "2 tokens"}, "loss not comparable; faster (p < 0.01)"),
        (2, {}, "higher loss (p < 0.01); too few distinct runs to judge time"),
    ],
)
def test_a_verdict_claims_only_what_the_runs_allow(runs, options, verdict, capsys):
    base = group("a", [3.2, 3.21, 3.22][:runs])
    other = group("b", [4.2, 4.211, 4.222][:runs], (1.0, 1.011, 1.032), **options)
    assert compared(capsys, base, other)[0]["comparisons"][0]["verdict"] == verdict


def test_many_comparisons_are_corrected(capsys):
    base = [3.27, 3.29, 3.25]
    others = {"b": [3.262, 3.283, 3.24], "c": [3.264, 3.283, 3.239], "d": [3.265, 3.284, 3.239]}
    b, c, d = (stats.ttest_rel(losses, base).pvalue for losses in others.values())
    names = [group(name, losses) for name, losses in ({"a": base} | others).items()]
    comparisons = compared(capsys, *names)[0]["comparisons"]
    assert b < c < 0.05 < d < 2 * c
    assert [x["loss"]["p_corrected"] for x in comparisons] == pytest.approx([3 * b, 2 * c, 2 * c])
    assert [x["verdict"].split()[0] for x in comparisons] == ["lower", "no", "no"]
    assert compared(capsys, "a", "c")[0]["comparisons"][0]["verdict"].startswith("lower loss")


PREFIXES = ["[default0]:", "[rank0]: ", "0: ", " 0: [default0]:", "node01: ", "[1,0]<stdout>:", "[12:00:01] ",
            "2027-01-15T12:00:01.5Z ", "trainer-1  | "]  # fmt: skip


@pytest.mark.parametrize("prefix", PREFIXES)
def test_a_launchers_prefix_changes_nothing(prefix):
    resumed = LOG.replace("step:10/10", "step:7/10 train_time:1ms\nresumed from step 5\nstep:6/10 a:1\nstep:10/10")
    assert read_log(put(Path("a"), prefixed(prefix, resumed))) == read_log(put(Path("a"), resumed))
    (run,) = read_log(put(Path("a"), prefixed(prefix, resumed[resumed.index("Running") :].replace("=" * 100, ""))))
    assert (run.final[:2], run.hardware, run.seed, run.peak_memory_mib) == ((3.25, 2.0), "1 x CPU", 1, 7)


def test_the_processes_of_one_file_are_told_apart():
    outputs = [prefixed("0: ", CONSOLE), prefixed("1: ", CONSOLE), prefixed("2: ", CONSOLE.replace("3.25", "3.5"))]
    turns = zip(*(text.splitlines(keepends=True) for text in outputs), strict=True)
    runs = read_log(put(Path("a"), "".join(line for turn in turns for line in turn)))
    assert [run.final.loss for run in runs] == [3.25, 3.5]


@pytest.mark.parametrize("suffix", ["gz", "bz2", "xz", "zst"])
def test_a_compressed_log_is_read_and_a_cut_one_is_named(suffix, tmp_path, capsys, monkeypatch):
    path = tmp_path / f"a.txt.{suffix}"
    with xopen(path, "w", threads=0) as file:
        file.write(LOG)
    assert compared(capsys, tmp_path)[0]["groups"][0]["loss"]["mean"] == 3.25
    put(path, path.read_bytes()[:-20])
    assert f"cannot read {path}: its compression is damaged" in refusal(compare.main, monkeypatch, capsys, path)


def test_a_stray_file_is_not_read_whole(capsys, monkeypatch):
    put(Path("g/a.txt"), LOG.replace("step:10/", "\0" * 5000 + "step:10/"))  # the hole that a node's crash leaves
    os.truncate(put(Path("g/core"), b"\x7fELF"), 1 << 30)
    put(Path("g/corpus.txt"), "Some words.\n" * 1_000_000)
    monkeypatch.setattr(logs, "_STEP_WITHIN", 100_000)
    tracemalloc.start()
    found = groups.read_group("g", print)
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert [run.final.loss for run in found.runs] == [3.25] and peak < 8 << 20
    message = refusal(compare.main, monkeypatch, capsys, "g/core")
    assert "binary" in message and "UTF-8" not in message
    monkeypatch.setattr(files, "_LONGEST_TEXT", 10_000)
    assert "too long" in refusal(compare.main, monkeypatch, capsys, put(Path("long"), CONSOLE * 100))


@pytest.mark.parametrize("line", ["s:{0} tel:3.500000\n", "step:{0}/9999 val_loss:3.5\nresumed from step {0}\n"])
def test_the_work_is_linear_in_a_logs_length(line):
    def lines_of_python(count):
        path = put(Path("a"), "".join(map(line.format, range(count))))
        events = []
        previous = sys.gettrace()
        sys.settrace(trace := lambda *_: events.append(1) or trace)
        try:
            compare.report.describe_group(groups.read_group(str(path), print))
        finally:
            sys.settrace(previous)
        return len(events)

    lines_of_python(2)  # imports
    assert lines_of_python(400) < 4.5 * lines_of_python(100)


METRICS = (
    '{"step": 0, "train_time": 0, "val_loss": 10.8}\n'
    '{"step": 5, "train_time": 1.0, "train_loss": 4, "grad_norm/head": 0.5, "grad_norm/$x^$": 2}\n'
    '{"step": 10, "train_time": 2.0, "train_loss": 3.5, "grad_norm/head": null}\n'
    '{"step": 11, "train_time": 2.2, "train_loss": 1'
)


def test_metrics_are_plotted_and_a_runs_folder_is_passed_over(capsys, monkeypatch):
    put(Path("logs/idea.txt"), LOG)
    put(Path("logs/idea/metrics.jsonl"), METRICS)
    for name in ("idea/.lock", "idea/step_000010.pt", "idea/wandb/debug.log", "idea/wandb/a.txt", "new/.lock", ".lock"):
        put(Path("logs", name), CONSOLE.replace("3.25", "1") if "wandb" in name else "")
    for name in ("logs", "logs/idea", "logs/idea/metrics.jsonl"):
        result, err = compared(capsys, name)
        assert ([run["file"] for run in result["groups"][0]["runs"]], err) == (["logs/idea.txt"], "")

    figures, save = [], plot._save
    monkeypatch.setattr(plot, "_save", lambda figure, path: figures.append(figure) or save(figure, path))
    assert compared(capsys, *example("--metric"))[1] == ""
    drawn = {panel.get_title(): panel.lines[0].get_xydata().ravel().tolist() for panel in figures[0].axes}
    assert drawn == {
        "train_loss": [5, 4, 10, 3.5],
        "grad_norm/$x^$": [5, 2],
        "grad_norm/head": pytest.approx([5, 0.5, 10, math.nan], nan_ok=True),
    }
    assert Path("idea.png").read_bytes().startswith(b"\x89PNG")

    message = refusal(compare.main, monkeypatch, capsys, "logs", "--plot", "a.png", "--metric", "lr/*")
    assert message.endswith("there are grad_norm/$x^$, grad_norm/head, train_loss, train_time, val_loss")
    assert "add --plot" in refusal(compare.main, monkeypatch, capsys, "logs", "--metric", "val_loss")


@pytest.mark.skipif(not Path("/dev/full").exists(), reason="needs a device that is always full")
def test_a_full_disk_is_called_that(capsys, monkeypatch):
    def full(path, content):
        path.write_text("half")
        raise OSError(28, "No space left on device")

    put(Path("kept.md"), "old")
    with monkeypatch.context() as patch, pytest.raises(files.UsageError, match="kept.md: the disk is full"):
        patch.setattr(Path, "write_bytes", full)
        files.write_whole(Path("kept.md"), b"new")
    assert [path.read_text() for path in Path().iterdir()] == ["old"]
    with open("/dev/full", "w") as output, monkeypatch.context() as patch:
        patch.setattr(sys, "stdout", output)
        assert "the output: the disk is full" in refusal(compare.main, monkeypatch, capsys, "record92-8xh100")


def test_an_output_that_is_not_utf8_gets_escapes(monkeypatch):
    monkeypatch.setattr(sys, "argv", ["compare", group("日本", [3.2, 3.3])])
    monkeypatch.setattr(sys, "stdout", io.TextIOWrapper(io.BytesIO(), "ascii"))
    assert compare.main() == 0
    assert rb"\u65e5\u672c" in sys.stdout.buffer.getvalue()


@pytest.mark.parametrize("package", ["scipy", "matplotlib", "xopen"])
def test_a_missing_package_is_named(package, capsys, monkeypatch):
    monkeypatch.setitem(sys.modules, package, None)
    message = refusal(compare.main, monkeypatch, capsys, put(Path("a.txt"), LOG), "--plot", "a.png")
    assert message.endswith(f"pip install {package}")


def test_best_takes_a_run_where_it_should_have_stopped(tmp_path, capsys):
    overfitted = log_text(3.0).replace("val_loss:3.0000", "val_loss:4.9000")
    unfinished = log_text(2.0).partition("step:10/10")[0]
    logs = [put(tmp_path / f"{i}.txt", text) for i, text in enumerate((overfitted, log_text(3.2), unfinished))]
    runs = [group["runs"][0] for group in compared(capsys, *logs, "--best")[0]["groups"]]
    found = [(run["final_val_loss"], run["train_time_s"], run["steps"]) for run in runs]
    assert found == [(3.5, 1.0, 5), (3.2, 2.0, 10), (None, None, 10)]

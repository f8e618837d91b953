"""The ways in: ./run.sh, the tools by their paths, and the benchmark."""

import json
import os
import subprocess

import pytest
from support import ENV, ROOT, command, run, toy_flags, write_data

from tools import bench


def test_run_sh_trains_and_refuses_in_one_line(data, tmp_path):
    line = [ROOT / "run.sh", *toy_flags(data=data, run_id="x", depth=2)]
    subprocess.run(line, cwd=tmp_path, env=ENV, check=True)
    assert (
        "Command: python " in (tmp_path / "logs" / "x.txt").read_text().split("=" * 100)[1]
    )  # one process needs no more
    again = subprocess.run(line, cwd=tmp_path, env=ENV, capture_output=True, text=True)
    assert again.returncode == 1 and "Traceback" not in again.stderr
    assert "belongs to an earlier run" in again.stderr.splitlines()[-1]


@pytest.mark.slow
def test_run_sh_ends_a_tiny_run_on_text_with_a_sample(tmp_path):
    data = write_data(tmp_path / "data", vocab=50257)
    line = [ROOT / "run.sh", *toy_flags(data=data, vocab_size=50257, depth=2, steps=4, val_tokens=64)]
    done = subprocess.run(line, cwd=tmp_path, env=ENV, capture_output=True, text=True, check=True)
    assert done.stdout.partition("A sample:\n")[2].startswith("The")


@pytest.mark.parametrize("name", ["export", "sweep", "score_sweep"])  # the other tools are started so by their tests
def test_a_tool_starts_by_its_path_from_any_folder(name, tmp_path):
    assert run(f"tools/{name}.py", "--help", cwd=tmp_path).stdout.startswith(f"usage: {name}.py")


def test_a_reader_that_leaves_early_gets_no_error(data):
    for line in (
        command("tools/compare.py", "record88-8xh100"),
        command("train_gpt.py", *toy_flags(data=data), "--dry-run"),
    ):
        reader, writer = os.pipe()
        os.close(reader)
        done = subprocess.run(line, stdout=writer, stderr=subprocess.PIPE, env=ENV)
        os.close(writer)
        assert (done.returncode, done.stderr) == (141, b"")


def test_the_benchmark_holds_us_against_the_baseline(capsys):
    bench.run([*toy_flags(depth=2), "--baseline", "--pairs", "1", "--json"])
    result = json.loads(capsys.readouterr().out)
    ours, theirs = (
        sum(s["steps"] * s[key] for s in result["stages"]) for key in ("ms_per_step", "baseline_ms_per_step")
    )
    assert result["speedup_over_baseline"] == pytest.approx(theirs / ours)
    assert "speedup_over_baseline" in bench.render(result)

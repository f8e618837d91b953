"""What users do around a run, on the emulated H100."""

import json
import os
import re
import signal
import time
from pathlib import Path

import pytest
from emulate import finish
from emulated import MAIN_MODEL, emulate, machine, run_check, small_flags
from support import ROOT, multilingual_shards, run, val_losses

from tools.node import gpu_check


def wait_for(condition, processes):
    while not condition():
        assert all(process.poll() is None for process in processes), "it ended too soon"
        time.sleep(0.05)


def text_of(path):
    return path.read_text() if path.exists() else ""


@pytest.fixture(scope="module")
def text_data(tmp_path_factory):
    """The project's own docs, with a tokenizer of 512 ids."""
    folder = tmp_path_factory.mktemp("text")
    paragraphs = [text for page in sorted((ROOT / "docs").glob("*.md")) for text in page.read_text().split("\n\n")]
    (folder / "docs.jsonl").write_text("".join(json.dumps({"text": text}) + "\n" for text in paragraphs))
    run("data/prepare.py", folder / "docs.jsonl", "--train-tokenizer", 512, "--out", folder / "shards")
    return folder / "shards"


def test_a_run_is_stopped_resumed_scored_sampled_exported_and_fine_tuned(text_data, tmp_path):
    flags = small_flags(
        f"{MAIN_MODEL} --no-compile --data {text_data} --repeat-data --steps 8 --candidates 256 384 384"
    )
    flags += ["--out", tmp_path, "--checkpoint-at-end"]
    emulate("train_gpt.py", *flags, "--run-id", "whole", options=("--ranks", 2))

    # As ./run.sh starts it: under the real torchrun, on all GPUs.
    log = tmp_path / "stopped.txt"
    line = [ROOT / "tools" / "node" / "launch.py", *flags, "--run-id", "stopped"]
    with machine("--ranks", 0, "--gpus", 2).started([*map(str, line)]) as processes:
        wait_for(lambda: "\nstep:1/8" in text_of(log), processes)
        processes[0].terminate()
        assert finish(processes) == 128 + signal.SIGTERM
    assert "2 x Emulated H100" in log.read_text() and 8 not in val_losses(log)
    emulate("train_gpt.py", "--resume", tmp_path / "stopped", options=("--ranks", 2))
    whole, resumed = (text_of(tmp_path / name / "metrics.jsonl").splitlines() for name in ("whole", "stopped"))
    for one, other in zip(map(json.loads, whole), map(json.loads, resumed), strict=True):
        same = [name for name in one if re.match("train_loss|val_loss|grad_norm|update_norm", name)]
        assert [one[name] for name in same] == [other[name] for name in same]
    assert not re.search("^not (using|compiling)", log.read_text(), re.MULTILINE)

    final_loss = val_losses(log)[8]
    scored = emulate("tools/evaluate.py", tmp_path / "stopped", "--loop-passes", 2, 3)
    assert "FlashAttention-3" in scored
    assert float(re.findall(r"val_loss:(\S+)", scored)[0]) == pytest.approx(final_loss, abs=1e-3)

    greedy = tmp_path / "stopped", "--prompt", "The loop", "--tokens", 6, "--temperature", 0
    sampled = emulate("tools/sample.py", *greedy)
    assert sampled.startswith("The loop") and "not using" not in sampled
    in_float32 = emulate("tools/sample.py", *greedy, "--precision", "fp32", "--loop-until", 0.1)
    assert in_float32.startswith(run("tools/sample.py", *greedy, "--precision", "fp32", "--loop-until", 0.1).stdout)

    emulate("tools/export.py", tmp_path / "stopped", "--out", tmp_path / "exported")
    assert "generated 4" in emulate("tests/emulated/exported_on_gpu.py", tmp_path / "exported")

    emulate("train_gpt.py", "--init-from", tmp_path / "stopped", "--steps", 4, "--out", tmp_path, "--run-id", "tuned")
    assert val_losses(tmp_path / "tuned.txt")[0] == pytest.approx(final_loss, abs=1e-3)


def test_one_gpu_trains_with_no_process_group(tmp_path):
    emulate(
        "tools/node/launch.py", *small_flags("--depth 2 --no-compile --steps 4"), "--out", tmp_path, "--run-id", "x"
    )
    assert "\nCommand: python train_gpt.py " in (tmp_path / "x.txt").read_text() and 4 in val_losses(tmp_path / "x.txt")


def test_a_vocabulary_past_16_bits_agrees_with_the_cpu(tmp_path):
    shards = multilingual_shards(tmp_path)
    run_check(f"--preset pr393 --depth 4 --no-compile --steps 4 --data {shards} --repeat-data --val-tokens 256")


def test_clipped_gradients_agree_with_the_cpu_on_two_ranks():
    run_check("--preset pr393 --depth 3 --no-compile --steps 6 --grad-clip 0.01", "--ranks", 2)


def test_every_part_of_gpu_check_runs_to_its_end(tmp_path):
    emulate("tools/node/gpu_check.py", "--small", "--out", tmp_path, "--", "--no-compile", "--depth", 2, "--steps", 10)
    parts = json.loads((tmp_path / "parts.json").read_text())
    assert list(parts) == list(gpu_check.PARTS)
    assert all(part["passed"] and part["hardware"] == "Emulated H100" for part in parts.values())
    assert "pair mask: applied" in parts["mask"]["output"] and len(list(tmp_path.iterdir())) == 8
    assert "ngram.table" in parts["gradients"]["output"] and "loop.gate" in parts["gradients"]["output"]


def descendants(pid):
    children = Path(f"/proc/{pid}/task/{pid}/children").read_text().split()
    return [found for child in map(int, children) for found in (child, *descendants(child))]


def is_running(pid):
    status = text_of(Path(f"/proc/{pid}/stat"))
    return bool(status) and status.rpartition(")")[2].split()[0] != "Z"


@pytest.mark.parametrize("number", [signal.SIGTERM, signal.SIGKILL], ids=lambda number: number.name)
def test_gpu_check_leaves_its_figures_and_no_process(number, tmp_path):
    line = [ROOT / "tools" / "node" / "gpu_check.py", "--small", "--out", tmp_path, "--", "--no-compile", "--depth", 2]
    with machine("--ranks", 0).started([*map(str, line)]) as processes:
        wait_for(lambda: "ms per step" in text_of(tmp_path / "output.txt"), processes)
        started = descendants(processes[0].pid)
        os.kill(processes[0].pid, number)
        assert finish(processes) == 128 + number
    time.sleep(0.5)
    assert started and not any(map(is_running, started))
    assert json.loads((tmp_path / "figures.json").read_text())["pr393"]["stages"][0]["ms_per_step"] > 0
    assert "Stopped before its end" in (tmp_path / "README.md").read_text()


def test_the_benchmark_on_two_ranks_and_beside_its_baseline():
    flags = [*gpu_check.SMALL.split(), "--no-compile", "--depth", 2, "--pairs", 1, "--steps", 4]
    assert "speedup_over_baseline" in emulate("tools/bench.py", *flags, "--preset", "record88", "--baseline")
    on_two = emulate("tools/bench.py", *flags, "--ngram-rows", 8192, options=("--ranks", 2))
    assert "2 x Emulated H100" in on_two and "not using" not in on_two

"""What needs a GPU, and the rehearsal of `./run.sh gpu-check` where there is none."""

import json
import subprocess

import pytest
import torch
from support import ENV, ROOT, run, toy_flags, val_losses

from tools.node import gpu_check
from tools.node.device_checks import CHECKS, GPU, KernelChecks

needs_gpu = pytest.mark.skipif(not GPU, reason="needs a GPU")


@needs_gpu
@pytest.mark.parametrize("check", CHECKS)
def test_fast_kernels(check):
    getattr(KernelChecks(full=True), check)()  # it raises if the kernel is beyond its bound


@needs_gpu
def test_nccl_run_agrees_with_the_cpu_and_resumes_there(data, tmp_path):
    flags = toy_flags(preset="tiny", data=data, out=tmp_path, checkpoint_every=5)
    run("train_gpt.py", *flags, "--run-id", "cpu")
    run("train_gpt.py", *flags, "--run-id", "gpu", "--device", "cuda", ranks=min(2, torch.cuda.device_count()))
    run("train_gpt.py", "--resume", tmp_path / "gpu" / "step_000005.pt", "--device", "cpu", "--run-id", "moved")
    expected = val_losses(tmp_path / "cpu.txt")
    assert val_losses(tmp_path / "gpu.txt") == pytest.approx(expected, abs=1e-3)
    assert val_losses(tmp_path / "moved.txt")[12] == pytest.approx(expected[12], abs=1e-3)


@pytest.mark.slow
@pytest.mark.skipif(GPU, reason="with a GPU it is no rehearsal")
def test_gpu_check_rehearses_on_a_cpu(tmp_path):
    offline = ENV | {"HF_HUB_OFFLINE": "1", "HF_HOME": str(tmp_path / "empty"), "HF_HUB_CACHE": str(tmp_path / "empty")}
    line = [ROOT / "run.sh", "gpu-check", "--out", tmp_path, "--", "--mlp-dim", "48"]
    done = subprocess.run(line, env=offline, capture_output=True, text=True)
    assert done.returncode == 0, done.stdout + done.stderr
    readme, figures = (tmp_path / "README.md").read_text(), json.loads((tmp_path / "figures.json").read_text())
    assert readme.count(": passed\n") == readme.count("a rehearsal") == len(gpu_check.PARTS) == 10
    assert list(figures) == ["pr393", "share", "share_no_graphs", "loop", "record92", "bench"]
    assert len(list(tmp_path.iterdir())) == 8
    assert figures["loop"]["settings"]["loop_carry"] == "restart" and "step time against pr393" in readme
    bench = figures["bench"]
    assert bench["settings"]["mlp_dim"] == 48
    assert bench["settings"]["loop_passes"] == 1 and bench["ratio_to_record88"] is None and bench["top_kernels"]
    assert [stage["tokens_per_step"] for stage in bench["stages"]] == [384, 768, 1152, 1152]
    assert bench["projected_s"] == pytest.approx(sum(s["steps"] * s["ms_per_step"] for s in bench["stages"]) / 1000)
    assert sum(stage["steps"] for stage in bench["stages"]) == bench["settings"]["steps"]


@pytest.mark.slow
def test_a_part_that_is_not_finite_fails_keeps_its_output_and_is_tried_again(tmp_path):
    assert gpu_check.run(["loop", "--out", str(tmp_path), "--", "--depth", "2", "--muon-lr", "1e18"]) == 1
    readme = (tmp_path / "README.md").read_text()
    assert "loop: FAILED" in readme and readme.count("error: the training loss is nan") == 3
    assert readme.index("Again with --no-compile:") < readme.index("Again with --no-compile --no-cuda-graphs --prec")


def test_a_retry_leaves_the_first_attempts_figures(tmp_path, monkeypatch):
    def bench_whose_profiler_fails(check, script, _, saved, *flags, before_line):
        saved.write_text(json.dumps({"retried": "--precision" in flags}))
        raise gpu_check.tg.UsageError("the profiler failed")

    monkeypatch.setattr(gpu_check.Check, "python", bench_whose_profiler_fails)
    assert gpu_check.run(["pr393", "--out", str(tmp_path)]) == 1
    figures = json.loads((tmp_path / "figures.json").read_text())
    assert figures["pr393"] == {"retried": False} and figures["pr393, attempt 3"] == {"retried": True}


def test_the_deadline_ends_a_part_and_skips_the_rest(tmp_path):
    assert gpu_check.run(["bench", "loop", "--out", str(tmp_path), "--deadline", "0.3"]) == 1
    parts = json.loads((tmp_path / "parts.json").read_text())
    assert "ran out of time" in parts["bench"]["output"] and parts["loop"]["output"].startswith("Not run")

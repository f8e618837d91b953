"""Below the emulator: does the assembler keep every FP8 byte? CUDA 12's does not (triton-lang/triton#11111)."""

import json
import subprocess
from pathlib import Path

import pytest
from emulate import CACHE, TORCH, install
from emulated import OLDEST_TORCH, run_check
from support import ENV

IN_TWO_LAYOUTS = {"_experts_kernel", "_rope_backward_kernel"}


def assembled(arch, torch=TORCH, **env):
    """The assembler's version, and what a thread of each kernel stores."""
    line = [install(torch), Path(__file__).with_name("fp8_kernels.py"), str(arch)]
    env = ENV | {"TRITON_CACHE_DIR": str(CACHE / "machine-code")} | env
    done = subprocess.run(line, env=env, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr[-4000:]
    result = json.loads(done.stdout)
    return result["assembler"], result["kernels"]


def ptxas_12():
    """Triton's own."""
    (path,) = install(TORCH).parents[1].glob("lib/*/site-packages/triton/backends/nvidia/bin/ptxas")
    return str(path)


@pytest.mark.parametrize(("arch", "torch"), [(90, TORCH), (89, TORCH), (90, OLDEST_TORCH)])
def test_every_fp8_byte_reaches_its_store(arch, torch):
    assembler, kernels = assembled(arch, torch)
    assert assembler.startswith("13.")
    assert [kernel for kernel in kernels if kernel["stored"] != kernel["wanted"]] == []
    names = IN_TWO_LAYOUTS | {"loss_kernel"} | ({"_fp8_hidden_kernel"} if arch == 90 else set())
    for size in ("trial", "full"):
        assert {kernel["kernel"] for kernel in kernels if kernel["size"] == size} == names


@pytest.mark.parametrize("arch", [90, 89])
def test_cuda_12s_assembler_loses_some(arch):
    assembler, kernels = assembled(arch, TRITON_PTXAS_PATH=ptxas_12())
    lost = [kernel for kernel in kernels if kernel["stored"] != kernel["wanted"]]
    assert assembler == "12.8" and {kernel["kernel"] for kernel in lost} == IN_TWO_LAYOUTS
    assert dict(kernel="_experts_kernel", size="full", stored=104, wanted=128) in lost


@pytest.mark.parametrize("flags", ["", "--no-triton-transpose"])
def test_with_that_assembler_a_run_goes_without_those_kernels(flags, monkeypatch):
    monkeypatch.setitem(ENV, "TRITON_PTXAS_PATH", ptxas_12())
    printed = run_check(f"--depth 3 --no-compile --steps 4 {flags}", status=1)
    failures = [line.partition(" (")[0] for line in printed.splitlines() if line.startswith("FAILED")]
    left_off = ["the Triton QK-norm and RoPE", "FP8 in the experts", *(["FP8"] if flags else [])]
    assert failures == [f"FAILED: not using {name}" for name in left_off]
    assert "assembled by ptxas 12.8" in printed and "; using the Triton experts" in printed

"""What ./run.sh does about an NVIDIA GPU before a run: see that torch can use it, and get FlashAttention-3."""

import importlib.util
import os
import re
import shutil
import subprocess
import sys
from pathlib import Path

import torch

import train_gpt as tg

from ..common.cli import note

_OWN_VENV = Path(__file__).resolve().parents[2] / ".venv"
_OLDEST_DRIVER = {"12": 525, "13": 580}  # by CUDA's major version


def require_usable_gpu() -> None:
    """With a GPU that torch cannot use, a run would fall back to the CPU in silence."""
    hidden = os.environ.get("CUDA_VISIBLE_DEVICES") in ("", "-1")
    if hidden or not shutil.which("nvidia-smi") or torch.cuda.is_available():
        return
    report = subprocess.run(["nvidia-smi"], capture_output=True, text=True, errors="replace")
    found = re.search(r"Driver Version: *(\S+).*CUDA Version: *((\d+)\.\d+)", report.stdout)
    if report.returncode or not found:  # the tool is installed, but there is no working driver and so no GPU
        return
    driver, driver_cuda, driver_major = found.groups()
    torch_major = (torch.version.cuda or "").partition(".")[0]
    other_torch = f"a build of torch for CUDA {driver_cuda} or older (pytorch.org/get-started)"
    if not torch_major:
        problem = f"torch {torch.__version__} was built without CUDA; install {other_torch}"
    elif int(torch_major) > int(driver_major):
        newer = f"{_OLDEST_DRIVER[torch_major]} or later" if torch_major in _OLDEST_DRIVER else "a newer one"
        problem = (
            f"its driver, {driver}, is too old for torch's CUDA {torch.version.cuda}; get {newer}, or {other_torch}"
        )
    else:
        problem = f"torch {torch.__version__} cannot open it; check CUDA_VISIBLE_DEVICES"
    raise tg.UsageError(f"there is an NVIDIA GPU, but {problem}. To use the CPU, set CUDA_VISIBLE_DEVICES=")


def try_flash_attention_3() -> None:
    """On an H100, install it into run.sh's own environment, or say how. The run goes on without it."""
    if torch.cuda.get_device_capability()[0] != 9 or importlib.util.find_spec("flash_attn_interface"):
        return
    # PyTorch publishes it on its own index, with a build for each version of CUDA.
    index = f"https://download.pytorch.org/whl/cu{str(torch.version.cuda).replace('.', '')}"
    install = ["pip", "install", "--no-deps", "--only-binary=:all:", "--index-url", index, "flash-attn-3"]
    if Path(sys.prefix).resolve() == _OWN_VENV.resolve():
        note("Installing FlashAttention-3")
        patience = ["--quiet", "--retries", "0", "--timeout", "10"]
        if subprocess.run([sys.executable, "-m", *install, *patience], capture_output=True).returncode == 0:
            return
    note(f"note: going on without FlashAttention-3, which is faster; to get it: {' '.join(install)}")

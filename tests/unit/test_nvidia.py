"""What run.sh does about a GPU, with a stand-in for nvidia-smi and for pip."""

import subprocess
import sys

import pytest
import torch

import train_gpt as tg
from tools.node import launch, nvidia


@pytest.fixture
def driver(tmp_path, monkeypatch):
    script = tmp_path / "nvidia-smi"
    script.write_text("#!/bin/sh\necho '| NVIDIA-SMI 550.54   Driver Version: 550.54   CUDA Version: 12.4 |'\n")
    script.chmod(0o755)
    monkeypatch.setenv("PATH", str(tmp_path))
    monkeypatch.delenv("CUDA_VISIBLE_DEVICES", raising=False)
    monkeypatch.setattr(torch.cuda, "is_available", lambda: False)


@pytest.mark.parametrize(
    ("cuda", "words"),
    [("13.0", "550.54, is too old .* 580 or later, or a build of torch for CUDA 12.4"), (None, "built without CUDA")],
)
def test_a_gpu_that_torch_cannot_use_stops_the_run(cuda, words, driver, monkeypatch):
    monkeypatch.setattr(torch.version, "cuda", cuda)
    with pytest.raises(tg.UsageError, match=words):
        launch.run([])
    with pytest.raises(tg.UsageError, match="no shards match"):  # asked for, the CPU will do
        launch.run(["--device", "cpu", "--data", "nowhere"])


@pytest.mark.parametrize(("own_venv", "status", "noted"), [(True, 0, False), (True, 1, True), (False, None, True)])
def test_flash_attention_3_is_tried_only_in_our_own_environment(own_venv, status, noted, monkeypatch, capsys):
    commands = []

    def pip(command, **options):
        commands.append(command)
        return subprocess.CompletedProcess(command, status)

    monkeypatch.setattr(torch.cuda, "get_device_capability", lambda: (9, 0))
    monkeypatch.setattr(nvidia.importlib.util, "find_spec", lambda name: None)
    monkeypatch.setattr(sys, "prefix", str(nvidia._OWN_VENV) if own_venv else "/usr")
    monkeypatch.setattr(subprocess, "run", pip)
    nvidia.try_flash_attention_3()
    assert ["flash-attn-3" in command for command in commands] == [True] * own_venv
    assert ("going on without" in capsys.readouterr().err) == noted

"""The commands as pip installs them, from a wheel that it builds from a git URL, with no checkout in reach."""

import json
import shutil
import subprocess
import sys

import pytest
from forks import OTHERS, write_fork
from support import ENV, ROOT, toy_flags, val_losses

from looped_nanogpt.source import full_source

pytestmark = pytest.mark.slow

EXTRAS = ("tensorboard", "wandb", "tokenizers", "safetensors", "matplotlib", "scipy")


@pytest.fixture(scope="module")
def site(tmp_path_factory):
    folder = tmp_path_factory.mktemp("installed")
    source = folder / "source"
    shutil.copytree(ROOT, source, ignore=shutil.ignore_patterns(".*", "*.bin", "logs", "build", "*.egg-info", "20*"))
    for line in (["init"], ["add", "."], ["-c", "user.name=test", "-c", "user.email=test", "commit", "-m", "all"]):
        subprocess.run(["git", *line], cwd=source, check=True, capture_output=True)
    pip = [sys.executable, "-m", "pip", "-q"]
    subprocess.run([*pip, "wheel", "--no-deps", "-w", folder, f"git+{source.as_uri()}"], check=True)
    subprocess.run([*pip, "install", "--no-deps", "--target", folder / "site", *folder.glob("*.whl")], check=True)
    shutil.rmtree(source)
    return folder / "site"


def test_every_command_runs_and_names_the_extra_that_it_lacks(site, tmp_path):
    assert not {"data", "tools", "tests"} & {path.name for path in site.iterdir()}

    def installed(name, *args, status=0, path=site):
        env = ENV | {"PYTHONPATH": str(path)}
        done = subprocess.run([site / "bin" / name, *args], cwd=tmp_path, env=env, text=True, capture_output=True)
        assert done.returncode == status, done.stderr[-3000:]
        return done

    words = ["the", "court", "held", "that", "a", "loop", "may", "think", "for", "longer", "than", "one", "pass"]
    texts = (" ".join(words[i * j % 13] for j in range(60)) + f" {i}" for i in range(400))
    (tmp_path / "text.jsonl").write_text("".join(json.dumps({"text": text}) + "\n" for text in texts))
    prepare = "gpt-prepare", "text.jsonl", "--train-tokenizer", "300", "--out"
    installed(*prepare, "shards")

    flags = toy_flags(data="shards", depth=2, val_tokens=200, checkpoint_at_end=True)[2:]  # without --vocab-size
    installed("train-gpt", *flags, "--run-id", "x")
    assert (tmp_path / "logs" / "x.txt").read_text().startswith(full_source())
    losses = val_losses(tmp_path / "logs" / "x.txt")
    assert losses[12] < losses[0] - 0.1

    assert "3.27731" in installed("gpt-compare", "record92-8xh100", "logs").stdout
    assert installed("gpt-sample", "logs/x", "--prompt", "the court", "--tokens", "3").stdout.startswith("the court")
    installed("gpt-export", "logs/x", "--out", "exported")
    assert (tmp_path / "exported" / "modeling_looped_gpt.py").read_text().count("class LoopedGPTForCausalLM") == 1

    fork = write_fork(tmp_path, OTHERS["tanh cap"])
    assert "differs from that of" in installed("gpt-evaluate", "logs/x", "--script", fork).stderr

    modules = [f"looped_nanogpt_data.{name}" for name in ("cached_fineweb10B", "tasks")]
    tools = "evaluate", "bench", "sweep", "node.loop_demo", "score_sweep", "upgrade"
    modules += [f"looped_nanogpt_tools.{name}" for name in tools]
    code = f"import {', '.join(modules)}"
    subprocess.run([sys.executable, "-c", code], cwd=tmp_path, env=ENV | {"PYTHONPATH": str(site)}, check=True)

    # Python takes None in sys.modules to mean that a package is not installed.
    (tmp_path / "bare").mkdir()
    (tmp_path / "bare" / "sitecustomize.py").write_text(f"import sys; sys.modules.update(dict.fromkeys({EXTRAS}))")
    for package, *line in (
        ("tokenizers", *prepare, "other"),
        ("tensorboard", "train-gpt", *flags, "--tensorboard"),
        ("safetensors tokenizers", "gpt-export", "logs/x", "--out", "other"),
        ("matplotlib", "gpt-compare", "logs", "--metric", "train_loss", "--plot", "x.png"),
    ):
        errors = installed(*line, status=1, path=f"{tmp_path / 'bare'}:{site}").stderr.splitlines()
        assert len(errors) == 1 and "pip install" in errors[0] and errors[0].endswith(package)

"""metrics.jsonl, TensorBoard and W&B, through the example in docs/training.md."""

import json
import sys

import pytest
from experiment_support import training_example
from support import refusal, toy_flags, val_losses

import train_gpt as tg
from looped_nanogpt.run.start import full_run
from tools import compare


def rows_of(folder):
    return [json.loads(line) for line in (folder / "metrics.jsonl").read_text().splitlines()]


def wandb_steps(path):
    from wandb.proto.wandb_internal_pb2 import Record

    raw, steps = path.read_bytes(), []
    for item in (Record().history.item.add(nested_key=["step"], value_json=str(step)) for step in range(13)):
        if item.SerializeToString() in raw:
            steps.append(int(item.value_json))
    return steps


@pytest.mark.parametrize("wandb", [False, pytest.param(True, marks=pytest.mark.slow)])
def test_the_example_and_a_resume(wandb, data, tmp_path, monkeypatch):
    from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

    monkeypatch.chdir(tmp_path)
    for name in ("CACHE_DIR", "CONFIG_DIR", "DATA_DIR"):
        monkeypatch.setenv(f"WANDB_{name}", str(tmp_path / "wandb_home"))
    monkeypatch.setenv("WANDB_MODE", "offline")
    monkeypatch.setenv("WANDB_ERROR_REPORTING", "false")
    training, plotting = training_example("--tensorboard")
    if not wandb:
        training.remove("--wandb")
    (tmp_path / "data").mkdir()
    (tmp_path / "data" / "mine").symlink_to(data)
    assert full_run([*training, *toy_flags(depth=2, val_every=6, checkpoint_every=6)]) == 0
    folder = tmp_path / "logs" / "watched"
    whole = rows_of(folder)
    assert [row["step"] for row in whole] == [0, 4, 6, 8, 12]
    losses = {row["step"]: round(row["val_loss"], 4) for row in whole if "val_loss" in row}
    assert losses == val_losses(folder.with_suffix(".txt"))

    assert full_run(["--resume", str(folder / "step_000006.pt")]) == 0
    resumed = rows_of(folder)
    for name in ("step", "grad_norm/up", "update_norm/head", "train_loss", "gate/loop_max"):
        assert [row.get(name) for row in resumed] == [row.get(name) for row in whole]

    events = EventAccumulator(str(folder / "tensorboard")).Reload()
    assert set(events.Tags()["scalars"]) == set(whole[-1]) - {"step"}
    assert [(event.step, event.value) for event in events.Scalars("train_loss")] == [
        (row["step"], pytest.approx(row["train_loss"])) for row in whole
    ]
    if wandb:
        files = sorted(folder.glob("wandb/offline-run-*/*.wandb"))
        assert {path.name for path in files} == {f"run-{(folder / 'wandb_id').read_text()}.wandb"}
        assert wandb_steps(files[-1]) == [8, 12] and b"grad_norm/up" in files[-1].read_bytes()

    compare.run(plotting)
    assert (tmp_path / "watched.png").read_bytes().startswith(b"\x89PNG")


@pytest.mark.parametrize("name", ["tensorboard", "wandb"])
def test_a_missing_package_is_named(name, data, tmp_path, monkeypatch, capsys):
    monkeypatch.setitem(sys.modules, name, None)  # then find_spec finds nothing
    message = refusal(tg.main, monkeypatch, capsys, *toy_flags(data=data, out=tmp_path), f"--{name}")
    assert message.endswith(f"pip install {name}")

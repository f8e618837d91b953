"""metrics.jsonl, TensorBoard and W&B, through the example in docs/watching.md."""

import json

import pytest
import torch
from support import example, refusal, run, toy_flags, val_losses

import train_gpt as tg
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


def test_the_example_and_a_resume(data, tmp_path, monkeypatch):
    from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

    monkeypatch.chdir(tmp_path)
    for name in ("CACHE_DIR", "CONFIG_DIR", "DATA_DIR"):
        monkeypatch.setenv(f"WANDB_{name}", str(tmp_path / "wandb_home"))
    monkeypatch.setenv("WANDB_MODE", "offline")
    monkeypatch.setenv("WANDB_ERROR_REPORTING", "false")
    training, plotting = example("watching.md")
    assert tg.run([*training, *toy_flags(data=data, depth=2, val_every=6, checkpoint_every=6)]) == 0
    folder = tmp_path / "logs" / "watched"
    whole = rows_of(folder)
    assert [row["step"] for row in whole] == [0, 4, 6, 8, 12]
    losses = {row["step"]: round(row["val_loss"], 4) for row in whole if "val_loss" in row}
    assert losses == val_losses(folder.with_suffix(".txt"))

    assert tg.run(["--resume", str(folder / "step_000006.pt")]) == 0
    resumed = rows_of(folder)
    for name in ("step", "grad_norm/up", "update_norm/head", "train_loss", "gate/loop_max"):
        assert [row.get(name) for row in resumed] == [row.get(name) for row in whole]

    events = EventAccumulator(str(folder / "tensorboard")).Reload()
    assert set(events.Tags()["scalars"]) == set(whole[-1]) - {"step"}
    assert [(event.step, event.value) for event in events.Scalars("train_loss")] == [
        (row["step"], pytest.approx(row["train_loss"])) for row in whole
    ]
    files = sorted(folder.glob("wandb/offline-run-*/*.wandb"))
    assert {path.name for path in files} == {f"run-{(folder / 'wandb_id').read_text()}.wandb"}
    assert wandb_steps(files[-1]) == [8, 12] and b"grad_norm/up" in files[-1].read_bytes()

    compare.run(plotting)
    assert (tmp_path / "watched.png").read_bytes().startswith(b"\x89PNG")


def test_the_norms_are_those_of_the_gradients_and_updates_on_any_number_of_ranks(data, tmp_path, monkeypatch):
    flags = toy_flags(data=data, out=tmp_path, depth=2, steps=4, ngram=True, metrics_every=1)
    step, expected = tg.Optimizer.step, {}

    def watched_step(optimizer, plan):
        named = {name: p for bank in optimizer.banks for name, p in bank.parameters.items()}
        before = {name: p.detach().clone() for name, p in named.items()}
        grads = {name: p.grad.clone() for name, p in named.items() if name != "ngram.table"}
        grads["ngram.table"] = optimizer.rows.fetched.grad.clone()
        step(optimizer, plan)
        for group in ("attention", "down", "keep", "value_embed", "ngram"):
            members = [name for name in named if tg._matching_groups(name, tg.GROUPS) == [group]]
            expected[f"grad_norm/{group}"] = torch.cat([grads[name].flatten() for name in members]).norm().item() / 8
            changes = [(named[name] - before[name]).flatten() for name in members]
            expected[f"update_norm/{group}"] = torch.cat(changes).norm().item()
        expected["lr/down"] = 0.023 * plan.lr * 2

    monkeypatch.setattr(tg.Optimizer, "step", watched_step)
    assert tg.run([*flags, "--run-id", "one"]) == 0
    run("train_gpt.py", *flags, "--run-id", "two", ranks=2)
    for name in ("one", "two"):
        rows = rows_of(tmp_path / name)
        assert {key: rows[4][key] for key in expected} == pytest.approx(expected, rel=2e-3)
        assert "grad_norm/up" in rows[3] and "grad_norm/keep" not in rows[3]  # Adam has not run on that step


@pytest.mark.parametrize("name", ["tensorboard", "wandb"])
def test_a_missing_package_is_named(name, data, tmp_path, monkeypatch, capsys):
    monkeypatch.setattr(tg.importlib.util, "find_spec", lambda name: None)
    message = refusal(tg.main, monkeypatch, capsys, *toy_flags(data=data, out=tmp_path), f"--{name}")
    assert message.endswith(f"pip install {name}")

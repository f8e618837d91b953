"""What earlier releases wrote, and what was written against them. d7d8e98.json holds figures that d7d8e98 gave."""

import gzip
import json
from dataclasses import replace
from pathlib import Path

import pytest
import torch
from support import ROOT, opened_trainer, run, toy_config, toy_flags, val_losses

import train_gpt as tg
from tools import evaluate, forks

HERE = Path(__file__).parent
RELEASED = json.loads((HERE / "d7d8e98.json").read_text())


def assert_losses(log, expected):
    losses = {str(step): loss for step, loss in val_losses(log).items()}
    assert losses == pytest.approx(
        {step: expected[step] for step in expected if int(step) >= int(next(iter(losses)))}, abs=2e-4
    )


def unzipped(name, folder):
    path = folder / "old.pt"
    path.write_bytes(gzip.decompress((HERE / name).read_bytes()))
    return path


@pytest.mark.parametrize("presets", RELEASED["presets"])
def test_each_preset_gives_the_released_losses(presets, data, tmp_path):
    flags = toy_flags(data=data, out=tmp_path, run_id="x", repeat_data=True, candidates=(32, 48, 96))
    assert tg.run([*(word for name in presets.split() for word in ("--preset", name)), *flags]) == 0
    assert_losses(tmp_path / "x.txt", RELEASED["presets"][presets])


def test_a_version_1_checkpoint_opens_and_trains_on(data, tmp_path):
    """Written at step 5 of 12, by 2 ranks. The run that wrote it ended on the loss below."""
    path = unzipped("checkpoint_v1.pt.gz", tmp_path)
    checkpoint = torch.load(path, weights_only=True)
    assert checkpoint["version"] == 1 and "class GPT(" in checkpoint["source"]
    assert tg.run(["--resume", str(path), "--data", str(data), "--out", str(tmp_path)]) == 0
    assert val_losses(tmp_path / "v1.txt")[12] == pytest.approx(3.4502, abs=1e-3)


def test_a_checkpoint_of_fast_resumes_under_its_preset(data, tmp_path):
    """Its size was `full`, which is not a CPU's."""
    path = unzipped("d7d8e98_fast.pt.gz", tmp_path)
    assert tg.run(["--resume", str(path), "--preset", "fast", "--data", str(data), "--out", str(tmp_path)]) == 0
    assert_losses(tmp_path / "fast.txt", RELEASED["d7d8e98_fast.pt.gz"])


def test_a_setting_that_a_checkpoint_lacks_takes_the_value_it_had_then(tmp_path, monkeypatch):
    monkeypatch.setattr(tg.Config.__dataclass_fields__["muon_lr"], "default", 0.5)
    assert tg.saved_settings(unzipped("d7d8e98_fast.pt.gz", tmp_path))["muon_lr"] == 0.023


def test_the_tools_know_a_released_model_as_the_stock_one(data, tmp_path, capsys):
    source = (ROOT / "train_gpt.py").read_text()
    assert forks._fingerprint(source) in forks._STOCK_MODELS, "if the model computes the same, add it to tools/forks.py"
    path = unzipped("d7d8e98_fast.pt.gz", tmp_path)
    (tmp_path / "released.py").write_text(tg.read_checkpoint(path)["source"])
    losses = []
    for script in ([], ["--script", str(tmp_path / "released.py")]):
        evaluate.run([str(path), "--data", str(data), "--json", *script])
        output = capsys.readouterr()
        assert output.err == ""
        losses.append(json.loads(output.out)[0]["val_loss"])
    assert losses[0] == pytest.approx(losses[1], abs=1e-5)


def test_a_users_script_prints_what_it_did(data):
    figures = json.loads(run(HERE / "d7d8e98_script.py", data, env={"PYTHONPATH": str(ROOT)}).stdout)
    assert figures == pytest.approx(RELEASED["d7d8e98_script.py"], rel=1e-4)


def test_an_assigned_constant_is_logged_and_a_flag_wins(monkeypatch):
    monkeypatch.setattr(tg, "ADAM_DECAY", 0.5)
    assert toy_config() == replace(toy_config(adam_weight_decay=0.25), adam_weight_decay=0.5)
    assert toy_config(adam_weight_decay=0.25).adam_weight_decay == 0.25


@pytest.mark.parametrize(
    ("owner", "name", "successor"), [(tg, "rotate", "apply_rotary"), (tg.Block, "update", "Block.forward")]
)
def test_replacing_what_is_no_longer_called_names_its_successor(owner, name, successor, monkeypatch):
    monkeypatch.setattr(owner, name, lambda *args: None)
    with pytest.raises(tg.UsageError, match=f"change {successor} instead"):
        opened_trainer(toy_config(depth=2))

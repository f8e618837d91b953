"""What earlier releases wrote still opens, and gives the figures that they gave.

7286e40/make.py wrote that release's files and figures. d7d8e98.json holds the figures of the one before.
"""

import gzip
import importlib
import json
import shlex
import subprocess
import sys
import tarfile
from pathlib import Path

import pytest
import torch
from forks import OTHERS, write_fork
from support import LOOPED_88, ROOT, refusal, run, toy_flags, val_losses, write_shard

import train_gpt as tg
from looped_nanogpt.run.checkpoints import read_checkpoint
from looped_nanogpt.run.start import full_run
from tools import compare, evaluate, export, sample, sweep, upgrade
from tools.common.scripts import bound_to

HERE = Path(__file__).parent
FIRST = json.loads((HERE / "d7d8e98.json").read_text())
RATES_THEN = "--lr-scale 1 --head-lr-scale 1"  # the changelog's upgrade step, for a width that is no preset's
RELEASED = json.loads((HERE / "7286e40" / "figures.json").read_text())
RUNS = [name for name in RELEASED if name != "sweep"]


@pytest.fixture
def stored(tmp_path, monkeypatch):
    """Unpacks a run of 7286e40 into the working directory, and returns its checkpoint."""
    monkeypatch.chdir(tmp_path)

    def unpack(name):
        with tarfile.open(HERE / "7286e40" / f"{name}.tar.xz") as archive:
            archive.extractall(tmp_path, filter="data")
        return RELEASED.get(name, {}).get("checkpoint")

    unpack("others")
    return unpack


def follow_the_error(monkeypatch, capsys, *flags):
    """Run the command that the trainer's refusal ends with."""
    message = refusal(tg.main, monkeypatch, capsys, *flags)
    _, script, *arguments = shlex.split(message.rpartition(": ")[2])
    assert Path(script).name == "upgrade.py"
    upgrade.run(arguments)


def score(capsys, *arguments):
    capsys.readouterr()
    evaluate.run([*map(str, arguments), "--json"])
    printed = capsys.readouterr()
    assert all("not the final model" in line for line in printed.err.splitlines())
    return json.loads(printed.out)[0]["val_loss"]


def exported_loss(folder, shard="data/val_000000.bin"):
    """On the run's validation tokens, cut as the run cut them."""
    from transformers import AutoModelForCausalLM

    model = AutoModelForCausalLM.from_pretrained(folder, trust_remote_code=True)
    tokens = torch.tensor(tg.open_shard(Path(shard))[:1001].astype(int))
    total = 0
    for start in range(0, 1000, 256):
        piece = tokens[start : start + 257]
        logits = model(piece[None, :-1]).logits[0]
        total += torch.nn.functional.cross_entropy(logits, piece[1:], reduction="sum").item()
    return total / 1000


@pytest.mark.parametrize("name", RUNS)
@pytest.mark.slow
def test_a_checkpoint_scores_samples_and_exports_as_it_is(name, stored, transformers, capsys):
    path, expected = stored(name), RELEASED[name]
    assert score(capsys, path, "--data", "data") == pytest.approx(expected["score"], abs=1e-4)
    sample.run([path, "--prompt", "The", "--tokens", "12", "--seed", "1"])
    printed = capsys.readouterr()
    assert printed.out == expected["sample"] and "KV cache" not in printed.err
    export.run([path, "--out", "anew"])

    # A new export's attention goes on past a document start, so it is held against a text that has none.
    tokens = tg.open_shard(Path("data/val_000000.bin"))
    shard = write_shard(Path("data/one_document.bin"), tokens[tokens != tokens[0]][:1001])
    unbroken_score = score(capsys, path, "--data", shard)
    assert exported_loss("anew", shard) == pytest.approx(unbroken_score, abs=1e-4)


@pytest.mark.parametrize("name", RUNS)
@pytest.mark.slow
def test_it_fine_tunes_and_resumes_after_the_command_that_the_error_prints(name, stored, monkeypatch, capsys):
    path, expected = Path(stored(name)), RELEASED[name]
    before = path.read_bytes()
    resume = ["--resume", str(path.parent), "--data", "data"]
    follow_the_error(monkeypatch, capsys, *resume)
    assert path.read_bytes() == before

    tuning = ["--init-from", str(path.parent), "--data", "data", "--steps", "4", "--checkpoint-every", "0"]
    assert full_run([*tuning, "--run-id", "tuned"]) == 0
    losses = list(val_losses(Path("logs/tuned.txt")).values())
    same = 1 if name == "fast" else 2  # that one goes on under record 88's optimizers
    assert losses[:same] == pytest.approx(expected["fine_tuning"][:same], abs=2e-4) and losses[1] < losses[0] + 0.3

    if name == "fast":
        assert "--source DIR" in refusal(tg.main, monkeypatch, capsys, *resume)
        upgrade.run([str(path), "--source", "old"])
        run(Path("old/train_gpt.py").resolve(), "--resume", path, "--data", "data")
    else:
        assert full_run(resume) == 0
    in_its_own_log = val_losses(path.parent.with_suffix(".txt"))
    assert in_its_own_log[max(in_its_own_log)] == pytest.approx(expected["final_loss"], abs=2e-4)


def test_an_export_loads(stored, transformers):
    assert exported_loss("exported") == pytest.approx(RELEASED["record92"]["score"], abs=1e-4)


@pytest.mark.slow
def test_a_sweep_goes_on_and_its_logs_compare(stored, monkeypatch, capsys):
    logs = {path: path.read_bytes() for path in Path("sweep").glob("*/seed*.txt")}
    line = RELEASED["sweep"].replace("--seeds 2", "--seeds 2 3")
    assert "another value of --head-lr-scale" in refusal(sweep.main, monkeypatch, capsys, *line.split())
    line += f" {RATES_THEN}"
    assert "another value of the recipe's name" in refusal(sweep.main, monkeypatch, capsys, *line.split())
    default_then = "b=--preset record88 --loop-passes 2 "  # that variant named no recipe
    sweep.run([default_then + word[2:] if word.startswith("b=") else word for word in line.split()])
    assert logs and all(path.read_bytes() == text for path, text in logs.items())
    assert len(list(Path("sweep").glob("*/seed*.txt"))) == 2 * len(logs)
    capsys.readouterr()
    compare.run(["sweep/a", "sweep/b"])
    assert "different settings" not in "".join(capsys.readouterr())


def test_nothing_is_overwritten_and_another_model_is_not_passed_off(stored, tmp_path, monkeypatch, capsys):
    path = stored("looped")
    assert "exists" in refusal(upgrade.main, monkeypatch, capsys, path, path)

    # train_gpt.py itself may have been edited: then it no longer has the model of an old checkpoint.
    with bound_to(write_fork(tmp_path, OTHERS["tanh cap"])):
        assert importlib.import_module("tools.upgrade").upgraded(read_checkpoint(path))["signature"] is None

    # A fork of that release with other windows, which its checkpoint did not record.
    checkpoint = torch.load(path)
    checkpoint["source"] = checkpoint["source"].replace(
        "long_window=7, lr=1.52, duration", "long_window=9, lr=1, duration"
    )
    torch.save(checkpoint, "forked.pt")
    assert "--script" in refusal(evaluate.main, monkeypatch, capsys, "forked.pt", "--data", "data")
    assert "--source DIR" in refusal(upgrade.main, monkeypatch, capsys, "forked.pt", "new.pt")

    upgrade.run([path, "--source", "old"])
    assert "another release" in refusal(evaluate.main, monkeypatch, capsys, path, "--script", "old/train_gpt.py")


def unzipped(name, folder):
    path = folder / "old.pt"
    path.write_bytes(gzip.decompress((HERE / name).read_bytes()))
    return path


@pytest.mark.parametrize("presets", [presets for presets in FIRST["presets"] if "fast" not in presets])
@pytest.mark.slow
def test_each_preset_gives_the_losses_of_the_first_release(presets, data, tmp_path):
    recipe = {"preset": "record88"} if "record88" in presets else LOOPED_88  # which a size alone meant then
    flags = toy_flags(data=data, out=tmp_path, run_id="x", repeat_data=True, **recipe)
    flags += RATES_THEN.split()
    flags += ["--long-documents", "cut"] if "full" in presets else []  # that release's default, on any data
    assert full_run([*(word for name in presets.split() for word in ("--preset", name)), *flags]) == 0
    losses = {str(step): loss for step, loss in val_losses(tmp_path / "x.txt").items()}
    assert losses == pytest.approx(FIRST["presets"][presets], abs=2e-4)


def test_a_checkpoint_of_the_first_release_trains_on(data, tmp_path):
    """Written at step 5 of 12, by 2 ranks. The run that wrote it ended on the loss below."""
    upgrade.run([str(unzipped("checkpoint_v1.pt.gz", tmp_path)), str(tmp_path / "new.pt")])
    assert full_run(["--resume", str(tmp_path / "new.pt"), "--data", str(data), "--out", str(tmp_path)]) == 0
    assert val_losses(tmp_path / "v1.txt")[12] == pytest.approx(3.4502, abs=1e-3)


@pytest.mark.slow
def test_its_fast_checkpoint_fine_tunes_and_resumes_under_its_own_source(data, tmp_path, capsys):
    path = unzipped("d7d8e98_fast.pt.gz", tmp_path)
    places = ["--data", str(data), "--out", str(tmp_path)]
    upgrade.run([str(path), str(tmp_path / "new.pt")])
    assert full_run(["--init-from", str(tmp_path / "new.pt"), *places, "--run-id", "tuned", "--steps", "4"]) == 0
    assert val_losses(tmp_path / "tuned.txt")[0] == pytest.approx(score(capsys, path, "--data", data), abs=1e-4)

    upgrade.run([str(path), "--source", str(tmp_path)])
    run(tmp_path / "train_gpt.py", "--resume", path, *places)
    assert val_losses(tmp_path / "fast.txt")[12] == pytest.approx(FIRST["d7d8e98_fast.pt.gz"]["12"], abs=2e-4)


def test_a_setting_that_a_checkpoint_lacks_takes_the_value_it_had_then(monkeypatch):
    monkeypatch.setattr(tg.Config.__dataclass_fields__["muon_lr"], "metadata", {"was": 0.5})
    settings = tg.config_data(tg.Config())
    del settings["muon_lr"]
    assert tg.config_from_data(settings, "it").muon_lr == 0.5


def test_an_upgrade_that_is_stopped_or_killed_leaves_nothing_for_good(tmp_path, monkeypatch):
    old = unzipped("checkpoint_v1.pt.gz", tmp_path)
    before = set(tmp_path.iterdir())
    stopping = "import os, runpy, signal, sys; os.fsync = lambda _: os.kill(os.getpid(), signal.{}); del sys.argv[0]; "
    stopping += "runpy.run_path(sys.argv[0], run_name='__main__')"
    arguments = [str(ROOT / "tools/upgrade.py"), str(old), str(tmp_path / "new.pt")]
    for name, left in (("SIGTERM", set()), ("SIGKILL", {tmp_path / "new.pt.partial"})):
        assert subprocess.run([sys.executable, "-c", stopping.format(name), *arguments]).returncode
        assert set(tmp_path.iterdir()) - before == left
    upgrade.run(arguments[1:])
    assert set(tmp_path.iterdir()) - before == {tmp_path / "new.pt"}

"""What release 6637564 wrote opens with no upgrade, and gives the figures that it gave. 6637564/make.py wrote both."""

import json
import tarfile
from pathlib import Path

import numpy as np
import pytest
import torch
from support import refusal, val_losses

from looped_nanogpt.run.start import full_run
from tools import compare, evaluate, sweep

STORED = Path(__file__).with_name("6637564")
RELEASED = json.loads((STORED / "figures.json").read_text())
RUNS = ["default", "record88"]
LOOPS = {
    "default": dict(loop_layers="4-5", loop_passes=2, loop_carry="continue", loop_backprop=None),
    "record88": dict(loop_passes=1),
}
DEFAULT_THEN = ["--preset", "pr393", "--loop-passes", "2", "--fit-memory"]  # the changelog's upgrade step


def unpack(name):
    with tarfile.open(STORED / f"{name}.tar.xz") as archive:
        archive.extractall(filter="data")


@pytest.fixture(autouse=True)
def among_the_stored_files(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    unpack("others")


def checkpoint(name, when):
    """Unpacks it, and returns its path and what the release scored it at."""
    stored = RELEASED[name][when]
    unpack(f"{name}_{when}")
    return stored["path"], stored["scored"]


def printed_json(tool, capsys, *arguments):
    capsys.readouterr()
    tool.run([*arguments, "--json"])
    return json.loads(capsys.readouterr().out)


def loop_of(log, name):
    """Those of a log's last settings that LOOPS names."""
    lines = [line for line in log.read_text().splitlines() if line.startswith("Settings: ")]
    settings = json.loads(lines[-1].removeprefix("Settings: "))
    settings["loop_layers"] = settings["loop_layers"] or "4-5"  # what unset stands for, at this depth
    return {key: settings[key] for key in LOOPS[name]}


@pytest.mark.parametrize("name", RUNS)
def test_a_run_resumes_to_its_own_final_loss_with_its_own_loop(name):
    path, _ = checkpoint(name, "middle")
    assert full_run(["--resume", path, "--out", "resumed"]) == 0  # the stored log has that loss already
    log = Path("resumed", f"{name}.txt")
    assert val_losses(log)[12] == pytest.approx(RELEASED[name]["final_loss"], abs=2e-4)
    assert loop_of(log, name) == LOOPS[name]


def test_a_resumed_run_adds_to_its_log_and_its_metrics():
    checkpoint("default", "middle")
    log = Path("runs/default.txt")
    metrics = Path("runs/default/metrics.jsonl")
    log_before = log.read_text()
    rows_before = [json.loads(line) for line in metrics.read_text().splitlines()]
    assert full_run(["--resume", "runs/default"]) == 0

    assert log.read_text().startswith(log_before)
    assert "step:12/12 val_loss" in log.read_text().removeprefix(log_before)
    rows = [json.loads(line) for line in metrics.read_text().splitlines()]
    assert [row["step"] for row in rows] == [row["step"] for row in rows_before]
    assert rows[0] == rows_before[0]
    assert rows[-1].keys() >= rows_before[-1].keys()


@pytest.mark.parametrize("when", ["middle", "final"])
@pytest.mark.parametrize("name", RUNS)
def test_a_checkpoint_scores_as_it_did_and_fine_tuning_starts_there(name, when, capsys):
    path, expected = checkpoint(name, when)
    (scored,) = printed_json(evaluate, capsys, path)
    assert scored["val_loss"] == pytest.approx(expected["val_loss"], abs=1e-4)
    assert scored["bits_per_byte"] == pytest.approx(expected["bits_per_byte"], abs=1e-4)

    assert full_run(["--init-from", path, "--steps", "4", "--out", "tuned", "--run-id", "x"]) == 0
    log = Path("tuned/x.txt")
    assert val_losses(log)[0] == pytest.approx(expected["val_loss"], abs=2e-4)
    assert loop_of(log, name) == LOOPS[name]


def test_bits_per_byte_come_from_its_sizes_file(capsys):
    """Decoding the tokens would give the stored figure too, so the sizes are doubled."""
    path, expected = checkpoint("record88", "final")
    sizes = np.fromfile("data/val_000000.sizes", "<u4")
    sizes[:-1] *= 2  # the last is the tokens' checksum
    sizes.tofile("data/val_000000.sizes")
    (scored,) = printed_json(evaluate, capsys, path)
    assert scored["bits_per_byte"] == pytest.approx(expected["bits_per_byte"] / 2, abs=1e-4)


def test_its_32_bit_shards_train_to_the_same_loss():
    upgrade_step = "--document-start", "50256"  # the release took that id without being told
    assert full_run([*RELEASED["wide"]["line"].split(), *upgrade_step, "--run-id", "wide"]) == 0
    assert val_losses(Path("logs/wide.txt"))[4] == pytest.approx(RELEASED["wide"]["final_loss"], abs=2e-4)


def test_its_logs_and_its_sweep_compare(capsys):
    logs = [f"runs/{name}.txt" for name in RUNS]
    groups = printed_json(compare, capsys, *logs, "sweep/a", "sweep/b")["groups"]
    expected = [RELEASED[name]["final_loss"] for name in RUNS] + list(RELEASED["sweep"]["final_losses"].values())
    assert [group["loss"]["mean"] for group in groups] == pytest.approx(expected, abs=1e-4)


@pytest.mark.slow
def test_its_sweep_goes_on_with_the_flags_of_the_changelog(monkeypatch, capsys):
    logs = {path: path.read_bytes() for path in Path("sweep").glob("*/seed*.txt")}
    line = RELEASED["sweep"]["line"].replace("--seeds 2", "--seeds 2 3").split()
    assert "--preset tiny" in refusal(sweep.main, monkeypatch, capsys, *line)
    assert "another value of" in refusal(sweep.main, monkeypatch, capsys, *line, "--preset", "tiny")

    sweep.run([*line, *DEFAULT_THEN])
    assert len(logs) == 2
    for path, text in logs.items():
        assert path.read_bytes() == text
        assert loop_of(path.with_name("seed3.txt"), "default") == LOOPS["default"]
    capsys.readouterr()
    compare.run(["sweep/a", "sweep/b"])
    assert "different settings" not in "".join(capsys.readouterr())


def test_its_export_gives_the_same_logits(transformers):
    expected = RELEASED["export"]
    model = transformers.AutoModelForCausalLM.from_pretrained("exported", trust_remote_code=True)
    logits = model(torch.tensor([expected["tokens"]])).logits[0, -2:, ::20]
    torch.testing.assert_close(logits, torch.tensor(expected["logits"]), atol=1e-4, rtol=0)

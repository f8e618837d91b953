"""Under default settings a run keeps its model, its text and its files, and gives away no path."""

import importlib
import re
import types
from pathlib import Path

import pytest
from support import ROOT, config_of, learnable_tokens, refusal, toy_flags, val_losses, write_data, write_shard

import train_gpt as tg
from looped_nanogpt.run.checkpoints import list_checkpoints
from looped_nanogpt.run.start import full_run
from tools import evaluate, export, sample


@pytest.fixture(autouse=True)
def in_scratch(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def train(data, *more, **settings):
    return full_run([*toy_flags(**{"data": data, "run_id": "r", "depth": 2, "steps": 6} | settings), *more])


def files_of(*paths):
    return {file: file.read_bytes() for path in map(Path, paths) for file in [path, *path.rglob("*")] if file.is_file()}


def test_a_full_run_keeps_its_final_model_and_an_earlier_one_is_called_that(data, capsys):
    assert train(data, "--preset", "full", checkpoint_every=4) == 0
    assert [path.name for path in list_checkpoints(Path("logs/r"))] == ["step_000004.pt", "step_000006.pt"]
    capsys.readouterr()
    evaluate.run(["logs/r"])
    assert capsys.readouterr().err == ""
    export.run(["logs/r/step_000004.pt", "--out", "early"])
    assert "is of step 4 of 6, so it is not the final model" in capsys.readouterr().err


@pytest.mark.parametrize(("name", "rule"), [("fineweb_train_000001.bin", "cut"), ("books_train_000001.bin", "split")])
def test_only_the_fineweb_download_is_cut(name, rule, tmp_path):
    write_shard(tmp_path / name, learnable_tokens(0, 100))
    assert config_of(f"--preset full --data {tmp_path}").long_documents == rule


def test_a_renamed_run_leaves_the_one_with_its_old_name_alone(data, tmp_path):
    train(data, checkpoint_every=4)
    final = val_losses(Path("logs/r.txt"))[6]
    Path("logs/r/step_000006.pt").unlink()
    Path("logs/r").rename("logs/old"), Path("logs/r.txt").rename("logs/old.txt")
    train(data, seed=5)
    before = files_of("logs/r", "logs/r.txt")
    assert full_run(["--resume", "logs/old"]) == 0
    assert files_of("logs/r", "logs/r.txt") == before
    assert val_losses(Path("logs/old.txt"))[6] == final and Path("logs/old/step_000006.pt").exists()


def test_a_run_that_starts_again_gets_a_header_of_its_own(data, tmp_path):
    train(data, checkpoint_at_end=False, repeat_data=True)
    log = Path("logs/r.txt")
    killed = log.read_text().partition("\nstep:3/6")[0]
    log.write_text(killed)
    assert train(write_data(tmp_path / "other", count=900), "--resume", "auto", "--repeat-data") == 0
    assert re.findall(r"^Validation data: (\d+) tokens", log.read_text(), re.MULTILINE) == ["899"]
    assert [path.read_text() for path in Path("logs/r").glob("restarted-*.txt")] == [killed]


@pytest.mark.parametrize(
    "saved",
    [lambda rows: b"\r\n".join(rows) + b"\r\n", lambda rows: b"\n".join([rows[0], b'{"st\0\0', *rows[1:], b""])],
    ids=["CRLF", "a damaged row"],
)
def test_resuming_keeps_every_row_of_metrics(saved, data):
    train(data, checkpoint_every=4, metrics_every=1)
    Path("logs/r/step_000006.pt").unlink()
    metrics = Path("logs/r/metrics.jsonl")
    metrics.write_bytes(saved(metrics.read_bytes().splitlines()))
    full_run(["--resume", "logs/r"])
    assert re.findall(rb'"step": (\d+)', metrics.read_bytes()) == [b"%d" % step for step in range(7)]


def test_training_outlives_wandb(data, monkeypatch):
    def crash(*_):
        raise BrokenPipeError("its service has died")

    run = types.SimpleNamespace(id="id", log=crash, finish=crash, define_metric=lambda *_, **__: None)
    wandb = types.SimpleNamespace(init=lambda **_: run, teardown=crash, Error=KeyError, Settings=dict)
    real = importlib.import_module
    monkeypatch.setattr(importlib, "import_module", lambda name, *more: wandb if name == "wandb" else real(name, *more))
    assert train(data, "--wandb") == 0
    assert Path("logs/r/step_000006.pt").exists()
    assert re.search("^warning: .*W&B.*its service has died", Path("logs/r.txt").read_text(), re.MULTILINE)


def test_what_is_shared_names_no_folder_of_this_machine(data, tmp_path, monkeypatch):
    train(data, out=tmp_path / "logs")
    full_run(["--init-from", str(tmp_path / "logs" / "r"), "--run-id", "tuned", "--out", str(tmp_path / "logs")])
    export.run(["logs/tuned", "--out", "exported"])
    for content in files_of("logs/r/step_000006.pt", "logs/tuned/step_000006.pt", "exported").values():
        assert str(tmp_path.parent).encode() not in content and str(ROOT).encode() not in content
    monkeypatch.chdir(tmp_path.parent)
    evaluate.run([str(tmp_path / "logs" / "tuned")])  # it still finds the data


def test_another_recipe_fine_tunes_the_default_model(data):
    train(data)
    full_run(["--init-from", "logs/r", "--preset", "record92", "--run-id", "tuned", "--steps", "6"])
    assert val_losses(Path("logs/tuned.txt"))[0] == val_losses(Path("logs/r.txt"))[6]


@pytest.mark.parametrize("name", tg.LIMITS)
def test_a_setting_past_its_limit_is_refused_and_the_manual_has_the_limit(name):
    most = int(tg.LIMITS[name])
    default = getattr(tg.Config(), name)
    words = " ".join([str(most + 1)] * (len(default) if isinstance(default, tuple) and default else 1))
    with pytest.raises(tg.UsageError, match=f"{tg.flag(name)} .*the limit is"):
        config_of(f"{tg.flag(name)} {words}")
    table = (ROOT / "docs" / "settings.md").read_text().partition("## Limits")[2]
    assert any(f"`{tg.flag(name)}`" in row and f"| {most:,} |" in row for row in table.splitlines())


@pytest.mark.parametrize(("tool", "flag"), [(evaluate, "--loop-passes"), (sample, "--tokens")])
def test_a_tool_has_limits_too(tool, flag, monkeypatch, capsys):
    assert "the limit is" in refusal(tool.main, monkeypatch, capsys, "nowhere", flag, 10**9)

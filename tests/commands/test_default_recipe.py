"""The default recipe through the real commands: its log, its pair mask, its gate, and a table that has to fit."""

import itertools
import json
import re
import shlex
from unittest import mock

import pytest
import torch
from checkpoint_support import load, small_tokenizer, text_checkpoint
from experiment_support import compared
from support import CPU, TOY, config_of, refusal, toy_flags, val_losses, write_shard

import train_gpt as tg
from looped_nanogpt.run.checkpoints import read_checkpoint
from looped_nanogpt.run.memory import _memory, footprint
from looped_nanogpt.run.start import full_run
from tools import evaluate, sample


def body_of(log):
    return log.read_text().partition(f"\n{tg.LOG_RULE}\n")[2]


def last_row(folder):
    return json.loads((folder / "metrics.jsonl").read_text().splitlines()[-1])


def test_the_log_and_the_metrics_show_the_pointer_and_the_experts(text_run, capsys):
    log, row = text_run.with_suffix(".txt"), last_row(text_run)
    lines = re.findall(r"^  (pointer_alpha:.*)", body_of(log), re.MULTILINE)
    first, last = (dict(word.split(":") for word in line.split()) for line in lines)
    layers = (1, 3, 5, 6, 8)
    assert last == {name: f"{row[name]:.4f}" for name in ("pointer_alpha", "pointer_sink")} | {
        name: ",".join(f"{row[f'{name}/{i}']:.4f}" for i in layers) for name in ("balance", "rarest_expert")
    }
    assert first["pointer_alpha"] == "0.0000" and row["pointer_alpha"] > 0 and 0 < row["pointer_sink"] < 1
    assert all(0.9 < row[f"balance/{i}"] < 8 and 0 <= row[f"rarest_expert/{i}"] <= 1 / 8 for i in layers)
    assert "pair mask" not in body_of(log) and "unmasked_val_loss" not in row  # that run has switched it off

    result, errors = compared(capsys, log)
    assert str(val_losses(log)[6]) in json.dumps(result["groups"]) and errors == ""


TEXT = "The court held that the statute's words were plain, and that THE Court of Appeals had erred (see 12 U.S. 345). "


def test_the_pair_mask_is_applied_only_where_it_holds(tmp_path, monkeypatch, capsys):
    encode = tg.load_tokenizer().encode_ordinary
    whole = [50256, *encode(TEXT * 2)]
    in_pieces = [*whole, 50256, *encode("It is t"), *encode("he end")]
    write_shard(tmp_path / "train.bin", whole * 20)
    settings = dict(data=tmp_path, out=tmp_path, vocab_size=50257, depth=2, steps=4, step_tokens=128, val_every=2)

    monkeypatch.setattr(tg, "pair_mask", mock.Mock(return_value=tg.pair_mask(config_of(""), CPU)))  # to score

    def trained_and_scored(name, tokens):
        write_shard(tmp_path / "val.bin", tokens)
        assert full_run(toy_flags(run_id=name, checkpoint_every=2, **settings)) == 0
        capsys.readouterr()
        evaluate.run([str(tmp_path / name), "--json"])
        printed, row, log = capsys.readouterr(), last_row(tmp_path / name), body_of(tmp_path / f"{name}.txt")
        (score,) = json.loads(printed.out)
        for key in ("val_loss", "unmasked_val_loss"):
            assert score.get(key) == pytest.approx(row.get(key), abs=1e-4)
        assert "not using" not in log
        (note,) = re.findall("^pair mask: .*", log, re.MULTILINE)
        assert note in printed.err and val_losses(tmp_path / f"{name}.txt")[4] == round(row["val_loss"], 4)
        return row, note, log

    row, note, log = trained_and_scored("whole", whole)
    assert "applied" in note and row["val_loss"] < row["unmasked_val_loss"] - 1e-3
    assert re.findall(r"unmasked_val_loss:(\S+)", log) == [f"{row['unmasked_val_loss']:.4f}"]  # in the last alone
    evaluate.run([str(tmp_path / "whole" / "step_000002.pt"), "--json"])
    assert round(json.loads(capsys.readouterr().out)[0]["val_loss"], 4) == val_losses(tmp_path / "whole.txt")[2]

    row, note, log = trained_and_scored("in pieces", in_pieces)
    assert "left off" in note and "would not write 1 of" in note and "unmasked_val_loss" not in row


def test_with_another_tokenizer_the_log_says_that_the_mask_is_off(data, tmp_path):
    assert full_run(toy_flags(data=data, out=tmp_path, run_id="y", depth=2, steps=4)) == 0
    assert "\npair mask: left off, since the tokenizer is not GPT-2's\n" in body_of(tmp_path / "y.txt")
    assert "unmasked_val_loss" not in last_row(tmp_path / "y")


@pytest.mark.parametrize("size", [256 + 14, 128])
def test_the_gate_is_never_sampled(size, tmp_path):
    tokenizer = small_tokenizer("bytes" if size > 256 else "characters", size)
    assert tokenizer.get_vocab_size() == size
    trained = load(text_checkpoint(tmp_path, tokenizer))
    trained.model.head.data[size] *= 100
    tokens = [0, *itertools.islice(sample.generate(trained, [0], 1.0, 0, seed=0), 40)]
    with torch.no_grad():
        likeliest = trained.model.logits(trained.model(*trained.inputs([tokens]))).argmax(1)
    assert (likeliest == size).any() and max(tokens) < size


@pytest.fixture
def little_memory(data, tmp_path, monkeypatch):
    """The flags of a toy run that leaves the table as its size has it, on a machine that cannot hold that."""
    flags = toy_flags(data=data, out=tmp_path, run_id="x", depth=2, steps=4, checkpoint_every=3, val_tokens=200)
    at = flags.index("--ngram-rows")
    flags = [*flags[:at], *flags[at + 2 :], "--preset", "tiny"]
    need = footprint(config_of(shlex.join(flags)), 1, 4)
    monkeypatch.setattr("looped_nanogpt.run.memory._memory", lambda world: sum(need) - need.table // 4)
    return flags


def test_the_default_shrinks_its_table_and_resumes_with_the_same_flags(little_memory, tmp_path, monkeypatch, capsys):
    memory = _memory(tg.World(torch.device("cpu")))
    assert full_run(little_memory) == 0
    log, last = tmp_path / "x.txt", tmp_path / "x" / "step_000004.pt"
    rows = int(re.search(r"^N-gram table: (\d+) rows.* in place of 110000.*0\.005", body_of(log), re.MULTILINE)[1])
    unbroken = read_checkpoint(last.rename(tmp_path / "unbroken.pt"))["weights"]
    assert 10_000 < rows < 110_000 and unbroken["ngram.table"].shape == (rows, TOY["bigram_dim"])

    log.write_text(log.read_text().rpartition("\nstep:4/4 train")[0])  # as a kill would leave it
    monkeypatch.setattr(
        "looped_nanogpt.run.memory._memory", lambda world: 10**9
    )  # and the next machine has room for more
    assert full_run([*little_memory, "--resume", "auto"]) == 0
    torch.testing.assert_close(read_checkpoint(last)["weights"], unbroken, atol=0, rtol=0)

    monkeypatch.setattr("looped_nanogpt.run.memory._memory", lambda world: memory - 1000)  # or for a little less
    assert full_run(["--init-from", str(last), "--out", str(tmp_path), "--run-id", "tuned"]) == 0

    other_rows = tmp_path / "x", "--ngram-rows", 5000, "--run-id", "y", "--out", tmp_path
    assert "--ngram-rows 5000 conflicts" in refusal(tg.main, monkeypatch, capsys, "--resume", *other_rows)
    assert "another model (ngram.table)" in refusal(tg.main, monkeypatch, capsys, "--init-from", *other_rows)


def test_a_named_recipe_stops_with_the_flag_to_add(little_memory, monkeypatch, capsys):
    flags = [*little_memory, "--preset", "pr393"]
    assert "which --fit-memory chooses" in refusal(tg.main, monkeypatch, capsys, *flags)
    assert full_run([*flags, "--fit-memory"]) == 0
    assert full_run([*flags, "--fit-memory", "--resume", "auto"]) == 0 and "has finished" in capsys.readouterr().out


def test_a_table_that_a_flag_sizes_is_never_shrunk(little_memory, monkeypatch, capsys):
    message = refusal(tg.main, monkeypatch, capsys, *little_memory, "--ngram-rows", 110000)
    assert full_run([*little_memory, *re.search(r"pass (--.*?),", message)[1].split()]) == 0

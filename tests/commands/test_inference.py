"""Sampling from a checkpoint, and scoring it."""

import gzip
import itertools
import json
import math

import numpy as np
import pytest
import torch
from checkpoint_support import (
    load,
    random_checkpoint,
    with_entries,
)
from support import (
    NO_LOG,
    config_88,
    final_states,
    learnable_tokens,
    opened_trainer,
    refusal,
    run,
    toy_config,
    val_losses,
    write_shard,
)

import train_gpt as tg
from looped_nanogpt.run.checkpoints import read_checkpoint
from looped_nanogpt.run.data import scan_shard
from tools import evaluate, sample


def saved(trainer):
    for bank in trainer.optimizer.banks:
        bank.master.copy_(bank.weight)
    return tg.save_checkpoint(trainer, NO_LOG, tg.Progress(trainer.config.steps), tg.Position())


@pytest.mark.parametrize("settings", [{}, dict(set=["table=ngram"], loop_gate="token", loop_carry="restart")])
def test_the_samplers_distribution_is_the_trainers_at_every_position(settings, tmp_path):
    trainer = opened_trainer(config_88(out=str(tmp_path), run_id="x", **settings))
    tokens, trained = learnable_tokens(1, 50), load(saved(trainer))
    expected = tg.softcap(final_states(trainer, tokens) @ trainer.model.head.T, 23).log_softmax(1)
    got = torch.stack([trained.next_logits(tokens[:n].tolist()) for n in range(1, 50)]).log_softmax(1)
    torch.testing.assert_close(got, expected, atol=1e-4, rtol=0)


def test_padding_is_never_sampled_and_top_k_holds(tmp_path):
    trainer = opened_trainer(toy_config(out=str(tmp_path), run_id="x", vocab_size=20, depth=2))
    trained = load(saved(trainer))  # 108 of its 128 ids are padding
    assert set(itertools.islice(sample.generate(trained, [19], 100.0, 0, seed=0), 100)) == set(range(20))
    likeliest = trained.next_logits([19])[:20].argsort(descending=True).tolist()
    assert {next(sample.generate(trained, [19], 100.0, 3, seed)) for seed in range(30)} == set(likeliest[:3])
    assert next(sample.generate(trained, [19], 0, 0, seed=0)) == likeliest[0]


def test_sampling_follows_the_seed(text_run, capsys):
    flags = [str(text_run), "--prompt", "Héllo <|endoftext|>", "--tokens", "8"]
    first = run("tools/sample.py", *flags).stdout
    assert first.startswith(flags[2]) and len(first) > len(flags[2]) + 8
    sample.run(flags)
    assert capsys.readouterr().out == first
    sample.run([*flags, "--seed", "1"])
    assert capsys.readouterr().out != first


def test_evaluation_repeats_the_logs_last_loss(text_run, tmp_path):
    done = run("tools/evaluate.py", text_run, "--json", "--loop-passes", 2, 1, "--plot", tmp_path / "gate.png")
    two, one = json.loads(done.stdout)
    assert round(two["val_loss"], 4) == val_losses(text_run.with_suffix(".txt"))[6]
    assert one["loop_passes"] == 1 and one["val_loss"] != two["val_loss"]
    assert (tmp_path / "gate.png").read_bytes().startswith(b"\x89PNG")


def test_bits_per_byte_counts_the_bytes_of_the_text(text_run, tmp_path, capsys):
    text = "Größe is 大きさ."
    tokens = [50256, *tg.load_tokenizer().encode(text)]
    evaluate.run([str(text_run), "--json", "--data", str(write_shard(tmp_path / "any.bin", tokens))])
    (result,) = json.loads(capsys.readouterr().out)
    assert result["bits_per_byte"] == pytest.approx(
        result["val_loss"] * (len(tokens) - 1) / math.log(2) / len(text.encode())
    )


def test_hellaswag_picks_the_likeliest_ending(text_run, tmp_path, capsys, monkeypatch):
    trained, encode = load(text_run), tg.load_tokenizer().encode
    endings = ["cat", "the", "of", "dog"]
    best = int(np.argmax([trained.next_logits([50256, *encode("A man")])[encode(" " + e)[0]] for e in endings]))
    rows = [
        {"ctx": "A man", "endings": endings, "label": label} for label in (best, str(best), float(best), (best + 1) % 4)
    ]
    path = tmp_path / "items.jsonl"
    path.write_text("\ufeff" + "\r\n\r\n".join(map(json.dumps, rows)), encoding="utf-8")
    evaluate.run([str(text_run), "--hellaswag", str(path)])
    assert "hellaswag:0.7500 hellaswag_by_total:0.7500 items:4" in capsys.readouterr().out
    path.write_text("\n" + json.dumps(rows[0] | {"label": ""}))
    assert "line 2: the label ''" in refusal(evaluate.main, monkeypatch, capsys, text_run, "--hellaswag", path)
    for contents, advice in ((gzip.compress(b"{}"), "is a binary file"), ("{}".encode("utf-16"), "save it as UTF-8")):
        path.write_bytes(contents)
        message = refusal(evaluate.main, monkeypatch, capsys, text_run, "--hellaswag", path)
        assert advice in message and ("UTF-8" in message) == ("UTF-8" in advice)


def test_a_replaced_validation_shard_is_noticed(tmp_path, monkeypatch, capsys):
    shard = write_shard(tmp_path / "val_1.bin", learnable_tokens(0, 50))
    path, trainer = random_checkpoint(tmp_path, depth=2, data=str(tmp_path))
    with_entries(path, shards={shard.name: scan_shard(trainer.config, shard)})
    evaluate.run([str(path)])
    assert capsys.readouterr().err == ""

    earlier = write_shard(tmp_path / "val_0.bin", learnable_tokens(1, 50))  # the trainer would now take this one
    assert "val_0.bin has changed" in refusal(evaluate.main, monkeypatch, capsys, path)
    earlier.replace(shard)
    assert "val_1.bin has changed" in refusal(evaluate.main, monkeypatch, capsys, path)
    evaluate.run([str(path), "--data", str(tmp_path)])
    output = capsys.readouterr()
    assert "val_loss" in output.out and output.err.startswith("warning: ")


def test_record92s_matrices_are_truncated_and_its_table_is_not_copied(tmp_path, monkeypatch):
    path, _ = random_checkpoint(tmp_path, preset=["record92"], depth=3, precision="bf16")
    checkpoint = read_checkpoint(path)
    monkeypatch.setattr("tools.inference.trained.read_checkpoint", lambda *args, **kwargs: checkpoint)
    model = load(path).model
    master = checkpoint["weights"]["blocks.0.mlp.up"]
    upper_bits = (master.view(torch.int32) >> 16).short()
    assert torch.equal(model.blocks[0].mlp.up.view(torch.int16), upper_bits)
    assert not torch.equal(model.blocks[0].mlp.up, master.bfloat16())

    widened = load(path, "--precision", "fp32")
    assert widened.model.ngram.table.data_ptr() == checkpoint["weights"]["ngram.table"].data_ptr()
    assert widened.next_logits([1, 2, 3]).isfinite().all()

"""A tokenizer past 65,536 ids, from preparing to export."""

import json

import pytest
import torch
from support import GREETINGS, multilingual_shards, refusal, val_losses

import train_gpt as tg
from looped_nanogpt.run.start import full_run
from tools import evaluate, export, sample


@pytest.mark.slow
def test_119547_ids_are_prepared_trained_resumed_sampled_and_exported(tmp_path, transformers, capsys):
    shards = multilingual_shards(tmp_path)
    tokens = tg.open_shard(min(shards.glob("*train*.bin")))
    assert tokens.itemsize == 4 and tokens.max() > 2**16

    small = "--device cpu --no-compile --depth 2 --steps 24 --step-tokens 128 --val-tokens 128 --val-every 0"
    flags = [*small.split(), "--data", str(shards), "--repeat-data", "--out", str(tmp_path), "--checkpoint-every", "20"]
    assert full_run([*flags, "--run-id", "x"]) == 0
    assert full_run(["--resume", str(tmp_path / "x" / "step_000020.pt"), "--run-id", "again"]) == 0
    losses = val_losses(tmp_path / "x.txt")
    assert val_losses(tmp_path / "again.txt")[24] == losses[24] < losses[0] - 3
    capsys.readouterr()
    evaluate.run([str(tmp_path / "x"), "--json"])
    assert json.loads(capsys.readouterr().out)[0]["val_loss"] == pytest.approx(losses[24], abs=1e-3)

    sample.run([str(tmp_path / "x"), "--prompt", GREETINGS[1], "--tokens", "4", "--temperature", "0"])
    sampled = capsys.readouterr().out
    export.run([str(tmp_path / "x"), "--out", str(tmp_path / "exported")])
    model = transformers.AutoModelForCausalLM.from_pretrained(tmp_path / "exported", trust_remote_code=True)
    tokenizer = transformers.AutoTokenizer.from_pretrained(tmp_path / "exported", trust_remote_code=True)
    prompt = torch.tensor([tokenizer(GREETINGS[1]).input_ids])
    written = model.generate(prompt, max_new_tokens=4, do_sample=False)[0]
    assert prompt.max() > 2**16 and tokenizer.decode(written, skip_special_tokens=True).split() == sampled.split()


def test_a_32_bit_shard_without_its_tokenizer_is_refused_for_its_ids(tmp_path, monkeypatch, capsys):
    for name in ("train", "val"):
        header = torch.tensor([20240801, 7, 3, *[0] * 253, 128000, 5, 6], dtype=torch.int32)
        (tmp_path / f"llama_{name}_0.bin").write_bytes(header.numpy().tobytes())
    message = refusal(tg.main, monkeypatch, capsys, "--device", "cpu", "--data", tmp_path, "--dry-run")
    assert "has token 128000 at offset 0, outside the vocabulary of 50257" in message and "--vocab-size" in message

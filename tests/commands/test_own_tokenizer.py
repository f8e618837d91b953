"""The tools on a checkpoint that holds its own tokenizer."""

import json
import math
import sys

import pytest
from checkpoint_support import (
    SENTENCES,
    example_arguments,
    load,
    random_checkpoint,
    small_tokenizer,
    text_checkpoint,
    write_items,
    write_text_shard,
)
from support import refusal, write_shard

from tools import evaluate, sample
from tools.inference.text import OwnTokenizer, stream_text


@pytest.mark.parametrize("kind", ["bytes", "characters"])
def test_bits_per_byte_counts_the_bytes_of_the_text(kind, tmp_path, capsys):
    evaluate.run([str(text_checkpoint(tmp_path, small_tokenizer(kind))), "--json"])
    (result,) = json.loads(capsys.readouterr().out)
    bits = result["val_loss"] * result["tokens"] / math.log(2)
    assert result["bits_per_byte"] == pytest.approx(bits / len("".join(SENTENCES).encode()))


@pytest.mark.parametrize("kind", ["bytes", "characters"])
def test_streamed_text_keeps_its_spaces_and_whole_characters(kind):
    tokenizer = OwnTokenizer(small_tokenizer(kind, size=260).to_str())
    text = "The <s> dog: Größe is 大きさ."
    tokens = tokenizer.encode_ordinary(text)
    assert 0 not in tokens
    for cut in (0, len(tokenizer.encode_ordinary("The"))):
        assert tokenizer.decode(tokens[:cut]) + "".join(stream_text(tokenizer, tokens[:cut], tokens[cut:])) == text


def test_the_documented_commands_need_no_further_flag(tmp_path, monkeypatch, capsys):
    tokenizer = small_tokenizer()
    path = text_checkpoint(tmp_path / "logs", tokenizer)
    path.parent.rename(tmp_path / "logs" / "RUN")
    write_items(tmp_path / "hellaswag_val.jsonl", 2)
    monkeypatch.chdir(tmp_path)

    sample.run([*example_arguments("python tools/sample.py"), "--tokens", "6", "--temperature", "0"])
    tokens = [0, *tokenizer.encode("The court").ids]
    trained = load("logs/RUN")
    for _ in range(6):
        tokens.append(int(trained.next_logits(tokens)[: tokenizer.get_vocab_size()].argmax()))
    assert capsys.readouterr().out == tokenizer.decode(tokens) + "\n"
    sample.run(["logs/RUN", "--prompt", "caf\udce9", "--tokens", "0"])  # how Python gets an argument in Latin-1
    assert capsys.readouterr().out == "caf\N{REPLACEMENT CHARACTER}\n"

    evaluate.run(example_arguments("python tools/evaluate.py"))
    lines = capsys.readouterr().out.splitlines()
    assert len(lines) == 4 and all("bits_per_byte:" in line and "hellaswag:" in line for line in lines)


def test_another_tokenizer_is_refused(tmp_path, monkeypatch, capsys):
    def refused(path, *flags):
        return refusal(evaluate.main, monkeypatch, capsys, path, *flags)

    path = text_checkpoint(tmp_path, small_tokenizer())
    same = write_text_shard(tmp_path / "same", small_tokenizer())
    other = write_text_shard(tmp_path / "other", small_tokenizer(size=270))
    evaluate.run([str(path), "--data", str(same), "--tokenizer", str(same / "tokenizer.json")])
    assert "is not the one that this checkpoint" in refused(path, "--tokenizer", other)
    assert "not a Hugging Face tokenizer.json" in refused(path, "--tokenizer", other / "val_0.bin")
    assert "not made with the tokenizer" in refused(path, "--data", other / "val_0.bin")
    without_one, _ = random_checkpoint(tmp_path / "bare", depth=2, vocab_size=384, document_start=0)
    assert "not made with the tokenizer" in refused(without_one, "--data", other)

    write_shard(same / "val_0.bin", [0, 1, 2, 3])
    for record, message in (
        ('{"tokenizer": "tokenizer.json", "document_start": 7}', "start with token 7"),
        ('{"tokenizer": "gpt2", "document_start": 0}', "not made with the tokenizer"),
        ("[", "is damaged"),
    ):
        (same / "vocabulary.json").write_text(record)
        assert message in refused(path, "--data", same)
    (same / "vocabulary.json").unlink()
    assert "no vocabulary.json" in refused(path, "--data", same)

    monkeypatch.setitem(sys.modules, "tokenizers", None)
    assert "pip install tokenizers" in refused(path)

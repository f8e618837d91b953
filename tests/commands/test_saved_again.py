"""A file that an editor or a shell has saved again gives the same result, or an error that names the cause."""

import gzip
import json
from pathlib import Path

import pytest
from checkpoint_support import small_tokenizer, write_text_shard
from experiment_support import log_text, put
from support import refusal, toy_flags
from sweep_support import enter_scratch

import train_gpt as tg
from data.common.vocabulary import find_vocabulary
from looped_nanogpt.run.settings import resolve
from looped_nanogpt.run.start import full_run
from tools import compare, sample, score_sweep, sweep
from tools.common.files import read_lines
from tools.inference.text import OwnTokenizer, stream_text


@pytest.fixture(autouse=True)
def in_scratch(tmp_path, monkeypatch):
    enter_scratch(tmp_path, monkeypatch, stand_in="")


@pytest.mark.parametrize(("name", "pack"), [("a.txt", bytes), ("a.txt.gz", gzip.compress)])
def test_a_byte_order_mark_and_crlf(name, pack):
    path = put(Path(name), pack("\ufeffnaïve\r\nlast".encode()))
    assert list(read_lines(path)) == ["naïve\n", "last"]


@pytest.mark.parametrize("encoding", ["utf-16-le", "utf-16-be"])
@pytest.mark.parametrize(
    ("name", "command", "args"),
    [
        ("s/a/seed1.txt", compare, "s/a/seed1.txt"),
        ("s/a/seed1.txt", sweep, "--out s --seeds 1 --variant a= -- --device cpu"),
        ("s/a/seed1/metrics.jsonl", compare, "s/a --metric loss --plot a.png"),
        ("s/accuracy.json", score_sweep, "s --base a"),
    ],
)
def test_utf16_is_named(name, command, args, encoding, monkeypatch, capsys):
    put(Path("s/a/seed1.txt"), log_text(3.3))
    put(Path("s/a/seed1/metrics.jsonl"), '{"step": 1, "loss": 3.5}\n')
    put(Path("s/accuracy.json"), "{}\n")
    put(Path(name), ("\ufeff" + Path(name).read_text()).encode(encoding))
    assert f"{name} is UTF-16 text" in refusal(command.main, monkeypatch, capsys, *args.split())


@pytest.mark.parametrize("source", ["import os\n".encode("utf-16"), b"LAYERS = [\n"])
def test_a_fork_that_python_cannot_read(source, monkeypatch, capsys):
    message = refusal(sample.main, monkeypatch, capsys, "x.pt", "--script", put(Path("fork.py"), source))
    assert "fork.py is not valid Python in UTF-8" in message


def test_a_shard_folders_tokenizer():
    folder = write_text_shard(Path("shards"), small_tokenizer())
    record = json.loads((folder / "vocabulary.json").read_text()) | {"document_start": 7}
    put(folder / "vocabulary.json", "\ufeff" + json.dumps(record, indent=2).replace("\n", "\r\n"))
    assert find_vocabulary("shards").start == 7

    put(folder / "vocabulary.json", json.dumps(record)[:-1])
    with pytest.raises(tg.UsageError, match="vocabulary.json is damaged"):
        find_vocabulary("shards")
    (folder / "val_0.bin").unlink()  # now that file may be another program's
    assert find_vocabulary("shards").start == 0

    text = (folder / "tokenizer.json").read_text("utf-8")
    for encoding in ("utf-16", "cp1252"):
        put(folder / "tokenizer.json", text.encode(encoding, "replace"))
        with pytest.raises(tg.UsageError, match="tokenizer.json is not UTF-8"):
            find_vocabulary("shards")


@pytest.mark.parametrize("content", [b"", None, "{}".encode("utf-16")], ids=["empty", "missing", "UTF-16"])
def test_a_shard_folders_broken_tokenizer_is_not_taken_for_gpt2s(content):
    put(Path("d/vocabulary.json"), json.dumps(dict(tokenizer="own", vocab_size=300, document_start=0)).encode())
    if content is not None:
        put(Path("d/tokenizer.json"), content)
    with pytest.raises(tg.UsageError, match="tokenizer.json|the tokenizer of the shards in d"):
        resolve({"data": "d", "device": "cpu"})


def test_resuming_leaves_metrics_in_utf_16_alone(data, monkeypatch, capsys):
    assert full_run(toy_flags(data=data, run_id="r", steps=4, depth=3, checkpoint_every=2)) == 0
    metrics = Path("logs/r/metrics.jsonl")
    metrics.write_bytes(saved := metrics.read_text().encode("utf-16"))
    assert "is UTF-16" in refusal(tg.main, monkeypatch, capsys, "--resume", "logs/r/step_000002.pt")
    assert metrics.read_bytes() == saved


def test_bytes_that_never_make_a_character_are_not_held_back_for_ever():
    tokenizer = small_tokenizer()
    pieces = stream_text(OwnTokenizer(tokenizer.to_str()), [], [tokenizer.token_to_id("å")] * 160)
    assert [len(piece) for piece in pieces] == [16] * 10 + [0]

"""The data commands refuse what is beyond their limits, and take what is just within them."""

import gzip
import json
import signal
import subprocess
import time
import tracemalloc
from random import Random

import pyarrow.parquet
import pytest
from preparing import documents_in, json_lines, notes, prepared, saved
from support import ENV, command, refusal, write_shard

import train_gpt as tg
from data import prepare, tasks
from data.common import limits
from data.preparing import train_tokenizer

NESTED = "[" * 100_000 + "]" * 100_000


@pytest.fixture
def text(tmp_path):
    return saved(tmp_path / "a.jsonl", json_lines(notes(20)))


@pytest.fixture
def refused(tmp_path, monkeypatch, capsys):
    return lambda *args: refusal(prepare.main, monkeypatch, capsys, *args, "--out", tmp_path / "refused")


@pytest.mark.parametrize(
    ("name", "head", "blank", "tail"),
    [
        ("a.jsonl.gz", "", "\n", '{"text": "a"}'),
        ("a.jsonl.gz", "", '{"text": null}\n', '{"text": "a"}'),
        ("a.jsonl.gz", '{"text": "a"}\n', "{}\n", ""),
        ("a.csv.gz", "id,text\n", ",\n", "1,a"),
        ("a.csv.gz", "id,text\n", "1,\n", "1,a"),
        ("a.json.gz", "[", "null,", '"a"]'),
        ("a.txt.gz", "", "<|endoftext|>\n", "a"),
    ],
)
def test_blanks(name, head, blank, tail, tmp_path, monkeypatch):
    def packed(count):
        return saved(tmp_path / name, gzip.compress((head + blank * count + tail).encode()))

    monkeypatch.setattr(limits, "BLANKS", 1000)
    assert documents_in(packed(1000)) == ["a"]
    with pytest.raises(tg.UsageError, match="more than the limit of 1,000"):
        documents_in(packed(1001))


def test_blanks_among_texts_have_no_limit(tmp_path, monkeypatch):
    monkeypatch.setattr(limits, "BLANKS", 1000)
    assert len(documents_in(saved(tmp_path / "a.jsonl", ('{"text": "a"}' + "\n" * 100) * 50))) == 50


def test_blank_space_in_a_json_array(tmp_path, monkeypatch):
    monkeypatch.setattr(limits, "DOCUMENT_CHARACTERS", 100_000)
    with pytest.raises(tg.UsageError, match="limit of 100,000 blanks"):
        documents_in(saved(tmp_path / "a.json", '["a",' + "\n" * 300_000 + '"b"]'))


def test_few_long_parquet_cells_are_held_at_once(tmp_path, monkeypatch):
    pyarrow.parquet.write_table(pyarrow.table({"text": ["a" * 500_000] * 64}), tmp_path / "a.parquet")
    monkeypatch.setattr(limits, "DOCUMENT_CHARACTERS", 499_999)
    tracemalloc.start()
    with pytest.raises(tg.UsageError, match="row 1: a document is longer"):
        documents_in(tmp_path / "a.parquet")
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < 16 * 500_000


def test_a_wrong_field_is_told_before_the_end(tmp_path, monkeypatch):
    monkeypatch.setattr(limits, "ROWS_BEFORE_TEXT", 10)
    with pytest.raises(tg.UsageError, match="line 1: no field 'text'"):
        documents_in(saved(tmp_path / "a.jsonl", '{"body": "a"}\n' * 11 + "never read"))


@pytest.mark.parametrize(
    ("name", "form"), [("a.jsonl", '{"text": "a", "x": %s}'), ("a.json", '[{"text": "a", "x": %s}]')]
)
def test_nesting_in_a_row(name, form, tmp_path):
    assert documents_in(saved(tmp_path / name, form % ("[" * 500 + "]" * 500))) == ["a"]
    with pytest.raises(tg.UsageError, match="line 1: the JSON is nested too deeply"):
        documents_in(saved(tmp_path / name, form % NESTED))


@pytest.mark.parametrize(
    "record",
    [NESTED, " " * 1_000_001, '{"tokenizer": [], "vocab_size": 1, "document_start": 0}'],
    ids=["nested", "large", "mistyped"],
)
def test_a_damaged_record(record, text, tmp_path, refused):
    folder = saved(tmp_path / "refused" / "vocabulary.json", record).parent
    assert "vocabulary.json is not from this command" in refused(text)
    folder = folder.rename(tmp_path / "shards")
    assert "vocabulary.json is damaged" in refused(write_shard(folder / "train_0.bin", range(99)))


def test_a_damaged_or_huge_tokenizer(text, tmp_path, monkeypatch, refused):
    path = saved(tmp_path / "one" / "tokenizer.json", NESTED)
    assert "is not a Hugging Face tokenizer.json" in refused(text, "--tokenizer", path)
    assert "vocab.json is not GPT-2's" in refused(text, "--tokenizer", saved(tmp_path / "vocab.json", NESTED).parent)
    monkeypatch.setattr(limits, "TOKENIZER_BYTES", 1000)
    assert "larger than the limit of 1,000 bytes" in refused(text, "--tokenizer", path)


def test_folders(tmp_path, monkeypatch, refused):
    deepest = saved(tmp_path / "in" / ("d/" * 100) / "a.jsonl", json_lines(notes(20))).parent
    prepared(tmp_path, tmp_path / "in")
    (deepest / "d").mkdir()
    assert "deeper than the limit of 100 folders" in refused(tmp_path / "in")
    monkeypatch.setattr(limits, "FILES", 50)
    assert "more than the limit of 50 files" in refused(tmp_path / "in")


def test_a_folder_with_many_links_to_it_is_read_once(tmp_path, monkeypatch, capsys):
    monkeypatch.setattr(limits, "FILES", 100)
    saved(tmp_path / "30" / "a.jsonl", json_lines(notes(20)))
    for level in range(30):
        (tmp_path / str(level)).mkdir()
        for name in "ab":
            (tmp_path / str(level) / name).symlink_to(tmp_path / str(level + 1))
    prepared(tmp_path, tmp_path / "0")
    assert ": 20 document(s)" in capsys.readouterr().err


def test_counts(text, tmp_path, monkeypatch, refused):
    assert "limit of 1,000 characters" in refused(text, "--separator", "-=" * 501 + " ")
    monkeypatch.setattr(limits, "SHARDS", 3)
    assert "limit is 3 shards; raise --shard-tokens" in refused(text, "--shard-tokens", 20)
    flags = saved(tmp_path / "b.txt", "Trained on."), "--val", text
    monkeypatch.setattr(limits, "SHARD_TOKENS", 150)
    assert "validation text has more than the limit of 150 tokens" in refused(*flags, "--shard-tokens", 99)
    monkeypatch.setattr(limits, "HELD_OUT_DOCUMENTS", 19)
    assert "limit of 19 documents" in refused(*flags, "--shard-tokens", 99)


def test_tasks(tmp_path, monkeypatch, capsys):
    for flag, value in (("--tokens", 10**9 + 1), ("--seed", 2**64), ("--hops", 1001)):
        assert flag in refusal(tasks.main, monkeypatch, capsys, "pointers", flag, value, "--out", tmp_path)
    for description in (NESTED, " " * 1_000_001, json.dumps({"task": "pointers", "difficulties": [1, 10**8]})):
        saved(tmp_path / "task.json", description)
        with pytest.raises(tg.UsageError, match="task.json"):
            tasks.read_task(tmp_path)


def test_what_a_tokenizer_learns_from(monkeypatch):
    def learnt(*texts):
        return [part for part in train_tokenizer._within_limits(texts, said.append) if part]

    said = []
    assert learnt("a " + "b" * 1000) == ["a " + "b" * 1000]
    assert learnt("a " + "b" * 1500 + " c") == ["a ", "b" * 1000, "b" * 500, " c"]
    monkeypatch.setattr(limits, "LEARNT_UNSPACED", 2000)
    assert learnt("b" * 2000, "c" * 2000 + " d") == ["b" * 1000, "b" * 1000, " d"] and not said
    monkeypatch.setattr(limits, "LEARNT_CHARACTERS", 7)
    assert learnt("one", "two", "three") == ["one", "two"] and "first 7 characters" in said[0]


@pytest.mark.parametrize("number", [signal.SIGTERM, pytest.param(signal.SIGINT, marks=pytest.mark.slow)])
def test_a_signal_stops_the_training_of_a_tokenizer(number, tmp_path):
    path = saved(tmp_path / "a.txt", "".join(Random(0).choices("ACGT", k=9_000_000)))
    with subprocess.Popen(
        command("data/prepare.py", path, "--train-tokenizer", 65536, "--out", tmp_path / "out"),
        env=ENV,
        stderr=subprocess.PIPE,
        preexec_fn=lambda: signal.signal(number, signal.SIG_DFL),  # a shell's & leaves SIGINT ignored
    ) as child:
        try:
            next(line for line in child.stderr if b"document(s)" in line)
            time.sleep(2)
            child.send_signal(number)
            errors = child.communicate(timeout=8)[1]
        finally:
            child.kill()
    assert child.returncode == 128 + number and b"Traceback" not in errors
    assert not list((tmp_path / "out").iterdir())

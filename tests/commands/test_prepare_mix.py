"""Several sources are mixed, so that any first part of the shards has their shares."""

import os
import resource
import signal
from collections import Counter

import numpy as np
import pytest
from preparing import documented_commands, json_lines, notes, prepared, saved, texts_in, tokens_in
from support import refusal, write_shard

import train_gpt as tg
from data import prepare
from data.common import limits
from data.preparing.mix import Mixer

START = 50256


def texts(word, count):
    """Of many lengths, and nearly all one token."""
    return [f"{i}" + f" {word}" * (10 + i * 7 % 50) for i in range(count)]


def source(folder, word, count):
    return saved(folder / f"{word}.jsonl", json_lines(texts(word, count)))


def share(out, kind, word, part=1):
    """Of the first `part` of the tokens, those in documents that have the word."""
    tokens = np.array(tokens_in(out, kind))
    tokens = tokens[: round(part * len(tokens))]
    (token,) = tg.load_tokenizer().encode(f" {word}")
    documents = np.split(tokens, np.flatnonzero(tokens == START))
    return sum(len(document) for document in documents if token in document) / len(tokens)


def contents(folder):
    return {path.name: path.read_bytes() for path in folder.iterdir()}


@pytest.fixture
def pair(tmp_path):
    return source(tmp_path, "cat", 1000), source(tmp_path, "dog", 3000)


def test_the_default_is_in_proportion_and_loses_nothing(pair, tmp_path):
    out = prepared(tmp_path, *pair, "--shard-tokens", 20_000)
    for part in (0.05, 0.3, 1):
        assert share(out, "train", "cat", part) == pytest.approx(0.25, abs=0.02)
    assert share(out, "val", "cat", 0.3) == pytest.approx(0.25, abs=0.03)
    assert sorted(texts_in(out, "train") + texts_in(out, "val")) == sorted(texts("cat", 1000) + texts("dog", 3000))
    assert [text for text in texts_in(out, "train") if "cat" in text] == texts_in(
        prepared(tmp_path, pair[0], out="a"), "train"
    )
    assert contents(prepared(tmp_path, *pair, "--shard-tokens", 20_000, out="again")) == contents(out)


def test_weights_set_the_shares_and_a_repeated_source_leaks_nothing(pair, tmp_path, capsys):
    out = prepared(tmp_path, *pair, "--weights", 3, 1)
    for kind, part in (("train", 0.05), ("train", 1), ("val", 0.2)):
        assert share(out, kind, "cat", part) == pytest.approx(0.75, abs=0.03)
    train, val = Counter(texts_in(out, "train")), texts_in(out, "val")
    assert not train.keys() & set(val) and len(set(val)) == len(val)
    assert train.keys() | set(val) >= {*texts("cat", 1000), *texts("dog", 3000)}  # the spare dogs come last
    assert {train[text] for text in texts("dog", 3000)} == {0, 1}
    assert {train[text] for text in texts("cat", 1000)} <= {0, 8, 9, 10}

    once = len(tokens_in(prepared(tmp_path, pair[0], out="alone"), "train"))
    epochs = 0.75 * len(tokens_in(out, "train")) / once
    said = capsys.readouterr().err
    assert f"training tokens (75.0%), {epochs:.2f} epoch(s)" in said and "(25.0%), 1.00 epoch(s)" in said


def test_the_manuals_example_in_which_a_folder_is_one_source(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    source(tmp_path / "web", "cat", 500), source(tmp_path / "web", "dog", 500), source(tmp_path, "code", 500)
    for arguments in documented_commands("data.md", "Mixing sources"):
        prepare.run(arguments)
    assert share(tmp_path / "data" / "both", "train", "code", 0.2) == pytest.approx(1 / 3, abs=0.02)
    assert share(tmp_path / "data" / "mix", "train", "code", 0.2) == pytest.approx(1 / 4, abs=0.02)
    assert share(tmp_path / "data" / "mix", "train", "dog", 0.2) == 0


@pytest.mark.parametrize("flags", [[], ["--weights", 1, 9], ["--train-tokenizer", 300]])
@pytest.mark.parametrize("copies", [texts("cat", 30), [" ".join(notes(200))]], ids=["whole", "end"])
@pytest.mark.parametrize("order", [1, -1])
def test_what_one_source_holds_out_is_trained_on_from_no_other(order, copies, flags, tmp_path):
    many = saved(tmp_path / "many.jsonl", json_lines(copies + texts("dog", 500)))
    few = saved(tmp_path / "few.jsonl", json_lines(copies))
    out = prepared(tmp_path, *[many, few][::order], *flags)
    held = [text for text in texts_in(out, "val") if "dog" not in text]
    assert held and not any(
        text == end or text.endswith(" " + end.strip()) for text in texts_in(out, "train") for end in held
    )


def test_a_source_does_not_take_the_others_room_for_validation(pair, tmp_path, monkeypatch):
    monkeypatch.setattr("data.preparing.split.VAL_CHARACTERS", 6000)
    out = prepared(tmp_path, *pair[::-1])
    assert share(out, "val", "cat", 0.5) == pytest.approx(0.25, abs=0.06)
    assert sum(map(len, texts_in(out, "val"))) < 12_000


def test_a_long_document_is_spread_out(tmp_path):
    book = saved(tmp_path / "book.txt", "A" + " cat" * 200_000)
    out = prepared(tmp_path, book, source(tmp_path, "dog", 2000), "--weights", 3, 1)
    assert share(out, "train", "cat", 0.2) == pytest.approx(0.75, abs=0.03)
    assert not any("cat" in text and "dog" in text for text in texts_in(out, "train") + texts_in(out, "val"))


def test_a_glob_of_small_files_is_mixed_and_held_out_whole(tmp_path):
    stories = texts("cat", 150) + texts("dog", 50)
    out = prepared(tmp_path, *(saved(tmp_path / f"{i}.txt", story) for i, story in enumerate(stories)))
    assert sorted(texts_in(out, "train") + texts_in(out, "val")) == sorted(stories)
    assert share(out, "train", "dog", 0.25) == pytest.approx(0.25, abs=0.08)


def test_more_sources_than_open_files(tmp_path, capsys):
    paths = [saved(tmp_path / f"{i}.jsonl", json_lines(notes(20, f"Note {i}"))) for i in range(100)]
    limits = resource.getrlimit(resource.RLIMIT_NOFILE)
    resource.setrlimit(resource.RLIMIT_NOFILE, (len(os.listdir("/dev/fd")) + 50, limits[1]))
    try:
        out = prepared(tmp_path, *paths, "--weights", *[1] * 100, "--train-tokenizer", 300)
    finally:
        resource.setrlimit(resource.RLIMIT_NOFILE, limits)
    assert len({text.split()[1] for text in texts_in(out, "train")[:150]}) == 100


def test_a_pipe_is_repeated_and_mixed_with_shards(tmp_path):
    cats = [f"{i}" + f" cat {i}" * 17 for i in range(1000)]  # unlike texts(), none overlaps another
    shards = prepared(tmp_path, saved(tmp_path / "cat.jsonl", json_lines(cats)), out="shards")
    reader, writer = os.pipe()
    os.write(writer, json_lines(texts("dog", 100)).encode())
    os.close(writer)
    out = prepared(tmp_path, shards, f"/dev/fd/{reader}", "--weights", 0.5, 0.5)
    os.close(reader)
    assert share(out, "train", "dog", 0.1) == pytest.approx(0.5, abs=0.02)
    assert share(out, "val", "dog", 2 * share(out, "val", "dog")) == pytest.approx(0.5, abs=0.02)  # while both last
    assert [text for text in texts_in(out, "train") if "cat" in text] == texts_in(shards, "train")


def test_tokens_with_no_document_start_get_none(tmp_path):
    low = saved(tmp_path / "a.bin", (np.arange(30_000, dtype="<u2") % 30).tobytes())
    high = write_shard(tmp_path / "b.bin", 30 + np.arange(30_000) % 30)
    tokens = np.array(tokens_in(prepared(tmp_path, low, high), "train"))
    assert tokens.max() == 59 and np.mean(tokens[:20_000] < 30) == pytest.approx(0.5, abs=0.06)


def test_given_validation_text_is_mixed_too(pair, tmp_path):
    val = source(tmp_path, "cow", 100), source(tmp_path, "hen", 100)
    assert share(prepared(tmp_path, pair[0], "--val", *val), "val", "cow", 0.3) == pytest.approx(0.5, abs=0.03)
    out = prepared(tmp_path, *pair, "--weights", 1, 3, "--val", *val, "--overwrite")
    assert share(out, "val", "cow", 0.6) == pytest.approx(0.25, abs=0.01)


@pytest.mark.parametrize("flags", [[], ["--weights", 2, 1]])
def test_a_mixed_validation_shard_keeps_its_long_documents_from_training(flags, tmp_path):
    words = "cat", "dog"
    inputs = [saved(tmp_path / f"{w}.jsonl", json_lines(f"{i}" + f" {w}" * 5000 for i in range(12))) for w in words]
    first = prepared(tmp_path, *inputs, *flags, "--val-share", 0.2, out="first")
    held = {text[:6] for text in texts_in(first, "val") if text[0].isdigit()}
    assert len(held) < len(texts_in(first, "val"))  # so some are in pieces
    again = prepared(tmp_path, *inputs, "--val", first / "val_000000.bin")
    trained = {text[:6] for text in texts_in(again, "train") if text[0].isdigit()}
    assert not held & trained and len(held | trained) == 24


def test_the_bytes_of_mixed_validation_tokens(tmp_path, monkeypatch):
    monkeypatch.setattr("data.preparing.mix.SHORTEST_PIECE", 16)
    out = prepared(tmp_path, source(tmp_path, "cat", 200), source(tmp_path, "dog", 200), "--train-tokenizer", 270)
    sizes = np.fromfile(out / "val_000000.sizes", "<u4")[:-1]
    assert len(sizes) == len(tokens_in(out, "val")) and sizes.sum() == sum(map(len, texts_in(out, "val")))


@pytest.mark.parametrize(("flags", "wanted"), [([], 0.25), (["--weights", 3, 1], 0.75)])
def test_a_limit_keeps_the_mix_on_any_number_of_cores(flags, wanted, pair, tmp_path, monkeypatch):
    results = []
    for cores in (1, 16):
        monkeypatch.setattr(os, "cpu_count", lambda cores=cores: cores)
        results.append(contents(out := prepared(tmp_path, *pair, *flags, "--max-tokens", 30_000, "--overwrite")))
    assert results[0] == results[1] and len(tokens_in(out, "train")) == 30_000
    assert share(out, "train", "cat") == pytest.approx(wanted, abs=0.01)


@pytest.mark.parametrize("limit", [2, 20_000, 10**9])
def test_a_limit_on_one_source_gives_its_first_tokens(limit, pair, tmp_path):
    whole = tokens_in(prepared(tmp_path, pair[0], out="whole"), "train")
    assert tokens_in(prepared(tmp_path, pair[0], "--max-tokens", limit), "train") == whole[:limit]


def test_a_limit_with_a_tokenizer_to_train(pair, tmp_path):
    out = prepared(tmp_path, *pair, "--weights", 1, 1, "--max-tokens", 40_000, "--train-tokenizer", 270)
    train = texts_in(out, "train")
    assert len(tokens_in(out, "train")) == 40_000 and len(set(train)) == len(train)
    assert not set(train) & set(texts_in(out, "val"))


@pytest.mark.parametrize(
    ("flags", "words"),
    [
        ("--weights 3", "1 number(s) for 2 source(s)"),
        ("--weights 1 2 3", "3 number(s) for 2 source(s)"),
        *((f"--weights 1 {bad}", "each must be from") for bad in ("0", "-1", "nan", "inf")),
        ("--weights 3:1", "invalid float value"),
        ("--weights 1 1 --field body", "no field 'body'"),
        (f"--weights {2 * limits.EPOCHS} 1", "times, where the limit is 1,000"),
        ("empty.txt --weights 1 1 1", "empty.txt has a weight, and no training text"),
        ("--max-tokens 0", "must be from 2"),
    ],
)
def test_what_is_refused(flags, words, tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    saved(tmp_path / "empty.txt", "")
    inputs = source(tmp_path, "cat", 30), source(tmp_path, "dog", 30)
    assert words in refusal(prepare.main, monkeypatch, capsys, *inputs, *flags.split(), "--out", "out")


def test_a_signal_while_mixing_leaves_the_old_shards(tmp_path, monkeypatch):
    inputs = source(tmp_path, "cat", 30), source(tmp_path, "dog", 30)
    before = contents(prepared(tmp_path, inputs[0]))
    monkeypatch.setattr(Mixer, "mixed", lambda *_: signal.raise_signal(signal.SIGTERM))
    with pytest.raises(SystemExit):
        prepared(tmp_path, *inputs, "--overwrite")
    assert contents(tmp_path / "out") == before

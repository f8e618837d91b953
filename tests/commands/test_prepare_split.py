"""No validation or test text gets into training."""

import json
from pathlib import Path

import numpy as np
import pytest
from preparing import json_lines, notes, prepared, saved, texts_in, tokens_in
from support import refusal

import train_gpt as tg
from data import prepare
from data.preparing.split import HoldOut, Split, Spool
from data.reading.splits_by_name import own_splits


@pytest.mark.parametrize("count", [40, 2000])
def test_the_split_is_by_document_and_reproducible(count, tmp_path):
    texts = [f"text number {i % (count // 2)}" for i in range(count)]  # each one twice
    path = saved(tmp_path / "in.jsonl", "\n".join(json.dumps({"body": text}) for text in texts))
    first, second = (prepared(tmp_path, path, "--field", "body", "--shard-tokens", 500, out=out) for out in "ab")
    train, val = set(texts_in(first, "train")), set(texts_in(first, "val"))
    assert not train & val and train | val == set(texts)
    assert 0.02 < len(val) / len(set(texts)) < 0.1
    for kind in ("train", "val"):
        assert tokens_in(first, kind) == tokens_in(second, kind)


@pytest.mark.parametrize(
    "texts",
    [[" ".join(notes(300))], notes(60), notes(1000), notes(3000)],
    ids=["book", "few", "many", "beyond the cap"],
)
def test_every_tokenizer_gets_the_same_split(texts, tmp_path, monkeypatch):
    monkeypatch.setattr("data.preparing.split.VAL_CHARACTERS", 3000)
    path = saved(tmp_path / "a.jsonl", json_lines(texts))
    trained = prepared(tmp_path, path, "--train-tokenizer", 300, out="trained")
    assert 0 < sum(map(len, texts_in(trained, "val"))) < 3050
    for flags in ([], ["--tokenizer", trained], ["--train-tokenizer", 260]):
        out = prepared(tmp_path, path, *flags, "--overwrite")
        for kind in ("train", "val"):
            assert texts_in(out, kind) == texts_in(trained, kind)


def test_one_long_file_is_cut_between_two_words_and_tokenized_as_a_whole(tmp_path):
    random = np.random.RandomState(0)
    text = "".join(random.choice(["a", "it's", " ", "  ", "\n", "\n\n", "42", ".", "é"], 300_000)).strip()
    out = prepared(tmp_path, saved(tmp_path / "book.txt", text))
    train, val = tokens_in(out, "train"), tokens_in(out, "val")
    assert val[0] == 50256 and train + val[1:] == [50256, *tg.load_tokenizer().encode_ordinary(text)]
    assert len(texts_in(out, "val")[0]) == pytest.approx(0.05 * len(text), abs=20)


@pytest.mark.parametrize("form", ["text", "tokens"])
def test_a_tiny_share_holds_something_out_without_waiting_for_the_end(form, tmp_path, monkeypatch):
    monkeypatch.setattr("data.preparing.split.BUFFER_DOCUMENTS", 50)
    distinct = notes(100) if form == "text" else [np.array([50256, i, i], np.uint16) for i in range(100)]
    documents = iter(distinct * 2)
    val = Spool(tmp_path / "val")
    training = Split(HoldOut(), val, 1e-12).training(documents)
    assert documents.__length_hint__() == 200 - 51
    assert val.count == 1 and val.total >= 2
    assert sum(map(len, training)) == 2 * (sum(map(len, distinct)) - val.total)  # its later copy is gone too
    val.close()


def test_validation_documents_are_left_out_of_training(tmp_path):
    texts = notes(20)
    out = prepared(
        tmp_path, saved(tmp_path / "a.jsonl", json_lines(texts)), "--val", saved(tmp_path / "b.txt", texts[3])
    )
    assert texts_in(out, "train") == texts[:3] + texts[4:]


def test_a_text_and_its_ready_made_tokens_stay_on_one_side(tmp_path):
    path = saved(tmp_path / "a.jsonl", json_lines(notes(1000)))
    first = prepared(tmp_path, path, out="first")
    kept = prepared(tmp_path, path, "--val", first / "val_000000.bin", out="kept")
    assert texts_in(kept, "train") == texts_in(first, "train")

    tokens = np.array(tokens_in(first, "train") + tokens_in(first, "val"), "<u2")
    both = prepared(tmp_path, saved(tmp_path / "a.bin", tokens.tobytes()), path, out="both")
    assert tokens_in(both, "val") == tokens_in(first, "val")
    assert sorted(tokens_in(both, "train")) == sorted(tokens_in(first, "train") * 2)


@pytest.mark.parametrize("by_name", [False, True], ids=["folder", "files"])
@pytest.mark.parametrize(
    "layout",
    [
        "train.jsonl | validation.jsonl | test.jsonl",
        "all.jsonl more.txt | Dev.JSONL.gz | testset.csv",
        "train/0.txt train/1.txt | val/0.txt | test/deep/0.txt",
        "a.txt | valid/a.txt |",
        "data/train-00000-of-00002-8c1f.parquet | data/validation-00000-of-00001-9ab3.parquet |",
        "c4-train.00000-of-01024.json.gz | c4-validation.00000-of-00008.json.gz |",
        "ptb.train.txt | ptb.valid.txt | ptb.test.txt",
        "corpus.txt | corpus_val.txt | corpusTest.txt",
        "train.tsv | dev_matched.tsv dev-v1.1.json | test_mismatched.tsv",
        "en/train.txt de/train.txt | | en/test.txt de/test.txt",
        "train_000000.bin | val_000000.bin |",
        "train_test_split/train.txt b.txt | | train_test_split/test.txt",
        # Nothing here names a split.
        "latest.txt contest.txt interval.txt devon.txt | |",
        "a-test-of-time.txt dev-diary.md night_train.txt | |",
        "test.txt | |",
        "test-0.txt test-1.txt | |",
        "test/a.txt test/b.txt | |",
    ],
)
def test_the_names_of_splits(layout, by_name):
    folder = Path("/home/dev/test")
    wanted = [[folder / name for name in names.split()] for names in layout.split("|")]
    files = sum(wanted, [])
    assert list(own_splits(files, files if by_name else [folder])) == wanted


def test_a_folder_far_above_the_inputs_names_no_split():
    files = [Path("/dev/stdin"), Path("/home/dev/notes/a.txt"), Path("/home/books/b.txt")]
    assert own_splits(files, files).train == files


def test_a_data_sets_own_splits(tmp_path, monkeypatch, capsys):
    train, val, test = notes(100), notes(5, "Validation"), notes(5, "Test")
    folder = tmp_path / "set"
    for name, texts in {"train": [test[0], *train, val[0]], "validation": val, "test": test}.items():
        saved(folder / f"{name}.jsonl", json_lines(texts))

    def sides(*args):
        out = prepared(tmp_path, *args, "--overwrite")
        return texts_in(out, "train"), texts_in(out, "val")

    assert sides(folder) == sides(folder, "--train-tokenizer", 300) == sides(*folder.iterdir()) == (train, val)
    said = capsys.readouterr().err
    assert f"the validation text is {folder}/validation.jsonl" in said and f"keeping {folder}/test.jsonl out" in said
    assert sides(folder, "--val", folder / "test.jsonl") == (train, test)
    assert sides(folder, "--val", saved(tmp_path / "b.txt", "Held out.")) == (train, ["Held out."])
    assert set(sum(sides(folder, "--ignore-splits"), [])) == {*train, *val, *test}

    held = folder / "validation.jsonl", folder / "test.jsonl"
    assert "--ignore-splits" in refusal(prepare.main, monkeypatch, capsys, *held, "--out", tmp_path / "none")
    held[0].unlink()
    assert sorted(sum(sides(folder), [])) == sorted([*train, val[0]])

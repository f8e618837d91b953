"""Held-out text stays out of training, whole or in pieces; and source code is text."""

import json
import random
from pathlib import Path

import pytest

import train_gpt as tg
from data import prepare

WORDS = ["river", "stone", "lamp", "garden", "window", "Constantinople", "winter", "letter", "bridge", "candle"]


@pytest.fixture(autouse=True)
def in_scratch(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def book(seed, words=4000):
    return " ".join(random.Random(seed).choices(WORDS, k=words))


def put(name, text):
    Path(name).parent.mkdir(exist_ok=True, parents=True)
    Path(name).write_text(text)
    return name


def put_rows(name, texts):
    return put(name, "".join(json.dumps({"text": text}) + "\n" for text in texts))


def ids(folder, kind):
    return tg.open_shard(Path(folder, f"{kind}_000000.bin")).tolist()


def leaked(folder):
    """The share of the validation's runs of 32 tokens that training has too."""
    runs = [ids(folder, kind) for kind in ("val", "train")]
    val, train = ({tuple(tokens[i : i + 32]) for i in range(len(tokens) - 32)} for tokens in runs)
    return len(val & train) / len(val)


def test_a_kept_validation_set_keeps_out_the_ends_of_books():
    books = [put(f"{i}.txt", book(i)) for i in range(4)]
    prepare.run([*books[:3], "--out", "old"])
    prepare.run([*books, "--val", "old/val_000000.bin", "--out", "new"])
    assert ids("new", "val") == ids("old", "val") and leaked("new") == 0
    added = len(tg.load_tokenizer().encode(book(3)))
    assert len(ids("new", "train")) == pytest.approx(len(ids("old", "train")) + added, abs=8)


@pytest.mark.parametrize("part", [slice(0, 3000), slice(7001, 9000), slice(-2503, None)])
def test_a_chapter_that_was_cut_out_by_hand_stays_out(part, capsys):
    prepare.run([put("book.txt", book(0)), "--val", put("chapter.txt", book(0)[part]), "--out", "d"])
    assert leaked("d") == 0 and "in passages that are in the validation" in capsys.readouterr().err
    whole = len(tg.load_tokenizer().encode(book(0)))
    assert len(ids("d", "train")) + len(ids("d", "val")) == pytest.approx(whole, abs=8)


def test_the_pieces_of_a_mix_stay_out_if_their_book_is_held_out():
    books = [put(f"{i}.txt", book(i, 9000)) for i in range(2)]
    prepare.run([*books, "--out", "mix"])
    prepare.run(["mix/train_000000.bin", "--val", books[0], "--out", "d"])
    assert leaked("d") == 0 and len(ids("d", "train")) > 8000


def test_a_test_split_keeps_out_its_passages_too(capsys):
    put("set/train.txt", book(0))
    put("set/test.txt", book(0)[5000:9000])
    prepare.run(["set", "--out", "d"])
    assert book(0)[6000:6200] not in tg.load_tokenizer().decode(ids("d", "train"))


def test_a_shared_prompt_is_no_overlap():
    rows = [f"{book(0, 100)} {a}+{b}={a + b}" for a in range(9) for b in range(9)]
    prepare.run([put_rows("a.jsonl", rows[10:]), "--val", put_rows("b.jsonl", rows[:10]), "--out", "d"])
    assert tg.load_tokenizer().decode(ids("d", "train")).split("<|endoftext|>")[1:] == rows[10:]


def test_a_small_source_does_not_shrink_the_validation_text():
    web = put_rows("web.jsonl", [book(i, 30) for i in range(2000)])
    own = put_rows("own.jsonl", [book(-i, 31) for i in range(1, 26)])
    prepare.run([web, "--out", "alone"])
    prepare.run([web, own, "--weights", "3", "1", "--out", "mix"])
    assert len(ids("mix", "val")) > len(ids("alone", "val"))


def test_a_program_is_text_whatever_its_files_are_called(capsys):
    code = {
        name: f"def f():\n    return {book(i, 50)!r}" for i, name in enumerate(["train.py", "eval.py", "test/a.rs"])
    }
    for name, text in code.items():
        put(f"src/{name}", text)
    for i in range(30):
        put(f"src/__pycache__/{i}.pyc", "x")
    prepare.run(["src", "--val", put("v.txt", book(9, 50)), "--out", "d"])
    assert set(tg.load_tokenizer().decode(ids("d", "train")).split("<|endoftext|>")[1:]) == set(code.values())
    assert capsys.readouterr().err.count("skipping") == 11


def test_a_script_beside_a_data_set_is_not_data(capsys):
    put_rows("set/rows.jsonl", [book(i, 30) for i in range(50)])
    put("set/load.py", "import json")
    prepare.run(["set", "--out", "d"])
    assert "import" not in tg.load_tokenizer().decode(ids("d", "train") + ids("d", "val"))
    assert "load.py: it is a script beside the data" in capsys.readouterr().err

"""From the files people have to shards."""

import gzip
import json
import lzma
import sys

import numpy as np
import pyarrow.parquet
import pytest
from support import SHARED, needs_shared, refusal, run

import train_gpt as tg
from data import documents, prepare
from data.shards import ShardWriter

TEXTS = [f"Document {i}, naïve 日本語.\n\nIt holds <|endoftext|> and\u2028{'word ' * (i % 7)}more." for i in range(60)]
LINES = "".join(json.dumps({"id": 1, "text": text}, ensure_ascii=False) + "\n" for text in TEXTS)


def tokens_in(folder, kind):
    return np.concatenate([tg.open_shard(path) for path in sorted(folder.glob(f"{kind}_*.bin"))]).tolist()


def texts_in(folder, kind):
    tokens = np.array(tokens_in(folder, kind))
    return [tg.load_tokenizer().decode(d[1:].tolist()) for d in np.split(tokens, np.flatnonzero(tokens == 50256))[1:]]


def prepared(tmp_path, *args, out="out"):
    prepare.run([*map(str, args), "--out", str(tmp_path / out)])
    return tmp_path / out


def saved(path, content):
    path.parent.mkdir(exist_ok=True)
    path.write_bytes(content if isinstance(content, bytes) else content.encode())
    return path


def parquet(column):
    sink = pyarrow.BufferOutputStream()
    pyarrow.parquet.write_table(pyarrow.table({column: TEXTS}), sink)
    return sink.getvalue().to_pybytes()


FORMS = {
    "clean.jsonl": LINES,
    "windows.JSONL": "\ufeff" + LINES.replace("\n", "\r\n\r\n").replace("\\n", "\\r\\n"),
    "no-final-newline.ndjson": LINES.strip(),
    "packed.jsonl.GZ": gzip.compress(LINES.encode()),
    "packed.jsonl.xz": lzma.compress(LINES.encode()),
    "table.parquet": parquet("text"),
}


@pytest.mark.parametrize("name", FORMS)
def test_every_form_gives_the_same_documents(name, tmp_path):
    out = prepared(tmp_path, saved(tmp_path / name, FORMS[name]), "--val", saved(tmp_path / "val.txt", "Held out."))
    assert texts_in(out, "train") == TEXTS  # so a literal <|endoftext|> started no document
    assert texts_in(out, "val") == ["Held out."]


def test_a_folder_of_text_files_through_the_real_command(tmp_path):
    for index, text in enumerate(TEXTS):
        saved(tmp_path / "in" / f"{index}.TXT", "\ufeff" + text.replace("\n", "\r\n") + "\r\n")
    saved(tmp_path / "in" / "photo.jpg", b"\xff\xd8")
    done = run("data/prepare.py", tmp_path / "in", "--out", tmp_path / "out")
    assert "skipping" in done.stderr and "photo.jpg" in done.stderr
    assert sorted(texts_in(tmp_path / "out", "train") + texts_in(tmp_path / "out", "val")) == sorted(TEXTS)


@pytest.mark.parametrize("count", [40, 2000])
def test_the_split_is_by_document_and_reproducible(count, tmp_path):
    texts = [f"text number {i % (count // 2)}" for i in range(count)]  # each one twice
    path = saved(tmp_path / "in.jsonl", "\n".join(json.dumps({"body": text}) for text in texts))
    first, second = (prepared(tmp_path, path, "--field", "body", "--shard-tokens", 500, out=out) for out in "ab")
    train, val = set(texts_in(first, "train")), set(texts_in(first, "val"))
    assert not train & val and train | val == set(texts)
    assert 0.02 < len(val) / len(set(texts)) < 0.1
    assert [tokens_in(first, kind) for kind in ("train", "val")] == [
        tokens_in(second, kind) for kind in ("train", "val")
    ]


def test_one_long_file_is_split_too_and_tokenized_as_a_whole(tmp_path):
    random = np.random.RandomState(0)
    text = "".join(random.choice(["a", "it's", " ", "  ", "\n", "\n\n", "42", ".", "é"], 300_000)).strip()
    out = prepared(tmp_path, saved(tmp_path / "book.txt", text))
    train, val = tokens_in(out, "train"), tokens_in(out, "val")
    assert train + val == [50256, *tg.load_tokenizer().encode_ordinary(text)]
    assert len(val) == round(0.05 * len(train + val))


def test_validation_documents_are_left_out_of_training(tmp_path):
    out = prepared(tmp_path, saved(tmp_path / "a.jsonl", LINES), "--val", saved(tmp_path / "b.txt", TEXTS[3]))
    assert texts_in(out, "train") == TEXTS[:3] + TEXTS[4:]


def test_a_headerless_token_file_keeps_its_tokens(tmp_path):
    tokens = np.arange(1000, dtype="<u2")
    out = prepared(tmp_path, saved(tmp_path / "train.bin", tokens.tobytes()))
    assert tokens_in(out, "train") + tokens_in(out, "val") == tokens.tolist()


@pytest.mark.parametrize("seed", range(10))
def test_shards_round_trip(seed, tmp_path):
    random = np.random.RandomState(seed)
    limit, parts = random.randint(2, 90), [random.randint(2**16, size=random.randint(1, 150)) for _ in range(20)]
    writer = ShardWriter(tmp_path, "train", limit)
    for part in parts:
        writer.write(part)
    writer.close()
    assert tokens_in(tmp_path, "train") == np.concatenate(parts).tolist()
    for path in writer.paths:
        count = path.stat().st_size // 2 - 512
        assert count <= limit and np.fromfile(path, "<i4", 256).tolist() == [20240520, 1, count] + [0] * 253


BAD_FILES = [
    ("a.jsonl", '{"text": "a"}\n\n{"text": "b\n', "line 3: not valid JSON"),
    ("a.jsonl", '{"text": "a"}\n{"body": "b"}\n', "line 2: no field 'text' among ['body']"),
    ("a.jsonl", '{"text": 5}', "line 1: the field 'text' is not a string"),
    ("a.json", '[{"text": "a"}]', "line 1: not a JSON object"),
    ("a.txt", "one\ncafé\n".encode("cp1252"), "line 2: not UTF-8"),
    ("a.txt", "one".encode("utf-16-le"), "line 1: not UTF-8"),
    ("a.jsonl.gz", gzip.compress(LINES.encode())[:-20], "compressed file is damaged"),
    ("a.parquet", parquet("body"), "no column 'text'"),
    ("a.parquet", b"PAR1", "not a readable Parquet file"),
    ("a.bin", b"abc", "odd number of bytes"),
    ("a.bin", b"\0\0\xff\xff", "token 65535 at offset 1"),
    ("a.txt", " \n", "too little text"),
    ("a.txt", "word\n" * 2001, "line 2001: a document is longer than the limit"),
    ("a.jsonl", "x" * 10_001, "line 1: a document is longer than the limit"),
]


# The ids leave the content out: gzip stamps it with the time, and parallel workers must all collect the same ids.
@pytest.mark.parametrize(("name", "content", "words"), BAD_FILES, ids=[f"{name}: {why}" for name, _, why in BAD_FILES])
def test_a_bad_file_is_named_and_the_old_shards_stay(name, content, words, tmp_path, monkeypatch, capsys):
    monkeypatch.setattr(documents, "DOCUMENT_LIMIT", 10_000)
    old, path = saved(tmp_path / "out" / "train_000000.bin", b"old"), saved(tmp_path / name, content)
    message = refusal(prepare.main, monkeypatch, capsys, path, "--out", old.parent, "--overwrite")
    assert words in message and str(path) in message
    assert list(old.parent.iterdir()) == [old] and old.read_bytes() == b"old"


def test_old_shards_are_replaced_only_on_request(tmp_path, monkeypatch, capsys):
    path, old = saved(tmp_path / "a.jsonl", LINES), saved(tmp_path / "out" / "train_000007.bin", b"old")
    assert "--overwrite" in refusal(prepare.main, monkeypatch, capsys, path, "--out", old.parent)
    assert "is an input" in refusal(prepare.main, monkeypatch, capsys, old, "--out", old.parent, "--overwrite")
    assert sorted(p.name for p in prepared(tmp_path, path, "--overwrite").iterdir()) == [
        "train_000000.bin",
        "val_000000.bin",
    ]


def test_parquet_without_pyarrow_says_what_to_install(tmp_path, monkeypatch, capsys):
    path = saved(tmp_path / "a.parquet", parquet("text"))
    monkeypatch.setitem(sys.modules, "pyarrow.parquet", None)
    assert "pip install pyarrow" in refusal(prepare.main, monkeypatch, capsys, path, "--out", tmp_path / "out")


def test_the_demo_corpus_is_prose_and_large_enough(tmp_path):
    out = prepared(tmp_path, "--demo")
    assert len(tokens_in(out, "train")) > 250_000 and len(tokens_in(out, "val")) > 2000
    assert not any(">>>" in text for text in texts_in(out, "val"))


@needs_shared
def test_public_samples(tmp_path):
    samples = SHARED / "samples"
    rows = pyarrow.parquet.read_table(samples / "fineweb_10rows.parquet")["text"].to_pylist()
    book = samples / "one_long_document.txt"
    out = prepared(tmp_path, samples / "fineweb_10rows.parquet", "--val", book)
    assert texts_in(out, "train") == [row.strip() for row in rows]
    assert texts_in(out, "val") == [book.read_text().strip()]
    out = prepared(tmp_path, samples / "headerless_nanogpt.bin", out="bin")
    expected = np.fromfile(samples / "headerless_nanogpt.bin", "<u2").tolist()
    assert sorted(tokens_in(out, "train") + tokens_in(out, "val")) == sorted(expected)

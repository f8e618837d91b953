"""From the files people have to shards."""

import bz2
import csv
import gzip
import io
import json
import lzma
import os
import sys
import tarfile
import zipfile

import numpy as np
import pyarrow.parquet
import pytest
import xopen
from preparing import LINES, TEXTS, documented_commands, prepared, saved, texts_in, tokens_in
from support import SHARED, needs_shared, refusal, run, write_shard

import train_gpt as tg
from data import _tokens, documents, prepare
from data.shards import ShardWriter


def parquet(column):
    sink = pyarrow.BufferOutputStream()
    pyarrow.parquet.write_table(pyarrow.table({column: TEXTS}), sink)
    return sink.getvalue().to_pybytes()


def table(rows=None, **options):
    sink = io.StringIO()
    csv.writer(sink, **options).writerows(rows or [("id", "text"), *enumerate(TEXTS)])
    return sink.getvalue()


def npy(array):
    sink = io.BytesIO()
    np.save(sink, array)
    return sink.getvalue()


def zstd(text):
    sink = io.BytesIO()
    with xopen.xopen(sink, "wb", format="zst", threads=0) as file:
        file.write(text.encode())
    return sink.getvalue()


def zipped():
    sink = io.BytesIO()
    with zipfile.ZipFile(sink, "w") as archive:
        archive.writestr("a.jsonl", LINES)
    return sink.getvalue()


ROWS = [{"id": 1, "text": text} for text in TEXTS]
FORMS = {
    "clean.jsonl": LINES,
    "windows.JSONL": "\ufeff" + LINES.replace("\n", "\r\n\r\n").replace("\\n", "\\r\\n"),
    "no-final-newline.ndjson": LINES.strip(),
    "packed.jsonl.GZ": gzip.compress(LINES.encode()),
    "packed.jsonl.xz": lzma.compress(LINES.encode()),
    "packed.jsonl.bz2": bz2.compress(LINES.encode()),
    "packed.jsonl.zst": zstd(LINES),
    "table.parquet": parquet("text"),
    "table.parquet.gz": gzip.compress(parquet("text")),
    "array.json": json.dumps(ROWS),
    "indented.json": "\ufeff" + json.dumps(ROWS, indent=2000),  # many times the read buffer
    "strings.json": json.dumps([None, *TEXTS]),
    "from-jq.jsonl": "\n".join(json.dumps(row, indent=2) for row in ROWS),
    "nulls.jsonl": '{"text": null}\n{"text": NaN}\n' + LINES,
    "table.csv": table(),
    "excel.csv": "\ufeffsep=;\r\n" + table(delimiter=";") + ";\r\n",
    "titled.csv": "Our notes, 2026\n\n" + table(quoting=csv.QUOTE_ALL),
    "joined.csv": table([("id", "text"), (0, TEXTS[0]), ("\ufeffid", "text"), *enumerate(TEXTS[1:])]),
    "capitals.csv": table([("ID", " Text "), *enumerate(TEXTS)]),
    "one-column.csv": table([["text"], *([text] for text in TEXTS)]),
    "table.tsv": table(delimiter="\t"),
    # These names do not tell.
    "lines.txt": LINES,
    "lines.part-0": LINES,
    "packed": gzip.compress(LINES.encode()),
    "table.dat": table(),
    "tabs.txt": table(delimiter="\t"),
    "part-0": parquet("text"),
}


@pytest.mark.parametrize("name", FORMS)
def test_every_form_gives_the_same_documents(name, tmp_path):
    out = prepared(tmp_path, saved(tmp_path / name, FORMS[name]), "--val", saved(tmp_path / "val.txt", "Held out."))
    assert texts_in(out, "train") == TEXTS  # so a literal <|endoftext|> started no document
    assert texts_in(out, "val") == ["Held out."]


@pytest.mark.parametrize(
    ("name", "read_as"), [("packed.jsonl.zst", "JSON Lines"), ("table.csv", "CSV"), ("table.parquet", "Parquet")]
)
def test_a_pipe_is_read_like_a_file(name, read_as, tmp_path, capsys):
    reader, writer = os.pipe()
    os.write(writer, saved(tmp_path / name, FORMS[name]).read_bytes())
    os.close(writer)
    out = prepared(tmp_path, f"/dev/fd/{reader}", "--val", saved(tmp_path / "val.txt", "Held out."))
    os.close(reader)
    assert texts_in(out, "train") == TEXTS
    assert f"reading /dev/fd/{reader} as {read_as}, field 'text'\n" in capsys.readouterr().err


@pytest.mark.parametrize(
    ("text", "flags"),
    [
        ("Images, text, and sound\nRed, green, blue\nOne, two, three\nFour, five, six", []),
        ("[1] A note in brackets.\n{braces} too", []),
        ("text\nis the first word", []),
        (LINES.strip(), ["--format", "text"]),
    ],
    ids=["commas", "brackets", "field", "forced"],
)
def test_prose_is_not_taken_for_records(text, flags, tmp_path):
    out = prepared(tmp_path, saved(tmp_path / "a.txt", text), "--val", saved(tmp_path / "b.txt", "Held out."), *flags)
    assert texts_in(out, "train") == [text]


def test_a_tsv_whose_quotes_are_text(tmp_path, monkeypatch, capsys):
    path = saved(tmp_path / "a.tsv", 'id\ttext\n1\t"Yes," she said.\n2\t"No"\n')
    assert "--format unquoted-tsv" in refusal(prepare.main, monkeypatch, capsys, path, "--out", tmp_path / "out")
    out = prepared(tmp_path, path, "--format", "unquoted-tsv", "--val", saved(tmp_path / "b.tsv", "text\nHeld out."))
    assert texts_in(out, "train") == ['"Yes," she said.', '"No"']


def test_the_manuals_example(tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    saved(tmp_path / "reviews.csv", table([("stars", "body"), (1, ""), (2, ""), *enumerate(TEXTS)]))
    stories = [f"Story {i}.\nThe end." for i in range(40)]
    saved(tmp_path / "stories.txt", "\n<|endoftext|>\n".join(stories))
    for arguments in documented_commands("data.md", "Preparing your own text"):
        prepare.run(arguments)
    for folder, texts in ((tmp_path / "data/reviews", TEXTS), (tmp_path / "data/stories", stories)):
        assert sorted(texts_in(folder, "train") + texts_in(folder, "val")) == sorted(texts)
    said = capsys.readouterr().err
    assert "reading reviews.csv as CSV, field 'body'\nreviews.csv: 60 document(s); left out 2 null or empty\n" in said

    prepared(tmp_path, "stories.txt")
    assert "<|endoftext|> 39 time(s), kept as text; to end a document there" in capsys.readouterr().err


def test_a_folder_is_read_through_links_and_without_what_is_no_input(tmp_path, capsys):
    lines = LINES.split("\n")
    folder = saved(tmp_path / "in" / "a.jsonl", "\n".join(lines[:5])).parent
    (folder / "more").symlink_to(saved(tmp_path / "elsewhere" / "b.jl", "\n".join(lines[5:])).parent)
    (folder / "up").symlink_to(tmp_path)
    (folder / "unmounted").symlink_to(tmp_path / "nowhere")
    saved(folder / "sizes.csv", "file,bytes\na,1\n")
    saved(folder / "vectors.npy", npy(np.ones((2, 3))))
    val = saved(tmp_path / "val.txt", "Held out.")
    for out in ("in/shards", "in/shards", "out"):
        assert texts_in(prepared(tmp_path, folder, "--val", val, "--overwrite", out=out), "train") == TEXTS
    said = capsys.readouterr().err
    for name in ("up", "unmounted", "sizes.csv", "vectors.npy", "shards/train_000000.bin"):
        assert f"skipping {folder / name}" in said

    # On their own, shards are input.
    assert texts_in(prepared(tmp_path, folder / "shards", "--val", val, out="again"), "train") == TEXTS


def test_format_picks_a_folders_files(tmp_path):
    saved(tmp_path / "in" / "part-00000", LINES)
    saved(tmp_path / "in" / "README.md", "About this corpus.")
    out = prepared(tmp_path, tmp_path / "in", "--format", "jsonl")
    assert sorted(texts_in(out, "train") + texts_in(out, "val")) == sorted(TEXTS)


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


IDS = np.where(np.arange(500) % 50, np.arange(500) * 97, 50256)
TOKEN_FILES = {
    "16.bin": IDS.astype("<u2").tobytes(),
    "32.bin": IDS.astype("<u4").tobytes(),
    "64.bin": IDS.astype("<i8").tobytes(),
    "32.bin.gz": gzip.compress(IDS.astype("<u4").tobytes()),
    "16.npy": npy(IDS.astype("<u2")),
    "big-endian.npy": npy(IDS.astype(">i4")),
    "npy.bin": npy(IDS),
}


@pytest.mark.parametrize("piece", [30, 120, 1 << 22])
@pytest.mark.parametrize("name", TOKEN_FILES)
def test_tokens_of_every_width(name, piece, tmp_path, monkeypatch):
    monkeypatch.setattr(_tokens, "PIECE_TOKENS", piece)
    found = list(documents.read_documents(saved(tmp_path / name, TOKEN_FILES[name]), "text"))
    assert np.concatenate(found).tolist() == IDS.tolist()
    assert [len(document) for document in found] == ([30, 20] if piece == 30 else [50]) * 10


def test_a_compressed_shard_is_held_against_its_header(tmp_path):
    shard = write_shard(tmp_path / "a.bin", IDS).read_bytes()
    whole = documents.read_tokens(saved(tmp_path / "whole.bin.xz", lzma.compress(shard)))
    assert np.concatenate(list(whole)).tolist() == IDS.tolist()
    with pytest.raises(tg.UsageError, match="holds 499 tokens, where its header says 500"):
        list(documents.read_tokens(saved(tmp_path / "cut.bin.xz", lzma.compress(shard[:-2]))))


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
    ("a.jsonl", '{"text": "a"}\n["b"]', "line 2: not a JSON object"),
    ("a.json", '[{"text": "a"},\n5]', "line 2: neither a JSON object nor a string"),
    ("a.json", '[{"text": "a"},\n{"text": "b"}', "line 2: not valid JSON"),
    ("a.json", '[{"text": "a"}]\n[{"text": "b"}]', "line 2: not valid JSON (more follows"),
    ("a.dat", '{"body": "a"}\n', "--field (it looks like JSON Lines; if not, pass --format text)"),
    ("a.dat", "id,body\n1,a\n2,b\n3,c\n", "no column 'text' among ['id', 'body']"),
    ("a.csv", "kind,body\nimage,a\ntext,b\nimage,c\n", "no column 'text' among ['kind', 'body']"),
    ("a.csv", "id,text\n1,a\n2,b, and c\n", "line 3: 3 cell(s), where the header has 2"),
    ("a.csv", 'id,text\n1,"a\n2,b\n', "line 2: broken quoting"),
    ("a.csv", "text,text\na,b\n", "several columns"),
    ("a.txt", np.random.RandomState(0).bytes(500), "binary data, not text"),
    ("a.txt", "A text with\nsome lost \0\0 bytes", "line 2: a NUL byte"),
    ("a.tokens", IDS.astype("<u2").tobytes(), "pass --format uint16"),
    ("a.txt", zipped(), "is a zip archive"),
    ("a.bin", zipped(), "is a zip archive"),
    ("a.tar.gz", gzip.compress(tarfile.TarInfo("a.txt").tobuf()), "is an archive"),
    ("a.bin", "Plain words, under another name. " * 4, "looks like text"),
    ("a.bin", (IDS + 70_000).astype("<u4").tobytes(), "token 120256 at offset 0"),
    ("a.npy", npy(np.array([5, -100])), "token -100 at offset 1"),
    ("a.npy", npy(np.ones(4)), "holds float64"),
    ("a.npy", npy(IDS)[:-8], "holds 499 tokens, where its header says 500"),
    ("a.jsonl.zst", zstd(LINES)[:-20], "compressed file is damaged"),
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
    assert ("UTF-8" in message) == ("UTF-8" in words)  # advice for text alone
    assert list(old.parent.iterdir()) == [old] and old.read_bytes() == b"old"


def test_old_shards_are_replaced_only_on_request(tmp_path, monkeypatch, capsys):
    path, old = saved(tmp_path / "a.jsonl", LINES), saved(tmp_path / "out" / "train_000007.bin", b"old")
    assert "--overwrite" in refusal(prepare.main, monkeypatch, capsys, path, "--out", old.parent)
    assert "is an input" in refusal(prepare.main, monkeypatch, capsys, old, "--out", old.parent, "--overwrite")
    assert sorted(p.name for p in prepared(tmp_path, path, "--overwrite").iterdir()) == [
        "train_000000.bin",
        "val_000000.bin",
        "vocabulary.json",
    ]


def test_only_zstd_needs_xopen(tmp_path, monkeypatch, capsys):
    monkeypatch.setitem(sys.modules, "xopen", None)
    for name in ("clean.jsonl", "packed.jsonl.GZ", "packed.jsonl.xz", "packed.jsonl.bz2", "table.csv"):
        assert list(documents.read_documents(saved(tmp_path / name, FORMS[name]), "text")) == TEXTS
    path = saved(tmp_path / "a.jsonl.zst", FORMS["packed.jsonl.zst"])
    assert "pip install xopen" in refusal(prepare.main, monkeypatch, capsys, path, "--out", tmp_path / "out")


@pytest.mark.parametrize("name", ["array.json", "table.csv", "packed.jsonl.zst", "table.parquet", "16.npy", "32.bin"])
def test_a_cut_or_altered_file_gives_documents_or_one_line(name, tmp_path):
    whole = saved(tmp_path / name, (FORMS | TOKEN_FILES)[name]).read_bytes()
    random = np.random.RandomState(0)
    refused = 0
    for at in [*range(12), *random.randint(len(whole), size=25)]:
        for damaged in (whole[:at], whole[:at] + random.bytes(2) + whole[at + 2 :]):
            try:
                list(documents.read_documents(saved(tmp_path / name, damaged), "text"))
            except tg.UsageError as error:
                assert name in str(error)
                refused += 1
    assert refused > 10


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

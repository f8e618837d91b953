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
from preparing import (
    LINES,
    TEXTS,
    documented_commands,
    documents_in,
    json_lines,
    notes,
    prepared,
    saved,
    texts_in,
    tokens_in,
)
from support import SHARED, needs_shared, refusal, run, write_shard

import train_gpt as tg
from data import prepare
from data.common import limits
from data.common.shards import ShardWriter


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
    "keyless-nulls.jsonl": '{"id": 0}\n' + LINES + "{}\n",
    "keyless-nulls.json": json.dumps([{"id": 0}, *ROWS, {}]),
    "capitals.jsonl": LINES.replace('"text"', '"Text"'),
    "capitals.parquet": parquet("TEXT"),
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


@pytest.mark.parametrize("row", ["{i}\t{text}", "{text}\t{i}", "x\t{text}\ty", "{text}", "{i},{text}"])
def test_quotes_that_would_join_rows_are_asked_about(row, tmp_path):
    texts = ['"We open at six', "No quotes", 'And that was all."']
    lines = [row.format(i="id", text="text"), *(row.format(i=i, text=text) for i, text in enumerate(texts))]
    path = saved(tmp_path / ("a.csv" if "," in row else "a.tsv"), "\n".join(lines))
    with pytest.raises(tg.UsageError, match="line 2: quotes join 3 lines.*unquoted-tsv.* quoted-tsv"):
        documents_in(path)
    assert documents_in(path, format="unquoted-tsv") == texts
    assert len(documents_in(path, format="quoted-tsv")) == 1


def test_a_quoted_text_with_a_comma_in_each_line_is_one_text(tmp_path):
    assert documents_in(saved(tmp_path / "a.csv", 'id,text\n1,"Hello\nagain, you"')) == ["Hello\nagain, you"]


@pytest.mark.parametrize("encoding", ["utf-16", "utf-16-be", "utf-32", "gb18030"])
@pytest.mark.parametrize("name", ["windows.JSONL", "indented.json", "excel.csv", "lines.txt", "table.dat"])
def test_another_encoding_is_read_when_it_is_named(name, encoding, tmp_path):
    path = saved(tmp_path / name, FORMS[name].encode(encoding))
    assert documents_in(path, encoding=encoding) == TEXTS
    with pytest.raises(tg.UsageError, match="not utf-8 text.*; name its encoding with --encoding"):
        documents_in(path)


def test_the_encoding_flag(tmp_path, monkeypatch, capsys):
    path = saved(tmp_path / "a.txt", "Café “Zoë”".encode("cp1252"))
    out = prepared(tmp_path, path, "--val", saved(tmp_path / "b.txt", b"\x80 5"), "--encoding", "cp1252")
    assert texts_in(out, "train") + texts_in(out, "val") == ["Café “Zoë”", "€ 5"]
    for name, words in (("utf-16", "line 1: not utf-16 text"), ("ansi2", "no such"), ("zlib", "no such")):
        assert words in refusal(prepare.main, monkeypatch, capsys, path, "--encoding", name, "--out", tmp_path / "o")


@pytest.mark.parametrize("piece", [1, 7, 1 << 16])
@pytest.mark.parametrize(
    ("separator", "between"), [(None, "\r\n<|endoftext|>\r\n"), ("\n\n", "\r\n\r\n\r\n"), (r"\newpage", r"\newpage")]
)
def test_separators(separator, between, piece, tmp_path, monkeypatch):
    monkeypatch.setattr("data.reading.texts.HEAD_BYTES", piece)
    texts = [f"{note}\nIt ends in <|endoftext|>" for note in notes(9)]
    path = saved(tmp_path / "a.txt", (between + between.join(texts) + between).strip())
    assert documents_in(path, separator=separator) == texts
    assert len(documents_in(path, separator="")) == 1


def test_a_separator_must_occur_in_some_plain_text(tmp_path, monkeypatch, capsys):
    text = saved(tmp_path / "a.txt", "\n\n".join(notes(20)))
    for path in (text, saved(tmp_path / "a.jsonl", LINES)):
        message = refusal(prepare.main, monkeypatch, capsys, path, "--separator", r"\n\n", "--out", tmp_path / "out")
        assert r"--separator '\n\n' occurs in no plain text" in message
    out = prepared(tmp_path, text, saved(tmp_path / "b.txt", "Just one."), "--separator", "\n\n")
    assert sorted(texts_in(out, "train") + texts_in(out, "val")) == sorted([*notes(20), "Just one."])


def test_what_describes_a_data_set_is_skipped(tmp_path, monkeypatch, capsys):
    about = {
        "dataset_info.json": json.dumps({"description": "Notes", "features": {"text": {}}}, indent=2),
        "state.json": '{"_split": null}',
        "vocab.json": '{"a": 0, "text": 1}',
        "sizes.json": "[[1, 2], [3, 4]]",
        "count.json": "60",
        "files.jsonl": '{"path": "a"}\n{"path": "b"}',
        "labels.parquet": parquet("label"),
        "README.md": "# Notes",
    }
    for name, content in about.items():
        saved(tmp_path / "set" / name, content)
    folder = saved(tmp_path / "set" / "part0.jsonl", json_lines(notes(20))).parent
    assert texts_in(prepared(tmp_path, folder, "--val", saved(tmp_path / "b.txt", "Held out.")), "train") == notes(20)
    said = capsys.readouterr().err
    assert all(f"skipping {folder / name}" in said for name in about)
    assert "--field" in refusal(prepare.main, monkeypatch, capsys, folder, "--field", "body", "--out", tmp_path / "o")


def test_the_manuals_example(tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    saved(tmp_path / "reviews.csv", table([("stars", "body"), (1, ""), (2, ""), *enumerate(TEXTS)]))
    stories = [f"Story {i}.\nThe end." for i in range(40)]
    saved(tmp_path / "stories.txt", "\n<|endoftext|>\n".join(stories))
    saved(tmp_path / "letters.txt", "\n* * *\n".join(stories).encode("utf-16"))
    for arguments in documented_commands("data.md", "Preparing your own text"):
        prepare.run(arguments)
    for name, texts in {"reviews": TEXTS, "stories": stories, "letters": stories}.items():
        folder = tmp_path / "data" / name
        assert sorted(texts_in(folder, "train") + texts_in(folder, "val")) == sorted(texts)
    said = capsys.readouterr().err
    assert "reading reviews.csv as CSV, field 'body'\nreviews.csv: 60 document(s); left out 2 null or empty\n" in said

    prepared(tmp_path, saved(tmp_path / "inline.txt", "<|endoftext|>".join(stories)))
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
    monkeypatch.setattr("data.reading.tokens.PIECE_TOKENS", piece)
    found = documents_in(saved(tmp_path / name, TOKEN_FILES[name]))
    assert np.concatenate(found).tolist() == IDS.tolist()
    assert [len(document) for document in found] == ([30, 20] if piece == 30 else [50]) * 10


def test_a_compressed_shard_is_held_against_its_header(tmp_path):
    shard = write_shard(tmp_path / "a.bin", IDS).read_bytes()
    whole = documents_in(saved(tmp_path / "whole.bin.xz", lzma.compress(shard)))
    assert np.concatenate(whole).tolist() == IDS.tolist()
    with pytest.raises(tg.UsageError, match="holds 499 tokens, where its header says 500"):
        documents_in(saved(tmp_path / "cut.bin.xz", lzma.compress(shard[:-2])))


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
    ("a.jsonl", '{"body": "a"}\n{"body": "b"}\n', "line 1: no field 'text' among ['body']"),
    ("a.jsonl", '{"text": 5}', "line 1: the field 'text' is not a string"),
    ("a.jsonl", '{"text": 5}\n{"text": "a"}\n{', "line 1: the field 'text' is not a string"),
    ("a.jsonl", '{"text": "a"}\n["b"]', "line 2: not a JSON object"),
    ("a.json", '[{"text": "a"},\n5]', "line 2: not a JSON object"),
    ("a.json", '[{"text": "a"},\n{"text": "b"}', "line 2: not valid JSON"),
    ("a.json", '[{"text": "a"}]\n[{"text": "b"}]', "line 2: not valid JSON (more follows"),
    ("a.dat", '{"body": "a"}\n', "--field (it looks like JSON Lines; if not, pass --format text)"),
    ("a.dat", "id,body\n1,a\n2,b\n3,c\n", "no column 'text' among ['id', 'body']"),
    ("a.csv", "kind,body\nimage,a\ntext,b\nimage,c\n", "no column 'text' among ['kind', 'body']"),
    ("a.csv", "id,text\n1,a\n2,b, and c\n", "line 3: 3 cell(s), where the header has 2"),
    ("a.csv", 'id,text\n1,"a\n2,b\n', "line 2: broken quoting"),
    ("a.csv", "", "is empty"),
    ("a.csv", "text,text\na,b\n", "several columns"),
    ("a.txt", np.random.RandomState(0).bytes(500), "not utf-8 text"),
    ("a.txt", "A text with\nsome lost \0\0 bytes", "line 2: not utf-8 text (it has a NUL byte)"),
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
    ("a.txt", "one\ncafé\n".encode("cp1252"), "line 2: not utf-8"),
    ("a.txt", "one".encode("utf-16-le"), "line 1: not utf-8"),
    ("a.jsonl.gz", gzip.compress(LINES.encode())[:-20], "compressed file is damaged"),
    ("a.parquet", parquet("body"), "no column 'text'"),
    ("a.parquet", b"PAR1", "not a readable Parquet file"),
    ("a.bin", b"abc", "odd number of bytes"),
    ("a.bin", b"\0\0\xff\xff", "token 65535 at offset 1"),
    ("a.txt", " \n", "too little text"),
    ("a.txt", "word\n" * 2001, "line 2002: a document is longer than the limit"),
    ("a.csv", 'text\n"' + "word\n" * 2001, "line 2: a document is longer than the limit"),
    ("a.json", json.dumps(["x" * 10_001]), "a document is longer than the limit"),
    ("a.jsonl", "x" * 10_001, "line 1: a document is longer than the limit"),
]


# The ids leave the content out: gzip stamps it with the time, and parallel workers must all collect the same ids.
@pytest.mark.parametrize(("name", "content", "words"), BAD_FILES, ids=[f"{name}: {why}" for name, _, why in BAD_FILES])
def test_a_bad_file_is_named_and_the_old_shards_stay(name, content, words, tmp_path, monkeypatch, capsys):
    monkeypatch.setattr(limits, "DOCUMENT_CHARACTERS", 10_000)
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
        "vocabulary.json",
    ]


def test_only_zstd_needs_xopen(tmp_path, monkeypatch, capsys):
    monkeypatch.setitem(sys.modules, "xopen", None)
    for name in ("clean.jsonl", "packed.jsonl.GZ", "packed.jsonl.xz", "packed.jsonl.bz2", "table.csv"):
        assert documents_in(saved(tmp_path / name, FORMS[name])) == TEXTS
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
                documents_in(saved(tmp_path / name, damaged))
            except tg.UsageError as error:
                assert name in str(error)
                refused += 1
    assert refused > 10


def test_parquet_without_pyarrow_says_what_to_install(tmp_path, monkeypatch, capsys):
    path = saved(tmp_path / "a.parquet", parquet("text"))
    monkeypatch.setitem(sys.modules, "pyarrow.parquet", None)
    assert "pip install pyarrow" in refusal(prepare.main, monkeypatch, capsys, path, "--out", tmp_path / "out")


@pytest.mark.slow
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

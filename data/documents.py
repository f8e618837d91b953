"""Reading documents from the files people have: text, JSON Lines, Parquet and token files."""

import functools
import gzip
import json
import lzma
import os
import re
import zlib
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import Any

import numpy as np

from train_gpt import GPT2_VOCAB, SHARD_MAGIC, UsageError, open_shard, require

DOCUMENT_LIMIT = 50_000_000  # characters: over ten times War and Peace
TOO_LONG = f"a document is longer than the limit of {DOCUMENT_LIMIT:,} characters; cut it into several"
OPENERS: dict[str, Callable[..., Any]] = {".gz": gzip.open, ".xz": lzma.open}
TEXT = {".txt", ".text", ".md", ".markdown", ".rst"}
JSON_LINES = {".jsonl", ".ndjson", ".json"}
READABLE = TEXT | JSON_LINES | {".parquet", ".bin"}
UNDECODED = re.compile("[\0\udc80-\udcff]")

Document = str | np.ndarray  # text, or tokens that are ready


def format_of(path: Path) -> str:
    suffixes = [suffix.lower() for suffix in path.suffixes]
    if suffixes and suffixes[-1] in OPENERS:
        suffixes.pop()
    return suffixes[-1] if suffixes else ""


def list_files(inputs: Sequence[Path], skipped: Callable[[Path], None]) -> list[Path]:
    """Each file once. Inside a folder only the known endings count; a file given by name may have any."""
    files = []
    for given in inputs:
        require(given.exists(), f"{given} does not exist")
        if not given.is_dir():
            files.append(given)
            continue
        before = len(files)
        for path in sorted(given.rglob("*")):
            if path.is_file() and not any(part.startswith(".") for part in path.relative_to(given).parts):
                (files.append if format_of(path) in READABLE else skipped)(path)
        require(len(files) > before, f"{given} holds no file that ends in {', '.join(sorted(READABLE))}")
    return list({os.path.realpath(path): path for path in files}.values())


def read_lines(path: Path) -> Iterator[tuple[int, str]]:
    opener, number = OPENERS.get(path.suffix.lower(), open), 0
    try:
        with opener(path, "rt", encoding="utf-8-sig", errors="surrogateescape") as file:
            for number, line in enumerate(iter(functools.partial(file.readline, DOCUMENT_LIMIT + 1), ""), 1):
                require(len(line) <= DOCUMENT_LIMIT, f"{path}, line {number}: {TOO_LONG}")
                require(
                    not UNDECODED.search(line),
                    f"{path}, line {number}: not UTF-8 text, or a NUL in it; save it as UTF-8",
                )
                yield number, line
    except (EOFError, lzma.LZMAError, gzip.BadGzipFile, zlib.error) as error:
        raise UsageError(f"{path}, line {number + 1}: the compressed file is damaged ({error})") from error


def read_text(path: Path) -> Iterator[str]:
    text = bytearray()  # a list of short lines would take many times the memory
    length = 0
    for number, line in read_lines(path):
        length += len(line)
        require(length <= DOCUMENT_LIMIT, f"{path}, line {number}: {TOO_LONG}")
        text += line.encode()
    yield text.decode()


def checked(text: Any, field: str, where: str) -> str:
    require(isinstance(text, str), f"{where}: the field {field!r} is {'null' if text is None else 'not a string'}")
    require(len(text) <= DOCUMENT_LIMIT, f"{where}: {TOO_LONG}")
    return text


def read_json_lines(path: Path, field: str) -> Iterator[str]:
    for number, line in read_lines(path):
        where, line = f"{path}, line {number}", line.lstrip("\ufeff")  # joined files keep their byte-order marks
        if not line.strip():
            continue
        try:
            row = json.loads(line)
        except (ValueError, RecursionError) as error:
            cause = getattr(error, "msg", error)
            raise UsageError(f"{where}: not valid JSON ({cause}); JSON Lines has one whole object a line") from error
        require(isinstance(row, dict), f"{where}: not a JSON object; JSON Lines has one whole object a line")
        require(field in row, f"{where}: no field {field!r} among {list(row)[:10]}; choose one with --field")
        yield checked(row[field], field, where)


def read_parquet(path: Path, field: str) -> Iterator[str]:
    try:
        import pyarrow.parquet
    except ImportError as error:
        raise UsageError(f"{path}: reading Parquet needs pyarrow; run: pip install pyarrow") from error
    try:
        with pyarrow.parquet.ParquetFile(path, buffer_size=1 << 20, pre_buffer=False) as file:
            names = file.schema_arrow.names
            require(field in names, f"{path}: no column {field!r} among {names[:10]}; choose one with --field")
            texts = (text for batch in file.iter_batches(64, columns=[field]) for text in batch[0].to_pylist())
            for number, text in enumerate(texts, 1):
                yield checked(text, field, f"{path}, row {number}")
    except (pyarrow.ArrowException, OSError, UnicodeError) as error:
        raise UsageError(f"{path}: not a readable Parquet file ({error})") from error


def read_tokens(path: Path) -> Iterator[np.ndarray]:
    """A headerless uint16 file, or a shard, cut at its document starts and at every 2^22 tokens without one."""
    size, offset, piece = path.stat().st_size, 0, 1 << 22
    require(path.suffix.lower() == ".bin", f"{path}: decompress token files first")
    if np.fromfile(path, "<i4", 1).tolist() == [SHARD_MAGIC]:
        offset = size - open_shard(path).nbytes
    require(size % 2 == 0, f"{path} has an odd number of bytes, so it does not hold uint16 tokens")
    done = 0
    while len(tokens := np.fromfile(path, "<u2", piece, offset=offset + 2 * done)):
        at = int(np.argmax(tokens >= GPT2_VOCAB))
        require(tokens[at] < GPT2_VOCAB, f"{path} has token {tokens[at]} at offset {done + at}, outside GPT-2's ids")
        documents = np.split(tokens, np.flatnonzero(tokens[1:] == GPT2_VOCAB - 1) + 1)
        if len(tokens) == piece and len(documents) > 1:
            documents.pop()  # it may go on in the next piece
        done += sum(map(len, documents))
        yield from documents


def read_documents(path: Path, field: str) -> Iterator[Document]:
    """Text comes with plain newlines and no blank space at its ends. A blank document is left out."""
    kind = format_of(path)
    if kind == ".bin":
        yield from read_tokens(path)
        return
    reader = read_parquet if kind == ".parquet" else read_json_lines if kind in JSON_LINES else None
    for text in reader(path, field) if reader else read_text(path):
        if text := text.replace("\r\n", "\n").strip():
            yield text

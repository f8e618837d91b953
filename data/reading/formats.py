"""Which format an input has: by its signature, by its name, and else by the look of its first lines."""

import csv
import io
import itertools
import re

import numpy as np

from train_gpt import UsageError, require

from ..common.shards import MAGIC_BYTES
from .hub import Place
from .source import BOM, COMPRESSED, Source

FORMATS = {  # what --format takes, and what the command calls it
    "text": "plain text",
    "jsonl": "JSON Lines",
    "json": "JSON",
    "csv": "CSV",
    "tsv": "TSV",
    "quoted-tsv": "TSV with quoting",
    "unquoted-tsv": "TSV without quoting",
    "parquet": "Parquet",
    "npy": "NumPy tokens",
    "shard": "a shard's tokens",
    "uint16": "16-bit tokens",
    "uint32": "32-bit tokens",
    "uint64": "64-bit tokens",
}
TEXT = {".txt", ".text", ".md", ".markdown", ".rst"}
_LANGUAGES = """
    py pyi pyx c h cc cpp cxx hpp hh cu cuh cs java kt scala go rs swift m mm js jsx mjs ts tsx vue rb php pl lua r
    hs ml ex exs erl clj lisp el zig nim dart f90 asm sh bash zsh ps1 sql tex css lean
"""
CODE = {f".{ending}" for ending in _LANGUAGES.split()}
JSON_LINES = {".jsonl", ".ndjson", ".jl", ".jsonlines", ".json"}
ENDINGS = {
    **dict.fromkeys(TEXT | CODE, "text"),
    **dict.fromkeys(JSON_LINES, "jsonl"),
    ".csv": "csv",
    ".tsv": "tsv",
    ".parquet": "parquet",
    ".npy": "npy",
    ".bin": "uint16",
}
TABLE_FORMATS = {"csv", "tsv", "quoted-tsv", "unquoted-tsv"}
TOKEN_FORMATS = {"uint16", "uint32", "uint64", "shard", "npy"}
DELIMITERS = ",\t;|"

SIGNATURES = {rb"PAR1\x15": "parquet", rb"\x93NUMPY": "npy", b"|".join(map(re.escape, MAGIC_BYTES)): "shard"}
NOT_READ = {  # by signature too
    rb"\x1f\x8b\x08|BZh\d1AY|\xfd7zXZ": "compressed; give it the ending .gz, .bz2 or .xz, or run: pip install xopen",
    rb"\x28\xb5\x2f\xfd": "compressed with zstd, which needs xopen and the ending .zst; run: pip install xopen",
    rb"\x04\x22\x4d\x18": "compressed with LZ4; decompress it first",
    rb"PK\x03\x04": "a zip archive (as .docx, .xlsx, .npz and PyTorch files are); unpack it, or export its text",
    rb"7z\xbc\xaf|Rar!\x1a|(?s:.{257})ustar *\0": "an archive; unpack it first",
    rb"%PDF-\d": "a PDF; extract its text first",
    rb"ARROW1\0|\xff{4}(?s:..)\0\0\x10\0\0\0": "an Arrow file; export it as Parquet or JSON Lines",
    rb"version https://git-lfs\S+\noid ": "only a Git LFS pointer; run: git lfs pull",
}
CONTROL_BYTE = re.compile(b"[\0-\x08\x0e-\x19\x1c-\x1f]")
JSON_START = re.compile(r'(\[\s*)?\{\s*"[^"\n]*"\s*:')
JSON_OVER_LINES = re.compile(r"\[|\{[ \t]*[\r\n]")  # an array, or an indented object
COLUMN_NAME = re.compile(r"([\w.:#-]+( [\w.:#-]+){0,3})?")  # unlike prose, it has no space after the comma


def format_of(path: Place) -> str:
    """The ending, but for that of a compression."""
    suffixes = [suffix.lower() for suffix in path.suffixes]
    if suffixes and suffixes[-1] in COMPRESSED:
        suffixes.pop()
    return suffixes[-1] if suffixes else ""


def _token_width(source: Source) -> str:
    """Usual ids are below 2^18, so in a file of wider tokens the upper 16-bit words are all tiny."""
    as_text = source.head.decode("utf-8", "replace")
    is_prose = len(as_text) >= 64 and as_text.count("\ufffd") < len(as_text) / 10 and len(as_text.split()) > 1
    require(
        not is_prose or CONTROL_BYTE.search(source.head),
        f"{source.path} is named like tokens, but looks like text; say which with --format",
    )
    for name, words in (("uint64", 4), ("uint32", 2)):
        count = len(source.head) // (2 * words)
        tokens = np.frombuffer(source.head, "<u2", count * words).reshape(count, words)
        if count >= 4 and tokens[:, 1:].max() < min(4, tokens[:, 0].max()):
            return name
    return "uint16"


def _looks_like_table(head: str, field: str, needs_field: bool) -> bool:
    """A row of column names, and then rows of that width.
    With `needs_field`, for a file that is named as text, only `field` among other columns counts."""
    for delimiter in DELIMITERS:
        try:
            rows = list(itertools.islice(filter(None, csv.reader(io.StringIO(head, None), delimiter=delimiter)), 6))
        except csv.Error:
            continue
        if len(rows) < 2:
            continue
        header = rows[0]
        complete = rows[1:-1]  # the head may end within the last
        if any(len(row) != len(header) for row in complete):
            continue
        has_field = field.casefold() in map(str.casefold, header)
        if has_field and (len(header) > 1 or not needs_field):
            return True
        is_sizeable = len(header) > 1 and len(complete) >= 2
        if not needs_field and is_sizeable and all(map(COLUMN_NAME.fullmatch, header)):
            return True
    return False


def detect_format(source: Source, field: str, given: str | None = None) -> str:
    """`given` is --format. Only a signature overrules it."""
    for signature, cause in NOT_READ.items():
        if re.match(signature, source.head):
            raise UsageError(f"{source.path} is {cause}")
    for signature, name in SIGNATURES.items():
        if re.match(signature, source.head):
            return name

    head = source.head.decode(source.encoding, "replace").lstrip(BOM).lstrip()
    named = ENDINGS.get(format_of(source.path))
    name = given or named or "text"
    if not given and name == "uint16":
        return _token_width(source)
    if not given and name == "text" and format_of(source.path) not in CODE:
        if JSON_START.match(head):
            name = "jsonl"
        elif _looks_like_table(head, field, needs_field=named == "text"):
            name = "csv"
    if name in ("json", "jsonl"):  # people use either name for both
        return "json" if JSON_OVER_LINES.match(head) else "jsonl"
    return name

"""Reading documents from the files people have: text, JSON, CSV, Parquet and token files."""

import dataclasses
import shlex
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import Any

import numpy as np

from train_gpt import UsageError, require

from ._folders import find_files
from ._formats import ENDINGS, FORMATS, JSON_LINES, READABLE, TEXT, detect_format, format_of
from ._source import OPENERS, UNDECODED, Source, open_source, too_long
from ._texts import NoDocuments, checked_text, json_lines_texts, json_texts, parquet_texts, plain_texts, table_texts
from ._tokens import TOKEN_FORMATS, token_documents
from ._vocabulary import END_OF_TEXT, Vocabulary, read_record

__all__ = [
    "DOCUMENT_LIMIT", "JSON_LINES", "OPENERS", "READABLE", "TEXT", "TOO_LONG", "UNDECODED", "Document",
    "checked", "format_of", "list_files", "read_documents",
    "read_json_lines", "read_lines", "read_parquet", "read_text", "read_tokens",
]  # fmt: skip

DOCUMENT_LIMIT = 50_000_000  # characters: over ten times War and Peace
TOO_LONG = too_long(DOCUMENT_LIMIT)

Document = str | np.ndarray  # text, or tokens that are ready


@dataclasses.dataclass
class _Tally:
    """What one input, a file or a folder, held."""

    given: Path
    formats: set[str] = dataclasses.field(default_factory=set)
    documents: int = 0
    empty: int = 0
    separators: int = 0  # times that <|endoftext|> stands in a text


@dataclasses.dataclass
class _Reader:
    """Reads files, and says how."""

    field: str = "text"
    format: str | None = None
    separator: str | None = None
    vocabulary: Vocabulary | None = Vocabulary()  # of ready-made tokens; None if it is yet to be trained
    note: Callable[[str], None] = lambda line: None
    read_unrecorded_tokens: bool = False  # so far: tokens of which nothing says whose they are

    def read_all(self, files: Sequence[Path], inputs: Sequence[Path]) -> Iterator[Document]:
        """`files` are those found in `inputs`. A folder's files are reported together."""
        named = set(inputs)
        tallies: dict[Path, _Tally] = {}
        for path in files:
            given = next((place for place in (path, *path.parents) if place in named), path)
            try:
                yield from self.read(path, tallies.setdefault(given, _Tally(given)))
            except NoDocuments as error:
                if path in named:
                    raise
                self.note(f"skipping {error}")
        for tally in tallies.values():
            self._report(tally)

    def read(self, path: Path, tally: _Tally) -> Iterator[Document]:
        with open_source(path, DOCUMENT_LIMIT) as source:
            format = detect_format(source, self.field, self.format)
            documents = self._tokens(source, format) if format in TOKEN_FORMATS else self._texts(source, format, tally)
            for document in documents:
                if format not in tally.formats:  # now, so that a wrong guess shows before hours of work
                    tally.formats.add(format)
                    self._announce(path, format, tally.given)
                tally.documents += 1
                yield document

    def _texts(self, source: Source, format: str, tally: _Tally) -> Iterator[str]:
        texts: Iterator[str | None]
        if format == "text":
            texts = plain_texts(source, self.separator)
        elif format in ("csv", "tsv", "unquoted-tsv"):
            texts = table_texts(source, self.field, format)
        else:
            texts = {"jsonl": json_lines_texts, "json": json_texts, "parquet": parquet_texts}[format](
                source, self.field
            )
        try:
            for text in texts:
                if text := (text or "").replace("\r\n", "\n").strip():
                    tally.separators += text.count(END_OF_TEXT)
                    yield text
                else:
                    tally.empty += 1
        except UsageError as error:
            is_guess = not self.format and ENDINGS.get(format_of(source.path), "text") == "text"
            if is_guess and format not in ("text", "parquet"):
                raise UsageError(f"{error} (it looks like {FORMATS[format]}; if not, pass --format text)") from error
            raise

    def _tokens(self, source: Source, format: str) -> Iterator[np.ndarray]:
        path = source.path
        if self.vocabulary is None:
            raise UsageError(f"{path} holds tokens, and --train-tokenizer needs text")
        is_recorded = format == "shard" and read_record(path.parent) is not None
        if is_recorded:
            require(
                self.vocabulary.is_recorded_in(path.parent),
                f"{path} was made with another tokenizer, which its folder's vocabulary.json names; "
                "pass that as --tokenizer, or prepare the text again",
            )
        for document in token_documents(source, format, self.vocabulary):
            self.read_unrecorded_tokens |= not is_recorded
            yield document

    def _announce(self, path: Path, format: str, given: Path) -> None:
        what = path if path == given else f"{path}, and its like in {given},"
        has_fields = format != "text" and format not in TOKEN_FORMATS
        self.note(f"reading {what} as {FORMATS[format]}" + (f", field {self.field!r}" if has_fields else ""))

    def _report(self, tally: _Tally) -> None:
        left_out = f"; left out {tally.empty} null or empty" if tally.empty else ""
        self.note(f"{tally.given}: {tally.documents} document(s){left_out}")
        if tally.separators:
            warning = f"warning: {tally.given} holds {END_OF_TEXT} {tally.separators} time(s), kept as text"
            advice = f"; to end a document there, pass --separator {shlex.quote(END_OF_TEXT)}"
            self.note(warning + advice if "text" in tally.formats else warning)


def read_documents(path: Path, field: str) -> Iterator[Document]:
    """Text comes with plain newlines and no blank space at its ends. A blank or null document is left out."""
    return _Reader(field).read(path, _Tally(path))


def list_files(inputs: Sequence[Path], skipped: Callable[[Path], None]) -> list[Path]:
    """Each file once. Inside a folder only the known endings count; a file given by name may have any."""
    return find_files(list(inputs), lambda path, why: skipped(path))


# For scripts: one format each, whatever the file's name.


def read_lines(path: Path) -> Iterator[tuple[int, str]]:
    with open_source(path, DOCUMENT_LIMIT) as source:
        yield from source.lines()


def read_text(path: Path) -> Iterator[str]:
    with open_source(path, DOCUMENT_LIMIT) as source:
        yield from plain_texts(source)


def read_json_lines(path: Path, field: str) -> Iterator[str]:
    with open_source(path, DOCUMENT_LIMIT) as source:
        yield from (text for text in json_lines_texts(source, field) if text is not None)


def read_parquet(path: Path, field: str) -> Iterator[str]:
    with open_source(path, DOCUMENT_LIMIT) as source:
        yield from (text for text in parquet_texts(source, field) if text is not None)


def read_tokens(path: Path) -> Iterator[np.ndarray]:
    """GPT-2's tokens, cut at their document starts and at every 2^22 tokens without one."""
    with open_source(path, DOCUMENT_LIMIT) as source:
        format = detect_format(source, "")
        yield from token_documents(source, format if format in TOKEN_FORMATS else "uint16", Vocabulary())


def checked(text: Any, field: str, where: str) -> str:
    require(checked_text(text, field, where, DOCUMENT_LIMIT) is not None, f"{where}: the field {field!r} is null")
    return text

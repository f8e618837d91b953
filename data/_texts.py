"""The texts in plain text, JSON, CSV and Parquet. None stands for a null."""

import csv
import itertools
import json
import math
import re
import shutil
import tempfile
from collections.abc import Iterator
from typing import Any

from train_gpt import UsageError, require

from ._formats import DELIMITERS
from ._source import HEAD_BYTES, Source, too_long

BOM = "\ufeff"  # joined files keep their byte-order marks
TITLE_LINES = 10  # how far down a table's header may be
NOT_BLANK = re.compile(f"[^\\s{BOM}]")


class NoDocuments(UsageError):
    """A table or array of something else. In a folder of texts, it is passed over."""


def plain_texts(source: Source, separator: str | None = None) -> Iterator[str]:
    """The whole file, or what lies between its separators."""
    text = bytearray()  # a list of short lines would take many times the memory
    length = 0
    for number, line in source.lines():
        for index, part in enumerate(line.split(separator) if separator else [line]):
            if index:
                yield text.decode()
                text.clear()
                length = 0
            length += len(part)
            if length > source.limit:
                raise UsageError(f"{source.path}, line {number}: {too_long(source.limit)}, as --separator TEXT does")
            text += part.encode()
    yield text.decode()


def checked_text(value: Any, field: str, where: str, limit: int) -> str | None:
    if value is None or (isinstance(value, float) and math.isnan(value)):  # NaN is pandas' empty cell
        return None
    require(isinstance(value, str), f"{where}: the field {field!r} is not a string")
    require(len(value) <= limit, f"{where}: {too_long(limit)}")
    return value


def _field_of(row: dict[str, Any], field: str, where: str, limit: int) -> str | None:
    require(field in row, f"{where}: no field {field!r} among {list(row)[:10]}; choose one with --field")
    text = checked_text(row[field], field, where, limit)
    # JSON can escape half of a surrogate pair, which is no character: it becomes U+FFFD.
    return text and text.encode("utf-16", "surrogatepass").decode("utf-16", "replace")


def json_lines_texts(source: Source, field: str) -> Iterator[str | None]:
    for number, line in source.lines():
        where = f"{source.path}, line {number}"
        line = line.lstrip(BOM)
        if not line.strip():
            continue
        try:
            row = json.loads(line)
        except (ValueError, RecursionError) as error:
            cause = getattr(error, "msg", error)
            raise UsageError(f"{where}: not valid JSON ({cause}); JSON Lines has one whole object a line") from error
        require(isinstance(row, dict), f"{where}: not a JSON object; JSON Lines has one whole object a line")
        yield _field_of(row, field, where, source.limit)


class _JsonScanner:
    """One value at a time, because json.load would hold a whole corpus in memory."""

    def __init__(self, source: Source) -> None:
        self.source = source
        self.file = source.text()
        self.buffer = ""
        self.at = 0
        self.line = 1  # of buffer[at]

    def where(self) -> str:
        return f"{self.source.path}, line {self.line}"

    def _advance(self, to: int) -> None:
        self.line += self.buffer.count("\n", self.at, to)
        self.at = to

    def _read_more(self) -> bool:
        rest = self.buffer[self.at :]
        more = self.file.read(max(HEAD_BYTES, len(rest)))  # doubling keeps the retries of a long value linear
        self.source.require_decoded(more, self.line + rest.count("\n"))
        self.buffer = rest + more
        self.at = 0
        return bool(more)

    def peek(self) -> str:
        """The next character that is not blank, or "" at the end."""
        while not (found := NOT_BLANK.search(self.buffer, self.at)):
            self._advance(len(self.buffer))
            if not self._read_more():
                return ""
        self._advance(found.start())
        return found[0]

    def take(self, mark: str) -> bool:
        is_next = self.peek() == mark
        if is_next:
            self.at += 1
        return is_next

    def value(self) -> Any:
        self.peek()
        while True:
            try:
                value, end = json.JSONDecoder().raw_decode(self.buffer, self.at)
            except (ValueError, RecursionError) as error:
                # The value may only be cut off by the end of the buffer.
                cause = f"not valid JSON ({getattr(error, 'msg', error)})"
                within_limit = len(self.buffer) - self.at <= self.source.limit
                require(within_limit, f"{self.where()}: {cause}, or {too_long(self.source.limit)}")
                require(self._read_more(), f"{self.where()}: {cause}")
            else:
                self._advance(end)
                return value


def json_texts(source: Source, field: str) -> Iterator[str | None]:
    """An array of objects or strings, or objects that each take several lines."""
    scanner = _JsonScanner(source)
    in_array = scanner.take("[")
    while scanner.peek() not in ("", "]"):
        where = scanner.where()
        item = scanner.value()
        if item is None or isinstance(item, str):
            item = {field: item}
        require(isinstance(item, dict), f"{where}: neither a JSON object nor a string")
        yield _field_of(item, field, where, source.limit)
        if not scanner.take(",") and in_array:
            break
    require(not in_array or scanner.take("]"), f"{scanner.where()}: not valid JSON (expecting ',' or the closing ']')")
    require(not scanner.peek(), f"{scanner.where()}: not valid JSON (more follows its end)")


def _column_names(cells: list[str]) -> list[str]:
    return [cell.lstrip(BOM).strip(' \t\xa0"') for cell in cells]


def _columns_named(field: str, names: list[str]) -> list[int]:
    """Exactly so, or else in other capitals, as people type a spreadsheet's header."""
    exact = [index for index, name in enumerate(names) if name == field]
    return exact or [index for index, name in enumerate(names) if name.casefold() == field.casefold()]


def _find_header(source: Source, lines: Iterator[str], field: str, usual: str) -> tuple[int, str, list[str]]:
    """The header's line number, its delimiter, and its names. A title or Excel's `sep=;` may stand above it."""
    first: list[str] = []  # the likeliest header so far, for the error
    for number, line in enumerate(itertools.islice(lines, TITLE_LINES), 1):
        splits = {mark: _column_names(next(csv.reader([line], delimiter=mark))) for mark in usual + DELIMITERS}
        for mark, names in splits.items():
            if columns := _columns_named(field, names):
                require(len(columns) == 1, f"{source.path}: several columns are named {field!r}")
                return number, mark, names
        widest = [name[:40] for name in max(splits.values(), key=len) if name]
        if len(first) < 2 and len(widest) > len(first):
            first = widest
        elif len(widest) >= len(first) >= 2:  # a second row of the table: the first was its header
            break
    raise NoDocuments(f"{source.path}: no column {field!r} among {first[:10]}; choose one with --field")


def table_texts(source: Source, field: str, format: str) -> Iterator[str | None]:
    csv.field_size_limit(max(source.limit, csv.field_size_limit()))
    lines = (line for _, line in source.lines())
    header_line, delimiter, names = _find_header(source, lines, field, "," if format == "csv" else "\t")
    (column,) = _columns_named(field, names)
    advice = "; if its quotes are ordinary text, pass --format unquoted-tsv" if delimiter == "\t" else ""
    rows = csv.reader(
        lines,
        delimiter=delimiter,
        quoting=csv.QUOTE_NONE if format == "unquoted-tsv" else csv.QUOTE_MINIMAL,
        skipinitialspace=True,  # or the quotes of `1, "a"` would be text
        strict=True,  # or a quote left open would swallow the rows after it
    )
    while True:
        where = f"{source.path}, line {header_line + rows.line_num + 1}"
        try:
            row = next(rows)
        except StopIteration:
            return
        except csv.Error as error:
            raise UsageError(f"{where}: broken quoting in this table row ({error}){advice}") from error
        if not "".join(row).strip() or (len(names) > 1 and _column_names(row) == names):
            continue  # a blank line, or the header of a joined file
        # A spreadsheet may add empty cells at the end. Any other width means that a text was cut apart.
        fits = len(row) >= len(names) - _empty_at_end(names) and not any(row[len(names) :])
        require(fits, f"{where}: {len(row)} cell(s), where the header has {len(names)}; is a text not in quotes?")
        yield checked_text(row[column], field, where, source.limit)


def _empty_at_end(cells: list[str]) -> int:
    return len(list(itertools.takewhile(lambda cell: not cell, reversed(cells))))


def parquet_texts(source: Source, field: str) -> Iterator[str | None]:
    path = source.path
    try:
        import pyarrow.parquet
    except ImportError as error:
        raise UsageError(f"{path}: reading Parquet needs pyarrow; run: pip install pyarrow") from error
    with path.open("rb") if source.is_plain_file else tempfile.TemporaryFile() as seekable:
        if not source.is_plain_file:  # Parquet is read from its end
            shutil.copyfileobj(source.stream, seekable)
        try:
            file = pyarrow.parquet.ParquetFile(seekable, buffer_size=1 << 20, pre_buffer=False)
            names = file.schema_arrow.names
            require(field in names, f"{path}: no column {field!r} among {names[:10]}; choose one with --field")
            texts = (text for batch in file.iter_batches(64, columns=[field]) for text in batch[0].to_pylist())
            for number, text in enumerate(texts, 1):
                yield checked_text(text, field, f"{path}, row {number}", source.limit)
        except (pyarrow.ArrowException, OSError, UnicodeError) as error:
            raise UsageError(f"{path}: not a readable Parquet file ({error})") from error

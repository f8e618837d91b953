"""The texts in plain text, JSON, CSV and Parquet. None stands for a null."""

import csv
import itertools
import json
import math
import re
import shutil
import tempfile
from collections.abc import Iterable, Iterator
from typing import Any

from train_gpt import UsageError, require

from ..common import limits
from .formats import DELIMITERS
from .source import BOM, HEAD_BYTES, Source

TITLE_LINES = 10  # how far down a table's header may be
PARQUET_ROWS = 4  # decoded at a time: few, since each may be a book
NOT_BLANK = re.compile(f"[^\\s{BOM}]")
END_OF_TEXT_LINE = re.compile(r"\n<\|endoftext\|> ?(?=\n)")  # as in TinyStories


class NoDocuments(UsageError):
    """A table, an array or a JSON file of something else. In a folder of texts, it is passed over."""


def plain_texts(source: Source, separator: str | None) -> Iterator[str]:
    """What lies between the separators. With None, a line of <|endoftext|> is one; with "", nothing is."""
    pattern = END_OF_TEXT_LINE if separator is None else re.compile(re.escape(separator) or "(?!)")
    margin = "\n" if separator is None else ""  # so that the first and last lines are like any other
    overlap = len(separator or pattern.pattern)  # of a piece's end, in which a separator may begin
    pieces = iter(lambda: source.read(HEAD_BYTES), "")
    first = next(pieces, "").lstrip(BOM)

    parts: list[str] = []
    length = 0
    rest = margin
    for piece in itertools.chain([first], pieces, [margin]):
        *ends, rest = pattern.split(rest + piece)
        if length + len(ends[0] if ends else rest) > limits.DOCUMENT_CHARACTERS + 2 * len(margin):
            raise UsageError(f"{source.path}, by line {source.line}: {limits.too_long()}, as --separator TEXT does")
        for end in ends:
            yield "".join([*parts, end])
            parts = []
            length = 0
        parts.append(rest[:-overlap])
        length += len(parts[-1])
        rest = rest[-overlap:]
    yield "".join([*parts, rest])


def _is_null(value: Any) -> bool:
    return value is None or (isinstance(value, float) and math.isnan(value))  # NaN is pandas' empty cell


def _columns_named(field: str, names: list[str]) -> list[int]:
    """Exactly so, or else in other capitals, as people type a spreadsheet's header."""
    exact = [index for index, name in enumerate(names) if name == field]
    return exact or [index for index, name in enumerate(names) if name.strip().casefold() == field.casefold()]


def _field_of(row: dict[str, Any], field: str) -> Any:
    """Some writers leave out the key of a null."""
    if field in row:
        return row[field]
    columns = _columns_named(field, list(row))
    return list(row.values())[columns[0]] if columns else None


def _record_texts(source: Source, rows: Iterable[tuple[int, Any]], field: str) -> Iterator[str | None]:
    """The texts of JSON values, which come with their line numbers. If none has a text, the file is of another kind."""
    has_text = False
    misfit = None  # the first value that is neither a text nor a null
    lacking = None  # the first object without the field
    for count, (number, row) in enumerate(rows):
        if not has_text and count == limits.ROWS_BEFORE_TEXT and (misfit or lacking):
            break
        value = _field_of(row, field) if isinstance(row, dict) else None
        has_text |= isinstance(value, str)
        where = f"{source.path}, line {number}"
        if not isinstance(row, dict):
            misfit = misfit or f"{where}: not a JSON object with the field {field!r}"
        elif not (isinstance(value, str) or _is_null(value)):
            misfit = misfit or f"{where}: the field {field!r} is not a string"
        elif field not in row and not lacking:
            lacking = f"{where}: no field {field!r} among {[key[:40] for key in row][:10]}; choose one with --field"
        if has_text and misfit:
            raise UsageError(misfit)
        # JSON can escape half of a surrogate pair, which is no character: it becomes U+FFFD.
        yield value.encode("utf-16", "surrogatepass").decode("utf-16", "replace") if isinstance(value, str) else None
    if not has_text and (misfit or lacking):
        raise NoDocuments(misfit or lacking)


def _too_deep(where: str) -> UsageError:
    return UsageError(f"{where}: the JSON is nested too deeply; 500 levels are read")


def _json_lines(source: Source) -> Iterator[tuple[int, Any]]:
    for number, line in source.lines():
        if not line.strip():
            continue
        try:
            row = json.loads(line)
        except RecursionError as error:
            raise _too_deep(f"{source.path}, line {number}") from error
        except ValueError as error:
            cause = f"not valid JSON ({getattr(error, 'msg', error)}); JSON Lines has one whole object a line"
            raise UsageError(f"{source.path}, line {number}: {cause}") from error
        yield number, row


def json_lines_texts(source: Source, field: str) -> Iterator[str | None]:
    return _record_texts(source, _json_lines(source), field)


class _JsonScanner:
    """One value at a time, because json.load would hold a whole corpus in memory."""

    def __init__(self, source: Source) -> None:
        self.source = source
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
        more = self.source.read(max(HEAD_BYTES, len(rest)))  # doubling keeps the retries of a long value linear
        self.buffer = rest + more
        self.at = 0
        return bool(more)

    def peek(self) -> str:
        """The next character that is not blank, or "" at the end."""
        blanks = 0
        while not (found := NOT_BLANK.search(self.buffer, self.at)):
            blanks += len(self.buffer) - self.at
            limit = limits.DOCUMENT_CHARACTERS
            require(blanks <= limit, f"{self.source.path} has more than the limit of {limit:,} blanks in a row")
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
            except RecursionError as error:
                raise _too_deep(self.where()) from error
            except ValueError as error:
                # The value may only be cut off by the end of the buffer.
                cause = f"not valid JSON ({getattr(error, 'msg', error)})"
                within_limit = len(self.buffer) - self.at <= limits.DOCUMENT_CHARACTERS
                require(within_limit, f"{self.where()}: {cause}, or {limits.too_long()}")
                require(self._read_more(), f"{self.where()}: {cause}")
            else:
                require(end - self.at <= limits.DOCUMENT_CHARACTERS, f"{self.where()}: {limits.too_long()}")
                self._advance(end)
                return value


def _json_items(source: Source, field: str) -> Iterator[tuple[int, Any]]:
    """An array of objects or strings, or objects that each take several lines."""
    scanner = _JsonScanner(source)
    in_array = scanner.take("[")
    while scanner.peek() not in ("", "]"):
        number = scanner.line
        item = scanner.value()
        yield number, {field: item} if item is None or isinstance(item, str) else item
        if not scanner.take(",") and in_array:
            break
    require(not in_array or scanner.take("]"), f"{scanner.where()}: not valid JSON (expecting ',' or the closing ']')")
    require(not scanner.peek(), f"{scanner.where()}: not valid JSON (more follows its end)")


def json_texts(source: Source, field: str) -> Iterator[str | None]:
    return _record_texts(source, _json_items(source, field), field)


def _column_names(cells: list[str]) -> list[str]:
    return [cell.lstrip(BOM).strip(' \t\xa0"') for cell in cells]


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
    if not source.head.strip():
        raise NoDocuments(f"{source.path} is empty")
    raise NoDocuments(f"{source.path}: no column {field!r} among {first[:10]}; choose one with --field")


def _may_be_rows(lines: list[str], delimiter: str, width: int) -> bool:
    """Would the lines that quotes have joined into one row each be a row, if those quotes were text?"""
    rows = [line.split(delimiter) for line in lines if line.strip()]
    if len(rows) < 2 or any(len(row) != width for row in rows):
        return False
    # Prose has commas of its own, so there it also takes a column of numbers.
    return delimiter == "\t" or any(all(cell.strip().isdigit() for cell in cells) for cells in zip(*rows, strict=True))


def table_texts(source: Source, field: str, format: str) -> Iterator[str | None]:
    csv.field_size_limit(max(limits.DOCUMENT_CHARACTERS, csv.field_size_limit()))
    lines = (line for _, line in source.lines())
    header_line, delimiter, names = _find_header(source, lines, field, "," if format == "csv" else "\t")
    (column,) = _columns_named(field, names)
    advice = "; if its quotes are ordinary text, pass --format unquoted-tsv"
    row_lines: list[str] = []

    def recorded_lines() -> Iterator[str]:
        length = 0
        for line in lines:
            length = len(line) + (length if row_lines else 0)
            if length > limits.DOCUMENT_CHARACTERS:
                raise UsageError(f"{where}: {limits.too_long()}{advice}")
            row_lines.append(line)
            yield line

    rows = csv.reader(
        recorded_lines(),
        delimiter=delimiter,
        quoting=csv.QUOTE_NONE if format == "unquoted-tsv" else csv.QUOTE_MINIMAL,
        skipinitialspace=True,  # or the quotes of `1, "a"` would be text
        strict=True,  # or a quote left open would swallow the rows after it
    )
    blanks = limits.Blanks(source.path, "empty rows")
    while True:
        where = f"{source.path}, line {header_line + rows.line_num + 1}"
        row_lines.clear()
        try:
            row = next(rows)
        except StopIteration:
            return
        except csv.Error as error:
            raise UsageError(f"{where}: broken quoting in this table row ({error}){advice}") from error
        if len(row_lines) > 1 and format != "quoted-tsv" and _may_be_rows(row_lines, delimiter, len(names)):
            joined = f"quotes join {len(row_lines)} lines that each look like a row"
            raise UsageError(f"{where}: {joined}{advice}, and if not, --format quoted-tsv")
        is_idle = not "".join(row).strip() or (len(names) > 1 and _column_names(row) == names)
        blanks.count(is_idle)
        if is_idle:
            continue  # a blank line, or the header of a joined file
        # A spreadsheet may add empty cells at the end. Any other width means that a text was cut apart.
        fits = len(row) >= len(names) - _empty_at_end(names) and not any(row[len(names) :])
        require(fits, f"{where}: {len(row)} cell(s), where the header has {len(names)}; is a text not in quotes?")
        yield row[column]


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
            columns = [names[index] for index in _columns_named(field, names)[:1]]
            if not columns:
                raise NoDocuments(f"{path}: no column {field!r} among {names[:10]}; choose one with --field")
            batches = file.iter_batches(PARQUET_ROWS, columns=columns)
            cells = (cell for batch in batches for cell in batch[0].to_pylist())
            for number, cell in enumerate(cells, 1):
                text = None if _is_null(cell) else cell
                require(isinstance(text, str | None), f"{path}, row {number}: the field {field!r} is not a string")
                require(len(text or "") <= limits.DOCUMENT_CHARACTERS, f"{path}, row {number}: {limits.too_long()}")
                yield text
        except (pyarrow.ArrowException, OSError, UnicodeError) as error:
            raise UsageError(f"{path}: not a readable Parquet file ({error})") from error

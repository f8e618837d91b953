"""Reading documents from the files people have: text, JSON, CSV, Parquet and token files."""

import contextlib
import dataclasses
import functools
import itertools
import shlex
import tempfile
from collections.abc import Callable, Collection, Iterator, Sequence
from pathlib import Path

import numpy as np

from train_gpt import UsageError, require

from ..common import limits
from ..common.vocabulary import END_OF_TEXT, RECORD_FILE, TOKENIZER_FILE, Vocabulary, sound_record
from .coverage import Coverage, unknown_id
from .demo import demo_documents
from .folders import input_of
from .formats import ENDINGS, FORMATS, TABLE_FORMATS, TOKEN_FORMATS, detect_format, format_of
from .hub import HubPath, Place, copy_beside
from .source import Source, open_source
from .texts import NoDocuments, json_lines_texts, json_texts, parquet_texts, plain_texts, table_texts
from .tokens import token_documents

# About one in a hundred of GPT-2's tokens in a text is above this id. So a thousand with none are another tokenizer's.
RARE_GPT2_ID = 40_000
TELLING_TOKENS = 1000

Document = str | np.ndarray  # text, or tokens that are ready


@contextlib.contextmanager
def _record_folder(shard: Place) -> Iterator[Path]:
    """The shard's folder, or one with a copy of the record that it has on the hub."""
    if isinstance(shard, HubPath):
        with tempfile.TemporaryDirectory() as folder:
            copy_beside(shard, [RECORD_FILE, TOKENIZER_FILE], limits.TOKENIZER_BYTES, Path(folder))
            yield Path(folder)
    else:
        yield shard.parent


@dataclasses.dataclass
class _Tally:
    """What one input, a file or a folder, held."""

    given: Place
    formats: set[str] = dataclasses.field(default_factory=set)
    documents: int = 0
    empty: int = 0
    separators: int = 0  # times that <|endoftext|> stands in a text
    unrecorded_tokens: int = 0  # ready-made tokens of which nothing says whose they are
    highest_id: int = 0  # among those
    coverage: Coverage | None = None


@dataclasses.dataclass
class Reader:
    """Reads files, and says how."""

    field: str = "text"
    format: str | None = None
    separator: str | None = None
    encoding: str = "utf-8"
    vocabulary: Vocabulary | None = Vocabulary()  # None if it is yet to be trained
    note: Callable[[str], None] = lambda line: None
    read_unrecorded_tokens: bool = False  # so far
    found_separator: bool = False  # so far
    skipped_a_file: bool = False  # so far

    @functools.cached_property
    def _unknown_id(self) -> int | None:
        return unknown_id(self.vocabulary.tokenizer) if self.vocabulary else None

    def _new_tally(self, given: Place) -> _Tally:
        if self.vocabulary is None or self.vocabulary.is_gpt2:  # these have a token for every byte
            return _Tally(given)
        return _Tally(given, coverage=Coverage(given, self.vocabulary.tokenizer, self._unknown_id))

    def read_all(
        self,
        files: Sequence[Place],
        inputs: Collection[Place],
        what: str = "document(s)",
        until: Callable[[], bool] = lambda: False,
    ) -> Iterator[Document]:
        """`files` are among those found in `inputs`. A folder's files are reported together."""
        tallies: dict[Place, _Tally] = {}
        for path in itertools.takewhile(lambda _: not until(), files):
            given = input_of(path, inputs)
            if given not in tallies:
                tallies[given] = self._new_tally(given)
            try:
                yield from self._read(path, tallies[given], until)
            except NoDocuments as error:
                if path in inputs:
                    raise
                self.skipped_a_file = True
                self.note(f"skipping {error}")
        for tally in tallies.values():
            self._report(tally, what)

    def read_demo(self) -> Iterator[Document]:
        tally = self._new_tally(Path("the demo corpus"))
        for text in demo_documents():
            tally.documents += 1
            if tally.coverage:
                tally.coverage.add(text)
            yield text
        self._report(tally, "document(s)")

    def _read(self, path: Place, tally: _Tally, until: Callable[[], bool]) -> Iterator[Document]:
        with open_source(path, self.encoding) as source:
            format = detect_format(source, self.field, self.format)
            read = self._tokens if format in TOKEN_FORMATS else self._texts
            for document in read(source, format, tally):
                if format not in tally.formats:  # now, so that a wrong guess shows before hours of work
                    tally.formats.add(format)
                    self._announce(path, format, tally.given)
                tally.documents += 1
                yield document
                if until():
                    return

    def _raw_texts(self, source: Source, format: str) -> Iterator[str | None]:
        if format == "text":
            for index, text in enumerate(plain_texts(source, self.separator)):
                self.found_separator |= index > 0
                yield text
        elif format in TABLE_FORMATS:
            yield from table_texts(source, self.field, format)
        else:
            read = {"jsonl": json_lines_texts, "json": json_texts, "parquet": parquet_texts}[format]
            yield from read(source, self.field)

    def _texts(self, source: Source, format: str, tally: _Tally) -> Iterator[str]:
        blanks = limits.Blanks(source.path, "null or empty documents")
        empty = 0
        try:
            for text in self._raw_texts(source, format):
                text = (text or "").replace("\r\n", "\n").strip()
                blanks.count(not text)
                if not text:
                    empty += 1
                    tally.empty += 1
                    continue
                tally.separators += text.count(END_OF_TEXT)
                if tally.coverage:
                    tally.coverage.add(text)
                yield text
        except UsageError as error:
            tally.empty -= empty  # the file may be skipped
            is_guess = not self.format and ENDINGS.get(format_of(source.path), "text") == "text"
            if is_guess and format not in ("text", "parquet"):
                raise UsageError(f"{error} (it looks like {FORMATS[format]}; if not, pass --format text)") from error
            raise

    @staticmethod
    def _is_recorded(shard: Place, vocabulary: Vocabulary) -> bool:
        with _record_folder(shard) as folder:
            has_record = sound_record(folder) is not None
            require(
                not has_record or vocabulary.is_recorded_in(folder),
                f"{shard} was made with another tokenizer, which its folder's vocabulary.json names; "
                "pass that as --tokenizer, or prepare the text again",
            )
        return has_record

    def _tokens(self, source: Source, format: str, tally: _Tally) -> Iterator[np.ndarray]:
        path = source.path
        if self.vocabulary is None:
            raise UsageError(f"{path} holds tokens, and --train-tokenizer needs text")
        is_recorded = format == "shard" and self._is_recorded(path, self.vocabulary)
        for document in token_documents(source, format, self.vocabulary):
            if not is_recorded:
                self.read_unrecorded_tokens = True
                tally.unrecorded_tokens += len(document)
                if tally.highest_id < RARE_GPT2_ID:
                    tally.highest_id = max(tally.highest_id, int(document.max()))
            yield document

    def _announce(self, path: Place, format: str, given: Place) -> None:
        what = path if path == given else f"{path}, and its like in {given},"
        has_fields = format != "text" and format not in TOKEN_FORMATS
        self.note(f"reading {what} as {FORMATS[format]}" + (f", field {self.field!r}" if has_fields else ""))

    def _report(self, tally: _Tally, what: str) -> None:
        given = tally.given
        lost = tally.coverage.checked_loss() if tally.coverage else 0
        left_out = f"; left out {tally.empty} null or empty" if tally.empty else ""
        self.note(f"{given}: {tally.documents} {what}{left_out}")
        if lost >= 0.001:
            self.note(f"warning: {lost:.1%} of the characters in {given} become unknown tokens or are dropped")
        if tally.separators:
            warning = f"warning: {given} holds {END_OF_TEXT} {tally.separators} time(s), kept as text"
            advice = f"; to end a document there, pass --separator {shlex.quote(END_OF_TEXT)}"
            self.note(warning + advice if "text" in tally.formats else warning)
        is_foreign = tally.unrecorded_tokens >= TELLING_TOKENS and tally.highest_id < RARE_GPT2_ID
        if is_foreign and self.vocabulary and self.vocabulary.is_gpt2:
            self.note(
                f"warning: {given} has no id above {tally.highest_id}, so these are hardly GPT-2's tokens; "
                "name their --tokenizer here, or give the trainer their --vocab-size"
            )

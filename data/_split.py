"""Holding documents out for validation. The text alone decides, so every tokenizer gets the same split."""

import hashlib
import itertools
import pickle
import re
from collections.abc import Callable, Iterable, Iterator, Sequence
from pathlib import Path
from typing import TypeVar

from train_gpt import require

from . import _limits
from .documents import Document

VAL_TOKENS = 10_485_761  # what the largest preset scores
VAL_CHARACTERS = 4 * VAL_TOKENS  # about as much text
ENOUGH_HELD_OUT = 20  # documents to expect, before chance is trusted with the share
BUFFER_DOCUMENTS = 200_000
BUFFER_LENGTH = 50_000_000
WORD_END = re.compile(r"\S(?=\s)")  # GPT-2 never merges across this point
LONGEST_WORD = 100

_Kind = TypeVar("_Kind", bound=Document)


class Spool:
    """Keeps one side of the split on disk, to be read again: the input may be a pipe, or larger than memory."""

    def __init__(self, path: Path) -> None:
        self.file = path.open("w+b")
        self.total = 0  # characters, or ready-made tokens
        self.count = 0
        self.is_all_text = True

    def write(self, document: Document) -> None:
        if len(document):
            pickle.dump(document, self.file)
            self.total += len(document)
            self.count += 1
            self.is_all_text &= isinstance(document, str)

    def __iter__(self) -> Iterator[Document]:
        self.file.seek(0)
        return (pickle.load(self.file) for _ in range(self.count))

    def close(self) -> None:
        self.file.close()
        Path(self.file.name).unlink()


def fingerprint(document: Document) -> int:
    """A 64-bit hash. Equal documents share it, and so fall on the same side of the split."""
    raw = document.encode() if isinstance(document, str) else document.tobytes()
    return int.from_bytes(hashlib.blake2b(raw, digest_size=8).digest(), "big")


def _most_held_out(document: Document) -> int:
    return VAL_CHARACTERS if isinstance(document, str) else VAL_TOKENS


def _cut_point(document: Document, tail: int) -> int:
    """About `tail` from the end, and in a text between two words."""
    cut = max(2, len(document) - max(2, tail))
    word_end = WORD_END.search(document, cut - 1, cut + LONGEST_WORD) if isinstance(document, str) else None
    return word_end.end() if word_end else cut


class HoldOut:
    """Writes the validation documents to `val`, and keeps them and their copies from training."""

    def __init__(self, val: Spool, mark: Callable[[Document], int] = fingerprint) -> None:
        self.val = val
        self.mark = mark
        self.reserved: set[int] = set()  # the marks of the validation and test documents that were given
        self.repeats = 0  # training documents that were among those
        self._held: set[int] = set()  # the marks of those that the split chose
        self._heads: dict[int, Document] = {}  # what is left of a document whose end it chose

    def reserve(self, document: Document) -> None:
        self.reserved |= {self.mark(document), fingerprint(document)}
        limit = _limits.HELD_OUT_DOCUMENTS
        require(len(self.reserved) <= limit, f"the validation and test text has over the limit of {limit:,} documents")

    def without_reserved(self, documents: Iterable[_Kind], mark: Callable[[Document], int]) -> Iterator[_Kind]:
        for document in documents:
            if self.reserved and mark(document) in self.reserved:
                self.repeats += 1
            else:
                yield document

    def _hold(self, mark: int, document: Document) -> None:
        self._held.add(mark)
        self.val.write(document)

    def _by_hash(self, marked: Iterable[tuple[int, Document]], threshold: float) -> Iterator[Document]:
        for mark, document in marked:
            if mark in self._heads:
                yield self._heads[mark]
            elif mark in self._held:
                continue
            elif mark < threshold and self.val.total < _most_held_out(document):
                self._hold(mark, document)
            else:
                yield document

    def _choose_among_few(self, marked: Sequence[tuple[int, Document]], share: float) -> None:
        """With few documents chance could leave either side empty. So whole ones are held out while they fit the share,
        and if they fill less than half of it, the end of the longest is held out too."""
        distinct = dict(marked)
        longest = max(distinct, key=lambda mark: len(distinct[mark]))
        wanted = round(share * sum(map(len, distinct.values())))
        wanted = min(max(2, wanted), _most_held_out(distinct[longest]))
        others = sorted(distinct.keys() - {longest})
        for mark in others:
            if self.val.total + len(distinct[mark]) <= wanted:
                self._hold(mark, distinct[mark])
        if self.val.total >= max(2, wanted / 2):
            return
        if len(distinct[longest]) < 4 and others and others[0] not in self._held:  # too short to make two of
            self._hold(others[0], distinct[others[0]])
            return
        cut = _cut_point(distinct[longest], wanted - self.val.total)
        self.val.write(distinct[longest][cut:])
        self._heads[longest] = distinct[longest][:cut]

    def split(self, documents: Iterable[Document], share: float) -> Iterator[Document]:
        """The training documents. About `share` of all are held out, until there is as much as a run can score."""
        threshold = share * 2**64
        marked = ((self.mark(document), document) for document in documents)
        first = []
        marks = set()
        sides = set()
        length = 0
        for mark, document in marked:
            first.append((mark, document))
            marks.add(mark)
            sides.add(mark < threshold)
            length += len(document)
            is_full = length > BUFFER_LENGTH or len(first) > BUFFER_DOCUMENTS
            if len(sides) == 2 and (is_full or len(marks) * share >= ENOUGH_HELD_OUT):
                return self._by_hash(itertools.chain(first, marked), threshold)
            if is_full:
                break
        if first:
            self._choose_among_few(first, share)
        return itertools.chain(self._by_hash(first, 0), self._by_hash(marked, threshold))

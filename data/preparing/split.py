"""Holding documents out for validation. The text alone decides, so every tokenizer gets the same split."""

import hashlib
import itertools
import math
import pickle
import re
from collections.abc import Callable, Iterable, Iterator, Sequence
from pathlib import Path
from typing import BinaryIO

from train_gpt import require

from ..common import limits
from ..reading.documents import Document

VAL_TOKENS = 10_485_761  # what the largest preset scores
VAL_CHARACTERS = 4 * VAL_TOKENS  # about as much text
ENOUGH_HELD_OUT = 20  # documents to expect, before chance is trusted with the share
BUFFER_DOCUMENTS = 200_000
BUFFER_LENGTH = 50_000_000
WORD_END = re.compile(r"\S(?=\s)")  # GPT-2 never merges across this point
LONGEST_WORD = 100
SHORTEST_END = 100  # of a document, that is worth holding out beside another source's validation text


class Spool:
    """Keeps one side of the split on disk, to be read again: the input may be a pipe, or larger than memory."""

    def __init__(self, path: Path) -> None:
        self.path = path
        self.file: BinaryIO | None = None
        self.total = 0  # characters, or ready-made tokens
        self.count = 0
        self.is_all_text = True

    def write(self, document: Document) -> None:
        if len(document):
            self.file = self.file or self.path.open("ab")
            pickle.dump(document, self.file)
            self.total += len(document)
            self.count += 1
            self.is_all_text &= isinstance(document, str)

    def pause(self) -> None:
        """There may be more sources than a process can have open files."""
        if self.file:
            self.file.close()
        self.file = None

    def __iter__(self) -> Iterator[Document]:
        self.pause()
        if self.count:
            with self.path.open("rb") as file:
                yield from (pickle.load(file) for _ in range(self.count))

    def close(self) -> None:
        self.pause()
        self.path.unlink(missing_ok=True)


def fingerprint(document: Document) -> int:
    """A 64-bit hash. Equal documents share it, and so fall on the same side of the split."""
    raw = document.encode() if isinstance(document, str) else document.tobytes()
    return int.from_bytes(hashlib.blake2b(raw, digest_size=8).digest(), "big")


def _cut_point(document: Document, tail: int) -> int:
    """About `tail` from the end, and in a text between two words."""
    cut = max(2, len(document) - max(2, tail))
    word_end = WORD_END.search(document, cut - 1, cut + LONGEST_WORD) if isinstance(document, str) else None
    return word_end.end() if word_end else cut


class HoldOut:
    """Knows the validation and test documents of all the sources, to keep their copies from training."""

    def __init__(self, mark: Callable[[Document], int] = fingerprint) -> None:
        self.mark = mark
        self.reserved: set[int] = set()  # the marks of the validation and test documents that were given
        self.repeats = 0  # training documents that were among those
        self.held: set[int] = set()  # the marks of those that a split chose
        self.heads: dict[int, Spool] = {}  # what is left of a document whose end it chose

    def reserve(self, document: Document) -> None:
        self.reserved |= {self.mark(document), fingerprint(document)}
        limit = limits.HELD_OUT_DOCUMENTS
        require(len(self.reserved) <= limit, f"the validation and test text has over the limit of {limit:,} documents")

    def is_repeat(self, document: Document, mark: Callable[[Document], int]) -> bool:
        """Is it among the reserved ones? If so, it is counted."""
        is_reserved = bool(self.reserved) and mark(document) in self.reserved
        self.repeats += is_reserved
        return is_reserved

    def is_held(self, mark: int) -> bool:
        """Has a split chosen this document, or its end?"""
        return mark in self.held or mark in self.heads


class Split:
    """Writes about `share` of one source's documents to `val`, until it has `room` times as much as a run can score."""

    def __init__(self, hold_out: HoldOut, val: Spool, share: float, room: float = 1, is_needed: bool = True) -> None:
        self.hold_out = hold_out
        self.val = val
        self.share = share
        self.room = room
        self.is_needed = is_needed  # there is no other validation text so far

    def _most_held_out(self, document: Document) -> int:
        return math.ceil(self.room * (VAL_CHARACTERS if isinstance(document, str) else VAL_TOKENS))

    def _hold(self, mark: int, document: Document) -> None:
        self.hold_out.held.add(mark)
        self.val.write(document)

    def _hold_end(self, mark: int, document: Document, length: int) -> None:
        cut = _cut_point(document, length)
        self.val.write(document[cut:])
        head = Spool(self.val.path.with_suffix(".head"))  # not in memory: each of hundreds of sources may be a book
        head.write(document[:cut])
        head.pause()
        self.hold_out.heads[mark] = head

    def _by_hash(self, marked: Iterable[tuple[int, Document]], threshold: float) -> Iterator[Document]:
        for mark, document in marked:
            if mark in self.hold_out.heads:
                yield from self.hold_out.heads[mark]
            elif mark in self.hold_out.held:
                continue
            elif mark < threshold and self.val.total < self._most_held_out(document):
                self._hold(mark, document)
            else:
                yield document

    def _choose_among_few(self, marked: Sequence[tuple[int, Document]]) -> None:
        """With few documents chance could leave either side empty. So whole ones are held out while they fit the share,
        and if they fill less than half of it, the end of the longest is held out too."""
        distinct = {mark: document for mark, document in marked if not self.hold_out.is_held(mark)}
        if not distinct:
            return
        longest = max(distinct, key=lambda mark: len(distinct[mark]))
        wanted = round(self.share * sum(map(len, distinct.values())))
        wanted = min(max(2, wanted), self._most_held_out(distinct[longest]))
        others = sorted(distinct.keys() - {longest})
        for mark in others:
            if self.val.total + len(distinct[mark]) <= wanted:
                self._hold(mark, distinct[mark])
        if self.val.total >= max(2, wanted / 2) or (wanted < SHORTEST_END and not self.is_needed):
            return
        if len(distinct[longest]) < 4 and others and others[0] not in self.hold_out.held:  # too short to make two of
            self._hold(others[0], distinct[others[0]])
            return
        self._hold_end(longest, distinct[longest], wanted - self.val.total)

    def training(self, documents: Iterable[Document]) -> Iterator[Document]:
        """The documents that are not held out."""
        threshold = self.share * 2**64
        marked = ((self.hold_out.mark(document), document) for document in documents)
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
            if len(sides) == 2 and (is_full or len(marks) * self.share >= ENOUGH_HELD_OUT):
                return self._by_hash(itertools.chain(first, marked), threshold)
            if is_full:
                break
        self._choose_among_few(first)
        return itertools.chain(self._by_hash(first, 0), self._by_hash(marked, threshold))

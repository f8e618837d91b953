"""Holding documents out for validation, reproducibly. They may be tokens, or text that has no tokenizer yet."""

import hashlib
import itertools
import pickle
from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path
from typing import Any, Protocol

from .documents import Document

VAL_LIMIT = 10_485_761  # tokens: what the largest preset scores
VAL_CHARACTERS = 4 * VAL_LIMIT  # about as much text


class Sink(Protocol):
    total: int

    def write(self, document: Any, /) -> None: ...


class TextSpool:
    """Keeps one side of the split on disk, to be read again: the input may be a pipe, or larger than memory."""

    def __init__(self, path: Path) -> None:
        self.file = path.open("w+b")
        self.total = 0  # characters
        self.count = 0

    def write(self, text: str) -> None:
        if text:
            pickle.dump(text, self.file)
            self.total += len(text)
            self.count += 1

    def __iter__(self) -> Iterator[str]:
        self.file.seek(0)
        return (pickle.load(self.file) for _ in range(self.count))

    def close(self) -> None:
        self.file.close()
        Path(self.file.name).unlink()


def fingerprint(tokens: Document) -> int:
    """A 64-bit hash. Equal documents share it, and so fall on the same side of the split."""
    raw = tokens.encode() if isinstance(tokens, str) else tokens.tobytes()
    return int.from_bytes(hashlib.blake2b(raw, digest_size=8).digest(), "big")


def split_by_hash(documents: Iterable[Document], share: float, train: Sink, val: Sink, limit: int = VAL_LIMIT) -> None:
    held_out = set()
    for document in documents:
        mark = fingerprint(document)
        if mark in held_out:
            continue
        if mark < share * 2**64 and val.total < limit:
            held_out.add(mark)
            val.write(document)
        else:
            train.write(document)


def split_few(documents: Sequence[Document], share: float, train: Sink, val: Sink, limit: int = VAL_LIMIT) -> None:
    """With few documents chance could leave either side empty. So whole ones are held out while they fit the share,
    and if they fill less than half of it, the end of the longest is held out too."""
    distinct = {fingerprint(document): document for document in documents}
    wanted = min(max(2, round(share * sum(map(len, distinct.values())))), limit)
    longest = max(distinct, key=lambda mark: len(distinct[mark]))
    kept = dict(distinct)
    for mark in sorted(distinct):
        if mark != longest and val.total + len(distinct[mark]) <= wanted:
            val.write(kept.pop(mark))
    if val.total < max(2, wanted / 2):
        cut = max(2, len(kept[longest]) - max(2, wanted - val.total))
        val.write(kept[longest][cut:])
        kept[longest] = kept[longest][:cut]
    for document in documents:
        if (mark := fingerprint(document)) in kept:
            train.write(kept[mark])


def split(documents: Iterator[Document], share: float, train: Sink, val: Sink, limit: int = VAL_LIMIT) -> None:
    """Hold out about `share` of the documents, until their lengths reach `limit`."""
    first = []
    marks = set()
    size = 0
    for document in documents:
        first.append(document)
        marks.add(fingerprint(document))
        size += len(document)
        enough = len(marks) * share >= 20 or size > 50_000_000 or len(first) > 200_000
        if enough and min(marks) < share * 2**64 <= max(marks):
            return split_by_hash(itertools.chain(first, documents), share, train, val, limit)
    if first:
        split_few(first, share, train, val, limit)


def split_as_given(documents: Iterable[Document], val_documents: Iterable[Document], train: Sink, val: Sink) -> int:
    """Returns how many training documents were left out for being validation documents too."""
    held_out = set()
    for document in val_documents:
        held_out.add(fingerprint(document))
        val.write(document)
    repeats = 0
    for document in documents:
        if fingerprint(document) in held_out:
            repeats += 1
        else:
            train.write(document)
    return repeats

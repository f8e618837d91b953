"""Cuts held-out text out of training documents that are not its exact copies.

A held-out document may be the end of a book, or a mix's piece of one, and so may a training document. Two documents
overlap if they can be laid side by side so that they agree wherever both have tokens. A header or a prompt that they
merely share is no overlap, since they go on differently after it.
"""

from collections.abc import Iterable, Iterator
from typing import BinaryIO

import numpy as np

from ..common.vocabulary import Vocabulary

BLOCK = 16  # tokens. Any overlap of 48 or more holds a whole block of the held-out document
# Where a text was cut out of another, its first and last words may have become other tokens.
LOOSE_START = 8
LOOSE_END = 2
SIEVE_BITS = 24


def _block_hashes(tokens: np.ndarray) -> np.ndarray:
    """Of the BLOCK tokens from each position."""
    hashes = tokens.astype(np.uint64) + np.uint64(1)
    for shift, factor in zip((1, 2, 4, 8), (0x9E3779B1, 0x85EBCA77, 0xC2B2AE3D, 0x27D4EB2F), strict=True):
        hashes = (hashes[:-shift] * np.uint64(factor) + hashes[shift:]) * np.uint64(0x9E3779B97F4A7C15)
    return hashes


def _overlap(text: np.ndarray, held: np.ndarray, offset: int) -> slice | None:
    """The part of `text` that `held` covers if it is laid at that offset, provided that the two agree there."""
    start = max(0, offset)
    end = min(len(text), offset + len(held))
    first = start + LOOSE_START * (abs(offset) >= BLOCK)
    last = end - LOOSE_END * (abs(offset + len(held) - len(text)) >= BLOCK)
    for since in (max(first, last - BLOCK), first):  # the end first: nearly all that differ, differ there
        if not np.array_equal(text[since:last], held[since - offset : last - offset]):
            return None
    return slice(start, end) if last - first >= BLOCK else None


class HeldPassages:
    """The validation and test documents that were given, as tokens in `file`, with an index of their blocks."""

    def __init__(self, documents: Iterable[np.ndarray], vocabulary: Vocabulary, file: BinaryIO) -> None:
        self.start = vocabulary.start
        self.removed = 0  # tokens
        edges = [0]
        hashes, places = [np.zeros(0, np.uint64)], [np.zeros(0, np.int64)]
        for document in documents:
            text = self._text(document)
            file.write(text.tobytes())
            hashes.append(_block_hashes(text)[::BLOCK].copy())
            places.append(edges[-1] + BLOCK * np.arange(len(hashes[-1])))
            edges.append(edges[-1] + len(text))
        file.flush()
        self.edges = np.array(edges)
        self.tokens = np.memmap(file, vocabulary.dtype, "r") if edges[-1] else np.zeros(0, vocabulary.dtype)
        self.hashes, firsts = np.unique(np.concatenate(hashes), return_index=True)
        self.places = np.concatenate(places)[firsts]
        self.sieve = np.zeros(2**SIEVE_BITS, bool)  # by a hash's highest bits: it spares most positions the search
        self.sieve[self.hashes >> np.uint64(64 - SIEVE_BITS)] = True

    def _text(self, document: np.ndarray) -> np.ndarray:
        return document[1:] if len(document) and document[0] == self.start else document

    def _held_out(self, text: np.ndarray) -> np.ndarray:
        """For each token, whether it lies in an overlap."""
        held_out = np.zeros(len(text), bool)
        hashes = _block_hashes(text)
        positions = np.flatnonzero(self.sieve[hashes >> np.uint64(64 - SIEVE_BITS)])
        slots = np.searchsorted(self.hashes, hashes[positions]).clip(max=len(self.hashes) - 1)
        found = self.hashes[slots] == hashes[positions]
        places = self.places[slots[found]]
        documents = np.searchsorted(self.edges, places, "right") - 1

        tried = set()
        for position, place, index in zip(positions[found].tolist(), places.tolist(), documents.tolist(), strict=True):
            first, last = self.edges[index : index + 2].tolist()
            offset = position - (place - first)
            if not held_out[position + BLOCK // 2] and (index, offset) not in tried:
                tried.add((index, offset))
                if overlap := _overlap(text, self.tokens[first:last], offset):
                    held_out[overlap] = True
        return held_out

    def left_of(self, document: np.ndarray) -> Iterator[np.ndarray]:
        """What remains of a training document. Each part is a document of its own."""
        text = self._text(document)
        if not len(self.hashes) or not (held_out := self._held_out(text)).any():
            yield document
            return
        self.removed += int(held_out.sum())
        start = document[: len(document) - len(text)]
        changes = np.flatnonzero(np.diff(held_out, prepend=True, append=True))
        for first, last in changes.reshape(-1, 2):
            yield np.concatenate([start, text[first:last]])

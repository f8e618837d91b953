"""Mixing the tokens of several sources, so that any first part of the result has their shares."""

import heapq
import itertools
import struct
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass
from typing import BinaryIO

import numpy as np

HEADER = struct.Struct("<QQ")  # before each document on disk: its mark and its length
SHORTEST_PIECE = 2048  # tokens: the longest document of the presets
LONGEST_PIECE = 65536
PIECES = 2000  # at least, where the shortest allows: then one is a point of the first 5%


def spread(index: int) -> float:
    """The golden ratio's sequence: any run of indices lies evenly between 0 and 1."""
    return (0.5 + index * 0.6180339887498949) % 1


def first_tokens(documents: Iterable[np.ndarray], limit: int | None) -> Iterator[np.ndarray]:
    """All the documents are taken, since their reader has its own end to reach."""
    for tokens in documents:
        kept = tokens[:limit]
        if limit is not None:
            limit -= len(kept)
        if len(kept):
            yield kept


@dataclass
class _Run:
    """Where one source's documents lie in the file."""

    start: int
    end: int


class Mixer:
    """Keeps each source's tokens in `file`, so that memory does not grow, and a pipe can be repeated.
    A token is an id, or a row of an id and its size."""

    def __init__(self, file: BinaryIO, start: int, is_left_out: Callable[[int], bool] = lambda mark: False) -> None:
        self.file = file
        self.start = start  # the id that starts a document
        self.is_left_out = is_left_out  # is asked only once all sources are in
        self.left_out = 0
        self._runs: list[_Run] = []
        self._token: np.dtype = np.dtype(np.uint16)
        self._start_token: np.ndarray | None = None  # ready-made tokens may have none, and no room for that id

    def add(self, marked: Iterable[tuple[int, np.ndarray]]) -> None:
        """One source's documents."""
        start = self.file.tell()
        for mark, tokens in marked:
            self._token = np.dtype((tokens.dtype, tokens.shape[1:]))
            if self._start_token is None and tokens.flat[0] == self.start:
                self._start_token = tokens[:1].copy()
            self.file.write(HEADER.pack(mark, len(tokens)))
            self.file.write(tokens.tobytes())
        self._runs.append(_Run(start, self.file.tell()))

    def _read(self, at: int, size: int) -> bytes:
        self.file.seek(at)
        return self.file.read(size)

    def _documents(self, run: _Run) -> Iterator[tuple[int, int, int]]:
        """Each one's mark, place and length."""
        at = run.start
        while at < run.end:
            mark, length = HEADER.unpack(self._read(at, HEADER.size))
            at += HEADER.size
            yield mark, at, length
            at += length * self._token.itemsize

    def sizes(self) -> list[int]:
        """The tokens of each source."""
        sizes = [0] * len(self._runs)
        self.left_out = 0
        for index, run in enumerate(self._runs):
            for mark, _, length in self._documents(run):
                if self.is_left_out(mark):
                    self.left_out += 1
                else:
                    sizes[index] += length
        return sizes

    def _turns(self, index: int, share: float, count: int, piece: int) -> Iterator[tuple[float, int, int, int]]:
        """One source's pieces, epoch after epoch up to `count` tokens: when each is due, whose, where and how long."""
        epochs = map(self._documents, itertools.repeat(self._runs[index]))
        documents = itertools.chain.from_iterable(epochs)
        phase = spread(index)  # or sources of one size would all be due at once, and come in order
        taken = 0
        while taken < count:
            mark, at, length = next(documents)
            length = 0 if self.is_left_out(mark) else min(length, count - taken)
            for offset in range(0, length, piece):
                size = min(piece, length - offset)
                yield (taken + offset + phase * size) / share, index, at + offset * self._token.itemsize, size
            taken += length

    def mixed(self, shares: Sequence[float], counts: Sequence[int]) -> Iterator[np.ndarray]:
        """`counts` tokens of the sources, each at the pace of its share. One that has no tokens must have no count."""
        piece = sum(counts) // PIECES // SHORTEST_PIECE * SHORTEST_PIECE
        piece = min(max(piece, SHORTEST_PIECE), LONGEST_PIECE)
        turns = [self._turns(index, shares[index], count, piece) for index, count in enumerate(counts)]
        last = None
        for _, index, at, size in heapq.merge(*turns):
            tokens = np.frombuffer(self._read(at, size * self._token.itemsize), self._token)
            if index != last and self._start_token is not None and tokens.flat[0] != self.start:
                tokens = np.concatenate([self._start_token, tokens])  # or it would continue another source's document
            last = index
            yield tokens

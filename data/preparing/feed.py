"""One source's documents: read, parted into training and validation text, and tokenized only as far as is needed."""

import itertools
from collections import deque
from collections.abc import Callable, Iterable, Iterator

import numpy as np

from ..common.vocabulary import Vocabulary
from ..reading.documents import Document
from .encode import encoded
from .passages import HeldPassages
from .split import HoldOut, Spool, fingerprint

ROUND_CHARACTERS = 1 << 26

Read = Callable[[Callable[[], bool]], Iterator[Document]]  # gives training documents, until the argument says enough


def leading(documents: Iterable[Document], length: float) -> Iterator[Document]:
    """Up to the one with which they reach that length. No later one is taken."""
    for document in documents:
        yield document
        length -= len(document)
        if length <= 0:
            return


class Feed:
    def __init__(self, read: Read, hold_out: HoldOut, quota: int | None) -> None:
        self.hold_out = hold_out
        self.quota = quota  # of tokens
        self.has_enough = False
        self._unread = read(lambda: self.has_enough)
        self._read_ahead: Iterable[Document] = ()

    def read_ahead(self, spool: Spool) -> None:
        """For a tokenizer to learn from: all the text, or about as much as the quota will take."""
        for document in leading(self._unread, 4 * self.quota if self.quota else np.inf):
            spool.write(document)
        spool.pause()
        self._read_ahead = spool

    def _encoded(
        self, documents: Iterable[Document], vocabulary: Vocabulary, passages: HeldPassages, with_marks: bool
    ) -> Iterator[tuple[int, np.ndarray]]:
        marks: deque[int] = deque()

        def noted() -> Iterator[Document]:
            for document in documents:
                marks.append(self.hold_out.mark(document) if with_marks else 0)
                yield document

        for tokens in encoded(noted(), vocabulary):
            mark = marks.popleft()
            # Once more, by ids: validation text that came as tokens may not decode to the text that it was.
            if not self.hold_out.is_repeat(tokens, fingerprint):
                yield from ((mark, part) for part in passages.left_of(tokens))

    def tokens(
        self, vocabulary: Vocabulary, passages: HeldPassages, with_marks: bool
    ) -> Iterator[tuple[int, np.ndarray]]:
        """Each training document's mark and tokens. Once they have all been taken, the validation text is complete."""
        documents = itertools.chain(self._read_ahead, self._unread)
        if self.quota is None:
            yield from self._encoded(documents, vocabulary, passages, with_marks)
            return
        # In rounds, since the encoder reads ahead by the number of cores, and that must not decide what is held out.
        missing = self.quota
        for first in documents:
            batch = leading(itertools.chain([first], documents), min(missing // 2, ROUND_CHARACTERS))
            for mark, tokens in self._encoded(batch, vocabulary, passages, with_marks):
                missing -= len(tokens)
                yield mark, tokens
            if missing <= 0:
                self.has_enough = True
                deque(self._unread, maxlen=0)  # the reader reports, and the split deals with what it has in hand
                return

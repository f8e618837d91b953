"""Documents to tokens, on all cores."""

import itertools
import os
from collections import deque
from collections.abc import Iterable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor

import numpy as np

from ..common.vocabulary import Vocabulary
from ..reading.documents import Document
from .split import WORD_END

JOB_CHARACTERS = 1 << 17
CUT_CONTEXT = 256  # characters on each side, with which a cut is tried out
CUT_TRIALS = 8


def parts_of(text: str) -> Iterator[str]:
    """Cut a long text where that cannot change its tokens, if there is such a place within the next part."""
    start = 0
    while start < len(text):
        found = WORD_END.search(text, start + JOB_CHARACTERS // 2, start + JOB_CHARACTERS)
        end = found.end() if found and len(text) > start + JOB_CHARACTERS else start + JOB_CHARACTERS
        yield text[start:end]
        start = end


def _is_harmless_cut(text: str, at: int, vocabulary: Vocabulary) -> bool:
    before = text[at - CUT_CONTEXT : at]
    after = text[at : at + CUT_CONTEXT]
    apart = np.concatenate([vocabulary.encode(before), vocabulary.encode(after)])
    return np.array_equal(apart, vocabulary.encode(before + after))


def _tried_parts_of(text: str, vocabulary: Vocabulary) -> Iterator[str]:
    """Another tokenizer may merge across a word's end, or put a space before each text. So each cut is tried first."""
    start = 0
    for near in range(JOB_CHARACTERS, len(text), JOB_CHARACTERS):
        word_ends = itertools.islice(WORD_END.finditer(text, near, near + JOB_CHARACTERS), CUT_TRIALS)
        for end in (found.end() for found in word_ends):
            if _is_harmless_cut(text, end, vocabulary):
                yield text[start:end]
                start = end
                break
    yield text[start:]


def _jobs(documents: Iterable[Document], vocabulary: Vocabulary, start: np.ndarray) -> Iterator[list[Document | None]]:
    """Runs of about JOB_CHARACTERS. None marks the end of a document."""
    job: list[Document | None] = []
    size = 0
    for document in documents:
        parts: Iterable[Document] = [document]
        if isinstance(document, str):
            vocabulary.load()  # here, so that the threads do not each load it
            texts = parts_of(document) if vocabulary.is_gpt2 else _tried_parts_of(document, vocabulary)
            parts = itertools.chain([start], texts)
        for part in parts:
            job.append(part)
            size += len(part)
            if size >= JOB_CHARACTERS:
                yield job
                job = []
                size = 0
        job.append(None)
    yield job


def encoded(documents: Iterable[Document], vocabulary: Vocabulary, with_sizes: bool = False) -> Iterator[np.ndarray]:
    """Each document's tokens, in order, with a bounded amount of text in flight.
    `with_sizes` takes only text, and gives a row for each token: its id, and the bytes of the text that it stands for.
    """
    start = np.array([vocabulary.start], vocabulary.dtype)
    if with_sizes:
        start = np.array([[vocabulary.start, 0]], np.uint32)

    def encode(job: list[Document | None]) -> list[np.ndarray | None]:
        return [vocabulary.encode(part, with_sizes) if isinstance(part, str) else part for part in job]

    def results() -> Iterator[np.ndarray | None]:
        cores = os.cpu_count() or 1
        running: deque[Future[list[np.ndarray | None]]] = deque()
        with ThreadPoolExecutor(cores) as pool:
            for job in _jobs(documents, vocabulary, start):
                running.append(pool.submit(encode, job))
                if len(running) > 2 * cores:
                    yield from running.popleft().result()
            while running:
                yield from running.popleft().result()

    parts: list[np.ndarray] = []
    for part in results():
        if part is None:
            yield np.concatenate(parts)
            parts = []
        else:
            parts.append(part)

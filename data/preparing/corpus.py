"""From a plan's sources to tokens: holding out, tokenizing, mixing, and saying what came of it."""

import contextlib
import functools
import itertools
import math
import shlex
import tempfile
from argparse import Namespace
from collections.abc import Callable, Iterable, Iterator, Sequence
from pathlib import Path
from typing import BinaryIO

import numpy as np

from train_gpt import UsageError, require

from ..common import limits
from ..common.vocabulary import Vocabulary
from ..reading.documents import Document, Reader
from ..reading.formats import ENDINGS, TOKEN_FORMATS, format_of
from .encode import encoded
from .feed import Feed, leading
from .inputs import Input, Plan, some_of
from .mix import Mixer, first_tokens
from .passages import HeldPassages
from .split import HoldOut, Split, Spool, fingerprint
from .train_tokenizer import train_vocabulary

REPORTED_SOURCES = 20


def _new_hold_out(args: Namespace, plan: Plan, vocabulary: Vocabulary | None) -> HoldOut:
    """Ready-made tokens go by their ids, with no tokenizer. Among texts they are decoded, to meet their copies."""
    are_tokens = {ENDINGS.get(format_of(path)) in TOKEN_FORMATS for paths in plan.splits for path in paths}
    if vocabulary is None or len(are_tokens) < 2 or args.format in TOKEN_FORMATS:
        return HoldOut()
    return HoldOut(lambda item: fingerprint(item if isinstance(item, str) else vocabulary.decode(item).strip()))


class Corpus(contextlib.ExitStack):
    """Gives the training tokens, and after them the validation tokens. Its files in `folder` go when it is closed."""

    def __init__(self, args: Namespace, plan: Plan, reader: Reader, folder: Path) -> None:
        super().__init__()
        self.args = args
        self.plan = plan
        self.reader = reader
        self.folder = folder
        self.inputs = set(args.inputs)
        self.hold_out = _new_hold_out(args, plan, reader.vocabulary)
        self.test = self._spool("test")
        self.passages: HeldPassages | None = None  # once there is a vocabulary
        self.val_sources = plan.val or plan.sources
        self.val = [self._spool(f"val{index}") for index in range(len(self.val_sources))]
        self.feeds = [self._feed(index, room) for index, room in enumerate(plan.rooms())]
        self.counts: list[int] = []  # the training tokens of each source, if there are several

    def _spool(self, name: str) -> Spool:
        return self.enter_context(contextlib.closing(Spool(self.folder / f"{name}.spool")))

    def _scratch_file(self) -> BinaryIO:
        return self.enter_context(tempfile.TemporaryFile(dir=self.folder))

    def _feed(self, index: int, room: float) -> Feed:
        limit = self.args.max_tokens
        share = self.plan.sources[index].weight or float(len(self.plan.sources) == 1)
        quota = math.ceil(limit * share) if limit and share else None  # a proportion needs the whole of each source
        return Feed(functools.partial(self._training_documents, index, room), self.hold_out, quota)

    def reserve(self) -> None:
        """Read the validation and test text that is given, before any that might repeat it."""
        args = self.args
        val_inputs = set(args.val or args.inputs)
        for source, spool in zip(self.val_sources, self.val, strict=True):
            files = source.files if self.plan.val else source.val
            for document in self.reader.read_all(files, val_inputs, "document(s) for validation"):
                self.hold_out.reserve(document)
                spool.write(document)
            spool.pause()
        require(self._has_val() or not args.val, f"too little text in {some_of(args.val or [])} for a val shard")
        for document in self.reader.read_all(self.plan.splits.test, self.inputs, "document(s) to keep from training"):
            self.hold_out.reserve(document)
            self.test.write(document)
        self.given = [(spool, spool.count) for spool in (*self.val, self.test)]  # a split may add to those later
        if self.plan.val and not self._has_val():  # files that are named as validation text, and are empty
            self.val_sources = self.plan.sources
            self.val = [self._spool(f"held{index}") for index in range(len(self.val_sources))]

    def _has_val(self) -> bool:
        return any(spool.count for spool in self.val)

    def _training_documents(self, index: int, room: float, enough: Callable[[], bool]) -> Iterator[Document]:
        files = self.plan.sources[index].files
        read = self.reader.read_demo() if self.args.demo else self.reader.read_all(files, self.inputs, until=enough)
        documents = (document for document in read if not self.hold_out.is_repeat(document, self.hold_out.mark))
        if self.val_sources is self.plan.val or self.val[index].count:
            yield from documents
        else:
            split = Split(self.hold_out, self.val[index], self.args.val_share, room, is_needed=not self._has_val())
            yield from split.training(documents)
            self.val[index].pause()

    def _check_what_was_read(self) -> None:
        args = self.args
        if args.separator and not self.reader.found_separator:
            raise UsageError(
                f"--separator {shlex.quote(args.separator)} occurs in no plain text input; "
                "it is taken literally, and bash writes a blank line as $'\\n\\n'"
            )
        if self.reader.skipped_a_file:
            no_field = f"no file in {some_of(args.inputs)} has text in a field {args.field!r}; choose one with --field"
            require(self._has_val(), no_field)

    def learn_vocabulary(self) -> Vocabulary:
        """Where there is more text than a tokenizer learns from, each source gives its share."""
        spools = [self._spool(f"train{index}") for index in range(len(self.feeds))]
        for feed, spool in zip(self.feeds, spools, strict=True):
            feed.read_ahead(spool)
        if not self.args.max_tokens:
            self._check_what_was_read()
        total = sum(spool.total for spool in spools)

        def texts() -> Iterator[str]:
            for source, spool in zip(self.plan.sources, spools, strict=True):
                share = source.weight or spool.total / max(1, total)
                is_all_learnt = total <= limits.LEARNT_CHARACTERS or len(spools) == 1
                for text in spool if is_all_learnt else leading(spool, share * limits.LEARNT_CHARACTERS):
                    if isinstance(text, str) and not self.hold_out.is_held(fingerprint(text)):
                        yield text

        return train_vocabulary(texts(), self.args.train_tokenizer, self.reader.note)

    def _mixer(self, vocabulary: Vocabulary, is_left_out: Callable[[int], bool] = lambda mark: False) -> Mixer:
        return Mixer(self._scratch_file(), vocabulary.start, is_left_out)

    def training_tokens(self, vocabulary: Vocabulary, progress: Callable[[int], object]) -> Iterator[np.ndarray]:
        given = (document for spool, count in self.given for document in itertools.islice(spool, count))
        passages = self.passages = HeldPassages(encoded(given, vocabulary), vocabulary, self._scratch_file())

        def counted(feed: Feed) -> Iterator[tuple[int, np.ndarray]]:
            for mark, tokens in feed.tokens(vocabulary, passages, with_marks=len(self.feeds) > 1):
                progress(len(tokens))
                yield mark, tokens

        if len(self.feeds) == 1:
            yield from first_tokens((tokens for _, tokens in counted(self.feeds[0])), self.args.max_tokens)
            self._check_what_was_read()
            return
        # A later source may hold out a document that an earlier one has too.
        mixer = self._mixer(vocabulary, self.hold_out.is_held)
        for feed in self.feeds:
            mixer.add(counted(feed))
        self._check_what_was_read()
        sizes = mixer.sizes()
        self.hold_out.repeats += mixer.left_out
        self.counts = self._training_counts(sizes)
        self._report("training", self.plan.sources, self.counts, [*map(self._epochs, self.feeds, self.counts, sizes)])
        yield from first_tokens(mixer.mixed(self.counts, self.counts), self.args.max_tokens)

    def _training_counts(self, sizes: Sequence[int]) -> list[int]:
        """All of each source. With weights, the others are repeated until the one that lasts longest is used up."""
        sources = self.plan.sources
        shares = [source.weight or size / max(1, sum(sizes)) for source, size in zip(sources, sizes, strict=True)]
        total = max((size / share for size, share in zip(sizes, shares, strict=True) if size), default=0)
        counts = [round(share * min(total, self.args.max_tokens or total)) for share in shares]
        for source, size, count in zip(sources, sizes, counts, strict=True):
            require(size or not source.weight, f"{source.name} has a weight, and no training text")
            require(
                count <= size * limits.EPOCHS,
                f"{source.name} would be repeated {count / max(1, size):,.0f} times, where the limit is "
                f"{limits.EPOCHS:,}; lower its weight, or set a lower --max-tokens",
            )
        return counts

    @staticmethod
    def _epochs(feed: Feed, count: int, size: int) -> str:
        return ", under 1 epoch" if feed.has_enough else f", {count / max(1, size):.2f} epoch(s)"

    def _report(self, kind: str, sources: Sequence[Input], counts: Sequence[int], more: Sequence[str]) -> None:
        total = max(1, sum(counts))
        shown = len(sources) if self.args.weights else REPORTED_SOURCES
        for source, count, words in list(zip(sources, counts, more, strict=True))[:shown]:
            self.reader.note(f"{source.name}: {count} {kind} tokens ({count / total:.1%}){words}")
        if len(sources) > shown:
            rest = sum(counts[shown:])
            self.reader.note(f"{len(sources) - shown} more source(s): {rest} {kind} tokens ({rest / total:.1%})")

    def has_sizes(self, vocabulary: Vocabulary) -> bool:
        """Do the validation tokens come with the bytes of text that they stand for?"""
        return not vocabulary.is_gpt2 and all(spool.is_all_text for spool in self.val)

    def validation_tokens(self, vocabulary: Vocabulary) -> Iterable[np.ndarray]:
        """All that was held out, once. They start with the training text's mix, and what is beyond that comes last."""
        sources = self.val_sources
        streams = [encoded(spool, vocabulary, self.has_sizes(vocabulary)) for spool in self.val]
        if len(streams) == 1:
            return streams[0]
        mixer = self._mixer(vocabulary)
        for stream in streams:
            mixer.add((0, tokens) for tokens in stream)
        sizes = mixer.sizes()
        shares: Sequence[float] = sizes if sources is self.plan.val else [max(1, count) for count in self.counts]
        if any(source.weight for source in sources):
            shares = [source.weight or 0 for source in sources]
        self._report("validation", sources, sizes, [""] * len(sizes))
        return mixer.mixed(shares, sizes)

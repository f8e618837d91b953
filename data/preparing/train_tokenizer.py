"""Training a byte-level BPE like GPT-2's: its word boundaries, and <|endoftext|> as the last id."""

import re
import threading
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import Future

from train_gpt import tiktoken_encoding

from ..common import limits
from ..common.vocabulary import END_OF_TEXT, Vocabulary, tokenizers_library
from .encode import parts_of
from .split import WORD_END

FEWEST_IDS = 257  # the bytes, and the document start
LONG_RUN = re.compile(rf"(?<!\S)\S{{{limits.LEARNT_WORD + 1},}}|(?<!\s)\s{{{limits.LEARNT_WORD + 1},}}")


def _may_have_long_run(text: str) -> bool:
    """Such a run covers one of these stretches whole. This is forty times as quick as the search."""
    stretch = limits.LEARNT_WORD // 2
    return not all(WORD_END.search(text, at, at + stretch) for at in range(0, len(text) - stretch + 1, stretch))


def _within_limits(texts: Iterable[str], note: Callable[[str], None]) -> Iterator[str]:
    """The parts of the texts to learn from, with no word too long."""
    learnt = 0
    unspaced = 0
    for part in (part for text in texts for part in parts_of(text)):
        learnt += len(part)
        if learnt > limits.LEARNT_CHARACTERS:
            note(f"the tokenizer learns from the first {limits.LEARNT_CHARACTERS:,} characters")
            return
        start = 0
        for run in LONG_RUN.finditer(part) if _may_have_long_run(part) else ():
            yield part[start : run.start()]
            start = run.end()
            if unspaced < limits.LEARNT_UNSPACED:
                unspaced += len(run[0])
                yield from (run[0][at : at + limits.LEARNT_WORD] for at in range(0, len(run[0]), limits.LEARNT_WORD))
        yield part[start:]


def _interruptibly(work: Callable[[], object]) -> None:
    """Python hears a signal only between the main thread's own instructions, so the library works in another thread."""
    outcome: Future[object] = Future()

    def attempt() -> None:
        try:
            outcome.set_result(work())
        except BaseException as error:
            outcome.set_exception(error)

    thread = threading.Thread(target=attempt, daemon=True)
    thread.start()
    while thread.is_alive():
        thread.join(0.1)  # a signal that reaches one of the library's threads wakes nobody
    outcome.result()


def train_vocabulary(texts: Iterable[str], size: int, note: Callable[[str], None]) -> Vocabulary:
    library = tokenizers_library()
    byte_level = library.pre_tokenizers.ByteLevel
    tokenizer = library.Tokenizer(library.models.BPE())
    tokenizer.pre_tokenizer = byte_level(add_prefix_space=False)
    tokenizer.decoder = library.decoders.ByteLevel()
    trainer = library.trainers.BpeTrainer(
        vocab_size=size - 1,
        initial_alphabet=byte_level.alphabet(),  # all 256 bytes, so that any text can be encoded
        show_progress=False,
    )
    _interruptibly(lambda: tokenizer.train_from_iterator(_within_limits(texts, note), trainer))
    tokenizer.add_special_tokens([END_OF_TEXT])
    tokenizer.encode_special_tokens = True
    encoding = tiktoken_encoding(tokenizer.get_vocab())
    return Vocabulary(tokenizer.get_vocab_size(), encoding.eot_token, tokenizer=tokenizer, encoding=encoding)

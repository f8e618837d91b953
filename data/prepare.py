"""Turn text, JSON, CSV, Parquet or token files into training and validation shards."""

import contextlib
import importlib
import sys
from argparse import Namespace
from collections.abc import Callable, Iterable, Iterator, Sequence
from pathlib import Path

import numpy as np
from tqdm import tqdm

if __spec__ is None:  # started by path
    sys.path[0] = str(Path(__file__).resolve().parents[1])
    sys.exit(importlib.import_module("data.prepare").main())

from train_gpt import GPT2_VOCAB, Parser, guarded, require

from ._encode import JOB_CHARACTERS, WORD_END, encoded, parts_of
from ._folders import find_files
from ._formats import FORMATS
from ._output import replace_shards, require_replaceable, staging_folder, taken_for_shards
from ._split import (
    VAL_CHARACTERS,
    VAL_LIMIT,
    Sink,
    TextSpool,
    fingerprint,
    split,
    split_as_given,
    split_by_hash,
    split_few,
)
from ._vocabulary import FEWEST_TRAINED_IDS, MOST_IDS, Vocabulary, find_vocabulary, tokenizers_library, train_vocabulary
from .demo import demo_documents
from .documents import Document, _Reader
from .shards import ShardWriter

__all__ = [
    "JOB_CHARACTERS", "START", "VAL_LIMIT", "WORD_END",
    "fingerprint", "main", "parts_of", "run", "split", "split_by_hash", "split_few", "tokenized", "write_shards",
]  # fmt: skip

START = np.array([GPT2_VOCAB - 1], np.uint16)  # of a document, with GPT-2's tokenizer


def _note(line: str) -> None:
    if sys.stderr.isatty():
        tqdm.write(line, sys.stderr)  # above the progress bar
    else:
        print(line, file=sys.stderr)


def _progress_bar() -> tqdm:
    if sys.stderr.isatty():
        return tqdm(unit=" tokens", unit_scale=True, leave=False)
    whole_line = "{n_fmt}{unit} [{elapsed}, {rate_fmt}]\n"  # in a job's log, now and then
    return tqdm(unit=" tokens", unit_scale=True, leave=False, mininterval=10, delay=1, bar_format=whole_line)


def _input_path(text: str) -> Path:
    return Path("/dev/stdin" if text == "-" else text)


def _parser() -> Parser:
    parser = Parser(description=__doc__, allow_abbrev=False)
    add = parser.add_argument
    add("inputs", nargs="*", type=_input_path, metavar="INPUT", help="files and folders, or - for standard input")
    add("--out", type=Path, required=True, metavar="DIR", help="folder for the shards")
    add("--val", nargs="+", type=_input_path, metavar="INPUT", help="validation text, in place of a split")
    add("--val-share", type=float, default=0.05, metavar="X", help="share to hold out (0.05)")
    add("--field", default="text", help="the JSON field, or CSV or Parquet column, with the text (text)")
    add("--format", choices=FORMATS, help="how to read every input, where its name does not tell")
    add("--separator", metavar="TEXT", help="what ends a document in plain text, such as '<|endoftext|>'")
    add("--shard-tokens", type=int, default=100_000_000, metavar="N", help="tokens per training shard")
    add("--tokenizer", metavar="NAME", help="a tokenizer.json, its folder or hub name, or a folder with GPT-2's files")
    add("--document-start", metavar="TOKEN", help="its token before each document, as text or id (its end-of-text)")
    add("--train-tokenizer", type=int, metavar="N", help="train a byte-level BPE of N ids on the training text")
    add("--demo", action="store_true", help="use the documentation on this machine as the input")
    add("--overwrite", action="store_true", help="replace the shards that are already in --out")
    return parser


def _check_flags(args: Namespace) -> None:
    require(bool(args.inputs) != args.demo, "give either INPUT files or --demo")
    require(0 < args.val_share <= 0.5, f"--val-share {args.val_share}: must be above 0 and at most 0.5")
    require(2 <= args.shard_tokens < 2**31, f"--shard-tokens {args.shard_tokens}: must be from 2 to {2**31 - 1}")
    if args.separator is not None:
        require(args.separator.splitlines() == [args.separator], "--separator must be some text on one line")
    if args.train_tokenizer is not None:
        require(
            FEWEST_TRAINED_IDS <= args.train_tokenizer <= MOST_IDS,
            f"--train-tokenizer {args.train_tokenizer}: must be from {FEWEST_TRAINED_IDS} to {MOST_IDS}",
        )
        require(
            args.tokenizer is None and args.document_start is None,
            "--train-tokenizer makes its own tokenizer: leave out --tokenizer and --document-start",
        )
        tokenizers_library()  # if it is missing, say so before all the input is read


def tokenized(documents: Iterable[Document], tokenizer: str | None) -> Iterator[np.ndarray]:
    """Each document's tokens, in order, from all cores. `tokenizer` is what --tokenizer takes."""
    return encoded(documents, find_vocabulary(tokenizer))


def _hold_out(
    documents: Iterator[Document], given: Iterator[Document] | None, share: float, train: Sink, val: Sink, limit: int
) -> None:
    if given is None:
        split(documents, share, train, val, limit)
    elif repeats := split_as_given(documents, given, train, val):
        _note(f"left out {repeats} training document(s) that are in the validation text too")


def _counted(documents: Iterable[np.ndarray], update: Callable[[int], object]) -> Iterator[np.ndarray]:
    for tokens in documents:
        update(len(tokens))
        yield tokens


def _write(
    args: Namespace, files: list[Path], val_files: list[Path], folder: Path, vocabulary: Vocabulary | None
) -> tuple[ShardWriter, ShardWriter]:
    """Write the shards and their record. With no `vocabulary`, one is trained."""
    reader = _Reader(args.field, args.format, args.separator, vocabulary, _note)
    documents = demo_documents() if args.demo else reader.read_all(files, args.inputs)
    given = reader.read_all(val_files, args.val or []) if val_files else None
    train = ShardWriter(folder, "train", args.shard_tokens)
    val = ShardWriter(folder, "val", 2**31 - 1)

    with contextlib.ExitStack() as cleanup:
        bar = cleanup.enter_context(_progress_bar())
        if vocabulary is not None:
            tokens = _counted(encoded(documents, vocabulary), bar.update)
            given_tokens = given and _counted(encoded(given, vocabulary), bar.update)
            _hold_out(tokens, given_tokens, args.val_share, train, val, VAL_LIMIT)
        else:
            # The text is split first, so that the tokenizer never sees the validation text.
            train_text = cleanup.enter_context(contextlib.closing(TextSpool(folder / "train.spool")))
            val_text = cleanup.enter_context(contextlib.closing(TextSpool(folder / "val.spool")))
            _hold_out(documents, given, args.val_share, train_text, val_text, VAL_CHARACTERS)
            vocabulary = train_vocabulary((p for text in train_text for p in parts_of(text)), args.train_tokenizer)
            for spool, writer in ((train_text, train), (val_text, val)):
                for document in _counted(encoded(spool, vocabulary), bar.update):
                    writer.write(document)

    for writer, inputs in ((train, args.inputs), (val, args.val or args.inputs)):
        writer.close()
        require(writer.total > 1, f"too little text in {', '.join(map(str, inputs))} for a {writer.kind} shard")
    if vocabulary.size < (args.train_tokenizer or 0):
        _note(f"warning: the text has merges for only {vocabulary.size} of the {args.train_tokenizer} ids asked for")
    if args.tokenizer or not reader.read_unrecorded_tokens:
        vocabulary.save(folder)
    if not vocabulary.is_gpt2:
        start = vocabulary.tokenizer.id_to_token(vocabulary.start)
        _note(f"tokenizer: {vocabulary.size} ids; {start} ({vocabulary.start}) starts a document")
    return train, val


def _chosen_vocabulary(args: Namespace) -> Vocabulary | None:
    return None if args.train_tokenizer else find_vocabulary(args.tokenizer, args.document_start)


def write_shards(args: Namespace, files: list[Path], val_files: list[Path], folder: Path) -> tuple[ShardWriter, ...]:
    """For scripts. A flag that `args` lacks has its default."""
    defaults = _parser().parse_args(["--out", str(folder)])
    args = Namespace(**(vars(defaults) | vars(args)))
    return _write(args, files, val_files, folder, _chosen_vocabulary(args))


def run(argv: Sequence[str]) -> None:
    args = _parser().parse_args(argv)
    _check_flags(args)

    def skipped(path: Path, why: str) -> None:
        _note(f"skipping {path}: {why}")

    val_files = find_files(args.val or [], skipped, args.format)
    held = {path.resolve() for path in val_files}
    files = [path for path in find_files(args.inputs, skipped, args.format) if path.resolve() not in held]
    clash = {path.resolve() for path in taken_for_shards(args.out)} & (held | {path.resolve() for path in files})
    require(not clash, f"{min(clash, default='')} is an input, and the trainer would take it for a shard; change --out")
    vocabulary = _chosen_vocabulary(args)
    writes_tokenizer = vocabulary is None or not vocabulary.is_gpt2

    with staging_folder(args.out) as staging:
        require_replaceable(args.out, args.overwrite, writes_tokenizer)
        train, val = _write(args, files, val_files, staging, vocabulary)
        require_replaceable(args.out, args.overwrite, writes_tokenizer)  # again: hours may have passed
        replace_shards(args.out, staging)
    print(f"{args.out}: {train.total} training tokens in {len(train.paths)} shard(s), {val.total} validation tokens")


def main() -> int:
    return guarded(run)


if __name__ == "__main__":
    sys.exit(main())

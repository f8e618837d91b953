"""Turn text, JSON, CSV, Parquet or token files into training and validation shards."""

import contextlib
import importlib
import shlex
import sys
from argparse import Namespace
from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path

import numpy as np
from tqdm import tqdm

if __spec__ is None:  # started by path
    sys.path[0] = str(Path(__file__).resolve().parents[1])
    sys.exit(importlib.import_module("data.prepare").main())

from train_gpt import Parser, UsageError, guarded, require

from . import _limits
from ._encode import encoded
from ._folders import find_files
from ._formats import ENDINGS, FORMATS, TOKEN_FORMATS, format_of
from ._output import replace_shards, require_replaceable, staging_folder, taken_for_shards
from ._split import HoldOut, Spool, fingerprint
from ._splits_by_name import Splits, own_splits
from ._train_tokenizer import FEWEST_IDS, train_vocabulary
from ._vocabulary import Vocabulary, find_vocabulary, tokenizers_library
from .documents import Document, Reader
from .shards import ShardWriter, with_sizes_recorded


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
    add("--ignore-splits", action="store_true", help="take files named validation, test and the like as any other")
    add("--field", default="text", help="the JSON field, or CSV or Parquet column, with the text (text)")
    add("--format", choices=FORMATS, help="how to read every input, where its name does not tell")
    add("--encoding", default="utf-8", metavar="NAME", help="of every text input, such as cp1252 or utf-16 (utf-8)")
    add("--separator", metavar="TEXT", help="what ends a document in plain text (a line of <|endoftext|>)")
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
    most = _limits.SHARD_TOKENS
    require(2 <= args.shard_tokens <= most, f"--shard-tokens {args.shard_tokens}: must be from 2 to {most}")
    most = _limits.SEPARATOR_CHARACTERS
    require(len(args.separator or "") <= most, f"--separator is longer than the limit of {most:,} characters")
    try:
        b"text".decode(args.encoding, "replace")
    except (LookupError, ValueError) as error:
        raise UsageError(f"--encoding {args.encoding}: Python knows no such encoding of text files") from error
    if args.train_tokenizer is not None:
        require(
            FEWEST_IDS <= args.train_tokenizer <= _limits.IDS,
            f"--train-tokenizer {args.train_tokenizer}: must be from {FEWEST_IDS} to {_limits.IDS}",
        )
        require(
            args.tokenizer is None and args.document_start is None,
            "--train-tokenizer makes its own tokenizer: leave out --tokenizer and --document-start",
        )
        tokenizers_library()  # if it is missing, say so before all the input is read


def _some_of(paths: Sequence[Path]) -> str:
    more = f" and {len(paths) - 3} more" if len(paths) > 3 else ""
    return ", ".join(map(str, paths[:3])) + more


def _find_splits(args: Namespace) -> Splits:
    """The files to train on, to validate on, and only to keep from training."""

    def skipped(path: Path, why: str) -> None:
        _note(f"skipping {path}: {why}")

    files = find_files(args.inputs, skipped, args.format)
    train, val, test = Splits(files, [], []) if args.ignore_splits else own_splits(files, args.inputs)
    advice = "--ignore-splits takes them as any other file"
    require(train or not files, f"by their names, {_some_of(files)} hold no training text; {advice}")
    if args.val:
        val, test = find_files(args.val, skipped, args.format), val + test
        held = {path.resolve() for path in val}
        train, test = ([path for path in paths if path.resolve() not in held] for paths in (train, test))
    elif val:
        _note(f"note: the validation text is {_some_of(val)}, as the names say; {advice}")
    if test:
        _note(f"note: keeping {_some_of(test)} out of training, as the names say; {advice}")
    return Splits(train, val, test)


def _new_hold_out(val: Spool, args: Namespace, splits: Splits, vocabulary: Vocabulary | None) -> HoldOut:
    """Ready-made tokens go by their ids, with no tokenizer. Among texts they are decoded, to meet their copies."""
    are_tokens = {ENDINGS.get(format_of(path)) in TOKEN_FORMATS for paths in splits for path in paths}
    if vocabulary is None or len(are_tokens) < 2 or args.format in TOKEN_FORMATS:
        return HoldOut(val)
    return HoldOut(val, lambda item: fingerprint(item if isinstance(item, str) else vocabulary.decode(item).strip()))


def _training_documents(args: Namespace, splits: Splits, reader: Reader, hold_out: HoldOut) -> Iterator[Document]:
    """Once they have all been taken, `hold_out.val` is complete."""
    for document in reader.read_all(splits.val, args.val or args.inputs, "document(s) for validation"):
        hold_out.reserve(document)
        hold_out.val.write(document)
    require(hold_out.val.count or not args.val, f"too little text in {_some_of(args.val or [])} for a val shard")
    for document in reader.read_all(splits.test, args.inputs, "document(s) to keep from training"):
        hold_out.reserve(document)

    documents = reader.read_demo() if args.demo else reader.read_all(splits.train, args.inputs)
    documents = hold_out.without_reserved(documents, hold_out.mark)
    yield from documents if hold_out.val.count else hold_out.split(documents, args.val_share)
    if args.separator and not reader.found_separator:
        raise UsageError(
            f"--separator {shlex.quote(args.separator)} occurs in no plain text input; "
            "it is taken literally, and bash writes a blank line as $'\\n\\n'"
        )
    if reader.skipped_a_file:
        no_field = f"no file in {_some_of(args.inputs)} has text in a field {args.field!r}; choose one with --field"
        require(hold_out.val.count, no_field)


def _write_all(documents: Iterable[np.ndarray], writer: ShardWriter, bar: tqdm) -> None:
    for tokens in documents:
        writer.write(tokens)
        bar.update(len(tokens))
    writer.close()


def _write(args: Namespace, splits: Splits, folder: Path, vocabulary: Vocabulary | None) -> tuple[ShardWriter, ...]:
    """Write the shards and their record. With no `vocabulary`, one is trained."""
    reader = Reader(args.field, args.format, args.separator, args.encoding, vocabulary, _note)
    train = ShardWriter(folder, "train", args.shard_tokens)
    val = ShardWriter(folder, "val", _limits.SHARD_TOKENS)

    with contextlib.ExitStack() as cleanup:
        bar = cleanup.enter_context(_progress_bar())
        val_text = cleanup.enter_context(contextlib.closing(Spool(folder / "val.spool")))
        hold_out = _new_hold_out(val_text, args, splits, vocabulary)
        documents: Iterable[Document] = _training_documents(args, splits, reader, hold_out)
        if vocabulary is None:
            train_text = cleanup.enter_context(contextlib.closing(Spool(folder / "train.spool")))
            for document in documents:
                train_text.write(document)
            documents = train_text
            texts = (text for text in train_text if isinstance(text, str))
            vocabulary = train_vocabulary(texts, args.train_tokenizer, _note)

        # Once more, by ids: validation text that came as tokens may not decode to the text that it was.
        _write_all(hold_out.without_reserved(encoded(documents, vocabulary), fingerprint), train, bar)
        if vocabulary.is_gpt2 or not val_text.is_all_text:
            _write_all(encoded(val_text, vocabulary), val, bar)
        else:
            _write_all(with_sizes_recorded(encoded(val_text, vocabulary, with_sizes=True), folder), val, bar)

    if hold_out.repeats:
        _note(f"left out {hold_out.repeats} training document(s) that are in the validation or test text too")
    for writer, inputs in ((train, args.inputs), (val, args.val or args.inputs)):
        require(writer.total > 1, f"too little text in {_some_of(inputs)} for a {writer.kind} shard")
    require(len(val.paths) == 1, f"the validation text has more than the limit of {_limits.SHARD_TOKENS:,} tokens")
    if vocabulary.size < (args.train_tokenizer or 0):
        _note(f"warning: the text has merges for only {vocabulary.size} of the {args.train_tokenizer} ids asked for")
    if args.tokenizer or not reader.read_unrecorded_tokens:
        vocabulary.save(folder)
    if not vocabulary.is_gpt2:
        start = vocabulary.tokenizer.id_to_token(vocabulary.start)
        _note(f"tokenizer: {vocabulary.size} ids; {start} ({vocabulary.start}) starts a document")
    return train, val


def run(argv: Sequence[str]) -> None:
    args = _parser().parse_args(argv)
    _check_flags(args)
    splits = _find_splits(args)
    inputs = {path.resolve() for paths in splits for path in paths}
    clash = {path.resolve() for path in taken_for_shards(args.out)} & inputs
    require(not clash, f"{min(clash, default='')} is an input, and the trainer would take it for a shard; change --out")
    vocabulary = None if args.train_tokenizer else find_vocabulary(args.tokenizer, args.document_start)
    writes_tokenizer = vocabulary is None or not vocabulary.is_gpt2

    with staging_folder(args.out) as staging:
        require_replaceable(args.out, args.overwrite, writes_tokenizer)
        train, val = _write(args, splits, staging, vocabulary)
        require_replaceable(args.out, args.overwrite, writes_tokenizer)  # again: hours may have passed
        replace_shards(args.out, staging)
    print(f"{args.out}: {train.total} training tokens in {len(train.paths)} shard(s), {val.total} validation tokens")


def main() -> int:
    return guarded(run)


if __name__ == "__main__":
    sys.exit(main())

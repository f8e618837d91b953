"""Turn text, JSON, CSV, Parquet or token files into training and validation shards."""

import importlib
import sys
from argparse import Namespace
from collections.abc import Iterable, Sequence
from pathlib import Path

import numpy as np
from tqdm import tqdm

if __spec__ is None:  # started by path
    sys.path[0] = str(Path(__file__).resolve().parents[1])
    sys.exit(importlib.import_module("tools.common.scripts").start("data.prepare", takes_script=False))

from train_gpt import Parser, UsageError, guarded, require

from .common import limits
from .common.output import replace_shards, require_replaceable, staging_folder, taken_for_shards
from .common.shards import ShardWriter, with_sizes_recorded
from .common.vocabulary import Vocabulary, find_vocabulary, tokenizers_library
from .preparing.corpus import Corpus
from .preparing.inputs import Plan, check_weights, make_plan, some_of
from .preparing.train_tokenizer import FEWEST_IDS
from .reading.documents import Reader
from .reading.folders import identity
from .reading.formats import FORMATS
from .reading.hub import Place, parse_address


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


def _input_path(text: str) -> Place:
    if "://" in text:
        return parse_address(text)
    return Path("/dev/stdin" if text == "-" else text)


def _parser() -> Parser:
    parser = Parser(description=__doc__, allow_abbrev=False)
    add = parser.add_argument
    add("inputs", nargs="*", type=_input_path, metavar="INPUT", help="files, folders, hf://datasets/..., or - (stdin)")
    add("--out", type=Path, required=True, metavar="DIR", help="folder for the shards")
    add("--weights", nargs="+", type=float, metavar="W", help="each input's share of the tokens (as its size)")
    add("--max-tokens", type=int, metavar="N", help="stop at N training tokens, and read no more than they take")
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
    check_weights(args.weights or [])
    most = limits.SHARDS * limits.SHARD_TOKENS
    is_possible = args.max_tokens is None or 2 <= args.max_tokens <= most
    require(is_possible, f"--max-tokens {args.max_tokens}: must be from 2 to {most}")
    most = limits.SHARD_TOKENS
    require(2 <= args.shard_tokens <= most, f"--shard-tokens {args.shard_tokens}: must be from 2 to {most}")
    most = limits.SEPARATOR_CHARACTERS
    require(len(args.separator or "") <= most, f"--separator is longer than the limit of {most:,} characters")
    try:
        b"text".decode(args.encoding, "replace")
    except (LookupError, ValueError) as error:
        raise UsageError(f"--encoding {args.encoding}: Python knows no such encoding of text files") from error
    if args.train_tokenizer is not None:
        require(
            FEWEST_IDS <= args.train_tokenizer <= limits.IDS,
            f"--train-tokenizer {args.train_tokenizer}: must be from {FEWEST_IDS} to {limits.IDS}",
        )
        require(
            args.tokenizer is None and args.document_start is None,
            "--train-tokenizer makes its own tokenizer: leave out --tokenizer and --document-start",
        )
        tokenizers_library()  # if it is missing, say so before all the input is read


def _write_all(documents: Iterable[np.ndarray], writer: ShardWriter) -> None:
    for tokens in documents:
        writer.write(tokens)
    writer.close()


def _write(args: Namespace, plan: Plan, folder: Path, vocabulary: Vocabulary | None) -> tuple[ShardWriter, ...]:
    """Write the shards and their record. With no `vocabulary`, one is trained."""
    reader = Reader(args.field, args.format, args.separator, args.encoding, vocabulary, _note)
    with _progress_bar() as bar, Corpus(args, plan, reader, folder) as corpus:
        corpus.reserve()
        vocabulary = vocabulary or corpus.learn_vocabulary()
        train = ShardWriter(folder, "train", args.shard_tokens, vocabulary.size)
        val = ShardWriter(folder, "val", limits.SHARD_TOKENS, vocabulary.size)
        _write_all(corpus.training_tokens(vocabulary, bar.update), train)
        tokens = corpus.validation_tokens(vocabulary)
        if corpus.has_sizes(vocabulary):
            tokens = with_sizes_recorded(tokens, folder, vocabulary.dtype)
        _write_all(tokens, val)

    if repeats := corpus.hold_out.repeats:
        _note(f"left out {repeats} training document(s) that are in the validation or test text too")
    if corpus.passages and (removed := corpus.passages.removed):
        _note(f"left out {removed} training tokens, in passages that are in the validation or test text too")
    for writer, inputs in ((train, args.inputs), (val, args.val or args.inputs)):
        require(writer.total > 1, f"too little text in {some_of(inputs)} for a {writer.kind} shard")
    require(len(val.paths) == 1, f"the validation text has more than the limit of {limits.SHARD_TOKENS:,} tokens")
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
    plan = make_plan(args, _note)
    inputs = {identity(path) for paths in plan.splits for path in paths}
    clash = [path for path in map(identity, taken_for_shards(args.out)) if path in inputs]
    require(not clash, f"{some_of(clash[:1])} is an input, and the trainer would take it for a shard; change --out")
    vocabulary = None if args.train_tokenizer else find_vocabulary(args.tokenizer, args.document_start)
    writes_tokenizer = vocabulary is None or not vocabulary.is_gpt2

    with staging_folder(args.out) as staging:
        require_replaceable(args.out, args.overwrite, writes_tokenizer)
        train, val = _write(args, plan, staging, vocabulary)
        require_replaceable(args.out, args.overwrite, writes_tokenizer)  # again: hours may have passed
        replace_shards(args.out, staging)
    print(f"{args.out}: {train.total} training tokens in {len(train.paths)} shard(s), {val.total} validation tokens")


def main() -> int:
    return guarded(run)


if __name__ == "__main__":
    sys.exit(main())

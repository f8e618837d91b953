"""Turn text, JSON Lines, Parquet or nanoGPT token files into training and validation shards."""

import hashlib
import importlib
import itertools
import os
import re
import shutil
import sys
import tempfile
from argparse import Namespace
from collections import deque
from collections.abc import Iterable, Iterator, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from pathlib import Path

import numpy as np
from tqdm import tqdm

if __spec__ is None:  # started by path
    sys.path[0] = str(Path(__file__).resolve().parents[1])
    sys.exit(importlib.import_module("data.prepare").main())

from train_gpt import GPT2_VOCAB, Parser, guarded, load_tokenizer, open_shard, require

from .demo import demo_documents
from .documents import Document, list_files, read_documents
from .shards import ShardWriter

START = np.array([GPT2_VOCAB - 1], np.uint16)
JOB_CHARACTERS = 1 << 17
VAL_LIMIT = 10_485_761  # tokens: what the largest preset scores
WORD_END = re.compile(r"\S(?=\s)")  # GPT-2 never merges across this point


def parts_of(text: str) -> Iterator[str]:
    """Cut a long text where that cannot change its tokens, if there is such a place within the next part."""
    start = 0
    while start < len(text):
        found = WORD_END.search(text, start + JOB_CHARACTERS // 2, start + JOB_CHARACTERS)
        end = found.end() if found and len(text) > start + JOB_CHARACTERS else start + JOB_CHARACTERS
        yield text[start:end]
        start = end


def tokenized(documents: Iterable[Document], tokenizer: str | None) -> Iterator[np.ndarray]:
    """Each document's tokens, in order, from all cores, with a bounded amount of text in flight."""

    def jobs() -> Iterator[list[Document | None]]:
        job, size = list[Document | None](), 0
        for document in documents:
            parts: Iterable[Document] = [document]
            if isinstance(document, str):
                load_tokenizer(tokenizer)  # here, so that the threads do not each load it
                parts = itertools.chain([START], parts_of(document))
            for part in parts:
                job.append(part)
                size += len(part)
                if size >= JOB_CHARACTERS:
                    yield job
                    job, size = [], 0
            job.append(None)  # the document is complete
        yield job

    def encode(job: list[Document | None]) -> list[np.ndarray | None]:
        return [
            np.array(load_tokenizer(tokenizer).encode_ordinary(part), np.uint16) if isinstance(part, str) else part
            for part in job
        ]

    def results() -> Iterator[np.ndarray | None]:
        cores, running = os.cpu_count() or 1, deque[Future[list[np.ndarray | None]]]()
        with ThreadPoolExecutor(cores) as pool:
            for job in jobs():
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


def fingerprint(tokens: np.ndarray) -> int:
    """A 64-bit hash. Equal documents share it, and so fall on the same side of the split."""
    return int.from_bytes(hashlib.blake2b(tokens.tobytes(), digest_size=8).digest(), "big")


def split_by_hash(documents: Iterable[np.ndarray], share: float, train: ShardWriter, val: ShardWriter) -> None:
    held_out = set()
    for tokens in documents:
        mark = fingerprint(tokens)
        if mark in held_out:
            continue
        if mark < share * 2**64 and val.total < VAL_LIMIT:
            held_out.add(mark)
            val.write(tokens)
        else:
            train.write(tokens)


def split_few(documents: list[np.ndarray], share: float, train: ShardWriter, val: ShardWriter) -> None:
    """With few documents chance could leave either side empty. So whole ones are held out while they fit the share,
    and if they fill less than half of it, the end of the longest is held out too."""
    distinct = {fingerprint(tokens): tokens for tokens in documents}
    wanted = min(max(2, round(share * sum(map(len, distinct.values())))), VAL_LIMIT)
    longest, kept = max(distinct, key=lambda mark: len(distinct[mark])), dict(distinct)
    for mark in sorted(distinct):
        if mark != longest and val.total + len(distinct[mark]) <= wanted:
            val.write(kept.pop(mark))
    if val.total < max(2, wanted / 2):
        cut = max(2, len(kept[longest]) - max(2, wanted - val.total))
        val.write(kept[longest][cut:])
        kept[longest] = kept[longest][:cut]
    for tokens in documents:
        if (mark := fingerprint(tokens)) in kept:
            train.write(kept[mark])


def split(documents: Iterator[np.ndarray], share: float, train: ShardWriter, val: ShardWriter) -> None:
    first, marks, size = [], set(), 0
    for tokens in documents:
        first.append(tokens)
        marks.add(fingerprint(tokens))
        size += len(tokens)
        enough = len(marks) * share >= 20 or size > 50_000_000 or len(first) > 200_000
        if enough and min(marks) < share * 2**64 <= max(marks):
            return split_by_hash((t for source in (first, documents) for t in source), share, train, val)
    if first:
        split_few(first, share, train, val)


def run(argv: Sequence[str]) -> None:
    parser = Parser(description=__doc__, allow_abbrev=False)
    parser.add_argument("inputs", nargs="*", type=Path, metavar="INPUT", help="files and folders")
    parser.add_argument("--out", type=Path, required=True, metavar="DIR", help="folder for the shards")
    parser.add_argument("--val", nargs="+", type=Path, metavar="INPUT", help="validation text, in place of a split")
    parser.add_argument("--val-share", type=float, default=0.05, metavar="X", help="share to hold out (0.05)")
    parser.add_argument("--field", default="text", help="the JSON field or Parquet column with the text (text)")
    parser.add_argument("--shard-tokens", type=int, default=100_000_000, metavar="N", help="tokens per training shard")
    parser.add_argument("--tokenizer", metavar="DIR", help="folder with GPT-2's merges.txt and vocab.json")
    parser.add_argument("--demo", action="store_true", help="use the documentation on this machine as the input")
    parser.add_argument("--overwrite", action="store_true", help="replace the shards that are already in --out")
    args = parser.parse_args(argv)
    require(bool(args.inputs) != args.demo, "give either INPUT files or --demo")
    require(0 < args.val_share <= 0.5, f"--val-share {args.val_share}: must be above 0 and at most 0.5")
    require(2 <= args.shard_tokens < 2**31, f"--shard-tokens {args.shard_tokens}: must be from 2 to {2**31 - 1}")

    def skipped(path: Path) -> None:
        print(f"skipping {path}: unknown file type; give it by name to read it as text", file=sys.stderr)

    val_files = list_files(args.val or [], skipped)
    held = {path.resolve() for path in val_files}
    files = [path for path in list_files(args.inputs, skipped) if path.resolve() not in held]
    old = sorted({*args.out.glob("*train*.bin"), *args.out.glob("*val*.bin")})
    clash = {path.resolve() for path in old} & (held | {path.resolve() for path in files})
    require(not clash, f"{min(clash, default='')} is an input, and the trainer would take it for a shard; change --out")
    require(args.overwrite or not old, f"{args.out} already holds shards; choose another --out, or pass --overwrite")
    args.out.mkdir(parents=True, exist_ok=True)
    staging = Path(tempfile.mkdtemp(prefix=".partial-", dir=args.out))
    try:
        train, val = write_shards(args, files, val_files, staging)
        for path in old:
            path.unlink()
        for path in train.paths + val.paths:  # validation last: the trainer refuses a folder without it
            open_shard(path)
            path.replace(args.out / path.name)
    finally:
        shutil.rmtree(staging)
    print(f"{args.out}: {train.total} training tokens in {len(train.paths)} shard(s), {val.total} validation tokens")


def write_shards(args: Namespace, files: list[Path], val_files: list[Path], folder: Path) -> tuple[ShardWriter, ...]:
    train, val = ShardWriter(folder, "train", args.shard_tokens), ShardWriter(folder, "val", 2**31 - 1)
    with tqdm(
        unit=" tokens", unit_scale=True, leave=False, mininterval=0.1 if sys.stderr.isatty() else 10, delay=1
    ) as bar:

        def read(paths: list[Path], demo: bool = False) -> Iterator[np.ndarray]:
            texts = demo_documents() if demo else (text for path in paths for text in read_documents(path, args.field))
            for tokens in tokenized(texts, args.tokenizer):
                bar.update(len(tokens))
                yield tokens

        if val_files:
            held_out, repeats = set(), 0
            for tokens in read(val_files):
                held_out.add(fingerprint(tokens))
                val.write(tokens)
            for tokens in read(files, args.demo):
                if fingerprint(tokens) in held_out:
                    repeats += 1
                else:
                    train.write(tokens)
            if repeats:
                bar.write(f"left out {repeats} training document(s) that are in the validation text too", sys.stderr)
        else:
            split(read(files, args.demo), args.val_share, train, val)
    train.close()
    val.close()
    for writer, given in ((train, args.inputs), (val, args.val or args.inputs)):
        require(writer.total > 1, f"too little text in {', '.join(map(str, given))} for a {writer.kind} shard")
    return train, val


def main() -> int:
    return guarded(run)


if __name__ == "__main__":
    sys.exit(main())

"""The documents in files of ready-made tokens: headerless ones, shards and NumPy arrays."""

from collections.abc import Iterator
from pathlib import Path

import numpy as np

from train_gpt import SHARD_HEADER_BYTES, UsageError, open_shard, read_shard_header, require

from ..common.shards import MAGIC_BYTES
from ..common.vocabulary import Vocabulary
from .source import Source
from .texts import NoDocuments

PIECE_TOKENS = 1 << 22


def _shard_layout(source: Source) -> tuple[np.dtype, int]:
    if source.is_plain_file and isinstance(source.path, Path):
        open_shard(source.path)  # says at once, and in more detail, what is wrong
    header = source.stream.read(SHARD_HEADER_BYTES)
    is_shard = len(header) == SHARD_HEADER_BYTES and header[:4] in MAGIC_BYTES
    require(is_shard, f"{source.path} does not start with a shard's header")
    return read_shard_header(header, source.path)


def _npy_layout(source: Source) -> tuple[np.dtype, int]:
    """Only the header is parsed: np.load cannot stream."""
    npy = np.lib.format
    try:
        read_header = (
            npy.read_array_header_1_0 if npy.read_magic(source.stream) == (1, 0) else npy.read_array_header_2_0
        )
        shape, _, dtype = read_header(source.stream)
    except Exception as error:  # the header is Python source, and its parser has several
        raise UsageError(f"{source.path}: not a readable NumPy file ({error})") from error
    if dtype.kind not in "iu" or len(shape) != 1:
        raise NoDocuments(f"{source.path} holds {dtype} of shape {shape}; tokens are integers in one dimension")
    return dtype, shape[0]


def _pieces(source: Source, format: str, vocabulary: Vocabulary) -> Iterator[np.ndarray]:
    """The file's tokens as a shard would store them, PIECE_TOKENS at a time."""
    path = source.path
    count = None  # what the header promises
    if format == "npy":
        dtype, count = _npy_layout(source)
    elif format == "shard":
        dtype, count = _shard_layout(source)
    else:
        dtype = np.dtype(format).newbyteorder("<")
    ids = "GPT-2's ids" if vocabulary.is_gpt2 else f"the tokenizer's {vocabulary.size} ids"
    size = "an odd number of bytes" if dtype.itemsize == 2 else f"a size that is no multiple of {dtype.itemsize} bytes"

    done = 0
    while raw := source.stream.read(PIECE_TOKENS * dtype.itemsize):
        require(len(raw) % dtype.itemsize == 0, f"{path} has {size}, so it does not hold {dtype.name} tokens")
        tokens = np.frombuffer(raw, dtype)
        signed = tokens.astype(np.int64)  # the vocabulary's size may not fit in the file's type
        outside = (signed < 0) | (signed >= vocabulary.size)
        at = int(outside.argmax())
        require(not outside[at], f"{path} has token {tokens[at]} at offset {done + at}, outside {ids}")
        done += len(tokens)
        yield tokens.astype(vocabulary.dtype)
    require(count in (None, done), f"{path} is damaged: it holds {done} tokens, where its header says {count}")


def token_documents(source: Source, format: str, vocabulary: Vocabulary) -> Iterator[np.ndarray]:
    """Cut at the document starts, and at every PIECE_TOKENS tokens without one."""
    rest = np.empty(0, vocabulary.dtype)  # the last document so far, which may go on in the next piece
    for piece in _pieces(source, format, vocabulary):
        tokens = np.concatenate([rest, piece])
        *documents, rest = np.split(tokens, np.flatnonzero(tokens[1:] == vocabulary.start) + 1)
        for document in documents:
            yield from np.split(document, range(PIECE_TOKENS, len(document), PIECE_TOKENS))
        if len(rest) > PIECE_TOKENS:
            yield rest[:PIECE_TOKENS]
            rest = rest[PIECE_TOKENS:]
    if len(rest):
        yield rest

"""The part of gpu-check that ends a run as the default does: with the pair mask, which a child process has built.

    mask_check.py [trainer flags]

It needs no network: a made-up tokenizer of GPT-2's size stands in for that one, and encodes random letters.
"""

import importlib
import itertools
import json
import random
import string
import sys
import tempfile
from collections.abc import Sequence
from pathlib import Path
from unittest import mock

import numpy as np
import tiktoken

if __spec__ is None:  # started by path
    sys.path[0] = str(Path(__file__).resolve().parents[2])
    sys.exit(importlib.import_module("tools.common.scripts").start("tools.node.mask_check", takes_script=False))

import train_gpt as tg
from looped_nanogpt.run.data import shard_header
from looped_nanogpt.run.settings import make_config
from looped_nanogpt.run.start import full_run

DOCUMENT_START = tg.GPT2_VOCAB - 1


def made_up_tokenizer() -> tiktoken.Encoding:
    """The bytes, and then every run of two letters, of three, and of four until the ids are used up."""
    letters = string.ascii_lowercase.encode()
    runs = (bytes(run) for length in (2, 3, 4) for run in itertools.product(letters, repeat=length))
    tokens = itertools.chain((bytes([byte]) for byte in range(256)), runs)
    ranks = dict(zip(tokens, range(DOCUMENT_START), strict=False))
    return tiktoken.Encoding("letters", pat_str=r"[a-z]+", mergeable_ranks=ranks, special_tokens={})


def write_shard(path: Path, tokenizer: tiktoken.Encoding, count: int) -> None:
    chance = random.Random(path.name)
    tokens: list[int] = []
    while len(tokens) < count:
        text = "".join(chance.choices(string.ascii_lowercase, k=1000))
        tokens += [DOCUMENT_START, *tokenizer.encode_ordinary(text)]
    path.write_bytes(shard_header(len(tokens)) + np.array(tokens, "<u2").tobytes())


def run(argv: Sequence[str]) -> None:
    tokenizer = made_up_tokenizer()
    with (
        tempfile.TemporaryDirectory() as folder,
        mock.patch("train_gpt.load_tokenizer", lambda _: tokenizer),
        mock.patch("looped_nanogpt.run.start.load_tokenizer", lambda _: tokenizer),
    ):
        flags = [*argv, "--vocab-size", str(tg.GPT2_VOCAB), "--steps", "4", "--no-compile", "--no-cuda-graphs"]
        flags += ["--data", folder, "--repeat-data", "--out", folder, "--run-id", "mask", "--no-checkpoint-at-end"]
        config = make_config(vars(tg.settings_parser("").parse_args(flags)))
        write_shard(Path(folder, "train.bin"), tokenizer, 4 * config.step_tokens)
        write_shard(Path(folder, "val.bin"), tokenizer, config.val_micro_tokens)
        full_run(flags)
        log = Path(folder, "mask.txt").read_text("utf-8").rpartition(tg.LOG_RULE)[2]
        last = json.loads(Path(folder, "mask", "metrics.jsonl").read_text().splitlines()[-1])

    tg.require("not using a child process" not in log, "the child process did not deliver the mask")
    tg.require("unmasked_val_loss" in last, "the mask rules out pairs that its tokenizer writes")
    tg.require(last["val_loss"] < last["unmasked_val_loss"], "the mask did not lower the loss")


def main() -> int:
    return tg.guarded(run)


if __name__ == "__main__":
    sys.exit(main())

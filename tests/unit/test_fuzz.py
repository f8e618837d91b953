"""Truncated and altered shards and checkpoints: the right result or one line. FUZZ_CASES=N tries more."""

import os
import random

import numpy as np
import pytest
import torch
from support import learnable_tokens, toy_config, toy_flags, write_shard

import train_gpt as tg
from looped_nanogpt.run.checkpoints import find_checkpoint, read_checkpoint
from looped_nanogpt.run.data import _scanned, check_data
from looped_nanogpt.run.start import full_run

CASES = int(os.environ.get("FUZZ_CASES", 150))


def spoiled(raw, seed, tender):
    """Cut short, grown, or with some bytes changed: half of the time in the `tender` range, where the structure is."""
    chance, raw = random.Random(seed), bytearray(raw)
    at = chance.choice(tender) if seed % 2 else chance.randrange(len(raw))
    noise = chance.choice([chance.randbytes(1), chance.randbytes(8), b"\xff" * 4, bytes(64)])
    kind = chance.choice(["cut", "insert", "change", "change", "change"])
    raw[at : {"cut": len(raw), "insert": at, "change": at + len(noise)}[kind]] = b"" if kind == "cut" else noise
    return bytes(raw)


@pytest.mark.slow
def test_a_spoiled_shard_is_refused_or_gets_another_fingerprint(tmp_path):
    write_shard(tmp_path / "val.bin", learnable_tokens(0, 300))
    path = write_shard(tmp_path / "train.bin", learnable_tokens(1, 3000))
    raw, config = path.read_bytes(), toy_config(data=str(tmp_path), steps=4)
    fingerprint, refused = check_data(config)[0]["train.bin"], 0
    for seed in range(CASES):
        _scanned.cache_clear()  # these writes come faster than the file system's clock ticks
        path.write_bytes(changed := spoiled(raw, seed, range(16)))
        try:
            same = check_data(config)[0]["train.bin"] == fingerprint
        except tg.UsageError as error:
            assert str(path) in str(error) and "\n" not in str(error)
            refused += 1
        else:
            assert same == (changed[1024:] == raw[1024:]), seed
    assert CASES // 2 < refused < CASES


@pytest.mark.slow
def test_a_spoiled_checkpoint_is_refused_or_holds_the_same(data, tmp_path):
    assert full_run(toy_flags(data=data, out=tmp_path, run_id="x", depth=2, steps=4)) == 0
    good = find_checkpoint(tmp_path / "x")
    raw, expected, refused = good.read_bytes(), read_checkpoint(good), 0
    directory = range(raw.index(b"PK\x01\x02", len(raw) - 30_000), len(raw))
    for seed in range(CASES):
        path = tmp_path / f"{seed}.pt"
        path.write_bytes(spoiled(raw, seed, directory))
        try:
            found = read_checkpoint(path)
        except tg.UsageError as error:
            assert str(path) in str(error) and "\n" not in str(error)
            refused += 1
        else:
            for part in ("weights", "optimizer", "pending"):
                torch.testing.assert_close(found[part], expected[part], atol=0, rtol=0, msg=f"seed {seed}")
            assert [found[part] for part in ("settings", "position")] == [expected["settings"], expected["position"]]
        path.unlink()
    assert CASES // 2 < refused < CASES


def test_other_files_are_no_checkpoints(tmp_path):
    for index, content in enumerate([{"version": 1}, {"model": torch.ones(2)}, torch.ones(2), [1], np.ones(2)]):
        torch.save(content, path := tmp_path / f"{index}.pt")
        with pytest.raises(tg.UsageError, match="not this trainer's checkpoint"):
            read_checkpoint(path)

"""The packer's properties, and the refusal of bad data."""

import itertools
from collections import Counter
from dataclasses import replace

import numpy as np
import pytest
from support import (
    CPU,
    VOCAB,
    config_88,
    learnable_tokens,
    refusal,
    run,
    toy_config,
    toy_flags,
    val_losses,
    write_shard,
)

import train_gpt as tg
from looped_nanogpt.run.data import check_data
from looped_nanogpt.run.start import full_run

START = VOCAB - 1


def random_shards(folder, seed):
    random, shards = np.random.RandomState(seed), []
    for index in range(3):
        lengths = random.choice([1, 2, 2, 2, 5, 20, 90] if seed % 3 else [2], size=400)
        documents = [[START, *random.randint(START, size=length - 1)] for length in lengths]
        shards.append([*random.randint(START, size=seed % 4), *itertools.chain(*documents)])
        write_shard(folder / f"train_{index}.bin", shards[-1])
    return shards


def documented_packing(shards, count, longest):
    for shard in shards:
        starts, filled = [i for i, token in enumerate(shard) if token == START], []
        for start, end in zip(starts, [*starts[1:], len(shard)], strict=True):
            filled += shard[start:end][:longest]
            if len(filled) > count:
                yield filled[: count + 1]
                filled = []


@pytest.mark.parametrize("seed", range(8))
def test_cut_gives_the_documented_tokens_in_order_at_any_world_size(seed, tmp_path):
    shards, ranks = random_shards(tmp_path, seed), seed + 1
    config = config_88(data=str(tmp_path), long_documents="cut", fuse=1)
    plans, got = [tg.plan_step(config, 0)] * 8, {}
    for rank in range(ranks):
        loader = tg.Loader(config, tg.World(CPU, rank, ranks), np.full(VOCAB, -1))
        for step, (_, work, _) in enumerate(loader.training(plans, tg.Position())):
            for index, batch in zip(range(rank, 8, ranks), work.batches, strict=True):
                inputs, targets = batch.tokens.distinct[batch.tokens.inverse].tolist(), batch.targets[0].ids[:, 0]
                assert inputs[1:] == targets[:-1].tolist()
                assert batch.cu_seqlens.tolist() == [i for i, token in enumerate(inputs) if token == START] + [32]
                got[8 * step + index] = [*inputs, targets[-1].item()]
    assert [got[i] for i in range(64)] == list(documented_packing(shards, 32, 14))[:64]


@pytest.mark.parametrize("seed", range(8))
def test_split_trains_on_every_token_once_with_its_true_target(seed, tmp_path):
    shards, config = random_shards(tmp_path, seed), config_88(data=str(tmp_path), seed=seed)
    packer = tg.Packer(config, tg.find_shards(config, "train"), tg.Position())
    plan, seen = tg.plan_step(config, 0), Counter()
    left = sum(len(shard) - 1 for shard in shards)
    while left:
        (micro,) = packer.step(plan._replace(micro_tokens=(min(left, 48),)))
        assert set(np.flatnonzero(micro.inputs == START)) <= set(micro.starts)
        assert np.diff([*micro.starts, len(micro.inputs)]).max() <= plan.longest_document
        seen.update(zip(micro.inputs.tolist(), micro.targets.tolist(), strict=True))
        left -= len(micro.inputs)
    assert seen == Counter(pair for shard in shards for pair in itertools.pairwise(shard))
    with pytest.raises(tg.OutOfData):
        packer.step(plan._replace(micro_tokens=(1,)))


def test_a_finer_cut_keeps_the_tokens_per_step():
    for parts in (1, 8, 12, 24, 64):
        plan = tg.plan_step(replace(tg.preset_config("full", "record88"), micro_batches=parts), 500)
        assert len(plan.micro_tokens) == parts and sum(plan.micro_tokens) == 262_144
        assert all(count % 16 == 0 for count in plan.micro_tokens)
        assert max(plan.micro_tokens) - min(plan.micro_tokens) <= 16


def test_candidates_hold_every_target_and_cycle_evenly():
    config = toy_config(preset=["record92"], vocab_size=1024, candidates=(32, 64, 128))
    cursor = 0

    def candidates(targets):
        nonlocal cursor
        chosen, cursor = tg.sampled_candidates(config, targets, 32, cursor)
        return chosen

    sets = [candidates(np.array([3, 3, 500, 9])) for _ in range(200)]
    assert all(len(set(s)) == 32 and {3, 9, 500} <= set(s) for s in sets)
    assert len({s.tobytes() for s in sets}) == 200
    fillers = np.delete(np.bincount(np.concatenate(sets), minlength=1024), [3, 9, 500])
    assert fillers.mean() / 2 < fillers.min() and fillers.max() < 2 * fillers.mean()  # random draws would miss some
    assert candidates(np.arange(32)).tolist() == list(range(32))
    assert len(candidates(np.arange(65))) == 128
    assert candidates(np.arange(129)) is None


GOOD = learnable_tokens(0, 20_000)
BAD_SHARDS = {
    "wrong magic number": lambda path: write_shard(path, GOOD, magic=7),
    "shard version 2": lambda path: write_shard(path, GOOD, version=2),
    "convert it: python data/prepare.py": lambda path: path.write_bytes(GOOD.astype("<u2").tobytes()),
    "is truncated": lambda path: path.write_bytes(write_shard(path, GOOD).read_bytes()[:-3]),
    "is truncated: 100 bytes": lambda path: path.write_bytes(write_shard(path, GOOD).read_bytes()[:100]),
    "is too long": lambda path: path.write_bytes(write_shard(path, GOOD).read_bytes() + b"xx"),
    "is empty": lambda path: path.write_bytes(b""),
    "holds no tokens": lambda path: write_shard(path, []),
    "token 128 at offset 5000000": lambda path: write_shard(path, np.append(np.tile(GOOD, 250), 128)),
}


@pytest.mark.parametrize("name", ["train.bin", "val.bin"])
@pytest.mark.parametrize("cause", BAD_SHARDS)
def test_a_bad_shard_is_refused(cause, name, tmp_path, monkeypatch, capsys):
    for good in ("train.bin", "val.bin"):
        write_shard(tmp_path / good, GOOD)
    BAD_SHARDS[cause](tmp_path / name)
    message = refusal(tg.main, monkeypatch, capsys, *toy_flags(data=tmp_path, out=tmp_path / "logs"))
    assert cause in message and str(tmp_path / name) in message
    assert not (tmp_path / "logs").exists()


@pytest.mark.slow
def test_no_shards_is_one_line_from_the_real_command(tmp_path):
    errors = run("train_gpt.py", "--data", tmp_path, status=1).stderr
    assert "Traceback" not in errors
    assert errors.splitlines()[-1].startswith(f"error: no shards match {tmp_path}/*train*.bin")


def test_too_little_data_says_how_much_is_missing(tmp_path, monkeypatch, capsys):
    for name in ("train.bin", "val.bin"):
        write_shard(tmp_path / name, GOOD[:1001])
    message = refusal(tg.main, monkeypatch, capsys, *toy_flags(data=tmp_path, preset="record88"))
    assert "needs 6400 tokens and 5400 are missing" in message and "--repeat-data" in message
    mistaken = toy_flags(data=tmp_path, preset="record88", steps=999_999, extension_steps=0)  # too many to walk through
    assert "needs 511999488 tokens" in refusal(tg.main, monkeypatch, capsys, *mistaken)
    write_shard(tmp_path / "train.bin", [START, 1, 2])
    flags = toy_flags(data=tmp_path, repeat_data=True, long_documents="cut")
    assert "too little data" in refusal(tg.main, monkeypatch, capsys, *flags)  # rather than cycling for ever


def test_a_short_book_trains_with_split_and_is_refused_with_cut(tmp_path, monkeypatch, capsys):
    write_shard(tmp_path / "train.bin", GOOD[GOOD != START][:1601])
    write_shard(tmp_path / "val.bin", GOOD[:258])
    flags = toy_flags(data=tmp_path, out=tmp_path, run_id="book", repeat_data=True, depth=2, preset="record88")
    assert "no document starts" in refusal(tg.main, monkeypatch, capsys, *flags, "--long-documents", "cut")
    assert full_run(flags) == 0
    log = (tmp_path / "book.txt").read_text()
    assert "Training data: 6400 tokens, 4.00 epochs, 0.0% of the tokens read are dropped" in log
    assert "Validation data: 257 tokens" in log
    assert val_losses(tmp_path / "book.txt")[0] == pytest.approx(np.log(VOCAB), abs=0.01)


def test_the_dropped_share_is_reported(tmp_path):
    for name in ("train.bin", "val.bin"):
        write_shard(tmp_path / name, ([START] + [1] * 999) * 400)
    lines = check_data(config_88(data=str(tmp_path), long_documents="cut", steps=4)).lines
    documents = 8 * (3 + 3 + 4 + 4)  # to fill 33, 65, 97 and 97 tokens, with at most 14, 32, 32 and 32 of each
    assert f"{1 - 2304 / (1000 * documents):.1%} of the tokens read are dropped" in lines[0]


@pytest.mark.parametrize("mode", ["cut", "split"])
def test_a_shard_that_is_scanned_in_parts_gives_the_same_batches(mode, data, monkeypatch):
    config = toy_config(data=str(data), long_documents=mode, repeat_data=True, steps=60)

    def inputs():
        """From a packer that is opened anew at every step, as after a resume."""
        position, found = tg.Position(), []
        for step in range(config.steps):
            packer = tg.Packer(config, tg.find_shards(config, "train"), position)
            found += [micro.inputs.tolist() for micro in packer.step(tg.plan_step(config, step))]
            position = packer.at
        return found, position

    whole = inputs()
    monkeypatch.setattr(tg, "SCAN_TOKENS", 17)  # shorter than many documents
    assert inputs() == whole and whole[1].shard > 0
    packer = tg.Packer(config, tg.find_shards(config, "train"), tg.Position())
    assert (packer.scanned < 500) == (mode == "cut")

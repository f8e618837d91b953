"""The process that builds the pair mask beside the steps."""

import signal

import pytest
import torch
from support import CPU, patch_everywhere

import train_gpt as tg
from looped_nanogpt.run.pair_mask import PairMaskBuilder

VOCAB = 512
TOKENS = [*(bytes([byte]) for byte in range(256)), b"ab", b"abc"]
SMALL = tg.Config(vocab_size=VOCAB)


@pytest.fixture
def builder(monkeypatch):
    patch_everywhere(monkeypatch, "gpt2_tokens", lambda folder: TOKENS)
    return PairMaskBuilder(SMALL, tg.World(CPU), notes=[])


def banned_pairs(builder):
    builder.start()
    return tg.unpack_bits(builder.finish()).nonzero().tolist()


# "a" then "b" would have been "ab", and so on.
PAIRS = [[ord("a"), ord("b")], [256, ord("c")]]


def test_the_child_delivers_even_if_it_cannot_be_waited_for(builder, monkeypatch):
    monkeypatch.setattr(tg, "fill_pair_mask", None)  # in this process
    handler = signal.signal(signal.SIGCHLD, signal.SIG_IGN)
    try:
        assert banned_pairs(builder) == PAIRS and builder.notes == []
    finally:
        signal.signal(signal.SIGCHLD, handler)


@pytest.mark.parametrize(
    ("source", "patience", "reason"),
    [("raise SystemExit(3)", 60, "ended with status 3|Broken pipe"), ("import time; time.sleep(500)", 1, "Timeout")],
)
def test_if_the_child_dies_or_hangs_the_run_builds_the_mask_itself(source, patience, reason, builder, monkeypatch):
    monkeypatch.setattr("looped_nanogpt.run.pair_mask.own_source", lambda: source)
    monkeypatch.setattr("looped_nanogpt.run.pair_mask._MASK_PATIENCE", patience)
    assert banned_pairs(builder) == PAIRS
    assert any(part in builder.notes[0] for part in reason.split("|"))
    assert builder.child.wait(10) != 0


def test_the_other_ranks_start_no_child_and_get_rank_0s_mask(monkeypatch):
    monkeypatch.setattr(tg.dist, "broadcast", lambda mask, source: mask.fill_(7 + source))
    builder = PairMaskBuilder(SMALL, tg.World(CPU, 1, 2, connected=True), notes=[])
    builder.start()
    assert torch.all(builder.finish() == 7) and builder.child is None

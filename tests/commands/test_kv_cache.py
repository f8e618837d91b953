"""Sampling with a KV cache gives the logits of the plain forward pass, or says that it goes without."""

import importlib
import json

import pytest
import torch
from checkpoint_support import load, random_checkpoint
from forks import load_fork
from support import LOOPED_88, VOCAB, learnable_tokens

import train_gpt as tg
from tools import sample
from tools.common.scripts import bound_to
from tools.inference.kv_cache import Decoder

START = VOCAB - 1
TEXT = [token % START for token in learnable_tokens(1, 26).tolist()]
TEXT[3] = TEXT[18] = TEXT[19] = START
WINDOWS = dict(windows=(3, 9))  # the text's second document outgrows both
BLOCKS = ["val_pointer_block=2"]  # of 4 tokens, so that the pointer loses sight of that document's start


def hash_of(tokens):
    """The edit that makes the recipe's first hash read so many tokens."""
    factors = [36313 + 1000 * i for i in range(tokens)]
    return [f"hashes.0.{cell}={json.dumps(factors)}" for cell in ("row_factors", "sign_factors")]


def largest_error(trained, prompt_length, sample=sample):
    """Between the sampler's logits and the plain forward pass's, over the text after the prompt."""
    expected = trained.logits(*trained.inputs([[*TEXT, 0]]), positions=list(range(prompt_length - 1, len(TEXT))))
    tokens = TEXT[:prompt_length]
    got = []
    for following, logits in zip([*TEXT[prompt_length:], 0], sample._growing_logits(trained, tokens), strict=False):
        got.append(logits)
        tokens.append(following)
    return (torch.stack(got) - expected).abs().max()


def forbid_plain_passes(trained, monkeypatch):
    """After the first token's."""
    first = iter([trained.next_logits])
    monkeypatch.setattr(trained, "next_logits", lambda tokens: next(first, pytest.fail)(tokens))


@pytest.mark.parametrize(
    ("settings", "prompt_length"),
    [
        (dict(preset=["record88"], **WINDOWS), 1),
        (dict(preset=["record92"]), 6),
        (dict(preset=["recurrent"], depth=4, loop_layers="1-2", **WINDOWS), 14),
        (LOOPED_88 | dict(set=["table=ngram"], **WINDOWS), 2),
        (dict(set=BLOCKS, **WINDOWS), 1),
        (dict(set=BLOCKS, depth=3), 13),
        (dict(preset=["record88"], loop_passes=3, loop_layers="2-5", set=hash_of(4), **WINDOWS), 1),
        (dict(preset=["record92"], loop_passes=3, loop_layers="2-5", set=hash_of(4), **WINDOWS), 1),
        (dict(depth=2, set=hash_of(tg.LONGEST_HASH)), 2),
        (dict(depth=4, loop_layers="0-2", loop_gate="blend", smear=False, windows=(0, 1)), 5),
        (dict(depth=3, loop_layers="1", loop_gate="token", loop_carry="restart", bigram=False), 5),
        (dict(depth=3, loop_layers="0-1", loop_gate="gru", **WINDOWS), 19),
    ],
)
def test_the_cache_gives_the_plain_logits(settings, prompt_length, tmp_path, monkeypatch):
    trained = load(random_checkpoint(tmp_path, **settings)[0])
    forbid_plain_passes(trained, monkeypatch)
    assert trained.model.layers[0].paired
    lengths = []
    trained.model.blocks[-1].register_forward_hook(lambda block, args, x: lengths.append(len(x)))
    assert largest_error(trained, prompt_length) < 1e-4
    cached = len(TEXT) - prompt_length - 1
    assert lengths[-cached - 1 :] == [prompt_length + 1] + [1] * cached  # the text once, and then each token alone


@torch.no_grad()
def passes_vary(trained):
    """Whether a cached token of the text needs more passes than any before it, and one needs fewer."""
    trained.states(*trained.inputs([[*TEXT, 0]]), wanted=slice(None))
    used = trained.passes_used.pop()
    most_so_far = used.cummax(0).values
    return most_so_far[4] < most_so_far[-1] and (used < most_so_far)[5:].any()


@pytest.mark.parametrize(("preset", "spread"), [("record88", 0.4), ("pr393", 0.2)])
def test_the_cache_follows_loop_until(preset, spread, tmp_path, monkeypatch):
    """The span holds paired heads, a key offset, which crosses documents, and pr393's input to a LayerMixer."""
    loop = dict(loop_layers="2-3", loop_passes=2, loop_carry="restart", loop_gate_init=1.0)
    cells = hash_of(4) + BLOCKS * (preset == "pr393")
    path, _ = random_checkpoint(tmp_path, spread=spread, preset=[preset], set=cells, **loop, **WINDOWS)
    trained = load(path, "--loop-until", "0.1")
    while not passes_vary(trained):
        trained.loop_until *= 0.8
        assert trained.loop_until > 1e-5

    forbid_plain_passes(trained, monkeypatch)
    assert largest_error(trained, 1) < 1e-4
    plain, *cached = trained.passes_used
    assert torch.equal(torch.cat(cached), plain)


def test_the_cache_is_used_in_bfloat16(tmp_path, monkeypatch):
    trained = load(random_checkpoint(tmp_path, depth=3, precision="bf16")[0])
    forbid_plain_passes(trained, monkeypatch)
    assert largest_error(trained, 5) < 0.2


@torch.no_grad()
@pytest.mark.parametrize("settings", [dict(set=BLOCKS), LOOPED_88])
def test_texts_of_any_lengths_share_a_pass_and_get_their_own_logits(settings, tmp_path):
    trained = load(random_checkpoint(tmp_path, **settings, **WINDOWS)[0])
    expected = trained.logits(*trained.inputs([[*TEXT, 0]]), positions=list(range(len(TEXT))))
    decoder = Decoder(trained.model, trained.inputs)
    lengths = [1, 17, 4, 9]
    past = None
    for step in range(8):
        if step == 3:  # as beams do
            lengths = [lengths[row] for row in (1, 1, 0)]
            past = past.of_texts([1, 1, 0])
        texts = [TEXT[: length + step] for length in lengths]
        past = decoder.advance(texts, past)
        wanted = expected[[len(text) - 1 for text in texts]]
        torch.testing.assert_close(decoder.logits(texts, past), wanted, atol=1e-4, rtol=0)


def test_a_token_costs_the_same_however_long_the_text(tmp_path):
    trained = load(random_checkpoint(tmp_path, depth=2, set=BLOCKS, **WINDOWS)[0])
    decoder = Decoder(trained.model, trained.inputs)
    past = decoder.advance([TEXT * 4], None)
    lengths = []
    trained.model.blocks[0].register_forward_hook(lambda block, args, x: lengths.append(len(x)))
    past = decoder.advance([[*TEXT * 4, 1]], past)
    assert set(lengths) == {1} and max(entry.shape[1] for entry in past.entries if entry.ndim == 4) <= 9 + 1
    assert past.pointer_keys.shape[1] <= 2 * 4


@pytest.mark.parametrize(
    ("change", "cached"),
    [
        ("hidden + 0.1 * hidden.cumsum(0)", False),  # looks back over the whole text
        ("torch.stack([row if row[0].item() < 2 else -row for row in hidden])", True),  # branches on a value
    ],
)
def test_a_fork_gets_its_own_logits(change, cached, tmp_path, capsys):
    edit = [("        return hidden @ self.down\n", f"        return ({change}) @ self.down\n")]
    path, _ = random_checkpoint(tmp_path, trainer=load_fork(tmp_path, edit), depth=2)
    with bound_to(tmp_path / "fork.py"):
        tool = importlib.import_module("tools.sample")
        trained = tool.Trained(tool.checkpoint_parser("").parse_args([str(path)]))
        assert largest_error(trained, 5, tool) < 1e-4
        assert ("not using the KV cache (it differs" in capsys.readouterr().err) != cached
        assert (tool._checked_decoder(trained) is not None) == cached

"""Attention.score_mod and .with_log_z, against attention written out for each pair of tokens."""

import pytest
import torch
from forks import DOCUMENTED, SOFTMAX_CHANGES, load_fork
from support import VOCAB, learnable_tokens, opened_trainer, run, toy_config, toy_flags, toy_settings, write_data

import train_gpt as tg
from tools.inference.inputs import model_inputs
from tools.inference.kv_cache import Decoder, cache_problem


def alibi(self, score, head, distance):
    return score - distance * 2.0 ** -(head + 1)


@pytest.mark.parametrize("paired", [False, True])
def test_each_score_gets_its_own_head_and_distance_and_a_sink_is_one_more_key(paired, monkeypatch):
    sinks = torch.tensor([0.5, -1, 2, 0])
    monkeypatch.setattr(tg.Attention, "score_mod", alibi)
    monkeypatch.setattr(tg.Attention, "with_log_z", lambda self, y, log_z: y * (log_z - sinks).sigmoid()[..., None])
    torch.manual_seed(0)
    length, stretch, window = 150, 1 + paired, 140
    q, k, v = torch.randn(3, length, 4, 8)
    flex = tg.Kernels().flex_attention(stretch * torch.tensor([0, 9, length]), stretch * length, 0, window)
    attention = tg.Attention(toy_config(heads=4), tg.Layer(paired=paired))
    sequences = [x.reshape(-1, 4 // stretch, 8) for x in (q, k, v)]
    y = attention.attend_with_changes(sequences, tg.AttentionInputs(None, None, None, flex))

    token, head = torch.arange(length).repeat_interleave(4), torch.arange(4).repeat(length)
    place, sequence = stretch * token + head // (4 // stretch), head % (4 // stretch)
    back = place[:, None] - place
    visible = (sequence[:, None] == sequence) & ((token[:, None] < 9) == (token < 9)) & (back >= 0) & (back <= window)
    scores = alibi(None, q.flatten(0, 1) @ k.flatten(0, 1).T, head[:, None], token[:, None] - token)
    weights = torch.cat((scores.masked_fill(~visible, -torch.inf), sinks[head, None]), 1).softmax(1)
    torch.testing.assert_close(y.flatten(0, 1), weights[:, :-1] @ v.flatten(0, 1), atol=1e-5, rtol=1e-4)


def test_the_kv_cache_follows_a_change_by_distance(monkeypatch):
    monkeypatch.setattr(tg.Attention, "score_mod", alibi)
    trainer = opened_trainer(toy_config(depth=3, windows=(7, 21)))
    plan = tg.validation_plan(trainer.config, 0)
    assert (
        cache_problem(Decoder(trainer.model, lambda runs: model_inputs(trainer.loader, trainer.model, plan, runs)))
        is None
    )


@pytest.mark.parametrize("name", SOFTMAX_CHANGES)
def test_the_guides_examples_export_and_generate_with_the_cache(name, tmp_path, transformers, recwarn):
    fork = load_fork(tmp_path, DOCUMENTED[name])
    assert fork.GPT(fork.make_config(toy_settings(depth=3))).blocks[0].attention.changes_softmax
    script = tmp_path / "fork.py"
    run(script, *toy_flags(data=write_data(tmp_path / "data"), depth=3, steps=4, out=tmp_path, run_id="x"))
    run("tools/export.py", tmp_path / "x", "--script", script, "--out", tmp_path / "exported")
    model = transformers.AutoModelForCausalLM.from_pretrained(tmp_path / "exported", trust_remote_code=True)
    ids = torch.tensor(learnable_tokens(0, 30) % (VOCAB - 1))[None]
    generated = model.generate(
        ids, max_new_tokens=4, min_new_tokens=4, output_logits=True, return_dict_in_generate=True
    )
    plain = model(generated.sequences[:, :-1]).logits[0, 29:]
    torch.testing.assert_close(torch.cat(generated.logits), plain, atol=1e-4, rtol=0)
    assert not [warning for warning in recwarn if "KV cache" in str(warning.message)]

"""The three mechanisms, each design decision of the loop, and the layer table."""

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from support import (
    CPU,
    VOCAB,
    batch_of,
    config_88,
    final_states,
    inputs_of,
    learnable_tokens,
    opened_trainer,
    toy_config,
)

import train_gpt as tg

TOKENS = learnable_tokens(0, 65)
LOOPS = [(gate, carry) for gate in ("add", "blend", "token") for carry in ("continue", "restart")] + [
    ("none", "continue")
]


def fresh(**settings):
    return tg.GPT(config_88(**settings), tg.Kernels(CPU))


def states(trainer, tokens=TOKENS):
    return final_states(trainer, tokens)


def closed(**settings):
    """Everything open but the loop's own parameters, which are as they start."""
    trainer = opened_trainer(config_88(**settings))
    if trainer.model.loop:
        trainer.model.loop.load_state_dict(fresh(**settings).loop.state_dict())
    return trainer


def backward(trainer):
    plan = tg.plan_step(trainer.config, 0)
    batch, ngram_rows = inputs_of(trainer, TOKENS, plan, training=True)
    trainer.model.loss(batch, plan, ngram_rows).backward()


def count(model):
    return sum(parameter.numel() for parameter in model.parameters())


@pytest.mark.parametrize(("gate", "widths"), [("add", 3), ("blend", 3), ("token", 15), ("none", 0)])
def test_one_gate_and_one_norm_serve_every_layer_and_pass(gate, widths):
    looped = fresh(loop_gate=gate, loop_layers="1-8", loop_passes=3)
    assert count(looped) - count(fresh(loop_gate="none", loop_passes=1)) == widths * 16


@pytest.mark.parametrize("gate", ["add", "blend", "token"])
def test_a_closed_gate_changes_nothing(gate):
    unlooped, plain = states(closed(loop_gate="none", loop_passes=1)), states(closed(loop_gate="none", loop_passes=3))
    assert not torch.equal(unlooped, plain)
    assert torch.equal(states(closed(loop_gate=gate, loop_passes=3, loop_carry="restart")), unlooped)
    assert torch.equal(states(closed(loop_gate=gate, loop_passes=3, loop_carry="continue")), plain)


def test_the_gate_is_tanh_and_nothing_normalises_the_sum():
    loop, q, c = fresh().loop, torch.randn(5, 16), torch.randn(5, 16)
    loop(q, c).sum().backward()
    torch.testing.assert_close(loop.gate.grad, c.sum(0))  # slope 1 at zero
    loop.gate.data[:2] = torch.tensor([1e4, -1e4])
    opened = loop(q, c)
    torch.testing.assert_close(opened[:, :2], q[:, :2] + c[:, :2] * torch.tensor([1, -1]))  # bounded
    assert torch.equal(opened[:, 2:], q[:, 2:])  # the other channels are untouched


def test_blend_can_forget_the_input():
    loop, q, c = fresh(loop_gate="blend").loop, torch.randn(5, 16), torch.randn(5, 16)
    loop.gate.data.fill_(1e4)
    torch.testing.assert_close(loop(q, c), c)


def test_the_candidate_is_mean_centred():
    loop, state = fresh().loop, torch.randn(5, 16)
    torch.testing.assert_close(loop.candidate(state + 3), F.layer_norm(state, (16,), eps=1e-5), atol=1e-5, rtol=0)


def test_theta_learns_at_once_and_the_norm_only_after_it():
    trainer = closed()
    loop = trainer.model.loop
    backward(trainer)
    assert loop.gate.grad.all()
    assert not loop.norm_weight.grad.any() and not loop.norm_bias.grad.any()
    loop.gate.data.fill_(0.1)
    backward(trainer)
    assert loop.norm_weight.grad.all() and loop.norm_bias.grad.all()


def test_the_loop_stays_float32_in_adam_groups_of_its_own():
    model = tg.GPT(config_88(loop_gate="token"), tg.Kernels(CPU, torch.bfloat16))
    for name, parameter in model.loop.named_parameters("loop"):
        group = tg.group_of(name, tg.RECORD_88.groups)
        assert parameter.dtype == torch.float32
        assert group == tg.Group(group.members, "adam", (0.9, 0.95), lr_mul=1, wd_mul=0, float32=True)
        assert all(member.startswith("loop.") for member in group.members.split())


def test_the_extra_passes_begin_at_loop_start():
    config = config_88(steps=10, loop_start=0.35, loop_passes=3)
    assert [tg.plan_step(config, step).loop_passes for step in range(5)] == [1, 1, 1, 3, 3]


@pytest.mark.parametrize("table", ["bigram", "ngram"])
@pytest.mark.parametrize(("gate", "carry"), LOOPS)
@torch.no_grad()
def test_later_tokens_never_change_earlier_logits(gate, carry, table):
    trainer = opened_trainer(config_88(loop_gate=gate, loop_carry=carry, loop_layers="2-8", set=[f"table={table}"]))
    logits = F.linear(states(trainer), trainer.model.head)
    for cut in (1, 32, 45):
        changed = np.concatenate((TOKENS[:cut], (TOKENS[cut:] + 1) % VOCAB))
        other = F.linear(states(trainer, changed), trainer.model.head)
        torch.testing.assert_close(other[:cut], logits[:cut], atol=1e-5, rtol=0)
        assert (other[cut] - logits[cut]).abs().max() > 0.01


def test_fused_micro_batches_do_not_see_each_other():
    trainer = opened_trainer(config_88(fuse=2))
    plan, runs = tg.plan_step(trainer.config, 12), [learnable_tokens(seed, 41) for seed in (1, 2)]
    (batch,) = trainer.loader.work([tg.unpacked(trainer.config, run) for run in runs], plan).batches
    torch.testing.assert_close(trainer.model(batch, plan), torch.cat([states(trainer, run) for run in runs]))


def test_smear_has_twelve_weights_no_bias_and_starts_at_zero():
    smear = fresh().smear
    assert {name: p.tolist() for name, p in smear.named_parameters()} == {"gate": [0] * 12, "scale": 0}
    assert tg.group_of("smear.gate", tg.RECORD_88.groups).lr_mul == 0.01


def test_smear_comes_before_the_norm_and_leaves_position_zero():
    trainer = opened_trainer(config_88(bigram=False))
    model, plan = trainer.model, tg.plan_step(trainer.config, 0)
    e, smear = torch.randn(6, 16), model.smear
    expected = e.clone()
    expected[1:] += smear.scale * torch.sigmoid(e[1:, :12] @ smear.gate)[:, None] * e[:-1]
    x0 = model.embed_input(batch_of(trainer, np.arange(7), plan), plan, tg.Tables(embedding=e, hashed=None), {}).x0
    torch.testing.assert_close(x0, expected / expected.square().mean(1, keepdim=True).sqrt())


def test_the_hash_tables_start_at_zero():
    assert not fresh().bigram.table.any() and not fresh(set=["table=ngram"]).ngram.table.any()


def test_a_trigram_row_depends_on_three_tokens_and_no_more():
    config, tokens = toy_config(preset=["record92"], ngram_rows=10**7), np.arange(10, 18)
    rows, other = (tg.hash_tokens(config, t)[0] for t in (tokens, np.where(tokens == 13, 99, tokens)))
    assert [np.flatnonzero(column).tolist() for column in (rows != other).T] == [[3, 4], [3, 4, 5]]


@pytest.mark.parametrize(
    ("settings", "word"), [({"smear": False}, "smear"), ({"bigram": False}, "bigram"), ({"loop_gate": "none"}, "loop")]
)
def test_switching_off_removes_the_parameters_and_leaves_the_others(settings, word):
    full, less = dict(fresh(seed=3).named_parameters()), dict(fresh(seed=3, **settings).named_parameters())
    assert set(less) == {name for name in full if word not in name} != set(full)
    assert all(torch.equal(parameter, full[name]) for name, parameter in less.items())


def test_depth_eleven_is_the_record():
    assert tg.layer_table(config_88(depth=11)) == list(tg.LAYERS_88)
    assert tg.loop_span(config_88()) == range(4, 6)


@pytest.mark.parametrize("layers", sorted(set(tg.LAYERS) - {"pr391"}))  # which has record 92's
@pytest.mark.parametrize("depth", [2, 3, 4, 6, 9, 12, 24])
def test_every_parameter_learns_at_any_depth(layers, depth):
    trainer = opened_trainer(config_88(layers=layers, depth=depth))
    backward(trainer)
    assert len(trainer.model.blocks) == depth
    assert [name for name, p in trainer.model.named_parameters() if not p.grad.any()] == ["embed"]  # still tied

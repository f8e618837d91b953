"""The loop's gates, its varying and truncated passes, and the `recurrent` preset."""

from collections import Counter
from dataclasses import replace

import numpy as np
import pytest
import torch
from support import (
    VOCAB,
    DenseExperts,
    batch_of,
    config_88,
    config_of,
    final_states,
    learnable_tokens,
    opened_trainer,
    take_steps,
    toy_config,
    trainer_of,
)

import train_gpt as tg
from looped_nanogpt.run.diagnostics import _loop_diagnostics
from looped_nanogpt.run.settings import make_config
from tools.inference.settling import settling_model

TOKENS = learnable_tokens(0, 65)


def last_plan(trainer):
    return tg.plan_step(trainer.config, trainer.config.steps)


def states(trainer, tokens=TOKENS):
    return final_states(trainer, tokens)


def gradients(trainer):
    plan = last_plan(trainer)
    trainer.model.loss(batch_of(trainer, TOKENS, plan, training=True), plan).backward()
    return {name: parameter.grad for name, parameter in trainer.model.named_parameters()}


def closed(config):
    trainer = opened_trainer(config)
    if trainer.model.loop:
        trainer.model.loop.load_state_dict(tg.GPT(trainer.config).loop.state_dict())
    return trainer


@pytest.mark.parametrize("others", [["tiny"], ["small", "record92"], ["record88", "full"]], ids="+".join)
def test_recurrent_stacks_on_any_size_and_recipe_in_any_order(others):
    base, first, last = (
        make_config({"preset": presets}) for presets in (others, ["recurrent", *others], [*others, "recurrent"])
    )
    assert first == last and (last.loop_carry, last.loop_gate) == ("restart", "add")
    faster_gate = replace(base.recipe.groups["loop_gate"], lr_mul=5)
    assert last.recipe == replace(base.recipe, groups=base.recipe.groups | {"loop_gate": faster_gate})
    loop = {name: value for name, value in vars(base).items() if name.startswith("loop_")}
    assert replace(last, **loop, recipe=base.recipe) == base


@pytest.mark.parametrize("recipe", ["record88", "record92", "pr393"])
@pytest.mark.parametrize("settings", [{}, {"loop_gate": "gru"}, {"loop_norm": "rms"}], ids=str)
def test_recurrent_starts_out_as_the_unlooped_model(recipe, settings):
    looped, plain = toy_config(preset=[recipe, "recurrent"], **settings), toy_config(preset=[recipe])
    assert torch.equal(states(closed(looped)), states(closed(plain)))


@pytest.mark.parametrize(
    ("line", "span", "carry", "backprop"),
    [
        ("", [5], "restart", 1),
        ("--depth 4", [1], "restart", 1),
        ("--depth 21", [10], "restart", 1),
        ("--set layers.5={} layers.4={} layers.5.attention=false", [4], "restart", 1),
        ("--loop-layers 2-3 --loop-backprop 2", [2, 3], "restart", 2),
        ("--loop-gate none", [4, 5], "continue", None),
        ("--preset pr393 --loop-passes 2", [4, 5], "continue", None),
        ("--preset recurrent", [4, 5], "restart", 2),
    ],
)
def test_only_a_run_that_names_nothing_gets_the_default_loop(line, span, carry, backprop):
    config = config_of(line)
    assert (list(tg.loop_span(config)), config.loop_carry, config.loop_backprop) == (span, carry, backprop)


def test_a_resumed_run_keeps_its_loop():
    saved = config_of("--preset pr393 --loop-passes 2 --fit-memory")
    assert make_config({"device": "cpu"}, saved) == saved


def test_the_default_is_pr393_for_as_long_as_its_gate_is_closed(data):
    def losses(**settings):
        return torch.stack(take_steps(trainer_of(toy_config(data=str(data), **settings)), range(8)))

    unlooped = losses(preset=["pr393"])
    assert torch.equal(losses(lr_mul=["loop_gate=0"]), unlooped)
    assert not torch.equal(losses(), unlooped)


def test_the_gru_gate_leaves_the_other_weights_and_learns_from_the_start():
    plain, with_gru = (dict(tg.GPT(config_88(loop_gate=gate)).named_parameters()) for gate in ("add", "gru"))
    assert all(torch.equal(parameter, with_gru[name]) for name, parameter in plain.items())
    trainer = closed(config_88(loop_gate="gru"))
    grads = gradients(trainer)
    assert grads["loop.gru_up"].all() and not grads["loop.gru_down"].any()
    trainer.model.loop.gru_up.data.normal_()
    assert gradients(trainer)["loop.gru_down"].all()


def test_the_gru_gate_is_the_formula():
    loop, (q, c) = opened_trainer(config_88(loop_gate="gru", depth=2)).model.loop, torch.randn(2, 5, 16)
    gate = torch.tanh(loop.gate + torch.cat((q, c), 1) @ (loop.gru_up @ loop.gru_down).T)
    torch.testing.assert_close(loop(q, c), q + gate * c)


def test_the_rms_control_keeps_the_mean_and_an_open_gate_starts_open():
    loop, state = tg.GPT(config_88(loop_norm="rms", loop_gate_init=0.5)).loop, torch.randn(5, 16) + 3
    torch.testing.assert_close(loop.candidate(state), state / state.square().mean(1, keepdim=True).sqrt())
    torch.testing.assert_close(loop(0 * state, state), np.tanh(0.5) * state)


def test_the_passes_are_a_seeded_function_of_the_step():
    def passes(seed):
        config = config_88(steps=300, loop_passes=5, loop_min_passes=3, loop_start=0.1, seed=seed)
        return [tg.plan_step(config, step).loop_passes for step in range(301)]

    drawn = passes(1)
    assert drawn == passes(1) != passes(2)
    assert drawn[:30] == [1] * 30 and drawn[-1] == 5
    assert sorted(Counter(drawn[30:])) == [3, 4, 5] and min(Counter(drawn[30:]).values()) > 60


@pytest.mark.parametrize("carry", ["restart", "continue"])
def test_truncation_keeps_the_values_and_reaches_every_parameter(carry):
    settings = dict(loop_passes=4, loop_carry=carry, loop_layers="1-2")  # a span with value embeddings
    whole, enough, cut = (opened_trainer(config_88(loop_backprop=k, **settings)) for k in (None, 4, 2))
    assert torch.equal(states(cut), states(whole))
    expected, truncated = gradients(whole), gradients(cut)
    torch.testing.assert_close(gradients(enough), expected)
    assert not torch.allclose(truncated["blocks.1.mlp.up"], expected["blocks.1.mlp.up"])
    assert all(grad.any() for grad in truncated.values())


def saved_bytes(**settings):
    trainer, sizes = opened_trainer(config_88(**settings)), {}

    def keep(tensor):
        sizes[tensor.untyped_storage().data_ptr()] = tensor.untyped_storage().nbytes()
        return tensor

    with torch.autograd.graph.saved_tensors_hooks(keep, lambda tensor: tensor):
        assert states(trainer).requires_grad
    return sum(sizes.values())


def test_with_truncation_activations_do_not_grow_with_the_passes():
    two = saved_bytes(loop_passes=2)
    assert saved_bytes(loop_passes=16, loop_backprop=2) < 1.02 * two < saved_bytes(loop_passes=16) / 2


@pytest.mark.parametrize("settings", [{"loop_gate": "gru"}, {"loop_norm": "rms", "loop_carry": "continue"}], ids=str)
def test_the_options_are_causal(settings):
    trainer = opened_trainer(toy_config(preset=["recurrent"], loop_layers="2-8", loop_passes=3, **settings))
    trainer.kernels.experts = DenseExperts().experts  # sorted, a token's rounding would depend on the later ones
    changed = np.concatenate((TOKENS[:40], (TOKENS[40:] + 1) % VOCAB))
    before, after = states(trainer), states(trainer, changed)
    assert torch.equal(after[:40], before[:40])
    assert (after[40] - before[40]).abs().max() > 0.01


@torch.no_grad()
def settled(trainer, tokens, tolerance):
    plan = last_plan(trainer)
    batch = batch_of(trainer, tokens, plan)
    model, settling = settling_model(trainer.model, batch, tolerance)
    return model(batch, plan), settling.passes_used


def test_stopping_when_settled_is_causal_and_near_the_fixed_point():
    trainer = opened_trainer(config_88(loop_carry="restart", loop_passes=30, loop_layers="2-4"))
    result, used = settled(trainer, TOKENS, 1e-3)
    assert 1 < used.min() < used.max() < 30
    torch.testing.assert_close(result, states(trainer), atol=0.02, rtol=0)
    prefix, prefix_used = settled(trainer, TOKENS[:21], 1e-3)
    assert torch.equal(prefix_used, used[:20])
    torch.testing.assert_close(prefix, result[:20], atol=1e-5, rtol=0)


def test_the_diagnostics(data):
    trainer = closed(config_88(data=str(data), loop_carry="restart", loop_passes=3))
    trainer.model.loop.gate.data[:8] = 100  # half of the channels open
    opened = dict(word.split(":") for word in _loop_diagnostics(trainer, last_plan(trainer)).split())
    assert opened["gate_spread"] == "0.500" and float(opened["loop_moves"].split(",")[1]) > 0
    trainer.model.loop.gate.data.zero_()
    shut = dict(word.split(":") for word in _loop_diagnostics(trainer, last_plan(trainer)).split())
    assert shut["loop_moves"].endswith(",0.000,0.000") and not shut["loop_moves"].startswith("0.000")
    assert len(set(shut["loop_means"].split(","))) == 1


def test_fixed_windows_and_a_loss_on_the_answers_alone():
    trainer = opened_trainer(config_88(windows=[14, 1], loss_below=10, mtp=False, depth=2))
    for plan in (tg.plan_step(trainer.config, 0), last_plan(trainer)):
        assert (plan.window_tokens, plan.attention_scale, plan.future_weights) == ({"short": 14, "long": 1}, 0.1, (1,))
    (targets,) = batch_of(trainer, np.array([50, 9, 10, 0]), plan).targets
    assert targets.weights.tolist() == [[1], [0], [1]]

"""Can a step be a CUDA graph? Recorded steps are replayed on the CPU through a whole schedule."""

import numpy as np
import pytest
import tape
import torch
from forks import after, load_fork
from support import CPU, TOY

import train_gpt as tg

FAST = dict(preset=["fast"], ngram=True, candidates=(48, 64, 96), loop_passes=2, loop_gate="add", loop_start=0.5)
RECORD92 = dict(preset=["record92"], candidates=(48, 64, 96), long_documents="cut")


def trained(module, data, monkeypatch, replay, between_steps=lambda trainer, plan: None, **settings):
    """All the weights after a run, and its trainer."""
    monkeypatch.setattr(module._Replays, "capture", tape.capture)
    config = module.make_config(TOY | dict(compile=False, data=str(data), repeat_data=True, depth=4, fuse=4) | settings)
    fp8 = dict(dtype=torch.bfloat16, fp8_layers=True) if config.fp8_layers else {}  # whose scales change as it trains
    kernels = module.Kernels(CPU, cuda_graphs=True, **fp8)
    trainer = module.Trainer(config, module.World(CPU), kernels, np.arange(config.padded_vocab) // 2 - 1)
    if replay:
        trainer.warm_up()
    plans = [module.plan_step(config, step) for step in range(config.steps)]
    for plan, work, _ in trainer.loader.training(plans, module.Position()):
        between_steps(trainer, plan)
        trainer.step(work, plan)
    return torch.cat([parameter.detach().flatten() for parameter in trainer.model.parameters()]), trainer


@pytest.mark.parametrize("settings", [{"long_documents": "cut"}, FAST, RECORD92], ids=["recipe", "fast", "record92"])
def test_a_replayed_run_ends_on_the_same_bits(settings, data, monkeypatch):
    expected, _ = trained(tg, data, monkeypatch, False, steps=21, **settings)
    weights, trainer = trained(tg, data, monkeypatch, True, steps=21, **settings)
    assert trainer.notes == []
    tapes = [replay.__self__ for _, replay, _ in trainer._fast_forward_backward.replays.graphs.values()]
    assert sum(one.plays - 1 for one in tapes) > 30  # of 42 forward passes; any others were recorded anew
    assert torch.equal(weights, expected)


def test_a_planted_stale_value_shows(data, tmp_path, monkeypatch):
    """The model reads a number that is neither in the batch nor in the plan."""
    fork = load_fork(
        tmp_path,
        [("        x0 = rms(e)\n", "        x0 = GAIN * rms(e)\n"), after("GPT2_VOCAB = 50257\n", "GAIN = 1\n")],
    )

    def anneal(trainer, plan):
        fork.GAIN = 1 + plan.step / 100

    expected, _ = trained(fork, data, monkeypatch, False, anneal)
    weights, trainer = trained(fork, data, monkeypatch, True, anneal)
    assert trainer.notes == [] and not torch.allclose(weights, expected, atol=1e-3)


ANCHOR = "        loss = states.new_zeros((), dtype=torch.float32)\n"
FORKS = {  # the auxiliary loss, and why it cannot be captured, if so
    "scalars of the plan": ("(plan.lr + plan.step / 10 + plan.future_weights[-1]) * states.sum()", None),
    "a branch on the step": ("states.sum() * (1 if plan.step % 2 else 2)", "read back during a capture"),
    "an attribute": ("states.sum() * getattr(self, 'gain', 0.0)", "an attribute of the model changes"),
}


@pytest.mark.parametrize("name", FORKS)
def test_what_a_fork_varies_by_step_is_followed_or_falls_back(name, data, tmp_path, monkeypatch):
    term, reason = FORKS[name]
    fork = load_fork(tmp_path, [(ANCHOR, f"        loss = {term}\n")])

    def anneal(trainer, plan):
        if name == "an attribute":
            trainer.model.gain = plan.step / 10

    expected, _ = trained(fork, data, monkeypatch, False, anneal, depth=2)
    weights, trainer = trained(fork, data, monkeypatch, True, anneal, depth=2)
    assert torch.equal(weights, expected)
    assert [reason in note and note.startswith("not using CUDA graphs") for note in trainer.notes] == [True] * bool(
        reason
    )


def test_a_replay_that_computes_something_else_is_dropped(data, monkeypatch):
    monkeypatch.setattr(tape.Tape, "replay", lambda self: None)
    _, trainer = trained(tg, data, monkeypatch, True, depth=2)
    assert trainer._fast_forward_backward.replays is None
    assert trainer.notes[0].startswith("not using CUDA graphs (a replay differs")

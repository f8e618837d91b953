"""Can a step be a CUDA graph? Recorded steps are replayed on the CPU through a whole schedule."""

import pytest
import tape
import torch
from forks import BUFFERS, after, load_fork
from support import CPU, LOOPED_88, STOCK, toy_settings, trainer_of

import train_gpt as tg
from looped_nanogpt.run.data import scheduled_tokens
from looped_nanogpt.speed.graphs import Replays

LATE_LOOP = dict(set=["table=ngram"], loop_passes=2, loop_gate="add", loop_start=0.5)
RECORD92 = dict(preset=["record92"], candidates=(48, 64, 96), long_documents="cut")


def trained(module, data, monkeypatch, replay, between_steps=lambda trainer, plan: None, **settings):
    """All the weights after a run, and its trainer."""
    monkeypatch.setattr(module.Replays, "capture", tape.capture)
    if "preset" not in settings:  # without their Triton kernels, the pointer and the experts read values back
        settings = LOOPED_88 | settings
    config = module.make_config(toy_settings(**dict(data=str(data), repeat_data=True, depth=4, fuse=4) | settings))
    fp8 = dict(dtype=torch.bfloat16, fp8_layers=True) if config.fp8_layers else {}  # whose scales change as it trains
    trainer = trainer_of(config, module.FastKernels(CPU, cuda_graphs=True, **fp8), module)
    if replay:
        trainer.warm_up()
    plans = [module.plan_step(config, step) for step in range(config.steps)]
    for plan, work, _ in trainer.loader.training(plans, module.Position()):
        between_steps(trainer, plan)
        trainer.step(work, plan)
    return torch.cat([parameter.detach().flatten() for parameter in trainer.model.parameters()]), trainer


@pytest.mark.parametrize(
    "settings", [{"long_documents": "cut"}, LATE_LOOP, RECORD92], ids=["recipe", "loop", "record92"]
)
def test_a_replayed_run_ends_on_the_same_bits(settings, data, monkeypatch):
    expected, _ = trained(STOCK, data, monkeypatch, False, steps=21, **settings)
    weights, trainer = trained(STOCK, data, monkeypatch, True, steps=21, **settings)
    assert trainer.notes == []
    tapes = [replay.__self__ for replay, _ in trainer.graphed_forward_backward.replays.graphs.values()]
    assert sum(one.plays - 1 for one in tapes) > 30  # of 42 forward passes; any others were recorded anew
    assert torch.equal(weights, expected)


def test_a_planted_stale_value_shows(data, tmp_path, monkeypatch):
    """The model reads a number that is neither in the batch nor in the plan."""
    fork = load_fork(
        tmp_path,
        [("bare_x0 = rms(e)\n", "bare_x0 = GAIN * rms(e)\n"), after("GPT2_VOCAB = 50257\n", "GAIN = 1\n")],
    )

    def anneal(trainer, plan):
        fork.script.GAIN = 1 + plan.step / 100

    expected, _ = trained(fork, data, monkeypatch, False, anneal, depth=2)
    weights, trainer = trained(fork, data, monkeypatch, True, anneal, depth=2)
    assert trainer.notes == [] and not torch.allclose(weights, expected, atol=1e-3)


def test_a_forks_buffer_is_moved_by_each_replay_and_by_no_capture(data, tmp_path, monkeypatch):
    _, trainer = trained(load_fork(tmp_path, BUFFERS), data, monkeypatch, True, depth=2)
    assert trainer.notes == [] and trainer.graphed_forward_backward.replays.graphs
    assert trainer.model.tokens_seen.item() == scheduled_tokens(trainer.config)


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


@pytest.mark.parametrize("fails", [False, True], ids=["works", "fails"])
def test_a_shape_first_met_in_mid_run_runs_plainly_before_its_capture(fails, data, monkeypatch):
    """Its first pass may compile, which a capture forbids. If the capture fails anyway, the step goes on without."""
    expected, _ = trained(STOCK, data, monkeypatch, False, depth=2)
    kinds, forward_backward = tg.kinds_of_step, tg.Trainer.forward_backward
    monkeypatch.setattr(tg, "kinds_of_step", lambda config: kinds(config)[:1])  # warm-up meets only the first stage
    events = []

    def watched_pass(trainer, batch, plan, ngram_rows):
        if plan.stage == 1:
            events.append("pass")
        return forward_backward(trainer, batch, plan, ngram_rows)

    def late_capture(replays, work):
        events.append("capture")
        if fails:
            raise RuntimeError("operation not permitted when stream is capturing")
        return tape.capture(replays, work)

    def watch(trainer, plan):
        if plan.stage == 1:
            monkeypatch.setattr(Replays, "capture", late_capture)

    monkeypatch.setattr(tg.Trainer, "forward_backward", watched_pass)
    weights, trainer = trained(STOCK, data, monkeypatch, True, watch, depth=2)
    assert torch.equal(weights, expected)
    assert events[:3] == ["pass", "capture", "pass"]
    if fails:
        (note,) = trainer.notes
        assert note.startswith("not using CUDA graphs (RuntimeError: operation not") and "--no-cuda-graphs" in note
        assert events.count("capture") == 1 and not trainer.kernels.cuda_graphs
    else:
        assert trainer.notes == [] and events.count("pass") < 6  # of that stage's six; the others were replays


def test_a_replay_that_computes_something_else_is_dropped(data, monkeypatch):
    monkeypatch.setattr(tape.Tape, "replay", lambda self: None)
    _, trainer = trained(STOCK, data, monkeypatch, True, depth=2)
    assert trainer.graphed_forward_backward.replays is None
    assert trainer.notes[0].startswith("not using CUDA graphs (a replay differs")

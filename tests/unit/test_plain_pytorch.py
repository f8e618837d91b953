"""The model is an ordinary nn.Module, and what stands in for its loss gives what autograd gives."""

import re

import pytest
import torch
from forks import PAGE, write_fork
from support import batch_of, config_88, learnable_tokens, opened_trainer, patch_everywhere, run

import train_gpt as tg
from looped_nanogpt.speed.fast import FastKernels

TOKENS = learnable_tokens(0, 65)


def test_the_pages_example_trains_under_adamw():
    names = {}
    exec(re.findall(r"```python\n(.*?)```", PAGE, re.DOTALL)[-1], names)
    assert names["losses"][-1] < 0.8 * names["losses"][0]


def test_the_pages_way_to_import_a_fork_builds_the_package_on_it(tmp_path):
    write_fork(tmp_path).rename(tmp_path / "my_fork.py")
    example = re.findall(r"```python\n(.*?)```", PAGE, re.DOTALL)[0]
    (tmp_path / "user.py").write_text(example + "assert issubclass(FastTrainer, my_fork.Trainer)\n")
    run(tmp_path / "user.py")


def test_building_a_model_leaves_the_random_generator_alone():
    torch.manual_seed(5)
    before = torch.get_rng_state()
    first = opened_trainer(config_88(depth=2)).model
    assert torch.equal(torch.get_rng_state(), before)
    torch.manual_seed(6)
    assert torch.equal(opened_trainer(config_88(depth=2)).model.head, first.head)


def test_our_optimizer_works_after_zero_grad():
    weights = []
    for clear in (False, True):
        trainer = opened_trainer(config_88(depth=2))
        plan = tg.plan_step(trainer.config, 1)
        batch = batch_of(trainer, TOKENS, plan, training=True)
        if clear:
            trainer.model.loss(batch, plan).backward()
        loss = trainer.model.loss(batch, plan)
        if clear:
            trainer.model.zero_grad()
        loss.backward()
        trainer.optimizer.step(plan)
        weights.append(trainer.model.state_dict())
    torch.testing.assert_close(*weights)


def masked_padding(logits, ids, weights, stock=tg.lm_loss):
    return stock(logits.masked_fill(torch.arange(logits.shape[1]) >= 1000, -1e4), ids, weights)


def ignored_starts(logits, ids, weights, stock=tg.lm_loss):
    return stock(logits, ids, weights * (ids != 999))


def faint_z_loss(logits, ids, weights, stock=tg.lm_loss):
    return stock(logits, ids, weights) + 1e-8 * logits.logsumexp(1).square()


CHANGES = {
    "none": {},
    "constant": {"CAP_SHIFT": 2.0},
    "shifted curve": {"softcap": lambda logits, cap: cap * torch.sigmoid((logits + 3) / 7.5)},
    "tanh": {"softcap": lambda logits, cap: cap * torch.tanh(logits / 15)},
    **{change.__name__: {"lm_loss": change} for change in (masked_padding, ignored_starts, faint_z_loss)},
}


@pytest.mark.parametrize("reduce", [torch.sum, lambda x: 0.3 * x.sum(), lambda x: x[::2].mean()], ids="abc")
@pytest.mark.parametrize("change", CHANGES)
def test_the_stand_in_for_the_loss_has_autograds_gradients(change, reduce, monkeypatch):
    for name, value in CHANGES[change].items():
        patch_everywhere(monkeypatch, name, value)
    monkeypatch.setattr(FastKernels, "_chunk_rows", lambda *args, **named: 24)
    trainer = opened_trainer(config_88(depth=2, vocab_size=1000, softcap=15.0))
    assert ("fused training loss" in trainer.model.kernels.summary()) == (change not in ("none", "constant"))
    (targets,) = batch_of(trainer, TOKENS, tg.plan_step(trainer.config, 0), training=True).targets
    states = (5 * torch.randn(64, 16)).requires_grad_()
    model, results = trainer.model, []
    for losses in (trainer.kernels.train_losses(model, states, targets), model.train_losses(states, targets)):
        results.append([losses, *torch.autograd.grad(reduce(losses), (states, model.head))])
    torch.testing.assert_close(*results, atol=1e-4, rtol=1e-4)


@pytest.mark.parametrize("reduce", [torch.sum, lambda x: x[::2].mean()], ids="ab")
def test_the_sampled_loss_has_autograds_gradients(reduce):
    model = opened_trainer(config_88(depth=2, vocab_size=1000)).model
    torch.manual_seed(0)
    targets = tg.Targets(torch.randint(48, (64, 4)), torch.rand(64, 4), candidates=torch.arange(5, 965, 20))
    states = (5 * torch.randn(64, 16)).requires_grad_()
    expected = torch.autograd.grad(reduce(model.train_losses(states, targets)), (states, model.head))
    reduce(model.kernels.train_losses(model, states, targets)).backward()
    torch.testing.assert_close((states.grad, model.head.grad), expected, atol=1e-4, rtol=1e-4)


def test_a_softcap_too_large_for_the_fused_loss_runs_without_it():
    trainer = opened_trainer(config_88(depth=2, softcap=400.0), spread=3)
    plan = tg.plan_step(trainer.config, 0)
    assert trainer.model.loss(batch_of(trainer, TOKENS, plan, training=True), plan).isfinite()
    assert "softcap up to 100" in trainer.model.kernels.summary()

"""The C kernels against the script's definitions, and the weighted softmax against the full one."""

import numpy as np
import pytest
import torch
from forks import load_fork
from support import CPU, batch_of, learnable_tokens, opened_trainer, toy_config, toy_settings

import train_gpt as tg
from looped_nanogpt.common import relative_error
from looped_nanogpt.kernels import cpu
from looped_nanogpt.speed import trials
from looped_nanogpt.speed.choice import select_kernels
from looped_nanogpt.speed.fast import FastKernels


def both_ways(exercise, *args, dtype=torch.float32):
    return [trials._outputs(exercise, FastKernels(CPU, dtype, c_kernels=on), *args) for on in (True, False)]


@pytest.mark.parametrize("width", [4, 16, 40, 128])
@pytest.mark.parametrize("size", [1, 30])
@pytest.mark.parametrize("exercise", [trials._exercise_attention, trials._exercise_pointer])
def test_attention_and_the_pointer_agree_with_their_definitions(exercise, width, size):
    got = trials._outputs(exercise, FastKernels(CPU, c_kernels=True), width, size)
    assert relative_error(got, trials._outputs(exercise, tg.Kernels(), width, size)) < 1e-4


@pytest.mark.parametrize("window", [0, 1, 63, 64, 1000])
def test_attention_takes_any_window_and_narrow_keys(window):
    torch.manual_seed(window)
    inputs = [torch.randn(150, 3, width, requires_grad=True) for width in (12, 12, 24)]
    documents = torch.tensor([0, 1, 130, 150, 150], dtype=torch.int32), 150, 129, window
    grad = torch.randn(150, 3, 24)
    results = []
    for kernels in (FastKernels(CPU, c_kernels=True), tg.Kernels()):
        y = kernels.attention(*documents)(*inputs)
        results.append((y, *torch.autograd.grad(y, inputs, grad)))
    torch.testing.assert_close(*results, atol=5e-5, rtol=1e-4)


@pytest.mark.parametrize(("dtype", "tolerance"), [(torch.float32, 2e-5), (torch.bfloat16, 1e-2)])
def test_the_loss_and_adam_agree_with_torchs(dtype, tolerance):
    assert relative_error(*both_ways(trials._exercise_head, 8, dtype=dtype)) < tolerance
    assert relative_error(*both_ways(trials._exercise_adam, tg.Config(adam_lr=1), dtype=dtype)) < tolerance


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_extreme_logits_are_capped_and_a_nan_stays(dtype):
    logits = torch.zeros(3, 16, dtype=dtype)
    logits[0, :4] = torch.tensor([1e30, -1e30, torch.inf, -torch.inf])
    logits[1, 0] = torch.nan
    expected = (tg.softcap(logits, 100.0) - 50).exp().sum(1, keepdim=True)
    torch.testing.assert_close(cpu.sweep_logits(logits, 100.0), expected, rtol=1e-4, atol=0, equal_nan=True)


def test_without_a_compiler_the_run_says_so_and_goes_on(tmp_path, monkeypatch):
    monkeypatch.setenv("CC", "no-such-compiler")
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path))
    monkeypatch.setattr(cpu, "library", cpu.library.__wrapped__)
    kernels = select_kernels(toy_config(), CPU)
    assert not kernels.c_kernels and "not using the C kernels" in kernels.summary()


def test_a_forks_adam_runs_as_written_and_keeps_the_other_kernels(tmp_path):
    fork = load_fork(tmp_path, [("mean / (variance.sqrt() + 1e-10)", "mean / (variance.sqrt() + 1.0)")])
    config = fork.make_config(toy_settings(depth=2))
    kernels = fork.select_kernels(config, CPU)
    kernels.adapt_to(fork.GPT(config, kernels))
    assert kernels.c_kernels and kernels.compiled(fork.adam_step) is fork.adam_step
    assert "not using Adam in C (adam_step has changed)" in kernels.summary()


def test_weighted_negatives_sum_to_the_full_softmax_on_average():
    config = toy_config(vocab_size=1000, candidates=(64, 128, 256), weighted_negatives=True)
    random = np.random.RandomState(0)
    odds, commonest, targets = random.rand(1024), random.permutation(1024), random.randint(1000, size=20)
    sums = []
    for draw in range(2000):
        candidates, stands_for = tg.weighted_candidates(config, targets, 64, commonest, draw)
        assert len(candidates) == 64 and stands_for.sum() == 1024
        assert (stands_for[np.isin(candidates, [*targets, 1000])] == 1).sum() == len({*targets}) + 1
        sums.append(odds[candidates] @ stands_for)
    assert np.mean(sums) == pytest.approx(odds.sum(), rel=0.01)


@pytest.mark.parametrize("c_kernels", [False, True])
def test_the_fused_loss_weighs_its_negatives_as_the_script_does(c_kernels):
    config = toy_config(depth=2, candidates=(64, 64, 96), weighted_negatives=True)
    trainer = opened_trainer(config, FastKernels(CPU, c_kernels=c_kernels))
    plan = tg.plan_step(config, 0)
    micro = tg.unpacked(config, learnable_tokens(0, 33))
    candidates, stands_for = tg.weighted_candidates(config, micro.targets, 64, np.arange(256), draw=0)
    targets = trainer.loader.targets([micro._replace(candidates=candidates, stands_for=stands_for)], plan)
    targets = targets._replace(copy_mass=torch.rand(32, 2) / 2)
    states = torch.randn(32, config.dim, requires_grad=True)
    results = []
    for kernels in (trainer.kernels, tg.Kernels()):
        losses = kernels.train_losses(trainer.model, states, targets)
        results.append((losses, *torch.autograd.grad(losses.sum(), states)))
    assert relative_error(*results) < 1e-4
    assert batch_of(trainer, learnable_tokens(0, 33), plan).targets[0].stands_for is None  # validation has them all

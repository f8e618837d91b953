"""Each kernel against the plain formula, on the CPU."""

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from forks import DOCUMENTED, after, load_fork
from support import CPU, batch_of, learnable_tokens, loss_inputs, opened_trainer, toy_config
from torch.utils._python_dispatch import TorchDispatchMode

import train_gpt as tg


def relative_error(got, expected):
    return ((got.float() - expected.float()).norm() / expected.float().norm()).item()


@pytest.mark.parametrize(("length", "window"), [(1, 4), (31, 1), (64, 16), (150, 33), (150, 1000)])
def test_blocked_attention_equals_dense_attention(length, window):
    torch.manual_seed(length)
    q, k, v = (torch.randn(length, 2, 8, requires_grad=True) for _ in range(3))
    documents = torch.tensor(sorted({0, length // 7, length // 7 + 1, length}), dtype=torch.int32)
    got = tg.blocked_attention(documents, length, int(documents.diff().max()), window, 0.3)(q, k, v)
    at = torch.arange(length)
    document, back = (at[:, None] >= documents).sum(1), at[:, None] - at
    seen = (document[:, None] == document) & (back >= 0) & (back <= window)
    scores = (0.3 * torch.einsum("ihd,jhd->hij", q, k)).masked_fill(~seen, -torch.inf)
    expected = torch.einsum("hij,jhd->ihd", scores.softmax(-1), v)
    torch.testing.assert_close(got, expected)
    torch.testing.assert_close(*(torch.autograd.grad(y.square().sum(), (q, k, v)) for y in (got, expected)))


def textbook_loss(logits, ids, weights):
    logits = logits.double().requires_grad_()
    losses = -(weights * (23 * torch.sigmoid((logits + 5) / 7.5)).log_softmax(1).gather(1, ids)).sum(1)
    return losses.detach().float(), torch.autograd.grad(losses.sum(), logits)[0].float()


@pytest.mark.parametrize("polynomial", [False, True])
def test_plain_loss_equals_autograd(polynomial, monkeypatch):
    monkeypatch.setattr(torch.compiler, "is_compiling", lambda: polynomial)
    logits, ids, weights = loss_inputs(9, 1000, 4)
    expected = textbook_loss(logits, ids, weights)
    torch.testing.assert_close(tg.validation_loss(logits, ids, weights), expected[0], atol=1e-4, rtol=0)
    losses, factor = tg.plain_loss(logits, ids, weights, tg.Kernels(CPU))
    torch.testing.assert_close((losses, logits * factor), expected, atol=1e-4, rtol=0)


def loss_and_gradients(config, kernels, candidates=None):
    trainer, plan = opened_trainer(config, kernels, spread=0.05), tg.plan_step(config, 0)
    micro = tg.unpacked(config, learnable_tokens(0, 129, config.vocab_size))._replace(candidates=candidates)
    losses = trainer.model.losses(trainer.loader.work([micro], plan, training=True).batches[0], plan)
    return losses, {name: p.grad for name, p in trainer.model.named_parameters() if p.grad.any()}


@pytest.mark.parametrize(("fp8", "loss_bound", "grad_bound"), [(False, 0.001, 0.04), (True, 0.003, 0.15)])
def test_low_precision_stays_near_float32(fp8, loss_bound, grad_bound):
    config = toy_config(head_dim=16, depth=4, vocab_size=1024)
    exact_losses, exact = loss_and_gradients(config, tg.Kernels(CPU))
    losses, grads = loss_and_gradients(config, tg.Kernels(CPU, torch.bfloat16, fp8=fp8))
    assert 0 < relative_error(losses, exact_losses) < loss_bound
    assert max(relative_error(grads[name], exact[name]) for name in exact if tg.is_large(name)) < grad_bound


def test_fp8_casts_saturate():
    assert tg.to_fp8(torch.tensor([1e6, -1e6]), 1.0).float().tolist() == [448, -448]
    assert tg.to_fp8(torch.tensor([1e9]), 1.0, torch.float8_e5m2).float().tolist() == [57344]


def test_sampling_the_whole_vocabulary_is_the_full_softmax():
    config = toy_config(depth=3)
    shuffled = np.random.RandomState(0).permutation(config.padded_vocab)
    torch.testing.assert_close(*(loss_and_gradients(config, None, c) for c in (shuffled, None)), atol=1e-4, rtol=1e-4)


def test_a_sampled_loss_runs_over_the_candidates_and_drops_prefixes_outside_them():
    config, tokens = toy_config(depth=3), np.array([7, 40, 19, 40, 90])
    trainer, plan = opened_trainer(config), tg.plan_step(config, 0)._replace(future_weights=(1,), prefix_weight=0.5)
    candidates = np.array([3, 19, 40, 90])  # the prefix of 40 is 19; those of 19 and 90 are absent
    batch = trainer.loader.work([tg.unpacked(config, tokens)._replace(candidates=candidates)], plan, True).batches[0]
    log_p = (23 * tg.squash(F.linear(trainer.model(batch, plan), trainer.model.head[candidates]))).log_softmax(1)
    expected = -log_p[range(4), [2, 1, 2, 3]] - 0.5 * log_p[:, 1] * torch.tensor([1, 0, 1, 0])
    torch.testing.assert_close(trainer.model.losses(batch, plan), expected)


def test_a_kernel_that_fails_or_disagrees_is_passed_over_with_the_reason():
    def wider(documents, length, longest, window, scale):
        return tg.blocked_attention(documents, length, longest, window + 1, scale)

    kernels = tg.Kernels(CPU, torch.bfloat16)
    assert not tg.adopt(kernels, "wider", lambda k: tg.exercise_attention(k, 16), 0.03, attention=wider)
    tg.adopt_flash_attention(kernels, 16, hopper=False)  # it has no CPU kernel
    assert kernels.attention is tg.blocked_attention
    assert "not using wider (it differs" in kernels.summary()
    assert "not using torch's flash attention (NotImplementedError" in kernels.summary()
    assert tg.adopt(kernels, "FP8", tg.exercise_fp8, 0.15, fp8=True) and kernels.fp8


def test_when_the_plain_kernel_fails_the_cpu_judges_the_fast_one():
    def broken(*args):
        raise RuntimeError("no kernel image")

    def exercise(kernels):
        return tg.exercise_attention(kernels, 16)

    kernels = tg.Kernels(CPU, attention=broken)
    with pytest.raises(tg.UsageError, match="the plain way fails on this device .*no kernel image"):
        tg.adopt(kernels, "flash", exercise, 0.03, attention=tg.flash_attention)
    assert tg.adopt(kernels, "good", exercise, 0.03, attention=tg.blocked_attention)
    assert kernels.attention is tg.blocked_attention and "good was checked against the CPU" in kernels.summary()


def test_ranks_keep_only_the_kernels_that_all_have(monkeypatch):
    def with_a_rank_that_lacks_fp8(self, lacks):
        lacks[1] = lacks[0]
        lacks[1, 1 + list(tg._OPTIONS).index("fp8")] = 1
        return lacks

    monkeypatch.setattr(tg.World, "sum", with_a_rank_that_lacks_fp8)
    kernels = tg.Kernels(CPU, torch.bfloat16, fp8=True, triton=True)
    tg._agree_on_kernels(kernels, tg.World(CPU, 0, 2))
    assert kernels.triton and not kernels.fp8 and "not using FP8 (rank 1 cannot" in kernels.summary()


@pytest.mark.parametrize(
    ("settings", "clipped"),
    [
        ({}, True), ({"preset": ["full", "record88"]}, True), ({"preset": ["tiny"]}, False),
        ({"preset": ["small"]}, False),
        ({"lr_mul": ["head=2"]}, False), ({"wd_mul": ["head=0"]}, False), ({"adam_lr": 0.02}, False),
        ({"steps": 9999}, False),
    ],
)  # fmt: skip
def test_only_the_records_own_head_is_clipped_in_fp8(settings, clipped):
    config = tg.make_config({"preset": ["full"], "precision": "fp8", "compile": False} | settings)
    kernels = tg.select_kernels(config, CPU)
    head, _, scale = tg._head_to_fp8(torch.tensor([[4.8, -0.8]]), kernels.clip_fp8_head)
    assert (head.float() * scale).tolist() == [pytest.approx([1.6 if clipped else 4.8, -0.8], rel=0.04)]
    assert ("clipped at 1.6" in kernels.summary()) == clipped


@pytest.mark.parametrize(("recipe", "kept"), [("record88", False), ("record92", True)])
def test_record_92_keeps_smaller_logit_gradients_in_fp8(recipe, kept):
    """e5m2 rounds to zero what is under 2^-17 of the scale: 1.3e-8 in record 88, and 1.6e-9 in record 92."""
    config = tg.make_config({"preset": ["full", recipe], "precision": "fp8", "compile": False})
    head = torch.zeros(16, 16).bfloat16()
    head.grad = torch.zeros_like(head)
    weights = torch.full((16, 1), 1e-8)  # the target's logit then has a gradient of 15/16 * 0.687 times this
    targets = tg.Targets(torch.zeros(16, 1, dtype=torch.int64), weights, None)
    tg.select_kernels(config, CPU).learn(torch.ones(16, 16).bfloat16(), head, targets)
    assert head.grad[0, 0].item() == pytest.approx(-16 * 6.44e-9 if kept else 0, rel=0.15, abs=0)


def test_the_fp8_loss_holds_with_a_large_head():
    torch.manual_seed(0)
    x, head = torch.randn(64, 32).bfloat16(), (2 * torch.randn(256, 32)).bfloat16()
    head.grad, targets = torch.zeros_like(head), tg.Targets(torch.randint(256, (64, 1)), torch.ones(64, 1), None)
    ((exact, _),), ((losses, _),) = (
        tg.Kernels(CPU, torch.bfloat16, fp8=f).learn(x, head, targets) for f in (False, True)
    )
    assert relative_error(losses, exact) < 0.03  # clipped at 1.6, it is 0.15


MLP_EDITS = {
    "none": [],
    "SwiGLU": DOCUMENTED["A SwiGLU"],
    "a far clamp": [("F.relu(hidden).square()\n", "F.relu(hidden).square().clamp(max=1e4)\n")],
    "a statistic": [after("        hidden = F.relu(hidden).square()\n", "        self.activity = hidden.mean()\n")],
    "dropout": [("return hidden @ self.down", "return F.dropout(hidden, 0.01, self.training) @ self.down")],
}


@pytest.mark.parametrize("edit", MLP_EDITS)
def test_only_the_stock_mlp_is_fused(edit, tmp_path):
    fork = load_fork(tmp_path, MLP_EDITS[edit])
    assert fork._is_stock_mlp(fork.MLP(16, fork.Kernels(CPU))) == (edit == "none")


class LargestTensor(TorchDispatchMode):
    largest = 0

    def __torch_dispatch__(self, function, types, args=(), kwargs=None):
        result = function(*args, **(kwargs or {}))
        if isinstance(result, torch.Tensor):
            self.largest = max(self.largest, result.untyped_storage().nbytes())
        return result


def test_no_tensor_is_tokens_by_tokens_or_tokens_by_vocabulary():
    trainer = opened_trainer(toy_config(depth=2, vocab_size=50257))
    plan, tokens = tg.plan_step(trainer.config, 11), np.arange(8193)
    with LargestTensor() as seen:
        trainer.model.losses(batch_of(trainer, tokens, plan, training=True), plan)
    assert seen.largest < 8192 * 8192

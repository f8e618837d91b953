"""Each kernel against the plain formula, on the CPU."""

import sys
from unittest import mock

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from forks import DOCUMENTED, after, load_fork
from support import CPU, config_88, inputs_of, learnable_tokens, loss_inputs, opened_trainer, toy_config
from torch.utils._python_dispatch import TorchDispatchMode

import train_gpt as tg
from looped_nanogpt.kernels.attention import blocked_attention
from looped_nanogpt.kernels.fp8 import head_to_fp8, to_fp8
from looped_nanogpt.kernels.loss import plain_loss, validation_loss
from looped_nanogpt.run.settings import make_config
from looped_nanogpt.source import full_source
from looped_nanogpt.speed.choice import agree_on_kernels, select_kernels
from looped_nanogpt.speed.fast import OPTION_NAMES, FastKernels
from looped_nanogpt.speed.trials import adopt

LARGE = "q", "k", "v", "o", "up", "down", "head", "embed", "value_embed", "table"


def relative_error(got, expected):
    return ((got.float() - expected.float()).norm() / expected.float().norm()).item()


@pytest.mark.parametrize(("length", "window"), [(1, 4), (31, 1), (64, 16), (150, 33), (150, 1000)])
@pytest.mark.parametrize("kernels", [tg.Kernels(), FastKernels(CPU)], ids=["definition", "blocked"])
def test_attention_equals_dense_attention(kernels, length, window):
    torch.manual_seed(length)
    q, k, v = (torch.randn(length, 2, 8, requires_grad=True) for _ in range(3))
    cu_seqlens = torch.tensor(sorted({0, length // 7, length // 7 + 1, length}), dtype=torch.int32)
    got = kernels.attention(cu_seqlens, length, int(cu_seqlens.diff().max()), window)(0.3 * q, k, v)
    at = torch.arange(length)
    document, back = (at[:, None] >= cu_seqlens).sum(1), at[:, None] - at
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
    arguments = logits, tg.Targets(ids, weights, None), FastKernels(CPU), 23
    torch.testing.assert_close(validation_loss(*arguments), expected[0], atol=1e-4, rtol=0)
    losses, factor, _ = plain_loss(*arguments)
    torch.testing.assert_close((losses, logits * factor), expected, atol=1e-4, rtol=0)


def train_losses(model, batch, plan):
    return model.kernels.train_losses(model, model(batch, plan), *batch.targets)


def loss_and_gradients(config, kernels, candidates=None):
    trainer, plan = opened_trainer(config, kernels, spread=0.05), tg.plan_step(config, 0)
    micro = tg.unpacked(config, learnable_tokens(0, 129, config.vocab_size))._replace(candidates=candidates)
    losses = train_losses(trainer.model, trainer.loader.work([micro], plan, training=True).batches[0], plan)
    losses.sum().backward()
    return losses, {name: p.grad for name, p in trainer.model.named_parameters() if p.grad.any()}


@pytest.mark.parametrize(("fp8", "loss_bound", "grad_bound"), [(False, 0.001, 0.04), (True, 0.003, 0.15)])
def test_low_precision_stays_near_float32(fp8, loss_bound, grad_bound):
    config = config_88(head_dim=16, depth=4, vocab_size=1024)
    exact_losses, exact = loss_and_gradients(config, FastKernels(CPU))
    losses, grads = loss_and_gradients(config, FastKernels(CPU, torch.bfloat16, fp8=fp8))
    assert 0 < relative_error(losses, exact_losses) < loss_bound
    large = [name for name in exact if name.rpartition(".")[2] in LARGE]
    assert max(relative_error(grads[name], exact[name]) for name in large) < grad_bound


def test_fp8_casts_saturate():
    assert to_fp8(torch.tensor([1e6, -1e6]), 1.0).float().tolist() == [448, -448]
    assert to_fp8(torch.tensor([1e9]), 1.0, torch.float8_e5m2).float().tolist() == [57344]


def test_sampling_the_whole_vocabulary_is_the_full_softmax():
    config = config_88(depth=3)
    shuffled = np.random.RandomState(0).permutation(config.padded_vocab)
    torch.testing.assert_close(*(loss_and_gradients(config, None, c) for c in (shuffled, None)), atol=1e-4, rtol=1e-4)


def test_a_sampled_loss_runs_over_the_candidates_and_drops_prefixes_outside_them():
    config, tokens = config_88(depth=3), np.array([7, 40, 19, 40, 90])
    trainer, plan = opened_trainer(config), tg.plan_step(config, 0)._replace(future_weights=(1,), prefix_weight=0.5)
    candidates = np.array([3, 19, 40, 90])  # the prefix of 40 is 19; those of 19 and 90 are absent
    batch = trainer.loader.work([tg.unpacked(config, tokens)._replace(candidates=candidates)], plan, True).batches[0]
    log_p = tg.softcap(F.linear(trainer.model(batch, plan), trainer.model.head[candidates]), 23).log_softmax(1)
    expected = -log_p[range(4), [2, 1, 2, 3]] - 0.5 * log_p[:, 1] * torch.tensor([1, 0, 1, 0])
    torch.testing.assert_close(train_losses(trainer.model, batch, plan), expected)


def stand_in_for_flash(monkeypatch, extra_window=0):
    blocked = blocked_attention

    def flash(cu_seqlens, max_seqlen, window, version):
        return blocked(cu_seqlens, int(cu_seqlens[-1]), max_seqlen, window + extra_window)

    monkeypatch.setattr("looped_nanogpt.speed.fast.tuned_flash_attention", flash)


def test_a_kernel_that_fails_or_disagrees_is_passed_over_with_the_reason(monkeypatch):
    kernels = FastKernels(CPU, torch.bfloat16)
    assert not adopt(kernels, "flash_attention", 16)  # it has no CPU kernel
    assert "not using torch's flash attention (NotImplementedError" in kernels.summary()
    stand_in_for_flash(monkeypatch, extra_window=1)
    assert not adopt(kernels, "flash_attention", 16)
    assert "not using torch's flash attention (it differs" in kernels.summary()
    assert "attention=blocked" in kernels.summary()
    assert adopt(kernels, "fp8") and kernels.fp8


def test_when_the_plain_kernel_fails_the_cpu_judges_the_fast_one(monkeypatch):
    class BrokenDevice(FastKernels):
        def attention(self, *args):
            if not self.flash_attention:
                raise RuntimeError("no kernel image")
            return super().attention(*args)

    kernels = BrokenDevice(CPU)
    with pytest.raises(tg.UsageError, match="the plain way fails on this device .*no kernel image"):
        adopt(kernels, "flash_attention", 16)
    stand_in_for_flash(monkeypatch)
    assert adopt(kernels, "flash_attention", 16)
    assert kernels.flash_attention and "flash attention was checked against the CPU" in kernels.summary()


@pytest.mark.parametrize(
    ("version", "takes_splits", "called", "options"),
    [
        (2, True, "varlen_attn", {"scale": 1.0}),
        (2, False, "varlen_attn", {"scale": 1.0}),
        (3, True, "varlen_attn", {"scale": 1.0, "num_splits": 1}),
        (3, False, "flash_attn_varlen_func", {"softmax_scale": 1.0, "num_splits": 1}),
    ],
)
def test_flash_attention_3_never_splits_its_keys(version, takes_splits, called, options, monkeypatch):
    library = mock.Mock()
    getattr(library, called).side_effect = lambda q, k, v, *args, **named: v
    monkeypatch.setattr("torch.nn.attention.varlen.varlen_attn", library.varlen_attn)
    monkeypatch.setitem(sys.modules, "flash_attn_interface", library)
    monkeypatch.setattr("looped_nanogpt.kernels.attention._VARLEN_TAKES_SPLITS", takes_splits)
    kernels = FastKernels(CPU, flash_attention=True, flash_attention_3=version == 3)
    kernels.attention(torch.tensor([0, 6], dtype=torch.int32), 6, 6, 4)(*torch.randn(3, 6, 2, 8))
    ((name, arguments, named),) = library.method_calls
    assert (name, arguments[5:], named) == (called, (6, 6), options | {"window_size": (4, 0)})


def test_torch_compile_gets_no_options(monkeypatch):
    """The speedrun's rules allow none, and no change to Inductor's configuration."""
    monkeypatch.setattr(torch, "compile", compiler := mock.Mock())

    def function(x):
        return x

    FastKernels(CPU, backend="inductor").run(function, torch.ones(2))
    compiler.assert_called_once_with(function, backend="inductor", dynamic=False)
    assert full_source().count("torch.compile(") == 1
    assert "_inductor" not in full_source() and "TORCHINDUCTOR" not in full_source()


def test_ranks_keep_only_the_kernels_that_all_have(monkeypatch):
    def with_a_rank_that_lacks_fp8(self, lacks):
        lacks[1] = lacks[0]
        lacks[1, 1 + list(OPTION_NAMES).index("fp8")] = 1
        return lacks

    monkeypatch.setattr(tg.World, "all_reduce", with_a_rank_that_lacks_fp8)
    kernels = FastKernels(CPU, torch.bfloat16, fp8=True, triton_loss=True)
    agree_on_kernels(kernels, tg.World(CPU, 0, 2))
    assert kernels.triton_loss and not kernels.fp8 and "not using FP8 (rank 1 cannot" in kernels.summary()


@pytest.mark.parametrize(
    ("settings", "clipped"),
    [
        ({}, True), ({"preset": ["full", "record88"]}, True),
        ({"lr_mul": ["head=2"]}, True), ({"wd_mul": ["head=0"]}, True), ({"adam_lr": 0.02}, True),
        ({"steps": 9999}, True),
        ({"preset": ["tiny"]}, False), ({"preset": ["small"]}, False),
        ({"set": ["fp8_head.clip=false"], "precision": "fp8"}, False),
    ],
)  # fmt: skip
def test_the_recipe_alone_says_whether_the_fp8_head_is_clipped(settings, clipped):
    config = make_config({"preset": ["full"], "precision": "fp8", "compile": False} | settings)
    kernels = FastKernels(CPU, torch.bfloat16, fp8=True, fp8_head=config.recipe.fp8_head)
    head, _, scale = head_to_fp8(torch.tensor([[4.8, -0.8]]), kernels.fp8_head, tiled=False)
    limit = 1.6 if config.recipe.name == "record88" else 2
    assert (head.float() * scale).tolist() == [pytest.approx([limit if clipped else 4.8, -0.8], rel=0.04)]
    assert (f"clipped at {limit}" in kernels.summary()) == clipped


@pytest.mark.parametrize(("recipe", "kept"), [("record88", False), ("record92", True)])
def test_record_92_keeps_smaller_logit_gradients_in_fp8(recipe, kept):
    """e5m2 rounds to zero what is under 2^-17 of the scale: 1.3e-8 in record 88, and 1.6e-9 in record 92."""
    config = make_config({"preset": ["full", recipe], "precision": "fp8", "compile": False})
    head = torch.zeros(16, 16).bfloat16()
    weights = torch.full((16, 1), 1e-8)  # the target's logit then has a gradient of 15/16 * 0.687 times this
    targets = tg.Targets(torch.zeros(16, 1, dtype=torch.int64), weights, None)
    *_, head_grad = select_kernels(config, CPU).learn(torch.ones(16, 16).bfloat16(), head, targets, cap=23)
    assert head_grad[0, 0].item() == pytest.approx(-16 * 6.44e-9 if kept else 0, rel=0.15, abs=0)


def test_the_fp8_loss_holds_with_a_large_head():
    torch.manual_seed(0)
    x, head = torch.randn(64, 32).bfloat16(), (2 * torch.randn(256, 32)).bfloat16()
    targets = tg.Targets(torch.randint(256, (64, 1)), torch.ones(64, 1), None)
    exact, losses = (FastKernels(CPU, torch.bfloat16, fp8=f).learn(x, head, targets, 23)[0] for f in (False, True))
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
    kernels = fork.FastKernels(CPU, triton_mlp=True)
    kernels.adapt_to(fork.GPT(config_88(depth=2)))
    assert kernels.triton_mlp == bool(kernels.fast_mlps) == (edit == "none")


class LargestTensor(TorchDispatchMode):
    largest = 0

    def __torch_dispatch__(self, function, types, args=(), kwargs=None):
        result = function(*args, **(kwargs or {}))
        if isinstance(result, torch.Tensor):
            self.largest = max(self.largest, result.untyped_storage().nbytes())
        return result


@pytest.mark.slow
def test_no_tensor_is_tokens_by_tokens_or_tokens_by_vocabulary():
    trainer = opened_trainer(toy_config(depth=3, vocab_size=50257))
    plan = tg.plan_step(trainer.config, 11)
    batch, ngram_rows = inputs_of(trainer, np.arange(8193), plan, training=True)
    with LargestTensor() as seen:
        trainer.model.loss(batch, plan, ngram_rows).backward()
    assert seen.largest < 8192 * 8192

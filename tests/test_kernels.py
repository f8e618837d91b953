"""Each kernel against the plain formula, on the CPU."""

import os
import subprocess
import sys
import tempfile

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from support import CPU, ROOT, batch_of, learnable_tokens, opened_trainer, toy_config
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


def loss_inputs(rows, vocab, width):
    torch.manual_seed(0)
    ids, weights = torch.randint(vocab, (rows, width)), torch.rand(rows, width)
    ids[0], weights[1, 1:], ids[2, 0] = 5, 0, vocab - 1  # repeated targets, absent ones, and the last column
    logits = 15 * torch.randn(rows, vocab)
    logits[3, :2] = torch.tensor([500.0, -500.0])
    return logits, ids, weights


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


def check_triton_in_the_interpreter():
    for vocab, width, dtype in ((50304, 4, torch.float32), (10240, 4, torch.bfloat16), (128, 1, torch.float32)):
        logits, ids, weights = loss_inputs(5, vocab, width)
        logits = logits.to(dtype)
        losses, grad = tg.triton_loss(logits, ids, weights, torch.float32, 0.5)
        twin = logits.float().clone()
        twin_losses, factor = tg.plain_loss(twin, ids, weights, tg.Kernels(CPU))
        torch.testing.assert_close(losses, twin_losses, atol=1e-4, rtol=0)
        torch.testing.assert_close(0.5 * grad, twin * factor, atol=1e-6, rtol=1e-4)
    kernels = tg.Kernels(CPU)
    assert tg.adopt(kernels, "Triton", tg.exercise_head, 1e-5, triton=True), kernels.notes


def test_triton_loss_equals_its_twin_in_the_interpreter():
    pytest.importorskip("triton")
    code = "import test_kernels; test_kernels.check_triton_in_the_interpreter()"
    env = os.environ | {"TRITON_INTERPRET": "1", "PYTHONPATH": os.pathsep.join(map(str, (ROOT, ROOT / "tests")))}
    done = subprocess.run([sys.executable, "-c", code], env=env, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr


@pytest.mark.parametrize("vocab", [50304, 10240])
@pytest.mark.parametrize(("logits", "grad"), [("bf16", "fp8e5"), ("bf16", "bf16"), ("fp32", "fp32")])
def test_triton_loss_compiles_for_an_h100_without_spills(logits, grad, vocab):
    triton = pytest.importorskip("triton")
    from triton.backends.compiler import GPUTarget

    pointers = {"logits": f"*{logits}", "ids": "*i64", "weights": "*fp32", "losses": "*fp32", "grad": f"*{grad}"}
    constants = dict(
        V=vocab, K=4, CAP=23.0, SHIFT=5.0, WIDTH=7.5, SCALE=tg.FP8_GRAD_SCALE, BLOCK=tg.LOSS_LAUNCH["BLOCK"]
    )
    aligned = {(i,): [["tt.divisibility", 16]] for i in range(len(pointers))}
    signature = pointers | dict.fromkeys(constants, "constexpr")
    source = triton.compiler.ASTSource(tg.jitted_loss_kernel(), signature, constants, aligned)
    kernel = triton.compile(source, GPUTarget("cuda", 90, 32), {"num_warps": tg.LOSS_LAUNCH["num_warps"]})
    with tempfile.NamedTemporaryFile(suffix=".cubin") as file:
        file.write(kernel.asm["cubin"])
        file.flush()
        usage = subprocess.check_output([triton.knobs.nvidia.cuobjdump.path, "-res-usage", file.name], text=True)
    assert "STACK:0 " in usage
    assert kernel.metadata.shared <= 232_448
    assert "ld.global.v4" in kernel.asm["ptx"]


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

"""Each fast kernel against the plain one, and the reference files in bfloat16.

`./run.sh gpu-check` runs this as a script, since a GPU node may have no pytest; test_gpu.py runs the same checks.
On a CPU the fast kernels are those that a CPU has, which rehearses the checks themselves.
"""

import json
import sys
import traceback
from dataclasses import replace

import numpy as np
import torch
from reference_case import FILES, Case, probe

import train_gpt as tg

GPU = torch.cuda.is_available()
DEVICE = torch.device("cuda" if GPU else "cpu")
PLAIN = tg.Kernels(DEVICE)
TOKENIZER = None


def fastest(precision):
    kernels = tg.select_kernels(tg.Config(precision=precision, compile=False), DEVICE)
    assert not any(note.startswith("not using") for note in kernels.notes), kernels.summary()
    return kernels


def assert_near(got, expected, bound):
    errors = [((a.float() - b.float()).norm() / b.float().norm()).item() for a, b in zip(got, expected, strict=True)]
    assert all(error < bound for error in errors), errors
    return f"largest relative error {max(errors):.2g}"


def attention(kernels, window):
    torch.manual_seed(0)
    length, width = (8192, 128) if GPU else (256, 16)
    q, k, v, grad = torch.randn(4, length, 6, width).bfloat16().to(DEVICE, kernels.dtype)
    documents = torch.tensor([0, 1, 3, length // 4, length], dtype=torch.int32, device=DEVICE)
    y = kernels.attention(documents, length, length * 3 // 4, window, 0.1)(*(x.requires_grad_() for x in (q, k, v)))
    return y, *torch.autograd.grad(y, (q, k, v), grad)


def check_attention():
    kernels = fastest("bf16")
    return [assert_near(attention(kernels, window), attention(PLAIN, window), 0.02) for window in (1, 128, 1408)]


def head(kernels):
    torch.manual_seed(0)
    rows, width, vocab = (2048, 768, 50304) if GPU else (32, 64, 1024)
    x, weight = (torch.randn(n, width).bfloat16().to(DEVICE, kernels.dtype) for n in (rows, vocab))
    weight.mul_(0.125).grad = torch.zeros_like(weight)
    targets = tg.Targets(torch.randint(vocab, (rows, 4)).to(DEVICE), torch.rand(rows, 4).to(DEVICE), None)
    return *map(torch.cat, zip(*kernels.learn(x, weight, targets), strict=True)), weight.grad


def check_loss_in_float32():
    return assert_near(head(fastest("fp32")), head(PLAIN), 1e-4)


def check_loss_in_bfloat16():
    return assert_near(head(fastest("bf16")), head(PLAIN), 0.02)


def check_fp8():
    if GPU and torch.cuda.get_device_capability() < (8, 9):
        return "this card has no FP8"
    kernels = replace(fastest("fp8"), backend="inductor" if GPU else None)
    x, weight = torch.randn(2, 256, 768).to(DEVICE, torch.bfloat16)
    product = assert_near([kernels.linear(x, weight)], [x.float() @ weight.float().T], 0.06)
    return [product, assert_near(head(kernels), head(PLAIN), 0.12)]


def check_reference_files_in_bfloat16():
    """The files' own tolerances are for float32. bfloat16 has 8 bits, so here whole tensors are held to a few %."""
    results = []
    specs = [spec for spec in (json.loads(path.read_text()) for path in FILES) if spec["kind"] == "forward"]
    for spec in specs if GPU else specs[-1:]:
        case = Case(spec, fastest("bf16"), tokenizer=TOKENIZER)
        plan, _, _, batch = case.forward_inputs()
        losses = case.model.losses(batch, plan).cpu()
        results.append(assert_near([losses], [torch.tensor(spec["expect"]["train_loss"])], 0.03))
        for name, expected in spec["expect"]["grad"].items():
            if case.parameters[name].numel() >= 1000:
                error = np.abs(probe(case.seed, name, case.array(name, case.parameters[name].grad)) - expected)
                assert error[0] < 0.1 * expected[0] and error[1] < 0.6 * expected[0], (name, error / expected[0])
    return results


CHECKS = [value for name, value in dict(globals()).items() if name.startswith("check_")]

if __name__ == "__main__":
    TOKENIZER, failed = next(iter(sys.argv[1:]), None), False
    for check in CHECKS:
        try:
            print(f"{check.__name__}: passed, {check()}", flush=True)
        except Exception:  # the remaining checks still have something to tell
            print(f"{check.__name__}: FAILED\n{traceback.format_exc()}", flush=True)
            failed = True
    sys.exit(failed)

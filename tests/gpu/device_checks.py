"""Each fast path against the plain one. They need no tokenizer, data or network.

`./run.sh gpu-check` runs this as a script, since a GPU node may have no pytest; test_gpu.py runs the same checks.
On a CPU the fast paths are those that a CPU has, which rehearses the checks themselves.

    device_checks.py kernels|gradients [trainer flags]
"""

import functools
import gc
import json
import os
import sys
import tempfile
import time
import traceback
from dataclasses import replace
from pathlib import Path
from unittest import mock

import numpy as np
import tape
import torch
from reference_case import FILES, Case, probe

import train_gpt as tg
from tools import bench

GPU = torch.cuda.is_available()
DEVICE = torch.device("cuda" if GPU else "cpu")
FULL = GPU and not os.environ.get("SMALL_CHECKS")  # the recipes' own sizes
PLAIN = tg.Kernels(DEVICE)


@functools.cache
def fastest(precision):
    kernels = tg.select_kernels(tg.Config(precision=precision, compile=False, cuda_graphs=False), DEVICE)
    print(f"{precision}: {kernels.summary()}", flush=True)
    return kernels


def has_fp8():
    return not GPU or torch.cuda.get_device_capability() >= (8, 9)


def assert_near(got, expected, bound):
    error = tg._relative_error(got, expected)
    assert error < bound, f"relative error {error:.2g}, against a bound of {bound}"  # a NaN fails too
    return f"largest relative error {error:.2g}"


def random(kernels, *shape, scale=1.0):
    """Values that every dtype holds exactly."""
    return (scale * torch.randn(shape)).bfloat16().to(DEVICE, kernels.dtype)


def check_no_kernel_was_passed_over():
    for precision in ["fp32", "bf16"] + ["fp8"] * has_fp8():
        assert "not using" not in fastest(precision).summary(), fastest(precision).summary()
    return "all passed their trials"


def attention(kernels, window, qk_narrower=1, v_narrower=1):
    torch.manual_seed(0)
    length, width = (8192, 128) if FULL else (256, 16)
    q, k, v, grad = random(kernels, 4, length, 6, width)
    q, k = (x[..., : width // qk_narrower].contiguous() for x in (q, k))
    v, grad = (x[..., : width // v_narrower].contiguous() for x in (v, grad))
    starts = [0, 1, 3, length // 4, length, length, length]  # padded, as for a CUDA graph
    documents = torch.tensor(starts, dtype=torch.int32, device=DEVICE)
    y = kernels.attention(documents, length, length * 3 // 4, window, 0.1)(*(x.requires_grad_() for x in (q, k, v)))
    return y, *torch.autograd.grad(y, (q, k, v), grad)


def check_attention():
    kernels = fastest("bf16")
    return [assert_near(attention(kernels, window), attention(PLAIN, window), 0.02) for window in (1, 128, 1408)]


def head_job(kernels, rows=2048):
    """A function that gives the head's losses and gradients."""
    torch.manual_seed(0)
    rows, width, vocab = (rows, 768, 50304) if FULL else (32, 64, 1024)
    x, weight = random(kernels, rows, width), random(kernels, vocab, width, scale=0.125)
    weight.grad = torch.zeros_like(weight)
    targets = tg.Targets(torch.randint(vocab, (rows, 4)).to(DEVICE), torch.rand(rows, 4).to(DEVICE), None)
    return lambda: (*map(torch.cat, zip(*kernels.learn(x, weight, targets), strict=True)), weight.grad)


def check_loss_in_float32():
    return assert_near(head_job(fastest("fp32"))(), head_job(PLAIN)(), 1e-4)


def check_loss_in_bfloat16():
    return assert_near(head_job(fastest("bf16"))(), head_job(PLAIN)(), 0.02)


def check_fp8():
    if not has_fp8():
        return "this GPU has no FP8"
    kernels = replace(fastest("fp8"), backend="inductor" if GPU else None)
    x, weight = random(kernels, 2, 256, 768)
    product = assert_near([kernels.linear(x, weight)], [x.float() @ weight.float().T], 0.06)
    return [product, assert_near(head_job(kernels)(), head_job(PLAIN)(), 0.12)]


def mlp_job(kernels, forward=None, more_inputs=()):
    """A function that gives the MLP's output and gradients."""
    torch.manual_seed(0)
    rows, width = (16_384, 768) if FULL else (32, 64)
    mlp = tg.MLP(width, kernels)
    mlp.up.data, mlp.down.data = random(kernels, 2, 4 * width, width, scale=0.03)
    x, grad = random(kernels, 2, rows, width)
    forward = kernels.fused(forward or (tg._fused_mlp if kernels.triton_mlp else tg._stock_mlp))

    tg._mark_lengths_dynamic((x, grad))  # as in training, where that changes what Inductor fuses

    def job():
        y = forward(mlp, x.requires_grad_())
        return y, *torch.autograd.grad(y, (x, mlp.up, mlp.down, *more_inputs), grad)

    return job


def check_mlp():
    results = [assert_near(mlp_job(fastest("bf16"))(), mlp_job(PLAIN)(), 0.02)]
    if has_fp8():
        results.append(assert_near(mlp_job(fastest("fp8"))(), mlp_job(PLAIN)(), 0.12))
    return results


def fp8_mlp_job(kernels):
    """Record 92's, with the scales of a second step."""
    scales = tg._DelayedScales(["mlp"], tg.World(DEVICE))
    job = mlp_job(kernels, lambda mlp, x: tg._fp8_mlp(mlp, *scales.leaves, x), scales.leaves)
    scales.amaxes[0] = torch.stack(job()[4:])
    scales.end_step()
    return job


def check_fp8_layers():
    """Record 92's FP8 MLP, compiled; and narrow heads, which are padded."""
    if not has_fp8():
        return "this GPU has no FP8"
    kernels = tg.select_kernels(tg.Config(precision="fp8", fp8_layers=True, compile=GPU, cuda_graphs=False), DEVICE)
    assert "not using" not in kernels.summary(), kernels.summary()
    results = [assert_near(fp8_mlp_job(kernels)()[:4], mlp_job(PLAIN)(), 0.12)]
    for widths in ((2, 1), (2, 2)):
        results.append(assert_near(attention(kernels, 128, *widths), attention(PLAIN, 128, *widths), 0.02))
    return results


def reference_errors(spec, kernels):
    """The losses' relative error, and the largest of a gradient's norm and of its projection, over that norm."""
    case = Case(spec, kernels, prefix_loss=False)
    plan, micro, _, _ = case.forward_inputs()
    case.trainer.loader.prefixes[micro.targets] = spec["expect"]["prefix_targets"]  # in place of the tokenizer's
    (batch,) = case.trainer.loader.work([micro], plan, training=True).batches
    loss_error = tg._relative_error([case.model.losses(batch, plan)], [torch.tensor(spec["expect"]["train_loss"])])
    errors = [
        np.abs(probe(case.seed, name, case.array(name, case.parameters[name].grad)) - expected) / expected[0]
        for name, expected in spec["expect"]["grad"].items()
        if case.parameters[name].numel() >= 1000
    ]
    return np.array([loss_error, *np.max(errors, axis=0)])


# The files' own tolerances are for float32. These are the largest errors of correct bfloat16 on a CPU, in 8 runs whose
# weights were rounded differently. Twice as much is allowed.
BFLOAT16_ERRORS = {
    "forward_a": [0.006, 0.081, 0.342],
    "forward_b": [0.007, 0.050, 0.284],
    "loop_a": [0.003, 0.026, 0.107],
    "loop_b": [0.012, 0.203, 0.612],
    "loop_c": [0.003, 0.030, 0.098],
}


def check_reference_files_in_bfloat16():
    results = {}
    for path in FILES:
        if path.stem in BFLOAT16_ERRORS:
            spec = json.loads(path.read_text())
            results[path.stem] = reference_errors(spec, fastest("bf16")).round(3).tolist()
    assert all((np.array(results[name]) < 2 * np.array(usual)).all() for name, usual in BFLOAT16_ERRORS.items()), (
        results
    )
    return results


def milliseconds(job):
    world, times = tg.World(DEVICE), []
    repeats = 10 if FULL else 1
    for _ in range(6 if FULL else 1):
        world.synchronize()
        started = time.perf_counter()
        for _ in range(repeats):
            job()
        world.synchronize()
        times.append(1000 * (time.perf_counter() - started) / repeats)
    return min(times)


def time_each_triton_kernel():
    """Forward and backward for 16,384 tokens, compiled either way. A kernel that loses should be turned off."""
    kernels = replace(fastest("fp8" if has_fp8() else "bf16"), backend="inductor" if GPU else None)
    head = functools.partial(head_job, rows=16_384)
    jobs = [
        ("triton", "--no-triton-loss", "the head", head),
        ("triton_transpose", "--no-triton-transpose", "the head", head),
        ("triton_mlp", "--no-triton-mlp", "record 88's MLP", mlp_job),
    ]
    if has_fp8():
        jobs.append(("triton_transpose", "--no-triton-transpose", "record 92's MLP", fp8_mlp_job))
        jobs.append(("triton_mlp", "--no-triton-mlp", "record 92's MLP", fp8_mlp_job))
    results = []
    for option, flag, where, make_job in jobs:
        without = milliseconds(make_job(replace(kernels, **{option: False})))
        with_it = f"{milliseconds(make_job(kernels)):.3f} ms" if getattr(kernels, option) else "not in use"
        results.append(f"{tg._OPTIONS[option]} in {where}: {with_it}, and {without:.3f} ms with {flag}")
        print(results[-1], flush=True)
    return results


def masked_attention(documents, length, longest, window, scale):
    """Attention that can be traced for any length and window, as FlashAttention can."""
    position = torch.arange(length, device=documents.device)
    document = (position[:, None] >= documents).sum(1)
    distance = position[:, None] - position
    visible = (distance >= 0) & (distance <= window) & (document[:, None] == document)

    def attend(q, k, v):
        scores = torch.einsum("thd,shd->hts", q, k) * scale
        return torch.einsum("hts,shd->thd", scores.masked_fill(~visible, -torch.inf).softmax(-1), v)

    return attend


def keep_gradient(p, config, now):
    p.state["grad"].copy_(p.grad)


def step_gradients(config, kernels, world):
    """On rank 0: one step's loss and every gradient, as the update rules get them from all ranks.

    It is a second step, so that FP8's scales have moved and a graph sees other inputs than at its capture.
    """
    gc.collect()  # an earlier trainer refers to itself
    keeping = {
        name: rule._replace(step=keep_gradient, state=lambda zeros: {"grad": zeros}, every=1)
        for name, rule in tg.UPDATE_RULES.items()
    }
    with mock.patch.dict(tg.UPDATE_RULES, keeping):
        trainer = tg.Trainer(config, world, kernels, np.arange(config.padded_vocab) // 2 - 1)
        open_every_gate(trainer)
        if kernels.cuda_graphs:
            trainer.warm_up()
        plans = [tg.plan_step(config, step) for step in range(2)]
        losses = [trainer.step(work, plan) for plan, work, _ in trainer.loader.training(plans, tg.Position())]
        state = tg.export_state(trainer.optimizer, world)["optimizer"]
    assert not trainer.notes, trainer.notes
    loss = world.sum(losses[-1]).cpu()
    if world.rank:
        return {}
    shapes = {name: shape for bank in trainer.optimizer.banks for name, shape in bank.shapes.items()}
    del shapes["embed"]  # still tied to the head
    return {"loss": loss} | {name: state[name]["grad"].flatten()[: np.prod(shapes[name], dtype=int)] for name in shapes}


@torch.no_grad()
def open_every_gate(trainer):
    """Many weights start at zero, and would let no gradient through. All get values that bfloat16 holds exactly."""
    random = torch.Generator().manual_seed(0)
    for name, parameter in trainer.model.named_parameters():
        if name == "ngram.table":  # each rank has only its own rows
            noise = 0.02 * torch.randn(trainer.config.ngram_rows, parameter.shape[1], generator=random)
            noise = torch.cat((noise, torch.zeros(trainer.world.size, noise.shape[1])))[trainer.optimizer.rows.own]
        else:
            noise = 0.02 * torch.randn(parameter.shape, generator=random)
        parameter.copy_((parameter.bfloat16().float() + noise.to(parameter.device)).bfloat16())
    for bank in trainer.optimizer.banks:
        bank.master.copy_(bank.weight)


def with_small_ones_joined(gradients):
    """In bfloat16 a single scalar's gradient may be mostly rounding. The loop's gate is long enough to stand alone."""
    small = [name for name, x in gradients.items() if x.numel() < 1000 and name not in ("loss", "loop.gate")]
    joined = torch.cat([gradients[name] for name in small])
    return {name: x for name, x in gradients.items() if name not in small} | {"the small parameters": joined}


def compare_gradients(config, **other_kernels):
    """By value: the fast kernels against plain float32, compiled against eager, and replayed against not."""
    with tempfile.TemporaryDirectory() as folder, tg.join_world(config) as world:
        bench.write_random_data(config, Path(folder))
        config = replace(config, data=folder, repeat_data=True)
        kernels = replace(tg.select_kernels(config, world.device), **other_kernels)
        print(kernels.summary(), flush=True)
        assert "not using" not in kernels.summary()
        if not GPU:
            tg._Replays.capture = tape.capture

        # Rounding differs between any two of these, and FP8 turns a small difference into a whole step. A replay
        # should differ only in the order of atomic additions. A wrong or missing term is an error of about 1.
        exact = kernels.dtype == torch.float32
        bound = 1e-3 if exact else 0.25 if kernels.fp8 else 0.1
        variants = {"fast against plain": (replace(kernels, backend=None, cuda_graphs=False), bound)}
        if kernels.backend:
            variants["compiled against eager"] = replace(kernels, cuda_graphs=False), bound
        if config.cuda_graphs:
            variants["replayed against not"] = replace(kernels, cuda_graphs=True), min(bound, 0.05)

        device = world.device if FULL else torch.device("cpu")
        expected = step_gradients(config, tg.Kernels(device), tg.World(device))
        failures = []
        for title, (its_kernels, its_bound) in variants.items():
            got = step_gradients(config, its_kernels, world)
            if world.rank == 0:
                pair = (got, expected) if exact else map(with_small_ones_joined, (got, expected))
                failures += report(title, *pair, its_bound)
            expected = got
    assert not failures, failures
    return "all within their bounds"


def report(title, got, expected, bound):
    errors = {name: tg._relative_error([got[name]], [expected[name]]) for name in expected}
    worst = sorted(errors, key=lambda name: -np.nan_to_num(errors[name], nan=np.inf))[:3]
    shown = dict.fromkeys([*worst, *(name for name in ("ngram.table", "loop.gate") if name in errors)])
    listed = ", ".join(f"{name} {errors[name]:.2g}" for name in shown)
    print(f"{title}, {len(errors)} tensors, bound {bound}: {listed}", flush=True)
    return [f"{title}: {name}" for name, error in errors.items() if not error < bound]


CHECKS = [value for name, value in dict(globals()).items() if name.startswith("check_")]


def main(part, *flags):
    config = tg.make_config(vars(tg.settings_parser("").parse_args(flags)))
    checks = {check.__name__: check for check in [*CHECKS, time_each_triton_kernel]}
    failed = False
    for name, check in (checks if part == "kernels" else {part: lambda: compare_gradients(config)}).items():
        try:
            print(f"{name}: passed, {check()}", flush=True)
        except Exception:  # the remaining checks still have something to tell
            print(f"{name}: FAILED\n{traceback.format_exc()}", flush=True)
            failed = True
    return failed


if __name__ == "__main__":
    sys.exit(main(*sys.argv[1:]))

"""The parts of gpu-check that hold each fast path against the plain one. They need no tokenizer, data or network.

    device_checks.py [--small] trials|kernels|gradients [trainer flags]

On a CPU the fast paths are those that a CPU has, which rehearses the checks themselves.
"""

import functools
import gc
import importlib
import sys
import tempfile
import time
import traceback
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any
from unittest import mock

import numpy as np
import torch
from torch import Tensor

if __spec__ is None:  # started by path
    sys.path[0] = str(Path(__file__).resolve().parents[2])
    sys.exit(importlib.import_module("tools.common.scripts").start("tools.node.device_checks", takes_script=False))

import train_gpt as tg
from looped_nanogpt.common import relative_error
from looped_nanogpt.kernels.fp8 import DelayedScales
from looped_nanogpt.run.settings import make_config
from looped_nanogpt.run.trainer import FastTrainer
from looped_nanogpt.speed.choice import select_kernels
from looped_nanogpt.speed.fast import OPTION_NAMES, FastKernels

from .benchmark import write_random_data

GPU = torch.cuda.is_available()
DEVICE = torch.device("cuda" if GPU else "cpu")
PLAIN = FastKernels(DEVICE)  # float32, with nothing optional

Job = Callable[[], Sequence[Tensor]]  # runs a kernel forward and backward
Gradients = dict[str, Tensor]


@functools.cache
def fastest(precision: Any, fp8_layers: bool = False) -> FastKernels:
    config = tg.Config(recipe=tg.PR_393, precision=precision, fp8_layers=fp8_layers, compile=False, cuda_graphs=False)
    kernels = select_kernels(config, DEVICE)
    print(f"{precision}: {kernels.summary()}", flush=True)
    return kernels


def _compiled(kernels: FastKernels) -> FastKernels:
    return replace(kernels, backend="inductor" if GPU else None)


def _has_fp8() -> bool:
    return not GPU or torch.cuda.get_device_capability() >= (8, 9)


def _near(got: Sequence[Tensor], expected: Sequence[Tensor], bound: float) -> str:
    error = relative_error(got, expected)
    tg.require(error < bound, f"relative error {error:.2g}, against a bound of {bound}")  # a NaN fails too
    return f"largest relative error {error:.2g}"


def _random(kernels: tg.Kernels, *shape: int, scale: float = 1.0) -> Tensor:
    """Values that every dtype holds exactly."""
    return (scale * torch.randn(shape)).bfloat16().to(DEVICE, kernels.dtype)


@dataclass
class KernelChecks:
    """Each method that starts with `check_` returns what it found, or raises."""

    full: bool  # at the recipes' own sizes

    def attention(self, kernels: tg.Kernels, window: int, qk_narrower: int = 1, v_narrower: int = 1) -> list[Tensor]:
        torch.manual_seed(0)
        length, width = (8192, 128) if self.full else (256, 16)
        q, k, v, grad = _random(kernels, 4, length, 6, width)
        q, k = (x[..., : width // qk_narrower].contiguous() for x in (q, k))
        v, grad = (x[..., : width // v_narrower].contiguous() for x in (v, grad))
        starts = [0, 1, 3, length // 4, length, length, length]  # padded, as for a CUDA graph
        cu_seqlens = torch.tensor(starts, dtype=torch.int32, device=DEVICE)
        attend = kernels.attention(cu_seqlens, length, length * 3 // 4, window)
        y = attend(0.125 * q.requires_grad_(), k.requires_grad_(), v.requires_grad_())
        return [y, *torch.autograd.grad(y, (q, k, v), grad)]

    def head_job(self, kernels: FastKernels, rows: int = 2048, pointer: bool = False) -> Job:
        """With `pointer`, as in pr393: the mixture, and a sampled gradient."""
        torch.manual_seed(0)
        rows, width, vocab = (rows, 768, 50304) if self.full else (32, 64, 1024)
        x, head = _random(kernels, rows, width), _random(kernels, vocab, width, scale=0.125)
        targets = tg.Targets(torch.randint(vocab, (rows, 4)).to(DEVICE), torch.rand(rows, 4).to(DEVICE), None)
        if pointer:
            copy, drawn = torch.rand(rows, 2).to(DEVICE) / 2, torch.tensor(tg.head_grad_positions(rows, 0)).to(DEVICE)
            targets = targets._replace(
                ids=targets.ids.clamp(max=vocab - 2), gate=-1, copy_mass=copy, head_grad_mask=drawn
            )
        return lambda: [y for y in kernels.learn(x, head, targets, cap=23.0) if y is not None]

    def _rows_and_config(self) -> tuple[int, tg.Config]:
        config = tg.preset_config("full", "record88")
        if self.full:
            return 16_384, config
        return 32, replace(config, heads=2, head_dim=16)

    def qkv_job(self, kernels: FastKernels) -> Job:
        """Of a wide layer that shifts its keys."""
        torch.manual_seed(0)
        rows, config = self._rows_and_config()
        attention = tg.Attention(config, tg.Layer(key_shift=True)).bfloat16().to(DEVICE, kernels.dtype)
        x = _random(kernels, rows, config.dim).requires_grad_()
        grads = _random(kernels, 3, rows, config.heads, config.head_dim, scale=0.02).unbind()
        position = torch.arange(rows, device=DEVICE)
        cos_sin = tg.rotary_cos_sin(position, torch.rand(config.head_dim // 4).to(DEVICE), paired=False)
        view = tg.AttentionInputs(cos_sin, cos_sin.new_ones(()), attend=lambda q, k, v: v)

        def job() -> list[Tensor]:
            ys = kernels.run(type(kernels).qkv, kernels, attention, x, view, (position == 0)[:, None])
            return [*ys, *torch.autograd.grad(ys, (x, attention.q, attention.k, attention.v), grads)]

        return job

    def experts_job(self, kernels: FastKernels) -> Job:
        """The choices are given, and are as uneven as early in a run."""
        torch.manual_seed(0)
        rows, config = self._rows_and_config()
        experts = tg.Experts(config).to(DEVICE, kernels.dtype)
        experts.up.data, experts.down.data = _random(kernels, 2, *experts.up.shape, scale=0.03)
        x, grad = (x.clone() for x in _random(kernels, 2, rows, config.dim))
        choice = (len(experts.up) * torch.rand(rows).square()).long().to(DEVICE)
        if kernels.fp8_experts:
            kernels.fast_mlps = {experts: [torch.full((), scale, device=DEVICE) for scale in (2**-3, 2**-10)]}

        def job() -> list[Tensor]:
            y = kernels.run(type(kernels).experts, kernels, experts, x.requires_grad_(), choice)
            return [y, *torch.autograd.grad(y, (x, experts.up, experts.down), grad)]

        return job

    def pointer_job(self, kernels: FastKernels) -> Job:
        torch.manual_seed(0)
        rows, width, document = (16_384, 128, 700) if self.full else (96, 16, 70)
        q, k = (x.clone() for x in _random(kernels, 2, rows, width))
        sink_scores, grad = torch.randn(rows).to(DEVICE), torch.randn(rows, 2).to(DEVICE)
        tokens, earliest = torch.randint(20, (rows + 1,)), torch.arange(rows) // document * document
        reach = tg.CopyInputs(*(x.to(DEVICE, torch.int32) for x in (tokens[:-1], tokens[1:], earliest)))
        inputs = [x.requires_grad_() for x in (q, k, sink_scores)]

        def job() -> list[Tensor]:
            masses = kernels.copy_mass(q, k, sink_scores, reach)
            return [masses, *torch.autograd.grad(masses, inputs, grad)]

        return job

    def mlp_job(self, kernels: FastKernels) -> Job:
        """With FP8 in the layers, it has the delayed scales of a second step."""
        torch.manual_seed(0)
        rows, width = (16_384, 768) if self.full else (32, 64)
        up, down = (x.clone() for x in _random(kernels, 2, 4 * width, width, scale=0.03))
        x, grad = (x.clone() for x in _random(kernels, 2, rows, width))
        scales = DelayedScales(["mlp"], DEVICE)
        leaves = scales.leaves if kernels.fp8_layers else []
        inputs = [tensor.requires_grad_() for tensor in (x, up, down, *leaves)]

        def mlp(x: Tensor) -> Tensor:
            return kernels.stock_mlp(tg.rms(x), up, down, leaves)

        def job() -> list[Tensor]:
            y = kernels.run(mlp, x)  # for any length, as in training, since that changes what Inductor fuses
            return [y, *torch.autograd.grad(y, inputs, grad)]

        if leaves:
            scales.amaxes[0] = torch.stack(job()[4:])
            scales.end_step(tg.World(DEVICE))
        return lambda: job()[:4]

    def check_no_kernel_was_passed_over(self) -> str:
        in_fp8 = [fastest("fp8"), fastest("fp8", fp8_layers=True)] if _has_fp8() else []
        for kernels in (fastest("fp32"), fastest("bf16"), *in_fp8):
            tg.require("not using" not in kernels.summary(), kernels.summary())
        return "all passed their trials"

    def check_attention(self) -> list[str]:
        """Three windows, and narrow heads, which are padded."""
        shapes = (1,), (128,), (1408,), (128, 2, 1), (128, 2, 2)
        return [_near(self.attention(fastest("bf16"), *x), self.attention(PLAIN, *x), 0.02) for x in shapes]

    def check_loss_in_float32(self) -> str:
        return _near(self.head_job(fastest("fp32"))(), self.head_job(PLAIN)(), 1e-4)

    def check_loss_in_bfloat16(self) -> str:
        return _near(self.head_job(fastest("bf16"))(), self.head_job(PLAIN)(), 0.02)

    def check_mlp_in_bfloat16(self) -> str:
        return _near(self.mlp_job(fastest("bf16"))(), self.mlp_job(PLAIN)(), 0.02)

    def check_pointer(self) -> list[str]:
        """Its weights, and the loss that mixes them in."""
        return [
            _near(self.pointer_job(fastest("bf16"))(), self.pointer_job(PLAIN)(), 0.02),
            _near(self.head_job(fastest("fp32"), pointer=True)(), self.head_job(PLAIN, pointer=True)(), 1e-4),
        ]

    def check_experts_in_bfloat16(self) -> str:
        return _near(self.experts_job(fastest("bf16"))(), self.experts_job(PLAIN)(), 0.02)

    def check_fp8(self) -> list[str]:
        """A product, the head and the MLP of each recipe, q k v and the experts."""
        if not _has_fp8():
            return ["this GPU has no FP8"]
        kernels, in_layers = fastest("fp8"), _compiled(fastest("fp8", fp8_layers=True))
        x, weight = _random(kernels, 2, 256, 768)
        return [
            _near([kernels.linear(x, weight)], [x.float() @ weight.float().T], 0.06),
            _near(self.head_job(_compiled(kernels))(), self.head_job(PLAIN)(), 0.12),
            _near(self.head_job(in_layers)(), self.head_job(PLAIN)(), 0.15),  # its logits are rounded to FP8 too
            _near(self.mlp_job(kernels)(), self.mlp_job(PLAIN)(), 0.12),
            _near(self.mlp_job(in_layers)(), self.mlp_job(PLAIN)(), 0.12),
            _near(self.qkv_job(in_layers)(), self.qkv_job(PLAIN)(), 0.12),
            _near(self.experts_job(in_layers)(), self.experts_job(PLAIN)(), 0.12),
        ]

    def _milliseconds(self, job: Job) -> float:
        world, times = tg.World(DEVICE), []
        rounds, repeats = (6, 10) if self.full else (1, 1)
        for _ in range(rounds):
            world.synchronize()
            started = time.perf_counter()
            for _ in range(repeats):
                job()
            world.synchronize()
            times.append(1000 * (time.perf_counter() - started) / repeats)
        return min(times)

    def time_each_triton_kernel(self) -> list[str]:
        """Forward and backward for 16,384 tokens, compiled either way. A kernel that loses should be turned off."""
        kernels = fastest("fp8" if _has_fp8() else "bf16")
        places: list[tuple[str, FastKernels, Callable[[FastKernels], Job], list[str]]] = [
            ("the head", kernels, functools.partial(self.head_job, rows=16_384), ["triton_loss", "triton_transpose"]),
            ("record 88's MLP", kernels, self.mlp_job, ["triton_mlp"]),
            ("the pointer", kernels, self.pointer_job, ["triton_pointer"]),
        ]
        if _has_fp8():
            places += [
                ("record 92's MLP", fastest("fp8", True), self.mlp_job, ["triton_mlp", "triton_transpose"]),
                (
                    "record 92's head",
                    fastest("fp8", True),
                    functools.partial(self.head_job, rows=16_384),
                    ["fp8_logits"],
                ),
                ("q k v", fastest("fp8", True), self.qkv_job, ["triton_qkv"]),
                ("the experts", fastest("fp8", True), self.experts_job, ["triton_experts"]),
            ]
        results = []
        for place, kernels, make_job, options in places:
            kernels = _compiled(kernels)
            with_all = self._milliseconds(make_job(kernels))
            for option in options:
                switch: dict[str, Any] = {option: False}
                without = self._milliseconds(make_job(replace(kernels, **switch)))
                with_it = f"{with_all:.3f} ms" if getattr(kernels, option) else "not in use"
                off = tg.flag(f"no_{option}")
                results.append(f"{OPTION_NAMES[option]} in {place}: {with_it}, and {without:.3f} ms with {off}")
                print(results[-1], flush=True)
        return results


CHECKS = [name for name in vars(KernelChecks) if name.startswith("check_")]


def _keep_gradient(p: tg.Parameters, config: tg.Config, now: tg.StepScalars) -> None:
    p.state["grad"].copy_(p.grad)


def _choose_by_position(experts: tg.Experts, routing: Tensor) -> Tensor:
    """Rounding would send some tokens to other experts, and then no bound would hold."""
    return torch.arange(len(routing), device=routing.device) % 11 % routing.shape[1]


def step_gradients(config: tg.Config, kernels: FastKernels, world: tg.World) -> Gradients:
    """On rank 0: one step's loss and every gradient, as the update rules get them from all ranks.

    It is a second step, so that FP8's scales have moved and a graph sees other inputs than at its capture.
    """
    gc.collect()  # an earlier trainer refers to itself
    keeping = {
        name: rule._replace(step=_keep_gradient, state=lambda zeros: {"grad": zeros}, every=1)
        for name, rule in tg.UPDATE_RULES.items()
    }
    with mock.patch.dict(tg.UPDATE_RULES, keeping), mock.patch.object(tg.Experts, "choose", _choose_by_position):
        trainer = FastTrainer(config, world, kernels, np.arange(config.padded_vocab) // 2 - 1)
        trainer.loader.classes = np.arange(config.padded_vocab)  # the real ones would need the tokenizer
        _open_every_gate(trainer)
        if kernels.cuda_graphs:
            trainer.warm_up()
        plans = [tg.plan_step(config, step) for step in range(2)]
        losses = [trainer.step(work, plan) for plan, work, _ in trainer.loader.training(plans, tg.Position())]
        state = tg.export_state(trainer.optimizer, world)["optimizer"]
    tg.require(not trainer.notes, "; ".join(trainer.notes))
    loss = world.all_reduce(losses[-1]).cpu()
    if world.rank:
        return {}
    shapes = {name: shape for bank in trainer.optimizer.banks for name, shape in bank.shapes.items()}
    del shapes["embed"]  # still tied to the head
    return {"loss": loss} | {name: state[name]["grad"].flatten()[: np.prod(shapes[name], dtype=int)] for name in shapes}


@torch.no_grad()
def _open_every_gate(trainer: FastTrainer) -> None:
    """Many weights start at zero, and would let no gradient through. All get values that bfloat16 holds exactly."""
    random = torch.Generator().manual_seed(0)
    for name, parameter in trainer.model.named_parameters():
        if name == "ngram.table" and trainer.optimizer.rows:  # each rank has only its own rows
            noise = 0.02 * torch.randn(trainer.config.ngram_rows, parameter.shape[1], generator=random)
            noise = torch.cat((noise, torch.zeros(trainer.world.size, noise.shape[1])))
            noise = noise[trainer.world.rank :: trainer.world.size][: len(parameter)]
        else:
            noise = 0.02 * torch.randn(parameter.shape, generator=random)
        parameter.copy_((parameter.bfloat16().float() + noise.to(parameter.device)).bfloat16())
    for bank in trainer.optimizer.banks:
        bank.master.copy_(bank.weight)


def _with_small_ones_joined(gradients: Gradients) -> Gradients:
    """In bfloat16 a single scalar's gradient may be mostly rounding. The loop's gate is long enough to stand alone."""
    small = [name for name, x in gradients.items() if x.numel() < 1000 and name not in ("loss", "loop.gate")]
    joined = torch.cat([gradients[name] for name in sorted(small)])
    return {name: x for name, x in gradients.items() if name not in small} | {"the small parameters": joined}


def compare_gradients(
    config: tg.Config, plain_on_cpu: bool, select: Callable[..., FastKernels] = select_kernels
) -> str:
    """By value: the fast kernels against plain float32, compiled against eager, and replayed against not."""
    with tempfile.TemporaryDirectory() as folder, tg.join_world(config) as world:
        write_random_data(config, Path(folder))
        config = replace(config, data=folder, repeat_data=True)
        kernels = select(config, world.device)
        print(kernels.summary(), flush=True)
        tg.require("not using" not in kernels.summary(), "a fast path was passed over")

        # Rounding differs between any two of these, and FP8 turns a small difference into a whole step. A replay
        # should differ only in the order of atomic additions. A wrong or missing term is an error of about 1.
        exact = kernels.dtype == torch.float32
        bound = 1e-3 if exact else 0.25 if kernels.fp8 else 0.1
        variants = {"fast against plain": (replace(kernels, backend=None, cuda_graphs=False), bound)}
        if kernels.backend:
            variants["compiled against eager"] = replace(kernels, cuda_graphs=False), bound
        if kernels.cuda_graphs:
            variants["replayed against not"] = replace(kernels), min(bound, 0.05)

        device = torch.device("cpu") if plain_on_cpu else world.device
        expected = step_gradients(config, FastKernels(device), tg.World(device))
        failures = []
        for title, (its_kernels, its_bound) in variants.items():
            got = step_gradients(config, its_kernels, world)
            if world.rank == 0:
                ours, theirs = (got, expected) if exact else map(_with_small_ones_joined, (got, expected))
                failures += _report(title, ours, theirs, its_bound)
            expected = got
    tg.require(not failures, f"beyond their bounds: {', '.join(failures)}")
    return "all within their bounds"


def _report(title: str, got: Gradients, expected: Gradients, bound: float) -> list[str]:
    errors = {name: relative_error([got[name]], [expected[name]]) for name in expected}
    worst = sorted(errors, key=lambda name: -np.nan_to_num(errors[name], nan=np.inf))[:3]
    shown = dict.fromkeys([*worst, *(name for name in ("ngram.table", "loop.gate") if name in errors)])
    listed = ", ".join(f"{name} {errors[name]:.2g}" for name in shown)
    print(f"{title}, {len(errors)} tensors, bound {bound}: {listed}", flush=True)
    return [f"{title}: {name}" for name, error in errors.items() if not error < bound]


def _trials() -> str:
    tg.require("not using" not in fastest("auto", fp8_layers=True).summary(), "a fast path was passed over")
    return "the default's kernels all agree with the plain ones"


def run(argv: Sequence[str]) -> bool:
    """True if a check has failed."""
    full = GPU and "--small" not in argv
    part, *flags = (word for word in argv if word != "--small")
    checks = {name: getattr(KernelChecks(full), name) for name in (*CHECKS, "time_each_triton_kernel")}
    if part == "trials":
        checks = {part: _trials}
    if part == "gradients":
        config = make_config(vars(tg.settings_parser("").parse_args(flags)))
        checks = {part: lambda: compare_gradients(config, plain_on_cpu=not full)}
    failed = False
    for name, check in checks.items():
        try:
            print(f"{name}: passed, {check()}", flush=True)
        except Exception:  # the remaining checks still have something to tell
            print(f"{name}: FAILED\n{traceback.format_exc()}", flush=True)
            failed = True
    return failed


def main() -> int:
    return int(tg.guarded(run))


if __name__ == "__main__":
    sys.exit(main())

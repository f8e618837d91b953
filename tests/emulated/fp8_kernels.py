"""Assembles each Triton kernel that writes FP8, and counts the bytes that it stores:  fp8_kernels.py ARCH

It needs torch's CUDA build, for its Triton and its assemblers, but no GPU. The trainer's own code makes the launches,
on a CPU's tensors, and each is compiled in place of being run. So a new kernel, or a new width, is met here too.
"""

import json
import math
import subprocess
import sys
import tempfile
from dataclasses import replace
from pathlib import Path
from types import SimpleNamespace

import torch
import triton
from sass import stored_fp8_bytes
from triton.backends.compiler import GPUTarget

sys.path.insert(0, str(Path(__file__).parents[2]))
import train_gpt as tg
from looped_nanogpt.kernels.fp8 import E4M3, E5M2
from looped_nanogpt.kernels.loss import triton_loss
from looped_nanogpt.kernels.registry import register_operators
from looped_nanogpt.speed.choice import choose_assembler
from looped_nanogpt.speed.fast import FastKernels
from looped_nanogpt.speed.trials import TRIALS, _exercise_qkv, _outputs

ARCH = int(sys.argv[1])
CPU = torch.device("cpu")
ROWS = 128  # tokens. Their number is not compiled in


def blocks_in_code(x):
    """Of the loss's sweep: one, or all if the assembler has unrolled it. A conversion makes up to two bytes."""
    in_one_block = x["BLOCK"] // (32 * x["num_warps"]) // 2
    return 1 if x["conversions"] <= in_one_block + 1 else math.ceil(x["V"] / x["BLOCK"])


# The bytes that a program should store, from its arguments.
WANTED = {
    "_experts_kernel": lambda x: 2 * x["TILE"] ** 2,
    "_fp8_hidden_kernel": lambda x: 2 * x["out"].block_shape[0] ** 2,
    "_rope_backward_kernel": lambda x: 2 * x["TILE"] * (2 * x["D"] + x["V"]),
    "loss_kernel": lambda x: blocks_in_code(x) * x["BLOCK"] + 32 * x["num_warps"],  # and a target in each thread
}
launches = {}
launch = triton.JITFunction.run


def compile_only(kernel, *values, grid, warmup, **named):
    tensors = [getattr(value, "base", value) for value in values]  # a descriptor has a base
    if any(isinstance(x, torch.Tensor) and x.dtype in (E4M3, E5M2) for x in tensors):
        built = launch(kernel, *values, grid=grid, warmup=True, **named)
        launches[built.hash] = built, dict(zip(kernel.arg_names, values, strict=False)) | named


def as_in_the_trials(kernels):
    for option in ("fp8", "triton_mlp", "triton_qkv", "fp8_experts"):
        _outputs(TRIALS[option].exercise, replace(kernels), 128)
    _outputs(TRIALS["fp8"].exercise, replace(kernels, fp8_logits=False), 128)


def as_at_full_size(kernels):
    config = tg.preset_config("full", "pr393")
    x = torch.zeros(ROWS, config.dim, dtype=torch.bfloat16, requires_grad=True)
    scales = [torch.ones(()), torch.ones(())]
    mlp, experts = tg.MLP(config).bfloat16(), tg.Experts(config).bfloat16()
    kernels.fast_mlps = {experts: scales}
    kernels.stock_mlp(x, mlp.up, mlp.down, scales).sum().backward()
    kernels.experts(experts, x, torch.zeros(ROWS, dtype=torch.long)).sum().backward()
    _outputs(_exercise_qkv, kernels, config.head_dim, config)

    softmaxes = {
        (plan.candidates, len(plan.future_weights) + bool(plan.prefix_weight)) for plan in tg.kinds_of_step(config)
    }
    for vocab, count in softmaxes:
        targets = tg.Targets(torch.zeros(1, count, dtype=torch.long), torch.ones(1, count), None)
        targets = targets._replace(
            gate=config.vocab_size if vocab == config.padded_vocab else -1, copy_mass=torch.ones(1, 2)
        )
        for dtype in (torch.bfloat16, E4M3):
            logits = torch.zeros(1, vocab, dtype=dtype)
            triton_loss(logits, targets, E5M2, config.recipe.fp8_head.grad_scale, config.softcap)


def report(built, arguments):
    with tempfile.NamedTemporaryFile(suffix=".cubin") as file:
        file.write(built.asm["cubin"])
        file.flush()
        listing = subprocess.check_output([triton.knobs.nvidia.nvdisasm.path, "-c", file.name], text=True)
    arguments |= {"conversions": listing.count("SATFINITE.E5M2")}
    wanted = WANTED[built.name](arguments) // (32 * arguments["num_warps"])
    return dict(kernel=built.name, stored=stored_fp8_bytes(listing), wanted=wanted)


assembler = choose_assembler(divmod(ARCH, 10))
triton.runtime.driver.set_active(
    SimpleNamespace(
        get_current_device=lambda: 0,
        get_current_stream=lambda device: 0,
        get_current_target=lambda: GPUTarget("cuda", ARCH, 32),
    )
)
triton.JITFunction.run = compile_only
register_operators()
options = dict.fromkeys(TRIALS, True) | dict(triton_mlp=ARCH == 90)  # that kernel is for an H100 alone
results = []
for size, make_launches in (("trial", as_in_the_trials), ("full", as_at_full_size)):
    launches.clear()
    make_launches(FastKernels(CPU, torch.bfloat16, **options))
    writing_fp8 = [(built, x) for built, x in launches.values() if "cvt.rn.satfinite.e" in built.asm["ptx"]]
    results += [report(*found) | dict(size=size) for found in writing_fp8]
print(json.dumps(dict(assembler=assembler, kernels=results)))

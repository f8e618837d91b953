"""Chooses a run's precision, assembler and kernels, the same on all ranks."""

from __future__ import annotations

import contextlib
import ctypes
import functools
import importlib.metadata
import importlib.util
import mmap
import os
import platform
import re
import shutil
import sys
import sysconfig
from pathlib import Path

import torch

from looped_nanogpt.speed.fast import OPTION_NAMES, FastKernels
from looped_nanogpt.speed.forks import edited_definition
from looped_nanogpt.speed.trials import TRIALS, adopt
from train_gpt import Attention, Config, World, layer_table, micro_batch_lengths, require

with contextlib.suppress(ImportError):  # only CUDA builds of torch install Triton, and only they need it
    import triton


def _cpu_gains_from_bfloat16(config: Config) -> bool:
    """These instructions make products up to four times as fast. Narrow ones gain less than the casts cost."""
    offers = torch.cpu.get_capabilities()
    return bool(offers.get("avx512_bf16") or offers.get("amx_bf16")) and config.c_kernels and config.dim >= 128


@functools.cache
def _tune_the_heap() -> None:
    """A step makes and frees a thousand tensors, and with glibc's defaults much of its time goes to their pages."""
    if platform.libc_ver()[0] != "glibc" or any(name.startswith("MALLOC_") for name in os.environ):
        return
    libc = ctypes.CDLL(None)

    # Keep freed memory. Otherwise each large tensor goes back to the system, and the next faults in every page again.
    trim_threshold, mmap_threshold = -1, -3
    libc.mallopt(mmap_threshold, 32 << 20)  # the most that it takes
    libc.mallopt(trim_threshold, 512 << 20)

    # Ask for huge pages where the heap will grow next. These blocks are never touched, and so take no memory yet.
    libc.malloc.restype = ctypes.c_void_p
    size = 16 << 20
    for block in [libc.malloc(size) for _ in range(24)]:
        if block:
            libc.madvise(ctypes.c_void_p(block - block % mmap.PAGESIZE), size, mmap.MADV_HUGEPAGE)
            libc.free(ctypes.c_void_p(block))


def chosen_precision(config: Config, capability: tuple[int, int] | None) -> str:
    """`capability` is the GPU's, if there is one."""
    if capability is None and config.precision == "auto":
        return "bf16" if _cpu_gains_from_bfloat16(config) else "fp32"
    if capability is None:
        return config.precision
    offered = [name for name, needs in (("fp32", (0, 0)), ("bf16", (8, 0)), ("fp8", (8, 9))) if capability >= needs]
    precision = offered[-1] if config.precision == "auto" else config.precision
    require(precision in offered, f"--precision {precision}: this GPU offers {', '.join(offered)}")
    return precision


def _require_compiler(gpu: bool) -> None:
    compilers = [os.environ.get("CC", "gcc"), "clang"] if gpu else [os.environ.get("CXX", "g++")]
    require(any(map(shutil.which, compilers)), f"torch.compile needs {compilers[0]}; install it, or pass --no-compile")
    require(
        Path(sysconfig.get_path("include"), "Python.h").exists(),
        "torch.compile needs Python's headers; install them (apt install python3-dev), or pass --no-compile",
    )


def choose_assembler(capability: tuple[int, int], cuda: str | None = torch.version.cuda) -> str | None:
    """Point Triton, and so Inductor, at a ptxas of CUDA 13 if one is installed. Returns the version that they will use.

    Triton's own choice is CUDA 12's, which loses some of the values of a kernel that stores FP8 in two layouts
    (triton-lang/triton#11111; #11581 is another of its faults). `cuda` is the version that torch was built for.
    """
    if "triton" not in globals():
        return None
    tools = triton.knobs.nvidia
    knob = "ptxas_blackwell" if capability[0] >= 10 else "ptxas"
    variable = vars(type(tools))[knob].key  # Inductor's compiling processes inherit it
    if _is_cuda_13(cuda) and variable not in os.environ:  # under an older torch, the driver may not load such code
        # torch 2.11 brings one. Later versions do not, but their Triton does, for newer GPUs.
        places = getattr(tools, knob).path, Path(torch.__file__).with_name("bin") / "ptxas", tools.ptxas_blackwell.path
        for tool in filter(None, (triton.knobs.NvidiaTool.from_path(str(place)) for place in places)):
            if _is_cuda_13(tool.version):
                os.environ[variable] = tool.path
                break
    return getattr(tools, knob).version


def _is_cuda_13(version: str | None) -> bool:
    """Or later."""
    return version is not None and int(version.partition(".")[0]) >= 13


def select_kernels(config: Config, device: torch.device) -> FastKernels:
    """The fastest kernels that the settings allow and that pass their trial."""
    capability = torch.cuda.get_device_capability(device) if device.type == "cuda" else None
    precision = chosen_precision(config, capability)
    dtype = torch.float32 if precision == "fp32" else torch.bfloat16
    kernels = FastKernels(device, dtype, fp8_head=config.recipe.fp8_head)
    if capability:
        built_for = [int(number) for number in re.findall(r"sm_(\d+)", " ".join(torch.cuda.get_arch_list()))]
        require(
            10 * capability[0] + capability[1] >= min(built_for, default=0),
            f"torch {torch.__version__} has no code for a GPU of compute capability {capability[0]}.{capability[1]}; "
            "install a build for an older CUDA, or pass --device cpu",
        )
    if capability and capability < (7, 0):
        kernels.notes.append("this GPU is too old for Triton, and so for torch.compile")
        return kernels

    gpu = capability is not None
    if capability:
        kernels.assembler = choose_assembler(capability)
    else:
        _tune_the_heap()
    if config.compile:
        _require_compiler(gpu)
        kernels.backend = "inductor"
    lengths = [length for stage in config.recipe.stages for length in micro_batch_lengths(config, stage)]
    fp8 = precision == "fp8"
    if fp8 and gpu and any(length % 16 for length in lengths):
        kernels.drop("fp8", "it needs micro-batches of a multiple of 16 tokens; raise --step-tokens")
        fp8 = False

    gpu_in_bf16 = gpu and precision != "fp32"
    hopper = gpu_in_bf16 and capability is not None and capability[0] == 9
    wanted = {
        "triton_loss": gpu and config.triton_loss,
        "flash_attention": gpu_in_bf16 and config.flash_attention,
        "flash_attention_3": hopper and config.flash_attention and importlib.util.find_spec("flash_attn_interface"),
        "fp8": fp8,
        "fp8_layers": config.fp8_layers,
        "fp8_logits": config.fp8_logits,
        "triton_transpose": gpu and config.triton_transpose,
        "triton_mlp": hopper and config.triton_mlp,
        "triton_qkv": gpu and config.triton_qkv,
        "triton_experts": gpu and config.triton_experts and any(layer.experts for layer in layer_table(config)),
        "fp8_experts": True,
        "triton_pointer": gpu and config.triton_pointer and config.recipe.pointer,
        "triton_rows": gpu and config.triton_rows and config.ngram,
        "flex": config.compile and (Attention.score_mod or Attention.with_log_z),
        "c_kernels": device.type == "cpu" and config.c_kernels,
    }
    builds_on = {
        "flex": ["flash_attention"],  # without that, the model is not one graph
        "fp8_layers": ["fp8"],
        "fp8_logits": ["fp8_layers", "triton_loss"],
        "triton_transpose": ["fp8"],
        "triton_qkv": ["fp8_layers"],
        "fp8_experts": ["fp8_layers", "triton_experts"],
    }
    # No trial can vouch for what CUDA 12's assembler makes of FP8 in two layouts: its fault depends on the widths.
    unsound = kernels.assembler is not None and not _is_cuda_13(kernels.assembler)
    remedy = "install torch for CUDA 13, or set TRITON_PTXAS_PATH to that version's ptxas"
    for option in TRIALS:
        if not (wanted[option] and all(getattr(kernels, other) for other in builds_on.get(option, ()))):
            continue
        if unsound and option in ("triton_qkv", "fp8_experts"):
            kernels.drop(option, f"ptxas {kernels.assembler} miscompiles that kernel; {remedy}")
        elif option == "triton_rows" and (edited := edited_definition("rows")):  # the trial would call a fork's rule
            kernels.drop(option, f"{edited} has changed")
        else:
            adopt(kernels, option, (option == "triton_pointer" and config.pointer_dim) or config.head_dim)
    if unsound and kernels.fp8 and not kernels.triton_transpose:  # Inductor may then write both layouts in one kernel
        kernels.fp8_layers = kernels.fp8_logits = False
        kernels.drop("fp8", f"with ptxas {kernels.assembler} it needs the Triton transpose; {remedy}")
    kernels.cuda_graphs = gpu and config.cuda_graphs  # tried in warm-up, on the whole model
    return kernels


def agree_on_kernels(kernels: FastKernels, world: World) -> None:
    """Each rank has made its own trials. Keep what passed on all of them, so that rank 0's log holds for all."""
    lacks = torch.zeros(world.size, len(OPTION_NAMES) + 1)
    unused = [not getattr(kernels, option) for option in OPTION_NAMES]
    lacks[world.rank] = torch.tensor([kernels.dtype == torch.float32, *unused])
    in_float32, *lacking = world.all_reduce(lacks.to(world.device)).cpu().T

    require(in_float32.all() or not in_float32.any(), "some GPUs of this run lack bfloat16; pass --precision fp32")
    for option, ranks in zip(OPTION_NAMES, lacking, strict=True):
        if ranks.any() and getattr(kernels, option):
            kernels.drop(option, f"rank {int(ranks.argmax())} cannot, and says why")
        elif world.rank and ranks.any() and not ranks.all():
            print(f"rank {world.rank} lacks {OPTION_NAMES[option]}: {kernels.summary()}", file=sys.stderr, flush=True)

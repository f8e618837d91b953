"""Python's work on the emulated device: above all Triton's kernels, whether written by hand or by Inductor."""

import ctypes
import functools
import itertools
import os
import re
import sys
import traceback
from collections import Counter
from collections.abc import Callable, Iterator
from types import SimpleNamespace
from typing import Any

import torch
from torch import Tensor
from torch._inductor.runtime import benchmarking, triton_heuristics
from triton.backends.nvidia import compiler, driver
from triton.tools.tensor_descriptor import TensorDescriptor
from ttir import WORDS, Kernel, Pointer

operators = ctypes.PyDLL(os.environ["EMULATOR_OPERATORS"])
ran: Counter[str] = Counter()  # tasks so far, by name
tasks: dict[int, tuple[str, Callable[[], Any], bool]] = {}
numbers = itertools.count()


@ctypes.CFUNCTYPE(None, ctypes.c_long)
def run_task(number: int) -> None:
    name, task, in_graph = tasks[number]
    if not in_graph:
        del tasks[number]
    ran[name] += 1
    try:
        task()
    except BaseException as error:
        traceback.print_exc(limit=-1, chain=False)
        fault(f"{name}: {error}")


def fault(message: str) -> None:
    """Not an exception, which the script might take for a reason to fall back."""
    print(f"emulator: rank {os.environ.get('RANK', 0)}: {message}", file=sys.stderr, flush=True)
    os._exit(70)


def enqueue(name: str, task: Callable[[], Any], stream: int | None = None) -> None:
    """The task must hold no tensor of the device: a real launch does not keep its memory alive either."""
    stream = torch.cuda.current_stream().cuda_stream if stream is None else stream
    tasks[number := next(numbers)] = name, task, torch.cuda.is_current_stream_capturing()
    operators.enqueue_python(ctypes.c_void_p(stream), run_task, ctypes.c_long(number))


@functools.lru_cache(4096)
def memory_at(address: int, count: int, dtype: torch.dtype) -> Tensor:
    if not count:
        return torch.empty(0, dtype=dtype)
    return torch.frombuffer((ctypes.c_char * (count * dtype.itemsize)).from_address(address), dtype=dtype)


def storage_of(x: Tensor, dtype: torch.dtype) -> Tensor:
    if not x.is_cuda:
        raise ValueError("a kernel was given a tensor that is not on the GPU")
    storage = x.untyped_storage()
    return memory_at(storage.data_ptr(), storage.nbytes() // dtype.itemsize, dtype)


def on_host(x: Tensor) -> Tensor:
    """A CPU tensor on the same addresses."""
    return storage_of(x, x.dtype).as_strided(x.shape, x.stride(), x.storage_offset())


def kernel_arguments(value: Any) -> Iterator[Any]:
    if isinstance(value, TensorDescriptor):
        yield on_host(value.base).as_strided(value.shape, value.strides)
        yield from (*value.shape, *value.strides)
    elif isinstance(value, Tensor):
        yield Pointer(storage_of(value, WORDS[value.itemsize]), torch.tensor([value.storage_offset()]))
    else:
        yield value


class Launcher:
    """Stands in for Triton's CudaLauncher."""

    def __init__(self, source: Any, metadata: Any) -> None:
        self.passed = [kind != "constexpr" for kind in source.signature.values()]

    def __call__(self, x: int, y: int, z: int, stream: int, kernel: Kernel, *rest: Any) -> None:
        if not x * y * z:
            return
        if max(y, z) > 65535:
            raise RuntimeError(f"{kernel.name}: the grid {x, y, z} is too large")
        given = itertools.compress(rest[4:], self.passed)  # after the metadata and the hooks
        arguments = [argument for value in given for argument in kernel_arguments(value)]
        for (name, kind), value in zip(kernel.parameters, arguments, strict=True):
            if promise := re.search(r"divisibility = (\d+)", kind):
                if isinstance(value, Pointer):
                    value = value.memory.data_ptr() + int(value.offsets) * value.memory.itemsize
                if value % int(promise[1]):
                    fault(f"{kernel.name} was compiled for a {name} that {promise[1]} divides, and is given {value:#x}")
        enqueue(kernel.name, lambda: kernel((x, y, z), arguments), stream)


def add_stages(backend: Any, stages: dict[str, Any], options: Any, language: Any) -> None:
    """Compilation ends at TTIR, whose text takes the place of the machine code."""

    def as_binary(module: Any, metadata: dict[str, Any]) -> bytes:
        metadata.update(name=module.get_entry_func_name(), shared=0)
        return module.str_nodebug().encode()

    stages.update(ttir=lambda module, metadata: backend.make_ttir(module, metadata, options, 90), cubin=as_binary)


def install() -> None:
    operators.emulate_operators()
    torch.cuda._lazy_call(operators.poison_allocations)

    compiler.CUDABackend.add_stages = add_stages
    driver.CudaLauncher = Launcher
    driver.CudaUtils = lambda: SimpleNamespace(
        load_binary=lambda name, text, *_: (name, Kernel(text.decode()), 32, 0, 1024),  # registers, spills, threads
        get_device_properties=lambda _: dict(
            max_shared_mem=232_448, max_num_regs=65_536, multiprocessor_count=132, warpSize=32,
            sm_clock_rate=1_980_000, mem_clock_rate=2_619_000, mem_bus_width=5120,
        ),
    )  # fmt: skip

    # Nothing can be timed here, so every contest is a draw. But it waits for the device, which a capture forbids.
    def benchmark(*_: Any, **__: Any) -> float:
        torch.cuda.synchronize()
        return 1.0

    def precompile_first(self: Any) -> None:
        """Inductor's first choice of block sizes competes against itself, to save compiling the others."""
        self.configs = self.configs and self.configs[:1] * len(self.configs[:2])
        precompile(self)

    tuner: Any = triton_heuristics.CachingAutotuner
    precompile, tuner._precompile_worker = tuner._precompile_worker, precompile_first
    vars(benchmarking.benchmarker).update(benchmark=benchmark, benchmark_gpu=benchmark)

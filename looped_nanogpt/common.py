"""Small helpers that several of the package's folders use."""

from __future__ import annotations

import os
import sys
from collections.abc import Callable, Sequence
from concurrent.futures import Future
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor

from train_gpt import UsageError, World, naming_errors_of, require, thread_pool


def autograd_leaves(output: Tensor) -> set[Tensor]:
    """The tensors that `output.backward()` would give a gradient to."""
    leaves, seen = set(), set()
    pending = [output.grad_fn]
    while pending:
        node: Any = pending.pop()
        if node is not None and node not in seen:
            seen.add(node)
            pending += [parent for parent, _ in node.next_functions]
            if hasattr(node, "variable"):
                leaves.add(node.variable)
    return leaves


def relative_error(got: Sequence[Tensor], expected: Sequence[Tensor]) -> float:
    """The largest over several tensors. It is NaN if any is."""
    errors = []
    for a, b in zip(got, expected, strict=True):
        b = b.detach().to(a.device, torch.promote_types(b.dtype, torch.float32))
        errors.append((a.detach().to(b.dtype) - b).norm() / b.norm())
    return torch.stack(errors).max().item()


def in_background(world: World, job: Callable[[], Any]) -> Future[Any]:
    """Start a job on a thread of its own."""
    pool = thread_pool(world, 1)
    result = pool.submit(job)
    pool.shutdown(wait=False)
    return result


def on_each(world: World, action: Callable[[], Any]) -> Any:
    """Do something on every rank. If it fails on any, it fails on all, so that none is left waiting."""
    result, problem = None, ""
    try:
        result = action()
    except (UsageError, OSError) as error:
        if world.size == 1:
            raise
        problem = str(error)
    if world.size > 1:
        table = np.zeros((world.size, 1024), np.uint8)
        text = np.frombuffer(problem.encode(errors="replace")[:1024], np.uint8)
        table[world.rank, : len(text)] = text
        rows = world.all_reduce(torch.tensor(table, device=world.device)).cpu().numpy()
        problems = [row.tobytes().rstrip(b"\0").decode(errors="replace") for row in rows]
        for rank, problem in enumerate(problems):
            require(not problem, problem if len(set(problems)) == 1 else f"rank {rank}: {problem}")
    return result


def tool_command(name: str) -> list[str]:
    """How to start one of the tools, from a checkout or once installed."""
    script = Path(__file__).parents[1] / "tools" / f"{name}.py"
    python = os.path.relpath(sys.executable) if Path(sys.executable).is_relative_to(Path.cwd()) else sys.executable
    return [python, os.path.relpath(script)] if script.exists() else [f"gpt-{name}"]


def to_host(x: Tensor) -> Callable[[], list[float]]:
    """Start a copy. Returns a function that gives its values, and waits only if they have not arrived yet."""
    copy = x.to("cpu", non_blocking=True)
    arrival = torch.cuda.current_stream().record_event() if x.is_cuda else None

    def values() -> list[float]:
        if arrival:
            arrival.synchronize()
        return copy.tolist()

    return values


def file_identity(path: Path) -> tuple[int, ...]:
    """Changes whenever the file is written or replaced."""
    status = path.stat()
    return status.st_dev, status.st_ino, status.st_size, status.st_mtime_ns, status.st_ctime_ns


def replace_file(path: Path, content: bytes) -> None:
    """Whole or not at all."""
    with naming_errors_of(path):
        path.parent.mkdir(parents=True, exist_ok=True)
        partial = path.with_name(f".{path.name}.partial")
        partial.write_bytes(content)
        partial.replace(path)

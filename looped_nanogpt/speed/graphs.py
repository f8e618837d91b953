"""CUDA graphs: replaying the forward and backward passes, and the matrices' updates."""

from __future__ import annotations

import contextlib
import functools
import warnings
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor

from looped_nanogpt.kernels.lookup import grad_sums
from looped_nanogpt.speed.banks import FastMatrixBank
from looped_nanogpt.speed.fast import FastKernels
from looped_nanogpt.speed.forks import has_stock_step
from looped_nanogpt.speed.optimizer import FastOptimizer
from train_gpt import (
    GPT,
    Bank,
    Batch,
    LocalBatches,
    MatrixBank,
    Plan,
    Trainer,
    is_table,
    keeping_buffers,
    micro_batch_lengths,
    one_line,
    per_step_scalars,
    to_device,
    work_key,
)


def _for_each(operation: Callable[..., Any], pairs: Sequence[tuple[Any, Any]]) -> None:
    """Apply one of torch's _foreach operations to (target, source) pairs: one launch for each dtype."""
    for dtype in dict.fromkeys(target.dtype for target, _ in pairs):
        targets, sources = zip(*(pair for pair in pairs if pair[0].dtype == dtype), strict=True)
        operation(targets, sources)


@contextlib.contextmanager
def _grouped_accumulation(parameters: Sequence[Tensor], overwritten: set[Tensor]) -> Iterator[None]:
    """Add a backward pass's gradients to the earlier ones in a few launches, where autograd takes one for each.

    For the parameters in `overwritten`, they take the place of the earlier ones.
    """
    totals = [parameter.grad for parameter in parameters]
    for parameter in parameters:
        parameter.grad = None
    try:
        yield
        copies, sums = [], []
        for total, parameter in zip(totals, parameters, strict=True):
            if parameter in overwritten:
                copies.append((total, torch.zeros_like(parameter) if parameter.grad is None else parameter.grad))
            elif parameter.grad is not None:
                sums.append((total, parameter.grad))
        _for_each(torch._foreach_copy_, copies)
        _for_each(torch._foreach_add_, sums)
    finally:
        for parameter, total in zip(parameters, totals, strict=True):
            parameter.grad = total


class Replays:
    """Runs a function as a CUDA graph: one launch in place of hundreds.

    A graph holds addresses and numbers as they were at its capture. So inputs are copied into buffers that stay, and
    each `key` and each set of shapes gets a graph of its own. The first call of each runs without one: it may compile
    or tune a kernel, which a capture forbids.
    """

    def __init__(self, give_up: Callable[[str], None]) -> None:
        self.give_up = give_up  # is told why a capture has failed
        self.capturing = False  # until warm-up has compiled what it can
        self.buffers: dict[Any, list[Any]] = {}
        self.graphs: dict[Any, tuple[Callable[[], None], Tensor]] = {}
        self.pool: Any = None  # the graphs never overlap, so they share their memory

    def capture(self, work: Callable[[], Tensor]) -> tuple[Callable[[], None], Tensor]:
        graph = torch.cuda.CUDAGraph()
        restore_stream = torch.cuda.stream(torch.cuda.current_stream())  # a failed capture does not
        with (
            restore_stream,
            torch.cuda.graph(graph, self.pool, capture_error_mode="thread_local"),
        ):  # the loader goes on
            result = work()
        self.pool = graph.pool()
        return graph.replay, result

    def run(self, key: Any, function: Callable[..., Tensor], *inputs: Any) -> Tensor:
        """The result is the graph's own tensor, which the next replay may overwrite."""
        leaves, layout = torch.utils._pytree.tree_flatten(inputs)
        key = key, *(leaf.shape if isinstance(leaf, Tensor) else leaf for leaf in leaves)
        met_before = key in self.buffers
        if not met_before:
            self.buffers[key] = [torch.empty_like(leaf) if isinstance(leaf, Tensor) else leaf for leaf in leaves]
        kept = self.buffers[key]
        _for_each(
            torch._foreach_copy_, [pair for pair in zip(kept, leaves, strict=True) if isinstance(pair[0], Tensor)]
        )

        def work() -> Tensor:
            return function(*torch.utils._pytree.tree_unflatten(kept, layout))

        if self.capturing and met_before and key not in self.graphs:
            try:
                self.graphs[key] = self.capture(work)
            except Exception as problem:  # whatever the driver raises, or a fork's code. None of the work has run
                # On older versions of torch, a capture that fails may leave the allocator unsound.
                self.give_up(f"{one_line(problem)}; if the run then fails, restart it with --no-cuda-graphs")
        if key not in self.graphs:
            return work()
        replay, result = self.graphs[key]
        replay()
        return result


def _python_state(model: GPT) -> list[Any]:
    """The modules' plain attributes, and where their buffers lie. A CUDA graph holds these as at its capture."""
    numbers = [x for module in model.modules() for x in vars(module).values() if type(x) in (bool, int, float)]
    return numbers + [buffer.data_ptr() for buffer in model.buffers()]


def _why_not_compiled(problem: Exception) -> str:
    """An error within Dynamo often follows from a graph break, which says more than the error does."""
    breaks = [" ".join(reason.split())[:200] for reason in torch._dynamo.utils.counters["graph_break"]]
    if breaks:
        return f"after a graph break, {breaks[0]}: {one_line(problem)}"
    return one_line(problem)


def _banks_of_one_pass(trainer: Trainer) -> list[FastMatrixBank]:
    """The banks of matrices whose every update has the gradients of exactly one pass from this rank."""
    config, world = trainer.config, trainer.world
    for stage in config.recipe.stages:
        micro_batches = micro_batch_lengths(config, stage)[world.rank :: world.size]
        if not 1 <= len(micro_batches) <= config.fuse:
            return []
    banks = [bank for bank in trainer.optimizer.banks if isinstance(bank, FastMatrixBank)]
    banks = [bank for bank in banks if bank.every == 1 and not bank.slows]
    return [bank for bank in banks if not any(is_table(*member) for member in bank.parameters.items())]


class GraphedPass:
    """Calls Trainer.forward_backward: on a GPU as a CUDA graph, once warm-up has captured one."""

    def __init__(self, trainer: Trainer, kernels: FastKernels) -> None:
        self.trainer = trainer
        self.model = model = trainer.model
        self.kernels = kernels
        self.replays = Replays(self._stop_replaying) if kernels.cuda_graphs else None
        self.captured_state: list[Any] = []
        self.upload_scalars = functools.lru_cache(1)(lambda *x: to_device(np.array(x, np.float32), kernels.device))
        self.not_tables: list[Tensor] = [p for name, p in model.named_parameters() if not is_table(name, p)]
        if kernels.delayed_scales:
            self.not_tables += kernels.delayed_scales.leaves

        # A fork's step may scale the loss, run another pass, or read the gradients after the update.
        self.is_stock = kernels.device.type == "cuda" and has_stock_step(model)
        self.overwritten: set[Tensor] = set()
        for bank in _banks_of_one_pass(trainer) if self.is_stock else ():
            bank.overwritten = True
            self.overwritten.update(bank.parameters.values())

    def __call__(self, batch: Batch, plan: Plan, ngram_rows: Tensor | None) -> Tensor:
        if self.kernels.device.type == "cpu" and not self.kernels.cuda_graphs:
            loss = Trainer.forward_backward(self.trainer, batch, plan, ngram_rows)
        else:
            loss = self._on_device(batch, plan, ngram_rows)
        if self.kernels.delayed_scales:
            self.kernels.delayed_scales.end_pass()
        return loss

    def _on_device(self, batch: Batch, plan: Plan, ngram_rows: Tensor | None) -> Tensor:
        numbers = per_step_scalars(plan)
        scalars = self.upload_scalars(*numbers.values(), *plan.future_weights)

        def forward_backward(batch: Batch, scalars: Tensor) -> Tensor:
            tensors: Any = scalars.unbind()
            its_plan = plan._replace(
                **dict(zip(numbers, tensors, strict=False)), future_weights=tensors[len(numbers) :]
            )
            self.kernels.in_stock_pass = self.is_stock
            try:
                with _grouped_accumulation(self.not_tables, self.overwritten):
                    return Trainer.forward_backward(self.trainer, batch, its_plan, ngram_rows)
            finally:
                self.kernels.in_stock_pass = False

        if self.replays and self.replays.capturing and _python_state(self.model) != self.captured_state:
            remedy = "make that a float field of Plan, or a buffer that changes in place"
            self._stop_replaying(f"an attribute of the model changes as it trains; {remedy}")
        if self.replays is None:
            return forward_backward(batch, scalars)
        # The batch's shapes tell the size of the softmax, which may be larger than planned.
        key = work_key(plan._replace(candidates=0)), None if ngram_rows is None else ngram_rows.data_ptr()
        return self.replays.run(key, forward_backward, batch, scalars)

    def warm_up(self, passes: Callable[..., Tensor], *args: Any) -> Tensor:
        """Run some passes for the first time, which compiles what they need. If that fails, go on uncompiled."""
        try:
            return passes(*args)
        except Exception as problem:
            if not (self.kernels.whole_graph and isinstance(problem, torch._dynamo.exc.TorchDynamoException)):
                raise
            self.trainer.notes.append(f"not compiling the model ({_why_not_compiled(problem)})")
            self.kernels.whole_graph_failed = True
            if self.replays:
                self.replays.buffers.clear()  # what has run so far ran other kernels
        return passes(*args)

    def _fingerprint(self, batch: Batch, plan: Plan, ngram_rows: Tensor | None) -> Tensor:
        """One pass's loss, and the norms of its gradients. The small ones count as one: each is too noisy."""
        tensors = *self.model.parameters(), ngram_rows
        grads = [grad_sums(x) for x in tensors if x is not None and grad_sums(x) is not None]
        torch._foreach_zero_(grads)
        with keeping_buffers(self.model):  # so that each such pass starts alike
            loss = self(batch, plan, ngram_rows).clone()
        large = [grad for grad in grads if grad.numel() >= 1000]
        small = torch.cat([grad.flatten().float() for grad in grads if grad.numel() < 1000])
        norms = [grad.norm(dtype=torch.float32) for grad in (*large, small)]
        torch._foreach_zero_(grads)
        return torch.stack([loss, *norms])

    def capture(self, jobs: Sequence[tuple[LocalBatches, Plan, Tensor | None]]) -> None:
        """Capture a graph for each job, and hold the first one's replay against a pass without."""
        assert self.replays is not None
        work, plan, ngram_rows = jobs[0]
        try:
            _require_room_for_graphs(self.kernels.device)
            # Waiting for the GPU is what spoils most captures, and it is easier to recover from outside one.
            with _forbidding_syncs(self.kernels.device):
                expected = self._fingerprint(work.batches[0], plan, ngram_rows)
        except (MemoryError, RuntimeError) as problem:
            self._stop_replaying(one_line(problem))
            return

        self.replays.capturing = True
        self.captured_state = _python_state(self.model)
        largest_first = sorted(jobs, key=lambda job: (-job[1].micro_tokens[0], -job[1].loop_passes))
        for its_work, its_plan, its_rows in largest_first:  # so that the later ones fit into its memory
            with keeping_buffers(self.model):
                for batch in its_work.batches:
                    self(batch, its_plan, its_rows)
        replayed = self._fingerprint(work.batches[0], plan, ngram_rows)
        error = ((replayed - expected).abs() / expected.abs().clamp(min=1e-20)).max().item()
        if self.replays and not error <= 0.05:
            self._stop_replaying(f"a replay differs from a plain pass by {error:.2g}")

    def _stop_replaying(self, reason: str) -> None:
        self.replays = None
        self.kernels.cuda_graphs = False
        self.trainer.notes.append(f"not using CUDA graphs ({reason})")


def _require_room_for_graphs(device: torch.device) -> None:
    """Graphs keep their memory to themselves, so validation may need as much again."""
    if device.type == "cuda":
        lasting = torch.cuda.memory_allocated(device)
        if 2 * (torch.cuda.max_memory_allocated(device) - lasting) > torch.cuda.mem_get_info(device)[1] - lasting:
            raise MemoryError("a step takes more than half of the GPU's free memory")


@contextlib.contextmanager
def _forbidding_syncs(device: torch.device) -> Iterator[None]:
    if device.type != "cuda":
        yield
        return
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")  # torch calls this mode a prototype
        torch.cuda.set_sync_debug_mode("error")
    try:
        yield
    finally:
        torch.cuda.set_sync_debug_mode("default")


@torch.no_grad()
def capture_updates(optimizer: FastOptimizer, plan: Plan, notes: list[str]) -> None:
    """Make a CUDA graph of each update of matrices, which is dozens of small kernels, or note why not."""
    banks = [bank for bank in optimizer.banks if isinstance(bank, MatrixBank)]

    def change(bank: Bank) -> Tensor:
        with bank.restoring():
            bank.grad.copy_(torch.arange(bank.grad.numel(), device=bank.grad.device).square().sin().view_as(bank.grad))
            before = bank.master.clone()
            try:
                optimizer.apply_rule(bank, plan)
            finally:
                bank.grad.zero_()  # no pass would overwrite the padding
            return bank.master - before

    def give_up(reason: str) -> None:
        notes.append(f"not using CUDA graphs for the optimizer ({reason})")
        optimizer.replays = None

    optimizer.replays = Replays(give_up)
    optimizer.replays.capturing = True
    for bank in banks:
        try:
            with _forbidding_syncs(bank.world.device):
                expected = change(bank)  # the first call runs without a graph
        except RuntimeError as problem:  # a fork's rule waits for the GPU
            return give_up(one_line(problem))
        error = ((change(bank) - expected).norm() / expected.norm().clamp(min=1e-20)).item()
        if optimizer.replays is None:
            return None
        if not error <= 0.05:
            return give_up(f"a replay differs from a plain update by {error:.2g}")
    return None

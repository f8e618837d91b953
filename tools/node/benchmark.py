"""The parts of bench.py: random data, timing each kind of step, the profile, and the table."""

import argparse
import functools
import gc
import itertools
import json
import math
import statistics
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

import numpy as np
import torch

import train_gpt as tg
from looped_nanogpt.run.data import shard_header, token_dtype
from looped_nanogpt.run.memory import require_room
from looped_nanogpt.run.size import TYPICAL_DOCUMENT, flops_counter
from looped_nanogpt.run.trainer import FastTrainer
from looped_nanogpt.speed.choice import agree_on_kernels, select_kernels
from looped_nanogpt.speed.fast import FastKernels

from ..common.files import write_whole
from ..runs.groups import PUBLISHED
from ..runs.report import render_table
from .baseline import Baseline

RECORD_WORK = "heads", "head_dim", "steps", "step_tokens", "vocab_size"


def write_random_data(config: tg.Config, folder: Path) -> None:
    """Zipf-distributed tokens, so that as few are distinct as in text, in documents of log-normal length."""
    random = np.random.RandomState(0)
    for kind, count in (("train", 40 * config.step_tokens + 100_000), ("val", config.val_micro_tokens + 1)):
        tokens = ((config.vocab_size - 1) ** random.rand(count) - 1).astype(token_dtype(config.vocab_size))
        starts = np.cumsum(2 + random.lognormal(np.log(TYPICAL_DOCUMENT) - 0.5, 1, count // 100).astype(int))
        tokens[[0, *starts[starts < count]]] = config.start_token
        (folder / f"{kind}.bin").write_bytes(shard_header(count, config.vocab_size) + tokens.tobytes())


def matmul_rate(kernels: FastKernels, world: tg.World) -> float:
    """The FLOP/s of a square product in the run's dtype. It grows until it takes 5 ms, or is 8192 wide."""

    def seconds(size: int) -> float:
        a = torch.randn(size, size, device=world.device).to(kernels.dtype)
        return time_steps(lambda: torch.mm(a, a), world, pairs=3)

    size = 128
    while (taken := seconds(size)) < 0.005 and size < 8192:
        size *= 2
    return 2 * size**3 / taken


def phases(config: tg.Config) -> list[tuple[tg.Plan, int]]:
    """Each set of steps that do the same work, as its first plan and its size."""
    by_work: dict[Any, list[tg.Plan]] = {}
    for step in range(config.steps):
        plan = tg.plan_step(config, step)
        by_work.setdefault(tg.work_key(plan._replace(tied=False)), []).append(plan)
    # Record 92's tables slow down within such a set: it is timed as most of it runs.
    return [(plans[0]._replace(slowdown=plans[len(plans) // 2].slowdown), len(plans)) for plans in by_work.values()]


def time_steps(step: Callable[[], Any], world: tg.World, pairs: int, cycle: int = 2) -> float:
    """Median seconds per step over pairs of steps, since Adam runs on every second one. The first pair is not timed.

    Where tables are updated less often still, a whole `cycle` of steps takes the place of a pair.
    """
    times = []
    for _ in range(pairs + 1):
        world.synchronize()
        started = time.perf_counter()
        for _ in range(cycle):
            step()
        world.synchronize()
        times.append((time.perf_counter() - started) / cycle)
    return statistics.median(times[1:])


def stepper(trainer: FastTrainer, plan: tg.Plan) -> Callable[[], Any]:
    """Endless steps like this plan's, through the real loader. Their numbers lie past the run's one-off events."""
    numbers = itertools.count(4 * trainer.config.steps)
    if trainer.optimizer.rows:
        trainer.optimizer.rows.clear_grads()  # an earlier stepper may have stopped within a cycle
    feed = trainer.loader.training((plan._replace(step=step) for step in numbers), tg.Position())

    def step() -> torch.Tensor:
        plan, work, _ = next(feed)
        return trainer.step(work, plan)

    return step


def traffic(trainer: FastTrainer, ranks: int) -> int:
    """Bytes that a rank would send per step in the last stage, with ring collectives, averaged over a cycle.

    Of a table that travels by row this counts every row that is read, though each distinct one is sent only once.
    """
    plan, total = tg.plan_step(trainer.config, trainer.config.steps - 1), 0.0
    for bank in trainer.optimizer.banks:
        cycle = bank.every * bank.slowdown(plan)
        if isinstance(bank, tg.RowBank):
            units = len(trainer.config.recipe.hashes) * cycle * sum(plan.micro_tokens) // ranks
        else:
            units = tg.round_up(sum(bank.counts), ranks if bank.sharded else 1)
        both_ways = 1.5 if getattr(bank, "in_fp8", None) else 2  # the gradients go one way, and the weights the other
        total += both_ways * (ranks - 1) / ranks * units * bank.weight[0].nbytes / cycle
    return round(total)


def _is_annotation(event: Any) -> bool:
    return event.is_user_annotation or event.key.startswith(("## Call", "Torch-Compiled Region", "nccl:"))


def profile(step: Callable[[], Any], world: tg.World, trace: Path) -> list[dict[str, Any]]:
    step()
    with torch.profiler.profile() as profiler:
        step()
        step()
        world.synchronize()
    if world.rank == 0:
        profiler.export_chrome_trace(str(trace))
    events, gpu = profiler.key_averages(), world.device.type == "cuda"
    if gpu:
        # An annotation, such as Inductor's "## Call CompiledFxGraph", spans kernels that are listed themselves.
        on_device = [event for event in events if event.device_type == torch.autograd.DeviceType.CUDA]
        times = {event.key: event.self_device_time_total for event in on_device if not _is_annotation(event)}
    else:
        times = {event.key: event.self_cpu_time_total for event in events}
    top = sorted(times, key=times.__getitem__, reverse=True)[:15]
    return [
        {"name": name, "ms_per_step": times[name] / 2000, "share": times[name] / sum(times.values())} for name in top
    ]


def save(args: argparse.Namespace, world: tg.World, figures: dict[str, Any]) -> None:
    """Keep the figures so far, in case what follows fails."""
    if getattr(args, "save", None) and world.rank == 0:
        write_whole(args.save, json.dumps(figures, indent=1).encode() + b"\n")


def _tell(world: tg.World, text: str) -> None:
    """Say how far it has come, in case it is stopped."""
    if world.rank == 0:
        print(text, flush=True)


def measure(config: tg.Config, world: tg.World, args: argparse.Namespace) -> dict[str, Any]:
    started = time.perf_counter()
    kernels = select_kernels(config, world.device)
    prefixes = np.random.RandomState(0).randint(-1, config.vocab_size, config.padded_vocab)
    agree_on_kernels(kernels, world)
    require_room(config, world, kernels)
    trainer = FastTrainer(config, world, kernels, prefixes)
    trainer.loader.classes = np.arange(config.padded_vocab)  # the real ones would need the tokenizer
    _tell(world, f"kernels chosen after {time.perf_counter() - started:.0f} s: {kernels.summary()}")
    trainer.warm_up()
    compile_s, start_memory = time.perf_counter() - started, tg.peak_memory_mib(world.device)[0]
    _tell(world, f"warmed up after {compile_s:.0f} s")
    rate, stages = matmul_rate(kernels, world), []
    for plan, steps in phases(config):
        if world.device.type == "cuda":
            torch.cuda.reset_peak_memory_stats()
        step = stepper(trainer, plan)
        seconds, tokens = time_steps(step, world, args.pairs, 2 * int(plan.slowdown)), sum(plan.micro_tokens)
        loss = world.all_reduce(step()).item()
        kernels.notes += trainer.notes  # of any fallback so far
        trainer.notes.clear()
        tg.require(math.isfinite(loss), f"the training loss is {loss} in stage {plan.stage}, so its time means nothing")
        stages.append({
            "stage": plan.stage, "steps": steps, "tokens_per_step": tokens, "softmax": plan.candidates,
            "ms_per_step": 1000 * seconds, "tokens_per_s": tokens / seconds,
            "matmul_share": flops_counter(trainer.model)(plan) * tokens / seconds / rate / world.size,
            "peak_memory_mib": tg.peak_memory_mib(world.device)[0], "train_loss": loss,
        })  # fmt: skip
        save(args, world, {"kernels": kernels.summary(), "compile_s": compile_s, "stages": stages})
        _tell(world, f"stage {plan.stage}, softmax {plan.candidates}: {1000 * seconds:.1f} ms per step")
    projected = sum(stage["steps"] * stage["ms_per_step"] for stage in stages) / 1000
    hardware, record = tg.describe_hardware(world), json.loads((PUBLISHED / "record88-1xh100.json").read_text())
    record_config = tg.preset_config("full", "record88")
    same_work = all(getattr(config, name) == getattr(record_config, name) for name in RECORD_WORK)
    comparable = world.size == 1 and "H100" in hardware and same_work
    result = {
        "hardware": hardware, "torch": torch.__version__, "kernels": kernels.summary(), "stages": stages,
        "matmul_flops": rate, "compile_s": compile_s, "projected_s": projected,
        "tokens_per_s": sum(stage["steps"] * stage["tokens_per_step"] for stage in stages) / projected,
        "peak_memory_mib": max(start_memory, *(stage["peak_memory_mib"] for stage in stages)),
        "ratio_to_record88": projected / record["seconds"][0] if comparable else None,
        "bytes_sent_per_step": {ranks: traffic(trainer, ranks) for ranks in (8, 64)},
    }  # fmt: skip
    save(args, world, result)
    if args.profile:
        longest = max(phases(config), key=lambda phase: phase[1] * sum(phase[0].micro_tokens))[0]
        result |= {"top_kernels": profile(stepper(trainer, longest), world, args.trace), "trace": str(args.trace)}
    if args.baseline:
        del trainer
        gc.collect()  # a trainer refers to itself
        result["speedup_over_baseline"] = time_baseline(config, kernels, world, stages, args.pairs) / projected
    return result


def time_baseline(
    config: tg.Config, kernels: FastKernels, world: tg.World, stages: list[dict[str, Any]], pairs: int
) -> float:
    """Add the baseline's figures to each stage, and return its projected time."""
    baseline = Baseline(config, kernels, max(plan.longest_document for plan, _ in phases(config)))
    times: dict[tuple[int, ...], float] = {}
    for stage, (plan, _) in zip(stages, phases(config), strict=True):
        if plan.micro_tokens not in times:
            times[plan.micro_tokens] = time_steps(functools.partial(baseline.step, plan), world, pairs)
        stage["baseline_ms_per_step"] = 1000 * times[plan.micro_tokens]
    return sum(stage["steps"] * stage["baseline_ms_per_step"] for stage in stages) / 1000


def render(result: dict[str, Any]) -> str:
    columns = {
        "stage": ("stage", "d"), "steps": ("steps", "d"), "tokens_per_step": ("tokens/step", "d"),
        "softmax": ("softmax", "d"), "ms_per_step": ("ms/step", ".1f"), "tokens_per_s": ("tokens/s", ".0f"),
        "matmul_share": ("of matmul rate", ".0%"), "peak_memory_mib": ("peak MiB", "d"),
        "baseline_ms_per_step": ("baseline ms/step", ".1f"),
    }  # fmt: skip
    shown = {key: column for key, column in columns.items() if key in result["stages"][0]}
    rows = [[format(stage[key], form) for key, (_, form) in shown.items()] for stage in result["stages"]]
    lines = [
        f"{result['hardware']}, torch {result['torch']}, matmul rate {result['matmul_flops'] / 1e9:.0f} GFLOP/s",
        result["kernels"],
        render_table([[title for title, _ in shown.values()], *rows], markdown=False),
        f"start-up and compilation: {result['compile_s']:.1f} s; peak memory: {result['peak_memory_mib']} MiB",
        f"whole run, projected: {result['projected_s']:.1f} s at {result['tokens_per_s']:.0f} tokens/s",
    ]
    lines += [f"{key}: {result[key]:.2f}" for key in ("ratio_to_record88", "speedup_over_baseline") if result.get(key)]
    lines += [f"{k['share']:6.1%} {k['ms_per_step']:8.2f} ms  {k['name'][:100]}" for k in result.get("top_kernels", [])]
    return "\n".join(lines + [f"trace: {result.get('trace')}"] * ("trace" in result))

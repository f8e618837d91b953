"""What each validation logs about the pointer, the experts and the loop."""

from __future__ import annotations

import contextlib
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from looped_nanogpt.run.log import RunLog, log_notes
from looped_nanogpt.run.trainer import FastTrainer
from train_gpt import Block, LoopGate, Plan, Targets, balance_loss


def log_validation(log: RunLog, trainer: FastTrainer, plan: Plan, figures: dict[str, float]) -> None:
    """What follows the lines that the training loop has written."""
    by_title: dict[str, list[str]] = {}  # "balance/1" and "balance/3" share one title
    for name, value in figures.items():
        if name != "val_loss":
            by_title.setdefault(name.partition("/")[0], []).append(f"{value:.4f}")
    if by_title:
        log.line("  " + " ".join(f"{title}:{','.join(values)}" for title, values in by_title.items()))
    if trainer.config.loop_passes > 1 or trainer.model.loop:
        log.line(f"  {_loop_diagnostics(trainer, plan)}")
    log_notes(trainer, log)
    how = trainer.kernels.fp8_head
    if trainer.kernels.fp8 and how.clip:
        clipped = (trainer.model.head.detach().abs() > how.limit).float().mean().item()
        if clipped:
            remedy = "--set fp8_head.clip=false lets them grow"
            log.line(f"warning: FP8 clips {100 * clipped:.2g}% of the LM head's weights at {how.limit}; {remedy}")


@torch.no_grad()
def pointer_and_expert_diagnostics(trainer: FastTrainer, plan: Plan) -> dict[str, float]:
    """Means over the first validation micro-batch, in which a dead pointer or expert shows.

    pointer_alpha:   the softmax's mass on the gate. Near 0, the pointer is not used
    pointer_sink:    the pointer's weight on its sink. Near 1, it points at nothing
    balance/L:       layer L's balance_loss, from 1 if its experts are used evenly up to E
    rarest_expert/L: the share of the tokens that its least used expert gets
    """
    model = trainer.model
    layers = [i for i, layer in enumerate(model.layers) if layer.experts]
    if not (model.pointer or layers):
        return {}
    work = next(trainer.loader.validation_work(plan, warmup=True))
    tables = model.tables(plan, trainer.optimizer.fetch_rows(work))
    figures = {}
    for batch in work.batches:  # a rank may have none
        states, copy, routing = model.eval().features(batch, plan, tables)
        model.train()
        if copy is not None:
            gate_ids = torch.full_like(batch.targets[0].ids, trainer.config.vocab_size)
            gates = Targets(gate_ids, torch.ones_like(batch.targets[0].weights), None)
            figures["pointer_alpha"] = (-trainer.kernels.val_losses(model, states, gates)).exp().mean()
            figures["pointer_sink"] = copy[:, 1].mean()
        if routing is not None:
            shares = F.one_hot(routing.argmax(2), routing.shape[2]).float().mean(0)
            figures |= {f"balance/{i}": x for i, x in zip(layers, balance_loss(routing), strict=True)}
            figures |= {f"rarest_expert/{i}": x for i, x in zip(layers, shares.amin(1), strict=True)}
    return {name: value.item() for name, value in figures.items()}


@torch.no_grad()
def _loop_diagnostics(trainer: FastTrainer, plan: Plan) -> str:
    """What the loop does on the first validation micro-batch. Each figure is a mean over its positions.

    loop_moves:  for each pass, how far the state moves, over the rms of where it arrives
    loop_means:  for each pass, the size of the state's mean over its channels, over its rms
    gate_spread: the gate's standard deviation, over channels and tokens
    """
    model = trainer.model
    figures: dict[str, list[Tensor]] = {"loop_moves": [], "loop_means": []}
    spreads = []
    states: list[Tensor] = []  # the span's input, and then each pass's output

    def watch_input(block: Block, inputs: tuple[Any, ...]) -> None:
        if not states:
            states.append(inputs[0])

    def watch_pass(block: Block, inputs: tuple[Any, ...], output: Tensor) -> None:
        state = output.float()
        size = state.square().mean(1).sqrt()
        figures["loop_moves"].append(((state - states.pop()).square().mean(1).sqrt() / size).mean())
        figures["loop_means"].append((state.mean(1).abs() / size).mean())
        states.append(output)

    def watch_gate(loop: LoopGate, inputs: tuple[Tensor, ...], output: Tensor) -> None:
        spreads.append(loop.opening(*inputs).std(correction=0))

    work = next(trainer.loader.validation_work(plan, warmup=True))
    tables = model.tables(plan, trainer.optimizer.fetch_rows(work))
    with contextlib.ExitStack() as hooks:
        hooks.enter_context(model.blocks[model.span[0]].register_forward_pre_hook(watch_input))
        hooks.enter_context(model.blocks[model.span[-1]].register_forward_hook(watch_pass))
        if model.loop:
            hooks.enter_context(model.loop.register_forward_hook(watch_gate))
        model.eval()
        for batch in work.batches:
            model(batch, plan, tables)
        model.train()
    figures["gate_spread"] = spreads[-1:] or [torch.zeros(())]
    return " ".join(f"{name}:{','.join(f'{x.item():.3f}' for x in values)}" for name, values in figures.items())

"""A run's parameters and FLOPs."""

from __future__ import annotations

import math
from collections.abc import Callable

import torch
from torch import nn

from train_gpt import GPT, Config, Kernels, Plan, is_among, is_table, plan_step

TYPICAL_DOCUMENT = 700  # tokens, in FineWeb


def flops_counter(model: GPT) -> Callable[[Plan], float]:
    """A function from a plan to the FLOPs of the products for one token, forward and backward.

    A weight costs 6, if the token meets it. Attention counts as if each window were full, up to a typical document.
    """
    config = model.config

    def weights(module: nn.Module) -> int:
        count = 0
        for name, p in module.named_parameters():
            if is_among(name, "experts.up experts.down"):
                count += p.numel() // len(p)
            elif p.ndim > 1 and not is_table(name, p):
                count += p.numel()
        return count

    by_block = [weights(block) for block in model.blocks]
    others = weights(model) - sum(by_block)

    def flops(plan: Plan) -> float:
        total = 6 * others + (4.5 if plan.sampled_head_grad else 6) * config.dim * plan.candidates
        backward_passes = min(plan.loop_passes, config.loop_backprop or plan.loop_passes)
        for i, (layer, count) in enumerate(zip(model.layers, by_block, strict=True)):
            keys = min(plan.window_tokens[layer.window], plan.longest_document, TYPICAL_DOCUMENT)
            widths = config.dim * (2 - (layer.narrow_qk + layer.narrow_v) / 2)  # of q and of v, together
            forward = 2 * (count + layer.attention * keys * widths)
            total += forward * (plan.loop_passes + 2 * backward_passes if i in model.span else 3)
        return total

    return flops


def flops_of_steps(model: GPT, steps: int) -> float:
    """Of the run's first so many, from up to 2,000 of them."""
    per_token = flops_counter(model)
    plans = [plan_step(model.config, step) for step in range(0, steps, math.ceil(steps / 2000))]
    return steps * sum(per_token(plan) * sum(plan.micro_tokens) for plan in plans) / len(plans)


def outline(config: Config) -> GPT:
    """The model, for its shapes alone."""
    try:
        with torch.device("meta"):
            return GPT(config, Kernels("meta"))
    except (RuntimeError, TypeError):  # a fork's may need values as it is built
        return GPT(config, ranks=config.ngram_rows)


def describe_size(model: GPT) -> list[str]:
    """Lines for the log: what a scaling law needs, and any rates that have followed the size."""
    config = model.config
    sizes = {name: p.numel() for name, p in model.named_parameters()}
    if model.ngram:  # this rank has only a part of it
        sizes["ngram.table"] = config.ngram_rows * config.table_dim
    in_tables = sum(sizes[name] for name, p in model.named_parameters() if is_table(name, p))

    flops = flops_of_steps(model, config.steps)
    lines = [
        f"Size: {sum(sizes.values()) - in_tables} parameters, and {in_tables} in tables; {flops:.3e} FLOPs "
        f"in {config.steps} steps"
    ]
    if (config.lr_scale, config.head_lr_scale) != (1, 1):
        lines.append(f"Rates: --lr-scale {config.lr_scale:.3g} --head-lr-scale {config.head_lr_scale:.3g}")
    return lines

"""Refuses settings and recipes that are impossible."""

from __future__ import annotations

import contextlib
import itertools
import re
from collections.abc import Sequence

import torch

from train_gpt import (
    ANVIL_STEPS,
    GPT2_VOCAB,
    LIMITS,
    LONGEST_HASH,
    UPDATE_RULES,
    Config,
    Layer,
    Parameters,
    Recipe,
    StepScalars,
    UpdateRule,
    check_limits,
    flag,
    from_data,
    loop_span,
    micro_batch_lengths,
    recipe_data,
    require,
)


def _check_layers(table: Sequence[Layer]) -> None:
    """Every field that is set must take effect."""
    require(len(table) >= 2, "the recipe needs at least two layers")
    saved: set[str] = set()
    for index, layer in enumerate(table):
        where = f"the recipe's layers.{index}"
        require(layer.mlp or not layer.second_mlp, f"{where} has a second MLP but no first")
        require(layer.mlp or not layer.experts, f"{where} has experts, but no MLP whose place they could take")
        require(not (layer.narrow_qk and layer.key_shift), f"{where}: a narrow key has no unrotated half to shift")
        require(not (layer.mudd and layer.skip_from), f"{where} has MUDD, which takes the place of its skip")
        if not layer.attention:
            for name in (
                "window",
                "paired",
                "key_shift",
                "value_embed",
                "xsa",
                "reads",
                "narrow_qk",
                "narrow_v",
                "mudd",
            ):
                unset = getattr(layer, name) == getattr(Layer, name)
                require(unset, f"{where} sets {name}, which needs attention; drop that, or attention=False")
        for source in (layer.reads, layer.skip_from, "middle" if layer.mudd else None):
            require(
                not source or source in saved, f'{where} reads "{source}"; add that to the save_as of an earlier row'
            )
        saved.update(layer.save_as)

    for source in ("early", "middle", "late"):
        require(source in saved, f'the output reads "{source}"; add that to the save_as of one of the recipe\'s layers')
    with_mudd = sum(layer.mudd for layer in table)
    require(with_mudd <= 1, f"the recipe has MUDD in {with_mudd} layers; at most one may have it")


def _check_stages(config: Config) -> None:
    stages = config.recipe.stages
    require(len(stages) >= 2, "the recipe needs at least two stages, since the last is the extension")
    require(stages[-1].duration == 1, "the last stage lasts --extension-steps; set that, and drop its duration")
    require(-len(stages) <= config.recipe.untie_stage < len(stages), "the recipe's untie_stage is none of its stages")
    final_window = config.recipe.final_long_window * config.window_unit
    require(1 <= final_window <= LIMITS["windows"], f"final_long_window must be from 1 to {LIMITS['windows']} tokens")
    require(min(config.recipe.step_counts.values()) > 0, "the recipe's step_counts must be above 0")
    for index, stage in enumerate(stages):
        where = f"the recipe's stages.{index}"
        for name in ("longest_document", "short_window", "long_window"):
            tokens = round(getattr(stage, name) * config.window_unit)
            require(0 < tokens <= LIMITS["windows"], f"{where}.{name} must be from 1 to {LIMITS['windows']} tokens")
        require(stage.batch <= 64, f"{where}.batch must be at most 64")
        require(stage.duration > 0, f"{where}.duration must be above 0")
        weights = itertools.chain(*stage.future_weights, stage.prefix_weight)
        require(min(weights) >= 0, f"{where}: its future_weights and prefix_weight must be at least 0")
        require(stage.lr >= 0, f"{where}.lr must be at least 0")
        require(0 < len(stage.future_weights) < 16, f"{where}.future_weights must be for 1 to 15 tokens")
        require(
            stage.batch > 0 and min(micro_batch_lengths(config, stage)), f"{where}.batch leaves a micro-batch empty"
        )
        require(min(stage.candidates, default=0) >= 0, f"{where}.candidates must be indices into --candidates")
    if config.sampled_softmax:
        sizes = 1 + max((index for stage in stages for index in stage.candidates), default=-1)
        require(sizes, "--sampled-softmax: no stage of this recipe samples; use --preset record92")
        require(len(config.candidates) == sizes, f"--candidates: give {sizes} sizes")


def _check_hashes(config: Config) -> None:
    require(config.recipe.hashes, "the recipe has no hashes; pass --no-bigram to go without")
    for index, hash_ in enumerate(config.recipe.hashes):
        where = f"the recipe's hashes.{index}"
        for factors in (hash_.row_factors, hash_.sign_factors):
            valid = 0 < len(factors) <= LONGEST_HASH and all(0 < factor < 2**40 for factor in factors)
            require(valid, f"{where} needs 1 to {LONGEST_HASH} factors of each kind, above 0 and below 2^40")
        require(0 <= hash_.region[0] < hash_.region[1] <= 1, f"{where}.region must be two rising numbers from 0 to 1")
        start, end = (int(fraction * config.table_rows) for fraction in hash_.region)
        require(end - start >= 2, f"{where} gets fewer than 2 rows; raise --{config.recipe.table}-rows")


def _check_mechanisms(config: Config) -> None:
    recipe = config.recipe
    rounds = " or ".join(map(str, ANVIL_STEPS))
    require(recipe.anvil_rounds in ANVIL_STEPS, f"the recipe's anvil_rounds must be {rounds}")
    require(0 <= recipe.experts <= MOST_EXPERTS, f"the recipe's experts must be from 0 to {MOST_EXPERTS}")
    require(recipe.balance_weight >= 0, "the recipe's balance_weight must be at least 0")
    for name in ("pointer_block", "val_pointer_block"):
        tokens = round(getattr(recipe, name) * config.window_unit)
        require(0 < tokens <= LIMITS["windows"], f"the recipe's {name} must be from 1 to {LIMITS['windows']} tokens")


def _leaves_master_behind(rule: UpdateRule, config: Config) -> bool:
    """The model reads the weight, and checkpoints keep the master, so a rule for matrices must move both."""
    with torch.device("cpu"):
        weight, master, grad = torch.ones(3, 1, 16, 16)
        half = torch.full((1, 1, 1), 0.5)
        parameters = Parameters(weight, master, grad.tril(), rule.state(torch.zeros(1, 16, 16)), *[half] * 6)
        with contextlib.suppress(Exception):  # a fork's rule may need a GPU
            rule.step(parameters, config, StepScalars(*torch.full((len(StepScalars._fields),), 0.5)))
    return not torch.allclose(weight, master, equal_nan=True)


def _check_groups(config: Config) -> None:
    recipe = config.recipe
    for name, group in recipe.groups.items():
        where = f"the recipe's groups.{name}"
        known = group.optimizer in UPDATE_RULES
        require(known, f'{where} names the optimizer "{group.optimizer}"; UPDATE_RULES has {", ".join(UPDATE_RULES)}')
        require(all(0 <= beta < 1 for beta in group.betas), f"{where}.betas must be at least 0 and below 1")
        for cell in ("lr_mul", "wd_mul"):
            require(0 <= getattr(group, cell) <= 1e6, f"{where}.{cell} must be at least 0 and at most 1e6")
        require(group.blend in (None, *recipe.blends), f'{where} names the blend "{group.blend}", which it lacks')
    for name in {group.optimizer for group in recipe.groups.values()}:
        behind = UPDATE_RULES[name].takes == "matrices" and _leaves_master_behind(UPDATE_RULES[name], config)
        require(not behind, f'the rule "{name}" must change p.master, and end with p.weight.copy_(p.master)')
    for name, blend in recipe.blends.items():
        unknown = set(blend.shares) - set(recipe.averages)
        require(not unknown, f"the recipe's blends.{name} names averages that it lacks: {', '.join(unknown)}")
    for name, average in recipe.averages.items():
        require(average.every is None or average.every > 0, f"the recipe's averages.{name}.every must be above 0")
    blended = any(group.blend for group in recipe.groups.values())
    require(
        blended or not config.average_weights, "--average-weights: this recipe has no blends; use --preset record92"
    )


def _setting_rules(c: Config) -> dict[str, tuple[object, str]]:
    """Setting -> whether it is possible, and the rule."""
    sizes = list(c.candidates)
    repeats_itself = c.loop_carry == "restart" and c.loop_gate == "none" and c.loop_passes > 1
    return {
        "heads": (c.heads % 2 == 0, "must be even, since heads are paired"),
        "head_dim": (c.head_dim % 8 == 0 and c.head_dim <= 256, "must be a multiple of 8, at most 256"),
        "windows": (len(c.windows) in (0, 2), "must be two numbers, the short window and the long one"),
        "earlier_windows": (
            not c.earlier_windows or (c.windows and len(c.earlier_windows) % 2 == 0),
            "must be pairs of a short window and a long one, and needs --windows",
        ),
        "loop_gate_init": (c.loop_gate_init <= 10, "must be from -10 to 10"),
        "attention_scale": (c.attention_scale > 0, "must be above 0"),
        "narrow_attention_scale": (c.narrow_attention_scale > 0, "must be above 0"),
        "mix_groups": (c.dim % (c.mix_groups or 1) == 0, f"must divide the width, {c.dim}"),
        "short_average_rate": (c.short_average_rate is None or 0 < c.short_average_rate <= 1, "must be in (0, 1]"),
        "document_start": (c.start_token < c.vocab_size, f"must be below --vocab-size {c.vocab_size}"),
        "bigram_dim": (not c.bigram or c.bigram_dim <= c.dim, f"must be at most the width, {c.dim}"),
        "loop_start": (c.loop_start <= 1, "must be from 0 to 1"),
        "loop_carry": (
            not repeats_itself,
            "with --loop-gate none every pass repeats the same work; use --loop-carry continue or another gate",
        ),
        "extension_steps": ((c.extension_steps or 0) <= c.steps - 3, f"must be at most {c.steps - 3}"),
        "warmup_frac": (c.warmup_frac <= 1, "must be from 0 to 1"),
        "cooldown_frac": (c.cooldown_frac <= 1, "must be from 0 to 1"),
        "momentum": (c.momentum < 1, "must be below 1"),
        "momentum_floor": (c.momentum_floor < 1, "must be below 1"),
        "anvil_fast_beta": (c.anvil_fast_beta < 1, "must be below 1"),
        "anvil_slow_beta": (c.anvil_slow_beta < 1, "must be below 1"),
        "anvil_fast_share": (c.anvil_fast_share <= 1, "must be from 0 to 1"),
        "step_tokens": (c.step_tokens % 128 == 0, "must be a multiple of 128"),
        "micro_batches": (16 * c.micro_batches <= c.step_tokens, f"must be at most {c.step_tokens // 16}"),
        "prefix_loss": (c.gpt2_vocab or not c.prefix_loss, f"needs GPT-2's vocabulary, --vocab-size {GPT2_VOCAB}"),
        "candidates": (sizes == sorted(sizes) and not any(n % 16 for n in sizes), "must be rising multiples of 16"),
        "run_id": (
            c.run_id is None or re.fullmatch(r"\w[\w.=+,@ -]{0,199}", c.run_id),
            "must be a file name of letters, digits and . = + , @ - _",
        ),
    }


MOST_ROWS = dict(layers=256, stages=64, hashes=8, groups=256, averages=16, blends=64)  # of a recipe's tables


MOST_EXPERTS = 256  # their tokens are sorted by one byte


def check_config(config: Config) -> None:
    check_limits(config)
    for table, most in MOST_ROWS.items():
        require(len(getattr(config.recipe, table)) <= most, f"the recipe may have at most {most} {table}")
    for name, (holds, rule) in _setting_rules(config).items():
        require(holds, f"{flag(name)} {getattr(config, name)}: {rule}")
    from_data(Recipe, recipe_data(config.recipe), "")  # a fork's tables must have the types that they promise
    _check_layers(config.recipe.layers)
    _check_stages(config)
    _check_hashes(config)
    _check_groups(config)
    _check_mechanisms(config)
    loop_span(config)

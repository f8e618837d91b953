"""Refuses a flag that would change nothing in this run."""

from __future__ import annotations

import re
from dataclasses import replace
from typing import Any

import torch

from train_gpt import (
    EDIT_FLAGS,
    UPDATE_RULES,
    Config,
    flag,
    is_among,
    layer_table,
    miniature,
    recipe_edits,
    require,
    table_rows_in_use,
    wants_gpu,
)


def idle_settings(c: Config) -> dict[str, str]:
    """The settings that change nothing in this run, each with what it would need."""
    attending = [layer for layer in layer_table(c) if layer.attention]
    groups = c.recipe.groups.values()
    has_slow_average = any("slow" in UPDATE_RULES[group.optimizer].state(torch.zeros(1, 1, 1)) for group in groups)
    gated, looped = c.loop_gate != "none", c.loop_passes > 1
    needs = {
        "mlp_ratio": (c.mlp_dim is None, "--mlp-dim unset"),
        "expert_dim triton_experts": (any(layer.experts for layer in layer_table(c)), "a layer with experts"),
        "pointer_dim triton_pointer": (c.recipe.pointer, "the copy pointer"),
        "attention_scale": (any(not layer.narrow_qk for layer in attending), "a layer with wide q and k"),
        "narrow_attention_scale": (any(layer.narrow_qk for layer in attending), "a layer with narrow q and k"),
        "bigram_rows": (c.bigram and not c.ngram, "a bigram table; an n-gram table has --ngram-rows"),
        "ngram_rows": (c.ngram, "an n-gram table; a bigram table has --bigram-rows"),
        "triton_rows": (c.ngram, "an n-gram table"),
        "fp8_gather": (c.fp8_layers, "--fp8-layers"),
        "fp8_logits": (c.fp8_layers and c.triton_loss, "--fp8-layers and --triton-loss"),
        "bigram_dim sign_rows": (c.bigram, "the bigram hash"),
        "mix_groups": (c.wide_output, "--wide-output"),
        "loop_layers": (gated or looped, "the loop"),
        "loop_min_passes loop_backprop loop_carry loop_start": (looped, "--loop-passes 2 or more"),
        "loop_gate_init loop_norm": (gated, "a --loop-gate"),
        "loop_gate_rank": (c.loop_gate == "gru", "--loop-gate gru"),
        "warmup_frac": (not 0 < c.warmup_frac * c.steps <= 1, "more than one step of warm-up"),
        "cooldown_shape": (c.cooldown_frac > 0, "a --cooldown-frac above 0"),
        "momentum_warmup momentum_cooldown": (c.momentum_floor != c.momentum, "a --momentum other than its floor"),
        "slow_average_from anvil_fast_beta anvil_slow_beta anvil_fast_share": (has_slow_average, "ANVIL"),
        "slow_tables_from": (any(group.slows for group in groups), "a group that slows"),
        "candidates weighted_negatives": (c.sampled_softmax, "a sampled softmax"),
        "long_average_steps short_average_steps short_average_rate": (c.average_weights, "averaged weights"),
        "whole_steps": (c.long_documents == "cut", "--long-documents cut"),
    }
    return {name: need for names, (holds, need) in needs.items() if not holds for name in names.split()}


def _asks_for_fp8(config: Config) -> bool:
    return config.precision == "fp8" or (config.precision == "auto" and wants_gpu(config.device))


def _what_a_cell_needs(config: Config, path: str) -> str | None:
    """The same for a cell of the recipe, such as groups.ngram.lr_mul."""
    table, key, cell, *_ = *path.split("."), "", ""
    if table == "layers" and key and int(key) not in table_rows_in_use(config):
        return f"that row, which --depth {config.depth} leaves out"
    if table == "layers" and cell in ("x0", "bigram", "head_gate"):
        layer = config.recipe.layers[int(key)]
        if not (layer.attention or (layer.mixed and cell != "head_gate")):
            return "attention in that layer"
    if table in ("hashes", "table", "token_classes") and not config.bigram:
        return "the bigram hash"
    if table in ("token_classes", "pair_mask") and getattr(config.recipe, table) and not config.gpt2_vocab:
        return "GPT-2's tokenizer"
    if table.endswith("pointer_block") and not config.recipe.pointer:
        return "the copy pointer"
    if table == "layers" and cell == "experts" and not config.recipe.experts:
        return "the recipe's experts above 0"
    if table == "experts" and not any(config.recipe.layers[row].experts for row in table_rows_in_use(config)):
        return "a layer with experts"
    if table == "balance_weight" and not any(layer.experts for layer in layer_table(config)):
        return "a layer with experts"
    if table == "anvil_rounds" and not any("anvil" in group.optimizer for group in config.recipe.groups.values()):
        return "ANVIL"
    if (table in ("averages", "blends") or cell == "blend") and not config.average_weights:
        return "averaged weights"
    if table == "step_counts" and key not in ("", "steps") and getattr(config, key) is not None:
        return f"{flag(key)} unset"
    if table == "stages" and cell == "candidates" and not config.sampled_softmax:
        return "--sampled-softmax"
    if table == "stages" and cell.startswith("prefix") and (config.prefix_loss is False or not config.gpt2_vocab):
        return "the prefix loss"
    if (table == "final_long_window" or cell.endswith("_window")) and config.windows:
        return "--windows unset"
    if table == "final_long_window" and config.val_window is not None:
        return "--val-window unset"
    if re.match(r"stages\.\d+\.future_weights\.[1-9]", path) and not config.mtp:
        return "multi-token prediction"
    if table == "fp8_head" and not _asks_for_fp8(config):
        return "FP8"
    if table == "untie_stage" and config.untied:
        return "tied weights"
    if table == "groups" and key:
        group = config.recipe.groups[key]
        if path.endswith("betas.0") and group.optimizer.startswith(("muon", "anvil", "row_adam")):
            return "an optimizer with a first beta; Muon's is --momentum"
        if (model := miniature(config)) and not any(is_among(name, group.members) for name in model.state_dict()):
            return "a parameter in that group"
    return None


_SWITCHES = ("bigram", "smear", "loop_passes", "loop_gate", "sampled_softmax", "average_weights", "wide_output")


def require_effect(config: Config, flags: dict[str, Any], without_flags: Config) -> None:
    """A flag that changed nothing would have a sweep report "no difference" for a change that was never made.

    But a later flag may switch off what an earlier one has tuned, as an ablation does after a sweep's common flags.
    """

    def needs(config: Config, name: str) -> dict[str, str | None]:
        if name in EDIT_FLAGS:
            edits = recipe_edits({name: flags[name]})
            return {typed: _what_a_cell_needs(config, edit.partition("=")[0]) for typed, edit in edits}
        if name == "fp8_layers":
            return {flag(name): None if _asks_for_fp8(config) else "FP8"}
        return {flag(name): idle_settings(config).get(name)}

    names = list(flags)
    for i, name in enumerate(names):
        for typed, need in needs(config, name).items() if flags[name] is not False else ():
            if need:
                undone = {later: getattr(without_flags, later) for later in names[i + 1 :] if later in _SWITCHES}
                require(
                    not needs(replace(config, **undone), name)[typed], f"{typed} has no effect here: it needs {need}"
                )

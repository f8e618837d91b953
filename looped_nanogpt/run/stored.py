"""Holds stored settings against this run's."""

from __future__ import annotations

from dataclasses import fields
from pathlib import Path
from typing import Any

from looped_nanogpt.run.effects import idle_settings
from train_gpt import Config, config_data, flag, require

FITTED_SETTINGS = ("ngram_rows", "micro_batches", "val_micro_tokens")  # what --fit-memory chooses, if no flag gives it


def flat_cells(data: Any, path: str = "") -> dict[str, Any]:
    """Nested tables as one: "recipe.stages.1.lr" -> its value."""
    if isinstance(data, list) and data and isinstance(data[0], dict):
        data = dict(enumerate(data))
    if not isinstance(data, dict):
        return {path[1:]: data}
    return {name: cell for key, value in data.items() for name, cell in flat_cells(value, f"{path}.{key}").items()}


def differences(data: dict[str, Any], config: Config) -> dict[str, tuple[Any, Any]]:
    """Where stored settings and these are not the same run's: the flag or cell -> the stored value, and this one."""
    stored, own = flat_cells(data), flat_cells(config_data(config))
    incidental = {"size", "own_tokenizer", "recipe.edits", *idle_settings(config)}
    return {
        f"the recipe's {name[7:]}" if name.startswith("recipe.") else flag(name): (stored.get(name), own.get(name))
        for name in own | stored
        if name not in incidental and stored.get(name) != own.get(name)
    }


def require_same_run(data: dict[str, Any], config: Config, origin: Path, in_both: bool = False) -> None:
    """With `in_both`, a setting that one side lacks is no conflict: a log's header may be older than this source."""
    free = {flag(item.name) for item in fields(Config) if item.metadata.get("free")}
    if in_both and config.fit_memory:  # the log may be of a start on other devices
        free.update(map(flag, FITTED_SETTINGS))
    for name, (was, now) in differences(data, config).items():
        require(
            name in free or (in_both and None in (was, now)),
            f"{name} {now} conflicts with {origin}, which has {was}; "
            "--init-from starts a new run from a checkpoint's weights",
        )

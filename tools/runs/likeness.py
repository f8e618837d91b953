"""Which runs are one run seen twice, and which are not the same experiment."""

import json
import re
import zlib
from collections import defaultdict
from collections.abc import Callable, Iterable, Sequence
from pathlib import PurePath
from typing import Any

from .logs import Run

# Seeds, paths, names and what is written out. The data and the first weights are told by their checksums instead.
_INCIDENTAL = re.compile(
    r"size|recipe\.edits|seed|out|run_id|run_name|data|tokenizer|device|resume|val_every|keep_checkpoints"
    r"|checkpoint_(every|at_end)|(metrics|tensorboard|wandb)(_\w+)?|\w+_(seed|dir|folder|path|file)"
)
_MOST_ALIKE = 20  # distinct runs hardly ever end alike; the bound keeps a file where all do from taking quadratic time


def run_fingerprint(run: Run) -> tuple[Any, ...] | None:
    """The last validation, with its time to the millisecond. That of step 0 is much the same in every run."""
    step = max(run.validations, default=0)
    return (run.planned_steps, step, repr(run.validations[step][:2])) if step else None


def _same_run(one: Run, other: Run) -> bool:
    """For runs of one fingerprint. A copy may lack the settings, or the steps before a restart."""
    if one.seed is not None and other.seed is not None and one.seed != other.seed:
        return False
    shared = one.validations.keys() & other.validations.keys()
    return all(repr(one.validations[step][:2]) == repr(other.validations[step][:2]) for step in shared)  # even nan


def without_copies(runs: Sequence[Run], note: Callable[[str], None]) -> list[Run]:
    """Keep the fullest account of each run, such as its log rather than the console output that Slurm saved."""
    by_fingerprint: dict[Any, list[Run]] = defaultdict(list)
    by_run_id: dict[str, Run] = {}
    copies = set()
    for run in sorted(runs, key=lambda run: (not run.settings, -len(run.validations))):
        fingerprint = run_fingerprint(run)
        original = next((kept for kept in by_fingerprint[fingerprint] if _same_run(kept, run)), None)
        if original is None and run.status == "unfinished" and (log := run.header_line("Log")):
            original = by_run_id.get(PurePath(log).stem)  # the console output of a job that was then requeued
        if original:
            note(f"skipped {run.file}: a copy of the run in {original.file}")
            copies.add(id(run))
            continue
        if fingerprint and len(by_fingerprint[fingerprint]) < _MOST_ALIKE:
            by_fingerprint[fingerprint].append(run)
        if isinstance(run_id := run.settings.get("run_id"), str):
            by_run_id[run_id] = run
    return [run for run in runs if id(run) not in copies]


def _inputs(run: Run) -> dict[str, str]:
    """What the run read: by its checksum or, in a log from before those, by its name."""
    settings = run.settings
    found = {}
    training = run.header_line("Training data")
    if training and "crc32 " in training:
        found["training_data"] = training.rpartition("crc32 ")[2]
    elif training:
        found["data"] = PurePath(str(settings.get("data"))).name
    if run.validation_data:
        found["validation_data"] = run.validation_data
    if weights := run.header_line("Initial weights"):
        found["initial_weights"] = weights.removeprefix("checksum ")
    elif training and settings.get("init_from"):
        found["initial_checkpoint"] = str(settings["init_from"])
    return found


def _experiment(run: Run) -> dict[str, str]:
    """The settings and the inputs that make the run the experiment it is, with their values as text."""
    settings = {name: value for name, value in _flat_settings(run).items() if not _INCIDENTAL.fullmatch(name)}
    if settings.get("init_from"):
        settings["init_from"] = "a checkpoint"  # where it lies is incidental; that there is one is not
    if settings.get("sampled_softmax") is False:
        settings.pop("candidates", None)  # the run never read them
    if run.planned_steps:
        settings["steps"] = run.planned_steps  # which other trainers' logs show too
    return {name: _spelled(value) for name, value in settings.items()} | _inputs(run)


def _flat_settings(run: Run) -> dict[str, Any]:
    """The settings, with each cell of the recipe as one of its own: "recipe.stages.1.lr"."""
    settings = run.settings
    if "recipe" not in settings:
        return settings
    recipe = settings.pop("recipe")
    if not isinstance(recipe, dict):  # earlier logs only name it
        recipe = {"name": recipe}
    return settings | _cells(recipe, "recipe", depth=3)  # the recipe, its tables and their rows


def _cells(value: Any, path: str, depth: int) -> dict[str, Any]:
    is_table = isinstance(value, list) and value and isinstance(value[0], dict)
    if not depth or not (is_table or isinstance(value, dict)):
        return {path: value}
    cells = {f"{path}.rows": len(value)} if is_table else {}  # an added row has no cells to be held against
    for key, part in enumerate(value) if is_table else value.items():
        cells |= _cells(part, f"{path}.{key}", depth - 1)
    return cells


def _is_cell(name: str) -> bool:
    return name.startswith("recipe.") and name != "recipe.name"


def _spelled(value: Any) -> str:
    if isinstance(value, float) and value.is_integer() and abs(value) < 1e15:
        return str(int(value))
    return value if isinstance(value, str) else json.dumps(value)


def _mixed(experiments: Iterable[dict[str, str]]) -> dict[str, list[str]]:
    """Each setting that has several values. One that a log lacks may be newer than the log, so that is no value.

    A cell counts only among runs of one recipe. Between recipes, the name says it all.
    """
    values = defaultdict(set)
    for experiment in experiments:
        for name, value in experiment.items():
            recipe = experiment.get("recipe.name") if _is_cell(name) else None
            values[name, recipe].add(value)
    mixed: dict[str, set[str]] = defaultdict(set)
    for (name, _), found in values.items():
        if len(found) > 1:
            mixed[name] |= found
    return {name: sorted(found) for name, found in mixed.items()}


def changed_settings(one: Run, other: Run) -> dict[str, tuple[Any, Any]]:
    """All that differs, even a seed or a path, with both values. Cells count only if both logs show the same recipe."""
    before, after = _flat_settings(one), _flat_settings(other)
    same_recipe = before.get("recipe.name") == after.get("recipe.name")
    with_cells = same_recipe and any(map(_is_cell, before)) and any(map(_is_cell, after))
    names = [name for name in before | after if name not in ("run_id", "recipe.edits")]
    return {
        name: (before.get(name), after.get(name))
        for name in names
        if before.get(name) != after.get(name) and (with_cells or not _is_cell(name))
    }


def by_experiment(runs: Sequence[Run], by_source: bool = False) -> tuple[dict[str, list[Run]], dict[str, list[str]]]:
    """The runs of each experiment, under the few settings that tell it from the others; and all that differs."""
    alike = defaultdict(list)  # a file may hold very many runs under one header
    for run in runs:
        alike[run.header, run.planned_steps, run.source if by_source else None].append(run)
    experiments = {}
    for key, (run, *_) in alike.items():
        source = {"source": f"{zlib.crc32(run.source.encode()):08x}"} if by_source and run.source else {}
        experiments[key] = _experiment(run) | source
    mixed = _mixed(experiments.values())

    labels = dict.fromkeys(experiments, "")
    for name in sorted(mixed, key=lambda name: name != "recipe.name"):
        longer = {key: f"{label} {name}={experiments[key].get(name, '?')}" for key, label in labels.items()}
        if len(set(longer.values())) > len(set(labels.values())):
            labels = longer
    parts = defaultdict(list)
    for run in runs:
        parts[labels[run.header, run.planned_steps, run.source if by_source else None].strip()].append(run)
    return parts, mixed

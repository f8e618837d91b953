"""Reading the figures that a run writes beside its log, in <out>/<run-id>/metrics.jsonl."""

import json
import math
from collections.abc import Callable, Sequence
from fnmatch import fnmatchcase
from pathlib import Path
from typing import Any

from ..common.cli import UsageError
from ..common.files import plain_name, read_lines, stored_file
from .groups import Group
from .logs import Run

Series = dict[int, float]  # step -> value, which is nan where the run's was not finite
_Metrics = dict[str, Series]

_LARGEST = 1e100  # far beyond float32, and still safe to draw
_MOST_PANELS = 120
_MOST_DAMAGED = 1000  # lines, after which the file is taken for something else


def _metrics_file(run: Run) -> Path | None:
    return stored_file(plain_name(Path(run.file)).with_suffix("") / "metrics.jsonl")


def _row(line: str) -> dict[str, Any] | None:
    try:
        row = json.loads(line, parse_int=float)
    except (ValueError, RecursionError):
        return None
    step = row.get("step") if isinstance(row, dict) else None
    return row if isinstance(step, float) and step.is_integer() and 0 <= step < 1e15 else None


def _read_metrics(path: Path, note: Callable[[str], None]) -> _Metrics:
    metrics: _Metrics = {}
    damaged = []
    for number, line in enumerate(read_lines(path), 1):
        row = _row(line)
        if row is None:
            if line.strip() and line.endswith("\n"):  # half a last line is only a run that was killed, or is writing
                damaged.append(number)
            if len(damaged) > _MOST_DAMAGED:
                cause = f'over {_MOST_DAMAGED:,} of its lines are not JSON objects with a "step"'
                raise UsageError(f"{path} is not a run's metrics: {cause}")
            continue
        step = int(row.pop("step"))
        for name, value in row.items():
            value = math.nan if value is None else value
            if isinstance(value, float):
                metrics.setdefault(name, {})[step] = value if abs(value) < _LARGEST else math.nan
    if damaged:
        note(f'{path}: skipped {len(damaged)} of its lines, from line {damaged[0]}: not a JSON object with a "step"')
    return metrics


def _chosen_names(patterns: Sequence[str], names: Sequence[str]) -> list[str]:
    chosen = []
    for pattern in patterns:
        found = [pattern] if pattern in names else [name for name in names if fnmatchcase(name, pattern)]
        if not found:
            raise UsageError(f"--metric {pattern}: no run has such a metric; there are {', '.join(names)}")
        chosen += found
    chosen = list(dict.fromkeys(chosen))
    if len(chosen) > _MOST_PANELS:
        raise UsageError(f"--metric matches {len(chosen)} names, and a plot holds {_MOST_PANELS}; narrow the pattern")
    return chosen


def gather_metrics(
    groups: Sequence[Group], patterns: Sequence[str], note: Callable[[str], None]
) -> dict[str, list[list[Series]]]:
    """For each metric that a pattern names: for each group, the series of each run that has it."""
    by_group = []
    for group in groups:
        files = dict.fromkeys(filter(None, map(_metrics_file, group.runs)))
        by_group.append([_read_metrics(file, note) for file in files])
    names = sorted({name for runs in by_group for metrics in runs for name in metrics})
    if not names:
        raise UsageError("--metric: no run has metrics; those of the log NAME.txt are read from NAME/metrics.jsonl")
    chosen = _chosen_names(patterns, names)
    for group, runs in zip(groups, by_group, strict=True):
        if not any(runs):
            note(f"{group.name} has no metrics, and is left out of the plot")
    return {name: [[run[name] for run in runs if name in run] for runs in by_group] for name in chosen}

"""A group of runs to compare: a log, a folder of them, or a published result."""

import json
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from ..common import archive
from ..common.cli import UsageError, need
from ..common.files import plain_name, stored_file
from .likeness import by_experiment, without_copies
from .logs import Run, read_log, read_runs

_TOOLS = Path(__file__).resolve().parents[1]  # an installed copy has the published results inside it
PUBLISHED = _TOOLS / "published" if (_TOOLS / "published").is_dir() else _TOOLS.parent / "records" / "published"
_LOG_SUFFIXES = ("", ".txt", ".log", ".out")


@dataclass
class Group:
    """The runs of one argument. A published result has figures but no runs."""

    name: str
    runs: list[Run]
    published: dict[str, Any] | None = None
    why_apart: str | None = None  # if these are only some of that argument's runs

    @property
    def finished(self) -> list[Run]:
        return [run for run in self.runs if run.status == "finished"]

    @property
    def masked(self) -> set[bool]:
        """Whether its final losses were measured under the pair mask. Empty while no run has finished."""
        if self.published:
            return {self.published.get("pair_mask", False)}
        return {run.final.unmasked is not None for run in self.finished if run.final}

    def without_mask(self) -> "Group":
        return replace(self, runs=[run.without_mask() for run in self.runs])


def like_with_like(groups: Sequence[Group]) -> list[Group]:
    """The pair mask lowers a loss. So unless all the final losses have it, each is taken without."""
    if {masked for group in groups for masked in group.masked} == {True, False}:
        return [group.without_mask() for group in groups]
    return list(groups)


def kept_apart(group: Group, by_source: bool = False) -> list[Group]:
    """A group for each experiment among these runs: a mean over several would describe none of them."""
    parts, mixed = by_experiment(group.runs, by_source)
    if len(parts) < 2:
        return [group]
    listed = "; ".join(f"{name} {' or '.join(values)}" for name, values in mixed.items())
    why = f"{group.name} holds runs of different settings or data ({listed}); they are kept apart"
    groups = [Group(f"{group.name} {label}", runs, why_apart=why) for label, runs in parts.items()]
    return sorted(groups, key=lambda group: not group.finished)  # the first may be the base of all comparisons


def _log_of(folder: Path) -> Path | None:
    """The log beside a run's folder."""
    folder = folder if folder.name not in ("", "..") else folder.resolve()
    return stored_file(folder.with_name(folder.name + ".txt")) if folder.name else None


def _is_run_folder(path: Path) -> bool:
    if not archive.is_dir(path):
        return False
    only_a_lock = not archive.entries(path, "[!.]*")
    return bool(only_a_lock or _log_of(path) or stored_file(path / "metrics.jsonl") or any(path.glob("step_*")))


def _may_be_log(path: Path) -> bool:
    return archive.is_file(path) and plain_name(path).suffix.lower() in _LOG_SUFFIXES


def _read_folder(folder: Path, note: Callable[[str], None]) -> list[Run]:
    runs = []
    for file in archive.entries(folder):
        try:
            if _is_run_folder(file):
                continue
            found = read_log(file) if _may_be_log(file) else []
        except (UsageError, OSError) as error:
            note(f"skipped {file}: {error}")
            continue
        if not found and not file.name.startswith("."):
            note(f"skipped {file}: {'a folder; name it to read it' if archive.is_dir(file) else 'not a log'}")
        runs += found
    return runs


def read_group(name: str, note: Callable[[str], None]) -> Group:
    path = Path(name)
    published = {file.stem: file for file in PUBLISHED.glob("*.json")}
    if not archive.exists(path):
        if name not in published:
            raise UsageError(f"{name} is no file, folder or published result ({', '.join(sorted(published))})")
        return Group(name, [], json.loads(published[name].read_text(encoding="utf-8")))
    need("xopen")

    # A run's folder, or the metrics in it, stand for the run.
    if plain_name(path).name == "metrics.jsonl":
        path = _log_of(path.parent) or path
    elif archive.is_dir(path) and not any(map(_may_be_log, archive.entries(path, "[!.]*"))):
        path = _log_of(path) or path
    runs = _read_folder(path, note) if archive.is_dir(path) else read_runs(path)
    if runs is None:
        raise UsageError(f"{name} holds no run: it has NUL bytes, so it is a binary file or UTF-16")
    if not runs:
        raise UsageError(
            f"{name} holds no run: no line of UTF-8 text like 'step:10/100 val_loss:3.5' or 's:10 tel:3.5'"
        )
    return Group(name, without_copies(runs, note))

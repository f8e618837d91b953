"""Reading run logs: this trainer's, modded-nanogpt's of every age, and llm.c's."""

import json
import math
import re
from collections.abc import Callable
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, NamedTuple

from .cli import UsageError

HERE = Path(__file__).resolve().parent
PUBLISHED = HERE / "published" if (HERE / "published").is_dir() else HERE.parent / "records" / "published"

NUMBER = r"[-+]?(?:\d+\.?\d*(?:[eE][-+]?\d+)?|(?i:nan|inf))"
STEP = re.compile(r"(?:\[[^\]]*\] ?)?(?:step: ?(\d+)(?:/(\d+))?|s:(\d+))[ ,|]+(?=\w+[: ])")
VAL_LOSS = re.compile(rf"(?<!\w)(?:val[_ ]loss|tel): ?({NUMBER})(?![\w.])")
TIME = re.compile(r"\btrain_time: ?(\d+\.?\d*) ?(ms|s)\b")
WHOLE_LINE = re.compile(r"step_avg: ?\S+ms|^s:\d+ tel:\S+\.\d{6}$")
RULE = re.compile(r"^={80,}\n", re.MULTILINE)
HEADER = re.compile(r"^Running (?i:python|pytorch) \d", re.MULTILINE)
SOURCE_START = re.compile(r'"""|import \w|from \w[\w.]* import ')
RESUMED = re.compile(r"resumed from step (\d+)")
PEAK = re.compile(r"peak memory (?:allocated|consumption): (\d+) MiB")
SMI_GPU = re.compile(r"^\|\s+(\d+)\s+((?:NVIDIA|Tesla) .*?)\s+(?:On|Off)\s+\|", re.MULTILINE)


class Point(NamedTuple):
    loss: float
    seconds: float | None


@dataclass
class Run:
    file: str
    source: str | None = None
    header: str = ""
    validations: dict[int, Point] = field(default_factory=dict)
    last_step: int = 0
    planned_steps: int | None = None
    peak_memory_mib: int | None = None
    blew_up: bool = False
    trained_after_validation: bool = False

    def read_step(self, step: int, line: str) -> None:
        self.trained_after_validation |= step > self.last_step or "trl:" in line
        self.last_step = step
        if ("val" in line or "tel" in line) and (loss := VAL_LOSS.search(line)):
            time = TIME.search(line)
            if time or all(point.seconds is None for point in self.validations.values()):  # or else it was cut short
                seconds = float(time[1]) / (1000 if time[2] == "ms" else 1) if time else None
                self.validations[step], self.trained_after_validation = Point(float(loss[1]), seconds), False

    def header_line(self, name: str) -> str | None:
        found = re.search(rf"^{name}: (.*)$", self.header, re.MULTILINE)
        return found[1] if found else None

    @property
    def settings(self) -> dict[str, Any]:
        try:
            return dict(json.loads(self.header_line("Settings") or "{}"))
        except (ValueError, TypeError):  # another trainer's line of the same name
            return {}

    @property
    def hardware(self) -> str | None:
        if cards := dict(SMI_GPU.findall(self.header)):
            return f"{len(cards)} x {next(iter(cards.values()))}"
        found = re.search(r" on (.+) with world_size (\d+)", self.header)
        return f"{found[2]} x {found[1]}" if found else self.header_line("Hardware")

    @property
    def validation_data(self) -> str | None:
        line = self.header_line("Validation data")
        return line and line.split(", from ")[0]

    @property
    def status(self) -> str:
        """A log that names no total, as llm.c's, counts as finished when it ends on a validation."""
        losses = [point.loss for point in self.validations.values()]
        if self.blew_up or not all(map(math.isfinite, losses)) or (losses and losses[-1] > min(losses) + 1):
            return "diverged"
        if self.planned_steps is None:
            done = self.last_step > 0 and bool(losses) and not self.trained_after_validation
        else:
            done = max(self.validations, default=-1) >= self.planned_steps
        return "finished" if done else "unfinished"

    @property
    def final(self) -> Point | None:
        return self.validations[max(self.validations)] if self.status == "finished" else None


def sections(text: str) -> list[tuple[str | None, str]]:
    """(source, output) for each log in a text. A source runs to the rule above the header, and never holds results."""
    found: list[tuple[str | None, str]] = []
    rules = list(RULE.finditer(text))
    rules = [rule for rule in rules if HEADER.match(text, rule.end())] or rules
    start, source = 0, None
    for rule in rules:
        lines = text[start : rule.start()].splitlines(keepends=True)
        # Between two logs in one file, the second's source begins at the first line of Python.
        cut = next((i for i, line in enumerate(lines) if SOURCE_START.match(line)), len(lines))
        if cut < len(lines) and not any(map(STEP.match, lines[:cut])):  # it may open with comments
            cut = 0
        found.append((source, "".join(lines[:cut])))
        start, source = rule.end(), RULE.sub("", "".join(lines[cut : cut + 1])) + "".join(lines[cut + 1 :]) or source
    return [*found, (source, text[start:])]


def parse_output(file: str, source: str | None, output: str) -> list[Run]:
    lines, runs, resumed = output.split("\n"), list[Run](), False
    if not WHOLE_LINE.search(lines[-1]) and not PEAK.match(lines[-1]):
        lines.pop()  # it has no newline, and may have been cut in the middle of a number
    first = next((i for i, line in enumerate(lines) if STEP.match(line)), len(lines))
    header = "\n".join(lines[:first])
    for line in lines[first:]:
        if match := STEP.match(line):
            step, planned = int(match[1] or match[3]), int(match[2]) if match[2] else None
            if not runs or (step < runs[-1].last_step and not resumed) or planned != runs[-1].planned_steps:
                runs.append(Run(file, source, header, planned_steps=planned))
            run, resumed = runs[-1], False
            run.read_step(step, line)
        elif match := RESUMED.match(line):
            run, resumed = runs[-1], True
            run.last_step, run.blew_up = int(match[1]), False
            run.validations = {step: point for step, point in run.validations.items() if step <= run.last_step}
        elif match := PEAK.match(line):
            runs[-1].peak_memory_mib = int(match[1])
        elif line.startswith("diverged at step"):
            runs[-1].blew_up = True
    if not runs and HEADER.search(header):  # still compiling, or it died there
        runs.append(Run(file, source, header))
    return runs


def read_log(path: Path) -> list[Run]:
    """No runs means that the file is not a log."""
    text = path.read_text(encoding="utf-8-sig", errors="replace")
    if not RULE.search(text) and SOURCE_START.match(text) and path.suffix == ".py":
        return []
    return [run for source, output in sections(text) for run in parse_output(str(path), source, output)]


@dataclass
class Group:
    """The runs of one argument. A published result has figures but no runs."""

    name: str
    runs: list[Run]
    published: dict[str, Any] | None = None

    @property
    def finished(self) -> list[Run]:
        return [run for run in self.runs if run.status == "finished"]


def read_group(name: str, note: Callable[[str], None]) -> Group:
    path, published = Path(name), {file.stem: file for file in PUBLISHED.glob("*.json")}
    if not path.exists():
        if name not in published:
            raise UsageError(f"{name} is no file, folder or published result ({', '.join(sorted(published))})")
        return Group(name, [], json.loads(published[name].read_text(encoding="utf-8")))
    runs = []
    for file in sorted(path.iterdir()) if path.is_dir() else [path]:
        readable = file.is_file() and (file == path or file.suffix.lower() in ("", ".txt", ".log", ".out"))
        found = read_log(file) if readable else []
        if not found and file != path:
            note(f"skipped {file}: {'a folder; name it to read it' if file.is_dir() else 'not a log'}")
        runs += found
    if not runs:
        raise UsageError(
            f"{name} holds no run: no line of UTF-8 text like 'step:10/100 val_loss:3.5' or 's:10 tel:3.5'"
        )
    return Group(name, runs)

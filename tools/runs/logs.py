"""Reading run logs: this trainer's, modded-nanogpt's of every age, and llm.c's."""

import functools
import json
import re
from collections import defaultdict
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any, NamedTuple

from ..common.files import LINE_COST, read_lines

# The repeats are bounded, so that no line takes more than linear time or gives a number too large to use.
NUMBER = r"[-+]?(?:\d+(?:\.\d*)?(?:[eE][-+]?\d+)?|(?i:nan|inf))"
STEP = re.compile(r"(?:\[[^\]]*\] ?)?(?:step: ?(\d{1,15})(?:/(\d{1,15}))?|s:(\d{1,15}))[ ,|]+(?=\w+[: ])")
VAL_LOSS = re.compile(rf"(?<!\w)(?:val[_ ]loss|tel): ?({NUMBER})(?![\w.])")
UNMASKED = re.compile(rf" *unmasked_val_loss:({NUMBER})(?![\w.])")
TIME = re.compile(r"\btrain_time: ?(\d{1,15}(?:\.\d*)?) ?(ms|s)\b")
WHOLE_LINE = re.compile(r"step_avg: ?\S{1,40}ms|^s:\d+ tel:\S+\.\d{6}$")
RULE = re.compile(r"^={80,}[ \t]*\n", re.MULTILINE)
HEADER = re.compile(r"^Running (?i:python|pytorch) \d", re.MULTILINE)
SOURCE_START = re.compile(r'"""|import \w|from \w[\w.]* import ')
RESUMED = re.compile(r"resumed from step (\d{1,15})(?:; Hardware: ([^;]{1,200}))?")
PEAK = re.compile(r"peak memory (?:allocated|consumption): (\d{1,15}) MiB")
SMI_GPU = re.compile(r"^\| +(\d+) +((?:NVIDIA|Tesla) .{0,80}?) {1,80}(?:On|Off) +\|", re.MULTILINE)

# What is put before a line on its way to a file. Only a label says which process wrote it.
_LABEL = "|".join(
    [
        r"\[[a-z_]{0,20}\d{1,6}\]: ?",  # torchrun --tee: [default0]:
        r"\[(?:rank|gpu) ?\d{1,6}\]",
        r"\[\d{1,9},\d{1,6}\]<std(?:out|err)>:",  # mpirun --tag-output
        r" {0,6}[\w.-]{0,60}\d: ",  # srun --label, pdsh
        r"[\w.-]{1,60}\d {1,40}\| ",  # docker compose
    ]
)
_BRACKETS = r"\[[^\]\n]{0,200}\]:? ?"
_DATE = r"\d{4}-\d\d-\d\d[T ][\d:.,]{8,18}(?:Z|[-+][\d:]{4,5})?:? "
_PREFIX = re.compile(rf"{_DATE}|({_LABEL})|{_BRACKETS}")
_COLOUR = re.compile(r"\x1b\[[\d;]{0,20}[A-Za-z]")

_BINARY_WITHIN = 8192  # characters; a NUL this early marks a binary file, as it does for git
_STEP_WITHIN = 1 << 23  # characters, many times any source; a text with no step this early is not read on
_LARGEST_LOSS = 1e6


class Point(NamedTuple):
    loss: float
    seconds: float | None
    unmasked: float | None = None  # if `loss` was measured under the pair mask: the loss without it

    def without_mask(self) -> "Point":
        return self if self.unmasked is None else Point(self.unmasked, self.seconds)


@functools.lru_cache(maxsize=256)  # the runs of one file share a header, which may be long
def _header_line(header: str, name: str) -> str | None:
    found = re.search(rf"^{name}: (.*)$", header, re.MULTILINE)
    return found[1].rstrip() if found else None


@functools.lru_cache(maxsize=256)
def _settings(header: str) -> dict[str, Any]:
    try:
        settings = json.loads(_header_line(header, "Settings") or "{}")
    except (ValueError, RecursionError):  # another trainer's line of the same name
        return {}
    return settings if isinstance(settings, dict) else {}


@functools.lru_cache(maxsize=256)
def _hardware(header: str) -> str | None:
    if gpus := dict(SMI_GPU.findall(header)):
        return f"{len(gpus)} x {next(iter(gpus.values()))}"
    found = re.search(r" on (.{1,200}) with world_size (\d+)", header)
    return f"{found[2]} x {found[1]}" if found else _header_line(header, "Hardware")


@dataclass
class Run:
    file: str
    source: str | None = None
    header: str = ""
    validations: dict[int, Point] = field(default_factory=dict)
    last_step: int = 0
    planned_steps: int | None = None
    peak_memory_mib: int | None = None
    resumed_on: set[str] = field(default_factory=set)
    blew_up: bool = False
    trained_after_validation: bool = False

    def read_step(self, step: int, line: str) -> None:
        self.trained_after_validation |= step > self.last_step or "trl:" in line
        self.last_step = step
        if ("val" in line or "tel" in line) and (loss := VAL_LOSS.search(line)):
            time = TIME.search(line)
            latest = next(reversed(self.validations.values()), None)
            if time or latest is None or latest.seconds is None:  # or else it was cut short
                seconds = float(time[1]) / (1000 if time[2] == "ms" else 1) if time else None
                self.validations[step] = Point(float(loss[1]), seconds)
                self.trained_after_validation = False

    def _go_back(self, step: int) -> None:
        """A resumed run does the steps after its checkpoint again."""
        self.last_step = step
        self.blew_up = False
        while self.validations and next(reversed(self.validations)) > step:
            self.validations.popitem()

    def header_line(self, name: str) -> str | None:
        return _header_line(self.header, name)

    @property
    def settings(self) -> dict[str, Any]:
        return dict(_settings(self.header))

    @property
    def seed(self) -> int | str | None:
        seed = _settings(self.header).get("seed")
        return seed if isinstance(seed, int | str) else None

    @property
    def hardware(self) -> str | None:
        """All that it ran on, if it was resumed elsewhere."""
        return " and ".join(self.machines) or None

    @property
    def machines(self) -> list[str]:
        first = _hardware(self.header)
        return [*filter(None, [first]), *sorted(self.resumed_on - {first})]

    @property
    def validation_data(self) -> str | None:
        line = self.header_line("Validation data")
        return line and line.split(", from ")[0]

    @property
    def status(self) -> str:
        """A log that names no total, as llm.c's, counts as finished when it ends on a validation."""
        losses = [point.loss for point in self.validations.values()]
        bounded = all(abs(loss) < _LARGEST_LOSS for loss in losses)  # false of nan too
        if self.blew_up or not bounded or (losses and losses[-1] > min(losses) + 1):
            return "diverged"
        if self.planned_steps is None:
            done = self.last_step > 0 and bool(losses) and not self.trained_after_validation
        else:
            done = max(self.validations, default=-1) >= self.planned_steps
        return "finished" if done else "unfinished"

    @property
    def final(self) -> Point | None:
        return self.validations[max(self.validations)] if self.status == "finished" else None

    def without_mask(self) -> "Run":
        return replace(self, validations={step: point.without_mask() for step, point in self.validations.items()})

    def stopped_at_its_best(self) -> "Run":
        """As if it had ended at its lowest validation. One that is unfinished may yet go lower, and stays as it is."""
        sound = {step: point for step, point in self.validations.items() if abs(point.loss) < _LARGEST_LOSS}
        if self.status == "unfinished" or not sound:
            return self
        best = min(sound, key=lambda step: sound[step].without_mask().loss)
        kept = {step: point for step, point in sound.items() if step <= best}
        return replace(self, validations=kept, last_step=best, planned_steps=best, blew_up=False)


def _split_prefix(line: str) -> tuple[str, str]:
    """The launchers' labels, and the line as the trainer wrote it. Launchers nest: srun starts torchrun."""
    labels = ""
    start = 0
    while prefix := _PREFIX.match(line, start):
        labels += (prefix[1] or "").strip()
        start = prefix.end()
    return labels, line[start:]


def _split_output(line: str) -> tuple[str, str]:
    """The same for a line of output, in which colours and kinds of space mean nothing."""
    plain = _COLOUR.sub("", line).replace("\N{NO-BREAK SPACE}", " ")
    labels, rest = _split_prefix(plain)
    return labels, rest if rest == plain else rest.lstrip(" ")


def _is_step(line: str) -> bool:
    return bool(STEP.match(_split_output(line)[1]))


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
        if cut < len(lines) and not any(map(_is_step, lines[:cut])):  # it may open with comments
            cut = 0
        found.append((source, "".join(lines[:cut])))
        start, source = rule.end(), RULE.sub("", "".join(lines[cut : cut + 1])) + "".join(lines[cut + 1 :]) or source
    return [*found, (source, text[start:])]


def _parse_steps(file: str, source: str | None, header: str, lines: list[str]) -> list[Run]:
    """The runs in one process's lines, of which the first is a step."""
    runs: list[Run] = []
    resumed = False
    for line in lines:
        if match := STEP.match(line):
            step = int(match[1] or match[3])
            planned = int(match[2]) if match[2] else None
            if not runs or (step < runs[-1].last_step and not resumed) or planned != runs[-1].planned_steps:
                runs.append(Run(file, source, header, planned_steps=planned))
            runs[-1].read_step(step, line)
            resumed = False
        elif match := RESUMED.match(line):
            runs[-1]._go_back(int(match[1]))
            runs[-1].resumed_on |= {match[2].rstrip()} if match[2] else set()
            resumed = True
        elif (match := UNMASKED.match(line)) and (point := runs[-1].validations.get(runs[-1].last_step)):
            runs[-1].validations[runs[-1].last_step] = point._replace(unmasked=float(match[1]))
        elif match := PEAK.match(line):
            runs[-1].peak_memory_mib = int(match[1])
        elif line.startswith("diverged at step"):
            runs[-1].blew_up = True
    return runs


def parse_output(file: str, source: str | None, output: str) -> list[Run]:
    lines = output.split("\n")
    _, last = _split_output(lines[-1])
    if not WHOLE_LINE.search(last) and not PEAK.match(last):
        lines.pop()  # it has no newline, and may have been cut in the middle of a number

    # Processes that share a file interleave their lines, so each is read by itself.
    preambles: dict[str, list[str]] = defaultdict(list)
    steps: dict[str, list[str]] = defaultdict(list)
    for label, line in map(_split_output, lines):
        (steps if label in steps or STEP.match(line) else preambles)[label].append(line)
    headers = {label: "\n".join(preamble) for label, preamble in preambles.items()}
    proper = {label: header for label, header in headers.items() if HEADER.search(header)}
    first_header = next(iter(proper.values()), None)
    if not steps:  # it is still compiling, or died there, or this is no log
        return [Run(file, source, first_header)] if first_header else []

    by_losses: dict[str, list[Run]] = {}
    for label, own_lines in steps.items():
        header = proper.get(label) or first_header or headers.get(label, "")
        runs = _parse_steps(file, source, header, own_lines)
        losses = repr([[point.loss for point in run.validations.values()] for run in runs])
        by_losses.setdefault(losses, runs)  # the ranks of one run may all print it
    return [run for runs in by_losses.values() for run in runs]


def _with_plain_source(lines: list[str]) -> list[str]:
    """If the source too went through a launcher, take the prefix of the rule below it off every line."""
    rule = next((line for line in lines if "====" in line and RULE.match(_split_prefix(line)[1])), "")
    prefix = rule.removesuffix(_split_prefix(rule)[1])
    if not 0 < len(prefix) < 500:
        return lines
    same_prefix = re.compile("^" + re.sub(r"\d", r"\\d", re.escape(prefix)))  # a time in it changes from line to line
    label, _ = _split_prefix(prefix)
    return [same_prefix.sub("", line) if _split_prefix(line)[0].startswith(label) else line for line in lines]


def _read_text(path: Path) -> str | None:
    """As much of the file as may be a log, or None if it is binary."""
    kept = []
    size = 0
    has_step = False
    for line in read_lines(path):
        has_step = has_step or _is_step(line.lstrip("\0"))
        if not has_step and size < _BINARY_WITHIN and "\0" in line:
            return None
        if not has_step and size > _STEP_WITHIN:
            break
        size += len(line) + LINE_COST
        kept.append(re.sub("\0+", "\n", line))  # a node that crashes leaves a hole of NULs
    return "".join(_with_plain_source(kept))


def read_runs(path: Path) -> list[Run] | None:
    text = _read_text(path)
    if text is None:
        return None
    if not RULE.search(text) and SOURCE_START.match(text) and path.suffix == ".py":
        return []
    return [run for source, output in sections(text) for run in parse_output(str(path), source, output)]


def read_log(path: Path) -> list[Run]:
    """No runs means that the file is not a log."""
    return read_runs(path) or []

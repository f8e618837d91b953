"""A sweep's variants: their names, scripts and flags, the grid, and whether an earlier log is still theirs.

A variant is a list of words: the trainer's flags, after the path of a script if it runs a fork.
"""

import argparse
import hashlib
import itertools
import json
import math
import os
import re
import shlex
import subprocess
import sys
import tempfile
from collections.abc import Iterable, Sequence
from pathlib import Path

import looped_nanogpt
import train_gpt as tg
from looped_nanogpt.run.memory import FIT_VARIABLE, fit_in, free_to_fit, own_fit
from looped_nanogpt.run.settings import resolve
from looped_nanogpt.run.stored import differences
from looped_nanogpt.source import full_source, package_source

from ..common import archive
from ..common.cli import UsageError, note
from ..common.files import stored_file, write_whole
from ..runs.logs import Run, read_log
from ..upgrade import upgraded_settings

OWN_FLAGS = {"seed", "out", "run_id"}

_Variants = dict[str, list[str]]
_Grid = dict[str, list[str]]  # setting -> its values, as typed
GridPoint = dict[str, str]  # setting -> one value

_RECORD_FILES = {"readme.md", "loss.png", "grid.png", "scaling.png", "accuracy.json"}
_PACKAGE = Path(looped_nanogpt.__file__).parent
_FORK_FILE = ".fork.json"
_MOST_VARIANTS = 1000
_LONGEST_NAME = 255  # bytes, on most file systems
_SWITCHES = {"true": "--", "on": "--", "false": "--no-", "off": "--no-"}


def run_environment(fit: str = "") -> dict[str, str]:
    """A fork in any folder finds the sweep's own package, unless it has one beside it."""
    places = filter(None, [os.environ.get("PYTHONPATH"), str(_PACKAGE.parent)])
    return {**os.environ, "PYTHONPATH": os.pathsep.join(places), FIT_VARIABLE: fit}


def torchrun(ranks: int) -> list[str]:
    """What precedes the script on a run's command line."""
    if ranks == 1:
        return [sys.executable]
    launcher = str(Path(__file__).parents[1] / "torchrun.py")
    return [sys.executable, launcher, "--standalone", "--local-addr=127.0.0.1", f"--nproc-per-node={ranks}"]


def _package_digest(script: Path) -> str:
    """Of the package that the script will find."""
    beside = script.resolve().with_name(_PACKAGE.name)
    source = package_source(beside if (beside / "__init__.py").is_file() else _PACKAGE)
    return hashlib.sha256(source.encode()).hexdigest()


def script_and_flags(words: Sequence[str]) -> tuple[str | None, list[str]]:
    if words and not words[0].startswith("-"):
        return words[0], list(words[1:])
    return None, list(words)


def _overridden(earlier: Sequence[str], later: Sequence[str]) -> list[str]:
    """Both lists of flags. The trainer takes the last of any that is repeated, but refuses a second --data."""
    if not any(word.partition("=")[0] == "--data" for word in later):
        return [*earlier, *later]
    pairs = itertools.pairwise(["", *earlier])
    kept = [word for before, word in pairs if "--data" not in (before, word.partition("=")[0])]
    return [*kept, *later]


def parse_variants(texts: Sequence[str], common: Sequence[str], script: str | None = None) -> _Variants:
    """`script` is for the variants that name none of their own."""
    variants: _Variants = {}
    for text in texts:
        name, _, flags = text.partition("=")
        if not re.fullmatch(r"\w[\w.+-]*", name) or name in variants or name.lower() in _RECORD_FILES:
            raise UsageError(f"--variant {text}: give NAME=FLAGS, with a new name of letters, digits, _, ., + and -")
        try:
            own_script, own_flags = script_and_flags(shlex.split(flags))
        except ValueError as error:
            raise UsageError(f"--variant {text}: {error}") from error
        chosen = own_script or script
        path = [str(Path(chosen).expanduser().absolute())] if chosen else []
        variants[name] = [*path, "--no-checkpoint-at-end", *_overridden(common, own_flags)]
    return variants


def _number_or_text(value: str) -> float | str:
    try:
        return float(value)
    except ValueError:
        return value


def parse_grid(texts: Sequence[str]) -> _Grid:
    grid: _Grid = {}
    for text in texts:
        setting, _, listed = text.partition("=")
        setting = setting if "." in setting else setting.replace("_", "-")
        values = [value.strip() for value in listed.split(",")]
        if not re.fullmatch(r"[A-Za-z][\w.-]*", setting) or not all(values):
            raise UsageError(f"--grid {text}: give SETTING=VALUE,VALUE with no space between, as in muon-lr=0.01,0.02")
        if setting in grid or len(set(map(_number_or_text, values))) < len(values):
            raise UsageError(f"--grid {text}: give each setting, and each of its values, once")
        grid[setting] = values
    return grid


def _grid_flags(setting: str, value: str) -> list[str]:
    if "." in setting:  # a cell of the recipe
        return [f"--set={setting}={value}"]
    if value.lower() in _SWITCHES:
        return [_SWITCHES[value.lower()] + setting]
    words = value.split()  # such as "128 256", for --windows
    return [f"--{setting}", *words] if len(words) > 1 else [f"--{setting}={value}"]


def cross_with_grid(variants: _Variants, grid: _Grid, named: bool) -> tuple[_Variants, dict[str, GridPoint]]:
    """Each variant at each point of the grid, and that point. Unless `named`, the point alone makes the name."""
    count = len(variants) * math.prod(map(len, grid.values()))
    if count > _MOST_VARIANTS:
        raise UsageError(f"--grid makes {count} variants, and a sweep takes {_MOST_VARIANTS}; give fewer values")
    crossed: _Variants = {}
    points = {}
    for variant, values in itertools.product(variants, itertools.product(*grid.values())):
        point = dict(zip(grid, values, strict=True))
        parts = [variant] * named + [f"{setting}={value}" for setting, value in point.items()]
        name = ",".join(re.sub(r"[^\w.+=-]", "_", part) for part in parts)  # it names a folder
        if name in crossed or len(name.encode()) > _LONGEST_NAME:
            raise UsageError(f"--grid: the folder's name {name} is taken or too long; use --variant for such values")
        crossed[name] = _overridden(variants[variant], [word for pair in point.items() for word in _grid_flags(*pair)])
        points[name] = {"variant": variant} | point if len(variants) > 1 else point
    return crossed, points


def variant_config(name: str, flags: Sequence[str]) -> tg.Config:
    """A variant's settings. A bad flag stops the sweep now, rather than hours in."""
    try:
        given = vars(tg.settings_parser(name).parse_args(flags))
        tg.require(not OWN_FLAGS & set(given), "the sweep sets --seed, --out and --run-id itself")
        config = resolve(given)[0]  # with all that follows from the data's tokenizer, and from --init-from
        tg.wants_gpu(config.device)  # refuses a device that is not there
        return config
    except tg.UsageError as error:
        raise UsageError(f"variant {name}: {error}") from error


def last_run(log: Path) -> Run | None:
    stored = stored_file(log)
    runs = read_log(stored) if stored else []
    return runs[-1] if runs else None


def _changed_setting(run: Run, config: tg.Config, fitted: Sequence[str]) -> str | None:
    """Words for the first difference between a logged run and the one that is wanted. The run chose the `fitted`."""
    if not run.settings:
        return "settings that it does not show"
    logged = {"metrics_every": config.metrics_every} | run.settings  # a run from before that setting is still the same
    own_flags = {tg.flag(name) for name in (*OWN_FLAGS, *fitted)}
    try:
        saved = tg.config_from_data(upgraded_settings(logged), run.file)
        changed = [name for name in differences(tg.config_data(saved), config) if name not in own_flags]
    except (tg.UsageError, TypeError, ValueError, KeyError, AttributeError):
        return "settings that are not this trainer's"
    return f"another value of {changed[0]}" if changed else None


class Stock:
    """A variant that runs train_gpt.py. Its logs say which settings it had."""

    def __init__(self, name: str, flags: list[str]) -> None:
        self.config = variant_config(name, flags)
        self.device = self.config.device
        self.given = vars(tg.settings_parser(name).parse_args(flags))
        self.fitted = free_to_fit(self.config, self.given)

    def fit(self, ranks: int) -> dict[str, int]:
        """What --fit-memory would choose for this variant alone."""
        return own_fit(self.config, ranks, self.fitted)

    def unflagged(self, names: Iterable[str]) -> list[str]:
        """Those of these settings that the variant has, and has left to the trainer."""
        fixed = set(self.given)
        if self.config.init_from or not self.config.ngram:
            fixed.add("ngram_rows")
        return [name for name in names if name not in fixed]

    def check_folder(self, folder: Path) -> None:
        if (folder / _FORK_FILE).exists() and archive.entries(folder, "seed*"):
            raise UsageError(f"{folder} was run with another script; rename the variant or change --out")

    def check_done(self, log: Path, run: Run) -> None:
        if change := _changed_setting(run, self.config, self.fitted):
            raise UsageError(f"{log} was run with {change}; rename the variant or change --out")
        if run.source != full_source():
            note(f"warning: {log} was run with another train_gpt.py or package")

    def can_resume(self, run: Run) -> bool:
        return run.source == full_source() and not _changed_setting(run, self.config, self.fitted)

    def prepare(self, folder: Path, ranks: int) -> None:
        (folder / _FORK_FILE).unlink(missing_ok=True)  # left by a fork that never got to run


class Fork:
    """A variant that runs another script. Only that knows its flags, so they are kept beside the logs as typed."""

    def __init__(self, name: str, script: str, flags: list[str]) -> None:
        self.name = name
        self.script = Path(script)
        self.flags = flags
        if not self.script.is_file():
            raise UsageError(f"variant {name}: there is no script {script}; a flag would start with --")
        self.digest = hashlib.sha256(self.script.read_bytes()).hexdigest()
        self.package_digest = _package_digest(self.script)
        self.edited = False
        self.dry_run = ""  # what that has printed

        known = argparse.ArgumentParser(add_help=False, allow_abbrev=False)
        for setting in ("device", "resume", *OWN_FLAGS):
            known.add_argument(tg.flag(setting), nargs="?")
        given = vars(known.parse_known_args(flags)[0])
        self.device = "cpu" if given.pop("device") == "cpu" else "auto"
        if any(given.values()):
            raise UsageError(f"variant {name}: the sweep sets --seed, --out, --run-id and --resume itself")

    def fit(self, ranks: int) -> dict[str, int]:
        return fit_in(" ".join(re.findall(r"Fitted to .*", self.dry_run)))

    def unflagged(self, names: Iterable[str]) -> list[str]:
        given = {word.partition("=")[0] for word in self.flags}
        if "--init-from" in given:
            given.add("--ngram-rows")
        return [name for name in names if tg.flag(name) not in given]

    def check_folder(self, folder: Path) -> None:
        if not archive.entries(folder, "seed*"):
            return
        kept = folder / _FORK_FILE
        try:
            earlier = json.loads(kept.read_text("utf-8-sig"))
            same_text = earlier["sha256"] == self.digest
            same_package = earlier.get("package", self.package_digest) == self.package_digest  # an older fork had none
            self.edited = not (same_text and same_package)
            same = earlier["flags"] == self.flags and (earlier["script"] == self.script.name or same_text)
        except FileNotFoundError:
            same = False
        except (ValueError, TypeError, KeyError, RecursionError) as error:
            raise UsageError(
                f"{kept} is damaged or not UTF-8; restore it, rename the variant or change --out"
            ) from error
        if not same:
            raise UsageError(f"{folder} was run with another script or other flags; rename the variant or change --out")

    def check_done(self, log: Path, run: Run) -> None:
        if self.edited:
            note(f"warning: {log} may have been run with another {self.script.name} or package")

    def can_resume(self, run: Run) -> bool:
        return not self.edited

    def prepare(self, folder: Path, ranks: int) -> None:
        """Have the script check its flags now, rather than hours in."""
        with tempfile.TemporaryDirectory() as scratch:
            command = [*torchrun(ranks), str(self.script), *self.flags, "--out", scratch, "--dry-run"]
            env = run_environment()
            done = subprocess.run(command, stdin=subprocess.DEVNULL, capture_output=True, errors="replace", env=env)
        if done.returncode:
            cause = done.stderr.strip().rpartition("\n")[2].removeprefix("error: ") or f"status {done.returncode}"
            raise UsageError(f"variant {self.name}: {self.script.name} --dry-run: {cause}")
        self.dry_run = done.stdout
        if not archive.entries(folder, "seed*"):
            folder.mkdir(parents=True, exist_ok=True)
            kept = {
                "script": self.script.name,
                "sha256": self.digest,
                "package": self.package_digest,
                "flags": self.flags,
            }
            write_whole(folder / _FORK_FILE, json.dumps(kept).encode() + b"\n")


def trainer_of(name: str, words: Sequence[str]) -> Stock | Fork:
    script, flags = script_and_flags(words)
    return Fork(name, script, flags) if script else Stock(name, flags)


def is_done(log: Path, run: Run | None, trainer: Stock | Fork) -> bool:
    """A diverged run is done too: it is a result, and would only diverge again."""
    if run is None or run.status == "unfinished":
        return False
    trainer.check_done(log, run)
    return True

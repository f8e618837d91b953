"""The log of a run that may be stopped and continued."""

from __future__ import annotations

import contextlib
import json
import os
import re
import shlex
import sys
import uuid
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path

from tqdm import tqdm

import train_gpt
from looped_nanogpt.common import file_identity, tool_command
from looped_nanogpt.run.checkpoints import (
    checkpoint_bytes,
    list_checkpoints,
    newest_good,
    read_checkpoint,
    verified_crc,
)
from looped_nanogpt.run.data import scheduled_tokens
from looped_nanogpt.run.stored import require_same_run
from looped_nanogpt.run.terminal import is_watched
from looped_nanogpt.run.trainer import FastTrainer
from looped_nanogpt.source import full_source
from train_gpt import (
    LOG_RULE,
    Config,
    Log,
    Optimizer,
    Plan,
    Progress,
    UsageError,
    World,
    naming_errors_of,
    own_source,
    require,
    run_folder,
)


def new_origin(config: Config) -> dict[str, str]:
    """Lines of the log's header, by their titles. A run's name may be used again, so it also gets a random one."""
    origin = {"Run": uuid.uuid4().hex}
    if config.init_from:
        start = Path(config.init_from)
        origin["Initial weights"] = f"checksum {verified_crc(start, file_identity(start)):x}"
    return origin


def _identity_of_run(checkpoint: Path) -> str | None:
    return read_checkpoint(checkpoint).get("origin", {}).get("Run")


def sample_command(config: Config, checkpoint: Path) -> str:
    words = tool_command("sample")
    words.append(str(checkpoint))
    if config.tokenizer and config.gpt2_vocab:
        words += ["--tokenizer", config.tokenizer]
    if Path(train_gpt.__file__).name != "train_gpt.py":
        words += ["--script", os.path.relpath(train_gpt.__file__)]
    return shlex.join([*words, "--prompt", "The"])


class RunLog(Log):
    """A Log that can be continued. A terminal is spared its lines on the steps and its indented gauges."""

    def __init__(self, config: Config, world: World) -> None:
        super().__init__(config, world)
        self.watched = is_watched(world)
        self.reader_left = False  # the console is a pipe that has been closed

    def _text(self) -> str:
        return self.path.read_text("utf-8", "replace") if self.path.exists() else ""

    def _never_began(self) -> bool:
        """Is the log all that a run has left, and did that run die before its first step?"""
        text = self._text()
        ours = own_source().startswith(text[: len(own_source())]) or f"\n{LOG_RULE}\nRunning Python" in text
        has_steps = re.search(r"^step:[1-9]", text, re.MULTILINE)
        return self.path.exists() and ours and not has_steps and not list_checkpoints(run_folder(self.config))

    def finished(self) -> bool:
        return bool(re.search(r"\npeak memory allocated: \d+ MiB reserved: \d+ MiB\s*\Z", self._text()[-200:]))

    def lacks_validation(self, step: int) -> bool:
        """Did the log reach this step, and stop before its validation?"""
        text = self._text()
        return f"\nstep:{step}/" in text and f"\nstep:{step}/{self.config.steps} val_loss:" not in text

    def check(self, resuming: bool, checkpoint: Path | None) -> None:
        """Only a run that is resumed may write where one has been, and only if it is the same run."""
        older = list_checkpoints(run_folder(self.config))
        if self._never_began() or not (older or self.path.exists()):
            return
        taken = self.path if self.path.exists() else older[0]
        require(resuming, f"{taken} belongs to an earlier run; choose another --run-id, or --resume that run")
        if self.path.exists():
            header = dict(
                re.findall(r"^(Settings|Run): (.*)$", self._text().rpartition(f"{LOG_RULE}\nRunning")[2], re.M)
            )
            try:
                settings, identity = {**json.loads(header["Settings"])}, header.get("Run")
            except (KeyError, TypeError, ValueError, RecursionError):
                raise UsageError(
                    f"{self.path} is not this trainer's log, or not UTF-8; choose another --run-id"
                ) from None
        else:
            taken = newest_good(run_folder(self.config), warn=False)
            settings, identity = read_checkpoint(taken)["settings"], _identity_of_run(taken)
        require_same_run(settings, self.config, taken, in_both=True)
        same_run = checkpoint is None or _identity_of_run(checkpoint) == identity
        require(same_run, f"{taken} belongs to another run than {checkpoint}; choose another --run-id")

    def open(self, header: Sequence[str], checkpoint: Path | None, step: int) -> None:
        """A run that starts again with no checkpoint may have other data or another source, so it gets a new log."""
        aside = run_folder(self.config) / f"restarted-{uuid.uuid4().hex[:6]}.txt"
        with naming_errors_of(self.path):
            if self._never_began():
                self.path.unlink()
            elif self.path.exists() and not checkpoint:
                self.path.rename(aside)
            self.file = self.path.open("a", encoding="utf-8", errors="backslashreplace", buffering=1)
        shown = [line for line in header if not line.startswith(("Settings", "Run:"))]
        self.show("\n".join([f"Log: {self.path}", *shown]))

        if self.file.tell() == 0:
            self._write("\n".join([full_source().removesuffix("\n"), LOG_RULE, *header, LOG_RULE]))
        else:
            self._write("")  # a kill may have cut the last line short
        if aside.exists():
            self.line(f"warning: this run starts again, with no checkpoint; its earlier log is now {aside}")
        if checkpoint:
            may_have_changed = [line for line in header if line.startswith(("Hardware", "Kernels"))]
            self.line("; ".join([f"resumed from step {step}", *may_have_changed]))

    def line(self, text: str) -> None:
        if self.active:
            self._write(text)
            if not (self.watched and text.startswith(("step:", "  "))):
                self.show(text)

    def show(self, text: str) -> None:
        """A console that has gone is no reason to lose the run. If it was a pipe, the run saves itself and stops."""
        try:
            tqdm.write(text)
            sys.stdout.flush()
        except OSError as error:
            self.reader_left = isinstance(error, BrokenPipeError)
            os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())

    def announce_checkpoint(self, optimizer: Optimizer) -> None:
        """A long silence would look like a hang, and invite a kill."""
        size = checkpoint_bytes(optimizer)
        if size > 10e9:
            self.line(f"writing {size / 2**30:.0f} GiB, which takes {size / 200e6 / 60:.0f} minutes at 200 MB/s")

    @contextlib.contextmanager
    def progress(self, progress: Progress) -> Iterator[Callable[[Plan], None]]:
        """Show a progress bar, with the training loss. Yields a function that moves it on by one plan."""

        def advance(plan: Plan) -> None:
            bar.set_postfix_str(f"loss {progress.train_loss:.3f}", refresh=False)
            bar.update(sum(plan.micro_tokens))

        total = scheduled_tokens(self.config, progress.step)
        shown = self.watched
        with tqdm(total=total, unit=" tokens", unit_scale=True, leave=False, file=sys.stdout, disable=not shown) as bar:
            yield advance


def log_notes(trainer: FastTrainer, log: RunLog) -> None:
    while trainer.notes:
        note = trainer.notes.pop(0)
        log.line(note)
        if not log.active and not note.startswith("warning"):  # a fallback that rank 0 may not share
            print(f"rank {trainer.world.rank}: {note}", file=sys.stderr, flush=True)

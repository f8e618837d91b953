"""A sweep's processes: starting them in turn, saying why one failed, and stopping them on a signal."""

import argparse
import contextlib
import fcntl
import os
import signal
import subprocess
import threading
import time
from collections import deque
from collections.abc import Collection, Iterator, Sequence
from pathlib import Path
from typing import IO

import torch

import train_gpt as tg

from ..common.cli import UsageError, note
from ..common.files import stored_file
from .variants import run_environment, script_and_flags, torchrun

_STOP_SIGNALS = (signal.SIGINT, signal.SIGTERM, signal.SIGHUP, signal.SIGUSR1, signal.SIGUSR2)


@contextlib.contextmanager
def locked(folder: Path) -> Iterator[int]:
    """Yields the lock's descriptor. The runs inherit it, so the folder stays taken while one outlives its sweep."""
    descriptor = os.open(folder, os.O_RDONLY)
    try:
        try:
            fcntl.flock(descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError as error:
            raise UsageError(f"another sweep is running in {folder}, or a run that it started") from error
        except OSError as error:  # some cluster file systems have no locks
            note(f"warning: cannot lock {folder} ({error.strerror}), so start only one sweep in it")
        yield descriptor
    finally:
        os.close(descriptor)


def _set_aside(log: Path) -> None:
    """An unfinished run and its folder make way, and are not destroyed."""
    for old in (stored_file(log) or log, log.with_suffix("")):
        if old.exists():
            aside = log.parent / ".unfinished"
            aside.mkdir(exist_ok=True)
            old.rename(aside / f"{time.time_ns()}-{old.name}")


def launch(
    log: Path,
    seed: int,
    flags: Sequence[str],
    args: argparse.Namespace,
    errors: IO[str],
    resume: bool = False,
    lock: int | None = None,
    fit: str = "",
) -> subprocess.Popen[str]:
    if not resume:
        _set_aside(log)
    script, flags = script_and_flags(flags)
    own = ["--seed", str(seed), f"--out={log.parent}", "--run-id", log.stem]
    if resume:
        own += ["--resume", "auto"]

    env = run_environment(fit)
    if args.jobs > 1:
        env.setdefault("OMP_NUM_THREADS", str(max(1, torch.get_num_threads() // (args.jobs * args.nproc))))
    launcher = torchrun(args.nproc)
    if args.nproc > 1:
        launcher.append(f"--signals-to-handle=SIGQUIT,{','.join(number.name for number in _STOP_SIGNALS)}")
    command = [*launcher, script or tg.__file__, *flags, *own]
    inherited = [] if lock is None else [lock]
    return subprocess.Popen(command, stdout=subprocess.DEVNULL, stderr=errors, text=True, env=env, pass_fds=inherited)


class _Errors:
    """The end of a run's stderr. It comes through a pipe, because a file could not take word of a full disk."""

    def __init__(self) -> None:
        reader, writer = os.pipe()
        self.writer = os.fdopen(writer, "w")
        self.first_error: str | None = None
        self.last_lines: deque[str] = deque(maxlen=20)
        self.thread = threading.Thread(target=self.read, args=[reader], daemon=True)
        self.thread.start()

    def read(self, descriptor: int) -> None:
        with open(descriptor, errors="replace") as pipe:
            while line := pipe.readline(10_000):
                self.last_lines.append(line.rstrip())
                if line.startswith("error: ") and not self.first_error:
                    self.first_error = line.rstrip()

    def cause(self) -> str:
        self.thread.join(timeout=5)  # a compiler's worker may still hold the pipe open
        return self.first_error or "\n".join(list(self.last_lines))


@contextlib.contextmanager
def _catching_signals() -> Iterator[list[int]]:
    """Yields the list to which caught signals are added. One that is ignored, as under nohup, stays so."""
    caught: list[int] = []
    heeded = [number for number in _STOP_SIGNALS if signal.getsignal(number) != signal.SIG_IGN]
    handlers = {number: signal.signal(number, lambda number, _: caught.append(number)) for number in heeded}
    try:
        yield caught
    finally:
        for number, handler in handlers.items():
            signal.signal(number, handler)


def run_all(
    queue: Sequence[tuple[str, int, Path]],
    variants: dict[str, list[str]],
    args: argparse.Namespace,
    resumable: Collection[Path] = (),
    lock: int | None = None,
    fit: str = "",
) -> int | None:
    """Returns the signal that stopped the sweep, if one did."""
    waiting = deque(enumerate(queue, 1))
    running: dict[subprocess.Popen[str], tuple[Path, _Errors]] = {}

    def start_next() -> None:
        number, (name, seed, log) = waiting.popleft()
        note(f"[{number}/{len(queue)}] {name}, seed {seed}: {log}")
        errors = _Errors()
        with errors.writer:
            child = launch(log, seed, variants[name], args, errors.writer, log in resumable, lock, fit)
        running[child] = log, errors

    with _catching_signals() as caught:
        try:
            while (waiting or running) and not caught:
                if waiting and len(running) < args.jobs:
                    start_next()
                    continue
                time.sleep(0.05)
                for child in [child for child in running if child.poll() is not None]:
                    log, errors = running.pop(child)
                    if child.returncode:
                        note(f"{log} failed with status {child.returncode}: {errors.cause()}")
        finally:
            # Whatever the signal was, the runs get SIGTERM: torchrun passes that on, and every fork saves on it.
            for child in running:
                child.terminate()
            for child, (log, errors) in running.items():
                if child.wait() == 1:  # an error, such as no room for the checkpoint
                    note(f"{log} failed with status 1: {errors.cause()}")
    return caught[0] if caught else None

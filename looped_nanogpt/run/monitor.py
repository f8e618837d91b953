"""Watches for a loss that is not finite, and for a signal to stop."""

from __future__ import annotations

import contextlib
import math
import signal
from collections import deque
from collections.abc import Callable, Iterator
from typing import Any

import torch.nn.functional as F
from torch import Tensor

from looped_nanogpt.common import to_host
from looped_nanogpt.run.log import RunLog
from train_gpt import Progress, UsageError, World

# Each of these makes a run save a checkpoint and stop. Schedulers warn with the last three.
_STOP_SIGNALS = (signal.SIGTERM, signal.SIGINT, signal.SIGHUP, signal.SIGUSR1, signal.SIGUSR2, signal.SIGXCPU)


class Monitor:
    """Shares each step's loss, and any signal to stop, among the ranks.

    A report is read one step late, when it has long arrived, so the device never waits for the host.
    All ranks read it at the same step, so all stop together.
    """

    def __init__(self, world: World, log: RunLog, progress: Progress) -> None:
        self.world = world
        self.log = log
        self.progress = progress
        self.reports: deque[tuple[int, Callable[[], list[float]]]] = deque()
        self.caught = 0  # the signal that this rank has had
        self.stop_signal = 0  # the one that all ranks have agreed on

    @contextlib.contextmanager
    def catching_signals(self) -> Iterator[None]:
        def catch(number: int, frame: Any) -> None:
            self.caught = number

        under_nohup = signal.getsignal(signal.SIGHUP) == signal.SIG_IGN
        caught = [number for number in _STOP_SIGNALS if not (number == signal.SIGHUP and under_nohup)]
        handlers = {number: signal.signal(number, catch) for number in caught}
        try:
            yield
        finally:
            for number, handler in handlers.items():
                signal.signal(number, handler)

    def post(self, step: int, loss: Tensor) -> None:
        report = F.pad(loss[None], (0, 32))  # the loss, then a flag at each signal's number
        if number := self.caught or (signal.SIGPIPE if self.log.reader_left else 0):
            report[number].fill_(1)
        self.reports.append((step, to_host(self.world.all_reduce(report))))

    def read(self, leave: int) -> None:
        """Read all reports but the newest `leave`."""
        while len(self.reports) > leave:
            step, arrive = self.reports.popleft()
            report = arrive()
            self.progress.train_loss = report[0]
            self.check("training", self.progress.train_loss, step)
            self.stop_signal = next((number for number in (*_STOP_SIGNALS, signal.SIGPIPE) if report[number]), 0)

    def check(self, kind: str, loss: float, step: int) -> None:
        if not math.isfinite(loss):
            self.log.line(f"diverged at step {step}")
            self.world.on_first(lambda: None)  # no rank leaves, and gets the others killed, before that line is written
            raise UsageError(f"non-finite {kind} loss ({loss}) at step {step}; no checkpoint was overwritten")

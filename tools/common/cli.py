"""The command-line manners of the tools that only read logs, and so start without importing torch."""

import errno
import importlib.util
import io
import os
import signal
import sys
from collections.abc import Callable, Sequence
from typing import TextIO


class UsageError(Exception):
    """Something the user can put right."""


def cause_of(error: OSError) -> str:
    reason = error.strerror or str(error)
    return f"the disk is full ({reason})" if error.errno in (errno.ENOSPC, errno.EDQUOT) else reason


def _discard(stream: TextIO) -> None:
    """Python flushes the stream again as it exits, and would report the same failure with another status."""
    os.dup2(os.open(os.devnull, os.O_WRONLY), stream.fileno())


def tolerate_any_encoding() -> None:
    """What the output's encoding cannot show is written as an escape."""
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="backslashreplace")


def escaped(text: str) -> str:
    return "".join(c if c.isprintable() else ascii(c)[1:-1] for c in text)


def unwind_on_signals() -> None:
    """Have a kill or a hang-up clean up as Ctrl-C does. Under nohup, a hang-up stays ignored."""
    for number in (signal.SIGTERM, signal.SIGHUP):
        if signal.getsignal(number) != signal.SIG_IGN:
            signal.signal(number, lambda number, _: sys.exit(128 + number))


def guarded(command: Callable[[Sequence[str]], int | None]) -> int:
    tolerate_any_encoding()
    try:
        status = command(sys.argv[1:]) or 0
        sys.stdout.flush()
        return status
    except KeyboardInterrupt:
        return 130
    except BrokenPipeError:  # the reader has seen enough, as `head` does
        _discard(sys.stdout)
        return 141
    except UsageError as error:
        message = str(error)
    except OSError as error:
        message = str(error)
        if error.errno in (errno.ENOSPC, errno.EDQUOT, errno.EFBIG):  # every file but the output is named
            message = f"cannot write {error.filename or 'the output'}: {cause_of(error)}"
    try:
        sys.stdout.flush()
    except OSError:
        _discard(sys.stdout)
    note("error: " + " ".join(message.splitlines()))
    return 1


def need(*packages: str) -> None:
    if missing := [name for name in packages if importlib.util.find_spec(name) is None]:
        raise UsageError(
            f"this needs {' and '.join(missing)}; run: {sys.executable} -m pip install {' '.join(missing)}"
        )


def note(text: str) -> None:
    try:
        print(*map(escaped, text.split("\n")), sep="\n", file=sys.stderr, flush=True)
    except OSError:  # a terminal that has hung up is no reason to stop the work
        _discard(sys.stderr)

"""The command-line manners of the tools that only read logs, and so start without importing torch."""

import importlib.util
import os
import sys
from collections.abc import Callable, Sequence


class UsageError(Exception):
    """Something the user can put right."""


def guarded(command: Callable[[Sequence[str]], int | None]) -> int:
    try:
        status = command(sys.argv[1:]) or 0
        sys.stdout.flush()
        return status
    except KeyboardInterrupt:
        return 130
    except BrokenPipeError:  # the reader has seen enough, as `head` does
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        return 141
    except (UsageError, OSError) as error:
        print("error:", *str(error).splitlines(), file=sys.stderr)
        return 1


def need(*packages: str) -> None:
    if missing := [name for name in packages if importlib.util.find_spec(name) is None]:
        raise UsageError(
            f"this needs {' and '.join(missing)}; run: {sys.executable} -m pip install {' '.join(missing)}"
        )


def note(text: str) -> None:
    print(text, file=sys.stderr, flush=True)

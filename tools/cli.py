"""The command-line manners of the tools that only read logs, and so start without importing torch."""

import importlib.util
import sys
from collections.abc import Callable, Sequence


class UsageError(Exception):
    """Something the user can put right."""


def guarded(command: Callable[[Sequence[str]], int | None]) -> int:
    try:
        return command(sys.argv[1:]) or 0
    except KeyboardInterrupt:
        return 130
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

"""The package's own source, as logs and checkpoints keep it after the script's."""

from __future__ import annotations

import functools
from pathlib import Path

from train_gpt import own_source

PACKAGE_FILE = "# ==== "  # in a log, this and a path precede each of the package's files


@functools.cache
def package_source() -> str:
    """The package's files, each under its name."""
    root = Path(__file__).parent
    files = {path.relative_to(root.parent).as_posix(): path.read_text("utf-8") for path in root.rglob("*.py")}
    return "".join(f"{PACKAGE_FILE}{name}\n{files[name]}" for name in sorted(files))


def full_source() -> str:
    """All that a run executes, as its log has it."""
    return own_source().removesuffix("\n") + "\n" + package_source()

"""The package's own source, as logs and checkpoints keep it after the script's."""

from __future__ import annotations

import functools
from pathlib import Path

from train_gpt import own_source

PACKAGE_FILE = "# ==== "  # in a log, this and a path precede each of the package's files


@functools.cache
def package_source(root: Path = Path(__file__).parent) -> str:
    """The package's modules, each under its name. An editor's backups and locks cannot be imported, and are none."""
    files = {}
    for path in root.rglob("*.py"):
        name = path.relative_to(root.parent)
        if all(part.isidentifier() for part in name.with_suffix("").parts):
            files[name.as_posix()] = path.read_text("utf-8").removesuffix("\n")
    return "".join(f"{PACKAGE_FILE}{name}\n{files[name]}\n" for name in sorted(files))


def full_source() -> str:
    """All that a run executes, as its log has it."""
    return own_source().removesuffix("\n") + "\n" + package_source()

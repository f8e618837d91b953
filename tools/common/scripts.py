"""--script: a fork of train_gpt.py, as a module."""

import importlib.util
import sys
from pathlib import Path
from typing import Any

import train_gpt as tg


def load_script(path: Path | None) -> Any:
    """Import the fork that the user has named. Without one, it is train_gpt itself."""
    if path is None:
        return tg
    tg.require(path.is_file(), f"--script {path}: there is no such file")
    spec = importlib.util.spec_from_file_location("forked_train_gpt", path)
    if spec is None or spec.loader is None:
        raise tg.UsageError(f"--script {path}: give a .py file")
    fork: Any = importlib.util.module_from_spec(spec)
    sys.modules[spec.name] = fork
    try:
        spec.loader.exec_module(fork)
    except SyntaxError as error:
        raise tg.UsageError(f"--script {path} is not valid Python in UTF-8: {error}") from error
    tg.require(hasattr(fork, "GPT") and hasattr(fork, "own_source"), f"--script {path} is no fork of train_gpt.py")
    tg.require(
        fork.CHECKPOINT_VERSION == tg.CHECKPOINT_VERSION,
        f"--script {path} is a fork of another release; use that release's tools, or carry its edits over",
    )
    fork.UsageError = tg.UsageError  # so that its errors, too, end in one line
    return fork

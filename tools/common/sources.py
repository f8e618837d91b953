"""The source that a log or a checkpoint holds, as files: the script, and the package if the run used it."""

import re
from pathlib import Path

from .cli import UsageError
from .files import write_whole

SCRIPT = "train_gpt.py"

_FILE_START = re.compile(r"^# ==== (looped_nanogpt/.*)\n", re.MULTILINE)  # as looped_nanogpt/source.py writes it
_PACKAGE_PATH = re.compile(r"looped_nanogpt(/\w{1,100}){1,8}\.py")


def split_source(source: str) -> dict[str, str]:
    """Path -> text, with the script first."""
    script, *rest = _FILE_START.split(source)
    files = {SCRIPT: script}
    for name, text in zip(rest[::2], rest[1::2], strict=True):
        if name in files:
            raise UsageError(f"the source is damaged: it has {name[:200]} twice")
        files[name] = text
    return files


def _require_room(folder: Path, name: str, text: str) -> None:
    target = folder / name
    for part in (Path(name), *Path(name).parents[:-1]):
        if (folder / part).is_symlink():
            raise UsageError(f"{folder / part} exists and is not this source, but a link; choose another folder")
    if target.exists() and target.read_text("utf-8", "replace") != text:
        raise UsageError(f"{target} exists and is not this source; choose another folder")


def write_source(files: dict[str, str], folder: Path) -> str:
    """Returns words for what was written. The paths come from somebody's file, so all are checked first."""
    for name, text in files.items():
        if name != SCRIPT and not _PACKAGE_PATH.fullmatch(name):
            raise UsageError(f"the source names {name[:200]}, which is no plain .py file in looped_nanogpt/")
        _require_room(folder, name, text)

    for name, text in reversed(files.items()):  # the script comes last: without the rest, it would train alone
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        write_whole(folder / name, text.encode())
    return f"{folder / SCRIPT}, with the package beside it" if len(files) > 1 else str(folder / SCRIPT)

"""--script: running a tool on a fork of train_gpt.py.

The package and the tools build on whichever module is `train_gpt` when they are imported. So the fork takes that name,
and they are imported anew.
"""

import argparse
import contextlib
import importlib
import importlib.util
import sys
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from types import ModuleType

import train_gpt as tg

from . import cli

_TOOLS = __name__.partition(".")[0]  # `tools` in a checkout, and `looped_nanogpt_tools` once installed
_BUILT_ON_THE_SCRIPT = {"train_gpt", "looped_nanogpt", _TOOLS, _TOOLS.replace("tools", "data")}


def _is_bound(script: Path) -> bool:
    return script.resolve() == Path(tg.__file__).resolve()


def add_script_flag(parser: argparse.ArgumentParser, text: str) -> argparse.Action:
    """Parsing refuses any script but the one that the tool has been imported with."""

    def bound_script(name: str) -> Path:
        tg.require(_is_bound(Path(name)), f"--script {name}: this tool was imported with {tg.__file__}; call its main")
        return Path(name)

    return parser.add_argument("--script", type=bound_script, default=None, metavar="FORK.py", help=text)


def _named_fork() -> Path | None:
    """The --script of the command line, unless it is `train_gpt` already."""
    parser = argparse.ArgumentParser(add_help=False, allow_abbrev=False)
    parser.add_argument("--script", type=Path, nargs="?")  # the tool's own parser reports a missing value
    script = parser.parse_known_args()[0].script
    return None if script is None or _is_bound(script) else script


def _take_out_modules() -> dict[str, ModuleType]:
    names = [name for name in sys.modules if name.partition(".")[0] in _BUILT_ON_THE_SCRIPT]
    return {name: sys.modules.pop(name) for name in names}


def _load_as_train_gpt(path: Path) -> None:
    tg.require(path.is_file(), f"--script {path}: there is no such file")
    spec = importlib.util.spec_from_file_location("train_gpt", path.absolute())
    if spec is None or spec.loader is None:
        raise tg.UsageError(f"--script {path}: give a .py file")
    sys.modules["train_gpt"] = fork = importlib.util.module_from_spec(spec)
    try:
        spec.loader.exec_module(fork)
    except SyntaxError as error:
        raise tg.UsageError(f"--script {path} is not valid Python in UTF-8: {error}") from error
    tg.require(hasattr(fork, "GPT") and hasattr(fork, "own_source"), f"--script {path} is no fork of train_gpt.py")
    tg.require(
        hasattr(fork, "INTERFACE"),
        f"--script {path} is a fork of another release; use that release's tools, or carry its edits over",
    )


@contextlib.contextmanager
def bound_to(fork: Path) -> Iterator[None]:
    """Within the block, whatever is imported of the project builds on the fork."""
    before = _take_out_modules()
    try:
        _load_as_train_gpt(fork)
        yield
    finally:
        _take_out_modules()
        sys.modules.update(before)


def start(tool: str, takes_script: bool = True) -> int:
    """Import a command's module, with any script that the command line names, and call its main."""
    fork = _named_fork() if takes_script else None
    script = fork or Path(tg.__file__)
    try:
        with bound_to(fork) if fork else contextlib.nullcontext():
            return importlib.import_module(tool).main()
    except tg.UsageError as error:
        problem = str(error)
    except (ImportError, AttributeError) as error:
        if not _blames_the_script(error):
            raise
        problem = f"the package and the tools cannot build on {script} ({error}); undo that"
    cli.note(f"error: {problem}")
    return 1


def _blames_the_script(error: ImportError | AttributeError) -> bool:
    """Does it lack a name, or have another INTERFACE?"""
    if isinstance(error, ImportError):
        return error.name == "train_gpt"
    return getattr(error.obj, "__name__", None) == "train_gpt"


def guarded(tool: str, run: Callable[[Sequence[str]], None]) -> int:
    """The main of a tool that takes --script. `tool` is the name of its module."""
    if _named_fork():
        return start(tool)

    def with_one_kind_of_error(argv: Sequence[str]) -> None:
        try:
            run(argv)
        except cli.UsageError as error:
            raise tg.UsageError(str(error)) from error

    return tg.guarded(with_one_kind_of_error)

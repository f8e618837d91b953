"""Changing a shard folder safely: work in a hidden folder, then swap, and delete only what is ours."""

import contextlib
import errno
import fcntl
import os
import re
import shutil
import signal
import sys
import tempfile
import threading
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from train_gpt import UsageError, open_shard, require

from .shards import SIZES_FILE, has_shard_header
from .vocabulary import RECORD_FILE, TOKENIZER_FILE, read_record

OWN_SHARD_NAME = re.compile(r"(train|val)_\d{6}\.bin")
RECORD_NAMES = RECORD_FILE, TOKENIZER_FILE, SIZES_FILE
STAGING_PREFIX = ".partial-"
NO_ROOM = {errno.ENOSPC: "the disk is full", errno.EDQUOT: "the disk quota is full", errno.EFBIG: "file too large"}


def taken_for_shards(folder: Path) -> list[Path]:
    """What the trainer would read."""
    paths = {*folder.glob("*train*.bin"), *folder.glob("*val*.bin")}
    return sorted(path for path in paths if not path.name.startswith("."))


def record_files(folder: Path) -> list[Path]:
    """The record of the folder's vocabulary, and the files that go with a tokenizer other than GPT-2's."""
    record = read_record(folder)
    if record is None:
        return []
    names = RECORD_NAMES if record["tokenizer"] == TOKENIZER_FILE else [RECORD_FILE]
    return [folder / name for name in names if (folder / name).exists()]


def require_replaceable(out: Path, overwrite: bool, writes_tokenizer: bool) -> None:
    shards = taken_for_shards(out)
    for path in shards:
        is_shard = path.is_file() and (OWN_SHARD_NAME.fullmatch(path.name) or has_shard_header(path))
        require(is_shard, f"{path} is not a shard, but the trainer would take it for one; move it, or change --out")
    for path in [out / name for name in (RECORD_NAMES if writes_tokenizer else [RECORD_FILE])]:
        is_ours = not os.path.lexists(path) or path in record_files(out)
        require(is_ours, f"{path} is not from this command, and would be replaced; move it, or change --out")
    require(overwrite or not shards, f"{out} already holds shards; choose another --out, or pass --overwrite")


@contextlib.contextmanager
def _handling(numbers: list[signal.Signals], handler: Any) -> Iterator[None]:
    if threading.current_thread() is not threading.main_thread():  # no other may set a handler
        numbers = []
    # What is ignored, as under nohup, stays so.
    before = {n: signal.signal(n, handler) for n in numbers if signal.getsignal(n) is not signal.SIG_IGN}
    try:
        yield
    finally:
        for number, earlier in before.items():
            signal.signal(number, earlier)


def _uninterrupted() -> contextlib.AbstractContextManager[None]:
    """For the last moments of a command, which ends anyway."""
    return _handling([signal.SIGINT, signal.SIGTERM, signal.SIGHUP], signal.SIG_IGN)


def _lock(descriptor: int, out: Path) -> bool:
    """Wait until no other command writes to the folder. False if its file system has no locks."""
    try:
        fcntl.flock(descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)
    except BlockingIOError:
        print(f"waiting for another command that writes to {out}", file=sys.stderr)
        fcntl.flock(descriptor, fcntl.LOCK_EX)
    except OSError:
        return False
    return True


@contextlib.contextmanager
def staging_folder(out: Path) -> Iterator[Path]:
    """A hidden folder in `out`, which is gone after any ending. After SIGKILL, the next command removes it."""
    require(out.is_dir() or not os.path.lexists(out), f"--out {out} is not a folder")
    out.mkdir(parents=True, exist_ok=True)
    require(os.access(out, os.W_OK), f"--out {out}: no permission to write there")
    with contextlib.ExitStack() as cleanup:
        descriptor = os.open(out, os.O_RDONLY)
        cleanup.callback(os.close, descriptor)
        if _lock(descriptor, out):
            for stale in out.glob(STAGING_PREFIX + "?" * 8):  # mkdtemp's names
                shutil.rmtree(stale, ignore_errors=True)
        # By default these signals would end the process with no clean-up.
        cleanup.enter_context(_handling([signal.SIGTERM, signal.SIGHUP], lambda number, _: sys.exit(128 + number)))
        staging = Path(tempfile.mkdtemp(prefix=STAGING_PREFIX, dir=out))
        try:
            yield staging
        except OSError as error:
            if error.errno not in NO_ROOM:
                raise
            path = out / Path(error.filename or "").name
            raise UsageError(f"cannot write {path}: {NO_ROOM[error.errno]}") from error
        finally:
            with _uninterrupted():
                shutil.rmtree(staging, ignore_errors=True)


def replace_shards(out: Path, staging: Path) -> None:
    """The trainer refuses a folder with no validation shard. So that goes first and comes last, and if the machine
    fails in between, nothing trains on a mixture, or on shards with another's record."""
    new_shards = taken_for_shards(staging)
    for path in new_shards:
        open_shard(path)
    old_shards = sorted(taken_for_shards(out), key=lambda path: "val" not in path.name)
    with _uninterrupted():
        for path in old_shards + record_files(out)[::-1]:
            path.unlink(missing_ok=True)
        for path in record_files(staging) + new_shards:
            path.replace(out / path.name)

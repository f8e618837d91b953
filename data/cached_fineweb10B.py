"""Fetch FineWeb10B, tokenized for GPT-2: the validation shard and the first N training shards of 100M tokens."""

import hashlib
import importlib
import itertools
import re
import sys
import threading
import time
from collections.abc import Callable, Sequence
from multiprocessing.pool import ThreadPool
from pathlib import Path
from typing import TypeVar

from huggingface_hub import get_hf_file_metadata, hf_hub_download, hf_hub_url
from huggingface_hub.errors import OfflineModeIsEnabled
from huggingface_hub.utils import disable_progress_bars
from tqdm import tqdm

if __spec__ is None:  # started by path
    sys.path[0] = str(Path(__file__).resolve().parents[1])
    sys.exit(importlib.import_module("tools.common.scripts").start("data.cached_fineweb10B", takes_script=False))

from train_gpt import Parser, UsageError, guarded, open_shard, require

from .common import limits
from .common.output import NO_ROOM, staging_folder
from .common.vocabulary import sound_record

REPOSITORY = "kjj0/fineweb10B-gpt2"
TRAINING_SHARDS = 103
ATTEMPTS = 4  # of a download that arrives with the wrong content
_WAITS = (0.5, 1, 2, 4, 8, 15, 15, 15, 15, 15)  # seconds between attempts: enough for an outage of a minute and a half
_THREADS = 8
_SETTLING = 1  # seconds after Ctrl-C for a download that is just starting to make its folders, so that they are removed

_Result = TypeVar("_Result")


class _WrongContent(Exception):
    """The file is not the hub's shard."""


def _published_sha256(name: str) -> str | None:
    """The hub gives it as a large file's ETag. A mirror may not."""
    published = get_hf_file_metadata(hf_hub_url(REPOSITORY, name, repo_type="dataset"))
    limit = limits.DOWNLOAD_BYTES
    require((published.size or 0) <= limit, f"the server's file is larger than the limit of {limit:,} bytes")
    etag = published.etag or ""
    return etag if re.fullmatch("[0-9a-f]{64}", etag) else None


def _verify(path: Path, sha256: str | None) -> None:
    """The hub client checks only the size."""
    try:
        open_shard(path)
    except UsageError as error:
        raise _WrongContent("the server sent no whole shard; is a proxy's sign-in page in the way?") from error
    if sha256:
        digest = hashlib.sha256()
        with path.open("rb") as file:
            while block := file.read(1 << 20):
                digest.update(block)
        if digest.hexdigest() != sha256:
            raise _WrongContent("its SHA-256 checksum is not the one that the hub gives")


def _is_lasting(error: Exception) -> bool:
    """Would another attempt end the same way?"""
    status = getattr(getattr(error, "response", None), "status_code", 0)
    is_refused = 400 <= status < 500 and status not in (408, 429)  # those two say "later"
    return is_refused or isinstance(error, OfflineModeIsEnabled | PermissionError | UsageError)


class _Download:
    """Shards on their way into one folder."""

    def __init__(self, out: Path) -> None:
        self.out = out
        self.stopped = threading.Event()
        self.hub_is_silent = False

    def is_needed(self, name: str) -> bool:
        """With no hub to ask, as on a compute node, a shard's header and size have to do."""
        if not (self.out / name).exists():
            return True
        try:
            sha256 = None if self.hub_is_silent else _published_sha256(name)
        except Exception:  # the client's errors share no base class
            self.hub_is_silent = True
            sha256 = None
        try:
            _verify(self.out / name, sha256)
        except _WrongContent:
            return True
        return False

    def _attempt(self, name: str, staging: Path) -> None:
        """The shard gets its name only once it is known to be good."""
        path = staging / name
        path.unlink(missing_ok=True)
        sha256 = _published_sha256(name)
        if self.stopped.is_set():  # the client would make the staging folder again
            return
        hf_hub_download(REPOSITORY, name, repo_type="dataset", local_dir=staging, force_download=True)
        _verify(path, sha256)
        path.replace(self.out / name)

    def fetch(self, name: str, staging: Path) -> str | None:
        """Returns what went wrong, rather than raise it, so that the downloads under way are completed."""
        if self.stopped.is_set() or not self.is_needed(name):  # another node may have fetched it meanwhile
            return None
        if (self.out / name).exists():
            tqdm.write(f"{self.out / name} is damaged; fetching it again", sys.stderr)
        wrong = 0
        for attempt, wait in enumerate([*_WAITS, None], 1):
            try:
                self._attempt(name, staging)
                return None
            except Exception as error:  # the client's errors share no base class
                if no_room := NO_ROOM.get(getattr(error, "errno", 0)):
                    self.stopped.set()
                    return f"cannot write {self.out / name}: {no_room}"
                cause = str(error).strip().partition("\n")[0] or type(error).__name__
                failure = f"cannot fetch {name} from {REPOSITORY} in {attempt} attempts: {cause}"
                if _is_lasting(error):
                    return failure
                wrong += isinstance(error, _WrongContent)
            if wait is None or wrong == ATTEMPTS:
                break
            if attempt == ATTEMPTS:
                tqdm.write(f"{name}: {cause}; still trying", sys.stderr)
            if self.stopped.wait(wait):
                return None
        self.stopped.set()  # or each of a hundred shards would wait as long
        return failure

    def for_each(self, work: Callable[[str], _Result], names: Sequence[str]) -> list[_Result]:
        # Unlike ThreadPoolExecutor's, these threads are not waited for after Ctrl-C.
        with ThreadPool(_THREADS) as pool:
            try:
                return list(tqdm(pool.imap(work, names), total=len(names), unit=" shards", leave=False))
            except BaseException:
                self.stopped.set()
                time.sleep(_SETTLING)
                raise


def _fetch_all(out: Path, names: Sequence[str]) -> None:
    record = sound_record(out)
    require(not record or record["tokenizer"] == "gpt2", f"{out} is for another tokenizer than GPT-2's; change --out")
    download = _Download(out)
    needed = list(itertools.compress(names, download.for_each(download.is_needed, names)))
    if download.hub_is_silent:
        print(f"the hub did not answer, so the shards already in {out} were checked by size only", file=sys.stderr)
    if not needed:  # so a complete folder may be read-only
        return
    with staging_folder(out) as staging:
        for failure in download.for_each(lambda name: download.fetch(name, staging), needed):
            if failure:
                raise UsageError(failure)


def run(argv: Sequence[str]) -> None:
    parser = Parser(description=__doc__, allow_abbrev=False)
    parser.add_argument("count", nargs="?", type=int, default=9, metavar="N", help="training shards (9)")
    parser.add_argument("--out", type=Path, default=Path("data/fineweb10B"), metavar="DIR", help="(data/fineweb10B)")
    args = parser.parse_args(argv)
    require(1 <= args.count <= TRAINING_SHARDS, f"N is {args.count}: must be from 1 to {TRAINING_SHARDS}")
    names = ["fineweb_val_000000.bin", *(f"fineweb_train_{i:06d}.bin" for i in range(1, args.count + 1))]
    disable_progress_bars()  # eight at once would only flicker
    _fetch_all(args.out, names)
    print(f"{args.out}: {len(names)} shards are ready")


def main() -> int:
    return guarded(run)


if __name__ == "__main__":
    sys.exit(main())

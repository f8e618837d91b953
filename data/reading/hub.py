"""A data set on the hub as an input. Its files are read in blocks, so only what is used is fetched."""

import contextlib
import dataclasses
import fnmatch
import io
import itertools
import re
import time
from collections.abc import Iterator, Sequence
from pathlib import Path, PurePosixPath
from typing import Any, Literal
from urllib.parse import quote, unquote

from huggingface_hub import constants, hf_hub_url
from huggingface_hub.errors import EntryNotFoundError, GatedRepoError, RepositoryNotFoundError, RevisionNotFoundError
from huggingface_hub.utils import build_hf_headers, hf_raise_for_status, http_backoff

from train_gpt import UsageError, require

from ..common import limits

ADDRESS = re.compile(
    r"hf://datasets/(?P<repository>[\w.-]+/[\w.-]+)"
    r"(?::(?P<configuration>[^@/]+))?"
    r"(?:@(?P<revision>refs/(?:convert|pr)/[^/]+|[^/]+))?"
    r"(?:/+(?P<path>.*))?"
)
WILDCARD = re.compile(r"[*?\[]")
BLOCK_BYTES = 1 << 23
TRY_AGAIN = (408, 429, *range(500, 600))
LEAST_PATIENCE = 90  # seconds
LONGEST_WAIT = 8  # between two tries
CAUSES = {  # the first that fits
    GatedRepoError: "the data set is gated; accept its terms on the hub, and run: hf auth login",
    RepositoryNotFoundError: "the hub has no such data set; if it is private, run: hf auth login",
    RevisionNotFoundError: "the data set has no such revision",
    EntryNotFoundError: "the data set has no such file or folder",
}


@dataclasses.dataclass(frozen=True, order=True)
class HubPath:
    """An input on the hub, or one of the files that it stands for. It has as much of a Path as the readers use."""

    repository: str
    revision: str  # as it was typed, if it was
    path: PurePosixPath
    configuration: str = ""  # only an input has one
    # Only a file has these.
    given: "HubPath | None" = dataclasses.field(default=None, compare=False)
    commit: str = dataclasses.field(default="", compare=False)
    size: int = dataclasses.field(default=0, compare=False)

    def __str__(self) -> str:
        configuration = f":{self.configuration}" if self.configuration else ""
        revision = f"@{self.revision}" if self.revision else ""
        return "/".join(["hf://datasets", self.repository + configuration + revision, *self.path.parts])

    @property
    def name(self) -> str:
        return self.path.name

    @property
    def suffix(self) -> str:
        return self.path.suffix

    @property
    def suffixes(self) -> list[str]:
        return self.path.suffixes

    @property
    def fixed(self) -> PurePosixPath:
        """The path, up to its first wildcard."""
        if self.commit:
            return self.path
        return PurePosixPath(*itertools.takewhile(lambda part: not WILDCARD.search(part), self.path.parts))

    def is_file(self) -> bool:
        return bool(self.commit)

    def open(self, mode: str) -> io.BufferedReader:
        return io.BufferedReader(_Blocks(self), BLOCK_BYTES)


Place = Path | HubPath


def parse_address(text: str) -> HubPath:
    found = ADDRESS.fullmatch(text)
    if not found or ".." in text.split("/"):
        form = "hf://datasets/OWNER/NAME[:CONFIGURATION][@REVISION][/PATH]"
        raise UsageError(f"{text}: a data set on the hub is written {form}")
    parts = found.groupdict("")
    return HubPath(parts["repository"], parts["revision"], PurePosixPath(parts["path"]), parts["configuration"])


@contextlib.contextmanager
def _asking_for(place: HubPath) -> Iterator[None]:
    try:
        yield
    except Exception as error:  # the client's errors share no base class
        said = str(error).strip().partition("\n")[0] or type(error).__name__
        cause = next((cause for kind, cause in CAUSES.items() if isinstance(error, kind)), said)
        raise UsageError(f"cannot fetch {place}: {cause}") from error


_first_answer: dict[str, float] = {}  # when it came, by endpoint


def _retries() -> int:
    """To give up is to lose all the work so far. So an outage is waited out for as long as that work has taken."""
    if constants.ENDPOINT not in _first_answer:  # there is nothing to lose, and there may be no network
        return 5
    patience = max(LEAST_PATIENCE, time.monotonic() - _first_answer[constants.ENDPOINT])
    return 3 + round(patience / LONGEST_WAIT)  # the first three waits are shorter


def _request(method: Literal["GET", "POST"], url: str, headers: dict[str, str] | None = None, **options: Any) -> Any:
    """Every call goes through here, and not through the client's HfApi, which tries only some of them again."""
    response = http_backoff(
        method,
        url,
        headers=build_hf_headers() | (headers or {}),
        timeout=constants.HF_HUB_DOWNLOAD_TIMEOUT,
        retry_on_status_codes=TRY_AGAIN,
        max_retries=_retries(),
        max_wait_time=LONGEST_WAIT,
        **options,
    )
    hf_raise_for_status(response)
    _first_answer.setdefault(constants.ENDPOINT, time.monotonic())
    return response


def _api_url(place: HubPath, *parts: str) -> str:
    quoted = [quote(part, safe="") for part in parts]
    return "/".join([constants.ENDPOINT, "api/datasets", place.repository, *quoted])


def _info(place: HubPath) -> dict[str, Any]:
    revision = ["revision", unquote(place.revision)] if place.revision else []
    return _request("GET", _api_url(place, *revision), params={"expand": ["sha", "cardData"]}).json()


def _entries_at(place: HubPath, commit: str, paths: list[str]) -> list[dict[str, Any]]:
    return _request("POST", _api_url(place, "paths-info", commit), data={"paths": paths}).json()


def _entries_below(place: HubPath, commit: str, top: list[str]) -> Iterator[dict[str, Any]]:
    page = _request("GET", _api_url(place, "tree", commit, *top), params={"recursive": True})
    yield from page.json()
    while "next" in page.links:
        page = _request("GET", page.links["next"]["url"])
        yield from page.json()


def _sizes(entries: list[dict[str, Any]]) -> dict[PurePosixPath, int]:
    """Of those that are files."""
    return {PurePosixPath(entry["path"]): entry["size"] for entry in entries if entry["type"] == "file"}


class _Blocks(io.RawIOBase):
    """Not the client's HfFileSystem, which takes a whole file for the part that it asked for, if a mirror sends one."""

    def __init__(self, file: HubPath) -> None:
        self.file = file
        self.at = 0

    def readable(self) -> bool:
        return True

    def seekable(self) -> bool:
        return True

    def seek(self, offset: int, whence: int = io.SEEK_SET) -> int:
        self.at = offset + {io.SEEK_SET: 0, io.SEEK_CUR: self.at, io.SEEK_END: self.file.size}[whence]
        return self.at

    def readinto(self, buffer: Any) -> int:
        file = self.file
        size = min(len(buffer), file.size - self.at)
        if size <= 0:
            return 0
        with _asking_for(file):
            url = hf_hub_url(file.repository, str(file.path), repo_type="dataset", revision=file.commit)
            headers = {"Range": f"bytes={self.at}-{self.at + size - 1}", "Accept-Encoding": "identity"}
            response = _request("GET", url, headers)
            sent = len(response.content)
            require(sent == size, f"the server sent {sent:,} bytes for a range of {size:,}")
        buffer[:size] = response.content
        self.at += size
        return size


def matches(parts: Sequence[str], pattern: Sequence[str]) -> bool:
    """Is this the path that the pattern names, or one below it? ** stands for any folders."""
    if not pattern or not parts:
        return not pattern
    if pattern[0] == "**":
        return any(matches(parts[skip:], pattern[1:]) for skip in range(len(parts)))
    return fnmatch.fnmatchcase(parts[0], pattern[0]) and matches(parts[1:], pattern[1:])


def files_of(given: HubPath) -> tuple[list[HubPath], dict[str, Any]]:
    """The file itself, or else those that are not hidden, in name order; and the card. All are of one commit."""
    top = [str(given.fixed)] if given.fixed.parts else []
    with _asking_for(given):
        info = _info(given)
        commit = info.get("sha")
        if not commit:
            raise UsageError("the server names no commit")
        entries = _entries_at(given, commit, top) if top else []
        if not _sizes(entries):
            entries = list(itertools.islice(_entries_below(given, commit, top), limits.FILES + 1))
        sizes = _sizes(entries)
    require(len(entries) <= limits.FILES, f"{given} holds more than the limit of {limits.FILES:,} files; name a part")

    files = []
    for path, size in sizes.items():
        is_hidden = any(part.startswith(".") for part in path.parts[len(given.fixed.parts) :])
        if not is_hidden and matches(path.parts, given.path.parts):
            files.append(HubPath(given.repository, given.revision, path, given=given, commit=commit, size=size))
    require(files, f"{given} stands for no file")
    return sorted(files), info.get("cardData") or {}


def copy_beside(file: HubPath, names: Sequence[str], limit: int, folder: Path) -> None:
    """Those of these small files that lie beside `file`, into `folder`. Of a longer one, a byte beyond `limit`."""
    paths = [str(file.path.with_name(name)) for name in names]
    with _asking_for(file):
        sizes = _sizes(_entries_at(file, file.commit, paths))
    for path, size in sizes.items():
        with dataclasses.replace(file, path=path, size=size).open("rb") as stream:
            (folder / path.name).write_bytes(stream.read(limit + 1))

"""A sweep's README.md, which the sweep and a person both write to.

The sweep replaces only its own paragraphs, and knows them by the checksums that it leaves in a comment below them.
A paragraph that has been edited no longer matches, and so is kept like any other of the person's.
"""

import re
import zlib
from pathlib import Path

from ..common.cli import UsageError
from ..common.files import write_whole

_COMMENT = "<!-- sweep.py rewrites its own paragraphs and keeps all others. Its own are: {} -->"
_COMMENT_LINE = re.compile("^" + re.escape(_COMMENT).replace(r"\{\}", "([0-9a-f ]*)") + r"[ \t]*(?:\r?\n|\Z)", re.M)
_PARAGRAPH = re.compile(r"(?:^[^\S\n]*\S.*\n)+(?:^[^\S\n]*\n)*", re.MULTILINE)  # with the blank lines after it
_LARGEST = 1 << 24  # bytes

# A README from before the comment: each kind of paragraph, in so exact a shape that a remark in it would not fit.
_FIGURES = r"[-+\d.e ±,\[\]]{1,80}"
_NAME = r"[\w\\+-]{1,300}"
_P = r"[-\d.e]{1,20}(?: paired| Welch)?"
_CLAIM = (
    r"(?:no measurable difference in (?:loss|time)|no (?:loss|time) to compare"
    r"|too few distinct runs to judge (?:loss|time)"
    r"|(?:lower loss|higher loss|faster|slower) \(p < (?:0\.01|0\.05, short of 0\.01)\))"
)
_HARDWARE = r"(?:-|\d+ x (?:CPU \([^|\n]{1,100} threads\)|(?:NVIDIA|Tesla)(?: [A-Z\d][\w-]*){1,6}))"
_EARLIER_SHAPES = [
    r"    python tools/sweep\.py .*",
    r"!\[Validation loss by step and by time\]\(loss\.png\)",
    rf"Failed before writing a log: (?:{_NAME}/seed\d+(?:, |\.))+",
    rf"\| group \| runs \|.* hardware \|\n(?:\| --- ){{9}}\|"
    rf"(?:\n\| {_NAME} \| \d+(?: \+ \d+ (?:diverged|unfinished))* (?:\| {_FIGURES} ){{6}}\| {_HARDWARE} \|)+",
    rf"\| against {_NAME} \|.* verdict \|\n(?:\| --- ){{6}}\|"
    rf"(?:\n\| {_NAME} (?:\| {_FIGURES} \| {_P} ){{2}}\| {_CLAIM}; {_CLAIM} \|)+",
    r"(?:- (?:unfinished|diverged): \S+ at step \d+ of \d+(?:, last validation loss \d+\.\d+)?(?:\n|\Z))+",
]


def _plain(paragraph: str) -> str:
    """Without what an editor may change by itself: line ends, and spaces before them."""
    return "\n".join(line.rstrip() for line in paragraph.rstrip().split("\n"))


def _checksum(paragraph: str) -> str:
    return f"{zlib.crc32(_plain(paragraph).encode(errors='surrogateescape')):08x}"


def _read_readme(path: Path) -> str:
    """Empty if there is none. Bytes that are not UTF-8 go back as they came."""
    if not path.exists():
        return ""
    if path.is_file() and path.stat().st_size < _LARGEST:
        return path.read_bytes().decode(errors="surrogateescape")
    raise UsageError(f"{path} is not a sweep's, and would be overwritten; change --out")


def check_readme(path: Path) -> None:
    text = _read_readme(path)
    if text and "    python tools/sweep.py " not in text and not _COMMENT_LINE.search(text):
        raise UsageError(f"{path} is not a sweep's, or not UTF-8, and would be overwritten; change --out")


def _merged(old: str, own: str) -> str:
    """`own` stands where the first of the sweep's old paragraphs stood, or else at the end."""
    checksums = " ".join(_COMMENT_LINE.findall(old)).split()
    shapes = [] if checksums else list(_EARLIER_SHAPES)
    old = _COMMENT_LINE.sub("", old).removesuffix("\n") + "\n"
    comment = _COMMENT.format(" ".join(map(_checksum, _PARAGRAPH.findall(own + "\n"))))
    pending = [f"{own}\n\n{comment}\n\n"]

    def replace(match: re.Match[str]) -> str:
        # Each of the sweep's paragraphs goes once: a second like it is a copy that somebody made to keep.
        if _checksum(match[0]) in checksums:
            checksums.remove(_checksum(match[0]))
        elif shape := next((shape for shape in shapes if re.fullmatch(shape, _plain(match[0]))), None):
            shapes.remove(shape)
        else:
            return match[0]
        return pending.pop() if pending else ""

    text = _PARAGRAPH.sub(replace, old)
    if pending:
        text = text.rstrip("\n") + "\n\n" + pending[0]
    return text.rstrip("\n") + "\n"


def update_readme(path: Path, title: str, own: str) -> None:
    old = _read_readme(path)
    if old and not _COMMENT_LINE.search(old):  # shapes are a guess, so keep what was there
        write_whole(path.with_name(f".README-{_checksum(old)}.md"), old.encode(errors="surrogateescape"))
    text = _merged(old or f"# {title}\n", own)
    write_whole(path, text.encode(errors="surrogateescape"))

"""Write a synthetic task that needs depth as ordinary training and validation shards.

python data/tasks.py pointers --hops 1-5 --out data/pointers
python data/tasks.py induction --hops 1-4 --out data/induction
"""

import importlib
import json
import re
import shlex
import sys
import tempfile
from collections.abc import Sequence
from pathlib import Path
from random import Random

import numpy as np

if __spec__ is None:  # started by path
    sys.path[0] = str(Path(__file__).resolve().parents[1])
    sys.exit(importlib.import_module("tools.common.scripts").start("data.tasks", takes_script=False))

from train_gpt import Parser, UsageError, guarded, require

from .common import limits
from .common.json_files import json_object, read_bounded
from .common.shards import ShardWriter, has_shard_header
from .preparing.task_kinds import TASKS, Task

_DESCRIPTION_FILE = "task.json"
_DEFAULT_TRAIN_TOKENS = 1_000_000
_VAL_TOKENS = 32_768
_SHARD_TOKENS = 100_000_000


def parse_range(text: str, flag: str) -> range:
    """Difficulties written as N or FIRST-LAST, both ends included. `flag` names the option in an error."""
    ends = re.fullmatch(r"(\d{1,9})(?:-(\d{1,9}))?", text)
    span = range(int(ends[1]), int(ends[2] or ends[1]) + 1) if ends else range(0)
    valid = span and span[0] >= 1 and span[-1] <= limits.TASK_DIFFICULTY
    require(valid, f"{flag} {text}: give N or FIRST-LAST, rising, within 1-{limits.TASK_DIFFICULTY}")
    return span


def read_task(folder: Path) -> tuple[Task, range] | None:
    """The task whose shards are in this folder, and their difficulties. None if it holds no task."""
    path = folder / _DESCRIPTION_FILE
    if not path.is_file():
        return None
    description = json_object(read_bounded(path, limits.RECORD_BYTES))
    try:
        first, last = description["difficulties"]
        return TASKS[description["task"]], parse_range(f"{first}-{last}", f"{path}: difficulties")
    except (ValueError, KeyError, TypeError) as error:
        raise UsageError(f"{path} does not describe a known task; write it again with data/tasks.py") from error


def write_task(task: Task, difficulties: range, folder: Path, tokens: int, seed: int) -> None:
    """Write the shards and their description, in place of any shards that the folder holds."""
    folder.mkdir(parents=True, exist_ok=True)
    description = {
        "task": task.name,
        "difficulties": [difficulties[0], difficulties[-1]],
        "vocab_size": task.vocab_size,
        "seed": seed,
    }
    # Everything is written aside first, so that an interruption leaves the earlier data whole.
    with tempfile.TemporaryDirectory(prefix=".partial-", dir=folder) as temporary:
        staging = Path(temporary)
        written = [staging / _DESCRIPTION_FILE]
        written[0].write_text(json.dumps(description) + "\n", encoding="utf-8")
        for kind, count in (("train", tokens), ("val", _VAL_TOKENS)):  # validation last: the trainer needs it to start
            writer = ShardWriter(staging, kind, _SHARD_TOKENS)
            random = Random(f"{kind} {seed}")
            while writer.total < count:
                writer.write(np.array(task.training_document(random, random.choice(difficulties))))
            writer.close()
            written += writer.paths
        for path in _shards_in(folder):
            path.unlink()
        for path in written:
            path.replace(folder / path.name)


def _shards_in(folder: Path) -> set[Path]:
    """Those that the trainer would read. Another file that only has such a name is left alone."""
    return set(filter(has_shard_header, {*folder.glob("*train*.bin"), *folder.glob("*val*.bin")}))


def _parser() -> Parser:
    parser = Parser(description=__doc__.splitlines()[0], allow_abbrev=False)
    commands = parser.add_subparsers(dest="task", required=True)
    for name, task in TASKS.items():
        summary = (task.__doc__ or name).splitlines()[0]
        command = commands.add_parser(name, help=summary, description=summary, allow_abbrev=False)
        add = command.add_argument
        add(f"--{task.unit}", default="1-5", metavar="FIRST-LAST", help="difficulties, drawn evenly (%(default)s)")
        add("--out", type=Path, required=True, metavar="DIR", help="folder for the shards")
        add("--tokens", type=int, default=_DEFAULT_TRAIN_TOKENS, metavar="N", help="training tokens (%(default)s)")
        add("--seed", type=int, default=0, metavar="N", help="seed of the documents (%(default)s)")
        add("--overwrite", action="store_true", help="replace the shards that are already in --out")
    return parser


def run(argv: Sequence[str]) -> None:
    args = _parser().parse_args(argv)
    task = TASKS[args.task]
    difficulties = parse_range(getattr(args, task.unit), f"--{task.unit}")
    require(difficulties[-1] <= task.hardest, f"--{task.unit} {difficulties[-1]}: the limit is {task.hardest}")
    require(1 <= args.tokens <= limits.TASK_TOKENS, f"--tokens {args.tokens}: must be from 1 to {limits.TASK_TOKENS}")
    require(0 <= args.seed < 2**64, f"--seed {args.seed}: must be from 0 to 2^64 - 1")
    require(
        args.overwrite or not _shards_in(args.out),
        f"{args.out} already holds shards; choose another --out, or pass --overwrite",
    )
    write_task(task, difficulties, args.out, args.tokens, args.seed)
    print(f"{args.out}: {task.name}, {task.unit} {difficulties[0]}-{difficulties[-1]}; chance is {task.chance:.2f}")
    print("Train with:", shlex.join(["--data", str(args.out), *task.trainer_flags]))


def main() -> int:
    return guarded(run)

"""Write a synthetic task that needs depth as ordinary training and validation shards.

python data/tasks.py pointers --hops 1-5 --out data/pointers
python data/tasks.py permutations --length 1-5 --out data/permutations
"""

import importlib
import itertools
import json
import re
import shlex
import sys
import tempfile
from abc import ABC, abstractmethod
from collections.abc import Sequence
from pathlib import Path
from random import Random
from typing import NamedTuple

import numpy as np

if __spec__ is None:  # started by path
    sys.path[0] = str(Path(__file__).resolve().parents[1])
    sys.exit(importlib.import_module("data.tasks").main())

from train_gpt import Parser, UsageError, guarded, require, shard_header

from . import _limits
from ._json_files import json_object, read_bounded
from .shards import ShardWriter

_DESCRIPTION_FILE = "task.json"
_DEFAULT_TRAIN_TOKENS = 1_000_000
_VAL_TOKENS = 32_768
_SHARD_TOKENS = 100_000_000


class Instance(NamedTuple):
    """One document. The model reads `tokens[:answer_at]`, and should predict `tokens[answer_at]`."""

    tokens: list[int]
    answer_at: int


class Task(ABC):
    """A family of questions, graded by one number. To add one, subclass this and list it in TASKS.

    The answers take the lowest ids and appear nowhere else, so that the loss can be kept to them: the other tokens are
    random, and their gradient is only noise. The highest id starts a document, as the trainer assumes.
    """

    name: str
    unit: str  # what the difficulty counts, and the name of its flag
    answers: int  # ids below this are answers
    vocab_size: int
    chance: float  # the best accuracy of a model that skips one of the steps

    @property
    def start_token(self) -> int:
        return self.vocab_size - 1

    @property
    def trainer_flags(self) -> list[str]:
        """What any model needs to train on this task. Documents are cut, since half of a split one has no answer."""
        return f"--vocab-size {self.vocab_size} --loss-below {self.answers} --no-mtp --long-documents cut".split()

    @abstractmethod
    def instance(self, random: Random, difficulty: int) -> Instance:
        """A question that takes exactly `difficulty` steps."""

    def training_document(self, random: Random, difficulty: int) -> list[int]:
        """A document to learn from. It may be easier than `difficulty`, and is never harder."""
        return self.instance(random, difficulty).tokens


class _Cell(NamedTuple):
    """Where a chain has got to, and the value at its root."""

    position: int
    value: int


class _Pointers(Task):
    """Pointer chasing: follow a chain of pointers back to the value at its root.

    Three chains are interleaved, level by level. The first level holds their roots, such as =7. Each later level holds
    one pointer for each chain, in a new random order: <4 means "the token four places back". In the last level, each
    pointer is followed by its answer. With two hops:

        START  =7 =2 =5  <1 <4 <4  <2 7  <5 5  <5 2

    The roots differ and chains never merge, so without any one level all three values are equally likely.
    Only the first answer is scored, because the others gain by elimination.
    """

    name = "pointers"
    unit = "hops"
    chains = 3
    answers = 48  # with only a few values, models did much worse on chains longer than they had seen
    first_root = answers
    first_pointer = 2 * answers  # the id of <1
    farthest = 3 * chains - 2  # from the end of the last level, past its answers, to the start of the level before
    vocab_size = first_pointer + farthest + 1
    chance = 1 / chains
    restart_rate = 0.2

    def instance(self, random: Random, difficulty: int) -> Instance:
        return self._draw(random, difficulty, restart_rate=0.0)

    def training_document(self, random: Random, difficulty: int) -> list[int]:
        """Now and then a new root replaces a pointer. Such short chains are the easy cases that start the learning."""
        return self._draw(random, difficulty, self.restart_rate).tokens

    def _draw(self, random: Random, hops: int, restart_rate: float) -> Instance:
        tokens = [self.start_token]
        ends: list[_Cell] = []
        for level in range(hops + 1):
            targets = random.sample(ends, len(ends))
            root_values = random.sample(range(self.answers), self.chains)
            ends = []
            for slot in range(self.chains):
                position = len(tokens)
                if level == 0 or random.random() < restart_rate:
                    value = root_values[slot]
                    tokens.append(self.first_root + value)
                else:
                    value = targets[slot].value
                    distance = position - targets[slot].position
                    tokens.append(self.first_pointer + distance - 1)
                ends.append(_Cell(position, value))
                if level == hops:
                    tokens.append(value)
        return Instance(tokens, answer_at=ends[0].position + 1)


class _Permutations(Task):
    """Composing permutations: where does one of four items end up, after a run of random permutations?

        START  item  p1 p2 ... pn  pn(...p2(p1(item)))

    Each permutation is one token, drawn from all 24. Without any one of them, all four answers are equally likely.
    Where a hop only copies a value, a step here has to transform it.
    """

    name = "permutations"
    unit = "length"
    answers = 4
    permutations = tuple(itertools.permutations(range(answers)))
    first_item = answers
    first_permutation = 2 * answers
    vocab_size = first_permutation + len(permutations) + 1
    chance = 1 / answers

    def instance(self, random: Random, difficulty: int) -> Instance:
        item = random.randrange(self.answers)
        tokens = [self.start_token, self.first_item + item]
        for _ in range(difficulty):
            index = random.randrange(len(self.permutations))
            tokens.append(self.first_permutation + index)
            item = self.permutations[index][item]
        return Instance([*tokens, item], answer_at=len(tokens))


TASKS: dict[str, Task] = {task.name: task for task in (_Pointers(), _Permutations())}


def parse_range(text: str, flag: str) -> range:
    """Difficulties written as N or FIRST-LAST, both ends included. `flag` names the option in an error."""
    ends = re.fullmatch(r"(\d{1,9})(?:-(\d{1,9}))?", text)
    span = range(int(ends[1]), int(ends[2] or ends[1]) + 1) if ends else range(0)
    valid = span and span[0] >= 1 and span[-1] <= _limits.TASK_DIFFICULTY
    require(valid, f"{flag} {text}: give N or FIRST-LAST, rising, within 1-{_limits.TASK_DIFFICULTY}")
    return span


def read_task(folder: Path) -> tuple[Task, range] | None:
    """The task whose shards are in this folder, and their difficulties. None if it holds no task."""
    path = folder / _DESCRIPTION_FILE
    if not path.is_file():
        return None
    description = json_object(read_bounded(path, _limits.RECORD_BYTES))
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
    found = set()
    for path in {*folder.glob("*train*.bin"), *folder.glob("*val*.bin")}:
        with path.open("rb") as file:
            if file.read(4) == shard_header(0)[:4]:
                found.add(path)
    return found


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
    require(1 <= args.tokens <= _limits.TASK_TOKENS, f"--tokens {args.tokens}: must be from 1 to {_limits.TASK_TOKENS}")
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

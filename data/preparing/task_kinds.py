"""The synthetic tasks: what a document of each looks like, and what its answer is."""

import itertools
from abc import ABC, abstractmethod
from random import Random
from typing import NamedTuple

from ..common import limits


class Instance(NamedTuple):
    """One document. The model reads `tokens[:answer_at]`, and should write the next `answer_length` tokens."""

    tokens: list[int]
    answer_at: int
    answer_length: int = 1


class Task(ABC):
    """A family of questions, graded by one number. To add one, subclass this and list it in TASKS.

    The answers take the lowest ids and appear nowhere else, so that the loss can be kept to them: the other tokens are
    random, and their gradient is only noise. The highest id starts a document, as the trainer assumes.
    """

    name: str
    unit: str  # what the difficulty counts, and the name of its flag
    answers: int  # ids below this are answers
    vocab_size: int
    chance: float  # about the accuracy of a model that skips one of the steps
    hardest: int = limits.TASK_DIFFICULTY
    caption = "White is chance."  # under a heat map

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
    caption = (
        "White is chance: a guess among the three roots. Red is below it. Until a root's value has travelled to the "
        f"end of its chain, the model has no root to guess from, and names any of the {answers} values."
    )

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


class _Induction(Task):
    """p-hop induction, as in Sanford et al. (2024) and Saunshi et al. (2025), over an alphabet of four letters.

    A hop goes from a letter to the one that followed its last earlier occurrence. The answer is where p hops from the
    last letter end. With two hops, from b to the d after the other b, and from that d to c:

        START  p=2  a d c a b d a b  c

    The letters are random, but none comes twice in a row, where a hop would stay put. All p hops exist.
    """

    name = "induction"
    unit = "hops"
    answers = 4
    hardest = 32
    first_letter = answers
    first_count = 2 * answers  # the id of p=1
    vocab_size = first_count + hardest + 1
    chance = 1 / answers

    def instance(self, random: Random, difficulty: int) -> Instance:
        while True:
            steps = [random.randrange(self.answers)]
            steps += [random.randrange(1, self.answers) for _ in range(4 * difficulty + 3)]  # a hop goes back about 3
            letters = [total % self.answers for total in itertools.accumulate(steps)]
            if (end := self._hop(letters, difficulty)) is not None:
                break
        tokens = [self.start_token, self.first_count + difficulty - 1]
        tokens += [self.first_letter + letter for letter in letters]
        return Instance([*tokens, letters[end]], answer_at=len(tokens))

    def _hop(self, letters: list[int], hops: int) -> int | None:
        """Where so many hops from the last letter end, if they all exist."""
        at = len(letters) - 1
        for _ in range(hops):
            earlier = [i for i in range(at) if letters[i] == letters[at]]
            if not earlier:
                return None
            at = earlier[-1] + 1
        return at


class _Addition(Task):
    """Adding n numbers of three digits, as in Saunshi et al. (2025): a token for each digit, the highest first.

        START  3 1 5 + 1 2 0 + 0 4 5 + 8 2 4 =  1 3 0 4

    The sum has as many digits as the largest possible one, and it is right only if all of them are.
    """

    name = "addition"
    unit = "numbers"
    answers = 10
    first_digit = answers
    plus = 2 * answers
    equals = plus + 1
    vocab_size = equals + 2
    chance = 1 / 1000

    def instance(self, random: Random, difficulty: int) -> Instance:
        numbers = [random.randrange(1000) for _ in range(difficulty)]
        tokens = [self.start_token]
        for number in numbers:
            tokens += [self.first_digit + int(digit) for digit in f"{number:03d}"]
            tokens.append(self.plus)
        tokens[-1] = self.equals
        width = len(str(999 * difficulty))
        answer = [int(digit) for digit in str(sum(numbers)).zfill(width)]
        return Instance(tokens + answer, answer_at=len(tokens), answer_length=width)


TASKS: dict[str, Task] = {task.name: task for task in (_Pointers(), _Permutations(), _Induction(), _Addition())}

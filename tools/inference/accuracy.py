"""Accuracy on a synthetic task by difficulty and by loop passes: as an object, a table and a heat map."""

import importlib
import textwrap
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from random import Random
from typing import TYPE_CHECKING, Any

import numpy as np
import torch

from train_gpt import UsageError, require

from ..common import cli
from ..runs.plot import new_figure
from ..runs.report import printable, render_table
from .trained import Trained

if TYPE_CHECKING:
    from data import tasks
    from data.preparing.task_kinds import Instance
else:  # the sibling package is `data` in a checkout, and `looped_nanogpt_data` once installed
    tasks = importlib.import_module(__name__.replace("tools.inference.accuracy", "data.tasks"))

_MOST_INSTANCES = 1_000_000
_INSTANCES_PER_FORWARD = 256  # bounds the memory, however many instances are asked for
_MARK_COLOR = "#d95f02"


@dataclass(frozen=True)
class Accuracy:
    """One model's scores. `scores[i][j]` is the share of right answers at `passes[i]` and `difficulties[j]`."""

    task: "tasks.Task"
    difficulties: list[int]
    passes: list[int]
    scores: list[list[float]]
    instances: int  # behind each score
    trained_on: range | None  # the difficulties of the training data, if known
    passes_used: list[list[float]] | None = None  # with --loop-until: the mean behind each score

    def as_dict(self, row: int) -> dict[str, Any]:
        """The figures at one of the pass counts."""
        return {
            "name": self.task.name,
            "unit": self.task.unit,
            "chance": self.task.chance,
            "instances": self.instances,
            "trained_on": [self.trained_on[0], self.trained_on[-1]] if self.trained_on else None,
            "difficulties": self.difficulties,
            "accuracy": self.scores[row],
            "passes_used": self.passes_used[row] if self.passes_used else None,
        }

    def table(self, markdown: bool = False) -> str:
        """A row for each pass count. A star marks the difficulties that training never showed."""
        labels = [f"{difficulty}*" if self._unseen(difficulty) else str(difficulty) for difficulty in self.difficulties]
        rows = [[f"passes / {self.task.unit}", *labels]]
        for passes, scores in zip(self.passes, self.scores, strict=True):
            rows.append([str(passes), *(f"{score:.2f}" for score in scores)])
        for passes, means in zip(self.passes, self.passes_used or (), strict=False):
            rows.append([f"used, of {passes}", *(f"{mean:.1f}" for mean in means)])
        note = f"Accuracy on {self.instances} fresh instances a cell; chance is {self.task.chance:.2f}."
        if any(map(self._unseen, self.difficulties)):
            note += " A star: not in the training data."
        return f"{render_table(rows, markdown)}\n\n{note}"

    def _unseen(self, difficulty: int) -> bool:
        return self.trained_on is not None and difficulty not in self.trained_on


def measure(
    trained: Trained,
    task: "tasks.Task",
    difficulties: Sequence[int],
    passes: Sequence[int],
    *,
    instances: int = 200,
    seed: int = 0,
    trained_on: range | None = None,
) -> Accuracy:
    """Score fresh instances. Every pass count and every model meets the same ones, so differences are paired."""
    config = trained.config
    require(
        config.vocab_size >= task.vocab_size and config.start_token == task.start_token,
        f"this model was not trained on {task.name}, which needs --vocab-size {task.vocab_size}",
    )
    require(min(difficulties, default=0) >= 1, f"give one or more numbers of {task.unit}, each at least 1")
    require(max(difficulties) <= task.hardest, f"{task.name} has at most {task.hardest} {task.unit}")
    require(min(passes, default=0) >= 1, "give one or more numbers of passes, each at least 1")
    require(
        1 <= instances <= _MOST_INSTANCES, f"the number of instances must be at least 1, and at most {_MOST_INSTANCES}"
    )

    right = np.zeros((len(passes), len(difficulties)))
    passes_used = np.zeros_like(right)
    for column, difficulty in enumerate(difficulties):
        for row, count in enumerate(passes):
            random = Random(f"score {seed} {difficulty}")  # a stream that no seed of the shards shares
            for start in range(0, instances, _INSTANCES_PER_FORWARD):
                size = min(_INSTANCES_PER_FORWARD, instances - start)
                drawn = [task.instance(random, difficulty) for _ in range(size)]
                right[row, column] += _count_right(trained, task, drawn, count)
            passes_used[row, column] = trained.mean_passes_used()
    scores = (right / instances).tolist()
    settled = passes_used.tolist() if trained.loop_until is not None else None
    return Accuracy(task, list(difficulties), list(passes), scores, instances, trained_on, settled)


@torch.no_grad()
def _count_right(trained: Trained, task: "tasks.Task", instances: Sequence["Instance"], passes: int) -> int:
    """How many of the instances the model answers rightly."""
    # A run's last token is only a target. Writing the likeliest tokens gives the answer if and only if each of its
    # tokens is the likeliest after the true ones before it, so one forward pass settles that.
    runs = [tokens[: answer_at + length] for tokens, answer_at, length in instances]
    lengths = [instance.answer_length for instance in instances]
    ends = np.cumsum([len(run) - 1 for run in runs]).tolist()
    asked = [position for end, length in zip(ends, lengths, strict=True) for position in range(end - length, end)]
    answers = torch.tensor([token for run, length in zip(runs, lengths, strict=True) for token in run[-length:]])

    batch, plan, tables = trained.inputs(runs)
    logits = trained.logits(batch, plan._replace(loop_passes=passes), tables, asked)
    guesses = logits[:, : task.answers].argmax(1).cpu()  # the question is which answer, not whether one is due
    return sum(bool(right.all()) for right in (guesses == answers).split(lengths))


def plot_accuracy(results: Mapping[str, Accuracy], path: Path) -> None:
    """Heat maps side by side, one for each title, on one scale: blue above chance, white at it, and red below."""
    widths = [len(result.difficulties) for result in results.values()]
    height = max(len(result.passes) for result in results.values())
    size = 1 + sum(0.8 + 0.42 * max(width, 6) for width in widths), 2.1 + 0.34 * max(height, 4)
    try:
        figure = new_figure(path, size)
    except cli.UsageError as error:
        raise UsageError(str(error)) from error
    (panels,) = figure.subplots(1, len(results), squeeze=False, width_ratios=widths)
    chance = min(result.task.chance for result in results.values())
    for panel, (title, result) in zip(panels, results.items(), strict=True):
        image = _draw_scores(panel, result, chance)
        _mark_training_range(panel, result)
        panel.set_title(printable(title), parse_math=False, pad=18)  # a name may hold $
    bar = figure.colorbar(image, ax=panels, pad=0.02)
    bar.ax.set_title("accuracy", size=9)
    bar.set_ticks([0, chance, 1], labels=["0", f"chance\n{chance:.2f}", "1"])
    bar.ax.axhline(chance, color="0.2", linewidth=1)
    caption = " ".join(dict.fromkeys(result.task.caption for result in results.values()))
    figure.supxlabel(textwrap.fill(caption, int(13 * size[0])), size=9)
    figure.savefig(path)


def _draw_scores(panel: Any, result: Accuracy, chance: float) -> Any:
    from matplotlib.colors import TwoSlopeNorm

    scale = TwoSlopeNorm(chance, vmin=0, vmax=1)
    image = panel.imshow(result.scores, cmap="RdBu", norm=scale, origin="lower", aspect="auto")
    for (row, column), score in np.ndenumerate(result.scores):
        dark = abs(scale(score) - 0.5) > 0.3
        panel.text(column, row, f"{score:.2f}", ha="center", va="center", size=8, color="white" if dark else "0.2")
    panel.set_xticks(range(len(result.difficulties)), result.difficulties)
    panel.set_yticks(range(len(result.passes)), result.passes)
    panel.set(xlabel=result.task.unit, ylabel="passes")
    return image


def _mark_training_range(panel: Any, result: Accuracy) -> None:
    """Frame the columns that the training data held."""
    seen = [column for column, difficulty in enumerate(result.difficulties) if difficulty in (result.trained_on or ())]
    if not seen:
        return
    left = seen[0] - 0.5
    right = seen[-1] + 0.5
    panel.axvspan(left, right, fill=False, edgecolor=_MARK_COLOR, linewidth=2, clip_on=False, zorder=3)
    above = panel.get_xaxis_transform()  # x in columns, y in heights of the panel
    panel.text((left + right) / 2, 1.015, "trained on", transform=above, ha="center", va="bottom", color=_MARK_COLOR)

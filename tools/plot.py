"""The picture of a comparison: loss against steps, against time, and the end of the runs up close."""

from collections.abc import Sequence
from pathlib import Path
from typing import Any

from . import stats
from .cli import UsageError, need
from .logs import Group
from .report import printable


def new_figure(path: Path, size: tuple[float, float]) -> Any:
    need("matplotlib")
    from matplotlib.figure import Figure

    figure = Figure(figsize=size, dpi=110, layout="constrained")
    if path.suffix.lower()[1:] not in figure.canvas.get_supported_filetypes():
        raise UsageError(f"cannot plot to {path}: end the name in .png, .svg or .pdf")
    return figure


def plot(groups: Sequence[Group], target: float, path: Path) -> None:
    figure = new_figure(path, (12, 4.2))
    by_step, by_time, close_up = panels = figure.subplots(1, 3)
    curves, handles, ends = [stats.curve(group) for group in groups], [], []
    for index, curve in enumerate(curves):
        style = {"color": f"C{index % 10}", "linestyle": ["-", "--", "-."][index // 10 % 3], "marker": "."}
        points = {step: point for step, point in curve.items() if step or len(curve) < 3}  # step 0 flattens the rest
        timed = [(point.seconds, point.loss) for point in points.values() if point.seconds is not None]
        stepped = [(step, point.loss) for step, point in points.items()]
        for panel, series in ((by_time, timed), (close_up, stepped), (by_step, stepped)):
            xs, losses = [x for x, _ in series], [loss for _, loss in series]
            (line,) = panel.plot(xs, [loss.mean for loss in losses], linewidth=1.4, **style)
            below, above = ([loss.mean + sign * (loss.sd or 0) for loss in losses] for sign in (-1, 1))
            panel.fill_between(xs, below, above, color=style["color"], alpha=0.18, linewidth=0)
        handles.append(line)
        ends += stepped[-1:]
    if ends:
        steps, losses = [step for step, _ in ends], [loss for _, loss in ends]
        low, high = min(x.mean - (x.sd or 0) for x in losses), max(x.mean + (x.sd or 0) for x in losses)
        margin = max(0.01, 0.3 * (high - low))
        close_up.set(xlim=(0.92 * min(steps) - 1, 1.02 * max(steps) + 1), ylim=(low - margin, high + 3 * margin))
    labels = [printable(group.name) + " (unfinished)" * (not stats.finals(group, "loss")) for group in groups]
    if ends and abs(min(loss.mean for _, loss in ends) - target) < 1:  # far from the curves it would only squash them
        handles.append([panel.axhline(target, color="0.3", linestyle=":", linewidth=1) for panel in panels][0])
        labels.append(f"target {target}")
    titles = "Loss by step", "Loss by time", "The end, up close"
    for panel, title, across in zip(panels, titles, ("step", "training time, s", "step"), strict=True):
        panel.set(title=title, xlabel=across)
        panel.grid(alpha=0.25)
    by_step.set_ylabel("validation loss, mean ± sd")
    legend = figure.legend(
        handles, ["-"] * len(labels), loc="outside lower center", ncols=min(len(labels), 4), frameon=False
    )
    for text, label in zip(legend.get_texts(), labels, strict=True):
        text.set(text=label, parse_math=False)  # a name may hold $ or start with _
    figure.savefig(path)

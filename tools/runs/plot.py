"""The pictures of a comparison: the loss curves, the runs' metrics, and the final loss by setting or by FLOPs."""

import io
import math
import warnings
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np

from ..common.cli import UsageError, need
from ..common.files import write_whole
from . import stats
from .groups import Group
from .metrics import Series
from .report import printable
from .scaling import Law


def new_figure(path: Path, size: tuple[float, float]) -> Any:
    need("matplotlib")
    from matplotlib.figure import Figure

    figure = Figure(figsize=size, dpi=110, layout="constrained")
    if path.suffix.lower()[1:] not in figure.canvas.get_supported_filetypes():
        raise UsageError(f"cannot plot to {path}: end the name in .png, .svg or .pdf")
    return figure


def _style(index: int) -> dict[str, str]:
    return {"color": f"C{index % 10}", "linestyle": ["-", "--", "-."][index // 10 % 3]}


def _label(text: str) -> str:
    """A name as it can be drawn: one long enough to crowd out the panels loses its middle."""
    text = printable(text)
    return text if len(text) <= 80 else f"{text[:30]}...{text[-47:]}"


def _legend(owner: Any, handles: Sequence[Any], labels: Sequence[str], **options: Any) -> None:
    legend = owner.legend(handles, ["-"] * len(labels), frameon=False, **options)
    for text, label in zip(legend.get_texts(), labels, strict=True):
        text.set(text=_label(label), parse_math=False)  # a name may hold $ or start with _


def _legend_below(figure: Any, handles: Sequence[Any], labels: Sequence[str]) -> None:
    """The figure grows by the legend's rows, of which a grid has many."""
    width, height = figure.get_size_inches()
    column_inches = 0.8 + 0.08 * max((len(_label(label)) for label in labels), default=0)
    columns = max(1, min(len(labels), 4, int(width / column_inches)))
    figure.set_size_inches(max(width, column_inches), height + 0.22 * (math.ceil(len(labels) / columns) - 1))
    _legend(figure, handles, labels, loc="outside lower center", ncols=columns)


def _panels(path: Path, count: int) -> tuple[Any, list[Any]]:
    columns = min(count, 3 if count <= 9 else 5)
    rows = math.ceil(count / columns)
    figure = new_figure(path, (2 + 4 * columns, 0.8 + 3.2 * rows))
    panels = [figure.add_subplot(rows, columns, index + 1) for index in range(count)]
    for panel in panels:
        panel.grid(alpha=0.25)
    return figure, panels


def _save(figure: Any, path: Path) -> None:
    picture = io.BytesIO()
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", "Glyph .* missing")  # a box stands in for a letter that the font lacks
        figure.savefig(picture, format=path.suffix.lower()[1:])
    write_whole(path, picture.getvalue())


def _within(limits: tuple[float, float], low: float, high: float) -> tuple[float, float]:
    """A close-up never shows more than the whole."""
    return max(low, limits[0]), min(high, limits[1])


def plot(groups: Sequence[Group], target: float, path: Path) -> None:
    """Loss against steps, against time, and the end of the runs up close."""
    figure = new_figure(path, (12, 4.2))
    by_step, by_time, close_up = panels = figure.subplots(1, 3)
    curves, handles, ends = [stats.curve(group) for group in groups], [], []
    for index, curve in enumerate(curves):
        points = {step: point for step, point in curve.items() if step} or curve  # step 0 flattens the rest
        is_curve = len(points) > 2  # a line between two points would show losses that no run had
        style = _style(index) | ({"marker": "."} if is_curve else {"marker": "o", "linestyle": "none"})
        timed = [(point.seconds, point.loss) for point in points.values() if point.seconds is not None]
        stepped = [(step, point.loss) for step, point in points.items()]
        for panel, series in ((by_time, timed), (close_up, stepped), (by_step, stepped)):
            xs, losses = [x for x, _ in series], [loss for _, loss in series]
            (line,) = panel.plot(xs, [loss.mean for loss in losses], linewidth=1.4, **style)
            below, above = ([loss.mean + sign * (loss.sd or 0) for loss in losses] for sign in (-1, 1))
            if is_curve:
                panel.fill_between(xs, below, above, color=style["color"], alpha=0.18, linewidth=0)
            else:
                panel.vlines(xs, below, above, color=style["color"])
        handles.append(line)
        ends += stepped[-1:]
    if ends:
        steps, losses = [step for step, _ in ends], [loss for _, loss in ends]
        low, high = min(x.mean - (x.sd or 0) for x in losses), max(x.mean + (x.sd or 0) for x in losses)
        margin = max(0.01, 0.3 * (high - low))
        close_up.set_xlim(_within(by_step.get_xlim(), 0.92 * min(steps) - 1, 1.02 * max(steps) + 1))
        close_up.set_ylim(_within(by_step.get_ylim(), low - margin, high + 3 * margin))
    labels = [group.name + " (unfinished)" * (not stats.finals(group, "loss")) for group in groups]
    if ends and abs(min(loss.mean for _, loss in ends) - target) < 1:  # far from the curves it would only squash them
        handles.append([panel.axhline(target, color="0.3", linestyle=":", linewidth=1) for panel in panels][0])
        labels.append(f"target {target}")
    titles = "Loss by step", "Loss by time", "The end, up close"
    for panel, title, across in zip(panels, titles, ("step", "training time, s", "step"), strict=True):
        panel.set(title=title, xlabel=across)
        panel.grid(alpha=0.25)
    by_step.set_ylabel("validation loss, mean ± sd")
    _legend_below(figure, handles, labels)
    _save(figure, path)


def plot_scaling(result: dict[str, Any], path: Path) -> None:
    """The sizes' final losses against their FLOPs, with the laws of scaling.analyse."""
    figure = new_figure(path, (6.5, 4.4))
    panel = figure.add_subplot()
    flops, losses = ([size[key] for size in result["sizes"]] for key in ("flops", "loss"))
    span = np.geomspace(flops[0] / 1.3, flops[-1] * 2, 100)
    law = Law(**result["law"])
    panel.plot(span, law.loss(span), color="C0", linewidth=1.4, label=str(law))
    if result["held_out"]:
        predicted = Law(**result["held_out"]["law"]).loss(span)
        panel.plot(span, predicted, color="C1", linestyle="--", linewidth=1.2, label="fitted without the largest")
    panel.plot(flops, losses, "o", color="0.2", label="runs, by parameters outside the tables")
    for size in result["sizes"]:
        place = size["flops"], size["loss"]
        panel.annotate(f"{size['parameters']:,}", place, (6, 5), textcoords="offset points", size=8)
    panel.set(xscale="log", xlabel="training FLOPs", ylabel="final validation loss")
    panel.grid(alpha=0.25)
    panel.legend(frameon=False)
    _save(figure, path)


def plot_metrics(names: Sequence[str], metrics: dict[str, list[list[Series]]], path: Path) -> None:
    """A panel for each metric, and a line for each run in its group's colour: a mean would hide one run's spike."""
    figure, panels = _panels(path, len(metrics))
    handles = {}
    for panel, (metric, by_group) in zip(panels, metrics.items(), strict=True):
        for index, runs in enumerate(by_group):
            for series in runs:
                steps = sorted(series)
                marker = "." if len(steps) < 50 else ""
                values = [series[step] for step in steps]
                (handles[index],) = panel.plot(steps, values, linewidth=1.1, marker=marker, **_style(index))
        panel.set_title(_label(metric), parse_math=False)
        panel.set_xlabel("step")
    drawn = sorted(handles)
    _legend_below(figure, [handles[index] for index in drawn], [names[index] for index in drawn])
    _save(figure, path)


def _place_values(panel: Any, values: Sequence[str]) -> dict[str, float]:
    """Mark a setting's values on the x axis, as they were typed: numbers to scale, and anything else in turn."""
    try:
        places = [float(value) for value in values]
    except ValueError:
        places = [math.nan]
    if not all(abs(place) < 1e100 for place in places):
        places = list(range(len(values)))
    if 0 < 8 * min(places) <= max(places):
        panel.set_xscale("log")
        panel.minorticks_off()
    panel.set_xticks(places, [_label(value) for value in values], parse_math=False)
    return dict(zip(values, places, strict=True))


def plot_grid(grid: dict[str, list[str]], losses: Sequence[tuple[dict[str, str], stats.Sample]], path: Path) -> None:
    """The final loss against each setting, with a line for each choice of the others."""
    figure, panels = _panels(path, len(grid))
    for panel, (setting, values) in zip(panels, grid.items(), strict=True):
        places = _place_values(panel, values)
        lines: dict[str, list[tuple[float, float, float]]] = {}
        for point, loss in losses:
            others = " ".join(f"{name}={value}" for name, value in point.items() if name != setting)
            lines.setdefault(others, []).append((places[point[setting]], loss.mean, loss.sd or 0))
        handles = []
        for index, line in enumerate(lines.values()):
            xs, means, sds = zip(*sorted(line), strict=True)
            handles.append(panel.errorbar(xs, means, sds, marker="o", capsize=3, **_style(index)))
        if 1 < len(lines) <= 12:  # more would cover the panel
            _legend(panel, handles, list(lines), fontsize="small")
        panel.set_xlabel(setting)
        panel.ticklabel_format(axis="y", useOffset=False)
    panels[0].set_ylabel("final validation loss, mean ± sd")
    _save(figure, path)

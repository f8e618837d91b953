"""A scaling curve: the final loss of runs of several sizes against their FLOPs, and the power law through them."""

import re
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

from ..common.cli import UsageError
from . import stats
from .groups import Group, like_with_like
from .logs import Run
from .report import render_table

_SIZE = re.compile(r"(\d{1,18}) parameters, and \d{1,18} in tables; ([1-9]\.\d{1,9}e\+\d\d) FLOPs\b")
_FEWEST_SIZES = 3  # the law has three constants


class Size(NamedTuple):
    name: str
    parameters: int
    flops: float
    loss: stats.Sample


class Law(NamedTuple):
    """loss = floor + factor * FLOPs ** -exponent."""

    floor: float
    factor: float
    exponent: float

    def loss(self, flops: Any) -> Any:
        return self.floor + self.factor * flops**-self.exponent

    def __str__(self) -> str:
        return f"loss = {self.floor:.3f} + {self.factor:.4g} * FLOPs^-{self.exponent:.3f}"


def _share_of_flops(run: Run) -> float:
    """With --best a run ends early. Its stages differ in cost, so the trainer works out what its steps have taken."""
    if run.last_step == run.settings.get("steps", run.last_step):
        return 1
    if run.last_step == 0:
        raise UsageError(f"--scaling: {run.file} was at its best before it had trained")
    import train_gpt as tg  # only now: it takes seconds
    from looped_nanogpt.run.checks import check_config
    from looped_nanogpt.run.size import flops_of_steps, outline

    try:
        config = tg.config_from_data(run.settings, run.file)
        check_config(config)
    except (tg.UsageError, TypeError, ValueError, KeyError, AttributeError) as error:
        raise UsageError(
            f"--best --scaling cannot count the FLOPs up to the best step of {run.file}: {error}"
        ) from error
    model = outline(config)
    return flops_of_steps(model, run.last_step) / flops_of_steps(model, config.steps)


def _size_of(group: Group) -> Size:
    loss = stats.finals(group, "loss")
    if loss is None:
        raise UsageError(f"--scaling: {group.name} has no finished run")
    found = [_SIZE.match(run.header_line("Size") or "") for run in group.finished]
    if not (found and all(found)):
        raise UsageError(f"--scaling: {group.name} does not say its FLOPs, which this trainer's logs do after 'Size:'")
    pairs = zip(found, group.finished, strict=True)
    sizes = [(int(match[1]), float(match[2]) * _share_of_flops(run)) for match, run in pairs if match]
    return Size(group.name, sizes[0][0], float(np.mean([flops for _, flops in sizes])), loss)


def sizes_of(groups: Sequence[Group]) -> list[Size]:
    """The smallest first."""
    sizes = sorted(map(_size_of, like_with_like(groups)), key=lambda size: size.flops)
    if len({run.validation_data for group in groups for run in group.finished}) > 1:
        raise UsageError("--scaling: these runs were validated on different tokens, so no one curve holds their losses")
    if len({size.flops for size in sizes}) < _FEWEST_SIZES:
        raise UsageError(f"--scaling needs runs of at least {_FEWEST_SIZES} different sizes")
    return sizes


def fit(sizes: Sequence[Size]) -> Law:
    """Least squares in the loss, with a floor of at least zero. For each exponent, the other two are linear."""
    from scipy.optimize import nnls

    unit = sizes[0].flops
    flops = np.array([size.flops / unit for size in sizes])
    losses = np.array([size.loss.mean for size in sizes])
    tries = []
    for exponent in np.arange(1, 2001) / 1000:
        (floor, factor), error = nnls(np.stack((np.ones_like(flops), flops**-exponent), 1), losses)
        tries.append((error, Law(float(floor), float(factor * unit**exponent), float(exponent))))
    return min(tries)[1]


def analyse(sizes: Sequence[Size]) -> dict[str, Any]:
    """The law and, as a test of it, what the other sizes alone predict for the largest."""
    law = fit(sizes)
    if law.factor == 0:
        raise UsageError("--scaling: the loss of these runs does not fall with their FLOPs")
    rows = [
        size._asdict() | {"loss": size.loss.mean, "runs": size.loss.n, "fitted": law.loss(size.flops)} for size in sizes
    ]

    largest = sizes[-1]
    smaller = [size for size in sizes if size.flops < largest.flops]
    held_out = None
    if len({size.flops for size in smaller}) >= _FEWEST_SIZES:
        without = fit(smaller)
        held_out = {"name": largest.name, "law": without._asdict(), "predicted": without.loss(largest.flops)}
    return {"sizes": rows, "law": law._asdict(), "held_out": held_out}


def render(result: dict[str, Any], markdown: bool) -> str:
    rows = [["group", "runs", "parameters", "FLOPs", "final loss", "fitted"]]
    for size in result["sizes"]:
        figures = f"{size['parameters']:,}", f"{size['flops']:.2e}", f"{size['loss']:.4f}", f"{size['fitted']:.4f}"
        rows.append([size["name"], str(size["runs"]), *figures])
    lines = [f"Fitted to all: {Law(**result['law'])}"]
    if held_out := result["held_out"]:
        predicted, reached = held_out["predicted"], result["sizes"][-1]["loss"]
        lines.append(f"Without the largest: {Law(**held_out['law'])}")
        lines.append(f"That predicts {predicted:.4f} for it, and it reached {reached:.4f} ({reached - predicted:+.4f})")
    indent = "    " * markdown
    return render_table(rows, markdown) + "\n\n" + "\n".join(indent + line for line in lines)

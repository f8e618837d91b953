"""What groups of runs show, and what they do not."""

import math
import statistics
from collections import defaultdict
from collections.abc import Sequence
from typing import Any, NamedTuple

from .groups import Group
from .logs import Run


class Sample(NamedTuple):
    n: int
    mean: float
    sd: float | None


class Difference(NamedTuple):
    mean: float
    low: float | None = None  # of the 95% interval
    high: float | None = None
    p: float | None = None  # two-sided
    test: str | None = None


class CurvePoint(NamedTuple):
    loss: Sample
    seconds: float | None


def sample(values: Sequence[float | None]) -> Sample | None:
    known = [value for value in values if value is not None]
    if not known:
        return None
    return Sample(len(known), statistics.fmean(known), statistics.stdev(known) if len(known) > 1 else None)


def student() -> Any:
    from scipy.stats import t  # here, so that a missing SciPy gets its message first

    return t


def final(run: Run, what: str) -> float | None:
    return getattr(run.final, what, None)


def finals(group: Group, what: str) -> Sample | None:
    """The final "loss" or "seconds" of the finished runs."""
    if group.published:
        return Sample(group.published["runs"], *group.published[what])
    return sample([final(run, what) for run in group.finished])


def p_below(loss: Sample | None, target: float) -> float | None:
    """One-sided t-test that the mean is below the target."""
    if loss is None or not loss.sd:
        return None
    return float(student().cdf((loss.mean - target) / (loss.sd / math.sqrt(loss.n)), loss.n - 1))


def t_test(mean: float, variance: float, freedom: float, test: str) -> Difference:
    if variance < 1e-24:  # copies of one run have no spread, and so say nothing about noise
        return Difference(mean)
    error = math.sqrt(variance)
    margin = float(student().ppf(0.975, freedom)) * error
    return Difference(mean, mean - margin, mean + margin, float(2 * student().sf(abs(mean) / error, freedom)), test)


def by_seed(group: Group, what: str) -> dict[Any, float]:
    """Empty unless every finished run has a seed of its own."""
    values = {run.seed: final(run, what) for run in group.finished}
    usable = len(values) == len(group.finished) and None not in values
    return {seed: value for seed, value in values.items() if usable and value is not None}


def difference(base: Group, other: Group, what: str) -> Difference | None:
    """Other minus base: paired if both ran the same seeds, and by Welch's test if not."""
    a, b = finals(base, what), finals(other, what)
    if a is None or b is None:
        return None
    if a.sd is None or b.sd is None:
        return Difference(b.mean - a.mean)
    first, second = by_seed(base, what), by_seed(other, what)
    if first and first.keys() == second.keys():
        gaps = [second[seed] - first[seed] for seed in first]
        return t_test(statistics.fmean(gaps), statistics.variance(gaps) / len(gaps), len(gaps) - 1, "paired")
    va, vb = a.sd**2 / a.n, b.sd**2 / b.n
    freedom = (va + vb) ** 2 / (va**2 / (a.n - 1) + vb**2 / (b.n - 1)) if va + vb > 1e-24 else 1
    return t_test(b.mean - a.mean, va + vb, freedom, "Welch")


def _holm(gaps: Sequence[Difference | None]) -> list[float | None]:
    """Holm's correction: of m p-values the least is multiplied by m, the next by m - 1, and so on, keeping their order.

    The chance of any false claim among all m is then at most the threshold, however the tests depend on each other.
    """
    ranked = sorted((gap.p, index) for index, gap in enumerate(gaps) if gap and gap.p is not None)
    corrected: list[float | None] = [None] * len(gaps)
    largest = 0.0
    for rank, (p, index) in enumerate(ranked):
        largest = max(largest, (len(ranked) - rank) * p)
        corrected[index] = min(largest, 1.0)
    return corrected


def verdict(gap: Difference | None, subject: str, lower: str, higher: str) -> str:
    if gap is None:
        return f"no {subject} to compare"
    if gap.p is None:
        return f"too few distinct runs to judge {subject}"
    if gap.p >= 0.05:
        return f"no measurable difference in {subject}"
    return f"{lower if gap.mean < 0 else higher} ({'p < 0.01' if gap.p < 0.01 else 'p < 0.05, short of 0.01'})"


def curve(group: Group) -> dict[int, CurvePoint]:
    """The mean over the finished runs or, while there are none, over those under way."""
    if group.published:
        n = group.published["runs"]
        return {step: CurvePoint(Sample(n, loss, sd), seconds) for step, loss, sd, seconds in group.published["curve"]}
    by_step = defaultdict(list)
    for run in group.finished or [run for run in group.runs if run.status == "unfinished"]:
        for step, point in run.validations.items():
            by_step[step].append(point)
    points = {}
    for step, here in sorted(by_step.items()):
        loss = sample([point.loss for point in here])
        seconds = sample([point.seconds for point in here])
        assert loss is not None
        points[step] = CurvePoint(loss, seconds.mean if seconds else None)
    return points

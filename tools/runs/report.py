"""A comparison of groups of runs, as one object and as tables."""

import math
import re
from collections import Counter
from collections.abc import Sequence
from typing import Any

from ..common.cli import escaped
from . import stats
from .groups import Group, like_with_like
from .likeness import run_fingerprint
from .logs import Run

Table = list[list[str]]

# Two times can agree by chance on a machine whose speed drifts, and the test then takes the drift for an effect.
_FEWEST_TIMED_RUNS = 3
_WIDEST_ROW = 200  # columns of a terminal
_WIDEST_NAME = 40


def describe_run(run: Run) -> dict[str, Any]:
    step = max(run.validations, default=None)
    latest = run.validations[step].loss if step is not None else math.nan
    return {
        "file": run.file,
        "status": run.status,
        "finished": run.status == "finished",
        "final_val_loss": stats.final(run, "loss"),
        "train_time_s": stats.final(run, "seconds"),
        "steps": run.planned_steps or run.last_step,
        "last_step": run.last_step,
        "last_val_loss": latest if math.isfinite(latest) else None,
        "seed": run.seed,
        "peak_memory_mib": run.peak_memory_mib,
        "hardware": run.hardware,
    }


def as_dict(figures: stats.Sample | stats.Difference | None) -> dict[str, Any] | None:
    return figures._asdict() if figures else None


def describe_group(group: Group) -> dict[str, Any]:
    published, counted = group.published, group.finished or group.runs
    if published:
        counts, steps, hardware = {"finished": published["runs"]}, [published["steps"]], [published["hardware"]]
        memory = published["peak_memory_mib"]
    else:
        counts = dict(Counter(run.status for run in group.runs))
        steps = sorted({run.planned_steps or run.last_step for run in counted})
        hardware = sorted({machine for run in counted for machine in run.machines})
        memory = max((run.peak_memory_mib for run in counted if run.peak_memory_mib), default=None)
    return {
        "name": group.name,
        "runs": [describe_run(run) for run in group.runs],
        "credit": published and published["credit"],
        "counts": counts,
        "steps": steps,
        "loss": as_dict(stats.finals(group, "loss")),
        "time_s": as_dict(stats.finals(group, "seconds")),
        "peak_memory_mib": memory,
        "hardware": hardware,
        "curve": {step: point.loss.mean for step, point in stats.curve(group).items()},
    }


def _counted(group: Group) -> list[Run]:
    return group.finished or group.runs


def _other_hardware(described: Sequence[dict[str, Any]]) -> list[str]:
    """The kinds of hardware, if there are several."""
    hardware = sorted({name for group in described for name in group["hardware"]})
    return hardware if len(hardware) > 1 else []


def _other_validation_data(groups: Sequence[Group]) -> list[str]:
    """The validation sets, if there are several."""
    ours = {run.validation_data for group in groups for run in group.runs if run.validation_data}
    others = any(group.published or not all(run.validation_data for run in group.runs) for group in groups)
    fineweb = all(
        re.match(r"10485760 tokens, .* from fineweb_val_000000\.bin$", run.header_line("Validation data") or "")
        for group in groups
        for run in group.runs
        if run.validation_data
    )
    if len(ours) > 1 or (others and not fineweb):
        return [*sorted(ours), *["not logged (the records score 10485760 tokens of FineWeb)"] * others]
    return []


def _group_warnings(group: Group) -> list[str]:
    """Why the group's runs may not be independent draws of one experiment."""
    found = [group.why_apart] if group.why_apart else []
    if len({run.source for run in _counted(group) if run.source}) > 1:
        found.append(f"{group.name} mixes runs of different sources; compare.py --split parts them")
    results = [(run.seed, stats.final(run, "loss")) for run in group.finished if run.seed is not None]
    if len(set(results)) < len(results):
        found.append(f"{group.name} repeats a seed with the same loss, which makes the loss look surer than it is")
    return found


def warnings(groups: Sequence[Group], described: Sequence[dict[str, Any]]) -> list[str]:
    found = []
    if hardware := _other_hardware(described):
        found.append(f"the hardware differs, so times are not comparable: {'; '.join(hardware)}")
    if sets := _other_validation_data(groups):
        found.append(f"the validation data differs, so losses are not comparable: {'; '.join(sets)}")
    found += dict.fromkeys(warning for group in groups for warning in _group_warnings(group))
    base_runs = {run_fingerprint(run) for run in groups[0].finished} if groups else set()
    for group in groups[1:]:
        if base_runs & {run_fingerprint(run) for run in group.finished}:
            found.append(f"{group.name} and {groups[0].name} hold copies of the same run")
    return found


def _mask_warnings(groups: Sequence[Group]) -> list[str]:
    if {masked for group in groups for masked in group.masked} != {True, False}:
        return []
    found = []
    for group in (group for group in groups if True in group.masked):
        fate = "its losses are not comparable" if group.published else "its losses without the mask are shown"
        found.append(f"{group.name} has the pair mask, and not all runs do, so {fate}")
    return found


def _verdict(pair: Sequence[Group], described: Sequence[dict[str, Any]], comparison: dict[str, Any]) -> str:
    """What may be claimed of the second group against the first. Runs that are not comparable allow no claim."""

    def claim(key: str, subject: str, lower: str, higher: str, comparable: bool, fewest: int) -> str:
        figures = comparison[key]
        if figures is None:
            return stats.verdict(None, subject, lower, higher)
        if not comparable:
            return f"{subject} not comparable"
        if key == "loss" and figures["mean"] == 0 and figures["p"] is None:
            return "identical loss"
        enough = min(group[key]["n"] for group in described) >= fewest
        gap = stats.Difference(figures["mean"], p=figures["p_corrected"] if enough else None)
        return stats.verdict(gap, subject, lower, higher)

    same_data = not _other_validation_data(pair) and len(pair[0].masked | pair[1].masked) < 2
    same_hardware = not _other_hardware(described)
    loss = claim("loss", "loss", "lower loss", "higher loss", same_data, fewest=2)
    time = claim("time_s", "time", "faster", "slower", same_hardware, fewest=_FEWEST_TIMED_RUNS)
    return f"{loss}; {time}"


def compare(groups: Sequence[Group], target: float) -> dict[str, Any]:
    as_logged = groups
    groups = like_with_like(groups)
    described = [describe_group(group) for group in groups]
    same_length = len({steps for group in described for steps in group["steps"]}) == 1
    for description, group in zip(described, as_logged, strict=True):
        description["p_below_target"] = stats.p_below(stats.finals(group, "loss"), target)  # the rules allow the mask
        if not same_length:  # one run's last validation may then meet another's earlier one
            description["curve"] = {step: at.loss.mean for step, at in stats.curve(group.without_mask()).items()}
    others = groups[1:]
    comparisons: list[dict[str, Any]] = [{"name": group.name, "against": groups[0].name} for group in others]
    for key, what in (("loss", "loss"), ("time_s", "seconds")):
        gaps = [stats.difference(groups[0], group, what) for group in others]
        for comparison, gap, corrected in zip(comparisons, gaps, stats._holm(gaps), strict=True):
            comparison[key] = gap._asdict() | {"p_corrected": corrected} if gap else None
    for index, comparison in enumerate(comparisons, 1):
        comparison["verdict"] = _verdict([groups[0], groups[index]], [described[0], described[index]], comparison)
    found = _mask_warnings(as_logged) + warnings(groups, described)
    return {"target": target, "groups": described, "comparisons": comparisons, "warnings": found}


def spread(figures: dict[str, Any] | None, digits: int) -> str:
    if figures is None:
        return "-"
    return f"{figures['mean']:.{digits}f}" + ("" if figures["sd"] is None else f" ± {figures['sd']:.{digits}f}")


def probability(p: float | None) -> str:
    return "-" if p is None else f"{p:.2g}" if p < 0.995 else "1.0"


def interval(gap: dict[str, Any] | None, digits: int) -> list[str]:
    if gap is None:
        return ["-", "-"]
    ends = "" if gap["p"] is None else f" [{gap['low']:+.{digits}f}, {gap['high']:+.{digits}f}]"
    p = probability(gap["p"]) + (f" {gap['test']}" if gap["test"] else "")
    if gap.get("p_corrected", gap["p"]) != gap["p"]:
        p += f", {probability(gap['p_corrected'])} corrected"
    return [f"{gap['mean']:+.{digits}f}{ends}", p]


def summary_table(result: dict[str, Any]) -> Table:
    rows = [
        ["group", "runs", "steps", "final loss", f"p < {result['target']}", "time, s", "ms/step", "MiB", "hardware"]
    ]
    for group in result["groups"]:
        counts, steps, time = group["counts"], group["steps"], group["time_s"]
        others = "".join(f" + {count} {status}" for status, count in counts.items() if status != "finished")
        rows.append([
            group["name"],
            f"{counts.get('finished', 0)}{others}",
            str(steps[0]) if len(steps) == 1 else f"{steps[0]}-{steps[-1]}",
            spread(group["loss"], 5),
            probability(group["p_below_target"]),
            spread(time, 2),
            f"{1000 * time['mean'] / steps[0]:.2f}" if time and len(steps) == 1 and steps[0] else "-",
            str(group["peak_memory_mib"] or "-"),
            "several" if len(group["hardware"]) > 2 else "; ".join(group["hardware"]) or "-",  # a warning lists them
        ])  # fmt: skip
    return rows


def difference_table(result: dict[str, Any]) -> Table:
    head = [f"against {result['groups'][0]['name']}", "loss [95%]", "p", "time, s [95%]", "p", "verdict"]
    rows = [
        [c["name"], *interval(c["loss"], 5), *interval(c["time_s"], 2), c["verdict"]] for c in result["comparisons"]
    ]
    return [head, *rows]


def curve_table(result: dict[str, Any]) -> Table:
    """The steps that the first group shares with another, thinned to a dozen or so."""
    first, *others = groups = result["groups"]
    steps = [step for step in first["curve"] if not others or any(step in group["curve"] for group in others)]
    rows = [["loss at step", *(group["name"] + " (unfinished)" * (not group["loss"]) for group in groups)]]
    for step in steps[:: -(len(steps) // 12 + 1)][::-1]:
        base, losses = first["curve"][step], [group["curve"].get(step) for group in others]
        rows.append([str(step), f"{base:.4f}", *("-" if x is None else f"{x:.4f} ({x - base:+.4f})" for x in losses)])
    return rows


def printable(text: str) -> str:
    return escaped(text)


def escape_markdown(text: str) -> str:
    return re.sub(r"[\\`*|$~&@#]|<(?! )|(?<![^\W_])_|_(?![^\W_])|(?<=\])[(\[]", r"\\\g<0>", printable(text))


def render_table(rows: Table, markdown: bool) -> str:
    rows = [[(escape_markdown if markdown else printable)(cell) for cell in row] for row in rows]
    if markdown:
        return "\n".join(f"| {' | '.join(row)} |" for row in [rows[0], ["---"] * len(rows[0]), *rows[1:]])
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    columns = [[row[index].ljust(width) for row in rows] for index, width in enumerate(widths)]

    # Columns that do not fit go on in a table below, beside the first again.
    tables = [columns[:1]]
    for column in columns[1:]:
        if len(tables[-1]) > 1 and sum(len(cells[0]) + 2 for cells in tables[-1]) + len(column[0]) > _WIDEST_ROW:
            tables.append(columns[:1])
        tables[-1].append(column)
    return "\n\n".join("\n".join("  ".join(row).rstrip() for row in zip(*table, strict=True)) for table in tables)


def _with_short_names(result: dict[str, Any]) -> tuple[dict[str, Any], list[str]]:
    """The result with each long name cut to a number and its end, and lines that give them in full."""
    short: dict[str, str] = {}

    def shortened(name: str) -> str:
        if len(printable(name)) <= _WIDEST_NAME:
            return name
        return short.setdefault(name, f"[{len(short) + 1}] ...{printable(name)[8 - _WIDEST_NAME :]}")

    groups = [group | {"name": shortened(group["name"])} for group in result["groups"]]
    comparisons = [comparison | {"name": shortened(comparison["name"])} for comparison in result["comparisons"]]
    key = [f"[{number}] is {name}" for number, name in enumerate(short, 1)]
    return result | {"groups": groups, "comparisons": comparisons}, key


def render(result: dict[str, Any], markdown: bool = False, curves: bool = True) -> str:
    result, key = (result, []) if markdown else _with_short_names(result)
    tables = [summary_table(result), difference_table(result), curve_table(result) if curves else []]
    notes = [*key, *(f"warning: {warning}" for warning in result["warnings"])]
    if len(result["comparisons"]) > 1:
        notes.append(f"the verdicts are corrected for {len(result['comparisons'])} comparisons, by Holm's method")
    for group in result["groups"]:
        notes += [f"{group['name']}: {group['credit']}"] * bool(group["credit"])
        for run in group["runs"]:
            if not run["finished"]:
                latest = "" if run["last_val_loss"] is None else f", last validation loss {run['last_val_loss']:.4f}"
                notes.append(f"{run['status']}: {run['file']} at step {run['last_step']} of {run['steps']}{latest}")
    lines = "\n".join(f"- {escape_markdown(note)}" if markdown else printable(note) for note in notes)
    return "\n\n".join([render_table(table, markdown) for table in tables if len(table) > 1] + [lines]).rstrip()

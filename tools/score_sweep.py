"""Score the checkpoints of a sweep on its task, and hold each variant against a base, seed by seed.

python tools/score_sweep.py DIR --base NAME        # the sweep needs --checkpoint-at-end among its flags
"""

import argparse
import importlib
import json
import re
import statistics
import sys
from collections.abc import Sequence
from pathlib import Path
from typing import Any

if __spec__ is None:  # started by path
    sys.path[0] = str(Path(__file__).resolve().parents[1])
    sys.exit(importlib.import_module("tools.common.scripts").start("tools.score_sweep"))

import train_gpt as tg
from looped_nanogpt.run.checkpoints import list_checkpoints, read_checkpoint

from .common import cli, scripts
from .common.files import read_lines, stored_file, write_whole
from .inference import accuracy
from .inference.trained import Trained
from .runs import stats
from .runs.logs import read_log
from .runs.report import render_table

_Scores = dict[str, dict[str, dict[str, float]]]  # variant -> seed -> figure -> value
_COMPARED = {"trained": "as trained", "longer": "longer, with more passes", "drift": "mean / rms"}


def _score_run(folder: Path, longer: range, more_passes: int) -> dict[str, float]:
    log = stored_file(folder.with_suffix(".txt")) or folder.with_suffix(".txt")
    runs = read_log(log)
    final = runs[-1].final if runs else None
    if final is None or final.seconds is None:
        raise tg.UsageError(f"{log} has not finished")
    newest = list_checkpoints(folder)[-1]
    step = read_checkpoint(newest)["progress"]["step"]
    if step != runs[-1].last_step:  # as a run leaves that was stopped and resumed
        raise tg.UsageError(f"{newest} is not of the run's last step; sweep with --checkpoint-at-end")

    # --script is not passed on, so that another variant's model is refused, where it would get only a warning.
    trained = Trained(argparse.Namespace(checkpoint=folder, device="auto", precision=None, tokenizer=None))
    found = accuracy.tasks.read_task(Path(trained.config.data))
    if found is None:
        raise tg.UsageError(f"{folder} was not trained on a task of data/tasks.py, or {trained.config.data} is gone")
    task, difficulties = found
    passes = trained.plan.loop_passes

    def mean_accuracy(difficulties: range, passes: int) -> float:
        return statistics.fmean(accuracy.measure(trained, task, difficulties, [passes]).scores[0])

    figures = {
        "seconds": final.seconds,
        "trained": mean_accuracy(difficulties, passes),
        "longer": mean_accuracy(longer, more_passes if passes > 1 else 1),
    }
    drifts = re.findall(
        r"^  loop_moves:\S+ loop_means:(?:\S*,)?(\d{1,9}\.\d+) ", "".join(read_lines(log)), re.MULTILINE
    )
    if drifts:
        figures["drift"] = float(drifts[-1])  # after the last pass, at the last validation
    return figures


def _is_nested(value: Any, depth: int) -> bool:
    """Is this `depth` levels of objects, with a run's figures below them?"""
    if not isinstance(value, dict):
        return False
    if depth == 0:
        return "seconds" in value and all(isinstance(x, int | float) and abs(x) < 1e100 for x in value.values())
    return all(inner and _is_nested(inner, depth - 1) for inner in value.values())


def _read_scores(path: Path) -> dict[str, _Scores]:
    if not path.exists():
        return {}
    try:
        kept = json.loads("".join(read_lines(path)))
    except (ValueError, RecursionError):
        kept = None
    tg.require(_is_nested(kept, 3), f"{path} is damaged; restore it, or remove it to score the checkpoints again")
    return kept


def _against_base(base: dict[str, float], other: dict[str, float]) -> str:
    """A paired difference with its 95% interval, if that leaves out zero."""
    gaps = [other[seed] - base[seed] for seed in base if seed in other]
    if len(gaps) < 2:
        return ""
    gap = stats.t_test(statistics.fmean(gaps), statistics.variance(gaps) / len(gaps), len(gaps) - 1, "paired")
    interval = f"{gap.mean:+.3f}" if gap.low is None else f"{gap.mean:+.3f} ({gap.low:+.3f} to {gap.high:+.3f})"
    return interval if gap.p is not None and gap.p < 0.05 else f"no difference: {interval}"


def _table(scores: _Scores, base: str) -> list[list[str]]:
    def column(variant: str, figure: str) -> dict[str, float]:
        return {seed: figures[figure] for seed, figures in scores[variant].items() if figure in figures}

    rows = [["variant", "seeds", "seconds", *(x for title in _COMPARED.values() for x in (title, f"against {base}"))]]
    for variant, runs in scores.items():
        row = [variant, str(len(runs)), f"{statistics.fmean(column(variant, 'seconds').values()):.0f}"]
        for figure in _COMPARED:
            values = column(variant, figure)
            row.append(f"{statistics.fmean(values.values()):.3f}" if values else "")
            row.append("" if variant == base else _against_base(column(base, figure), values))
        rows.append(row)
    return rows


def run(argv: Sequence[str]) -> None:
    parser = tg.Parser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter, allow_abbrev=False)
    parser.add_argument("folder", type=Path, help="a sweep's --out; the figures are kept there, as accuracy.json")
    parser.add_argument("--base", required=True, metavar="NAME", help="the variant that the others are held against")
    parser.add_argument("--longer", default="7-10", metavar="FIRST-LAST", help="difficulties beyond training (7-10)")
    parser.add_argument("--loop-passes", type=int, default=16, metavar="N", help="passes for those, if it loops (16)")
    parser.add_argument("--markdown", action="store_true", help="print a Markdown table")
    scripts.add_script_flag(parser, "the fork of train_gpt.py that trained the runs which have no figures yet")
    args = parser.parse_args(argv)
    longer = accuracy.tasks.parse_range(args.longer, "--longer")
    cli.need("scipy", "xopen")

    # Figures are kept, so that the table can be drawn again once the checkpoints are gone.
    path = args.folder / "accuracy.json"
    kept = _read_scores(path)
    scores: _Scores = kept.setdefault(f"--longer {args.longer} --loop-passes {args.loop_passes}", {})
    for folder in sorted(args.folder.glob("*/seed*/")):
        if list_checkpoints(folder) and folder.name not in scores.get(folder.parent.name, {}):
            figures = _score_run(folder, longer, args.loop_passes)
            scores.setdefault(folder.parent.name, {})[folder.name] = figures
            write_whole(path, json.dumps(kept, indent=1).encode() + b"\n")
    tg.require(scores, f"{args.folder} holds no checkpoints; sweep with --checkpoint-at-end")
    tg.require(args.base in scores, f"--base {args.base}: the variants are {', '.join(scores)}")
    print(render_table(_table(scores, args.base), args.markdown))


def main() -> int:
    return scripts.guarded(__spec__.name, run)


if __name__ == "__main__":
    sys.exit(main())

"""Score a checkpoint: validation loss, bits per byte, HellaSwag and task accuracy, at any number of loop passes."""

import argparse
import importlib
import json
import math
import sys
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np
from torch import Tensor

if __spec__ is None:  # started by path
    sys.path[0] = str(Path(__file__).resolve().parents[1])
    sys.exit(importlib.import_module("tools.common.scripts").start("tools.evaluate"))

import train_gpt as tg
from looped_nanogpt.run.data import scan_shard

from .common import cli, scripts
from .inference import accuracy, hellaswag
from .inference.shard_origin import check_vocabulary, was_replaced
from .inference.text import target_bytes
from .inference.trained import Trained, checkpoint_parser
from .runs.plot import new_figure


def _shard_at(config: tg.Config, path: Path) -> Path:
    tg.require(path.exists(), f"{path} does not exist; --data takes shards, or a folder with a *val*.bin")
    return tg.find_shards(replace(config, data=str(path)), "val")[0] if path.is_dir() else path


def validation_shards(config: tg.Config, given: Sequence[Path], limit: int) -> list[np.ndarray]:
    """The tokens of the first `limit` targets. A folder stands for the validation shard that the trainer would take."""
    shards = []
    for path in given:
        path = _shard_at(config, path)
        scan_shard(config, path)
        shards.append(tg.open_shard(path)[: limit + 1])
        limit -= len(shards[-1]) - 1
    tg.require(
        any(len(shard) > 1 for shard in shards), "the shards hold one token each, so there is nothing to predict"
    )
    return shards


def _checked_shards(trained: Trained, given: Sequence[Path] | None) -> list[Path]:
    """The shards of --data, or else the run's own validation shard."""
    folder = Path(trained.config.data)
    shards = []
    for path in given or [folder]:
        shard = _shard_at(trained.config, path)
        check_vocabulary(trained, shard)
        stands_for_the_runs = path.is_dir() or shard.name in trained.shards
        if stands_for_the_runs and shard.parent.resolve() == folder.resolve() and was_replaced(trained, shard):
            changed = f"{shard} has changed since this checkpoint was written"
            tg.require(given, f"{changed}; to score it as it is now, name it with --data")
            cli.note(f"warning: {changed}, so its loss cannot be compared with the log's")
        shards.append(shard)
    return shards


def _text_bytes(trained: Trained, paths: Sequence[Path], shards: Sequence[np.ndarray]) -> int | None:
    """Of the text that is predicted in `shards`, which are the starts of those at `paths`."""
    if not (shards and trained.has_tokenizer()):
        return None
    total = 0
    for path, shard in zip(paths, shards, strict=True):
        size = target_bytes(trained.tokenizer(), path, len(shard) - 1, trained.config)
        if size is None:
            cli.note(f"warning: no bits per byte: this tokenizer does not decode {path} to its text; prepare it again")
            return None
        total += size
    return total


def _pair_mask(trained: Trained, shards: Sequence[np.ndarray]) -> Tensor | None:
    """As in the run's own validations: for the final model, and only if the mask holds for all these tokens."""
    if not shards or trained.plan.step < trained.config.steps or not tg.has_pair_mask(trained.config):
        return None
    mask: Tensor | None = tg.pair_mask(trained.config, trained.model.head.device)
    notes: list[str] = []
    for shard in shards:
        mask = tg.mask_if_it_holds(mask, shard, notes)
    for text in notes[-1:]:
        cli.note(text)
    return mask


def score_shards(
    trained: Trained, shards: Sequence[np.ndarray], text_bytes: int | None, pair_mask: Tensor | None = None
) -> dict[str, float]:
    def nats(mask: Tensor | None) -> float:
        rounds = (runs for shard in shards for runs in trained.loader.validation(shard))
        return sum(trained.losses(runs, pair_mask=mask).sum().item() for runs in rounds)

    total = nats(None)
    count = sum(len(shard) - 1 for shard in shards)
    result = {"val_loss": total / count, "tokens": count}
    if pair_mask is not None:
        result |= {"val_loss": nats(pair_mask) / count, "unmasked_val_loss": total / count}
    if text_bytes:  # never with the mask, which only some recipes and one tokenizer have
        result["bits_per_byte"] = total / math.log(2) / text_bytes
    return result


def plot_gate(trained: Trained, path: Path) -> None:
    if trained.model.loop is None:
        raise tg.UsageError("--plot draws the loop's gate, and this model was trained with --loop-gate none")
    figure = new_figure(path, (9, 3.2))
    panel, opened = figure.subplots(), trained.model.loop.gate.detach().tanh().tolist()
    panel.bar(range(len(opened)), opened, width=0.9)
    panel.axhline(0, color="0.3", linewidth=0.8)
    panel.set(title=f"The loop's gate after {trained.plan.step} steps", xlabel="channel", ylabel="tanh θ")
    figure.savefig(path)


def _parse(argv: Sequence[str]) -> argparse.Namespace:
    parser = checkpoint_parser(__doc__)
    add = parser.add_argument
    add("--data", nargs="+", type=Path, metavar="PATH", help="shards or a folder; unset: the run's")
    add("--val-tokens", type=int, metavar="N", help="the most targets to score; unset: the run's")
    add("--hellaswag", type=Path, metavar="FILE", help="JSON Lines with ctx, endings and label")
    add("--loop-passes", nargs="+", type=int, metavar="N", help="score at each of these; with --loop-until, at most")
    add("--plot", type=Path, metavar="FILE", help="draw tanh θ by channel")
    add("--json", action="store_true", help="print a list with one object per pass count")
    add = parser.add_argument_group("for a model trained on a task of data/tasks.py").add_argument
    add("--task", choices=accuracy.tasks.TASKS, help="unset: that of the data, if it has one")
    add("--difficulties", metavar="FIRST-LAST", help="unset: up to twice the hardest in the data")
    add("--instances", type=int, default=200, metavar="N", help="fresh ones at each difficulty (200)")
    add("--heat-map", type=Path, metavar="FILE", help="draw accuracy by difficulty and passes")
    args = parser.parse_args(argv)
    tg.require(min(args.loop_passes or [1]) >= 1, "--loop-passes: each must be at least 1")
    most_passes = tg.LIMITS["loop_passes"]
    tg.require(max(args.loop_passes or [1]) <= most_passes, f"--loop-passes: the limit is {most_passes}")
    tg.require(args.val_tokens is None or args.val_tokens >= 1, "--val-tokens: must be at least 1")
    return args


def _task_accuracy(trained: Trained, args: argparse.Namespace, passes: list[int]) -> accuracy.Accuracy | None:
    folder = args.data[0] if args.data else Path(trained.config.data)
    task, difficulties = accuracy.tasks.read_task(folder) or (None, None)
    if args.task and (task is None or task.name != args.task):
        task, difficulties = accuracy.tasks.TASKS[args.task], None
    if task is None:
        tg.require(not (args.difficulties or args.heat_map), f"{folder} holds no task; name one with --task")
        return None
    tested = range(1, 2 * difficulties[-1] + 1 if difficulties else 11)
    if args.difficulties:
        tested = accuracy.tasks.parse_range(args.difficulties, "--difficulties")
    _, trained_on = accuracy.tasks.read_task(Path(trained.config.data)) or (None, None)
    result = accuracy.measure(trained, task, tested, passes, instances=args.instances, trained_on=trained_on)
    if args.heat_map:
        accuracy.plot_accuracy({args.checkpoint.name: result}, args.heat_map)
    return result


def run(argv: Sequence[str]) -> None:
    args = _parse(argv)
    items = hellaswag.read_items(args.hellaswag) if args.hellaswag else []
    trained = Trained(args)
    config = trained.config
    if args.plot:
        plot_gate(trained, args.plot)
    if args.data or Path(config.data).exists() or not (items or args.plot or args.task):
        paths = _checked_shards(trained, args.data)
        shards = validation_shards(config, paths, args.val_tokens or config.val_tokens)
    else:
        paths, shards = [], []
        cli.note(f"no validation loss: the run's data, {config.data}, is not here; name shards with --data")
    text_bytes = _text_bytes(trained, paths, shards)
    pair_mask = _pair_mask(trained, shards)
    pass_counts = args.loop_passes or [trained.plan.loop_passes]
    on_task = _task_accuracy(trained, args, pass_counts)

    results = []
    for row, passes in enumerate(pass_counts):
        trained.plan = trained.plan._replace(loop_passes=passes)
        result: dict[str, Any] = {"loop_passes": passes}
        result |= score_shards(trained, shards, text_bytes, pair_mask) if shards else {}
        result |= hellaswag.score(trained, items) if items else {}
        if trained.passes_used:
            result["passes_used"] = trained.mean_passes_used()
        if not args.json:
            print(*(f"{k}:{v:.4f}" if isinstance(v, float) else f"{k}:{v}" for k, v in result.items()), flush=True)
        results.append(result | ({"task": on_task.as_dict(row)} if on_task else {}))
    if args.json:
        print(json.dumps(results, indent=1))
    elif on_task:
        print(f"\n{on_task.table()}")


def main() -> int:
    return scripts.guarded(__spec__.name, run)


if __name__ == "__main__":
    sys.exit(main())

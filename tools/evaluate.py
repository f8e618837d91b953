"""Score a checkpoint: validation loss, bits per byte and HellaSwag, at any number of loop passes."""

import json
import math
import sys
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path

import numpy as np

if not __package__:  # run as a script from a checkout
    sys.path.insert(0, str(Path(__file__).resolve().parents[1]))
    __package__ = "tools"

import train_gpt as tg

from . import cli, hellaswag
from .plot import new_figure
from .trained import Trained, checkpoint_parser


def validation_shards(config: tg.Config, given: Sequence[Path], limit: int) -> list[np.ndarray]:
    """The tokens of the first `limit` targets. A folder stands for the validation shard that the trainer would take."""
    shards = []
    for path in given:
        tg.require(path.exists(), f"{path} does not exist; --data takes shards, or a folder with a *val*.bin")
        path = tg.find_shards(replace(config, data=str(path)), "val")[0] if path.is_dir() else path
        tg.scan_shard(config, path)
        shards.append(tg.open_shard(path)[: limit + 1])
        limit -= len(shards[-1]) - 1
    tg.require(
        any(len(shard) > 1 for shard in shards), "the shards hold one token each, so there is nothing to predict"
    )
    return shards


def score_shards(trained: Trained, shards: Sequence[np.ndarray]) -> dict[str, float]:
    nats = sum(trained.losses(runs).sum().item() for shard in shards for runs in trained.loader.validation(shard))
    count = sum(len(shard) - 1 for shard in shards)
    result = {"val_loss": nats / count, "tokens": count}
    if trained.config.gpt2_vocab:  # a document start costs bits, and is no byte of the text
        sizes = np.zeros(trained.config.padded_vocab, np.uint8)
        sizes[: tg.GPT2_VOCAB - 1] = list(map(len, trained.tokenizer().decode_tokens_bytes(range(tg.GPT2_VOCAB - 1))))
        result["bits_per_byte"] = nats / math.log(2) / max(1, sum(int(sizes[shard[1:]].sum()) for shard in shards))
    return result


def plot_gate(trained: Trained, path: Path) -> None:
    if trained.model.loop is None:
        raise tg.UsageError("--plot draws the loop's gate, and this model was trained with --loop-gate none")
    try:
        figure = new_figure(path, (9, 3.2))
    except cli.UsageError as error:
        raise tg.UsageError(str(error)) from error
    panel, opened = figure.subplots(), trained.model.loop.gate.detach().tanh().tolist()
    panel.bar(range(len(opened)), opened, width=0.9)
    panel.axhline(0, color="0.3", linewidth=0.8)
    panel.set(title=f"The loop's gate after {trained.plan.step} steps", xlabel="channel", ylabel="tanh θ")
    figure.savefig(path)


def run(argv: Sequence[str]) -> None:
    parser = checkpoint_parser(__doc__)
    parser.add_argument("--data", nargs="+", type=Path, metavar="PATH", help="shards or a folder; unset: the run's")
    parser.add_argument("--val-tokens", type=int, metavar="N", help="the most targets to score; unset: the run's")
    parser.add_argument("--hellaswag", type=Path, metavar="FILE", help="JSON Lines with ctx, endings and label")
    parser.add_argument("--loop-passes", nargs="+", type=int, metavar="N", help="score at each of these pass counts")
    parser.add_argument("--plot", type=Path, metavar="FILE", help="draw tanh θ by channel")
    parser.add_argument("--json", action="store_true", help="print a list with one object per pass count")
    args = parser.parse_args(argv)
    tg.require(min(args.loop_passes or [1]) >= 1, "--loop-passes: each must be at least 1")
    tg.require(args.val_tokens is None or args.val_tokens >= 1, "--val-tokens: must be at least 1")
    items = hellaswag.read_items(args.hellaswag) if args.hellaswag else []
    trained, results = Trained(args), []
    config = trained.config
    if args.plot:
        plot_gate(trained, args.plot)
    if args.data or Path(config.data).exists() or not (items or args.plot):
        shards = validation_shards(config, args.data or [Path(config.data)], args.val_tokens or config.val_tokens)
    else:
        shards = []
        cli.note(f"no validation loss: the run's data, {config.data}, is not here; name shards with --data")
    for passes in args.loop_passes or [trained.plan.loop_passes]:
        trained.plan = trained.plan._replace(loop_passes=passes)
        result = {"loop_passes": passes} | (score_shards(trained, shards) if shards else {})
        results.append(result | (hellaswag.score(trained, items) if items else {}))
        if not args.json:
            print(*(f"{k}:{v:.4f}" if isinstance(v, float) else f"{k}:{v}" for k, v in results[-1].items()), flush=True)
    if args.json:
        print(json.dumps(results, indent=1))


def main() -> int:
    return tg.guarded(run)


if __name__ == "__main__":
    sys.exit(main())

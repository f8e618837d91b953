"""Convert a checkpoint of an earlier release to today's format. OLD is never changed.

    upgrade.py OLD.pt NEW.pt         for --resume and --init-from. The other tools convert in memory
    upgrade.py OLD.pt --source DIR   write out the trainer that is inside it, which resumes it as it is

This is the only place that knows the earlier formats: versions 1 and 2, whose settings named a recipe.
"""

import argparse
import ast
import hashlib
import importlib
import json
import os
import shlex
import sys
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

import torch

if __spec__ is None:  # started by path
    sys.path[0] = str(Path(__file__).resolve().parents[1])
    sys.exit(importlib.import_module("tools.common.scripts").start("tools.upgrade"))

import train_gpt as tg
from looped_nanogpt.run.checkpoints import find_checkpoint, read_checkpoint
from looped_nanogpt.run.settings import make_config

from .common import scripts
from .common.cli import note, unwind_on_signals
from .common.sources import SCRIPT, split_source, write_source

# Settings that are now cells of the recipe, or gone, each with its value in a checkpoint that lacks it.
_FORMER_SETTINGS: dict[str, Any] = dict(
    recipe="record88", layers="record88", ngram=False, ngram_halves=False,
    negatives="shuffled", candidates_until=[0.57, 0.8, 0.92], lr_mul=[], wd_mul=[], beta1=[], beta2=[],
)  # fmt: skip

# Settings whose default has changed, with the one that a checkpoint means by leaving them out.
_FORMER_DEFAULTS: dict[str, Any] = dict(
    mlp_ratio=4.0, attention_scale=0.1, ngram_rows=21_000_000, bigram_dim=192, wide_output=False,
    loop_backprop=None, loop_carry="continue", cooldown_frac=0.6, final_lr_frac=0.15, fit_memory=False,
    muon_weight_decay=1.2, momentum=0.95, sampled_softmax=False, average_weights=False,
    whole_steps=False, attention_cut=None, fp8_layers=False, metrics_every=0,
)  # fmt: skip

# The model of the `fast` preset.
_LEAN_LAYERS = [
    dict(paired=True, bigram=False),
    dict(value_embed=True, xsa=True),
    dict(paired=True, value_embed=True),
    dict(window="long", key_shift=True, xsa=True, save_as=["early"]),
    dict(attention=False),
    dict(paired=True),
    dict(attention=False, skip_from="early", save_as=["middle"]),
    dict(value_embed=True, xsa=True, reads="middle"),
    dict(attention=False, save_as=["late"]),
    dict(window="long", key_shift=True, value_embed=True, xsa=True, reads="middle", mudd=True),
]
_HASHES = {  # by the settings ngram and ngram_halves
    "record88": [dict(row_factors=[36313, 27191], sign_factors=[1, 1])],
    "fast": [
        dict(row_factors=[36313, 27191], sign_factors=[1, 1]),
        dict(row_factors=[2654435761, 805459861, 3674653429], sign_factors=[1, 3, 5]),
    ],
    "record92": [
        dict(row_factors=[36313, 27191], sign_factors=[48271, 30011], region=[0, 0.5]),
        dict(row_factors=[17351, 60961, 45259], sign_factors=[58699, 39779, 26801], region=[0.5, 1], wraps=True),
    ],
}


def _retired_mechanism(old: dict[str, Any]) -> str | None:
    """What a run trained with that today's trainer lacks. Its weights still work."""
    if old["recipe"] == "record92":
        shuffled = old["negatives"] == "shuffled" or old["candidates_until"]
        return "--negatives shuffled or --candidates-until" if old["sampled_softmax"] and shuffled else None
    used = [tg.flag(name) for name in ("ngram", "sampled_softmax", "average_weights") if old.get(name)]
    return f"{' '.join(used)} outside record 92" if used else None


def _clipped_its_head(config: tg.Config) -> bool:
    """The FP8 head was clipped only if it was trained just as in its record."""
    record = make_config({"preset": ["full", config.recipe.name]})
    names = ["dim", "padded_vocab", "softcap", "adam_lr", "adam_weight_decay", "cooldown_frac", "final_lr_frac"]
    same_settings = all(getattr(config, name) == getattr(record, name) for name in names)
    return (
        same_settings and config.recipe.groups["head"] == record.recipe.groups["head"] and config.steps <= record.steps
    )


def upgraded_settings(saved: dict[str, Any]) -> dict[str, Any]:
    """The settings of a checkpoint or a log, as train_gpt.config_data gives them today."""
    if isinstance(saved.get("recipe"), dict):
        return saved
    old: dict[str, Any] = _FORMER_SETTINGS | _FORMER_DEFAULTS | saved
    name = "record88" if old["recipe"] == "fast" else old["recipe"]
    tg.require(name in tg.RECIPES, f"it has a fork's recipe, {name}; carry that over, and pass --script FORK.py")
    recipe = tg.RECIPES[name]

    edits = []
    if old["layers"] != name:
        edits.append(f"layers={json.dumps(_LEAN_LAYERS) if old['layers'] == 'lean' else old['layers']}")
    hashes = "record88" if not old["ngram"] else "record92" if old["ngram_halves"] else "fast"
    if hashes != name:
        edits += [f"hashes={json.dumps(_HASHES[hashes])}", f"table={'ngram' if old['ngram'] else 'bigram'}"]
    for setting in ("lr_mul", "wd_mul", "beta1", "beta2"):
        for group, _, value in (override.partition("=") for override in old[setting]):
            edits.append(f"{tg.EDIT_FLAGS[setting][0].format(group)}={value}")
    for edit in edits:
        recipe = tg.edited(recipe, edit)

    settings = {key: value for key, value in old.items() if key not in _FORMER_SETTINGS}
    settings["size"] = {128: "full", 64: "small"}.get(old["window_unit"], "tiny")  # it was not stored
    if name != "record92":
        settings |= dict(sampled_softmax=False, average_weights=False)
    if len(old["candidates"]) != 3:  # which took --candidates-until
        del settings["candidates"]

    def with_recipe() -> dict[str, Any]:
        return settings | {"recipe": tg.recipe_data(recipe)}

    if not _clipped_its_head(tg.config_from_data(with_recipe(), "it")):
        recipe = tg.edited(recipe, "fp8_head.clip=false")
    return with_recipe()


# An old checkpoint has no signature of its model, and its source is only ever parsed here, never executed.
# The model was what these names refer to, directly or not...
_ROOTS = ("GPT", "plan_step", "_validation_plan", "hash_tokens", "LAYERS", "STAGES", "STAGES_92")
# ...short of these: the settings come with the checkpoint, and the rest served only training, speed or messages.
_BESIDE_THE_MODEL = {
    "Config", "Kernels", "UsageError", "require", "lookup", "GROUPS", "Group", "RECIPES", "recipe_of", "lm_loss",
    "muon_momentum", "_lr_scale", "_average_rate", "_move_and_cast", "_seeded", "_checked_layers", "region",
}  # fmt: skip
_TRAINING_METHODS = {"loss", "losses", "train_losses"}

# The fingerprints of the stock model, as the releases wrote it.
_STOCK_SOURCES = {"1e98cbf210e87a93", "ad99a9f2fe920218", "b1d337ce4dcf5153"}
# How the signature of that model starts, with each recipe and the loop. train_gpt.py itself may have been edited.
_STOCK_SIGNATURES: dict[str, list[float]] = {
    "record88": [0.4654, -0.3394, 0.0561, -1.3254, -0.6139, -0.2709, -0.1915, -0.4072],
    "record92": [0.52, -0.0517, 0.3489, -0.5242, -0.4123, -0.4379, -0.2942, -0.5914],
}


def _words(node: Any) -> Iterator[str]:
    """A syntax tree as text that leaves out comments, docstrings and annotations, alike in every version of Python."""
    if isinstance(node, list):
        for item in node:
            yield from _words(item)
    elif isinstance(node, ast.AST):
        if not (isinstance(node, ast.Expr) and isinstance(node.value, ast.Constant)):
            yield f"{type(node).__name__}("
            for name, child in ast.iter_fields(node):
                if name not in ("annotation", "returns", "ctx", "type_comment", "kind"):
                    yield from _words(child)
            yield ")"
    elif node is not None:
        yield repr(node)


def _definitions(tree: ast.Module) -> dict[str, list[ast.stmt]]:
    """Each top-level name, with the statements that define or change it."""
    found: dict[str, list[ast.stmt]] = {}
    for statement in tree.body:
        if isinstance(statement, ast.ClassDef) and statement.name == "GPT":
            statement.body = [item for item in statement.body if getattr(item, "name", "") not in _TRAINING_METHODS]
        if isinstance(statement, ast.FunctionDef | ast.ClassDef):
            found.setdefault(statement.name, []).append(statement)
        elif isinstance(statement, ast.Assign | ast.AnnAssign | ast.AugAssign):
            targets = statement.targets if isinstance(statement, ast.Assign) else [statement.target]
            for name in _names(targets):
                found.setdefault(name, []).append(statement)
    return found


def _names(nodes: Any) -> set[str]:
    return {leaf.id for node in nodes for leaf in ast.walk(node) if isinstance(leaf, ast.Name)}


def _model_parts(source: str) -> dict[str, str]:
    """The definitions that decide what a trained model computes."""
    definitions = _definitions(ast.parse(source))
    parts: dict[str, str] = {}
    pending = list(_ROOTS)
    while pending:
        name = pending.pop()
        if name in definitions and name not in parts and name not in _BESIDE_THE_MODEL:
            parts[name] = " ".join(_words(definitions[name]))
            pending += _names(definitions[name])
    return parts


def _fingerprint(source: str) -> str:
    return hashlib.sha256(repr(sorted(_model_parts(source).items())).encode()).hexdigest()[:16]


def _was_stock(source: str) -> bool:
    try:
        return _fingerprint(source) in _STOCK_SOURCES
    except (SyntaxError, ValueError):
        return False


def _signature_start(recipe: str) -> list[float]:
    config = make_config({"preset": ["tiny", recipe], "loop_passes": 2})
    return (tg.model_signature(config) or [0.0] * 8)[:8]


def _is_stock() -> bool:
    return all(
        recipe in tg.RECIPES
        and torch.allclose(torch.tensor(_signature_start(recipe)), torch.tensor(expected), rtol=0, atol=2e-3)
        for recipe, expected in _STOCK_SIGNATURES.items()
    )


def upgraded(checkpoint: dict[str, Any], vouched: bool = False) -> dict[str, Any]:
    """A checkpoint in today's format. With `vouched`, the user has said that this script's model wrote it."""
    if checkpoint["version"] == tg.CHECKPOINT_VERSION:
        return checkpoint
    settings = upgraded_settings(checkpoint["settings"])
    same_model = vouched or (_was_stock(checkpoint["source"]) and _is_stock())
    converted = checkpoint | {
        "version": tg.CHECKPOINT_VERSION,
        "settings": settings | {"checkpoint_at_end": True},  # `full` had it off by default, and lost the model
        "signature": tg.model_signature(tg.config_from_data(settings, "it")) if same_model else None,
        "position": {name: value for name, value in checkpoint["position"].items() if name != "filler"},
    }
    if retired := _retired_mechanism(_FORMER_SETTINGS | checkpoint["settings"]):
        remedy = "`upgrade.py OLD.pt --source DIR` writes out the trainer that resumes the original"
        converted["not_resumable"] = f"it was trained with {retired}, which is gone; {remedy}"
    return converted


def _write_new(checkpoint: dict[str, Any], path: Path) -> None:
    """A streamed n-gram table stays so: it may be larger than the memory."""
    table = None
    if "streamed" in checkpoint:
        tensors = {"weight": checkpoint["weights"].pop("ngram.table"), **checkpoint["optimizer"]["ngram.table"]}
        checkpoint["optimizer"]["ngram.table"] = {}
        table = ((key, piece) for key, tensor in tensors.items() for piece in tensor.split(2**15))
    tg.write_checkpoint(checkpoint, path, path.with_name(f"{path.name}.partial"), table)  # the next try replaces it


def _write_source(old: Path, folder: Path) -> None:
    checkpoint = read_checkpoint(old)
    files = split_source(checkpoint.get("package", "")) | {SCRIPT: checkpoint["source"]}
    print(f"Wrote {write_source(files, folder)}.")
    if "not_resumable" not in checkpoint:
        print(f"Read it, and resume with: {shlex.join(['python', str(folder / SCRIPT), '--resume', str(old)])}")


def run(argv: Sequence[str]) -> None:
    parser = tg.Parser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter, allow_abbrev=False)
    parser.add_argument("old", type=Path, metavar="OLD.pt", help="a checkpoint, or its folder for the newest")
    parser.add_argument("new", type=Path, metavar="NEW.pt", nargs="?")
    parser.add_argument("--source", type=Path, metavar="DIR")
    scripts.add_script_flag(parser, "if a fork wrote it: that fork, carried over")
    args = parser.parse_args(argv)
    tg.require(bool(args.new) != bool(args.source), "give either NEW.pt or --source DIR")
    old = find_checkpoint(args.old)
    if args.source:
        _write_source(old, args.source)
        return

    tg.require(not os.path.lexists(args.new), f"{args.new} exists, and nothing is overwritten; give another name")
    checkpoint = read_checkpoint(old)
    tg.require(checkpoint["version"] < tg.CHECKPOINT_VERSION, f"{old} is in today's format already")
    converted = upgraded(checkpoint, vouched=bool(args.script))
    tg.require(
        converted["signature"] or args.script,
        f"the model that wrote {old} is not that of train_gpt.py; carry its edits over and pass --script FORK.py, "
        "or write out its own trainer with --source DIR",
    )
    _write_new(converted, args.new)
    print(f"Wrote {args.new}")
    if "not_resumable" in converted:
        note(f"note: it can be fine-tuned, but not resumed: {converted['not_resumable']}")


def main() -> int:
    unwind_on_signals()
    return scripts.guarded(__spec__.name, run)


if __name__ == "__main__":
    sys.exit(main())

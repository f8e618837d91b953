"""Which trainer may run a checkpoint? Its stored source is only ever parsed here, and never executed."""

import ast
import hashlib
import importlib.util
import sys
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import train_gpt as tg

# The model is what these names refer to, directly or not...
_ROOTS = ("GPT", "plan_step", "_validation_plan", "hash_tokens")
# ...short of these: the settings come with the checkpoint, and the rest serves only training, speed or messages.
_BESIDE_THE_MODEL = {
    "Config", "Kernels", "UsageError", "require", "lookup", "GROUPS", "Group", "RECIPES", "recipe_of", "lm_loss",
    "muon_momentum", "_lr_scale", "_average_rate", "_move_and_cast", "_seeded", "_checked_layers", "region",
}  # fmt: skip
_TABLES = ("LAYERS", "STAGES")  # reached through some of those
_TRAINING_METHODS = {"loss", "losses", "train_losses"}

# The fingerprints of the stock model, as each release has written it. They all compute the same.
# When Part I changes and the stock model does not, add the new one, which the tests name.
_STOCK_MODELS = {
    "1e98cbf210e87a93",  # release d7d8e98
    "ad99a9f2fe920218",  # before record 92
    "9f9e1caa88d88900",  # this train_gpt.py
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
    pending = [*_ROOTS, *_TABLES]
    while pending:
        name = pending.pop()
        if name in definitions and name not in parts and name not in _BESIDE_THE_MODEL:
            parts[name] = " ".join(_words(definitions[name]))
            pending += _names(definitions[name])
    return parts


def _fingerprint(source: str) -> str:
    return hashlib.sha256(repr(sorted(_model_parts(source).items())).encode()).hexdigest()[:16]


def _model_difference(saved_source: str, source: str) -> str | None:
    """Where the models of two sources differ, if they do."""
    try:
        saved_parts = _model_parts(saved_source)
    except (SyntaxError, ValueError):
        return "a source that this Python cannot parse"
    parts = _model_parts(source)
    if saved_parts == parts or {_fingerprint(saved_source), _fingerprint(source)} <= _STOCK_MODELS:
        return None
    changed = sorted(name for name in saved_parts | parts if saved_parts.get(name) != parts.get(name))
    return ", ".join(changed[:4]) + (", ..." if changed[4:] else "")


def _load_script(path: Path) -> Any:
    """Import a fork of train_gpt.py that the user has named."""
    tg.require(path.is_file(), f"--script {path}: there is no such file")
    spec = importlib.util.spec_from_file_location("forked_train_gpt", path)
    if spec is None or spec.loader is None:
        raise tg.UsageError(f"--script {path}: give a .py file")
    fork: Any = importlib.util.module_from_spec(spec)
    sys.modules[spec.name] = fork
    spec.loader.exec_module(fork)
    tg.require(hasattr(fork, "GPT") and hasattr(fork, "own_source"), f"--script {path} is no fork of train_gpt.py")
    fork.UsageError = tg.UsageError  # so that its errors, too, end in one line
    return fork

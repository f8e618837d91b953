"""A fork's edits that only its source shows. A trial on a short text misses one that starts at a later position."""

import ast

import train_gpt as tg
from looped_nanogpt.speed.forks import all_checksums, checksums
from looped_nanogpt.speed.stock import CHECKSUMS


def edited_kernel() -> str | None:
    """Says if this script has changed one of the kernels that the KV cache stands for."""
    own = all_checksums()
    for name in (*checksums("attention"), "Kernels.flex_attention", "Kernels.previous"):
        if own[name] != CHECKSUMS.get(name):
            return f"{name} has changed"
    return None


def require_stock_pointer(config: tg.Config) -> None:
    """Kernels.copy_mass gives the next token's share alone. So a sampler calls its parts in its place."""
    same = all_checksums()["Kernels.copy_mass"] == CHECKSUMS["Kernels.copy_mass"]
    remedy = "make that edit in Pointer.project, pointer_weights, pointer_lookback or mixture"
    tg.require(same or not config.recipe.pointer, f"this would bypass your edit of Kernels.copy_mass; {remedy}")


def _attention_in(source: str) -> list[str]:
    """The statements of Kernels.attention, without its docstring."""
    classes = (node for node in ast.parse(source).body if isinstance(node, ast.ClassDef) and node.name == "Kernels")
    for method in (method for kernels in classes for method in kernels.body):
        if isinstance(method, ast.FunctionDef) and method.name == "attention":
            start = 1 if ast.get_docstring(method) else 0
            return [ast.dump(statement) for statement in method.body[start:]]
    return []


def has_other_attention(source: str) -> bool:
    """Is a checkpoint's source a fork of this release with another Kernels.attention? It is parsed, and never run."""
    if source == tg.own_source() or f"\nINTERFACE = {tg.INTERFACE}" not in source:
        return False
    try:
        return _attention_in(source) != _attention_in(tg.own_source())
    except (SyntaxError, ValueError, RecursionError):
        return True

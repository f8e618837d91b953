"""Knows a fork by its source, so that no faster way stands in for a definition that has been edited.

It errs toward the edit: a renamed local costs the faster way too. Comments, docstrings and annotations do not.
"""

from __future__ import annotations

import ast
import inspect
import operator
import types
import zlib
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from torch import nn

import train_gpt
from looped_nanogpt.speed.stock import CHECKSUMS
from train_gpt import GPT, MLP, Attention, Kernels

# Each faster way -> the methods that it stands for. The script's functions and constants that they name count too, but
# a call through `self` cannot be followed, so a test traces each and requires all that it enters to be known here.
STANDS_FOR = {
    "lookup": "Kernels.lookup",
    "linear": "Kernels.linear",
    "linear_qkv": "Kernels.linear_qkv",
    "linear_router": "Kernels.linear_router",
    "attention": "Kernels.attention",
    "experts": "Kernels.experts",
    "copy_mass": "Kernels.copy_mass",
    "qkv": "Kernels.qkv Kernels.linear_qkv Kernels.fused Kernels.previous Attention.qkv Attention.project",
    "mlp": "Kernels.mlp Kernels.linear MLP.forward",
    "training": "Kernels.train_losses GPT.train_losses GPT.logits",
    "validation": "Kernels.val_losses GPT.val_losses GPT.logits",
    "adam": "adam_step",
    "rows": "row_adam_step row_adam_state RowBank.update Bank.run Bank.slowdown Bank._rule_arguments",
}


FOLLOWED = {"CAP_SHIFT", "CAP_WIDTH"}  # the faster ways read these themselves


# The script's CompiledKernels has its own form of these two, which FastKernels replaces.
CHUNKED_LOSSES = "CompiledKernels.train_losses", "CompiledKernels.val_losses"
FLASH_BRANCH = "Kernels.attention.flash"

# As long as these are stock, a step runs one backward pass for each batch, from the plain sum of its losses, and
# nothing else touches the gradients.
STEP = (
    "train", "Trainer.step", "Trainer.accumulate", "Trainer.forward_backward", "GPT.loss",
    "Optimizer.step", "Bank.clear_grads", "Bank.gather",
)  # fmt: skip

# Each of the package's subclasses -> the script's methods that it replaces outright, with no way to step aside.
REPLACES = {
    "RunHooks": (
        "Hooks.running Hooks.owes_validation Hooks.started Hooks.stepped Hooks.pair_mask Hooks.catch_up Hooks.save "
        "Hooks.validated Hooks.end_pause"
    ),
    "RunLog": "Log.line",
    "RunLoader": "Loader.route_cycle",
    "FastTrainer": "Trainer.new_optimizer",
    "FastKernels": "CompiledKernels.summary CompiledKernels.whole_graph CompiledKernels.compiles_pointer",
    "FastOptimizer": "Optimizer.bank_type Optimizer.fetch_rows Optimizer.update",
    "FastRowBank": "RowBank.begin_cycle RowBank.rows_grad",
    "SparseBank": "Bank.reduce Bank.gather Bank.join",
}

NOT_IN_LAPTOP = "LAYERS_393", "STAGES_393", "HASHES_393"  # a CPU's default size has tables of its own for these


_UNREAD = {"annotation", "returns", "ctx", "kind", "type_comment", "type_params"}  # of a node: they compute nothing


def _parts(node: ast.AST) -> Iterator[tuple[str, Any]]:
    """A node's fields, without docstrings, annotations and what only some versions of Python have."""
    for name, value in ast.iter_fields(node):
        if name == "body" and isinstance(node, ast.FunctionDef) and ast.get_docstring(node) is not None:
            value = value[1:]
        if name not in _UNREAD and value not in (None, []):
            yield name, value


def _outline(node: Any, names: set[str]) -> Any:
    """Some code as nested tuples. The names that it reads are added to `names`."""
    if isinstance(node, list):
        return tuple(_outline(item, names) for item in node)
    if not isinstance(node, ast.AST):
        return node
    if isinstance(node, ast.Name):
        names.add(node.id)
    if isinstance(node, ast.AnnAssign) and node.value is not None:
        node = ast.Assign([node.target], node.value)
    return type(node).__name__, *((name, _outline(value, names)) for name, value in _parts(node))


def _statements(source: str) -> list[ast.stmt]:
    """A method is parsed as it stands: with a comment at the margin, it could not be dedented."""
    if not source[0].isspace():
        return ast.parse(source).body
    block: Any = ast.parse(f"if True:\n{source}").body[0]
    return block.body


def _own_names(code: types.CodeType) -> set[str]:
    """A function's arguments and locals, and those of the functions within it."""
    inner = [_own_names(constant) for constant in code.co_consts if isinstance(constant, types.CodeType)]
    return {*code.co_varnames, *code.co_cellvars}.union(*inner)


def _definition(value: Any, names: set[str]) -> Any:
    """What a function, a class or a constant is made of. The globals that it reads are added to `names`."""
    value = getattr(value, "__func__", value)  # of a static method
    value = getattr(value, "fget", value)  # of a property
    if isinstance(value, type) and value.__module__ == train_gpt.__name__:
        methods = {name: x for name, x in vars(value).items() if isinstance(x, staticmethod | types.FunctionType)}
        return [(name, _definition(x, names)) for name, x in methods.items() if name in ("forward", "backward")]
    if isinstance(value, types.FunctionType):
        value = value.__code__  # so that a decorator's wrapper counts, and not what it wraps
    if isinstance(value, types.CodeType):
        read: set[str] = set()
        outline = _outline(_statements(inspect.getsource(value)), read)
        names |= read - _own_names(value)
        return outline
    return getattr(value, "__name__", value)  # a constant, or what another library has defined


def _checksum(name: str, names: set[str]) -> str:
    """It reads the live object, so a method that was assigned later counts."""
    try:
        if name == FLASH_BRANCH:
            inner = Kernels.attention.__code__.co_consts
            (value,) = (code for code in inner if getattr(code, "co_name", "") == "flash")
        else:
            value = operator.attrgetter(name)(train_gpt)
        return f"{zlib.crc32(repr(_definition(value, names)).encode()):08x}"
    except (AttributeError, ValueError, OSError, SyntaxError):  # it is gone, or has no source
        return "unknown"


def checksums(way: str) -> dict[str, str]:
    """Of all that a faster way stands for, by name."""
    found: dict[str, str] = {}
    pending = STANDS_FOR[way].split()
    while pending:
        name = pending.pop(0)
        if name not in found and name not in FOLLOWED:
            read: set[str] = set()
            found[name] = _checksum(name, read)
            pending += sorted(read & vars(train_gpt).keys())
    return found


def all_checksums() -> dict[str, str]:
    """For the stock script, these are CHECKSUMS."""
    found = {name: checksum for way in STANDS_FOR for name, checksum in checksums(way).items()}
    replaced = " ".join(REPLACES.values()).split()
    found |= {
        name: _checksum(name, set())
        for name in (FLASH_BRANCH, "Kernels.flex_attention", *CHUNKED_LOSSES, *STEP, *replaced, *NOT_IN_LAPTOP)
    }
    return dict(sorted(found.items()))


def flash_branch_has_changed() -> bool:
    return _checksum(FLASH_BRANCH, set()) not in (CHECKSUMS[FLASH_BRANCH], "unknown")


def has_stock_step(model: GPT) -> bool:
    return _has_stock_methods(model, GPT, "loss") and all(_checksum(name, set()) == CHECKSUMS[name] for name in STEP)


def refuse_bypassed_edits() -> None:
    """The faster ways stand for the methods of Kernels, and would pass over a fork's own form in CompiledKernels."""
    for methods in STANDS_FOR.values():
        definition = methods.split()[0]
        override = f"Compiled{definition}"
        if definition.partition(".")[2] in vars(train_gpt.CompiledKernels):
            stock = _checksum(override, set()) == CHECKSUMS.get(override)
            train_gpt.require(stock, f"the package would bypass your {override}; edit {definition}, or pass --alone")


def refuse_replaced_edits(*subclasses: str) -> None:
    """A fork's edit of a method that these replace would never run."""
    for subclass in subclasses:
        for name in REPLACES[subclass].split():
            own = f"{subclass}.{name.partition('.')[2]}"
            advice = f"make that edit in its {own} instead, or pass --alone"
            stock = _checksum(name, set()) == CHECKSUMS[name]
            train_gpt.require(stock, f"the package would bypass your {name}; {advice}")


def edited_definition(way: str) -> str | None:
    """The first of those that a faster way stands for."""
    return next((name for name, checksum in checksums(way).items() if CHECKSUMS.get(name) != checksum), None)


def edited_tables() -> list[str]:
    return [name for name in NOT_IN_LAPTOP if _checksum(name, set()) != CHECKSUMS[name]]


def changed_ways(model: GPT) -> dict[str, str]:
    """The faster ways that must step aside, each with its reason."""
    reasons = {way: f"{name} has changed" for way in STANDS_FOR if (name := edited_definition(way))}

    # No source shows a subclass, a method of one instance or a parameter's shape.
    if not _has_stock_methods(model, GPT, "train_losses val_losses logits"):
        reasons |= dict.fromkeys(("training", "validation"), "the model has a loss of its own")
    if not all(_suits_fused_qkv(block.attention) for block in model.blocks if block.attention is not None):
        reasons.setdefault("qkv", "a layer has a q, k or v of its own")
    return reasons


def _has_stock_methods(module: nn.Module, kind: type, methods: str) -> bool:
    return all(
        getattr(getattr(module, name, None), "__func__", None) is getattr(kind, name) for name in methods.split()
    )


def is_stock_mlp(mlp: MLP) -> bool:
    """Given that MLP.forward is. The faster ways never call the module, so a hook on it would not run."""
    hooked = mlp._forward_hooks or mlp._forward_pre_hooks or mlp._backward_hooks or mlp._backward_pre_hooks
    return _has_stock_methods(mlp, MLP, "forward") and not hooked and mlp.up.shape == mlp.down.shape


def _suits_fused_qkv(attention: Attention) -> bool:
    """Attention.project takes fewer heads in k and v as it stands, but the kernel does not."""
    if not _has_stock_methods(attention, Attention, "qkv project"):
        return False
    all_qk_heads = len(attention.q) == len(attention.k) == attention.heads * attention.qk_dim
    return all_qk_heads and len(attention.v) == attention.heads * attention.v_dim


def write_stock() -> None:
    """Whoever edits one of these definitions in the stock script, and its faster way to match, must run this."""
    lines = [f'    "{name}": "{checksum}",\n' for name, checksum in all_checksums().items()]
    title = (
        '"""The stock script\'s checksums, as `python -m looped_nanogpt.speed.forks` writes them. See forks.py."""\n'
    )
    Path(__file__).with_name("stock.py").write_text(f"{title}\nCHECKSUMS = {{\n{''.join(lines)}}}\n")


if __name__ == "__main__":
    write_stock()

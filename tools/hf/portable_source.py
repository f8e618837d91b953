"""The source files of an exported model: the trainer's own and a thin wrapper, made to load without this project."""

import ast
import inspect
import sys
from pathlib import Path

from looped_nanogpt.kernels.attention import blocked_attention

WRAPPER = "modeling_looped_gpt"
_FROM_HERE = (WRAPPER, "linear_modules", "resizing", "trl_support")
_FROM_INFERENCE = ("inputs", "kv_cache", "pointing", "settling", "subclassing")

_ALWAYS_THERE = {"torch", "numpy", *sys.stdlib_module_names}
_FOR_TRAINING = {"tiktoken", "tiktoken_ext", "tokenizers", "triton", "resource", "fcntl"}  # Windows lacks the last two

_IMPORT_IN_PROJECT = "import train_gpt as tg\n"
_IMPORT_IN_FOLDER = """\
from . import train_gpt as tg
from .train_gpt import GPT  # transformers takes along only the files that are imported in this form
"""

# The one function of the package that an export takes along gets a file of its own, which starts so.
_ATTENTION_HEADER = """\
import math

import torch
import torch.nn.functional as F
from torch import Tensor

from .train_gpt import Attend, round_up, widened


"""


def source_files(trainer_source: str) -> dict[str, str]:
    """File name -> text."""
    files = {"train_gpt.py": _with_optional_imports(trainer_source)}
    files["attention.py"] = _ATTENTION_HEADER + inspect.getsource(blocked_attention)
    here = Path(__file__).parent
    paths = [here / f"{name}.py" for name in _FROM_HERE]
    paths += [here.parent / "inference" / f"{name}.py" for name in _FROM_INFERENCE]
    for path in paths:
        text = path.read_text(encoding="utf-8").replace(_IMPORT_IN_PROJECT, _IMPORT_IN_FOLDER)
        for folder in ("..inference", "looped_nanogpt.kernels"):  # an export is flat
            text = text.replace(f"from {folder}.", "from .")
        files[path.name] = text
    return files


def _with_optional_imports(source: str) -> str:
    """transformers demands every package that a file imports, even in a function that never runs, unless in a `try`."""
    tree = ast.parse(source)
    lines = source.split("\n")
    imports = [node for node in ast.walk(tree) if isinstance(node, ast.Import | ast.ImportFrom)]
    for node in sorted(imports, key=lambda node: -node.lineno):  # from the end, so that line numbers stay right
        modules = [node.module or ""] if isinstance(node, ast.ImportFrom) else [alias.name for alias in node.names]
        packages = {module.partition(".")[0] for module in modules}
        if node in tree.body and packages <= _FOR_TRAINING:
            on_failure = "pass  # only training needs it"
        elif node not in tree.body and not packages <= _ALWAYS_THERE:
            on_failure = "raise  # but only when this runs"
        else:
            continue
        span = slice(node.lineno - 1, node.end_lineno)
        indent = lines[span][0][: node.col_offset]
        if not indent.strip():  # else it shares its line with other code, and stays
            guarded = ["try:", f"    {ast.unparse(node)}", "except ImportError:", f"    {on_failure}"]
            after = lines[span][-1][node.end_col_offset :].lstrip("; ")
            lines[span] = [indent + line for line in (*guarded, after) if line and not line.startswith("#")]
    return "\n".join(lines)

"""What the tools import."""

import ast
import graphlib
import importlib.util
import subprocess
import sys

from experiment_support import log_text, put
from support import ENV, ROOT

MODULES = {
    ".".join(path.relative_to(ROOT).with_suffix("").parts): path
    for path in (ROOT / "tools").rglob("*.py")
    if path.stem != "__init__"
}


def imported_by(module):
    """The other modules of tools/ that it names, even inside a function."""
    names = set()
    for node in ast.walk(ast.parse(MODULES[module].read_text("utf-8"))):
        if isinstance(node, ast.Import):
            names |= {alias.name for alias in node.names}
        elif isinstance(node, ast.ImportFrom):
            source = importlib.util.resolve_name("." * node.level + (node.module or ""), module.rpartition(".")[0])
            names |= {source, *(f"{source}.{alias.name}" for alias in node.names)}
    return names & set(MODULES)


def test_no_modules_import_each_other():
    graph = {module: imported_by(module) for module in MODULES}
    assert {"tools.runs.report", "tools.common.cli"} <= graph["tools.compare"]
    graphlib.TopologicalSorter(graph).prepare()  # raises CycleError, which names the cycle


def test_reading_logs_imports_no_torch(tmp_path):
    readers = [module for module in MODULES if module.startswith("tools.runs.")]
    code = f"""
import sys, {", ".join(readers)}
from tools import compare
assert compare.main() == 0
assert not {{"torch", "train_gpt"}} & set(sys.modules)
"""
    log = put(tmp_path / "a.txt", log_text(3.25))
    line = [sys.executable, "-c", code, "record88-8xh100", log, "--plot", tmp_path / "a.png"]
    subprocess.run(line, cwd=ROOT, env=ENV, check=True)

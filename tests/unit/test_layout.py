"""The script stands alone, and the package stands above it in layers."""

import ast
import graphlib
import re

from support import ROOT

import looped_nanogpt

PACKAGE = "looped_nanogpt"


def imports_by_module():
    """For each of the package's modules, those of the package that it imports, anywhere in its file."""
    paths = {}
    for path in (ROOT / PACKAGE).rglob("*.py"):
        paths[".".join(path.relative_to(ROOT).with_suffix("").parts).removesuffix(".__init__")] = path

    imports = {}
    for module, path in paths.items():
        named = set()
        for node in ast.walk(ast.parse(path.read_text())):
            if isinstance(node, ast.Import):
                named |= {alias.name for alias in node.names}
            elif isinstance(node, ast.ImportFrom):
                assert node.level == 0, f"{module} has a relative import"
                named |= {node.module, *(f"{node.module}.{alias.name}" for alias in node.names)}
        imports[module] = named & paths.keys()
    assert f"{PACKAGE}.speed.fast" in imports[f"{PACKAGE}.run.trainer"]
    return imports


def test_the_package_has_no_import_cycle():
    graphlib.TopologicalSorter(imports_by_module()).prepare()


def test_each_folder_imports_only_those_listed_before_it():
    folders = re.findall(r"^    (\w+)/ ", looped_nanogpt.__doc__, re.MULTILINE)
    assert sorted(folders) == sorted(path.parent.name for path in (ROOT / PACKAGE).glob("*/__init__.py"))

    def level(module):
        """The modules beside __init__.py come before all folders."""
        folder = module.partition(".")[2].partition(".")[0]
        return folders.index(folder) if folder in folders else -1

    imports = imports_by_module()
    assert [(module, other) for module in imports for other in imports[module] if level(other) > level(module)] == []


def test_the_script_names_the_package_in_one_function():
    source = (ROOT / "train_gpt.py").read_text()
    (function,) = [node for node in ast.parse(source).body if getattr(node, "name", "") == "run_with_package"]
    assert source.count(PACKAGE) == ast.get_source_segment(source, function).count(PACKAGE) > 0

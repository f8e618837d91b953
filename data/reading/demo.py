"""The demo corpus: prose from the documentation that comes with Python, numpy, torch and what torch installs."""

import importlib.util
import re
import sysconfig
from collections.abc import Iterator
from pathlib import Path
from pydoc_data.topics import topics

NOT_DOCUMENTATION = {"site-packages", "dist-packages", "test", "tests", "idle_test", "lib2to3", "encodings"}
LIBRARIES = "numpy", "torch", "sympy", "networkx"
DOCSTRING = re.compile(r'(?:\A|:\n)\s*r?"""(.*?)"""', re.DOTALL)


def prose(text: str) -> str:
    """The paragraphs that are mostly words, unwrapped."""
    paragraphs = (" ".join(paragraph.split()) for paragraph in text.split("\n\n") if ">>>" not in paragraph)
    return "\n\n".join(p for p in paragraphs if len(p) >= 40 and sum(c.isalpha() or c == " " for c in p) > 0.9 * len(p))


def docstrings(root: Path) -> Iterator[str]:
    """One document for each module."""
    for path in sorted(root.rglob("*.py")):
        if NOT_DOCUMENTATION.isdisjoint(path.relative_to(root).parts):
            yield "\n\n".join(DOCSTRING.findall(path.read_text("utf-8", "replace")))


def demo_documents() -> Iterator[str]:
    found = filter(None, map(importlib.util.find_spec, LIBRARIES))
    roots = [Path(sysconfig.get_path("stdlib")), *(Path(spec.origin).parent for spec in found if spec.origin)]
    sources = topics.values(), *map(docstrings, roots)
    return (text for source in sources for text in map(prose, source) if len(text) >= 200)

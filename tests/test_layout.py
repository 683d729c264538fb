"""The source stays as CONTRIBUTING.md describes it."""

import ast
import re
from collections import Counter

from tests.support import ROOT

SOURCE = ROOT / "src/gpubin"


def test_the_files_that_contributing_names_exist():
    named = re.findall(r"`([\w/]+/(?:\w+\.py)?)`", (ROOT / "CONTRIBUTING.md").read_text())
    assert len(named) > 20
    assert [name for name in named if not any((top / name).exists() for top in (ROOT, SOURCE, SOURCE / "cli"))] == []


def test_class_names_are_unique():
    nodes = (node for path in SOURCE.rglob("*.py") for node in ast.walk(ast.parse(path.read_text())))
    names = Counter(node.name for node in nodes if isinstance(node, ast.ClassDef))
    assert [name for name, count in names.items() if count > 1] == []

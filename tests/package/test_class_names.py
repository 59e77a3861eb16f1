"""A search for a class name finds one meaning."""

import ast
from collections import defaultdict

from tests.package.installs import ROOT


def test_no_class_name_is_defined_twice_in_the_source():
    """Private and nested classes count too, and a leading underscore makes no difference."""
    places = defaultdict(list)
    for file in (ROOT / "src").rglob("*.py"):
        for node in ast.walk(ast.parse(file.read_bytes())):
            if isinstance(node, ast.ClassDef):
                places[node.name.lstrip("_")].append(f"{file.relative_to(ROOT)}:{node.lineno}")
    assert "LLM" in places
    assert {name: found for name, found in places.items() if len(found) > 1} == {}

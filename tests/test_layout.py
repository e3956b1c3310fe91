"""A test module can be moved, split or deleted alone."""

import ast
from pathlib import Path


def imported_names(path):
    for node in ast.walk(ast.parse(path.read_text(encoding="utf-8"))):
        if isinstance(node, ast.Import | ast.ImportFrom):
            yield from (f"{getattr(node, 'module', None) or ''}.{alias.name}" for alias in node.names)


def test_nothing_imports_a_test_module():
    imports = [(path.name, name) for path in Path(__file__).parent.rglob("*.py") for name in imported_names(path)]
    assert any(name.startswith("tests.support.") for _, name in imports)
    assert not [pair for pair in imports if ".test_" in f".{pair[1]}"], "Move what they share to tests/support/."

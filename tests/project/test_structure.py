"""What import-linter cannot see: only frameworks/ may ask which framework it has before it."""

import ast
from pathlib import Path

CORE = Path(__file__).parents[2] / "core/porter"
NAMES = {"torch", "pytorch", "tf", "tensorflow", "keras", "tf_keras", "graph", "onnx", "function", "callable"}
# A key of a JSON document, and the name of a public module.
HARMLESS = {"'graph' in found", "name == 'onnx'"}


def name_checks(code):
    for node in ast.walk(ast.parse(code)):
        if isinstance(node, ast.Compare | ast.MatchValue) and ast.unparse(node) not in HARMLESS:
            sides = [node.value] if isinstance(node, ast.MatchValue) else [node.left, *node.comparators]
            items = [item for side in sides for item in getattr(side, "elts", [side])]
            if any(isinstance(item, ast.Constant) and item.value in NAMES for item in items):
                yield ast.unparse(node)


def test_no_code_outside_frameworks_tests_a_frameworks_name():
    paths = [path for path in CORE.rglob("*.py") if not {"frameworks", "formats"} & set(path.relative_to(CORE).parts)]
    found = [f"{path.name}: {test}" for path in paths for test in name_checks(path.read_text(encoding="utf-8"))]
    assert len(paths) > 100 and found == []


def test_such_a_test_is_noticed():
    assert len(list(name_checks("a = x == 'torch'\nb = x.style not in ('keras', y)"))) == 2

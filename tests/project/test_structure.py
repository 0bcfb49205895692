"""What import-linter cannot see: only frameworks/ may ask which framework it has before it."""

import ast
from pathlib import Path

import pytest

pytestmark = pytest.mark.quick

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


def modules():
    return {
        path.relative_to(CORE).as_posix(): ast.parse(path.read_text(encoding="utf-8")) for path in CORE.rglob("*.py")
    }


def sets_a_verdict(node):
    if not isinstance(node, ast.Call) or ast.unparse(node.func) not in ("Report", "replace"):
        return False
    is_positional = ast.unparse(node.func) == "Report" and node.args
    return bool(is_positional) or any(keyword.arg == "passed" for keyword in node.keywords)


def test_only_the_tally_sets_a_verdict():
    assert [name for name, tree in modules().items() if any(map(sets_a_verdict, ast.walk(tree)))] == [
        "verdict/tally.py"
    ]


def test_a_class_name_has_one_meaning():
    classes = [node.name for tree in modules().values() for node in tree.body if isinstance(node, ast.ClassDef)]
    # These two are also the public names of edits in porter.onnx.
    assert {name for name in classes if classes.count(name) > 1} == {"Batch", "Preprocess"}


def test_the_tests_have_the_folders_of_the_core():
    tests = CORE.parents[1] / "tests"
    folders = {path.parent.relative_to(tests) for path in tests.rglob("test_*.py")} - {Path("plugins"), Path("project")}
    assert len(folders) > 10 and [folder for folder in folders if not (CORE / folder).is_dir()] == []

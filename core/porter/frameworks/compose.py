"""Put a loader together: the flavour's own model code, a literal of settings, `load` and `preprocess`."""

import ast
import keyword
import textwrap
import unicodedata
from collections.abc import Callable
from pathlib import Path

from porter.declare.inputs.kind import ONLY_INPUT, Preprocessing
from porter.declare.model import Model
from porter.declare.source_code import literal, renamed, with_what_it_uses
from porter.frameworks import pieces
from porter.frameworks.framework import Framework, LoaderCode, framework_of

#: The format of a library that loads folders. The flavour's model code reads it.
FOLDER = "folder"
_HEADER = '''"""Written by porter, which it does not need.

model = load()
{usage}
"""

from __future__ import annotations'''
_IMPORTS = "from pathlib import Path\nfrom typing import Any\n\nimport numpy as np"


def loader_name(out: Path) -> str:
    """An importable name that shadows no library."""
    letters = unicodedata.normalize("NFKC", out.name)
    name = "".join(letter if f"_{letter}".isidentifier() else "_" for letter in letters)
    name = name if out.suffix else f"{name}_loader"
    return f"{name if name.isidentifier() and not keyword.iskeyword(name) else 'model_' + name}.py"


def compose(model: Model, weights: str = "", format_name: str = "", code: str = "") -> str:
    """With no `weights`, the result can build and fill a model, but has no `load`. `code` replaces the flavour's."""
    framework = framework_of(model.flavour)
    preprocessing = model.input_kind.preprocessing(model)
    parts = [_HEADER.format(usage=_usage(model, preprocessing))]
    if not code:
        parts += [f"{name} = {literal(value)}" for name, value in model.flavour.constants.items()]
    if model.flavour.model is not None:
        parts.append(code or model_code(model.flavour.model))
    definitions = framework.definitions_for_own_class() if code else framework.definitions()
    parts += [_IMPORTS, f"SETTINGS = {literal(dict(model.settings))}", *definitions]
    if weights:
        parts += _load(framework, weights, format_name)
    if preprocessing:
        parts += _preprocess(framework, preprocessing)
    return "\n\n\n".join(parts) + "\n"


def _usage(model: Model, preprocessing: Preprocessing | None) -> str:
    if preprocessing:
        given = preprocessing.argument
        return f"outputs = model(preprocess({given}))  # {given}: {preprocessing.takes}"
    return f"outputs = model({arguments(model)})"


def arguments(model: Model) -> str:
    """What to call a model with whose loader has no `preprocess`."""
    names = [name for name in model.input_kind.own_names(model) if name.isidentifier()]
    only = model.input_kind.only_name()
    return ", ".join(names) or (only if only != ONLY_INPUT else "inputs")


def factory_code(folder: str, module: str, name: str) -> str:
    """Model code that calls the user's own factory, found from the loader's folder."""
    call = f"_build_own(Path(__file__).resolve().parent / {folder!r}, {module!r}, {name!r})"
    return f"{renamed(pieces.build_own, '_build_own')}\n\n\ndef build(settings: Any) -> Any:\n    return {call}"


def model_code(model: str | Path | Callable[..., object], written: set[Path] | None = None) -> str:
    """A model module's text, with the sibling modules that it imports from written out in place."""
    if callable(model):
        return "\n\n\n".join(with_what_it_uses(model, "build"))
    written = set() if written is None else written
    model = Path(model)
    if model in written:
        return ""
    written.add(model)
    text = model.read_text(encoding="utf-8-sig")
    lines, tree = text.splitlines(), ast.parse(text)
    replacements = []
    for node in tree.body:
        where = slice(node.lineno - 1, node.end_lineno)
        if isinstance(node, ast.ImportFrom) and node.level == 1:
            replacements.append((where, [model_code(model.with_name(f"{node.module}.py"), written), ""]))
        elif isinstance(node, ast.ImportFrom) and node.module == "__future__":
            replacements.append((where, []))
        elif node is tree.body[0] and (summary := ast.get_docstring(tree)):
            replacements.append((where, [f"# {line}".rstrip() for line in summary.splitlines()]))
    for where, replacement in reversed(replacements):
        lines[where] = replacement
    return "\n".join(lines).strip()


def _load(framework: Framework, weights: str, format_name: str) -> list[str]:
    code = LoaderCode("return from_folder(path, SETTINGS)") if format_name == FOLDER else framework.loading(format_name)
    head = (
        "def load(path: Any = None) -> Any:\n"
        '    """The model in inference mode, giving logits."""\n'
        f"    path = Path(path) if path else Path(__file__).resolve().parent / {weights!r}\n"
    )
    return [*code.helpers, head + textwrap.indent(code.body, "    ")]


def _preprocess(framework: Framework, preprocessing: Preprocessing) -> list[str]:
    head = f'def preprocess(images: Any) -> Any:\n    """{preprocessing.summary}"""\n'
    return [*preprocessing.helpers, head + textwrap.indent(framework.returning(preprocessing.expression), "    ")]

"""Put a loader together: the flavour's own model code, a literal of settings, `load` and `preprocess`."""

import ast
import inspect
import keyword
import pprint
import textwrap
import unicodedata
from collections.abc import Callable
from pathlib import Path
from typing import Any

from porter.declare.model import Model
from porter.frameworks import pieces
from porter.mapping.inputs import fed_preprocess

_READERS = {
    "torch-zip": pieces.read_torch,
    "safetensors": pieces.read_safetensors,
    "npz": pieces.read_npz,
    "npy": pieces.read_npy,
    "pickle": pieces.read_pickle,
    "tf-bundle": pieces.read_tf_checkpoint,
}
_FILLERS = {"torch": pieces.fill_torch, "keras": pieces.fill_keras, "graph": pieces.fill_graph}
#: The formats that a loader can read for any flavour.
ARRAY_FORMATS = tuple(_READERS)
_HEADER = '''"""Written by porter, which it does not need.

model = load()
outputs = model(preprocess(images))  # images: {}
"""

from __future__ import annotations'''


def loader_name(out: Path) -> str:
    """An importable name that shadows no library."""
    letters = unicodedata.normalize("NFKC", out.name)
    name = "".join(letter if f"_{letter}".isidentifier() else "_" for letter in letters)
    name = name if out.suffix else f"{name}_loader"
    return f"{name if name.isidentifier() and not keyword.iskeyword(name) else 'model_' + name}.py"


def compose(model: Model, weights: str = "", format_name: str = "", code: str = "") -> str:
    """With no `weights`, the result can build and fill a model, but has no `load`. `code` replaces the flavour's."""
    flavour = model.flavour
    header = _HEADER.format("uint8 RGB, (N, H, W, 3)" if flavour.preprocess else "in this model's own layout and scale")
    common = [
        "from pathlib import Path\nfrom typing import Any\n\nimport numpy as np",
        f"SETTINGS = {_literal(dict(model.settings))}",
    ]
    if flavour.runner == "onnx":
        parts = [header, *common, _renamed(pieces.OnnxModel, "OnnxModel")]
    else:
        parts = [header, code or model_code(flavour.model), *common, _renamed(_FILLERS[flavour.runner], "_fill")]
    if flavour.graph:
        parts.append(_renamed(pieces.GraphModel, "GraphModel"))
        parts.append("def build(settings: Any) -> Any:\n    return GraphModel(network, settings)")
    if weights:
        parts += _load(model, weights, format_name)
    result = "torch.from_numpy({})" if flavour.runner == "torch" else "{}"
    return "\n\n\n".join([*parts, *_preprocess(model, result)]) + "\n"


def factory_code(folder: str, module: str, name: str) -> str:
    """Model code that calls the user's own factory, found from the loader's folder."""
    call = f"_build_own(Path(__file__).resolve().parent / {folder!r}, {module!r}, {name!r})"
    return f"{_renamed(pieces.build_own, '_build_own')}\n\n\ndef build(settings: Any) -> Any:\n    return {call}"


def _literal(value: Any) -> str:
    text = pprint.pformat(value, width=100, sort_dicts=False)
    ast.literal_eval(text)  # settings come from files, and must stay data
    return text


def _renamed(function: Callable[..., Any], name: str) -> str:
    return textwrap.dedent(inspect.getsource(function)).replace(function.__name__, name, 1).strip()


def model_code(model: Any, written: set[Path] | None = None) -> str:
    """A model module's text, with the sibling modules that it imports from written out in place."""
    if callable(model):
        return _renamed(model, "build")
    written = set() if written is None else written
    if model in written:
        return ""
    written.add(model)
    text = Path(model).read_text(encoding="utf-8-sig")
    lines, tree = text.splitlines(), ast.parse(text)
    replacements = []
    for node in tree.body:
        where = slice(node.lineno - 1, node.end_lineno)
        if isinstance(node, ast.ImportFrom) and node.level == 1:
            replacements.append((where, [model_code(Path(model).with_name(f"{node.module}.py"), written), ""]))
        elif isinstance(node, ast.ImportFrom) and node.module == "__future__":
            replacements.append((where, []))
        elif node is tree.body[0] and (summary := ast.get_docstring(tree)):
            replacements.append((where, [f"# {line}".rstrip() for line in summary.splitlines()]))
    for where, replacement in reversed(replacements):
        lines[where] = replacement
    return "\n".join(lines).strip()


def _load(model: Model, weights: str, format_name: str) -> list[str]:
    helpers = []
    if format_name == "keras-archive":
        body = "import keras\n\nreturn keras.saving.load_model(path, compile=False)"
    elif format_name == "keras-h5":
        body = "model = build(SETTINGS)\nmodel.load_weights(path)\nreturn model"
    elif format_name == "onnx":
        body = "return OnnxModel(path)"
    elif format_name == "folder":
        body = "return from_folder(path, SETTINGS)"
    else:
        for_torch = format_name == "safetensors" and model.flavour.framework == "torch"
        helpers = [_renamed(pieces.read_safetensors_for_torch if for_torch else _READERS[format_name], "_read")]
        body = "return _fill(build(SETTINGS), _read(path))"
    return [*helpers, _load_function(weights, "The model in inference mode, giving logits.", body)]


def _load_function(weights: str, summary: str, body: str) -> str:
    return (
        "def load(path: Any = None) -> Any:\n"
        f'    """{summary}"""\n'
        f"    path = Path(path) if path else Path(__file__).resolve().parent / {weights!r}\n"
    ) + textwrap.indent(body, "    ")


def _preprocess(model: Model, result: str) -> list[str]:
    imports = "    import torch\n\n" if "torch" in result else ""
    fed = fed_preprocess(model)
    if fed is None:
        summary, values = "The plugin declares no preprocessing, so the input passes unchanged.", "np.asarray(images)"
    else:
        summary = "From uint8 RGB (N, H, W, 3) to the input that these weights were trained on."
        values = "_normalise(images, **PREPROCESS)"
        if model.flavour.framework == "torch":
            values = f"np.ascontiguousarray({values}.transpose(0, 3, 1, 2))"
    helpers = [f"PREPROCESS = {_literal(fed)}", _renamed(pieces.normalise, "_normalise")] if fed else []
    function = f'def preprocess(images: Any) -> Any:\n    """{summary}"""\n{imports}    return {result.format(values)}'
    return [*helpers, function]

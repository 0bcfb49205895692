"""The weights and constants in a `.pt2` archive from `torch.export.save`."""

import json
import re
from pathlib import Path
from typing import Any

from porter.formats import dtypes, torch_nested, zips
from porter.formats.checkpoint import Checkpoint, Tensor
from porter.formats.faults import Damaged, FormatError
from porter.formats.pickled import Interpreter
from porter.formats.spans import Span
from porter.formats.torch_objects import Storage, view
from porter.formats.tree import Placeholder, Unreadable, flatten
from porter.formats.unpickle import Parser

# The numbers of the export schema, which are not those of c10.
_DTYPES = {
    1: "uint8", 2: "int8", 3: "int16", 4: "int32", 5: "int64", 6: "float16", 7: "float32", 8: "float64",
    10: "complex64", 11: "complex128", 12: "bool", 13: "bfloat16", 28: "uint16", 29: "float8_e4m3fn",
    30: "float8_e5m2", 31: "float8_e4m3fnuz", 32: "float8_e5m2fnuz", 33: "float8_e8m0fnu", 34: "uint32", 35: "uint64",
}  # fmt: skip
_STRIDED = 7
_CONFIG = re.compile(r"(data/(?:weights|constants)/)(.+)_(?:weights|constants)_config\.json")
# The older layouts hold whole dicts from torch.save, at one time under the ending .json.
_SAVED = re.compile(r"data/(?:weights|constants)/(.+)\.pt|serialized_(?:state_dict|constants)\.(?:pt|json)")
_MAY_HOLD_WEIGHTS = re.compile(r"data/(?:weights|constants|aotinductor|executorch)/[^/]+|xl_model_weights|mtia")


def read(path: Path) -> Checkpoint:
    members = zips.members(path)
    root = next((name.removesuffix("archive_format") for name in members if name.endswith("/archive_format")), "")
    members = {name.removeprefix(root): span for name, span in members.items()}
    big_endian = torch_nested.is_big_endian(members)
    programs: dict[str, dict[str, Any]] = {}
    used: set[str] = set()
    for name in sorted(members, key=lambda name: name.startswith(("data/constants/", "serialized_constants"))):
        if config := _CONFIG.fullmatch(name):
            program, values = config[2], {}
            for key, entry in json.loads(zips.read_header(members[name], name))["config"].items():
                if (payload := config[1] + entry["path_name"]) not in members:
                    raise Damaged(f"the data of {key} is missing from the archive")
                used.add(payload)
                span = members[payload]
                values[key] = _pickled(span) if entry["use_pickle"] else _raw(span, entry["tensor_meta"], big_endian)
        elif saved := _SAVED.fullmatch(name):
            program = saved[1] or "model"
            stored = torch_nested.load(members[name]) if members[name].size else {}
            values = {key: _as_tensor(value) for key, value in stored.items()}
        else:
            continue
        used.add(name)
        known = programs.setdefault(program, {})
        # A constant may repeat the name of a weight.
        known |= {f"constants/{key}" if key in known else key: value for key, value in values.items()}
    tree: dict[str, Any] = next(iter(programs.values())) if len(programs) == 1 else dict(programs)
    for name in members:
        if name not in used and (part := _MAY_HOLD_WEIGHTS.match(name)):
            tree[part[0]] = Unreadable("compiled model or other data that may hold weights")
    if not programs and tree:
        raise FormatError("it is a compiled .pt2 package (AOTInductor or ExecuTorch). Use torch.export.save's file")
    return flatten(tree)


def _raw(span: Span, meta: dict[str, Any], big_endian: bool) -> Tensor | Unreadable:
    if meta["dtype"] not in _DTYPES:
        return Unreadable(f"tensor of the export dtype {meta['dtype']}")
    if meta["layout"] != _STRIDED:
        return Unreadable("sparse tensor")
    sizes, strides = ([number.get("as_int") for number in meta[key]] for key in ("sizes", "strides"))
    if not span.size and 0 not in sizes:
        return Unreadable("fake or meta tensor, which has no values")
    storage = Storage(span, dtypes.named(_DTYPES[meta["dtype"]]), big_endian=big_endian)
    return view(storage, meta["storage_offset"]["as_int"], sizes, strides)


def _pickled(span: Span) -> Any:
    if zips.is_zip(span.peek(4)):
        return _as_tensor(torch_nested.load(span))
    return Interpreter()(Parser(span).parse())


def _as_tensor(value: Any) -> Any:
    """An object in a tensor's place is a tensor of some kind, or packs some."""
    return Unreadable(f"object of the class {value.kind}") if isinstance(value, Placeholder) else value

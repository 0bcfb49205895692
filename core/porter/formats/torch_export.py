"""The weights and constants in a `.pt2` archive from `torch.export.save`."""

import json
import re
from pathlib import Path
from typing import Any

from porter.formats import dtypes, numpy_files, torch_zip, zips
from porter.formats.checkpoint import Checkpoint, Tensor
from porter.formats.faults import Damaged, FormatError
from porter.formats.shared_storage import SharedStorages
from porter.formats.spans import Span
from porter.formats.torch_objects import Storage, view
from porter.formats.tree import Placeholder, Unreadable, flatten, report, report_inner, report_members
from porter.support.errors import some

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
_COMPILED = re.compile(r"data/(?:aotinductor|executorch)/[^/]+|mtia")
# Facts about the file, the graphs and their example inputs.
_NO_WEIGHTS = re.compile(
    r"archive_format|archive_version|byteorder|version|\.data/(version|serialization_id)|models/.*\.json"
    r"|data/sample_inputs/.*|serialized_(exported_program|example_inputs)\.(json|pt)"
)
_FAKE = "fake or meta tensor, which has no values"


def read(path: Path) -> Checkpoint:
    members = zips.members(path)
    root = next((name.removesuffix("archive_format") for name in members if name.endswith("/archive_format")), "")
    archive = _Archive({name.removeprefix(root): span for name, span in members.items()})
    programs: dict[str, dict[str, Any]] = {}
    constants: list[str] = []
    for name in sorted(archive.members, key=_holds_constants):
        if config := _CONFIG.fullmatch(name):
            program, values = config[2], archive.listed_in(name, config[1])
        elif saved := _SAVED.fullmatch(name):
            program, values = saved[1] or "model", archive.saved_in(name)
        else:
            continue
        known = programs.setdefault(program, {})
        # A constant may repeat the name of a weight.
        values = {f"constants/{key}" if key in known else key: value for key, value in values.items()}
        known |= values
        if _holds_constants(name):
            constants += values
    unread = {name: span for name, span in archive.unread.items() if not _NO_WEIGHTS.fullmatch(name)}
    compiled = {name: part[0] for name in unread if (part := _COMPILED.match(name))}
    if not programs and compiled:
        raise FormatError("it is a compiled .pt2 package (AOTInductor or ExecuTorch). Use torch.export.save's file")
    checkpoint = flatten(next(iter(programs.values())) if len(programs) == 1 else programs)
    for name, inner in archive.inner.items():
        report_inner(checkpoint, name, inner)
    for folder in dict.fromkeys(compiled.values()):
        report(checkpoint, folder, "compiled model, which may hold weights")
    report_members(checkpoint, {name: span for name, span in unread.items() if name not in compiled})
    if constants:
        checkpoint.notes.append(f"Listed, though they are constants that a state dict would lack: {some(constants)}.")
    return checkpoint


def _holds_constants(name: str) -> bool:
    return name.startswith(("data/constants/", "serialized_constants"))


class _Archive:
    """Reads the members of the archive, and tracks which are still unread."""

    def __init__(self, members: dict[str, Span]) -> None:
        self.members, self.unread = members, dict(members)
        #: The members that are files in their own right.
        self.inner: dict[str, Checkpoint] = {}
        self._big_endian = torch_zip.is_big_endian(members)
        self._shared = SharedStorages()

    def listed_in(self, name: str, folder: str) -> dict[str, Any]:
        values = {}
        for key, entry in json.loads(zips.read_header(self.unread.pop(name), name))["config"].items():
            if (payload := folder + entry["path_name"]) not in self.members:
                raise Damaged(f"the data of {key} is missing from the archive")
            self.unread.pop(payload, None)
            if entry["use_pickle"]:
                values[key] = _as_tensor(self._unpickled(payload))
            else:
                values[key] = self._raw(self.members[payload], entry["tensor_meta"])
        return values

    def saved_in(self, name: str) -> dict[str, Any]:
        stored = self._unpickled(name) if self.unread.pop(name).size else {}
        return {key: _as_tensor(value) for key, value in stored.items()}

    def _unpickled(self, name: str) -> Any:
        span = self.members[name]
        reader = torch_zip.read_within if zips.is_zip(span.peek(4)) else numpy_files.read_pickled
        self.inner[name] = reader(span)
        return self.inner[name].tree

    def _raw(self, span: Span, meta: dict[str, Any]) -> Tensor | Unreadable:
        if meta["dtype"] not in _DTYPES:
            return Unreadable(f"tensor of the export dtype {meta['dtype']}")
        if meta["layout"] != _STRIDED:
            return Unreadable("sparse tensor")
        sizes, strides = ([number.get("as_int") for number in meta[key]] for key in ("sizes", "strides"))
        if not span.size and 0 not in sizes:
            return Unreadable(_FAKE)
        storage = Storage(span, dtypes.named(_DTYPES[meta["dtype"]]), big_endian=self._big_endian)
        return view(storage, meta["storage_offset"]["as_int"], sizes, strides, shared=self._shared)


def _as_tensor(value: Any) -> Any:
    """Mark an unknown object in a tensor's place as unreadable, since it may be or contain a tensor."""
    if not isinstance(value, Placeholder):
        return value
    return Unreadable(_FAKE if value.kind.endswith("_fake_tensor") else f"object of the class {value.kind}")

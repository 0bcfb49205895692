"""List an HDF5 file, or copy out its chunked datasets. A script that answers one JSON request.

The HDF5 library can crash or loop forever on a damaged file, so it never runs in porter's own process.
"""

import contextlib
import faulthandler
import io
import json
import math
import re
import sys
import time
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import h5py
import numpy as np

_STALL_SECONDS = 8
_ATTRIBUTES = ("layer_names", "weight_names", "name", "dtype", "model_config", "keras_version", "backend", "porter")
_SHORT_STRING = 4096


class Refusal(Exception):
    """The file cannot be read. The arguments are the kind of fault and the reason."""


class _Window(io.RawIOBase):
    """A file-like view of a byte range, used for a member of an archive."""

    def __init__(self, path: str, offset: int, size: int) -> None:
        self._file, self._offset, self._size, self._position = Path(path).open("rb"), offset, size, 0  # noqa: SIM115

    def seek(self, position: int, whence: int = 0) -> int:
        self._position = position + (0, self._position, self._size)[whence]
        return self._position

    def readinto(self, buffer: Any) -> int:
        self._file.seek(self._offset + min(self._position, self._size))
        count = self._file.readinto(memoryview(buffer)[: max(self._size - self._position, 0)])
        self._position += count
        return count


def _reset_watchdog(seconds: float = _STALL_SECONDS, since: list[float] = [0.0]) -> None:  # noqa: B006
    """Restart the timer that kills this process if the HDF5 library hangs."""
    if seconds > _STALL_SECONDS or time.monotonic() - since[0] > 1:
        since[0] = time.monotonic()
        faulthandler.dump_traceback_later(seconds, exit=True)


def _plain(value: Any) -> Any:
    value = value.tolist() if isinstance(value, np.ndarray | np.generic) else value
    if isinstance(value, list):
        return [_plain(item) for item in value]
    if isinstance(value, bytes):
        return value.decode(errors="backslashreplace")
    return value if isinstance(value, str | int | float) else None


def _attributes(node: Any) -> dict[str, Any]:
    wanted = [name for name in node.attrs if node.name == "/" or name.rstrip("0123456789") in _ATTRIBUTES]
    return {name: _plain(node.attrs[name]) for name in wanted}


def _arrays_in_attributes(node: Any, name: str) -> Iterator[tuple[str, Any]]:
    """Report float arrays in a node's attributes, which could be weights. The root's attributes are metadata."""
    if not name:
        return
    for attribute in node.attrs:
        stored = node.attrs.get_id(attribute)
        if isinstance(stored.get_type(), h5py.h5t.TypeFloatID) and math.prod(stored.shape or ()) > 1:
            yield f"{name}@{attribute}", {"unreadable": "array in an HDF5 attribute"}


def _is_bfloat16(node: Any) -> bool:
    """Detect bfloat16, which HDF5 stores as two opaque bytes.

    Keras has no other such type, but only its newer files label it.
    """
    if node.dtype != np.dtype("V2"):
        return False
    if label := _attributes(node).get("dtype"):
        return bool(label == "bfloat16")
    by_keras = "keras_version" in node.file.attrs or "layer_names" in node.file.attrs
    return by_keras or bool(re.search(r"/vars/\d+$", node.name))


def _describe_non_numeric(node: Any) -> dict[str, Any]:
    dtype = node.dtype
    if node.shape is None or h5py.check_string_dtype(dtype) or h5py.check_ref_dtype(dtype):
        short = dtype.kind in "OS" and node.shape == () and dtype.itemsize < _SHORT_STRING
        return {"value": _plain(node[()]) if short else "(not numbers)"}
    if dtype.kind == "O":
        return {"unreadable": "HDF5 dataset of arrays of varying length"}
    if dtype.names or dtype.subdtype:
        return {"unreadable": "HDF5 dataset of records"}
    return {"unreadable": "HDF5 dataset of raw bytes; HDF5 does not record dtypes such as float8 and int4"}


def _dataset(node: Any) -> dict[str, Any]:
    if node.external or node.is_virtual:
        raise Refusal("outside", f"{node.name} keeps its data in another file")
    try:
        dtype = node.dtype
    except (TypeError, ValueError):
        return {"unreadable": "HDF5 dataset of a type that numpy lacks"}
    entry = {"shape": node.shape, "dtype": dtype.str}
    if node.shape is not None and _is_bfloat16(node):
        entry["dtype"] = "bfloat16"
    elif dtype.kind not in "biufc" or node.shape is None:
        return _describe_non_numeric(node)
    standard = dtype.kind == "V" or node.id.get_type() == h5py.h5t.py_create(dtype)
    if standard and node.id.get_offset() is not None and node.id.get_storage_size():
        if node.id.get_storage_size() != node.size * dtype.itemsize:
            raise Refusal("damaged", f"the shape of {node.name} does not match its data")
        entry["offset"] = node.id.get_offset()
    return entry


def _sorted_names(group: Any) -> list[str]:
    """List a group's children in numeric order. HDF5 itself puts `10` before `2`."""
    keys = {}
    for name in group:
        if name in keys:
            raise Refusal("damaged", f"a group lists {name} twice")
        keys[name] = re.sub(r"\d+", lambda number: number[0].zfill(12), name)
        _reset_watchdog()
    return sorted(keys, key=keys.__getitem__)


def _walk(group: Any, scope: str, above: tuple[Any, ...], request: dict[str, Any]) -> Iterator[tuple[str, Any]]:
    if len(above) > request["nesting"]:
        raise Refusal("limit", f"its groups are nested more than {request['nesting']} deep")
    yield scope.rstrip("/"), {"attributes": _attributes(group)}
    yield from _arrays_in_attributes(group, scope.rstrip("/"))
    for name in _sorted_names(group):
        _reset_watchdog()
        request["count"] -= 1
        if request["count"] < 0:
            raise Refusal("limit", "it has too many groups and datasets")
        link = group.get(name, getlink=True)
        if isinstance(link, h5py.SoftLink):
            yield scope + name, {"link": link.path.lstrip("/") if link.path.startswith("/") else scope + link.path}
        elif not isinstance(link, h5py.HardLink):
            raise Refusal("outside", f"{scope}{name} links to another file")
        elif isinstance(node := group[name], h5py.Dataset):
            yield scope + name, _dataset(node)
            yield from _arrays_in_attributes(node, scope + name)
        elif isinstance(node, h5py.Group) and node.id not in (*above, group.id):
            yield from _walk(node, f"{scope}{name}/", (*above, group.id), request)


def _answer(request: dict[str, Any]) -> Any:
    whole = request["offset"] == 0 and request["size"] == Path(request["path"]).stat().st_size
    source = request["path"] if whole else _Window(request["path"], request["offset"], request["size"])
    with h5py.File(source, "r", **({"locking": False} if whole else {})) as file:
        if "copy" not in request:
            return dict(_walk(file, "", (), request))
        with Path(request["to"]).open("wb") as out:
            for name in request["copy"]:
                _reset_watchdog(_STALL_SECONDS + file[name].nbytes / 5e6)
                out.write(np.ascontiguousarray(file[name][()]).reshape(-1).view(np.uint8).data)
    return None


def main() -> None:
    request = json.load(sys.stdin)
    with contextlib.suppress(ImportError, ValueError, OSError):
        import resource

        # A corrupt length must not turn into a huge allocation.
        resource.setrlimit(resource.RLIMIT_DATA, (request["memory"], request["memory"]))
    _reset_watchdog()
    try:
        result = {"answer": _answer(request)}
    except Refusal as error:
        result = {"fault": error.args}
    except Exception as error:
        result = {"fault": ("truncated" if "truncated" in str(error) else "damaged", f"HDF5 says: {error}")}
    faulthandler.cancel_dump_traceback_later()
    json.dump(result, sys.stdout)


if __name__ == "__main__":
    main()

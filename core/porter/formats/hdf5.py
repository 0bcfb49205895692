"""The datasets of an HDF5 file, by path."""

import json
import math
import os
import subprocess
import sys
from bisect import bisect_left
from collections.abc import Iterator
from functools import cache, partial
from pathlib import Path
from typing import Any

import numpy as np

from porter.formats import dtypes
from porter.formats.checkpoint import Array, Checkpoint, Tensor, checked_shape, stored_tensor
from porter.formats.faults import MAX_NESTING, MAX_TENSORS, Damaged, FormatError, OverLimit, Truncated
from porter.formats.spans import File, Span

_FAULTS = {"truncated": Truncated, "damaged": Damaged, "limit": OverLimit}
_CHILD_MEMORY = 1 << 30
_MAX_LINKS = 16  # the HDF5 library's own limit


def _run_child(span: Span, memory: int = 0, **request: Any) -> Any:
    """Send one request to hdf5_child.py in a new process, and return its answer."""
    request |= {"path": str(span.file.path), "offset": span.offset, "size": span.size, "memory": _CHILD_MEMORY + memory}
    done = subprocess.run(
        [sys.executable, "-P", str(Path(__file__).with_name("hdf5_child.py"))],
        input=json.dumps(request).encode(),
        capture_output=True,
        # No filter plugins: they are libraries that a file could ask to have loaded.
        env=os.environ | {"HDF5_PLUGIN_PRELOAD": "::", "OPENBLAS_NUM_THREADS": "1"},
    )
    if b"ImportError" in done.stderr or b"ModuleNotFoundError" in done.stderr:
        raise FormatError("h5py cannot be imported; install it again")
    if done.returncode:
        raise Damaged("it makes the HDF5 library crash or hang")
    result = json.loads(done.stdout)
    if "fault" in result:
        kind, reason = result["fault"]
        raise (
            _FAULTS[kind](reason)
            if kind in _FAULTS
            else FormatError(f"{reason}; porter reads only the file that you name")
        )
    return result["answer"]


def read(span: Span) -> tuple[Checkpoint, dict[str, dict[str, Any]]]:
    """Return the datasets as a checkpoint, and the attributes of each group."""
    span = span if type(span) is Span else span.plain()
    nodes = _run_child(span, nesting=MAX_NESTING, count=min(2 * MAX_TENSORS, span.size))
    checkpoint, chunked, size = Checkpoint({}), dict[str, int](), 0

    @cache
    def copied() -> Span:
        largest = max(checkpoint.tensors[name].nbytes for name in chunked)
        return File.spooled(
            lambda path: _run_child(span.plain(), 3 * largest, copy=list(chunked), to=str(path))
        ).whole()

    def load(name: str, shape: tuple[int, ...], dtype: dtypes.DType) -> Array:
        return stored_tensor(copied(), shape, dtype, chunked[name]).read() if 0 not in shape else np.empty(shape, dtype)

    for name, node in nodes.items():
        if "value" in node:
            checkpoint.metadata[name] = node["value"]
        elif "unreadable" in node:
            checkpoint.unreadable[name] = node["unreadable"]
        elif "dtype" in node:
            shape = checked_shape(node["shape"])
            dtype = dtypes.named("bfloat16") if node["dtype"] == "bfloat16" else np.dtype(node["dtype"])
            if "offset" in node:
                checkpoint.tensors[name] = stored_tensor(span, shape, dtype, node["offset"])
            else:
                chunked[name], size = size, size + math.prod(shape) * dtype.itemsize
                native = dtype if dtype.isnative else dtype.newbyteorder("=")
                checkpoint.tensors[name] = Tensor(shape, native, partial(load, name, shape, dtype))
    for name, target in _link_targets(nodes):
        if target not in nodes:
            checkpoint.unreadable[name] = "link to something that is not in the file"
        elif target in checkpoint.tensors:
            checkpoint.tensors[name] = checkpoint.tensors[target]
        elif target in checkpoint.unreadable:
            checkpoint.unreadable[name] = checkpoint.unreadable[target]
    return checkpoint, {name: node["attributes"] for name, node in nodes.items() if "attributes" in node}


def _resolved(path: str, nodes: dict[str, Any]) -> str | None:
    """Resolve the soft links in a path. Return None if they form a cycle."""
    done, pending, followed = list[str](), path.split("/"), 0
    while pending:
        if (segment := pending.pop(0)) in ("", "."):
            continue
        done.append(segment)
        if (target := nodes.get("/".join(done), {}).get("link")) is not None:
            if (followed := followed + 1) > _MAX_LINKS:
                return None
            done, pending = [], target.split("/") + pending
    return "/".join(done)


def _link_targets(nodes: dict[str, Any]) -> Iterator[tuple[str, str | None]]:
    """Yield each soft link's name and target. A link to a group also yields everything in that group."""
    names, count = sorted(nodes), 0
    for link in (name for name, node in nodes.items() if "link" in node):
        target = _resolved(link, nodes)
        yield link, target
        if not target or link.startswith(f"{target}/"):
            continue
        # "0" is the character after "/".
        inside = names[bisect_left(names, f"{target}/") : bisect_left(names, f"{target}0")]
        if (count := count + len(inside)) > MAX_TENSORS:
            raise OverLimit("its links give too many names")
        for name in inside:
            yield link + name.removeprefix(target), _resolved(name, nodes)

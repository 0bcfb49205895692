"""numpy's `.npy` and `.npz`, and plain pickles of arrays."""

import ast
import io
import math
import pickle
import re
import struct
import warnings
from collections.abc import Iterator
from itertools import chain
from pathlib import Path
from typing import Any

import numpy as np

from porter.formats import dtypes, zips
from porter.formats.checkpoint import Checkpoint, Tensor, checked_shape, stored_tensor
from porter.formats.faults import Damaged, OverLimit, Truncated, check_header_size, most_parsed
from porter.formats.on_demand import NPY_MAGIC
from porter.formats.pickle_audit import audited
from porter.formats.pickle_writer import Raw, call, dump, named
from porter.formats.pickled import Interpreter
from porter.formats.sink import write_pieces
from porter.formats.spans import File, Span
from porter.formats.tree import Placeholder, Unreadable, flatten, report_inner, report_members, report_rest
from porter.formats.unpickle import Parser

_MAX_HEADER = 10_000  # numpy's own limit


def _read_array(span: Span) -> Checkpoint:
    """Read one `.npy`, which holds a tensor, strings or pickled objects."""
    head = span.peek(_MAX_HEADER + 12)
    if not head.startswith(NPY_MAGIC):
        raise Damaged("an array's header is corrupt")
    begin = 10 if head[6:7] == b"\x01" else 12
    start = begin + int.from_bytes(head[8:begin], "little")
    if start > span.size:
        raise Truncated("an array's header ends early")
    if start > len(head):
        raise OverLimit(f"an array's header is longer than {_MAX_HEADER:,} bytes")
    try:
        # Python 2 wrote long integers as `3L`.
        with warnings.catch_warnings(action="ignore"):
            header = ast.literal_eval(head[begin:start].decode().replace("L,", ",").replace("L)", ")"))
    except (SyntaxError, ValueError):
        raise Damaged("an array's header is corrupt") from None
    shape = checked_shape(header["shape"])
    if not isinstance(header["descr"], str):
        return _skip_array(span, Unreadable("array of records"))
    if re.fullmatch(r"[<>][Mm]8(\[\w+\])?", header["descr"]):
        return _skip_array(span, Placeholder("numpy array of dates or durations"))
    if not re.fullmatch(r"[<>|=]?[biufcOSUV]\d{0,9}", header["descr"]):
        raise Damaged("an array's header names no dtype")
    dtype = np.dtype(header["descr"])
    if dtype.kind == "O":
        return read_pickled(span, start)
    needed = start + math.prod(shape) * dtype.itemsize
    if start < needed < span.size and span.read(needed, min(len(NPY_MAGIC), span.size - needed)).tobytes() == NPY_MAGIC:
        # np.save was called again on the open file.
        whole = span.plain()
        first = _read_array(Span(whole.file, whole.offset, needed))
        report_rest(first, whole, needed)
        return first
    if needed != span.size:
        raise (Truncated if needed > span.size else Damaged)(
            f"an array of shape {shape} needs {needed:,} bytes, but has {span.size:,}"
        )
    if dtype.kind in "SU":
        check_header_size(span.size, "an array of strings")
        if math.prod(shape) > most_parsed(span.file.size) and needed > start:
            raise OverLimit(f"an array inflates to {math.prod(shape):,} strings")
        return flatten(dtypes.strings(span.read(start).view(dtype).reshape(shape)) if needed > start else [])
    if not dtypes.is_numeric(dtype):
        return _skip_array(span, Unreadable("array of raw bytes; numpy does not record dtypes such as bfloat16"))
    return flatten(stored_tensor(span, shape, dtype, start, fortran=header["fortran_order"]))


def _skip_array(span: Span, stand_in: Placeholder | Unreadable) -> Checkpoint:
    """List an unsupported array as `stand_in`. Its checksum is verified now, since nothing will read it later."""
    span.plain()
    return flatten(stand_in)


def _header(dtype: np.dtype[Any], shape: tuple[int, ...]) -> bytes:
    buffer = io.BytesIO()
    np.lib.format.write_array_header_1_0(buffer, {"descr": dtype.str, "fortran_order": False, "shape": shape})
    return buffer.getvalue()


def _array(shape: tuple[int, ...], dtype: np.dtype[Any], data: Any) -> Raw:
    # numpy 1 has no `numpy._core`, while numpy 2 still answers to `numpy.core`.
    flags = 63 if dtype.kind == "O" else 0
    code = "O8" if dtype.kind == "O" else dtype.str[1:]
    kind = call(named("numpy", "dtype"), code, False, True, state=(3, dtype.str[0], None, None, None, -1, -1, flags))
    empty = (named("numpy", "ndarray"), (0,), Raw([pickle.SHORT_BINBYTES + b"\x01b"]))
    return call(named("numpy.core.multiarray", "_reconstruct"), *empty, state=(1, shape, kind, False, data))


def _pickled(tensor: Tensor) -> Raw:
    data = Raw(chain([pickle.BINBYTES8 + struct.pack("<Q", tensor.nbytes)], tensor.chunks()))
    return _array(tensor.shape, tensor.dtype, data)


def _pickle_pieces(checkpoint: Checkpoint) -> Iterator[Any]:
    dtypes.require_held(checkpoint.tensors, dtypes.NUMPY, "a numpy file")
    return dump(checkpoint.tensors if checkpoint.tree is None else checkpoint.tree, 4, _pickled)


def write_pickle(checkpoint: Checkpoint, path: Path) -> None:
    write_pieces(path, _pickle_pieces(checkpoint))


def write_npy(checkpoint: Checkpoint, path: Path) -> None:
    pieces = _pickle_pieces(checkpoint)
    if isinstance(lone := checkpoint.tree, Tensor):
        pieces = chain([_header(lone.dtype, lone.shape)], lone.chunks())
    else:
        # np.save wraps a dict in a 0-d array of objects.
        protocol, inner = next(pieces), Raw(piece for piece in pieces if piece is not pickle.STOP)
        wrapped = _array((), np.dtype("O"), [inner])
        pieces = chain([_header(np.dtype("O"), ()), protocol], wrapped.pieces, [pickle.STOP])
    write_pieces(path, pieces)


def write_npz(checkpoint: Checkpoint, path: Path) -> None:
    dtypes.require_held(checkpoint.tensors, dtypes.NUMPY, "an .npz file")

    def contents() -> Iterator[tuple[str, int, Any]]:
        for name, tensor in checkpoint.tensors.items():
            header = _header(tensor.dtype, tensor.shape)
            yield f"{name}.npy", len(header) + tensor.nbytes, chain([header], tensor.chunks())
        if "__porter__" in checkpoint.metadata:
            text = np.array(checkpoint.metadata["__porter__"])
            yield "__porter__.npy", text.nbytes, [_header(text.dtype, ()), text.tobytes()]

    zips.write_zip(path, contents())


def read_npy(path: Path) -> Checkpoint:
    return _read_array(File(path).whole())


def read_pickle(path: Path) -> Checkpoint:
    return read_pickled(File(path).whole())


def read_npz(path: Path) -> Checkpoint:
    members = zips.members(path)
    arrays = {name[:-4]: _read_array(span) for name, span in members.items() if name.endswith(".npy")}
    checkpoint = flatten({name: array.tree for name, array in arrays.items()})
    for name, array in arrays.items():
        report_inner(checkpoint, name, array)
    report_members(checkpoint, {name: span for name, span in members.items() if not name.endswith(".npy")})
    return checkpoint


def read_pickled(span: Span, start: int = 0) -> Checkpoint:
    parser = Parser(span)
    parser.position = start
    checkpoint = audited(Interpreter(), parser.parse(), parser.dropped)
    report_rest(checkpoint, parser.span, parser.position)
    return checkpoint

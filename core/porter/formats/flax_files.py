"""Flax's msgpack files. The msgpack library would copy every array into memory, so the few types are parsed here."""

import math
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np

from porter.formats import dtypes
from porter.formats.checkpoint import Array, Checkpoint, Tensor, checked_shape, stored_tensor
from porter.formats.cursor import Cursor
from porter.formats.faults import MAX_NESTING, Damaged, OverLimit
from porter.formats.spans import Bytes, File, Span
from porter.formats.tree import Unreadable, flatten, is_plain, report_rest

_CONSTANTS = {0xC0: None, 0xC2: False, 0xC3: True}
_NUMBERS = dict(zip(range(0xCA, 0xD4), "fdBHIQbhiq", strict=True))
# First byte: the type, and the struct code of its length.
_SIZED = {
    0xC4: ("bytes", "B"), 0xC5: ("bytes", "H"), 0xC6: ("bytes", "I"),
    0xC7: ("extension", "B"), 0xC8: ("extension", "H"), 0xC9: ("extension", "I"),
    0xD9: ("text", "B"), 0xDA: ("text", "H"), 0xDB: ("text", "I"),
    0xDC: ("list", "H"), 0xDD: ("list", "I"), 0xDE: ("map", "H"), 0xDF: ("map", "I"),
}  # fmt: skip
_ARRAY, _COMPLEX, _SCALAR = 1, 2, 3
_MOST_PLAIN_BYTES = 1024


def read(path: Path) -> Checkpoint:
    file = File(path)
    with file.open() as handle:
        cursor = Cursor(file, handle, ">")
        checkpoint = flatten(_value(cursor, 0))
        report_rest(checkpoint, file.whole(), cursor.position)
    return checkpoint


def _header(cursor: Cursor) -> tuple[str, Any]:
    """Read a msgpack header and return the type and its length, or "plain" and the value itself."""
    first = cursor.number("B")
    if first < 0x80 or first >= 0xE0:
        return "plain", first if first < 0x80 else first - 0x100
    if first < 0xA0:
        return "map" if first < 0x90 else "list", first & 0xF
    if first < 0xC0:
        return "text", first & 0x1F
    if first in _CONSTANTS:
        return "plain", _CONSTANTS[first]
    if first in _NUMBERS:
        return "plain", cursor.number(_NUMBERS[first])
    if first in _SIZED:
        return _SIZED[first][0], cursor.number(_SIZED[first][1])
    if first == 0xC1:
        raise Damaged("it holds a byte that msgpack does not use")
    return "extension", 1 << (first - 0xD4)


def _value(cursor: Cursor, depth: int) -> Any:
    if depth > MAX_NESTING:
        raise OverLimit(f"its containers are nested more than {MAX_NESTING} deep")
    kind, size = _header(cursor)
    match kind:
        case "text":
            text = cursor.take(size).decode()
            return Unreadable("array that Orbax stored beside the file") if text.startswith("PLACEHOLDER://") else text
        case "bytes" if size > _MOST_PLAIN_BYTES:
            return Unreadable(f"{cursor.skip(size).size:,} raw bytes")
        case "bytes":
            return cursor.take(size)
        case "list":
            return [_value(cursor, depth + 1) for _ in cursor.count(size)]
        case "map":
            return _map([(_value(cursor, depth + 1), _value(cursor, depth + 1)) for _ in cursor.count(size)])
        case "extension":
            return _extension(cursor, size, depth + 1)
    return size


def _map(pairs: list[tuple[Any, Any]]) -> Any:
    found = dict(pairs)
    if len(found) != len(pairs) or not all(map(is_plain, found)):
        raise Damaged("a map has a repeated or invalid key")
    if "__msgpack_chunked_array__" in found:
        shape, chunks = ([part[str(at)] for at in range(len(part))] for part in (found["shape"], found["chunks"]))
        return _join_chunks(shape, chunks)
    if {b"nd", b"data"} <= found.keys() or {"nd", "data"} <= found.keys():
        return Unreadable("array written by msgpack-numpy")
    if {"driver", "kvstore"} <= found.keys():
        return Unreadable("array that TensorStore stored beside the file")
    return found


def _extension(cursor: Cursor, size: int, depth: int) -> Any:
    code = cursor.number("b")
    if code not in (_ARRAY, _COMPLEX, _SCALAR):
        cursor.skip(size)
        return Unreadable(f"msgpack extension of type {code}")
    end = Span(cursor.file, cursor.position, size).offset + size
    value = complex(*_value(cursor, depth)) if code == _COMPLEX else _array(cursor, depth)
    if cursor.position != end:
        raise Damaged("an array does not fill its place")
    return value


def _array(cursor: Cursor, depth: int) -> Tensor | Unreadable:
    if _header(cursor) != ("list", 3):
        raise Damaged("an array's header is corrupt")
    shape, name = checked_shape(_value(cursor, depth)), _value(cursor, depth)
    kind, size = _header(cursor)
    if kind not in ("bytes", "text"):
        raise Damaged("an array has no data")
    span = cursor.skip(size)
    if name not in (*dtypes.NUMPY, *dtypes.EXTENDED, "int4", "uint4"):
        return Unreadable(f"array of dtype {name}")
    dtype = dtypes.named(name)
    if math.prod(shape) * dtype.itemsize != size:
        raise Damaged(f"an array of shape {shape} has the wrong amount of data")
    return stored_tensor(span, shape, dtype)


def _join_chunks(sizes: list[Any], chunks: list[Any]) -> Tensor | Unreadable:
    """Reassemble an array of over 1 GiB, which Flax stores as flat chunks."""
    if isinstance(chunks[0], Unreadable):
        return chunks[0]
    shape, dtype = checked_shape(sizes), chunks[0].dtype
    if sum(chunk.size for chunk in chunks) != math.prod(shape) or any(chunk.dtype != dtype for chunk in chunks):
        raise Damaged(f"the chunks of an array do not add up to the shape {shape}")

    def stream() -> Iterator[Bytes]:
        for chunk in chunks:
            yield from chunk.chunks()

    def load() -> Array:
        values, done = np.empty(math.prod(shape) * dtype.itemsize, np.uint8), 0
        for piece in stream():
            values[done : done + piece.size] = piece
            done += piece.size
        joined: Array = values.view(dtype)
        return joined.reshape(shape)

    return Tensor(shape, dtype, load, stream)

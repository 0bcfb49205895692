"""TensorFlow's dtypes, shapes, slices and tensor messages, shared by all of its formats."""

import itertools
import math
from collections.abc import Callable, Sequence

import numpy as np

from porter.formats import dtypes
from porter.formats.checkpoint import Array, Shape, Tensor, checked_shape
from porter.formats.faults import Damaged, check_repetition
from porter.formats.wire import Message

DTYPES = {
    1: "float32", 2: "float64", 3: "int32", 4: "uint8", 5: "int16", 6: "int8", 8: "complex64", 9: "int64",
    10: "bool", 14: "bfloat16", 17: "uint16", 18: "complex128", 19: "float16", 22: "uint32", 23: "uint64",
    24: "float8_e5m2", 25: "float8_e4m3fn",
}  # fmt: skip
_READ_ONLY = {
    11: "int8", 12: "uint8", 13: "int32", 15: "int16", 16: "uint16", 26: "float8_e4m3fnuz", 28: "float8_e5m2fnuz",
    29: "int4", 30: "uint4",
}  # fmt: skip
STRING, RESOURCE, VARIANT = 7, 20, 21
CONTENT = 4
# The TensorProto field that lists each dtype's values. The smaller integers share field 7.
_FLOAT_FIELDS = {"float32": 5, "float64": 6, "complex64": 9, "complex128": 12}
_INTEGER_FIELDS = {"int64": 10, "bool": 11, "uint32": 16, "uint64": 17}

#: (start, length) on each axis. A length of -1 is the whole axis.
Extents = tuple[tuple[int, int], ...]


def dtype_of(code: int) -> dtypes.DType | None:
    name = DTYPES.get(code) or _READ_ONLY.get(code)
    return dtypes.named(name) if name else None


def unread_kind(code: int) -> str:
    return "TensorFlow variant, which can hold tensors" if code == VARIANT else f"tensor of TensorFlow's dtype {code}"


def shape_of(message: Message) -> Shape:
    return checked_shape(dimension.number(1) for dimension in message.children(2))


def extents_of(message: Message) -> Extents:
    return tuple((extent.number(1), extent.number(2, -1)) for extent in message.children(1))


def values_of(tensor: Message, dtype: dtypes.DType) -> Array:
    """Read the values of a TensorProto as a flat array."""
    name = dtypes.name_of(dtype)
    if CONTENT in tensor.fields:
        return tensor.floats(CONTENT, dtype)
    if name in _FLOAT_FIELDS:
        return tensor.floats(_FLOAT_FIELDS[name], dtype)
    if name in ("float16", "bfloat16"):
        return tensor.integers(13).astype(np.uint16).view(dtype)
    if name.startswith("float8"):
        return tensor.floats(18, dtype)
    return tensor.integers(_INTEGER_FIELDS.get(name, 7)).astype(dtype)


def slice_key(name: bytes, extents: Extents) -> bytes:
    """Build the key under which a slice is stored, in TensorFlow's order-preserving encoding."""
    escaped = b"\xff\0".join(part.replace(b"\0", b"\0\xff") for part in name.split(b"\xff"))
    key = b"\0" + escaped + b"\0\1" + (bytes([1, len(extents)]) if extents else b"\0")
    for value in itertools.chain.from_iterable(extents):
        size = (~value if value < 0 else value).bit_length() // 7 + 1
        key += (value & (1 << 8 * size) - 1 ^ ((1 << size) - 1) << 7 * size).to_bytes(size, "big")
    return key


def assembled(
    name: str, shape: Shape, dtype: dtypes.DType, pieces: Sequence[tuple[Extents, Callable[[], Array]]], stored: int
) -> Tensor:
    """Make a tensor from slices, which must cover it exactly once. `stored` is an upper bound on their bytes."""
    boxes = []
    for extents, _ in pieces:
        if len(extents) != len(shape):
            raise Damaged(f"a slice of {name} has the wrong rank")
        box = tuple(
            slice(start, size if length < 0 else start + length)
            for (start, length), size in zip(extents, shape, strict=True)
        )
        if not all(0 <= part.start <= part.stop <= size for part, size in zip(box, shape, strict=True)):
            raise Damaged(f"a slice of {name} lies outside it")
        boxes.append(box)
    shapes = [tuple(part.stop - part.start for part in box) for box in boxes]
    uncovered = Damaged(f"the slices of {name} do not cover it; one may be missing")
    if sum(map(math.prod, shapes)) != math.prod(shape):
        raise uncovered
    check_repetition(math.prod(shape), stored)

    def load() -> Array:
        if len(pieces) == 1:
            return pieces[0][1]().reshape(shape)
        whole, covered = np.empty(shape, dtype), np.zeros(shape, bool)
        for box, sizes, (_, read) in zip(boxes, shapes, pieces, strict=True):
            whole[box], covered[box] = read().reshape(sizes), True
        if not covered.all():
            raise uncovered
        return whole

    return Tensor(shape, dtype, load)

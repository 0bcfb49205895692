"""GGUF, versions 2 and 3: metadata, a table of tensors, then their aligned data.

The gguf library's reader makes several arrays for each word of a vocabulary, which takes seconds, and has no limits.
"""

import math
import re
import struct
from pathlib import Path
from typing import Any

from porter.formats import dtypes
from porter.formats.checkpoint import Checkpoint, Shape, Tensor, checked_shape, stored_tensor
from porter.formats.companions import companion
from porter.formats.cursor import Cursor
from porter.formats.faults import MAX_NESTING, Damaged, FormatError, OverLimit, Unsupported
from porter.formats.spans import File, Span
from porter.formats.tree import Unreadable, flatten

_DTYPES = {0: "float32", 1: "float16", 24: "int8", 25: "int16", 26: "int32", 27: "int64", 28: "float64", 30: "bfloat16"}
# The name, the values in a block and the bytes in a block.
_QUANTIZED = {
    2: ("Q4_0", 32, 18), 3: ("Q4_1", 32, 20), 6: ("Q5_0", 32, 22), 7: ("Q5_1", 32, 24), 8: ("Q8_0", 32, 34),
    9: ("Q8_1", 32, 36), 10: ("Q2_K", 256, 84), 11: ("Q3_K", 256, 110), 12: ("Q4_K", 256, 144),
    13: ("Q5_K", 256, 176), 14: ("Q6_K", 256, 210), 15: ("Q8_K", 256, 292), 16: ("IQ2_XXS", 256, 66),
    17: ("IQ2_XS", 256, 74), 18: ("IQ3_XXS", 256, 98), 19: ("IQ1_S", 256, 50), 20: ("IQ4_NL", 32, 18),
    21: ("IQ3_S", 256, 110), 22: ("IQ2_S", 256, 82), 23: ("IQ4_XS", 256, 136), 29: ("IQ1_M", 256, 56),
    34: ("TQ1_0", 256, 54), 35: ("TQ2_0", 256, 66), 39: ("MXFP4", 32, 17), 40: ("NVFP4", 64, 36),
    41: ("Q1_0", 128, 18),
}  # fmt: skip
_NUMBERS = {0: "B", 1: "b", 2: "H", 3: "h", 4: "I", 5: "i", 6: "f", 7: "?", 10: "Q", 11: "q", 12: "d"}
_STRING, _LIST = 8, 9
# A vocabulary would flood every listing.
_LONGEST_LIST = 1024
_PART = re.compile(r"(?i)(.*)-\d{5}-of-\d{5}(\.gguf)")


def read(path: Path) -> Checkpoint:
    metadata, tensors = _read_one(path)
    files, count = [path], metadata.get("split.count", 0)
    if count > 1:
        if not (named := _PART.fullmatch(path.name)):
            raise FormatError(f"it is one of {count} parts. Name them as NAME-00001-of-{count:05d}.gguf and so on")
        files = [
            companion(path, f"{named[1]}-{number + 1:05d}-of-{count:05d}{named[2]}", "its part")
            for number in range(count)
        ]
        metadata, tensors = _read_parts(files)
    checkpoint = flatten(tensors)
    # Without a tree, `convert` knows that the metadata lies beside the tensors.
    checkpoint.tree, checkpoint.metadata, checkpoint.files = None, metadata, files
    if count > 1:
        checkpoint.notes.append(f"Read all {count} parts.")
    return checkpoint


def _read_parts(files: list[Path]) -> tuple[dict[str, Any], dict[str, Tensor | Unreadable]]:
    parts = [_read_one(file) for file in files]
    tensors: dict[str, Tensor | Unreadable] = {}
    for number, (metadata, own) in enumerate(parts):
        if metadata.get("split.no") != number or not tensors.keys().isdisjoint(own):
            raise Damaged(f"{files[number].name} is not part {number + 1} of this model")
        tensors |= own
    metadata = parts[0][0]
    if metadata.get("split.tensors.count", len(tensors)) != len(tensors):
        raise Damaged(f"its parts hold {len(tensors)} of {metadata['split.tensors.count']} tensors")
    return metadata, tensors


def _read_one(path: Path) -> tuple[dict[str, Any], dict[str, Tensor | Unreadable]]:
    file = File(path)
    with file.open() as handle:
        cursor = Cursor(file, handle, "<")
        if cursor.take(4) != b"GGUF":
            raise Damaged(f"{path.name} is not a GGUF file")
        version = cursor.number("I")
        if not version & 0xFFFF:  # the only sign of a big-endian file
            cursor.order, version = ">", int.from_bytes(version.to_bytes(4, "little"), "big")
        if version not in (2, 3):
            raise Unsupported(f"it is GGUF version {version}, and porter reads 2 and 3")
        tensor_count, metadata_count = cursor.number("Q"), cursor.number("Q")
        metadata = {_string(cursor): _value(cursor, cursor.number("I"), 0) for _ in cursor.count(metadata_count)}
        table = [_entry(cursor) for _ in cursor.count(tensor_count)]
        alignment = metadata.get("general.alignment", 32)
        if alignment <= 0 or alignment & (alignment - 1):
            raise Damaged(f"its alignment of {alignment} is no power of two")
        start = _aligned(cursor.position, alignment)
    found: dict[str, Tensor | Unreadable] = {}
    end = unclaimed = 0
    for name, shape, code, offset in sorted(table, key=lambda entry: entry[3]):
        size = _size(shape, code)
        if name in found or (size and offset < end):
            raise Damaged(f"{name} is listed twice, or overlaps another tensor")
        if size:
            unclaimed += max(offset - _aligned(end, alignment), 0)
            end = offset + size
        found[name] = _tensor(Span(file, start + offset if size else 0, size), shape, code, cursor.order)
    unclaimed += max(file.size - start - _aligned(end, alignment), 0)
    # A type that is not known has no known size either.
    if unclaimed and all(code in _DTYPES or code in _QUANTIZED for _, _, code, _ in table):
        found[f"{unclaimed:,} bytes of {path.name}"] = Unreadable("data that belongs to no tensor in the table")
    return metadata, found


def _aligned(position: int, alignment: int) -> int:
    return position + -position % alignment


def _string(cursor: Cursor) -> str:
    return cursor.take(cursor.number("Q")).decode(errors="backslashreplace")


def _value(cursor: Cursor, kind: int, depth: int) -> Any:
    if kind in _NUMBERS:
        return cursor.number(_NUMBERS[kind])
    if kind == _STRING:
        return _string(cursor)
    if kind != _LIST:
        raise Damaged(f"its metadata has a value of the unknown type {kind}")
    if depth > MAX_NESTING:
        raise OverLimit(f"its lists are nested more than {MAX_NESTING} deep")
    inner, count = cursor.number("I"), cursor.number("Q")
    if count <= _LONGEST_LIST:
        return [_value(cursor, inner, depth + 1) for _ in cursor.count(count)]
    if inner in _NUMBERS:
        cursor.skip(count * struct.calcsize("<" + _NUMBERS[inner]))
    else:
        for _ in cursor.count(count):
            _value(cursor, inner, depth + 1)
    return f"(a list of {count:,} values, not read)"


def _entry(cursor: Cursor) -> tuple[str, Shape, int, int]:
    name = _string(cursor)
    # The axis that varies fastest comes first.
    sizes = [cursor.number("Q") for _ in cursor.count(cursor.number("I"))]
    return name, checked_shape(reversed(sizes)), cursor.number("I"), cursor.number("Q")


def _size(shape: Shape, code: int) -> int:
    if code in _DTYPES:
        return math.prod(shape) * dtypes.named(_DTYPES[code]).itemsize
    _, values, size = _QUANTIZED.get(code, ("", 1, 0))
    return math.prod(shape) // values * size


def _tensor(span: Span, shape: Shape, code: int, order: str) -> Tensor | Unreadable:
    if code not in _DTYPES:
        return Unreadable(f"quantized tensor of type {_QUANTIZED[code][0] if code in _QUANTIZED else code}")
    dtype = dtypes.named(_DTYPES[code])
    if order == "<":
        return stored_tensor(span, shape, dtype)
    return Tensor(shape, dtype, lambda: span.read().view(f"u{dtype.itemsize}").byteswap().view(dtype).reshape(shape))

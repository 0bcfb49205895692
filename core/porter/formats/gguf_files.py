"""GGUF, versions 2 and 3: metadata, a table of tensors, then their aligned data.

The gguf library's reader makes several arrays for each word of a vocabulary, which takes seconds, and has no limits.
"""

import math
import re
import struct
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NamedTuple

from porter.formats import dtypes
from porter.formats.checkpoint import Checkpoint, Shape, Tensor, checked_shape, stored_tensor
from porter.formats.companions import companion
from porter.formats.cursor import Cursor
from porter.formats.faults import MAX_NESTING, MAX_VALUES, Damaged, FormatError, OverLimit, Unsupported, reading
from porter.formats.gguf_blocks import TYPES, Encoded
from porter.formats.spans import File, Span
from porter.formats.tree import Unreadable, flatten

ARCHITECTURE = "general.architecture"
_NUMBERS = {0: "B", 1: "b", 2: "H", 3: "h", 4: "I", 5: "i", 6: "f", 7: "?", 10: "Q", 11: "q", 12: "d"}
_STRING, _LIST = 8, 9
# A vocabulary would flood every listing.
_LONGEST_LIST = 1024
_PART = re.compile(r"(?i)(.*)-\d{5}-of-\d{5}(\.gguf)")


class KeyValue(NamedTuple):
    """A value in a file's metadata, with the code of its type, and for a list, that of its items."""

    value: Any
    kind: int
    inner: int | None = None


@dataclass(frozen=True)
class Gguf:
    """All that a file holds, as it is stored."""

    keys: Mapping[str, KeyValue]
    tensors: Mapping[str, Encoded]

    def get(self, key: str, default: Any = None) -> Any:
        return self.keys[key].value if key in self.keys else default

    @property
    def architecture(self) -> str:
        return str(self.get(ARCHITECTURE))


class _Stored(NamedTuple):
    span: Span
    shape: Shape
    code: int
    order: str

    def encoded(self) -> Encoded:
        return Encoded(self.shape, TYPES[self.code], self.span.chunks)


class _Header(NamedTuple):
    keys: dict[str, KeyValue]
    places: dict[str, _Stored]
    #: The bytes that belong to no tensor, by what to call them.
    unclaimed: list[str]
    files: list[Path]


def read(path: Path) -> Checkpoint:
    header = _read_all_parts(path, _LONGEST_LIST)
    found: dict[str, Tensor | Unreadable] = {name: _tensor(place) for name, place in header.places.items()}
    found |= dict.fromkeys(header.unclaimed, Unreadable("data that belongs to no tensor in the table"))
    checkpoint = flatten(found)
    # Without a tree, `convert` knows that the metadata lies beside the tensors.
    checkpoint.tree, checkpoint.files, checkpoint.stands_alone = None, header.files, True
    checkpoint.metadata = {key: entry.value for key, entry in header.keys.items()}
    checkpoint.quantized = {
        name: place.encoded().in_float32()
        for name, place in header.places.items()
        if name in checkpoint.unreadable and place.code in TYPES
    }
    if len(header.files) > 1:
        checkpoint.notes.append(f"Read all {len(header.files)} parts.")
    return checkpoint


def contents(path: Path) -> Gguf:
    """Read the whole metadata, with the vocabulary, for a file that is to be run."""
    with reading(path):
        header = _read_all_parts(path, MAX_VALUES)
        if ARCHITECTURE not in header.keys:
            raise FormatError(f"it has no {ARCHITECTURE}, so it holds no model. Name a model's file")
        for name, place in header.places.items():
            if place.order != "<":
                raise Unsupported("it is big-endian, and this machine cannot run it")
            if place.code not in TYPES:
                raise FormatError(f"{name} has the type {place.code}, which porter does not know. Use another type")
            if not place.shape or not math.prod(place.shape) or place.shape[-1] % TYPES[place.code].values:
                raise Damaged(f"{name} has the shape {place.shape}, which its type cannot have")
    return Gguf(header.keys, {name: place.encoded() for name, place in header.places.items()})


def _read_all_parts(path: Path, longest_list: int) -> _Header:
    header = _read_one(path, longest_list)
    count = header.keys["split.count"].value if "split.count" in header.keys else 0
    if count <= 1:
        return header
    if not (named := _PART.fullmatch(path.name)):
        raise FormatError(f"it is one of {count} parts. Name them as NAME-00001-of-{count:05d}.gguf and so on")
    files = [
        companion(path, f"{named[1]}-{number + 1:05d}-of-{count:05d}{named[2]}", "its part") for number in range(count)
    ]
    parts = [_read_one(file, longest_list) for file in files]
    places: dict[str, _Stored] = {}
    for number, part in enumerate(parts):
        is_in_place = "split.no" in part.keys and part.keys["split.no"].value == number
        if not is_in_place or not places.keys().isdisjoint(part.places):
            raise Damaged(f"{files[number].name} is not part {number + 1} of this model")
        places |= part.places
    total = parts[0].keys.get("split.tensors.count")
    if total and total.value != len(places):
        raise Damaged(f"its parts hold {len(places)} of {total.value} tensors")
    return _Header(parts[0].keys, places, [name for part in parts for name in part.unclaimed], files)


def _read_one(path: Path, longest_list: int) -> _Header:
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
        tensor_count, key_count = cursor.number("Q"), cursor.number("Q")
        keys = {_string(cursor): _value(cursor, cursor.number("I"), longest_list) for _ in cursor.count(key_count)}
        table = [_table_row(cursor) for _ in cursor.count(tensor_count)]
        alignment = keys["general.alignment"].value if "general.alignment" in keys else 32
        if alignment <= 0 or alignment & (alignment - 1):
            raise Damaged(f"its alignment of {alignment} is no power of two")
        start = _aligned(cursor.position, alignment)
    places: dict[str, _Stored] = {}
    end = unclaimed = 0
    for name, shape, code, offset in sorted(table, key=lambda row: row[3]):
        size = math.prod(shape) // TYPES[code].values * TYPES[code].size if code in TYPES else 0
        if name in places or (size and offset < end):
            raise Damaged(f"{name} is listed twice, or overlaps another tensor")
        if size:
            unclaimed += max(offset - _aligned(end, alignment), 0)
            end = offset + size
        places[name] = _Stored(Span(file, start + offset if size else 0, size), shape, code, cursor.order)
    unclaimed += max(file.size - start - _aligned(end, alignment), 0)
    # A type that is not known has no known size either.
    has_unclaimed = unclaimed and all(code in TYPES for _, _, code, _ in table)
    return _Header(keys, places, [f"{unclaimed:,} bytes of {path.name}"] if has_unclaimed else [], [path])


def _aligned(position: int, alignment: int) -> int:
    return position + -position % alignment


def _string(cursor: Cursor) -> str:
    return cursor.take(cursor.number("Q")).decode(errors="backslashreplace")


def _value(cursor: Cursor, kind: int, longest_list: int, depth: int = 0) -> KeyValue:
    if kind in _NUMBERS:
        return KeyValue(cursor.number(_NUMBERS[kind]), kind)
    if kind == _STRING:
        return KeyValue(_string(cursor), kind)
    if kind != _LIST:
        raise Damaged(f"its metadata has a value of the unknown type {kind}")
    if depth > MAX_NESTING:
        raise OverLimit(f"its lists are nested more than {MAX_NESTING} deep")
    inner, count = cursor.number("I"), cursor.number("Q")
    if count <= longest_list:
        return KeyValue(
            [_value(cursor, inner, longest_list, depth + 1).value for _ in cursor.count(count)], kind, inner
        )
    if inner in _NUMBERS:
        cursor.skip(count * struct.calcsize("<" + _NUMBERS[inner]))
    else:
        for _ in cursor.count(count):
            _value(cursor, inner, longest_list, depth + 1)
    return KeyValue(f"(a list of {count:,} values, not read)", _STRING)


def _table_row(cursor: Cursor) -> tuple[str, Shape, int, int]:
    name = _string(cursor)
    # The axis that varies fastest comes first.
    sizes = [cursor.number("Q") for _ in cursor.count(cursor.number("I"))]
    return name, checked_shape(reversed(sizes)), cursor.number("I"), cursor.number("Q")


def _tensor(place: _Stored) -> Tensor | Unreadable:
    span, shape, code, order = place
    if code not in TYPES or not TYPES[code].dtype:
        return Unreadable(f"quantized tensor of type {TYPES[code].name if code in TYPES else code}")
    dtype = dtypes.named(TYPES[code].dtype)
    if order == "<":
        return stored_tensor(span, shape, dtype)
    return Tensor(shape, dtype, lambda: span.read().view(f"u{dtype.itemsize}").byteswap().view(dtype).reshape(shape))

"""Protocol buffers at the wire level, so that tensors inside a message can stay in the file."""

import mmap
import re
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import numpy as np

from porter.formats.checkpoint import Array
from porter.formats.faults import MAX_VALUES, Damaged, OverLimit, Truncated
from porter.formats.spans import File, Span


def varint(data: Any, position: int) -> tuple[int, int]:
    """Decode the varint at `position`, and return it with the position after it."""
    if position < len(data) and (byte := data[position]) < 0x80:
        return byte, position + 1  # most numbers take one byte
    value = 0
    for shift in range(0, 70, 7):
        if position >= len(data):
            raise Truncated("it ends in the middle of a number")
        byte, position = data[position], position + 1
        value |= (byte & 0x7F) << shift
        if byte < 0x80:
            return value & (1 << 64) - 1, position
    raise Damaged("it holds a number of more than 64 bits")


def signed(value: int) -> int:
    return value - (1 << 64) if value >= 1 << 63 else value


def _varints(data: bytes) -> Array:
    raw = np.frombuffer(data, np.uint8)
    ends = np.flatnonzero(raw < 0x80)
    lengths = np.diff(ends, prepend=-1)
    if raw.size and (raw[-1] >= 0x80 or lengths.max() > 10):
        raise Damaged("a list of numbers is corrupt")
    values = np.zeros(ends.size, np.uint64)
    for place in range(int(lengths.max(initial=0))):
        longer = lengths > place
        values[longer] |= (raw[(ends - lengths + 1)[longer] + place] & 0x7F).astype(np.uint64) << np.uint64(7 * place)
    return values


class Message:
    """A parsed protobuf message. `fields` maps each field's number to its values: integers, or slices of `data`."""

    __slots__ = ("data", "fields", "place")

    def __init__(self, data: Any, place: slice | None = None) -> None:
        self.data, self.place = data, place or slice(0, len(data))
        self.fields: dict[int, list[Any]] = {}
        position, end = self.place.start, self.place.stop
        for _ in range(MAX_VALUES):
            if position >= end:
                break
            key, position = varint(data, position)
            value: Any
            if key < 8 or key & 7 not in (0, 1, 2, 5):
                raise Damaged("a protobuf field is corrupt")
            if key & 7 == 0:
                value, position = varint(data, position)
            else:
                size, position = varint(data, position) if key & 7 == 2 else (8 if key & 7 == 1 else 4, position)
                value = slice(position, position := position + size)
            self.fields.setdefault(key >> 3, []).append(value)
        else:
            raise OverLimit(f"a message has more than {MAX_VALUES:,} fields")
        if position > end:
            raise Truncated("a field runs past its end") if place is None else Damaged("a field is too long")

    def number(self, field: int, default: int = 0) -> int:
        value = self.fields.get(field, [default])[-1]
        return int.from_bytes(self.data[value], "little") if isinstance(value, slice) else signed(value)

    def raw(self, field: int) -> bytes:
        return bytes(self.data[self._places(field)[-1]]) if field in self.fields else b""

    def text(self, field: int) -> str:
        return self.raw(field).decode(errors="backslashreplace")

    def _places(self, field: int) -> list[slice]:
        places = self.fields.get(field, [])
        if not all(isinstance(place, slice) for place in places):
            raise Damaged("a protobuf field has the wrong type")
        return places

    def children(self, field: int, containing: re.Pattern[bytes] | None = None) -> Iterator["Message"]:
        """Parse a repeated message field. Children whose bytes do not match `containing` are skipped unparsed."""
        places = self._places(field)
        if containing:
            places = [place for place in places if containing.search(self.data, place.start, place.stop)]
        return (Message(self.data, place) for place in places)

    def child(self, field: int) -> "Message":
        return Message(self.data, self._places(field)[-1] if field in self.fields else slice(0, 0))

    def integers(self, field: int) -> Array:
        """Read a repeated field of varints, packed or not."""
        values = self.fields.get(field, [])
        if values and isinstance(values[0], slice):
            return _varints(b"".join(self.data[place] for place in self._places(field))).view(np.int64)
        return np.array(values, np.uint64).view(np.int64)

    def floats(self, field: int, dtype: Any) -> Array:
        return np.frombuffer(bytearray().join(self.data[place] for place in self._places(field)), dtype)

    def span(self, file: File, field: int | None = None) -> Span:
        """Locate the message, or one of its fields, in `file`. `data` must be that whole file."""
        place = self.place if field is None else self._places(field)[-1]
        return Span(file, place.start, place.stop - place.start)


@contextmanager
def mapped(file: File) -> Iterator[Message]:
    with file.open() as handle, mmap.mmap(handle.fileno(), 0, access=mmap.ACCESS_READ) as data:
        yield Message(data)


def encode_varint(value: int) -> bytes:
    groups = [value >> shift & 0x7F for shift in range(0, max(value.bit_length(), 1), 7)]
    return bytes([group | 0x80 for group in groups[:-1]] + groups[-1:])


def encode(field: int, value: int | bytes) -> bytes:
    if isinstance(value, int):
        return encode_varint(field << 3) + encode_varint(value)
    return encode_varint(field << 3 | 2) + encode_varint(len(value)) + value

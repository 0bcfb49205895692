"""The sorted string table, from LevelDB, that holds TensorFlow's indexes and V1 checkpoints."""

import bisect
import struct
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any

import google_crc32c

from porter.formats.faults import MAX_HEADER_BYTES, Damaged, OverLimit
from porter.formats.spans import File, Span
from porter.formats.wire import encode_varint, varint

_MAGIC = struct.pack("<Q", 0xDB4775248B80FB57)
_FOOTER = 48
_MASK_DELTA = 0xA282EAD8
_BLOCK_BYTES = 256 << 10
# Snappy's longest copy makes 64 bytes of 3.
_SNAPPY_EXPANSION = 32


def crc32c(data: Any, running: int = 0) -> int:
    return int(google_crc32c.extend(running, bytes(data)))


def masked(crc: int) -> int:
    return ((crc >> 15 | crc << 17) + _MASK_DELTA) & 0xFFFFFFFF


def unmasked(stored: int) -> int:
    rotated = (stored - _MASK_DELTA) & 0xFFFFFFFF
    return (rotated >> 17 | rotated << 15) & 0xFFFFFFFF


def is_table(path: Path) -> bool:
    file = File(path)
    return file.size >= _FOOTER and Span(file, file.size - 8, 8).peek(8) == _MAGIC


class SortedTable:
    def __init__(self, path: Path) -> None:
        self.file = File(path)
        footer = Span(self.file, self.file.size - _FOOTER, _FOOTER).peek(_FOOTER)
        after_metaindex = varint(footer, varint(footer, 0)[1])[1]
        index = self._block(footer[after_metaindex:])
        self._last_keys, self._handles = list(index), list(index.values())
        self._cached: tuple[int, dict[bytes, memoryview]] = (-1, {})

    def _block(self, handle: Any) -> dict[bytes, memoryview]:
        offset, position = varint(handle, 0)
        size = varint(handle, position)[0]
        if offset + size + 5 > self.file.size:
            raise Damaged("a block of its table lies outside the file")
        stored = Span(self.file, offset, size + 5).read().data
        if masked(crc32c(stored[:-4])) != int.from_bytes(stored[-4:], "little"):
            raise Damaged("the checksum of a block of its table does not match")
        return dict(_entries(_decompress_snappy(stored[:size]) if stored[size] else stored[:size]))

    def items(self) -> Iterator[tuple[bytes, memoryview]]:
        if len(set(map(bytes, self._handles))) != len(self._handles):
            raise Damaged("its table lists a block twice")
        for handle in self._handles:
            yield from self._block(handle).items()

    def get(self, key: bytes) -> memoryview | None:
        number = bisect.bisect_left(self._last_keys, key)
        if number == len(self._handles):
            return None
        cached = self._cached
        if cached[0] != number:
            cached = self._cached = (number, self._block(self._handles[number]))
        return cached[1].get(key)


def _decompress_snappy(packed: memoryview) -> memoryview:
    import cramjam

    if varint(packed, 0)[0] > _SNAPPY_EXPANSION * len(packed):
        raise Damaged("a compressed block claims an impossible size")
    try:
        return memoryview(bytes(cramjam.snappy.decompress_raw(bytes(packed))))
    except cramjam.DecompressionError:
        raise Damaged("a compressed block is corrupt") from None


def _entries(block: memoryview) -> Iterator[tuple[bytes, memoryview]]:
    end = len(block) - 4 * (int.from_bytes(block[-4:], "little") + 1)
    position, key, key_bytes = 0, b"", 0
    while position < end:
        shared, position = varint(block, position)
        fresh, position = varint(block, position)
        size, position = varint(block, position)
        if shared > len(key) or position + fresh + size > end:
            raise Damaged("an entry of its table is corrupt")
        key = key[:shared] + block[position : position + fresh]
        if (key_bytes := key_bytes + len(key)) > MAX_HEADER_BYTES:
            raise OverLimit("the names in its table are too long")
        position += fresh + size
        yield key, block[position - size : position]


def write_table(path: Path, items: Iterable[tuple[bytes, bytes]]) -> None:
    """Write a table of keys and values. `items` must be sorted by key."""
    with path.open("wb") as file:

        def block(entries: list[tuple[bytes, bytes]]) -> bytes:
            data, restarts = bytearray(), []
            for key, value in entries:
                restarts.append(len(data))
                data += b"\0" + encode_varint(len(key)) + encode_varint(len(value)) + key + value
            restarts = restarts or [0]
            data += struct.pack(f"<{len(restarts) + 1}I", *restarts, len(restarts))
            handle = encode_varint(file.tell()) + encode_varint(len(data))
            data += b"\0"  # not compressed
            file.write(data + struct.pack("<I", masked(crc32c(data))))
            return handle

        index, pending, size = [], [], 0
        for key, value in items:
            pending.append((key, value))
            if (size := size + len(key) + len(value)) >= _BLOCK_BYTES:
                index.append((key, block(pending)))
                pending, size = [], 0
        if pending:
            index.append((pending[-1][0], block(pending)))
        file.write((block([]) + block(index)).ljust(_FOOTER - 8, b"\0") + _MAGIC)

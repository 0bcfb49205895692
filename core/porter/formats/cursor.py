"""Step through a header that is mixed with data, leaving the data in the file."""

import struct
from typing import IO, Any

from porter.formats.faults import MAX_VALUES, OverLimit, Truncated, check_header_size
from porter.formats.spans import File, Span


class Cursor:
    def __init__(self, file: File, handle: IO[bytes], order: str) -> None:
        """`order` is the byte order, as `struct` writes it."""
        self.file, self._handle, self.order = file, handle, order
        self._values = 0

    @property
    def position(self) -> int:
        return self._handle.tell()

    def take(self, size: int) -> bytes:
        check_header_size(size, "a string")
        data = self._handle.read(size)
        if len(data) != size:
            raise Truncated("it ends in the middle of a value")
        return data

    def number(self, code: str) -> Any:
        layout = self.order + code
        return struct.unpack(layout, self.take(struct.calcsize(layout)))[0]

    def skip(self, size: int) -> Span:
        span = Span(self.file, self.position, size)
        self._handle.seek(size, 1)
        return span

    def count(self, values: int) -> range:
        """Return `range(values)`, after checking that the file could hold that many values."""
        if values > self.file.size - self.position:
            raise Truncated(f"it ends before the {values:,} values that it announces")
        self._values += values
        if self._values > MAX_VALUES:
            raise OverLimit(f"it has more than {MAX_VALUES:,} values")
        return range(values)

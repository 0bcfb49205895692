"""Byte ranges of files, read on demand and verified against their checksums."""

import io
import os
import shutil
import weakref
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import IO, Any

import numpy as np
from numpy.typing import NDArray

from porter.formats.faults import Changed, Damaged, Truncated, reading

CHUNK_BYTES = 4 << 20
Bytes = NDArray[np.uint8]


@dataclass(frozen=True, slots=True)
class Checksum:
    extend: Callable[[Any, int], int]
    expected: int
    of: str

    def require(self, found: int) -> None:
        if found != self.expected:
            raise Damaged(f"the checksum of {self.of} does not match")


class File:
    """A file as it was when the checkpoint was opened. It holds no handle between reads."""

    def __init__(self, path: Path) -> None:
        status = path.stat()
        self.path, self.size, self._modified = path, status.st_size, status.st_mtime_ns
        self._absolute = path.absolute()

    @classmethod
    def spooled(cls, write: Callable[[Path], object]) -> "File":
        """Create a temporary file by calling `write`. It is deleted once no span refers to it."""
        import tempfile

        folder = tempfile.mkdtemp(prefix="porter-")
        try:
            write(Path(folder, "data"))
            file = cls(Path(folder, "data"))
        except BaseException:
            shutil.rmtree(folder, ignore_errors=True)
            raise
        weakref.finalize(file, shutil.rmtree, folder, ignore_errors=True)
        return file

    def open(self) -> io.BufferedReader:
        handle = self._absolute.open("rb")
        if self.has_changed(handle):
            handle.close()
            raise Changed
        return handle

    def has_changed(self, handle: IO[bytes]) -> bool:
        status = os.fstat(handle.fileno())
        return (status.st_size, status.st_mtime_ns) != (self.size, self._modified)

    def whole(self) -> "Span":
        return Span(self, 0, self.size)


class Span:
    """A contiguous range of bytes in a file."""

    __slots__ = ("_checksum", "file", "offset", "size")

    def __init__(self, file: File, offset: int, size: int, checksum: Checksum | None = None) -> None:
        if offset < 0 or size < 0:
            raise Damaged("it holds a negative size or offset")
        if offset + size > file.size:
            raise Truncated(f"{file.path.name} has {file.size:,} bytes, but its data ends at {offset + size:,}")
        self.file, self.offset, self.size, self._checksum = file, offset, size, checksum

    def chunks(self, start: int = 0, size: int | None = None) -> Iterator[Bytes]:
        """Yield some or all of the bytes. The checksum is verified by the time that the iterator ends."""
        size = self.size - start if size is None else size
        return self._stream(start, size, None)

    def read(self, start: int = 0, size: int | None = None) -> Bytes:
        size = self.size - start if size is None else size
        self._require(start, size)
        whole = np.empty(size, np.uint8)
        for _ in self._stream(start, size, whole):
            pass
        return whole

    def peek(self, size: int) -> bytes:
        """Read the first bytes without verifying the checksum."""
        with self.file.open() as handle:
            handle.seek(self.offset)
            return handle.read(min(size, self.size))

    def plain(self) -> "Span":
        """Verify the checksum, and return an uncompressed span that can be read directly at `file` and `offset`."""
        if self._checksum:
            for _ in self.chunks():
                pass
        return self

    def _require(self, start: int, size: int) -> None:
        if start < 0 or size < 0 or start + size > self.size:
            raise Damaged(f"a tensor needs {start + size:,} bytes where {self.size:,} are stored")

    def _stream(self, start: int, size: int, into: Bytes | None) -> Iterator[Bytes]:
        with reading(self.file.path):
            self._require(start, size)
            # A checksum covers the whole span. Many small reads of one span verify it only once.
            checksum = self._checksum if start + size == self.size and start <= 1 << 16 else None
            if not checksum:
                self.plain()
            with self.file.open() as handle:
                handle.seek(self.offset + (0 if checksum else start))
                running = checksum.extend(handle.read(start), 0) if checksum else 0
                for chunk in read_chunks(handle, size, into):
                    if checksum:
                        running = checksum.extend(chunk, running)
                    if self.file.has_changed(handle):
                        raise Changed
                    yield chunk
            if checksum:
                checksum.require(running)
                self._checksum = None


def read_chunks(handle: IO[bytes], size: int, into: Bytes | None) -> Iterator[Bytes]:
    for done in range(0, size, CHUNK_BYTES):
        count = min(CHUNK_BYTES, size - done)
        chunk = np.empty(count, np.uint8) if into is None else into[done : done + count]
        if handle.readinto(chunk.data) != count:  # type: ignore[attr-defined]
            raise Truncated("its data ends early")
        yield chunk


def write_chunks(path: Path, chunks: Iterable[Bytes]) -> None:
    with path.open("wb") as handle:
        for chunk in chunks:
            handle.write(chunk.data)

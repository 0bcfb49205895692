"""Zip archives as lazy, checksummed spans, and a streaming writer for them."""

import io
import struct
import zipfile
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import IO, Any

import numpy as np
from zlib_ng import zlib_ng

from porter.formats.faults import (
    MAX_EXPANSION,
    Damaged,
    FormatError,
    OverLimit,
    Truncated,
    Unsupported,
    check_header_size,
    most_parsed,
    reading,
)
from porter.formats.spans import CHUNK_BYTES, Bytes, Checksum, File, Span, write_chunks
from porter.support.errors import PorterError

_LOCAL_HEADER = struct.Struct("<4s22xHH")
_ALIGNMENT = 64


def is_zip(head: bytes) -> bool:
    return head.startswith((b"PK\x03\x04", b"PK\x05\x06"))


class _MemberFile(io.RawIOBase):
    """A file-like view of a span in an open file."""

    def __init__(self, handle: IO[bytes], span: Span) -> None:
        self._handle, self._span, self._position = handle, span, 0

    def seek(self, offset: int, whence: int = 0) -> int:
        position = offset + (0, self._position, self._span.size)[whence]
        if position < 0:
            raise OSError("an offset lies before the start of the archive")
        self._position = position
        return position

    def read(self, size: int = -1) -> bytes:
        left = max(self._span.size - self._position, 0)
        self._handle.seek(self._span.offset + self._position)
        data = self._handle.read(left if size < 0 else min(size, left))
        self._position += len(data)
        return data


def _listing(handle: Any) -> list[zipfile.ZipInfo]:
    if not zipfile.is_zipfile(handle):
        raise Truncated("the zip archive has lost its end")
    with zipfile.ZipFile(handle) as archive:
        listing = archive.infolist()
    # zipfile reads the last of several archives, and passes over the others.
    if (first := min((member.header_offset for member in listing), default=0)) >= 22:
        handle.seek(first - 22)
        if handle.read(4) == b"PK\x05\x06":
            raise FormatError(
                "it holds several archives in a row, as a .distcp file of torch.distributed.checkpoint does. "
                "Name the checkpoint's folder"
            )
    return [member for member in listing if member.file_size or not member.filename.endswith("/")]


def member_names(path: Path, head: bytes) -> list[str]:
    if not is_zip(head):
        return []
    with path.open("rb") as handle:
        return [member.filename.replace("\\", "/") for member in _listing(handle)]


def members(path: Path) -> dict[str, Span]:
    return members_within(File(path).whole())


def members_within(span: Span) -> dict[str, Span]:
    """List the members of an archive, which may be part of a larger file."""
    if isinstance(span, _Deflated):
        span = span.plain()
    file, found = span.file, {}
    with file.open() as opened:
        handle: Any = opened if span.size == file.size else _MemberFile(opened, span)
        listing = _listing(handle)
        # torch can be told to skip checksums, and then writes zeros for all of them.
        checksummed = any(member.CRC for member in listing)
        for member in listing:
            name = member.filename.replace("\\", "/")
            handle.seek(max(member.header_offset, 0))
            magic, name_size, extra_size = _LOCAL_HEADER.unpack(handle.read(_LOCAL_HEADER.size))
            local_name = handle.read(name_size).decode("utf-8" if member.flag_bits & 0x800 else "cp437")
            if magic != b"PK\x03\x04" or local_name != member.orig_filename or name in found:
                raise Damaged(f"the zip directory's entry for {name} is wrong")
            if member.flag_bits & 1:
                raise Unsupported("the archive is encrypted")
            start = span.offset + handle.tell() + extra_size
            checksum = Checksum(zlib_ng.crc32, member.CRC, name) if checksummed else None
            if member.compress_type == zipfile.ZIP_STORED:
                found[name] = Span(file, start, member.file_size, checksum)
            elif member.compress_type == zipfile.ZIP_DEFLATED:
                found[name] = _Deflated(Span(file, start, member.compress_size), member.file_size, checksum)
            else:
                raise Unsupported(f"{name} is compressed by a method other than deflate")
        _require_all_listed(handle, span.size, len(listing))
    return found


def _require_all_listed(handle: Any, size: int, files: int) -> None:
    """Check the stored member count. zipfile ignores it, so a corrupt directory could hide members."""
    handle.seek(max(size - 22, 0))
    end = handle.read(22)
    count = int.from_bytes(end[10:12], "little")
    if end.startswith(b"PK\x05\x06") and count != 0xFFFF and count != files & 0xFFFF:
        with zipfile.ZipFile(handle) as archive:
            if count != len(archive.infolist()) & 0xFFFF:
                raise Damaged("the zip directory lists fewer members than it should")


def read_header(span: Span, name: str) -> bytes:
    """Read a small member into memory, and refuse one that is too large."""
    check_header_size(span.size, name)
    if span.size > most_parsed(span.file.size):
        raise OverLimit(f"{name} inflates to {span.size:,} bytes")
    return span.read().tobytes()


class _Deflated(Span):
    __slots__ = ("_packed", "_unpacked")

    def __init__(self, packed: Span, size: int, checksum: Checksum | None) -> None:
        if size > MAX_EXPANSION * packed.size:
            raise Damaged(f"a member claims to inflate from {packed.size:,} bytes to {size:,}")
        self.file, self.offset, self.size, self._checksum = packed.file, 0, size, checksum
        self._packed = packed
        self._unpacked: Span | None = None

    def peek(self, size: int) -> bytes:
        return self._inflate(zlib_ng.decompressobj(-15), self._packed.peek(2 * size + 1024), size)

    def plain(self) -> Span:
        if self._unpacked is None:
            self._unpacked = File.spooled(lambda path: write_chunks(path, self.chunks())).whole()
        return self._unpacked

    @staticmethod
    def _inflate(inflater: Any, data: Any, most: int) -> bytes:
        try:
            return inflater.decompress(data, most)  # type: ignore[no-any-return]
        except zlib_ng.error:  # type: ignore[misc]
            raise Damaged("its compressed data is corrupt") from None

    def _inflated(self) -> Iterator[bytes]:
        inflater, total, running = zlib_ng.decompressobj(-15), 0, 0
        for packed in self._packed.chunks():
            pending: Any = packed.data
            while total <= self.size and (piece := self._inflate(inflater, pending, CHUNK_BYTES)):
                total, running = total + len(piece), zlib_ng.crc32(piece, running)
                pending = inflater.unconsumed_tail
                if total <= self.size:
                    yield piece
        if total != self.size:
            raise Damaged("its compressed data has the wrong length")
        if self._checksum:
            self._checksum.require(running)

    def _stream(self, start: int, size: int, into: Bytes | None) -> Iterator[Bytes]:
        with reading(self.file.path):
            self._require(start, size)
            if start + size != self.size or start > 1 << 16:
                yield from self.plain()._stream(start, size, into)
                return
            pending, done = bytearray(), -start
            for piece in self._inflated():
                pending += piece[max(-done, 0) :]
                done += len(piece)
                # Chunks hold whole elements, whatever the dtype.
                count = len(pending) if done == size else len(pending) // 16 * 16
                chunk = np.frombuffer(pending[:count], np.uint8)
                if into is not None and count:
                    into[done - len(pending) : done - len(pending) + count] = chunk
                del pending[:count]
                yield chunk


def write_zip(path: Path, contents: Iterable[tuple[str, int, Iterable[Any]]]) -> None:
    """Store (name, size, chunks) members, aligned so that readers can map them."""
    with path.open("wb") as handle, zipfile.ZipFile(handle, "w") as archive:
        for name, size, chunks in contents:
            if "\0" in name or "\\" in name or len(name.encode()) > 0xFFFF:
                raise PorterError(f"a zip archive cannot hold the name {name[:200]!r}. Choose another format.")
            member = zipfile.ZipInfo(name)
            member.external_attr = 0o644 << 16
            large = size * 1.05 > zipfile.ZIP64_LIMIT
            used = handle.tell() + _LOCAL_HEADER.size + len(name.encode()) + 4 + (20 if large else 0)
            padding = -used % _ALIGNMENT
            member.extra = struct.pack("<2sH", b"FB", padding) + bytes(padding)
            with archive.open(member, "w", force_zip64=large) as out:
                for chunk in chunks:
                    out.write(memoryview(chunk))
            member.extra = b""

"""Append byte ranges of other files to a file, as fast as the system can copy."""

import contextlib
import io
import os

from porter.formats.spans import Span

_PIECE = 32 << 20


class Copier:
    def __init__(self, file: io.FileIO) -> None:
        self._file = file
        self._end = self._drained = 0

    def append(self, span: Span, alignment: int) -> int:
        """Append the span's bytes at the next aligned offset, and return that offset."""
        offset = self._end + -self._end % alignment
        self._file.seek(offset)
        done = self._in_kernel(span)
        if done < span.size:
            for chunk in span.chunks(done):
                rest = memoryview(chunk.data)
                while rest:
                    rest = rest[self._file.write(rest) :]
                self._drain()
        # Opening it again notices a source that changed meanwhile.
        span.file.open().close()
        self._end = offset + span.size
        return offset

    def _in_kernel(self, span: Span) -> int:
        """Copy with `copy_file_range`, and return the number of bytes copied.

        Errors are ignored: the caller writes the rest, and meets any real fault again.
        """
        done = 0
        if hasattr(os, "copy_file_range"):
            with span.file.open() as source, contextlib.suppress(OSError):
                while done < span.size:
                    count = min(_PIECE, span.size - done)
                    copied = os.copy_file_range(source.fileno(), self._file.fileno(), count, span.offset + done)
                    if not copied:
                        break
                    done += copied
                    self._drain()
        return done

    def _drain(self) -> None:
        """Start writing to the disk now, so that the final flush has little to wait for."""
        position = self._file.tell()
        if position - self._drained >= _PIECE and hasattr(os, "posix_fadvise"):
            with contextlib.suppress(OSError):
                os.posix_fadvise(self._file.fileno(), 0, position, os.POSIX_FADV_DONTNEED)
            self._drained = position

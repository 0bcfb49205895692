"""Write large files while their next piece is still being read and checked."""

import contextlib
import io
import os
from collections.abc import Iterable, Iterator
from contextvars import ContextVar
from pathlib import Path
from typing import Any

_WORTH_A_THREAD = 1 << 20
_DRAIN_EVERY = 16 << 20
_digests: ContextVar[dict[Path, str] | None] = ContextVar("digests", default=None)


class _Draining(io.FileIO):
    """A file that asks the system to flush as it is written, so that the final sync has little left to do."""

    _waiting = 0

    def write(self, data: Any, /) -> int:
        count = super().write(data)
        self._waiting += count
        if self._waiting >= _DRAIN_EVERY and hasattr(os, "posix_fadvise"):
            self._waiting = 0
            with contextlib.suppress(OSError):
                os.posix_fadvise(self.fileno(), 0, 0, os.POSIX_FADV_DONTNEED)
        return count


@contextlib.contextmanager
def hashing_into(digests: dict[Path, str]) -> Iterator[None]:
    """Record the SHA-256 of each file that `write_pieces` writes, which saves reading it back."""
    token = _digests.set(digests)
    try:
        yield
    finally:
        _digests.reset(token)


def write_pieces(path: Path, pieces: Iterable[Any]) -> None:
    """Write buffers to a file, holding at most two at a time. A buffer must not change once it is yielded."""
    import hashlib
    from concurrent.futures import Future, ThreadPoolExecutor

    digests, digest = _digests.get(), hashlib.sha256()
    with io.BufferedWriter(_Draining(path, "w")) as file, ThreadPoolExecutor(1) as background:

        def put(piece: Any) -> None:
            file.write(piece)
            if digests is not None:
                digest.update(piece)

        pending: Future[None] | None = None
        for piece in pieces:
            if pending:
                pending.result()
            if memoryview(piece).nbytes >= _WORTH_A_THREAD:
                pending = background.submit(put, piece)
            else:
                pending = None
                put(piece)
        if pending:
            pending.result()
    if digests is not None:
        digests[path] = digest.hexdigest()

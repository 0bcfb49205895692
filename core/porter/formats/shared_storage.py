"""Read a storage once for all the strided views of it."""

from collections import Counter

from porter.formats.spans import Bytes, Span

# Storages that wait for more of their views. The one in use is kept whatever its size.
_KEPT_BYTES = 256 << 20
# The three slices of a fused projection are not worth holding memory for.
_MOST_PASSES = 4


class SharedStorages:
    """Caches storages that many views share.

    A column view spans its whole matrix, so reading each column separately would take quadratic time.
    """

    def __init__(self) -> None:
        self._views: Counter[Span] = Counter()
        self._reach: Counter[Span] = Counter()
        # Each cached storage's bytes and its number of remaining reads, least recently used first.
        self._kept: dict[Span, tuple[Bytes, int]] = {}

    def expect(self, span: Span, size: int) -> None:
        self._views[span] += 1
        self._reach[span] += size

    def read(self, span: Span, start: int, size: int) -> Bytes:
        """Read part of a storage. The caller must not modify the result."""
        if self._reach[span] <= _MOST_PASSES * span.size:
            return span.read(start, size)
        kept = self._kept.pop(span, None)
        if kept is None:
            self._make_room(span.size)
            kept = span.read(), self._views[span]
        whole, reads = kept
        if reads > 1:
            self._kept[span] = whole, reads - 1
        return whole[start : start + size]

    def _make_room(self, size: int) -> None:
        size += sum(span.size for span in list(self._kept))
        for span in list(self._kept):
            if size <= _KEPT_BYTES:
                break
            self._kept.pop(span, None)
            size -= span.size

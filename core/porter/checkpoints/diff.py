"""How two checkpoints differ, whatever their formats."""

import math
from collections.abc import Iterator
from typing import Any

import numpy as np

from porter.checkpoints.inspect import blocks
from porter.formats import dtypes
from porter.formats.checkpoint import Array, Checkpoint
from porter.formats.dtypes import readable
from porter.formats.faults import reading
from porter.support.errors import PorterError, some

_PIECE = 1 << 18


def diff(first: Checkpoint, second: Checkpoint, tolerance: float | None = None) -> dict[str, Any]:
    """With a tolerance, a tensor whose relative error is within it counts as the same, in any dtype."""
    for checkpoint in (first, second):
        if checkpoint.unreadable:
            raise PorterError(
                f"{checkpoint.path} holds tensors that cannot be compared: {some(list(checkpoint.unreadable))}."
            )
    ours, theirs = _comparable_names(first, second)
    shared = [name for name in ours if name in theirs]
    changed = [
        {"name": name, **change}
        for name in shared
        if (change := _change(first, ours[name], second, theirs[name]))
        if tolerance is None or change["error"] is None or change["error"] > tolerance
    ]
    only_a, only_b = [name for name in ours if name not in theirs], [name for name in theirs if name not in ours]
    metadata = [
        name
        for name in first.metadata | second.metadata
        if repr(first.metadata.get(name)) != repr(second.metadata.get(name))
    ]
    return {
        "passed": bool(shared) and not (changed or only_a or only_b),
        "same": len(shared) - len(changed),
        "changed": changed,
        "only_a": only_a,
        "only_b": only_b,
        "metadata_changed": [name for name in metadata if name not in ("porter", "format")],
    }


def _comparable_names(first: Checkpoint, second: Checkpoint) -> tuple[dict[str, str], dict[str, str]]:
    """Keras stores one model under other names in each of its formats, so there the real ones are used."""
    stored = [{name: name for name in one} for one in (first, second)]
    real = [{one.real_names.get(name, name): name for name in one} for one in (first, second)]
    unique = all(len(one) == len(other) for one, other in zip(real, stored, strict=True))
    chosen = real if unique and len(real[0].keys() & real[1]) > len(stored[0].keys() & stored[1]) else stored
    return chosen[0], chosen[1]


def _pieces(checkpoint: Checkpoint, name: str) -> Iterator[Array]:
    """The flat values, cut at the same places whatever the dtype and the format."""
    with reading(checkpoint.path):
        pending = np.empty(0, checkpoint.tensors[name].dtype)
        for block in blocks(checkpoint.tensors[name]):
            pending = np.concatenate([pending, block]) if pending.size else block
            while pending.size >= _PIECE:
                yield pending[:_PIECE]
                pending = pending[_PIECE:]
        yield pending


def _change(first: Checkpoint, name: str, second: Checkpoint, other_name: str) -> dict[str, Any] | None:
    pair = first.tensors[name], second.tensors[other_name]
    shapes, kinds = [one.shape for one in pair], [dtypes.name_of(one.dtype) for one in pair]
    change = {"shapes": shapes, "dtypes": kinds, "count": None, "error": None, "max_abs": None}
    if shapes[0] != shapes[1]:
        return change

    def pairs() -> Iterator[tuple[Array, Array]]:
        return zip(_pieces(first, name), _pieces(second, other_name), strict=True)

    if kinds[0] == kinds[1] and all(np.array_equal(a.view(np.uint8), b.view(np.uint8)) for a, b in pairs()):
        return None
    count, largest, distance, norm = 0, 0.0, 0.0, 0.0
    for one, other in pairs():
        with np.errstate(all="ignore"):
            a, b = readable(one), readable(other)
            # A NaN or an infinity that both sides have, as in an attention mask, is no difference.
            differs, wide = (a != b) & ((a == a) | (b == b)), a.astype(np.result_type(a, b, np.float64))
            gaps = np.abs(wide[differs] - b[differs])
            distance = math.hypot(distance, np.linalg.norm(gaps))
            norm = math.hypot(norm, np.linalg.norm(wide[np.isfinite(wide)]))
        count, largest = count + int(differs.sum()), float(np.max(gaps, initial=largest))
    error = (distance / norm if 0 < norm < math.inf else math.inf) if count else 0.0
    sizes = {key: value if math.isfinite(value) else None for key, value in (("error", error), ("max_abs", largest))}
    return change | {"count": count, **sizes}

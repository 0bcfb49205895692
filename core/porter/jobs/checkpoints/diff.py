"""How two checkpoints differ, whatever their formats."""

import collections
import math
import re
from collections.abc import Iterator
from typing import TypedDict

import numpy as np

from porter.formats import dtypes
from porter.formats.checkpoint import Array, Checkpoint, Shape
from porter.formats.dtypes import readable
from porter.formats.faults import reading
from porter.jobs.checkpoints.inspect import blocks
from porter.support.errors import PorterError, some

_PIECE = 1 << 18
# Whether a recurrent layer's cell has a scope in the name, and which, depends on the format and the version.
_CELL = re.compile(r"/(#cell|(lstm|gru|simple_rnn|conv_lstm)_cell(_\d+)?)(?=/[^/]+$)")


class Change(TypedDict):
    name: str
    shapes: list[Shape]
    dtypes: list[str]
    #: How many values differ. None if the shapes do.
    count: int | None
    #: The relative L2 error and the largest gap. None also if not finite.
    error: float | None
    max_abs: float | None


class CheckpointDifference(TypedDict):
    """What `porter diff --json` prints."""

    passed: bool
    same: int
    changed: list[Change]
    only_a: list[str]
    only_b: list[str]
    metadata_changed: list[str]


def diff(first: Checkpoint, second: Checkpoint, tolerance: float | None = None) -> CheckpointDifference:
    """Compare tensor by tensor. With a tolerance, a relative error within it counts as the same, in any dtype."""
    for checkpoint in (first, second):
        if checkpoint.unreadable:
            raise PorterError(
                f"{checkpoint.path} holds tensors that cannot be compared: {some(list(checkpoint.unreadable))}."
            )
    ours, theirs = _comparable_names(first, second)
    shared = [name for name in ours if name in theirs]
    changed = []
    for name in shared:
        change = _change(name, first, ours[name], second, theirs[name])
        if change and not _is_tolerated(change, tolerance):
            changed.append(change)
    only_a = [name for name in ours if name not in theirs]
    only_b = [name for name in theirs if name not in ours]
    return CheckpointDifference(
        passed=bool(shared) and not (changed or only_a or only_b),
        same=len(shared) - len(changed),
        changed=changed,
        only_a=only_a,
        only_b=only_b,
        metadata_changed=_changed_metadata(first, second),
    )


def _is_tolerated(change: Change, tolerance: float | None) -> bool:
    return tolerance is not None and change["error"] is not None and change["error"] <= tolerance


def _changed_metadata(first: Checkpoint, second: Checkpoint) -> list[str]:
    names = [name for name in first.metadata | second.metadata if name not in ("porter", "format")]
    return [name for name in names if repr(first.metadata.get(name)) != repr(second.metadata.get(name))]


def _comparable_names(first: Checkpoint, second: Checkpoint) -> tuple[dict[str, str], dict[str, str]]:
    """Map the names to compare by to the stored ones. Keras's formats store other names, so use the model's there."""
    ours, theirs = _by_real_name(first), _by_real_name(second)
    ours, theirs = _with_roles(ours, first, theirs, second), _with_roles(theirs, second, ours, first)
    if len(ours.keys() & theirs.keys()) > len(first.tensors.keys() & second.tensors.keys()):
        return ours, theirs
    return {name: name for name in first}, {name: name for name in second}


def _by_real_name(checkpoint: Checkpoint) -> dict[str, str]:
    """Map the model's names to the stored ones. Tensors that would share a name keep their stored ones."""
    real = {name: name for name in checkpoint}
    real |= {name: _CELL.sub("", own) for name, own in checkpoint.real_names.items() if name in checkpoint}
    uses = collections.Counter(real.values())
    return {own if uses[own] == 1 and own not in checkpoint else name: name for name, own in real.items()}


def _with_roles(ours: dict[str, str], first: Checkpoint, theirs: dict[str, str], second: Checkpoint) -> dict[str, str]:
    """Rename a tensor known only by position, as `norm/0`, after the other file's one unpaired tensor of its shape."""
    our_rest, their_rest = _unpaired(ours, first, theirs), _unpaired(theirs, second, ours)
    renamed = {}
    for (layer, shape), roles in our_rest.items():
        others = their_rest.get((layer, shape), [])
        if len(roles) == len(others) == 1 and _stands_for(roles[0], others[0]):
            renamed[f"{layer}/{roles[0]}"] = f"{layer}/{others[0]}"
    # Only a real name is a position. A stored name that ends in a number is just that.
    return {name if name == stored else renamed.get(name, name): stored for name, stored in ours.items()}


def _stands_for(role: str, other: str) -> bool:
    # Keras 3 renamed the kernel of a depthwise convolution.
    return (role.isdigit() and not other.isdigit()) or (role, other) == ("depthwise_kernel", "kernel")


def _unpaired(
    ours: dict[str, str], checkpoint: Checkpoint, theirs: dict[str, str]
) -> dict[tuple[str, Shape], list[str]]:
    """Group the roles (kernel, bias) that the other file lacks by layer and shape."""
    roles = collections.defaultdict(list)
    for name in ours.keys() - theirs.keys():
        layer, _, role = name.rpartition("/")
        roles[layer, checkpoint.tensors[ours[name]].shape].append(role)
    return roles


def _pieces(checkpoint: Checkpoint, name: str) -> Iterator[Array]:
    """Yield the flat values in pieces of a fixed length, whatever the dtype and the format."""
    with reading(checkpoint.path):
        pending = np.empty(0, checkpoint.tensors[name].dtype)
        for block in blocks(checkpoint.tensors[name]):
            pending = np.concatenate([pending, block]) if pending.size else block
            while pending.size >= _PIECE:
                yield pending[:_PIECE]
                pending = pending[_PIECE:]
        yield pending


def _change(name: str, first: Checkpoint, first_name: str, second: Checkpoint, second_name: str) -> Change | None:
    pair = first.tensors[first_name], second.tensors[second_name]
    shapes = [tensor.shape for tensor in pair]
    kinds = [dtypes.name_of(tensor.dtype) for tensor in pair]
    if shapes[0] != shapes[1]:
        return Change(name=name, shapes=shapes, dtypes=kinds, count=None, error=None, max_abs=None)

    def pairs() -> Iterator[tuple[Array, Array]]:
        return zip(_pieces(first, first_name), _pieces(second, second_name), strict=True)

    if kinds[0] == kinds[1] and all(np.array_equal(a.view(np.uint8), b.view(np.uint8)) for a, b in pairs()):
        return None
    count, error, largest = _differences(pairs())
    return Change(name=name, shapes=shapes, dtypes=kinds, count=count, error=_finite(error), max_abs=_finite(largest))


def _differences(pairs: Iterator[tuple[Array, Array]]) -> tuple[int, float, float]:
    """Return the number of differing values, the relative L2 error and the largest absolute difference."""
    count = 0
    largest = distance = norm = 0.0
    for ours, theirs in pairs:
        with np.errstate(all="ignore"):
            a, b = readable(ours), readable(theirs)
            # A NaN or an infinity that both sides have, as in an attention mask, is no difference.
            differs = (a != b) & ((a == a) | (b == b))
            wide = a.astype(np.result_type(a, b, np.float64))
            gaps = np.abs(wide[differs] - b[differs])
            distance = math.hypot(distance, np.linalg.norm(gaps))
            norm = math.hypot(norm, np.linalg.norm(wide[np.isfinite(wide)]))
        count += int(differs.sum())
        largest = float(np.max(gaps, initial=largest))
    if not count:
        return 0, 0.0, largest
    error = distance / norm if 0 < norm < math.inf else math.inf
    return count, error, largest


def _finite(value: float) -> float | None:
    return value if math.isfinite(value) else None

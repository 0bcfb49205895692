"""Recover the rotary embedding (RoPE) of a query or key by comparing its first head before and after."""

from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np

from porter.diagnosis.alignment import common_name
from porter.diagnosis.attention.core import Operand, factor
from porter.running.trace import Call
from porter.support.arrays import Array
from porter.verdict.measure import relative_error

PAIRS, HALVES = "interleaved pairs", "halves"
_CLOSE = 1e-4


@dataclass(frozen=True)
class Turn:
    #: The layer whose output is rotated, and the first head of that output, as (positions, channels).
    origin: Call
    before: Array
    scale: float
    #: PAIRS or HALVES, or empty if there is no rotation.
    form: str = ""
    #: The angles, as (positions, pairs of channels).
    angles: Array | None = None

    @property
    def rates(self) -> Array:
        """The frequency of each pair of channels: the angle from one position to the next."""
        assert self.angles is not None
        return np.asarray(np.angle(np.exp(1j * np.diff(self.angles, axis=0)).sum(0)))

    @property
    def is_steady(self) -> bool:
        """Whether the angles grow by the same amount at every position, so that `rates` describes them."""
        assert self.angles is not None
        steps = np.exp(1j * np.diff(self.angles, axis=0))
        return bool(np.abs(steps - np.exp(1j * self.rates)).max(initial=0) <= 100 * _CLOSE)


def _first_heads(values: Array, length: int, width: int) -> Iterator[Array]:
    """Yield the candidates for the first head, from a projection (perhaps a fused one) or a tensor split into heads."""
    if values.dtype.kind != "f" or not values.size or values.size % (length * width):
        return
    for row in dict.fromkeys([values.shape[-1], int(np.prod(values.shape[-2:]))]):
        if row % width == 0 and values.size % (length * row) == 0:
            yield from np.split(values.reshape(-1, length, row)[0].astype(np.float64), row // width, axis=1)


def as_complex(head: Array, form: str, turned: int) -> Array:
    real, imaginary = (head[:, 0:turned:2], head[:, 1:turned:2]) if form == PAIRS else np.split(head[:, :turned], 2, 1)
    return np.asarray(real + 1j * imaginary)


def _fit_rotation(origin: Call, before: Array, after: Array) -> Turn | None:
    scale, error = factor(np.linalg.norm(before, axis=1), np.linalg.norm(after, axis=1))
    if error > _CLOSE:
        return None
    after = after / scale
    if relative_error(before, after) <= _CLOSE:
        return Turn(origin, before, scale)
    for turned in range(before.shape[1] // 2 * 2, 0, -2):
        if turned < before.shape[1] and relative_error(before[:, turned:], after[:, turned:]) > _CLOSE:
            break
        for form in (HALVES, PAIRS):
            start, end = as_complex(before, form, turned), as_complex(after, form, turned)
            if relative_error(np.abs(start), np.abs(end)) <= _CLOSE:
                angles = np.angle(end * start.conj())
                moving = int(np.flatnonzero(np.abs(angles).max(0) > 1e-6).max(initial=0)) + 1
                return Turn(origin, before, scale, form, angles[:, :moving] if form == PAIRS else angles)
    return None


def _is_no_projection(call: Call) -> bool:
    """Having weights does not make one, since a graph stores its tables of angles as weights too."""
    return not call.weights or common_name(call) not in ("matmul", "convolution")


def turn_of(operand: Operand) -> Turn | None:
    """Find the earliest value of which the operand is a rotation, and return that rotation."""
    after = operand.heads[0]
    found = None
    for call in [operand.call, *operand.call.ancestors(_is_no_projection)]:
        heads = (head for values in call.outputs for head in _first_heads(values, *after.shape))
        turn = next(filter(None, (_fit_rotation(call, head, after) for head in heads)), None)
        # The walk meets the halves that were exchanged for the rotation late, and they are a rotation too.
        is_later = found is not None and turn is not None and found.origin in call.ancestors(_is_no_projection)
        if turn and not is_later and (not found or not found.form or turn.form):
            found = turn
    return found


def base_of(rates: Array) -> float | None:
    """Return the RoPE base (theta), or None if the frequencies are not a geometric series."""
    if len(rates) < 2 or not rates[1] / rates[0] > 0:
        return None
    step = float(rates[1] / rates[0])
    is_geometric = np.allclose(rates, rates[0] * step ** np.arange(len(rates)), 2e-2, 2e-6)
    return float(f"{step ** -len(rates):.3g}") if is_geometric else None

"""Put back what each tensor of a lossy model was before it was rounded.

Any values will do that round to the stored ones. If the model is right with those, it is a right model, rounded.
"""

import itertools
from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np

from porter.proof.lossy.originals import Original, Originals
from porter.running.rounding import Expansion, RoundedWeight
from porter.support.arrays import MASKED, Array
from porter.verdict.measure import relative_error
from porter.verdict.standard import Standard

# A tensor of which this share is in place has no other layout or scale: the rest of it is wrong.
_MOSTLY = 0.9


@dataclass(frozen=True)
class Unaccounted:
    """A tensor that is the rounding of nothing that porter found, or of several things."""

    weight: RoundedWeight
    #: What it resembles most, if anything, and how many steps each value lies from that.
    guess: Original | None = None
    steps_off: Array | None = None
    #: Whether the guess is one of several that round to it.
    is_ambiguous: bool = False

    @property
    def most_steps_off(self) -> float:
        return 0.0 if self.steps_off is None else float(np.nan_to_num(self.steps_off, nan=np.inf).max())

    def is_partly_wrong(self, standard: Standard) -> bool:
        if self.steps_off is None or self.is_ambiguous:
            return False
        is_in_place = (self.steps_off <= standard.most_steps).mean() >= _MOSTLY
        return bool(is_in_place and self.most_steps_off > standard.gross_steps)


def restore(expansion: Expansion, originals: Originals, standard: Standard) -> list[Unaccounted]:
    """Give the expansion the original of each tensor that has one, and return the others."""
    return [
        left for weight in expansion.weights() if (left := _Restorer(weight, originals, standard).restore(expansion))
    ]


def _is_plain(values: Array) -> bool:
    """Whether the values are such as 1, 6, 0.125 or a mask's, which were very likely not rounded."""
    mantissas, _ = np.frexp(np.where(np.abs(values) < -MASKED, values, 0))
    return bool(((16 * mantissas == np.rint(16 * mantissas)) | (values == np.rint(values))).all())


class _Restorer:
    def __init__(self, weight: RoundedWeight, originals: Originals, standard: Standard) -> None:
        self._weight, self._values = weight, weight.values
        self._originals, self._standard = originals, standard

    def _rounds_to_it(self, original: Original) -> bool:
        if not (self._weight.steps_from(original.values) <= self._standard.most_steps).all():
            return False
        # Integers that resolve almost nothing are the rounding of almost anything.
        is_matrix = np.squeeze(self._values).ndim > 1 and original.values.any()
        return not is_matrix or relative_error(original.values, self._values) <= self._standard.most_weight_error

    def restore(self, expansion: Expansion) -> Unaccounted | None:
        weight, values = self._weight, self._values
        if not values.size:
            return None
        namesake = self._originals.namesake(weight.name, values)
        if namesake and self._rounds_to_it(namesake):
            expansion.put(weight.name, namesake.values)
            return None
        nearest = list(self._originals.nearest(values)) if values.size > 1 else []
        if fitting := list(filter(self._rounds_to_it, nearest)) or self._as_number():
            expansion.put(weight.name, fitting[0].values)
            same = self._standard.negligible
            is_clear = all(np.allclose(fitting[0].values, other.values, same, 0) for other in fitting[1:])
            return None if is_clear else Unaccounted(weight, fitting[0], is_ambiguous=True)
        if _is_plain(values):
            return None
        fused = list(self._originals.fused(values))
        guesses = [guess for guess in [*nearest[:1], *fused] if guess.is_likely]
        guess = min(guesses, key=lambda guess: relative_error(guess.values, values), default=namesake)
        left = Unaccounted(weight, guess, weight.steps_from(guess.values) if guess else None)
        if not left.is_partly_wrong(self._standard) and values.size > 1:
            others = itertools.chain(fused, self._originals.reordered(values))
            if original := next(filter(self._rounds_to_it, others), None):
                expansion.put(weight.name, original.values)
                return None
        return left

    def _as_number(self) -> list[Original]:
        """The numbers that round to a tensor of equal values, from the likeliest group that has any."""
        if self._values.min() != self._values.max():
            return []
        stored = float(self._values.flat[0])
        for number, group in enumerate(self._groups(stored)):
            near = sorted(group, key=lambda candidate: abs(candidate - stored))[:2]
            candidates = [Original(f"{value:g}", np.full(self._values.shape, value, np.float32)) for value in near]
            if fitting := list(filter(self._rounds_to_it, candidates)):
                return fitting[:1] if near[0] == stored else fitting
            if not number and _is_plain(self._values):
                break
        return []

    def _groups(self, stored: float) -> Iterator[list[float]]:
        for group in self._originals.numbers:
            yield [number if stored >= 0 else -abs(number) for number in group if abs(number) < 1e38]
        yield [float(f"{stored:.2g}")]

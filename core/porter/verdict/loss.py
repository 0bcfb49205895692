"""What a lossy target loses. These are figures for the user, and decide no verdict unless nothing is left."""

import math
import re
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from porter.running.rounding import Precision
from porter.support.arrays import Array
from porter.verdict.measure import is_softmax, log_probabilities, log_softmax
from porter.verdict.pair import Pair

# Rows are measured this many values at a time, since a vocabulary's logits are large in float64.
_BLOCK = 1 << 22


@dataclass(frozen=True)
class LayerLoss:
    name: str
    #: The relative L2 error of its output, and what that is when the exact layer gets the same input.
    error: float
    added: float
    #: The share of its values that lie outside the range that the target can store.
    saturated: float = 0.0


@dataclass(frozen=True)
class Loss:
    precision: Precision
    #: The relative L2 error of the outputs, on the given inputs. Of several outputs, the worst counts.
    error: float
    #: The share of rows that keep their largest entry, for logits, probabilities or one row of scores for each sample.
    top1_agreement: float | None = None
    #: The mean KL divergence of the target's distributions from the source's, for logits or probabilities.
    kl: float | None = None
    #: From the input to the output, on the first batch.
    layers: Sequence[LayerLoss] = ()

    def worst_layers(self, count: int) -> list[LayerLoss]:
        return sorted((layer for layer in self.layers if layer.added), key=lambda layer: -layer.added)[:count]

    def to_json(self) -> dict[str, Any]:
        def finite(fields: dict[str, Any]) -> dict[str, Any]:
            return {name: None if value != value or value == math.inf else value for name, value in fields.items()}

        return finite(vars(self)) | {
            "precision": self.precision.value,
            "layers": [finite(vars(layer)) for layer in self.layers],
        }


class LossMeter:
    """Adds up the outputs of several batches."""

    def __init__(self) -> None:
        #: For each output, the sums of the squares of its errors and of its values.
        self._squares: dict[str, Array] = {}
        self._rows = self._same_top = self._distributions = 0
        self._kl = 0.0

    def add(self, outputs: Sequence[Pair]) -> None:
        is_scored = False
        for pair in outputs:
            expected, actual = pair.expected, pair.actual
            # Outputs whose shapes depend on their values, as boxes do, may differ in number by rounding alone.
            if expected is None or actual is None or expected.shape != actual.shape or expected.dtype.kind != "f":
                continue
            with np.errstate(all="ignore"):
                counted = ~(np.isinf(expected) & (expected == actual))
                squares = [np.square(side[counted], dtype=np.float64).sum() for side in (actual - expected, expected)]
                self._squares[pair.name] = self._squares.get(pair.name, 0) + np.array(squares)
                is_scored = is_scored or self._add_scores(pair.name, expected, actual)

    def _add_scores(self, name: str, expected: Array, actual: Array) -> bool:
        """Count the output's rows if they are scores for classes, and say whether they are."""
        if expected.ndim < 2 or expected.shape[-1] < 2:
            return False
        rows = [side.reshape(-1, side.shape[-1]) for side in (expected, actual)]
        are_probabilities, are_logits = is_softmax(rows[0]), bool(re.search("(?i)logit", name)) and expected.ndim < 4
        if not (are_probabilities or are_logits or (expected.ndim == 2 and not re.search("(?i)pool|embed", name))):
            return False
        self._rows += len(rows[0])
        self._same_top += int((rows[0].argmax(1) == rows[1].argmax(1)).sum())
        if are_probabilities or are_logits:
            self._distributions += len(rows[0])
            for parts in zip(*(np.array_split(side, 1 + side.size // _BLOCK) for side in rows), strict=True):
                theirs, ours = (log_probabilities(part) if are_probabilities else log_softmax(part) for part in parts)
                self._kl += float((np.exp(theirs) * (theirs - ours)).sum())
        return True

    def loss(self, precision: Precision, layers: Sequence[LayerLoss]) -> Loss:
        errors = [math.sqrt(gap / size) if size else math.inf for gap, size in self._squares.values() if gap]
        return Loss(
            precision,
            error=max((math.inf if math.isnan(error) else error for error in errors), default=0.0),
            top1_agreement=self._same_top / self._rows if self._rows else None,
            kl=max(self._kl / self._distributions, 0) if self._distributions else None,
            layers=layers,
        )

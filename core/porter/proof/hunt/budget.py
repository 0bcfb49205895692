"""How much a hunt may try. It counts work and not time, so that a verdict does not depend on the machine."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

from porter.declare.inputs.batch import Batch
from porter.running.survey import Work
from porter.support.arrays import listed
from porter.support.errors import PorterError

#: Each model may do the work of this many runs on the first batch, and at least this many multiply-adds.
RUNS, LEAST_WORK = 16, 1e11
# What other work costs on a processor, in multiply-adds. An output is judged in float64, slice by slice.
_OPERATION, _VALUE, _WEIGHT, _OUTPUT = 2e6, 30, 20, 300
# The most attention scores in one tensor: 512 MiB of float32.
_MOST_SCORES = 1 << 27
# The most values that a trace of every layer may hold: 2 GiB of float32.
_MOST_TRACED = 1 << 29
# A run whose operations are all kept and replayed is unfused, and holds its scores so many times.
_COPIES = 64
# A guess may take this share of the budget.
_CHEAP = 1 / 16
_USUAL_HEADS = 16


def factor_for(budget: float, *, only_given_inputs: bool) -> float:
    """The user's two options as one number. With 0, a proof tries no derived inputs."""
    if not 0 < budget < math.inf:
        raise PorterError(f"the budget must be a number above 0, such as 10, not {budget}.")
    return 0 if only_given_inputs else budget


def _cost(work: Work) -> float:
    memory = _VALUE * work.values + _WEIGHT * work.weights + _OUTPUT * work.outputs
    return _OPERATION * work.operations + work.multiply_adds + memory


def size_of(batch: Batch) -> int:
    return sum(values.size for values in listed(batch.inputs))


def scaled(work: Work, factor: float) -> Work:
    """The work for more samples, which take the same operations and weights."""
    return Work(work.operations, *(factor * part for part in work[1:]))._replace(weights=work.weights)


class Measured(NamedTuple):
    """The work for one sample of this many steps."""

    length: int
    work: Work


def extrapolated(short: Measured, long: Measured, length: int) -> Work:
    """Continue two measurements of one model: with a line, or with a parabola where the growth is faster."""

    def at(first: float, second: float, *, may_curve: bool) -> float:
        on_line = second + max(second - first, 0) * (length - long.length) / (long.length - short.length)
        curvature = (second / long.length - first / short.length) / (long.length - short.length)
        on_parabola = length * (second / long.length + curvature * (length - long.length))
        return max(on_line, on_parabola if may_curve else 0, 0)

    parts = zip(Work._fields, short.work, long.work, strict=True)
    work = Work(*(at(first, second, may_curve=name != "operations") for name, first, second in parts))
    # Its largest attention may be over another input, which does not grow.
    has_grown = long.work.scores > short.work.scores
    scores = long.work.scores * (length / long.length) ** 2 if has_grown else _USUAL_HEADS * length**2
    return work._replace(scores=max(scores, long.work.scores) if long.work.scores else 0)


def in_proportion(work: Work, growth: float) -> Work:
    """Continue one measurement, for inputs that grow by this factor. Only the scores grow faster."""
    return scaled(work, growth)._replace(scores=work.scores * growth**2)


@dataclass
class Budget:
    factor: float
    #: For one model, with a factor of 1.
    unit: float
    #: Whether every run keeps the values of all its operations.
    keeps_values: bool = False
    spent: float = 0

    @classmethod
    def beside(cls, first_batch: Sequence[Work], factor: float, *, keeps_values: bool = False) -> "Budget":
        return cls(factor, max(LEAST_WORK, RUNS * _mean_cost(first_batch)), keeps_values)

    def factor_needed(self, works: Sequence[Work]) -> float:
        """The factor with which a run of each model would still be affordable."""
        by_memory = max(work.scores for work in works) / _MOST_SCORES
        if self.keeps_values:
            by_memory = max(by_memory, max(work.values + _COPIES * work.scores for work in works) / _MOST_TRACED)
        return max((self.spent + _mean_cost(works)) / self.unit, by_memory)

    def affords(self, works: Sequence[Work]) -> bool:
        return self.factor_needed(works) <= self.factor

    def is_cheap(self, works: Sequence[Work]) -> bool:
        return self.affords(works) and _mean_cost(works) <= _CHEAP * self.factor * LEAST_WORK

    def spend(self, works: Sequence[Work]) -> None:
        self.spent += _mean_cost(works)


def _mean_cost(works: Sequence[Work]) -> float:
    return sum(map(_cost, works)) / len(works)


def can_be_traced(works: Sequence[Work]) -> bool:
    return all(work.values <= _MOST_TRACED for work in works)

"""The two sides' values at one probe, and what a standard makes of them."""

import math
from dataclasses import dataclass
from enum import Enum, auto
from functools import cached_property

from porter.support.arrays import Array
from porter.verdict.measure import output_error, relative_error

#: A probe's name, and the source's own name for it.
Key = tuple[str, str]


class Failure(Enum):
    """The ways in which a pair can fail to agree."""

    #: One side gave no value.
    MISSING = auto()
    NON_FINITE = auto()
    #: The values differ, and no further run could excuse that.
    DIFFERENT = auto()
    #: The values differ by more than the noise that has been measured so far.
    ABOVE_NOISE = auto()
    #: Rounding moves the values so far that a fault would not show.
    INCONCLUSIVE = auto()


@dataclass(frozen=True)
class Judgement:
    #: None if the pair agrees.
    failure: Failure | None = None
    #: What the error alone does not say.
    note: str = ""
    #: The error divided by the noise, where that was measured.
    ratio: float | None = None

    @property
    def passed(self) -> bool:
        return self.failure is None


@dataclass(frozen=True)
class Pair:
    """One probe's values on both sides, in one layout. None stands for a value that a side did not give."""

    name: str
    #: Each side's own name for the probe.
    source: str
    target: str
    expected: Array | None
    actual: Array | None
    output: bool = False
    #: An advisory pair locates a difference that other pairs have shown. It cannot fail a proof by itself.
    advisory: bool = False
    #: How far each value moves when the inputs and weights move by one unit in the last place.
    noise: Array | None = None
    #: The relative rounding of long sums and far positions, which the noise does not show.
    rounding: float = 0.0
    #: The absolute rounding of a runtime's own kernels, which moves small values as far as large ones.
    kernel_gap: float = 0.0
    #: The relative rounding that small steps of the input showed in the source, where that was measured.
    jitter: float = 0.0
    #: For an advisory pair of which one side was not kept in memory: its error.
    known_error: float | None = None

    @property
    def key(self) -> Key:
        return self.name, self.source

    @cached_property
    def error(self) -> float:
        if self.expected is None or self.actual is None:
            return math.inf if self.known_error is None else self.known_error
        return (output_error if self.output else relative_error)(self.expected, self.actual)

    @cached_property
    def judgements(self) -> dict[object, Judgement]:
        """Each standard's judgement is kept, since judging a large output takes as long as computing it."""
        return {}

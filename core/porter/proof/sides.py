"""The three parts of any proof: an oracle, a target, and the probes that pair what the two give."""

from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from enum import Enum, auto
from typing import Protocol, TypeVar

from porter.declare.inputs.batch import Batch
from porter.declare.inputs.derived import Variants
from porter.running.runner import Runner
from porter.running.worker import Pending
from porter.support.arrays import Inputs
from porter.verdict.report import Report
from porter.verdict.standard import Pair
from porter.verdict.tally import Tally

Seen = TypeVar("Seen", covariant=True)
Expected = TypeVar("Expected", contravariant=True)
Actual = TypeVar("Actual", contravariant=True)


class Look(Enum):
    #: A plain run, as the user will make it.
    OUTPUTS = auto()
    #: The inner probes too. The target's outputs still come from a plain run.
    INSIDE = auto()


class Side(Protocol[Seen]):
    def start(self, batch: Batch, look: Look) -> Pending[Seen]:
        """Begin a run. Call the result to wait for it."""


class Oracle(Side[Seen], Protocol):
    """What a target is judged against."""

    #: The inputs that it is asked about.
    batches: Iterator[Batch]
    notes: list[str]

    @property
    def is_live(self) -> bool:
        """Whether it can answer for other inputs than those."""


class Probes(Protocol[Expected, Actual]):
    #: Whether every batch is compared inside. Otherwise the first is, and any whose outputs differ.
    always_inside: bool

    def pairs(self, expected: Expected, actual: Actual, look: Look) -> list[Pair]:
        """In the order of execution."""

    def derived(self, batch: Batch) -> Iterable[Variants]:
        """Further inputs on which to look for trouble."""

    def varied(self, blank: Batch) -> Iterable[Variants]:
        """Inputs that can show what this one cannot."""

    def conclude(self, tally: Tally) -> Report:
        """The verdict, with what these probes did not cover."""


@dataclass(frozen=True)
class Witness:
    """A model that computes what the target should, and what it is fed."""

    runner: Runner
    inputs: Inputs

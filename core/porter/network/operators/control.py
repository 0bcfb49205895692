"""Operators that run other networks, which are their step's `bodies`."""

from dataclasses import dataclass

from porter.network.steps import Operator


@dataclass(frozen=True)
class Nested(Operator):
    """A model within a model."""


@dataclass(frozen=True)
class Conditional(Operator):
    """Its first input says whether the first body runs or the second. The others are the inputs of both, in turn."""


@dataclass(frozen=True)
class Scan(Operator):
    """A body runs once for each element along the first axis of some sequences.

    The inputs are the sequences, the states, and whatever else the body reads. The body gives the next states, and
    then what is stacked.
    """

    sequences: int
    states: int
    #: Whether the source may stop before the sequences end.
    may_end_early: bool = False


@dataclass(frozen=True)
class While(Operator):
    """A body runs for as long as its first state is true. Inputs and results are as for a `Scan` of no sequences."""

    states: int

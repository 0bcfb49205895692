"""The inputs of one run."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from enum import Enum, auto
from typing import Self

from porter.support.arrays import Array, Inputs, each


class CallOrder(Enum):
    """Which call of a model a run observes."""

    FIRST = auto()
    #: A call after another, with whatever state the model kept from that one.
    SECOND = auto()
    #: A call with the state of the first, but with the next random numbers.
    REDRAWN = auto()


@dataclass(frozen=True, eq=False)
class Batch:
    case: str
    #: With a plugin, they are in the canonical layout. Without one, they are as the source takes them.
    inputs: Inputs
    #: A name for each sample, if they are the user's.
    samples: Sequence[str] = ()
    #: What a loader's `preprocess` turns into these inputs.
    raw: Array | None = None
    #: The target's own inputs, if the user gave any.
    target_inputs: Inputs | None = None
    #: If not 0, the seed with which a side moves its inputs and weights by one unit in the last place.
    nudge: int = 0
    order: CallOrder = CallOrder.FIRST
    #: By sample and position, what a derived mask hides. The outputs there mean nothing.
    padding: Array | None = None

    def changed(self, change: Callable[[Array], Array]) -> Self:
        """Give a copy in which every array of both sides is changed."""
        own = None if self.target_inputs is None else each(change, self.target_inputs)
        return replace(self, inputs=each(change, self.inputs), raw=None, target_inputs=own)

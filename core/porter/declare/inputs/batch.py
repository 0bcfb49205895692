"""The inputs of one run."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from enum import Enum, auto
from typing import NamedTuple, Self

from porter.support.arrays import Array, Inputs, each


class CallOrder(Enum):
    """Which call of a model a run observes."""

    FIRST = auto()
    #: A call after another, with whatever state the model kept from that one.
    SECOND = auto()
    #: A call with the state of the first, but with the next random numbers.
    REDRAWN = auto()
    #: A decoder's calls for one token after another, from its cache. A model that has none makes its usual call.
    STEPPED = auto()


class Drive(NamedTuple):
    """A layer that both models have, with its output amplified so that what follows gets larger values."""

    gain: float
    #: Each side's names for the weights to multiply.
    source_weights: tuple[str, ...]
    target_weights: tuple[str, ...]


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
    drive: Drive | None = None

    def changed(self, change: Callable[[Array], Array]) -> Self:
        """Give a copy in which every array of both sides is changed."""
        own = None if self.target_inputs is None else each(change, self.target_inputs)
        return replace(self, inputs=each(change, self.inputs), raw=None, target_inputs=own)

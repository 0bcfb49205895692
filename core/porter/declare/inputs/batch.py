"""The inputs of one run."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import Self

from porter.support.arrays import Array, Inputs, each


@dataclass(frozen=True, eq=False)
class Batch:
    case: str
    #: In the canonical layout. Where there is no plugin, as the source takes them.
    inputs: Inputs
    #: A name for each sample, if they are the user's.
    samples: Sequence[str] = ()
    #: What a loader's `preprocess` turns into these inputs.
    raw: Array | None = None
    #: The target's own inputs, if the user gave any.
    target_inputs: Inputs | None = None
    #: If not 0, the seed with which a side moves its inputs and weights by one unit in the last place.
    nudge: int = 0
    #: It is the second call of a model, which may have kept something from the first.
    is_second_call: bool = False
    #: By sample and position, what a derived mask hides. The outputs there mean nothing.
    padding: Array | None = None

    def changed(self, change: Callable[[Array], Array]) -> Self:
        """With every array of both sides changed."""
        own = None if self.target_inputs is None else each(change, self.target_inputs)
        return replace(self, inputs=each(change, self.inputs), raw=None, target_inputs=own)

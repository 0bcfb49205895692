"""One thing for the hunt to try, and what came of it."""

from collections.abc import Sequence
from dataclasses import dataclass, field

from porter.declare.inputs.batch import Batch


@dataclass(eq=False)
class Lead:
    #: What it exercises, in the words of the verdict.
    topic: str
    #: Alternatives. The first that both models run on is judged.
    variants: Sequence[Batch]
    #: Nothing says that the source takes such an input, so its refusal is not worth a word.
    is_guess: bool = False
    #: The target must run on it, even if it declares nothing.
    is_required: bool = False
    #: The variants that the target may refuse whatever it declares, since the source was not trained for them.
    untrained: Sequence[Batch] = ()
    #: It is a real input only if the source's mask hides padding on the left.
    pads_left: bool = False
    #: A difference counts only if the models agree on this batch, which has the same change in a harmless degree.
    control: Batch | None = None
    #: Smaller batches, the smallest first. One of them is easier to study if it shows the difference too.
    simpler: Sequence[Batch] = ()
    #: Whether it may wake much, and so is worth a survey and a run in 16 bits.
    is_telling: bool = False
    #: For each long batch, the number of positions that attention sees.
    positions: dict[Batch, int] = field(default_factory=dict)
    #: The batches whose inner values would not fit in memory.
    too_large: Sequence[Batch] = ()

    #: The proof fills in the rest.
    judged: Batch | None = None
    rejected_by_source: list[Batch] = field(default_factory=list)

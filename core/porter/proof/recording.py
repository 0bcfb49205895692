"""What a model computed earlier, as either side of a proof."""

from collections.abc import Iterator, Sequence
from typing import TypeVar

import numpy as np

from porter.declare.inputs.batch import Batch
from porter.proof.comparison import Look, Oracle
from porter.running.calling import NotSupported
from porter.running.worker import Pending
from porter.support.arrays import listed

Seen = TypeVar("Seen")


class Recording(Oracle[Seen]):
    """It answers only for the inputs that it holds, so the other side alone is run to measure the noise."""

    is_live = False

    def __init__(
        self, answers: Sequence[tuple[Batch, Seen]], description: str | None = None, notes: Sequence[str] = ()
    ) -> None:
        self.answers = answers
        self.description = description
        self.notes = notes

    def batches(self) -> Iterator[Batch]:
        return (batch for batch, _ in self.answers)

    def start(self, batch: Batch, look: Look) -> Pending[Seen]:
        matching = [seen for recorded, seen in self.answers if _has_same_inputs(recorded, batch)]
        if not matching:
            raise NotSupported(f"the recording does not hold the input {batch.case!r}. Give the recorded inputs.")
        return lambda: matching[0]


def _has_same_inputs(recorded: Batch, asked: Batch) -> bool:
    held, given = listed(recorded.inputs), listed(asked.inputs)
    if len(held) != len(given):
        return False
    return all(np.array_equal(first, second, equal_nan=True) for first, second in zip(held, given, strict=True))

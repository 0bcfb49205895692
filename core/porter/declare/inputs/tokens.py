"""Token ids, with the mask and the segments that go with them."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import TYPE_CHECKING

import numpy as np

from porter.declare.cases import Case
from porter.declare.inputs.batch import Batch
from porter.declare.inputs.kind import InputKind
from porter.declare.inputs.space import InputSpace
from porter.support.arrays import Array, Inputs, each, listed
from porter.support.errors import PorterError

if TYPE_CHECKING:
    from porter.declare.model import Model


@dataclass(frozen=True)
class Tokens(InputKind):
    """A case's `size` is (samples, length). With a mask, every sample but the first is padded at its end."""

    #: The number of tokens, or the name of the dimension that gives it.
    vocabulary: int | str
    #: The names of the inputs. None for one that the model does not take.
    ids: str = "input_ids"
    mask: str | None = "attention_mask"
    segments: str | None = None
    #: The id that fills the padding.
    pad: int = 0
    #: The number of token types, or the name of the dimension that gives it.
    segment_count: int | str = 2

    def names(self, model: "Model") -> tuple[str, ...]:
        names = tuple(name for name in (self.ids, self.mask, self.segments) if name)
        return names if len(names) > 1 else ()

    def only_name(self) -> str:
        return self.ids

    def space(self, model: "Model") -> InputSpace:
        return InputSpace([(None, None)])

    def case(self, model: "Model", case: Case, seed: int = 0) -> Batch:
        size = case.size_for(model.settings)
        if size is None:
            return super().case(model, case, seed)
        return Batch(case.name, self._drawn(model, size, seed))

    def _drawn(self, model: "Model", size: tuple[int, int], seed: int) -> Inputs:
        count, length = size
        ids = np.random.RandomState(seed).randint(0, self._size_of_vocabulary(model), size, dtype=np.int64)
        lengths = np.full(count, length)
        if self.mask:
            lengths = np.maximum(length - np.arange(count) * length // (count + 1), 1)
        positions = np.arange(length)
        real = positions < lengths[:, None]
        second_half = real & (positions >= lengths[:, None] // 2)
        last_segment = model.shape((self.segment_count,))[0] - 1
        return self._together(np.where(real, ids, self.pad), real, second_half * last_segment)

    def _together(self, ids: Array, mask: Array, segments: Array) -> Inputs:
        named = {self.ids: ids, self.mask: mask, self.segments: segments}
        inputs = {name: values.astype(np.int64) for name, values in named.items() if name}
        return inputs if len(inputs) > 1 else inputs[self.ids]

    def _size_of_vocabulary(self, model: "Model") -> int:
        return model.shape((self.vocabulary,))[0]

    def from_fed(self, model: "Model", fed: Inputs, label: str) -> Inputs:
        """Ids alone stand for samples of one segment, with no padding."""
        if isinstance(fed, Mapping) and self.ids in fed and not self.names(model):
            fed = fed[self.ids]
        if isinstance(fed, np.ndarray) and self.names(model):
            fed = self._together(_whole_numbers(fed, label), np.ones_like(fed), np.zeros_like(fed))
        inputs = each(lambda values: _whole_numbers(values, label), super().from_fed(model, fed, label))
        ids = inputs[self.ids] if isinstance(inputs, Mapping) else listed(inputs)[0]
        shapes = sorted({values.shape for values in listed(inputs)})
        if len(shapes) > 1 or ids.ndim != 2:
            found = " and ".join(map(str, shapes))
            raise PorterError(f"{label} has the shape {found}. Give arrays of one shape, (samples, length).")
        size = self._size_of_vocabulary(model)
        if ids.min() < 0 or ids.max() >= size:
            raise PorterError(
                f"{label} holds ids from {ids.min()} to {ids.max()}, but {model} has {size} tokens. Use its tokenizer."
            )
        return inputs


def _whole_numbers(values: Array, label: str) -> Array:
    if values.dtype.kind == "f" and not np.array_equal(values, np.round(values)):
        raise PorterError(f"{label} holds fractions, but the model takes token ids. Give integers.")
    return values.astype(np.int64)

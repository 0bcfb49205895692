"""What a source says about the inputs that it is meant for."""

from collections.abc import Sequence
from dataclasses import dataclass

from porter.declare.inputs.batch import Batch
from porter.support.arrays import Array, listed, sample_count

#: A shape in which None stands for an axis of any length.
FreeShape = tuple[int | None, ...]


@dataclass(frozen=True)
class InputSpace:
    #: The shape of each input, in any order. Empty if the source declares none.
    shapes: Sequence[FreeShape] = ()
    #: The size of a batch, if the source was saved for only one.
    batch_size: int | None = None
    #: The shortest length that a free axis may have.
    min_length: int = 1
    #: For each input, the axes of any length, where `shapes` does not tell them.
    known_free_axes: Sequence[Sequence[int]] | None = None

    def holds(self, batch: Batch) -> bool:
        """Whether the batch has the declared shapes. A Keras model may also run on sizes that it was not made for."""
        if self.batch_size not in (None, sample_count(batch.inputs)):
            return False
        return all(any(_has_sample_shape(values, shape) for values in listed(batch.inputs)) for shape in self.shapes)

    def free_axes(self, batch: Batch) -> Sequence[Sequence[int]] | None:
        """For each array of the batch, its free axes after the first. None if the source does not say."""
        if self.known_free_axes is not None:
            return self.known_free_axes
        if not self.shapes:
            return None
        found = []
        for values in listed(batch.inputs):
            shapes = [shape for shape in self.shapes if _has_sample_shape(values, shape)]
            axes = [axis for axis in range(1, values.ndim) if all(shape[axis] is None for shape in shapes)]
            found.append(axes if shapes else [])
        return found


def has_shape(values: Array, shape: FreeShape) -> bool:
    sizes = zip(values.shape, shape, strict=False)
    return values.ndim == len(shape) and all(wanted in (size, None) for size, wanted in sizes)


def _has_sample_shape(values: Array, shape: FreeShape) -> bool:
    return has_shape(values, (None, *shape[1:]) if shape else shape)

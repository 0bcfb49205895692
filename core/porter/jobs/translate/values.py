"""A tensor of the source, as the generated code holds it."""

from dataclasses import dataclass, replace

import numpy as np

from porter.jobs.translate.identifiers import Expression
from porter.network.steps import Sizes, Step
from porter.support.arrays import Array

Order = tuple[int, ...]
#: A size that is known now, or code that computes it.
Length = int | Expression


@dataclass(frozen=True, eq=False)
class Shuffle:
    """Features that were flattened channels first. The next weights must take them in that order."""

    #: For each feature, its position in the source's order.
    places: Array
    origins: frozenset[Step]


@dataclass(frozen=True, eq=False)
class Value:
    """A tensor in generated code. Axes are moved, added and removed only on demand, so most moves cancel out."""

    code: str
    #: The shape in the source's order of axes.
    shape: Sizes
    dtype: str
    #: For each axis in torch, the source's axis. An axis of length 1 may be missing.
    order: Order
    #: The source's axis for an image's channels, if that is known.
    channels: int | None = None
    shuffle: Shuffle | None = None
    #: A constant's values, in the source's shape.
    known: Array | None = None
    #: Whether the code gives a Python number instead of a tensor.
    is_number: bool = False

    def __str__(self) -> str:
        return self.code

    @property
    def rank(self) -> int:
        return len(self.shape)

    @property
    def is_constant(self) -> bool:
        return self.known is not None

    @property
    def is_float(self) -> bool:
        return "float" in self.dtype

    def axis(self, axis: int) -> int:
        return int(axis) % self.rank

    def dim(self, axis: int) -> int:
        """Return the torch dimension that holds one of the source's axes."""
        return self.order.index(self.axis(axis))

    def length(self, axis: int) -> Length:
        size = self.shape[axis]
        return Expression(f"{self}.shape[{self.dim(axis)}]") if size is None else size

    def renumbered(self, places: dict[int, int], shape: Sizes) -> "Value":
        """View the same torch tensor as a source tensor of another shape. `places` maps old axes to new ones."""
        channels = None if self.channels is None else places.get(self.channels)
        order = tuple(places[axis] for axis in self.order)
        return replace(self, shape=shape, order=order, channels=channels, known=None)

    def lifted(self, rank: int) -> "Value":
        """Add leading axes of length 1 up to `rank`, as broadcasting does."""
        added = rank - self.rank
        shape = (1,) * added + self.shape
        known = None if self.known is None else np.expand_dims(self.known, tuple(range(added)))
        return replace(self.renumbered({axis: axis + added for axis in range(self.rank)}, shape), known=known)


def plain(rank: int) -> Order:
    return tuple(range(rank))


def second(rank: int, axis: int) -> Order:
    """Return the order that moves `axis` to just after the batch."""
    return (0, axis, *(other for other in range(1, rank) if other != axis)) if axis else plain(rank)


def completed(order: Order, axes: set[int]) -> Order:
    """Add `axes` to an order, where they are least likely to have to move again."""
    added = sorted(axes - set(order))
    return tuple(sorted([*order, *added])) if list(order) == sorted(order) else (*order, *added)


def without(order: Order, removed: set[int]) -> Order:
    """Remove axes from an order, and renumber the rest."""
    return tuple(axis - sum(gone < axis for gone in removed) for axis in order if axis not in removed)

"""Find, among many arrays, those that another one resembles, in whichever order of axes."""

import collections
import itertools
import math
from collections.abc import Callable, Hashable, Iterator, Mapping
from functools import lru_cache
from typing import Generic, NamedTuple, TypeVar

import numpy as np

from porter.support.arrays import MASKED, Array, Shape

Name = TypeVar("Name", bound=Hashable)
#: An order of the axes that are longer than 1.
Order = tuple[int, ...]

_SAMPLES = 384
# So many of the nearest are measured again exactly, since a product of float32 matrices cannot rank them.
_NEAREST = 64
_LEAST_LIKENESS = 0.4


def every_order(rank: int) -> list[Order]:
    return list(itertools.permutations(range(rank))) if rank <= 4 else usual_orders(rank)


def usual_orders(rank: int) -> list[Order]:
    """As it is, reversed, with the channels moved, and with heads and positions exchanged, batched or not."""
    if rank <= 3:
        return every_order(rank)
    axes = tuple(range(rank))
    found = [axes, axes[::-1], (0, 2, 1, *axes[3:])]
    for start in (0, 1):
        found += [(*axes[:start], *axes[start + 1 :], start), (*axes[:start], rank - 1, *axes[start:-1])]
    return found


def _squeezed(shape: Shape) -> Shape:
    return tuple(size for size in shape if size != 1)


@lru_cache(maxsize=512)
def _sampled_places(shape: Shape, order: Order) -> tuple[Array, ...]:
    """The indices of the values that lie at the same few places of any array of this size, once it is in this order."""
    size = math.prod(shape)
    flat = np.arange(size) if size <= _SAMPLES else np.random.default_rng(size).integers(size, size=_SAMPLES)
    places = np.unravel_index(flat, [shape[axis] for axis in order])
    return tuple(places[order.index(axis)] for axis in range(len(shape)))


def _sketch(values: Array, order: Order) -> Array:
    """Square roots keep a few huge values, as language models have, from deciding alone."""
    values = values.reshape(_squeezed(values.shape))
    sample = np.atleast_1d(values[_sampled_places(values.shape, order)] if order else values).real.astype(np.float64)
    sample[~(np.isfinite(sample) & (sample > MASKED))] = 0
    return np.asarray(np.sign(sample) * np.sqrt(np.minimum(np.abs(sample), 1e30)), np.float32)


class Resemblance(NamedTuple, Generic[Name]):
    """How the array that was looked up relates to one that the index holds."""

    name: Name
    shape: Shape
    #: The two arrays hold their values in the same sequence once each is in its order.
    held_order: Order
    own_order: Order
    #: The correlation of their samples.
    likeness: float
    is_equal: bool

    @property
    def is_likely(self) -> bool:
        """Whether they are more alike than unrelated arrays of their size would be."""
        return self.is_equal or self.likeness > max(_LEAST_LIKENESS, min(5 / math.sqrt(math.prod(self.shape)), 0.99))

    def as_held(self, own: Array) -> Array:
        """The array that was looked up, in the layout of the held one."""
        return _moved(own, self.own_order, self.shape, self.held_order)

    def as_own(self, held: Array, shape: Shape) -> Array:
        """The held array, in the layout of the one that was looked up."""
        return _moved(held, self.held_order, shape, self.own_order)


def _moved(values: Array, order: Order, shape: Shape, other_order: Order) -> Array:
    in_sequence = values.reshape(_squeezed(values.shape)).transpose(order)
    other = in_sequence.reshape([_squeezed(shape)[axis] for axis in other_order])
    return other.transpose(np.argsort(other_order)).reshape(shape)


class _Sketches(NamedTuple, Generic[Name]):
    """The arrays of one size, with a row for each order of each."""

    entries: list[tuple[Name, Shape, Order]]
    rows: Array
    squares: Array


class ValueIndex(Generic[Name]):
    """It keeps only a sample of each array, and reads an array when one of its size is first looked up."""

    def __init__(
        self,
        sizes: Mapping[Name, int],
        read: Callable[[Name], Array],
        orders: Callable[[int], list[Order]] = usual_orders,
    ) -> None:
        self._read, self._orders = read, orders
        self._names: dict[int, list[Name]] = collections.defaultdict(list)
        for name, size in sizes.items():
            self._names[size].append(name)
        self._tables: dict[int, _Sketches[Name]] = {}

    def of_size(self, size: int) -> list[Name]:
        return self._names.get(size, [])

    def _table(self, size: int) -> _Sketches[Name]:
        if size not in self._tables:
            entries, sketches = [], []
            for name in self._names[size]:
                values = self._read(name)
                for order in self._orders(len(_squeezed(values.shape))):
                    entries.append((name, values.shape, order))
                    sketches.append(_sketch(values, order))
            rows = np.stack(sketches)
            self._tables[size] = _Sketches(entries, rows, np.einsum("ij,ij->i", rows, rows))
        return self._tables[size]

    def ranked(self, values: Array, orders: Callable[[int], list[Order]] = every_order) -> Iterator[Resemblance[Name]]:
        """Yield each held array of the same size once, in its best order, the nearest first."""
        if not values.size or not self.of_size(values.size):
            return
        table, own_orders = self._table(values.size), orders(len(_squeezed(values.shape)))
        own = np.stack([_sketch(values, order) for order in own_orders])
        with np.errstate(all="ignore"):
            distances = table.squares[:, None] - 2 * (table.rows @ own.T)
            distances += np.einsum("ij,ij->i", own, own)
            best = distances.argmin(1)
            ranking = np.argsort(distances.min(1), kind="stable")
            nearest = np.sort(ranking[:_NEAREST])
            exact = np.square(table.rows[nearest] - own[best[nearest]]).sum(1)
        ranking[:_NEAREST] = nearest[np.argsort(exact, kind="stable")]
        seen = set()
        for row in ranking:
            name, shape, order = table.entries[row]
            if name not in seen:
                seen.add(name)
                held, sketch = table.rows[row], own[best[row]]
                is_equal = bool(held.any() and np.allclose(held, sketch, 1e-4, 0))
                yield Resemblance(name, shape, order, own_orders[best[row]], _correlation(held, sketch), is_equal)


def _correlation(one: Array, other: Array) -> float:
    one, other = (side.astype(np.float64) - side.mean(dtype=np.float64) for side in (one, other))
    scale = float(np.linalg.norm(one) * np.linalg.norm(other))
    return float(one @ other) / scale if scale else 0.0

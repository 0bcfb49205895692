"""Weights that stay in their file until a module needs them."""

import zlib
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field
from functools import cache
from pathlib import Path

import numpy as np

from porter.formats import builtin, locate, ranks, stacks
from porter.formats.checkpoint import Tensor
from porter.support import progress
from porter.support.arrays import Array, Shape

# Small enough to stay in the processor's cache.
_BLOCK = 1 << 17


@dataclass(frozen=True)
class StoredWeights:
    """Where a worker finds a model's weights."""

    path: Path
    #: The file's name for each of the model's tensors, and the shape that the model gives it.
    tensors: Mapping[str, tuple[str, Shape]]
    #: Along which a tensor-parallel checkpoint is joined.
    axes: Mapping[str, int] = field(default_factory=dict)
    stacked: Sequence[stacks.Stack] = ()

    def open(self) -> dict[str, Tensor]:
        if self.axes:
            checkpoint = ranks.joined(ranks.read(self.path), self.axes)
        else:
            checkpoint = stacks.joined(locate.read(self.path, builtin.FORMATS), self.stacked)
        found = {name: (checkpoint.tensors[stored], shape) for name, (stored, shape) in self.tensors.items()}
        return {name: Tensor(shape, own.dtype, own.load, own.stream) for name, (own, shape) in found.items()}


class Streams(Mapping[str, Array]):
    """Indexing reads one tensor, widened to float32. Nothing is kept."""

    def __init__(self, tensors: Mapping[str, Tensor], title: str) -> None:
        self.tensors = tensors
        self._title = title
        self._seed = 0
        self._total = sum(tensor.size for tensor in tensors.values())
        self._done = 0

    def replacing(self, weights: Mapping[str, Array]) -> "Streams":
        return Streams({**self.tensors, **{name: Tensor.of(values) for name, values in weights.items()}}, self._title)

    def begin_run(self) -> None:
        self._done = 0

    @contextmanager
    def nudged(self, seed: int) -> Iterator[None]:
        """For the time being, what is read is moved in its last place."""
        self._seed = seed
        try:
            yield
        finally:
            self._seed = 0

    def __getitem__(self, name: str) -> Array:
        tensor = self.tensors[name]
        progress.say(self._title, f"{min(self._done / self._total, 1):.0%}, at {name}")
        self._done += tensor.size
        wide, filled = np.empty(tensor.size, np.float32), 0
        for block in _blocks(tensor):
            place = wide[filled : filled + block.size]
            place[:] = block
            if self._seed:
                start = zlib.crc32(f"{name} {filled}".encode()) % _BLOCK
                place *= _factors(self._seed)[start : start + block.size]
            filled += block.size
        return wide.reshape(tensor.shape)

    def __contains__(self, name: object) -> bool:
        return name in self.tensors

    def __iter__(self) -> Iterator[str]:
        return iter(self.tensors)

    def __len__(self) -> int:
        return len(self.tensors)


def _blocks(tensor: Tensor) -> Iterator[Array]:
    for chunk in tensor.chunks():
        values = chunk.view(tensor.dtype)
        yield from (values[start : start + _BLOCK] for start in range(0, values.size, _BLOCK))


@cache
def _factors(seed: int) -> Array:
    """The two neighbours of 1, at random. Drawing one for each of a billion weights would take longer than the run."""
    neighbours = np.nextafter(np.float32(1), np.array([0, 2], np.float32))
    return np.random.default_rng(seed).choice(neighbours, 2 * _BLOCK)

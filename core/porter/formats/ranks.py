"""Tensor-parallel checkpoints: a file for each rank, with a piece of each tensor. No file says along which axis."""

import re
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace
from itertools import chain
from pathlib import Path

import numpy as np

from porter.formats import on_demand
from porter.formats.checkpoint import Array, Checkpoint, Tensor
from porter.formats.detect import read_file
from porter.formats.spans import CHUNK_BYTES, Bytes
from porter.support.errors import PorterError, some

NAME = re.compile(r"consolidated\.(\d\d)\.pth")


def name_of(rank: int) -> str:
    return f"consolidated.{rank:02d}.pth"


def files_beside(path: Path) -> list[Path]:
    """List the files of all ranks if `path` is one of them, and otherwise none."""
    if not NAME.fullmatch(path.name):
        return []
    return sorted(file for file in path.parent.iterdir() if NAME.fullmatch(file.name))


def read(path: Path) -> list[Checkpoint]:
    files = files_beside(path)
    if lost := [name_of(rank) for rank in range(len(files)) if path.with_name(name_of(rank)) not in files]:
        raise PorterError(f"{path.parent} lacks the shard {some(lost)}. Download it again.")
    return [read_file(file, (on_demand.TORCH_ZIP, on_demand.TORCH_STREAM)) for file in files]


def side_by_side(ranks: Sequence[Checkpoint]) -> Checkpoint:
    """Combine the ranks without joining their tensors. Each name is prefixed with its rank's number."""
    whole = _empty_combined(ranks)
    for number, rank in enumerate(ranks):
        whole.tensors |= {f"{number:02d}/{name}": tensor for name, tensor in rank.tensors.items()}
    return whole


def joined(ranks: Sequence[Checkpoint], axes: Mapping[str, int]) -> Checkpoint:
    """Concatenate each tensor's pieces along its axis in `axes`. Any other tensor must be equal on all ranks."""
    first, whole = ranks[0], _empty_combined(ranks)
    for rank in ranks[1:]:
        if unlike := [
            name
            for name in {**first.tensors, **rank.tensors}
            if _shape_and_dtype(rank, name) != _shape_and_dtype(first, name)
        ]:
            raise PorterError(f"{rank.path} and {first.path.name} are shards of different models: see {some(unlike)}.")
    for name in first:
        pieces = [rank.tensors[name] for rank in ranks]
        whole.tensors[name] = _concatenated(pieces, axes[name]) if name in axes else _replicated(name, ranks)
    return whole


def split(checkpoint: Checkpoint, axes: Mapping[str, int], count: int) -> Iterator[Checkpoint]:
    def piece(tensor: Tensor, axis: int, rank: int) -> Tensor:
        shape = tuple(size // count if place == axis else size for place, size in enumerate(tensor.shape))
        return Tensor(shape, tensor.dtype, lambda: np.split(tensor.read(), count, axis)[rank])

    for rank in range(count):
        pieces = {name: piece(checkpoint.tensors[name], axis, rank) for name, axis in axes.items()}
        yield Checkpoint(checkpoint.tensors | pieces, checkpoint.metadata)


def _empty_combined(ranks: Sequence[Checkpoint]) -> Checkpoint:
    unreadable = {name: kind for rank in ranks for name, kind in rank.unreadable.items()}
    return replace(ranks[0], tensors={}, tree=None, unreadable=unreadable, files=[rank.path for rank in ranks])


def _shape_and_dtype(rank: Checkpoint, name: str) -> object:
    return (rank.tensors[name].shape, rank.tensors[name].dtype) if name in rank else None


def _concatenated(pieces: Sequence[Tensor], axis: int) -> Tensor:
    first = pieces[0]
    shape = tuple(size * len(pieces) if place == axis else size for place, size in enumerate(first.shape))

    def load() -> Array:
        return np.concatenate([piece.read() for piece in pieces], axis)

    def stream() -> Iterator[Bytes]:
        if axis == 0:
            yield from chain.from_iterable(piece.chunks() for piece in pieces)
            return
        read = [piece.read() for piece in pieces]
        rows = max(CHUNK_BYTES * shape[0] // max(first.nbytes * len(pieces), 1), 1)
        for start in range(0, shape[0], rows):
            band = np.concatenate([values[start : start + rows] for values in read], axis)
            yield band.reshape(-1).view(np.uint8)

    return Tensor(shape, first.dtype, load, stream)


def _replicated(name: str, ranks: Sequence[Checkpoint]) -> Tensor:
    first = ranks[0]

    def load() -> Array:
        values = first[name]
        for rank in ranks[1:]:
            if rank[name].tobytes() != values.tobytes():
                raise PorterError(
                    f"{name} differs between {first.path} and {rank.path.name}. Are both from the same model?"
                )
        return values

    return Tensor(first.tensors[name].shape, first.tensors[name].dtype, load)

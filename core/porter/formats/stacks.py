"""Tensors that a class holds as one stack, and that its library's files hold expert by expert."""

import re
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace
from functools import lru_cache, partial
from typing import NamedTuple

import numpy as np

from porter.formats.checkpoint import Array, Checkpoint, Tensor
from porter.formats.spans import Bytes


class Stack(NamedTuple):
    """The endings of names. Entry N of `whole` is the `pieces`, with N for their `{}`, one below the other."""

    whole: str
    pieces: tuple[str, ...]


def joined(checkpoint: Checkpoint, stacks: Sequence[Stack]) -> Checkpoint:
    """A stack with a missing or misshapen piece stays in pieces, so that the usual errors name them."""
    tensors = dict(checkpoint.tensors)
    for stack in stacks:
        for scope, count in _scopes(tensors, stack).items():
            names = [scope + piece.format(number) for number in range(count) for piece in stack.pieces]
            if scope + stack.whole in tensors or not _are_alike(tensors, names):
                continue
            pieces = [tensors.pop(name) for name in names]
            rows, *others = pieces[0].shape
            shape = (count, len(stack.pieces) * rows, *others)
            load, stream = partial(_stacked, pieces, shape), partial(_chunks, pieces)
            tensors[scope + stack.whole] = Tensor(shape, pieces[0].dtype, load, stream)
    return checkpoint if tensors.keys() == checkpoint.tensors.keys() else replace(checkpoint, tensors=tensors)


def _scopes(tensors: Mapping[str, Tensor], stack: Stack) -> dict[str, int]:
    """The number of entries under each prefix."""
    before, after = stack.pieces[0].split("{}")
    pattern = re.compile(rf"(.*){re.escape(before)}\d+{re.escape(after)}")
    counts: dict[str, int] = {}
    for name in tensors:
        if name.endswith(after) and (found := pattern.fullmatch(name)):
            counts[found[1]] = counts.get(found[1], 0) + 1
    return counts


def _are_alike(tensors: Mapping[str, Tensor], names: Sequence[str]) -> bool:
    if not all(name in tensors and tensors[name].shape for name in names):
        return False
    return len({(tensors[name].shape, tensors[name].dtype) for name in names}) == 1


def _stacked(pieces: Sequence[Tensor], shape: tuple[int, ...]) -> Array:
    whole = np.empty((len(pieces), *pieces[0].shape), pieces[0].dtype)
    for place, piece in zip(whole, pieces, strict=True):
        place[...] = piece.read()
    return whole.reshape(shape)


def _chunks(pieces: Sequence[Tensor]) -> Iterator[Bytes]:
    for piece in pieces:
        yield from piece.chunks()


def split(tensors: Mapping[str, Tensor], stacks: Sequence[Stack]) -> dict[str, Tensor]:
    """Reverse `joined`. Read the pieces in their order, so that each stack is read only once."""
    read_whole = lru_cache(maxsize=1)(Tensor.read)

    def read_piece(whole: Tensor, shape: tuple[int, ...], position: int) -> Array:
        return np.array(read_whole(whole).reshape(-1, *shape)[position])

    found = {}
    for name, tensor in tensors.items():
        stack = next((stack for stack in stacks if name.endswith(stack.whole)), None)
        if stack is None:
            found[name] = tensor
            continue
        count, rows, *others = tensor.shape
        shape, scope = (rows // len(stack.pieces), *others), name.removesuffix(stack.whole)
        names = [scope + piece.format(number) for number in range(count) for piece in stack.pieces]
        for position, piece_name in enumerate(names):
            found[piece_name] = Tensor(shape, tensor.dtype, partial(read_piece, tensor, shape, position))
    return found

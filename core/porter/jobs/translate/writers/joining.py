"""Code for operators that join, split, pad, repeat and make tensors."""

from collections.abc import Sequence
from dataclasses import replace

import numpy as np

from porter.jobs.translate.code import Code, Writers, wide_dtype
from porter.jobs.translate.identifiers import Expression, call, literal, unless
from porter.jobs.translate.values import Length, Shuffle, Value, without
from porter.network.operators.arrangement import (
    Concatenate,
    Counting,
    Expand,
    Lengths,
    Pad,
    Split,
    Stacking,
    Tile,
    Unstacking,
)
from porter.network.steps import Step

_TORCH_MODES = {"reflect": "reflect", "edge": "replicate", "wrap": "circular"}


def _listed(values: Sequence[Value]) -> str:
    return f"[{', '.join(map(str, values))}]"


def _shuffle_of(parts: Sequence[Value]) -> Shuffle:
    places, origins, start = [], frozenset[Step](), 0
    for part in parts:
        places.append(start + (part.shuffle.places if part.shuffle else np.arange(part.shape[1] or 0)))
        origins |= part.shuffle.origins if part.shuffle else frozenset()
        start += len(places[-1])
    return Shuffle(np.concatenate(places), origins)


def _concatenate(code: Code, concatenate: Concatenate, *parts: Value) -> Value:
    axis, shuffle = concatenate.axis, None
    if axis == 1 and any(part.shuffle for part in parts) and all(part.shape[1] for part in parts):
        shuffle, parts = _shuffle_of(parts), tuple(replace(part, shuffle=None) for part in parts)
    alike = code.alike(parts)
    return replace(code.like(alike[0], f"torch.cat({_listed(alike)}, dim={alike[0].dim(axis)})"), shuffle=shuffle)


def _stack(code: Code, stacking: Stacking, *parts: Value) -> Value:
    axis, alike = stacking.axis, code.alike(parts)
    order = [other + (other >= axis) for other in alike[0].order]
    order.insert(axis, axis)
    return code.result(f"torch.stack({_listed(alike)}, dim={axis})", tuple(order))


def _unstack(code: Code, unstacking: Unstacking, x: Value) -> list[Value]:
    axis, x = unstacking.axis, code.whole(x)
    names = code.unpack("{}, " * len(code.step.outputs), f"{x}.unbind({x.dim(axis)})")
    return [code.result(name, without(x.order, {axis}), place=place) for place, name in enumerate(names)]


def _split(code: Code, split: Split, x: Value) -> list[Value]:
    x = code.whole(x)
    count, dim = len(split.lengths), x.dim(split.axis)
    is_even = len(set(split.lengths)) == 1 and 0 not in split.lengths
    text = f"{x}.chunk({count}, dim={dim})" if is_even else call(f"{x}.split", code.sizes(split.lengths), dim=dim)
    return [code.like(x, name, place=place) for place, name in enumerate(code.unpack("{}, " * count, text))]


def padded(x: object, pads: Sequence[Sequence[Length]], value: object = None) -> str:
    """Write an `F.pad` call. `pads` has a (before, after) pair for each of the last axes."""
    flat = [side for pair in reversed(pads) for side in pair]
    while flat[-2:] == [0, 0]:
        del flat[-2:]
    return call("F.pad", Expression(x), flat, value=value) if flat else str(x)


def _pad(code: Code, pad: Pad, x: Value) -> Value:
    x = code.whole(x)
    pads = [code.sizes(pad.amounts[axis]) for axis in x.order]
    if pad.mode == "constant":
        if x.rank > 2 and x.channels is not None and pad.amounts[x.channels] != (0, 0):
            code.comment("Pad the channels.")
        elif any(isinstance(side, int) and side < 0 for pair in pads for side in pair):
            code.comment("A negative amount crops.")
        elif x.rank > 3 and any(before != after for before, after in pads):
            code.comment("The two ends are not padded alike.")
        return code.like(x, padded(x, pads, unless(pad.filling, 0)))
    if pad.mode in _TORCH_MODES and x.is_float and 2 <= x.rank <= 5:
        count = max(x.rank - 2, 1)
        is_within = all(
            isinstance(side, Expression) or side < (x.shape[axis] or side + 1)
            for axis, pair in zip(x.order, pads, strict=True)
            for side in pair
        )
        if all(pair == [0, 0] for pair in pads[:-count]) and is_within:
            sides = [side for pair in reversed(pads[-count:]) for side in pair]
            return code.like(x, call("F.pad", Expression(x), sides, mode=_TORCH_MODES[pad.mode]))
    text = Expression(x)
    for dim, pair in enumerate(pads):
        if pair != [0, 0]:
            text = call("pad_axis", text, dim, *pair, pad.mode)
    return code.like(x, text)


def _tile(code: Code, tile: Tile, x: Value) -> Value:
    x, counts = code.whole(x), code.sizes(tile.counts)
    return code.like(x, call(f"{x}.repeat", *(counts[axis] for axis in x.order)))


def _expand(code: Code, expand: Expand, x: Value) -> str:
    lengths = code.sizes(expand.lengths)
    spread: list[object] = [*lengths] or [()]
    if not x.is_number:
        return call(f"{code.arranged(x)}.expand", *spread)
    options = {"dtype": wide_dtype(x.dtype), "device": code.device}
    if x.is_float and x.known in (0, 1):
        return call("torch.ones" if x.known else "torch.zeros", *spread, **options)
    return call("torch.full", lengths, Expression(x), **options)


def _counting(code: Code, _: Counting, *bounds: Value) -> str:
    start, stop, stride = arguments = [x if x.is_number else code.arranged(x, ()) for x in bounds]
    if stride.is_constant and stride.known == 1 and not stride.is_float:
        arguments = [stop] if start.is_constant and start.known == 0 else [start, stop]
    return call("torch.arange", *map(Expression, arguments), dtype=wide_dtype(start.dtype), device=code.device)


def _lengths(code: Code, lengths: Lengths) -> Value:
    """Sizes stay Python's numbers for as long as they can."""
    items = np.array(code.sizes(lengths.items), object).reshape(lengths.shape)
    if items.size == 1:
        number = f"float({items.item()})" if "float" in lengths.dtype else f"({items.item()})"
        return Value(number, lengths.shape, lengths.dtype, (), is_number=True)
    dtype = None if "int" in lengths.dtype else Expression(f"torch.{lengths.dtype}")
    return code.result(call("torch.tensor", Expression(literal(items.tolist())), dtype=dtype, device=code.device))


WRITERS: Writers = {
    Concatenate: _concatenate,
    Stacking: _stack,
    Unstacking: _unstack,
    Split: _split,
    Pad: _pad,
    Tile: _tile,
    Expand: _expand,
    Counting: _counting,
    Lengths: _lengths,
}

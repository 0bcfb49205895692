"""Operations that join, split, pad, repeat and make tensors."""

from collections.abc import Callable, Sequence
from dataclasses import replace

import numpy as np

from porter.jobs.translate.code import Code, wide_dtype
from porter.jobs.translate.identifiers import Expression, call, literal, unless
from porter.jobs.translate.layers.windows import padded
from porter.jobs.translate.operations import lengths
from porter.jobs.translate.values import Shuffle, Untranslatable, Value, without
from porter.network.steps import Step
from porter.network.translator import Translator


def _listed(values: Sequence[Value]) -> str:
    return f"[{', '.join(map(str, values))}]"


def _shuffle_of(parts: Sequence[Value]) -> Shuffle:
    places, origins, start = [], frozenset[Step](), 0
    for part in parts:
        places.append(start + (part.shuffle.places if part.shuffle else np.arange(part.shape[1] or 0)))
        origins |= part.shuffle.origins if part.shuffle else frozenset()
        start += len(places[-1])
    return Shuffle(np.concatenate(places), origins)


def _concatenate(code: Code, step: Step, *inputs: Value) -> Value:
    given, parts = (inputs[0], inputs[1:]) if step.kind == "tf.Concat" else (inputs[-1], inputs[:-1])
    axis = parts[0].axis(code.fixed(given, "axis").item())
    if lengths.are_lengths(parts):
        return lengths.moved(code, np.concatenate([lengths.items(part) for part in parts], axis))
    shuffle = None
    if axis == 1 and any(part.shuffle for part in parts) and all(part.shape[1] for part in parts):
        shuffle, parts = _shuffle_of(parts), tuple(replace(part, shuffle=None) for part in parts)
    alike = code.alike(parts)
    return replace(code.like(alike[0], f"torch.cat({_listed(alike)}, dim={alike[0].dim(axis)})"), shuffle=shuffle)


def _stack(code: Code, step: Step, *parts: Value) -> Value:
    axis = step.settings["axis"] % (parts[0].rank + 1)
    if lengths.are_lengths(parts):
        return lengths.moved(code, np.stack([lengths.items(part) for part in parts], axis))
    alike = code.alike(parts)
    order = [other + (other >= axis) for other in alike[0].order]
    order.insert(axis, axis)
    return code.result(f"torch.stack({_listed(alike)}, dim={axis})", tuple(order))


def _unstack(code: Code, step: Step, x: Value) -> list[Value]:
    axis = x.axis(step.settings["axis"])
    if lengths.are_lengths([x]):
        return [lengths.moved(code, item) for item in np.moveaxis(lengths.items(x), axis, 0)]
    x = code.whole(x)
    names = code.unpack("{}, " * len(step.outputs), f"{x}.unbind({x.dim(axis)})")
    return [code.result(name, without(x.order, {axis}), place=place) for place, name in enumerate(names)]


def _split(code: Code, step: Step, *inputs: Value) -> list[Value]:
    axis, x = inputs if step.kind == "tf.Split" else (inputs[2], inputs[0])
    if lengths.are_lengths([x]):
        ends = np.cumsum([edge.shape[0] or 0 for edge in step.outputs])
        return [lengths.moved(code, part) for part in np.split(lengths.items(x), ends[:-1])]
    x = code.whole(x)
    dim = x.dim(code.fixed(axis, "axis").item())
    if step.kind == "tf.Split":
        text = f"{x}.chunk({len(step.outputs)}, dim={dim})"
    else:
        sizes = code.integers(inputs[1])
        rest = x.length(x.order[dim])
        for size in sizes:
            rest = rest if size == -1 else lengths.combined("tf.Sub", rest, size)
        text = call(f"{x}.split", [rest if size == -1 else size for size in sizes], dim=dim)
    return [code.like(x, name, place=place) for place, name in enumerate(code.unpack("{}, " * len(step.outputs), text))]


def _pad(code: Code, step: Step, x: Value, amounts: Value, filling: Value | None = None) -> Value:
    flat = code.integers(amounts)
    if lengths.are_lengths([x, amounts]) and amounts.is_constant and filling is None:
        return lengths.moved(code, np.pad(lengths.items(x), code.fixed(amounts, "padding")))
    x = code.whole(x)
    pads = [flat[2 * axis : 2 * axis + 2] for axis in x.order]
    if step.kind != "tf.MirrorPad":
        value = None if filling is None else unless(code.fixed(filling, "filling")[()], 0)
        return code.like(x, padded(x, pads, value))
    repeats = step.settings["mode"] == "SYMMETRIC"
    if not repeats and x.rank > 2 and all(pair == [0, 0] for pair in pads[:2]):
        return code.like(
            x, call("F.pad", Expression(x), [side for pair in pads[:1:-1] for side in pair], mode="reflect")
        )
    text = Expression(x)
    for dim, pair in enumerate(pads):
        if pair != [0, 0]:
            text = call("pad_mirrored", text, dim, *pair, repeat_edge=repeats)
    return code.like(x, text)


def _tile(code: Code, _: Step, x: Value, times: Value) -> Value:
    x, counts = code.whole(x), code.integers(times)
    return code.like(x, call(f"{x}.repeat", *(counts[axis] for axis in x.order)))


def _expand(code: Code, _: Step, x: Value, shape: Value) -> str:
    return call(f"{x}.expand", code.integers(shape))


def _fill(code: Code, _: Step, shape: Value, filling: Value) -> str:
    sizes = code.integers(shape)
    if not filling.is_number:
        return call(f"{filling}.expand", sizes)
    options = {"dtype": wide_dtype(filling.dtype), "device": code.device}
    if filling.is_float and filling.known in (0, 1):
        return call("torch.ones" if filling.known else "torch.zeros", *sizes if sizes else [()], **options)
    return call("torch.full", sizes, Expression(filling), **options)


def _range(code: Code, _: Step, start: Value, stop: Value, stride: Value) -> str:
    arguments = [start, stop, stride]
    if stride.is_constant and stride.known == 1 and not stride.is_float:
        arguments = [stop] if start.is_constant and start.known == 0 else [start, stop]
    return call("torch.arange", *map(Expression, arguments), dtype=wide_dtype(start.dtype), device=code.device)


def _one_hot(code: Code, step: Step, ids: Value, depth: Value, on: Value, off: Value) -> Value:
    """Compare with a range, since an index out of range must give a row of `off` values, not an error."""
    if step.settings["axis"] not in (-1, ids.rank):
        raise Untranslatable("its new axis is not the last")
    classes = f"torch.arange({literal(code.integers(depth)[0])}, device={code.device})"
    if wide_dtype(on.dtype):
        on, off = code.tensor(on), code.tensor(off)
    return code.result(f"torch.where({code.arranged(ids)}[..., None] == {classes}, {on}, {off})")


def _count(code: Code, step: Step, ids: Value, size: Value, weights: Value) -> Value:
    if 0 not in weights.shape:
        raise Untranslatable("its counts are weighted")
    hits = f"({code.arranged(ids)}[..., None] == torch.arange({literal(code.integers(size)[0])}, device={code.device}))"
    method, dtype = "any" if step.settings["binary_output"] else "sum", step.outputs[0].dtype
    return code.result(f"{hits}.{method}(-2).{'float' if 'float' in dtype else 'long'}()")


_WRITERS: dict[str, Callable[..., object]] = {
    "ConcatV2": _concatenate, "Concat": _concatenate, "Pack": _stack, "Unpack": _unstack, "Split": _split,
    "SplitV": _split, "Pad": _pad, "PadV2": _pad, "MirrorPad": _pad, "Tile": _tile, "Fill": _fill, "Range": _range,
    "OneHot": _one_hot, "DenseBincount": _count,
}  # fmt: skip
TRANSLATORS = [
    *(Translator(f"tf.{name}", write, any_layout=True) for name, write in _WRITERS.items()),
    Translator("tf.BroadcastTo", _expand),
]

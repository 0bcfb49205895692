"""Slices, gathers and reversals."""

from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Any

import numpy as np

from porter.jobs.translate.code import Code
from porter.jobs.translate.identifiers import Expression, call
from porter.jobs.translate.operations import lengths
from porter.jobs.translate.values import Length, Untranslatable, Value
from porter.network.steps import Step
from porter.network.translator import Translator

#: The index for one axis: an element, or a start, a stop and a stride.
_Index = Length | tuple[Length | None, Length | None, int]
_WHOLE: _Index = (None, None, 1)


def _index_code(index: _Index) -> str:
    if not isinstance(index, tuple):
        return str(index)
    start, stop, stride = index
    return f"{start or ''}:{'' if stop is None else stop}{'' if stride == 1 else f':{stride}'}"


def _forwards(index: _Index) -> _Index:
    """Convert a slice with a negative stride, which torch refuses, to the same slice of the flipped axis."""
    if not isinstance(index, tuple) or index[2] > 0:
        return index
    start, stop = (None if end is None else lengths.combined("tf.Sub", -1, end) for end in index[:2])
    return start, stop, -index[2]


def _indexed(code: Code, x: Value, indices: Sequence[_Index], places: dict[int, int]) -> Value:
    """Write an indexing of x. `places` maps each axis that remains to its number in the result."""
    parts = [part for index in indices for part in (index if isinstance(index, tuple) else [index])]
    if lengths.are_lengths([x]) and not any(isinstance(part, Expression) for part in parts):
        key: Any = (*(slice(*index) if isinstance(index, tuple) else index for index in indices), ...)
        picked = lengths.items(x)[key]
        return lengths.moved(code, picked.reshape([size or 0 for size in code.step.outputs[0].shape]))
    x = code.whole(x)
    own = [indices[axis] for axis in x.order]
    flipped = [dim for dim, index in enumerate(own) if isinstance(index, tuple) and index[2] < 0]
    text = call(f"{x}.flip", *flipped) if flipped else str(x)
    words = [_index_code(_forwards(index)) for index in own]
    while words and words[-1] == ":":
        words.pop()
    if len(words) == x.rank > 2 and set(words[:-1]) == {":"}:
        words = ["...", words[-1]]
    result = code.result(
        f"{text}[{', '.join(words)}]" if words else text, tuple(places[axis] for axis in x.order if axis in places)
    )
    return replace(result, channels=None if x.channels is None else places.get(x.channels))


def _strided_slice(code: Code, step: Step, x: Value, *bounds: Value) -> Value:
    starts, stops = code.integers(bounds[0]), code.integers(bounds[1])
    strides = code.fixed(bounds[2], "stride").tolist()

    def has(mask: str, entry: int) -> bool:
        return bool(step.settings[f"{mask}_mask"] >> entry & 1)

    stated = sum(not has("new_axis", entry) and not has("ellipsis", entry) for entry in range(len(starts)))
    indices: list[_Index] = []
    places: dict[int, int] = {}
    added = 0

    def keep(index: _Index) -> None:
        places[len(indices)] = len(places) + added
        indices.append(index)

    for entry, (start, stop, stride) in enumerate(zip(starts, stops, strides, strict=True)):
        if has("ellipsis", entry):
            for _ in range(x.rank - stated):
                keep(_WHOLE)
        elif has("new_axis", entry):
            added += 1
        elif has("shrink_axis", entry):
            indices.append(start)
        else:
            keep((None if has("begin", entry) else start, None if has("end", entry) else stop, stride))
    while len(indices) < x.rank:
        keep(_WHOLE)
    return _indexed(code, x, indices, places)


def _slice(code: Code, _: Step, x: Value, starts: Value, sizes: Value) -> Value:
    both = zip(code.integers(starts), code.integers(sizes), strict=True)
    indices: list[_Index] = [
        (start, None if size == -1 else lengths.combined("tf.AddV2", start, size), 1) for start, size in both
    ]
    return _indexed(code, x, indices, {axis: axis for axis in range(x.rank)})


def _gather(code: Code, step: Step, x: Value, indices: Value, given_axis: Value | None = None) -> Value:
    batch_dims = step.settings.get("batch_dims", 0) % max(indices.rank + (step.settings.get("batch_dims", 0) >= 0), 1)
    axis = batch_dims if given_axis is None else x.axis(code.fixed(given_axis, "axis").item())
    if lengths.are_lengths([x]) and indices.is_constant and not batch_dims:
        return lengths.moved(code, np.take(lengths.items(x), code.fixed(indices, "index"), axis))
    if not indices.rank and indices.is_number:
        picks = [code.integers(indices)[0] if other == axis else _WHOLE for other in range(x.rank)]
        return _indexed(code, x, picks, {other: other - (other > axis) for other in range(x.rank) if other != axis})
    indices = code.arranged(indices)
    if batch_dims:
        return code.result(f"gather({code.arranged(x)}, {indices}, {axis}, {batch_dims})")
    if indices.rank == 1:
        x = code.whole(x)
        return code.like(x, f"{x}[{':, ' * x.dim(axis)}{indices}]")
    return code.result(f"{code.arranged(x)}[{':, ' * axis}{indices}]")


def _gather_points(_code: Code, _: Step, x: Value, points: Value) -> str:
    return f"{x}[{points}.unbind(-1)]"


def _reverse(code: Code, _: Step, x: Value, axes: Value) -> Value:
    x = code.whole(x)
    return code.like(x, call(f"{x}.flip", *map(x.dim, code.fixed(axes, "axis").flat)))


def _reverse_sequences(code: Code, step: Step, x: Value, counts: Value) -> Value:
    first = (step.settings["batch_dim"], step.settings["seq_dim"])
    x = code.arranged(x, (*first, *(axis for axis in range(x.rank) if axis not in first)))
    return code.like(x, f"reverse_sequences({x}, {code.arranged(counts)})")


def _roll(code: Code, _: Step, x: Value, shifts: Value, axes: Value) -> Value:
    x = code.whole(x)
    return code.like(
        x, call(f"{x}.roll", code.integers(shifts), [x.dim(axis) for axis in code.fixed(axes, "axis").flat])
    )


def _band(code: Code, _: Step, x: Value, below: Value, above: Value) -> str:
    text = str(x)
    for method, sign, reach in (("triu", -1, below), ("tril", 1, above)):
        count = int(code.fixed(reach, "width"))
        text += f".{method}({sign * count})" if count >= 0 else ""
    return text


def _patches(code: Code, step: Step, x: Value) -> Value:
    settings = step.settings
    if settings["padding"] != "VALID" and settings["rates"] != (1, 1, 1, 1):
        raise Untranslatable("it pads dilated patches")
    x = code.channels_first(x, -1)
    sizes, strides, rates = (settings[name][1:3] for name in ("ksizes", "strides", "rates"))
    text = str(x) if settings["padding"] == "VALID" else call("pad_same", Expression(x), sizes, strides)
    for dim, (size, stride, rate) in enumerate(zip(sizes, strides, rates, strict=True), 2):
        text += f".unfold({dim}, {(size - 1) * rate + 1}, {stride})" + (f"[..., ::{rate}]" if rate > 1 else "")
    return replace(code.result(f"{text}.permute(0, 2, 3, 4, 5, 1).flatten(3)"), channels=3)


_WRITERS: dict[str, Callable[..., object]] = {
    "StridedSlice": _strided_slice, "Slice": _slice, "GatherV2": _gather, "Gather": _gather, "ReverseV2": _reverse,
    "ReverseSequence": _reverse_sequences, "Roll": _roll, "ExtractImagePatches": _patches,
}  # fmt: skip
TRANSLATORS = [
    *(Translator(f"tf.{name}", write, any_layout=True) for name, write in _WRITERS.items()),
    Translator("tf.GatherNd", _gather_points),
    Translator("tf.MatrixBandPart", _band),
]

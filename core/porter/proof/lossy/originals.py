"""What a lossy model's tensors may have been before rounding: the other model's weights, folds and constants."""

import itertools
import math
from collections.abc import Callable, Iterator, Mapping
from functools import cache, partial
from typing import NamedTuple

import numpy as np

from porter.proof import views, weight_roles
from porter.proof.locating import ValueIndex, every_order
from porter.running.trace import Call, Trace
from porter.support.arrays import Array
from porter.verdict.measure import relative_error

# The numbers that converters write when they spell out an activation.
_USUAL_NUMBERS = (math.sqrt(2), math.sqrt(0.5), math.sqrt(2 / math.pi), 0.044715, 1.702, 1 / 6, 1 / 3, 1 / 255, math.pi)
# Queries, keys and values are fused in threes, gates in twos and fours.
_PARTS = (3, 2, 4)
_NEAREST = 3
_NEAR = 0.3
# Comparing each slice with every other takes time that grows with the square of their number.
_MOST_SLICES = 8192
_LONGEST_FOLD = 4
_FOLDED = "folded in"


class Original(NamedTuple):
    #: The other model's name for it, in words.
    name: str
    #: In the layout of the rounded tensor.
    values: Array
    #: Whether the two are more alike than unrelated tensors.
    is_likely: bool = True

    @property
    def is_fold(self) -> bool:
        return self.name.endswith(_FOLDED)


class _Affine(NamedTuple):
    """A factor and a term for each channel."""

    gain: Array
    shift: Array

    def then(self, other: "_Affine") -> "_Affine":
        return _Affine(self.gain * other.gain, self.shift * other.gain + other.shift)


def _affine_of(call: Call, channels: int) -> _Affine | None:
    """What the call does, if that is to scale and shift each of so many channels."""
    roles = weight_roles.canonical(call) or {}
    if call.kind == "batch_norm" and "variance" in roles and "epsilon" in call.config:
        gain = roles.get("gamma", 1) / np.sqrt(roles["variance"].astype(np.float64) + call.config["epsilon"])
        return _Affine(gain, roles.get("beta", 0) - roles["mean"] * gain) if gain.size == channels else None
    if len(call.parents) != 1 or not call.inputs or call.inputs[0].shape != call.outputs[0].shape:
        return None
    before, after = call.inputs[0], call.outputs[0]
    if before.dtype.kind != "f" or before.ndim < 2 or call.kind in ("conv", "dense", "output"):
        return None
    rows = [(before.reshape(1, -1), after.reshape(1, -1))]
    rows += [
        (views.by_channel(before, axis), views.by_channel(after, axis))
        for axis in (-1, 1)
        if before.shape[axis] == channels
    ]
    for x, y in rows:
        if x.shape[1] > 2 and (fit := views.affine_fit(x[:, :4096], y[:, :4096])).error <= views.ROUNDING / 20:
            return _Affine(np.broadcast_to(fit.scale, channels), np.broadcast_to(fit.shift, channels))
    return None


def _chain(start: Call, neighbours: Callable[[Call], list[Call]], channels: int) -> Iterator[tuple[Call, _Affine]]:
    call = start
    for _ in range(_LONGEST_FOLD):
        if len(neighbours(call)) != 1 or (affine := _affine_of(neighbours(call)[0], channels)) is None:
            return
        call = neighbours(call)[0]
        yield call, affine


def _scaled(weight: Array, before: _Affine, after: _Affine) -> Array:
    spread = [1] * (weight.ndim - 2)
    return np.asarray(weight * before.gain.reshape(-1, *spread) * after.gain.reshape(-1, 1, *spread), np.float32)


def _shifted(weight: Array, bias: Array | float, before: _Affine, after: _Affine) -> Array:
    from_input = weight.reshape(*weight.shape[:2], -1).sum(2) @ before.shift if before.shift.any() else 0
    return np.asarray((bias + from_input) * after.gain + after.shift, np.float32)


def _folds(layers: Trace) -> Iterator[tuple[str, int, Callable[[], Array]]]:
    """Converters fold a norm or a scale into the layer beside it, and write a lone batch norm as two constants."""
    consumers = layers.consumers()
    for call in layers.calls:
        roles = weight_roles.canonical(call) or {}
        if "variance" in roles and (affine := _affine_of(call, roles["variance"].size)):
            for part, values in zip(("factor", "term"), affine, strict=True):
                yield f"the {part} of {call.name}", values.size, partial(np.asarray, values, np.float32)
        if call.kind not in ("conv", "dense") or "weight" not in roles:
            continue
        weight = roles["weight"]
        befores, afters = ([("", _Affine(np.ones(size), np.zeros(size)))] for size in weight.shape[1::-1])
        for other, affine in _chain(call, lambda step: step.parents, weight.shape[1]):
            befores.append((other.name, affine.then(befores[-1][1])))
        for other, affine in _chain(call, consumers.__getitem__, len(weight)):
            afters.append((other.name, afters[-1][1].then(affine)))
        for (first, before), (last, after) in itertools.islice(itertools.product(befores, afters), 1, None):
            name = f"{call.name} with {' and '.join(filter(None, (first, last)))} {_FOLDED}"
            yield f"the weight of {name}", weight.size, partial(_scaled, weight, before, after)
            yield f"the bias of {name}", len(weight), partial(_shifted, weight, roles.get("bias", 0.0), before, after)


def _part(read: Callable[[], Array], count: int, axis: int, place: int) -> Array:
    return np.split(read(), count, axis)[place]


def _splits(shape: tuple[int, ...]) -> Iterator[tuple[int, int]]:
    """The ways in which a tensor may be several others side by side, as a count and an axis."""
    longer = [axis for axis, size in enumerate(shape) if size > 1]
    axes = dict.fromkeys(longer[:1] + longer[-1:])
    return ((count, axis) for count in _PARTS for axis in axes if shape[axis] % count == 0 and math.prod(shape) > count)


class Originals:
    def __init__(self, stored: Mapping[str, Array], layers: Trace, operations: Trace) -> None:
        """The arguments describe the model that is not rounded, on one batch."""
        self._stored = stored
        self._readers: dict[str, Callable[[], Array]] = {}
        self._sizes: dict[str, int] = {}
        for name, values in stored.items():
            self._add(name, values.size, partial(np.asarray, values))
        for fold in _folds(layers):
            self._add(*fold)
        for number, call in enumerate(operations.calls):
            for place, values in enumerate(call.constants):
                if values.dtype.kind == "f" and not any(
                    np.may_share_memory(values, own) for own in call.weights.values()
                ):
                    self._add(
                        f"constant {number}.{place}, in {call.name or call.label}",
                        values.size,
                        partial(np.asarray, values),
                    )
        for name, values in stored.items():
            for count, axis in _splits(values.shape):
                for place in range(count):
                    read = partial(_part, self._readers[name], count, axis, place)
                    self._add(f"part {place + 1} of {count} of {name}, along axis {axis}", values.size // count, read)
        self._index = ValueIndex(self._sizes, lambda name: self._readers[name]())
        self._signature_of = cache(lambda name: _signature(self._readers[name]()))
        self.numbers = _numbers(stored, layers, operations)

    def _add(self, name: str, size: int, read: Callable[[], Array]) -> None:
        self._readers[name], self._sizes[name] = read, size

    def namesake(self, name: str, values: Array) -> Original | None:
        own = self._stored.get(name)
        return Original(name, own, is_likely=False) if own is not None and own.shape == values.shape else None

    def nearest(self, values: Array, count: int = _NEAREST) -> Iterator[Original]:
        """The tensors that these values resemble most, in any order of axes."""
        for found in itertools.islice(self._index.ranked(values), count):
            yield Original(found.name, found.as_own(self._readers[found.name](), values.shape), found.is_likely)

    def _nearest_part(self, part: Array, depth: int) -> Original | None:
        whole = [found for found in self.nearest(part, 1) if found.is_likely]
        if depth > 1 and not (whole and relative_error(whole[0].values, part) < _NEAR):
            whole += self.fused(part, depth - 1)
        return min(whole, key=lambda found: relative_error(found.values, part), default=None)

    def fused(self, values: Array, depth: int = 2) -> Iterator[Original]:
        """Several tensors side by side. Each may be several again, as the gates of two directions are."""
        for count, axis in _splits(values.shape):
            parts = (self._nearest_part(part, depth) for part in np.split(values, count, axis))
            if len(found := [part for part in itertools.takewhile(bool, parts) if part]) == count:
                name = " and ".join(part.name for part in found)
                yield Original(name, np.concatenate([part.values for part in found], axis))

    def reordered(self, values: Array) -> Iterator[Original]:
        """A tensor of like values that is flipped, or whose slices along one axis come in another order."""
        own, signature = np.squeeze(values), _signature(values)
        names = self._index.of_size(values.size)
        for name in sorted(names, key=lambda name: float(np.abs(self._signature_of(name) - signature).sum()))[:2]:
            other = np.squeeze(self._readers[name]())
            for order in every_order(other.ndim):
                if (moved := other.transpose(order)).shape == own.shape:
                    for found in _with_slices_matched(moved, own):
                        yield Original(name, found.reshape(values.shape), is_likely=False)


def _signature(values: Array) -> Array:
    """A few numbers that do not depend on the order of the values."""
    with np.errstate(all="ignore"):
        return np.nan_to_num(np.array([values.min(), values.max(), 10 * values.mean(), 10 * values.std()], np.float64))


def _with_slices_matched(original: Array, rounded: Array) -> Iterator[Array]:
    if rounded.ndim == 1:
        yield np.sort(original)[np.argsort(np.argsort(rounded))]
        return
    yield from (np.flip(original, axes) for axes in itertools.combinations(range(rounded.ndim), 2))
    for axis in range(rounded.ndim):
        if rounded.shape[axis] <= _MOST_SLICES:
            theirs, ours = (np.nan_to_num(views.by_channel(side, axis)[:, :256]) for side in (original, rounded))
            nearest = (np.square(theirs).sum(1) - 2 * ours @ theirs.T).argmin(1)
            if len(np.unique(nearest)) == len(nearest):
                yield np.take(original, nearest, axis)


def _numbers(stored: Mapping[str, Array], layers: Trace, operations: Trace) -> list[list[float]]:
    """The scalars that a converter may have written, in groups from the likeliest to the least likely."""
    stated = [value for call in operations.calls for value in call.arguments.values()]
    stated += [call.config.get("epsilon") for call in layers.calls]
    own = {float(value) for value in stated if isinstance(value, float | int) and math.isfinite(value)}
    own |= {float(values.item()) for values in stored.values() if values.size == 1}
    derived = {number**power for number in own if 1e-30 < number < 1e30 for power in (-1, 2, -2, 0.5, -0.5)}
    widths = {
        size for call in layers.calls + operations.calls for values in call.outputs for size in values.shape if size
    }
    usual = {*_USUAL_NUMBERS, *(width**power for width in widths for power in (0.5, -0.5, -0.25, -1))}

    def sharpened(number: float) -> float:
        """A trace states its numbers to six digits."""
        return next((exact for exact in usual if math.isclose(exact, number, rel_tol=1e-5)), number)

    return [sorted(map(sharpened, own)), sorted(map(sharpened, derived)), sorted(_USUAL_NUMBERS), sorted(usual)]

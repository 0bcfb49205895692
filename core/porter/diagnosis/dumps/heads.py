"""The conventions of attention: its scale, its mask, the order of grouped heads, and RoPE."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from functools import partial

import numpy as np

from porter.diagnosis.alignment import common_name
from porter.diagnosis.attention import core, rotation
from porter.diagnosis.attention.core import Core, Operand, factor
from porter.diagnosis.attention.rotation import HALVES, PAIRS, Turn
from porter.diagnosis.causes import attention
from porter.diagnosis.dumps.conventions import Change, Convention, Read
from porter.proof.dumps.replay import Dataflow, Point, redone
from porter.running.rounding import Precision
from porter.running.trace import Call
from porter.support.arrays import Array

_USUAL_BASES = (1e3, 1e4, 5e4, 1e5, 5e5, 1e6, 1e7)
_USUAL_STRETCHES = (1 / 32, 1 / 8, 1 / 4, 1 / 2, 2, 4, 8)
_CLOSE = 1e-3


def of_attention(flow: Dataflow, calls: Sequence[Call], windows: Sequence[int]) -> Iterator[Convention]:
    """`windows` are the positions at which the dump starts to differ."""
    for softmax in calls:
        if common_name(softmax) == "softmax" and (found := core.around(flow.trace, softmax)):
            heads = _Heads(found)
            yield from heads.rotations()
            yield from heads.groupings()
            yield from heads.masks(windows)
            yield from heads.scales()


def _rotated(values: Array, form: str, angles: Array) -> Array:
    """The positions lie along the last axis but one."""
    count = 2 * angles.shape[1]
    first, second = (
        (np.s_[..., 0:count:2], np.s_[..., 1:count:2])
        if form == PAIRS
        else (np.s_[..., : count // 2], np.s_[..., count // 2 : count])
    )
    result, cosines, sines = values.copy(), np.cos(angles), np.sin(angles)
    result[first] = values[first] * cosines - values[second] * sines
    result[second] = values[second] * cosines + values[first] * sines
    return result


class _Rotary:
    """The operation that finishes the RoPE of the queries or of the keys."""

    def __init__(self, call: Call, time_axis: int, turn: Turn) -> None:
        self.call, self._time_axis, self.turn = call, time_axis, turn
        self.angles = np.asarray(turn.angles)

    @classmethod
    def of(cls, operand: Operand, turn: Turn | None) -> "_Rotary | None":
        if turn is None or turn.angles is None:
            return None
        call = operand.call
        while len(call.inputs) == 1 and call.parents and call.parents[0] is not turn.origin:
            call = call.parents[0]
        values = call.outputs[0]
        for axis in range(values.ndim - 1):
            if (values.shape[axis], values.shape[-1]) == turn.before.shape:
                head = np.moveaxis(values, axis, -2).reshape(-1, *turn.before.shape)[0]
                if factor(turn.before, _rotated(head, turn.form, -turn.angles))[1] <= _CLOSE:
                    return cls(call, axis, turn)
        return None

    def changed(self, form: str, angles: Callable[["_Rotary"], Array]) -> Change:
        def change(call: Call, inputs: list[Array], _: Read) -> list[Array]:
            by_position = np.moveaxis(redone(call, inputs)[0], self._time_axis, -2)
            plain = _rotated(by_position, self.turn.form, -self.angles)
            return [np.moveaxis(_rotated(plain, form, angles(self)), -2, self._time_axis)]

        return change

    def by_rates(self, rates: Array) -> Array:
        """The angles for these frequencies."""
        return np.asarray(np.arange(len(self.angles))[:, None] * rates)


class _Heads:
    def __init__(self, found: Core) -> None:
        self._core = found
        self._product = next(call for call in found.softmax.ancestors() if common_name(call) == "matmul")
        self._turns = [rotation.turn_of(operand) for operand in (found.queries, found.keys)]
        seen = ~found.hidden
        #: What lies between the product and the softmax. The queries and the keys may have been scaled before.
        self._last_factor = factor(attention.centred(found.products, seen), attention.centred(found.scores, seen))[0]

    def _with_scores(self, change: Callable[[Array, Read], Array]) -> Mapping[Call, Change]:
        def changed(call: Call, inputs: list[Array], read: Read) -> list[Array]:
            return redone(call, [np.asarray(change(inputs[0], read), inputs[0].dtype), *inputs[1:]])

        return {self._core.softmax: changed}

    def scales(self) -> Iterator[Convention]:
        own = self._last_factor * float(np.prod([turn.scale for turn in self._turns if turn]))
        width, scores = self._core.queries.heads.shape[2], self._core.softmax.inputs[0]

        def scaled(other: float) -> Convention:
            words = f"scales the scores by {own:.4g}", f"scales them by {other:.4g}", f"Scale them by {own:.4g}."
            return Convention("attention", *words, self._with_scores(lambda x, _: x * (other / own)), other, scaled)

        if own > 0:
            usual = (1, width**-0.5, 1 / width, (width * scores.shape[-3]) ** -0.5, 0.9 * own, 1.1 * own)
            yield from (scaled(other) for other in usual if abs(other / own - 1) > _CLOSE)

    def masks(self, windows: Sequence[int]) -> Iterator[Convention]:
        hidden = self._core.hidden
        rows, columns = hidden.shape[1:]
        back = np.arange(columns - rows, columns)[:, None] - np.arange(columns)

        def masked(mask: Array, keeps_own: bool, scores: Array, read: Read) -> Array:
            plain = scores if keeps_own else read(Point(self._product)).reshape(scores.shape) * self._last_factor
            return np.where(mask, -np.inf, plain)

        options = [(np.zeros(back.shape, bool), False), (back < 0, False), (back < 0, True), (back > 0, False)]
        options += [((back >= window) | (back < 0), False) for window in windows if 0 < window < columns]
        options += [(np.abs(back) >= window, True) for window in windows if 0 < window < columns]
        for mask, keeps_own in options:
            other = np.broadcast_to(mask, hidden.shape) | (hidden & keeps_own)
            if not np.array_equal(other, hidden):
                words = attention.describe_masks(hidden, other)
                yield Convention(
                    "attention",
                    *words,
                    "Give it the source's mask.",
                    self._with_scores(partial(masked, mask, keeps_own)),
                )

    def groupings(self) -> Iterator[Convention]:
        keys, scores = self._core.keys.heads, self._core.softmax.inputs[0]
        count = scores.shape[1] if scores.ndim == 4 else len(keys)
        firsts = [next(place for place in range(count) if np.array_equal(keys[place], head)) for head in keys[:count]]
        distinct = sorted(set(firsts))
        if not 1 < len(distinct) < count or count % len(distinct):
            return
        repeated, tiled = np.repeat(distinct, count // len(distinct)), np.tile(distinct, count // len(distinct))
        order = tiled if firsts == list(repeated) else repeated

        def regrouped(operand: Operand, call: Call, inputs: list[Array], _: Read) -> list[Array]:
            def moved(values: Array) -> Array:
                return values.reshape(len(keys) // count, count, -1)[:, order].reshape(values.shape)

            is_it = [any(recorded is made for made in operand.call.outputs) for recorded in call.inputs]
            return redone(
                call, [moved(values) if chosen else values for values, chosen in zip(inputs, is_it, strict=True)]
            )

        changes = {
            self._product: partial(regrouped, self._core.keys),
            self._core.mix: partial(regrouped, self._core.values),
        }
        words = attention.head_sharing(keys[:count]), attention.head_sharing(keys[order])
        yield Convention("attention", *words, "Repeat the keys and values as the source does.", changes)

    def rotations(self) -> Iterator[Convention]:
        found = map(_Rotary.of, (self._core.queries, self._core.keys), self._turns)
        if not (rotaries := [rotary for rotary in found if rotary]):
            return
        form, rates = rotaries[0].turn.form, rotaries[0].turn.rates

        def convention(
            words: tuple[str, str, str], angles: Callable[[_Rotary], Array], other_form: str = form, **tuning: object
        ) -> Convention:
            changes = {rotary.call: rotary.changed(other_form, angles) for rotary in rotaries}
            return Convention("positions", *words, changes, **tuning)  # type: ignore[arg-type]

        other = PAIRS if form == HALVES else HALVES
        advice = f"Rotate {form}, or reorder the query and key rows."
        yield convention(
            (f"rotates {form} of channels (RoPE)", f"rotates {other}", advice), lambda own: own.angles, other
        )
        yield convention(
            ("rotates by the positions (RoPE)", "does not rotate", "Apply RoPE."), lambda own: 0 * own.angles
        )
        yield convention(
            ("rotates one way (RoPE)", "rotates the other way", "Change the sign of the sine."), lambda own: -own.angles
        )
        yield convention(
            ("counts positions from 0 (RoPE)", "counts them from 1", "Start at 0."), lambda own: own.angles + rates
        )
        for precision in (Precision.BFLOAT16, Precision.FLOAT16):
            words = "keeps RoPE's frequencies in float32", f"rounds them to {precision.value}", "Keep them in float32."
            yield convention(words, partial(_Rotary.by_rates, rates=precision.rounded(rates)))
        own_base = rotation.base_of(rates)

        def with_base(base: float) -> Convention:
            model = f"has a RoPE base of {own_base:g}" if own_base else "scales RoPE's frequencies"
            advice = f"Set the base (rope_theta) to {own_base:g}." if own_base else "Give it the source's rope scaling."
            others = base ** -(np.arange(len(rates)) / len(rates))
            words = model, f"has a plain base of {float(f'{base:.3g}'):g}", advice
            return convention(words, partial(_Rotary.by_rates, rates=others), number=base, with_number=with_base)

        def stretched(by: float) -> Convention:
            words = "has its own RoPE positions", f"multiplies them by {by:.3g}", "Give it the source's rope scaling."
            return convention(words, partial(_Rotary.by_rates, rates=rates * by), number=by, with_number=stretched)

        yield from (with_base(base) for base in _USUAL_BASES if base != own_base)
        yield from map(stretched, _USUAL_STRETCHES)

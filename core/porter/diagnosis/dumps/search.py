"""Find the first wrong array of a dump, and why it is wrong."""

import itertools
from collections.abc import Iterator, Sequence
from contextlib import suppress

import numpy as np

from porter.diagnosis.alignment import described
from porter.diagnosis.dumps import arithmetic, geometry, heads, loading
from porter.diagnosis.dumps.conventions import Convention, only_moves
from porter.diagnosis.dumps.experiments import Laboratory, Reproduction, WrongArray, everywhere
from porter.diagnosis.site import Finding, contrast
from porter.formats import dumps
from porter.proof.dumps.comparison import DumpComparison, what_to_dump
from porter.proof.dumps.pairing import Located
from porter.proof.dumps.replay import Point
from porter.proof.dumps.results import DumpedOutput
from porter.proof.locating import ValueIndex
from porter.running.calling import CANNOT_RUN
from porter.running.rounding import Precision
from porter.running.trace import Call
from porter.support.arrays import Array
from porter.support.errors import some
from porter.verdict.measure import error_by_rows, relative_error
from porter.verdict.standard import Standard, WithinRounding

# The first wrong array may only resemble one of the model's values, so so many are studied.
_STUDIED = 3
# Under rounding, another kind of cause that fits nearly as well leaves the cause open.
_AS_GOOD = 1.1
# Two float32 runs of a few steps differ by less.
_FLOAT32 = 2e-6


def explain(comparison: DumpComparison, standard: Standard) -> Finding:
    with np.errstate(all="ignore"):
        return _DumpSearch(comparison, standard).finding()


class _DumpSearch:
    def __init__(self, comparison: DumpComparison, standard: Standard) -> None:
        assert comparison.pairing
        self._comparison, self._pairing, self._standard = comparison, comparison.pairing, standard
        self._right, self._wrong = comparison.judged()
        self._model, self._runtime = ("target", "source") if comparison.is_flipped else ("source", "target")

    def _place(self, located: Located) -> str:
        return located.point.call.name or str(located.point) if self._comparison.is_flipped else located.name

    def finding(self) -> Finding:
        if finding := self._of_other_input():
            return finding
        structure = next(filter(None, map(self._of_structure, self._pairing.outputs)), None)
        if structure and all(found.is_output for found in self._wrong):
            return structure
        if not self._wrong:
            # An output can be wrong in one slice, and yet right as a whole.
            self._wrong = [found for found in self._right if found.is_output]
            self._right = [found for found in self._right if not found.is_output]
        first = self._wrong[0]
        later = {first.point.call, *self._pairing.model.following(first.point.call)}
        self._right = [found for found in self._right if found.point.call not in later]
        with suppress(*CANNOT_RUN):
            if finding := self._of_earlier_overflow(first) or self._by_experiments():
                return finding
        return self._of_non_finite(first) or self._evidence(first)

    def _of_other_input(self) -> Finding | None:
        inputs = [call for call in self._pairing.model.calls if call.kind == "input"]
        for position, call in enumerate(inputs):
            name = dumps.input_name(position)
            if name in self._pairing.dump.places and all(found.name != name for found in self._right):
                held, given = self._pairing.dump[name], call.outputs[0]
                if held.size != given.size or not relative_error(np.sort(given, None), np.sort(held, None)) < 1e-2:
                    message = f"the dump's {name} is not the input that was given. Give the one that it was made from."
                    return Finding("input-convention", message, name)
        return None

    def _of_structure(self, found: DumpedOutput) -> Finding | None:
        name, shape = found.output.name, found.output.outputs[0].shape
        if found.values is None:
            message = f"the dump lacks the output {name}. Dump it under that name, or choose the others with --output."
            return Finding("output-structure", message, name)
        if found.values.shape != shape:
            message = (
                f"{found.name} has the shape {found.values.shape}, but the {self._model} gives {shape} for this input."
            )
            return Finding("output-structure", f"{message} Dump all of it, and from the same input.", found.name)
        if found.nearer_layout:
            message = f"{found.name} is in the wrong order: it agrees if it is read with {found.nearer_layout}."
            return Finding("output-structure", f"{message} Does a reshape stand where the axes must move?", found.name)
        if found.values.dtype.kind in "iu" and found.output.outputs[0].dtype.kind == "f":
            return Finding(
                "output-structure",
                f"{found.name} holds integers. Dump the real numbers that they stand for.",
                found.name,
            )
        return None

    def _open_calls(self, calls: Sequence[Call]) -> list[Call]:
        """Those on which no right array depends."""
        computed = [found.point for found in self._right if found.point.call.kind != "input"]
        settled = set(self._pairing.flow.steps(computed))
        return [call for call in calls if call not in settled and not (computed and call.kind == "input")]

    def _studied(self, located: Located) -> WrongArray:
        values = located.read()
        step = next((step for step in self._comparison.steps if step.located is located), None)
        if step and isinstance(self._standard, WithinRounding):
            return WrongArray(
                located, values, step.error, min(self._standard.largest_hidden_error(step.pair), step.error / 1.5)
            )
        error = error_by_rows(located.point.values, values - located.point.values)
        error = error if np.isfinite(error) else 1.0
        usual = max([_FLOAT32, *(3 * found.error for found in self._right)])
        return WrongArray(located, values, error, min(max(error / 100, usual), error / 3, self._standard.same_values))

    def _has_nothing_right(self) -> bool:
        """Whether the dump holds many arrays, and hardly any resembles a value of the model's."""
        return not self._right and len(self._pairing.strays(self._wrong)) > _STUDIED * len(self._wrong)

    def _conventions(self, calls: Sequence[Call], first: WrongArray) -> Iterator[Convention]:
        flow = self._pairing.flow
        if self._has_nothing_right():
            yield from geometry.of_inputs(calls)
            return
        yield from heads.of_attention(flow, calls, _first_wrong_positions(first))
        yield from arithmetic.of_epsilons(calls)
        yield from arithmetic.of_norm_forms(calls)
        yield from arithmetic.of_softmax_axes(calls)
        yield from arithmetic.of_activations(flow, calls)
        yield from geometry.of_windows(calls)
        yield from geometry.of_inputs(calls)
        yield from arithmetic.of_overflows(calls)
        yield from loading.of_weights(calls)
        yield from loading.of_exchanges(flow, calls)
        yield from geometry.of_reshapes(calls)
        yield from arithmetic.of_missing_steps(calls)
        yield from arithmetic.of_numbers(calls)

    def _of_earlier_overflow(self, first: Located) -> Finding | None:
        """A norm that overflows gives zeros, which resemble nothing. Beside huge values, no step may miss them."""
        strays, flow = self._pairing.strays([*self._right, *self._wrong]), self._pairing.flow
        if self._comparison.precision is not Precision.FLOAT16 or not strays:
            return None
        before = flow.steps([first.point])
        conventions = sorted(arithmetic.of_overflows(before), key=lambda found: before.index(next(iter(found.changes))))
        laboratory = Laboratory(self._pairing, {}, [])
        for convention in conventions[:_STUDIED]:
            for point, values in laboratory.changed_values(before, convention.changes).items():
                is_changed = relative_error(point.values, values) > self._standard.most_hidden
                for name in strays if is_changed else ():
                    if self._pairing.dump.size_of(name) == values.size and _holds(self._pairing.dump[name], values):
                        layer = next(iter(convention.changes)).name
                        result = f"If the source does the same in {layer}, it gives the dump's {name}."
                        return contrast(
                            convention.kind,
                            convention.model,
                            convention.runtime,
                            f"{result}\n{convention.advice}",
                            name,
                        )
        return None

    def _by_experiments(self) -> Finding | None:
        is_lossy, first = bool(self._comparison.steps), self._wrong[0]
        following = [found for found in self._pairing.located if found not in self._right and found is not first]
        ends = [first, *following[: _STUDIED - 1]]
        wrong = [self._studied(found) for found in ends if found in self._wrong]
        known = {
            found.point: np.asarray(found.read(), found.point.values.dtype) if is_lossy else found.point.values
            for found in self._right
        }
        laboratory = Laboratory(self._pairing, known, [found.point for found in ends])
        near, far = (
            self._open_calls(laboratory.calls_for([found.point for found in some_ends]))
            for some_ends in ([first], ends)
        )
        # RoPE is recognised by the attention that follows it.
        softmaxes = (
            call for call in self._pairing.model.following(first.point.call) if "softmax" in call.label.lower()
        )
        studied = list(dict.fromkeys([*far, *itertools.islice(softmaxes, 1)]))
        every = list(everywhere(self._conventions(studied, wrong[0])))
        for calls in (near, far)[: 1 if near == far else 2]:
            attempts = (tried for tried in laboratory.attempts(every, calls, wrong) if tried.reproduces)
            found = _clearly_best(list(attempts)) if is_lossy else next(attempts, None)
            if found:
                return self._of_attempt(found, laboratory.changed_values(calls, found.convention.changes))
        return None

    def _of_attempt(self, found: Reproduction, changed: dict[Point, Array]) -> Finding:
        convention, name, point = found.convention, found.wrong.located.name, found.point
        positions = self._pairing.model.positions
        index = ValueIndex({other: values.size for other, values in changed.items()}, changed.__getitem__)
        # An array that resembled nothing, or one beside the first, may now turn out to come earlier.
        for other in self._pairing.strays([*self._right, found.wrong.located]):
            if index.of_size(self._pairing.dump.size_of(other)):
                values = self._pairing.dump[other]
                like = next(index.ranked(values))
                is_earlier = positions[like.name.call] < positions[point.call] and like.is_likely
                fits = relative_error(changed[like.name], like.as_held(values)) <= found.wrong.limit
                if (
                    is_earlier
                    and fits
                    and relative_error(like.name.values, like.as_held(values)) > 3 * found.wrong.limit
                ):
                    name, point = other, like.name
        upstream = {point.call, *point.call.ancestors()}
        layers = list(dict.fromkeys(call.name or call.label for call in convention.changes if call in upstream))
        result = f"If the {self._model} does the same in {some(layers, 2)}, it gives the dump's {name}"
        result += " to within its rounding." if self._comparison.steps else "."
        if self._comparison.is_flipped:
            at = layers[0] if layers else point.call.name
            return Finding(
                convention.kind, f"the target {convention.model};\nthe source {convention.runtime}.\n{result}", at
            )
        return contrast(convention.kind, convention.model, convention.runtime, f"{result}\n{convention.advice}", name)

    def _own_calls(self, located: Located) -> list[Call]:
        calls = self._pairing.flow.steps([located.point], {found.point for found in self._right})
        return [call for call in self._open_calls(calls) if not only_moves(call) and call.kind != "output"]

    def _of_non_finite(self, first: Located) -> Finding | None:
        if np.isfinite(first.read()).all() or not np.isfinite(first.point.values).all():
            return None
        message = f"{first.name} holds NaN or infinity, and the {self._model}'s values do not."
        if large := next(filter(arithmetic.too_large_for_float16, self._own_calls(first)), None):
            reach = f"{Point(large)} reaches {large.outputs[0].max():.3g}, which overflows in float16"
            message += f"\nBefore it, {reach}. Compute that step in float32."
        return Finding("non-finite", message, self._place(first))

    def _evidence(self, first: Located) -> Finding:
        calls = self._own_calls(first)
        step = next((step for step in self._comparison.steps if step.located is first), None)
        how = self._standard.judge(step.pair).note if step else f"it is off by {first.error:.1e}"
        lines = [f"{first.name} stands for the {self._model}'s {first.point}, and {how}."]
        if before := [found for found in self._right if found.point.call in set(first.point.call.ancestors())]:
            lines.append(
                f"The last right array before it is {before[-1].name}. No usual convention explains the difference."
            )
        else:
            is_program = self._comparison.oracle.is_live and self._comparison.target.is_live
            lines.append(
                "No earlier array agrees."
                + " Was the dump made from this input, and with these weights?" * (not is_program)
            )
        if self._has_nothing_right():
            return Finding("unknown", "\n".join(lines), self._place(first))
        if advice := what_to_dump(calls):
            lines.append(advice)
        elif calls:
            weights = (
                list(dict.fromkeys(name for call in calls for name in call.weights)) if len(calls) <= _STUDIED else []
            )
            lines.append(
                f"Since then the {self._model} runs {described(calls)}."
                + (f" Check {some(weights, 3)}." if weights else "")
            )
        return Finding("unknown", "\n".join(lines), self._place(first))


def _holds(dumped: Array, values: Array) -> bool:
    """Whether the two have the same values in some order, to within float16's rounding."""
    return bool(np.allclose(np.sort(dumped, None), np.sort(values, None), 1e-2, 1e-2, equal_nan=True))


def _clearly_best(attempts: Sequence[Reproduction]) -> Reproduction | None:
    """Leaving a step out is the vaguest account, so it neither wins a tie nor spoils one."""
    if not attempts:
        return None
    least = min(tried.error / tried.wrong.limit for tried in attempts)
    good = [tried for tried in attempts if tried.error / tried.wrong.limit <= _AS_GOOD * least]
    sharp = [tried for tried in good if tried.convention.kind != "operation"] or good
    return sharp[0] if len({tried.convention.kind for tried in sharp}) == 1 else None


def _first_wrong_positions(wrong: WrongArray) -> list[int]:
    """Along each axis, the first index at which the array differs. A window shows from its own length on."""
    expected = wrong.located.point.values
    gaps, found = np.nan_to_num(np.abs(np.subtract(wrong.values, expected, dtype=np.float64))), set()
    for axis in range(gaps.ndim):
        by_index = np.moveaxis(gaps, axis, 0).reshape(gaps.shape[axis], -1).mean(1)
        found |= {int((by_index > by_index.max() * share).argmax()) for share in (1e-3, 0.05, 0.3)}
    return sorted(found - {0})

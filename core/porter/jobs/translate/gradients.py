"""Compare the gradients of a translation with the source's, which shows that it will train as the source does."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass

import numpy as np

from porter.jobs.translate.draft import Draft, Drafter
from porter.jobs.translate.values import Value
from porter.network.reading import Reading
from porter.running import nudging
from porter.running.runner import Runner
from porter.support.arrays import Array, listed
from porter.support.errors import some
from porter.verdict.report import Cause
from porter.verdict.standard import Standard
from porter.verdict.tally import Tally

_TRIES, _NUDGES = 3, (1, 2, 3)


def _norm(values: Array) -> float:
    return float(np.sqrt(np.square(values).sum(dtype=np.float64)))


def _slopes(outputs: Sequence[Array], standard: Standard) -> list[Array]:
    """Random weights for the outputs. They are zero where a softmax or a tanh is saturated and has no gradient."""
    generator = np.random.default_rng(0)
    return [
        generator.standard_normal(values.shape, np.float32) * (np.abs(np.abs(values) - 1) > standard.saturated)
        for values in outputs
    ]


def _errors(expected: Mapping[str, Array], actual: Mapping[str, Array], standard: Standard) -> dict[str, float]:
    sizes = {name: _norm(values) for name, values in expected.items()}
    floor = max(standard.gradient_floor * max(sizes.values(), default=0), float(np.finfo(np.float32).tiny))
    return {name: _norm(values - actual[name]) / max(sizes[name], floor) for name, values in expected.items()}


def _shifted(values: Array, count: int) -> Array:
    """Nearby inputs, on which other units lie at a kink. Whole numbers may be ids or masks, so they only move along."""
    if values.dtype.kind != "f":
        return np.roll(values, count, -1) if values.ndim > 1 else values
    return np.where(values == np.rint(values), values, values * np.float32(1 - count / 100))


def _arranged(values: Array, value: Value) -> Array:
    return values.transpose(value.order) if values.ndim == value.rank else values


@dataclass(frozen=True)
class GradientCheck:
    reading: Reading
    drafter: Drafter
    draft: Draft
    target: Runner
    standard: Standard

    def _ours(self, inputs: Sequence[Array], slopes: Sequence[Array]) -> dict[str, Array]:
        of_inputs, of_weights = self.target.gradients(list(map(_arranged, inputs, self.draft.inputs)), slopes)
        return dict(zip(self.draft.arguments, of_inputs, strict=True)) | of_weights

    def _theirs(self, inputs: Sequence[Array], slopes: Sequence[Array]) -> dict[str, Array] | None:
        """The source's gradients, under the translation's names and in its layouts."""
        draft = self.draft
        own_slopes = [
            slope.transpose(np.argsort(value.order)) for slope, value in zip(slopes, draft.outputs, strict=True)
        ]
        found = self.reading.gradients(inputs, own_slopes) if self.reading.gradients else None
        if found is None or not all(np.isfinite(values).all() for values in found.values()):
            return None
        ends = zip(self.reading.network.inputs, draft.arguments, draft.inputs, strict=True)
        of_inputs = {name: _arranged(found[edge.name], value) for edge, name, value in ends if edge.name in found}
        return of_inputs | self.drafter.rearranged(found)

    def _slopes_for(self, inputs: Sequence[Array]) -> list[Array]:
        trace = self.target.trace(tuple(map(_arranged, inputs, self.draft.inputs)), inner=False)
        return _slopes([call.outputs[0] for call in trace.outputs.values()], self.standard)

    def _least_errors(self, inputs: Sequence[Array]) -> dict[str, float] | None:
        """A fault shows on every input. One unit that lies on two sides of a kink does not."""
        least: dict[str, float] = {}
        for count in range(_TRIES):
            shifted = [_shifted(values, count) for values in inputs]
            slopes = self._slopes_for(shifted)
            if (theirs := self._theirs(shifted, slopes)) is None:
                return least or None
            ours = self._ours(shifted, slopes)
            if not any(values.any() for values in (*theirs.values(), *ours.values())):
                continue  # a saturated output has no gradient, and so shows nothing
            errors = _errors({name: values for name, values in theirs.items() if name in ours}, ours, self.standard)
            least = {name: min(error, least.get(name, error)) for name, error in errors.items()}
            if all(error <= self.standard.gradient_tolerance for error in least.values()):
                break
        return least

    def _noise(self, inputs: Sequence[Array]) -> dict[str, float]:
        slopes, noise = self._slopes_for(inputs), dict[str, float]()
        still = self._ours(inputs, slopes)
        for seed in _NUDGES:
            with self.target.nudged(seed):
                moved = self._ours(listed(nudging.nudged_inputs(tuple(inputs), seed)), slopes)
            noise = {
                name: max(error, noise.get(name, 0)) for name, error in _errors(still, moved, self.standard).items()
            }
        return noise

    def report_to(self, tally: Tally, inputs: Sequence[Array]) -> None:
        """`inputs` are in the source's layout."""
        errors, standard = self._least_errors(inputs) if self.reading.gradients else None, self.standard
        if errors is None:
            tally.notes.append("The source gives no gradients, so those were not compared.")
            return
        if not errors:
            tally.notes.append("The gradients are all zero on these inputs, so they show nothing. Try --input.")
            return
        off = [name for name, error in errors.items() if not error <= standard.gradient_tolerance]
        noise = self._noise(inputs) if off else {}
        if wrong := [name for name in off if not errors[name] <= standard.noise_multiple * noise[name]]:
            gap = f"the gradient of {wrong[-1]} is off by {errors[wrong[-1]]:.1e}"
            tally.refute(Cause("unknown", f"the outputs agree, but {gap}, so it would train differently."), wrong[-1])
            return
        if agreeing := [error for name, error in errors.items() if name not in off]:
            largest = f"the largest relative error is {max(agreeing):.1e}"
            tally.notes.append(f"The gradients of {len(agreeing)} tensors agree too; {largest}.")
        if off:
            tally.notes.append(f"Rounding moves the gradient of {some(off, 3)} too far to compare it.")

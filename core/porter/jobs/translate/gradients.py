"""Compare the gradients of a translation with the source's, which shows that it will train as the source does."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass

import numpy as np

from porter.jobs.translate.draft import Draft, Drafter
from porter.jobs.translate.values import Value
from porter.network.steps import Reading
from porter.running import nudging
from porter.running.runner import Runner
from porter.support.arrays import Array, listed
from porter.support.errors import some
from porter.verdict.report import Cause, Report
from porter.verdict.slices import NOISE_MULTIPLE

# A gradient jumps where a ReLU or a maximum changes sides, so it is far noisier than an output. What this looks for,
# a path that is cut or a weight that is wrongly frozen or untied, is off by its whole size.
_TOLERANCE = 1e-2
# A gradient that is zero but for rounding, as an attention key's bias has, is measured against the largest one.
_FLOOR = 1e-4
_TRIES, _NUDGES = 3, (1, 2, 3)
_SATURATED = 1e-3


def _norm(values: Array) -> float:
    return float(np.sqrt(np.square(values).sum(dtype=np.float64)))


def _slopes(outputs: Sequence[Array]) -> list[Array]:
    """Zero where a softmax or a tanh is saturated: the gradient there is all rounding."""
    generator = np.random.default_rng(0)
    return [
        generator.standard_normal(values.shape, np.float32) * (np.abs(np.abs(values) - 1) > _SATURATED)
        for values in outputs
    ]


def _errors(expected: Mapping[str, Array], actual: Mapping[str, Array]) -> dict[str, float]:
    sizes = {name: _norm(values) for name, values in expected.items()}
    floor = max(_FLOOR * max(sizes.values(), default=0), float(np.finfo(np.float32).tiny))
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

    def _ours(self, inputs: Sequence[Array], slopes: Sequence[Array]) -> dict[str, Array]:
        of_inputs, of_weights = self.target.gradients(list(map(_arranged, inputs, self.draft.inputs)), slopes)
        return dict(zip(self.draft.arguments, of_inputs, strict=True)) | of_weights

    def _theirs(self, inputs: Sequence[Array], slopes: Sequence[Array]) -> dict[str, Array] | None:
        """Under the translation's names, and in its layouts."""
        draft = self.draft
        own_slopes = [
            slope.transpose(np.argsort(value.order)) for slope, value in zip(slopes, draft.outputs, strict=True)
        ]
        found = self.reading.gradients(inputs, own_slopes)
        if found is None or not all(np.isfinite(values).all() for values in found.values()):
            return None
        ends = zip(self.reading.network.inputs, draft.arguments, draft.inputs, strict=True)
        of_inputs = {name: _arranged(found[edge.name], value) for edge, name, value in ends if edge.name in found}
        return of_inputs | self.drafter.rearranged(found)

    def _slopes_for(self, inputs: Sequence[Array]) -> list[Array]:
        trace = self.target.trace(tuple(map(_arranged, inputs, self.draft.inputs)), inner=False)
        return _slopes([call.outputs[0] for call in trace.outputs.values()])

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
            errors = _errors({name: values for name, values in theirs.items() if name in ours}, ours)
            least = {name: min(error, least.get(name, error)) for name, error in errors.items()}
            if all(error <= _TOLERANCE for error in least.values()):
                break
        return least

    def _noise(self, inputs: Sequence[Array]) -> dict[str, float]:
        slopes, noise = self._slopes_for(inputs), dict[str, float]()
        still = self._ours(inputs, slopes)
        for seed in _NUDGES:
            with self.target.nudged(seed):
                moved = self._ours(listed(nudging.nudged_inputs(tuple(inputs), seed)), slopes)
            noise = {name: max(error, noise.get(name, 0)) for name, error in _errors(still, moved).items()}
        return noise

    def add_to(self, report: Report, inputs: Sequence[Array]) -> None:
        """For a report that has passed. `inputs` are in the source's layout."""
        errors = self._least_errors(inputs)
        if errors is None:
            report.notes.append("The source gives no gradients, so those were not compared.")
            return
        if not errors:
            report.notes.append("The gradients are all zero on these inputs, so they show nothing. Try --input.")
            return
        off = [name for name, error in errors.items() if not error <= _TOLERANCE]
        noise = self._noise(inputs) if off else {}
        if wrong := [name for name in off if not errors[name] <= NOISE_MULTIPLE * noise[name]]:
            report.passed, report.first_divergence = False, wrong[-1]
            gap = f"the gradient of {wrong[-1]} is off by {errors[wrong[-1]]:.1e}"
            report.cause = Cause("unknown", f"the outputs agree, but {gap}, so it would train differently.")
            return
        if agreeing := [error for name, error in errors.items() if name not in off]:
            report.notes.append(f"The gradients of {len(agreeing)} tensors agree too; worst {max(agreeing):.1e}.")
        if off:
            report.notes.append(f"Rounding moves the gradient of {some(off, 3)} too far to compare it.")

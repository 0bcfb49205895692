"""Compare the gradients of a translation with the source's, which shows that it will train as the source does."""

from collections.abc import Mapping, Sequence

import numpy as np

from porter.declare.network import Reading
from porter.parity.report import Cause, Report
from porter.parity.slices import NOISE_MULTIPLE
from porter.running import nudging
from porter.running.runner import Runner
from porter.support.arrays import Array
from porter.support.errors import some
from porter.translating.drafting import Draft, Drafter

# A gradient jumps where a ReLU or a maximum changes sides, so it is far noisier than an output. What this looks for,
# a path that is cut or a weight that is wrongly frozen or untied, is off by its whole size.
_TOLERANCE = 1e-2
# A gradient that is zero but for rounding, as an attention key's bias has, is measured against the largest one.
_FLOOR = 1e-4
_NUDGES = (1, 2, 3)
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


def check(
    report: Report, reading: Reading, drafter: Drafter, draft: Draft, target: Runner, inputs: Sequence[Array]
) -> None:
    """Adds to a report that has passed. `inputs` are in the source's layout."""
    edges = reading.network.inputs
    fed = [
        values.transpose(value.order) if values.ndim == value.rank else values
        for values, value in zip(inputs, draft.inputs, strict=True)
    ]
    slopes = _slopes([call.outputs[0] for call in target.trace(tuple(fed), inner=False).outputs.values()])
    theirs = reading.gradients(
        inputs, [slope.transpose(np.argsort(value.order)) for slope, value in zip(slopes, draft.outputs, strict=True)]
    )
    if theirs is None or not all(np.isfinite(values).all() for values in theirs.values()):
        report.notes.append("The source gives no gradients, so only the outputs were compared.")
        return

    def ours(seed: int) -> dict[str, Array]:
        generator = np.random.default_rng(seed)
        of_inputs, of_weights = target.gradients(
            [nudging.nudged(generator, values) if seed else values for values in fed], slopes
        )
        return dict(zip(draft.arguments, of_inputs, strict=True)) | of_weights

    actual = ours(0)
    expected = {name: values for name, values in drafter.rearranged(theirs).items() if name in actual}
    for edge, name, value in zip(edges, draft.arguments, draft.inputs, strict=True):
        if edge.name in theirs:
            values = theirs[edge.name]
            expected[name] = values.transpose(value.order) if values.ndim == value.rank else values
    errors = _errors(expected, actual)
    wrong = [name for name, error in errors.items() if not error <= _TOLERANCE]
    noisy: list[str] = []
    for seed in _NUDGES:
        if wrong:
            with target.nudged(seed):
                noise = _errors({name: actual[name] for name in expected}, ours(seed))
            noisy += [name for name in wrong if errors[name] <= NOISE_MULTIPLE * noise[name]]
            wrong = [name for name in wrong if name not in noisy]
    if wrong:
        report.passed, report.first_divergence = False, wrong[-1]
        gap = f"the gradient of {wrong[-1]} is off by {errors[wrong[-1]]:.1e}"
        report.cause = Cause("unknown", f"the outputs agree, but {gap}, so it would train differently.")
        return
    if agreeing := [error for name, error in errors.items() if name not in noisy]:
        report.notes.append(f"The gradients of {len(agreeing)} tensors agree too; worst {max(agreeing):.1e}.")
    if noisy:
        report.notes.append(f"Rounding moves these gradients too far to compare them: {some(noisy, 3)}.")

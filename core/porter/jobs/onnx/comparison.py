"""Run the written file beside the original. Whatever no edit changed on purpose must be equal."""

import math
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np

from porter.declare.inputs.batch import Batch, CallOrder
from porter.frameworks.onnx.session import RuntimeFailed, Session
from porter.jobs.onnx import samples
from porter.jobs.onnx.edited_graph import EditedGraph, Place, label, reads
from porter.proof.comparison import Comparison, Look, Oracle, Side
from porter.proof.driver import Proof, prove
from porter.proof.hunt.lead import Lead
from porter.running.nudging import nudged_inputs
from porter.running.worker import Pending
from porter.support.arrays import Array
from porter.support.errors import PorterError, some
from porter.verdict.measure import relative_error
from porter.verdict.pair import Pair
from porter.verdict.report import Cause, Report
from porter.verdict.standard import WithinNoise
from porter.verdict.tally import refuted

_INNER_PROBES = 24
_GIVEN = "input"
#: By the tensors' names.
Tensors = dict[str, Array]


def _as_array(value: object) -> Array:
    """Sequences are joined, and strings and maps are compared through their text."""
    if isinstance(value, list):
        return np.concatenate([np.zeros(0), *(_as_array(item).ravel() for item in value)])
    if isinstance(value, dict):
        return np.array(list(value.values()))
    values = np.asarray(value)
    return np.frombuffer(repr(values.tolist()).encode(), np.uint8) if values.dtype.kind in "OUS" else values


def _fed(batch: Batch) -> Tensors:
    inputs = nudged_inputs(batch.inputs, batch.nudge)
    assert isinstance(inputs, Mapping)
    return dict(inputs)


class _Refuted(Exception):
    """The edited model is wrong in a way that no comparison is needed for."""

    def __init__(self, cause: Cause, at: str | None = None) -> None:
        self.report = refuted(WithinNoise(), cause, at)


class _Original(Oracle[Tensors]):
    """The oracle. Its batches are the first guess at inputs on which it gives finite outputs."""

    def __init__(
        self, draft: EditedGraph, path: Path, probes: "_EditComparison", guesses: Iterable[list[Tensors]]
    ) -> None:
        self._draft = draft
        self._session = Session(path, lean=True, mend=True)
        self._outputs = [name for name in probes.outputs.values() if name]
        self._names = list(dict.fromkeys([*self._outputs, *probes.inner.values()]))
        self._answers = self._first_that_runs(guesses)

    def batches(self) -> Iterator[Batch]:
        return iter(self._answers)

    def start(self, batch: Batch, look: Look) -> Pending[Tensors]:
        if batch in self._answers:
            return lambda: self._answers[batch]
        answer = self._run(_fed(batch))
        return lambda: answer

    def _first_that_runs(self, guesses: Iterable[list[Tensors]]) -> dict[Batch, Tensors]:
        complaints = []
        for feeds in guesses:
            try:
                answers = {Batch(_GIVEN, feed): self._run(feed) for feed in feeds}
            except RuntimeFailed as error:
                complaints.append(str(error))
                continue
            if all(np.isfinite(answer[name]).all() for answer in answers.values() for name in self._outputs):
                return answers
            complaints.append("its outputs are not finite")
        raise PorterError(
            f"the edit cannot be proven, since the original does not run in onnxruntime: {complaints[0]}\n"
            "Give inputs that it takes with --input, or skip the proof with --no-verify."
        )

    def _run(self, feed: Tensors) -> Tensors:
        draft, fed = self._draft, {}
        for value in draft.inputs():
            origin = draft.origin(value)
            fed[origin] = feed[value.name or ""]
            for step in draft.preprocessing.get(origin, ()):
                fed[origin] = step(fed[origin])
        if draft.old_batch:
            return self._in_batches_of(draft.old_batch, fed)
        return {name: _as_array(value) for name, value in self._answer(fed).items()}

    def _answer(self, fed: Tensors) -> Tensors:
        return self._session.run(self._session.completed(fed), self._names)

    def _in_batches_of(self, size: int, fed: Tensors) -> Tensors:
        """The last batch is filled up from the first samples, and cut off again."""
        places = self._draft.batch_places
        axes = {name: places[name].axis for name in fed if name in places}
        counts = {fed[name].shape[axis] if axis < fed[name].ndim else 0 for name, axis in axes.items()}
        if len(counts) != 1 or 0 in counts:
            raise RuntimeFailed(f"the inputs {', '.join(axes)} do not have one batch size")
        (count,) = counts
        parts = []
        for start in range(0, count, size):
            chosen = np.arange(start, start + size) % count
            parts.append(self._answer(fed | {name: np.take(fed[name], chosen, axis) for name, axis in axes.items()}))
        return {
            name: _joined([_as_array(part[name]) for part in parts], places.get(name), size, count)
            for name in self._names
        }


def _joined(parts: list[Array], place: Place | None, size: int, count: int) -> Array:
    """What one run on `count` samples must give, from runs on `size` each. A wrong `place` cannot match."""
    shape = parts[0].shape
    if place is None and all(np.array_equal(part, parts[0]) for part in parts):
        return parts[0]
    place = place or Place(0)
    is_even = place.axis < len(shape) and all(part.shape == shape for part in parts)
    if not is_even or not parts[0].size or shape[place.axis] % (place.outer * size):
        ragged = [np.atleast_1d(part) for part in parts]
        fits = all(part.shape[1:] == ragged[0].shape[1:] for part in ragged)
        return np.concatenate(ragged, axis=0 if fits else None)
    ahead, behind = shape[: place.axis], shape[place.axis + 1 :]
    joined = np.concatenate([part.reshape(math.prod(ahead) * place.outer, size, -1) for part in parts], axis=1)
    return joined[:, :count].reshape(*ahead, -1, *behind)


class _Edited(Side[Tensors]):
    def __init__(self, path: Path, probes: "_EditComparison", *, is_changed: bool) -> None:
        self._session = Session(path, lean=True)
        self._is_changed = is_changed
        self._names = [*probes.inner, *probes.outputs]

    def start(self, batch: Batch, look: Look) -> Pending[Tensors]:
        try:
            found = self._session.run(_fed(batch), self._names)
        except RuntimeFailed as failure:
            if batch.case != _GIVEN:
                raise
            raise _Refuted(Cause("unknown", f"the edited model does not run: {failure}")) from None
        return lambda: {name: _as_array(value) for name, value in found.items()}

    def declares(self, batch: Batch) -> bool:
        """Only an edit that changes the function on purpose may narrow what the model takes."""
        return not self._is_changed


class _EditComparison(Comparison[Tensors, Tensors]):
    """Compares the outputs that no edit changed, and a sample of such inner tensors."""

    def __init__(self, draft: EditedGraph, original: Path, edited: Path, guesses: Iterable[list[Tensors]]) -> None:
        self._draft = draft
        self._rebatched, self._inputs = draft.rebatched, draft.inputs()
        self._places = draft.batch_places if draft.old_batch else None
        self._input_axes = {
            value.name or "": draft.batch_places.get(draft.origin(value), Place(0)).axis
            for value in draft.inputs()
            if not draft.old_batch or draft.origin(value) in draft.batch_places
        }
        changed = draft.downstream(draft.changed)
        #: Each tensor's name now, and in the original.
        self.outputs: dict[str, str] = {}
        self._moving: set[str] = set()
        for value in draft.graph.outputs:
            name = value.name or ""
            self.outputs[name] = draft.origin(value)
            if value in changed or draft.origins.get(value) != self.outputs[name]:
                self._moving.add(name)
        unchanged = (draft.downstream(set(draft.inputs())) - changed) & draft.origins.keys()
        steady = [value for node in draft.graph for value in node.outputs if value in unchanged]
        frontier = {value for node in draft.graph if node.outputs[0] in changed for value in reads(node)}
        step = max(1, math.ceil(len(steady) / _INNER_PROBES))
        self.inner = {
            value.name or "": draft.origins[value]
            for number, value in enumerate(steady)
            if number % step == 0 or value in frontier or value.name in self._moving
        }
        self.moved: dict[str, float | None] = {}
        self._seen: list[tuple[Tensors, Tensors]] = []
        oracle = _Original(draft, original, self, guesses)
        first = _fed(next(oracle.batches()))
        self._flags = {name: values for name, values in first.items() if values.dtype == bool and values.size == 1}
        super().__init__(oracle, _Edited(edited, self, is_changed=bool(draft.changed)))

    def pairs(self, expected: Tensors, actual: Tensors, look: Look) -> list[Pair]:
        # The runs that measure noise or look for trouble say nothing about the edits' own effect.
        is_given = look is Look.INSIDE and all(
            expected is not theirs and actual is not ours for theirs, ours in self._seen
        )
        if is_given:
            self._seen.append((expected, actual))
        if is_given:
            for name in self._moving:
                if not np.isfinite(actual[name]).all():
                    raise _Refuted(Cause("non-finite", f"after the edits, {name} is not finite"), name)
                origin = self.outputs[name]
                error = relative_error(expected[origin], actual[name]) if origin else math.inf
                self.moved.setdefault(name, error if math.isfinite(error) else None)
        steady = {
            name: origin
            for name, origin in self.inner.items()
            if self._comparable(origin, expected[origin], actual[name])
        }
        outputs = {name: origin for name, origin in self.outputs.items() if name not in self._moving}
        return [
            Pair(name, origin, name, expected[origin], actual[name], output=name in outputs)
            for name, origin in (steady | outputs).items()
        ]

    def with_samples_first(self, batch: Batch) -> Batch:
        feed = _fed(batch)
        axes = {name: axis for name, axis in self._input_axes.items() if feed[name].ndim}
        moved = {name: np.moveaxis(feed[name], axis, 0) for name, axis in axes.items()}
        return replace(batch, inputs=moved or feed)

    def as_given(self, variant: Batch, given: Batch) -> Batch | None:
        """Keep only the variants that the edited model declares."""
        inputs = _fed(given)
        for name, values in _fed(variant).items():
            inputs[name] = np.moveaxis(values, 0, self._input_axes.get(name, 0)) if values.ndim else values
        is_new = variant.order is CallOrder.FIRST
        return replace(variant, inputs=inputs) if is_new and samples.fit(self._inputs, inputs) else None

    def leads(self, batch: Batch) -> Iterable[Lead]:
        """A flag chooses between the branches of an If. It has no samples, so the hunt did not get it."""
        for name, values in self._flags.items():
            if name not in _fed(batch):
                flipped = _fed(batch) | {name: np.asarray(~values)}
                yield Lead("flags", [replace(batch, inputs=flipped, case=f"the other value of {name}")])

    def _comparable(self, origin: str, expected: Array, actual: Array) -> bool:
        """An inner tensor need not be finite, or have its samples on a known axis."""
        if not expected.size or not np.isfinite(expected).all():
            return False
        if self._places is not None and origin not in self._places:
            return False
        return not self._rebatched or (expected.shape == actual.shape and expected.ndim > 1)

    def check(self, proof: Proof[Any]) -> None:
        tally = proof.tally
        runs = [actual for _, actual in self._seen]
        first = runs[0]
        alike = [run for run in runs[1:] if all(run[name].shape == first[name].shape for name in self.outputs)]
        last = (alike or runs)[-1]
        # The graph is the same between the probes, so any tensor may show that the input matters.
        both_runs = [
            Pair("any tensor", name, name, None, np.stack([first[name], last[name]]), output=True)
            for name in first
            if first[name].shape == last[name].shape
        ]
        tally.observe(both_runs, afresh=True)
        if not tally.is_passing:
            return
        if not any(relative_error(first[name], last[name]) for name in self.outputs):
            tally.notes.append("The outputs do not depend on the input, so the proof rests on the inner tensors.")
        if self._draft.forks:
            forks = some([label(node) for node in self._draft.forks])
            tally.notes.append(f"The inputs that were tried may not have taken both branches of {forks}.")


def prove_edit(
    draft: EditedGraph, original: Path, edited: Path, guesses: Iterable[list[Tensors]], *, budget: float
) -> tuple[Report, dict[str, float | None]]:
    """Give the report, and the relative change of each output that was changed on purpose."""
    comparison = _EditComparison(draft, original, edited, guesses)
    try:
        with prove(comparison, WithinNoise(), budget=budget) as proof:
            return proof.report(), comparison.moved
    except _Refuted as error:
        return error.report, comparison.moved

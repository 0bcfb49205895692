"""Prove a written translation against its source, and against a reference if there is one."""

import os
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path

import numpy as np

from porter.declare.conventions import Conventions
from porter.declare.inputs.batch import Batch
from porter.diagnosis import traced
from porter.jobs.translate import gradients, samples
from porter.jobs.translate.draft import Draft, Drafter
from porter.network.steps import Reading, Sizes
from porter.proof import cases, target_layout
from porter.proof.traced import KnownLayout, Terms
from porter.running.recorder import Recorder
from porter.running.runner import CANNOT_RUN, Runner, Weights
from porter.running.trace import Trace
from porter.support import progress
from porter.support.arrays import Array, Inputs, listed, rows, sample_count
from porter.support.errors import PorterError
from porter.verdict.measure import relative_error
from porter.verdict.report import INCONCLUSIVE, Report

Batches = Callable[[], Iterator[Batch]]
_GRADIENT_VALUES = 1 << 16


@dataclass(frozen=True)
class RecordedArrays:
    path: Path
    arrays: Mapping[str, Array]


class _Recording(Runner):
    """It gives the outputs of the recorded batch that is nearest, since a nudged one is not quite the same."""

    conventions = Conventions("recording", shows_layers=False)

    def __init__(self, answers: Sequence[tuple[Inputs, Inputs]]) -> None:
        self._answers = answers

    def trace(self, inputs: Inputs, weights: Weights | None = None, *, inner: bool = True) -> Trace:
        def distance(answer: tuple[Inputs, Inputs]) -> float:
            return sum(map(relative_error, listed(answer[0]), listed(inputs)))

        return Recorder(self.conventions).finish(min(self._answers, key=distance)[1])


def _free_axes(shape: Sizes, is_shapeless: bool) -> list[int]:
    return [axis for axis in range(1, len(shape)) if shape[axis] is None or (is_shapeless and axis < len(shape) - 1)]


def _rows(arrays: Inputs, part: slice) -> Inputs:
    return arrays if part.stop is None else rows(arrays, part.start, part.stop)


class Prover:
    def __init__(
        self, source: Runner, target: Runner, reading: Reading, drafter: Drafter, draft: Draft, terms: Terms
    ) -> None:
        self._source, self._target = source, target
        self._reading, self._drafter, self._draft = reading, drafter, draft
        self._answers = [(place, value.order) for place, value in enumerate(draft.outputs)]
        answers = [answer for _, answer in sorted(zip(reading.places, self._answers, strict=True))]
        count = None if reading.is_shapeless else next(iter(draft.inputs[0].shape), None)
        free_axes = [_free_axes(value.shape, reading.is_shapeless) for value in draft.inputs]
        self._layout = KnownLayout([value.order for value in draft.inputs], answers, count, free_axes)
        # A layer that the outputs do not need is left out of the translation.
        self._terms = replace(terms, layout=self._layout, idle_weights_count=False)

    def prove(self, given: object, reference: RecordedArrays | None) -> Report:
        recorded = self._recorded(reference) if reference else None
        if given is None and recorded:
            given = tuple(recorded[0])
        report, batches = self._on_seeded() if given is None else self._on(lambda: self._given(given))
        report.oracle = self._reading.rebuilt or "the source's own model"
        if report.passed and reference and recorded:
            report = self._against(reference, *recorded, report)
        if report.passed:
            progress.say("Comparing the gradients")
            inputs = listed(next(batches()).inputs)
            check = gradients.GradientCheck(self._reading, self._drafter, self._draft, self._target)
            check.add_to(report, self._few(inputs))
        return report

    def _few(self, inputs: list[Array]) -> list[Array]:
        count = sample_count(tuple(inputs))
        if not count or any(shape[:1] != (None,) for shape in self._reading.shapes):
            return inputs
        kept = max(1, _GRADIENT_VALUES * count // sum(values.size for values in inputs))
        return [values[:kept] for values in inputs]

    def _on(self, batches: Batches) -> tuple[Report, Batches]:
        return traced.compare(self._source, self._target, batches, self._terms), batches

    def _parts(self, arrays: Inputs) -> list[slice]:
        """A model for one size of batch is given the samples in batches of that size."""
        size, count = self._layout.samples, sample_count(arrays)
        if not size or not count or count % size:
            return [slice(None)]
        return [slice(start, start + size) for start in range(0, count, size)]

    def _given(self, given: object) -> Iterator[Batch]:
        example = samples.example(given)
        if len(example) > 1 or (isinstance(given, str | os.PathLike) and Path(given).suffix == ".npz"):
            given = samples.for_source(self._reading, self._ordered(example, given))
        for batch in cases.for_runners(self._source, self._target, given):
            inputs = samples.for_source(self._reading, self._ordered(listed(batch.inputs), given))
            self._check(listed(inputs))
            for part in self._parts(inputs):
                yield Batch(batch.case, _rows(inputs, part), batch.samples[part])

    def _check(self, arrays: Sequence[Array]) -> None:
        for values, edge in zip(arrays, self._reading.network.inputs, strict=True):
            if np.isnan(values).any():
                raise PorterError(f"the input for {edge.label} holds NaN. Give numbers.")
            both = zip(values.shape[1:], edge.shape[1:], strict=False)
            if values.ndim == len(edge.shape) and any(wanted not in (None, size) for size, wanted in both):
                raise PorterError(
                    f"{edge.label} takes {edge.shape}, not {values.shape}. Give inputs in the source's layout."
                )

    def _ordered(self, arrays: Mapping[str, Array] | Sequence[Array], label: object) -> list[Array]:
        return samples.in_order(self._reading.network, arrays if isinstance(arrays, Mapping) else tuple(arrays), label)

    def _on_seeded(self) -> tuple[Report, Batches]:
        """Large values may saturate a model or overflow in it. Only then are mild ones tried."""
        result, reasons = None, list[str]()
        for mild in (False, True):
            inputs = self._first_taken(mild, reasons)
            if inputs is not None:
                result = self._on(partial(iter, [Batch("seeded inputs", inputs)]))
                if not result[0].cause or result[0].cause.kind != INCONCLUSIVE:
                    break
        if result is None and "NHWC" in reasons[0]:
            raise PorterError(
                "TensorFlow runs this model's channels-first layers only with oneDNN, which is off. "
                "Set TF_ENABLE_ONEDNN_OPTS=1 in the environment, and run it again."
            )
        if result is None:
            raise PorterError(
                f"porter could not make inputs that the model takes: {reasons[0]}\nGive some with --input."
            )
        return result

    def _first_taken(self, mild: bool, reasons: list[str]) -> Inputs | None:
        for arrays in samples.candidates(self._reading, mild=mild):
            inputs = samples.for_source(self._reading, arrays)
            try:
                outputs = target_layout.traced(self._source, inputs, "source", inner=False).outputs.values()
            except CANNOT_RUN as error:
                reasons.append(str(error))
                continue
            if all(call.outputs[0].size and not np.isnan(call.outputs[0]).any() for call in outputs):
                return inputs
            reasons.append("the source gave NaN, or nothing.")
        return None

    def _recorded(self, reference: RecordedArrays) -> tuple[list[Array], list[Array]]:
        network = self._reading.network
        inputs = samples.picked(reference.arrays, [edge.label for edge in network.inputs], "input", reference.path)
        return inputs, samples.picked(reference.arrays, self._reading.output_names, "output", reference.path)

    def _against(self, reference: RecordedArrays, inputs: list[Array], outputs: list[Array], live: Report) -> Report:
        for values, value in zip(outputs, self._draft.outputs, strict=True):
            if values.ndim != value.rank:
                raise PorterError(
                    f"{reference.path} has an output of shape {values.shape}, unlike the model. Record it again."
                )
        fed = tuple(values.astype(np.float32) if values.dtype.kind == "f" else values for values in inputs)
        answers = [(_rows(fed, part), _rows(tuple(outputs), part)) for part in self._parts(fed)]
        batches = [Batch("reference", given) for given, _ in answers]
        terms = replace(self._terms, layout=replace(self._layout, outputs=self._answers), only_given_inputs=True)
        report = traced.compare(_Recording(answers), self._target, partial(iter, batches), terms)
        if not report.passed:
            report.oracle = f"the reference {reference.path}"
            report.notes = [f"It does agree with {live.oracle}. Was the reference recorded from this model?"]
            return report
        live.probes += report.probes
        live.oracle = f"the reference {reference.path}, and {live.oracle}"
        return live

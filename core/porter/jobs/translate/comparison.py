"""Prove a written translation against its source, and against a reference if there is one."""

import os
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np

from porter.declare.conventions import Conventions
from porter.declare.inputs.batch import Batch
from porter.declare.inputs.space import InputSpace
from porter.diagnosis.explain import traced_report
from porter.jobs.translate import samples
from porter.jobs.translate.draft import Draft, Drafter
from porter.jobs.translate.gradients import GradientCheck
from porter.jobs.translate.request import TranslateRequest
from porter.network.reading import Reading
from porter.network.steps import Sizes
from porter.proof import cases
from porter.proof.comparison import Batches
from porter.proof.contract import OutputContract, OutputPlace
from porter.proof.driver import Proof, prove
from porter.proof.recording import Recording
from porter.proof.traced import KnownLayout, OutputComparison, TracedComparison, TracedModel, TracedSource
from porter.running.calling import CANNOT_RUN
from porter.running.recorder import Recorder
from porter.running.runner import Runner
from porter.running.trace import Trace
from porter.support import progress
from porter.support.arrays import Array, Inputs, listed, rows, sample_count
from porter.support.errors import PorterError
from porter.verdict.report import Report
from porter.verdict.standard import Standard
from porter.verdict.tally import Tally

_GRADIENT_VALUES = 1 << 16


@dataclass(frozen=True)
class BothModels:
    """The source and its translation, and how the one was made from the other."""

    source: Runner
    target: Runner
    reading: Reading
    drafter: Drafter
    draft: Draft

    @property
    def batch_size(self) -> int | None:
        """The size of a batch, if the source was saved for only one."""
        return None if self.reading.is_shapeless else next(iter(self.draft.inputs[0].shape), None)

    def output_places(self) -> list[OutputPlace]:
        """In the order of the network's outputs, which may not be the order in which the source returns them."""
        return [OutputPlace(position, value.order) for position, value in enumerate(self.draft.outputs)]

    def layout(self) -> KnownLayout:
        as_returned = [place for _, place in sorted(zip(self.reading.places, self.output_places(), strict=True))]
        return KnownLayout([value.order for value in self.draft.inputs], as_returned)

    def input_space(self) -> InputSpace:
        free_axes = [_free_axes(value.shape, self.reading.is_shapeless) for value in self.draft.inputs]
        return InputSpace(self.source.input_shapes(), self.batch_size, known_free_axes=free_axes)

    def parts(self, arrays: Inputs) -> list[slice]:
        """A model for one size of batch is given the samples in batches of that size."""
        size, count = self.batch_size, sample_count(arrays)
        if not size or not count or count % size:
            return [slice(None)]
        return [slice(start, start + size) for start in range(0, count, size)]


def _free_axes(shape: Sizes, is_shapeless: bool) -> list[int]:
    return [axis for axis in range(1, len(shape)) if shape[axis] is None or (is_shapeless and axis < len(shape) - 1)]


def _rows(arrays: Inputs, part: slice) -> Inputs:
    return arrays if part.stop is None else rows(arrays, part.start, part.stop)


class _TranslationComparison(TracedComparison):
    """Besides the outputs, it compares the gradients, and the outputs with those of any reference."""

    def __init__(
        self, models: BothModels, batches: Batches, standard: Standard, reference: Recording[Trace] | None
    ) -> None:
        source = TracedSource(models.source, batches, models.input_space(), models.reading.expansion)
        source.description = models.reading.rebuilt or "the source's own model"
        source.description += ", expanded to float32" if models.reading.expansion else ""
        super().__init__(source, models.target, standard, layout=models.layout())
        self._models = models
        self._reference = reference

    def check(self, proof: Proof[Any]) -> None:
        super().check(proof)
        if self._reference and proof.tally.is_passing:
            self._check_reference(self._reference, proof.tally)
        if proof.tally.is_passing:
            progress.say("Comparing the gradients")
            models = self._models
            gradients = GradientCheck(models.reading, models.drafter, models.draft, models.target, proof.standard)
            gradients.report_to(proof.tally, self._few_samples(listed(proof.kept[0].batch.inputs)))

    def _check_reference(self, reference: Recording[Trace], tally: Tally) -> None:
        models, live = self._models, self.oracle.description
        places = dict(zip(reference.answers[0][1].outputs, models.output_places(), strict=True))
        target = TracedModel(models.target, "target", models.layout().arranged)
        comparison = OutputComparison(reference, target, OutputContract(places=places), tally.standard.tolerance)
        with prove(comparison, tally.standard) as proof:
            tally.include(proof.tally)
        if tally.is_passing:
            self.oracle.description = f"{reference.description}, and {live}"
        else:
            self.oracle.description = reference.description
            tally.notes.append(f"It does agree with {live}. Was the reference recorded from this model?")

    def _few_samples(self, inputs: list[Array]) -> list[Array]:
        count = sample_count(tuple(inputs))
        if not count or any(shape[:1] != (None,) for shape in self._models.reading.shapes):
            return inputs
        kept = max(1, _GRADIENT_VALUES * count // sum(values.size for values in inputs))
        return [values[:kept] for values in inputs]


def prove_translation(
    models: BothModels, request: TranslateRequest, standard: Standard, recorded: Mapping[str, Array] | None
) -> Report:
    """`recorded` holds the arrays of the request's reference."""
    given, reference = request.inputs, None
    if request.reference and recorded is not None:
        path, reading = Path(request.reference), models.reading
        inputs = samples.picked(recorded, [edge.label for edge in reading.network.inputs], "input", path)
        reference = _recording(models, inputs, samples.picked(recorded, reading.output_names, "output", path), path)
        given = tuple(inputs) if given is None else given

    def report_on(batches: Batches) -> Report:
        comparison = _TranslationComparison(models, batches, standard, reference)
        with prove(comparison, standard, budget=request.budget) as proof:
            return traced_report(proof)

    if given is not None:
        return report_on(partial(_given_batches, models, given))
    # Large values may saturate a model or overflow in it. Only then are mild ones tried.
    report, reasons = None, list[str]()
    for mild in (False, True):
        seeded = _first_accepted(models, mild, reasons)
        if seeded is not None:
            batches = [Batch("seeded inputs", seeded)]
            if samples.has_switch(models.reading) and (other := _first_accepted(models, mild, [], switched=True)):
                batches.append(Batch("seeded inputs for the other branch", other))
            report = report_on(partial(iter, batches))
            if not report.is_inconclusive:
                break
    if report is None:
        raise _no_inputs(reasons[0])
    return report


def _no_inputs(reason: str) -> PorterError:
    if "NHWC" in reason:
        return PorterError(
            "TensorFlow runs this model's channels-first layers only with oneDNN, which is off. "
            "Set TF_ENABLE_ONEDNN_OPTS=1 in the environment, and run it again."
        )
    return PorterError(f"porter could not make inputs that the model takes: {reason}\nGive some with --input.")


def _first_accepted(models: BothModels, mild: bool, reasons: list[str], *, switched: bool = False) -> Inputs | None:
    """The first seeded inputs on which the source gives numbers. Why it rejects others is added to `reasons`."""
    for arrays in samples.candidates(models.reading, mild=mild, switched=switched):
        inputs = samples.for_source(models.reading, arrays)
        try:
            outputs = models.source.checked_trace(inputs, "source", inner=False).outputs.values()
        except CANNOT_RUN as error:
            reasons.append(str(error))
            continue
        if all(call.outputs[0].size and not np.isnan(call.outputs[0]).any() for call in outputs):
            return inputs
        reasons.append("the source gave NaN, or nothing.")
    return None


def _given_batches(models: BothModels, given: object) -> Iterator[Batch]:
    reading, label = models.reading, given

    def for_source(arrays: Mapping[str, Array] | Sequence[Array]) -> Inputs:
        inputs = arrays if isinstance(arrays, Mapping) else tuple(arrays)
        return samples.for_source(reading, samples.in_order(reading.network, inputs, label))

    example = samples.example(given)
    if len(example) > 1 or (isinstance(given, str | os.PathLike) and Path(given).suffix == ".npz"):
        given = for_source(example)
    for batch in cases.for_runners(models.source, models.target, given):
        inputs = for_source(listed(batch.inputs))
        _check_inputs(reading, listed(inputs))
        for part in models.parts(inputs):
            yield Batch(batch.case, _rows(inputs, part), batch.samples[part])


def _check_inputs(reading: Reading, arrays: Sequence[Array]) -> None:
    for values, edge in zip(arrays, reading.network.inputs, strict=True):
        if np.isnan(values).any():
            raise PorterError(f"the input for {edge.label} holds NaN. Give numbers.")
        both = zip(values.shape[1:], edge.shape[1:], strict=False)
        if values.ndim == len(edge.shape) and any(wanted not in (None, size) for size, wanted in both):
            raise PorterError(
                f"{edge.label} takes {edge.shape}, not {values.shape}. Give inputs in the source's layout."
            )


def _recording(models: BothModels, inputs: list[Array], outputs: list[Array], path: Path) -> Recording[Trace]:
    for values, value in zip(outputs, models.draft.outputs, strict=True):
        if values.ndim != value.rank:
            raise PorterError(f"{path} has an output of shape {values.shape}, unlike the model. Record it again.")
    fed = tuple(values.astype(np.float32) if values.dtype.kind == "f" else values for values in inputs)
    conventions = Conventions("recording", shows_layers=False)
    answers = [
        (Batch("reference", _rows(fed, part)), Recorder(conventions).finish(_rows(tuple(outputs), part)))
        for part in models.parts(fed)
    ]
    return Recording(answers, f"the outputs recorded in {path}")

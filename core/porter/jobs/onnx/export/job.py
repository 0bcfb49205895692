"""`porter.onnx.export`: free each axis that the model leaves free, and fix again any that the proof finds wrong."""

import os
from collections.abc import Iterator, Mapping
from contextlib import suppress
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

from porter.catalogue import files, models
from porter.catalogue.registry import Registry
from porter.declare.inputs import reading
from porter.declare.inputs.batch import Batch
from porter.diagnosis.explain import traced_report
from porter.frameworks import gpus
from porter.frameworks.framework import Opening
from porter.frameworks.onnx import Onnx
from porter.jobs.delivery import JobResult, Output, delivery, hand_over
from porter.jobs.onnx.export.axes import Resizer, free_axes, in_words
from porter.jobs.onnx.export.comparison import AxesComparison, FileComparison
from porter.proof import cases
from porter.proof.comparison import Batches
from porter.proof.driver import prove
from porter.proof.hunt.anatomy import with_samples
from porter.proof.hunt.budget import factor_for
from porter.running.calling import RunFailed
from porter.running.exporting import (
    BATCH,
    DEFAULT_OPSET,
    OLDEST_OPSET,
    AxisSizes,
    Blueprint,
    DeclaredShape,
    ExporterFailed,
    FreeAxis,
    WrittenGraph,
)
from porter.running.runner import Runner
from porter.support import progress, reads, requirements
from porter.support.errors import NeedsArguments, PorterError, WrongCommand
from porter.verdict.report import Cause, Report
from porter.verdict.standard import Standard, standard_for
from porter.verdict.tally import refuted


@dataclass(repr=False)
class Exported(JobResult):
    """What `porter.onnx.export` did."""

    #: The shape of each input and output, with a name for each free axis.
    inputs: Mapping[str, DeclaredShape] = field(default_factory=dict)
    outputs: Mapping[str, DeclaredShape] = field(default_factory=dict)
    #: For each axis that the model leaves free and the file does not, the reason.
    fixed: Mapping[str, str] = field(default_factory=dict)

    def to_json(self) -> dict[str, Any]:
        shapes = {"inputs": self.inputs, "outputs": self.outputs, "fixed": self.fixed}
        return {"output": self.output and str(self.output), **shapes, **self.report.to_json()}


@reads.command()
def export(
    model: object,
    inputs: object,
    out: files.PathLike,
    *,
    opset: int = DEFAULT_OPSET,
    tolerance: float | None = None,
    force: bool = False,
    only_given_inputs: bool = False,
    budget: float = 1,
) -> Exported:
    """Export a model and prove the file. If the proof fails, `passed` is False and nothing is written.

    The model is a torch module, `MODULE:FACTORY`, or the folder or `hf://` name of a model of timm or transformers.
    `inputs` is as in `porter.compare`. For a model of those libraries it may be None.
    """
    output = Output(Path(out).expanduser())
    if output.path.suffix.lower() != ".onnx":
        raise PorterError(f"cannot write {out} as ONNX. End its name in .onnx.")
    if opset < OLDEST_OPSET:
        raise PorterError(f"--opset takes {OLDEST_OPSET} or more, not {opset}.")
    standard, factor = standard_for(tolerance), factor_for(budget, only_given_inputs=only_given_inputs)
    requirements.require({"torch": "torch", "onnxscript": "onnx", **Onnx.requires}, "exporting to ONNX")
    models.protect(model)
    with delivery(output, will_read=reading.files_of(inputs), force=force) as stage:
        inputs = models.with_tokenizers(inputs, model)
        progress.say("Opening the model")
        runner = _opened(Registry(), model)
        with gpus.full_precision(), runner.in_inference() as was_training, runner.widened(32) as is_widened:
            batches = _batches(runner, inputs, model)
            result = _Export(runner, batches, stage.folder / output.path.name, standard).run(opset, factor)
        if was_training:
            result.report.notes.append("The model was in training mode, and was exported for inference.")
        if is_widened:
            result.report.notes.append("The model has 16-bit weights. The file holds them as float32.")
        if result.passed:
            hand_over(output, stage)
            result.output = output.path
    return result


def _opened(registry: Registry, given: object) -> Runner:
    built = models.named(given) if isinstance(given, str) else given
    (model,) = models.opened(registry, [built], Opening())
    framework = registry.framework_for(model, "model")
    if framework.exports_with is None:
        name = given if isinstance(given, str | os.PathLike) else "this"
        kind = framework.title or framework.name
        raise WrongCommand(f"porter exports torch modules, and {name} is in another form ({kind}).")
    runner = framework.runner(model)
    if isinstance(built, str | os.PathLike):
        models.embed_sentences(runner)
    return runner


def _batches(runner: Runner, inputs: object, model: object) -> Batches:
    if inputs is not None:

        def given() -> Iterator[Batch]:
            for batch in cases.for_runners(runner, runner, inputs):
                yield replace(batch, inputs=runner.completed_inputs(batch.inputs))

        return given
    if (made := runner.inputs_from_config()) is None:
        name = model if isinstance(model, str | os.PathLike) else "the model"
        reason = (
            f"nothing says what inputs {name} takes. Save a real batch with np.save, or several arrays with np.savez"
        )
        raise NeedsArguments(f"{reason}. Then", ["--input", "X.npy"])
    batch = Batch("inputs from the config", made)
    try:
        runner.checked_trace(made, "model", inner=False)
    except RunFailed:
        # A classifier that has no padding id takes one text at a time.
        batch = with_samples(batch, [0])
    return lambda: iter([batch])


class _Export:
    """Each attempt writes the file and proves it. One that finds an axis wrong is followed by one with that fixed."""

    def __init__(self, model: Runner, batches: Batches, path: Path, standard: Standard) -> None:
        self._model = model
        self._batches = batches
        self._path = path
        self._standard = standard
        progress.say("Finding the axes that the model leaves free")
        first = next(batches())
        self._resizer = Resizer(first, free_axes(model, first))
        self._given_sizes = [self._resizer.sizes_of(batch) for batch in batches()]
        self._fixed: dict[str, str] = {}

    def run(self, opset: int, budget: float) -> Exported:
        while True:
            progress.say("Exporting to ONNX")
            try:
                graph = self._written(self._resizer, opset)
            except ExporterFailed as failure:
                self._fix(self._axes_that_stop_the_exporter(failure, opset))
                continue
            axes = self._resizer.axes
            wrong = {name: self._blamed(graph, name, {name: axes[name].other_size}) for name in graph.constant_axes}
            if not wrong:
                report, wrong = self._proven(graph, budget)
            if not wrong:
                return Exported(report, graph.inputs, graph.outputs, self._fixed)
            self._fix(wrong)

    def _written(self, resizer: Resizer, opset: int) -> WrittenGraph:
        blueprint = Blueprint(resizer.with_sizes({}).inputs, list(resizer.axes.values()), opset)
        return self._model.export(blueprint, self._path)

    def _axes_that_stop_the_exporter(self, failure: ExporterFailed, opset: int) -> dict[str, str]:
        """Free the axes one by one. If the exporter fails with none free, the failure stands."""
        given, axes = self._resizer.given, list(self._resizer.axes.values())

        def can_export(free: list[FreeAxis]) -> bool:
            with suppress(ExporterFailed):
                return len(free) < len(axes) and bool(self._written(Resizer(given, free), opset))
            return False

        if not can_export([]):
            raise failure
        free: list[FreeAxis] = []
        for axis in axes:
            if can_export([*free, axis]):
                free.append(axis)
        reason = " ".join(str(failure).splitlines()[:-1])
        return {axis.name: f"with that axis free, {reason}" for axis in axes if axis not in free}

    def _fix(self, reasons: Mapping[str, str]) -> None:
        given = self._resizer.given
        for name, reason in reasons.items():
            sizes = sorted({sizes[name] for sizes in self._given_sizes})
            if len(sizes) > 1 and (name != BATCH or self._resizer.axes[name].places[0].axis):
                raise PorterError(
                    f"the file cannot keep the {name} free, since {reason}\nYour inputs have {sizes[0]} to {sizes[-1]} "
                    "there. Give inputs of the one size that the file is to take, or change that line."
                )
            # Batches of several sizes can all be run one sample at a time.
            given = with_samples(given, [0]) if len(sizes) > 1 else given
        self._fixed |= reasons
        self._resizer = Resizer(given, [axis for name, axis in self._resizer.axes.items() if name not in reasons])

    def _proven(self, graph: WrittenGraph, budget: float) -> tuple[Report, dict[str, str]]:
        """Give the verdict, and the axes that must be fixed, each with the reason."""
        file = Onnx().runner(self._path)
        comparison = AxesComparison(self._model, file, graph, self._batches, self._standard, self._resizer)
        try:
            with prove(comparison, self._standard, budget=budget) as proof:
                report = proof.report()
                if report.passed:
                    return self._with_untried(report, comparison)
                failing = proof.kept[0].batch if proof.tally.first_failure else comparison.oracle.latest_batch
                if not report.is_inconclusive and (wrong := self._wrong_axes(graph, file, failing, report)):
                    return report, wrong
                return traced_report(proof), {}
        except RunFailed as error:
            report = refuted(
                self._standard, Cause("does-not-run", f"onnxruntime cannot run the file: {error}"), error.at
            )
            return report, self._wrong_axes(graph, file, comparison.oracle.latest_batch, report)

    def _with_untried(self, report: Report, comparison: AxesComparison) -> tuple[Report, dict[str, str]]:
        wrong = dict.fromkeys(comparison.unproven_axes(), "it could not be judged at any other size.")
        asleep = []
        for untried in comparison.untried():
            size, where = in_words(untried.sizes), untried.guard.line or "one of torch's operations"
            if untried.guard.is_structural:
                reason = f"the budget did not allow {size}, at which the model takes another path, in {where}"
                wrong |= dict.fromkeys(untried.sizes, reason)
            else:
                asleep.append(f"no input had {size}, at which torch takes another path, in {where}")
        return replace(report, asleep=[*report.asleep, *asleep[:2]]), wrong

    def _wrong_axes(self, graph: WrittenGraph, file: Runner, failing: Batch | None, report: Report) -> dict[str, str]:
        """An axis is to blame only if ordinary content fails at its size too. Fixing it must not hide another fault."""
        resizer = self._resizer
        controls = (resizer.usual_sizes, resizer.sizes_of(resizer.given))
        right = next((sizes for sizes in controls if not self._fails_at(graph, file, sizes)), None)
        if right is None or failing is None:
            return {}
        changed = {name: size for name, size in resizer.sizes_of(failing).items() if size != right[name]}
        for option in [{name: size} for name, size in changed.items()] + [changed] * (len(changed) > 1):
            if self._fails_at(graph, file, right | option):
                node_line = graph.lines.get(report.first_divergence or "", "")
                return {name: self._blamed(graph, name, option, node_line) for name in option}
        return {}

    def _fails_at(self, graph: WrittenGraph, file: Runner, sizes: AxisSizes) -> bool:
        batch = self._resizer.with_sizes(sizes)
        comparison = FileComparison(self._model, file, graph, lambda: iter([batch]), self._standard)
        try:
            with prove(comparison, self._standard, budget=0) as proof:
                return proof.tally.is_refuted
        except RunFailed:
            return True

    def _blamed(self, graph: WrittenGraph, name: str, sizes: AxisSizes, otherwise: str = "") -> str:
        """Say which line of the model keeps the axis from having these sizes."""
        usual = self._resizer.usual_sizes
        broken = [guard for guard in graph.guards if name in guard.axes and not guard.holds(usual | dict(sizes))]
        lines = [guard.line for guard in sorted(broken, key=lambda guard: not guard.is_structural) if guard.line]
        if lines:
            return f"the export assumes its size in {lines[0]}"
        return f"the export is wrong at {in_words(sizes)}" + (f", in {otherwise}" if otherwise else ".")

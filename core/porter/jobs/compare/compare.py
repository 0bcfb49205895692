"""`porter.compare`: any two models, with no declarations."""

import os
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from functools import partial

from porter.catalogue import models
from porter.catalogue.registry import Registry
from porter.diagnosis.explain import dump_report, traced_report
from porter.frameworks import gpus
from porter.proof import cases
from porter.proof.comparison import Batches
from porter.proof.driver import prove
from porter.proof.dumps.comparison import DumpComparison
from porter.proof.hunt.budget import factor_for
from porter.proof.lossy.comparison import ExpandedComparison
from porter.proof.traced import TracedComparison, TracedSource
from porter.running.calling import CANNOT_RUN, NotSupported
from porter.running.exporting import EMBEDDING
from porter.running.rounding import Expansion, Precision, sixteen_bits_of
from porter.running.runner import Runner
from porter.support import progress
from porter.support.errors import PorterError
from porter.verdict.report import Cause, Report
from porter.verdict.standard import Standard, WithinNoise, WithinRounding, standard_for
from porter.verdict.text import percent


def compare(
    source: object,
    target: object,
    inputs: object,
    *,
    target_inputs: object = None,
    tolerance: float | None = None,
    precision: str | None = None,
    outputs: Sequence[str] | None = None,
    only_given_inputs: bool = False,
    budget: float = 1,
    timeout: float | None = None,
    start: Sequence[str] | None = None,
    end: Sequence[str] | None = None,
    weights: str | os.PathLike[str] | None = None,
) -> Report:
    """Say whether two models compute the same thing, and if not, where they part and why.

    Each is a Keras model, a torch module, a function, the path or `hf://` name of a saved model, the path of a dump, or
    `run:COMMAND`. `inputs` is an array, a tuple or a dict of arrays, or the path of an array, an image, a folder of
    either or a text file, in the source's layout. `precision` says that the target is meant to be lossy: "float16",
    "bfloat16" or "quantized". `timeout` is the seconds that one run of a program may take. `start` and `end` cut a
    saved graph, and `weights` goes with a file that holds only an architecture.
    """
    stated = None if precision is None else Precision.named(precision)
    if stated and tolerance is not None:
        raise PorterError(
            "--precision tells rounding from faults, and --tolerance adds them up. Give only one of them."
        )
    standard, factor = standard_for(tolerance), factor_for(budget, only_given_inputs=only_given_inputs)
    registry = Registry()
    inputs = models.with_tokenizers(inputs, source, target)
    target_inputs = models.with_tokenizers(target_inputs, target, source)
    given = [models.in_other_runtime(registry, model, timeout) for model in (source, target)]
    source, target = models.opened(registry, given, models.opening(start, end, weights))
    runners = registry.runner_for(source, "source"), registry.runner_for(target, "target")
    chosen = [outputs] if isinstance(outputs, str) else [str(name) for name in outputs or ()]
    for name, runner, other in zip(given, runners, reversed(runners), strict=True):
        if isinstance(name, str | os.PathLike) and EMBEDDING in {*chosen, *other.places()} - set(runner.places()):
            models.embed_sentences(runner)
    both = _TwoModels(*runners, partial(cases.for_runners, *runners, inputs, target_inputs), chosen)
    with gpus.full_precision():
        report = both.up_to_rounding(stated, factor) if stated else both.as_they_are(standard, factor)
        return report if report.passed else both.with_rounding_considered(report, stated)


def _expansion(runner: Runner) -> Expansion | None:
    with suppress(NotSupported):
        return runner.expansion(None)
    return None


@dataclass
class _TwoModels:
    source: Runner
    target: Runner
    batches: Batches
    outputs: Sequence[str]

    def as_they_are(self, standard: Standard, budget: float) -> Report:
        if (
            isinstance(standard, WithinRounding)
            or self.source.conventions.gives_dumps
            or self.target.conventions.gives_dumps
        ):
            with prove(
                DumpComparison(self.source, self.target, self.batches, standard, self.outputs), standard, budget=budget
            ) as of_dump:
                return dump_report(of_dump)
        comparison = TracedComparison(
            TracedSource(self.source, self.batches), self.target, standard, outputs=self.outputs
        )
        with prove(comparison, standard, budget=budget) as proof:
            return traced_report(proof)

    def up_to_rounding(self, precision: Precision, budget: float) -> Report:
        """Take the rounding out of the lossy side. Where that cannot be done, replay each step."""
        progress.say("Taking the rounding out")
        try:
            comparison = self._expanded(precision)
        except CANNOT_RUN:
            return self.as_they_are(WithinRounding(precision=precision), budget)
        if comparison is None:
            return self.as_they_are(WithinNoise(), budget)
        with prove(comparison, comparison.standard, budget=budget) as proof:
            return traced_report(proof)

    def _expanded(self, precision: Precision) -> ExpandedComparison | None:
        """None if neither model is rounded, or one is rounded further than the user said."""
        if self.source.conventions.gives_dumps:
            raise NotSupported("a dump holds no weights")
        of_target, of_source = self.target.expansion(precision), _expansion(self.source)
        # Many float32 models hold weights that were trained in bfloat16, and are exact all the same.
        of_source = of_source if of_source and of_source.is_evident else None
        # A float32 target is expanded on the user's word alone, unless that word is about the source.
        if of_target and of_source and of_source.precision is precision and not of_target.is_evident:
            of_target = None
        lossy = of_target or of_source
        if lossy is None or lossy.precision.is_coarser_than(precision):
            return None
        source = TracedSource(self.source, self.batches)
        return ExpandedComparison(source, self.target, WithinNoise(), (of_source, of_target), self.outputs)

    def _suspected_precision(self, report: Report) -> tuple[Precision, str] | None:
        """The precision in which only one side computes, and that side."""
        theirs, ours = map(_expansion, (self.source, self.target))
        if ours and (not theirs or ours.precision is not theirs.precision or report.is_inconclusive):
            return ours.precision, "target"
        if theirs and theirs.is_evident and not ours:
            return theirs.precision, "source"
        expected, actual = map(sixteen_bits_of, report._evidence) if report._evidence else (None, None)
        return (actual, "target") if actual and not expected and not self.source.conventions.gives_dumps else None

    def with_rounding_considered(self, report: Report, stated: Precision | None) -> Report:
        """Rounding that the user did not state is the first difference, and hides any fault behind it."""
        has_failing_probe = any(not probe.passed for probe in report.probes) and not report.derived_input_note
        suspected = self._suspected_precision(report) if has_failing_probe else None
        if suspected is None or (stated and not suspected[0].is_coarser_than(stated)):
            return report
        precision, side = suspected
        try:
            lossy = self.up_to_rounding(precision, 0)
        except PorterError:
            return report
        flag = f"--precision {precision.value}"
        is_lossy = (
            f"the {side} is quantized"
            if precision is Precision.QUANTIZED
            else f"the {side} is rounded to {precision.value}"
        )
        if report.is_inconclusive:
            return replace(report, notes=[*report.notes, f"To take the rounding out, add {flag}."])
        assert report.cause
        if lossy.passed and lossy.loss:
            detail = (
                f"{report.cause.message.partition('. ')[0].rstrip('.')}.\n" if report.cause.kind == "precision" else ""
            )
            agree = f"That moves the outputs by {percent(lossy.loss.error)}. Otherwise they agree on these inputs."
            return report.explained(Cause("precision", f"{is_lossy}. {agree}\n{detail}If that is meant, add {flag}."))
        if lossy.cause is None or lossy.is_inconclusive:
            return report.explained(
                Cause("precision", f"{is_lossy}, and that hides whether it has a fault. Add {flag}.")
            )
        if (lossy.first_divergence, lossy.cause.kind) == (report.first_divergence, report.cause.kind):
            return report
        note = f"Besides, {is_lossy}. The cause was found with {flag}, which a right port needs too."
        return replace(report, notes=[*report.notes, note]).explained(lossy.cause, lossy.first_divergence)

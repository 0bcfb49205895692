"""`porter.match`: find which tensor goes where, fill the target, and prove it."""

import os
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field, replace
from functools import partial
from typing import Any, NamedTuple

import numpy as np

from porter.catalogue import models
from porter.catalogue.registry import Registry
from porter.declare.inputs.batch import Batch
from porter.diagnosis.explain import traced_report
from porter.frameworks import gpus
from porter.frameworks.framework import Opening
from porter.jobs.delivery import JobResult
from porter.jobs.match.placement import Pairs, Placement, place
from porter.jobs.match.search import Search
from porter.jobs.match.unit import WeightUnit
from porter.jobs.translate import stand_in
from porter.jobs.translate.stand_in import StandIn
from porter.mapping.names import brief
from porter.mapping.plan import PlanStep
from porter.proof import cases, target_layout, unreached
from porter.proof.driver import in_float32, prove
from porter.proof.hunt.budget import factor_for
from porter.proof.traced import TracedComparison, TracedModel, TracedSource
from porter.running.runner import Runner
from porter.running.trace import Trace
from porter.support import progress
from porter.support.arrays import Inputs
from porter.support.errors import PorterError, some
from porter.verdict.report import Cause, Report
from porter.verdict.standard import standard_for
from porter.verdict.tally import refuted


class TracedRun(NamedTuple):
    """One model, what it was given, and what it did."""

    runner: Runner
    inputs: Inputs
    trace: Trace


@dataclass(repr=False)
class Match(JobResult):
    """What `porter.match` found. The target is filled only if `placed`."""

    #: For each of the target's tensors, the source's; for one that is fused from several, a tuple of them.
    key_map: dict[str, str | tuple[str, ...]] = field(default_factory=dict)
    #: Sets of layers that nothing told apart, as {"target": names, "source": names}.
    ambiguous: list[dict[str, list[str]]] = field(default_factory=list)
    placed: bool = False
    #: The filled target. It is the object that was given, unless its framework's models cannot be changed.
    model: Any = field(default=None, repr=False)
    _steps: list[PlanStep] = field(default_factory=list, repr=False)
    _pairs: Pairs = field(default_factory=dict, repr=False)
    #: The source's and the target's, once the weights are placed.
    _runs: tuple[TracedRun, ...] = field(default=(), repr=False)

    def __bool__(self) -> bool:
        return bool(self.report)

    def to_json(self) -> dict[str, Any]:
        found = {"placed": self.placed, "key_map": self.key_map, "ambiguous": self.ambiguous}
        return {**found, **self.report.to_json(), "plan": [vars(step) for step in self._steps]}


def match(
    source: object,
    target: object,
    inputs: object,
    *,
    target_inputs: object = None,
    hints: Mapping[str, str] | None = None,
    tolerance: float | None = None,
    only_given_inputs: bool = False,
    budget: float = 1,
    start: Sequence[str] | None = None,
    end: Sequence[str] | None = None,
    weights: str | os.PathLike[str] | None = None,
) -> Match:
    """Fill the target's weights from the source's. `hints` gives the source's layer for some of the target's.

    The source may be the path or `hf://` name of a saved model, with `start`, `end` and `weights` as in `compare`.
    """
    registry = Registry()
    standard, factor = standard_for(tolerance), factor_for(budget, only_given_inputs=only_given_inputs)
    inputs, target_inputs = (models.with_tokenizers(given, source) for given in (inputs, target_inputs))
    target_runner = _target_runner(registry, target)
    source_runner, translated = _source_runner(registry, source, models.opening(start, end, weights))
    with (
        gpus.full_precision(),
        source_runner.in_inference() as source_was_training,
        target_runner.in_inference() as target_was_training,
    ):
        progress.say("Tracing both models")
        batch = next(cases.for_runners(source_runner, target_runner, inputs, target_inputs))
        paired = translated.runner if translated else source_runner
        given = replace(batch, inputs=translated.fed(batch.inputs)) if translated else batch
        fed, search, pairs = _search(paired, target_runner, given, hints or {}, standard.tolerance, bool(translated))
        theirs = search.source
        placement = place(pairs)
        in_file = translated.names_in_file() if translated else {}
        steps = [replace(step, source=in_file.get(step.source or "", step.source)) for step in placement.steps]
        result = Match(Report(), _key_map(steps, _guessed(search)), _steps=steps, _pairs=pairs)
        result.ambiguous = [
            {"target": _names(doubt.group.target), "source": _names(doubt.group.source)} for doubt in search.doubts
        ]
        if obstacle := _obstacle(search, placement.homeless, _torn(pairs, target_runner)):
            result.report = refuted(standard, obstacle)
            return result
        target_runner.assign(placement.weights)
        # The fused tensors are copies, which the proof has no room for in a large model.
        placement.weights.clear()
        copied = _copy_idle_weights(search, result.key_map, paired, target_runner)
        result.key_map |= {name: name for name in copied}
        result.placed = True
        batches = partial(cases.for_runners, source_runner, target_runner, inputs, target_inputs)
        oracle = TracedSource(source_runner, batches, expansion=translated.reading.expansion if translated else None)
        comparison = TracedComparison(oracle, target_runner, standard)
        with (
            _set_aside(theirs, paired),
            _set_aside(search.target, target_runner),
            prove(comparison, standard, budget=factor) as proof,
        ):
            result.report = traced_report(proof)
        result._runs = (
            TracedRun(paired, given.inputs, theirs),
            TracedRun(target_runner, fed, target_runner.trace(fed)),
        )
    filled = target_runner.filled_model()
    result.model = target if filled is None else filled
    notes = result.report.notes
    notes += _notes(search, placement)
    taken = {step.source for step in placement.steps}.union(search.left[0], copied)
    if copied:
        notes.append(f"Copied by name, as neither model ran them: {some(brief(copied))}.")
    if idle := [name for name in theirs.weights if name not in taken]:
        notes.append(f"Not taken, as the source never ran them: {some(brief(idle))}.")
    for layers in result.ambiguous:
        notes.append(f"Interchangeable, as either order gives the same outputs: {some(layers['target'])}.")
    if source_was_training or target_was_training:
        notes.append("Compared in inference mode; call .eval() before you use the model.")
    return result


def _search(
    source: Runner, target: Runner, batch: Batch, hints: Mapping[str, str], tolerance: float, is_exported: bool
) -> tuple[Inputs, Search, Pairs]:
    """Pair the layers, in float32 if possible, since 16 bits hide which agree. Also give the target's inputs."""

    def search() -> tuple[Inputs, Search, Pairs]:
        theirs = source.checked_trace(batch.inputs, "source")
        fed = batch.target_inputs
        if fed is None:
            fed = target_layout.arrangement(source, target, theirs, batch.inputs)(batch.inputs)
        found = Search(theirs, target.checked_trace(fed, "target"), target, fed, tolerance, is_exported=is_exported)
        return fed, found, found.run(hints)

    sides = {"source": TracedModel(source, "source"), "target": TracedModel(target, "target")}
    with in_float32(sides, search) as (found, _):
        return found


def _copy_idle_weights(search: Search, key_map: Mapping[str, object], source: Runner, target: Runner) -> list[str]:
    """Copy the weights that neither model ran, if the weights that did run have the same names on both sides."""
    if any(origin != name for name, origin in key_map.items()):
        return []
    theirs, ours = source.variables(), target.variables()
    idle = set(unreached.idle_weights(search.source)) & set(unreached.idle_weights(search.target))
    names = [name for name in ours if name in idle and name in theirs and theirs[name].shape == ours[name].shape]
    if names:
        target.assign(source.weights_named(names))
    return names


@contextmanager
def _set_aside(trace: Trace, runner: Runner) -> Iterator[None]:
    """The trace of a 16-bit model holds it widened, and the proof widens it again. One copy at a time is enough."""
    narrow = {name for name, variable in runner.variables().items() if variable.dtype.endswith("float16")}
    places = [(call, name) for call in trace.calls for name in call.weights if name in narrow]
    for call, name in places:
        call.weights[name] = np.empty(0)
    yield
    weights = runner.weights() if places else {}
    for call, name in places:
        call.weights[name] = weights[name]


def _notes(search: Search, placement: Placement) -> list[str]:
    notes = []
    for change in dict.fromkeys(placement.changes.values()):
        names = [name for name, made in placement.changes.items() if made == change]
        notes.append(f"{change.capitalize()}: {some(brief(names))}.")
    theirs, ours = search.left
    if theirs:
        notes.append(f"Not taken, as the target stores no such constants: {some(brief(theirs))}.")
    if ours:
        notes.append(f"Left as they were, as the source stores no such constants: {some(brief(ours))}.")
    return notes


def _torn(pairs: Pairs, target: Runner) -> list[str]:
    """Complaints about tensors that the target ties, where the source has two that differ."""
    variables = target.variables()
    first: dict[str, WeightUnit] = {}
    lines = []
    for unit in pairs:
        if unit.whole or unit.prefix or "weight" not in unit.slots[0].roles:
            continue
        name = unit.slots[0].name
        other = first.setdefault((name in variables and variables[name].tied_to) or name, unit)
        if other is not unit:
            first_weight, weight = (pairs[user].roles().get("weight") for user in (other, unit))
            if first_weight is None or weight is None:
                continue
            if not np.array_equal(first_weight, weight) and not np.array_equal(first_weight, weight.T):
                lines.append(
                    f"the target ties {unit.name} to {other.name}, but the source's {pairs[unit].name} and "
                    f"{pairs[other].name} differ. Untie them."
                )
    return lines


def _target_runner(registry: Registry, target: object) -> Runner:
    framework = registry.framework_for(target, "target")
    runner = framework.runner_with_weights(target)
    if runner is None or not framework.conventions.shows_layers:
        raise PorterError("match needs a model with layers to fill, and a function has none. Build the target in code.")
    return runner


def _source_runner(registry: Registry, source: object, opening: Opening) -> tuple[Runner, StandIn | None]:
    """The layers of an ONNX or Lite file are paired by way of its translation. The file itself judges the result."""
    (source,) = models.opened(registry, [source], opening)
    runner = registry.framework_for(source, "source").runner_with_weights(source)
    if runner and runner.conventions.shows_layers:
        return runner, None
    if runner is None and (translated := stand_in.of(registry, source)):
        return translated.reading.oracle, translated
    raise PorterError(
        "match pairs the layers of two models. It sees none in a function, in a graph with TensorFlow 1's loops or "
        "branches, or in an ONNX or Lite file that `porter translate` refuses.\n"
        "Fill the target yourself, and prove it with compare."
    )


def _names(units: Iterable[WeightUnit]) -> list[str]:
    return [unit.name for unit in units if unit.slots]


def _guessed(search: Search) -> set[str]:
    """The target's tensors whose place is in doubt, where that matters."""
    units = [unit for doubt in search.doubts if not doubt.harmless for unit in doubt.group.target]
    return {slot.name for unit in units for slot in unit.slots}


def _key_map(steps: list[PlanStep], leave_out: set[str]) -> dict[str, str | tuple[str, ...]]:
    origins: dict[str, list[str]] = {}
    for step in steps:
        if step.source and step.target and step.target not in leave_out:
            origins.setdefault(step.target, []).append(step.source)
    return {name: found[0] if len(found) == 1 else tuple(found) for name, found in origins.items()}


def _obstacle(search: Search, homeless: list[str], torn: list[str]) -> Cause | None:
    uneven = [group for group in search.groups if not group.settled]
    lines = list(torn)
    if theirs := _names(unit for group in uneven for unit in group.source) + homeless:
        lines.append(f"nothing in the target answers the source's {some(brief(theirs))}")
    if ours := _names(unit for group in uneven for unit in group.target):
        lines.append(f"nothing in the source answers the target's {some(brief(ours))}")
    for doubt in search.doubts:
        if not doubt.harmless:
            ours, theirs = _names(doubt.group.target), _names(doubt.group.source)
            advice = f"Say which with --hint {ours[0]}={theirs[0]}, or hints="
            lines.append(f"ambiguous: {some(ours)} may be any of {some(theirs)}. {advice}")
    if not lines and not any(unit.slots for group in search.groups for unit in group.target):
        lines.append("neither model has weights that run")
    if not lines:
        return None
    heading = "the target was left as it was, since not every weight could be placed:"
    return Cause("unknown", "\n".join([heading, *lines]))

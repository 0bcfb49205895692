"""`porter.match`: find which tensor goes where, fill the target, and prove it."""

import os
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from functools import partial
from typing import Any, NamedTuple

from porter.catalogue import models
from porter.catalogue.registry import Registry
from porter.diagnosis import undeclared
from porter.frameworks.framework import Opening
from porter.mapping.names import brief
from porter.mapping.plan import Step
from porter.matching.graph import Unit
from porter.matching.placement import Pairs, place
from porter.matching.search import Search
from porter.parity import cases, feeding
from porter.parity.report import Cause, Report
from porter.parity.tally import checked_tolerance
from porter.parity.traced import Terms
from porter.running.runner import Runner
from porter.running.trace import Trace
from porter.support import progress
from porter.support.arrays import Inputs
from porter.support.errors import PorterError, some


class Run(NamedTuple):
    """One model, what it was given, and what it did."""

    runner: Runner
    inputs: Inputs
    trace: Trace


@dataclass
class Match:
    """What `porter.match` found. The target is filled only if `placed`."""

    report: Report
    #: For each of the target's tensors, the source's; for one that is fused from several, a tuple of them.
    key_map: dict[str, str | tuple[str, ...]] = field(default_factory=dict)
    #: Sets of layers that nothing told apart, as {"target": names, "source": names}.
    ambiguous: list[dict[str, list[str]]] = field(default_factory=list)
    placed: bool = False
    _steps: list[Step] = field(default_factory=list, repr=False)
    _pairs: Pairs = field(default_factory=dict, repr=False)
    #: The source's and the target's, once the weights are placed.
    _runs: tuple[Run, ...] = field(default=(), repr=False)

    @property
    def passed(self) -> bool | None:
        return self.report.passed

    def __bool__(self) -> bool:
        return bool(self.report)

    def __str__(self) -> str:
        return str(self.report)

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
    start: Sequence[str] | None = None,
    end: Sequence[str] | None = None,
    weights: str | os.PathLike[str] | None = None,
) -> Match:
    """Fill the target's weights from the source's. `hints` gives the source's layer for some of the target's.

    The source may be the path or `hf://` name of a saved model, with `start`, `end` and `weights` as in `compare`.
    """
    registry = Registry()
    tolerance = checked_tolerance(tolerance)
    source_runner, target_runner = _runners(registry, source, target, models.opening(start, end, weights))
    with source_runner.in_inference() as source_was_training, target_runner.in_inference() as target_was_training:
        progress.say("Tracing both models")
        batch = next(cases.for_runners(source_runner, target_runner, inputs, target_inputs))
        theirs = feeding.traced(source_runner, batch.inputs, "source")
        fed = batch.target_inputs
        if fed is None:
            arrange = feeding.arrangement(source_runner, target_runner, theirs, batch.inputs)
            fed = arrange(batch.inputs)
        search = Search(theirs, feeding.traced(target_runner, fed, "target"), target_runner, fed, tolerance)
        pairs = search.run(hints or {})
        placement = place(pairs)
        result = Match(Report(False), _key_map(placement.steps, _guessed(search)), _steps=placement.steps, _pairs=pairs)
        result.ambiguous = [
            {"target": _names(doubt.group.target), "source": _names(doubt.group.source)} for doubt in search.doubts
        ]
        result.report.cause = _obstacle(search, placement.homeless)
        if result.report.cause:
            return result
        target_runner.assign(placement.weights)
        result.placed = True
        result._runs = Run(source_runner, batch.inputs, theirs), Run(target_runner, fed, target_runner.trace(fed))
        batches = partial(cases.for_runners, source_runner, target_runner, inputs, target_inputs)
        terms = Terms(tolerance, only_given_inputs=only_given_inputs, idle_weights_count=False)
        result.report = undeclared.compare(source_runner, target_runner, batches, terms)
    notes = result.report.notes
    taken = {step.source for step in placement.steps}
    if idle := [name for name in theirs.weights if name not in taken]:
        notes.append(f"Not taken, as the source never ran them: {some(brief(idle))}.")
    for layers in result.ambiguous:
        notes.append(f"Interchangeable, as either order gives the same outputs: {some(layers['target'])}.")
    if source_was_training or target_was_training:
        notes.append("Compared in inference mode; call .eval() before you use the model.")
    return result


def _runners(registry: Registry, source: object, target: object, opening: Opening) -> tuple[Runner, Runner]:
    target_framework = registry.framework_for(target, "target")
    if target_framework.is_file or not target_framework.conventions.shows_layers:
        raise PorterError("match needs a Keras model or a torch module to fill. Build the target in code.")
    (source,) = models.opened(registry, [source], opening)
    source_framework = registry.framework_for(source, "source")
    source_runner = None if source_framework.is_file else source_framework.runner(source)
    if source_runner is None or not source_runner.conventions.shows_layers:
        raise PorterError(
            "match needs a Keras model, a torch module or a saved graph as its source, and pairs their layers. It sees "
            "none in an ONNX file, a function, or a graph with TensorFlow 1's loops or branches.\n"
            "Fill the target yourself, and prove it with compare."
        )
    return source_runner, target_framework.runner(target)


def _names(units: Iterable[Unit]) -> list[str]:
    return [unit.name for unit in units if unit.slots]


def _guessed(search: Search) -> set[str]:
    """The target's tensors whose place is in doubt, where that matters."""
    units = [unit for doubt in search.doubts if not doubt.harmless for unit in doubt.group.target]
    return {slot.name for unit in units for slot in unit.slots}


def _key_map(steps: list[Step], leave_out: set[str]) -> dict[str, str | tuple[str, ...]]:
    origins: dict[str, list[str]] = {}
    for step in steps:
        if step.source and step.target and step.target not in leave_out:
            origins.setdefault(step.target, []).append(step.source)
    return {name: found[0] if len(found) == 1 else tuple(found) for name, found in origins.items()}


def _obstacle(search: Search, homeless: list[str]) -> Cause | None:
    uneven = [group for group in search.groups if not group.settled]
    lines = []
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

"""`porter.match`: find which tensor goes where, fill the target, and prove it."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any

from porter.catalogue.registry import Registry
from porter.diagnosis import diagnose
from porter.mapping.names import brief
from porter.mapping.plan import Step
from porter.matching.placement import Pairs, place
from porter.matching.search import Search
from porter.parity import cases, feeding
from porter.parity.report import Cause, Report
from porter.parity.tally import checked_tolerance
from porter.running.trace import Trace
from porter.support import progress
from porter.support.arrays import Inputs
from porter.support.errors import PorterError, some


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
    _runs: tuple[tuple[Trace, Inputs], ...] = field(default=(), repr=False)

    @property
    def passed(self) -> bool | None:
        return self.report.passed

    def __bool__(self) -> bool:
        return bool(self.report)

    def to_json(self) -> dict[str, Any]:
        found = {"placed": self.placed, "key_map": self.key_map, "ambiguous": self.ambiguous}
        return {**found, **self.report.to_json(), "plan": [vars(step) for step in self._steps]}


def match(
    source: Any,
    target: Any,
    inputs: Any,
    *,
    target_inputs: Any = None,
    hints: Mapping[str, str] | None = None,
    tolerance: float | None = None,
) -> Match:
    """Fill the target's weights from the source's. `hints` gives the source's layer for some of the target's."""
    registry, tolerance = Registry(), checked_tolerance(tolerance)
    frameworks = registry.framework_for(source, "source"), registry.framework_for(target, "target")
    if any(framework.is_file or not framework.conventions.shows_layers for framework in frameworks):
        raise PorterError("match needs a Keras model or a torch module on each side.")
    runners = frameworks[0].runner(source), frameworks[1].runner(target)
    with runners[0].in_inference() as source_was_training, runners[1].in_inference() as target_was_training:
        was_training = source_was_training or target_was_training
        progress.say("Tracing both models")
        feed = next(cases.for_runners(*runners, inputs, target_inputs))
        theirs, fed = feeding.traced(runners[0], feed.inputs, "source"), feed.target_inputs
        fed = feeding.arrangement(*runners, theirs, feed.inputs)(feed.inputs) if fed is None else fed
        search = Search(theirs, feeding.traced(runners[1], fed, "target"), runners[1], fed, tolerance)
        pairs = search.run(hints or {})
        placement = place(pairs)
        result = Match(Report(False), _steps=placement.steps, _pairs=pairs)
        result.ambiguous = [
            {"target": _names(one.group.target), "source": _names(one.group.source)} for one in search.doubts
        ]
        result.report.cause = _obstacle(search, placement.homeless)
        guessed = {
            slot.name
            for doubt in search.doubts
            if not doubt.harmless
            for unit in doubt.group.target
            for slot in unit.slots
        }
        result.key_map = {name: origin for name, origin in _key_map(placement.steps).items() if name not in guessed}
        if result.report.cause:
            return result
        runners[1].assign(placement.weights)
        result.placed, result._runs = True, ((theirs, feed.inputs), (runners[1].trace(fed), fed))
        result.report = diagnose.compare(*runners, cases.for_runners(*runners, inputs, target_inputs), tolerance)
    taken = {step.source for step in placement.steps}
    idle = [name for name in theirs.weights if name not in taken]
    result.report.notes += [f"Not taken, as the source never ran them: {some(brief(idle))}."] * bool(idle)
    result.report.notes += [
        f"Interchangeable, as either order gives the same outputs: {some(one['target'])}." for one in result.ambiguous
    ]
    result.report.notes += ["Compared in inference mode; call .eval() before you use the model."] * was_training
    return result


def _names(units: Any) -> list[str]:
    return [unit.name for unit in units if unit.slots]


def _key_map(steps: list[Step]) -> dict[str, str | tuple[str, ...]]:
    origins: dict[str, list[str]] = {}
    for step in steps:
        if step.source and step.target:
            origins.setdefault(step.target, []).append(step.source)
    return {name: found[0] if len(found) == 1 else tuple(found) for name, found in origins.items()}


def _obstacle(search: Search, homeless: list[str]) -> Cause | None:
    uneven = [group for group in search.groups if not group.settled]
    theirs, ours = (
        [name for group in uneven for name in _names(getattr(group, side))] for side in ("source", "target")
    )
    lines = [f"nothing in the target answers the source's {some(brief([*theirs, *homeless]))}"] * bool(
        theirs or homeless
    )
    lines += [f"nothing in the source answers the target's {some(brief(ours))}"] * bool(ours)
    for doubt in (one for one in search.doubts if not one.harmless):
        ours, theirs = _names(doubt.group.target), _names(doubt.group.source)
        advice = f"Say which with --hint {ours[0]}={theirs[0]}, or hints="
        lines.append(f"ambiguous: {some(ours)} may be any of {some(theirs)}. {advice}")
    if not any(unit.slots for group in search.groups for unit in group.target) and not lines:
        lines.append("neither model has weights that run")
    return (
        Cause("unknown", "\n".join(["the target was left as it was, since not every weight could be placed:", *lines]))
        if lines
        else None
    )

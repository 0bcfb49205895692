"""Sort the weight units of two graphs into groups that structure cannot tell apart (colour refinement)."""

import itertools
import operator
from collections.abc import Callable, Hashable
from dataclasses import dataclass

from porter.jobs.match.unit import WeightUnit
from porter.running.trace import Call, Trace

Feature = Callable[[WeightUnit], Hashable]


@dataclass(frozen=True)
class Group:
    source: tuple[WeightUnit, ...]
    target: tuple[WeightUnit, ...]

    @property
    def units(self) -> tuple[WeightUnit, ...]:
        return self.source + self.target

    @property
    def settled(self) -> bool:
        return len(self.source) == len(self.target) == 1

    @property
    def open(self) -> bool:
        return len(self.source) == len(self.target) > 1


def by(feature: Feature, group: Group) -> list[Group]:
    parts: dict[Hashable, tuple[list[WeightUnit], list[WeightUnit]]] = {}
    for unit in group.source:
        source, _ = parts.setdefault(feature(unit), ([], []))
        source.append(unit)
    for unit in group.target:
        _, target = parts.setdefault(feature(unit), ([], []))
        target.append(unit)
    return [Group(tuple(source), tuple(target)) for source, target in parts.values()]


def split(feature: Feature, group: Group) -> list[Group]:
    """Split off only the parts with as many units on each side, since the graphs may differ in places."""
    if group.settled:
        return [group]
    even = [part for part in by(feature, group) if len(part.source) == len(part.target)]
    taken = {unit for part in even for unit in part.units}
    rest = Group(
        tuple(unit for unit in group.source if unit not in taken),
        tuple(unit for unit in group.target if unit not in taken),
    )
    return [*even, rest] if rest.units else even


def refined(groups: list[Group], extras: tuple[Feature, ...] = ()) -> list[Group]:
    """Split by the groups of parents and children until nothing changes. Then try each extra feature."""
    colours: dict[WeightUnit, int] = {}

    def parents(unit: WeightUnit) -> Hashable:
        return tuple(sorted(colours[parent] for parent in unit.parents))

    def children(unit: WeightUnit) -> Hashable:
        return tuple(sorted(colours[child] for child in unit.children))

    def neighbours(unit: WeightUnit) -> Hashable:
        return parents(unit), children(unit)

    while True:
        colours.update({unit: number for number, group in enumerate(groups) for unit in group.units})
        for feature in (neighbours, parents, children, *extras):
            finer = [part for group in groups for part in split(feature, group)]
            if len(finer) > len(groups):
                groups = finer
                break
        else:
            return groups


def structural_features(source: Trace, target: Trace) -> tuple[Feature, ...]:
    """Return features that tell units apart by the weightless steps around them."""
    consumers = source.consumers() | target.consumers()
    inputs: dict[Call, int] = {}
    outputs: dict[Call, int] = {}
    for trace in (source, target):
        inputs |= {call: position for position, call in enumerate(trace.calls) if call.kind == "input"}
        outputs |= {call: position for position, call in enumerate(trace.outputs.values())}
    shared = source.outputs.keys() & target.outputs.keys() if source.named and target.named else set()

    def after_pool(unit: WeightUnit) -> Hashable:
        steps = unit.call.ancestors(lambda step: not step.weights and len(step.parents) == 1)
        return any("pool" in step.label.lower() for step in steps)

    def place_in_concatenation(unit: WeightUnit) -> Hashable:
        call = unit.call
        while len(after := consumers[call]) == 1 and not after[0].weights:
            if after[0].label.lower().startswith(("cat", "concat", "stack")):
                return after[0].parents.index(call)
            call = after[0]
        return None

    def end(unit: WeightUnit) -> Hashable:
        if unit.call in outputs and unit.name in shared:
            return unit.name
        return inputs.get(unit.call, outputs.get(unit.call))

    return end, after_pool, place_in_concatenation


def initial(source: list[WeightUnit], target: list[WeightUnit]) -> list[Group]:
    """Group units by kind and shape. Those in series are paired in order, which saves a refining round for each."""
    groups: list[Group] = []
    for group in by(WeightUnit.colour, Group(tuple(source), tuple(target))):
        theirs, ours = _in_series(group.source), _in_series(group.target)
        if list(map(len, theirs)) == list(map(len, ours)):
            groups += map(Group, theirs, ours)
        else:
            groups.append(group)
    return groups


def _in_series(units: tuple[WeightUnit, ...]) -> list[tuple[WeightUnit, ...]]:
    """Split the units into stages, wherever all the later units depend on all the earlier ones."""
    common = list(itertools.accumulate((unit.upstream for unit in reversed(units)), operator.and_))[::-1]
    stages: list[list[WeightUnit]] = []
    earlier = 0
    for unit, upstream in zip(units, common, strict=True):
        if upstream & earlier == earlier:
            stages.append([])
        stages[-1].append(unit)
        earlier |= unit.bit
    return list(map(tuple, stages))

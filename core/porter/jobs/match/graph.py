"""Build each model's dataflow graph over its weighted layers, in units that can be paired one to one."""

import collections
from collections.abc import Hashable, Iterable

from porter.jobs.match import fused_layers, unit_kinds
from porter.jobs.match.folds import norm_after
from porter.jobs.match.unit import WeightUnit as WeightUnit
from porter.jobs.match.unit_kinds import SECOND_STAGES
from porter.running.trace import Call, Trace


class Graph:
    def __init__(self, trace: Trace, *, split_attention: bool) -> None:
        self._trace = trace
        #: The units of each layer, by its first call. A layer that runs twice is still one unit.
        self.made: dict[Call, list[WeightUnit]] = {}
        self._first: dict[Call, Call] = {}
        #: The constants that the other model has no place for.
        self.left: list[str] = []
        seen: dict[Hashable, Call] = {}
        for call in trace.calls:
            if call.kind in ("input", "output"):
                self._first[call] = call
                self.made[call] = [WeightUnit(call.name, call.kind, call, [])]
            elif call.weights:
                first = self._first[call] = seen.setdefault((tuple(call.weights), call.kind), call)
                if first is call:
                    self.made[call] = unit_kinds.declared(call, split_attention=split_attention)

    @property
    def units(self) -> list[WeightUnit]:
        return [unit for own in self.made.values() for unit in own]

    def colours(self) -> collections.Counter[Hashable]:
        return collections.Counter(unit.colour() for unit in self.units)

    def remove(self, units: Iterable[WeightUnit]) -> None:
        for unit in units:
            self.made[unit.call].remove(unit)

    def connect(self) -> None:
        """Link each unit to its nearest upstream units. On a residual stream, only the latest is a parent."""
        consumers = self._trace.consumers()
        for number, unit in enumerate(self.units):
            unit.bit, unit.upstream, unit.parents, unit.children = 1 << number, 0, [], []
            unit.readers = len(consumers[unit.call])
        latest: dict[Call, list[WeightUnit]] = {}
        for call in self._trace.calls:
            before = _latest([unit for parent in call.parents for unit in latest[parent]])
            own = self.made[self._first[call]] if call in self._first else []
            stages = [own[:-1], own[-1:]] if own and own[-1].prefix in SECOND_STAGES else [own]
            for stage in filter(None, stages):
                for unit in stage:
                    _link(before, unit, is_first=unit.call is call)
                before = stage
            latest[call] = before


def _latest(units: list[WeightUnit]) -> list[WeightUnit]:
    earlier = 0
    for unit in units:
        earlier |= unit.upstream
    return [unit for unit in dict.fromkeys(units) if not unit.bit & earlier]


def _link(parents: list[WeightUnit], unit: WeightUnit, *, is_first: bool) -> None:
    for parent in parents:
        if is_first:
            unit.upstream |= parent.upstream | parent.bit
        if parent not in unit.parents:
            unit.parents.append(parent)
            parent.children.append(unit)


def _unmatched_tensors(graph: Graph, other: Graph) -> list[WeightUnit]:
    """List the graph's loose tensors of each shape of which the other model has a different number."""
    ours, theirs = graph.colours(), other.colours()
    return [unit for unit in graph.units if unit.kind == "tensor" and ours[unit.colour()] != theirs[unit.colour()]]


def _recognise_layers(source: Graph, target: Graph) -> None:
    """Recognise custom layers as dense layers or norms, unless the other model has the same loose tensors."""
    for graph, unmatched in (
        (source, _unmatched_tensors(source, target)),
        (target, _unmatched_tensors(target, source)),
    ):
        for call in dict.fromkeys(unit.call for unit in unmatched if not unit.is_constant):
            if known := unit_kinds.as_dense(call) or unit_kinds.as_norm(call):
                graph.made[call] = [known]
    # Two norms written by hand have the same tensors, even if only one of them scales by 1 + weight.
    theirs, ours = _custom_norms(source), _custom_norms(target)
    if len(theirs) == len(ours) and sum(norm.offset for norm in theirs) != sum(norm.offset for norm in ours):
        for graph, norms in ((source, theirs), (target, ours)):
            graph.made |= {norm.call: [norm] for norm in norms}


def _custom_norms(graph: Graph) -> list[WeightUnit]:
    calls = dict.fromkeys(unit.call for unit in graph.units if unit.kind == "tensor")
    return [norm for call in calls if (norm := unit_kinds.as_norm(call))]


def _position_tables(graph: Graph, other: Graph) -> list[WeightUnit]:
    """List the graph's position tables that the other model lacks: tables whose rows the input does not choose."""
    spare = graph.colours() - other.colours()
    lone = [own[0] for own in graph.made.values() if len(own) == 1 and own[0].colour() in spare and own[0].slots]
    fixed = [unit for unit in lone if unit.kind == "embedding" and not unit.call.parents]
    added = [unit for unit in lone if unit.kind == "tensor" and "add" in unit.call.label.lower()]
    return [unit for unit in fixed + added if len(unit.shape) == 2]


def _shorten_table(source: Graph, target: Graph) -> None:
    """If the target's position table is shorter than the source's, take only the source's first rows."""
    theirs, ours = _position_tables(source, target), _position_tables(target, source)
    if len(theirs) == len(ours) == 1:
        (their_rows, their_width), (rows, width) = theirs[0].shape, ours[0].shape
        if their_width == width and their_rows > rows:
            source.made[theirs[0].call] = unit_kinds.tensors(theirs[0].call)
            target.made[ours[0].call] = unit_kinds.tensors(ours[0].call)
            source.made[theirs[0].call][0].first_rows = rows


def _take_apart(graph: Graph, other: Graph) -> None:
    """Split a known layer into loose tensors if the other model has only those, as for a table that it slices."""
    spare, wanted = graph.colours() - other.colours(), other.colours() - graph.colours()
    apart = {
        own[0].colour()
        for call, own in graph.made.items()
        if len(own) == 1 and own[0].colour() in spare and own[0].kind != "tensor" and own[0].slots
        if all(unit.colour() in wanted for unit in unit_kinds.tensors(call))
    }
    if not apart:
        return
    for side in (graph, other):
        for call, own in side.made.items():
            if len(own) == 1 and own[0].colour() in apart and own[0].kind != "tensor":
                side.made[call] = unit_kinds.tensors(call)


def _leave_out(graph: Graph, other: Graph) -> None:
    """Drop the constants that the other model may have in its code, and second uses of a layer's tensor.

    The proof shows whether that was right.
    """
    held = {slot.name for unit in graph.units if unit.kind != "tensor" for slot in unit.slots}
    unmatched = _unmatched_tensors(graph, other)
    graph.left += [unit.name for unit in unmatched if unit.is_constant and unit.name not in held]
    graph.remove(unit for unit in unmatched if unit.is_constant or unit.name in held)


def _set_norms_aside(source: Graph, target: Graph) -> None:
    """An exporter folds a batch norm into the layer before it. The target's norm is then filled to change nothing."""
    kept = {unit.colour() for unit in source.units if norm_after(unit)}
    for unit in target.units:
        if unit.kind in ("conv", "dense") and unit.colour() not in kept and (norm := norm_after(unit)):
            unit.folded_norm = norm
            target.remove([norm])
    target.connect()


def _attention_count(trace: Trace) -> int:
    return sum(call.kind == "attention" for call in trace.calls)


def build(source: Trace, target: Trace, *, is_exported: bool = False) -> tuple[Graph, Graph]:
    """Build both graphs. Attention is split into its projections unless both models have it as one layer."""
    split = _attention_count(source) != _attention_count(target)
    theirs, ours = Graph(source, split_attention=split), Graph(target, split_attention=split)
    _recognise_layers(theirs, ours)
    _shorten_table(theirs, ours)
    for step in (_take_apart, _leave_out):
        step(theirs, ours)
        step(ours, theirs)
    theirs.connect()
    ours.connect()
    if is_exported:
        _set_norms_aside(theirs, ours)
    fused_layers.cut_fused(theirs.units, ours.units, source.consumers() | target.consumers())
    for graph in (theirs, ours):
        graph.made = {call: [part for unit in own for part in unit.parts or [unit]] for call, own in graph.made.items()}
        graph.connect()
    return theirs, ours

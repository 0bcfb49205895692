"""Follow the batch axis from the inputs to the outputs, backtracking where a choice leads nowhere."""

from collections.abc import Mapping
from dataclasses import dataclass, field

import numpy as np
import onnx_ir as ir

from porter.jobs.onnx.batch import axes, bodies
from porter.jobs.onnx.batch.steps import Arrival, BatchStep, Blocked
from porter.jobs.onnx.edited_graph import EditedGraph, Place, reads, small_constant
from porter.jobs.onnx.sizes import entries_of, sizes_of
from porter.support.arrays import Array
from porter.support.errors import PorterError

# Backtracking takes exponential time on a graph that has no answer.
_VISITS_PER_NODE = 40
_SPARE_VISITS = 5000
#: For each operator that takes its output's shape as an input, the position of that input.
SIZES_AT = {"Reshape": 1, "Expand": 1, "Resize": 3}


@dataclass
class Flow:
    """Where the batch is. A tensor with none is absent from `places`, and one whose axis is unknown has None."""

    lead: ir.Value
    axis: int
    size: int
    places: dict[ir.Value, Place | None] = field(default_factory=dict)
    steps: dict[ir.Node, BatchStep] = field(default_factory=dict)


class _BatchSearch:
    def __init__(self, draft: EditedGraph, flow: Flow, known: Mapping[ir.Value, Array]) -> None:
        self._opset, self._flow, self._known = draft.opset, flow, known
        self._fed = _values_from(draft)
        self._measured = draft.downstream({node.outputs[0] for node in draft.graph if _reads_only_shape(node)})
        # An input's axis is chosen just before its first use, which keeps backtracking short.
        waiting = dict.fromkeys(draft.inputs())
        self._order: list[ir.Value | ir.Node] = []
        #: For each input of a body, its node and its position.
        self._loops: dict[ir.Value, tuple[ir.Node, int]] = {}
        for node in draft.graph:
            for value in reads(node):
                if value in waiting:
                    del waiting[value]
                    self._order.append(value)
            self._enlist(node)
        self._order += waiting

    def _enlist(self, node: ir.Node) -> None:
        for body in bodies.followed(node, self._known):
            for position, value in enumerate(body.inputs[: len(node.inputs)]):
                self._loops[value] = node, position
                self._order.append(value)
            for inner in body:
                self._enlist(inner)
        self._order.append(node)

    def run(self) -> Blocked | None:
        """Fill in the flow. If that is impossible, return the obstacle that the search got furthest to."""
        untried: list[list[BatchStep | None]] = []
        furthest: tuple[int, Blocked] | None = None
        visits = _VISITS_PER_NODE * len(self._order) + _SPARE_VISITS
        while len(untried) < len(self._order):
            visits -= 1
            try:
                untried.append(self._options(self._order[len(untried)]))
            except Blocked as obstacle:
                if furthest is None or len(untried) > furthest[0]:
                    furthest = len(untried), obstacle
                while untried and not untried[-1]:
                    untried.pop()
                if not untried or visits < 0:
                    return furthest[1]
            self._take(self._order[len(untried) - 1], untried[-1].pop(0))
        return None

    def _take(self, item: ir.Value | ir.Node, step: BatchStep | None) -> None:
        values = item.outputs if isinstance(item, ir.Node) else [item]
        for value in values:
            self._flow.places.pop(value, None)
        if step is not None:
            for position, (value, place) in enumerate(zip(values, step.places, strict=False)):
                if position not in step.unbatched:
                    self._flow.places[value] = place
        if isinstance(item, ir.Node):
            self._flow.steps[item] = step or BatchStep([])

    def _options(self, item: ir.Value | ir.Node) -> list[BatchStep | None]:
        return self._node_options(item) if isinstance(item, ir.Node) else self._input_options(item)

    def _input_options(self, value: ir.Value) -> list[BatchStep | None]:
        if value in self._loops:
            return bodies.entering(*self._loops[value], self._flow.places, self._flow.size)
        if value is self._flow.lead:
            return [BatchStep([Place(self._flow.axis)])]
        shape = sizes_of(value) or []
        options: list[BatchStep | None] = [
            BatchStep([Place(axis)]) for axis, size in enumerate(shape) if size == self._flow.size
        ]
        if shape and not isinstance(shape[0], int):
            return [*options, None, BatchStep([Place(0)])]
        looks_batched = len(shape) > 1 and shape[0] == self._flow.size
        return options if looks_batched else [*options, None]

    def _node_options(self, node: ir.Node) -> list[BatchStep | None]:
        known = self._flow.places
        reached = [known[value] for value in reads(node) if value in known]
        if not reached or _reads_only_shape(node):
            return [None]
        places = {n: place for n, value in enumerate(node.inputs) if value is not None and (place := known.get(value))}
        found = [BatchStep([None] * len(node.outputs))]
        if running := bodies.followed(node, self._known):
            found = [bodies.leaving(node, running, known)]
        elif places and None not in reached:
            found = axes.steps(Arrival(node, places, self._flow.size, self._opset))
        open_ways: list[BatchStep | None] = []
        obstacles = []
        for step in found:
            try:
                self._check(node, step)
                open_ways.append(step)
            except Blocked as obstacle:
                obstacles.append(obstacle)
        if not open_ways:
            raise obstacles[0]
        return open_ways

    def _check(self, node: ir.Node, step: BatchStep) -> None:
        for position, place in step.repeated.items():
            value = node.inputs[position]
            if value is not None and not self._is_repeatable(value, place):
                raise Blocked(node, f"reads {value.name}, which holds values for a batch of {self._flow.size} only")
        for value, landed in zip(node.outputs, step.places, strict=False):
            if landed and value.is_graph_output() and value.graph is self._flow.lead.graph:
                self._check_output(node, sizes_of(value) or [], landed)
        position = SIZES_AT.get(node.op_type, len(node.inputs))
        if position < len(node.inputs) and step.places[0] is None and node.op_type != "Expand":
            entries = entries_of(node.inputs[position])
            if entries and all(size and size > 0 for size in entries):
                raise Blocked(node, "has fixed sizes, and the shapes before it do not tell which is the batch")

    def _check_output(self, node: ir.Node, shape: list[int | str | None], place: Place) -> None:
        """Refuse to turn an output of (1, 6) into (1, 6 × batch). The values would be right, but the shape wrong."""
        size = shape[place.axis] if 0 < place.axis < len(shape) else None
        if isinstance(size, int) and size != self._flow.size == shape[0]:
            raise Blocked(node, f"would merge the samples into axis {place.axis}, and leave the first axis as it is")

    def _is_repeatable(self, value: ir.Value, place: Place) -> bool:
        if value in self._fed:
            return False
        if self._flow.size == 1 or value in self._measured:
            return True
        values, producer = small_constant(value), value.producer()
        if values is None:
            return producer is not None and producer.op_type in ("ConstantOfShape", "Expand", "Tile")
        samples = np.moveaxis(values, place.axis, 0).reshape(place.outer, self._flow.size, -1)
        return bool((samples == samples[:, :1]).all())


def _reads_only_shape(node: ir.Node) -> bool:
    return node.op_type in ("Shape", "Size")


def _values_from(draft: EditedGraph) -> set[ir.Value]:
    """Return the tensors that depend on the inputs' values, not only on their shapes."""
    reached = set(draft.inputs())
    for node in draft.graph.all_nodes():
        if not _reads_only_shape(node) and any(value in reached for value in reads(node)):
            reached.update(node.outputs)
    return reached


def may_be_time_major(value: ir.Value) -> bool:
    shape = sizes_of(value) or []
    return len(shape) == 3 and shape[0] != 1 and shape[1] == 1


def _batch_guesses(draft: EditedGraph) -> list[Flow]:
    """Guess which input and axis have the batch, the likeliest first."""
    shapes = {value: shape for value in draft.inputs() if (shape := sizes_of(value))}
    by_rank = sorted(shapes, key=lambda value: -len(shapes[value]))
    first = next((value for value in by_rank if len(shapes[value]) > 1 and shapes[value][0] == 1), by_rank[0])
    guesses = [(first, 0), (by_rank[0], 0)]
    # States and time-major sequences have their batch second.
    if any(node.op_type in axes.RECURRENT for node in draft.graph):
        guesses += [(value, axis) for axis in (0, 1) for value in by_rank if len(shapes[value]) > 1]
    guesses += [(value, 1) for value in shapes if may_be_time_major(value)]
    sized = [(value, axis, shapes[value][axis]) for value, axis in dict.fromkeys(guesses)]
    return [Flow(value, axis, size) for value, axis, size in sized if isinstance(size, int) and size > 0]


def follow(draft: EditedGraph, known: Mapping[ir.Value, Array]) -> Flow | None:
    """Find where the batch is in every tensor. Return None if no input has a fixed batch size."""
    obstacles = []
    for flow in _batch_guesses(draft):
        obstacle = _BatchSearch(draft, flow, known).run()
        if obstacle is None:
            return flow
        obstacles.append(f"With the batch on axis {flow.axis} of {flow.lead.name}, {obstacle}")
    if not obstacles:
        return None
    raise PorterError(
        f"cannot change the batch size. {obstacles[0]}. "
        "Cut the graph before that node, or export the model again with a dynamic batch."
    )

"""Build loops and branches. A loop that only counts along some sequences becomes a scan of them."""

from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import replace

import numpy as np

from porter.network import evaluation, sizes
from porter.network.builder import VAGUE, Builder
from porter.network.operators.arithmetic import Pointwise
from porter.network.operators.arrangement import WHOLE, Concatenate, Gather, Indexing, Interval, Overwrite, Reshape
from porter.network.operators.control import Conditional, Scan, While
from porter.network.sizes import Element, Formula, Free, Size
from porter.network.steps import Edge, Network, Step, TensorType, Untranslatable, free_edges, needed, pruned

#: Adds a branch's steps, and gives its results.
BranchReader = Callable[[Builder], list[Edge]]
#: Adds the steps of one round. It is given the states, and gives the next states and then what is to be stacked.
RoundReader = Callable[[Builder, list[Edge]], list[Edge]]


def _body(name: str, inner: Builder, own: Sequence[Edge], outputs: Sequence[Edge]) -> Network:
    """Its inputs are its `own`, and then whatever it takes from outside."""
    steps = pruned(inner.steps, outputs)
    others = [edge for edge in free_edges(steps, outputs) if edge not in own]
    return Network(name, [*own, *others], list(outputs), steps)


def _outside(edge: Edge, outer: Sequence[Edge]) -> list[Size | None]:
    """Give a result's axes, without the free lengths that only the body knows."""
    known = {size for other in outer for size in other.axes}
    return [size if isinstance(size, int) or size in known else None for size in edge.axes]


def _refused(graph: Builder, bodies: Sequence[Network], count: int) -> list[Edge] | None:
    """Stand in for a step whose body could not be read, so that the error lists what is in it."""
    if not any(edge.dtype == VAGUE for body in bodies for edge in body.outputs):
        return None
    results = graph.refuse("", free_edges([step for body in bodies for step in body.steps if step.inputs]), count, "")
    graph.steps[-1].bodies = bodies
    return results


def branch(graph: Builder, condition: Edge, first: BranchReader, second: BranchReader) -> list[Edge]:
    if condition.values is not None:
        return (first if condition.values.all() else second)(graph)
    bodies = []
    for name, read in (("then", first), ("otherwise", second)):
        inner = graph.inner()
        bodies.append(_body(name, inner, [], read(inner)))
    pairs = list(zip(bodies[0].outputs, bodies[1].outputs, strict=True))
    if refused := _refused(graph, bodies, len(pairs)):
        return refused
    if any(left.rank != right.rank for left, right in pairs):
        # torch exports `squeeze` of a free axis so. What follows was traced for one of the two shapes.
        if not _tests_for_one(condition):
            raise Untranslatable("its branches give tensors with different numbers of axes")
        graph.assumptions.append("an axis that the model squeezes always has the length 1")
        return first(graph)
    inputs = [*bodies[0].inputs, *bodies[1].inputs]
    types = []
    for left, right in pairs:
        both = zip(_outside(left, inputs), right.axes, strict=True)
        types.append(TensorType([size if size == other else None for size, other in both], left.dtype))
    step = graph.append(Conditional(), [condition, *inputs], types)
    step.bodies = bodies
    return step.outputs


def _tests_for_one(condition: Edge) -> bool:
    test = None if condition.items is None else condition.items.item()
    parts = [part for part, _ in test.parts] if isinstance(test, Free) else []
    return any(isinstance(part, Formula) and part.kind == "==" and 1 in (part.left, part.right) for part in parts)


def scan(graph: Builder, sequences: Sequence[Edge], initial: Sequence[Edge], read: RoundReader) -> list[Edge]:
    """`read` is given an element of each sequence, and then the states."""
    inner = graph.inner()
    elements = [inner.given(Edge(edge.axes[1:], edge.dtype, label="item")) for edge in sequences]
    states = [inner.given(Edge(*edge.type, label="state")) for edge in initial]
    body = _body("cell", inner, [*elements, *states], read(inner, [*elements, *states]))
    return add_scan(graph, sequences, initial, body)


def add_scan(
    graph: Builder, sequences: Sequence[Edge], initial: Sequence[Edge], body: Network, *, may_end_early: bool = False
) -> list[Edge]:
    if refused := _refused(graph, [body], len(body.outputs)):
        return refused
    inputs = [*sequences, *initial, *body.inputs[len(sequences) + len(initial) :]]
    stacks = [
        TensorType((sequences[0].axes[0], *_outside(edge, inputs)), edge.dtype) for edge in body.outputs[len(initial) :]
    ]
    operator = Scan(len(sequences), len(initial), may_end_early)
    step = graph.append(operator, inputs, [*(edge.type for edge in initial), *stacks])
    step.bodies = [body]
    return step.outputs


def loop(graph: Builder, initial: Sequence[Edge], read: RoundReader) -> list[Edge]:
    """Run rounds while the first state is true. Give the last states, and then what was stacked."""
    # The first reading shows which states never change. They are then used as they are, so weights stay weights.
    inner = graph.inner()
    states = [inner.given(Edge(*edge.type)) for edge in initial]
    results = read(inner, states)
    changing = [place for place, state in enumerate(states) if not place or results[place] is not state]
    types = {place: initial[place].type for place in changing}
    if graph.batch:
        types = {place: _for_any_batch(types[place], results[place], graph.batch) for place in changing}
    for _ in range(len(changing) + 2):
        inner = graph.inner()
        own = {place: inner.given(Edge(*types[place], label="state")) for place in changing}
        results = read(inner, [own.get(place, edge) for place, edge in enumerate(initial)])
        body = _body(
            "cell", inner, list(own.values()), [*(results[place] for place in changing), *results[len(initial) :]]
        )
        firsts = [fitted(graph, initial[place], own[place]) for place in changing]
        finals = _refused(graph, [body], len(body.outputs)) or _as_scan(graph, firsts, body)
        if finals is None and _widen(types, own, results):
            continue
        finals = finals or _add_while(graph, firsts, body)
        ends = dict(zip(changing, finals, strict=False))
        return [*(ends.get(place, edge) for place, edge in enumerate(initial)), *finals[len(changing) :]]
    raise Untranslatable("the shapes of its states do not settle")


def _for_any_batch(first: TensorType, following: Edge, batch: Free) -> TensorType:
    if len(first.axes) != following.rank:
        return first
    both = zip(first.axes, following.axes, strict=True)
    return TensorType([batch if (size, other) == (1, batch) else size for size, other in both], first.dtype)


def fitted(graph: Builder, first: Edge, state: Edge) -> Edge:
    """Broadcast a first state that was made for one sample."""
    return graph.expand(first, [size if size == graph.batch else 1 for size in state.axes]) if graph.batch else first


def _widen(types: dict[int, TensorType], states: dict[int, Edge], results: Sequence[Edge]) -> bool:
    """Free the axes whose lengths change in a round. Say whether there were any."""
    has_changed = False
    for place, state in states.items():
        following = results[place]
        if following.rank != state.rank and sizes.product(state.axes) != 1:
            raise Untranslatable("a round changes the number of a state's axes")
        every = zip(types[place].axes, following.axes, strict=False)
        axes = (
            [size if size == other else None for size, other in every]
            if following.rank == state.rank
            else types[place].axes
        )
        has_changed |= list(axes) != list(types[place].axes)
        types[place] = TensorType(axes, state.dtype)
    return has_changed


def _add_while(graph: Builder, initial: Sequence[Edge], body: Network) -> list[Edge]:
    count = len(initial)
    inputs = [*initial, *body.inputs[count:]]
    finals = [TensorType(_outside(edge, inputs), edge.dtype) for edge in body.inputs[:count]]
    stacks = [TensorType((None, *_outside(edge, inputs)), edge.dtype) for edge in body.outputs[count:]]
    step = graph.append(While(count), inputs, [*finals, *stacks])
    step.bodies = [body]
    return step.outputs


class _CountedLoop:
    """The body of a loop, seen as something that is done for each value of a counter."""

    def __init__(self, initial: Sequence[Edge], body: Network) -> None:
        self.body, self.states = body, body.inputs[: len(initial)]
        self._makers = {edge: step for step in body.steps for edge in step.outputs}
        #: The places of the states that start at 0 and rise by 1.
        self.counters = [place for place, first in enumerate(initial) if first.number == 0 and self._counts(place)]

    def _operands(self, edge: Edge, function: str) -> list[Edge]:
        step = self._makers.get(edge)
        return step.inputs if step and step.operator == Pointwise(function) else []

    def _counts(self, place: int) -> bool:
        terms = self._operands(self.body.outputs[place], "add")
        return (
            not self.states[place].is_float and self.states[place] in terms and any(term.number == 1 for term in terms)
        )

    def limits(self, test: Edge) -> list[Edge | None]:
        """List the bounds that a condition puts on the counters, with None for any other test."""
        if test is self.states[0] or test.number:
            return []
        if both := self._operands(test, "bitwise_and"):
            return [limit for side in both for limit in self.limits(side)]
        counter, limit = self._operands(test, "less") or (None, None)
        is_counter = any(counter is self.body.outputs[place] for place in self.counters)
        return [limit if is_counter and limit not in self._makers and limit not in self.states else None]

    def _reads_row(self, step: Step) -> bool:
        counters = [self.states[place] for place in self.counters]
        if step.operator == Gather(0):
            return step.inputs[1] in counters and not step.inputs[1].rank
        rows = [Free.of(Element(counter, 0)) for counter in counters]
        return (
            isinstance(step.operator, Indexing)
            and step.operator.indices[0] in rows
            and set(step.operator.indices[1:]) <= {WHOLE}
        )

    def lookups(self) -> list[Step]:
        """List the steps that take the current row of a tensor from outside."""
        reading = [step for step in self.body.steps if self._reads_row(step)]
        return [step for step in reading if step.inputs[0] not in self._makers and step.inputs[0] not in self.states]

    def without_first_axis(self, row: Edge) -> Edge:
        """Give the tensor to which that axis was added, if there is one."""
        step = self._makers.get(row)
        is_added = step and isinstance(step.operator, Reshape) and step.inputs[0].axes == row.axes[1:]
        return step.inputs[0] if step and is_added else row

    def written_row(self, place: int) -> Edge | None:
        """If each round only writes the current row of this state, give that row with its first axis."""
        state, step = self.states[place], self._makers.get(self.body.outputs[place])
        if not step or not isinstance(step.operator, Concatenate | Overwrite) or len(step.inputs) < 2 or not state.rank:
            return None
        row, generator = step.inputs[1], np.random.default_rng(0)
        if row.rank != state.rank or row.axes[0] != 1:
            return None
        rest = [size or 2 for size in row.shape[1:]]
        given = {state: generator.random([state.shape[0] or 5, *rest]), row: generator.random([1, *rest])}
        steps = needed([other for other in self.body.steps if row not in other.outputs], step.outputs)
        with suppress(*evaluation.NOT_COMPUTED):
            for count in (0, len(given[state]) - 1):
                counts = {self.states[other]: np.full([1] * self.states[other].rank, count) for other in self.counters}
                expected = given[state].copy()
                expected[count] = given[row][0]
                if not np.array_equal(evaluation.evaluate(steps, given | counts)[step.outputs[0]], expected):
                    return None
            return row
        return None


def _as_scan(graph: Builder, initial: Sequence[Edge], body: Network) -> list[Edge] | None:
    counted = _CountedLoop(initial, body)
    tests = counted.limits(body.outputs[0])
    limits = [graph.sizes(limit)[0] for limit in tests if limit]
    if not limits or len(limits) < len(tests) or initial[0].number == 0:
        return None
    count = limits[0]
    for limit in limits[1:]:
        count = sizes.combined("min", count, limit)
    states = counted.states
    rows = {place: row for place in range(1, len(initial)) if (row := counted.written_row(place))}
    rows = {place: row for place, row in rows.items() if initial[place].axes[0] == count}
    carried = [place for place in range(1, len(initial)) if place not in rows and place not in counted.counters]
    if any(_differ(states[place], body.outputs[place]) for place in carried):
        return None
    lookups = counted.lookups()
    rows = {place: counted.without_first_axis(row) for place, row in rows.items()}
    outputs = [*(body.outputs[place] for place in carried), *rows.values(), *body.outputs[len(initial) :]]
    steps = pruned([step for step in body.steps if step not in lookups], outputs)
    taken = free_edges(steps, outputs)
    if any(states[place] in taken for place in (0, *rows)):
        return None
    sequences = {step.outputs[0]: graph.index(step.inputs[0], {0: Interval(stop=count)}) for step in lookups}
    sequences = {element: sequence for element, sequence in sequences.items() if element in taken}
    for place in counted.counters:
        if states[place] in taken or not sequences:
            sequences[states[place]] = graph.reshape(
                graph.count(count, states[place].dtype), [count, *states[place].axes]
            )
    own = [*sequences, *(states[place] for place in carried)]
    cell = replace(body, inputs=[*own, *(edge for edge in taken if edge not in own)], outputs=outputs, steps=steps)
    results = add_scan(graph, list(sequences.values()), [initial[place] for place in carried], cell)
    finals = {0: graph.length(0, "bool")} | dict(zip([*carried, *rows], results, strict=False))
    finals |= {
        place: graph.reshape(finals[place], [count, *finals[place].axes[finals[place].rank + 1 - states[place].rank :]])
        for place in rows
    }
    finals |= {
        place: graph.reshape(graph.length(count, states[place].dtype), states[place].axes) for place in counted.counters
    }
    return [*(finals[place] for place in range(len(initial))), *results[len(carried) + len(rows) :]]


def _differ(state: Edge, following: Edge) -> bool:
    """Free lengths that are not known to be equal are taken to be, since a scan's states keep their shapes."""
    return state.shape != following.shape

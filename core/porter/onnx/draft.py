"""A model being edited: how to find things in it, and what the proof must know about the edits."""

import itertools
from collections.abc import Callable, Iterator
from typing import Any

import numpy as np
import onnx_ir as ir

from porter.support.arrays import Array
from porter.support.errors import PorterError, some, unknown


def values_of(graph: ir.Graph) -> Iterator[ir.Value]:
    yield from dict.fromkeys([*graph.inputs, *graph.initializers.values()])
    yield from (value for node in graph for value in node.outputs if value.name)


def _bodies(node: ir.Node) -> Iterator[ir.Graph]:
    for attribute in node.attributes.values():
        yield from {ir.AttributeType.GRAPH: [attribute.value], ir.AttributeType.GRAPHS: attribute.value}.get(
            attribute.type, ()
        )


def _with_bodies(node: ir.Node) -> list[ir.Node]:
    return [node, *(inner for body in _bodies(node) for inner in body.all_nodes())]


def reads(node: ir.Node) -> Iterator[ir.Value]:
    """Its inputs, and what its bodies read or return."""
    for one in _with_bodies(node):
        yield from filter(None, one.inputs)
        yield from (value for body in _bodies(one) for value in body.outputs)


def label(node: ir.Node) -> str:
    return f"{node.op_type} -> {node.outputs[0].name}"


class Draft:
    def __init__(self, model: ir.Model) -> None:
        self.model, self.graph = model, model.graph
        self.graph.sort()
        #: For each tensor that stands for one of the original's, that one's name.
        self.origins = {value: value.name or "" for value in values_of(self.graph)}
        #: For each input or output that took over a public name, the original's tensor that had it.
        self.stand_ins: dict[ir.Value, str] = {}
        #: The tensors that an edit changed on purpose.
        self.changed: set[ir.Value] = set()
        #: For each of the original's inputs, what turns the new input into it, outermost first.
        self.preprocessing: dict[str, list[Callable[[Array], Array]]] = {}
        self.rebatched = False
        self._dead_before = set(self.graph.all_nodes()) - self._live()
        self._unread_before = {value for value in self.origins if not value.uses() and not value.is_graph_output()}

    @property
    def opset(self) -> int:
        return self.model.opset_imports.get("", self.model.opset_imports.get("ai.onnx", 0))

    def inputs(self) -> list[ir.Value]:
        """The real ones. Old models list their initializers as inputs too."""
        return [value for value in self.graph.inputs if not value.is_initializer()]

    def values(self) -> list[ir.Value]:
        return [value for graph in self.model.graphs() for value in values_of(graph)]

    def tensor(self, name: str) -> ir.Value:
        found = [value for value in self.values() if value.name == name]
        # A body may reuse a name of the main graph. The name then means the main graph's tensor.
        found = [value for value in found if value.graph is self.graph] or found
        if len(found) > 1:
            raise PorterError(f"{name} is ambiguous: {len(found)} subgraphs have a tensor of that name.")
        if not found:
            raise unknown("tensor", name, dict.fromkeys(value.name or "" for value in self.values()))
        return found[0]

    def node(self, name: str) -> ir.Node:
        nodes = list(self.graph.all_nodes())
        found = [node for node in nodes if name == node.name or any(name == value.name for value in node.outputs)]
        if len(found) > 1:
            raise PorterError(
                f"{name} is ambiguous: it could be {some([label(node) for node in found])}. Name its output."
            )
        if not found:
            known = [one for node in nodes for one in (node.name, node.outputs[0].name) if one]
            raise unknown("node", name, dict.fromkeys(known))
        return found[0]

    def fresh(self, wanted: str) -> str:
        taken = {value.name for value in self.values()} | {node.name for node in self.graph.all_nodes()}
        return next(
            name
            for name in itertools.chain([wanted], (f"{wanted}_{n}" for n in itertools.count(1)))
            if name not in taken
        )

    def constant(self, name: str, values: Any) -> ir.Value:
        name = self.fresh(name)
        tensor = ir.tensor(np.asarray(values), name=name)
        value = ir.val(name, tensor.dtype, np.shape(values), const_value=tensor)
        self.graph.register_initializer(value)
        if self.model.ir_version < 4:
            self.graph.inputs.append(value)
        return value

    def add(
        self, graph: ir.Graph, op: str, inputs: list[ir.Value | None], name: str, attributes: Any = None
    ) -> ir.Value:
        """The graph is sorted again after each edit, so the node's place does not matter."""
        result = ir.val(self.fresh(name))
        graph.append(ir.node(op, inputs, attributes, outputs=[result], name=self.fresh(f"{name}/{op}")))
        return result

    def downstream(self, starts: set[ir.Value]) -> set[ir.Value]:
        reached = set(starts)
        for node in self.graph:
            if any(value in reached for value in reads(node)):
                reached.update(node.outputs)
        return reached

    def _live(self) -> set[ir.Node]:
        live, pending = set[ir.Node](), list(self.graph.outputs)
        while pending:
            node = pending.pop().producer()
            if node is not None and node not in live:
                live.add(node)
                pending += reads(node)
        return live

    def prune(self) -> None:
        """Remove what the edits left dead. What was dead before stays, if what it reads does."""
        self.graph.sort()
        kept = self._live()
        for graph in self.model.graphs():
            for node in graph:
                producers = {value.producer() for value in filter(None, node.inputs)} - {None}
                if node in self._dead_before and producers <= kept:
                    kept.add(node)
        for graph in list(self.model.graphs()):
            dead = [node for node in graph if node not in kept]
            for inner in dead:
                for node in _with_bodies(inner):
                    for position in range(len(node.inputs)):
                        node.replace_input_with(position, None)
            graph.remove(dead)
        for graph in self.model.graphs():
            for value in [*graph.initializers.values(), *(graph.inputs if graph is self.graph else ())]:
                if not value.uses() and not value.is_graph_output() and value not in self._unread_before:
                    if value.is_initializer():
                        graph.initializers.pop(value.name or "")
                    if value in graph.inputs and graph is self.graph:
                        graph.inputs.remove(value)

"""An ONNX graph that is being edited, with lookups by name and a record of the edits for the proof."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any

import numpy as np
import onnx_ir as ir

from porter.support.arrays import Array
from porter.support.errors import PorterError, some, unknown


@dataclass(frozen=True)
class Place:
    """Where a tensor has its batch. An axis may hold more, as (steps × batch) or (batch × heads) do."""

    axis: int
    #: The size of what comes before the batch within that axis: `steps`, in (steps × batch).
    outer: int = 1

    def shifted(self, by: int) -> "Place":
        return Place(self.axis + by, self.outer)


def small_constant(value: ir.Value | None) -> Array | None:
    """Return a constant's values, or None if it is not a constant or is in an external file."""
    tensor = ir.convenience.get_const_tensor(value) if value is not None else None
    return None if tensor is None or isinstance(tensor, ir.ExternalTensor) else tensor.numpy()


def values_of(graph: ir.Graph) -> Iterator[ir.Value]:
    yield from dict.fromkeys([*graph.inputs, *graph.initializers.values()])
    yield from (value for node in graph for value in node.outputs if value.name)


def bodies(node: ir.Node) -> Iterator[ir.Graph]:
    for attribute in node.attributes.values():
        yield from {ir.AttributeType.GRAPH: [attribute.value], ir.AttributeType.GRAPHS: attribute.value}.get(
            attribute.type, ()
        )


def _with_bodies(node: ir.Node) -> list[ir.Node]:
    return [node, *(inner for body in bodies(node) for inner in body.all_nodes())]


def reads(node: ir.Node) -> Iterator[ir.Value]:
    """Yield the node's inputs, and what its bodies read or return."""
    for inner in _with_bodies(node):
        yield from filter(None, inner.inputs)
        yield from (value for body in bodies(inner) for value in body.outputs)


def label(node: ir.Node) -> str:
    return f"{node.op_type} -> {node.outputs[0].name}"


class EditedGraph:
    def __init__(self, model: ir.Model) -> None:
        self.model, self.graph = model, model.graph
        self.graph.sort()
        #: The original name of each tensor that comes from the original model.
        self.origins = {value: value.name or "" for value in values_of(self.graph)}
        #: For each new input or output that took over a public name, the original tensor that had the name.
        self.stand_ins: dict[ir.Value, str] = {}
        #: The tensors that an edit changed on purpose.
        self.changed: set[ir.Value] = set()
        #: For each original input, the functions that compute it from the new input, outermost first.
        self.preprocessing: dict[str, list[Callable[[Array], Array]]] = {}
        self.rebatched = False
        #: The original's fixed batch size, if an edit changed it, and where its tensors have their batch.
        self.old_batch: int | None = None
        self.batch_places: dict[str, Place] = {}
        #: The If nodes whose branches both got a new batch size, although a run takes only one.
        self.forks: list[ir.Node] = []
        self._is_sorted = True
        self._last_suffix: dict[str, int] = {}
        self._index()
        self._dead_before = set(self.graph.all_nodes()) - self._live()
        self._unread_before = {value for value in self.origins if not value.uses() and not value.is_graph_output()}

    @property
    def opset(self) -> int:
        return self.model.opset_imports.get("", self.model.opset_imports.get("ai.onnx", 0))

    def inputs(self) -> list[ir.Value]:
        """List the real inputs, without the initializers that old models also list as inputs."""
        return [value for value in self.graph.inputs if not value.is_initializer()]

    def values(self) -> list[ir.Value]:
        return [value for graph in self.model.graphs() for value in values_of(graph)]

    def origin(self, value: ir.Value) -> str:
        """Return the name of the original tensor that this one stands for, or ""."""
        return self.stand_ins.get(value) or self.origins.get(value, "")

    def _index(self) -> None:
        """Index the tensors and nodes by name. An entry may go stale, so it is checked when it is read."""
        self._values: dict[str, dict[ir.Value, None]] = {}
        self._nodes: dict[str, dict[ir.Node, None]] = {}
        self._gone: set[ir.Value] = set()
        for value in self.values():
            self._values.setdefault(value.name or "", {})[value] = None
        for node in self.graph.all_nodes():
            self._nodes.setdefault(node.name or "", {})[node] = None

    def set_name(self, named: ir.Value | ir.Node, name: str | None) -> None:
        """Rename a tensor or a node. Every edit must use this, to keep the index complete."""
        named.name = name
        if isinstance(named, ir.Node):
            self._nodes.setdefault(name or "", {})[named] = None
        else:
            self._values.setdefault(name or "", {})[named] = None

    def tensors_named(self, name: str) -> list[ir.Value]:
        return [value for value in self._values.get(name, ()) if value.name == name and value not in self._gone]

    def _nodes_named(self, name: str) -> list[ir.Node]:
        return [node for node in self._nodes.get(name, ()) if node.name == name and node.graph is not None]

    def tensor(self, name: str) -> ir.Value:
        found = self.tensors_named(name)
        # A body may reuse a name of the main graph. The name then means the main graph's tensor.
        found = [value for value in found if value.graph is self.graph] or found
        if len(found) > 1:
            raise PorterError(f"{name} is ambiguous: {len(found)} subgraphs have a tensor of that name.")
        if not found:
            raise unknown("tensor", name, dict.fromkeys(value.name or "" for value in self.values()))
        return found[0]

    def node(self, name: str) -> ir.Node:
        producers = [node for value in self.tensors_named(name) if (node := value.producer()) is not None]
        found = list(dict.fromkeys([*self._nodes_named(name), *producers]))
        if len(found) > 1:
            raise PorterError(
                f"{name} is ambiguous: it could be {some([label(node) for node in found])}. Name its output."
            )
        if not found:
            known = [text for node in self.graph.all_nodes() for text in (node.name, node.outputs[0].name) if text]
            raise unknown("node", name, dict.fromkeys(known))
        return found[0]

    def fresh(self, wanted: str) -> str:
        name = wanted
        while self.tensors_named(name) or self._nodes_named(name):
            self._last_suffix[wanted] = self._last_suffix.get(wanted, 0) + 1
            name = f"{wanted}_{self._last_suffix[wanted]}"
        return name

    def constant(self, name: str, values: Any) -> ir.Value:
        name = self.fresh(name)
        tensor = ir.tensor(np.asarray(values), name=name)
        value = ir.val(name, tensor.dtype, np.shape(values), const_value=tensor)
        self.set_name(value, name)
        self.graph.register_initializer(value)
        if self.model.ir_version < 4:
            self.graph.inputs.append(value)
        return value

    def add(
        self, graph: ir.Graph, op: str, inputs: list[ir.Value | None], name: str, attributes: Any = None
    ) -> ir.Value:
        """Append a node and return its output. The graph is sorted again before its order is needed."""
        result = ir.val(self.fresh(name))
        self.set_name(result, result.name)
        node = ir.node(op, inputs, attributes, outputs=[result])
        self.set_name(node, self.fresh(f"{name}/{op}"))
        graph.append(node)
        self._is_sorted = False
        return result

    def _sort(self) -> None:
        if not self._is_sorted:
            self.graph.sort()
            self._is_sorted = True

    def moving(self) -> set[str]:
        """Return the names of the tensors whose values or shapes the edits may have changed."""
        moving = self.downstream(self.changed) | {value for value in self.graph.outputs if value in self.stand_ins}
        return {value.name or "" for value in moving}

    def downstream(self, starts: set[ir.Value]) -> set[ir.Value]:
        self._sort()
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

    def discard(self, unread: ir.Value) -> None:
        """Remove a tensor that lost its readers, and what only it needed, without a walk over the whole graph."""
        pending = [unread]
        while pending:
            value = pending.pop()
            node = value.producer()
            results = node.outputs if node is not None else [value]
            if value in self._gone or any(result.uses() or result.is_graph_output() for result in results):
                continue
            if node is None:
                if value.graph is not None:
                    self._drop(value.graph, value)
            elif node.graph is not None:
                pending += reads(node)
                for inner in _with_bodies(node):
                    self._gone.update(inner.outputs)
                    for position in range(len(inner.inputs)):
                        inner.replace_input_with(position, None)
                node.graph.remove(node)

    def _drop(self, graph: ir.Graph, value: ir.Value) -> None:
        """Remove an initializer or input that is no longer read. A body's inputs stay, as its operator fixes them."""
        if value in self._unread_before:
            return
        if value.is_initializer():
            graph.initializers.pop(value.name or "")
            self._gone.add(value)
        if graph is self.graph and value.is_graph_input():
            graph.inputs.remove(value)
            self._gone.add(value)

    def replace_input(self, old: ir.Value, new: ir.Value) -> None:
        self.graph.inputs[list(self.graph.inputs).index(old)] = new
        self._gone.add(old)
        self.set_name(new, old.name)

    def prune(self) -> None:
        """Remove what the edits left unused. Nodes that were unused before stay, if their inputs do."""
        self._sort()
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
                if not value.uses() and not value.is_graph_output():
                    self._drop(graph, value)
        self._index()

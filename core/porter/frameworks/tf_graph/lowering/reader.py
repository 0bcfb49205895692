"""Read a graph's nodes as steps, from its outputs backwards. Branches that cannot be taken are left out."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import partial
from typing import Any

import tensorflow as tf

from porter.frameworks.tf_graph import inlining
from porter.frameworks.tf_graph.lowering import foreign, lists, loops, names
from porter.frameworks.tf_graph.lowering.lists import Listed
from porter.frameworks.tf_graph.lowering.operations import READERS
from porter.frameworks.tf_graph.nodes import Node, data_inputs, full_name, node_of, output_types, split
from porter.network.builder import VAGUE, Builder
from porter.network.steps import Edge, Owner, Step, constant

#: None is a tensor in a branch that is not taken.
Item = Edge | Listed | None
_COPIES = (
    "Identity", "RefIdentity", "ReadVariableOp", "Snapshot", "PlaceholderWithDefault", "CheckNumerics", "EnsureShape",
    "PreventGradient", "DeepCopy", "GuaranteeConst", "Print",
)  # fmt: skip
_SWITCHES, _BRANCHES = ("Switch", "RefSwitch"), ("If", "StatelessIf")
_CHOICE = "which branch it takes depends on the input"


@dataclass(frozen=True)
class LayerCall:
    """A group of nodes that is read as one layer. The inputs of `step` are there only for their shapes."""

    step: Step
    inputs: Sequence[str]
    extras: Mapping[str, str]
    outputs: Sequence[str]
    #: Is given the step with its real inputs. Adds the steps for it, and gives their results.
    read: Callable[[Builder, Step], list[Edge]]


@dataclass
class GraphSource:
    """The state that all readers of one graph share."""

    nodes: dict[str, Node]
    functions: Mapping[str, Any]
    #: Returns the name for a node's step, and the nested models that contain it.
    place: Callable[[str], tuple[str, tuple[Owner, ...]]]
    #: The layer calls, by the names of their output tensors.
    layers: Mapping[str, LayerCall] = field(default_factory=dict)


class Reader:
    def __init__(
        self, source: GraphSource, graph: Builder, known: Mapping[str, Item], outer: "Reader | None" = None
    ) -> None:
        """`known` holds the inputs and weights. `outer` reads what lies around a loop."""
        self.source, self.graph, self.known, self.outer = source, graph, dict(known), outer
        #: In a loop: its counter, and for each tensor that it steps through, the current element.
        self.counter: Edge | None = None
        self.elements: dict[Edge, Edge] = {}

    def edge(self, tensor: str) -> Edge:
        item = self.read(tensor)
        if isinstance(item, Edge):
            return item
        return self.unreadable(self.source.nodes[node_of(tensor)], [], "it gives no tensor")[0]

    def read(self, tensor: str) -> Item:
        pending = [full_name(tensor)]
        while pending:
            if pending[-1] in self.known:
                pending.pop()
            elif missing := [name for name in self._needs(pending[-1]) if name not in self.known]:
                pending += reversed(missing)
            else:
                self._read(pending.pop())
        return self.known[full_name(tensor)]

    def _needs(self, tensor: str) -> list[str]:
        if call := self.source.layers.get(tensor):
            return [*call.inputs, *call.extras.values()]
        name, index = split(tensor)
        node = self.source.nodes[name]
        inputs = data_inputs(node)
        if node.op in (*loops.ENDS, "Enter", "RefEnter"):
            return []
        if node.op in lists.OPERATIONS:
            return lists.needs(node)
        if node.op in ("IdentityN", "ShapeN"):
            return [inputs[index]]
        return [*(inputs[:1] if node.op in (*_COPIES, *_BRANCHES) else inputs), *self._pivots(node)]

    def _pivots(self, node: Node) -> list[str]:
        """Return the control inputs that tie a node to one branch of a TensorFlow 1 conditional."""
        nodes = self.source.nodes
        awaited = [nodes.get(node_of(name)) for name in node.input if name.startswith("^")]
        copies = [other for other in awaited if other and other.op == "Identity"]
        return [f"{other.name}:0" for other in copies if nodes[node_of(other.input[0])].op in _SWITCHES]

    def _read(self, tensor: str) -> None:
        items = [self.known[name] for name in self._needs(tensor)]
        edges = [item for item in items if isinstance(item, Edge)]
        if call := self.source.layers.get(tensor):
            self.known.update(zip(call.outputs, self._read_layer(call, edges), strict=True))
            return
        node = self.source.nodes[node_of(tensor)]
        self.move_to(node)
        if node.op == "IdentityN":
            self.known[tensor] = items[0]
        elif node.op == "ShapeN":
            self.known[tensor] = self._shape(node, edges[0])
        elif node.op in loops.ENDS:
            self.known.update(loops.read(self, node))
        else:
            self.known.update((f"{node.name}:{index}", item) for index, item in enumerate(self._results(node, items)))

    def _results(self, node: Node, items: list[Item]) -> Sequence[Item]:
        if node.op == "Merge":
            return [next((item for item in items if item is not None), None), None]
        if any(item is None for item in items):
            return [None] * len(output_types(node))
        if node.op in _COPIES:
            return items[:1]
        if node.op == "Const":
            return [_constant(node)]
        if node.op in ("Enter", "RefEnter") and self.outer:
            return [self.outer.read(node.input[0])]
        if node.op in lists.OPERATIONS:
            return lists.results(self, node, items)
        edges = [item for item in items[: len(data_inputs(node))] if isinstance(item, Edge)]
        if node.op in (*_SWITCHES, *_BRANCHES):
            return self._take_branch(node, items[0], edges)
        if len(edges) < len(data_inputs(node)):
            return self.unreadable(node, edges, "it works on a list of tensors")
        if node.op == "ResourceGather":
            return self._read_operation(node, edges, lambda: self.graph.gather(edges[0], edges[1]))
        if node.op == "VariableShape":
            return [self._shape(node, edges[0])]
        return self._read_operation(node, edges)

    def _take_branch(self, node: Node, first: Item, edges: list[Edge]) -> Sequence[Item]:
        condition = edges[-1] if node.op in _SWITCHES else edges[0]
        if condition.values is None:
            return self.unreadable(node, edges, _CHOICE)
        if node.op in _SWITCHES:
            return [None, first] if condition.values.all() else [first, None]
        branch = node.attr["then_branch" if condition.values.all() else "else_branch"].func.name
        call = self.inline(f"{node.name}/branch", branch, data_inputs(node)[1:])
        return [self.read(f"{call}:{index}") for index in range(len(output_types(node)))]

    def inline(self, name: str, function: str, arguments: Sequence[str]) -> str:
        """Add the inlined body of a function call to the nodes."""
        call = tf.compat.v1.NodeDef(name=name, op="PartitionedCall", input=arguments)
        call.attr["f"].func.name = function
        self.source.nodes.update(inlining.expanded([call], self.source.functions))
        return name

    def move_to(self, node: Node) -> None:
        """Name the next steps after this node."""
        self.graph.name, owners = self.source.place(node.name)
        self.graph.owners = () if self.outer else owners

    def _read_layer(self, call: LayerCall, edges: list[Edge]) -> list[Edge]:
        self.graph.name, self.graph.owners = call.step.name, call.step.owners
        if any(edge.dtype == VAGUE for edge in edges):
            return self.graph.refuse(call.step.kind, edges, len(call.outputs), "")
        extras = dict(zip(call.extras, edges[len(call.inputs) :], strict=True))
        results = call.read(self.graph, replace(call.step, inputs=edges[: len(call.inputs)], extras=extras))
        for edge, stated in zip(results, call.step.outputs, strict=True):
            self._refine(edge, stated.shape)
        return results

    def _shape(self, node: Node, x: Edge) -> Edge:
        return x if x.dtype == VAGUE else self.graph.lengths(x.axes, tf.as_dtype(output_types(node)[0]).name)

    def _read_operation(self, node: Node, inputs: list[Edge], reader: Callable[[], Any] | None = None) -> list[Edge]:
        source = foreign.described(node)
        if node.op in READERS:
            reader = partial(READERS[node.op], self.graph, source.settings, *inputs)
        results = self.graph.read(source, inputs, len(output_types(node)), reader, partial(foreign.types, node, inputs))
        stated = node.attr["_output_shapes"].list.shape if "_output_shapes" in node.attr else ()
        for edge, shape in zip(results, () if self.graph.batch else stated, strict=False):
            self._refine(edge, [None if axis.size < 0 else axis.size for axis in shape.dim])
        return results

    def _refine(self, edge: Edge, stated: Sequence[int | None]) -> None:
        """Take over the lengths that only the graph's author knew, for a tensor that no step has read yet."""
        if self.graph.steps and edge in self.graph.steps[-1].outputs and len(stated) == edge.rank:
            both = zip(edge.axes, edge.shape, stated, strict=True)
            edge.axes = tuple(size if known is not None or other is None else other for size, known, other in both)

    def unreadable(self, node: Node, inputs: list[Edge], reason: str) -> list[Edge]:
        self.move_to(node)
        return self.graph.refuse(f"tf.{node.op}", inputs, len(output_types(node)), reason)


def _constant(node: Node) -> Edge:
    edge = constant(tf.make_ndarray(node.attr["value"].tensor), f"{node.name}:0")
    edge.layer = names.of_layer(node.name)
    return edge

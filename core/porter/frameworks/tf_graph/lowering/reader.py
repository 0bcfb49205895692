"""Read a graph's nodes as steps, from its outputs backwards. Branches that cannot be taken are left out."""

import math
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np
import tensorflow as tf

from porter.frameworks.tf_graph import inlining
from porter.frameworks.tf_graph.lowering import lists, loops, scratch
from porter.frameworks.tf_graph.lowering.constant_folding import ConstantFolder
from porter.frameworks.tf_graph.lowering.lists import Listed
from porter.frameworks.tf_graph.lowering.scratch import Scratch
from porter.frameworks.tf_graph.lowering.settings import chosen_in, settings_of
from porter.frameworks.tf_graph.nodes import Node, data_inputs, full_name, node_of, output_types, split
from porter.network.steps import Edge, Owner, Step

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


@dataclass
class GraphSource:
    """The state that all readers of one graph share."""

    nodes: dict[str, Node]
    functions: Mapping[str, Any]
    #: Returns the name for a node's step, and the nested models that contain it.
    place: Callable[[str], tuple[str, tuple[Owner, ...]]]
    #: The layer calls, by the names of their output tensors.
    layers: Mapping[str, LayerCall] = field(default_factory=dict)
    #: Whether to read a graph that was saved for one sample as if it took any batch size.
    frees_batch: bool = False
    scratch: Scratch = field(default_factory=Scratch)
    folder: ConstantFolder = field(default_factory=ConstantFolder)


class Reader:
    def __init__(self, source: GraphSource, known: Mapping[str, Item], outer: "Reader | None" = None) -> None:
        """`known` holds the inputs and weights. `outer` reads what lies around a loop."""
        self.source, self.known, self.outer = source, dict(known), outer
        self.steps: list[Step] = []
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
            extras = dict(zip(call.extras, edges[len(call.inputs) :], strict=True))
            self.steps.append(replace(call.step, inputs=edges[: len(call.inputs)], extras=extras))
            self.known.update(zip(call.outputs, call.step.outputs, strict=True))
            return
        node = self.source.nodes[node_of(tensor)]
        if node.op == "IdentityN":
            self.known[tensor] = items[0]
        elif node.op == "ShapeN":
            attributes = {name: node.attr[name] for name in ("T", "out_type") if name in node.attr}
            self.known[tensor] = self._add_operation(node, edges, "Shape", attributes)[0]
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
            return [scratch.constant(tf.make_ndarray(node.attr["value"].tensor), f"{node.name}:0")]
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
            return [self.gathered(node, edges[0], edges[1])]
        if node.op == "VariableShape":
            return [scratch.constant(np.array(edges[0].shape, tf.as_dtype(output_types(node)[0]).name))]
        if node.op == "Reshape" and self.source.frees_batch:
            edges[1] = _for_any_batch(*edges)
        return self._add_operation(node, edges, node.op, node.attr)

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

    def _add_operation(self, node: Node, inputs: list[Edge], kind: str, attributes: Mapping[str, Any]) -> list[Edge]:
        try:
            operation = self.source.scratch.operation(kind, attributes, inputs)
        except (ValueError, TypeError):
            return self.unreadable(node, inputs, "porter cannot work out its shapes")
        stated = node.attr["_output_shapes"].list.shape if "_output_shapes" in node.attr else ()
        for tensor, shape in zip(
            operation.outputs, () if self.source.frees_batch or kind != node.op else stated, strict=False
        ):
            if tensor.shape.is_compatible_with(tf.TensorShape(shape)):
                tensor.set_shape(tf.TensorShape(shape))
        outputs = [scratch.edge_for(tensor, f"{node.name}:{index}") for index, tensor in enumerate(operation.outputs)]
        if folded := self.source.folder.fold(operation, inputs, outputs):
            return folded
        step = self.add(node, f"tf.{kind}", inputs, outputs, **settings_of(operation, inputs, outputs))
        step.chosen = dict.fromkeys(chosen_in(operation), step.kind)
        if operation.outputs[0].shape.rank is None:
            step.unreadable = "the number of axes of its result is not fixed"
        self.source.scratch.keep(step, operation)
        return outputs

    def add(self, node: Node, kind: str, inputs: list[Edge], outputs: list[Edge], /, **settings: object) -> Step:
        name, owners = self.source.place(node.name)
        for edge in outputs:
            edge.label = name
        self.steps.append(Step(kind, name, inputs, outputs, settings, owners=() if self.outer else owners))
        return self.steps[-1]

    def gathered(self, node: Node, table: Edge, indices: Edge) -> Edge:
        result = Edge((*indices.shape, *table.shape[1:]), table.dtype, f"{node.name}:0")
        return self.add(node, "tf.GatherV2", [table, indices, scratch.constant(0)], [result]).outputs[0]

    def unreadable(self, node: Node, inputs: list[Edge], reason: str) -> list[Edge]:
        outputs = [Edge((), tf.as_dtype(dtype).base_dtype.name) for dtype in output_types(node)]
        self.add(node, f"tf.{node.op}", inputs, outputs).unreadable = reason
        return outputs


def _for_any_batch(x: Edge, shape: Edge) -> Edge:
    """Rewrite a reshape's target so that its batch size of 1 becomes -1."""
    if shape.values is None or not shape.values.size or shape.values[0] != 1 or x.shape[:1] != (None,):
        return shape
    sizes = shape.values.copy()
    if -1 in sizes:
        if None in x.shape[1:]:
            return shape
        sizes[sizes == -1] = math.prod(size or 0 for size in x.shape[1:]) // -sizes.prod()
    sizes[0] = -1
    return scratch.constant(sizes)

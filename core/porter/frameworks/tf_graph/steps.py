"""Group a graph's operations into the steps of a trace: the layers that porter knows, and the rest one by one."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any

import tensorflow as tf

from porter.frameworks.tf_graph import nodes as graphs
from porter.frameworks.tf_graph.nodes import Node, Nodes, attribute, data_inputs, node_of
from porter.running.slots import Slot

_READS = ("ReadVariableOp", "Cast")
_RESHAPES = ("Reshape", "Squeeze", "ExpandDims")
_ADDS = ("Add", "AddV2", "BiasAdd")
_NORM_ROLES = ("gamma", "beta", "mean", "variance")


@dataclass
class NodeGroup:
    name: str
    kind: str
    label: str
    #: Tensors that depend on the model's input.
    inputs: list[str]
    outputs: list[str]
    weights: list[str] = field(default_factory=list)
    slots: list[Slot] = field(default_factory=list)
    config: dict[str, Any] = field(default_factory=dict)


def can_be_traced(nodes: Nodes) -> bool:
    """The tensors inside TensorFlow 1's loops and branches cannot be fetched."""
    return not any(node.op in ("Switch", "RefSwitch", "Enter", "RefEnter") for node in nodes.values())


class Grouping:
    def __init__(self, nodes: Nodes, inputs: Sequence[str], outputs: Sequence[str], weights: Sequence[str]) -> None:
        self._nodes = nodes
        self._inputs = set(map(node_of, inputs))
        self._outputs = set(map(node_of, outputs))
        self._weights = set(weights)
        self._live = graphs.downstream(nodes, inputs)
        self._readers = graphs.consumers(nodes)

    def steps(self) -> list[NodeGroup]:
        steps, taken = [], set(self._inputs)
        for name, node in self._nodes.items():
            if name not in self._live or name in taken or node.op in ("Identity", "IdentityN"):
                continue
            step = self._linear(node) or self._fused_norm(node) or self._arithmetic_norm(node) or self._plain(node)
            taken.update(map(node_of, step.outputs))
            steps.append(step)
        return steps

    def _live_inputs(self, node: Node) -> list[str]:
        tensors = (graphs.origin(self._nodes, tensor) for tensor in data_inputs(node))
        return [tensor for tensor in tensors if node_of(tensor) in self._live]

    def _source_node(self, tensor: str, through: Sequence[str] = ()) -> Node:
        return self._nodes[node_of(graphs.origin(self._nodes, tensor, (*_READS, *through)))]

    def _weight(self, tensor: str, through: Sequence[str] = ()) -> str | None:
        name: str = self._source_node(tensor, through).name
        return name if name in self._weights else None

    def _shape(self, weight: str) -> list[int]:
        node = self._nodes[weight]
        shape = node.attr["value"].tensor.tensor_shape if node.op == "Const" else node.attr["shape"].shape
        return [axis.size for axis in shape.dim]

    def _vector(self, tensor: str) -> str | None:
        weight = self._weight(tensor, _RESHAPES)
        return weight if weight and len(self._shape(weight)) == 1 else None

    def _added_to(self, node: Node) -> tuple[Node, str] | None:
        """If only an addition reads this node, return that addition and its other operand."""
        readers = [self._nodes[name] for name in self._readers[node.name] if name in self._live]
        if len(readers) != 1 or readers[0].op not in _ADDS or node.name in self._outputs:
            return None
        others = [tensor for tensor in data_inputs(readers[0]) if node_of(tensor) not in self._live]
        return (readers[0], others[0]) if others else None

    def _step(self, node: Node, kind: str, last: Node, slots: list[Slot], config: dict[str, Any]) -> NodeGroup:
        weights = [slot.name for slot in slots]
        return NodeGroup(node.name, kind, node.op, self._live_inputs(node), [f"{last.name}:0"], weights, slots, config)

    def _linear(self, node: Node) -> NodeGroup | None:
        """Group a convolution or a matmul by a weight with its bias."""
        is_dense = node.op in ("MatMul", "BatchMatMulV2")
        if not is_dense and node.op not in ("Conv2D", "Conv3D", "DepthwiseConv2dNative"):
            return None
        kernel = self._weight(node.input[1])
        if kernel is None:
            return None
        shape, config = self._shape(kernel), {}
        if is_dense:
            flags = ("transpose_a", "transpose_b") if node.op == "MatMul" else ("adj_x", "adj_y")
            if len(shape) != 2 or attribute(node, flags[0]).b:
                return None
            slot = Slot(kernel, ("weight",), "" if attribute(node, flags[1]).b else "o i -> i o")
        else:
            config = _window(node)
            window = "d h w" if node.op == "Conv3D" else "h w"
            slot = Slot(kernel, ("weight",), f"o i {window} -> {window} i o")
            if config["depthwise"]:
                slot = Slot(kernel, ("weight",), "(c m) 1 h w -> h w c m", {"m": shape[-1]})
        slots, last = [slot], node
        if (added := self._added_to(node)) and (bias := self._vector(added[1])):
            slots, last = [slot, Slot(bias, ("bias",))], added[0]
        return self._step(node, "dense" if is_dense else "conv", last, slots, config)

    def _fused_norm(self, node: Node) -> NodeGroup | None:
        if not node.op.startswith("FusedBatchNorm"):
            return None
        found = {role: self._vector(tensor) for role, tensor in zip(_NORM_ROLES, node.input[1:], strict=False)}
        if not found["mean"] or not found["variance"]:
            return None
        config = {
            "epsilon": attribute(node, "epsilon").f,
            "training": attribute(node, "is_training").b,
            "channels_last": attribute(node, "data_format").s.endswith(b"C"),
        }
        slots = [Slot(name, (role,)) for role, name in found.items() if name]
        return self._step(node, "batch_norm", node, slots, config)

    def _arithmetic_norm(self, node: Node) -> NodeGroup | None:
        """Recognise a batch norm written as `x * scale + (beta - mean * scale)`.

        Here `scale = rsqrt(variance + epsilon) * gamma`.
        """
        added = self._added_to(node) if node.op == "Mul" else None
        if added is None:
            return None
        found: dict[str, str | None] = {}
        scale = root = self._source_node(node.input[1])
        if scale.op == "Mul":
            root, found["gamma"] = self._source_node(scale.input[0]), self._vector(scale.input[1])
        shift = product = self._source_node(added[1])
        if shift.op == "Sub":
            product, found["beta"] = self._source_node(shift.input[1]), self._vector(shift.input[0])
        if root.op != "Rsqrt" or product.op != "Mul" or self._source_node(product.input[1]) is not scale:
            return None
        total = self._source_node(root.input[0])
        if total.op not in _ADDS or (epsilon := self._source_node(total.input[1])).op != "Const":
            return None
        # Without beta, the shift is `-mean * scale`.
        mean = graphs.origin(self._nodes, product.input[0], () if "beta" in found else ("Neg",))
        found |= {"mean": self._vector(mean), "variance": self._vector(total.input[0])}
        if not all(found.values()):
            return None
        slots = [Slot(name, (role,)) for role, name in found.items() if name]
        config = {"epsilon": float(tf.make_ndarray(epsilon.attr["value"].tensor).flat[0]), "training": False}
        step = self._step(node, "batch_norm", added[0], slots, config)
        step.name, step.label = node.name.rpartition("/")[0] or node.name, "BatchNorm"
        return step

    def _plain(self, node: Node) -> NodeGroup:
        def prepared(member: Node) -> list[str]:
            return [tensor for tensor in data_inputs(member) if node_of(tensor) not in self._live]

        before = graphs.upstream(self._nodes, prepared(node), prepared)
        types = graphs.output_types(node)[: 1 if node.op.startswith("FusedBatchNorm") else None]
        outputs = [f"{node.name}:{index}" for index, dtype in enumerate(types) if is_number(tf.as_dtype(dtype))]
        weights = [name for name in before if name in self._weights]
        return NodeGroup(node.name, "op", node.op, self._live_inputs(node), outputs, weights)


def is_number(dtype: Any) -> bool:
    return bool(dtype.is_floating or dtype.is_integer or dtype.is_bool)


def _window(node: Node) -> dict[str, Any]:
    last = attribute(node, "data_format").s.endswith(b"C")
    spatial = slice(1, -1) if last else slice(2, None)
    return {
        "stride": tuple(attribute(node, "strides").list.i[spatial]),
        "dilation": tuple(attribute(node, "dilations").list.i[spatial]),
        "depthwise": node.op.startswith("Depthwise"),
        "channels_last": last,
    }

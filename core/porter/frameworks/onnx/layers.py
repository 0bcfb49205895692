"""Group an ONNX graph's nodes into the layers that porter knows, and the rest one by one."""

import collections
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np
import onnx

from porter.frameworks.onnx import CONVENTIONS
from porter.frameworks.onnx.session import Session
from porter.running.recorder import slots_of, usual_slot
from porter.running.runner import Weights
from porter.running.slots import Slot
from porter.running.trace import Call
from porter.support.arrays import Array, copied

# operator: its kind, and the roles of its inputs after the first
_LAYERS = {
    "Conv": ("conv", ("weight", "bias")),
    "ConvTranspose": ("conv_transpose", ("weight", "bias")),
    "Gemm": ("dense", ("weight", "bias")),
    "MatMul": ("dense", ("weight",)),
    "BatchNormalization": ("batch_norm", ("weight", "bias", "running_mean", "running_var")),
    "LayerNormalization": ("layer_norm", ("weight", "bias")),
}
_CONFIG_NAMES = {
    "strides": "stride", "dilations": "dilation", "group": "groups", "epsilon": "epsilon", "training_mode": "training",
}  # fmt: skip
_NOT_SETTINGS = (onnx.AttributeProto.GRAPH, onnx.AttributeProto.TENSOR)


def name_of(node: onnx.NodeProto) -> str:
    return str(node.name or node.output[0])


def attributes(node: onnx.NodeProto) -> dict[str, Any]:
    settings = [attribute for attribute in node.attribute if attribute.type not in _NOT_SETTINGS]
    return {attribute.name: onnx.helper.get_attribute_value(attribute) for attribute in settings}


@dataclass(frozen=True)
class OnnxLayer:
    kind: str
    #: One node, or a MatMul and the Add of its bias.
    nodes: list[onnx.NodeProto]
    #: The initializer behind each of its weights.
    initializers: dict[str, str]

    def call(self, session: Session) -> Call:
        """Describe the layer as a `Call`, leaving its inputs and outputs for the caller to fill in."""
        node = self.nodes[0]
        call, settings = Call(name_of(node), self.kind, node.op_type, CONVENTIONS, handle=self), attributes(node)
        call.weights = {key: copied(session.weight(name)) for key, name in self.initializers.items()}
        call.slots = slots_of(call, usual_slot)
        if self.kind == "dense" and call.slots and not settings.get("transB"):
            call.slots[0] = Slot(call.slots[0].name, ("weight",), "o i -> i o")
        for theirs, ours in _CONFIG_NAMES.items():
            if theirs in settings:
                value = settings[theirs]
                call.config[ours] = tuple(value) if isinstance(value, list) else value
        return call

    def rerun(self, session: Session, fed: Array, weights: Weights, epsilon: float | None) -> list[Array]:
        """Run the layer alone in inference mode, with these weights and this epsilon."""
        nodes = [onnx.NodeProto.FromString(node.SerializeToString()) for node in self.nodes]
        for attribute in nodes[0].attribute:
            if attribute.name == "epsilon" and epsilon is not None:
                attribute.f = epsilon
            if attribute.name == "training_mode":
                attribute.i = 0
        del nodes[0].output[1:]
        feed = {nodes[0].input[0]: fed} | {self.initializers[key]: values for key, values in weights.items()}
        return session.alone(nodes, {name: np.asarray(values, np.float32) for name, values in feed.items()})


def of_graph(graph: onnx.GraphProto, stored: Mapping[str, int]) -> list[OnnxLayer]:
    """`stored` has the number of axes of each weight."""
    readers = collections.defaultdict(list)
    for node in graph.node:
        for name in node.input:
            readers[name].append(node)
    outputs = {value.name for value in graph.output}
    found, taken = [], set()
    for node in graph.node:
        if node.output[0] in taken:
            continue
        layer = _layer(node, stored)
        following = readers[node.output[0]]
        if node.op_type == "MatMul" and layer.initializers and len(following) == 1 and node.output[0] not in outputs:
            biases = [name for name in following[0].input if name in stored and stored[name] == 1]
            if following[0].op_type == "Add" and biases:
                layer = OnnxLayer(
                    "dense", [node, *following], layer.initializers | {f"{name_of(node)}.bias": biases[0]}
                )
                taken.add(following[0].output[0])
        found.append(layer)
    return found


def _layer(node: onnx.NodeProto, stored: Mapping[str, int]) -> OnnxLayer:
    kind, roles = _LAYERS.get(node.op_type, ("other", ()))
    if kind == "dense" and (node.input[1] not in stored or stored[node.input[1]] != 2):
        kind, roles = "other", ()
    named = zip(roles, node.input[1:], strict=False)
    return OnnxLayer(kind, [node], {f"{name_of(node)}.{role}": name for role, name in named if name in stored})

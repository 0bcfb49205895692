"""Trace and tap an ONNX file."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
import onnx

from porter.declare.probes import Tap
from porter.frameworks.onnx import CONVENTIONS
from porter.frameworks.onnx.session import Session, numpy_dtype
from porter.running.recorder import slots_of, usual_slot
from porter.running.runner import NotSupported, Runner, Weights
from porter.running.trace import Call, Trace
from porter.support.arrays import Array, Inputs, copied, listed
from porter.support.errors import PorterError

# operator: its kind, and the roles of its inputs after the first
_LAYERS = {
    "Conv": ("conv", ("weight", "bias")),
    "ConvTranspose": ("conv_transpose", ("weight", "bias")),
    "Gemm": ("dense", ("weight", "bias")),
    "BatchNormalization": ("batch_norm", ("weight", "bias", "running_mean", "running_var")),
    "LayerNormalization": ("layer_norm", ("weight", "bias")),
}
_CONFIG_NAMES = {"strides": "stride", "dilations": "dilation", "group": "groups", "epsilon": "epsilon"}
# They read a tensor's shape, not its values.
_NO_DATAFLOW = ("Shape", "Size")
# Their bodies may read tensors that are not among their inputs.
_WITH_BODIES = ("If", "Loop")
_FLOATS = (onnx.TensorProto.FLOAT, onnx.TensorProto.DOUBLE, onnx.TensorProto.FLOAT16, onnx.TensorProto.BFLOAT16)


@dataclass(frozen=True)
class _Handle:
    node: onnx.NodeProto
    #: The initializer behind each of the call's weights.
    initializers: dict[str, str]


class OnnxRunner(Runner):
    conventions = CONVENTIONS

    def __init__(self, path: Path, *, input_last: bool = False) -> None:
        self._session = Session(path)
        self._graph = self._session.model.graph
        self._input_last = input_last
        self._tapped: set[str] = set()

    def places(self) -> list[str]:
        return [name for node in self._graph.node for name in node.output if name]

    def input_shapes(self) -> list[tuple[int | None, ...]]:
        return [tuple(size.dim_value or None for size in fed.shape.dim) for fed in self._session.inputs.values()]

    def unexercised(self) -> list[str]:
        needed = set(self._tapped)
        for node in reversed(self._graph.node):
            if needed.intersection(node.output):
                needed.update(_reads(node))
        floats = [name for name, tensor in self._session.initializers.items() if tensor.data_type in _FLOATS]
        return [name for name in floats if name not in needed]

    def weights(self) -> dict[str, Array]:
        return {name: copied(self._session.initializer(name)) for name in self._session.initializers}

    def _feed(self, inputs: Inputs) -> dict[str, Array]:
        declared, arrays = self._session.inputs, listed(inputs)
        if isinstance(inputs, Mapping) and set(declared) <= set(inputs):
            arrays = [inputs[name] for name in declared]
        if len(arrays) != len(declared):
            raise PorterError(f"{self._session.path} takes the inputs {', '.join(declared)}. Give one array for each.")
        if self._input_last:
            arrays = [np.moveaxis(values, 1, -1) for values in arrays]
        return {
            name: values.astype(numpy_dtype(declared[name]), order="C")
            for name, values in zip(declared, arrays, strict=True)
        }

    def _run(self, feed: dict[str, Array], names: Sequence[str]) -> dict[str, Any]:
        """A model exported for one sample is given them one by one."""
        count = len(next(iter(feed.values()))) if self._session.fixed_batch() == 1 else 1
        if count == 1:
            return self._session.run(feed, names)
        parts = []
        for row in range(count):
            parts.append(self._session.run({name: values[row : row + 1] for name, values in feed.items()}, names))
        return {
            name: np.concatenate([part[name] for part in parts]) if np.ndim(first) else first
            for name, first in parts[0].items()
        }

    def tap(self, inputs: Inputs, taps: Sequence[Tap]) -> dict[str, Array]:
        """An output is taken by its name or, if the file has none of the names, by its place."""
        known, outputs = set(self.places()), self._session.outputs
        by_name = any(tap.at in outputs for tap in taps)
        names = {}
        for tap in taps:
            if tap.at in known:
                names[tap.probe] = tap.at
            elif not by_name and isinstance(tap.output, int) and tap.output < len(outputs):
                names[tap.probe] = outputs[tap.output]
        self._tapped.update(names.values())
        found = self._run(self._feed(inputs), list(names.values()))
        return {probe: copied(found[name]) for probe, name in names.items()}

    def trace(self, inputs: Inputs, weights: Weights | None = None, *, inner: bool = True) -> Trace:
        if weights:
            raise NotSupported("an ONNX file runs with its own weights")
        feed = self._feed(inputs)
        computed = self._run(feed, [*(self.places() if inner else ()), *self._session.outputs])
        values = {name: copied(value) for name, value in (feed | computed).items() if _holds_numbers(value)}
        makers = {name: Call(name, "input", "input", CONVENTIONS, outputs=[values[name]]) for name in feed}
        calls = list(makers.values())
        for node in self._graph.node if inner else ():
            fed = [name for name in node.input if name in makers]
            depends_on_input = (fed and node.op_type not in _NO_DATAFLOW) or node.op_type in _WITH_BODIES
            if not depends_on_input or node.output[0] not in values:
                continue
            call = self._call(node)
            call.parents = list(dict.fromkeys(makers[name] for name in fed))
            call.inputs = [values[name] for name in fed]
            call.outputs = [values[name] for name in node.output if name in values]
            makers.update({name: call for name in node.output if name in values})
            calls.append(call)
        for name in self._session.outputs:
            if name in values:
                parents = [makers[name]] if name in makers else []
                calls.append(Call(name, "output", "output", CONVENTIONS, parents, [values[name]], [values[name]]))
        return Trace(calls, named=True)

    def _call(self, node: onnx.NodeProto) -> Call:
        attributes = {attribute.name: onnx.helper.get_attribute_value(attribute) for attribute in node.attribute}
        kind, roles = _LAYERS.get(node.op_type, ("other", ()))
        if kind == "dense" and not attributes.get("transB"):
            kind, roles = "other", ()
        call = Call(node.name or node.output[0], kind, node.op_type, CONVENTIONS)
        initializers = {
            f"{call.name}.{role}": name
            for role, name in zip(roles, node.input[1:], strict=False)
            if name in self._session.initializers
        }
        call.weights = {key: copied(self._session.initializer(name)) for key, name in initializers.items()}
        call.slots = slots_of(call, usual_slot)
        for theirs, ours in _CONFIG_NAMES.items():
            if theirs in attributes:
                value = attributes[theirs]
                call.config[ours] = tuple(value) if isinstance(value, list) else value
        call.handle = _Handle(node, initializers)
        return call

    def rerun(self, call: Call, weights: Weights | None = None, **config: Any) -> list[Array]:
        handle: _Handle = call.handle
        node = onnx.NodeProto.FromString(handle.node.SerializeToString())
        for attribute in node.attribute:
            if attribute.name == "epsilon" and "epsilon" in config:
                attribute.f = config["epsilon"]
        feed = {node.input[0]: call.inputs[0]}
        for key, values in {**call.weights, **(weights or {})}.items():
            feed[handle.initializers[key]] = values
        inputs = [onnx.helper.make_tensor_value_info(name, onnx.TensorProto.FLOAT, None) for name in feed]
        graph = onnx.helper.make_graph([node], "one", inputs, [onnx.ValueInfoProto(name=node.output[0])])
        whole = self._session.model
        model = onnx.helper.make_model(graph, opset_imports=whole.opset_import, ir_version=whole.ir_version)
        feed = {name: np.ascontiguousarray(values, np.float32) for name, values in feed.items()}
        return list(self._session.open(model.SerializeToString(), optimise=False).run(None, feed))


def _reads(node: onnx.NodeProto) -> Iterator[str]:
    yield from node.input
    for attribute in node.attribute:
        for inner in attribute.g.node:
            yield from _reads(inner)


def _holds_numbers(value: object) -> bool:
    return isinstance(value, np.ndarray) and value.dtype.kind in "biuf"

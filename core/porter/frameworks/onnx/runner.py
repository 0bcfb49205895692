"""Run an ONNX file in onnxruntime. Inner tensors are tapped on a copy in memory; the file is not changed."""

from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np
import onnx
import onnxruntime

from porter.declare.probes import Tap
from porter.running.arrays import copied
from porter.running.protocol import Call, Inputs, Trace
from porter.support.arrays import Array
from porter.support.errors import PorterError

# operator: its kind, and the roles of its inputs after the first
_LAYERS = {
    "Conv": ("conv", ("weight", "bias")),
    "ConvTranspose": ("conv_transpose", ("weight", "bias")),
    "Gemm": ("dense", ("weight", "bias")),
    "BatchNormalization": ("batch_norm", ("weight", "bias", "running_mean", "running_var")),
    "LayerNormalization": ("layer_norm", ("weight", "bias")),
}


class RuntimeFailed(PorterError):
    """onnxruntime refused the model or its input."""


def _failed(error: Exception) -> RuntimeFailed:
    return RuntimeFailed(" ".join(str(error).split())[:400])


class OnnxRunner:
    style = "onnx"

    def __init__(self, path: Path, *, lean: bool = False, mend: bool = False) -> None:
        """`lean` keeps external weights mapped, where the runtime would copy them to rearrange them.

        `mend` drops what the runtime refuses although it means nothing: stale shapes, and nodes' repeated names.
        """
        self.path, self._lean, self._mend = Path(path), lean, mend
        self._model = onnx.load(self.path, "protobuf", load_external_data=False)
        graph = self._model.graph
        if mend:
            del graph.value_info[:]
            for node in graph.node:
                node.ClearField("name")
            # Its shape inference reads small tensors, and cannot reach external ones.
            for tensor in graph.initializer:
                if tensor.data_location == onnx.TensorProto.EXTERNAL and np.prod(tensor.dims) <= 128:
                    tensor.CopyFrom(
                        onnx.numpy_helper.from_array(
                            onnx.numpy_helper.to_array(tensor, str(self.path.parent)), tensor.name
                        )
                    )
        self._initializers = {tensor.name: tensor for tensor in graph.initializer}
        self._inputs = {one.name: one.type.tensor_type for one in graph.input if one.name not in self._initializers}
        self._outputs = [output.name for output in graph.output]
        self._sessions: dict[tuple[str, ...], Any] = {}

    def _open(self, model: Any, *, optimise: bool) -> Any:
        options = onnxruntime.SessionOptions()
        options.log_severity_level = 4
        if self._lean or not optimise:
            options.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_DISABLE_ALL
            options.add_session_config_entry("session.disable_prepacking", "1")
        options.add_session_config_entry(
            "session.model_external_initializers_file_folder_path", str(self.path.parent.absolute())
        )
        return onnxruntime.InferenceSession(model, options, providers=["CPUExecutionProvider"])

    def _session(self, inner: tuple[str, ...]) -> Any:
        if inner not in self._sessions:
            tapped = None
            if inner or self._mend:
                self._model.graph.output.extend(onnx.ValueInfoProto(name=name) for name in inner)
                tapped = self._model.SerializeToString()
                del self._model.graph.output[len(self._outputs) :]
            self._sessions[inner] = self._open(tapped or str(self.path), optimise=not inner)
        return self._sessions[inner]

    def run(self, feed: Mapping[str, Array], names: Sequence[str]) -> dict[str, Any]:
        """The outputs always come from the file as it is."""
        found: dict[str, Any] = {}
        inner = tuple(dict.fromkeys(name for name in names if name not in self._outputs))
        try:
            for tapped, wanted in (((), [name for name in self._outputs if name in names]), (inner, list(inner))):
                if wanted:
                    found |= zip(wanted, self._session(tapped).run(wanted, dict(feed)), strict=True)
        except Exception as error:
            raise _failed(error) from None
        return found

    def completed(self, feed: Mapping[str, Array]) -> dict[str, Array]:
        """With ones for the inputs that an edit left unused, sized like the others."""
        like = max(feed.values(), key=np.ndim).shape if feed else ()
        rest = {
            name: np.ones(
                [size.dim_value or (*like, *[1] * 8)[axis] for axis, size in enumerate(kind.shape.dim)], _dtype(kind)
            )
            for name, kind in self._inputs.items()
            if name not in feed
        }
        return {**feed, **rest}

    def fixed_batch(self) -> int | None:
        shapes = [kind.shape.dim for kind in self._inputs.values() if kind.shape.dim]
        return max(max(shapes, key=len)[0].dim_value, 0) or None if shapes else None

    def tensors(self) -> list[str]:
        return [name for node in self._model.graph.node for name in node.output]

    def _feed(self, inputs: Inputs) -> dict[str, Array]:
        listed = list(
            inputs.values() if isinstance(inputs, Mapping) else inputs if isinstance(inputs, tuple) else [inputs]
        )
        if isinstance(inputs, Mapping) and set(self._inputs) <= set(inputs):
            listed = [inputs[name] for name in self._inputs]
        if len(listed) != len(self._inputs):
            raise PorterError(f"{self.path} takes the inputs {', '.join(self._inputs)}. Give one array for each.")
        return {
            name: values.astype(_dtype(kind)) for (name, kind), values in zip(self._inputs.items(), listed, strict=True)
        }

    def _in_batches(self, feed: dict[str, Array], names: Sequence[str]) -> dict[str, Any]:
        """A model exported for one sample is given them one by one."""
        count = len(next(iter(feed.values()))) if self.fixed_batch() == 1 else 1
        if count == 1:
            return self.run(feed, names)
        parts = [self.run({name: one[row : row + 1] for name, one in feed.items()}, names) for row in range(count)]
        return {
            name: np.concatenate([part[name] for part in parts]) if np.ndim(parts[0][name]) else parts[0][name]
            for name in parts[0]
        }

    def tap(self, batch: Array, taps: Sequence[Tap]) -> dict[str, Array]:
        """An output is taken by its name or, failing that, by its place."""
        known, places = set(self.tensors()), dict(enumerate(self._outputs))
        by_name = any(tap.at in self._outputs for tap in taps)
        names = {tap.probe: tap.at if tap.at in known or by_name else places.get(tap.output, tap.at) for tap in taps}  # type: ignore[arg-type]
        found = self._in_batches(self._feed(batch), [name for name in names.values() if name in known])
        return {probe: copied(found[name]) for probe, name in names.items() if name in found}

    def unexercised(self) -> list[str]:
        return []

    def _values(self, name: str) -> Array:
        return copied(onnx.numpy_helper.to_array(self._initializers[name], str(self.path.parent)))

    def weights(self) -> dict[str, Array]:
        return {name: self._values(name) for name in self._initializers}

    def assign(self, weights: Mapping[str, Array]) -> None:
        raise PorterError(f"porter does not change the weights of {self.path}. Give a Keras model or a torch module.")

    def trace(self, inputs: Inputs, weights: Mapping[str, Array] | None = None, *, inner: bool = True) -> Trace:
        if weights:
            raise PorterError("an ONNX file runs with its own weights")
        feed, nodes = self._feed(inputs), self._model.graph.node if inner else ()
        values = feed | self._in_batches(
            feed, [*(name for node in nodes for name in node.output if name), *self._outputs]
        )
        values = {
            name: copied(one)
            for name, one in values.items()
            if isinstance(one, np.ndarray) and one.dtype.kind in "biuf"
        }
        makers = {name: Call(name, "input", "input", "onnx", outputs=[values[name]]) for name in feed}
        calls = list(makers.values())
        for node in nodes:
            fed = [name for name in node.input if name in makers]
            if (
                (fed or node.op_type in ("If", "Loop"))
                and node.op_type not in ("Shape", "Size")
                and node.output[0] in values
            ):
                calls.append(
                    self._call(
                        node, list(dict.fromkeys(makers[name] for name in fed)), [values[name] for name in fed], values
                    )
                )
                makers |= {name: calls[-1] for name in node.output if name in values}
        for name in (name for name in self._outputs if name in values):
            calls.append(
                Call(
                    name,
                    "output",
                    "output",
                    "onnx",
                    [makers[name]] if name in makers else [],
                    [values[name]],
                    [values[name]],
                )
            )
        return Trace(calls, named=True)

    def _call(self, node: Any, parents: list[Call], inputs: list[Array], values: Mapping[str, Array]) -> Call:
        attributes = {one.name: onnx.helper.get_attribute_value(one) for one in node.attribute}
        kind, roles = _LAYERS.get(node.op_type, ("other", ()))
        if kind == "dense" and not attributes.get("transB"):
            kind, roles = "other", ()
        call = Call(node.name or node.output[0], kind, node.op_type, "onnx", parents, inputs)
        call.outputs = [values[name] for name in node.output if name in values]
        stored = {
            f"{call.name}.{role}": name
            for role, name in zip(roles, node.input[1:], strict=False)
            if name in self._initializers
        }
        call.weights = {key: self._values(name) for key, name in stored.items()}
        names = {"strides": "stride", "dilations": "dilation", "group": "groups", "epsilon": "epsilon"}
        call.config = {
            ours: tuple(one) if isinstance(one := attributes[theirs], list) else one
            for theirs, ours in names.items()
            if theirs in attributes
        }
        call.handle = (node, stored)
        return call

    def rerun(self, call: Call, weights: Mapping[str, Array] | None = None, **config: Any) -> list[Array]:
        original, stored = call.handle
        node = onnx.NodeProto.FromString(original.SerializeToString())
        for attribute in node.attribute:
            if attribute.name == "epsilon" and "epsilon" in config:
                attribute.f = config["epsilon"]
        feed = {node.input[0]: call.inputs[0]} | {
            stored[key]: one for key, one in (call.weights | dict(weights or {})).items()
        }
        inputs = [onnx.helper.make_tensor_value_info(name, onnx.TensorProto.FLOAT, None) for name in feed]
        graph = onnx.helper.make_graph([node], "one", inputs, [onnx.ValueInfoProto(name=node.output[0])])
        model = onnx.helper.make_model(graph, opset_imports=self._model.opset_import, ir_version=self._model.ir_version)
        feed = {name: np.ascontiguousarray(one, np.float32) for name, one in feed.items()}
        return list(self._open(model.SerializeToString(), optimise=False).run(None, feed))


def _dtype(kind: Any) -> Any:
    return onnx.helper.tensor_dtype_to_np_dtype(kind.elem_type)

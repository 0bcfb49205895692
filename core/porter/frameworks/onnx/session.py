"""Run an ONNX file in onnxruntime. Inner tensors are tapped on a copy in memory; the file is not changed."""

import copy
import re
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np
import onnx
import onnxruntime

from porter.frameworks.onnx import external
from porter.running.calling import RunFailed
from porter.support.arrays import Array
from porter.support.ordering import sources_first

# The runtime's shape inference reads tensors up to this size, and cannot reach external ones.
_SMALL = 128
# A lean session lets go of external weights larger than this after each run, so two models do not add up.
_HEAVY = 1 << 30
_UNPACKING = ("DequantizeLinear", "Cast", "Transpose", "Identity")


class RuntimeFailed(RunFailed):
    """onnxruntime refused the model or its input."""


def _in_short(error: Exception) -> str:
    """The runtime's message, without the place in its own C++ code."""
    message = " ".join(str(error).split())
    return re.sub(r"/\S+\.(cc|h):\d+ .*?\) (?=\w)(.*? was false\. )?", "", message)[:400]


def _failing_node(error: Exception) -> str | None:
    named = re.search(r"node\. Name:'([^']+)'", str(error))
    return named[1] if named else None


def numpy_dtype(declared: onnx.TypeProto.Tensor) -> np.dtype[Any]:
    return np.dtype(onnx.helper.tensor_dtype_to_np_dtype(declared.elem_type))


def _sort_nodes(graph: onnx.GraphProto) -> None:
    """The runtime takes nodes in any order, and its own converter to float16 puts the casts of the inputs last."""
    makers = {name: place for place, node in enumerate(graph.node) for name in node.output if name}
    sources = [[makers[name] for name in external.reads(node) if name in makers] for node in graph.node]
    if any(source > place for place, earlier in enumerate(sources) for source in earlier):
        nodes = [copy.deepcopy(graph.node[place]) for place in sources_first(range(len(sources)), sources.__getitem__)]
        graph.ClearField("node")
        graph.node.extend(nodes)


class Session:
    def __init__(self, path: Path, *, lean: bool = False, mend: bool = False) -> None:
        """`lean` keeps external weights mapped, where the runtime would copy them to rearrange them.

        `mend` drops what the runtime refuses although it means nothing: stale shapes, and nodes' repeated names.
        """
        self.path = Path(path)
        self._lean = lean
        self.model = onnx.load(self.path, "protobuf", load_external_data=False)
        self.folder, data_files = external.follow_links(self.model, self.path)
        self._is_changed = mend or bool(data_files)
        self._is_heavy = lean and sum(file.stat().st_size for file in data_files) > _HEAVY
        graph = self.model.graph
        _sort_nodes(graph)
        self.initializers = {tensor.name: tensor for tensor in graph.initializer}
        self.inputs = {
            value.name: value.type.tensor_type for value in graph.input if value.name not in self.initializers
        }
        self.outputs = [value.name for value in graph.output]
        #: The nodes that only unpack a stored weight, by their outputs.
        self.unpacking: dict[str, onnx.NodeProto] = {}
        for node in graph.node:
            is_stored = all(name in self.initializers or name in self.unpacking for name in node.input if name)
            if node.op_type in _UNPACKING and is_stored and node.output[0] not in self.outputs:
                self.unpacking[node.output[0]] = node
        self._sessions: dict[tuple[str, ...], onnxruntime.InferenceSession] = {}
        if mend:
            self._mend()

    def _mend(self) -> None:
        del self.model.graph.value_info[:]
        for node in self.model.graph.node:
            node.ClearField("name")
        for name, tensor in self.initializers.items():
            if tensor.data_location == onnx.TensorProto.EXTERNAL and np.prod(tensor.dims) <= _SMALL:
                tensor.CopyFrom(onnx.numpy_helper.from_array(self.initializer(name), name))

    def with_initializers(self, replaced: Mapping[str, Array]) -> "Session":
        other = copy.deepcopy(self.model)
        for tensor in other.graph.initializer:
            if tensor.name in replaced:
                dtype = onnx.helper.tensor_dtype_to_np_dtype(tensor.data_type)
                tensor.CopyFrom(onnx.numpy_helper.from_array(replaced[tensor.name].astype(dtype), tensor.name))
        for name in replaced.keys() & self.unpacking.keys():
            other.graph.node.remove(self.unpacking[name])
            values = replaced[name].astype(self.weight(name).dtype)
            other.graph.initializer.append(onnx.numpy_helper.from_array(values, name))
        session = self.with_model(other)
        session.unpacking = {name: node for name, node in self.unpacking.items() if name not in replaced}
        return session

    def with_model(self, changed: onnx.ModelProto) -> "Session":
        session = copy.copy(self)
        session.model, session._sessions, session._is_changed = changed, {}, True
        session.initializers = {tensor.name: tensor for tensor in changed.graph.initializer}
        return session

    def initializer(self, name: str) -> Array:
        return onnx.numpy_helper.to_array(self.initializers[name], str(self.folder))

    def weight(self, name: str) -> Array:
        """An initializer, or what the graph unpacks from one."""
        if name not in self.unpacking:
            return self.initializer(name)
        from onnx.reference import ReferenceEvaluator

        node = self.unpacking[name]
        stored = {fed: self.weight(fed) for fed in node.input if fed}
        (unpacked,) = ReferenceEvaluator(node).run(None, stored)
        return np.asarray(unpacked)

    def ranks(self) -> dict[str, int]:
        """The number of axes of each weight."""
        ranks = {name: len(tensor.dims) for name, tensor in self.initializers.items()}
        for name, node in self.unpacking.items():
            ranks[name] = ranks[node.input[0]]
        return ranks

    def open(self, model: bytes | str, *, optimise: bool) -> onnxruntime.InferenceSession:
        options = onnxruntime.SessionOptions()
        options.log_severity_level = 4
        if self._lean or not optimise:
            options.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_DISABLE_ALL
            options.add_session_config_entry("session.disable_prepacking", "1")
        options.add_session_config_entry("session.model_external_initializers_file_folder_path", str(self.folder))
        return onnxruntime.InferenceSession(model, options, providers=["CPUExecutionProvider"])

    def alone(self, nodes: Sequence[onnx.NodeProto], feed: Mapping[str, Array]) -> list[Array]:
        """Run some nodes by themselves, and give the outputs of the last."""
        kinds = {name: onnx.helper.np_dtype_to_tensor_dtype(values.dtype) for name, values in feed.items()}
        inputs = [onnx.helper.make_tensor_value_info(name, kind, None) for name, kind in kinds.items()]
        outputs = [onnx.ValueInfoProto(name=name) for name in nodes[-1].output if name]
        graph = onnx.helper.make_graph(nodes, "alone", inputs, outputs)
        model = onnx.helper.make_model(graph, opset_imports=self.model.opset_import, ir_version=self.model.ir_version)
        try:
            session = self.open(model.SerializeToString(), optimise=False)
            return list(session.run(None, {name: np.asarray(values, order="C") for name, values in feed.items()}))
        except Exception as error:  # the runtime's errors share no base class
            raise RuntimeFailed(_in_short(error)) from None

    def _tapping(self, inner: tuple[str, ...]) -> onnxruntime.InferenceSession:
        if inner not in self._sessions:
            model: bytes | str = str(self.path)
            if inner or self._is_changed:
                self.model.graph.output.extend(onnx.ValueInfoProto(name=name) for name in inner)
                model = self.model.SerializeToString()
                del self.model.graph.output[len(self.outputs) :]
            self._sessions[inner] = self.open(model, optimise=not inner)
        return self._sessions[inner]

    def run(self, feed: Mapping[str, Array], names: Sequence[str], *, in_one_run: bool = False) -> dict[str, Any]:
        """Unless `in_one_run`, the outputs come from a run without taps, which keep the runtime from optimising."""
        outputs = [name for name in self.outputs if name in names]
        inner = [name for name in dict.fromkeys(names) if name not in self.outputs]
        found: dict[str, Any] = {}
        try:
            if (self._lean or in_one_run) and inner:  # a lean session never optimises
                both = [*outputs, *inner]
                return dict(zip(both, self._tapping(tuple(inner)).run(both, dict(feed)), strict=True))
            if outputs:
                found.update(zip(outputs, self._tapping(()).run(outputs, dict(feed)), strict=True))
            if inner:
                found.update(zip(inner, self._tapping(tuple(inner)).run(inner, dict(feed)), strict=True))
        except Exception as error:  # the runtime's errors share no base class
            raise RuntimeFailed(_in_short(error), at=_failing_node(error)) from None
        finally:
            if self._is_heavy:
                self._sessions.clear()
        return found

    def completed(self, feed: Mapping[str, Array]) -> dict[str, Array]:
        """With ones for the inputs that an edit left unused, sized like the others."""
        like = dict(enumerate(max(feed.values(), key=np.ndim).shape)) if feed else {}
        complete = dict(feed)
        for name, declared in self.inputs.items():
            if name not in feed:
                shape = [size.dim_value or like.get(axis, 1) for axis, size in enumerate(declared.shape.dim)]
                complete[name] = np.ones(shape, numpy_dtype(declared))
        return complete

    def declares(self, feed: Mapping[str, Array]) -> bool:
        """Whether the arrays have the declared shapes, with one length for all the axes that share a name."""
        named: dict[str, float] = {}
        for name, values in feed.items():
            declared = self.inputs[name]
            if not declared.HasField("shape"):
                continue
            if len(declared.shape.dim) != values.ndim:
                return False
            for size, length in zip(declared.shape.dim, values.shape, strict=True):
                if size.dim_value > 0 and size.dim_value != length:
                    return False
                if not size.dim_param:
                    continue
                # torch's exporter writes an axis that must be a multiple as, for example, 32*h.
                multiple = re.fullmatch(r"(?:(\d+)\*)?([^*/+]+)", size.dim_param)
                base = length / int(multiple[1] or 1) if multiple else 0.5
                if not multiple or base % 1 or named.setdefault(multiple[2], base) != base:
                    return False
        return True

    def fixed_batch(self) -> int | None:
        """The input with the most axes tells."""
        shapes = [declared.shape.dim for declared in self.inputs.values() if declared.shape.dim]
        size = max(shapes, key=len)[0].dim_value if shapes else 0
        return size if size > 0 else None

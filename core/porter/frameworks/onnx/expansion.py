"""Expand an ONNX model into a temporary float32 file, whose weights can be overwritten one at a time."""

import copy
import math
import tempfile
import weakref
from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import onnx
from onnx import GraphProto, NodeProto, TensorProto, helper, numpy_helper

from porter.formats import dtypes
from porter.frameworks.onnx import external, quantized
from porter.frameworks.onnx.layers import attributes, name_of
from porter.frameworks.onnx.session import Session
from porter.running.rounding import FLOAT16_MAX, Expansion, Precision, RoundedWeight, ValueRange, coarsest
from porter.running.trace import Call, Trace
from porter.support.arrays import Array, Inputs

Swap = Callable[[Session], AbstractContextManager[None]]
#: Runs the lossy model, and gives every tensor in its own dtype.
RawRun = Callable[[Inputs], dict[str, Any]]

_NARROW: dict[int, Precision] = {TensorProto.FLOAT16: Precision.FLOAT16, TensorProto.BFLOAT16: Precision.BFLOAT16}
_TYPE_ATTRIBUTES = ("to", "dtype", "output_dtype")
# These pass on some of their first input's values, so their result lies on the same grid.
COPYING = (
    "Identity", "Reshape", "Transpose", "Flatten", "Squeeze", "Unsqueeze", "Slice", "Split", "Gather", "MaxPool",
    "Resize", "Expand", "Tile", "DepthToSpace", "SpaceToDepth",
)  # fmt: skip
# The runtime's shape inference reads tensors up to this size, and cannot reach external ones.
_SMALL = 128
_DATA = "weights"
# The endings of the constants that the expansion itself adds to the graph.
_MADE = ("/gain", "/shift")


def _types(graph: Any) -> Iterator[int]:
    yield from (tensor.data_type for tensor in graph.initializer)
    yield from (value.type.tensor_type.elem_type for value in graph.input)
    for attribute in (attribute for node in graph.node for attribute in node.attribute):
        yield attribute.i if attribute.name in _TYPE_ATTRIBUTES else attribute.t.data_type


def of(session: Session, swap: Swap, run: RawRun) -> Expansion | None:
    """`swap` has the runner use another session."""
    graphs = list(external.graphs(session.model.graph))
    if any(quantized.rounds(node) for graph in graphs for node in graph.node):
        return _OnnxExpansion(session, Precision.QUANTIZED, swap, run)
    precision = coarsest(_NARROW.get(kind) for graph in graphs for kind in _types(graph))
    return _OnnxExpansion(session, precision, swap, run) if precision else None


class _Grid(NamedTuple):
    """The names of a quantized activation's scale and zero point, and the axis that they run along."""

    scale: str
    zero: str
    axis: int = 1


class _Rounded(NamedTuple):
    read: Callable[[str, str], RoundedWeight]
    #: The expanded model's tensor.
    tensor: TensorProto


def _along(parameter: Array, levels: Array, axis: int, block: int) -> Array:
    """A scale or a zero point, shaped so that it broadcasts against the levels."""
    if parameter.size == 1:
        return parameter.reshape(())
    if parameter.ndim > 1 and not block:
        return parameter
    if block:
        return np.take(np.repeat(parameter, block, axis), np.arange(levels.shape[axis]), axis)
    return parameter.reshape([-1 if place == axis % levels.ndim else 1 for place in range(levels.ndim)])


class _OnnxExpansion(Expansion):
    """Where the lossy model has a tensor of integers, the expanded one has their real values, under the same name."""

    def __init__(self, lossy: Session, precision: Precision, swap: Swap, run: RawRun) -> None:
        self.precision = precision
        self._lossy, self._swap, self._run = lossy, swap, run
        scratch = tempfile.TemporaryDirectory(prefix="porter-", ignore_cleanup_errors=True)
        weakref.finalize(self, scratch.cleanup)
        self._folder = Path(scratch.name)
        (self._folder / _DATA).touch()
        self._model = copy.deepcopy(lossy.model)
        self._stored: dict[str, Callable[[], Array]] = {}
        self._rounded: dict[str, _Rounded] = {}
        self._readers: dict[str, str] = {}
        self._grids: dict[str, _Grid] = {}
        self._bounds: dict[str, tuple[float, float]] = {}
        self._ranges: dict[str, ValueRange] = {}
        self._unexpanded: list[str] = []
        self.ranges, self.unexpanded = self._ranges, self._unexpanded
        self._expand(self._model.graph)

    def _constant(self, name: str) -> Array | None:
        return self._stored[name]() if name in self._stored else None

    def _add_constant(self, name: str, values: Array) -> str:
        self._stored[name] = lambda: values
        return name

    def _expand(self, graph: GraphProto) -> None:
        originals = [copy.deepcopy(node) for node in graph.node]
        own = {tensor.name: copy.deepcopy(tensor) for tensor in graph.initializer}
        own |= {node.output[0]: node.attribute[0].t for node in originals if _is_tensor_constant(node)}
        self._stored |= {name: partial(numpy_helper.to_array, own[name], str(self._lossy.folder)) for name in own}
        computing = [node for node in originals if not _is_tensor_constant(node)]
        dequantized: dict[str, Callable[[str, str], RoundedWeight]] = {}
        nodes = []
        plain = quantized.QuantizedOperators(computing, self._constant, self._add_constant).rewritten()
        for node in [*self._dequantize_tables(plain), *plain]:
            if node.op_type == "DequantizeLinear" and all(name in self._stored for name in node.input if name):
                dequantized[node.output[0]] = partial(self._dequantized, node)
            else:
                nodes += self._in_floats(node)
        nodes = _needed(nodes, [value.name for value in graph.output])
        self._readers |= {name: name_of(node) for node in reversed(nodes) for name in node.input}
        fed = [value for value in graph.input if value.name not in own]
        for field in ("node", "initializer", "value_info", "input"):
            graph.ClearField(field)
        graph.node.extend(nodes)
        graph.input.extend(fed)
        for value in (*graph.input, *graph.output):
            if value.type.tensor_type.elem_type in _NARROW or value.name in self._grids:
                value.type.tensor_type.elem_type = TensorProto.FLOAT
        before = set(self._stored)
        for attribute in (attribute for node in graph.node for attribute in node.attribute if attribute.HasField("g")):
            self._expand(attribute.g)
        read = {name for inner in external.graphs(graph) for node in inner.node for name in node.input}
        read |= {value.name for value in graph.output}
        for name in sorted(read & {*dequantized, *own, *(name for name in before if name.endswith(_MADE))}):
            self._store(graph.initializer.add(name=name), dequantized.get(name))

    def _dequantize_tables(self, nodes: Sequence[NodeProto]) -> list[NodeProto]:
        """A table's rows are dequantized after they are looked up. Have the lookup read a dequantized table."""
        makers, added = {node.output[0]: node for node in nodes}, []
        for node in nodes:
            lookup = makers.get(node.input[0]) if node.op_type == "DequantizeLinear" else None
            while lookup and lookup.op_type in COPYING and lookup.input[0] in makers:
                lookup = makers[lookup.input[0]]
            scale = self._constant(node.input[1]) if lookup and lookup.op_type in COPYING else None
            if lookup and scale is not None and scale.size == 1 and lookup.input[0] in self._stored:
                table = f"{lookup.input[0]} for {name_of(lookup)}"
                added.append(helper.make_node("DequantizeLinear", [lookup.input[0], *node.input[1:]], [table]))
                self._grids[table], lookup.input[0] = _Grid(node.input[1], [*node.input, ""][2]), table
        return added

    def _store(self, tensor: TensorProto, read: Callable[[str, str], RoundedWeight] | None) -> None:
        if read is None:
            load = self._stored[tensor.name]
            values = load()
            if values.dtype.name not in ("float16", "bfloat16"):
                self._write(tensor, values)
                return
            read = lambda name, at: RoundedWeight.of_floats(name, at, load(), values.dtype.name)  # noqa: E731
        # Two branches of an If may each have a tensor of one name.
        name = tensor.name if tensor.name not in self._rounded else f"{tensor.name}#{len(self._rounded)}"
        self._rounded[name] = _Rounded(read, tensor)
        self._write(tensor, read(name, "").values)

    def _write(self, tensor: TensorProto, values: Array) -> None:
        if values.size <= _SMALL or values.dtype.kind not in "biuf":
            tensor.CopyFrom(numpy_helper.from_array(values, tensor.name))
            return
        place = {entry.key: entry.value for entry in tensor.external_data}
        with (self._folder / _DATA).open("r+b") as file:
            end = file.seek(0, 2)
            offset = file.seek(int(place.get("offset", end + -end % 64)))
            file.write(np.ascontiguousarray(values).data)
        if not place:
            tensor.data_type, tensor.data_location = helper.np_dtype_to_tensor_dtype(values.dtype), TensorProto.EXTERNAL
            tensor.dims.extend(values.shape)
            for key, value in {"location": _DATA, "offset": offset, "length": values.nbytes}.items():
                tensor.external_data.add(key=key, value=str(value))

    def _parameters(self, node: NodeProto, levels: Array) -> tuple[Array, Array]:
        settings, (scale, zero) = attributes(node), map(self._constant, [*node.input, ""][1:3])
        assert scale is not None
        both = (scale.astype(np.float32), np.zeros((), np.uint8) if zero is None else zero)
        scale, zero = (_along(part, levels, settings.get("axis", 1), settings.get("block_size", 0)) for part in both)
        return scale, zero

    def _dequantized(self, node: NodeProto, name: str, at: str) -> RoundedWeight:
        levels = self._stored[node.input[0]]()
        return RoundedWeight.of_levels(name, at, levels, *self._parameters(node, levels))

    def _quantized(self, node: NodeProto) -> Array:
        """Training with quantization leaves float weights in the file, which the graph then quantizes."""
        values = self._stored[node.input[0]]()
        scale, zero = self._parameters(node, values)
        limits = dtypes.limits(zero.dtype)
        return np.asarray(
            np.clip(np.rint(values / scale) + zero.astype(int), limits.min, limits.max).astype(zero.dtype)
        )

    def _in_floats(self, node: NodeProto) -> list[NodeProto]:
        first, given = node.input[0] if node.input else "", [*node.input, "", ""]
        if node.op_type == "DynamicQuantizeLinear":
            self._grids[node.output[0]] = _Grid(*node.output[1:])
            return [helper.make_node("Identity", [first], node.output[:1], name_of(node))]
        is_fixed = all(name in self._stored for name in node.input[1:] if name)
        if node.op_type == "QuantizeLinear" and is_fixed:
            return self._without_quantizer(node)
        if node.op_type == "DequantizeLinear" and first in self._grids:
            return self._from_grid(node, self._grids[first], _Grid(given[1], given[2], attributes(node).get("axis", 1)))
        if node.op_type in COPYING and first in self._grids:
            self._grids |= dict.fromkeys(node.output[: 1 if node.op_type == "MaxPool" else None], self._grids[first])
        elif quantized.rounds(node) and node.op_type != "DequantizeLinear":
            self._unexpanded.append(f"{name_of(node)} ({node.op_type})")
        for attribute in node.attribute:
            if attribute.name in _TYPE_ATTRIBUTES and attribute.i in _NARROW:
                attribute.i = TensorProto.FLOAT
            elif attribute.t.data_type in _NARROW:
                attribute.t.CopyFrom(numpy_helper.from_array(numpy_helper.to_array(attribute.t).astype(np.float32)))
        return [node]

    def _without_quantizer(self, node: NodeProto) -> list[NodeProto]:
        first, scale, zero = [*node.input, ""][:3]
        if first in self._stored:
            self._stored[node.output[0]] = partial(self._quantized, node)
            return []
        self._grids[node.output[0]] = _Grid(scale, zero, attributes(node).get("axis", 1))
        scales, zeros = self._stored[scale](), self._stored[zero]() if zero else np.zeros((), np.uint8)
        self._ranges[name_of(node)] = ValueRange.of_integers(zeros.dtype, scales.astype(np.float32), zeros)
        return [helper.make_node("Identity", [first], node.output, name_of(node))]

    def _numbers(self, grid: _Grid) -> tuple[Array, Array] | None:
        scale, zero = self._constant(grid.scale), self._constant(grid.zero) if grid.zero else np.zeros(())
        return None if scale is None or zero is None else (scale.astype(np.float64), zero.astype(np.float64))

    def _from_grid(self, node: NodeProto, written: _Grid, read: _Grid) -> list[NodeProto]:
        """Integers that are read with another scale than they were written with are no rounding, but a change."""
        before, after, name = self._numbers(written), self._numbers(read), name_of(node)
        if written[:2] == read[:2] or (before and after and all(map(np.array_equal, before, after))):
            return [helper.make_node("Identity", node.input[:1], node.output, name)]
        if not before or not after or before[0].size > 1 or after[0].size > 1:
            self._unexpanded.append(f"{name}, which reads integers with another scale than they were written with")
            return [helper.make_node("Identity", node.input[:1], node.output, name)]
        gain = self._add_constant(f"{name}/gain", np.asarray(after[0] / before[0], np.float32))
        shift = self._add_constant(f"{name}/shift", np.asarray((before[1] - after[1]) * after[0], np.float32))
        return [
            helper.make_node("Mul", [node.input[0], gain], [f"{name}/scaled"], name),
            helper.make_node("Add", [f"{name}/scaled", shift], node.output, f"{name}/add"),
        ]

    def weights(self) -> Iterator[RoundedWeight]:
        for name, rounded in self._rounded.items():
            yield rounded.read(name, self._readers.get(name, name))

    def put(self, name: str, values: Array) -> None:
        self._write(self._rounded[name].tensor, np.asarray(values, np.float32))

    def clip(self, name: str, low: float, high: float) -> None:
        self._bounds[name] = low, high

    def applied(self) -> AbstractContextManager[None]:
        model = copy.deepcopy(self._model)
        for graph in external.graphs(model.graph):
            for node in graph.node:
                bounds = self._bounds.get(name_of(node), ())
                if any(map(math.isfinite, bounds)):
                    _become_clip(model, graph, node, bounds)
        path = self._folder / self._lossy.path.name
        path.write_bytes(model.SerializeToString())
        return self._swap(Session(path))

    def rounded_outputs(self, inputs: Inputs, expanded: Trace) -> dict[Call, Array]:
        found, raw = {}, self._run(inputs)
        for call in expanded.calls:
            name = call.handle.nodes[-1].output[0] if call.is_layer else ""
            values = raw.get(name)
            if not isinstance(values, np.ndarray):
                continue
            if values.dtype == np.float16:
                self._ranges[call.name] = ValueRange(-math.inf, FLOAT16_MAX)
            grid = self._numbers(self._grids[name]) if name in self._grids else None
            if grid and grid[0].size == 1:
                found[call] = np.asarray((values - grid[1]) * grid[0], np.float32)
            elif values.dtype.kind == "f":
                found[call] = values.astype(np.float32)
        return found


def _is_tensor_constant(node: NodeProto) -> bool:
    return node.op_type == "Constant" and node.attribute[0].name == "value"


def _needed(nodes: Sequence[NodeProto], outputs: Sequence[str]) -> list[NodeProto]:
    needed, kept = set(outputs), []
    for node in reversed(nodes):
        if needed.intersection(node.output):
            needed.update(external.reads(node))
            kept.append(node)
    return kept[::-1]


def _become_clip(model: onnx.ModelProto, graph: GraphProto, node: NodeProto, bounds: Sequence[float]) -> None:
    """Before opset 11, Clip took its bounds as attributes."""
    version = next(opset.version for opset in model.opset_import if opset.domain in ("", "ai.onnx"))
    node.op_type = "Clip"
    for name, bound in zip(("min", "max"), bounds, strict=True):
        if version < 11:
            node.attribute.append(helper.make_attribute(name, bound))
        else:
            node.input.append(f"{node.output[0]}/{name}")
            graph.initializer.append(numpy_helper.from_array(np.asarray(bound, np.float32), node.input[-1]))

"""Expand a TensorFlow Lite model. Its operators take floats as they take integers, so only the types change."""

import copy
import math
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager
from typing import Any

import numpy as np

from porter.formats import lite_files
from porter.formats.lite_files import numbers
from porter.frameworks.lite.model import LiteModel, become, store
from porter.running.rounding import (
    FLOAT16_MAX,
    Expansion,
    Precision,
    RoundedWeight,
    ValueRange,
    coarsest,
)
from porter.running.trace import Call, Trace
from porter.support.arrays import Array, Inputs

Swap = Callable[[LiteModel], AbstractContextManager[None]]
#: Runs the lossy model, and gives every tensor by its index.
InnerRun = Callable[[Inputs], dict[int, Array]]

_CONVERSIONS = ("QUANTIZE", "DEQUANTIZE")
# These copy integers, whatever scales the file gives their input and their output.
_COPYING = (
    "RESHAPE", "SQUEEZE", "EXPAND_DIMS", "TRANSPOSE", "MAX_POOL_2D", "AVERAGE_POOL_2D", "PAD", "SLICE", "STRIDED_SLICE",
    "GATHER", "RESIZE_BILINEAR", "RESIZE_NEAREST_NEIGHBOR",
)  # fmt: skip


def _precision_of(tensor: Any) -> Precision | None:
    kind = lite_files.type_of(tensor)
    if kind in ("float16", "bfloat16"):
        return Precision(kind)
    has_blocks = tensor.quantization is not None and tensor.quantization.details is not None
    return Precision.QUANTIZED if has_blocks or lite_files.grid_of(tensor) else None


def of(model: LiteModel, swap: Swap, run: InnerRun) -> Expansion | None:
    """`swap` has the runner run another model."""
    precision = coarsest(_precision_of(tensor) for graph in model.model.subgraphs for tensor in graph.tensors or ())
    return _LiteExpansion(model, precision, swap, run) if precision else None


class _LiteExpansion(Expansion):
    def __init__(self, lossy: LiteModel, precision: Precision, swap: Swap, run: InnerRun) -> None:
        self.precision = precision
        self._lossy, self._swap, self._run = lossy, swap, run
        self._model = lossy.editable()
        #: For each rounded constant, the tensor as it is stored and as it is expanded, and the layer that reads it.
        self._constants: dict[str, tuple[Any, Any, str]] = {}
        self._bounds: dict[str, tuple[float, float]] = {}
        self._ranges: dict[str, ValueRange] = {}
        self._unexpanded = list(self._rescaling_copies())
        self.ranges, self.unexpanded = self._ranges, self._unexpanded
        for number, graph in enumerate(self._model.subgraphs):
            self._expand(number, graph)
        for weight in self.weights():
            self.put(weight.name, weight.values)

    def _rescaling_copies(self) -> Iterator[str]:
        lossy = self._lossy
        for operator in lossy.operators:
            if lossy.label_of(operator) in _COPYING:
                before, after = (
                    lite_files.grid_of(lossy.tensors[side[0]]) for side in (operator.inputs, operator.outputs)
                )
                if before and after and not all(map(np.allclose, before, after)):
                    yield f"{lossy.names[operator.outputs[0]]}, which copies integers from one scale to another"

    def _expand(self, number: int, graph: Any) -> None:
        names, stored = lite_files.tensor_names(graph), self._lossy.model.subgraphs[number].tensors
        readers = _readers(self._model, graph)
        if not number:
            names = _call_names(self._model)
        kept = self._unexpandable(graph, names)
        for index, tensor in enumerate(graph.tensors or ()):
            if index in kept or not _precision_of(tensor):
                continue
            if lite_files.data_of(self._model, tensor) is not None:
                name = f"subgraph_{number}/{names[index]}" if number else names[index]
                self._constants[name] = stored[index], tensor, names[readers.get(index, index)]
            elif not number:
                grid, dtype = lite_files.grid_of(tensor), lite_files.type_of(tensor)
                if grid or dtype == "float16":
                    whole = ValueRange(-math.inf, FLOAT16_MAX)
                    self._ranges[names[index]] = ValueRange.of_integers(np.dtype(dtype), *grid) if grid else whole
            tensor.type, tensor.quantization = lite_files.schema().TensorType.FLOAT32, None
        for operator in graph.operators or ():
            operator.intermediates = None
            label = lite_files.operator_of(self._model, operator)
            if label in (*_CONVERSIONS, "CAST") and operator.inputs[0] not in kept:
                become(self._model, operator, "CAST")

    def _unexpandable(self, graph: Any, names: list[str]) -> set[int]:
        """Sparse and block-wise tensors stay as they are."""
        kept = set()
        for index, tensor in enumerate(graph.tensors or ()):
            is_blockwise = tensor.quantization is not None and tensor.quantization.details is not None
            if _precision_of(tensor) and (is_blockwise or lite_files.why_unreadable(tensor)):
                kept.add(index)
                self._unexpanded.append(f"{names[index]}, which is sparse or quantized in blocks")
        for operator in graph.operators or ():
            if lite_files.operator_of(self._model, operator) == "DENSIFY" and operator.inputs[0] in kept:
                kept.add(int(operator.outputs[0]))
        return kept

    def weights(self) -> Iterator[RoundedWeight]:
        for name, (tensor, _, at) in self._constants.items():
            stored = lite_files.decoded(tensor, np.asarray(lite_files.data_of(self._lossy.model, tensor)))
            if grid := lite_files.grid_of(tensor):
                yield RoundedWeight.of_levels(name, at, stored, *grid)
            else:
                yield RoundedWeight.of_floats(name, at, stored, stored.dtype.name)

    def put(self, name: str, values: Array) -> None:
        stored, tensor, _ = self._constants[name]
        if tensor.buffer == stored.buffer:
            store(self._model, tensor, np.asarray(values, np.float32))
        else:
            self._model.buffers[tensor.buffer].data = (
                np.ascontiguousarray(values, np.float32).reshape(-1).view(np.uint8)
            )

    def clip(self, name: str, low: float, high: float) -> None:
        self._bounds[name] = low, high

    def applied(self) -> AbstractContextManager[None]:
        model = LiteModel(self._model, self._lossy.label).editable()
        for name, (low, high) in self._bounds.items():
            for label, bound in (("MINIMUM", high), ("MAXIMUM", low)):
                if math.isfinite(bound):
                    _append_bound(model, _call_names(model).index(name), label, bound)
        return self._swap(LiteModel(model, self._lossy.label))

    def rounded_outputs(self, inputs: Inputs, expanded: Trace) -> dict[Call, Array]:
        values = self._run(inputs)
        places = {name: index for index, name in enumerate(self._lossy.names) if index in values} | self._lossy.inputs
        return {
            call: values[places[call.name]] for call in expanded.calls if call.name in places and call.kind != "output"
        }


def _call_names(model: Any) -> list[str]:
    """For each tensor of the main graph, the name of the call that gives it in a trace."""
    inputs = {index: name for name, index in lite_files.ends(model, "inputs").items()}
    return [inputs.get(index, name) for index, name in enumerate(lite_files.tensor_names(model.subgraphs[0]))]


def _readers(model: Any, graph: Any) -> dict[int, int]:
    """For each tensor, the output of the first operator that computes with it."""
    readers: dict[int, int] = {}
    for operator in reversed(graph.operators or ()):
        made = int(operator.outputs[0]) if numbers(operator.outputs) else 0
        is_conversion = lite_files.operator_of(model, operator) in _CONVERSIONS
        readers |= dict.fromkeys(numbers(operator.inputs), readers.get(made, made) if is_conversion else made)
    return readers


def _append_bound(model: Any, index: int, label: str, bound: float) -> None:
    """Have whatever read this tensor read its MINIMUM or MAXIMUM with the bound."""
    schema, graph = lite_files.schema(), model.subgraphs[0]
    bounded, constant, operator = copy.copy(graph.tensors[index]), schema.TensorT(), schema.OperatorT()
    bounded.name, constant.shape = (bounded.name or b"") + f"/{label.lower()}".encode(), []
    store(model, constant, np.asarray(bound, np.float32))
    graph.tensors += [bounded, constant]
    new = len(graph.tensors) - 2
    for reader in graph.operators:
        reader.inputs = [new if fed == index else fed for fed in numbers(reader.inputs)]
    if index in numbers(graph.outputs):
        # An output keeps its name.
        graph.tensors[index].name, bounded.name = bounded.name, graph.tensors[index].name
        graph.outputs = [new if given == index else given for given in numbers(graph.outputs)]
        for end in (end for signature in model.signatureDefs or () for end in signature.outputs):
            end.tensorIndex = new if end.tensorIndex == index else end.tensorIndex
    operator.inputs, operator.outputs = [index, new + 1], [new]
    become(model, operator, label)
    makers = [place for place, maker in enumerate(graph.operators) if index in numbers(maker.outputs)]
    graph.operators.insert(makers[0] + 1 if makers else 0, operator)

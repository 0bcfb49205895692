"""A TensorFlow Lite model in memory: its constants, changed copies of it, and runs. Its values are real numbers."""

import copy
import re
from collections.abc import Mapping, Sequence
from functools import cached_property
from pathlib import Path
from typing import Any

import numpy as np

from porter.formats import lite_files
from porter.formats.faults import reading
from porter.formats.lite_files import numbers
from porter.running.calling import NotSupported, RunFailed
from porter.running.outputs import joined_samples
from porter.support import reads
from porter.support.arrays import Array, copied

#: With a constant as their input, these only unpack a weight.
UNPACKING = ("DEQUANTIZE", "DENSIFY", "CAST")
_LARGEST = (2 << 30) - (1 << 20)


def real(tensor: Any, stored: Array) -> Array:
    if grid := lite_files.grid_of(tensor):
        scale, zero = grid
        return np.asarray((stored.astype(np.int64) - zero).astype(np.float32) * scale)
    return copied(stored)


def _as_stored(tensor: Any, values: Array) -> Array:
    dtype = np.dtype(lite_files.type_of(tensor))
    if grid := lite_files.grid_of(tensor):
        scale, zero = grid
        values = np.clip(np.rint(values / scale) + zero, np.iinfo(dtype).min, np.iinfo(dtype).max)
    return np.asarray(values, dtype, order="C")


def store(model: Any, tensor: Any, values: Array) -> None:
    """Give a tensor a buffer of its own, since several tensors may share one."""
    buffer = lite_files.schema().BufferT()
    buffer.data = np.ascontiguousarray(values).reshape(-1).view(np.uint8)
    tensor.buffer, tensor.sparsity = len(model.buffers), None
    model.buffers.append(buffer)


def become(model: Any, operator: Any, label: str) -> None:
    """Make the operator a built-in one that has no options."""
    schema = lite_files.schema()
    code = schema.OperatorCodeT()
    code.builtinCode = code.deprecatedBuiltinCode = getattr(schema.BuiltinOperator, label)
    known = [(other.builtinCode, other.version) for other in model.operatorCodes]
    if (code.builtinCode, code.version) not in known:
        model.operatorCodes.append(code)
        known.append((code.builtinCode, code.version))
    operator.opcodeIndex = known.index((code.builtinCode, code.version))
    operator.builtinOptionsType, operator.builtinOptions = 0, None


class LiteModel:
    def __init__(self, model: Any, label: str, content: bytes | None = None) -> None:
        """`model` is an object of the schema, and `content` is its file if it has one."""
        self.model, self.label = model, label
        self.graph = model.subgraphs[0]
        self.tensors = self.graph.tensors or []
        self.operators = self.graph.operators or []
        self.names = lite_files.tensor_names(self.graph)
        self.inputs, self.outputs = lite_files.ends(model, "inputs"), lite_files.ends(model, "outputs")
        self._content = content
        #: For each weight that an operator unpacks, that operator.
        self.unpacking: dict[int, Any] = {}
        for operator in self.operators:
            if self.label_of(operator) in UNPACKING and self.is_constant(operator.inputs[0]):
                self.unpacking[int(operator.outputs[0])] = operator

    @classmethod
    def of_file(cls, path: Path) -> "LiteModel":
        reads.add(path)
        with reading(path):
            content = path.read_bytes()
            return cls(lite_files.parsed(np.frombuffer(content, np.uint8)), str(path), content)

    def label_of(self, operator: Any) -> str:
        return lite_files.operator_of(self.model, operator)

    def is_constant(self, index: int) -> bool:
        if index < 0:
            return False
        return index in self.unpacking or lite_files.data_of(self.model, self.tensors[index]) is not None

    def constant(self, index: int) -> Array | None:
        """None for a tensor that is computed, or that holds no numbers."""
        if not self.is_constant(index):
            return None
        tensor, operator = self.tensors[index], self.unpacking.get(index)
        if operator and self.label_of(operator) == "DENSIFY":
            return self._dense(int(operator.inputs[0]))
        if operator:
            values = self.constant(int(operator.inputs[0]))
            return None if values is None else _as_stored(tensor, values)
        data = lite_files.data_of(self.model, tensor)
        if tensor.sparsity:
            return self._dense(index)
        if data is None or lite_files.why_unreadable(tensor):
            return None
        return real(tensor, lite_files.decoded(tensor, data))

    def _dense(self, index: int) -> Array:
        """Have the runtime fill in the zeros of a sparse tensor."""
        model, graph, operator = copy.copy(self.model), lite_files.schema().SubGraphT(), lite_files.schema().OperatorT()
        model.subgraphs, model.operatorCodes, model.signatureDefs, model.metadata = [graph], [], None, None
        graph.tensors, graph.operators = [self.tensors[index], copy.copy(self.tensors[index])], [operator]
        graph.tensors[1].sparsity, graph.tensors[1].buffer = None, 0
        graph.inputs, graph.outputs, operator.inputs, operator.outputs = [], [1], [0], [1]
        become(model, operator, "DENSIFY")
        return LiteModel(model, self.label).run({}, inner=True)[-1]

    def subgraph(self, number: int) -> "LiteModel":
        """A model for reading the tensors of one subgraph."""
        model = copy.copy(self.model)
        model.subgraphs, model.signatureDefs = [self.model.subgraphs[number]], None
        return LiteModel(model, self.label)

    def editable(self) -> Any:
        """A copy of the schema's object that shares the buffers' bytes."""
        shared = {id(buffer.data): buffer.data for buffer in self.model.buffers if buffer.data is not None}
        return copy.deepcopy(self.model, shared)

    @cached_property
    def unfused(self) -> "LiteModel":
        """The same model, in which the fused activation of each float layer and sum is an operator of its own."""

        def is_fused(operator: Any) -> bool:
            is_layer = self.label_of(operator).endswith(("CONV_2D", "FULLY_CONNECTED", "ADD"))
            is_float = is_layer and lite_files.type_of(self.tensors[operator.outputs[0]]) == "float32"
            return is_float and lite_files.activation_of(operator) in ("RELU", "RELU6", "RELU_N1_TO_1")

        if not any(map(is_fused, self.operators)):
            return self
        model = self.editable()
        graph, operators = model.subgraphs[0], []
        for operator in graph.operators:
            operators.append(operator)
            if is_fused(operator):
                label, after = str(lite_files.activation_of(operator)), lite_files.schema().OperatorT()
                before = copy.copy(graph.tensors[operator.outputs[0]])
                before.name = f"{self.names[operator.outputs[0]]} (before {label})".encode()
                after.inputs, after.outputs = [len(graph.tensors)], operator.outputs
                operator.outputs, operator.builtinOptions.fusedActivationFunction = after.inputs, 0
                graph.tensors.append(before)
                become(model, after, label)
                operators.append(after)
        graph.operators = operators
        return LiteModel(model, self.label)

    def with_constants(self, replaced: Mapping[int, Array]) -> "LiteModel":
        model = self.editable()
        graph = model.subgraphs[0]
        for index, values in replaced.items():
            if lite_files.type_of(graph.tensors[index]).endswith("int4"):
                raise NotSupported("porter does not write 4-bit tensors")
            store(model, graph.tensors[index], _as_stored(graph.tensors[index], values))
        graph.operators = [operator for operator in graph.operators if operator.outputs[0] not in replaced]
        return LiteModel(model, self.label)

    def alone(self, operator: Any) -> "LiteModel":
        """A model of one operator. Its inputs are the operator's that are no constants, and its outputs come last."""
        model, graph, single = copy.copy(self.model), copy.copy(self.graph), copy.copy(operator)
        used = [index for index in dict.fromkeys(numbers(operator.inputs) + numbers(operator.outputs)) if index >= 0]
        places = {-1: -1} | {index: place for place, index in enumerate(used)}
        graph.tensors, model.buffers = [copy.copy(self.tensors[index]) for index in used], list(model.buffers)
        for index, tensor in zip(used, graph.tensors, strict=True):
            if index in self.unpacking and index not in numbers(operator.outputs):
                store(model, tensor, _as_stored(tensor, np.asarray(self.constant(index))))
        single.inputs, single.outputs = (
            [places[index] for index in numbers(side)] for side in (operator.inputs, operator.outputs)
        )
        graph.inputs = [places[index] for index in dict.fromkeys(numbers(operator.inputs)) if self.is_fed(index)]
        graph.operators, graph.outputs, single.intermediates = [single], single.outputs, None
        model.subgraphs, model.signatureDefs, model.metadata = [graph, *model.subgraphs[1:]], None, None
        return LiteModel(model, self.label)

    def is_fed(self, index: int) -> bool:
        """Whether an operator gets this tensor from the run, as opposed to a weight or its own state."""
        return index >= 0 and not self.is_constant(index) and not self.tensors[index].isVariable

    @cached_property
    def _packed(self) -> bytes:
        import flatbuffers

        model = copy.copy(self.model)
        used = {tensor.buffer for graph in model.subgraphs for tensor in graph.tensors or ()}
        used |= {entry.buffer for entry in model.metadata or ()}
        empty = lite_files.schema().BufferT()
        model.buffers = [buffer if number in used else empty for number, buffer in enumerate(model.buffers)]
        size = sum(len(buffer.data) for buffer in model.buffers if buffer.data is not None)
        if size > _LARGEST:
            raise NotSupported(f"a changed copy of {self.label} would be over the format's limit of 2 GiB")
        builder = flatbuffers.Builder(size + (1 << 16))
        builder.Finish(model.Pack(builder), file_identifier=b"TFL3")
        return bytes(builder.Output())

    def takes_one_sample(self) -> bool:
        shapes = [lite_files.declared_shape(self.tensors[index]) for index in self.inputs.values()]
        return bool(shapes) and all(len(shape) > 1 and shape[0] == 1 for shape in shapes)

    def run(self, feed: Mapping[int, Array], *, inner: bool) -> dict[int, Array]:
        """Give the outputs, or with `inner` every computed tensor. The last output is also at the index -1."""
        count = len(next(iter(feed.values()))) if self.takes_one_sample() else 1
        if count == 1:
            return self._run_each([feed], inner)[0]
        samples = [{index: values[row : row + 1] for index, values in feed.items()} for row in range(count)]
        parts = self._run_each(samples, inner)
        return {
            index: joined_samples([part[index] for part in parts]) if first.ndim else first
            for index, first in parts[0].items()
        }

    def _run_each(self, feeds: Sequence[Mapping[int, Array]], inner: bool) -> list[dict[int, Array]]:
        """A plain run takes the default delegate, as users' runs do. That one hides the inner tensors."""
        from ai_edge_litert.interpreter import Interpreter, OpResolverType

        resolver = OpResolverType.BUILTIN_WITHOUT_DEFAULT_DELEGATES if inner else OpResolverType.AUTO
        computed = [index for operator in self.operators for index in numbers(operator.outputs)] if inner else []
        wanted = [*computed, *self.inputs.values(), *self.outputs.values()] if inner else [*self.outputs.values()]
        wanted = [index for index in wanted if not lite_files.why_unreadable(self.tensors[index])]
        content, results = self._content or self._packed, []
        try:
            interpreter = Interpreter(
                model_content=content, experimental_op_resolver_type=resolver, experimental_preserve_all_tensors=inner
            )
            for index, values in feeds[0].items():
                if list(values.shape) != numbers(self.tensors[index].shape):
                    interpreter.resize_tensor_input(index, values.shape)
            interpreter.allocate_tensors()
            for feed in feeds:
                interpreter.reset_all_variables()
                for index, values in feed.items():
                    interpreter.set_tensor(index, _as_stored(self.tensors[index], values))
                interpreter.invoke()
                results.append({index: real(self.tensors[index], _read(interpreter, index)) for index in wanted})
        except (RuntimeError, ValueError) as error:
            reason = re.sub(r"\S+\.(cc|h):\d+ ", "", " ".join(str(error).split()))[:400]
            raise RunFailed(f"LiteRT cannot run {self.label}: {reason}") from None
        return [found | {-1: found[wanted[-1]]} for found in results]


def _read(interpreter: Any, index: int) -> Array:
    try:
        return np.asarray(interpreter.get_tensor(index))
    except ValueError:  # the runtime allocates nothing for an empty tensor
        return np.zeros(0, np.float32)

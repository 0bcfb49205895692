"""TensorFlow Lite files, through the schema that comes with their runtime."""

import math
import mmap
import struct
from collections.abc import Iterator
from functools import cache, partial
from pathlib import Path
from types import ModuleType
from typing import Any

import numpy as np

from porter.formats import dtypes
from porter.formats.checkpoint import Array, Checkpoint, Tensor, checked_shape, stored_tensor
from porter.formats.faults import Damaged, Truncated, reading
from porter.formats.spans import File, Span
from porter.formats.unique import UniqueNames
from porter.support import requirements

REQUIRES = {"ai_edge_litert": "tflite"}
#: The types that are stored two to a byte, with the first in the low bits.
_PACKED = ("int4", "uint4")


def schema() -> ModuleType:
    requirements.require(REQUIRES, "a TensorFlow Lite file")
    from ai_edge_litert import schema_py_generated

    return schema_py_generated  # type: ignore[no-any-return]


@cache
def code_names(enumeration: str) -> dict[int, str]:
    return {code: name for name, code in vars(getattr(schema(), enumeration)).items() if name[0].isupper()}


def type_of(tensor: Any) -> str:
    return code_names("TensorType").get(tensor.type, "other").lower()


def operator_of(model: Any, operator: Any) -> str:
    code = model.operatorCodes[operator.opcodeIndex]
    if code.customCode:
        return _text(code.customCode)
    number = max(code.builtinCode, code.deprecatedBuiltinCode)
    return code_names("BuiltinOperator").get(number, f"operator {number}")


def activation_of(operator: Any) -> str | None:
    """The activation that is fused into the operator."""
    code = getattr(operator.builtinOptions, "fusedActivationFunction", 0)
    return code_names("ActivationFunctionType")[code] if code else None


def _text(stored: bytes | None) -> str:
    return (stored or b"").decode(errors="backslashreplace")


def numbers(stored: Any) -> list[int]:
    """The schema gives None for an empty list."""
    return [] if stored is None else [int(number) for number in stored]


def tensor_names(graph: Any) -> list[str]:
    """A file may leave tensors unnamed, or give several the same name."""
    names = UniqueNames()
    return [names.claim(_text(tensor.name) or f"tensor_{index}") for index, tensor in enumerate(graph.tensors or ())]


def ends(model: Any, side: str) -> dict[str, int]:
    """The main graph's `inputs` or `outputs` in the file's order, by the signature's names if it has one."""
    graph, names = model.subgraphs[0], tensor_names(model.subgraphs[0])
    for signature in reversed(model.signatureDefs or ()):
        for end in getattr(signature, side) or () if signature.subgraphIndex == 0 else ():
            names[end.tensorIndex] = _text(end.name)
    return {names[index]: index for index in numbers(getattr(graph, side))}


def declared_shape(tensor: Any) -> tuple[int | None, ...]:
    return tuple(None if size < 0 else size for size in numbers(tensor.shapeSignature) or numbers(tensor.shape))


def parsed(content: Array) -> Any:
    """The model's buffers are views of the `content`, also those that lie after the flatbuffer."""
    try:
        model = schema().ModelT.InitFromPackedBuf(content.data, 0)
    except (ValueError, TypeError, IndexError, struct.error):
        raise Truncated("it refers to data past its end") from None
    if not model.subgraphs:
        raise Damaged("it holds no graph")
    for buffer in model.buffers or ():
        if buffer.offset > 1:
            if buffer.offset + buffer.size > content.size:
                raise Truncated("its data ends early")
            buffer.data = content[buffer.offset : buffer.offset + buffer.size]
        buffer.offset = buffer.size = 0
    for graph in model.subgraphs:
        _check(model, graph)
    return model


def _check(model: Any, graph: Any) -> None:
    tensors = graph.tensors or ()
    sides = [side for user in (graph, *(graph.operators or ())) for side in (user.inputs, user.outputs)]
    if not all(-1 <= index < len(tensors) for side in sides for index in numbers(side)):
        raise Damaged("an operator refers to a tensor that it does not have")
    for tensor in tensors:
        if (data := data_of(model, tensor)) is not None and not why_unreadable(tensor):
            # These fail if the bytes or the scales do not fit the shape.
            values, grid = decoded(tensor, data), grid_of(tensor)
            np.broadcast_shapes(values.shape, *(part.shape for part in grid or ()))


def data_of(model: Any, tensor: Any) -> Array | None:
    """The bytes of a constant. None for a tensor that is computed."""
    data: Array | None = model.buffers[tensor.buffer].data
    return data if data is not None and len(data) else None


def why_unreadable(tensor: Any) -> str | None:
    if tensor.sparsity:
        return "a sparse tensor"
    is_known = type_of(tensor) in (*dtypes.NUMPY, *dtypes.EXTENDED, *_PACKED)
    return None if is_known else f"a tensor of the type {type_of(tensor)}"


def decoded(tensor: Any, data: Array) -> Array:
    shape, kind = numbers(tensor.shape), type_of(tensor)
    if kind not in _PACKED:
        return data.view(dtypes.named(kind)).reshape(shape)
    halves = np.stack([data << 4, data], -1).reshape(-1)[: math.prod(shape)]
    return np.asarray(halves.view(np.int8 if kind == "int4" else np.uint8) >> 4).reshape(shape)


def grid_of(tensor: Any) -> tuple[Array, Array] | None:
    """The scale and the zero point of a quantized tensor, shaped so that they broadcast against it."""
    parameters = tensor.quantization
    if parameters is None or parameters.scale is None or not len(parameters.scale) or "int" not in type_of(tensor):
        return None
    scale = np.asarray(parameters.scale, np.float32)
    zero = np.asarray(numbers(parameters.zeroPoint) or [0])
    if scale.size == 1:
        return scale.reshape(()), zero[0].reshape(())
    rank = len(numbers(tensor.shape))
    # Old files give a bias the axis of its kernel.
    shape = [-1 if axis == parameters.quantizedDimension or rank == 1 else 1 for axis in range(rank)]
    return scale.reshape(shape), zero.reshape(shape)


def _mapped(path: Path) -> Array:
    with path.open("rb") as file:
        return np.frombuffer(mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ), np.uint8)


def _constants(model: Any) -> Iterator[tuple[str, Any, Array]]:
    for number, graph in enumerate(model.subgraphs):
        for name, tensor in zip(tensor_names(graph), graph.tensors or (), strict=True):
            if (data := data_of(model, tensor)) is not None:
                yield f"subgraph_{number}/{name}" if number else name, tensor, data


def _unpacked(kind: str, shape: tuple[int, ...], span: Span) -> Array:
    description = schema().TensorT()
    description.type, description.shape = getattr(schema().TensorType, kind.upper()), shape
    return decoded(description, span.read(0, span.size))


def read(path: Path) -> Checkpoint:
    """A quantized tensor is listed as its integers, with its scale and its zero point beside it."""
    file, content = File(path), _mapped(path)
    model, checkpoint, names = parsed(content), Checkpoint({}), UniqueNames()
    for name, tensor, data in _constants(model):
        name, kind = names.claim(name), type_of(tensor)
        span, shape = (
            Span(file, data.ctypes.data - content.ctypes.data, data.size),
            checked_shape(numbers(tensor.shape)),
        )
        if reason := why_unreadable(tensor):
            checkpoint.unreadable[name] = reason
            continue
        if kind in _PACKED:
            checkpoint.tensors[name] = Tensor(
                shape, dtypes.named(kind[:-1] + "8"), partial(_unpacked, kind, shape, span)
            )
        else:
            checkpoint.tensors[name] = stored_tensor(span, shape, dtypes.named(kind))
        for part, values in zip(("scale", "zero_point"), grid_of(tensor) or (), strict=False):
            checkpoint.tensors[names.claim(f"{name}/{part}")] = Tensor.of(values.copy())
    return checkpoint


def outline(path: Path) -> dict[str, Any]:
    """The main graph's inputs, outputs and operators."""
    with reading(path):
        model = parsed(_mapped(path))
        graph, names = model.subgraphs[0], tensor_names(model.subgraphs[0])

        def described(name: str, index: int) -> dict[str, Any]:
            tensor = graph.tensors[index]
            shape = ["?" if size is None else size for size in declared_shape(tensor)]
            return {"name": name, "dtype": type_of(tensor), "shape": shape}

        def node(operator: Any) -> dict[str, Any]:
            inputs, outputs = (
                [names[index] for index in numbers(side) if index >= 0] for side in (operator.inputs, operator.outputs)
            )
            label = " + ".join(filter(None, [operator_of(model, operator), activation_of(operator)]))
            return {"name": "", "op": label, "inputs": inputs, "outputs": outputs}

        return {
            "schema_version": model.version,
            "producer": _text(model.description),
            "inputs": [described(*end) for end in ends(model, "inputs").items()],
            "outputs": [described(*end) for end in ends(model, "outputs").items()],
            "nodes": [node(operator) for operator in graph.operators or ()],
        }

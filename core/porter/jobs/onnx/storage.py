"""Load a model without its weights, and write it with fresh shapes and its own copy of them."""

import collections
from collections.abc import Callable
from functools import cache
from pathlib import Path
from typing import Any

import onnx
import onnx_ir as ir

from porter.formats.companions import companion
from porter.formats.faults import reading
from porter.formats.spans import File, Span
from porter.frameworks.onnx import external
from porter.jobs.onnx.copier import Copier
from porter.support.errors import PorterError

# Shape inference reads small tensors, and cannot reach external ones.
_SMALL = 1024
# So that a runtime can map each tensor, on Windows too.
_ALIGNMENT = 1 << 16


class _DataFiles:
    """A model's external data files. Each is looked up once, however many tensors it holds."""

    def __init__(self, owner: Path) -> None:
        self._file = cache(lambda location: File(companion(owner, location, "its external data file")))

    def span(self, tensor: Any) -> Span:
        place = {entry.key: entry.value for entry in tensor.external_data}
        size = int(place.get("length", 0)) or ir.serde.deserialize_tensor(tensor).nbytes
        return Span(self._file(place["location"]), int(place.get("offset", 0)), size)


def _inferred(model: Any, *, strict: bool) -> Any:
    for graph in external.graphs(model.graph):
        del graph.value_info[:]
    return onnx.shape_inference.infer_shapes(model, strict_mode=strict, data_prop=True)


def load(path: Path) -> ir.Model:
    model = onnx.load(path, "protobuf", load_external_data=False)
    if model.graph.sparse_initializer or model.training_info:
        raise PorterError(f"{path} has sparse initializers or training information, which an edit would lose.")
    files = _DataFiles(path)
    with reading(path):
        for tensor in external.tensors(model):
            if (span := files.span(tensor)).size <= _SMALL:
                tensor.raw_data, tensor.data_location = span.read().tobytes(), onnx.TensorProto.DEFAULT
                del tensor.external_data[:]
    try:
        loaded = ir.serde.deserialize_model(model)
        loaded.graph.sort()
        return ir.serde.deserialize_model(_inferred(ir.serde.serialize_model(loaded), strict=False))
    except (
        ir.serde.SerdeError,
        ValueError,
        onnx.shape_inference.InferenceError,
        onnx.checker.ValidationError,
    ) as error:
        raise PorterError(f"{path} is not a valid graph: {error.__cause__ or error}") from None


def with_fresh_shapes(model: ir.Model, changed: set[str], *, rebatched: bool) -> Any:
    """Serialise the model with all shapes inferred anew. An output size that cannot be inferred keeps its old value."""
    proto = ir.serde.serialize_model(model)
    before = [onnx.ValueInfoProto.FromString(output.SerializeToString()) for output in proto.graph.output]
    bodies = list(external.graphs(proto.graph))[1:] if changed or rebatched else []
    for value in (end for body in bodies for end in [*body.input, *body.output]):
        for size in value.type.tensor_type.shape.dim:
            size.Clear()
    for output in proto.graph.output:
        if output.name in changed:
            output.ClearField("type")
        elif output.type.HasField("tensor_type"):
            output.type.tensor_type.ClearField("shape")
    # onnxruntime refuses two nodes of one name.
    seen = collections.Counter[str]()
    for node in proto.graph.node:
        seen[node.name] += 1
        node.name += f"/{node.output[0]}" * (bool(node.name) and seen[node.name] > 1)
    try:
        proto = _inferred(proto, strict=True)
    except (onnx.shape_inference.InferenceError, onnx.checker.ValidationError) as error:
        raise PorterError(
            f"after the edits, the graph's shapes do not fit: {str(error).splitlines()[0][:300]}"
        ) from None
    for output, old in zip(proto.graph.output, before, strict=True):
        _complete(output, old, trusted=output.name not in changed)
    return proto


def refresh_shapes(model: ir.Model, changed: set[str], *, rebatched: bool) -> None:
    """Update the main graph's shapes in place, for an edit that reads them after earlier edits."""
    graph = with_fresh_shapes(model, changed, rebatched=rebatched).graph
    known = {info.name: info.type for info in [*graph.value_info, *graph.output]}
    for value in (value for node in model.graph for value in node.outputs):
        value.shape = ir.serde.deserialize_type_proto_for_shape(known[value.name]) if value.name in known else None


def _complete(output: Any, old: Any, *, trusted: bool) -> None:
    if not output.type.WhichOneof("value"):
        output.type.CopyFrom(old.type)
    elif output.type.HasField("tensor_type") and old.type.tensor_type.HasField("shape") and trusted:
        shape, known = output.type.tensor_type.shape, old.type.tensor_type.shape
        if not output.type.tensor_type.HasField("shape"):
            shape.CopyFrom(known)
        for size, old_size in zip(shape.dim, known.dim, strict=False):
            if not size.HasField("dim_value") and size.dim_param[:5] in ("", "unk__"):
                size.CopyFrom(old_size)


def write(proto: Any, source: Path, path: Path, measure: Callable[[str], Any]) -> None:
    """Write and check the model. `measure` runs it to get an output whose rank cannot be inferred."""
    stored, files = list(external.tensors(proto)), _DataFiles(source)
    if stored:
        with path.with_name(f"{path.name}.data").open("wb", buffering=0) as data, reading(source, os_errors=False):
            copier = Copier(data)
            for tensor in stored:
                span = files.span(tensor)
                offset = copier.append(span, _ALIGNMENT if span.size > 16 * _ALIGNMENT else 64)
                place = {"location": f"{path.name}.data", "offset": offset, "length": span.size}
                del tensor.external_data[:]
                tensor.external_data.extend(
                    onnx.StringStringEntryProto(key=key, value=str(value)) for key, value in place.items()
                )
    path.write_bytes(proto.SerializeToString())
    for output in proto.graph.output:
        if output.type.WhichOneof("value") in (None, "tensor_type") and not output.type.tensor_type.HasField("shape"):
            values = measure(output.name)
            kind = onnx.helper.np_dtype_to_tensor_dtype(values.dtype)
            output.type.CopyFrom(onnx.helper.make_tensor_type_proto(kind, [None] * values.ndim))
            path.write_bytes(proto.SerializeToString())
    try:
        onnx.checker.check_model(path, full_check=True)
    except (onnx.checker.ValidationError, onnx.shape_inference.InferenceError) as error:
        raise PorterError(f"the edited model fails ONNX's checker: {str(error).splitlines()[0][:300]}") from None

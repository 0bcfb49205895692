"""Read the nodes of an ONNX graph in order, with its functions, branches and loops."""

import re
from collections import ChainMap
from collections.abc import Mapping, MutableMapping, Sequence
from dataclasses import dataclass
from functools import cache, partial
from pathlib import Path
from typing import Any

import numpy as np
import onnx
from onnx import AttributeProto, NodeProto, helper, numpy_helper

from porter.frameworks.onnx.layers import name_of
from porter.frameworks.onnx.lowering import arithmetic, arrangement, control, fused, layers, recurrent
from porter.frameworks.onnx.lowering.nodes import OnnxNode, dtype_name
from porter.frameworks.onnx.lowering.paths import AuthorsModules
from porter.frameworks.quantized_ranges import clamped
from porter.network.builder import Builder
from porter.network.settings import Settings
from porter.network.steps import Edge, Foreign, TensorType, Untranslatable, constant
from porter.running.rounding import Expansion
from porter.support.arrays import Array

#: A tensor, or a sequence of them.
Held = Edge | tuple[Edge, ...]
READERS = arithmetic.READERS | arrangement.READERS | control.READERS | layers.READERS | recurrent.READERS
_BY_DOMAIN = {"": READERS | fused.WITHDRAWN, "com.microsoft": fused.READERS, "ai.onnx.ml": fused.READERS}
_OLDEST, _DEEPEST = 7, 64


@dataclass(frozen=True)
class GraphFile:
    """What all the graphs of one file share."""

    #: Where its external data lies.
    folder: Path
    functions: Mapping[tuple[str, str, str], onnx.FunctionProto]
    modules: AuthorsModules
    #: The expansion that the file is, if it is one.
    expansion: Expansion | None

    def array(self, tensor: onnx.TensorProto) -> Array:
        return numpy_helper.to_array(tensor, str(self.folder))


def _domain(name: str) -> str:
    return "" if name == "ai.onnx" else name


def versions_in(owner: onnx.ModelProto | onnx.FunctionProto) -> dict[str, int]:
    return {_domain(opset.domain): opset.version for opset in owner.opset_import}


@cache
def _schema(name: str, version: int, domain: str) -> onnx.defs.OpSchema | None:
    try:
        return onnx.defs.get_schema(name, version, domain)
    except onnx.defs.SchemaError:
        return None


@cache
def _defaults(schema: onnx.defs.OpSchema | None) -> dict[str, AttributeProto]:
    stated = schema.attributes if schema else {}
    return {name: attribute.default_value for name, attribute in stated.items() if attribute.default_value.type}


def _type_proto(edge: Edge | None) -> onnx.TypeProto:
    if edge is None:
        return onnx.TypeProto()
    return helper.make_tensor_type_proto(helper.np_dtype_to_tensor_dtype(np.dtype(edge.dtype)), edge.shape)


@dataclass
class Scope:
    """The tensors that one graph or function can name."""

    file: GraphFile
    graph: Builder
    known: MutableMapping[str, Any]
    versions: Mapping[str, int]
    #: In a function, the attributes of its call.
    given: Mapping[str, AttributeProto] | None = None
    depth: int = 0

    def read_graph(self, body: onnx.GraphProto) -> list[Any]:
        for tensor in body.initializer:
            if tensor.name not in self.known or self.depth:
                self.known[tensor.name] = self.file.modules.name_weight(constant(self.file.array(tensor), tensor.name))
        for node in body.node:
            self._read(node)
        return [self._held(value.name) for value in body.output]

    def _held(self, name: str) -> Any:
        if name not in self.known:
            return self.graph.refuse("onnx.Graph", [], 1, f"nothing in it makes the tensor {name}")[0]
        return self.known[name]

    def _run_body(self, body: onnx.GraphProto, graph: Builder, inputs: Sequence[Held]) -> list[Any]:
        own = dict(zip((value.name for value in body.input), inputs, strict=False))
        inner = Scope(self.file, graph, ChainMap(own, self.known), self.versions, self.given, self.depth + 1)
        return inner.read_graph(body)

    def _plain(self, attribute: AttributeProto) -> Any:
        value = helper.get_attribute_value(attribute)
        match attribute.type:
            case AttributeProto.GRAPH:
                return partial(self._run_body, value)
            case AttributeProto.TENSOR:
                return self.file.array(value)
            case AttributeProto.FLOAT:
                return np.float32(value)
            case AttributeProto.FLOATS:
                return tuple(np.array(value, np.float32))
            case AttributeProto.STRING:
                return value.decode(errors="replace")
            case AttributeProto.STRINGS:
                return tuple(item.decode(errors="replace") for item in value)
        return tuple(value) if isinstance(value, list) else value

    def _attributes(self, node: NodeProto) -> dict[str, AttributeProto]:
        given = self.given or {}
        found = {item.name: given.get(item.ref_attr_name) if item.ref_attr_name else item for item in node.attribute}
        return {name: attribute for name, attribute in found.items() if attribute is not None}

    def _read(self, node: NodeProto) -> None:
        graph, modules, domain = self.graph, self.file.modules, _domain(node.domain)
        inputs = [self._held(name) if name else None for name in node.input]
        inputs = [modules.own_copy(item, node) if isinstance(item, Edge) else item for item in inputs]
        edges = [edge for item in inputs if item for edge in (item if isinstance(item, tuple) else [item])]
        if self.given is None:
            graph.name = re.sub(r"(?<=[a-z])(?=[A-Z])", "_", node.op_type).lower()
            owners, graph.path = modules.enter(node, edges)
            graph.owners = () if graph.is_inner else owners
        version = self.versions.get(domain, 1)
        schema, attributes = _schema(node.op_type, version, domain), self._attributes(node)
        defaults = {name: self._plain(attribute) for name, attribute in _defaults(schema).items()}
        own = {name: self._plain(attribute) for name, attribute in attributes.items()}
        chosen = [name for name in own if name not in defaults or own[name] != defaults[name]]
        settings = Settings(defaults | own, chosen)
        reader = None
        if function := self.file.functions.get((node.domain, node.op_type, node.overload)):
            reader = partial(self._call, function, attributes, settings, inputs)
        elif found := _BY_DOMAIN.get(domain, {}).get(node.op_type):
            reader = partial(found, OnnxNode(graph, settings, version, len(node.output)), *inputs)
        elif schema and (schema.has_function or schema.has_context_dependent_function):  # type: ignore[attr-defined]
            reader = partial(self._call_standard, schema, node, _defaults(schema) | attributes, settings, inputs)
        source = Foreign(f"onnx.{node.op_type}", settings, partial(self._computed, node))
        if not domain and version < _OLDEST:
            results = graph.refuse(
                source.name, edges, len(node.output), f"its opset, {version}, is older than {_OLDEST}"
            )
        else:
            results = graph.read(source, edges, len(node.output), reader, partial(self._types, schema, node, inputs))
        for name, result in zip(node.output, results, strict=False):
            self.known[name] = self._finished(node, name, result) if isinstance(result, Edge) else result

    def _finished(self, node: NodeProto, name: str, edge: Edge) -> Edge:
        edge = clamped(self.graph, edge, self.file.expansion, name_of(node))
        # The old exporter stores equal weights once, and names the others by copying it.
        is_copy = node.op_type == "Identity" and edge.values is not None and self.file.modules.are_known
        if is_copy or (node.op_type == "Constant" and edge.number is None and edge.values is not None):
            own = self.file.modules.name_weight(constant(edge.values, name), is_named="." in name)
            return own if own.is_weight or not is_copy else edge
        return edge

    def _call(
        self, function: onnx.FunctionProto, given: Mapping[str, AttributeProto], settings: Settings, inputs: list[Any]
    ) -> list[Any]:
        if self.depth > _DEEPEST:
            raise Untranslatable("it calls itself")
        settings.ignore(*settings)
        known = dict.fromkeys(function.input) | dict(zip(function.input, inputs, strict=False))
        defaults = {attribute.name: attribute for attribute in function.attribute_proto}
        versions = {**self.versions, **versions_in(function)}
        inner = Scope(self.file, self.graph, known, versions, {**defaults, **given}, self.depth + 1)
        for node in function.node:
            inner._read(node)
        return [inner._held(name) for name in function.output]

    def _call_standard(
        self, schema: Any, node: NodeProto, given: Mapping[str, AttributeProto], settings: Settings, inputs: list[Any]
    ) -> list[Any]:
        """The standard defines many operators as functions of others."""
        if not schema.has_context_dependent_function:
            return self._call(schema.function_body, given, settings, inputs)
        call = helper.make_node(node.op_type, node.input, node.output)
        for name, attribute in given.items():
            call.attribute.append(attribute)
            call.attribute[-1].name = name
        types = [_type_proto(edge).SerializeToString() for edge in inputs]
        text = schema.get_context_dependent_function(call.SerializeToString(), types)
        return self._call(onnx.FunctionProto.FromString(text), given, settings, inputs)

    def _types(self, schema: Any, node: NodeProto, inputs: list[Any]) -> list[TensorType]:
        """For an operator of a plugin's that the standard does not know, each result is like the first input."""
        if schema is None:
            return [inputs[0].type] * len(node.output)
        given = {name: edge for name, edge in zip(node.input, inputs, strict=True) if edge}
        data = {name: numpy_helper.from_array(edge.values) for name, edge in given.items() if edge.is_constant}
        types = {name: _type_proto(edge) for name, edge in given.items()}
        found = onnx.shape_inference.infer_node_outputs(schema, node, types, data)
        tensors = [found[name].tensor_type for name in node.output]
        if not all(tensor.HasField("shape") for tensor in tensors):
            raise Untranslatable("the number of axes of its result is not fixed")
        return [
            TensorType([size.dim_value or None for size in one.shape.dim], dtype_name(one.elem_type)) for one in tensors
        ]

    def _computed(self, node: NodeProto, *arrays: Array) -> list[Array]:
        from onnx.reference import ReferenceEvaluator

        feed = dict(zip(filter(None, node.input), arrays, strict=True))
        try:
            return list(map(np.asarray, ReferenceEvaluator(node, opsets=dict(self.versions)).run(None, feed)))
        except Exception:  # the reference's errors share no base class
            raise NotImplementedError from None

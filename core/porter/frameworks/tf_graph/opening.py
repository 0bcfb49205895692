"""Load a file as a `SavedGraph`. TensorFlow gets only the nodes that are needed, after a safety check."""

from collections.abc import Mapping
from contextlib import suppress
from dataclasses import replace
from pathlib import Path
from typing import Any

import tensorflow.compat.v1 as tf
from google.protobuf import message, text_format
from tensorflow.core.protobuf.saved_model_pb2 import SavedModel

from porter.formats import builtin, locate
from porter.formats.faults import reading
from porter.frameworks.framework import Opening
from porter.frameworks.tf_graph import ends, files, guard, inlining
from porter.frameworks.tf_graph.files import Kind, StoredGraph
from porter.frameworks.tf_graph.nodes import (
    VARIABLES,
    GraphError,
    Node,
    Nodes,
    data_inputs,
    full_name,
    node_of,
    origin,
    split,
    upstream,
)
from porter.frameworks.tf_graph.saved import SavedGraph
from porter.support.errors import PorterError, some


def restore_shape(nodes: Nodes, uncut: Nodes, tensor: str) -> None:
    """Give the placeholder that stands for `tensor` its shape. Nothing is run, and nothing unvetted is imported."""
    name = node_of(tensor)
    former, _, output = name.partition("/output_")
    original, index = split(f"{former}:{output}") if name not in uncut else (name, 0)
    if "shape" in nodes[name].attr or nodes[name] is uncut.get(original):
        return
    stated = [
        uncut[original].attr[key].list.shape
        for key in ("_output_shapes", "output_shapes")
        if key in uncut[original].attr
    ]
    shape = tf.TensorShape(stated[0][index] if stated and stated[0] else None)
    before = [uncut[other] for other in upstream(uncut, [original])]
    if shape.rank is None and not any(map(guard.objection, before)):
        with suppress(ValueError, tf.errors.OpError), tf.Graph().as_default():
            (found,) = tf.import_graph_def(tf.GraphDef(node=before), return_elements=[f"{original}:{index}"])
            shape = found.shape
    nodes[name].attr["shape"].shape.CopyFrom(shape.as_proto())


_INIT_SIGNATURE = "__saved_model_init_op"
_INIT_COLLECTIONS = ("saved_model_main_op", "legacy_init_op")
_RESTORES = ("Restore", "RestoreSlice", "RestoreV2")
_SETTERS = ("Assign", "AssignVariableOp", "LookupTableImport", "LookupTableImportV2")
_CUT_IT = "Cut it off with --start or --end or, if you trust the file, load it in a MODULE:FACTORY."
_TRUST_IT = "It is part of loading the model. If you trust the file, load it in a MODULE:FACTORY."


def open_graph(stored: StoredGraph, opening: Opening) -> SavedGraph:
    with reading(stored.file):
        try:
            return _open(stored, opening)
        except GraphError as error:
            raise PorterError(f"cannot run {stored.file}: {error}") from None
        except (message.DecodeError, text_format.ParseError):
            raise PorterError(
                f"{stored.file} is not a whole {stored.kind.value}: it is truncated or damaged. Copy it again."
            ) from None
        except tf.errors.OpError as error:
            reason = " ".join(error.message.split())[-300:]
            raise PorterError(f"TensorFlow cannot load {stored.file}: {reason}\nCheck its checkpoint.") from None


def _open(stored: StoredGraph, opening: Opening) -> SavedGraph:
    meta = _meta_graph(stored)
    functions = {function.signature.name: function for function in meta.graph_def.library.function}
    nodes = inlining.inlined(meta.graph_def)
    frozen = stored.kind is Kind.GRAPH and not any(node.op in VARIABLES for node in nodes.values())
    uncut = dict(nodes)
    signature = _signature(meta, opening)
    chosen = ends.cut(nodes, signature, opening, frozen=frozen)
    if signature and not opening.end:
        chosen = replace(chosen, choices=[*chosen.choices, *_other_signatures(meta, signature)])
    # A translation needs the shapes. A comparison takes whatever runs.
    if opening.layers is not None:
        for tensor in chosen.inputs.values():
            restore_shape(nodes, uncut, tensor)
    forward = {name: nodes[name] for name in upstream(nodes, [*chosen.inputs.values(), *chosen.outputs.values()])}
    used = guard.vetted(forward.values(), functions, _CUT_IT)

    initialisers = _initialisers(meta, nodes, forward)
    starting = {name: nodes[name] for name in upstream(nodes, initialisers)}
    used |= guard.vetted(starting.values(), functions, _TRUST_IT)
    setters = _setters(meta, nodes, forward | starting)
    restoring = {name: nodes[name] for name in upstream(nodes, setters)}
    filename = full_name(meta.saver_def.filename_tensor_name)
    others = [node for node in restoring.values() if not _is_own_restore(node, nodes, filename)]
    used |= guard.vetted(others, functions, _TRUST_IT)

    graph = _assembled(meta, forward | starting | restoring, used)
    model = SavedGraph(stored.file, graph, forward, chosen, meta.object_graph_def)
    weights = opening.weights or stored.prefix
    if setters and weights:
        # porter's own reader gives clearer errors for a missing or damaged file.
        prefix = files.prefix_of(locate.read(weights, builtin.FORMATS).path)
        feed = {filename: str(prefix.absolute())} if node_of(filename) in restoring else {}
        model.session.run([model.graph.get_operation_by_name(name) for name in setters], feed)
    elif model.variable_names:
        _fill_by_name(model, weights)
    elif opening.weights:
        raise GraphError(f"it has no variables to fill from {opening.weights}. Leave out --weights.")
    model.session.run([model.graph.get_operation_by_name(name) for name in initialisers])
    return model


def _meta_graph(stored: StoredGraph) -> Any:
    def parsed(into: Any) -> Any:
        if stored.is_text:
            return text_format.Parse(stored.file.read_bytes(), into)
        into.ParseFromString(stored.file.read_bytes())
        return into

    if stored.kind is Kind.SAVED_MODEL:
        every = list(parsed(SavedModel()).meta_graphs)
        serving = [meta for meta in every if list(meta.meta_info_def.tags) == ["serve"]]
        if not serving and len(every) != 1:
            raise GraphError(f"it has {len(every)} graphs, and none tagged serve. Export it for serving.")
        return (serving or every)[0]
    meta = tf.MetaGraphDef()
    parsed(meta.graph_def if stored.kind is Kind.GRAPH else meta)
    return meta


def _signature(meta: Any, opening: Opening) -> Any:
    names = sorted(name for name in meta.signature_def if not name.startswith("__"))
    if "serving_default" in names:
        ends_of = {name: {info.name for info in meta.signature_def[name].outputs.values()} for name in names}
        return meta.signature_def[next((name for name in names if ends_of[name] == {*opening.end}), "serving_default")]
    if len(names) == 1:
        return meta.signature_def[names[0]]
    if opening.end:
        return None
    if names:
        choices = [f"{name} ({_flags_for(meta.signature_def[name])})" for name in names]
        raise GraphError(f"it has several signatures, and no serving_default. Choose one: {some(choices)}")
    if meta.HasField("object_graph_def"):
        raise GraphError("it has no signature. Save it again with signatures=, or load it in a MODULE:FACTORY.")
    return None


def _flags_for(signature: Any) -> str:
    return " ".join(sorted(f"--end {info.name}" for info in signature.outputs.values()))


def _other_signatures(meta: Any, taken: Any) -> list[str]:
    """Name the signatures that are more than the taken one under another name, as Keras's `serve` is."""

    def functions(signature: Any) -> set[str]:
        names = {node_of(info.name) for info in signature.outputs.values()}
        return {_called_function(meta, node) for node in meta.graph_def.node if node.name in names}

    return [
        f"only the default signature is wanted, and not {name}; for that one, give {_flags_for(signature)}"
        for name, signature in sorted(meta.signature_def.items())
        if not name.startswith("__") and functions(signature) != functions(taken)
    ]


def _called_function(meta: Any, node: Node) -> str:
    """Each signature has a wrapper of its own around the function that it calls."""
    if "f" not in node.attr:
        return str(node.name)
    wrapper = next(item for item in meta.graph_def.library.function if item.signature.name == node.attr["f"].func.name)
    called = [inner.attr["f"].func.name for inner in wrapper.node_def if "f" in inner.attr]
    return str(called[0] if len(called) == 1 else wrapper.signature.name)


def _initialisers(meta: Any, nodes: Nodes, forward: Nodes) -> list[str]:
    """List the operations that TensorFlow's loader runs after restoring, which fill lookup tables."""

    def collected(key: str) -> list[str]:
        return [node_of(name) for name in meta.collection_def[key].node_list.value]

    if _INIT_SIGNATURE in meta.signature_def:
        return [node_of(info.name) for info in meta.signature_def[_INIT_SIGNATURE].outputs.values()]
    if main := [name for key in _INIT_COLLECTIONS for name in collected(key)]:
        return main
    # A training graph also has the tables of its input pipeline.
    return [name for name in collected("table_initializer") if name in nodes and _written_to(nodes, name) in forward]


def _written_to(nodes: Nodes, name: str) -> str:
    """Return the variable or table that a node writes to."""
    inputs = data_inputs(nodes[name])
    return node_of(origin(nodes, inputs[0])) if inputs else ""


def _setters(meta: Any, nodes: Nodes, needed: Nodes) -> list[str]:
    """List the restore operations that fill the `needed` nodes, leaving out the optimiser and the input pipeline."""
    if not meta.saver_def.restore_op_name:
        return []
    every = upstream(nodes, [meta.saver_def.restore_op_name])
    return [name for name in every if nodes[name].op in _SETTERS and _written_to(nodes, name) in needed]


def _is_own_restore(node: Node, nodes: Nodes, filename: str) -> bool:
    """Whether a node restores from the checkpoint that porter passes in, and from no other file."""
    if node.op not in _RESTORES:
        return False
    tensor = full_name(node.input[0])
    return tensor == filename or origin(nodes, tensor) == filename


def _assembled(meta: Any, nodes: Nodes, functions: Mapping[str, Any]) -> Any:
    graph = tf.GraphDef(node=nodes.values(), versions=meta.graph_def.versions)
    graph.library.function.extend(functions.values())
    for node in graph.node:
        guard.disarm(node)
    for function in graph.library.function:
        function.attr.clear()
        for node in function.node_def:
            guard.disarm(node)
    return graph


def _fill_by_name(model: SavedGraph, weights: Path | None) -> None:
    if weights is None:
        raise GraphError("it is not frozen. Name the checkpoint of its variables with --weights.")
    checkpoint = locate.read(weights, builtin.FORMATS)
    stored = {name.removesuffix(":0"): name for name in checkpoint}
    if missing := [name for name in model.variable_names if name not in stored]:
        raise GraphError(f"{weights} lacks its variables {some(missing)}. Name its own checkpoint with --weights.")
    model.write({name: checkpoint[stored[name]] for name in model.variable_names})

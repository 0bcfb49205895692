"""Frozen TensorFlow graphs, whose weights are constants."""

import math
import re
from collections.abc import Iterator
from pathlib import Path

import numpy as np

from porter.formats import dtypes, tf_tensors
from porter.formats.checkpoint import Array, Checkpoint, Format, Tensor, stored_tensor
from porter.formats.faults import Damaged, check_repetition
from porter.formats.spans import File
from porter.formats.unique import UniqueNames
from porter.formats.wire import Message, mapped
from porter.support.errors import some

# The first node, its name, and the start of its op. A SavedModel wraps the graph in a meta graph.
_GRAPH = re.compile(rb"\n[\x80-\xff]{0,4}[\0-\x7f]\n[\x80-\xff]?[\0-\x7f][ -~]+\x12", re.DOTALL)
_SAVED_MODEL = b"\x08\x01\x12"
_CONSTANTS = (b"Const", b"HostConst")
_VARIABLES = (b"Variable", b"VariableV2", b"VarHandleOp")
_OPAQUE = {b"ImmutableConst": "constant that is kept outside the graph", b"TRTEngineOp": "TensorRT engine"}
# How a tensor starts inside an attribute: its field, its length, and the field of its dtype.
_TENSOR = re.compile(rb"B[\x80-\xff]{0,4}[\0-\x7f]\x08")
_SHORT_STRING = 1024
_INITIAL_VALUE = re.compile(r"/Initializer/|initial_value$")
# A constant of up to this many values is a setting, such as an image's channel means, and not a weight.
_FEW = 4


def _detect(path: Path, head: bytes) -> bool:
    return bool(_GRAPH.match(head)) or (head.startswith(_SAVED_MODEL) and path.name == "saved_model.pb")


def _constant(file: File, message: Message, dtype: dtypes.DType) -> Tensor:
    shape = tf_tensors.shape_of(message.child(2))
    if tf_tensors.CONTENT in message.fields:
        content = message.span(file, tf_tensors.CONTENT)
        if content.size != math.prod(shape) * dtype.itemsize:
            raise Damaged(f"a constant of shape {shape} has {content.size:,} bytes")
        return stored_tensor(content, shape, dtype)
    span, count = message.span(file), math.prod(shape)
    check_repetition(count * dtype.itemsize, 8 * span.size)

    def load() -> Array:
        listed = tf_tensors.values_of(Message(span.read().data), dtype)
        # The last value that is listed stands for all the rest.
        values = np.full(count, listed[-1] if listed.size else 0, dtype)
        values[: listed.size] = listed
        return values.reshape(shape)

    return Tensor(shape, dtype, load)


def _nodes(top: Message, containing: re.Pattern[bytes] | None = None) -> Iterator[tuple[str, Message]]:
    """Yield the name and the message of each node, in every graph and function."""
    saved = top.data[:3] == _SAVED_MODEL
    for graph in [meta.child(2) for meta in top.children(2)] if saved else [top]:
        bodies = [("", graph, 1)]
        for function in graph.child(2).children(1):
            # The number at the end of a function's name differs from one export to the next.
            bodies.append((re.sub(r"_\d+$", "", function.child(1).text(1)) + "/", function, 3))
        for scope, body, field in bodies:
            for node in body.children(field, containing):
                yield scope + node.text(1), node


def _stored_tensors(name: str, node: Message) -> Iterator[tuple[str, Message]]:
    """Yield a constant's value, or the tensors in any other operation's attributes."""
    constant = node.raw(2) in _CONSTANTS
    for attribute in node.children(5, None if constant else _TENSOR):
        key, value = attribute.text(1), attribute.child(2)
        if 8 in value.fields:
            yield name if constant and key == "value" else f"{name}/{key}", value.child(8)
        for position, tensor in enumerate(value.child(1).children(8)):
            yield f"{name}/{key}/{position}", tensor


def _read(path: Path) -> Checkpoint:
    file, checkpoint, names, strings = File(path), Checkpoint({}), UniqueNames(), []
    with mapped(file) as top:
        for node_name, node in _nodes(top):
            if node.raw(2) in _VARIABLES and not checkpoint.notes:
                checkpoint.notes.append("The graph is not frozen: the values of its variables are in a checkpoint.")
            if kind := _OPAQUE.get(node.raw(2)):
                checkpoint.unreadable[names.claim(node_name)] = kind
            for wanted, message in _stored_tensors(node_name, node):
                name, code = names.claim(wanted), message.number(1)
                if (dtype := tf_tensors.dtype_of(code)) is not None:
                    checkpoint.tensors[name] = _constant(file, message, dtype)
                elif code not in (tf_tensors.STRING, tf_tensors.RESOURCE):
                    checkpoint.unreadable[name] = tf_tensors.unread_kind(code)
                elif message.span(file).size > _SHORT_STRING:
                    strings.append(name)
    if strings:
        checkpoint.notes.append(f"Long string constants were not read: {some(strings)}.")
    return checkpoint


def weights_beside_variables(path: Path) -> dict[str, Tensor]:
    """Find the constants of a SavedModel that could be weights, as when a tensor is used in place of a variable."""
    file, tensors, names = File(path), {}, UniqueNames()
    with mapped(file) as top:
        for node_name, node in _nodes(top, re.compile(rb"Const")):
            if _INITIAL_VALUE.search(node_name):
                continue
            for name, message in _stored_tensors(node_name, node):
                dtype = tf_tensors.dtype_of(message.number(1))
                if dtype is None or dtypes.name_of(dtype) in ("int32", "int64", "bool"):
                    continue
                # A constant that is filled with one value has no content.
                if tf_tensors.CONTENT in message.fields and (tensor := _constant(file, message, dtype)).size > _FEW:
                    tensors[names.claim(f"{path.name}/{name}")] = tensor
    return tensors


FORMAT = Format("tf-graph", _detect, _read)

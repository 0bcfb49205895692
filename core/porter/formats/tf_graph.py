"""Frozen TensorFlow graphs, whose weights are constants."""

import math
import re
from pathlib import Path

import numpy as np

from porter.formats import dtypes, tf_tensors
from porter.formats.checkpoint import Array, Checkpoint, Format, Tensor, stored_tensor
from porter.formats.faults import Damaged, check_repetition
from porter.formats.spans import File
from porter.formats.wire import Message, mapped

# The first node, its name, and the start of its op. A SavedModel wraps the graph in a meta graph.
_GRAPH = re.compile(rb"\n[\x80-\xff]{0,4}[\0-\x7f]\n[\x80-\xff]?[\0-\x7f][ -~]+\x12", re.DOTALL)
_SAVED_MODEL = b"\x08\x01\x12"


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


def _read(path: Path) -> Checkpoint:
    file, checkpoint = File(path), Checkpoint({})
    with mapped(file) as top:
        graph = next(top.children(2)).child(2) if file.whole().peek(3) == _SAVED_MODEL else top
        for node in graph.children(1):
            if node.raw(2) in (b"VariableV2", b"VarHandleOp") and not checkpoint.notes:
                checkpoint.notes.append("The graph is not frozen: the values of its variables are in a checkpoint.")
            for attribute in node.children(5) if node.raw(2) == b"Const" else ():
                if attribute.raw(1) == b"value":
                    message = attribute.child(2).child(8)
                    if (dtype := tf_tensors.dtype_of(message.number(1))) is not None:
                        checkpoint.tensors[node.text(1)] = _constant(file, message, dtype)
    return checkpoint


FORMAT = Format("tf-graph", _detect, _read)

"""An ONNX model's inputs, outputs, versions and nodes, read without its weights."""

from pathlib import Path
from typing import Any

from porter.formats.faults import reading
from porter.formats.onnx_weights import DTYPES
from porter.formats.spans import File
from porter.formats.wire import Message, mapped


def _texts(message: Message, field: int) -> list[str]:
    return [bytes(message.data[place]).decode(errors="backslashreplace") for place in message.fields.get(field, [])]


def _value(info: Message) -> dict[str, Any]:
    tensor = info.child(2).child(1)
    shape = [size.number(1) if 1 in size.fields else size.text(2) or "?" for size in tensor.child(2).children(1)]
    return {"name": info.text(1), "dtype": DTYPES.get(tensor.number(1), "other"), "shape": shape}


def outline(path: Path) -> dict[str, Any]:
    with reading(path), mapped(File(path)) as model:
        graph = model.child(7)
        weights = {tensor.text(8) for tensor in graph.children(5)}
        return {
            "ir_version": model.number(1),
            "opsets": {opset.text(1) or "ai.onnx": opset.number(2) for opset in model.children(8)},
            "producer": f"{model.text(2)} {model.text(3)}".strip(),
            "inputs": [_value(info) for info in graph.children(11) if info.text(1) not in weights],
            "outputs": [_value(info) for info in graph.children(12)],
            "nodes": [
                {"name": node.text(3), "op": node.text(4), "inputs": _texts(node, 1), "outputs": _texts(node, 2)}
                for node in graph.children(1)
            ],
        }

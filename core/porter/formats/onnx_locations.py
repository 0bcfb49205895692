"""List the files in which an ONNX model keeps its external data, so that they can be downloaded."""

from pathlib import Path

from porter.formats.spans import File
from porter.formats.wire import mapped

#: For each kind of message, the fields that can lead to a tensor.
_INSIDE = {
    "model": {7: "graph", 25: "function"},
    "function": {7: "node", 11: "attribute"},
    "graph": {1: "node", 5: "tensor", 15: "sparse"},
    "node": {5: "attribute"},
    "attribute": {5: "tensor", 6: "graph", 10: "tensor", 11: "graph", 22: "sparse", 23: "sparse"},
    "sparse": {1: "tensor", 2: "tensor"},
    "tensor": {13: "entry"},
}


def locations(path: Path) -> set[str]:
    found: set[str] = set()
    with mapped(File(path)) as model:
        pending = [("model", model)]
        while pending:
            kind, message = pending.pop()
            if kind != "entry":
                pending += [
                    (inner, child) for field, inner in _INSIDE[kind].items() for child in message.children(field)
                ]
            elif message.text(1) == "location":
                found.add(message.text(2))
    return found

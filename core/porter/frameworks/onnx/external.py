"""Find the tensors that an ONNX model keeps in external data files."""

import os
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import onnx

from porter.formats.companions import companion
from porter.formats.faults import reading


def graphs(graph: Any) -> Iterator[Any]:
    yield graph
    for attribute in (attribute for node in graph.node for attribute in node.attribute):
        for body in [*([attribute.g] if attribute.HasField("g") else []), *attribute.graphs]:
            yield from graphs(body)


def reads(node: onnx.NodeProto) -> Iterator[str]:
    """The tensors that a node reads, in its bodies too."""
    yield from node.input
    for attribute in node.attribute:
        for inner in attribute.g.node:
            yield from reads(inner)


def tensors(model: Any) -> Iterator[Any]:
    for graph in (inner for top in [model.graph, *model.functions] for inner in graphs(top)):
        attributes = [attribute for node in graph.node for attribute in node.attribute]
        stored = [
            *getattr(graph, "initializer", ()),
            *(tensor for attribute in attributes for tensor in [attribute.t, *attribute.tensors]),
        ]
        yield from (tensor for tensor in stored if tensor.data_location == onnx.TensorProto.EXTERNAL)


def follow_links(model: Any, path: Path) -> tuple[Path, list[Path]]:
    """Resolve symlinks to the model's data files, as in the hub's cache, since onnx and its runtime refuse them.

    Return the folder that the names are now relative to, and the files.
    """
    entries = [entry for tensor in tensors(model) for entry in tensor.external_data if entry.key == "location"]
    with reading(path):
        names = dict.fromkeys(entry.value for entry in entries)
        real = {name: companion(path, name, "its external data file").resolve() for name in names}
    folder = path.parent.resolve()
    if not all(file.is_relative_to(folder) for file in real.values()):
        folder = Path(os.path.commonpath([file.parent for file in real.values()]))
    for entry in entries:
        entry.value = real[entry.value].relative_to(folder).as_posix()
    return folder, list(dict.fromkeys(real.values()))

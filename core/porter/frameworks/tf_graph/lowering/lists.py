"""Read the lists that hold a loop's sequences: TensorFlow 1's TensorArray and TensorFlow 2's TensorList."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING

from porter.frameworks.tf_graph.nodes import Node, data_inputs
from porter.network.steps import Edge

if TYPE_CHECKING:
    from porter.frameworks.tf_graph.lowering.reader import Item, Reader


@dataclass(frozen=True)
class Listed:
    #: All its elements, along the first axis.
    stacked: Edge | None = None
    #: What the current step of a loop puts in it.
    written: Edge | None = None


# For each operation, the positions of the inputs that matter.
_NEW: dict[str, tuple[int, ...]] = {
    "TensorArrayV3": (),
    "TensorListReserve": (),
    "EmptyTensorList": (),
    "TensorListPushBack": (),
}
_FILL = {"TensorArrayScatterV3": (2,), "TensorListFromTensor": (0,), "TensorListScatterIntoExistingList": (1,)}
_READ = {"TensorArrayReadV3": (2, 1), "TensorListGetItem": (0, 1)}
_WRITE = {"TensorArrayWriteV3": (2,), "TensorListSetItem": (2,)}
_STACK = {"TensorArrayGatherV3": (2,), "TensorListStack": (0,)}
OPERATIONS = _NEW | _FILL | _READ | _WRITE | _STACK


def needs(node: Node) -> list[str]:
    return [data_inputs(node)[place] for place in OPERATIONS[node.op]]


def results(reader: "Reader", node: Node, items: Sequence["Item"]) -> Sequence["Item"]:
    """Read a list operation, assuming that lists are read and written in order. The proof checks that."""
    if node.op in _NEW:
        return [Listed(), Listed()]
    first, last = items[0], items[-1]
    if isinstance(first, Edge):
        return [Listed(stacked=first) if node.op in _FILL else Listed(written=first)]
    stacked = first.stacked if first else None
    if stacked and node.op in _STACK:
        return [stacked]
    if not stacked or not isinstance(last, Edge):
        return reader.unreadable(node, [], "it reads a list that porter cannot follow")
    if last is not reader.counter:
        return [reader.graph.gather(stacked, last)]
    element = reader.graph.given(Edge(stacked.axes[1:], stacked.dtype, label="item"))
    return [reader.elements.setdefault(stacked, element)]

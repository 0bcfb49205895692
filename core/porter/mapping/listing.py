"""A checkpoint as the mapping layer sees it: names and shapes."""

import collections

import numpy as np

from porter.declare.listing import Listing
from porter.formats import onnx_weights, tf_graph
from porter.formats.checkpoint import Checkpoint, Tensor


def listing_of(checkpoint: Checkpoint) -> tuple[Listing, dict[str, str]]:
    """List the tensors under the names that the model uses, and map each of those to its stored name."""
    real = {name: checkpoint.real_names.get(name, name) for name in checkpoint}
    uses = collections.Counter(real.values())
    stored = {}
    for name, own in real.items():
        # Tensors that would share a name keep the stored ones.
        stored[own if uses[own] == 1 else name] = name
    if checkpoint.format == tf_graph.FORMAT.name:
        # A graph's integer constants are axes, shapes and paddings.
        stored = {own: name for own, name in stored.items() if checkpoint.tensors[name].dtype.kind not in "iub"}
    if checkpoint.format == onnx_weights.FORMAT.name:
        # torch's exporter names the numbers in a model's code so, such as an epsilon.
        numbers = {name for name, tensor in checkpoint.tensors.items() if tensor.size == 1 and "Constant_" in name}
        stored = {own: name for own, name in stored.items() if name not in numbers}
    shapes = {own: checkpoint.tensors[name].shape for own, name in stored.items()}
    listing = Listing(
        shapes,
        checkpoint.config or {},
        read=lambda name: checkpoint[stored[name]],
        folder=checkpoint.path.parent if checkpoint.files and not checkpoint.stands_alone else None,
        metadata=checkpoint.metadata,
        _same=lambda first, other: _same(checkpoint.tensors[stored[first]], checkpoint.tensors[stored[other]]),
    )
    return listing, stored


def _same(first: Tensor, other: Tensor) -> bool:
    if (first.shape, first.dtype) != (other.shape, other.dtype):
        return False
    starts = [next(tensor.chunks(), np.empty(0, np.uint8)) for tensor in (first, other)]
    length = min(map(len, starts))
    return np.array_equal(starts[0][:length], starts[1][:length]) and first.sha256() == other.sha256()

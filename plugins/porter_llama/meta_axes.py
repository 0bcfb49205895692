"""Along which axis each of Meta's shards holds its piece of a tensor."""

from collections.abc import Mapping, Sequence


def split_axes(shapes: Mapping[str, Sequence[int]]) -> dict[str, int]:
    """From the shapes in one shard. Llama 1 and 2 split the embedding's columns, and Llama 3 its rows."""
    axes = {}
    for name, shape in shapes.items():
        if name == "tok_embeddings.weight":
            axes[name] = 0 if tuple(shape[1:]) == tuple(shapes.get("norm.weight", ())) else 1
        elif len(shape) == 2:
            axes[name] = 1 if name.endswith((".wo.weight", ".w2.weight")) else 0
    return axes

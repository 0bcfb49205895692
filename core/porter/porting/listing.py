"""A checkpoint as the mapping layer sees it: names and shapes."""

import collections

from porter.formats.checkpoint import Checkpoint
from porter.mapping.architecture import Listing


def listing_of(checkpoint: Checkpoint) -> tuple[Listing, dict[str, str]]:
    """The checkpoint under the model's own names, and the stored name for each."""
    real = {name: checkpoint.real_names.get(name, name) for name in checkpoint}
    uses = collections.Counter(real.values())
    stored = {own if uses[own] == 1 else name: name for name, own in real.items()}
    shapes = {own: checkpoint.tensors[name].shape for own, name in stored.items()}
    return Listing(shapes, checkpoint.config or {}), stored

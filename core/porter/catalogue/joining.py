"""Join the tensors that a checkpoint holds in pieces: over several ranks, or expert by expert."""

from collections.abc import Mapping

from porter.declare.architecture import Architecture
from porter.formats import ranks, stacks
from porter.formats.checkpoint import Checkpoint
from porter.support.errors import PorterError


def joined(architecture: Architecture, checkpoint: Checkpoint, label: str) -> tuple[Checkpoint, Mapping[str, int]]:
    """Return the joined checkpoint and each tensor's split axis. An unsharded checkpoint is returned with no axes."""
    checkpoint = stacks.joined(checkpoint, [stack for flavour in architecture.flavours for stack in flavour.stacks])
    declared = next((flavour.ranks for flavour in architecture.flavours if flavour.ranks), None)
    if declared is None or not ranks.files_beside(checkpoint.path):
        return checkpoint, {}
    files = ranks.read(checkpoint.path)
    try:
        axes = declared.axes({name: tensor.shape for name, tensor in files[0].tensors.items()}, len(files))
    except PorterError as error:
        raise PorterError(f"{label} {error}") from None
    if len(files) == 1 or not axes:
        return checkpoint, {}
    whole = ranks.joined(files, axes)
    whole.notes = [*whole.notes, f"Joined {len(files)} shards."]
    return whole, axes

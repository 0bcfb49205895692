"""SHA-256 of tensors and checkpoints."""

import hashlib
from collections.abc import Mapping

from porter.formats.checkpoint import Checkpoint, Tensor
from porter.support.hashing import of_file, of_json


def of_tensors(tensors: Mapping[str, Tensor]) -> str:
    return of_json({name: [tensor.shape, tensor.dtype.name, tensor.sha256()] for name, tensor in tensors.items()})


def of_checkpoint(checkpoint: Checkpoint) -> str:
    """Hash the checkpoint's file. For several files, hash their hashes, sorted by file name."""
    hashes = [of_file(path) for path in sorted(checkpoint.files)]
    if not hashes:
        return of_tensors(checkpoint.tensors)
    return hashes[0] if len(hashes) == 1 else hashlib.sha256("".join(hashes).encode()).hexdigest()

"""SHA-256 of files, checkpoints and settings."""

import hashlib
import json
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from porter.formats.checkpoint import Checkpoint, Tensor


def of_file(path: Path) -> str:
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()


def of_json(value: Any) -> str:
    return hashlib.sha256(json.dumps(value, sort_keys=True).encode()).hexdigest()


def of_tensors(tensors: Mapping[str, Tensor]) -> str:
    return of_json({name: [tensor.shape, tensor.dtype.name, tensor.sha256()] for name, tensor in tensors.items()})


def of_checkpoint(checkpoint: Checkpoint) -> str:
    """A file's own hash, or for several, that of their hashes in the order of their names."""
    hashes = [of_file(path) for path in sorted(checkpoint.files)]
    if not hashes:
        return of_tensors(checkpoint.tensors)
    return hashes[0] if len(hashes) == 1 else hashlib.sha256("".join(hashes).encode()).hexdigest()

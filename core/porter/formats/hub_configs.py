"""The JSON files that timm and transformers keep beside weights."""

import json
import re
from collections.abc import Callable, Collection
from pathlib import Path
from typing import Any

from porter.formats.checkpoint import Checkpoint
from porter.support import reads
from porter.support.errors import PorterError

#: As in model.fp16.safetensors and model.safetensors.index.fp16.json.
_VARIANT = re.compile(r"\.[\w-]+(?=\.\w+$)")


def is_usual_name(name: str, usual_names: Collection[str]) -> bool:
    return name in usual_names or _VARIANT.sub("", name) in usual_names


def attach(
    checkpoint: Checkpoint, file: Path, usual_names: Collection[str], read: Callable[[Path], Checkpoint]
) -> None:
    """Give the checkpoint the config.json beside it, unless that describes another network. `read` opens that one."""
    path = file.with_name("config.json")
    if not path.is_file():
        return
    if is_usual_name(file.name, usual_names):
        checkpoint.config = read_json(path)
        return
    if "porter" in checkpoint.metadata:
        return
    try:
        config = read_json(path)
    except PorterError:
        return  # many programs have a config.json
    if "model_type" not in config and not ("architecture" in config and {"pretrained_cfg", "mean"} & config.keys()):
        return
    owner = min((other for other in file.parent.iterdir() if is_usual_name(other.name, usual_names)), default=None)
    if owner and not _has_same_matrices(checkpoint, owner, read):
        checkpoint.notes.append(f"config.json was not read, as it belongs to {owner.name}.")
    else:
        checkpoint.config = config
        checkpoint.notes.append(f"Assumed that config.json describes {file.name}.")


def _has_same_matrices(checkpoint: Checkpoint, other: Path, read: Callable[[Path], Checkpoint]) -> bool:
    """Whether both may be the same network, as two checkpoints of one training run are."""

    def shapes(weights: Checkpoint) -> set[tuple[int, ...]]:
        return {tensor.shape for tensor in weights.tensors.values() if sum(size > 1 for size in tensor.shape) > 1}

    try:
        with reads.apart():
            return shapes(checkpoint) == shapes(read(other))
    except PorterError:
        return False


def with_processor(checkpoint: Checkpoint) -> dict[str, Any]:
    """Return the config, with the image processor's config under `preprocessor`, looked up as transformers does."""
    if not checkpoint.config:
        return {}
    processor = None
    if (path := checkpoint.path.with_name("processor_config.json")).is_file():
        processor = read_json(path).get("image_processor")
    if processor is None and (path := checkpoint.path.with_name("preprocessor_config.json")).is_file():
        processor = read_json(path)
    if processor is None:
        return checkpoint.config
    if not isinstance(processor, dict):
        raise PorterError(f"the image_processor in {path} is not a JSON object. Correct it, or move the file away.")
    return {**checkpoint.config, "preprocessor": processor}


def read_json(path: Path) -> dict[str, Any]:
    reads.add(path)
    try:
        return dict(json.loads(path.read_bytes()))
    except (ValueError, TypeError, OSError, RecursionError) as error:
        raise PorterError(f"{path} is not valid JSON ({error}). Correct it, or move it away.") from None

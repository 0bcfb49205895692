"""Read a folder that timm or transformers saved, without importing either."""

import json
import re
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from porter.support.errors import PorterError, some

TIMM, TRANSFORMERS = "timm", "transformers"
#: It lists the steps of a sentence encoder.
SENTENCE_MODULES = "modules.json"
_WEIGHTS = re.compile(
    r"(model|pytorch_model)(\.(?P<variant>[\w-]+))?\.(safetensors|bin)"
    r"|(model\.safetensors|pytorch_model\.bin)\.index(\.(?P<sharded_variant>[\w-]+))?\.json"
)
_ONE_SHARD = re.compile(r"-\d{5}-of-\d{5}")
#: The arguments by which timm's factory reads other files, or the network.
_LOADS_MORE = re.compile(r"pretrained.*|checkpoint.*|cache_dir|.*_(path|file|url)")


@dataclass(frozen=True)
class HubFolder:
    path: Path
    config: Mapping[str, Any]
    library: str
    #: The candidate weight files, the preferred first.
    choices: list[Path]

    @property
    def weights(self) -> Path:
        variants = {variant_of(file) for file in self.choices}
        if None not in variants and len(variants) > 1:
            raise PorterError(f"{self.path} holds {some([file.name for file in self.choices])}. Name one.")
        return self.choices[0]


def variant_of(weights: Path) -> str | None:
    found = _WEIGHTS.fullmatch(weights.name)
    return found and (found["variant"] or found["sharded_variant"])


def read(path: Path) -> HubFolder | None:
    """Read a model's folder, given the folder or a weight file in it. Return None if it is not such a folder."""
    folder = path if path.is_dir() else path.parent
    try:
        files = sorted(folder.iterdir()) if path.is_dir() else [path]
        choices = [file for file in files if _is_weights(file)]
        config = dict(json.loads((folder / "config.json").read_bytes())) if choices else {}
    except (OSError, ValueError, TypeError, RecursionError):
        return None
    choices.sort(key=lambda file: (variant_of(file) is not None, ".safetensors" not in file.name))
    if "model_type" in config:
        return HubFolder(folder, config, TRANSFORMERS, choices)
    if "architecture" in config:
        return HubFolder(folder, config, TIMM, choices)
    return None


def _is_weights(file: Path) -> bool:
    return bool(_WEIGHTS.fullmatch(file.name)) and not _ONE_SHARD.search(file.name) and file.is_file()


def is_sentence_encoder(folder: Path) -> bool:
    """Whether sentence-transformers would pool what the folder's model gives."""
    path = folder / SENTENCE_MODULES
    return path.is_file() and b"Pooling" in path.read_bytes()


def hazard(folder: HubFolder) -> str | None:
    """Describe anything that would make the library run outside code or load other weights."""
    if (folder.path / "adapter_config.json").exists():
        return "its adapter_config.json names another model to load"
    for key, value in _fields(folder.config):
        if key == "auto_map" and value:
            return "its config names remote code (auto_map)"
        if "_implementation" in key and "/" in str(value):
            return f"its config names a kernel from the hub ({key})"
        if key == "quantization_config" and value:
            return "it is quantized, and so needs the code that quantization_config names"
        if key == "transformers_weights" and value != folder.weights.name:
            return "its config names other weights (transformers_weights)"
        if key == "architecture" and re.search(r"[:/\\]", str(value)):
            return f"its config names a model elsewhere ({value})"
        if key == "model_args" and isinstance(value, dict) and (names := list(filter(_LOADS_MORE.fullmatch, value))):
            return f"its model_args load other files ({some(names)})"
    return None


def _fields(value: object) -> Iterator[tuple[str, object]]:
    """Yield every key and value of a config, including those of nested configs."""
    if isinstance(value, dict):
        for key, item in value.items():
            yield key, item
            yield from _fields(item)
    elif isinstance(value, list):
        for item in value:
            yield from _fields(item)

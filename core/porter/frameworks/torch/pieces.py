"""Code whose source is copied into loaders. It may use only `Any`, `Path`, `np` and its own imports."""

from pathlib import Path
from typing import Any


def read_torch(path: Path) -> Any:
    import torch

    return torch.load(path, map_location="cpu", weights_only=True)


def read_safetensors_for_torch(path: Path) -> Any:
    from safetensors.torch import load_file

    return load_file(path)


def fill_torch(model: Any, weights: Any) -> Any:
    import torch

    model.load_state_dict({name: torch.as_tensor(values) for name, values in weights.items()}, strict=True)
    return model.eval()

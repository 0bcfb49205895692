"""`porter.open` and `porter.save`."""

import glob
import os
import re
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import numpy as np

from porter import hub
from porter.errors import PorterError
from porter.formats import dtypes, locate, shards
from porter.formats.checkpoint import Checkpoint, Format, Tensor
from porter.formats.faults import reading
from porter.formats.tree import flatten, is_plain
from porter.registry import Registry
from porter.staging import staged

PathLike = str | os.PathLike[str]


def open(path: PathLike) -> Checkpoint:
    """A lazy mapping from names to arrays, for a file, a folder, a TensorFlow prefix or `hf://OWNER/REPO`."""
    return open_with(Registry(), path)


def open_with(registry: Registry, path: PathLike) -> Checkpoint:
    name = os.fspath(path)
    # A Path has already turned the two slashes into one.
    name = re.sub(r"^hf:[/\\]+", hub.SCHEME, name)
    if re.match(r"https?:[/\\]", name):
        raise PorterError(f"{name} is a URL. Download it first, or for the hub, write hf://OWNER/REPO/FILE.")
    local = hub.fetch(name) if name.startswith(hub.SCHEME) else Path(name).expanduser()
    return locate.read(local, list(registry.formats.values()))


def earlier_shards(out: Path) -> list[Path]:
    """What an earlier write to this name left, whole or sharded. It would shadow the new output."""
    if out.suffix != ".safetensors":
        return []
    numbered = out.parent.glob(f"{glob.escape(out.stem)}-?????-of-?????.safetensors")
    return [out, out.with_name(out.name + shards.INDEX), *numbered]


def save(tensors: Mapping[str, Any], path: PathLike) -> None:
    """Write arrays in the format that the name's ending chooses. An existing file is replaced, whole or not at all."""
    out = Path(path).expanduser()
    form = format_for(Registry(), out)
    with reading(out):
        checkpoint = tensors if isinstance(tensors, Checkpoint) else flatten(_tree(tensors, ""))
    if not checkpoint.tensors:
        raise PorterError(f"there are no tensors to write to {out}. Give a mapping from names to arrays.")
    with staged(out, sources=checkpoint.files, may_replace=lambda _: True) as stage:
        write(form, checkpoint, stage.folder / out.name)
        stage.commit(earlier_shards(out))


def format_for(registry: Registry, out: Path) -> Format:
    endings = {ending: form for form in registry.formats.values() if form.write for ending in form.extensions}
    for ending, form in endings.items():
        if out.name.lower().endswith(ending):
            return form
    raise PorterError(f"cannot tell which format to write {out} in. End its name in one of: {' '.join(endings)}")


def write(form: Format, checkpoint: Checkpoint, path: Path) -> None:
    if form.write is None:
        raise PorterError(f"porter reads {form.name} but does not write it. Choose another ending for {path.name}.")
    form.write(checkpoint, path)


def _tree(value: Any, name: str) -> Any:
    if isinstance(value, Mapping):
        return {key: _tree(child, str(key)) for key, child in value.items()}
    if is_plain(value) and not isinstance(value, np.generic):
        return value
    if isinstance(value, list | tuple):
        return [_tree(child, name) for child in value]
    array = to_numpy(value)
    if not dtypes.is_numeric(array.dtype):
        raise PorterError(f"{name} holds {array.dtype}, not numbers. Leave it out, or pass it as a plain value.")
    return Tensor.of(array)


def to_numpy(value: Any) -> np.ndarray[Any, Any]:
    """An array, also from a torch tensor of a dtype that numpy lacks."""
    if hasattr(value, "detach"):
        value, name = value.detach().cpu(), str(value.dtype).removeprefix("torch.")
        if name in dtypes.EXTENDED:
            raw = value.contiguous().reshape(-1).view(value.new_empty(0).byte().dtype).numpy()
            return np.asarray(raw.view(dtypes.named(name)).reshape(tuple(value.shape)))
    return np.asarray(value)

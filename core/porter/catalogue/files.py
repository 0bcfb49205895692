"""`porter.open` and `porter.save`."""

import enum
import glob
import os
import re
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np

from porter.catalogue import hub
from porter.catalogue.registry import Registry
from porter.formats import dtypes, locate, shards
from porter.formats.checkpoint import Array, Checkpoint, Format, Tensor
from porter.formats.faults import FormatError, reading
from porter.formats.tree import flatten, is_plain
from porter.support import reads, swapping
from porter.support.errors import PorterError, WrongCommand, some
from porter.support.modules import FACTORY
from porter.support.staging import staged

PathLike = str | os.PathLike[str]
ZOO = "zoo:"


def open(path: PathLike) -> Checkpoint:
    """Open a file, folder, TensorFlow prefix, `hf://OWNER/REPO` or `zoo:NAME` as a lazy mapping of names to arrays."""
    return open_with(Registry(), path)


def open_with(registry: Registry, path: PathLike, beside: Sequence[str] = ()) -> Checkpoint:
    """Open a checkpoint with the registry's formats. `beside` holds globs of further files to fetch from the hub."""
    name = os.fspath(path)
    if name.startswith(ZOO):
        from porter.catalogue import weights, zoos

        return weights.checked(registry, zoos.find(registry, name))
    # A Path has already turned the two slashes into one.
    name = re.sub(r"^hf:[/\\]+", hub.SCHEME, name)
    if re.match(r"https?:[/\\]", name):
        raise PorterError(f"{name} is a URL. Download it first, or for the hub, write hf://OWNER/REPO/FILE.")
    if FACTORY.fullmatch(name) and not name.startswith(hub.SCHEME) and not Path(name).expanduser().exists():
        raise WrongCommand(f"{name} names Python code, and this command takes a file of weights.")
    local = hub.fetch(name, beside) if name.startswith(hub.SCHEME) else Path(name).expanduser()
    if not local.is_file():
        swapping.finish_interrupted(local.parent)
        swapping.finish_interrupted(local)
    return locate.read(local, list(registry.formats.values()))


def earlier_shards(out: Path) -> Iterator[Path]:
    """Yield the files that make up the checkpoint of this name. Only its index says which shards those are.

    It is lazy because another process may still be adding to them.
    """
    if out.suffix.lower() == ".ckpt":
        yield out
        if out.with_name(f"{out.name}.index").is_file():
            yield from out.parent.glob(f"{glob.escape(out.name)}.data-?????-of-?????")
    if out.suffix.lower() == ".safetensors":
        index = out.with_name(out.name + shards.INDEX)
        yield from (out, index)
        own_shards = out.parent.glob(f"{glob.escape(out.stem)}-?????-of-?????{out.suffix}")
        named = shards.named_in(index)
        yield from (shard for shard in own_shards if shard.name in named)


@reads.command()
def save(tensors: Mapping[str, Any], path: PathLike) -> None:
    """Write arrays in the format that the name's ending chooses. An existing file is replaced, whole or not at all."""
    out = Path(path).expanduser()
    form = format_for(Registry(), out)
    try:
        checkpoint = tensors if isinstance(tensors, Checkpoint) else flatten(_as_tree(tensors, ""))
    except FormatError as error:
        raise PorterError(f"cannot write {out}: {error}.") from None
    require_readable(checkpoint, checkpoint.path)
    if not checkpoint.tensors:
        raise PorterError(f"there are no tensors to write to {out}. Give a mapping from names to arrays.")
    reads.add(*checkpoint.files)
    with staged(out, may_replace=lambda _: True) as stage:
        with reading(checkpoint.path if checkpoint.files else out, os_errors=False):
            write(form, checkpoint, stage.folder / out.name)
        stage.commit(earlier_shards(out))


def require_readable(checkpoint: Checkpoint, label: PathLike) -> None:
    if kinds := [f"{name} ({what})" for name, what in checkpoint.unreadable.items()]:
        raise PorterError(
            f"{label} holds tensors that would be lost: {some(kinds)}. Make them dense, or skip them with --select."
        )


def format_for(registry: Registry, out: Path) -> Format:
    endings = {ending: form for form in registry.formats.values() if form.write for ending in form.extensions}
    for ending, form in endings.items():
        if out.name.lower().endswith(ending):
            return form
    kind = WrongCommand if out.suffix.lower() in (".onnx", ".gguf") else PorterError
    raise kind(f"cannot tell which format to write {out} in. End its name in one of: {' '.join(endings)}")


def write(form: Format, checkpoint: Checkpoint, path: Path) -> None:
    if form.write is None:
        raise PorterError(f"porter reads {form.name} but does not write it. Choose another ending for {path.name}.")
    if broken := [ascii(name) for name in checkpoint.tensors if re.search("[\ud800-\udfff]", name)]:
        raise PorterError(f"cannot write {path.name}: the name {some(broken)} is not valid Unicode. Rename it.")
    form.write(checkpoint, path)


def _plain_key(key: object) -> object:
    """Convert a dict key to a built-in type. Any other would be pickled with a class that the reader may lack."""
    if isinstance(key, np.generic):
        return _plain_key(key.item())
    if isinstance(key, enum.Enum):
        return _plain_key(key.value)
    if isinstance(key, tuple):
        return tuple(_plain_key(part) for part in key)
    return key if is_plain(key) else str(key)


def _as_tree(value: object, name: str) -> object:
    if isinstance(value, Mapping):
        return {_plain_key(key): _as_tree(child, str(key)) for key, child in value.items()}
    if isinstance(value, enum.Enum):
        return _as_tree(value.value, name)
    if is_plain(value) and not isinstance(value, np.generic):
        return value
    if isinstance(value, list):
        return [_as_tree(child, name) for child in value]
    if isinstance(value, tuple):
        return tuple(_as_tree(child, name) for child in value)
    try:
        array = to_numpy(value)
    except (TypeError, ValueError, RuntimeError) as error:
        raise PorterError(f"{name} cannot be made an array ({error}). Pass a dense tensor.") from None
    if not dtypes.is_numeric(array.dtype):
        raise PorterError(f"{name} holds {array.dtype}, not numbers. Leave it out, or pass it as a plain value.")
    return Tensor.of(array)


def to_numpy(value: Any) -> Array:
    """Convert to a numpy array, even from a torch tensor whose dtype numpy lacks."""
    if hasattr(value, "detach"):
        value = value.detach().cpu().resolve_conj().resolve_neg()
        name = str(value.dtype).removeprefix("torch.")
        if name in dtypes.EXTENDED:
            raw = value.contiguous().reshape(-1).view(value.new_empty(0).byte().dtype).numpy()
            return np.asarray(raw.view(dtypes.named(name)).reshape(tuple(value.shape)))
    return np.asarray(value)

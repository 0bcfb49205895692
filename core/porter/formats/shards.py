"""Checkpoints in several files with a JSON index: Hugging Face's layout, and Keras's."""

import json
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

from porter.formats import on_demand, safetensors
from porter.formats.checkpoint import Checkpoint, Format, Tensor
from porter.formats.companions import companion
from porter.formats.detect import read_file
from porter.formats.faults import Damaged, Truncated, check_header_size
from porter.formats.spans import File
from porter.support.errors import some

MAX_SHARD_BYTES = 50 * 10**9
INDEX = ".index.json"


def _detect(path: Path, head: bytes) -> bool:
    text = head.removeprefix(b"\xef\xbb\xbf").lstrip()
    return text.startswith(b"{") and (b'"weight_map"' in head or path.name.lower().endswith((INDEX, ".weights.json")))


def _shard_names(homes: Mapping[str, Any]) -> Iterator[str]:
    for home in homes.values():
        # Keras gives a list for a layer that spans several shards.
        yield from home if isinstance(home, list) else [home]


def named_in(index: Path) -> set[str]:
    """The names of the shards in an index, or none if it is missing or damaged."""
    try:
        homes = json.loads(index.read_bytes())["weight_map"]
        return set(map(str, _shard_names(homes)))
    except (OSError, ValueError, LookupError, TypeError, AttributeError, RecursionError):
        return set()


def _read(path: Path) -> Checkpoint:
    check_header_size(path.stat().st_size, "its index")
    try:
        homes = json.loads(path.read_bytes())["weight_map"]
    except json.JSONDecodeError as error:
        raise Truncated(f"its JSON ends early or is corrupt ({error})") from None
    names = dict.fromkeys(_shard_names(homes))
    paths = {name: companion(path, name, "its shard") for name in names}
    if all(name.lower().endswith(".h5") for name in names):
        from porter.formats import keras_files

        checkpoint = keras_files.read_parts(File(shard).whole() for shard in paths.values())
    else:
        checkpoint = Checkpoint({})
        parts = {
            name: read_file(shard, (safetensors.FORMAT, on_demand.TORCH_ZIP, on_demand.TORCH_STREAM, on_demand.FLAX))
            for name, shard in paths.items()
        }
        for part in parts.values():
            if twice := [name for name in part.tensors if name in checkpoint.tensors and name not in homes]:
                raise Damaged(f"two shards hold {some(twice)}")
            checkpoint.tensors |= part.tensors
            checkpoint.metadata |= part.metadata
            checkpoint.unreadable |= part.unreadable
            checkpoint.objects |= part.objects
            checkpoint.notes += part.notes
        if lost := [
            name for name, home in homes.items() if name not in parts[home] and name not in checkpoint.unreadable
        ]:
            raise Damaged(f"{some(lost)} is missing from the shard that the index names")
        checkpoint.tensors |= {name: parts[home].tensors[name] for name, home in homes.items() if name in parts[home]}
    checkpoint.files = [path, *paths.values()]
    return checkpoint


def _groups(tensors: dict[str, Tensor], limit: int) -> Iterator[dict[str, Tensor]]:
    group, size = dict[str, Tensor](), 0
    for name, tensor in tensors.items():
        if group and size + tensor.nbytes > limit:
            yield group
            group, size = {}, 0
        group[name], size = tensor, size + tensor.nbytes
    yield group


def write_safetensors(checkpoint: Checkpoint, path: Path, limit: int = MAX_SHARD_BYTES) -> None:
    """Write one file or, if the tensors exceed `limit` bytes, numbered shards and an index."""
    groups = list(_groups(checkpoint.tensors, limit))
    if len(groups) == 1:
        safetensors.write(checkpoint, path)
        return
    homes: dict[str, str] = {}
    for number, group in enumerate(groups, 1):
        name = f"{path.stem}-{number:05d}-of-{len(groups):05d}{path.suffix}"
        safetensors.write(Checkpoint(group, checkpoint.metadata), path.with_name(name))
        homes |= dict.fromkeys(group, name)
    index = {
        "metadata": {"total_size": sum(tensor.nbytes for tensor in checkpoint.tensors.values())},
        "weight_map": homes,
    }
    path.with_name(path.name + INDEX).write_text(json.dumps(index, indent=2) + "\n", encoding="utf-8")


FORMAT = Format("sharded", _detect, _read)

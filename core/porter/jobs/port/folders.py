"""Write a port as the folder that its library loads."""

import math
from collections import Counter
from collections.abc import Mapping
from pathlib import Path

from porter.catalogue import files
from porter.catalogue.registry import Registry
from porter.declare.model import Model
from porter.formats import dtypes, ranks, safetensors, shards, stacks
from porter.formats.checkpoint import Checkpoint

SHARD_BYTES = 2 * 10**9
#: Each rank's file must fit one accelerator, and needs no more than that.
RANK_BYTES = 18 * 10**9


def write(registry: Registry, folder: Path, checkpoint: Checkpoint, model: Model) -> Mapping[str, int]:
    """Write the folder. If the tensors are split over several files, give the axis along which each was split."""
    flavour = model.flavour
    assert flavour.folder
    folder.mkdir(exist_ok=True)
    for name, text in flavour.folder({"dtype": _usual_dtype(checkpoint), **model.settings}).items():
        (folder / name).write_text(text, encoding="utf-8")
    saved_as = flavour.saved_as or str
    tensors = {saved_as(name): tensor for name, tensor in checkpoint.tensors.items()}
    checkpoint, path = Checkpoint(stacks.split(tensors, flavour.stacks), checkpoint.metadata), folder / flavour.saved_in
    form = files.format_for(registry, path)
    axes, count = _over_ranks(checkpoint, model)
    if count > 1:
        for rank, piece in enumerate(ranks.split(checkpoint, axes, count)):
            files.write(form, piece, folder / ranks.name_of(rank))
    elif form.name == safetensors.FORMAT.name and model.architecture.streams:
        shards.write_safetensors(checkpoint, path, SHARD_BYTES)
    else:
        files.write(form, checkpoint, path)
    return axes


def _usual_dtype(checkpoint: Checkpoint) -> str:
    sizes = Counter[str]()
    for tensor in checkpoint.tensors.values():
        sizes[dtypes.name_of(tensor.dtype)] += tensor.size
    return sizes.most_common(1)[0][0]


def _over_ranks(checkpoint: Checkpoint, model: Model) -> tuple[Mapping[str, int], int]:
    """The fewest files that are small enough, or else the most that divide every tensor."""
    declared = model.flavour.ranks
    if declared is None:
        return {}, 1
    shapes = {name: tensor.shape for name, tensor in checkpoint.tensors.items()}
    axes = declared.axes(shapes, 1)
    most = math.gcd(declared.most(model.settings), *(shapes[name][axis] for name, axis in axes.items()))
    size = sum(tensor.nbytes for tensor in checkpoint.tensors.values())
    count = next((count for count in range(1, most) if most % count == 0 and size <= count * RANK_BYTES), most)
    return axes if count > 1 else {}, count

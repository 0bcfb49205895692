"""A dump: whatever arrays another runtime saved from one run, in one file or as a folder of `.npy` files."""

import re
from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from pathlib import Path

from porter.formats import builtin, on_demand, safetensors
from porter.formats.checkpoint import Checkpoint, Tensor
from porter.formats.detect import read_file
from porter.formats.faults import reading
from porter.formats.unique import UniqueNames
from porter.support.arrays import Array, copied
from porter.support.errors import PorterError, some

#: The formats in which a dump can be one file.
FORMATS = (on_demand.NPZ.name, on_demand.NPY.name, safetensors.FORMAT.name)
#: What a dump calls the model's result, if it does not use the model's own name.
RESULT = "output"


@dataclass(frozen=True, eq=False)
class Dump:
    """It reads an array each time that it is asked for it, and keeps none."""

    #: What messages call it.
    label: str
    #: For each array, its file and its name there.
    places: Mapping[str, tuple[Checkpoint, str]]
    #: A temporary folder that must last as long as the dump.
    owner: object = None

    def __getitem__(self, name: str) -> Array:
        checkpoint, key = self.places[name]
        values = checkpoint[key]
        return values if values.dtype.kind in "biu" or values.itemsize >= 4 else copied(values)

    def size_of(self, name: str) -> int:
        checkpoint, key = self.places[name]
        return checkpoint.tensors[key].size


def input_name(position: int) -> str:
    return f"input{position}"


def _in_natural_order(name: str) -> list[object]:
    return [int(part) if place % 2 else part for place, part in enumerate(re.split(r"([0-9]+)", name))]


def _arrays_in(folder: Path) -> list[Path]:
    # macOS leaves a hidden file of attributes beside each file on a foreign disk.
    files = [file for file in folder.iterdir() if file.suffix.lower() == ".npy" and not file.name.startswith(".")]
    return sorted(files, key=lambda file: _in_natural_order(file.name))


def is_folder_of_arrays(path: Path) -> bool:
    with reading(path):
        return path.is_dir() and bool(_arrays_in(path))


def _readable(checkpoint: Checkpoint) -> Checkpoint:
    if unreadable := [f"{name or 'its array'} ({kind})" for name, kind in checkpoint.unreadable.items()]:
        raise PorterError(
            f"cannot read {some(unreadable, 2)} in {checkpoint.path}. Save the values as float32, or in a .safetensors."
        )
    return checkpoint


def of_folder(folder: Path, label: str, owner: object = None) -> Dump:
    """A dump that was written as one `.npz` or `.safetensors` file into the folder counts too."""
    places: dict[str, tuple[Checkpoint, str]] = {}
    with reading(folder):
        files = _arrays_in(folder) or [*folder.glob("*.npz"), *folder.glob("*.safetensors")]
    for file in files:
        checkpoint = _readable(read_file(file, builtin.FORMATS))
        is_one_array = checkpoint.format == on_demand.NPY.name and len(checkpoint) == 1
        places |= {file.stem if is_one_array else key: (checkpoint, key) for key in checkpoint}
    return Dump(label, places, owner)


def of_file(checkpoint: Checkpoint, label: str) -> Dump:
    """A `.npy` file that holds one array is the result."""
    is_one_array = _readable(checkpoint).format == on_demand.NPY.name and checkpoint.tree in checkpoint.tensors.values()
    return Dump(label, {RESULT if is_one_array else key: (checkpoint, key) for key in checkpoint})


def of_arrays(arrays: Iterable[tuple[str, Array]], label: str) -> Dump:
    names = UniqueNames()
    checkpoint = Checkpoint({names.claim(name): Tensor.of(values) for name, values in arrays})
    return Dump(label, {name: (checkpoint, name) for name in checkpoint})

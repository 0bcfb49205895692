"""Orbax checkpoints: a `_METADATA` file that describes a tree, and a Zarr array for each leaf, read by TensorStore."""

import json
from pathlib import Path
from typing import Any

from porter.formats import dtypes
from porter.formats.checkpoint import Checkpoint, Tensor, checked_shape
from porter.formats.faults import Damaged, Missing, check_header_size
from porter.formats.tree import Unreadable, flatten
from porter.support import requirements

_MANIFEST, _STRINGS = "manifest.ocdbt", "_strings.json"
_EMPTY = ("None", "Dict", "List", "Tuple", "NamedTuple")


def read(path: Path) -> Checkpoint:
    requirements.require({"tensorstore": "orbax"}, "an Orbax checkpoint")
    check_header_size(path.stat().st_size)
    metadata = json.loads(path.read_bytes())
    store = _Store(path.parent, metadata)
    tree: dict[str, Any] = {}
    for entry in metadata["tree_metadata"].values():
        *parents, last = keys = [str(part["key"]) for part in entry["key_metadata"]]
        if entry["value_metadata"]["value_type"] in _EMPTY:
            continue
        branch = tree
        for key in parents:
            branch = branch.setdefault(key, {})
        branch[last] = store.leaf(".".join(keys), entry["value_metadata"])
    checkpoint = flatten(tree)
    checkpoint.files = sorted(file for file in path.parent.rglob("*") if file.is_file())
    return checkpoint


class _Store:
    def __init__(self, folder: Path, metadata: dict[str, Any]) -> None:
        import tensorstore

        self._folder, self._metadata = folder.resolve(), metadata
        self._is_database = metadata.get("use_ocdbt", (folder / _MANIFEST).exists())
        if self._is_database and not (folder / _MANIFEST).is_file():
            raise Missing(f"its index {_MANIFEST}")
        # The arrays share the database's index, which would otherwise be read again for each.
        self._context = tensorstore.Context({"cache_pool#index": {"total_bytes_limit": 64 << 20}})

    def leaf(self, name: str, about: dict[str, Any]) -> object:
        if about.get("skip_deserialize"):
            return Unreadable("value that an early Orbax kept in the file `checkpoint`")
        if about["value_type"] == "string":
            return json.loads((self._folder / _STRINGS).read_bytes())[name]
        tensor = self._tensor(name)
        return tensor.read().item() if isinstance(tensor, Tensor) and about["value_type"] == "scalar" else tensor

    def _tensor(self, name: str) -> Tensor | Unreadable:
        import tensorstore

        if ".." in Path(name).parts or Path(name).is_absolute():
            raise Damaged(f"the array {name!r} lies outside the checkpoint's folder")
        files = {"driver": "file", "path": f"{self._folder}/"}
        database = {"driver": "ocdbt", "base": files, "cache_pool": "cache_pool#index"}
        spec = {
            "driver": "zarr3" if self._metadata.get("use_zarr3") else "zarr",
            "kvstore": database if self._is_database else files,
            "path": name,
            # If every chunk was written, a missing one is damage, and does not stand for zeros.
            "fill_missing_data_reads": not self._metadata.get("store_array_data_equal_to_fill_value"),
        }
        array = tensorstore.open(spec, read=True, write=False, context=self._context).result()
        if array.dtype.name not in (*dtypes.NUMPY, *dtypes.EXTENDED, "int4"):
            return Unreadable(f"array of dtype {array.dtype.name}")
        return Tensor(checked_shape(array.shape), dtypes.named(array.dtype.name), lambda: array.read().result())

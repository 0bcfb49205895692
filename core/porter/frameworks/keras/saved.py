"""Read a saved Keras model's config and version without importing Keras."""

import json
import mmap
import zipfile
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from porter.formats import on_demand
from porter.formats.detect import head_of, read_file
from porter.formats.faults import check_header_size, reading
from porter.support.errors import PorterError

#: The files in a `.keras` archive, or in the folder that Keras can write instead.
CONFIG, METADATA, WEIGHTS = "config.json", "metadata.json", "model.weights.h5"
ARCHITECTURE_ONLY = ".json"


@dataclass(frozen=True)
class Saved:
    config: dict[str, Any]
    #: The version of Keras that wrote the file.
    version: str
    #: The extension that Keras expects for this kind of file. Empty for a folder.
    ending: str

    @property
    def library(self) -> str:
        """The Keras to load it with. Keras 3 refuses most older files, and changes the meaning of others."""
        if self.version:
            return "tf_keras" if self.version.startswith(("0.", "1.", "2.")) else "keras"
        return "keras" if "module" in self.config else "tf_keras"


def read(path: Path) -> Saved | None:
    """Return None unless `path` is a whole model or an architecture. Weights must lie inside the file."""
    with reading(path):
        if path.is_dir():
            return _in_folder(path)
        if not path.is_file():
            return None
        head = head_of(path)
        if on_demand.KERAS_HDF5.detect(path, head):
            return _in_hdf5(path)
        if on_demand.KERAS_ARCHIVE.detect(path, head):
            return _in_archive(path)
        config = _read_json(path) if head.lstrip().startswith(b"{") else {}
        return _saved(config, config.get("keras_version"), ARCHITECTURE_ONLY)


def _saved(config: object, version: object, ending: str) -> Saved | None:
    if isinstance(config, dict) and "class_name" in config and "config" in config:
        return Saved(config, str(version or ""), ending)
    return None


def _read_json(path: Path) -> dict[str, Any]:
    try:
        check_header_size(path.stat().st_size, path.name)
        return dict(json.loads(path.read_bytes()))
    except (OSError, ValueError, TypeError):
        return {}


def _in_hdf5(path: Path) -> Saved | None:
    # Listing an HDF5 file starts a process, so first rule out files that hold only weights.
    with path.open("rb") as file, mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ) as content:
        if content.find(b"model_config") < 0:
            return None
    checkpoint = read_file(path, [on_demand.KERAS_HDF5])
    return _saved(checkpoint.config, checkpoint.metadata.get("keras_version"), ".h5")


def _in_archive(path: Path) -> Saved | None:
    checkpoint = read_file(path, [on_demand.KERAS_ARCHIVE])
    # Use the same zip reader as Keras, so that the config that is checked is the one that Keras will load.
    with zipfile.ZipFile(path) as archive:
        names = archive.namelist()
        if len(set(names)) < len(names):
            raise PorterError(f"{path} has two members of one name, which Keras never writes. Save the model again.")
        if CONFIG not in names or WEIGHTS not in names:
            return None
        check_header_size(archive.getinfo(CONFIG).file_size, CONFIG)
        config = json.loads(archive.read(CONFIG))
    return _saved(config, checkpoint.metadata.get("keras_version"), ".keras")


def _in_folder(folder: Path) -> Saved | None:
    saved = _saved(_read_json(folder / CONFIG), _read_json(folder / METADATA).get("keras_version"), "")
    if not saved or not (folder / WEIGHTS).is_file():
        return None
    read_file(folder / WEIGHTS, [on_demand.KERAS_HDF5])
    return saved

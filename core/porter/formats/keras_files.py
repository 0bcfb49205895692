"""Keras's files: HDF5 in the layouts of versions 1, 2 and 3, and the `.keras` archive around it."""

import json
import re
from collections.abc import Iterable
from pathlib import Path
from typing import Any

from porter.formats import hdf5, zips
from porter.formats.checkpoint import Checkpoint, Format
from porter.formats.keras_names import real_names
from porter.formats.spans import File, Span

_WEIGHTS = re.compile(r"(.*/)?model(_\d+)?\.weights\.h5")


def read_parts(spans: Iterable[Span], config: Any = None) -> Checkpoint:
    """One HDF5 file, or the shards of one."""
    checkpoint, attributes = Checkpoint({}), dict[str, dict[str, Any]]()
    for span in spans:
        part, groups = hdf5.read(span)
        checkpoint.tensors |= part.tensors
        checkpoint.metadata |= part.metadata
        for group, found in groups.items():
            attributes.setdefault(group, {}).update(found)
    top = attributes[""]
    checkpoint.config = config or json.loads(top.get("model_config") or "null")
    bulky = ("model_config", "training_config", "layer_names")
    checkpoint.metadata |= {name: value for name, value in top.items() if not name.startswith(bulky)}
    checkpoint.real_names = real_names(checkpoint.tensors, attributes, checkpoint.config)
    return checkpoint


def _read_archive(path: Path) -> Checkpoint:
    members = {name: span for name, span in zips.members(path).items() if not name.startswith("__MACOSX")}
    weights = [name for name in members if _WEIGHTS.fullmatch(name)]
    folder = weights[0].rpartition("model")[0]

    def document(name: str) -> Any:
        return json.loads(zips.read_header(members[folder + name], name)) if folder + name in members else {}

    checkpoint = read_parts([members[name] for name in weights], document("config.json"))
    checkpoint.metadata |= document("metadata.json")
    if note := document("porter.json"):
        checkpoint.metadata["porter"] = json.dumps(note)
    return checkpoint


HDF5 = Format(
    "keras-h5",
    lambda _, head: hdf5.MAGIC in (head[:8], head[512:520]),
    lambda path: read_parts([File(path).whole()]),
)
ARCHIVE = Format(
    "keras-archive", lambda path, head: any(map(_WEIGHTS.fullmatch, zips.member_names(path, head))), _read_archive
)

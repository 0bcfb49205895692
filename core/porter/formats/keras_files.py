"""Keras's files: HDF5 in the layouts of versions 1, 2 and 3, and the `.keras` archive around it."""

import contextlib
import json
import re
from collections.abc import Iterable
from pathlib import Path
from typing import Any

from porter.formats import hdf5, zips
from porter.formats.checkpoint import Checkpoint
from porter.formats.faults import Damaged, Unsupported, check_header_size
from porter.formats.keras_configs import layers_with_arrays
from porter.formats.keras_names import real_names
from porter.formats.on_demand import KERAS_WEIGHTS
from porter.formats.spans import File, Span
from porter.support.errors import some

_DOCUMENTS = ("config.json", "metadata.json", "porter.json", "model.weights.json")
# Not text, but no weights either: SentencePiece vocabularies, and what a file manager leaves.
_NO_WEIGHTS = (".spm", ".DS_Store")


def read_parts(spans: Iterable[Span], config: Any = None, version: str = "") -> Checkpoint:
    """Read one HDF5 file, or all the shards of one, as a checkpoint."""
    checkpoint, attributes = Checkpoint({}), dict[str, dict[str, Any]]()
    for span in spans:
        part, groups = hdf5.read(span)
        if twice := [name for name in part.tensors if name in checkpoint.tensors]:
            raise Damaged(f"two shards hold {some(twice)}")
        checkpoint.tensors |= part.tensors
        checkpoint.unreadable |= part.unreadable
        checkpoint.metadata |= part.metadata
        for group, found in groups.items():
            attributes.setdefault(group, {}).update(found)
    top = attributes[""]
    checkpoint.config = config or json.loads(top.get("model_config") or "null")
    bulky = ("model_config", "training_config", "layer_names")
    checkpoint.metadata |= {name: value for name, value in top.items() if not name.startswith(bulky)}
    # Roles (kernel, bias) are inferred from a layer's variable count, which an unread variable makes uncertain.
    incomplete = {name.rpartition("/vars/")[0] for name in checkpoint.unreadable} - {""}
    counted = {
        name: tensor for name, tensor in checkpoint.tensors.items() if name.rpartition("/vars/")[0] not in incomplete
    }
    checkpoint.real_names = real_names(counted, attributes, checkpoint.config, version)
    if layers := layers_with_arrays(checkpoint.config):
        checkpoint.notes.append(f"Arrays in the model's config are not listed. These layers have one: {some(layers)}.")
    return checkpoint


def _report_assets(others: dict[str, Span], checkpoint: Checkpoint) -> None:
    """Report the archive's other files. A binary one counts as unread, since a layer may save its weights there."""
    assets = []
    for name, span in others.items():
        if name.endswith(_NO_WEIGHTS) or not re.search(rb"[\0-\x08\x0e-\x1a]", span.peek(1024)):
            assets.append(name)
        else:
            checkpoint.unreadable[name] = "binary file in the archive"
    if assets:
        checkpoint.notes.append(f"The archive's other files were not read: {some(assets)}.")


def read_archive(path: Path) -> Checkpoint:
    members = {name: span for name, span in zips.members(path).items() if not name.startswith("__MACOSX")}
    weights = [name for name in members if KERAS_WEIGHTS.fullmatch(name)]
    if not weights:
        raise Unsupported("its weights are in Keras's npz layout. Load it with Keras, and save it as .keras again")
    # An asset can be a whole model too. The archive's own is the outermost.
    folder = min((name.rpartition("model")[0] for name in weights), key=len)
    weights = [name for name in weights if name.rpartition("model")[0] == folder]

    def document(name: str) -> Any:
        return json.loads(zips.read_header(members[folder + name], name)) if folder + name in members else {}

    metadata = document("metadata.json")
    version = str(metadata.get("keras_version", ""))
    checkpoint = read_parts([members[name] for name in weights], document("config.json"), version)
    checkpoint.metadata |= metadata
    if note := document("porter.json"):
        checkpoint.metadata["porter"] = json.dumps(note)
    known = {*weights, *(folder + name for name in _DOCUMENTS)}
    _report_assets({name: span for name, span in members.items() if name not in known and span.size}, checkpoint)
    return checkpoint


def read_hdf5(path: Path) -> Checkpoint:
    """Read an HDF5 file. If it is part of an unzipped `.keras` archive, use the config beside it."""
    documents = [path.with_name(name) for name in ("config.json", "metadata.json")]
    config, version = None, ""
    if path.name == "model.weights.h5" and all(document.is_file() for document in documents):
        with contextlib.suppress(ValueError, LookupError, TypeError):  # they are another program's
            for document in documents:
                check_header_size(document.stat().st_size, document.name)
            stored, metadata = (json.loads(document.read_bytes()) for document in documents)
            config, version = dict(stored), str(metadata["keras_version"])
    return read_parts([File(path).whole()], config, version)

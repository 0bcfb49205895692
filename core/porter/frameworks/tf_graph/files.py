"""Tell which files hold a TensorFlow graph, without TensorFlow."""

import enum
import re
from dataclasses import dataclass
from pathlib import Path

from porter.formats import builtin, locate, tf_graph
from porter.formats.detect import head_of
from porter.support.errors import PorterError

_SAVED_MODEL_FILES = ("saved_model.pb", "saved_model.pbtxt")
_TEXT_GRAPH = re.compile(rb"(\s|#[^\n]*\n)*(node|library|versions)\s*:?\s*[{<]")
_CHECKPOINT_PART = re.compile(r"\.(meta|index|data-\d{5}-of-\d{5})$")


class Kind(enum.Enum):
    SAVED_MODEL = "SavedModel"
    META_GRAPH = "meta graph"
    GRAPH = "GraphDef"


@dataclass(frozen=True)
class StoredGraph:
    kind: Kind
    file: Path
    is_text: bool = False
    #: The path prefix of the checkpoint that holds its variables.
    prefix: Path | None = None


def find(path: Path) -> StoredGraph | None:
    if path.is_dir():
        return _in_folder(path)
    if path.name in _SAVED_MODEL_FILES and path.is_file() and not _graph(path):
        return StoredGraph(Kind.SAVED_MODEL, path, path.suffix == ".pbtxt", path.parent / "variables" / "variables")
    if path.name == "checkpoint" and path.is_file():
        return _in_folder(path.parent)
    if path.suffix != ".meta" and path.is_file() and (graph := _graph(path)):
        return graph
    return _with_meta(path)


def prefix_of(path: Path) -> Path:
    return path.with_name(_CHECKPOINT_PART.sub("", path.name) or path.name)


def _graph(file: Path) -> StoredGraph | None:
    head = head_of(file)
    if _TEXT_GRAPH.match(head):
        return StoredGraph(Kind.GRAPH, file, is_text=True)
    # Pass no file name, or the format would also accept a saved_model.pb by its name.
    return StoredGraph(Kind.GRAPH, file) if tf_graph.FORMAT.detect(Path(), head) else None


def _with_meta(path: Path) -> StoredGraph | None:
    prefix = prefix_of(path)
    meta = prefix.with_name(f"{prefix.name}.meta")
    if not meta.is_file():
        return None
    return StoredGraph(Kind.META_GRAPH, meta, head_of(meta).startswith(b"meta_info_def"), prefix)


def _in_folder(folder: Path) -> StoredGraph | None:
    for name in _SAVED_MODEL_FILES:
        if (folder / name).is_file():
            return find(folder / name)
    versions = [child for child in folder.iterdir() if child.name.isdecimal() and child.is_dir()]
    if versions:
        return _in_folder(max(versions, key=lambda child: int(child.name)))  # as TensorFlow Serving keeps them
    metas = list(folder.glob("*.meta"))
    if not metas and not any(folder.glob("*.pb")):
        return None
    try:
        chosen = locate.read(folder, builtin.FORMATS).path
    except PorterError:
        return None
    found = _graph(chosen) or _with_meta(chosen)
    if found is None and len(metas) == 1 and chosen.suffix == ".index":
        # Training scripts often write the graph only once.
        return StoredGraph(Kind.META_GRAPH, metas[0], prefix=prefix_of(chosen))
    return found

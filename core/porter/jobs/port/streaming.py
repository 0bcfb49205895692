"""Which models are proven a module at a time, and where their workers find the weights."""

import contextlib
import math
import os
from collections.abc import Mapping
from pathlib import Path

from porter.declare.model import Model
from porter.formats import builtin
from porter.frameworks.framework import framework_of
from porter.frameworks.torch import folders
from porter.jobs.port.source import Source
from porter.mapping.table import expand
from porter.mapping.ties import check_ties
from porter.running.streams import StoredWeights
from porter.support.arrays import Shape
from porter.support.errors import PorterError

_DEFAULT_MIB = 256
NOTE = (
    "To save memory, the models ran one module at a time, in float32. "
    "The weights came from the written files, but not through load()."
)


def _limit() -> float:
    text = os.environ.get("PORTER_STREAM_MIB", "").strip() or str(_DEFAULT_MIB)
    with contextlib.suppress(ValueError):
        if float(text) >= 0:
            return float(text) * 2**20
    raise PorterError(f"PORTER_STREAM_MIB is {text!r}. Set it to the MiB of float32 weights above which to stream.")


def _shapes(model: Model) -> dict[str, Shape]:
    return {name: row.shapes(model)[0] for name, row in expand(model).rows.items()}


def is_wanted(model: Model, format_name: str) -> bool:
    """Whether the model is large enough to stream, and can be. A worker reads only porter's own formats."""
    if not model.architecture.streams or not framework_of(model.flavour).can_stream:
        return False
    is_readable = any(form.name == format_name for form in builtin.FORMATS)
    return is_readable and 4 * sum(map(math.prod, _shapes(model).values())) > _limit()


def _stored(model: Model, path: Path, names: Mapping[str, str], axes: Mapping[str, int]) -> StoredWeights:
    tensors = {name: (names[name], shape) for name, shape in _shapes(model).items()}
    return StoredWeights(path.absolute(), tensors, axes, model.flavour.stacks)


def of_source(source: Source) -> StoredWeights:
    check_ties(source.model, expand(source.model), source.read, source.stored)
    return _stored(source.model, source.checkpoint.path, source.stored, source.axes)


def of_port(model: Model, path: Path, *, in_folder: bool, axes: Mapping[str, int]) -> StoredWeights:
    saved_as = model.flavour.saved_as if in_folder and model.flavour.saved_as else str
    return _stored(model, path, {name: saved_as(name) for name in _shapes(model)}, axes)


def own_folder(source: Source) -> Path | None:
    """The folder from whose config the library itself may build the source, if there is one."""
    folder = folders.read(source.checkpoint.path) or folders.read(source.checkpoint.path.parent)
    if not source.checkpoint.config or source.overruled or source.model.flavour.rewritten or folder is None:
        return None
    return None if folders.hazard(folder) else folder.path

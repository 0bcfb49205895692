"""Hold a config to the weights that are stored for it: it may claim no more than those, and must take them all."""

import re
from collections import Counter
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from pathlib import Path
from types import ModuleType
from typing import Any

from porter.formats import locate, on_demand
from porter.formats.builtin import FORMATS
from porter.formats.checkpoint import Checkpoint
from porter.formats.dtypes import is_float
from porter.frameworks import opening
from porter.frameworks.keras.layers import Layer
from porter.support.errors import PorterError, some

_NO_WEIGHT = re.compile(r"(^|/)(\w*optimizer\w*|\w*metrics|\.OPTIMIZER_SLOT|keras_api)/")


@contextmanager
def within_size(weights: Path, config: Path, library: ModuleType) -> Iterator[Checkpoint]:
    """Refuse to allocate far more values than the file holds, whichever field of the config asks for them."""
    checkpoint = locate.read(weights, FORMATS, may_be_empty=True)
    stored = sum(tensor.size for tensor in checkpoint.tensors.values())
    original = library.layers.Layer.add_weight
    with opening.within_size(stored, config) as claim, ExitStack() as undo:

        def add_weight(layer: Layer, *positional: Any, **named: Any) -> Any:
            shapes = (value for value in (named.get("shape"), *positional[:2]) if isinstance(value, list | tuple))
            claim(layer.name, [int(size or 1) for size in next(shapes, ())])
            return original(layer, *positional, **named)

        undo.callback(setattr, library.layers.Layer, "add_weight", original)
        library.layers.Layer.add_weight = add_weight
        yield checkpoint


def require_all_taken(model: Layer, checkpoint: Checkpoint) -> None:
    """Keras passes over stored weights for which the model has no layer. Only its oldest format counts the layers."""
    if checkpoint.format == on_demand.KERAS_HDF5.name and not any("vars/" in name for name in checkpoint):
        return
    variables = {id(variable): variable for variable in model.variables}
    room = Counter(tuple(variable.shape) for variable in variables.values())
    surplus = []
    for name, tensor in checkpoint.tensors.items():
        if is_float(tensor.dtype) and tensor.shape and not _NO_WEIGHT.search(name):
            room[tensor.shape] -= 1
            if room[tensor.shape] < 0:
                surplus.append(checkpoint.real_names.get(name, name))
    if surplus:
        raise PorterError(
            f"{checkpoint.path} holds more weights than the model has layers for, such as {some(surplus, 2)}. "
            "Name the architecture that they were saved from."
        )

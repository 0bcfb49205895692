"""Look into Keras layers, of version 2 or 3, without importing either."""

import sys
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager
from types import ModuleType
from typing import Any

#: A layer or a model. Its class depends on the version.
Layer = Any


def library_of(layer: Layer) -> ModuleType:
    """Return the module that the layer comes from: keras or tf_keras."""
    base = next(kind for kind in type(layer).__mro__ if kind.__name__ == "Layer")
    return sys.modules[base.__module__.partition(".")[0]]


def children(layer: Layer) -> list[Layer]:
    # Keras has no public way to list a plain layer's children.
    found = layer._flatten_layers(include_self=False, recursive=False)
    return [child for child in found if "Metric" not in class_names(child)]


def class_names(value: object) -> list[str]:
    return [kind.__name__ for kind in type(value).__mro__]


def walk(model: Layer, scope: str = "") -> Iterator[tuple[str, Layer]]:
    """Yield every nested layer with its path from the model."""
    for layer in children(model):
        yield scope + layer.name, layer
        yield from walk(layer, f"{scope}{layer.name}/")


def variables(model: Layer, name: str = "") -> dict[str, Any]:
    """Return the variables of a model and its layers, named `LAYER/ROLE`. A shared one is listed once."""
    found: dict[int, tuple[str, Any]] = {}
    for path, layer in [(name, model), *walk(model, f"{name}/" if name else "")]:
        inherited = {id(variable) for child in children(layer) for variable in child.weights}
        for variable in layer.weights:
            if id(variable) not in inherited:
                role = str(variable.name).rpartition("/")[2].removesuffix(":0")
                found.setdefault(id(variable), (f"{path}/{role}" if path else role, variable))
    return dict(found.values())


@contextmanager
def replaced(layer: Layer, attribute: str, value: object) -> Iterator[None]:
    """Set an attribute for the duration of the block, bypassing Keras's attribute tracking."""
    own = layer.__dict__
    before = {attribute: own[attribute]} if attribute in own else {}
    own[attribute] = value
    try:
        yield
    finally:
        del own[attribute]
        own.update(before)


def intercepted(layer: Layer, around: Callable[..., object]) -> AbstractContextManager[None]:
    """Route the layer's calls through `around(call, *args, **kwargs)`."""
    call = layer.call
    return replaced(layer, "call", lambda *args, **kwargs: around(call, *args, **kwargs))

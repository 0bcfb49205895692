"""Look into Keras layers, of version 2 or 3, without importing either."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any


def children(layer: Any) -> list[Any]:
    # Keras has no public way to list a plain layer's children.
    found = layer._flatten_layers(include_self=False, recursive=False)
    return [child for child in found if "Metric" not in class_names(child)]


def class_names(value: Any) -> list[str]:
    return [kind.__name__ for kind in type(value).__mro__]


def walk(model: Any, scope: str = "") -> Iterator[tuple[str, Any]]:
    """Every layer, under its path from the model."""
    for layer in children(model):
        yield scope + layer.name, layer
        yield from walk(layer, f"{scope}{layer.name}/")


def variables(model: Any, name: str = "") -> dict[str, Any]:
    """Its own and its layers', as `LAYER/ROLE`. A shared one is listed once."""
    found: dict[int, tuple[str, Any]] = {}
    for path, layer in [(name, model), *walk(model, f"{name}/" * bool(name))]:
        inherited = {id(variable) for child in children(layer) for variable in child.weights}
        for variable in layer.weights:
            if id(variable) not in inherited:
                role = str(variable.name).rpartition("/")[2].removesuffix(":0")
                found.setdefault(id(variable), (f"{path}/{role}" if path else role, variable))
    return dict(found.values())


@contextmanager
def replaced(layer: Any, attribute: str, value: Any) -> Iterator[None]:
    """Past Keras's own tracking of attributes, and undone afterwards."""
    own = vars(layer)
    before = {attribute: own[attribute]} if attribute in own else {}
    own[attribute] = value
    try:
        yield
    finally:
        del own[attribute]
        own.update(before)


def intercepted(layer: Any, around: Callable[..., Any]) -> Any:
    """Route the layer's calls through `around(call, *args, **kwargs)`."""
    call = layer.call
    return replaced(layer, "call", lambda *args, **kwargs: around(call, *args, **kwargs))

"""Work out a Keras model's inputs. A subclassed model declares none, so several shapes may be tried."""

from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import tensorflow as tf

from porter.frameworks.keras import running
from porter.frameworks.keras.layers import Layer, children, walk
from porter.network.reading import Example
from porter.network.steps import Edge, Sizes
from porter.support.errors import PorterError


def _edge(place: int, label: str, shape: Sequence[int | None], dtype: Any) -> Edge:
    name = getattr(dtype, "name", str(dtype))
    return Edge(tuple(shape), "float32" if "float" in name else name, f"input {place}", label=label)


def structured(tensors: Sequence[Any], edges: Sequence[Edge], *, named: bool) -> object:
    if named:
        return {edge.label: tensor for edge, tensor in zip(edges, tensors, strict=True)}
    return tensors[0] if len(tensors) == 1 else list(tensors)


def _declared_inputs(model: Layer) -> tuple[list[Edge], bool] | None:
    # Keras 3 may load a Sequential model without connecting its layers.
    first = [layer.output for layer in children(model)[:1] if type(layer).__name__ == "InputLayer"]
    tensors = getattr(model, "inputs", None) or first
    if not tensors:
        return None
    structure = getattr(model, "_inputs_struct", getattr(model, "_nested_inputs", None))
    named = isinstance(structure, Mapping)
    names = getattr(model, "input_names", None) or [tensor.name for tensor in tensors]
    both = zip(sorted(structure or ()) if named else names, tensors, strict=True)
    return [_edge(place, name, tensor.shape, tensor.dtype) for place, (name, tensor) in enumerate(both)], named


def is_shapeless(model: Layer) -> bool:
    return _declared_inputs(model) is None and not _is_stateful(model)


def _is_stateful(model: Layer) -> bool:
    return any(getattr(layer, "stateful", False) is True for _, layer in walk(model))


def _recorded_inputs(model: Layer) -> dict[str, tuple[Sizes, Any]] | list[tuple[Sizes, Any]]:
    """Return the input shapes and dtypes that Keras recorded at the model's first call."""
    if specs := getattr(model, "_saved_model_inputs_spec", None):
        found = specs[0][0] if isinstance(specs, tuple) and isinstance(specs[-1], dict) else specs
    else:
        found = list((getattr(model, "_build_shapes_dict", None) or {}).values())
        found = found[0] if len(found) == 1 else found

    def described(item: Any) -> tuple[Sizes, Any]:
        return (tuple(item.shape), item.dtype) if isinstance(item, tf.TensorSpec) else (tuple(item), "float32")

    if isinstance(found, Mapping):
        return {name: described(item) for name, item in found.items()}
    is_one = isinstance(found, tf.TensorSpec) or (found and isinstance(found[0], int | None))
    return [described(item) for item in ([found] if is_one else found)]


def _observed_inputs(model: Layer, example: Example) -> tuple[list[Edge], bool]:
    if isinstance(example, Mapping):
        seen: Any = {name: (values.shape, values.dtype) for name, values in example.items()}
    else:
        seen = [(values.shape, values.dtype) for values in example] if example else _recorded_inputs(model)
    if not seen:
        raise PorterError(f"{model.name} does not declare its inputs. Give a sample with --input.")
    named = isinstance(seen, Mapping)
    items = sorted(seen.items()) if named else [(f"input{place}", item) for place, item in enumerate(seen)]
    edges = [_edge(place, name, *item) for place, (name, item) in enumerate(items)]
    if not model.built:
        running.call(
            model,
            structured(
                [tf.zeros([size or 1 for size in edge.shape], edge.dtype) for edge in edges], edges, named=named
            ),
        )
    return edges, named


def _with_shape(edge: Edge, shape: Sizes) -> Edge:
    return Edge(shape, edge.dtype, edge.name, label=edge.label)


def alternatives(model: Layer, example: Example) -> Iterator[tuple[list[Edge], list[Sizes], bool]]:
    """Yield (inputs to trace with, shapes to feed, whether inputs go by name), the most general first."""
    declared = _declared_inputs(model)
    edges, named = declared or _observed_inputs(model, example)
    layers = [layer for _, layer in walk(model)]
    shapes = [edge.shape if declared else (None, *edge.shape[1:])[: len(edge.shape)] for edge in edges]
    if _is_stateful(model):
        yield edges, [edge.shape for edge in edges], named
        return
    if not declared and not any(type(layer).__name__ == "Flatten" for layer in layers):
        free = [
            (None,) * (len(edge.shape) - 1) + edge.shape[-1:] if len(edge.shape) > 2 else shape
            for edge, shape in zip(edges, shapes, strict=True)
        ]
        free = [
            (None, None) if len(shape) == 2 and "int" in edge.dtype else shape
            for edge, shape in zip(edges, free, strict=True)
        ]
        if free != shapes:
            yield list(map(_with_shape, edges, free)), shapes, named
    any_batch = [(None, *shape[1:])[: len(shape)] for shape in shapes]
    yield list(map(_with_shape, edges, any_batch)), shapes, named
    if any_batch != [edge.shape for edge in edges]:
        yield edges, [edge.shape for edge in edges], named

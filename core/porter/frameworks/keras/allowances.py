"""Find the layers that Keras named automatically, whose names depend on what the process built before."""

from porter.frameworks.keras.layers import Layer, class_names, walk
from porter.mapping.allowances import Allowances
from porter.mapping.numbering import stem


def allowances(model: Layer) -> Allowances:
    return Allowances(numbered={path for path, layer in walk(model) if _is_named_by_keras(layer)})


def _is_named_by_keras(layer: Layer) -> bool:
    """Keras names a layer after its class or a base class (`model` in Keras 2). Bidirectional adds a direction."""
    word = stem(layer.name).removeprefix("forward_").removeprefix("backward_").removeprefix("private_")
    return word.replace("_", "") in {name.replace("_", "").lower() for name in class_names(layer)}

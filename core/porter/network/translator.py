"""The class that plugins register through the `porter_layers` hook."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from porter.network.steps import Step


@dataclass(frozen=True)
class Translator:
    """Writes one kind of layer or operation as PyTorch code."""

    #: A Keras class, such as `Dense`, or an operation, such as `tf.Erf`, `onnx.Erf` or `tflite.GELU`.
    name: str
    #: Called with the `Code`, the `Step` and a value for each input. Returns the result's expression.
    write: Callable[..., Any]
    #: Tests whether it can write a step. A layer that no translator accepts is translated by its operations.
    accepts: Callable[[Step], bool] | None = None
    #: Whether it accepts inputs with their axes in any order. Otherwise they come in the source's order.
    any_layout: bool = False

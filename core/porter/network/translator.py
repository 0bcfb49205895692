"""What `porter_layers` registers."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from porter.network.steps import Step


@dataclass(frozen=True)
class Translator:
    """Writes one kind of layer or operation as PyTorch code."""

    #: A Keras class, such as `Dense`, or a TensorFlow operation, such as `tf.Erf`.
    name: str
    #: Called with the `Code`, the `Step` and a value for each input. Gives the result's expression.
    write: Callable[..., Any]
    #: A layer that no translator accepts is translated by the operations that it runs.
    accepts: Callable[[Step], bool] | None = None
    #: It takes its inputs in whatever order their axes are. Otherwise they come in the source's.
    any_layout: bool = False

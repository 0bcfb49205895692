"""Code whose source is copied into loaders. It may use only `Any`, `Path`, `np` and its own imports."""

from typing import Any


class EagerModel:
    """A function and the variables that it asks for. Call it as you would the function."""

    def __init__(self, network: Any, settings: Any) -> None:
        self.network = network
        self.settings = settings
        self.weights: Any = {}
        self.watch: Any = None

    def weight(self, name: str) -> Any:
        import tensorflow as tf

        if self.watch:
            self.watch(name, None)
        return tf.cast(self.weights[name], tf.float32)

    def named(self, name: str, value: Any) -> Any:
        """A point at which the model can be watched."""
        if self.watch:
            self.watch(name, value)
        return value

    def __call__(self, *inputs: Any, **named: Any) -> Any:
        return self.network(self, *inputs, **named)


def fill_eager(model: Any, weights: Any) -> Any:
    model.weights = dict(weights)
    return model

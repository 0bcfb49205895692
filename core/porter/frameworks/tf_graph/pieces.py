"""Code whose source is copied into loaders. It may use only `Any`, `Path`, `np` and its own imports."""

from typing import Any


class GraphModel:
    """A TensorFlow 1 graph and its session. Call it with a batch, and get numpy arrays."""

    def __init__(self, network: Any, settings: Any) -> None:
        import tensorflow.compat.v1 as tf

        self.graph = tf.Graph()
        with self.graph.as_default():
            self.input = tf.placeholder(tf.float32, (None, None, None, 3), name="input")
            self.outputs = network(self.input, settings)
        self.session = tf.Session(graph=self.graph)

    def __call__(self, batch: Any) -> Any:
        return self.session.run(self.outputs, {self.input: batch})


def fill_graph(model: Any, weights: Any) -> Any:
    variables = {variable.name.removesuffix(":0"): variable for variable in model.graph.get_collection("variables")}
    given = {name.removesuffix(":0"): values for name, values in weights.items()}
    if set(variables) != set(given):
        raise KeyError(f"the model and the weights differ in {sorted(set(variables) ^ set(given))[:5]}")
    setters = {name: variable.initializer for name, variable in variables.items()}
    model.session.run(list(setters.values()), {op.inputs[1]: given[name] for name, op in setters.items()})
    return model

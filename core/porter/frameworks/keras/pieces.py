"""Code whose source is copied into loaders. It may use only `Any`, `Path`, `np` and its own imports."""

from typing import Any


def fill_keras(model: Any, weights: Any) -> Any:
    variables, pending = {}, [(model, "")]
    while pending:
        layer, scope = pending.pop(0)
        # Keras lists a layer's own variables and its children only privately.
        for variable in [*layer._trainable_variables, *layer._non_trainable_variables]:
            variables[scope + variable.name] = variable
        pending += [(child, f"{scope}{child.name}/") for child in layer._layers]
    if set(variables) != set(weights):
        raise KeyError(f"the model and the weights differ in {sorted(set(variables) ^ set(weights))[:5]}")
    for name, variable in variables.items():
        variable.assign(weights[name])
    return model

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


def fill_either_keras(model: Any, weights: Any) -> Any:
    variables, pending, seen = {}, [(model, "")], set()
    while pending:
        layer, scope = pending.pop()
        # The model may be of Keras 2 or 3, which both list a layer's children only privately.
        children = list(layer._flatten_layers(include_self=False, recursive=False))
        children = [child for child in children if not hasattr(child, "update_state")]  # not its metrics
        inherited = {id(variable) for child in children for variable in child.weights}
        for variable in layer.weights:
            if id(variable) not in inherited and id(variable) not in seen:
                seen.add(id(variable))
                variables[scope + variable.name.rpartition("/")[2].removesuffix(":0")] = variable
        pending += [(child, f"{scope}{child.name}/") for child in reversed(children)]
    if set(variables) != set(weights):
        raise KeyError(f"the model and the weights differ in {sorted(set(variables) ^ set(weights))[:5]}")
    for name, variable in variables.items():
        variable.assign(weights[name])
    return model

"""Functions whose source is copied into loaders. Each may use only `Any`, `Path`, `np` and its own imports."""

from pathlib import Path
from typing import Any

import numpy as np


def read_torch(path: Path) -> Any:
    import torch

    return torch.load(path, map_location="cpu", weights_only=True)


def read_safetensors_for_torch(path: Path) -> Any:
    from safetensors.torch import load_file

    return load_file(path)


def read_safetensors(path: Path) -> Any:
    from safetensors.numpy import load_file

    return load_file(path)


def read_npz(path: Path) -> Any:
    with np.load(path) as arrays:
        return {name: arrays[name] for name in arrays if name != "__porter__"}


def read_pickle(path: Path) -> Any:
    import pickle

    return pickle.loads(path.read_bytes())


def read_npy(path: Path) -> Any:
    return np.load(path, allow_pickle=True).item()


def read_tf_checkpoint(path: Path) -> Any:
    import tensorflow as tf

    reader = tf.train.load_checkpoint(str(path))
    return {name: reader.get_tensor(name) for name in reader.get_variable_to_shape_map()}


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


class OnnxModel:
    """An onnxruntime session. Call it with a batch, and get an array, or a list if there are several outputs."""

    def __init__(self, path: Path) -> None:
        import onnxruntime

        self.path = path
        self.session = onnxruntime.InferenceSession(str(path), providers=["CPUExecutionProvider"])

    def __call__(self, batch: Any) -> Any:
        outputs = self.session.run(None, {self.session.get_inputs()[0].name: np.asarray(batch)})
        return outputs[0] if len(outputs) == 1 else outputs


def fill_torch(model: Any, weights: Any) -> Any:
    import torch

    model.load_state_dict({name: torch.as_tensor(values) for name, values in weights.items()}, strict=True)
    return model.eval()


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


def fill_graph(model: Any, weights: Any) -> Any:
    variables = {variable.name.removesuffix(":0"): variable for variable in model.graph.get_collection("variables")}
    given = {name.removesuffix(":0"): values for name, values in weights.items()}
    if set(variables) != set(given):
        raise KeyError(f"the model and the weights differ in {sorted(set(variables) ^ set(given))[:5]}")
    setters = {name: variable.initializer for name, variable in variables.items()}
    model.session.run(list(setters.values()), {op.inputs[1]: given[name] for name, op in setters.items()})
    return model


def build_own(folder: Path, module: str, name: str) -> Any:
    import functools
    import importlib
    import importlib.util
    import sys

    sys.path.insert(0, str(folder))
    if module.endswith(".py"):
        spec: Any = importlib.util.spec_from_file_location(f"_own_{module[:-3]}", folder / module)
        found = sys.modules[spec.name] = importlib.util.module_from_spec(spec)
        spec.loader.exec_module(found)
    else:
        found = importlib.import_module(module)
    factory: Any = functools.reduce(getattr, name.split("."), found)
    return factory()


def normalise(images: Any, channels: str, mean: Any, std: Any) -> Any:
    pixels = np.asarray(images)
    if pixels.dtype != np.uint8 or pixels.ndim != 4 or pixels.shape[3] != 3:
        raise ValueError(f"expected uint8 RGB of shape (N, H, W, 3), got {pixels.dtype} of shape {pixels.shape}")
    ordered = pixels[..., ::-1] if channels == "bgr" else pixels
    return (ordered.astype(np.float32) - np.asarray(mean, np.float32)) / np.asarray(std, np.float32)

"""Functions whose source is copied into loaders. Each may use only `Any`, `Path`, `np` and its own imports."""

from pathlib import Path
from typing import Any

import numpy as np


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

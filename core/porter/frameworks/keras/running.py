"""Call a Keras model on numpy inputs, and leave it as it was."""

import inspect
import sys
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager
from contextvars import ContextVar
from functools import partial
from types import ModuleType
from typing import Any

import numpy as np

from porter.frameworks.keras.layers import Layer, intercepted, library_of, replaced, variables, walk
from porter.running.calling import RunFailed, into_model
from porter.running.recorder import leaves
from porter.running.runner import Weights
from porter.support.arrays import Inputs, copied, each
from porter.support.errors import some

_IS_PREDICTING = ContextVar("is_predicting", default=False)


def as_tensors(model: Layer, inputs: Inputs) -> object:
    library = library_of(model)
    backend = library.ops if hasattr(library, "ops") else sys.modules["tensorflow"]
    tensors = each(partial(into_model, backend.convert_to_tensor), inputs)
    return list(tensors) if isinstance(tensors, tuple) else tensors


def backend_of(model: Layer) -> str:
    return str(library_of(model).backend.backend())


@contextmanager
def as_in_predict() -> Iterator[None]:
    """Unless it is told that it is not training, a model may augment its input."""
    token = _IS_PREDICTING.set(True)
    try:
        yield
    finally:
        _IS_PREDICTING.reset(token)


def call(model: Layer, tensors: object, **options: object) -> object:
    """Most models take all their inputs in one argument. A subclass may take them one by one."""
    if _IS_PREDICTING.get():
        options.setdefault("training", False)
    _, *parameters = inspect.signature(type(model).call).parameters.values()
    required = [
        parameter.name
        for parameter in parameters
        if parameter.default is parameter.empty and parameter.kind is parameter.POSITIONAL_OR_KEYWORD
    ]
    if len(required) > 1 and isinstance(tensors, Mapping):
        if missing := [name for name in required if name not in tensors]:
            raise RunFailed(f"the model takes {some(required)}, and {some(missing)} was not given. Use those names.")
        return into_model(model, *(tensors[name] for name in required), **options)
    if len(required) > 1 and isinstance(tensors, list):
        return into_model(model, *tensors, **options)
    return into_model(model, tensors, **options)


def _compiled(config: ModuleType, run: Callable[..., object], /, *positional: object, **named: object) -> object:
    """On the CPU, TensorFlow has some grouped convolutions only as compiled functions, as Keras has stored nodes."""
    config.run_functions_eagerly(False)
    try:
        return into_model(run, *positional, **named)
    finally:
        config.run_functions_eagerly(True)


def _run_eagerly(tf: ModuleType, model: Layer, stack: ExitStack) -> None:
    stack.callback(tf.config.run_functions_eagerly, tf.config.functions_run_eagerly())
    tf.config.run_functions_eagerly(True)
    for _, layer in walk(model):
        if (hasattr(layer, "kernel_size") and getattr(layer, "groups", 1) > 1) or hasattr(layer, "node_def"):
            stack.enter_context(intercepted(layer, partial(_compiled, tf.config)))


def _recurrent_states(model: Layer) -> list[Any]:
    stateful = [layer for _, layer in [("", model), *walk(model)] if getattr(layer, "stateful", False)]
    return [state for layer in stateful for _, state in leaves(getattr(layer, "states", None))]


def keep_seeds(model: Layer, stack: ExitStack) -> None:
    """Until the stack closes. Keras 3 holds its generators' states in variables."""
    if not hasattr(library_of(model), "ops"):
        return
    from keras.src.random.seed_generator import global_seed_generator

    shared = global_seed_generator().state
    own = [variable for variable in model.non_trainable_variables if variable.name == shared.name]
    for variable in (shared, *own):
        stack.callback(variable.assign, variable.numpy().copy())
    shared.assign([0, 0])


def widen(model: Layer, bits: int, stack: ExitStack) -> bool:
    """Until the stack closes. Gives whether any layer computed in fewer bits."""
    dtype = f"float{bits}"
    narrower = tuple(f"float{size}" for size in (16, 32) if size < bits)
    library = library_of(model)
    narrow = [layer for _, layer in [("", model), *walk(model)] if str(layer.compute_dtype).endswith(narrower)]
    if not narrow or not hasattr(library, "ops"):
        return bool(narrow)
    for layer in narrow:
        stack.enter_context(replaced(layer, "_dtype_policy", library.DTypePolicy(dtype)))
    for variable in model.weights:
        if variable.dtype.endswith(narrower):
            wide = library.Variable(copied(variable).astype(dtype), dtype=dtype)
            stack.enter_context(replaced(variable, "_value", wide._value))
            stack.enter_context(replaced(variable, "_dtype", dtype))
    return True


def refresh_statistics(model: Layer) -> None:
    """A Normalization layer computes with copies of its variables."""
    for _, layer in [("", model), *walk(model)]:
        if hasattr(layer, "adapt_variance"):
            layer.finalize_state()


@contextmanager
def restoring_state(model: Layer, others: Sequence[Any] = ()) -> Iterator[None]:
    """Afterwards, put back the norms' statistics, the recurrent states, and the variables in `others`."""
    changing = [*others, *model.non_trainable_weights, *_recurrent_states(model)]
    kept = [(variable, variable.numpy().copy()) for variable in changing]
    try:
        yield
    finally:
        for variable, values in kept:
            if not np.array_equal(variable.numpy(), values):
                variable.assign(values)


@contextmanager
def undisturbed(model: Layer, name: str, weights: Weights | None) -> Iterator[None]:
    """Run eagerly and with some weights replaced. Afterwards the model is as it was."""
    weights = weights or {}
    known = variables(model, name) if weights else {}
    with ExitStack() as stack:
        if tf := sys.modules.get("tensorflow"):
            _run_eagerly(tf, model, stack)
        if weights:
            stack.callback(refresh_statistics, model)
        stack.enter_context(restoring_state(model, [known[key] for key in weights]))
        for key, values in weights.items():
            known[key].assign(values)
        if weights:
            refresh_statistics(model)
        yield

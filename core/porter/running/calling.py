"""Call a model's code, and tell its errors from porter's own.

A tracer runs inside the model's call, so no `try` can separate the two. Instead porter enters a model's code, or its
framework's, only through `into_model`. An error is the model's if that is the last of porter's functions in its
traceback. Any other error is a bug, and must never be taken for a model that rejects an input.
"""

import inspect
import os
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from pathlib import Path
from traceback import walk_tb
from typing import NamedTuple, ParamSpec, TypeVar

from porter.support.errors import ModelFailed, PorterError
from porter.support.modules import failure

Result = TypeVar("Result")
Parameters = ParamSpec("Parameters")

_PORTER = f"{Path(__file__).parents[1]}{os.sep}"


class NotSupported(PorterError):
    """This kind of model cannot do that. An experiment that needs it does not apply."""


class RunFailed(PorterError):
    """The model raised an error on these inputs."""

    def __init__(self, message: str, at: str | None = None) -> None:
        super().__init__(message)
        #: The model's name for the step that failed, if its runtime tells.
        self.at = at


def is_gpu_out_of_memory(error: PorterError) -> bool:
    """In the words of torch, JAX and TensorFlow. Such a run says nothing about the model."""
    return any(words in str(error) for words in ("CUDA out of memory", "RESOURCE_EXHAUSTED", "ResourceExhaustedError"))


#: The errors with which a model rejects a run, in this process or in a worker. Anything else is a bug.
CANNOT_RUN = (NotSupported, RunFailed, ModelFailed)


def into_model(
    function: Callable[Parameters, Result], /, *positional: Parameters.args, **named: Parameters.kwargs
) -> Result:
    return function(*positional, **named)


def is_raised_by_porter(error: BaseException) -> bool:
    """Whether porter's own code raised the error, or another one that the model then wrapped in it."""
    own_code = [
        frame.f_code for frame, _ in walk_tb(error.__traceback__) if frame.f_code.co_filename.startswith(_PORTER)
    ]
    if own_code and own_code[-1] is not into_model.__code__:
        return True
    return error.__cause__ is not None and is_raised_by_porter(error.__cause__)


@contextmanager
def reporting_model_errors(what: str) -> Iterator[None]:
    """Turn an error of the model's into `RunFailed`, with a message that starts with `what`. Bugs pass through."""
    try:
        yield
    except PorterError:
        raise
    except Exception as error:
        if is_raised_by_porter(error):
            raise
        raise RunFailed(f"{what} with {failure(error)}") from error


class _Arguments(NamedTuple):
    positional: Sequence[object]
    named: Mapping[str, object]


def call_with(
    function: Callable[..., object], like: Callable[..., object], inputs: Mapping[str, object] | Sequence[object]
) -> object:
    """Pass several inputs as `like` takes them: by name, one by one, or all in one argument."""
    if isinstance(inputs, Mapping):
        ways = [_Arguments((), inputs), _Arguments((inputs,), {}), _Arguments(tuple(inputs.values()), {})]
    else:
        ways = [_Arguments(inputs, {}), _Arguments((list(inputs),), {})]
    way = next((way for way in ways if _accepts(like, way)), ways[0])
    return into_model(function, *way.positional, **way.named)


def _accepts(function: Callable[..., object], arguments: _Arguments) -> bool:
    try:
        inspect.signature(function).bind(*arguments.positional, **arguments.named)
    except (TypeError, ValueError):
        return False
    return True

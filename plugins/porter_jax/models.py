"""The three kinds of JAX model, each as a function of its weights and its inputs that changes nothing."""

import functools
from collections.abc import Callable, Iterator, Mapping
from contextlib import ExitStack, contextmanager
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from flax import linen, nnx, serialization, traverse_util

from porter.plugin import PorterError, call_with
from porter_jax import captured

#: Is given a module, its path and a function that calls it. Gives what that function gives.
Around = Callable[[Any, str, Callable[[], Any]], Any]
_MODES = ("deterministic", "use_running_average")
_PATH = "porter_path"


class Setup(NamedTuple):
    """How a model is run."""

    is_widened: bool = False
    is_for_inference: bool = False


def _is_float(value: object) -> bool:
    return hasattr(value, "dtype") and hasattr(value, "shape") and bool(jnp.issubdtype(value.dtype, jnp.floating))


def _is_narrow(module: object) -> bool:
    dtype = getattr(module, "dtype", None)
    return dtype is not None and not isinstance(dtype, jax.Array) and dtype in (jnp.bfloat16, jnp.float16)


class JaxModel:
    """A plain function, and the base of the other two kinds. Its weights are the arrays that it refers to."""

    #: Whether it computes the same whenever it is given the same, so that its programs can be kept.
    is_pure = False

    def __init__(self, model: Any) -> None:
        self.model = model

    def tensors(self) -> dict[str, Any]:
        return {}

    def put(self, tensors: Mapping[str, Any]) -> None:
        pass

    def untrained(self) -> set[str]:
        """The names of the tensors that are no parameters."""
        return set()

    def is_narrow(self) -> bool:
        """Whether one of its modules has a `dtype` of 16 bits."""
        return False

    def is_training(self) -> bool:
        return False

    def names_by_id(self) -> dict[int, str]:
        """Name the float arrays that the function refers to, such as a dict of parameters."""
        found, pending, seen = dict[int, str](), [self.model], set[int]()
        for function in pending:
            for name, value in captured(function).items():
                if id(value) in seen:
                    continue
                seen.add(id(value))
                pending += [value] * callable(value)
                for path, leaf in (
                    jax.tree.leaves_with_path(value) if isinstance(value, Mapping | list | tuple | jax.Array) else ()
                ):
                    inner = jax.tree_util.keystr(path, simple=True, separator=".").removeprefix("params.")
                    found |= {id(leaf): inner or name} if _is_float(leaf) else {}
        return found

    def call(self, tensors: Mapping[str, Any], inputs: Any, setup: Setup, around: Around | None) -> Any:
        with _watching_linen(setup, around):
            return call_with(self.model, self.model, inputs)

    def serialized(self) -> bytes:
        raise PorterError("a function has no weights to write. Give an NNX or a linen module.")


@contextmanager
def _watching_linen(setup: Setup, around: Around | None) -> Iterator[None]:
    def intercept(run: Callable[..., Any], positional: Any, named: Any, context: Any) -> Any:
        module, call = context.module, functools.partial(run, *positional, **named)
        if setup.is_widened and _is_narrow(module):
            # It is a copy that lives only for this run.
            object.__setattr__(module, "dtype", jnp.float32)
        is_seen = around and context.method_name == "__call__" and module.scope is not None
        return around(module, ".".join(module.path), call) if around and is_seen else call()

    with linen.intercept_methods(intercept):
        yield


class LinenModel(JaxModel):
    is_pure = True

    def __init__(self, model: Any) -> None:
        if model.scope is None:
            kind = type(model).__name__
            raise PorterError(
                f"the linen module {kind} is not bound to any variables. Give model.bind(variables), where the "
                "variables are your trained ones, or model.init(jax.random.key(0), inputs) for a target of match."
            )
        self.model = model
        self._module, variables = model.unbind()
        self._flat = traverse_util.flatten_dict(linen.meta.unbox(variables))
        self._paths = {".".join(path[1:]): path for path, value in self._flat.items() if _is_float(value)}
        self._options = {"rngs": {name: key.as_jax_rng() for name, key in model.scope.rngs.items()}}
        self._mutable = model.scope.mutable

    def tensors(self) -> dict[str, Any]:
        return {name: self._flat[path] for name, path in self._paths.items()}

    def put(self, tensors: Mapping[str, Any]) -> None:
        self._flat |= {self._paths[name]: tensor for name, tensor in tensors.items()}
        self.model = self._module.bind(self._variables({}), mutable=self._mutable, **self._options)

    def _variables(self, tensors: Mapping[str, Any]) -> Any:
        return traverse_util.unflatten_dict(self._flat | {self._paths[name]: tensors[name] for name in tensors})

    def untrained(self) -> set[str]:
        return {name for name, path in self._paths.items() if path[0] != "params"}

    def is_narrow(self) -> bool:
        return _is_narrow(self._module)

    def call(self, tensors: Mapping[str, Any], inputs: Any, setup: Setup, around: Around | None) -> Any:
        def run(*positional: Any, **named: Any) -> Any:
            variables = self._variables(tensors)
            result = self._module.apply(variables, *positional, mutable=self._mutable, **self._options, **named)
            return result if self._mutable is False else result[0]

        with _watching_linen(setup, around):
            return call_with(run, self._module.__call__, inputs)

    def serialized(self) -> bytes:
        return bytes(serialization.to_bytes(self._variables({})))


class NnxModel(JaxModel):
    is_pure = True

    def __init__(self, model: Any) -> None:
        self.model = model
        self._variables = self._variables_of(model)

    @staticmethod
    def _variables_of(model: Any) -> dict[str, Any]:
        found = ((path, node) for path, node in nnx.iter_graph(model) if isinstance(node, nnx.Variable))
        return {".".join(map(str, path)): node for path, node in found if _is_float(node.get_raw_value())}

    def tensors(self) -> dict[str, Any]:
        return {name: variable.get_raw_value() for name, variable in self._variables.items()}

    def put(self, tensors: Mapping[str, Any]) -> None:
        for name, tensor in tensors.items():
            self._variables[name].set_raw_value(tensor)

    def untrained(self) -> set[str]:
        return {name for name, variable in self._variables.items() if not isinstance(variable, nnx.Param)}

    def is_narrow(self) -> bool:
        return any(_is_narrow(module) for _, module in nnx.iter_modules(self.model))

    def is_training(self) -> bool:
        return any(
            getattr(module, mode, None) is False for _, module in nnx.iter_modules(self.model) for mode in _MODES
        )

    def call(self, tensors: Mapping[str, Any], inputs: Any, setup: Setup, around: Around | None) -> Any:
        twin = nnx.clone(self.model)
        for name, variable in self._variables_of(twin).items():
            variable.set_raw_value(tensors[name])
        if setup.is_for_inference:
            twin.eval()
        modules = list(nnx.iter_modules(twin))
        for path, module in modules:
            if setup.is_widened and _is_narrow(module):
                module.dtype = jnp.float32
            # A transform makes new modules, which keep their attributes.
            if around and callable(module):
                setattr(module, _PATH, ".".join(map(str, path)))
        with ExitStack() as stack:
            kinds = {kind for _, module in modules for kind in type(module).__mro__ if "__call__" in vars(kind)}
            for kind in kinds if around else ():
                stack.callback(setattr, kind, "__call__", vars(kind)["__call__"])
                kind.__call__ = _watched(vars(kind)["__call__"], around)  # type: ignore[method-assign]
            return call_with(twin, self.model.__call__, inputs)

    def serialized(self) -> bytes:
        return bytes(serialization.to_bytes(nnx.to_pure_dict(nnx.state(self.model, nnx.Not(nnx.RngState)))))


def _watched(method: Callable[..., Any], around: Any) -> Callable[..., Any]:
    @functools.wraps(method)
    def call(module: Any, *positional: Any, **named: Any) -> Any:
        run = functools.partial(method, module, *positional, **named)
        return around(module, getattr(module, _PATH), run) if hasattr(module, _PATH) else run()

    return call


def of(model: Any) -> JaxModel:
    kind = LinenModel if isinstance(model, linen.Module) else NnxModel if isinstance(model, nnx.Module) else JaxModel
    return kind(model)

"""JAX: NNX modules, bound linen modules and plain functions."""

import functools
import sys
from collections.abc import Iterator
from contextlib import suppress
from types import CodeType, MappingProxyType, ModuleType
from typing import Any

from porter.plugin import Conventions, Framework, Runner, hookimpl

CONVENTIONS = Conventions("jax", channels_last=True, outputs_last=True, keeps_dtypes=True)
_LIBRARIES = ("jax", "jaxlib", "flax")
_DEEPEST = 3


def _names_in(code: CodeType) -> Iterator[str]:
    yield from code.co_names
    for inner in code.co_consts:
        if isinstance(inner, CodeType):
            yield from _names_in(inner)


def captured(function: Any) -> dict[str, object]:
    """Give the objects that a function refers to, by their names."""
    if isinstance(function, functools.partial):
        return {
            "function": function.func,
            **{f"argument{n}": x for n, x in enumerate(function.args)},
            **function.keywords,
        }
    if hasattr(function, "__self__"):
        return {"self": function.__self__}
    if hasattr(function, "__wrapped__"):
        return {"function": function.__wrapped__}
    code = getattr(function, "__code__", None)
    if code is None:
        return {}
    found = {name: function.__globals__[name] for name in _names_in(code) if name in function.__globals__}
    for name, cell in zip(code.co_freevars, function.__closure__ or (), strict=True):
        with suppress(ValueError):  # the variable has no value yet
            found[name] = cell.cell_contents
    return found


def _uses_jax(value: object, depth: int = 0) -> bool:
    homes = [value.__name__] if isinstance(value, ModuleType) else [kind.__module__ for kind in type(value).__mro__]
    if any(home.partition(".")[0] in _LIBRARIES for home in homes):
        return True
    return callable(value) and depth < _DEEPEST and any(_uses_jax(x, depth + 1) for x in captured(value).values())


class Jax(Framework):
    conventions = CONVENTIONS
    title = "JAX"
    requires = MappingProxyType({"jax": "jax", "flax": "jax"})
    writes = MappingProxyType({".safetensors": "safetensors", ".msgpack": "flax"})
    saves = ("flax",)

    def owns(self, model: object) -> bool:
        """A function is JAX's if its code refers to JAX, or to one of its objects."""
        return "jax" in sys.modules and callable(model) and not isinstance(model, type) and _uses_jax(model)

    def runner(self, model: Any) -> Runner:
        from porter_jax.runner import JaxRunner

        return JaxRunner(model)

    @staticmethod
    def fill(model: Any, weights: Any) -> Any:
        import jax
        from flax import nnx, traverse_util

        if isinstance(model, nnx.Module):
            for path, variable in nnx.to_flat_state(nnx.state(model)):
                if (name := ".".join(map(str, path))) in weights:
                    nnx.update(model, nnx.from_flat_state([(path, variable.replace(jax.numpy.asarray(weights[name])))]))
            return model
        module, variables = model.unbind()
        flat = traverse_util.flatten_dict(variables)
        filled = {path: jax.numpy.asarray(weights[".".join(path[1:])]) for path in flat}
        return module.bind(traverse_util.unflatten_dict(filled))


@hookimpl
def porter_frameworks() -> list[Framework]:
    return [Jax()]

"""Trace a model to a jaxpr, and cut that into the parts that porter records: layers and single operations."""

import itertools
import re
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from pathlib import Path
from typing import Any

import flax
import jax
from jax.extend import core

import porter.plugin
from porter_jax import layers

_SCOPE = re.compile(r"porter_call_(\d+)")
_LIBRARIES = tuple(str(Path(module.__file__ or "").parent) for module in (jax, flax, porter.plugin, layers))
#: The files of JAX's and Flax's functions that each count as one operation, although they run several primitives.
_FUNCTIONS = ("jax/_src/nn/functions.py", "jax/_src/image/scale.py", "flax/linen/pooling.py")
#: The primitives that only call a jaxpr, with the parameter that holds it.
_CALLS = {
    "jit": "jaxpr", "closed_call": "call_jaxpr", "custom_jvp_call": "call_jaxpr", "custom_vjp_call": "call_jaxpr",
    "remat2": "jaxpr", "checkpoint": "jaxpr", "scan": "jaxpr",
}  # fmt: skip
#: The names under which other frameworks have these primitives.
_LABELS = {
    "dot_general": "matmul", "conv_general_dilated": "convolution", "max": "maximum", "min": "minimum",
    "convert_element_type": "cast", "logistic": "sigmoid", "reduce_sum": "sum", "reduce_max": "amax",
    "reduce_min": "amin", "broadcast_in_dim": "expand", "select_n": "where", "reduce_window_max": "max_pool",
    "integer_pow": "pow", "dynamic_slice": "slice",
}  # fmt: skip
# A value of this context keeps the traces that have porter's scopes apart from those of the user's own runs.
_TRACING = jax.make_user_context()


@dataclass(eq=False)
class ModuleCall:
    path: str
    description: layers.Description
    has_children: bool = False

    @property
    def is_layer(self) -> bool:
        """A model of one module of its author's is all operations."""
        return self.description.kind != "other" or (bool(self.path) and not self.has_children)


@dataclass(eq=False)
class Part:
    """Consecutive equations that are recorded as one."""

    equations: Sequence[Any]
    #: The layer that they are, if they are one.
    layer: ModuleCall | None
    #: The path of the innermost module, if this jaxpr tells it.
    scope: str | None
    label: str
    inputs: list[Any]
    outputs: list[Any]
    #: For a call or a scan that is recorded part by part.
    body: "Program | None" = None

    @cached_property
    def line(self) -> str:
        own = (frame for frame in _frames(self.equations[0]) if not frame.file_name.startswith((*_LIBRARIES, "<")))
        return next((f"{Path(frame.file_name).name}:{frame.line_num}" for frame in own), "")

    def run(self, inputs: Sequence[Any], literal: Callable[[Any], Any] = lambda value: value) -> list[Any]:
        """`literal` may change the numbers that are written in the equations."""
        values = dict(zip(self.inputs, inputs, strict=True))
        for equation in self.equations:
            operands = [literal(x.val) if isinstance(x, core.Literal) else values[x] for x in equation.invars]
            bound = equation.primitive.get_bind_params(equation.params)
            # Before JAX 0.10, the functions that a primitive calls came first, and apart from its parameters.
            functions, parameters = bound if isinstance(bound, tuple) else ((), bound)
            with equation.ctx.manager:
                results = equation.primitive.bind(*functions, *operands, **parameters)
            values.update(
                zip(equation.outvars, results if equation.primitive.multiple_results else [results], strict=True)
            )
        return [values[variable] for variable in self.outputs]


@dataclass(eq=False)
class Program:
    jaxpr: Any
    constants: Sequence[Any]
    parts: list[Part] = field(default_factory=list)


def _frames(equation: Any) -> Sequence[Any]:
    """The innermost comes first."""
    return equation.source_info.traceback.frames if equation.source_info.traceback else ()


def _function(equation: Any) -> tuple[object, ...] | None:
    """Identify the call of a library function such as `gelu` that an equation belongs to. Its name comes first."""
    frames = _frames(equation)
    own = [place for place, frame in enumerate(frames) if frame.file_name.endswith(_FUNCTIONS)]
    own = [
        place
        for place in own
        if "attention" not in frames[place].function_name and "_apply_masks" not in frames[place].function_name
    ]
    if not own:
        return None
    return frames[own[-1]].function_name, *((frame.file_name, frame.line_num) for frame in frames[own[-1] + 1 :])


def inner_jaxpr(equation: Any) -> Any:
    return equation.params.get(_CALLS.get(equation.primitive.name, ""))


def every_equation(equations: Sequence[Any]) -> Iterator[Any]:
    for equation in equations:
        inner = inner_jaxpr(equation)
        yield from [equation] if inner is None else every_equation(inner.eqns)


class _Cutter:
    def __init__(self, calls: Sequence[ModuleCall], *, keeps_layers: bool) -> None:
        self._calls, self._keeps_layers = calls, keeps_layers

    def _modules(self, equation: Any) -> list[ModuleCall]:
        return [self._calls[int(number)] for number in _SCOPE.findall(str(equation.source_info.name_stack))]

    def _group(self, equation: Any) -> object:
        layer = next((call for call in self._modules(equation) if call.is_layer and self._keeps_layers), None)
        return layer or _function(equation) or equation

    def program(self, closed: Any) -> Program:
        jaxpr = getattr(closed, "jaxpr", closed)
        groups = [(key, list(equations)) for key, equations in itertools.groupby(jaxpr.eqns, self._group)]
        program, needed = Program(jaxpr, getattr(closed, "consts", ())), set(_variables(jaxpr.outvars))
        for key, equations in reversed(groups):
            made = dict.fromkeys(variable for equation in equations for variable in equation.outvars)
            outputs = [variable for variable in made if variable in needed]
            if outputs:
                read = dict.fromkeys(variable for equation in equations for variable in _variables(equation.invars))
                program.parts.append(self._part(key, equations, [x for x in read if x not in made], outputs))
                needed.update(read)
        program.parts.reverse()
        return program

    def _part(self, key: object, equations: list[Any], inputs: list[Any], outputs: list[Any]) -> Part:
        first, modules = equations[0], self._modules(equations[0])
        name = str(key[0] if isinstance(key, tuple) else first.params.get("name") or first.primitive.name)
        name = name.rpartition(".")[2].strip("_")
        if name == "max" and any(frame.function_name == "_compute_stats" for frame in _frames(first)):
            name = "variance"  # Flax's norms only keep it from rounding below zero, which is no threshold to hunt
        layer = key if isinstance(key, ModuleCall) else None
        part = Part(equations, layer, modules[-1].path if modules else None, _LABELS.get(name, name), inputs, outputs)
        if key is first and (inner := inner_jaxpr(first)) is not None and not _is_library_call(first):
            part.body = self.program(inner)
        return part


def _variables(atoms: Sequence[Any]) -> Iterator[Any]:
    return (atom for atom in atoms if not isinstance(atom, core.Literal))


def _is_library_call(equation: Any) -> bool:
    """Such as `relu` or `where`, which JAX compiles by itself."""
    inner = inner_jaxpr(equation)
    home = str(getattr(inner, "jaxpr", inner).debug_info.func_filename)
    primitives = {other.primitive.name for other in every_equation([equation])}
    is_plain = equation.primitive.name != "scan" and "dot_general" not in primitives
    return (
        is_plain
        and home.startswith(_LIBRARIES[0])
        and not any(_SCOPE.search(str(e.source_info.name_stack)) for e in inner.eqns)
    )


class Traced:
    def __init__(self, call: Callable[..., Any], *arguments: Any) -> None:
        """`call` takes the arguments, and a function to put around each call of a module."""
        self._calls: list[ModuleCall] = []
        self._open: list[ModuleCall] = []
        with _TRACING(object()):
            self._closed, self.result = jax.make_jaxpr(lambda *x: call(*x, self._around), return_shape=True)(*arguments)

    def _around(self, module: Any, path: str, run: Callable[[], Any]) -> Any:
        # A subclass calls its base, and a transform calls the module that it wraps.
        if self._open and self._open[-1].path == path:
            return run()
        for outer in self._open:
            outer.has_children = True
        self._calls.append(ModuleCall(path, layers.describe(module)))
        self._open.append(self._calls[-1])
        try:
            with jax.named_scope(f"porter_call_{len(self._calls) - 1}"):
                return run()
        finally:
            self._open.pop()

    @cached_property
    def by_layers(self) -> Program:
        return _Cutter(self._calls, keeps_layers=True).program(self._closed)

    @cached_property
    def by_operations(self) -> Program:
        return _Cutter(self._calls, keeps_layers=False).program(self._closed)

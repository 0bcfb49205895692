"""Run a program part by part, into its calls and through each step of its scans."""

import itertools
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax.extend import core

from porter_jax.program import Part, Program


class Stored(NamedTuple):
    """A weight, or one layer's share of a tensor that stacks the weights of several."""

    name: str
    #: The whole tensor's name, and the index into it.
    stack: str
    position: tuple[int, ...] = ()


class _Place(NamedTuple):
    #: The path of the module that the program runs in.
    scope: str = ""
    #: For each scan over layers around it, the path of the stack and the step.
    steps: tuple[tuple[str, int], ...] = ()

    def name(self, path: str) -> str:
        for stack, step in self.steps:
            path = _numbered(path, stack, step)
        return path


def _numbered(path: str, stack: str, step: int) -> str:
    """`layers.up` becomes `layers.2.up`."""
    if stack and path != stack and not path.startswith(f"{stack}."):
        return path
    return ".".join(filter(None, [stack, str(step), path[len(stack) :].lstrip(".")]))


def _shared_path(names: Sequence[str]) -> str:
    levels = zip(*(name.split(".")[:-1] for name in names), strict=False)
    return ".".join(level[0] for level in itertools.takewhile(lambda level: len(set(level)) == 1, levels))


def _scan_inputs(options: Mapping[str, Any], inputs: list[Any]) -> Sequence[list[Any]]:
    """What all steps share, the first state, and the sequences. JAX 0.11 changed how a scan tells them apart."""
    if "ft_in" in options:
        return [list(group) for group in options["ft_in"].update(inputs).unpack()]
    fixed, carried = options["num_consts"], options["num_consts"] + options["num_carry"]
    return inputs[:fixed], inputs[fixed:carried], inputs[carried:]


class Interpreter:
    def __init__(self, on_weight: Callable[[Any, Stored], None], on_part: Callable[[Part, str, list[Any]], list[Any]]):
        """`on_part` is given a part, the path of its module and its inputs. It runs the part, and gives its results."""
        self._on_weight, self._on_part = on_weight, on_part
        #: By the id of each weight: the weight, which keeps that id its own, and its name.
        self._stored: dict[int, tuple[Any, Stored]] = {}

    def add_weight(self, tensor: Any, stored: Stored) -> None:
        if id(tensor) not in self._stored:
            self._stored[id(tensor)] = tensor, stored
            self._on_weight(tensor, stored)

    def weight_of(self, tensor: object) -> Stored | None:
        return self._stored[id(tensor)][1] if id(tensor) in self._stored else None

    def run(self, program: Program, inputs: Sequence[Any], place: _Place = _Place()) -> list[Any]:  # noqa: B008
        jaxpr = program.jaxpr
        values = dict(zip([*jaxpr.constvars, *jaxpr.invars], [*program.constants, *inputs], strict=True))

        def read(atom: Any) -> Any:
            return atom.val if isinstance(atom, core.Literal) else values[atom]

        last_use = {variable: part for part in program.parts for variable in part.inputs}
        last_use |= {atom: None for atom in jaxpr.outvars if not isinstance(atom, core.Literal)}
        rows = _unstacking(program)
        for part in program.parts:
            inner = place if part.scope is None else place._replace(scope=part.scope)
            first = part.equations[0]
            if part in rows and self.weight_of(values[rows[part][0]]):
                results = [self._row(values[rows[part][0]], rows[part][1], None)]
            elif part.body is None:
                results = self._on_part(part, inner.name(inner.scope), list(map(read, part.inputs)))
            else:
                run = self._scan if first.primitive.name == "scan" else self._call
                every = dict(zip(first.outvars, run(part, list(map(read, first.invars)), inner), strict=True))
                results = [every[variable] for variable in part.outputs]
            values.update(zip(part.outputs, results, strict=True))
            for variable in part.inputs:
                if last_use[variable] is part and not self.weight_of(values[variable]):
                    del values[variable]
        return list(map(read, jaxpr.outvars))

    def _call(self, part: Part, inputs: list[Any], place: _Place) -> list[Any]:
        assert part.body
        return self.run(part.body, inputs, place)

    def _row(self, stack: Any, step: int, path: str | None) -> Any:
        """Take one layer's weight out of a stack, without a copy. `path` is that of the stacked modules."""
        whole, row = self.weight_of(stack), np.asarray(stack)[step, ...]
        assert whole
        name = _numbered(whole.name, whole.name.rpartition(".")[0] if path is None else path, step)
        self.add_weight(row, Stored(name, whole.stack, (*whole.position, step)))
        return row

    def _scan(self, part: Part, inputs: list[Any], place: _Place) -> list[Any]:
        assert part.body
        options = part.equations[0].params
        shared, state, sequences = _scan_inputs(options, inputs)
        stacked = [stored.name for x in sequences if (stored := self.weight_of(x))]
        path, rows = _shared_path(stacked), []
        for step in range(options["length"])[:: -1 if options["reverse"] else 1]:
            items = [
                self._row(x, step, path)
                if self.weight_of(x)
                else self._moved("select", lambda x, at=step: x[at], [x], place)
                for x in sequences
            ]
            inner = place._replace(steps=(*place.steps, (path, step))) if stacked else place
            results = self.run(part.body, [*shared, *state, *items], inner)
            state = results[: len(state)]
            rows.append(results[len(state) :])
        wanted = [variable in part.outputs for variable in part.equations[0].outvars[len(state) :]]
        columns = zip(*rows[:: -1 if options["reverse"] else 1], strict=True)
        stacks = (
            self._moved("stack", lambda *x: jnp.stack(x), list(column), place) if is_wanted else None
            for column, is_wanted in zip(columns, wanted, strict=True)
        )
        return [*state, *stacks]

    def _moved(self, label: str, function: Callable[..., Any], inputs: list[Any], place: _Place) -> Any:
        """Record what a scan does with its sequences as an operation, so that the dataflow goes on."""
        jaxpr = jax.make_jaxpr(function)(*inputs).jaxpr
        part = Part(jaxpr.eqns, None, None, label, jaxpr.invars, jaxpr.outvars)
        return self._on_part(part, place.name(place.scope), inputs)[0]


def _unstacking(program: Program) -> dict[Part, tuple[Any, int]]:
    """Find the tensors of which a Python loop takes each row in turn. Give each part that makes a row."""
    readers: dict[Any, list[Part]] = {}
    for part in program.parts:
        for variable in part.inputs:
            readers.setdefault(variable, []).append(part)
    found: dict[Part, tuple[Any, int]] = {}
    for variable in [*program.jaxpr.invars, *program.jaxpr.constvars]:
        rows, shape = {}, variable.aval.shape
        for part in readers.get(variable, ()):
            (after, *others), first = readers.get(part.outputs[0], [part]), part.equations[0]
            is_row = first.primitive.name == "slice" and part.outputs[0].aval.shape == (1, *shape[1:])
            if is_row and not others and after.label == "squeeze" and after.outputs[0].aval.shape == shape[1:]:
                rows[after] = variable, first.params["start_indices"][0]
        if len(shape) > 1 and 1 < shape[0] == len(rows) == len(readers[variable] if rows else ()):
            found |= rows
    return found

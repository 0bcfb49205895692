"""Gather the steps of each nested model and each repeated block into a step of its own."""

import itertools
from collections.abc import Sequence
from dataclasses import replace

from porter.network import repeats, sizes
from porter.network.operators.arithmetic import Cast, Pointwise
from porter.network.operators.control import Nested
from porter.network.sizes import AxisLength, Size
from porter.network.steps import Edge, ModulePath, Network, Owner, Step, free_edges, needed, users


def outlined(network: Network, *, finds_repeats: bool = True) -> Network:
    """Give a copy in which each part that is worth a class is one step."""
    steps = [replace(step, bodies=[outlined(body) for body in step.bodies]) for step in network.steps]
    if network.has_paths:
        _keep_worthy_owners(steps)
    _name_after_inputs(steps, network.inputs[1:])
    steps = _gathered(steps, network.outputs, 0, finds_repeats=finds_repeats and not network.has_paths)
    return _measuring_nearby(replace(network, steps=steps))


def _name_after_inputs(steps: Sequence[Step], inputs: Sequence[Edge]) -> None:
    """What plain arithmetic makes of one input alone, as of a mask, keeps that input's name."""
    names = {edge: edge.label for edge in inputs}
    for step in steps:
        origins = {names.get(edge) for edge in step.operands if edge.values is None}
        is_plain = isinstance(step.operator, Pointwise | Cast) or step.operator.moves
        if is_plain and len(origins) == 1 and (name := origins.pop()):
            step.name = step.outputs[0].label = name.rpartition("_")[2] if "mask" in name else name
            names[step.outputs[0]] = name


def _stored_paths(step: Step) -> list[ModulePath]:
    layers = [step.path] if step.weights else []
    inner = [path for body in step.bodies for other in body.steps for path in _stored_paths(other)]
    return [*layers, *inner, *(edge.path for edge in step.operands if edge.path)]


def _keep_worthy_owners(steps: Sequence[Step]) -> None:
    """A single layer, a list, and a module that only wraps another need no class. Their paths keep the names."""
    children: dict[ModulePath, set[str]] = {}
    for step in steps:
        for owner, path in itertools.product(step.owners, _stored_paths(step)):
            if len(path) > len(owner.path) and path[: len(owner.path)] == owner.path:
                children.setdefault(owner.path, set()).add(path[len(owner.path)])

    def is_worthy(path: ModulePath) -> bool:
        names = children.get(path, set())
        return bool(names) and not any(map(str.isdigit, names)) and (len(names) > 1 or path[-1].isdigit())

    for step in steps:
        step.owners = tuple(owner for owner in step.owners if is_worthy(owner.path))
        # A layer that is called from outside the module that has it belongs where its name says.
        if step.weights and step.path:
            step.owners = tuple(owner for owner in step.owners if step.path[: len(owner.path)] == owner.path)
    # Each run of steps is a call of its own, so that no call needs its own result.
    calls: tuple[Owner, ...] = ()
    earlier: tuple[Owner, ...] = ()
    for step in steps:
        shared = len(
            list(itertools.takewhile(lambda pair: pair[0] is pair[1], zip(earlier, step.owners, strict=False)))
        )
        earlier, calls = step.owners, (*calls[:shared], *map(replace, step.owners[shared:]))
        step.owners = calls


def _gathered(steps: Sequence[Step], outputs: Sequence[Edge], depth: int, *, finds_repeats: bool) -> list[Step]:
    groups: dict[Owner | None, list[Step]] = {}
    for step in steps:
        groups.setdefault(step.owners[depth] if len(step.owners) > depth else None, []).append(step)
    own, readers = groups.pop(None, []), users(steps)
    for owner, inner in groups.items():
        assert owner
        results = _results(inner, readers, outputs)
        own.append(_nested(owner, _gathered(inner, results, depth + 1, finds_repeats=finds_repeats), results))
    own = needed(_with_measured_results(own), outputs)
    if not finds_repeats:
        return own
    own, blocks = repeats.blocks(own, outputs)
    readers = users(own)
    inside = {step for _, inner in blocks for step in inner}
    own = [step for step in own if step not in inside]
    own += [_nested(owner, inner, _results(inner, readers, outputs)) for owner, inner in blocks]
    own = needed(_with_measured_results(own), outputs)
    repeats.number_runs(own)
    return own


def _results(steps: Sequence[Step], readers: dict[Edge, list[Step]], outputs: Sequence[Edge]) -> list[Edge]:
    inside = set(steps)
    made = (edge for step in steps for edge in step.outputs)
    return [edge for edge in made if edge in outputs or not inside.issuperset(readers.get(edge, ()))]


def _nested(owner: Owner, steps: Sequence[Step], outputs: list[Edge]) -> Step:
    operands = free_edges([replace(step, measured=[]) for step in steps])
    body = _measuring_nearby(Network(owner.class_name, operands, outputs, list(steps)))
    body.inputs = free_edges(body.steps)
    return Step(Nested(), owner.name, body.inputs, list(outputs), key=owner.key, path=owner.path, bodies=[body])


def _with_measured_results(steps: list[Step]) -> list[Step]:
    """A nested model also gives those of its tensors that a later step only measures."""
    wanted = {edge for step in steps for edge in step.sources}
    for step in (step for step in steps if isinstance(step.operator, Nested)):
        (body,) = step.bodies
        extra = [edge for inner in body.steps for edge in inner.outputs if edge in wanted and edge not in body.outputs]
        body.outputs, step.outputs = [*body.outputs, *extra], [*step.outputs, *extra]
    return steps


def _measuring_nearby(network: Network) -> Network:
    """Have each step read the lengths that it needs from the latest tensor of this network that has them."""
    holders: dict[Size, Edge] = {size: edge for edge in reversed(network.inputs) for size in edge.axes}
    for step in network.steps:
        own = {size for edge in step.operands for size in edge.axes}
        wanted = [
            part for size in step.operator.sizes() for part in sizes.unknowns(size, (own | holders.keys()).__contains__)
        ]
        wanted = [size for size in wanted if size not in own]
        is_local = all(size in holders for size in wanted if isinstance(next(iter(size.parts))[0], AxisLength))
        if step.measured and is_local and all(size in holders for size in wanted):
            step.measured = list(dict.fromkeys(holders[size] for size in wanted))
        holders |= {size: edge for edge in step.outputs for size in edge.axes}
    network.steps = needed(network.steps, network.outputs)
    return network

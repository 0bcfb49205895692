"""Gather the steps of each nested model into a step of its own."""

from collections.abc import Sequence
from dataclasses import replace

from porter.network.steps import Edge, Network, Owner, Step, free_edges, needed

NESTED = "nested model"


def outlined(network: Network, depth: int = 0) -> Network:
    groups: dict[Owner | None, list[Step]] = {}
    for step in network.steps:
        groups.setdefault(_owner(step, depth), []).append(step)
    # A tensor is a nested model's output if anything outside that model takes it.
    makers = {edge: _owner(step, depth) for step in network.steps for edge in step.outputs}
    leaving = set(network.outputs)
    for step in network.steps:
        leaving.update(edge for edge in step.sources if makers.get(edge) is not _owner(step, depth))
    steps = groups.pop(None, [])
    steps += [_nested(owner, inner, leaving, depth) for owner, inner in groups.items() if owner]
    return replace(network, steps=needed(steps, network.outputs))


def _owner(step: Step, depth: int) -> Owner | None:
    return step.owners[depth] if len(step.owners) > depth else None


def _nested(owner: Owner, steps: Sequence[Step], leaving: set[Edge], depth: int) -> Step:
    inputs = free_edges(steps)
    outputs = [edge for step in steps for edge in step.outputs if edge in leaving]
    body = outlined(Network(owner.class_name, inputs, outputs, list(steps)), depth + 1)
    return Step(NESTED, owner.name, inputs, outputs, key=owner.key, body=body)

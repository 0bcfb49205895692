"""Find the layers in a network of single operations, whichever library it came from."""

import itertools
from collections.abc import Sequence
from dataclasses import replace
from enum import Enum, auto

from porter.network.finder import attention, cells, layers, spelled_out
from porter.network.finder.rewriter import Rewriter
from porter.network.steps import Network, Step


class Formulas(Enum):
    """Which spelled-out functions become single steps. Each rounds otherwise than the source, and may fail a proof."""

    ALL = auto()
    ALL_BUT_NORMS = auto()
    NONE = auto()


def with_layers(network: Network, formulas: Formulas, outside: Sequence[Step] = ()) -> Network:
    """Give a copy in which steps with stored weights are layers. For a body, `outside` has all the other steps."""
    graph = Rewriter(network, outside)
    cells.find(graph)
    if formulas is not Formulas.NONE:
        spelled_out.find(graph, keeps_norms=formulas is Formulas.ALL_BUT_NORMS)
        attention.find(graph)
    layers.find(graph)
    for step in graph.network.steps:
        for place, body in enumerate(step.bodies):
            own = set(body.every_step())
            others = [*outside, *(other for other in network.every_step() if other not in own)]
            found = with_layers(replace(body, is_frozen=network.is_frozen), formulas, others)
            step.bodies = [*step.bodies[:place], found, *step.bodies[place + 1 :]]
    _shorten_names(graph.network)
    return graph.network


def _shorten_names(network: Network) -> None:
    """Remove the scopes that all layers share from their names."""
    named = [step for step in network.steps if step.weights]
    scoped = [step for step in named if "/" in step.name]
    named = scoped if len(scoped) > 1 else named
    levels = zip(*(step.name.split("/")[:-1] for step in named), strict=False)
    shared = [names[0] for names in itertools.takewhile(lambda names: len(set(names)) == 1, levels)]
    prefix = "".join(f"{scope}/" for scope in shared)
    for step in network.steps:
        step.name = step.name.removeprefix(prefix)
    network.name = network.name or next(iter(shared), "")

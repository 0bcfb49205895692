"""Put the nodes of any graph in an order in which they can run."""

from collections.abc import Callable, Hashable, Iterable
from typing import TypeVar

T = TypeVar("T", bound=Hashable)


def sources_first(ends: Iterable[T], sources_of: Callable[[T], Iterable[T]]) -> list[T]:
    """Sort `ends` and their ancestors topologically, keeping each branch together. Cycles are tolerated."""
    order: list[T] = []
    seen: set[T] = set()
    pending = [(end, False) for end in reversed(list(ends))]
    while pending:
        node, is_finished = pending.pop()
        if is_finished:
            order.append(node)
        elif node not in seen:
            seen.add(node)
            pending.append((node, True))
            pending += [(source, False) for source in reversed(list(sources_of(node)))]
    return order

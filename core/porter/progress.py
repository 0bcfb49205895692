"""What porter is busy with. Silent unless a command listens."""

from collections.abc import Callable
from contextvars import ContextVar

listener: ContextVar[Callable[[str], None] | None] = ContextVar("listener", default=None)


def say(text: str) -> None:
    if listen := listener.get():
        listen(text)

"""What porter is busy with. Silent unless a command listens."""

from collections.abc import Callable
from contextvars import ContextVar

listener: ContextVar[Callable[[str, str], None] | None] = ContextVar("listener", default=None)


def say(stage: str, detail: str = "") -> None:
    """`detail` may change many times a second."""
    if listen := listener.get():
        listen(stage, detail)

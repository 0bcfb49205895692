"""What porter is busy with. Silent unless a command listens."""

from collections.abc import Callable
from contextvars import ContextVar

listener: ContextVar[Callable[[str, str], None] | None] = ContextVar("listener", default=None)
_stage = ContextVar("stage", default="")


def say(stage: str, detail: str = "") -> None:
    """`detail` may change many times a second."""
    _stage.set(stage)
    if listen := listener.get():
        listen(stage, detail)


def detail(text: str) -> None:
    """Of the latest stage."""
    if stage := _stage.get():
        say(stage, text)

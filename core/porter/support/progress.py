"""Report progress. Nothing is shown unless a command has set a listener."""

from collections.abc import Callable
from contextvars import ContextVar

listener: ContextVar[Callable[[str, str], None] | None] = ContextVar("listener", default=None)
_stage = ContextVar("stage", default="")


def say(stage: str, detail: str = "") -> None:
    """Report the current stage. `detail` may change many times a second."""
    _stage.set(stage)
    if listen := listener.get():
        listen(stage, detail)


def detail(text: str) -> None:
    """Update the detail of the current stage."""
    if stage := _stage.get():
        say(stage, text)

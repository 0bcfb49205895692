"""What passes between a worker and its parent."""

from dataclasses import dataclass
from typing import Any


@dataclass(frozen=True)
class Request:
    method: str
    positional: tuple[object, ...]
    named: dict[str, object]
    wants_answer: bool


@dataclass(frozen=True)
class MissingLibrary:
    module: str | None
    description: str


@dataclass(frozen=True)
class Progress:
    """Sent any number of times before an answer."""

    stage: str
    detail: str


@dataclass(frozen=True)
class Answer:
    """At most one of its fields is set."""

    value: Any = None
    #: One of porter's own errors, to be raised again.
    refusal: Exception | None = None
    missing: MissingLibrary | None = None
    #: Any other exception, in one line.
    failure: str | None = None

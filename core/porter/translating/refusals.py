"""Say all that stops a translation at once."""

import keyword
import shlex

from porter.frameworks.opening import NeedsLayers
from porter.support.errors import PorterError, some
from porter.translating.drafting import Draft
from porter.translating.request import Request
from porter.translating.spelling import identifier


def _function_name(layer: str) -> str:
    """Keras calls an unnamed Lambda `lambda`."""
    word = identifier(layer, "layer")
    return f"my_{word}" if keyword.iskeyword(word) else word


def with_command(request: Request, error: NeedsLayers) -> PorterError:
    if not error.names:
        return error
    words = ["porter", *request.command, request.label, "-o", str(request.out)]
    if request.opening.weights:
        words += ["--weights", str(request.opening.weights)]
    given = {name: value for name, value in request.layers.items() if isinstance(value, str)}
    missing = {name: f"mine.py:{_function_name(name)}" for name in error.names}
    for name, value in (given | missing).items():
        words += ["--layer", f"{name}={value}"]
    return PorterError(f"{error}\nPut the original of each in mine.py, and run:\n  {shlex.join(words)}")


def of_steps(request: Request, draft: Draft) -> PorterError:
    groups: dict[str, list[str]] = {}
    for step, reason in draft.attempt.refused.items():
        groups.setdefault(f"{step.kind.removeprefix('tf.')}: {reason}", []).append(step.name)
    lines = [f"  {what} (at {some(list(dict.fromkeys(where)), 3)})" for what, where in groups.items()]
    advice = "Cut a graph before or after them with --start and --end, or register translators with porter_layers."
    return PorterError("\n".join([f"cannot translate {request.label}:", *lines, advice]))

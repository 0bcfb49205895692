"""The verdict on a fine-tuned model, in one screen."""

from collections.abc import Iterator

from porter.declare.spellings import spelled
from porter.jobs.port import stock
from porter.jobs.port.fine_tuned import FineTuned
from porter.reports import translation
from porter.support.text import entry


def _backbone(result: FineTuned) -> str:
    target, departures = result._target, stock.departures(result._target)
    words = [f"{target}; the library's own class, as `.backbone`"]
    for how, traits in (("built with", departures.arguments), ("patched for", departures.patches)):
        if traits:
            words.append(f"{how} {', '.join(f'{name}={spelled(value)}' for name, value in traits.items())}")
    return ", ".join(words)


def facts(result: FineTuned) -> list[str]:
    """The lines that the HTML page shows under the headline."""
    return [*translation.facts(result), f"Backbone: {_backbone(result)}"]


def verdict(result: FineTuned) -> Iterator[str]:
    headline, *rest = translation.verdict(result)
    yield headline
    yield from entry("backbone", [_backbone(result)])
    yield from rest

"""The verdict on a translation, in one screen."""

from collections.abc import Iterator

from porter.jobs.translate.output import Translation
from porter.support.text import entry
from porter.verdict.text import findings, headline_of_pass, headline_without_pass


def _headline(result: Translation) -> str:
    if result.passed is None:
        return "Translated, but NOT PROVEN: --no-verify skipped the proof"
    if not result.passed:
        return f"{headline_without_pass(result.report)}. Nothing was written."
    return headline_of_pass(
        result.report, f"the new class {result._class_name} gives the same outputs as {result._source}"
    )


def facts(result: Translation) -> list[str]:
    """The lines that the HTML page shows under the headline."""
    return [f"Source: {result._source}", *(f"Not carried over: {what}" for what in result.adaptations)]


def verdict(result: Translation) -> Iterator[str]:
    yield _headline(result)
    yield from entry("takes", result._inputs)
    yield from entry("gives", result._outputs)
    yield from entry("training", [f"not carried over: {what}" for what in result.adaptations])
    yield from findings(result.report)
    if result.output and result.loader:
        yield from entry("wrote", [f"{result.output}, {result.loader}, {result.record}"])
        folder = f", in {result.loader.parent}" if result.loader.parent.name else ""
        yield f"Load it{folder}:"
        yield f"  from {result.loader.stem} import load"
        yield f"  outputs = load()({', '.join(result._arguments)})"

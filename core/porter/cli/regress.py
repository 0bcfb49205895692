"""The command regress."""

from collections.abc import Iterator
from pathlib import Path
from typing import TYPE_CHECKING

import click

from porter.cli import shared, terminal
from porter.support import text
from porter.support.errors import Interrupted, PorterError

if TYPE_CHECKING:
    from porter.zoo.trends import CaseOutcome, ParityRun


@click.command("regress")
@click.argument("names", nargs=-1, metavar="[NAME...]", help="[default: every entry]")
@shared.ZOO
@click.option(
    "--jobs",
    type=click.IntRange(1),
    default=1,
    show_default=True,
    metavar="N",
    help="Cases at once, as far as memory allows.",
)
@click.option("--scheduler", metavar="ADDRESS", help="Run on this Dask cluster.")
@click.option("--junit", type=shared.PATH, metavar="F.xml", help="Also write JUnit XML.")
@shared.REPORT
@click.option("--history", type=shared.PATH, metavar="F", help="The SQLite file. [default: porter's own]")
@click.option(
    "--timeout",
    type=click.FloatRange(1),
    default=900,
    show_default=True,
    metavar="SECONDS",
    help="The longest that a case may take.",
)
@click.option(
    "--memory",
    type=click.FloatRange(0.01, 1000000.0),
    metavar="GIB",
    help="The most for one case. [default: its share]",
)
@shared.PLUGIN_FILES
@shared.JSON
def regress(
    names: tuple[str, ...],
    zoo: Path | None,
    jobs: int,
    scheduler: str | None,
    junit: Path | None,
    report_file: Path | None,
    history: Path | None,
    timeout: float,
    memory: float | None,
    plugin_files: tuple[Path, ...],
    as_json: bool,
) -> None:
    """Port each zoo entry to each of its targets, and check both sides against the stored reference.

    Example: porter regress s3fd-deepfacelab --junit results.xml --report run.html
    """
    from porter.reports import junit as junit_xml
    from porter.reports import regression
    from porter.support import folders
    from porter.support.staging import write_text
    from porter.zoo import run as running
    from porter.zoo.jobs import Limits

    if scheduler and jobs > 1:
        raise PorterError("on a cluster, the workers' threads decide how many cases run at once. Leave --jobs out.")
    shared.check_report(report_file)
    shared.check_report(junit, [".xml"])
    limits = Limits(timeout, None if memory is None else int(memory * 2**30))
    registry = shared.registry(plugin_files, zoo)
    history = history or folders.data() / "history.sqlite"
    run = running.regress(registry, list(names), history, limits, jobs, scheduler)
    for path, render in ((junit, junit_xml.render), (report_file, regression.render)):
        if path:
            write_text(path, render(run))
    stopped = None
    if run.mistakes() and not registry.problems:
        stopped = PorterError("\n".join(run.mistakes()))
    if run.interrupted:
        stopped = Interrupted(f"interrupted. The results so far are in {history}.")
    terminal.finish({**run.to_json(), "history": str(history)}, as_json, _lines(run), stopped)


def _lines(run: "ParityRun") -> Iterator[str]:
    yield from text.table([_row(outcome) for outcome in run.outcomes])
    for outcome in run.outcomes:
        if remarks := outcome.remarks():
            name, where = outcome.result.name, outcome.result.first_divergence
            yield ""
            yield f"{name}, first at {where}" if where else name
            for line in "\n".join(remarks).split("\n"):
                yield f"  {line}"
    if run.outcomes:
        yield ""
    if run.left_out:
        yield f"Left out, as not yet verified: {', '.join(run.left_out)}"
    yield run.headline()


def _row(outcome: "CaseOutcome") -> tuple[str, ...]:
    result = outcome.result
    error = "" if result.error is None else f"{result.error:.1e}"
    labels = [result.kind, *outcome.flags()] if result.kind else outcome.flags()
    return result.status, result.name, error, f"{result.seconds:.0f} s", ", ".join(labels)

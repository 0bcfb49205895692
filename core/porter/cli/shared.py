"""The flags that several commands take."""

from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import TYPE_CHECKING

import click

from porter.cli import terminal
from porter.support.errors import PorterError

if TYPE_CHECKING:
    from porter.catalogue.registry import Registry
    from porter.mapping.plan import PlanStep
    from porter.verdict.report import Report

# Each command has its own words for a file that it cannot read.
PATH = click.Path(readable=False, path_type=Path)

JSON = click.option("--json", "as_json", is_flag=True, help="Print one JSON document instead.")
FORCE = click.option("--force", is_flag=True, help="Replace files that already exist.")
ARCH = click.argument("arch", metavar="ARCH", help="The architecture; `porter list` shows them.")
FROM = click.option("--from", "from_", metavar="F", help="The source's flavour, or tf or torch. [default: detected]")
INPUT = click.option(
    "--input",
    "inputs",
    type=PATH,
    metavar="PATH",
    help="An .npy or .npz file, an image, a folder of them, or a .txt file.",
)
REFERENCE = click.option("--reference", metavar="R.npz", help="Judge by recorded activations, not a live source.")
OPTIONS = click.option("--option", multiple=True, metavar="K=V", help="Repeatable; `porter list ARCH` shows them.")
TOLERANCE = click.option(
    "--tolerance",
    type=float,
    metavar="T",
    help="The largest relative L2 error. [default: what float32 rounding explains]",
)
ONLY_GIVEN_INPUTS = click.option(
    "--only-given-inputs", is_flag=True, help="Do not also try inputs that porter makes from yours."
)
BUDGET = click.option(
    "--budget",
    type=float,
    default=1,
    metavar="N",
    help="Let the search for inputs that show a fault do N times its usual work. [default: 1]",
)
REPORT = click.option("--report", "report_file", type=PATH, metavar="R.html", help="Also write a page to look at.")
PLUGIN_FILES = click.option(
    "--plugin-file", "plugin_files", type=PATH, multiple=True, metavar="FILE.py", help="Also load this one-file plugin."
)
START = click.option(
    "--start", multiple=True, metavar="TENSOR", help="Feed a saved graph here, or fix TENSOR=VALUE. Repeatable."
)
END = click.option("--end", multiple=True, metavar="TENSOR", help="A saved graph's output. Repeatable.")
WEIGHTS = click.option("--weights", type=PATH, metavar="FILE", help="For a saved model that holds no weights.")
ZOO = click.option("--zoo", type=PATH, metavar="DIR", help="Use this zoo instead of the built-in one.")


def pairs(items: Sequence[str], flag: str = "--option", form: str = "KEY=VALUE") -> dict[str, str]:
    found: dict[str, str] = {}
    for item in items:
        key, equals, value = (part.strip() for part in item.partition("="))
        if not equals or not key:
            raise PorterError(f"{flag} takes {form}, not {item!r}.")
        if key == "leave" and key in found:
            value = f"{found[key]},{value}"
        elif found.get(key, value) != value:
            raise PorterError(f"{flag} gives {key} twice, as {found[key]} and as {value}. Keep one.")
        found[key] = value
    return found


def registry(plugin_files: Sequence[Path] = (), zoo: Path | None = None) -> "Registry":
    """Its problems are shown once the command ends, however it ends."""
    from porter.catalogue.registry import Registry

    found = Registry(plugin_files, zoo)

    def report() -> None:
        for plugin, problem in dict.fromkeys(found.problems):
            terminal.warn(f"the plugin {plugin} {problem}")

    click.get_current_context().call_on_close(report)
    return found


def require_inputs(*paths: Path | None) -> None:
    """Before any framework starts."""
    from porter.declare.inputs.reading import require_path

    for path in filter(None, paths):
        require_path(path.expanduser())


def check_report(path: Path | None, endings: Sequence[str] = (".html", ".htm")) -> None:
    """Refuse a report that cannot be written, before any work starts."""
    if path:
        from porter.reports.page import require_name
        from porter.support.staging import staged

        require_name(path, endings)
        with staged(path, may_replace=lambda _: True) as stage:
            stage.check(path.name)


def about(source: object, target: object, inputs: Path | None) -> dict[str, str]:
    """What a report's page says that it is about."""
    return {"Source": str(source), "Target": str(target), "Input": str(inputs or "made by porter")}


def write_report(
    path: Path | None,
    report: "Report",
    headline: str,
    steps: Sequence["PlanStep"] = (),
    facts: Sequence[str] = (),
    *,
    about: Mapping[str, str],
) -> None:
    if path:
        from porter.reports import page

        page.write(path, report, headline, steps, facts, about)

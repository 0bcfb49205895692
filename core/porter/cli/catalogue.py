"""What `porter list` shows."""

from collections.abc import Iterator
from typing import Any

from porter.declare.architecture import Architecture
from porter.declare.spellings import spelled
from porter.frameworks.framework import needs
from porter.jobs.port.options import GENERAL
from porter.support import requirements
from porter.support.text import table


def describe(architecture: Architecture) -> dict[str, Any]:
    options = {
        trait.name: f"{' | '.join(map(spelled, trait.choices)) or 'a number'}: {trait.help}"
        for trait in architecture.traits
    }
    if trim := architecture.trim:
        options[trim.option] = f"keep | drop: with {trim.length} {trim.dimensions[0]}, {trim.help}"
    flavours = [
        {
            "name": flavour.name,
            "framework": flavour.framework,
            "default": architecture.choose(flavour.framework)[0] is flavour,
            "sizes": [size for size in architecture.sizes if size and flavour.offers(size)],
            "traits": flavour.traits,
            "missing": [module for module in needs(flavour) if not requirements.is_installed(module)],
        }
        for flavour in architecture.flavours
    ]
    cases = [case.name for case in architecture.cases]
    return {
        "name": architecture.name,
        "summary": architecture.summary,
        "flavours": flavours,
        "counts": architecture.counts,
        "measured": _measured(architecture),
        "cases": cases,
        "options": options | GENERAL,
    }


def _measured(architecture: Architecture) -> list[str]:
    """Name the size settings that are read from the tensors, and so may have any value."""
    first = architecture.sizes[0] if architecture.measure else {}
    return [name for name, value in first.items() if all(size[name] == value for size in architecture.sizes)]


def _sizes(sizes: list[dict[str, Any]], measured: list[str]) -> str:
    names = dict.fromkeys(name for size in sizes for name in size)
    values = {name: dict.fromkeys(spelled(size[name]) for size in sizes if name in size) for name in names}
    if len(names) == 1 and not measured:
        return " ".join(*values.values())
    return " ".join(f"{name}={'any' if name in measured else '|'.join(values[name])}" for name in names)


def overview(architectures: list[dict[str, Any]]) -> Iterator[str]:
    rows = [("architecture", "flavours")]
    for architecture in architectures:
        flavours = [f"{flavour['name']} ({flavour['framework']})" for flavour in architecture["flavours"]]
        rows.append((architecture["name"], ", ".join(flavours)))
    yield from table(rows)
    yield "See one's sizes and options with: porter list ARCH"


def details(architecture: dict[str, Any]) -> Iterator[str]:
    yield f"{architecture['name']}: {architecture['summary']}"
    rows = [("flavour", "framework", "sizes", "stock traits", "not installed")]
    for flavour in architecture["flavours"]:
        framework = f"{flavour['framework']} (default)" if flavour["default"] else flavour["framework"]
        sizes = _sizes(flavour["sizes"], architecture["measured"])
        if architecture["counts"]:
            sizes = f"any {' and '.join(architecture['counts'])}"
        traits = " ".join(f"{name}={spelled(value)}" for name, value in flavour["traits"].items())
        rows.append((flavour["name"], framework, sizes, traits, ", ".join(flavour["missing"])))
    filled_columns = [column for column in zip(*rows, strict=True) if any(column[1:])]
    yield from ["", *table(list(zip(*filled_columns, strict=True)), "  "), ""]
    yield f"Proven on: {', '.join(architecture['cases'])}"
    yield "Options (--option KEY=VALUE):"
    yield from table(list(architecture["options"].items()), "  ")

"""What `porter list` shows."""

from collections.abc import Iterator
from typing import Any

from porter.declare.architecture import Architecture
from porter.declare.spellings import spelled
from porter.frameworks.framework import needs
from porter.porting.options import GENERAL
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
        "cases": cases,
        "options": options | GENERAL,
    }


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
        sizes = " ".join("/".join(map(str, size.values())) for size in flavour["sizes"])
        if architecture["counts"]:
            sizes = f"any {' and '.join(architecture['counts'])}"
        traits = " ".join(f"{name}={spelled(value)}" for name, value in flavour["traits"].items())
        rows.append((flavour["name"], framework, sizes, traits, ", ".join(flavour["missing"])))
    filled_columns = [column for column in zip(*rows, strict=True) if any(column[1:])]
    yield from ["", *table(list(zip(*filled_columns, strict=True)), "  "), ""]
    yield f"Proven on: {', '.join(architecture['cases'])}"
    yield "Options (--option KEY=VALUE):"
    yield from table(list(architecture["options"].items()), "  ")

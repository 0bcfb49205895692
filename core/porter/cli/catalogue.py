"""What `porter list` shows."""

from collections.abc import Iterator
from typing import Any

from porter.cli import terminal
from porter.declare.architecture import Architecture
from porter.porting.options import GENERAL, spelled
from porter.porting.sides import needs
from porter.support import requirements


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
        "cases": cases,
        "options": options | GENERAL,
    }


def overview(found: list[dict[str, Any]]) -> Iterator[str]:
    rows = [
        (one["name"], ", ".join(f"{flavour['name']} ({flavour['framework']})" for flavour in one["flavours"]))
        for one in found
    ]
    yield from terminal.table([("architecture", "flavours"), *rows])
    yield "See one's sizes and options with: porter list ARCH"


def details(one: dict[str, Any]) -> Iterator[str]:
    yield f"{one['name']}: {one['summary']}"
    rows = [
        (
            flavour["name"],
            flavour["framework"] + " (default)" * flavour["default"],
            " ".join("/".join(map(str, size.values())) for size in flavour["sizes"]),
            " ".join(f"{name}={spelled(value)}" for name, value in flavour["traits"].items()),
            ", ".join(flavour["missing"]),
        )
        for flavour in one["flavours"]
    ]
    columns = [
        column
        for column in zip(("flavour", "framework", "sizes", "stock traits", "not installed"), *rows, strict=True)
        if any(column[1:])
    ]
    yield from ["", *terminal.table(list(zip(*columns, strict=True)), "  "), ""]
    yield f"Proven on: {', '.join(one['cases'])}"
    yield "Options (--option KEY=VALUE):"
    yield from terminal.table(list(one["options"].items()), "  ")

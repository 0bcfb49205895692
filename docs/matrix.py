"""Print the matrix of ports for port.md, from the installed plugins: python docs/matrix.py

Its last column is measured, by benchmarks/applications.py.
"""

from porter.catalogue.registry import Registry
from porter.jobs.port.stock import departures
from porter.mapping.plan import retarget
from porter.mapping.sample import sample_model

MOST_IN_ROWS = 3


def cell(architecture, source, target):
    size = next(size for size in architecture.sizes if source.offers(size) and target.offers(size))
    needed = departures(retarget(sample_model(architecture, source, size), target))
    return ", ".join([*needed.arguments, *(f"**{name}**" for name in needed.patches)]) or "stock"


def table(header, rows):
    return "\n".join(f"| {' | '.join(row)} |" for row in [header, ["---"] * len(header), *rows])


def grid(architecture):
    flavours = architecture.flavours
    rows = [[one.name, *("" if one is to else cell(architecture, one, to) for to in flavours)] for one in flavours]
    return table([f"`{architecture.name}` from ↓ to →", *(one.name for one in flavours)], rows)


def pairs(architecture):
    """From its first flavour to each other, and back. Those that need the same share a row."""
    first, *others = architecture.flavours
    needing = {}
    for other in others:
        needing.setdefault((cell(architecture, first, other), cell(architecture, other, first)), []).append(other.name)
    return [
        [f"`{architecture.name}`", f"{first.name} → {', '.join(names)}", *needs] for needs, names in needing.items()
    ]


if __name__ == "__main__":
    every = Registry().architectures()
    rows = [row for one in every if len(one.flavours) <= MOST_IN_ROWS for row in pairs(one)]
    grids = [grid(one) for one in every if len(one.flavours) > MOST_IN_ROWS]
    print("\n\n".join([table(["Architecture", "Port", "Needs", "Back"], rows), *grids]))

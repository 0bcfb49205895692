"""Print the matrix of ports for port.md, from the installed plugins: python docs/matrix.py"""

from porter.catalogue.registry import Registry
from porter.mapping.plan import retarget
from porter.mapping.sample import sample_model
from porter.porting.stock import departures


def cell(architecture, source, target):
    size = next(size for size in architecture.sizes if source.offers(size) and target.offers(size))
    needed = departures(retarget(sample_model(architecture, source, size), target))
    return ", ".join([*needed.arguments, *(f"**{name}**" for name in needed.patches)]) or "stock"


def table(architecture):
    flavours = architecture.flavours
    rows = [[f"`{architecture.name}` from ↓ to →", *(one.name for one in flavours)], ["---"] * (len(flavours) + 1)]
    rows += [[one.name, *("" if one is to else cell(architecture, one, to) for to in flavours)] for one in flavours]
    return "\n".join(f"| {' | '.join(row)} |" for row in rows)


if __name__ == "__main__":
    print("\n\n".join(map(table, Registry().architectures())))

"""Pair automatically numbered layers: a Keras model that is built twice has `dense_2` where its file has `dense`."""

import re
from collections.abc import Collection, Iterable, Mapping

from porter.support.errors import PorterError

_NUMBERED = re.compile(r"(.*?)(?:_([0-9]{1,9}))?", re.DOTALL)
#: Where a file keeps layers by their position in the model.
_BY_POSITION = re.compile(r"(?:layers/[^/]+/)+")


def stem(layer: str) -> str:
    return _stem_and_number(layer)[0]


def _stem_and_number(layer: str) -> tuple[str, int]:
    found = _NUMBERED.fullmatch(layer)
    return (found[1], int(found[2] or -1)) if found else (layer, -1)


def _by_outer_layer(names: Iterable[str]) -> dict[str, list[str]]:
    """Group names by their outermost layer, keeping the part after the layer's name."""
    found: dict[str, list[str]] = {}
    for name in names:
        layer, slash, rest = name.partition("/")
        if slash:
            found.setdefault(layer, []).append(rest)
    return found


def renumbered(
    theirs: Collection[str], ours: Collection[str], numbered: Collection[str], scope: str = ""
) -> dict[str, str]:
    """Map the file's names (`theirs`) to the model's (`ours`), pairing layers of a kind in order of creation.

    If the two sides have different numbers of a kind, its names are kept, and so will not match.
    """
    stored, own = _by_outer_layer(theirs), _by_outer_layer(ours)
    partners: dict[str, str] = {}
    counted = [layer for layer in own if scope + layer in numbered]
    free = [layer for layer in stored if layer not in own or scope + layer in numbered]
    for kind in {stem(layer) for layer in counted}:
        before = sorted((layer for layer in free if stem(layer) == kind), key=_stem_and_number)
        after = sorted((layer for layer in counted if stem(layer) == kind), key=_stem_and_number)
        if len(before) == len(after):
            partners.update(zip(before, after, strict=True))
    found = {name: name for name in theirs}
    for layer, rests in stored.items():
        partner = partners.get(layer, layer)
        if partner in own:
            inner = renumbered(rests, own[partner], numbered, f"{scope}{partner}/")
            found.update({f"{layer}/{rest}": f"{partner}/{new}" for rest, new in inner.items()})
    return found


def with_roles(theirs: Collection[str], ours: Collection[str]) -> dict[str, str]:
    """Map the file's names to the model's, reading a position such as `norm/0` as that layer's first variable."""
    by_layer: dict[str, list[str]] = {}
    for name in ours:
        by_layer.setdefault(name.rpartition("/")[0], []).append(name)
    at = {f"{layer}/{place}": name for layer, names in by_layer.items() for place, name in enumerate(names)}
    return {name: at[name] if name in at and name not in ours and at[name] not in theirs else name for name in theirs}


def require_same_order(stored: Mapping[str, str], ours: Iterable[str], label: str) -> None:
    """Check that the pairing by number agrees with the layers' positions in the file, which Keras itself goes by.

    `stored` has the name in the file for each renumbered tensor, and `ours` is in the model's order.
    """
    latest: dict[tuple[str, ...], tuple[list[tuple[str, int]], str]] = {}
    for name in ours:
        if place := _BY_POSITION.match(stored.get(name, "")):
            position = [_stem_and_number(segment) for segment in place[0].split("/")]
            layers = name.split("/")
            # Positions count the layers of one class in one model.
            depth = place[0].count("/") // 2
            kind = (*layers[: depth - 1], *map(stem, layers[depth - 1 :]), *(part for part, _ in position))
            earlier, other = latest.get(kind, (position, name))
            if position < earlier:
                raise PorterError(
                    f"{label} numbers its layers differently from the model, and {other} and {name} were created in "
                    "another order, so it is not clear which is which. Name the layers, or use `porter match`."
                )
            latest[kind] = position, name

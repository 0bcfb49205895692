"""Find an architecture among a checkpoint's tensors: its flavour, its size and its name prefix."""

import collections
import math
import re
from collections.abc import Collection, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from fnmatch import fnmatchcase
from functools import lru_cache

from porter.declare.architecture import Architecture
from porter.declare.flavour import Flavour, conventions_of
from porter.declare.listing import Listing
from porter.declare.model import Model
from porter.declare.rules import Ignore, Map
from porter.mapping import names
from porter.mapping.counts import counted, shallowest
from porter.mapping.table import Row, Table, expand, whole
from porter.support.errors import PorterError, nearest, some, typed

#: The reason in `Found.dropped` for what the user chose to leave.
LEFT = "left by --option leave"
# Every flavour asks about the same names.
_REMEMBERED_NAMES = 8192
_MOST_PREFIXES = 16
_EMA_SUFFIX = "/ExponentialMovingAverage"
_WRAPPER_SEGMENT = re.compile(r"(?<![^./])(_orig_mod|_fsdp_wrapped_module|_checkpoint_wrapped_module)\.")
_REPEATED_SCOPE = re.compile(r"(?<![^/])([^/]+)/\1(?:_\d+)?/(?=[^/]+$)")


@dataclass(frozen=True)
class Choices:
    """The user's options for which tensors to take."""

    prefix: str | None = None
    leave: tuple[str, ...] = ()
    ema: bool = False

    @property
    def left_by_name(self) -> list[str]:
        return [glob for glob in self.leave if glob != "*"]


@dataclass
class Found:
    """One possible match between a checkpoint and a model. It uses the listing's names."""

    model: Model
    prefix: str
    #: The listing's name for each of the flavour's tensors, and for the second names of tied ones that it has.
    names: dict[str, str]
    missing: list[str]
    misshapen: dict[str, tuple[int, ...]]
    dropped: dict[str, str] = field(default_factory=dict)
    unused: list[str] = field(default_factory=list)
    #: The unused tensors that lie inside the network's own layers, and so change what it computes.
    intruders: list[str] = field(default_factory=list)

    #: The listing's names for the tensors of its optional parts, and whether all the others are there and fit.
    optional: list[str] = field(default_factory=list)
    has_body: bool = False

    @property
    def complete(self) -> bool:
        return not self.missing and not self.misshapen


def candidates(
    architecture: Architecture, flavours: Sequence[Flavour], listing: Listing, choices: Choices
) -> list[Found]:
    """Match each flavour at each likely prefix, with its best-fitting size. The best match comes first."""
    readings: list[Found] = []
    for flavour in flavours:
        readings += _flavour_matches(architecture, flavour, listing, choices)
    return sorted(readings, key=_match_rank)


def _match_rank(found: Found) -> tuple[bool, int]:
    return not found.complete, len(found.missing) + len(found.misshapen) - len(found.names)


def _flavour_matches(
    architecture: Architecture, flavour: Flavour, listing: Listing, choices: Choices
) -> Iterator[Found]:
    sizes = [size for size in architecture.sizes if flavour.offers(size)]
    if not sizes or not _has_any_rule_ending(flavour, listing):
        return
    models = [whole(Model(architecture, flavour, sizes[0]))]
    tables = [expand(models[0])]
    numbered = any(name.endswith(":0") for name in tables[0].rows)
    present = _by_standard_name(_standard_names(flavour, listing, numbered), ema=choices.ema)
    # Expanding every size is the slow part, so first look for any sign of this flavour.
    if not _has_any_row_ending(tables[0], present):
        return
    models += [whole(Model(architecture, flavour, size)) for size in sizes[1:]]
    tables += [expand(model) for model in models[1:]]
    voters = tables
    if architecture.counts:
        voters = [*tables, expand(shallowest(models[0]))]
    for prefix in _likely_prefixes(voters, present):
        inside = {name.removeprefix(prefix): own for name, own in present.items() if name.startswith(prefix)}
        sized = [_resize_by_counts(model, table, inside) for model, table in zip(models, tables, strict=True)]
        model, table = min(sized, key=lambda pair: _distance(pair[1], inside))
        model, table = _resize_by_shapes(model, table, {name: listing.shapes[own] for name, own in inside.items()})
        yield _match_at_prefix(model, table, prefix, _with_roles(table, inside), listing, choices)


def _resize_by_shapes(model: Model, table: Table, shapes: Mapping[str, tuple[int, ...]]) -> tuple[Model, Table]:
    """Correct the model's size from the tensors' shapes, since sizes that differ in width have the same names."""
    if not model.architecture.measure:
        return model, table
    counts = {row.canonical[0]: math.prod(shapes[name]) for name, row in table.rows.items() if name in shapes}
    measured = model.changed(**model.architecture.measure(model.settings, counts))
    if measured.settings == model.settings or not model.flavour.offers(measured.settings):
        return model, table
    return measured, expand(measured)


def _with_roles(table: Table, inside: dict[str, str]) -> dict[str, str]:
    """Rename a Keras tensor such as `norm/0`, which may be the scale or the shift, to the one its layer lacks."""
    lacking: dict[str, list[str]] = {}
    for name in table.rows:
        if name not in inside:
            lacking.setdefault(name.rpartition("/")[0], []).append(name)
    roles = {f"{layer}/0": names[0] for layer, names in lacking.items() if len(names) == 1}
    return {name if name in table.rows else roles.get(name, name): own for name, own in inside.items()}


def _by_standard_name(renamed: dict[str, str], *, ema: bool) -> dict[str, str]:
    """Map each standardised name to the listing's. Names that would collide are kept apart, and end up unused."""
    present: dict[str, str] = {}
    for name, standard in renamed.items():
        taken = standard in present or (standard != name and renamed.get(standard) == standard)
        present[f"{name} (a duplicate)" if taken else standard] = name
    if ema:
        for average in [name for name in present if name.endswith(_EMA_SUFFIX)]:
            present[average.removesuffix(_EMA_SUFFIX)] = present.pop(average)
    return present


def _has_any_rule_ending(flavour: Flavour, listing: Listing) -> bool:
    """Check if any rule's literal ending, such as `/kernel`, occurs. This costs far less than expanding a table."""
    if flavour.standardise:
        return True
    text = "\n".join(map(_unwrapped, listing.shapes))
    endings = {rule.stored.rpartition("}")[2] for rule in flavour.rules if isinstance(rule, Map)}
    return any(ending.removesuffix(":0") in text for ending in endings)


def _has_any_row_ending(table: Table, present: Collection[str]) -> bool:
    endings = {_ending(name) for name in present}
    endings |= {ending.rpartition("/")[2] for ending in endings}
    return any(_ending(name) in endings for name in table.rows)


def _likely_prefixes(tables: Sequence[Table], present: Collection[str]) -> Iterator[str]:
    """Yield the prefix with most of the flavour's names under it, and any other with at least half a model."""
    known = {name for table in tables for name in table.rows}
    votes: collections.Counter[str] = collections.Counter()
    for name in present:
        for prefix, rest in names.splits(name):
            if rest in known:
                votes[prefix] += 1
    smallest = min(len(table.rows) for table in tables)
    for rank, (prefix, count) in enumerate(votes.most_common(_MOST_PREFIXES)):
        if rank == 0 or count >= smallest / 2:
            yield prefix


def _resize_by_counts(model: Model, table: Table, inside: dict[str, str]) -> tuple[Model, Table]:
    """Give the model the checkpoint's layer counts, if the flavour offers such a model."""
    if model.architecture.counts:
        resized, resized_table = counted(model, inside)
        if model.flavour.offers(resized.settings):
            return resized, resized_table
    return model, table


@lru_cache(maxsize=_REMEMBERED_NAMES)
def _ending(name: str) -> str:
    return "/".join(name.replace(".", "/").rsplit("/", 2)[-2:])


@lru_cache(maxsize=_REMEMBERED_NAMES)
def _unwrapped(name: str) -> str:
    return _WRAPPER_SEGMENT.sub("", name).removesuffix("/.ATTRIBUTES/VARIABLE_VALUE").removesuffix(":0")


@lru_cache(maxsize=_REMEMBERED_NAMES)
def _without_repeated_scope(name: str) -> str:
    return _REPEATED_SCOPE.sub(r"\1/", name)


def _standard_names(flavour: Flavour, listing: Listing, numbered: bool) -> dict[str, str]:
    """Map each name to the flavour's spelling, without wrappers' prefixes. `numbered` keeps TensorFlow's ":0"."""
    repeats_scopes = conventions_of(flavour).repeats_scopes

    def plain(name: str) -> str:
        name = _unwrapped(name)
        if repeats_scopes:
            name = _without_repeated_scope(name)
        return f"{name}:0" if numbered else name

    plains = {name: plain(name) for name in listing.shapes}
    shapes = {plains[name]: shape for name, shape in listing.shapes.items()}
    renamed = flavour.standardise(replace(listing, shapes=shapes)) if flavour.standardise else {}
    return {name: renamed.get(bare, bare) for name, bare in plains.items()}


def _distance(table: Table, inside: dict[str, str]) -> int:
    """Score a size: required tensors that the file lacks, minus tensors that it has. Lower is better."""
    lacking = sum(name not in inside and row.part is None for name, row in table.rows.items())
    return lacking - sum(name in inside for name in table.rows)


def _matches_any(name: str, globs: Sequence[str]) -> bool:
    return any(fnmatchcase(name, glob) or fnmatchcase(name, f"*[/.]{glob}") for glob in globs)


def _match_at_prefix(
    model: Model, table: Table, prefix: str, inside: dict[str, str], listing: Listing, choices: Choices
) -> Found:
    if table.conditions:
        model = model.changed(**_infer_ties(table, inside))
        table = expand(model)
    parts = _present_parts(table, inside, choices)
    rows = {name: row for name, row in table.rows.items() if row.part is None or parts[row.part]}
    missing = [prefix + name for name in rows if name not in inside]
    body = [name for name, row in rows.items() if not row.part]
    for name, tie in table.ties.items():
        layer, _ = table.owners[name]
        if tie.second and (layer.part is None or parts.get(layer.part, True)):
            rows[tie.second] = table.rows[tie.first]
    own = {name: inside[name] for name in rows if name in inside}
    shapes = {name: listing.shapes[own[name]] for name in own}
    model = model.changed(**parts, **{**model.architecture.dimensions, **_dimensions(rows, shapes)})
    misshapen = {}
    for name, shape in shapes.items():
        accepted = rows[name].shapes(model)
        if shape not in accepted:
            misshapen[own[name]] = accepted[0]
    found = Found(model, prefix, names=own, missing=missing, misshapen=misshapen)
    found.optional = [own[name] for name in own if rows[name].part]
    found.has_body = all(name in own and own[name] not in misshapen for name in body)
    _account_for_the_rest(found, table, inside, listing, choices)
    return found


def _infer_ties(table: Table, inside: dict[str, str]) -> dict[str, bool]:
    """Treat weights as tied unless the file holds the second tensor. Loading that separately is always correct."""
    tied = dict.fromkeys(table.conditions.values(), True)
    for name, setting in table.conditions.items():
        if name in inside:
            tied[setting] = False
    return tied


def _present_parts(table: Table, inside: dict[str, str], choices: Choices) -> dict[str, bool]:
    """Find which optional parts are present: those with any tensor in the file that the user did not leave out."""
    parts = {row.part: False for row in table.rows.values() if row.part}
    for name, row in table.rows.items():
        if row.part and name in inside and not _matches_any(inside[name], choices.left_by_name):
            parts[row.part] = True
    return parts


def _dimensions(rows: Mapping[str, Row], shapes: Mapping[str, tuple[int, ...]]) -> dict[str, int]:
    """Read each named dimension by majority vote, so that a single misshapen tensor gets the blame."""
    votes: collections.Counter[tuple[str, int]] = collections.Counter()
    for name, shape in shapes.items():
        votes.update(rows[name].dimensions(shape))
    return {dimension: size for (dimension, size), _ in reversed(votes.most_common()) if size}


def _account_for_the_rest(
    found: Found, table: Table, inside: dict[str, str], listing: Listing, choices: Choices
) -> None:
    """Record each tensor that is not part of the model as either dropped, with a reason, or unused."""
    used = set(found.names.values())
    standard = {name: key for key, name in inside.items()}
    counters = set(table.counters)
    container = found.prefix[: found.prefix.rfind("/") + 1]
    ignored = [rule for rule in found.model.flavour.rules if isinstance(rule, Ignore)]
    scopes = collections.Counter(scope for key in found.names for scope, _ in names.splits(key))
    for name, shape in listing.shapes.items():
        if name in used:
            continue
        key = standard.get(name, name)
        reason = next((rule.reason for rule in ignored if fnmatchcase(key, rule.stored)), None)
        if key in counters and name in standard:
            reason = "a counter, not a weight"
        elif key in table.derived and name in standard:
            reason = "read as a setting"
        elif name + _EMA_SUFFIX in used:
            reason = "its EMA copy is used instead"
        elif not name.startswith(container) and shape in ((), (1,)):
            reason = reason or names.role(name) or f"a number outside {container[:-1]}"
        reason = reason or names.role(key) or names.role(name)
        if reason:
            found.dropped[name] = reason
            continue
        # A scope that holds some of the model's tensors, but not all, is one of its layers.
        intrudes = name in standard and any(0 < scopes[scope] < len(found.names) for scope, _ in names.splits(key))
        if _matches_any(name, choices.left_by_name if intrudes else choices.leave):
            found.dropped[name] = LEFT
            continue
        found.unused.append(name)
        if intrudes:
            found.intruders.append(name)


def recognise(
    architecture: Architecture, flavours: Sequence[Flavour], listing: Listing, choices: Choices, label: str
) -> list[Found]:
    """Return the matches that account for every tensor, or raise. There are several if flavours share their names."""
    if architecture.lookalike and (what := architecture.lookalike(listing)):
        raise PorterError(f"{label} is {what}. The {architecture.name} plugin does not port it.")
    every = candidates(architecture, flavours, listing, choices)
    if not every or len(every[0].names) < len(every[0].missing):
        elsewhere = candidates(architecture, architecture.flavours, listing, choices)
        if elsewhere and elsewhere[0].complete:
            other = elsewhere[0].model.flavour
            raise PorterError(
                f"{label} is in the flavour {other.name} ({other.framework}), not {flavours[0].name}. "
                "Leave --from out, or correct it."
            )
    if not every:
        raise PorterError(
            f"{label} holds none of the tensors of {architecture.name} "
            f"({', '.join(flavour.name for flavour in flavours)}). It has {some(list(listing.shapes), 3)}.\n"
            f"See every tensor with: {typed('inspect', label)}"
        )
    chosen = _at_one_prefix(every, choices, label)
    best = chosen[0]
    _drop_other_copies(chosen, every)
    if not best.complete or best.unused:
        raise PorterError(_mismatch_message(best, listing, label))
    if choices.ema and not any(names.role(name) == names.EMA for name in best.names.values()):
        raise PorterError(f"{label} has no EMA copy of the weights. Leave out --option ema=true.")
    return [found for found in chosen if found.complete and not found.unused]


def _drop_other_copies(chosen: list[Found], every: list[Found]) -> None:
    """Mark a whole model under another prefix, such as a teacher or an EMA copy, as dropped and not as unused."""
    prefixes: dict[str, str] = {}
    for found in every:
        if found.complete:
            prefixes |= dict.fromkeys(found.names.values(), found.prefix)
    for found in chosen:
        copies = {name for name in found.unused if prefixes.get(name, found.prefix) != found.prefix}
        if not copies:
            continue
        # What the other copy has besides its weights goes with it.
        elsewhere = tuple({prefixes[name] for name in copies} - {""})
        for name in found.unused:
            if name.endswith(names.COUNTER) and (name.startswith(elsewhere) or not name.startswith(found.prefix)):
                copies.add(name)
        found.dropped |= dict.fromkeys(sorted(copies), "part of another copy of the model")
        found.unused = [name for name in found.unused if name not in copies]


def _at_one_prefix(every: list[Found], choices: Choices, label: str) -> list[Found]:
    prefixes = list(dict.fromkeys(found.prefix for found in every))
    if choices.prefix is not None:
        prefixes = _prefixes_matching(prefixes, choices.prefix, label)
    # Optimizers keep state under the weights' own names, and an EMA copy is taken only on request.
    preferred = [prefix for prefix in prefixes if names.role(prefix) == (names.EMA if choices.ema else None)]
    prefixes = preferred or prefixes
    with_a_model = {found.prefix for found in every if found.complete}
    complete = [prefix for prefix in prefixes if prefix in with_a_model]
    if len(complete) > 1:
        lines = "".join(f"\n  --option prefix={prefix}" for prefix in complete)
        name = every[0].model.architecture.name
        raise PorterError(f"{label} holds {len(complete)} {name} models. Choose one:{lines}")
    chosen = (complete or prefixes)[0]
    return [found for found in every if found.prefix == chosen]


def _prefixes_matching(prefixes: list[str], given: str, label: str) -> list[str]:
    """Select the prefix that the user gave, or else those that contain it as a segment."""
    wanted = given.rstrip("/.")
    if exact := [prefix for prefix in prefixes if prefix.rstrip("/.") == wanted]:
        return exact
    if partial := [prefix for prefix in prefixes if re.search(rf"(^|[/.]){re.escape(wanted)}[/.]", prefix)]:
        return partial
    raise PorterError(f"{label} has no model under the prefix {given!r}. It has: {', '.join(map(repr, prefixes))}")


def _skipped_layers(found: Found, rows: Mapping[str, Row]) -> list[str]:
    """Name the repeated layers that the file lacks entirely, although it has later ones of the same kind."""
    if not found.model.architecture.counts:
        return []
    held = {name for stored, row in rows.items() if stored in found.names for name in row.canonical}
    stored = {name for row in rows.values() for name in row.canonical}
    always_there = {layer.name for layer in shallowest(found.model).layers()}
    repeated_kinds = {layer.kind for layer in found.model.layers() if layer.name not in always_there}
    gaps, kinds_after = [], set()
    for layer in reversed(found.model.layers()):
        tensors = {f"{layer.name}.{role}" for role in layer.tensors}
        if tensors & held:
            kinds_after.add(layer.kind)
        elif tensors & stored and layer.kind in kinds_after and layer.kind in repeated_kinds:
            gaps.append(layer.name)
    return gaps[::-1]


def _mismatch_message(found: Found, listing: Listing, label: str) -> str:
    model, total = found.model, len(found.names) + len(found.missing)
    if found.complete:
        lines = [f"{label} holds tensors that are not part of {model}"]
    else:
        count = f"{model.flavour.name}: {len(found.names) - len(found.misshapen)} of {total} tensors"
        lines = [f"{label} is not a complete {model.architecture.name} checkpoint ({count})"]
    rows = expand(model).rows
    missing = [rows[own] for name in found.missing if (own := name.removeprefix(found.prefix)) in rows]
    wanted = {shape for row in missing for shape in row.shapes(model)}

    def hint(name: str) -> str:
        renamed = listing.shapes.get(name) in wanted and nearest(name, found.missing[:50], 1)
        return "   (same shape; renamed?)" if renamed else ""

    shapes = [f"{name} is {listing.shapes[name]}, not {shape}" for name, shape in found.misshapen.items()]
    lines += names.headed("missing", names.brief(found.missing))
    lines += names.headed("shape", shapes)
    lines += names.headed("unused", names.brief(found.unused), hint)
    if gaps := _skipped_layers(found, rows):
        lines.append(f"It has nothing of {some(names.brief(gaps))}, though it has later layers of that kind.")
    if found.complete and set(found.intruders) & set(found.unused):
        lines.append(f"{found.intruders[0]} lies inside the network, so this is likely a modified architecture.")
    elif found.complete:
        lines.append("To port without them, add --option leave='*', or a narrower glob.")
    return "\n".join([*lines, f"See every tensor with: {typed('inspect', label)}"])

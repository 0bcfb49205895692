"""Recognise a checkpoint as one model, and trace each of its traits to where it came from."""

import json
import re
from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from fnmatch import fnmatchcase
from typing import Any

from porter.catalogue import joining
from porter.catalogue import record as records
from porter.declare.architecture import Architecture
from porter.declare.configs import general, labels, processors
from porter.declare.flavour import Flavour, patched
from porter.declare.listing import Listing
from porter.declare.model import Model
from porter.declare.spellings import spelled
from porter.formats import dtypes, hub_configs
from porter.formats.checkpoint import Checkpoint, Tensor
from porter.frameworks.framework import framework_of
from porter.frameworks.onnx.flavour import is_asked_for
from porter.jobs.port import adapter as adapters
from porter.jobs.port import beside, tokenizers
from porter.jobs.port.options import Options, parse
from porter.jobs.port.source import GgufSource, Source
from porter.mapping.listing import listing_of
from porter.mapping.names import brief
from porter.mapping.recognise import LEFT, Found, recognise
from porter.mapping.sample import released_settings, sample_model, sample_tensors
from porter.mapping.table import expand, whole
from porter.support.errors import PorterError, some

#: The settings that are no traits, and that a record keeps for a file that cannot state them.
_DESCRIBED = (*labels.SETTINGS, processors.SETTING, general.TOKEN_IDS, general.DROPOUT, general.DETAILS)


def sample(architecture: Architecture, flavour: Flavour, options: Options, drawn: Checkpoint | None = None) -> Source:
    """The architecture's untrained sample. `drawn` gives its tensors, if they come from another seed."""
    model = sample_model(architecture, flavour)
    model = model.changed(**options.traits, preprocess=_merged(model.settings["preprocess"], options.preprocess))
    model = _checked(model.without_omitted_parts(), "the sample")
    drawn = drawn or Checkpoint({name: Tensor.of(values) for name, values in sample_tensors(model).items()})
    return _kind_of(model)(
        "the built-in untrained sample", drawn, model, {name: name for name in drawn}, untrained=True
    )


def _kind_of(model: Model) -> type[Source]:
    return GgufSource if model.flavour.gguf else Source


def _merged(preprocess: Mapping[str, Any] | None, changes: Mapping[str, Any]) -> dict[str, Any] | None:
    return {**preprocess, **changes} if preprocess else None


def recognised(
    architecture: Architecture,
    checkpoint: Checkpoint,
    label: str,
    flavour: str | None,
    options: Options,
    *,
    stock: bool = False,
) -> Source:
    """Find the model in a checkpoint. With `stock`, a trait that nothing states gets the library's default."""
    beside.require_whole(checkpoint, label)
    checkpoint, axes = joining.joined(architecture, checkpoint.dequantized(), label)
    if checkpoint.unreadable:
        kinds = [f"{name} ({kind})" for name, kind in checkpoint.unreadable.items()]
        raise PorterError(f"{label} holds tensors that porter cannot read: {some(kinds)}. Save them as dense floats.")
    notes, record = list(checkpoint.notes), records.beside(checkpoint)
    leave, adapter = tuple(options.choices.left_by_name), None
    if beside.has_adapter(checkpoint, label) and not beside.is_left(adapters.CONFIG, leave):
        adapter = adapters.read(checkpoint, leave)
        checkpoint = adapter.merged
        notes.append(f"Its LoRA adapter is merged into {len(adapter.updates)} weights, which are then float32.")
    sentence_folder = beside.sentence_folder(checkpoint, label, leave) if options.for_graph else None
    if sentence_folder:
        # Its output has the embedding's shape, and would be mistaken for that.
        options = replace(options, choices=replace(options.choices, leave=(*options.choices.leave, "pooler.*")))
    if beside.is_in_model_folder(checkpoint, label):
        notes += beside.account(checkpoint, label, leave, pools=sentence_folder is not None)
    if record and (record.architecture != architecture.name or is_asked_for(record.flavour)):
        record = None
    known = _known(architecture, checkpoint, record, notes, stock)
    listing, stored = listing_of(checkpoint)
    listing = replace(
        listing,
        config=hub_configs.with_processor(checkpoint),
        given={**known.traits, **options.traits},
        leave=leave,
        note=notes.append,
    )
    flavours = architecture.choose(flavour) if flavour else architecture.flavours
    readings = recognise(architecture, flavours, listing, options.choices, label)
    found, stated = _pick(readings, listing, known.flavour, label)
    if known.flavour and known.flavour not in [reading.model.flavour.name for reading in readings] and not flavour:
        raise PorterError(
            f"{label} is in the flavour {found.model.flavour.name}, but its record says {known.flavour}. "
            f"Remove {record.path if record else 'the stale record'}, and give the traits with --option."
        )

    defaults = released_settings(found.model.flavour) | framework_of(found.model.flavour).settings_in(checkpoint)
    if stock:
        defaults |= {trait.name: found.model.flavour.traits[trait.name] for trait in architecture.traits}
    if found.model.flavour.defaults:
        defaults |= found.model.flavour.defaults(found.model.settings)
    if found.model.flavour.assumes:
        defaults |= found.model.flavour.assumes({**found.model.settings, **stated})
    if found.model.flavour.configured:
        known = _beyond_the_config(known, found.model.flavour, stated)
    told = {**stated, **known.traits, **({"preprocess": known.preprocess} if known.preprocess else {})}
    settings = {**defaults, **told, **options.traits}
    described = known.described | _described(listing, found.model, label)
    if special_ids := tokenizers.special_ids(architecture, listing.folder):
        described[general.TOKEN_IDS] = special_ids | described.get(general.TOKEN_IDS, {})
    # A plugin's own setting of the same name comes first.
    settings |= {name: value for name, value in described.items() if name not in {*settings, *found.model.settings}}
    settings["preprocess"] = _merged(settings["preprocess"], options.preprocess)
    settled = (set(told) - set(known.assumed)) | set(options.traits)
    if options.preprocess:
        settled.add("preprocess")
    assumed = [name for name, value in defaults.items() if name not in settled and value is not None]
    # A trait that only one flavour's class has is no assumption about the others.
    assumed = [name for name in assumed if not _is_moot(architecture, name, found.model.settings)]
    assumed = [name for name in assumed if name in found.model.flavour.released or _is_carried(architecture, name)]

    if found.prefix:
        notes.append(f"The weights were taken from under {found.prefix}")
    for name, value in options.traits.items():
        if stated.get(name, value) != value:
            notes.append(
                f"--option {name}={spelled(value)} overrules the {spelled(stated[name])} that its files state."
            )
    model = _checked(found.model.changed(**settings).without_omitted_parts(), label)
    if model.flavour.omits:
        _refit(found, model)
    names = {name: stored[own] for name, own in found.names.items()}
    _require_floats(checkpoint, names, label)
    dropped = {stored[name]: reason for name, reason in found.dropped.items()}
    dropped |= dict.fromkeys(sorted(set(checkpoint) - set(stored.values())), "a constant of the graph")
    if left := [name for name, reason in found.dropped.items() if reason == LEFT]:
        why = "since the embedding does not use it" if sentence_folder else "so the port is of the network alone"
        notes.append(f"Left behind, {why}: {some(brief(left))}.")
    source = _kind_of(model)(
        label, checkpoint, model, names, dropped, assumed, notes, record, guesses=_sequentials(found)
    )
    source.is_part = bool(left or options.choices.ema or options.choices.prefix or options.weights_only)
    source.axes, source.adapter, source.leaves = axes, adapter, leave
    source.sentence_folder = sentence_folder
    asked = [trait.name for trait in architecture.traits if trait.asked]
    source.unstated = [name for name in assumed if name in asked and name not in told]
    given = {**known.traits, **options.traits}
    source.overruled = [name for name, value in given.items() if value != {**defaults, **stated}.get(name)]
    return source


def _checked(model: Model, label: str) -> Model:
    if model.architecture.check and (complaint := model.architecture.check(model.settings)):
        raise PorterError(f"{label} {complaint}")
    return model


def _beyond_the_config(known: "_Known", flavour: Flavour, stated: Mapping[str, Any]) -> "_Known":
    """The library reads the config and not porter's record, so an edited config counts."""
    patches = patched(flavour, known.traits)
    traits = {
        name: value
        for name, value in known.traits.items()
        if name not in stated or (name in patches and stated[name] == flavour.traits[name])
    }
    return replace(known, traits=traits)


def _refit(found: Found, model: Model) -> None:
    """A file is recognised with every part. Without some, a class may have other names for the rest."""
    before, after = expand(whole(found.model)), expand(model)
    homes, names = after.homes(), {}
    for name, own in found.names.items():
        canonical = before.rows[name].canonical[0] if name in before.rows else ""
        if name in after.rows or name in after.aliases:
            names[name] = own
        elif canonical in homes:
            names[homes[canonical].stored] = own
        else:
            found.dropped[own] = "of a part that the model's class does not have"
    found.names = names


def _described(listing: Listing, model: Model, label: str) -> dict[str, Any]:
    """What a config says that no proof needs, but the port's users do: the classes' names, and how to resize."""
    if "architecture" not in listing.config and "model_type" not in listing.config:
        return {}
    dimensions = {size for layer in model.layers() for shape in layer.tensors.values() for size in shape}
    sizes = [model.settings[size] for size in dimensions if isinstance(size, str)]
    try:
        found = labels.read(listing, sizes) | (processors.resizing(listing) if model.flavour.preprocess else {})
    except PorterError as error:
        raise PorterError(f"{label} {error}") from None
    for setting, globs in {general.TOKEN_IDS: general.SPECIAL_TOKENS, general.DROPOUT: general.DROPOUT_FIELDS}.items():
        fields = {key: value for key, value in listing.config.items() if any(fnmatchcase(key, glob) for glob in globs)}
        if fields and model.flavour.configured:
            found = found | {setting: fields}
    return found


def _sequentials(found: Found) -> list[str]:
    """An assumption for each layer that the file has inside a Sequential, whose other layers leave no trace."""
    guesses = []
    for name, own in found.names.items():
        place = re.fullmatch(r"((.+)\.\d+)\.weight", own)
        if not place or re.search(r"\.\d+\.weight$", name):
            continue
        # Flavours also rename numbered layers that have neighbours with weights.
        if sum(other.startswith(f"{place[2]}.") for other in found.names.values()) <= 2:
            guesses.append(f"{place[2]} is {place[1]} and at most dropouts; if not, apply its other layers yourself")
    return guesses


def _is_moot(architecture: Architecture, name: str, settings: Mapping[str, Any]) -> bool:
    return any(trait.name == name and settings.get(trait.without or "") for trait in architecture.traits)


def _is_carried(architecture: Architecture, name: str) -> bool:
    return all(trait.carried for trait in architecture.traits if trait.name == name)


@dataclass(frozen=True)
class _Known:
    """What porter itself stored about a file that it wrote."""

    flavour: str | None = None
    traits: dict[str, Any] = field(default_factory=dict)
    preprocess: dict[str, Any] = field(default_factory=dict)
    assumed: tuple[str, ...] = ()
    described: dict[str, Any] = field(default_factory=dict)


def _known(
    architecture: Architecture, checkpoint: Checkpoint, record: records.Record | None, notes: list[str], stock: bool
) -> _Known:
    where = record.path if record else checkpoint.path
    try:
        if record:
            flavour, settings, assumed = record.flavour, record.settings, record.assumed
            if not all(record.vouches_for(file.absolute()) for file in checkpoint.files):
                notes.append(f"The settings come from {record.path.name}; the weights have changed since.")
            elif not stock:  # a verification says itself what it ran with
                notes.append(f"The settings come from {record.path.name}.")
        else:
            note = json.loads(checkpoint.metadata.get("porter", "{}"))
            if note.get("architecture") != architecture.name:
                return _Known()
            flavour, settings, assumed = note["flavour"], note["settings"], note["assumed"]
        given = {trait.name: settings[trait.name] for trait in architecture.traits if trait.name in settings}
        described = {name: settings[name] for name in _DESCRIBED if name in settings}
        checked = parse(architecture, {**given, **(settings.get("preprocess") or {})})
    except (PorterError, ValueError, TypeError, KeyError, AttributeError) as error:
        raise PorterError(f"the settings stored in {where} are not valid: {error} Restore the file.") from None
    if record or not stock:
        if not record:
            notes.append("The settings come from the note that porter left in the file.")
        return _Known(flavour, checked.traits, checked.preprocess, tuple(assumed), described)
    return _Known(flavour, preprocess=checked.preprocess)


def _pick(readings: list[Found], listing: Listing, recorded: str | None, label: str) -> tuple[Found, Mapping[str, Any]]:
    """Choose among flavours that share their names: the recorded one, one that the config names, or the first."""
    readings = [reading for reading in readings if reading.model.flavour.name == recorded] or readings
    for found in readings:
        hook = found.model.flavour.stated
        settings = {**released_settings(found.model.flavour), **found.model.settings}
        try:
            stated = hook(listing, settings) if hook else None
        except PorterError as error:
            raise PorterError(f"{label} {error}") from None
        if stated is not None:
            return found, stated
    return readings[0], {}


def _require_floats(checkpoint: Checkpoint, names: Mapping[str, str], label: str) -> None:
    kinds = {name: checkpoint.tensors[name].dtype for name in names.values()}
    if wrong := [f"{name} ({kind})" for name, kind in kinds.items() if not dtypes.is_float(kind)]:
        raise PorterError(f"{label} holds weights that are not floats: {some(wrong)}. Port the unquantized model.")

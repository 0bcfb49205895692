"""An architecture with a flavour each for Keras, timm and torchvision, from one list of units."""

import math
import re
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import lru_cache, partial
from typing import Any

from porter.declare.architecture import Architecture, Trait
from porter.declare.cases import Case
from porter.declare.configs.timm_config import TimmConfig
from porter.declare.flavour import Flavour
from porter.declare.layers import Layer, Settings
from porter.declare.listing import Listing
from porter.declare.preprocess import Preprocess
from porter.declare.probes import Probe, Tap
from porter.declare.rules import Rule
from porter.families.classifiers.keras_files import KerasFiles, plain, renamed
from porter.families.classifiers.sizes import Sizes
from porter.families.classifiers.units import LIBRARIES, Unit, modules_of, rules_for
from porter.frameworks.keras.applications import is_preprocessed_so
from porter.support.arrays import Array

_RANGES = {"gamma": (0.7, 1.2), "variance": (0.7, 1.3)}
_SHIFTS = (-0.1, 0.1)
_OPEN_GATE = 2


def untrained_tensors(sizes: Sizes, layer: Layer, settings: Settings, random: Any) -> Mapping[str, Array]:
    drawn = {}
    for role, lengths in layer.tensors.items():
        shape = tuple(map(int, lengths))
        if len(shape) == 1:
            drawn[role] = random.uniform(*_RANGES.get(role, _SHIFTS), shape)
            continue
        # Gain 2 makes up for a ReLU. The 1×1 layers that end residual branches get 1, to keep the sums small.
        gain = 2 if shape[2:] not in ((), (1, 1)) or shape[0] > shape[1] else 1
        is_first = shape[1] == 3 and len(shape) == 4
        pixels = settings["preprocess"]["std"][0] / 60 if is_first else 1
        drawn[role] = random.uniform(-1, 1, shape) * math.sqrt(3 * gain / math.prod(shape[1:])) * pixels
    is_pointwise = "weight" in drawn and drawn["weight"].shape[2:] == (1, 1)
    if is_pointwise and any(unit.form == "depthwise" for unit in sizes.units(settings).values()):
        _balance_inverted_block(drawn)
    return drawn


def _balance_inverted_block(drawn: dict[str, Array]) -> None:
    """Rescale an inverted residual block's random weights so that activations neither vanish nor explode.

    Swish and gating shrink small values and keep large ones, so over many blocks the scale drifts either way.
    """
    out, given = drawn["weight"].shape[:2]
    if "gamma" in drawn and given > out:
        is_added_to_its_input = given in (4 * out, 6 * out)
        drawn["weight"] *= math.sqrt(0.1 if is_added_to_its_input else 3)
    elif "bias" in drawn and out >= 8 * given:
        drawn["bias"] += _OPEN_GATE


_KERAS, _TIMM, _TORCHVISION = LIBRARIES
_TRAITS = (
    Trait("pooling", "how the last map is pooled", ("avg", "max", "none"), cause="operation", without="top"),
    Trait("epsilon", "the batch norms' epsilon", cause="norm-epsilon"),
    Trait("padding", "how a layer of stride 2 is padded", ("same", "end", "symmetric"), cause="padding"),
)
_PATCHES = {
    _KERAS: ("epsilon", "padding=symmetric"),
    _TIMM: ("padding=end",),
    _TORCHVISION: ("padding", "pooling"),
}
# Each side is odd after some strides and even after others, which tells all padding modes apart.
_CASES = (Case("even 128×128", (128, 128)), Case("odd 97×131", (97, 131)))
_TIMM_POOLINGS = {"avg": "avg", "fast": "avg", "max": "max", "": "none"}
_IN_TENSORFLOW = {"padding": "same", "epsilon": 1e-3}


@dataclass(frozen=True)
class Twin:
    """One library's implementation of the architecture."""

    #: settings -> the model. It is copied into loaders, with the functions and plain constants that it names.
    build: Callable[[Settings], Any]
    #: The traits of the class with default arguments, except for pooling.
    traits: Settings = field(default_factory=dict)
    preprocess: Preprocess = Preprocess.IMAGENET
    #: Regular expressions for other names that its files have had, and their replacements.
    renames: Mapping[str, str] = field(default_factory=dict)
    #: For Keras: settings -> the mean and std that the application can apply to its own input.
    inside: Callable[[Settings], tuple[Sequence[float], Sequence[float]]] | None = None
    #: Further fields of its `Flavour`. `rules` and `patches` are added to the usual ones, and `stated` comes last.
    more: Mapping[str, Any] = field(default_factory=dict)


def family(
    name: str,
    summary: str,
    units: Callable[[Settings], Iterable[Unit]],
    *,
    keras: Twin,
    timm: Twin,
    timm_models: str,
    torchvision: Twin | None = None,
    sizes: Sequence[Settings] = ({},),
    traits: Sequence[Trait] = (),
    **more: Any,
) -> Architecture:
    """Build an image classifier's Architecture, with a flavour for each library, from its list of units.

    `timm_models` is a regular expression for timm's model names. `more` holds further fields of the Architecture.
    """
    sized = Sizes(units, sizes)
    twins = {library: twin for library, twin in zip(LIBRARIES, (keras, timm, torchvision), strict=True) if twin}
    usual = {trait.name: trait for trait in _TRAITS if trait.name in {"pooling", *keras.traits}}
    config = _timm_config(timm_models, timm.traits)
    stated: dict[str, Callable[..., Settings | None]] = {
        _KERAS: KerasFiles(sized, keras.renames).stated,
        _TIMM: partial(_stated_by_timm, config),
    }
    architecture = Architecture(
        name,
        summary,
        layers=sized.layers,
        probes=partial(_probes, sized),
        cases=_CASES,
        flavours=[_flavour(library, twin, sized, stated.get(library)) for library, twin in twins.items()],
        sizes=sizes,
        dimensions={"classes": 10},
        traits=list((usual | {trait.name: trait for trait in traits}).values()),
        min_side=32,
        sample=partial(untrained_tensors, sized),
        lookalike=config.relative,
        check=_check,
        measure=sized.measure,
        signs=partial(_may_be_in_file, sized, twins),
    )
    return replace(architecture, **more)


def _flavour(library: str, twin: Twin, sized: Sizes, stated: Callable[..., Settings | None] | None) -> Flavour:
    more, is_keras = dict(twin.more), library == _KERAS
    hooks = [hook for hook in (stated, more.pop("stated", None)) if hook]
    flavour = Flavour(
        library,
        framework="tf" if is_keras else "torch",
        model=twin.build,
        requires={} if is_keras else {library: library},
        rules=[*_rules(sized, library), *more.pop("rules", ())],
        names=lambda layer, settings: modules_of(sized.units(settings)[layer.name], library),
        taps=partial(_taps, sized, library),
        traits={"pooling": "avg", **twin.traits},
        patches=tuple(
            patch
            for patch in (*_PATCHES[library], *more.pop("patches", ()))
            if patch.partition("=")[0] in {"pooling", *twin.traits}
        ),
        preprocess=twin.preprocess,
        inside=partial(_built_in_preprocessing, twin.inside) if twin.inside else None,
        standardise=KerasFiles(sized, twin.renames).standardise
        if is_keras
        else partial(_standardise_torch_names, sized, library, twin),
        stated=partial(_stated, hooks),
        feature_map=None if is_keras else _whole_model,
        varies=is_keras,
    )
    return replace(flavour, **more)


def _whole_model(model: Any, images: Any) -> Any:
    return model(images)


def _rules(sized: Sizes, library: str) -> Iterator[Rule]:
    for unit in sized.one_of_each_kind:
        yield from rules_for(unit, library)


def _probes(sized: Sizes, settings: Settings) -> Iterator[Probe]:
    yield from (
        Probe(name, part="top" if unit.top else None) for name, unit in sized.units(settings).items() if unit.probe
    )
    yield Probe("logits" if settings["top"] else "features", output=True)


def _taps(sized: Sizes, library: str, settings: Settings) -> Iterator[Tap]:
    units = sized.units(settings)
    for name, unit in units.items():
        if unit.probe:
            at = modules_of(unit, library)["first"]
            yield Tap(name, at, {f"{at}:input": ""}, before=True)
    last = modules_of(list(units.values())[-1], library)["at"]
    yield Tap("logits", last, {"logits": "", "output": "", "predictions": "softmax"}, output=0)
    yield Tap("features", "output", {"features": "", "output": ""}, output=0)


def _standardise_torch_names(sized: Sizes, library: str, twin: Twin, listing: Listing) -> dict[str, str]:
    classifier = modules_of(list(sized.units(sized.sizes[0]).values())[-1], library)["at"]
    return {name: renamed(name, twin.renames) for name in listing.shapes} | listing.lone_dense(classifier)


def _built_in_preprocessing(own: Callable[[Settings], Any], settings: Settings) -> Preprocess | None:
    """Return the Keras application's built-in preprocessing, or None if the weights were trained with another."""
    if not is_preprocessed_so(settings, own(settings)):
        return None
    return Preprocess("rgb", tuple(settings["preprocess"]["mean"]), tuple(settings["preprocess"]["std"]))


def _timm_config(models: str, traits: Settings) -> TimmConfig:
    def read(name: str, _: Settings, __: Settings) -> Settings:
        return {key: value for key, value in _IN_TENSORFLOW.items() if key in traits} if name.startswith("tf_") else {}

    fixed = {"global_pool": frozenset(_TIMM_POOLINGS), "output_stride": 32, "features_only": False}
    return TimmConfig(models=models, traits=traits, fixed=fixed, harmless=(), read=read)


def _stated_by_timm(config: TimmConfig, listing: Listing, settings: Settings) -> Settings | None:
    stated = config.stated(listing, settings)
    if stated is None:
        return None
    pooling = (listing.config.get("model_args") or {}).get("global_pool", listing.config.get("global_pool", "avg"))
    return {**stated, "pooling": _TIMM_POOLINGS.get(pooling, "avg")}


def _stated(hooks: Sequence[Callable[..., Settings | None]], listing: Listing, settings: Settings) -> Settings | None:
    found = [stated for hook in hooks if (stated := hook(listing, settings)) is not None]
    if not found:
        return None
    top = {"pooling": "avg"} if settings["top"] and "architecture" not in listing.config else {}
    return {name: value for stated in [*found, top] for name, value in stated.items()}


def _check(settings: Settings) -> str | None:
    if settings["top"] and settings["pooling"] != "avg":
        return f"has a classifier after pooling={settings['pooling']}, which Keras's application cannot have."
    return None


def _may_be_in_file(sized: Sizes, twins: Mapping[str, Twin], listing: Listing) -> bool:
    """Check quickly if the file names the body's first two layers and its last, ignoring digits, or has no names."""
    if any("#conv2d" in name for name in listing.shapes):
        return True
    body = [unit for unit in sized.units(sized.sizes[0]).values() if not unit.top]
    for library, twin in twins.items():
        text = _names_without_numbers(tuple(listing.shapes), tuple(twin.renames.items()))
        if all(_without_numbers(modules_of(unit, library)["at"]) in text for unit in (*body[:2], body[-1])):
            return True
    return False


@lru_cache(maxsize=4)
def _names_without_numbers(names: tuple[str, ...], renames: tuple[tuple[str, str], ...]) -> str:
    """Join the names into one text. It is cached, since every family asks and most have no renames."""
    for pattern, replacement in renames:
        names = tuple(map(partial(re.compile(pattern).sub, replacement), names))
    return _without_numbers("\n".join(names))


def _without_numbers(text: str) -> str:
    return re.sub(r"_?\d+", "", plain(text))

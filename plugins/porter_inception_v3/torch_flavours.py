"""InceptionV3 in torchvision and timm."""

from collections.abc import Iterator, Mapping
from dataclasses import replace
from functools import partial
from typing import Any

from porter.plugin import Counter, Flavour, Listing, Map, Preprocess, Settings, Tap

from . import canonical

PLUS_MINUS_ONE = Preprocess("rgb", (127.5, 127.5, 127.5), (127.5, 127.5, 127.5))
_STOCK = {"pool_padding": "counted", "transform_input": False}
_MEAN, _STD = (0.485, 0.456, 0.406), (0.229, 0.224, 0.225)


def _taps(norm: str, pools: tuple[str, str, str], settings: Settings) -> Iterator[Tap]:
    for unit in [*canonical.units(), *canonical.AUX_UNITS]:
        yield Tap(unit.name, f"{unit.name}.bn", {unit.name: "relu"}, inside=norm)
    yield from (Tap(probe, module) for probe, module in zip(canonical.POOLS.values(), pools, strict=False))
    yield from (Tap(block, block) for block in canonical.BLOCKS)
    yield Tap("features", pools[2]) if settings["top"] else Tap("features", pools[2], {pools[2]: "", "output": ""}, 0)
    yield Tap("logits", "fc", {"logits": "", "fc": "", "output": ""}, output=0)
    # In inference, the model itself does not call this head.
    yield Tap("aux_logits", "AuxLogits", {"aux_logits": "", "AuxLogits": ""}, feed="Mixed_6e")


def _transform_input(settings: Settings) -> Preprocess | None:
    """With it, the network turns ImageNet's normalisation into [-1, 1] itself."""
    if not settings["transform_input"]:
        return None
    mean: Any = tuple((0.5 - mean) / std for mean, std in zip(_MEAN, _STD, strict=True))
    std: Any = tuple(0.5 / std for std in _STD)
    return Preprocess("rgb", mean, std)


def _timm_stated(listing: Listing, _: Settings) -> Mapping[str, Any] | None:
    if "architecture" not in listing.config:
        return None
    stated = listing.config.get("pretrained_cfg", listing.config)
    return _STOCK | Preprocess.stated(stated.get("mean"), stated.get("std"))


torchvision = Flavour(
    "torchvision",
    framework="torch",
    model=".torchvision_model",
    requires={"torchvision": "torchvision"},
    rules=[
        Map("{unit}.weight", "{unit}.conv.weight"),
        Map("{unit}.gamma", "{unit}.bn.weight"),
        Map("{unit}.beta", "{unit}.bn.bias"),
        Map("{unit}.mean", "{unit}.bn.running_mean"),
        Map("{unit}.variance", "{unit}.bn.running_var"),
        Counter("unit", "{unit}.bn.num_batches_tracked"),
        Map("{dense}.weight", "{dense}.weight"),
        Map("{dense}.bias", "{dense}.bias"),
    ],
    taps=partial(_taps, "", ("maxpool1", "maxpool2", "avgpool")),
    traits=_STOCK,
    released={"transform_input": True},
    patches=("pool_padding",),
    preprocess=PLUS_MINUS_ONE,
    inside=_transform_input,
)

timm = replace(
    torchvision,
    name="timm",
    model=".timm_model",
    requires={"timm": "timm"},
    # timm's norm also applies the ReLU. Its `drop` sees the values before that.
    taps=partial(_taps, "drop", ("Pool1", "Pool2", "global_pool")),
    released={},
    inside=None,
    stated=_timm_stated,
)

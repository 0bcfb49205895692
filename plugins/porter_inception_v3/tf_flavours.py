"""InceptionV3 in Keras and tf_slim."""

from collections.abc import Iterator

from porter.plugin import Absent, Flavour, Ignore, Layer, Map, Settings, Tap

from . import canonical, keras_files
from .keras_files import numbered
from .torch_flavours import PLUS_MINUS_ONE

_KERNEL = "o i h w -> h w i o"
_STOCK = {"pool_padding": "ignored", "transform_input": False}
_NUMBERS = {unit.name: number for number, unit in enumerate(canonical.units())}
_SCOPES = {unit.name: unit.scope for unit in [*canonical.units(), *canonical.AUX_UNITS]}
_SCOPES |= {"AuxLogits.fc": "AuxLogits/Conv2d_2b_1x1", "fc": "Logits/Conv2d_1c_1x1"}


def _keras_names(layer: Layer, _: Settings) -> dict[str, str]:
    number = _NUMBERS.get(layer.name, 0)
    return {"conv": numbered("conv2d", number), "norm": numbered("batch_normalization", number)}


def _keras_taps(settings: Settings) -> Iterator[Tap]:
    for name, number in _NUMBERS.items():
        norm = numbered("batch_normalization", number)
        yield Tap(name, norm, {norm: "", numbered("activation", number): "relu"})
    yield from (Tap(pool, numbered("max_pooling2d", number)) for number, pool in enumerate(canonical.POOLS.values()))
    yield from (Tap(block, f"mixed{number}") for number, block in enumerate(canonical.BLOCKS))
    yield Tap("features", "avg_pool", output=None if settings["top"] else 0)
    yield Tap("logits", "predictions", {"logits": "", "predictions": "softmax"}, output=0)


def _slim_taps(settings: Settings) -> Iterator[Tap]:
    for unit in [*canonical.units(), *canonical.AUX_UNITS]:
        scope = f"InceptionV3/{unit.scope}"
        yield Tap(unit.name, scope, {scope: "relu", unit.scope: "relu"}, before=True)
    yield from (Tap(name, name) for name in [*canonical.POOLS.values(), *canonical.BLOCKS])
    yield Tap("features", "PreLogits", output=None if settings["top"] else 0)
    logits, aux = (f"InceptionV3/{_SCOPES[name]}" for name in ("fc", "AuxLogits.fc"))
    yield Tap("logits", logits, {"logits": "", "Logits": "", logits: "", "Predictions": "softmax"}, output=0)
    yield Tap("aux_logits", aux, {"AuxLogits": "", aux: ""})


keras = Flavour(
    "keras",
    framework="tf",
    model=".keras_model",
    rules=[
        Map("{unit}.weight", "{conv}/kernel", _KERNEL),
        Absent("{unit}.gamma", 1, canonical.FOLD_GAMMA),
        Map("{unit}.beta", "{norm}/beta"),
        Map("{unit}.mean", "{norm}/moving_mean"),
        Map("{unit}.variance", "{norm}/moving_variance"),
        Map("fc.weight", "predictions/kernel", "o i -> i o"),
        Map("fc.bias", "predictions/bias"),
    ],
    names=_keras_names,
    taps=_keras_taps,
    lacks=("aux",),
    traits=_STOCK,
    patches=("pool_padding",),
    preprocess=PLUS_MINUS_ONE,
    standardise=keras_files.standardise,
    stated=keras_files.stated,
)

slim = Flavour(
    "slim",
    framework="tf",
    graph=True,
    model=".slim_model",
    requires={"tf_slim": "slim", "tf_keras": "slim"},
    rules=[
        Map("{unit}.weight", "{unit}/weights", _KERNEL),
        Absent("{unit}.gamma", 1, canonical.FOLD_GAMMA),
        Map("{unit}.beta", "{unit}/BatchNorm/beta"),
        Map("{unit}.mean", "{unit}/BatchNorm/moving_mean"),
        Map("{unit}.variance", "{unit}/BatchNorm/moving_variance"),
        Map("{dense}.weight", "{dense}/weights", "o i -> 1 1 i o"),
        Map("{dense}.bias", "{dense}/biases"),
        Ignore("*/BatchNorm/Const", "the ones that stand for gamma in a frozen graph"),
    ],
    names=lambda layer, _: f"InceptionV3/{_SCOPES[layer.name]}",
    taps=_slim_taps,
    traits=_STOCK,
    patches=("pool_padding",),
    preprocess=PLUS_MINUS_ONE,
)

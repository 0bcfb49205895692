"""InceptionV3 in Keras and tf_slim."""

from collections.abc import Iterator

from porter.plugin import KERAS, SLIM, Absent, Flavour, Ignore, Layer, Listing, Preprocess, Settings, Tap, fold_gamma

from . import canonical

_STOCK = {"pool_padding": "ignored", "transform_input": False}
_NUMBERS = {unit.name: number for number, unit in enumerate(canonical.units())}
_SCOPES = {unit.name: unit.scope for unit in [*canonical.units(), *canonical.AUX_UNITS]}
_SCOPES |= {"AuxLogits.fc": "AuxLogits/Conv2d_2b_1x1", "fc": "Logits/Conv2d_1c_1x1"}
#: The units' numbers in the order of `model.layers`. Keras 2's .weights.h5 records only that order.
_LAYER_ORDER = (
    0, 1, 2, 3, 4, 8, 6, 9, 5, 7, 10, 11, 15, 13, 16, 12, 14, 17, 18, 22, 20, 23, 19, 21, 24, 25, 27, 28, 26, 29,
    34, 35, 31, 36, 32, 37, 30, 33, 38, 39, 44, 45, 41, 46, 42, 47, 40, 43, 48, 49, 54, 55, 51, 56, 52, 57, 50, 53,
    58, 59, 64, 65, 61, 66, 62, 67, 60, 63, 68, 69, 72, 73, 70, 74, 71, 75, 80, 77, 81, 78, 79, 82, 83, 76, 84, 89,
    86, 90, 87, 88, 91, 92, 85, 93,
)  # fmt: skip
_UNIT_CHANNELS = [unit.shape[0] for unit in canonical.units()]
_CHANNELS = {
    "conv2d": _UNIT_CHANNELS,
    "batch_normalization": _UNIT_CHANNELS,
    "activation": _UNIT_CHANNELS,
    "max_pooling2d": [64, 192, 288, 768],
}
_ORDER = {
    "conv2d": [KERAS.numbered("conv2d", number) for number in _LAYER_ORDER],
    "batch_normalization": [KERAS.numbered("batch_normalization", number) for number in _LAYER_ORDER],
}


def _keras_standardise(listing: Listing) -> dict[str, str]:
    return KERAS.standardise(listing, channels=_CHANNELS, orders=[_ORDER])


def _keras_stated(listing: Listing, _: Settings) -> Settings | None:
    for pool in listing.keras_layers("AveragePooling2D").values():
        if list(pool.get("pool_size", ())) == [3, 3]:
            return {"pool_padding": "ignored" if pool["padding"] == "same" else "counted"}
    return None


def _keras_names(layer: Layer, _: Settings) -> dict[str, str]:
    number = _NUMBERS.get(layer.name, 0)
    return {"conv": KERAS.numbered("conv2d", number), "norm": KERAS.numbered("batch_normalization", number)}


def _keras_taps(settings: Settings) -> Iterator[Tap]:
    for name, number in _NUMBERS.items():
        norm = KERAS.numbered("batch_normalization", number)
        yield Tap(name, norm, {norm: "", KERAS.numbered("activation", number): "relu"})
    for number, pool in enumerate(canonical.POOLS.values()):
        yield Tap(pool, KERAS.numbered("max_pooling2d", number))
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
        *KERAS.conv("{unit}", "{conv}", bias=False),
        *KERAS.batch_norm("{unit}", "{norm}", gamma=False),
        Absent("{unit}.gamma", 1, fold_gamma()),
        *KERAS.dense("fc", "predictions"),
    ],
    names=_keras_names,
    taps=_keras_taps,
    lacks=("aux",),
    traits=_STOCK,
    patches=("pool_padding",),
    preprocess=Preprocess.PLUS_MINUS_ONE,
    standardise=_keras_standardise,
    stated=_keras_stated,
)

slim = Flavour(
    "slim",
    framework="tf",
    graph=True,
    model=".slim_model",
    requires={"tf_slim": "slim", "tf_keras": "slim"},
    rules=[
        *SLIM.conv("{unit}", bias=False),
        *SLIM.batch_norm("{unit}", "{unit}/BatchNorm", gamma=False),
        Absent("{unit}.gamma", 1, fold_gamma()),
        *SLIM.dense("{dense}", as_conv=True),
        Ignore("*/BatchNorm/Const", "the ones that stand for gamma in a frozen graph"),
    ],
    names=lambda layer, _: f"InceptionV3/{_SCOPES[layer.name]}",
    taps=_slim_taps,
    traits=_STOCK,
    patches=("pool_padding",),
    preprocess=Preprocess.PLUS_MINUS_ONE,
)

"""ResNet in Keras and tf_slim."""

from collections.abc import Iterator

from porter.plugin import (
    KERAS,
    SLIM,
    Absent,
    Fixed,
    Flavour,
    Ignore,
    Listing,
    Preprocess,
    Settings,
    Tap,
    fold_bias,
    fold_epsilon,
)

from . import canonical, keras_files


def _keras_taps(settings: Settings) -> Iterator[Tap]:
    yield Tap("pool", "pool1_pool")
    yield Tap("features", "avg_pool", output=None if settings["top"] else 0)
    yield Tap("logits", "predictions", {"logits": "", "predictions": "softmax", "probs": "softmax"}, output=0)
    for probe in canonical.probes(settings):
        at, name = canonical.place(probe.name), keras_files.stem(probe.name)
        if at and at.unit is None:
            yield Tap(probe.name, f"{name}_out")
        elif at or probe.name == "conv1":
            yield Tap(probe.name, f"{name}_bn", {f"{name}_bn": "", f"{name}_relu": "relu"})


def _scope(name: str, settings: Settings) -> str:
    root, at = f"resnet_v1_{settings['depth']}", canonical.place(name)
    if at is None:
        return f"{root}/{'logits' if name == 'fc' else name}"
    block = f"{root}/block{at.stage}/unit_{at.position + 1}/bottleneck_v1"
    return block if at.unit is None else f"{block}/{name.rpartition('.')[2]}"


def _slim_taps(settings: Settings) -> Iterator[Tap]:
    pooled, logits = _scope("pool5", settings), _scope("fc", settings)
    yield Tap("pool", _scope("pool1", settings))
    yield Tap("features", pooled, {pooled: "", "global_pool": ""}, output=None if settings["top"] else 0)
    yield Tap("logits", logits, {"logits": "", logits: "", "predictions": "softmax"}, output=0)
    for probe in canonical.probes(settings):
        at, scope = canonical.place(probe.name), _scope(probe.name, settings)
        if at and at.unit is None:
            stage = scope.partition("/unit_")[0]
            yield Tap(probe.name, scope, {scope: "", stage: ""} if canonical.ends_stage(at, settings) else {})
        elif at or probe.name == "conv1":
            relu = canonical.has_relu(probe.name, settings)
            yield Tap(probe.name, scope, {scope: "relu" if relu else ""}, before=relu)


def _mean_rgb(listing: Listing, _: Settings) -> Settings | None:
    for name, shape in listing.shapes.items():
        if name.endswith("/mean_rgb") and shape == (3,) and listing.read:
            mean = [round(float(value), 4) for value in listing.read(name)]
            return {"preprocess": {"channels": "rgb", "mean": mean, "std": [1.0, 1.0, 1.0]}}
    return None


keras = Flavour(
    "keras",
    framework="tf",
    model=".keras_model",
    rules=[
        *KERAS.conv("{unit}", "{unit}_conv"),
        *KERAS.batch_norm("{unit}", "{unit}_bn"),
        Fixed("epsilon", "unit", fold_epsilon()),
        *KERAS.dense("fc", "predictions"),
    ],
    names=lambda layer, _: keras_files.stem(layer.name),
    taps=_keras_taps,
    has=lambda size: size["depth"] >= 50,
    traits={"stride": "1x1", "pool": "symmetric", "epsilon": 1.001e-5},
    patches=("stride", "pool", "epsilon"),
    preprocess=Preprocess.CAFFE,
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
        *SLIM.conv("{unit}", bias=False),
        Absent("{unit}.bias", 0, fold_bias()),
        *SLIM.batch_norm("{unit}", "{unit}/BatchNorm"),
        *SLIM.dense("{dense}", as_conv=True),
        Ignore("*/mean_rgb", "the input's mean, which preprocess() subtracts"),
    ],
    names=lambda layer, settings: _scope(layer.name, settings),
    taps=_slim_taps,
    has=lambda size: size["depth"] >= 50,
    traits={"stride": "last", "pool": "same", "epsilon": 1e-5},
    patches=("stride", "pool"),
    preprocess=Preprocess("rgb", (123.68, 116.78, 103.94)),
    stated=_mean_rgb,
)

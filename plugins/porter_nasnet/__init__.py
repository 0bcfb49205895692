"""NASNet-A Large in Keras and timm. timm's class has six cells in each stage, so the mobile one has no twin."""

from collections.abc import Iterator
from typing import Any

from porter.plugin import (
    KERAS,
    Architecture,
    Listing,
    Preprocess,
    Settings,
    Trait,
    Twin,
    Unit,
    adapted,
    family,
    hookimpl,
    keras_application,
    timm_arguments,
)

#: Each branch's name in Keras and in timm, and its window.
_BRANCHES = {
    "normal": {"left1": ("0_left", 5), "right1": ("0_right", 3), "left2": ("1_left", 5), "right2": ("1_right", 3),
               "left5": ("4_left", 3)},
    "reduction": {"left1": ("0_left", 5), "right1": ("0_right", 7), "right2": ("1_right", 7), "right3": ("2_right", 5),
                  "left4": ("4_left", 3)},
}  # fmt: skip
_STEM = 96


def _cell(kind: str, keras: str, timm: str, given: int, earlier: int, width: int, *, halves: bool) -> Iterator[Unit]:
    """Yield a cell's units. `given` and `earlier` are its two inputs' channels; `halves` downsamples the earlier."""
    names = f"{kind}_conv_1_{keras} {kind}_bn_1_{keras}", f"{timm}.conv_1x1.conv {timm}.conv_1x1.bn"
    yield Unit("conv", (width, given, 1, 1), *names, probe=True)
    if halves:
        for path in (1, 2):
            yield Unit("conv", (width // 2, earlier, 1, 1), f"adjust_conv_{path}_{keras}", f"{timm}.path_{path}.conv")
        yield Unit("batch_norm", (width,), f"adjust_bn_{keras}", f"{timm}.final_path_bn")
    elif earlier:
        names = (
            f"adjust_conv_projection_{keras} adjust_bn_{keras}",
            f"{timm}.conv_prev_1x1.conv {timm}.conv_prev_1x1.bn",
        )
        yield Unit("conv", (width, earlier, 1, 1), *names)
    for branch, (place, window) in _BRANCHES[kind].items():
        for step in (1, 2):
            channels = given if not earlier and step == 1 and "right" in branch else width
            own, at = f"{kind}_{branch}_{keras}", f"{timm}.comb_iter_{place}"
            parts = f"{at}.separable_{step}.depthwise_conv2d {at}.separable_{step}.pointwise_conv2d {at}.bn_sep_{step}"
            layers = f"separable_conv_{step}_{own} separable_conv_{step}_bn_{own}"
            yield Unit("separable", (width, channels, window, window), layers, parts)


def _units(_: Settings) -> Iterator[Unit]:
    yield Unit("conv", (_STEM, 3, 3, 3), "stem_conv1 stem_bn1", "conv0.conv conv0.bn")
    yield from _cell("reduction", "stem_1", "cell_stem_0", _STEM, 0, 42, halves=False)
    yield from _cell("reduction", "stem_2", "cell_stem_1", 168, _STEM, 84, halves=True)
    earlier, given = 168, 336
    for stage, width in enumerate((168, 336, 672)):
        if stage:
            names = f"reduce_{6 * stage}", f"reduction_cell_{stage - 1}"
            yield from _cell("reduction", *names, given, earlier, width, halves=False)
            given = 4 * width
        for number in range(6 * stage, 6 * stage + 6):
            names = str(number + bool(stage)), f"cell_{number}"
            yield from _cell("normal", *names, given, earlier, width, halves=number % 6 == 0)
            earlier, given = given, 6 * width
    yield Unit("dense", ("classes", given), "predictions", "last_linear", bias=True, top=True)


def _stated(listing: Listing, _: Settings) -> Settings | None:
    layers = listing.keras_layers()
    return {"pool": "zeros" if "reduction_pad_1_stem_1" in layers else "ignored"} if layers else None


def _keras(settings: Settings) -> Any:
    """Keras builds it for one size. Two rows of zeros keep a side even or odd, so this pads as that would for any."""
    import keras

    def call(layer: Any, *inputs: Any, **named: Any) -> Any:
        has_zeros = settings["pool"] == "zeros"
        if layer.name.startswith("reduction_pad") and has_zeros:
            return keras.layers.ZeroPadding2D(2, name=layer.name)(*inputs)
        if "_pad_" in layer.name:
            return inputs[0]
        if layer.name.startswith(("separable", "reduction")) and getattr(layer, "strides", None) == (2, 2):
            layer.padding = "same"
            if has_zeros and hasattr(layer, "pool_size"):
                return keras.layers.Cropping2D(1, name=f"{layer.name}_crop")(layer(*inputs))
        return layer(*inputs, **named)

    model = keras_application("NASNetLarge", settings, 331)
    return keras.models.clone_model(model, keras.Input((None, None, 3)), lambda layer: layer, call)


def _timm(settings: Settings) -> Any:
    import timm
    from torch import nn

    model = timm.create_model("nasnetalarge", **timm_arguments(settings))
    cells = (model.cell_stem_0, model.cell_stem_1, model.reduction_cell_0, model.reduction_cell_1)
    for cell in cells if settings["pool"] == "zeros" else ():
        for name in ("comb_iter_1_left", "comb_iter_2_left", "comb_iter_4_right"):
            setattr(cell, name, nn.Sequential(nn.ZeroPad2d(2), getattr(cell, name), nn.ZeroPad2d(-1)))
    return adapted(model, settings)


nasnet = family(
    "nasnet",
    "NASNet-A Large",
    _units,
    traits=[Trait("pool", "what a pool of stride 2 makes of its padding", ("zeros", "ignored"), cause="pool-padding")],
    keras=Twin(
        _keras,
        {"epsilon": 1e-3, "pool": "zeros"},
        Preprocess.PLUS_MINUS_ONE,
        # Keras lists its layers in another order than the units, so positions must not stand for names.
        more={"patches": ("pool",), "stated": _stated, "standardise": KERAS.standardise},
    ),
    timm=Twin(
        _timm, {"epsilon": 1e-3, "pool": "ignored"}, Preprocess.PLUS_MINUS_ONE, more={"patches": ("epsilon", "pool")}
    ),
    timm_models="nasnetalarge",
)


@hookimpl
def porter_architectures() -> list[Architecture]:
    return [nasnet]

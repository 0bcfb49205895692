"""MobileNetV2, at any width."""

from collections.abc import Iterator
from typing import Any

from porter.plugin import (
    Preprocess,
    Settings,
    Twin,
    Unit,
    adapted,
    family,
    keras_application,
    rounded_width,
    timm_arguments,
    without_top,
)

#: Each stage's expansion, width, number of blocks and stride.
_STAGES = ((1, 16, 1, 1), (6, 24, 2, 2), (6, 32, 3, 2), (6, 64, 4, 2), (6, 96, 3, 1), (6, 160, 3, 2), (6, 320, 1, 1))


def _stages(alpha: float) -> list[tuple[int, int, int, int]]:
    return [
        (expansion, rounded_width(int(width * alpha)), count, stride) for expansion, width, count, stride in _STAGES
    ]


def _last_width(alpha: float) -> int:
    return rounded_width(1280 * max(alpha, 1))


def _block(block: int, timm: str, channels: int, out: int) -> Iterator[Unit]:
    torchvision, inner = f"features.{block + 1}.conv", 6 * channels if block else channels
    keras = f"block_{block}" if block else "expanded_conv"
    expand, depthwise, project = (f"{keras}_{step} {keras}_{step}_BN" for step in ("expand", "depthwise", "project"))
    if block:
        yield Unit(
            "conv", (inner, channels, 1, 1), expand, f"{timm}.conv_pw {timm}.bn1", f"{torchvision}.0", probe=True
        )
        yield Unit("depthwise", (inner, 1, 3, 3), depthwise, f"{timm}.conv_dw {timm}.bn2", f"{torchvision}.1")
        last = f"{timm}.conv_pwl {timm}.bn3", f"{torchvision}.2 {torchvision}.3"
    else:
        yield Unit("depthwise", (inner, 1, 3, 3), depthwise, f"{timm}.conv_dw {timm}.bn1", f"{torchvision}.0")
        last = f"{timm}.conv_pw {timm}.bn2", f"{torchvision}.1 {torchvision}.2"
    yield Unit("conv", (out, inner, 1, 1), project, *last)


def _units(size: Settings) -> Iterator[Unit]:
    channels, block, last = rounded_width(32 * size["alpha"]), 0, _last_width(size["alpha"])
    yield Unit("conv", (channels, 3, 3, 3), "Conv1 bn_Conv1", "conv_stem bn1", "features.0")
    for stage, (_, out, count, _) in enumerate(_stages(size["alpha"])):
        for number in range(count):
            yield from _block(block, f"blocks.{stage}.{number}", channels, out)
            channels, block = out, block + 1
    yield Unit("conv", (last, channels, 1, 1), "Conv_1 Conv_1_bn", "conv_head bn2", "features.18", probe=True)
    yield Unit("dense", ("classes", last), "predictions", "classifier", "classifier.1", bias=True, top=True)


def _keras(settings: Settings) -> Any:
    return keras_application("MobileNetV2", settings, alpha=settings["alpha"])


def _timm(settings: Settings) -> Any:
    from timm.models.efficientnet import EfficientNet, decode_arch_def

    stages = [
        [f"{'ds' if expansion == 1 else 'ir'}_r{count}_k3_s{stride}_e{expansion}_c{width}"]
        for expansion, width, count, stride in _stages(settings["alpha"])
    ]
    model = EfficientNet(
        decode_arch_def(stages),
        stem_size=rounded_width(32 * settings["alpha"]),
        num_features=_last_width(settings["alpha"]),
        act_layer="relu6",
        **timm_arguments(settings),
    )
    return adapted(model, settings, stem="same")


def _torchvision(settings: Settings) -> Any:
    import torchvision

    alpha = settings["alpha"]
    # It multiplies the widths itself, and would round some otherwise than Keras.
    stages = [[expansion, width / alpha, count, stride] for expansion, width, count, stride in _stages(alpha)]
    model = torchvision.models.MobileNetV2(settings["classes"], alpha, stages)
    return without_top(adapted(model, settings, stem="same"), settings)


_TORCH = {"epsilon": 1e-5, "padding": "symmetric"}

mobilenet_v2 = family(
    "mobilenet_v2",
    "MobileNetV2, at any width",
    _units,
    sizes=[{"alpha": 1.0}],
    keras=Twin(_keras, {"epsilon": 1e-3, "padding": "same"}, Preprocess.PLUS_MINUS_ONE, {r"\bLogits/": "predictions/"}),
    timm=Twin(_timm, _TORCH),
    timm_models=r"mobilenetv2_\d+",
    torchvision=Twin(_torchvision, _TORCH),
)

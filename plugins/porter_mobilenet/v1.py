"""The first MobileNet, at any width. torchvision does not have it."""

from collections.abc import Iterator
from typing import Any

from porter.plugin import Preprocess, Settings, Twin, Unit, adapted, family, keras_application, timm_arguments

#: Each stage's width and number of blocks. All but the first begin by halving the map.
_STAGES = ((64, 1), (128, 2), (256, 2), (512, 6), (1024, 2))


def _units(size: Settings) -> Iterator[Unit]:
    channels, block = int(32 * size["alpha"]), 0
    yield Unit("conv", (channels, 3, 3, 3), "conv1 conv1_bn", "conv_stem bn1")
    for stage, (width, count) in enumerate(_STAGES):
        for number in range(count):
            block, out, at = block + 1, int(width * size["alpha"]), f"blocks.{stage}.{number}"
            yield Unit(
                "depthwise", (channels, 1, 3, 3), f"conv_dw_{block} conv_dw_{block}_bn", f"{at}.conv_dw {at}.bn1"
            )
            names = f"conv_pw_{block} conv_pw_{block}_bn", f"{at}.conv_pw {at}.bn2"
            yield Unit("conv", (out, channels, 1, 1), *names, probe=True)
            channels = out
    as_conv = ("o i -> 1 1 i o", "", "")
    yield Unit("dense", ("classes", channels), "conv_preds", "classifier", bias=True, top=True, layouts=as_conv)


def _keras(settings: Settings) -> Any:
    return keras_application("MobileNet", settings, alpha=settings["alpha"])


def _timm(settings: Settings) -> Any:
    from timm.models.efficientnet import EfficientNet, decode_arch_def

    stages = [[f"dsa_r{count}_k3_s{1 if width == 64 else 2}_c{width}"] for width, count in _STAGES]
    model = EfficientNet(
        decode_arch_def(stages),
        num_features=0,
        round_chs_fn=lambda width: int(width * settings["alpha"]),
        act_layer="relu6",
        **timm_arguments(settings),
    )
    return adapted(model, settings, stem="same")


mobilenet = family(
    "mobilenet",
    "MobileNet V1, at any width",
    _units,
    sizes=[{"alpha": 1.0}],
    keras=Twin(_keras, {"epsilon": 1e-3, "padding": "end"}, Preprocess.PLUS_MINUS_ONE, more={"patches": ("padding",)}),
    timm=Twin(_timm, {"epsilon": 1e-5, "padding": "symmetric"}, Preprocess.PLUS_MINUS_ONE),
    timm_models=r"mobilenetv1_\d+",
)

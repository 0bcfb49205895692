"""DenseNet-121, -169 and -201 in Keras, timm and torchvision."""

from collections.abc import Iterator
from typing import Any

from porter.plugin import (
    Architecture,
    Settings,
    Twin,
    Unit,
    adapted,
    family,
    hookimpl,
    keras_application,
    timm_arguments,
    without_top,
)

_BLOCKS = {121: (6, 12, 24, 16), 169: (6, 12, 32, 32), 201: (6, 12, 48, 32)}
_GROWTH = 32


def _in_torch(*modules: str) -> tuple[str, str]:
    """Return the names in timm and in torchvision, which are the same."""
    names = " ".join(f"features.{module}" for module in modules)
    return names, names


def _units(size: Settings) -> Iterator[Unit]:
    yield Unit("conv", (64, 3, 7, 7), "conv1_conv conv1_bn", *_in_torch("conv0", "norm0"))
    channels = 64
    for stage, count in enumerate(_BLOCKS[size["depth"]], 1):
        for number in range(1, count + 1):
            keras, torch = f"conv{stage + 1}_block{number}", f"denseblock{stage}.denselayer{number}"
            yield Unit("batch_norm", (channels,), f"{keras}_0_bn", *_in_torch(f"{torch}.norm1"))
            narrowing = _in_torch(f"{torch}.conv1", f"{torch}.norm2")
            yield Unit("conv", (4 * _GROWTH, channels, 1, 1), f"{keras}_1_conv {keras}_1_bn", *narrowing)
            yield Unit(
                "conv", (_GROWTH, 4 * _GROWTH, 3, 3), f"{keras}_2_conv", *_in_torch(f"{torch}.conv2"), probe=True
            )
            channels += _GROWTH
        if stage < 4:
            keras, torch = f"pool{stage + 1}", f"transition{stage}"
            yield Unit("batch_norm", (channels,), f"{keras}_bn", *_in_torch(f"{torch}.norm"))
            yield Unit(
                "conv", (channels // 2, channels, 1, 1), f"{keras}_conv", *_in_torch(f"{torch}.conv"), probe=True
            )
            channels //= 2
    yield Unit("batch_norm", (channels,), "bn", *_in_torch("norm5"))
    yield Unit("dense", ("classes", channels), "predictions", "classifier", "classifier", bias=True, top=True)


def _keras(settings: Settings) -> Any:
    return keras_application(f"DenseNet{settings['depth']}", settings)


def _timm(settings: Settings) -> Any:
    import timm

    return adapted(timm.create_model(f"densenet{settings['depth']}", **timm_arguments(settings)), settings)


def _after_relu(model: Any, images: Any) -> Any:
    return model.features(images).relu()


def _torchvision(settings: Settings) -> Any:
    import torchvision

    model = torchvision.models.get_model(f"densenet{settings['depth']}", num_classes=settings["classes"])
    return without_top(adapted(model, settings), settings, _after_relu)


# torchvision's released files are from when a module's name could have a dot.
_DOTTED = {r"(denselayer\d+\.(?:norm|conv))\.([12])\.": r"\1\2."}
_TORCH, _PATCHED = {"epsilon": 1e-5}, {"patches": ("epsilon",)}

densenet = family(
    "densenet",
    "DenseNet-121, -169 and -201",
    _units,
    sizes=[{"depth": depth} for depth in _BLOCKS],
    keras=Twin(_keras, {"epsilon": 1.001e-5}),
    timm=Twin(_timm, _TORCH, renames=_DOTTED, more=_PATCHED),
    timm_models="(tv_)?densenet(121|169|201)",
    torchvision=Twin(_torchvision, _TORCH, renames=_DOTTED, more=_PATCHED),
)


@hookimpl
def porter_architectures() -> list[Architecture]:
    return [densenet]

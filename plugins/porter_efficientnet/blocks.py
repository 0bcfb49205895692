"""The layers of both EfficientNets, which the libraries name alike."""

from collections.abc import Iterator, Sequence
from typing import NamedTuple

from porter.plugin import Unit


class Stage(NamedTuple):
    expansion: int
    width: int
    blocks: int
    kernel: int = 3
    #: One convolution takes the place of the expansion and the depthwise one.
    fused: bool = False


def _fused(keras: str, timm: str, torchvision: str, channels: int, stage: Stage) -> Iterator[Unit]:
    inner, project = channels * stage.expansion, f"{keras}project_conv {keras}project_bn"
    if stage.expansion == 1:
        yield Unit("conv", (stage.width, channels, 3, 3), project, f"{timm}.conv {timm}.bn1", f"{torchvision}.0")
        return
    expand = f"{keras}expand_conv {keras}expand_bn"
    yield Unit("conv", (inner, channels, 3, 3), expand, f"{timm}.conv_exp {timm}.bn1", f"{torchvision}.0")
    yield Unit(
        "conv", (stage.width, inner, 1, 1), project, f"{timm}.conv_pwl {timm}.bn2", f"{torchvision}.1", probe=True
    )


def _inverted(keras: str, timm: str, torchvision: str, channels: int, stage: Stage, depthwise: str) -> Iterator[Unit]:
    inner, few, expands = channels * stage.expansion, max(channels // 4, 1), stage.expansion != 1
    norms, modules = (f"{timm}.bn{n}" for n in (1, 2, 3)), (f"{torchvision}.{n}" for n in range(4))
    if expands:
        names = f"{keras}expand_conv {keras}expand_bn", f"{timm}.conv_pw {next(norms)}", next(modules)
        yield Unit("conv", (inner, channels, 1, 1), *names, probe=True)
    names = f"{keras}{depthwise} {keras}bn", f"{timm}.conv_dw {next(norms)}", next(modules)
    yield Unit("depthwise", (inner, 1, stage.kernel, stage.kernel), *names)
    gate = next(modules)
    yield Unit("conv", (few, inner, 1, 1), f"{keras}se_reduce", f"{timm}.se.conv_reduce", f"{gate}.fc1", bias=True)
    yield Unit("conv", (inner, few, 1, 1), f"{keras}se_expand", f"{timm}.se.conv_expand", f"{gate}.fc2", bias=True)
    last = f"{timm}.conv_pwl" if expands else f"{timm}.conv_pw"
    names = f"{keras}project_conv {keras}project_bn", f"{last} {next(norms)}", next(modules)
    yield Unit("conv", (stage.width, inner, 1, 1), *names)


def units(stem: int, stages: Sequence[Stage], last: int, depthwise: str) -> Iterator[Unit]:
    """Yield the network's units. `depthwise` is the ending of Keras's names for the depthwise layers."""
    yield Unit("conv", (stem, 3, 3, 3), "stem_conv stem_bn", "conv_stem bn1", "features.0")
    channels = stem
    for place, stage in enumerate(stages):
        for number in range(stage.blocks):
            keras = f"block{place + 1}{chr(ord('a') + number)}_"
            names = keras, f"blocks.{place}.{number}", f"features.{place + 1}.{number}.block"
            yield from _fused(*names, channels, stage) if stage.fused else _inverted(*names, channels, stage, depthwise)
            channels = stage.width
    yield Unit(
        "conv", (last, channels, 1, 1), "top_conv top_bn", "conv_head bn2", f"features.{len(stages) + 1}", probe=True
    )
    yield Unit("dense", ("classes", last), "predictions", "classifier", "classifier.1", bias=True, top=True)

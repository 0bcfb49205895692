"""EfficientNet and EfficientNetV2 in Keras, timm and torchvision."""

from porter.plugin import Architecture, hookimpl

from . import v1, v2


@hookimpl
def porter_architectures() -> list[Architecture]:
    return [v1.efficientnet, v2.efficientnet_v2]

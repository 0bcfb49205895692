"""MobileNet V1, V2 and V3 in Keras, timm and torchvision."""

from porter.plugin import Architecture, hookimpl

from . import v1, v2, v3


@hookimpl
def porter_architectures() -> list[Architecture]:
    return [v1.mobilenet, v2.mobilenet_v2, v3.mobilenet_v3]

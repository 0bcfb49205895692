"""Keras's ResNet, for images of any size. Without the top, it gives the pooled features."""

from typing import Any

import keras

from .structure import blocks, strides


def build(settings: Any) -> Any:
    model = getattr(keras.applications, f"ResNet{settings['depth']}")(
        weights=None,
        input_tensor=keras.Input((None, None, 3)),
        include_top=settings["top"],
        pooling="avg",
        classes=settings["classes"],
        classifier_activation=None,
    )
    for layer in model.layers:
        if isinstance(layer, keras.layers.BatchNormalization):
            layer.epsilon = settings["epsilon"]
    return model if (settings["stride"], settings["pool"]) == ("1x1", "symmetric") else _patched(model, settings)


def _patched(model: Any, settings: Any) -> Any:
    """Of stock layers only, so that the saved model loads anywhere."""
    changes: dict[str, dict[str, Any]] = {}
    subsampled = set()
    if settings["pool"] != "symmetric":
        changes = {"pool1_pad": {"padding": 0}, "pool1_pool": {"padding": settings["pool"]}}
    for stage, position in blocks(settings["depth"]):
        block, (first, second) = f"conv{stage + 1}_block{position + 1}", strides(settings, stage, position)
        changes[f"{block}_0_conv"] = {"strides": first * second}
        changes[f"{block}_1_conv"] = {"strides": first}
        if second > 1:
            # SAME would pad an even side at its end only.
            changes[f"{block}_2_conv"] = {"strides": second, "padding": "valid"}
        if position and first * second > 1:
            subsampled.add(f"{block}_add")

    def clone(layer: Any) -> Any:
        return type(layer).from_config(layer.get_config() | changes.get(layer.name, {}))

    def call(layer: Any, x: Any, **options: Any) -> Any:
        if layer.name.endswith("_2_conv") and layer.name in changes:
            x = keras.layers.ZeroPadding2D(1, name=layer.name.replace("_2_conv", "_2_pad"))(x)
        if layer.name in subsampled:
            x = [keras.layers.MaxPooling2D(1, 2, name=layer.name.replace("_add", "_0_pool"))(x[0]), x[1]]
        return layer(x, **options)

    return keras.models.clone_model(model, clone_function=clone, call_function=call)

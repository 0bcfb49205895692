"""Build one of `keras.applications` for a plugin. The source is copied into loaders, so it may use only `Any`."""

import math
import re
from typing import Any


def is_preprocessed_so(settings: Any, mean_and_std: Any) -> bool:
    stated = [*settings["preprocess"]["mean"], *settings["preprocess"]["std"]]
    own = [*mean_and_std[0], *mean_and_std[1]]
    return all(math.isclose(one, other, rel_tol=1e-6, abs_tol=1e-6) for one, other in zip(stated, own, strict=True))


def _renumber(model: Any) -> None:
    """Keras numbers unnamed layers through the whole process. Each model here starts again."""
    counts: dict[str, int] = {}
    numbered = [
        re.fullmatch(r"(conv2d|(?:batch_|layer_)?normalization)(?:_(\d+))?", layer.name) for layer in model.layers
    ]
    places = [(int(found[2] or 0), found[1], place) for place, found in enumerate(numbered) if found]
    for _, kind, place in sorted(places):
        counts[kind] = counts.get(kind, -1) + 1
        model.layers[place].name = f"{kind}_{counts[kind]}" if counts[kind] else kind


def padded_symmetrically(model: Any, layers: Any) -> Any:
    """These layers of stride 2 pad both sides alike, as torch's do. It has stock layers only, and so loads anywhere."""
    import keras

    def call(layer: Any, *inputs: Any, **named: Any) -> Any:
        if layer not in layers:
            return layer(*inputs, **named)
        if hasattr(layer, "kernel_size"):
            layer.padding = "valid"
            return layer(keras.layers.ZeroPadding2D(layer.kernel_size[0] // 2, name=f"{layer.name}_pad")(*inputs))
        # Zeros would win over negative values.
        layer.padding, layer.strides = "same", (1, 1)
        return keras.layers.MaxPooling2D(1, 2, name=f"{layer.name}_stride")(layer(*inputs))

    return keras.models.clone_model(model, clone_function=lambda layer: layer, call_function=call)


def _with_padding(model: Any, padding: str) -> Any:
    """Keras fixes its paddings for one size, and for a free size pads the end. These suit every size."""
    if padding == "end":
        return model
    for layer, following in zip(model.layers, model.layers[1:], strict=False):
        if type(layer).__name__ == "ZeroPadding2D" and padding == "same":
            layer.padding, following.padding = ((0, 0), (0, 0)), "same"
        elif type(layer).__name__ == "ZeroPadding2D":
            layer.padding = ((following.kernel_size[0] // 2,) * 2,) * 2
    if padding == "same":
        return model
    strided = [layer for layer in model.layers if getattr(layer, "strides", None) == (2, 2) and layer.padding == "same"]
    return padded_symmetrically(model, [layer for layer in strided if getattr(layer, "kernel_size", ()) != (1, 1)])


def keras_application(application: str, settings: Any, side: int | None = None, **arguments: Any) -> Any:
    """With the settings' top, pooling, epsilon and padding. It gives logits, and takes images of any size or `side`."""
    import keras

    images = keras.Input((side, side, 3))
    model = getattr(keras.applications, application)(
        weights=None,
        input_tensor=images,
        include_top=settings["top"],
        pooling=None if settings["pooling"] == "none" else settings["pooling"],
        classes=settings["classes"],
        classifier_activation=None,
        **arguments,
    )
    # Keras would want its one input in a list.
    model = keras.Model(images, model.output, name=model.name)
    _renumber(model)
    for layer in model.layers:
        if isinstance(layer, keras.layers.BatchNormalization):
            layer.epsilon = settings["epsilon"]
    return _with_padding(model, settings.get("padding", "end"))

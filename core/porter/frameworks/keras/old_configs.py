"""Upgrade old configs to Keras 2's format, since no library loads some of them any more."""

from typing import Any

from porter.frameworks.keras.config_guard import entries
from porter.support.errors import PorterError

_CLASSES = {
    "Convolution1D": "Conv1D", "Convolution2D": "Conv2D", "Convolution3D": "Conv3D", "AtrousConvolution1D": "Conv1D",
    "AtrousConvolution2D": "Conv2D", "SeparableConvolution2D": "SeparableConv2D", "Deconvolution2D": "Conv2DTranspose",
    "TimeDistributedDense": "Dense",
}  # fmt: skip
_RENAMED = {
    "nb_filter": "filters", "filter_length": "kernel_size", "subsample": "strides", "subsample_length": "strides",
    "stride": "strides", "border_mode": "padding", "atrous_rate": "dilation_rate", "bias": "use_bias", "p": "rate",
    "pool_length": "pool_size", "sigma": "stddev", "length": "size", "inner_activation": "recurrent_activation",
    "dropout_W": "dropout", "dropout_U": "recurrent_dropout", "dim_ordering": "data_format", "output_dim": "units",
}  # fmt: skip
_UNUSED = ("init", "inner_init", "forget_bias_init", "beta_init", "gamma_init", "consume_less", "output_shape")
_WINDOWS = (("nb_row", "nb_col"), ("kernel_dim1", "kernel_dim2", "kernel_dim3"))
_MERGES = {
    "sum": "Add",
    "mul": "Multiply",
    "ave": "Average",
    "max": "Maximum",
    "concat": "Concatenate",
    "dot": "Dot",
    "cos": "Dot",
}
_MARKS = {"nb_filter", "inner_activation", "W_regularizer"}


def is_keras_1(config: dict[str, Any], version: str) -> bool:
    if version:
        return version.startswith(("0.", "1."))
    return any(isinstance(entry.get("config"), dict) and _MARKS & set(entry["config"]) for entry in entries(config))


def _upgrade_merge(entry: dict[str, Any]) -> None:
    settings = entry["config"]
    mode = settings.get("mode")
    if isinstance(mode, str) and mode in _MERGES:
        own = {
            "Concatenate": {"axis": settings.get("concat_axis", -1)},
            "Dot": {"axes": settings.get("dot_axes"), "normalize": mode == "cos"},
        }
        entry["class_name"] = _MERGES[mode]
        entry["config"] = {"name": settings["name"], **own.get(_MERGES[mode], {})}


def _from_keras_1(entry: dict[str, Any]) -> None:
    kind = entry["class_name"] = _CLASSES.get(entry["class_name"], entry["class_name"])
    settings = entry["config"]
    if kind == "Lambda":
        return
    if kind == "BatchNormalization" and settings.pop("mode", 0):
        raise PorterError(f"{settings.get('name')} is a Keras 1 norm of mode 1 or 2, which porter cannot rebuild.")
    for old in [key for key in settings if key in _UNUSED or key.endswith(("_regularizer", "_constraint"))]:
        del settings[old]
    if kind == "Embedding":
        settings.pop("dropout", None)
        return
    for names in _WINDOWS:
        if names[0] in settings:
            settings["kernel_size"] = [settings.pop(name) for name in names]
    for old in set(_RENAMED) & set(settings):
        settings[_RENAMED[old]] = settings.pop(old)
    if "data_format" in settings:
        settings["data_format"] = "channels_first" if settings["data_format"] == "th" else "channels_last"
    length, width = settings.pop("input_length", None), settings.pop("input_dim", None)
    if width and "batch_input_shape" not in settings:
        settings["batch_input_shape"] = [None, width] if kind == "Dense" else [None, length, width]


def _drop_usual_window(nodes: object) -> None:
    """Remove `window_fn="hann_window"`. It is the default, and Keras cannot read back the name that it wrote."""
    if isinstance(nodes, dict) and nodes.get("window_fn") == "hann_window":
        del nodes["window_fn"]
    if isinstance(nodes, list):
        for item in nodes:
            _drop_usual_window(item)


def upgrade(config: dict[str, Any], *, from_keras_1: bool) -> bool:
    """Upgrade the config in place. Return whether any layer now has a different class than it was saved with."""
    is_rebuilt = from_keras_1
    for entry in entries(config):
        if not isinstance(entry.get("config"), dict):
            continue
        if entry["class_name"] == "Merge":
            _upgrade_merge(entry)
            is_rebuilt = True
        elif from_keras_1:
            _from_keras_1(entry)
        settings = entry["config"]
        if entry["class_name"] == "TFOpLambda":
            _drop_usual_window(entry.get("inbound_nodes"))
        if "input_dtype" in settings:
            dtype = settings.pop("input_dtype")
            settings |= {"dtype": dtype} if entry["class_name"] == "InputLayer" else {}
        if entry["class_name"] in ("GRU", "GRUCell"):
            settings.setdefault("reset_after", False)
        if entry["class_name"] in ("CuDNNLSTM", "CuDNNGRU"):
            entry["class_name"] = entry["class_name"].removeprefix("CuDNN")
            settings |= {"recurrent_activation": "sigmoid"} | (
                {"reset_after": True} if entry["class_name"] == "GRU" else {}
            )
            is_rebuilt = True
    return is_rebuilt

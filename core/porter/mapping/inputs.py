"""How a flavour's input and activations relate to the canonical ones, which have channels first."""

from typing import Any

import numpy as np
from numpy.typing import NDArray

from porter.declare.model import Model
from porter.declare.preprocess import Preprocess
from porter.declare.probes import Probe
from porter.mapping.exported import Exported

Array = NDArray[Any]


def _inside(model: Model) -> Preprocess | None:
    return model.flavour.inside(model.settings) if model.flavour.inside else None


def _per_channel(values: Any) -> Array:
    return np.asarray(values, np.float32).reshape(3, 1, 1)


def _channels_last(model: Model, values: Array) -> bool:
    return model.flavour.framework == "tf" and values.ndim >= 4


def fed_preprocess(model: Model) -> dict[str, Any] | None:
    """What is left for the caller to do, given what the flavour's network does itself."""
    whole, inside = model.settings.get("preprocess"), _inside(model)
    if not whole or not inside:
        return whole
    std = np.divide(whole["std"], inside.std)
    mean = whole["mean"] - std * inside.mean
    return {"channels": whole["channels"], "mean": mean.round(9).tolist(), "std": std.round(9).tolist()}


def from_images(model: Model, images: Array) -> Array:
    """The canonical input for uint8 RGB images."""
    preprocess = model.settings["preprocess"]
    pixels = np.moveaxis(images[..., ::-1] if preprocess["channels"] == "bgr" else images, -1, 1)
    return (pixels.astype(np.float32) - _per_channel(preprocess["mean"])) / _per_channel(preprocess["std"])


def to_fed(model: Model, canonical: Array) -> Array:
    if inside := _inside(model):
        canonical = canonical * _per_channel(inside.std) + _per_channel(inside.mean)
    if isinstance(model.flavour, Exported) and model.flavour.input_last:
        canonical = np.moveaxis(canonical, 1, -1)
    return np.ascontiguousarray(to_own(model, canonical))


def from_fed(model: Model, fed: Array) -> Array:
    values = np.moveaxis(fed, -1, 1) if _channels_last(model, fed) else fed
    if model.flavour.preprocess or values.dtype.kind == "f":
        values = values.astype(np.float32)
    if inside := _inside(model):
        values = (values - _per_channel(inside.mean)) / _per_channel(inside.std)
    return values


def to_own(model: Model, canonical: Array) -> Array:
    return np.moveaxis(canonical, 1, -1) if _channels_last(model, canonical) else canonical


def to_canonical(model: Model, probe: Probe, values: Array) -> Array:
    if _channels_last(model, values):
        values = np.moveaxis(values, -1, 1)
    return values[:, :, 0, 0] if probe.vector and values.shape[2:] == (1, 1) else values

"""Helpers that make Keras load a file the same way on every machine, and in float32."""

import json
import re
import tempfile
import warnings
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from pathlib import Path
from types import ModuleType
from typing import Any

from porter.formats import on_demand
from porter.formats.checkpoint import Checkpoint
from porter.frameworks.keras import application_layers
from porter.frameworks.keras.layers import Layer, class_names, walk
from porter.frameworks.opening import loading
from porter.support.errors import PorterError

_FIRST_WITHOUT_MASKS, _PASSED_MASKS_ON = 16, {"RNN", "Bidirectional", "TimeDistributed"}
_NARROW = re.compile(r"(mixed_)?b?float16")


@contextmanager
def usual_settings(library: ModuleType) -> Iterator[None]:
    """Use Keras's default settings, so that the user's keras.json cannot fill in what a file leaves out."""
    backend, precision = library.backend, library.mixed_precision
    with ExitStack() as undo:
        undo.callback(precision.set_global_policy, precision.global_policy())
        undo.callback(backend.set_floatx, backend.floatx())
        undo.callback(backend.set_image_data_format, backend.image_data_format())
        undo.enter_context(library.utils.custom_object_scope(application_layers.objects(library)))
        backend.set_image_data_format("channels_last")
        backend.set_floatx("float32")
        precision.set_global_policy("float32")
        yield


@contextmanager
def ending_in(ending: str, path: Path) -> Iterator[str]:
    """Yield a path to the file that has this extension, since Keras picks the format by the file's name."""
    if not ending or "".join(path.suffixes) == ending:
        yield str(path.absolute())
        return
    with tempfile.TemporaryDirectory(prefix="porter-") as folder:
        link = Path(folder, f"model{ending}")
        link.symlink_to(path.absolute())
        yield str(link)


def load_weights(model: Layer, checkpoint: Checkpoint, library: ModuleType) -> None:
    path = checkpoint.path
    endings = {
        on_demand.KERAS_HDF5.name: ".weights.h5" if any("vars/" in name for name in checkpoint) else ".h5",
        on_demand.KERAS_ARCHIVE.name: ".keras",
    }
    advice = "Name the weights that were saved from this architecture."
    with loading(path, library.__name__, advice), warnings.catch_warnings(action="ignore"):
        if checkpoint.format in endings:
            with ending_in(endings[checkpoint.format], checkpoint.path) as name:
                model.load_weights(name)
        elif checkpoint.path.name.endswith(".weights.json"):
            model.load_weights(str(checkpoint.path.absolute()))
        elif checkpoint.format == "tf-bundle":
            status = model.load_weights(str(checkpoint.path.absolute().with_suffix("")))
            status.expect_partial().assert_existing_objects_matched()
        else:
            raise PorterError(f"{path} is not a file of Keras's weights. Name one saved with model.save_weights().")


def restore_masks(model: Layer, version: str) -> bool:
    """Make recurrent layers pass masks on, as they did before Keras 3.16. Return whether that affects the model."""
    layers = [layer for _, layer in walk(model)]
    if not version.startswith("3.") or int(re.split(r"\D", version)[1]) >= _FIRST_WITHOUT_MASKS:
        return False
    changed = [
        layer for layer in layers if _PASSED_MASKS_ON.intersection(class_names(layer)) and not layer.supports_masking
    ]
    for layer in changed:
        layer.supports_masking = True
    return bool(changed) and any(getattr(layer, "mask_zero", False) or hasattr(layer, "mask_value") for layer in layers)


def widened(model: Layer, library: ModuleType) -> Layer:
    """Rebuild a 16-bit model in float32, since its rounding noise would hide real faults."""
    if not any(_NARROW.fullmatch(str(layer.compute_dtype)) for _, layer in walk(model)):
        return model
    wide = library.models.model_from_json(json.dumps(_in_float32(json.loads(model.to_json()))))
    wide.set_weights([values.astype("float32") if values.itemsize == 2 else values for values in model.get_weights()])
    for _, layer in walk(wide):
        if hasattr(layer, "finalize_state"):
            layer.finalize_state()
    return wide


def _in_float32(value: Any, is_dtype: bool = False) -> Any:
    if isinstance(value, dict):
        return {key: _in_float32(item, is_dtype or key == "dtype") for key, item in value.items()}
    if isinstance(value, list):
        return [_in_float32(item, is_dtype) for item in value]
    return "float32" if is_dtype and isinstance(value, str) and _NARROW.fullmatch(value) else value

"""Load a saved Keras model for translation: without what only training needs, and with the user's own layers."""

import copy
import importlib
import json
import shutil
import tempfile
import weakref
import zipfile
from collections.abc import Mapping
from dataclasses import dataclass, field
from pathlib import Path
from types import ModuleType
from typing import Any

import numpy as np

from porter.frameworks.framework import Opening
from porter.frameworks.keras import custom_objects, old_configs, old_resizing, stored_weights, theano, training_only
from porter.frameworks.keras import saved as saved_models
from porter.frameworks.keras.layers import Layer, walk
from porter.frameworks.keras.load_helpers import load_weights, restore_masks, usual_settings, widened
from porter.frameworks.keras.saved import Saved
from porter.frameworks.opening import loading
from porter.support.errors import PorterError


@dataclass
class Repairs:
    """What porter had to change or assume to load a model."""

    rebuilt: str = ""
    assumptions: list[str] = field(default_factory=list)
    left_behind: dict[str, list[str]] = field(default_factory=dict)


_HISTORIES: "weakref.WeakKeyDictionary[Layer, Repairs]" = weakref.WeakKeyDictionary()


def history(model: Layer) -> Repairs:
    return _HISTORIES.get(model, Repairs())


def are_needed(path: Path, saved: Saved, opening: Opening) -> bool:
    """Whether today's Keras would load the file, and then compute something else than the one that wrote it."""
    is_of_theano = theano.evidence(opening.weights or path, saved.config, is_keras_1=False) is not None
    return is_of_theano or any(old_resizing.affected(saved.config, saved.version))


def open_model(path: Path, saved: Saved, opening: Opening, library: ModuleType) -> Layer:
    config, given = copy.deepcopy(saved.config), opening.layers or {}
    resizing = old_resizing.substitute(config, saved.version, library, path, given)
    past = Repairs(left_behind=training_only.strip(config))
    is_keras_1 = old_configs.is_keras_1(config, saved.version)
    is_rebuilt = library.__name__ == "tf_keras" and old_configs.upgrade(config, from_keras_1=is_keras_1)
    is_rebuilt |= bool(resizing)
    objects = custom_objects.substitute(config, given, library, path, resizing)
    sized = stored_weights.within_size(opening.weights or path, path, library)
    with sized as checkpoint, loading(path, library.__name__), usual_settings(library):
        if opening.weights:
            model = library.models.model_from_json(json.dumps(config), custom_objects=objects)
        else:
            model = _from_copy(path, saved.ending, config, objects, library)
    if not model.built:
        raise PorterError(f"the model in {path} was never built, so it has no weights. Call it once and save it again.")
    if opening.weights:
        load_weights(model, checkpoint, library)
    stored_weights.require_all_taken(model, checkpoint)
    why_theano = theano.evidence(opening.weights or path, config, is_keras_1=is_keras_1)
    if why_theano is not None and theano.flip_kernels(model):
        is_rebuilt = True
        past.assumptions += filter(None, [why_theano])
    if is_rebuilt:
        past.rebuilt = f"a rebuild in Keras 2, since no library runs this file of Keras {saved.version or 1} any more"
    past.assumptions += [f"{name} computes what the object that you gave for it does" for name in given]
    with loading(path, library.__name__), usual_settings(library), library.utils.custom_object_scope(objects):
        model = widened(model, library)
    if restore_masks(model, saved.version):
        past.assumptions.append(
            f"masks pass through recurrent layers, as they did in Keras {saved.version}, which wrote it"
        )
    _HISTORIES[model] = past
    return model


def _from_copy(
    path: Path, ending: str, config: Mapping[str, Any], objects: Mapping[str, object], library: ModuleType
) -> Layer:
    """Load a copy of the file with the edited config, since Keras reads the config and the weights together."""
    with tempfile.TemporaryDirectory(prefix="porter-") as folder:
        duplicate = Path(folder, f"model{ending or '.keras'}")
        if ending == ".h5":
            import h5py

            shutil.copyfile(path, duplicate)
            with h5py.File(duplicate, "r+") as file:
                file.attrs["model_config"] = json.dumps(config)
        else:
            _write_archive(zipfile.Path(path) if ending else path, duplicate, config)
        try:
            return library.models.load_model(str(duplicate), custom_objects=dict(objects), compile=False)
        except ValueError:
            if not objects or ending == ".h5":
                raise
        # A class with no `build` makes its inner weights only in its first call.
        model = library.models.model_from_json(json.dumps(config), custom_objects=dict(objects))
        zeros = [np.zeros([size or 2 for size in tensor.shape], np.float32) for tensor in model.inputs]
        model(zeros if len(zeros) > 1 else zeros[0])
        model.load_weights(str(duplicate))
        return model


def _write_archive(original: Path | zipfile.Path, duplicate: Path, config: Mapping[str, Any]) -> None:
    with zipfile.ZipFile(duplicate, "w") as archive:
        archive.writestr(saved_models.CONFIG, json.dumps(config))
        for name in (saved_models.METADATA, saved_models.WEIGHTS):
            if (original / name).exists():
                with (original / name).open("rb") as source, archive.open(name, "w", force_zip64=True) as target:
                    shutil.copyfileobj(source, target)


def from_checkpoint(config: dict[str, Any], prefix: Path) -> Layer:
    """Rebuild the Keras 2 model in a SavedModel from its config and checkpoint, without loading its functions."""
    library = importlib.import_module("tf_keras")
    past = Repairs(left_behind=training_only.strip(config))
    objects = custom_objects.substitute(config, {}, library, prefix, {})
    with loading(prefix, library.__name__), usual_settings(library):
        model = library.models.model_from_json(json.dumps(config), custom_objects=objects)
        model.load_weights(str(prefix.absolute())).expect_partial().assert_existing_objects_matched()
        for _, layer in walk(model):
            layer.finalize_state()
    _HISTORIES[model] = past
    return model

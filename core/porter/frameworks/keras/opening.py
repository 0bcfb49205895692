"""Load a saved Keras model with the Keras that wrote it, in float32."""

import importlib
import json
from pathlib import Path

from porter.frameworks.framework import Opening
from porter.frameworks.keras import config_guard
from porter.frameworks.keras import saved as saved_models
from porter.frameworks.keras.layers import Layer
from porter.frameworks.keras.load_helpers import ending_in, load_weights, restore_masks, usual_settings, widened
from porter.frameworks.opening import OWN_FACTORY, loading, refuse_cuts, refuse_weights
from porter.support import requirements
from porter.support.errors import PorterError


def open_model(path: Path, opening: Opening) -> Layer:
    saved = saved_models.read(path)
    if saved is None:
        raise PorterError(f"{path} holds no Keras model. Name one saved with model.save(), or its JSON with --weights.")
    refuse_cuts(path, opening)
    if saved.ending != saved_models.ARCHITECTURE_ONLY:
        refuse_weights(path, opening)
    elif opening.weights is None:
        raise PorterError(f"{path} holds an architecture and no weights. Name those with --weights.")
    requirements.require({"tensorflow": "tf", saved.library: "tf"}, f"opening {path}")
    from porter.frameworks.keras import repairs, stored_weights

    library = importlib.import_module(saved.library)
    if opening.layers is not None:
        return repairs.open_model(path, saved, opening, library)
    if found := config_guard.hazard(saved.config, library):
        raise PorterError(f"porter does not run the model in {path}: {found}.\n{OWN_FACTORY}")
    if repairs.are_needed(path, saved, opening):
        return repairs.open_model(path, saved, opening, library)
    sized = stored_weights.within_size(opening.weights or path, path, library)
    with sized as checkpoint, loading(path, saved.library), usual_settings(library):
        if opening.weights:
            model = library.models.model_from_json(json.dumps({**saved.config, "compile_config": None}))
        else:
            with ending_in(saved.ending, path) as name:
                model = library.models.load_model(name, compile=False)
    if not model.built:
        raise PorterError(f"the model in {path} was never built, so it has no weights. Call it once and save it again.")
    if opening.weights:
        load_weights(model, checkpoint, library)
    stored_weights.require_all_taken(model, checkpoint)
    with loading(path, saved.library), usual_settings(library):
        model = widened(model, library)
    restore_masks(model, saved.version)
    return model

"""Check a flavour's rebuilt model against the config that is stored in a Keras file."""

from collections.abc import Mapping
from typing import Any

from porter.frameworks.framework import Structure
from porter.frameworks.keras import ends, same_config, stored_config
from porter.support.errors import some


def structure(
    stored: Mapping[str, Any], built: Mapping[str, Any], real_names: Mapping[str, str], label: str
) -> Structure:
    try:
        layers = {name.rpartition("/")[0]: real.split("/")[-2] for name, real in real_names.items()}
        difference, before = stored_config.compare(stored, built, layers)
        if difference:
            return Structure(difference)
        theirs, ours = ends.tails(stored, built, layers)
        activation = ends.final_activation(stored)
        identical = same_config.identical(stored, built, layers)
    except (LookupError, TypeError, AttributeError, ValueError):
        return Structure(notes=[f"The config in {label} is in a form that porter could not check."])
    notes = []
    if before:
        notes.append(f"Not ported: {label} runs {some(before)} before the network. Check preprocess().")
    after = [f"{node.name} ({node.kind})" for node in theirs]
    if after:
        notes.append(f"Not ported: {label} runs {some(after)} after the network.")
    other_pooling = None
    if theirs and ours and theirs[0].kind.startswith("Global") and ours[0].kind.startswith("Global"):
        other_pooling = f"it has {after[0]} where the flavour has {ours[0].name} ({ours[0].kind})"
    view = activation if activation in same_config.VIEWS else ""
    return Structure(None, notes, layerwise=True, identical=identical, view=view, other_end=other_pooling)


def of_weighted(stored: Mapping[str, Any], built: Mapping[str, Any], real_names: Mapping[str, str]) -> Structure:
    """Compare only the layers with weights. Unless the configs are identical, only a run can check the rest."""
    try:
        paths = {name.split("/")[-2]: real.rpartition("/")[0] for name, real in real_names.items()}
        if difference := stored_config.weighted_difference(stored, built, paths):
            return Structure(difference)
        activation = ends.final_activation(stored)
        identical = same_config.identical(stored, built, paths)
    except (LookupError, TypeError, AttributeError, ValueError):
        return Structure(layerwise=True)
    return Structure(layerwise=True, identical=identical, view=activation if activation in same_config.VIEWS else "")

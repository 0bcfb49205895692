"""Keras, of version 2 or 3."""

import os
import sys
from collections.abc import Iterator, Mapping
from pathlib import Path
from types import MappingProxyType
from typing import TYPE_CHECKING, Any

from porter.declare.conventions import Conventions
from porter.declare.source_code import renamed
from porter.formats.checkpoint import Checkpoint
from porter.frameworks.framework import Framework, LoaderCode, Opening, Sketch, Structure, inherits
from porter.frameworks.keras import pieces
from porter.mapping.allowances import Allowances
from porter.mapping.listing import listing_of
from porter.running.runner import Runner
from porter.support.arrays import Array as Array
from porter.support.arrays import Inputs, listed

if TYPE_CHECKING:
    from porter.network.reading import Needs, Reading

CONVENTIONS = Conventions("keras", channels_last=True, outputs_last=True, repeats_scopes=True, sums_in_order=True)

_LOADING = {
    "keras-archive": "import keras\n\nreturn keras.saving.load_model(path, compile=False)",
    "keras-h5": "model = build(SETTINGS)\nmodel.load_weights(path)\nreturn model",
}
_BUILDING = """import keras
import numpy

keras.backend.clear_session()  # so that unnamed layers get the same names each time
model = _factory()
if not model.built:
    model({zeros})
return model"""


class Keras(Framework):
    conventions = CONVENTIONS
    title = "Keras"
    family = "tf"
    requires = MappingProxyType({"tensorflow": "tf", "keras": "tf"})
    may_use = ("tf_keras",)
    environment = MappingProxyType(
        {
            "KERAS_BACKEND": "tensorflow",
            "TF_USE_LEGACY_KERAS": "0",
            "TF_CPP_MIN_LOG_LEVEL": "3",
            # No keras.json lies there. The user's could change the layout, the float type and the epsilon.
            "KERAS_HOME": os.devnull,
        }
    )
    left_to_user = ("TF_USE_LEGACY_KERAS", "KERAS_HOME")
    writes = MappingProxyType({".keras": "keras-archive", ".h5": "keras-h5"})
    writes_weights = MappingProxyType({".weights.h5": "keras-h5"})
    renames_in_files = True
    saves = tuple(_LOADING)
    from_config = "import keras\n\nreturn keras.saving.deserialize_keras_object({config}, custom_objects={objects})"
    fill = staticmethod(pieces.fill_keras)

    def owns(self, model: object) -> bool:
        return inherits(model, "keras", "Layer") or inherits(model, "tf_keras", "Layer")

    def runner(self, model: object) -> Runner:
        from porter.frameworks.keras.runner import KerasRunner

        return KerasRunner(model)

    def holds_model(self, path: Path) -> bool:
        from porter.frameworks.keras import saved

        return saved.read(path) is not None

    def open_model(self, path: Path, opening: Opening) -> object:
        from porter.frameworks.keras.opening import open_model

        return open_model(path, opening)

    def readings(self, model: Any, needs: "Needs") -> Iterator["Reading"]:
        from porter.frameworks.keras.lowering.readings import readings

        return readings(model, needs)

    def definitions_for_own_class(self) -> list[str]:
        return [renamed(pieces.fill_either_keras, "_fill")]

    def loading(self, format_name: str) -> LoaderCode:
        if format_name in _LOADING:
            return LoaderCode(_LOADING[format_name])
        return super().loading(format_name)

    def structure(
        self, stored: Mapping[str, object], built: Runner, real_names: Mapping[str, str], label: str
    ) -> Structure:
        from porter.frameworks.keras import config_check

        return (
            config_check.structure(stored, built.config(), real_names, label) if "class_name" in stored else Structure()
        )

    def weighted_structure(
        self, stored: Mapping[str, object], built: Runner, real_names: Mapping[str, str]
    ) -> Structure:
        from porter.frameworks.keras import config_check

        return config_check.of_weighted(stored, built.config(), real_names) if "class_name" in stored else Structure()

    def allowances(self, model: Any) -> Allowances:
        from porter.frameworks.keras.allowances import allowances

        return allowances(model)

    def sketch(self, model: Any) -> Sketch:
        from porter.frameworks.keras.sketch import sketch

        return sketch(model)

    def settings_in(self, checkpoint: Checkpoint) -> dict[str, Any]:
        from porter.frameworks.keras import ends

        preprocess = ends.stated_preprocessing(listing_of(checkpoint)[0])
        return {"preprocess": preprocess} if preprocess else {}

    def forget_names(self) -> None:
        if keras := sys.modules.get("keras"):
            keras.backend.clear_session()

    def building(self, example: Inputs) -> str:
        zeros = [f"numpy.zeros({values.shape}, {values.dtype.name!r})" for values in listed(example)]
        if not isinstance(example, Mapping):
            return _BUILDING.format(zeros=zeros[0])
        entries = ", ".join(f"{name!r}: {array}" for name, array in zip(example, zeros, strict=True))
        return _BUILDING.format(zeros=f"{{{entries}}}")

"""Read a SavedModel that Keras 2 wrote by its config, which has the author's layers and names."""

import json
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace
from typing import Any

from google.protobuf.message import DecodeError

from porter.frameworks.keras import repairs
from porter.frameworks.keras.lowering import readings as keras_readings
from porter.frameworks.tf_graph.saved import SavedGraph
from porter.network.reading import Needs, Reading
from porter.support import requirements
from porter.support.arrays import Array
from porter.support.errors import PorterError


def _config(model: SavedGraph) -> dict[str, Any] | None:
    """Return the Keras config, if there is one. Since TensorFlow 2.5 it is in a file of its own."""
    texts = [node.user_object.metadata for node in model.objects.nodes[:1]]
    if (beside := model.path.with_name("keras_metadata.pb")).is_file():
        from tf_keras.protobuf.saved_metadata_pb2 import SavedMetadata

        texts += [
            node.metadata for node in SavedMetadata.FromString(beside.read_bytes()).nodes if node.node_path == "root"
        ]
    configs = [json.loads(text).get("model_config") for text in texts if text]
    return next((config for config in configs if config and "layers" in config.get("config", ())), None)


def readings(model: SavedGraph, needs: Needs) -> Iterator[Reading]:
    """Yield a reading from the config, unless there is none or it needs the author's code.

    The translation is still checked against the SavedModel's signature.
    """
    if not model.objects.nodes or not requirements.is_installed("tf_keras"):
        return
    try:
        config = _config(model)
        if config is None:
            return
        built = repairs.from_checkpoint(config, model.path.parent / "variables" / "variables")
        reading = next(keras_readings.readings(built, needs))
    except (PorterError, DecodeError, json.JSONDecodeError):
        return
    own = [edge.label for edge in reading.network.inputs]
    if sorted(own) == sorted(model.ends.inputs) and sorted(reading.output_names) == sorted(model.ends.outputs):
        inputs = [own.index(name) for name in model.ends.inputs]
        yield _reordered(reading, inputs, [reading.output_names.index(name) for name in model.ends.outputs])


def _reordered(reading: Reading, inputs: Sequence[int], outputs: Sequence[int]) -> Reading:
    """Put a reading's inputs and outputs in the signature's order."""

    def gradients(arrays: Sequence[Array], slopes: Sequence[Array]) -> Mapping[str, Array] | None:
        assert reading.gradients
        return reading.gradients(
            [arrays[inputs.index(place)] for place in range(len(inputs))],
            [slopes[outputs.index(place)] for place in range(len(outputs))],
        )

    network = reading.network
    return replace(
        reading,
        network=replace(
            network,
            inputs=[network.inputs[place] for place in inputs],
            outputs=[network.outputs[place] for place in outputs],
        ),
        shapes=[reading.shapes[place] for place in inputs],
        places=range(len(outputs)),
        output_names=[reading.output_names[place] for place in outputs],
        named=True,
        gradients=gradients,
    )

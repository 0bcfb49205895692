"""The runner for a model of any kind. A framework is imported only once one of its models shows up."""

import os
from pathlib import Path
from typing import Any

from porter.formats import builtin, locate
from porter.running.protocol import Runner
from porter.support import requirements
from porter.support.errors import PorterError


def runner_for(model: Any, side: str = "model") -> Runner:
    if isinstance(model, str | os.PathLike):
        requirements.require(requirements.RUNNERS["onnx"], f"running {model}")
        from porter.frameworks.onnx.runner import OnnxRunner

        if (found := locate.read(Path(model), builtin.FORMATS)).format != "onnx":
            raise PorterError(f"the {side} {model} is {found.format}, which holds no graph to run. Give a model.")
        return OnnxRunner(found.path)
    homes = {(kind.__module__.partition(".")[0], kind.__name__) for kind in type(model).__mro__}
    if homes & {("keras", "Layer"), ("tf_keras", "Layer")}:
        from porter.frameworks.keras.runner import KerasRunner

        return KerasRunner(model)
    if ("torch", "Module") in homes:
        from porter.frameworks.torch.runner import TorchRunner

        return TorchRunner(model)
    if not callable(model) or isinstance(model, type):
        raise PorterError(
            f"the {side} is of the type {type(model).__name__}. Give a Keras model, a torch module or a function."
        )
    from porter.frameworks.function.runner import CallableRunner

    return CallableRunner(model)

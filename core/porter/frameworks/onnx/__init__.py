"""ONNX files, in onnxruntime."""

import os
from collections.abc import Iterator, Mapping
from dataclasses import replace
from pathlib import Path
from types import MappingProxyType
from typing import TYPE_CHECKING

from porter.declare.conventions import Conventions
from porter.declare.probes import Tap
from porter.declare.source_code import renamed
from porter.formats import builtin, locate
from porter.formats.onnx_weights import FORMAT
from porter.frameworks.framework import Framework, LoaderCode
from porter.frameworks.onnx import pieces
from porter.running.runner import Runner
from porter.support import requirements
from porter.support.errors import PorterError

if TYPE_CHECKING:
    from porter.frameworks.onnx.runner import OnnxRunner
    from porter.network.reading import Needs, Reading

CONVENTIONS = Conventions("onnx", either_order=True)


class Onnx(Framework):
    title = "ONNX"
    requires = MappingProxyType({"onnxruntime": "onnx"})
    writes = MappingProxyType({".onnx": FORMAT.name})
    writes_weights = None

    def __init__(self, *, channels_last: bool = False, input_last: bool = False) -> None:
        """`input_last` is for a channels-first graph that an edit has made take its input with channels last."""
        self.conventions = replace(CONVENTIONS, channels_last=channels_last)
        self._input_last = input_last

    def owns(self, model: object) -> bool:
        return isinstance(model, str | os.PathLike)

    def runner(self, model: str | os.PathLike[str]) -> "OnnxRunner":
        requirements.require(self.requires, f"running {model}")
        from porter.frameworks.onnx.runner import OnnxRunner

        found = locate.read(Path(model), builtin.FORMATS)
        if found.format != FORMAT.name:
            raise PorterError(f"{model} is {found.format}, which holds no graph to run. Give a model.")
        return OnnxRunner(found.path, input_last=self._input_last)

    def runner_with_weights(self, model: object) -> None:
        return None

    def readings(self, model: str | os.PathLike[str], needs: "Needs") -> Iterator["Reading"]:
        runner = self.runner(model)
        from porter.frameworks.onnx.lowering import readings

        return readings.readings(runner, needs)

    def surviving_taps(self, taps: Mapping[str, Tap], runner: Runner) -> Mapping[str, Tap]:
        tensors = set(runner.places())
        return {probe: tap for probe, tap in taps.items() if tap.output is not None or tap.at in tensors}

    def loaded_runner(self, model: pieces.OnnxModel) -> Runner:
        return self.runner(model.path)

    def definitions(self) -> list[str]:
        return [renamed(pieces.with_text_defaults, "with_text_defaults"), renamed(pieces.OnnxModel, "OnnxModel")]

    def loading(self, format_name: str) -> LoaderCode:
        return LoaderCode("return OnnxModel(path)")

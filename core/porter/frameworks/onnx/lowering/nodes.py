"""What the reader of one ONNX operator is given."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import numpy as np
import onnx

from porter.network.builder import Builder
from porter.network.settings import Settings
from porter.network.sizes import Size
from porter.network.steps import Edge


@dataclass(frozen=True)
class OnnxNode:
    graph: Builder
    #: Its attributes, with the defaults of its version.
    settings: Settings
    #: The version of the operator set.
    version: int
    #: How many results it has.
    count: int

    def __getitem__(self, name: str) -> Any:
        return self.settings[name]

    def get(self, name: str, default: Any = None) -> Any:
        return self.settings.get(name, default)

    def sizes(self, name: str, given: Edge | None) -> list[Size] | None:
        """Give integers that were an attribute in early versions, and are an input in later ones."""
        if given:
            return self.graph.sizes(given)
        return None if self.get(name) is None else [int(size) for size in np.ravel(self[name])]

    def axes(self, given: Edge | None) -> list[int] | None:
        return [int(axis) for axis in given.stored().flat] if given else self.get("axes")


#: By the operator's name, a function that is called with the node and its inputs. One that is left out is None.
OnnxReaders = dict[str, Callable[..., Any]]


def dtype_name(code: int) -> str:
    name = np.dtype(onnx.helper.tensor_dtype_to_np_dtype(code)).name
    return "string" if name == "object" else name

"""porter's own frameworks. Each imports its library only once one of its models shows up."""

from porter.frameworks.function import Function
from porter.frameworks.keras import Keras
from porter.frameworks.lite import Lite
from porter.frameworks.llama_cpp import LlamaCpp
from porter.frameworks.onnx import Onnx
from porter.frameworks.program import OtherRuntime
from porter.frameworks.tf_eager import TensorFlowEager
from porter.frameworks.tf_graph import TensorFlowGraph
from porter.frameworks.torch import Torch

FRAMEWORKS = (Torch(), Keras(), TensorFlowGraph(), TensorFlowEager(), Onnx(), Lite(), LlamaCpp(), OtherRuntime())
#: Almost any model can be called, so this one is asked last.
LAST_RESORT = Function()

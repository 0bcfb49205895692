"""Put back the ReLUs that a converter removed because a quantizer's range did their work."""

from porter.network.builder import Builder
from porter.network.operators.arithmetic import MatMul
from porter.network.operators.layers import Convolution, TransposedConvolution
from porter.network.steps import Edge
from porter.running.rounding import Expansion

_LAYERS = (Convolution, TransposedConvolution, MatMul)


def clamped(graph: Builder, x: Edge, expansion: Expansion | None, name: str) -> Edge:
    """Clamp x, which the expansion knows by this name, both there and in the network."""
    if expansion is None or name not in expansion.ranges or not x.is_float:
        return x
    # Before the first layer, a range that starts at 0 is only that of the inputs.
    if graph.maker(x) is None or not any(isinstance(step.operator, _LAYERS) for step in graph.steps):
        return x
    bounds = expansion.ranges[name].implied_clamp
    result = graph.clamp(x, *bounds)
    if result is not x:
        expansion.clip(name, *bounds)
    return result

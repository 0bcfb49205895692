"""MLX's modules."""

from types import MappingProxyType
from typing import Any

from porter.plugin import Conventions, Framework, Runner, hookimpl

CONVENTIONS = Conventions("mlx", channels_last=True, keeps_dtypes=True)


class Mlx(Framework):
    conventions = CONVENTIONS
    title = "MLX"
    requires = MappingProxyType({"mlx": "mlx"})

    def owns(self, model: object) -> bool:
        return any((kind.__module__, kind.__name__) == ("mlx.nn.layers.base", "Module") for kind in type(model).__mro__)

    def runner(self, model: Any) -> Runner:
        from porter_mlx.runner import MlxRunner

        return MlxRunner(model)

    @staticmethod
    def fill(model: Any, weights: Any) -> Any:
        import mlx.core as mx

        return model.load_weights([(name, mx.array(weights[name])) for name in weights]).eval()


@hookimpl
def porter_frameworks() -> list[Framework]:
    return [Mlx()]

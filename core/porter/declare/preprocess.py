"""The pixel normalisation that a model expects."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any, ClassVar, Literal

from porter.declare.rules import Declared


@dataclass(frozen=True)
class Preprocess(Declared):
    """Normalises pixels of 0..255: put the channels in this order, subtract `mean` and divide by `std`."""

    channels: Literal["rgb", "bgr"] = "rgb"
    mean: tuple[float, float, float] = (0.0, 0.0, 0.0)
    std: tuple[float, float, float] = (1.0, 1.0, 1.0)

    #: ImageNet's mean and std, as in torchvision.
    IMAGENET: ClassVar["Preprocess"]
    #: Pixels scaled to -1..1, as in slim.
    PLUS_MINUS_ONE: ClassVar["Preprocess"]
    #: BGR less ImageNet's mean, as in Keras's VGG and ResNet.
    CAFFE: ClassVar["Preprocess"]

    def setting(self) -> dict[str, Any]:
        return {"channels": self.channels, "mean": list(self.mean), "std": list(self.std)}

    @staticmethod
    def stated(
        mean: Sequence[float] | float | None, std: Sequence[float] | float | None, scale: float = 255
    ) -> dict[str, Any]:
        """Convert a config's mean and std, for pixels of 0..1, to a `preprocess` setting to merge with other traits."""
        if mean is None or std is None:
            return {}

        def scaled(values: Sequence[float] | float) -> list[float]:
            if isinstance(values, int | float):
                values = [values] * 3
            return [round(float(value) * scale, 6) for value in values]

        return {"preprocess": {"channels": "rgb", "mean": scaled(mean), "std": scaled(std)}}

    @staticmethod
    def of_processor(config: Mapping[str, Any] | None) -> dict[str, Any]:
        """Read the `preprocess` setting from a Hugging Face preprocessor_config.json."""
        if not config:
            return {}
        scale = 1 / config.get("rescale_factor", 1 / 255) if config.get("do_rescale", True) else 1
        if not config.get("do_normalize", True):
            return Preprocess.stated([0] * 3, [1] * 3, scale)
        return Preprocess.stated(config.get("image_mean"), config.get("image_std"), scale)

    @staticmethod
    def to_processor(preprocess: Mapping[str, Any]) -> dict[str, Any] | None:
        """Return the fields for a preprocessor_config.json, or None for BGR, which that file cannot express."""
        if preprocess["channels"] != "rgb":
            return None
        return {f"image_{key}": [round(value / 255, 9) for value in preprocess[key]] for key in ("mean", "std")}


Preprocess.IMAGENET = Preprocess("rgb", (123.675, 116.28, 103.53), (58.395, 57.12, 57.375))
Preprocess.PLUS_MINUS_ONE = Preprocess("rgb", (127.5, 127.5, 127.5), (127.5, 127.5, 127.5))
Preprocess.CAFFE = Preprocess("bgr", (103.939, 116.779, 123.68))

"""Images: uint8 RGB, which each flavour normalises in its own way."""

from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import replace
from typing import TYPE_CHECKING, Any

import numpy as np

from porter.declare.cases import Case
from porter.declare.inputs import pixels
from porter.declare.inputs.batch import Batch
from porter.declare.inputs.kind import BATCH_SIZE, InputKind, Packed, Preprocessing
from porter.declare.inputs.reading import Samples, regrouped
from porter.declare.inputs.space import InputSpace
from porter.declare.preprocess import Preprocess
from porter.declare.source_code import literal, renamed
from porter.support.arrays import Array, Inputs, only
from porter.support.errors import PorterError

if TYPE_CHECKING:
    from porter.declare.model import Model

#: Every probe is held in memory, so larger images are scaled down to about this many pixels.
MAX_PIXELS = 512 * 512
_USUAL_MIN_SIDE = 32
#: A zoo entry's images are stored as one small tile. Its sides are prime, so that it repeats in step with no stride.
_TILE = (59, 61)


class Images(InputKind):
    def case(self, model: "Model", case: Case, seed: int = 0) -> Batch:
        size = case.size_for(model.settings)
        if size is None:
            return super().case(model, case, seed)
        return _batch(model, case.name, pixels.synthetic(size, seed))

    def batches(self, model: "Model", given: Iterable[Samples]) -> Iterator[Batch]:
        """uint8 RGB is preprocessed. Any other array is taken to be preprocessed already."""
        for samples in regrouped(_fitted(model, given), _batch_size):
            if samples.are_images:
                yield _batch(model, "input", only(samples.inputs), samples.names)
                continue
            inputs = self.from_fed(model, samples.inputs, samples.label)
            least = model.architecture.min_side or _USUAL_MIN_SIDE
            if min(only(inputs).shape[2:]) < least:
                raise PorterError(
                    f"the images in {samples.label} are too small for {model}. Give at least {least} pixels a side."
                )
            yield Batch("input", inputs, samples.names)

    def space(self, model: "Model") -> InputSpace:
        least = model.architecture.min_side
        return InputSpace([(None, 3, None, None)], min_length=least) if least else InputSpace(known_free_axes=[[]])

    def carried_over(self, source: "Model", target: "Model", inputs: Inputs) -> Inputs:
        theirs, ours = source.settings["preprocess"], target.settings["preprocess"]
        values = only(inputs) * _per_channel(theirs["std"]) + _per_channel(theirs["mean"])
        if theirs["channels"] != ours["channels"]:
            values = values[:, ::-1]
        return np.asarray((values - _per_channel(ours["mean"])) / _per_channel(ours["std"]))

    def to_fed(self, model: "Model", inputs: Inputs) -> Inputs:
        if inside := _inside(model):
            inputs = only(inputs) * _per_channel(inside.std) + _per_channel(inside.mean)
        return super().to_fed(model, inputs)

    def fits(self, model: "Model", shape: tuple[int, ...]) -> bool:
        channel_axis = 3 if model.conventions.channels_last else 1
        return len(shape) == 4 and shape[channel_axis] == 3

    def from_fed(self, model: "Model", fed: Inputs, label: str) -> Inputs:
        if isinstance(fed, np.ndarray) and not self.fits(model, fed.shape):
            layout = "(N, H, W, 3)" if model.conventions.channels_last else "(N, 3, H, W)"
            raise PorterError(f"{label} has the shape {fed.shape}, but {model.flavour.name} takes {layout}.")
        values = only(super().from_fed(model, fed, label)).astype(np.float32)
        if inside := _inside(model):
            return (values - _per_channel(inside.mean)) / _per_channel(inside.std)
        return values

    def pack(self, model: "Model", case: Case, number: int) -> Packed:
        size = case.size_for(model.settings)
        if size is None:
            return super().pack(model, case, number)
        arrays = {"tile": pixels.synthetic(_TILE)}
        return Packed(self.unpack(model, case.name, number, size, arrays), arrays, size)

    def unpack(
        self, model: "Model", name: str, number: int, size: tuple[int, int] | None, arrays: Mapping[str, Array]
    ) -> Batch:
        if not size:
            return super().unpack(model, name, number, size, arrays)
        return _batch(model, name, pixels.tiled(arrays["tile"], size))

    def slips(self) -> list[tuple[str, Callable[[Array], Array]]]:
        message = "with the input's channels reversed, the layer agrees: these weights take the other of RGB and BGR."
        return [(message, lambda values: values[:, ::-1])]

    def preprocessing(self, model: "Model") -> Preprocessing:
        expression = "_normalise(images, **PREPROCESS)"
        if not model.conventions.channels_last:
            expression = f"np.ascontiguousarray({expression}.transpose(0, 3, 1, 2))"
        return Preprocessing(
            "images",
            "uint8 RGB, (N, H, W, 3)",
            "From uint8 RGB (N, H, W, 3) to the input that these weights were trained on.",
            expression,
            (f"PREPROCESS = {literal(left_to_caller(model))}", renamed(normalise, "_normalise")),
        )

    def described(self, model: "Model") -> str:
        return in_words(left_to_caller(model))


def _inside(model: "Model") -> Preprocess | None:
    return model.flavour.inside(model.settings) if model.flavour.inside else None


def _per_channel(values: Sequence[float]) -> Array:
    return np.asarray(values, np.float32).reshape(3, 1, 1)


def _batch(model: "Model", case: str, images: Array, samples: Sequence[str] = ()) -> Batch:
    """Not through `normalise`, since the loader's own preprocessing is part of what is proven."""
    preprocess = model.settings["preprocess"]
    ordered = images[..., ::-1] if preprocess["channels"] == "bgr" else images
    values = np.moveaxis(ordered, -1, 1).astype(np.float32)
    inputs = (values - _per_channel(preprocess["mean"])) / _per_channel(preprocess["std"])
    return Batch(case, inputs, samples, raw=images)


def _fitted(model: "Model", given: Iterable[Samples]) -> Iterator[Samples]:
    """Images one by one, at a size that the model takes. Other arrays pass as they are."""
    for samples in given:
        values = samples.inputs
        if isinstance(values, np.ndarray) and values.ndim == 3:
            values = values[None]
            samples = replace(samples, inputs=values, names=[samples.label])
        if not isinstance(values, np.ndarray) or not _is_rgb(values):
            yield samples
            continue
        for name, image in zip(samples.names, values, strict=True):
            resized = pixels.resized(image, _size_for(model, *image.shape[:2]))
            yield Samples(resized[None], [name], samples.label, are_images=True, from_folder=True)


def _is_rgb(values: Array) -> bool:
    return values.dtype == np.uint8 and values.ndim == 4 and values.shape[3] == 3 and values.size > 0


def _size_for(model: "Model", height: int, width: int) -> tuple[int, int]:
    least = model.architecture.min_side
    if least is None and (fixed := model.architecture.cases[0].size_for(model.settings)):
        return fixed
    scale = min(1.0, (MAX_PIXELS / (height * width)) ** 0.5)
    return max(least or 1, round(height * scale)), max(least or 1, round(width * scale))


def _batch_size(samples: Samples) -> int:
    if not samples.are_images:
        return BATCH_SIZE
    _, height, width, _ = only(samples.inputs).shape
    return int(min(BATCH_SIZE, MAX_PIXELS // (height * width)))


def left_to_caller(model: "Model") -> Mapping[str, Any]:
    """The preprocessing that the flavour's network does not do itself."""
    whole: Mapping[str, Any] = model.settings["preprocess"]
    inside = _inside(model)
    if not inside:
        return whole
    std = np.divide(whole["std"], inside.std)
    mean = whole["mean"] - std * inside.mean
    return {"channels": whole["channels"], "mean": mean.round(9).tolist(), "std": std.round(9).tolist()}


def in_words(preprocess: Mapping[str, Any]) -> str:
    steps = [preprocess["channels"].upper()]
    for word, values, neutral in (("minus", preprocess["mean"], 0), ("over", preprocess["std"], 1)):
        shown = values[:1] if len(set(values)) == 1 else values
        if list(shown) != [neutral]:
            steps.append(f"{word} {','.join(f'{number:g}' for number in shown)}")
    return " ".join(steps)


# Its source is copied into loaders, so it may use only `Any` and `np`.
def normalise(images: Any, channels: str, mean: Any, std: Any) -> Any:
    pixels = np.asarray(images)
    if pixels.dtype != np.uint8 or pixels.ndim != 4 or pixels.shape[3] != 3:
        raise ValueError(f"expected uint8 RGB of shape (N, H, W, 3), got {pixels.dtype} of shape {pixels.shape}")
    ordered = pixels[..., ::-1] if channels == "bgr" else pixels
    return (ordered.astype(np.float32) - np.asarray(mean, np.float32)) / np.asarray(std, np.float32)

"""S3FD, the face detector, as DeepFaceLab and face-alignment have it."""

import math
from collections.abc import Iterator, Mapping
from typing import Any

from porter.plugin import (
    TORCH,
    Architecture,
    Case,
    Flavour,
    Layer,
    Listing,
    Map,
    Preprocess,
    Probe,
    Settings,
    Tap,
    hookimpl,
)

from .structure import HEADS, NORMS, TRUNK

_MEAN = (104.0, 117.0, 123.0)
_NORM_SCALES = {"conv3_3_norm": 10, "conv4_3_norm": 8, "conv5_3_norm": 5}


def _conv(name: str, size: int, fan_in: int, fan_out: int) -> Layer:
    return Layer(name, "conv", {"weight": (fan_out, fan_in, size, size), "bias": (fan_out,)})


def _layers(_: Settings) -> Iterator[Layer]:
    yield from (_conv(name, size, fan_in, fan_out) for name, size, fan_in, fan_out, _, _ in TRUNK)
    yield from (Layer(name, "norm", {"weight": (channels,)}) for name, channels in NORMS.items())
    for feature, channels, classes in HEADS:
        yield _conv(f"{feature}_mbox_conf", 3, channels, classes)
        yield _conv(f"{feature}_mbox_loc", 3, channels, 4)


def _outputs() -> Iterator[tuple[str, str]]:
    """Yield each output's name and the layer that computes it."""
    for number, (feature, _, _) in enumerate(HEADS, 1):
        yield f"cls{number}", f"{feature}_mbox_conf"
        yield f"reg{number}", f"{feature}_mbox_loc"


def _probes(_: Settings) -> Iterator[Probe]:
    yield from (Probe(name) for name, *_ in TRUNK)
    yield from (Probe(name) for name in NORMS)
    yield from (Probe(name, output=True) for name, _ in _outputs())


def _deepfacelab_taps(_: Settings) -> Iterator[Tap]:
    yield from (Tap(name, name, {name: "relu"}) for name, *_ in TRUNK)
    yield from (Tap(name, name) for name in NORMS)
    for position, (name, layer) in enumerate(_outputs()):
        if name.startswith("cls"):
            yield Tap(name, layer, {name: "softmax", f"{name}_logits": ""}, output=position)
        else:
            yield Tap(name, layer, {name: ""}, output=position)


def _face_alignment_taps(_: Settings) -> Iterator[Tap]:
    yield from (Tap(name, name, {name: "relu"}) for name, *_ in TRUNK)
    yield from (Tap(name, name) for name in NORMS)
    yield from (Tap(name, layer, {name: ""}, output=position) for position, (name, layer) in enumerate(_outputs()))


def _sample(layer: Layer, _: Settings, random: Any) -> Mapping[str, Any]:
    shape: Any = layer.tensors["weight"]
    if layer.kind == "norm":
        return {"weight": _NORM_SCALES[layer.name] * random.uniform(0.5, 1.5, shape)}
    # The first layer sees pixels of 0..255; its gain brings activations to about 1.
    gain = 1 / 64 if layer.name == "conv1_1" else 0.5 if "mbox" in layer.name else 1.0
    spread = gain * (6 / math.prod(shape[1:])) ** 0.5
    kernel = random.uniform(-spread, spread, (*shape[2:], shape[1], shape[0]))
    return {"weight": kernel.transpose(3, 2, 0, 1), "bias": random.uniform(-0.2, 0.2, shape[0])}


def _lookalike(listing: Listing) -> str | None:
    if any("L2Norm3_3." in name for name in listing.shapes):
        return "S3FD.pytorch's sfd_face.pth: S3FD's shapes, but with a dilated fc6 and a pool that rounds up"
    return None


deepfacelab = Flavour(
    "deepfacelab",
    framework="tf",
    graph=True,
    model=".deepfacelab_model",
    rewritten=True,
    rules=[
        Map("{conv}.weight", "{conv}/weight:0", "o i h w -> h w i o"),
        Map("{conv}.bias", "{conv}/bias:0", "c -> 1 1 1 c", also=("c -> c",)),
        Map("{norm}.weight", "{norm}/weight:0", "c -> 1 1 1 c", also=("c -> c",)),
    ],
    taps=_deepfacelab_taps,
    preprocess=Preprocess("rgb", _MEAN),
    inside=lambda _: Preprocess(mean=_MEAN),
    writes={".npy": "pickle"},
)

face_alignment = Flavour(
    "face-alignment",
    framework="torch",
    model=".face_alignment_model",
    rewritten=True,
    rules=[
        *TORCH.conv("{conv}"),
        Map("{norm}.weight", "{norm}.weight", also=("c -> 1 c 1 1",)),
    ],
    taps=_face_alignment_taps,
    preprocess=Preprocess("bgr", _MEAN),
)

s3fd = Architecture(
    "s3fd",
    summary="the single shot scale-invariant face detector",
    layers=_layers,
    probes=_probes,
    cases=[Case("odd 131×173", (131, 173)), Case("even 128×96", (128, 96))],
    flavours=[deepfacelab, face_alignment],
    min_side=32,
    sample=_sample,
    lookalike=_lookalike,
)


@hookimpl
def porter_architectures() -> list[Architecture]:
    return [s3fd]

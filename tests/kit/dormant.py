"""Small Keras models, their torch ports, a plugin for each, and faults that sleep on the given input."""

from collections.abc import Callable
from dataclasses import dataclass

import keras
import numpy as np
from torch import nn

from porter.plugin import KERAS, TORCH, Architecture, Case, Flavour, Layer, Map, Probe, Tap, hookimpl

RANDOM = np.random.default_rng(0)
PICTURES = RANDOM.uniform(-1, 1, (3, 16, 16, 3)).astype("float32")
IDS = np.arange(1, 13).reshape(2, 6)


def keras_model(kind):
    keras.utils.set_random_seed(0)
    if kind == "pictures":
        x = fed = keras.Input((None, None, 3))
        x = keras.layers.GlobalAveragePooling2D()(keras.layers.Conv2D(4, 1, name="first")(x))
    else:
        fed = keras.Input((None,) if kind == "sequences" else (), dtype="int64")
        x = keras.layers.Embedding(20, 4, name="first")(fed)
    return keras.Model(fed, keras.layers.Dense(5, name="head")(x))


class Port(nn.Module):
    def __init__(self, kind):
        super().__init__()
        self.first = nn.Conv2d(3, 4, 1) if kind == "pictures" else nn.Embedding(20, 4)
        self.head = nn.Linear(4, 5)

    def forward(self, x):
        x = self.first(x)
        return self.head(x.mean((2, 3)) if x.ndim == 4 else x)


@dataclass(frozen=True)
class Fault:
    kind: str
    inputs: np.ndarray
    #: It says whether the fault acts on this call. The outputs are then off by one.
    acts: Callable = lambda model, x: False
    #: It spoils the first layer's weight in place.
    spoils: Callable | None = None
    #: The words with which the verdict must name what showed the fault.
    shown_by: str = ""


def was_called_before(model, x):
    model.calls = getattr(model, "calls", 0) + 1
    return model.calls > 1


FAULTS = {
    "one sample": Fault("pictures", PICTURES, lambda _, x: len(x) == 1, shown_by="a batch of one"),
    "several samples": Fault("pictures", PICTURES[:1], lambda _, x: len(x) > 1, shown_by="louder and quieter"),
    "large values": Fault("pictures", PICTURES, lambda _, x: x.max() > 2, shown_by="times 4"),
    "padding": Fault("sequences", IDS, lambda _, x: (x == 0).any(), shown_by="padded on the right"),
    "repeated index": Fault("indices", IDS[0, :4], lambda _, x: len(x.unique()) < len(x), shown_by="index repeated"),
    "long sequence": Fault("sequences", IDS, lambda _, x: x.shape[1] > 8, shown_by="a longer input"),
    "state": Fault("pictures", PICTURES, was_called_before, shown_by="a second call"),
    "odd size": Fault("pictures", PICTURES, lambda _, x: x.shape[2] == 17, shown_by="one pixel larger"),
    "small size": Fault("pictures", PICTURES, lambda _, x: x.shape[2] < 8, shown_by="0.125 times the size"),
    "large size": Fault("pictures", PICTURES, lambda _, x: x.shape[2] > 20, shown_by="taller images"),
    "table rows": Fault("sequences", IDS, spoils=lambda weight: weight[18:].zero_(), shown_by="differ"),
    "unused channel": Fault(
        "pictures", PICTURES * np.float32([1, 1, 0]), spoils=lambda weight: weight[:, 2].zero_(), shown_by="channels 2"
    ),
}
#: The fault that `planted` puts into a model, or None.
current = None


def planted(model):
    """The fault acts in `forward`, and spoils the weights whenever they are loaded."""
    fault, forward = current, model.forward
    if fault is not None:
        model.forward = lambda x: forward(x) + float(fault.acts(model, x))
    if fault is not None and fault.spoils:

        def spoil(*_):
            fault.spoils(next(model.parameters()).data)

        spoil()
        model.register_load_state_dict_post_hook(spoil)
    return model.eval()


def build_keras(settings):
    import dormant

    return dormant.keras_model(settings["kind"])


def build_torch(settings):
    import dormant

    return dormant.planted(dormant.Port(settings["kind"]))


def own_class():
    return planted(Port(current.kind))


def architecture(kind, example):
    head = Layer("head", "dense", {"weight": (5, 4), "bias": (5,)})
    if kind == "pictures":
        first = Layer("first", "conv", {"weight": (4, 3, 1, 1), "bias": (4,)})
        keras_rules, torch_rules = KERAS.conv("first", bias=True), TORCH.conv("first", bias=True)
    else:
        first = Layer("first", "table", {"weight": (20, 4)}, looked_up=("weight",))
        keras_rules, torch_rules = [Map("first.weight", "first/embeddings")], [Map("first.weight", "first.weight")]
    taps = [Tap("first", "first"), Tap("head", "head", output=0)]
    flavours = [
        Flavour("keras", "tf", build_keras, [*keras_rules, *KERAS.dense("head", bias=True)], lambda _: taps),
        Flavour("torch", "torch", build_torch, [*torch_rules, *TORCH.dense("head", bias=True)], lambda _: taps),
    ]
    probes = [Probe("first"), Probe("head", output=True)]
    cases = [Case("example", make=lambda _: example)]
    return Architecture(kind, kind, lambda _: [first, head], lambda _: probes, cases, flavours, [{"kind": kind}])


@hookimpl
def porter_architectures():
    examples = {"pictures": np.moveaxis(PICTURES, -1, 1), "sequences": IDS, "indices": IDS[0]}
    return [architecture(kind, example) for kind, example in examples.items()]

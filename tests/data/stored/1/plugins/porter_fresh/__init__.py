"""fresh for porter. This module imports no framework; only the model modules do."""

from porter.plugin import Architecture, Case, Counter, Flavour, Layer, Map, Preprocess, Probe, Tap, Trait, hookimpl


def layers(settings):
    """The canonical tensors, named LAYER.ROLE. A string is a size that is read from the checkpoint."""
    yield Layer("conv", "conv", {"weight": (8, 3, 3, 3)})
    yield Layer("norm", "norm", dict.fromkeys(("gamma", "beta", "mean", "variance"), (8,)))
    yield Layer("head", "dense", {"weight": ("classes", 8), "bias": ("classes",)})


def probes(settings):
    """Where both sides must agree, in the order of execution."""
    return [Probe("conv"), Probe("norm"), Probe("logits", output=True)]


def taps(settings):
    """Where a flavour computes each probe. Here, both use the same names."""
    return [Tap("conv", "conv"), Tap("norm", "norm"), Tap("logits", "head", {"logits": ""}, output=0)]


PIXELS = Preprocess("rgb", mean=(127.5, 127.5, 127.5), std=(127.5, 127.5, 127.5))

keras = Flavour(
    "keras",
    framework="tf",
    model=".keras_model",
    rules=[
        Map("{conv}.weight", "{conv}/kernel", "o i h w -> h w i o"),
        Map("{norm}.gamma", "{norm}/gamma"),
        Map("{norm}.beta", "{norm}/beta"),
        Map("{norm}.mean", "{norm}/moving_mean"),
        Map("{norm}.variance", "{norm}/moving_variance"),
        Map("{dense}.weight", "{dense}/kernel", "o i -> i o"),
        Map("{dense}.bias", "{dense}/bias"),
    ],
    taps=taps,
    traits={"epsilon": 1e-3},
    preprocess=PIXELS,
)

torch = Flavour(
    "torch",
    framework="torch",
    model=".torch_model",
    rules=[
        Map("{conv}.weight", "{conv}.weight"),
        Map("{norm}.gamma", "{norm}.weight"),
        Map("{norm}.beta", "{norm}.bias"),
        Map("{norm}.mean", "{norm}.running_mean"),
        Map("{norm}.variance", "{norm}.running_var"),
        Counter("norm", "{norm}.num_batches_tracked"),
        Map("{dense}.weight", "{dense}.weight"),
        Map("{dense}.bias", "{dense}.bias"),
    ],
    taps=taps,
    traits={"epsilon": 1e-5},
    preprocess=PIXELS,
)

architecture = Architecture(
    "fresh",
    summary="a tiny classifier",
    layers=layers,
    probes=probes,
    cases=[Case("even 32×32", (32, 32)), Case("odd 17×23", (17, 23))],
    flavours=[keras, torch],
    dimensions={"classes": 10},
    traits=[Trait("epsilon", "the batch norm's epsilon", cause="norm-epsilon")],
)


@hookimpl
def porter_architectures():
    return [architecture]

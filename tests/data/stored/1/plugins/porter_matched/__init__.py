"""matched for porter, with the key map that `porter match` found."""

from functools import partial

from porter.plugin import Absent, Architecture, Case, Counter, Flavour, Fold, Layer, Map, Probe, Tap, hookimpl


def row(name, kind, first, second, probe, **shapes):
    """A layer, its modules in each flavour, and which of those are compared."""
    return Layer(name, kind, shapes), (first, second), probe


def rows():
    yield row("0.0", "conv_batch_norm", ["conv2d", "batch_normalization"], ["0.0", "0.1"], (1, 1), weight=(3, 3, 3, 3), bias=(3,), gamma=(3,), beta=(3,), mean=(3,), variance=(3,))
    for i in range(3):
        yield row(f"{1 + i}.0", "conv_batch_norm", [f"conv2d_{1 + i}", f"batch_normalization_{1 + i}"], [f"{1 + i}.0", f"{1 + i}.1"], (1, 1), weight=(3, 3, 3, 3), bias=(3,), gamma=(3,), beta=(3,), mean=(3,), variance=(3,))
    yield row("5", "dense", ["dense"], ["5"], (0, 0), weight=(2, 90), bias=(2,))


ROWS = {layer.name: (layer, modules, probe) for layer, modules, probe in rows()}
# Each output's position or key in each flavour.
OUTPUTS = [(0, 0)]


def names(side, layer, settings):
    return {f"at{number or ''}": module for number, module in enumerate(ROWS[layer.name][1][side])}


def probes(settings):
    yield from (Probe(name) for name, (_, _, probe) in ROWS.items() if probe)
    yield from (Probe(f"output_{number}", output=True) for number in range(len(OUTPUTS)))


def taps(side, settings):
    yield from (Tap(name, modules[side][probe[side]]) for name, (_, modules, probe) in ROWS.items() if probe)
    yield from (Tap(f"output_{number}", f"output_{number}", output=keys[side]) for number, keys in enumerate(OUTPUTS))


first = Flavour(
    "keras",
    framework="tf",
    model=".keras_model",
    rules=[
        Map('{conv_batch_norm}.weight', '{at}/kernel', 'o i h w -> h w i o'),
        Map('{conv_batch_norm}.bias', '{at}/bias'),
        Map('{conv_batch_norm}.gamma', '{at1}/gamma'),
        Map('{conv_batch_norm}.beta', '{at1}/beta'),
        Map('{conv_batch_norm}.mean', '{at1}/moving_mean'),
        Map('{conv_batch_norm}.variance', '{at1}/moving_variance'),
        Map('{dense}.weight', '{at}/kernel', 'o (f2 f0 f1) -> (f0 f1 f2) o', axes={'f0': 6, 'f1': 5, 'f2': 3}),
        Map('{dense}.bias', '{at}/bias'),
    ],
    names=partial(names, 0),
    taps=partial(taps, 0),
    writes={".weights.h5": "keras-h5"},
)

second = Flavour(
    "torch",
    framework="torch",
    model=".torch_model",
    rules=[
        Map('{conv_batch_norm}.weight', '{at}.weight'),
        Map('{conv_batch_norm}.gamma', '{at1}.weight'),
        Map('{conv_batch_norm}.beta', '{at1}.bias'),
        Map('{conv_batch_norm}.mean', '{at1}.running_mean'),
        Map('{conv_batch_norm}.variance', '{at1}.running_var'),
        Counter("conv_batch_norm", "{at1}.num_batches_tracked"),
        Absent("{conv_batch_norm}.bias", 0, Fold(("mean",), lambda t, *_: {"mean": t["mean"] - t["bias"]})),
        Map('{dense}.weight', '{at}.weight'),
        Map('{dense}.bias', '{at}.bias'),
    ],
    names=partial(names, 1),
    taps=partial(taps, 1),
)

architecture = Architecture(
    "matched",
    summary="found by porter match",
    layers=lambda settings: [layer for layer, _, _ in ROWS.values()],
    probes=probes,
    cases=[Case("random", make=lambda random: random.normal(0.0312, 0.966, (2, 3, 6, 5)).astype('float32'))],
    flavours=[first, second],
)


@hookimpl
def porter_architectures():
    return [architecture]

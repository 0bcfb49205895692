"""A plugin that brings its own framework, plain numpy, and a token model with two inputs and a tied head."""

from porter.plugin import (
    Architecture,
    Case,
    Conventions,
    Flavour,
    Framework,
    Layer,
    Map,
    Probe,
    Recorder,
    Runner,
    Tap,
    Tied,
    Tokens,
    hookimpl,
)


class NumpyRunner(Runner):
    conventions = Conventions("numpy", outputs_last=True)

    def __init__(self, model):
        self.model = model

    def weights(self):
        return {name: values.copy() for name, values in self.model.weights.items()}

    def assign(self, weights):
        self.model.weights.update(weights)

    def trace(self, inputs, weights=None, *, inner=True):
        recorder, known = Recorder(self.conventions), self.model.weights | dict(weights or {})
        recorder.inputs(inputs)

        def step(name, kind, function, arguments, weight_names):
            call = recorder.begin(name, kind, name, arguments)
            call.weights = {key: known[key] for key in weight_names}
            call.handle = function
            result = function(*arguments, *call.weights.values())
            recorder.end(call, result)
            return result

        return recorder.finish(self.model(**inputs, step=step), list(known))

    def rerun(self, call, weights=None, **config):
        return [call.handle(*call.inputs, *(call.weights | dict(weights or {})).values())]


class Numpy(Framework):
    conventions = NumpyRunner.conventions

    def owns(self, model):
        return type(model).__name__ == "NumpyModel"

    def runner(self, model):
        return NumpyRunner(model)

    @staticmethod
    def fill(model, weights):
        model.weights = dict(weights)
        return model


def in_numpy(settings):
    import numpy as np

    def pooled(x, keep):
        return x + (x * keep[..., None]).sum(1, keepdims=True) / keep.sum(1)[:, None, None].astype(x.dtype)

    class NumpyModel:
        def run(self, name, kind, function, arguments, weight_names):
            return function(*arguments, *(self.weights[key] for key in weight_names))

        def __call__(self, ids, keep, step=None):
            step = step or self.run
            x = step("table", "embedding", lambda ids, table: table[ids], [ids], ["table/embeddings"])
            x = step("pool", "other", lambda x, keep: pooled(x, keep.astype(x.dtype)), [x, keep], [])
            for name in (f"mix_{number}" for number in range(settings["depth"])):
                x = step(name, "dense", lambda x, w, b: x @ w + b, [x], [f"{name}/kernel", f"{name}/bias"])
                x = step(f"{name}_tanh", "other", np.tanh, [x], [])
            return step("logits", "other", lambda x, table: x @ table.T, [x], ["table/embeddings"])

    return NumpyModel()


def in_torch(settings):
    from torch import nn

    class Model(nn.Module):
        def __init__(self, vocabulary, width, depth):
            super().__init__()
            self.embed = nn.Embedding(vocabulary, width)
            self.mix = nn.ModuleList(nn.Linear(width, width) for _ in range(depth))
            self.act = nn.Tanh()
            self.head = nn.Linear(width, vocabulary, bias=False)
            self.head.weight = self.embed.weight

        def forward(self, input_ids, attention_mask):
            x, mask = self.embed(input_ids), attention_mask[..., None]
            x = x + (x * mask).sum(1, keepdim=True) / mask.sum(1, keepdim=True)
            for layer in self.mix:
                x = self.act(layer(x))
            return self.head(x)

    return Model(settings["vocabulary"], settings["width"], settings["depth"])


def layers(settings):
    yield Layer("embed", "table", {"weight": ("vocabulary", "width")})
    for number in range(settings["depth"]):
        yield Layer(f"mix.{number}", "dense", {"weight": ("width", "width"), "bias": ("width",)})
    yield Layer("head", "head", {"weight": ("vocabulary", "width")})


def probes(settings):
    return [*(Probe(layer.name) for layer in layers(settings) if layer.kind != "head"), Probe("logits", output=True)]


def numpy_name(layer, settings):
    return "table" if layer.name == "embed" else layer.name.replace(".", "_")


def numpy_taps(settings):
    inner = [Tap(layer.name, numpy_name(layer, settings)) for layer in layers(settings)]
    return [*inner, Tap("logits", "logits", output=0)]


def torch_taps(settings):
    return [*(Tap(layer.name, layer.name) for layer in layers(settings)), Tap("logits", "head", output=0)]


numpy_rules = [
    Map("embed.weight", "table/embeddings"),
    Map("{dense}.weight", "{dense}/kernel", "o i -> i o"),
    Map("{dense}.bias", "{dense}/bias"),
    Tied("head.weight", "embed.weight"),
]
torch_rules = [
    Map("embed.weight", "embed.weight"),
    Map("{dense}.weight", "{dense}.weight"),
    Map("{dense}.bias", "{dense}.bias"),
    Tied("head.weight", "embed.weight", "head.weight"),
]
own_inputs = {"input_ids": "ids", "attention_mask": "keep"}
toy = Architecture(
    "toy",
    summary="a tiny language model",
    layers=layers,
    probes=probes,
    cases=[Case("padded", (3, 7)), Case("long", (2, 20))],
    flavours=[
        Flavour("numpy", "numpy", in_numpy, numpy_rules, numpy_taps, numpy_name, input_names=own_inputs),
        Flavour("torch", "torch", in_torch, torch_rules, torch_taps),
    ],
    sizes=[{"depth": 2}],
    counts=("depth",),
    dimensions={"vocabulary": 30, "width": 8},
    inputs=Tokens("vocabulary"),
)


@hookimpl
def porter_frameworks():
    return [Numpy()]


@hookimpl
def porter_architectures():
    return [toy]

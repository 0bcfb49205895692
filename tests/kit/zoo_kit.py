"""A small world to break: a plugin, one library for each of its two flavours, and a team's zoo.

Its libraries are plain numpy unless a test needs torch, since importing that would take most of each worker's time.
"""

import os
import subprocess
from pathlib import Path

import numpy as np

import porter
from helpers import COMMAND, run

NUMPY_LIBRARY = """
import numpy as np

class Net:
    def __init__(self):
        self.weights, self.sign = {}, 1

    def linear(self, name, x):
        return self.sign * (x @ self.weights[f"{name}.weight"].T + self.weights[f"{name}.bias"])

    def __call__(self, x, linear):
        pass
        return linear("second", np.tanh(linear("first", x)))

    def eval(self):
        return self
"""
NUMPY_FRAMEWORK = """
class LabRunner(Runner):
    conventions = Conventions("lab")

    def __init__(self, model):
        self.model = model

    def weights(self):
        return dict(self.model.weights)

    def assign(self, weights):
        self.model.weights.update(weights)

    def trace(self, inputs, weights=None, *, inner=True):
        recorder, before = Recorder(self.conventions), self.weights()
        recorder.inputs(inputs)

        def linear(name, x):
            call = recorder.begin(name, "dense", "Linear", x)
            call.weights = {key: values for key, values in self.model.weights.items() if key.startswith(name)}
            recorder.end(call, result := self.model.linear(name, x))
            return result

        self.assign(weights or {})
        try:
            return recorder.finish(self.model(inputs, linear), list(before))
        finally:
            self.assign(before)

class LabFramework(Framework):
    conventions = LabRunner.conventions
    requires = {"numpy": ""}

    def owns(self, model):
        return type(model).__name__ == "Net"

    def runner(self, model):
        return LabRunner(model)

    @staticmethod
    def fill(model, weights):
        model.weights = dict(weights)
        return model

@hookimpl
def porter_frameworks():
    return [LabFramework()]
"""
TORCH_LIBRARY = """
from torch import nn

class Net(nn.Module):
    def __init__(self):
        super().__init__()
        self.first, self.second = nn.Linear(6, 6), nn.Linear(6, 4)

    def forward(self, x):
        pass
        return self.second(self.first(x).tanh())
"""
PLUGIN = """
from pathlib import Path
from porter.plugin import *

def old(settings):
    import oldlib
    return oldlib.Net()

def new(settings):
    import newlib
    return newlib.Net().eval()

def flavour(name, model, layout):
    rules = [Map("first.weight", "first.weight", layout), Map("{out}.weight", "{out}.weight")]
    rules += [Map("first.bias", "first.bias"), Map("{out}.bias", "{out}.bias")]
    taps = [Tap("first", "first"), Tap("second", "second", output=0)]
    return Flavour(name, "torch", model, rules, lambda _: taps, requires={name + "lib": ""})

@hookimpl
def porter_architectures():
    layers = [Layer("first", "in", {"weight": (6, 6), "bias": (6,)})]
    layers += [Layer("second", "out", {"weight": (4, 6), "bias": (4,)})]
    probes = [Probe("first"), Probe("second", output=True)]
    case = Case("rows", make=lambda random: random.normal(size=(100, 6)).astype("float32"))
    flavours = [flavour("old", old, "o i -> o i"), flavour("new", new, "o i -> o i")]
    return [Architecture("tiny", "two layers", lambda _: layers, lambda _: probes, [case], flavours)]
"""


def weights(seed=0):
    shapes = {"first.weight": (6, 6), "first.bias": (6,), "second.weight": (4, 6), "second.bias": (4,)}
    random = np.random.default_rng(seed)
    return {name: random.normal(size=shape).astype("float32") for name, shape in shapes.items()}


class Lab:
    def __init__(self, folder):
        self.site, self.zoo, self.history = folder / "site", folder / "zoo", folder / "history.sqlite"

    def create(self, *, in_torch=False):
        library = TORCH_LIBRARY if in_torch else NUMPY_LIBRARY
        plugin = PLUGIN if in_torch else PLUGIN.replace('"torch"', '"lab"') + NUMPY_FRAMEWORK
        self.site.mkdir()
        for name, code in {"oldlib": library, "newlib": library, "tiny": plugin}.items():
            (self.site / f"{name}.py").write_text(code)
            (self.site / f"{name}-1.dist-info").mkdir()
            (self.site / f"{name}-1.dist-info/METADATA").write_text(f"Name: {name}\nVersion: 1.0\n")
        (self.site / "tiny-1.dist-info/entry_points.txt").write_text("[porter]\ntiny = tiny")
        porter.save(weights(), self.zoo / "weights/net.safetensors")
        return self.run("zoo", "add", "net", "tiny", self.zoo / "weights/net.safetensors")

    def run(self, *arguments, **options):
        return run(*arguments, "--zoo", self.zoo, path=self.site, **options)

    def regress(self, *arguments, status=0, **options):
        return self.run("regress", "--history", self.history, "--json", *arguments, status=status, **options).json

    def start(self, *arguments):
        command = [*COMMAND, "regress", "--zoo", self.zoo, "--history", self.history, "--json", *arguments]
        return subprocess.Popen(command, stdout=subprocess.PIPE, stderr=subprocess.PIPE, text=True, env=self.env())

    def env(self):
        return os.environ | {"PYTHONPATH": str(self.site), "PYTHONDONTWRITEBYTECODE": "1"}

    def change(self, module, old, new, version=None):
        edit(self.site / f"{module}.py", old, new)
        for compiled in self.site.glob("__pycache__/*"):
            compiled.unlink()
        if version:
            (self.site / f"{module}-1.dist-info/METADATA").write_text(f"Name: {module}\nVersion: {version}\n")

    def copy_entry(self, *names):
        for name in names:
            (self.zoo / f"{name}.toml").write_text((self.zoo / "net.toml").read_text())


def edit(path, old, new):
    text = Path(path).read_text()
    assert old in text
    Path(path).write_text(text.replace(old, new))


def by_entry(document):
    cases = {case["entry"]: case for case in document["cases"]}
    assert len(cases) == len(document["cases"])
    return cases

"""Every command gives the same verdict on the same port, and a bug in porter gives none."""

import sys
from dataclasses import replace
from pathlib import Path

import keras
import numpy as np
import pytest
import torch
from torch import nn

import dormant
import porter
from helpers import run
from nets import Net, normal
from porter.catalogue.registry import Registry
from porter.jobs.translate.draft import Draft
from porter.running.recorder import Recorder

pytestmark = pytest.mark.usefixtures("in_process")


@pytest.fixture
def plugin(monkeypatch):
    """Makes every registry load the plugins for the small models."""
    initialise = Registry.__init__

    def with_plugin(registry, *arguments):
        initialise(registry, *arguments)
        registry.add_own("dormant", dormant)

    monkeypatch.setattr(Registry, "__init__", with_plugin)
    monkeypatch.setattr(sys, "path", list(sys.path))


def right_weights(kind):
    porter.port(kind, "source.keras", to="torch", out="right.pt", verify=False)
    return torch.load("right.pt")


def by_port(fault, source, **options):
    # A plugin's loader fills its model strictly, so only the user's own class can spoil a weight.
    into = "dormant:own_class" if fault.spoils else None
    return porter.port(fault.kind, "source.keras", to="torch", out="a.pt", inputs="x.npy", into=into, **options).report


def by_verify(fault, source, **options):
    weights = right_weights(fault.kind)
    if fault.spoils:
        fault.spoils(weights["first.weight"])
    torch.save(weights, "by_hand.pt")
    return porter.verify(fault.kind, "by_hand.pt", against="source.keras", inputs="x.npy", **options)


def by_compare(fault, source, **options):
    target = dormant.own_class()
    target.load_state_dict(right_weights(fault.kind))
    return porter.compare(source, target, fault.inputs, **options)


def by_match(fault, source, **options):
    return porter.match(source, dormant.own_class(), fault.inputs, **options).report


def by_translate(fault, source, **options):
    return porter.translate(source, "net.pt", inputs=fault.inputs, force=True, **options).report


COMMANDS = [by_port, by_verify, by_compare, by_match, by_translate]


@pytest.fixture
def plant(plugin, monkeypatch):
    """Gives a function that makes every command's target have a fault, and gives the source."""
    write = Draft.text

    def write_with_fault(draft, *arguments):
        text, name = write(draft, *arguments)
        return f"{text}\n_load = load\n\ndef load():\n    import dormant\n    return dormant.planted(_load())\n", name

    monkeypatch.setattr(Draft, "text", write_with_fault)

    def planted(fault):
        monkeypatch.setattr(dormant, "current", fault)
        source = dormant.keras_model(fault.kind)
        source.save("source.keras")
        np.save("x.npy", fault.inputs)
        return source

    return planted


@pytest.mark.parametrize(
    ("name", "command"),
    [
        (name, command)
        for name, fault in dormant.FAULTS.items()
        for command in COMMANDS
        if not (fault.spoils and command is by_match)  # match writes every weight itself
    ],
)
def test_each_dormant_fault_fails_every_command(name, command, plant):
    fault = dormant.FAULTS[name]
    source = plant(fault)
    report = command(fault, source)
    assert report.passed is False and report.cause.kind != "inconclusive"
    assert fault.shown_by in str(report)
    if fault.spoils:
        assert report.cause.kind == "weights-differ"
    else:
        assert "agree on the given inputs" in str(report)


@pytest.mark.parametrize("name", ["large values", "long sequence", "repeated index"])
def test_without_a_fault_every_command_passes_on_the_same_inputs(name, plant):
    no_fault = replace(dormant.FAULTS[name], acts=lambda *_: False)
    source = plant(no_fault)
    reports = [command(no_fault, source) for command in COMMANDS]
    assert all(reports)
    # How far the hunt goes beyond these depends on what the models' code holds, and on what their runs cost.
    assert [report.derived[:9] for report in reports] == [reports[0].derived[:9]] * len(COMMANDS)


LIBRARY = """
import torch
from torch import nn
from porter.plugin import *

class Experts(nn.Module):
    def __init__(self):
        super().__init__()
        self.experts = nn.ModuleList(nn.Linear(6, 6) for _ in range(3))

    def forward(self, x):
        return self.experts[0](x)

class Shared(Experts):
    "Its last two experts are one module."
    def __init__(self):
        super().__init__()
        self.experts[2] = self.experts[1]

class Chaotic(Experts):
    "Rounding grows with each step. A scale that is undone at once only changes that rounding."
    scale = 1
    def forward(self, x):
        for _ in range(12):
            x = 3 * torch.sin(self.experts[0](x * self.scale) / self.scale - self.experts[0].bias / self.scale + x)
        return x

class Rescaled(Chaotic):
    scale = 3

def Half():
    return Experts().bfloat16()

def source(settings):
    import experts
    return experts.SOURCE().eval()

def target(settings):
    import experts
    return experts.TARGET().eval()

SOURCE = TARGET = Experts

@hookimpl
def porter_architectures():
    layers = [Layer(f"experts.{n}", "dense", {"weight": (6, 6), "bias": (6,)}) for n in range(3)]
    rules, taps = TORCH.dense("{dense}", bias=True), [Tap("out", "experts.0", output=0)]
    flavours = [Flavour(build.__name__, "torch", build, rules, lambda _: taps) for build in (source, target)]
    case = Case("rows", make=lambda random: random.normal(size=(4, 6)).astype("float32"))
    return [Architecture("experts", "", lambda _: layers, lambda _: [Probe("out", output=True)], [case], flavours)]
"""


@pytest.fixture
def experts(monkeypatch):
    """A plugin whose two flavours build the classes SOURCE and TARGET. The source's weights are in source.pt."""
    Path("experts.py").write_text(LIBRARY)
    monkeypatch.syspath_prepend(Path.cwd())
    monkeypatch.delitem(sys.modules, "experts", raising=False)
    module, initialise = __import__("experts"), Registry.__init__
    monkeypatch.setattr(Registry, "__init__", lambda registry: initialise(registry) or registry.add_own("x", module))
    torch.manual_seed(0)
    # These weights are exact in bfloat16, so that a copy in 16 bits is the same model.
    torch.save(module.Experts().bfloat16().float().state_dict(), "source.pt")
    return module


def by_plugin_and_compare(experts, ported="source.pt"):
    source, target = experts.SOURCE().eval(), experts.TARGET().eval()
    source.load_state_dict(torch.load("source.pt"))
    target.load_state_dict(torch.load(ported))
    return {
        "port": porter.port("experts", "source.pt", from_="source", to="target", out="out.pt", force=True).report,
        "verify": porter.verify("experts", ported, against="source.pt", from_="source", to="target"),
        "compare": porter.compare(source, target, normal(4, 6)),
    }


def test_a_layer_that_never_runs_must_have_the_sources_weights(experts):
    assert all(by_plugin_and_compare(experts).values())
    experts.TARGET = experts.Shared
    weights = torch.load("source.pt")
    weights |= {f"experts.1.{role}": weights[f"experts.2.{role}"] for role in ("weight", "bias")}
    torch.save(weights, "by_hand.pt")
    for report in by_plugin_and_compare(experts, "by_hand.pt").values():
        assert (report.passed, report.cause.kind, report.first_divergence) == (False, "weights-differ", "experts.1")


@pytest.mark.parametrize(("name", "passes"), [("experts", True), ("others", False)])
def test_match_copies_a_layer_that_never_runs_or_fails(name, passes):
    def model(attribute):
        layers = nn.ModuleList(nn.Linear(6, 5) for _ in range(3))
        return Net(lambda net, x: getattr(net, attribute)[0](x), **{attribute: layers})

    source, target = model("experts"), model(name)
    assert porter.match(source, target, normal(4, 6)).passed is passes
    assert torch.equal(source.experts[2].weight, getattr(target, name)[2].weight) is passes


def test_every_command_retries_in_float64(experts):
    experts.SOURCE, experts.TARGET = experts.Chaotic, experts.Rescaled
    for report in by_plugin_and_compare(experts).values():
        assert report.passed and "Compared in float64" in str(report)


def test_every_command_widens_a_model_in_16_bits(experts):
    experts.TARGET = experts.Half
    for report in by_plugin_and_compare(experts).values():
        assert report.passed and "The target ran widened" in str(report)


@pytest.mark.parametrize("command", COMMANDS)
def test_every_command_allows_for_the_rounding_of_a_long_sum(command, plant, monkeypatch):
    pictures = np.random.default_rng(0).uniform(2, 3, (2, 384, 384, 3)).astype("float32")
    no_fault = dormant.Fault("pictures", pictures)
    source = plant(no_fault)
    assert command(no_fault, source)
    monkeypatch.setattr("porter.running.runner._summed_terms", lambda _: 1)
    assert not command(no_fault, source)


BROKEN_RECORDER = """
import numpy, torch
from porter.running import recorder

def model():
    torch.manual_seed(0)
    return torch.nn.Linear(6, 5)

def copied(tensor, right=recorder.copied):
    if len(tensor) == 1:
        raise IndexError("a bug")
    return right(tensor)

recorder.copied = copied
"""


def test_a_bug_in_the_tracer_on_a_derived_input_gives_status_3():
    Path("models.py").write_text(BROKEN_RECORDER)
    np.save("x.npy", normal(4, 6))
    done = run("compare", "models.py:model", "models.py:model", "--input", "x.npy", "--json", status=3)
    assert "a bug" in done.json["error"] and not done.json["passed"]


@pytest.mark.parametrize("library", ["torch", "keras"])
def test_a_bug_inside_the_models_own_call_is_not_the_models(library, monkeypatch):
    """The hooks run inside `forward`, and Keras wraps what they raise."""
    model = keras.Sequential([keras.Input((6,)), keras.layers.Dense(5)]) if library == "keras" else nn.Linear(6, 5)
    runner = Registry().runner_for(model)
    with pytest.raises(porter.PorterError, match="the source failed on inputs"):
        runner.checked_trace(normal(4, 7), "source")
    end = Recorder.end
    monkeypatch.setattr(
        Recorder, "end", lambda self, call, result: end(self, call, result if call.kind == "input" else 1 / 0)
    )
    with pytest.raises(ZeroDivisionError):
        runner.checked_trace(normal(4, 6), "source")


def test_a_bug_in_a_worker_on_a_derived_input_gives_status_3_and_no_port(torch_lab):
    bug = (
        "from porter.frameworks.torch import runner\n"
        "runner.copied = lambda tensor, right=runner.copied: right(tensor) if len(tensor) > 1 else [][0]\n"
    )
    torch_lab.change("oldlib", "from torch import nn", f"from torch import nn\n{bug}")
    assert "IndexError" in run("port", "tiny", "--from", "old", "-o", "out.pt", path=torch_lab.site, status=3).err
    assert not Path("out.pt").exists()

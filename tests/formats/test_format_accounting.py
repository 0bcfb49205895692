"""No tensor in a torch file or a pickle vanishes, wherever it lies."""

import argparse
import array
import collections
import functools
import io
import pickle
import zipfile
from pathlib import Path

import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from torch import nn
from torch.nn.utils import prune

from formats_kit import REGISTRY, command
from porter.catalogue import files
from porter.formats import shared_storage
from porter.formats.spans import Span

pytestmark = pytest.mark.filterwarnings("ignore")
quick = settings(max_examples=60, derandomize=True, deadline=None)


def opened(path):
    return files.open_with(REGISTRY, path)


def saved(value, zipped=True, **options):
    torch.save(value, "model.pt", _use_new_zipfile_serialization=zipped, **options)
    return opened("model.pt")


def lists(state):
    return {name: values.tolist() for name, values in state.items()}


def net():
    return nn.Sequential(nn.Linear(3, 4), nn.BatchNorm1d(4)).eval()


class Reduced:
    def __init__(self, *recipe):
        self.recipe = recipe

    def __reduce__(self):
        return self.recipe


class Slotted:
    __slots__ = ("__dict__", "slot")

    def __init__(self, value):
        self.slot, self.other = value, 1


class SlottedModule(nn.Linear):
    __slots__ = ("slot",)

    def __getstate__(self):
        return self.__dict__, {"slot": self.slot}


class Keywords:
    def __init__(self, value):
        self.value = value

    def __getnewargs_ex__(self):
        return (), {"value": self.value}

    def __getstate__(self):
        return {"other": 1}


def having(owner, value):
    owner.extra = value
    return owner


CARRIERS = [lambda value: having(torch.zeros(1), value), lambda value: having(nn.Parameter(torch.zeros(1)), value)]
HIDING_PLACES = [
    Slotted,
    Keywords,
    lambda value: [value],
    lambda value: {"key": value},
    lambda value: {Slotted(value): 1},
    lambda value: {Slotted(value)},
    lambda value: frozenset([Slotted(value)]),
    lambda value: functools.partial(print, value),
    lambda value: collections.defaultdict(functools.partial(print, value)),
    lambda value: having(collections.OrderedDict(a=1), value),
    lambda value: having(nn.Identity(), value),
    *CARRIERS,
    lambda value: Reduced(argparse.Namespace, (value,), {"other": 1}),
    lambda value: Reduced(argparse.Namespace, (), {"state": value}, iter([1])),
    lambda value: Reduced(argparse.Namespace, (), {"state": value}, None, iter([("a", 1)])),
    lambda value: Reduced(argparse.Namespace, (), {"state": value}, None, None, setattr),
    lambda value: Reduced(functools.partial(print, value), ()),
]


@quick
@given(st.lists(st.sampled_from(HIDING_PLACES), min_size=1, max_size=4), st.booleans(), st.sampled_from([np, torch]))
def test_a_tensor_is_listed_or_reported_wherever_it_lies(places, zipped, library):
    value = library.full((2,), 7.0)
    for place in places:
        value = place(value)
    checkpoint = saved({"w": torch.ones(1), "hidden": value}, zipped, pickle_protocol=4)
    assert len(checkpoint) + len(checkpoint.unreadable) == 2 + sum(place in CARRIERS for place in places)
    assert checkpoint.unreadable or [7, 7] in lists(checkpoint).values()


def test_wrapped_and_rewritten_modules_have_their_state_dict_names():
    derived = [nn.utils.weight_norm(nn.Linear(2, 2)), nn.utils.spectral_norm(nn.Linear(2, 2))]
    derived.append(prune.identity(nn.Linear(2, 2), "weight"))
    traced = torch.fx.symbolic_trace(net())
    compiled = torch.compile(net(), backend="eager")
    model = nn.Sequential(traced, compiled, nn.DataParallel(net()), nn.LSTM(2, 2), *derived)
    model.register_buffer("mask", torch.ones(2), persistent=False)
    checkpoint = saved(model)
    assert (lists(checkpoint), checkpoint.unreadable) == (lists(model.state_dict()), {})
    (note,) = checkpoint.notes
    assert "mask" in note and "4.weight" in note


def test_attributes_are_listed_under_their_paths():
    layer = SlottedModule(1, 1, bias=False)
    layer.slot, layer.grids, layer.alias = torch.ones(1), [torch.ones(2)], layer.weight.data
    layer.weight.scale = torch.ones(3)
    checkpoint = saved({"net": nn.Sequential(layer)})
    assert set(checkpoint) == {"net/0.weight", "net/0.slot", "net/0.grids.0", "net/0.weight.scale"}


@pytest.mark.parametrize("protocol", [2, 4])
def test_of_other_attributes_only_raw_bytes_are_reported(protocol):
    model = net()
    model.engine, model.labels, model.days = bytes(2000), np.array(["cat"] * 400), np.zeros(400, "M8[D]")
    model.chain = functools.reduce(lambda rest, _: [rest], range(120), [])
    checkpoint = saved(model, pickle_protocol=protocol)
    assert (list(checkpoint), list(checkpoint.unreadable)) == (list(model.state_dict()), ["engine"])


def test_jagged_and_lazy_tensors_are_reported():
    jagged = torch.nested.nested_tensor([torch.ones(3), torch.ones(2)], layout=torch.jagged)
    checkpoint = saved({"w": torch.ones(1), "jagged": jagged, "lazy": nn.LazyLinear(2, bias=False)})
    assert (list(checkpoint), list(checkpoint.unreadable)) == (["w"], ["jagged", "lazy/weight"])


def test_a_tensor_from_a_device_gets_its_dtype():
    recipe = (np.ones(2, "f4"), torch.bfloat16, "cpu", False)
    assert saved(Reduced(torch._utils._rebuild_device_tensor_from_numpy, recipe))["tensor"].dtype.name == "bfloat16"


def test_quantized_layers_are_reported_by_name():
    model = torch.ao.quantization.quantize_dynamic(net())
    torch.jit.script(model).save("script.pt")
    model.append(torch.ao.nn.quantized.Conv2d(1, 1, 1))
    assert [name[0] for name in opened("script.pt").unreadable] == ["0"]
    assert sorted(saved(model).unreadable) == ["0._packed_params._packed_params", "2"]


def test_torchscript_constants_and_aliases():
    table, model = torch.arange(4.0), net()
    model.register_forward_hook(lambda _module, _inputs, output: output * table)
    torch.jit.trace(model, torch.ones(2, 3)).save("traced.pt", _extra_files={"labels": "cat"})
    checkpoint = opened("traced.pt")
    assert lists(checkpoint) == lists({**model.state_dict(), "constants/0": table})
    assert not checkpoint.unreadable and "extra/labels" in checkpoint.notes[0]
    recurrent = nn.LSTM(2, 2)
    torch.jit.script(recurrent).save("script.pt")
    assert lists(opened("script.pt")) == lists(recurrent.state_dict())


@pytest.mark.parametrize(
    "value",
    [torch.ones(2), array.array("f", [1]), np.ma.ones(2), np.zeros(2, "f4,f4"), io.BytesIO(bytes(2000))],
    ids=["torch", "array", "masked", "records", "bytes"],
)
def test_other_arrays_in_a_pickle_are_reported(value):
    Path("a.pkl").write_bytes(pickle.dumps({"w": np.ones(2), "odd": value}))
    assert list(opened("a.pkl").unreadable) == ["odd"]


@pytest.mark.parametrize(
    "write", [pickle.dump, lambda value, file: np.save(file, value), lambda value, file: np.save(file, value["w"]),
              functools.partial(torch.save, _use_new_zipfile_serialization=False)],
)  # fmt: skip
def test_a_second_save_to_one_file_is_never_passed_over(write):
    with Path("twice").open("wb") as file:
        write({"w": np.ones(2)}, file)
        write({"w": np.zeros(2)}, file)
    assert len(opened("twice")) == 1
    assert "more data" in command("convert", "twice", "out.pt", "--dtype", "float16", status=2).err


def test_members_that_nothing_refers_to():
    saved({"w": torch.ones(2)})
    np.savez("a.npz", w=np.ones(2))
    for path, member in (("model.pt", "model/data/9"), ("a.npz", "data/9")):
        with zipfile.ZipFile(path, "a") as archive:
            archive.writestr(member, b"abcd")
            archive.writestr("README.md", "Hello")
        assert list(opened(path).unreadable) == ["data/9"]
        command("convert", path, "out.pt", "--select", "w", "--force")


@pytest.mark.parametrize(
    "words",
    [
        ["--select", "net", "--strip-prefix", "module"],
        ["--select", "net/module", "--dtype", "float16"],
        ["--strip-prefix", "net/module"],
    ],
)
def test_versions_follow_their_modules(words):
    saved({"net": nn.DataParallel(net()).state_dict()})
    command("convert", "model.pt", "out.pt", *words)
    assert torch.load("out.pt", weights_only=True)._metadata.items() >= net().state_dict()._metadata.items()
    assert "_metadata" in command("convert", "model.pt", "out.npz", *words).out


@settings(quick, max_examples=30)
@given(st.lists(st.tuples(*[st.integers(0, 5)] * 2, *[st.integers(1, 3)] * 2), min_size=1, max_size=20), st.booleans())
def test_any_views_of_one_storage(cuts, zipped):
    matrix = torch.arange(120.0).view(20, 6)
    state = {str(n): matrix[top::down, left::across].t() for n, (top, left, down, across) in enumerate(cuts)}
    checkpoint = saved(state, zipped)
    for name in checkpoint:
        checkpoint[name].fill(-1)
    assert lists(checkpoint) == lists(state)


@pytest.mark.parametrize(("room", "reads"), [(1 << 20, 2), (0, 20)])
def test_columns_share_one_read_within_the_memory_limit(monkeypatch, room, reads):
    first, second = torch.rand(50, 10), torch.rand(50, 10)
    state = {f"{name}{n}": matrix[:, n] for n in range(10) for name, matrix in (("a", first), ("b", second))}
    checkpoint, calls, read = saved(state), [], Span.read
    monkeypatch.setattr(shared_storage, "_KEPT_BYTES", room)
    monkeypatch.setattr(Span, "read", lambda *arguments: calls.append(1) or read(*arguments))
    assert (lists(checkpoint), len(calls)) == (lists(state), reads)

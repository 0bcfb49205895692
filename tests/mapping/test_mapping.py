"""Rules, tables and plans, on a small architecture that uses every kind of rule."""

from dataclasses import replace

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from helpers import same_bits
from porter.declare.model import Model
from porter.mapping import names
from porter.mapping.layout import parse
from porter.mapping.plan import Plan, retarget
from porter.mapping.recognise import Choices, recognise
from porter.mapping.sample import sample_tensors
from porter.plugin import Absent, Architecture, Counter, Flavour, Fold, Layer, Listing, Map, PorterError

pytestmark = pytest.mark.quick


def layers(settings):
    for number in range(settings["depth"]):
        square, vector = ("width", "width"), ("width",)
        yield Layer(f"b{number}", "block", {"q": square, "k": square, "shift": vector, "mean": vector})
    yield Layer("fc", "dense", {"weight": ("classes", "width")}, part="top")


TOP = Map("fc.weight", "fc.weight")
SEPARATE = Flavour(
    "separate", "tf", "", taps=list, names=lambda layer, _: layer.name.replace("b", "block_"),
    rules=[Map(f"{{block}}.{role}", f"{{block}}/{role}", "o i -> i o") for role in "qk"]
    + [Map("{block}.shift", "{block}/shift"), Map("{block}.mean", "{block}/mean"), TOP],
)  # fmt: skip
FOLD = Fold(("mean",), lambda tensors, *_: {"mean": tensors["mean"] - tensors["shift"]})
FUSED = Flavour(
    "fused", "torch", "", taps=list,
    rules=[
        Map(("{block}.q", "{block}.k"), "{block}.qk", "n o i -> (n o) i"), Map("{block}.mean", "{block}.mean"),
        Absent("{block}.shift", 0, FOLD), Counter("block", "{block}.count"), TOP,
    ],
)  # fmt: skip
TOY = Architecture(
    "toy", "", layers, list, [], [SEPARATE, FUSED], [{"depth": n} for n in (1, 2, 3, 12)], {"width": 2, "classes": 2}
)
SETTINGS = st.fixed_dictionaries(
    {
        "depth": st.sampled_from([1, 2, 3, 12]),
        "width": st.integers(1, 4),
        "classes": st.integers(1, 5),
        "top": st.booleans(),
    }
)
SMALL = {"depth": 2, "width": 3, "classes": 5, "top": True}


def find(tensors, **choices):
    listing = Listing({name: value.shape for name, value in tensors.items()})
    return recognise(TOY, TOY.flavours, listing, Choices(**choices), "toy.pt")[0]


def ported(tensors, flavour):
    found = find(tensors)
    plan = Plan(found.model, retarget(found.model, flavour), lambda name: tensors[found.names[name]])
    return {name: plan.tensor(name) for name in plan.shapes()}, plan


@given(SETTINGS, st.integers(0, 99))
def test_a_round_trip_without_folds_is_bit_exact(settings, seed):
    fused = sample_tensors(Model(TOY, FUSED, settings), seed)
    separate, _ = ported(fused, SEPARATE)
    assert np.array_equal(separate["block_0/k"], fused["b0.qk"][settings["width"] :].T)
    back, plan = ported(separate, FUSED)
    same_bits({name: value for name, value in back.items() if "count" not in name}, fused)
    assert not plan.folds
    assert {step.source for step in plan.steps} - {None} == set(separate)
    assert {step.target for step in plan.steps} - {None} == set(back)


@given(SETTINGS, st.sampled_from(["", "module.", "net/module._orig_mod.", "a/b.c."]))
def test_size_parts_and_prefix_are_detected(settings, prefix):
    found = find({prefix + name: value for name, value in sample_tensors(Model(TOY, FUSED, settings)).items()})
    assert all(found.model.settings[key] == settings[key] for key in ("depth", "width", "top"))


def test_writing_folds_what_it_cannot_drop_and_else_refuses():
    separate = sample_tensors(Model(TOY, SEPARATE, SMALL))
    fused, plan = ported(separate, FUSED)
    assert np.allclose(fused["b1.mean"], separate["block_1/mean"] - separate["block_1/shift"])
    assert plan.folds == {"shift into mean": False}
    rigid = replace(FUSED, rules=[Absent("{block}.shift", 0) if isinstance(r, Absent) else r for r in FUSED.rules])
    with pytest.raises(PorterError, match="no place for block_0/shift"):
        ported(separate, rigid)


def test_wrappers_ema_copies_and_several_models():
    state = sample_tensors(Model(TOY, FUSED, SMALL))

    def under(*prefixes):
        return {prefix + name: value for prefix in prefixes for name, value in state.items()}

    training = under("model/", "ema/") | {"optimizer/state/0/step": np.ones(3), "best": np.ones(())}
    assert find(training).prefix == "model/"
    assert find(training, ema=True).prefix == "ema/"
    with pytest.raises(PorterError, match="prefix=teacher."):
        find(under("student.", "teacher."))
    assert find(under("student.", "teacher."), prefix="teacher").prefix == "teacher."
    with pytest.raises(PorterError, match="no EMA"):
        find(state, ema=True)
    with pytest.raises(PorterError, match="unused   head/w"):
        find(under("model/") | {"head/w": np.ones((2, 2))})
    with pytest.raises(PorterError, match="unused"):
        find(state | {"_orig_mod.b0.qk": state["b0.qk"]})
    assert "head.w" in find(state | {"head.w": np.ones(2)}, leave=("head.*",)).dropped


@given(st.lists(st.integers(1, 4), min_size=1, max_size=5), st.randoms())
def test_a_layout_is_its_transpose_and_runs_backwards(shape, random):
    order = random.sample(range(len(shape)), len(shape))
    layout = parse(f"{' '.join('abcde'[: len(shape)])} -> 1 {' '.join('abcde'[axis] for axis in order)}")
    values = np.arange(np.prod(shape)).reshape(shape)
    assert np.array_equal(layout.write(values, {}), values.transpose(order)[None])
    assert np.array_equal(layout.read(layout.write(values, {}), shape, {}), values)


def test_numbered_names_fold():
    assert names.brief([f"layer.{n}.conv{k}" for n in (0, 1, 2, 5) for k in (1, 2)]) == ["layer.{0..2,5}.conv{1..2}"]

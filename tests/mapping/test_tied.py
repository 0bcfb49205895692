"""The Tied rule, on a model whose head is its embedding."""

from dataclasses import replace

import ml_dtypes
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from helpers import same_bits
from porter.catalogue.registry import Registry
from porter.declare.model import Model
from porter.mapping.plan import Plan, PlanStep, retarget
from porter.mapping.recognise import Choices, recognise
from porter.mapping.sample import sample_model, sample_tensors
from porter.mapping.table import expand
from porter.plugin import Absent, Architecture, Flavour, Fold, Layer, Listing, Map, PorterError, Tied
from porter.testing import plugin_checks

pytestmark = pytest.mark.quick


def layers(settings):
    yield Layer("embed", "table", {"weight": ("words", "width"), "shift": ("width",)})
    yield Layer("head", "head", {"weight": ("words", "width"), "bias": ("words",)}, part="top")


def flavour(name, *rules, framework="torch"):
    rest = [Map("embed.shift", f"{name}.shift"), Map("head.bias", f"{name}.bias")]
    return Flavour(name, framework, "", [*rules, *rest], taps=list, _framework=Registry().frameworks.get(framework))


APART = flavour("apart", Map("embed.weight", "tokens"), Map("head.weight", "output", "v d -> d v"))
ONCE = flavour("once", Map("embed.weight", "table", "v d -> d v"), Tied("head.weight", "embed.weight"), framework="tf")
TWICE = flavour("twice", Tied("{head}.weight", "embed.weight", "lm_{head}"), Map("embed.weight", "wte"))
EITHER = flavour("either", Map("embed.weight", "in", "v d -> d v"), Tied("head.weight", "embed.weight", "out", "tied"))
FLAVOURS = [APART, ONCE, TWICE, EITHER]
TOY = Architecture("toy", "", layers, list, [], FLAVOURS, dimensions={"words": 5, "width": 3})
by_name = pytest.mark.parametrize("own", FLAVOURS, ids=lambda own: own.name)


def sample(own, seed=0, **settings):
    return sample_tensors(sample_model(TOY, own).changed(**settings), seed)


def find(tensors):
    return recognise(TOY, FLAVOURS, Listing({name: value.shape for name, value in tensors.items()}), Choices(), "f")[0]


def ported(tensors, target, **stated):
    found = find(tensors)
    source = found.model.changed(**stated)
    plan = Plan(source, retarget(source, target), lambda name: tensors[found.names[name]], found.names, found.dropped)
    return {name: plan.tensor(name) for name in plan.shapes()}, plan


@given(
    st.sampled_from(FLAVOURS), st.sampled_from(FLAVOURS), st.integers(1, 4), st.integers(1, 4), st.booleans(),
    st.integers(0, 99),
)  # fmt: skip
def test_a_round_trip_is_bit_exact_and_accounts_for_every_tensor(source, target, words, width, top, seed):
    start = sample(source, seed, words=words, width=width, top=top)
    moved, there = ported(start, target)
    returned, back = ported(moved, source)
    same_bits({name: returned[name] for name in start}, start)
    for plan, read, written in ((there, start, moved), (back, moved, returned)):
        assert {step.source for step in plan.steps} - {None} == set(read)
        assert sorted(step.target for step in plan.steps if step.target) == sorted(written)


@by_name
def test_the_kit_passes_tied_and_untied_flavours(own):
    plugin_checks.accounting(TOY, own)
    plugin_checks.round_trips(TOY, own)


def test_an_untied_target_gets_a_copy_in_its_own_layout():
    tensors = sample(TWICE)
    apart, plan = ported(tensors, APART)
    assert np.array_equal(apart["output"], tensors["wte"].T)
    assert PlanStep("tie", "wte", "output", "a copy of wte, v d -> d v") in plan.steps


def test_the_second_name_is_written_in_the_first_ones_dtype():
    tensors = {name: values.astype(ml_dtypes.bfloat16) for name, values in sample(APART).items()}
    twice, plan = ported(tensors, TWICE)
    assert plan.aliases == expand(plan.target).aliases == {"lm_head": "wte"}
    assert twice["lm_head"].tobytes() == twice["wte"].tobytes()
    assert plan.dtype("lm_head", {name: values.dtype for name, values in tensors.items()}) == ml_dtypes.bfloat16


@given(st.integers(0, 14))
def test_one_bit_of_difference_stops_reading_and_writing(position):
    def nudged(values):
        bits = values.copy().view(np.uint32)
        bits.flat[position] ^= 1
        return bits.view(np.float32)

    twice, apart = sample(TWICE), sample(APART)
    with pytest.raises(PorterError, match="twice ties lm_head to wte, but the file has other values"):
        ported(twice | {"lm_head": nudged(twice["wte"])}, APART)
    with pytest.raises(PorterError, match="once has one tensor for output and tokens, but their values differ"):
        ported(apart | {"output": nudged(apart["output"])}, ONCE)


def test_bits_are_compared_and_not_numbers():
    apart, nan, zero = sample(APART), np.full((5, 3), np.nan, np.float32), np.zeros((5, 3), np.float32)
    ported(apart | {"tokens": nan, "output": nan.T}, ONCE)
    ported(apart | {"tokens": zero, "output": zero.T.astype(np.float16)}, ONCE)
    with pytest.raises(PorterError, match="values differ"):
        ported(apart | {"tokens": zero, "output": -zero.T}, ONCE)


def test_a_second_name_must_have_the_shape_and_the_part():
    with pytest.raises(PorterError, match=r"lm_head is \(3, 5\), not \(5, 3\)"):
        find(sample(TWICE) | {"lm_head": np.ones((3, 5))})
    with pytest.raises(PorterError, match="unused   lm_head"):
        find(sample(TWICE, top=False) | {"lm_head": np.ones((5, 3))})


def test_a_fold_that_would_part_a_tie_is_refused():
    fold = Fold(("weight",), lambda roles, *_: {"weight": roles["weight"] + roles["shift"]})
    folding = replace(ONCE, rules=[*ONCE.rules[:2], Absent("embed.shift", 0, fold), ONCE.rules[-1]])
    with pytest.raises(PorterError, match="values differ"):
        ported(sample(TWICE), folding)


def test_the_file_says_whether_a_flavour_that_can_do_either_is_tied():
    tied = sample(EITHER)
    untied = tied | {"out": tied["in"] + 1}
    assert find(tied).model.settings["tied"] is True
    assert find(untied).model.settings["tied"] is False
    apart, _ = ported(untied, APART)
    assert np.array_equal(apart["output"], untied["out"])
    same_bits(ported(apart, EITHER)[0], untied)
    assert ported(sample(ONCE), EITHER)[1].target.settings["tied"] is True


def test_a_config_may_say_so_instead_but_not_against_the_file():
    tied = sample(EITHER)
    assert ported(tied | {"out": tied["in"]}, EITHER, tied=True)[1].aliases == {"out": "in"}
    with pytest.raises(PorterError, match="other values"):
        ported(tied | {"out": tied["in"] + 1}, APART, tied=True)
    with pytest.raises(PorterError, match="lacks out, which only a tied model may, but tied is false"):
        ported(tied, APART, tied=False)


def test_every_layer_of_a_kind_tied_to_the_first():
    shared = Flavour("shared", "torch", "", [Map("b0.w", "w"), Tied("{block}.w", "b0.w", "{block}.w")], taps=list)
    blocks = replace(TOY, layers=lambda _: [Layer(f"b{number}", "block", {"w": (2,)}) for number in range(3)])
    assert expand(Model(blocks, shared, {})).aliases == {"b1.w": "w", "b2.w": "w"}


@pytest.mark.parametrize(
    ("rules", "words"),
    [
        ([Tied("head.weight", "embed.wieght")], "embed.wieght, which has no Map"),
        ([Tied("head.weight", "embed.shift")], "another shape"),
        ([Tied("head.weight", "embed.weight", "wte")], "two rules for wte"),
        ([Tied("head.weight", "embed.weight"), Map("head.weight", "own")], "two rules for head.weight"),
        ([Tied("head.weight", "embed.weight", when="tied")], "no `stored` name"),
    ],
)
def test_a_faulty_tie_is_the_plugins_mistake(rules, words):
    with pytest.raises(PorterError, match=f"{words}.*Correct the plugin's rules"):
        expand(sample_model(TOY, flavour("bad", Map("embed.weight", "wte"), *rules)))


def test_a_piece_of_a_fused_tensor_has_no_second_name():
    fused = Map(("embed.weight",), "stack", "n v d -> (n v) d")
    with pytest.raises(PorterError, match="only a piece of stack"):
        expand(sample_model(TOY, flavour("bad", fused, Tied("head.weight", "embed.weight", "second"))))

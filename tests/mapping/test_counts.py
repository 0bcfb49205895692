"""Counts of repeated layers, read from the checkpoint."""

from dataclasses import replace

import pytest
from hypothesis import given
from hypothesis import strategies as st

from porter.catalogue.registry import Registry
from porter.mapping.recognise import Choices, recognise
from porter.mapping.sample import sample_model
from porter.mapping.table import expand
from porter.plugin import Architecture, Flavour, Layer, Listing, Map, PorterError
from porter.testing import plugin_checks

pytestmark = pytest.mark.quick


def layers(settings):
    yield Layer("stem", "end", {"w": ("width",)})
    for number in range(settings["down"]):
        # The second is larger than the others, which misleads a guess from the number of tensors.
        roles = "abcdef" if number == 1 else "a"
        yield Layer(f"down.{number}", "down", dict.fromkeys(roles, ("width",)))
    for number in range(settings["up"]):
        yield Layer(f"up.{number}", "up", dict.fromkeys("abg" if settings["gated"] else "ab", ("width",)))
    yield Layer("head", "end", {"w": ("width",)}, part="top")


def from_1(layer, settings):
    name, _, number = layer.name.partition(".")
    if name == "head":
        return f"last_{settings['up']}"
    return f"{name}_{int(number) + 1:02}" if number else name


RULES = [
    Map(f"{{{kind}}}.{role}", f"{{{kind}}}.{role}")
    for kind, roles in {"end": "w", "down": "abcdef", "up": "abg"}.items()
    for role in roles
]
PLAIN = Flavour("plain", "torch", "", RULES, taps=list)
ODD = replace(PLAIN, name="odd", names=from_1)
SIZES = [{"down": 2, "up": 12, "gated": gated} for gated in (False, True)]
TOY = Architecture("toy", "", layers, list, [], [PLAIN, ODD], SIZES, {"width": 2}, counts=("down", "up"))


def shapes(flavour=PLAIN, prefix="", architecture=TOY, **settings):
    model = sample_model(architecture, flavour).changed(**settings)
    return {prefix + name: row.shapes(model)[0] for name, row in expand(model).rows.items()}


def find(listed, architecture=TOY, **choices):
    return recognise(architecture, architecture.flavours, Listing(listed), Choices(**choices), "toy.pt")[0].model


def without(listed, *starts):
    return {name: shape for name, shape in listed.items() if not name.startswith(starts)}


@given(
    st.sampled_from([PLAIN, ODD]),
    st.sampled_from(["", "module.", "net/a."]),
    st.fixed_dictionaries(
        {"down": st.integers(1, 70), "up": st.integers(1, 70), "gated": st.booleans(), "top": st.booleans()}
    ),
)
def test_every_count_is_read(flavour, prefix, settings):
    found = find(shapes(flavour, prefix, **settings))
    assert found.flavour is flavour
    assert settings.items() <= found.settings.items()


@given(st.integers(2, 40), st.data())
def test_a_gap_is_named(up, data):
    gap = data.draw(st.integers(0, up - 2))
    with pytest.raises(PorterError, match=rf"(?s)missing  up\.{gap}\.a.*nothing of up\.{gap}, though it has later"):
        find(without(shapes(up=up), f"up.{gap}."))


def test_a_long_gap_is_one_line_and_half_a_layer_is_no_gap():
    with pytest.raises(PorterError, match=r"nothing of up\.\{3\.\.5\},"):
        find(without(shapes(up=9), "up.3.", "up.4.", "up.5."))
    with pytest.raises(PorterError, match=r"missing  up\.8\.b\nSee every"):
        find(without(shapes(up=9), "up.8.b"))


def test_a_far_layer_is_a_stray_that_no_wildcard_leaves():
    with pytest.raises(PorterError, match=r"(?s)unused   up\.999999999\.a.*inside the network"):
        find(shapes() | {"up.999999999.a": (2,)}, leave=("*",))


def test_each_model_in_a_file_has_its_own_counts():
    both = shapes(prefix="student.", down=1, up=1) | shapes(prefix="teacher.", up=30)
    assert [find(both, prefix=prefix).settings["up"] for prefix in ("student", "teacher")] == [1, 30]


def test_the_work_is_proportional_to_the_checkpoint():
    def work(count):
        made = []

        def watched(settings):
            made.append(settings["down"] + settings["up"])
            return layers(settings)

        watching = replace(TOY, layers=watched, flavours=[PLAIN], sizes=SIZES[:1], counts=("up",))
        assert find(shapes(up=count), watching).settings["up"] == count
        return sum(made) / count

    assert work(2000) <= work(50) < 20


def test_a_count_that_the_flavour_does_not_have_is_refused():
    limited = replace(TOY, flavours=[replace(PLAIN, has=lambda size: size["up"] <= 12)])
    assert find(shapes(up=5), limited).settings["up"] == 5
    with pytest.raises(PorterError, match=r"unused   up\.12\.a"):
        find(shapes(up=13), limited)


def test_without_counts_only_the_listed_sizes_are_taken():
    with pytest.raises(PorterError, match=r"unused   up\.12\.a"):
        find(shapes(up=13), replace(TOY, counts=()))


def test_the_kit_passes_it_and_a_count_needs_a_sample():
    plugin_checks.accounting(TOY, ODD)
    with pytest.raises(PorterError, match="counts depth, so each of its `sizes`"):
        sample_model(replace(TOY, counts=("depth",)), PLAIN)


@pytest.mark.parametrize("name", ["timm", "transformers"])
@pytest.mark.parametrize("depth", [1, 16, 48])
def test_vit_has_any_depth(name, depth):
    vit = Registry().architecture("vit")
    assert find(shapes(vit.choose(name)[0], architecture=vit, depth=depth), vit).settings["depth"] == depth

"""The entries that porter ships, and what their small references still catch."""

from contextlib import contextmanager

import numpy as np
import pytest

from helpers import shuffled
from porter.catalogue import zoos
from porter.catalogue.registry import Registry
from porter.jobs.port import output, zoo_source
from porter.jobs.port.lookup import reference
from porter.jobs.port.request import PortRequest
from porter.mapping.plan import retarget
from porter.proof.observation import Observation, sample
from porter.zoo import blame
from proof_kit import proven_plan

REGISTRY = Registry()
ENTRIES = {name: zoos.find(REGISTRY, name) for name in zoos.files(REGISTRY)}
SAMPLES = [name for name, entry in ENTRIES.items() if entry.kind == "sample"]


def test_every_flavour_is_in_an_entry_with_a_small_reference():
    flavours = {(one.name, flavour.name) for one in REGISTRY.architectures() for flavour in one.flavours}
    samples = [ENTRIES[name].fields for name in SAMPLES]
    covered = {(one.architecture, flavour) for one in samples for flavour in (one.flavour, *one.targets)}
    assert {pair for pair in covered if pair[1] != "onnx"} == flavours
    assert [name for name, entry in ENTRIES.items() if not entry.fields.verified] == ["s3fd-trained"]
    for entry in (one for one in ENTRIES.values() if one.fields.verified):
        assert entry.reference_file().stat().st_size < 1_000_000
        assert list(entry.fields.baselines) == entry.fields.targets


@pytest.mark.parametrize("name", SAMPLES)
def test_the_stored_baseline_is_what_porter_makes_today(name):
    """Or a library's drift would be blamed on the port. After a deliberate change, run `porter zoo update`."""
    source = zoo_source.open_entry(REGISTRY, ENTRIES[name])
    for target, baseline in ENTRIES[name].fields.baselines.items():
        out = output.choose(REGISTRY, source, PortRequest(to=target))
        made = blame.made(source, source.plan(retarget(source.model, out.flavour)), out.format)
        assert made == baseline.model_dump(exclude={"versions"}), target


@contextmanager
def proven(name, flavour):
    source = zoo_source.open_entry(REGISTRY, ENTRIES[name])
    plan = source.plan(retarget(source.model, source.model.architecture.choose(flavour)[0]))
    with proven_plan(plan, reference(REGISTRY, ENTRIES[name].reference_file(), [source.model])) as first_failing_tap:

        def first_failure(settings=None, **changes):
            tap = first_failing_tap(settings, {key: change(plan.tensor(key)) for key, change in changes.items()})
            return tap and tap.at

        assert first_failure() is None
        yield first_failure, plan


def transposed(kernel):
    return kernel.swapaxes(2, 3)


@pytest.mark.usefixtures("in_process")
def test_resnets_reference_catches_the_planted_faults():
    with proven("resnet-keras", "torchvision") as (first_failure, _):
        assert first_failure({"stride": "3x3"}).startswith("layer2.0")
        assert first_failure({"pool": "same"}) == "maxpool"
        assert first_failure({"epsilon": 1e-3}) == "bn1"
        assert first_failure(**{"layer3.4.conv2.weight": transposed}).startswith("layer3.4")


@pytest.mark.nightly
@pytest.mark.usefixtures("in_process")
def test_inceptions_reference_catches_the_planted_faults():
    with proven("inception_v3-keras", "torchvision") as (first_failure, plan):
        assert first_failure({"pool_padding": "counted"}).startswith("Mixed_5b.branch_pool")
        assert first_failure(**{"Mixed_6a.branch3x3.bn.weight": np.zeros_like}).startswith("Mixed_6a.branch3x3")
        one, other = "Mixed_6b.branch7x7_1.conv.weight", "Mixed_6b.branch7x7dbl_1.conv.weight"
        swapped = {one: lambda _: plan.tensor(other), other: lambda _: plan.tensor(one)}
        assert first_failure(**swapped).startswith("Mixed_6b.branch7x7_1")


@pytest.mark.parametrize("step", [16, pytest.param(1, marks=pytest.mark.nightly)])
@pytest.mark.usefixtures("in_process")
def test_s3fds_reference_catches_a_shuffled_tensor_at_its_layer(step):
    with proven("s3fd-deepfacelab", "face-alignment") as (first_failure, plan):
        for name in list(plan.shapes())[::step]:
            assert first_failure(**{name: shuffled}) == name.rpartition(".")[0]


def test_a_sample_hides_no_wrong_shape_and_no_nan():
    values = np.arange(4000, dtype=np.float32).reshape(2, 5, 20, 20)
    seen = Observation("p", "p", sample(values), drawn_from=values.shape)
    assert np.array_equal(*seen.beside(values))
    assert len({one.shape for one in seen.beside(values.reshape(2, 20, 20, 5))}) == 2
    assert 0 not in seen.values
    values[0, 0, 0, 0] = np.nan
    assert np.isnan(seen.beside(values)[1]).all()

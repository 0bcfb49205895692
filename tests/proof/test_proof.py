"""Outputs decide, slice by slice, against noise; and the proof looks for what the given inputs miss."""

import copy
import math

import keras
import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from hypothesis.extra import numpy as arrays
from torch import nn

import porter
from nets import Net, normal, twin
from porter.declare.inputs.batch import Batch
from porter.frameworks.torch.runner import TorchRunner
from porter.proof.contract import OutputContract
from porter.proof.driver import prove
from porter.proof.hunt.blank import is_blank
from porter.proof.recording import Recording
from porter.proof.traced import OutputComparison, TracedModel, TracedSource
from porter.running.nudging import nudged
from porter.verdict.noise import with_noise
from porter.verdict.pair import Pair
from porter.verdict.standard import WithinNoise

pytestmark = pytest.mark.quick


def mlp(after=lambda values: values):
    torch.manual_seed(0)
    return Net(lambda net, x: after(net.head(net.body(x).relu())), body=nn.Linear(6, 16), head=nn.Linear(16, 5))


def only_derived(report):
    return report.passed is False and "differ on a derived one" in report.notes[0]


@given(arrays.arrays(st.sampled_from([np.float32, np.float64]), arrays.array_shapes(min_dims=0)))
def test_a_nudge_is_one_unit_in_the_last_place_and_spares_whole_numbers(values):
    moved = nudged(np.random.default_rng(0), values)
    exact = ~np.isfinite(values) | (values == np.rint(values))
    assert np.array_equal(moved[exact], values[exact], equal_nan=True)
    assert (moved[~exact] != values[~exact]).all()
    assert (np.nextafter(values[~exact], moved[~exact]) == moved[~exact]).all()


class TestSlices:
    @pytest.mark.parametrize("banned", [-1e9, -math.inf])
    def test_banned_logits_hide_no_fault_and_raise_no_alarm(self, banned):
        source = mlp(lambda logits: logits.index_fill(1, torch.tensor([0]), banned))
        target = twin(source)
        assert porter.compare(source, target, normal(4, 6))
        target.head.bias.data[3] += 1e-3
        report = porter.compare(source, target, normal(4, 6))
        assert not report.passed and report.cause.kind != "non-finite"

    def test_a_fault_below_the_old_tolerance_fails_unless_that_is_stated(self):
        source, target = mlp(), mlp(lambda logits: logits * (1 + 5e-5))
        report = porter.compare(source, target, normal(4, 6))
        assert not report.passed and report.worst.noise_ratio > 60
        assert porter.compare(source, target, normal(4, 6), tolerance=1e-4)

    def test_a_rare_class_is_judged_by_its_logarithm(self):
        def classify(shift):
            def run(x):
                logits = np.concatenate([x, x[:, :1] - 30 + shift], 1).astype(np.float64)
                return np.exp(logits) / np.exp(logits).sum(1, keepdims=True)

            return run

        assert not porter.compare(classify(0), classify(1e-3), normal(4, 6), only_given_inputs=True)

    def test_python_numbers_and_labels_are_outputs(self):
        def labelled(names):
            return mlp(lambda logits: {"logits": logits, "names": [names[best] for best in logits.argmax(1)]})

        assert porter.compare(labelled("abcde"), labelled("abcde"), normal(4, 6))
        assert porter.compare(labelled("abcde"), labelled("bcdef"), normal(4, 6)).first_divergence == "names"
        with_loss = [mlp(lambda logits, k=k: (logits, k * logits.sum().item())) for k in (1, 2)]
        assert porter.compare(*with_loss, normal(4, 6)).first_divergence == "output 1"

    def test_outputs_can_be_chosen(self):
        source, target = (mlp(lambda logits, k=k: {"logits": logits, "extra": logits * k}) for k in (1, 2))
        assert porter.compare(source, target, normal(4, 6), outputs=["logits"])
        assert not porter.compare(source, target, normal(4, 6), outputs=["extra"])
        with pytest.raises(porter.PorterError, match="no output 'scores'.*logits"):
            porter.compare(source, target, normal(4, 6), outputs=["scores"])


class TestNoise:
    @staticmethod
    def chain(depth, scale=1.0):
        """Each layer amplifies rounding. A scale that the next step undoes only changes that rounding."""
        torch.manual_seed(0)
        layers = nn.ModuleList(nn.Linear(48, 48, bias=False) for _ in range(depth))
        for layer in layers:
            nn.init.orthogonal_(layer.weight, 2.0)

        def run(net, x):
            for layer in net.layers:
                x = (layer(x * scale) / scale).tanh()
            return x

        return Net(run, layers=layers)

    def test_a_deep_port_is_excused_by_its_noise_and_its_fault_is_not(self):
        source, target = self.chain(35), self.chain(35, 3.0)
        report = porter.compare(source, target, normal(4, 48))
        assert report.passed and any(probe.noise_ratio for probe in report.probes)
        target.layers[0].weight.data *= 1.001
        assert porter.compare(source, target, normal(4, 48)).first_divergence == "layers.0"

    def test_chaos_is_settled_in_float64_or_is_inconclusive(self):
        source, target = self.chain(100), self.chain(100, 3.0)
        report = porter.compare(source, target, normal(4, 48))
        assert report.passed and "float64" in report.notes[-1]
        with torch.no_grad():
            report = porter.compare(source, lambda x: target(torch.as_tensor(x)), normal(4, 48))
        assert (report.passed, report.cause.kind) == (False, "inconclusive")
        assert str(report).startswith("Inconclusive")

    def test_randomness_is_no_excuse(self):
        generator = np.random.default_rng(0)
        report = porter.compare(np.tanh, lambda x: np.tanh(x) + 3e-4 * generator.normal(size=x.shape), normal(4, 6))
        assert not report.passed

    def test_sampling_is_seeded_and_the_users_generator_is_left_alone(self):
        source = mlp(lambda mean: mean + torch.randn_like(mean))
        before = torch.get_rng_state()
        assert porter.compare(source, twin(source), normal(4, 6))
        assert torch.equal(before, torch.get_rng_state())
        other_generator = mlp(lambda mean: mean + torch.tensor(np.random.normal(size=mean.shape)).float())
        assert porter.compare(source, other_generator, normal(4, 6)).cause.kind == "inconclusive"

    def test_bfloat16_is_widened_so_that_a_small_fault_shows(self):
        source, target = mlp().bfloat16(), mlp(lambda logits: logits * 1.001).bfloat16()
        before = copy.deepcopy(source.state_dict())
        assert not porter.compare(source, target, normal(4, 6))
        assert porter.compare(source, twin(source), normal(4, 6))
        assert all(
            torch.equal(values, before[name]) and values.dtype == torch.bfloat16
            for name, values in source.state_dict().items()
        )

    @pytest.mark.parametrize("policy", ["float16", "mixed_float16"])
    def test_keras_is_widened_too(self, policy):
        source = keras.Sequential([keras.Input((6,)), keras.layers.Dense(5, dtype=policy)])
        target = nn.Linear(6, 5, bias=False)
        target.weight.data = torch.tensor(source.get_weights()[0].T).float()
        assert porter.compare(source, target, normal(4, 6))
        assert source(normal(4, 6)).dtype == "float16"

    def test_16_bits_that_cannot_be_widened_are_inconclusive(self):
        def rounded(scale):
            return lambda x: np.tanh(x.astype(np.float16) * np.float16(scale)) / np.float16(scale)

        report = porter.compare(rounded(1), rounded(1.002), normal(4, 6))
        assert (report.passed, report.cause.kind) == (False, "inconclusive")

    def test_the_run_without_hooks_decides(self):
        source = mlp()
        target = twin(source, lambda net, x: source.run(net, x) * (1 if net.head._forward_hooks else 2))
        assert not porter.compare(source, target, normal(4, 6), only_given_inputs=True)

    def test_a_compiled_module(self):
        source = nn.Sequential(nn.Linear(6, 5), nn.Tanh()).eval()
        assert porter.compare(source, torch.compile(copy.deepcopy(source), backend="eager"), normal(4, 6))


class TestDerivedInputs:
    @pytest.mark.parametrize(
        ("dormant", "shape"),
        [
            pytest.param(lambda x: np.clip(x, -6, 6), (4, 6), id="larger"),
            pytest.param(lambda x: np.where(x == 0, 1, x), (4, 6), id="zeroed"),
            pytest.param(lambda x: x * (np.arange(x.shape[1]) < 8), (4, 6), id="longer"),
            pytest.param(np.squeeze, (4, 6), id="one"),
            pytest.param(lambda x: x[:1].repeat(len(x), 0), (1, 6), id="two"),
        ],
    )
    def test_each_wakes_a_fault(self, dormant, shape):
        assert only_derived(porter.compare(lambda x: x, dormant, normal(*shape)))
        assert porter.compare(lambda x: x, dormant, normal(*shape), only_given_inputs=True)

    @pytest.mark.parametrize("side", [None, 9])
    def test_another_size_is_tried_if_the_source_is_made_for_any(self, side):
        source = keras.Sequential([keras.Input((side, side, 3)), keras.layers.MaxPooling2D(3, 2, "same")])
        report = porter.compare(source, nn.MaxPool2d(3, 2, 1), normal(2, 9, 9, 3))
        assert report.passed if side else only_derived(report)

    def test_a_mask_that_is_ignored(self):
        def pooled(x, mask):
            return (x * mask).sum(1) / mask.sum(1)

        assert only_derived(porter.compare(pooled, lambda x, _: x.mean(1), (normal(3, 6), np.ones((3, 6), int))))

    def test_a_scalar_may_stand_beside_a_sequence(self):
        report = porter.compare(lambda x, t: x * t, lambda x, t: t * x, (normal(3, 6), np.array(2, "float32")))
        assert report.passed and any("longer" in case for case in report.derived)

    def test_what_a_derived_mask_hides_is_not_compared(self):
        inputs = (np.arange(1, 19).reshape(3, 6), np.ones((3, 6), int))
        assert porter.compare(lambda ids, mask: np.cos(ids) * mask, lambda ids, _: np.cos(ids), inputs)

    def test_only_what_the_source_accepts_is_tried(self):
        def bounded(x):
            assert x.shape == (4, 6) and abs(x).max() < 4
            return x

        assert porter.compare(bounded, lambda x: np.clip(x, -4, 4).reshape(4, 6), normal(4, 6))

    def test_a_target_that_takes_one_size_is_noted(self):
        report = porter.compare(lambda x: x, lambda x: x.reshape(3, 7), normal(3, 7))
        assert report.passed and "Only the source runs on a batch of one" in report.notes[-1]

    def test_a_state_that_is_kept(self):
        def remembering(net, x):
            net.total = x if net.total is None else net.total + x
            return net.layer(net.total)

        source = Net(lambda net, x: net.layer(x), layer=nn.Linear(6, 5), total=None)
        target = twin(source, remembering)
        assert porter.compare(source, target, normal(4, 6)).cause.kind == "recurrence"
        assert target.total is None
        assert porter.compare(target, twin(target), normal(4, 6))

    def test_blank_inputs_are_never_enough(self):
        source = Net(lambda net, x: net.conv(x), conv=nn.Conv2d(3, 4, 3))
        target = twin(source)
        black = np.zeros((2, 3, 8, 8), np.float32)
        assert porter.compare(source, target, black)
        assert porter.compare(source, target, black, only_given_inputs=True).cause.kind == "inconclusive"
        target.conv.weight.data = target.conv.weight.data.flip(1)
        grey = normal(2, 1, 8, 8).repeat(3, 1)
        assert only_derived(porter.compare(source, target, grey))

    def test_a_black_image_beside_a_varied_input(self):
        inputs = (np.zeros((2, 4, 4, 3), np.float32), normal(2, 1, 1, 1))
        assert only_derived(porter.compare(lambda x, y: x + y, lambda x, y: x[..., ::-1] + y, inputs))

    def test_grey_stays_blank_once_it_is_normalised(self):
        grey = normal(2, 8, 8, 1) * np.float32([1, 2, 3]) - np.float32([3, 2, 1])
        assert is_blank(Batch("", grey)) and not is_blank(Batch("", normal(2, 8, 8, 3)))


class TestUnreachedWeights:
    @pytest.mark.parametrize("only_given_inputs", [False, True])
    def test_embedding_rows(self, only_given_inputs):
        source = Net(lambda net, ids: net.table(ids), table=nn.Embedding(20, 4))
        target = twin(source)
        target.table.weight.data[18:] = 0
        report = porter.compare(source, target, np.arange(1, 13).reshape(2, 6), only_given_inputs=only_given_inputs)
        assert (report.first_divergence, report.cause.kind) == ("table", "weights-differ")

    def test_a_feature_that_is_always_zero(self):
        source, inputs = mlp(), normal(4, 6)
        target = twin(source)
        inputs[:, 2] = target.body.weight.data[:, 2] = 0
        assert "input channels 2" in porter.compare(source, target, inputs).cause.message

    @pytest.mark.parametrize("name", ["experts", "others"])
    def test_an_expert_that_never_runs(self, name):
        experts = nn.ModuleList(nn.Linear(6, 5) for _ in range(3))
        source = Net(lambda net, x: net.experts[0](x), experts=experts)
        target = Net(lambda net, x: getattr(net, name)[0](x), **{name: copy.deepcopy(experts)})
        assert porter.compare(source, target, normal(4, 6)).unproven
        assert porter.compare(source, target, normal(4, 6))
        getattr(target, name)[2].reset_parameters()
        assert porter.compare(source, target, normal(4, 6)).first_divergence == f"{name}.2"

    def test_an_argmax_swallows_a_lost_bias_but_not_a_temperature(self):
        source = mlp(lambda logits: logits.argmax(1))
        source.head.weight.data *= 20
        inputs, cooler, unbiased = normal(6, 6) * 4, twin(source), twin(source)
        for tensor in cooler.head.parameters():
            tensor.data *= 2
        assert porter.compare(source, cooler, inputs)
        unbiased.head.bias.data[source.head(source.body(torch.tensor(inputs)).relu()).mean(0).argmin()] -= 5
        assert torch.equal(*(model(torch.tensor(inputs)) for model in (source, unbiased)))
        assert porter.compare(source, unbiased, inputs, only_given_inputs=True).first_divergence == "head"

    def test_layers_in_another_basis_are_no_fault(self):
        source = Net(lambda net, x: net.up(net.down(x)), down=nn.Linear(6, 4, bias=False), up=nn.Linear(4, 5))
        target, rotation = twin(source), torch.linalg.qr(torch.tensor(normal(4, 4)))[0]
        target.down.weight.data, target.up.weight.data = rotation @ source.down.weight, source.up.weight @ rotation.T
        report = porter.compare(source, target, normal(4, 6))
        assert report.passed and all(probe.passed for probe in report.probes)
        assert any("down" in note for note in report.notes)


def test_a_scatter_that_overwrites_is_woken_by_a_repeated_index():
    def scatter(method):
        return Net(lambda _, rows, where: getattr(torch.zeros_like(rows), method)(0, where, rows))

    inputs = (normal(5, 3), np.array([4, 0, 1, 2, 3]))
    assert porter.compare(scatter("index_add"), scatter("index_add"), inputs)
    assert only_derived(porter.compare(scatter("index_add"), scatter("index_copy"), inputs))


@pytest.mark.parametrize(("rounds", "passed"), [(1, False), (40, True)])
def test_a_derived_input_on_which_the_source_is_chaotic_shows_nothing(rounds, passed):
    class Stirred(nn.Module):
        """Large inputs are stirred, and the result is rounded to its sign."""

        def __init__(self, sign):
            super().__init__()
            torch.manual_seed(0)
            self.last, self.sign = nn.Linear(8, 8), sign

        def forward(self, x):
            if x.abs().max() < 2:
                return self.last(x)
            for _ in range(rounds):
                x = 3 * torch.sin(3 * x)
            return self.sign * (self.last(x).abs().sum(1, keepdim=True) + x.new_ones(x.shape)).sign()

    x = np.random.default_rng(0).uniform(-1, 1, (3, 8)).astype(np.float32)
    assert porter.compare(Stirred(1), Stirred(-1), x).passed is passed


@pytest.mark.parametrize(("error", "passes"), [(2e-5, True), (9e-5, False)])
def test_a_recording_gets_as_many_runs_for_its_noise_as_a_live_source(error, passes):
    actual = np.linspace(1, 2, 20, dtype=np.float32).reshape(2, 10) + np.float32(1e-3)
    pair = Pair("output", "", "", actual + np.float32(error), actual, output=True)

    def rerun(seed):
        """In the first two runs, it hardly moves."""
        return {pair.key: actual + np.float32(3e-6 if seed > 2 else 3e-7)}

    (measured,) = with_noise([pair], WithinNoise(), source=None, target=rerun)
    assert WithinNoise().judge(measured).passed == passes


def test_a_fault_beside_sampling_is_still_a_fault():
    torch.manual_seed(0)
    source = Net(
        lambda net, x: net.decoder(net.encoder(x) + torch.randn(len(x), 4)),
        encoder=nn.Linear(6, 4),
        decoder=nn.Linear(4, 5),
    )
    for layer in ("encoder", "decoder"):
        target = twin(source)
        getattr(target, layer).reset_parameters()
        assert porter.compare(source, target, normal(4, 6)).first_divergence == layer


def test_an_input_that_the_source_rejects_is_listed():
    torch.manual_seed(0)
    model = nn.Sequential(nn.Embedding(9, 4), nn.Flatten(), nn.Linear(24, 3))
    report = porter.compare(model, model, np.arange(12).reshape(2, 6) % 9)
    assert report.passed and report.skipped == ["a longer input, of 25 steps (the source rejects it)"]
    assert "the source rejects it" in str(report)


@pytest.mark.parametrize("recorded_side", ["source", "target"])
@pytest.mark.parametrize(("scale", "passes"), [(1, True), (1.001, False)])
def test_a_recording_serves_on_either_side(recorded_side, scale, passes):
    """The recording rounds otherwise, so the live side must be nudged to excuse it."""
    batch, live = Batch("input", normal(4, 48)), TorchRunner(TestNoise.chain(35))
    other = TestNoise.chain(35, 3.0)
    other.layers[0].weight.data *= scale
    recording = Recording([(batch, TorchRunner(other).trace(batch.inputs, inner=False))])
    sides = (recording, TracedModel(live, "target"))
    if recorded_side == "target":
        sides = (TracedSource(live, lambda: iter([batch])), recording)
    with prove(OutputComparison(*sides, OutputContract(), 1e-4), WithinNoise()) as proof:
        report = proof.report()
    assert report.passed is passes and report.worst.noise_ratio and not report.derived

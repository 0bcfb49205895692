"""A run in steps is set beside a whole pass, and an edit is advised only if it is the right one."""

import pytest
import torch
from torch import nn

import porter
from nets import Net
from stepping import Decoder, changed, normal, words


@pytest.fixture(autouse=True)
def seeded():
    torch.manual_seed(0)


def cause_of(source, target, inputs):
    report = porter.compare(source, target, inputs, only_given_inputs=True)
    assert report.passed is False and not report.notes, report
    return report.first_divergence, report.cause.kind, report.cause.message


@pytest.mark.parametrize("stride", [1, 4])
def test_right_steps_pass_with_their_layers_compared_and_no_note(stride):
    report = porter.compare(Decoder(), changed(Decoder(), stride=stride), words(2, 10), only_given_inputs=True)
    assert report.passed and not report.notes
    assert {"attention.o", "head"} <= {probe.name for probe in report.probes}


@pytest.mark.parametrize("stride", [1, 4])
@pytest.mark.parametrize(
    ("fault", "at", "kind", "says"),
    [
        ({"restarts": True}, "attention.o", "positions", "Count each step's positions on"),
        ({"top_left": True}, "attention.o", "attention", "aligns its causal mask with the first key"),
        ({"kept": 3}, "attention.o", "attention", "keys in its cache"),
        ({"rotates_again": True}, "attention.o", "attention", "changes the keys in its cache"),
        ({"scale": 0.5}, "attention.o", "attention", "scales the scores by 0.5"),
        ({"activation": nn.ReLU()}, "activation", "activation", "GELU"),
    ],
)
def test_a_fault_in_a_decoder_that_steps(stride, fault, at, kind, says):
    found = cause_of(Decoder(), changed(Decoder(), stride=stride, **fault), words(2, 10))
    assert found[:2] == (at, kind) and says in found[2], found


def test_wrong_weights_in_a_decoder_that_steps():
    target = changed(Decoder(), stride=2)
    target.attention.o.weight.data = target.attention.o.weight.data.T.clone()
    assert cause_of(Decoder(), target, words(2, 10))[:2] == ("attention.o", "weights-permuted")


def test_the_source_may_be_the_one_that_steps():
    found = cause_of(changed(Decoder(), stride=2), changed(Decoder(), scale=0.5), words(2, 10))
    assert found[:2] == ("attention.o", "attention")


def in_chunks(net, x):
    return torch.cat([net.run_part(net, part) for part in x.split(8, net.axis)], net.axis)


@pytest.mark.parametrize(
    ("layer", "run", "axis", "shape", "kind"),
    [
        (lambda: nn.Conv1d(2, 3, 3, padding=1), lambda net, x: net.layer(x), 2, (2, 2, 24), "padding"),
        (lambda: nn.GRU(2, 3, batch_first=True), lambda net, x: net.layer(x)[0], 1, (2, 24, 2), "recurrence"),
    ],
)
def test_chunks_that_get_nothing_from_their_neighbours(layer, run, axis, shape, kind):
    source = Net(run, layer=layer(), run_part=run, axis=axis)
    at, found, message = cause_of(source, changed(source, run=in_chunks), normal(*shape))
    assert (at, found) == ("layer", kind) and "3 chunks" in message


def block(run):
    return Net(run, first=nn.Linear(6, 6), norm=nn.LayerNorm(6), head=nn.Linear(6, 3))


def test_an_extra_step_is_removed_before_that_is_advised():
    source = block(lambda net, x: net.head(net.first(x)))
    target = changed(source, run=lambda net, x: net.head(net.first(x).cumsum(1)))
    assert cause_of(source, target, normal(4, 6))[2].endswith("Remove that step. Then the outputs agree.")
    target.head.bias.data += 1
    assert "Remove that step" not in cause_of(source, target, normal(4, 6))[2]


def test_the_same_step_in_another_place_is_not_called_extra():
    source = block(lambda net, x: net.head(net.norm(net.first(x)).cumsum(1)))
    target = changed(source, run=lambda net, x: net.head(net.norm(net.first(x).cumsum(1))))
    assert "same steps in another order" in cause_of(source, target, normal(4, 6))[2]


def test_a_scale_outside_the_module_is_not_advised_twice():
    class Scaled(nn.Embedding):
        def forward(self, ids):
            return super().forward(ids) * 6.9282

    source = Net(lambda net, ids: net.head(net.table(ids)), table=Scaled(40, 6), head=nn.Linear(6, 3))
    plain = nn.Embedding.from_pretrained(source.table.weight.clone())
    target = changed(source, run=lambda net, ids: net.head(net.table(ids) * 6.9375), table=plain)
    message = cause_of(source, target, words(2, 5))[2]
    assert "6.9282" in message and "6.9375" in message and "Add that step" not in message


def test_a_step_that_did_not_act_in_the_source_is_not_called_extra():
    source = block(lambda net, x: net.head(net.first(x).clamp(min=-60.0)))
    target = changed(source, run=lambda net, x: net.head(net.first(x).clamp(min=-0.06)))
    assert "Remove" not in cause_of(source, target, normal(4, 6))[2]


def test_a_parameter_that_is_never_read_is_named():
    source = block(lambda net, x: net.head(torch.logaddexp(net.first(x), net.floor)))
    source.floor = nn.Parameter(torch.randn(6))
    message = cause_of(source, changed(source, run=lambda net, x: net.head(net.first(x))), normal(4, 6))[2]
    assert "holds the same values in floor, and never reads them" in message


def test_frequencies_that_are_spread_over_one_step_less():
    def clock(steps):
        return lambda net, t: net.head((t * torch.exp(-9.2 * torch.arange(6) / steps)).sin())

    source = block(clock(6))
    assert "Divide their exponent by 6" in cause_of(source, changed(source, run=clock(5)), normal(4, 1) * 100)[2]


def test_scales_on_the_wrong_axis_of_a_matrix():
    source = block(lambda net, x: net.head(net.first(x)))
    target, scales = changed(source), torch.linspace(0.5, 2, 6)
    target.first.weight.data *= scales / scales[:, None]
    assert "on the wrong axis" in cause_of(source, target, normal(4, 6))[2]

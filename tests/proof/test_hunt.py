"""The hunt wakes what the given inputs leave asleep, tries only real inputs, and says what it could not reach."""

import copy

import numpy as np
import pytest
import torch
import transformers
from hypothesis import given
from hypothesis import strategies as st
from torch import nn
from torch.nn import functional

import porter
from nets import Net
from porter.declare.inputs.batch import Batch
from porter.proof.hunt import timeline
from porter.proof.hunt.anatomy import Anatomy
from stepping import WORDS, Decoder, Encoder, changed, exported, normal, words

pytestmark = pytest.mark.filterwarnings("ignore")


@pytest.fixture(autouse=True)
def seeded():
    torch.manual_seed(0)


def woken(source, target, inputs, **options):
    """Compare a pair that agrees on the given inputs, and must differ on a derived one."""
    assert porter.compare(source, target, inputs, only_given_inputs=True)
    report = porter.compare(source, target, inputs, **options)
    assert report.passed is False and not report.is_inconclusive, report
    return report


class TestLengths:
    @pytest.mark.parametrize("window", [100, 700])
    def test_a_window_far_past_the_input_is_reached(self, window):
        source = changed(Decoder(), sliding_window=window)
        report = woken(source, changed(source, sliding_window=None), words(2, 6))
        assert report.cause.kind == "attention" and f"window of {window}" in report.cause.message

    def test_a_limit_that_only_a_comparison_holds_is_reached(self):
        source = Decoder()
        target = exported(changed(source, sliding_window=1501), words(2, 6), {0: "n", 1: "length"})
        woken(source, target, words(2, 6))

    def test_a_number_in_the_users_code_is_passed(self):
        def forgetful(net, x):
            return net.layer(x[:, -1600:].mean(1))

        source = Net(lambda net, x: net.layer(x.mean(1)), layer=nn.Linear(3, 2))
        woken(source, changed(source, run=forgetful), normal(2, 6, 3))

    def test_a_switch_that_is_one_step_early_shows_at_the_limit_itself(self):
        source = Net(lambda net, x: net.layer(x) * (1 + (x.shape[1] > net.max_len)), layer=nn.Linear(3, 2), max_len=70)
        target = changed(source, run=lambda net, x: net.layer(x) * (1 + (x.shape[1] >= net.max_len)))
        assert "of 70 steps" in str(woken(source, target, normal(2, 6, 3)))

    def test_a_limit_beyond_the_budget_is_listed_with_the_budget_that_reaches_it(self):
        source = changed(Decoder(), sliding_window=700)
        report = porter.compare(source, source, words(2, 6), budget=0.02)
        assert report.passed and "700 steps (sliding_window); --budget 1 would" in report.asleep[0]
        assert report.asleep[0] in str(report)
        assert not porter.compare(source, source, words(2, 6)).asleep

    def test_windows_that_differ_beyond_the_budget_are_no_pass(self):
        source = changed(Decoder(), sliding_window=100_000)
        report = porter.compare(source, changed(source, sliding_window=200_000), words(2, 6))
        assert report.is_inconclusive and "100,000" in report.cause.message

    def test_a_difference_too_large_to_trace_is_named_by_its_position(self, monkeypatch):
        monkeypatch.setattr("porter.proof.hunt.budget._MOST_TRACED", 1 << 16)
        source = changed(Decoder(), sliding_window=300)
        report = woken(source, changed(source, sliding_window=None), words(2, 6))
        assert report.cause.kind == "length" and "up to position 299" in report.cause.message

    @pytest.mark.parametrize("budget", [0, -1, float("inf"), float("nan")])
    def test_a_budget_must_be_a_number_above_zero(self, budget):
        with pytest.raises(porter.PorterError, match="the budget must be"):
            porter.compare(Decoder(), Decoder(), words(2, 6), budget=budget)


class TestFreeAxes:
    @staticmethod
    def pooled(run):
        return Net(run, conv=nn.Conv2d(3, 4, 3, padding=1))

    def test_a_size_that_an_export_has_kept(self):
        source, images = self.pooled(lambda net, x: net.conv(x).sum((2, 3)) / int(x[0, 0].numel())), normal(2, 3, 8, 8)
        woken(source, exported(source, images, {0: "n", 2: "h", 3: "w"}), images)
        assert porter.compare(source, exported(source, images, {0: "n"}), images)

    def test_height_and_width_that_are_mixed_up_on_square_images(self):
        source = self.pooled(lambda net, x: net.conv(x).sum((2, 3)) / x.shape[2])
        woken(source, changed(source, run=lambda net, x: net.conv(x).sum((2, 3)) / x.shape[3]), normal(2, 3, 8, 8))

    def test_a_file_that_fails_on_a_size_that_it_declares(self):
        source, images = (
            self.pooled(lambda net, x: net.conv(x).reshape(-1, int(4 * x[0, 0].numel()))),
            normal(1, 3, 8, 8),
        )
        report = woken(source, exported(source, images, {2: "h", 3: "w"}), images)
        assert (report.cause.kind, report.first_divergence) == ("does-not-run", "/Reshape")

    def test_two_axes_of_one_name_promise_only_squares(self):
        source, images = (
            self.pooled(lambda net, x: (net.conv(x) + x[:, :1].transpose(2, 3)).mean((2, 3))),
            normal(2, 3, 8, 8),
        )
        lenient = changed(source, run=lambda net, x: net.conv(x).mean((2, 3)) + x[:, :1].mean((2, 3)))
        assert porter.compare(lenient, exported(source, images, {0: "n", 2: "side", 3: "side"}), images)
        assert not porter.compare(lenient, exported(source, images, {0: "n", 2: "h", 3: "w"}), images)


class TestValues:
    @staticmethod
    def gated(limit):
        def run(net, ids):
            hidden = net.up(net.norm(net.table(ids)))
            return net.down(hidden.clamp(max=net.limit) if net.limit else hidden)

        parts = {
            "table": nn.Embedding(WORDS, 8),
            "norm": nn.LayerNorm(8),
            "up": nn.Linear(8, 8),
            "down": nn.Linear(8, 3),
        }
        return Net(run, limit=limit, **parts)

    def test_a_clamp_that_no_input_reaches_is_driven(self):
        source = self.gated(7.0)
        report = woken(source, changed(source, limit=None), words(2, 6))
        assert "the output of up times" in str(report) and "clamp(max=7.0)" in report.cause.message
        assert "Add that step. Without it, the source gives the target's outputs." in report.cause.message

    def test_a_safeguard_far_from_any_value_is_listed(self):
        source = self.gated(6e4)
        report = porter.compare(source, changed(source, limit=None), words(2, 6))
        assert report.passed and any("the source's clamp" in line and "60000" in line for line in report.asleep)

    def test_whole_numbers_get_fractions(self):
        source = Net(lambda net, x: net.layer(x / 1024), layer=nn.Linear(1, 2))
        target = changed(source, run=lambda net, x: net.layer((x * 1000).round().div(1000).trunc() / 1024))
        woken(source, target, np.float32([[981], [301]]))

    def test_probabilities_are_not_scaled(self):
        source = Net(lambda net, x: net.layer(x) + 1, layer=nn.Linear(6, 2))
        target = changed(source, run=lambda net, x: net.layer(x) + x.sum(-1, keepdim=True))
        assert porter.compare(source, target, torch.tensor(normal(4, 6)).softmax(-1).numpy())
        assert not porter.compare(source, target, np.abs(normal(4, 6)))

    def test_an_id_that_only_one_model_looks_for_is_put_into_the_text(self):
        source = Net(lambda net, ids: net.table(ids), table=nn.Embedding(4000, 4), eos_token_id=3209)
        target = changed(source, run=lambda net, ids: net.table(ids) * (ids != net.eos_token_id)[..., None])
        assert "the id 3209 inside the text" in str(woken(source, target, words(2, 6)))

    def test_a_statistic_over_the_whole_batch(self):
        source = Net(lambda net, x: net.layer(torch.maximum(x, x.amax(1, keepdim=True) - 8)), layer=nn.Linear(6, 2))
        target = changed(source, run=lambda net, x: net.layer(torch.maximum(x, x.amax((0, 1), keepdim=True) - 8)))
        woken(source, target, np.abs(normal(2, 6)) + 2)

    @pytest.mark.parametrize(
        "fault", [lambda x: x.clamp(max=6), lambda x: x + (x == 0), lambda x: x + (x.std(1, keepdim=True) < 0.01)]
    )
    @pytest.mark.parametrize("takes_any_batch", [True, False])
    def test_a_costly_model_gets_the_same_values_in_fewer_runs(self, fault, takes_any_batch, monkeypatch):
        monkeypatch.setattr("porter.proof.hunt.budget._CHEAP", 0)
        source = Net(lambda net, x: net.layer(x if takes_any_batch else x.view(2, 6)), layer=nn.Linear(6, 2))
        target = changed(source, run=lambda net, x: net.layer(fault(x)))
        report = woken(source, target, normal(2, 6) + np.float32([[0], [2]]))
        assert ("zeroed, louder and quieter" in str(report)) == takes_any_batch

    def test_a_table_that_lacks_the_last_rows(self):
        source = Net(lambda net, ids: net.table(ids), table=nn.Embedding(WORDS, 4))
        target = changed(source, table=nn.Embedding.from_pretrained(source.table.weight[:-2]))
        assert woken(source, target, words(2, 6)).cause.kind == "does-not-run"
        source.table.weight.data[-2:] = 0
        assert porter.compare(source, target, words(2, 6))

    @staticmethod
    def mixture():
        class Experts(nn.Module):
            def __init__(self):
                super().__init__()
                self.stack = nn.Parameter(torch.randn(4, 6, 3))

            def forward(self, x, chosen):
                return (x[:, None] @ self.stack[chosen])[:, 0]

        net = Net(
            lambda net, x: net.experts(x, net.router(x).topk(1)[1][:, 0]), router=nn.Linear(6, 4), experts=Experts()
        )
        net.router.bias.data[3] = -1e3
        return net

    def test_an_expert_that_is_never_chosen_is_listed_and_its_weights_are_compared(self):
        source = self.mixture()
        assert any("never chose 3" in line for line in porter.compare(source, source, normal(4, 6)).asleep)
        target = copy.deepcopy(source)
        target.experts.stack.data[3] = 0
        assert "entries 3 of experts.stack" in porter.compare(source, target, normal(4, 6)).cause.message

    def test_the_targets_idle_arguments_and_methods_are_listed(self):
        class Target(nn.Linear):
            def forward(self, x, gate=None):
                return super().forward(x)

            def decode_one(self, x):
                return x

        target = Target(6, 3)
        asleep = porter.compare(target, target, normal(4, 6)).asleep
        assert asleep == ["the target never got the arguments gate", "the target never ran Target.decode_one"]


class TestMasks:
    FULL = np.ones((3, 9), int)
    PADDED = (np.arange(9) < np.array([[9], [6], [4]])).astype(int)

    @pytest.mark.parametrize("mask", [FULL, PADDED, PADDED[:, ::-1]])
    def test_hidden_positions_do_not_count(self, mask):
        report = porter.compare(Encoder(), changed(Encoder(), blanks_padding=True), (words(3, 9), mask))
        assert report.passed and "padding on both sides" in report.exercised
        assert "The positions that the mask hides differ, and were not compared." in report.notes

    def test_a_fault_beside_hidden_positions_is_found_in_its_own_place(self):
        target = changed(Encoder(), blanks_padding=True)
        target.head.bias.data += 1
        report = porter.compare(Encoder(), target, (words(3, 9), self.PADDED))
        assert (report.first_divergence, report.cause.kind) == ("head", "weights-differ")

    @pytest.mark.parametrize(("fault", "side"), [("ignores_mask", "right"), ("counts_mask", "left")])
    def test_padding_on_either_side_wakes_a_fault(self, fault, side):
        report = woken(Encoder(), changed(Encoder(), **{fault: True}), (words(3, 9), self.FULL))
        assert f"padded on the {side}" in str(report)

    def test_a_model_that_pools_its_first_position_is_not_held_to_left_padding(self):
        source = changed(Encoder(), pools_first=True)
        report = porter.compare(source, changed(source, counts_mask=True), (words(3, 9), self.PADDED))
        assert report.passed and "a sample padded on the left (the source's mask does not hide it)" in report.skipped

    def test_a_mask_made_from_the_ids_is_padded_on_the_left_unless_the_user_pads_on_the_right(self):
        source = Net(lambda net, ids: net.encoder(ids, ids != 0), encoder=changed(Encoder(), blanks_padding=True))
        target = changed(source, counts_mask=True)
        assert "padded on the left" in str(woken(source, target, words(3, 9)))
        report = porter.compare(source, target, words(3, 9) * self.PADDED)
        assert report.passed and report.asleep[0].startswith("no input was padded on the left")

    def test_time_first_sequences_are_padded_by_their_mask(self):
        def masked_mean(net, x, is_padding):
            return (net.layer(x) * ~is_padding.T[..., None]).sum(0) / (~is_padding).sum(1, keepdim=True)

        source = Net(masked_mean, layer=nn.Linear(4, 2))
        woken(source, changed(source, run=lambda net, x, _: net.layer(x).mean(0)), (normal(9, 3, 4), self.FULL == 0))

    def test_flags_that_are_no_mask_hide_nothing(self):
        source = Net(lambda net, x, flags: net.layer(x).cumsum(1) + flags[..., None], layer=nn.Linear(3, 2))
        target = changed(source, run=lambda net, x, flags: net.layer(x).cumsum(1) + 2 * flags[..., None] - 1)
        assert not porter.compare(source, target, (normal(3, 9, 3), self.PADDED), only_given_inputs=True)

    @given(st.lists(st.integers(1, 9), min_size=1, max_size=4), st.booleans(), st.integers(1, 40), st.booleans())
    def test_a_derived_mask_has_no_holes_and_hides_only_padding(self, lengths, is_left, length, pads_left):
        mask = (np.arange(9) < np.array([9, *lengths])[:, None]).astype(int)[:, :: -1 if is_left else 1]
        batch = Batch("input", (words(*mask.shape) * mask, mask))
        (line,) = timeline.masked(Anatomy(batch), batch)
        resized = line.resized(batch if length > 9 else line.fullest(batch), "", length)
        assert resized.inputs[0].shape[1] == length
        for ids, derived in (resized.inputs, line.padded(batch, "", len(lengths), on_left=pads_left).inputs):
            assert derived.any(1).all() and (np.abs(np.diff(derived)).sum(1) <= 1).all()
            assert ((ids != 0) == derived).all()


class TestTies:
    @staticmethod
    def ranker(reverses, count=6, offset=0.0):
        def run(net, x):
            scores = net.layer(x[..., :2])[..., 0]
            order = scores.flip(1).sort(dim=1, descending=True, stable=True)[1] if reverses else None
            order = scores.shape[1] - 1 - order if reverses else scores.sort(dim=1, descending=True, stable=True)[1]
            best = order[:, :count]
            return torch.stack([x[..., 2].gather(1, best) + offset, scores.gather(1, best)], -1)

        torch.manual_seed(0)
        return Net(run, layer=nn.Linear(2, 1))

    @pytest.fixture
    def rows(self):
        rows = normal(2, 8, 3)
        rows[:, 2:7, :2] = rows[:, 2:3, :2]
        return rows

    @pytest.mark.parametrize("count", [8, 4])
    def test_tied_rows_may_come_in_any_order(self, rows, count):
        report = porter.compare(self.ranker(False, count), self.ranker(True, count), rows)
        assert report.passed and any("tie" in note for note in report.notes)

    @pytest.mark.parametrize("count", [8, 4])
    def test_ties_excuse_no_other_difference(self, rows, count):
        assert not porter.compare(self.ranker(False, count), self.ranker(True, count, offset=0.1), rows)

    def test_rows_that_all_tie_prove_nothing(self, rows):
        rows[:, :, :2] = rows[:, :1, :2]
        report = porter.compare(self.ranker(False, 3), self.ranker(True, 3, offset=0.1), rows, only_given_inputs=True)
        assert report.is_inconclusive


class TestIllConditioned:
    @staticmethod
    def pair(seed, epsilon=1e-6):
        def spelled_out(net, x):
            hidden = net.first(x)
            scale = (hidden.var(-1, correction=0, keepdim=True) + epsilon).rsqrt()
            return net.head(hidden * scale - hidden.mean(-1, keepdim=True) * scale)

        torch.manual_seed(seed)
        parts = {"first": nn.Linear(16, 32), "head": nn.Linear(32, 4)}
        parts["first"].weight.data *= 0.05
        parts["first"].bias.data[:] = 100
        fused = Net(lambda net, x: net.head(functional.layer_norm(net.first(x), (32,), eps=1e-6)), **parts)
        return fused, changed(fused, run=spelled_out), normal(4, 16)

    @pytest.mark.parametrize("seed", range(4))
    def test_a_norm_on_a_nearly_constant_input_is_no_fault(self, seed):
        assert porter.compare(*self.pair(seed))

    def test_a_wrong_epsilon_in_it_still_is(self):
        assert not porter.compare(*self.pair(0, epsilon=1e-4))


class TestSixteenBits:
    @staticmethod
    def normed(is_wide):
        def run(net, x):
            hidden = net.first(x)
            square = (hidden.float() if is_wide else hidden).pow(2).mean(-1, keepdim=True)
            return net.head((hidden * square.rsqrt()).to(x.dtype))

        torch.manual_seed(0)
        net = Net(run, first=nn.Linear(6, 8), head=nn.Linear(8, 3))
        net.first.weight.data *= 1000
        return net.half()

    def test_an_overflow_that_widening_removes_is_found(self):
        report = porter.compare(self.normed(True), self.normed(False), normal(4, 6))
        assert report.cause.kind == "non-finite" and "overflows in pow" in report.cause.message

    @pytest.mark.parametrize(("source", "target"), [(True, True), (False, False), (False, True)])
    def test_a_target_that_breaks_only_as_its_source_does_passes(self, source, target):
        report = porter.compare(self.normed(source), self.normed(target), normal(4, 6))
        assert report.passed and any(note.startswith("In 16 bits") for note in report.notes)

    def test_a_loss_without_an_overflow_is_placed(self):
        source = Net(lambda net, x: net.head(x), head=nn.Linear(6, 3)).bfloat16()
        target = changed(source, run=lambda net, x: net.head(x + 256 - 256))
        report = porter.compare(source, target, (normal(4, 6) * 8).round() / 8, only_given_inputs=True)
        assert (report.cause.kind, report.first_divergence) == ("precision", "head")


class TestLibraryCache:
    @staticmethod
    def llama():
        sizes = {"hidden_size": 16, "intermediate_size": 16, "num_attention_heads": 2, "num_hidden_layers": 1}
        config = transformers.LlamaConfig(vocab_size=WORDS, max_position_embeddings=32, initializer_range=0.3, **sizes)
        return transformers.LlamaForCausalLM(config).eval()

    def test_its_cache_and_its_mask_are_tried_unasked(self):
        source = self.llama()
        report = porter.compare(source, copy.deepcopy(source), words(2, 8))
        assert report.passed and "cached decoding, padding on both sides" in report.exercised
        assert "forward" not in vars(source)

    def test_a_fault_that_only_its_cache_has(self):
        source = self.llama()
        target = copy.deepcopy(source)
        target.model.rotary_emb.register_forward_pre_hook(
            lambda _, given, named: (given, {"position_ids": named["position_ids"] - named["position_ids"][:, :1]}),
            with_kwargs=True,
        )
        assert "decoding from the cache" in str(woken(source, target, words(2, 8)))

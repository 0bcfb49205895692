"""Flax's own layers are judged against torch's."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
import torch
from flax import linen, nnx, serialization
from torch import nn

import porter
import porter_jax

ROWS = np.random.default_rng(0).normal(size=(4, 5, 8)).astype(np.float32)
IMAGES = np.random.default_rng(1).normal(size=(2, 3, 8, 12)).astype(np.float32)


def shaken(model):
    torch.manual_seed(0)
    for name, tensor in model.state_dict().items():
        if tensor.ndim == 1:
            tensor.copy_(torch.rand_like(tensor) + 0.5 if "var" in name else tensor + torch.randn_like(tensor) / 4)
    return model.eval()


def outputs(model, inputs):
    with torch.no_grad():
        return model(torch.tensor(inputs)).numpy()


def state_of(model):
    state = nnx.state(model, nnx.Not(nnx.RngKey))
    return [np.asarray(leaf).tobytes() for leaf in jax.tree.leaves(state)]


def torch_blocks():
    torch.manual_seed(0)
    blocks = [nn.Sequential(nn.Linear(8, 12), nn.GELU(), nn.Linear(12, 8), nn.LayerNorm(8)) for _ in range(3)]
    return shaken(nn.Sequential(*blocks))


class Block(nnx.Module):
    def __init__(self, key, epsilon, dtype):
        rngs = nnx.Rngs(key)
        self.up, self.down = (nnx.Linear(*sizes, dtype=dtype, rngs=rngs) for sizes in ((8, 12), (12, 8)))
        self.norm = nnx.LayerNorm(8, epsilon=epsilon, dtype=dtype, rngs=rngs)

    @nnx.jit
    def __call__(self, x):
        return self.norm(self.down(nnx.gelu(self.up(x), approximate=False)))


class Scanned(nnx.Module):
    def __init__(self, epsilon=1e-5, dtype=None):
        self.layers = nnx.vmap(lambda key: Block(key, epsilon, dtype))(jax.random.split(jax.random.key(0), 3))

    def __call__(self, x):
        return nnx.scan(lambda x, block: block(x), in_axes=(nnx.Carry, 0), out_axes=nnx.Carry)(x, self.layers)


@pytest.fixture(scope="module")
def matched():
    return porter.match(torch_blocks(), Scanned(), ROWS)


def like(model, **options):
    twin = Scanned(**options)
    nnx.update(twin, nnx.state(nnx.clone(model)))
    return twin


def test_layers_are_stacked_for_a_scan(matched):
    assert matched.passed and not matched.report.asleep, matched.report
    assert np.allclose(matched.model(ROWS[::-1]), outputs(torch_blocks(), ROWS[::-1].copy()), atol=1e-5)


def test_a_fault_in_one_step_is_named_by_that_step(matched):
    wrong = like(matched.model)
    wrong.layers.up.bias[1] = -wrong.layers.up.bias[1]
    report = porter.compare(torch_blocks(), wrong, ROWS)
    assert (report.passed, report.first_divergence) == (False, "layers.1.up")
    assert report.cause.kind.startswith("weights")


def test_a_wrong_epsilon_is_found_inside_jit(matched):
    report = porter.compare(torch_blocks(), like(matched.model, epsilon=1e-3), ROWS)
    assert (report.first_divergence, report.cause.kind) == ("layers.0.norm", "norm-epsilon")


@pytest.mark.nightly
@pytest.mark.parametrize("epsilon", [1e-5, 1e-3])
def test_rounding_is_told_from_a_fault(matched, epsilon):
    narrow = like(matched.model, epsilon=epsilon, dtype=jnp.bfloat16)
    nnx.update(narrow, jax.tree.map(lambda x: x.astype(jnp.bfloat16), nnx.state(narrow)))
    before = state_of(narrow)
    report = porter.compare(torch_blocks(), narrow, ROWS, precision="bfloat16")
    assert report.passed is (epsilon == 1e-5), report
    assert report.loss if report.passed else report.cause.kind == "norm-epsilon"
    assert state_of(narrow) == before


@pytest.mark.nightly
def test_a_scan_is_unstacked_into_torch(matched):
    target = nn.Sequential(
        *[nn.Sequential(nn.Linear(8, 12), nn.GELU(), nn.Linear(12, 8), nn.LayerNorm(8)) for _ in range(3)]
    )
    result = porter.match(matched.model, target, ROWS)
    assert result.passed and result.model is target
    assert all(map(torch.equal, target.parameters(), torch_blocks().parameters()))


def torch_convolutions():
    torch.manual_seed(0)
    return shaken(
        nn.Sequential(nn.Conv2d(3, 4, 3, 2, 1), nn.BatchNorm2d(4), nn.ReLU(), nn.Conv2d(4, 6, 3, 1, 1, groups=2))
    )


class Convolutions(linen.Module):
    padding: int | str = 1

    @linen.compact
    def __call__(self, x):
        x = linen.BatchNorm(use_running_average=True)(linen.Conv(4, (3, 3), 2, self.padding)(x))
        return linen.Conv(6, (3, 3), feature_group_count=2)(linen.relu(x))


def empty_convolutions():
    return Convolutions().bind(Convolutions().init(jax.random.key(0), IMAGES.transpose(0, 2, 3, 1)))


def test_a_linen_module_is_filled_as_a_new_one_and_its_padding_is_diagnosed():
    target = empty_convolutions()
    before = serialization.to_bytes(target.variables)
    result = porter.match(torch_convolutions(), target, IMAGES)
    assert result.passed and serialization.to_bytes(target.variables) == before
    report = porter.compare(torch_convolutions(), Convolutions("SAME").bind(result.model.variables), IMAGES)
    assert (report.first_divergence, report.cause.kind) == ("Conv_0", "padding")


def test_an_unbound_module_is_told_to_bind():
    with pytest.raises(porter.PorterError, match=r"Convolutions is not bound.*model\.bind\(variables\)"):
        porter.compare(torch_convolutions(), Convolutions(), IMAGES)


@pytest.mark.nightly
def test_statistics_and_random_state_are_left_alone():
    def build():
        rngs = nnx.Rngs(0)
        return nnx.Sequential(nnx.Linear(8, 8, rngs=rngs), nnx.BatchNorm(8, rngs=rngs), nnx.Dropout(0.5, rngs=rngs))

    source, target = build(), build()
    before = state_of(target)
    assert porter.compare(source, target, ROWS).passed
    assert state_of(target) == before and target.layers[1].use_running_average is False


def test_a_function_is_hunted_for_a_dormant_fault():
    def clipped(x):
        return jnp.minimum(jax.nn.relu(x), 6.0)

    assert porter.compare(nn.ReLU6(), clipped, ROWS).passed
    assert porter.compare(nn.ReLU(), clipped, ROWS).passed is False


def test_a_function_that_jax_cannot_trace_is_judged_by_its_outputs():
    def by_way_of_numpy(x):
        return np.tanh(np.asarray(jnp.asarray(x)))

    assert porter.compare(nn.Tanh(), by_way_of_numpy, ROWS).passed
    assert porter.compare(nn.Softsign(), by_way_of_numpy, ROWS).passed is False


class Attention(linen.Module):
    @linen.compact
    def __call__(self, x):
        return linen.MultiHeadDotProductAttention(2, name="attention")(linen.Dense(8)(x))


class TorchAttention(nn.Module):
    def __init__(self):
        super().__init__()
        self.first, self.attention = nn.Linear(8, 8), nn.MultiheadAttention(8, 2, batch_first=True)

    def forward(self, x):
        x = self.first(x)
        return self.attention(x, x, x)[0]


@pytest.mark.nightly
def test_kernels_with_an_axis_for_heads_are_matched_and_diagnosed():
    source = shaken(TorchAttention())
    result = porter.match(source, Attention().bind(Attention().init(jax.random.key(0), ROWS)), ROWS)
    assert result.passed, result.report
    variables = result.model.unbind()[1]
    out = variables["params"]["attention"]["out"]
    out["kernel"] = out["kernel"].reshape(8, 8).T.reshape(2, 4, 8)
    report = porter.compare(source, Attention().bind(variables), ROWS)
    assert (report.first_divergence, report.cause.kind) == ("attention.out", "weights-permuted")


def test_a_resize_in_a_function_is_diagnosed():
    def halved(x):
        return jax.image.resize(x, (len(x), x.shape[1] // 2, x.shape[2] // 2, 3), "bilinear")

    class Halving(nn.Module):
        def __init__(self, antialias):
            super().__init__()
            self.antialias = antialias

        def forward(self, x):
            size = x.shape[2] // 2, x.shape[3] // 2
            return nn.functional.interpolate(x, size, mode="bilinear", antialias=self.antialias)

    images = IMAGES.transpose(0, 2, 3, 1)
    assert porter.compare(halved, Halving(antialias=True), images).passed
    assert porter.compare(halved, Halving(antialias=False), images).cause.kind == "resize"


@pytest.mark.nightly
def test_a_transposed_convolution_gets_its_kernel_flipped():
    source = nn.Sequential(nn.ConvTranspose2d(3, 4, 2, 2)).eval()
    target = nnx.Sequential(nnx.ConvTranspose(3, 4, (2, 2), (2, 2), rngs=nnx.Rngs(0)))
    result = porter.match(source, target, IMAGES)
    assert result.passed and "Flipped" in str(result), result.report
    target.layers[0].kernel[...] = target.layers[0].kernel[::-1, ::-1]
    assert porter.compare(source, target, IMAGES).cause.kind == "weights-permuted"


@pytest.mark.nightly
def test_dropout_that_is_left_on_is_named():
    source, rngs = nn.Sequential(nn.Linear(8, 6), nn.ReLU(), nn.Linear(6, 3)).eval(), nnx.Rngs(0)
    layers = nnx.Linear(8, 6, rngs=rngs), nnx.relu, nnx.Dropout(0.3, rngs=rngs), nnx.Linear(6, 3, rngs=rngs)
    target = porter.match(source, nnx.Sequential(*layers), ROWS).model
    report = porter.compare(source, target, ROWS)
    assert (report.first_divergence, report.cause.kind) == ("layers.2", "training-mode")


def test_a_function_with_an_unset_variable_is_no_trouble():
    def halved(x):
        return x / 2 if x.size else never_set

    assert porter.compare(halved, lambda x: x * 0.5, ROWS).passed
    never_set = None


@pytest.mark.nightly
def test_a_loader_fills_a_new_model():
    def build():
        return nnx.Sequential(nnx.Conv(3, 4, (3, 3), rngs=nnx.Rngs(0)), nnx.BatchNorm(4, rngs=nnx.Rngs(0)))

    framework = porter_jax.Jax()
    for make in (build, empty_convolutions):
        weights = {name: values + 1 for name, values in framework.runner(make()).weights().items()}
        filled = framework.runner(framework.fill(make(), weights)).weights()
        assert len(weights) > 5 and all(np.array_equal(filled[name], weights[name]) for name in weights)

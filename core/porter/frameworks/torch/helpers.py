"""What torch has nothing equal to. A translation gets a copy of each definition that it uses."""

from collections.abc import Callable, Sequence
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn


def pad_same(x: Tensor, window: Sequence[int], stride: Sequence[int], value: float = 0.0) -> Tensor:
    """TensorFlow's "same" padding, which depends on the size and puts an odd pixel at the end."""
    pads: list[int] = []
    for size, width, step in zip(x.shape[2:], window, stride, strict=True):
        total = max(width - 1 - (size - 1) % step, 0)
        pads = [total // 2, total - total // 2, *pads]
    return F.pad(x, pads, value=value)


def average_same(pool: nn.Module, x: Tensor) -> Tensor:
    """Average pooling with "same" padding, in which the padding does not count."""
    ones = torch.ones_like(x[:1, :1])
    return pool(pad_same(x, pool.kernel_size, pool.stride)) / pool(pad_same(ones, pool.kernel_size, pool.stride))


def pad_mirrored(x: Tensor, dim: int, before: int, after: int, *, repeat_edge: bool) -> Tensor:
    """Mirror any axis at both ends."""
    skip = 0 if repeat_edge else 1
    head = x.narrow(dim, skip, before).flip(dim)
    tail = x.narrow(dim, x.shape[dim] - after - skip, after).flip(dim)
    return torch.cat([head, x, tail], dim)


def fit_transposed(x: Tensor, size: Sequence[int], *, same: bool = False) -> Tensor:
    """Crop or extend the result of a transposed convolution to the size that TensorFlow was asked for."""
    pads: list[int] = []
    for full, wanted in zip(x.shape[2:], size, strict=True):
        before = max(full - wanted, 0) // 2 if same else 0
        pads = [-before, wanted - full + before, *pads]
    return F.pad(x, pads)


def resize_bilinear(x: Tensor, size: Sequence[int], *, centred: bool = False) -> Tensor:
    """TensorFlow's, with its rounding. Unless `centred`, each pixel is at its top left corner, as in TensorFlow 1."""
    for dim, new in zip((2, 3), size, strict=True):
        old, steps = x.shape[dim], torch.arange(new, device=x.device)
        position = ((steps + 0.5) * (old / new) - 0.5).clamp(min=0) if centred else steps * (old / new)
        lower = position.long()
        share = (position - lower).to(x.dtype).view(-1, *[1] * (3 - dim))
        x = torch.lerp(x.index_select(dim, lower), x.index_select(dim, (lower + 1).clamp(max=old - 1)), share)
    return x


def resize_nearest_aligned(x: Tensor, size: Sequence[int]) -> Tensor:
    """Nearest-neighbour resizing that keeps the corner pixels in place."""
    for dim, new in zip((2, 3), size, strict=True):
        position = torch.arange(new, device=x.device) * ((x.shape[dim] - 1) / max(new - 1, 1))
        x = x.index_select(dim, (position + 0.5).long())
    return x


def resize_bicubic(x: Tensor, size: Sequence[int], *, centred: bool = False, aligned: bool = False) -> Tensor:
    """TensorFlow's, which rounds each position to 1/1024 of a pixel. With centred pixels its cubic is not torch's."""
    sharpness = -0.5 if centred else -0.75
    for dim, new in zip((2, 3), size, strict=True):
        old, steps = x.shape[dim], torch.arange(new, device=x.device)
        scale = (old - 1) / max(new - 1, 1) if aligned else old / new
        position = (steps + 0.5) * scale - 0.5 if centred else steps * scale
        taps = position.floor()[:, None] + torch.arange(-1, 3, device=x.device)
        gap = (taps - position.floor()[:, None] - (position % 1 * 1024).round()[:, None] / 1024).abs()
        near, far = ((sharpness + 2) * gap - sharpness - 3) * gap**2 + 1, (((gap - 5) * gap + 8) * gap - 4) * sharpness
        weights = torch.where(gap <= 1, near, far)
        if centred:
            weights = weights * (taps >= 0) * (taps < old)
            weights = weights / weights.sum(1, keepdim=True)
        pixels = x.movedim(dim, -1)[..., taps.long().clamp(0, old - 1)]
        x = (pixels * weights).sum(-1).movedim(-1, dim)
    return x


def center_crop(x: Tensor, height: int, width: int) -> Tensor:
    """An image that is too small is cut to the same proportions, and enlarged."""
    rows, columns = height, width
    if x.shape[2] < height or x.shape[3] < width:
        rows = max(min(x.shape[2], x.shape[3] * height // width), 1)
        columns = max(min(x.shape[3], x.shape[2] * width // height), 1)
    x = x.narrow(2, (x.shape[2] - rows) // 2, rows).narrow(3, (x.shape[3] - columns) // 2, columns)
    return x if (rows, columns) == (height, width) else F.interpolate(x, (height, width), mode="bilinear")


def depth_to_space(x: Tensor, block: int) -> Tensor:
    """As pixel_shuffle, but with the channels grouped by pixel."""
    return F.pixel_shuffle(x.unflatten(1, (block * block, -1)).transpose(1, 2).flatten(1, 2), block)


def space_to_depth(x: Tensor, block: int) -> Tensor:
    """As pixel_unshuffle, but with the channels grouped by pixel."""
    return F.pixel_unshuffle(x, block).unflatten(1, (-1, block * block)).transpose(1, 2).flatten(1, 2)


def gather(x: Tensor, indices: Tensor, dim: int, batch_dims: int) -> Tensor:
    """Index one axis, with other indices for each element of the first `batch_dims` axes."""
    leading = torch.meshgrid(*(torch.arange(size, device=x.device) for size in x.shape[:batch_dims]), indexing="ij")
    extra = indices.ndim - batch_dims
    grids = [grid.reshape(*grid.shape, *[1] * extra) for grid in leading]
    picked = x.movedim(dim, batch_dims)[(*grids, indices.long())]
    return picked.movedim(tuple(range(batch_dims, indices.ndim)), tuple(range(dim, dim + extra)))


def reverse_sequences(x: Tensor, lengths: Tensor) -> Tensor:
    """Reverse the first `lengths` steps of each sample."""
    steps = torch.arange(x.shape[1], device=x.device)
    order = torch.where(steps < lengths[:, None], lengths[:, None] - 1 - steps, steps)
    return x[torch.arange(x.shape[0], device=x.device)[:, None], order]


def hard_sigmoid(x: Tensor) -> Tensor:
    """Keras 2's, which is steeper than torch's."""
    return (0.2 * x + 0.5).clamp(0, 1)


class SharedDropout(nn.Dropout):
    """Dropout with one draw for the whole length of some axes."""

    def __init__(self, p: float, shared: Sequence[int]) -> None:
        super().__init__(p)
        self.shared = shared

    def forward(self, x: Tensor) -> Tensor:
        if not self.training:
            return x
        shape = [1 if dim in self.shared else size for dim, size in enumerate(x.shape)]
        return x * F.dropout(x.new_ones(shape), self.p)


class GaussianNoise(nn.Module):
    """Noise in training, added to the input or in proportion to it."""

    def __init__(self, std: float, *, relative: bool = False) -> None:
        super().__init__()
        self.std = std
        self.relative = relative

    def forward(self, x: Tensor) -> Tensor:
        if not self.training:
            return x
        noise = self.std * torch.randn_like(x)
        return x + (x * noise if self.relative else noise)


class LSTMCell(nn.LSTMCell):
    """With a choice of activations."""

    def __init__(self, *sizes: int, bias: bool = True, activation: Callable[..., Tensor], gate: Callable[..., Tensor]):
        super().__init__(*sizes, bias=bias)
        self.activation = activation
        self.gate = gate

    def forward(self, x: Tensor, state: tuple[Tensor, Tensor]) -> tuple[Tensor, Tensor]:
        hidden, memory = state
        gates = F.linear(x, self.weight_ih, self.bias_ih) + F.linear(hidden, self.weight_hh, self.bias_hh)
        admit, keep, candidate, emit = gates.chunk(4, 1)
        memory = self.gate(keep) * memory + self.gate(admit) * self.activation(candidate)
        return self.gate(emit) * self.activation(memory), memory


class GRUCell(nn.GRUCell):
    """With a choice of activations, and of whether the reset gate acts after the product or before it."""

    def __init__(
        self,
        *sizes: int,
        bias: bool = True,
        activation: Callable[..., Tensor],
        gate: Callable[..., Tensor],
        reset_after: bool,
    ):
        super().__init__(*sizes, bias=bias)
        self.activation = activation
        self.gate = gate
        self.reset_after = reset_after

    def forward(self, x: Tensor, hidden: Tensor) -> Tensor:
        x_reset, x_keep, x_new = F.linear(x, self.weight_ih, self.bias_ih).chunk(3, 1)
        h_reset, h_keep, h_new = F.linear(hidden, self.weight_hh, self.bias_hh).chunk(3, 1)
        reset, keep = self.gate(x_reset + h_reset), self.gate(x_keep + h_keep)
        recalled = reset * h_new if self.reset_after else F.linear(reset * hidden, self.weight_hh.chunk(3)[2])
        return keep * hidden + (1 - keep) * self.activation(x_new + recalled)


class RNNCell(nn.RNNCell):
    """With a choice of activation."""

    def __init__(self, *sizes: int, bias: bool = True, activation: Callable[..., Tensor]):
        super().__init__(*sizes, bias=bias)
        self.activation = activation

    def forward(self, x: Tensor, hidden: Tensor) -> Tensor:
        return self.activation(
            F.linear(x, self.weight_ih, self.bias_ih) + F.linear(hidden, self.weight_hh, self.bias_hh)
        )


class Recurrent(nn.Module):
    """Runs a cell over (batch, time, features). A masked step keeps the state, and gives the last output or zeros."""

    def __init__(self, cell: nn.RNNCellBase, *, zero_masked: bool = False) -> None:
        super().__init__()
        self.cell = cell
        self.zero_masked = zero_masked

    def forward(self, x: Tensor, state: Any = None, mask: Tensor | None = None) -> tuple[Tensor, Any]:
        is_lstm = isinstance(self.cell, nn.LSTMCell)
        output = x.new_zeros(x.shape[0], self.cell.hidden_size)
        if state is None:
            state = (output, output) if is_lstm else output
        states = state if is_lstm else (state,)
        outputs = []
        for time, features in enumerate(x.unbind(1)):
            new = self.cell(features, states) if is_lstm else (self.cell(features, states[0]),)
            if mask is None:
                output, states = new[0], new
            else:
                is_real = mask[:, time, None]
                output = torch.where(is_real, new[0], 0.0 if self.zero_masked else output)
                states = tuple(torch.where(is_real, now, before) for now, before in zip(new, states, strict=True))
            outputs.append(output)
        return torch.stack(outputs, 1), states if is_lstm else states[0]


class Stateful(nn.Module):
    """Starts each call from the state in which the last one ended."""

    def __init__(self, rnn: nn.Module, shape: Sequence[int]) -> None:
        super().__init__()
        self.rnn = rnn
        self.register_buffer("states", torch.zeros(shape), persistent=False)

    def reset_states(self) -> None:
        self.states.zero_()

    def forward(self, x: Tensor, **options: Tensor) -> tuple[Tensor, Any]:
        states = self.states.clone().unbind()
        outputs, state = self.rnn(x, states if len(states) > 1 else states[0], **options)
        self.states.copy_(torch.stack(state if len(states) > 1 else (state,)).detach())
        return outputs, state


def unroll(cell: nn.Module, sequences: Sequence[Tensor], states: Sequence[Tensor], *others: Tensor) -> list[Tensor]:
    """Run a cell along the first axis. Gives its last states, and then whatever else it returns, stacked."""
    rows = []
    for items in zip(*sequences, strict=True):
        results = cell(*items, *states, *others)
        results = results if isinstance(results, tuple) else (results,)
        states, row = results[: len(states)], results[len(states) :]
        rows.append(row)
    return [*states, *(torch.stack(column) for column in zip(*rows, strict=True))]

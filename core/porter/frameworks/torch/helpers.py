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


def average_within(pool: nn.Module, x: Tensor, pads: Sequence[int]) -> Tensor:
    """Average pooling with uneven padding, which does not count."""
    return pool(F.pad(x, pads)) / pool(F.pad(torch.ones_like(x[:1, :1]), pads))


def pad_axis(x: Tensor, dim: int, before: int, after: int, mode: str) -> Tensor:
    """Pad any axis as numpy does in the mode reflect, symmetric, edge or wrap."""
    size = x.shape[dim]
    places = torch.arange(-before, size + after, device=x.device)
    if mode in ("reflect", "symmetric"):
        period = 2 * size if mode == "symmetric" else max(2 * size - 2, 1)
        places = torch.minimum(places % period, period - places % period - int(mode == "symmetric"))
    return x.index_select(dim, places % size if mode == "wrap" else places.clamp(0, size - 1))


def overwritten(x: Tensor, part: Tensor, ranges: dict[int, tuple[int | None, int | None]]) -> Tensor:
    """Copy x, with `part` between a start and a stop on some axes."""
    x = x.clone()
    x[tuple(slice(*ranges.get(dim, (None, None))) for dim in range(x.ndim))] = part
    return x


def resize_bilinear(x: Tensor, size: Sequence[int], *, centred: bool = False) -> Tensor:
    """TensorFlow's, with its rounding. Unless `centred`, each pixel is at its top left corner, as in TensorFlow 1."""
    for dim, new in zip((2, 3), size, strict=True):
        old, steps = x.shape[dim], torch.arange(new, device=x.device)
        position = ((steps + 0.5) * (old / new) - 0.5).clamp(min=0) if centred else steps * (old / new)
        lower = position.long()
        share = (position - lower).to(x.dtype).view(-1, *[1] * (3 - dim))
        x = torch.lerp(x.index_select(dim, lower), x.index_select(dim, (lower + 1).clamp(max=old - 1)), share)
    return x


def resample(
    x: Tensor,
    dim: int,
    mode: str,
    anchor: str,
    *,
    size: int = 0,
    factor: float = 0,
    rounding: str = "floor",
    sharpness: float = -0.75,
    drops_outside: bool = False,
    smoothed: bool = False,
) -> Tensor:
    """Resize one axis to a size or by a factor, in the ways that `F.interpolate` lacks. The anchor stays in place."""
    old = x.shape[dim]
    size, factor = size or int(old * factor), factor or size / old
    steps = torch.arange(size, device=x.device, dtype=torch.float64)
    position = (steps + 0.5) / factor - 0.5
    if anchor == "origin" or (anchor == "edges_or_origin" and size == 1):
        position = steps / factor
    elif anchor == "corners":
        position = steps * (old - 1) / max(size - 1, 1)
    elif anchor == "middle":
        position = position + (old - size / factor) / 2
    if mode == "nearest":
        position = (position * 2**20).round() / 2**20
        shift = {"floor": 0, "ceil": 0, "half_up": 0.5, "half_down": -0.5}[rounding]
        nearest = (position + shift).ceil() if rounding in ("ceil", "half_down") else (position + shift).floor()
        return x.index_select(dim, nearest.long().clamp(0, old - 1))
    stretch = min(factor, 1) if smoothed else 1
    reach = int((2 if mode == "cubic" else 1) / stretch) + 1
    taps = position.floor()[:, None] + torch.arange(1 - reach, reach + 1, device=x.device)
    gap = (taps - position[:, None]).abs() * stretch
    near, far = ((sharpness + 2) * gap - sharpness - 3) * gap**2 + 1, (((gap - 5) * gap + 8) * gap - 4) * sharpness
    weights = torch.where(gap <= 1, near, far * (gap < 2)) if mode == "cubic" else (1 - gap).clamp(min=0)
    weights = weights * (taps >= 0) * (taps < old) if drops_outside else weights
    pixels = x.movedim(dim, -1)[..., taps.long().clamp(0, old - 1)]
    return (pixels * (weights / weights.sum(1, keepdim=True)).to(x.dtype)).sum(-1).movedim(-1, dim)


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


def gather_points(x: Tensor, points: Tensor, batch_dims: int) -> Tensor:
    """Index by the coordinates along the last axis of `points`, which are others for each of the first axes."""
    leading = torch.meshgrid(*(torch.arange(size, device=x.device) for size in points.shape[:-1]), indexing="ij")
    return x[(*leading[:batch_dims], *points.unbind(-1))]


def scatter_points(x: Tensor, points: Tensor, values: Tensor, reduction: str) -> Tensor:
    """Combine x with the values, at the coordinates along the last axis of `points`."""
    places = torch.arange(x.numel(), device=x.device).reshape(x.shape)[points.unbind(-1)]
    return x.flatten().scatter_reduce(0, places.flatten(), values.flatten(), reduction).reshape(x.shape)


def suppress_overlaps(boxes: Tensor, scores: Tensor, most: int, overlap: float, least_score: float) -> Tensor:
    """Non-maximum suppression. Gives a row of (sample, class, box) for each box that is kept."""
    low, high = torch.minimum(boxes[..., :2], boxes[..., 2:]), torch.maximum(boxes[..., :2], boxes[..., 2:])
    areas, kept = (high - low).prod(-1), []
    for sample, kind in torch.ones(scores.shape[:2]).nonzero().tolist():
        ranked, rest = scores[sample, kind].sort(descending=True, stable=True)
        rest, count = rest[ranked > least_score], 0
        while len(rest) and count < most:
            best, rest, count = rest[0], rest[1:], count + 1
            kept.append([sample, kind, int(best)])
            sides = high[sample, rest].minimum(high[sample, best]) - low[sample, rest].maximum(low[sample, best])
            shared = sides.clamp(min=0).prod(-1)
            rest = rest[~(shared / (areas[sample, rest] + areas[sample, best] - shared) > overlap)]
    return torch.tensor(kept, dtype=torch.long, device=boxes.device).reshape(-1, 3)


def roi_align(
    x: Tensor, boxes: Tensor, images: Tensor, size: Sequence[int], scale: float, samples: int, *, centred: bool
) -> Tensor:
    """Cut each box (x1, y1, x2, y2) into cells, and average bilinear samples in each, as torchvision does."""
    results = [x.new_zeros(0, x.shape[1], *size)]
    for box, image in zip(boxes * scale - 0.5 * centred, images, strict=True):
        pooled = x[image]
        for dim, start, stop, cells in zip((1, 2), box[[1, 0]], box[[3, 2]], size, strict=True):
            extent, old = stop - start if centred else (stop - start).clamp(min=1), pooled.shape[dim]
            count = max(samples or int((extent / cells).ceil()), 1)
            position = start + (torch.arange(cells * count, device=x.device) + 0.5) * extent / (cells * count)
            gaps = (position.clamp(0, old - 1)[:, None] - torch.arange(old, device=x.device)).abs()
            weights = (1 - gaps).clamp(min=0) * ((position >= -1) & (position <= old))[:, None]
            pooled = (pooled.movedim(dim, -1) @ weights.unflatten(0, (cells, count)).mean(1).T).movedim(-1, dim)
        results.append(pooled[None])
    return torch.cat(results)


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
    """With a choice of activations, and a limit for the magnitude of its memory."""

    def __init__(
        self,
        *sizes: int,
        bias: bool = True,
        activation: Callable[..., Tensor],
        gate: Callable[..., Tensor],
        limit: float = torch.inf,
    ):
        super().__init__(*sizes, bias=bias)
        self.limit = limit
        self.activation = activation
        self.gate = gate

    def forward(self, x: Tensor, state: tuple[Tensor, Tensor]) -> tuple[Tensor, Tensor]:
        hidden, memory = state
        gates = F.linear(x, self.weight_ih, self.bias_ih) + F.linear(hidden, self.weight_hh, self.bias_hh)
        admit, keep, candidate, emit = gates.chunk(4, 1)
        memory = self.gate(keep) * memory + self.gate(admit) * self.activation(candidate)
        memory = memory.clamp(-self.limit, self.limit)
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
        recalled = reset * h_new
        if not self.reset_after:
            recalled = F.linear(reset * hidden, self.weight_hh, self.bias_hh).chunk(3, 1)[2]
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


def repeat_while(cell: nn.Module, states: Sequence[Tensor], *others: Tensor) -> list[Tensor]:
    """Run a cell while its first state is true. Gives its last states, and then whatever else it returns, stacked."""
    rows = []
    while states[0]:
        results = cell(*states, *others)
        results = results if isinstance(results, tuple) else (results,)
        states, row = results[: len(states)], results[len(states) :]
        rows.append(row)
    return [*states, *(torch.stack(column) for column in zip(*rows, strict=True))]

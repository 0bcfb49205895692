"""A language model wrote these cases without seeing porter."""

import math
from collections.abc import Callable
from dataclasses import dataclass

import torch
from torch import nn
from torch.nn import functional as F


@dataclass(frozen=True)
class Case:
    name: str
    build: Callable[[], torch.nn.Module]
    inputs: Callable[[], tuple[torch.Tensor, ...]]
    others: Callable[[], list[tuple[torch.Tensor, ...]]]


def case(name, model, make, example, others):
    """Make a seeded case; `make` turns `example`, and each of `others`, from sizes into input tensors."""

    def seeded(seed, function, *args):
        with torch.random.fork_rng(devices=[]):
            torch.manual_seed(seed)
            return function(*args)

    return Case(
        name=name,
        build=lambda: seeded(0, model).eval(),
        inputs=lambda: seeded(1, make, *example),
        others=lambda: [seeded(2 + i, make, *sizes) for i, sizes in enumerate(others)],
    )


# Inputs.


def floats(*shape):
    return (torch.randn(shape),)


def images(batch, height, width):
    return floats(batch, 3, height, width)


def features(batch, length):
    return floats(batch, length, 16)


def tokens(batch, length):
    return (torch.randint(1, 100, (batch, length)),)


def padded_tokens(batch, length):
    lengths = torch.randint((length + 1) // 2, length + 1, (batch, 1))
    lengths[0] = length
    mask = (torch.arange(length) < lengths).long()
    return tokens(batch, length)[0] * mask, mask


def query_and_memory(batch, queries, keys):
    padding = padded_tokens(batch, keys)[1] == 0
    return torch.randn(batch, queries, 16), torch.randn(batch, keys, 16), padding


def steps_and_state(length, batch):
    return torch.randn(length, batch, 8), torch.randn(2, batch, 12), torch.randn(2, batch, 12)


def graph(nodes, edges):
    return torch.randn(nodes, 8), torch.randint(nodes, (2, edges))


def user_and_items(batch, history, candidates):
    return torch.randn(batch, 5), *tokens(batch, history), *tokens(batch, candidates)


def image_and_points(batch, height, width, points):
    return *images(batch, height, width), torch.rand(batch, points, 2) * 2 - 1


def step_and_cache(batch, new, past):
    return torch.randn(batch, new, 16), torch.randn(batch, 2, past, 8), torch.randn(batch, 2, past, 8)


def conv(inputs, outputs, stride=1):
    return nn.Sequential(nn.Conv2d(inputs, outputs, 3, stride, 1), nn.BatchNorm2d(outputs), nn.ReLU())


def sinusoids(length, width):
    angles = torch.arange(length)[:, None] * torch.exp(torch.arange(0, width, 2) * (-math.log(10000) / width))
    return torch.cat([angles.sin(), angles.cos()], dim=-1)


# Ordinary models: nothing in Python depends on a size that varies.


def resnet():
    from torchvision.models.resnet import BasicBlock

    return nn.Sequential(
        conv(3, 8, 2),
        nn.MaxPool2d(3, 2, 1),
        BasicBlock(8, 8),
        BasicBlock(8, 16, 2, nn.Conv2d(8, 16, 1, 2)),
        nn.AdaptiveAvgPool2d(1),
        nn.Flatten(),
        nn.Linear(16, 10),
    )


class UNet(nn.Module):
    def __init__(self):
        super().__init__()
        self.down = nn.ModuleList([conv(3, 4), conv(4, 8), conv(8, 16)])
        self.up = nn.ModuleList([conv(24, 8), conv(12, 4)])
        self.head = nn.Conv2d(4, 2, 1)

    def forward(self, x):
        skips = []
        for block in self.down[:-1]:
            skips.append(block(x))
            x = F.max_pool2d(skips[-1], 2)
        x = self.down[-1](x)
        for block, skip in zip(self.up, reversed(skips), strict=True):
            x = F.interpolate(x, size=skip.shape[-2:], mode="bilinear", align_corners=False)
            x = block(torch.cat([x, skip], dim=1))
        return self.head(x)


class RetinaHead(nn.Module):
    def __init__(self):
        super().__init__()
        self.stages = nn.ModuleList([conv(3, 8, 2), conv(8, 8, 2), conv(8, 8, 2)])
        self.scores = nn.Conv2d(8, 3 * 5, 3, padding=1)
        self.boxes = nn.Conv2d(8, 3 * 4, 3, padding=1)

    def forward(self, x):
        scores, boxes = [], []
        for stage in self.stages:
            x = stage(x)
            scores.append(self.scores(x).permute(0, 2, 3, 1).reshape(x.size(0), -1, 5))
            boxes.append(self.boxes(x).permute(0, 2, 3, 1).reshape(x.size(0), -1, 4))
        return torch.cat(scores, 1).sigmoid(), torch.cat(boxes, 1)


class WaveformCTC(nn.Module):
    def __init__(self):
        super().__init__()
        self.front = nn.Sequential(nn.Conv1d(1, 8, 10, 5), nn.GroupNorm(2, 8), nn.GELU(), nn.Conv1d(8, 8, 8, 8))
        self.rnn = nn.GRU(8, 8, batch_first=True, bidirectional=True)
        self.head = nn.Linear(16, 29)

    def forward(self, wave):
        wave = (wave - wave.mean(1, keepdim=True)) / (wave.std(1, keepdim=True) + 1e-5)
        hidden, _ = self.rnn(self.front(wave[:, None]).transpose(1, 2))
        return self.head(hidden).log_softmax(-1)


class TimeMajorLSTM(nn.Module):
    def __init__(self):
        super().__init__()
        self.rnn = nn.LSTM(8, 12, num_layers=2)
        self.head = nn.Linear(12, 3)

    def forward(self, x, h, c):
        y, (h, c) = self.rnn(x, (h, c))
        return self.head(y), h, c


class SentenceEncoder(nn.Module):
    def __init__(self):
        from transformers import BertConfig, BertModel

        super().__init__()
        config = BertConfig(
            vocab_size=100, hidden_size=16, num_hidden_layers=1, num_attention_heads=2, intermediate_size=32
        )
        self.bert = BertModel(config, add_pooling_layer=False)

    def forward(self, ids, mask):
        hidden = self.bert(input_ids=ids, attention_mask=mask).last_hidden_state
        return F.normalize((hidden * mask[..., None]).sum(1) / mask.sum(1, keepdim=True), dim=-1)


class CrossAttention(nn.Module):
    def __init__(self):
        super().__init__()
        self.q, self.kv, self.out = nn.Linear(16, 16), nn.Linear(16, 32), nn.Linear(16, 16)

    def forward(self, x, memory, padding):
        batch, length, width = x.shape
        q = self.q(x).view(batch, length, 2, 8).transpose(1, 2)
        k, v = self.kv(memory).view(batch, -1, 2, 2, 8).permute(2, 0, 3, 1, 4)
        scores = q @ k.transpose(-1, -2) / math.sqrt(q.size(-1))
        weights = scores.masked_fill(padding[:, None, None], float("-inf")).softmax(-1)
        return x + self.out((weights @ v).transpose(1, 2).reshape(batch, length, width)), weights.mean(1)


class GraphSage(nn.Module):
    def __init__(self):
        super().__init__()
        self.layers = nn.ModuleList([nn.Linear(16, 8), nn.Linear(16, 4)])

    def forward(self, x, edges):
        source, target = edges[0], edges[1]
        degree = x.new_zeros(x.size(0)).scatter_add(0, target, torch.ones_like(target, dtype=x.dtype))
        for layer in self.layers:
            total = torch.zeros_like(x).scatter_add(0, target[:, None].expand(-1, x.size(1)), x[source])
            x = layer(torch.cat([x, total / degree.clamp(min=1)[:, None]], dim=1)).tanh()
        return x, x.mean(0)


class PointNet(nn.Module):
    def __init__(self):
        super().__init__()
        self.align = nn.Conv1d(3, 9, 1)
        self.local = nn.Sequential(nn.Conv1d(3, 16, 1), nn.BatchNorm1d(16), nn.ReLU())
        self.label, self.parts = nn.Linear(16, 5), nn.Conv1d(32, 4, 1)

    def forward(self, points):
        transform = self.align(points).amax(2).view(-1, 3, 3) + torch.eye(3)
        local = self.local(torch.bmm(transform, points))
        pooled = local.max(2).values
        both = torch.cat([local, pooled[..., None].repeat(1, 1, points.size(2))], dim=1)
        return self.label(pooled), self.parts(both)


class Ranker(nn.Module):
    def __init__(self):
        super().__init__()
        self.items, self.user = nn.Embedding(100, 8), nn.Linear(13, 8)

    def forward(self, profile, history, candidates):
        user = self.user(torch.cat([profile, self.items(history).mean(1)], dim=1))
        return torch.einsum("bd,bcd->bc", user, self.items(candidates))


class SuperResolution(nn.Module):
    def __init__(self):
        super().__init__()
        self.body = nn.Sequential(nn.ReflectionPad2d(2), nn.Conv2d(3, 8, 5), nn.PReLU(), nn.Conv2d(8, 12, 1))

    def forward(self, x):
        return F.pixel_shuffle(self.body(x), 2) + F.interpolate(x, scale_factor=2, mode="nearest")


class KeypointDescriptors(nn.Module):
    def __init__(self):
        super().__init__()
        self.backbone = nn.Sequential(conv(3, 8, 2), nn.Conv2d(8, 8, 3, padding=1))

    def forward(self, image, points):
        sampled = F.grid_sample(self.backbone(image), points[:, None], align_corners=True)
        return F.normalize(sampled[:, :, 0].transpose(1, 2), dim=-1)


class CachedDecoder(nn.Module):
    def __init__(self):
        super().__init__()
        self.qkv = nn.Linear(16, 48)

    def forward(self, x, keys, values):
        batch, new, _ = x.shape
        past = keys.size(2)
        q, k, v = self.qkv(x).view(batch, new, 3, 2, 8).permute(2, 0, 3, 1, 4)
        keys, values = torch.cat([keys, k], 2), torch.cat([values, v], 2)
        visible = torch.arange(past + new) <= torch.arange(past, past + new)[:, None]
        y = F.scaled_dot_product_attention(q, keys, values, attn_mask=visible)
        return y.transpose(1, 2).flatten(2), keys, values


class VideoClassifier(nn.Module):
    def __init__(self):
        super().__init__()
        self.frame, self.time = conv(3, 8, 2), nn.Conv1d(8, 6, 3, padding=1)

    def forward(self, clip):
        batch, frames, channels, height, width = clip.shape
        x = self.frame(clip.reshape(batch * frames, channels, height, width)).mean((2, 3))
        return self.time(x.view(batch, frames, -1).transpose(1, 2)).mean(2)


class WindowAttention(nn.Module):
    """Always pads to whole windows, even by zero, so it needs no branch."""

    def __init__(self):
        super().__init__()
        self.embed, self.qkv = nn.Conv2d(3, 8, 2, 2), nn.Linear(8, 24)

    def forward(self, image):
        x = self.embed(image).permute(0, 2, 3, 1)
        batch, height, width, channels = x.shape
        x = F.pad(x, (0, 0, 0, (4 - width % 4) % 4, 0, (4 - height % 4) % 4))
        rows, columns = x.size(1) // 4, x.size(2) // 4
        x = x.reshape(batch, rows, 4, columns, 4, channels).transpose(2, 3).reshape(-1, 16, channels)
        q, k, v = self.qkv(x).chunk(3, dim=-1)
        x = (q @ k.transpose(1, 2)).softmax(-1) @ v
        x = x.view(batch, rows, columns, 4, 4, channels).transpose(2, 3)
        return x.reshape(batch, rows * 4, columns * 4, channels)[:, :height, :width]


# Traps: a naive export bakes in a size, a branch or a loop count.


class UnrolledGRU(nn.Module):
    """The loop is unrolled to the example's length."""

    def __init__(self):
        super().__init__()
        self.cell = nn.GRUCell(16, 8)

    def forward(self, x):
        state = x.new_zeros(x.size(0), 8)
        for step in range(x.size(1)):
            state = self.cell(x[:, step], state)
        return state


class StatisticsPooling(nn.Module):
    """The frame count becomes a Python float, so only the values are wrong at other lengths."""

    def __init__(self):
        super().__init__()
        self.frames, self.head = nn.Conv1d(20, 16, 5), nn.Linear(32, 8)

    def forward(self, mel):
        x = self.frames(mel).relu()
        count = float(x.size(2))
        mean = x.sum(2) / count
        variance = (x - mean[..., None]).square().sum(2) / count
        return self.head(torch.cat([mean, (variance + 1e-5).sqrt()], dim=1))


class PyramidPooling(nn.Module):
    """Adaptive pooling to more than one cell may be exported with a constant kernel."""

    def __init__(self):
        super().__init__()
        self.backbone, self.head = conv(3, 4, 2), nn.Conv2d(16, 3, 1)

    def forward(self, image):
        x = self.backbone(image)
        pooled = [F.interpolate(F.adaptive_avg_pool2d(x, n), x.shape[2:], mode="bilinear") for n in (1, 2, 3)]
        return self.head(torch.cat([x, *pooled], dim=1))


class YoloHead(nn.Module):
    """The grid is cached, and is rebuilt only when the feature map's size changes."""

    def __init__(self):
        super().__init__()
        self.backbone = nn.Sequential(conv(3, 8, 2), conv(8, 8, 2), nn.Conv2d(8, 6, 1))
        self.grid = self.make_grid(8, 8)

    @staticmethod
    def make_grid(height, width):
        y, x = torch.meshgrid(torch.arange(height), torch.arange(width), indexing="ij")
        return torch.stack([x, y], dim=-1).float()

    def forward(self, image):
        x = self.backbone(image).permute(0, 2, 3, 1).sigmoid()
        if self.grid.shape[:2] != x.shape[1:3]:
            self.grid = self.make_grid(x.size(1), x.size(2))
        return torch.cat([(x[..., :2] + self.grid) * 4, x[..., 2:]], dim=-1).flatten(1, 2)


def resampled_vit():
    """The positional table is resampled only where the image differs from its native size."""
    from timm.models.vision_transformer import VisionTransformer

    return VisionTransformer(
        img_size=32, patch_size=8, num_classes=5, embed_dim=16, depth=1, num_heads=2, dynamic_img_size=True
    )


class ScaledRotary(nn.Module):
    """The rotary base grows beyond 2048 positions, as in dynamic NTK scaling."""

    def __init__(self):
        super().__init__()
        self.embed, self.head = nn.Embedding(100, 16), nn.Linear(16, 4)

    def forward(self, ids):
        length, base = ids.size(1), 10000.0
        if length > 2048:
            base *= (2 * length / 2048 - 1) ** (16 / 14)
        angles = torch.arange(length)[:, None] / base ** (torch.arange(8) / 8)
        a, b = self.embed(ids).chunk(2, dim=-1)
        cos, sin = angles.cos(), angles.sin()
        return self.head(torch.cat([a * cos - b * sin, a * sin + b * cos], dim=-1))


class GrowingPositions(nn.Module):
    """The table covers 5000 frames, and longer recordings get a new one."""

    def __init__(self):
        super().__init__()
        self.project = nn.Linear(16, 8)
        self.register_buffer("table", sinusoids(5000, 8), persistent=False)

    def forward(self, x):
        length = x.size(1)
        table = self.table if length <= self.table.size(0) else sinusoids(length, 8)
        return self.project(x) * math.sqrt(8) + table[:length]


class ChunkedSeparator(nn.Module):
    """Splits at 16000 samples, so a short example has just one chunk."""

    def __init__(self):
        super().__init__()
        self.mask = nn.Sequential(nn.Conv1d(1, 4, 9, padding=4), nn.GroupNorm(1, 4), nn.Conv1d(4, 1, 1), nn.Sigmoid())

    def forward(self, wave):
        chunks = [wave[:, None, start : start + 16000] for start in range(0, wave.size(1), 16000)]
        return torch.cat([chunk * self.mask(chunk) for chunk in chunks], dim=2)[:, 0]


class PadIfNeeded(nn.Module):
    """An example that is a multiple of 8 skips the padding."""

    def __init__(self):
        super().__init__()
        self.body = nn.Sequential(nn.Conv2d(3, 8, 8, 8), nn.GELU(), nn.ConvTranspose2d(8, 3, 8, 8))

    def forward(self, x):
        height, width = x.shape[2:]
        if height % 8 or width % 8:
            x = F.pad(x, (0, -width % 8, 0, -height % 8), mode="replicate")
        return self.body(x)[:, :, :height, :width]


class LimitLongSide(nn.Module):
    """Images with a side over 960 are shrunk first, as in text detectors."""

    def __init__(self):
        super().__init__()
        self.body = nn.Sequential(conv(3, 4, 2), nn.Conv2d(4, 1, 3, 2, 1), nn.Sigmoid())

    def forward(self, x):
        height, width = x.shape[2:]
        longest = max(height, width)
        if longest > 960:
            x = F.interpolate(x, (height * 960 // longest, width * 960 // longest), mode="bilinear")
        return self.body(x)


class EdgeConv(nn.Module):
    """Python's min picks the neighbour count, which changes for clouds under 20 points."""

    def __init__(self):
        super().__init__()
        self.edge = nn.Linear(3, 8)

    def forward(self, points):
        offsets = points[:, None] - points[:, :, None]
        nearest = offsets.square().sum(-1).topk(min(20, points.size(1)), largest=False).indices
        offsets = offsets.gather(2, nearest[..., None].expand(-1, -1, -1, 3))
        return self.edge(offsets).relu().amax(2)


class SqueezedClassifier(nn.Module):
    """A bare squeeze also drops the batch axis when there is one image."""

    def __init__(self):
        super().__init__()
        self.body, self.head = conv(3, 8, 2), nn.Linear(8, 5)

    def forward(self, x):
        return self.head(F.adaptive_avg_pool2d(self.body(x), 1).squeeze()).softmax(-1)


class DenseGCN(nn.Module):
    """len() fixes the node count, and the identity of a fixed size is baked in."""

    def __init__(self):
        super().__init__()
        self.linear = nn.Linear(8, 4)

    def forward(self, x, edges):
        adjacency = torch.eye(len(x))
        adjacency[edges[0], edges[1]] = 1.0
        scale = adjacency.sum(1).rsqrt()
        return (scale[:, None] * adjacency * scale) @ self.linear(x)


class MicroBatches(nn.Module):
    """Encodes 64 rows at a time to bound memory, so a small example has one piece."""

    def __init__(self):
        super().__init__()
        self.embed, self.conv = nn.Embedding(100, 8), nn.Conv1d(8, 8, 3, padding=1)

    def forward(self, ids):
        return torch.cat([self.conv(self.embed(part).transpose(1, 2)).amax(2) for part in ids.split(64)])


class SlidingWindowAttention(nn.Module):
    """The sliding mask is built only for sequences longer than the window of 256."""

    def __init__(self):
        super().__init__()
        self.qkv = nn.Linear(16, 48)

    def forward(self, x):
        length = x.size(1)
        q, k, v = self.qkv(x)[:, None].chunk(3, dim=-1)
        distance = torch.arange(length)[:, None] - torch.arange(length)
        visible = distance >= 0
        if length > 256:
            visible = visible & (distance < 256)
        return x + F.scaled_dot_product_attention(q, k, v, attn_mask=visible)[:, 0]


IMAGE_SIZES = [(1, 32, 32), (5, 32, 32), (2, 48, 32), (2, 32, 72), (3, 37, 51), (1, 128, 96)]

CASES: list[Case] = [
    # Ordinary models.
    case("resnet", resnet, images, (2, 32, 32), IMAGE_SIZES),
    case("unet", UNet, images, (1, 32, 32), [(3, 32, 32), (1, 48, 32), (1, 32, 64), (2, 37, 51), (1, 128, 96)]),
    case("retina_head", RetinaHead, images, (2, 32, 32), IMAGE_SIZES),
    case("waveform_ctc", WaveformCTC, floats, (1, 1600), [(3, 1600), (1, 400), (2, 2345), (1, 16000)]),
    case("time_major_lstm", TimeMajorLSTM, steps_and_state, (7, 2), [(1, 2), (30, 2), (7, 1), (7, 5), (200, 3)]),
    case("sentence_encoder", SentenceEncoder, padded_tokens, (2, 12), [(1, 12), (5, 12), (2, 3), (3, 77), (1, 512)]),
    case(
        "cross_attention",
        CrossAttention,
        query_and_memory,
        (2, 10, 10),
        [(1, 10, 10), (2, 1, 10), (2, 10, 33), (4, 25, 7)],
    ),
    case("graph_sage", GraphSage, graph, (10, 30), [(25, 30), (10, 7), (3, 2), (500, 2000)]),
    case("pointnet", PointNet, floats, (2, 3, 64), [(1, 3, 64), (5, 3, 64), (2, 3, 17), (3, 3, 2048)]),
    case("ranker", Ranker, user_and_items, (4, 6, 10), [(1, 6, 10), (4, 1, 10), (4, 6, 1), (32, 50, 200)]),
    case(
        "super_resolution", SuperResolution, images, (1, 24, 24), [(3, 24, 24), (1, 17, 24), (1, 24, 45), (2, 90, 160)]
    ),
    case(
        "keypoint_descriptors",
        KeypointDescriptors,
        image_and_points,
        (1, 32, 48, 10),
        [(2, 32, 48, 10), (1, 45, 48, 10), (1, 32, 21, 10), (1, 32, 48, 1), (3, 60, 80, 300)],
    ),
    case(
        "cached_decoder",
        CachedDecoder,
        step_and_cache,
        (1, 1, 5),
        [(3, 1, 5), (1, 4, 5), (1, 1, 1), (1, 1, 300), (2, 9, 20)],
    ),
    case(
        "video_classifier",
        VideoClassifier,
        floats,
        (1, 4, 3, 16, 16),
        [(3, 4, 3, 16, 16), (1, 1, 3, 16, 16), (1, 4, 3, 25, 16), (1, 4, 3, 16, 40), (2, 16, 3, 24, 32)],
    ),
    case(
        "window_attention",
        WindowAttention,
        images,
        (2, 32, 32),
        [(1, 32, 32), (2, 44, 32), (2, 32, 50), (3, 37, 51), (1, 6, 6), (1, 128, 96)],
    ),
    # Traps.
    case("unrolled_gru", UnrolledGRU, features, (2, 6), [(1, 6), (5, 6), (2, 3), (2, 7), (3, 40)]),
    case(
        "statistics_pooling",
        StatisticsPooling,
        floats,
        (2, 20, 100),
        [(1, 20, 100), (5, 20, 100), (2, 20, 101), (2, 20, 30), (3, 20, 600)],
    ),
    case(
        "pyramid_pooling",
        PyramidPooling,
        images,
        (1, 24, 24),
        [(3, 24, 24), (1, 48, 24), (1, 24, 36), (1, 26, 24), (2, 37, 51)],
    ),
    case("yolo_head", YoloHead, images, (1, 32, 32), [(4, 32, 32), (1, 64, 32), (1, 32, 48), (1, 16, 64), (2, 96, 96)]),
    case(
        "resampled_vit",
        resampled_vit,
        images,
        (2, 32, 32),
        [(1, 32, 32), (5, 32, 32), (2, 48, 32), (2, 32, 64), (2, 16, 64), (1, 96, 96)],
    ),
    case("scaled_rotary", ScaledRotary, tokens, (2, 16), [(1, 16), (5, 16), (2, 100), (2, 2048), (2, 2049), (1, 4096)]),
    case("growing_positions", GrowingPositions, features, (1, 50), [(4, 50), (1, 7), (2, 800), (1, 5000), (1, 6000)]),
    case(
        "chunked_separator",
        ChunkedSeparator,
        floats,
        (1, 4000),
        [(3, 4000), (1, 1234), (1, 16000), (1, 20000), (2, 48000)],
    ),
    case(
        "pad_if_needed",
        PadIfNeeded,
        images,
        (1, 32, 32),
        [(3, 32, 32), (1, 64, 32), (1, 32, 48), (1, 35, 32), (1, 32, 44), (2, 37, 51)],
    ),
    case(
        "limit_long_side",
        LimitLongSide,
        images,
        (1, 48, 64),
        [(3, 48, 64), (1, 100, 64), (1, 48, 320), (1, 48, 1280), (1, 1100, 64)],
    ),
    case("edge_conv", EdgeConv, floats, (2, 64, 3), [(1, 64, 3), (4, 64, 3), (2, 256, 3), (2, 20, 3), (2, 12, 3)]),
    case("squeezed_classifier", SqueezedClassifier, images, (2, 32, 32), IMAGE_SIZES),
    case("dense_gcn", DenseGCN, graph, (10, 30), [(10, 5), (10, 60), (6, 30), (25, 30), (100, 400)]),
    case("micro_batches", MicroBatches, tokens, (4, 12), [(1, 12), (4, 40), (64, 12), (65, 12), (200, 20)]),
    case(
        "sliding_window_attention",
        SlidingWindowAttention,
        features,
        (2, 24),
        [(1, 24), (5, 24), (2, 1), (2, 256), (2, 300), (1, 700)],
    ),
]

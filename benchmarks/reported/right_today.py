"""Right ports of today's architectures that compute their source's function in a very different way.

The cases are model-written.
"""

import copy
import math
from functools import partial

import keras
import numpy as np
import timm
import torch
import transformers
from scipy import signal
from today_models import (
    VOCABULARY,
    Attention,
    Decoder,
    LoosePair,
    MelPower,
    Rotary,
    language_model,
    merge_heads,
    padded,
    prompt,
    randomised,
    rotate_halves,
    split_heads,
    text_encoder,
    unpadded_positions,
)
from torch import nn
from torch.nn import functional

from kit import Pair, conv_from, export, keras_chain, normal, right, tones, with_weights_of


@right("")
def interleaved_rotary_with_online_softmax():
    """The target permutes its projections for interleaved rotary pairs and attends one block of keys at a time."""

    class BlockwiseAttention(Attention):
        def __init__(self, original):
            super().__init__(original)
            for projection in (self.q_proj, self.k_proj):
                projection.weight.copy_(projection.weight.view(-1, 2, 4, 32).transpose(1, 2).reshape(-1, 32))

        def rotate(self, features, rotation):
            (cos, sin), even, odd = rotation, features[..., ::2], features[..., 1::2]
            return torch.stack([even * cos - odd * sin, odd * cos + even * sin], -1).flatten(-2)

        def attend(self, query, key, value):
            visible = self.visible(query.shape[2], key.shape[2])
            peak, total, mixed = torch.full_like(query[..., :1], -math.inf), 0, 0
            for keys, values, seen in zip(key.split(8, 2), value.split(8, 2), visible.split(8, 1), strict=True):
                scores = (query @ keys.transpose(2, 3) * 8**-0.5).masked_fill(~seen, -math.inf)
                new_peak = torch.maximum(peak, scores.amax(-1, keepdim=True))
                weights, rescale = (scores - new_peak).exp(), (peak - new_peak).exp()
                total = total * rescale + weights.sum(-1, keepdim=True)
                mixed, peak = mixed * rescale + weights @ values, new_peak
            return mixed / total

    source = language_model("llama")
    return Pair(source, Decoder(source, BlockwiseAttention), prompt(2, 21))


@right("")
def sliding_window_decoded_from_a_ring_buffer():
    """The target decodes token by token and overwrites its oldest key, where the source masks one full pass."""

    class RingAttention(Attention):
        def remember(self, key, value, cache):
            slot = cache.get("written", 0) % self.window
            cache["written"] = cache.get("written", 0) + 1
            for kind, new in (("key", key), ("value", value)):
                ring = cache.get(kind, new[:, :, :0])
                cache[kind] = torch.cat([ring[:, :, :slot], new, ring[:, :, slot + 1 :]], 2)
            return cache["key"], cache["value"]

    class TokenByToken(Decoder):
        def forward(self, input_ids):
            caches, steps = self.empty_caches(), self.embedding(input_ids).split(1, 1)
            return torch.cat([self.step(hidden, position, caches) for position, hidden in enumerate(steps)], 1)

    source = language_model("mistral", sliding_window=6)
    return Pair(source, TokenByToken(source, partial(RingAttention, window=6)), prompt(2, 15))


@right("")
def encoder_run_without_its_padding():
    """The target runs only the real tokens of each row and leaves zeros where the source computes padded states."""

    class Unpadded(nn.Module):
        def __init__(self, bert):
            super().__init__()
            self.bert = bert

        def forward(self, input_ids, attention_mask):
            hidden = torch.zeros(*input_ids.shape, 32, dtype=self.bert.dtype)
            for row, mask in enumerate(attention_mask):
                kept = mask.nonzero()[:, 0]
                if len(kept):
                    hidden[row, kept] = self.bert(input_ids[row, kept][None], position_ids=kept[None])[0][0]
            return hidden

    source = text_encoder("bert")
    return LoosePair(source, Unpadded(copy.deepcopy(source)), padded([13, 6, 9]), specified=unpadded_positions)


@right("")
def left_padded_decoder_with_fused_attention():
    """Eager and fused attention treat the fully masked rows of left padding differently and agree on real tokens."""

    def gpt2(attention):
        sizes = {"vocab_size": VOCABULARY, "n_positions": 128, "n_embd": 32, "n_layer": 2, "n_head": 4}
        config = transformers.GPT2Config(**sizes, bos_token_id=1, eos_token_id=2, use_cache=False)
        return transformers.AutoModelForCausalLM.from_config(config, attn_implementation=attention)

    source = randomised(gpt2("eager"))
    target = with_weights_of(source, gpt2("sdpa"))
    return LoosePair(source, target, padded([12, 5, 8], "left"), specified=unpadded_positions)


@right("")
def rewritten_decoder_exported_with_free_axes():
    """The target is an export of a rewritten decoder that builds its mask and positions for any batch and length."""
    source, ids = language_model("mistral", sliding_window=24), prompt(2, 11)
    port = Decoder(source, partial(Attention, window=24))
    target = export(port, ids, input_names=["input_ids"], dynamic_axes={"input_ids": {0: "batch", 1: "length"}})
    return Pair(source, target, {"input_ids": ids})


@right("")
def convnext_exported_at_one_size():
    """The source takes any image, and the export declares the single batch and size that it was traced on."""
    source = randomised(timm.models.ConvNeXt(depths=(1, 1, 1, 1), dims=(8, 8, 16, 16), num_classes=10, use_grn=True))
    image = normal(1, 3, 64, 96)
    return Pair(source, export(source, image), image)


@right("")
def mixtral_with_every_expert_evaluated():
    """The target runs all experts on all tokens and zeroes the weights of those that the router did not choose."""

    class DenseExperts(nn.Module):
        def __init__(self, sparse):
            super().__init__()
            self.router = nn.Parameter(sparse.gate.weight.clone())
            self.gate_up = nn.Parameter(sparse.experts.gate_up_proj.transpose(1, 2).contiguous())
            self.down = nn.Parameter(sparse.experts.down_proj.transpose(1, 2).contiguous())

        def forward(self, hidden):
            logits = hidden @ self.router.T
            best, chosen = logits.topk(2)
            weights = torch.zeros_like(logits).scatter(-1, chosen, best.softmax(-1))
            gate, up = torch.einsum("btd,edh->bteh", hidden, self.gate_up).chunk(2, -1)
            return torch.einsum("bteh,ehd->btd", functional.silu(gate) * up * weights[..., None], self.down)

    source = language_model("mixtral", num_local_experts=6, num_experts_per_tok=2)
    source.set_experts_implementation("eager")
    target = Decoder(source)
    target.rotary = Rotary(base=source.config.rope_parameters["rope_theta"])
    for block in target.blocks:
        block.mlp = DenseExperts(block.mlp)
    return Pair(source, target, prompt(2, 14))


@right("")
def reranker_orders_duplicate_passages_differently():
    """Both models rank passages by score, and they list identical passages in opposite orders."""

    class Reranker(nn.Module):
        def __init__(self):
            super().__init__()
            self.embedding = nn.Embedding(VOCABULARY, 16)

        def rank(self, scores):
            return tuple(scores.sort(descending=True, stable=True))

        def forward(self, query, passages):
            similarity = (self.embedding(query)[:, None, :, None] * self.embedding(passages)[:, :, None]).sum(-1)
            return self.rank(similarity.amax(-1).sum(-1))

    class ReversedSort(Reranker):
        def rank(self, scores):
            return tuple(part.flip(-1) for part in scores.sort(stable=True))

    def ties_by_index(outputs, inputs):
        scores, indices = outputs
        return [scores, np.take_along_axis(indices, np.lexsort((indices, -scores)), -1)]

    source, passages = randomised(Reranker()), prompt(2, 7, 10)
    passages[:, 5] = passages[:, 1]
    return LoosePair(source, with_weights_of(source, ReversedSort()), (prompt(2, 4), passages), specified=ties_by_index)


@right("")
def log_mel_by_convolution_on_a_clean_tone():
    """The target replaces the FFT with a convolution, and the logarithm magnifies the rounding in faint bands."""

    class LogMel(MelPower):
        def forward(self, audio):
            return (super().forward(audio) + 1e-10).log()

    class ConvolvedLogMel(MelPower):
        def forward(self, audio):
            angles = torch.outer(torch.arange(65), torch.arange(128)).double() * (2 * math.pi / 128)
            basis = torch.cat([angles.cos(), angles.sin()]).to(audio.dtype) * self.window
            centred = functional.pad(audio[:, None], (64, 64), "reflect")
            real, imaginary = functional.conv1d(centred, basis[:, None], stride=64).chunk(2, 1)
            return (self.filters @ (real.square() + imaginary.square()) + 1e-10).log()

    audio = 0.6 * np.sin(np.outer([0.17, 0.31], np.arange(2048))) + normal(2, 2048, scale=1e-4)
    return LoosePair(LogMel(), ConvolvedLogMel(), audio.astype(np.float32), ill_conditioned=True)


@right("")
def vit_served_in_float16():
    """The target keeps float32 at its edges and runs the whole vision transformer in float16."""

    class CastAtTheEdges(nn.Module):
        def __init__(self, model):
            super().__init__()
            self.model = model

        def forward(self, image):
            return self.model(image.to(self.model.head.weight.dtype)).to(image.dtype)

    sizes = {"img_size": 32, "patch_size": 8, "embed_dim": 32, "depth": 2, "num_heads": 4, "num_classes": 10}
    source = randomised(timm.models.VisionTransformer(**sizes))
    return Pair(source, CastAtTheEdges(copy.deepcopy(source).half()), normal(2, 3, 32, 32), precision="float16")


@right("")
def bfloat16_decoder_prefilled_in_chunks():
    """The target feeds a bfloat16 model five tokens at a time through a cache and fused attention."""

    class ChunkedPrefill(nn.Module):
        def __init__(self, model):
            super().__init__()
            self.model = model

        def forward(self, input_ids):
            step = partial(self.model, cache=transformers.DynamicCache(), use_cache=True)
            return torch.cat([step(chunk).logits for chunk in input_ids.split(5, 1)], 1)

    source = language_model("qwen2")
    fused = with_weights_of(source, language_model("qwen2", attention="sdpa"))
    return Pair(source.bfloat16(), ChunkedPrefill(fused.bfloat16()), prompt(2, 17), precision="bfloat16")


@right("")
def state_space_scan_in_chunks():
    """The source steps a selective state space through time, and the target uses masked products within chunks."""

    class Recurrent(nn.Module):
        def __init__(self):
            super().__init__()
            self.norm, self.mix = nn.LayerNorm(16), nn.Linear(16, 33)
            self.out = nn.Linear(16, 16)

        def scan(self, read, write, value, log_decay):
            state, outputs = 0, []
            for time in range(value.shape[1]):
                state = log_decay[:, time, None].exp() * state + write[:, time, :, None] * value[:, time, None]
                outputs.append(read[:, time, None] @ state)
            return torch.cat(outputs, 1)

        def forward(self, frames):
            read, write, value, step = self.mix(self.norm(frames)).split([8, 8, 16, 1], -1)
            step = functional.softplus(step - 1)
            return frames + self.out(self.scan(read, write * step, value, -step))

    class Chunked(Recurrent):
        def scan(self, read, write, value, log_decay):
            state, outputs = value.new_zeros(len(value), 8, 16), []
            chunks = (part.split(8, 1) for part in (read, write, value, log_decay))
            for reads, writes, values, decays in zip(*chunks, strict=True):
                total = decays.cumsum(1)
                within = (total - total.mT).tril().exp().tril()
                outputs.append((reads @ writes.mT * within) @ values + total.exp() * (reads @ state))
                state = total[:, -1:].exp() * state + (writes * (total[:, -1:] - total).exp()).mT @ values
            return torch.cat(outputs, 1)

    source = randomised(Recurrent())
    return Pair(source, with_weights_of(source, Chunked()), normal(2, 27, 16))


@right("")
def latent_attention_with_absorbed_projections():
    """The target attends in the compressed space of multi-head latent attention and never forms keys or values."""

    class LatentAttention(nn.Module):
        def __init__(self):
            super().__init__()
            self.query, self.compress = nn.Linear(32, 64, bias=False), nn.Linear(32, 20, bias=False)
            self.norm, self.rotary = nn.RMSNorm(12, 1e-6), Rotary()
            self.keys, self.values = nn.Linear(12, 32, bias=False), nn.Linear(12, 32, bias=False)
            self.out = nn.Linear(32, 32)

        def scores(self, content, latent):
            return content @ split_heads(self.keys(latent)).mT

        def mix(self, weights, latent):
            return weights @ split_heads(self.values(latent))

        def forward(self, hidden):
            length = hidden.shape[1]
            rotation = self.rotary(torch.arange(length))
            content, position = split_heads(self.query(hidden), 16).chunk(2, -1)
            latent, shared_key = self.compress(hidden).split([12, 8], -1)
            latent = self.norm(latent)
            by_position = rotate_halves(position, *rotation) @ rotate_halves(shared_key[:, None], *rotation).mT
            scores = (self.scores(content, latent) + by_position) / 4
            future = torch.ones(length, length, dtype=torch.bool).triu(1)
            return self.out(merge_heads(self.mix(scores.masked_fill(future, -math.inf).softmax(-1), latent)))

    class Absorbed(LatentAttention):
        def scores(self, content, latent):
            return content @ self.keys.weight.view(4, 8, 12) @ latent[:, None].mT

        def mix(self, weights, latent):
            return weights @ latent[:, None] @ self.values.weight.view(4, 8, 12).mT

    source = randomised(LatentAttention())
    return Pair(source, with_weights_of(source, Absorbed()), normal(2, 13, 32))


@right("")
def keras_transposed_convolution_as_pixel_shuffle():
    """The target is channels-first and replaces a transposed convolution with a plain one and a pixel shuffle."""
    stem = keras.layers.Conv2D(6, 3, padding="same", activation="relu")
    transposed = keras.layers.Conv2DTranspose(4, 3, 2, "same")
    source = keras_chain((None, None, 3), stem, keras.layers.MaxPooling2D(padding="same"), transposed)
    kernel, bias = map(torch.tensor, transposed.get_weights())
    # Tap `2 * back + phase` carries the input pixel `back` steps earlier to the output pixel of that phase.
    taps = functional.pad(kernel.permute(2, 3, 0, 1), (0, 1, 0, 1)).reshape(4, 6, 2, 2, 2, 2).flip(2, 4)
    phases = nn.Conv2d(6, 16, 2)
    phases.weight.copy_(taps.permute(0, 3, 5, 1, 2, 4).reshape(16, 6, 2, 2))
    phases.bias.copy_(bias.repeat_interleave(4))
    target = nn.Sequential(
        conv_from(stem, padding=1),
        nn.ReLU(),
        nn.MaxPool2d(2, ceil_mode=True),
        nn.ZeroPad2d((1, 0, 1, 0)),
        phases,
        nn.PixelShuffle(2),
    )
    return Pair(source, target, normal(2, 14, 18, 3))


@right("")
def causal_codec_streamed_through_numpy_filters():
    """The target function streams blocks of audio through stateful filters in place of two causal convolutions."""
    first, second = randomised(nn.Conv1d(1, 4, 7)), randomised(nn.Conv1d(4, 3, 3, dilation=4))
    source = nn.Sequential(
        nn.Unflatten(1, (1, -1)), nn.ZeroPad1d((6, 0)), first, nn.ELU(), nn.ZeroPad1d((8, 0)), second
    )

    def streamed(conv, channels):
        weight, dilation = conv.weight.detach().numpy(), conv.dilation[0]
        outputs = np.zeros((len(channels), len(weight), channels.shape[-1]))
        for written, read in np.ndindex(weight.shape[:2]):
            taps = np.zeros((weight.shape[2] - 1) * dilation + 1)
            taps[::dilation] = weight[written, read, ::-1]
            state = np.zeros((len(channels), len(taps) - 1))
            for start in range(0, channels.shape[-1], 320):
                block, state = signal.lfilter(taps, [1.0], channels[:, read, start : start + 320], zi=state)
                outputs[:, written, start : start + 320] += block
        return outputs + conv.bias.detach().numpy()[:, None]

    own_first, own_second = copy.deepcopy((first, second))

    def encode(audio):
        hidden = streamed(own_first, audio[:, None])
        return streamed(own_second, np.where(hidden > 0, hidden, np.expm1(hidden.clip(max=0)))).astype(np.float32)

    return Pair(source, encode, tones([0.6, 0.2], 1000))

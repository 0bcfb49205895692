"""Tiny untrained models with trained tokenizers, and a GGUF converter that keeps llama.cpp's conventions.

Everything is written into the current directory. llama.cpp's programs must be on the PATH.
"""

import io
import json
import math
import random
import subprocess
from dataclasses import dataclass, field
from pathlib import Path

import gguf
import numpy as np
import sentencepiece
import torch
import transformers
from tokenizers import AddedToken, Regex, Tokenizer, decoders, models, normalizers, pre_tokenizers, processors, trainers

SOURCE = Path("source")
SPACE = "\u2581"
LINES = [
    "The ferry leaves at {n} and doesn't wait for anyone who's still buying tickets.",
    "We've counted {n} herons, {m} geese and one very patient cormorant since Tuesday.",
    "I'LL SAY IT AGAIN: THE BRIDGE ISN'T OPEN, AND THEY'RE NOT SELLING PASSES!",
    "She'd planted {m} rows of barley before the rain came over the northern ridge.",
    "def total(items, limit={n}):\n    result = 0\n    for item in items:\n        result += item.price\n",
    'if (count >= {m}) {{\n\treturn "done";\n}}\n\n',
    "Invoice #{n}: ${m}.50 (paid), reference {n}{m}, due 2024-03-15.",
    "Le garçon a commandé un café crème près de la fenêtre; Müller grüßt höflich.",
    "Сегодня на реке туман, и лодки стоят у берега. 今天河上有雾，小船停在岸边。",
    "A user asks a question, the system keeps its rules, and the assistant model writes an answer.",
    "Wait... really?! Yes -- see notes/index.html, or e-mail the well-known author.\n\n",
    "Measurements:  {m} kg,   {n} mm,    1000000 cycles, 3.14159 radians.\r\n",
    "Nothing about the weather suggested that morning would bring anything different from yesterday.",
    "Quick foxes jump over lazy dogs while children gather bright yellow flowers by the old stone wall.",
]


def corpus(count=600, seed=0):
    rng = random.Random(seed)
    return [rng.choice(LINES).format(n=rng.randrange(100, 2100), m=rng.randrange(100)) for _ in range(count)]


HEADERS = (
    "{{ bos_token }}{% for m in messages %}"
    "{{ '<|start_header_id|>' + m['role'] + '<|end_header_id|>\\n\\n' + m['content'] | trim + '<|eot_id|>' }}"
    "{% endfor %}{% if add_generation_prompt %}"
    "{{ '<|start_header_id|>assistant<|end_header_id|>\\n\\n' }}{% endif %}"
)
CHATML = (
    "{% if messages[0]['role'] != 'system' %}{{ '<|im_start|>system\\nYou are Heron, a careful guide.<|im_end|>\\n' }}"
    "{% endif %}{% for m in messages %}{{ '<|im_start|>' + m['role'] + '\\n' + m['content'] + '<|im_end|>\\n' }}"
    "{% endfor %}{% if add_generation_prompt %}{{ '<|im_start|>assistant\\n' }}{% endif %}"
)
THINKING = (
    "{% for m in messages %}{% set text = m['content'] %}"
    "{% if m['role'] == 'assistant' %}{% set text = text.split('</think>')[-1] %}{% endif %}"
    "{{ '<|im_start|>' + m['role'] + '\\n' + text + '<|im_end|>\\n' }}"
    "{% endfor %}{% if add_generation_prompt %}{{ '<|im_start|>assistant\\n' }}{% endif %}"
)
BRACKETS = (
    "{{ bos_token }}{% for m in messages %}"
    "{% if m['role'] == 'system' %}{{ '<<SYS>>' + m['content'] + '<</SYS>>\\n' }}"
    "{% elif m['role'] == 'user' %}{{ '[INST] ' + m['content'] + ' [/INST]' }}"
    "{% else %}{{ ' ' + m['content'] + eos_token }}{% endif %}{% endfor %}"
)
TAGS = (
    "{% for m in messages %}{{ '<|' + m['role'] + '|>\\n' + m['content'] + '<|end|>\\n' }}{% endfor %}"
    "{% if add_generation_prompt %}{{ '<|assistant|>\\n' }}{% endif %}"
)
TURNS = (
    "{{ bos_token }}{% for m in messages %}{% set role = 'model' if m['role'] == 'assistant' else m['role'] %}"
    "{{ '<start_of_turn>' + role + '\\n' + m['content'] | trim + '<end_of_turn>\\n' }}{% endfor %}"
    "{% if add_generation_prompt %}{{ '<start_of_turn>model\\n' }}{% endif %}"
)
SPEAKERS = (
    "{% for m in messages %}{{ '<|speaker|>' + m['role'] + ': ' + m['content'] + '<|over|>' }}{% endfor %}"
    "{% if add_generation_prompt %}{{ '<|speaker|>assistant:' }}{% endif %}"
)


@dataclass(frozen=True)
class Style:
    """A kind of tokenizer. `pre` is llama.cpp's name for its splitting, or None for SentencePiece."""

    pre: str | None
    specials: tuple
    bos: str | None
    stops: tuple
    template: str | None
    add_bos: bool = False
    plain_added: tuple = ()
    space_prefix: bool = True
    strips_right: bool = False


_LLAMA3 = ("<|begin_of_text|>", "<|end_of_text|>", "<|start_header_id|>", "<|end_header_id|>", "<|eot_id|>")
_CHATML = ("<|endoftext|>", "<|im_start|>", "<|im_end|>")
_CHATML_STOPS = ("<|im_end|>", "<|endoftext|>")
_PHI = ("<|endoftext|>", "<|assistant|>", "<|system|>", "<|end|>", "<|user|>")
STYLES = {
    "gpt2": Style("gpt-2", ("<|endoftext|>",), "<|endoftext|>", ("<|endoftext|>",), None),
    "speakers": Style("gpt-2", ("<|doc|>", "<|speaker|>", "<|over|>"), "<|doc|>", ("<|over|>",), SPEAKERS),
    "llama3": Style("llama-bpe", _LLAMA3, _LLAMA3[0], ("<|eot_id|>", "<|end_of_text|>"), HEADERS, add_bos=True),
    "qwen2": Style("qwen2", _CHATML, None, _CHATML_STOPS, CHATML, plain_added=("<tool_call>", "</tool_call>")),
    "qwen3": Style("qwen2", _CHATML, None, _CHATML_STOPS, THINKING, plain_added=("<think>", "</think>")),
    "digits": Style("smollm", _CHATML, "<|im_start|>", _CHATML_STOPS, CHATML),
    "llama2": Style(None, (), "<s>", ("</s>",), BRACKETS, add_bos=True),
    "phi3": Style(None, _PHI, "<s>", ("<|endoftext|>", "<|end|>"), TAGS, strips_right=True),
    "gemma": Style(
        None,
        ("<start_of_turn>", "<end_of_turn>"),
        "<bos>",
        ("<eos>", "<end_of_turn>"),
        TURNS,
        add_bos=True,
        plain_added=("<table>", "</table>"),
        space_prefix=False,
    ),
}


def _splitter(pre):
    if pre == "gpt-2":
        return pre_tokenizers.ByteLevel(add_prefix_space=False)
    if pre == "smollm":
        return pre_tokenizers.Sequence([pre_tokenizers.Digits(individual_digits=True), _splitter("gpt-2")])
    digits = r"\p{N}{1,3}" if pre == "llama-bpe" else r"\p{N}"
    pattern = (
        rf"(?i:'s|'t|'re|'ve|'m|'ll|'d)|[^\r\n\p{{L}}\p{{N}}]?\p{{L}}+|{digits}"
        r"| ?[^\s\p{L}\p{N}]+[\r\n]*|\s*[\r\n]+|\s+(?!\S)|\s+"
    )
    as_bytes = pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=False)
    return pre_tokenizers.Sequence([pre_tokenizers.Split(Regex(pattern), "isolated"), as_bytes])


def _byte_level(style):
    tokenizer = Tokenizer(models.BPE(ignore_merges=style.pre == "llama-bpe"))
    if style.pre == "qwen2":
        tokenizer.normalizer = normalizers.NFC()
    tokenizer.pre_tokenizer = _splitter(style.pre)
    tokenizer.decoder = decoders.ByteLevel()
    trainer = trainers.BpeTrainer(
        vocab_size=800,
        initial_alphabet=pre_tokenizers.ByteLevel.alphabet(),
        special_tokens=list(style.specials) if style.pre == "smollm" else [],
        show_progress=False,
    )
    tokenizer.train_from_iterator(corpus(), trainer)
    return tokenizer


def _sentence_piece(style):
    """Saves tokenizer.model, and gives the same tokenizer in the tokenizers library's form."""
    gemma_layout = {
        "pad_id": 0, "eos_id": 1, "bos_id": 2, "unk_id": 3, "bos_piece": "<bos>", "eos_piece": "<eos>",
        "user_defined_symbols": [*style.specials, *style.plain_added],
    }  # fmt: skip
    proto = io.BytesIO()
    sentencepiece.SentencePieceTrainer.train(
        sentence_iterator=iter(corpus()),
        model_writer=proto,
        model_type="bpe",
        vocab_size=800,
        byte_fallback=True,
        split_digits=True,
        character_coverage=0.995,
        normalization_rule_name="identity",
        remove_extra_whitespaces=False,
        add_dummy_prefix=style.space_prefix,
        num_threads=1,
        minloglevel=2,
        **(gemma_layout if style.bos == "<bos>" else {}),
    )
    (SOURCE / "tokenizer.model").write_bytes(proto.getvalue())
    pieces = sentencepiece.SentencePieceProcessor(model_proto=proto.getvalue())
    vocab = {pieces.id_to_piece(i): i for i in range(len(pieces))}
    halves = ((word[:cut], word[cut:]) for word in vocab for cut in range(1, len(word)))
    merges = [(left, right) for left, right in halves if left in vocab and right in vocab]
    tokenizer = Tokenizer(models.BPE(vocab, merges, unk_token="<unk>", fuse_unk=True, byte_fallback=True))
    prefix = [normalizers.Prepend(SPACE)] if style.space_prefix else []
    tokenizer.normalizer = normalizers.Sequence([*prefix, normalizers.Replace(" ", SPACE)])
    strip = [decoders.Strip(" ", 1, 0)] if style.space_prefix else []
    steps = [decoders.Replace(SPACE, " "), decoders.ByteFallback(), decoders.Fuse(), *strip]
    tokenizer.decoder = decoders.Sequence(steps)
    controls = [word for word, i in vocab.items() if pieces.is_control(i) or pieces.is_unknown(i)]
    tokenizer.add_special_tokens([_added(style, word, special=True) for word in controls])
    return tokenizer


def _added(style, word, special):
    strips = style.strips_right and word not in ("<unk>", "<s>", "<|endoftext|>")
    return AddedToken(word, special=special, normalized=False, rstrip=strips)


def make_tokenizer(style):
    SOURCE.mkdir(exist_ok=True)
    tokenizer = _byte_level(style) if style.pre else _sentence_piece(style)
    tokenizer.add_special_tokens([_added(style, word, special=True) for word in style.specials])
    tokenizer.add_tokens([_added(style, word, special=False) for word in style.plain_added])
    if style.add_bos:
        tokenizer.post_processor = processors.TemplateProcessing(
            single=f"{style.bos} $A",
            pair=f"{style.bos} $A {style.bos}:1 $B:1",
            special_tokens=[(style.bos, tokenizer.token_to_id(style.bos))],
        )
    named = {"bos_token": style.bos, "eos_token": style.stops[0], "unk_token": None if style.pre else "<unk>"}
    wrapped = transformers.PreTrainedTokenizerFast(tokenizer_object=tokenizer, chat_template=style.template, **named)
    wrapped.save_pretrained(SOURCE)
    return tokenizer


def _initialise(model, seed):
    """Rows and columns get uneven scales, as trained weights have."""
    generator = torch.Generator().manual_seed(seed)
    for name, parameter in model.named_parameters():
        values = torch.randn(parameter.shape, generator=generator)
        if name.endswith("bias"):
            values *= 0.2
        elif parameter.ndim == 1:
            values = 0.15 * values + (0 if model.config.model_type.startswith("gemma") else 1)
        else:
            *_, rows, columns = parameter.shape
            values *= (0.2 * torch.randn(rows, 1, generator=generator)).exp()
            values *= (0.2 * torch.randn(columns, generator=generator)).exp()
            values *= 0.03 if any(word in name for word in ("embed", "wte", "wpe")) else columns**-0.5
        parameter.data.copy_(values)


def make_source(family, style, seed, dtype="float32", padding=0, shard_size="1GB", **changes):
    """Saves a model and its tokenizer. `padding` adds rows to the embedding that no token uses."""
    transformers.logging.set_verbosity_error()
    transformers.logging.disable_progress_bar()
    tokenizer = make_tokenizer(style)
    stops = [tokenizer.token_to_id(word) for word in style.stops]
    settings = {
        "vocab_size": tokenizer.get_vocab_size() + padding,
        "hidden_size": 64,
        "num_hidden_layers": 3,
        "num_attention_heads": 4,
        "max_position_embeddings": 2048,
        "bos_token_id": tokenizer.token_to_id(style.bos) if style.bos else None,
        "eos_token_id": stops[0],
        "pad_token_id": None,
    }
    if family != "gpt2":
        settings |= {"intermediate_size": 128, "num_key_value_heads": 2, "rms_norm_eps": 1e-5}
    config = transformers.AutoConfig.for_model(family, **json.loads(json.dumps(settings | changes)))
    model = transformers.AutoModelForCausalLM.from_config(config)
    _initialise(model, seed)
    model.generation_config.eos_token_id = stops if len(stops) > 1 else stops[0]
    model.to(getattr(torch, dtype)).save_pretrained(SOURCE, max_shard_size=shard_size)
    return model.float().eval()


ARCHITECTURES = {"mistral": "llama", "mixtral": "llama", "gemma3_text": "gemma3", "qwen3_moe": "qwen3moe"}


@dataclass
class Draft:
    """A GGUF file before it is written. A key that starts with a dot belongs to the architecture."""

    architecture: str
    keys: dict = field(default_factory=dict)
    tensors: dict = field(default_factory=dict)

    def token(self, word):
        return self.keys["tokenizer.ggml.tokens"].index(word)

    def write(self, path, kind="F32"):
        writer = gguf.GGUFWriter(path, self.architecture)
        writer.add_file_type(gguf.LlamaFileType["ALL_F32" if kind == "F32" else f"MOSTLY_{kind}"])
        writer.add_quantization_version(gguf.GGML_QUANT_VERSION)
        adders = {
            bool: writer.add_bool, int: writer.add_uint32, float: writer.add_float32,
            str: writer.add_string, list: writer.add_array,
        }  # fmt: skip
        for key, value in self.keys.items():
            if key == "general.alignment":
                writer.add_custom_alignment(value)
            else:
                adders[type(value)](self.architecture + key if key.startswith(".") else key, value)
        for name, values in self.tensors.items():
            stays_exact = values.ndim == 1 or "ffn_gate_inp" in name or "position_embd" in name
            stored = gguf.GGMLQuantizationType["F32" if stays_exact else kind]
            data = gguf.quants.quantize(np.ascontiguousarray(values, np.float32), stored)
            writer.add_tensor(name, data, raw_dtype=stored)
        writer.write_header_to_file()
        writer.write_kv_data_to_file()
        writer.write_tensors_to_file()
        writer.close()


def interleave(values, head):
    """Reorders each head's rows from transformers' two halves into llama.cpp's adjacent pairs."""
    order = np.arange(len(values)).reshape(-1, 2, head // 2).transpose(0, 2, 1).ravel()
    return values[order]


def _head_width(config):
    return getattr(config, "head_dim", None) or config.hidden_size // config.num_attention_heads


def _add_tensors(draft, model):
    config = model.config
    architecture = next(key for key, name in gguf.MODEL_ARCH_NAMES.items() if name == draft.architecture)
    names = gguf.get_tensor_name_map(architecture, config.num_hidden_layers)
    for name, parameter in model.named_parameters():
        values = parameter.detach().numpy().copy()
        block = f"blk.{name.split('.')[2]}" if ".layers." in name else None
        if name.endswith("experts.gate_up_proj"):
            gate, up = np.split(values, 2, axis=1)
            draft.tensors |= {f"{block}.ffn_gate_exps.weight": gate, f"{block}.ffn_up_exps.weight": up}
        elif name.endswith("experts.down_proj"):
            draft.tensors[f"{block}.ffn_down_exps.weight"] = values
        elif name.endswith("mlp.gate.weight"):
            draft.tensors[f"{block}.ffn_gate_inp.weight"] = values
        else:
            if draft.architecture in ("llama", "granite") and (".q_proj" in name or ".k_proj" in name):
                values = interleave(values, _head_width(config))
            if draft.architecture.startswith("gemma") and name.endswith("norm.weight"):
                values += 1
            if draft.architecture == "gpt2" and ".c_" in name:
                values = values.T
            draft.tensors[names.get_name(name, try_suffixes=(".weight", ".bias"))] = values


def llama3_divisors(rope, width):
    wavelengths = 2 * math.pi * rope["rope_theta"] ** (np.arange(0, width, 2) / width)
    turns = rope["original_max_position_embeddings"] / wavelengths
    kept = np.clip((turns - rope["low_freq_factor"]) / (rope["high_freq_factor"] - rope["low_freq_factor"]), 0, 1)
    return 1 / (kept + (1 - kept) / rope["factor"])


def _add_rope(draft, config):
    rope = config.rope_parameters
    if "full_attention" in rope:
        draft.keys[".rope.freq_base_swa"] = float(rope["sliding_attention"]["rope_theta"])
        rope = rope["full_attention"]
    width = int(_head_width(config) * rope.get("partial_rotary_factor", 1))
    draft.keys[".rope.freq_base"] = float(rope["rope_theta"])
    if draft.architecture in ("llama", "granite", "phi3"):
        draft.keys[".rope.dimension_count"] = width
    kind, original = rope["rope_type"], rope.get("original_max_position_embeddings")
    if kind in ("linear", "yarn"):
        draft.keys |= {".rope.scaling.type": kind, ".rope.scaling.factor": float(rope["factor"])}
    if kind in ("yarn", "longrope"):
        draft.keys[".rope.scaling.original_context_length"] = original
    if kind == "llama3":
        draft.tensors["rope_freqs.weight"] = llama3_divisors(rope, width)
    if kind == "longrope":
        growth = math.log(config.max_position_embeddings / original) / math.log(original)
        draft.keys[".rope.scaling.attn_factor"] = math.sqrt(1 + growth)
        draft.tensors["rope_factors_long.weight"] = np.array(rope["long_factor"])
        draft.tensors["rope_factors_short.weight"] = np.array(rope["short_factor"])


def _add_sizes(draft, config):
    draft.keys |= {
        "general.type": "model",
        "general.name": f"Heron {config.model_type}",
        ".block_count": config.num_hidden_layers,
        ".context_length": config.max_position_embeddings,
        ".embedding_length": config.hidden_size,
        ".attention.head_count": config.num_attention_heads,
    }
    if draft.architecture == "gpt2":
        draft.keys[".feed_forward_length"] = 4 * config.hidden_size
        draft.keys[".attention.layer_norm_epsilon"] = config.layer_norm_epsilon
        return
    draft.keys |= {
        ".feed_forward_length": config.intermediate_size,
        ".attention.head_count_kv": config.num_key_value_heads,
        ".attention.layer_norm_rms_epsilon": config.rms_norm_eps,
    }
    optional = {
        ".attention.key_length": "head_dim",
        ".attention.value_length": "head_dim",
        ".expert_count": "num_local_experts",
        ".expert_used_count": "num_experts_per_tok",
        ".expert_feed_forward_length": "moe_intermediate_size",
        ".attn_logit_softcapping": "attn_logit_softcapping",
        ".final_logit_softcapping": "final_logit_softcapping",
        ".attention.scale": "attention_multiplier",
        ".embedding_scale": "embedding_multiplier",
        ".residual_scale": "residual_multiplier",
        ".logit_scale": "logits_scaling",
    }
    draft.keys |= {key: getattr(config, name) for key, name in optional.items() if getattr(config, name, None)}
    if draft.architecture in ("llama", "granite"):
        draft.keys[".vocab_size"] = config.vocab_size
    if draft.architecture in ("gemma2", "gemma3", "phi3"):
        draft.keys[".attention.sliding_window"] = config.sliding_window or 0
    _add_rope(draft, config)


def _add_vocabulary(draft, style, size):
    table = json.loads((SOURCE / "tokenizer.json").read_text(encoding="utf-8"))
    kinds = gguf.TokenType
    words, types, scores = [f"[PAD{i}]" for i in range(size)], [kinds.UNUSED] * size, [-10000.0] * size
    for word, i in table["model"]["vocab"].items():
        words[i], types[i] = word, kinds.NORMAL
    for added in table["added_tokens"]:
        i = added["id"]
        words[i], scores[i] = added["content"], -1000.0
        types[i] = kinds.CONTROL if added["special"] else kinds.USER_DEFINED
    if style.pre:
        keys = {"model": "gpt2", "pre": style.pre, "merges": [" ".join(pair) for pair in table["model"]["merges"]]}
    else:
        pieces = sentencepiece.SentencePieceProcessor(model_file=str(SOURCE / "tokenizer.model"))
        for i in range(len(pieces)):
            if types[i] == kinds.NORMAL:
                scores[i], types[i] = pieces.get_score(i), kinds.BYTE if pieces.is_byte(i) else kinds.NORMAL
        keys = {"model": "llama", "pre": "default", "scores": scores, "unknown_token_id": pieces.unk_id()}
        if not style.space_prefix:
            keys["add_space_prefix"] = False
    keys |= {"tokens": words, "token_type": [int(kind) for kind in types], "add_bos_token": style.add_bos}
    keys["eos_token_id"] = words.index(style.stops[0])
    keys["bos_token_id"] = words.index(style.bos or "<|endoftext|>")
    draft.keys |= {f"tokenizer.ggml.{key}": value for key, value in keys.items()}
    if style.template:
        draft.keys["tokenizer.chat_template"] = style.template


def convert(model, style):
    draft = Draft(ARCHITECTURES.get(model.config.model_type, model.config.model_type))
    _add_sizes(draft, model.config)
    _add_vocabulary(draft, style, model.config.vocab_size)
    _add_tensors(draft, model)
    return draft


def run(*command):
    done = subprocess.run(command, capture_output=True, stdin=subprocess.DEVNULL, timeout=300, check=False)
    if done.returncode:
        raise RuntimeError(f"{command[0]} failed: {done.stderr[-600:].decode(errors='replace')}")
    return done.stdout


def store(draft, path, storage):
    """`storage` lists steps, joined by '>'. The converter writes the first, and llama-quantize each of the others.

    A step is a type followed by llama-quantize's options, where `--imatrix` takes no file name.
    """
    first, *steps = [step.split() for step in storage.split(">")]
    draft.write(path, first[0])
    for kind, *options in steps:
        if "--imatrix" in options:
            Path("calibration.txt").write_text(" ".join(corpus(60, seed=1)), encoding="utf-8")
            settings = ["-c", "128", "--chunks", "8", "-t", "1", "-dev", "none", "--no-ppl"]
            run("llama-imatrix", "-m", path, "-f", "calibration.txt", "-o", "imatrix.gguf", *settings)
            options.insert(options.index("--imatrix") + 1, "imatrix.gguf")
        run("llama-quantize", *options, path, "next.gguf", kind, "1")
        Path("next.gguf").replace(path)
    for leftover in ("calibration.txt", "imatrix.gguf"):
        Path(leftover).unlink(missing_ok=True)


def split(path):
    """Replaces the file with shards, and leaves a link to the first in its place."""
    run("llama-gguf-split", "--split-max-tensors", "12", path, Path(path).stem)
    Path(path).unlink()
    Path(path).symlink_to(min(Path().glob(f"{Path(path).stem}-0*.gguf")))


def split_and_merge(path):
    split(path)
    shards = sorted(Path().glob(f"{Path(path).stem}-0*.gguf"))
    Path(path).unlink()
    run("llama-gguf-split", "--merge", str(shards[0]), path)
    for shard in shards:
        shard.unlink()

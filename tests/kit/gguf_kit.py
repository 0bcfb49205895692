"""Small untrained decoders that transformers saves, and ways to change and run a GGUF file without porter."""

import io
import json
import subprocess
from pathlib import Path

import gguf
import numpy as np
import sentencepiece
import tokenizers
import torch
import transformers
from tokenizers import pre_tokenizers

TEXT = (
    "The baker opened at 5:30, as she'd done since 1987. By noon the 240 loaves were gone, and she wrote the day's "
    "orders in a green book.\n\n    total = sum(prices)  # indented code, and a naïve café bill of 12.50 €"
)
TEMPLATE = (
    "{% for message in messages %}<|im_start|>{{ message['role'] }}\n{{ message['content'] }}<|im_end|>\n{% endfor %}"
    "{% if add_generation_prompt %}<|im_start|>assistant\n{% endif %}"
)
#: What each family needs besides the sizes. Where llama.cpp has no window, the model has none.
FAMILIES = {
    "llama": {},
    "mistral": {"sliding_window": None},
    "mixtral": {"num_local_experts": 4},
    "qwen2": {},
    "qwen3": {"head_dim": 32},
    "qwen3_moe": {"num_experts": 4, "num_experts_per_tok": 2, "moe_intermediate_size": 32, "norm_topk_prob": True},
    "phi3": {},
    "gemma2": {"head_dim": 32, "sliding_window": 24, "query_pre_attn_scalar": 48},
    "gemma3_text": {"head_dim": 32, "sliding_window": 24, "sliding_window_pattern": 2, "query_pre_attn_scalar": 32},
}


def byte_level(folder, *, splits_digits=False):
    """A tokenizer like GPT-2's, or like SmolLM's. Gives its size."""
    tokenizer = tokenizers.Tokenizer(tokenizers.models.BPE())
    steps = [pre_tokenizers.Digits(individual_digits=True)] if splits_digits else []
    tokenizer.pre_tokenizer = pre_tokenizers.Sequence([*steps, pre_tokenizers.ByteLevel(add_prefix_space=False)])
    tokenizer.decoder = tokenizers.decoders.ByteLevel()
    trainer = tokenizers.trainers.BpeTrainer(
        vocab_size=352,
        special_tokens=["<|endoftext|>", "<|im_start|>", "<|im_end|>"],
        initial_alphabet=pre_tokenizers.ByteLevel.alphabet(),
        show_progress=False,
    )
    tokenizer.train_from_iterator([TEXT], trainer)
    saved = transformers.PreTrainedTokenizerFast(
        tokenizer_object=tokenizer, bos_token="<|endoftext|>", eos_token="<|im_end|>", chat_template=TEMPLATE
    )
    saved.save_pretrained(folder)
    return len(saved)


def sentence_pieces(folder):
    """A tokenizer like Llama 2's, as only a tokenizer.model and its config. Gives its size."""
    model = io.BytesIO()
    sentencepiece.SentencePieceTrainer.train(
        sentence_iterator=iter(TEXT.splitlines()),
        model_writer=model,
        model_type="bpe",
        vocab_size=352,
        byte_fallback=True,
        split_digits=True,
        normalization_rule_name="identity",
        remove_extra_whitespaces=False,
        minloglevel=2,
    )
    Path(folder).mkdir(exist_ok=True)
    Path(folder, "tokenizer.model").write_bytes(model.getvalue())
    config = {"tokenizer_class": "LlamaTokenizer", "bos_token": "<s>", "eos_token": "</s>", "unk_token": "<unk>"}
    Path(folder, "tokenizer_config.json").write_text(json.dumps(config | {"add_bos_token": True, "legacy": True}))
    return 352


def save_decoder(model_type, folder="source", *, tokenizer=byte_level, dtype=torch.float32, seed=0, **changes):
    sizes = {
        "vocab_size": tokenizer(folder),
        "hidden_size": 64,
        "intermediate_size": 96,
        "num_hidden_layers": 2,
        "num_attention_heads": 4,
        "num_key_value_heads": 2,
        "max_position_embeddings": 512,
        "rms_norm_eps": 1e-5,
        "bos_token_id": 0 if tokenizer is not sentence_pieces else 1,
        "eos_token_id": 2,
        "pad_token_id": None,
    }
    torch.manual_seed(seed)
    config = transformers.AutoConfig.for_model(model_type, **sizes | FAMILIES.get(model_type, {}) | changes)
    model = transformers.AutoModelForCausalLM.from_config(config)
    for name, tensor in model.named_parameters():
        is_gain = "norm" in name and not model_type.startswith("gemma")
        torch.nn.init.normal_(tensor, float(is_gain), 0.03 if "embed" in name else 0.8 / config.hidden_size**0.5)
    model.to(dtype).save_pretrained(folder)


def logits_in_transformers(folder, ids):
    model, loading = transformers.AutoModelForCausalLM.from_pretrained(
        folder, dtype=torch.float32, attn_implementation="eager", output_loading_info=True
    )
    assert not any(loading.values()), loading
    with torch.no_grad():
        return model(torch.tensor([ids])).logits[0].numpy()


def in_llama_cpp(path, text=TEXT):
    """The ids of a text's tokens, and the logits at each."""
    Path("prompt").write_bytes(text.encode())
    exact = ["-ctk", "f32", "-ctv", "f32", "-fa", "off", "-dev", "none", "-fit", "off", "-t", "1", "-c", "512"]
    subprocess.run(
        ["llama-results", "-m", path, "-bf", "prompt", "-o", "results.gguf", *exact], check=True, capture_output=True
    )
    results = {tensor.name: np.array(tensor.data) for tensor in gguf.GGUFReader("results.gguf").tensors}
    ids = results["tokens"].ravel().tolist()
    return ids, results["logits"].reshape(len(ids), -1)


def gap(path, folder="source"):
    """The relative error of the worst position, between llama.cpp on a file and transformers on a folder."""
    ids, logits = in_llama_cpp(path)
    expected = logits_in_transformers(folder, ids)
    return float((np.linalg.norm(logits - expected, axis=1) / np.linalg.norm(expected, axis=1)).max())


def quantize(path, kind, quantized="model.gguf", *flags):
    subprocess.run(["llama-quantize", *flags, path, quantized, kind], check=True, capture_output=True)
    return quantized


def edit(path, edited="model.gguf", *, keys=None, tensors=None, architecture=None):
    """Copy a file with other keys, or with what functions make of some tensors' stored rows. None removes one."""
    reader = gguf.GGUFReader(path)
    writer = gguf.GGUFWriter(edited, architecture or reader.fields["general.architecture"].contents())
    stated = {key: field for key, field in reader.fields.items() if not key.startswith(("GGUF.", "general.arch"))}
    for key, value in ({key: field.contents() for key, field in stated.items()} | (keys or {})).items():
        if callable(value):
            value = value(stated[key].contents())
        if value is not None and key in stated:
            writer.add_key_value(key, value, stated[key].types[0], stated[key].types[-1])
        elif value is not None:
            {float: writer.add_float32, int: writer.add_uint32, str: writer.add_string}[type(value)](key, value)
    for tensor in reader.tensors:
        if change := (tensors or {}).get(tensor.name, np.array):
            rows = np.ascontiguousarray(change(np.array(tensor.data)))
            writer.add_tensor(tensor.name, rows, raw_dtype=tensor.tensor_type)
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()
    return edited


def unpermuted(heads):
    """For `edit`: the rows of a Llama's queries or keys, in the order that transformers has."""
    return lambda rows: rows.reshape(heads, -1, 2, rows.shape[-1]).swapaxes(1, 2).reshape(rows.shape)


def exchanged(one, other):
    """For `edit`: two rows in each other's place."""

    def exchange(rows):
        rows[[one, other]] = rows[[other, one]]
        return rows

    return exchange

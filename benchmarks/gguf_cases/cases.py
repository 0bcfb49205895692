"""Right and wrong GGUF files, each with its transformers source. The cases are model-labelled; truth.py checks them."""

import zlib
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path

import files
import gguf
import numpy as np

MODEL = "model.gguf"
TEMPLATE = "tokenizer.chat_template"


@dataclass
class Case:
    """`edit` changes the draft before it is written, and `finish` changes the written file."""

    name: str
    source: dict
    storage: str
    edit: Callable | None = None
    kinds: tuple = ()
    finish: Callable | None = None

    @property
    def is_right(self):
        return not self.kinds

    @property
    def target(self):
        """The file to judge, once built: llama.cpp opens a split model only by its first shard's name."""
        return Path(MODEL).resolve().name

    def draft(self):
        """Writes the source, and gives its faithful conversion."""
        settings = self.source | {"style": files.STYLES[self.source["style"]]}
        model = files.make_source(seed=zlib.crc32(self.name.encode()), **settings)
        return files.convert(model, settings["style"])

    def build(self):
        draft = self.draft()
        if self.edit:
            self.edit(draft)
        files.store(draft, MODEL, self.storage)
        if self.finish:
            self.finish(MODEL)


def rope(theta, kind="default", **more):
    return {"rope_parameters": {"rope_type": kind, "rope_theta": theta, **more}}


# K-quants and IQ types need rows of 256 values.
WIDE = {"hidden_size": 256, "intermediate_size": 256, "num_hidden_layers": 2}
BF16 = {"dtype": "bfloat16"}
TIED = {"tie_word_embeddings": True}
LLAMA2 = {"family": "llama", "style": "llama2"}
LLAMA3 = {"family": "llama", "style": "llama3"} | rope(5e5)
LLAMA31 = LLAMA3 | rope(
    5e5, "llama3", factor=32.0, low_freq_factor=1.0, high_freq_factor=4.0, original_max_position_embeddings=1024
)
SMOL = {"family": "llama", "style": "digits"} | TIED | rope(1e5)
SPEAKERS = {"family": "llama", "style": "speakers"}
MISTRAL = {"family": "mistral", "style": "llama2", "sliding_window": None} | rope(1e6)
MIXTRAL = MISTRAL | {"family": "mixtral", "num_local_experts": 4, "num_experts_per_tok": 2}
QWEN2 = {"family": "qwen2", "style": "qwen2", "rms_norm_eps": 1e-6, "padding": 27} | rope(1e6)
QWEN3 = QWEN2 | {"family": "qwen3", "style": "qwen3", "head_dim": 32}
MOE = QWEN3 | {
    "family": "qwen3_moe", "num_experts": 8, "num_experts_per_tok": 3, "moe_intermediate_size": 64,
    "norm_topk_prob": True,
}  # fmt: skip
YARN = rope(1e6, "yarn", factor=4.0, original_max_position_embeddings=512)
LINEAR = rope(1e4, "linear", factor=4.0)
PHI3 = {"family": "phi3", "style": "phi3", "padding": 11, "original_max_position_embeddings": 2048}
GEMMA2 = {
    "family": "gemma2", "style": "gemma", "head_dim": 32, "query_pre_attn_scalar": 32, "sliding_window": 384,
    "rms_norm_eps": 1e-6, "num_hidden_layers": 4,
}  # fmt: skip
GEMMA3 = GEMMA2 | {
    "family": "gemma3_text",
    "num_hidden_layers": 7,
    "rope_parameters": {
        "full_attention": {"rope_type": "linear", "rope_theta": 1e6, "factor": 8.0},
        "sliding_attention": {"rope_type": "default", "rope_theta": 1e4},
    },
}
GRANITE = {
    "family": "granite", "style": "speakers", "attention_multiplier": 0.125, "embedding_multiplier": 12.0,
    "residual_multiplier": 0.22, "logits_scaling": 8.0,
}  # fmt: skip
OLMO2 = {"family": "olmo2", "style": "gpt2"} | rope(5e5)
GPT2 = {"family": "gpt2", "style": "gpt2", "max_position_embeddings": 1024}


def long_rope(pairs, **more):
    short = [1 + 0.03 * i for i in range(pairs)]
    long = [1.05 + 5 * (i / pairs) ** 2 for i in range(pairs)]
    original = {"original_max_position_embeddings": 512}
    return PHI3 | original | rope(1e4, "longrope", short_factor=short, long_factor=long, **original, **more)


def put(key, value):
    return lambda draft: draft.keys.update({key: value})


def drop(*endings):
    """Removes the keys and tensors whose names end so."""

    def edit(draft):
        for ending in endings:
            found = [(table, name) for table in (draft.keys, draft.tensors) for name in table if name.endswith(ending)]
            assert found, ending
            for table, name in found:
                del table[name]

    return edit


def change(ending, function):
    def edit(draft):
        names = [name for name in draft.tensors if name.endswith(ending)]
        assert names, ending
        for name in names:
            draft.tensors[name] = function(draft.tensors[name])

    return edit


def exchange(first, second):
    def edit(draft):
        draft.tensors[first], draft.tensors[second] = draft.tensors[second], draft.tensors[first]

    return edit


def reword(old, new):
    def edit(draft):
        assert old in draft.keys[TEMPLATE], old
        draft.keys[TEMPLATE] = draft.keys[TEMPLATE].replace(old, new)

    return edit


def unmark(*words):
    def edit(draft):
        for word in words:
            draft.keys["tokenizer.ggml.token_type"][draft.token(word)] = int(gguf.TokenType.NORMAL)

    return edit


def write_head_twice(draft):
    draft.tensors["output.weight"] = draft.tensors["token_embd.weight"]


def add_publisher_keys(draft):
    draft.keys |= {
        "general.alignment": 64, "general.license": "mit", "general.tags": ["text-generation", "démo"],
        "general.sampling.temp": 0.6, "publisher.build": 7, "tokenizer.ggml.add_eos_token": False,
        ".rope.scaling.type": "none",
    }  # fmt: skip
    draft.tensors = dict(reversed(draft.tensors.items()))


def restyle_template(draft):
    reword("m['role']", "m.role")(draft)
    reword("{% endfor %}", "\n  {%- endfor -%}\n{#- The prompt for the next answer. -#}\n")(draft)


def use_old_scaling_key(draft):
    draft.keys[".rope.scale_linear"] = draft.keys.pop(".rope.scaling.factor")
    del draft.keys[".rope.scaling.type"]


def end_on_turn(draft):
    draft.keys["tokenizer.ggml.eos_token_id"] = draft.token("<end_of_turn>")


def end_on_document(draft):
    draft.keys["tokenizer.ggml.eos_token_id"] = draft.token("<|doc|>")


def merge_adapter(draft):
    rng = np.random.default_rng(0)
    for name, values in draft.tensors.items():
        if name.endswith(("attn_q.weight", "attn_v.weight")):
            update = rng.normal(size=(len(values), 4)) @ rng.normal(size=(4, values.shape[1]))
            values += 0.12 * values.std() / update.std() * update


def train_further(draft):
    rng = np.random.default_rng(0)
    for values in draft.tensors.values():
        if values.ndim > 1:
            values += 0.015 * values.std() * rng.normal(size=values.shape)


def blank_chat_embeddings(draft):
    for word in ("<|start_header_id|>", "<|end_header_id|>"):
        draft.tensors["token_embd.weight"][draft.token(word)] = 0


def sort_experts_as_text(draft):
    order = sorted(range(draft.keys[".expert_count"]), key=str)
    change("_exps.weight", lambda values: values[order])(draft)


def lose_late_merges(draft):
    del draft.keys["tokenizer.ggml.merges"][-40:]


def flatten_scores(draft):
    draft.keys["tokenizer.ggml.scores"] = [-1000.0] * len(draft.keys["tokenizer.ggml.scores"])


def overwrite(name, offset, data):
    def finish(path):
        start = next(tensor.data_offset for tensor in gguf.GGUFReader(path).tensors if tensor.name == name)
        with Path(path).open("r+b") as file:
            file.seek(start + offset)
            file.write(data)

    return finish


def cut_short(path):
    Path(path).write_bytes(Path(path).read_bytes()[:-3000])


RIGHT = [
    Case("llama2-f32-sharded-source", LLAMA2 | {"shard_size": "200KB"}, "F32"),
    Case(
        "llama2-optional-keys-left-out",
        LLAMA2 | {"num_key_value_heads": 4},
        "F16 > Q5_1",
        drop("head_count_kv", "freq_base", "key_length", "value_length", "dimension_count", ".pre"),
    ),
    Case("llama2-linear-old-key", LLAMA2 | LINEAR | {"dtype": "float16"}, "F16 > Q4_1", use_old_scaling_key),
    Case("llama31-q4km", LLAMA31 | WIDE | BF16, "BF16 > Q4_K_M"),
    Case("llama31-head-twice", LLAMA31 | WIDE | TIED, "F16 > Q3_K_S", write_head_twice),
    Case("llama3-iq2xxs", LLAMA3 | WIDE, "F16 > IQ2_XXS --imatrix"),
    Case("llama3-restyled-template", LLAMA3 | BF16, "Q8_0", restyle_template),
    Case("smol-publisher-keys", SMOL | BF16, "BF16", add_publisher_keys),
    Case("smol-fallback-types", SMOL | {"hidden_size": 192, "intermediate_size": 256}, "F16 > Q2_K"),
    Case("mistral-split", MISTRAL | {"head_dim": 32}, "F16 > Q5_0", finish=files.split),
    Case("mistral-iq1m", MISTRAL | WIDE | {"sliding_window": 2048}, "F16 > IQ1_M --imatrix"),
    Case("mixtral-iq3m", MIXTRAL | WIDE | BF16, "F16 > IQ3_M --imatrix"),
    Case("qwen2-yarn-q6k", QWEN2 | YARN | WIDE, "F32 > Q6_K"),
    Case(
        "qwen2-requantized",
        QWEN2 | WIDE | TIED | {"sliding_window": 128, "use_sliding_window": False},
        "Q8_0 > Q4_K_S --allow-requantize",
    ),
    Case("qwen3-mixed-types", QWEN3 | WIDE, "F16 > IQ4_XS --tensor-type ffn_up=q2_k --token-embedding-type q8_0"),
    Case("qwen3-q40-imatrix-merged", QWEN3 | TIED | BF16, "BF16 > Q4_0 --imatrix", finish=files.split_and_merge),
    Case("qwen3moe-mxfp4", MOE | BF16, "BF16 > MXFP4_MOE"),
    Case("phi3-longrope-q5km", long_rope(32) | WIDE, "F16 > Q5_K_M --imatrix"),
    Case("phi3-partial-rotary", long_rope(6, partial_rotary_factor=0.75) | TIED | BF16, "F16"),
    Case("gemma2-default-caps", GEMMA2 | BF16, "F16 > IQ4_NL", drop("_logit_softcapping")),
    Case("gemma3-turn-as-eos", GEMMA3 | BF16 | {"padding": 32}, "BF16 > Q4_0", end_on_turn),
    Case("granite-f16", GRANITE | TIED, "F16"),
    Case("olmo2-f32", OLMO2, "F32"),
    Case("gpt2-f16", GPT2, "F16"),
]

POSITIONS = ("positions", "length")
WINDOW = ("attention", "length")
WEIGHTS = ("weights-differ",)
ORDER = ("weights-permuted", "weights-swapped")
TOKENIZER = ("tokenizer",)

WRONG = [
    Case("llama31-no-rope-freqs", LLAMA31 | WIDE, "F16 > Q4_K_M", drop("rope_freqs.weight"), POSITIONS),
    Case("qwen2-yarn-dropped", QWEN2 | YARN, "Q8_0", drop("scaling.type", "scaling.factor"), POSITIONS),
    Case("qwen3-yarn-no-original-length", QWEN3 | YARN, "F16 > Q5_0", drop("original_context_length"), POSITIONS),
    Case("mistral-default-base", MISTRAL | WIDE, "F16 > Q3_K_M", drop("freq_base"), POSITIONS),
    Case("gemma3-scaling-dropped", GEMMA3, "F16 > Q4_0", drop("scaling.type", "scaling.factor"), POSITIONS),
    Case(
        "phi3-long-factors-are-short",
        long_rope(8),
        "Q8_0",
        lambda draft: draft.tensors.update({"rope_factors_long.weight": draft.tensors["rope_factors_short.weight"]}),
        POSITIONS + WEIGHTS,
    ),
    Case("phi3-no-attn-factor", long_rope(8), "F16", drop("attn_factor"), (*POSITIONS, "attention")),
    Case("gemma2-default-window", GEMMA2 | {"sliding_window": 1024}, "F16 > Q5_1", drop("sliding_window"), WINDOW),
    Case("mistral-window-ignored", MISTRAL | {"sliding_window": 700}, "F16 > Q4_0", kinds=WINDOW),
    Case("gemma2-other-query-scale", GEMMA2 | {"query_pre_attn_scalar": 36}, "Q8_0", kinds=("attention",)),
    Case(
        "gemma2-final-cap-unstated",
        GEMMA2 | {"final_logit_softcapping": 4.0, "hidden_size": 128},
        "F16 > Q4_1",
        drop("final_logit_softcapping"),
        ("operation",),
    ),
    Case(
        "qwen3-epsilon",
        QWEN3 | WIDE,
        "F16 > Q2_K",
        put(".attention.layer_norm_rms_epsilon", 1e-5),
        ("norm-epsilon",),
    ),
    Case(
        "gemma3-qk-norms-not-shifted",
        GEMMA3 | BF16,
        "Q8_0",
        change(("q_norm.weight", "k_norm.weight"), lambda values: values - 1),
        ("norm-form", *WEIGHTS),
    ),
    Case("qwen3moe-fewer-experts", MOE, "F16 > Q5_0", put(".expert_used_count", 2), ("operation",)),
    Case("qwen3moe-experts-sorted-as-text", MOE | {"num_experts": 12}, "F16 > Q4_0", sort_experts_as_text, ORDER),
    Case(
        "mixtral-gate-and-up-exchanged",
        MIXTRAL | WIDE,
        "F16 > Q4_K_S",
        exchange("blk.1.ffn_gate_exps.weight", "blk.1.ffn_up_exps.weight"),
        ("weights-swapped",),
    ),
    Case(
        "llama3-keys-permuted-twice",
        LLAMA3 | WIDE,
        "F16 > IQ4_XS --imatrix",
        change("attn_k.weight", lambda values: files.interleave(values, 64)),
        ("weights-permuted",),
    ),
    Case("llama2-adapter-merged", LLAMA2 | WIDE, "F16 > Q5_K_M", merge_adapter, WEIGHTS),
    Case("qwen2-later-checkpoint", QWEN2 | BF16, "F16 > Q8_0", train_further, WEIGHTS),
    Case("llama3-base-chat-embeddings", LLAMA3 | WIDE, "F16 > Q3_K_L", blank_chat_embeddings, WEIGHTS),
    Case("qwen3-head-missing", QWEN3, "F16 > Q4_0", lambda draft: draft.tensors.pop("output.weight"), WEIGHTS),
    Case("llama-biases-missing", SMOL | {"attention_bias": True}, "Q8_0", drop(".bias"), (*WEIGHTS, "operation")),
    Case(
        "mixtral-zeroed-blocks",
        MIXTRAL | WIDE,
        "F16 > Q4_K_M",
        kinds=WEIGHTS,
        finish=overwrite("blk.0.ffn_up_exps.weight", 144 * 700, bytes(144 * 4)),
    ),
    Case(
        "smol-nan-scale",
        SMOL,
        "Q8_0",
        kinds=("non-finite", *WEIGHTS),
        finish=overwrite("blk.2.ffn_down.weight", 34 * 21, np.float16("nan").tobytes()),
    ),
    Case("qwen2-download-cut-short", QWEN2, "F16 > Q4_0", kinds=("does-not-run",), finish=cut_short),
    Case("llama3-pre-missing", LLAMA3 | WIDE, "F16 > Q6_K", drop("ggml.pre"), TOKENIZER),
    Case("smol-pre-of-llama3", SMOL, "F16", put("tokenizer.ggml.pre", "llama-bpe"), TOKENIZER),
    Case("qwen3-think-unmarked", QWEN3, "Q8_0", unmark("<think>", "</think>"), TOKENIZER),
    Case("gemma2-turns-unmarked", GEMMA2, "F16 > Q4_0", unmark("<start_of_turn>"), TOKENIZER),
    Case("llama-eos-of-base-model", SPEAKERS, "F16 > Q5_0", end_on_document, TOKENIZER),
    Case("gemma3-space-prefix", GEMMA3, "BF16", drop("add_space_prefix"), TOKENIZER),
    Case("mistral-flat-scores", MISTRAL, "Q8_0", flatten_scores, TOKENIZER),
    Case("qwen2-default-system-edited", QWEN2, "F16 > Q4_1", reword("a careful guide", "a helpful guide"), TOKENIZER),
    Case("llama2-template-loses-eos", LLAMA2, "F16", reword(" + eos_token", ""), TOKENIZER),
    Case("llama3-template-no-trim", LLAMA3, "Q8_0", reword(" | trim", ""), TOKENIZER),
    Case("olmo2-merges-cut", OLMO2, "F16", lose_late_merges, TOKENIZER),
    Case("granite-residual-scale", GRANITE, "F16", put(".residual_scale", 0.25), ("operation", "unknown")),
    Case("gpt2-square-not-transposed", GPT2, "F32", change("attn_output.weight", np.transpose), (*ORDER, "unknown")),
]

CASES = RIGHT + WRONG

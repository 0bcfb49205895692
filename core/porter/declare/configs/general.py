"""The fields that any transformers model may have in its config, in version 4 or 5."""

#: The fields that change what a model computes, each with its default.
FIXED = {
    "pruned_heads": {}, "is_causal": False, "is_decoder": False, "is_encoder_decoder": False,
    "add_cross_attention": False, "tie_encoder_decoder": False,
}  # fmt: skip

_PROVENANCE = (
    "model_type", "transformers_version", "_name_or_path", "name_or_path", "_commit_hash", "finetuning_task",
    "task_specific_params", "tokenizer_class", "transformers.js_config",
)  # fmt: skip
#: These change how the model runs or what else it returns, but not its result.
_RUNNING = (
    "dtype", "torch_dtype", "use_bfloat16", "torchscript", "return_dict", "output_attentions", "output_hidden_states",
    "chunk_size_feed_forward", "attn_implementation", "_attn_implementation*", "use_cache",
)  # fmt: skip
_TRAINING = ("initializer_range", "gradient_checkpointing", "tf_legacy_loss")
#: `labels.py` reads the names. The number of classes is in the tensors.
_LABELS = ("id2label", "label2id", "num_labels", "_num_labels", "problem_type")
#: Version 4 wrote the defaults of text generation into the configs of all models.
_GENERATION = (
    "max_length", "min_length", "do_sample", "early_stopping", "num_beams", "num_beam_groups", "diversity_penalty",
    "temperature", "top_k", "top_p", "typical_p", "repetition_penalty", "length_penalty", "*no_repeat_ngram_size",
    "bad_words_ids", "num_return_sequences", "output_scores", "return_dict_in_generate", "remove_invalid_values",
    "exponential_decay_length_penalty", "*suppress_tokens", "prefix", "*bos_token_id", "*eos_token_id",
    "pad_token_id", "sep_token_id", "decoder_start_token_id",
)  # fmt: skip
#: Tensors that are tied show as missing from the file.
_TIES = ("tie_word_embeddings",)

HARMLESS = (*_PROVENANCE, *_RUNNING, *_TRAINING, *_LABELS, *_GENERATION, *_TIES)

#: The setting that keeps a config's special tokens, which generation needs.
TOKEN_IDS = "token_ids"
SPECIAL_TOKENS = ("bos_token_id", "eos_token_id", "pad_token_id")
#: The setting that keeps a config's dropout rates, which further training needs.
DROPOUT = "dropout_rates"
DROPOUT_FIELDS = ("*dropout*", "*_pdrop")
#: The setting that keeps what is too long for an option, such as LongRoPE's factors.
DETAILS = "details"

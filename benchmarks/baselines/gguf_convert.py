"""Write a Llama as an F16 GGUF file, as a plain script on transformers and `gguf` does: gguf_convert.py FOLDER OUT"""

import json
import sys

import gguf
import transformers

folder, out = sys.argv[1:]
model = transformers.AutoModelForCausalLM.from_pretrained(folder, dtype="auto")
tokenizer, config = transformers.AutoTokenizer.from_pretrained(folder), model.config

writer = gguf.GGUFWriter(out, "llama")
writer.add_block_count(config.num_hidden_layers)
writer.add_context_length(config.max_position_embeddings)
writer.add_embedding_length(config.hidden_size)
writer.add_feed_forward_length(config.intermediate_size)
writer.add_head_count(config.num_attention_heads)
writer.add_head_count_kv(config.num_key_value_heads)
writer.add_layer_norm_rms_eps(config.rms_norm_eps)
writer.add_rope_freq_base(config.rope_parameters["rope_theta"])

vocabulary, special = tokenizer.get_vocab(), set(tokenizer.added_tokens_decoder)
merges = json.loads(tokenizer.backend_tokenizer.to_str())["model"]["merges"]
writer.add_tokenizer_model("gpt2")
writer.add_tokenizer_pre("smollm")
writer.add_token_list(sorted(vocabulary, key=vocabulary.get))
writer.add_token_types([3 if number in special else 1 for number in range(len(vocabulary))])
writer.add_token_merges([" ".join(pair) for pair in merges])
writer.add_eos_token_id(tokenizer.eos_token_id)
writer.add_chat_template(tokenizer.chat_template)

names = gguf.get_tensor_name_map(gguf.MODEL_ARCH.LLAMA, config.num_hidden_layers)
for name, values in model.named_parameters():
    values = values.detach()
    if name.endswith(("q_proj.weight", "k_proj.weight")):
        values = values.reshape(-1, 2, config.head_dim // 2, values.shape[-1]).swapaxes(1, 2).reshape(values.shape)
    stored = values.half() if values.ndim > 1 else values.float()
    writer.add_tensor(names.get_name(name, try_suffixes=(".weight",)), stored.numpy())
writer.write_header_to_file()
writer.write_kv_data_to_file()
writer.write_tensors_to_file()
writer.close()

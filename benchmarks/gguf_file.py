"""Writes a Llama from transformers as llama.cpp's model file, with every matrix in Q4_0."""

from pathlib import Path
from typing import Any

import gguf

Q4_0 = gguf.GGMLQuantizationType.Q4_0


def write_gguf(llama: Any, path: Path) -> None:
    """Without a tokenizer, which timing does not need."""
    config, writer = llama.config, gguf.GGUFWriter(path, "llama")
    writer.add_block_count(config.num_hidden_layers)
    writer.add_context_length(config.max_position_embeddings)
    writer.add_embedding_length(config.hidden_size)
    writer.add_feed_forward_length(config.intermediate_size)
    writer.add_head_count(config.num_attention_heads)
    writer.add_head_count_kv(config.num_key_value_heads)
    writer.add_layer_norm_rms_eps(config.rms_norm_eps)
    writer.add_rope_freq_base(config.rope_parameters["rope_theta"])
    writer.add_vocab_size(config.vocab_size)
    writer.add_tokenizer_model("none")
    names = gguf.get_tensor_name_map(gguf.MODEL_ARCH.LLAMA, config.num_hidden_layers)
    # The head is written even if it is tied, since llama.cpp lays out only its own copy for speed.
    for name, tensor in llama.state_dict().items():
        array, theirs = tensor.numpy(), names.get_name(name, try_suffixes=[".weight"])
        if name.endswith(("q_proj.weight", "k_proj.weight")):
            # It rotates neighbouring pairs, where transformers pairs the two halves of a head.
            halves = array.reshape(-1, 2, config.head_dim // 2, array.shape[1])
            array = halves.swapaxes(1, 2).reshape(array.shape)
        if array.ndim == 2:
            writer.add_tensor(theirs, gguf.quantize(array, Q4_0), raw_dtype=Q4_0)
        else:
            writer.add_tensor(theirs, array)
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()

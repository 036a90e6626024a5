"""Repack SmolLM2 in llama.cpp's file format: MODEL_DIR OUT_FILE"""

import json
import sys
from pathlib import Path

import gguf
import torch
from safetensors.torch import load_file

SIZES = {
    "block_count": "num_hidden_layers",
    "context_length": "max_position_embeddings",
    "embedding_length": "hidden_size",
    "feed_forward_length": "intermediate_size",
    "head_count": "num_attention_heads",
    "head_count_kv": "num_key_value_heads",
    "layer_norm_rms_eps": "rms_norm_eps",
    "rope_freq_base": "rope_theta",
}


def add_vocabulary(writer, folder):
    tokenizer = json.loads((folder / "tokenizer.json").read_text())
    by_id = sorted((number, text) for text, number in tokenizer["model"]["vocab"].items())
    kinds = [gguf.TokenType.NORMAL] * len(by_id)
    for token in tokenizer["added_tokens"]:
        kinds[token["id"]] = gguf.TokenType.CONTROL
    writer.add_tokenizer_model("gpt2")
    writer.add_tokenizer_pre("smollm")
    writer.add_token_list([text for _, text in by_id])
    writer.add_token_types(kinds)
    gguf.SpecialVocab(folder, load_merges=True).add_to_gguf(writer)


def pair_rotary_rows(weight, head_size):
    """llama.cpp rotates neighbouring rows of a head; the checkpoint pairs its two halves."""
    heads = [torch.stack(head.chunk(2), dim=1).flatten(0, 1) for head in weight.split(head_size)]
    return torch.cat(heads)


def main(folder, out):
    config = json.loads((folder / "config.json").read_text())
    writer = gguf.GGUFWriter(out, "llama")
    for ours, theirs in SIZES.items():
        getattr(writer, f"add_{ours}")(config[theirs])
    add_vocabulary(writer, folder)
    rename = gguf.get_tensor_name_map(gguf.MODEL_ARCH.LLAMA, config["num_hidden_layers"])
    head_size = config["hidden_size"] // config["num_attention_heads"]
    for key, weight in load_file(folder / "model.safetensors").items():
        if key.endswith(("q_proj.weight", "k_proj.weight")):
            weight = pair_rotary_rows(weight, head_size)
        stored = weight.half() if weight.dim() > 1 else weight.float()
        writer.add_tensor(rename.get_name(key, try_suffixes=[".weight"]), stored.numpy())
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()


if __name__ == "__main__":
    main(Path(sys.argv[1]), sys.argv[2])

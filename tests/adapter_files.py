"""Writes small PEFT folders, laid out as the safetensors format says."""

import json

CONFIG, WEIGHTS = "adapter_config.json", "adapter_model.safetensors"


def weights(fill=1):
    tensor = {"dtype": "U8", "shape": [64], "data_offsets": [0, 64]}
    header = json.dumps({"__metadata__": {"format": "pt"}, "lora_A.weight": tensor}).encode()
    return len(header).to_bytes(8, "little") + header + bytes([fill]) * 64


def write(folder, fill=1, **config):
    folder.mkdir(parents=True, exist_ok=True)
    (folder / CONFIG).write_text(json.dumps({"peft_type": "LORA", "r": 8} | config))
    (folder / WEIGHTS).write_bytes(weights(fill))
    return folder


def link(name, target):
    """Atomically, as the guide does it."""
    draft = name.with_name(".next")
    draft.symlink_to(target)
    draft.replace(name)

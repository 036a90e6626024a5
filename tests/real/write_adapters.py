"""Make untrained LoRA adapters that fit a Llama-style model: MODEL_DIR OUT_DIR NAME..."""

import json
import sys
from pathlib import Path

import torch
from safetensors.torch import load_file, save_file

RANK = 8
TARGETS = ["q_proj", "v_proj"]


def main(model_dir, out_dir, *names):
    weights = load_file(Path(model_dir) / "model.safetensors")
    shapes = {
        key.removesuffix(".weight"): weight.shape
        for key, weight in weights.items()
        if key.split(".")[-2] in TARGETS
    }
    for seed, name in enumerate(names):
        torch.manual_seed(seed)
        adapter = {}
        for module, (rows, columns) in sorted(shapes.items()):
            adapter[f"base_model.model.{module}.lora_A.weight"] = torch.randn(RANK, columns) / 20
            adapter[f"base_model.model.{module}.lora_B.weight"] = torch.randn(rows, RANK) / 20
        folder = Path(out_dir) / name
        folder.mkdir(parents=True, exist_ok=True)
        save_file(adapter, folder / "adapter_model.safetensors")
        settings = {"peft_type": "LORA", "r": RANK, "lora_alpha": RANK, "target_modules": TARGETS}
        (folder / "adapter_config.json").write_text(json.dumps(settings))


if __name__ == "__main__":
    main(*sys.argv[1:])

"""Tiny LoRA adapters, made with PEFT."""

import copy
import json
import warnings
from dataclasses import dataclass
from pathlib import Path

import torch
from peft import LoraConfig, get_peft_model
from safetensors.torch import load_file, save_file

from tests import tiny

PREFIX = "base_model.model."
DEFAULTS = {"r": 3, "lora_alpha": 2, "target_modules": ["q_proj", "down_proj"]}


@dataclass
class Adapted:
    folder: Path
    model: torch.nn.Module  # PEFT's, with the adapter still apart from the weights


def make_adapter(folder, model, base=None, vocab_size=None, **options):
    """Save an adapter for `model`, whose folder is `base`. By default the model is saved beside the adapter's folder.

    Noise in all that the adapter would train stands in for training.
    """
    base = str(base or tiny.save(f"{folder}-base", model, None))
    model = copy.deepcopy(model)
    model.name_or_path = base
    torch.manual_seed(1)
    if vocab_size:
        model.resize_token_embeddings(vocab_size, mean_resizing=False)
    with warnings.catch_warnings(action="ignore"):
        model = get_peft_model(model, LoraConfig(**copy.deepcopy(DEFAULTS | options))).eval()
        with torch.no_grad():
            for parameter in model.parameters():
                if parameter.requires_grad:
                    parameter += 0.1 * torch.randn_like(parameter)
        model.create_or_update_model_card = lambda folder: None
        model.save_pretrained(folder, save_embedding_layers=True if vocab_size else "auto")
    return Adapted(Path(folder), model)


def edit_options(folder, **changes):
    path = Path(folder) / "adapter_config.json"
    path.write_text(json.dumps(json.loads(path.read_text()) | changes))
    return folder


def edit_tensors(folder, change):
    """`change` gets the tensors without PEFT's prefix, and returns the new ones."""
    path = Path(folder) / "adapter_model.safetensors"
    tensors = change({name.removeprefix(PREFIX): tensor.clone() for name, tensor in load_file(path).items()})
    save_file({PREFIX + name: tensor.contiguous() for name, tensor in tensors.items()}, path)
    return folder

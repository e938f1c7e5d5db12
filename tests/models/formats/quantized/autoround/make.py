"""Writes the checkpoints beside this file with AutoRound, and the weights that AutoRound means by them.

It needs `pip install auto-round==0.16.1`, in an environment of its own. The tests do not run it.
"""

import shutil
import tempfile
from pathlib import Path

import torch
from auto_round import AutoRound
from safetensors.torch import save_file
from tokenizers import Tokenizer, models
from transformers import LlamaConfig, LlamaForCausalLM, PreTrainedTokenizerFast

SIZES = {"vocab_size": 16, "hidden_size": 32, "intermediate_size": 64, "num_attention_heads": 2, "num_hidden_layers": 1}

for method, symmetric in ("awq", False), ("gptq", True):
    torch.manual_seed(0)
    model = LlamaForCausalLM(LlamaConfig(**SIZES)).half()
    tokenizer = PreTrainedTokenizerFast(tokenizer_object=Tokenizer(models.BPE()))
    folder = Path(__file__).parent / method
    folder.mkdir(exist_ok=True)
    rounder = AutoRound(model, tokenizer, bits=4, group_size=32, sym=symmetric, iters=0, disable_opt_rtn=True)
    rounded, _ = rounder.quantize()  # Its matrices are still floats, but rounded to the grid.
    matrices = {name: weight.half().clone() for name, weight in rounded.state_dict().items() if "_proj." in name}
    save_file(matrices, folder / "expected.safetensors")
    with tempfile.TemporaryDirectory() as scratch:
        rounder.save_quantized(scratch, format=f"auto_{method}")
        for file in "config.json", "model.safetensors":
            shutil.copyfile(next(Path(scratch).rglob(file)), folder / file)

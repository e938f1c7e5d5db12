"""Random changes to a checkpoint's config, tensors and files. Nothing here comes from hwspec."""

import copy
import json
from dataclasses import dataclass, field

import torch
from safetensors.torch import save_file

SLIDING, FULL = "sliding_attention", "full_attention"
ROPES = [
    {"rope_type": "default"},
    {"rope_type": "linear", "factor": 2},
    {"type": "linear", "factor": 3.0},
    {"rope_type": "dynamic", "factor": 2.0},
    {"rope_type": "yarn", "factor": 4.0, "original_max_position_embeddings": 64},
    {"rope_type": "yarn", "factor": None, "original_max_position_embeddings": 32, "beta_fast": 4, "truncate": False},
    {"rope_type": "yarn", "factor": 2.0, "mscale": 1.0, "mscale_all_dim": 0.5},
    {"rope_type": "llama3", "factor": 8.0, "low_freq_factor": 1.0, "high_freq_factor": 4.0},
    {"rope_type": "longrope", "short_factor": [1.5] * 8, "long_factor": [3.0] * 8, "factor": 2.0},
    {"rope_type": "proportional", "partial_rotary_factor": 0.5},
    {"rope_type": "linear"},
]
# Fields of any family, and of none, each with values that it might really have.
FIELDS = {
    "architectures": [["LlamaForCausalLM"], ["Qwen2ForCausalLM"], ["LlamaModel"], ["BertModel"], []],
    "model_type": ["llama", "mistral", "qwen2", "qwen3", "granite", "smollm3", "olmo2", "olmo3", "gemma", "glm", "new"],
    "attention_bias": [True, False],
    "mlp_bias": [True, False],
    "tie_word_embeddings": [True, False],
    "num_hidden_layers": [1, 3],
    "num_attention_heads": [2, 8],
    "num_key_value_heads": [1, 4],
    "head_dim": [8, 16, 24],
    "hidden_act": ["silu", "swish", "gelu", "gelu_new", "gelu_fast", "gelu_accurate", "gelu_python_tanh", "relu"],
    "hidden_activation": ["silu", "gelu", "gelu_pytorch_tanh"],
    "rms_norm_eps": [0.0, 0.3, 1e-9],
    "max_position_embeddings": [32, 4096],
    "original_max_position_embeddings": [8, 4096],
    "sliding_window": [1, 3, 4096],
    "use_sliding_window": [True, False],
    "max_window_layers": [0, 1],
    "sliding_window_pattern": [1, 2],
    "layer_types": [[SLIDING, FULL], [SLIDING, SLIDING], [FULL, FULL], [FULL], [FULL, "linear_attention"]],
    "no_rope_layers": [[1, 0], [0, 0], [1], [0, 1, 1]],
    "no_rope_layer_interval": [1, 2],
    "rope_theta": [50, 1e6],
    "rope_local_base_freq": [20.0],
    "rope_scaling": ROPES,
    "rope_parameters": [rope | {"rope_theta": 700.0} for rope in ROPES] + [{FULL: ROPES[4], SLIDING: ROPES[1]}],
    "partial_rotary_factor": [0.01, 0.3, 0.5, 1.0],
    "embedding_multiplier": [3],
    "attention_multiplier": [0.1],
    "residual_multiplier": [0.5],
    "logits_scaling": [2],
    "query_pre_attn_scalar": [9],
    "attn_logit_softcapping": [1.5],
    "final_logit_softcapping": [1.5],
    "use_bidirectional_attention": [True, False],
    "is_causal": [True, False],
    "per_layer_config": [{"1": {"rms_norm_eps": 0.5}}],
    "attention_chunk_size": [4],
    "clip_qkv": [0.5],
    "num_experts_per_tok": [1, 4],
    "norm_topk_prob": [True, False],
    "pretraining_tp": [2],
    "attention_dropout": [0.5],
    "pad_token_id": [5, -1],
    "dtype": ["bfloat16", "int8"],
    "quantization_config": [{"quant_method": "gptq", "bits": 4}],
    "transformers_weights": ["model.safetensors", "absent.safetensors"],
}
ODD_VALUES = [
    None,
    None,
    None,
    0,
    -1,
    10**12,
    2.0**64,
    1.5,
    float("nan"),
    float("inf"),
    True,
    "x",
    [],
    [1],
    {},
    {"a": 1},
]
EXTRA_TENSORS = {
    "self_attn.q_proj.bias": 64,
    "self_attn.o_proj.bias": 64,
    "mlp.down_proj.bias": 64,
    "input_layernorm.bias": 64,
    "self_attn.q_norm.weight": 16,
    "self_attn.sinks": 4,
    "mlp.up_proj.weight_scale": 1,
    "post_feedforward_layernorm.weight": 64,
}


@dataclass
class Checkpoint:
    """Each method that takes `random` makes one change, and notes the words by which a refusal may name it."""

    config: dict
    tensors: dict
    encoding: str = "utf-8"
    num_shards: int = 1
    stray_files: dict = field(default_factory=dict)
    causes: list = field(default_factory=list)
    changes: list = field(default_factory=list)  # for the message of a failure

    @property
    def text_config(self):
        inner = self.config.get("text_config")
        return inner if isinstance(inner, dict) else self.config

    def save(self, folder, encoding=None):
        folder.mkdir(exist_ok=True)
        (folder / "config.json").write_text(
            json.dumps(self.config, indent=1), encoding or self.encoding, newline="\r\n"
        )
        shards = [f"model-{n}.safetensors" for n in range(self.num_shards)] if self.num_shards > 1 else None
        files = shards or ["model.safetensors"]
        weight_map = {name: files[index % len(files)] for index, name in enumerate(self.tensors)}
        for file in files:
            save_file(
                {name: self.tensors[name].clone() for name in weight_map if weight_map[name] == file}, folder / file
            )
        if shards:
            (folder / "model.safetensors.index.json").write_text(json.dumps({"metadata": {}, "weight_map": weight_map}))
        for name, content in self.stray_files.items():
            (folder / name).write_bytes(content)
        return folder

    # Changes that may be refused

    def set_field(self, random):
        name = random.choice(list(FIELDS))
        fields = self.config if name in ("architectures", "model_type", "transformers_weights") else self.text_config
        self._set(fields, name, random.choice(FIELDS[name]))

    def spoil_field(self, random):
        fields = random.choice([self.config, self.text_config])
        self._set(fields, random.choice([*fields, *FIELDS]), random.choice(ODD_VALUES))

    def drop_field(self, random):
        fields = random.choice([self.config, self.text_config])
        del fields[name := random.choice(list(fields))]
        self._note(f"drop {name}", name)

    def change_rope(self, random):
        block = self.text_config.get("rope_parameters")
        if isinstance(block, dict) and block:
            part = block.get(random.choice([SLIDING, FULL]), block)
            if isinstance(part, dict) and part:
                name = random.choice([*part, "factor", "attention_factor", "partial_rotary_factor"])
                self._set(part, name, random.choice([*ODD_VALUES, 0.5, 2, 3.0, 40]))
                if random.random() < 0.3:
                    del part[name]
                    self._note(f"drop {name}", name)
                self.causes.append("rope")

    def drop_tensor(self, random):
        del self.tensors[name := random.choice(list(self.tensors))]
        self._note(f"drop {name}", _ending(name))

    def add_tensor(self, random):
        layers = next(name for name in self.tensors if ".self_attn.o_proj" in name)
        ending, size = random.choice(list(EXTRA_TENSORS.items()))
        name = f"{layers.partition('layers.')[0]}layers.{random.randrange(3)}.{ending}"
        name = random.choice([name, name, name, "lm_head.bias", "score.weight", "model.embed_positions.weight"])
        self.tensors[name] = torch.linspace(0.5, 1.5, size)
        self._note(f"add {name}", _ending(name))

    def spoil_tensor(self, random):
        tensor = self.tensors[name := random.choice(list(self.tensors))].float()
        forms = [tensor[:-1], tensor[None], tensor.to(torch.int8), tensor > 0, tensor.sum(), tensor[:0]]
        self.tensors[name] = random.choice(forms)
        self._note(f"spoil {name}", _ending(name))

    def rename_tensors(self, random):
        prefix = random.choice(["module.", "_orig_mod.", "base_model.model.", "transformer.", "language_model."])
        self.tensors = {prefix + name: tensor for name, tensor in self.tensors.items()}
        self._note(f"prefix {prefix}", "has no tensor")

    # Changes that must load

    def set_idle_field(self, random):
        idle = {"use_cache": False, "_name_or_path": "a/b", "unsloth_fixed": True, "transformers_version": "4.31.0"}
        idle |= {"pad_token_id": None, "bos_token_id": 0, "attention_dropout": 0.1, "temperature": 0.6}
        idle |= {"rope_scaling": None, "quantization_config": None, "max_length": 20, "torch_dtype": "float32"}
        self._set(self.text_config, name := random.choice(list(idle)), idle[name])

    def drop_idle_field(self, random):
        name = random.choice(["architectures", "dtype", "use_cache", "initializer_range", "transformers_version"])
        self.config.pop(name, None)
        self._note(f"drop {name}", name)

    def change_a_dtype(self, random):
        name = random.choice(list(self.tensors))
        dtype = random.choice([torch.float16, torch.bfloat16, torch.float64, torch.float8_e4m3fn, torch.float8_e5m2])
        self.tensors[name] = self.tensors[name].to(dtype)
        self._note(f"{name} as {dtype}")

    def change_the_model_prefix(self, random):
        if "model.norm.weight" in self.tensors:
            add = random.random() < 0.5
            self.tensors = {f"model.{k}" if add else k.removeprefix("model."): v for k, v in self.tensors.items()}
            self._note("add model." if add else "remove model.")

    def change_what_is_tied(self, random):
        """Store the tied matrix twice, or only as lm_head, or beside an lm_head that differs."""
        names = [name for name in self.tensors if name.endswith("embed_tokens.weight")]
        if self.config.get("tie_word_embeddings") is True and names and not any("lm_head" in n for n in self.tensors):
            way = random.choice(["twice", "moved", "differs"])
            matrix = self.tensors.pop(names[0]) if way == "moved" else self.tensors[names[0]]
            self.tensors["lm_head.weight"] = matrix.float() * 0.5 if way == "differs" else matrix
            self._note(f"lm_head {way}", "lm_head", "embed_tokens")

    def add_harmless_tensor(self, random):
        name = random.choice(["model.layers.0.self_attn.rotary_emb.inv_freq", "mtp.fc.weight", "vision_tower.a.weight"])
        self.tensors[name] = torch.ones(8)
        self._note(f"add {name}")

    def change_the_files(self, random):
        self.encoding, self.num_shards = random.choice(["utf-8", "utf-8-sig"]), random.choice([1, 2, 3])
        stray = random.choice(["consolidated.safetensors", "pytorch_model.bin", "training_args.bin", "params.json"])
        self.stray_files[stray] = b"stray"
        self._note(f"{self.encoding}, {self.num_shards} shards, {stray}")

    def _set(self, fields, name, value):
        fields[name] = copy.deepcopy(value)
        self._note(f"{name}={value!r}", name)

    def _note(self, change, *causes):
        self.changes.append(change)
        self.causes += causes


RISKY = [
    *[Checkpoint.set_field] * 6,
    *[Checkpoint.spoil_field, Checkpoint.drop_field, Checkpoint.change_rope] * 2,
    Checkpoint.drop_tensor,
    Checkpoint.add_tensor,
    Checkpoint.spoil_tensor,
    Checkpoint.rename_tensors,
]
HARMLESS = [
    Checkpoint.set_idle_field,
    Checkpoint.drop_idle_field,
    Checkpoint.change_a_dtype,
    Checkpoint.change_the_model_prefix,
    Checkpoint.change_what_is_tied,
    Checkpoint.add_harmless_tensor,
    Checkpoint.change_the_files,
]


def _ending(name):
    """Without the prefix, which a refusal may spell in another way."""
    return ".".join(name.split(".")[-2:])

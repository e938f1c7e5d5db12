"""Version 1 of the files, spelled out. A change here needs a new version, and code that reads this one."""

import hashlib
import json

import pytest
from safetensors import safe_open
from safetensors.torch import load_file

from hwspec.training.options import TrainingConfig
from hwspec.training.sources import PromptSource
from tests.training.runs import contents, head_files, run, texts

MATRICES = {"fc": (64, 192), "q": (64, 128), "kv": (64, 128), "o": (64, 64), "gate_up": (256, 64), "down": (64, 128)}
NORMS = ("token_norm", "state_norm", "mlp_norm", "norm")


def layout(path):
    with safe_open(path, "pt") as file:
        slices = {name: file.get_slice(name) for name in file.keys()}  # noqa: SIM118 (not a dict)
        return {name: (tensor.get_dtype(), *tensor.get_shape()) for name, tensor in slices.items()}


def kinds(fields):
    return " ".join(f"{name}:{type(value).__name__}" for name, value in sorted(fields.items()))


def test_the_run_file_has_these_keys(finished, target):
    names = {"config.json", "model.safetensors", "training/run.json", "training/state.safetensors"}
    assert contents(finished).keys() == {*names, "training/text-00000000.safetensors"}
    stored = json.loads((finished / "training/run.json").read_text())
    assert (stored["format"], stored["version"]) == ("hwspec-head-training", 1)
    assert kinds(stored) == "format:str progress:dict result:dict settings:dict version:int"
    assert kinds(stored["progress"]) == (
        "loading_seconds:float num_prompts:int seconds:float training_seconds:float unfinished_prompts:list "
        "writing_seconds:float"
    )
    assert kinds(stored["settings"]) == (
        "kv_sharing_layer:NoneType source:str source_fingerprint:str state_layers:list target:str "
        "target_fingerprint:str"
    )
    assert kinds(stored["result"]) == "cut_short:bool held_out:dict minutes:float num_steps:int"
    assert kinds(stored["result"]["held_out"]) == (
        "accepted_by_position:list num_drafts:int num_prompts:int tokens_per_step:float"
    )
    weights = load_file(f"{target}/model.safetensors")
    hashed = ("norm", "layers.0.self_attn.v_proj", "layers.1.mlp.down_proj")
    data = b"".join(weights[f"model.{name}.weight"].numpy().tobytes() for name in hashed)
    assert stored["settings"]["target_fingerprint"] == hashlib.sha256(data).hexdigest()


@pytest.mark.parametrize(("option", "is_text"), [("prompts", "false"), ("text", "true")])
def test_a_file_keeps_its_fingerprint_and_its_order(option, is_text, tmp_path):
    path = tmp_path / "a.jsonl"
    path.write_text("\n".join(f'"{letter}"' for letter in "abcdefghijk"))
    source = PromptSource(TrainingConfig(**{option: path}))
    hashed = f'[{is_text}, ["a", "b", "c", "d", "e", "f", "g", "h", "i", "j", "k"]]'
    assert source.fingerprint == hashlib.sha256(hashed.encode()).hexdigest()
    assert ("".join(source.held_out), "".join(map(source.prompt, range(9)))) == ("ij", "bcfdheakg")


def test_the_texts_and_the_checkpoint_have_these_tensors(finished):
    count, tokens = len(texts(finished)), sum(map(len, texts(finished)))
    assert layout(finished / "training/text-00000000.safetensors") == {
        "token_ids": ("I64", tokens),
        "states": ("BF16", tokens, 256),
        "lengths": ("I64", count),
        "prompt_lengths": ("I64", count),
    }
    expected = {"steps": ("I64",), "tokens": ("I64",)}
    expected |= {"weights.state_scale": ("F32", 192), "weights.final_scale": ("F32", 64)}
    for name in NORMS:
        expected |= dict.fromkeys(
            (f"weights.{name}", f"optimizer.{name}.mean", f"optimizer.{name}.square"), ("F32", 64)
        )
    for name, (outputs, inputs) in MATRICES.items():
        expected[f"weights.{name}"] = ("F32", outputs, inputs)
        for part, rows in (("mean", outputs), ("square", outputs), ("basis", 64), ("covariance", 64)):
            expected[f"optimizer.{name}.{part}"] = ("F32", inputs // 64, rows, 64)
    assert layout(finished / "training/state.safetensors") == expected


def test_the_head_has_these_tensors_and_keys(finished):
    assert layout(finished / "model.safetensors") == {
        "fc.weight": ("F32", 64, 192),
        "midlayer.input_layernorm.weight": ("F32", 64),
        "midlayer.hidden_norm.weight": ("F32", 64),
        "midlayer.self_attn.q_proj.weight": ("F32", 64, 128),
        "midlayer.self_attn.k_proj.weight": ("F32", 32, 128),
        "midlayer.self_attn.v_proj.weight": ("F32", 32, 128),
        "midlayer.self_attn.o_proj.weight": ("F32", 64, 64),
        "midlayer.post_attention_layernorm.weight": ("F32", 64),
        "midlayer.mlp.gate_proj.weight": ("F32", 128, 64),
        "midlayer.mlp.up_proj.weight": ("F32", 128, 64),
        "midlayer.mlp.down_proj.weight": ("F32", 64, 128),
        "norm.weight": ("F32", 64),
        "lm_head.weight": ("F32", 200, 64),
        "d2t": ("I64", 200),
        "t2d": ("BOOL", 264),
    }
    assert kinds(json.loads((finished / "config.json").read_text())) == (
        "architectures:list bos_token_id:int draft_vocab_size:int dtype:str eagle_aux_hidden_state_layer_ids:list "
        "eos_token_id:int head_dim:int hidden_act:str hidden_size:int intermediate_size:int "
        "max_position_embeddings:int model_type:str num_attention_heads:int num_hidden_layers:int "
        "num_key_value_heads:int rms_norm_eps:float rope_parameters:dict rope_scaling:NoneType rope_theta:float "
        "target_model_name_or_path:str target_num_hidden_layers:int tie_word_embeddings:bool torch_dtype:str "
        "vocab_size:int"
    )


def test_a_run_file_without_the_optional_keys_opens_and_its_head_is_kept(target, prompts, output):
    path, head = output / "training/run.json", head_files(output)
    stored = json.loads(path.read_text())
    del stored["result"], stored["progress"]["unfinished_prompts"]
    path.write_text(json.dumps(stored))
    first = run(target, output, 0.3, prompts=prompts)
    assert first.already_finished
    assert run(target, output, 1, stop_at=20, prompts=prompts).num_steps > first.num_steps > 0
    assert head_files(output) == head

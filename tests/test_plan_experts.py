"""`hwspec plan` for models with experts, on published shapes."""

import json

import pytest

from hwspec.cli import main
from hwspec.plan import make_plan

COMMON = {"dtype": "bfloat16", "num_attention_heads": 32, "max_position_embeddings": 32768}
MIXTRAL = COMMON | {
    "model_type": "mixtral",
    "vocab_size": 32000,
    "hidden_size": 4096,
    "intermediate_size": 14336,
    "num_hidden_layers": 32,
    "num_key_value_heads": 8,
    "num_local_experts": 8,
    "num_experts_per_tok": 2,
}
QWEN3 = COMMON | {
    "model_type": "qwen3_moe",
    "vocab_size": 151936,
    "hidden_size": 2048,
    "intermediate_size": 6144,
    "moe_intermediate_size": 768,
    "num_hidden_layers": 48,
    "num_key_value_heads": 4,
    "head_dim": 128,
    "num_experts": 128,
    "num_experts_per_tok": 8,
    "norm_topk_prob": True,
}
# Mixtral's parameters: in one expert of every layer, and in the rest that a pass reads, which leaves the embedding.
EXPERT = 32 * 3 * 4096 * 14336
REST = 32 * 4096 * (2 * 4096 + 2 * 1024 + 8 + 2) + 4096 + 32000 * 4096


def folder_of(path, config):
    (path / "config.json").write_text(json.dumps(config))
    return str(path)


def reads(plan):
    return {each.num_draft_tokens: each.read_bytes for each in plan.experts.passes}


def test_mixtral_agrees_with_a_hand_calculation(tmp_path):
    plan = make_plan(folder_of(tmp_path, MIXTRAL), device_memory=80)
    assert (plan.fits, plan.smallest_tensor_parallel_size) == (False, 2)
    assert (plan.experts.num_parameters, plan.experts.num_active_parameters) == (46_702_792_704, 12_879_925_248)
    assert plan.experts.expert_bytes == 2 * 8 * EXPERT
    # A second token's two experts are each new with a chance of 6 in 8. Five tokens leave one out with 0.75 ** 5.
    touched = {0: 2, 1: 3.5, 4: 8 - 8 * 243 / 1024}
    assert {k: reads(plan)[k] for k in touched} == {k: 2 * (REST + count * EXPERT) for k, count in touched.items()}


def test_qwen3_in_text_and_json_on_two_ranks_with_a_configured_draft_length(tmp_path, capsys):
    speculation = ["--speculative-config", json.dumps({"method": "ngram", "num_speculative_tokens": 5})]
    command = ["plan", folder_of(tmp_path, QWEN3), "--device-memory", "80", "--tensor-parallel-size", "2", *speculation]
    assert main([*command, "--json"]) == 0
    experts = json.loads(capsys.readouterr().out)["experts"]
    assert experts["num_parameters"] == 30_532_122_624
    assert experts["expert_bytes"] == 48 * 128 * 3 * 2048 * 768  # half of them, in two bytes each
    assert [each["num_draft_tokens"] for each in experts["passes"]] == [0, 1, 2, 4, 5, 8]
    assert main(command) == 0
    text = " ".join(capsys.readouterr().out.split())
    assert "uses 8 of 128 experts, and so 3.4B of 30.5B parameters. Experts are 27.00 GiB" in text
    assert f"0 {experts['passes'][0]['read_bytes'] / 2**30:.2f} GiB 1.00 1 4.43 GiB 1.56" in text


@pytest.mark.parametrize("device", ["cpu", "cuda"])
def test_packed_experts_count_as_the_device_holds_them(tmp_path, device):
    """Four bits, with a scale and a zero for every 128, are a little over a quarter of the 16 that CUDA expands to."""
    awq = {"quant_method": "awq", "bits": 4, "group_size": 128, "zero_point": True, "version": "gemm"}
    model = folder_of(tmp_path, MIXTRAL | {"quantization_config": awq | {"modules_to_not_convert": ["gate"]}})
    plan = make_plan(model, device=device, device_memory=128)
    bits = 8 * plan.experts.expert_bytes / (8 * EXPERT)
    assert 4 < bits <= 4.5 if device == "cpu" else bits == 16
    assert reads(plan)[1] - reads(plan)[0] == 1.5 * plan.experts.expert_bytes / 8
    assert plan.experts.num_parameters == 46_702_792_704


def test_neuron_reads_every_expert_once_a_pass_is_too_wide_to_gather(tmp_path):
    plan = make_plan(folder_of(tmp_path, MIXTRAL), device="neuron", device_memory=192)
    assert (reads(plan)[0], reads(plan)[1], reads(plan)[4]) == tuple(2 * (REST + n * EXPERT) for n in (2, 8, 8))


def test_a_step_has_room_for_the_activations_of_each_chosen_expert(tmp_path):
    def step_bytes(per_token):
        model = folder_of(tmp_path, MIXTRAL | {"num_experts_per_tok": per_token})
        return make_plan(model, device="cpu", device_memory=192, max_num_batched_tokens=512).ranks[0].step_bytes

    gate_and_up = 512 * 2 * MIXTRAL["intermediate_size"] * 4
    assert step_bytes(3) - step_bytes(2) > gate_and_up


def test_a_dense_model_has_no_such_part(target):
    assert make_plan(target, device_memory=1).experts is None

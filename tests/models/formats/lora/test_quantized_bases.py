"""An adapter on a quantized base, against PEFT on a plain model with the same weights."""

import pytest
import torch
from transformers import AutoModelForCausalLM

from hwspec.workers.cpu import CPUWorker
from tests import families
from tests.adapters import make_adapter
from tests.models.formats.lora.test_merging import EXPERTS, TEXT, worker
from tests.models.formats.quantized.writers import PROJECTIONS, awq, fp8, gptq, mxfp4, write
from tests.models.logits import logits_of, logits_on_ranks, transformers_logits

# name: (family, writer, the tensors that it quantizes, the adapter's options)
CASES = {
    "awq-fused": ("phi3", awq(), PROJECTIONS, {"target_modules": ["qkv_proj"]}),
    "gptq": ("granite", gptq(desc_act=True), PROJECTIONS, {"target_modules": ["k_proj"], "use_dora": True}),
    "awq-experts": ("mixtral", awq(), PROJECTIONS, {"target_parameters": [f"0.mlp.{EXPERTS[0]}"]}),
    "fp8": ("olmo2", fp8([32, 32]), PROJECTIONS, {"modules_to_save": ["up_proj"]}),
    "mxfp4": ("gpt_oss", mxfp4(), r".*experts\.\w+_proj", {"target_parameters": EXPERTS[1:]}),
}


@pytest.mark.parametrize(("family", "writer", "only", "options"), CASES.values(), ids=CASES)
def test_only_what_the_adapter_changes_is_expanded(tmp_path, caplog, family, writer, only, options):
    quantized, plain = write(tmp_path, families.make_model(family, intermediate_size=128), *writer, only)
    model = AutoModelForCausalLM.from_pretrained(plain, attn_implementation="eager", experts_implementation="eager")
    adapted = make_adapter(tmp_path / "a", model, quantized, **options)
    expected, one = transformers_logits(adapted.model, TEXT), worker(adapted.folder, CPUWorker, dtype="float32")
    planned, planned_bytes = one.spec.quantized, one.describe().weight_bytes

    torch.testing.assert_close(logits_on_ranks(worker(adapted.folder), TEXT, 2), expected, atol=3e-4, rtol=0)
    # The kernels round the activations that meet packed weights, which can give a token another expert.
    assert (logits_of(one, TEXT) - expected).abs().median() < 0.05 * expected.std()
    assert (one.spec.quantized, one.describe().weight_bytes) == (planned, planned_bytes)
    assert set() < planned.keys() < worker(quantized).spec.quantized.keys()
    assert "They are expanded to be merged" in caplog.text

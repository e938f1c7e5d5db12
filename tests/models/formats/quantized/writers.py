"""Writers of quantized checkpoints. None shares code with hwspec, and AWQ and GPTQ are packed in plain Python.

A matrix writer takes a stored tensor's name and value. It returns the tensors that replace it, and the weights that
those stand for.
"""

import copy
import re
import shutil
from pathlib import Path

import torch
from safetensors.torch import load_file, save_file

from tests import tiny
from tests.models.logits import edit_config

PROJECTIONS = r"(?!.*vision).*(_proj|\.w[123])\.weight"


def write(folder, model, writer, config, only=PROJECTIONS, **saving):
    """Returns the folder of the quantized checkpoint, and that of a plain one with the same weights."""
    plain = Path(tiny.save(folder / "plain", model, None, **saving))
    quantized = shutil.copytree(plain, folder / "quantized")
    weights, stored = load_file(plain / "model.safetensors"), {}
    torch.manual_seed(0)
    for name, weight in weights.items():
        replacements, weights[name] = writer(name, weight) if re.fullmatch(only, name) else ({name: weight}, weight)
        stored |= replacements
    save(plain, weights)
    save(quantized, stored)
    return str(edit_config(quantized, quantization_config=config)), str(plain)


def save(folder, tensors):
    tensors = {name: each.contiguous().clone() for name, each in tensors.items()}
    save_file(tensors, Path(folder) / "model.safetensors", {"format": "pt"})


def words(rows, bits):
    """Each row as one long number, with its first integer lowest, cut into int32."""
    packed = []
    for row in rows:
        number = sum(integer << (bits * place) for place, integer in enumerate(row))
        packed.append([(number >> shift) % 2**32 for shift in range(0, bits * len(row), 32)])
    return torch.tensor(packed).to(torch.int32)


def round_to_grid(weight, bits, size, shuffle=False, symmetric=False):
    """The integers [outputs, inputs], the scales and zeros [outputs, groups], each input's group, and the weights."""
    outputs, inputs = weight.shape
    groups = torch.arange(inputs) // (inputs if size == -1 else size)
    groups = groups[torch.randperm(inputs)] if shuffle else groups
    shape = outputs, int(groups.max()) + 1
    scales = ((1 + torch.rand(shape)) * 4 * weight.std() / 2**bits).half()
    zeros = torch.full(shape, 2 ** (bits - 1))
    if not symmetric:
        zeros += torch.randint(-1, 2, shape)
        zeros[1, 0], zeros[2, 0] = 0, 2**bits - 1  # GPTQ's offset wraps around at the ends
    integers = (weight / scales[:, groups] + zeros[:, groups]).round().clamp(0, 2**bits - 1).long()
    return integers, scales, zeros, groups, scales[:, groups].float() * (integers - zeros[:, groups])


def awq(size=32):
    def shuffled(rows):
        return [
            [row[first + place] for first in range(0, len(row), 8) for place in (0, 2, 4, 6, 1, 3, 5, 7)]
            for row in rows
        ]

    def writer(name, weight):
        integers, scales, zeros, _, weights = round_to_grid(weight, 4, size)
        stored = {"qweight": words(shuffled(integers.T.tolist()), 4), "qzeros": words(shuffled(zeros.T.tolist()), 4)}
        return named(name, stored | {"scales": scales.T}), weights

    return writer, {"quant_method": "awq", "bits": 4, "group_size": size, "zero_point": True, "version": "GEMM"}


def gptq(bits=4, size=32, desc_act=False, sym=False, version="gptq", gptqmodel=False):
    def writer(name, weight):
        integers, scales, zeros, groups, weights = round_to_grid(weight, bits, size, desc_act, sym)
        if version == "gptq_v2":
            qzeros = words(zeros.T.tolist(), bits)
        elif gptqmodel:
            qzeros = words(zeros.T.tolist(), bits) - words([[1] * (32 // bits)], bits)
        else:
            qzeros = words(((zeros.T - 1) % 2**bits).tolist(), bits)
        stored = {"qweight": words(integers.tolist(), bits).T, "qzeros": qzeros, "scales": scales.T}
        return named(name, stored | {"g_idx": groups.int()}), weights

    config = {"quant_method": "gptq", "bits": bits, "group_size": size, "desc_act": desc_act, "sym": sym}
    meta = {"quantizer": ["gptqmodel:2.2.0"]} if gptqmodel else None
    return writer, config | {"checkpoint_format": version, "damp_percent": 0.01, "meta": meta}


def reordered_compressed_tensors():
    """With `actorder: "group"`, which many published checkpoints have and the library no longer writes."""

    def writer(name, weight):
        integers, scales, _, groups, weights = round_to_grid(weight, 4, 32, shuffle=True, symmetric=True)
        stored = {"weight_packed": words(integers.tolist(), 4), "weight_scale": scales, "weight_g_idx": groups.int()}
        return named(name, stored | {"weight_shape": torch.tensor(weight.shape)}), weights

    weights = {"num_bits": 4, "type": "int", "strategy": "group", "group_size": 32, "actorder": "group"}
    config = {"quant_method": "compressed-tensors", "format": "pack-quantized", "ignore": ["lm_head"]}
    return writer, config | {"config_groups": {"group_0": {"targets": ["Linear"], "weights": weights}}}


def fp8(block=None, scale_shape=(), powers=False):
    """Without a block, one scale of `scale_shape` for the matrix, or with "channel" one for each output."""

    def writer(name, weight):
        *stack, outputs, inputs = weight.shape
        rows, columns = block or (1 if scale_shape == "channel" else outputs, inputs)
        scales = (1 + 3 * torch.rand(*stack, -(-outputs // rows), -(-inputs // columns))) * weight.abs().max() / 448
        scales = 2 ** scales.log2().ceil() if powers else scales
        each = scales.repeat_interleave(rows, -2).repeat_interleave(columns, -1)[..., :outputs, :inputs]
        numbers = (weight / each).to(torch.float8_e4m3fn)
        if block:
            stored = {f"{name}_scale_inv": scales.to(torch.float8_e8m0fnu) if powers else scales}
        else:
            stored = {f"{name}_scale": scales if scale_shape == "channel" else scales.view(scale_shape)}
            stored |= named(name, {"input_scale": torch.ones(())})
        return stored | {name: numbers}, numbers.float() * each

    config = {"quant_method": "fp8", "activation_scheme": "dynamic" if block else "static", "weight_block_size": block}
    return writer, config | {"scale_fmt": "ue8m0" if powers else "float"}


def mxfp4():
    from transformers.integrations.mxfp4 import convert_moe_packed_tensors

    def writer(name, weight):
        experts, inputs, outputs = weight.shape
        blocks = torch.randint(0, 256, (experts, outputs, inputs // 32, 16), dtype=torch.uint8)
        scales = torch.randint(121, 125, blocks.shape[:-1], dtype=torch.uint8)
        weights = convert_moe_packed_tensors(blocks, scales, dtype=torch.float32)
        return {f"{name}_blocks": blocks, f"{name}_scales": scales}, weights

    skipped = ["model.layers.*.self_attn", "model.layers.*.mlp.router", "model.embed_tokens", "lm_head"]
    # Without `dequantize`, transformers would look for its MXFP4 kernels on the Hub.
    return writer, {"quant_method": "mxfp4", "modules_to_not_convert": skipped, "dequantize": True}


def named(name, stored):
    return {name.removesuffix("weight") + kind: tensor for kind, tensor in stored.items()}


def compress(folder, model, *groups, ignore=("lm_head",)):
    """As `write`, but compressed-tensors writes the checkpoint and reads its weights back."""
    from compressed_tensors import ModelCompressor
    from compressed_tensors.quantization import QuantizationConfig, apply_quantization_config
    from compressed_tensors.quantization.utils import calculate_qparams

    quantized = copy.deepcopy(model)
    schemes = {f"group_{index}": {"targets": ["Linear"]} | group for index, group in enumerate(groups)}
    apply_quantization_config(
        quantized, QuantizationConfig(config_groups=schemes, ignore=list(ignore)), show_progress=False
    )
    torch.manual_seed(0)
    for module in quantized.modules():
        if hasattr(module, "weight_scale"):
            low, high = (sign * (0.4 + 0.6 * torch.rand(module.weight_scale.shape)) for sign in (-1, 1))
            scales, zeros = calculate_qparams(low, high, module.quantization_scheme.weights)
            module.weight_scale.data, module.weight_zero_point.data = scales, zeros
    compressor = ModelCompressor.from_pretrained_model(quantized)
    compressor.compress_model(quantized)
    path = tiny.save(folder / "quantized", quantized, None)
    compressor.update_config(path)

    compressor.decompress_model(quantized)
    plain = copy.deepcopy(model)
    assert not plain.load_state_dict(quantized.state_dict(), strict=False).missing_keys
    return path, tiny.save(folder / "plain", plain, None)

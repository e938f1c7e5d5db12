"""Checking that an adapter's file holds what its options ask for, no less and no more.

PEFT only warns of a missing tensor and skips one that is not targeted. Either way the model is not the trained one.
"""

from __future__ import annotations

import re
from collections.abc import Iterator, Mapping

from hwspec.models.formats.lora.adapter import ADDED_BIAS, COPY, ORIGINAL, TOKENS, A, Adapter
from hwspec.models.formats.lora.names import EMBEDDING, LM_HEAD, Parameter

_NUMBER = re.compile(r"(?<=\.)\d+(?=\.)")
# Versions of transformers differ on what these are called, and on whether they are modules.
_OF_A_MIXTURE = re.compile(r"\.mlp\.(experts|gate|router)\.")


def check_coverage(adapter: Adapter, parameters: Mapping[str, Parameter]) -> None:
    _check_targeted(adapter)
    for name, spelling in _spellings(adapter, parameters):
        present = adapter.changes[name].tensors if name in adapter.changes else {}
        for part, field in _wanted_parts(adapter, name, spelling, len(parameters[name].shape)):
            if part not in present:
                raise adapter.error(f"has nothing for {spelling!r}, although {field} in its config asks for it")


def _check_targeted(adapter: Adapter) -> None:
    options = adapter.options
    for name, change in adapter.changes.items():
        if A not in change.tensors:
            continue
        is_targeted = options.targets_module(change.module) or options.targets_parameter(change.name)
        if options.lists_targets and not is_targeted and not (name == LM_HEAD and options.ensure_weight_tying):
            raise adapter.error(
                f"has {change.tensors[A]!r}, which target_modules, exclude_modules and layers_to_transform leave out"
            )
        bias = adapter.changes.get(name.removesuffix("weight") + "bias")
        if options.lora_bias and not (bias and ADDED_BIAS in bias.tensors):
            raise adapter.error(f"has no {ADDED_BIAS} for {change.module!r}, although lora_bias is true")


def _wanted_parts(adapter: Adapter, name: str, spelling: str, num_dimensions: int) -> Iterator[tuple[str, str]]:
    """The parts that this parameter must have, each with the option that says so."""
    options, (module, _, parameter) = adapter.options, spelling.rpartition(".")
    if options.saves_whole(module):
        # Any other may be a buffer that only old checkpoints store, such as GPT-2's mask.
        if parameter == "weight" or (parameter == "bias" and num_dimensions == 1):
            yield COPY, "modules_to_save"
        return
    if options.targets_parameter(spelling):
        yield A, "target_parameters"
    if parameter == "weight" and num_dimensions == 2 and options.targets_module(module):
        yield A, "target_modules"
    if name == EMBEDDING and options.token_indices(module, is_embedding=True):
        yield TOKENS, "trainable_token_indices"
    is_trained = options.bias == "all" or (options.bias == "lora_only" and options.targets_module(module))
    if parameter == "bias" and is_trained and num_dimensions == 1:
        yield ORIGINAL, "bias"


def _spellings(adapter: Adapter, parameters: Mapping[str, Parameter]) -> Iterator[tuple[str, str]]:
    """(common name, what the adapter would call it), for each parameter where the adapter's own names show that."""
    by_form = {_NUMBER.sub("#", name): _NUMBER.sub("#", change.name) for name, change in adapter.changes.items()}
    by_list = {form.partition("#")[0]: spelt.partition("#")[0] for form, spelt in by_form.items() if "#" in form}
    # The embedding and the final norm lie beside the list of layers: "model." from {"layers.": "model.layers."}.
    outer = next((spelt.removesuffix(name) for name, spelt in by_list.items() if name.count(".") == 1), None)
    for name in parameters:
        form = _NUMBER.sub("#", name)
        start, number, rest = form.partition("#")
        if form in by_form:
            yield name, _numbered(by_form[form], name)
        elif number and start in by_list and not _OF_A_MIXTURE.search(name):
            yield name, _numbered(by_list[start] + number + rest, name)
        elif name.startswith("lm_head."):
            yield name, name
        elif name.count(".") == 1 and outer is not None:
            yield name, outer + name


def _numbered(form: str, like: str) -> str:
    for number in _NUMBER.findall(like):
        form = form.replace("#", number, 1)
    return form

"""vLLM's options that hwspec lacks. A value that asks for nothing is accepted, and any other is refused by name."""

from __future__ import annotations

import inspect
from collections.abc import Mapping
from types import MethodType
from typing import Any

from hwspec.errors import InvalidInputError

# Each option's values that ask for nothing. None, which is "not given", is one for every option. A type stands for all
# of its values.
NoOps = Mapping[str, tuple[object, ...]]

_EITHER = (True, False)

OF_LLM: NoOps = {
    # hwspec never runs a checkpoint's code. A model that needs its own is refused by its architecture.
    "trust_remote_code": _EITHER,
    # These choose how vLLM does its work or logs it, and cannot change a result.
    "disable_custom_all_reduce": _EITHER,
    "disable_log_requests": _EITHER,
    "disable_log_stats": _EITHER,
    "disable_cascade_attn": _EITHER,
    "disable_mm_preprocessor_cache": _EITHER,
    "enable_chunked_prefill": _EITHER,
    "skip_mm_profiling": _EITHER,
    "use_tqdm_on_load": _EITHER,
    "use_v2_block_manager": _EITHER,
    "max_seq_len_to_capture": (int,),
    "max_logprobs": (int,),
    "mm_encoder_tp_mode": ("weights", "data"),
    "mm_processor_cache_gb": (int, float),
    # These are at vLLM's default, or say what hwspec does anyway.
    "additional_config": ({},),
    "allowed_local_media_path": ("",),
    "allowed_media_domains": ([],),
    "calculate_kv_scales": (False,),
    "code_revision": (),
    "compilation_config": ({}, 0),
    "config_format": ("auto", "hf"),
    "convert": ("auto", "none"),
    "cpu_offload_gb": (0,),
    "data_parallel_size": (1,),
    "disable_sliding_window": (False,),
    "enable_expert_parallel": (False,),
    "enable_log_requests": (False,),
    "enable_lora": (False,),
    "enable_prompt_embeds": _EITHER,
    "enable_sleep_mode": (False,),
    "generation_config": ("vllm",),  # "auto" would take sampling defaults from the checkpoint
    "hf_overrides": ({},),
    "hf_token": (True,),  # the token that `hf auth login` saved
    "kv_cache_memory_bytes": (),
    "kv_transfer_config": (),
    "language_model_only": (False,),
    "logits_processors": ([],),
    "logprobs_mode": ("raw_logprobs",),
    "max_lora_rank": (16,),
    "max_loras": (1,),
    "num_scheduler_steps": (1,),
    "override_generation_config": ({},),
    "pipeline_parallel_size": (1,),
    "pooler_config": (),
    "rope_scaling": ({},),
    "rope_theta": (),
    "runner": ("auto", "generate"),
    "scheduling_policy": ("fcfs",),
    "structured_outputs_config": ({},),
    "task": ("auto", "generate"),
    "tokenizer_mode": ("auto", "hf"),
    "tokenizer_revision": (),
    # `LLM` has these two. They are listed for the commands that take no images, such as `hwspec plan`.
    "limit_mm_per_prompt": ({}, {"image": 0}, {"image": 0, "video": 0}),
    "mm_processor_kwargs": ({},),
}

OF_SAMPLING_PARAMS: NoOps = {
    "best_of": (1,),
    "detokenize": (True,),
    "early_stopping": (False,),
    "extra_args": ({},),
    "guided_decoding": (),
    "length_penalty": (1,),
    "logits_processors": ([],),
    "output_kind": (),
    "spaces_between_special_tokens": _EITHER,  # only slow tokenizers put any there
    "use_beam_search": (False,),
}

OF_STRUCTURED_OUTPUTS: NoOps = {
    "disable_additional_properties": (False,),
    "disable_fallback": _EITHER,  # there is one grammar library, and so nothing to fall back to
    "structural_tag": (),
}

OF_GENERATE: NoOps = {
    "guided_options_request": (),
    "lora_request": (),
    "priority": (),
    "prompt_adapter_request": (),
}

OF_CHAT: NoOps = {
    "chat_template_content_format": ("auto",),
    "lora_request": (),
    "tokenization_kwargs": ({}, {"add_special_tokens": False}),
}

OF_PROMPT: NoOps = {"multi_modal_uuids": ({},)}

OF_SPECULATIVE_CONFIG: NoOps = {
    "code_revision": (),
    "disable_logprobs": (False,),
    "disable_padded_drafter_batch": _EITHER,
    "speculative_token_tree": (),
    # These are at vLLM's defaults. Here the automatic length and suffix_corpus_tokens do their job.
    "suffix_decoding_max_cached_requests": (10000,),
    "suffix_decoding_max_spec_factor": (1,),
    "suffix_decoding_max_tree_depth": (24,),
    "suffix_decoding_min_token_prob": (0.1,),
}


class TakesVllmOptions(type):
    """Lets a constructor take vLLM's other options, which the class's `_vllm_no_ops` lists."""

    def __call__(cls, *args: Any, **fields: Any) -> Any:
        return super().__call__(*args, **without_no_ops(fields, cls._vllm_no_ops(fields)))  # type: ignore[attr-defined]

    @property
    def __signature__(cls) -> inspect.Signature:
        """Otherwise `help` and `inspect` would show that of `__call__`."""
        return inspect.signature(MethodType(cls.__init__, cls))  # type: ignore[misc]


def without_no_ops(given: Mapping[str, Any], no_ops: NoOps) -> dict[str, Any]:
    """`given` without the options that `no_ops` lists. Raises if one of those asks for something."""
    for name, value in given.items():
        if name in no_ops and not _asks_for_nothing(value, no_ops[name]):
            taken = " or ".join(map(_in_words, no_ops[name] or (None,)))
            # The value is not repeated, since it may be a secret.
            raise InvalidInputError(f"vLLM's option {name!r} is not supported by hwspec; remove it, or give {taken}")
    return {name: value for name, value in given.items() if name not in no_ops}


def _in_words(no_op: object) -> str:
    return "an integer" if no_op is int else "a float" if no_op is float else repr(no_op)


def _asks_for_nothing(value: object, no_ops: tuple[object, ...]) -> bool:
    if value is None or type(value) in no_ops:
        return True
    # Comparing an array or a tensor would not give one answer.
    return isinstance(value, int | float | str | list | dict) and value in no_ops

"""Frozen, validated options for workers, speculation and the engine. `docs/api.md` describes each one."""

from __future__ import annotations

import os
import re
from collections.abc import Mapping
from dataclasses import KW_ONLY, dataclass, field
from numbers import Real
from typing import Any

from hwspec.errors import InvalidInputError
from hwspec.options import Options, is_integer, refusal

DTYPES = ("float32", "bfloat16", "float16")
QUANTIZATIONS = ("int8", "int4")
KV_CACHE_DTYPES = ("int8",)  # beside "auto", which is the model's dtype
METHODS = ("draft_model", "ngram", "suffix", "free", "eagle", "eagle3", "mtp", "suffix+mtp", "dflash", "dspark")
MAX_SPECULATIVE_TOKENS = 64
MAX_AUTO_TOKENS = 16
MAX_MODEL_DEPTH = 8  # of an automatic length, when a model drafts and each level takes a pass
MAX_TOPK = 16
MAX_NODES = 15  # in a chain and its leaves together
REJECTION_TOKENS = 4
MAX_PROMPT_LOOKUP = 64
SUFFIX_CORPUS_TOKENS, MIN_CORPUS_TOKENS, MAX_CORPUS_TOKENS = 2**20, 64, 2**28
GIB = 2**30
MAX_GIB = 2**20

_DTYPE_ALIASES = {"half": "float16", "float": "float32"}
# vLLM's values of `quantization` and `load_format` that say how a model's files are stored.
_STORED_FORMATS = re.compile(r"(awq|gptq)(_marlin)?|compressed.tensors|(fbgemm_)?fp8|mxfp4|moe_wna16|gguf")


@dataclass(frozen=True)
class WorkerConfig(Options):
    """Which model a worker loads, and within what limits. A limit left at None is the backend's to choose."""

    model: str
    _: KW_ONLY
    revision: str | None = None
    download_dir: str | None = None
    tokenizer: str | None = None
    skip_tokenizer_init: bool = False
    dtype: str = "auto"
    quantization: str | None = None
    load_format: str = "auto"
    max_model_len: int | None = None
    block_size: int | None = None
    max_num_seqs: int | None = None
    max_num_batched_tokens: int | None = None
    gpu_memory_utilization: float = 0.9
    swap_space: float = 0.0  # GiB
    cpu_kvcache_space: float | None = None  # GiB
    enforce_eager: bool = False
    device_options: Mapping[str, Any] = field(default_factory=dict)
    model_impl: str = "auto"
    max_num_snapshots: int | None = None  # of a recurrent model's state
    kv_cache_dtype: str = "auto"

    def __post_init__(self) -> None:
        for name in ("model", "revision", "download_dir", "tokenizer"):
            if not self._is_unset(name):
                self._set(name, _text(name, getattr(self, name)))
        dtype = str(self.dtype).removeprefix("torch.")
        self._set("dtype", _DTYPE_ALIASES.get(dtype, dtype))
        self._check_choice("dtype", "auto", *DTYPES)
        for name in ("quantization", "load_format"):
            _refuse_stored_format(name, getattr(self, name))
        self._check_choice("quantization", None, *QUANTIZATIONS)
        if self.kv_cache_dtype is None:  # as for vLLM's other options
            self._set("kv_cache_dtype", "auto")
        self._check_choice("kv_cache_dtype", "auto", *KV_CACHE_DTYPES)
        if self.load_format in ("safetensors", "hf"):  # vLLM's names for what "auto" prefers
            self._set("load_format", "auto")
        self._check_choice("load_format", "auto", "dummy")
        if self.model_impl == "vllm":  # vLLM's name for an engine's own model code
            self._set("model_impl", "hwspec")
        self._check_choice("model_impl", "auto", "hwspec", "transformers")
        self._check_flags("skip_tokenizer_init", "enforce_eager")
        if self.max_model_len == -1:  # vLLM's way to ask for what fits
            self._set("max_model_len", None)
        self._check_integer("max_model_len", 2)
        self._check_integer("block_size", 1, 2**24)
        self._check_integer("max_num_seqs", 1, 2**16)
        self._check_integer("max_num_batched_tokens", 1, 2**20)
        self._check_integer("max_num_snapshots", 0, 2**20)
        self._check_number("gpu_memory_utilization", 0, 1, above_low=True)
        self._check_number("swap_space", 0, MAX_GIB)
        self._check_number("cpu_kvcache_space", 0, MAX_GIB, above_low=True)
        if not isinstance(self.device_options, Mapping | None):
            raise refusal("device_options", "a dict", self.device_options)
        self._set("device_options", dict(self.device_options or {}))


@dataclass(frozen=True, kw_only=True)
class SpeculationConfig(Options):
    """How to speculate: the keys of `speculative_config` that do not build a draft."""

    method: str | None = None  # None: inferred from the draft
    proposer: Any = None  # the user's own: a "package.module:Class" or an object, or a list of them
    num_speculative_tokens: int | str | None = None  # None: "auto", or a fixed length where the rule needs one
    topk: int | None = None  # None: chains, with leaves where the length is "auto" and they pay
    acceptance: str = "coupled"
    disable_by_batch_size: int | None = None
    draft_tensor_parallel_size: int | None = None  # None: the target's if the draft can be split so, else 1
    allow_lookup: bool = True  # whether a strong n-gram match may take a model's place, where the length is "auto"
    prompt_lookup_min: int | None = None
    prompt_lookup_max: int | None = None
    suffix_corpus_tokens: int | None = None  # of earlier outputs to keep; 0 keeps none
    prefill_token_shift: bool | None = None  # None: True, unless KV is shared
    kv_sharing_mapping: Mapping[int, int] | None = None  # {head layer: target layer}; None: as the head was trained

    def __post_init__(self) -> None:
        if isinstance(self.method, str):  # vLLM has such a name for each family
            self._set("method", re.sub(r"\w+_mtp$", "mtp", self.method))
        self._check_choice("method", None, *METHODS)
        self._check_choice("acceptance", "coupled", "rejection")
        if isinstance(length := self.num_speculative_tokens, str):
            if length != "auto":
                raise refusal("num_speculative_tokens", "an integer or 'auto'", length)
        else:
            self._check_integer("num_speculative_tokens", 0, MAX_SPECULATIVE_TOKENS)
        self._check_integer("topk", 1, MAX_TOPK)
        if self.acceptance == "rejection" and (self.num_speculative_tokens == "auto" or self.level_size > 1):
            raise InvalidInputError("acceptance='rejection' needs a fixed num_speculative_tokens and topk=1")
        self._check_integer("disable_by_batch_size", 1)
        self._check_integer("draft_tensor_parallel_size", 1)
        self._check_integer("prompt_lookup_min", 1, MAX_PROMPT_LOOKUP)
        self._check_integer("prompt_lookup_max", self.prompt_lookup_min or 1, MAX_PROMPT_LOOKUP)
        if self.method != "ngram" and (self.prompt_lookup_min or self.prompt_lookup_max):
            raise InvalidInputError("prompt_lookup_min and prompt_lookup_max need method='ngram'")
        self._check_flags("allow_lookup")
        if self.method == "ngram" and not self.allow_lookup:
            raise InvalidInputError("allow_lookup=False would leave method='ngram' no drafts")
        self._check_integer(
            "suffix_corpus_tokens", MIN_CORPUS_TOKENS if self.suffix_corpus_tokens else 0, MAX_CORPUS_TOKENS
        )
        if not self.learns_suffixes and self.suffix_corpus_tokens is not None:
            raise InvalidInputError("suffix_corpus_tokens needs method='suffix' or 'suffix+mtp'")
        self._check_flags("prefill_token_shift")
        if self.kv_sharing_mapping is not None:
            self._set("kv_sharing_mapping", _layer_mapping(self.kv_sharing_mapping))

    @property
    def length(self) -> int | str:
        """The depth of a draft, or "auto"."""
        default = REJECTION_TOKENS if self.acceptance == "rejection" else "auto"
        return default if self.num_speculative_tokens is None else self.num_speculative_tokens

    @property
    def level_size(self) -> int:
        """The nodes on each level of a draft, not counting leaves."""
        return self.topk or 1

    @property
    def corpus_tokens(self) -> int:
        return SUFFIX_CORPUS_TOKENS if self.suffix_corpus_tokens is None else self.suffix_corpus_tokens

    @property
    def learns_suffixes(self) -> bool:
        return self.method in ("suffix", "suffix+mtp")

    @property
    def model_method(self) -> str | None:
        """What `method` says of the draft model. A suffix match can go before a model of any kind.

        An MTP head must be named even then, since its checkpoint also holds a model that could draft.
        """
        if self.method == "suffix+mtp":
            return "mtp"
        return None if self.method == "suffix" else self.method

    @property
    def prompt_lookup(self) -> range:
        """The n-gram lengths to match."""
        shortest = self.prompt_lookup_min or min(2, self.prompt_lookup_max or 2)
        return range(shortest, (self.prompt_lookup_max or max(4, shortest)) + 1)


@dataclass(frozen=True, kw_only=True)
class EngineConfig(Options):
    """Options of the engine, which are the same on any executor."""

    seed: int | None = None  # seeds the requests that bring none
    num_gpu_blocks_override: int | None = None
    enable_prefix_caching: bool | None = None  # None: on, if the worker can share blocks
    async_scheduling: bool | None = None  # None: as the executor prefers
    tool_call_parser: str | None = None  # None: the format of the chat template
    reasoning_parser: str | None = None  # None: the tags of the chat template or the tokenizer

    def __post_init__(self) -> None:
        self._check_integer("seed")
        self._check_integer("num_gpu_blocks_override", 1)
        self._check_flags("enable_prefix_caching", "async_scheduling")
        for name in ("tool_call_parser", "reasoning_parser"):  # `hwspec.text` knows the names, and checks them
            if getattr(self, name) == "None":  # as vLLM's flags may have it
                self._set(name, None)
        if self.reasoning_parser == "":  # vLLM's way to turn it off
            self._set("reasoning_parser", "none")


def device_bytes(name: str, gib: object) -> int:
    """The memory of a device that is only imagined, from the option that gives it in GiB."""
    if isinstance(gib, bool) or not isinstance(gib, Real) or not 0 < float(gib) <= MAX_GIB:
        raise refusal(name, f"a number of GiB above 0 and at most {MAX_GIB}", gib)
    return int(float(gib) * GIB)


def _refuse_stored_format(name: str, value: object) -> None:
    if isinstance(value, str) and _STORED_FORMATS.fullmatch(value.lower()):
        raise InvalidInputError(
            f"leave out {name}={value!r}: hwspec finds a quantized model's format from its files. To quantize a "
            f"16-bit model while it loads, give quantization={' or '.join(map(repr, QUANTIZATIONS))}"
        )


def _text(name: str, value: object) -> str:
    text = os.fspath(value) if isinstance(value, os.PathLike) else value
    if not isinstance(text, str) or not text:
        raise refusal(name, "a name or a path", value)
    return text


def _layer_mapping(value: object) -> dict[int, int]:
    """JSON's keys are strings, so a layer may be written as one."""
    if isinstance(value, Mapping):
        layers = {int(own) if isinstance(own, str) and own.isdecimal() else own: other for own, other in value.items()}
        if all(is_integer(layer) and layer >= 0 for pair in layers.items() for layer in pair):
            return {int(own): int(other) for own, other in layers.items()}
    raise refusal("kv_sharing_mapping", "a dict of {head layer: target layer}, numbered from 0", value)

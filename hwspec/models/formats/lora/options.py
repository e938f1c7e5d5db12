"""An adapter's `adapter_config.json`. Each of PEFT's options is honoured, harmless or refused."""

from __future__ import annotations

import math
import re
from collections.abc import Callable
from pathlib import Path
from typing import Any

from hwspec.errors import InvalidInputError
from hwspec.models.formats.patterns import Patterns
from hwspec.options import is_integer, refusal
from hwspec.source import read_json

MAX_RANK = 2**16
_PLAIN_NAME = re.compile(r"[\w.]+")
# Every other way to start training takes a part out of the base's weights, or rounds them.
_STARTS_THAT_KEEP_THE_BASE = (True, False, "gaussian", "eva", "orthogonal", "mica", "nora")


def _is_list(value: Any, of: Callable[[Any], bool]) -> bool:
    return isinstance(value, list) and all(map(of, value))


def _is_table(value: Any, of: Callable[[Any], bool]) -> bool:
    return isinstance(value, dict) and all(map(of, value.values()))


def _is_names(value: Any) -> bool:
    return _is_list(value, lambda name: isinstance(name, str))


def _is_rank(value: Any) -> bool:
    return is_integer(value) and 0 < value <= MAX_RANK


def _is_number(value: Any) -> bool:
    return (is_integer(value) or isinstance(value, float)) and abs(value) < 2**62


def _is_tokens(value: Any) -> bool:
    return _is_list(value, lambda token: is_integer(token) and token >= 0)


_FLAG = ("true or false", lambda value: isinstance(value, bool))
_NAMES = ("a list of names", _is_names)
_NAMES_OR_TEXT = ("a string or a list of names", lambda value: isinstance(value, str) or _is_names(value))
# {field: (what its value must be, the check of that)}
HONOURED: dict[str, tuple[str, Callable[[Any], bool]]] = {
    "peft_type": ("'LORA', the only kind of adapter that is supported", lambda value: value == "LORA"),
    "task_type": ("'CAUSAL_LM'", lambda value: value == "CAUSAL_LM"),
    "peft_version": ("a string", lambda value: isinstance(value, str)),
    "r": (f"an integer from 1 to {MAX_RANK}", _is_rank),
    "lora_alpha": ("a number", _is_number),
    "rank_pattern": ("a table of patterns and ranks", lambda value: _is_table(value, _is_rank)),
    "alpha_pattern": ("a table of patterns and numbers", lambda value: _is_table(value, _is_number)),
    "use_rslora": _FLAG,
    "use_dora": _FLAG,
    "lora_bias": _FLAG,
    "ensure_weight_tying": _FLAG,
    "fan_in_fan_out": _FLAG,  # As in PEFT, the kind of each layer overrules it.
    "bias": ("'none', 'all' or 'lora_only'", lambda value: value in ("none", "all", "lora_only")),
    "target_modules": _NAMES_OR_TEXT,
    "exclude_modules": _NAMES_OR_TEXT,
    "target_parameters": _NAMES,
    "modules_to_save": _NAMES,
    "layers_to_transform": ("a layer or a list of them", lambda value: is_integer(value) or _is_tokens(value)),
    "layers_pattern": _NAMES_OR_TEXT,
    "trainable_token_indices": (
        "a list of tokens, or a table of such lists",
        lambda value: _is_tokens(value) or _is_table(value, _is_tokens),
    ),
    "init_lora_weights": ("true, false or a name", lambda value: isinstance(value, bool | str)),
}
# These change nothing in a trained adapter's weights, or only beside an option that is refused.
HARMLESS = (
    *("base_model_name_or_path", "revision"),  # `source/adapter.py` has followed them
    *("auto_mapping", "inference_mode", "runtime_config", "lora_dropout"),
    *("loftq_config", "eva_config", "corda_config", "astra_config", "lora_ga_config"),
    *("megatron_core", "qalora_group_size"),
)
# {field: why it must be empty}
REFUSED = {
    "alora_invocation_tokens": "an activated LoRA applies only after those tokens, so it cannot be merged",
    "arrow_config": "Arrow chooses among adapters for each token, so it cannot be merged",
    "layer_replication": "repeated layers are not supported",
    "use_qalora": "QA-LoRA is not supported",
    "use_bdlora": "block-diagonal LoRA is not supported",
    "kasa_config": "KaSA changes the base model's weights, and is not supported",
    "monteclora_config": "MonteCLoRA is not supported",
    "velora_config": "VeLoRA is not supported",
    "megatron_config": "Megatron's layers are not supported",
}


class LoraOptions:
    """The checked options. The methods take names as the adapter's tensors spell them, and match as PEFT does."""

    def __init__(self, path: Path) -> None:
        self.path = path
        self._fields = {name: value for name, value in read_json(path).items() if value is not None}
        self._patterns = {field: Patterns(f"{path}: {field}") for field in HONOURED}
        self._check_field("peft_type", self._fields.get("peft_type"))  # Another kind has other fields.
        for name, value in self._fields.items():
            self._check_field(name, value)
        self._check_start()
        self.use_dora: bool = self._fields.get("use_dora", False)
        self.lora_bias: bool = self._fields.get("lora_bias", False)
        self.ensure_weight_tying: bool = self._fields.get("ensure_weight_tying", False)
        self.bias: str = self._fields.get("bias", "none")
        self.modules_to_save: list[str] = self._fields.get("modules_to_save", [])
        # PEFT replaces these by the modules that they stand for before it saves, but other tools may not.
        self.lists_targets = self._fields.get("target_modules") not in (None, "all-linear")

    @property
    def peft_version(self) -> tuple[int, ...]:
        """Empty if the file does not say."""
        return tuple(map(int, re.findall(r"\d{1,9}", self._fields.get("peft_version", ""))[:3]))

    def rank(self, name: str) -> int:
        return int(self._by_pattern("rank_pattern", name, self._fields.get("r", 8)))

    def scale(self, name: str) -> float:
        alpha, rank = self._by_pattern("alpha_pattern", name, self._fields.get("lora_alpha", 8)), self.rank(name)
        return alpha / (math.sqrt(rank) if self._fields.get("use_rslora") else rank)

    def targets_module(self, module: str) -> bool:
        targets = self._fields.get("target_modules", [])
        if self._lists("exclude_modules", module) or self.saves_whole(module):
            return False
        if isinstance(targets, str) or module in targets:
            return self._lists("target_modules", module)
        return self._lists("target_modules", module) and self._is_in_chosen_layer(module)

    def targets_parameter(self, parameter: str) -> bool:
        return self._lists("target_parameters", parameter)

    def saves_whole(self, module: str) -> bool:
        """Whether `modules_to_save` names this module, or one that it lies in."""
        return any(f".{name}." in f".{module}." for name in self.modules_to_save)

    def token_indices(self, module: str, is_embedding: bool) -> list[int]:
        """The rows of this module that were trained one by one."""
        indices = self._fields.get("trainable_token_indices", {})
        if isinstance(indices, list):
            return indices if is_embedding else []
        return next((tokens for name, tokens in indices.items() if _ends_with(module, name)), [])

    def _lists(self, field: str, name: str) -> bool:
        listed = self._fields.get(field, [])
        if isinstance(listed, str):
            return bool(self._patterns[field].fullmatch(listed, name))
        return any(_ends_with(name, ending) for ending in listed)

    def _is_in_chosen_layer(self, module: str) -> bool:
        chosen, lists = self._fields.get("layers_to_transform", []), self._fields.get("layers_pattern") or "[^.]*"
        if chosen == []:
            return True
        for name in [lists] if isinstance(lists, str) else lists:
            pattern = rf"(?:.*?\.)??(?:{name})\.(?P<layer>\d{{1,9}})\..*"
            if match := self._patterns["layers_pattern"].fullmatch(pattern, module):
                return int(match["layer"]) in (chosen if isinstance(chosen, list) else [chosen])
        return False

    def _by_pattern(self, field: str, name: str, default: float) -> float:
        """The value of the first pattern that matches the end of `name`."""
        table: dict[str, float] = self._fields.get(field, {})
        for pattern, value in table.items():
            if _may_match(pattern, name) and self._patterns[field].fullmatch(rf"(.*\.)?({pattern})", name):
                return value
        return table.get(name, default)

    def _check_field(self, name: str, value: Any) -> None:
        if name in HONOURED:
            expected, is_valid = HONOURED[name]
            if not is_valid(value):
                raise refusal(f"{self.path}: {name}", expected, value)
        elif name in REFUSED:
            if value:
                raise InvalidInputError(f"{self.path} sets {name}: {REFUSED[name]}")
        elif name not in HARMLESS and value:
            raise InvalidInputError(
                f"{self.path} sets {name[:100]!r}, an option that hwspec does not know; if it changes no weight, "
                "remove it, and otherwise merge the adapter with PEFT's merge_and_unload()"
            )

    def _check_start(self) -> None:
        start = self._fields.get("init_lora_weights", True)
        if (start.lower() if isinstance(start, str) else start) not in _STARTS_THAT_KEEP_THE_BASE:
            raise InvalidInputError(
                f"{self.path} sets init_lora_weights to {start[:100]!r}, so the adapter was trained on changed base "
                "weights. Convert it to a plain LoRA with save_pretrained(path_initial_model_for_weight_conversion=...)"
                ", or, if base_model_name_or_path names the changed weights, set init_lora_weights to true"
            )


def _may_match(pattern: str, name: str) -> bool:
    """A table may name each of a thousand modules. Matching every pair of them would use up the time limit."""
    return not _PLAIN_NAME.fullmatch(pattern) or all(part in name for part in pattern.split("."))


def _ends_with(name: str, ending: str) -> bool:
    return name == ending or name.endswith(f".{ending}")

"""Speculative decoding of language models on any hardware."""

from __future__ import annotations

from importlib import import_module
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from hwspec.async_llm import AsyncLLM
    from hwspec.config import WorkerConfig
    from hwspec.engine.outputs import CompletionOutput, Delta, RequestOutput, Stats
    from hwspec.engine.prompts import TextPrompt, TokensPrompt
    from hwspec.errors import EngineDeadError, InvalidInputError
    from hwspec.executor.base import BaseExecutor
    from hwspec.executor.local import LocalExecutor
    from hwspec.executor.ray.executor import RayExecutor
    from hwspec.llm import LLM
    from hwspec.sampling.grammars.params import StructuredOutputsParams
    from hwspec.sampling.params import SamplingParams
    from hwspec.spec_decode.proposers.public import DraftRequest, HostProposer, Proposer
    from hwspec.spec_decode.worker import SpecDecodeWorker

__version__ = "0.1.0"
__all__ = [
    "LLM",
    "AsyncLLM",
    "BaseExecutor",
    "CompletionOutput",
    "Delta",
    "DraftRequest",
    "EngineDeadError",
    "HostProposer",
    "InvalidInputError",
    "LocalExecutor",
    "Proposer",
    "RayExecutor",
    "RequestOutput",
    "SamplingParams",
    "SpecDecodeWorker",
    "Stats",
    "StructuredOutputsParams",
    "TextPrompt",
    "TokensPrompt",
    "WorkerConfig",
]

# Imported on first use: torch takes seconds to load, and `hwspec --help` does not need it.
_MODULES = {
    "LLM": "llm",
    "AsyncLLM": "async_llm",
    "BaseExecutor": "executor.base",
    "CompletionOutput": "engine.outputs",
    "Delta": "engine.outputs",
    "DraftRequest": "spec_decode.proposers.public",
    "EngineDeadError": "errors",
    "HostProposer": "spec_decode.proposers.public",
    "InvalidInputError": "errors",
    "LocalExecutor": "executor.local",
    "Proposer": "spec_decode.proposers.public",
    "RayExecutor": "executor.ray.executor",
    "RequestOutput": "engine.outputs",
    "SamplingParams": "sampling.params",
    "SpecDecodeWorker": "spec_decode.worker",
    "Stats": "engine.outputs",
    "StructuredOutputsParams": "sampling.grammars.params",
    "TextPrompt": "engine.prompts",
    "TokensPrompt": "engine.prompts",
    "WorkerConfig": "config",
}


def __getattr__(name: str) -> Any:
    if name not in _MODULES:
        raise AttributeError(f"module 'hwspec' has no attribute {name!r}")
    return getattr(import_module(f"hwspec.{_MODULES[name]}"), name)


def __dir__() -> list[str]:
    return sorted({*globals(), *__all__})

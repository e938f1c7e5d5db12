"""Holding a model's features against a backend's claims, so that no feature is ever ignored.

A class claims features in `model_features`. The claim speaks for that class's methods and those that it inherits. A
subclass that overrides one of them may never have heard of the feature, so the claim does not carry over to it.

For example, `Ops` claims "softcap", which depends on `attention`. `MyOps(Ops)` overrides `attention`, so it has lost
that claim, and gets it back by listing "softcap" itself. Until then the default `attention` stands in for such a model.
If `MyOps` overrides `rotate_and_cache` too, its cache may have a layout that the default cannot read, so the model is
refused.
"""

from __future__ import annotations

from collections.abc import Collection, Iterator, Sequence
from types import MethodType
from typing import Any, Protocol, cast

from hwspec.config import WorkerConfig
from hwspec.errors import InvalidInputError
from hwspec.models.fallback.spec import FallbackSpec
from hwspec.models.families.registry import BASIC_FAMILIES
from hwspec.models.spec import ModelSpec
from hwspec.ops.base import Ops
from hwspec.ops.features import FEATURES, PRIVATE_FORMS, Feature

# What `model_families` may list beside `model_type`s. ANY is every family, but only in plain float tensors: a backend
# that reads the files itself would drop a quantized matrix's scales, or an adapter, and notice nothing.
ANY = "*"
FALLBACK = "transformers"  # a model that runs through transformers' code
FORMATS = ("gguf", "awq", "gptq", "compressed-tensors", "fp8", "mxfp4", "lora")

# A worker that overrides every method of one of these groups has a model of its own, and not the shared decoder.
_OWN_MODEL = (("load_model", "forward"), ("open_weights",))
# A worker that overrides any of these may count on the shared decoder: on its layers, or on a pass made only of ops.
_OWN_PASS = (("load_model",), ("open_weights",), ("forward",), ("logits",), ("decoder",))
_OWN_ATTENTION = (("forward",), ("make_ops",), ("initialize_cache",))

Groups = Sequence[Sequence[str]]


class _Worker(Protocol):
    config: WorkerConfig

    @property
    def spec(self) -> ModelSpec: ...


class _WithDefaults:
    """What the decoder gets in place of a backend's ops: the default method for all that some features depend on.

    The backend's object is left as it is. Its methods still call each other, even one that it happened to name `add`.
    """

    def __init__(self, ops: Ops, features: Collection[str]) -> None:
        self.backend_ops, self.covered_features = ops, features
        for name in features:
            for method in FEATURES[name].methods:
                setattr(self, method, MethodType(getattr(Ops, method), self))

    def __getattr__(self, name: str) -> Any:
        return getattr(object.__getattribute__(self, "backend_ops"), name)


def check_worker(worker: _Worker) -> None:
    """Raise unless the worker's own methods claim its model's features and family. This needs no device."""
    backend, spec, model = type(worker).__name__, worker.spec, worker.config.model
    if isinstance(spec, FallbackSpec) and not _claims(worker, "model_families", FALLBACK, _OWN_PASS):
        raise InvalidInputError(
            f"{backend} cannot run {model!r} through transformers' code: it overrides how a model is loaded or run, "
            f"and its model_families do not list {FALLBACK!r}"
        )
    if missing := [name for name in spec.features if not _claims(worker, "model_features", name, _pass_methods(name))]:
        raise InvalidInputError(
            f"{backend} cannot run {model!r}, which needs {_named(missing)}: it overrides the model's pass (forward, "
            "logits, decoder or initialize_cache), and its model_features do not say that it implements this. "
            "Choose a backend that does, such as device='cpu'"
        )
    if isinstance(spec, FallbackSpec):
        return
    is_basic = spec.model_type in ("", *BASIC_FAMILIES)
    if not (is_basic or any(_claims(worker, "model_families", name, _OWN_MODEL) for name in (ANY, spec.model_type))):
        raise InvalidInputError(
            f"{backend} cannot run {model!r}: it loads a model of its own, and its model_families do not list "
            f"{spec.model_type!r}"
        )
    for name in spec.formats:
        if not _claims(worker, "model_families", name, _OWN_MODEL):
            raise InvalidInputError(
                f"{backend} cannot run {model!r}: it loads a model of its own, and its model_families do not list the "
                f"format {name!r}"
            )


def check_fallback_ops(worker: _Worker, ops: Ops) -> None:
    """transformers' code reads what the ops return, and makes what they take. Only the KV cache may be private."""
    forms = [form for form, groups in PRIVATE_FORMS.items() if _overrides_a_group(ops, groups, Ops)]
    private = [form for form in forms if form != "KV cache"]
    if private and not _claims(worker, "model_families", FALLBACK, (("make_ops",),)):
        raise InvalidInputError(
            f"{type(worker).__name__} cannot run {worker.config.model!r} through transformers' code: its ops may keep "
            f"{private[0]} in a form of their own, and its model_families do not list {FALLBACK!r}"
        )


def runs_shared_decoder(worker: _Worker) -> bool:
    """If not, the worker may read files of its own, about which nothing can be assumed."""
    return _claims(worker, "model_families", ANY, _OWN_MODEL)


def declares_own_capabilities(worker: object) -> bool:
    """False if it only inherits them, from a class whose attention or cache it may have replaced."""
    owner = next(cls for cls in type(worker).__mro__ if "capabilities" in vars(cls))
    return "capabilities" in vars(worker) or not _overrides_a_group(worker, _OWN_ATTENTION, owner)


def runs_every_expert(ops: Ops) -> bool:
    """Whether experts are left to the default op, which reads all of them in every pass."""
    return not _has_own_op(ops, "experts")


def runs_default_recurrence(ops: Ops, spec: ModelSpec) -> bool:
    """Whether recurrent layers are left to the default op, which rounds differently in each cut into windows.

    Ops that never heard of it inherit that op and its claim, however batch invariant all their own kernels are.
    """
    return spec.recurrence is not None and not _has_own_op(ops, "recurrence")


def unclaimed_features(ops: Ops, spec: ModelSpec, backend: str, model: str) -> list[str]:
    """The model's features that `ops` does not claim, and that the default ops can run. Any other is refused."""
    unclaimed = [name for name in spec.features if not _claims(ops, "model_features", name, _op_methods(name))]
    private = {name: _private_forms(ops, FEATURES[name]) for name in unclaimed}
    if refused := [name for name in unclaimed if private[name]]:
        forms = dict.fromkeys(form for name in refused for form in private[name])
        raise InvalidInputError(
            f"{backend} cannot run {model!r}, which needs {_named(refused)}: {type(ops).__name__}.model_features do "
            f"not say that it implements this, and the default ops cannot read its {' or its '.join(forms)}"
        )
    return unclaimed


def with_default_ops(ops: Ops, features: Collection[str]) -> Ops:
    """`ops`, but with the default method for all that these features depend on."""
    return cast(Ops, _WithDefaults(ops, features)) if features else ops


def check_loaded_ops(ops: Ops | _WithDefaults, spec: ModelSpec, backend: str, model: str) -> None:
    """Raise if a decoder's ops were replaced or patched after loading, when no default can stand in any more."""
    ops, covered = (ops.backend_ops, ops.covered_features) if isinstance(ops, _WithDefaults) else (ops, ())
    if missing := [name for name in unclaimed_features(ops, spec, backend, model) if name not in covered]:
        raise InvalidInputError(
            f"{backend} cannot run {model!r}, which needs {_named(missing)}: its ops were changed after loading, to "
            "ones whose model_features do not say that they implement this"
        )


def _has_own_op(ops: Ops, feature: str) -> bool:
    """For a feature whose main op has its name."""
    return _overrides(ops, feature, Ops) and _claims(ops, "model_features", feature, _op_methods(feature))


def _pass_methods(feature: str) -> Groups:
    groups = [("forward",), ("decoder",), *[("initialize_cache",)] * FEATURES[feature].has_state]
    return [*groups, ("logits",)] if FEATURES[feature].changes_logits else groups


def _op_methods(feature: str) -> Groups:
    own = [(method,) for method in FEATURES[feature].methods]
    return own + [group for form in FEATURES[feature].reads for group in PRIVATE_FORMS[form]]


def _private_forms(ops: Ops, feature: Feature) -> list[str]:
    return [form for form in feature.reads if _overrides_a_group(ops, PRIVATE_FORMS[form], Ops)]


def _claims(instance: object, attribute: str, name: str, groups: Groups) -> bool:
    """Whether a class lists `name` in `attribute`, and no whole group of methods has been overridden since."""
    return any(not _overrides_a_group(instance, groups, base) for base in _claimants(instance, attribute, name))


def _claimants(instance: object, attribute: str, name: str) -> Iterator[type]:
    """The instance's own class comes first if the instance has the attribute itself, as when a device decides it."""
    if name in vars(instance).get(attribute, ()):
        yield type(instance)
    for base in type(instance).__mro__:
        claimed = vars(base).get(attribute, ())
        if name in (claimed.__get__(instance) if isinstance(claimed, property) else claimed):
            yield base


def _overrides_a_group(instance: object, groups: Groups, base: type) -> bool:
    return any(all(_overrides(instance, method, base) for method in group) for group in groups)


def _overrides(instance: object, method: str, base: type) -> bool:
    owner = next((cls for cls in type(instance).__mro__ if method in vars(cls)), None)
    return method in vars(instance) or owner not in base.__mro__


def _named(features: Sequence[str]) -> str:
    return f"the feature{'s' * (len(features) > 1)} {', '.join(map(repr, features))}"

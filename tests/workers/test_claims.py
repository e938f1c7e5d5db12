"""A backend gets a model feature only where its own methods claim it."""

import math
from dataclasses import fields, replace

import pytest
import torch

from hwspec import InvalidInputError, SpecDecodeWorker, WorkerConfig
from hwspec.models.layers import Rope
from hwspec.ops.features import FEATURES
from hwspec.testing.checks import CHECKS
from hwspec.workers import Capabilities, ModelSpec, ModelWorker, Ops
from hwspec.workers.cpu import CPUWorker
from tests import families, tiny
from tests.models.formats.quantized import writers
from tests.models.logits import logits_of, logits_on_ranks, transformers_logits
from tests.released.guide_backends import ForeignWorker
from tests.scripted import Spy

TEXT = tiny.prompt(40)["prompt_token_ids"]


@pytest.fixture(scope="module")
def gemma(tmp_path_factory):
    """(the config of a model that needs scale, gelu, softcap and output_norms; its logits)."""
    model = families.make_model("gemma2")
    return WorkerConfig(tiny.save(tmp_path_factory.mktemp("gemma"), model, None)), transformers_logits(model, TEXT)


@pytest.fixture(scope="module")
def mixture(tmp_path_factory):
    return WorkerConfig(tiny.save(tmp_path_factory.mktemp("mixture"), families.make_model("granitemoe"), None))


@pytest.fixture(scope="module")
def gptq(tmp_path_factory):
    """A checkpoint in four bits whose inputs are reordered."""
    model = tiny.make_model(intermediate_size=128, num_hidden_layers=1)
    return WorkerConfig(writers.write(tmp_path_factory.mktemp("gptq"), model, *writers.gptq(desc_act=True))[0])


def on_ops(ops_class):
    class Backend(ModelWorker):
        capabilities = Capabilities(batch_invariant=True)

        def make_ops(self):
            return ops_class(self.device, self.dtype)

    return Backend


class Counting(Ops):
    calls = 0

    def attention(self, q, heads, cache, window):
        self.calls += 1
        return super().attention(q, heads, cache, window)


class Claiming(Counting):
    model_features = ("scale", "softcap")


class OverridingAgain(Claiming):
    def attention(self, q, heads, cache, window):
        return super().attention(q, replace(heads, scale=None, softcap=None), cache, window)


def test_an_op_that_claims_its_features_is_used(gemma, caplog):
    worker = on_ops(Claiming)(gemma[0])
    torch.testing.assert_close(logits_of(worker, TEXT), gemma[1], atol=2e-4, rtol=0)
    assert (worker.ops.calls, worker.describe().capabilities.batch_invariant, caplog.messages) == (2, True, [])


@pytest.mark.parametrize("ops_class", [Counting, OverridingAgain])
def test_the_default_op_stands_in_for_one_that_does_not_with_one_notice(gemma, caplog, ops_class):
    worker = on_ops(ops_class)(gemma[0])
    torch.testing.assert_close(logits_of(worker, TEXT), gemma[1], atol=2e-4, rtol=0)
    assert (worker.ops.calls, worker.describe().capabilities.batch_invariant) == (0, False)
    assert ["needs 'scale', 'softcap', which the ops of Backend do not" in each for each in caplog.messages] == [True]


class OwnMultiply(Ops):
    """Its helper has the name of an op that came later."""

    def multiply(self, x, weight):
        return x @ weight.T

    def linear(self, x, matrix):
        return self.multiply(x, matrix[0]) + (0 if matrix[1] is None else matrix[1])


class WideCache(Ops):
    def new_cache(self, num_blocks, block_size, heads):
        return super().new_cache(num_blocks, block_size, heads).double()

    def attention(self, q, heads, cache, window):
        return super().attention(q, heads, cache.float(), window)


@pytest.mark.parametrize("ops_class", [OwnMultiply, WideCache])
def test_a_default_op_works_beside_a_backends_helpers_and_dtypes(gemma, ops_class):
    torch.testing.assert_close(logits_of(on_ops(ops_class)(gemma[0]), TEXT), gemma[1], atol=2e-4, rtol=0)


def test_a_norm_that_may_be_fused_into_linear_can_feed_nothing_else(gemma, mixture):
    class Fused(Ops):
        def norm(self, x, norm):
            return x, norm

        def linear(self, x, matrix):
            return super().linear(super().norm(*x) if isinstance(x, tuple) else x, matrix)

    with pytest.raises(InvalidInputError, match=r"the feature 'output_norms': .* its normed activations"):
        logits_of(on_ops(Fused)(gemma[0]), TEXT)
    with pytest.raises(InvalidInputError, match=r"the feature 'experts': .* its normed activations"):
        logits_of(on_ops(Fused)(mixture), TEXT)


def test_the_default_op_for_experts_counts_as_reading_them_all_and_says_so(mixture, caplog):
    chosen = CPUWorker(mixture)
    logits_of(chosen, TEXT)
    assert (chosen.describe().expert_share, caplog.messages) == (3 / 5, [])
    logits_of(every := ModelWorker(mixture), TEXT)
    info = every.describe()
    assert info.pass_bytes(1) == info.pass_bytes(4) == info.streamed_bytes > info.expert_bytes
    assert ["runs all 5 experts" in message for message in caplog.messages] == [True]


@pytest.mark.parametrize("how", ["replaced", "patched"])
def test_ops_that_are_changed_after_loading_are_held_to_their_claims(make_llm, gemma, how):
    class Late(ModelWorker):
        def load_model(self):
            super().load_model()
            if how == "replaced":
                self.decoder.ops = OverridingAgain(self.device, self.dtype)
            else:
                self.ops.attention = OverridingAgain(self.device, self.dtype).attention

    with pytest.raises(InvalidInputError, match="'scale', 'softcap': its ops were changed after loading"):
        make_llm(Late(replace(gemma[0], skip_tokenizer_init=True)))


def test_a_model_without_features_keeps_the_backends_ops(target, caplog):
    worker = on_ops(Counting)(WorkerConfig(target))
    logits_of(worker, TEXT)
    assert (worker.ops.calls, worker.describe().capabilities.batch_invariant, caplog.messages) == (2, True, [])


def test_overriding_a_built_in_backends_forward_drops_its_claims_until_they_are_made_again(gemma):
    class Claims(Spy):
        model_features = CPUWorker.model_features

    with pytest.raises(InvalidInputError, match=r"^Spy cannot .* 'scale', 'gelu', 'softcap', 'output_norms': it over"):
        Spy(gemma[0]).init_device()
    torch.testing.assert_close(logits_of(Claims(gemma[0]), TEXT), gemma[1], atol=2e-4, rtol=0)


def test_overriding_logits_drops_only_the_claims_that_reach_them(gemma):
    class OwnLogits(CPUWorker):
        def logits(self, hidden):
            return self.ops.linear(hidden, self.decoder.head)

    with pytest.raises(InvalidInputError, match="needs the features 'scale', 'softcap':"):
        OwnLogits(gemma[0]).init_device()


def test_a_runtime_with_its_own_model_gets_the_families_that_it_lists(tmp_path):
    class Lists(ForeignWorker):
        model_features, model_families = ("scale", "layer_rope"), ("granite",)

    model = families.make_model("granite")
    logits = logits_of(Lists(WorkerConfig(tiny.save(tmp_path / "listed", model, None))), TEXT)
    torch.testing.assert_close(logits, transformers_logits(model, TEXT), atol=2e-4, rtol=0)
    with pytest.raises(InvalidInputError, match="model_families do not list 'smollm3'"):
        Lists(WorkerConfig(tiny.save(tmp_path / "other", families.make_model("smollm3"), None))).init_device()


class OpensWeights(CPUWorker):
    model_families = ("*",)

    def open_weights(self):
        read = super().open_weights()
        return lambda name: read(name)


def test_a_claim_of_every_family_is_no_claim_of_a_format(gemma, gptq):
    OpensWeights(gemma[0]).init_device()
    with pytest.raises(InvalidInputError, match="model_families do not list the format 'gptq'"):
        OpensWeights(gptq).init_device()


def test_weights_that_a_backend_opens_itself_are_sized_as_expanded(gptq, caplog):
    class Lists(OpensWeights):
        model_families = ("gptq",)

    logits_of(own := Lists(gptq), TEXT)
    assert own.describe().weight_bytes >= 4 * sum(map(math.prod, own.spec.tensor_shapes().values()))
    assert "7 of the 7 quantized matrices" in caplog.text


def test_reordered_inputs_that_ranks_would_cut_are_counted_as_expanded(gptq, caplog):
    logits_on_ranks(CPUWorker(gptq), TEXT, 2)
    assert "2 of the 7 quantized matrices" in caplog.text


def test_a_draft_is_held_to_its_backends_claims_too(make_llm, target, gemma):
    pair = CPUWorker(WorkerConfig(target)), Spy(replace(gemma[0], skip_tokenizer_init=True))
    with pytest.raises(InvalidInputError, match=r"^Spy cannot run"):
        make_llm(SpecDecodeWorker.create(*pair))


def test_each_newer_field_of_a_spec_asks_for_a_feature_that_has_a_check(target):
    spec = ModelWorker(WorkerConfig(target)).spec
    unusual = {"ropes": (Rope(()),) * 2, "activation": "gelu", "input_norms": False}
    of_the_files, with_experts = {"model_type", "layout", "formats", "quantized"}, {"dense_layers"}
    newer = sorted({field.name for field in fields(ModelSpec) if field.kw_only} - of_the_files - with_experts)
    assert spec.features == ()
    assert [name for name in newer if not replace(spec, **{name: unusual.get(name, 2.0)}).features] == []
    assert set(FEATURES) <= set(CHECKS)

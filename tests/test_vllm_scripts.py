"""What a script written for vLLM does."""

import dataclasses
import inspect
import pickle

import numpy as np
import pytest
import torch

import hwspec
from hwspec import InvalidInputError, Proposer, SamplingParams
from tests import tiny
from tests.scripted import greedy, tokens

HI = [{"role": "user", "content": "Hi"}]


def test_options_that_ask_for_nothing_change_nothing(make_llm, plain, tmp_path):
    folder = tiny.save(tmp_path, model := tiny.make_model())
    model.config.auto_map = {"AutoConfig": "own.Config", "AutoModelForCausalLM": "own.Model"}
    model.config.save_pretrained(folder)
    (tmp_path / "own.py").write_text("raise SystemExit('code from a checkpoint ran')")
    options = {"disable_log_stats": True, "kv_cache_dtype": "auto", "pipeline_parallel_size": 1, "max_logprobs": 99}
    options |= {"load_format": "safetensors", "max_model_len": -1, "distributed_executor_backend": "mp"}
    llm = make_llm(folder, trust_remote_code=True, enable_lora=False, hf_overrides=None, **options)
    assert llm.get_default_sampling_params() == SamplingParams()
    params = greedy(best_of=1, detokenize=True, logits_processors=None)
    assert tokens(llm.generate("a", params, lora_request=None)) == tokens(plain.generate("a", greedy()))
    assert tokens(llm.chat(HI, params, lora_request=None, tools=None)) == tokens(plain.chat(HI, greedy()))


@pytest.mark.parametrize(
    ("name", "call"),
    [
        ("tokenizer_mode", lambda llm: hwspec.LLM("no/model", tokenizer_mode="slow")),
        ("pipeline_parallel_size", lambda llm: hwspec.LLM("no/model", pipeline_parallel_size=2)),
        ("hf_overrides", lambda llm: hwspec.LLM("no/model", hf_overrides={"rope_theta": 1})),
        ("lora_request", lambda llm: llm.generate("a", lora_request=object())),
        ("priority", lambda llm: llm.generate("a", priority=np.arange(2))),
        ("multi_modal_uuids", lambda llm: llm.generate({"prompt": "a", "multi_modal_uuids": {"image": "1"}})),
        ("best_of", lambda llm: SamplingParams(best_of=2)),
        ("detokenize", lambda llm: setattr(SamplingParams(), "detokenize", False)),
    ],
)
def test_a_value_that_asks_for_something_missing_is_refused_by_name(plain, name, call):
    with pytest.raises(InvalidInputError, match=f"'{name}' is not supported"):
        call(plain)


def test_every_form_of_prompt_gives_the_same_tokens(plain):
    (expected,) = tokens(plain.generate("Hi", greedy()))
    ids = plain.get_tokenizer().encode("Hi")
    forms = [hwspec.TextPrompt(prompt="Hi"), hwspec.TokensPrompt(prompt_token_ids=ids), ids, np.array(ids)]
    assert tokens(plain.generate(forms, greedy())) == [expected] * 4
    assert tokens(plain.generate(torch.tensor([ids, ids]), greedy())) == [expected] * 2
    for form in forms:
        assert tokens(plain.generate(form, greedy())) == [expected]
    assert [token for delta in plain.stream(ids, greedy()) for token in delta.token_ids] == expected


def test_params_can_be_set_cloned_hashed_and_pickled():
    assert list(inspect.signature(SamplingParams).parameters) == SamplingParams.names()
    assert SamplingParams(n=2, best_of=2) == SamplingParams(n=2)
    params = SamplingParams(logit_bias={3: 1.0})
    params.max_tokens, params.stop = 3, ["a"]
    twin = params.clone()
    assert {params: 1}[twin] == 1
    assert pickle.loads(pickle.dumps(params)) == params
    twin.stop.append("b")
    twin.logit_bias[4] = 2.0
    assert SamplingParams(**dataclasses.asdict(params)) == SamplingParams(logit_bias={3: 1}, max_tokens=3, stop="a")
    with pytest.raises(InvalidInputError, match="did you mean 'temperature'"):
        params.temprature = 0


def test_a_request_checks_what_was_set_and_keeps_its_own_copy(plain):
    params = greedy(max_tokens=5)
    stream = plain.stream("a", params)
    params.max_tokens, params.temperature = 2, -1
    assert [token for delta in stream for token in delta.token_ids] == tokens(plain.generate("a", greedy()))[0][:5]
    with pytest.raises(InvalidInputError, match="temperature must be"):
        plain.generate("a", params)


def test_a_proposer_cannot_change_a_requests_params(make_llm, plain):
    class Meddler(Proposer):
        def admitted(self, sequence_id, prompt_token_ids, params):
            params.temperature, params.logprobs = 5, 1

        def propose(self, requests):
            return [[] for _ in requests]

    llm = make_llm(speculative_config={"proposer": Meddler()})
    assert llm.generate("a", greedy())[0].outputs == plain.generate("a", greedy())[0].outputs


def test_cached_tokens_are_counted_and_only_the_same_salt_shares_them(make_llm):
    llm, prompt = make_llm(), tiny.prompt(40)
    salts = [None, None, "a", "b", "a", "\ud800"]
    outputs = [llm.generate(prompt | {"cache_salt": salt}, greedy(n=2))[0] for salt in salts]
    assert [output.num_cached_tokens for output in outputs] == [0, 32, 0, 0, 32, 0]
    assert len({tuple(ids) for ids in tokens(outputs)}) == 1
    with pytest.raises(InvalidInputError, match="cache_salt must be"):
        llm.generate(prompt | {"cache_salt": ""})


def test_truncation_that_cannot_work_is_refused(plain):
    with pytest.raises(InvalidInputError, match="truncate_prompt_tokens must be"):
        SamplingParams(truncate_prompt_tokens=0)
    with pytest.raises(InvalidInputError, match="too long"):
        plain.generate("a" * 30_000, SamplingParams(truncate_prompt_tokens=300))
    with pytest.raises(InvalidInputError, match="leaves room for none"):
        plain.generate("abc", SamplingParams(truncate_prompt_tokens=-1, max_tokens=256))
    with pytest.raises(InvalidInputError, match="cannot cut a prompt with prompt_embeds"):
        plain.generate({"prompt_embeds": torch.zeros(4, 64)}, SamplingParams(truncate_prompt_tokens=2))

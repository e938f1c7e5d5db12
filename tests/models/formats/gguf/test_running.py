"""Quantized GGUF models with the other features: speculation, ranks, EAGLE heads, plans and the command line."""

import copy
import pickle
from pathlib import Path
from types import SimpleNamespace

import pytest
import torch

from hwspec import InvalidInputError, SpecDecodeWorker, WorkerConfig
from hwspec.cli import main
from hwspec.models.drafters.eagle.exporting import head_rope
from hwspec.models.families.reading import complete_config
from hwspec.models.opening import read_config, read_model
from hwspec.source import Source
from hwspec.workers import ModelWorker
from hwspec.workers.cpu import CPUWorker
from tests import tiny
from tests.gguf_files import convert, dequantize, quantize, tokenizer_keys
from tests.heads import make_head
from tests.models.logits import logits_of, transformers_logits
from tests.ranks import ThreadExecutor
from tests.scripted import greedy, tokens

TEXT = tiny.prompt(24)["prompt_token_ids"]
PROMPTS = [tiny.prompt(9, 1), tiny.prompt(14, 2)]
PARAMS = [greedy(max_tokens=12), greedy(max_tokens=12, temperature=0.8, seed=3)]
# Two ranks cut the K blocks of attn_output, which is then expanded, but not those of ffn_down.
WIDE = {"hidden_size": 256, "intermediate_size": 512, "num_hidden_layers": 1, "initializer_range": 0.08}
TYPES = {"attn_q": "Q4_K", "attn_k": "Q5_K", "attn_v": "Q6_K", "attn_output": "Q4_K", "token_embd": "Q8_0"}
TYPES |= {"ffn_gate": "Q4_0", "ffn_up": "Q5_0", "ffn_down": "Q6_K", "output": "Q4_1"}
TYPES |= {"ffn_gate_exps": "Q4_K", "ffn_up_exps": "Q4_K", "ffn_down_exps": "Q6_K"}


def worker(model, backend=CPUWorker, **options):
    limits = {"max_model_len": 48, "max_num_seqs": 2, "max_num_batched_tokens": 48, "dtype": "float32"}
    threads = {"num_threads": 1} if backend is CPUWorker else {}
    return backend(WorkerConfig(model, device_options=threads, **limits | options))


def with_weights(model, tensors):
    """A copy of `model` whose GGUF file would have these tensors. Converting places shows where each weight goes."""
    model, count = copy.deepcopy(model), sum(each.numel() for each in model.parameters())
    weights = torch.arange(count, dtype=torch.float32)
    torch.nn.utils.vector_to_parameters(weights, model.parameters())
    for name, places in convert(model).tensors.items():
        weights[torch.tensor(places).long()] = torch.tensor(dequantize(tensors[name]))
    return model


@pytest.fixture(scope="module", params=["llama", "mixtral"])
def case(request, tmp_path_factory):
    """A file of mixed types, the model with the weights that the gguf package reads from it, and one like that."""
    experts = {"num_local_experts": 3, "num_experts_per_tok": 2} if request.param == "mixtral" else {}
    model, folder = tiny.make_model(request.param, **WIDE | experts), tmp_path_factory.mktemp("gguf")
    contents = convert(model)
    for seed, (name, tensor) in enumerate(contents.tensors.items()):
        if kind := TYPES.get(name.split(".")[-2]):
            contents.tensors[name] = quantize(tensor, kind, seed)
    model = with_weights(model, contents.tensors)
    similar = tiny.save(folder / "similar", tiny.perturbed(copy.deepcopy(model), 0.005))
    return SimpleNamespace(file=contents.write(folder / "a.gguf"), model=model, similar=similar)


@pytest.fixture(scope="module")
def contents():
    """Those of `target`."""
    return convert(tiny.make_model())


@pytest.fixture(scope="module")
def file(contents, tmp_path_factory):
    return contents.write(tmp_path_factory.mktemp("file") / "tiny-F32.gguf")


@pytest.mark.parametrize(("backend", "tolerance"), [(ModelWorker, 1e-4), (CPUWorker, 0.05)])
def test_logits_equal_transformers_on_the_files_weights(case, backend, tolerance):
    """The kernels round the activations that they multiply packed weights by."""
    expected = transformers_logits(case.model, TEXT)
    error = logits_of(worker(case.file, backend), TEXT) - expected
    assert error.square().mean().sqrt() < tolerance * expected.std()


@pytest.mark.parametrize("size", [1, 2])
@pytest.mark.parametrize("role", ["target", "draft"])
def test_speculation_gives_the_plain_tokens(case, make_llm, role, size):
    target, draft = (case.file, case.similar) if role == "target" else (case.similar, case.file)
    pair = SpecDecodeWorker.create(worker(target), worker(draft), num_speculative_tokens=3)
    plain, llm = (make_llm(ThreadExecutor(each, size) if size > 1 else each) for each in (worker(target), pair))
    assert tokens(llm.generate(PROMPTS, PARAMS)) == tokens(plain.generate(PROMPTS, PARAMS))
    assert 0.25 < llm.stats().num_accepted_tokens / llm.stats().num_draft_tokens < 1


def test_an_eagle_head_borrows_from_a_gguf_target_and_changes_no_token(case, make_llm, tmp_path):
    head = make_head(tmp_path, case.model, "eagle")
    llm = make_llm(SpecDecodeWorker.create(worker(case.file), worker(head.folder), num_speculative_tokens=2))
    assert tokens(llm.generate(PROMPTS, PARAMS)) == tokens(make_llm(worker(case.file)).generate(PROMPTS, PARAMS))
    assert llm.stats().num_draft_tokens > 0


def test_a_new_eagle_head_gets_its_targets_scaled_rope(contents, tmp_path):
    source = Source(contents.with_keys({"llama.rope.scaling.factor": 4.0}).write(tmp_path / "a.gguf"))
    rope = head_rope(read_model(source), complete_config(read_config(source)))
    assert rope == {"rope_type": "linear", "rope_theta": 10000.0, "factor": 4.0}


def test_chat_and_grammars_give_the_originals_answers(file, make_llm, plain):
    llm, messages = make_llm(file), [{"role": "user", "content": "Hello </s> é"}]
    for params in greedy(max_tokens=10), greedy(ignore_eos=False, structured_outputs={"regex": "[a-c]{4}"}):
        ours, theirs = (each.chat(messages, params)[0] for each in (llm, plain))
        assert (ours.prompt_token_ids, ours.outputs) == (theirs.prompt_token_ids, theirs.outputs)
    assert llm.describe().eos_token_ids == plain.describe().eos_token_ids


def test_a_draft_needs_the_targets_tokens_but_no_known_way_to_split_text(contents, make_llm, tmp_path):
    make_llm(speculative_config={"model": contents.with_keys({"tokenizer.ggml.pre": "new"}).write(tmp_path / "a.gguf")})
    other = contents.with_keys(tokenizer_keys(tiny.make_tokenizer(reverse=True), tiny.VOCAB_SIZE))
    with pytest.raises(InvalidInputError, match="another tokenizer than the target: token 3"):
        make_llm(speculative_config={"model": other.write(tmp_path / "b.gguf")})


def test_a_split_file_runs_in_a_pickled_worker(contents, make_llm, plain, tmp_path):
    contents.write(tmp_path / "tiny-F32.gguf", split_max_tensors=8, small_first_shard=True)
    assert len(list(tmp_path.iterdir())) == 4
    first = worker(f"{tmp_path}:f32")
    first.read_configs()
    llm = make_llm(pickle.loads(pickle.dumps(first)))
    assert tokens(llm.generate(PROMPTS, PARAMS)) == tokens(plain.generate(PROMPTS, PARAMS))


def test_dummy_weights_run(case, make_llm):
    assert len(tokens(make_llm(worker(case.file, load_format="dummy")).generate(PROMPTS[0], PARAMS[0]))[0]) == 12


def test_the_command_line_generates_and_plans(file, target, tmp_path, capsys):
    (config := tmp_path / "config.yaml").write_text("model: in/file\ndevice: cpu")
    outputs = []
    for model in (target, file, f"{Path(file).parent}:F32"):
        assert main(["generate", model, "Hello", "--temperature", "0", "--config", str(config)]) == 0
        assert main(["plan", model, "--device-memory", "1", "--device", "cpu"]) == 0
        outputs.append(capsys.readouterr().out.replace(model, "").split())
    assert outputs[0] == outputs[1] == outputs[2]

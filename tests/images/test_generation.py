"""Prompts with images against transformers, and with the engine's other features."""

import json
import shutil
from pathlib import Path

import numpy as np
import pytest
import torch
from safetensors.torch import load_file, save_file

from hwspec import InvalidInputError, SpecDecodeWorker, WorkerConfig, frontend
from hwspec.images import encoder
from hwspec.workers import Capabilities
from hwspec.workers.cpu import CPUWorker
from hwspec.workers.cuda import CUDAWorker
from tests import tiny
from tests.heads import make_head
from tests.images import models
from tests.images.models import file_of, picture, prompt_with, user
from tests.models.logits import edit_config
from tests.ranks import ThreadExecutor
from tests.scripted import greedy, tokens

WIDE, TALL = picture(0), picture(1, 21, 30)
SCORED = greedy(max_tokens=4, logprobs=5)
PROMPTS = [prompt_with(WIDE), prompt_with(TALL, WIDE), "Only text"]
PARAMS = [greedy(max_tokens=24), greedy(max_tokens=24, temperature=0.8, seed=3, n=2), greedy(max_tokens=24)]


def test_a_prompt_gives_transformers_tokens_and_logprobs(make_llm, seeing):
    llm, text = make_llm(seeing.folder, max_num_batched_tokens=7), "a<image>b <image>\nc"
    inputs = seeing.inputs(text, [WIDE, TALL])
    data = {"multi_modal_data": {"image": [WIDE, file_of(TALL)]}}
    forms = [{"prompt": text}, {"prompt_token_ids": llm.get_tokenizer().encode(text)}]
    forms.append({"prompt_token_ids": inputs["input_ids"][0].tolist()})
    for output in llm.generate([form | data for form in forms], SCORED):
        seeing.assert_matches(output, inputs)
    (output,) = llm.generate({"prompt": "<image>a", "multi_modal_data": {"image": TALL}}, SCORED)
    seeing.assert_matches(output, seeing.inputs("<image>a", [TALL]))


def test_a_conversation_gives_transformers_tokens_and_logprobs(make_llm, seeing):
    answer = {"role": "assistant", "content": [{"type": "text", "text": "Dots."}]}
    messages = [user("Look:", WIDE), answer, user(TALL, "And this?")]
    as_string = [messages[0], {"role": "assistant", "content": "Dots."}, messages[2]]
    for output in make_llm(seeing.folder).chat([messages, as_string], SCORED):
        seeing.assert_matches(output, seeing.chat_inputs(messages))


@pytest.mark.parametrize(
    ("family", "fields"),
    [
        ("idefics3", {"model_type": "granite", "embedding_multiplier": 3.0, "logits_scaling": 4.0}),
        ("llava", {"model_type": "gemma2", "head_dim": 16, "final_logit_softcapping": 2.0}),
        (
            "llava",
            {
                "model_type": "qwen2",
                "vision": {"model_type": "siglip_vision_model"},
                "outer": {"vision_feature_select_strategy": "full", "vision_feature_layer": [-2, -1]},
            },
        ),
    ],
)
def test_other_language_models_and_towers_match_transformers(make_llm, tmp_path, family, fields):
    seeing = models.save(tmp_path, family, **fields)
    (output,) = make_llm(seeing.folder).generate(prompt_with(WIDE, text="a"), SCORED)
    seeing.assert_matches(output, seeing.inputs("<image>a", [WIDE]))


def test_a_picture_of_any_size_gets_the_processors_tokens(llm, idefics3):
    random = np.random.default_rng(0)
    for width, height, edge in [
        (1, 1, 32),
        (3, 3, 32),
        (32, 3, 32),
        (22, 11, 22),  # Rounding the short side up to 12 adds a row of tiles.
        *random.integers((1, 1, 20), 65, (60, 3)).tolist(),
    ]:
        image, options = picture(0, width, height), {"size": {"longest_edge": edge}}
        if max(width, height) <= 16 * min(width, height):  # The processor fails where a side of a tile has no pixel.
            prompt = llm._reader.read(prompt_with(image, text="") | {"mm_processor_kwargs": options})
            assert list(prompt.token_ids) == idefics3.inputs("<image>", [image], **options)["input_ids"][0].tolist()


def test_processor_options_hold_for_the_llm_a_prompt_or_a_part(make_llm, llm, idefics3):
    whole = {"do_image_splitting": False}
    inputs, prompt = idefics3.inputs("<image>a", [WIDE], **whole), prompt_with(WIDE, text="a")
    llm.generate(prompt, SCORED)  # Its rows must not serve other options.
    idefics3.assert_matches(llm.generate(prompt | {"mm_processor_kwargs": whole}, SCORED)[0], inputs)
    idefics3.assert_matches(make_llm(idefics3.folder, mm_processor_kwargs=whole).generate(prompt, SCORED)[0], inputs)
    low = {"role": "user", "content": [{"type": "image_url", "image_url": {"url": WIDE, "detail": "low"}}]}
    for (output,) in llm.chat([low], SCORED), llm.chat([user(WIDE)], SCORED, mm_processor_kwargs=whole):
        assert output.prompt_token_ids.count(tiny.IMAGE_TOKEN_ID) == 4


@pytest.mark.parametrize("kind", ["model", "tree", "ngram", "suffix", "eagle", "two ranks", "preempted"])
def test_speculation_gives_the_plain_tokens(make_llm, seeing, draft, tmp_path, kind):
    expected = tokens(make_llm(seeing.folder).generate(PROMPTS, PARAMS))
    config = {"num_speculative_tokens": 3, "model": draft}
    if kind == "two ranks":
        pair = [CPUWorker(WorkerConfig(folder)) for folder in (seeing.folder, draft)]
        llm = make_llm(ThreadExecutor(SpecDecodeWorker.create(*pair, num_speculative_tokens=3), 2))
    elif kind == "preempted":
        blocks = len(seeing.inputs(PROMPTS[1]["prompt"], [TALL, WIDE])["input_ids"][0]) // 4 + 9
        llm = make_llm(seeing.folder, speculative_config=config, block_size=4, num_gpu_blocks_override=blocks)
    else:
        config |= {
            "model": {},
            "tree": {"topk": 2},
            "ngram": {"model": None, "method": "ngram", "prompt_lookup_min": 1},
            "suffix": {"model": None, "method": "suffix"},
            "eagle": {"model": make_head(tmp_path, tiny.make_model()).folder},
        }[kind]
        llm = make_llm(seeing.folder, speculative_config=config, max_num_batched_tokens=24)
    for _ in range(2):  # The second time the prefix cache has the prompts, and the suffix corpus the answers.
        assert tokens(llm.generate(PROMPTS, PARAMS)) == expected
    assert llm.stats().num_draft_tokens > 0
    assert (llm.stats().num_preemptions > 0) == (kind == "preempted")


@pytest.mark.parametrize(("backend", "options"), [(CPUWorker, {}), (CUDAWorker, {"runtime": "emulated"})])
def test_a_model_that_drafts_for_itself_sees_the_image(make_llm, llava, backend, options):
    config = WorkerConfig(llava.folder, device_options=options, max_num_batched_tokens=12, max_num_seqs=2)
    llm = make_llm(SpecDecodeWorker.create(backend(config), backend(config), num_speculative_tokens=3))
    (output,) = llm.generate(prompt_with(WIDE, text="a"), greedy(max_tokens=13, logprobs=2))
    llava.assert_matches(output, llava.inputs("<image>a", [WIDE]))
    assert llm.stats().num_accepted_tokens == llm.stats().num_draft_tokens > 0


def test_neuron_sees_the_image(make_llm, seeing):
    buckets = {"batch_buckets": [1], "width_buckets": [8], "context_buckets": [96]}
    options = {"device_options": {"runtime": "emulated"} | buckets, "max_model_len": 96, "max_num_seqs": 1}
    (output,) = make_llm(seeing.folder, device="neuron", **options).generate(prompt_with(WIDE, text="a"), SCORED)
    seeing.assert_matches(output, seeing.inputs("<image>a", [WIDE]))


def test_the_prefix_cache_tells_pictures_apart(make_llm, llava):
    llm = make_llm(llava.folder, block_size=4)
    for image, num_cached in (WIDE, 0), (TALL, 0), (file_of(WIDE), 16):
        (output,) = llm.generate(prompt_with(image, text="a"), SCORED)
        llava.assert_matches(output, llava.inputs("<image>a", [TALL if image is TALL else WIDE]))
        assert output.num_cached_tokens == num_cached


def test_a_grammar_and_tools_work_beside_images(llm):
    (output,) = llm.chat([user(WIDE, "?")], greedy(ignore_eos=False, structured_outputs={"choice": ["cat", "dog"]}))
    assert output.outputs[0].text in ("cat", "dog")

    call = {"id": "1", "type": "function", "function": {"name": "f", "arguments": "{}"}}
    messages = [user(WIDE), {"role": "assistant", "tool_calls": [call]}, user("Shot", TALL) | {"role": "tool"}]
    tools = [{"type": "function", "function": {"name": "f"}}]
    (output,) = llm.chat(
        messages, SCORED, tools=tools, tool_choice="none", mm_processor_kwargs={"do_image_splitting": False}
    )
    assert "user:<image><end" in output.prompt
    assert "The tool returned: Shot<image><end" in output.prompt


def test_a_template_that_knows_no_images_gets_their_token_as_text(llm, idefics3):
    (output,) = llm.chat([user(WIDE, "a <image>")], SCORED, chat_template=tiny.CHAT_TEMPLATE)
    assert output.prompt == "<s>user: <image>\na <image></s>assistant: "
    assert output.prompt_token_ids.count(tiny.IMAGE_TOKEN_ID) == 3 * 4


def test_a_typed_image_token_stays_text(llm):
    for content, count in (["<image>"], 0), (["<ima", "ge>", WIDE, "<image>"], 3 * 4):
        (output,) = llm.chat([user(*content)], SCORED)
        assert output.prompt_token_ids.count(tiny.IMAGE_TOKEN_ID) == count


def test_a_picture_is_encoded_once_for_each_salt_while_it_fits_the_cache(make_llm, llava, encoded, monkeypatch):
    monkeypatch.setattr(encoder, "CACHE_BYTES", 2 * 16 * 64 * 4)
    llm = make_llm(llava.folder)

    def count_after(*images, **fields):
        llm.generate(prompt_with(*images) | fields, SCORED)
        return len(encoded)

    assert [count_after(WIDE), count_after(WIDE.copy(), TALL), count_after(TALL, WIDE)] == [1, 2, 2]
    assert [count_after(WIDE, cache_salt="mine"), count_after(WIDE), count_after(TALL)] == [3, 3, 4]


def test_a_large_batch_runs_in_waves_and_a_damaged_file_stops_it_before_it_starts(llm, encoded, monkeypatch):
    prompts = [prompt_with(picture(seed)) for seed in range(10, 15)]
    with pytest.raises(InvalidInputError, match="prompt 5: image 0: it is damaged or cut short"):
        llm.generate([*prompts, prompt_with(file_of(WIDE)[:-99])], SCORED)
    assert encoded == []

    expected, sizes, add = tokens(llm.generate(prompts, SCORED)), [], llm._loop.add
    monkeypatch.setattr(frontend, "MAX_WAVE_BYTES", 2 * 12 * 64 * 4)
    monkeypatch.setattr(llm._loop, "add", lambda requests: (sizes.append(len(requests)), add(requests)))
    assert tokens(llm.generate(prompts, SCORED)) == expected
    assert sizes == [2, 2, 1]


@pytest.mark.parametrize(
    ("prompt", "message"),
    [
        ("a <image>", "has '<image>', but no image"),
        ([5, tiny.IMAGE_TOKEN_ID], "has '<image>', but no image"),
        (prompt_with(WIDE) | {"multi_modal_data": {"image": [None, WIDE]}}, "image 0: .* not NoneType"),
        (prompt_with(WIDE, text="<image>"), "once for each of its 1 images, and has it 2 times"),
        (prompt_with(WIDE) | {"prompt": "a"}, "has it 0 times"),
        (prompt_with(*[b""] * 65), "limit_mm_per_prompt allows 64 images, and the prompt has 65"),
        (prompt_with(*[WIDE] * 20), "too long: .* 240 of them for images.*do_image_splitting"),
        (prompt_with(WIDE, 1, text=""), "image 1: it must be a PIL image"),
        ({"prompt": "a", "multi_modal_data": {"video": WIDE}}, "multi_modal_data has no option 'video'"),
        ({"prompt": "a", "multi_modal_data": WIDE}, "multi_modal_data must be a dict"),
        ({"prompt_embeds": torch.ones(2, 64), "multi_modal_data": {"image": WIDE}}, "either prompt_embeds or"),
        (prompt_with(WIDE) | {"mm_processor_kwargs": {"max_pixels": 9}}, "no option 'max_pixels'"),
        (prompt_with(WIDE) | {"mm_processor_kwargs": {"size": {"longest_edge": 10**6}}}, "from 1 to 4096"),
    ],
)
def test_a_wrong_prompt_is_refused_before_anything_is_encoded(llm, encoded, prompt, message):
    with pytest.raises(InvalidInputError, match=message):
        llm.generate(prompt)
    assert encoded == []


def test_what_cannot_take_an_image_says_so(make_llm, llm, plain, llava):
    class Blind(CPUWorker):
        capabilities = Capabilities()

    prompt = prompt_with(WIDE)
    for call, message in [
        (lambda: plain.generate(prompt), "runs no image encoder for it"),
        (lambda: plain.chat([user(WIDE)]), "runs no image encoder for it"),
        (lambda: make_llm(Blind(WorkerConfig(llava.folder))).generate(prompt), "lacks prompt_embeds"),
        (lambda: make_llm(llava.folder, skip_tokenizer_init=True).generate(prompt), "needs the model's tokenizer"),
        (lambda: make_llm(llava.folder, limit_mm_per_prompt={"image": 0}).generate(prompt), "allows 0 images"),
        (lambda: make_llm(llava.folder, limit_mm_per_prompt={"video": 1}), "'video' in limit_mm_per_prompt is not"),
        (lambda: make_llm(llava.folder, mm_processor_kwargs={"do_image_splitting": True}), "it takes none"),
        (lambda: llm.generate(prompt, greedy(truncate_prompt_tokens=20)), "cannot cut a prompt with images"),
        (lambda: llm.chat([user(WIDE)], chat_template="{{ messages[0].role }}"), "template leaves an image out"),
        (lambda: llm.chat([{"role": "user", "content": [{"type": "image"}]}]), "needs its picture in 'image'"),
    ]:
        with pytest.raises(InvalidInputError, match=message):
            call()


def test_another_language_model_is_refused_by_name(make_llm, llava, tmp_path):
    folder = shutil.copytree(llava.folder, tmp_path / "copy")
    with pytest.raises(InvalidInputError, match="'cohere'"):
        make_llm(edit_config(folder, text_config={"model_type": "cohere"}), model_impl="hwspec")


def test_older_names_of_the_tensors_load_too(make_llm, llava, tmp_path):
    file = shutil.copytree(llava.folder, tmp_path / "copy") / "model.safetensors"
    tensors = {name.replace("vision_model.", ""): tensor.clone() for name, tensor in load_file(file).items()}
    save_file({name.replace("tower.", "tower.vision_model."): tensor for name, tensor in tensors.items()}, file)
    (output,) = make_llm(str(file.parent)).generate(prompt_with(WIDE, text="a"), SCORED)
    llava.assert_matches(output, llava.inputs("<image>a", [WIDE]))


@pytest.mark.parametrize(
    ("vision", "message"),
    [
        ({"num_hidden_layers": 3}, "has no tensor 'vision_tower.*layers.2"),
        ({"num_hidden_layers": 1}, "layers.1.*would leave out"),
        ({"num_hidden_layers": 10**9}, "num_hidden_layers must be"),
        ({"intermediate_size": 2**20}, "has shape .* config.json implies"),
        ({"patch_size": 32}, "image_size and patch_size"),
        ({"model_type": "pixtral"}, "vision tower 'pixtral' is not supported"),
        (None, "cannot load its image processor: it has neither"),
    ],
)
def test_a_wrong_encoder_refuses_images_and_still_writes_text(make_llm, llava, tmp_path, vision, message):
    folder = shutil.copytree(llava.folder, tmp_path / "copy")
    if vision:
        edit_config(folder, vision_config=json.loads((folder / "config.json").read_text())["vision_config"] | vision)
    else:
        Path(folder, "processor_config.json").unlink()
    with pytest.raises(InvalidInputError, match=message):
        make_llm(str(folder)).generate(prompt_with(WIDE))


@pytest.mark.parametrize("options", [{"load_format": "dummy"}, {"dtype": "bfloat16", "quantization": "int8"}])
def test_the_answer_depends_on_the_picture_with_other_weights_too(make_llm, seeing, options):
    one, other = make_llm(seeing.folder, **options).generate([prompt_with(WIDE), prompt_with(picture(7))], SCORED)
    assert one.outputs[0].logprobs != other.outputs[0].logprobs


def test_text_loads_neither_the_processor_nor_the_encoder(make_llm, llava):
    llm = make_llm(llava.folder)
    llm.chat([{"role": "user", "content": "a"}], SCORED)
    model = llm._reader.images.model
    assert model._network is None
    assert "_processor" not in vars(model)

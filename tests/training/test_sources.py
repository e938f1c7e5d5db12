import json

import pytest
from safetensors.torch import load_file

from hwspec import InvalidInputError
from hwspec.training.builtin_prompts import builtin_prompt
from hwspec.training.options import TrainingConfig
from hwspec.training.sources import PromptSource
from tests import tiny
from tests.training.runs import prompt_file, run


def test_built_in_prompts_are_varied_and_take_a_passage_as_text():
    prompts = [builtin_prompt(str(seed), ["Braces {topic} and \\1 stay."]) for seed in range(1000)]
    assert len(set(prompts)) > 750
    assert any("Braces {topic} and \\1 stay." in prompt for prompt in prompts)
    assert not any("{" in prompt.replace("Braces {topic}", "") for prompt in prompts)


def test_no_held_out_prompt_is_trained_on(tmp_path):
    path = tmp_path / "prompts.jsonl"
    forms = [(text, {"messages": [{"role": "user", "content": text}]}) for text in "abcdefghijk"]
    path.write_text("\n".join(json.dumps(form) for pair in forms for form in pair))
    for config, count in ((TrainingConfig(prompts=path), 2), (TrainingConfig(), 16)):
        source = PromptSource(config)
        trained = [source.prompt(number) for number in range(3000)]
        assert len(source.held_out) == count
        assert not any(prompt in trained for prompt in source.held_out)
    assert len(PromptSource(TrainingConfig(prompts=path))) == 9


def test_text_is_trained_on_as_it_is_and_once(target, tmp_path):
    documents = [f"Document {number} says this much." for number in range(10)]
    path = tmp_path / "text.txt"  # JSONL all the same
    path.write_bytes("\r\n".join(json.dumps({"text": text}) for text in documents).encode("utf-8-sig"))
    assert run(target, tmp_path / "head", 0.3, text=path).held_out
    assert run(target, tmp_path / "head", 0.5, text=path).num_texts == 9
    stored = load_file(tmp_path / "head/training/text-00000000.safetensors")
    texts = stored["token_ids"].split(stored["lengths"].tolist())
    assert {tiny.make_tokenizer().decode(text, skip_special_tokens=True) for text in texts} < set(documents)


@pytest.mark.parametrize(
    ("option", "name", "content", "cause"),
    [
        ("prompts", "a.txt", "same\nsame\n", "at least two different prompts"),
        ("prompts", "a.txt", f"{'a' * 300}\n{'b' * 300}", "none of the prompts can be used: the prompt is too long"),
        ("text", "a.txt", "short", "more than 1,500 characters"),
        ("text", "a.csv", "id,text\n1,a\n2,b", "is a table"),
    ],
)
def test_an_unusable_file_is_refused_and_the_folder_stays_free(option, name, content, cause, target, tmp_path):
    (tmp_path / name).write_text(content)
    with pytest.raises(InvalidInputError, match=cause):
        run(target, tmp_path / "head", 1, **{option: tmp_path / name})
    assert not list(tmp_path.glob("head/*"))


def test_one_prompt_that_is_too_long_costs_only_itself(target, tmp_path, caplog):
    path = prompt_file(tmp_path / "prompts.txt", 8)
    path.write_text(f"{'a' * 300}\n{path.read_text()}")
    assert run(target, tmp_path / "head", 0.3, prompts=path, temperature=0).num_texts == 7
    assert "skipping prompts" in caplog.text

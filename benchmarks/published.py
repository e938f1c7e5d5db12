"""Published weights in float32 must give transformers' greedy text, with and without a proposer.

Run `python -m benchmarks.published`. It downloads about 4 GB: a model with experts, one that runs through transformers'
code, and one that sees pictures.
"""

from __future__ import annotations

import argparse
import sys
from typing import Any

import torch
from PIL import Image, ImageDraw
from transformers import AutoModelForCausalLM, AutoModelForImageTextToText, AutoProcessor, AutoTokenizer

from hwspec import LLM, SamplingParams

MODELS = {
    "experts": "ibm-granite/granite-3.1-1b-a400m-instruct",
    "fallback": "openai-community/gpt2",
    "images": "HuggingFaceTB/SmolVLM-256M-Instruct",
}
MAX_TOKENS = 48
TEXT = "The Nile is a river in Africa. The Rhine is a river in Europe. The Amazon is"
TILES = {"size": {"longest_edge": 1024}}  # two tiles and the whole picture


def on_text(name: str) -> bool:
    inputs = AutoTokenizer.from_pretrained(name)(TEXT, return_tensors="pt")
    return agrees(name, TEXT, greedy_tokens(AutoModelForCausalLM, name, inputs))


def on_a_picture(name: str) -> bool:
    picture = Image.new("RGB", (640, 320), "white")
    draw = ImageDraw.Draw(picture)
    draw.ellipse((60, 60, 260, 260), fill="red")
    draw.rectangle((380, 60, 580, 260), fill="blue")
    content = [{"type": "image"}, {"type": "text", "text": "Describe this image in detail."}]
    processor = AutoProcessor.from_pretrained(name)
    text = processor.apply_chat_template([{"role": "user", "content": content}], add_generation_prompt=True)
    inputs = processor(text=text, images=[picture], return_tensors="pt", **TILES)
    expected = greedy_tokens(AutoModelForImageTextToText, name, inputs)
    return agrees(name, {"prompt": text, "multi_modal_data": {"image": picture}}, expected, mm_processor_kwargs=TILES)


def greedy_tokens(auto_class: Any, name: str, inputs: Any) -> list[int]:
    model = auto_class.from_pretrained(name, dtype=torch.float32)
    tokens = model.generate(**inputs, do_sample=False, max_new_tokens=MAX_TOKENS)
    return tokens[0, inputs["input_ids"].shape[1] :].tolist()


def agrees(name: str, prompt: Any, expected: list[int], **options: Any) -> bool:
    proposers = {
        "no proposer": None,
        "n-grams": {"method": "ngram", "num_speculative_tokens": 3},
        "itself in int4": {"model": name, "quantization": "int4", "num_speculative_tokens": 3},
    }
    same = []
    for title, proposer in proposers.items():
        with LLM(name, device="cpu", dtype="float32", speculative_config=proposer, **options) as llm:
            answer = llm.generate(prompt, SamplingParams(temperature=0, max_tokens=MAX_TOKENS))[0].outputs[0]
            stats = llm.stats()
        same.append(answer.token_ids == expected)
        drafts = f"{stats.num_accepted_tokens} of {stats.num_draft_tokens} draft tokens accepted"
        print(f"{name} with {title}: {len(expected)} tokens {'equal' if same[-1] else 'DIFFER'}, {drafts}")
    print(repr(answer.text))
    return all(same)


def main() -> int:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.published", description=__doc__)
    parser.add_argument("--models", nargs="+", choices=MODELS, default=list(MODELS))
    met = [(on_a_picture if kind == "images" else on_text)(MODELS[kind]) for kind in parser.parse_args().models]
    return 0 if all(met) else 1


if __name__ == "__main__":
    sys.exit(main())

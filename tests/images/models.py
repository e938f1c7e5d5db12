"""Tiny checkpoints that take images, and what transformers makes of a prompt."""

import base64
import io
import json
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import torch
import transformers
from PIL import Image

from tests import tiny

IDEFICS3_TEMPLATE = (
    "{{ bos_token }}{% for m in messages %}{{ m.role }}:{% if m.content is string %}{{ m.content }}{% else %}"
    "{% for part in m.content %}{{ part.text if part.type == 'text' else '<image>' }}{% endfor %}{% endif %}"
    "<end_of_utterance>{% endfor %}{% if add_generation_prompt %}assistant:{% endif %}"
)
# Like LLaVA 1.5's, it writes no BOS, moves images to the front, and leaves out content that is a string.
LLAVA_TEMPLATE = (
    "{% for m in messages %}{{ m.role }}:{% for part in m.content if part.type == 'image' %}{{ '<image>\n' }}"
    "{% endfor %}{% for part in m.content if part.type == 'text' %}{{ part.text }} {% endfor %}{% endfor %}"
    "{% if add_generation_prompt %}assistant:{% endif %}"
)


@dataclass
class Seeing:
    folder: str
    model: torch.nn.Module
    processor: transformers.ProcessorMixin

    def inputs(self, text, images, **options):
        return self.processor(text=text, images=images, return_tensors="pt", **options)

    def chat_inputs(self, messages):
        return self.processor.apply_chat_template(
            messages, add_generation_prompt=True, tokenize=True, return_dict=True, return_tensors="pt"
        )

    @torch.no_grad()
    def assert_matches(self, output, inputs):
        """The prompt has transformers' tokens, and the answer its logprobs."""
        prompt, answer = inputs["input_ids"][0].tolist(), output.outputs[0]
        assert output.prompt_token_ids == prompt
        given = {name: value for name, value in inputs.items() if name.startswith("pixel")}
        logits = self.model(input_ids=torch.tensor([prompt + answer.token_ids[:-1]]), **given).logits[0]
        for row, wanted in zip(answer.logprobs, logits[len(prompt) - 1 :].log_softmax(dim=1), strict=True):
            found = torch.tensor([entry.logprob for entry in row.values()])
            torch.testing.assert_close(found, wanted[list(row)], atol=2e-4, rtol=0)


def save(folder, family, **overrides):
    model = tiny.make_image_model(family, max_position_embeddings=512, **overrides)
    with torch.no_grad():  # Like a trained model, it never writes the image token.
        model.lm_head.weight[tiny.IMAGE_TOKEN_ID] = 0
    tokenizer = tiny.make_tokenizer()
    tokenizer.add_tokens(["<image>", "<fake_token_around_image>", "<end_of_utterance>", "<global-img>"], True)
    if family == "idefics3":
        sizes = {"size": {"longest_edge": 32}, "max_image_size": {"longest_edge": 16}}
        scaler = transformers.Idefics3ImageProcessorPil(**sizes)
        processor = transformers.Idefics3Processor(scaler, tokenizer, 4, chat_template=IDEFICS3_TEMPLATE)
    else:
        scaler = transformers.CLIPImageProcessorPil(size={"shortest_edge": 16}, crop_size={"height": 16, "width": 16})
        processor = transformers.LlavaProcessor(
            scaler,
            tokenizer,
            patch_size=4,
            vision_feature_select_strategy=model.config.vision_feature_select_strategy,
            num_additional_image_tokens=int(model.config.vision_config.model_type == "clip_vision_model"),
            chat_template=LLAVA_TEMPLATE,
        )
    model.save_pretrained(folder)
    processor.save_pretrained(folder)
    if family == "llava":  # as its published checkpoints have the template
        Path(folder, "chat_template.jinja").unlink()
        Path(folder, "chat_template.json").write_text(json.dumps({"chat_template": LLAVA_TEMPLATE}))
    return Seeing(str(folder), model, processor)


def picture(seed=0, width=40, height=20):
    return Image.fromarray(np.random.default_rng(seed).integers(256, size=(height, width, 3), dtype=np.uint8))


def file_of(image, format="PNG", **options):
    buffer = io.BytesIO()
    image.save(buffer, format, **options)
    return buffer.getvalue()


def url_of(image):
    return "data:image/png;base64," + base64.b64encode(image if isinstance(image, bytes) else file_of(image)).decode()


def prompt_with(*images, text="What is it?"):
    return {"prompt": "<image>" * len(images) + text, "multi_modal_data": {"image": list(images)}}


def user(*content):
    """A message with parts as transformers writes them."""
    parts = [
        {"type": "text", "text": each} if isinstance(each, str) else {"type": "image", "image": each}
        for each in content
    ]
    return {"role": "user", "content": parts}

"""A model that says what it is told to, with the tags and chat templates of each format of tool calls."""

import torch

from hwspec import WorkerConfig
from hwspec.workers.cpu import CPUWorker
from tests import tiny

SPECIAL_TAGS = ["<|tool_call|>", "<|python_tag|>", "[TOOL_CALLS]", "[ARGS]", "[THINK]", "[/THINK]"]
VOCAB_SIZE = 272


def template(calls, tools="{{ tools | tojson }}", opening=""):
    """`calls` writes those of a message `m`. The others are what stands before and after the messages."""
    return (
        "{% if tools %}" + tools + "{% endif %}{% for m in messages %}{{ m.role }}: {{ m.reasoning_content }}"
        "{{ m.content }}{% if m.tool_calls %}" + calls + "{% endif %}</s>{% endfor %}"
        "{% if add_generation_prompt %}assistant: " + opening + "{% endif %}"
    )


def each_call(text):
    return "{% for call in m.tool_calls %}{% set f = call.function %}" + text + "{% endfor %}"


_HERMES = each_call("<tool_call>{{ f | tojson }}</tool_call>")
_THINKS = "{% if enable_thinking is false %}<think></think>{% endif %}"
TEMPLATES = {
    "hermes": template(_HERMES, opening=_THINKS),
    "qwen3.5": template(
        each_call("<tool_call><function={{ f.name }}><parameter={{ f.arguments | tojson }}</tool_call>"),
        opening="<think>\n",
    ),
    "llama3": template(
        "{{ raise_exception('one call') if m.tool_calls | length > 1 }}{# ipython #}"
        + each_call('{"name": "{{ f.name }}", "parameters": {{ f.arguments | tojson }}}')
    ),
    "mistral": template(
        each_call("{{ raise_exception('a bad id') if call.id | length != 9 }}[TOOL_CALLS]{{ f | tojson }}")
    ),
    "mistral-11": template(each_call("[TOOL_CALLS]{{ f.name }}[ARGS]{{ f.arguments | tojson }}") + "{# [THINK] #}"),
    "granite": template("", tools="<|start_of_role|>{{ tools | tojson }} Begin with <|tool_call|>."),
    "smollm2": template("", tools="{# SmolLM #}"),
    "plain": tiny.CHAT_TEMPLATE,
}

WEATHER = {
    "type": "function",
    "function": {
        "name": "weather",
        "description": "The weather in a city.",
        "parameters": {
            "type": "object",
            "properties": {"city": {"type": "string"}, "days": {"type": "integer", "minimum": 1, "maximum": 9}},
            "required": ["city"],
        },
    },
}
CLOCK = {"type": "function", "function": {"name": "clock"}}
TOOLS = [WEATHER, CLOCK]
# What each model writes for these calls, from its publisher's template.
CALLS = [("weather", {"city": "Zürich", "days": 2}), ("clock", {})]
_FIRST = '{"name": "weather", "arguments": {"city": "Zürich", "days": 2}}'
_SECOND = '{"name": "clock", "arguments": {}}'
WRITTEN = {
    "hermes": f"<tool_call>\n{_FIRST}\n</tool_call>\n<tool_call>\n{_SECOND}\n</tool_call>",
    "qwen3.5": (
        "<tool_call>\n<function=weather>\n<parameter=city>\nZürich\n</parameter>\n<parameter=days>\n2\n</parameter>\n"
        "</function>\n</tool_call>\n<tool_call>\n<function=clock>\n</function>\n</tool_call>"
    ),
    "llama3": f"<|python_tag|>{_FIRST}; {_SECOND}".replace("arguments", "parameters"),
    "mistral": f"[TOOL_CALLS][{_FIRST}, {_SECOND}]",
    "mistral-11": '[TOOL_CALLS]weather[ARGS]{"city": "Zürich", "days": 2}[TOOL_CALLS]clock[ARGS]{}',
    "granite": f"<|tool_call|>[{_FIRST}, {_SECOND}]",
    "smollm2": f"<tool_call>[{_FIRST}, {_SECOND}]</tool_call>",
}
WRITTEN["plain"] = WRITTEN["hermes"]


def strict(tool):
    return tool | {"function": tool["function"] | {"strict": True}}


def make_tokenizer():
    tokenizer = tiny.make_tokenizer()
    tokenizer.add_tokens(SPECIAL_TAGS, special_tokens=True)
    tokenizer.add_tokens(["<tool_call>", "</tool_call>", "<think>"])
    tokenizer.chat_template = TEMPLATES["hermes"]
    return tokenizer


def save(folder):
    return tiny.save(folder, tiny.make_model(vocab_size=VOCAB_SIZE, max_position_embeddings=4096), make_tokenizer())


class Speaker(CPUWorker):
    """Answers each prompt with the next text that `say` was given, one request at a time. It needs no prefix cache.

    Where a grammar forbids that text, it prefers what ends a value or the answer.
    """

    def __init__(self, folder):
        super().__init__(WorkerConfig(folder, max_num_batched_tokens=4096))
        self.tokenizer, self.texts, self.prompts = make_tokenizer(), [], []
        self._second_choices = torch.zeros(VOCAB_SIZE)
        self._second_choices[[tiny.EOS, *self.tokenizer.encode('"}]', add_special_tokens=False)]] = 20

    def say(self, *texts):
        self.texts, self.prompts = list(texts), []

    def forward(self, window):
        if window.positions[0] == 0:
            self.prompts.append(self.tokenizer.decode(window.token_ids))
            answer = self.tokenizer.encode(self.texts.pop(0) if self.texts else "", add_special_tokens=False)
            self._script = torch.tensor([*window.token_ids.tolist(), *answer, *[tiny.EOS] * 4096])
        return 50 * torch.eye(VOCAB_SIZE)[self._script[window.positions + 1]] + self._second_choices

    def logits(self, hidden):
        return hidden

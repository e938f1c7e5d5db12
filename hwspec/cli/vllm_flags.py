"""vLLM's flags that hwspec lacks. As in Python, a value that asks for nothing is accepted, and any other is refused."""

from __future__ import annotations

from hwspec import vllm_options
from hwspec.cli.arguments import Flag, Spelling, Value, json_or_text
from hwspec.cli.flags import spelling_of
from hwspec.errors import InvalidInputError

# Flags of `vllm serve` that are no options of vLLM's `LLM`.
_OF_SERVER: vllm_options.NoOps = {
    "api_server_count": (1,),
    "chat_template_content_format": ("auto",),
    "disable_frontend_multiprocessing": (True, False),
    "disable_uvicorn_access_log": (True, False),
    "enable_auto_tool_choice": (True, False),  # It is always on.
    "enable_prompt_tokens_details": (True, False),
    "enable_request_id_headers": (True, False),
    "lora_modules": (),
    "response_role": ("assistant",),
    "root_path": (),
    "ssl_certfile": (),
    "ssl_keyfile": (),
    "uvicorn_log_level": ("info",),
}
NO_OPS = {**vllm_options.OF_LLM, **_OF_SERVER}
_SHORT_FLAGS = {
    "-cc": "--compilation-config",
    "-dp": "--data-parallel-size",
    "-ep": "--enable-expert-parallel",
    "-pp": "--pipeline-parallel-size",
}


def vllm_spellings() -> dict[str, Spelling]:
    spellings = {}
    for name, values in NO_OPS.items():
        # A token follows --hf-token. After a switch, it would be taken for the model or a prompt.
        is_switch = {type(value) for value in values} == {bool} and name != "hf_token"
        flag = Flag(spelling_of(name), is_switch, is_vllm_only=True)
        spellings[flag.name] = Spelling(flag)
        if is_switch:
            spellings[spelling_of(f"no_{name}")] = Spelling(flag, negates=True)
    return spellings | {short: spellings[name] for short, name in _SHORT_FLAGS.items()}


def check_asks_for_nothing(flag: Flag, value: Value) -> None:
    name = flag.name.removeprefix("--").replace("-", "_")
    meant = None if value == "None" else json_or_text(value) if isinstance(value, str) else value
    if name == "hf_token" and meant not in (True, None):  # the usual refusal would not say where a token goes
        raise InvalidInputError("hwspec takes no token here; set HF_TOKEN, or run `hf auth login`")
    vllm_options.without_no_ops({name: meant}, NO_OPS)

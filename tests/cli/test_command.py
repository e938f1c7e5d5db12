"""Spellings, repeated flags and config files, on the real commands with their work left out."""

import json
from pathlib import Path
from typing import Annotated

import pytest
import typer

from hwspec import vllm_options
from hwspec.cli import app as cli_app
from hwspec.cli.command import Command
from hwspec.cli.flags import ModelArgument, Settings, with_option_flags
from hwspec.images.options import ImageConfig


class Loading(Exception):
    pass


@pytest.fixture
def config(tmp_path, monkeypatch):
    """Writes c.yaml in the working folder, and returns the flag that names it."""
    monkeypatch.chdir(tmp_path)

    def write(text):
        Path("c.yaml").write_bytes(text.encode())
        return "--config", "c.yaml"

    return write


@pytest.fixture
def asked(cli, monkeypatch):
    """Runs a command until it would load. Returns the model and the options of `LLM`."""

    def stop(model, **options):
        raise Loading(model, options)

    def run(*arguments):
        with pytest.raises(Loading) as loading:
            cli(*arguments)
        return loading.value.args

    monkeypatch.setattr("hwspec.LLM", stop)
    return run


@pytest.fixture
def parsed(cli, monkeypatch):
    """Runs a command that has each kind of flag. Returns what it got, and what was logged as `err`."""
    got = {}

    @with_option_flags()
    def probe(
        settings: Settings,
        model_argument: ModelArgument = None,
        port: Annotated[int, typer.Option(max=65535)] = 8000,
        api_key: str | None = None,
        served_model_name: list[str] | None = None,
        access_log: bool = True,
        disable_log_stats: Annotated[bool, typer.Option("--disable-log-stats")] = False,
    ) -> None:
        got.update(port=port, api_key=api_key, names=served_model_name, access_log=access_log)
        got.update(settings.llm_options, **settings.sampling_options, disable_log_stats=disable_log_stats)
        got["model"] = settings.choose_model(model_argument)

    app = typer.Typer(add_completion=False)
    app.command(cls=Command)(probe)
    monkeypatch.setattr(cli_app, "app", app)

    def run(*arguments):
        got.clear()
        result = cli(*arguments)
        return {**got, "status": result.status, "err": result.err}

    return run


def part(got, expected):
    return {name: got.get(name) for name in expected}


@pytest.mark.parametrize(
    ("line", "expected"),
    [
        ("m -tp 2 -q int8", {"tensor_parallel_size": 2, "quantization": "int8"}),
        ("-tp=2 -q=int8 m", {"tensor_parallel_size": 2, "quantization": "int8", "model": "m"}),
        ("m --tensor_parallel_size 2 --api_key=a_b", {"tensor_parallel_size": 2, "api_key": "a_b"}),
        ("m --no_enable_prefix_caching --no-enforce-eager", {"enable_prefix_caching": False, "enforce_eager": None}),
        ("m --stop --top_p --stop=-tp --stop -- --seed -1", {"stop": ["--top_p", "-tp", "--"], "seed": -1}),
        ("-- -tp", {"model": "-tp"}),
        ("m --served-model-name a b --port 1", {"model": "m", "names": ["a", "b"], "port": 1}),
        ("--model m --served-model-name a b", {"model": "m", "names": ["a", "b"]}),
        ("--served-model-name a m", {"model": "m", "names": ["a"]}),
        (
            "m --max-model-len 32K --max-num-batched-tokens 4.1k",
            {"max_model_len": 32768, "max_num_batched_tokens": 4100},
        ),
        ("m --device-options.compress_weights False", {"device_options": {"compress_weights": False}}),
        ("m --max-model-len auto", {"max_model_len": None}),
        ("m --max-model-len -1", {"max_model_len": None}),
        (
            'm --speculative_config.topk=2 -sc {"model":"d"} -sc.device_options.num_threads 1 -sc.device cpu',
            {"speculative_config": {"model": "d", "topk": 2, "device_options": {"num_threads": 1}, "device": "cpu"}},
        ),
    ],
)
def test_flags_may_be_spelled_as_for_vllm(parsed, line, expected):
    expected = expected | {"status": 0, "err": ""}
    assert part(parsed(*line.split()), expected) == expected


@pytest.mark.parametrize(
    ("line", "cause"),
    [
        ("m --port", "--port needs a value"),
        ("m --top_pp 1", "--top-p"),
        ("m --topk=2", "write --speculative-config.topk VALUE"),
        ("m --no-compress-weights", "write --device-options.compress_weights VALUE"),
        ("m --top-p.x 1", "--top-p.x"),
        ("m --enforce-eager=false", "does not take a value"),
        ("m -qint8", "-qint8"),
        ("m --config a --config b", "--config takes one file"),
        ("m --config missing.yaml", "cannot read missing.yaml"),
    ],
)
def test_a_misspelled_flag_is_refused(parsed, line, cause):
    got = parsed(*line.split())
    assert got["status"] == 2
    assert cause in got["err"]


@pytest.mark.parametrize(
    ("line", "expected", "named"),
    [
        ("--top-p 0.5 --top_p 0.7 --port 1 --port 2", {"top_p": 0.7, "port": 2}, "--top-p, --port"),
        ("-tp 2 --tensor-parallel-size 4", {"tensor_parallel_size": 4}, "--tensor-parallel-size"),
        ("--access-log --no-access-log", {"access_log": False}, "--access-log"),
        ("--api-key first --api-key second", {"api_key": "second"}, "--api-key"),
        ("--speculative-model a --speculative-model b", {"speculative_config": {"model": "b"}}, "--speculative-model"),
        ('--logit-bias {"1":1} --logit-bias {"2":1}', {"logit_bias": {2: 1}}, "--logit-bias"),
        ('--logit-bias {"1":1,"1":2}', {"logit_bias": {1: 2}}, "'1' in --logit-bias"),
        ("--logit-bias.1 1 --logit-bias.1 2", {"logit_bias": {1: 2}}, "--logit-bias.1"),
        ("--stop a --stop b --port 1 --port 1", {"stop": ["a", "b"], "port": 1}, None),
        ("--port 1 --port 2 --log-level error", {"port": 2}, None),
    ],
)
def test_the_last_of_a_repeated_flag_counts_with_one_notice(parsed, line, expected, named):
    notice = f"warning: given more than once, so only the last counts: {named}\n" if named else ""
    expected = expected | {"err": notice}
    assert part(parsed("m", *line.split()), expected) == expected


def test_every_command_reads_its_arguments_this_way():
    assert {type(command) for command in typer.main.get_command(cli_app.app).commands.values()} == {Command}


@pytest.mark.parametrize("name", ["generate", "chat", "serve", "bench", "train-head", "plan"])
def test_each_command_with_a_model_takes_a_config(cli, config, name):
    required = {"train-head": "output: head", "plan": "device-memory: 80"}.get(name, "")
    run = cli(name, *config(f"log-level: WARNING\n{required}"))
    assert (run.status, run.err) == (2, "error: name a model: a Hub name (owner/name) or a folder\n")


YAML = """\
# A comment
model: m
port: 9000
tensor_parallel_size: 2
max-model-len: 4K
enforce-eager: yes
enable-prefix-caching: false
no-access-log: true
quantization: null
served-model-name: [a, b]
stop: "\\U0001F600"
logit-bias: {7: 1e-3, 8: -.inf}
speculative-config:
  model: d
  num_speculative_tokens: 3
  prefill_token_shift: false
  revision: "123"
"""
JSON = {
    "model": "m",
    "port": 9000,
    "tensor-parallel-size": 2,
    "max_model_len": 4096,
    "enforce_eager": True,
    "enable-prefix-caching": False,
    "access-log": False,
    "served-model-name": ["a", "b"],
    "stop": ["\U0001f600"],
    "logit-bias": {"7": 1e-3, "8": float("-inf")},
    "speculative-config": {"model": "d", "num_speculative_tokens": 3, "prefill_token_shift": False, "revision": "123"},
}
TYPED = (
    *"m --port 9000 --tensor-parallel-size 2 --max-model-len 4096 --enforce-eager --no-enable-prefix-caching".split(),  # noqa: SIM905
    *("--no-access-log", "--served-model-name", "a", "--served-model-name", "b", "--stop", "\U0001f600"),
    *("--logit-bias", json.dumps(JSON["logit-bias"]), "--speculative-config", json.dumps(JSON["speculative-config"])),
)


@pytest.mark.parametrize(
    "text",
    [
        YAML,
        "\ufeff---\r\n" + YAML.replace("\n", " \r\n"),
        json.dumps(JSON, separators=(",", ":")),
        json.dumps(JSON, indent="\t"),
        json.dumps(JSON | {"speculative-config": json.dumps(JSON["speculative-config"])}),
    ],
    ids=["yaml", "windows", "json", "tabs", "json in a string"],
)
def test_a_config_file_means_what_its_flags_mean(parsed, config, text):
    typed = parsed(*TYPED)
    assert (typed["status"], typed["port"]) == (0, 9000)
    assert parsed(*config(text)) == typed


def test_a_value_keeps_the_text_that_was_written(parsed, config):
    got = parsed(*config("model: 007\nrevision: 1.10\napi-key: 0x10\nstop: [no, 12:30, 2026-01-01, =]\nport: 010"))
    expected = {"model": "007", "revision": "1.10", "api_key": "0x10", "stop": ["no", "12:30", "2026-01-01", "="]}
    assert part(got, expected) == expected
    assert got["port"] == 10


@pytest.mark.parametrize(
    ("text", "line", "expected"),
    [
        ("port: 1\nseed: 2", "m --port 3", {"port": 3, "seed": 2}),
        ("model: a", "b", {"model": "b"}),
        ("model: a", "--model b", {"model": "b"}),
        ("model: a", "--served-model-name b c", {"model": "a", "names": ["b", "c"]}),
        ("stop: [a, b]", "m --stop c", {"stop": ["c"]}),
        ("enforce-eager: true", "m --no-enforce-eager", {"enforce_eager": None}),
        ("access-log: false", "m --access-log", {"access_log": True}),
        ("speculative-config: {model: a}", 'm -sc {"topk":2}', {"speculative_config": {"topk": 2}}),
        ("speculative-model: a", 'm -sc {"model":"b"}', {"speculative_config": {"model": "b"}}),
        ("speculative-model: a", "m -sc.model b", {"speculative_config": {"model": "b"}}),
        ("speculative-config: {model: a, topk: 2}", "m -sc.topk 3", {"speculative_config": {"model": "a", "topk": 3}}),
        (
            "speculative-config: {model: a, topk: 2}",
            "m --speculative-model b",
            {"speculative_config": {"model": "b", "topk": 2}},
        ),
        ("# nothing yet", "m", {"model": "m"}),
    ],
)
def test_the_command_line_wins_over_the_file(parsed, config, text, line, expected):
    expected = expected | {"status": 0, "err": ""}
    assert part(parsed(*config(text), *line.split()), expected) == expected


def test_generate_tells_a_model_from_a_prompt(asked, config):
    flag = config("model: in/file")
    Path("folder").mkdir()
    Path("folder/config.json").touch()
    firsts = ["Hello", "Is it either/or?", "y" * 5000, "other/model", "./model", "folder"]
    assert [asked("generate", first, "hi", *flag)[0] for first in firsts] == ["in/file"] * 3 + firsts[3:]


def test_a_path_in_the_file_may_start_at_home(asked, config, tmp_path, monkeypatch):
    monkeypatch.setenv("HOME", str(tmp_path))
    (tmp_path / "prompts.txt").write_text("hi")
    assert asked("generate", *config("model: m\nprompts: ~/prompts.txt")) == ("m", {})


def test_a_list_in_the_file_gives_bench_its_drafts(asked, config):
    assert asked("bench", *config("model: m\nspeculative-model: [a, b]"))[1]["speculative_config"] == {"model": "a"}


LAUGHS = "logit-bias:\n  a0: &a0 x\n" + "".join(f"  a{n + 1}: &a{n + 1} [{f'*a{n}, ' * 9}]\n" for n in range(12))


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        ("seed: 1\nprot: 1", "c.yaml, line 2: 'prot' is not a flag of this command; did you mean 'port'?"),
        ("help: true", "line 1: 'help' is not a flag"),
        ("config: c.yaml", "line 1: config cannot name another file"),
        ("top-p: 1\ntop_p: 1", "line 2: top_p repeats the key top-p"),
        ("access-log: true\nno-access-log: true", "line 2: no-access-log repeats the key access-log"),
        ("speculative-config: {model: a, model: b}", "speculative-config has the key 'model' twice"),
        ("""logit-bias: '{"1": 1, "1": 2}'""", "logit-bias has the key '1' twice"),
        ("port: many", "c.yaml: port: "),
        ("port: 65536", "c.yaml: port: "),
        ("port: true", "c.yaml: port: "),
        ("stop_token_ids: [1, x]", "c.yaml: stop_token_ids: "),
        ("log-level: loud", "c.yaml: log-level: "),
        ("port: [1, 2]", "line 1: port must be one value"),
        ("stop: [{Q: }]", "line 1: stop must be a value or a list"),
        ("speculative-config: [a]", "line 1: speculative-config must be a mapping"),
        ("speculative-config: ngram", "line 1: speculative-config is not valid JSON"),
        ("enforce-eager: maybe", "line 1: enforce-eager must be true or false"),
        ("api-key:", "line 1: api-key has no value"),
        ("api-key: !ENV KEY", "line 1: api-key uses the YAML tag !ENV"),
        ("seed: !!python/object/apply:int [1]", "line 1: seed uses the YAML tag !!python"),
        ("[a]: 1", "line 1: a key must be a name"),
        ("port=1", "c.yaml must have a flag's name and value on each line"),
        ("port: 1\napi-key: 'secret", "c.yaml, line 2: not valid YAML"),
        ("port: 1\n---\nseed: 2", "c.yaml, line 2: not valid YAML"),
        ("port: \x1b", "c.yaml is not valid YAML"),
        ('port: "\\UFFFFFFFF"', "c.yaml is not valid YAML"),
        ("stop: " + "[" * 2000, "c.yaml is nested more than 16 deep"),
        ("logit-bias: &a {1: *a}", "logit-bias is nested more than 16 deep"),
        (LAUGHS, "logit-bias is larger than the limit"),
        ("#" * 2**20 + "\n", "c.yaml is larger than the limit of 1 MiB"),
    ],
    ids=lambda value: repr(value[:24]),
)
def test_a_bad_file_is_refused_with_its_name_and_key(parsed, config, text, cause):
    got = parsed("m", *config(text))
    assert got["status"] == 2
    assert got["err"].startswith("error: c.yaml")
    assert cause in got["err"]
    assert "secret" not in got["err"]


@pytest.mark.parametrize(
    ("text", "flags", "ending"),
    [
        ("top-p: 2\nseed: 1", (), "not 2.0 (set in c.yaml: top-p)"),
        ("dtype: int3", (), "not 'int3' (set in c.yaml: dtype)"),
        ("speculative_config: {method: ngram, topk: 0}", (), "not 0 (set in c.yaml: speculative_config)"),
        ("prompts: missing.txt", (), "(set in c.yaml: prompts)"),
        ("top-p: 1", ("--top-p", "2"), "not 2.0"),
    ],
)
def test_a_value_that_is_refused_later_names_the_file_too(cli, config, target, text, flags, ending):
    run = cli("generate", target, "hi", "--device", "cpu", *config(text), *flags)
    assert run.status == 2
    assert run.err.endswith(f"{ending}\n")


def test_help_needs_no_valid_file(cli):
    run = cli("generate", "--config", "missing.yaml", "--help")
    assert run.status == 0
    assert "-tp" in run.out
    assert "trust" not in run.out


def test_vllm_flags_that_ask_for_nothing_change_nothing(asked, config):
    line = (
        "--trust-remote-code --tokenizer-mode auto -pp 1 -dp=1 --no-enable-lora --cpu_offload_gb 0.0 --hf-overrides {} "
        "--enable-chunked-prefill --disable-log-stats --tokenizer-revision None --response-role assistant"
    )
    assert asked("generate", *line.split(), "m", "hi") == ("m", {})


@pytest.mark.parametrize("choice", [0, -1])
def test_a_file_takes_each_value_that_python_takes(asked, config, choice):
    options = {name: (values or [None])[choice] for name, values in vllm_options.OF_LLM.items()}
    options = ImageConfig.split_off(options)[1]  # `generate` has flags of its own for these
    text = json.dumps({name: 7 if value in (int, float) else value for name, value in options.items()})
    assert asked("generate", "m", "hi", *config(text)) == ("m", {})


@pytest.mark.parametrize(
    ("text", "line", "start"),
    [
        ("", "--tokenizer-mode slow", "--tokenizer-mode: vLLM's option 'tokenizer_mode' is not supported"),
        ("", "-pp 2", "--pipeline-parallel-size: vLLM's"),
        ("", "-dp 2", "--data-parallel-size: vLLM's"),
        ("", "-ep", "--enable-expert-parallel: vLLM's"),
        ("", "--enable-lora", "--enable-lora: vLLM's"),
        ("", "--hf-overrides.rope_theta 5", "--hf-overrides: vLLM's"),
        ("", "--ssl-keyfile key.pem", "--ssl-keyfile: vLLM's"),
        ("", "--hf-token secret", "--hf-token: hwspec takes no token here; set HF_TOKEN"),
        ("hf_token: secret", "", "c.yaml: hf_token: hwspec takes no token"),
        ("tokenizer_mode: slow", "", "c.yaml: tokenizer_mode: vLLM's"),
        ("enable-lora: true", "", "c.yaml: enable-lora: vLLM's"),
        ("hf-overrides: {rope_theta: 5}", "", "c.yaml: hf-overrides: vLLM's"),
    ],
)
def test_a_vllm_flag_that_asks_for_something_is_refused_by_name(parsed, config, text, line, start):
    got = parsed("m", *config(text), *line.split())
    assert got["status"] == 2
    assert got["err"].startswith(f"error: {start}")
    assert "secret" not in got["err"]


def test_a_commands_own_flag_wins_over_vllms_and_a_typed_one_over_the_files(parsed, config):
    assert parsed("m", "--disable-log-stats")["disable_log_stats"] is True
    got = parsed("m", *config("disable_log_stats: true\ntokenizer-mode: slow"), "--tokenizer-mode", "auto")
    assert (got["status"], got["disable_log_stats"]) == (0, True)

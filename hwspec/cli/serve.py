"""`hwspec serve`."""

from __future__ import annotations

import json
import re
import socket
from pathlib import Path
from typing import Annotated

import typer

from hwspec.bench.prompt_files import read_text_file
from hwspec.cli.flags import ModelArgument, Settings, api_key_or_variable, with_option_flags
from hwspec.cli.session import allow_many_connections, announce, collecting_rarely
from hwspec.errors import InvalidInputError
from hwspec.models.families.deferring import defer_activations
from hwspec.options import refusal
from hwspec.sampling.params import SamplingParams
from hwspec.server.options import ServerOptions

_ORIGIN = re.compile(r"\*|[a-z][a-z\d+.-]*://[\w.:\[\]-]+", re.ASCII)


@with_option_flags(without=set(SamplingParams.names()) - {"seed"}, takes_images=True)
def serve(
    settings: Settings,
    model_argument: ModelArgument = None,
    host: Annotated[str, typer.Option(help="The address to listen on; 0.0.0.0 for all.")] = "127.0.0.1",
    port: Annotated[int, typer.Option(min=0, max=65535, help="0 takes a free one.")] = 8000,
    served_model_name: Annotated[
        list[str] | None, typer.Option(help="The model's name in the API. Repeat for several. Default: MODEL.")
    ] = None,
    api_key: Annotated[str | None, typer.Option(help="Require this bearer token. Default: HWSPEC_API_KEY.")] = None,
    chat_template: Annotated[
        Path | None, typer.Option(metavar="FILE", help="A Jinja template, in place of the model's.")
    ] = None,
    max_queued: Annotated[
        int, typer.Option(min=0, help="Choices that may wait, beyond --max-num-seqs. More get a 429.")
    ] = 1024,
    max_connections: Annotated[
        int | None, typer.Option(min=1, help="Beyond this many, idle ones give way. Default: --max-queued plus 4096.")
    ] = None,
    allowed_origins: Annotated[
        list[str] | None,
        typer.Option(
            help="Let web pages of this origin call the server, such as https://app.example. Repeat for more."
        ),
    ] = None,
    access_log: Annotated[bool, typer.Option(help="Log a line for each request, never with its text.")] = False,
    log_stats_interval: Annotated[
        float, typer.Option(min=0.1, max=86400, help="Seconds between the log's lines of statistics.")
    ] = 10,
    disable_log_stats: Annotated[bool, typer.Option("--disable-log-stats", help="Log no statistics.")] = False,
    shutdown_timeout: Annotated[
        int, typer.Option(min=0, max=86400, help="Seconds that open requests may run on after SIGTERM or Ctrl-C.")
    ] = 30,
) -> None:
    """Serve a model over OpenAI's and Anthropic's HTTP APIs."""
    model = settings.choose_model(model_argument)
    options = ServerOptions(
        names=served_model_name or [model],
        api_key=api_key_or_variable(api_key),
        chat_template=_read_template(chat_template) if chat_template else None,
        allowed_origins=[origin for value in allowed_origins or () for origin in _origins(value)],
        max_queued=max_queued,
        max_connections=max_connections,
        shutdown_timeout=shutdown_timeout,
        stats_seconds=None if disable_log_stats else log_stats_interval,
        access_log=access_log,
    )

    allow_many_connections()
    with _listen(host, port) as listener:
        with collecting_rarely():
            from hwspec.server.model import ServedLLM
            from hwspec.server.run import run_server

        def load() -> ServedLLM:
            with collecting_rarely():
                defer_activations()
                # `sampling_options` holds only the seed.
                llm = ServedLLM(model, **settings.llm_options, **settings.sampling_options)
            announce(model, llm)
            return llm

        run_server(listener, load, options)


def _listen(host: str, port: int) -> socket.socket:
    if not host:  # likely an unset shell variable, and it would listen on every interface
        raise InvalidInputError("--host is empty; give an address, such as 127.0.0.1")
    try:
        listener = socket.create_server((host, port), family=socket.AF_INET6 if ":" in host else socket.AF_INET)
    except (OSError, TypeError) as error:  # TypeError is for a name that cannot be encoded
        raise InvalidInputError(f"cannot listen there: {error}; choose another --port or --host") from None
    # Connections inherit this. Without it, TCP would hold a token back until there is more to send.
    listener.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
    return listener


def _read_template(path: Path) -> str:
    template = read_text_file(path)
    if not template.strip():
        raise InvalidInputError(f"{path} is empty")
    return template


def _origins(value: str) -> list[str]:
    """One origin, or as vLLM takes them a JSON list. They are matched exactly, so each gets a browser's spelling."""
    try:
        given = json.loads(value) if value.startswith("[") else [value]
    except ValueError:
        given = [value]
    origins = [str(origin).lower().removesuffix("/") for origin in given]
    if not all(map(_ORIGIN.fullmatch, origins)):
        raise refusal("--allowed-origins", "* or an origin with no path, such as https://app.example:8443", value)
    return [re.sub(r"^(http://.*):80$|^(https://.*):443$", r"\1\2", origin) for origin in origins]

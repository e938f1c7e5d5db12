"""Loading a model's tokenizer."""

from __future__ import annotations

import filecmp
import logging
from pathlib import Path
from typing import Any, NamedTuple

from hwspec.config import WorkerConfig
from hwspec.errors import InvalidInputError
from hwspec.source import Source, read_json
from hwspec.source.adapter import ADAPTER_CONFIG, source_with
from hwspec.source.gguf.finding import holds_gguf
from hwspec.source.gguf.model import GgufModel
from hwspec.text.adapter_template import adapter_template
from hwspec.text.gguf.building import build_tokenizer
from hwspec.text.gguf.tokens import read_tokens

_VOCABULARIES = ("tokenizer.json", "tokenizer.model", "vocab.json")
_SETTINGS = (
    "config.json",
    "tokenizer_config.json",
    "special_tokens_map.json",
    "added_tokens.json",
    "merges.txt",
    "chat_template.jinja",
)

logger = logging.getLogger(__name__)


class TokenList(NamedTuple):
    texts: dict[int, str]  # by id
    added: set[int]  # those that are special, or were added to the trained vocabulary


def find_tokenizer(config: WorkerConfig) -> Any | None:
    """The transformers tokenizer of `config`, or None if it is skipped or the model has none. No remote code runs."""
    if config.skip_tokenizer_init:
        return None
    name, source = config.tokenizer or config.model, _source(config)
    if _is_in_gguf(config, source):
        tokenizer = build_tokenizer(GgufModel.open(source).metadata)
        if tokenizer is None and config.tokenizer:
            raise InvalidInputError(f"tokenizer={name!r} is a GGUF file without a tokenizer")
        return tokenizer
    folder = source.fetch(*_VOCABULARIES, *_SETTINGS)
    if not any((folder / file).exists() for file in _VOCABULARIES):
        if config.tokenizer:
            raise InvalidInputError(f"tokenizer={name!r} has none of {', '.join(_VOCABULARIES)}")
        return None
    is_whole = (folder / "tokenizer.json").exists()
    try:
        tokenizer = _load_as_saved(folder) if is_whole else _load_by_class(folder)
    except Exception as error:  # tokenizers raises a bare Exception for a damaged file
        cause = " ".join(str(error).split())
        if not is_whole and (folder / "tokenizer.model").exists():
            cause = (
                "it has no tokenizer.json, and its tokenizer.model could not be read. For a SentencePiece file, run "
                f"`pip install sentencepiece`. transformers takes any other for tiktoken's, and says: {cause}"
            )
        raise InvalidInputError(f"cannot load the tokenizer of {name!r}: {cause}") from error
    is_from_base = source.name != name
    if is_from_base or (tokenizer.chat_template is None and (folder / ADAPTER_CONFIG).exists()):
        tokenizer.chat_template = adapter_template(_named_source(config))
    return tokenizer


def list_tokens(config: WorkerConfig) -> TokenList | None:
    """The tokens of `find_tokenizer`. Those of a GGUF file can be listed even if its way to split text is unknown."""
    if _is_in_gguf(config, source := _source(config)):
        tokens = read_tokens(GgufModel.open(source).metadata)
        return None if tokens is None else TokenList(dict(enumerate(tokens.texts)), set(tokens.added))
    if (tokenizer := find_tokenizer(config)) is None:
        return None
    texts = {index: token for token, index in tokenizer.get_vocab().items()}
    return TokenList(texts, set(tokenizer.added_tokens_decoder))


def share_tokenizer_file(one: WorkerConfig, other: WorkerConfig) -> bool:
    """Whether both have the same tokenizer.json, which is far quicker than loading and comparing their vocabularies."""
    try:
        sources = [_source(config) for config in (one, other)]
        if any(map(_is_in_gguf, (one, other), sources)):
            return False
        files = [source.fetch("tokenizer.json") / "tokenizer.json" for source in sources]
    except InvalidInputError:  # a tokenizer can do without this file, and loading it will report any other cause
        return False
    return all(file.is_file() for file in files) and filecmp.cmp(files[0], files[1], shallow=False)


def _load_as_saved(folder: Path) -> Any:
    """A model's own class builds a pipeline that can differ from tokenizer.json's. The plain one takes the file's."""
    from transformers import PreTrainedTokenizerFast

    tokenizer = PreTrainedTokenizerFast.from_pretrained(folder, trust_remote_code=False)
    file = folder / "tokenizer_config.json"
    settings = read_json(file) if file.exists() else {}
    _name_default_tokens(tokenizer, folder, settings)
    adds_bos = tokenizer.encode("")[:1] == [tokenizer.bos_token_id]
    if tokenizer.bos_token and settings.get("add_bos_token") is (not adds_bos):
        logger.warning("add_bos_token in %s is not used: as in transformers, tokenizer.json decides.", file)
    return tokenizer


def _name_default_tokens(tokenizer: Any, folder: Path, settings: dict[str, Any]) -> None:
    """A checkpoint may leave it to its tokenizer's class to say which tokens are BOS and EOS."""
    needed = ["eos_token", *(["bos_token"] if "bos_token" in str(tokenizer.chat_template) else [])]
    if not (unnamed := [name for name in needed if name not in settings and getattr(tokenizer, name) is None]):
        return
    defaults, known = _load_by_class(folder).special_tokens_map, tokenizer.get_vocab()
    for name in unnamed:
        if defaults.get(name) in known:
            setattr(tokenizer, name, defaults[name])


def _load_by_class(folder: Path) -> Any:
    """Of config.json only the model's type is given, since transformers rejects some fields that hwspec reads."""
    from transformers import CONFIG_MAPPING, AutoTokenizer, PreTrainedConfig

    file = folder / "config.json"
    model_type = str(read_json(file).get("model_type")) if file.exists() else ""
    config = CONFIG_MAPPING[model_type]() if model_type in CONFIG_MAPPING else PreTrainedConfig()
    return AutoTokenizer.from_pretrained(folder, config=config, trust_remote_code=False)


def _named_source(config: WorkerConfig) -> Source:
    name = config.tokenizer or config.model
    return Source(name, config.revision if name == config.model else None, config.download_dir)


def _source(config: WorkerConfig) -> Source:
    source = _named_source(config)
    return source if _is_in_gguf(config, source) else source_with(source, *_VOCABULARIES)


def _is_in_gguf(config: WorkerConfig, source: Source) -> bool:
    """A folder or repository that is named as `tokenizer` gives its tokenizer files, if it has any."""
    return holds_gguf(source, unless_beside=_VOCABULARIES if config.tokenizer else ())

"""The tokenizer in a GGUF file, against the tokenizer.json that it was made from."""

import inspect
import json

import pytest
from tokenizers import Tokenizer, models, pre_tokenizers, trainers

from hwspec import InvalidInputError, WorkerConfig
from hwspec.source import Source
from hwspec.source.gguf.model import GgufModel
from hwspec.text.gguf.tokens import read_tokens
from hwspec.text.tokenizer import find_tokenizer
from tests import tiny
from tests.gguf_files import Contents, tokenizer_keys

TEXT = "x =  12345 I'M we'll camelCase\r\n\n\t  é e\u0301 Привет 你好 🚀 a/b!\n" + inspect.getsource(
    tiny.make_tokenizer
)
BYTES = tokenizer_keys(tiny.make_tokenizer(), tiny.VOCAB_SIZE)


@pytest.fixture
def write(tmp_path):
    return lambda keys: Contents({"general.architecture": "llama"} | keys).write(tmp_path / "a.gguf")


@pytest.fixture
def load(write):
    return lambda keys: find_tokenizer(WorkerConfig(write(keys)))


def test_smollm2_has_the_tokens_text_and_template_of_its_original(load):
    original = find_tokenizer(WorkerConfig(tiny.SMOL))
    ours = load(tokenizer_keys(original, len(original), pre="smollm"))
    file = Source(tiny.SMOL).fetch("tokenizer.json") / "tokenizer.json"
    text = f"<|im_start|>{TEXT}<|im_end|>"
    assert ours.encode(text) == Tokenizer.from_file(str(file)).encode(text).ids
    assert ours.decode(ours.encode(text), skip_special_tokens=True) == TEXT
    messages = [{"role": "user", "content": "Hi"}]
    assert ours.apply_chat_template(messages) == original.apply_chat_template(messages)


@pytest.mark.parametrize(
    ("pre", "words"),
    [
        ("gpt-2", "I|'|M| camelCase| | 12345|/!|\n|a"),
        ("smollm", "I|'|M| camelCase|  |1|2|3|4|5|/!|\n|a"),
        ("llama-bpe", "I|'M| camelCase| | |123|45|/!\n|a"),
        ("qwen2", "I|'M| camelCase| | |1|2|3|4|5|/!\n|a"),
        ("seed-coder", "I|'M| camelCase| | |1|2|3|4|5|/!|\n|a"),
        ("tekken", "I|'M| camel|Case| | |1|2|3|4|5|/!\n|a"),
        ("gpt-4o", "I'M| camel|Case| | |123|45|/!\n|a"),
    ],
)
def test_each_rule_cuts_text_in_its_own_way(load, pre, words):
    text, backend = words.replace("|", ""), load(BYTES | {"tokenizer.ggml.pre": pre}).backend_tokenizer
    assert "|".join(text[start:end] for _, (start, end) in backend.pre_tokenizer.pre_tokenize_str(text)) == words


def test_a_rule_has_its_defaults_for_bos_whole_words_and_accents(load):
    keys = BYTES | {"tokenizer.ggml.add_bos_token": None}
    keys["tokenizer.ggml.tokens"] = [*keys["tokenizer.ggml.tokens"][:259], "ab"]
    keys["tokenizer.ggml.token_type"] = [*keys["tokenizer.ggml.token_type"][:259], 1]
    llama, qwen = (load(keys | {"tokenizer.ggml.pre": pre}) for pre in ("llama-bpe", "qwen2"))
    assert (llama.encode("ab"), qwen.tokenize("ab"), qwen.encode("")) == ([tiny.BOS, 259], ["a", "b"], [])
    assert [each.encode("e\u0301") == each.encode("é") for each in (llama, qwen)] == [False, True]
    assert load(keys | {"tokenizer.ggml.add_eos_token": True}).encode("") == [tiny.EOS]


def sentencepiece_pieces(text, scores):
    """SentencePiece's own algorithm: join the neighbours that score highest, and of equals the leftmost."""
    pieces = list(text)
    while pairs := [at for at in range(len(pieces) - 1) if pieces[at] + pieces[at + 1] in scores]:
        at = max(pairs, key=lambda at: scores[pieces[at] + pieces[at + 1]])
        pieces[at : at + 2] = [pieces[at] + pieces[at + 1]]
    spelled = ([piece] if piece in scores else [f"<0x{byte:02X}>" for byte in piece.encode()] for piece in pieces)
    return [token for tokens in spelled for token in tokens]


@pytest.mark.parametrize("prefix", ["▁", ""])
def test_sentencepiece_merges_by_score_and_falls_back_to_bytes(load, prefix):
    trained = Tokenizer(models.BPE())
    trained.pre_tokenizer = pre_tokenizers.Metaspace()
    trained.train_from_iterator(TEXT[70:].split("\n"), trainers.BpeTrainer(vocab_size=250, show_progress=False))
    scores = {piece: -float(index) for piece, index in sorted(json.loads(trained.to_str())["model"]["vocab"].items())}
    tokenizer = load(
        {
            "tokenizer.ggml.model": "llama",
            "tokenizer.ggml.tokens": ["<unk>", "<s>", "</s>", *(f"<0x{byte:02X}>" for byte in range(256)), *scores],
            "tokenizer.ggml.token_type": [2, 3, 3] + [6] * 256 + [1] * len(scores),
            "tokenizer.ggml.scores": [0.0] * 259 + list(scores.values()),
            "tokenizer.ggml.add_space_prefix": None if prefix else False,
        }
    )
    text = TEXT[:600]
    pieces = sentencepiece_pieces(prefix + text.replace(" ", "▁"), scores)
    assert tokenizer.convert_ids_to_tokens(tokenizer.encode(f"{text}</s>{text}")) == ["<s>", *pieces, "</s>", *pieces]
    assert tokenizer.decode(tokenizer.encode(text), skip_special_tokens=True) == text


@pytest.mark.parametrize(
    ("added", "stops"),
    [
        ({"<|eot_id|>": 3, "<end_of_turn>": 4, "<|end|>": 3}, [2, 9, 259, 260, 261]),
        ({"<|end|>": 3, "<|return|>": 3, "<|call|>": 3}, [2, 9, 260, 261]),
        ({"<|im_end|>": 1, "<|im_start|>": 3}, [2, 9]),
    ],
)
def test_stop_tokens_are_the_named_ones_and_the_known_ends_of_a_turn(write, added, stops):
    keys = BYTES | {"tokenizer.ggml.eot_token_id": 9}
    keys["tokenizer.ggml.tokens"] = [*keys["tokenizer.ggml.tokens"][:259], *added]
    keys["tokenizer.ggml.token_type"] = [*keys["tokenizer.ggml.token_type"][:259], *added.values()]
    tokens = read_tokens(GgufModel.open(Source(write(keys))).metadata)
    assert tokens.stops == stops
    assert all(tokens.added[index] for index in stops[2:])


def test_padding_reads_as_no_text_and_a_user_defined_token_as_its_own(load):
    keys = dict(BYTES)
    keys["tokenizer.ggml.tokens"] = [*keys["tokenizer.ggml.tokens"][:260], "<think>", "[PAD261]"]
    keys["tokenizer.ggml.token_type"] = [*keys["tokenizer.ggml.token_type"][:260], 4, 5]
    tokenizer = load(keys)
    assert (len(tokenizer), tokenizer.encode("<think>")) == (261, [tiny.BOS, 260])
    assert tokenizer.decode([259, 260], skip_special_tokens=True) == "<think>"


def test_a_template_for_tools_is_kept_beside_the_default(load):
    tokenizer = load(BYTES | {"tokenizer.chat_template.tool_use": "tools", "tokenizer.chat_templates": ["tool_use"]})
    assert (tokenizer.get_chat_template(), tokenizer.get_chat_template(tools=[])) == (tiny.CHAT_TEMPLATE, "tools")


@pytest.mark.parametrize(
    ("key", "value", "cause"),
    [
        ("pre", "new", "pre is 'new', which is not supported.*tokenizer="),
        ("pre", None, "pre is None, which is not supported"),
        ("model", "t5", "model is 't5', which is not supported"),
        ("normalizer.lowercase", True, "lowercase is True, which is not supported"),
        ("merges", ["a b"], "the merge 'a b' does not join"),
    ],
)
def test_what_would_split_text_wrongly_is_refused_unless_another_tokenizer_is_named(write, target, key, value, cause):
    file = write(BYTES | {f"tokenizer.ggml.{key}": value})
    with pytest.raises(InvalidInputError, match=f"{file}: .*{cause}"):
        find_tokenizer(WorkerConfig(file))
    assert find_tokenizer(WorkerConfig(file, tokenizer=target)).chat_template == tiny.CHAT_TEMPLATE


def test_a_file_may_have_no_tokenizer_or_serve_as_one(write, target):
    assert find_tokenizer(WorkerConfig(write({}))) is None
    with pytest.raises(InvalidInputError, match="a GGUF file without a tokenizer"):
        find_tokenizer(WorkerConfig(target, tokenizer=write({})))
    file = write(BYTES | {"tokenizer.chat_template": "own"})
    assert find_tokenizer(WorkerConfig(target, tokenizer=file)).chat_template == "own"


@pytest.mark.parametrize("name", ["padding", "unknown", "bos", "eos"])
def test_an_ordinary_token_stays_text_although_the_file_names_it(load, name):
    index = BYTES["tokenizer.ggml.tokens"].index("!")
    tokenizer = load(BYTES | {f"tokenizer.ggml.{name}_token_id": index})
    assert tokenizer.decode(tokenizer.encode("Hi!", add_special_tokens=False), skip_special_tokens=True) == "Hi!"
    assert index not in tokenizer.added_tokens_decoder
    assert name not in ("bos", "eos") or getattr(tokenizer, f"{name}_token_id") == index


def test_markers_of_bos_and_eos_are_special_in_a_file_without_token_types(load):
    tokenizer = load(BYTES | {"tokenizer.ggml.token_type": None})
    assert tokenizer.encode("<s></s>", add_special_tokens=False) == [tiny.BOS, tiny.EOS]
    assert tokenizer.decode([tiny.BOS, tiny.EOS], skip_special_tokens=True) == ""


def test_a_folder_named_as_the_tokenizer_gives_its_own_files_before_a_gguf_files(write, tmp_path):
    def first_token(model, tokenizer=None):
        return find_tokenizer(WorkerConfig(model, tokenizer=tokenizer)).convert_ids_to_tokens(0)

    file, folder = write(BYTES), str(tmp_path)
    assert first_token(file, folder) == "<pad>"
    tiny.make_tokenizer(["<own>", "<s>", "</s>"]).save_pretrained(folder)
    assert first_token(file, folder) == "<own>"
    assert first_token(file, file) == first_token(file, f"{folder}:a") == first_token(folder) == "<pad>"

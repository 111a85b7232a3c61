"""Tokenizers, detokenizing, stop strings and chat templates, with no engine."""

import json
import random
import shutil
import threading
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest
import transformers
from packaging.version import Version
from tokenizers import Tokenizer as Backend
from tokenizers import decoders, models, pre_tokenizers
from transformers import AutoTokenizer, PreTrainedTokenizerFast

from hotloop import CheckpointError, ConfigError, EngineArgs, InvalidRequestError
from hotloop.client.text.chat import ChatFormat
from hotloop.client.text.detokenizer import Detokenizer
from hotloop.client.text.stops import StopScanner, StopStrings
from hotloop.client.text.tokenizer import Tokenizer
from tests.client.support import sentencepiece_tokenizer
from tests.support.checkpoints import GPT2, SMOLLM

TEXTS = [
    "hello red green blue",
    "  two spaces,\ttabs\n\nand 1234567 digits . It 's <|im_end|> and </s> too ",
    "naïve cafe\u0301 — 你好，世界 🦩👩‍👩‍👧 \ufffd \xad\xa0 end",  # noqa: RUF001
]
HELLO = [{"role": "user", "content": "hello"}]


@pytest.fixture(scope="module")
def tokenizers(tiny_chat):
    return {name: Tokenizer.load(EngineArgs(model)) for name, model in _models(tiny_chat).items()}


def _models(tiny_chat):
    return {"smollm": SMOLLM, "gpt2": GPT2, "sentencepiece": tiny_chat}


def render(tokenizer, messages, **options):
    defaults = dict.fromkeys(["chat_template", "add_generation_prompt", "tools"])
    options = defaults | {"continue_final_message": False, "chat_template_kwargs": None} | options
    return ChatFormat.of(tokenizer.pretrained, **options).render(messages)


def test_token_ids_equal_auto_tokenizers(tokenizers, tiny_chat):
    for name, model in _models(tiny_chat).items():
        reference = AutoTokenizer.from_pretrained(model)
        assert tokenizers[name].encode(TEXTS) == reference(TEXTS)["input_ids"]


@pytest.mark.parametrize("model_type", ["llama", "qwen2", "qwen3", "mistral", "gpt2"])
@pytest.mark.parametrize(
    "named", [None, "LlamaTokenizerFast", "Qwen2Tokenizer", "PreTrainedTokenizerFast"]
)
def test_the_tokenizer_class_is_the_one_that_auto_tokenizer_picks(
    tiny_chat, tmp_path, model_type, named
):
    shutil.copy(Path(tiny_chat, "tokenizer.json"), tmp_path)
    (tmp_path / "config.json").write_text(json.dumps({"model_type": model_type}))
    settings = {"tokenizer_class": named} if named else {}
    (tmp_path / "tokenizer_config.json").write_text(json.dumps(settings))
    ours = Tokenizer.load(EngineArgs(tmp_path))
    reference = AutoTokenizer.from_pretrained(tmp_path)
    assert type(ours.pretrained) is type(reference)
    assert ours.encode(TEXTS) == reference(TEXTS)["input_ids"]


@pytest.mark.parametrize("named", ["GPT2Tokenizer", "LlamaTokenizer"])
def test_every_model_type_gets_the_ids_of_auto_tokenizer(tiny_chat, tmp_path, named):
    """Phi-4, Granite and OLMo 2 name a class that would replace their rules for splitting text."""
    from transformers.models.auto.modeling_auto import MODEL_FOR_CAUSAL_LM_MAPPING_NAMES

    shutil.copy(Path(tiny_chat, "tokenizer.json"), tmp_path)
    (tmp_path / "tokenizer_config.json").write_text(json.dumps({"tokenizer_class": named}))
    # For these, transformers 5.17 and 5.27 disagree, and we follow the later one.
    changed = ("deepseek_v", "modernbert-decoder", "qwen3_5", "qwen4_exp")
    is_older = Version(transformers.__version__) < Version("5.27")
    wrong = []
    for model_type in MODEL_FOR_CAUSAL_LM_MAPPING_NAMES:
        if is_older and model_type.startswith(changed):
            continue
        (tmp_path / "config.json").write_text(json.dumps({"model_type": model_type}))
        try:
            expected = AutoTokenizer.from_pretrained(tmp_path)(TEXTS)["input_ids"]
        except Exception:  # a type without a default config
            continue
        if Tokenizer.load(EngineArgs(tmp_path)).encode(TEXTS) != expected:
            wrong.append(model_type)
    assert not wrong, " ".join(wrong)


def test_a_callers_use_of_the_tokenizer_does_not_pad_or_cut_later_prompts(tokenizers):
    tokenizer = tokenizers["smollm"]
    before = tokenizer.encode(TEXTS)
    tokenizer.pretrained(TEXTS, padding="max_length", truncation=True, max_length=9)
    assert tokenizer.encode(TEXTS) == before


def test_missing_and_damaged_tokenizers_are_refused(tiny_llama, tiny_chat, tmp_path):
    with pytest.raises(CheckpointError, match=r"no tokenizer files.*skip_tokenizer_init"):
        Tokenizer.load(EngineArgs(tiny_llama))
    with pytest.raises(CheckpointError, match="not a folder"):
        Tokenizer.load(EngineArgs(tmp_path / "absent"))
    (tmp_path / "tokenizer_config.json").write_text('{"tokenizer_class": "GPT2Tokenizer"}')
    with pytest.raises(CheckpointError, match="tokenizer"):
        Tokenizer.load(EngineArgs(tmp_path))
    (tmp_path / "tokenizer.json").write_text("{")
    with pytest.raises(CheckpointError, match="cannot load the tokenizer"):
        Tokenizer.load(EngineArgs(tmp_path))
    with pytest.raises(ConfigError, match="chat_template"):
        Tokenizer.load(EngineArgs(tiny_chat, chat_template="absent.jinja"))


def test_a_tokenizers_own_code_runs_only_when_trusted(tiny_chat, tmp_path, monkeypatch):
    monkeypatch.setattr("transformers.dynamic_module_utils.HF_MODULES_CACHE", str(tmp_path / "m"))
    monkeypatch.syspath_prepend(tmp_path / "m")
    folder = shutil.copytree(tiny_chat, tmp_path / "model")
    (folder / "own.py").write_text(
        "from transformers import PreTrainedTokenizerFast\n"
        "class Own(PreTrainedTokenizerFast): pass\n"
    )
    settings = {"tokenizer_class": "Own", "auto_map": {"AutoTokenizer": [None, "own.Own"]}}
    (folder / "tokenizer_config.json").write_text(json.dumps(settings))
    with pytest.raises(CheckpointError, match="trust_remote_code"):
        Tokenizer.load(EngineArgs(folder))
    trusted = Tokenizer.load(EngineArgs(folder, trust_remote_code=True))
    assert type(trusted.pretrained).__name__ == "Own"


def test_a_decoder_that_cannot_be_streamed_is_refused():
    letters = "abcdefghijklmnopqrstuvwxyzT"
    vocab = {token: i for i, token in enumerate([*letters, *(c + "</w>" for c in letters)])}
    backend = Backend(models.BPE(vocab, [], end_of_word_suffix="</w>"))
    backend.pre_tokenizer, backend.decoder = pre_tokenizers.Whitespace(), decoders.BPEDecoder()
    with pytest.raises(CheckpointError, match="decoder is not supported"):
        Tokenizer(PreTrainedTokenizerFast(tokenizer_object=backend))


@pytest.mark.parametrize("name", ["smollm", "gpt2", "sentencepiece"])
@pytest.mark.parametrize("skip", [True, False])
def test_prompt_plus_streamed_text_equals_decoding_all_the_ids(tokenizers, name, skip):
    tokenizer = tokenizers[name]
    pieces = tokenizer.plain_pieces if skip else tokenizer.all_pieces
    for ids in tokenizer.encode(TEXTS):
        whole = tokenizer.pretrained.backend_tokenizer.decode(ids, skip_special_tokens=skip)
        for cut in range(len(ids)):
            prompt = Detokenizer(pieces).push(ids[:cut])
            detokenizer = Detokenizer(pieces, ids[:cut])
            assert prompt + "".join(detokenizer.push([token]) for token in ids[cut:]) == whole


def test_every_token_of_a_vocabulary_detokenizes_as_transformers_does(tokenizers):
    tokenizer = tokenizers["gpt2"]
    ids = list(range(len(tokenizer.pretrained)))
    random.Random(0).shuffle(ids)
    ids += tokenizer.encode(["."])[0]
    whole = tokenizer.pretrained.decode(ids, clean_up_tokenization_spaces=False)
    assert Detokenizer(tokenizer.all_pieces).push(ids) == whole


def test_ids_beyond_the_vocabulary_add_no_text(tokenizers):
    for tokenizer in tokenizers.values():
        ids = tokenizer.encode(["red 🦩"])[0]
        padding = len(tokenizer.pretrained) + 3
        mixed = [each for token in ids for each in (padding, token)]
        assert Detokenizer(tokenizer.plain_pieces, [padding]).push(mixed) == "red 🦩"


def test_bytes_that_never_make_a_character_are_not_hoarded():
    """Decoding them all again at every token would take quadratic time."""
    tokenizer = Tokenizer(sentencepiece_tokenizer())
    stray = tokenizer.pretrained.convert_tokens_to_ids("<0xF0>")
    detokenizer = Detokenizer(tokenizer.plain_pieces)
    assert [detokenizer.push([stray]) for _ in range(1000)] == ["", *"\ufffd" * 999]
    assert detokenizer._held == b"\xf0"


@pytest.mark.parametrize("include", [False, True])
def test_stop_strings_cut_at_the_same_place_however_the_text_is_split(include):
    rng = random.Random(0)
    for _ in range(3000):
        text = "".join(rng.choices("abc", k=rng.randint(1, 14)))
        stops = ["".join(rng.choices("abc", k=rng.randint(1, 5))) for _ in range(rng.randint(1, 3))]
        expected = (text, None)
        for end in range(len(text), 0, -1):
            if ending := [stop for stop in stops if text[:end].endswith(stop)]:
                stop = max(ending, key=len)
                expected = (text[: end if include else end - len(stop)], stop)

        scanner, shown, found, at = StopScanner(StopStrings(stops, include)), "", None, 0
        while found is None and at < len(text):
            step = rng.randint(0, 4)
            piece, found = scanner.feed(text[at : at + step])
            shown, at = shown + piece, at + step
        assert (shown + scanner.flush(), found) == expected


def test_only_text_that_could_become_a_stop_string_is_held_back():
    scanner = StopScanner(StopStrings(["green bl"], False))
    shown = [scanner.feed(piece)[0] for piece in ("red", " gr", "een", " grass")]
    assert shown == ["red", " ", "", "green grass"]


def test_chat_rendering_equals_apply_chat_template(tokenizers):
    tokenizer, reference = tokenizers["smollm"], AutoTokenizer.from_pretrained(SMOLLM)
    messages = [*HELLO, {"role": "assistant", "content": "Well,"}]
    for ours, theirs in [
        ({}, {"add_generation_prompt": True}),
        ({"add_generation_prompt": False}, {}),
        ({"continue_final_message": True}, {"continue_final_message": True}),
    ]:
        expected = reference.apply_chat_template(messages, tokenize=False, **theirs)
        assert render(tokenizer, messages, **ours) == expected


def test_content_parts_and_null_content_become_text(tokenizers):
    parts = [{"type": "text", "text": "red"}, {"type": "text", "text": "blue"}]
    messages = [{"role": "user", "content": parts}, {"role": "assistant", "content": None}]
    rendered = render(tokenizers["sentencepiece"], messages, add_generation_prompt=False)
    assert rendered == "<s>user: red\nblue\nassistant: \n"


def test_a_template_file_gets_tools_variables_and_parsed_tool_calls(tokenizers, tmp_path):
    template = tmp_path / "template.jinja"
    template.write_text(
        "{{ tools[0].name }} {{ mood }} {{ messages[0].tool_calls[0].function.arguments.city }}"
    )
    call = {"function": {"name": "weather", "arguments": '{"city": "Oslo"}'}}
    rendered = render(
        tokenizers["gpt2"],
        [{"role": "assistant", "tool_calls": [call]}],
        chat_template=str(template),
        tools=[{"name": "weather"}],
        chat_template_kwargs={"mood": "calm"},
    )
    assert rendered == "weather calm Oslo"


@pytest.mark.parametrize(
    ("field", "messages", "options"),
    [
        ("messages", [], {}),
        ("messages", "hello", {}),
        ("messages", [{"content": "hello"}], {}),
        ("messages", [{"role": "user", "text": "hello"}], {}),
        ("messages", [{"role": "user", "content": [{"type": "image_url"}]}], {}),
        ("messages", HELLO, {"chat_template": "{{ raise_exception('no') }}"}),
        ("tools", HELLO, {"tools": [{"name": "weather"}]}),
        ("chat_template", HELLO, {"chat_template": "absent.jinja"}),
        ("chat_template_kwargs", HELLO, {"chat_template_kwargs": {"tokenize": True}}),
        (
            "continue_final_message",
            HELLO,
            {"continue_final_message": True, "add_generation_prompt": True},
        ),
    ],
)
def test_a_chat_that_cannot_be_honoured_is_refused_by_field(tokenizers, field, messages, options):
    with pytest.raises(InvalidRequestError) as raised:
        render(tokenizers["smollm"], messages, **options)
    assert raised.value.field == field


def test_a_model_without_a_chat_template_says_so(tokenizers):
    with pytest.raises(InvalidRequestError, match="chat_template: this model has none"):
        render(tokenizers["gpt2"], HELLO)


@pytest.mark.parametrize("side", ["left", "right"])
@pytest.mark.parametrize("name", ["smollm", "sentencepiece"])
def test_truncation_equals_transformers(tokenizers, name, side, monkeypatch):
    tokenizer = tokenizers[name]
    monkeypatch.setattr(tokenizer.pretrained, "truncation_side", side)
    for length in (2, 3, 9, 500):
        expected = tokenizer.pretrained(TEXTS, truncation=True, max_length=length)["input_ids"]
        assert tokenizer.encode(TEXTS, max_length=length) == expected


def test_no_thread_truncates_or_pads_anothers_text(tokenizers):
    tokenizer, text = tokenizers["smollm"], "hello red green blue " * 60
    whole, over = tokenizer.encode([text]), threading.Event()

    def disturb(call):
        while not over.is_set():
            call()

    calls = [
        lambda: tokenizer.encode([text], max_length=4),
        lambda: tokenizer.pretrained(text, truncation=True, max_length=4),
        lambda: tokenizer.pretrained(text, padding="max_length", max_length=300),
    ]
    with ThreadPoolExecutor(len(calls)) as pool:
        others = [pool.submit(disturb, call) for call in calls]
        try:
            results = [tokenizer.encode([text]) for _ in range(100)]
        finally:
            over.set()
    assert all(each == whole for each in results)
    assert not any(each.exception() for each in others)

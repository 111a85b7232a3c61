"""A text becomes the tokens that sentence-transformers would give the checkpoint's model."""

import json
import shutil

import pytest
from transformers import AutoTokenizer

from hotloop import ConfigError, InvalidRequestError, PoolingParams
from tests.engine.support import start
from tests.pooling.support import MINILM, run, save, unit, write_modules

TEMPLATE = (
    "{% for m in messages %}[CLS] {{ m.role }} "
    "{{ m.content if m.content is string else 'part ' + m.content[0].text }} [SEP] {% endfor %}"
    "{{ task }}{% if add_generation_prompt %} go{% endif %}"
)
PROMPTS = {"prompts": {"query": "ask ", "passage": "tell ", "other": "seek "}}
LONG = "one two three four five six seven eight nine ten"


def checkpoint(folder, head="", template=TEMPLATE, side="right", **files):
    tokenizer = AutoTokenizer.from_pretrained(MINILM, truncation_side=side)
    tokenizer.chat_template = template
    path, model = save(folder, "bert", head, vocab_size=len(tokenizer), num_labels=1)
    tokenizer.save_pretrained(path)
    write_modules(folder, {"pooling_mode": "mean"}, **files)
    return start(path, skip_tokenizer_init=False), model


def chatting(form="flat", **arguments):
    modalities = {"text": {"method": "forward"}, "message": {"method": "forward", "format": form}}
    return {"modality_config": modalities, "processing_kwargs": {"chat_template": arguments}}


def read(llm, call, *inputs, **params):
    (output,) = getattr(llm, call)(*inputs, pooling_params=PoolingParams(**params), use_tqdm=False)
    return llm.get_tokenizer().decode(output.prompt_token_ids)


def test_an_embedding_model_scores_with_the_prompt_of_each_side(tmp_path):
    llm, model = checkpoint(tmp_path, config_sentence_transformers=PROMPTS)
    with llm:
        encode = llm.get_tokenizer().encode
        query, document = (unit(run(model, encode(x)).mean(0)) for x in ("ask cat", "tell dog"))
        (output,) = llm.score("cat", "dog", use_tqdm=False)
        assert output.outputs.score == pytest.approx(query @ document, abs=1e-5)
        named = read(llm, "score", "cat", "dog", prompt_name="other")
        assert named == "[CLS] seek cat [SEP] [CLS] tell dog [SEP]"


def test_a_cross_encoders_prompt_goes_before_the_query_alone(tmp_path):
    prompts = PROMPTS | {"default_prompt_name": "query"}
    llm, _ = checkpoint(tmp_path, "SequenceClassification", config_sentence_transformers=prompts)
    with llm:
        assert read(llm, "score", "cat", "dog") == "[CLS] ask cat [SEP] dog [SEP]"


def test_a_tokenizer_that_cuts_on_the_left_keeps_the_end(tmp_path):
    llm, _ = checkpoint(tmp_path, side="left")
    with llm:
        assert read(llm, "embed", LONG, truncate_prompt_tokens=4) == "[CLS] nine ten [SEP]"


def test_a_model_that_reads_messages_gets_its_chat_template_also_once_saved(tmp_path):
    files = {"sentence_bert_config": chatting(add_generation_prompt=True)}
    llm, _ = checkpoint(tmp_path, config_sentence_transformers=PROMPTS, **files)
    with llm:
        assert read(llm, "embed", "cat") == "[CLS] user cat [SEP] go"
        assert read(llm, "embed", LONG, truncate_prompt_tokens=6) == "[CLS] user one two [SEP] go"
        assert read(llm, "score", "cat", "dog") == (
            "[CLS] system ask [SEP] [CLS] user cat [SEP] query go "
            "[CLS] system tell [SEP] [CLS] user dog [SEP] document go"
        )
        assert read(llm, "embed", llm.get_tokenizer().encode("cat")) == "[CLS] cat [SEP]"
        (bare,) = llm.embed("cat", tokenization_kwargs={"add_special_tokens": False})
        assert llm.get_tokenizer().decode(bare.prompt_token_ids) == "cat"
        llm.save_sharded_state(tmp_path / "saved")
    with start(tmp_path / "saved", skip_tokenizer_init=False, tokenizer=str(tmp_path)) as llm:
        assert read(llm, "embed", "cat") == "[CLS] user cat [SEP] go"


def test_a_pair_goes_into_the_template_as_query_and_document(tmp_path):
    files = {"sentence_bert_config": chatting("structured")}
    llm, _ = checkpoint(tmp_path, "SequenceClassification", **files)
    with llm:
        expected = "[CLS] query part cat [SEP] [CLS] document part dog [SEP]"
        assert read(llm, "score", "cat", "dog") == expected
        results = llm.score("cat", ["", [7, 8], "dog"], use_tqdm=False, on_error="return")
        assert ["needs some text" in str(each.error) for each in results] == [True, True, False]


@pytest.mark.parametrize(
    ("template", "complaint"),
    [("{{ messages[0].content }}", "skips the role"), ("{{ raise_exception('no') }}", "failed")],
)
def test_a_template_that_cannot_take_a_pair_is_an_error(tmp_path, template, complaint):
    llm, _ = checkpoint(
        tmp_path, "SequenceClassification", template, sentence_bert_config=chatting()
    )
    with llm, pytest.raises(InvalidRequestError, match=complaint):
        read(llm, "score", "cat", "dog")


@pytest.mark.parametrize(
    ("settings", "complaint"),
    [
        ({"processing_kwargs": {"text": {"add_special_tokens": False}}}, "add_special_tokens"),
        ({"tokenizer_args": {"do_lower_case": False}}, "do_lower_case=False in tokenizer_args"),
        ({"config_kwargs": {"num_hidden_layers": 1}}, "num_hidden_layers"),
        ({"model_args": 3}, "must be an object"),
        ({"query_length": 32}, "query_length"),
        ({"transformer_task": "fill-mask"}, "transformer_task"),
        ({"modality_config": {"text": {"method_output_name": "pooler_output"}}}, "pooler_output"),
        (chatting() | {"do_lower_case": True}, "do_lower_case"),
    ],
)
def test_settings_that_would_change_the_input_in_vain_are_refused(
    bert, tmp_path, settings, complaint
):
    folder = shutil.copytree(bert[0], tmp_path / "model")
    (folder / "sentence_bert_config.json").write_text(json.dumps(settings))
    with pytest.raises(ConfigError, match=complaint):
        start(folder)


def test_an_older_file_name_and_a_limit_among_the_arguments_are_followed(bert, tmp_path):
    folder = shutil.copytree(bert[0], tmp_path / "model")
    arguments = {"model_max_length": 20, "padding_side": "left"}
    idle = {"model_args": {"cache_dir": "x"}, "processor_kwargs": {"model_max_length": 10**30}}
    settings = json.dumps({"tokenizer_args": arguments} | idle)
    (folder / "sentence_roberta_config.json").write_text(settings)
    with start(folder) as llm:
        assert llm.config.max_model_len == 20

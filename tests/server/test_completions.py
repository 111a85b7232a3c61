"""Text completions and the small routes, compared with transformers."""

import itertools

import pytest
import torch
from transformers import AutoTokenizer

import hotloop
from tests.server.support import COMPLETIONS, error_of
from tests.support.checkpoints import tiny_model

PROMPTS = [[1, 270, 45, 280, 9], [1, 100, 200]]


@pytest.fixture(scope="module")
def reference():
    """The logprobs of the token after each of these."""
    model = tiny_model()
    return torch.no_grad()(lambda ids: model(torch.tensor([ids])).logits[0].log_softmax(-1))


def greedy_after(reference, prompt, count):
    ids = list(prompt)
    for _ in range(count):
        ids.append(int(reference(ids)[-1].argmax()))
    return ids[len(prompt) :]


def complete(server, prompt, extra=(), **options):
    extra_body = {"return_token_ids": True, "ignore_eos": True, **dict(extra)}
    return server.sdk.completions.create(
        model="tiny", prompt=prompt, extra_body=extra_body, **options
    )


def test_choices_are_numbered_by_prompt_and_then_by_sample(server, reference):
    expected = [greedy_after(reference, prompt, 6) for prompt in PROMPTS for _ in range(2)]
    reply = complete(server, PROMPTS, n=2, max_tokens=6, temperature=0)
    assert [(c.index, c.token_ids) for c in reply.choices] == list(enumerate(expected))
    assert (reply.usage.prompt_tokens, reply.usage.completion_tokens) == (8, 24)
    streamed, texts = [[] for _ in expected], [""] * 4
    for chunk in complete(server, PROMPTS, n=2, max_tokens=6, temperature=0, stream=True):
        (choice,) = chunk.choices
        streamed[choice.index] += choice.token_ids
        texts[choice.index] += choice.text
    assert streamed == expected
    assert texts == [choice.text for choice in reply.choices]


def test_omitted_fields_take_the_checkpoints_defaults(server, reference):
    def sample(**extra):
        return complete(server, PROMPTS[0], extra).choices[0].token_ids

    greedy = greedy_after(reference, PROMPTS[0], 16)
    assert sample(seed=1) == sample(seed=2, top_k=None) == greedy
    assert sample(seed=1, top_k=0) == sample(seed=1, top_k=0) != greedy


def test_vllms_sampling_fields_reach_the_engine(server):
    def sample(**body):
        return server.ok(COMPLETIONS, prompt="hello", return_token_ids=True, **body)["choices"][0]

    ending = {"logit_bias": {"2": 100}, "max_tokens": 6}
    assert sample(**ending)["token_ids"] == [2]
    assert len(sample(**ending, min_tokens=3)["token_ids"]) == 4
    assert sample(**ending, ignore_eos=True)["token_ids"] == [2] * 6
    assert sample(**ending, ignore_eos=True, skip_special_tokens=False)["text"] == "</s>" * 6
    assert sample(allowed_token_ids=[77], stop_token_ids=[77])["stop_reason"] == 77
    assert len(sample(truncate_prompt_tokens=1)["prompt_token_ids"]) == 1
    assert 1 not in sample(add_special_tokens=False)["prompt_token_ids"]


def test_echo_scores_token_ids_as_lm_eval_asks(server, reference):
    reply = complete(server, PROMPTS, temperature=0, max_tokens=1, logprobs=1, seed=1234, echo=True)
    for prompt, choice in zip(PROMPTS, reply.choices, strict=True):
        table, got = reference(prompt), choice.logprobs
        ids = [*prompt[1:], int(table[-1].argmax())]
        assert (got.token_logprobs[0], got.top_logprobs[0]) == (None, None)
        expected = [float(row[token]) for row, token in zip(table, ids, strict=True)]
        assert got.token_logprobs[1:] == pytest.approx(expected, abs=1e-4)
        best = [max(top.values()) for top in got.top_logprobs[1:]]
        assert best == pytest.approx(table.max(-1).values.tolist(), abs=1e-4)
        assert len(got.tokens) == len(got.text_offset) == len(prompt) + 1


def test_echo_alone_generates_nothing(server):
    reply = complete(server, "red green", max_tokens=0, echo=True, logprobs=0)
    (choice,) = reply.choices
    assert (choice.text, choice.token_ids, reply.usage.completion_tokens) == ("red green", [], 0)
    assert choice.logprobs.tokens == ["<s>", " red", " green"]
    assert choice.logprobs.text_offset == [0, 0, 3]


@pytest.mark.parametrize("stream", [False, True])
def test_every_sample_echoes_once_with_offsets_into_its_text(reciting, stream):
    options = {"n": 2, "echo": True, "logprobs": 2, "temperature": 0, "stream": stream}
    reply = reciting.sdk.completions.create(model="reciter", prompt="Colours:", **options)
    choices = [chunk.choices[0] for chunk in reply] if stream else reply.choices
    for index in range(2):
        own = [choice for choice in choices if choice.index == index]
        *tokens, _ = (token for choice in own for token in choice.logprobs.tokens)
        assert "".join(c.text for c in own) == "".join(tokens) == "Colours:red green blue"
        offsets = [offset for choice in own for offset in choice.logprobs.text_offset]
        assert offsets == [0, *itertools.accumulate(map(len, tokens))]


@pytest.mark.parametrize(
    ("prompt", "keep", "offsets"),
    [("😀 hello big world", 4, [0, 1, 7, 11]), ("a\x04b c d", None, [0, 2, 3, 5])],
)
def test_echoed_offsets_pass_over_what_no_token_spells(reciting, prompt, keep, offsets):
    body = {"echo": True, "logprobs": 0, "max_tokens": 1, "truncate_prompt_tokens": keep}
    (choice,) = reciting.ok(COMPLETIONS, prompt=prompt, **body)["choices"]
    assert choice["logprobs"]["text_offset"][:4] == offsets


def test_prompt_logprobs_and_tokens_as_ids_take_vllms_form(server, reference):
    prompt = PROMPTS[1]
    body = {"prompt_logprobs": 0, "logprobs": 0, "return_tokens_as_token_ids": True}
    (choice,) = server.ok(COMPLETIONS, prompt=prompt, max_tokens=1, **body)["choices"]
    nothing, second, _ = choice["prompt_logprobs"]
    assert nothing is None
    assert second["100"]["logprob"] == pytest.approx(float(reference(prompt)[0, 100]), abs=1e-4)
    assert choice["logprobs"]["tokens"] == [f"token_id:{greedy_after(reference, prompt, 1)[0]}"]


def test_tokenize_and_detokenize_match_transformers(server, chat_model):
    tokenizer, text = AutoTokenizer.from_pretrained(chat_model), "red 🦩 green"
    ids = tokenizer.encode(text)
    assert server.ok("/tokenize", prompt=text, return_token_strs=True) == {
        "count": len(ids),
        "max_model_len": 32768,
        "tokens": ids,
        "token_strs": tokenizer.convert_ids_to_tokens(ids),
    }
    assert server.ok("/tokenize", prompt=text, add_special_tokens=False)["tokens"] == ids[1:]
    assert server.ok("/detokenize", tokens=ids[1:]) == {"prompt": text}


def test_the_model_has_each_of_its_names_and_no_other(server):
    cards = server.sdk.models.list().data
    assert [(c.id, c.max_model_len) for c in cards] == [("tiny", 32768), ("org/alias", 32768)]
    assert server.sdk.models.retrieve("org/alias") == cards[1]
    assert server.http.get("/v1/models/").json() == server.http.get("/v1/models").json()
    assert server.ok(COMPLETIONS, model="org/alias", prompt="a")["model"] == "org/alias"
    error = error_of(server.post(COMPLETIONS, model="other", prompt="a"), 404)
    assert (error["param"], error["code"]) == ("model", "model_not_found")
    assert server.http.get("/version").json() == {"version": hotloop.__version__}


def test_a_choice_always_has_a_stop_reason(server):
    assert server.sdk.completions.create(model="tiny", prompt="a").choices[0].stop_reason is None


def test_numbers_may_be_spelled_as_vllm_allows(server):
    def reply(**body):
        return server.ok(COMPLETIONS, prompt=["7", "null"], stop="null", seed=1, **body)["choices"]

    loose = reply(max_tokens=3.0, top_k="40", temperature="0.5")
    assert loose == reply(max_tokens=3, top_k=40, temperature=0.5)

"""Every sampling option, against transformers' logits processors and plain arithmetic."""

from collections import Counter

import pytest
import torch
import transformers as hf
from scipy import stats

from hotloop import SamplingParams
from tests.client.support import sentencepiece_tokenizer
from tests.engine.support import assert_logprobs, generate, logits_of, random_ids, start
from tests.support.checkpoints import EOS, VOCAB, save_tiny, tiny_model

PROMPT = random_ids(30)
OPTIONS = [
    {},
    {"temperature": 0.6},
    {"temperature": 0, "repetition_penalty": 1.4, "top_k": 3},
    {"top_k": 5},
    {"top_k": -1},
    {"top_k": 10**6},
    {"top_p": 0.6},
    {"top_p": 1e-9},
    {"top_p": 0.99, "temperature": 5.0},
    {"min_p": 0.2, "temperature": 1.5},
    {"min_p": 1.0},
    {"repetition_penalty": 0.5},
    {"frequency_penalty": -1.5},
    {"presence_penalty": -2.0, "frequency_penalty": 0.3, "temperature": 0.3},
    {"logit_bias": {0: 4.0, PROMPT[3]: 3.5, VOCAB - 1: -100.0}},
    {"allowed_token_ids": [0, 31, 32, 63, VOCAB - 1]},
    {"min_tokens": 6, "stop_token_ids": [7], "logit_bias": {7: 9.0, EOS: 9.0}},
    {
        "logit_bias": {PROMPT[0]: 3.0, 9: 2.0, 1: 50.0},
        "allowed_token_ids": [PROMPT[0], *range(5, 200)],
        "repetition_penalty": 1.3,
        "frequency_penalty": 0.4,
        "presence_penalty": 0.7,
        "temperature": 1.7,
        "min_p": 0.08,
        "top_k": 25,
        "top_p": 0.8,
    },
]


def distribution(logits, prompt, generated, params, mode="processed_logprobs"):
    """Logprobs after bias and masks, penalties, temperature, min_p, top_k and top_p."""
    if mode == "raw_logprobs":
        return logits.log_softmax(0)
    x, ids = logits.double()[None], torch.tensor([prompt + generated])
    for token, bias in (params.logit_bias or {}).items():
        x[0, token] += bias
    if params.allowed_token_ids:
        x[0, list(set(range(VOCAB)) - set(params.allowed_token_ids))] = -torch.inf
    if len(generated) < params.min_tokens:
        x[0, [EOS, *params.stop_token_ids]] = -torch.inf
    x = hf.RepetitionPenaltyLogitsProcessor(params.repetition_penalty)(ids, x)
    for token, count in Counter(generated).items():
        x[0, token] -= params.frequency_penalty * count + params.presence_penalty
    if params.temperature:
        x = hf.TemperatureLogitsWarper(params.temperature)(ids, x)
    if params.temperature and mode == "processed_logprobs":
        x = hf.MinPLogitsWarper(params.min_p)(ids, x)
        x = hf.TopKLogitsWarper(params.top_k)(ids, x) if params.top_k > 0 else x
        x = hf.TopPLogitsWarper(params.top_p)(ids, x)
    return x[0].log_softmax(0)


def p_value(tokens, probabilities):
    """Pearson's test, with the rare tokens in one class. An impossible token fails at once."""
    counts = torch.bincount(torch.tensor(tokens), minlength=len(probabilities)).double()
    assert not counts[probabilities == 0].any()
    expected = probabilities.double() / probabilities.double().sum() * len(tokens)
    classes = [
        torch.cat((c[expected >= 5], c[expected < 5].sum()[None])) for c in (counts, expected)
    ]
    return stats.chisquare(*(c[classes[1] > 0] for c in classes)).pvalue


@pytest.mark.parametrize("mode", ["raw_logprobs", "tempered_logprobs", "processed_logprobs"])
def test_each_option_shapes_the_distribution_as_in_transformers(mode, tiny_llama, reference):
    """All run in one batch with few rows, so none may disturb a neighbour or a row's next user."""
    batch = [SamplingParams(seed=i, logprobs=-1, **each) for i, each in enumerate(OPTIONS)]
    with start(tiny_llama, logprobs_mode=mode, max_logprobs=-1, max_num_seqs=5) as llm:
        outputs = llm.generate([PROMPT] * len(batch), batch, use_tqdm=False)
    for params, output in zip(batch, outputs, strict=True):
        (sample,) = output.outputs
        tokens = sample.token_ids
        rows = list(enumerate(logits_of(reference, PROMPT + tokens[:-1])[len(PROMPT) - 1 :]))
        expected = [distribution(row, PROMPT, tokens[:i], params, mode) for i, row in rows]
        assert_logprobs(sample.logprobs, tokens, expected, VOCAB)
        total = sum(float(row[token]) for row, token in zip(expected, tokens, strict=True))
        assert sample.cumulative_logprob == pytest.approx(total, abs=1e-3)
        for i, row in rows:
            final = distribution(row, PROMPT, tokens[:i], params)
            assert (
                final[tokens[i]].isfinite() if params.temperature else final.argmax() == tokens[i]
            )


@pytest.mark.parametrize("top", [0, 2])
def test_the_sampled_token_is_reported_with_its_rank_beside_the_likeliest(top, llm, reference):
    (sample,) = generate(llm, [PROMPT], 20, temperature=3.0, seed=0, logprobs=top)[0].outputs
    expected = logits_of(reference, PROMPT + sample.token_ids[:-1])[-20:].log_softmax(1)
    assert_logprobs(sample.logprobs, sample.token_ids, expected, top)
    for position, row in zip(sample.logprobs, expected, strict=True):
        order = row.argsort(descending=True).tolist()
        assert {t: e.rank for t, e in position.items()} == {t: order.index(t) + 1 for t in position}
    assert any(len(position) == top + 1 for position in sample.logprobs)


def test_prompt_logprobs_are_raw_in_every_mode(tiny_llama, reference):
    with start(tiny_llama, logprobs_mode="processed_logprobs") as llm:
        (output,) = generate(llm, [PROMPT], prompt_logprobs=2, **OPTIONS[-1])
    expected = logits_of(reference, PROMPT[:-1]).log_softmax(1)
    assert_logprobs(output.prompt_logprobs[1:], PROMPT[1:], expected, 2)


def test_a_request_ends_at_eos_or_a_stop_token_but_not_before_min_tokens(llm):
    def ending(favourite, **options):
        options = {"ignore_eos": False, "logit_bias": {favourite: 100.0}} | options
        (sample,) = generate(llm, [PROMPT], 6, **options)[0].outputs
        return len(sample.token_ids), sample.finish_reason, sample.stop_reason

    assert ending(EOS) == (1, "stop", None)
    assert ending(EOS, min_tokens=3) == (4, "stop", None)
    assert ending(EOS, min_tokens=6) == (6, "length", None)
    assert ending(EOS, ignore_eos=True) == (6, "length", None)
    assert ending(9, stop_token_ids=[9], ignore_eos=True, min_tokens=2) == (3, "stop", 9)
    (output,) = generate(llm, [PROMPT], 4, ignore_eos=True, min_tokens=2, logit_bias={EOS: 100.0})
    assert [token == EOS for token in output.outputs[0].token_ids] == [False, False, True, True]


def test_bad_words_are_banned_as_transformers_bans_them(tmp_path):
    tokenizer = sentencepiece_tokenizer()
    tokenizer.save_pretrained(tmp_path)
    red, green, blue = allowed = tokenizer.convert_tokens_to_ids(["▁red", "▁green", "▁blue"])
    ban = hf.NoBadWordsLogitsProcessor([[red, green], [blue, blue, red]])
    arguments = {"skip_tokenizer_init": False, "logprobs_mode": "processed_logprobs"}
    options = {"allowed_token_ids": allowed, "bad_words": ["red green", "blue blue red"]}
    with start(save_tiny(tmp_path), **arguments) as llm:
        (output,) = generate(llm, [PROMPT], 99, temperature=9.0, seed=0, logprobs=3, **options)
    (sample,) = output.outputs
    banned = Counter()
    for i, position in enumerate(sample.logprobs):
        scores = ban(torch.tensor([PROMPT + sample.token_ids[:i]]), torch.zeros(1, VOCAB))[0]
        possible = {token for token, entry in position.items() if entry.logprob > -torch.inf}
        assert possible == {token for token in allowed if scores[token] == 0}
        banned.update(set(allowed) - possible)
    assert set(banned) == {green, red}


@pytest.mark.parametrize("options", [{}, {"temperature": 0.6}, {"top_p": 0.6}, OPTIONS[-1]])
def test_frequencies_across_seeds_follow_the_exact_distribution(options, llm, reference):
    batch = [SamplingParams(seed=seed, max_tokens=1, **options) for seed in range(4000)]
    outputs = llm.generate([PROMPT[:2]] * len(batch), batch, use_tqdm=False)
    tokens = [output.outputs[0].token_ids[0] for output in outputs]
    exact = distribution(logits_of(reference, PROMPT[:2])[-1], PROMPT[:2], [], batch[0])
    assert p_value(tokens, exact.exp()) > 1e-3
    assert p_value(tokens, (exact / 1.3).exp()) < 1e-3, "the test would miss a wrong temperature"


def test_draws_are_independent_across_positions_and_samples(tmp_path):
    model = tiny_model()
    model.lm_head.weight.data.zero_()
    model.save_pretrained(tmp_path)
    exact = torch.tensor([0.4, 0.3, 0.2, 0.1])
    options = {"allowed_token_ids": range(4), "logit_bias": dict(enumerate(exact.log().tolist()))}
    with start(str(tmp_path)) as llm:
        (output,) = generate(llm, [[1]], 400, temperature=1.0, seed=0, n=16, **options)
    draws = torch.tensor([sample.token_ids for sample in output.outputs])
    for first, second in ((draws[:, ::2], draws[:, 1::2]), (draws[::2], draws[1::2])):
        pairs = (4 * first + second).flatten().tolist()
        assert p_value(pairs, exact.outer(exact).flatten()) > 1e-3

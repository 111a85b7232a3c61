"""Regexes, choices and grammars, alone and together with the other sampling options."""

import asyncio
import json
import re
import shutil
from pathlib import Path

import pytest
import regex
import torch
from tokenizers import Tokenizer

from hotloop import (
    LLM,
    AsyncLLM,
    EngineArgs,
    InvalidRequestError,
    RequestFailedError,
    SamplingParams,
)
from hotloop import StructuredOutputsParams as Structure
from hotloop.client.grammar import as_lark
from tests.client.support import collect, run, sentencepiece_tokenizer
from tests.engine.support import assert_logprobs, load_reference, logits_of, start
from tests.support.checkpoints import SMOLLM
from tests.support.structured import CALL, END, OTHER_END, held_to

PATTERN = r"(abc|[0-9]{2,3} ){2,4}x?"


def complete(llm, structure, **params):
    (result,) = llm.generate("a", held_to(structure, **params), use_tqdm=False)
    return result.outputs


def ids(llm, tokens):
    return llm.get_tokenizer().convert_tokens_to_ids(list(tokens))


def continuations(llm, text):
    """The tokens that may follow `text` under PATTERN, by the regex package's partial matching."""
    tokenizer = llm.get_tokenizer()
    plain = range(END + 1, len(tokenizer))
    found = [
        t for t in plain if regex.fullmatch(PATTERN, text + tokenizer.decode([t]), partial=True)
    ]
    return found + [OTHER_END, END] * bool(re.fullmatch(PATTERN, text))


@pytest.mark.parametrize(
    ("mode", "async_scheduling"), [("raw_logprobs", True), ("processed_logprobs", False)]
)
def test_masks_are_exact_and_raw_logprobs_precede_them(tiny_writer, mode, async_scheduling):
    reference = load_reference(tiny_writer)
    options = {"logprobs_mode": mode, "async_scheduling": async_scheduling, "max_logprobs": -1}
    with LLM(tiny_writer, device="cpu", multiprocess=False, **options) as llm:
        outputs = complete(llm, {"regex": PATTERN}, n=6, logprobs=-1)
        for output in outputs:
            assert re.fullmatch(PATTERN, output.text)
            tokens = output.token_ids
            logits = logits_of(reference, ids(llm, "a") + tokens[:-1])
            for position, row in enumerate(logits if mode != "raw_logprobs" else ()):
                mask = torch.full_like(row, -torch.inf)
                mask[continuations(llm, llm.get_tokenizer().decode(tokens[:position]))] = 0
                row += mask
            assert_logprobs(output.logprobs, tokens, logits.log_softmax(1), logits.shape[1])


def test_scheduling_preemption_and_neighbours_change_no_output(llm, tiny_writer):
    structures = [{"regex": "[a-z]{30,50}"}, {"json": {"type": "array"}}, {"choice": ["a", "bc"]}]
    params = [held_to(structures[i % 3], seed=i, n=2, max_tokens=60) for i in range(9)]
    params += [SamplingParams(seed=i, max_tokens=40) for i in range(6)]
    prompts = [f"{i} " * (1 + i) for i in range(len(params))]

    def tokens(results):
        return [[output.token_ids for output in result.outputs] for result in results]

    alone = [llm.generate(*pair, use_tqdm=False)[0] for pair in zip(prompts, params, strict=True)]
    cramped = {"num_gpu_blocks_override": 12, "max_num_seqs": 5, "max_num_batched_tokens": 24}
    for on in (True, False):
        with LLM(
            tiny_writer, device="cpu", multiprocess=False, async_scheduling=on, **cramped
        ) as e:
            assert tokens(e.generate(prompts, params, use_tqdm=False)) == tokens(alone)
            assert e.get_stats().preemptions


def test_every_choice_is_reachable_and_literal(llm):
    choices = ["", "a", "ab", "a.*/\\\n", "é😀", "<|call|>"]
    outputs = complete(llm, {"choice": choices}, n=100, temperature=10)
    assert {output.text for output in outputs} == set(choices)
    many = [f"item {i}" for i in range(5000)]
    assert complete(llm, {"choice": many})[0].text in many


@pytest.mark.parametrize(
    "grammar",
    [
        '?start: sum\nsum: "(" sum "+" sum ")" | DIGIT // a comment\n%import common.DIGIT',
        '# a comment\nroot ::= "(" root "+" root ")" | digit\ndigit ::= [0-9]',
    ],
)
def test_lark_and_gbnf_describe_nesting(llm, grammar):
    texts = [o.text for o in complete(llm, {"grammar": grammar}, n=40) if o.finish_reason == "stop"]
    assert any("(" in text for text in texts)
    for text in texts:
        while (reduced := re.sub(r"\(\d\+\d\)", "0", text)) != text:
            text = reduced
        assert re.fullmatch(r"\d", text)


def test_rules_embed_in_a_larger_grammar_with_special_tokens(llm):
    inner = as_lark(Structure(grammar='start: body\nbody: "x" | "y"'), "head")
    inner += as_lark(Structure(json={"const": [1]}, disable_any_whitespace=True), "body")
    grammar = f"start: <|call|> head body <|other_end|>\n{inner}"
    for output in complete(llm, {"grammar": grammar}, n=4):
        assert (output.token_ids[0], output.token_ids[-1]) == (CALL, OTHER_END)
        assert output.finish_reason == "stop" and output.text in ("x[1]", "y[1]")


def test_only_complete_output_is_ended_by_a_stop_token(llm):
    (b,) = ids(llm, "b")
    eager = {END: 50.0, OTHER_END: 50.0, b: 100.0}
    (output,) = complete(llm, {"regex": "[a-c]{5,}"}, stop_token_ids=[b], logit_bias=eager)
    assert re.fullmatch("[a-c]{5,7}", output.text) and output.stop_reason == b
    (output,) = complete(llm, {"grammar": 'start: <[*]> "z"'}, logit_bias={END: 100.0})
    assert output.text.endswith("z")


@pytest.mark.parametrize("end", [END, OTHER_END])
def test_any_end_of_sequence_token_ends_it_once_min_tokens_allows(llm, end):
    (output,) = complete(llm, {"regex": "z+"}, min_tokens=6, logit_bias={end: 100.0})
    assert (output.text, output.token_ids[-1]) == ("z" * 6, end)


def test_ignore_eos_goes_on_for_as_long_as_the_grammar_can(llm):
    options = {"ignore_eos": True, "logit_bias": {END: 100.0}, "max_tokens": 20}
    for pattern, length, reason in (("z{1,9}", 9, "stop"), ("z+", 20, "length")):
        (output,) = complete(llm, {"regex": pattern}, **options)
        assert (output.text, output.finish_reason) == ("z" * length, reason)


def test_a_grammar_combines_with_allowed_tokens_and_bad_words(llm):
    options = {"allowed_token_ids": ids(llm, "abc789x"), "bad_words": ["8"], "n": 8}
    for output in complete(llm, {"regex": "abc[0-9]{4}"}, **options):
        assert re.fullmatch("abc[79]{4}", output.text) and len(output.token_ids) == 8


def test_a_request_that_cannot_go_on_fails_alone(llm):
    params = [
        held_to({"regex": "ab"}, allowed_token_ids=ids(llm, "a")),
        held_to({"regex": "ab"}, min_tokens=9),
        held_to({"grammar": 'start: "z" loop\nloop: loop'}),
        held_to({"grammar": "start: <|unknown|>"}),
        held_to({"regex": "ab"}),
    ]
    *failed, good = llm.generate(["a"] * 5, params, use_tqdm=False, on_error="return")
    assert [type(r.error) for r in failed] == [RequestFailedError] * 3 + [InvalidRequestError]
    causes = ["allowed_token_ids", "min_tokens", "no text satisfies", "<|unknown|>"]
    assert all(cause in str(r.error) for cause, r in zip(causes, failed, strict=True))
    assert good.outputs[0].text == "ab"


@pytest.mark.parametrize(
    ("named", "structure"),
    [
        ("regex.*unclosed group", {"regex": "("}),
        ("lone backslash", {"regex": "a\\"}),
        ("missing", {"grammar": "start: missing"}),
        ("GBNF.*missing", {"grammar": "root ::= missing"}),
        ("temperature", {"grammar": "start: a\na[temperature=0.5]: /a+/"}),
        ("parametric", {"grammar": 'start: p::0x0\np::_: "a" %if bit_clear(0)'}),
        ("whitespace_pattern", {"json_object": True, "whitespace_pattern": "[*]"}),
        (
            "too deeply",
            {"grammar": "start: r0\n" + "\n".join(f"r{i}: r{i + 1}" for i in range(9000))},
        ),
    ],
)
def test_a_bad_grammar_is_refused_when_it_is_added(llm, named, structure):
    with pytest.raises(InvalidRequestError, match=f"^structured_outputs: .*{named}"):
        llm.llm_engine.add_request("bad", "a", held_to(structure))


def test_an_abort_reaches_a_stream_whose_grammar_is_being_checked(tiny_writer):
    async def abort_one(engine):
        params = held_to({"regex": "z{9}"})
        streams = [asyncio.create_task(collect(engine.generate("a", params, id_))) for id_ in "xy"]
        await asyncio.sleep(0)
        await engine.abort("x")
        return [(await stream)[-1].outputs[0].finish_reason for stream in streams]

    with AsyncLLM(EngineArgs(tiny_writer, device="cpu", multiprocess=False)) as engine:
        assert run(abort_one(engine)) == ["abort", "stop"]


def test_it_needs_a_tokenizer(tiny_writer):
    refusal = pytest.raises(InvalidRequestError, match=r"structured_outputs.*skip_tokenizer_init")
    with start(tiny_writer) as llm, refusal:
        llm.generate({"prompt_token_ids": [5]}, held_to({"regex": "a"}))


def test_a_tokenizer_in_an_older_format_works(tiny_writer, tmp_path):
    Tokenizer.from_file(str(Path(tiny_writer, "tokenizer.json"))).model.save(str(tmp_path))
    settings = {"tokenizer_class": "GPT2Tokenizer", "eos_token": "<|end|>"}
    (tmp_path / "tokenizer_config.json").write_text(json.dumps(settings))
    shutil.copy(Path(tiny_writer, "config.json"), tmp_path)
    with LLM(tiny_writer, tokenizer=str(tmp_path), device="cpu", multiprocess=False) as llm:
        assert complete(llm, {"regex": "abc é"})[0].text == "abc é"


def test_spaces_and_bytes_are_spelled_right_with_sentencepiece(tiny_writer, tmp_path):
    sentencepiece_tokenizer().save_pretrained(tmp_path)
    with LLM(tiny_writer, tokenizer=str(tmp_path), device="cpu", multiprocess=False) as llm:
        outputs = complete(llm, {"regex": " red (blue|😀)"}, n=30, temperature=5)
    assert {output.text for output in outputs} == {" red blue", " red 😀"}


@pytest.mark.slow
def test_a_real_model_answers_within_the_structure():
    person = {
        "type": "object",
        "properties": {"name": {"type": "string"}, "age": {"type": "integer"}},
        "required": ["name", "age"],
        "additionalProperties": False,
    }
    asked = {
        "Describe in JSON: Alice is 31 years old.": {"json": person},
        "What is the capital of France? Answer in one word.": {"choice": ["Rome", "Paris"]},
    }
    with LLM(SMOLLM, device="cpu") as llm:
        chats = [[{"role": "user", "content": question}] for question in asked]
        params = [held_to(structure, temperature=0) for structure in asked.values()]
        record, capital = (r.outputs[0].text for r in llm.chat(chats, params, use_tqdm=False))
    assert (json.loads(record), capital) == ({"name": "Alice", "age": 31}, "Paris")


def test_a_prompt_that_ends_inside_a_character_adds_nothing_to_the_output(llm):
    prompt = {"prompt_token_ids": llm.get_tokenizer().encode("🦩")[:2]}
    (result,) = llm.generate(prompt, held_to({"choice": ["yes"]}), use_tqdm=False)
    assert result.outputs[0].text == "yes"

"""`LLM`, against a core in its own process."""

import json
import shutil
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import pytest
import torch
from transformers import AutoModelForCausalLM, AutoTokenizer

from hotloop import (
    LLM,
    ConfigError,
    EngineArgs,
    InvalidRequestError,
    RequestFailedError,
    SamplingParams,
)
from tests.client.support import assert_at_rest, assert_idle, core_of, greedy, supervisor_of
from tests.support.checkpoints import EOS, VOCAB

HELLO = [{"role": "user", "content": "hello"}]


@pytest.fixture(scope="module")
def llm(tiny_chat):
    with LLM(tiny_chat, device="cpu") as llm:
        yield llm
        assert_idle(llm.get_stats(), llm.config)


@pytest.fixture(scope="module")
def reference(tiny_chat):
    return AutoModelForCausalLM.from_pretrained(tiny_chat), AutoTokenizer.from_pretrained(tiny_chat)


def tokens(outputs):
    return [sample.token_ids for output in outputs for sample in output.outputs]


def in_process(model, **args):
    return LLM(model, device="cpu", multiprocess=False, **args)


def test_a_batch_equals_transformers_in_order(llm, reference):
    model, tokenizer = reference
    prompts = ["hello", "red green blue red green blue", "a"]
    outputs = llm.generate(prompts, [greedy(12), greedy(3), greedy(7)])
    for prompt, count, output in zip(prompts, (12, 3, 7), outputs, strict=True):
        ids = tokenizer.encode(prompt)
        assert (output.prompt, output.prompt_token_ids, output.finished) == (prompt, ids, True)
        for _ in range(count):
            ids.append(int(model(torch.tensor([ids])).logits[0, -1].argmax()))
        (completion,) = output.outputs
        assert completion.token_ids == ids[-count:]
        assert (completion.finish_reason, completion.logprobs) == ("length", None)
        times = output.metrics
        assert times.arrival_time <= times.first_token_time <= times.finished_time <= time.time()


def test_every_form_of_prompt_gives_the_same_result(llm):
    ids = llm.get_tokenizer().encode("hello red")
    forms = ["hello red", {"prompt": "hello red"}, {"prompt_token_ids": ids}, ids, np.array(ids)]
    forms.append({"prompt_token_ids": torch.tensor(ids)})
    expected = tokens(llm.generate("hello red", greedy()))
    assert tokens(llm.generate(iter(forms), greedy())) == expected * len(forms)
    assert all(tokens(llm.generate(form, greedy())) == expected for form in forms)
    assert llm.generate([], greedy()) == []


def test_logprobs_are_laid_out_as_in_vllm(llm, reference):
    (output,) = llm.generate("hello red", greedy(4, n=2, logprobs=3, prompt_logprobs=2))
    completion = output.outputs[1]
    ids = output.prompt_token_ids + completion.token_ids
    expected = reference[0](torch.tensor([ids])).logits[0].log_softmax(-1).detach()
    assert output.prompt_logprobs[0] is None
    positions = output.prompt_logprobs[1:] + completion.logprobs
    assert len(positions) == len(ids) - 1
    for index, (token, entries) in enumerate(zip(ids[1:], positions, strict=True)):
        count = 2 if index + 1 < len(output.prompt_token_ids) else 3
        assert entries.keys() == {token, *expected[index].topk(count).indices.tolist()}
        for candidate, entry in entries.items():
            assert entry.logprob == pytest.approx(float(expected[index, candidate]), abs=1e-3)
            assert entry.rank == (expected[index] >= expected[index, candidate]).sum()
    chosen = [e[t].logprob for t, e in zip(completion.token_ids, completion.logprobs, strict=True)]
    assert completion.cumulative_logprob == pytest.approx(sum(chosen))
    assert llm.generate([5], greedy(1, prompt_logprobs=0))[0].prompt_logprobs == [None]


def test_samples_differ_repeat_with_their_seed_and_share_nothing_with_the_next_seed(llm):
    def sample(seed, n):
        return tokens(llm.generate("hello", SamplingParams(n=n, seed=seed, ignore_eos=True)))

    assert sample(1, 4) == sample(1, 4)
    assert sample(1, 4)[0] == sample(1, 1)[0]
    everything = sample(1, 4) + sample(2, 4) + sample(-1, 2) + sample(-1, 2) + sample(None, 2)
    assert len(set(map(tuple, everything))) == len(everything)


def test_the_engines_seed_repeats_a_run_and_no_seed_does_not(tiny_chat):
    def run(**args):
        with in_process(tiny_chat, **args) as llm:
            return tokens(llm.generate(["hello"] * 2, SamplingParams(ignore_eos=True)))

    first = run(seed=3)
    assert first[0] != first[1]
    assert first == run(seed=3)
    assert run() != run()


def test_a_completion_that_starts_with_a_space_keeps_it_with_sentencepiece(llm, reference):
    tokenizer = reference[1]
    words = tokenizer.convert_tokens_to_ids(["▁red", "▁green", "▁blue"])
    params = SamplingParams(allowed_token_ids=words, max_tokens=5)
    hello, bare = llm.generate(["hello", [tokenizer.bos_token_id]], params)
    assert hello.outputs[0].text.startswith(" ")
    for prompt, output in (("hello", hello), ("", bare)):
        ids = output.prompt_token_ids + output.outputs[0].token_ids
        assert prompt + output.outputs[0].text == tokenizer.decode(ids, skip_special_tokens=True)


def test_ids_from_padding_rows_can_be_sampled_and_fed_back(llm):
    padding = VOCAB - 1
    assert padding >= len(llm.get_tokenizer())
    (first,) = llm.generate("hello", greedy(3, allowed_token_ids=[padding], logprobs=2, stop="x"))
    assert (first.outputs[0].token_ids, first.outputs[0].text) == ([padding] * 3, "")
    prompt = first.prompt_token_ids + first.outputs[0].token_ids
    (second,) = llm.generate(prompt, greedy(3, prompt_logprobs=1))
    assert len(second.outputs[0].token_ids) == 3
    assert second.prompt_logprobs[-1][padding].decoded_token == ""


def test_special_tokens_and_detokenizing_can_be_switched(llm):
    def text(**options):
        return llm.generate("a", greedy(2, allowed_token_ids=[1], **options))[0].outputs[0].text

    assert text() == ""
    assert text(skip_special_tokens=False) == "<s><s>"
    assert text(skip_special_tokens=False, detokenize=False) == ""


def test_bad_words_are_banned_with_and_without_a_leading_space(reciter):
    with in_process(reciter) as llm:
        for word, kept in (("red", ""), ("blue", "red green")):
            params = SamplingParams(temperature=0, max_tokens=3, bad_words=[word])
            text = llm.generate("Colours:", params)[0].outputs[0].text
            assert text.startswith(kept)
            assert word not in text


def test_chat_takes_one_conversation_or_many(llm, reference):
    other = [{"role": "user", "content": "red"}]
    expected = [
        reference[1].apply_chat_template(each, add_generation_prompt=True)["input_ids"]
        for each in (HELLO, other)
    ]
    assert [out.prompt_token_ids for out in llm.chat([HELLO, other], greedy())] == expected
    (single,) = llm.chat(HELLO, greedy())
    assert (single.prompt, single.prompt_token_ids) == ("<s>user: hello\nassistant:", expected[0])


def test_a_bad_prompt_raises_before_anything_runs(llm):
    steps = llm.get_stats().steps
    with pytest.raises(InvalidRequestError, match="prompt 2 of 3"):
        llm.generate(["hello", "red", [VOCAB]], greedy())
    assert llm.get_stats().steps == steps


def test_on_error_return_puts_each_error_in_its_row_and_runs_the_rest(llm):
    masked = SamplingParams(allowed_token_ids=[EOS], min_tokens=2, n=2)
    changed = greedy()
    changed.top_p = 7
    prompts = ["hello", "", "\ud800", {"promt": "a"}, 5, "red", "red", "hello"]
    params = [greedy()] * 5 + [changed, masked, greedy()]
    outputs = llm.generate(prompts, params, on_error="return")
    assert tokens([outputs[0], outputs[-1]]) == tokens(llm.generate("hello", greedy())) * 2
    assert [output.error.field for output in outputs[1:6]] == ["prompt"] * 4 + ["top_p"]
    assert isinstance(outputs[6].error, RequestFailedError)
    assert all(out.finished and out.outputs[0].finish_reason == "error" for out in outputs[1:7])

    good, bad = llm.chat([HELLO, [{"role": "user"}]], greedy(), on_error="return")
    assert (good.error, bad.error.field) == (None, "messages")

    with pytest.raises(RequestFailedError, match="no token could be sampled"):
        llm.generate(["hello", "red"], [greedy(400), masked])
    assert_idle(llm.get_stats(), llm.config)


@pytest.mark.parametrize(
    ("field", "arguments"),
    [
        ("sampling_params", {"sampling_params": [greedy()]}),
        ("sampling_params", {"sampling_params": {"temperature": 0}}),
        ("priority", {"priority": [0]}),
        ("priority", {"priority": [0, 1]}),
        ("on_error", {"on_error": "ignore"}),
        ("tokenization_kwargs", {"tokenization_kwargs": {"padding": True}}),
        ("tokenization_kwargs", {"tokenization_kwargs": {"max_length": 4}}),
    ],
)
def test_an_argument_that_cannot_be_honoured_is_refused(llm, field, arguments):
    with pytest.raises(InvalidRequestError) as raised:
        llm.generate(["hello", "red"], **arguments)
    assert raised.value.field == field


def test_a_cache_salt_and_a_reset_keep_prefixes_apart(llm):
    def cached(**salt):
        prompt = {"prompt_token_ids": list(range(3, 103)), **salt}
        return llm.generate(prompt, greedy(1, n=2))[0].num_cached_tokens

    assert [cached(), cached(cache_salt="a")] == [0, 0]
    assert cached() == cached(cache_salt="a") > 0
    assert llm.reset_prefix_cache() is True
    assert cached() == 0


def test_lower_priority_values_run_first(tiny_chat):
    with in_process(tiny_chat, scheduling_policy="priority", max_num_seqs=1) as llm:
        outputs = llm.generate(["hello"] * 3, greedy(), priority=np.array([2, 0, 1]))
    waits = [output.metrics.time_in_queue for output in outputs]
    assert waits[1] < waits[2] < waits[0]


def test_the_checkpoints_defaults_and_the_tokenizers_eos_apply(tiny_chat, tmp_path):
    folder = shutil.copytree(tiny_chat, tmp_path / "model")
    settings = {"do_sample": True, "temperature": 0.5, "top_k": 1, "eos_token_id": [7]}
    (folder / "generation_config.json").write_text(json.dumps(settings))
    with in_process(folder, chat_template="{{ messages[0].content }} red") as llm:
        defaults = llm.get_default_sampling_params()
        assert (defaults.temperature, defaults.top_k) == (0.5, 1)
        likeliest = llm.generate("hello", SamplingParams(temperature=0))
        assert tokens(llm.generate("hello")) == tokens(likeliest)
        for eos in (7, EOS):
            (ended,) = llm.generate("hello", SamplingParams(allowed_token_ids=[eos]))[0].outputs
            assert (ended.token_ids, ended.text, ended.finish_reason) == ([eos], "", "stop")
        assert llm.chat(HELLO)[0].prompt == "hello red"


def test_without_a_tokenizer_whatever_needs_one_is_refused(tiny_llama):
    args = EngineArgs(tiny_llama, device="cpu", multiprocess=False, skip_tokenizer_init=True)
    with LLM.from_engine_args(args) as llm:
        (completion,) = llm.generate([5, 6], greedy(3, logprobs=0))[0].outputs
        assert (len(completion.token_ids), completion.text) == (3, "")
        for prompt, options in (("a", {}), ([5], {"stop": "a"}), ([5], {"bad_words": ["a"]})):
            with pytest.raises(InvalidRequestError, match="skip_tokenizer_init"):
                llm.generate(prompt, greedy(**options))
        with pytest.raises(ConfigError, match="skip_tokenizer_init"):
            llm.chat(HELLO)


def test_the_progress_bar_shows_a_rate_on_stderr_only(llm, capsys):
    llm.generate(["hello"] * 3, greedy())
    shown = capsys.readouterr()
    assert "3/3" in shown.err
    assert "tokens/s" in shown.err
    assert shown.out == ""
    llm.generate("hello", greedy(), use_tqdm=False)
    assert capsys.readouterr().err == ""


def test_a_profile_is_written_where_stop_profile_says(tiny_chat, tmp_path):
    with in_process(tiny_chat, profiler_config={"torch_profiler_dir": str(tmp_path)}) as llm:
        llm.start_profile()
        llm.generate("hello", greedy(2))
        trace = Path(llm.stop_profile())
    assert trace.parent == tmp_path
    assert trace.stat().st_size > 0


def test_calls_from_several_threads_get_their_own_results(llm):
    prompts = ["hello", "red", "green", "blue"] * 3
    with ThreadPoolExecutor(4) as pool:
        results = pool.map(lambda prompt: llm.generate(prompt, greedy(), use_tqdm=False), prompts)
    assert [tokens(each)[0] for each in results] == tokens(llm.generate(prompts, greedy()))


def test_an_idle_engine_and_its_client_block(llm):
    llm.generate("hello", greedy())
    assert_at_rest(core_of(llm), thread_ids=[supervisor_of(llm)._thread._thread.native_id])


def test_a_model_and_a_template_may_be_named_from_the_home_folder(tiny_chat, tmp_path, monkeypatch):
    shutil.copytree(tiny_chat, tmp_path / "model")
    (tmp_path / "chat.jinja").write_text("red {{ messages[0].content }}")
    monkeypatch.setenv("HOME", str(tmp_path))
    with in_process("~/model", chat_template="~/chat.jinja") as llm:
        assert llm.chat(HELLO, greedy())[0].prompt == "red hello"


def test_chat_checks_tokenization_kwargs_and_takes_none_for_the_default(llm):
    def ids(kwargs):
        template = "{{ messages[0].content }} red"
        (output,) = llm.chat(HELLO, greedy(1), chat_template=template, tokenization_kwargs=kwargs)
        return output.prompt_token_ids

    assert ids({"add_special_tokens": None}) == ids(None) != ids({"add_special_tokens": True})
    assert ids({"truncate_prompt_tokens": np.uint32(1)}) == ids(None)[-1:]
    with pytest.raises(InvalidRequestError, match="tokenization_kwargs: must be a dict"):
        ids(3)


def test_token_ids_are_truncated_on_the_tokenizers_side(llm, monkeypatch):
    monkeypatch.setattr(llm.get_tokenizer(), "truncation_side", "left")
    cut = {"truncation": True, "max_length": 2}
    (result,) = llm.generate([5, 6, 7, 8], greedy(), tokenization_kwargs=cut)
    assert result.prompt_token_ids == [7, 8]

"""Requests at the edge of what an engine can do."""

import json
import subprocess
import sys
from pathlib import Path

import pytest

from hotloop import (
    ConfigError,
    InsufficientMemoryError,
    InvalidRequestError,
    RequestFailedError,
    SamplingParams,
)
from tests.client.support import assert_idle, drain, greedy
from tests.engine.support import assert_greedy, generate, load_reference, random_ids, start
from tests.support.checkpoints import EOS, save_tiny, tiny_model


def tokens_of(output):
    return [sample.token_ids for sample in output.outputs]


def error_beside_a_bystander(llm, prompt, params):
    """The error of a request whose neighbours are unchanged, and which leaves nothing behind."""
    normal = random_ids(9)
    expected = tokens_of(generate(llm, [normal])[0])
    bad, good = llm.generate([prompt, normal], [params, greedy()], on_error="return")
    assert tokens_of(good) == tokens_of(generate(llm, [normal])[0]) == expected
    assert not any(tokens_of(bad))
    assert_idle(llm.get_stats(), llm.config)
    return bad.error


@pytest.mark.parametrize("dtype", ["float16", "bfloat16"])
def test_a_tiny_temperature_in_half_precision_acts_like_greedy(dtype, tmp_path):
    model = tiny_model()
    model.lm_head.weight.data *= 10  # logits / temperature is then far beyond float16
    model.save_pretrained(tmp_path)
    with start(str(tmp_path), dtype=dtype, logprobs_mode="processed_logprobs") as llm:
        prompts = [random_ids(9, seed) for seed in range(8)]
        outputs = generate(llm, prompts, temperature=1e-4, top_p=0.9, seed=0, logprobs=0)
        for output, likeliest in zip(outputs, generate(llm, prompts), strict=True):
            (sample,) = output.outputs
            assert {entry.rank for at in sample.logprobs for entry in at.values()} == {1}
            tied = -5 < sample.cumulative_logprob < -0.6
            assert tied or (sample.cumulative_logprob, [sample.token_ids]) == (
                0,
                tokens_of(likeliest),
            )


def test_a_request_larger_than_the_whole_cache_never_blocks_the_queue(tiny_llama):
    with pytest.raises(InsufficientMemoryError, match="context of 65 tokens"):
        start(tiny_llama, num_gpu_blocks_override=4, max_model_len=65)
    with start(tiny_llama, num_gpu_blocks_override=4) as llm:
        error = error_beside_a_bystander(llm, random_ids(100), greedy())
        assert isinstance(error, InvalidRequestError) and "has 100 tokens" in str(error)
        outputs = generate(llm, [random_ids(n, seed=n) for n in (63, 5, 30)], 1000)
        assert [len(output.outputs[0].token_ids) for output in outputs] == [1, 59, 34]


@pytest.mark.parametrize("options", [{"temperature": 0}, {}, {"top_p": 0.5, "logprobs": 2}])
def test_a_request_with_every_token_masked_fails_alone(options, llm):
    params = SamplingParams(allowed_token_ids=[EOS, 5], stop_token_ids=[5], min_tokens=1, **options)
    assert isinstance(error_beside_a_bystander(llm, [1], params), RequestFailedError)


def test_a_request_whose_logits_are_not_numbers_fails_alone(tmp_path):
    model = tiny_model()
    model.model.embed_tokens.weight.data[0] = float("nan")
    model.save_pretrained(tmp_path)
    with start(str(tmp_path)) as llm:
        assert isinstance(error_beside_a_bystander(llm, [0] * 20, greedy()), RequestFailedError)


def test_prompt_logprobs_of_a_cached_prompt_are_complete(llm, reference):
    prompt = random_ids(70)
    assert [generate(llm, [prompt])[0].num_cached_tokens for _ in range(2)] == [0, 64]
    assert_greedy(reference, generate(llm, [prompt] * 2, logprobs=3, prompt_logprobs=3))


def test_prompt_logprobs_of_8000_tokens_equal_transformers(tmp_path):
    model = save_tiny(tmp_path, max_position_embeddings=8192)
    with start(model) as llm:
        outputs = generate(llm, [random_ids(8000)], 2, logprobs=3, prompt_logprobs=3)
    assert_greedy(load_reference(model), outputs)


@pytest.mark.slow
@pytest.mark.skipif(sys.platform != "linux", reason="reads the peak of memory from /proc")
def test_prompt_logprobs_of_8000_tokens_take_bounded_memory(tmp_path, monkeypatch):
    # Left alone, glibc keeps anything from none to all of a step's freed slices, by chance.
    monkeypatch.setenv("MALLOC_MMAP_THRESHOLD_", str(2**22))
    model = save_tiny(tmp_path, max_position_embeddings=8192, vocab_size=50_000)
    script = f"""
import re, hotloop
peak = lambda: int(re.search(r"VmHWM:\\s*(\\d+)", open("/proc/self/status").read())[1]) * 1024
llm = hotloop.LLM({model!r}, device="cpu", multiprocess=False, skip_tokenizer_init=True)
before = peak()
(output,) = llm.generate([[5] * 8000], hotloop.SamplingParams(max_tokens=1, prompt_logprobs=1))
print(len(output.prompt_logprobs), peak() - before)
"""
    count, growth = map(int, subprocess.check_output([sys.executable, "-c", script]).split())
    assert count == 8000
    assert growth < 8000 * 50_000 * 4 / 8, "all the logits at once would take eight times this"


def test_four_seeded_samples_are_the_same_alone_in_a_crowd_and_preempted(llm, tiny_llama):
    prompt = random_ids(21)
    options = {"max_tokens": 30, "ignore_eos": True, "top_p": 0.9, "frequency_penalty": 0.5}
    params = SamplingParams(seed=1, n=4, **options)
    alone = tokens_of(llm.generate([prompt], params)[0])
    assert len(set(map(tuple, alone))) == 4
    prompts = [*(random_ids(5 + 3 * i, seed=i) for i in range(9)), prompt]
    batch = [*(SamplingParams(seed=i, **options) for i in range(9)), params]
    assert tokens_of(llm.generate(prompts, batch)[-1]) == alone
    with start(tiny_llama, num_gpu_blocks_override=5, max_num_batched_tokens=16) as cramped:
        assert tokens_of(cramped.generate([prompt], params)[0]) == alone
        assert cramped.get_stats().preemptions > 0


def test_llm_engine_steps_the_same_engine_and_outlives_its_llm(tiny_llama):
    llm = start(tiny_llama)
    engine = llm.llm_engine
    engine.add_request("stepped", [1, 5], greedy())
    expected = tokens_of(generate(llm, [[1, 5]])[0])
    del llm
    assert tokens_of(drain(engine)[-1]) == expected
    assert engine.get_stats().generated_tokens == 16
    engine.shutdown()


def test_batch_invariance_is_refused_on_a_cpu(tiny_llama):
    with pytest.raises(ConfigError, match="batch_invariant=True needs a GPU"):
        start(tiny_llama, batch_invariant=True, dtype="bfloat16")


def test_a_profile_labels_each_step_with_its_prefills_and_decodes(tiny_llama, tmp_path):
    with start(tiny_llama, profiler_config={"torch_profiler_dir": tmp_path}) as llm:
        with pytest.raises(ValueError, match="call start_profile first"):
            llm.stop_profile()
        llm.start_profile("mine")
        generate(llm, [random_ids(5), random_ids(7)], 3)
        path = Path(llm.stop_profile())
    assert path.parent == tmp_path and path.name.startswith("mine.")
    names = [event["name"] for event in json.loads(path.read_text())["traceEvents"]]
    assert [name for name in names if name.startswith("forward: ")] == [
        "forward: 2 prefills (12 tokens), 0 decodes",
        *["forward: 0 prefills (0 tokens), 2 decodes"] * 2,
    ]


def test_a_profile_counts_a_step_that_verifies_drafts_as_decodes(tiny_llama, tmp_path):
    drafts = {"model": tiny_llama, "num_speculative_tokens": 3, "adaptive": False}
    traces = {"torch_profiler_dir": tmp_path}
    with start(tiny_llama, speculative_config=drafts, profiler_config=traces) as llm:
        llm.start_profile()
        generate(llm, [random_ids(5), random_ids(7)], 9)
        events = json.loads(Path(llm.stop_profile()).read_text())["traceEvents"]
    first, *rest = [event["name"] for event in events if event["name"].startswith("forward: ")]
    assert first == "forward: 2 prefills (12 tokens), 0 decodes"
    assert len(rest) < 8 and set(rest) == {"forward: 0 prefills (0 tokens), 2 decodes"}


def test_a_trace_that_cannot_be_written_is_an_error_and_the_engine_goes_on(tiny_llama, tmp_path):
    folder = tmp_path / "traces"
    with start(tiny_llama, profiler_config={"torch_profiler_dir": folder}) as llm:
        llm.start_profile()
        folder.rmdir()
        folder.touch()
        with pytest.raises(OSError, match=r"Not a directory|could not be written"):
            llm.stop_profile()
        folder.unlink()
        llm.start_profile()
        generate(llm, [random_ids(5)], 1)
        assert Path(llm.stop_profile()).is_file()


def test_a_name_that_would_lose_the_trace_is_refused_before_recording(tiny_llama, tmp_path):
    with start(tiny_llama, profiler_config={"torch_profiler_dir": tmp_path}) as llm:
        for prefix in ("a/b", "a\nb", "a\0", 'a"b', "a\\b", "é" * 101):
            with pytest.raises(ValueError, match="must be a file name"):
                llm.start_profile(prefix)
        llm.start_profile("é" * 100)
        assert "traceEvents" in json.loads(Path(llm.stop_profile()).read_bytes())
    with (
        start(tiny_llama, profiler_config={"torch_profiler_dir": tmp_path / 'a"b'}) as llm,
        pytest.raises(ConfigError, match="choose a torch_profiler_dir"),
    ):
        llm.start_profile()

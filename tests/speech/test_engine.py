"""A tiny random Whisper equals transformers, whatever the engine does around it."""

import pytest

from hotloop import LLM
from hotloop.protocol.errors import ConfigError, InsufficientMemoryError, InvalidRequestError
from tests.speech.support import (
    HEADER,
    PREVIOUS,
    SMALL,
    START,
    assert_as_transformers,
    greedy,
    heard,
    run,
    sound,
    tokens_of,
)
from tests.support.ranks import thread_ranks
from tests.support.replay import triton_path
from tests.support.triton_device import ON_GPU

LONG = [PREVIOUS, *range(10, 47), *HEADER]
CASES = [(HEADER, 0), (LONG, 1), (HEADER[:3], 2), (LONG, 3), (LONG[:-1], 4), (HEADER, 0)]


@pytest.fixture(scope="module")
def llm(tiny_whisper):
    with LLM(tiny_whisper[0], **SMALL, max_num_batched_tokens=160) as llm:
        yield llm


def test_a_batch_equals_transformers(llm, tiny_whisper):
    results = run(llm, CASES, 24, logprobs=0)
    assert_as_transformers(tiny_whisper[1], CASES, results)
    assert len({tuple(tokens) for tokens in tokens_of(results)}) == 5
    assert "transcription" in llm.get_supported_tasks()


def test_a_prefix_is_shared_only_with_the_same_audio(llm, tiny_whisper):
    llm.reset_prefix_cache()
    cases = [(LONG, 1), (LONG, 3), (LONG, 1)]
    results = [run(llm, [case], 8, logprobs=0)[0] for case in cases]
    assert [result.num_cached_tokens for result in results] == [0, 0, 32]
    assert_as_transformers(tiny_whisper[1], cases, results)
    (samples,) = run(llm, [(LONG, 3)], 8, n=3)
    assert [each.token_ids for each in samples.outputs] == tokens_of(results[1:2]) * 3


def test_chunks_and_preemption_change_nothing(tiny_whisper):
    options = {"max_num_batched_tokens": 9, "num_gpu_blocks_override": 15}
    with LLM(tiny_whisper[0], **SMALL, **options) as llm:
        results = run(llm, CASES, 50, logprobs=0)
        stats = llm.get_stats()
    assert stats.preemptions > 0 and stats.num_free_blocks == 15
    assert_as_transformers(tiny_whisper[1], CASES, results)


def test_speculation_and_two_ranks_change_nothing(tiny_whisper):
    ngram = {"method": "ngram", "num_speculative_tokens": 3, "prompt_lookup_max": 2}
    options = {"speculative_config": ngram | {"prompt_lookup_min": 1}, "tensor_parallel_size": 2}
    with thread_ranks(), LLM(tiny_whisper[0], **SMALL, **options) as llm:
        assert_as_transformers(tiny_whisper[1], CASES, run(llm, CASES, 24, logprobs=0))


def test_a_deep_sleep_and_new_weights_leave_nothing_stale(tiny_whisper):
    folder, model = tiny_whisper
    with LLM(folder, **SMALL, enable_sleep_mode=True, load_format="dummy") as llm:
        run(llm, CASES[:2], 2)
        llm.sleep(2)
        llm.wake_up()
        llm.update_weights(model.named_parameters())
        assert_as_transformers(model, CASES[:2], run(llm, CASES[:2], 8, logprobs=0))


@pytest.mark.skipif(ON_GPU, reason="tests/gpu runs the real thing")
@pytest.mark.slow
def test_the_triton_path_replays_graphs_and_equals_transformers(tiny_whisper):
    with (
        triton_path((2, 8)) as graphs,
        LLM(tiny_whisper[0], **SMALL, max_num_batched_tokens=128) as llm,
    ):
        results = run(llm, CASES[:3:2], 3)
    assert sum(graph.replays for graph in graphs.values()) >= 6
    assert_as_transformers(tiny_whisper[1], CASES[:3:2], results)


def test_the_explicit_form_and_a_bare_start_mean_the_same(llm):
    encoder = {"prompt": "", "multi_modal_data": {"audio": [(sound(0), 16_000)]}}
    pairs = [{"encoder_prompt": encoder, "decoder_prompt": given} for given in ([START], None)]
    prompts = [heard([START], sound(0)), *pairs]
    first, *others = tokens_of(llm.generate(prompts, greedy(9), use_tqdm=False))
    assert others == [first, first] and first[1:3] == HEADER[2:]
    assert [first[3:]] == tokens_of(run(llm, [([START, *first[:3]], 0)], 6))


@pytest.mark.parametrize(
    ("prompt", "complaint"),
    [
        (HEADER, "exactly one audio"),
        (heard(HEADER, [sound(0), sound(1)]), "exactly one audio"),
        (heard(HEADER, (sound(0), 4000)), "`transcribe` takes any length"),
        (heard(HEADER, "speech.wav"), "must be .samples, rate."),
        ({"encoder_prompt": "text", "decoder_prompt": HEADER}, "only audio"),
    ],
)
def test_a_bad_prompt_fails_alone(llm, prompt, complaint):
    bad, good = llm.generate([prompt, heard(HEADER, sound(0))], on_error="return", use_tqdm=False)
    assert good.error is None
    with pytest.raises(InvalidRequestError, match=complaint):
        raise bad.error


def test_a_text_model_refuses_audio(tiny_llama):
    with LLM(tiny_llama, **SMALL) as llm:
        with pytest.raises(InvalidRequestError, match="takes only text"):
            llm.generate(heard([1], sound(0)))
        with pytest.raises(InvalidRequestError, match="not an encoder-decoder"):
            llm.generate({"encoder_prompt": heard([], sound(0))})
        with pytest.raises(InvalidRequestError, match="not 'transcription'"):
            llm.transcribe(sound(0))


@pytest.mark.parametrize(
    "option", [{"enable_lora": True}, {"kv_offloading_size": 0.01}, {"pipeline_parallel_size": 2}]
)
def test_what_cannot_work_is_refused_at_start_up(tiny_whisper, option):
    with thread_ranks(), pytest.raises(ConfigError, match=f"{min(option)} does not work"):
        LLM(tiny_whisper[0], **SMALL, **option)


def test_the_memory_plan_counts_the_cross_attention_blocks(tiny_whisper):
    with pytest.raises(InsufficientMemoryError, match="10 blocks"):
        LLM(tiny_whisper[0], **SMALL, max_model_len=96, num_gpu_blocks_override=9)

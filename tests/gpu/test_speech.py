"""Whisper on a GPU, with its graphs."""

import pytest

from hotloop import LLM
from tests.speech.support import (
    HEADER,
    PREVIOUS,
    SMALL,
    WHISPER_TINY,
    assert_as_transformers,
    run,
    save_whisper,
    tokens_of,
)

pytestmark = pytest.mark.gpu

LONG = [PREVIOUS, *range(10, 47), *HEADER]
CASES = [(HEADER, 0), (LONG, 1), (HEADER[:3], 2), (LONG, 3), (LONG[:-1], 4), (LONG, 1)]


@pytest.mark.parametrize("tokens", [9, 256])
def test_a_tiny_whisper_equals_transformers_under_preemption(tokens, tmp_path):
    model = save_whisper(tmp_path)
    options = {"max_num_batched_tokens": tokens, "num_gpu_blocks_override": 15, "block_size": 16}
    with LLM(str(tmp_path), **SMALL, **options) as llm:
        assert_as_transformers(model, CASES, run(llm, CASES, 50))
        assert llm.get_stats().preemptions


def test_with_batch_invariance_a_clip_does_not_depend_on_its_neighbours(tmp_path):
    save_whisper(tmp_path, width=256)
    options = {"dtype": "bfloat16", "batch_invariant": True, "num_gpu_blocks_override": 64}
    with LLM(str(tmp_path), **SMALL | options) as llm:
        together = tokens_of(run(llm, CASES, 30))
        llm.reset_prefix_cache()
        llm.reset_mm_cache()
        assert [tokens_of(run(llm, [case], 30))[0] for case in CASES] == together


@pytest.mark.slow
@pytest.mark.parametrize(
    "options", [{}, {"dtype": "float16"}, {"quantization": "fp8", "kv_cache_dtype": "fp8"}], ids=str
)
def test_whisper_tiny_transcribes_minutes_of_speech(options):
    pytest.importorskip("av")
    from tests.speech.sounds import talk, words

    samples, said, _ = talk(40)
    with LLM(WHISPER_TINY, gpu_memory_utilization=0.2, **options) as llm:
        for timestamps in (False, True):
            found = llm.transcribe(samples, timestamps=timestamps)
            # Whisper itself now and then miscounts sentences that repeat.
            assert len(words(found.text)) == pytest.approx(len(said), rel=0.1)
            assert set(words(found.text)) == set(said) and found.language == "en"

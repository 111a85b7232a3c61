"""Each of transformers' causal model types either equals transformers here, or is refused."""

import pytest
from transformers.models.auto.modeling_auto import MODEL_FOR_CAUSAL_LM_MAPPING_NAMES

from hotloop import CheckpointError
from hotloop.worker.models.fallback.model import family_for
from tests.engine.support import assert_greedy, generate, random_ids, start
from tests.fallback.support import can_be_captured, reference_of, save, tiny_config


@pytest.mark.slow
@pytest.mark.parametrize("model_type", MODEL_FOR_CAUSAL_LM_MAPPING_NAMES)
def test_a_model_type_equals_transformers_or_is_refused(model_type, tmp_path, record_property):
    try:
        config = tiny_config(model_type).to_dict()
    except Exception as error:
        pytest.skip(f"the tiny sizes do not suit it: {error}")
    try:
        why_eager = family_for(config).why_eager(config)
    except CheckpointError as error:
        assert "is not supported" in str(error)
        record_property("outcome", "refused")
        return
    model = save(tmp_path, model_type)
    prompts = [random_ids(36) + random_ids(extra, seed=extra) for extra in (1, 6)]
    with start(model, model_impl="transformers", block_size=4, max_num_batched_tokens=16) as llm:
        outputs = generate(llm, prompts, 3, logprobs=3)
        assert outputs[1].num_cached_tokens
        assert why_eager or llm.apply_model(can_be_captured) == [True]
    assert_greedy(reference_of(model), outputs)
    record_property("outcome", "eager" if why_eager else "graphs")

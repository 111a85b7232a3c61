"""Each of transformers' causal model types either equals transformers here, or is refused."""

import pytest
from transformers import CONFIG_MAPPING
from transformers.models.auto.modeling_auto import MODEL_FOR_CAUSAL_LM_MAPPING_NAMES

from hotloop import CheckpointError
from hotloop.worker.models.fallback.model import family_for
from tests.engine.support import assert_greedy, generate, random_ids, start
from tests.fallback.support import can_be_captured, reference_of, save, tiny_config

FULL_SIZE = ("kolibri1_1", "zamba2", "zaya", "reformer", "longcat_flash")
"""The tiny sizes do not suit these. Refusing them needs no weights."""
TYPES = sorted(MODEL_FOR_CAUSAL_LM_MAPPING_NAMES.keys() - {"gemma4_assistant"})
"""transformers rejects that one's own default config."""


@pytest.mark.slow
@pytest.mark.parametrize("model_type", TYPES)
def test_a_model_type_equals_transformers_or_is_refused(model_type, tmp_path, record_property):
    config = CONFIG_MAPPING[model_type]() if model_type in FULL_SIZE else tiny_config(model_type)
    config = config.to_dict()
    try:
        why_eager = family_for(config).why_eager(config)
    except CheckpointError as error:
        assert "is not supported" in str(error)
        record_property("outcome", "refused")
        return
    assert model_type not in FULL_SIZE
    model = save(tmp_path, model_type)
    prompts = [random_ids(36) + random_ids(extra, seed=extra) for extra in (1, 6)]
    with start(model, model_impl="transformers", block_size=4, max_num_batched_tokens=16) as llm:
        outputs = generate(llm, prompts, 3, logprobs=3)
        assert outputs[1].num_cached_tokens
        assert why_eager or llm.apply_model(can_be_captured) == [True]
    assert_greedy(reference_of(model), outputs)
    record_property("outcome", "eager" if why_eager else "graphs")

"""In float32, models with experts give transformers' tokens and logprobs."""

import pytest

from tests.engine.support import load_reference, random_ids
from tests.engine.test_parity import check_under_pressure
from tests.support.checkpoints import MOE_FAMILIES, save_tiny


@pytest.mark.parametrize("family", MOE_FAMILIES)
def test_every_family_equals_transformers_when_chunked_cached_and_preempted(family, tmp_path):
    model = save_tiny(tmp_path, family)
    prompts = [random_ids(150) + random_ids(extra, seed=extra) for extra in (1, 6, 3, 0, 9)]
    check_under_pressure(model, load_reference(model), prompts, async_scheduling=True)

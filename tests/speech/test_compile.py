"""A Whisper's kernels build for Ampere and Hopper at start-up."""

import pytest

from tests.speech.support import save_whisper
from tests.support.offline_compile import compile_engine


@pytest.mark.slow
@pytest.mark.parametrize("capability", [80, 90])
def test_kernels_compile_and_fit_shared_memory(capability, tmp_path):
    save_whisper(tmp_path, width=256)
    args = {"model": str(tmp_path), "max_num_batched_tokens": 8, "max_num_seqs": 2}
    compile_engine(capability, args, {"_rules", "_attend", "_rope_and_cache"})

"""A Whisper's kernels build for Ampere and Hopper at start-up."""

import json
import os
import subprocess
import sys

import pytest

from tests.speech.support import save_whisper
from tests.support.offline_compile import SHARED_BYTES


@pytest.mark.slow
@pytest.mark.parametrize("capability", [80, 90])
def test_kernels_compile_and_fit_shared_memory(capability, tmp_path, pytestconfig):
    save_whisper(tmp_path, width=256)
    args = {"model": str(tmp_path), "max_num_batched_tokens": 8, "max_num_seqs": 2}
    done = subprocess.run(
        [sys.executable, "-m", "tests.support.offline_compile", str(capability), json.dumps(args)],
        env={key: value for key, value in os.environ.items() if key != "TRITON_INTERPRET"},
        cwd=pytestconfig.rootpath,
        capture_output=True,
        text=True,
    )
    assert done.returncode == 0, done.stderr[-4000:]
    variants = [line.split() for line in done.stdout.splitlines()]
    assert {name for name, _ in variants} >= {"_rules", "_attend", "_rope_and_cache"}
    assert max(int(shared) for _, shared in variants) <= SHARED_BYTES[capability]

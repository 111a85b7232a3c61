"""What a supervisor concludes from heartbeats and from a new core's settings."""

import pytest
from msgspec.structs import replace

from hotloop import CheckpointError, EngineArgs
from hotloop.client.fleet.baseline import Baseline
from hotloop.client.fleet.vitals import Vitals
from hotloop.protocol.config import DeviceInfo
from hotloop.protocol.messages import PROTOCOL_VERSION
from hotloop.protocol.supervision import Beat, Loaded
from tests.core.support import Harness

CPU, GPU = DeviceInfo("cpu", "the CPU", 2**30), DeviceInfo("cuda", "one GPU", 2**30)


@pytest.fixture(scope="module")
def config():
    return Harness().core.config


@pytest.mark.parametrize(
    ("device", "activity", "turning", "cpu_share", "answers", "expected"),
    [
        (GPU, "idle", False, 0, True, None),
        (GPU, "stepping", True, 1, True, None),
        (GPU, "stepping", False, 1, True, 10),  # a kernel that never ends
        (CPU, "stepping", False, 0.001, True, 10),  # a deadlock
        (CPU, "stepping", False, 0.2, True, 200),  # a long prefill, or an endless loop
        (CPU, "idle", False, 0, False, 10),  # SIGSTOP
        (GPU, "blocked", False, 1, False, 200),  # writing a trace
    ],
)
def test_how_long_a_core_is_given(config, device, activity, turning, cpu_share, answers, expected):
    vitals = Vitals()
    vitals.expect(replace(config, device=device, memory=replace(config.memory, weights=1000)))
    vitals.hear(Beat(0, activity, 0, 0.0))
    for second in range(1, 1000):
        vitals.tick(1.0, heartbeats=second - 1)
        if answers:
            vitals.hear(Beat(second, activity, second * turning, second * cpu_share))
        if vitals.problem(timeout=10):
            assert expected is not None and expected < second <= expected + 2
            return
    assert expected is None


def started(config, **args):
    baseline = Baseline(EngineArgs("some/hub-model", **args))
    baseline.check(Loaded(PROTOCOL_VERSION, config, "2.11"))
    baseline.is_final = True
    return baseline


def test_a_restart_is_held_to_the_first_commit_device_and_context(config):
    model = replace(config.model, folder="/cache/snapshots/0123abc")
    args = started(replace(config, model=model, device=GPU), revision="main").args_for_core()
    assert (args.revision, args.device) == ("0123abc", "cuda")
    assert args.max_model_len == config.max_model_len


def test_a_core_may_differ_from_the_first_in_cache_size_but_not_in_its_model(config):
    baseline = started(config)
    baseline.check(Loaded(PROTOCOL_VERSION, replace(config, num_blocks=7), "2.12"))
    for different, named in [
        (replace(config, model=replace(config.model, folder="/another/commit")), "folder"),
        (replace(config, model=replace(config.model, eos_token_ids=(9,))), "eos_token_ids"),
        (replace(config, dtype="float16"), "dtype"),
    ]:
        with pytest.raises(CheckpointError, match=named):
            baseline.check(Loaded(PROTOCOL_VERSION, different, "2.11"))


def test_dummy_weights_that_would_be_drawn_differently_are_refused(config):
    dummy = replace(config, load_format="dummy", device=GPU)
    baseline = started(dummy)
    for device, version in [(GPU, "2.12"), (replace(GPU, name="another GPU"), "2.11")]:
        with pytest.raises(CheckpointError, match="dummy weights"):
            baseline.check(Loaded(PROTOCOL_VERSION, replace(dummy, device=device), version))

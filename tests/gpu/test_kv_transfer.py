"""KV connectors with real streams, pinned memory and graphs. Without a GPU, on the CPU."""

import pytest
import torch

from hotloop import LLM, KVTransferConfig
from tests.connectors.conftest import address  # noqa: F401
from tests.connectors.support import FAILURES, HITS, counter, on_disk
from tests.engine.support import generate, random_ids
from tests.support.checkpoints import save_tiny

DEVICES = [pytest.param("cuda", marks=pytest.mark.gpu), pytest.param("cpu", marks=pytest.mark.slow)]
PROMPTS = [random_ids(150 + 20 * seed, seed) for seed in range(12)]
CRAMPED = {"num_gpu_blocks_override": 16}


@pytest.fixture(scope="module", params=DEVICES)
def options(request, tmp_path_factory):
    """Batch invariance makes a wrong or late block show as a difference in the last bit."""
    model = save_tiny(tmp_path_factory.mktemp("kv"), hidden_size=512, intermediate_size=1024)
    exact = {"dtype": "bfloat16", "batch_invariant": True} if request.param == "cuda" else {}
    sizes = {"block_size": 64, "num_gpu_blocks_override": 128, "max_num_batched_tokens": 256}
    return {"model": model, "device": request.param, "skip_tokenizer_init": True} | exact | sizes


def chosen(llm):
    outputs = [each.outputs[0] for each in generate(llm, PROMPTS, 100, logprobs=0)]
    return [
        [at[token].logprob for at, token in zip(o.logprobs, o.token_ids, strict=True)]
        for o in outputs
    ]


@pytest.fixture(scope="module")
def check(options):
    with LLM(multiprocess=False, **options) as llm:
        expected = torch.tensor(chosen(llm))

    def check(llm):
        tolerance = 0 if options["device"] == "cuda" else 1e-3
        torch.testing.assert_close(torch.tensor(chosen(llm)), expected, rtol=0, atol=tolerance)
        assert not counter(llm, FAILURES)

    return check


@pytest.mark.parametrize("gibibytes", [0.005, 0.5])
def test_offloading_changes_no_logprob_under_preemption_and_sleep(options, check, gibibytes):
    features = {"kv_offloading_size": gibibytes, "enable_sleep_mode": True}
    with LLM(multiprocess=False, **options | CRAMPED | features) as llm:
        check(llm)
        llm.sleep()
        llm.wake_up()
        check(llm)
        assert counter(llm, HITS) and llm.get_stats().preemptions


def test_a_users_connector_changes_no_logprob(options, check, tmp_path):
    with LLM(multiprocess=False, kv_transfer_config=on_disk(tmp_path), **options) as llm:
        check(llm)
        assert llm.reset_prefix_cache()
        check(llm)
        assert counter(llm, HITS) == sum((len(each) - 1) // 64 * 64 for each in PROMPTS)


def test_two_engines_on_one_device_equal_one(options, check, address):  # noqa: F811
    with (
        LLM(kv_transfer_config=KVTransferConfig.prefill(address), **options | CRAMPED),
        LLM(kv_transfer_config=KVTransferConfig.decode(address), **options) as llm,
    ):
        check(llm)
        assert llm.get_stats().prefill_tokens == sum((len(each) - 1) % 64 + 1 for each in PROMPTS)


@pytest.mark.gpu
def test_no_step_waits_for_the_device_while_blocks_come_and_go(options):
    if options["device"] == "cpu":
        pytest.skip("only CUDA can report a synchronization")
    with LLM(multiprocess=False, kv_offloading_size=0.5, **options | CRAMPED) as llm:
        generate(llm, PROMPTS, 20)
        torch.cuda.set_sync_debug_mode("error")
        try:
            generate(llm, PROMPTS, 20)
        finally:
            torch.cuda.set_sync_debug_mode("default")
        assert counter(llm, HITS)

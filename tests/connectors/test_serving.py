"""`hotloop serve` as the decode half of a pair of real processes, through the openai SDK."""

import contextlib
import json
import os
import re
import signal
import time
from concurrent.futures import ThreadPoolExecutor

import psutil
import pytest

from hotloop import LLM, KVTransferConfig, SamplingParams
from hotloop.worker.connectors.pair import Lender
from tests.client.support import wait_until
from tests.connectors.support import FAILURES, HITS, counter
from tests.engine.support import random_ids, start
from tests.server.support import frozen, serving

OPTIONS = {"max_tokens": 8, "n": 2, "seed": 3, "frequency_penalty": 0.5}


@pytest.mark.filterwarnings("ignore:deprecated")
@pytest.mark.slow
def test_a_served_pair_equals_one_engine_and_outlives_its_prefill_engine(model, address, tmp_path):
    prompts = [random_ids(70, seed) for seed in range(20)]
    with start(model, skip_tokenizer_init=False) as llm:
        results = llm.generate(prompts, SamplingParams(**OPTIONS), use_tqdm=False)
    unused = iter(zip(prompts, results, strict=True))
    config = {
        "kv_connector": "PairConnector",
        "kv_role": "kv_consumer",
        "kv_connector_extra_config": {"address": address},
    }
    with contextlib.ExitStack() as stack:
        flags = ("--kv-transfer-config", json.dumps(config))
        server = stack.enter_context(serving(tmp_path, model, *flags, module="hotloop"))

        def cached():
            prompt, result = next(unused)
            reply = server.sdk.completions.create(model=model, prompt=prompt, **OPTIONS)
            assert [each.text for each in reply.choices] == [each.text for each in result.outputs]
            return reply.usage.prompt_tokens_details.cached_tokens

        def is_back():
            time.sleep(0.3)
            return cached() == 64

        def metric(name):
            text = server.http.get("/metrics").text
            return float(re.search(rf"\nhotloop:{name}(_total)?{{.*}} (.*)", text)[2])

        def die_when_fetched_from(worker):
            Lender._read = lambda *_: os.kill(os.getpid(), signal.SIGKILL)

        assert cached() == 0 and "No prefill engine is ready" in server.log
        before = set(psutil.Process().children())
        prefill = LLM(model, device="cpu", kv_transfer_config=KVTransferConfig.prefill(address))
        stack.enter_context(prefill)
        (core,) = set(psutil.Process().children()) - before
        wait_until(is_back, 5)
        assert cached() == 64 and prefill.get_stats().prefill_tokens == 2 * 70
        assert metric(HITS) == 2 * 64

        with frozen(core):
            assert cached() == 0
        assert f"the prefill engine at {address} has gone" in server.log
        wait_until(is_back, 5)

        prefill.collective_rpc(die_when_fetched_from)
        with ThreadPoolExecutor(3) as pool:
            assert [each.result() for each in [pool.submit(cached) for _ in range(3)]] == [0] * 3
        prefill.get_stats()  # waits for the restart
        wait_until(is_back, 5)
        assert (counter(prefill, "engine_restarts"), metric("engine_restarts")) == (1, 0)
        assert metric(FAILURES) >= 5

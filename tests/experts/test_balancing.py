"""A rebalance lowers the measured imbalance, and changes nothing else."""

import numpy as np
import pytest
import torch

from hotloop import EngineUnavailableError
from tests.engine.support import generate, start
from tests.experts.support import PROMPTS, assert_same, run, save_skewed, threaded, trained
from tests.support.ranks import thread_ranks

BALANCED = {"enable_eplb": True, "eplb_config": {"num_redundant_experts": 2}}


@pytest.fixture(scope="module")
def skewed(tmp_path_factory):
    return save_skewed(tmp_path_factory.mktemp("skewed"))


def test_the_load_is_what_transformers_routes_with_no_padding_counted(model, reference):
    with threaded(model, data_parallel_size=2, **BALANCED) as llm:
        generate(llm, PROMPTS[:2], 1, prompt_logprobs=0)
        generate(llm, PROMPTS[2:3], 1, prompt_logprobs=0)
        load = llm.get_expert_load()
    with torch.no_grad():
        runs = [reference(torch.tensor([ids]), output_router_logits=True) for ids in PROMPTS[:3]]
    for index, layer in enumerate(load.layers):
        chosen = torch.cat([each.router_logits[index].topk(3).indices for each in runs])
        assert layer.experts == chosen.flatten().bincount(minlength=8).tolist()
        assert sum(layer.ranks) == chosen.numel()


def test_a_rebalance_goes_by_the_window_and_not_by_older_load(model, capfd):
    """One step of many tokens, and then steps of one token, which takes three experts."""
    settings = {"step_interval": 4, "window_size": 1, "num_redundant_experts": 3}
    settings |= {"log_balancedness": True, "log_balancedness_interval": 4}
    spread = {"tensor_parallel_size": 2, "enable_expert_parallel": True, "enable_eplb": True}
    with thread_ranks(), start(model, eplb_config=settings, **spread) as llm:
        generate(llm, PROMPTS[5:], 3)
        before = llm.get_expert_load()
        generate(llm, [[7]], 1)
        after = llm.get_expert_load()
        generate(llm, [[8]], 1)
        last = llm.get_expert_load()
    assert (after.rebalances, last.rebalances) == (0, 1)
    for old, new, placed in zip(before.layers, after.layers, last.layers, strict=True):
        in_window = np.flatnonzero(np.subtract(new.experts, old.experts)).tolist()
        assert len(in_window) == 3 and all({*in_window} <= {*row} for row in placed.placement)
    assert capfd.readouterr().err.count("balancedness") == 1


@pytest.mark.parametrize(
    "arguments",
    [
        {},
        pytest.param({"tensor_parallel_size": 2}, marks=pytest.mark.slow),
        pytest.param({"quantization": "fp8"}, marks=pytest.mark.slow),
    ],
)
def test_weights_are_right_after_a_move_however_they_came(skewed, arguments, tmp_path):
    plain = {name: value for name, value in arguments.items() if name == "quantization"}
    pushed = trained(skewed, 1).state_dict()
    with start(skewed, **plain) as llm:
        first = run(llm, 4)
        llm.update_weights(pushed)
        second = run(llm, 4)
    options = {"data_parallel_size": 2, "enable_sleep_mode": True} | BALANCED | arguments
    with threaded(skewed, **options) as llm:
        llm.update_weights(pushed)
        assert_same(run(llm, 4), second)
        before = llm.get_expert_load()
        llm.rebalance_experts()
        assert [x.placement for x in before.layers] != [
            x.placement for x in llm.get_expert_load().layers
        ]
        llm.reset_prefix_cache()
        assert_same(run(llm, 4), second)
        llm.save_sharded_state(tmp_path / "saved")
        llm.reload_weights()
        assert_same(run(llm, 4), first)
        llm.sleep(level=2)
        llm.wake_up()
        with pytest.raises(EngineUnavailableError, match="cannot move"):
            llm.rebalance_experts()
        llm.update_weights(pushed)
        assert_same(run(llm, 4), second)
    tensor = arguments.get("tensor_parallel_size", 1)
    with threaded(tmp_path / "saved", data_parallel_size=3, tensor_parallel_size=tensor) as llm:
        assert_same(run(llm, 4), second)

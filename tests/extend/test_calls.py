"""What a caller's code may reach, and what becomes of the weights that it changes."""

import threading

import numpy as np
import pytest
import torch
from msgspec.msgpack import encode

from hotloop import ConfigError, InvalidRequestError, ProtocolError
from hotloop.protocol.plain import Packed, pack, unpack
from tests.client.support import greedy
from tests.engine.support import (
    assert_greedy,
    assert_runs_like,
    generate,
    load_reference,
    random_ids,
    start,
)
from tests.extend import plugins

PROMPT = random_ids(50)
DOWN = "layers.0.mlp.down_proj.weight"


@pytest.fixture
def llm(tiny_llama):
    with start(tiny_llama, worker_extension_cls=plugins.Tools, enable_sleep_mode=True) as llm:
        yield llm


def test_plain_data_keeps_its_types():
    value = {1: (None, True, -0.5, "é", b"\0"), ("a", 2): [{3}, frozenset(), -(2**70), torch.int8]}
    assert unpack(pack(value)) == value
    assert unpack(pack([np.float32(2), torch.Size([2, 3]), ["tuple", 1]])) == [
        2.0,
        (2, 3),
        ["tuple", 1],
    ]
    for tensor in (torch.tensor(True), torch.ones(0, 3), torch.ones(3, requires_grad=True)[::2]):
        back = unpack(pack(tensor))
        assert back.dtype == tensor.dtype and torch.equal(back, tensor)
    for array in (np.array(1.5), np.zeros((0, 2), np.uint16), np.array(["ab", "c"])):
        back = unpack(pack(array))
        assert back.dtype == array.dtype and np.array_equal(back, array) and back.flags.writeable


@pytest.mark.parametrize(
    "tree",
    [["array", "O", [1], 0], ["array", "<f4", [3], 0], ["dtype", "load"], ["dict", 1], {"a": 1}],
)
def test_malformed_plain_data_is_refused(tree):
    with pytest.raises(ProtocolError):
        unpack(Packed(encode(tree), [np.zeros(8, np.uint8)]))


def test_names_reach_only_public_methods(llm):
    assert llm.collective_rpc("width") == [64]
    assert llm.collective_rpc("get_weight_shapes")[0][DOWN] == (64, 96)
    for name in ("_private", "__init__", "limit", "shutdown", "get_model", "config.model", "widht"):
        with pytest.raises(InvalidRequestError, match="not a public method") as caught:
            llm.collective_rpc(name)
    assert "nearest name is 'width'" in str(caught.value)


def test_what_cannot_travel_is_refused_by_name(llm):
    circle, lock = [], threading.Lock()
    circle.append(circle)
    for field, call in [
        ("args", {"args": (object(),)}),
        ("args", {"args": (circle,)}),
        ("args", {"args": ("\ud800",)}),
        ("args", {"args": (np.array([None]),)}),
        ("args", {"args": "text"}),
        ("kwargs", {"kwargs": {1: 2}}),
        ("timeout", {"timeout": float("nan")}),
        ("method", {"method": 5}),
        ("method", {"method": lambda worker: lock}),
    ]:
        with pytest.raises(InvalidRequestError) as caught:
            llm.collective_rpc(**{"method": "echo"} | call)
        assert caught.value.field == field
    with pytest.raises(TypeError, match="result cannot be sent: a Llama is not plain data"):
        llm.apply_model(lambda model: model)


@pytest.mark.parametrize(
    ("name", "problem"),
    [
        ("no_such.Module", "cannot import"),
        ("tests.extend.plugins.install", "not a class"),
        ("tests.extend.plugins:Clashing", "defines 'get_model'"),
    ],
)
def test_a_bad_extension_class_stops_the_start(tiny_llama, name, problem):
    with pytest.raises(ConfigError, match=f"worker_extension_cls: .*{problem}"):
        start(tiny_llama, worker_extension_cls=name)


def test_code_that_only_reads_keeps_the_cache_and_the_version(llm):
    generate(llm, [PROMPT])
    llm.apply_model(lambda model: sum(p.sum().item() for p in model.parameters()))
    (output,) = generate(llm, [PROMPT])
    assert output.num_cached_tokens == 48 and output.weights_version == 0


def negate(weight):
    weight.data.neg_()


def swap_rows(weight):
    weight.data[[3, 4]] = weight.data[[4, 3]]


def replace_memory(weight):
    weight.data = weight.data.flip(1)


def change_and_raise(weight):
    weight.data.mul_(3)
    raise OSError("halfway")


@pytest.mark.parametrize("change", [negate, swap_rows, replace_memory, change_and_raise])
def test_no_cached_prefix_outlives_weights_that_code_changed(llm, tiny_llama, change):
    reference = load_reference(tiny_llama)
    generate(llm, [PROMPT])
    places = llm.apply_model(lambda model: [p.data_ptr() for p in model.parameters()])
    for attempt in (
        lambda: change(reference.model.embed_tokens.weight),
        lambda: llm.apply_model(lambda model: change(model.embedding.weight)),
    ):
        try:
            attempt()
        except OSError:
            assert change is change_and_raise
    outputs = generate(llm, [PROMPT], logprobs=3)
    assert_greedy(reference, outputs)
    assert outputs[0].weights_version == 1
    assert llm.apply_model(lambda model: [p.data_ptr() for p in model.parameters()]) == places


def test_an_engine_with_adapters_and_a_drafter_saves_its_model_alone(tiny_llama, tmp_path):
    drafts = {"model": tiny_llama, "num_speculative_tokens": 2}
    with start(tiny_llama, enable_lora=True, speculative_config=drafts) as llm:
        llm.apply_model(lambda model: negate(model.norm.weight))
        assert llm.get_weights_version() == 1
        llm.save_sharded_state(tmp_path)
    reference = load_reference(tiny_llama)
    negate(reference.model.norm.weight)
    assert_runs_like(reference, tmp_path)


def test_a_weight_of_another_type_is_put_back(llm, tiny_llama):
    with pytest.raises(ValueError, match="shape and type cannot change"):
        llm.apply_model(lambda model: model.half() and None)
    assert_greedy(load_reference(tiny_llama), generate(llm, [PROMPT], logprobs=3))


def test_a_running_request_goes_on_with_the_changed_weights(llm, tiny_llama):
    engine, reference = llm.llm_engine, load_reference(tiny_llama)
    engine.add_request("a", PROMPT, greedy(400))
    engine.step()
    llm.collective_rpc("load", args=(f"model.{DOWN}", torch.zeros(64, 96)))
    reference.get_parameter(f"model.{DOWN}").data.zero_()
    outputs = []
    while sum(output.weights_version for output in outputs) < 1:
        outputs = engine.step()
    enough = len(outputs[0].outputs[0].token_ids) + 20
    while len(tokens := outputs[0].outputs[0].token_ids) < enough:
        outputs = engine.step() or outputs
    with torch.no_grad():
        expected = reference(torch.tensor([PROMPT + tokens[:-1]])).logits[0].argmax(1)
    assert tokens[-20:] == expected[-20:].tolist()


def test_an_extension_loads_no_wrong_tensor(llm):
    for name, shape, problem in [("model.nothing", (1,), "nothing"), (DOWN, (96, 64), "shape")]:
        with pytest.raises(ValueError, match=problem):
            llm.collective_rpc("load", args=(name, torch.zeros(shape)))
    assert llm.get_weights_version() == 0


def test_weights_may_stream_through_one_buffer(llm):
    def fill(model):
        buffer = torch.empty(64)
        names = ["model.norm.weight", "model.layers.0.input_layernorm.weight"]
        model.load_weights((name, buffer.fill_(value)) for value, name in enumerate(names, 2))
        return model.norm.weight[0].item()

    assert llm.apply_model(fill) == [2]


def test_code_waits_for_the_weights_to_wake_and_may_supply_them(llm, tiny_llama, tmp_path):
    reference = load_reference(tiny_llama)
    llm.sleep(2)
    for call in (lambda: llm.collective_rpc("width"), lambda: llm.save_sharded_state(tmp_path)):
        with pytest.raises(RuntimeError, match="wake"):
            call()
    llm.wake_up(["weights"])
    with pytest.raises(RuntimeError, match="lacks"):
        llm.save_sharded_state(tmp_path)
    for name, weight in reference.state_dict().items():
        llm.collective_rpc("load", args=(name, weight))
    llm.wake_up()
    assert_greedy(reference, generate(llm, [PROMPT], logprobs=3))


def test_the_names_of_vllms_worker_methods_reach_the_engine(tiny_llama):
    with start(tiny_llama, load_format="dummy") as llm:
        llm.collective_rpc("update_config", args=({"load_config": {"load_format": "auto"}},))
        assert llm.collective_rpc("reload_weights") == [None]
        assert_greedy(load_reference(tiny_llama), generate(llm, [PROMPT], logprobs=3))

"""Engine arguments and token ids are taken in any usual form, or refused by name."""

import argparse
import dataclasses
import enum
import json
import pickle
from pathlib import Path

import numpy as np
import pytest
import torch

from hotloop import (
    ConfigError,
    EngineArgs,
    InvalidRequestError,
    Logprob,
    SamplingParams,
    UnknownArgumentError,
)
from hotloop.protocol.validate import token_array


def test_an_unknown_argument_suggests_the_nearest_name():
    with pytest.raises(UnknownArgumentError, match="'max_model_len'"):
        EngineArgs("m", max_model_length=5)


@pytest.mark.parametrize("name", ["swap_space", "enable_chunked_prefill"])
def test_an_unknown_argument_suggests_no_unrelated_name(name):
    with pytest.raises(UnknownArgumentError, match=f"'{name}'; leave it out"):
        EngineArgs("m", **{name: 1})


@pytest.mark.parametrize(
    "arguments",
    [
        {"gpu_memory_utilization": 1.5},
        {"gpu_memory_utilization": float("nan")},
        {"max_model_len": 0},
        {"block_size": 24},
        {"quantization": "awq"},
        {"kv_cache_dtype": "fp8_e5m2"},
        {"enforce_eager": "yes"},
        {"kv_cache_memory_bytes": 1, "num_gpu_blocks_override": 1},
    ],
)
def test_a_value_that_cannot_be_honoured_is_refused_by_name(arguments):
    with pytest.raises(ConfigError, match=next(iter(arguments))):
        EngineArgs("m", **arguments)


def test_paths_and_numpy_and_torch_values_become_plain():
    args = EngineArgs(Path("m"), dtype=torch.bfloat16, max_num_seqs=np.int64(4))
    assert args == EngineArgs("m", dtype="bfloat16", max_num_seqs=4)


@pytest.mark.parametrize(
    "ids", [(0, 1, 2), range(3), np.arange(3), torch.arange(3), list(np.arange(3))]
)
def test_token_ids_come_in_any_sequence(ids):
    assert token_array("ids", ids).tolist() == [0, 1, 2]


@pytest.mark.parametrize("ids", [[1.0], ["1"], [None], [2**31], [2**70], np.ones((2, 2), int), "1"])
def test_what_is_not_a_token_id_is_refused(ids):
    with pytest.raises(InvalidRequestError, match="ids: "):
        token_array("ids", ids)


def test_the_output_kind_of_another_library_is_refused():
    theirs = enum.Enum("RequestOutputKind", {"DELTA": 1}, module="vllm.sampling_params")
    with pytest.raises(InvalidRequestError, match="output_kind: must be hotloop's"):
        SamplingParams(output_kind=theirs.DELTA)


def test_a_scripts_parser_takes_the_engines_flags():
    parser = EngineArgs.add_cli_args(argparse.ArgumentParser())
    parser.set_defaults(model="m")
    assert EngineArgs(**vars(parser.parse_args([]))) == EngineArgs("m")
    parser.add_argument("--rounds", type=int)
    flags = "--model n --rounds 3 -tp 2 --max-model-len 4K --no-enable-prefix-caching"
    assert EngineArgs.from_cli_args(parser.parse_args(flags.split())) == EngineArgs(
        "n", tensor_parallel_size=2, max_model_len=4096, enable_prefix_caching=False
    )


def test_stops_are_lists_of_the_params_own():
    params = SamplingParams(stop="a")
    params.stop.append("b")
    params.stop_token_ids.append(3)
    assert (params.stop, params.stop_token_ids, params.bad_words) == (["a", "b"], [3], [])
    assert SamplingParams().stop_token_ids == []


def test_a_logprob_goes_to_json_and_keeps_its_bytes_in_a_pickle():
    entry = Logprob(-1.5, 2, "é", "é".encode())
    fields = json.loads(json.dumps(dataclasses.asdict(entry)))
    assert fields == {"logprob": -1.5, "rank": 2, "decoded_token": "é"}
    assert pickle.loads(pickle.dumps(entry)).token_bytes == "é".encode()

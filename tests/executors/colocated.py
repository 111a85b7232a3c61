"""A trainer's script for torchrun: MODEL FOLDER DEVICE. Each rank writes what it saw to FOLDER."""

import json
import os
import sys
import time
from pathlib import Path

import torch
import torch.distributed as dist
from safetensors.torch import load_file

from hotloop import LLM, AsyncLLM, EngineArgs, HotloopError, RequestOutputKind, SamplingParams
from tests.executors.support import tokens_of, traffic
from tests.support.structured import held_to

model, folder, device = sys.argv[1:]
rank, seen = int(os.environ["RANK"]), {}
COMMON = {"distributed_executor_backend": "external_launcher", "device": device, "dtype": "float32"}
COMMON |= {"num_gpu_blocks_override": 256, "max_num_batched_tokens": 256}


def texts(llm, prompts, params):
    time.sleep(0.05 * rank)
    return [
        [each.text for each in o.outputs] for o in llm.generate(prompts, params, use_tqdm=False)
    ]


def error_of(function):
    try:
        function()
    except (HotloopError, TimeoutError) as error:
        return f"{type(error).__name__}: {error}"


def trainers_collective():
    dist.all_reduce(count := torch.ones(1))
    return count.item() == dist.get_world_size()


def step_by_step(engine):
    for index, (prompt, params) in enumerate(zip(*traffic(), strict=True)):
        params.output_kind, params.seed = RequestOutputKind.DELTA, None
        engine.add_request(str(index), prompt, params)
    steps = []
    while engine.has_unfinished_requests():
        time.sleep(0.01 * (len(steps) % 2 == rank % 2))
        steps.append([(each.request_id, each.outputs[0].token_ids) for each in engine.step()])
        if len(steps) == 3:
            engine.abort_request("1")
    return steps


with LLM(model, tensor_parallel_size=2, enable_sleep_mode=True, **COMMON) as llm:
    seen["tensor"] = tokens_of(llm)
    seen["unseeded"] = texts(llm, ["abc"] * 3, SamplingParams(n=2, max_tokens=60, stop=[*"aeiou"]))
    seen["group works"] = trainers_collective()
    seen["grammar"] = texts(llm, "abc", held_to({"regex": "[a-z]{20}"}, seed=None))
    seen["steps"] = step_by_step(llm.llm_engine)
    seen["own code"] = llm.collective_rpc(lambda worker, rank=rank: rank)
    seen["late"] = error_of(lambda: llm.collective_rpc(lambda worker: time.sleep(1), timeout=0.1))
    llm.sleep(level=2)
    llm.wake_up()
    as_in_trl = llm.llm_engine.model_executor.driver_worker.model_runner.model
    for pair in load_file(f"{model}/model.safetensors").items():
        as_in_trl.load_weights([pair])
    seen["updated"] = tokens_of(llm)
    seen["disagreement"] = error_of(lambda: texts(llm, f"prompt {rank}", None))

with LLM(model, pipeline_parallel_size=2, **COMMON) as llm:
    seen["pipeline"] = tokens_of(llm)
    if rank % 2 == 0:
        seen["left"] = error_of(lambda: tokens_of(llm))

with LLM(model, **COMMON) as llm:
    seen["alone"] = tokens_of(llm)

two = COMMON | {"tensor_parallel_size": 2}
seen["refused"] = [
    error_of(lambda: LLM(model, max_model_len=10**6, **two)),
    error_of(lambda: LLM(model, tensor_parallel_size=3, **COMMON)),
    error_of(lambda: AsyncLLM(EngineArgs(model, **two))),
    error_of(lambda: LLM(model, seed=rank, max_model_len=64 + rank % 2, **two)),
]
seen["group works"] &= trainers_collective()
Path(folder, f"{rank}.json").write_text(json.dumps(seen))
dist.destroy_process_group()  # or gloo may free the last tensor while Python exits, and abort

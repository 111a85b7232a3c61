"""The table of where a GPU's time goes."""

import json

import pytest

from bench import profile
from bench.limits import Limits
from bench.plan import plan_starts
from bench.shape import Shape

SECOND = 1_000_000


def label(at, text):
    return {"cat": "user_annotation", "name": text, "ts": at * SECOND}


def launch(at, number):
    return {"cat": "cuda_runtime", "ts": at * SECOND, "args": {"correlation": number}}


def kernel(name, began, ended, number):
    times = {"ts": began * SECOND, "dur": (ended - began) * SECOND}
    return {"cat": "kernel", "name": name, "args": {"correlation": number}, **times}


def test_overlapping_kernels_are_charged_once_and_to_the_step_that_launched_them():
    events = [
        label(0, "forward: 2 prefills (300 tokens), 0 decodes"),
        launch(1, 7),
        label(2, "forward: 0 prefills (0 tokens), 2 decodes"),
        launch(3, 8),
        kernel("nvjet_tst_128x64", 4, 9, 7),
        kernel("_attend", 5, 11, 7),
        kernel("_attend", 14, 15, 8),
        {"ph": "M", "name": "process_name"},
    ]
    limits = Limits(weight_read=0.5, kv_read=0, layers=0.01, head=0.1, pair=0)
    assert profile.markdown(events, limits).splitlines() == [
        "| Seconds, by tokens in a step | To 64 | To 512 | All |",
        "| --- | --- | --- | --- |",
        "| Steps | 1 | 1 | 2 |",
        "| All | 4.000 | 7.000 | 11.000 |",
        "| cuBLAS | 0.000 | 5.000 | 5.000 |",
        "| idle | 3.000 | 0.000 | 3.000 |",
        "| `_attend` | 1.000 | 2.000 | 3.000 |",
        "| The products' limit | 0.500 | 3.200 | 3.700 |",
    ]


@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
def test_a_real_trace_has_the_steps_of_the_last_batch(tiny_llama, tmp_path, device):
    options = {"profiler_config": {"torch_profiler_dir": str(tmp_path)}, "multiprocess": False}
    options |= {"num_gpu_blocks_override": 64}
    (start,) = plan_starts("hotloop", Shape.load(tiny_llama), device, ["batch1"], options, 0)
    engine = profile.Profiled(tiny_llama, device, start.settings)
    with engine.llm:
        engine.generate([[5] * 9], [2])
        engine.generate([[6] * 70, [7] * 4], [3, 2])
    events = json.loads(engine.trace.read_bytes())["traceEvents"]
    steps = profile.find_steps(events)
    assert [(step.requests, step.tokens) for step in steps] == [(2, 74), (2, 2), (1, 1)]
    attended = {step for name, step, _ in profile.charges(events, steps) if name == "`_attend`"}
    assert attended == (set(steps) if device == "cuda" else set())

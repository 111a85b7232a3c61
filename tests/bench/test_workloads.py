"""The workloads send what they say, and their figures and limits are computed rightly."""

import itertools
import math
import time

import pytest
import torch
from transformers import AutoConfig, AutoModelForCausalLM

from bench.engines import Batch, Engine
from bench.hardware import H100, Device
from bench.limits import Limits
from bench.plan import plan_starts
from bench.shape import Shape, shape_names
from bench.trial import Trial
from bench.workloads import WORKLOADS, steady_requests, throughput_lengths

BASIC = ["latency", "decode64", "prefill", "throughput", "startup"]


class Scripted(Engine):
    """Claims 50 ms for the first token and 2 ms for each further step, and keeps its calls."""

    def __init__(self, missing=0, cached=0):
        self.calls, self.missing, self.cached = [], missing, cached

    def generate(self, prompts, lengths, **sampling):
        self.calls.append((prompts, lengths, sampling))
        produced = [length - self.missing for length in lengths]
        return Batch(0.05 + 0.002 * (max(lengths) - 1), produced, self.cached)


class Streaming(Engine):
    """Gives every stream a token a step, on a clock of its own: 5 ms, and 40 ms more to prefill."""

    def __init__(self, monkeypatch):
        self.now, self.left, self.prefilling = 0.0, {}, False
        monkeypatch.setattr(time, "perf_counter", lambda: self.now)
        monkeypatch.setattr(time, "sleep", self.sleep)

    def sleep(self, seconds):
        self.now += seconds + 1e-9

    def add_stream(self, request_id, prompt, length):
        self.left[request_id], self.prefilling = length, True

    def idle(self):
        return not self.left

    def step(self):
        self.now += 0.045 if self.prefilling else 0.005
        outputs = [(request_id, 1) for request_id in self.left]
        self.left = {request_id: n - 1 for request_id, n in self.left.items() if n > 1}
        self.prefilling = False
        return outputs


def measure(workload, engine, shape="llama-3.1-8b", device=H100, repeats=1, **settings):
    shape = Shape.load(shape)
    limits = Limits.of(shape, device, {"dtype": "bfloat16"} | settings)
    return WORKLOADS[workload].measure(Trial(engine, shape.vocab, limits), repeats)


def test_throughput_sends_the_published_token_counts():
    engine = Scripted()
    (figure,) = measure("throughput", engine)
    prompts, lengths, sampling = engine.calls[-1]
    assert (len(prompts), sum(map(len, prompts)), sum(lengths)) == (512, 282_499, 290_614)
    assert sampling == {"temperature": 0.6}
    assert min(map(min, prompts)) >= 1000 and max(map(max, prompts)) < 100_000
    assert figure.samples == [pytest.approx(290_614 / (0.05 + 0.002 * (max(lengths) - 1)))]


@pytest.mark.parametrize(("name", "batch", "prompt"), [("latency", 1, 128), ("decode64", 64, 1024)])
def test_decoding_subtracts_and_reports_the_time_to_first_token(name, batch, prompt):
    engine = Scripted()
    step, first = measure(name, engine, repeats=3)
    assert step.samples == pytest.approx([2] * 3)
    assert first.samples == pytest.approx([50] * 3)
    assert [lengths for _, lengths, _ in engine.calls] == [
        [length] * batch for length in (32, 1, 256, 1, 256, 1, 256)
    ]
    prompts = [tuple(prompt) for call in engine.calls for prompt in call[0]]
    assert {len(tokens) for tokens in prompts} == {prompt}
    assert len({tokens[:16] for tokens in prompts}) == len(prompts)


def test_the_prefix_is_shared_within_a_run_and_not_between_runs():
    engine = Scripted(cached=127 * 2000)
    measure("shared_prefix", engine, repeats=2)
    prefixes = [{tuple(prompt[:2000]) for prompt in call[0]} for call in engine.calls]
    assert [len(run) for run in prefixes] == [1, 1, 1]
    assert len(set().union(*prefixes)) == 3
    assert len({tuple(prompt) for prompt in engine.calls[-1][0]}) == 128


def test_an_option_is_timed_beside_the_same_requests_without_it():
    engine = Scripted()
    measure("top_k_top_p", engine)
    (_, lengths, with_it), (_, same_lengths, without) = engine.calls[-2:]
    assert lengths == same_lengths == [out // 8 for _, out in throughput_lengths()]
    assert with_it == without | {"top_k": 50, "top_p": 0.9}


def test_structured_is_decode64_with_a_schema_and_then_without():
    engine, plain = Scripted(), Scripted()
    figures = measure("structured", engine)
    measure("decode64", plain)
    assert [figure.name for figure in figures] == ["", "without it", "first token"]
    assert [call[1] for call in engine.calls] == [call[1] for call in plain.calls] * 2
    assert [list(call[2]) for call in engine.calls] == [["structured_outputs"]] * 3 + [[]] * 3


@pytest.mark.parametrize(
    ("engine", "message"), [(Scripted(missing=1), "produced"), (Scripted(cached=16), "cache")]
)
def test_an_engine_that_skips_work_gets_no_figure(engine, message):
    with pytest.raises(RuntimeError, match=message):
        measure("latency", engine)


def test_steady_arrivals_show_prefill_stalls_in_the_p99_gap(monkeypatch):
    arrivals, lengths = steady_requests()
    assert len(arrivals) == len(lengths) == 80
    assert all(a < b for a, b in itertools.pairwise(arrivals))
    assert 3 < arrivals[-1] < 5
    p99, _, first = measure("steady", Streaming(monkeypatch))
    assert p99.samples == [pytest.approx(45)]
    assert 45 <= first.samples[0] <= 90  # Its own prefill, and the step that it arrived in.


def test_the_long_context_separates_the_first_token_from_the_rest(monkeypatch):
    step, first = measure("long_context", Streaming(monkeypatch))
    assert (step.median, first.median) == pytest.approx((5, 45))


@pytest.mark.parametrize(
    ("shape", "expected"),
    [("llama-3.1-8b", [5.0, 8.2, 54_000, 13_200]), ("qwen3-0.6b", [0.41, 3.2, 703_000, 27_000])],
)
def test_limits_on_an_h100_match_those_worked_out_separately(shape, expected):
    limits = [measure(name, Scripted(), shape)[0].limit for name in BASIC[:4]]
    assert limits == pytest.approx(expected, rel=0.01)


def test_limits_on_a_cpu_match_those_worked_out_separately():
    cpu = Device("cpu", "two cores", 30e9, 127e9, 127e9)
    single, _ = measure("batch1", Scripted(), "smollm2-135m", cpu, dtype="float32")
    limits = Limits.of(Shape.load("smollm2-135m"), cpu, {"dtype": "float32"})
    mean_of_mixed32 = [(144, 80)] * 32
    # 134.5 million weights in 16 bits, and 96 tokens of keys and values in 32
    assert single.limit == pytest.approx(30e9 / (2 * 134.5e6 + 96 * 46_080), rel=0.01)
    assert 32 * 80 / limits.batch_seconds(mean_of_mixed32) == pytest.approx(185, rel=0.02)


def test_a_float32_checkpoint_is_read_in_32_bits():
    cpu, shape = Device("cpu", "two cores", 30e9, 127e9, 127e9), Shape.load("smollm2-135m")
    wide = Shape(shape.folder, shape.config | {"torch_dtype": "float32"})
    assert 1 / Limits.of(wide, cpu, {"dtype": "float32"}).weight_read == pytest.approx(56, rel=0.01)


def test_fp8_halves_the_layers_but_not_the_head():
    step, _ = measure("latency", Scripted(), quantization="fp8")
    assert step.limit == pytest.approx((6.98e9 + 2 * 0.525e9 + 256 * 2**17) / 3e9, rel=0.001)


@pytest.mark.parametrize("name", shape_names())
def test_a_shape_lists_the_tensors_that_transformers_builds(name):
    shape = Shape.load(name)
    with torch.device("meta"):
        model = AutoModelForCausalLM.from_config(AutoConfig.from_pretrained(shape.folder))
    built = {key: tuple(value.shape) for key, value in model.named_parameters()}
    # In memory, but not on disk, it stacks a layer's experts.
    assert shape.expert_weights == sum(math.prod(s) for s in built.values() if len(s) == 3)
    listed = {key: size for key, size in shape.tensors().items() if ".experts." not in key}
    assert listed == {key: size for key, size in built.items() if len(size) < 3}
    billions = {"llama-3.1-8b": 8.03, "qwen3-0.6b": 0.6, "qwen2.5-3b": 3.09, "smollm2-135m": 0.135}
    billions["qwen3-30b-a3b"] = 30.5
    total = sum(map(math.prod, shape.tensors().values()))
    assert total / 1e9 == pytest.approx(billions[name], rel=0.01)


def starts(engine, workloads, warm_starts=0, **overrides):
    shape = Shape.load("llama-3.1-8b")
    planned = plan_starts(engine, shape, "cuda", workloads, overrides, warm_starts)
    return [start.workloads for start in planned]


def test_workloads_share_a_start_wherever_their_settings_allow():
    further = ["long_context", "steady", "detokenize", "load"]
    first = ["startup", *BASIC[:4], "steady"]
    assert starts("vllm", BASIC + further, 2) == [first, ["startup"], ["startup"], ["long_context"]]
    assert starts("hotloop", further) == [["steady"], ["load", "detokenize"], ["long_context"]]
    assert starts("vllm", further, max_model_len=32_768) == [["long_context", "steady"]]


def test_the_kv_capacity_is_reported_once_and_only_at_the_commands_own_settings():
    def reporting(*workloads):
        planned = plan_starts("hotloop", Shape.load("llama-3.1-8b"), "cuda", workloads, {}, 2)
        return [start.workloads for start in planned if start.report_capacity]

    assert reporting("long_context", "startup", "steady") == [["startup", "steady"]]
    assert reporting("long_context", "lora") == []


def test_settings_that_a_workload_cannot_run_under_are_refused():
    with pytest.raises(ValueError, match="context of 32064"):
        starts("hotloop", ["long_context"], max_model_len=8192)
    with pytest.raises(ValueError, match="load_format"):
        starts("hotloop", ["load"], load_format="dummy")

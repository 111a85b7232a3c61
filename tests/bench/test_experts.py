"""Shapes with experts: their sizes and limits, and the count of experts that a step touches."""

import math
from types import SimpleNamespace

import numpy as np
import pytest
import torch
from transformers import AutoModelForCausalLM

from bench import checkpoint, routing, sweep_moe
from bench.engines import ENGINES, Batch, Engine
from bench.hardware import H100
from bench.limits import Limits
from bench.plan import plan_starts
from bench.report import markdown
from bench.results import EXPERTS
from bench.shape import Shape
from bench.sweep_moe import MoeSweep
from bench.trial import Trial
from bench.workloads import WORKLOADS, throughput_lengths
from hotloop.kernels import runtime
from tests.bench.test_report import record
from tests.support.checkpoints import tiny_config

LARGE = Shape.load("qwen3-30b-a3b")


def trial_of(engine, shape):
    return Trial(engine, shape.vocab, Limits.of(shape, H100, {"dtype": "bfloat16"}))


def test_the_large_shape_has_the_published_numbers_of_weights():
    assert sum(map(math.prod, LARGE.tensors().values())) == pytest.approx(30.5e9, rel=0.002)
    active = LARGE.layer_weights + 2 * LARGE.head_weights + LARGE.expert_weights * 8 / 128
    assert active == pytest.approx(3.35e9, rel=0.002)


@pytest.mark.parametrize("family", ["mixtral", "qwen3-moe-mixed"])
def test_transformers_reads_the_generated_checkpoints(family, tmp_path):
    tiny_config(family).save_pretrained(tmp_path)
    checkpoint.write_weights(Shape.load(tmp_path), tmp_path)
    _, problems = AutoModelForCausalLM.from_pretrained(tmp_path, output_loading_info=True)
    assert not any(problems.values())


def test_limits_count_the_experts_that_a_step_is_likely_to_read():
    limits = Limits.of(LARGE, H100, {"dtype": "bfloat16"})
    assert limits.experts_touched(1) == 8
    chosen = torch.rand(200, 16, 128).topk(8).indices
    mean = np.mean([len(step.unique()) for step in chosen])
    assert limits.experts_touched(16) == pytest.approx(mean, rel=0.02)
    assert limits.step_seconds(1, 0) == pytest.approx(6.08e9 / H100.bytes_per_second, rel=0.01)
    crowded = Limits.of(LARGE, H100, {"dtype": "bfloat16"} | LARGE.extra("settings"))
    lengths = throughput_lengths()
    assert crowded.batch_seconds(lengths) > 1.5 * limits.batch_seconds(lengths)


def test_both_engines_get_the_same_cache_and_count_in_a_start_of_their_own():
    for engine in ("hotloop", "vllm"):
        timed, counted = plan_starts(engine, LARGE, "cuda", ["latency", "experts"], {}, 0)
        assert Limits.of(LARGE, H100, timed.settings).capacity == 129_024
        assert counted.settings == timed.settings | routing.SETTINGS[engine]
    with pytest.raises(ValueError, match="needs a shape with experts"):
        plan_starts("hotloop", Shape.load("qwen3-0.6b"), "cuda", ["experts"], {}, 0)


@pytest.mark.parametrize("name", ["hotloop", "transformers"])
def test_random_weights_spread_tokens_over_the_experts(name, tmp_path):
    sizes = {"num_experts": 128, "num_experts_per_tok": 8, "moe_intermediate_size": 8}
    tiny_config("qwen3-moe", **sizes, vocab_size=8000, hidden_size=256).save_pretrained(tmp_path)
    shape = Shape.load(tmp_path)
    (start,) = plan_starts(name, shape, "cpu", ["experts_small"], {}, 0)
    engine = ENGINES[name](str(tmp_path), "cpu", start.settings | {"multiprocess": False})
    try:
        (figure,) = WORKLOADS["experts_small"].measure(trial_of(engine, shape), 1)
    finally:
        engine.close()
    assert figure.median == pytest.approx(figure.limit, rel=0.06)


def test_routes_that_vllm_returns_are_counted_by_generated_token():
    class Returning(Engine):
        """Its second layer has no experts, and its prompts use others than its outputs."""

        def generate(self, prompts, lengths, **sampling):
            routes = np.zeros((len(prompts), 8 + 15, 2, 2), np.uint8)
            routes[:, :8, 0] = 99
            routes[:, 8:, 0, 1] = 1 + np.arange(len(prompts))[:, None] % 4
            return Batch(1, list(lengths), 0, [SimpleNamespace(routed_experts=r) for r in routes])

    (figure,) = WORKLOADS["experts_small"].measure(trial_of(Returning(), LARGE), 1)
    assert figure.samples == [5]


def test_the_report_says_when_routing_differs_and_that_the_peer_is_untuned():
    untuned = {"caveat": LARGE.extra("caveats")["vllm"]}
    ours = record("hotloop", "experts", [125.0], EXPERTS, 126.0)
    alike, collapsed = (
        markdown([ours, record("vllm", "experts", [count], EXPERTS, resolved=untuned)])
        for count in (124.0, 8.0)
    )
    assert "vLLM is untuned for this shape" in alike and "route differently" not in alike
    assert "route differently" in collapsed


@pytest.mark.parametrize("options", [[], ["blocks"]])
def test_the_sweep_compiles_ahead_every_variant_that_it_times(
    options, tmp_path, monkeypatch, capsys
):
    tiny_config("qwen3-moe", hidden_size=256, moe_intermediate_size=256).save_pretrained(tmp_path)
    seen = set()
    monkeypatch.setattr(runtime, "target_of", lambda _: runtime.Target(90, 132, 227 * 1024))
    monkeypatch.setattr(runtime, "launch", lambda k, *_, **fixed: seen.add((k, *fixed.items())))
    monkeypatch.setattr(sweep_moe, "microseconds", lambda function: function() or 1.0)
    options = [*options, "1,64"]
    for launch in MoeSweep(str(tmp_path), options, compiling=True, device="cpu").launches():
        launch()
    compiled = set(seen)
    MoeSweep(str(tmp_path), options, compiling=False, device="cpu").run()
    assert seen == compiled
    assert "down: grouped(64," in capsys.readouterr().out

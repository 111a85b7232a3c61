"""The LoRA workloads, on a real engine with the adapters that they write."""

from unittest import mock

from bench.engines import Hotloop
from bench.hardware import Device
from bench.limits import Limits
from bench.plan import plan_starts
from bench.shape import Shape
from bench.trial import Trial
from bench.workloads import WORKLOADS


def test_requests_are_spread_over_eight_adapters_and_then_run_without(tiny_llama):
    shape = Shape.load(tiny_llama)
    (start,) = plan_starts("hotloop", shape, "cpu", ["lora_small"], {"multiprocess": False}, 0)
    engine = Hotloop(tiny_llama, "cpu", start.settings)
    limits = Limits.of(shape, Device("cpu", "a CPU", 30e9, 127e9, 127e9), start.settings)
    with engine.llm as llm, mock.patch.object(llm, "generate", wraps=llm.generate) as generate:
        figures = WORKLOADS["lora_small"].measure(Trial(engine, shape.vocab, limits), 1)
        assert len({adapter.digest for adapter in llm.describe_loras().values()}) == 8
    used = [call.kwargs["lora_request"] or [] for call in generate.call_args_list]
    assert [[a.lora_int_id for a in call] for call in used] == [[*range(1, 9)] * 2] * 3 + [[]] * 3
    assert [figure.name for figure in figures[:2]] == ["", "without it"]

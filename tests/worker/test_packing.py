"""The float16 copies that a CPU multiplies by lose nothing, and never outlive their weights."""

import pytest
import torch

from hotloop.kernels import matmul_cpu
from hotloop.worker import packing
from hotloop.worker.models.layers import Linear
from tests.engine.support import load_reference, start
from tests.live.support import SMALL, assert_serves, trained
from tests.support.checkpoints import tiny_model

pytestmark = pytest.mark.skipif(
    "fbgemm" not in torch.backends.quantized.supported_engines, reason="needs an x86 processor"
)


@pytest.fixture
def parts(monkeypatch):
    """The products of the engine that is started next."""
    found, build = [], packing.Packing.__init__

    def spy(self, runner):
        found.extend(each for each in runner.model.modules() if isinstance(each, Linear))
        build(self, runner)

    monkeypatch.setattr(packing.Packing, "__init__", spy)
    return found


@pytest.fixture(scope="module")
def narrow(tmp_path_factory):
    """A Qwen2, which has biases, saved in bfloat16."""
    folder = tmp_path_factory.mktemp("narrow")
    tiny_model("qwen2").bfloat16().save_pretrained(folder)
    return str(folder)


def packed(parts):
    return {part.operand.packed is not None for part in parts}


@pytest.mark.parametrize("tokens", [1, 7, 130])
@pytest.mark.parametrize("column_major", [False, True])
def test_a_packed_product_equals_double_precision(tokens, column_major):
    torch.manual_seed(0)
    x, bias = torch.randn(tokens, 600), torch.randn(45)
    weight = (torch.randn(45, 600) * 0.03).bfloat16().float()
    weight = weight.T.contiguous().T if column_major else weight
    exact = (x.double() @ weight.double().T + bias).float()
    torch.testing.assert_close(matmul_cpu.matmul_packed(x, matmul_cpu.pack(weight, bias)), exact)


@pytest.mark.parametrize("value", [1 + 2**-15, 2.0**20, torch.nan])
def test_a_weight_with_one_value_that_float16_cannot_hold_is_not_packed(value):
    weight = torch.ones(2, 8)
    assert matmul_cpu.pack(weight, None) is not None
    weight[1, 3] = value
    assert matmul_cpu.pack(weight, None) is None


def test_the_copies_follow_every_change_of_the_weights(narrow, parts):
    old = load_reference(narrow)
    wide = trained(old)
    rounded = trained(old, seed=2).bfloat16()
    reference = trained(old, seed=2)
    reference.load_state_dict(rounded.state_dict())
    with start(narrow, enable_sleep_mode=True, **SMALL) as llm:
        assert packed(parts) == {True}
        assert_serves(llm, old)

        llm.update_weights(rounded.named_parameters())
        assert_serves(llm, reference)
        assert packed(parts) == {True}

        llm.update_weights(wide.named_parameters())
        assert_serves(llm, wide)
        assert packed(parts) == {False}

        llm.reload_weights()
        assert_serves(llm, old)
        llm.sleep()
        assert packed(parts) == {False}
        llm.wake_up()
        assert_serves(llm, old)
        assert packed(parts) == {True}

        llm.apply_model(lambda model: model.layers[0].down.weight.zero_().numel())
        llm.reset_prefix_cache()
        old.model.layers[0].mlp.down_proj.weight.data.zero_()
        assert_serves(llm, old)


def test_no_copies_are_made_where_memory_is_short(narrow, parts, monkeypatch):
    monkeypatch.setattr(packing, "_MOST_OF_FREE_MEMORY", 1e-9)
    with start(narrow, **SMALL) as llm:
        assert_serves(llm, load_reference(narrow))
        assert packed(parts) == {False}

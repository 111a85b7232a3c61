"""The numpy kernels for a few tokens, against the torch versions."""

import pytest
import torch
import torch.nn.functional as F

from hotloop.kernels import few_cpu
from hotloop.kernels.norm import add_norm_torch
from hotloop.kernels.operands import Norm, Stream
from hotloop.kernels.rope import HeadTransform, rope_and_cache, rope_and_cache_torch


def rms_norm(x, norm):
    assert few_cpu.suits(x)
    return add_norm_torch(Stream(x), norm, quantize=False).values


@pytest.mark.parametrize("shifted", [False, True])
def test_the_norm_equals_torchs(shifted):
    torch.manual_seed(0)
    x, gain = torch.randn(3, 70) * torch.tensor([[0.0], [0.01], [50]]), torch.randn(70)
    expected = F.rms_norm(x, (70,), gain + shifted, 1e-4)
    for rows in (slice(3), slice(0, 1), slice(2, 3)):
        found = rms_norm(x[rows], Norm(gain, 1e-4, shifted=shifted))
        torch.testing.assert_close(found, expected[rows])


def test_swiglu_equals_torchs_even_where_the_exponential_overflows():
    gate, up = torch.tensor([[-200.0, -3, 0, 0.5, 200]]), torch.tensor([[1.0, 2, 3, -4, 5]])
    found = few_cpu.quietly(few_cpu.swiglu)(torch.cat((gate, up), 1).numpy())
    torch.testing.assert_close(torch.from_numpy(found), F.silu(gate) * up)


@pytest.mark.parametrize("turned", [0, 24, 80])
@pytest.mark.parametrize("has_norms", [False, True])
def test_rope_and_the_cache_write_equal_torchs(turned, has_norms):
    torch.manual_seed(0)
    angles, qkv = torch.randn(50, turned // 2) * 3, torch.randn(5, 12, 80)
    norms = [Norm(torch.randn(80), 1e-6) for _ in "qk" if has_norms]
    transform = HeadTransform(
        torch.cat((angles.cos(), angles.sin()), 1) if turned else None, *norms
    )
    positions, slots = torch.tensor([[0, 49, 7, 8, 0], [17, 3, 47, 0, -1]], dtype=torch.int32)
    cache, expected_cache = torch.full((2, 3, 2, 3, 16, 80), torch.nan)
    assert few_cpu.suits(qkv)
    queries = rope_and_cache(qkv.flatten(1).clone(), cache, positions, slots, transform)
    rope_and_cache_torch(qkv, expected_cache, positions, slots, transform)
    torch.testing.assert_close(queries, qkv[:, :6])
    torch.testing.assert_close(cache, expected_cache, equal_nan=True)


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize("value", [1e30, torch.inf, torch.nan])
def test_a_token_out_of_range_raises_no_warning_and_harms_no_other(value):
    x = torch.tensor([[value] * 4, [2.0] * 4])
    assert rms_norm(x, Norm(torch.ones(4), 0.0))[1].tolist() == [1] * 4
    assert not rms_norm(x[:1], Norm(torch.ones(4), 0.0)).nan_to_num().any()
    transform, places = HeadTransform(torch.tensor([[1.0, 1, 0, 0]] * 2)), torch.arange(2).int()
    queries = rope_and_cache(x.repeat(1, 3), torch.empty(1, 2, 1, 2, 4), places, places, transform)
    assert queries[1, 0].tolist() == [2] * 4

"""What Gemma and Phi add to the kernels: GELU gates, shifted and trailing norms, partial RoPE."""

import pytest
import torch
import torch.nn.functional as F

from hotloop.kernels.linear import linear_triton
from hotloop.kernels.matmul_few import FewTiles
from hotloop.kernels.norm import add_norm
from hotloop.kernels.operands import Norm, Stream
from hotloop.kernels.rope import HeadTransform, rope_and_cache_torch, rope_queries
from tests.kernels.test_linear import KERNELS, both, make_weight
from tests.support.triton_device import TOLERANCE, assert_near, ints, normal


@pytest.mark.parametrize("kernel", KERNELS)
def test_a_gelu_gate_after_a_shifted_norm_matches_torch(kernel, dtype):
    tokens, tiles = KERNELS[kernel]
    weight = make_weight(40, 80, dtype, gated=True, gelu=True)
    norm = Norm(normal(80, dtype=dtype), 1e-5, shifted=True)
    x = normal(min(tokens, 9), 80, dtype=dtype)
    assert_near(*both(x, weight, norm, None, tiles), TOLERANCE[dtype])


@pytest.mark.parametrize(("tokens", "tiles"), [*KERNELS.values(), (5, FewTiles(16, 64, 64, 2, 2))])
def test_a_product_is_normalized_before_it_joins_the_stream(tokens, tiles, dtype):
    x, residual = (normal(min(tokens, 5), width, dtype=dtype) for width in (128, 72))
    weight, gain = make_weight(72, 128, dtype), normal(72, dtype=dtype)
    stream = Stream(residual.clone(), pending_norm=Norm(gain, 0.5, shifted=True))
    linear_triton(Stream(x), weight, None, stream, dtype, tiles)
    added = F.rms_norm(x.float() @ weight.values.float().T, (72,), 1 + gain.float(), 0.5)
    assert_near(add_norm(stream, None).values, residual + added, TOLERANCE[dtype])
    assert stream.pending_norm is None


def test_queries_alone_are_normalized_and_turned_in_part(dtype):
    angles, queries = normal(9, 12, scale=3), normal(3, 5, 40, dtype=dtype)
    norm, positions = Norm(normal(40, dtype=dtype), 1e-6, shifted=True), ints([8, 0, 3])
    transform = HeadTransform(torch.cat((angles.cos(), angles.sin()), 1), norm, norm)
    expected = queries.clone()
    rope_and_cache_torch(expected, None, positions, positions, transform)
    rope_queries(queries, positions, transform._replace(key_norm=None))
    assert_near(queries, expected, TOLERANCE[dtype])

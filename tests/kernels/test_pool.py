"""The pooling kernel beside its torch version."""

import pytest
import torch

from hotloop.kernels.pool import pool_torch, pool_triton
from tests.support.triton_device import DTYPES, assert_near, ints, normal


@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize(("largest", "weighted"), [(False, False), (True, False), (False, True)])
def test_spans_start_afresh_or_go_on_and_read_nothing_beyond_them(dtype, largest, weighted):
    half = int(torch.tensor(0.5).view(torch.int32))
    spans = ints([[2, 0, 70, 0, 1, half], [0, 70, 1, 1, 9, half], [1, 71, 0, 1, 1, half]])
    states, totals = normal(80, 150, dtype=dtype), normal(3, 150)
    states[71:] = totals[2] = torch.nan
    theirs = totals.clone()
    expected = pool_torch(states, spans, theirs, largest, weighted)
    assert_near(pool_triton(states, spans, totals, largest, weighted), expected, 1e-5)
    assert_near(totals, theirs, 1e-5)

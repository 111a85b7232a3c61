"""The matrix kernels, with all that is fused into them, against their torch versions."""

import psutil
import pytest
import torch
import torch.nn.functional as F

from hotloop.kernels.linear import dequantize, linear, linear_torch, linear_triton
from hotloop.kernels.matmul_cpu import AMD, AMD_AVX512, INTEL, matmul_cpu
from hotloop.kernels.matmul_few import FewTiles
from hotloop.kernels.matmul_many import ManyTiles
from hotloop.kernels.matvec import MatvecTiles
from hotloop.kernels.norm import add_norm, add_norm_torch, add_norm_triton
from hotloop.kernels.operands import FP8, Norm, Stream, Weight
from hotloop.kernels.swiglu import swiglu_torch, swiglu_triton
from tests.support.triton_device import ON_GPU, TOLERANCE, assert_near, normal

KERNELS = {
    "matvec": (1, MatvecTiles(4, 128, 4)),
    "few": (19, FewTiles(16, 64, 128, 2)),
    "many": (150, ManyTiles(64, 64, 128, 2, 4, band=2)),
    "cublas": (70, None),
}


def make_weight(width, inputs, dtype, gated=False, bias=False, scale_rows=0, **options):
    rows = width * (1 + gated)
    values, scales = normal(rows, inputs, dtype=dtype, scale=inputs**-0.5), None
    if scale_rows:
        values = normal(rows, inputs, scale=20).to(FP8)
        scales = (normal(scale_rows, rows).abs() + 0.5) / (20 * inputs**0.5)
    return Weight(values, normal(rows, dtype=dtype) if bias else None, scales, gated, **options)


def make_norm(width, dtype, centered=False):
    bias = normal(width, dtype=dtype) if centered else None
    return Norm(1 + normal(width, dtype=dtype, scale=0.2), 1e-5, bias)


def both(x, weight, norm, residual, tiles, reference_weight=None):
    """The kernel's result and the torch version's, with any pending parts added."""
    streams = [Stream(residual.clone()) if residual is not None else None for _ in range(2)]
    ours = linear_triton(Stream(x.clone()), weight, norm, streams[0], x.dtype, tiles)
    theirs = linear_torch(Stream(x.clone()), reference_weight or weight, norm, streams[1], x.dtype)
    return add_norm(streams[0], None).values if streams[0] else ours, theirs


@pytest.mark.parametrize("kernel", KERNELS)
@pytest.mark.parametrize("fused", ["norm+bias", "norm+gate+bias", "residual"])
def test_products_match_torch_at_ragged_sizes(kernel, fused, dtype):
    tokens, tiles = KERNELS[kernel]
    width, inputs = (72, 336) if kernel != "matvec" else (70, 330)
    weight = make_weight(width, inputs, dtype, "gate" in fused, "bias" in fused)
    norm = make_norm(inputs, dtype) if "norm" in fused else None
    residual = normal(tokens, width, dtype=dtype) if fused == "residual" else None
    x = normal(tokens, inputs, dtype=dtype)
    assert_near(*both(x, weight, norm, residual, tiles), TOLERANCE[dtype])


@pytest.mark.parametrize("inputs", [512, 330])
def test_split_products_are_added_by_the_next_norm(inputs, dtype):
    x, residual = normal(5, inputs, dtype=dtype), normal(5, 80, dtype=dtype)
    tiles = FewTiles(16, 64, 64, 2, parts=4, prefetch=256)
    assert_near(*both(x, make_weight(80, inputs, dtype), None, residual, tiles), TOLERANCE[dtype])


@pytest.mark.parametrize(
    ("kernel", "scale_rows"), [("matvec", 1), ("few", 1), ("few", 3), ("many", 1), ("many", 3)]
)
@pytest.mark.parametrize("gated", [False, True])
def test_fp8_products_match_torch(kernel, scale_rows, gated, dtype):
    tokens, tiles = KERNELS[kernel]
    weight = make_weight(72, 384, dtype, gated, bias=True, scale_rows=scale_rows)
    reference = None
    if kernel == "matvec":  # it leaves its input unquantized
        reference = weight._replace(values=dequantize(weight).to(dtype), scales=None)
    x = normal(tokens, 384, dtype=dtype)
    ours, theirs = both(x, weight, make_norm(384, dtype), None, tiles, reference)
    assert_near(ours, theirs, 3e-2)


@pytest.mark.parametrize("tokens", [1, 3, 40, 200])
def test_logits_come_out_in_float32(tokens, dtype):
    x, weight = normal(tokens, 64, dtype=dtype), make_weight(101, 64, dtype)
    logits = linear(Stream(x), weight, dtype=torch.float32)
    assert logits.dtype == torch.float32
    assert_near(logits, x.double() @ weight.values.double().T, 1e-5 if ON_GPU else TOLERANCE[dtype])


@pytest.mark.gpu
@pytest.mark.parametrize("scale_rows", [0, 1, 16])
@pytest.mark.parametrize("fused", ["gate", "residual"])
def test_chosen_tiles_match_torch_at_every_batch_size(scale_rows, fused):
    dtype, gated = torch.bfloat16, fused == "gate"
    weight = make_weight(2048, 2048, dtype, gated, scale_rows=scale_rows)
    for tokens in (2, 24, 64, 100, 250, 500, 1000, 3000):
        x = normal(tokens, 2048, dtype=dtype)
        ours, theirs = (None if gated else Stream(x.clone()) for _ in range(2))
        result = linear(Stream(x), weight, into=ours)
        expected = linear_torch(Stream(x), weight, None, theirs, dtype)
        assert_near(add_norm(ours, None).values if ours else result, expected, 2e-2)


@pytest.mark.gpu
@pytest.mark.parametrize("bias", [False, True])
def test_the_tiles_for_a_long_gated_product_match_torch(bias):
    weight = make_weight(14336, 4096, torch.bfloat16, True, bias)
    for tokens in (128, 144, 256, 320, 400, 512):
        x = normal(tokens, 4096, dtype=torch.bfloat16)
        expected = linear_torch(Stream(x), weight, None, None, x.dtype)
        assert_near(linear(Stream(x), weight), expected, 2e-2)


@pytest.mark.gpu
@pytest.mark.parametrize(("inputs", "scale_rows"), [(96, 0), (2048, 0), (2048, 1), (2048, 16)])
@pytest.mark.parametrize("fused", ["gate+bias", "residual", "float32"])
def test_fixed_order_gives_a_row_the_same_bits_in_any_batch(inputs, scale_rows, fused):
    dtype, options = torch.bfloat16, ("gate" in fused, "bias" in fused, scale_rows)
    weight = make_weight(2048, inputs, dtype, *options, fixed_order=True)
    x, norm = normal(3000, inputs, dtype=dtype), make_norm(inputs, dtype)
    residual = normal(3000, 2048, dtype=dtype)

    def last(tokens):
        into = Stream(residual[-tokens:].clone()) if fused == "residual" else None
        kind = torch.float32 if fused == "float32" else None
        return linear(Stream(x[-tokens:]), weight, norm, into, kind)

    whole = last(3000)
    for tokens in (1, 24, 64, 100, 250, 500, 1000):
        assert torch.equal(last(tokens), whole[-tokens:]), tokens


@pytest.mark.parametrize("centered", [False, True])
def test_add_norm_matches_torch(centered, dtype):
    x, pending, norm = (
        normal(5, 200, dtype=dtype),
        normal(2, 5, 200),
        make_norm(200, dtype, centered),
    )
    ours, theirs = Stream(x.clone(), pending), Stream(x.clone(), pending)
    expected = add_norm_torch(theirs, norm, False).values
    assert_near(add_norm_triton(ours, norm, False).values, expected, TOLERANCE[dtype])
    assert_near(ours.values, x + pending.sum(0), TOLERANCE[dtype])
    if not centered:
        plain = F.rms_norm(theirs.values.float(), (200,), norm.gain.float(), norm.eps)
        assert_near(expected, plain, TOLERANCE[dtype])


def test_quantizing_matches_torch_and_survives_a_zero_row(dtype):
    x = normal(5, 200, dtype=dtype, scale=30)
    x[2] = 0
    ours, theirs = (f(Stream(x), None, True) for f in (add_norm_triton, add_norm_torch))
    assert_near(ours.scales, theirs.scales, 1e-6)
    assert_near(ours.values, theirs.values, 2e-2)


def test_swiglu_matches_torch(dtype):
    gate_up = normal(3, 2 * 1100, dtype=dtype, scale=3)
    assert_near(swiglu_triton(gate_up), swiglu_torch(gate_up), TOLERANCE[dtype])


@pytest.fixture
def on_amd(monkeypatch):
    if torch.backends.mkl.is_available():
        monkeypatch.setattr("hotloop.kernels.matmul_cpu.method", lambda: AMD_AVX512)


@pytest.mark.parametrize("threads", [1, 3])
@pytest.mark.parametrize("tokens", [1, 2, 33])
@pytest.mark.parametrize("inputs", [2, 70])
def test_column_major_products_on_a_cpu_equal_double_precision(threads, tokens, inputs, on_amd):
    torch.manual_seed(0)
    x, weight, bias = torch.randn(tokens, inputs), torch.randn(inputs, 45).T, torch.randn(45)
    exact, before = x.double() @ weight.double().T, torch.get_num_threads()
    torch.set_num_threads(threads)
    try:
        torch.testing.assert_close(matmul_cpu(x, weight, None), exact.float())
        torch.testing.assert_close(matmul_cpu(x, weight, bias), (exact + bias).float())
    finally:
        torch.set_num_threads(before)


@pytest.mark.parametrize("tokens", [1, 2, 12, 13, 64, 65, 129])
@pytest.mark.parametrize("outputs", [5, 109, 192])
@pytest.mark.parametrize("method", [INTEL, AMD], ids=["intel", "amd"])
def test_row_major_products_on_a_cpu_equal_double_precision(tokens, outputs, method, monkeypatch):
    monkeypatch.setattr("hotloop.kernels.matmul_cpu.method", lambda: method)
    torch.manual_seed(0)
    x, weight, bias = torch.randn(tokens, 70), torch.randn(outputs, 70), torch.randn(outputs)
    exact = x.double() @ weight.double().T
    torch.testing.assert_close(matmul_cpu(x, weight, None), exact.float())
    torch.testing.assert_close(matmul_cpu(x, weight, bias), (exact + bias).float())


def test_products_on_a_cpu_keep_little_memory_for_each_batch_size(on_amd):
    weight, x = torch.randn(576, 960).T, torch.randn(400, 576)
    matmul_cpu(x, weight, None)
    before = psutil.Process().memory_info().rss
    for tokens in range(2, 400):
        assert matmul_cpu(x[:tokens], weight, None).shape == (tokens, 960)
    assert psutil.Process().memory_info().rss - before < 80 * 2**20

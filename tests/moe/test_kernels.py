"""The routing, sorting and expert kernels against their torch versions, in poisoned memory."""

import pytest
import torch
import torch.nn.functional as F

from hotloop.kernels import runtime
from hotloop.kernels.matvec import MatvecTiles
from hotloop.kernels.moe import (
    ExpertWeights,
    run_experts,
    run_experts_torch,
    run_experts_triton,
    tiles_for,
)
from hotloop.kernels.moe_grouped import GroupedTiles
from hotloop.kernels.moe_route import ABSENT, Routes, route_torch, route_triton
from hotloop.kernels.moe_sort import UNUSED, sort_torch, sort_triton
from hotloop.kernels.norm import add_norm
from hotloop.kernels.operands import FP8, Stream
from tests.kernels.conftest import dtype, triton_kernels  # noqa: F401
from tests.support.triton_device import DEVICE, DTYPES, TOLERANCE, assert_near, ints, normal

NAN = float("nan")
SLOTS, EMPTY_SLOT, TOP_K = 5, 0, 3
KERNELS = {
    "matvec": (3, (MatvecTiles(32, 128, 4), MatvecTiles(32, 128, 4))),
    "grouped": (37, (GroupedTiles(16, 64, 128, 2, band=2), GroupedTiles(16, 128, 128, 2))),
}


@pytest.fixture(autouse=True)
def poisoned_memory(monkeypatch):
    """Whatever a kernel reads and none has written is NaN, or an index far out of range."""
    new_empty = torch.Tensor.new_empty

    def poisoned(*args, **options):
        made = new_empty(*args, **options)
        return made.fill_(NAN if made.is_floating_point() else 2**30)

    monkeypatch.setattr(torch.Tensor, "new_empty", poisoned)


def make_experts(hidden, inner, dtype, scales=None, **options):  # noqa: F811
    """scales: None, "channel" or "block". No token is sent to `EMPTY_SLOT`, which holds NaN."""
    values, factors = [], []
    for outputs, inputs in ((2 * inner, hidden), (hidden, inner)):
        weight, factor = normal(SLOTS, outputs, inputs, scale=20 if scales else inputs**-0.5), None
        weight[EMPTY_SLOT] = NAN
        if scales:
            rows = runtime.ceil_div(inputs, 128) if scales == "block" else 1
            factor = (normal(SLOTS, rows, outputs).abs() + 0.5) / (20 * inputs**0.5)
            factor[EMPTY_SLOT] = NAN
        values.append(weight.to(FP8 if scales else dtype))
        factors.append(factor)
    return ExpertWeights(*values, *factors, SLOTS, **options)


def make_tokens(tokens, hidden, dtype):  # noqa: F811
    """Token 1 is padding that holds NaN, and token 0's second expert is elsewhere."""
    x, logits = normal(tokens, hidden, dtype=dtype), normal(tokens, SLOTS)
    logits[:, EMPTY_SLOT] = -100
    weights, ids = route_torch(logits, TOP_K, True, None)
    x[1:2], ids[1:2], weights[1:2], ids[0, 1] = NAN, ABSENT, NAN, ABSENT
    return x, Routes(weights, ids)


def through_kernels(x, routes, experts, residual, tiles):
    stream = Stream(residual.clone())
    run_experts_triton(x, routes, experts, stream, tiles)
    return add_norm(stream, None).values


@pytest.mark.parametrize("renormalize", [False, True])
@pytest.mark.parametrize(("experts", "top_k"), [(128, 8), (6, 3), (4, 4), (1, 1)])
def test_routing_matches_a_softmax_and_its_largest_values(experts, top_k, renormalize):
    logits = normal(4, experts, scale=3)
    weights, ids = logits.softmax(1).topk(top_k)
    weights = weights / weights.sum(1, keepdim=True) if renormalize else weights
    for version in (route_torch, route_triton):
        routes = version(logits, top_k, renormalize, None)
        assert routes.ids.tolist() == ids.tolist()
        assert_near(routes.weights, weights, 1e-5)


@pytest.mark.filterwarnings("ignore::RuntimeWarning")
@pytest.mark.parametrize("version", [route_torch, route_triton])
def test_no_logits_make_a_wrong_index_and_padding_goes_nowhere(version):
    logits = torch.zeros(6, 6, device=DEVICE)
    logits[1], logits[2], logits[3, :4], logits[4, 5], logits[5] = NAN, -torch.inf, NAN, 1e999, NAN
    routes = version(logits, 3, True, ints([0, 7, 8, 9, 10, -1]))
    assert routes.ids.tolist() == [*[[0, 1, 2]] * 3, [4, 5, 0], [5, 0, 1], [ABSENT] * 3]
    assert routes.weights[5].tolist() == [0, 0, 0]


@pytest.mark.parametrize(
    "ids",
    [
        torch.arange(1100) * 7919 % 11 % 7 - 1,  # several blocks, and uneven
        torch.arange(7) - 1,  # the worst case for the number of tiles
        torch.full((32,), 5),
        torch.full((3,), ABSENT),
    ],
)
def test_the_sort_lays_out_every_pair_once_in_its_experts_tiles(ids):
    ids = ints(ids)
    ours, theirs = sort_triton(ids, 6, 16), sort_torch(ids, 6, 16)
    used = theirs.owners != UNUSED
    assert ours.owners.equal(theirs.owners) and ours.pairs[used].equal(theirs.pairs[used])
    tile, _ = (filled := theirs.pairs >= 0).nonzero().T
    assert sorted(theirs.pairs[filled].tolist()) == list(range(len(ids)))
    assert ids[theirs.pairs[filled]].equal(theirs.owners[tile])


def test_the_torch_version_is_each_tokens_own_sum_of_mlps():
    experts, (x, routes) = make_experts(24, 40, torch.float32), make_tokens(9, 24, torch.float32)
    expected = torch.zeros_like(x)
    for token, choice in (routes.ids != ABSENT).nonzero():
        slot = routes.ids[token, choice]
        gate, up = (experts.gate_up[slot] @ x[token]).chunk(2)
        expected[token] += routes.weights[token, choice] * experts.down[slot] @ (F.silu(gate) * up)
    assert_near(run_experts_torch(x, routes, experts, None), expected, 1e-5)


@pytest.mark.parametrize("kernel", KERNELS)
def test_experts_match_torch_at_ragged_sizes(kernel, dtype):  # noqa: F811
    tokens, tiles = KERNELS[kernel]
    experts, (x, routes) = make_experts(136, 72, dtype), make_tokens(tokens, 136, dtype)
    residual = normal(tokens, 136, dtype=dtype, scale=0.1)
    expected = run_experts_torch(x, routes, experts, Stream(residual.clone()))
    ours = through_kernels(x, routes, experts, residual, tiles)
    assert_near(ours, expected, 2 * TOLERANCE[dtype])
    assert ours[1].equal(residual[1])


@pytest.mark.filterwarnings("ignore::RuntimeWarning")
@pytest.mark.parametrize("kernel", KERNELS)
@pytest.mark.parametrize("scales", ["channel", "block"])
def test_fp8_experts_match_torch(kernel, scales):
    from hotloop.kernels.linear import dequantize

    (tokens, tiles), kind = KERNELS[kernel], DTYPES[0]
    experts = reference = make_experts(144, 160, kind, scales)
    x, routes = make_tokens(min(tokens, 7), 144, kind)
    if kernel == "matvec":  # it leaves its inputs unquantized
        plain = ([dequantize(weight) for weight in experts.of(slot)] for slot in range(SLOTS))
        stacked = (torch.stack(each).to(kind) for each in zip(*plain, strict=True))
        reference = ExpertWeights(*stacked, None, None, SLOTS)
    expected = run_experts_torch(x, routes, reference, None)
    ours = through_kernels(x, routes, experts, torch.zeros_like(x), tiles)
    # A last bit that differs before the second quantizing moves one value by a whole FP8 step.
    assert_near(ours, expected, 2 * TOLERANCE[kind] + (0.01 if kernel == "grouped" else 0))


@pytest.mark.parametrize("tokens", [0, 1, 6])
def test_without_a_stream_the_sum_is_returned(tokens):
    kind = DTYPES[0]
    experts, (x, routes) = make_experts(32, 32, kind), make_tokens(6, 32, kind)
    x, routes = x[:tokens], Routes(*(each[:tokens] for each in routes))
    expected = run_experts_torch(x, routes, experts, None)
    torch.testing.assert_close(run_experts(x, routes, experts), expected, atol=0.02, rtol=0.02)


def test_a_fixed_order_gives_a_token_the_same_bits_in_any_batch():
    experts = make_experts(64, 64, torch.float16, fixed_order=True)
    x, routes = make_tokens(20, 64, torch.float16)
    alone = Routes(*(each[-1:].clone() for each in routes))
    target = runtime.gpu_of(x)
    assert tiles_for(alone, experts, target) != tiles_for(routes, experts, target)
    assert run_experts(x[-1:].clone(), alone, experts).equal(run_experts(x, routes, experts)[-1:])

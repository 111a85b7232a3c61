"""LoRA's kernels against merged weights, and the engine's GPU path against peft."""

import pytest
import torch

from hotloop.kernels import runtime
from hotloop.kernels.lora import RANK_STEP, Deltas, lora_embedding, lora_linear
from hotloop.kernels.lora_groups import BASE, group
from hotloop.kernels.operands import Stream, Weight
from tests.engine.support import random_ids, start
from tests.lora.support import EVERYTHING
from tests.support.checkpoints import save_tiny
from tests.support.offline_compile import compile_engine, compile_offline
from tests.support.replay import triton_path
from tests.support.triton_device import (
    DEVICE,
    DTYPES,
    INTERPRETED,
    ON_GPU,
    TOLERANCE,
    assert_near,
    ints,
    normal,
)

RANKS = [(16, 16, 16), (32, 0, 16), (0, 48, 0), (0, 0, 0)]
"""For each slot, of each source."""


@pytest.fixture(params=["triton"] if ON_GPU else ["triton", "torch"])
def version(request, monkeypatch):
    torch.manual_seed(0)
    if request.param == "triton" and not ON_GPU:
        monkeypatch.setattr(runtime, "target_of", lambda device: INTERPRETED)


def random_deltas(inputs, widths, dtype):
    """Also returns each slot's change to the weight, and none last. Unused memory is NaN."""
    capacity = 48 * sum(inputs + width for width in widths)
    pool = torch.full((len(RANKS), capacity), torch.nan, dtype=dtype, device=DEVICE)
    merged = torch.zeros(len(RANKS) + 1, sum(widths), inputs, device=DEVICE)
    places = []
    for slot, ranks in enumerate(RANKS):
        start = 0
        for rank, width, change in zip(ranks, widths, merged[slot].split(widths), strict=False):
            a, b = (normal(rank, size, dtype=dtype, scale=0.15) for size in (inputs, width))
            places.append((start // RANK_STEP, rank))
            both = torch.cat([a.flatten(), b.flatten()])
            pool[slot, start : (start := start + len(both))] = both
            change += b.float().T @ a.float()
    directory = ints(places).view(len(RANKS), len(widths), 2)
    return Deltas(pool, directory, inputs, tuple(widths), 48), merged


def random_slots(tokens):
    return ints(torch.randint(BASE, len(RANKS), (tokens,)))


@pytest.mark.parametrize(("tokens", "num_slots"), [(1, 1), (5, 8), (85, 4), (700, 2), (40, 17)])
def test_every_token_is_in_one_tile_of_its_slot(version, tokens, num_slots):
    table, index = ints(torch.randint(BASE, num_slots, (50,))), ints(torch.randint(50, (tokens,)))
    for groups in (group(table, index, num_slots), group(table[index], None, num_slots)):
        inside = groups.members >= 0
        assert sorted(groups.members[inside].tolist()) == list(range(tokens))
        owners = groups.slots[:, None].expand_as(inside)[inside]
        assert owners.tolist() == table[index][groups.members[inside]].tolist()


@pytest.mark.parametrize("dtype", DTYPES if ON_GPU else DTYPES[1:], ids=str)
@pytest.mark.parametrize(
    ("tokens", "inputs", "widths", "kind"),
    [
        (1, 64, [40], "plain"),
        (21, 200, [300, 24, 24], "plain"),
        (21, 72, [260, 260], "gated"),
        (9, 1024, [64], "into"),  # in 16 bits, the base product leaves its parts pending
        (260, 64, [136, 136], "gated"),
        *[(n, 4096, [4096, 1024, 1024], "plain") for n in (64, 2100) if ON_GPU],
    ],
)
def test_a_product_equals_that_with_merged_weights(version, dtype, tokens, inputs, widths, kind):
    (deltas, merged), slots = random_deltas(inputs, widths, dtype), random_slots(tokens)
    x = normal(tokens, inputs, dtype=dtype, scale=inputs**-0.5)
    weight = Weight(normal(sum(widths), inputs, dtype=dtype, scale=0.3), gated=kind == "gated")
    each = x.float() @ (weight.values + merged).mT
    expected = each[slots, torch.arange(tokens)]
    if kind == "gated":
        expected = torch.nn.functional.silu(expected[:, : widths[0]]) * expected[:, widths[0] :]
    into = Stream(normal(tokens, widths[0], dtype=dtype)) if kind == "into" else None
    expected += into.values if into else 0

    y = lora_linear(Stream(x), weight, deltas, group(slots, None, len(RANKS)), into=into)
    if into:
        y = into.values if into.pending is None else into.values + into.pending.sum(0)
    assert_near(y, expected, 2 * TOLERANCE[dtype])


def test_an_embedding_equals_that_with_merged_weights(version):
    (deltas, merged), slots = random_deltas(90, [72], DTYPES[1]), random_slots(30)
    ids, y = ints(torch.randint(90, (30,))), normal(30, 72, dtype=DTYPES[1], scale=0.1)
    expected = y + merged[slots, :, ids]
    actual = lora_embedding(ids, y, deltas, group(slots, None, len(RANKS)))
    assert_near(actual, expected, TOLERANCE[DTYPES[1]])


@pytest.mark.parametrize("version", ["triton"], indirect=True)
def test_in_a_fixed_order_a_token_has_the_same_bits_in_any_batch(version):
    (deltas, _), slots = random_deltas(520, [32, 32], DTYPES[1]), random_slots(70)
    x, values = normal(70, 520, dtype=DTYPES[1]), normal(64, 520, dtype=DTYPES[1], scale=0.05)
    weight = Weight(values, gated=True, fixed_order=True)

    def run(part):
        groups = group(slots[part].clone(), None, len(RANKS), fixed_order=True)
        return lora_linear(Stream(x[part].clone()), weight, deltas, groups)

    assert torch.equal(run(slice(None))[60:], run(slice(60, None)))


@pytest.mark.skipif(ON_GPU, reason="tests/gpu runs the real thing")
@pytest.mark.slow
def test_replayed_graphs_follow_the_batch_and_the_slots(shelf):
    whole, small, third = (shelf.save(target_modules=t) for t in (EVERYTHING, ["v_proj"], None))
    options = {"enable_lora": True, "max_loras": 2, "max_cpu_loras": 3, "max_num_seqs": 4}

    def replays(variant):
        keys = (key for key in graphs if isinstance(key, tuple) and variant in key)
        return sum(graphs[key].replays for key in keys)

    with triton_path((4, 16)) as graphs, start(shelf.model, **options) as llm:
        assert all(map(llm.add_lora, (whole, small, third)))
        # Too long for a graph, so the prefill is eager and drops the tokens that are not sampled.
        prompts = [random_ids(n, n) for n in (5, 9, 6)]
        shelf.check(llm, [small, None, whole], prompts, max_tokens=2)
        assert replays("lora") == 1
        plain = replays(None)
        shelf.check(llm, [None], prompts[:1], max_tokens=1)
        assert (replays("lora"), replays(None)) == (1, plain + 1)

        # A slot gets other weights. With no logprobs, sampling and the head replay too.
        outputs = shelf.generate(llm, [whole, third], prompts[:2], max_tokens=2, logprobs=None)
        assert replays("lora") == 3
    for adapter, output in zip([whole, third], outputs, strict=True):
        tokens = output.outputs[0].token_ids
        logits = shelf.references[adapter](torch.tensor([output.prompt_token_ids + tokens])).logits
        assert tokens == logits[0, -3:-1].argmax(1).tolist()


KERNELS = {"_group", "_shrink", "_expand"}


@pytest.mark.parametrize(("capability", "tokens"), [(90, 64), (80, 4096)])
def test_the_kernels_compile_with_wide_loads(capability, tokens):
    variants = compile_offline("tests.lora.offline_compile", capability, tokens, expected=KERNELS)
    assert {narrow for *_, narrow in variants} == {"False"}


@pytest.mark.slow
@pytest.mark.parametrize(
    ("capability", "options"),
    [
        (90, {"max_num_batched_tokens": 4096}),
        (80, {"dtype": "float32", "max_loras": 100}),
        (90, {"quantization": "fp8", "batch_invariant": True}),
    ],
)
def test_all_that_start_up_compiles_fits_the_chip(capability, options, tmp_path):
    sizes = {"hidden_size": 512, "intermediate_size": 1024, "head_dim": 128, "vocab_size": 8192}
    model = save_tiny(tmp_path, "qwen3", num_hidden_layers=1, **sizes)
    args = {"model": model, "max_num_batched_tokens": 256, "max_num_seqs": 8, "enable_lora": True}
    args |= {"max_loras": 8, "max_lora_rank": 32} | options
    compile_engine(capability, args, KERNELS)

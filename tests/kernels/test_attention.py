"""Paged attention and the cache write, over a cache whose unused memory is NaN."""

import numpy as np
import pytest
import torch

from hotloop.kernels import runtime
from hotloop.kernels.attention import attend_triton
from hotloop.kernels.attention_cpu import attend_singles, suits
from hotloop.kernels.attention_torch import attend_torch, pad_batches
from hotloop.kernels.attention_work import Entries, HeadLayout, WorkPlanner
from hotloop.kernels.operands import FP8, Norm
from hotloop.kernels.rope import HeadTransform, rope_and_cache_torch, rope_and_cache_triton
from tests.support.triton_device import DEVICE, ON_GPU, TOLERANCE, assert_near, ints, normal

# Each request is (tokens cached, new tokens).
MIXED = [(0, 1), (70, 1), (0, 150), (130, 3), (61, 70), (600, 1)]
LONG_DECODE = [(20_000 if ON_GPU else 900, 1), (3, 2)]


class Step:
    """A batch whose keys and values are in a shuffled, poisoned cache."""

    def __init__(self, requests, layout, soft_cap=0.0):
        self.layout, self.soft_cap, size = layout, soft_cap, layout.block_size
        starts, counts = np.array(requests, dtype=np.int32).T
        rows = np.arange(len(requests), dtype=np.int32)[::-1].copy()
        self.entries = Entries(rows, starts, counts, counts.cumsum() - counts)
        self.positions = ints(np.concatenate([np.arange(s, s + c) for s, c in requests]))
        self.queries = normal(counts.sum(), layout.heads + 2, layout.size, dtype=layout.dtype)[
            :, 2:
        ]
        lengths = np.full_like(starts, layout.keys) if layout.keys else starts + counts
        width = -(-int(lengths.max()) // size // 16) * 16 + 16
        self.table = ints(torch.randperm(len(rows) * width).view(-1, width))
        shape = (self.table.numel(), 2, layout.kv_heads, size, layout.size)
        cache = torch.full(shape, torch.nan, device=DEVICE)
        self.contexts = []
        for row, start, length in zip(rows, starts, lengths, strict=True):
            at = torch.arange(length, device=DEVICE)
            context = normal(length, 2, layout.kv_heads, layout.size).to(layout.cache_dtype).float()
            cache[self.table[row, at // size], :, :, at % size] = context
            if layout.window:
                gone = at[: max(start - layout.window + 1, 0)]
                cache[self.table[row, gone // size], :, :, gone % size] = torch.nan
            self.contexts.append(context)
        self.cache = cache.to(layout.cache_dtype)

    def blank(self):
        return torch.full_like(self.queries.flatten(1), torch.nan).contiguous()

    def by_definition(self):
        results, group = [], self.layout.heads // self.layout.kv_heads
        for context, first, count in zip(self.contexts, *self.entries[:1:-1], strict=True):
            keys, values = context.repeat_interleave(group, dim=2).unbind(1)
            tokens = slice(first, first + count)
            scores = torch.einsum("qhd,khd->hqk", self.queries[tokens].float(), keys) * 0.2
            if self.soft_cap:
                scores = self.soft_cap * torch.tanh(scores / self.soft_cap)
            age = self.positions[tokens, None] - torch.arange(len(keys), device=DEVICE)
            hidden = (age < 0) | (age >= (self.layout.window or 2**30))
            weights = scores.masked_fill(hidden & self.layout.causal, -torch.inf).softmax(2)
            results.append(torch.einsum("hqk,khd->qhd", weights, values).flatten(1))
        return torch.cat(results)

    def by_torch(self):
        out = self.blank()
        batches = pad_batches(self.entries, self.table, self.positions, self.layout)
        attend_torch(self.queries, self.cache, out, batches, 0.2, self.soft_cap)
        return out

    def by_triton(self, fixed_order=False, **wide_tiles):
        planner = WorkPlanner(self.layout, runtime.target_of(DEVICE), fixed_order)
        narrow, wide = planner.plan(self.entries)
        scratch, options = planner.scratch(DEVICE), (self.layout.window, self.soft_cap)
        launches = [
            (narrow, planner.narrow, scratch),
            (wide, planner.wide._replace(**wide_tiles), None),
        ]
        for _ in range(1 + ON_GPU):  # a second launch shows that the scratch was left clean
            out = self.blank()
            for items, tiles, parts in launches:
                padded = ints(np.concatenate([items, np.zeros((1, items.shape[1]))]))
                arguments = (self.table, self.positions, padded, 0.2, tiles, parts)
                attend_triton(self.queries, self.cache, out, *arguments, *options)
        assert scratch is None or not scratch.arrivals.any()
        return out


def check(step, **options):
    tolerance = TOLERANCE[step.layout.dtype]
    reference = step.by_torch()
    assert_near(reference, step.by_definition(), tolerance)
    assert_near(step.by_triton(**options), reference, tolerance)


@pytest.mark.parametrize(
    ("heads", "kv_heads", "size", "block_size"),
    [
        (4, 1, 128, 64),
        (6, 2, 64, 16),
        (2, 2, 80, 128),
        (7, 1, 96, 64),
        (2, 1, 256, 32),
        (20, 1, 8, 1),
    ],
)
def test_a_mixed_batch_matches_torch(heads, kv_heads, size, block_size, dtype):
    check(Step(MIXED, HeadLayout(heads, kv_heads, size, block_size, dtype, dtype)))


def test_a_long_context_is_split_and_merged(dtype):
    step = Step(LONG_DECODE, HeadLayout(4, 1, 128, 64, dtype, dtype))
    narrow, _ = WorkPlanner(step.layout, runtime.target_of(DEVICE)).plan(step.entries)
    assert narrow[0, 4] > 4
    check(step)


def test_the_longer_contexts_of_a_batch_that_runs_at_once_are_halved():
    layout = HeadLayout(8, 4, 16, 64, torch.float16, torch.float16)
    planner = WorkPlanner(layout, runtime.target_of(DEVICE))
    step = Step([(450, 1)] * (planner.fill // 2) + [(300, 1)] * (planner.fill + 1), layout)
    narrow, _ = planner.plan(step.entries)
    assert narrow[:, 4].tolist() == [2] * (planner.fill // 2 * 2) + [1] * (planner.fill + 1)
    check(step)


def test_lengths_come_from_the_device_when_the_host_overestimates(dtype):
    step = Step([(5, 1), (200, 1)], HeadLayout(4, 1, 128, 64, dtype, dtype))
    step.entries = step.entries._replace(starts=step.entries.starts + 1000)
    check(step)


def test_tiles_loaded_through_descriptors_match_torch(dtype):
    check(Step(MIXED, HeadLayout(2, 1, 80, 64, dtype, dtype)), tma=True, keys=32)


def test_fixed_order_matches_torch(dtype):
    check(Step(MIXED, HeadLayout(4, 1, 128, 64, dtype, dtype)), fixed_order=True)


@pytest.mark.parametrize(
    ("window", "block_size", "options"),
    [(1, 16, {}), (37, 4, {}), (200, 64, {"tma": True, "keys": 32}), (100, 64, {"fixed_order": 1})],
)
def test_a_window_matches_torch_and_reads_nothing_behind_it(window, block_size, options):
    layout = HeadLayout(2, 1, 16, block_size, torch.float16, torch.float16, window)
    check(Step([(0, 1), (130, 3), (0, 70), (333, 100), (600, 1)], layout), **options)


def test_a_windowed_decode_is_split_by_its_window_and_not_by_its_context():
    layout = HeadLayout(2, 1, 16, 64, torch.float32, torch.float32, window=300)
    step = Step([(2000, 1)], layout)
    narrow, _ = WorkPlanner(layout, runtime.target_of(DEVICE)).plan(step.entries)
    assert 1 < len(narrow) <= 5
    check(step)


def test_soft_capped_scores_match_torch():
    layout = HeadLayout(4, 2, 16, 16, torch.float32, torch.float32, window=90)
    check(Step([(70, 1), (61, 70)], layout, soft_cap=0.7))


@pytest.mark.parametrize("keys", [0, 300])
@pytest.mark.parametrize("requests", [[(0, 1), (0, 3), (0, 150), (0, 64)], [(5, 1)]])
def test_attention_that_is_not_causal_matches_torch(requests, keys):
    layout = HeadLayout(2, 2, 16, 16, torch.float32, torch.float32, causal=False, keys=keys)
    check(Step(requests, layout))


@pytest.mark.skipif(ON_GPU, reason="it runs only on a CPU")
@pytest.mark.parametrize("cap", [0.0, 0.7])
@pytest.mark.parametrize("options", [{}, {"window": 37}, {"causal": False, "keys": 300}])
@pytest.mark.parametrize("lengths", [(0, 70, 15, 900, 16), (0,), (70,), (2000,)], ids=str)
def test_single_tokens_on_a_cpu_match_the_definition(lengths, options, cap):
    layout = HeadLayout(6, 2, 24, 16, torch.float32, torch.float32, **options)
    step = Step([(length, 1) for length in lengths], layout, cap)
    out = step.blank()
    for attend in attend_singles(step.entries, step.table, step.positions, layout):
        attend(step.queries, step.cache, out, 0.2, cap)
    assert_near(out, step.by_definition(), TOLERANCE[torch.float32])


def test_only_so_many_keys_are_read_in_place_however_many_requests_share_them():
    layout = HeadLayout(32, 8, 64, 16, torch.float32, torch.float32)
    counts = np.array([9, *[1] * 127], np.int32)
    entries = Entries(np.arange(128), np.full(128, 16_000, np.int32), counts, counts.cumsum())
    assert np.flatnonzero(suits(entries, layout)).tolist() == [1, 2, 3, 4]


def test_an_fp8_cache_matches_torch(dtype):
    check(Step(MIXED, HeadLayout(4, 1, 128, 64, dtype, FP8)))


@pytest.mark.parametrize("seed", range(4))
def test_work_lists_cover_each_token_once_and_stay_within_their_bounds(seed):
    rng = np.random.default_rng(seed)
    for _ in range(100):
        kv_heads, group = int(rng.choice([1, 2, 8])), int(rng.choice([1, 3, 4, 32]))
        layout = HeadLayout(kv_heads * group, kv_heads, 128, 64, torch.float16, torch.float16)
        hopper, decode = runtime.Target(90, 132, 227 * 1024), int(rng.choice([1, 1, 5, 17]))
        planner = WorkPlanner(layout, hopper, rng.random() < 0.2, decode)
        count = rng.integers(1, rng.choice([4, 300]))
        counts = np.where(rng.random(count) < rng.random(), decode, rng.integers(1, 90, count))
        starts = (2 ** rng.uniform(rng.choice([0, 15]), 16, count)).astype(int)
        narrow, wide = planner.plan(
            Entries(np.arange(count), starts, counts, counts.cumsum() - counts)
        )
        assert len(narrow) <= planner.most_narrow(counts.sum(), count)
        assert len(wide) <= planner.most_wide(counts.sum(), count)
        assert counts.max() > decode or not len(wide)
        assert (narrow[2 * planner.fill :, 4] == 1).all()
        items = np.concatenate([narrow, wide])
        covered = [t for _, first, n, part, _ in items if not part for t in range(first, first + n)]
        assert sorted(covered) == list(range(counts.sum()))


@pytest.mark.parametrize("features", ["", "rope", "rope+norm", "rope+fp8"])
def test_rope_and_the_cache_write_match_torch(features, dtype):
    heads, kv_heads, size = 6, 3, 80
    angles = normal(50, size // 2, scale=3)
    norms = [Norm(normal(size, dtype=dtype), 1e-6) for _ in "qk" if "norm" in features]
    cos_sin = torch.cat((angles.cos(), angles.sin()), 1) if features else None
    qkv = normal(5, heads + 2 * kv_heads, size, dtype=dtype)
    qkv[0, -1, 0] = 1000  # beyond FP8's range
    positions, slots = ints([0, 49, 7, 8, 0]), ints([17, 3, 47, 0, -1])
    results = []
    for version in (rope_and_cache_triton, rope_and_cache_torch):
        cache = torch.full((3, 2, kv_heads, 16, size), torch.nan, device=DEVICE)
        x, cache = qkv.clone(), cache.to(FP8 if "fp8" in features else dtype)
        version(x, cache, positions, slots, HeadTransform(cos_sin, *norms))
        results.append((x[:, :heads], cache.float().permute(0, 3, 1, 2, 4).flatten(0, 1)))
    (queries, cache), (expected_queries, expected_cache) = results
    assert_near(queries, expected_queries, TOLERANCE[dtype])
    assert torch.equal(cache.isnan(), expected_cache.isnan())
    tolerance = 3e-2 if "fp8" in features else TOLERANCE[dtype]
    assert_near(cache[slots[:4]], expected_cache[slots[:4]], tolerance)


@pytest.mark.gpu
def test_blocks_beyond_32_bit_offsets_are_reached():
    step = Step(MIXED, HeadLayout(4, 1, 128, 64, torch.bfloat16, torch.bfloat16))
    expected, skipped = step.by_torch(), 2**31 // step.cache[0].numel() + 1
    cache = step.cache.new_empty(skipped + len(step.cache), *step.cache.shape[1:])
    cache[skipped:] = step.cache
    step.cache, step.table = cache, step.table + skipped
    assert_near(step.by_triton(), expected, TOLERANCE[torch.bfloat16])
    qkv, last = normal(1, 6, 128, dtype=torch.bfloat16), ints([len(cache) * 64 - 1])
    rope_and_cache_triton(qkv, cache, ints([0]), last, HeadTransform())
    assert torch.equal(cache[-1, :, 0, -1], qkv[0, 4:])

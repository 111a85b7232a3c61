"""Placements are always whole, and come close to the best that a search finds."""

import itertools

import numpy as np
import pytest

from hotloop.worker.experts.placement import first_placement, rank_loads, rebalanced


def test_any_load_and_any_change_of_size_keeps_every_expert_and_adds_no_load():
    rng = np.random.default_rng(0)
    for _ in range(150):
        experts = int(rng.integers(1, 20))
        slots = int(rng.integers(1, experts + 1))
        fewest = -(-experts // slots)
        placement = first_placement(experts, fewest + int(rng.integers(4)), slots)
        for _ in range(3):
            load = (rng.pareto(0.7, experts) * 20 * rng.integers(2, size=experts)).astype(int)
            old = placement[: rng.integers(fewest, len(placement) + 1)]
            placement = rebalanced(old, load)
            assert set(placement.ravel()) == set(range(experts))
            assert all(len(set(row)) == len(row) for row in placement)
            if len(np.unique(old)) == experts:
                assert rank_loads(placement, load).max() <= rank_loads(old, load).max() * 1.01 + 1
            for was, now in zip(old, placement, strict=True):
                assert (was == now)[np.isin(was, now)].all()


@pytest.mark.parametrize("ranks, slots", [(2, 3), (3, 2), (2, 4), (3, 3)])
def test_the_busiest_rank_is_nearly_as_light_as_it_can_be(ranks, slots):
    rows = itertools.combinations(range(6), slots)
    every = map(np.array, itertools.combinations_with_replacement(rows, ranks))
    whole = [each for each in every if len(np.unique(each)) == 6]
    for seed in range(8):
        load = np.random.default_rng(seed).zipf(1.5, 6).clip(max=50) * 100
        best = min(rank_loads(each, load).max() for each in whole)
        found = rebalanced(first_placement(6, ranks, slots), load)
        assert rank_loads(found, load).max() <= 1.15 * best


def test_a_hot_expert_gets_the_redundant_slots_and_an_even_load_moves_nothing():
    first = first_placement(128, 8, 17)
    load = np.random.default_rng(0).integers(900, 1100, 128)
    load[40] = 30_000
    found = rebalanced(first, load)
    assert (found == 40).sum() == 8
    assert rank_loads(found, load).max() < 1.02 * load.sum() / 8
    assert (found != first).mean() < 0.4
    assert (rebalanced(found, load) == found).all()


def test_a_spare_slot_is_wasted_rather_than_used_to_make_things_worse():
    load = np.array([900, 900, 900, 10, 10, 10, 10, 10])
    assert rank_loads(rebalanced(first_placement(8, 2, 5), load), load).max() < 1400

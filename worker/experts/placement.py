"""Chooses which experts each rank holds. A placement is int [ranks, slots] of one layer's experts.

Every expert has a slot, no rank holds one twice, and an expert's copies share its load evenly.
"""

import numpy as np

_FREE = -1
_WORTHWHILE = 0.01
"""The share of the busiest rank's load that a change must save, since weights have to move."""


def first_placement(experts: int, ranks: int, slots: int) -> np.ndarray:
    """In order, and then from the start again. So a rank's row is the same in any group."""
    return np.arange(ranks * slots).reshape(ranks, slots) % experts


def rank_loads(placement: np.ndarray, load: np.ndarray) -> np.ndarray:
    copies = np.bincount(placement.ravel(), minlength=len(load))
    return (load / copies.clip(min=1))[placement].sum(1)


def rebalanced(old: np.ndarray, load: np.ndarray) -> np.ndarray:
    """A placement that lightens the busiest rank, and leaves most experts in their slots.

    old: may lack experts, as when ranks are leaving. load: tokens for each expert.
    """
    ranks, slots = old.shape
    load = load + 1e-3 * max(load.mean(), 1)  # so that unused experts are spread out too
    # Splitting one more expert can make things worse: of three on two ranks, split only one.
    choices = (_placed(old, load, _copies(load, ranks, slots, wasted)) for wasted in (0, 1))
    new = min(choices, key=lambda each: rank_loads(each, load).max())
    is_gain = rank_loads(new, load).max() < (1 - _WORTHWHILE) * rank_loads(old, load).max()
    return _in_old_slots(new, old) if is_gain or len(np.unique(old)) < len(load) else old


def _copies(load: np.ndarray, ranks: int, slots: int, wasted: int) -> np.ndarray:
    """Each spare slot goes to the expert whose copies are busiest, the `wasted` to the idlest."""
    copies = np.ones(len(load), int)
    for spare in range(ranks * slots - len(load)):
        need = -load if spare < wasted else load / copies
        copies[np.where(copies < ranks, need, -np.inf).argmax()] += 1
    return copies


def _placed(old: np.ndarray, load: np.ndarray, copies: np.ndarray) -> np.ndarray:
    new, share = old.copy(), load / copies
    _drop_surplus(new, copies, share)
    _add_missing(new, copies, share)
    while _swap(new, share):
        pass
    return new


def _drop_surplus(placement: np.ndarray, copies: np.ndarray, share: np.ndarray) -> None:
    surplus = np.bincount(placement.ravel(), minlength=len(copies)) - copies
    for expert in np.repeat(np.arange(len(copies)), surplus.clip(min=0)):
        ranks, slots = np.nonzero(placement == expert)
        busiest = _totals(placement, share)[ranks].argmax()
        placement[ranks[busiest], slots[busiest]] = _FREE


def _add_missing(placement: np.ndarray, copies: np.ndarray, share: np.ndarray) -> None:
    missing = copies - np.bincount(placement[placement != _FREE], minlength=len(copies))
    for expert in sorted(np.repeat(np.arange(len(copies)), missing), key=lambda e: -share[e]):
        has_room, lacks = (placement == _FREE).any(1), (placement != expert).all(1)
        if not (has_room & lacks).any():  # a full rank makes room, by passing an expert on
            full, roomy = placement[lacks.argmax()], placement[has_room.argmax()]
            slot = np.isin(full, roomy).argmin()
            roomy[(roomy == _FREE).argmax()], full[slot] = full[slot], _FREE
            has_room = (placement == _FREE).any(1)
        row = placement[np.where(has_room & lacks, _totals(placement, share), np.inf).argmin()]
        row[(row == _FREE).argmax()] = expert


def _swap(placement: np.ndarray, share: np.ndarray) -> bool:
    """Make the best trade between the busiest rank and another, if one helps."""
    totals = _totals(placement, share)
    busiest = placement[totals.argmax()]
    relief = share[busiest][:, None, None] - share[placement]  # [its slots, ranks, their slots]
    peak = np.maximum(totals.max() - relief, totals[:, None] + relief)
    same = busiest[:, None, None] == placement
    peak[same.any(2, keepdims=True) | same.any(0, keepdims=True)] = np.inf
    slot, rank, other = np.unravel_index(peak.argmin(), peak.shape)
    if peak[slot, rank, other] >= (1 - _WORTHWHILE / 10) * totals.max():
        return False
    busiest[slot], placement[rank, other] = placement[rank, other], busiest[slot]
    return True


def _in_old_slots(new: np.ndarray, old: np.ndarray) -> np.ndarray:
    """An expert that stays on its rank stays in its slot."""
    result = old.copy()
    for row, wanted in zip(result, new, strict=True):
        row[~np.isin(row, wanted)] = wanted[~np.isin(wanted, row)]
    return result


def _totals(placement: np.ndarray, share: np.ndarray) -> np.ndarray:
    return np.where(placement == _FREE, 0, share[placement]).sum(1)

"""Finds the slots of tokens' experts on this rank, and counts the load on every rank's.

A table has `LANES` cells for each expert, and token t uses cell `t % LANES`. So an expert's copies
can share its tokens, and all ranks agree on which copy runs which.
"""

from __future__ import annotations

import torch
from torch import Tensor

from hotloop.kernels import runtime
from hotloop.kernels.moe_route import ABSENT
from hotloop.kernels.runtime import await_previous, tl, triton

LANES = 60
_BLOCK = 256


def find_slots(ids: Tensor, table: Tensor, counts: Tensor | None) -> Tensor:
    """Each id's cell of `table`, whose count rises by one. `ABSENT` stays, and is not counted.

    ids: int32 [tokens, top_k], contiguous. table: int32 [experts, LANES]. counts: int64, likewise.
    """
    version = find_slots_triton if runtime.target_of(ids.device) else find_slots_torch
    return version(ids, table, counts)


def find_slots_torch(ids: Tensor, table: Tensor, counts: Tensor | None) -> Tensor:
    lanes = torch.arange(len(ids), device=ids.device) % LANES
    cells, real = ids.clamp(min=0) * LANES + lanes[:, None], ids != ABSENT
    if counts is not None:
        counts.view(-1).index_add_(0, cells.flatten(), real.flatten().long())
    return torch.where(real, table.view(-1)[cells], ABSENT)


def find_slots_triton(ids: Tensor, table: Tensor, counts: Tensor | None) -> Tensor:
    out = ids.new_empty(ids.shape)
    runtime.launch(
        _find_slots,
        (runtime.ceil_div(out.numel(), _BLOCK),),
        *(ids, table, counts, out, out.numel()),
        TOP_K=ids.shape[1],
        LANES=LANES,
        ABSENT=ABSENT,
        BLOCK=_BLOCK,
    )
    return out


@triton.jit(do_not_specialize=["pairs"])
def _find_slots(
    ids: tl.tensor, table: tl.tensor, counts: tl.tensor, out: tl.tensor, pairs: tl.tensor,
    TOP_K: tl.constexpr, LANES: tl.constexpr, ABSENT: tl.constexpr,
    BLOCK: tl.constexpr, PDL: tl.constexpr,
) -> None:  # fmt: skip
    await_previous(PDL)
    pair = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)
    expert = tl.load(ids + pair, pair < pairs, ABSENT)
    cell, real = expert * LANES + pair // TOP_K % LANES, expert != ABSENT
    tl.store(out + pair, tl.load(table + cell, real, ABSENT), pair < pairs)
    if counts is not None:
        tl.atomic_add(counts + cell, 1, real, sem="relaxed")

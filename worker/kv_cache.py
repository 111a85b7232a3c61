"""The memory behind the KV blocks: one pool, which the layers of every group share."""

import torch
from torch import Tensor

from hotloop.kernels.attention_work import HeadLayout
from hotloop.protocol.config import KVGroup
from hotloop.worker.arena import Arenas


class KVCache:
    """The n-th layer of each group uses the pool's n-th plane. It is never initialized."""

    def __init__(
        self,
        groups: tuple[KVGroup, ...],
        layouts: list[HeadLayout],
        num_blocks: int,
        arenas: Arenas,
        one_table: bool = False,
    ) -> None:
        """one_table: the groups hold the same blocks, so each layer needs a plane of its own."""
        sizes = [len(group.layers) for group in groups]
        planes = sum(sizes) if one_table else max(sizes)
        firsts = [sum(sizes[:index]) if one_table else 0 for index in range(len(groups))]
        (page,) = {2 * heads.kv_heads * heads.block_size * heads.size for heads in layouts}
        plane = torch.empty(num_blocks, page, dtype=layouts[0].cache_dtype, device="meta")
        pool = arenas.carve([plane] * planes, "the KV cache", "kv_cache")
        gap = pool[1].storage_offset() - pool[0].storage_offset() if planes > 1 else page
        self.blocks = pool[0].as_strided((num_blocks, planes, page), (page, gap, 1))
        """[blocks, planes, page]: the whole pool, so that one copy can move many blocks."""
        self.block_bytes = planes * page * plane.element_size()
        self.max_blocks = (2**31 - 1) // (page // min(heads.size for heads in layouts))
        """Offsets are 64-bit, but slots and TMA's row numbers count vectors in 32."""
        self.layers: dict[int, tuple[int, Tensor]] = {
            layer: (index, memory.view(num_blocks, 2, heads.kv_heads, heads.block_size, heads.size))
            for index, (group, heads) in enumerate(zip(groups, layouts, strict=True))
            for layer, memory in zip(group.layers, pool[firsts[index] :], strict=False)
        }
        """Each layer's group, and its [blocks, 2, kv_heads, block_size, head_size] cache."""

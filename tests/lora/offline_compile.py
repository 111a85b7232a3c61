"""Compiles LoRA's kernels alone, at Llama-8B's sizes: `python -m ... CAPABILITY TOKENS`.

Prints each variant's name, its bytes of shared memory, and whether it has scalar 16-bit loads.
"""

import sys

import torch

from hotloop.kernels import runtime
from hotloop.kernels.lora import Deltas, expand, shrink
from hotloop.kernels.lora_groups import group
from tests.support.offline_compile import pretend


def main():
    pretend(int(sys.argv[1]))
    tokens = int(sys.argv[2])
    pool, slots = (
        torch.empty(8, 2**16, dtype=torch.bfloat16),
        torch.empty(tokens, dtype=torch.int32),
    )
    with runtime.compile_only() as compiled:
        groups = group(slots, slots, 8)
        for widths in [(4096, 1024, 1024), (14336, 14336)]:
            deltas = Deltas(pool, slots.new_empty(8, len(widths), 2), 4096, widths, 32)
            low = shrink(pool.new_empty(tokens, 4096), deltas, groups, early=True)
            expand(low, pool.new_empty(tokens, sum(widths)), deltas, groups, len(widths) == 2)
    for kernel in compiled:
        print(kernel.name, kernel.metadata.shared, "ld.global.b16" in kernel.asm["ptx"])


if __name__ == "__main__":
    main()

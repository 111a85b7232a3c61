"""Compiles an expert layer of Qwen3-30B-A3B's shape for a GPU that is not there.

Run as `python -m tests.moe.offline_compile CAPABILITY TYPE:TOKENS...`, without TRITON_INTERPRET.
Prints one line for each variant: its name and its bytes of shared memory.
"""

import sys

import torch

from hotloop.kernels import runtime
from hotloop.kernels.moe import ExpertWeights, run_experts
from hotloop.kernels.moe_route import route
from hotloop.kernels.operands import FP8, Stream
from tests.support.offline_compile import pretend

EXPERTS, TOP_K, HIDDEN, INNER = 128, 8, 2048, 768


def launch_layer(kind, tokens, fixed_order=False):
    """kind: "bfloat16", "float32", or FP8 with scales by "channel" or "block"."""
    dtype, fp8 = getattr(torch, kind, torch.bfloat16), kind in ("channel", "block")
    sizes = ((2 * INNER, HIDDEN), (HIDDEN, INNER))
    values = [torch.empty(1, *size, dtype=FP8 if fp8 else dtype) for size in sizes]
    scales = [torch.empty(EXPERTS, k // 128 if kind == "block" else 1, n) for n, k in sizes]
    stacks = (each.expand(EXPERTS, -1, -1) for each in values)
    experts = ExpertWeights(*stacks, *(scales if fp8 else [None] * 2), EXPERTS, fixed_order)
    x = torch.empty(tokens, HIDDEN, dtype=dtype)
    run_experts(x, route(torch.empty(tokens, EXPERTS), TOP_K, True), experts, Stream(x))


if __name__ == "__main__":
    pretend(int(sys.argv[1]))
    with runtime.compile_only() as compiled:
        for kind, tokens in (case.split(":") for case in sys.argv[2:]):
            launch_layer(kind, int(tokens))
    for kernel in compiled:
        print(kernel.name, kernel.metadata.shared)

"""The expert kernels build for Ampere and Hopper, and start-up finds every variant of them."""

import pytest

from hotloop.kernels import runtime
from tests.moe.offline_compile import launch_layer
from tests.support.offline_compile import SHARED_BYTES, compile_offline

KERNELS = {"_route", "_gate_up_matvec", "_down_matvec", "_sort_pairs", "_grouped"}
SIZES = (1, 64, 256, 1024, 4096)


def every(*kinds):
    return [f"{kind}:{tokens}" for kind in kinds for tokens in SIZES]


@pytest.mark.parametrize(
    ("capability", "cases"),
    [
        (80, ["bfloat16:1", "bfloat16:64"]),
        (90, ["bfloat16:1", "bfloat16:64", "block:1", "block:64"]),
        pytest.param(80, every("bfloat16", "float32"), marks=pytest.mark.slow),
        pytest.param(86, every("bfloat16"), marks=pytest.mark.slow),
        pytest.param(90, every("bfloat16", "float32", "channel", "block"), marks=pytest.mark.slow),
    ],
)
def test_kernels_compile_and_fit_shared_memory(capability, cases):
    compile_offline("tests.moe.offline_compile", capability, *cases, expected=KERNELS)


@pytest.mark.parametrize("fixed_order", [False, True])
def test_powers_of_two_launch_every_variant(fixed_order, monkeypatch):
    def variants(sizes):
        found = set()

        def note(kernel, grid, *args, **fixed):
            types = (getattr(argument, "dtype", type(argument)) for argument in args)
            found.add((kernel, *types, *fixed.items()))

        monkeypatch.setattr(runtime, "launch", note)
        for tokens in sizes:
            launch_layer("bfloat16", tokens, fixed_order)
        return found

    monkeypatch.setattr(runtime, "target_of", lambda _: runtime.Target(90, 132, SHARED_BYTES[90]))
    assert variants([*range(1, 40), *range(40, 4096, 37)]) == variants(1 << n for n in range(13))

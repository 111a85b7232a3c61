import pytest
import torch

from hotloop.kernels import runtime
from tests.support.triton_device import DTYPES, INTERPRETED, ON_GPU


@pytest.fixture(autouse=True)
def triton_kernels(monkeypatch):
    pytest.importorskip("triton")
    torch.manual_seed(0)
    if not ON_GPU:
        monkeypatch.setattr(runtime, "target_of", lambda device: INTERPRETED)
        round_fp8_as_hardware_does(monkeypatch)


def round_fp8_as_hardware_does(monkeypatch):
    """The interpreter's own conversion is off by up to a half when rounding carries."""
    from triton import language as tl
    from triton.runtime import interpreter

    convert = interpreter._convert_float

    def to_nearest(values, source, target, rounding):
        if target != tl.float8e4nv:
            return convert(values, source, target, rounding)
        return torch.tensor(values).to(torch.float8_e4m3fn).view(torch.uint8).numpy()

    monkeypatch.setattr(interpreter, "_convert_float", to_nearest)


@pytest.fixture(params=DTYPES, ids=str)
def dtype(request):
    return request.param

"""Where kernel tests run: on the GPU if there is one, or else in Triton's interpreter."""

import torch

from hotloop.kernels.runtime import Target

ON_GPU = torch.cuda.is_available()
DEVICE = torch.device("cuda", 0) if ON_GPU else torch.device("cpu")
# The interpreter is silently wrong in bfloat16.
DTYPES = [torch.bfloat16, torch.float16] if ON_GPU else [torch.float32, torch.float16]
INTERPRETED = Target(capability=80, multiprocessors=8, shared_bytes=163 * 1024)
TOLERANCE = {torch.float32: 1e-5, torch.float16: 2e-3, torch.bfloat16: 1.2e-2}


def normal(*shape, dtype=torch.float32, scale=1.0):
    return (torch.randn(shape) * scale).to(DEVICE, dtype)


def ints(values):
    return torch.as_tensor(values, dtype=torch.int32).to(DEVICE)


def assert_near(actual, expected, tolerance):
    """Row by row, so that one wrong row cannot hide among many. NaN never passes."""
    actual, expected = (t.float().reshape(len(t), -1) for t in (actual, expected))
    error = (actual - expected).norm(dim=1) / expected.norm(dim=1).clamp(min=1e-6)
    assert error.max() <= tolerance, f"row {error.argmax()} is off by {error.max():.2g}"

import fcntl

import pytest


@pytest.fixture(autouse=True)
def turn_on_the_gpu(request, tmp_path_factory):
    """Under xdist, tests share the GPU unless one is marked `whole_gpu`."""
    alone = request.node.get_closest_marker("whole_gpu")
    with open(tmp_path_factory.getbasetemp().parent / "gpu.lock", "a") as lock:
        fcntl.flock(lock, fcntl.LOCK_EX if alone else fcntl.LOCK_SH)
        yield

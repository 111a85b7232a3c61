"""Watching a running engine for kernels that start-up did not compile."""

import contextlib


@contextlib.contextmanager
def compiling_nothing(llm):
    """Triton calls the hook for a variant that is new to the process, even if it is on disk."""

    def watch(worker):
        import triton

        worker.late = late = []
        triton.knobs.runtime.jit_cache_hook = lambda **kernel: late.append(kernel["repr"])

    def report(worker):
        import triton

        triton.knobs.runtime.jit_cache_hook = None
        return worker.late

    llm.collective_rpc(watch)
    try:
        yield
    finally:
        late = llm.collective_rpc(report)
    assert not any(late)

"""Engines whose ranks are threads, also on the GPU's path."""

import contextlib
import threading
from unittest import mock

from torch.utils._python_dispatch import _get_current_dispatch_mode

from hotloop.kernels import runtime
from hotloop.worker.graphs import Graphs
from hotloop.worker.parallel.group import Group
from tests.engine.support import start
from tests.support.ranks import thread_ranks
from tests.support.replay import Recording, triton_path


@contextlib.contextmanager
def split(model, tensor=2, stages=2, **arguments):
    """An engine. Its `workers` are the ranks' own."""
    sizes = {"tensor_parallel_size": tensor, "pipeline_parallel_size": stages}
    with thread_ranks() as executor, start(model, **sizes | arguments) as llm:
        llm.workers = executor.workers
        yield llm


@contextlib.contextmanager
def triton_ranks(size, graph_sizes):
    """`triton_path` for `size` threads. As under NCCL, a graph captures their collectives.

    The interpreter and a capture both patch modules, so the threads take turns at them.
    """
    turn, everyone = threading.RLock(), threading.Barrier(size, timeout=60)
    launch, run = runtime.launch, Group._run

    def launch_in_turn(*args, **options):
        with turn:
            launch(*args, **options)

    def run_or_record(*args):
        if isinstance(recording := _get_current_dispatch_mode(), Recording):
            recording.launches.append(lambda: run(*args))
        else:
            run(*args)

    def capture_in_turn(graphs, functions):
        everyone.wait()
        with turn:
            capture(graphs, functions)
        everyone.wait()

    with triton_path(graph_sizes) as recordings:
        capture = Graphs.capture
        with (
            mock.patch.object(runtime, "launch", launch_in_turn),
            mock.patch.object(Group, "_run", run_or_record),
            mock.patch.object(Graphs, "capture", capture_in_turn),
        ):
            yield recordings

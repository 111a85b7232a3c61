"""A stand-in for CUDA graphs, so that an engine's GPU path can run in Triton's interpreter.

As on a GPU, capturing runs nothing, reading a tensor on the host while capturing is an error, and
a replay repeats the same launches on the same memory without running any of the captured Python.
"""

import contextlib
from unittest import mock

import msgspec
import torch
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves, tree_map_only

from hotloop.core import startup
from hotloop.kernels import runtime
from hotloop.worker.graphs import Graphs
from tests.support.triton_device import INTERPRETED


class Recording(TorchDispatchMode):
    def __init__(self, function):
        super().__init__()
        self.launches, self.replays = [], 0
        launch = runtime.launch

        def record(*args, **options):
            self.launches.append(lambda: launch(*args, **options))

        with mock.patch.object(runtime, "launch", record), torch.inference_mode(False), self:
            function()

    def replay(self):
        self.replays += 1
        with torch.inference_mode():
            for launch in self.launches:
                launch()

    def __torch_dispatch__(self, op, types, args=(), kwargs=None):
        kwargs = kwargs or {}
        if op is torch.ops.aten.lift_fresh.default and args[0].ndim:
            raise RuntimeError("a graph cannot upload a tensor from the host")
        if op.is_view or op is torch.ops.aten._unsafe_view.default:
            return op(*args, **kwargs)
        if op._schema.is_mutable:
            self.launches.append(lambda: op(*args, **kwargs))
            return kwargs.get("out", args[0])
        # Meta tensors have no values, so an operation that needs them on the host fails here.
        shapes, options = tree_map_only(torch.Tensor, _meta, (args, kwargs))
        options |= {"device": "meta"} if "device" in options else {}
        results = tree_map_only(torch.Tensor, _memory, op(*shapes, **options))

        def run():
            for old, new in zip(*map(tree_leaves, (results, op(*args, **kwargs))), strict=True):
                old.copy_(new)

        self.launches.append(run)
        return results


def _meta(tensor):
    return torch.empty_strided(tensor.shape, tensor.stride(), dtype=tensor.dtype, device="meta")


def _memory(like):
    return torch.empty_strided(like.shape, like.stride(), dtype=like.dtype)


@contextlib.contextmanager
def triton_path(graph_sizes=(1, 4, 16, 64)):
    """Within this block, an in-process engine on the CPU takes the GPU's path.

    Yields every `Recording` by its key, to count launches or replays.
    """
    recordings, resolve = {}, startup.resolve_config

    def capture(graphs, functions):
        made = {key: Recording(function) for key, function in functions.items()}
        graphs._graphs |= made
        recordings.update(made)

    def padded(*arguments):
        return msgspec.structs.replace(resolve(*arguments), graph_sizes=graph_sizes)

    with (
        mock.patch.object(runtime, "target_of", lambda device: INTERPRETED),
        mock.patch.object(startup, "resolve_config", padded),
        mock.patch.object(Graphs, "capture", capture),
    ):
        yield recordings

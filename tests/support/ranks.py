"""Ranks as threads of the test's process, over real gloo groups. They start in milliseconds."""

import contextlib
from concurrent.futures import ThreadPoolExecutor
from datetime import timedelta
from types import SimpleNamespace
from unittest import mock

import msgspec
import torch.distributed as dist

from hotloop.core import startup
from hotloop.worker.parallel.group import Group, Ranks
from hotloop.worker.worker import Worker


def gloo(store, name, rank, size):
    if size == 1:
        return Group()
    options = dist.ProcessGroupGloo._Options()
    options._devices = [dist.ProcessGroupGloo.create_device(hostname="127.0.0.1")]
    options._timeout = timedelta(seconds=60)
    return Group(dist.ProcessGroupGloo(dist.PrefixStore(name, store), rank, size, options))


class ThreadExecutor:
    def inspect(self, args, report):
        tensor, stages, store = (
            args.tensor_parallel_size,
            args.pipeline_parallel_size,
            dist.HashStore(),
        )
        self.sampler = tensor * (stages - 1)
        self.threads = [ThreadPoolExecutor(1) for _ in range(tensor * stages)]

        def start(rank):
            stage, place = divmod(rank, tensor)
            groups = (f"stage {stage}", place, tensor), (f"place {place}", stage, stages)
            return Worker(Ranks(*(gloo(store, *group) for group in groups)))

        starts = [thread.submit(start, rank) for rank, thread in enumerate(self.threads)]
        self.workers = [each.result() for each in starts]
        return self.everywhere("inspect", args, report)[0]

    def load(self, config, report):
        reports = self.everywhere("load", config, report)
        return msgspec.structs.replace(reports[-1], available=min(r.available for r in reports))

    def start(self, config, report):
        self.everywhere("start", config, report)

    def forward(self, plan):
        self.launched = self.launch("forward", plan)

    def sample(self, masks):
        forwards, samples = self.launched, self.launch("sample", masks)

        def result():
            return [each.result() for each in forwards + samples][
                len(forwards) + self.sampler
            ].result()

        return SimpleNamespace(result=result)

    def call(self, operation):
        return self.everywhere("call", operation)[0]

    def shutdown(self):
        for thread in vars(self).pop("threads", ()):
            thread.shutdown(wait=False)

    def launch(self, method, *arguments):
        pairs = zip(self.threads, self.workers, strict=True)
        return [thread.submit(getattr(worker, method), *arguments) for thread, worker in pairs]

    def everywhere(self, method, *arguments):
        return [each.result() for each in self.launch(method, *arguments)]


@contextlib.contextmanager
def thread_ranks():
    """Within this block, an engine with `multiprocess=False` gets the executor that it yields."""
    executor = ThreadExecutor()
    with mock.patch.object(startup, "local_executor", lambda report: executor):
        yield executor

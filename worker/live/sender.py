"""`WeightSender`: the trainer's end of a broadcast to engines on other devices or machines."""

import inspect
import time
from collections.abc import Callable, Iterable, Mapping
from concurrent.futures import wait
from typing import Any, Literal, Self

import torch
from torch import Tensor

from hotloop.protocol.errors import ConfigError, WeightUpdateError
from hotloop.protocol.live import JoinGroup
from hotloop.protocol.named_tensors import collect, specs
from hotloop.worker.live.group import READY, Group, check_backend, in_background
from hotloop.worker.parallel.group import serve_store

_POLL_SECONDS = 0.002


class WeightSender:
    """Listens on `address`, which the engine must be able to reach, and has the engine join.

    `engine` is an `LLM`, or anything else with its blocking `init_weight_transfer_engine` and
    `receive_weights`, such as a wrapper around the HTTP routes; `replicas` must then be given, and
    `ranks` too if each replica has several.
    A CUDA `device` sends over NCCL, which needs a GPU other than the engine's, and "cpu" over gloo.
    """

    def __init__(
        self,
        engine: Any,
        address: str,
        port: int = 0,
        *,
        device: torch.device | str = "cpu",
        replicas: int | None = None,
        ranks: int | None = None,
        timeout: float = 60.0,
    ) -> None:
        where = torch.device(device)
        if where.type == "cuda" and where.index is None:
            where = torch.device("cuda", torch.cuda.current_device())
        backend: Literal["gloo", "nccl"] = "nccl" if where.type == "cuda" else "gloo"
        check_backend(backend, where)
        self._engine, self._timeout = engine, timeout
        replicas = engine.config.data_parallel_size if replicas is None else replicas
        if ranks is None:
            ranks = engine.config.parallel.size if hasattr(engine, "config") else 1
        self._workers = replicas * ranks
        self._ready = 0
        self._group: Group | None = None
        store = self._store = serve_store(address, timeout, port)
        join = JoinGroup(address, store.port, 1, 1 + self._workers, backend, timeout)

        def connect() -> None:
            self._group = Group(store, join, 0, where)

        self._together(
            lambda: engine.init_weight_transfer_engine(
                master_address=address,
                master_port=join.port,
                world_size=join.world_size,
                backend=backend,
                timeout=timeout,
            ),
            connect,
        )

    def send(self, named_tensors: Mapping[str, Tensor] | Iterable[tuple[str, Tensor]]) -> Any:
        """Like `update_weights`. Returns the engine's answer, which is the new version."""
        if (group := self._group) is None:
            raise WeightUpdateError("this WeightSender is closed, or its group broke; make another")
        pairs = collect(named_tensors)
        described = specs(pairs)
        info = {
            "names": [each.name for each in described],
            "dtype_names": [each.dtype for each in described],
            "shapes": [each.shape for each in described],
        }

        def broadcast() -> None:
            for _, tensor in pairs:
                group.broadcast(tensor.to(group.device).contiguous())

        return self._together(lambda: self._engine.receive_weights(**info), broadcast)

    def close(self) -> None:
        if self._group is not None:
            self._group.close()
        self._group = None
        vars(self).pop("_store", None)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()

    def _together(self, theirs: Callable[[], Any], ours: Callable[[], None]) -> Any:
        """Call the engine, and do our half once every worker has begun its own."""
        answer, deadline = in_background(theirs), time.monotonic() + self._timeout
        try:
            while self._store.add(READY, 0) < self._ready + self._workers:
                if wait([answer], _POLL_SECONDS).done:
                    if inspect.iscoroutine(result := answer.result()):
                        result.close()
                        raise ConfigError("WeightSender needs a blocking client: use LLM.connect")
                    raise WeightUpdateError("the engine answered without taking part")
                if time.monotonic() > deadline:
                    raise TimeoutError(f"the engine did not take part within {self._timeout:g} s")
            ours()
            result = answer.result(self._timeout)
        except BaseException as error:
            if answer.done() and (cause := answer.exception()) not in (None, error):
                error.add_note(f"The engine said: {cause}")
            # After a clean refusal, such as of a name, both ends are still in step.
            if not (self._group and answer.done() and self._store.add(READY, 0) == self._ready):
                self.close()
            raise
        self._ready += self._workers
        return result

"""Runs a caller's code on a worker, and saves its weights."""

import difflib
import inspect
import os
import pickle
from collections.abc import Callable, Iterable, Iterator, Mapping
from functools import cached_property
from types import SimpleNamespace
from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor

from hotloop.protocol import extend, plugins
from hotloop.protocol.config import EngineConfig
from hotloop.protocol.errors import ConfigError, InvalidRequestError
from hotloop.protocol.plain import Packed, pack, unpack
from hotloop.worker.export.saving import Saver
from hotloop.worker.live.destinations import Destinations
from hotloop.worker.live.updates import load_named
from hotloop.worker.models.base import CausalLM
from hotloop.worker.weight_watch import WeightWatch

if TYPE_CHECKING:
    from hotloop.worker.worker import Worker

_OWN_METHODS = ("get_worker_info", "get_weight_shapes")
"""Those of `WorkerView` that a client may call by name."""


class WorkerView:
    """A worker as a caller's code sees it: an extension's `self`, and a callable's argument."""

    config: EngineConfig
    device: torch.device
    rank: int
    """Among the workers of its replica."""
    world_size: int
    model_runner: SimpleNamespace
    """Has `model`, where code written for vLLM looks for it."""
    load_weights: Callable[[Iterable[tuple[str, Tensor]]], set[str]]
    """Overwrites weights by their Hugging Face names."""

    def get_model(self) -> CausalLM:
        return self.model_runner.model

    def get_worker_info(self) -> dict[str, Any]:
        where = {"device": str(self.device), "pid": os.getpid()}
        return {"rank": self.rank, "world_size": self.world_size} | where

    def get_weight_shapes(self) -> dict[str, tuple[int, ...]]:
        """The tensors that make up the model, as a checkpoint names and shapes them."""
        return {slot.name: tuple(slot.shape) for slot in self.get_model().whole.slots()}


class Extension:
    def __init__(self, worker: "Worker", config: EngineConfig) -> None:
        self._worker, self._config, self._saver = worker, config, Saver(config)
        self._class, methods = _view_class(config.worker_extension_cls)
        self._methods = [*_OWN_METHODS, *methods]
        self._loaded: set[str] = set()

    def call(self, operation: extend.Operation) -> extend.Returned | None:
        model, device = self._worker.runner.model, self._worker.runner.device
        if isinstance(operation, extend.SaveWeights):
            self._saver.call(model, operation)
            return None
        if operation.method is not None:
            self._check_name(operation.method)
        returned, watch, self._loaded = extend.Returned(), WeightWatch(model), set()
        try:
            with torch.no_grad():
                returned.values.append(self._run(operation))
        except BaseException as error:  # sys.exit() too fails only this call
            returned.error = plugins.describe(error)
        if device.type == "cuda":  # the code may have chosen another device, or used other streams
            torch.cuda.set_device(device)
            torch.cuda.synchronize(device)
        with torch.no_grad():
            dropped = watch.put_back()
        if dropped and returned.error is None:
            problem = f"a weight's shape and type cannot change, so {dropped[0]} was put back"
            returned.error = plugins.describe(ValueError(problem))
        returned.loaded = sorted(self._loaded)
        returned.changed_weights = bool(self._loaded) or watch.changed()
        return returned

    def _check_name(self, method: str) -> None:
        if method not in self._methods:
            nearest = difflib.get_close_matches(method[:100], self._methods, n=1, cutoff=0)[0]
            raise InvalidRequestError(
                "method",
                f"{method[:100]!r} is not a public method of the worker or of "
                f"worker_extension_cls; the nearest name is {nearest!r}",
            )

    def _run(self, call: extend.CallWorkers) -> Packed:
        args, kwargs = unpack(call.arguments)
        if call.method is None:  # `extend.refusal` has shown that it comes from the starter
            result = pickle.loads(call.code)(self._view, *args, **kwargs)
        else:
            result = getattr(self._view, call.method)(*args, **kwargs)
        try:
            return pack(result)
        except (TypeError, ValueError) as error:
            raise TypeError(f"the call ran, but its result cannot be sent: {error}") from None

    @cached_property
    def _view(self) -> WorkerView:
        """Made for the first call, so that an extension's `__init__` finds the model loaded."""
        view, runner = object.__new__(self._class), self._worker.runner
        view.config, view.device = self._config, runner.device
        view.rank, view.world_size = runner.ranks.rank, runner.ranks.size
        view.model_runner = SimpleNamespace(model=runner.model)
        # vLLM's models have this method, and its users' extensions call it there.
        view.load_weights = vars(runner.model)["load_weights"] = self._load_weights
        self._class.__init__(view)
        return view

    def _load_weights(self, weights: Iterable[tuple[str, Tensor]]) -> set[str]:
        """A list is checked whole. An iterator may reuse a buffer, so it is taken pair by pair."""
        pairs = weights.items() if isinstance(weights, Mapping) else weights
        names: set[str] = set()
        index = Destinations(self._worker.runner.model)
        for batch in ([pair] for pair in pairs) if isinstance(pairs, Iterator) else [pairs]:
            names.update(written := load_named(index, batch))
            self._loaded.update(written)
        return names


def _view_class(name: str | None) -> tuple[type[WorkerView], list[str]]:
    """`WorkerView` with the extension class mixed in, and that class's public methods."""
    if name is None:
        return WorkerView, []
    mixin = plugins.import_class("worker_extension_cls", name)
    taken = {*vars(WorkerView), *inspect.get_annotations(WorkerView)}
    bases = [base for base in mixin.__mro__ if base is not WorkerView]
    public = sorted({key for base in bases for key in vars(base) if not key.startswith("_")})
    if clashes := taken.intersection(public):
        raise ConfigError(
            f"worker_extension_cls: {name} defines {min(clashes)!r}, which the worker already has"
        )
    methods = [key for key in public if inspect.isroutine(getattr(mixin, key))]
    return type(mixin.__name__, (mixin, WorkerView), {}), methods

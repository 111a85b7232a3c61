"""Carries out the core's calls about sleep and weights. The core decides when each is safe."""

from collections.abc import Callable
from typing import TYPE_CHECKING

import torch

from hotloop.protocol import live
from hotloop.protocol.args import EngineArgs
from hotloop.protocol.config import EngineConfig
from hotloop.protocol.errors import InvalidRequestError, NoTrainerError, WeightUpdateError
from hotloop.worker.arena import Arenas
from hotloop.worker.live import sources
from hotloop.worker.live.destinations import Destinations
from hotloop.worker.live.updates import Update, gpu_for
from hotloop.worker.models.base import CausalLM

if TYPE_CHECKING:
    from hotloop.worker.live.group import Group


class LiveCalls:
    def __init__(
        self, model: CausalLM, arenas: Arenas, config: EngineConfig, args: EngineArgs
    ) -> None:
        self._model, self._arenas, self._config, self._args = model, arenas, config, args
        self._device = arenas.device
        self._updates: dict[int, Update] = {}
        self._read: Callable[[], None] | None = None
        self._group: Group | None = None

    def call(self, operation: live.WorkerOperation) -> live.Result | str | None:
        model = self._model
        match operation:
            case live.Sleep(level):
                self._arenas.sleep(keep_weights=level == 1)
            case live.WakeUp(tags):
                for tag in tags or ():
                    self._arenas.wake(tag)
            case live.ListWeights(with_buffers):
                skipped = set() if with_buffers else {each.data_ptr() for each in model.buffers()}
                places = {name: at[0].values.data_ptr() for name, at in model.all_slots().items()}
                return live.Targets([k for k, at in places.items() if not at or at not in skipped])
            case live.CheckWeights(tensors, proof):
                names = [found.name for found in Destinations(model).find(tensors)]
                return live.Targets(names, gpu_for(proof, self._device))
            case live.BeginUpdate(update, tensors, _, proof):
                gpu = gpu_for(proof, self._device)
                self._updates[update] = Update(Destinations(model), tensors, gpu)
            case live.WriteWeights(update, pieces):
                self._updates[update].take(pieces)
            case live.ReceiveWeights(update):
                self._receive(self._updates[update])
            case live.EndUpdate(update):
                return self._updates.pop(update).outcome()
            case live.CheckOptions(source):
                sources.arguments_for(source, self._args)
            case live.OpenSource(source):
                self._read, stamp = sources.open_source(source, model, self._config, self._args)
                return stamp
            case live.ReadSource() if self._read:
                read, self._read = self._read, None
                read()
                self._synchronize()
            case live.JoinGroup():
                self._join(operation)
            case live.LeaveGroup():
                self.leave_group()
        return None

    def leave_group(self) -> None:
        if self._group is not None:
            self._group.close()
        self._group = None

    def _join(self, join: live.JoinGroup) -> None:
        from hotloop.worker.live.group import Group  # some builds of torch lack torch.distributed

        self.leave_group()
        try:
            self._group = Group.join(join, self._device)
        except (RuntimeError, OSError) as error:
            where = f"{join.address}:{join.port}"
            raise NoTrainerError(f"could not join a trainer at {where}: {error}") from None

    def _receive(self, update: Update) -> None:
        from hotloop.worker.live.group import READY

        if (group := self._group) is None:
            problem = "the engine is in no trainer's group; call init_weight_transfer_engine()"
            raise NoTrainerError(problem)
        shapes = [_like(spec) for spec in update.specs]
        try:
            group.bounded(lambda: group.store.add(READY, 1))
            for index, like in enumerate(shapes):
                tensor = torch.empty_like(like, device=group.device)
                group.broadcast(tensor)
                update.put(index, tensor)
            self._synchronize()
        except Exception as error:
            self.leave_group()  # the two ends are out of step
            raise WeightUpdateError(
                f"the broadcast failed, and its group is closed: {error}"
            ) from None

    def _synchronize(self) -> None:
        if self._device.type == "cuda":
            torch.cuda.synchronize(self._device)


def _like(spec: live.TensorSpec) -> torch.Tensor:
    """Tensors that the model has no use for are broadcast too, and nothing has checked them."""
    if not isinstance(dtype := getattr(torch, spec.dtype, None), torch.dtype):
        raise InvalidRequestError(spec.name, f"has the unknown type {spec.dtype!r}")
    try:
        return torch.empty(spec.shape, dtype=dtype, device="meta")
    except (RuntimeError, TypeError):
        raise InvalidRequestError(spec.name, f"has the impossible shape {spec.shape}") from None

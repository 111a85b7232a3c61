"""The control calls that change a running engine: sleep, pause and new weights."""

import contextlib
import os
import warnings
from collections.abc import Iterable, Mapping, Sequence
from typing import Any, Literal, TypeVar

import msgspec

from hotloop.client.control import tensors
from hotloop.client.control.base import Steps, control
from hotloop.protocol import live
from hotloop.protocol.args import EngineArgs
from hotloop.protocol.config import EngineConfig
from hotloop.protocol.errors import InvalidRequestError, WeightUpdateError
from hotloop.protocol.named_tensors import collect, specs

T = TypeVar("T")

_CONFIG_KEYS = {
    "load_config.load_format": "load_format",
    "load_config.model_loader_extra_config": "loader_options",
    "model_config.model": "folder",
}


class LiveCalls:
    config: EngineConfig
    engine_args: EngineArgs

    @control
    def sleep(self, level: int = 1, mode: live.Mode = "abort") -> Steps[None]:
        """Give the device's memory back. Level 1 moves the weights to the host; 2 discards them.

        Requests in the engine fail ("abort"), finish first ("wait") or go on later ("keep").
        """
        if level == 0:
            raise InvalidRequestError("level", "must be 1 or 2; for 0, call pause_generation")
        yield _checked(live.Sleep, level=level, mode=mode)

    @control
    def wake_up(self, tags: Sequence[str] | None = None) -> Steps[None]:
        """Take back the memory of "weights", of "kv_cache", or by default of both."""
        yield _checked(live.WakeUp, tags=tags)

    @control
    def is_sleeping(self) -> Steps[bool]:
        return any(state.asleep for state in (yield live.GetLiveState()))

    @control
    def pause_generation(
        self,
        mode: live.Mode = "abort",
        *,
        wait_for_inflight_requests: bool = False,
        clear_cache: bool = True,
    ) -> Steps[None]:
        """Stop stepping. Requests in the engine are aborted, finish first, or are kept.

        New requests wait under "keep", and are refused under the other modes.
        """
        mode = "wait" if wait_for_inflight_requests else mode
        yield _checked(live.Pause, mode=mode, clear_cache=clear_cache)

    @control
    def resume_generation(self) -> Steps[None]:
        yield live.Resume()

    @control
    def is_paused(self) -> Steps[bool]:
        return any(state.paused for state in (yield live.GetLiveState()))

    @control
    def get_weights_version(self) -> Steps[int]:
        """0 at start-up, and one more after each update or reload."""
        return (yield from _version())

    @control
    def update_weights(
        self, named_tensors: Mapping[str, Any] | Iterable[tuple[str, Any]]
    ) -> Steps[int]:
        """Overwrite some or all weights, by their Hugging Face names. Returns the new version."""
        given = collect(named_tensors)
        args = self.engine_args
        in_process = not args.multiprocess and args.backend in ("uni", "external_launcher")
        with tensors.proof_of_place(given) as proof:
            targets = yield live.CheckWeights(specs(given), proof)
            given = tensors.distinct(given, targets[0].names)
            if not given:
                return (yield from _version())
            try:
                return (yield from _push(given, [x.gpu for x in targets], proof, in_process))
            except WeightUpdateError as error:
                if live.UNOPENED not in str(error):
                    raise
                warnings.warn(f"{error}; sending the tensors through the host", stacklevel=1)
        return (yield from _push(given, [None], "", in_process))

    @control
    def reload_weights(self, path: str | os.PathLike[str] | None = None) -> Steps[int]:
        """Read the weights again, from `path` or where they were last read. Returns the version."""
        reload = _checked(live.ReloadWeights, path=_absolute(path))
        reload.version = (yield from _version()) + 1
        return max(state.weights_version for state in (yield reload))

    @control
    def update_config(self, overrides: Mapping[str, Mapping[str, Any]]) -> Steps[None]:
        """Change what `reload_weights` reads, as in `{"load_config": {"load_format": "auto"}}`."""
        sections = overrides.values() if isinstance(overrides, Mapping) else [None]
        if not all(isinstance(section, Mapping) for section in sections):
            raise InvalidRequestError("overrides", f"must be a dict of dicts, got {overrides!r}")
        flat = {f"{name}.{key}": v for name, part in overrides.items() for key, v in part.items()}
        if unknown := [key for key in flat if key not in _CONFIG_KEYS]:
            problem = f"cannot change in a running engine; only {', '.join(_CONFIG_KEYS)} can"
            raise InvalidRequestError(unknown[0], problem)
        fields = {_CONFIG_KEYS[key]: value for key, value in flat.items()}
        yield _checked(live.UpdateConfig, **fields | {"folder": _absolute(fields.get("folder"))})

    @control
    def init_weight_transfer_engine(
        self,
        master_address: str,
        master_port: int,
        rank_offset: int = 1,
        world_size: int | None = None,
        backend: Literal["gloo", "nccl"] | None = None,
        timeout: float = 60.0,
    ) -> Steps[None]:
        """Join a trainer's `WeightSender`. Each worker takes a rank, from `rank_offset` up."""
        if world_size is None and isinstance(rank_offset, int):
            world_size = rank_offset + self.config.data_parallel_size * self.config.parallel.size
        device = self.config.device
        yield _checked(
            live.JoinGroup,
            address=master_address,
            port=master_port,
            rank_offset=rank_offset,
            world_size=world_size,
            backend=backend
            or ("nccl" if device.kind == "cuda" and device.sharers == 1 else "gloo"),
            timeout=timeout,
        )

    @control
    def receive_weights(
        self, names: Sequence[str], dtype_names: Sequence[str], shapes: Sequence[Sequence[int]]
    ) -> Steps[int]:
        """Like `update_weights`, for tensors that the trainer broadcasts in this order."""
        columns = (names, dtype_names, shapes)
        if not all(isinstance(c, list | tuple) and len(c) == len(names) > 0 for c in columns):
            problem = "names, dtype_names and shapes must be lists of one length, and not empty"
            raise InvalidRequestError("names", problem)
        rows = zip(*columns, strict=True)
        specs = [_checked(live.TensorSpec, name=n, dtype=d, shape=s) for n, d, s in rows]
        yield live.CheckWeights(specs)
        begin = live.BeginUpdate(_new_id(), specs)
        return (yield from _update(begin, [live.ReceiveWeights(begin.id)]))

    @control
    def close_weight_transfer_engine(self) -> Steps[None]:
        yield live.LeaveGroup()


def _version() -> Steps[int]:
    return max(state.weights_version for state in (yield live.GetLiveState()))


def _push(
    given: list[tuple[str, Any]], gpus: list[str | None], proof: str, in_process: bool
) -> Steps[int]:
    begin = live.BeginUpdate(_new_id(), specs(given), proof=proof)
    batches = tensors.batches([tensor for _, tensor in given], gpus, in_process)
    return (yield from _update(begin, (live.WriteWeights(begin.id, b) for b in batches)))


def _update(begin: live.BeginUpdate, writes: Iterable[live.Operation]) -> Steps[int]:
    begin.version = (yield from _version()) + 1
    try:
        yield begin
        for write in writes:  # noqa: UP028 (`yield from` would send it the replies)
            yield write
    except GeneratorExit:
        raise
    except BaseException:
        with contextlib.suppress(Exception):  # the first error is the one that explains
            yield live.EndUpdate(begin.id)
        raise
    return max(state.weights_version for state in (yield live.EndUpdate(begin.id)))


def _checked(kind: type[T], **fields: Any) -> T:
    """A core would hang up on a message that does not decode, so check each field here."""
    types = {field.name: field.type for field in msgspec.structs.fields(kind)}  # type: ignore[arg-type]
    for name, value in fields.items():
        try:
            fields[name] = msgspec.msgpack.decode(msgspec.msgpack.encode(value), type=types[name])
        except (
            msgspec.MsgspecError,
            TypeError,
            ValueError,
            OverflowError,
            RecursionError,
        ) as error:
            raise InvalidRequestError(name, f"{value!r} is not allowed: {error}") from None
    return kind(**fields)


def _absolute(path: Any) -> Any:
    """The engine may have another working directory."""
    is_path = isinstance(path, str | os.PathLike)
    return os.path.abspath(os.path.expanduser(path)) if is_path else path


def _new_id() -> int:
    return int.from_bytes(os.urandom(7))

"""Sleep, pause and new weights as one state machine: may a step run, and may a request enter."""

import contextlib
import os
import time
from collections.abc import Callable, Iterator
from typing import get_args

from msgspec.structs import replace

from hotloop.core.adapters import Adapters, Reply
from hotloop.core.executor.base import Executor, Report
from hotloop.core.live_weights import Weights
from hotloop.core.request import Request
from hotloop.core.scheduler import Scheduler
from hotloop.protocol import extend, live
from hotloop.protocol.errors import ConfigError, EngineUnavailableError
from hotloop.protocol.messages import CallResult, NewRequest
from hotloop.protocol.metrics import Labelled, Measures

_TAGS: tuple[live.Tag, ...] = get_args(live.Tag)
_SLEEP_STATES = ("awake", "weights_offloaded", "discard_all")


class Live:
    """`settle` waits for the steps in flight. `end` aborts a request, or fails it with an error."""

    def __init__(
        self,
        scheduler: Scheduler,
        executor: Executor,
        adapters: Adapters,
        settle: Callable[[], None],
        end: Callable[[Request, Exception | None], None],
        report: Report,
        replica: int,
    ) -> None:
        self._scheduler, self._executor, self._adapters = scheduler, executor, adapters
        self._settle, self._end, self._replica = settle, end, replica
        self.state = live.LiveState()
        self.weights = Weights(self.state, scheduler.config, executor, report)
        self._draining: list[tuple[live.Pause | live.Sleep, Reply]] = []
        """Calls that wait for the requests to finish."""
        self.others_busy = False
        """They also wait for those of other replicas, which need this one's experts."""
        scheduler.metrics.sources.append(self._measure)

    @property
    def holds(self) -> bool:
        """Whether requests must stay where they are."""
        if self.state.paused and not self._is_draining(live.Pause):
            return True
        return self.is_unable

    @property
    def is_unable(self) -> bool:
        """Whether the model cannot run: it is asleep, or lacks weights, or is getting new ones."""
        return bool(self.state.asleep or self.state.missing or self.weights.updates)

    @property
    def pending(self) -> bool:
        """Whether `advance` may have anything to do."""
        return bool(self._draining or self.weights.updates)

    @property
    def patience(self) -> float | None:
        """The seconds for which a core with no work may wait for a message before it steps."""
        return max(self.weights.deadline - time.monotonic(), 1e-3) if self.weights.updates else None

    def refusal(self, request: NewRequest | None = None) -> EngineUnavailableError | None:
        """Why a new request may not enter, if it may not."""
        state = self.state
        if (state.paused or state.asleep) and request and request.resumed:  # an earlier core had it
            return None
        if state.asleep or self._is_draining(live.Sleep):
            return _asleep(state.asleep)
        if state.paused == "keep":
            return None
        if state.paused:
            return EngineUnavailableError("generation is paused; call resume_generation() first")
        return self.weights.lack()

    def call(self, operation: live.Operation, reply: Reply) -> None:
        """`reply` is called once, now or from a later `advance`, unless this raises."""
        match operation:
            case live.GetLiveState():
                pass
            case live.CheckWeights() | live.LeaveGroup():
                return reply(self._executor.call(operation))
            case live.JoinGroup():
                return reply(self._join(operation))
            case live.Sleep() if not self._scheduler.config.enable_sleep_mode:
                raise ConfigError("sleep needs an engine with enable_sleep_mode=True")
            case live.Sleep(mode="wait") | live.Pause(mode="wait"):
                if isinstance(operation, live.Pause) and not self._is_draining(live.Pause):
                    if self.state.paused:
                        return reply(self._snapshot())
                    self.state.paused = "wait"
                self._draining.append((operation, reply))
                return self.advance()
            case _:
                try:
                    self._change(operation)
                finally:
                    self.advance()
        reply(self._snapshot())

    def lend(self, operation: extend.Operation) -> CallResult:
        """Let a caller's code, or an export, at the weights."""
        self._need_weights_memory()
        if self.weights.updates:
            raise EngineUnavailableError("the engine is in the middle of a weight update")
        if isinstance(operation, extend.SaveWeights) and (lack := self.weights.lack()):
            raise lack
        with self._writing():
            if isinstance(operation, extend.SaveWeights):
                return self._save(operation)
            result = self._executor.call(operation)
            if isinstance(result, extend.Returned) and (result.changed_weights or result.loaded):
                self.weights.note_push(result.loaded)
        return result

    def advance(self) -> None:
        """Give up on silent updates, and carry out the calls that have waited long enough."""
        for update in self.weights.overdue():
            with self._writing():
                self.weights.abandon(update)
        is_busy = self.others_busy or (self._scheduler.requests and not self.holds)
        if self.weights.updates or is_busy:
            return
        draining, self._draining = self._draining, []
        for operation, reply in draining:
            try:
                self._change(operation)
            except Exception as error:
                reply(error)
            else:
                reply(self._snapshot())

    def _change(self, operation: live.Operation) -> None:
        match operation:
            case live.Sleep():
                self._sleep(operation)
            case live.WakeUp(tags):
                self._stop_draining(live.Sleep)
                self._wake(_TAGS if tags is None else tags)
            case live.Pause():
                self._pause(operation)
            case live.Resume() if self.state.paused:
                self.state.paused = None
                self._stop_draining(live.Pause)
                self._fail_stranded()
            case live.Restore():
                self._restore(operation)
            case live.UpdateConfig():
                self.weights.configure(operation)
            case _ if isinstance(operation, live.ReloadWeights | live.Update):
                self._need_weights_memory()
                with self._writing():
                    self.weights.call(operation)

    def _need_weights_memory(self) -> None:
        if "weights" in self.state.asleep:
            problem = "the weights' memory is asleep; call wake_up(tags=['weights']) first"
            raise EngineUnavailableError(problem)

    def _pause(self, pause: live.Pause) -> None:
        is_repeat = self.state.paused and not self._is_draining(live.Pause)
        if is_repeat and pause.mode == "keep":
            return
        self._settle()
        self.state.paused = pause.mode
        if pause.mode == "abort":
            self._end_all(None)
        if pause.clear_cache:
            self._scheduler.reset_prefix_cache(reset_running_requests=True)
        self._stop_draining(live.Pause)

    def _sleep(self, sleep: live.Sleep) -> None:
        state = self.state
        if self.weights.updates:
            raise EngineUnavailableError("cannot sleep in the middle of a weight update")
        self._settle()
        if sleep.mode == "abort":
            self._end_all(EngineUnavailableError("the engine went to sleep during this request"))
        self._scheduler.reset_prefix_cache(reset_running_requests=True)
        self._scheduler.clear_addon_caches()
        level = max(sleep.level, state.sleep_level if "weights" in state.asleep else 0)
        if (tuple(state.asleep), state.sleep_level) == (_TAGS, level):
            return
        # Set first: if the call fails halfway, only a wake makes the memory safe to use again.
        state.asleep, state.sleep_level = list(_TAGS), level
        self._guard_adapters()
        if level == 2:
            self.weights.discard()
        self._executor.call(live.Sleep(2 if level == 2 else 1))

    def _wake(self, tags: tuple[live.Tag, ...] | list[live.Tag]) -> None:
        """A tag at a time, so that the state is right if memory runs out between them."""
        state = self.state
        for tag in [tag for tag in state.asleep if tag in tags]:
            self._executor.call(live.WakeUp([tag]))
            state.asleep = [other for other in state.asleep if other != tag]
            state.sleep_level = state.sleep_level if state.asleep else 0
            self._guard_adapters()

    def _guard_adapters(self) -> None:
        """Loading one writes beside the weights, and may compare its files with them."""
        state = self.state
        self._adapters.frozen = bool(
            "weights" in state.asleep or state.missing or self.weights.updates
        )

    def _restore(self, restore: live.Restore) -> None:
        wanted = restore.state
        self.weights.check_version(wanted.weights_version)
        if wanted.asleep and not self._scheduler.config.enable_sleep_mode:
            raise ConfigError("sleep needs an engine with enable_sleep_mode=True")
        if wanted.paused:
            self.state.paused = wanted.paused
        else:
            self._change(live.Resume())
        if self.weights.must_read(restore):
            self._wake(["weights"])
        with self._writing():
            self.weights.restore(restore)
        self._start_over()
        if wanted.asleep and wanted.asleep != self.state.asleep:
            # At level 2 the weights may have been woken and reloaded since.
            discard = wanted.sleep_level == 2 and "weights" in wanted.asleep
            self._sleep(live.Sleep(2 if discard else 1, "keep"))
            self.state.sleep_level = 2 if wanted.sleep_level == 2 else 1
        self._wake([tag for tag in _TAGS if tag not in wanted.asleep])

    def _save(self, order: extend.SaveWeights) -> CallResult:
        order = replace(order, id=os.urandom(16).hex())
        try:
            self._executor.call(replace(order, step="write"))
            return self._executor.call(replace(order, step="keep"))
        except Exception:
            self._executor.call(replace(order, step="drop"))
            raise

    def _join(self, join: live.JoinGroup) -> CallResult:
        """The executor adds each worker's rank within the replica."""
        config = self._scheduler.config
        replicas, ranks = config.data_parallel_size, config.parallel.size
        if join.rank_offset + replicas * ranks > join.world_size:
            raise ConfigError(
                f"world_size={join.world_size} has no room for {replicas} replicas"
                f"{f' of {ranks} ranks' if ranks > 1 else ''} from rank_offset={join.rank_offset}"
            )
        if join.backend == "nccl" and config.device.kind == "cuda" and config.device.sharers > 1:
            raise ConfigError("backend='nccl' needs a GPU for each rank, but these share one")
        first = join.rank_offset + self._replica * ranks
        return self._executor.call(replace(join, rank_offset=first))

    @contextlib.contextmanager
    def _writing(self) -> Iterator[None]:
        """If the weights change in here, nothing that was computed from the old ones is left."""
        self._settle()
        version, losses = self.state.weights_version, self.weights.losses
        try:
            yield
        finally:
            self._guard_adapters()
            if (version, losses) != (self.state.weights_version, self.weights.losses):
                self._start_over()
            if losses != self.weights.losses:
                self._fail_stranded()

    def _start_over(self) -> None:
        scheduler = self._scheduler
        scheduler.reset_prefix_cache(reset_running_requests=True)
        scheduler.clear_addon_caches()
        scheduler.kv.change_weights(self.state.weights_version)
        for request in scheduler.requests.values():
            request.block_keys.clear()
            if len(request.tokens) == request.prompt_len:  # they have not been sent yet
                request.prompt_logprobs = []

    def _fail_stranded(self) -> None:
        """Requests wait for weights only while someone is expected to wake or resume the engine."""
        if not self.state.paused and not self.state.asleep and (lack := self.weights.lack()):
            self._end_all(lack)

    def _end_all(self, error: Exception | None) -> None:
        for request in list(self._scheduler.requests.values()):
            self._end(request, error)

    def _is_draining(self, kind: type) -> bool:
        return any(isinstance(operation, kind) for operation, _ in self._draining)

    def _stop_draining(self, kind: type) -> None:
        for waiter in [each for each in self._draining if isinstance(each[0], kind)]:
            self._draining.remove(waiter)
            waiter[1](self._snapshot())

    def _snapshot(self) -> live.LiveState:
        """The state's lists are replaced, never changed, so a shallow copy will do."""
        return replace(self.state)

    def _measure(self, measures: Measures) -> None:
        measures.labelled.append(Labelled("gauge", "weights_version", self.state.weights_version))
        for level, name in enumerate(_SLEEP_STATES):
            is_now = int(level == self.state.sleep_level)
            labels = {"sleep_state": name}
            measures.labelled.append(Labelled("gauge", "engine_sleep_state", is_now, labels))


def _asleep(tags: list[live.Tag]) -> EngineUnavailableError:
    which = f"the engine's {tags[0]} memory" if len(tags) == 1 else "the engine"
    return EngineUnavailableError(f"{which} is asleep; call wake_up() first")

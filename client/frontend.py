"""What `LLM`, `LLMEngine` and `AsyncLLM` share: an engine's start and end, and its tokenizer."""

import contextlib
import dataclasses
import math
import os
import threading
import time
import weakref
from collections.abc import Callable, Mapping, Sequence
from types import SimpleNamespace
from typing import Any, Self, cast

from hotloop.client import io_processors
from hotloop.client.builder import RequestBuilder
from hotloop.client.control.adapters import AdapterCalls
from hotloop.client.control.base import Blocking
from hotloop.client.control.basic import BasicCalls
from hotloop.client.control.experts import ExpertCalls
from hotloop.client.control.extend import ExtendCalls
from hotloop.client.control.live import LiveCalls
from hotloop.client.control.media import MediaCalls
from hotloop.client.fleet import calls
from hotloop.client.fleet.introduction import load_tokenizer
from hotloop.client.pooling.builder import PoolingBuilder
from hotloop.client.prompts import TokensPrompt
from hotloop.client.session import Session
from hotloop.client.telemetry.loggers import StatLoggerFactory
from hotloop.client.telemetry.metrics import PREFIX, Metric, name_measures
from hotloop.client.telemetry.tracing import Tracer
from hotloop.client.text.chat import ChatFormat, Conversation
from hotloop.client.text.tokenizer import Tokenizer
from hotloop.client.transport.base import Transport
from hotloop.client.transport.dealer import DealerTransport
from hotloop.client.transport.in_process import InProcessTransport, LaunchedTransport
from hotloop.protocol import cluster, extend
from hotloop.protocol.address import check_address, client_options
from hotloop.protocol.args import EngineArgs, checked
from hotloop.protocol.errors import ConfigError, EngineDeadError
from hotloop.protocol.messages import CallResult, GetMetrics, Operation
from hotloop.protocol.params import SamplingParams

HEALTH_SECONDS = 5.0

StatLoggers = Sequence[StatLoggerFactory] | None
Question = Callable[[Callable[[calls.Replies], None]], None]
"""Asks the engine something, and is given the function to call with the replies."""
_DOZE_SECONDS = 0.02
"""Another thread may take the message that was to wake this one."""


@dataclasses.dataclass(frozen=True)
class Attachment:
    """Takes the place of `EngineArgs` for an engine that is already running."""

    address: str
    key: str | None = dataclasses.field(repr=False)
    timeout: float
    trust_remote_code: bool


class Frontend(BasicCalls, AdapterCalls, LiveCalls, ExtendCalls, ExpertCalls, MediaCalls):
    engine_args: EngineArgs
    """The arguments that the engine was started with."""

    def __init__(
        self, engine_args: EngineArgs | Attachment, *, stat_loggers: StatLoggers = None
    ) -> None:
        source = engine_args if isinstance(engine_args, Attachment) else checked(engine_args)
        if isinstance(source, EngineArgs):
            io_processors.find_class(source)  # so that a wrong name fails before the model loads
            if _takes_turns(source) and not isinstance(self, Blocking):
                raise ConfigError(
                    "several ranks under external_launcher need LLM or LLMEngine, since AsyncLLM's "
                    "tasks would not make their calls in the same order on each"
                )
        self._session = Session(_open(source, stat_loggers or ()))
        # Runs on garbage collection and at exit, so nothing in the session may refer to `self`.
        self._close = weakref.finalize(self, self._session.close)
        try:
            if isinstance(source, Attachment):
                args = self._attach(source)
            else:
                self.engine_args = args = source
                self._tokenizer = None if args.skip_tokenizer_init else Tokenizer.load(args)
            if args.otlp_traces_endpoint is not None:
                self._session.tracer = Tracer(args.otlp_traces_endpoint, args.model_names[0])
            self.config = self._session.handshake()
            """The engine's settings, with every default resolved."""
            self._builder = RequestBuilder(args, self.config, self._tokenizer)
            self._pooling = PoolingBuilder(self._builder, self.config, self._tokenizer)
        except BaseException:
            self._close()
            raise

    @classmethod
    def connect(
        cls,
        address: str,
        *,
        key: str | None = None,
        timeout: float = 10.0,
        trust_remote_code: bool = False,
    ) -> Self:
        """Attach to a running engine, which `shutdown` then leaves running.

        The engine has `timeout` seconds to answer, and then as long as it needs to load its model.
        """
        check_address(address, key)
        return cls(Attachment(address, key, seconds(timeout), trust_remote_code))

    def _attach(self, to: Attachment) -> EngineArgs:
        if (welcome := self._session.introduce(to.timeout)) is None:
            raise EngineDeadError(
                f"no engine answered at {to.address} within {to.timeout:g} s; check the address, "
                "and that `hotloop engine` runs there" + ("" if to.key else " as the same user")
            )
        # Only this user can have started an engine that is reached without a key.
        self._tokenizer = load_tokenizer(welcome, to.trust_remote_code or to.key is None)
        self.engine_args = args = welcome.args
        if args.seed is None:
            return args
        # Clients that drew the same seeds would give their users the same samples.
        return dataclasses.replace(args, seed=args.seed + (welcome.number << 32))

    def get_tokenizer(self) -> Any:
        """The transformers tokenizer."""
        if self._tokenizer is None:
            raise ConfigError("this engine has no tokenizer, since skip_tokenizer_init=True")
        return self._tokenizer.pretrained

    def get_default_sampling_params(self) -> SamplingParams:
        """The checkpoint's own generation settings, which apply when no params are given."""
        return self._builder.default_params()

    def render_chat(
        self,
        messages: Conversation,
        *,
        chat_template: str | os.PathLike[str] | None = None,
        add_generation_prompt: bool | None = None,
        continue_final_message: bool = False,
        tools: list[Any] | None = None,
        chat_template_kwargs: Mapping[str, Any] | None = None,
    ) -> TokensPrompt:
        """The prompt that `LLM.chat` would run for this conversation."""
        given = ChatFormat.of(
            self.get_tokenizer(),
            chat_template,
            add_generation_prompt,
            continue_final_message,
            tools,
            chat_template_kwargs,
        ).prompt(messages, self._builder.media.modality)
        prompt = self._builder.prompt(given["prompt"], {"add_special_tokens": False})
        return cast(TokensPrompt, {"prompt_token_ids": prompt.token_ids.tolist(), **given})

    def _name(self, measures: dict[int, CallResult], prefix: str) -> list[Metric]:
        restarts, model = self._session.restarts, self.engine_args.model_names[0]
        return name_measures(measures, restarts, self.config, model, prefix)

    def shutdown(self) -> None:
        """Stop the engine, or detach from it. Calls that are waiting raise `EngineDeadError`."""
        self._close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.shutdown()


class BlockingFrontend(Frontend, Blocking):
    """Adds the control calls, in the form that waits for the answer."""

    def __init__(
        self, engine_args: EngineArgs | Attachment, *, stat_loggers: StatLoggers = None
    ) -> None:
        self._turn = threading.RLock()
        """Threads take turns with the session, and none keeps it while it waits."""
        super().__init__(engine_args, stat_loggers=stat_loggers)

    def _share(self, owner: "BlockingFrontend") -> None:
        """Use `owner`'s engine in place of starting one. It runs for as long as `owner` lives."""
        self._session, self._close, self._turn = owner._session, owner._close, owner._turn
        self._tokenizer, self._builder, self.config = owner._tokenizer, owner._builder, owner.config
        self.engine_args, self._pooling = owner.engine_args, owner._pooling

    def check_health(self, timeout: float = HEALTH_SECONDS) -> None:
        """Raises within `timeout` seconds if a core is frozen, stuck or gone, but not if busy."""
        limit = seconds(timeout)
        if self._ask(lambda on_done: self._session.check_health(limit, on_done), limit) is None:
            raise calls.unanswered(limit)

    @property
    def model_executor(self) -> Any:
        """Has `driver_worker.model_runner.model.load_weights`, which trainers call in vLLM."""
        runner = SimpleNamespace(model=SimpleNamespace(load_weights=self.update_weights))
        return SimpleNamespace(driver_worker=SimpleNamespace(model_runner=runner))

    def get_supported_tasks(self) -> tuple[str, ...]:
        return self.config.model.tasks

    def get_metrics(self, prefix: str = PREFIX) -> list[Metric]:
        """What `/metrics` shows: each running replica's figures, for all of its clients."""
        return self._name(self._call_each(GetMetrics(), waits=False), prefix)

    def _results(self, operation: Operation) -> list[Any]:
        return list(self._call_each(operation).values())

    def _call_each(self, operation: Operation, waits: bool = True) -> dict[int, CallResult]:
        """The result from each replica. Unless it `waits`, it leaves out those that are down."""
        timeout = extend.timeout_of(operation)
        results = self._ask(lambda on_done: self._session.call(operation, on_done, waits), timeout)
        if results is None:
            raise extend.timed_out(operation)
        return results

    def _ask(self, start: Question, timeout: float) -> dict[int, CallResult] | None:
        """Wait for each replica's answer, or return None once the time is up."""
        answers: list[calls.Replies] = []
        with self._turn:
            deadline = time.monotonic() + timeout
            start(answers.append)
        while not answers:
            self._wait(lambda: answers, deadline)
            if not answers and time.monotonic() >= deadline:
                return None
        return calls.results_of(answers[0])

    def _wait(self, is_over: Callable[[], object], deadline: float = math.inf) -> bool:
        """For the engine's next message, or for another thread to find that the wait is over."""
        while True:
            with self._turn:
                if is_over() or self._session.poll():
                    return True
            if (left := deadline - time.monotonic()) <= 0:
                return False
            self._session.doze(min(left, _DOZE_SECONDS))


def seconds(timeout: float) -> float:
    if isinstance(timeout, bool) or not isinstance(timeout, int | float) or not timeout > 0:
        raise ConfigError(f"timeout must be a positive number of seconds, got {timeout!r}")
    return float(timeout)


def _takes_turns(args: EngineArgs) -> bool:
    return args.backend == "external_launcher" and args.ranks > 1


def _open(source: EngineArgs | Attachment, stat_loggers: Sequence[StatLoggerFactory]) -> Transport:
    if stat_loggers and (isinstance(source, Attachment) or not source.multiprocess):
        raise ConfigError("stat_loggers are for whoever starts an engine with multiprocess=True")
    if isinstance(source, Attachment):
        return DealerTransport(source.address, client_options(source.address, source.key))
    if _takes_turns(source):
        return LaunchedTransport(source)
    if not source.multiprocess:
        return InProcessTransport(cluster.attach(source))
    from hotloop.client.supervisor import Supervisor  # keeps `import hotloop` quick

    with contextlib.ExitStack() as on_failure:
        supervisor = on_failure.enter_context(
            Supervisor(source, private=True, stat_loggers=stat_loggers)
        )
        transport = DealerTransport(supervisor.address, {}, supervisor)
        on_failure.pop_all()
    return transport

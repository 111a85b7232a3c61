"""What `LLM`, `LLMEngine` and `AsyncLLM` share: an engine's start and end, and its tokenizer."""

import dataclasses
import os
import threading
import weakref
from collections.abc import Mapping
from typing import Any, Self

from hotloop.client.builder import RequestBuilder
from hotloop.client.prompts import TokensPrompt
from hotloop.client.session import Session, result_of
from hotloop.client.text.chat import ChatFormat, Conversation
from hotloop.client.text.tokenizer import Tokenizer
from hotloop.client.transport.base import Transport
from hotloop.client.transport.core_process import CoreProcess
from hotloop.client.transport.dealer import DealerTransport
from hotloop.client.transport.in_process import InProcessTransport
from hotloop.protocol.args import EngineArgs
from hotloop.protocol.errors import ConfigError
from hotloop.protocol.messages import (
    EngineStats,
    GetStats,
    Operation,
    Reply,
    ResetPrefixCache,
    StartProfile,
    StopProfile,
)
from hotloop.protocol.params import SamplingParams


class Frontend:
    def __init__(self, engine_args: EngineArgs) -> None:
        if not isinstance(engine_args, EngineArgs):
            raise ConfigError(f"engine_args must be hotloop's EngineArgs, got {engine_args!r}")
        args = dataclasses.replace(engine_args)  # checks fields that were assigned since
        self._session = Session(_start_core(args))
        # Runs on garbage collection and at exit, so nothing in the session may refer to `self`.
        self._close = weakref.finalize(self, self._session.close)
        try:
            self._tokenizer = None if args.skip_tokenizer_init else Tokenizer.load(args)
            self.config = self._session.handshake()
            """The engine's settings, with every default resolved."""
            self._builder = RequestBuilder(args, self.config, self._tokenizer)
        except BaseException:
            self._close()
            raise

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
        text = ChatFormat.of(
            self.get_tokenizer(),
            chat_template,
            add_generation_prompt,
            continue_final_message,
            tools,
            chat_template_kwargs,
        ).render(messages)
        prompt = self._builder.prompt(text, {"add_special_tokens": False})
        return TokensPrompt(prompt_token_ids=prompt.token_ids.tolist(), prompt=text)

    def shutdown(self) -> None:
        """Stop the engine and free its memory. Calls that are waiting raise `EngineDeadError`."""
        self._close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.shutdown()


class BlockingFrontend(Frontend):
    """Adds the control calls, in the form that waits for the answer."""

    def __init__(self, engine_args: EngineArgs) -> None:
        self._turn = threading.RLock()
        """Calls from several threads take turns."""
        super().__init__(engine_args)

    def _share(self, owner: "BlockingFrontend") -> None:
        """Use `owner`'s engine in place of starting one. It runs for as long as `owner` lives."""
        self._session, self._close, self._turn = owner._session, owner._close, owner._turn
        self._tokenizer, self._builder, self.config = owner._tokenizer, owner._builder, owner.config

    def get_supported_tasks(self) -> tuple[str, ...]:
        return ("generate",)

    def get_stats(self) -> EngineStats:
        """The engine's load now, and its totals since it started."""
        return self._call(GetStats())

    def reset_prefix_cache(
        self, reset_running_requests: bool = False, reset_connector: bool = False
    ) -> bool:
        """Forget every cached prefix. Returns False if running requests prevented that."""
        return self._call(ResetPrefixCache(bool(reset_running_requests), bool(reset_connector)))

    def start_profile(self, profile_prefix: str | None = None) -> None:
        """Start recording what `profiler_config` describes."""
        self._call(start_profile_operation(profile_prefix))

    def stop_profile(self) -> str | None:
        """Stop recording, and return the trace's path if one was written."""
        return self._call(StopProfile())

    def _call(self, operation: Operation) -> Any:
        replies: list[Reply] = []
        with self._turn:
            self._session.call(operation, replies.append)
            while not replies:
                self._session.wait()
        return result_of(replies[0])


def start_profile_operation(prefix: str | None) -> StartProfile:
    # The core could not decode any other type, and so would never answer.
    return StartProfile(None if prefix is None else str(prefix))


def _start_core(args: EngineArgs) -> Transport:
    return DealerTransport(CoreProcess(args)) if args.multiprocess else InProcessTransport(args)

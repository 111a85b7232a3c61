"""Cases with no model, whose step would hide a cost that grows too fast but starts small."""

import contextlib
import gc
import itertools
from collections.abc import Callable, Iterator
from functools import partial

import numpy as np
import psutil  # type: ignore[import-untyped]
from msgspec.structs import replace

from bench.growth.engines import Group
from bench.growth.measure import Case
from bench.loop import VOCAB, NullExecutor
from hotloop.client.server.assistant import REASONING_PARSERS, ReplyParser
from hotloop.client.server.assistant.tools import Calls, Tool
from hotloop.client.text.call_formats import HERMES
from hotloop.core.engine import EngineCore
from hotloop.core.executor.base import Report
from hotloop.core.probation import Probation
from hotloop.protocol.args import EngineArgs
from hotloop.protocol.config import DeviceInfo, ModelInfo
from hotloop.protocol.messages import Abort, NewRequest, Retry, Submit
from hotloop.protocol.params import TokenParams

_CLIENT = b""
_CALL = HERMES.write([{"name": "f", "arguments": {"a": "b"}}])
_CALLS = Calls(HERMES, [Tool("f", {}, False)], required=False, several=True, after_text=True)


class _LongExecutor(NullExecutor):
    """Its model has full attention."""

    def inspect(self, args: EngineArgs, report: Report) -> tuple[ModelInfo, DeviceInfo]:
        model, device = super().inspect(args, report)
        return replace(model, max_positions=args.max_model_len or 0), device


@contextlib.contextmanager
def parts(scale: float) -> Group:
    def case(name: str, axis: str, usual: int, run: Callable[[int], object]) -> Case:
        return Case(name, axis, max(int(usual * scale), 1), run)

    cases = [
        case("core", "prompts", 10_000, lambda n: _run_core(n, 16, 4)),
        case("core", "prompt_length", 10_000, lambda n: _run_core(32, n, 4)),
        case("core", "output_length", 3000, lambda n: _run_core(8, 16, n)),
        case("core, aborts after a crash", "prompts", 5000, _abort_suspects),
        case("core, trickle after a burst", "prompts", 10_000, _trickle),
        case("parser, whitespace", "output_length", 3000, lambda n: _parse(["\n"] * n)),
        case("parser, streamed calls", "output_length", 10_000, partial(_parse_calls, 4)),
        case("parser, whole calls", "output_length", 10_000, partial(_parse_calls, 2**31)),
    ]
    # As a core and a frontend do. Only the larger run is long enough for full collections, so it
    # alone would pay for walking this process's imports.
    gc.freeze()
    try:
        yield cases, {"alone": psutil.Process()}
    finally:
        gc.unfreeze()


@contextlib.contextmanager
def _core(context: int = 32) -> Iterator[EngineCore]:
    args = EngineArgs(".", max_model_len=context, skip_tokenizer_init=True)
    core = EngineCore(args, lambda text: None, executor=_LongExecutor())
    try:
        yield core
    finally:
        core.shutdown()


def _requests(count: int, prompt: int = 16, output: int = 1) -> list[NewRequest]:
    params = TokenParams(max_tokens=output, ignore_eos=True, seed=0)
    prompts = np.random.default_rng(0).integers(VOCAB, size=(count, prompt), dtype=np.int32)
    return [NewRequest(index, tokens, params) for index, tokens in enumerate(prompts)]


def _finish(core: EngineCore, requests: list[NewRequest]) -> None:
    due = core.stats().generated_tokens + sum(each.params.max_tokens or 0 for each in requests)
    core.handle(_CLIENT, Submit(requests))
    while core.has_work:
        core.step()
        core.take_messages()
    if (count := core.stats().generated_tokens) != due:
        raise RuntimeError(f"the core generated {count} tokens, and not {due}")


def _run_core(count: int, prompt: int, output: int) -> None:
    with _core(prompt + output) as core:
        _finish(core, _requests(count, prompt, output))


def _abort_suspects(count: int) -> None:
    with _core() as core:
        probation = Probation(core, lambda trial: None)
        for request in _requests(count):
            probation.handle(_CLIENT, Retry(request, request.id))
        for request_id in range(count):
            probation.handle(_CLIENT, Abort([request_id]))


def _trickle(count: int) -> None:
    with _core() as core:
        _finish(core, requests := _requests(count))
        for request in requests[: count // 2]:
            _finish(core, [request])


def _parse_calls(piece: int, tokens: int) -> None:
    text = "".join(itertools.islice(itertools.cycle(_CALL), 4 * tokens))
    _parse([text[start : start + piece] for start in range(0, len(text), piece)])


def _parse(pieces: list[str]) -> None:
    parser = ReplyParser(REASONING_PARSERS["qwen3"], _CALLS)
    for piece in pieces:
        parser.feed(piece)
    parser.finish("length")

"""Cases for a real engine, through `LLM` and through the server's streams.

The model attends within a window, so that its own work grows as the tokens do.
"""

import asyncio
import contextlib
import itertools
import json
import random
import string
import tempfile
from collections.abc import Callable, Iterator
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

import psutil  # type: ignore[import-untyped]

from bench import tiny
from bench.growth.measure import FACTOR, Case, Processes
from hotloop import LLM, RequestOutputKind, SamplingParams, StructuredOutputsParams
from hotloop.client.loadgen.connection import Pool, Target, Whole

WINDOW = 64


class Load(NamedTuple):
    prompts: int
    prompt_length: int
    """In characters, of which nearly each is a token."""
    output_length: int
    seed: int = 0


AXES = {
    "prompts": Load(500, 16, 4),
    "prompt_length": Load(8, 1000, 4),
    "output_length": Load(8, 16, 250),
}
"""The usual load, by the field that grows."""

Group = Iterator[tuple[list[Case], Processes]]

_ENGINE = {"device": "cpu", "dtype": "float32", "max_num_seqs": 64, "max_num_batched_tokens": 256}
_STREAMS = 64
_LIST = {"type": "array", "items": {"enum": ["a", "bc"]}, "minItems": 1}
_TEXT = {"type": "object", "properties": {"a": {"type": "string"}}, "required": ["a"]}


@contextlib.contextmanager
def library(scale: float) -> Group:
    with _model(scale) as model, LLM(model, **_ENGINE) as llm:
        unclosed = {tiny.token_id(model, "]"): -100.0}
        lists = StructuredOutputsParams(json=_LIST)
        stops = [f"{letter}\0never" for letter in string.ascii_lowercase]
        whole, streamed = partial(_generate, llm), partial(_step, llm)
        runs: dict[str, Callable[[Load], None]] = {
            "ids only": partial(whole, detokenize=False),
            "text, stop strings": partial(whole, stop=stops),
            "logprobs": partial(whole, logprobs=2, prompt_logprobs=2),
            "penalties": partial(whole, repetition_penalty=1.1, frequency_penalty=0.1),
            "grammar": partial(whole, structured_outputs=lists, logit_bias=unclosed),
            "deltas": partial(streamed, output_kind=RequestOutputKind.DELTA, logprobs=2),
            "cumulative": partial(streamed, output_kind=RequestOutputKind.CUMULATIVE),
        }
        # Like attention, a penalty reads all of a request's tokens at each step. A cumulative
        # output is a copy of all of them.
        quadratic = {"penalties": "core", "cumulative": "client"}
        own = psutil.Process()
        (core,) = tiny.children(own, tiny.CORE)
        yield _cases(runs, scale, quadratic), {"client": own, "core": core}


@contextlib.contextmanager
def server(scale: float) -> Group:
    with _model(scale) as model, tiny.serving(model, _ENGINE) as served:
        post = partial(_post, Target(served.url))
        function = {"name": "f", "parameters": _TEXT | {"additionalProperties": False}}
        call: dict[str, Any] = {
            "tools": [{"type": "function", "function": function}],
            "tool_choice": "required",
        }
        call["logit_bias"] = {tiny.token_id(model, '"'): -100}  # so that its argument never ends
        runs: dict[str, Callable[[Load], None]] = {
            "completions": partial(post, "completions", {"logprobs": 2, "stop": "a\0never"}),
            "tool call": partial(post, "chat/completions", call),
            "responses": partial(post, "responses", {}),
        }
        (core,) = tiny.children(served.process, tiny.CORE)
        yield _cases(runs, scale, {}), {"frontend": served.process, "core": core}


@contextlib.contextmanager
def _model(scale: float) -> Iterator[str]:
    longest = max(max(load.prompt_length, load.output_length) for load in AXES.values())
    with tempfile.TemporaryDirectory() as folder:
        yield tiny.write_model(Path(folder), int(longest * FACTOR * scale) + 256, WINDOW)


def _cases(
    runs: dict[str, Callable[[Load], None]], scale: float, quadratic: dict[str, str]
) -> list[Case]:
    def at(run: Callable[[Load], None], axis: str, size: int) -> None:
        run(AXES[axis]._replace(**{axis: size}, seed=next(seeds)))

    seeds = itertools.count()  # so that the prefix cache spares no run any work
    return [
        Case(
            name,
            axis,
            max(int(getattr(load, axis) * scale), 1),
            partial(at, run, axis),
            quadratic.get(name) if axis == "output_length" else None,
        )
        for name, run in runs.items()
        for axis, load in AXES.items()
    ]


def _prompts(load: Load) -> list[str]:
    rng, letters = random.Random(load.seed), string.ascii_uppercase + " "
    return ["".join(rng.choices(letters, k=load.prompt_length)) for _ in range(load.prompts)]


def _params(load: Load, options: dict[str, Any]) -> SamplingParams:
    return SamplingParams(max_tokens=load.output_length, ignore_eos=True, seed=0, **options)


def _generate(llm: LLM, load: Load, **options: Any) -> None:
    results = llm.generate(_prompts(load), _params(load, options), use_tqdm=False)
    _check(load, sum(len(result.outputs[0].token_ids) for result in results))


def _step(llm: LLM, load: Load, **options: Any) -> None:
    engine, params, count = llm.llm_engine, _params(load, options), 0
    for index, prompt in enumerate(_prompts(load)):
        engine.add_request(str(index), prompt, params)
    while engine.has_unfinished_requests():
        for output in engine.step():
            if output.finished or params.output_kind is RequestOutputKind.DELTA:
                count += len(output.outputs[0].token_ids)
    _check(load, count)


def _post(target: Target, route: str, fields: dict[str, Any], load: Load) -> None:
    def body(prompt: str) -> dict[str, Any]:
        if route == "responses":
            return {"input": prompt, "max_output_tokens": load.output_length}
        asked = {"prompt": prompt} if route == "completions" else {"messages": [_user(prompt)]}
        return asked | {"max_tokens": load.output_length, "stream_options": {"include_usage": True}}

    async def call() -> int:
        count = 0
        for prompt in prompts:
            data = json.dumps(
                body(prompt) | fields | {"stream": True, "ignore_eos": True, "seed": 0}
            )
            await pool.exchange(target.message(f"/v1/{route}", data.encode()), reply := Whole())
            count += _tokens_in(reply)
        return count

    async def call_all() -> int:
        with contextlib.closing(pool):
            return sum(await asyncio.gather(*(call() for _ in range(_STREAMS))))

    pool, prompts = Pool(target), iter(_prompts(load))
    _check(load, asyncio.run(call_all()))


def _user(text: str) -> dict[str, str]:
    return {"role": "user", "content": text}


def _tokens_in(reply: Whole) -> int:
    if reply.status != 200:
        raise RuntimeError(f"the server answered {reply.status}: {reply.body.decode()}")
    last = json.loads(reply.body.removesuffix(b"data: [DONE]\n\n").rpartition(b"\ndata: ")[2])
    if "response" in last:
        return last["response"]["usage"]["output_tokens"]
    return last["usage"]["completion_tokens"]


def _check(load: Load, tokens: int) -> None:
    if tokens != load.prompts * load.output_length:
        raise RuntimeError(f"{load} gave {tokens} tokens, so its cost would not compare")

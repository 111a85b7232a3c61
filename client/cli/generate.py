"""`hotloop generate`: completes prompts."""

import argparse
import json
import sys

from hotloop.client.cli import flags
from hotloop.client.cli.terminal import stream
from hotloop.client.llm import LLM
from hotloop.client.llm_engine import LLMEngine
from hotloop.client.outputs import RequestOutput
from hotloop.protocol.errors import InvalidRequestError

USAGE = "hotloop generate MODEL [PROMPT ...] [options]"
SUMMARY = "Complete prompts. One prompt streams; several run as a batch."
_DEFAULTS = {"max_tokens": 128}


def add_arguments(parser: argparse.ArgumentParser) -> None:
    flags.add_engine_flags(parser)
    parser.add_argument(
        "prompts", nargs="*", default=[], metavar="PROMPT", help="By default, each line of stdin."
    )
    parser.add_argument("--json", action="store_true", help="Print a JSON line for each prompt.")
    flags.add_sampling_flags(parser)


def run(options: argparse.Namespace) -> None:
    args = flags.engine_args(options)
    flags.sampling_params(options, {"max_tokens": None})  # refuse bad flags before loading a model
    prompts = options.prompts or _read_prompts()
    if len(prompts) == 1 and not options.json:
        with LLMEngine(args) as engine:
            defaults = _DEFAULTS | engine.config.model.sampling_defaults
            stream(engine, prompts[0], flags.sampling_params(options, defaults))
        return
    with LLM.from_engine_args(args) as llm:
        params = flags.sampling_params(options, _DEFAULTS | llm.config.model.sampling_defaults)
        outputs = llm.generate(prompts, params, use_tqdm=sys.stderr.isatty())
    for output in outputs:
        print(_as_json(output) if options.json else output.outputs[0].text, flush=True)


def _read_prompts() -> list[str]:
    lines = [] if sys.stdin.isatty() else [line.rstrip("\r\n") for line in sys.stdin]
    if not (prompts := [line for line in lines if line]):
        raise InvalidRequestError("prompt", "give one as an argument, or one a line on stdin")
    return prompts


def _as_json(output: RequestOutput) -> str:
    completion = output.outputs[0]
    record = {
        "prompt": output.prompt,
        "text": completion.text,
        "token_ids": completion.token_ids,
        "finish_reason": completion.finish_reason,
    }
    return json.dumps(record, ensure_ascii=False)

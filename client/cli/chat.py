"""`hotloop chat`: a conversation in the terminal."""

import argparse
import contextlib
import sys

from hotloop.client.cli import flags
from hotloop.client.cli.terminal import print_error, stream
from hotloop.client.llm_engine import LLMEngine
from hotloop.protocol.errors import InvalidRequestError, RequestFailedError
from hotloop.protocol.params import SamplingParams

USAGE = "hotloop chat MODEL [--quick MESSAGE] [options]"
SUMMARY = "Chat with a model. Ctrl-C cancels a reply, and Ctrl-D leaves."
_DEFAULTS = {"max_tokens": None}


def add_arguments(parser: argparse.ArgumentParser) -> None:
    flags.add_engine_flags(parser)
    parser.add_argument("-q", "--quick", metavar="MESSAGE", help="Stream one reply, and exit.")
    parser.add_argument("--system-prompt", metavar="TEXT", help="The system message.")
    flags.add_sampling_flags(parser)


def run(options: argparse.Namespace) -> None:
    args = flags.engine_args(options)
    flags.sampling_params(options, _DEFAULTS)  # refuse bad flags before loading a model
    history = []
    if options.system_prompt is not None:
        history.append({"role": "system", "content": options.system_prompt})
    with LLMEngine(args) as engine:
        params = flags.sampling_params(options, _DEFAULTS | engine.config.model.sampling_defaults)
        if options.quick is not None:
            _take_turn(engine, params, history, options.quick)
        else:
            _converse(engine, params, history)


def _converse(engine: LLMEngine, params: SamplingParams, history: list[dict[str, str]]) -> None:
    # Fail now if the model has no chat template, not after the first message has been typed.
    engine.render_chat([*history, {"role": "user", "content": "Hello"}])
    interactive = sys.stdin.isatty()
    if interactive:
        with contextlib.suppress(ImportError):
            import readline  # noqa: F401  (gives `input` line editing and history)
        print("Ctrl-C cancels a reply, and Ctrl-D leaves.", file=sys.stderr)
    while True:
        try:
            message = input("> " if interactive else "")
        except EOFError:
            return
        if not message.strip():
            continue
        try:
            _take_turn(engine, params, history, message)
        except (InvalidRequestError, RequestFailedError, KeyboardInterrupt) as error:
            if not interactive:
                raise
            if isinstance(error, Exception):
                print_error(error)


def _take_turn(
    engine: LLMEngine, params: SamplingParams, history: list[dict[str, str]], message: str
) -> None:
    """Stream the reply to `message`. A turn that fails or is cancelled leaves no history."""
    question = {"role": "user", "content": message}
    reply = stream(engine, engine.render_chat([*history, question]), params)
    history += [question, {"role": "assistant", "content": reply}]

"""`hotloop run-batch`: answers a file of requests in OpenAI's batch format."""

import argparse
from typing import Any

from hotloop.client.cli import flags, serve
from hotloop.client.server.settings import Settings
from hotloop.protocol.errors import ConfigError

USAGE = "hotloop run-batch -i INPUT -o OUTPUT --model MODEL [options]"
SUMMARY = "Answer a file of requests in OpenAI's batch format. Run it again to resume."

_AS_FOR_SERVE = (
    "lora_modules",
    "tool_call_parser",
    "reasoning_parser",
    "default_chat_template_kwargs",
    "generation_config",
    "override_generation_config",
)


def add_arguments(parser: argparse.ArgumentParser) -> None:
    group = parser.add_argument_group("batch")
    file: dict[str, Any] = {"required": True, "metavar": "FILE"}
    group.add_argument("-i", "--input-file", help="A request on each line; - is stdin.", **file)
    group.add_argument("-o", "--output-file", help="An outcome on each line; - is stdout.", **file)
    earlier = group.add_mutually_exclusive_group()
    earlier.add_argument("--overwrite", action="store_true", help="Start over instead of resuming.")
    earlier.add_argument("--retry-failed", action="store_true", help="Run failed rows again.")
    serve.add_settings(group, _AS_FOR_SERVE)
    flags.add_engine_flags(parser, needs_model=False)


def run(options: argparse.Namespace) -> None:
    from hotloop.client.batch.job import run_batch  # the other commands need none of it

    serve.settle_model(options)
    if options.model is None:
        raise ConfigError("give one model, with --model MODEL")
    run_batch(
        flags.engine_args(options),
        Settings(**{name: getattr(options, name) for name in _AS_FOR_SERVE}),
        options.input_file,
        options.output_file,
        options.overwrite,
        options.retry_failed,
    )

"""`hotloop serve`: the OpenAI-compatible server."""

import argparse
import json
import os
from collections.abc import Iterable
from typing import Any

import msgspec

from hotloop.client.cli import flags
from hotloop.client.cli.engine import read_key
from hotloop.client.server.assistant import REASONING_PARSERS, TOOL_CALL_PARSERS
from hotloop.client.server.settings import LoRAModule, Settings
from hotloop.client.server.web.remote import Remote
from hotloop.client.text.chat import read_template
from hotloop.protocol.args import argument_types
from hotloop.protocol.errors import ConfigError

USAGE = "hotloop serve (MODEL | --connect ADDRESS) [options]"
SUMMARY = "Serve a model over HTTP, with OpenAI's API."


def _json_strings(text: str) -> list[str]:
    values = _json(text)
    if not isinstance(values, list) or not all(isinstance(value, str) for value in values):
        raise argparse.ArgumentTypeError(f"""must be a JSON list such as '["*"]', got {text!r}""")
    return values


def _json_object(text: str) -> dict[str, Any]:
    if not isinstance(value := _json(text), dict):
        raise argparse.ArgumentTypeError(f"must be a JSON object, got {text!r}")
    return value


def _lora_module(text: str) -> LoRAModule:
    name, _, path = text.partition("=")
    given = _json(text) if text.lstrip().startswith("{") else {"name": name, "path": path}
    try:
        module = msgspec.convert(given, LoRAModule)
        if not (module.name and module.path):
            raise ValueError("a name or a path is missing")
    except ValueError as error:
        form = """NAME=PATH or '{"name": ..., "path": ..., "base_model_name": ...}'"""
        raise argparse.ArgumentTypeError(f"must be {form}, got {text!r}: {error}") from None
    path = os.path.expanduser(module.path)  # an engine at --connect has its own working directory
    return msgspec.structs.replace(
        module, path=os.path.abspath(path) if os.path.exists(path) else path
    )


def _json(text: str) -> Any:
    try:
        return json.loads(text)
    except ValueError:
        return None


_SEVERAL = {"nargs": "+", "action": "extend"}
_NUMBER = {"type": int, "metavar": "N"}
_SECONDS = {"type": float, "metavar": "SECONDS"}
_LIST = {"type": _json_strings, "metavar": "JSON"}
_FILE = {"metavar": "FILE"}

FLAGS: dict[str, tuple[str, dict[str, Any]]] = {
    "host": ("The address to listen on.", {}),
    "port": ("The port; 0 takes any free one.", {"type": int}),
    "api_key": ("Require one of these keys.", _SEVERAL | {"metavar": "KEY"}),
    "admin_key": (
        "Add the routes that change the engine, which then require one of these keys.",
        _SEVERAL | {"metavar": "KEY"},
    ),
    "admin_folder": (
        "The only folder in which those routes may name adapters and weights.",
        {"metavar": "FOLDER"},
    ),
    "lora_modules": (
        "Adapters to serve as models, each as NAME=PATH or as JSON with a name and a path.",
        _SEVERAL | {"type": _lora_module, "metavar": "NAME=PATH"},
    ),
    "api_server_count": ("How many frontend processes share the port.", _NUMBER),
    "max_num_queued_reqs": (
        "The most sequences, waiting or running, before requests get a 429.",
        _NUMBER,
    ),
    "health_timeout": ("How long the engine may be silent before /health fails.", _SECONDS),
    "shutdown_timeout": ("How long requests may go on after SIGTERM.", _SECONDS),
    "metrics_prefix": ("What the names in /metrics start with.", {"metavar": "TEXT"}),
    "tool_call_parser": (
        "How the model writes tool calls. By default, as its chat template shows.",
        {"choices": list(TOOL_CALL_PARSERS)},
    ),
    "reasoning_parser": (
        "How the model marks its reasoning. By default, as its chat template shows.",
        {"choices": list(REASONING_PARSERS)},
    ),
    "default_chat_template_kwargs": (
        "Template variables, which a request's chat_template_kwargs override.",
        {"type": _json_object, "metavar": "JSON"},
    ),
    "generation_config": (
        "auto takes sampling defaults from the checkpoint, and vllm ignores them.",
        {"choices": ["auto", "vllm"]},
    ),
    "override_generation_config": (
        """Sampling defaults that take precedence, such as '{"temperature": 0.6}'.""",
        {"type": _json_object, "metavar": "JSON"},
    ),
    "allowed_origins": ("The origins that browsers may call from. By default none.", _LIST),
    "allowed_methods": ("The methods allowed to those origins. By default all.", _LIST),
    "allowed_headers": ("The headers allowed to those origins. By default all.", _LIST),
    "allow_credentials": ("Let those origins send credentials.", {"action": "store_true"}),
    "ssl_certfile": ("Serve HTTPS with this certificate chain.", _FILE),
    "ssl_keyfile": ("The certificate's private key, if it is not in the same file.", _FILE),
    "ssl_ca_certs": ("The authorities that sign client certificates.", _FILE),
    "ssl_cert_reqs": (
        "Client certificates: 0 not asked for, 1 optional, 2 required.",
        {"type": int, "choices": [0, 1, 2]},
    ),
}
_ALWAYS_SO = (
    "--enable-auto-tool-choice",
    "--enable-prompt-tokens-details",
    "--enable-chunked-prefill",
    "--disable-uvicorn-access-log",
    "--disable-log-requests",
    "--no-enable-log-requests",
)


def add_settings(group: argparse._ArgumentGroup, names: Iterable[str]) -> None:
    """The flags for these `Settings`, and those of vLLM that change nothing."""
    group.add_argument("--model", dest="model_flag", metavar="MODEL", help="The same as MODEL.")
    for name in names:
        (text, how), default = FLAGS[name], getattr(Settings, name)
        text += f" Default: {default}." if default else ""
        group.add_argument("--" + name.replace("_", "-"), default=default, help=text, **how)
    for flag in _ALWAYS_SO:
        group.add_argument(flag, action="store_true", help="vLLM's flag. This is always so here.")


def settle_model(options: argparse.Namespace) -> None:
    if options.model_flag is not None:
        if options.model is not None:
            raise ConfigError("give one model, as MODEL or with --model")
        options.model = options.model_flag


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add_settings(parser.add_argument_group("server"), FLAGS)
    group = parser.add_argument_group("a running engine")
    group.add_argument("--connect", metavar="ADDRESS", help="Attach to a `hotloop engine`.")
    keys = group.add_mutually_exclusive_group()
    keys.add_argument("--key", help="That engine's secret, for a tcp:// address.")
    keys.add_argument("--key-file", dest="key", type=read_key, metavar="FILE", help="Its file.")
    flags.add_engine_flags(parser, needs_model=False, disable_log_stats=False)


def run(options: argparse.Namespace) -> None:
    from hotloop.client.server.web.run import serve  # the other commands need no web stack

    names = getattr(options, "served_model_name", None)  # which may differ from a running engine's
    settings = Settings(served_model_name=names, **{name: getattr(options, name) for name in FLAGS})
    if os.environ.get("VLLM_API_KEY") and not settings.api_key:
        raise ConfigError(
            "VLLM_API_KEY is set but not read, so the server would be open to all; "
            'pass --api-key "$VLLM_API_KEY", or unset it'
        )
    settle_model(options)
    if options.connect is not None:
        serve(_remote(options), settings)
    elif options.model is None:
        raise ConfigError("give a MODEL, or --connect ADDRESS for an engine that is running")
    elif options.key is not None:
        raise ConfigError("--key is the secret of an engine at --connect; callers use --api-key")
    else:
        serve(flags.engine_args(options), settings)


def _remote(options: argparse.Namespace) -> Remote:
    given = {name: getattr(options, name, None) for name in argument_types()}
    template, trusted = given.pop("chat_template"), given.pop("trust_remote_code")
    for name, value in given.items():
        if value is not None and name != "served_model_name":
            flag = "MODEL" if name == "model" else "--" + name.replace("_", "-")
            raise ConfigError(f"{flag} cannot be honoured with --connect; give it to the engine")
    text = None if template is None else read_template(template)
    return Remote(options.connect, options.key, bool(trusted), text)

"""`hotloop engine`: an engine alone, for clients in other processes to attach to."""

import argparse
import signal
import sys
from pathlib import Path

from hotloop.client.cli import flags
from hotloop.client.supervisor import Supervisor
from hotloop.client.text.tokenizer import Tokenizer

USAGE = "hotloop engine MODEL --bind ADDRESS [options]"
SUMMARY = "Run an engine for servers and scripts to attach to."


def add_arguments(parser: argparse.ArgumentParser) -> None:
    group = parser.add_argument_group("address")
    group.add_argument(
        "--bind",
        required=True,
        metavar="ADDRESS",
        help="ipc://PATH, or tcp://HOST:PORT with a key. Port 0 takes any free one.",
    )
    keys = group.add_mutually_exclusive_group()
    keys.add_argument("--key", help="The secret that TCP clients must have.")
    keys.add_argument(
        "--key-file",
        dest="key",
        type=read_key,
        metavar="FILE",
        help="A file that holds the key, which keeps it out of the process list.",
    )
    flags.add_engine_flags(parser, disable_log_stats=False)


def read_key(path: str) -> str:
    try:
        return Path(path).read_text(encoding="utf-8-sig")
    except (OSError, UnicodeError) as error:
        raise argparse.ArgumentTypeError(f"cannot read the key: {error}") from None


def run(options: argparse.Namespace) -> None:
    """Ends on SIGTERM or Ctrl-C, or with an error once no replica can be restarted."""
    args = flags.engine_args(options)
    signal.signal(signal.SIGTERM, lambda *_: sys.exit(0))
    with Supervisor(args, options.bind, options.key) as supervisor:
        if not args.skip_tokenizer_init:
            Tokenizer.load(args)  # a fault in it would otherwise show only in each client
        supervisor.wait_ready()
        print(f"hotloop: engine ready at {supervisor.address}", file=sys.stderr, flush=True)
        supervisor.wait()

"""The `hotloop` command."""

import argparse
import difflib
import os
import re
import sys
from collections.abc import Sequence
from typing import NoReturn

from hotloop import __version__
from hotloop.client.cli import bench, chat, engine, generate, run_batch, serve
from hotloop.client.cli.terminal import print_error

_COMMANDS = {
    "generate": generate,
    "chat": chat,
    "serve": serve,
    "engine": engine,
    "run-batch": run_batch,
    "bench": bench,
}


class _Parser(argparse.ArgumentParser):
    def error(self, message: str) -> NoReturn:
        self.exit(2, f"{self.prog}: error: {message} (see {self.prog} --help)\n")

    def parse_command(self, argv: list[str]) -> argparse.Namespace:
        options, unknown = self.parse_known_intermixed_args(argv)
        if unknown:
            flags = (word.partition("=")[0] for word in unknown if word.startswith("--"))
            near = difflib.get_close_matches(next(flags, ""), self._option_string_actions, 1, 0.8)
            hint = f"; the nearest flag is {near[0]}" if near else ""
            self.error(f"unrecognized arguments: {' '.join(unknown)}{hint}")
        return options


def main(argv: Sequence[str] | None = None) -> int:
    """Run a command and return its exit status. A failure is one line on stderr."""
    options = _parse(sys.argv[1:] if argv is None else list(argv))
    try:
        options.run(options)
    except KeyboardInterrupt:
        return 130
    except BrokenPipeError:
        # The reader has left. Without this, Python complains when it flushes stdout at exit.
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        return 141
    except Exception as error:
        print_error(error)
        return 1
    return 0


def _parse(argv: list[str]) -> argparse.Namespace:
    parser = _Parser(prog="hotloop", description="A fast, readable LLM inference engine.")
    parser.add_argument("-v", "--version", action="version", version=__version__)
    commands = parser.add_subparsers(required=True, metavar="COMMAND")
    for name, module in _COMMANDS.items():
        command = commands.add_parser(
            name,
            usage=module.USAGE,
            help=module.SUMMARY,
            description=module.SUMMARY,
            allow_abbrev=False,
        )
        module.add_arguments(command)
        command.set_defaults(run=module.run)
    if argv and argv[0] in _COMMANDS:
        # Lets prompts follow flags, which argparse cannot do through a parent parser.
        return commands.choices[argv[0]].parse_command(_with_dashes(argv[1:]))
    return parser.parse_args(argv)


def _with_dashes(argv: list[str]) -> list[str]:
    """vLLM takes underscores in a flag's name too."""
    end = argv.index("--") if "--" in argv else len(argv)
    name = re.compile(r"^--[\w-]+(?==|$)")
    return [name.sub(lambda m: m[0].replace("_", "-"), word) for word in argv[:end]] + argv[end:]

"""The program that `grammar_check` runs. It imports little, so that it starts quickly."""

import contextlib
import importlib
import re
import resource
import signal
import sys
import threading
from typing import Any

_TOKEN_IDS = re.compile(r"<\[[\d\s,^*-]+\]>")
_TOKEN_NAME = re.compile(r"<[^<>\s]{1,100}>")  # llguidance panics at a very long token


class StandIn:
    """A tokenizer, as llguidance takes one, with single bytes and a grammar's special tokens."""

    is_tokenizer_wrapper, bos_token_id, eos_token_id = True, None, 256

    def __init__(self, grammar: str) -> None:
        names = ["<end>", *set(_TOKEN_NAME.findall(grammar))]
        self.tokens = [*(bytes([byte]) for byte in range(256)), *map(str.encode, names)]
        self.special_token_ids = list(range(256, len(self.tokens)))

    def __call__(self, text: str) -> list[int]:
        return list(text.encode())


def rehearse(library: Any, grammar: str) -> None:
    """Validating stops short of the parser's first state, which can take far longer to build."""
    grammar = _TOKEN_IDS.sub("<[256]>", grammar)
    tokenizer = library.LLTokenizer(StandIn(grammar), slices=[])
    library.LLMatcher(tokenizer, grammar, log_level=0).compute_bitmask()


def answer(folder: str) -> None:
    """Read grammars and write their errors, each after a line with its size, until input ends."""
    sys.path.append(folder)  # llguidance's compiled module, without the slow package around it
    library = importlib.import_module("_lib")
    while header := sys.stdin.buffer.readline():
        size, seconds = header.split()
        grammar = sys.stdin.buffer.read(int(size)).decode()
        signal.setitimer(signal.ITIMER_PROF, float(seconds))  # its signal ends the process
        if not (error := library.LLMatcher.validate_grammar(grammar).encode()):
            rehearse(library, grammar)
        signal.setitimer(signal.ITIMER_PROF, 0)
        sys.stdout.buffer.write(b"%d\n%s" % (len(error), error))
        sys.stdout.buffer.flush()


def main(folder: str, stack_bytes: str, memory_bytes: str) -> None:
    signal.signal(signal.SIGPROF, signal.SIG_DFL)
    signal.pthread_sigmask(signal.SIG_SETMASK, [])
    resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
    with contextlib.suppress(ValueError):  # the limit is lower already, or this is macOS
        resource.setrlimit(resource.RLIMIT_AS, (int(memory_bytes), int(memory_bytes)))
    threading.stack_size(int(stack_bytes))
    thread = threading.Thread(target=answer, args=(folder,))
    thread.start()
    thread.join()


if __name__ == "__main__":
    main(*sys.argv[1:])

"""The program that `grammar_check` runs. It imports little, so that it starts quickly."""

import contextlib
import importlib
import resource
import signal
import sys
import threading


def answer(folder: str) -> None:
    """Read grammars and write their errors, each after a line with its size, until input ends."""
    sys.path.append(folder)  # llguidance's compiled module, without the slow package around it
    validate = importlib.import_module("_lib").LLMatcher.validate_grammar
    while header := sys.stdin.buffer.readline():
        size, seconds = header.split()
        grammar = sys.stdin.buffer.read(int(size)).decode()
        signal.setitimer(signal.ITIMER_PROF, float(seconds))  # its signal ends the process
        error = validate(grammar).encode()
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

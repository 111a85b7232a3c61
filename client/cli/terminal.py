"""What the commands print: generated text on stdout, and all else on stderr."""

import sys

from hotloop.client.llm_engine import LLMEngine
from hotloop.client.prompts import PromptType
from hotloop.protocol.errors import HotloopError
from hotloop.protocol.params import RequestOutputKind, SamplingParams


def stream(engine: LLMEngine, prompt: PromptType, params: SamplingParams) -> str:
    """Print a completion as it is generated, and return it."""
    params = params.clone()
    params.output_kind = RequestOutputKind.DELTA
    engine.add_request("stream", prompt, params)
    pieces = []
    try:
        while engine.has_unfinished_requests():
            for output in engine.step():
                if output.error is not None:
                    raise output.error
                pieces.append(output.outputs[0].text)
                print(pieces[-1], end="", flush=True)
    finally:
        engine.abort_request("stream")
        print(flush=True)
    return "".join(pieces)


def print_error(error: Exception) -> None:
    kind = "" if isinstance(error, HotloopError) else f"{type(error).__name__}: "
    print(f"hotloop: error: {kind}{' '.join(str(error).split())}", file=sys.stderr)

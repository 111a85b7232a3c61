"""Print an audio file's subtitles: python examples/transcribe.py FILE. Needs hotloop[audio]."""

import sys

from hotloop import LLM

with LLM("openai/whisper-tiny") as llm:
    result = llm.transcribe(sys.argv[1], timestamps=True)

print(f"{result.duration:.1f} s in {result.language!r}")
for segment in result.segments:
    print(f"{segment.start:7.2f} to {segment.end:7.2f}:{segment.text}")

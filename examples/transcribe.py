"""Print an audio file's subtitles. Needs pip install 'hotloop[audio]'."""

import argparse

from hotloop import LLM

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("file", help="wav, flac, mp3, ogg, m4a or webm")
options = parser.parse_args()

with LLM("openai/whisper-tiny") as llm:
    result = llm.transcribe(options.file, timestamps=True)

print(f"{result.duration:.1f} s in {result.language!r}")
for segment in result.segments:
    print(f"{segment.start:7.2f} to {segment.end:7.2f}:{segment.text}")

"""Audio for tests. The clips are `espeak-ng -v VOICE -s 140 TEXT`, as Opus at 24 kbit/s."""

import io
import re
from pathlib import Path

import av
import numpy as np

from hotloop.client.speech.audio import load

SAID = {
    "thanks": "Thank you very much for your time.",
    "morning": "Good morning, how are you doing?",
    "german": "Guten Morgen, ich habe eine Frage.",
}


def path_of(name):
    return Path(__file__).with_name(f"{name}.ogg")


def clip(name):
    return load(path_of(name))


def talk(count):
    """`count` English sentences with pauses between them: samples, words, and each one's start."""
    names = [("thanks", "morning")[i % 2] for i in range(count)]
    parts = [np.pad(clip(name), (0, 40_000)) for name in names]
    starts = np.cumsum([0, *map(len, parts[:-1])]) / 16_000
    return np.concatenate(parts), words(" ".join(SAID[name] for name in names)), starts


def words(text):
    return re.findall(r"\w+", text.lower())


def encoded(samples, container, codec, rate=44_100, layout="stereo", given_rate=16_000, **options):
    """The bytes of a file with these mono samples in every channel."""
    file = io.BytesIO()
    with av.open(file, "w", container) as out:
        stream = out.add_stream(codec, rate, options, layout=layout)
        values = np.repeat(samples.astype(np.float32), stream.layout.nb_channels)[None]
        frame = av.AudioFrame.from_ndarray(values, "flt", layout)
        frame.sample_rate = given_rate
        out.mux([*stream.encode(frame), *stream.encode(None)])
    return file.getvalue()

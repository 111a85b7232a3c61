"""Turns a file or an array, of any rate and with any channels, into mono float32 at 16 kHz."""

import importlib
import importlib.util
import io
import os
import reprlib
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any

import numpy as np

from hotloop.protocol.errors import InvalidRequestError
from hotloop.protocol.speech import SAMPLE_RATE
from hotloop.protocol.validate import is_integer

Audio = str | os.PathLike[str] | bytes | np.ndarray | tuple[Any, float]
"""A file's path or its bytes, (samples, rate), or samples at 16 kHz."""

MAX_SECONDS = 3600.0

_RATES = range(1000, 768_001)
_MOST_VALUES_A_SECOND = 6 * 48_000
"""With the limit on duration, it bounds the work for a small file of many silent channels."""
_LOUDEST = 1e6
_PIECE = 2**16
_MOST_BAD_PACKETS = 1000
_MOST_BAD_SHARE = 0.1
_PCM = ("u8", "s8", "s16le", "s16be", "s24le", "s24be", "s32le", "f32le", "f64le", "alaw", "mulaw")
_CODECS = (
    *("flac", "alac", "mp3", "mp3float", "mp2", "mp2float", "aac", "vorbis", "opus", "libopus"),
    *("adpcm_ms", "adpcm_ima_wav", "gsm_ms", *(f"pcm_{kind}" for kind in _PCM)),
)
# FFmpeg also knows playlists and the like, which would have it open other files and URLs.
_ONLY_THESE_BYTES = {
    "format_whitelist": "wav,flac,mp3,ogg,mov,matroska",
    "codec_whitelist": ",".join(_CODECS),
    "protocol_whitelist": "none",
}

Piece = tuple[np.ndarray, int]
"""Mono float32 samples, and their rate."""


def need(module: str, purpose: str, field: str) -> Any:
    """A module of the `audio` extra."""
    try:
        return importlib.import_module(module)
    except ImportError:
        problem = f"{purpose} needs the {module} package: pip install 'hotloop[audio]'"
        raise InvalidRequestError(field, problem) from None


def missing_modules() -> list[str]:
    """Of the `audio` extra. It imports none."""
    return [name for name in ("av", "python_multipart") if not importlib.util.find_spec(name)]


def load(audio: Audio, max_seconds: float = MAX_SECONDS) -> np.ndarray:
    if isinstance(audio, str | os.PathLike):
        try:
            audio = Path(audio).read_bytes()
        except OSError as error:
            raise _bad(f"cannot read {os.fspath(audio)!r}: {error.strerror}") from None
        except ValueError as error:
            raise _bad(f"cannot read {reprlib.repr(audio)}: {error}") from None
    if isinstance(audio, bytes):
        return _joined(_decode(audio, max_seconds))
    samples, rate = read_array(audio)
    _check_duration(len(samples) / rate, max_seconds)
    return to_model_rate(samples, rate)


def read_array(audio: Any) -> Piece:
    """Of several channels, the shorter axis is taken to count them."""
    is_pair = isinstance(audio, tuple | list) and len(audio) == 2 and not np.isscalar(audio[0])
    given, rate = audio if is_pair else (audio, SAMPLE_RATE)
    _check_rate(int(rate) if isinstance(rate, float) and rate.is_integer() else rate)
    try:
        samples = np.asarray(given)
    except (ValueError, TypeError, RuntimeError):
        samples = np.asarray(None)
    if samples.ndim not in (1, 2) or not (samples.dtype.kind == "f" or samples.dtype == np.int16):
        raise _bad(
            "must be (samples, rate), where the samples are floats or int16 in one or two "
            f"dimensions; got {reprlib.repr(given)}"
        )
    if not samples.size:
        raise _bad("has no samples")
    if samples.dtype == np.int16:
        samples = samples / np.float32(2**15)
    if samples.ndim == 2:
        samples = samples.mean(int(np.argmin(samples.shape)))
    return _checked(samples).astype(np.float32, copy=False), int(rate)


def to_model_rate(samples: np.ndarray, rate: int) -> np.ndarray:
    return _joined((samples[i : i + _PIECE], rate) for i in range(0, len(samples), _PIECE))


def _decode(data: bytes, max_seconds: float) -> Iterator[Piece]:
    av = need("av", "reading an audio file", "audio")
    seconds = values = 0.0
    try:
        with _open(av, data) as container:
            if not container.streams.audio:
                raise _bad("the file has no audio track")
            stream = container.streams.audio[0]
            if (codec := getattr(stream.codec_context, "name", "unknown")) not in _CODECS:
                raise _bad(f"the codec {codec!r} is not supported")
            for frame in _frames(av, container.demux(stream)):
                _check_rate(frame.sample_rate)
                # Counted here, since a header may claim any duration.
                seconds += frame.samples / frame.sample_rate
                values += frame.samples * frame.layout.nb_channels
                _check_duration(seconds, max_seconds)
                if values > max(max_seconds, 60) * _MOST_VALUES_A_SECOND:
                    raise _bad(f"has more than {values:.0f} samples; lower its rate or channels")
                yield _checked(_mono(frame)), frame.sample_rate
    except (av.FFmpegError, OSError) as error:
        problem = f"is not a readable wav, flac, mp3, ogg, m4a or webm file: {error.strerror}"
        raise _bad(problem) from None


def _open(av: Any, data: bytes) -> Any:
    options: dict[str, Any] = {"container_options": dict(_ONLY_THESE_BYTES)}
    # Tags need not be UTF-8. PyAV 19 accepts any, and refuses the option that older ones need.
    if int(av.__version__.partition(".")[0]) < 19:
        options["metadata_errors"] = "ignore"
    return av.open(io.BytesIO(data), "r", **options)


def _frames(av: Any, packets: Iterable[Any]) -> Iterator[Any]:
    """Like a player, skip a few packets that are no sound, such as the tags between two files."""
    good, errors = 0, []
    for packet in packets:
        try:
            frames = packet.decode()
        except av.InvalidDataError as error:
            errors.append(error)
            if len(errors) > _MOST_BAD_PACKETS:
                raise
            continue
        good += len(frames)
        yield from frames
    if len(errors) > good * _MOST_BAD_SHARE:
        raise errors[0]


def _mono(frame: Any) -> np.ndarray:
    """The channels' mean. FFmpeg's own mix needs to know where each loudspeaker stands."""
    name, channels = frame.format.name.removesuffix("p"), frame.layout.nb_channels
    kind = np.dtype({"u8": "u1", "s16": "i2", "s32": "i4", "flt": "f4", "dbl": "f8"}[name])
    if frame.format.is_planar:
        planes = frame.planes[:channels]
        values = np.stack([np.frombuffer(plane, kind, frame.samples) for plane in planes])
    else:
        values = np.frombuffer(frame.planes[0], kind, frame.samples * channels)
        values = values.reshape(-1, channels).T
    mean = values.mean(0, np.float32)
    if kind.kind == "f":
        return mean
    return mean / np.float32(2 ** (8 * kind.itemsize - 1)) - (kind.kind == "u")


def _joined(pieces: Iterable[Piece]) -> np.ndarray:
    """Resample as the pieces come. Files that were joined end to end change their rate."""
    done: list[np.ndarray] = []
    resampler: Any = None
    current = SAMPLE_RATE

    def push(frame: Any) -> None:
        done.extend(each.to_ndarray()[0] for each in resampler.resample(frame))

    for samples, rate in pieces:
        if rate != current:
            if resampler:
                push(None)
            av, current = need("av", f"resampling from {rate} Hz", "audio"), rate
            resampler = av.AudioResampler("flt", "mono", SAMPLE_RATE)
        if resampler and len(samples):
            frame = av.AudioFrame.from_ndarray(np.ascontiguousarray(samples[None]), "flt", "mono")
            frame.sample_rate = rate
            push(frame)
        else:
            done.append(samples)
    if resampler:
        push(None)
    if not any(map(len, done)):
        raise _bad("has no samples")
    return np.concatenate(done)


def _checked(samples: np.ndarray) -> np.ndarray:
    if not (peak := np.abs(samples).max(initial=0)) <= _LOUDEST:
        raise _bad(f"has a sample of {peak}; samples lie between -1 and 1")
    return samples


def _check_rate(rate: Any) -> None:
    if not is_integer(rate) or int(rate) not in _RATES:
        raise _bad(f"the sample rate must be {_RATES[0]} to {_RATES[-1]} Hz, got {rate!r}")


def _check_duration(seconds: float, most: float) -> None:
    if seconds > most:
        raise _bad(f"is longer than the limit of {most:g} s")


def _bad(problem: str) -> InvalidRequestError:
    return InvalidRequestError("audio", problem)

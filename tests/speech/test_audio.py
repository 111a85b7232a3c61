"""Files and arrays become the samples and features that Whisper was trained on, or are refused."""

import io
import socket
import sys
import wave

import numpy as np
import pytest

from hotloop.client.speech.audio import load
from hotloop.client.speech.features import cut, log_mel
from hotloop.protocol.errors import InvalidRequestError
from hotloop.protocol.speech import SpeechInfo
from tests.speech.sounds import clip, encoded, talk

WINDOW = 30 * 16_000


def tone(rate, seconds=1.0, hertz=440):
    return 0.5 * np.sin(2 * np.pi * hertz * np.arange(int(rate * seconds)) / rate)


def assert_is_the_tone(samples):
    assert samples.dtype == np.float32 and len(samples) == pytest.approx(16_000, rel=0.1)
    middle = samples[4000:12_000]
    assert np.abs(np.fft.rfft(middle)).argmax() == 220
    assert middle.std() == pytest.approx(0.5 / 2**0.5, rel=0.08)


def wav(samples, rate, channels=1):
    with wave.open(file := io.BytesIO(), "wb") as out:
        out.setparams((channels, 2, rate, 0, "NONE", ""))
        out.writeframes((np.repeat(samples, channels) * 2**15).astype("<i2").tobytes())
    return file.getvalue()


@pytest.mark.parametrize(
    "form",
    [
        ("wav", "pcm_u8", 8000, "mono"),
        ("wav", "pcm_s24le", 96_000, "5.1"),
        ("wav", "pcm_f32le", 16_000, "mono"),
        ("flac", "flac", 22_050, "stereo"),
        ("mp3", "libmp3lame", 44_100, "stereo"),
        ("ogg", "libopus", 48_000, "mono"),
        ("ipod", "aac", 32_000, "stereo"),
        ("webm", "libopus", 48_000, "stereo"),
    ],
    ids=str,
)
def test_every_format_rate_and_layout_gives_the_same_sound(form):
    assert_is_the_tone(load(encoded(tone(16_000), *form)))


def test_arrays_and_unnamed_channels_give_it_too():
    stereo = np.stack([2 * tone(44_100), np.zeros(44_100)])
    pcm = (tone(8000) * 2**15).astype(np.int16)
    forms = [(stereo, 44_100), (stereo.T, 44_100.0), (pcm, 8000), tone(16_000)]
    for audio in [*forms, wav(tone(12_345), 12_345, channels=11)]:
        assert_is_the_tone(load(audio))


def test_a_tag_that_is_not_utf8_does_no_harm():
    form, rest = wav(tone(16_000), 16_000)[8:].split(b"data", 1)
    title = b"INFOINAM\x06\0\0\0caf\xe9\0\0"
    body = form + b"LIST" + len(title).to_bytes(4, "little") + title + b"data" + rest
    assert_is_the_tone(load(b"RIFF" + len(body).to_bytes(4, "little") + body))


def test_a_packet_that_is_no_sound_is_skipped_unless_there_are_many():
    mp3 = encoded(tone(16_000, seconds=2), "mp3", "libmp3lame")
    assert len(load(mp3 + mp3)) == pytest.approx(4 * 16_000, rel=0.05)
    assert_is_the_tone(load(mp3 + bytes(2000))[:16_000])
    flac = encoded(tone(16_000, seconds=2), "flac", "flac")
    assert len(load(flac[: len(flac) * 9 // 10])) > 1.5 * 16_000
    damaged = bytearray(mp3)
    for at in range(2000, len(mp3), 3000):
        damaged[at : at + 2000] = bytes(len(damaged[at : at + 2000]))
    with pytest.raises(InvalidRequestError, match="not a readable"):
        load(bytes(damaged))


def test_sound_above_the_models_range_does_not_fold_into_it():
    assert np.abs(load((tone(44_100, hertz=12_000), 44_100))[100:-100]).max() < 1e-3


@pytest.mark.parametrize(
    ("audio", "complaint"),
    [
        (b"", "not a readable"),
        (b"plain text" * 50, "not a readable"),
        (encoded(tone(16_000), "au", "pcm_s16be"), "not a readable"),
        (encoded(tone(16_000), "matroska", "ac3"), "codec 'ac3'"),
        (wav(np.zeros(0), 16_000), "no samples"),
        (wav(np.zeros(100), 1), "sample rate"),
        (encoded(np.zeros(16_000 * 6), "flac", "flac"), "limit of 5 s"),
        (np.zeros(16_000 * 6), "limit of 5 s"),
        (np.array([0, np.nan]), "sample of nan"),
        ((np.zeros(9), "fast"), "sample rate"),
        (np.zeros((2, 2, 2)), "one or two dimensions"),
        ("no-such-file.wav", "cannot read"),
        ("a\0b", "cannot read"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_bad_audio_is_refused_with_its_cause(audio, complaint):
    with pytest.raises(InvalidRequestError, match=complaint):
        load(audio, max_seconds=5)


def test_a_playlist_opens_neither_files_nor_connections(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "own.wav").write_bytes(wav(tone(8000), 8000))
    with socket.create_server(("127.0.0.1", 0)) as own:
        own.setblocking(False)
        url = f"http://127.0.0.1:{own.getsockname()[1]}/own.mp3"
        hls = f"#EXTM3U\n#EXT-X-TARGETDURATION:1\n#EXTINF:1,\n{url}\n#EXT-X-ENDLIST\n"
        for playlist in ("ffconcat version 1.0\nfile own.wav\n", hls):
            with pytest.raises(InvalidRequestError, match="not a readable"):
                load(playlist.encode())
        with pytest.raises(BlockingIOError):
            own.accept()


def test_without_the_extra_only_samples_at_16_khz_are_read(monkeypatch):
    monkeypatch.setitem(sys.modules, "av", None)
    assert_is_the_tone(load(tone(16_000)))
    for audio in (wav(tone(8000), 8000), (tone(8000), 8000)):
        with pytest.raises(InvalidRequestError, match=r"pip install 'hotloop\[audio\]'"):
            load(audio)


@pytest.mark.parametrize("mels", [80, 128])
def test_features_are_those_of_transformers(mels):
    from transformers import WhisperFeatureExtractor

    marks = {"decoder_start_token_id": 1, "no_timestamps_token_id": 9, "is_multilingual": True}
    noise = np.random.default_rng(0).normal(0, 0.1, WINDOW).astype(np.float32)
    for samples in (clip("morning"), noise, noise[:-150], noise[:1]):
        expected = WhisperFeatureExtractor(mels)(samples, sampling_rate=16_000).input_features[0]
        found = log_mel(samples, SpeechInfo(num_mel_bins=mels, **marks))
        assert found.dtype == np.float32
        np.testing.assert_allclose(found, expected, atol=1e-4)


def test_long_audio_is_cut_between_sentences_and_covered_once():
    samples, _, starts = talk(30)
    samples += np.random.default_rng(0).normal(0, 0.003, len(samples))
    spans = cut(samples, WINDOW)
    assert [0, *(span.stop for span in spans)] == [*(span.start for span in spans), len(samples)]
    assert len(spans) >= 4 and all(3 * 16_000 <= len(span) <= WINDOW for span in spans)
    for span in spans[1:]:
        assert any(0 <= start - span.start / 16_000 <= 2.9 for start in starts)
    assert cut(samples[:WINDOW], WINDOW) == [range(WINDOW)]
    assert min(map(len, cut(np.zeros(WINDOW + 1, np.float32), WINDOW))) >= 3 * 16_000

import io

import av
import numpy as np
import pytest
import soundfile
import torch

from nemo_like import InputError
from nemo_like.audio.io import MEDIA_SUFFIXES, probe_audio, read_audio
from nemo_like.audio.samples import from_array
from nemo_like.data import loading
from nemo_like.data.sources import read_media
from tests.helpers import RATE, sound, write_wav

CODECS = {
    "mp3": "libmp3lame",
    "m4a": "aac",
    "webm": "libopus",
    "opus": "libopus",
    "flac": "flac",
    "aac": "aac",
}


def encode(path, samples, rate=48_000, **options):
    with av.open(str(path), "w", options=options) as container:
        stream = container.add_stream(CODECS[path.suffix[1:]], rate=rate, layout="mono")
        frame = av.AudioFrame.from_ndarray(samples[None], format="flt", layout="mono")
        frame.sample_rate, frame.pts = rate, 0
        container.mux([*stream.encode(frame), *stream.encode(None)])
    return path


def load(path):
    [row] = read_media([path])
    if row.problem:
        raise InputError(row.problem)
    return loading.load_audio(row.cut)


def likeness(first, second):
    size = min(len(first), len(second))
    return np.corrcoef(first[:size], second[:size])[0, 1]


@pytest.mark.parametrize("suffix", ["mp3", "m4a", "webm", "opus", "flac"])
def test_each_format_gives_the_sound_that_went_in(tmp_path, monkeypatch, suffix):
    monkeypatch.setenv("PATH", "")
    audio = load(encode(tmp_path / f"a.{suffix}", sound(3, rate=48_000)))
    assert abs(len(audio) - 3 * RATE) < 0.03 * RATE
    assert likeness(audio, sound(3)) > 0.98


@pytest.mark.parametrize("suffix", CODECS)
@pytest.mark.parametrize("offset", [0.5, 4.25])
def test_a_segment_is_that_part_of_the_whole(tmp_path, suffix, offset):
    noise = np.random.default_rng(0).normal(0, 1, 6 * 48_000)
    rumble = np.convolve(noise, np.hanning(600) / 100, "same").astype(np.float32)
    path = encode(tmp_path / f"a.{suffix}", rumble)
    whole, rate = read_audio(path)
    part, _ = read_audio(path, offset, 1.0)
    assert part.shape == (1, rate)
    # WebM stores times in whole milliseconds.
    lags = range(-48, 49) if suffix == "webm" else [0]
    assert max(likeness(part[0], whole[0, round(offset * rate) + lag :]) for lag in lags) > 0.995
    assert probe_audio(path).num_samples == whole.shape[1]


def test_an_mp3_without_a_length_header_is_read_to_its_end(tmp_path):
    path = encode(tmp_path / "a.mp3", sound(5, rate=48_000), write_xing="0")
    assert len(load(path)) >= 5 * RATE


@pytest.mark.parametrize("rate", [8_000, 22_050, 96_000])
def test_channels_are_averaged_at_any_rate(tmp_path, rate):
    tone = sound(1, rate=rate)
    audio = load(write_wav(tmp_path / "a.wav", np.stack([tone, 0 * tone, 2 * tone], axis=1), rate))
    assert len(audio) == RATE
    assert likeness(audio, sound(1)) > 0.99 and audio.std() == pytest.approx(tone.std(), rel=0.02)


def test_a_long_file_read_in_blocks_equals_it_read_whole(tmp_path, monkeypatch):
    path = write_wav(tmp_path / "a.wav", sound(7.3, rate=44_100), 44_100)
    whole = load(path)
    monkeypatch.setattr(loading, "_BLOCK_SECONDS", 2)
    np.testing.assert_allclose(load(path), whole, atol=1e-5)


def test_the_content_decides_the_format_not_the_name(tmp_path):
    assert len(load(encode(tmp_path / "a.mp3", sound(1, rate=48_000)).rename(tmp_path / "a.wav"))) == RATE


def wav_bytes(samples, rate=RATE, format="WAV"):
    buffer = io.BytesIO()
    soundfile.write(buffer, samples, rate, format=format, subtype="FLOAT" if format == "WAV" else None)
    return buffer.getvalue()


@pytest.mark.parametrize(
    ("content", "reason"),
    [
        (b"", "is empty"),
        (b"these are words, not sound" * 20, "not audio"),
        (wav_bytes(np.zeros(0)), "no samples"),
        (wav_bytes(np.array([0.0, np.nan] * 500)), "NaN"),
        (wav_bytes(sound(0.1), rate=2), "sample rate"),
        (wav_bytes(sound(3), format="FLAC")[:20_000], "damaged"),
    ],
    ids=["empty", "text", "header", "nan", "rate", "cut off"],
)
def test_bad_audio_is_refused_with_its_reason(tmp_path, content, reason):
    (tmp_path / "a.wav").write_bytes(content)
    with pytest.raises(InputError, match=reason):
        load(tmp_path / "a.wav")


def test_a_playlist_is_not_followed(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    encode(tmp_path / "other.mp3", sound(1, rate=48_000))
    (tmp_path / "list.mp4").write_text("ffconcat version 1.0\nfile other.mp3\n")
    with pytest.raises(InputError):
        load(tmp_path / "list.mp4")


@pytest.mark.parametrize(
    "convert",
    [
        torch.from_numpy,
        lambda x: x.astype(np.float64),
        lambda x: (x * 32768).astype(np.int16),
        lambda x: (x * 128 + 128.5).astype(np.uint8),
        lambda x: np.stack([x, x]),
        lambda x: np.stack([x, x], axis=1),
    ],
)
def test_arrays_of_any_usual_type_and_shape(convert):
    np.testing.assert_allclose(from_array(convert(sound(1)), RATE), sound(1), atol=0.005)


def test_public_media_files(test_data):
    files = [p for p in (test_data / "formats/media").glob("*/*") if p.suffix in MEDIA_SUFFIXES]
    audio = {path.name: load(path) for path in files}
    assert len(audio) == 21
    assert len(audio["big_buck_bunny_small.mp4"]) / RATE == pytest.approx(5.31, abs=0.01)
    for name in ("aac_44k.m4a", "opus_48k.opus", "opus_48k.webm", "ulaw_8k.wav"):
        assert likeness(audio[name], audio["pcm24_48k_stereo.wav"]) > 0.8, name

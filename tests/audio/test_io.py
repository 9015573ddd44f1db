import io

import av
import numpy as np
import pytest
import soundfile

from nemo_like import InputError
from nemo_like.audio import ffmpeg
from nemo_like.audio.containers import open_parts
from nemo_like.audio.io import MEDIA_SUFFIXES, probe_audio, read_audio, why_cut_off
from nemo_like.audio.samples import to_model_audio
from nemo_like.data import loading
from tests.audio.helpers import CODECS, encode, likeness, load, read
from tests.helpers import RATE, sound, write_wav


def write(path, seconds=8, **options):
    if path.suffix[1:] not in CODECS:
        soundfile.write(path, sound(seconds, rate=48_000), 48_000)
        return path
    return encode(path, sound(seconds, rate=48_000), **options)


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


def test_a_concat_list_is_not_followed(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    encode(tmp_path / "other.mp3", sound(1, rate=48_000))
    (tmp_path / "list.mp4").write_text("ffconcat version 1.0\nfile other.mp3\n")
    with pytest.raises(InputError):
        load(tmp_path / "list.mp4")


def test_public_media_files(test_data):
    files = [p for p in (test_data / "formats/media").glob("*/*") if p.suffix in MEDIA_SUFFIXES]
    audio = {path.name: load(path) for path in files}
    assert len(audio) == 21
    assert len(audio["big_buck_bunny_small.mp4"]) / RATE == pytest.approx(5.31, abs=0.01)
    for name in ("aac_44k.m4a", "opus_48k.opus", "opus_48k.webm", "ulaw_8k.wav"):
        assert likeness(audio[name], audio["pcm24_48k_stereo.wav"]) > 0.8, name


@pytest.mark.parametrize("suffix", ["wav", "aiff", "ogg", "flac", "mp3", "m4a", "webm", "opus"])
def test_blocks_equal_one_read_and_a_cut_off_file_gives_what_it_has(tmp_path, suffix):
    path = write(tmp_path / f"a.{suffix}", **{"movflags": "faststart"} if suffix == "m4a" else {})
    for offset, duration in ((2.5, 3.0), (0.0, None)):
        samples, rate = read_audio(path, offset, duration)
        whole, told = read(path, offset=offset, duration=duration)
        np.testing.assert_allclose(whole, to_model_audio([samples], rate), atol=1e-4)
        assert told == []
    path.write_bytes(path.read_bytes()[: int(0.7 * path.stat().st_size)])
    part, [warning] = read(path)
    assert 3.5 < len(part) / RATE < 6 and "cut off" in warning and probe_audio(path).duration > 3.5
    np.testing.assert_allclose(part[: 3 * RATE], whole[: 3 * RATE], atol=1e-4)


def test_headers_that_state_no_length_are_not_taken_for_a_cut_off_file(tmp_path):
    content = bytearray(write(tmp_path / "a.wav").read_bytes())
    content[4:8] = content[40:44] = b"\xff" * 4
    (tmp_path / "a.wav").write_bytes(content)
    assert read(tmp_path / "a.wav")[1] == read(write(tmp_path / "a.mp3", write_xing="0"))[1] == []


def test_damage_midway_keeps_the_times_of_what_follows(tmp_path):
    path = write(tmp_path / "a.m4a")
    whole, content = read(path)[0], bytearray(path.read_bytes())
    content[len(content) // 2 : len(content) // 2 + 2000] = b"\xff" * 2000
    path.write_bytes(content)
    mended, [warning] = read(path)
    assert "damaged at 4." in warning and len(mended) == len(whole)
    assert np.corrcoef(mended[-RATE:], whole[-RATE:])[0, 1] > 0.99
    with pytest.raises(InputError, match="damaged"):
        read_audio(path)


@pytest.mark.parametrize("rate", [8_000, 22_050, 44_100])
@pytest.mark.parametrize("seconds", [0.9, 1.41, 2.337])
@pytest.mark.parametrize(("suffix", "options"), [("mp3", {}), ("mp3", {"write_xing": "0"}), ("m4a", {})])
def test_counting_packets_gives_the_very_samples_that_decoding_does(tmp_path, suffix, options, seconds, rate):
    path = encode(tmp_path / f"a.{suffix}", sound(seconds, rate=rate), rate, **options)
    with open_parts(path) as [part], part.open() as stream:
        assert isinstance(stream, av.AudioStream)
        assert ffmpeg.count_samples(stream) == (rate, 1, read_audio(path)[0].shape[1])


def test_joined_mp3s_of_two_rates_are_decoded_to_be_measured(tmp_path):
    bare = {"write_xing": "0", "id3v2_version": "0"}
    parts = [
        encode(tmp_path / "a.mp3", sound(2, rate=r), r, **bare).read_bytes() for r in (44_100, 16_000, 44_100)
    ]
    (tmp_path / "a.mp3").write_bytes(b"".join(parts))
    assert probe_audio(tmp_path / "a.mp3").num_samples == read_audio(tmp_path / "a.mp3")[0].shape[1]


@pytest.mark.parametrize("lead", ["", "\ufeff"])
def test_a_playlist_is_not_followed(tmp_path, lead):
    other = write(tmp_path / "other.mp3", 1)
    text = f"{lead}#EXTM3U\n#EXT-X-TARGETDURATION:1\n#EXTINF:1,\n{other}\n#EXT-X-ENDLIST\n"
    (tmp_path / "list.m3u8").write_text(text)
    with pytest.raises(InputError, match="is a playlist"):
        read(tmp_path / "list.m3u8")


@pytest.mark.parametrize(
    "suffix", ["wav", "aiff", "rf64", "w64", "au", "nist", "ogg", "opus", "mp3", "m4a", "webm"]
)
def test_a_header_tells_a_cut_off_file_from_a_whole_one(tmp_path, suffix):
    options = {"movflags": "faststart"} if suffix == "m4a" else {}
    whole = write(tmp_path / f"a.{suffix}", 4, **options).read_bytes()
    for content in (whole, whole[: len(whole) * 2 // 3]):
        why = why_cut_off(io.BytesIO(content), probe_audio(io.BytesIO(content)).duration)
        assert (why is None) == (content == whole)


def test_a_cut_off_wav_is_found_behind_long_tags(tmp_path):
    wav = write(tmp_path / "a.wav", 1).read_bytes()
    tags = b"INFO" + (b"ICMT" + (200).to_bytes(4, "little") + b"a" * 200) * 30
    body = wav[8:36] + b"LIST" + len(tags).to_bytes(4, "little") + tags + wav[36:]
    whole = b"RIFF" + len(body).to_bytes(4, "little") + body
    assert why_cut_off(io.BytesIO(whole), 1.0) is None
    assert "48,000 bytes fewer" in why_cut_off(io.BytesIO(whole[:-48_000]), 0.5)


@pytest.mark.parametrize("codec", ["libopus", "flac"])
def test_a_cut_off_ogg_is_found_behind_long_tags_and_in_any_codec(tmp_path, codec):
    with av.open(str(tmp_path / "a.ogg"), "w") as container:
        container.metadata["comment"] = "a" * 3_000
        stream = container.add_stream(codec, rate=RATE, layout="mono")
        frame = av.AudioFrame.from_ndarray(sound(4)[None], format="flt", layout="mono")
        frame.sample_rate, frame.pts = RATE, 0
        container.mux([*stream.encode(frame), *stream.encode(None)])
    whole = (tmp_path / "a.ogg").read_bytes()
    assert why_cut_off(io.BytesIO(whole), 4.0) is None
    assert "Ogg page" in why_cut_off(io.BytesIO(whole[: len(whole) * 2 // 3]), 2.0)


def test_a_recording_of_a_stream_may_stop_after_any_ogg_page(tmp_path):
    content = write(tmp_path / "a.ogg").read_bytes()
    assert why_cut_off(io.BytesIO(content[: content.rfind(b"OggS")]), 7.0) is None
